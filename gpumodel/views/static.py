"""A plotly figure as a small SVG, for readers without a kernel.

It draws scatter and bar traces on one pair of axes, with line and rectangle shapes and annotations. The
picture names whatever it leaves out. Its background is white, so that it reads the same on any page.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gpumodel.views import theme
from gpumodel.views.svg import Scale, box, letters, path, stroke, tag, text

Trace = dict[str, Any]

WIDTH = 760
_LETTER = 6.8  # pixels: the width of an average letter
_DARKER = {theme.ORANGE: "#a96400", theme.INK: None}  # for words, which need more contrast than lines
_SYMBOLS = {  # outlines, in radii from the centre; any other symbol is a circle
    "square": ((-1, -1), (1, -1), (1, 1), (-1, 1)),
    "diamond": ((0, -1.3), (1.3, 0), (0, 1.3), (-1.3, 0)),
    "triangle": ((0, -1.2), (1.2, 0.8), (-1.2, 0.8)),
}


def svg(figure: Any) -> str:
    """The picture of a figure. The same figure always gives the same text."""
    figure = theme.themed(figure)
    layout, height = figure["layout"], figure["layout"]["height"]
    traces, left_out = _drawable(figure)
    x, y = _scale("x", traces, layout), _scale("y", traces, layout)
    legend = _legend_rows(traces, layout)
    x.start = (
        14 + 22 * bool(title(y.axis)) + min(WIDTH * 0.6, _LETTER * max((letters(t) for _, t in y.ticks()), default=0))
    )
    margin = {"r": 24, "t": 12} | layout.get("margin", {})
    x.end, y.end = WIDTH - margin["r"], margin["t"] + 22 * bool(title(layout))
    y.start = height - 26 - 20 * bool(title(x.axis)) - 18 * len(legend)
    area = {"x": x.start, "y": y.end, "width": x.end - x.start, "height": y.start - y.end}
    shapes = layout.get("shapes", [])
    marks = [
        *(mark for shape in shapes if shape.get("layer") == "below" for mark in _shape(shape, x, y)),
        *(mark for trace in traces for mark in _DRAW[trace["type"]](trace, x, y)),
        *(mark for shape in shapes if shape.get("layer") != "below" for mark in _shape(shape, x, y)),
    ]
    parts = [
        tag("rect", width=WIDTH, height=height, fill="white"),
        text(6, 20, title(layout), "start", font_size=15),
        *_axes(x, y),
        tag("clipPath", tag("rect", **area), id="area"),
        tag("g", "".join(marks), clip_path="url(#area)"),
        *(_annotation(note, x, y) for note in layout.get("annotations", [])),
        *(entry for row, entries in enumerate(legend) for entry in _legend(entries, height - 18 * (len(legend) - row))),
        text(x.end, 20, f"Not shown here: {', '.join(left_out)}" if left_out else "", "end"),
    ]
    size = {"width": WIDTH, "height": height, "viewBox": f"0 0 {WIDTH} {height}"}
    font = {"font_family": "sans-serif", "font_size": 12, "fill": "#333"}
    return tag("svg", "".join(parts), xmlns="http://www.w3.org/2000/svg", **size, **font)


def title(owner: dict[str, Any]) -> str:
    """The title of a layout or an axis, as plotly's markup."""
    found = owner.get("title") or ""
    return found if isinstance(found, str) else found.get("text") or ""


# What to draw, and where


