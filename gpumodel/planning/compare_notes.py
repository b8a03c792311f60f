"""What a comparison warns of and assumes. A warning is said once, with the rigs that it applies to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from gpumodel.analysis.note_text import sentences
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.jobs.job_text import job_notes
from gpumodel.planning import plan_text as plan
from gpumodel.planning import power
from gpumodel.planning.buying import Entry, close_to
from gpumodel.planning.cost import HOST_USD_PER_CARD, LISTED, PRICES, USUAL_RAM_GIB, Costs
from gpumodel.planning.prices import Price, listed_price
from gpumodel.reports.naming import Naming, keyword
from gpumodel.reports.words import listed, number


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The distinct values of each key, in order."""
    groups: dict[str, list[str]] = {}
    for key, value in dict.fromkeys(pairs):
        groups.setdefault(key, []).append(value)
    return groups


def _once(entries: Sequence[Entry], said: Iterable[tuple[str, str]]) -> Iterator[str]:
    """`said` has pairs of a sentence and a rig's name."""
    for text, names in _grouped(said).items():
        yield text if len(names) == len(entries) else f"{listed(names)}: {text}"


def building(costs: Costs) -> Iterator[tuple[str, str]]:
    """What each machine asks of its room and its board, in a few words and in full."""
    for machine in (machines := costs.machines):
        which = f"{machine.cluster.boxes}: " if len(machines) > 1 else ""
        yield from ((need, which + text) for need, text in _building(machine))


def _building(costs: Costs) -> Iterator[tuple[str, str]]:
    cluster, prices = costs.cluster, costs.prices
    gpu, cards, draw_w = cluster.gpu, power.cards_per_node(cluster), costs.wall_w / cluster.nodes
    problems = []
    for circuit in costs.overloaded:
        limit_w = math.floor(power.power_limit_for(circuit, cluster, prices.host_w, prices.psu_efficiency))
        cap = f" or power_limit_w={limit_w}" if limit_w >= gpu.tdp_w / 2 else ""  # few cards go lower
        problems.append(
            f"{circuit.amps:g} A at {circuit.volts:g} V carries {circuit.continuous_w:,.0f} W for hours: "
            f"use {math.ceil(draw_w / circuit.continuous_w)} circuits{cap}."
        )
    if problems:
        yield (
            "more power than a 120 V circuit carries",
            f"A node draws {number(draw_w)} W at the wall. {' '.join(problems)}",
        )
    if gpu.is_module:
        yield (
            "a server board",
            f"The {gpu.name} is a module for a server board of four or eight, and fits no PCIe slot.",
        )
    if power.lacks_lanes(cluster):
        lanes = power.lanes_needed(cluster)
        enough = next((cpu for cpu, has in power.CPU_LANES.items() if lanes <= has), "two sockets")
        yield (
            "more PCIe lanes than a desktop has",
            f"{cards} cards at x{cluster.pcie[1]:.0f} need {lanes} lanes: use {enough}, switches or narrower links.",
        )
    if (slots := power.slots_needed(cluster)) > power.CASE_SLOTS:
        yield (
            "more slots than a tower has",
            f"{cards} cards take {slots} slots or more, and a tower has {power.CASE_SLOTS}: "
            "use risers in an open frame, slimmer cards or a GPU server.",
        )


def _about_prices(entry: Entry, naming: Naming) -> Iterator[str]:
    costs, gpu = entry.costs, entry.costs.cluster.gpu
    if costs.cards_usd is None:
        yield f"No price is listed: give {naming('card_price_usd', None)} to cost owning."
    elif "card_price_usd" not in entry.given_prices and gpu not in listed_gpus():
        yield f"A changed card is costed at the stock card's price: give {naming('card_price_usd', None)}."
    if costs.rent_usd_per_hour is None:
        yield f"No rent is listed: give {naming('rent_usd_per_gpu_hour', None)} to cost renting."
    if not entry.host_is_priced:
        yield (
            f"Offloading needs more than a usual host's {USUAL_RAM_GIB} GiB of RAM: "
            f"give {naming('host_price_usd', None)} to cost owning."
        )


def _about_plan(entry: Entry, naming: Naming, kinds: Sequence[str]) -> Iterator[str]:
    if entry.plan is None:
        closest, heading, costs = plan.nothing_fits(entry.plans, naming)
        ways = [words + f" ({cost})" * bool(cost) for words, cost in costs.items()]
        shown = "; ".join(ways if "detail" in kinds else ways[:3])
        yield f"{closest} {heading}" + f" {shown}." * bool(shown)
    yield from ["It may not fit."] * bool("detail" in kinds and entry.plan and not entry.plan.surely_fits)
    notes = [one for one in plan.plan_notes(entry.plans) if one.kind in kinds and one.topic != "assumed_batch"]
    yield from sentences(notes, naming, plan.SENTENCES)


def warnings(entry: Entry, naming: Naming = keyword) -> Iterator[str]:
    costs, days = entry.costs, entry.costs.break_even_days
    yield from _about_plan(entry, naming, ("warning", "extrapolated", "assumed", "detail"))
    yield from _about_prices(entry, naming)
    if costs.rent_usd_per_hour is not None and costs.rent_usd_per_hour <= costs.electricity_usd_per_hour:
        yield "Its electricity costs at least its rent, so it would never pay for itself."
    elif days is not None and days > 365 * costs.prices.lifetime_years:
        yield "It would wear out before it paid for itself."
    yield from (text for _, text in building(costs))


