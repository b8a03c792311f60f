"""The few SVG elements that a static picture is made of. Positions are pixels from the top left."""

from __future__ import annotations

import html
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
