"""A search's candidates as plans: their order, the one to recommend, and those that are worth a word beside it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import RATIO_SPREAD, may_not_fit, surely_faster
from gpumodel.analysis.what_if import Change, fit_remedies
from gpumodel.core.arrays import GIB, Array
from gpumodel.core.memory import offloaded_bytes
from gpumodel.errors import InputError
from gpumodel.planning.search import NEAR, POINT, SEARCHED, Search, effort

SPLIT_GAIN = 1.4  # a judgement of what tp or pp must gain over plain DDP or FSDP


def tokens_per_sample(scenario: Scenario) -> float:
    """On average, and for DPO in both answers of a pair."""
    recipe = scenario.unchecked_inputs().recipe
    tokens = float(recipe.tokens / recipe.micro_batch)
    return int(tokens) if tokens.is_integer() else tokens


class Plan(Estimate):
    """One way to run the job: an estimate, with the settings that give it."""

    def __init__(self, scenario: Scenario, choices: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        super().__init__(scenario.replace(**choices))
        run = self.scenario.training
        self.choices = {name: getattr(run, name) for name in (*SEARCHED, *choices)}
        self.settings = {**fixed, **self.choices}
        self.unit = scenario.unit
        self.needed_gib = float(self.step.memory.needed_bytes / GIB)  # device_gib less PyTorch's cache
        self.surely_fits = bool(self.fits and not may_not_fit(self.step))
        self.global_batch_samples = int(self.scenario.global_batch)

    @functools.cached_property
    def global_batch_tokens(self) -> float:
        return self.global_batch_samples * tokens_per_sample(self.scenario)

    @functools.cached_property
    def host_memory_gib(self) -> float:
        """The RAM that offloading takes in each node."""
        return float(offloaded_bytes(self.step.inputs) / GIB)

    def to_dict(self) -> dict[str, Any]:
        """The settings and the results by name."""
        own = ("global_batch_tokens", "global_batch_samples", "needed_gib", "host_memory_gib", "surely_fits")
        return {**self.settings, **{name: getattr(self, name) for name in own}, **super().to_dict()}

    def launch_settings(self) -> str:
        """The PyTorch code, Trainer arguments or DeepSpeed JSON that runs this plan."""
        from gpumodel.planning.launch import launch_settings
        from gpumodel.reports.words import Report

        return Report(launch_settings(self.scenario))


def _worth_it(plan: Plan, plain: Plan) -> bool:
    """Other code must be surely faster, and by enough to repay setting it up: most of all a model split by hand."""
    least_gain = SPLIT_GAIN if plan.scenario.dims.model_parallel > 1 else RATIO_SPREAD
    gain = plan.samples_per_s_per_gpu / plain.samples_per_s_per_gpu
    return bool(gain > least_gain) and surely_faster(plan.step, plain.step)


class Ranking:
    """Candidates stay rows of an array, fastest first. A row becomes a Plan only when it is read."""

    def __init__(self, search: Search, fixed: Mapping[str, Any], exact: bool) -> None:
        self.search, self.fixed, self.exact = search, fixed, exact
        self._plans: dict[bytes, Plan] = {}
        self._mixes, self._all = search.candidates()
        if not search.free & {"micro_batch", "grad_accum"}:
            over = self._all["samples"] / search.samples
            self._all = self._all[(over >= 1) & (over <= NEAR)]
            if not len(self._all):
                run = search.scenario.training
                raise InputError(
                    f"grad_accum: {run.grad_accum} with micro_batch={run.micro_batch} cannot make a global batch of "
                    f"{search.samples:,.0f} samples on these GPUs. Leave one of the two out, or change the batch."
                )
        self._fitting = self._all[self._all["fits"]]
        self._on_target = self._near_batch(self._fitting)

    def _near_batch(self, rows: Array) -> Array:
        """Those that meet the batch exactly; else those near it; else those that exceed it least."""
        least, wanted = rows["samples"].min() if len(rows) else 0, self.search.samples
        return rows[rows["samples"] <= (least if self.exact and least == wanted else max(least, NEAR * wanted))]

    def plan(self, row: Array) -> Plan:
        if (key := row.tobytes()) not in self._plans:
            choices = {**self._mixes[row["mix"]], **{name: int(row[name]) for name in POINT}}
            self._plans[key] = Plan(self.search.scenario, choices, self.fixed)
        return self._plans[key]

    @functools.cached_property
    def listed(self) -> Array:
        """Each kind of plan once, at its fastest split of the batch, balance and offload."""
        rows, kinds = self._on_target, dict[tuple[Any, ...], int]()
        kind = np.array(
            [
                kinds.setdefault((*(mix | {"offload": None, "balance": None}).values(),), len(kinds))
                for mix in self._mixes
            ]
        )
        columns = (kind[rows["mix"]], rows["tp"], rows["pp"])
        keys = np.ravel_multi_index(columns, [column.max(initial=0) + 1 for column in columns])
        return rows[np.sort(np.unique(keys, return_index=True)[1])]

    def _safest(self, rows: Array) -> Array:
        """Those that surely fit; else those that need about the least memory."""
        if rows["surely_fits"].any() or not len(rows):
            return rows[rows["surely_fits"]]
        return rows[rows["needed_gib"] <= NEAR * rows["needed_gib"].min()]

    def _choice(self, rows: Array) -> Plan | None:
        """Of the safest: plain DDP or FSDP, unless others are worth it. Then the simplest that is about as fast."""
        safe = self._safest(rows)
        efforts, fastest = np.unique(safe["effort"], return_index=True)
        rivals = [self.plan(safe[index]) for index in fastest]
        if 0 in efforts:
            rivals = [rival for rival in rivals if _worth_it(rival, rivals[0])] or rivals[:1]
        top = max((rival.samples_per_s_per_gpu for rival in rivals), default=0)
        return next((rival for rival in rivals if rival.samples_per_s_per_gpu * RATIO_SPREAD >= top), None)

    @functools.cached_property
    def recommended(self) -> Plan | None:
        return self._choice(self._on_target)

    @property
    def plain(self) -> Plan | None:
        """What would be recommended if only plain DDP or FSDP would do."""
        return self._choice(self._on_target[self._on_target["effort"] == 0])

    @property
    def fastest_safe(self) -> Plan | None:
        """The fastest plan that surely fits."""
        return next(map(self.plan, self._on_target[self._on_target["surely_fits"]]), None)

    @property
    def too_large(self) -> Plan | None:
        """Of the plans that would be surely faster if they fitted, the one that needs least memory."""
        best, rows = self.recommended, self._near_batch(self._all)
        if best is None:
            return None
        rows = rows[~rows["fits"] & (rows["effort"] <= effort(best.scenario))]
        rows = rows[rows["samples_per_s_per_gpu"] > NEAR * best.samples_per_s_per_gpu]
        found = self.plan(rows[rows["needed_gib"].argmin()]) if len(rows) else None
        return found if found and surely_faster(found.step, best.step) else None

    @property
    def at_better_batch(self) -> Plan | None:
        """A simpler or surely faster plan, whose batch is up to twice as large and divides better among the GPUs."""
        best, other = (
            self.recommended,
            self._choice(self._fitting[self._fitting["samples"] <= 2 * self.search.samples]),
        )
        if best is None or other is None or other.global_batch_samples == best.global_batch_samples:
            return None
        simpler = effort(other.scenario) < effort(best.scenario)
        return other if simpler or surely_faster(other.step, best.step) else None

    @functools.cached_property
    def closest(self) -> Plan:
        """The plan that needs least memory."""
        return self.plan(self._all[self._all["needed_gib"].argmin()])

    @functools.cached_property
    def remedies(self) -> list[Change]:
        """What would make it fit, from the least split of the model: splitting rules out LoRA and offloading."""
        rows = self._all[np.lexsort((self._all["needed_gib"], self._all["pp"], self._all["tp"]))]
        start = self.plan(rows[0])
        return fit_remedies(start.scenario, start.step)
