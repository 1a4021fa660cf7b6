"""What `Float8Linear` reuses: its plans from call to call, and one saved input from layer to layer."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bench.transformer import VOCABULARY, Transformer
from fp8dispatch import Float8Linear, MismatchError, to_fp8_training
from fp8dispatch.nn import gradients, steps
from fp8dispatch.nn.config import RECIPES
from fp8dispatch.settings import BACKEND, CHECK
from tests.support import BF16, DEVICE, assert_equal
from tests.test_registry import Planted
from tests.test_training import CONFIGS, assert_all_equal, seeded, step, varied  # noqa: F401


class Watching(TorchDispatchMode):
    """Under a dispatch mode a layer makes the public calls, and shares nothing."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def layouts(matrix):
    """The same values in rows, in columns, with a wider pitch, and at an odd address."""
    yield matrix
    yield matrix.t().contiguous().t()
    yield nn.functional.pad(matrix, (0, 3))[:, :-3]
    yield nn.functional.pad(matrix.flatten(), (1, 0))[1:].view(matrix.shape)


@pytest.mark.parametrize("name", CONFIGS)
def test_planned_steps_give_the_bits_of_the_public_calls_in_every_layout(name):
    layer = Float8Linear(144, 48, device=DEVICE, config=CONFIGS[name])
    tensors = varied(130, 144), varied(130, 48), varied(48, 144)
    for index, tensor in enumerate(tensors):
        for laid_out in layouts(tensor):
            x, grad, layer.weight.data = *tensors[:index], laid_out, *tensors[index + 1 :]
            with Watching():
                expected = step(layer, x, grad)
            assert_all_equal(step(layer, x, grad), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tokens", [3, 2048])
def test_operands_that_share_their_launches_get_the_bits_of_the_public_calls(recipe, tokens):
    layer = Float8Linear(2048, 2048, False, DEVICE, BF16, recipe)
    x, grad = (varied(tokens, 2048).to(BF16) for _ in range(2))
    with Watching():
        expected = step(layer, x, grad)
    assert_all_equal(step(layer, x, grad), expected)


@pytest.mark.parametrize("name", [*RECIPES, "saved"])
def test_a_hook_may_give_saved_tensors_back_in_another_layout(name):
    layer = Float8Linear(144, 48, device=DEVICE, config=CONFIGS[name])
    x, grad = varied(130, 144), varied(130, 48)
    expected = step(layer, x, grad)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        got = step(layer, x, grad)
    for ours, wanted in zip(got, expected, strict=True):  # another layout may get another kernel
        assert (ours - wanted).norm() <= 1e-3 * wanted.norm()


def test_an_eager_backward_reads_what_a_compiled_forward_saved(monkeypatch):
    layer, x, grad = Float8Linear(144, 48, device=DEVICE), varied(130, 144), varied(130, 48)
    expected = step(layer, x, grad)
    # As torch does after a graph break at the function.
    compiled = torch.compile(gradients._Linear.forward, backend="eager")
    monkeypatch.setattr(gradients._Linear, "forward", staticmethod(compiled))
    y = layer(x.requires_grad_())
    assert y.grad_fn.saved_tensors[0].dim() == 1
    assert_all_equal((y, *torch.autograd.grad(y, (x, *layer.parameters()), grad)), expected)


def test_a_warm_step_asks_for_no_plan(monkeypatch):
    x, grad = varied(5, 32), varied(5, 16)
    first, second = (Float8Linear(32, 16, device=DEVICE, config="rowwise") for _ in range(2))
    second.load_state_dict(first.state_dict())
    expected = step(first, x, grad)
    for name in ("cached_plan", "operands_plan", "fp8_gemm", "quantize_both", "quantize_tokens"):
        monkeypatch.delattr(steps, name)
    assert_all_equal(step(second, x.clone(), grad.clone()), expected)


def test_a_change_of_the_backend_takes_effect_at_the_next_pass(plant, monkeypatch):
    plant("planted", backend := Planted())
    layer, x = Float8Linear(32, 16), torch.randn(5, 32, requires_grad=True)
    for forward, backward, launches in [
        ("planted", "planted", 3),
        ("emulate", "planted", 2),
        ("planted", "emulate", 1),
    ]:
        backend.launches = 0
        monkeypatch.setenv(BACKEND, forward)
        y = layer(x)
        monkeypatch.setenv(BACKEND, backward)
        y.sum().backward()
        assert backend.launches == launches


def test_the_check_takes_effect_at_the_next_pass(plant, monkeypatch):
    plant("planted", Planted(spoil=lambda out: out.add_(100)))
    monkeypatch.setenv(BACKEND, "planted")
    layer, x = Float8Linear(32, 16), torch.randn(5, 32, requires_grad=True)
    layer(x).sum().backward()
    loss = layer(x).sum()
    monkeypatch.setenv(CHECK, "1")
    for run in (loss.backward, lambda: layer(x)):
        with pytest.raises(MismatchError):
            run()


def projections(*configs):
    return [Float8Linear(144, 48, False, DEVICE, config=config) for config in configs]


def activation(*shape):
    return varied(*shape).requires_grad_().clone()


def copies(outputs):
    """How many copies of their input the graphs of these matrices hold."""
    return len({y.grad_fn.saved_tensors[0].data_ptr() for y in outputs})


def assert_own_gradients(layers, inputs, outputs):
    """Each weight gets the gradient that it would get alone, though the graphs are freed one by one."""
    for layer, x, y in zip(layers, inputs, outputs, strict=True):
        grad = varied(*y.shape)
        assert_equal(torch.autograd.grad(y, layer.weight, grad)[0], step(layer, x, grad)[2])


@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_with_one_input_save_one_copy(recipe):
    layers, x = projections(recipe, recipe, recipe), activation(130, 144)
    outputs = [layer(x) for layer in layers]
    assert copies(outputs) == 1
    assert_own_gradients(layers, [x] * 3, outputs)


def test_layers_of_different_recipes_save_their_own():
    layers, x = projections(*RECIPES), activation(130, 144)
    outputs = [layer(x) for layer in layers]
    assert copies(outputs) == 3
    assert_own_gradients(layers, [x] * 3, outputs)


CHANGES = {
    "in place": (lambda: activation(130, 144), lambda x: x.add_(1)),
    "through a view": (lambda: activation(130, 144), lambda x: x.detach()[3:].add_(1)),
    "a refilled buffer": (lambda: varied(130, 144), lambda x: x.data.add_(1)),
}


@pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)
def test_a_changed_input_is_saved_anew(make, change):
    layers, x = projections("rowwise", "rowwise"), make()
    before, first = x.detach().clone(), layers[0](x)
    change(x)
    assert_own_gradients(layers, [before, x], [first, layers[1](x)])


