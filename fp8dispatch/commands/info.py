"""Show versions, devices and each backend's state, after a small build and run of each."""

import argparse
import os
import platform

import torch
from tabulate import tabulate

from fp8dispatch import UnsupportedError, explain, fp8_gemm, ranking, registry
from fp8dispatch.commands import Report, devices
from fp8dispatch.commands.measuring import TOLERANCE, errors, random_operands
from fp8dispatch.device import Device, probe
from fp8dispatch.formats import names
from fp8dispatch.versions import libraries

TRIAL_SHAPE = (128, 256, 256)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> Report:
    versions = {"python": platform.python_version(), "platform": platform.platform(), **libraries()}
    variables = {name: value for name, value in os.environ.items() if name.startswith("FP8DISPATCH_")}
    text = [tabulate((versions | variables).items(), tablefmt="plain", disable_numparse=True)]
    found, ok = [], True
    for handle in devices():
        device = probe(handle)
        states = [_try_backend(name, handle) for name in registry.backends()]
        ok &= all(state["state"] != "failed" for state in states)
        formats = names(*device.formats) or "none"
        tuned = _ranking_state(device)
        found.append(
            {
                "device": str(handle),
                "name": device.name,
                "arch": device.arch,
                "ranking": tuned,
                "backends": states,
            }
        )
        text += [
            f"{handle}: {device}; FP8 formats in hardware: {formats}; ranking: {tuned}",
            tabulate(states, headers="keys"),
        ]
    return Report({"versions": versions, "variables": variables, "devices": found}, "\n\n".join(text), ok)


def _ranking_state(device: Device) -> str:
    try:
        return f"from {ranking.path(device)}" if ranking.read(device) else "built in"
    except ValueError as reason:
        return f"built in; {ranking.path(device)} is ignored, since {reason}"


def _try_backend(name: str, device: torch.device) -> dict[str, str]:
    def state(word: str, detail: object) -> dict[str, str]:
        return {"backend": name, "state": word, "detail": str(detail)}

    a, b = random_operands(*TRIAL_SHAPE, "rowwise", device)
    request = explain(a, b, backend=name).lowered.gemm
    (verdict,) = registry.rank(request, probe(device), only=name)
    if verdict.route is None:
        return state("declined", verdict.refusal)
    if verdict.missing is not None:
        return state("unavailable", verdict.missing)
    try:
        error, rounding = errors(fp8_gemm(a, b, backend=name), a, b)
    except Exception as failure:  # compilers and drivers raise types of their own
        cause = failure.__cause__ if isinstance(failure, UnsupportedError) else None
        return state("failed", f"{type(cause or failure).__name__}: {cause or failure}")
    if not error < rounding + TOLERANCE:
        return state("failed", f"a small GEMM has a relative error of {error:.2e}")
    return state("ready", "a small GEMM ran and is right")
