"""A real model's weights and activations, from the file that `tests/real_layers.py` writes."""

import os

import pytest

from fp8dispatch import fp8_gemm
from tests.support import BACKENDS, DEVICE, FP32, SCALINGS, assert_close, quantized, skip_if_declined

VARIABLE = "FP8DISPATCH_TEST_LAYERS"


@pytest.mark.skipif(not os.environ.get(VARIABLE), reason=f"{VARIABLE} names no file")
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_match_the_reference(backend, scaling):
    from safetensors.torch import load_file

    tensors = load_file(os.environ[VARIABLE])
    layers = [name.removesuffix(".input") for name in tensors if name.endswith(".input")]
    assert layers
    for layer in layers:
        prompt, w = tensors[f"{layer}.input"].to(DEVICE), tensors[f"{layer}.weight"].to(DEVICE)
        for x in (prompt, prompt[-1:]):  # as in prefill, and in decoding
            arguments = {"a": x, "b": w.t(), "scaling": scaling, "out_dtype": FP32}
            skip_if_declined(backend, **arguments)
            got, (a, b) = fp8_gemm(**arguments, backend=backend), quantized(x, w, scaling)
            assert_close(got, fp8_gemm(**arguments, backend="emulate").double(), a, b, note=layer)
            assert_close(got, a @ b.t(), a, b, note=layer)
