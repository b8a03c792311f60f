"""One rig's days and dollars for the user's work, whether to buy or to rent, and what each rig needs a warning of."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gpumodel.analysis.scenario import DAY_S
from gpumodel.analysis.uncertainty import lead_margin
from gpumodel.inputs.gpu import GPU
from gpumodel.planning import power
from gpumodel.planning.prices import HOURS_PER_YEAR, LISTED, USUAL_RAM_GIB, Costs, Price, Prices, listed_price
from gpumodel.planning.ranking import Plan
from gpumodel.planning.recommendation import Plans, host_doubt, label, nothing_fits, plan_notes
from gpumodel.readers.saved import rounded
from gpumodel.reports.notes import Naming, keyword, sentences
from gpumodel.reports.words import duration, money, number

NEAR_TIE = 1.1  # an assumption: no price is known more closely than this
ENDS = {"": "", "_low": "_high", "_high": "_low"}  # a low cost goes with a high throughput


def _times(rate: float | None, amount: float | None) -> float | None:
    return None if rate is None or amount is None else rate * amount


def _over(amount: float | None, rate: float | None) -> float | None:
    return None if amount is None or not rate else amount / rate


@dataclasses.dataclass(frozen=True)
class Entry:
    """One rig of a comparison, at its fastest plan that runs as printed."""

    name: str
    plans: Plans
    given_prices: Mapping[str, Any]
    samples: float  # in the whole job
    budget_usd: float | None = None
    jobs_per_year: float | None = None

    @property
    def plan(self) -> Plan | None:
        return self.plans.ranking.best_printed

    @property
    def ram_gib(self) -> float:
        return self.plan.host_memory_gib if self.plan else 0.0

    def _samples_per_s(self, end: str = "") -> float | None:
        return _times(getattr(self.plan, f"samples_per_s_per_gpu{end}", None), self.plans.scenario.cluster.gpus)

    def hours(self, end: str = "") -> float | None:
        return _over(self.samples / 3600, self._samples_per_s(ENDS[end]))

    @property
    def days_with_custom_code(self) -> float | None:
        """With the model split by hand, where that is worth a word."""
        plan = self.plans.ranking.best_by_hand
        return self.samples / (plan.samples_per_s_per_gpu * plan.scenario.cluster.gpus) / DAY_S if plan else None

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

    @property
    def jobs_in_life(self) -> float:
        """The jobs that the purchase is spread over."""
        hours, costs = self.hours(), self.costs
        if hours is None or not self.has_other_work:
            return 1.0
        return costs.prices.lifetime_years * HOURS_PER_YEAR * costs.utilisation / hours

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
        for unit, size in (("tokens", self.plans.scenario.tokens_per_sample), ("samples", 1)):
            found[f"{unit}_per_s"] = _times(self._samples_per_s(), size)
            for way in ("own", "rent"):
                found[f"{unit}_per_usd_{way}"] = _over(self.samples * size, found[f"{way}_usd"])
        buy_usd = found["own_usd"]
        if buy_usd is not None and self.jobs_per_year:  # a job's share of the purchase is the same at any speed
            share_usd = buy_usd - (found["electricity_usd"] or 0)
            found |= {f"own_usd{end}": share_usd + (found[f"electricity_usd{end}"] or 0) for end in ENDS}
        if buy_usd is not None and not self.has_other_work:
            buy_usd = sum(filter(None, (costs.purchase_usd, found["electricity_usd"])))
        budget_usd = self.budget_usd if self.host_is_priced else None  # nor does a usual rent cover such a host
        return {
            "fits": bool(self.plan),
            "surely_fits": bool(self.plan and self.plan.surely_fits),
            **found,
            "days_with_custom_code": self.days_with_custom_code,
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


# Buy or rent?


class Decision(NamedTuple):
    answer: Literal["buy", "rent", "tie", "unknown"]
    rented: Entry | None  # the cheapest rental of the job
    owned: Entry | None  # the rig to buy; if renting wins one job, the one that would pay soonest
    could_turn: bool = False  # within the range of the speeds


def _safest(entries: Sequence[Entry]) -> Sequence[Entry]:
    return [entry for entry in entries if entry.results["surely_fits"]] or entries


def buy_or_rent(entries: Sequence[Entry]) -> Decision:
    """The cheapest rig to buy for the user's work, within the budget, against the cheapest rental on any rig.

    A rig on which the job may not fit is chosen only if there is no other.
    """
    rented = least(_safest([entry for entry in entries if entry.results["rent_usd"] is not None]), "rent_usd")
    priced = [entry for entry in entries if entry.results["buy_usd"] is not None]
    ownable = _safest([entry for entry in priced if entry.results["budget_buys_it"] is not False and entry.keeps_up])
    owned = least(ownable, "buy_usd")
    if rented is None or owned is None:
        return Decision("rent" if rented and priced else "unknown", rented, owned)
    buy_usd, rent = owned.results["buy_usd"], rented.results
    if 1 / NEAR_TIE <= buy_usd / rent["rent_usd"] <= NEAR_TIE:
        return Decision("tie", rented, owned)
    if "utilisation" in owned.given_prices:  # then both costs grow with the job's time
        could_turn = _within_margin((owned, buy_usd), (rented, rent["rent_usd"]))
    else:
        could_turn = rent["rent_usd_low"] <= buy_usd <= rent["rent_usd_high"]
    if buy_usd < rent["rent_usd"]:
        return Decision("buy", rented, owned, could_turn)
    paying = [(jobs, entry) for entry in ownable if (jobs := entry.break_even_jobs(rented)) is not None]
    if paying and not owned.has_other_work:
        owned = min(paying, key=lambda pair: pair[0])[1]
    return Decision("rent", rented, owned, could_turn)


def days_words(days: float) -> str:
    return duration(days * DAY_S)


def roughly(value: float) -> str:
    return number(rounded(value, 2))


def if_ram(entry: Entry) -> str:
    return "" if entry.host_is_priced else f", if its host has {number(entry.ram_gib)} GiB of RAM"


def _pays_from(owned: Entry, rented: Entry) -> str:
    jobs, hours = owned.break_even_jobs(rented), owned.hours()
    if jobs is None or hours is None:
        return "would not pay even if it never stood idle"
    if not jobs:
        return "pays from the first hour"
    often = f"{roughly(jobs)} such jobs" if jobs >= 1 else f"such a job every {days_words(365 / jobs)}"
    return f"pays from about {roughly(jobs * hours)} hours of work a year ({often})"


def _work(entry: Entry) -> str:
    years = f"for {entry.costs.prices.lifetime_years:g} years"
    if entry.jobs_per_year is not None:
        return f"at {number(entry.jobs_per_year)} jobs a year {years}"
    return f"if it works {entry.costs.utilisation:.0%} of the time {years}"


def _no_purchase(entries: Sequence[Entry], naming: Naming) -> str:
    priced = [entry for entry in entries if entry.results["buy_usd"] is not None]
    if any(entry.results["budget_buys_it"] is not False for entry in priced):
        return "No rig that you could buy would get through this much work."
    if priced:
        return "The budget buys no rig that runs it."
    missing = "card_price_usd" if all(entry.host_is_priced for entry in entries) else "host_price_usd"
    return f"To weigh that against buying, give {naming(missing, None)}."


def decision_words(decision: Decision, entries: Sequence[Entry], naming: Naming) -> Iterator[str]:
    answer, rented, owned, could_turn = decision
    if rented is None:
        if any(entry.plan for entry in entries):
            yield f"To weigh buying against renting, give {naming('rent_usd_per_gpu_hour', None)}."
        else:
            custom = any(entry.plans.recommended for entry in entries)
            yield f"Nothing fits on any of these rigs{' without custom code' if custom else ''}."
        return
    start = {"buy": "Buy:", "rent": "Rent:", "tie": "Buying and renting tie:", "unknown": "Rented,"}[answer]
    where = f"{rented.name} ({days_words(rented.results['days'])}{if_ram(rented)})"
    if sum(entry.results["rent_usd"] is not None for entry in entries) > 1:
        where += ", the cheapest rental" + " that surely fits" * (rented is not least(entries, "rent_usd"))
    rent = money(rented.results["rent_usd"])
    if owned is None:
        yield f"{start} this job costs about {rent} on {where}. {_no_purchase(entries, naming)}"
        return
    pays = f"({money(owned.results['purchase_usd'])}) {_pays_from(owned, rented)}"
    if answer == "rent" and not owned.has_other_work:
        yield f"{start} this job costs about {rent} on {where}. Buying {owned.name} {pays}."
    else:
        own = f"{money(owned.results['buy_usd'])} on your own {owned.name}"
        own += f" {_work(owned)}" if owned.has_other_work else ", purchase included"
        costs = [own, f"{rent} on a rented {where}"]
        first, second = reversed(costs) if answer == "rent" else costs
        yield f"{start} this job costs about {first}, against {second}. Buying {pays}."
    if could_turn:
        low, high = (money(rented.results[f"rent_usd{end}"]) for end in ("_low", "_high"))
        yield f"That is likely, not sure: the speeds are estimates, and the rent could be from {low} to {high}."


# Warnings about one rig


def used_prices(entry: Entry) -> Iterator[tuple[str, GPU, Price]]:
    """The listed prices that a rig's costs rest on, each with its setting and its card."""
    for name in LISTED:
        cards = () if name in entry.given_prices else power.all_cards(entry.costs.cluster)
        yield from ((name, gpu, price) for gpu in cards if (price := listed_price(gpu, name)))


