"""The bus bandwidth of a group of GPUs, with its 80% range. The slowest shared part of their path sets it."""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import NamedTuple

from numpy import ndarray

from gpumodel.core.constants import Constants, Factors
from gpumodel.vectorized.arrays import GB, Number, anywhere, ceil, maximum, minimum, where

BEST_PCIE = 0.9  # the share of PCIe's rated speed that is left after packet headers. No measured copy gets more
BEST_SHM = 0.68  # the highest share of PCIe's rated speed that was measured on any machine without P2P
UNLIMITED = float("inf")


class HostMemory(enum.IntEnum):
    """How well a CPU passes data between cards through its memory, which is NCCL's path (SHM) without P2P."""

    UNKNOWN = 0
    FAST = 1  # Xeon, EPYC Genoa: about half of what the lanes can carry
    ROME = 2  # EPYC Rome and Milan: a few GB/s whatever the lanes, and less across sockets
    NPS4 = 3  # an EPYC whose BIOS splits each socket into four NUMA nodes


@dataclasses.dataclass
class Fabric:
    """A cluster's interconnect as numbers. Rates are the rated ones, in one direction."""

    gpus_per_node: Number
    nodes: Number
    pcie_bytes_per_s: Number
    pcie_lanes: Number
    p2p: bool  # NCCL uses peer-to-peer transfers between all GPUs of a node
    p2p_below_switches: bool  # the cards support P2P, so NCCL uses it at least among those on one PCIe switch
    gpus_per_uplink: Number  # 0: the layout is unknown
    sockets: Number
    socket_bytes_per_s: Number  # an x16 link at the CPU's PCIe generation, as a proxy for the link between sockets
    host_memory: HostMemory
    intel: bool
    cpu_measured: bool  # False if its figures are borrowed from another family
    nvlink_bytes_per_s: Number
    nvlink_gpus: Number  # how many neighbours NVLink joins: none, a pair or the node
    nvlink_peers: Number
    network_bytes_per_s: Number  # per node
    network_stated: bool
    rdma: bool
    bus_bytes_per_s: Number  # 0: not measured
    bus_gpus_per_node: Number  # the cluster on which it was measured
    bus_nodes: Number

    @property
    def on_pcie(self) -> bool:
        """Whether traffic among a node's cards crosses PCIe, since NVLink does not join them all."""
        return self.gpus_per_node > maximum(1, self.nvlink_gpus)


class Speed(NamedTuple):
    """Bus bandwidth in bytes per second, with its 80% range."""

    middle: Number
    low: Number
    high: Number


class Link(NamedTuple):
    """The connection among one group of GPUs: its bandwidth and its latencies."""

    ranks: Number
    nodes: Number  # how many nodes the ranks span
    speed: Speed
    start_s: Number  # the time to start a collective
    hop_s: Number  # the latency of one step of a ring, inside a node
    network_hop_s: Number

    @property
    def bytes_per_s(self) -> Number:
        return self.speed.middle


def _either(condition: object, yes: Speed, no: Speed) -> Speed:
    if type(condition) is ndarray:
        return Speed(*(where(condition, *pair) for pair in zip(yes, no, strict=True)))
    return yes if condition else no


def _slower(one: Speed, other: Speed) -> Speed:
    return Speed(*map(minimum, one, other))


def _lowest(limits: dict[str, Speed]) -> Speed:
    return functools.reduce(_slower, limits.values())


def _faster(one: Speed, other: Speed) -> Speed:
    return Speed(*map(maximum, one, other))


def _speed(middle: Number, slower: Number, faster: Number, most: Number, uncertainty: Number) -> Speed:
    middle = minimum(middle, most)
    return Speed(middle, middle / slower**uncertainty, minimum(middle * faster**uncertainty, most))


def _around(middle: Number, spread: Number) -> Speed:
    return Speed(middle, middle / spread, middle * spread)


def p2p_limits(fabric: Fabric, constants: Constants) -> dict[str, Speed]:
    """With P2P each card writes straight to the next, so the narrowest link of the ring sets the speed."""
    through_intel = fabric.intel * (fabric.gpus_per_uplink < fabric.gpus_per_node)
    share = constants.p2p_efficiency * where(through_intel, constants.intel_p2p, 1)
    across = where(fabric.sockets > 1, constants.socket_p2p * fabric.socket_bytes_per_s, UNLIMITED)
    return {
        "lanes": _around(share * fabric.pcie_bytes_per_s, constants.p2p_spread),
        "sockets": _around(across, constants.socket_p2p_spread),
    }


def shm_limits(fabric: Fabric, constants: Constants) -> dict[str, Speed]:
    """Without P2P every byte is copied to host memory and back (SHM), over whatever links the cards share."""
    wire, spread = fabric.pcie_bytes_per_s, where(fabric.cpu_measured, constants.shm_spread, constants.borrowed_spread)
    lanes = constants.shm_efficiency * wire * where(fabric.sockets > 1, constants.socket_shm, 1)
    # A switch's uplink carries all the cards below it, unless they pass the ring on to each other by P2P
    sharing = where(fabric.p2p_below_switches, 1, minimum(fabric.gpus_per_uplink, fabric.gpus_per_node))
    uplink = where(sharing > 1, constants.uplink_efficiency * wire / maximum(1, sharing), UNLIMITED)
    return {
        "lanes": _around(lanes, spread),
        "uplink": _around(uplink, constants.shm_spread),
        "cpu": _cpu_limit(fabric, constants, spread),
    }


