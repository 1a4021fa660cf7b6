"""Compiles in a process of its own, since NVRTC parses only one program at a time in each."""

import os
import pickle
import subprocess
import sys

from fp8dispatch_backends.cutlass.formats import ROOT
from fp8dispatch_backends.sources import Program

# The compiler's module is run by its path: importing its package would import torch, for several seconds.
_MAIN = "import pickle, runpy, sys; runpy.run_path(sys.argv[1])['binary'](*pickle.load(sys.stdin.buffer))"


def compile_apart(program: Program, arch: str) -> None:
    """Put a binary into the compile cache. A failure is left for the kernel's build to meet and report."""
    subprocess.run(
        [sys.executable, "-P", "-c", _MAIN, ROOT / "compiler.py"],
        input=pickle.dumps((program, arch)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        capture_output=True,
        check=False,
    )
