"""The published measurements of data/measurements, as rows of text."""

from __future__ import annotations

import csv
import functools
from collections.abc import Sequence

import numpy as np

from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.core.arrays import Array
from gpumodel.core.paths import DATA

Row = dict[str, str]


@functools.cache
def measured_rows(table: str) -> list[Row]:
    """The rows of training, kernels, collectives, inference or related."""
    with (DATA / "measurements" / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@functools.cache
def _families() -> dict[str, str]:
    return {row["source"]: row["family"] for row in measured_rows("related")}


def family_of(source: str) -> str:
    """Sources that share authors, code or a machine are one family: weighed and left out together."""
    return _families().get(source, source)


def column(rows: Sequence[Row], name: str) -> Array:
    """A numeric column, with NaN for an empty cell."""
    return np.array([float(row[name] or "nan") for row in rows])


def scenario_of(row: Row) -> Scenario:
    """A published run, from its settings alone."""
    return Scenario.of(**{name: cell for name, cell in row.items() if cell and name in SETTINGS})  # type: ignore[arg-type]
