"""How the GPUs are divided among replicas, tensor groups and pipeline stages."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.arrays import Array, ceil, maximum, minimum, where


class Group(NamedTuple):
    """GPUs that talk to each other."""

    ranks: Array
    stride: Array  # how far apart they sit


@dataclasses.dataclass(frozen=True)
class ParallelDims:
    """Ranks are numbered as in Megatron: tensor groups are neighbours, then come replicas, then pipeline stages."""

    replicas: Array = 1
    tp: Array = 1
    pp: Array = 1
    shards: Array = 1  # the replicas that split sharded state: all, or one node's under HSDP and local steps

    @staticmethod
    def of(gpus_per_node: Array, nodes: Array, tp: Array, pp: Array, hybrid: Array = False) -> ParallelDims:
        replicas = maximum(1, gpus_per_node * nodes // (tp * pp))
        return ParallelDims(replicas, tp, pp, where(hybrid, minimum(replicas, ceil(gpus_per_node / tp)), replicas))

    @property
    def model_parallel(self) -> Array:
        """The GPUs that hold one replica between them."""
        return self.tp * self.pp

    @property
    def gpus(self) -> Array:
        return self.replicas * self.model_parallel

    @property
    def tensor_group(self) -> Group:
        return Group(self.tp, 1)

    @property
    def shard_group(self) -> Group:
        return Group(self.shards, self.tp)

    @property
    def copy_group(self) -> Group:
        """The GPUs that hold the same shard: under HSDP, one in each node."""
        return Group(self.replicas / self.shards, self.tp * self.shards)

    @property
    def pipeline_group(self) -> Group:
        return Group(self.pp, self.tp * self.replicas)
