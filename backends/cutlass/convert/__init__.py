"""The kernels that convert operands: quantizers and a copy. One source serves NVIDIA's GPUs and AMD's."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fp8dispatch.backend import Backend, Offer
from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.layout import allocator
from fp8dispatch.request import Launch
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.cutlass.convert.job import Job, Pass, Programs
from fp8dispatch_backends.cutlass.convert.quantizing import joint_job, quantize_jobs
from fp8dispatch_backends.cutlass.convert.repacking import repack_job
from fp8dispatch_backends.sources import Program

LAUNCH_HOST_US = 6.0
OLDEST_CAPABILITY = 75  # that NVRTC 13 compiles for

# A launch, and for each part of its argument the request that it serves and its packer.
Step = tuple[Callable[[bytes], None], list[tuple[int, Callable[..., bytes]]]]


class Converters(Backend):
    """A backend with these kernels. Another vendor's overrides `check_converts` and `launcher`."""

    takes_addresses = True

    def check_converts(self, device: Device) -> None:
        if device.capability < OLDEST_CAPABILITY:
            raise UnsupportedError(f"it converts on sm{OLDEST_CAPABILITY} and newer")

    def launcher(self, program: Program, launched: Pass, device: Device) -> Callable[[bytes], None]:
        from fp8dispatch_backends.cutlass import driver  # imports the compiler

        assert device.handle is not None
        gpu, grid = device.handle.index, (launched.blocks, 1, 1)
        function = driver.load(program, f"sm_{device.capability}", launched.name, gpu)
        if launched.beside_gemm:
            # A processor cannot change its split between L1 and shared memory while a kernel runs on it.
            split = driver.cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            driver.checked(driver.cuda.cuFuncSetAttribute(function, split, 100))
        overlapped = device.capability >= 90
        return driver.launcher(
            function, gpu, grid, launched.threads, cluster=launched.cluster, overlapped=overlapped
        )

    def quantize(self, request: QuantizeRequest, device: Device) -> Iterable[Offer]:
        self.check_converts(device)
        build = functools.partial(self._build_quantize, (request,), device)
        return [_offer(job, build) for job in quantize_jobs(request, device)]

    def quantize_jointly(self, requests: Sequence[QuantizeRequest], device: Device) -> Offer | None:
        self.check_converts(device)
        job, build = joint_job(requests, device), functools.partial(self._build_quantize, requests, device)
        return None if job is None else _offer(job, build)

    def repack(self, request: RepackRequest, device: Device) -> Iterable[Offer]:
        self.check_converts(device)
        return [_offer(repack_job(request, device), functools.partial(self._build_repack, device))]

    def _steps(self, job: Job, device: Device) -> list[Step]:
        return [
            (
                self.launcher(launched.program, launched, device),
                [(index, packer(launched.program, **fields)) for index, fields in launched.parts],
            )
            for launched in job.passes
        ]

    def _build_quantize(self, requests: Sequence[QuantizeRequest], device: Device, job: Job) -> Launch:
        steps = self._steps(job, device)
        starts = itertools.accumulate((2 + 2 * len(request.parts) for request in requests), initial=0)
        readers = [_reader(*each, device) for each in zip(requests, starts, job.partials, strict=False)]

        def launch(*arguments: Any) -> None:
            found = [read(arguments) for read in readers]
            for run, parts in steps:
                argument = b""
                for index, pack in parts:
                    argument += pack(*found[index][0])
                run(argument)

        return launch

    def _build_repack(self, device: Device, job: Job) -> Launch:
        ((run, ((_, pack),)),) = self._steps(job, device)
        return lambda source, target: run(pack(source.data_ptr(), target.data_ptr()))


def _reader(request: QuantizeRequest, start: int, words: int, device: Device) -> Callable[..., Any]:
    """From the arguments at `start` to the rest of `Params`, and a workspace to hold until the launch."""
    assert device.handle is not None
    # Allocated for each call, so that torch keeps it safe across streams and captured graphs.
    new_partials = allocator((words,), torch.int32, device.handle) if words else None
    is_tensor, is_number = request.preset_is_tensor, request.preset_is_number
    first, second = slice(start, start + 4), request.transposed and start + 4

    def read(arguments: Sequence[Any]) -> tuple[Any, Any]:
        source, preset, data, scale = arguments[first]
        partials = new_partials() if new_partials else None
        return (
            preset if is_number else 0.0,
            preset.data_ptr() if is_tensor else 0,
            source.data_ptr(),
            0 if partials is None else partials.data_ptr(),
            data.data_ptr(),
            scale.data_ptr(),
            arguments[second].data_ptr() if second else 0,
            arguments[second + 1].data_ptr() if second else 0,
        ), partials

    return read


def _offer(job: Job, build: Callable[[Job], Launch]) -> Offer:
    programs = Programs(launched.program for launched in job.passes)
    return Offer(programs, job.device_us, LAUNCH_HOST_US * len(programs), functools.partial(build, job), job)
