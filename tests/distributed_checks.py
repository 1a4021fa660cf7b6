"""What each rank of `test_distributed.py` checks. Every rank computes the one-process result for itself."""

import copy
import itertools
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fp8dispatch import LinearConfig, to_fp8_inference, to_fp8_training
from fp8dispatch.nn.config import RECIPES
from fp8dispatch.nn.gather import GatheredWeight, local_part


def mlp(mesh, *sizes):
    torch.manual_seed(0)
    layers = [nn.Linear(k, n, device=mesh.device_type) for k, n in itertools.pairwise(sizes)]
    return nn.Sequential(*layers)


def batch(mesh, seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(mesh.device_type)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_near(got, expected, tolerance, note):
    error = (whole(got).float() - expected.float()).norm() / expected.float().norm()
    assert error <= tolerance, f"{note} is off by {error:.2e}"


def assert_trains_alike(mesh, model, alone, run=None):
    """Two steps on a batch for each rank, against one process that takes the batches in turn."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(2):
        batches = [
            batch(mesh, 10 * step + rank, 5 + rank, alone[0].in_features) for rank in range(mesh.size())
        ]
        alone.zero_grad()
        outputs = [alone(x.to(alone[0].weight.dtype)) for x in batches]
        for y in outputs:
            y.square().mean().backward()
        y = (run or model)(batches[dist.get_rank()])
        assert torch.equal(y, outputs[dist.get_rank()]), f"step {step}"
        y.square().mean().backward()
        for (name, got), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
            assert_near(got.grad, expected.grad / mesh.size(), 4 * torch.finfo(y.dtype).eps, name)
        before = whole(model.state_dict()["0.weight"]).clone()
        optimizer.step()
        optimizer.zero_grad()
        state = {name: whole(value) for name, value in model.state_dict().items()}
        assert not torch.equal(state["0.weight"], before)
        assert all(type(local_part(value)) is torch.Tensor for value in model.state_dict().values())
        alone.load_state_dict(state)


def ddp(mesh):
    model = to_fp8_training(mlp(mesh, 48, 80, 16))
    assert_trains_alike(mesh, model, copy.deepcopy(model), nn.parallel.DistributedDataParallel(model))


def sharded(mesh, config, *sizes, **options):
    model = to_fp8_training(mlp(mesh, *sizes), config)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp(mesh):
    sizes = 40, 100, 16, 1  # uneven shards, and empty ones
    for recipe in RECIPES:
        assert_trains_alike(mesh, sharded(mesh, recipe, *sizes), to_fp8_training(mlp(mesh, *sizes), recipe))


def fp8_all_gather(mesh):
    sizes = 40, 128 * mesh.size(), 100, 1
    for recipe, in_fp8 in (("tensorwise", [True, True, True]), ("blockwise", [True, False, False])):
        for dtype in (torch.float32, torch.bfloat16):
            config = replace(LinearConfig.from_recipe(recipe), fp8_all_gather=True)
            model, seen = sharded(mesh, config, *sizes, mp_policy=MixedPrecisionPolicy(dtype)), []
            for layer in model:
                layer.register_forward_pre_hook(lambda layer, _, seen=seen: seen.append(layer.weight))
            assert_trains_alike(mesh, model, to_fp8_training(mlp(mesh, *sizes).to(dtype), recipe))
            assert [isinstance(weight, GatheredWeight) for weight in seen[:3]] == in_fp8


def compiled_fp8_all_gather(mesh):
    config = replace(LinearConfig.from_recipe("tensorwise"), fp8_all_gather=True)
    model = sharded(mesh, config, 40, 100, 16)
    for layer in model:
        layer.forward = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
    assert_trains_alike(mesh, model, to_fp8_training(mlp(mesh, 40, 100, 16), "tensorwise"))


def resharding_frees_the_weight(mesh):
    for options in ({"save_weight": True}, {"fp8_all_gather": True}):
        model = sharded(mesh, replace(LinearConfig.from_recipe("tensorwise"), **options), 512, 768, 512)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x) or x, lambda x: x
        ):
            y = model(batch(mesh, 0, 4, 512).requires_grad_())
        held = [getattr(x, "fp8", x).untyped_storage().nbytes() for x in saved]
        assert 0 < sum(held) < 512 * 768 / mesh.size() / 2, held
        y.sum().backward()


def built_on_meta(mesh):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(40, 100), nn.Linear(100, 16))
    to_fp8_training(model, replace(LinearConfig.from_recipe("tensorwise"), fp8_all_gather=True))
    fully_shard(model, mesh=mesh).to_empty(device=mesh.device_type)
    alone = to_fp8_training(mlp(mesh, 40, 100, 16), "tensorwise")
    model.load_state_dict(
        {name: distribute_tensor(x, mesh, [Shard(0)]) for name, x in alone.state_dict().items()}
    )
    assert hasattr(local_part(model[0].weight), "fsdp_pre_all_gather")
    assert_trains_alike(mesh, model, alone)


def assert_same_gradients(mesh, model, alone, tolerance, distribute=lambda x: x):
    x, grad = batch(mesh, 0, 6, 128, alone[0].in_features), batch(mesh, 1, 6, 128, alone[-1].out_features)
    inputs = distribute(x.clone()).requires_grad_(), x.requires_grad_()
    y, expected = whole(model(inputs[0])), alone(inputs[1])
    assert_near(y, expected, tolerance, "the output")
    y.backward(grad)
    expected.backward(grad)
    assert_near(inputs[0].grad, inputs[1].grad, tolerance, "the input's gradient")
    for (name, got), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        assert_near(got.grad, expected.grad, tolerance, name)


def tensor_parallel(mesh):
    """Where shards hold whole blocks the scales are those of one process. Elsewhere they are finer."""
    for recipe, width, tolerance in (("blockwise", 128 * mesh.size(), 1e-4), ("rowwise", 96, 0.07)):
        alone = to_fp8_training(mlp(mesh, 40, width, 24), recipe)
        model = parallelize_module(
            copy.deepcopy(alone), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()}
        )
        assert_same_gradients(mesh, model, alone, tolerance)


def uneven_columns(mesh):
    alone = to_fp8_training(mlp(mesh, 40, 101))
    style = ColwiseParallel(output_layouts=Replicate())
    assert_same_gradients(mesh, parallelize_module(copy.deepcopy(alone), mesh, {"0": style}), alone, 0.07)


def replicated_weight(mesh):
    alone = to_fp8_training(mlp(mesh, 40, 24), "blockwise")
    model = distribute_module(copy.deepcopy(alone), mesh)
    assert_same_gradients(mesh, model, alone, 1e-4, lambda x: distribute_tensor(x, mesh, [Shard(0)]))


def adapter_on_frozen_layers(mesh):
    def build():
        return to_fp8_inference(mlp(mesh, 40, 100, 16), skip=["0"])

    def replicate(model):  # gloo cannot broadcast FP8
        return nn.parallel.DistributedDataParallel(model, init_sync=mesh.device_type != "cpu")

    for wrap in (replicate, lambda model: fully_shard(model, mesh=mesh)):
        alone, model, x = build(), build(), batch(mesh, 0, 5, 40)
        wrap(model)(x).sum().backward()
        alone(x).sum().backward()
        assert_near(model[0].weight.grad, alone[0].weight.grad, 1e-6, "the gradient")


CHECKS = (
    *(ddp, fsdp, fp8_all_gather, compiled_fp8_all_gather, resharding_frees_the_weight, built_on_meta),
    *(tensor_parallel, uneven_columns, replicated_weight, adapter_on_frozen_layers),
)
