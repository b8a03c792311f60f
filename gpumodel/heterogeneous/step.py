"""Mixed GPUs: each kind of card gets an ordinary step, and all wait for the slowest."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpumodel.core.constants import Constants
from gpumodel.core.kernels import KernelTimes
from gpumodel.core.memory import Memory
from gpumodel.core.recipe import ParallelDims
from gpumodel.core.roofline import Device
from gpumodel.core.schedule import Schedule
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.strategies import Communication, communication_of
from gpumodel.heterogeneous.partition import Worker, partition, unstacked
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.machines import Kind, Machines
from gpumodel.vectorized.arrays import Array, anywhere, ceil, least_of, maximum, minimum, most_of, where
from gpumodel.vectorized.tables import picked


@dataclasses.dataclass(kw_only=True)
class MixedInputs(StepInputs):
    """The job as it was given. Its batch is the average card's, and its fabric has the slowest links."""

    machines: Machines
    devices: list[Device]  # one for each of machines.kinds
    balanced: bool  # faster cards take more samples, or more layers
    in_nodes: bool  # each node is a group of its own, as under HSDP and local steps
    whole: bool = (
        True  # False on a curve of batch sizes, where samples may be split and balancing ignores communication
    )

    def with_batch(self, micro_batch: Array, grad_accum: Array) -> StepInputs:
        return StepInputs.with_batch(dataclasses.replace(self, whole=False), micro_batch, grad_accum)

    @property
    def by_count(self) -> Array:
        """Whether cards may run different numbers of micro-batches. Not if they communicate in each one."""
        meet = maximum(self.sharding.shards_weights, self.sharding.syncs_each_micro_batch)
        return where(meet, False, self.recipe.grad_accum > 1)

    def of_kind(self, index: int) -> StepInputs:
        """The same job if all cards were of one kind."""
        recipe, fabric, size = self.recipe, self.fabric, self.machines.kinds[index].gpus_per_node
        if anywhere(self.in_nodes) and size != fabric.gpus_per_node:
            own = ParallelDims.of(size, fabric.nodes, self.dims.tp, self.dims.pp, hybrid=True)
            recipe = dataclasses.replace(recipe, dims=picked(self.in_nodes, [self.dims, own]))
            fabric = dataclasses.replace(fabric, gpus_per_node=where(self.in_nodes, size, fabric.gpus_per_node))
        card = self.devices[index]
        return StepInputs(
            self.shape, recipe, self.sharding, card, fabric, self.factors, self.uncertainty, self.workload
        )


class Share(NamedTuple):
    """What one kind of card does in a step."""

    samples: Array  # on all its cards together
    timed: Step  # of its busiest card
    held: Step  # the same, at its largest micro-batch and with whole layers, for its memory


class PipelineStage(NamedTuple):
    layers: Array
    loads: list[Array]  # for each kind, this stage's work over that of the kind's fullest stage; 0 if it is not here


class _KindStep(Step):
    """The step of one kind of card. What it sends does not depend on the card, so it may take that from another."""

    def __init__(self, inputs: StepInputs, constants: Constants, sends_as: Step | None = None) -> None:
        super().__init__(inputs, constants)
        self._sends_as = sends_as

    @functools.cached_property
    def communication(self) -> Communication:
        return self._sends_as.communication if self._sends_as else communication_of(self.inputs, self.constants)


def _at_batch(step: Step, micro_batch: Array, grad_accum: Array) -> Step:
    """The same card at another batch. It keeps the operators and the communication that this does not change."""
    old = step.inputs
    resized, recounted = anywhere(micro_batch != old.recipe.micro_batch), anywhere(grad_accum != old.recipe.grad_accum)
    if not resized and not recounted:
        return step
    inputs = old.with_batch(micro_batch, grad_accum)
    if not resized:
        inputs.workload.ops = old.ops
    sends_activations = anywhere(old.dims.gpus_per_sample * old.dims.ep > 1)
    return _KindStep(inputs, step.constants, None if recounted or sends_activations else step)


def _with_layers(step: Step, layers: Array) -> Step:
    """As if every stage had so many layers."""
    inputs, shape = step.inputs, step.inputs.shape
    layer_params = shape.layer_params * layers * inputs.dims.pp / shape.layers
    params = shape.params - shape.layer_params + layer_params
    deeper = dataclasses.replace(shape, layers=layers * inputs.dims.pp, layer_params=layer_params, params=params)
    changed = dataclasses.replace(inputs, shape=deeper)
    changed.workload.ops = inputs.ops  # those of one layer
    return Step(changed, step.constants)


