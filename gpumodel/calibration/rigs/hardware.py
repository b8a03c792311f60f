"""What a rig's readings say about its hardware: the card, the host, and which bus bandwidth to believe."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.analysis.notes import Note, note
from gpumodel.calibration.rigs.readings import Reading, as_tools
from gpumodel.calibration.rigs.rig_file import hardware_settings
from gpumodel.calibration.rigs.stored_runs import Cells, stored_runs
from gpumodel.core.arrays import GB
from gpumodel.core.constants import fitted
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
from gpumodel.inputs.gpu import GPU, find_gpu, listed_gpus
from gpumodel.inputs.machines import Machines, read_machines
from gpumodel.inputs.rig import Bus, Rig
from gpumodel.readers.values import rounded

LEAST_BYTES = 4 * 2**20  # smaller messages measure latency, not bandwidth
_TRAINING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


def hardware_of(readings: Sequence[Reading], given: Mapping[str, Any], gpus: Sequence[GPU] = ()) -> Rig:
    """A rig without factors. What the user has `given` wins, then what all runs state, then what the tools show."""
    from gpumodel.calibration.rigs.hardware_text import hardware_warnings

    notes: list[Note] = []
    made = _hardware(readings, given, gpus, notes)
    return dataclasses.replace(made, warnings=hardware_warnings(notes))


def _hardware(readings: Sequence[Reading], given: Mapping[str, Any], gpus: Sequence[GPU], notes: list[Note]) -> Rig:
    readings = [part for one in readings for part in (as_tools(one) if one["kind"] == "probe" else [one])]
    tests, hosts = ([one for one in readings if one["kind"] == kind] for kind in ("nccl-tests", "topology"))
    tables = [stored_runs(one) for one in readings if one["kind"] == "runs"]
    stated = {**_agreed(tables), **given}
    listings = [one for one in readings if one["kind"] == "cards"]
    machines = stated.get("machines") or ("gpu" not in stated and _unlike([*listings, *tests], gpus))
    if machines and (given.keys().isdisjoint(SIZE) or "machines" in given):
        machines = read_machines(machines)
        given, stated = {**given, **machines.settings}, stated | machines.settings
        card, matrix = stated["gpu"], _host(hosts, machines.links, notes)
        host = {**_listed(listings, None, notes), **matrix}
    else:
        stated.pop("machines", None)
        card = _card([*listings, *tests], stated.get("gpu"), gpus, notes)
        if "gpu" not in given:
            tests, listings = (_on_card(kind, card, gpus, notes) for kind in (tests, listings))
        matrix = _host(hosts, card, notes)
        host = {**_listed(listings, card, notes), **matrix}
    buses = _tested_buses(tests, {**host, **given}, notes)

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
        notes.append(note("assumed", "unsized_runs", gpus=node))

    if "bus_gb_s" in given:
        buses = [Bus(nodes, node, given["bus_gb_s"])]
    else:
        buses = list({bus[:2]: bus for bus in [*_stated_buses(sized, nodes, node), *buses]}.values())
    if not buses:
        return Rig(hardware_settings(settings))
    widest = max(buses, key=lambda bus: (bus.nodes > 1, bus.nodes * bus.gpus_per_node))
    whole = _for_whole_nodes(widest, buses, settings, bool(matrix), notes)
    return Rig(
        hardware_settings({**settings, "bus_gb_s": whole.bus_gb_s}),
        measured_gpus_per_node=max(bus.gpus_per_node for bus in buses),
        measured_nodes=max(bus.nodes for bus in buses),
        bus_gpus_per_node=widest.gpus_per_node,
        bus_nodes=widest.nodes,
        smaller_buses=tuple(sorted(bus for bus in buses if bus != whole)),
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


def _unlike(readings: Sequence[Reading], gpus: Sequence[GPU]) -> Machines | None:
    """The machines of the reading that shows most cards, if they are unlike and all known."""
    listings: list[Any] = [one.get("machines", []) for one in readings]
    largest = max(listings, key=lambda boxes: sum(map(len, boxes)), default="")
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


def _card(readings: Sequence[Reading], stated: str | GPU | None, gpus: Sequence[GPU], notes: list[Note]) -> GPU | None:
    """The stated card, else the one that a tool shows the most of."""
    printed = sorted(filter(_names, readings), key=lambda one: -(one.get("ranks") or one.get("gpus", 1)))
    known = [card for one in printed if (card := _named(one, gpus))]
    if stated is not None:
        card = GPU.named(stated)
        if known and card.name not in [other.name for other in known]:
            notes.append(note("warning", "other_card", given=card.name, shown=known[0].name))
        return card
    if printed and len(_names(printed[0])) > 1 and not known:
        notes.append(note("warning", "unlike_cards", cards=", ".join(_names(printed[0]))))
    elif printed and not known:
        notes.append(note("warning", "unknown_card", name=shown(_names(printed[0])[0])))
    return known[0] if known else None


def _on_card(readings: list[Reading], card: GPU | None, gpus: Sequence[GPU], notes: list[Note]) -> list[Reading]:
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
        notes.append(note("warning", "other_cards_test", cards=" and the ".join(sorted(others))))
    return kept


def _listed(listings: Sequence[Reading], card: GPU | None, notes: list[Note]) -> dict[str, Any]:
    """The settings that nvidia-smi and p2pBandwidthLatencyTest show. The last to show one counts."""
    seen = {key: value for listing in listings for key, value in listing.items()}
    settings = {"gpus_per_node": min(max(one["gpus"] for one in listings), 1024)} if listings else {}
    if "p2p" in seen:
        settings["p2p"] = seen["p2p"]
    if card is not None:
        if 10 <= seen.get("power_limit_w", 0) < (card.tdp_w or 0):
            settings["power_limit_w"] = seen["power_limit_w"]
        if not 0.85 < seen.get("memory_gib", card.memory_gib) / card.memory_gib < 1.15:  # ECC and the driver take some
            notes.append(
                note("warning", "other_memory", shown=seen["memory_gib"], gpu=card.name, listed=card.memory_gib)
            )
    return settings


def _host(hosts: Sequence[Reading], card: GPU | None, notes: list[Note]) -> dict[str, Any]:
    """The settings of the largest matrix that suits the card."""
    found = [host["settings"] for host in hosts]
    if card is not None and card.nvlink_gb_s is None:
        found = [host for host in found if host.get("intra_link") not in FABRIC_PEERS]
        if len(found) < len(hosts):
            notes.append(note("warning", "no_nvlink", gpu=card.name))
    if any(host != found[0] for host in found):
        notes.append(note("warning", "topologies_differ"))
    return dict(max(reversed(found), key=lambda host: host.get("gpus_per_node", 1), default={}))


def _tested_buses(tests: Sequence[Reading], known: Mapping[str, Any], notes: list[Note]) -> list[Bus]:
    """The best test of each group of GPUs: one that reached its plateau, unsplit, an all-reduce, the last given."""
    best: dict[tuple[int, int], Reading] = {}
    sound = [test for test in tests if not test["wrong_values"] and test["largest_bytes"] >= LEAST_BYTES]
    usable = [test for test in sound if test["collective"] in _TRAINING_COLLECTIVES]
    for test in sorted(
        usable, key=lambda test: (test["reached_plateau"], "groups" not in test, test["collective"] == "all_reduce")
    ):
        nodes = test["nodes"] or _guess_nodes(test["ranks"], known, notes)
        if nodes > 1 and "groups" in test:  # they share each node's network, and the figure is one group's
            groups, each = test["groups"], test["bus_gb_s"]
            test = {**test, "ranks": test["ranks"] * groups, "bus_gb_s": rounded(each * groups, 8)}
            notes.append(note("assumed", "split_groups", groups=groups, each=each, total=test["bus_gb_s"]))
        size = (nodes, max([math.ceil(test["ranks"] / nodes), *map(len, test.get("machines", ()))]))
        earlier, best[size] = best.get(size, test), test
        rates = earlier["bus_gb_s"], test["bus_gb_s"]
        if earlier["collective"] == test["collective"] and max(rates) > 1.2 * min(rates):
            notes.append(note("warning", "tests_differ", ranks=test["ranks"], first=rates[0], second=rates[1]))
    if tests and not usable:
        collectives = " or ".join(_TRAINING_COLLECTIVES)
        notes.append(note("warning", "no_usable_test", collectives=collectives, mib=LEAST_BYTES // 2**20))
    return [Bus(*size, test["bus_gb_s"]) for size, test in best.items()]


def _guess_nodes(ranks: int, known: Mapping[str, Any], notes: list[Note]) -> int:
    """When in doubt, few nodes: a figure that is taken to cross the network would hide a slow one."""
    if "gpus_per_node" in known:
        return math.ceil(ranks / known["gpus_per_node"])
    if "nodes" in known and ranks % known["nodes"] == 0:
        return int(known["nodes"])
    nodes = math.ceil(ranks / USUAL_NODE)
    notes.append(note("assumed", "guessed_nodes", ranks=ranks, nodes=nodes))
    return nodes


def _stated_buses(runs: Sequence[Cells], nodes: int, node: int) -> list[Bus]:
    """The bus_gb_s that the runs state, unless runs on as many GPUs disagree."""
    stated = {Bus(run.get("nodes", nodes), run.get("gpus_per_node", node), run.get("bus_gb_s", 0)) for run in runs}
    buses = sorted(bus for bus in stated if bus[:2] != (1, 1))
    return [bus for bus in buses if bus.bus_gb_s] if len({bus[:2] for bus in buses}) == len(buses) else []


def _for_whole_nodes(
    widest: Bus, buses: Sequence[Bus], settings: Mapping[str, Any], has_matrix: bool, notes: list[Note]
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
    notes.append(note("assumed", "part_of_a_node", measured=widest.gpus_per_node, gpus=node, limit=limit))
    return widest._replace(bus_gb_s=limit)


def modelled_speed(settings: Mapping[str, Any], gpus: int) -> Speed:
    """The bus that the model gives this many GPUs of one node, before any measurement."""
    cluster = dataclasses.replace(Cluster(**settings), machines=None, gpus_per_node=gpus, nodes=1, bus_gb_s=None)
    return link_of(fabric(cluster), gpus, 1, fitted()).speed
