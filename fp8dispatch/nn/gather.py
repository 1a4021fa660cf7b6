"""Sending a weight between FSDP2's ranks in FP8."""

from torch import Tensor

from fp8dispatch.quantization import Quantized


class GatheredWeight(Tensor):
    """A whole weight, as FP8 data and scales, that stands for its real values."""

    fp8: Tensor
    scale: Tensor

    def quantized(self) -> Quantized:
        return Quantized(self.fp8, self.scale)
