"""Output of NVIDIA's tools, as the readings that a rig keeps.

nccl-tests and `nvidia-smi topo -m` have modules of their own. The cards are read here: from the plain `nvidia-smi`
table, `nvidia-smi -L`, `topo -p2p` and p2pBandwidthLatencyTest.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from gpumodel.calibration.rigs.nccl import looks_like_nccl, read_nccl
from gpumodel.calibration.rigs.nccl_log import TYPE_BYTES, json_as_lines
from gpumodel.calibration.rigs.topology import P2P_STATES, read_topo
from gpumodel.errors import InputError
from gpumodel.inputs.rig import Reading
from gpumodel.readers.text import terminal_lines

_LONGEST_LINE = 10_000
_SIGNS = ("busbw", "nThread", "GPU0", "GPU 0", "MiB |", "P2P", *(f" {name}" for name in TYPE_BYTES))
MOST_CARDS = 1024

# These patterns see lines whose white space is single blanks
_NAMED = re.compile(
    r"\| (\d{1,4}) ([^|]{1,60}?) (?:On|Off|WDDM|TCC|MCDM) \| ?[\dA-Fa-f]+:"  # nvidia-smi
    r"|\bGPU (\d{1,4}): (.{1,80}?) \(UUID"  # nvidia-smi -L
    r"|\bDevice: (\d{1,4}), ([^,]{1,80}), pciBusID"  # p2pBandwidthLatencyTest
)
_POWER_CAP = re.compile(r"\bP\d{1,2} \S+ / ([1-9]\d{1,3})W \|")
_MEMORY = re.compile(r"\dMiB / ([1-9]\d{2,6})MiB \|")
_RATES = re.compile(r"\d{1,4}((?: \d{1,6}\.\d{1,6})+)")


def machine_readings(text: str) -> list[Reading]:
    """Every reading in the text, in order of kind: none if it holds no such output."""
    if text.lstrip().startswith("{"):
        return read_nccl(json_as_lines(text)) if re.search(r'"(out_of_place|minimum_bytes)"', text) else []
    if not any(sign in text for sign in _SIGNS):  # spares a huge table the search of each line
        return []
    lines = [" ".join(words) for line in terminal_lines(text) if (words := line[:_LONGEST_LINE].split())]
    return [*(read_nccl(lines) if looks_like_nccl(lines) else []), *read_topo(lines), *read_cards(lines)]


def read_cards(lines: Sequence[str]) -> list[Reading]:
    """One reading, or none if the lines show nothing of this."""
    names: dict[int, str] = {}
    for found in filter(None, map(_NAMED.search, lines)):
        number, name = filter(None, found.groups())
        earlier = names.setdefault(int(number), name)
        if earlier.endswith("..."):  # nvidia-smi's table cuts long names short
            names[int(number)] = name
        elif earlier != name and not name.endswith("..."):
            raise InputError(f"GPU {number} has two names. Give each machine's output as a file of its own.")
    p2p, peers = _p2p(lines)
    if not names and not peers:
        return []
    caps, sizes = ([int(found[1]) for found in map(form.search, lines) if found] for form in (_POWER_CAP, _MEMORY))
    shown = {
        "machines": [[names[number] for number in sorted(names)]] if names else None,
        "p2p": p2p,
        "power_limit_w": min(caps, default=None),
        "memory_gib": round(min(sizes) / 1024, 1) if sizes else None,
        "copy_gb_s": _copy_rate(lines, bool(p2p)),
    }
    gpus = min(len(names) or peers, MOST_CARDS)
    return [{"kind": "cards", "gpus": gpus, **{key: value for key, value in shown.items() if value is not None}}]


def _p2p(lines: Sequence[str]) -> tuple[bool | None, int]:
    """Whether the driver allows P2P between every pair of cards, and how many cards a matrix shows."""
    if access := [line for line in lines if " Access Peer Device" in line]:
        return not any("CANNOT" in line for line in access), 0
    if connected := [row.split()[1:] for row in _rows_under(lines, "P2P Connectivity Matrix")][1:]:
        return all(cell == "1" for row in connected for cell in row), len(connected) + 1
    rows, about_p2p = [], True
    for line in lines:
        if asked := re.search(r"-p2p ([a-z])\b", line):
            about_p2p = asked[1] not in "na"  # NVLink and atomics may be lacking where P2P works
        row = re.search(r"\bGPU\d+ (.+)", line.replace("|", " "))
        cells = row[1].split() if row else []
        if about_p2p and "X" in cells and set(cells) - {"X"} and set(cells) - {"X"} <= P2P_STATES:
            rows.append(cells)
    return (all(set(row) == {"X", "OK"} for row in rows), len(rows[0])) if rows else (None, 0)


def _rows_under(lines: Sequence[str], title: str) -> list[str]:
    """The rows of the first matrix with this title. A line of column numbers comes between."""
    start = next((at for at, line in enumerate(lines) if title in line), len(lines))
    return list(takewhile(lambda line: line[:1].isdigit(), lines[start + 2 : start + 2 + MOST_CARDS]))


def _copy_rate(lines: Sequence[str], p2p: bool) -> float | None:
    """GB/s one way between the slowest pair. The diagonal, a card's own memory, is always faster."""
    rows = _rows_under(lines, f"Unidirectional P2P={'Enabled' if p2p else 'Disabled'} Bandwidth")
    rates = [float(rate) for row in map(_RATES.fullmatch, rows) if row for rate in row[1].split()]
    return (min(rates) or None) if len(rates) > 1 else None
