"""A cluster: its GPUs, its host and its network."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpumodel.core.links import Fabric, HostMemory
from gpumodel.errors import InputError, shown
from gpumodel.inputs.gpu import GPU, find_gpu, listed_gpus
from gpumodel.inputs.hosts import (
    KINDS,
    CpuFamily,
    MeasuredHost,
    host_measurements,
    host_name,
    layouts_by_name,
    read_cpu,
)
from gpumodel.inputs.machines import CardRun, Machines, read_machines, split_counts
from gpumodel.inputs.settings import check_settings, setting, settings_class, settings_of, squeezed
from gpumodel.vectorized.arrays import GB, Array, anywhere, ceil, maximum, minimum, where

FABRIC_PEERS = {"nvswitch": 1, "nvlink-bridge": 1, "nvlink-mesh": 3, "xgmi": 7}
"""How many peers a GPU must talk to at once to use all of its links."""

COUNTS = ("nodes", "gpus_per_node")
SIZE = ("gpu", *COUNTS)  # what `machines` takes the place of
HOST_SETTINGS = ("host", "cpu", "intra_link", "p2p", "gpus_per_uplink", "sockets", "numa_nodes")
NETWORK_SETTINGS = ("inter_gbps_per_node", "rdma")
USUAL_NODE = 8  # GPUs in a full server


class _Unstated(int):
    """A default count, which a measured machine may replace with its own."""


@settings_class()
class Cluster:
    """GPUs and what joins them. Leave out what you do not know: the answer's range widens to match."""

    gpu: Any = setting(None, str, "The card, with or without counts: 4090, 4x4090, or 2x8x4090 for two machines")
    gpus_per_node: Array = setting(_Unstated(1), int, "GPUs in each machine", most=1024)
    nodes: Array = setting(1, int, "Machines", most=1e6)
    _: dataclasses.KW_ONLY
    machines: Any = setting(None, str, "Mixed GPUs, in place of gpu: '2x3090; 4x4090' is two machines, '3090+4090' one")
    host: str | None = setting(None, str, f"A machine from `gpumodel hosts`, or a kind of machine: {', '.join(KINDS)}")
    cpu: str | None = setting(None, str, "The host's CPU or its family: '2x EPYC 7402', 'Ryzen 9 7950X', 'Xeon'")
    intra_link: str | None = setting(
        None, str, f"The link inside a node: pcie4x16 and so on, {', '.join(FABRIC_PEERS)}"
    )
    p2p: bool | None = setting(None, bool, "Whether NCCL uses PCIe peer-to-peer. Default: as with a stock driver")
    sockets: Array = setting(None, int, "CPU sockets that a node's GPUs span", most=16)
    numa_nodes: Array = setting(None, int, "NUMA nodes in the machine, as lscpu shows them", most=128)
    gpus_per_uplink: Array = setting(None, int, "GPUs that share a PCIe switch's uplink; 1 if direct", most=1024)
    inter_gbps_per_node: Array = setting(None, float, "A node's network, Gbit/s", least=1e-4, most=1e7)
    rdma: bool | None = setting(None, bool, "RDMA rather than TCP. Default: from 100 Gbit/s up")
    bus_gb_s: Array = setting(None, float, "All-reduce bus bandwidth measured on this cluster", least=1e-4)
    power_limit_w: Array = setting(None, float, "A power limit below the card's rated power", least=10, most=1e5)

    def __post_init__(self) -> None:
        machines = self.machines  # as given: checking would make plain text of it
        if uncounted := isinstance(self.gpus_per_node, _Unstated):
            vars(self)["gpus_per_node"] = 1
        check_settings(self)
        if self.host is not None:
            vars(self)["host"] = host_name(str(self.host))
        if self.cpu is not None:
            read_cpu(str(self.cpu))
        if self.gpu is None and machines is None and self.measured_layouts:  # a measured machine brings its own cards
            fullest = self.measured_layouts[-1]
            if "+" in fullest.gpu:
                raise InputError(f"gpu: missing. {self.host} was measured with mixed GPUs, so name the cards to time.")
            vars(self)["gpu"] = fullest.gpu
            if uncounted:
                vars(self)["gpus_per_node"] = fullest.gpus_per_node
        if isinstance(self.gpu, str) or machines is not None:
            counts = {name: getattr(self, name) for name in COUNTS if anywhere(getattr(self, name) != 1)}
            vars(self).update(with_counts({"gpu": self.gpu, "machines": machines, **counts}))
        if self.gpu is None:
            raise InputError("gpu: missing. Name one, such as 'RTX 4090'; `gpumodel gpus` lists all.")
        vars(self)["gpu"] = GPU.named(self.gpu)
        if self.intra_link is not None:
            vars(self)["intra_link"] = link_name(self.intra_link)

    @property
    def gpus(self) -> Array:
        return self.machines.gpus if self.machines else self.gpus_per_node * self.nodes

    @property
    def layout(self) -> Machines:
        """The machines card by card, whether or not the GPUs are mixed."""
        return self.machines or Machines.of([[CardRun(self.gpu, self.gpus_per_node)]] * self.nodes)

    @property
    def linked(self) -> GPU:
        """The card whose interconnect limits communication. On mixed GPUs it is the slowest one."""
        return self.machines.links if self.machines else self.gpu

    @property
    def measured_layouts(self) -> list[MeasuredHost]:
        """If `host` names a measured machine: its measurements, with or without P2P as `p2p` asks if it has both."""
        if self.host is None or self.host in KINDS:
            return []
        own = layouts_by_name()[self.host]
        asked = [one for one in host_measurements() if one.source == own[0].source and one.p2p == self.p2p]
        return asked or own

    def stated(self, name: str, default: Any = None) -> Any:
        """A setting as given, else as the named host has it, else `default`."""
        value = getattr(self, name)
        if value is None and self.host in KINDS:
            value = KINDS[self.host].settings.get(name)
        elif value is None and self.host is not None and name in ("cpu", "numa_nodes", "gpus_per_uplink"):
            value = getattr(self.measured_layouts[-1], name)
        elif value is None and self.host is not None and name == "p2p":
            value = self._p2p_as_measured(self.measured_layouts[-1])
        return default if value is None or (name == "cpu" and not value) else value

    def _p2p_as_measured(self, layout: MeasuredHost) -> bool | None:
        """P2P belongs to the cards and their driver, so other cards in the same machine may not do as its own did."""
        card = self.linked
        if layout.p2p:
            return bool(card.p2p or (layout.driver == "patched" and self.has_p2p_patch))
        return None if card.p2p and card.name != layout.gpu else False

    @property
    def has_p2p_patch(self) -> bool:
        """Patched drivers cover the RTX 3090, 4090 and 5090."""
        card = self.linked
        geforce = card.vendor == "NVIDIA" and card.segment == "consumer" and card.year >= 2020
        return geforce and not anywhere(card.memory_gib < 24) and not (self.machines and self.machines.mixed)

    def _as_measured(self, figure: Callable[[MeasuredHost], Any]) -> Array:
        """A figure of the named machine: from its smallest measurement that has enough cards, or else its largest."""
        found = figure(self.measured_layouts[-1])
        for layout in reversed(self.measured_layouts):
            found = where(self.gpus_per_node <= layout.gpus_per_node, figure(layout), found)
        return found

    @property
    def cpu_family(self) -> CpuFamily | None:
        name = self.stated("cpu")
        return None if name is None else read_cpu(str(name)).family

    @property
    def spanned_sockets(self) -> Array:
        """As stated, else as measured or as the CPU's name says, else as many as the cards need."""
        name, gpus = self.stated("cpu"), self.gpus_per_node
        cpu = None if name is None else read_cpu(str(name))
        if self.sockets is not None:
            sockets = self.sockets
        elif self.cpu is None and self.measured_layouts:
            sockets = self._as_measured(lambda layout: layout.sockets or 1)
            if cpu and cpu.sockets:  # more cards than were measured need all of its sockets
                sockets = where(gpus > self.measured_layouts[-1].gpus_per_node, cpu.sockets, sockets)
        elif cpu is None:
            sockets = where(gpus > 4, 2, 1)
        else:
            sockets = cpu.sockets or where(gpus > max(4, cpu.family.x16_slots), 2, 1)
        return minimum(sockets, gpus if cpu is None else minimum(gpus, cpu.most_sockets))

    @property
    def installed_sockets(self) -> Array:
        """Those of the whole machine, of which the job's cards may span fewer."""
        name = self.stated("cpu")
        return maximum((name is not None and read_cpu(str(name)).sockets) or 1, self.spanned_sockets)

    @property
    def cards_per_uplink(self) -> Array:
        """As stated. Else a server needs switches for the cards that its CPUs have no lanes for. 0 is unknown."""
        family, stated = self.cpu_family, self.stated("gpus_per_uplink")
        if stated is not None or family is None:
            return 0 if stated is None else stated
        if family.most_sockets == 1:  # desktops and workstations split their lanes instead
            return 1
        return ceil(self.gpus_per_node / (family.x16_slots * self.spanned_sockets))

    @property
    def uses_p2p(self) -> Array:
        """NCCL's default is P2P only where the cards have it, and are below one PCIe switch or a pair on an AMD CPU."""
        if (stated := self.stated("p2p")) is not None:
            return stated
        family, gpus = self.cpu_family, self.gpus_per_node
        amd_pair = (family is not None and family.vendor == "AMD") & (gpus <= 2)
        return self.linked.p2p & (amd_pair | (self.cards_per_uplink >= gpus))

    @property
    def link(self) -> str:
        """The stated link inside a node, else a module's fabric, else 'pcie' for the card's own lanes."""
        gpu = self.linked
        own = "xgmi" if gpu.vendor.upper() == "AMD" else "nvlink-mesh" if gpu.year < 2020 else "nvswitch"
        return str(self.stated("intra_link", own if gpu.is_module else "pcie"))

    @property
    def pcie(self) -> tuple[Array, Array]:
        """The generation and lanes on which the card and its slot agree."""
        card, family = self.linked, self.cpu_family
        generation, lanes = card.pcie_gen, card.pcie_lanes
        if family is not None and family.pcie_gen is not None:
            generation = minimum(generation, family.pcie_gen)
        if self.link.startswith("pcie") and self.link != "pcie":
            slot = _generation_and_lanes(self.link)
        elif self.measured_layouts:
            measured_lanes = self._as_measured(lambda layout: _generation_and_lanes(layout.intra_link)[1])
            slot = _generation_and_lanes(self.measured_layouts[-1].intra_link)[0], measured_lanes
        elif self.host == "desktop" or (family is not None and family.most_sockets == 1):
            # Too many cards split each slot's lanes, four ways at most. Beyond that they are on mining risers
            slots = 1 if self.host == "desktop" or family is None else family.x16_slots
            crowding = self.gpus_per_node / slots / maximum(1, self.cards_per_uplink)
            slot = generation, where(crowding <= 2, where(crowding <= 1, 16, 8), where(crowding <= 4, 4, 1))
        else:
            return generation, lanes
        return minimum(slot[0], generation), minimum(slot[1], lanes)

    @property
    def measured_bus_gb_s(self) -> Array:
        """What the named machine measured with at least this many cards. 0 where the cluster differs from it."""
        found: Array = 0.0
        if self.link in FABRIC_PEERS:
            return found
        for layout in reversed(self.measured_layouts):
            same = (self.gpus_per_node > 1) & (self.gpus_per_node <= layout.gpus_per_node)
            same = same & (self.uses_p2p == layout.p2p)
            same = same & (pcie_bytes_per_s(*self.pcie) == pcie_bytes_per_s(*_generation_and_lanes(layout.intra_link)))
            for name in ("cpu", "sockets", "numa_nodes", "gpus_per_uplink"):
                if getattr(self, name) is not None:
                    same = same & (getattr(self, name) == getattr(layout, name))
            found = where(same, layout.bus_gb_s, found)
        return found

    @property
    def network_gbps(self) -> Array:
        return self.stated("inter_gbps_per_node", 200 * self.gpus_per_node if self.link == "nvswitch" else 10)


