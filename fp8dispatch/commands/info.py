"""Show versions, devices and each backend's state, after a small build and run of each."""

import argparse
import os
import platform
from importlib.metadata import distributions

import torch
from tabulate import tabulate

from fp8dispatch import UnsupportedError, explain, fp8_gemm, registry
from fp8dispatch.commands import Report, demo, devices
from fp8dispatch.device import probe
from fp8dispatch.formats import names

# Packages whose names hold any of these words bear on which kernels can be built.
PACKAGE_WORDS = ("fp8dispatch", "triton", "cutlass", "nvrtc", "cccl", "cuda-bindings", "hip-python")
TRIAL_SHAPE = (128, 256, 256)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> Report:
    installed = {x.name: x.version for x in distributions() if x.name}
    versions = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": torch.__version__,
    }
    versions |= {name: installed[name] for name in sorted(installed) if any(x in name for x in PACKAGE_WORDS)}
    variables = {name: value for name, value in os.environ.items() if name.startswith("FP8DISPATCH_")}
    text = [tabulate((versions | variables).items(), tablefmt="plain", disable_numparse=True)]
    found, ok = [], True
    for handle in devices():
        device = probe(handle)
        states = [_try_backend(name, handle) for name in registry.backends()]
        ok &= all(state["state"] != "failed" for state in states)
        formats = names(*device.formats) or "none"
        found.append({"device": str(handle), "name": device.name, "arch": device.arch, "backends": states})
        text += [f"{handle}: {device}; FP8 formats in hardware: {formats}", tabulate(states, headers="keys")]
    return Report({"versions": versions, "variables": variables, "devices": found}, "\n\n".join(text), ok)


def _try_backend(name: str, device: torch.device) -> dict[str, str]:
    def state(word: str, detail: object) -> dict[str, str]:
        return {"backend": name, "state": word, "detail": str(detail)}

    a, b = demo.random_operands(*TRIAL_SHAPE, "rowwise", device)
    request = explain(a, b, backend=name).lowered.gemm
    (verdict,) = registry.rank(request, probe(device), only=name)
    if verdict.route is None:
        return state("declined", verdict.refusal)
    if verdict.missing is not None:
        return state("unavailable", verdict.missing)
    try:
        error, rounding = demo.errors(fp8_gemm(a, b, backend=name), a, b)
    except Exception as failure:  # compilers and drivers raise types of their own
        cause = failure.__cause__ if isinstance(failure, UnsupportedError) else None
        return state("failed", f"{type(cause or failure).__name__}: {cause or failure}")
    if not error < rounding + demo.TOLERANCE:
        return state("failed", f"a small GEMM has a relative error of {error:.2e}")
    return state("ready", "a small GEMM ran and is right")
