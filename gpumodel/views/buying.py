"""The planner, the comparison of rigs and serving speed, as figures."""

from __future__ import annotations

import itertools
from html import escape
from typing import Any

from gpumodel.core.arrays import Array
from gpumodel.inference.infer import Served
from gpumodel.planning.compare import Comparison, comparison_html, error_bars
from gpumodel.planning.plan import DETAILED_PLANS, Plans, label, plans_html, shown_plans
from gpumodel.planning.ranking import Plan
from gpumodel.views.theme import BLUE, GREEN, INK, SERIES, Figure, blank, faint, figure

__all__ = ["comparison_html", "money_spent", "plan_speeds", "plans_html", "serving_speeds"]


def _plan_name(plan: Plan) -> str:
    return f"{label(plan)}, checkpoint {plan.choices['checkpointing']}" + " (custom code)" * plan.needs_custom_code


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
        "y": [f"{place}. {_plan_name(plan)}" for place, plan in enumerate(shown, 1)],
        "error_x": error_bars(rows, name, GREEN) | {"thickness": 2},
        "marker": {"color": faint(GREEN, 0.35)},
        "hovertemplate": f"%{{y}}: %{{x:,.0f}} {unit}/s per GPU<extra></extra>",
    }
    title, speed = "The fastest plans that fit, with 80% ranges", f"Throughput ({unit}/s per GPU)"
    return figure([bars], title=title, x=speed, yaxis={"autorange": "reversed"}, height=110 + 22 * len(rows))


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