def _rooms(steps: Sequence[Step], units: Array, with_units: Callable[[Step, Array], Step]) -> list[Array]:
    """The most samples or layers that fit on each kind of card. Each phase of a step grows in a straight line."""
    rooms, lines = [], dict[tuple[int, bool], list[Memory]]()
    for step in steps:
        inputs, constants = step.inputs, step.constants
        if (key := (id(inputs.recipe), anywhere(inputs.device.shared_memory))) not in lines:  # else they hold the same
            lines[key] = [with_units(step, units + more).memory for more in (0, 1)]
        one, two = lines[key]
        most = one.allocated_bytes + (step.capacity_bytes - one.needed_bytes) / (1 + constants.allocator_slack)
        sizes = zip(map(sum, one.phases.values()), map(sum, two.phases.values()), strict=True)
        rooms.append(least_of(units + (most - first) / maximum(1, second - first) for first, second in sizes))
    return rooms


def _passes_s(step: Step) -> Array:
    """One micro-batch. Launches are a floor that more samples do not raise, so they are left out."""
    return step.kernels.forward_s + step.kernels.backward_s


def _once_a_step_s(step: Step) -> Array:
    """The optimizer and the wait for gradients, which also grow with a stage's layers."""
    return step.schedule.busy_s - step.micro_batches * (step.schedule.forward_s + step.schedule.backward_s)


def _work_s(step: Step) -> Array:
    return maximum(step.gpu_s, step.host_s)


def _largest(values: Sequence[Array]) -> Array:
    """The index of the largest."""
    if any(isinstance(value, np.ndarray) for value in values):
        return np.argmax(np.broadcast_arrays(*values), axis=0)
    return values.index(max(values))


