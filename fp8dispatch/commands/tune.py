"""Time the backends on this device, and store a ranking that the automatic choice then uses."""

import argparse

from tabulate import tabulate

from fp8dispatch import ranking
from fp8dispatch.commands import Report, add_device_argument, add_shapes_argument
from fp8dispatch.commands.measuring import table, time_backends
from fp8dispatch.device import probe
from fp8dispatch.grid import SCALINGS

WEIGHTS = ((1024, 2048), (4096, 4096), (14336, 4096), (4096, 14336))
SHAPES = {
    "cuda": [(m, n, k) for m in (1, 16, 128, 512, 4096) for n, k in WEIGHTS],
    "cpu": [(1, 512, 512), (256, 512, 512)],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    add_shapes_argument(parser)
    parser.add_argument("--scaling", nargs="+", choices=SCALINGS, default=SCALINGS, help="default: all")
    parser.add_argument("--reset", action="store_true", help="remove the stored ranking, and time nothing")


def run(arguments: argparse.Namespace) -> Report:
    device = probe(arguments.device)
    path = ranking.path(device)
    data = {"device": str(device), "path": str(path)}
    if arguments.reset:
        stored = path.exists()
        path.unlink(missing_ok=True)
        return Report(data | {"removed": stored}, f"removed {path}" if stored else f"{device} has no ranking")
    path.parent.mkdir(parents=True, exist_ok=True)  # to fail before the minutes of timing, not after
    shapes = arguments.shape or SHAPES[arguments.device.type]
    timings, faults = time_backends(shapes, arguments.scaling, arguments.device)
    if timings:
        ranking.store(device, timings)
    text = [
        f"Microseconds on {device}:",
        tabulate(table(timings), headers="keys"),
        *(f"Left out: {fault}" for fault in faults),
        f"Stored in {path}" if timings else "Nothing was stored.",
    ]
    return Report(data | {"timings": table(timings), "faults": faults}, "\n".join(text), not faults)
