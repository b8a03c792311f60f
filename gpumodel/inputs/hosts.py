"""What `host` and `cpu` may name: a kind of machine, a PCIe machine that has been measured, and a CPU family."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any, NamedTuple

from gpumodel.core.links import HostMemory
from gpumodel.errors import InputError, shown, suggestion
from gpumodel.inputs.settings import squeezed
from gpumodel.paths import ON_SITE, data_rows

LARGE_BYTES = 32 * 2**20  # from here on, an all-reduce shows a PCIe host's bandwidth and not its latency


class HostKind(NamedTuple):
    description: str
    settings: dict[str, Any]


KINDS = {
    "desktop": HostKind("a desktop board: x8/x8, or x4 each for three or four cards", {"cpu": "desktop CPU"}),
    "risers": HostKind(
        "mining risers, with one PCIe 3.0 lane per card", {"intra_link": "pcie3x1", "gpus_per_uplink": 1}
    ),
    "direct": HostKind("a server with x16 from the CPU to every card", {"gpus_per_uplink": 1}),
    "switched": HostKind("a server with four cards behind each PCIe switch", {"gpus_per_uplink": 4}),
    "patched": HostKind(
        "a direct-attached server with the P2P driver patch and NCCL_P2P_LEVEL=SYS", {"gpus_per_uplink": 1, "p2p": True}
    ),
    "nvswitch": HostKind("an NVSwitch node", {"intra_link": "nvswitch"}),
}


class MeasuredHost(NamedTuple):
    """One large all-reduce on some or all of a machine's cards. What the source does not say is empty or None."""

    name: str
    source: str  # the machine, which has a second name if it was measured both with and without P2P
    board: str
    cpu: str
    gpu: str
    gpus_per_node: int
    sockets: int | None  # that those cards span
    numa_nodes: int | None
    intra_link: str  # the narrowest in the ring
    gpus_per_uplink: int | None
    p2p: bool
    bus_gb_s: float
    url: str

    @property
    def driver(self) -> str:
        """GeForce cards have P2P only with a patched driver."""
        return "patched" if self.p2p and self.gpu.startswith(("RTX 30", "RTX 40", "RTX 50")) else "stock"

    @property
    def label(self) -> str:
        """Such as '2x EPYC 7402, no P2P'."""
        words = [self.cpu or "unknown CPU"]
        if (self.numa_nodes or 0) >= 8:
            words.append(f"{self.numa_nodes} NUMA nodes")
        if (self.gpus_per_uplink or 1) > 1:
            words.append("switches")
        if not self.intra_link.endswith("x16"):
            words.append(f"a card at x{self.intra_link.partition('x')[2]}")
        return ", ".join([*words, "P2P" if self.p2p else "no P2P"])


