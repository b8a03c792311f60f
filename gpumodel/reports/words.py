"""Numbers as a sentence shows them, and text as a terminal does."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Sequence, Sized
from typing import TypeVar

WIDTH = 120  # columns
Rows = Sequence[Sequence[str]]


def number(value: float) -> str:
    """Three significant figures, with thousands separators and no exponent."""
    if value == 0:
        return "0"
    digits = 2 - math.floor(math.log10(abs(value)))
    return (
        f"{round(value, 0 if value % 1 == 0 and value < 1e5 else digits):,.0f}"
        if round(abs(value), 1) >= 100
        else f"{value:.3g}"
    )


def duration(seconds: float) -> str:
    """In the unit that people would use: 340 ms, 16 min, 2.1 days."""
    for unit, size, least in (("years", 365.25 * 86400, 2), ("days", 86400, 2), ("h", 3600, 2), ("min", 60, 5)):
        if seconds >= least * size:
            return f"{number(float(f'{seconds / size:.2g}'))} {unit}"
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size or seconds == 0:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1e6)} us"


def data_size(size_bytes: float) -> str:
    """40.3 GB, 38 MB."""
    return f"{number(size_bytes / 1e9)} GB" if size_bytes >= 1e8 else f"{number(size_bytes / 1e6)} MB"


def gb_s(bytes_per_s: float) -> str:
    return f"{number(bytes_per_s / 1e9)} GB/s"


def money(usd: float) -> str:
    """$0.27, $70, $9,200."""
    if 0 < usd < 0.005:
        return "under $0.01"
    return f"${usd:.2f}" if 0 < usd < 10 else f"${number(float(f'{round(usd):.3g}'))}"


def count(value: float) -> str:
    """8.03B, 124M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if value >= size:
            return f"{number(value / size)}{suffix}"
    return number(value)


def counted(value: float, noun: str, plural: str = "") -> str:
    """1 node, 2 nodes."""
    return f"{number(value)} {noun if number(value) == '1' else plural or noun + 's'}"


def apart(first: float, second: float) -> tuple[str, str]:
    """Two numbers, with more decimals where three figures would make them look equal: 24.03 and 24."""
    shown = number(first), number(second)
    for decimals in (1, 2, 3):
        if shown[0] == shown[1]:
            shown = f"{round(first, decimals):,.10g}", f"{round(second, decimals):,.10g}"
    return shown


def gain(ratio: float) -> str:
    """A change of throughput: +35%, or 2.4x."""
    return f"{ratio:.1f}x" if ratio >= 2 else f"{ratio - 1:+.0%}"


def listed(words: Iterable[str], last: str = "and") -> str:
    """a, b and c."""
    *others, final = words
    return f"{', '.join(others)} {last} {final}" if others else final


def wrapped(text: str, indent: str = "") -> str:
    """Each line cut to a terminal's width. The lines that continue one start with `indent`."""
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    glued = re.sub(r"(?<=\d) (?=(s|ms|us|min|h|days|[GM]i?B)\b)", "\0", text)  # a unit stays with its number
    return "\n".join(map(wrapper.fill, glued.split("\n"))).replace("\0", " ")


def publisher(url: str) -> str:
    """A repository's name, or else the site's."""
    return re.sub(r"https?://(?:github.com/([^/]+/[^/]+)|([^/]+)).*", r"\1\2", url)


def lined_up(rows: Rows) -> str:
    """Rows of text in columns, for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Report(str):
    """Text that a notebook shows as it would be printed."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


# A progress bar for work that turns out to be long.

T = TypeVar("T")


def with_progress(items: Iterable[T], doing: str) -> Iterable[T]:
    """`items`, with a bar on standard error once they have taken two seconds."""
    if isinstance(items, Sized) and len(items) <= 1:
        return items
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}" if isinstance(items, Sized) else "{desc}: {n:,} [{elapsed}]"
    return tqdm(items, desc=doing, bar_format=layout, delay=2, leave=False)
