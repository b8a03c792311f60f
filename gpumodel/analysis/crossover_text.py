"""A crossover in words."""

from __future__ import annotations

import math

from gpumodel.analysis.crossover import AXES, Crossover
from gpumodel.core.arrays import GIB
from gpumodel.jobs.job_text import job_naming, job_notes
from gpumodel.reports.naming import Naming, keyword
from gpumodel.reports.notes import sentences
from gpumodel.reports.words import number, wrapped

UNITS = {
    "tokens_per_gpu": "tokens per GPU in a micro-batch",
    "grad_accum": "micro-batches a step",
    "local_steps": "steps between the machines' exchanges",
    "bus_gb_s": "GB/s of bus bandwidth",
    "inter_gbps_per_node": "Gbit/s a node",
    "nodes": "nodes",
}
_STAYS = "The job stays {goal} {span}: "
_REASONS = {
    "one_gpu": "One GPU sends nothing.",
    "one_node": "One node uses no network. Give {two_nodes} or more.",
    "always_met": "The job is never {goal}, {span}.",
    "fewest_nodes": "The job is {goal} even on the fewest nodes.",
    "measured_network": "The measured bus crosses the present network, so it cannot tell what a faster one would "
    "give. Ask again without {bus} or the rig.",
    "activations": _STAYS + "the activations that tp and pp send grow with the batch.",
    "each_micro_batch": _STAYS + "{sender} sends on every micro-batch, so accumulation does not rescue it.",
    "network": _STAYS + "the network or the links' latency sets the pace.",
    "inside_nodes": _STAYS + "the link inside each node, or latency, sets the pace.",
}


def _goal(found: Crossover) -> str:
    return "communication-bound" if found.efficiency is None else f"below {found.efficiency:.0%} scaling efficiency"


def _unit(found: Crossover) -> str:
    """A sample without a length counts as one token."""
    return UNITS[found.over].replace("tokens", "samples" if found.scenario.seq_len == 1 else "tokens")


def reason(found: Crossover, naming: Naming = keyword) -> str | None:
    if found.cause is None:
        return None
    (first, last), run = AXES[found.over], found.scenario.training
    sharding = found.scenario.step_inputs().sharding
    return _REASONS[found.cause].format(
        goal=_goal(found),
        span=f"from {first:g} to {last:,.0f} {_unit(found)}",
        sender=run.strategy if sharding.syncs_each_micro_batch or sharding.shards_weights else "tp or pp",
        two_nodes=naming("nodes", 2),
        bus=naming("bus_gb_s", None),
    )


def range_words(found: Crossover, each: float = 1) -> str:
    """In units of `each`."""
    low, high = ("no bound" if end is None else number(end / each) for end in (found.low, found.high))
    return f"80% range {low} to {high}"


def verdict(found: Crossover, naming: Naming = keyword) -> str:
    if found.value is None or found.step is None:
        return f"No crossover. {reason(found, naming)}"
    side, step = "above" if found.over == "nodes" else "under", found.step
    words = f"The job is {_goal(found)} {side} {number(found.value)} {_unit(found)} ({range_words(found)})."
    if found.micro_batch is not None:
        length = found.scenario.seq_len
        words += " That is " + (f"{number(found.micro_batch)} samples of {length:.0f}: " if length > 1 else "")
        words += f"{job_naming(found.scenario.job, naming)('micro_batch', math.ceil(found.micro_batch))} or more."
    needs, has = number(step.memory.device_bytes / GIB), number(step.capacity_bytes / GIB)
    return f"{words} At the crossover it {'fits' if found.fits else 'does not fit'}: {needs} of {has} GiB."


def notes(found: Crossover, naming: Naming = keyword) -> list[str]:
    return [*sentences(found.typed_notes, naming), *job_notes(found.scenario, naming)]


def crossover_text(found: Crossover, naming: Naming = keyword) -> str:
    lines = (wrapped(text, "  ") for text in notes(found, naming))
    return "\n".join([wrapped(verdict(found, naming)), "", *lines]).rstrip()
