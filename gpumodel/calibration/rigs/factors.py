"""Fit a rig's few physical factors to its own runs, pulled toward the default machine.

A few runs leave many explanations open: a slow step may be the kernels' doing or the link's. So the fit does not pick
one. It tries a few thousand machines, weighs each by how usual it is and how well it matches the runs, and averages.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import statistics
import warnings
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from gpumodel.analysis.predict import Batch
from gpumodel.analysis.scenario import Scenario
from gpumodel.calibration.rigs.hardware import modelled_speed
from gpumodel.calibration.rigs.probe_reading import probed
from gpumodel.calibration.rigs.rig_file import read_rig, rig_from_dict, rig_text
from gpumodel.calibration.rigs.runs import Cells, Run, runs_on
from gpumodel.core.constants import Constants, Factors
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.rig import Rig
from gpumodel.readers.saved import rounded
from gpumodel.vectorized.arrays import GB, Array

RigLike = Rig | str | os.PathLike[str] | None

TAILS = 4  # degrees of freedom of Student's t, for rigs and for runs: very odd rigs and stray runs both exist
END = 1.533  # where that distribution's 80% range ends
RUN_NOISE = 1.03  # four runs in five lie within this ratio of what their rig's true factors give
SHARED = 0.5  # the correlation of arithmetic and memory speed: a slow code base tends to be slow at both
OTHER_JOBS = 1.14  # how far a factor differs between jobs on one rig, which no number of runs removes
# No machine is further from the default than this, either way. A run that asks for more has some other fault
FURTHEST = Factors(5, 5, 5, 5, link_speed=200, network_speed=200, bus_speed=50, overlap=20)
POOR_FIT = 0.2  # a median error above this, on the very runs that were fitted, keeps the default ranges
NO_FIT = 1.0  # and above this, the default factors too
_REFERENCE_JOBS: tuple[Cells, ...] = (  # their times move with most changes to the model's formulas
    {"model": "gpt2", "gpu": "4090", "gpus_per_node": 4, "kernels": "compiled"},
    {"model": "gpt2", "gpu": "4090", "gpus_per_node": 8, "cpu": "2x EPYC Rome"},
    {"model": "llama-3-8b", "gpu": "4090", "finetune": "qlora", "checkpointing": "full", "framework": "hf-trainer"},
    {"model": "llama-3-8b", "gpu": "H100 SXM", "gpus_per_node": 8, "nodes": 2, "strategy": "fsdp", "offload": "both"},
)
UNCERTAIN = 0.8  # a factor that keeps this much of its default range was not determined
_AT_ONCE = 50_000  # trials x runs in one call, to bound memory
_NAMES = [field.name for field in dataclasses.fields(Factors)]


def _spreads(all_inputs: Sequence[StepInputs], constants: Constants) -> Array:
    """Before any run is seen, four rigs in five have each factor within this ratio of 1."""
    nvlink = all(inputs.fabric.nvlink_gpus >= inputs.fabric.gpus_per_node for inputs in all_inputs)
    spreads = Factors(
        kernel_speed=1.15,
        attention_speed=1.3,
        memory_speed=1.4,
        host_overhead=1.4,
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
        weights = np.minimum(weights, weights.mean() * count**0.5)  # so that one far trial cannot decide the average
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
    # The average of machines that each match the runs need not match them, so its size is fitted once more
    averages = np.linspace(0.7, 1.3, 61)[:, None] * (weights @ trials)
    middle = averages[np.argmax(_log_density(averages) + log_match(averages))] @ to_logs
    reach = END * weights @ np.abs((trials - weights @ trials) @ to_logs)  # the mean deviation of this t is 1
    uncertainty = np.minimum(open_before, np.where(felt, np.maximum(reach, np.log(OTHER_JOBS)) / spreads, 1))
    return Factors(*(start * np.exp(middle)).round(3).tolist()), Factors(*uncertainty.round(2).tolist())


def with_factors(rig: Rig, runs: Sequence[Run]) -> Rig:
    """The rig with the factors that its readings give: first a probe's, then those of its `runs`."""
    factors, doubts = probed(rig)
    rig = dataclasses.replace(rig, factors=factors, doubts=doubts)
    rig = _with_node_link(_fitted_to(rig, runs) if runs else rig)
    if rig.factors == rig.doubts == Factors() and not runs:
        return rig
    return dataclasses.replace(rig, fitted_factors=rig.factors, fitted_with=_fingerprint(rig))


