"""How every figure looks, and the plain dict that a figure is.

A figure is plotly's own JSON, `{"data": [trace, ...], "layout": {...}}`. Building it as dicts skips plotly's
validators, which cost more than the model does.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpumodel.reports.palette import BLUE, COLORS, GREEN, GREY, INK, ORANGE, PURPLE, SERIES, SKY, VERMILION

# Figures take their colours from here
__all__ = ["BLUE", "COLORS", "GREEN", "GREY", "INK", "ORANGE", "PURPLE", "SERIES", "SKY", "VERMILION"]

Figure = dict[str, Any]

GRID = "rgba(128,128,128,0.25)"
HEIGHT = 380
FONT = '-apple-system, "Segoe UI", Roboto, Inter, "Noto Sans", "DejaVu Sans Condensed", system-ui, sans-serif'

_AXIS = {
    "automargin": True,
    "gridcolor": GRID,
    "zerolinecolor": GRID,
    "minorloglabels": "complete",
    "ticklabelstandoff": 3,
    "title": {"standoff": 8, "font": {"size": 13}},
}
_TEMPLATE = {
    "layout": {
        "colorway": SERIES,
        "font": {"color": INK, "size": 13, "family": FONT},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "title": {"x": 0, "xref": "container", "pad": {"l": 4}, "font": {"size": 15, "color": INK}},
        "legend": {
            "orientation": "h",
            "traceorder": "normal",
            "x": 0,
            "xref": "container",
            "y": 0,
            "yref": "container",
            "yanchor": "bottom",
        },
        "margin": {"l": 10, "r": 24, "t": 40, "b": 10},
        "hoverlabel": {"namelength": -1},
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": GREY, "activecolor": BLUE},
        "annotationdefaults": {"showarrow": False, "arrowcolor": INK},
        "shapedefaults": {"line": {"color": INK}},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


def figure(
    traces: Iterable[dict[str, Any]],
    *,
    title: str = "",
    x: str = "",
    y: str = "",
    log_x: bool = False,
    log_y: bool = False,
    **layout: Any,
) -> Figure:
    """A figure of these plotly traces. `x` and `y` are axis titles, with units; the rest is plotly's layout."""
    for name, text, log in (("xaxis", x, log_x), ("yaxis", y, log_y)):
        axis = {"title": {"text": text}} if text else {}
        layout[name] = axis | ({"type": "log"} if log else {}) | layout.get(name, {})
    return {"data": list(traces), "layout": {"title": {"text": title}, **layout}}


def plain_figure(traces: Iterable[dict[str, Any]], *, title: str, x: str, **layout: Any) -> Figure:
    """The explorer's style: labels on the lines in place of a legend, few rules, and no zoom to trap a scroll."""
    fixed = {"fixedrange": True, "automargin": False, "zeroline": False, "tickformat": ",~r"}
    ruled = {
        "showgrid": False,
        "showline": True,
        "linecolor": GREY,
        "ticks": "outside",
        "tickcolor": GREY,
        "ticklen": 4,
    }
    layout["xaxis"] = {"title": {"text": x}} | fixed | ruled | layout.get("xaxis", {})
    layout["yaxis"] = fixed | {"gridcolor": faint(GREY, 0.18)} | layout.get("yaxis", {})
    plain: dict[str, Any] = {"showlegend": False, "dragmode": False, "margin": {"l": 56, "r": 24, "t": 24, "b": 48}}
    return figure(traces, title=title, **plain | layout)


def line(name: str, x: Any, y: Any, color: str, hover: str = "", width: float = 3) -> dict[str, Any]:
    """A trace. It answers the pointer only if there is a `hover` template."""
    pointer = {"hovertemplate": hover} if hover else {"hoverinfo": "skip"}
    return {"name": name, "x": x, "y": y, "mode": "lines", "line": {"color": color, "width": width}, **pointer}


def label(text: str, x: float, y: float, color: str, side: str, edge: str) -> dict[str, Any]:
    """Words whose `side` and `edge`, such as left and top, are next to a point. A log axis takes its logarithm."""
    shifts = {"xshift": {"left": 6, "right": -6}.get(side, 0), "yshift": {"bottom": 2, "top": -2}.get(edge, 0)}
    return {
        "text": text,
        "x": x,
        "y": y,
        "xanchor": side,
        "yanchor": edge,
        "font": {"color": color, "size": 14},
    } | shifts


def blank(title: str = "", **layout: Any) -> Figure:
    """A figure with nothing to show, and so without axes."""
    return figure([], title=title, xaxis={"visible": False}, yaxis={"visible": False}, **layout)


def faint(color: str, opacity: float = 0.2) -> str:
    """A see-through version of a '#rrggbb' colour, for bands and regions."""
    red, green, blue = bytes.fromhex(color[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def themed(source: Any) -> Figure:
    """A copy of a figure (a dict or a plotly Figure) in this theme, holding nothing that JSON cannot."""
    parts = source if isinstance(source, dict) else {"data": source.data, "layout": source.layout}
    layout = {"height": HEIGHT, **_plain(parts.get("layout", {})), "template": _plain(_TEMPLATE)}
    return {"data": [{"type": "scatter", **_plain(trace)} for trace in parts["data"]], "layout": layout}


def _plain(value: Any) -> Any:
    """Arrays become lists, and NaN and infinity become None, which plotly draws as a gap."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if hasattr(value, "to_plotly_json"):
        return _plain(value.to_plotly_json())
    array = np.asarray(value)
    if array.dtype.kind in "iuf":
        return np.where(np.isfinite(array), array, np.array(None)).tolist()
    return None if array.ndim == 0 and array.dtype.kind == "O" else _plain(array.tolist())  # pandas' NA is a gap too
