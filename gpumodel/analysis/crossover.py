"""What `crossover` returns: a break-even, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from gpumodel.analysis import uncertainty
from gpumodel.analysis.answer_text import EFFICIENT
from gpumodel.analysis.break_even import (
    AXES,
    BreakEven,
    days_of,
    fewest_nodes,
    find,
    most_nodes,
    moved_to,
    step_at,
    tokens_of_sample,
)
from gpumodel.analysis.corrections import textbook_of
from gpumodel.analysis.explain import crossover_explanation, explanation
from gpumodel.analysis.host_advice import other_hosts, other_hosts_heading
from gpumodel.analysis.scenario import DAY_S, Scenario
from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import step_of
from gpumodel.jobs.notes import job_naming, job_notes
from gpumodel.reports.notes import Naming, keyword, sentences
from gpumodel.reports.words import apart, count, counted, duration, lined_up, number, wrapped
from gpumodel.vectorized.arrays import GIB


class Crossover(BreakEven):
    """The break-even and its 80% range. Where there is none, `value` is None and `reason` says why."""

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
        moved = moved_to(self.scenario, self.over, self.value)[0]
        in_tokens = self.over == "tokens_per_gpu" and self.efficiency is None and textbook_of(asked).compute_s > 0
        return crossover_explanation(moved, asked, self.step, in_tokens)

    def to_dict(self) -> dict[str, Any]:
        names = ["over", "value", "low", "high", "micro_batch", "scaling_efficiency", "value_90"]
        names += ["days"] * (self.scenario.tokens is not None) + ["rdma"] * (self.rdma is not None)
        return {name: getattr(self, name) for name in (*names, "reason", "fits", "verdict", "notes")}

    def __repr__(self) -> str:
        return crossover_text(self)


def solve(scenario: Scenario, over: str, efficiency: float | None = None) -> Crossover:
    return Crossover(**vars(find(scenario, over, efficiency)))


def _goal(found: Crossover) -> str:
    return "communication-bound" if found.efficiency is None else f"below {found.efficiency:.0%} scaling efficiency"


def _each(found: Crossover) -> float:
    """How much of the axis is spoken of as one. A batch of images is counted in samples, and not in tokens."""
    in_samples = found.over == "tokens_per_gpu" and found.scenario.unit != "tokens"
    return float(tokens_of_sample(found.scenario)) if in_samples else 1.0


def _amount(found: Crossover, value: float) -> str:
    """A value of the axis, with its unit."""
    unit, each = "token" if found.scenario.unit == "tokens" else "sample", _each(found)
    return {
        "tokens_per_gpu": f"{counted(value / each, unit)} per GPU per micro-batch",
        "seq_len": f"{counted(value, 'token')} per sample",
        "grad_accum": f"{counted(value, 'micro-batch', 'micro-batches')} per step",
        "local_steps": f"{counted(value, 'step')} between the nodes' exchanges",
        "bus_gb_s": f"{number(value)} GB/s of bus bandwidth",
        "inter_gbps_per_node": f"{number(value)} Gbit/s per node over {'RDMA' if found.rdma else 'TCP'}",
        "nodes": counted(value, "node"),
    }[found.over]


def _floor_words(found: Crossover) -> str:
    """Why even the smallest batch is not communication-bound, although the textbook always finds a crossover."""
    if found.over != "tokens_per_gpu" or found.efficiency is not None:
        return ""
    step = step_at(found.scenario, found.over, AXES[found.over][0])
    return (
        f" Even with the smallest batch, launching kernels, reading weights and the optimizer take "
        f"{duration(step.compute_time_s)}, and communication only {duration(step.comm_s)}."
    )


def reason(found: Crossover, naming: Naming = keyword) -> str | None:
    if found.cause is None:
        return None
    scenario, goal, (first, last) = found.scenario, _goal(found), AXES[found.over]
    span = f"from {number(first / _each(found))} to {_amount(found, last)}"
    if found.over == "nodes" and most_nodes(scenario) < last:
        span = f"up to {_amount(found, most_nodes(scenario))}, which is as far as its global batch can be split. "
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
        "always_met": f"The job is never {goal}, {span}.{_floor_words(found)}",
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
    samples = f"{counted(found.micro_batch, 'sample')} of {scenario.seq_len:.0f}, so it takes "
    samples *= scenario.unit == "tokens"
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
    if found.over == "nodes" and found.value_90 == fewest_nodes(found.scenario):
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


def _by_length(found: Crossover, naming: Naming) -> str:
    """Under context parallelism a fraction of a sample is not a shorter sample, which has less attention per token."""
    scenario = found.scenario
    if found.over != "tokens_per_gpu" or scenario.training.cp == 1 or scenario.global_batch_tokens is not None:
        return ""
    length = solve(scenario, "seq_len", found.efficiency)
    if length.value is None:
        return ""
    amount = f"{_goal(found)} under {_amount(length, length.value)}"
    return f"That holds at this length only. As the length changes, it is {amount} ({naming('over', 'seq_len')})."


def verdict(found: Crossover, naming: Naming = keyword) -> str:
    if found.value is None or found.whole_step is None:
        said = [f"No crossover. {reason(found, naming)}", _other_transport(found, naming)]
    else:
        side = "above" if found.over == "nodes" else "under"
        said = [f"The job is {_goal(found)} {side} {_amount(found, found.value)} ({range_words(found, _each(found))})."]
        said += [_other_transport(found, naming), _fit_words(found, found.whole_step, naming)]
        said.append(_by_length(found, naming))
    said += _efficiency_words(found)
    if found.days is not None:
        said.append(f"{_there(found)}, {count(found.scenario.tokens)} tokens take {duration(found.days * DAY_S)}.")
    return " ".join(filter(None, said))


def _notes(found: Crossover, naming: Naming) -> list[str]:
    notes = (note for note in found.typed_notes if note.kind != "detail")
    return [*sentences(notes, naming), *job_notes(found.scenario, naming)]


def _nodes_table(found: Crossover) -> str:
    """The speed-up as nodes are doubled, to a little past the crossover."""
    scenario, each = found.scenario, fewest_nodes(found.scenario)
    last = min(most_nodes(scenario), max(4 * each, 2 * (found.value or 16)))
    counts = {each * 2**power for power in range(13)} | {found.value or each, (found.value or 0) + each}
    steps = {int(nodes): step_at(scenario, "nodes", nodes) for nodes in sorted(counts) if nodes <= last}
    timed = scenario.tokens is not None
    rows = [["", "nodes", "speed-up", "efficiency", f"{scenario.unit}/s in total", *["time"] * timed, ""]]
    for nodes, step in steps.items():
        results, speed_up = step.results(), uncertainty.cluster_rate(step) / uncertainty.cluster_rate(steps[each])
        rate = results[f"{scenario.unit}_per_s_per_gpu"] * step.inputs.dims.gpus
        remarks = ["communication-bound"] * bool(step.communication_bound) + ["does not fit"] * (not step.fits)
        row = ["", str(nodes), f"{speed_up:.2f}x", f"{results['scaling_efficiency']:.0%}", number(rate)]
        rows.append([*row, *[duration(DAY_S * (days_of(scenario, step) or 0))] * timed, ", ".join(remarks)])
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
        if there.cause in ("activations", "each_micro_batch", "network", "inside_nodes", "fewest_nodes"):
            without = f"always {_goal(there)}"
        amount = without if there.value is None else _amount(there, there.value)
        rows.append(("", amount + ", which does not fit" * (there.fits is False), *host.words(naming)))
        values.add(there.value or without)
    return f"{wrapped(other_hosts_heading(hosts))}\n{lined_up(rows)}" if len(values) > 1 else ""


def crossover_text(found: Crossover, naming: Naming = keyword) -> str:
    table = _nodes_table(found) if found.over == "nodes" else ""
    notes = "\n".join(wrapped(text, "  ") for text in _notes(found, naming))
    return "\n\n".join(filter(None, [wrapped(verdict(found, naming)), table, _on_other_hosts(found, naming), notes]))
