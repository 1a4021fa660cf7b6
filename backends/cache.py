"""The compile cache that the backends share: one file for each binary, named by all that it depends on."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

VARIABLE = "FP8DISPATCH_CACHE_DIR"
SUFFIX = ".fp8kernel"
ENTRIES_KEPT = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    moved = os.environ.get(VARIABLE, "").strip()
    return Path(moved).expanduser() if moved else platformdirs.user_cache_path("fp8dispatch", appauthor=False)


def entries() -> list[Path]:
    return sorted(folder().glob(f"*{SUFFIX}"))


def cached(key: Iterable[str], compile_binary: Callable[[], bytes]) -> bytes:
    """The binary for `key`, which must cover the source, the options, the compiler and the architecture.

    The cache only saves time: a damaged entry is compiled again, and a folder that cannot be written is
    passed over. Processes that race each compile, and each put the same whole file in place.
    """
    name = hashlib.sha256(repr(list(key)).encode()).hexdigest()
    path = folder() / f"{name}{SUFFIX}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    binary = compile_binary()
    with contextlib.suppress(OSError):
        _store(path, _digest(name, binary) + binary)
    return binary


def _digest(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()


def _store(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The temporary has the suffix too, so one that a killed process leaves is evicted like any entry.
    handle, temporary = tempfile.mkstemp(SUFFIX, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(entry)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    if len(stored := entries()) > ENTRIES_KEPT:
        for oldest in sorted(stored, key=os.path.getmtime)[:-ENTRIES_KEPT]:
            oldest.unlink(missing_ok=True)
