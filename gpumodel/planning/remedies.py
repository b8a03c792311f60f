"""When nothing fits: what comes closest, and the mildest change of each kind that would fit."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from gpumodel.core.arrays import GIB
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.gpu import listed_gpus
from gpumodel.core.timing.memory import offloaded_bytes
from gpumodel.planning.plan_advice import in_words
from gpumodel.planning.search import LACKS, SEARCHED, Candidate, Search
from gpumodel.reports.words import number

FULL_NODE = 8  # GPUs
Remedy = tuple[str, Search]  # a change in words, and the search with it


def _fitting(search: Search) -> list[Candidate]:
    if "checkpointing" in search.free:  # it always needs the least memory, and fewer trials are quicker
        search = search.fixing(checkpointing="full")
    try:
        return [one for one in search.candidates() if one.fits]
    except InputError:
        return []


def _changed(search: Search, changes: Iterable[dict[str, Any]]) -> list[Remedy]:
    return [(in_words(change), search.fixing(**change)) for change in changes]


def _opened(search: Search) -> Iterator[Remedy]:
    fixed = [name for name in SEARCHED if name not in search.free]
    if search.framework in LACKS:
        fixed.append("framework")
    for names in [*([name] for name in fixed), *([fixed] if len(fixed) > 1 else [])]:
        opened = dataclasses.replace(search, free=search.free.union(names) - {"framework"})
        if "framework" in names:
            opened = dataclasses.replace(opened.fixing(framework=None), framework="")
        yield f"{' and '.join(names)} left open", opened


def _fewest(search: Search, name: str, too_few: int, counts: Iterable[int]) -> int | None:
    """Try growing counts until one fits, then bisect back."""

    def fits(count: int) -> bool:
        return bool(_fitting(search.fixing(**{name: count})))

    for count in counts:
        if count > too_few and fits(count):
            return bisect.bisect_left(range(count), True, lo=too_few + 1, key=fits)
        too_few = max(too_few, count)
    return None


def _more_gpus(search: Search) -> list[dict[str, int]]:
    """Wider nodes, else more of them."""
    cluster = search.scenario.cluster
    if gpus := _fewest(search, "gpus_per_node", cluster.gpus_per_node, (2, 4, FULL_NODE)):
        return [{"gpus_per_node": gpus}]
    wider = {"gpus_per_node": FULL_NODE} if cluster.gpus_per_node < FULL_NODE else {}
    counts = (cluster.nodes + 1, *(cluster.nodes * times for times in (2, 4, 8, 16)))
    nodes = _fewest(search.fixing(**wider), "nodes", cluster.nodes, (min(10**6, count) for count in counts))
    return [{**wider, "nodes": nodes}] if nodes else []


def _kinds(search: Search) -> Iterator[Iterable[Remedy]]:
    """Kinds of change, each from its mildest step to its most drastic."""
    scenario, run = search.scenario, search.scenario.training
    yield _opened(search)
    kernels = {
        name: value for name, value in (("attention", "flash"), ("kernels", "fused")) if vars(run)[name] != value
    }
    lean = kernels | ({"optimizer": "adamw8bit"} if run.optimizer in ("adam", "adamw") else {})
    yield _changed(search, [*({name: value} for name, value in lean.items()), *([lean] if len(lean) > 1 else [])])
    methods = [method for method in ("lora", "qlora") if run.finetune not in (method, "qlora")]
    yield _changed(search, ({"finetune": method, **also} for method in methods for also in ({}, kernels)))
    parts = [part for part in (2, 4, 16, 64) if scenario.seq_len >= 128 * part]
    yield _changed(search, ({"seq_len": scenario.seq_len // part} for part in parts))
    yield _changed(search, _more_gpus(search))


def _ram(words: str, search: Search) -> str:
    """What a remedy asks of the host, if it fits only by offloading."""
    fitting = _fitting(search)
    if any(one.settings["offload"] == "none" for one in fitting):
        return ""
    ram_gib = offloaded_bytes(search.scenario.replace(**fitting[0].settings).step_inputs()) / GIB
    return f" With {words}, offloading takes about {number(ram_gib)} GiB of RAM in each host."


def why_none(search: Search, candidates: list[Candidate]) -> str:
    closest = min(candidates, key=lambda candidate: candidate.needed_gib)
    capacity_gib = search.scenario.unchecked_inputs().device.capacity_bytes / GIB
    firsts = (next((remedy for remedy in kind if _fitting(remedy[1])), None) for kind in _kinds(search))
    remedies = dict(filter(None, firsts))
    ways = list(remedies)
    if any(closest.needed_gib < gpu.memory_gib for gpu in listed_gpus()):
        ways.append(f"cards that hold {number(closest.needed_gib)} GiB")
    return (
        f"Nothing fits. The closest is {in_words(closest.settings)}, which needs {number(closest.needed_gib)} GiB "
        f"of each card's {number(capacity_gib)}. "
        f"It would fit with {'; or '.join(ways) or 'far more GPUs, or a smaller model'}."
        + "".join(_ram(*remedy) for remedy in remedies.items())
    )
