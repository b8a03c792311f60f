"""The rigs of a comparison: from short names such as "4x4090", files, tables or objects, or from a budget."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import SIZE, Cluster
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.inputs.hosts import layouts_by_name
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import name_and_value, refuse_unknown, stated
from gpumodel.planning.prices import PRICES, Costs, Prices, listed_price, prices_for
from gpumodel.readers.tables import read_table
from gpumodel.reports.notes import value_words

MOST_RIGS = 50
SIZES = (1, 2, 3, 4, 6, 8)  # cards in a machine
MODULE_SIZES = (4, 8)  # modules are sold on boards
MOST_NODES = 128
COLUMNS = {"name": str, "rig": str, **{name: declared.kind for name, declared in (SETTINGS | PRICES).items()}}
_EXAMPLE = "such as '4x4090' or '8x3090,card_price_usd=700'"


def parse_rig(text: str) -> dict[str, Any]:
    """Cards as `gpu` takes them, such as '4x4090', a measured machine or a rig.json, then any ',setting=value'."""
    head, *changes = (part.strip() for part in text.split(","))
    if not head:
        raise InputError(f"rig: {shown(text)} names no card. Use a name {_EXAMPLE}.")
    if head.lower().endswith(".json"):
        head = f"rig={head}"
    elif head.partition("=")[0].strip() not in COLUMNS:
        head = f"{'host' if head in layouts_by_name() else 'gpu'}={head}"
    return {"name": text.strip(), **dict(map(name_and_value, [head, *changes]))}


def _table_rows(source: Any) -> Iterator[dict[str, Any]]:
    table = read_table(source, COLUMNS)
    for warning in table.warnings:
        warnings.warn(warning, stacklevel=2)
    for row, error in zip(table.rows, table.errors, strict=True):
        if error:
            raise InputError(error)
        beside = isinstance(source, str | os.PathLike) and "rig" in row  # a table names files from its own folder
        yield {**row, "rig": Path(source).parent / str(row["rig"])} if beside else dict(row)


def _is_table(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return str(source).lower().endswith((".csv", ".tsv", ".xlsx"))
    return hasattr(source, "columns")


def _settings(rig: Any) -> dict[str, Any]:
    if isinstance(rig, str):
        return parse_rig(rig)
    if isinstance(rig, Mapping):
        return dict(rig)
    if isinstance(rig, Cluster):
        return {**{name: getattr(rig, name) for name in SIZE}, **stated(rig)}
    if isinstance(rig, GPU):
        return {"gpu": rig}
    if isinstance(rig, Rig | os.PathLike):
        return {"rig": rig}
    raise InputError(f"rigs: {shown(rig)} is not a rig. Use a gpumodel.Cluster, or a name {_EXAMPLE}.")


def read_rigs(rigs: Any) -> list[dict[str, Any]]:
    """Each rig as its settings, with `name` and `rig` if it has them."""
    if isinstance(rigs, Mapping) and not rigs.keys() & {"gpu", "machines", "rig"}:
        found = [{**_settings(rig), "name": name} for name, rig in rigs.items()]
    else:
        several = isinstance(rigs, Iterable) and not isinstance(rigs, str | Mapping) and not _is_table(rigs)
        sources = rigs if several else [] if rigs is None else [rigs]
        found = [row for one in sources for row in (_table_rows(one) if _is_table(one) else [_settings(one)])]
    if not 1 <= len(found) <= MOST_RIGS:
        raise InputError(f"rigs: {len(found):,} were given. Name from 1 to {MOST_RIGS}, {_EXAMPLE}, or a budget.")
    for settings in found:
        refuse_unknown(map(str, settings), COLUMNS)
    return [{name: value for name, value in settings.items() if value is not None} for settings in found]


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


def left_out(best: Sequence[GPU], shown_cards: int, shared: Mapping[str, Any]) -> dict[str, list[str]]:
    """The cards that are not among a budget's rigs, by the reason. `best` are those that run the job, fastest first."""
    if "gpu" in shared:
        return {}
    priced = [gpu for gpu in listed_gpus() if listed_price(gpu) or "card_price_usd" in prices_for(gpu, shared)]
    unpriced = [gpu for gpu in listed_gpus() if gpu not in priced]
    reasons = {
        "as slower": best[shown_cards:],
        "as too dear or too small": [gpu for gpu in priced if gpu not in best],
        "for lack of a listed price": sorted(unpriced, key=lambda gpu: (gpu.is_module, -gpu.memory_gib)),
    }
    return {reason: [gpu.name for gpu in cards] for reason, cards in reasons.items() if cards}


def names_of(rigs: Sequence[Mapping[str, Any]], clusters: Sequence[Cluster]) -> list[str]:
    """Each rig's own name, or else its cards, with the settings that tell it from others with the same cards."""
    plain = [" ".join(str(rig.get("name") or _cards(one)).split()) for rig, one in zip(rigs, clusters, strict=True)]
    names: list[str] = []
    for name, rig in zip(plain, rigs, strict=True):
        twins = [other for other, same in zip(rigs, plain, strict=True) if same == name]
        own = {key: value for key, value in rig.items() if key not in ("name", "machines", *SIZE)}
        apart = [key for key, value in own.items() if any(other.get(key) != value for other in twins)]
        name = ", ".join([name, *(f"{key}={value_words(rig[key])}" for key in apart if key != "rig")])
        copies = (f"{name} ({copy})" for copy in range(2, len(names) + 2))
        names.append(next(one for one in (name, *copies) if one not in names))
    return names


def _cards(cluster: Cluster) -> str:
    nodes = f"{cluster.nodes} x " if cluster.nodes > 1 else ""
    return str(cluster.machines or f"{nodes}{cluster.gpus_per_node} x {cluster.gpu.name}")
