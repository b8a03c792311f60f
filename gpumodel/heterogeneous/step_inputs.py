"""A job on unlike machines as numbers."""

from __future__ import annotations

import dataclasses

from gpumodel.core.arrays import Array, anywhere, maximum, where
from gpumodel.core.recipe import ParallelDims
from gpumodel.core.roofline import Device
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.tables import picked
from gpumodel.inputs.machines import Machines


@dataclasses.dataclass(kw_only=True)
class UnlikeInputs(StepInputs):
    """The job as it was asked: its batch is the mean card's, and its fabric has the slowest links."""

    machines: Machines
    devices: list[Device]  # one for each of machines.kinds
    balanced: Array
    in_nodes: Array  # each machine is a group of its own, as under HSDP and local steps
    whole: bool = True  # False along a curve of batches: samples are then divisible, and dealt without regard to links

    def with_batch(self, micro_batch: Array, grad_accum: Array) -> StepInputs:
        return StepInputs.with_batch(dataclasses.replace(self, whole=False), micro_batch, grad_accum)

    @property
    def by_count(self) -> Array:
        """Whether cards may run different numbers of micro-batches. If they meet in each, only the sizes may differ."""
        meet = maximum(self.sharding.shards_weights, self.sharding.syncs_each_micro_batch)
        return (self.recipe.grad_accum > 1) * (1 - meet)

    def of_kind(self, index: int) -> StepInputs:
        """The same job if all cards were of one kind."""
        recipe, fabric, size = self.recipe, self.fabric, self.machines.kinds[index].gpus_per_node
        if anywhere(self.in_nodes) and size != fabric.gpus_per_node:
            own = ParallelDims.of(size, fabric.nodes, self.dims.tp, self.dims.pp, hybrid=True)
            recipe = dataclasses.replace(recipe, dims=picked(self.in_nodes, [self.dims, own]))
            fabric = dataclasses.replace(fabric, gpus_per_node=where(self.in_nodes, size, fabric.gpus_per_node))
        card = self.devices[index]
        alike = StepInputs(
            self.shape, recipe, self.sharding, card, fabric, self.factors, self.uncertainty, self.workload
        )
        return alike
