"""A scenario as numbers: the work to be done, and the hardware that does it."""

from __future__ import annotations

import dataclasses
from functools import cached_property

from gpumodel.core.arrays import Number, anywhere
from gpumodel.core.constants import Factors
from gpumodel.core.links import Fabric
from gpumodel.core.op import Op
from gpumodel.core.operators import operators
from gpumodel.core.recipe import ParallelDims, Recipe, Sharding
from gpumodel.core.roofline import Device
from gpumodel.core.shape import Shape
from gpumodel.core.state import (
    Offload,
    OptimizerStep,
    Params,
    State,
    offload_of,
    optimizer_step,
    params_of,
    stage_layers,
    state_of,
    weight_traffic,
)
from gpumodel.core.tables import grouped_by
from gpumodel.core.trace import block_input_bytes


@grouped_by(recipe="autocast value_bytes")
def _checkpoint_bytes(shape: Shape, recipe: Recipe) -> Number:
    if shape.trace is not None:
        return block_input_bytes(shape.trace, recipe)
    return recipe.tokens / recipe.dims.tp * shape.hidden * recipe.residual_bytes


class Workload:
    """All that is counted rather than timed. No fitted constant enters it, so a fit counts each run only once."""

    def __init__(self, shape: Shape, recipe: Recipe, sharding: Sharding, device: Device) -> None:
        self.shape, self.recipe, self.sharding, self.device = shape, recipe, sharding, device

    def is_of(self, inputs: StepInputs) -> bool:
        same_job = self.shape is inputs.shape and self.recipe is inputs.recipe and self.sharding is inputs.sharding
        return same_job and self.device.shared_memory is inputs.device.shared_memory

    @cached_property
    def ops(self) -> list[Op]:
        return operators(self.shape, self.recipe)

    @cached_property
    def params(self) -> Params:
        adapters = [weight for op in self.ops if op.part == "adapters" for weight in op.weights]
        in_a_layer = sum(weight.count * weight.inputs * weight.outputs for weight in adapters)
        return params_of(self.shape, self.recipe, self.shape.layers * in_a_layer)

    @cached_property
    def state(self) -> State:
        return state_of(self.shape, self.recipe, self.sharding, self.params, self.device)

    @cached_property
    def weight_traffic(self) -> list[Op]:
        return weight_traffic(self.shape, self.recipe, self.sharding, self.params)

    @cached_property
    def optimizer(self) -> OptimizerStep:
        return optimizer_step(self.shape, self.recipe, self.sharding, self.params)

    @cached_property
    def offload(self) -> Offload:
        return offload_of(self.recipe, self.sharding, self.params)

    @cached_property
    def checkpoint_bytes(self) -> Number:
        """The input of one layer, which is all that full checkpointing keeps of it."""
        return _checkpoint_bytes(self.shape, self.recipe)

    @cached_property
    def at_longest(self) -> Workload:
        longest = self.recipe.seq_len * self.recipe.longest_over_mean
        recipe = dataclasses.replace(self.recipe, seq_len=longest, longest_over_mean=1)
        return Workload(self.shape, recipe, self.sharding, self.device)


@dataclasses.dataclass
class StepInputs:
    """Make a changed one with dataclasses.replace, which keeps what was counted if that still holds."""

    shape: Shape
    recipe: Recipe
    sharding: Sharding
    device: Device
    fabric: Fabric
    factors: Factors = Factors()
    uncertainty: Factors = Factors()  # the share of each factor's usual range that measurements leave open
    workload: Workload = dataclasses.field(default=None, compare=False, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.workload is None or not self.workload.is_of(self):
            self.workload = Workload(self.shape, self.recipe, self.sharding, self.device)

    @property
    def ops(self) -> list[Op]:
        return self.workload.ops

    @property
    def dims(self) -> ParallelDims:
        return self.recipe.dims

    @property
    def trained_params(self) -> Number:
        return self.workload.params.trained

    @property
    def stage_layers(self) -> Number:
        return stage_layers(self.shape, self.recipe)

    def with_batch(self, micro_batch: Number, grad_accum: Number) -> StepInputs:
        """The same step at another batch, which need not be a whole number."""
        recipe = dataclasses.replace(self.recipe, micro_batch=micro_batch, grad_accum=grad_accum)
        return dataclasses.replace(self, recipe=recipe)

    @property
    def at_longest(self) -> StepInputs:
        """The same step with every sequence as long as it may be."""
        if not anywhere(self.recipe.longest_over_mean != 1):
            return self
        longest = self.workload.at_longest
        return dataclasses.replace(self, recipe=longest.recipe, workload=longest)
