"""Times the quantizers and the copy kernel beside a plain cast and MSLK: ``python -m bench.quantizers``."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench import timing
from fp8dispatch import fp8_gemm, quantize, registry
from fp8dispatch.both_layouts import Cast, quantize_both
from fp8dispatch.conversion import RepackRequest
from fp8dispatch.device import probe
from fp8dispatch.formats import E4M3
from fp8dispatch.grid import WHOLE
from fp8dispatch.layout import Layout, ceil_div

SHAPES = [
    "1x4096",
    "16x4096",
    "16x14336",
    "128x4096",
    "2048x2048",
    "4096x4096",
    "16384x7168",
    "4099x4104",
    "4096x4097",
    "32768x768",
    "49152x577",
    "131072x197",
]
COLD_BYTES, MOST_COPIES = (
    160 << 20,
    64,
)  # calls rotate through the copies; small inputs stay in L2, as in a model
HOST_CALLS = 200

Contenders = dict[str, Callable[[Tensor], Any]]


def quantizers() -> Contenders:
    found: Contenders = {"cast": lambda x: x.to(E4M3)}
    for name in ("row", (1, 128), (128, 128), (128, 1), "tensor", "column"):
        found[name if isinstance(name, str) else "{}x{}".format(*name)] = functools.partial(
            quantize, granularity=name
        )
    found["static"] = functools.partial(quantize, granularity="tensor", scale=0.01)
    for label, block in {
        "1x128": (1, 128),
        "128x128": (128, 128),
        "tensor": (WHOLE, WHOLE),
        "row": (1, WHOLE),
    }.items():
        found[f"both-{label}"] = functools.partial(quantize_both, plain=Cast(block), transposed=Cast(block))
    return found


def peers() -> Contenders:
    try:
        from mslk.quantize.triton import fp8_quantize as mslk
    except ImportError:
        return {}
    return {
        "mslk-row": mslk.triton_quantize_fp8_row,
        "mslk-1x128": functools.partial(mslk.triton_quantize_fp8_group, group_size=128, k_major=False),
        "mslk-128x128": functools.partial(mslk.triton_quantize_fp8_block, block_m=128, block_k=128),
    }


def copiers(rows: int, columns: int, device: torch.device) -> Contenders:
    """Each reads the bytes of a tensor as one kind of FP8 operand that staging must copy."""
    plain = Layout.packed(E4M3, rows, columns)

    def copier(source: Layout, offset: int) -> Callable[[Tensor], None]:
        target = Layout.packed(E4M3, *source.shape, pitch_multiple=128)
        launch, new_target = (
            registry.build(RepackRequest(source, target), probe(device))[1],
            target.allocator(device),
        )
        return lambda x: launch(x[offset:], new_target())

    return {
        "copy": lambda x: x[:-1].clone(),
        "repack": copier(plain, 0),
        "misaligned": copier(Layout(E4M3, plain.shape, plain.strides, alignment=1), 1),
        "transposed": copier(plain.t(), 0),
    }


def device_us(clock: timing.Clock, contenders: Contenders, x: Tensor) -> dict[str, float]:
    copies = [x.clone() for _ in range(min(ceil_div(COLD_BYTES, x.nbytes) + 1, MOST_COPIES))]
    inputs = copies * (timing.calls_in_graph(len(copies), 4 + x.nbytes / 2e6) // len(copies))
    replays = {}
    for name, call in contenders.items():
        with _reporting(name):
            call(x)
            replays[name] = clock.capture(functools.partial(_each, call, inputs))
    return {name: time / len(inputs) for name, time in timing.typical(clock.device_us(replays)).items()}


def host_us(clock: timing.Clock, device: torch.device) -> dict[str, float]:
    x = torch.randn(16, 512, dtype=torch.bfloat16, device=device)
    a, b = quantize(x, "row"), quantize(torch.randn(512, 512, device=device), "row").t()
    calls = {name: call for name, call in quantizers().items() if "128" not in name}
    calls |= {"gemm-fp8": lambda x: fp8_gemm(a, b), "gemm-bf16": lambda x: fp8_gemm(x, b)}
    batches = {name: functools.partial(_each, call, [x] * HOST_CALLS) for name, call in calls.items()}
    return {name: time / HOST_CALLS for name, time in timing.typical(clock.host_us(batches)).items()}


def _each(call: Callable[[Tensor], Any], inputs: list[Tensor]) -> None:
    for x in inputs:
        call(x)


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # peers raise types of their own
        print(f"{name} failed: {error!r:.200}")


def _show(title: str, times: dict[str, float]) -> None:
    print(f"{title}:", ", ".join(f"{name} {time:.1f}" for name, time in times.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=SHAPES, metavar="ROWSxCOLUMNS")
    parser.add_argument("--no-peers", action="store_true")
    options, device = parser.parse_args(), torch.device("cuda", torch.cuda.current_device())
    print(f"Microseconds a call on {probe(device)}")
    with timing.gpu_clock() as clock:
        _show("host", host_us(clock, device))
        contenders = quantizers() | ({} if options.no_peers else peers())
        for shape in options.shapes:
            rows, columns = map(int, shape.split("x"))
            x = torch.randn(rows, columns, dtype=torch.bfloat16, device=device)
            _show(f"{shape} bf16", device_us(clock, contenders, x))
            data = torch.randint(127, (rows * columns + 1,), dtype=torch.uint8, device=device)
            _show(f"{shape} fp8", device_us(clock, copiers(rows, columns, device), data))


if __name__ == "__main__":
    main()
