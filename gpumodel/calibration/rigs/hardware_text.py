"""What nccl-tests and nvidia-smi showed of a rig's hardware, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from gpumodel.analysis.note_text import filled
from gpumodel.analysis.notes import Note
from gpumodel.calibration.rigs.readings import Reading
from gpumodel.inputs.rig import Rig
from gpumodel.reports.words import duration, number

_ONE_KIND = " A rig is one kind of machine: make one for each."
SENTENCES = {
    "unsized_runs": "Runs that state no {@gpus_per_node} are taken to use {gpus:whole}.",
    "other_card": "The gpu is given as {given}, but the output shows the {shown}.",
    "unknown_card": "The output shows {name}, which names no one listed card. Give the gpu.",
    "unlike_cards": "The cards are not all alike ({cards}), and the rig cannot name them. Give them as {@machines}.",
    "other_memory": "nvidia-smi shows {shown} GiB, and the listed {gpu} has {listed}. Give {@memory_gib} with the gpu.",
    "other_cards_test": "The output from the {cards} is not used." + _ONE_KIND,
    "no_nvlink": "A topology with NVLink is not used, since the {gpu} has none." + _ONE_KIND,
    "topologies_differ": "The topologies differ, and the last of the largest is used." + _ONE_KIND,
    "tests_differ": "Two tests on {ranks:whole} GPUs give {first} and {second} GB/s; the second is used.",
    "no_usable_test": "No test sets {@bus_gb_s}: that takes {collectives} on {mib:whole} MiB or more, without wrong "
    "values.",
    "guessed_nodes": "The test on {ranks:whole} GPUs does not show its nodes: {nodes:whole} is assumed. If not, give "
    "{@gpus_per_node}.",
    "split_groups": "{groups:whole} groups crossed the network side by side at {each} GB/s each, so the nodes moved "
    "{total} GB/s. That is the bus only if the links inside a node keep up: run the test unsplit too.",
    "part_of_a_node": "The bus was measured with {measured:whole} of a node's {gpus:whole} GPUs. With more, {limit} "
    "GB/s is assumed and the range is wider: run nccl-tests on all of them.",
}


def hardware_warnings(notes: Iterable[Note]) -> tuple[str, ...]:
    """A rig keeps its warnings as text, in its file too."""
    return tuple(filled(SENTENCES[note.topic], dict(note.values)) for note in notes)


def machines_words(machines: Sequence[Sequence[str]]) -> str:
    """'1 x RTX 4090 + 1 x RTX 3090; 2 x RTX 3090' is two machines."""
    return "; ".join(" + ".join(f"{count} x {card}" for card, count in Counter(cards).items()) for cards in machines)


def test_line(test: Reading) -> str:
    groups = f"each of {test['groups']} groups of " if "groups" in test else ""
    nodes = f" in {test['nodes']} nodes" if (test["nodes"] or 1) > 1 else ""
    line = f"{test['collective']} on {groups}{test['ranks']} GPUs{nodes}: {test['bus_gb_s']:g} GB/s"
    line += f" at {number(test['largest_bytes'] / 2**20)} MiB"
    if test["latency_s"]:
        line += f"; fitted, {duration(test['latency_s'])} of latency and {number(test['fitted_bus_gb_s'])} GB/s"
    return line + (" (wrong values: not used)." if test["wrong_values"] else ".")


def p2p_hint(rig: Rig) -> list[str]:
    on_pcie = any(len(reading["nvlink_groups"]) > 1 for reading in rig.readings if reading["kind"] == "topology")
    unknown = on_pcie and "p2p" not in rig.settings
    return ["To show whether P2P works, add the output of `nvidia-smi topo -p2p r`."] * unknown


def cards_line(cards: Reading) -> str:
    parts = [machines_words(cards.get("machines", [])) or f"{cards['gpus']} GPUs"]
    if "power_limit_w" in cards:
        parts.append(f"capped at {cards['power_limit_w']:g} W")
    if "p2p" in cards:
        parts.append("with P2P" if cards["p2p"] else "without P2P")
    if "copy_gb_s" in cards:
        parts.append(f"copies between the slowest pair at {cards['copy_gb_s']:g} GB/s (an all-reduce gets less)")
    return ", ".join(parts) + "."
