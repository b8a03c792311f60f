"""The link that a group of GPUs really gets: the slowest shared part of its path, and how sure that is."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.arrays import GB, Array, anywhere, ceil, maximum, minimum, where
from gpumodel.core.constants import Constants
from gpumodel.core.factors import Factors

BEST_PCIE = 0.9  # of the wire: no measured copy gets more, after packet headers
BEST_STAGED = 1.2  # the fastest hosts without P2P, over a typical direct-attached one


@dataclasses.dataclass
class Fabric:
    """A cluster's links as numbers. Rates are the wire's, one way."""

    gpus_per_node: Array
    nodes: Array
    pcie_bytes_per_s: Array
    pcie_lanes: Array
    p2p: Array
    gpus_per_uplink: Array  # 0: the host is unknown
    sockets: Array
    nvlink_bytes_per_s: Array
    nvlink_gpus: Array  # how many neighbours NVLink joins: none, a pair or the node
    nvlink_peers: Array
    network_bytes_per_s: Array  # a node's
    network_stated: Array
    rdma: Array
    bus_bytes_per_s: Array  # 0: not measured
    bus_gpus_per_node: Array  # the cluster on which it was measured
    bus_nodes: Array


class Speed(NamedTuple):
    """Bus bandwidth in bytes a second, with its 80% range."""

    middle: Array
    low: Array
    high: Array


class Link(NamedTuple):
    ranks: Array
    nodes: Array  # that the ranks span
    speed: Speed
    start_s: Array
    hop_s: Array  # of a ring step inside a node
    network_hop_s: Array

    @property
    def bytes_per_s(self) -> Array:
        return self.speed.middle


def _either(condition: Array, yes: Speed, no: Speed) -> Speed:
    return Speed(
        where(condition, yes.middle, no.middle), where(condition, yes.low, no.low), where(condition, yes.high, no.high)
    )


def _slower(one: Speed, other: Speed) -> Speed:
    return Speed(*map(minimum, one, other))


def _faster(one: Speed, other: Speed) -> Speed:
    return Speed(*map(maximum, one, other))


def _speed(middle: Array, slower: Array, faster: Array, most: Array, uncertainty: Array) -> Speed:
    middle = minimum(middle, most)
    return Speed(middle, middle / slower**uncertainty, minimum(middle * faster**uncertainty, most))


def pcie_speed(fabric: Fabric, constants: Constants, factor: Array = 1.0, uncertainty: Array = 1.0) -> Speed:
    """Without P2P every byte goes through host memory, so a switch's uplink carries all the cards below it."""
    gpus, wire = fabric.gpus_per_node, fabric.pcie_bytes_per_s
    sockets = constants.socket_efficiency ** (
        (fabric.sockets > 1) * minimum(1, fabric.sockets / gpus)
    )  # the hops that cross
    sharing = maximum(1, minimum(fabric.gpus_per_uplink, gpus))
    unknown = fabric.gpus_per_uplink == 0
    described = minimum(constants.staged_efficiency * sockets, constants.uplink_efficiency / sharing)
    # On a middling host the limit is partly the card's lanes, and partly something that all cards share
    middling = (
        constants.host_efficiency * (maximum(gpus, 2) / 2) ** -constants.host_crowding * (16 / fabric.pcie_lanes) ** 0.5
    )
    staged = where(unknown, minimum(middling, constants.staged_efficiency), described)
    direct = maximum(staged, where(unknown, constants.p2p_host_efficiency, constants.p2p_efficiency * sockets))
    share = where(
        gpus == 1, constants.p2p_efficiency, where(fabric.p2p, direct, staged)
    )  # alone, it talks only to the NIC

    through_host = (1 - fabric.p2p) * (gpus > 1)
    slow_cpu = (
        through_host * share * wire / (constants.slow_cpu_gb_s * GB)
    )  # some CPUs stage slowly, whatever the layout
    slower = where(unknown, constants.host_slow, maximum(constants.described_host_slow, slow_cpu))
    best = where(through_host, BEST_STAGED * constants.staged_efficiency, 1)
    faster = maximum(constants.described_host_slow, unknown * minimum(constants.host_fast, best / share))
    return _speed(factor * share * wire, slower, faster, BEST_PCIE * wire, uncertainty)


