"""Single causes that would turn an expected step time into a measured one, each solved with the model itself."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from gpumodel.analysis.notes import Note, note
from gpumodel.analysis.roots import root
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import rate_range
from gpumodel.analysis.what_if import step_with, tried
from gpumodel.core.arrays import GB, Array
from gpumodel.core.links import BEST_SHM, Fabric
from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.hosts import KINDS
from gpumodel.readers.values import rounded

NEAR = 1.25  # a cause with a fixed size explains the gap if it comes this near, and closes half of the gap
FAR_FETCHED = 0.05  # a bus below this share of the expected one is the last cause to look for
SHORTEST = 8  # tokens in a sample
OFTEN_MISTAKEN = {  # settings that are often other than their user thinks
    "sync": ("micro_batch", "step"),
    "grad_bits": (32, 16),
    "overlap": (False,),
    "precision": ("fp32", "tf32"),
    "attention": ("eager", "flash"),
    "checkpointing": ("full", "none"),
    "kernels": ("eager", "compiled"),
}


@dataclasses.dataclass(frozen=True)
class Cause:
    """One thing that would, alone, explain a gap."""

    name: str  # the setting or factor that would differ
    value: Any  # what it would have to be
    note: Note = dataclasses.field(repr=False)

    @property
    def words(self) -> str:
        from gpumodel.calibration.rigs.causes_text import cause_words

        return cause_words(self.note)[0]

    @property
    def confirm(self) -> str:
        """The command or check that settles it."""
        from gpumodel.calibration.rigs.causes_text import cause_words

        return cause_words(self.note)[1]


def _cause(name: str, value: Any, topic: str = "", **values: Any) -> Cause:
    return Cause(name, value, note("detail", topic or name, value=value, **values))


class _Gap(NamedTuple):
    scenario: Scenario
    step: Step
    measured_s: float

    @property
    def slow(self) -> bool:
        return bool(self.measured_s > self.step.schedule.step_s)

    def miss(self, step: Step) -> float:
        return abs(math.log(step.schedule.step_s / self.measured_s))

    def solve(self, steps: Callable[[Array], Step], first: float, last: float) -> float | None:
        """The value between the two at which the step takes the measured time, if there is one."""
        found = root(lambda values: steps(values).schedule.step_s - self.measured_s, first, last)
        return found and rounded(found, 3)

    def solve_setting(self, name: str, first: float, last: float, **others: Any) -> float | None:
        return self.solve(lambda values: step_with(self.scenario, {name: values, **others}), first, last)

    def solve_factors(self, names: Iterable[str], first: float, last: float) -> float | None:
        """One scale for some of the rig's factors."""
        inputs = self.step.inputs

        def steps(scales: Array) -> Step:
            factors = {name: getattr(inputs.factors, name) * scales for name in names}
            return step_of(dataclasses.replace(inputs, factors=dataclasses.replace(inputs.factors, **factors)))

        return self.solve(steps, first, last)


def causes_of(
    scenario: Scenario, step: Step, measured_s: float, typed: Collection[str] = ("time", "rate")
) -> list[Cause]:
    """The usual ones first. The GPU's and the loader's speed can explain almost any gap, so they come last.

    `typed` says what the user may have worked out by hand, and so miscounted: a time, a rate, or neither.
    """
    gap = _Gap(scenario, step, measured_s)
    links = [*_bus(gap), *_nearest(gap, _link_trials(gap))] if scenario.cluster.gpus > 1 else []
    mistaken: Iterable[Trial] = (
        (_cause(name, value, f"{name}={value}"), {}) for name, values in OFTEN_MISTAKEN.items() for value in values
    )
    found = [*_short_samples(gap), *links, *_miscounts(gap, typed), *_nearest(gap, mistaken), *_host_and_gpu(gap)]
    if typed and measured_s < step.gpu_s / NEAR:
        found.append(_cause("unsynchronized_timer", True))
    return sorted(found, key=lambda cause: cause.name == "bus_gb_s" and cause.value < FAR_FETCHED * _bus_gb_s(step))


def _bus_gb_s(step: Step) -> float:
    return float(step.communication.link.bytes_per_s / GB)


def _short_samples(gap: _Gap) -> Iterator[Cause]:
    """Without packing, seq_len is only a cap."""
    scenario, job = gap.scenario, gap.scenario.job
    known = scenario.training.mean_seq_len is not None or (job is not None and job.facts.get("packed"))
    if gap.slow or known or scenario.unit != "tokens" or scenario.seq_len <= SHORTEST:
        return

    def on_gpu(lengths: Array) -> Array:
        """Short samples may leave the CPU to set the pace, and this CPU may be quicker than the usual one."""
        return step_with(scenario, {"mean_seq_len": lengths}).gpu_s - gap.measured_s

    length = gap.solve_setting("mean_seq_len", SHORTEST, scenario.seq_len) or root(on_gpu, SHORTEST, scenario.seq_len)
    if length:
        yield _cause("mean_seq_len", float(round(length)), cap=scenario.seq_len)


