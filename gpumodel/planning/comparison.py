"""A comparison of rigs: its rows and figure, and its verdict, warnings and tables in words."""

from __future__ import annotations

import dataclasses
import functools
import html
import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.jobs.notes import job_notes
from gpumodel.planning import buying
from gpumodel.planning.buying import Entry, close_to, days_words, least, roughly
from gpumodel.planning.other_libraries import cp_tools
from gpumodel.planning.prices import HOST_USD_PER_CARD, LISTED, PRICES
from gpumodel.planning.ranking import lead_words
from gpumodel.planning.recommendation import choices_words, label
from gpumodel.reports.notes import Naming, flag, keyword, settings_words
from gpumodel.reports.palette import SERIES
from gpumodel.reports.render import render
from gpumodel.reports.words import WIDTH, Rows, count, lined_up, listed, money, number, wrapped

if TYPE_CHECKING:
    import pandas as pd

PLAIN = {"strategy": "ddp", "offload": "none"}  # autocast's fp32 weights, on any number of GPUs
NAMED_CARDS = 7  # of those that are left out for one reason, in a short answer
RIGS_ABREAST = 3  # in the detailed table, in a terminal


class Comparison(Sequence[dict[str, Any]]):
    """One flat dict a rig, in the order given. `decision` is buy, rent, tie or, without prices, unknown."""

    def __init__(self, entries: Sequence[Entry], left_out: Mapping[str, list[str]] | None = None) -> None:
        self.entries, self.verdict = entries, buying.buy_or_rent(entries)
        self.left_out = left_out or {}  # where a budget proposed the rigs, the other cards by the reason
        self.unit = entries[0].plans.scenario.unit
        self.plans = {entry.name: entry.plans for entry in entries}
        self.decision = self.verdict.answer

    @functools.cached_property
    def summary(self) -> str:
        """Whether to buy or rent, the fastest and the cheapest rigs, and what the budget gets."""
        return "\n".join(_summary(self, keyword, details=True))

    @functools.cached_property
    def notes(self) -> list[str]:
        """The close calls, the prices with their sources, and what was assumed."""
        return list(_assumptions(self.entries, keyword))

    def _row(self, entry: Entry) -> dict[str, Any]:
        cluster, jobs, hours = entry.costs.cluster, entry.break_even_jobs(self.verdict.rented), entry.hours()
        dates = {name: price.date for name, _, price in buying.used_prices(entry)}
        return {
            "name": entry.name,
            "gpu": cluster.gpu.name,
            "gpus_per_node": cluster.gpus_per_node,
            "nodes": cluster.nodes,
            **({"machines": cluster.machines} if any(one.costs.cluster.machines for one in self.entries) else {}),
            "plan": choices_words(entry.plan) if entry.plan else "",
            **entry.results,
            "break_even_jobs_per_year": jobs,
            "break_even_hours_per_year": jobs and hours and jobs * hours,
            "decision": self.decision,
            **dataclasses.asdict(entry.costs.prices),
            "utilisation": entry.costs.utilisation,
            "within_uncertainty_of": "; ".join(other.name for other in close_to(entry, self.entries)),
            "card_price_date": dates.get("card_price_usd"),
            "rent_date": dates.get("rent_usd_per_gpu_hour"),
            "warnings": " ".join(buying.all_warnings(entry)),
        }

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        return [self._row(entry) for entry in self.entries]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self._rows)

    def figure(self) -> dict[str, Any]:
        """Cost against time, as a plotly figure's dict. Each rig is there twice: owned and rented."""
        ways, traces = {"own_usd": ("owned", "circle"), "rent_usd": ("rented", "diamond-open")}, []
        for row, color in zip(self, itertools.cycle(SERIES)):
            traces += [
                {
                    "name": f"{html.escape(row['name'])}, {word}",
                    "x": [row["days"]],
                    "y": [row[cost]],
                    "error_x": error_bars([row], "days", color),
                    "error_y": error_bars([row], cost, color),
                    "mode": "markers",
                    "marker": {"color": color, "symbol": symbol, "size": 11},
                    "hovertemplate": "%{x:,.1f} days, %{y:,.0f} USD",
                }
                for cost, (word, symbol) in ways.items()
                if row[cost] is not None
            ]
        titles = {"xaxis": "Time (days)", "yaxis": "Cost (USD)"}
        axes = {axis: {"title": {"text": text}, "rangemode": "tozero"} for axis, text in titles.items()}
        title = {"text": "The job's cost against its time, with 80% ranges: lower left is better"}
        return {"data": traces, "layout": {"title": title, **axes, "showlegend": True, "height": 420}}

    def __repr__(self) -> str:
        return comparison_text(self)

    def _repr_html_(self) -> str:
        return comparison_html(self)