def _listed_prices(entries: Sequence[Entry]) -> Iterator[tuple[str, GPU, Price]]:
    """The dated prices that the answer rests on."""
    for name in LISTED:
        for entry in entries:
            cards = () if name in entry.given_prices else power.all_cards(entry.costs.cluster)
            yield from ((name, gpu, price) for gpu in cards if (price := listed_price(gpu, name)))


def row_words(entry: Entry) -> dict[str, str | None]:
    """The columns of a rig's row that are text."""
    dates = {name: price.date for name, _, price in _listed_prices([entry])}
    return {
        "plan": plan.typed(entry.plan.choices) if entry.plan else "",
        "card_price_date": dates.get("card_price_usd"),
        "rent_date": dates.get("rent_usd_per_gpu_hour"),
        "warnings": " ".join(warnings(entry)),
    }


def by_rig(entries: Sequence[Entry], naming: Naming = keyword) -> Iterator[str]:
    yield from (f"{entry.name}: {plan.typed(entry.plan.choices, naming)}" for entry in entries if entry.plan)
    yield from _once(entries, ((text, entry.name) for entry in entries for text in warnings(entry, naming)))


def _providers(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """The cards by who rents them, if that is several: a dear provider's rent makes its card look worse."""
    rents = [(one.note, gpu.name) for name, gpu, one in _listed_prices(entries) if name == LISTED[1]]
    return providers if len(providers := _grouped(rents)) > 1 else {}


def _assumed_batch(entries: Sequence[Entry]) -> list[str]:
    sizes = dict.fromkeys(number(entry.plans._search.samples) for entry in entries if entry.plans._batch_assumed)
    return [f"a global batch of {' or '.join(sizes)} samples"] if sizes else []


def _defaults(entries: Sequence[Entry], names: Iterable[str]) -> dict[str, list[str]]:
    values = ((name, getattr(e.costs.prices, name)) for name in names for e in entries if name not in e.given_prices)
    return _grouped((name, f"{value:g}") for name, value in values if value is not None)


def _about_job(entry: Entry, naming: Naming) -> list[str]:
    return job_notes(entry.plans.scenario, naming, entry.plans._search.free)


def in_short(entries: Sequence[Entry], naming: Naming = keyword) -> list[str]:
    """What could change the decision."""
    misfits = [entry for entry in entries if entry.plan is None][:1]  # the table shows the others
    own = [(text, entry) for entry in misfits for text in _about_plan(entry, naming, ())]
    own += [(t, e) for e in entries if e.plan for t in _about_plan(e, naming, ("warning", "extrapolated"))]
    own += [(text, entry) for entry in entries for text in _about_prices(entry, naming)]
    said = list(_once(entries, ((text, entry.name) for text, entry in own)))
    if hungry := [f"{one.name} ({number(one.ram_gib)} GiB)" for one in entries if one.ram_gib]:
        said.append(f"Offloading takes host RAM on {listed(hungry)}.")
    if needs := dict.fromkeys(need for entry in entries if entry.plan for need, _ in building(entry.costs)):
        said.append(f"Before you buy: {'some of these need' if len(entries) > 1 else 'it needs'} {listed(needs)}.")
    titles = dict(zip(LISTED, ("card prices", "rents"), strict=True))
    if dates := _grouped((titles[name], price.date) for name, _, price in _listed_prices(entries)):
        when = listed(f"{title} ({', '.join(sorted(found))})" for title, found in dates.items())
        mixed = ", and the rents are of different providers" * bool(_providers(entries))
        said.append(f"The listed {when} are rough{mixed}: check today's.")
    forms = {"lifetime_years": "a life of {} years", "electricity_usd_per_kwh": "${} a kWh"}
    assumed = [forms[name].format(values[0]) for name, values in _defaults(entries, forms).items()]
    assumed += [f"hosts at ${HOST_USD_PER_CARD:g} a card"] * bool(_defaults(entries, ["host_price_usd"]))
    assumed += _assumed_batch(entries)
    if not any(entry.has_other_work for entry in entries):
        assumed.insert(0, f"just this one job ({naming('jobs_per_year', None)} for more)")
    return said + ([f"Assumed: {listed(assumed)}."] if assumed else []) + _about_job(entries[0], naming)


def assumptions(entries: Sequence[Entry], naming: Naming = keyword) -> Iterator[str]:
    """The close calls, then every default that was used, with its source or as an assumption."""
    for place, entry in enumerate(entries):
        if others := [one.name for one in close_to(entry, entries[place:]) if one.hours() != entry.hours()]:
            yield f"In time, the difference of {entry.name} from {listed(others)} is within the uncertainty."
    sources = _grouped(
        (f"{name} from {price.source} ({price.date})", f"{gpu.name} {price.usd:g} ({price.note})")
        for name, gpu, price in _listed_prices(entries)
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
    yield "Times are of unbroken running. Energy is at full load, and so an upper bound. Resale is not counted."
