"""One scenario's answer."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis import caveats
from gpumodel.analysis.scenario import RESULTS, Scenario
from gpumodel.analysis.uncertainty import range_ends
from gpumodel.analysis.what_if import Change, helpful_changes, sure_fit, tried
from gpumodel.core.arrays import Array
from gpumodel.core.step import BOTTLENECKS, Step
from gpumodel.errors import InputError
from gpumodel.heterogeneous.shares import Cards, cards_of, fewer_machines
from gpumodel.reports.notes import Note


def readable(results: dict[str, Array], bottleneck: str) -> dict[str, Any]:
    """Results as plain numbers, or as arrays of one shape, with the one called `bottleneck` in words."""
    if np.ndarray in map(type, results.values()):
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
    device_gib_low: Array
    device_gib_high: Array
    fits: Any

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.step = scenario, Step(scenario.step_inputs())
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

    def to_dict(self) -> dict[str, Any]:
        """The results by name. Unlike machines add `cards`."""
        results = {name: getattr(self, name) for name in RESULTS}
        unlike = self.scenario.cluster.machines and not self._is_grid
        return results | {"cards": [cards._asdict() for cards in self.cards]} if unlike else results

    def _one_point(self) -> None:
        if self._is_grid:
            raise InputError(
                "A setting is an array, and words describe one scenario. Give single values, or use sweep."
            )

    @functools.cached_property
    def cards(self) -> list[Cards]:
        """On unlike machines, each kind of card's share, waiting time and memory."""
        self._one_point()
        return cards_of(self.step)

    @functools.cached_property
    def without_slowest(self) -> Change | None:
        """On unlike machines, the best that can be had by leaving out the slowest cards or machines."""
        self._one_point()
        found = tried(self.scenario, self.step, fewer_machines(self.step))
        return max(found, key=lambda change: (change.step.fits, change.gain), default=None)

    @functools.cached_property
    def changes(self) -> list[Change]:
        """What would speed the job up, the fastest first, or what would make it fit."""
        self._one_point()
        return helpful_changes(self.scenario, self.step)

    @functools.cached_property
    def sure_fit(self) -> Change | None:
        """If the job may not fit, the least change that leaves room."""
        self._one_point()
        return sure_fit(self.scenario, self.step)

    @functools.cached_property
    def typed_notes(self) -> list[Note]:
        scenario, step = self.scenario, self.step
        return caveats.applying(scenario, step.inputs) if self._is_grid else caveats.notes_of(scenario, step)

    @functools.cached_property
    def verdict(self) -> str:
        """What limits the step, and the changes that would help most."""
        from gpumodel.analysis.estimate_text import verdict

        return verdict(self)

    @functools.cached_property
    def notes(self) -> list[str]:
        """What makes the range wide, what was assumed, and any warnings."""
        from gpumodel.jobs.job_text import job_notes

        return [*map(str, self.typed_notes), *job_notes(self.scenario)]

    def explain(self) -> str:
        """Each formula with its numbers put in."""
        from gpumodel.analysis.explain import explanation

        self._one_point()
        return explanation(self.step, self.to_dict())

    def _repr_html_(self) -> str | None:
        """In a notebook: the verdict, the time bar, the memory bar and the notes."""
        from gpumodel.analysis.answer_html import answer_html

        return None if self._is_grid else answer_html(self)

    def __repr__(self) -> str:
        from gpumodel.analysis.estimate_text import estimate_text

        return f"Estimate of {self.step_time_s.size} scenarios" if self._is_grid else estimate_text(self)
