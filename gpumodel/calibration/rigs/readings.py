"""What nccl-tests, nvidia-smi and p2pBandwidthLatencyTest print, as the readings that a rig keeps."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gpumodel.calibration.rigs.cards import read_cards
from gpumodel.calibration.rigs.nccl import looks_like_nccl, read_nccl
from gpumodel.calibration.rigs.nccl_log import TYPE_BYTES, json_as_lines
from gpumodel.calibration.rigs.topo import read_topo
from gpumodel.readers.text import terminal_lines

Reading = dict[str, Any]  # rig_schema.py has the keys of each kind
_LONGEST_LINE = 10_000
_SIGNS = ("busbw", "nThread", "GPU0", "GPU 0", "MiB |", "P2P", *(f" {name}" for name in TYPE_BYTES))


def machine_readings(text: str) -> list[Reading]:
    """Every reading in the text, in order of kind: none if it holds no such output."""
    if text.lstrip().startswith("{"):
        return read_nccl(json_as_lines(text)) if re.search(r'"(out_of_place|minimum_bytes)"', text) else []
    if not any(sign in text for sign in _SIGNS):  # spares a huge table the search of each line
        return []
    lines = [" ".join(words) for line in terminal_lines(text) if (words := line[:_LONGEST_LINE].split())]
    return [*(read_nccl(lines) if looks_like_nccl(lines) else []), *read_topo(lines), *read_cards(lines)]


def as_tools(probe: Reading) -> Iterator[Reading]:
    """A probe's reading, as those of the two tools that it stands in for: nvidia-smi and nccl-tests."""
    counts = [len(cards) for cards in probe["machines"]]
    shown = {name: probe[name] for name in ("machines", "memory_gib") if probe["device"] == "cuda" and probe[name]}
    yield {"kind": "cards", "gpus": max(counts), **shown, **({} if probe["p2p"] is None else {"p2p": probe["p2p"]})}
    test = {"kind": "nccl-tests", "collective": "all_reduce", "largest_bytes": probe["bus_bytes"], **shown}
    test |= {"reached_plateau": True, "wrong_values": False}
    for name, ranks, nodes in (("bus_gb_s", sum(counts), len(counts)), ("node_bus_gb_s", max(counts), 1)):
        if probe[name] is not None:
            yield {**test, "bus_gb_s": probe[name], "ranks": ranks, "nodes": nodes}