def with_counts(settings: Mapping[str, Any], own: Sequence[GPU] = ()) -> dict[str, Any]:
    """`settings`, with `machines` or a gpu such as 4x4090, 4090x4 or 2x8x4090 split into the card and its counts.

    Cards are looked up among a user's `own`, if there are any. `machines` stays only for mixed GPUs.
    """
    found, text = dict(settings), settings.get("gpu")
    is_own = isinstance(text, str) and any(gpu.name == text for gpu in own)
    if found.get("machines") is not None:
        return _with_machines(found, own)
    if not isinstance(text, str):
        return found
    if not is_own and re.search("[;+]", text):
        return _with_machines(found | {"gpu": None, "machines": text}, own)
    *counts, found["gpu"] = (None, None, text) if is_own else split_counts(text)
    for name, digits in zip(COUNTS, counts, strict=True):
        if digits is not None:
            declared, given = settings_of(Cluster)[name], settings.get(name)
            found[name] = declared.check(name, digits)
            if given is not None and anywhere(declared.check(name, given) != found[name]):
                raise InputError(
                    f"gpu: {shown(text)} sets {name} to {digits}, but it is also given as {shown(given)}. Keep one."
                )
    if own:
        found["gpu"] = find_gpu(found["gpu"], [*own, *listed_gpus()])
    return found


