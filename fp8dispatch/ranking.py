"""The times that `fp8dispatch tune` measured on a device, by which the automatic choice ranks backends."""

import functools
import json
import math
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from fp8dispatch.device import Device
from fp8dispatch.grid import SCALINGS
from fp8dispatch.request import GemmRequest
from fp8dispatch.versions import stamp

VARIABLE = "FP8DISPATCH_DATA_DIR"
FORMAT = 1


class Timing(NamedTuple):
    """One backend's device time for one GEMM, beside what it had estimated."""

    backend: str
    scaling: str
    m: int
    n: int
    k: int
    measured_us: float
    estimated_us: float


def path(device: Device) -> Path:
    moved = os.environ.get(VARIABLE, "").strip()
    folder = (
        Path(moved).expanduser() if moved else platformdirs.user_data_path("fp8dispatch", appauthor=False)
    )
    name = re.sub(r"\W+", "-", str(device).lower()).strip("-")
    return folder / f"ranking-{name}.json"


def store(device: Device, timings: list[Timing]) -> None:
    """Replace the device's ranking. A reader sees the old file or the new one, whole."""
    target = path(device)
    content = {"format": FORMAT, "stamp": stamp(device), "timings": [x._asdict() for x in timings]}
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_text(json.dumps(content, indent=1), encoding="utf-8")
        draft.replace(target)
    load.cache_clear()


def read(device: Device) -> list[Timing]:
    """The device's timings, if it has any. Raises ValueError with the reason for a file that is no use."""
    try:
        content = json.loads(path(device).read_bytes())
        version = content["format"]
        if version == FORMAT:
            then, timings = dict(content["stamp"]), [_timing(fields) for fields in content["timings"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from error
    if version != FORMAT:
        raise ValueError(f"it has format {version!r}, and this version reads format {FORMAT}")
    now = stamp(device)
    changed = [f"{x} was {then.get(x)} and is {now.get(x)}" for x in now | then if then.get(x) != now.get(x)]
    if changed:
        raise ValueError(f"it is stale ({'; '.join(changed)})")
    return timings


def _timing(fields: dict[str, Any]) -> Timing:
    timing = Timing(**fields)
    if timing.scaling not in SCALINGS or not all(0 < x < 2**63 for x in timing[2:]):
        raise ValueError(f"{fields} is no timing")
    return timing


@functools.cache
def load(device: Device) -> list[Timing]:
    """Like `read`, once in a process. A file that is no use is passed over with a warning."""
    try:
        return read(device) if device.handle is not None else []
    except ValueError as reason:
        warnings.warn(
            f"fp8dispatch ignores {path(device)}, since {reason}; `fp8dispatch tune` replaces it",
            stacklevel=2,
        )
        return []


def correction(backend: str, request: GemmRequest, device: Device) -> float | None:
    """Measured over estimated time for the backend's most similar GEMM, or None if it was not measured.

    Scaling the estimate keeps what it knows of this request's own size, copies and padding.
    """
    timings = [timing for timing in load(device) if timing.backend == backend]
    if not timings or request.groups:
        return None
    scaling, sizes = request.scaling, (request.m, request.n, request.k)
    if scaling not in SCALINGS:
        scaling = "blockwise" if request.k_block else "rowwise"

    def distance(timing: Timing) -> tuple[bool, float]:
        ratios = (max(x, 1) / y for x, y in zip(sizes, (timing.m, timing.n, timing.k), strict=True))
        return timing.scaling != scaling, math.hypot(*map(math.log, ratios))

    nearest = min(timings, key=distance)
    return nearest.measured_us / nearest.estimated_us
