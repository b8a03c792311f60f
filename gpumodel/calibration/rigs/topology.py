"""The host that `nvidia-smi topo -m` shows: reading the matrix, and drawing it as a tree."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Sequence
from itertools import combinations, dropwhile, takewhile
from typing import Any

from gpumodel.errors import InputError, shown
from gpumodel.inputs.rig import Reading
from gpumodel.reports.palette import BLUE, GREEN, GREY, INK, VERMILION
from gpumodel.reports.render import render

P2P_STATES = {"OK", "CNS", "GNS", "TNS", "NS", "U", "DR"}  # the cells of `topo -p2p`, which looks much like `topo -m`
MAX_DEVICES = 256
_MOST_NVLINKS = 18  # on any one GPU
_PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")  # from one switch to across NUMA nodes
_GPU = re.compile(r"GPU[0-9]{1,3}")
_LINK = re.compile(rf"NV[1-9][0-9]?|{'|'.join(_PCIE_PATHS)}")
_ID_LIST = re.compile(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*")
_REMEDY = "Paste the whole output of `nvidia-smi topo -m`, from a window so wide that no line wraps."

Groups = list[list[int]]  # of GPUs, numbered by their place in the matrix. One that nothing joins is a group of one
Matrix = list[list[str]]  # GPU to GPU: X, NV<links>, PIX, PXB, PHB, NODE or SYS


def read_topo(lines: Sequence[str]) -> list[Reading]:
    """A reading for each `nvidia-smi topo -m` matrix. Its first row is 'GPU0 X ...'."""
    rows = [row for line in lines if "GPU" in line and (row := _words(line))]
    starts = [at for at, row in enumerate(rows) if row[1:2] == ["X"] and row[2:] and row[2] not in P2P_STATES]
    return [_read_matrix(rows, start) for start in starts]


def _words(line: str) -> list[str]:
    """From the first GPU's name on: a prompt or a quote mark in front does no harm. SOC is the old name of SYS."""
    words = dropwhile(lambda word: not _GPU.fullmatch(word), line.replace("|", " ").split())
    return ["SYS" if word == "SOC" else word for word in words]


def _read_matrix(lines: list[list[str]], start: int) -> Reading:
    header = lines[start - 1] if start else []
    if header[:1] != lines[start][:1] or "X" in header:
        raise InputError(f"The topology matrix has no header line (GPU0 GPU1 ...). {_REMEDY}")
    devices = list(takewhile(lambda word: word not in ("CPU", "NUMA", "GPU"), header))
    if len(devices) > MAX_DEVICES:
        raise InputError(f"The topology matrix has more than {MAX_DEVICES} devices. Give one machine's matrix.")
    names = list(takewhile(_GPU.fullmatch, devices))
    rows = lines[start : start + len(names)]
    for at, name in enumerate(names):
        _check_row(rows[at] if at < len(rows) else [], name, at, devices)
    matrix = [row[1 : 1 + len(names)] for row in rows]
    for a, b in combinations(range(len(names)), 2):
        if matrix[a][b] != matrix[b][a]:
            both = f"{matrix[a][b]} from {names[a]} to {names[b]}, but {matrix[b][a]} back"
            raise InputError(f"The topology matrix has {both}. {_REMEDY}")
    affinities = [row[1 + len(devices) :] for row in rows]
    return _topology(matrix, devices[len(names) :], affinities, has_numa_column="NUMA Affinity" in " ".join(header))


def _check_row(row: list[str], name: str, place: int, devices: list[str]) -> None:
    if row[:1] != [name] or len(row) <= len(devices):
        raise InputError(f"The topology matrix lacks row {name}, or part of it. {_REMEDY}")
    for at, (device, cell) in enumerate(zip(devices, row[1:], strict=False)):
        if not (cell == "X" if at == place else _LINK.fullmatch(cell)):
            raise InputError(f"The topology matrix has {shown(cell)} in row {name}, column {shown(device)}. {_REMEDY}")


def _topology(matrix: Matrix, nics: list[str], affinities: list[list[str]], has_numa_column: bool) -> Reading:
    gpus = len(matrix)
    links = {matrix[a][b] for a, b in combinations(range(gpus), 2)}
    worst = max(links, key=_slowness, default=None)
    numa_nodes = _numa_nodes(affinities, has_numa_column)
    switch_groups = _groups(gpus, lambda a, b: matrix[a][b] in ("PIX", "PXB"))
    nvlink_groups = _groups(gpus, lambda a, b: matrix[a][b].startswith("NV"))
    fabric = _fabric(links, nvlink_groups)
    several_numa = gpus > 1 and ("SYS" in links or len({tuple(near[:2]) for near in affinities}) > 1)

    host: dict[str, int | str] = {"gpus_per_node": gpus, "sockets": 2 if several_numa else 1}
    if fabric in (None, "nvlink-bridge"):  # an NVLink cell hides the PCIe path behind it
        host["gpus_per_uplink"] = max(map(len, switch_groups))
    if fabric:
        host["intra_link"] = fabric
    kind, words = _slowest(worst, links, switch_groups, nvlink_groups)
    return {
        "kind": "topology",
        "gpus": gpus,
        "worst_link": worst,
        "numa_nodes": numa_nodes,
        "nics": nics,
        "settings": host,
        "numa_groups": _groups(gpus, lambda a, b: affinities[a][:2] == affinities[b][:2] and matrix[a][b] != "SYS"),
        "switch_groups": switch_groups,
        "nvlink_groups": nvlink_groups,
        "slowest_kind": kind,
        "slowest_link": words,
        "unknowns": _unknowns(host, nvlink_groups, bool(nics)),
    }


