"""Which layers a converter must leave as they are."""

import dis
import fnmatch
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CodeType

from torch import nn

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool] | None

ADAPTER = re.compile(r"(^|[._])lora_?(a|b|up|down)(\.|$)", re.IGNORECASE)
ROUTER = re.compile(r"(^|[._])router(\.|$)")
GATE = re.compile(r"(^|_)gate$")
# These read their layers' weights only on a path that needs no gradients, and call the layers otherwise.
FUSED_IN_INFERENCE = nn.TransformerEncoder, nn.TransformerEncoderLayer


class Selection:
    """The reasons to leave modules of one model alone."""

    def __init__(self, model: nn.Module, skip: Skip, training: bool = False) -> None:
        self.training = training
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.skip = _as_predicate(skip)
        getters = (getattr(x, "get_output_embeddings", None) for x in model.modules())
        self.heads = {id(getter()) for getter in getters if callable(getter)}
        self.owners: dict[int, set[int]] = defaultdict(set)
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                self.owners[id(parameter)].add(id(module))

    def reason_to_leave(self, name: str) -> str | None:
        module, path = self.modules[name], name.split(".") if name else []
        ancestors = [self.modules[".".join(path[:depth])] for depth in range(len(path))]
        if self.skip(name, module):
            return "skip names it"
        if id(module) in self.heads:
            return "it is the output head"
        if any(len(self.owners[id(x)]) > 1 for x in module.parameters(recurse=False) if x.dim() > 1):
            return "its weight is tied"
        if ADAPTER.search(name):
            return "it is a LoRA adapter"
        for depth, ancestor in enumerate(ancestors):
            routes = GATE.search(path[depth]) and hasattr(ancestor, "experts")
            if routes or ROUTER.search(name) or type(ancestor).__name__.endswith("Router"):
                return "it routes tokens to experts"
            if self.training and isinstance(ancestor, FUSED_IN_INFERENCE):
                continue
            if _reads_weight(type(ancestor), path[depth:]):
                return f"{type(ancestor).__name__} reads its weight"
        return None


def _as_predicate(skip: Skip) -> Callable[[str, nn.Module], bool]:
    if callable(skip):
        return skip
    skip = skip or ()
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip must be a list of glob patterns or a function of (name, module), not {skip!r}")

    def matches(name: str, module: nn.Module) -> bool:
        """A pattern that names a container covers all that is in it."""
        return any(fnmatch.fnmatchcase(name, x) or fnmatch.fnmatchcase(name, f"{x}.*") for x in patterns)

    return matches


def _reads_weight(parent: type, path: list[str]) -> bool:
    wanted = f".{'.'.join(path)}.weight."
    return any(
        not chain.partition(wanted)[2].startswith(("device.", "shape.", "size."))
        for chain in _attribute_chains(parent)
        if wanted in chain
    )


@functools.cache
def _attribute_chains(kind: type) -> frozenset[str]:
    """Each run of attribute reads, as ".a.b.", in `forward` and in the methods that it reaches."""
    chains, seen, pending = set(), set(), _methods(kind, "forward")
    while pending:
        code = pending.pop()
        if code in seen:
            continue
        seen.add(code)
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        pending += [method for name in code.co_names for method in _methods(kind, name)]
        chain = "."
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain += f"{instruction.argval}."
            elif instruction.opname != "EXTENDED_ARG":
                chains.add(chain)
                chain = "."
    return frozenset(chains)


def _methods(kind: type, name: str) -> list[CodeType]:
    """The code of a method or property, and of those that it overrides."""
    members = (vars(base).get(name) for base in kind.__mro__ if base is not nn.Module)
    functions = (x.fget if isinstance(x, property) else x for x in members)
    unwrapped = (inspect.unwrap(x) for x in functions if inspect.isfunction(x))
    return [x.__code__ for x in unwrapped if inspect.isfunction(x)]
