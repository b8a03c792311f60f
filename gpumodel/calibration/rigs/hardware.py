"""What a rig's readings say about its hardware: the card, the host, and which bus bandwidth to believe."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.calibration.rigs.probe_reading import as_tools
from gpumodel.calibration.rigs.rig_file import hardware_settings
from gpumodel.calibration.rigs.runs import Cells, stored_runs
from gpumodel.core.links import Speed, link_of
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import (
    COUNTS,
    FABRIC_PEERS,
    HOST_SETTINGS,
    NETWORK_SETTINGS,
    SIZE,
    USUAL_NODE,
    Cluster,
    fabric,
)
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.gpu import GPU, find_gpu, listed_gpus
from gpumodel.inputs.hosts import read_cpu
from gpumodel.inputs.machines import Machines, read_machines
from gpumodel.inputs.rig import Bus, Reading, Rig
from gpumodel.readers.saved import rounded
from gpumodel.reports.words import listed, number
from gpumodel.vectorized.arrays import GB

LEAST_BYTES = 4 * 2**20  # smaller messages measure latency, not bandwidth
_TRAINING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
_ONE_KIND = "A rig is one kind of machine: make one for each."


def hardware_of(readings: Sequence[Reading], given: Mapping[str, Any], gpus: Sequence[GPU] = ()) -> Rig:
    """A rig without factors. What the user has `given` wins, then what all runs state, then what the tools show."""
    warnings: list[str] = []
    readings = [part for one in readings for part in (as_tools(one) if one["kind"] == "probe" else [one])]
    tests, hosts = ([one for one in readings if one["kind"] == kind] for kind in ("nccl-tests", "topology"))
    tables = [stored_runs(one) for one in readings if one["kind"] == "runs"]
    stated = {**_agreed(tables), **given}
    listings = [one for one in readings if one["kind"] == "cards"]
    machines = stated.get("machines") or ("gpu" not in stated and _mixed([*listings, *tests], gpus))
    if machines and (given.keys().isdisjoint(SIZE) or "machines" in given):
        machines = read_machines(machines)
        given, stated = {**given, **machines.settings}, stated | machines.settings
        card, matrix = stated["gpu"], _host(hosts, machines.links, warnings)
        host = {**_listed(listings, None), **matrix}
    else:
        stated.pop("machines", None)
        card = _card([*listings, *tests], stated.get("gpu"), gpus, warnings)
        if "gpu" not in given:
            tests, listings = (_on_card(kind, card, gpus, warnings) for kind in (tests, listings))
        card = _with_shown_memory(card, listings, warnings)
        matrix = _host(hosts, card, warnings)
        host = {**_listed(listings, card), **matrix}
    host |= _processors(listings, hosts, stated.get("cpu"), warnings)
    buses = _tested_buses(tests, {**host, **given}, warnings)

    settings = hardware_settings({**host, **stated, "gpu": card})
    sized = [run for runs in tables for run in runs]
    for name in COUNTS:
        seen = [getattr(bus, name) for bus in buses] + ([host[name]] if name in host else [])
        if all(name in run for run in sized):  # else a larger size would change what the other runs mean
            seen += [run[name] for run in sized]
        if seen and name not in given:
            settings[name] = max(seen)
    nodes, node = settings.get("nodes", 1), settings.get("gpus_per_node", 1)
    if any("gpus_per_node" not in run for run in sized):
        warnings.append(f"Runs that state no gpus_per_node are taken to use {node}.")
    settings = _paths(tests, listings, settings, warnings) | settings

    if "bus_gb_s" in given:
        buses = [Bus(nodes, node, given["bus_gb_s"])]
    else:
        buses = list({bus[:2]: bus for bus in [*_stated_buses(sized, nodes, node), *buses]}.values())
    return _with_buses(settings, buses, bool(matrix), warnings)


def _with_buses(settings: Mapping[str, Any], buses: Sequence[Bus], has_matrix: bool, warnings: list[str]) -> Rig:
    """The bus of the most GPUs is the rig's own. The others hold for clusters that fit in their groups."""
    if not buses:
        return Rig(hardware_settings(settings), warnings=tuple(warnings))
    widest = max(buses, key=lambda bus: (bus.nodes > 1, bus.nodes * bus.gpus_per_node))
    whole = _for_whole_nodes(widest, buses, settings, has_matrix, warnings)
    return Rig(
        hardware_settings({**settings, "bus_gb_s": whole.bus_gb_s}),
        measured_gpus_per_node=max(bus.gpus_per_node for bus in buses),
        measured_nodes=max(bus.nodes for bus in buses),
        bus_gpus_per_node=widest.gpus_per_node,
        bus_nodes=widest.nodes,
        smaller_buses=tuple(sorted(bus for bus in buses if bus != whole)),
        warnings=tuple(warnings),
    )


