"""Many scenarios in one call: stacking their numbers into arrays, and grouping the rows by their choices."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import itertools
import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy import ndarray

from gpumodel.vectorized.arrays import Array

T = TypeVar("T")
P = ParamSpec("P")
_NUMBERS = float | int | np.number | np.bool_ | ndarray


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    """The fields of a dataclass or a named tuple, except those that only cache a result. Other types have none."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.compare)
    return getattr(kind, "_fields", ())


def _all_one(records: Sequence[Any]) -> bool:
    """Whether they are all the same object."""
    return all(map(operator.is_, records, itertools.repeat(records[0])))


def stack(records: Sequence[T]) -> T:
    """Many dataclasses of numbers as one dataclass of arrays. A field on which all agree stays a single value.

    The records lie along the last axis, so a field that is an array already must be a column.
    """
    values: Any = records
    first = values[0]
    if _all_one(records):
        return first
    if dataclasses.is_dataclass(records[0]):
        kind: Any = type(first)
        return kind(**{name: stack(list(map(operator.attrgetter(name), records))) for name in _field_names(kind)})
    if isinstance(first, list):
        values = [stack(column) for column in zip(*values, strict=True)]
    elif ndarray in map(type, records):
        values = _scattered(values, [slice(place, place + 1) for place in range(len(values))], -1, len(values))
        values = first if (values == first).all() else values
    else:
        values = first if records.count(first) == len(records) else np.array(records, dtype=float)
    return values


def picked(index: Array, records: Sequence[T]) -> T:
    """records[index] at each point. A record is a number, or a dataclass or named tuple of records."""
    first: Any = records[0]
    if not isinstance(index, ndarray):
        return records[int(index)]
    if _all_one(records):
        return first
    if names := _field_names(first.__class__):
        return type(first)(**{name: picked(index, [getattr(record, name) for record in records]) for name in names})
    return np.choose(index.astype(int), records) if isinstance(first, _NUMBERS) else first  # type: ignore


def grouped_by(**choices: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let a function use `if` on some fields of its arguments, as in `@grouped_by(recipe="flash fused")`.

    In a table such a field may differ from row to row. The function then runs once for each group of rows that agree,
    and the results are put back in the rows' order.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        names = [choices.get(argument, "").split() for argument in inspect.signature(function).parameters]
        getters = [(place, operator.attrgetter(*own, own[0])) for place, own in enumerate(names) if own]

        @functools.wraps(function)
        def grouped(*args: Any) -> T:
            for place, getter in getters:
                if ndarray in map(type, getter(args[place])):
                    return _in_groups(grouped, args, names)
            return function(*args)  # type: ignore[call-arg]

        return typing.cast(Callable[P, T], grouped)

    return decorate


def _in_groups(function: Callable[..., T], args: Sequence[Any], names: Sequence[Sequence[str]]) -> T:
    """Split along the last axis on which a choice varies. If one varies along another too, the call splits again."""
    values = (getattr(arg, name) for arg, own in zip(args, names, strict=True) for name in own)
    choices = np.stack(np.broadcast_arrays(*(np.atleast_1d(value) for value in values if type(value) is ndarray)))
    axis = next((axis for axis in range(-1, -choices.ndim, -1) if choices.shape[axis] > 1), -1)
    rows_by_choice = collections.defaultdict(list)
    for row, chosen in enumerate(np.moveaxis(choices.astype(np.int16), axis, 0)):
        rows_by_choice[chosen.tobytes()].append(row)
    groups = [np.array(rows) for rows in rows_by_choice.values()]

    varying = [_varying(arg, axis, own) for arg, own in zip(args, names, strict=True)]
    parts = [function(*map(functools.partial(_taken, rows, axis), args, varying, names)) for rows in groups]
    return parts[0] if len(parts) == 1 else _joined(parts, groups, axis, choices.shape[axis])


def _varying(record: Any, axis: int, choices: Sequence[str] = ()) -> Any:
    """For an array, whether it varies along the axis. For a record, its fields that do, and its choices in arrays."""
    if type(record) is ndarray:
        return record.ndim >= -axis and record.shape[axis] > 1
    fields = ((name, getattr(record, name)) for name in _field_names(record.__class__))
    found = ((name, value, _varying(value, axis)) for name, value in fields if not isinstance(value, float | int))
    return {name: own for name, value, own in found if own or (name in choices and type(value) is ndarray)}


_types_of: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _taken(rows: Array, axis: int, record: Any, varying: Any, choices: Sequence[str] = ()) -> Any:
    """Some rows of a record. Its `choices` are the same in all of those, and become plain values."""
    if not varying:
        return record
    if type(record) is ndarray:
        return record.take(rows, axis)
    fields = dict(record._asdict() if isinstance(record, tuple) else vars(record))  # type: ignore[attr-defined]
    for name, own in varying.items():
        value = fields[name]
        if own is True and value.ndim == 1:  # a table's column. Plain numbers are much faster than short arrays
            same = name in choices or len(rows) == 1 or len(set(value[rows].tolist())) == 1
            value = value.item(rows[0]) if same else value[rows]
        else:
            value = _taken(rows[:1] if name in choices else rows, axis, value, own)
            value = value.item() if name in choices and value.size == 1 else value
        is_choice = name in choices and type(value) is not ndarray
        fields[name] = _types_of(type(record))[name](int(value)) if is_choice else value
    return type(record)(**fields)


def _joined(parts: Sequence[Any], groups: Sequence[Array], axis: int, size: int, name: str = "") -> Any:
    """The groups' results as one record. Lists are matched by their items' `key`; a missing item has a `count` of 0."""
    first = parts[0]
    if type(first) is list:
        matches = _matched(parts).values()
        return [_joined(list(own.values()), [groups[place] for place in own], axis, size) for own in matches]
    if type(first) is tuple:
        return tuple([_joined(column, groups, axis, size) for column in zip(*parts, strict=True)])
    if names := _field_names(first.__class__):
        columns = zip(names, zip(*map(operator.attrgetter(*names), parts), strict=True), strict=True)
        return type(first)(*[_joined(column, groups, axis, size, name) for name, column in columns])
    if name == "count" and sum(map(len, groups)) < size:
        return _scattered((0, *parts), (slice(None), *groups), axis, size)
    if ndarray not in map(type, parts) and parts.count(first) == len(parts):
        return first
    return _scattered(parts, groups, axis, size)


def _scattered(parts: Sequence[Array], groups: Sequence[Array], axis: int, size: int) -> Array:
    """An array with each part at its group's rows, and 1 in any other row."""
    joined = np.ones(_shape_of(frozenset([part.shape for part in parts if type(part) is ndarray]), axis, size))
    after = (slice(None),) * (-1 - axis)
    for part, rows in zip(parts, groups, strict=True):
        joined[rows if joined.ndim == 1 else (..., rows, *after)] = part
    return joined


@functools.lru_cache
def _shape_of(shapes: frozenset[tuple[int, ...]], axis: int, size: int) -> tuple[int, ...]:
    dimensions = max([-axis, *map(len, shapes)])
    shape = np.max([(1,) * (dimensions - len(own)) + own for own in (*shapes, ())], axis=0)
    shape[axis] = size
    return tuple(shape)


def _matched(lists: Sequence[list[Any]]) -> Mapping[Any, dict[int, Any]]:
    """For each key, the item of every list that has one. Items that share a key in one list match in their order."""
    matches: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    for place, items in enumerate(lists):
        for item in items:
            key = item.key
            while place in matches[key]:
                key = (key,)
            matches[key][place] = item
    return matches
