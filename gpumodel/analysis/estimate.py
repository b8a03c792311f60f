"""One scenario's answer."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpumodel.analysis import caveats
from gpumodel.analysis.explain import PARTS, explanation
from gpumodel.analysis.scenario import RESULTS, ModelLike, RigLike, Scenario
from gpumodel.analysis.uncertainty import results_with_ranges
from gpumodel.analysis.verdict import verdict
from gpumodel.core.arrays import GB, GIB, Array, anywhere
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.core.timing.step import BOTTLENECKS, Step
from gpumodel.core.workload.training import Training
from gpumodel.reports.words import Report, count, duration, number


def readable(results: dict[str, Array], bottleneck: str) -> dict[str, Any]:
    """Results as plain numbers, or as arrays of one shape, with the one called `bottleneck` in words."""
    if any(isinstance(value, np.ndarray) for value in results.values()):
        arrays = dict(zip(results, np.broadcast_arrays(*results.values()), strict=True))
        return {**arrays, bottleneck: np.array(BOTTLENECKS)[arrays[bottleneck]]}
    numbers = {name: float(value) for name, value in results.items()}
    return {**numbers, bottleneck: BOTTLENECKS[int(numbers[bottleneck])], "fits": bool(numbers["fits"])}


class Estimate:
    """One optimizer step. Results are plain numbers, or arrays if a setting was one."""

    step_time_s: Array
    compute_s: Array
    memory_s: Array
    overhead_s: Array
    exposed_comm_s: Array
    bubble_s: Array
    comm_s: Array
    comm_bytes_per_gpu: Array
    bottleneck: Any
    tokens_per_s_per_gpu: Array
    tokens_per_s_per_gpu_low: Array
    tokens_per_s_per_gpu_high: Array
    samples_per_s_per_gpu: Array
    samples_per_s_per_gpu_low: Array
    samples_per_s_per_gpu_high: Array
    mfu: Array
    scaling_efficiency: Array
    allocated_gib: Array
    device_gib: Array
    fits: Any

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._step = scenario, Step(scenario.step_inputs())
        vars(self).update(readable(results_with_ranges(self._step), "bottleneck"))
        self._is_grid = isinstance(self.fits, np.ndarray)

    def to_dict(self) -> dict[str, Any]:
        """The results by name."""
        return {name: getattr(self, name) for name in RESULTS}

    def _one_point(self) -> dict[str, Any]:
        if self._is_grid:
            raise InputError(
                "A setting is an array, and words describe one scenario. Give single values, or use sweep."
            )
        return self.to_dict()

    @functools.cached_property
    def verdict(self) -> str:
        """What limits the step, and the changes that would help most."""
        return verdict(self._scenario, self._step, self._one_point())

    @functools.cached_property
    def notes(self) -> list[str]:
        """What makes the range wide, what was assumed, and any warnings."""
        scenario, step = self._scenario, self._step
        warnings = [text for applies, text in caveats.caveats(scenario, step.inputs) if anywhere(applies)]
        if self._is_grid:
            return warnings
        return [caveats.range_cause(step), *caveats.assumptions(scenario, step), *warnings]

    def explain(self) -> str:
        """Each formula with its numbers put in."""
        return Report(explanation(self._step, self._one_point()))

    def _repr_html_(self) -> str | None:
        """In a notebook: the verdict, the time bar, the memory bar and the notes."""
        from gpumodel.views.answer import answer_html

        return None if self._is_grid else answer_html(self)

    def __repr__(self) -> str:
        if self._is_grid:
            return f"Estimate of {self.step_time_s.size} scenarios"
        parts = ", ".join(
            f"{part[:-2].replace('_', ' ')} {duration(getattr(self, part))}" for part in PARTS if getattr(self, part)
        )
        capacity = number(self._step.inputs.device.capacity_bytes / GIB)
        memory = f"{number(self.device_gib)} of {capacity} GiB a GPU ({number(self.allocated_gib)} in tensors)"
        lines = [
            title(self._scenario),
            self.verdict,
            "",
            f"  throughput  {throughput(self)}, MFU {self.mfu:.0%}",
            f"  step        {duration(self.step_time_s)}: {parts}",
            f"  memory      {memory}: {'fits' if self.fits else 'DOES NOT FIT'}",
        ]
        if self.comm_s:
            sent = f"{number(self.comm_bytes_per_gpu / GB)} GB a GPU in {duration(self.comm_s)}"
            lines.append(f"  links       {sent}, scaling efficiency {self.scaling_efficiency:.0%}")
        return "\n".join([*lines, "", *self.notes])


def title(scenario: Scenario) -> str:
    """The scenario in one line."""
    cluster, run, model = scenario.cluster, scenario.training, scenario.model
    name = model.name or (f"A {count(model.params)} model" if model.params else f"A {model.family} model")
    nodes = f"{cluster.nodes} nodes of " if cluster.nodes > 1 else ""
    words = [run.strategy] if cluster.gpus > run.tp * run.pp else []
    words += [f"{name}={degree}" for name, degree in (("tp", run.tp), ("pp", run.pp)) if degree > 1]
    words += [scenario.precision, *([run.finetune] if run.finetune != "full" else [])]
    batch = f"micro_batch={run.micro_batch}, seq_len={scenario.seq_len}, grad_accum={run.grad_accum}"
    return f"{name} on {nodes}{cluster.gpus_per_node} x {cluster.gpu.name} ({', '.join(words)}, {batch})"


def throughput(answer: Estimate) -> str:
    """The rate with its range: in tokens for a text model, else in samples."""
    unit = answer._scenario.unit
    middle, low, high = (number(getattr(answer, f"{unit}_per_s_per_gpu{end}")) for end in ("", "_low", "_high"))
    return f"{middle} {unit}/s a GPU (80% range {low} to {high})"


def estimate(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    *,
    rig: RigLike = None,
    **settings: Any,
) -> Estimate:
    """Time one optimizer step.

    `model` is a preset, a size such as "8B", a config.json or a Model. Any setting may also be given by name, as in
    `estimate("gpt2", gpu="4090", micro_batch=8)`. `rig` is a Rig or the path of a rig.json.
    """
    return Estimate(Scenario.of(model, cluster, training, rig, **settings))
