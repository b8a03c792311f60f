"""The published measurements of data/measurements, as rows of text."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.core.arrays import Array
from gpumodel.paths import data_rows

Row = dict[str, str]


@functools.cache
def measured_rows(table: str) -> list[Row]:
    """The rows of training, current, kernels, collectives, inference or related."""
    return data_rows(f"measurements/{table}.csv")


@functools.cache
def _families() -> dict[str, str]:
    return {row["source"]: row["family"] for row in measured_rows("related")}


def family_of(source: str) -> str:
    """Sources that share authors, code or a machine are one family: weighed and left out together."""
    return _families().get(source, source)


def families_in(table: str) -> list[str]:
    """Training has two tables: its own, and that of current models and lengths."""
    rows = measured_rows(table) + (measured_rows("current") if table == "training" else [])
    return sorted({family_of(row["source"]) for row in rows})


def equal_weights(sources: Iterable[str]) -> Array:
    """A weight for each row, such that each family of sources weighs 1, however many rows it has."""
    families = [family_of(source) for source in sources]
    sizes = Counter(families)
    return np.array([1 / sizes[family] for family in families])


def source_weights(rows: Sequence[Row], without: str | None = None) -> Array:
    """Equal weights for a fit, in which the family `without` weighs nothing."""
    return grouped_weights(rows, [None] * len(rows), without)


def grouped_weights(rows: Sequence[Row], groups: Iterable[Hashable], without: str | None = None) -> Array:
    """Weights for a fit in which each family weighs 1 in each of the groups that its rows fall into."""
    keys = [(family_of(row["source"]), group) for row, group in zip(rows, groups, strict=True)]
    sizes = Counter(keys)
    return np.array([(family != without) / sizes[family, group] for family, group in keys])


def quantile(values: Array, weights: Array, share: float) -> float:
    """The value below which `share` of the weight lies."""
    order = np.argsort(np.asarray(values))
    values, weights = np.asarray(values)[order], weights[order]
    return float(np.interp(share, (np.cumsum(weights) - weights / 2) / weights.sum(), values))


def column(rows: Sequence[Row], name: str) -> Array:
    """A numeric column, with NaN for an empty or missing cell."""
    return np.array([float(row.get(name) or "nan") for row in rows])


def settings_in(row: Row, names: Collection[str]) -> dict[str, Any]:
    """The cells that are settings, and are filled in."""
    return {name: cell for name, cell in row.items() if cell and name in names}


def scenario_of(row: Row) -> Scenario:
    """A published run, from its settings alone."""
    return Scenario.of(**settings_in(row, SETTINGS))
