"""Scaled FP8 matrix multiplication on the fastest backend that is right for the device."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version

from fp8dispatch.commands import cache, check, demo, explain, info, tune, warmup

COMMANDS = (demo, info, explain, check, tune, warmup, cache)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="fp8dispatch", description=__doc__)
    top.add_argument("--version", action="version", version=f"%(prog)s {version('fp8dispatch')}")
    choices = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        one = choices.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(one)
        one.add_argument("--json", action="store_true", help="print the result as JSON")
        one.set_defaults(run=command.run)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 for success, 1 for a failure, and 2 for bad input."""
    arguments = parser().parse_args(argv)
    try:
        report = arguments.run(arguments)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"fp8dispatch: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(report.data, indent=2) if arguments.json else report.text)
    return 0 if report.ok else 1
