"""The number formats, and rounding to them."""

import torch

E4M3, E5M2 = OCP = (torch.float8_e4m3fn, torch.float8_e5m2)
FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP8 = (*OCP, *FNUZ)
WIDE = (torch.bfloat16, torch.float16, torch.float32)
SCALES = (*WIDE, torch.float8_e8m0fnu)

# Read as its twin, an OCP value's bits are worth exactly half.
FNUZ_TWIN = dict(zip(OCP, FNUZ, strict=True))


def names(*dtypes: torch.dtype) -> str:
    """The dtypes as a message spells them."""
    return ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def check_dtype(name: str, dtype: object, known: tuple[torch.dtype, ...], optional: bool = False) -> None:
    """Refuse an option that is none of these dtypes, nor None where it is `optional`."""
    if dtype not in known and not (optional and dtype is None):
        raise TypeError(f"{name} is {dtype!r}; it must be one of {names(*known)}")


def to_fp8(scaled: torch.Tensor, unscaled: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round `scaled` to nearest even, saturating. Where `unscaled` was not finite, give NaN.

    torch's own cast overflows to NaN in some versions and formats, and keeps a NaN's sign.
    """
    largest = torch.finfo(dtype).max
    finite = unscaled.isfinite() & ~scaled.isnan()
    return torch.where(finite, scaled.clamp(-largest, largest), torch.nan).to(dtype)


def to_fnuz_twin(data: torch.Tensor) -> torch.Tensor:
    """Re-encode OCP data as fnuz data of half the value. The caller doubles the scale."""
    bits = data.view(torch.uint8)
    magnitude = bits & 0x7F
    first_non_finite = 0x7F if data.dtype == E4M3 else 0x7C
    # 0x80 is minus zero in OCP, and fnuz's only NaN.
    twin = bits.masked_fill(magnitude == 0, 0).masked_fill_(magnitude >= first_non_finite, 0x80)
    return twin.view(FNUZ_TWIN[data.dtype])
