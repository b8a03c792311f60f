"""What a machine needs from its room and its board: power from the wall, PCIe lanes and slots."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpumodel.errors import InputError
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.machines import Machines
from gpumodel.reports.words import number

# Assumptions: round figures for ordinary parts, not measurements
HOST_W_PER_SOCKET = 200.0  # a CPU that feeds GPUs, with its board, memory, disks and fans
PSU_EFFICIENCY = 0.92
CPU_LANES = {"a desktop CPU": 16, "a workstation CPU": 64, "a server CPU": 112}  # left for GPUs after disks and network
CASE_SLOTS = 8  # a full tower
CONTINUOUS_SHARE = 0.8  # of a breaker's rating: the North American rule for loads that last hours, used here for all


class Circuit(NamedTuple):
    amps: float
    volts: float

    @property
    def rated_w(self) -> float:
        return self.amps * self.volts

    @property
    def continuous_w(self) -> float:
        return CONTINUOUS_SHARE * self.rated_w


CIRCUITS = (Circuit(15, 120), Circuit(16, 230))


class Need(NamedTuple):
    """Something that a machine needs and an ordinary desk does not have."""

    what: str
    advice: str


def nodes_of(cluster: Cluster) -> list[tuple[Cluster, int]]:
    """Each kind of machine, and how many there are. The functions below are about one of these."""
    if not cluster.machines:
        return [(cluster, cluster.nodes)]
    counts = Counter(cluster.machines.nodes)
    return [(dataclasses.replace(cluster, **Machines.of([node]).settings), count) for node, count in counts.items()]


def node_cards(cluster: Cluster) -> list[GPU]:
    """Physical cards: an MI250X is two of a cluster's GPUs."""
    runs = cluster.machines.nodes[0] if cluster.machines else [(cluster.gpu, cluster.gpus_per_node)]
    return [gpu for gpu, count in runs for _ in range(math.ceil(count / gpu.devices))]


def all_cards(cluster: Cluster) -> Counter[GPU]:
    counts: Counter[GPU] = Counter()
    for node, count in nodes_of(cluster):
        counts.update({gpu: cards * count for gpu, cards in Counter(node_cards(node)).items()})
    return counts


def cards_per_node(cluster: Cluster) -> int:
    return len(node_cards(cluster))


def card_w(cluster: Cluster) -> float:
    """The mean card at full load: its rated power, or its limit."""
    for gpu in (cards := node_cards(cluster)):
        if gpu.tdp_w is None:
            raise InputError(
                f"tdp_w: missing for the {gpu.name}, so its power is unknown. Give it from the data sheet."
            )
    return statistics.fmean(min(gpu.tdp_w, cluster.stated("power_limit_w", math.inf)) for gpu in cards)


def usual_host_w(cluster: Cluster) -> float:
    return HOST_W_PER_SOCKET * float(cluster.installed_sockets)


def wall_w(cluster: Cluster, host_w: float | None = None, psu_efficiency: float = PSU_EFFICIENCY) -> float:
    """What one node draws from the wall with every card at full load."""
    host_w = usual_host_w(cluster) if host_w is None else host_w
    return (cards_per_node(cluster) * card_w(cluster) + host_w) / psu_efficiency


def power_limit_for(
    circuit: Circuit, cluster: Cluster, host_w: float | None = None, psu_efficiency: float = PSU_EFFICIENCY
) -> float:
    """The most that each card may draw if one node is to run for hours on `circuit`."""
    host_w = usual_host_w(cluster) if host_w is None else host_w
    return (circuit.continuous_w * psu_efficiency - host_w) / cards_per_node(cluster)


def lanes_needed(cluster: Cluster) -> int:
    """PCIe lanes for one node's cards, each at the width of `intra_link`, or else at its own."""
    return int(cards_per_node(cluster) * cluster.pcie[1])


def lacks_lanes(cluster: Cluster) -> bool:
    """Whether the cards need more lanes than the named CPUs have, or else a desktop's, and no switches share them."""
    if cluster.gpu.is_module or cluster.measured_layouts or cluster.cards_per_uplink > 1:
        return False
    family = cluster.cpu_family
    has = 16 * family.x16_slots * cluster.spanned_sockets if family else min(CPU_LANES.values())
    return bool(lanes_needed(cluster) > has)


def slots_needed(cluster: Cluster) -> int:
    """Of a case, by reference cards. Modules and cards on risers take none."""
    return 0 if cluster.host == "risers" else sum(math.ceil(gpu.slots or 0) for gpu in node_cards(cluster))


def _lane_needs(cluster: Cluster) -> Iterator[Need]:
    family, lanes = cluster.cpu_family, lanes_needed(cluster)
    cards = f"{cards_per_node(cluster)} cards at x{cluster.pcie[1]:.0f} need {lanes} lanes"
    if family is None:
        if lacks_lanes(cluster):
            enough = next((cpu for cpu, has in CPU_LANES.items() if lanes <= has), "two sockets")
            what = f"more PCIe lanes than a desktop has to run at x{cluster.pcie[1]:.0f}"
            yield Need(what, f"{cards}: use {enough}, switches or narrower links.")
        return
    has = f"{cluster.spanned_sockets} x {family.name} has {16 * family.x16_slots * cluster.spanned_sockets} for GPUs"
    if lacks_lanes(cluster):
        yield Need("more PCIe lanes than its CPU has", f"{cards}, and {has}: use switches or narrower links.")
    elif cluster.cards_per_uplink > cluster.stated("gpus_per_uplink", 1) and not cluster.gpu.is_module:
        yield Need("a board with PCIe switches", f"{cards}, and {has}, so they are timed behind switches.")


def needs(cluster: Cluster, host_w: float | None = None, psu_efficiency: float = PSU_EFFICIENCY) -> Iterator[Need]:
    """What one node asks of its room and its board."""
    gpu, cards, draw_w = cluster.gpu, cards_per_node(cluster), wall_w(cluster, host_w, psu_efficiency)
    if overloaded := [circuit for circuit in CIRCUITS if draw_w > circuit.continuous_w]:
        advice = f"A node draws {number(draw_w)} W at the wall."
        for circuit in overloaded:
            limit_w = math.floor(power_limit_for(circuit, cluster, host_w, psu_efficiency))
            cap = f" or power_limit_w={limit_w}" if limit_w >= gpu.tdp_w / 2 else ""  # few cards go lower
            advice += f" {circuit.amps:g} A at {circuit.volts:g} V carries {circuit.continuous_w:,.0f} W for hours:"
            advice += f" use {math.ceil(draw_w / circuit.continuous_w)} circuits{cap}."
        yield Need(f"more power than a {overloaded[-1].volts:g} V circuit carries", advice)
    if gpu.is_module:
        advice = f"The {gpu.name} is a module for a server board of four or eight, and fits no PCIe slot."
        yield Need("a server board", advice)
    if cluster.gpus_per_node > 1 and cluster.uses_p2p and not cluster.linked.p2p:
        advice = f"The {cluster.linked.name} has no P2P with the stock driver, so this needs a patched one."
        yield Need("the P2P driver patch", advice)
    yield from _lane_needs(cluster)
    if (slots := slots_needed(cluster)) > CASE_SLOTS and not cluster.measured_layouts:
        advice = f"{cards} cards take {slots} slots or more, and a tower has {CASE_SLOTS}: "
        yield Need(
            "more slots than a tower has", advice + "use risers in an open frame, slimmer cards or a GPU server."
        )
