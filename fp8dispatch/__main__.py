from fp8dispatch.cli import main

raise SystemExit(main())
