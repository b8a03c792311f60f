"""Where communication stops, or starts, being the bottleneck."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpumodel.analysis import caveats, roots, uncertainty
from gpumodel.analysis.answer import EFFICIENT
from gpumodel.analysis.corrections import textbook_of
from gpumodel.analysis.explain import crossover_explanation, explanation
from gpumodel.analysis.host_advice import other_hosts, other_hosts_heading
from gpumodel.analysis.scenario import DAY_S, Scenario
from gpumodel.core.arrays import GIB, Array, where
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.settings import Setting
from gpumodel.jobs.notes import job_naming, job_notes
from gpumodel.reports.notes import Naming, Note, keyword, sentences
from gpumodel.reports.words import apart, count, counted, duration, lined_up, number, wrapped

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
        return None if self.step is None else float(self.step.free.step_s / self.step.schedule.step_s)

    @property
    def days(self) -> float | None:
        """How long it takes to train on `tokens` at `value`."""
        return None if self.step is None else _days(self.scenario, self.step)

    @property
    def rdma(self) -> bool | None:
        """The transport that was held fixed while solving for the network."""
        return bool(self.scenario.step_inputs().fabric.rdma) if self.over == "inter_gbps_per_node" else None

    @functools.cached_property
    def typed_notes(self) -> tuple[Note, ...]:
        """Those of the step at `value`. For nodes they are the next count's, which is the one that misses the goal."""
        if self.value is None:
            return ()
        moved, inputs = _at(
            self.scenario, self.over, self.value + (self.over == "nodes") * _fewest_nodes(self.scenario)
        )
        notes = caveats.notes_of(moved, step_of(inputs), self.range_from_links)
        return tuple(note for note in notes if note.topic not in ("smaller_micro_batch", "rounded_batch"))

    @property
    def reason(self) -> str | None:
        return reason(self)

    @property
    def verdict(self) -> str:
        return verdict(self)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(_notes(self, keyword))

    def explain(self) -> str:
        """The textbook's crossover with its numbers put in, and the corrections that lead from it to `value`."""
        asked = step_of(self.scenario.step_inputs())
        if self.step is None or self.value is None:
            return explanation(self.scenario, asked)
        moved = _at(self.scenario, self.over, self.value)[0]
        in_tokens = self.over == "tokens_per_gpu" and self.efficiency is None and textbook_of(asked).compute_s > 0
        return crossover_explanation(moved, asked, self.step, self.value if in_tokens else None)

    def to_dict(self) -> dict[str, Any]:
        names = ["over", "value", "low", "high", "micro_batch", "scaling_efficiency", "value_90"]
        names += ["days"] * (self.scenario.tokens is not None) + ["rdma"] * (self.rdma is not None)
        return {name: getattr(self, name) for name in (*names, "reason", "fits", "verdict", "notes")}

    def __repr__(self) -> str:
        return crossover_text(self)


def solve(scenario: Scenario, over: str, efficiency: float | None = None) -> Crossover:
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
        return Crossover(scenario, over, efficiency, cause="one_gpu")
    if over in ("inter_gbps_per_node", "local_steps") and cluster.nodes == 1:
        return Crossover(scenario, over, efficiency, cause="one_node")

    values = _values(scenario, over)
    step = step_at(scenario, over, values)
    margins = (_margin(step, efficiency, *trial) for trial in uncertainty.scales(step).trials())
    middle, *others = (_break_even(values, margin, over) for margin in margins)
    efficient = _break_even(values, _margin(step, EFFICIENT, 1, 1), over)
    found = Crossover(scenario, over, efficiency, value_90=efficient if 0 < efficient < math.inf else None)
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


def _fewest_nodes(scenario: Scenario) -> int:
    """The smallest count of nodes that holds whole replicas."""
    dims = scenario.dims
    split = int(dims.model_parallel) * math.lcm(int(dims.cp), int(dims.expert_replicas))
    return split // math.gcd(split, scenario.cluster.gpus_per_node)


def _most_nodes(scenario: Scenario) -> int:
    """The largest count of nodes at which the global batch has a sample for every replica."""
    nodes = scenario.at_fixed_batch().samples_per_replica * scenario.cluster.nodes
    return int(min(AXES["nodes"][1], round(nodes, 6)))


def _values(scenario: Scenario, over: str) -> Array:
    if over == "nodes":  # one count beyond the most, to tell whether the most is the crossover
        each = _fewest_nodes(scenario)
        return np.arange(each, _most_nodes(scenario) + each + 1, each)
    values = np.geomspace(*AXES[over], roots.POINTS)
    return np.unique(values.round()) if over in _WHOLE else values


def _at(scenario: Scenario, over: str, value: Array) -> tuple[Scenario, StepInputs]:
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
    return step_of(_at(scenario, over, value)[1])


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


def _days(scenario: Scenario, step: Step) -> float | None:
    rate = step.results()["tokens_per_s_per_gpu"] * step.inputs.dims.gpus
    return None if scenario.tokens is None else float(scenario.tokens / rate / DAY_S)


