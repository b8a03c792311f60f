"""A comparison in words: who wins and how surely, what was assumed, and the table."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.core.hardware.gpu import listed_gpus
from gpumodel.planning.cost import LISTED, PRICES
from gpumodel.planning.lead import is_close
from gpumodel.planning.plan_advice import cautions, in_words
from gpumodel.planning.prices import listed_price
from gpumodel.reports.words import count, lined_up, number

if TYPE_CHECKING:
    from gpumodel.planning.compare import Comparison, Entry

Row = dict[str, Any]
UNSURE = "within the model's uncertainty"


def plan_of(entry: Entry) -> str:
    return in_words(entry.plans[0].choices) if entry.plans else ""


def heading(entry: Entry) -> str:
    return f"{entry.name}: {plan_of(entry) or 'no plan'}"


def close_to(entry: Entry, entries: Sequence[Entry], name: str = "days") -> list[Entry]:
    """The rigs that are not surely ahead or behind."""
    known = [other for other in entries if other is not entry and other.results[name] is not None]
    return [] if entry.results[name] is None else [one for one in known if is_close((entry, name), (one, name))]


def _level_and_unsure(entry: Entry, entries: Sequence[Entry], name: str) -> tuple[str, str]:
    """The names of the close rigs: those with the very same result, and the rest."""
    close = close_to(entry, entries, name)
    level = [other.name for other in close if other.results[name] == entry.results[name]]
    return " and ".join(level), " and ".join(other.name for other in close if other.name not in level)


def _if_ram(entry: Entry) -> str:
    return "" if entry.host_is_priced else f", if its host has {number(entry.ram_gib)} GiB of RAM"


def _winner(entries: Sequence[Entry], title: str, name: str, unit: str) -> Iterator[str]:
    known = [entry for entry in entries if entry.results[name] is not None]
    if known:
        best = min(known, key=lambda entry: entry.results[name])
        level, unsure = _level_and_unsure(best, known, name)
        doubt = f", level with {level}" * bool(level) + f", but its lead over {unsure} is {UNSURE}" * bool(unsure)
        priced = " of those with a price" if len(known) < sum(bool(entry.plans) for entry in entries) else ""
        yield f"{title}{priced}: {best.name} ({number(best.results[name])} {unit}{_if_ram(best)}){doubt}."


def _buy_or_rent(entries: Sequence[Entry]) -> Iterator[str]:
    """The cheapest rig to own that the budget buys, against the cheapest rental of the job on any rig."""
    ownable, rentable = ([one for one in entries if one.results[name] is not None] for name in ("own_usd", "rent_usd"))
    if not ownable or not rentable:
        return
    rented = min(rentable, key=lambda entry: entry.results["rent_usd"])
    rent_usd = rented.results["rent_usd"]
    rental = f"the job costs {number(rent_usd)} USD on a rented {rented.name}{_if_ram(rented)}"
    affordable = [entry for entry in ownable if entry.results["budget_buys_it"] is not False]
    if not affordable:
        yield f"Buy or rent? Rent: {rental}, and the budget buys no priced rig that runs it."
        return
    owned = min(affordable, key=lambda entry: entry.results["own_usd"])
    own_usd, prices = owned.results["own_usd"], owned.costs.prices
    answer = "Buy" if own_usd < rent_usd else "Rent"
    if is_close((owned, "own_usd"), (rented, "rent_usd")):
        answer = "Too close to call"
    even = owned.costs.even_utilisation(rent_usd / (24 * owned.results["days"]))
    pays = f"pays above a utilisation of {even:.0%}" if even <= 1 else "pays at no utilisation"
    yield (
        f"Buy or rent? {answer}: {rental}, and {number(own_usd)} USD on your own {owned.name} if that works "
        f"{number(100 * prices.utilisation)}% of the time for {prices.lifetime_years:g} years. Buying it {pays}."
    )


def _providers(entries: Sequence[Entry]) -> Iterator[str]:
    """A dear provider's rent makes its card look quick to pay off."""
    cards: dict[str, dict[str, None]] = {}
    for entry in entries:
        gpu, name = entry.costs.cluster.gpu, "rent_usd_per_gpu_hour"
        if name not in entry.given_prices and (price := listed_price(gpu, name)):
            cards.setdefault(price.note, {})[gpu.name] = None
    if len(cards) > 1:
        sources = "; ".join(f"{note} for the {' and '.join(names)}" for note, names in cards.items())
        yield (
            f"The default rents come from different providers ({sources}), so these rigs' rents and break-even days "
            "do not compare fairly. Give rent_usd_per_gpu_hour from one provider."
        )


def _budget(entries: Sequence[Entry], budget_usd: float) -> Iterator[str]:
    bought = [entry for entry in entries if entry.results["budget_buys_it"]]
    names = " or ".join(entry.name + " (on which nothing fits)" * (not entry.plans) for entry in bought)
    yield f"{budget_usd:,.0f} USD buys {names or 'none of the priced rigs, with their hosts'}."
    rented = [entry for entry in entries if entry.results["budget_rented_jobs"] is not None]
    if rented:
        best = max(rented, key=lambda entry: entry.results["budget_rented_jobs"])
        hours, jobs = best.results["budget_rented_hours"], best.results["budget_rented_jobs"]
        share = f"{number(jobs)} such jobs" if jobs >= 1 else f"{number(100 * jobs)}% of this job"
        yield f"In rent it goes furthest on {best.name}: {number(hours)} hours, or {share}."


