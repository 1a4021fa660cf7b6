"""Loads and launches kernels through the HIP runtime."""

import functools
from collections.abc import Callable
from typing import Any

from fp8dispatch.private import current_stream
from fp8dispatch_backends.hip import compiler
from fp8dispatch_backends.hip.bindings import checked, hip
from fp8dispatch_backends.sources import Program


@functools.cache
def _load(program: Program, gpu: int) -> tuple[Any, bytes]:
    """The module on `gpu`, which is the current one, and the image that it may go on referring to."""
    image = compiler.binary(program)
    return checked(hip.hipModuleLoadData(image)), image


def launcher(
    program: Program, name: str, gpu: int, grid: tuple[int, int], threads: int
) -> Callable[[bytes], None]:
    """A function that launches a kernel on torch's current stream, given its one packed argument."""
    function = checked(hip.hipModuleGetFunction(_load(program, gpu)[0], name.encode()))
    start = functools.partial(hip.hipModuleLaunchKernel, function, *grid, 1, threads, 1, 1, 0)

    def launch(params: bytes) -> None:
        checked(start(current_stream(gpu), [params], None))

    return launch