def _miscounts(gap: _Gap, typed: Collection[str]) -> Iterator[Cause]:
    """The figure, not the run, is off. The factor is exact, so the run need only come to lie in the range."""
    expected_s, (low, high) = gap.step.schedule.step_s, rate_range(gap.step)
    for measure, name, factor, near in (
        ("rate", "whole_job_rate", gap.scenario.cluster.gpus, NEAR),
        ("time", "micro_batch_time", gap.scenario.training.grad_accum, NEAR),
        ("time", "milliseconds", 1e-3, 3),  # nothing else is a thousand times off
    ):
        ratio = expected_s / (gap.measured_s * factor)
        nearer = factor != 1 and abs(math.log(ratio)) < gap.miss(gap.step)
        if measure in typed and nearer and min(low, 1 / near) <= ratio <= max(high, near):
            yield _cause(name, factor, step_s=gap.measured_s * factor)


def _bus(gap: _Gap) -> Iterator[Cause]:
    cluster, fabric = gap.scenario.cluster, gap.step.inputs.fabric
    now = _bus_gb_s(gap.step)
    wire = max(fabric.pcie_bytes_per_s, fabric.nvlink_bytes_per_s) / GB
    if bus := gap.solve_setting("bus_gb_s", min(now, 1) / 50, max(wire, now)):
        yield _cause(
            "bus_gb_s", bus, "bus_across_nodes" * (cluster.nodes > 1), expected=now, gpus=cluster.gpus_per_node
        )
    if cluster.nodes > 1 and gap.slow:
        stated = cluster.network_gbps
        if gbps := gap.solve_setting("inter_gbps_per_node", min(stated, 0.1), stated, rdma=False, bus_gb_s=None):
            yield _cause("inter_gbps_per_node", gbps)


Trial = tuple[Cause, dict[str, Any]]  # and the settings that change beside the cause's own


def shows_p2p(fabric: Fabric) -> bool:
    """Whether a measured bus is faster than any that goes through host memory."""
    return bool(fabric.bus_bytes_per_s > BEST_SHM * fabric.pcie_bytes_per_s)


def _link_trials(gap: _Gap) -> Iterator[Trial]:
    cluster, fabric = gap.scenario.cluster, gap.step.inputs.fabric
    unmeasured = {"bus_gb_s": None}
    if cluster.nodes > 1 and fabric.rdma:
        yield _cause("rdma", False), unmeasured
    if cluster.gpus_per_node == 1:
        return
    generation, lanes = map(int, cluster.pcie)
    if fabric.nvlink_gpus:
        yield _cause("intra_link", f"pcie{generation}x{lanes}", "no_nvlink"), unmeasured
        return
    # A measured bus includes the lanes and P2P as they were then. A card may since have lost either
    measured, p2p = fabric.bus_bytes_per_s / GB, fabric.p2p or shows_p2p(fabric)
    for fewer in (width for width in (8, 4, 2, 1) if width < lanes):
        cause = _cause("intra_link", f"pcie{generation}x{fewer}", "lanes", fewer=fewer, lanes=lanes)
        yield cause, {"bus_gb_s": measured * fewer / lanes} if measured else {}
    if p2p or not measured:
        yield _cause("p2p", not p2p, f"p2p={not p2p}"), unmeasured if measured else {}
    if not measured:  # else the switches and risers are in it, and do not change
        for host in ("risers", "switched", "direct"):
            yield _cause("host", host, description=KINDS[host].description), {}


def _nearest(gap: _Gap, trials: Iterable[Trial]) -> list[Cause]:
    """The trials that explain the gap, the nearest first, and only the nearest value of each setting."""
    timed = [
        (change.step, cause)
        for cause, others in trials
        for change in tried(gap.scenario, gap.step, [{cause.name: cause.value, **others}])
    ]
    found: dict[str, Cause] = {}
    for step, cause in sorted(timed, key=lambda trial: gap.miss(trial[0])):
        if gap.miss(step) < min(math.log(NEAR), gap.miss(gap.step) / 2):
            values = (*cause.note.values, ("would_take_s", float(step.schedule.step_s)))
            found.setdefault(cause.name, Cause(cause.name, cause.value, cause.note._replace(values=values)))
    return list(found.values())


def _host_and_gpu(gap: _Gap) -> Iterator[Cause]:
    run, cluster = gap.scenario.training, gap.scenario.cluster
    if overhead := gap.solve_factors(["host_overhead"], 0.2, 6):
        yield _cause("host_overhead", overhead)
    if speed := gap.solve_factors(["kernel_speed", "memory_speed"], 0.25, 1.5):
        yield _cause("kernel_speed", speed, "slow_kernels" if gap.slow else "fast_kernels")
    if gap.slow and cluster.gpu.tdp_w is not None:
        most = cluster.stated("power_limit_w", cluster.gpu.tdp_w)
        if watts := gap.solve_setting("power_limit_w", max(10, most / 4), most):
            yield _cause("power_limit_w", watts)
    if gap.slow:
        yield _cause("loader_samples_per_s", rounded(run.micro_batch * run.grad_accum / gap.measured_s, 3))
