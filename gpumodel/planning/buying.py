"""One rig's days and dollars for the user's work, and whether to buy or to rent."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gpumodel.analysis.uncertainty import lead_margin
from gpumodel.planning.cost import HOURS_PER_YEAR, Costs, Prices
from gpumodel.planning.plan import Plans
from gpumodel.planning.ranking import Plan, tokens_per_sample

NEAR_TIE = 1.1  # an assumption: no price is known more closely than this
ENDS = {"": "", "_low": "_high", "_high": "_low"}  # a low cost goes with a high throughput


def _times(rate: float | None, amount: float | None) -> float | None:
    return None if rate is None or amount is None else rate * amount


def _over(amount: float | None, rate: float | None) -> float | None:
    return None if amount is None or not rate else amount / rate


@dataclasses.dataclass(frozen=True)
class Entry:
    """One rig of a comparison, at its recommended plan."""

    name: str
    plans: Plans
    given_prices: Mapping[str, Any]
    samples: float  # in the whole job
    budget_usd: float | None = None
    jobs_per_year: float | None = None

    @property
    def plan(self) -> Plan | None:
        return self.plans.recommended

    @property
    def ram_gib(self) -> float:
        return self.plan.host_memory_gib if self.plan else 0.0

    def _samples_per_s(self, end: str = "") -> float | None:
        return _times(getattr(self.plan, f"samples_per_s_per_gpu{end}", None), self.plans.scenario.cluster.gpus)

    def hours(self, end: str = "") -> float | None:
        return _over(self.samples / 3600, self._samples_per_s(ENDS[end]))

    @functools.cached_property
    def costs(self) -> Costs:
        cluster, busy_hours = self.plans.scenario.cluster, _times(self.jobs_per_year, self.hours())
        prices = Prices(**self.given_prices).filled(cluster, self.ram_gib)
        return Costs(cluster, prices, min(1.0, busy_hours / HOURS_PER_YEAR) if busy_hours else prices.utilisation)

    @property
    def host_is_priced(self) -> bool:
        return self.costs.prices.host_price_usd is not None

    @property
    def has_other_work(self) -> bool:
        """Whether the user said that the rig would do more than this one job."""
        return self.jobs_per_year is not None or "utilisation" in self.given_prices

    @property
    def keeps_up(self) -> bool:
        """Whether the user's work fits into the rig's life."""
        one_job = 0 if self.has_other_work else 1 / self.costs.prices.lifetime_years
        return (self.jobs_per_year or one_job) * (self.hours() or 0) <= HOURS_PER_YEAR

    def _budget_buys_it(self) -> bool | None:
        costs, budget_usd = self.costs, self.budget_usd
        if budget_usd is None or costs.cards_usd is None:
            return None
        if costs.purchase_usd is None:
            return False if costs.cards_usd > budget_usd else None
        return costs.purchase_usd <= budget_usd

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        """A result is None where nothing fits, or a price or the budget is missing."""
        costs = self.costs
        hourly = {
            "days": 1 / 24,
            "energy_kwh": costs.wall_w / 1000,
            "electricity_usd": costs.electricity_usd_per_hour,
            "own_usd": costs.own_usd_per_hour,
            "rent_usd": costs.rent_usd_per_hour,
        }
        found = {name + end: _times(rate, self.hours(end)) for name, rate in hourly.items() for end in ENDS}
        for unit, size in (("tokens", tokens_per_sample(self.plans.scenario)), ("samples", 1)):
            found[f"{unit}_per_s"] = _times(self._samples_per_s(), size)
            for way in ("own", "rent"):
                found[f"{unit}_per_usd_{way}"] = _over(self.samples * size, found[f"{way}_usd"])
        buy_usd = found["own_usd"]
        if buy_usd is not None and not self.has_other_work:
            buy_usd = sum(filter(None, (costs.purchase_usd, found["electricity_usd"])))
        budget_usd = self.budget_usd if self.host_is_priced else None  # nor does a usual rent cover such a host
        return {
            "fits": bool(self.plan),
            "surely_fits": bool(self.plan and self.plan.surely_fits),
            **found,
            "buy_usd": buy_usd,
            "wall_w": costs.wall_w,
            "purchase_usd": costs.purchase_usd,
            "break_even_days": costs.break_even_days,
            "budget_buys_it": self._budget_buys_it(),
            "budget_rented_hours": _over(budget_usd, costs.rent_usd_per_hour),
            "budget_rented_jobs": _over(budget_usd, found["rent_usd"]),
        }

    def break_even_jobs(self, rented: Entry | None) -> float | None:
        """How many such jobs a year make owning this rig as cheap as renting that one. None if no number does."""
        results, hours = self.results, self.hours()
        if rented is None or hours is None or results["purchase_usd"] is None:
            return None
        saved_usd = (rented.results["rent_usd"] - results["electricity_usd"]) * self.costs.prices.lifetime_years
        pays = saved_usd > 0 and results["purchase_usd"] / saved_usd * hours <= HOURS_PER_YEAR
        return results["purchase_usd"] / saved_usd if pays else None


def least(entries: Sequence[Entry], name: str) -> Entry | None:
    """The rig with the least of a result, among those that have it."""
    known = [entry for entry in entries if entry.results[name] is not None]
    return min(known, key=lambda entry: entry.results[name], default=None)


def _within_margin(one: tuple[Entry, float], other: tuple[Entry, float]) -> bool:
    """Whether two amounts that grow with their rigs' times are equal, or could change places."""
    (leader, less), (behind, more) = sorted((one, other), key=lambda pair: pair[1])
    return bool(leader.plan and behind.plan and more <= less * lead_margin(leader.plan.step, behind.plan.step))


def close_to(entry: Entry, entries: Sequence[Entry], name: str = "days") -> list[Entry]:
    """The rigs that are not surely ahead or behind in a result."""
    known = [(one, one.results[name]) for one in entries if one is not entry and one.results[name] is not None]
    own = entry.results[name]
    return [] if own is None else [one[0] for one in known if _within_margin((entry, own), one)]


class Decision(NamedTuple):
    answer: Literal["buy", "rent", "tie", "unknown"]
    rented: Entry | None  # the cheapest rental of the job
    owned: Entry | None  # the rig to buy; if renting wins, the one that would pay soonest


def buy_or_rent(entries: Sequence[Entry]) -> Decision:
    """The cheapest rig to buy for the user's work, within the budget, against the cheapest rental on any rig."""
    rented = least(entries, "rent_usd")
    priced = [entry for entry in entries if entry.results["buy_usd"] is not None]
    ownable = [entry for entry in priced if entry.results["budget_buys_it"] is not False and entry.keeps_up]
    owned = least(ownable, "buy_usd")
    if rented is None or owned is None:
        return Decision("rent" if rented and priced else "unknown", rented, owned)
    buy_usd, rent = owned.results["buy_usd"], rented.results
    if "utilisation" in owned.given_prices:  # then both costs grow with the job's time
        unsure = _within_margin((owned, buy_usd), (rented, rent["rent_usd"]))
    else:
        unsure = rent["rent_usd_low"] <= buy_usd <= rent["rent_usd_high"]
    if unsure or 1 / NEAR_TIE <= buy_usd / rent["rent_usd"] <= NEAR_TIE:
        return Decision("tie", rented, owned)
    if buy_usd < rent["rent_usd"]:
        return Decision("buy", rented, owned)
    paying = [(jobs, entry) for entry in ownable if (jobs := entry.break_even_jobs(rented)) is not None]
    return Decision("rent", rented, min(paying, key=lambda pair: pair[0])[1] if paying else owned)