def _with_machines(settings: dict[str, Any], own: Sequence[GPU]) -> dict[str, Any]:
    implied = read_machines(settings["machines"], own).settings
    for name in SIZE:
        value = settings.get(name)
        if value is not None and not (np.ndim(value) == 0 and str(value) in _spellings(implied[name])):
            raise InputError(f"machines: it names every card, so {name} cannot be given too. Keep one of the two.")
    return settings | implied


def _spellings(value: Any) -> tuple[str, str]:
    return str(value), getattr(value, "name", f"{value}.0")


def link_name(text: str) -> str:
    """The standard name of a link: 'PCIe 4.0 x16' is pcie4x16."""
    word = squeezed(str(text))
    pcie = re.fullmatch(r"(?:pcie(?:gen)?|gen)([1-7])0?x(1|2|4|8|16|32)", word)
    if pcie:
        return f"pcie{pcie[1]}x{pcie[2]}"
    for name in FABRIC_PEERS:
        if squeezed(name) == word:
            return name
    raise InputError(
        f"intra_link: {shown(text)} is not known. Use a PCIe generation and width such as pcie4x16, "
        f"or {', '.join(FABRIC_PEERS)}."
    )


def _generation_and_lanes(link: str) -> tuple[Array, Array]:
    generation, lanes = link.removeprefix("pcie").split("x")
    return int(generation), int(lanes)


