"""How every figure looks, and the plain dict that a figure is.

A figure is plotly's own JSON, `{"data": [trace, ...], "layout": {...}}`. Building it as dicts skips plotly's
validators, which cost more than the model does.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpumodel.reports.palette import BLUE, COLORS, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION

# Figures take their colours from here
__all__ = ["BLUE", "COLORS", "GREEN", "GREY", "ORANGE", "PURPLE", "SKY", "VERMILION"]

Figure = dict[str, Any]

SERIES = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, GREY)

INK = "#767676"  # readable on white and on black; in a live figure, text of this colour takes the page's text colour
GRID = "rgba(128,128,128,0.25)"
HEIGHT = 380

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
        "font": {"color": INK, "size": 13, "family": "system-ui, sans-serif"},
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