def error_bars(rows: Sequence[Mapping[str, Any]], name: str, color: str) -> dict[str, Any]:
    """A result's 80% range, as plotly takes it."""
    above, below = [row[f"{name}_high"] - row[name] for row in rows], [row[name] - row[f"{name}_low"] for row in rows]
    return {"array": above, "arrayminus": below, "color": color, "thickness": 1, "width": 2}


# The summary


def _fastest(entries: Sequence[Entry]) -> Iterator[str]:
    """The likely winner, its lead over the next rig, and what is unknown."""
    timed = sorted(((one, one.plan) for one in entries if one.plan), key=lambda pair: pair[0].results["days"])
    if len(timed) > 1:
        (first, its_plan), (second, other_plan) = timed[:2]
        lead, doubt = lead_words(its_plan, other_plan, (first.name, second.name))
        time = days_words(first.results["days"]) + buying.if_ram(first)
        yield f"Fastest: {first.name} ({time}). {lead} {doubt}".rstrip()


def _with_custom_code(entries: Sequence[Entry], naming: Naming) -> Iterator[str]:
    by_flags = (entry for entry in entries if entry.plans.scenario.job is None)  # a job's own tool has the key
    if names := [entry.name for entry in by_flags if entry.plan and entry.plan.choices["cp"] > 1]:
        tools = listed(cp_tools(entries[0].plans.scenario), "or")
        yield f"On {listed(names)}, each sample is split over the GPUs, which needs {tools}."
    times, splits = [], set[str]()
    for entry in entries:
        if plan := entry.plans.ranking.best_by_hand:
            times.append(f"{days_words(entry.results['days_with_custom_code'])} on {entry.name} ({label(plan)})")
            splits |= {name for name in entry.plans.ranking.by_hand if plan.choices[name] > 1}
    if times:
        how = naming("search", ",".join(sorted(splits)))
        yield f"With custom code that splits the model, it would take {listed(times)}. To rank by that, give {how}."


def _cheapest(entries: Sequence[Entry], way: str, name: str, what: str = "") -> Iterator[str]:
    if len(entries) > 1 and (best := least(entries, name)):
        priced = " of those with a price" * any(entry.plan and entry.results[name] is None for entry in entries)
        close = [f"{one.name} ({money(one.results[name])})" for one in close_to(best, entries, name)]
        doubt = f", though {listed(close, 'or')} could be cheaper" if close else ""
        yield f"Cheapest to {way}{priced}: {best.name} ({money(best.results[name])}{what}{buying.if_ram(best)}){doubt}."


