"""A scenario as numbers: all that the timing code reads."""

from __future__ import annotations

import dataclasses
import functools

from gpumodel.arrays import Array, ceil
from gpumodel.hardware.card import Card
from gpumodel.hardware.cluster import Fabric
from gpumodel.hardware.rig import Factors
from gpumodel.workload.job import Job, Sharding
from gpumodel.workload.op import Op
from gpumodel.workload.operators import operators
from gpumodel.workload.shape import Shape


@dataclasses.dataclass
class Case:
    shape: Shape
    job: Job
    sharding: Sharding
    card: Card
    fabric: Fabric
    factors: Factors = Factors()
    doubts: Factors = Factors()

    @functools.cached_property
    def ops(self) -> list[Op]:
        return operators(self.shape, self.job)

    def with_batch(self, micro_batch: Array, grad_accum: Array) -> Case:
        """The same case at a batch that need not be whole."""
        return dataclasses.replace(
            self, job=dataclasses.replace(self.job, micro_batch=micro_batch, grad_accum=grad_accum)
        )

    @property
    def trained_params(self) -> Array:
        """Of the whole model."""
        return self.job.lora_rank * self.shape.lora_params_per_rank + (self.job.lora_rank == 0) * self.shape.params

    @property
    def stage_layers(self) -> Array:
        """Layers on the fullest pipeline stage."""
        return ceil(self.shape.layers / self.job.pp)

    @property
    def shards(self) -> Array:
        """Among how many replicas sharded state is split: all, or under HSDP those of one node."""
        in_node = ceil(self.fabric.gpus_per_node / self.job.tp)
        replicas = self.sharding.replicas
        return replicas - self.sharding.hybrid * (replicas > in_node) * (replicas - in_node)

    def weight_bytes(self, trained_bytes: Array) -> tuple[Array, Array]:
        """Bytes of the layers' weights and of all others, with `trained_bytes` for each weight that trains."""
        shape, job = self.shape, self.job
        full = job.lora_rank == 0
        adapters = job.lora_rank * shape.lora_params_per_rank * trained_bytes
        layers = shape.layer_params * (full * trained_bytes + (1 - full) * job.frozen_bytes) + adapters
        return layers, (shape.params - shape.layer_params) * (full * trained_bytes + (1 - full) * job.value_bytes)
