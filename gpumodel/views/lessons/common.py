"""What the lessons share: published measurements with their credits, folded answers, and a few kinds of trace."""

from __future__ import annotations

import functools
import html
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import display

from gpumodel.analysis.estimate import TIME_PARTS, Estimate, notes_html
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import may_not_fit
from gpumodel.errors import InputError, shown
from gpumodel.paths import DATA
from gpumodel.reports.words import publisher
from gpumodel.views.display import Text, say
from gpumodel.views.examples import START_TRAINING
from gpumodel.views.scenario_file import Saved, scenario_text
from gpumodel.views.state import settings_in
from gpumodel.views.theme import INK, VERMILION, Figure, figure

Trace = dict[str, Any]

TABLES = ("kernels", "collectives", "training", "current", "inference")


@functools.cache
def _read(table: str) -> pd.DataFrame:
    rows = pd.read_csv(DATA / "measurements" / f"{table}.csv")
    rows.attrs["expected_columns"] = list(rows.columns)  # so that no reader warns of `url` or `notes`
    return rows


def published(table: str, **wanted: Any) -> pd.DataFrame:
    """The rows of a table in data/measurements whose columns have these values, or one of a list of them."""
    if table not in TABLES:
        raise InputError(f"table: {shown(table)} is not known. Use one of {', '.join(TABLES)}.")
    rows = _read(table)
    for name, value in wanted.items():
        if name not in rows:
            raise InputError(f"{shown(name)} is not a column of {table}. Use one of {', '.join(rows.columns)}.")
        rows = rows[rows[name].isin(value if isinstance(value, list) else [value])]
    return rows.reset_index(drop=True)


def cite(rows: pd.DataFrame) -> str:
    """Markdown links to those who published these rows."""
    links = {publisher(url): url for url in rows["url"]}
    return ", ".join(f"[{name}]({url})" for name, url in links.items())


def answer(markdown: str) -> None:
    """Display an exercise's answer, folded."""
    say(f"<details><summary>Answer</summary>\n\n{markdown}\n\n</details>")


def explore(label: str, **settings: Any) -> None:
    """Display the call that opens a scenario in the explorer. The site makes a link from the output's metadata."""
    scenario = Scenario.of(**settings)
    defaults = {name: getattr(scenario.training, name) for name in START_TRAINING}  # the explorer has its own
    defaults |= {} if "machines" in settings else {"gpus_per_node": scenario.cluster.gpus_per_node}
    call = ", ".join(f"{name}={value!r}" for name, value in (settings | defaults).items())
    saved = json.loads(scenario_text(Saved(settings_in(scenario))))
    words = Text(f"<details><summary>In the explorer: {label}</summary>\n\n`gm.explorer({call})`\n\n</details>")
    display(words, metadata={"gpumodel": {"label": label, "scenario": saved}})


def curve(name: str, x: Any, y: Any, color: str, hover: str, **line: Any) -> Trace:
    return {"name": name, "x": x, "y": y, "mode": "lines", "line": {"color": color, **line}, "hovertemplate": hover}


def dots(name: str, x: Any, y: Any, color: str, hover: str, **marker: Any) -> Trace:
    style = {"color": color, "size": 9, **marker}
    return {"name": name, "x": x, "y": y, "mode": "markers", "marker": style, "hovertemplate": hover}


def line_and_dots(
    name: str, predicted: tuple[Any, Any], measured: tuple[Any, Any], color: str, hover: str
) -> list[Trace]:
    """A prediction and its measurements, each as (x, y), under one entry of the legend."""
    return [
        curve(name, *predicted, color, hover),
        dots(f"{name}, measured", *measured, color, hover) | {"showlegend": False},
    ]


def bars(name: str, lengths: Mapping[str, float], color: str, unit: str) -> Trace:
    """One horizontal bar for each label."""
    places = {"x": list(lengths.values()), "y": [html.escape(label, quote=False) for label in lengths]}
    style = {"marker": {"color": color}, "hovertemplate": f"%{{x:.3~r}} {unit}"}
    return {"type": "bar", "orientation": "h", "name": name, **places, **style}


def log_axis(values: Any) -> dict[str, Any]:
    """A log axis for these values, with ticks far enough apart to read."""
    span = np.nanmax(values) / np.nanmin(values)
    return {"type": "log"} | ({"dtick": 1} if span > 300 else {"dtick": "D2"} if span > 7 else {})


def upright(x: float) -> dict[str, Any]:
    """A dashed line up the whole figure."""
    line = {"color": INK, "dash": "dash", "width": 1.5}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def stacked(traces: list[Trace], **layout: Any) -> Figure:
    """Horizontal bars end to end, the first label on top."""
    rows = {"type": "category", "autorange": "reversed"}
    layout.setdefault("height", 135 + 34 * len(traces[0]["y"]))
    return figure(traces, barmode="stack", yaxis=rows, showlegend=True, **layout)


def time_bars(steps: Mapping[str, Any], title: str, measured_s: Any = None) -> Figure:
    """Where the time of each step goes. A step is an Estimate, or a row of `predict` or `sweep`."""
    traces = [
        bars(name, {label: 1e3 * getattr(step, part) for label, step in steps.items()}, color, "ms")
        for part, (name, color, _) in TIME_PARTS.items()
        if any(getattr(step, part) > 0 for step in steps.values())
    ]
    if measured_s is not None:
        traces.append(measured_marks([1e3 * seconds for seconds in measured_s], traces[0]["y"], "ms"))
    return stacked(traces, title=title, x="One step (ms)")


def step_bars(labels: Iterable[str], runs: pd.DataFrame) -> Figure:
    """Published runs after `predict`, beside their measured times."""
    title = f"{runs.gpu.iloc[0]}: predicted bars, measured diamonds"
    steps = dict(zip(labels, runs.itertuples(), strict=True))
    return time_bars(steps, title, runs.micro_batch / runs.measured_samples_per_s_per_gpu)


def measured_marks(values: Any, labels: Any, unit: str) -> Trace:
    """Measurements to lay over horizontal bars."""
    outline = {"color": "white", "width": 1}
    return dots("measured", values, labels, VERMILION, f"%{{x:.3~r}} {unit}", symbol="diamond", size=11, line=outline)


def fit_words(step: Estimate) -> str:
    return "does not fit" if not step.fits else "may not fit" if may_not_fit(step.step) else "fits"


def unmeasured(step: Estimate) -> str:
    """The estimate's warning that no published run is like it, as HTML; nothing if some are."""
    return notes_html(note for note in step.typed_notes if note.kind == "extrapolated")