def _goal(found: Crossover) -> str:
    return "communication-bound" if found.efficiency is None else f"below {found.efficiency:.0%} scaling efficiency"


def _amount(found: Crossover, value: float) -> str:
    """A value of the axis, with its unit. A sample without a length counts as one token."""
    unit = "sample" if found.scenario.seq_len == 1 else "token"
    return {
        "tokens_per_gpu": f"{counted(value, unit)} per GPU per micro-batch",
        "seq_len": f"{counted(value, 'token')} per sample",
        "grad_accum": f"{counted(value, 'micro-batch', 'micro-batches')} per step",
        "local_steps": f"{counted(value, 'step')} between the nodes' exchanges",
        "bus_gb_s": f"{number(value)} GB/s of bus bandwidth",
        "inter_gbps_per_node": f"{number(value)} Gbit/s per node over {'RDMA' if found.rdma else 'TCP'}",
        "nodes": counted(value, "node"),
    }[found.over]


def reason(found: Crossover, naming: Naming = keyword) -> str | None:
    if found.cause is None:
        return None
    scenario, goal, (first, last) = found.scenario, _goal(found), AXES[found.over]
    span = f"from {first:g} to {_amount(found, last)}"
    if found.over == "nodes" and _most_nodes(scenario) < last:
        span = f"up to {_amount(found, _most_nodes(scenario))}, which is as far as its global batch can be split. "
        span += f"Give a larger one as {naming('global_batch_tokens', None)}"
    sharding, stays = scenario.step_inputs().sharding, f"The job stays {goal} {span}:"
    split = " with ".join(name for name in ("tp", "pp", "ep", "cp") if getattr(scenario.training, name) > 1)
    sender = scenario.training.strategy if sharding.syncs_each_micro_batch or sharding.shards_weights else split
    longer = f" Longer samples do help: ask with {naming('over', 'seq_len')}." * (
        scenario.training.cp > 1 and found.over != "seq_len"
    )
    return {
        "one_gpu": "One GPU sends nothing.",
        "one_node": f"One node uses no network. Give {naming('nodes', 2)} or more.",
        "always_met": f"The job is never {goal}, {span}.",
        "fewest_nodes": f"The job is {goal} even on the fewest nodes.",
        "measured_network": "The measured bus crosses the present network, so it cannot tell what a faster one would "
        f"give. Ask again without {naming('bus_gb_s', None)} or the rig.",
        "activations": f"{stays} the activations that {split or 'the job'} sends grow with the batch.{longer}",
        "each_micro_batch": f"{stays} {sender} communicates in every micro-batch, so accumulation does not help.",
        "network": f"{stays} the network or latency is the bottleneck.",
        "inside_nodes": f"{stays} the link inside each node, or latency, is the bottleneck.",
    }[found.cause]


def range_words(found: Crossover, each: float = 1) -> str:
    """In units of `each`."""
    low, high = ("no bound" if end is None else number(end / each) for end in (found.low, found.high))
    return f"80% range {low} to {high}"


def _accumulation(found: Crossover) -> float | None:
    """The micro-batches per step that meet the same goal and fit, if gradients are sent only after the last one."""
    scenario = found.scenario
    if scenario.global_batch_tokens is not None or scenario.step_inputs().sharding.syncs_each_micro_batch:
        return None
    accumulated = solve(scenario, "grad_accum", found.efficiency)
    return accumulated.value if accumulated.fits else None


def _fit_words(found: Crossover, step: Step, naming: Naming) -> str:
    memory = "{} of {} GiB".format(*apart(step.memory.device_bytes / GIB, step.capacity_bytes / GIB))
    fits = "does not fit" if not found.fits else "may not fit" if uncertainty.may_not_fit(step) else "fits"
    if found.micro_batch is None:
        return f"There it {fits}: {memory}."
    scenario = found.scenario
    whole = job_naming(scenario.job, naming)("micro_batch", math.ceil(found.micro_batch))
    samples = f"{counted(found.micro_batch, 'sample')} of {scenario.seq_len:.0f}, so it takes " * (scenario.seq_len > 1)
    words = f"That is {samples}{whole} or more, which {fits}: {memory}."
    if (
        scenario.global_batch_tokens is not None
        and found.micro_batch > scenario.global_batch / scenario.dims.data_parallel
    ):
        words += " It is also more than the global batch gives each GPU."
    elif not found.fits and (steps := _accumulation(found)):
        accumulated = job_naming(scenario.job, naming)("grad_accum", math.ceil(steps))
        words += f" Accumulating gets there too, with no larger micro-batch: {accumulated} or more."
    return words


def _there(found: Crossover) -> str:
    return f"On {_amount(found, found.value or 0)}" if found.over == "nodes" else "At the crossover"


