"""A host drawn as a tree, with its slowest shared link marked: as text, and as a picture in a rig's summary."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

from gpumodel.calibration.rigs.readings import Reading
from gpumodel.reports import palette
from gpumodel.reports.render import render

_INK = "#767676"  # legible on a light page and on a dark one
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


def _link(points: list[tuple[float, float]], slowest: bool, color: str = palette.GREY) -> tuple[Any, str, float]:
    return (points, palette.VERMILION, 5) if slowest else (points, color, 1.5)


def topology_svg(host: Reading) -> str:
    cpus = _tree(host)
    order = [gpu for branches in cpus for branch in branches for gpu in branch]
    x_of = {gpu: _STEP * (place + 0.5) for place, gpu in enumerate(order)}

    def middle(gpus: Sequence[int]) -> float:
        return sum(x_of[gpu] for gpu in gpus) / len(gpus)

    links, labels, parts = [], [], [(x_of[gpu], _GPU_Y, f"GPU {gpu}", palette.BLUE, 32) for gpu in order]
    tops = [middle([gpu for branch in branches for gpu in branch]) for branches in cpus]
    for number, (top, branches) in enumerate(zip(tops, cpus, strict=True)):
        parts.append((top, _CPU_Y, f"NUMA {number}" if len(cpus) > 1 else "CPU", _INK, 29))
        for branch in branches:
            x, switched = middle(branch), len(branch) > 1
            links.append(_link([(top, _CPU_Y), (x, _SWITCH_Y if switched else _GPU_Y)], _is_slowest(host, branch)))
            if switched:
                parts.append((x, _SWITCH_Y, "PCIe switch", _INK, 42))
                links += [_link([(x, _SWITCH_Y), (x_of[gpu], _GPU_Y - _HALF)], False) for gpu in branch]
    links.append(_link([(tops[0], _CPU_Y), (tops[-1], _CPU_Y)], host["slowest_kind"] == "sockets" and len(cpus) > 1))
    for number, gpus in enumerate(_nvlink_groups(host)):
        y, xs = _GPU_Y + 26 + 8 * (number % 2), [x_of[gpu] for gpu in gpus]
        corners = [[(min(xs), _GPU_Y), (min(xs), y), (x, y), (x, _GPU_Y)] for x in xs]
        links += [_link(points, host["slowest_kind"] == "nvlink", palette.GREEN) for points in corners]
        labels.append((middle(gpus), y + 16, "NVLink", "middle"))
    if host["slowest_kind"] != "none":
        links.append(_link([(6, 16), (36, 16)], True))
        labels.append((44, 20, MARK, "start"))
    width, height = max(200.0, _STEP * len(order)), _GPU_Y + (56 if _nvlink_groups(host) else 20)
    return render("topology.svg", width=width, height=height, links=links, parts=parts, labels=labels, ink=_INK)


def topology_url(host: Reading) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(topology_svg(host).encode()).decode()
