"""A probe's reading, as the readings of the two tools that it stands in for: nvidia-smi and nccl-tests."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.readers.machine import Reading


def as_tools(probe: Reading) -> Iterator[Reading]:
    counts = [len(cards) for cards in probe["machines"]]
    shown = {name: probe[name] for name in ("machines", "memory_gib") if probe["device"] == "cuda" and probe[name]}
    yield {"kind": "cards", "gpus": max(counts), **shown, **({} if probe["p2p"] is None else {"p2p": probe["p2p"]})}
    test = {"kind": "nccl-tests", "collective": "all_reduce", "largest_bytes": probe["bus_bytes"], **shown}
    test |= {"reached_plateau": True, "wrong_values": False}
    for name, ranks, nodes in (("bus_gb_s", sum(counts), len(counts)), ("node_bus_gb_s", max(counts), 1)):
        if probe[name] is not None:
            yield {**test, "bus_gb_s": probe[name], "ranks": ranks, "nodes": nodes}