def _budget(comparison: Comparison, budget_usd: float, details: bool) -> Iterator[str]:
    entries, rented = comparison.entries, comparison.verdict.rented
    bought = [entry.name for entry in entries if entry.results["budget_buys_it"]]
    priced = " that has a price" * any(entry.results["budget_buys_it"] is None for entry in entries)
    which = listed(bought, "or") if bought else f"no rig here{priced}"
    if len(bought) == len(entries) > 1:
        which = "any of these rigs"
    jobs = rented and rented.results["budget_rented_jobs"]
    share = jobs and (f"{roughly(jobs)} such jobs" if jobs >= 1 else f"only {jobs:.0%} of this job")
    yield f"${budget_usd:,.0f} buys {which}." + (f" As rent it pays for {share}." if share else "")
    for reason, cards in comparison.left_out.items():
        named = (
            cards
            if details or len(cards) <= NAMED_CARDS + 1
            else [*cards[:NAMED_CARDS], f"{len(cards) - NAMED_CARDS} more"]
        )
        yield f"Left out {reason}: {listed(named)}."


def _summary(comparison: Comparison, naming: Naming, details: bool) -> Iterator[str]:
    entries, verdict = comparison.entries, comparison.verdict
    yield from buying.decision_words(verdict, entries, naming)
    chosen = filter(None, (verdict.owned, verdict.rented))
    if risky := dict.fromkeys(entry.name for entry in chosen if not entry.results["surely_fits"]):
        yield f"The job may not fit on {listed(risky, 'or')}: try it before you buy."
    yield from _fastest(entries)
    yield from _with_custom_code(entries, naming)
    if details:
        yield from _cheapest(entries, "own", "own_usd", " as a share of its life")
        yield from _cheapest(entries, "rent", "rent_usd")
    if entries[0].budget_usd is not None:
        yield from _budget(comparison, entries[0].budget_usd, details)


# Warnings and assumptions. Each is said once, with the rigs that it applies to


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The distinct values of each key, in order."""
    groups: dict[str, list[str]] = {}
    for key, value in dict.fromkeys(pairs):
        groups.setdefault(key, []).append(value)
    return groups


def _which(names: Sequence[str], entries: Sequence[Entry]) -> str:
    """Some of the rigs, in the fewest words."""
    others = [entry.name for entry in entries if entry.name not in names]
    if len(names) == 1 or 2 * len(others) > len(names):
        return listed(names)
    return f"all but {listed(others)}" if others else "all rigs"


def _once(entries: Sequence[Entry], said: Iterable[tuple[str, str]]) -> Iterator[str]:
    """`said` has pairs of a sentence and a rig's name."""
    for text, names in _grouped(said).items():
        yield (
            text if len(names) == len(entries) else f"{_which(names, entries).replace('all but', 'All but', 1)}: {text}"
        )


def _by_rig(entries: Sequence[Entry], naming: Naming) -> Iterator[str]:
    yield from (f"{entry.name}: {choices_words(entry.plan, naming)}" for entry in entries if entry.plan)
    yield from _once(entries, ((text, entry.name) for entry in entries for text in buying.all_warnings(entry, naming)))


