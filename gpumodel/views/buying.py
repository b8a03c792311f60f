"""The planner, the comparison of rigs and serving speed, as figures."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any

from gpumodel.core.arrays import Array
from gpumodel.inference.infer import Served
from gpumodel.planning.compare import Comparison
from gpumodel.planning.compare_text import comparison_html
from gpumodel.planning.plan import Plans
from gpumodel.planning.plan_text import DETAILED_PLANS, label, plans_html
from gpumodel.views.theme import BLUE, GREEN, SERIES, Figure, blank, faint, figure

__all__ = ["comparison_html", "cost_against_time", "money_spent", "plan_speeds", "plans_html", "serving_speeds"]

_WAYS = {"own": ("owned", "circle"), "rent": ("rented", "diamond-open")}


def _error_bars(rows: Iterable[dict[str, Any]], name: str, color: str) -> dict[str, Any]:
    above, below = zip(
        *((row[f"{name}_high"] - row[name], row[name] - row[f"{name}_low"]) for row in rows), strict=True
    )
    return {"array": above, "arrayminus": below, "color": color, "thickness": 1, "width": 2}


def plan_speeds(plans: Plans) -> Figure:
    """The fastest plans with their ranges, which show whether the order means much."""
    shown = plans[:DETAILED_PLANS]
    rows = [plan.to_dict() for plan in shown]
    if not rows:
        return blank("Nothing fits", height=120)
    unit = plans[0].unit
    name = f"{unit}_per_s_per_gpu"
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [row[name] for row in rows],
        "y": [f"{at}. {label(plan)}, checkpoint {plan.choices['checkpointing']}" for at, plan in enumerate(shown, 1)],
        "error_x": _error_bars(rows, name, GREEN) | {"thickness": 2},
        "marker": {"color": faint(GREEN, 0.35)},
        "hovertemplate": f"%{{y}}: %{{x:,.0f}} {unit}/s a GPU<extra></extra>",
    }
    title, speed = "The fastest plans that fit, with 80% ranges", f"Throughput ({unit}/s a GPU)"
    return figure([bars], title=title, x=speed, yaxis={"autorange": "reversed"}, height=110 + 22 * len(rows))


def cost_against_time(comparison: Comparison) -> Figure:
    """Each rig twice: owned and rented. Lower left is better."""
    traces = []
    for index, row in enumerate(comparison):
        color, name = SERIES[index % len(SERIES)], escape(row["name"])
        for way, (word, symbol) in _WAYS.items():
            if row[f"{way}_usd"] is not None:
                point = {"x": [row["days"]], "y": [row[f"{way}_usd"]], "mode": "markers", "name": f"{name}, {word}"}
                bars = {
                    "error_x": _error_bars([row], "days", color),
                    "error_y": _error_bars([row], f"{way}_usd", color),
                }
                marker = {"color": color, "symbol": symbol, "size": 11}
                traces.append({**point, **bars, "marker": marker, "hovertemplate": "%{x:,.1f} days, %{y:,.0f} USD"})
    title, zero = "The job's cost against its time, with 80% ranges: lower left is better", {"rangemode": "tozero"}
    return figure(
        traces, title=title, x="Time (days)", y="Cost (USD)", xaxis=zero, yaxis=zero, showlegend=True, height=420
    )


def money_spent(comparison: Comparison) -> Figure:
    """What has been paid by each day. Where a rig's two lines cross, buying it has paid off."""
    traces = []
    for index, entry in enumerate(comparison._entries):
        costs, color = entry.costs, SERIES[index % len(SERIES)]
        days = 365 * costs.prices.lifetime_years
        hours = 24 * days * costs.utilisation
        ways = [
            ("owned", "solid", costs.purchase_usd, costs.electricity_usd_per_hour),
            ("rented", "dash", 0.0, costs.rent_usd_per_hour),
        ]
        for word, dash, start, rate in ways:
            if start is not None and rate is not None:
                line = {"x": [0, days], "y": [start, start + rate * hours], "mode": "lines"}
                line["hovertemplate"] = "%{y:,.0f} USD by day %{x:,.0f}"
                traces.append({**line, "name": f"{escape(entry.name)}, {word}", "line": {"color": color, "dash": dash}})
    title = "Money spent so far: buying has paid off where a rig's two lines cross"
    return figure(traces, title=title, x="Time since the start (days)", y="Spent (USD)", showlegend=True, height=400)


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
