"""Robust least squares on log ratios, within each constant's physical bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from gpumodel.core.constants import Constants
from gpumodel.inputs.constants import constant_rows
from gpumodel.vectorized.arrays import Array

ROBUST_SCALE = 0.1  # beyond a 10% miss, a row's pull stops growing
PULL = 0.08  # toward each constant's starting value, so that one without evidence stays there
BEYOND = 0.1  # the share of runs beyond each end of a range
# Leaving a source out tests the constants but not the formulas, which were chosen with every source in view. So ranges
# are fitted as if each run had a further error of about this size
UNSEEN = 0.07
_FURTHEST = 4  # from 0, for an unknown's log
_STEP = 1e-5


class Unknowns(NamedTuple):
    """Logs that groups of rows share, such as each machine's speed. They are fitted, but not kept as constants."""

    members: Array  # for each unknown and each row, whether the row has it. No row has two
    pull: float  # toward 0
    scale: float  # beyond which the pull stops growing. With a small one, their median is 0 and not their mean


class Solution(NamedTuple):
    constants: Constants
    logs: list[Array]  # of each kind of unknown, for each row


def names_of(layer: str) -> list[str]:
    return [row["name"] for row in constant_rows() if row["fitted_on"] == layer]


def starting_values() -> Constants:
    return Constants(**{row["name"]: float(row["start"]) for row in constant_rows()})


def robust(log_ratios: Array, weights: Array, scale: Array = ROBUST_SCALE) -> Array:
    """Residuals whose squares are the weighted soft-L1 loss."""
    return log_ratios * np.sqrt(2 * weights * scale / (np.hypot(scale, log_ratios) + scale))


def pinball(low: Array, high: Array, weights: Array, unseen: float = UNSEEN) -> Array:
    """Residuals whose squares are least when BEYOND of the runs lie beyond each end.

    `low` and `high` are the ends over the measurement. Rounding the loss off near zero blurs them by `unseen`.
    """
    beyond = np.log(np.hstack(np.broadcast_arrays(low, 1 / high)))
    return np.sqrt(np.tile(weights, 2) * (np.hypot(beyond, unseen) / 2 + (0.5 - BEYOND) * beyond))


def solve(
    constants: Constants,
    names: Sequence[str],
    residuals: Callable[..., Array],
    unknowns: Sequence[Unknowns] = (),
    tolerance: float = 1e-4,
) -> Solution:
    """Fit `names`. `residuals` gets constants, then each kind of unknown's logs for each row.

    It gets several trials at once, one above the other, so that one call gives the whole Jacobian.
    """
    rows = {row["name"]: row for row in constant_rows()}
    least, most, start = (
        np.log([max(1e-3, float(rows[name][end])) for name in names]) for end in ("least", "most", "start")
    )
    count, sizes = len(names), [len(kind.members) for kind in unknowns]
    pulls = np.repeat([PULL, *(kind.pull for kind in unknowns)], [count, *sizes])
    scales = np.repeat([_FURTHEST, *(kind.scale for kind in unknowns)], [count, *sizes])
    extra = np.zeros(sum(sizes))

    def pulled(point: Array) -> Array:
        return robust(point - np.append(start, extra), pulls**2, scales)

    def for_rows(point: Array) -> list[Array]:
        parts = np.split(point, np.cumsum([count, *sizes]))[1:-1]
        return [part @ kind.members for part, kind in zip(parts, unknowns, strict=True)]

    def at(point: Array, steps: Array) -> Array:
        """`steps` has a column for each constant, and one that moves all unknowns of a kind."""
        values = np.exp(point[:count] + steps[:, :count]).T[:, :, None]
        logs = (own + steps[:, [count + kind]] for kind, own in enumerate(for_rows(point)))
        found = residuals(constants.replace(**dict(zip(names, values, strict=True))), *logs)
        return np.broadcast_to(found, (len(steps), found.shape[-1]))

    def misses(point: Array) -> Array:
        found = at(point, np.zeros((1, count + len(unknowns))))[0]
        return np.append(found, pulled(point))

    def slopes(point: Array) -> Array:
        around = at(point, _STEP * np.eye(count + len(unknowns) + 1, count + len(unknowns), -1))
        change = (around[1:] - around[0]) / _STEP
        shared = (kind.members * own for kind, own in zip(unknowns, change[count:], strict=True))
        return np.vstack(
            [np.vstack([change[:count], *shared]).T, np.diag(pulled(point + _STEP) - pulled(point)) / _STEP]
        )

    first = np.clip(np.log([getattr(constants, name) for name in names]), least + 1e-6, most - 1e-6)
    bounds = np.append(least, extra - _FURTHEST), np.append(most, extra + _FURTHEST)
    fit = least_squares(misses, np.append(first, extra), slopes, bounds=bounds, ftol=tolerance)
    values = dict(zip(names, np.exp(fit.x[:count]).tolist(), strict=True))
    return Solution(constants.replace(**values), for_rows(fit.x))
