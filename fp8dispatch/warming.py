"""`warmup`: compiles ahead, and in parallel, the kernels that a model's layers will use."""

import operator
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import nn
from tqdm import tqdm

from fp8dispatch import registry
from fp8dispatch.backend import Offer
from fp8dispatch.both_layouts import joint_offer
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device, probe
from fp8dispatch.formats import FP8, WIDE, check_dtype
from fp8dispatch.grid import SCALINGS, grid_shape
from fp8dispatch.layout import Layout
from fp8dispatch.nn.config import GemmConfig
from fp8dispatch.nn.inference import Float8InferenceLinear
from fp8dispatch.nn.training import Float8Linear
from fp8dispatch.plan import current
from fp8dispatch.workload import Frozen, Trained, Work

MOST_ROWS = 8192
MOST_WORKERS = 16  # each compiler holds some hundreds of MB


class Warmed(NamedTuple):
    """A kernel that is ready."""

    backend: str
    kernel: str


@runtime_checkable
class CompilesAhead(Protocol):
    """A backend whose builds do not run side by side in threads, and which has a way that does."""

    def compile_ahead(self, kernel: Hashable, device: Device) -> None: ...


def warmup(
    weights: nn.Module | Iterable[tuple[int, int]],
    rows: int | Iterable[int] = MOST_ROWS,
    *,
    scaling: str | Iterable[str] = "rowwise",
    a_dtype: torch.dtype = torch.bfloat16,
    b_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    bias: bool = False,
    fast_accum: bool = False,
    backend: str | None = None,
    device: torch.device | str | int | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> list[Warmed]:
    """Compile and load the kernels, quantizers included, that later calls with these weights will use.

    Args:
        weights: A model, or the ``(N, K)`` of each weight. A model's FP8 layers bring their own options.
            If it has none, its `nn.Linear` layers count as shapes.
        rows: The largest M, which stands for every M up to it, or the values of M.
        scaling: One name or several.
        a_dtype: That of the activations: bf16, fp16 or fp32, or an FP8 format if they come quantized.
        b_dtype: The weights' FP8 format. It defaults to the device's own e4m3.
        out_dtype: Defaults to an unquantized `a_dtype`, else to bf16.
        bias: Whether the calls add a bias of `out_dtype`.
        fast_accum, backend: As in `fp8_gemm`.
        device: Defaults to the model's GPU, else the current GPU, else the CPU.
        workers: How many kernels compile at once. It defaults to the CPU's cores, up to 16.
        progress: Show a progress bar.
    """
    out_dtype = out_dtype or (torch.bfloat16 if a_dtype in FP8 else a_dtype)
    check_dtype("a_dtype", a_dtype, WIDE + FP8)
    check_dtype("out_dtype", out_dtype, WIDE)
    scalings = list(scaling) if isinstance(scaling, Iterable) and not isinstance(scaling, str) else [scaling]
    configs = [GemmConfig(name, None, b_dtype, fast_accum, backend) for name in scalings]
    sizes = row_counts(rows)
    workers = None if workers is None else _size("workers", workers)
    target = probe(_handle(weights, device))

    layers = list(_fp8_layers(weights, a_dtype, out_dtype)) if isinstance(weights, nn.Module) else []
    for n, k, has_bias in [] if layers else _shapes(weights, bias):
        for config in configs:
            weight = Layout.packed(b_dtype or target.e4m3, n, k)
            scale = Layout.packed(torch.float32, *grid_shape((n, k), SCALINGS[config.scaling][1]))
            layers.append(Frozen(weight, scale, config, a_dtype, out_dtype, out_dtype if has_bias else None))
    work = (
        x
        for layer in dict.fromkeys(layers)
        if layer.weight.nbytes
        for m in sizes
        for x in layer.work(m, target)
    )
    return build_all(work, target, workers, progress)


def row_counts(rows: int | Iterable[int]) -> list[int]:
    """The values of M to plan for. The choice changes with the count of tiles, so each count's ends do."""
    if isinstance(rows, Iterable):
        return sorted({_size("each of rows", m) for m in rows})
    most, sizes, end = _size("rows", rows), set(range(1, 17)), 16
    while end < most:
        sizes |= {end, end + 1}
        end += 8 if end < 512 else max(64, 1 << end.bit_length() - 7)
    return sorted({min(m, most) for m in sizes} | {most})


def build_all(
    work: Iterable[Work], device: Device, workers: int | None = None, progress: bool = True
) -> list[Warmed]:
    """Build what the registry would choose for each request, given the backend that is forced for it."""
    # A schedule or a copy can bring a small kernel of its own, so one request of each is built.
    jobs: dict[tuple[str, Hashable], dict[object, Work]] = defaultdict(dict)
    shared: dict[tuple[str, Hashable], Offer] = {}
    for item in dict.fromkeys(work):
        verdicts = registry.rank(item.request, device, item.forced, item.quantize)
        route = next((x.route for x in verdicts if x.missing is None), None)
        if route is None:
            registry.build(item.request, device, item.forced)  # which raises, with the reasons
            continue
        copies = tuple(step.argument for step in route.staging.steps) if route.staging else ()
        jobs[route.backend, route.offer.kernel].setdefault((str(route.offer.schedule), copies), item)
        if item.beside and isinstance(item.request, QuantizeRequest):
            offer = joint_offer((item.request, item.beside), device)
            if offer:
                shared.setdefault((route.backend, offer.kernel), offer)

    def build_shared(name: str, kernel: Hashable) -> list[Warmed]:
        with current(device):
            shared[name, kernel].build()
        return [Warmed(name, str(kernel))]

    def build(name: str, kernel: Hashable) -> list[Warmed]:
        if isinstance(backend := registry.backends()[name], CompilesAhead):
            backend.compile_ahead(kernel, device)
        with current(device):
            routes = [
                registry.build(x.request, device, x.forced, x.quantize)[0]
                for x in jobs[name, kernel].values()
            ]
        return [Warmed(route.backend, str(route.offer.kernel)) for route in routes]

    pool = ThreadPoolExecutor(workers or min(os.cpu_count() or 1, MOST_WORKERS))
    try:
        futures = [pool.submit(build, *x) for x in jobs] + [pool.submit(build_shared, *x) for x in shared]
        bar = tqdm(as_completed(futures), "compiling", len(futures), unit="kernel", disable=not progress)
        return sorted({warmed for future in bar for warmed in future.result()})
    finally:
        pool.shutdown(cancel_futures=True)


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 0 < value < 2**31:
        raise ValueError(f"{name} must be at least 1 and under 2^31, not {value}")
    return operator.index(value)


def _handle(weights: object, device: torch.device | str | int | None) -> torch.device:
    if device is None:
        held = (x.device for x in weights.parameters() if x.is_cuda) if isinstance(weights, nn.Module) else ()
        device = next(iter(held), "cuda" if torch.cuda.is_available() else "cpu")
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch finds no GPU")
    return torch.empty(0, device=device).device  # with its index, as a call's tensors have it


def _fp8_layers(model: nn.Module, a_dtype: torch.dtype, out_dtype: torch.dtype) -> Iterator[Frozen | Trained]:
    def layout(x: torch.Tensor) -> Layout:
        return Layout.packed(x.dtype, *(x.shape if x.dim() == 2 else (1, 1)))

    for layer in model.modules():
        if isinstance(layer, Float8InferenceLinear | Float8Linear):
            dtypes = a_dtype, out_dtype, None if layer.bias is None else layer.bias.dtype
            if isinstance(layer, Float8Linear):
                yield Trained(layout(layer.weight), layer.config, *dtypes)
            else:
                weight, scale = map(layout, layer.quantized_weight())
                yield Frozen(
                    weight, scale, layer.config, *dtypes, layer.input_scale is not None, layer.amax_limit
                )


def _shapes(weights: nn.Module | Iterable[Any], bias: bool) -> list[tuple[int, int, bool]]:
    if isinstance(weights, nn.Module):
        linears = [x for x in weights.modules() if isinstance(x, nn.Linear)]
        if not linears:
            raise ValueError("the model has no linear layer; pass the (N, K) of its weights")
        return [(x.out_features, x.in_features, x.bias is not None) for x in linears]
    shapes = list(weights) if isinstance(weights, Iterable) else [weights]
    for shape in shapes:
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise TypeError(f"weights must be a model or shapes such as [(4096, 4096)], but holds {shape!r}")
    return [(_size("N", n), _size("K", k), bias) for n, k in shapes]
