"""One scenario's results and advice. answer_text.py puts them into words."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis import caveats
from gpumodel.analysis.host_advice import OtherHost, other_hosts
from gpumodel.analysis.scenario import DAYS, RESULTS, Scenario
from gpumodel.analysis.uncertainty import range_ends
from gpumodel.analysis.what_if import Change, helpful_changes, sure_fit, tried
from gpumodel.core.step import BOTTLENECKS
from gpumodel.errors import InputError
from gpumodel.heterogeneous.shares import Cards, cards_of, fewer_machines
from gpumodel.heterogeneous.step import step_of
from gpumodel.reports.notes import Note
from gpumodel.vectorized.arrays import Array


def readable(results: dict[str, Array], bottleneck: str) -> dict[str, Any]:
    """Results as plain numbers, or as arrays of one shape, with the one called `bottleneck` in words."""
    if np.ndarray in map(type, results.values()):
        arrays = dict(zip(results, np.broadcast_arrays(*results.values()), strict=True))
        return {**arrays, bottleneck: np.array(BOTTLENECKS)[arrays[bottleneck]]}
    numbers = {name: float(value) for name, value in results.items()}
    return {**numbers, bottleneck: BOTTLENECKS[int(numbers[bottleneck])], "fits": bool(numbers["fits"])}


class Answer:
    """The results of one optimizer step: plain numbers, or arrays if a setting was one. `Estimate` displays them."""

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
    device_gib_low: Array
    device_gib_high: Array
    fits: Any

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.step = scenario, step_of(scenario.step_inputs())
        vars(self).update(readable(self.step.results(), "bottleneck"))
        self._is_grid = isinstance(self.fits, np.ndarray)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """The ranges take five more passes through the schedule, so they wait until one is read."""
            if name not in RESULTS:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            for end, value in range_ends(self.step, vars(self)).items():
                vars(self)[end] = np.broadcast_to(value, self.fits.shape) if self._is_grid else float(value)
            return vars(self)[name]

    @property
    def days(self) -> Array:
        """How long it takes to train on `tokens`. None if they were not given."""
        return self.scenario.days(self.tokens_per_s_per_gpu)

    @property
    def days_low(self) -> Array:
        return self.scenario.days(self.tokens_per_s_per_gpu_high)

    @property
    def days_high(self) -> Array:
        return self.scenario.days(self.tokens_per_s_per_gpu_low)

    def to_dict(self) -> dict[str, Any]:
        """The results by name. `tokens` adds the days, a global batch how it is made up, and mixed GPUs `cards`."""
        scenario = self.scenario
        results = {name: getattr(self, name) for name in RESULTS}
        if scenario.tokens is not None:
            results |= {name: getattr(self, name) for name in DAYS}
        if scenario.global_batch_tokens is not None:
            results |= scenario.batch_figures()
        if scenario.cluster.machines and not self._is_grid:
            results["cards"] = [cards._asdict() for cards in self.cards]
        return results

    def _one_point(self) -> None:
        if self._is_grid:
            raise InputError(
                "A setting is an array, and words describe one scenario. Give single values, or use sweep."
            )

    @functools.cached_property
    def cards(self) -> list[Cards]:
        """On mixed GPUs, each kind of card's share, waiting time and memory."""
        self._one_point()
        return cards_of(self.step)

    @functools.cached_property
    def without_slowest(self) -> Change | None:
        """On mixed GPUs, the best that can be had by leaving out the slowest cards or nodes."""
        self._one_point()
        found = tried(self.scenario, self.step, fewer_machines(self.step))
        return max(found, key=lambda change: (change.step.fits, change.gain), default=None)

    @functools.cached_property
    def changes(self) -> list[Change]:
        """What would speed the job up, the fastest first, or what would make it fit."""
        self._one_point()
        return helpful_changes(self.scenario, self.step)

    @functools.cached_property
    def other_hosts(self) -> list[OtherHost]:
        """The same job on typical machines, if its speed depends on a machine that was not named."""
        self._one_point()
        return other_hosts(self.scenario, self.step)

    @functools.cached_property
    def sure_fit(self) -> Change | None:
        """If the job may not fit, the least change that leaves room."""
        self._one_point()
        return sure_fit(self.scenario, self.step)

    @functools.cached_property
    def typed_notes(self) -> list[Note]:
        scenario, step = self.scenario, self.step
        return caveats.applying(scenario, step.inputs) if self._is_grid else caveats.notes_of(scenario, step)