def _slowness(link: str) -> int:
    return -int(link[2:]) if link.startswith("NV") else _PCIE_PATHS.index(link)


def _groups(gpus: int, joined: Callable[[int, int], bool]) -> Groups:
    """The GPUs, grouped so that any two that are `joined` share a group."""
    group_of = list(range(gpus))
    for a, b in combinations(range(gpus), 2):
        if group_of[a] != group_of[b] and joined(a, b):
            group_of = [group_of[a] if group == group_of[b] else group for group in group_of]
    return [[gpu for gpu in range(gpus) if group_of[gpu] == group] for group in dict.fromkeys(group_of)]


def _numa_nodes(affinities: list[list[str]], has_numa_column: bool) -> int | None:
    """From the NUMA column; failing that, from the CPU ranges if they differ."""
    cpus = {near[0] for near in affinities if near and _ID_LIST.fullmatch(near[0])}
    numa = {near[1] for near in affinities if has_numa_column and near[1:] and _ID_LIST.fullmatch(near[1])}
    ids: set[int] = set()
    for part in {part for listed in numa for part in listed.split(",")[:64]}:
        first, _, last = part.partition("-")
        ids.update(range(int(first), int(last or first) + 1))
    return len(ids) or (len(cpus) if len(cpus) > 1 else None)


def _fabric(links: set[str], nvlink_groups: Groups) -> str | None:
    """The kind of NVLink, if every GPU has it."""
    if min(map(len, nvlink_groups)) == 1:
        return None
    if len(nvlink_groups) > 1:
        return "nvlink-bridge"
    gpus = len(nvlink_groups[0])
    each = -_slowness(min(links)) if len(links) == 1 else 0
    if each == _MOST_NVLINKS or each * (gpus - 1) > _MOST_NVLINKS:  # too many links for cables from GPU to GPU
        return "nvswitch"
    return "nvlink-bridge" if gpus == 2 else "nvlink-mesh"


def _slowest(worst: str | None, links: set[str], switch_groups: Groups, nvlink_groups: Groups) -> tuple[str, str]:
    """The slowest link that a collective over all the GPUs has to share."""
    sharing = max(map(len, switch_groups))
    if worst is None:
        return "none", "none: there is one GPU"
    if len(nvlink_groups) == 1:
        thinnest = max((link for link in links if link.startswith("NV")), key=_slowness)
        return "nvlink", f"NVLink ({thinnest}), which reaches every GPU"
    if sharing > 1:
        only = ", unless P2P keeps the traffic inside the switch" if len(switch_groups) == 1 else ""
        return "uplink", f"the uplink of a PCIe switch, shared by {sharing} GPUs{only}"
    if worst == "SYS":
        return "sockets", "the link between CPU sockets or NUMA nodes (SYS)"
    return "host", f"the path through the CPU and its memory ({worst})"


def _unknowns(host: dict[str, int | str], nvlink_groups: Groups, has_nics: bool) -> list[str]:
    sizes = set(map(len, nvlink_groups))
    uses_pcie = len(nvlink_groups) > 1
    notes = {
        "The matrix does not show PCIe generation or lanes. Under load, run "
        "`nvidia-smi --query-gpu=pcie.link.gen.current,pcie.link.width.current --format=csv`.": True,
        "NUMA nodes are not sockets: one CPU can have up to four. Two sockets are assumed; `lscpu` tells.": (
            host["sockets"] == 2
        ),
        "An NVLink cell hides the PCIe path between its two GPUs, so a shared switch may go unseen.": (
            uses_pcie and max(sizes) > 1
        ),
        "Only some GPUs have NVLink, so the host is taken to be plain PCIe.": 1 in sizes and max(sizes) > 1,
        "NVLink joins groups of more than two GPUs; they are taken as bridged pairs.": (
            uses_pcie and min(sizes) > 1 and max(sizes) > 2
        ),
        "Two GPUs on a bridge look like two GPUs of an SXM board. Set intra_link if the guess is wrong.": (
            nvlink_groups == [[0, 1]]
        ),
        "It does not show the NICs' speed, or whether RDMA works. Run `ibstat` or `ethtool`.": has_nics,
        "It shows no speeds, and hosts with the same matrix differ severalfold. nccl-tests measures yours.": uses_pcie,
    }
    return [note for note, applies in notes.items() if applies]


