"""What a static picture is made of: a few SVG elements, and axes. Positions are pixels from the top left."""

from __future__ import annotations

import html
import math
import re
from itertools import pairwise
from typing import Any

from gpumodel.errors import printable

_LINE = 15
_DASHES = {"dot": "2 4", "dash": "8 5", "longdash": "14 6", "dashdot": "8 4 2 4"}


def tag(name: str, content: str = "", **attributes: Any) -> str:
    shown = {key: _number(value) if isinstance(value, float) else value for key, value in attributes.items()}
    listed = "".join(
        f' {k.replace("_", "-")}="{html.escape(printable(str(v)))}"' for k, v in shown.items() if v is not None
    )
    return f"<{name}{listed}>{content}</{name}>" if content else f"<{name}{listed}/>"


def _number(value: float) -> str:
    """Rounded twice, so that the last bit of a result, which differs between machines, cannot tip a half."""
    return f"{round(round(value, 6), 1 if abs(value) > 1 else 2) + 0.0:g}"


def path(points: list[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{_number(a)},{_number(b)}" for a, b in points)


def stroke(points: list[tuple[float, float]], color: str, line: dict[str, Any], opacity: float | None = None) -> str:
    if line.get("shape") == "hv":
        points = [corner for a, b in pairwise(points) for corner in (a, (b[0], a[1]))] + points[-1:]
    style = {"stroke_width": line.get("width", 2), "stroke_dasharray": _DASHES.get(line.get("dash", ""))}
    return tag("path", d=path(points), fill="none", stroke=color, opacity=opacity, **style)


def box(xs: list[float], ys: list[float], **paint: Any) -> str:
    return tag("rect", x=min(xs), y=min(ys), width=abs(xs[1] - xs[0]), height=abs(ys[1] - ys[0]), **paint)


def text(left: float, baseline: float, markup: object, anchor: str = "middle", **style: Any) -> str:
    lines = enumerate(words("" if markup is None else str(markup)).splitlines())
    return "".join(
        tag("text", html.escape(printable(line)), x=left, y=baseline + _LINE * row, text_anchor=anchor, **style)
        for row, line in lines
    )


def letters(markup: object) -> int:
    """The letters in the longest line."""
    return max(map(len, words(str(markup)).splitlines()), default=0)


def words(markup: str) -> str:
    """HTML, or plotly's subset of it, as plain text."""
    spaced = re.sub(r"</t[dh]>", " ", re.sub(r"<br\s*/?>|</(p|div|li|tr|h\d)>", "\n", markup))
    return html.unescape(re.sub(r"</?[a-zA-Z][^<>]*>", "", spaced)).strip()


class Scale:
    """A linear, log or category axis, from plotly's description of it and the values drawn on it.

    A coordinate is a value's place before it becomes pixels: the value, its logarithm or its category's number.
    """

    def __init__(
        self, axis: dict[str, Any], values: list[Any], *, slots: bool = False, from_zero: bool = False
    ) -> None:
        """`slots` leaves room for bars or cells that stand on this axis; `from_zero` is for bars that run along it."""
        values = [value for value in values if value is not None]
        self.axis = axis
        self.log = axis.get("type") == "log"
        named = axis.get("type") == "category" or any(isinstance(value, str) for value in values)
        self.categories = list(dict.fromkeys(map(str, axis.get("categoryarray", []) + values))) if named else []
        known = sorted({c for c in map(self.coordinate, values) if c is not None}) or [0.0]
        self.step = min((b - a for a, b in pairwise(known)), default=1.0)
        pad = self.step / 2 if slots or named else 0.04 * (known[-1] - known[0]) or 1.0
        self.low, self.high = known[0] - pad, known[-1] + pad
        if (from_zero or axis.get("rangemode") == "tozero") and not self.log and known[0] >= 0:
            self.low = 0.0
        low, high = axis.get("range") or (None, None)
        self.low, self.high = self.low if low is None else low, self.high if high is None else high
        if axis.get("autorange") == "reversed":
            self.low, self.high = self.high, self.low
        self.start, self.end = 0.0, 1.0  # the pixels at which it begins and ends

    def coordinate(self, value: Any) -> float | None:
        """None for a value that has no place on this axis."""
        if value is None:
            return None
        if str(value) in self.categories:
            return self.categories.index(str(value))
        if isinstance(value, str) or (self.log and value <= 0):
            return None
        return math.log10(value) if self.log else value

    def at(self, coordinate: float) -> float:
        """The pixel of a coordinate."""
        return self.across((coordinate - self.low) / (self.high - self.low or 1.0))

    def across(self, fraction: float) -> float:
        """The pixel at this fraction of the axis."""
        return self.start + fraction * (self.end - self.start)

    def pixel(self, value: Any) -> float:
        """The pixel of a data value; the start of the axis if it has no place, as zero has none on a log axis."""
        coordinate = self.coordinate(value)
        return self.start if coordinate is None else self.at(coordinate)

    def ticks(self) -> list[tuple[Any, str]]:
        """The value and the label of each tick that is in view."""
        if self.axis.get("visible") is False or self.axis.get("showticklabels") is False:
            return []
        low, high = sorted((self.low, self.high))
        values = self.axis.get("tickvals", self.categories or (_log_ticks if self.log else _round_ticks)(low, high))
        labels = self.axis.get("ticktext") or [self._label(value) for value in values]
        return [
            (value, str(label))
            for value, label in zip(values, labels, strict=False)
            if (coordinate := self.coordinate(value)) is not None and low - 1e-9 <= coordinate <= high + 1e-9
        ]

    def _label(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if self.axis.get("tickformat", "").endswith("%"):
            return f"{100 * value:g}%"
        if self.axis.get("tickformat", "").startswith(","):
            return f"{value:,.10g}{self.axis.get('ticksuffix', '')}"
        size, unit = next(((s, u) for s, u in _UNITS if abs(value) >= max(s, 1e4)), (1, ""))
        return f"{self.axis.get('tickprefix', '')}{value / size:g}{unit}{self.axis.get('ticksuffix', '')}"


_UNITS = ((1e15, "P"), (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


def _round_ticks(low: float, high: float) -> list[float]:
    """At most about seven multiples of 1, 2 or 5 times a power of ten."""
    rough = (high - low or 1.0) / 7
    decade = 10.0 ** math.floor(math.log10(rough))
    step = decade * next(factor for factor in (1, 2, 5, 10, 20) if factor * decade >= rough)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Powers of ten, with 2 and 5 between them where there is room. The limits are logarithms."""
    if high - low < 1:
        return _round_ticks(10**low, 10**high)
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 10))
    return [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if high - low < 3 else (1,))]
