"""A scenario as numbers: all that the timing code reads."""

from __future__ import annotations

import dataclasses
import functools

from gpumodel.core.arrays import Array, ceil
from gpumodel.core.hardware.cluster import Fabric
from gpumodel.core.hardware.device import Device
from gpumodel.core.hardware.rig import Factors
from gpumodel.core.workload.op import Op
from gpumodel.core.workload.operators import operators
from gpumodel.core.workload.parallel import ParallelDims
from gpumodel.core.workload.recipe import Recipe, Sharding
from gpumodel.core.workload.shape import Shape


@dataclasses.dataclass
class StepInputs:
    shape: Shape
    recipe: Recipe
    sharding: Sharding
    device: Device
    fabric: Fabric
    factors: Factors = Factors()
    uncertainty: Factors = Factors()

    @functools.cached_property
    def ops(self) -> list[Op]:
        return operators(self.shape, self.recipe)

    @property
    def dims(self) -> ParallelDims:
        return self.recipe.dims

    def with_batch(self, micro_batch: Array, grad_accum: Array) -> StepInputs:
        """The same case at a batch that need not be whole."""
        return dataclasses.replace(
            self, recipe=dataclasses.replace(self.recipe, micro_batch=micro_batch, grad_accum=grad_accum)
        )

    @property
    def trained_params(self) -> Array:
        """Of the whole model."""
        return (
            self.recipe.lora_rank * self.shape.lora_params_per_rank + (self.recipe.lora_rank == 0) * self.shape.params
        )

    @property
    def stage_layers(self) -> Array:
        """Layers on the fullest pipeline stage."""
        return ceil(self.shape.layers / self.dims.pp)

    def weight_bytes(self, trained_bytes: Array) -> tuple[Array, Array]:
        """Bytes of the layers' weights and of all others, with `trained_bytes` for each weight that trains."""
        shape, recipe = self.shape, self.recipe
        full = recipe.lora_rank == 0
        adapters = recipe.lora_rank * shape.lora_params_per_rank * trained_bytes
        layers = shape.layer_params * (full * trained_bytes + (1 - full) * recipe.frozen_bytes) + adapters
        return layers, (shape.params - shape.layer_params) * (full * trained_bytes + (1 - full) * recipe.value_bytes)
