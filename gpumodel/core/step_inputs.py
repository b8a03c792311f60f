"""A scenario as numbers: the training job, and the hardware that runs it."""

from __future__ import annotations

import dataclasses
from functools import cached_property

from gpumodel.core.constants import Factors
from gpumodel.core.links import Fabric
from gpumodel.core.op import Op
from gpumodel.core.operators import operators
from gpumodel.core.parallel import with_own_experts
from gpumodel.core.recipe import ParallelDims, Recipe, Sharding
from gpumodel.core.roofline import Device
from gpumodel.core.shape import Shape
from gpumodel.core.state import (
    ModelState,
    Offload,
    OptimizerStep,
    Params,
    holds_whole_grads,
    offload_of,
    optimizer_step,
    params_of,
    stage_layers,
    state_of,
    weight_traffic,
)
from gpumodel.core.trace import block_input_bytes
from gpumodel.vectorized.arrays import Number, anywhere, where
from gpumodel.vectorized.tables import grouped_by, picked


@grouped_by(recipe="autocast value_bytes")
def _checkpoint_bytes(shape: Shape, recipe: Recipe) -> Number:
    if shape.trace is not None:
        return block_input_bytes(shape.trace, recipe)
    return recipe.tokens / recipe.dims.tp * shape.hidden * recipe.residual_bytes


class Workload:
    """One GPU's FLOPs, bytes and launches. They do not depend on any fitted constant, so a fit computes them once."""

    def __init__(self, shape: Shape, recipe: Recipe, sharding: Sharding, shared_memory: bool) -> None:
        self.shape, self.recipe, self.sharding, self.shared_memory = shape, recipe, sharding, shared_memory

    def is_of(self, inputs: StepInputs) -> bool:
        same_job = self.shape is inputs.shape and self.recipe is inputs.recipe and self.sharding is inputs.sharding
        return same_job and self.shared_memory is inputs.device.shared_memory

    @cached_property
    def ops(self) -> list[Op]:
        return operators(self.shape, self.recipe)

    @cached_property
    def params(self) -> Params:
        adapters = [weight for op in self.ops if op.part == "adapters" for weight in op.weights]
        in_a_layer = sum(weight.count * weight.inputs * weight.outputs for weight in adapters)
        return params_of(self.shape, self.recipe, self.shape.layers * in_a_layer)

    @cached_property
    def state(self) -> ModelState:
        return state_of(self.shape, self.recipe, self.sharding, self.params, self.shared_memory)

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
        """The size of one layer's input, which is all that full checkpointing saves for that layer."""
        return _checkpoint_bytes(self.shape, self.recipe)

    @cached_property
    def at_longest(self) -> Workload:
        longest = self.recipe.seq_len * self.recipe.longest_over_mean
        recipe = dataclasses.replace(self.recipe, seq_len=longest, longest_over_mean=1)
        return type(self)(self.shape, recipe, self.sharding, self.shared_memory)

    @property
    def own(self) -> Workload:
        """The workload of the part of the model that this GPU runs: all of it, except under expert parallelism."""
        return self


class ExpertParallelWorkload(Workload):
    """A GPU holds unsharded state only for its own experts. Sharded state is still 1/N of the whole model's."""

    def __init__(self, shape: Shape, recipe: Recipe, sharding: Sharding, shared_memory: bool) -> None:
        super().__init__(shape, recipe, sharding, shared_memory)
        plain = dataclasses.replace(recipe, dims=dataclasses.replace(recipe.dims, ep=1))
        self._whole = Workload(shape, plain, sharding, shared_memory)
        self._own = Workload(with_own_experts(shape, recipe), plain, sharding, shared_memory)

    @property
    def own(self) -> Workload:
        return self._own

    @cached_property
    def params(self) -> Params:
        return self._whole.params

    @cached_property
    def state(self) -> ModelState:
        own, whole, sharding = self._own.state, self._whole.state, self.sharding
        grads_wait = holds_whole_grads(self.recipe, sharding)
        return own._replace(
            weights=where(sharding.shards_weights, whole.weights, own.weights),
            grads=where(grads_wait, own.grads, where(sharding.shards_grads, whole.grads, own.grads)),
            optimizer=where(sharding.shards_optimizer, whole.optimizer, own.optimizer),
            stepping=where(sharding.shards_optimizer, whole.stepping, own.stepping),
        )

    @cached_property
    def weight_traffic(self) -> list[Op]:
        return self._own.weight_traffic

    @cached_property
    def optimizer(self) -> OptimizerStep:
        return picked(self.sharding.shards_optimizer, [self._own.optimizer, self._whole.optimizer])

    @cached_property
    def offload(self) -> Offload:
        return picked(self.sharding.shards_optimizer, [self._own.offload, self._whole.offload])


def workload_of(shape: Shape, recipe: Recipe, sharding: Sharding, shared_memory: bool) -> Workload:
    kind = ExpertParallelWorkload if anywhere(recipe.dims.ep > 1) else Workload
    return kind(shape, recipe, sharding, shared_memory)


@dataclasses.dataclass
class StepInputs:
    """All that a step depends on. Change it with dataclasses.replace, which reuses the workload if it is the same."""

    shape: Shape
    recipe: Recipe
    sharding: Sharding
    device: Device
    fabric: Fabric
    factors: Factors = Factors()
    uncertainty: Factors = Factors()  # the share of each factor's default range that remains after measuring a rig
    workload: Workload = dataclasses.field(default=None, compare=False, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.workload is None or not self.workload.is_of(self):
            self.workload = workload_of(self.shape, self.recipe, self.sharding, self.device.shared_memory)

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
        """The same step with every sequence at the maximum length."""
        if not anywhere(self.recipe.longest_over_mean != 1):
            return self
        longest = self.workload.at_longest
        return dataclasses.replace(self, recipe=longest.recipe, workload=longest)
