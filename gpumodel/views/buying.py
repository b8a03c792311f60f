"""The planner, the comparison of rigs and serving speed, as tables and figures."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any

from gpumodel.analysis.infer import Served
from gpumodel.core.arrays import Array
from gpumodel.planning.compare import Comparison
from gpumodel.planning.compare_words import heading, table_rows, warnings
from gpumodel.planning.plan import SHOWN_PLANS, Plans
from gpumodel.reports.words import Rows
from gpumodel.views.markup import with_code
from gpumodel.views.theme import BLUE, GREEN, GRID, SERIES, Figure, blank, faint, figure

_SCROLLS = "overflow-x: auto; contain: inline-size"  # a wide part scrolls, and does not widen the text around it
_WAYS = {"own": ("owned", "circle"), "rent": ("rented", "diamond-open")}


def _table(rows: Rows) -> str:
    def line(cells: Iterable[str], tag: str) -> str:
        wrap = "normal" if tag == "th" else "nowrap"
        cell_style = f'style="text-align: left; padding: 1px 5px; white-space: {wrap}; border-bottom: 1px solid {GRID}"'
        return "<tr>" + "".join(f"<{tag} {cell_style}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = line(rows[0], "th") + "".join(line(row, "td") for row in rows[1:])
    style = "border-collapse: collapse; font-size: 12px; margin: 6px 0"
    return f'<div style="{_SCROLLS}"><table style="{style}">{lines}</table></div>'


def _folded(title: str, body: str) -> str:
    return f'<details><summary style="display: list-item; cursor: pointer">{title}</summary>{body}</details>'


def _bullets(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{with_code(line)}</li>" for line in lines) + "</ul>"


def _lines(text: str) -> str:
    return f"<div>{'<br>'.join(map(escape, text.splitlines()))}</div>"


def plans_html(plans: Plans) -> str:
    if not plans:
        return _lines(plans.why)
    launches = "".join(
        _folded(title, f'<pre style="line-height: 1.3; {_SCROLLS}">{escape(text)}</pre>')
        for title, text in plans._launches().items()
    )
    return _lines(plans.why) + _table(plans._rows()) + _bullets(plans.notes) + launches


def comparison_html(comparison: Comparison) -> str:
    rigs = ""
    for entry in comparison._entries:
        cautions = list(warnings(entry))
        rigs += _folded(escape(f"{heading(entry)}. Warnings: {len(cautions)}"), _bullets(cautions))
    return (
        f"{_lines(comparison.summary)}{_table(table_rows(comparison))}{rigs}"
        f"{_folded('Close calls, prices and assumptions', _bullets(comparison.notes))}"
    )


def _error_bars(rows: Iterable[dict[str, Any]], name: str, color: str) -> dict[str, Any]:
    above, below = zip(
        *((row[f"{name}_high"] - row[name], row[name] - row[f"{name}_low"]) for row in rows), strict=True
    )
    return {"array": above, "arrayminus": below, "color": color, "thickness": 1, "width": 2}


def plan_speeds(plans: Plans) -> Figure:
    """The fastest plans with their ranges, which show whether the order means much."""
    rows = [plan.to_dict() for plan in plans[:SHOWN_PLANS]]
    if not rows:
        return blank("Nothing fits", height=120)
    unit = plans[0].unit
    name = f"{unit}_per_s_per_gpu"
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [row[name] for row in rows],
        "y": [
            f"{at}. {row['strategy']}, tp {row['tp']}, pp {row['pp']}, {row['checkpointing']}"
            for at, row in enumerate(rows, 1)
        ],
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
        hours = 24 * days * costs.prices.utilisation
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
