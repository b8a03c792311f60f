"""Unlike machines in words: what each kind of card does, and whether the slowest earns its place."""

from __future__ import annotations

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.uncertainty import LEAST_LEAD, surely_faster
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.reports.words import duration, gain, number


def cluster_words(cluster: Cluster) -> str:
    nodes = f"{cluster.nodes} nodes of " if cluster.nodes > 1 else ""
    return str(cluster.machines or f"{nodes}{cluster.gpus_per_node} x {cluster.gpu.name}")


def share_rows(answer: Estimate) -> list[list[str]]:
    """A heading, and a row for each kind of card. Empty for like machines."""
    piped = answer._scenario.training.pp > 1
    rows = [
        ["cards", "share of the layers" if piped else "share of the batch", "each waits for slower cards", "memory"]
    ]
    for cards in answer.cards:
        each = f"up to {cards.layers:g} a card" if piped else f"{cards.micro_batch:g} x {cards.grad_accum:g} a card"
        idle = cards.waiting_s / answer.step_time_s
        memory = f"{number(cards.device_gib)} of {number(cards.capacity_gib)} GiB" + ", too much" * (not cards.fits)
        waits = f"{duration(cards.waiting_s)} ({idle:.0%} of the step)" if idle >= 0.005 else "no"
        rows.append([f"{cards.gpus} x {cards.gpu}", f"{cards.share:.0%} ({each})", waits, memory])
    return rows if answer.cards else []


def without_words(answer: Estimate) -> str:
    """Whether fewer machines would be faster, each card with the batch that it has on average."""
    fewer = answer.without_slowest
    if fewer is None:
        return ""
    rest = f"{cluster_words(fewer.scenario.cluster)} alone"
    if not fewer.step.fits:
        return f"It would not fit on {rest}, as it is set up." if answer.fits else ""
    if not answer.fits:
        return f"It would fit on {rest}."
    sure = surely_faster(fewer.step, answer._step) or surely_faster(answer._step, fewer.step)
    unsure = "" if sure else ", which is within the uncertainty"
    if fewer.gain >= LEAST_LEAD:
        return f"Faster without the slowest: {rest} would give {gain(fewer.gain)} in all{unsure}."
    if fewer.gain * LEAST_LEAD > 1:
        return f"The slowest cards add nothing: {rest} would be as fast."
    return f"Slower without the slowest: {rest} would give {fewer.gain:.0%} of this throughput{unsure}."