class MixedStep(Step):
    """It reads like any step. Its parts are those of the slowest kind of card, and its memory the fullest's."""

    inputs: MixedInputs

    @functools.cached_property
    def unbalanced(self) -> list[Step]:
        """For each of machines.kinds, its step if every card took an equal share."""
        first, *others = map(self.inputs.of_kind, range(len(self._kinds)))
        step = Step(first, self.constants)
        return [step, *(_KindStep(one, self.constants, step if one.fabric is first.fabric else None) for one in others)]

    @functools.cached_property
    def _sample_rooms(self) -> list[Array]:
        """For each of machines.kinds, the largest micro-batch that fits."""
        recipe = self.inputs.recipe
        return _rooms(self.unbalanced, recipe.micro_batch, lambda step, size: _at_batch(step, size, recipe.grad_accum))

    @functools.cached_property
    def _partition(self) -> tuple[list[Share], list[PipelineStage]]:
        inputs, each = self.inputs, self.samples_per_gpu
        shares = [
            Share(each * len(kind.ranks), one, one) for kind, one in zip(self._kinds, self.unbalanced, strict=True)
        ]
        pipelined, stages = inputs.dims.pp > 1, list[PipelineStage]()
        by_samples = where(pipelined, False, inputs.balanced)
        if anywhere(by_samples):
            shares = self._either(by_samples, shares, self._balanced_samples(shares))
        if anywhere(pipelined):
            by_layers, stages = self._balanced_layers(self.unbalanced, shares)
            shares = self._either(pipelined, shares, by_layers)
        return shares, stages

    @property
    def shares(self) -> list[Share]:
        """One for each of machines.kinds."""
        return self._partition[0]

    @property
    def stages(self) -> list[PipelineStage]:
        """Of a pipeline, in order."""
        return self._partition[1]

    @property
    def _kinds(self) -> Sequence[Kind]:
        return self.inputs.machines.kinds

    def _step(self, index: Array, steps: Sequence[Step]) -> Step:
        """One of these steps at each point of a grid."""
        if not isinstance(index, np.ndarray):
            return steps[int(index)]
        if index.min() == index.max():
            return steps[int(index.max())]
        return Step(picked(index, [step.inputs for step in steps]), self.constants)

    def _either(self, condition: Array, no: list[Share], yes: list[Share]) -> list[Share]:
        return [
            Share(
                where(condition, b.samples, a.samples),
                *(self._step(condition, pair) for pair in zip(a[1:], b[1:], strict=True)),
            )
            for a, b in zip(no, yes, strict=True)
        ]

    @property
    def has_room(self) -> bool:
        """`fits`, for one point. It is quick, since whether samples can be balanced to fit does not depend on speed."""
        inputs, size = self.inputs, self.inputs.recipe.micro_batch
        if not inputs.balanced or inputs.dims.pp > 1:
            return bool(self.fits)
        if self._fullest_of(self.unbalanced).fits:
            return True
        rooms = [room // 1 for room in self._sample_rooms]
        held = sum(len(kind.ranks) * room for kind, room in zip(self._kinds, rooms, strict=True))
        return min(rooms) >= 1 and bool(inputs.by_count or held >= size * inputs.machines.gpus)

    def _balanced_samples(self, equal: list[Share]) -> list[Share]:
        """Faster cards run more micro-batches where that is allowed, and otherwise larger ones."""
        inputs, recipe, by_count = self.inputs, self.inputs.recipe, self.inputs.by_count
        unit = where(by_count, 1, recipe.grad_accum)  # the samples in a step that one unit stands for
        rooms, workers = self._sample_rooms, []
        for kind, step, room in zip(self._kinds, self.unbalanced, rooms, strict=True):
            unit_s, replicas = unit * _passes_s(step) / recipe.micro_batch, len(kind.ranks) / inputs.dims.tp
            fixed_s = step.kernels.optimizer_s
            if inputs.whole and anywhere(inputs.in_nodes):  # a fuller node waits longer for its own links
                fixed_s = fixed_s + where(inputs.in_nodes, step.schedule.busy_s - step.without_communication.busy_s, 0)
            workers.append(Worker(replicas, unit_s, fixed_s, where(by_count, np.inf, room)))
        total = recipe.micro_batch * recipe.grad_accum * inputs.dims.replicas / unit
        shares, up = [], ceil if inputs.whole else lambda size: size
        for units, worker, room, old in zip(
            partition(total, workers, inputs.whole), workers, rooms, equal, strict=True
        ):
            most = up(units / worker.cards)
            size = minimum(recipe.micro_batch, maximum(1, room // 1))
            count = where(by_count, maximum(1, up(most / size)), recipe.grad_accum)
            mean = most * unit / count
            timed = _at_batch(old.timed, mean, count)
            shares.append(Share(units * unit, timed, _at_batch(timed, up(mean), count)))
        # Small batches use a card less well, and extra micro-batches cost launches: balancing may gain nothing
        time_s = operator.attrgetter("schedule.step_s") if inputs.whole else _work_s
        before, after = (most_of(time_s(share.timed) for share in one) for one in (equal, shares))
        fitted = least_of(rooms) >= recipe.micro_batch
        return self._either(fitted & (before <= after), shares, equal)

    def _balanced_layers(self, steps: list[Step], shares: list[Share]) -> tuple[list[Share], list[PipelineStage]]:
        """Stages take the cards in order, and each goes at its slowest card's pace. The last also runs the head."""
        inputs, pp, layers = self.inputs, self.inputs.dims.pp, self.inputs.shape.layers
        layer_s = [pp * (_passes_s(step) - step.kernels.embedding_and_head_s) / layers for step in steps]
        heads = [pp * step.kernels.embedding_and_head_s / one for step, one in zip(steps, layer_s, strict=True)]
        rooms, unit_s = [np.inf] * len(steps), [1] * len(steps)
        if anywhere(inputs.balanced):
            once_s = (pp * _once_a_step_s(step) / layers / step.micro_batches if inputs.whole else 0 for step in steps)
            unit_s = [where(inputs.balanced, each + once, 1) for each, once in zip(layer_s, once_s, strict=True)]
            rooms = [where(inputs.balanced, room, np.inf) for room in _rooms(steps, 2, _with_layers)]
        first_ranks = np.divide.outer(np.arange(np.max(pp) + 1) * inputs.machines.gpus, pp)
        counts = (np.diff(np.searchsorted(kind.ranks, first_ranks), axis=0) for kind in self._kinds)
        places, workers = list(zip(*(unstacked(count > 0) for count in counts), strict=True)), []  # by stage, then kind
        for stage, place in enumerate(places):
            own = list(zip(place, unit_s, heads, rooms, strict=True))
            pace_s = most_of(where(here, one, 1e-12) for here, one, _, _ in own)
            head_s = most_of(here * one * head for here, one, head, _ in own)
            room = least_of(where(here, room, np.inf) for here, _, _, room in own)
            workers.append(Worker(stage < pp, pace_s, (stage == pp - 1) * head_s, room))
        counts_by_stage = partition(layers, workers)
        found, loads = [], []
        for index, (step, share, head) in enumerate(zip(steps, shares, heads, strict=True)):
            own = [place[index] * one for place, one in zip(places, counts_by_stage, strict=True)]
            work = [
                one + place[index] * (stage == pp - 1) * head
                for stage, (place, one) in enumerate(zip(places, own, strict=True))
            ]
            fullest = most_of(work)
            sizes = maximum(0.01, fullest - head / pp), maximum(1, most_of(own))
            found.append(Share(share.samples, *(_with_layers(step, one) for one in sizes)))
            loads.append([one / maximum(1, fullest) for one in work])
        return found, [PipelineStage(one, list(load)) for one, *load in zip(counts_by_stage, *loads, strict=True)]

    @functools.cached_property
    def _slowest_kind(self) -> Array:
        return _largest([_work_s(share.timed) for share in self.shares])

    @functools.cached_property
    def slowest(self) -> Step:
        return self._step(self._slowest_kind, [share.timed for share in self.shares])

    @functools.cached_property
    def fullest(self) -> Step:
        return self._fullest_of([share.held for share in self.shares])

    @property
    def fullest_gpu(self) -> GPU:
        """The card whose memory the results give, at one point."""
        return next(
            kind.gpu for kind, share in zip(self._kinds, self.shares, strict=True) if share.held is self.fullest
        )

    def _fullest_of(self, held: Sequence[Step]) -> Step:
        if all(one.inputs.workload is held[0].inputs.workload for one in held):
            return self._step(_largest([-one.capacity_bytes for one in held]), held)  # all hold the same
        return self._step(_largest([one.memory.needed_bytes / one.capacity_bytes for one in held]), held)

    @functools.cached_property
    def kernels(self) -> KernelTimes:
        if not isinstance(self._slowest_kind, np.ndarray):
            return self.slowest.kernels
        return picked(
            self._slowest_kind, [share.timed.kernels for share in self.shares]
        )  # with the first kind's operators

    @functools.cached_property
    def communication(self) -> Communication:
        steps = [share.timed for share in self.shares]
        seconds = [step.communication.total(step.micro_batches).seconds for step in steps]
        return picked(_largest(seconds), [step.communication for step in steps])

    @functools.cached_property
    def memory(self) -> Memory:
        return self.fullest.memory

    @property
    def rated_flops_per_s(self) -> Array:
        kinds = zip(self._kinds, self.inputs.devices, strict=True)
        return sum(len(kind.ranks) * device.linear.flops_per_s for kind, device in kinds) / self.inputs.machines.gpus

    def scaled(self, gpu_scale: Array = 1.0, comm_scale: Array = 1.0) -> Schedule:
        return self._together([share.timed.scaled(gpu_scale, comm_scale) for share in self.shares])

    @functools.cached_property
    def schedule(self) -> Schedule:
        return self._together([share.timed.schedule for share in self.shares])

    def _together(self, own: Sequence[Schedule]) -> Schedule:
        """A micro-batch passes through every stage once. While the slowest stage works, the others are hidden."""
        recipe = self.inputs.recipe
        busy_s, bubble_s = most_of(one.busy_s for one in own), 0.0
        if self.stages:
            passes_s = [one.forward_s + one.backward_s for one in own]
            stages_s = [most_of(map(operator.mul, stage.loads, passes_s)) for stage in self.stages]
            others_s = (recipe.dims.pp > 1) * (sum(stages_s) - most_of(stages_s))
            bubble_s = others_s * where(recipe.sequential, recipe.grad_accum, 1)
        loader_s = most_of(share.timed.inputs.recipe.loader_s for share in self.shares)
        step_s = maximum(busy_s + bubble_s, loader_s)
        return picked(self._slowest_kind, own)._replace(busy_s=busy_s, bubble_s=bubble_s, step_s=step_s)


def step_of(inputs: StepInputs, constants: Constants | None = None) -> Step:
    """The step of any scenario, on identical or on mixed GPUs."""
    constants = constants or fitted()
    return MixedStep(inputs, constants) if isinstance(inputs, MixedInputs) else Step(inputs, constants)