def _efficiency_words(found: Crossover) -> Iterator[str]:
    """Communication costs much before it is the bottleneck."""
    if found.efficiency is None and found.scaling_efficiency is not None:
        yield f"{_there(found)}, scaling efficiency is {found.scaling_efficiency:.0%}."
    if found.efficiency == EFFICIENT:
        return
    if found.over == "nodes" and found.value_90 == _fewest_nodes(found.scenario):
        yield f"Efficiency is below {EFFICIENT:.0%} from {_amount(found, 2 * found.value_90)} on."
    elif found.value_90 is not None:
        reach = f"stays above {EFFICIENT:.0%} up to" if found.over == "nodes" else f"reaches {EFFICIENT:.0%} at"
        yield f"Efficiency {reach} {_amount(found, found.value_90)}."
    elif found.scaling_efficiency is not None and found.scaling_efficiency < EFFICIENT:
        even = "even on the fewest nodes" if found.over == "nodes" else "however far this goes"
        yield f"Efficiency stays below {EFFICIENT:.0%} {even}."


def _other_transport(found: Crossover, naming: Naming) -> str:
    """Where the user has not said which transport the network has."""
    if found.rdma is None or found.scenario.cluster.rdma is not None or found.scenario.cluster.nodes == 1:
        return ""
    other = solve(found.scenario.replace(rdma=not found.rdma), found.over, found.efficiency)
    return f"With {naming('rdma', other.rdma)} it needs {_amount(other, other.value)}." if other.value else ""


def verdict(found: Crossover, naming: Naming = keyword) -> str:
    if found.value is None or found.whole_step is None:
        said = [f"No crossover. {reason(found, naming)}", _other_transport(found, naming)]
    else:
        side = "above" if found.over == "nodes" else "under"
        said = [f"The job is {_goal(found)} {side} {_amount(found, found.value)} ({range_words(found)})."]
        said += [_other_transport(found, naming), _fit_words(found, found.whole_step, naming)]
    said += _efficiency_words(found)
    if found.days is not None:
        said.append(f"{_there(found)}, {count(found.scenario.tokens)} tokens take {duration(found.days * DAY_S)}.")
    return " ".join(filter(None, said))


def _notes(found: Crossover, naming: Naming) -> list[str]:
    notes = (note for note in found.typed_notes if note.kind != "detail")
    return [*sentences(notes, naming), *job_notes(found.scenario, naming)]


def _nodes_table(found: Crossover) -> str:
    """The speed-up as nodes are doubled, to a little past the crossover."""
    scenario, each = found.scenario, _fewest_nodes(found.scenario)
    last = min(_most_nodes(scenario), max(4 * each, 2 * (found.value or 16)))
    counts = {each * 2**power for power in range(13)} | {found.value or each, (found.value or 0) + each}
    steps = {int(nodes): step_at(scenario, "nodes", nodes) for nodes in sorted(counts) if nodes <= last}
    timed = scenario.tokens is not None
    rows = [["", "nodes", "speed-up", "efficiency", f"{scenario.unit}/s in total", *["time"] * timed, ""]]
    for nodes, step in steps.items():
        results, speed_up = step.results(), uncertainty.cluster_rate(step) / uncertainty.cluster_rate(steps[each])
        rate = results[f"{scenario.unit}_per_s_per_gpu"] * step.inputs.dims.gpus
        remarks = ["communication-bound"] * bool(step.communication_bound) + ["does not fit"] * (not step.fits)
        row = ["", str(nodes), f"{speed_up:.2f}x", f"{results['scaling_efficiency']:.0%}", number(rate)]
        rows.append([*row, *[duration(DAY_S * (_days(scenario, step) or 0))] * timed, ", ".join(remarks)])
    batch = f"{count(scenario.at_fixed_batch().global_batch_tokens)} tokens"
    if scenario.unit != "tokens":
        batch = counted(scenario.global_batch, "sample")
    return f"At a global batch of {batch}:\n{lined_up(rows)}" if len(steps) > 1 else ""


def _on_other_hosts(found: Crossover, naming: Naming) -> str:
    """The same crossover on typical machines, if it depends on one that was not named."""
    if found.over == "bus_gb_s":
        return ""
    rows, values = [], set()
    hosts = other_hosts(found.scenario, step_of(found.scenario.step_inputs()))
    for host in hosts:
        there = solve(found.scenario.replace(**host.settings), found.over, found.efficiency)
        without = f"never {_goal(there)}" if there.cause == "always_met" else "no crossover"
        amount = without if there.value is None else _amount(there, there.value)
        rows.append(("", amount + ", which does not fit" * (there.fits is False), *host.words(naming)))
        values.add(there.value)
    return f"{wrapped(other_hosts_heading(hosts))}\n{lined_up(rows)}" if len(values) > 1 else ""


def crossover_text(found: Crossover, naming: Naming = keyword) -> str:
    table = _nodes_table(found) if found.over == "nodes" else ""
    notes = "\n".join(wrapped(text, "  ") for text in _notes(found, naming))
    return "\n\n".join(filter(None, [wrapped(verdict(found, naming)), table, _on_other_hosts(found, naming), notes]))
