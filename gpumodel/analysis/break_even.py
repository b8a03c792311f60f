"""Solving for the point at which communication stops, or starts, being the bottleneck."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from gpumodel.analysis import caveats, roots, uncertainty
from gpumodel.analysis.answer_text import EFFICIENT
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.settings import Setting
from gpumodel.reports.notes import Note
from gpumodel.vectorized.arrays import Array, where

AXES = {  # what is searched, from and to
    "tokens_per_gpu": (1, 1e9),
    "seq_len": (16, 1e7),
    "grad_accum": (1, 1e6),
    "local_steps": (1, 1e5),
    "bus_gb_s": (1e-3, 1e5),
    "inter_gbps_per_node": (1e-2, 1e6),
    "nodes": (1, 4096),
}
_WHOLE = ("seq_len", "local_steps", "nodes")


@dataclasses.dataclass(frozen=True, repr=False)
class BreakEven:
    """A value and its 80% range. Where there is none, `value` is None and `cause` says why.

    An end of the range is None if it lies beyond the search. For nodes, `value` is the most that still meet the goal.
    """

    scenario: Scenario
    over: str
    efficiency: float | None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    value_90: float | None = None  # the value at which scaling efficiency is 90%
    cause: str | None = None  # of there being none
    range_from_links: bool = False  # and not from the GPU's speed

    @functools.cached_property
    def step(self) -> Step | None:
        """At `value`."""
        return None if self.value is None else step_at(self.scenario, self.over, self.value)

    @functools.cached_property
    def whole_step(self) -> Step | None:
        """At the first batch past `value` that can be run."""
        if self.value is None or self.over not in ("tokens_per_gpu", "grad_accum"):
            return self.step
        whole = math.ceil(self.micro_batch or self.value)
        moved = (
            self.scenario.replace(micro_batch=whole) if self.micro_batch else self.scenario.replace(grad_accum=whole)
        )
        return step_of(moved.unchecked_inputs())

    @property
    def fits(self) -> bool | None:
        """At the first whole micro-batch past `value`."""
        return None if self.whole_step is None else bool(self.whole_step.fits)

    @property
    def micro_batch(self) -> float | None:
        """A crossover over tokens per GPU, in samples."""
        return self.value / tokens_of_sample(self.scenario) if self.value and self.over == "tokens_per_gpu" else None

    @property
    def scaling_efficiency(self) -> float | None:
        """At `value`. It is well below 1, since not all communication can be hidden behind compute."""
        return None if self.step is None else float(self.step.without_communication.step_s / self.step.schedule.step_s)

    @property
    def days(self) -> float | None:
        """How long it takes to train on `tokens` at `value`."""
        return None if self.step is None else days_of(self.scenario, self.step)

    @property
    def rdma(self) -> bool | None:
        """The transport that was held fixed while solving for the network."""
        return bool(self.scenario.step_inputs().fabric.rdma) if self.over == "inter_gbps_per_node" else None

    @functools.cached_property
    def typed_notes(self) -> tuple[Note, ...]:
        """Those of the step at `value`. For nodes they are the next count's, which is the one that misses the goal."""
        if self.value is None:
            return ()
        moved, inputs = moved_to(
            self.scenario, self.over, self.value + (self.over == "nodes") * fewest_nodes(self.scenario)
        )
        notes = caveats.notes_of(moved, step_of(inputs), self.range_from_links)
        return tuple(note for note in notes if note.topic not in ("smaller_micro_batch", "rounded_batch"))


def find(scenario: Scenario, over: str, efficiency: float | None = None) -> BreakEven:
    """Over nodes the global batch stays fixed, and over the network its transport does."""
    over = Setting(str, "", tuple(AXES)).check("over", over)
    if efficiency is not None:
        efficiency = Setting(float, "", least=0.01, most=0.999).check("efficiency", efficiency)
    if several := [*scenario.arrays(), *["efficiency"] * isinstance(efficiency, np.ndarray)]:
        raise InputError(f"{', '.join(several)}: a crossover is of one scenario. Give single values.")
    scenario.step_inputs()
    cluster = scenario.cluster
    if over == "nodes" and cluster.machines:
        raise InputError("over: nodes adds identical nodes, and these have mixed GPUs. Sweep over machines instead.")
    if over == "grad_accum" and scenario.global_batch_tokens is not None:
        raise InputError("global_batch_tokens: it sets grad_accum, which is what is solved for. Leave it out.")
    if over == "seq_len" and (scenario.model.trace or scenario.unit != "tokens" or scenario.global_batch_tokens):
        raise InputError(
            "over: seq_len needs a language model's shape, and no global_batch_tokens. Use tokens_per_gpu."
        )
    if over != "nodes" and cluster.gpus == 1:
        return BreakEven(scenario, over, efficiency, cause="one_gpu")
    if over in ("inter_gbps_per_node", "local_steps") and cluster.nodes == 1:
        return BreakEven(scenario, over, efficiency, cause="one_node")

    values = _values(scenario, over)
    step = step_at(scenario, over, values)
    margins = (_margin(step, efficiency, *trial) for trial in uncertainty.scales(step).trials())
    middle, *others = (_break_even(values, margin, over) for margin in margins)
    efficient = _break_even(values, _margin(step, EFFICIENT, 1, 1), over)
    found = BreakEven(scenario, over, efficiency, value_90=efficient if 0 < efficient < math.inf else None)
    if not 0 < middle < math.inf:
        always_met = (middle == 0) != (over == "nodes")
        return dataclasses.replace(found, cause="always_met" if always_met else _why_never(scenario, over))
    first = AXES[over][0]
    moves = [math.log(max(other, first) / middle) for other in others]
    ends = uncertainty.range_around(middle, moves)
    low, high = (None if end == math.inf else max(first, round(end) if over in _WHOLE else end) for end in ends)
    from_links = bool(uncertainty.combined(*moves[2:]) >= uncertainty.combined(*moves[:2]))
    return dataclasses.replace(found, value=middle, low=low, high=high, range_from_links=from_links)