def price_warnings(entry: Entry, naming: Naming) -> Iterator[str]:
    if entry.costs.cards_usd is None:
        yield f"No price is listed: give {naming('card_price_usd', None)} to cost owning."
    if entry.costs.rent_usd_per_hour is None:
        yield f"No rent is listed: give {naming('rent_usd_per_gpu_hour', None)} to cost renting."
    if not entry.host_is_priced:
        yield (
            f"Offloading needs more than a usual host's {USUAL_RAM_GIB} GiB of RAM: "
            f"give {naming('host_price_usd', None)} to cost owning."
        )


def plan_warnings(entry: Entry, naming: Naming, details: bool) -> Iterator[str]:
    """Why nothing fits, or what to watch in the rig's plan."""
    if entry.plan:
        kinds = ("warning", "extrapolated", *(("assumed", "detail") if details else ()))
        if details and not entry.plan.surely_fits:
            yield "It may not fit."
        if entry.plan.other_hosts:
            yield host_doubt(entry.plan, naming)
        notes = (note for note in plan_notes(entry.plans) if note.kind in kinds or note.topic == "variant")
        yield from sentences(notes, naming)
    elif by_hand := entry.plans.recommended:
        if details:  # the summary has it too
            yield f"It fits only with custom code that splits the model ({label(by_hand)})."
    else:
        opening, remedies = nothing_fits(entry.plans, naming)
        shown = "; ".join(remedies if details else remedies[:3])
        yield " ".join((f"{opening} {shown}." if shown else opening).split())


def all_warnings(entry: Entry, naming: Naming = keyword) -> Iterator[str]:
    costs, days = entry.costs, entry.costs.break_even_days
    yield from plan_warnings(entry, naming, details=True)
    yield from price_warnings(entry, naming)
    if costs.rent_usd_per_hour is not None and costs.rent_usd_per_hour <= costs.electricity_usd_per_hour:
        yield "Its electricity costs at least its rent, so it would never pay for itself."
    elif days is not None and days > 365 * costs.prices.lifetime_years:
        yield "It would wear out before it paid for itself."
    yield from (need.advice for need in costs.needs)
