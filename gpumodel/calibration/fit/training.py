"""The last layers: what single kernels and links leave open, from training.csv."""

from __future__ import annotations

import dataclasses
from itertools import compress

import numpy as np
from scipy.special import expit

from gpumodel.calibration.fit.benchmarks import HostBus, fit_hosts
from gpumodel.calibration.fit.solver import Unknowns, names_of, robust, solve
from gpumodel.calibration.published import Row, family_of, grouped_weights, source_weights, timed_runs, training_runs
from gpumodel.core.arrays import Array
from gpumodel.core.constants import Constants, Factors
from gpumodel.core.links import pcie_speed
from gpumodel.core.step_inputs import StepInputs
from gpumodel.heterogeneous.step import step_of

# How hard each machine's own factors are pulled toward the default, and from where on that pull stops growing. It is
# weak where machines differ most. Code bases have a long slow tail, so the default is their median and not their mean
PULLS = {"speed": (0.4, 0.05), "host": (0.015, 1), "network": (0.06, 1)}
WRONG_FIT = 0.5  # calling a fit wrongly costs as much as a peak that is off several times over
FELT = 1.1  # a run implies its host's bandwidth only if half of the default's would slow it by this much


def _machines(row: Row, inputs: StepInputs) -> dict[str, str]:
    """What this run shares with others of its source: a code base, an unknown PCIe host, a TCP network."""
    links, machine = inputs.fabric, f"{row['source']} {row['gpu']}"
    unknown_host = max(1, links.nvlink_gpus) < links.gpus_per_node and not links.bus_bytes_per_s
    over_tcp = links.nodes > 1 and not links.rdma and not links.bus_bytes_per_s
    return {"speed": row["source"], "host": machine if unknown_host else "", "network": machine if over_tcp else ""}


def fit_training(constants: Constants, without: str | None) -> Constants:
    """During the fit each code base, host and network has a speed of its own, so that no constant must explain it.

    Those speeds are not kept. The hosts' join the benchmarked hosts, which together set the default host.
    """
    runs = timed_runs()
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
        return {"felt": step.scaled(link=2).step_s > FELT * step.schedule.step_s}

    implied, felt = {}, runs.batch.map(slowing)["felt"]
    for row, inputs, own, log in compress(zip(runs.rows, runs.all_inputs, shared, hosts, strict=True), felt):
        # A hand-written trainer may bring collectives of its own, so it says nothing about NCCL
        if own["host"] and inputs.fabric.nodes == 1 and not inputs.recipe.native:
            speed = pcie_speed(inputs.fabric, constants, np.exp(log)).middle
            host = HostBus(family_of(row["source"]), inputs.fabric, speed)
            implied[own["host"], row["gpus_per_node"]] = host
    return fit_hosts(constants, list(implied.values()), without)


def fit_experts(constants: Constants, without: str | None) -> Constants:
    """The speed of grouped and fused experts, from current.csv. Those runs set no other constant but its range."""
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