def _agreed(tables: Sequence[Sequence[Cells]]) -> dict[str, Any]:
    """The settings on which all runs agree. A table without the column has no say, nor has a run without the link."""
    agreed = {}
    for name in ("gpu", "machines", "power_limit_w", *HOST_SETTINGS, *NETWORK_SETTINGS):
        runs = [run for runs in tables if any(name in run for run in runs) for run in runs]
        values = [run.get(name) for run in runs if name in run or _depends_on(run, name)]
        if values and all(value == values[0] for value in values):
            agreed[name] = values[0]
    return agreed


def _depends_on(run: Cells, name: str) -> bool:
    if name in NETWORK_SETTINGS:
        return bool(run.get("nodes", 1) > 1)
    return name not in HOST_SETTINGS or run.get("gpus_per_node") != 1 or run.get("nodes", 1) > 1


def _names(reading: Reading) -> list[str]:
    """The cards that a reading shows, each once, as their driver names them."""
    machines = reading.get("machines") or [[reading.get("gpu")]]
    return list(dict.fromkeys(name for cards in machines for name in cards if name))


def _mixed(readings: Sequence[Reading], gpus: Sequence[GPU]) -> Machines | None:
    """The machines of the reading that shows most cards, if the cards are mixed and all known."""
    listings: list[Any] = [one.get("machines", []) for one in readings]
    largest = max(listings, key=lambda nodes: sum(map(len, nodes)), default="")
    with contextlib.suppress(InputError):
        return read_machines(largest, gpus).settings["machines"]
    return None


def _named(reading: Reading, gpus: Sequence[GPU]) -> GPU | None:
    """A reading's one card. The driver gives cards of two sizes one name, so the size is tried first."""
    if len(names := _names(reading)) == 1:
        for name in (f"{names[0]} {reading.get('memory_gib', 0):.0f}GB", names[0]):
            with contextlib.suppress(InputError):
                return find_gpu(name, [*gpus, *listed_gpus()])
    return None


def _card(
    readings: Sequence[Reading], stated: str | GPU | None, gpus: Sequence[GPU], warnings: list[str]
) -> GPU | None:
    """The stated card, else the one that a tool shows the most of."""
    printed = sorted(filter(_names, readings), key=lambda one: -(one.get("ranks") or one.get("gpus", 1)))
    known = [card for one in printed if (card := _named(one, gpus))]
    if stated is not None:
        card = GPU.named(stated)
        if known and card.name not in [other.name for other in known]:
            warnings.append(f"The gpu is given as {card.name}, but the output shows the {known[0].name}.")
        return card
    if printed and len(_names(printed[0])) > 1 and not known:
        cards = ", ".join(_names(printed[0]))
        warnings.append(f"The GPUs are mixed ({cards}), and the rig cannot name them all. Give them as machines.")
    elif printed and not known:
        warnings.append(
            f"The output shows {shown(_names(printed[0])[0])}, which names no one listed card. Give the gpu."
        )
    return known[0] if known else None


def _on_card(readings: list[Reading], card: GPU | None, gpus: Sequence[GPU], warnings: list[str]) -> list[Reading]:
    """The readings that are not of another card. Without its memory, a driver's name may be either of two."""
    if card is None:
        return readings
    kept, others = [], set()
    for one in readings:
        named = _named({"memory_gib": card.memory_gib, **one}, gpus) or card
        name = " + ".join(_names(one)) if len(_names(one)) > 1 else named.name
        if name == card.name:
            kept.append(one)
        else:
            others.add(name)
    if others:
        warnings.append(f"The output from the {' and the '.join(sorted(others))} is not used. {_ONE_KIND}")
    return kept


