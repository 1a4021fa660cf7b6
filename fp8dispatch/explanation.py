"""`explain`: what `fp8_gemm` would do, and why."""

from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate

from fp8dispatch import registry, settings
from fp8dispatch.arguments import Call, check_call
from fp8dispatch.device import Device, described, probe
from fp8dispatch.formats import names
from fp8dispatch.gemm import OperandLike, ScaleLike, unpair
from fp8dispatch.grid import SCALINGS, grid_shape
from fp8dispatch.grouped.arguments import check_grouped
from fp8dispatch.grouped.plan import lower_grouped
from fp8dispatch.layout import ALIGNED, PLAIN_TENSORS, Argument, Spec, describe
from fp8dispatch.lowering import Lowered, lower
from fp8dispatch.overlap import overlap_guard
from fp8dispatch.registry import Route, Verdict


@dataclass(frozen=True, repr=False)
class Explanation:
    """Every backend's answer to one call. It prints as a table."""

    device: Device
    lowered: Lowered
    verdicts: tuple[Verdict, ...]  # the best first
    forced: str | None

    @property
    def route(self) -> Route | None:
        """The kernel that would run."""
        usable = (x for x in self.verdicts if x.missing is None and self.forced in (None, x.backend))
        return next((verdict.route for verdict in usable), None)

    @property
    def backend(self) -> str | None:
        """The backend that would run, or None if a forced one cannot serve the call."""
        return self.route.backend if self.route else None

    @property
    def preparation(self) -> list[str]:
        """What is done first, before the GEMM's kernel."""
        fused = self.route is not None and self.route.quantizes
        jobs = {"a": None if fused else self.lowered.quantize_a, "b": self.lowered.quantize_b}
        return [f"copies {name}, whose leading axes are no matrix" for name in self.lowered.gathered] + [
            f"quantizes {name} from {names(job.source.dtype)}" for name, job in jobs.items() if job
        ]

    @property
    def scaling(self) -> str:
        """The scaling's name, also where a short axis holds a single block."""
        sides = self.lowered.gemm.a, self.lowered.gemm.b
        for name, blocks in SCALINGS.items():
            pairs = zip(sides, blocks, strict=True)
            if all(
                grid_shape(x.data.shape, x.block) == grid_shape(x.data.shape, block) for x, block in pairs
            ):
                return name
        return self.lowered.gemm.scaling

    def rows(self) -> list[dict[str, Any]]:
        """The table, one dictionary for each backend."""
        rows = []
        for verdict in self.verdicts:
            row: dict[str, Any] = {"backend": verdict.backend, "verdict": self._reason(verdict)}
            if route := verdict.route:
                if self.device.timed or verdict.tuned:
                    row |= {"device us": round(route.device_us, 1), "host us": round(route.host_us, 1)}
                row["kernel"] = f"{route.offer.kernel} {route.offer.schedule}".strip()
                row["copies and padding"] = "; ".join(route.staging.notes if route.staging else ()) or "none"
            rows.append(row)
        return rows

    def _reason(self, verdict: Verdict) -> str:
        if verdict.route is None:
            return f"declined: {verdict.refusal}"
        if verdict.missing is not None:
            return f"unavailable: {verdict.missing}"
        if self.forced is not None:
            return (
                "chosen: forced"
                if verdict.backend == self.forced
                else f"passed over: {self.forced} is forced"
            )
        timed = self.device.timed or verdict.tuned
        if verdict.backend == self.backend:
            return "chosen: " + ("the fastest by estimate" if timed else "the first that can serve")
        return "slower by estimate" if timed else "later in the order of preference"

    def __repr__(self) -> str:
        gemm = self.lowered.gemm
        groups = f" in {gemm.groups.count} groups" if gemm.groups else ""
        title = (
            f"(M, N, K) = {gemm.m, gemm.n, gemm.k}{groups}, "
            f"{names(gemm.a.data.dtype)} by {names(gemm.b.data.dtype)} "
            f"to {names(gemm.out.dtype)}, {self.scaling}, on {self.device}"
        )
        first = [f"First it {' and '.join(self.preparation)}."] if self.preparation else []
        return "\n".join([title, *first, tabulate(self.rows(), headers="keys")])


def explain(
    a: OperandLike,
    b: OperandLike,
    scale_a: ScaleLike = None,
    scale_b: ScaleLike = None,
    offsets: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: ScaleLike = None,
    out: torch.Tensor | None = None,
    accumulate: bool = False,
    scaling: str | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
    target: str | torch.device | None = None,
) -> Explanation:
    """Say what `fp8_gemm` would do with these arguments, without compiling or launching anything.

    With `offsets` it answers for `fp8_grouped_gemm`.

    `target` names an architecture, such as "sm90" or "gfx942". The answer is then for a typical device
    of it with all its packages installed, and the tensors may be anywhere, the meta device included.
    A `torch.device` as the target stands for that device of this machine.
    """
    a, b, scale_a, scale_b, paired = unpair(a, b, scale_a, scale_b)
    tensors = map(locate, (a, b, scale_a, scale_b, bias, out, out_scale))
    call = Call._make((*tensors, out_dtype, accumulate, scaling, fast_accum, backend, paired))
    grouped = None if offsets is None else check_grouped(call, locate(offsets), "m")
    checked = grouped.checked if grouped else check_call(call)
    if isinstance(call.out, Spec):
        overlap_guard(call, call.out)
    target = checked.a.device if target is None else target
    device = probe(target) if isinstance(target, torch.device) else described(target)
    lowered = lower_grouped(grouped, device) if grouped else lower(call, checked, device)
    forced = settings.forced_backend(backend)
    registry.check_name(forced)
    verdicts = registry.rank(lowered.gemm, device, quantize=lowered.quantize_a)
    return Explanation(device, lowered, tuple(verdicts), forced)


def locate(value: Any) -> Argument:
    """Describe an argument with its alignment. A tensor without memory counts as freshly allocated."""
    spec = describe(value)
    if not isinstance(spec, Spec):
        return spec
    has_memory = type(value) in PLAIN_TENSORS and not value.is_meta
    address = value.data_ptr() if has_memory else value.storage_offset() * value.itemsize
    return spec._replace(misalignment=address % ALIGNED)
