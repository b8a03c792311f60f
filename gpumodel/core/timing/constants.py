"""The fitted constants. data/constants.csv gives each one's value, unit, bounds, evidence and meaning."""

from __future__ import annotations

import csv
import functools
from types import SimpleNamespace

from gpumodel.core.arrays import Array
from gpumodel.core.paths import DATA


class Constants(SimpleNamespace):
    """One attribute a constant. While they are being fitted, the values are arrays."""

    def replace(self, **values: Array) -> Constants:
        return Constants(**{**vars(self), **values})


def constant_rows() -> list[dict[str, str]]:
    with (DATA / "constants.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@functools.cache
def fitted() -> Constants:
    return Constants(**{row["name"]: float(row["value"]) for row in constant_rows()})
