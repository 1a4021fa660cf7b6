"""Show or clear the compiled kernels on disk. Triton keeps its own, in TRITON_CACHE_DIR."""

import argparse

from fp8dispatch.commands import Report
from fp8dispatch_backends import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="default: show")


def run(arguments: argparse.Namespace) -> Report:
    entries, clear = cache.entries(), arguments.action == "clear"
    size = sum(entry.stat().st_size for entry in entries)
    if clear:
        for entry in entries:
            entry.unlink(missing_ok=True)
    text = f"{cache.folder()}: {'removed ' * clear}{len(entries)} kernels, {size / 1e6:.1f} MB"
    return Report(
        {"folder": str(cache.folder()), "kernels": len(entries), "bytes": size, "cleared": clear}, text
    )