@pytest.mark.parametrize("backward", [False, True])
def test_only_the_graphs_keep_the_input_and_its_copy(backward):
    layers, x = projections("rowwise", "rowwise"), activation(130, 144)
    gc.disable()
    try:
        outputs = [layer(x) for layer in layers]
        source, copy = weakref.ref(x), weakref.ref(outputs[0].grad_fn.saved_tensors[0])
        del x
        assert source() is None and copy() is not None
        if backward:
            sum(outputs).sum().backward()
        else:
            del outputs
        assert copy() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("recipe", RECIPES)
def test_sharing_layers_give_the_same_bits_compiled_and_checkpointed(recipe):
    layers = nn.ModuleList(projections(recipe, recipe))
    x, grad = varied(2, 65, 144), varied(2, 65, 48)

    def gated(x):
        x = x * 2
        return layers[0](x) * layers[1](x)

    with Watching():
        expected = step(layers, x, grad, gated)
    compiled = torch.compile(gated, backend="aot_eager", fullgraph=True)
    for run in (gated, compiled, lambda x: checkpoint(gated, x, use_reentrant=False)):
        assert_all_equal(step(layers, x, grad, run), expected)


@pytest.mark.gpu
def test_a_captured_graph_reads_no_copy_that_is_older_than_itself():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        (first, second), x, grad = projections("rowwise", "rowwise"), activation(130, 144), varied(130, 48)
        torch.autograd.grad(second(x), second.weight, grad)
        outside = first(x)
        with torch.cuda.graph(graph, stream=stream):
            (captured,) = torch.autograd.grad(second(x), second.weight, grad)
        x.detach().copy_(varied(130, 144))
        graph.replay()
        assert_equal(captured, step(second, x, grad)[2])
        del outside


def transformer(recipe, width, hidden, tokens):
    """The parameters of two blocks, and a function that gives their loss."""
    with DEVICE:
        model, text = (
            Transformer(width, hidden, 2, tokens).to(BF16),
            torch.randint(VOCABULARY, (2, tokens + 1)),
        )
    if recipe:
        to_fp8_training(model, recipe)
    return list(model.parameters()), lambda: model(text)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_transformer_saves_less_than_in_bf16(recipe):
    def saved_bytes(recipe):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
            transformer(recipe, 64, 176, 256)[1]()
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values())

    # Two inputs of the width and one of the hidden size shrink by a byte. Attention keeps its output anyway.
    spared = 2 * 512 * (2 * 64 + 176 - 64)
    assert saved_bytes(None) - saved_bytes(recipe) >= 0.9 * spared


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_transformers_step_peaks_no_higher_than_in_bf16(recipe):
    def peak(recipe):
        parameters, loss = transformer(recipe, 1024, 2816, 1024)
        torch.autograd.grad(loss(), parameters)
        gc.collect()  # whatever is freed during the step would count in its favour
        torch.cuda.reset_peak_memory_stats()
        # The allocated bytes would include the slack of whichever cached blocks earlier tests have left.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.autograd.grad(loss(), parameters)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert peak(recipe) <= peak(None)
