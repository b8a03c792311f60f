"""nccl-tests output and topology matrices, as the readings that a rig keeps."""

from __future__ import annotations

from typing import Any

from gpumodel.readers.nccl import NcclReading, looks_like_nccl, read_nccl
from gpumodel.readers.topo import Topology, looks_like_topo, read_topo

Reading = dict[str, Any]


def machine_readings(text: str) -> list[Reading]:
    """Every reading in the text: none if it is neither kind of output."""
    tests = read_nccl(text) if looks_like_nccl(text) else []
    matrices = read_topo(text) if looks_like_topo(text) else []
    return [*map(_nccl, tests), *map(_topology, matrices)]


def rounded(value: float, figures: int = 4) -> float:
    return float(f"{value:.{figures}g}")


def _nccl(test: NcclReading) -> Reading:
    return {
        "kind": "nccl-tests",
        "collective": test.collective,
        "ranks": test.ranks,
        "bus_gb_s": rounded(test.bus_gb_s, 8),
        "nodes": test.nodes,
        "gpu": test.gpu,
        "largest_bytes": test.largest_bytes,
        "latency_s": None if test.latency_s is None else rounded(test.latency_s),
        "fitted_bus_gb_s": rounded(test.fitted_bus_gb_s),
        "reached_plateau": test.reached_plateau,
        "wrong_values": test.wrong_values,
        "warnings": list(test.warnings),
    }


def _topology(host: Topology) -> Reading:
    groups = ("numa_groups", "switch_groups", "nvlink_groups")
    return {
        "kind": "topology",
        "gpus": host.gpus,
        "worst_link": host.worst_link,
        "numa_nodes": host.numa_nodes,
        "nics": list(host.nics),
        "settings": host.host,
        **{name: [list(group) for group in getattr(host, name)] for name in groups},
        "slowest_kind": host.slowest_kind,
        "slowest_link": host.slowest_link,
        "unknowns": list(host.unknowns),
    }
