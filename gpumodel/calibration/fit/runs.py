"""The last layers of the fit: what kernels and links leave open, from published runs of training and of inference."""

from __future__ import annotations

import dataclasses
from itertools import compress

import numpy as np
from scipy.special import expit

from gpumodel.analysis.uncertainty import rate_range
from gpumodel.calibration.fit.benchmarks import HostBus, fit_hosts
from gpumodel.calibration.fit.solver import UNSEEN, Unknowns, names_of, pinball, robust, solve
from gpumodel.calibration.published import (
    Folds,
    Row,
    by_row,
    family_of,
    grouped_weights,
    inference_runs,
    peak_runs,
    source_weights,
    timed_runs,
    training_runs,
)
from gpumodel.core.constants import Constants, Factors
from gpumodel.core.links import pcie_speed
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.heterogeneous.step import step_of
from gpumodel.vectorized.arrays import Array

# How hard each machine's own factors are pulled toward the default, and from where on that pull stops growing. It is
# weak where machines differ most. Code bases have a long slow tail, so the default is their median and not their mean
PULLS = {"speed": (0.4, 0.05), "host": (0.015, 1), "network": (0.06, 1)}
WRONG_FIT = 0.5  # calling a fit wrongly costs as much as a peak that is off several times over
FELT = 1.1  # a run implies its host's bandwidth only if half of the default's would slow it by this much


def _machines(row: Row, inputs: StepInputs) -> dict[str, str]:
    """What this run shares with others of its source: a code base, an unknown PCIe host, a TCP network."""
    links, machine = inputs.fabric, f"{row['source']} {row['gpu']}"
    unknown_host = links.on_pcie and not links.bus_bytes_per_s
    over_tcp = links.nodes > 1 and not links.rdma and not links.bus_bytes_per_s
    return {"speed": row["source"], "host": machine if unknown_host else "", "network": machine if over_tcp else ""}


def fit_training(constants: Constants, without: str | None) -> Constants:
    """During the fit each code base, host and network has a speed of its own, so that no constant must explain it.

    Those speeds are not kept. The hosts' join the benchmarked hosts, which together set the default host.
    """
    runs = timed_runs("training")
    weights = source_weights(runs.rows, without)
    shared = [_machines(row, inputs) for row, inputs in zip(runs.rows, runs.all_inputs, strict=True)]
    unknowns = []
    for kind, pull in PULLS.items():
        names = np.array([own[kind] for own in shared])
        unknowns.append(Unknowns(1.0 * (np.unique(names[names != ""])[:, None] == names), *pull))

    def residuals(trial: Constants, *logs: Array) -> Array:
        def rate(inputs: StepInputs, rows: Array) -> dict[str, Array]:
            speed, host, network = (np.exp(own[:, rows]) for own in logs)
            own = Factors(speed, memory_speed=speed, host_overhead=1 / speed, link_speed=host, network_speed=network)
            step = step_of(dataclasses.replace(inputs, factors=own), trial)
            return {"rate": step.samples_per_gpu / step.schedule.step_s}

        return robust(np.log(runs.batch.map(rate)["rate"] / runs.samples_per_s), weights)

    constants, (_, hosts, _) = solve(constants, names_of("training"), residuals, unknowns)

    def slowing(inputs: StepInputs, _: Array) -> dict[str, Array]:
        step = step_of(inputs, constants)
        return {"felt": step.scaled(comm_scale=2).step_s > FELT * step.schedule.step_s}

    implied, felt = {}, runs.batch.map(slowing)["felt"]
    for row, inputs, own, log in compress(zip(runs.rows, runs.all_inputs, shared, hosts, strict=True), felt):
        # A hand-written trainer may bring collectives of its own, so it says nothing about NCCL
        if own["host"] and inputs.fabric.nodes == 1 and not inputs.recipe.custom_cuda:
            speed = pcie_speed(inputs.fabric, constants, np.exp(log)).middle
            host = HostBus(family_of(row["source"]), inputs.fabric, speed)
            implied[own["host"], row["gpus_per_node"]] = host
    return fit_hosts(constants, list(implied.values()), without)


def fit_experts(constants: Constants, without: str | None) -> Constants:
    """The speed of grouped and fused experts, from current.csv. Those runs set no other constant but the ranges."""
    runs = timed_runs("current")
    weights = source_weights(runs.rows, without)

    def residuals(trial: Constants) -> Array:
        def rate(inputs: StepInputs, _: Array) -> dict[str, Array]:
            step = step_of(inputs, trial)
            return {"rate": step.samples_per_gpu / step.schedule.step_s}

        return robust(np.log(runs.batch.map(rate)["rate"] / runs.samples_per_s), weights)

    return solve(constants, names_of("experts"), residuals).constants


