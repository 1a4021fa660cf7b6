"""What a contender's process is asked to do. torch is imported there, not by the process that asks."""

from typing import Any

_state: dict[str, Any] = {}


def build(contender: str, layers: int) -> float:
    """The bytes of the weights."""
    import torch

    from bench.llama import workloads

    torch.set_grad_enabled(False)
    _state["model"] = workloads.build(contender, layers)
    torch.cuda.empty_cache()  # for the other contenders
    return workloads.weight_bytes(_state["model"])


def prepare(row: str) -> float:
    """Compile and warm up."""
    from bench.llama import workloads

    _state[row] = workloads.ROWS[row](_state["model"])
    return measure(row)


def measure(row: str) -> float:
    return _state[row].tokens_a_second()