def _providers(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """The cards by who rents them, if that is several: a dear provider's rent makes its card look worse."""
    used = (one for entry in entries for one in buying.used_prices(entry))
    rents = [(price.note.partition("'s")[0], gpu.name) for name, gpu, price in used if name == "rent_usd_per_gpu_hour"]
    return providers if len(providers := _grouped(rents)) > 1 else {}


def _assumed_batch(entries: Sequence[Entry]) -> list[str]:
    sizes = dict.fromkeys(number(entry.plans.search.samples) for entry in entries if entry.plans.ranking.batch_assumed)
    return [f"a global batch of {' or '.join(sizes)} samples"] if sizes else []


def _defaults(entries: Sequence[Entry], names: Iterable[str]) -> dict[str, list[str]]:
    values = ((name, getattr(e.costs.prices, name)) for name in names for e in entries if name not in e.given_prices)
    return _grouped((name, f"{value:g}") for name, value in values if value is not None)


def _about_job(entry: Entry, naming: Naming) -> list[str]:
    return job_notes(entry.plans.scenario, naming, entry.plans.search.free)


def _before_you_buy(entries: Sequence[Entry]) -> Iterator[str]:
    needs = _grouped((need.what, entry.name) for entry in entries if entry.plan for need in entry.costs.needs)
    widest_first = sorted(needs.items(), key=lambda need: -len(need[1]))
    subjects = [(f"{_which(names, entries)} need{'s' * (len(names) == 1)}", what) for what, names in widest_first]
    if subjects:
        yield f"Before you buy: {'; '.join(f'{who} {listed(what)}' for who, what in _grouped(subjects).items())}."


def _in_short(entries: Sequence[Entry], naming: Naming) -> Iterator[str]:
    """What could change the decision."""
    misfits = [entry for entry in entries if not entry.plans.recommended][:1]  # the table shows the others
    warned = [*misfits, *(entry for entry in entries if entry.plan)]
    own = [(text, entry.name) for entry in warned for text in buying.plan_warnings(entry, naming, details=False)]
    own += [(text, entry.name) for entry in entries for text in buying.price_warnings(entry, naming)]
    yield from _once(entries, own)
    if hungry := {one.name: one.ram_gib for one in entries if one.ram_gib}:
        amounts = " to ".join(dict.fromkeys(number(end(hungry.values())) for end in (min, max)))
        yield f"Offloading takes {amounts} GiB of host RAM on {_which(list(hungry), entries)}."
    if lone := [one.name for one in entries if one.plan and "with DeepSpeed" in label(one.plan)]:
        yield (
            f"DeepSpeed's 16-bit weights put {listed(lone)} on a par with rigs that shard or offload. "
            f"No published run measures their gain: {settings_words(PLAIN, naming)} ranks all rigs without it."
        )
    yield from _before_you_buy(entries)
    titles = dict(zip(LISTED, ("card prices", "rents"), strict=True))
    used = (one for entry in entries for one in buying.used_prices(entry))
    if dates := _grouped((titles[name], price.date) for name, _, price in used):
        when = listed(f"{title} ({', '.join(sorted(found))})" for title, found in dates.items())
        mixed = ", and the rents are of different providers" * bool(_providers(entries))
        yield f"The listed {when} are rough{mixed}: check today's."
    hosts = {tuple(getattr(entry.costs.cluster, name) for name in ("host", "cpu", "p2p")) for entry in entries}
    if len(hosts) > 1 and _defaults(entries, ["host_price_usd", "rent_usd_per_gpu_hour"]):
        yield "The default prices and rents are the same for every host, and a rented machine may not have yours."
    forms = {"lifetime_years": "a life of {} years", "electricity_usd_per_kwh": "${} per kWh"}
    assumed = [forms[name].format(values[0]) for name, values in _defaults(entries, forms).items()]
    if not any(entry.has_other_work for entry in entries):
        assumed.insert(0, f"just this one job ({naming('jobs_per_year', None)} for more)")
    if _defaults(entries, ["host_price_usd"]):
        assumed.append(f"hosts at ${HOST_USD_PER_CARD:g} per card")
    if assumed := assumed + _assumed_batch(entries):
        yield f"Assumed: {listed(assumed)}."
    yield from _about_job(entries[0], naming)


def _assumptions(entries: Sequence[Entry], naming: Naming) -> Iterator[str]:
    """The close calls, then every default that was used, with its source or as an assumption."""
    for place, entry in enumerate(entries):
        if others := [one.name for one in close_to(entry, entries[place:]) if one.hours() != entry.hours()]:
            yield f"In time, the difference of {entry.name} from {listed(others)} is within the uncertainty."
    sources = _grouped(
        (f"{name} from {price.source} ({price.date})", f"{gpu.name} {price.usd:g} ({price.note})")
        for entry in entries
        for name, gpu, price in buying.used_prices(entry)
    )
    yield from (f"{source}: {', '.join(cards)}." for source, cards in sources.items())
    if providers := _providers(entries):
        who = "; ".join(f"{provider} for the {listed(cards)}" for provider, cards in providers.items())
        yield f"The rents are of different providers ({who}). Give one provider's to compare the rigs fairly."
    names = [name for name in PRICES if name not in LISTED and (name != "utilisation" or not entries[0].jobs_per_year)]
    assumed = [naming(name, " or ".join(values)) for name, values in _defaults(entries, names).items()]
    if assumed := assumed + _assumed_batch(entries):
        yield f"Assumed, with no source: {', '.join(assumed)}."
    yield from _about_job(entries[0], naming)
    yield "Times assume no breaks. Energy is at full load, and so an upper bound. Resale is not counted."


# The tables


def _cell(entry: Entry, name: str, show: Callable[[float], str], ranged: bool = False) -> str:
    results = entry.results
    if results[name] is None:
        return "-"
    ends = f" ({show(results[f'{name}_low'])} to {show(results[f'{name}_high'])})" if ranged else ""
    return show(results[name]) + ends


def _short_rows(comparison: Comparison) -> list[list[str]]:
    """A row a rig."""
    entries, rented = comparison.entries, comparison.verdict.rented
    share = any(entry.has_other_work for entry in entries)
    rows = [["rig", "plan", "time (80% range)", "job, rented", *["job, owned"] * share, "to buy", "pays from"]]
    for entry in entries:
        plan = "needs custom code" if entry.plans.recommended else "nothing fits"
        if entry.plan:
            plan = label(entry.plan) + ", may not fit" * (not entry.plan.surely_fits)
        jobs, hours = entry.break_even_jobs(rented), entry.hours()
        pays = "never" if rented and entry.results["buy_usd"] is not None else "-"
        pays = pays if jobs is None or hours is None else f"{roughly(jobs * hours)} h/year"
        costs = (_cell(entry, name, money) for name in ("rent_usd", *["buy_usd"] * share, "purchase_usd"))
        rows.append([entry.name, plan, _cell(entry, "days", days_words, ranged=True), *costs, pays])
    return rows


def _detailed_rows(entries: Sequence[Entry], unit: str) -> list[list[str]]:
    """A column a rig."""
    lines: list[tuple[str, str, Callable[[float], str]]] = [
        (f"{unit}/s", f"{unit}_per_s", number),
        ("energy, kWh", "energy_kwh", number),
        ("at the wall, W", "wall_w", number),
        ("job, rented", "rent_usd", money),
        ("job, as a share of its life", "own_usd", money),
        ("of which electricity", "electricity_usd", money),
        (f"{unit} per dollar, owned", f"{unit}_per_usd_own", count),
        (f"{unit} per dollar, rented", f"{unit}_per_usd_rent", count),
        ("repays its own rent in", "break_even_days", days_words),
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
    entries = comparison.entries
    blocks = [wrapped("\n".join(_summary(comparison, naming, details)), "  "), _fitted(_short_rows(comparison))]
    if details:
        starts = range(0, len(entries), RIGS_ABREAST)
        blocks += [_fitted(_detailed_rows(entries[at : at + RIGS_ABREAST], comparison.unit)) for at in starts]
        said = [*_by_rig(entries, naming), *_assumptions(entries, naming)]
    else:
        said = list(_in_short(entries, naming))
        said += ["More: --details for each rig's settings, warnings and prices."] * (naming is flag)
    return "\n\n".join([*blocks, wrapped("\n".join(said), "  ")])


def comparison_html(comparison: Comparison) -> str:
    entries = comparison.entries
    return render(
        "buying.html",
        lines=list(_summary(comparison, keyword, details=False)),
        caption="",
        rows=_short_rows(comparison),
        notes=list(_in_short(entries, keyword)),
        folds={
            "Speed, energy and cost": {"rows": _detailed_rows(entries, comparison.unit)},
            "Each rig's settings and warnings": {"notes": list(_by_rig(entries, keyword))},
            "Close calls, prices and assumptions": {"notes": comparison.notes},
        },
    )
