"""Unlike machines in words: what each kind of card does, and whether the slowest earns its place."""

from __future__ import annotations

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.uncertainty import LEAST_LEAD, cluster_rate, surely_faster
from gpumodel.core.step import Step
from gpumodel.inputs.cluster import Cluster
from gpumodel.reports.words import duration, gain, number


def cluster_words(cluster: Cluster) -> str:
    nodes = f"{cluster.nodes} nodes of " if cluster.nodes > 1 else ""
    return str(cluster.machines or f"{nodes}{cluster.gpus_per_node} x {cluster.gpu.name}")


def share_rows(answer: Estimate, memory_as: str = "device_gib") -> list[list[str]]:
    """A heading, and a row for each kind of card. Empty for like machines."""
    piped = answer.scenario.training.pp > 1
    rows = [
        ["cards", "share of the layers" if piped else "share of the batch", "each waits for slower cards", "memory"]
    ]
    for cards in answer.cards:
        each = f"up to {cards.layers:g} a card" if piped else f"{cards.micro_batch:g} x {cards.grad_accum:g} a card"
        idle = cards.waiting_s / answer.step_time_s
        memory = f"{number(getattr(cards, memory_as))} of {number(cards.capacity_gib)} GiB"
        memory += ", too much" * (not cards.fits)
        waits = f"{duration(cards.waiting_s)} ({idle:.0%} of the step)" if idle >= 0.005 else "no"
        rows.append([f"{cards.gpus} x {cards.gpu}", f"{cards.share:.0%} ({each})", waits, memory])
    return rows if answer.cards else []


def without_words(joined: Step, fewer: Step, left: Cluster) -> str:
    """Whether the job is faster on the cards that are `left` than on all of them."""
    rest, ratio = f"{cluster_words(left)} alone", cluster_rate(fewer) / cluster_rate(joined)
    if not fewer.fits:
        return f"It would not fit on {rest}, as it is set up." if joined.fits else ""
    if not joined.fits:
        return f"It would fit on {rest}."
    unsure = "" if surely_faster(fewer, joined) or surely_faster(joined, fewer) else ", which is within the uncertainty"
    if ratio >= LEAST_LEAD:
        return f"Faster without the slowest: {rest} would give {gain(ratio)} in all{unsure}."
    if ratio * LEAST_LEAD > 1:
        return f"The slowest cards add nothing: {rest} would be as fast."
    return f"Slower without the slowest: {rest} would give {ratio:.0%} of this throughput{unsure}."


def without_slowest(answer: Estimate) -> str:
    """Each card that is left keeps the mean card's batch."""
    fewer = answer.without_slowest
    return without_words(answer.step, fewer.step, fewer.scenario.cluster) if fewer else ""
