"""Which is faster: the order of a search's plans, the one to recommend, and a lead in words."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import (
    LEAST_LEAD,
    RATIO_SPREAD,
    cluster_rate,
    lead_margin,
    may_not_fit,
    shifts,
    surely_faster,
)
from gpumodel.analysis.what_if import Change, fit_remedies
from gpumodel.core.memory import offloaded_bytes
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.jobs.edits import brought_along
from gpumodel.planning.launch import launch_settings
from gpumodel.planning.search import NEAR, POINT, SEARCHED, Mix, Search, effort
from gpumodel.reports.words import Report, listed
from gpumodel.vectorized.arrays import GIB, Array

CLOSE_CALL = 1.1  # a smaller lead is too close to call, unless it is sure
_SAME_KIND = ("offload", "loss", "balance")  # plans that differ only in these are listed once


def as_fast(ratio: float) -> str:
    """One speed over another: 35% faster, 3.6 times as fast, 80% as fast."""
    if 1 / LEAST_LEAD < ratio < LEAST_LEAD:
        return "about as fast"
    if ratio < 1:
        return f"{ratio:.0%} as fast"
    return f"{ratio:.1f} times as fast" if ratio >= 1.5 else f"{ratio - 1:.0%} faster"


def lead_words(first: Estimate, second: Estimate, names: tuple[str, str]) -> tuple[str, str]:
    """Which of two estimates is likely to be faster, on all its GPUs together, and by how much.

    The second sentence says what is unknown, and is empty if the lead is sure. Names are used as they are given.
    """
    pairs = sorted(zip((first, second), names, strict=True), key=lambda pair: -cluster_rate(pair[0].step))
    (leader, winner), (other, loser) = pairs
    ratio = float(cluster_rate(leader.step) / cluster_rate(other.step))
    if ratio < LEAST_LEAD:
        return f"Too close to call: {names[0]} is about as fast as {names[1]}.", ""
    lead = f"{as_fast(ratio)} {'as' if ratio >= 1.5 else 'than'} {loser}"
    if surely_faster(leader.step, other.step):
        return f"{winner} is {lead}.", ""
    at_worst = ratio / lead_margin(leader.step, other.step)
    risks = {winner: (leader, shifts(leader.step).link_slow), loser: (other, -shifts(other.step).link_fast)}
    doubted = {name: answer.scenario.cluster for name, (answer, risk) in risks.items() if risk > math.log(CLOSE_CALL)}
    link = "network bandwidth" if any(one.nodes > 1 for one in doubted.values()) else "bandwidth between the GPUs"
    unknown = f"the real {link} of {listed(doubted)}" if doubted else "how well the code uses each"
    doubt = f"It could instead be {at_worst:.0%} as fast, depending on {unknown}."
    return f"{'Too close to call: ' if ratio < CLOSE_CALL else ''}{winner} is probably {lead}.", doubt


class Plan(Estimate):
    """One way to run the job: an estimate, with the settings that give it."""

    def __init__(self, scenario: Scenario, choices: Mapping[str, Any], fixed: Mapping[str, Any], by_hand: bool) -> None:
        super().__init__(scenario.replace(**choices))
        run = self.scenario.training
        self.choices = {name: getattr(run, name) for name in (*SEARCHED, *choices)}
        settings = {**fixed, **brought_along(scenario, choices), **self.choices}
        self.settings = {name: value for name, value in settings.items() if value is not None}
        self.unit = scenario.unit
        self.needs_custom_code = by_hand  # the user must split the model
        self.needed_gib = float(self.step.memory.needed_bytes / GIB)  # device_gib less PyTorch's cache
        self.surely_fits = bool(self.fits and not may_not_fit(self.step))
        self.global_batch_samples = int(self.scenario.global_batch)

    @functools.cached_property
    def global_batch_tokens(self) -> float:
        return self.global_batch_samples * self.scenario.tokens_per_sample

    @functools.cached_property
    def host_memory_gib(self) -> float:
        """The RAM that offloading takes in each node."""
        return float(offloaded_bytes(self.step.inputs) / GIB)

    def speed_over(self, other: Plan) -> float:
        return float(self.samples_per_s_per_gpu / other.samples_per_s_per_gpu)

    def gain_from_casts(self, other: Plan) -> float:
        """How much of a lead comes from holding 16-bit weights, as DeepSpeed and FSDP do, where `other` has autocast.

        The casts are counted from PyTorch's kernels, but no published run times one job both ways.
        """
        inputs = other.step.inputs
        asked_for = self.scenario.precision != other.scenario.precision
        if asked_for or self.step.inputs.recipe.autocast or not inputs.recipe.autocast:
            return 1.0
        recipe = dataclasses.replace(inputs.recipe, autocast=False, casts_adapters=False)
        return float(cluster_rate(step_of(dataclasses.replace(inputs, recipe=recipe))) / cluster_rate(other.step))

    def to_dict(self) -> dict[str, Any]:
        """The settings and the results by name."""
        own = ("global_batch_tokens", "global_batch_samples", "needed_gib", "host_memory_gib", "surely_fits")
        results = {name: getattr(self, name) for name in (*own, "needs_custom_code")}
        return {**self.settings, **results, **super().to_dict()}

    def launch_settings(self) -> str:
        """The PyTorch code, Trainer arguments or DeepSpeed JSON that runs this plan."""
        return Report(launch_settings(self.scenario))


@dataclasses.dataclass
class Ranking:
    """Candidates stay rows of an array, fastest first. A row becomes a Plan only when it is read."""

    search: Search
    fixed: Mapping[str, Any]  # the settings that all plans share
    by_hand: frozenset[str]  # the degrees of parallelism for which the user would have to write code
    exact: bool  # prefer plans that meet the global batch exactly
    batch_assumed: bool
    by_speed: bool  # recommend the fastest plan, however much it takes to set up

    def __post_init__(self) -> None:
        self._plans: dict[bytes, Plan] = {}
        self._mixes, self.rows = self.search.candidates()
        if not self.search.free & {"micro_batch", "grad_accum"}:
            over = self.rows["samples"] / self.search.samples
            self.rows = self.rows[(over >= 1) & (over <= NEAR)]
            if not len(self.rows):
                run = self.search.scenario.training
                raise InputError(
                    f"grad_accum: {run.grad_accum} with micro_batch={run.micro_batch} cannot make a global batch of "
                    f"{self.search.samples:,.0f} samples on these GPUs. Leave one of the two out, or change the batch."
                )
        self._fitting = self.rows[self.rows["fits"]]
        self._offered = self._fitting if self.by_speed else self._without_needless_offload(self._fitting)
        self._printed = self._near_batch(self._as_printed(self._offered))

    def fixing(self, **settings: Any) -> Ranking:
        return dataclasses.replace(self, search=self.search.fixing(**settings))

    def plan(self, row: Array) -> Plan:
        if (key := row.tobytes()) not in self._plans:
            choices = {**self._mixes[row["mix"]], **{name: int(row[name]) for name in POINT}}
            self._plans[key] = Plan(self.search.scenario, choices, self.fixed, bool(self._split_by_hand(row)))
        return self._plans[key]

    # Subsets of the rows

    def _split_by_hand(self, rows: Array) -> Array:
        return functools.reduce(np.logical_or, (rows[name] > 1 for name in self.by_hand), rows["mix"] < 0)

    def _as_printed(self, rows: Array) -> Array:
        return rows[~self._split_by_hand(rows)]

    def _without_needless_offload(self, rows: Array) -> Array:
        """What frees little is left out where a plan surely fits without offloading."""
        usual = rows[~rows["frees_little"]]
        on_gpu = np.array([mix["offload"] == "none" for mix in self._mixes])[usual["mix"]]
        return usual if (on_gpu & usual["surely_fits"] & ~self._split_by_hand(usual)).any() else rows

    def _near_batch(self, rows: Array) -> Array:
        """Those that meet the batch exactly; else those near it; else those that exceed it least."""
        least, wanted = rows["samples"].min() if len(rows) else 0, self.search.samples
        return rows[rows["samples"] <= (least if self.exact and least == wanted else max(least, NEAR * wanted))]

    def _one_of_each_kind(self, rows: Array) -> Array:
        def kind_of(mix: Mix) -> tuple[Any, ...]:
            return tuple(value for name, value in mix.items() if name not in _SAME_KIND)

        numbers: dict[tuple[Any, ...], int] = {}
        kinds = np.array([numbers.setdefault(kind_of(mix), len(numbers)) for mix in self._mixes])
        columns = (kinds[rows["mix"]], rows["tp"], rows["pp"], rows["ep"], rows["cp"])
        keys = np.ravel_multi_index(columns, [column.max(initial=0) + 1 for column in columns])
        return rows[np.sort(np.unique(keys, return_index=True)[1])]

    @functools.cached_property
    def listed(self) -> Array:
        """Each kind of plan once, at its fastest split of the batch, offload, loss and balance."""
        return self._one_of_each_kind(self._near_batch(self._offered))

    @functools.cached_property
    def _listed_printed(self) -> Array:
        return self._one_of_each_kind(self._printed)

    def fastest_printed(self, count: int) -> list[Plan]:
        """The fastest kinds of plan that run as printed."""
        return [self.plan(row) for row in self._listed_printed[:count]]

    # Single plans

    def _choice(self, rows: Array) -> Plan | None:
        """The simplest plan that is safe, unless others are surely faster by enough to repay setting them up.

        By speed, a plan that needs about the least memory competes even beside one that surely fits. Otherwise a
        little more memory could swap it for a slower one, and make a better card rank worse.
        """
        if not len(rows):
            return None
        sure, leanest = rows["surely_fits"], rows["needed_gib"] <= NEAR * rows["needed_gib"].min()
        if self.by_speed:
            return self.plan(rows[sure | leanest][0])
        safe = rows[sure if sure.any() else leanest]
        simplest, *others = (self.plan(safe[index]) for index in np.unique(safe["effort"], return_index=True)[1])
        faster = [one for one in others if one.speed_over(simplest) > RATIO_SPREAD]
        faster = [one for one in faster if one.speed_over(simplest) > RATIO_SPREAD * one.gain_from_casts(simplest)]
        rivals = [one for one in faster if surely_faster(one.step, simplest.step)] or [simplest]
        return next(one for one in rivals if all(other.speed_over(one) <= RATIO_SPREAD for other in rivals))

    @functools.cached_property
    def best_printed(self) -> Plan | None:
        """The plan to try, of those that run as printed."""
        return self._choice(self._printed)

    @functools.cached_property
    def best_by_hand(self) -> Plan | None:
        """The plan to try with custom code, if that gains enough speed or is the only safe way."""
        best = self.best_printed
        found = self._choice(self._near_batch(self._offered[self._split_by_hand(self._offered)]))
        if best is None or found is None:
            return found
        return found if found.speed_over(best) > RATIO_SPREAD or found.surely_fits > best.surely_fits else None

    @property
    def recommended(self) -> Plan | None:
        return self.best_printed or self.best_by_hand

    @property
    def plain(self) -> Plan | None:
        """What would be recommended if only plain DDP or FSDP would do."""
        return self._choice(self._printed[self._printed["effort"] == 0])

    @property
    def fastest_safe(self) -> Plan | None:
        """The fastest plan that runs as printed and surely fits, whatever it takes to set up."""
        rows = self._near_batch(self._as_printed(self._fitting))
        return next(map(self.plan, rows[rows["surely_fits"]]), None)

    @property
    def at_better_batch(self) -> Plan | None:
        """A simpler or surely faster plan, whose batch is up to twice as large and divides better among the GPUs."""
        rows = self._as_printed(self._offered)
        best, other = self.recommended, self._choice(rows[rows["samples"] <= 2 * self.search.samples])
        if best is None or other is None or other.global_batch_samples == best.global_batch_samples:
            return None
        simpler = effort(other.scenario, self.search.scenario) < effort(best.scenario, self.search.scenario)
        return other if simpler or surely_faster(other.step, best.step) else None

    @functools.cached_property
    def closest(self) -> Plan:
        """The plan that needs least memory."""
        return self.plan(self.rows[self.rows["needed_gib"].argmin()])

    @functools.cached_property
    def remedies(self) -> list[Change]:
        """What would make it fit, from the least split of the model: splitting rules out LoRA and offloading."""
        start = self.plan(self.rows[np.lexsort((self.rows["needed_gib"], self.rows["pp"], self.rows["tp"]))[0]])
        return fit_remedies(start.scenario, start.step)
