"""Fit a rig's few physical factors to its own runs, pulled toward the default machine.

A few runs leave many explanations open: a slow step may be the kernels' doing or the link's. So the fit does not pick
one. It tries a few thousand machines, weighs each by how usual it is and how well it matches the runs, and averages.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from gpumodel.analysis.batch import Batch
from gpumodel.core.arrays import Array
from gpumodel.core.constants import Constants, fitted
from gpumodel.core.factors import Factors
from gpumodel.core.step_inputs import StepInputs
from gpumodel.heterogeneous.step import step_of

TAILS = 4  # degrees of freedom of Student's t, for rigs and for runs: very odd rigs and stray runs both exist
END = 1.533  # where that distribution's 80% range ends
RUN_NOISE = 1.03  # four runs in five lie within this ratio of what their rig's true factors give
SHARED = 0.5  # the correlation of arithmetic and memory speed: a slow code base tends to be slow at both
OTHER_JOBS = 1.14  # how far a factor differs between jobs on one rig, which no number of runs removes
# No machine is further from the default than this, either way. A run that asks for more has some other fault
FURTHEST = Factors(5, 5, 5, 5, link_speed=200, network_speed=200, bus_speed=50, overlap=20)
_AT_ONCE = 50_000  # trials x runs in one call, to bound memory
_NAMES = [field.name for field in dataclasses.fields(Factors)]


def _spreads(all_inputs: Sequence[StepInputs], constants: Constants) -> Array:
    """Before any run is seen, four rigs in five have each factor within this ratio of 1."""
    nvlink = all(inputs.fabric.nvlink_gpus >= inputs.fabric.gpus_per_node for inputs in all_inputs)
    spreads = Factors(
        kernel_speed=1.15,
        attention_speed=1.3,
        memory_speed=1.25,
        host_overhead=constants.launch_spread,
        link_speed=constants.bus_slow if nvlink else (constants.host_slow * constants.host_fast) ** 0.5,
        network_speed=2.5,
        bus_speed=constants.bus_slow,
        overlap=1.15,
    )
    return np.array(dataclasses.astuple(spreads))


def _log_density(deviations: Array) -> Array:
    """Of each row of independent t deviations, up to a constant."""
    return -(TAILS + 1) / 2 * np.log1p(deviations**2 / TAILS).sum(axis=-1)


def t_quantile(share: Array) -> Array:
    """With 4 degrees of freedom, the inverse of the distribution function is the root of a cubic."""
    root = np.sqrt(4 * share * (1 - share))
    return np.sign(share - 0.5) * 2 * np.sqrt(np.cos(np.arccos(root) / 3) / root - 1)


@functools.cache
def _draws(count: int, size: int) -> Array:
    """Rows of t deviations. An even lattice, so that the same runs always give the same rig."""
    steps = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19][:size])
    half = t_quantile(np.arange(1, count // 2 + 1)[:, None] * steps % 1)
    return np.vstack([half, -half])


def _weighed(log_match: Callable[[Array], Array], size: int, runs: int) -> tuple[Array, Array]:
    """Trial machines and their weights, by importance sampling.

    The runs count a little more in each round, and each round draws its trials around the last one's, so that a narrow
    or distant answer is not missed.
    """
    count = 4096 if runs <= 30 else 1024  # many runs leave one explanation, which fewer trials can map
    draws, middle, root = _draws(count, size), np.zeros(size), 1.5 * np.eye(size)
    for share in [*np.geomspace(0.1 / runs, 1, 4 + int(np.log(runs))), 1]:
        trials = middle + draws @ root.T
        logs = _log_density(trials) + share * log_match(trials) - _log_density(draws)
        weights = np.exp(logs - logs.max())
        weights /= weights.sum()
        middle = weights @ trials
        scatter = (trials - middle).T * weights @ (trials - middle)
        root = np.linalg.cholesky(0.8 * scatter + 0.01 * root @ root.T)  # it shrinks at most tenfold in a round
    return trials, weights


def fit_factors(
    all_inputs: Sequence[StepInputs],
    step_times_s: Sequence[float],
    constants: Constants | None = None,
    prior: tuple[Factors, Factors] = (Factors(), Factors()),
) -> tuple[Factors, Factors]:
    """The factors, and the share of each one's default range that the runs leave open.

    `prior` is those two before the runs are seen: the default machine's, or a probe's.
    """
    constants = constants or fitted()
    start, open_before = (np.array(dataclasses.astuple(part)) for part in prior)
    batch = Batch(all_inputs)
    spreads, bounds = np.log(_spreads(all_inputs, constants)), np.log(dataclasses.astuple(FURTHEST))

    def errors(logs: Array) -> Array:
        """For each row of the factors' logs, the log of each run's modelled time over its measured one."""
        factors = Factors(*(start * np.exp(logs)).T[:, :, None])
        found = batch.map(
            lambda inputs, _: {"s": step_of(dataclasses.replace(inputs, factors=factors), constants).schedule.step_s}
        )
        return np.log(found["s"] / np.array(step_times_s))

    # A factor that no run feels stays as it was, and as uncertain
    felt = (errors(np.diag(bounds)) != errors(-np.diag(bounds))).any(axis=1)
    correlation = np.eye(len(_NAMES))
    pair = [_NAMES.index("kernel_speed"), _NAMES.index("memory_speed")]
    correlation[pair, pair[::-1]] = SHARED
    to_logs = ((open_before * spreads)[:, None] / END * np.linalg.cholesky(correlation))[:, felt].T

    def log_match(trials: Array) -> Array:
        logs = trials @ to_logs
        parts = np.array_split(logs.clip(-bounds, bounds), 1 + len(trials) * len(all_inputs) // _AT_ONCE)
        matches = np.hstack([_log_density(errors(part) * END / np.log(RUN_NOISE)) for part in parts])
        return np.where((np.abs(logs) <= bounds).all(axis=1), matches, -np.inf)

    trials, weights = _weighed(log_match, len(to_logs), len(all_inputs))
    logs = trials @ to_logs
    middle = weights @ logs
    reach = END * weights @ np.abs(logs - middle)  # the mean deviation of this t is 1
    uncertainty = np.minimum(open_before, np.where(felt, np.maximum(reach, np.log(OTHER_JOBS)) / spreads, 1))
    return Factors(*(start * np.exp(middle)).round(3).tolist()), Factors(*uncertainty.round(2).tolist())