def cards_per_uplink(row: dict[str, str]) -> int | None:
    """Of a measurement. Where its source gives no count, a switch is taken to serve all the cards of its socket."""
    if row.get("gpus_per_uplink"):
        return int(row["gpus_per_uplink"])
    behind_switch = max(1, int(row["gpus_per_node"]) // int(row["sockets"] or 1))
    return {"yes": behind_switch, "no": 1}.get(row["pcie_switch"])


def is_firsthand(row: dict[str, str]) -> bool:
    return not row["notes"].startswith(("SECONDHAND", "PROSE"))


@functools.cache
def host_measurements() -> tuple[MeasuredHost, ...]:
    """The largest firsthand all-reduce of each layout of each PCIe machine, where its path is known."""
    rows = [
        row
        for row in (*data_rows("measurements/hosts.csv"), *data_rows("measurements/collectives.csv"))
        if is_firsthand(row) and row["collective"] == "all_reduce" and float(row["bytes"]) >= LARGE_BYTES
        if row["nodes"] == "1" and row["intra_link"].startswith("pcie") and row["p2p"]
    ]
    without_p2p = {row["source"] for row in rows if row["p2p"] == "no"}
    found: dict[tuple[Any, ...], MeasuredHost] = {}
    for row in sorted(rows, key=lambda row: -float(row["bytes"])):
        p2p = row["p2p"] == "yes"
        host = MeasuredHost(
            name=row["source"] + ("-p2p" if p2p and row["source"] in without_p2p else ""),
            source=row["source"],
            board=row.get("board", ""),
            cpu=row["cpu"],
            gpu=row["gpu"],
            gpus_per_node=int(row["gpus_per_node"]),
            sockets=int(row["sockets"]) if row["sockets"] else None,
            numa_nodes=int(row["numa_nodes"]) if row["numa_nodes"] else None,
            intra_link=row["intra_link"],
            gpus_per_uplink=cards_per_uplink(row),
            p2p=p2p,
            bus_gb_s=float(row["measured_bus_gb_s"]),
            url=row["url"],
        )
        found.setdefault((host.name, host.gpus_per_node, host.sockets, host.intra_link), host)
    return tuple(sorted(found.values(), key=lambda host: (host.name, host.gpus_per_node, -host.bus_gb_s)))


@functools.cache
def layouts_by_name() -> dict[str, list[MeasuredHost]]:
    """Each machine's measurements: the fewest cards first, and then the fastest choice of them."""
    return {name: list(own) for name, own in itertools.groupby(host_measurements(), key=lambda host: host.name)}


def measured_hosts() -> list[MeasuredHost]:
    """The catalogue: each machine with as many cards as were measured together, the slowest first."""
    fullest = (max(layouts, key=lambda host: host.gpus_per_node) for layouts in layouts_by_name().values())
    return sorted(fullest, key=lambda host: host.bus_gb_s)


def host_name(text: str) -> str:
    """The standard spelling of a kind of machine, or of a measured one."""
    if text in KINDS:
        return text
    for name in (*KINDS, *layouts_by_name()):
        if squeezed(name) == squeezed(text):
            return name
    listing = "the list of machines" if ON_SITE else "`gpumodel hosts`"
    raise InputError(
        f"host: {shown(text)} is not known.{suggestion(text, [*KINDS, *layouts_by_name()])} Use one of "
        f"{', '.join(KINDS)}, or a name from {listing}. A CPU's name goes in cpu."
    )


# The CPU families of data/cpus.csv, and their names as people type them.

_COUNT_WORDS = {"single": 1, "one": 1, "dual": 2, "two": 2, "quad": 4}
_COUNT_FIRST = r"\(?(\d)(?: ?(?:[x×*)]|[ps]\b|-? ?sockets?\b)| )|(single|one|dual|two|quad)(?:[- ]sockets?)?"
_COUNT_LAST = r"(?:(?:[ (]x|[×*]) ?(\d)|[ (](\d|single|dual)[- ]sockets?)\)?"
# What lscpu and shops put around a part's name
_PADDING = (
    r"^model name:|\((?:r|tm)\)|[®™]|@.*|\bwith\b.*|\b\d+th gen\b"
    r"|\b\d{1,3}[- ]?(?:cores?|threads?|c|t|mb|w)\b|\b\d(?:\.\d+)? ?ghz\b"
    r"|\b(?:amd|intel|cpus?|(?:desktop )?processors?|series|server|unlocked|cache|tray|oem|boxed|es|qs|ibrs)\b"
    r"|(?<=\w)[ ,]+(?:socket )?(?:sp[356]|am[45]|s?(?:tr|trx|wrx)[458]|lga ?\d{4})\b"
)
_SHORT_FORMS = {"ryzenthreadripper": "threadripper", r"^r(?=[3579]\d{4})": "ryzen", "^(?=silver|gold|platinum)": "xeon"}
# Parts that are made for one socket, in families that otherwise take more
_ONE_SOCKET = r"(epyc)?[79]\w\w\dp|xeon[a-z]*\d{4}u|xeonw.*|(xeon)?e51.*"


class CpuFamily(NamedTuple):
    name: str
    vendor: str
    pcie_gen: int | None  # None for a brand that spans generations
    x16_slots: int  # the cards that one socket serves at x16, with lanes left for the network and the disks
    most_sockets: int
    host_memory: HostMemory
    borrows_from: str  # if nobody has published a measurement of this family
    pattern: str


class Cpu(NamedTuple):
    family: CpuFamily
    sockets: int | None  # if the name gives a count, as "2x EPYC 7402" does, or the part allows only one
    most_sockets: int


@functools.cache
def cpu_families() -> tuple[CpuFamily, ...]:
    return tuple(
        CpuFamily(
            row["family"],
            row["vendor"],
            int(row["pcie_gen"]) if row["pcie_gen"] else None,
            int(row["x16_slots"]),
            int(row["most_sockets"]),
            HostMemory[row["host_memory"].upper()],
            row["borrows_from"],
            row["names"],
        )
        for row in data_rows("cpus.csv")
    )


@functools.lru_cache(maxsize=256)
def read_cpu(text: str) -> Cpu:
    """The family and the count in a name such as "2x EPYC 7402", "Ryzen 9 7950X" or lscpu's "Model name"."""
    name, sockets = text[:200].lower().strip(), None
    if count := re.match(_COUNT_FIRST, name) or re.search(f"{_COUNT_LAST}$", name):
        word = count[count.lastindex or 1]
        name, sockets = name.replace(count[0], " ", 1), _COUNT_WORDS.get(word) or int(word)
    part = squeezed(re.sub(_PADDING, " ", name))
    for short, whole in _SHORT_FORMS.items():
        part = re.sub(short, whole, part)
    for family in cpu_families():
        if squeezed(family.name) == squeezed(name) or re.fullmatch(family.pattern, part):
            most = 1 if re.fullmatch(_ONE_SOCKET, part) else family.most_sockets
            if sockets is not None and not 1 <= sockets <= most:
                raise InputError(
                    f"cpu: {shown(text)} is not possible, since a board takes at most {most} of this CPU. "
                    "Change the count."
                )
            return Cpu(family, 1 if most < family.most_sockets else sockets, most)
    families = ", ".join(family.name for family in cpu_families())
    raise InputError(f"cpu: {shown(text)} is not known. Give a part such as '2x EPYC 7402', or a family: {families}.")
