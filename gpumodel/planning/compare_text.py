"""A comparison in words: whether to buy or to rent, who is fastest and how surely, and the tables."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence

from gpumodel.planning import compare_notes
from gpumodel.planning.buying import Decision, Entry, close_to, least
from gpumodel.planning.compare import Comparison
from gpumodel.planning.plan_text import label
from gpumodel.readers.values import rounded
from gpumodel.reports.naming import Naming, flag, keyword
from gpumodel.reports.render import render
from gpumodel.reports.words import WIDTH, Rows, count, duration, lined_up, listed, money, number, wrapped

RIGS_ABREAST = 3  # in the detailed table, in a terminal


def _days(days: float) -> str:
    return duration(days * 86400)


def _about(value: float) -> str:
    return number(rounded(value, 2))


def _if_ram(entry: Entry) -> str:
    return "" if entry.host_is_priced else f", if its host has {number(entry.ram_gib)} GiB of RAM"


def _pays_from(owned: Entry, rented: Entry) -> str:
    jobs, hours = owned.break_even_jobs(rented), owned.hours()
    if jobs is None or hours is None:
        return "would not pay even if it never stood idle"
    if not jobs:
        return "pays from the first hour"
    often = f"{_about(jobs)} such jobs" if jobs >= 1 else f"such a job every {_days(365 / jobs)}"
    return f"pays from about {_about(jobs * hours)} hours of work a year ({often})"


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


def decision_words(decision: Decision, entries: Sequence[Entry], naming: Naming) -> str:
    answer, rented, owned = decision
    if rented is None:
        if not any(entry.plan for entry in entries):
            return "Nothing fits on any of these rigs."
        return f"To weigh buying against renting, give {naming('rent_usd_per_gpu_hour', None)}."
    start = {"buy": "Buy:", "rent": "Rent:", "tie": "Buying and renting tie:", "unknown": "Rented,"}[answer]
    where = f"{rented.name} ({_days(rented.results['days'])}{_if_ram(rented)})"
    rent = money(rented.results["rent_usd"])
    if owned is None or (answer == "rent" and not owned.has_other_work):
        purchase = (
            owned and f"Buying {owned.name} ({money(owned.results['purchase_usd'])}) {_pays_from(owned, rented)}."
        )
        return f"{start} this job costs about {rent} on {where}. {purchase or _no_purchase(entries, naming)}"
    own = f"{money(owned.results['buy_usd'])} on your own {owned.name}"
    own += f" {_work(owned)}" if owned.has_other_work else ", purchase included"
    return (
        f"{start} this job costs about {own}, and {rent} on a rented {where}. "
        f"Buying ({money(owned.results['purchase_usd'])}) {_pays_from(owned, rented)}."
    )


def _winner(entries: Sequence[Entry], title: str, name: str, show: Callable[[float], str]) -> Iterator[str]:
    if len(entries) > 1 and (best := least(entries, name)):
        close = close_to(best, entries, name)
        level = [other.name for other in close if other.results[name] == best.results[name]]
        unsure = [other.name for other in close if other.name not in level]
        rest = f", level with {listed(level)}" if level else ""
        rest += f", but its lead over {listed(unsure)} is within the uncertainty" if unsure else ""
        priced = " of those with a price" * any(entry.plan and entry.results[name] is None for entry in entries)
        yield f"{title}{priced}: {best.name} ({show(best.results[name])}{_if_ram(best)}){rest}."


def _budget(comparison: Comparison, budget_usd: float) -> str:
    entries, rented = comparison._entries, comparison._decision.rented
    bought = [entry.name for entry in entries if entry.results["budget_buys_it"]]
    priced = " that has a price" * any(entry.results["budget_buys_it"] is None for entry in entries)
    which = listed(bought, "or") if bought else f"no rig here{priced}"
    if len(bought) == len(entries) > 1:
        which = "any of these rigs" + ", the fastest of each card that has a price" * comparison._proposed
    jobs = rented and rented.results["budget_rented_jobs"]
    share = jobs and (f"{_about(jobs)} such jobs" if jobs >= 1 else f"only {jobs:.0%} of this job")
    return f"${budget_usd:,.0f} buys {which}." + f" As rent it pays for {share}." * bool(share)


def summary(comparison: Comparison, naming: Naming = keyword, details: bool = False) -> Iterator[str]:
    entries = comparison._entries
    yield decision_words(comparison._decision, entries, naming)
    _, rented, owned = comparison._decision
    if risky := dict.fromkeys(one.name for one in (owned, rented) if one and not one.results["surely_fits"]):
        yield f"The job may not fit on {listed(risky, 'or')}: try it before you buy."
    yield from _winner(entries, "Fastest", "days", _days)
    if details:
        yield from _winner(entries, "Cheapest to own", "own_usd", lambda usd: f"{money(usd)} as a share of its life")
        yield from _winner(entries, "Cheapest to rent", "rent_usd", money)
    if entries[0].budget_usd is not None:
        yield _budget(comparison, entries[0].budget_usd)


def _cell(entry: Entry, name: str, show: Callable[[float], str], ranged: bool = False) -> str:
    results = entry.results
    if results[name] is None:
        return "-"
    ends = f" ({show(results[f'{name}_low'])} to {show(results[f'{name}_high'])})" if ranged else ""
    return show(results[name]) + ends


def short_rows(comparison: Comparison) -> list[list[str]]:
    """A row a rig."""
    entries, rented = comparison._entries, comparison._decision.rented
    share = any(entry.has_other_work for entry in entries)
    rows = [["rig", "plan", "time (80% range)", "job, rented", *["job, owned"] * share, "to buy", "pays from"]]
    for entry in entries:
        plan = label(entry.plan) + ", may not fit" * (not entry.plan.surely_fits) if entry.plan else "nothing fits"
        jobs, hours = entry.break_even_jobs(rented), entry.hours()
        pays = "never" if rented and entry.results["buy_usd"] is not None else "-"
        pays = pays if jobs is None or hours is None else f"{_about(jobs * hours)} h/year"
        costs = (_cell(entry, name, money) for name in ("rent_usd", *["buy_usd"] * share, "purchase_usd"))
        rows.append([entry.name, plan, _cell(entry, "days", _days, ranged=True), *costs, pays])
    return rows


def detailed_rows(entries: Sequence[Entry], unit: str) -> list[list[str]]:
    """A column a rig."""
    lines: list[tuple[str, str, Callable[[float], str]]] = [
        (f"{unit}/s", f"{unit}_per_s", number),
        ("energy, kWh", "energy_kwh", number),
        ("at the wall, W", "wall_w", number),
        ("job, rented", "rent_usd", money),
        ("job, as a share of its life", "own_usd", money),
        ("of which electricity", "electricity_usd", money),
        (f"{unit} a dollar, owned", f"{unit}_per_usd_own", count),
        (f"{unit} a dollar, rented", f"{unit}_per_usd_rent", count),
        ("repays its own rent in", "break_even_days", _days),
        *[("the budget rents it, hours", "budget_rented_hours", number)] * (entries[0].budget_usd is not None),
    ]
    body = [
        [title, *(_cell(entry, name, show, f"{name}_low" in entry.results) for entry in entries)]
        for title, name, show in lines
    ]
    return [["", *(entry.name for entry in entries)], *body]


def _fitted(rows: Rows) -> str:
    """The table within a terminal's width: the longest cells break into lines."""
    for width in range(WIDTH, 9, -2):
        cells = ([textwrap.wrap(cell, width) for cell in row] for row in rows)
        text = lined_up([line for row in cells for line in itertools.zip_longest(*row, fillvalue="")])
        if max(map(len, text.splitlines())) <= WIDTH:
            break
    return text


