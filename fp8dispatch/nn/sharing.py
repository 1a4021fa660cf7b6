"""Lets consecutive layers with one input, such as attention's projections, save one FP8 copy of it."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fp8dispatch.nn.config import GemmConfig
from fp8dispatch.private import current_stream, intercepted


class SavedInput:
    """The copy that the weight gradients of an input's layers read. Only their graphs keep it alive."""

    __slots__ = ("parts", "source", "state")

    def __init__(self, x: Tensor, state: object) -> None:
        self.source, self.state = weakref.ref(x), state
        self.parts: Sequence[weakref.ref[Tensor]] = ()

    def get(self) -> Sequence[Tensor] | None:
        if not self.parts:
            return None
        data, scale = self.parts[0](), self.parts[1]()
        # A captured graph must write all that it reads, and the copy may be older than the capture.
        if data is None or scale is None or (data.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        return data, scale

    def set(self, pair: Sequence[Tensor]) -> None:
        self.parts = weakref.ref(pair[0]), weakref.ref(pair[1])


_latest: SavedInput | None = None


def saved_input(x: Tensor, gemm: GemmConfig | None) -> SavedInput | None:
    """The same object as for the previous layer, if that had this input, unchanged, and this `gemm`."""
    global _latest
    # A leaf may be a buffer that is refilled behind its version counter.
    if gemm is None or is_compiling() or type(x) is not Tensor or x.is_leaf or intercepted():
        return None
    state = x._version, gemm, x.is_cuda and current_stream(x.get_device())
    latest = _latest
    if latest is None or latest.source() is not x or latest.state != state:
        latest = _latest = SavedInput(x, state)
    return latest
