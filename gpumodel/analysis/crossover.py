"""Where communication stops, or starts, setting the pace."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from gpumodel.analysis import caveats, uncertainty
from gpumodel.analysis.scenario import ModelLike, RigLike, Scenario
from gpumodel.core.arrays import GIB, Array
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.core.settings import Setting
from gpumodel.core.timing.inputs import StepInputs
from gpumodel.core.timing.step import Step
from gpumodel.core.workload.training import Training
from gpumodel.reports.words import number

AXES = {  # what is searched: from, to, and the unit in a sentence
    "tokens_per_gpu": (1, 1e9, "tokens per GPU in a micro-batch"),
    "grad_accum": (1, 1e6, "micro-batches a step"),
    "bus_gb_s": (1e-3, 1e5, "GB/s of bus bandwidth"),
    "inter_gbps_per_node": (1e-2, 1e6, "Gbit/s a node"),
    "nodes": (1, 4096, "nodes"),
}
_POINTS = 1500  # on a log scale, between which the margin is interpolated


@dataclasses.dataclass(frozen=True, repr=False)
class Crossover:
    """The break-even and its 80% range. Where there is none, `value` is None and `reason` says why.

    An end of the range is None if it lies beyond the search. For nodes, `value` is the most that still meet the goal.
    """

    over: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    fits: bool | None = None  # at `value`
    verdict: str = ""
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *self.notes])


def crossover(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    over: str = "tokens_per_gpu",
    *,
    efficiency: float | None = None,
    global_batch_tokens: float | None = None,
    rig: RigLike = None,
    **settings: Any,
) -> Crossover:
    """Solve for the value of `over` at which communication takes as long as the work, or `efficiency` is reached.

    Over nodes, the global batch stays fixed: `global_batch_tokens`, or else the scenario's own.
    """
    return solve(Scenario.of(model, cluster, training, rig, **settings), over, efficiency, global_batch_tokens)


def solve(
    scenario: Scenario, over: str, efficiency: float | None = None, global_batch_tokens: float | None = None
) -> Crossover:
    over = Setting(str, "", tuple(AXES)).check("over", over)
    if efficiency is not None:
        efficiency = Setting(float, "", least=0.01, most=0.999).check("efficiency", efficiency)
    if global_batch_tokens is not None:
        global_batch_tokens = Setting(float, "", most=1e12).check("global_batch_tokens", global_batch_tokens)
    goals: dict[str, Any] = {"efficiency": efficiency, "global_batch_tokens": global_batch_tokens}
    if several := [*scenario.arrays(), *(name for name, goal in goals.items() if np.ndim(goal))]:
        raise InputError(f"{', '.join(several)}: a crossover is of one scenario. Give single values.")
    cluster = scenario.cluster
    scenario.step_inputs()
    if over != "nodes" and cluster.gpus == 1:
        return _none(over, "One GPU sends nothing.")
    if over == "inter_gbps_per_node" and cluster.nodes == 1:
        return _none(over, "One node uses no network. Give nodes=2 or more.")

    first, last, _ = AXES[over]
    values = np.geomspace(first, last, _POINTS)
    if over == "nodes":
        values = np.arange(first, last + 1)
        values = values[values * cluster.gpus_per_node % (scenario.training.tp * scenario.training.pp) == 0]
    step = Step(_at(scenario, over, values, global_batch_tokens)[1])
    middle, *others = (
        _root(values, _margin(step, efficiency, *trial), over) for trial in uncertainty.scales(step).trials()
    )
    goal = "communication-bound" if efficiency is None else f"below {efficiency:.0%} scaling efficiency"
    if not 0 < middle < math.inf:
        return _none(over, _why_none(scenario, over, goal, (middle == 0) != (over == "nodes")))
    return _found(scenario, over, goal, middle, others, global_batch_tokens)


def _at(scenario: Scenario, over: str, value: Array, global_batch_tokens: float | None) -> tuple[Scenario, StepInputs]:
    run = scenario.training
    if over == "tokens_per_gpu":
        return scenario, scenario.step_inputs().with_batch(value / scenario.seq_len, run.grad_accum)
    if over == "grad_accum":
        return scenario, scenario.step_inputs().with_batch(run.micro_batch, value)
    moved = scenario.replace(**{over: value})
    inputs = moved.step_inputs()
    if over == "nodes" and scenario.cluster.nodes == 1 and scenario.given.bus_gb_s is not None:
        inputs.fabric.bus_nodes = 1  # one node's figure must not hide the network
    if over == "nodes":  # each replica gets fewer micro-batches, and then a smaller one
        own = run.micro_batch * run.grad_accum * scenario.step_inputs().dims.replicas
        samples = (
            own if global_batch_tokens is None else global_batch_tokens / scenario.seq_len
        ) / inputs.dims.replicas
        inputs = inputs.with_batch(np.minimum(samples, run.micro_batch), np.maximum(1, samples / run.micro_batch))
    return moved, inputs


def _margin(step: Step, efficiency: float | None, gpu: Array, link: Array) -> Array:
    """Positive where the goal is met."""
    free = step.scaled(gpu, 0.0)
    if efficiency is not None:
        return free.step_s / step.scaled(gpu, link).step_s - efficiency
    work_s = free.step_s - free.bubble_s
    return (work_s - link * step.communication.total(step.inputs.recipe.grad_accum).seconds) / work_s


def _root(values: Array, margin: Array, over: str) -> float:
    """Where the margin changes sign: 0 if that lies below all values, and infinity if above."""
    margin = np.broadcast_to(margin, values.shape)
    missed = np.flatnonzero(margin < 0)
    if over == "nodes":
        return math.inf if missed.size == 0 else 0.0 if missed[0] == 0 else float(values[missed[0] - 1])
    if missed.size == 0:
        return 0.0
    if missed[-1] == len(values) - 1:
        return math.inf
    around = slice(missed[-1], missed[-1] + 2)
    return float(np.interp(0, margin[around], values[around]))


def _none(over: str, reason: str) -> Crossover:
    return Crossover(over, reason=reason, verdict=f"No crossover. {reason}")


def _why_none(scenario: Scenario, over: str, goal: str, always_met: bool) -> str:
    first, last, unit = AXES[over]
    span = f"from {first:g} to {last:,.0f} {unit}"
    if always_met:
        return f"The job is never {goal}, {span}."
    if over == "nodes":
        return f"The job is {goal} even on the fewest nodes."
    inputs = scenario.step_inputs()
    sharding, fabric = inputs.sharding, inputs.fabric
    if over == "inter_gbps_per_node" and fabric.bus_bytes_per_s and fabric.bus_nodes > 1:
        return (
            "The measured bus crosses the present network, so it cannot tell what a faster one would give. "
            "Ask again without bus_gb_s or the rig."
        )
    per_micro_batch = sharding.syncs_each_micro_batch or sharding.shards_weights
    causes = {
        "tokens_per_gpu": "the activations that tp and pp send grow with the batch",
        "grad_accum": f"{scenario.training.strategy if per_micro_batch else 'tp or pp'} sends on every micro-batch, "
        "so accumulation does not rescue it",
        "bus_gb_s": "the network or the links' latency sets the pace",
        "inter_gbps_per_node": "the link inside each node, or latency, sets the pace",
    }
    return f"The job stays {goal} {span}: {causes[over]}."


def _found(
    scenario: Scenario, over: str, goal: str, value: float, others: list[float], batch: float | None
) -> Crossover:
    first, _, unit = AXES[over]
    shifts = [math.log(max(other, first) / value) for other in others]
    ends = [value * math.exp(sign * math.hypot(*(shift for shift in shifts if sign * shift > 0))) for sign in (-1, 1)]
    low, high = (None if end == math.inf else max(first, round(end) if over == "nodes" else end) for end in ends)
    split = scenario.training.tp * scenario.training.pp
    more_nodes = split // math.gcd(split, scenario.cluster.gpus_per_node)  # the fewest that tp x pp divides
    moved, inputs = _at(scenario, over, value + (over == "nodes") * more_nodes, batch)
    step = Step(_at(scenario, over, value, batch)[1])
    needs, has = step.memory.device_bytes, inputs.device.capacity_bytes
    span = f"80% range {number(low or first)} to {'no bound' if high is None else number(high)}"
    sentence = f"The job is {goal} {'above' if over == 'nodes' else 'under'} {number(value)} {unit} ({span})."
    if over == "tokens_per_gpu":
        sentence += f" That is a micro-batch of {number(step.inputs.recipe.micro_batch)} x {scenario.seq_len} tokens."
    sentence += (
        f" There it {'fits' if step.fits else 'does not fit'}: {number(needs / GIB)} of {number(has / GIB)} GiB."
    )
    there = Step(inputs)
    on_link = math.hypot(*shifts[2:]) >= math.hypot(*shifts[:2])
    notes = tuple(map(str, caveats.notes_of(moved, there, on_link)))
    return Crossover(over, value, low, high, None, bool(step.fits), sentence, notes)
