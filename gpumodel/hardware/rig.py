"""What a user measured on their own machines, and how it bears on a scenario."""

from __future__ import annotations

import dataclasses
from typing import Any

from gpumodel.arrays import Array, where
from gpumodel.hardware.cluster import Cluster


@dataclasses.dataclass(frozen=True)
class Factors:
    """How a rig differs from the default machine. 1 is no difference."""

    kernel_speed: Array = 1.0  # arithmetic
    memory_speed: Array = 1.0  # memory-bound kernels
    host_overhead: Array = 1.0  # launches and the CPU optimizer
    link_speed: Array = 1.0  # the modelled link inside a node
    network_speed: Array = 1.0  # the modelled network
    bus_speed: Array = 1.0  # what training gets of a measured bus_gb_s
    overlap: Array = 1.0


@dataclasses.dataclass(frozen=True)
class Rig:
    """A measured cluster. Its factors always apply; its settings fill those that a scenario omits."""

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Cluster's settings
    factors: Factors = Factors()
    doubts: Factors = Factors()  # the share of each factor's default range that the runs leave open
    measured_gpu: str | None = None
    measured_gpus_per_node: int = 1  # the largest node and the most nodes that were measured
    measured_nodes: int = 1
    bus_gpus_per_node: int = 1  # where settings["bus_gb_s"] was measured
    bus_nodes: int = 1
    readings: tuple[dict[str, Any], ...] = ()

    def fill(self, cluster: Cluster) -> Cluster:
        omitted = {name: value for name, value in self.settings.items() if cluster.stated(name) is None}
        return dataclasses.replace(cluster, **omitted) if omitted else cluster

    def doubts_for(self, cluster: Cluster) -> Factors:
        """The doubts that hold on `cluster`: beyond what was measured, the default range returns."""
        if self.measured_gpu not in (None, cluster.gpu.name):
            return Factors()
        larger_node = cluster.gpus_per_node > self.measured_gpus_per_node
        more_nodes = cluster.nodes > self.measured_nodes
        return dataclasses.replace(
            self.doubts,
            link_speed=where(larger_node, 1.0, self.doubts.link_speed),
            network_speed=where(more_nodes, 1.0, self.doubts.network_speed),
            bus_speed=where(larger_node | more_nodes, 1.0, self.doubts.bus_speed),
        )
