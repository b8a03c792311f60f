"""Arithmetic that reads the same for one point or a million.

These are NumPy's functions with a short cut for plain numbers, which keeps a single estimate in fast Python floats.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy import ndarray

Array: TypeAlias = Any
"""A number, or a NumPy array that broadcasts against the others. Flags are 0 or 1."""

T = TypeVar("T")

GB = 1e9
GIB = 2**30


def where(condition: Array, yes: Array, no: Array) -> Array:
    if type(condition) is ndarray:
        return np.where(condition, yes, no)
    return yes if condition else no


def maximum(a: Array, b: Array) -> Array:
    if type(a) is ndarray or type(b) is ndarray:
        return np.maximum(a, b)
    return b if b > a else a  # a call of max takes longer than all of this


def minimum(a: Array, b: Array) -> Array:
    if type(a) is ndarray or type(b) is ndarray:
        return np.minimum(a, b)
    return b if b < a else a


def log(a: Array) -> Array:
    return np.log(a) if type(a) is ndarray else math.log(a)


def most_of(values: Iterable[Array]) -> Array:
    return functools.reduce(maximum, values)


def least_of(values: Iterable[Array]) -> Array:
    return functools.reduce(minimum, values)


def ceil(a: Array) -> Array:
    return np.ceil(a) if type(a) is ndarray else float(math.ceil(a))


def anywhere(a: Array) -> bool:
    return bool(a.any()) if type(a) is ndarray else bool(a)


def unstacked(values: Array) -> list[Array]:
    """Along the first axis, as plain numbers if that is the only one."""
    return values.tolist() if values.ndim == 1 else list(values)


def picked(index: Array, records: Sequence[T]) -> T:
    """records[index] at each point. A record is a number, or a dataclass or named tuple of records."""
    first: Any = records[0]
    if not isinstance(index, np.ndarray) or all(record is first for record in records):
        return records[0 if isinstance(index, np.ndarray) else int(index)]
    if names := getattr(first, "__dataclass_fields__", None) or getattr(first, "_fields", None):
        return type(first)(**{name: picked(index, [getattr(record, name) for record in records]) for name in names})
    if not isinstance(first, float | int | np.number | np.bool_ | np.ndarray):
        return records[0]
    chosen: Any = np.choose(index.astype(int), records)  # type: ignore[arg-type]
    return chosen


def stack(records: Sequence[T]) -> T:
    """Many dataclasses of numbers as one dataclass of arrays. A field on which all agree stays a single value.

    The records lie along the last axis, so a field that is an array already must be a column.
    """
    first: Any = records[0]
    if all(record is first for record in records):
        return records[0]
    if dataclasses.is_dataclass(records[0]):
        columns = {name: stack([getattr(record, name) for record in records]) for name in first.__dataclass_fields__}
        return type(first)(**columns)
    stacked: Any = records
    if isinstance(first, list):
        stacked = [stack(column) for column in zip(*stacked, strict=True)]
        return stacked
    if np.ndarray in map(type, records):
        stacked = np.hstack(np.broadcast_arrays(*stacked), dtype=float)
        return first if (stacked == first).all() else stacked
    if all(record == first for record in records):
        return records[0]
    stacked = np.array(records, dtype=float)
    return stacked