def _drawable(figure: theme.Figure) -> tuple[list[Trace], list[str]]:
    """The traces that can be drawn, each with its positions and colour filled in, and the kinds of the others."""
    traces: list[Trace] = []
    left_out = set()
    for index, trace in enumerate(figure["data"]):
        if trace["type"] not in _DRAW or (trace.get("xaxis", "x"), trace.get("yaxis", "y")) != ("x", "y"):
            left_out.add(trace["type"])
        elif trace.get("visible", True) is True:
            counts = len(trace.get("y", [])), len(trace.get("x", []))
            own = trace.get("line", {}).get("color") or trace.get("marker", {}).get("color")
            color = own if isinstance(own, str) else theme.SERIES[index % len(theme.SERIES)]
            before = traces[-1] if traces else {"x": [], "y": []}
            filled = {"x": list(range(counts[0])), "y": list(range(counts[1])), "color": color, "before": before}
            traces.append(filled | trace)
    _place_bars([trace for trace in traces if trace["type"] == "bar"], figure["layout"].get("barmode", "group"))
    return traces, sorted(left_out)


def _place_bars(bars: list[Trace], mode: str) -> None:
    """Give each bar trace its lane among its neighbours, and each bar the values at which it starts and ends."""
    stacked: dict[Any, float] = defaultdict(float)
    for index, trace in enumerate(bars):
        trace["along"], trace["across"] = "xy" if trace.get("orientation") == "h" else "yx"
        trace["lane"] = (index, len(bars)) if mode == "group" else (0, 1)
        trace["spans"] = []
        for i, (place, length) in enumerate(zip(trace[trace["across"]], trace[trace["along"]], strict=False)):
            start = _each(trace.get("base", stacked[place]), i) or 0
            trace["spans"].append((place, start, start + (length or 0)))
            if mode in ("stack", "relative") and "base" not in trace:
                stacked[place] += length or 0


def _scale(name: str, traces: list[Trace], layout: dict[str, Any]) -> Scale:
    values: list[Any] = []
    for trace in traces:
        values += [end for _, *ends in trace["spans"] for end in ends] if trace.get("along") == name else trace[name]
        values += [end for _, *ends in _errors(trace, name) for end in ends]
    for shape in layout.get("shapes", []):
        if shape.get(f"{name}ref", name) == name:
            values += [shape.get(f"{name}0"), shape.get(f"{name}1")]
    slots = any(trace.get("across") == name for trace in traces)
    from_zero = any(trace.get("along") == name for trace in traces)
    return Scale(layout.get(f"{name}axis", {}), values, slots=slots, from_zero=from_zero)


def _errors(trace: Trace, name: str) -> list[tuple[int, float, float]]:
    """The point's number and the two ends of each error bar along one axis."""
    above = trace.get(f"error_{name}", {}).get("array", [])
    below = trace.get(f"error_{name}", {}).get("arrayminus", above)
    points = enumerate(zip(trace[name], below, above, strict=False))
    return [(i, value - down, value + up) for i, (value, down, up) in points if None not in (value, down, up)]


def _each(setting: Any, index: int) -> Any:
    """One point's share of a setting that plotly takes either once or for each point."""
    return (setting[index] if index < len(setting) else None) if isinstance(setting, list) else setting


def _point_color(trace: Trace, index: int) -> str:
    color = _each(trace.get("marker", {}).get("color"), index)
    return color if isinstance(color, str) else trace["color"]


# Traces


def _points(trace: Trace, x: Scale, y: Scale) -> list[tuple[float, float] | None]:
    pairs = zip(map(x.coordinate, trace["x"]), map(y.coordinate, trace["y"]), strict=False)
    return [None if a is None or b is None else (x.at(a), y.at(b)) for a, b in pairs]


def _mode(trace: Trace) -> str:
    return trace.get("mode", "lines+markers" if len(trace["x"]) < 20 else "lines")


def _scatter(trace: Trace, x: Scale, y: Scale) -> Iterator[str]:
    points, mode = _points(trace, x, y), _mode(trace)
    runs = [[point for point in run if point] for present, run in groupby(points, bool) if present]
    for run in runs:
        if (closing := _closing(trace, run, x, y)) is not None:
            opacity = trace.get("opacity") if "fillcolor" in trace else 0.5
            yield tag("path", d=path(run + closing), fill=trace.get("fillcolor", trace["color"]), opacity=opacity)
        if "lines" in mode:
            yield stroke(run, trace["color"], trace.get("line", {}), trace.get("opacity"))
    yield from _error_bars(trace, x, y)
    for i, point in enumerate(points):
        if point and "markers" in mode:
            yield _marker(point, trace, i)
        if point and "text" in mode:
            where = _each(trace.get("textposition"), i) or ""
            right, down = ("right" in where) - ("left" in where), ("bottom" in where) - ("top" in where)
            anchor = ("end", "middle", "start")[right + 1]
            yield text(point[0] + 7 * right, point[1] + 4 + 12 * down, _each(trace.get("text"), i), anchor)


