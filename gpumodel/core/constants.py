"""The fitted constants. Their files in data/ give each one's value, unit, bounds, evidence and meaning."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace

from gpumodel.core.arrays import Array
from gpumodel.paths import data_rows

FILES = ("constants.csv", "inference_constants.csv")


class Constants(SimpleNamespace):
    """One attribute a constant. While they are being fitted, the values are arrays."""

    def replace(self, **values: Array) -> Constants:
        return Constants(**{**vars(self), **values})

    def in_benchmark(self) -> Constants:
        """A kernel's benchmark is short, and has none of a training step's losses."""
        return self.replace(training_efficiency=1.0, hopper_efficiency=1.0, sustained_power=1.0)


def constant_rows(files: Sequence[str] = FILES) -> list[dict[str, str]]:
    return [row for name in files for row in data_rows(name)]


@functools.cache
def fitted() -> Constants:
    return Constants(**{row["name"]: float(row["value"]) for row in constant_rows()})
