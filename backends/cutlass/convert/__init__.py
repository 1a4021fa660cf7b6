"""The kernels that convert operands: quantizers and a copy. One source serves NVIDIA's GPUs and AMD's."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fp8dispatch.backend import Backend, Offer
from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.errors import UnsupportedError
from fp8dispatch.layout import allocator
from fp8dispatch.request import Launch
from fp8dispatch_backends.arguments import packer
from fp8dispatch_backends.cutlass.convert.job import Job, Pass
from fp8dispatch_backends.cutlass.convert.quantizing import quantize_jobs
from fp8dispatch_backends.cutlass.convert.repacking import repack_job
from fp8dispatch_backends.sources import Program

LAUNCH_HOST_US = 6.0
OLDEST_CAPABILITY = 75  # that NVRTC 13 compiles for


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
        return driver.launcher(function, gpu, grid, launched.threads, overlapped=device.capability >= 90)

    def quantize(self, request: QuantizeRequest, device: Device) -> Iterable[Offer]:
        self.check_converts(device)
        build = functools.partial(self._build_quantize, request, device)
        return [_offer(job, build) for job in quantize_jobs(request, device)]

    def repack(self, request: RepackRequest, device: Device) -> Iterable[Offer]:
        self.check_converts(device)
        return [_offer(repack_job(request, device), functools.partial(self._build_repack, device))]

    def _build_quantize(self, request: QuantizeRequest, device: Device, job: Job) -> Launch:
        assert device.handle is not None
        runs = [self.launcher(job.program, launched, device) for launched in job.passes]
        pack = packer(job.program, **job.fields)
        # Allocated for each call, so that torch keeps it safe across streams and captured graphs.
        new_partials = allocator((job.partials,), torch.int32, device.handle) if job.partials else None
        is_tensor, is_number = request.preset_is_tensor, request.preset_is_number

        def launch(source: Any, preset: Any, data: Any, scale: Any, *second: Any) -> None:
            partials = new_partials() if new_partials else None
            params = pack(
                preset if is_number else 0.0,
                preset.data_ptr() if is_tensor else 0,
                source.data_ptr(),
                0 if partials is None else partials.data_ptr(),
                data.data_ptr(),
                scale.data_ptr(),
                second[0].data_ptr() if second else 0,
                second[1].data_ptr() if second else 0,
            )
            for run in runs:
                run(params)

        return launch

    def _build_repack(self, device: Device, job: Job) -> Launch:
        run, pack = self.launcher(job.program, job.passes[0], device), packer(job.program, **job.fields)
        return lambda source, target: run(pack(source.data_ptr(), target.data_ptr()))


def _offer(job: Job, build: Callable[[Job], Launch]) -> Offer:
    return Offer(
        job.program, job.device_us, LAUNCH_HOST_US * len(job.passes), functools.partial(build, job), job
    )