def tokens_of_sample(scenario: Scenario) -> Array:
    """On one GPU."""
    return scenario.seq_len / scenario.dims.cp


def fewest_nodes(scenario: Scenario) -> int:
    """The smallest count of nodes that holds whole replicas."""
    dims = scenario.dims
    split = int(dims.model_parallel) * math.lcm(int(dims.cp), int(dims.expert_replicas))
    return split // math.gcd(split, scenario.cluster.gpus_per_node)


def most_nodes(scenario: Scenario) -> int:
    """The largest count of nodes at which the global batch has a sample for every replica."""
    nodes = scenario.at_fixed_batch().samples_per_replica * scenario.cluster.nodes
    return int(min(AXES["nodes"][1], round(nodes, 6)))


def _values(scenario: Scenario, over: str) -> Array:
    if over == "nodes":  # one count beyond the most, to tell whether the most is the crossover
        each = fewest_nodes(scenario)
        return np.arange(each, most_nodes(scenario) + each + 1, each)
    values = np.geomspace(*AXES[over], roots.POINTS)
    return np.unique(values.round()) if over in _WHOLE else values


def moved_to(scenario: Scenario, over: str, value: Array) -> tuple[Scenario, StepInputs]:
    """The scenario with `over` at `value`. A batch need not be whole, so only the step's inputs can hold it."""
    run, inputs = scenario.training, scenario.unchecked_inputs()
    if over == "tokens_per_gpu":
        size, accumulation = value / tokens_of_sample(scenario), run.grad_accum
        if scenario.global_batch_tokens is not None:
            accumulation = np.maximum(1, run.micro_batch * run.grad_accum / size)
        return scenario, inputs.with_batch(size, accumulation)
    if over == "grad_accum":
        return scenario, inputs.with_batch(run.micro_batch, value)
    if over == "seq_len":
        moved = scenario.replace(seq_len=value, mean_seq_len=None)
        return moved, moved.unchecked_inputs()
    if over == "nodes":
        moved = scenario.at_fixed_batch().replace(nodes=value)
        inputs = moved.unchecked_inputs()
        if scenario.cluster.nodes == 1 and scenario.given.bus_gb_s is not None:
            inputs.fabric.bus_nodes = 1  # one node's figure must not hide the network
        samples = moved.samples_per_replica
        return moved, inputs.with_batch(
            where(samples < 1, samples, inputs.recipe.micro_batch), inputs.recipe.grad_accum
        )
    transport = {"rdma": bool(inputs.fabric.rdma)} if over == "inter_gbps_per_node" else {}
    moved = scenario.replace(**{over: value}, **transport)
    return moved, moved.step_inputs()


def step_at(scenario: Scenario, over: str, value: Array) -> Step:
    """The step with `over` at `value`, which may be an array."""
    return step_of(moved_to(scenario, over, value)[1])


def _margin(step: Step, efficiency: float | None, gpu: Array, link: Array) -> Array:
    """Positive where the goal is met."""
    if efficiency is None:
        return 1 - step.comm_over_compute(gpu, link)
    return step.scaled(gpu, 0.0).step_s / step.scaled(gpu, link).step_s - efficiency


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
        "seq_len": "activations",
        "grad_accum": "each_micro_batch",
        "local_steps": "inside_nodes",
        "bus_gb_s": "network",
        "inter_gbps_per_node": "inside_nodes",
        "nodes": "fewest_nodes",
    }[over]


def days_of(scenario: Scenario, step: Step) -> float | None:
    """The step may have other nodes than the scenario."""
    return scenario.days(step.results()["tokens_per_s_per_gpu"] * step.inputs.dims.gpus / scenario.cluster.gpus)
