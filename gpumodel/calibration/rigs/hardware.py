"""What a rig's readings say about its hardware: the card, the host, and which bus bandwidth to believe."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.calibration.rigs.runs import Cells, stored_runs
from gpumodel.core.arrays import GB
from gpumodel.core.errors import InputError, shown
from gpumodel.core.hardware.cluster import FABRIC_PEERS, Cluster, fabric
from gpumodel.core.hardware.gpu import GPU, find_gpu, listed_gpus
from gpumodel.core.hardware.rig import Bus, Rig
from gpumodel.core.timing.constants import fitted
from gpumodel.core.timing.links import Speed, link_of
from gpumodel.readers.machine import Reading, rounded
from gpumodel.readers.rig_file import hardware_settings
from gpumodel.reports.words import number

LEAST_BYTES = 4 * 2**20  # smaller messages measure latency, not bandwidth
USUAL_NODE = 8
_TRAINING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
_SIZES = ("gpus_per_node", "nodes")
_HOST = ("host", "intra_link", "p2p", "sockets", "gpus_per_uplink")
_NETWORK = ("inter_gbps_per_node", "rdma")
_ONE_KIND = "A rig is one kind of machine: make one for each."


def hardware_of(readings: Sequence[Reading], given: Mapping[str, Any], gpus: Sequence[GPU] = ()) -> Rig:
    """A rig without factors. What the user has `given` wins, then what all runs state, then what the tools show."""
    tests, hosts = ([one for one in readings if one["kind"] == kind] for kind in ("nccl-tests", "topology"))
    tables = [stored_runs(one) for one in readings if one["kind"] == "runs"]
    notes: list[str] = []
    stated = {**_agreed(tables), **given}
    card = _card(tests, stated.get("gpu"), gpus, notes)
    if "gpu" not in given:
        tests = _on_card(tests, card, gpus, notes)
    host = _host(hosts, card, notes)
    buses = _tested_buses(tests, {**host, **given}, notes)

    settings = hardware_settings({**host, **stated, "gpu": card})
    sized = [run for runs in tables for run in runs]
    for name in _SIZES:
        seen = [getattr(bus, name) for bus in buses] + ([host[name]] if name in host else [])
        if all(name in run for run in sized):  # else a larger size would change what the other runs mean
            seen += [run[name] for run in sized]
        if seen and name not in given:
            settings[name] = max(seen)
    nodes, node = settings.get("nodes", 1), settings.get("gpus_per_node", 1)
    if any("gpus_per_node" not in run for run in sized):
        notes.append(f"Runs that state no gpus_per_node are taken to use {node}.")

    if "bus_gb_s" in given:
        buses = [Bus(nodes, node, given["bus_gb_s"])]
    else:
        buses = list({bus[:2]: bus for bus in [*_stated_buses(sized, nodes, node), *buses]}.values())
    if not buses:
        return Rig(hardware_settings(settings), warnings=tuple(notes))
    widest = max(buses, key=lambda bus: (bus.nodes > 1, bus.nodes * bus.gpus_per_node))
    whole = _for_whole_nodes(widest, buses, settings, bool(host), notes)
    return Rig(
        hardware_settings({**settings, "bus_gb_s": whole.bus_gb_s}),
        measured_gpus_per_node=max(bus.gpus_per_node for bus in buses),
        measured_nodes=max(bus.nodes for bus in buses),
        bus_gpus_per_node=widest.gpus_per_node,
        bus_nodes=widest.nodes,
        smaller_buses=tuple(sorted(bus for bus in buses if bus != whole)),
        warnings=tuple(notes),
    )


def _agreed(tables: Sequence[Sequence[Cells]]) -> dict[str, Any]:
    """The settings on which all runs agree. A table without the column has no say, nor has a run without the link."""
    agreed = {}
    for name in ("gpu", "power_limit_w", *_HOST, *_NETWORK):
        runs = [run for runs in tables if any(name in run for run in runs) for run in runs]
        values = [run.get(name) for run in runs if name in run or _depends_on(run, name)]
        if values and all(value == values[0] for value in values):
            agreed[name] = values[0]
    return agreed


def _depends_on(run: Cells, name: str) -> bool:
    if name in _NETWORK:
        return bool(run.get("nodes", 1) > 1)
    return name not in _HOST or run.get("gpus_per_node") != 1 or run.get("nodes", 1) > 1


def _named(test: Reading, gpus: Sequence[GPU]) -> GPU | None:
    try:
        return find_gpu(test["gpu"], [*gpus, *listed_gpus()]) if test["gpu"] else None
    except InputError:
        return None


def _card(tests: Sequence[Reading], stated: str | GPU | None, gpus: Sequence[GPU], notes: list[str]) -> GPU | None:
    """The stated card, else the one on which nccl-tests ran with the most ranks."""
    printed = [test for test in sorted(tests, key=lambda test: -test["ranks"]) if test["gpu"]]
    known = [card for test in printed if (card := _named(test, gpus))]
    if stated is not None:
        card = GPU.named(stated)
        if known and card.name not in [other.name for other in known]:
            notes.append(f"The gpu is given as {card.name}, but nccl-tests ran on the {known[0].name}.")
        return card
    if printed and not known:
        notes.append(f"nccl-tests ran on {shown(printed[0]['gpu'])}, which names no one listed card. Give the gpu.")
    return known[0] if known else None


def _on_card(tests: list[Reading], card: GPU | None, gpus: Sequence[GPU], notes: list[str]) -> list[Reading]:
    """The tests that did not run on another card."""
    names = [getattr(_named(test, gpus), "name", None) for test in tests]
    others = {name for name in names if name and card and name != card.name}
    if others:
        notes.append(f"nccl-tests on the {' and the '.join(sorted(others))} is not used. {_ONE_KIND}")
    return [test for test, name in zip(tests, names, strict=True) if name not in others]


def _host(hosts: Sequence[Reading], card: GPU | None, notes: list[str]) -> dict[str, Any]:
    """The settings of the largest matrix that suits the card."""
    found = [host["settings"] for host in hosts]
    if card is not None and card.nvlink_gb_s is None:
        found = [host for host in found if host.get("intra_link") not in FABRIC_PEERS]
        if len(found) < len(hosts):
            notes.append(f"A topology with NVLink is not used, since the {card.name} has none. {_ONE_KIND}")
    if any(host != found[0] for host in found):
        notes.append(f"The topologies differ, and the last of the largest is used. {_ONE_KIND}")
    return dict(max(reversed(found), key=lambda host: host.get("gpus_per_node", 1), default={}))


def _tested_buses(tests: Sequence[Reading], known: Mapping[str, Any], notes: list[str]) -> list[Bus]:
    """The best test of each group of GPUs: one that reached its plateau, then an all-reduce, then the last given."""
    best: dict[tuple[int, int], Reading] = {}
    sound = [test for test in tests if not test["wrong_values"] and test["largest_bytes"] >= LEAST_BYTES]
    usable = [test for test in sound if test["collective"] in _TRAINING_COLLECTIVES]
    for test in sorted(usable, key=lambda test: (test["reached_plateau"], test["collective"] == "all_reduce")):
        nodes = test["nodes"] or _guess_nodes(test["ranks"], known, notes)
        size = (nodes, math.ceil(test["ranks"] / nodes))
        earlier, best[size] = best.get(size, test), test
        rates = earlier["bus_gb_s"], test["bus_gb_s"]
        if earlier["collective"] == test["collective"] and max(rates) > 1.2 * min(rates):
            notes.append(
                f"Two tests on {test['ranks']} GPUs give {rates[0]:g} and {rates[1]:g} GB/s; the second is used."
            )
    if tests and not usable:
        notes.append(
            f"No test sets bus_gb_s: that takes {' or '.join(_TRAINING_COLLECTIVES)} on {LEAST_BYTES // 2**20} MiB or "
            "more, without wrong values."
        )
    return [Bus(*size, test["bus_gb_s"]) for size, test in best.items()]


def _guess_nodes(ranks: int, known: Mapping[str, Any], notes: list[str]) -> int:
    """When in doubt, few nodes: a figure that is taken to cross the network would hide a slow one."""
    if "gpus_per_node" in known:
        return math.ceil(ranks / known["gpus_per_node"])
    if "nodes" in known and ranks % known["nodes"] == 0:
        return int(known["nodes"])
    nodes = math.ceil(ranks / USUAL_NODE)
    notes.append(f"The test on {ranks} GPUs does not show its nodes: {nodes} is assumed. If not, give gpus_per_node.")
    return nodes


def _stated_buses(runs: Sequence[Cells], nodes: int, node: int) -> list[Bus]:
    """The bus_gb_s that the runs state, unless runs on as many GPUs disagree."""
    stated = {Bus(run.get("nodes", nodes), run.get("gpus_per_node", node), run.get("bus_gb_s", 0)) for run in runs}
    buses = sorted(bus for bus in stated if bus[:2] != (1, 1))
    return [bus for bus in buses if bus.bus_gb_s] if len({bus[:2] for bus in buses}) == len(buses) else []


def _for_whole_nodes(
    widest: Bus, buses: Sequence[Bus], settings: Mapping[str, Any], has_matrix: bool, notes: list[str]
) -> Bus:
    """A test on a few of a node's GPUs misses the links that all of them share, so those links limit its figure."""
    node = settings.get("gpus_per_node", 1)
    if widest.gpus_per_node >= node:
        return widest
    fuller = [bus for bus in buses if bus.nodes == 1 and bus.gpus_per_node > widest.gpus_per_node]
    limit = widest.bus_gb_s
    if fuller:
        limit = min(limit, max(fuller).bus_gb_s)
    elif has_matrix and "gpu" in settings:
        limit = min(limit, rounded(modelled_speed(settings, node).middle / GB, 3))
    notes.append(
        f"The bus was measured with {widest.gpus_per_node} of a node's {node} GPUs. With more, {number(limit)} GB/s "
        "is assumed and the range is wider: run nccl-tests on all of them."
    )
    return widest._replace(bus_gb_s=limit)


def modelled_speed(settings: Mapping[str, Any], gpus: int) -> Speed:
    """The bus that the model gives this many GPUs of one node, before any measurement."""
    cluster = dataclasses.replace(Cluster(**settings), gpus_per_node=gpus, nodes=1, bus_gb_s=None)
    return link_of(fabric(cluster), gpus, 1, fitted()).speed
