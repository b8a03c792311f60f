"""Arithmetic that works on both plain numbers and NumPy arrays.

These are NumPy's functions with a short cut for plain numbers, which keeps a single estimate in fast Python floats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy import ndarray

Number: TypeAlias = float
"""A size or a time. In a sweep it is a NumPy array that broadcasts against the others, so do not test it with `if`."""

Array: TypeAlias = Any
"""For code that indexes and reshapes the arrays of a sweep or a table. The formulas use Number."""

T = TypeVar("T")

GB = 1e9
GIB = 2**30


def where(condition: object, yes: T, no: T) -> T:
    if type(condition) is ndarray:
        return np.where(condition, yes, no)  # type: ignore
    return yes if condition else no


def maximum(a: Array, b: Array) -> Array:
    if type(a) is ndarray or type(b) is ndarray:
        return np.maximum(a, b)
    return b if b > a else a  # this is faster than calling max()


def minimum(a: Array, b: Array) -> Array:
    if type(a) is ndarray or type(b) is ndarray:
        return np.minimum(a, b)
    return b if b < a else a


def log(a: Array) -> Array:
    return np.log(a) if type(a) is ndarray else math.log(a)


def most_of(values: Iterable[T]) -> T:
    return functools.reduce(maximum, values)


def least_of(values: Iterable[T]) -> T:
    return functools.reduce(minimum, values)


def any_of(conditions: Iterable[Array]) -> Array:
    """The elementwise `or` of conditions. Those that are false everywhere are skipped, to avoid making arrays."""
    return functools.reduce(np.logical_or, filter(anywhere, conditions), False)


def ceil(a: Array) -> Array:
    return np.ceil(a) if type(a) is ndarray else float(math.ceil(a))


def anywhere(a: object) -> bool:
    if type(a) is ndarray:
        return a.size > 0 and bool(a.item(0) or np.count_nonzero(a))  # the first value mostly settles it
    return bool(a)