def summary(entries: Sequence[Entry]) -> Iterator[str]:
    yield from _winner(entries, "Fastest", "days", "days")
    yield from _winner(entries, "Cheapest to own", "own_usd", "USD for this job's share of its life")
    yield from _winner(entries, "Cheapest to rent", "rent_usd", "USD")
    yield from _buy_or_rent(entries)
    yield from _providers(entries)
    misfits = [entry.name for entry in entries if not entry.plans]
    if misfits:
        yield f"Nothing fits on {' or '.join(misfits)}."
    for entry in entries:
        if not entry.host_is_priced:
            yield (
                f"{entry.name} needs {number(entry.ram_gib)} GiB of RAM a host, which the default price does not buy. "
                "It is left out of owning and the budget until you give host_price_usd, or a plan with less offload."
            )
    if entries[0].budget_usd is not None:
        yield from _budget(entries, entries[0].budget_usd)


def warnings(entry: Entry) -> Iterator[str]:
    costs = entry.costs
    if entry.plans:
        yield from cautions(entry.plans[0], entry.plans._on_target)
        yield from entry.plans[0].notes[1:]  # the first is about the range
    else:
        yield entry.plans.why
    gpu = costs.cluster.gpu
    if "card_price_usd" not in entry.given_prices and listed_price(gpu) and gpu not in listed_gpus():
        yield f"This is a changed {gpu.name} at the stock card's price: give card_price_usd."
    yield from costs.warnings()


def assumptions(entries: Sequence[Entry]) -> Iterator[str]:
    """The close calls, then every default that was used, with its source or as an assumption."""
    for place, entry in enumerate(entries):
        if others := _level_and_unsure(entry, entries[place:], "days")[1]:
            yield f"In days, the difference of {entry.name} from {others} is {UNSURE}."
    sources: dict[str, dict[str, None]] = {}
    assumed: dict[str, dict[str, None]] = {}
    for entry, name in itertools.product(entries, PRICES):
        if name in entry.given_prices or getattr(entry.costs.prices, name) is None:
            continue
        if name not in LISTED:
            assumed.setdefault(name, {})[f"{getattr(entry.costs.prices, name):g}"] = None
        elif price := listed_price(gpu := entry.costs.cluster.gpu, name):
            text = f"{gpu.name} {price.usd:g} ({price.note})"
            sources.setdefault(f"{name} from {price.source} ({price.date})", {})[text] = None
    yield from (f"{source}: {', '.join(cards)}." for source, cards in sources.items())
    if assumed:
        values = ", ".join(f"{name}={' or '.join(values)}" for name, values in assumed.items())
        yield f"Assumed, with no source: {values}. Give your own."
    yield "Days are of unbroken running. Energy is at full load, and so an upper bound. Resale is not counted."


def _ranged(row: Row, name: str) -> str:
    return f"{number(row[name])} ({number(row[f'{name}_low'])} to {number(row[f'{name}_high'])})"


def _cell(row: Row, name: str, show: Callable[[float], str] = number) -> str:
    """A result, or why there is none."""
    if row[name] is not None:
        return _ranged(row, name) if f"{name}_low" in row else show(row[name])
    owns, rents = any(word in name for word in ("own", "purchase", "buys")), "rent" in name
    if row["card_price_usd"] is None and (owns or name == "break_even_days"):
        return "give card_price_usd"
    if row["rent_usd_per_gpu_hour"] is None and (rents or name == "break_even_days"):
        return "give rent_usd_per_gpu_hour"
    if row["host_price_usd"] is None:
        return "give host_price_usd"
    return "never" if name == "break_even_days" else "nothing fits"


def table_rows(comparison: Comparison) -> list[list[str]]:
    """A column a rig."""
    unit = comparison.unit
    lines: list[tuple[str, str, Callable[[float], str]]] = [
        (f"{unit}/s", f"{unit}_per_s", number),
        ("days (80% range)", "days", number),
        ("energy, kWh", "energy_kwh", number),
        ("at the wall, W", "wall_w", number),
        ("purchase, USD", "purchase_usd", "{:,.0f}".format),
        ("of which each host", "host_price_usd", "{:,.0f}".format),
        ("job if owned, USD", "own_usd", number),
        ("of which electricity", "electricity_usd", number),
        ("job if rented, USD", "rent_usd", number),
        (f"{unit}/USD, owned", f"{unit}_per_usd_own", count),
        (f"{unit}/USD, rented", f"{unit}_per_usd_rent", count),
        ("break-even on its rent, days", "break_even_days", number),
    ]
    if comparison._entries[0].budget_usd is not None:
        lines.append(("the budget buys it", "budget_buys_it", lambda buys: "yes" if buys else "no"))
        lines.append(("or rents it, hours", "budget_rented_hours", number))
    body = [[title, *(_cell(row, name, show) for row in comparison)] for title, name, show in lines]
    return [["", *(row["name"] for row in comparison)], *body]


def report(comparison: Comparison) -> str:
    rigs = ["\n  ".join([heading(entry), *warnings(entry)]) for entry in comparison._entries]
    return "\n\n".join([comparison.summary, lined_up(table_rows(comparison)), *rigs, "\n".join(comparison.notes)])
