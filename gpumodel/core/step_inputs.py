"""A scenario as numbers: all that the timing code reads."""

from __future__ import annotations

import dataclasses
import functools

from gpumodel.core.adapters import adapter_params
from gpumodel.core.arrays import Array, anywhere, ceil, maximum, minimum, where
from gpumodel.core.device import Device
from gpumodel.core.factors import Factors
from gpumodel.core.links import Fabric
from gpumodel.core.op import Op
from gpumodel.core.operators import operators
from gpumodel.core.parallel import ParallelDims
from gpumodel.core.recipe import Recipe, Sharding
from gpumodel.core.shape import Shape
from gpumodel.core.traced import block_input_bytes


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
        """The same step at a batch that need not be whole."""
        return dataclasses.replace(
            self, recipe=dataclasses.replace(self.recipe, micro_batch=micro_batch, grad_accum=grad_accum)
        )

    @property
    def at_longest(self) -> StepInputs:
        """The same step with every sequence at its cap."""
        recipe = self.recipe
        if not anywhere(recipe.longest_over_mean != 1):
            return self
        longest = dataclasses.replace(recipe, seq_len=recipe.seq_len * recipe.longest_over_mean, longest_over_mean=1)
        return dataclasses.replace(self, recipe=longest)

    @functools.cached_property
    def added_params(self) -> tuple[Array, Array]:
        """What LoRA adds and trains: the layers' adapters, and whole copies of the embedding and the head."""
        shape, recipe = self.shape, self.recipe
        if not anywhere(recipe.lora_rank):
            return 0, 0
        copies = recipe.trains_embedding * shape.embedding_params + recipe.trains_head * shape.head_width * shape.vocab
        return adapter_params(shape, recipe.lora_rank, recipe.lora_targets), copies

    @functools.cached_property
    def trained_params(self) -> Array:
        """Of the whole model."""
        return sum(self.added_params) + (self.recipe.lora_rank == 0) * (self.shape.params - self.shape.frozen_params)

    @property
    def checkpoint_bytes(self) -> Array:
        """The input of one transformer layer, which is all that full checkpointing keeps of it."""
        if self.shape.trace is not None:
            return block_input_bytes(self.shape.trace, self.recipe)
        return self.recipe.tokens / self.dims.tp * self.shape.hidden * self.recipe.stream_bytes

    @property
    def stage_layers(self) -> Array:
        """Layers on the fullest pipeline stage."""
        return ceil(self.shape.layers / self.dims.pp)

    @property
    def holds_whole_grads(self) -> Array:
        """Gradients that wait for a reduction stay whole and on the card. Only native code offloads them meanwhile."""
        recipe, sharding = self.recipe, self.sharding
        deferred = (1 - sharding.syncs_each_micro_batch) * (recipe.grad_accum > 1)
        waits = (self.dims.replicas > 1) * maximum(1 - sharding.shards_grads, deferred)
        return waits * (1 - recipe.native * recipe.offload_optimizer)

    @property
    def kept_share(self) -> Array:
        """Of the weights, what stays gathered between the passes although the rest is resharded."""
        return minimum(1, self.sharding.kept_params * self.dims.model_parallel / maximum(1, self.shape.params))

    def weight_bytes(self, trained_bytes: Array) -> tuple[Array, Array]:
        """Bytes of the layers' weights and of all others, with `trained_bytes` for each weight that trains."""
        shape, recipe, (adapters, copies) = self.shape, self.recipe, self.added_params
        full = recipe.lora_rank == 0
        layers = shape.layer_params * where(full, trained_bytes, recipe.frozen_bytes)
        others = (shape.params - shape.layer_params) * where(full, trained_bytes, recipe.stream_bytes)
        if anywhere(shape.frozen_params):  # they need no fp32 copy
            spared = trained_bytes - recipe.value_bytes
            layers = layers - spared * shape.frozen_layer_params
            others = others - spared * (shape.frozen_params - shape.frozen_layer_params)
        return layers + adapters * trained_bytes, others + copies * trained_bytes
