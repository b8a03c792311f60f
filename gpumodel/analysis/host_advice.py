"""What an answer says about a PCIe host: what it assumed, how other machines would do, and what would speed it up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumodel.analysis.scenario import Scenario
from gpumodel.core.links import Fabric, HostMemory
from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.cluster import FABRIC_PEERS, Cluster
from gpumodel.inputs.hosts import KINDS
from gpumodel.reports.notes import Naming, Note, settings_words
from gpumodel.reports.words import lined_up, number
from gpumodel.vectorized.arrays import GB

Settings = dict[str, Any]

MATTERS = 1.15  # the machine matters if the fastest of them is this much faster than the slowest
NEWER_SERVER = {"cpu": "EPYC Genoa", "host": "direct", "intra_link": "pcie5x16", "gpus_per_uplink": 1}


class HardwareChange(Settings):
    """Settings that stand for a change to the machine, with the words that a buyer would use for it."""

    def __init__(self, words: str, settings: Settings) -> None:
        super().__init__(settings)
        self.words = words


def _p2p_remedy(cluster: Cluster) -> str | None:
    """What makes NCCL use P2P on these cards."""
    if cluster.linked.p2p:
        return "NCCL_P2P_LEVEL=SYS"
    return "the P2P driver patch and NCCL_P2P_LEVEL=SYS" if cluster.has_p2p_patch else None


def host_remedies(scenario: Scenario, fabric: Fabric) -> Iterator[HardwareChange]:
    """The changes to the machine that apply to it, each with its name. Whether they help is for the search to find."""
    cluster, family = scenario.cluster, scenario.cluster.cpu_family
    if not fabric.on_pcie:
        return
    unmeasured: Settings = {} if cluster.bus_gb_s is None else {"bus_gb_s": None}
    if not fabric.p2p and (remedy := _p2p_remedy(cluster)):
        yield HardwareChange(remedy, {"p2p": True, **unmeasured})
    (generation, lanes), widest = cluster.pcie, cluster.linked.pcie_lanes
    has_the_lanes = family is None or family.x16_slots * fabric.sockets >= fabric.gpus_per_node
    if lanes < widest and has_the_lanes and cluster.host not in ("desktop", "risers"):
        words = f"every card at x{widest}: one that runs at x{lanes:.0f} slows the whole ring"
        yield HardwareChange(words, {"intra_link": f"pcie{generation:.0f}x{widest}", **unmeasured})
    if fabric.sockets > 1 and not cluster.machines and not unmeasured:
        if fabric.gpus_per_node <= 4:
            yield HardwareChange("all the cards on one CPU socket", {"sockets": 1})
        if fabric.gpus_per_node % 2 == 0 and fabric.gpus_per_node >= 4:
            half = {"gpus_per_node": cluster.gpus_per_node // 2, "grad_accum": 2 * scenario.training.grad_accum}
            words = f"only the {half['gpus_per_node']} cards of one socket, at the same global batch"
            yield HardwareChange(words, {"sockets": 1, **half})
    if fabric.host_memory == HostMemory.ROME or fabric.gpus_per_uplink > 1 or lanes < widest:
        yield HardwareChange("an EPYC Genoa or recent Xeon server with x16 to every card", NEWER_SERVER | unmeasured)
    if fabric.gpus_per_node == 2:
        yield HardwareChange("an NVLink bridge", {"intra_link": "nvlink-bridge", **unmeasured})


class OtherHost(NamedTuple):
    """The same job on another machine."""

    label: str
    settings: Settings
    step: Step

    @property
    def bus_gb_s(self) -> float:
        return float(self.step.communication.link.speed.middle / GB)

    def words(self, naming: Naming) -> tuple[str, str, str]:
        """Its bus bandwidth, what it is, and how to ask for it."""
        return f"{number(self.bus_gb_s)} GB/s", self.label, settings_words(self.settings, naming)


def _candidates(scenario: Scenario, fabric: Fabric) -> dict[str, Settings]:
    cluster = scenario.cluster
    if not fabric.on_pcie or fabric.bus_bytes_per_s or fabric.p2p or scenario.rig is not None:
        return {}
    if fabric.host_memory == HostMemory.UNKNOWN:
        found: dict[str, Settings] = {
            "EPYC Rome or Milan": {"cpu": "Rome"},
            "EPYC Genoa or a recent Xeon": {"cpu": "Genoa"},
        }
        if remedy := _p2p_remedy(cluster):
            return found | {f"Rome with {remedy.partition(' and ')[0]}": {"cpu": "Rome", "p2p": True}}
        return found | {"a desktop board": {"host": "desktop"}} if fabric.gpus_per_node <= 4 else found
    if fabric.host_memory == HostMemory.ROME and fabric.cpu_measured and cluster.numa_nodes is None:
        sockets = int(cluster.installed_sockets)
        return {
            "one NUMA node per socket (assumed)": {"numa_nodes": sockets},
            "four per socket (NPS4 in the BIOS)": {"numa_nodes": 4 * sockets},
        }
    return {}


def other_hosts(scenario: Scenario, step: Step) -> list[OtherHost]:
    """Typical machines if the CPU is unknown, or both outcomes of a CPU that has two. None if they differ little."""
    found = [
        OtherHost(label, settings, step_of(scenario.replace(**settings).step_inputs()))
        for label, settings in _candidates(scenario, step.inputs.fabric).items()
    ]
    times = [host.step.schedule.step_s for host in found]
    return found if found and max(times) > MATTERS * min(times) else []


def other_hosts_heading(hosts: list[OtherHost]) -> str:
    if any("numa_nodes" in host.settings for host in hosts):
        return (
            "Machines with this CPU have two outcomes. The one fast machine that was measured differs in its NUMA "
            "nodes (see lscpu), but nobody has measured one machine both ways:"
        )
    return "It depends on the machine, which you did not name. On typical ones:"


def other_host_rows(scenario: Scenario, hosts: list[OtherHost], naming: Naming) -> list[tuple[str, ...]]:
    rate = f"{scenario.unit}_per_s_per_gpu"
    return [(f"{number(host.step.results()[rate])} {scenario.unit}/s per GPU", *host.words(naming)) for host in hosts]


def other_hosts_lines(scenario: Scenario, hosts: list[OtherHost], naming: Naming) -> list[str]:
    rows = [("", *row) for row in other_host_rows(scenario, hosts, naming)]
    return [other_hosts_heading(hosts), lined_up(rows)] if hosts else []


def host_notes(cluster: Cluster, fabric: Fabric) -> Iterator[Note]:
    """What one estimate took the machine to be."""
    generation, lanes = cluster.pcie
    agreed = f"pcie{generation:.0f}x{lanes:.0f}"
    if cluster.intra_link is not None and cluster.link not in (*FABRIC_PEERS, agreed):
        yield Note("detail", "slot", f"The {cluster.linked.name} runs a {cluster.link} slot at {agreed}.")
    if cluster.host == "risers" and cluster.intra_link is None:
        risers = f"Assumed: {KINDS['risers'].description}. For x8 or x16 riser cables, give"
        yield Note("assumed", "host", lambda name: f"{risers} {name('intra_link', 'pcie4x16')} or the like instead.")
    elif cluster.host in KINDS and _is_of_its_kind(cluster, cluster.host):
        yield Note("detail", "host", f"Host: {KINDS[cluster.host].description}.")
    if not fabric.on_pcie or cluster.bus_gb_s is not None:
        return
    family = cluster.cpu_family
    if cluster.sockets is not None and fabric.sockets < min(cluster.sockets, cluster.gpus_per_node):
        timed = f"a board takes at most {fabric.sockets:.0f} of this CPU, so that was timed."
        yield Note("warning", "too_many_sockets", lambda name: f"{name('sockets', None)}: {timed}")
    if cluster.measured_layouts and fabric.bus_bytes_per_s:
        host, bus = cluster.measured_layouts[-1], number(fabric.bus_bytes_per_s / GB)
        yield Note("assumed", "measured_host", f"Host: {host.name} ({host.label}), measured at {bus} GB/s.")
        return
    if cluster.measured_layouts:
        words = f"{cluster.host} was not measured with these cards and settings, so its bus bandwidth is predicted."
        yield Note("extrapolated", "unmeasured_layout", words)
    if family is not None:
        layout = f"PCIe {generation:.0f}.0 x{lanes:.0f}, " + ("across sockets" if fabric.sockets > 1 else "one socket")
        if fabric.gpus_per_uplink > 1:
            layout += f", {fabric.gpus_per_uplink:.0f} cards behind each switch"
        yield Note("assumed", "cpu", f"Host: {family.name}, {layout}, {'with' if fabric.p2p else 'without'} P2P.")
    if fabric.host_memory == HostMemory.NPS4 and not fabric.p2p:
        words = "the speed with four NUMA nodes per socket rests on two labs' dual-socket servers alone."
        yield Note("extrapolated", "nps4", words)
    if family is not None and family.borrows_from and not fabric.p2p:
        words = f"the figures for {family.name} are borrowed from {family.borrows_from}, so the range is wide."
        yield Note("extrapolated", "borrowed_cpu", words)
    if cluster.linked.p2p and not fabric.p2p and cluster.stated("p2p") is None:
        lead = (
            "These cards have P2P, but by default NCCL uses it only below a PCIe switch, or for a pair on an AMD CPU. "
            "If you set NCCL_P2P_LEVEL=SYS, give"
        )
        yield Note("assumed", "p2p_unused", lambda name: f"{lead} {name('p2p', True)}.")


def _is_of_its_kind(cluster: Cluster, kind: str) -> bool:
    """Whether the other settings leave a kind of machine as it is described."""
    kept = all(cluster.stated(name) == value for name, value in KINDS[kind].settings.items())
    return kept and (kind in ("desktop", "risers", "nvswitch") or cluster.pcie[1] == cluster.linked.pcie_lanes)