def comparison_text(comparison: Comparison, naming: Naming = keyword, details: bool = False) -> str:
    entries = comparison._entries
    blocks = [wrapped("\n".join(summary(comparison, naming, details)), "  "), _fitted(short_rows(comparison))]
    if details:
        starts = range(0, len(entries), RIGS_ABREAST)
        blocks += [_fitted(detailed_rows(entries[at : at + RIGS_ABREAST], comparison.unit)) for at in starts]
        said = [*compare_notes.by_rig(entries, naming), *compare_notes.assumptions(entries, naming)]
    else:
        said = compare_notes.in_short(entries, naming)
        said += ["More: --details for each rig's settings, warnings and prices."] * (naming is flag)
    return "\n\n".join([*blocks, wrapped("\n".join(said), "  ")])


def comparison_html(comparison: Comparison) -> str:
    entries = comparison._entries
    return render(
        "buying.html",
        lines=list(summary(comparison)),
        caption="",
        rows=short_rows(comparison),
        notes=compare_notes.in_short(entries),
        folds={
            "Speed, energy and cost": {"rows": detailed_rows(entries, comparison.unit)},
            "Each rig's settings and warnings": {"notes": list(compare_notes.by_rig(entries))},
            "Close calls, prices and assumptions": {"notes": comparison.notes},
        },
    )
