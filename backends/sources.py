"""Kernel source files, as a run-time compiler takes them."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from fp8dispatch_backends.cache import cached

_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@functools.cache
def read_sources(root: Path, main: str) -> dict[str, str]:
    """The text of `main` and of all that it includes in quotes, by their names under `root`."""
    sources: dict[str, str] = {}
    pending = [main]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name] = (root / name).read_text(encoding="utf-8")
            pending += _LOCAL_INCLUDE.findall(sources[name])
    return sources


@dataclass(frozen=True)
class Program:
    """One variant of a kernel: its main file, and the macros that configure it."""

    root: Path
    main: str
    defines: tuple[tuple[str, object], ...] = ()

    @property
    def sources(self) -> dict[str, str]:
        return read_sources(self.root, self.main)

    @property
    def define_options(self) -> list[str]:
        return [
            f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in self.defines
        ]

    def cached(self, toolchain: Iterable[str], compile_binary: Callable[[], bytes]) -> bytes:
        """Its binary. `toolchain` names the compiler, the headers, the architecture and the other options."""
        return cached([*toolchain, *self.define_options, self.main, *self.sources.values()], compile_binary)
