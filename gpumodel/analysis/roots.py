"""The one root finder. The model times an array about as quickly as a point, so it interpolates on a grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gpumodel.vectorized.arrays import Array

POINTS = 1500


def last_crossing(values: Array, margin: Array) -> float:
    """The value from which `margin` stays at 0 or above: 0 if it is never below, and infinity if it ends below."""
    margin = np.broadcast_to(margin, np.shape(values))
    below = np.flatnonzero(margin < 0)
    if below.size == 0:
        return 0.0
    if below[-1] == len(values) - 1:
        return math.inf
    around = slice(below[-1], below[-1] + 2)
    return float(np.interp(0, margin[around], values[around]))


def root(margin: Callable[[Array], Array], first: float, last: float, points: int = POINTS) -> float | None:
    """Where `margin`, a function of an array, changes sign between two positive values. None if it does not."""
    values = np.geomspace(first, last, points)
    margins = np.broadcast_to(margin(values), values.shape)
    found = last_crossing(values, margins if margins[-1] >= 0 else -margins)
    return found if 0 < found < math.inf else None


def refined(
    points: Sequence[float], outcome: Callable[[float], object], rounded: Callable[[float], float]
) -> list[float]:
    """For what cannot be timed as an array: `points`, with each gap halved while `outcome` differs across it."""

    def between(low: float, high: float) -> list[float]:
        middle = rounded(math.sqrt(low * high))
        if not low < middle < high or outcome(low) == outcome(high):
            return []
        return [*between(low, middle), middle, *between(middle, high)]

    return sorted([*points, *(value for pair in itertools.pairwise(points) for value in between(*pair))])