def _closing(trace: Trace, run: list[tuple[float, float]], x: Scale, y: Scale) -> list[tuple[float, float]] | None:
    """The points that close a filled line's outline; None if it is not filled."""
    match trace.get("fill"):
        case "toself":
            return []
        case "tozeroy":
            return [(run[-1][0], y.pixel(0)), (run[0][0], y.pixel(0))]
        case "tozerox":
            return [(x.pixel(0), run[-1][1]), (x.pixel(0), run[0][1])]
        case "tonexty" | "tonextx":
            return [point for point in reversed(_points(trace["before"], x, y)) if point]
    return None


def _error_bars(trace: Trace, x: Scale, y: Scale) -> Iterator[str]:
    for name in "xy":
        color = trace.get(f"error_{name}", {}).get("color", "#333" if trace["type"] == "bar" else trace["color"])
        for i, *ends in _errors(trace, name):
            values = [(end, trace["y"][i]) if name == "x" else (trace["x"][i], end) for end in ends]
            yield stroke([(x.pixel(a), y.pixel(b)) for a, b in values], color, {"width": 1})


def _marker(point: tuple[float, float], trace: Trace, index: int) -> str:
    marker, color = trace.get("marker", {}), _point_color(trace, index)
    radius, symbol = (_each(marker.get("size"), index) or 6) / 2, str(_each(marker.get("symbol"), index))
    paint = {"fill": "none", "stroke": color} if "open" in symbol else {"fill": color}
    paint["opacity"] = _each(marker.get("opacity", trace.get("opacity")), index)
    if outline := _SYMBOLS.get(symbol.split("-")[0]):
        return tag("path", d=path([(point[0] + a * radius, point[1] + b * radius) for a, b in outline]) + "Z", **paint)
    return tag("circle", cx=point[0], cy=point[1], r=radius, **paint)


def _bars(trace: Trace, x: Scale, y: Scale) -> Iterator[str]:
    flat = trace["along"] == "x"
    along, across = (x, y) if flat else (y, x)
    lane, lanes = trace["lane"]
    for i, (place, start, end) in enumerate(trace["spans"]):
        if (centre := across.coordinate(place)) is None:
            continue
        width = _each(trace.get("width"), i) or 0.8 * across.step / lanes
        sides = [across.at(centre + width * (lane - lanes / 2 + side)) for side in (0, 1)]
        ends = [along.pixel(start), along.pixel(end)]
        xs, ys = (ends, sides) if flat else (sides, ends)
        yield box(xs, ys, fill=_point_color(trace, i), opacity=trace.get("opacity"), stroke="white", stroke_width=0.5)
        label, where = str(_each(trace.get("text"), i) or ""), _each(trace.get("textposition"), i)
        if where == "outside":
            yield text(xs[1] + 4, sum(ys) / 2 + 4, label, "start") if flat else text(sum(xs) / 2, ys[1] - 4, label)
        elif where != "none" and _LETTER * letters(label) < abs(xs[1] - xs[0]) and abs(ys[1] - ys[0]) > 12:
            dark = _point_color(trace, i) in (theme.BLUE, theme.GREEN, theme.VERMILION)
            yield text(sum(xs) / 2, sum(ys) / 2 + 4, label, fill="white" if dark else None)
    yield from _error_bars(trace, x, y)


_DRAW = {"scatter": _scatter, "scattergl": _scatter, "bar": _bars}


