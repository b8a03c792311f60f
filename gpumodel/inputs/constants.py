"""The fitted constants. Their files in data/ give each one's value, unit, bounds, evidence and meaning."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gpumodel.core.constants import Constants
from gpumodel.paths import data_rows

FILES = ("constants.csv", "inference_constants.csv")


def constant_rows(files: Sequence[str] = FILES) -> list[dict[str, str]]:
    return [row for name in files for row in data_rows(name)]


@functools.cache
def fitted() -> Constants:
    return Constants(**{row["name"]: float(row["value"]) for row in constant_rows()})
