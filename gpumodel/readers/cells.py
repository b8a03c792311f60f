"""What a cell of a table means: its text, or its number under the file's way of writing numbers."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpumodel.errors import shown
from gpumodel.inputs.settings import without_unit
from gpumodel.readers.text import MAX_DIGITS

Value = int | float | str


@dataclass(frozen=True)
class Unclear:
    """A cell that has no one meaning, and what to tell the user."""

    reason: str


class Formula(str):
    """A spreadsheet formula that was saved without its result."""


_OTHER = {".": ",", ",": "."}
_SPACES = str.maketrans("\u00a0\u202f\u2009", "   ", "\u200b\u200e\u200f\u2060\ufeff")  # odd ones, and invisible marks
_PLAIN = str.maketrans("\u2212\u2019", "-'") | {code + 0xFEE0: code for code in range(33, 127)}  # and full-width forms
_USUAL = re.compile(r"[0-9]+(\.(?![0-9]{3}$)[0-9]+)?")  # '2048' and '14.5', but not '1.024'
_PATTERNS = {  # by decimal mark. Digits group in threes (or, in India, twos and a three) under one separator.
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}([ '_{other}])(?:(?:\d{{3}}\1)*|(?:\d\d\1)+)\d{{3}})"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in _OTHER.items()
}
_UNGROUP = {mark: str.maketrans(mark, ".", " '_" + other) for mark, other in _OTHER.items()}


def text_of(cell: object) -> str:
    """A cell as stripped text; a stored number such as 4090.0 reads '4090'."""
    if isinstance(cell, str):
        return (cell if cell.isascii() else cell.translate(_SPACES)).strip()
    if isinstance(cell, float) and cell.is_integer():
        return f"{cell:.0f}"
    return "" if cell is None else str(cell).strip()


def readings(text: str) -> dict[str, float]:
    """The number that `text` is under each decimal mark: '2,5' has one reading, '1,024' two and '8B' none."""
    if len(text) > MAX_DIGITS:
        return {}
    if usual := _USUAL.fullmatch(text):  # a short cut
        return dict.fromkeys("." if usual[1] else ".,", float(text))
    text = text.translate(_PLAIN)
    found = {mark: float(text.translate(_UNGROUP[mark])) for mark in _OTHER if _PATTERNS[mark].fullmatch(text)}
    return {mark: value for mark, value in found.items() if math.isfinite(value)}


def read_cells(
    columns: Mapping[int, Sequence[object]], names: Mapping[int, str], kinds: Mapping[int, type], separator: str
) -> dict[int, list[Value | Unclear]]:
    """The values of some columns; '' for an empty cell. `separator` is the file's, and a hint at its decimal mark."""
    # Each distinct text is read once: tables repeat themselves.
    texts = {at: {cell for cell in cells if type(cell) is str} for at, cells in columns.items()}
    numeric = {
        at: {cell: readings(without_unit(names[at], text_of(cell))) for cell in texts[at]}
        for at in kinds
        if kinds[at] in (int, float)
    }
    marks = {at: _marks_shown(found.values()) for at, found in numeric.items()}
    file_marks = set().union(*marks.values()) or _marks_of_counts(
        found for at in numeric if kinds[at] is int for found in numeric[at].values() if separator != ","
    )
    values = {}
    for at, kind in kinds.items():
        known: dict[str, Value | Unclear] = {cell: text_of(cell) for cell in texts[at]}
        for cell, found in numeric.get(at, {}).items():
            if found:
                text = without_unit(names[at], text_of(cell))
                known[cell] = _number(text, found, kind, marks[at] or file_marks, separator)
        values[at] = [known[cell] if type(cell) is str else _stored(cell, kind) for cell in columns[at]]
    return values


def _marks_shown(cells: Iterable[dict[str, float]]) -> set[str]:
    """The decimal marks proved by cells that can be read in one way only."""
    return {mark for found in cells if len(found) == 1 for mark in found}


def _marks_of_counts(cells: Iterable[dict[str, float]]) -> set[str]:
    """Weaker evidence: a count written '2.048' is whole only if the decimal mark is a comma."""
    return _marks_shown(map(_whole, cells))


def _whole(found: dict[str, float]) -> dict[str, float]:
    return {mark: value for mark, value in found.items() if value.is_integer()}


def _number(text: str, found: dict[str, float], kind: type, marks: set[str], separator: str) -> Value | Unclear:
    if len(set(found.values())) == 1:
        return _as_kind(next(iter(found.values())), kind)
    if mark := _decimal_mark(text, found, kind, marks, separator):
        return _as_kind(found[mark], kind)
    small, large = sorted(found.values())
    plain = f"{small:g}"
    if not small.is_integer():
        point = separator == "," and "," not in marks  # in other files, 1.354 may be as unclear as 1,354
        plain = plain if point and "," in text else f"{text}0"
    return Unclear(f"{shown(text)} could be {small:g} or {large:.0f}. Write {large:.0f} or {plain}.")


def _decimal_mark(text: str, found: dict[str, float], kind: type, marks: set[str], separator: str) -> str | None:
    """The decimal mark for a cell such as '1,024' or '4.000', given the `marks` that other cells show; None if open."""
    whole = _whole(found)
    if kind is int and len(whole) == 1:  # thousands, unless the file writes its decimals in just this way
        (mark,) = whole
        return None if marks == {_OTHER[mark]} else mark
    if separator == "," and "." in text and marks:  # a comma-separated file very rarely has points for thousands
        return "." if "." in marks else None
    if marks:
        return next(iter(marks)) if len(marks) == 1 else None
    if kind is int:
        return "." if "," in text and separator == "," else None
    return "." if "." in text and separator != ";" else None


def _as_kind(value: float, kind: type) -> int | float:
    """A fraction in a column of counts stays a fraction, for the model to refuse by name."""
    return int(value) if kind is int and value.is_integer() else value


def _stored(cell: object, kind: type) -> Value | Unclear:
    """A cell that a workbook or a DataFrame holds as something other than plain text."""
    if cell is None:
        return ""
    if isinstance(cell, Formula):
        return Unclear(
            f"the formula {shown(str(cell))} has no saved result. Open the file in a spreadsheet and save it."
        )
    is_number = isinstance(cell, int | float | numbers.Real) and not isinstance(cell, bool)
    if is_number and kind in (int, float) and abs(cell) < 10**MAX_DIGITS:  # type: ignore[arg-type]
        return _as_kind(float(cell), kind)  # type: ignore[arg-type]
    return text_of(cell)