def _node_speed(fabric: Fabric, span: Array, constants: Constants, factors: Factors, uncertainty: Factors) -> Speed:
    """Inside a node, among `span` neighbouring GPUs."""
    pcie = pcie_speed(fabric, constants, factors.link_speed, uncertainty.link_speed)
    if not anywhere(fabric.nvlink_gpus):
        return pcie
    wire = fabric.nvlink_bytes_per_s * minimum(1, maximum(1, span - 1) / fabric.nvlink_peers)
    nvlink = _speed(
        factors.link_speed * constants.nvlink_efficiency * wire,
        constants.fabric_spread,
        constants.fabric_spread,
        wire,
        uncertainty.link_speed,
    )
    return _either((span > 1) * (span <= fabric.nvlink_gpus), _faster(nvlink, pcie), pcie)


def _network_speed(fabric: Fabric, share: Array, constants: Constants, factors: Factors, uncertainty: Factors) -> Speed:
    """Between nodes, for a group that has `share` of each node's network."""
    wire = fabric.network_bytes_per_s
    tcp = constants.tcp_efficiency * (1 + wire / GB / constants.tcp_knee_gb_s) ** -0.5
    efficiency = where(fabric.rdma, maximum(tcp, constants.rdma_efficiency), tcp)
    on_cpu = wire / (wire + constants.tcp_knee_gb_s * GB)  # a slow network's rate is its wire's, and so is well known
    spread = where(fabric.rdma, constants.fabric_spread, constants.wire_spread * constants.tcp_spread**on_cpu)
    return _speed(
        factors.network_speed * efficiency * wire * share, spread, spread, wire * share, uncertainty.network_speed
    )


def link_of(
    fabric: Fabric,
    ranks: Array,
    stride: Array,
    constants: Constants,
    factors: Factors = Factors(),
    uncertainty: Factors = Factors(),
) -> Link:
    """The link of `ranks` GPUs that sit `stride` apart. All such groups talk at once, and share each node's network."""
    span = ranks * stride
    nodes = minimum(ranks, ceil(span / fabric.gpus_per_node))
    in_node = _node_speed(fabric, minimum(span, fabric.gpus_per_node), constants, factors, uncertainty)
    share = minimum(1, 1 / minimum(stride, fabric.gpus_per_node))
    network = _network_speed(fabric, share, constants, factors, uncertainty) if anywhere(nodes > 1) else in_node
    speed = _either(nodes > 1, _slower(in_node, network), in_node)
    if anywhere(fabric.bus_bytes_per_s):
        measured = _measured_speed(fabric, nodes, share, in_node, network, constants, factors, uncertainty)
        speed = _either(fabric.bus_bytes_per_s > 0, measured, speed)
    on_nvlink = fabric.nvlink_gpus >= minimum(span, fabric.gpus_per_node)  # the better link never has the longer hop
    hop_us = where(on_nvlink, constants.nvlink_hop_us, maximum(constants.nvlink_hop_us, constants.pcie_hop_us))
    network_hop_us = constants.rdma_hop_us + where(fabric.rdma, 0, constants.tcp_hop_us)
    return Link(ranks, nodes, speed, 1e-6 * constants.collective_us, 1e-6 * hop_us, 1e-6 * network_hop_us)


def _measured_speed(
    fabric: Fabric,
    nodes: Array,
    share: Array,
    in_node: Speed,
    network: Speed,
    constants: Constants,
    factors: Factors,
    uncertainty: Factors,
) -> Speed:
    """A measured bus bandwidth replaces the modelled rate, for the part of the cluster that it was measured on."""
    bus = fabric.bus_bytes_per_s * factors.bus_speed + (fabric.bus_bytes_per_s == 0)  # unused there, but not 0
    beyond = (fabric.gpus_per_node > fabric.bus_gpus_per_node) | (fabric.nodes > fabric.bus_nodes)
    slower = constants.bus_slow * where(beyond, constants.host_slow, 1)
    measured = _speed(bus, slower, constants.bus_fast, bus * constants.bus_fast, uncertainty.bus_speed)
    if not anywhere((fabric.nodes > 1) | (fabric.bus_nodes > 1)):
        return measured
    wire = where(fabric.network_stated, fabric.network_bytes_per_s * share, float("inf"))
    # A figure above the wire was measured inside a node, so the network may be as slow as its own range says
    within_wire = Speed(wire, where(bus * share > wire, network.low, wire), wire)
    across = _slower(Speed(*(share * rate for rate in measured)), within_wire)
    across = _either(fabric.bus_nodes > 1, across, _slower(measured, network))
    inside = _either(fabric.bus_nodes > 1, _faster(measured, in_node), measured)
    return _either(nodes > 1, across, inside)
