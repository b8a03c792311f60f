"""A cluster: its GPUs, its host and its network."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpumodel.core.arrays import GB, Array, anywhere, minimum, where
from gpumodel.core.links import Fabric
from gpumodel.errors import InputError, shown
from gpumodel.inputs.gpu import GPU, find_gpu, listed_gpus
from gpumodel.inputs.machines import Machines, Run, read_machines, split_counts
from gpumodel.inputs.settings import check_settings, choice, setting, settings_class, settings_of, squeezed


class Host(NamedTuple):
    description: str
    settings: dict[str, Any]


HOSTS = {
    "desktop": Host(
        "a desktop board: x8/x8, or x4 each for three or four cards",
        {"intra_link": "pcie5x8", "gpus_per_uplink": 1, "sockets": 1},
    ),
    "risers": Host("mining risers, one PCIe 3.0 lane a card", {"intra_link": "pcie3x1", "gpus_per_uplink": 1}),
    "direct": Host("a server with x16 from the CPU to every card", {"gpus_per_uplink": 1}),
    "switched": Host("a server with four cards behind each PCIe switch", {"gpus_per_uplink": 4}),
    "patched": Host("a direct-attached server with the P2P driver patch", {"gpus_per_uplink": 1, "p2p": True}),
    "nvswitch": Host("an NVSwitch node", {"intra_link": "nvswitch"}),
}

FABRIC_PEERS = {"nvswitch": 1, "nvlink-bridge": 1, "nvlink-mesh": 3, "xgmi": 7}
"""How many peers a GPU must talk to at once to use all of its links."""

COUNTS = ("nodes", "gpus_per_node")
SIZE = ("gpu", *COUNTS)  # what `machines` takes the place of
HOST_SETTINGS = ("host", "intra_link", "p2p", "gpus_per_uplink", "sockets")
NETWORK_SETTINGS = ("inter_gbps_per_node", "rdma")
USUAL_NODE = 8  # GPUs in a full server


@settings_class()
class Cluster:
    """GPUs and what joins them. Leave out what you do not know: the answer's range widens to match."""

    gpu: Any = setting(None, str, "The card, with any counts: 4090, 4x4090, or 2x8x4090 for two machines")
    gpus_per_node: Array = setting(1, int, "GPUs in each machine", most=1024)
    nodes: Array = setting(1, int, "Machines", most=1e6)
    _: dataclasses.KW_ONLY
    machines: Any = setting(
        None, str, "Unlike cards, in place of gpu: '2x3090; 4x4090' is two machines, '3090+4090' one"
    )
    host: str | None = choice(None, "A kind of machine, if you do not know its topology", HOSTS)
    intra_link: str | None = setting(
        None, str, f"The link inside a node: pcie4x16 and so on, {', '.join(FABRIC_PEERS)}"
    )
    p2p: bool | None = setting(None, bool, "Whether PCIe peer-to-peer works. Default: the card's stock driver")
    sockets: Array = setting(None, int, "CPU sockets that a node's GPUs span", most=16)
    gpus_per_uplink: Array = setting(None, int, "GPUs that share a PCIe switch's uplink; 1 if direct", most=1024)
    inter_gbps_per_node: Array = setting(None, float, "A node's network, Gbit/s", least=1e-4, most=1e7)
    rdma: bool | None = setting(None, bool, "RDMA rather than TCP. Default: from 100 Gbit/s up")
    bus_gb_s: Array = setting(None, float, "All-reduce bus bandwidth measured on this cluster", least=1e-4)
    power_limit_w: Array = setting(None, float, "A cap below the card's rated power", least=10, most=1e5)

    def __post_init__(self) -> None:
        machines = self.machines  # as given: checking would make plain text of it
        check_settings(self)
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
    def boxes(self) -> Machines:
        """The machines card by card, whether they are alike or not."""
        return self.machines or Machines.of([[Run(self.gpu, self.gpus_per_node)]] * self.nodes)

    @property
    def linked(self) -> GPU:
        """The card whose links count: of unlike cards, the poorest."""
        return self.machines.links if self.machines else self.gpu

    def stated(self, name: str, default: Any = None) -> Any:
        """A setting as given, else as the named host has it, else `default`."""
        value = getattr(self, name)
        if value is None and self.host is not None:
            value = HOSTS[self.host].settings.get(name)
        return default if value is None else value

    @property
    def link(self) -> str:
        """The stated link inside a node, else a module's fabric, else 'pcie' for the card's own lanes."""
        gpu = self.linked
        own = "xgmi" if gpu.vendor.upper() == "AMD" else "nvlink-mesh" if gpu.year < 2020 else "nvswitch"
        return str(self.stated("intra_link", own if gpu.is_module else "pcie"))

    @property
    def pcie(self) -> tuple[Array, Array]:
        """The generation and lanes on which the card and its slot agree."""
        slot = re.fullmatch(r"pcie(\d)x(\d+)", self.link)
        if slot is None:
            return self.linked.pcie_gen, self.linked.pcie_lanes
        lanes = minimum(int(slot[2]), self.linked.pcie_lanes)
        if self.host == "desktop" and self.intra_link is None:  # sixteen lanes split four ways at most, then risers
            lanes = minimum(lanes, where(self.gpus_per_node <= 4, where(self.gpus_per_node <= 2, 8, 4), 1))
        return minimum(int(slot[1]), self.linked.pcie_gen), lanes

    @property
    def network_gbps(self) -> Array:
        return self.stated("inter_gbps_per_node", 200 * self.gpus_per_node if self.link == "nvswitch" else 10)


