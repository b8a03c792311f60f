"""What a user measured on their own machines, and how it bears on a scenario."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from gpumodel.core.constants import Factors
from gpumodel.inputs.cluster import FABRIC_PEERS, HOST_SETTINGS, Cluster, pcie_bytes_per_s
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.inputs.hosts import read_cpu
from gpumodel.vectorized.arrays import GB, anywhere, where

Reading = dict[str, Any]  # one input of a rig; calibration/rigs/rig_schema.py has the keys of each kind
BORROWED_BUS_DOUBT = 2.0  # a bus that was measured with another card has twice the range


class Bus(NamedTuple):
    """A bus bandwidth, and the group of GPUs that it was measured on. The smaller group sorts first."""

    nodes: int
    gpus_per_node: int
    bus_gb_s: float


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
    readings: tuple[Reading, ...] = ()
    smaller_buses: tuple[Bus, ...] = ()  # for clusters that fit in a smaller group that was also measured
    warnings: tuple[str, ...] = ()
    fitted_factors: Factors | None = None  # as gpumodel fitted them, if it did. Any that differ were edited
    fitted_with: str = ""  # stands for the version of the model that the factors are relative to

    def __eq__(self, other: object) -> bool:
        """A rig that was just made equals the one read back from its file."""
        names = Rig.__dataclass_fields__
        return isinstance(other, Rig) and all(getattr(self, name) == getattr(other, name) for name in names)

    def edited_factors(self) -> list[str]:
        """The factors that the user set."""
        fit = vars(self.fitted_factors or Factors())
        return [name for name, value in vars(self.factors).items() if value != fit[name]]

    def is_of_another_card(self, gpu: GPU) -> bool:
        return self.measured_gpu not in (None, gpu.name)

    def fill(self, cluster: Cluster) -> Cluster:
        omitted = {name: value for name, value in self.settings.items() if cluster.stated(name) is None}
        omitted.pop("machines", None)  # a cluster always names its own cards
        own = self.settings.get("gpu")
        if isinstance(own, GPU) and own.name == cluster.gpu.name and any(cluster.gpu is one for one in listed_gpus()):
            omitted["gpu"] = own  # the scenario only names the card, and the rig knows that it has other figures
        if self._is_another_machine(cluster):
            omitted = {name: value for name, value in omitted.items() if name not in HOST_SETTINGS}
        if self._has_other_links(cluster) or self._has_other_network(cluster):
            omitted.pop("bus_gb_s", None)
        if self._lacks_nvlink(cluster) or self._has_own_fabric(cluster):
            omitted.pop("intra_link", None)
        if "bus_gb_s" in omitted:
            for bus in sorted(self.smaller_buses, reverse=True):
                inside = (cluster.nodes <= bus.nodes) & (cluster.gpus_per_node <= bus.gpus_per_node)
                omitted["bus_gb_s"] = where(inside, bus.bus_gb_s, omitted["bus_gb_s"])
        return dataclasses.replace(cluster, **omitted) if omitted else cluster

    def factors_for(self, cluster: Cluster) -> Factors:
        other = self._has_own_fabric(cluster) or self._is_another_machine(cluster) or self._describes_the_host(cluster)
        return dataclasses.replace(self.factors, link_speed=1.0) if other else self.factors

    def uncertainty_for(self, cluster: Cluster) -> Factors:
        """The doubts that hold on `cluster`: beyond what was measured, the default range returns."""
        if self.is_of_another_card(cluster.gpu):
            return Factors(bus_speed=BORROWED_BUS_DOUBT if "bus_gb_s" in self.settings else 1.0)
        other_links = self._has_other_links(cluster)
        larger_node = other_links | (cluster.gpus_per_node > self.measured_gpus_per_node)
        more_nodes = other_links | (cluster.nodes > self.measured_nodes)
        return dataclasses.replace(
            self.doubts,
            kernel_speed=where(larger_node | more_nodes, 1.0, self.doubts.kernel_speed),
            link_speed=where(larger_node | self._describes_the_host(cluster), 1.0, self.doubts.link_speed),
            network_speed=where(more_nodes, 1.0, self.doubts.network_speed),
            bus_speed=where(larger_node | more_nodes, 1.0, self.doubts.bus_speed),
        )

    def _has_other_network(self, cluster: Cluster) -> bool:
        """Whether the scenario swaps the network that the rig's bus bandwidth was measured across."""
        stated, own = cluster.inter_gbps_per_node, self.settings.get("inter_gbps_per_node", 0)
        return self.bus_nodes > 1 and own > 0 and stated is not None and anywhere(stated != own)

    def _lacks_nvlink(self, cluster: Cluster) -> bool:
        return self.settings.get("intra_link") in FABRIC_PEERS and cluster.gpu.nvlink_gb_s is None

    def _is_another_machine(self, cluster: Cluster) -> bool:
        """Whether the scenario names a published machine, or a CPU of another family than the rig's."""
        own = self.settings.get("cpu")
        other_cpu = own is not None and cluster.cpu_family not in (None, read_cpu(own).family)
        return other_cpu or bool(cluster.measured_layouts and cluster.host != self.settings.get("host"))

    def _has_other_links(self, cluster: Cluster) -> bool:
        """Whether the scenario contradicts the rig's links, so that what was measured on them does not hold."""
        recorded = [name for name in ("host", "intra_link", "p2p", "rdma", "numa_nodes") if name in self.settings]
        differs = any(anywhere(cluster.stated(name, self.settings[name]) != self.settings[name]) for name in recorded)
        others = (self._is_another_machine, self._lacks_nvlink, self._has_own_fabric, self._has_thin_lanes)
        return differs or any(other(cluster) for other in others)

    def _has_thin_lanes(self, cluster: Cluster) -> bool:
        """Whether the scenario brings a card or a slot whose lanes could not carry the rig's bus bandwidth."""
        slot = cluster.stated("intra_link") not in (None, self.settings.get("intra_link"))
        if cluster.link in FABRIC_PEERS or not (slot or self.is_of_another_card(cluster.gpu)):
            return False
        return anywhere(self.settings.get("bus_gb_s", 0) * GB > pcie_bytes_per_s(*cluster.pcie))

    def _describes_the_host(self, cluster: Cluster) -> bool:
        """Whether the scenario describes a host that the runs left unknown: link_speed stood in for that."""
        runs = (run for reading in self.readings for run in (reading.get("shared", {}), *reading.get("runs", ())))
        recorded = {name for settings in (self.settings, *runs) for name in settings}
        if cluster.stated("cpu") is not None and recorded.isdisjoint(("host", "cpu")):
            return True
        described = cluster.stated("gpus_per_uplink") is not None or cluster.p2p not in (None, cluster.gpu.p2p)
        return described and recorded.isdisjoint(("host", "gpus_per_uplink", "p2p"))

    def _has_own_fabric(self, cluster: Cluster) -> bool:
        """Whether the scenario has other GPUs, joined by NVLink: the rig's host says nothing of that."""
        return self.is_of_another_card(cluster.gpu) and cluster.link in FABRIC_PEERS