def _with_shown_memory(card: GPU | None, listings: Sequence[Reading], warnings: list[str]) -> GPU | None:
    """A listed card may have been rebuilt with more memory. ECC and the driver take up to 15% of any card's."""
    sizes = [one["memory_gib"] for one in listings if "memory_gib" in one]
    if card is None or card not in listed_gpus() or not sizes or 0.85 < sizes[-1] / card.memory_gib < 1.15:
        return card
    gib = max(1, round(sizes[-1]))
    warnings.append(
        f"The listed {card.name} has {card.memory_gib:g} GiB. The rig has memory_gib={gib}, as the output shows."
    )
    return GPU.named(card, memory_gib=gib)


def _listed(listings: Sequence[Reading], card: GPU | None) -> dict[str, Any]:
    """The settings that the lists of cards show. The last to show one counts."""
    seen = {key: value for listing in listings for key, value in listing.items()}
    settings = {"gpus_per_node": min(max(one["gpus"] for one in listings), 1024)} if listings else {}
    if card is not None and 10 <= seen.get("power_limit_w", 0) < (card.tdp_w or 0):
        settings["power_limit_w"] = seen["power_limit_w"]
    if "intra_link" in seen and not (card and card.is_module):
        settings["intra_link"] = seen["intra_link"]
    return settings


def _processors(
    listings: Sequence[Reading], hosts: Sequence[Reading], stated: str | None, warnings: list[str]
) -> dict[str, Any]:
    """The CPU, its NUMA nodes and its sockets. A matrix cannot tell the two apart; a CPU's name or a probe can."""
    found: dict[str, Any] = {}
    if 2 < (numa_nodes := max((host["numa_nodes"] or 0 for host in hosts), default=0)) <= 128:
        found["numa_nodes"] = numa_nodes
    if stated and hosts and (read_cpu(stated).sockets or read_cpu(stated).family.most_sockets) == 1:
        found["sockets"] = 1
    found |= {name: one[name] for one in listings for name in ("numa_nodes", "sockets") if name in one}
    names = [] if stated else list(dict.fromkeys(name for one in listings for name in one.get("cpus", ())))
    try:
        if len({read_cpu(name).family for name in names}) == 1:
            found["cpu"] = names[0]
    except InputError:
        warnings.append(f"The CPU ({listed(map(shown, names))}) is not a known one. Give its family as cpu.")
    return found


def _paths(
    tests: Sequence[Reading], listings: Sequence[Reading], settings: Mapping[str, Any], warnings: list[str]
) -> dict[str, Any]:
    """Whether NCCL uses P2P and RDMA. Only its log tells: that the driver allows P2P is not enough."""
    gpus = settings.get("gpus_per_node", 1)
    logged = [test for test in tests if test.get("transports") and test["ranks"] >= gpus * (test["nodes"] or 1)]
    last_of_each_size = {test["nodes"]: test for test in logged}
    used = {path for test in last_of_each_size.values() for path in test["transports"]}
    allowed = [one["p2p"] for one in listings if "p2p" in one]
    paths = {}
    if "NET/Socket" in used or any(path.startswith("NET/IB") for path in used):
        paths["rdma"] = "NET/Socket" not in used
    if ("P2P" in used) != ("SHM" in used):
        paths["p2p"] = "P2P" in used
    elif "P2P" in used or allowed[-1:] == [True]:
        if _p2p_by_default(settings):
            paths["p2p"] = True
        elif "p2p" not in settings and settings.get("intra_link") not in FABRIC_PEERS:
            warnings.append(
                "The driver allows P2P, but by default NCCL uses it only below a PCIe switch, or for two GPUs on an "
                "AMD CPU. If you set NCCL_P2P_LEVEL=SYS, give p2p=yes. `gpumodel probe` shows the path that NCCL takes."
            )
    elif allowed:
        paths["p2p"] = False
    return paths


def _p2p_by_default(settings: Mapping[str, Any]) -> bool:
    """Whether NCCL uses P2P on this layout, given a driver that allows it. Which card it is makes no difference."""
    layout = {name: settings[name] for name in ("gpus_per_node", "cpu", "gpus_per_uplink") if name in settings}
    return bool(Cluster(GPU.named(listed_gpus()[0], p2p=True), **layout).uses_p2p)


def _host(hosts: Sequence[Reading], card: GPU | None, warnings: list[str]) -> dict[str, Any]:
    """The settings of the largest matrix that suits the card."""
    found = [host["settings"] for host in hosts]
    if card is not None and card.nvlink_gb_s is None:
        found = [host for host in found if host.get("intra_link") not in FABRIC_PEERS]
        if len(found) < len(hosts):
            warnings.append(f"A topology with NVLink is not used, since the {card.name} has none. {_ONE_KIND}")
    if any(host != found[0] for host in found):
        warnings.append(f"The topologies differ, and the last of the largest is used. {_ONE_KIND}")
    return dict(max(reversed(found), key=lambda host: host.get("gpus_per_node", 1), default={}))