def pcie_bytes_per_s(generation: Array, lanes: Array) -> Array:
    """One way, after line coding: 8b/10b to PCIe 2.0, then 128b/130b at 8 GT/s, doubling each generation."""
    per_lane = where(generation <= 2, 0.25 * generation, 128 / 130 * 2.0 ** (generation - 3))
    return per_lane * lanes * GB


def _host_memory(cluster: Cluster) -> tuple[Array, Array]:
    """How the CPU passes data between cards, and whether that rests on measurements of its own family."""
    family, numa_nodes = cluster.cpu_family, cluster.stated("numa_nodes")
    if family is None:
        # Two cards that have P2P are spared the slow CPUs, since those are AMD's and NCCL then uses P2P
        spared = cluster.stated("p2p", cluster.linked.p2p) & (cluster.gpus_per_node == 2)
        return where(spared, HostMemory.FAST, HostMemory.UNKNOWN), False
    if numa_nodes is None or not family.name.startswith(("EPYC", "Threadripper Pro")):
        return family.host_memory, not family.borrows_from
    split = numa_nodes >= 4 * cluster.installed_sockets
    return where(split, HostMemory.NPS4, family.host_memory), not family.borrows_from


def fabric(cluster: Cluster) -> Fabric:
    gpu, link = cluster.linked, cluster.link
    nvlink = link in FABRIC_PEERS
    if nvlink and gpu.nvlink_gb_s is None:
        field = "host" if cluster.intra_link is None else "intra_link"
        raise InputError(f"{field}: the {gpu.name} has no NVLink, so {link} is impossible. Use a PCIe link or host.")
    (generation, lanes), family, sockets = cluster.pcie, cluster.cpu_family, cluster.spanned_sockets
    host_memory, cpu_measured = _host_memory(cluster)
    named_host = cluster.bus_gb_s is None and bool(cluster.measured_layouts)
    return Fabric(
        gpus_per_node=cluster.gpus_per_node,
        nodes=cluster.nodes,
        pcie_bytes_per_s=pcie_bytes_per_s(generation, lanes),
        pcie_lanes=lanes,
        p2p=cluster.uses_p2p,
        p2p_below_switches=cluster.stated("p2p", gpu.p2p),
        gpus_per_uplink=cluster.cards_per_uplink,
        sockets=sockets,
        socket_bytes_per_s=pcie_bytes_per_s(family.pcie_gen if family and family.pcie_gen else generation, 16),
        host_memory=host_memory,
        intel=family is not None and family.vendor == "Intel",
        cpu_measured=cpu_measured,
        nvlink_bytes_per_s=gpu.nvlink_gb_s * GB / gpu.devices if nvlink else 0.0,
        nvlink_gpus=2 if link == "nvlink-bridge" else cluster.gpus_per_node if nvlink else 0,
        nvlink_peers=FABRIC_PEERS.get(link, 1),
        network_bytes_per_s=cluster.network_gbps * GB / 8,
        network_stated=cluster.inter_gbps_per_node is not None,
        rdma=cluster.stated("rdma", cluster.network_gbps >= 100),
        bus_bytes_per_s=(cluster.measured_bus_gb_s if named_host else cluster.stated("bus_gb_s", 0)) * GB,
        bus_gpus_per_node=cluster.gpus_per_node,
        bus_nodes=1 if named_host else cluster.nodes,
    )