def _fitted_to(rig: Rig, runs: Sequence[Run]) -> Rig:
    """Factors that are not plausible get a warning, and keep the default ranges."""
    # A table that has grown and is given again repeats its earlier runs. They count once
    runs = list({repr((one.model, one.cluster, one.training, s)): Run(row, one, s) for row, one, s in runs}.values())
    all_inputs, times = [run.scenario.step_inputs() for run in runs], [run.step_time_s for run in runs]
    factors, doubts = fit_factors(all_inputs, times, prior=(rig.factors, rig.doubts))
    fit = dataclasses.replace(rig, factors=factors, doubts=doubts)
    ratios = [run.modelled_s(fit) / run.step_time_s for run in runs]
    error = statistics.median(max(ratio, 1 / ratio) for ratio in ratios) - 1
    if error > NO_FIT:
        factors, problem = rig.factors, "No plausible machine matches the runs, so they are not used."
    elif error > POOR_FIT:
        problem = f"The factors leave {error:.0%} of error on the runs, so the ranges stay wide."
    elif factors.odd():
        problem = f"{factors.odd()} is far from 1, so the ranges stay wide."
    else:
        return fit
    warning = f"{problem} Check the runs' settings and units, or ask `gpumodel diagnose` about one."
    return dataclasses.replace(rig, factors=factors, doubts=Factors(), warnings=(*rig.warnings, warning))


def _with_node_link(rig: Rig) -> Rig:
    """Where bus_gb_s crosses the network, groups inside a node use the modelled link: scale that to its own test."""
    inside = [bus for bus in rig.smaller_buses if bus.nodes == 1]
    if rig.bus_nodes == 1 or not inside or "gpu" not in rig.settings or rig.doubts.link_speed < UNCERTAIN:
        return rig
    bus = max(inside)
    modelled = modelled_speed(rig.settings, bus.gpus_per_node)
    speed = rounded(rig.factors.bus_speed * bus.bus_gb_s * GB / modelled.middle, 3)
    left_open = math.log(fitted().bus_slow) / math.log(modelled.middle / modelled.low)
    return dataclasses.replace(
        rig,
        factors=dataclasses.replace(rig.factors, link_speed=speed),
        doubts=dataclasses.replace(rig.doubts, link_speed=min(1.0, round(left_open, 2))),
    )


def with_edits(rig: Rig, earlier: Rig) -> Rig:
    """The rig with each factor that the user set in an `earlier` one, and that factor's range."""
    names = earlier.edited_factors()
    return dataclasses.replace(
        rig,
        factors=dataclasses.replace(rig.factors, **{name: getattr(earlier.factors, name) for name in names}),
        doubts=dataclasses.replace(rig.doubts, **{name: getattr(earlier.doubts, name) for name in names}),
    )


@functools.cache
def _model_figures() -> str:
    steps = (step_of(Scenario.of(**job).step_inputs()) for job in _REFERENCE_JOBS)
    return " ".join(f"{figure:.4g}" for figure in (*vars(fitted()).values(), *(one.schedule.step_s for one in steps)))


def _fingerprint(rig: Rig) -> str:
    """Stands for all that factors are relative to: the constants, a few jobs' times, and the rig's modelled link."""
    gpus = rig.settings.get("gpus_per_node", 1)
    link = modelled_speed(rig.settings, gpus).middle if gpus > 1 and "gpu" in rig.settings else 0
    return f"{zlib.crc32(f'{_model_figures()} {link:.4g}'.encode()):08x}"


def as_rig(rig: RigLike) -> Rig | None:
    """The rig that a public function was given, read and brought up to date."""
    return None if rig is None else up_to_date(rig if isinstance(rig, Rig) else read_rig(rig))


def up_to_date(rig: Rig) -> Rig:
    """Factors that were fitted against another model or another host are fitted again, to the rig's own readings."""
    if rig.fitted_factors is None or not rig.readings or rig.fitted_with == _fingerprint(rig):
        return rig
    return _refitted(rig_text(rig))


@functools.lru_cache(maxsize=8)
def _refitted(text: str) -> Rig:
    old = rig_from_dict(json.loads(text))
    try:
        new = with_edits(with_factors(old, runs_on(old, old.readings)), old)
    except InputError as refusal:
        warnings.warn(f"The rig's factors are out of date, and could not be fitted again. {refusal}", stacklevel=1)
        return old
    if new.factors != old.factors:
        warnings.warn(
            "The rig's factors were fitted by another version of gpumodel, or for another host, so they were fitted "
            "again. `gpumodel rig rig.json --out rig.json` saves them.",
            stacklevel=1,
        )
    return dataclasses.replace(new, warnings=tuple(dict.fromkeys(new.warnings)))