# Around the traces


def _axes(x: Scale, y: Scale) -> Iterator[str]:
    for value, label in x.ticks():
        if not x.categories:
            top = y.end if x.axis.get("showgrid", True) else y.start - 4
            yield stroke([(x.pixel(value), y.start), (x.pixel(value), top)], "#ddd", {"width": 1})
        yield text(x.pixel(value), y.start + 16, label)
    for value, label in y.ticks():
        yield "" if y.categories else stroke([(x.start, y.pixel(value)), (x.end, y.pixel(value))], "#ddd", {"width": 1})
        yield text(x.start - 6, y.pixel(value) + 4, label, "end")
    yield text(x.across(0.5), y.start + 36, title(x.axis))
    yield text(-y.across(0.5), 16, title(y.axis), transform="rotate(-90)")


def _on_page(reference: str | None) -> bool:
    """Whether a shape's or an annotation's position is a fraction of the axis rather than a data value."""
    return reference == "paper" or str(reference).endswith("domain")


def _shape(shape: dict[str, Any], x: Scale, y: Scale) -> Iterator[str]:
    if shape.get("type") not in ("line", "rect"):
        return
    xs, ys = (
        [(scale.across if _on_page(shape.get(f"{name}ref")) else scale.pixel)(shape[name + end]) for end in "01"]
        for name, scale in (("x", x), ("y", y))
    )
    line = shape.get("line", {})
    if shape["type"] == "line":
        yield stroke(list(zip(xs, ys, strict=True)), line.get("color", theme.INK), line)
    else:
        outline = {"stroke": line.get("color", theme.INK), "stroke_width": line.get("width", 2)}
        yield box(xs, ys, fill=shape.get("fillcolor", "none"), opacity=shape.get("opacity"), **outline)


def _annotation(note: dict[str, Any], x: Scale, y: Scale) -> str:
    """As in plotly, an annotation's position on a log axis is a logarithm."""
    left, top = (
        scale.across(place)
        if _on_page(note.get(f"{name}ref"))
        else scale.pixel(place)
        if isinstance(place, str)
        else scale.at(place)
        for name, scale, place in (("x", x, note.get("x", 0)), ("y", y, note.get("y", 0)))
    )
    anchor = {"left": "start", "right": "end"}.get(note.get("xanchor", ""), "middle")
    down = {"top": 13, "bottom": -4}.get(note.get("yanchor", ""), 4) - note.get("yshift", 0)
    color, bold = note.get("font", {}).get("color"), str(note.get("text")).startswith("<b>")
    style = {"fill": _DARKER.get(color, color), "font_weight": "bold" if bold else None}
    return text(left + note.get("xshift", 0), top + down, note.get("text"), anchor, **style)


def _legend_rows(traces: list[Trace], layout: dict[str, Any]) -> list[list[tuple[float, Trace]]]:
    """The legend's entries, each with its left edge, wrapped into rows."""
    named = [trace for trace in traces if trace.get("name") and trace.get("showlegend", True)]
    rows: list[list[tuple[float, Trace]]] = []
    left = float(WIDTH)
    for trace in named if layout.get("showlegend", len(traces) > 1) else []:
        width = 40 + _LETTER * letters(trace["name"])
        if left + width > WIDTH:
            rows.append([])
            left = 10
        rows[-1].append((left, trace))
        left += width
    return rows


def _legend(entries: list[tuple[float, Trace]], top: float) -> Iterator[str]:
    for left, trace in entries:
        if trace["type"] == "bar" or trace.get("fill", "none") != "none":
            yield box([left + 8, left + 20], [top, top + 12], fill=trace.get("fillcolor", _point_color(trace, 0)))
        elif "lines" in _mode(trace):
            yield stroke([(left, top + 6), (left + 20, top + 6)], trace["color"], trace.get("line", {}))
        else:
            yield _marker((left + 14, top + 6), trace, 0)
        yield text(left + 25, top + 10, trace["name"], "start")
