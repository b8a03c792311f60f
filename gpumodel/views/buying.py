"""The planner, the comparison of rigs and serving speed, as figures."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from html import escape
from typing import Any

from gpumodel.inference.infer import Served
from gpumodel.inputs.cluster import Cluster, with_counts
from gpumodel.planning.compare import compare
from gpumodel.planning.comparison import Comparison, comparison_html, error_bars
from gpumodel.planning.power import all_cards
from gpumodel.planning.prices import listed_price
from gpumodel.planning.ranking import Plan
from gpumodel.planning.recommendation import DETAILED_PLANS, Plans, label, plans_html, shown_plans
from gpumodel.planning.rigs import read_rigs
from gpumodel.vectorized.arrays import Array
from gpumodel.views.display import Live, live, slider
from gpumodel.views.theme import BLUE, GREEN, INK, SERIES, Figure, blank, faint, figure

__all__ = ["comparison_html", "money_spent", "plan_speeds", "plans_html", "rigs_view", "serving_speeds"]

_UNKNOWN = "unknown"
_PRICE_SLIDERS: dict[str, tuple[str, list[Any]]] = {
    "card_price_usd": ("price (USD)", [*range(200, 3000, 100), *range(3000, 10_001, 500), 15_000, 20_000, 30_000]),
    "rent_usd_per_gpu_hour": ("rent (USD/h)", [*(cents / 100 for cents in range(10, 121, 5)), 1.5, 2.0, 3.0, 5.0]),
}


def _plan_name(plan: Plan) -> str:
    name = f"{label(plan)}, batch {plan.choices['micro_batch']}, checkpoint {plan.choices['checkpointing']}"
    return name + " (custom code)" * plan.needs_custom_code


def plan_speeds(plans: Plans) -> Figure:
    """The fastest plans with their ranges, which show whether the order means much."""
    shown = shown_plans(plans, DETAILED_PLANS)
    rows = [plan.to_dict() for plan in shown]
    if not rows:
        return blank("Nothing fits", height=120)
    unit = plans[0].unit
    name = f"{unit}_per_s_per_gpu"
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [row[name] for row in rows],
        "y": list(range(len(rows))),
        "width": 0.4,
        "error_x": error_bars(rows, name, GREEN) | {"thickness": 2},
        "marker": {"color": faint(GREEN, 0.35)},
        "hovertemplate": f"%{{x:,.0f}} {unit}/s per GPU<extra></extra>",
    }
    title, speed = "The fastest plans that fit, with 80% ranges", f"Throughput ({unit}/s per GPU)"
    above = {"x": 0, "xanchor": "left", "yanchor": "bottom"}  # the names are too long for the axis
    names = [{"text": escape(_plan_name(plan)), "y": place - 0.2, **above} for place, plan in enumerate(shown)]
    places = {"range": [len(rows) - 0.5, -0.8], "tickvals": [], "zeroline": False}
    return figure([bars], title=title, x=speed, yaxis=places, annotations=names, height=110 + 36 * len(rows))


def rigs_view(rigs: Sequence[str], **controls: Any) -> Live:
    """A comparison under these controls, and under a price and a rent for each kind of card in the rigs."""
    sizes = [{name: value for name, value in rig.items() if name in ("gpu", "machines")} for rig in read_rigs(rigs)]
    cards = dict.fromkeys(gpu.name for size in sizes if size for gpu in all_cards(Cluster(**with_counts(size))))
    for card, (name, (unit, stops)) in itertools.product(cards, _PRICE_SLIDERS.items()):
        price = listed_price(card, name)
        controls[f"{name} {card}"] = slider(
            f"{card} {unit}", stops if price else [_UNKNOWN, *stops], price and price.usd
        )

    def draw(**settings: Any) -> tuple[str, Figure]:
        for name in _PRICE_SLIDERS:
            settings[name] = {card: usd for card in cards if (usd := settings.pop(f"{name} {card}")) != _UNKNOWN}
        comparison = compare(rigs=rigs, **settings)
        return comparison_html(comparison), money_spent(comparison)

    return live(draw, **controls)


def money_spent(comparison: Comparison) -> Figure:
    """What has been paid after each job, on each rig that is bought and at the cheapest rental, as in the headline."""
    traces, rented, most_jobs = [], comparison.verdict.rented, 1.0
    for entry, color in zip(comparison.entries, itertools.cycle(SERIES)):
        results = entry.results
        if results["buy_usd"] is None:
            continue
        name = f"{escape(entry.name)}, owned" + " (over the budget)" * (results["budget_buys_it"] is False)
        name += " (too slow for this work)" * (not entry.keeps_up)
        line = {"color": color, "dash": "dot" if name.endswith(")") else "solid"}
        traces.append(_spending(name, results["purchase_usd"], results["electricity_usd"], entry.jobs_in_life, line))
        most_jobs = max(most_jobs, entry.jobs_in_life)
    if rented:
        name, line = f"{escape(rented.name)}, rented", {"color": INK, "dash": "dash"}
        traces.append(_spending(name, 0, rented.results["rent_usd"], most_jobs, line))
    title = "Money spent: a rig has paid off once it is below the cheapest rental"
    return figure(traces, title=title, x="Jobs run in the rig's life", y="Spent (USD)", showlegend=True, height=400)


def _spending(name: str, start_usd: float, job_usd: float, jobs: float, line: dict[str, str]) -> dict[str, Any]:
    points = {"x": [0, jobs], "y": [start_usd, start_usd + job_usd * jobs], "mode": "lines"}
    return {**points, "name": name, "line": line, "hovertemplate": "%{y:,.0f} USD after %{x:,.0f} jobs"}


def serving_speeds(served: Served, batches: Array) -> Figure:
    """Prefill and decode against the batch. Hollow points do not fit."""
    traces = []
    for phase, color in (("prefill", BLUE), ("decode", GREEN)):
        name = f"{phase}_tokens_per_s"
        rate, low, high = (getattr(served, name + end) for end in ("", "_low", "_high"))
        marker = {"size": 13, "color": color, "symbol": ["circle" if fits else "circle-open" for fits in served.fits]}
        line = {"x": batches, "y": rate, "name": phase, "mode": "lines+markers", "line": {"color": color, "width": 1}}
        bars = {"array": high - rate, "arrayminus": rate - low, "color": color, "thickness": 1, "width": 2}
        traces.append({**line, "marker": marker, "error_y": bars, "hovertemplate": "batch %{x}: %{y:,.0f} tokens/s"})
    title, axes = "Serving speed, with 80% ranges: hollow points do not fit", {"log_x": True, "log_y": True}
    return figure(
        traces, title=title, x="Batch (requests)", y="Whole batch (tokens/s)", xaxis={"tickvals": batches}, **axes
    )
