"""Where communication stops, or starts, setting the pace."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from gpumodel.analysis import caveats, roots, uncertainty
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.arrays import Array
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError
from gpumodel.inputs.settings import Setting
from gpumodel.reports.notes import Note

AXES = {  # what is searched, from and to
    "tokens_per_gpu": (1, 1e9),
    "grad_accum": (1, 1e6),
    "local_steps": (1, 1e5),
    "bus_gb_s": (1e-3, 1e5),
    "inter_gbps_per_node": (1e-2, 1e6),
    "nodes": (1, 4096),
}
_WHOLE = ("local_steps", "nodes")


@dataclasses.dataclass(frozen=True, repr=False)
class Crossover:
    """The break-even and its 80% range. Where there is none, `value` is None and `reason` says why.

    An end of the range is None if it lies beyond the search. For nodes, `value` is the most that still meet the goal.
    """

    scenario: Scenario
    over: str
    efficiency: float | None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    cause: str | None = None  # of there being none
    step: Step | None = dataclasses.field(default=None, compare=False)  # at `value`
    typed_notes: tuple[Note, ...] = ()

    @property
    def fits(self) -> bool | None:
        """At `value`."""
        return None if self.step is None else bool(self.step.fits)

    @property
    def micro_batch(self) -> float | None:
        """A crossover over tokens per GPU, in samples."""
        return self.value / self.scenario.seq_len if self.value and self.over == "tokens_per_gpu" else None

    @property
    def reason(self) -> str | None:
        from gpumodel.analysis.crossover_text import reason

        return reason(self)

    @property
    def verdict(self) -> str:
        from gpumodel.analysis.crossover_text import verdict

        return verdict(self)

    @property
    def notes(self) -> tuple[str, ...]:
        from gpumodel.analysis.crossover_text import notes

        return tuple(notes(self))

    def to_dict(self) -> dict[str, Any]:
        names = ("over", "value", "low", "high", "micro_batch", "reason", "fits", "verdict", "notes")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        from gpumodel.analysis.crossover_text import crossover_text

        return crossover_text(self)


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
    cluster, question = scenario.cluster, Crossover(scenario, over, efficiency)
    scenario.step_inputs()
    if over == "nodes" and cluster.machines:
        raise InputError("over: nodes adds like machines, and these are unlike. Sweep over machines instead.")
    if over != "nodes" and cluster.gpus == 1:
        return dataclasses.replace(question, cause="one_gpu")
    if over in ("inter_gbps_per_node", "local_steps") and cluster.nodes == 1:
        return dataclasses.replace(question, cause="one_node")

    values = _values(scenario, over)
    step = Step(_at(scenario, over, values, global_batch_tokens)[1])
    margins = (_margin(step, efficiency, *trial) for trial in uncertainty.scales(step).trials())
    middle, *others = (_break_even(values, margin, over) for margin in margins)
    if 0 < middle < math.inf:
        return _found(question, middle, others, global_batch_tokens)
    always_met = (middle == 0) != (over == "nodes")
    return dataclasses.replace(question, cause="always_met" if always_met else _why_never(scenario, over))


def _values(scenario: Scenario, over: str) -> Array:
    first, last = AXES[over]
    if over == "nodes":
        nodes = np.arange(first, last + 1)
        return nodes[nodes * scenario.cluster.gpus_per_node % scenario.dims.model_parallel == 0]
    values = np.geomspace(first, last, roots.POINTS)
    return np.unique(values.round()) if over in _WHOLE else values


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
        whole = scenario.global_batch if global_batch_tokens is None else global_batch_tokens / scenario.seq_len
        samples = whole / inputs.dims.replicas
        inputs = inputs.with_batch(np.minimum(samples, run.micro_batch), np.maximum(1, samples / run.micro_batch))
    return moved, inputs


def _margin(step: Step, efficiency: float | None, gpu: Array, link: Array) -> Array:
    """Positive where the goal is met."""
    free = step.scaled(gpu, 0.0)
    if efficiency is not None:
        return free.step_s / step.scaled(gpu, link).step_s - efficiency
    work_s = free.step_s - free.bubble_s
    return (work_s - link * step.communication.total(step.micro_batches).seconds) / work_s


def _break_even(values: Array, margin: Array, over: str) -> float:
    """Where the margin changes sign: 0 if that lies below all values, and infinity if above."""
    if over == "nodes":  # more of them do worse
        missed = np.flatnonzero(np.broadcast_to(margin, values.shape) < 0)
        return math.inf if missed.size == 0 else 0.0 if missed[0] == 0 else float(values[missed[0] - 1])
    found = roots.last_crossing(values, margin)
    return float(np.ceil(found)) if over in _WHOLE else found


def _why_never(scenario: Scenario, over: str) -> str:
    """Why no value meets the goal."""
    fabric = scenario.step_inputs().fabric
    if over == "inter_gbps_per_node" and fabric.bus_bytes_per_s and fabric.bus_nodes > 1:
        return "measured_network"
    return {
        "tokens_per_gpu": "activations",
        "grad_accum": "each_micro_batch",
        "local_steps": "inside_nodes",
        "bus_gb_s": "network",
        "inter_gbps_per_node": "inside_nodes",
        "nodes": "fewest_nodes",
    }[over]


def _found(question: Crossover, value: float, others: list[float], batch: float | None) -> Crossover:
    scenario, over, first = question.scenario, question.over, AXES[question.over][0]
    moves = [math.log(max(other, first) / value) for other in others]
    ends = uncertainty.range_around(value, moves)
    low, high = (None if end == math.inf else max(first, round(end) if over in _WHOLE else end) for end in ends)
    split = scenario.dims.model_parallel
    more_nodes = split // math.gcd(split, scenario.cluster.gpus_per_node)  # the fewest that tp x pp divides
    moved, inputs = _at(scenario, over, value + (over == "nodes") * more_nodes, batch)
    step = Step(inputs)
    notes = caveats.notes_of(moved, step, on_link=uncertainty.combined(*moves[2:]) >= uncertainty.combined(*moves[:2]))
    if over == "nodes":
        step = Step(_at(scenario, over, value, batch)[1])
    return dataclasses.replace(question, value=value, low=low, high=high, step=step, typed_notes=tuple(notes))
