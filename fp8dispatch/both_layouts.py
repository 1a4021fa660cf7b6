"""`quantize_both`: a matrix and its transpose in FP8, as the three GEMMs of a training step need them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8dispatch import registry
from fp8dispatch.arguments import is_single, scale_shape, tensor_argument
from fp8dispatch.backend import Offer
from fp8dispatch.conversion import QuantizeRequest
from fp8dispatch.device import Device, probe
from fp8dispatch.formats import WIDE
from fp8dispatch.grid import Block
from fp8dispatch.layout import PLAIN_TENSORS, Layout, Signature, from_signature, signature
from fp8dispatch.lowering import as_matrix
from fp8dispatch.ops import define, storage_signature
from fp8dispatch.plan import PLANS_KEPT, current, on_device, quantizer
from fp8dispatch.private import intercepted
from fp8dispatch.quantization import Quantized, read_preset


class Cast(NamedTuple):
    """How one result is quantized."""

    block: Block  # over the result itself, as in `grid.SCALINGS`: (1, WHOLE) is one scale for each row
    dtype: torch.dtype | None = None  # None: the device's own e4m3


Casts = tuple[Cast | None, Cast | None]  # of the plain result, and of the transposed one


def quantize_both(
    x: Tensor,
    plain: Cast | None,
    transposed: Cast | None,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    power_of_two: bool = False,
) -> tuple[Quantized | None, Quantized | None]:
    """Quantize `x` and ``x.t()`` together, reading `x` as few times as the blocks allow.

    Both results are row-major, with the values that `quantize` gives. Their rows are padded in pitch, so
    either is an `a` of `fp8_gemm`, and its ``.t()`` a `b`, that needs no copy. They need no gradient.

    Args:
        x: ``[R, C]`` in bf16, fp16 or fp32, with any strides. R and C may be 0.
        plain: How to make the ``[R, C]`` result, or None to skip it.
        transposed: How to make the ``[C, R]`` result, or None to skip it.
        scale: One element: the static scale of every block.
        amax: One element: the maximum from which every scale is formed, in place of those of `x`.
        power_of_two: Round each scale up to a power of two before the data is divided.
    """
    preset, is_amax = (scale, False) if amax is None else (amax, True)
    if plain is None and transposed is None:
        return None, None
    x = x.resolve_neg()
    if (
        type(x) in PLAIN_TENSORS
        and (preset is None or type(preset) in PLAIN_TENSORS)
        and not (is_compiling() or intercepted() or x.is_meta)
    ):
        results = _plan(signature(x), signature(preset), plain, transposed, is_amax, power_of_two)(x, preset)
    else:
        results = torch.ops.fp8dispatch.quantize_both(
            x.detach(),
            None if preset is None else preset.detach(),
            *(plain or (None, None)),
            *(transposed or (None, None)),
            is_amax,
            power_of_two,
        )
    return plain and Quantized(results[0], results[1]), transposed and Quantized(results[-2], results[-1])


def _requests(matrix: Layout, device: torch.device, *casts: Cast | None) -> list[QuantizeRequest]:
    return [
        QuantizeRequest.for_gemm(source, cast.block, cast.dtype or probe(device).e4m3)
        for source, cast in zip((matrix, matrix.t()), casts, strict=True)
        if cast is not None
    ]


def _request(
    source: Signature,
    given: Signature,
    plain: Cast | None,
    transposed: Cast | None,
    is_amax: bool,
    power_of_two: bool,
) -> tuple[QuantizeRequest, Device, Callable[[Any], Any] | None]:
    """The checked request, its device, and the conversion that its preset needs first, if any."""
    spec = tensor_argument("x", from_signature(source), WIDE)
    if given is not NoneType and not is_single(shape := scale_shape("scale", from_signature(given))):
        raise ValueError(f"a given scale or amax must have one element, not {list(shape)}")
    if len(spec.shape) != 2:
        raise ValueError(f"x must be a matrix, not {list(spec.shape)}")
    parts = []
    for part in _requests(as_matrix(spec).tidy(), spec.device, plain, transposed):
        preset, convert = read_preset(from_signature(given), part.scale, spec.device, is_amax)
        parts.append(replace(part, preset=preset, power_of_two=power_of_two))
    return replace(parts[0], transposed=parts[1] if parts[1:] else None), probe(spec.device), convert


@functools.lru_cache(maxsize=PLANS_KEPT)
def _plan(*arguments: Any) -> Callable[[Tensor, Tensor | None], list[Tensor]]:
    """Takes the arguments of `_request`."""
    request, device, convert = _request(*arguments)
    with current(device):
        run = quantizer(request, device)
    return on_device((lambda x, preset: run(x, convert(preset))) if convert else run, device)


@runtime_checkable
class JointQuantizer(Protocol):
    """A backend that can serve several requests with fewer launches than they need alone."""

    def quantize_jointly(self, requests: Sequence[QuantizeRequest], device: Device) -> Offer | None:
        """Its launch takes the arguments of one request after those of the other."""


def joint_offer(requests: Sequence[QuantizeRequest], device: Device) -> Offer | None:
    """The offer for all these together, from the backend that would serve each."""
    # On other devices a kernel must first pass a trial, and those are held for one request.
    if not device.timed or not all(request.source.nbytes for request in requests):
        return None
    verdicts = [registry.rank(request, device)[0] for request in requests]
    backend = registry.backends()[verdicts[0].backend]
    usable = all(x.route and not x.missing and x.backend == verdicts[0].backend for x in verdicts)
    return (
        backend.quantize_jointly(requests, device) if usable and isinstance(backend, JointQuantizer) else None
    )


def _joint_plan(*sides: tuple[Any, ...]) -> Callable[[Tensor, Tensor, Tensor | None], list[Tensor]] | None:
    (first, device, _), (second, second_device, convert) = (_request(*side) for side in sides)
    offer = None if convert or device != second_device else joint_offer((first, second), device)
    if offer is None or device.handle is None:
        return None
    try:
        with current(device):
            launch = offer.build()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the plans for each alone meet the same trouble, report it, and go on
        return None
    new_first, new_second = first.allocators(device.handle), second.allocators(device.handle)

    def run(x: Tensor, y: Tensor, preset: Tensor | None) -> list[Tensor]:
        of_x, of_y = [new() for new in new_first], [new() for new in new_second]
        launch(x, None, *of_x, y, preset, *of_y)
        return of_x + of_y

    return on_device(run, device)


def operands_plan(
    first: Signature, of_first: Casts, second: Signature, scale: Signature, of_second: Casts
) -> Callable[[Tensor, Tensor, Tensor | None], list[list[Tensor] | None]]:
    """`quantize_both` of two matrices, the second with a `scale`, as four lists of data and scales."""
    sides: Any = (first, NoneType, *of_first, False, False), (second, scale, *of_second, False, False)
    joint = _joint_plan(*sides) if any(of_first) and any(of_second) else None
    run_first = not joint and any(of_first) and _plan(*sides[0])
    run_second = not joint and any(of_second) and _plan(*sides[1])
    starts = itertools.count(0, 2)
    places = [cast and slice(start := next(starts), start + 2) for cast in (*of_first, *of_second)]

    def apart(x: Tensor, y: Tensor, preset: Tensor | None) -> list[Tensor]:
        return (run_first(x, None) if run_first else []) + (run_second(y, preset) if run_second else [])

    quantize = joint or apart

    def run(x: Tensor, y: Tensor, preset: Tensor | None) -> list[list[Tensor] | None]:
        results = quantize(x, y, preset)
        return [place and results[place] for place in places]

    return run


def _casts(block: Sequence[int] | None, dtype: Any, transposed_block: Any, transposed_dtype: Any) -> Any:
    pairs = (block, dtype), (transposed_block, transposed_dtype)
    return [None if sides is None else Cast((sides[0], sides[1]), dtype) for sides, dtype in pairs]


def _run(x: Tensor, preset: Tensor | None, *options: Any) -> list[Tensor]:
    return _plan(storage_signature(x), storage_signature(preset), *_casts(*options[:4]), *options[4:])(
        x, preset
    )


def _fake(x: Tensor, preset: Tensor | None, *options: Any) -> list[Tensor]:
    parts = _requests(Layout(x.dtype, (x.shape[0], x.shape[1]), (0, 0)), x.device, *_casts(*options[:4]))
    layouts = [layout for part in parts for layout in (part.data, part.scale)]
    return [x.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype) for layout in layouts]


define(
    "quantize_both(Tensor x, Tensor? preset, int[]? block, ScalarType? dtype, int[]? transposed_block, "
    "ScalarType? transposed_dtype, bool is_amax, bool power_of_two) -> Tensor[]",
    _run,
    _fake,
)
