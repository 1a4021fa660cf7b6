"""The layers under DDP, FSDP2 and DTensor. One launch of each size runs all the checks."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.distributed_checks import CHECKS, compiled_fp8_all_gather


def run_rank(rank, size, device, store):
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=300)
    dist.init_process_group(backend, store.as_uri(), timeout, size, rank)
    mesh = init_device_mesh(device, (size,))
    for check in CHECKS:
        if (
            size == 2 or device == "cuda" or check is not compiled_fp8_all_gather
        ):  # each rank pays for the compiler
            check(mesh)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("size", "device"), [(1, "cpu"), (2, "cpu"), (3, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)]
)
def test_ranks_agree_with_one_process(size, device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (size, device, tmp_path / "store"), size)
