"""What compiling costs: the first call of a process, and the number of kernels that one weight needs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench.cases import Case
from bench.entry import Contender
from bench.results import Results
from fp8dispatch import explain, fp8_gemm, registry
from fp8dispatch.grid import SCALINGS, grid_shape

CACHES = ("FP8DISPATCH_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def _blank(m: int, n: int, k: int, scaling: str, device: str) -> tuple[torch.Tensor, ...]:
    """The arguments of a call, made without running any of the library."""
    (a, scale_a), (w, scale_w) = (
        (
            torch.zeros(rows, k, dtype=torch.float8_e4m3fn, device=device),
            torch.ones(grid_shape((rows, k), block), device=device),
        )
        for rows, block in zip((m, n), SCALINGS[scaling], strict=True)
    )
    return a, w.t(), scale_a, scale_w.t()


def _ours(contenders: dict[str, Contender]) -> dict[str, Contender]:
    return {name: x for name, x in contenders.items() if x.compiles and x.role in ("auto", "backend")}


def kernel_counts(case: Case, contenders: dict[str, Contender], target: str) -> Results:
    """The kernels to compile for each M to 64, and from there to the case's in steps of a prime."""
    kernels: dict[str, set[object]] = {name: set() for name in _ours(contenders)}
    compiled = [name for name, x in registry.backends().items() if x.preference > 0 and not x.is_reference]
    for m in {*range(1, 65), *range(case.m, 64, -31)}:
        a, b, scale_a, scale_b = _blank(m, case.n, case.k, case.scaling, "meta")
        explanation = explain(a, b, scale_a, scale_b, backend="auto", target=target)
        routes = {"auto": explanation.route} | {x.backend: x.route for x in explanation.verdicts}
        for name, found in kernels.items():
            if (route := routes[name]) and route.backend in compiled:
                found.add((route.backend, route.offer.kernel))
    return {name: {"role": contenders[name].role, "kernels": len(x)} for name, x in kernels.items()}


def _cold_then_warm(case: Case, backend: str, device: torch.device) -> dict[str, Any]:
    job = json.dumps([case.m, case.n, case.k, case.scaling, backend, str(device)])
    result: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        for cache in "cold_s", "warm_s":
            process = subprocess.run(
                [sys.executable, "-m", "bench.startup", job],
                env=os.environ | {name: str(Path(folder, name)) for name in CACHES},
                cwd=Path(__file__).parent.parent,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                return {"failure": f"exit status {process.returncode}: {process.stderr.strip()[-400:]}"}
            result[cache], result["backend"] = json.loads(process.stdout.splitlines()[-1])
    return result


def first_calls(
    cases: list[Case], contenders: dict[str, Contender], device: torch.device
) -> Iterator[tuple[Case, Results]]:
    """Each first call has a process and empty caches of its own, and they run side by side."""
    ours = _ours(contenders)
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        runs = [{name: pool.submit(_cold_then_warm, case, name, device) for name in ours} for case in cases]
        for case, run in zip(cases, runs, strict=True):
            yield case, {name: {"role": ours[name].role} | x.result() for name, x in run.items()}


def _first_call(m: int, n: int, k: int, scaling: str, backend: str, device: str) -> tuple[float, str | None]:
    a, b, scale_a, scale_b = _blank(m, n, k, scaling, device)
    scale_b[0, 0].item()  # starting the device is no part of the call
    start = time.perf_counter()
    fp8_gemm(a, b, scale_a, scale_b, backend=backend)[0, 0].item()
    return time.perf_counter() - start, explain(a, b, scale_a, scale_b, backend=backend).backend


if __name__ == "__main__":
    print(json.dumps(_first_call(*json.loads(sys.argv[1]))))