def _cpu_limit(fabric: Fabric, constants: Constants, spread: Number) -> Speed:
    rome = constants.rome_gb_s * GB * where(fabric.sockets > 1, constants.socket_rome, 1)
    nps4 = where(fabric.host_memory == HostMemory.NPS4, constants.nps4_gb_s * GB, UNLIMITED)
    known = _either(
        fabric.host_memory == HostMemory.ROME,
        _around(rome, maximum(spread, constants.rome_spread)),
        _around(nps4, constants.borrowed_spread),  # that NPS4 is the cause is an inference
    )
    # An unknown machine gets the middle of all measured ones. That falls with more cards. Fewer lanes limit only the
    # faster machines, so they are assumed to count by their square root
    crowding = (maximum(fabric.gpus_per_node, 2) / 2) ** -constants.host_crowding
    middle = constants.host_efficiency * fabric.pcie_bytes_per_s * crowding * (16 / fabric.pcie_lanes) ** 0.5
    unknown = Speed(middle, middle / constants.host_slow, middle * constants.host_fast)
    return _either(fabric.host_memory == HostMemory.UNKNOWN, unknown, known)


def pcie_speed(fabric: Fabric, constants: Constants, factor: Number = 1.0, uncertainty: Number = 1.0) -> Speed:
    """The bus bandwidth of a node's cards over PCIe: the lowest of its limits, times a measured rig's `factor`."""
    direct = (fabric.gpus_per_node == 1) + fabric.p2p  # a card alone talks only to the network card
    speed = _lowest(p2p_limits(fabric, constants)) if anywhere(direct) else None
    if speed is None or anywhere(direct == 0):
        shm = _lowest(shm_limits(fabric, constants))
        shm = Speed(shm.middle, shm.low, minimum(shm.high, maximum(shm.middle, BEST_SHM * fabric.pcie_bytes_per_s)))
        speed = shm if speed is None else _either(direct, speed, shm)
    slower, faster = speed.middle / speed.low, speed.high / speed.middle
    return _speed(factor * speed.middle, slower, faster, BEST_PCIE * fabric.pcie_bytes_per_s, uncertainty)


def _node_speed(fabric: Fabric, span: Number, constants: Constants, factors: Factors, uncertainty: Factors) -> Speed:
    """The bus bandwidth inside a node, among `span` neighbouring GPUs."""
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
    return _either((span > 1) & (span <= fabric.nvlink_gpus), _faster(nvlink, pcie), pcie)


def network_speed(fabric: Fabric, share: Number, constants: Constants, factors: Factors, uncertainty: Factors) -> Speed:
    """The bus bandwidth between nodes, for a group that has `share` of each node's network."""
    wire = fabric.network_bytes_per_s
    tcp = constants.tcp_efficiency * (1 + wire / GB / constants.tcp_knee_gb_s) ** -0.5
    efficiency = where(fabric.rdma, maximum(tcp, constants.rdma_efficiency), tcp)
    on_cpu = wire / (wire + constants.tcp_knee_gb_s * GB)  # a slow network runs near its line rate, so is more certain
    spread = where(fabric.rdma, constants.fabric_spread, constants.wire_spread * constants.tcp_spread**on_cpu)
    return _speed(
        factors.network_speed * efficiency * wire * share, spread, spread, wire * share, uncertainty.network_speed
    )


def link_of(
    fabric: Fabric,
    ranks: Number,
    stride: Number,
    constants: Constants,
    factors: Factors = Factors(),
    uncertainty: Factors = Factors(),
) -> Link:
    """The link of `ranks` GPUs that sit `stride` apart. All such groups send at once, and share each node's network."""
    span = ranks * stride
    nodes = minimum(ranks, ceil(span / fabric.gpus_per_node))
    in_node = _node_speed(fabric, minimum(span, fabric.gpus_per_node), constants, factors, uncertainty)
    share = minimum(1, 1 / minimum(stride, fabric.gpus_per_node))
    speed = network = in_node
    if anywhere(nodes > 1):
        network = network_speed(fabric, share, constants, factors, uncertainty)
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
    nodes: Number,
    share: Number,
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
    wire = where(fabric.network_stated, fabric.network_bytes_per_s * share, UNLIMITED)
    # A figure above the network's line rate must have been measured inside a node, so the network keeps its own range
    within_wire = Speed(wire, where(bus * share > wire, network.low, wire), wire)
    across = _slower(Speed(*(share * rate for rate in measured)), within_wire)
    across = _either(fabric.bus_nodes > 1, across, _slower(measured, network))
    inside = _either(fabric.bus_nodes > 1, _faster(measured, in_node), measured)
    return _either(nodes > 1, across, inside)