def _tested_buses(tests: Sequence[Reading], known: Mapping[str, Any], warnings: list[str]) -> list[Bus]:
    """The best test of each group of GPUs: one that reached its plateau, unsplit, an all-reduce, the last given."""
    best: dict[tuple[int, int], Reading] = {}
    sound = [test for test in tests if not test["wrong_values"] and test["largest_bytes"] >= LEAST_BYTES]
    usable = [test for test in sound if test["collective"] in _TRAINING_COLLECTIVES]
    for test in sorted(
        usable, key=lambda test: (test["reached_plateau"], "groups" not in test, test["collective"] == "all_reduce")
    ):
        nodes = test["nodes"] or _guess_nodes(test["ranks"], known, warnings)
        if nodes > 1 and "groups" in test:  # they share each node's network, and the figure is one group's
            groups, each = test["groups"], test["bus_gb_s"]
            test = {**test, "ranks": test["ranks"] * groups, "bus_gb_s": rounded(each * groups, 8)}
            warnings.append(
                f"{groups} groups crossed the network side by side at {number(each)} GB/s each, so the nodes moved "
                f"{number(test['bus_gb_s'])} GB/s. That is the bus only if the links inside a node keep up: run the "
                "test unsplit too."
            )
        size = (nodes, max([math.ceil(test["ranks"] / nodes), *map(len, test.get("machines", ()))]))
        earlier, best[size] = best.get(size, test), test
        rates = earlier["bus_gb_s"], test["bus_gb_s"]
        if earlier["collective"] == test["collective"] and max(rates) > 1.2 * min(rates):
            both = " and ".join(map(number, rates))
            warnings.append(f"Two tests on {test['ranks']} GPUs give {both} GB/s; the second is used.")
    if tests and not usable:
        collectives = " or ".join(_TRAINING_COLLECTIVES)
        warnings.append(
            f"No test sets bus_gb_s: that takes {collectives} on {LEAST_BYTES >> 20} MiB or more, without wrong values."
        )
    return [Bus(*size, test["bus_gb_s"]) for size, test in best.items()]


def _guess_nodes(ranks: int, known: Mapping[str, Any], warnings: list[str]) -> int:
    """When in doubt, few nodes: a figure that is taken to cross the network would hide a slow one."""
    if "gpus_per_node" in known:
        return math.ceil(ranks / known["gpus_per_node"])
    if "nodes" in known and ranks % known["nodes"] == 0:
        return int(known["nodes"])
    nodes = math.ceil(ranks / USUAL_NODE)
    warnings.append(
        f"The test on {ranks} GPUs does not show its nodes: {nodes} is assumed. If not, give gpus_per_node."
    )
    return nodes


def _stated_buses(runs: Sequence[Cells], nodes: int, node: int) -> list[Bus]:
    """The bus_gb_s that the runs state, unless runs on as many GPUs disagree."""
    stated = {Bus(run.get("nodes", nodes), run.get("gpus_per_node", node), run.get("bus_gb_s", 0)) for run in runs}
    buses = sorted(bus for bus in stated if bus[:2] != (1, 1))
    return [bus for bus in buses if bus.bus_gb_s] if len({bus[:2] for bus in buses}) == len(buses) else []


def _for_whole_nodes(
    widest: Bus, buses: Sequence[Bus], settings: Mapping[str, Any], has_matrix: bool, warnings: list[str]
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
    warnings.append(
        f"The bus was measured with {widest.gpus_per_node} of a node's {node} GPUs. With more, {number(limit)} GB/s is "
        "assumed and the range is wider: run nccl-tests on all of them."
    )
    return widest._replace(bus_gb_s=limit)


def modelled_speed(settings: Mapping[str, Any], gpus: int) -> Speed:
    """The bus that the model gives this many GPUs of one node, before any measurement."""
    cluster = dataclasses.replace(Cluster(**settings), machines=None, gpus_per_node=gpus, nodes=1, bus_gb_s=None)
    return link_of(fabric(cluster), gpus, 1, fitted()).speed
