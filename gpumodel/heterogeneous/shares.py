"""What each kind of card does in a step on mixed GPUs, and the smaller clusters that are worth a look."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import MixedStep
from gpumodel.inputs.machines import Machines
from gpumodel.vectorized.arrays import GIB


class Cards(NamedTuple):
    """GPUs of one kind. All but `share` are of the busiest of them."""

    gpu: str
    gpus: int
    share: float  # of the step's samples, or of a pipeline's layers, on all of them together
    samples: float  # in a step
    micro_batch: float
    grad_accum: float
    layers: float
    waiting_s: float  # for slower cards, in a step
    device_gib: float
    needed_gib: float  # without PyTorch's cache
    capacity_gib: float
    fits: bool


def cards_of(step: Step) -> list[Cards]:
    """Empty if all GPUs are identical."""
    if not isinstance(step, MixedStep):
        return []
    inputs, found = step.inputs, []
    dims, all_samples = inputs.dims, sum(share.samples for share in step.shares)
    for kind, (samples, timed, held) in zip(inputs.machines.kinds, step.shares, strict=True):
        recipe, share = timed.inputs.recipe, samples / all_samples
        if step.stages:
            layers = sum(step.stages[int(rank * dims.pp // dims.gpus)].layers for rank in kind.ranks)
            share = layers * dims.pp / dims.gpus / inputs.shape.layers
        figures = (
            share,
            round(recipe.micro_batch * recipe.grad_accum, 6),
            held.inputs.recipe.micro_batch,
            recipe.grad_accum,
            held.inputs.stage_layers,
            step.schedule.busy_s - timed.schedule.busy_s,
            held.memory.device_bytes / GIB,
            held.memory.needed_bytes / GIB,
            held.capacity_bytes / GIB,
        )
        found.append(Cards._make((kind.gpu.name, len(kind.ranks), *map(float, figures), bool(held.fits))))
    return found


def rank_shares(step: MixedStep) -> list[tuple[int, int]]:
    """Each rank's samples in a step, and its micro-batches. Cards of one kind differ by at most one sample."""
    tp, found = step.inputs.dims.tp, {}
    for kind, share in zip(step.inputs.machines.kinds, step.shares, strict=True):
        least, more = divmod(round(share.samples * tp), len(kind.ranks))
        for place, rank in enumerate(kind.ranks):
            samples = least + (place < more)
            found[rank] = samples, min(samples, int(share.timed.micro_batches))
    return [found[rank] for rank in sorted(found)]


def fewer_machines(step: Step) -> Iterator[dict[str, Any]]:
    """Without the slowest cards (or the smallest, if it does not fit), without the slowest node, and the best alone."""
    if not isinstance(step, MixedStep):
        return
    machines, pp = step.inputs.machines, step.inputs.dims.pp
    speeds = {kind.gpu: 1 / one.gpu_s for kind, one in zip(machines.kinds, step.unbalanced, strict=True)}
    worst = min(speeds, key=lambda gpu: speeds[gpu] if step.fits else gpu.memory_gib)
    nodes = sorted(machines.nodes, key=lambda node: sum(speeds[gpu] * count for gpu, count in node))
    others = list(machines.nodes)
    others.remove(nodes[0])
    without = [[run for run in node if run.gpu != worst] for node in machines.nodes]
    for rest in dict.fromkeys([Machines.of(without), Machines.of(others), Machines.of(nodes[-1:])]):
        if rest and rest != machines:
            stages = pp * rest.gpus / machines.gpus  # each keeps its width
            yield {"machines": rest, **({"pp": int(stages) if stages % 1 == 0 else 1} if pp > 1 else {})}
