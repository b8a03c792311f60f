"""Lesson 6: predicted against measured, for every published run."""

from __future__ import annotations

import html
from typing import Any

import numpy as np
import pandas as pd

from gpumodel.calibration.published import equal_weights
from gpumodel.calibration.validate import Validation, error, figures, in_groups
from gpumodel.errors import InputError
from gpumodel.reports.words import publisher
from gpumodel.views.display import Live, choice, live
from gpumodel.views.lessons.common import Trace, bars, curve, dots, log_axis, stacked
from gpumodel.views.theme import COLORS, GREEN, GREY, INK, Figure, faint, figure

_ALL = "all"


def _hover(row: Any) -> str:
    lines = (
        f"{row.model} on {row.gpus:g} x {row.gpu}, {row.strategy}, {row.precision}",
        f"Source: {publisher(row.url)} (run {row.id})",
    )
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def _points(name: str, runs: pd.DataFrame, y: pd.Series[float], color: str, said: str) -> Trace:
    hover = f"%{{text}}<br>measured %{{x:,.3~r}} samples/s per GPU<br>{said}<extra></extra>"
    trace = dots(name, runs["measured"].round(6), y.round(6), color, hover, size=6, opacity=0.8)
    return trace | {"text": [_hover(row) for row in runs.itertuples()]}


def against_measured(runs: pd.DataFrame, predicted: str = "predicted") -> Figure:
    """Each run, coloured by what the model says limits it. A perfect model would put all on the line."""
    ends = [runs["measured"].min() / 2, runs["measured"].max() * 2]
    traces = [
        _points(f"limited by {limit}", group, group[predicted], COLORS[str(limit)], "predicted %{y:,.3~r}")
        for limit, group in runs.groupby("bottleneck")
    ]
    line = curve("predicted = measured", ends, ends, INK, "", dash="dash", width=1) | {"hoverinfo": "skip"}
    edges = [ends[0] / 2, ends[1] / 2, ends[1] * 2, ends[0] * 2]
    band = curve("within a factor of 2", ends + ends[::-1], edges, GREY, "", width=0)
    band |= {"fill": "toself", "fillcolor": faint(GREY), "hoverinfo": "skip"}
    axes: dict[str, Any] = {"x": "Measured (samples/s per GPU)", "y": "Predicted (samples/s per GPU)"}
    axes |= {"xaxis": log_axis(ends), "yaxis": log_axis([*edges, *runs[predicted]])}
    return figure([band, line, *traces], title="Predicted against measured", height=520, **axes)


def by_source(found: Validation, worst: int = 10) -> Figure:
    errors = 100 * found.sources()["median"].nlargest(worst)
    trace = bars("median error", {str(name): value for name, value in errors.items()}, GREY, "%")
    urls = found.training.groupby("source")["url"].first()[errors.index]
    trace |= {"showlegend": False, "hovertext": [html.escape(publisher(url)) for url in urls]}
    trace["hovertemplate"] = "%{hovertext}: %{x:.0f}%<extra></extra>"
    return stacked([trace], title=f"The {worst} sources that fit worst", x="Median error (%)")


def before_and_after(found: Validation) -> Figure:
    """For each size of error, the share of runs that are at least that close, with sources weighed equally."""
    rest, limits = found.calibrated, range(0, 101, 2)
    errors = (
        ("the rule of thumb", error(rest["baseline"], rest["measured"]), GREY),
        ("gpumodel", rest["error_before"], COLORS["compute"]),
        ("gpumodel, given two runs of the same machine", rest["error"], GREEN),
    )
    weights, traces = equal_weights(rest["source"]), []
    for name, misses, color in errors:
        shares = [100 * np.average(misses <= limit / 100, weights=weights) for limit in limits]
        traces.append(curve(name, limits, shares, color, "%{y:.0f}% within %{x}%"))
    return figure(traces, title="How many runs are how close?", x="Error (%)", y="Runs within that error (%)")


def explorer(found: Validation) -> Live:
    runs = found.training.dropna(subset="measured")
    groups = in_groups(runs)

    def draw(group: str, gpu: str, source: str, predicted: str) -> tuple[str, Figure]:
        rows = groups[group]
        for name, value in (("gpu", gpu), ("source", source)):
            rows = rows if value == _ALL else rows[rows[name] == value]
        if rows.empty:
            raise InputError("No published run matches all three filters. Set one of them back to all.")
        score = figures(rows, predicted)
        sentence = (
            f"<b>{len(rows)} runs.</b> With sources weighed equally, half are within <b>{score['median']:.0%}</b>"
        )
        sentence += f", and nine in ten within {score['p90']:.0%}."
        if "inside" in score:
            sentence += f" {score['inside']:.0%} lie inside their 80% range."
        if source != _ALL:
            sentence += f' <a href="{html.escape(rows["url"].iloc[0])}" target="_blank">Open the source.</a>'
        return sentence, against_measured(rows, predicted)

    return live(
        draw,
        group=choice("Runs", list(groups)),
        gpu=choice("GPU", [_ALL, *sorted(set(runs["gpu"]))]),
        source=choice("Source", [_ALL, *sorted(set(runs["source"]))]),
        predicted=choice("Predicted by", {"gpumodel": "predicted", "the rule of thumb": "baseline"}),
    )