def with_counts(settings: Mapping[str, Any], own: Sequence[GPU] = ()) -> dict[str, Any]:
    """`settings`, with `machines` or a gpu such as 4x4090, 4090x4 or 2x8x4090 split into the card and its counts.

    Cards are looked up among a user's `own`, if there are any. `machines` stays only if they are unlike.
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


def pcie_bytes_per_s(generation: Array, lanes: Array) -> Array:
    """One way, after line coding: 8b/10b to PCIe 2.0, then 128b/130b at 8 GT/s, doubling each generation."""
    per_lane = where(generation <= 2, 0.25 * generation, 128 / 130 * 2.0 ** (generation - 3))
    return per_lane * lanes * GB


def fabric(cluster: Cluster) -> Fabric:
    gpu, link = cluster.linked, cluster.link
    nvlink = link in FABRIC_PEERS
    if nvlink and gpu.nvlink_gb_s is None:
        field = "host" if cluster.intra_link is None else "intra_link"
        raise InputError(f"{field}: the {gpu.name} has no NVLink, so {link} is impossible. Use a PCIe link or host.")
    return Fabric(
        gpus_per_node=cluster.gpus_per_node,
        nodes=cluster.nodes,
        pcie_bytes_per_s=pcie_bytes_per_s(*cluster.pcie),
        pcie_lanes=cluster.pcie[1],
        p2p=cluster.stated("p2p", gpu.p2p),
        gpus_per_uplink=cluster.stated("gpus_per_uplink", 0),
        sockets=cluster.stated("sockets", where(cluster.gpus_per_node > 4, 2, 1)),
        nvlink_bytes_per_s=gpu.nvlink_gb_s * GB / gpu.devices if nvlink else 0.0,
        nvlink_gpus=2 if link == "nvlink-bridge" else cluster.gpus_per_node if nvlink else 0,
        nvlink_peers=FABRIC_PEERS.get(link, 1),
        network_bytes_per_s=cluster.network_gbps * GB / 8,
        network_stated=cluster.inter_gbps_per_node is not None,
        rdma=cluster.stated("rdma", cluster.network_gbps >= 100),
        bus_bytes_per_s=cluster.stated("bus_gb_s", 0) * GB,
        bus_gpus_per_node=cluster.gpus_per_node,
        bus_nodes=cluster.nodes,
    )