def fit_memory(constants: Constants, without: str | None) -> Constants:
    """To the reported peaks, and to whether each run fitted on its card."""
    runs = training_runs()
    known = ~np.isnan(runs.memory_gib)
    weights = source_weights(list(compress(runs.rows, known)), without)
    all_weights = grouped_weights(runs.rows, runs.out_of_memory, without)  # failures weigh as much as successes

    def residuals(trial: Constants) -> Array:
        found = runs.predicted_memory(lambda _: trial)
        wrong = expit(np.log(found["fullness"]) * np.where(runs.out_of_memory, -1, 1) / 0.02)  # a smooth 0 or 1
        peaks = robust(np.log(found["gib"] / runs.memory_gib)[:, known], weights)
        return np.hstack([peaks, WRONG_FIT * np.sqrt(all_weights) * wrong])

    return solve(constants, names_of("memory"), residuals).constants


# The 80% ranges, from the errors on runs whose source was left out of the fit.


def fit_ranges(constants: Constants, folds: Folds, without: str | None) -> Constants:
    return _fit_memory(_fit_time(constants, folds, without), folds, without)


def _fit_memory(constants: Constants, folds: Folds, without: str | None) -> Constants:
    runs, names = peak_runs(), names_of("memory ranges")
    weights, left_out = source_weights(runs.rows, without), by_row(runs.rows, folds)

    def residuals(trial: Constants) -> Array:
        spreads = {name: getattr(trial, name) for name in names}
        found = runs.predicted_memory(lambda rows: left_out(rows).replace(**spreads))
        return pinball(found["low"] / runs.memory_gib, found["high"] / runs.memory_gib, weights, UNSEEN / 2)

    return solve(constants, names, residuals).constants


def _fit_time(constants: Constants, folds: Folds, without: str | None) -> Constants:
    """The spreads of GPU time and of link time, carried through each run's schedule."""
    runs, names = timed_runs("training", "current"), names_of("ranges")
    left_out = by_row(runs.rows, folds)
    # One GPU, one node and several nodes: the range is to hold in each
    sizes = [(inputs.dims.gpus > 1, inputs.fabric.nodes > 1) for inputs in runs.all_inputs]
    weights = grouped_weights(runs.rows, sizes, without)

    middles: dict[int, Step] = {}  # for each group of rows. No spread changes the kernels' times or the estimate

    def residuals(trial: Constants) -> Array:
        def ends(inputs: StepInputs, rows: Array) -> dict[str, Array]:
            if rows[0] not in middles:
                middles[rows[0]] = step_of(inputs, left_out(rows))
            middle = middles[rows[0]]
            step = step_of(inputs, middle.constants.replace(**{name: getattr(trial, name) for name in names}))
            step.kernels, step.schedule = middle.kernels, middle.schedule
            rate = step.samples_per_gpu / step.schedule.step_s
            return dict(zip(("low", "high"), (rate * end for end in rate_range(step)), strict=True))

        low, high = (end / runs.samples_per_s for end in runs.batch.map(ends).values())
        return pinball(low, high, weights)

    return solve(constants, names, residuals, tolerance=1e-5).constants  # this loss is very flat near its least


# Inference's own constants and ranges, from inference.csv, on top of training's.


def fit_inference(constants: Constants, without: str | None) -> Constants:
    runs = inference_runs()
    timed = {phase: ~np.isnan(rates) for phase, rates in runs.tokens_per_s.items()}
    weights = {phase: source_weights(list(compress(runs.rows, timed[phase])), without) for phase in timed}

    def residuals(trial: Constants) -> Array:
        found = runs.predicted(lambda _: trial)
        ratios = {phase: found[f"{phase}_tokens_per_s"] / runs.tokens_per_s[phase] for phase in timed}
        return np.hstack([robust(np.log(ratios[phase][:, timed[phase]]), weights[phase]) for phase in timed])

    return solve(constants, names_of("inference"), residuals).constants


def fit_inference_ranges(constants: Constants, folds: Folds, without: str | None) -> Constants:
    runs = inference_runs()
    found = runs.predicted(by_row(runs.rows, folds))
    for phase, measured in runs.tokens_per_s.items():
        timed = ~np.isnan(measured)
        weights = source_weights(list(compress(runs.rows, timed)), without)
        ratios, name = (found[f"{phase}_tokens_per_s"] / measured)[timed], f"{phase}_spread"

        def residuals(trial: Constants, ratios: Array = ratios, name: str = name, weights: Array = weights) -> Array:
            return pinball(ratios / getattr(trial, name), ratios * getattr(trial, name), weights)

        constants = solve(constants, [name], residuals).constants
    return constants
