"""The rigs that a budget buys, from the cards that have a price."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.errors import InputError
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.planning.buying import Entry
from gpumodel.planning.cost import Costs, Prices, prices_for

SIZES = (1, 2, 3, 4, 6, 8)  # cards in a machine
MODULE_SIZES = (4, 8)  # modules are sold on boards
MOST_NODES = 128
SHORTLIST = 5


def rigs_within(budget_usd: float, shared: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each card, the two largest rigs that the budget buys, since links can make the smaller one faster.

    If it buys none at all, one of each card: those can still be rented.
    """
    bought, smallest = [], []
    for gpu in [GPU.named(shared["gpu"])] if "gpu" in shared else listed_gpus():
        prices, sizes = Prices(**prices_for(gpu, shared)), MODULE_SIZES if gpu.is_module else SIZES
        machines = [Cluster(gpu, size) for size in sizes]
        usd = [Costs(one, prices.filled(one, 0), 1).purchase_usd for one in machines]
        if usd[-1] is None:
            continue
        within = [(1, size) for size, price in zip(sizes, usd, strict=True) if (price or 0) <= budget_usd]
        if (nodes := min(MOST_NODES, int(budget_usd // max(1, usd[-1])))) > 1:
            within.append((nodes, sizes[-1]))
        bought += [(gpu, *counts) for counts in within[-2:]]
        smallest.append((gpu, 1, sizes[0]))
    if not smallest:
        raise InputError("card_price_usd: none is listed for this card. Give it, or name the rigs to compare.")
    return [
        {"name": f"{nodes}x" * (nodes > 1) + f"{size}x{gpu.name}", "gpu": gpu, "gpus_per_node": size, "nodes": nodes}
        for gpu, nodes, size in bought or smallest
    ]


def best_of(entries: Sequence[Entry]) -> list[Entry]:
    """Each card's fastest rig, fastest first. Rigs that cannot run the job are left out, unless none can."""
    ranked = sorted(entries, key=lambda entry: (not entry.results["budget_buys_it"], entry.hours() or math.inf))
    by_card: dict[str, Entry] = {}
    for entry in [entry for entry in ranked if entry.plan] or ranked:
        by_card.setdefault(entry.costs.cluster.gpu.name, entry)
    return list(by_card.values())[:SHORTLIST]