# The drawing, as text and as a picture, with the slowest shared link marked

MARK = "slowest shared link"
_STEP, _CPU_Y, _SWITCH_Y, _GPU_Y, _HALF = 76.0, 56.0, 116.0, 176.0, 13.0  # pixels
Branches = list[list[int]]  # of one CPU: the GPUs below each switch, or a GPU alone


def _tree(host: Reading) -> list[Branches]:
    """Each group of CPU cores, with what hangs from it."""
    cpus = [[branch for branch in host["switch_groups"] if branch[0] in near] for near in host["numa_groups"]]
    return [branches for branches in cpus if branches]


def _is_slowest(host: Reading, branch: list[int]) -> bool:
    """Whether the link from a CPU down to this branch is the slowest shared one."""
    widest = max(map(len, host["switch_groups"]))
    return bool(host["slowest_kind"] == "host" or (host["slowest_kind"] == "uplink" and len(branch) == widest))


def _nvlink_groups(host: Reading) -> Branches:
    return [group for group in host["nvlink_groups"] if len(group) > 1]


def topology_text(host: Reading) -> list[str]:
    def marked(line: str, slowest: bool) -> str:
        return f"{line}   <== {MARK}" if slowest else line

    def named(gpus: list[int]) -> str:
        return " ".join(f"GPU{gpu}" for gpu in gpus)

    cpus, lines = _tree(host), []
    if len(cpus) > 1:
        lines.append(marked("Link between CPU sockets or NUMA nodes", host["slowest_kind"] == "sockets"))
    for number, branches in enumerate(cpus):
        lines.append(f"+- NUMA group {number}" if len(cpus) > 1 else "CPU")
        indent = "" if len(cpus) == 1 else "|  " if number < len(cpus) - 1 else "   "
        for branch in branches:
            switch = "PCIe switch -- " if len(branch) > 1 else ""
            lines.append(marked(f"{indent}+- {switch}{named(branch)}", _is_slowest(host, branch)))
    return lines + [marked(f"NVLink: {named(gpus)}", host["slowest_kind"] == "nvlink") for gpus in _nvlink_groups(host)]


def _link(points: list[tuple[float, float]], slowest: bool, color: str = GREY) -> tuple[Any, str, float]:
    return (points, VERMILION, 5) if slowest else (points, color, 1.5)


def topology_svg(host: Reading) -> str:
    cpus = _tree(host)
    order = [gpu for branches in cpus for branch in branches for gpu in branch]
    x_of = {gpu: _STEP * (place + 0.5) for place, gpu in enumerate(order)}

    def middle(gpus: Sequence[int]) -> float:
        return sum(x_of[gpu] for gpu in gpus) / len(gpus)

    links, labels, parts = [], [], [(x_of[gpu], _GPU_Y, f"GPU {gpu}", BLUE, 32) for gpu in order]
    tops = [middle([gpu for branch in branches for gpu in branch]) for branches in cpus]
    for number, (top, branches) in enumerate(zip(tops, cpus, strict=True)):
        parts.append((top, _CPU_Y, f"NUMA {number}" if len(cpus) > 1 else "CPU", INK, 29))
        for branch in branches:
            x, switched = middle(branch), len(branch) > 1
            links.append(_link([(top, _CPU_Y), (x, _SWITCH_Y if switched else _GPU_Y)], _is_slowest(host, branch)))
            if switched:
                parts.append((x, _SWITCH_Y, "PCIe switch", INK, 42))
                links += [_link([(x, _SWITCH_Y), (x_of[gpu], _GPU_Y - _HALF)], False) for gpu in branch]
    links.append(_link([(tops[0], _CPU_Y), (tops[-1], _CPU_Y)], host["slowest_kind"] == "sockets" and len(cpus) > 1))
    for number, gpus in enumerate(_nvlink_groups(host)):
        y, xs = _GPU_Y + 26 + 8 * (number % 2), [x_of[gpu] for gpu in gpus]
        corners = [[(min(xs), _GPU_Y), (min(xs), y), (x, y), (x, _GPU_Y)] for x in xs]
        links += [_link(points, host["slowest_kind"] == "nvlink", GREEN) for points in corners]
        labels.append((middle(gpus), y + 16, "NVLink", "middle"))
    if host["slowest_kind"] != "none":
        links.append(_link([(6, 16), (36, 16)], True))
        labels.append((44, 20, MARK, "start"))
    width, height = max(200.0, _STEP * len(order)), _GPU_Y + (56 if _nvlink_groups(host) else 20)
    return render("topology.svg", width=width, height=height, links=links, parts=parts, labels=labels, ink=INK)


def topology_url(host: Reading) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(topology_svg(host).encode()).decode()
