"""Robust least squares on log ratios, within each constant's physical bounds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from gpumodel.calibration.measurements import Row, family_of
from gpumodel.core.arrays import Array
from gpumodel.core.timing.constants import Constants, constant_rows

ROBUST_SCALE = 0.1  # beyond a 10% miss, a row's pull stops growing
PULL = 0.08  # toward each constant's starting value, so that one without evidence stays there
SMALL_SOURCE = 3  # a source of this many rows has half the weight of a large one
_STEP = 1e-5


class Solution(NamedTuple):
    constants: Constants
    extras: Array
    extra_deviations: Array


def names_of(layer: str) -> list[str]:
    return [row["name"] for row in constant_rows() if row["fitted_on"] == layer]


def starting_values() -> Constants:
    return Constants(**{row["name"]: float(row["start"]) for row in constant_rows()})


def source_weights(rows: Sequence[Row], without: str | None = None) -> Array:
    """Each family of sources weighs about the same, however many rows it has. The family `without` weighs nothing."""
    families = [family_of(row["source"]) for row in rows]
    sizes = Counter(families)
    return np.array([(family != without) / (sizes[family] + SMALL_SOURCE) for family in families])


def robust(log_ratios: Array, weights: Array, scale: float = ROBUST_SCALE) -> Array:
    """Residuals whose squares are the weighted soft-L1 loss."""
    return np.sign(log_ratios) * np.sqrt(2 * weights * scale * (np.hypot(scale, log_ratios) - scale))


def solve(
    constants: Constants, names: Sequence[str], residuals: Callable[[Constants, Array], Array], extras: int = 0
) -> Solution:
    """Fit `names`, and `extras` further unknowns that are not kept as constants.

    `residuals` gets each unknown as a column, so that one call gives the whole Jacobian.
    """
    rows = {row["name"]: row for row in constant_rows()}
    least, most, start = (
        np.log([max(1e-3, float(rows[name][end])) for name in names]) for end in ("least", "most", "start")
    )
    count = len(names)

    def at(points: Array) -> Array:
        trial = constants.replace(**dict(zip(names, np.exp(points[:, :count].T)[:, :, None], strict=True)))
        found = residuals(trial, points[:, count:])
        found = np.broadcast_to(found, (len(points), found.shape[-1]))
        return np.hstack([found, PULL * (points[:, :count] - start)])

    def slopes(point: Array) -> Array:
        around = at(point + _STEP * np.eye(len(point) + 1, len(point), -1))
        return (around[1:] - around[0]).T / _STEP

    def misses(point: Array) -> Array:
        return at(point[None])[0]

    first = np.append(
        np.clip(np.log([getattr(constants, name) for name in names]), least + 1e-6, most - 1e-6), np.zeros(extras)
    )
    bounds = np.append(least, np.full(extras, -4)), np.append(most, np.full(extras, 4))
    fit = least_squares(misses, first, slopes, bounds=bounds, ftol=1e-7)
    jacobian = slopes(fit.x)
    deviations = np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian)))
    values = dict(zip(names, np.exp(fit.x[:count]).tolist(), strict=True))
    return Solution(constants.replace(**values), fit.x[count:], deviations[count:])
