"""Many scenarios in one call: stacking their numbers into arrays, and grouping the rows by their choices."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy import ndarray

from gpumodel.core.arrays import Array

T = TypeVar("T")
P = ParamSpec("P")
_NUMBERS = float | int | np.number | np.bool_ | ndarray


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    """The fields of a dataclass or a named tuple, except those that only cache a result. Other types have none."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.compare)
    return getattr(kind, "_fields", ())


def stack(records: Sequence[T]) -> T:
    """Many dataclasses of numbers as one dataclass of arrays. A field on which all agree stays a single value.

    The records lie along the last axis, so a field that is an array already must be a column.
    """
    values: Any = records
    first = values[0]
    if all(record is first for record in records):
        return first
    if dataclasses.is_dataclass(records[0]):
        kind: Any = type(first)
        return kind(**{name: stack(list(map(operator.attrgetter(name), records))) for name in _field_names(kind)})
    if isinstance(first, list):
        values = [stack(column) for column in zip(*values, strict=True)]
    elif ndarray in map(type, records):
        values = np.hstack(np.broadcast_arrays(*values), dtype=float)
        values = first if (values == first).all() else values
    else:
        values = first if all(record == first for record in records) else np.array(records, dtype=float)
    return values


def picked(index: Array, records: Sequence[T]) -> T:
    """records[index] at each point. A record is a number, or a dataclass or named tuple of records."""
    first: Any = records[0]
    if not isinstance(index, ndarray):
        return records[int(index)]
    if all(record is first for record in records):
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

    def run(rows: Array) -> T:
        own_rows = rows if len(groups) > 1 else None
        return function(*(_taken(arg, own_rows, axis, own) for arg, own in zip(args, names, strict=True)))

    results = [run(rows) for rows in groups]
    return results[0] if len(groups) == 1 else _joined(results, groups, axis, choices.shape[axis])


_types_of = functools.cache(typing.get_type_hints)


def _varies(value: Any, axis: int) -> bool:
    return type(value) is ndarray and value.ndim >= -axis and value.shape[axis] > 1


def _taken(record: Any, rows: Array, axis: int, choices: Sequence[str] = ()) -> Any:
    """Some rows of a record, or all if `rows` is None. Its `choices` are the same in those, and become plain values."""
    if type(record) is ndarray:
        return record.take(rows, axis) if rows is not None and _varies(record, axis) else record
    kind: Any = type(record)
    if not (names := _field_names(kind)):
        return record
    fields = {name: getattr(record, name) for name in names}
    for name, value in fields.items():
        if name in choices and type(value) is ndarray:
            chosen = _taken(value, [0] if rows is None else rows[:1], axis)
            fields[name] = _types_of(kind)[name](int(chosen.item())) if chosen.size == 1 else chosen
        elif not isinstance(value, float | int):
            fields[name] = _taken(value, rows, axis)
    return kind(**fields)


def _joined(parts: Sequence[Any], groups: Sequence[Array], axis: int, size: int, name: str = "") -> Any:
    """The groups' results as one record. Lists are matched by their items' `key`; a missing item has a `count` of 0."""
    first = parts[0]
    kind: Any = type(first)
    if names := _field_names(kind):
        columns = ([getattr(part, name) for part in parts] for name in names)
        return kind(*(_joined(column, groups, axis, size, name) for name, column in zip(names, columns, strict=True)))
    if kind is tuple:
        return tuple(_joined(column, groups, axis, size) for column in zip(*parts, strict=True))
    if kind is list:
        matches = _matched(parts).values()
        return [_joined(list(own.values()), [groups[place] for place in own], axis, size) for own in matches]
    absent = name == "count" and sum(map(len, groups)) < size
    if not absent and not _varies(first, axis) and all(part is first for part in parts):
        return first
    shapes = {part.shape for part in parts if type(part) is ndarray}
    if not absent and not shapes and len(set(parts)) == 1:
        return first
    dimensions = max([-axis, *map(len, shapes)])
    shape = [max(sizes) for sizes in zip(*((1,) * (dimensions - len(own)) + own for own in (*shapes, ())), strict=True)]
    shape[axis] = size
    joined = np.zeros(shape) if name == "count" else np.ones(shape)
    for part, rows in zip(parts, groups, strict=True):
        joined[(..., rows) + (slice(None),) * (-1 - axis)] = part
    return joined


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
