"""The rigs of a comparison, from short names such as "4x4090", files, tables or objects."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import refuse_unknown
from gpumodel.planning.cost import PRICES

MOST_RIGS = 50
COLUMNS = {"name": str, "rig": str, **{name: declared.kind for name, declared in (SETTINGS | PRICES).items()}}
_EXAMPLE = "such as '4x4090' or '8x3090,card_price_usd=700'"


def parse_rig(text: str) -> dict[str, Any]:
    """Cards as `gpu` takes them, such as '4x4090', or a rig.json, then any ',setting=value'."""
    head, *changes = (part.strip() for part in text.split(","))
    if not head:
        raise InputError(f"rig: {shown(text)} names no card. Use a name {_EXAMPLE}.")
    settings = {"rig" if head.lower().endswith(".json") else "gpu": head}
    for change in changes:
        name, equals, value = change.partition("=")
        if not equals:
            raise InputError(
                f"rig: {shown(change)} in {shown(text)} is not setting=value. Write numbers without commas."
            )
        settings[name.strip().replace("-", "_")] = value.strip()
    return {"name": text.strip(), **settings}


def _table_rows(source: Any) -> Iterator[dict[str, Any]]:
    from gpumodel.readers.tables import read_table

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
        return {field.name: getattr(rig, field.name) for field in dataclasses.fields(rig)}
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
