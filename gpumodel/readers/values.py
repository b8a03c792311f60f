"""Values as files keep them: single, rounded, and left out where they are the default."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from gpumodel.errors import InputError, shown
from gpumodel.readers.text import label


def rounded(value: float, figures: int = 4) -> float:
    """To this many significant figures."""
    return float(f"{value:.{figures}g}")


def single(name: str, value: Any) -> Any:
    """`value`, unless it is several values."""
    if isinstance(value, list | tuple | range | dict) or getattr(value, "ndim", 0) != 0:
        raise InputError(f"{name}: {shown(value)} is not allowed here. Give a single value.")
    return value


def plain_fields(name: str, fields: Any, nested: tuple[str, ...] = ()) -> dict[str, Any]:
    """A JSON object in which only the `nested` keys hold several values."""
    if not isinstance(fields, Mapping):
        raise InputError(f'{name}: {shown(fields)} is not allowed. Use {{"name": value, ...}}.')
    if not isinstance(fields.get("name", ""), str):
        raise InputError(f"name: {shown(fields['name'])} is not allowed. Use text.")
    return {key: value if key in nested else single(label(key), value) for key, value in fields.items()}


def non_default(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}
