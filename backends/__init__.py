"""The backends, each registered under the entry-point group ``fp8dispatch.backends``."""
