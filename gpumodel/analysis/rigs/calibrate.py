"""Fit a rig's few physical factors to its own runs, pulled toward the default machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from gpumodel.analysis.batch import Batch
from gpumodel.arrays import Array
from gpumodel.hardware.rig import Factors
from gpumodel.timing.case import Case
from gpumodel.timing.constants import Constants, fitted
from gpumodel.timing.step import Step

Z80 = 1.2816  # standard deviations from the middle to an end of an 80% range
RUN_NOISE = 0.04  # how far one run strays for reasons that no factor describes, as a standard deviation of its log
SHARED = 0.5  # the correlation of arithmetic and memory speed: a slow code base tends to be slow at both
OTHER_JOBS = 0.1  # how far a factor differs between jobs on one rig, which no number of runs removes
_NAMES = [field.name for field in dataclasses.fields(Factors)]


def _prior(cases: Sequence[Case], k: Constants) -> Array:
    """The covariance of the factors' logs before any run is seen. Four rigs in five lie within these ratios."""
    fabrics = [case.fabric for case in cases]
    nvlink = all(fabric.nvlink_gpus >= fabric.gpus_per_node for fabric in fabrics)
    spreads = Factors(
        kernel_speed=1.15,
        memory_speed=1.25,
        host_overhead=k.launch_spread,
        link_speed=k.bus_slow if nvlink else (k.host_slow * k.host_fast) ** 0.5,
        network_speed=2.5,
        bus_speed=k.bus_slow,
        overlap=1.15,
    )
    deviations = np.log(dataclasses.astuple(spreads)) / Z80
    correlation = np.eye(len(_NAMES))
    correlation[0, 1] = correlation[1, 0] = SHARED
    return correlation * np.outer(deviations, deviations)


def _softened(deviations: Array, knee: float) -> Array:
    """Beyond `knee` deviations the pull stops growing: stray runs and very odd rigs both exist."""
    return np.sign(deviations) * knee * np.sqrt(2 * (np.hypot(1, deviations / knee) - 1))


def fit_factors(
    cases: Sequence[Case], step_times_s: Sequence[float], k: Constants | None = None
) -> tuple[Factors, Factors]:
    """The likeliest factors, and the share of each one's default range that the runs leave open."""
    from scipy.optimize import least_squares

    k = k or fitted()
    batch, prior = Batch(cases), _prior(cases, k)
    root = np.linalg.cholesky(prior)  # the search runs in units of the prior, where its pull is the point itself

    def misses(points: Array) -> Array:
        """For each point, each run's error in units of RUN_NOISE."""
        factors = Factors(*np.exp(root @ np.atleast_2d(points).T)[:, :, None])
        found = batch.map(lambda case, _: {"s": Step(dataclasses.replace(case, factors=factors), k).schedule.step_s})
        errors = np.log(found["s"] / np.array(step_times_s)) / RUN_NOISE
        return _softened(errors, 1.5)

    def residuals(point: Array) -> Array:
        return np.append(misses(point), _softened(point, 3))

    def slopes(point: Array) -> Array:
        around = misses(point + 1e-4 * np.eye(len(point) + 1, len(point), -1))
        return np.vstack(
            [(around[1:] - around[0]).T / 1e-4, np.diag((_softened(point + 1e-4, 3) - _softened(point, 3)) / 1e-4)]
        )

    # A launch floor or a hidden transfer has no slope until it shows, so the search also starts where they do
    starts = np.zeros((3, len(_NAMES)))
    starts[1, _NAMES.index("host_overhead")] = 3
    starts[2, [_NAMES.index("link_speed"), _NAMES.index("network_speed")]] = -2
    fits = [least_squares(residuals, start, slopes, bounds=(-12, 12), ftol=1e-5) for start in starts]
    best = min(fits, key=lambda fit: round(fit.cost, 2))
    jacobian = slopes(best.x)
    variances = np.diag(root @ np.linalg.inv(jacobian.T @ jacobian) @ root.T)
    left = np.sqrt(np.maximum(variances, OTHER_JOBS**2) / np.diag(prior))
    return Factors(*np.exp(root @ best.x).round(3).tolist()), Factors(*np.minimum(left, 1).round(2).tolist())
