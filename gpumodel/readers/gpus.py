"""A user's own table of GPUs, with the columns of data/specs.csv."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from gpumodel.errors import InputError, refused_in, shown
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.settings import settings_of, squeezed


def read_gpus(source: Any) -> list[GPU]:
    """The cards of a CSV, TSV or xlsx file, or a DataFrame. An empty cell means that the card lacks the figure."""
    from gpumodel.readers.tables import read_table

    table = read_table(
        source, {name: declared.kind for name, declared in settings_of(GPU).items()}, aliases={"gpu": "name"}
    )
    for warning in table.warnings:
        warnings.warn(warning, stacklevel=2)
    gpus: dict[str, GPU] = {}
    for number, row, error in zip(table.row_numbers, table.rows, table.errors, strict=True):
        if error:
            raise InputError(f"GPU table: {error}")
        with refused_in(f"GPU table, row {number}"):
            if "name" not in row:
                raise InputError("name: missing. Give each card a name.")
            gpu = GPU(**row)  # type: ignore[arg-type]
            if gpus.setdefault(squeezed(gpu.name), gpu) != gpu:
                raise InputError(f"name: {shown(gpu.name)} stands twice, with different figures. Rename one.")
    return list(gpus.values())


def own_gpus(gpus: Any) -> Sequence[GPU]:
    """A user's cards, from a table or a list."""
    if gpus is None:
        return ()
    if isinstance(gpus, int | range) or (isinstance(gpus, list | tuple) and any(isinstance(n, int) for n in gpus)):
        raise InputError(f"gpus: {shown(gpus)} is not a table of your own cards. For a count, use gpus_per_node.")
    return gpus if isinstance(gpus, list | tuple) and all(isinstance(gpu, GPU) for gpu in gpus) else read_gpus(gpus)
