"""The reference: the whole contract in plain torch, on any device."""

import functools

import torch

from fp8dispatch.backend import TORCH_OP_HOST_US, Backend, Needs, Offer
from fp8dispatch.conversion import QuantizeRequest, RepackRequest
from fp8dispatch.device import Device
from fp8dispatch.formats import FP8, WIDE
from fp8dispatch.request import GemmRequest
from fp8dispatch_backends.emulate import convert, gemm, grouped

FP32_FLOPS_PER_US = 4e7


class Emulate(Backend):
    preference = 3
    is_reference = True

    def needs(self, request: GemmRequest, device: Device) -> Needs:
        biases = (*WIDE, torch.float64, *FP8)
        return Needs(FP8, number_scales=True, outputs=WIDE + FP8, biases=biases, group_axes=("m", "k"))

    def gemm(self, request: GemmRequest, device: Device) -> list[Offer]:
        dtype = gemm.product_dtype(request, device)
        widened = 10 * (request.a.data.nbytes + request.b.data.nbytes) + 10 * request.m * request.n
        arithmetic_us = 2 * request.m * request.n * request.k / FP32_FLOPS_PER_US
        launch = functools.partial(grouped.gemm if request.groups else gemm.gemm, request, dtype)
        name = "bf16 matmul with fp32 sums" if dtype == torch.bfloat16 else "fp32 matmul"
        gemms = 2 * request.groups.count if request.groups else 1
        return [_offer(name, 16 * gemms, gemms * widened / device.bandwidth + arithmetic_us, launch)]

    def quantize(self, request: QuantizeRequest, device: Device) -> list[Offer]:
        traffic = 40 * request.data.nbytes
        return [
            _offer(
                "torch operators",
                20,
                traffic / device.bandwidth,
                functools.partial(convert.quantize, request),
            )
        ]

    def repack(self, request: RepackRequest, device: Device) -> list[Offer]:
        traffic = 8 * request.target.nbytes
        return [
            _offer("torch copy", 3, traffic / device.bandwidth, functools.partial(convert.repack, request))
        ]


def _offer(name: str, operators: int, device_us: float, launch: functools.partial[None]) -> Offer:
    return Offer(name, device_us + 2.0 * operators, operators * TORCH_OP_HOST_US, lambda: launch)
