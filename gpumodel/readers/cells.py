"""What a table's cells mean: a number as the file writes numbers, and which known column a header names."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpumodel.errors import shown
from gpumodel.inputs.other_names import factors_of, main_words, meant_by, synonym, words_of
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


_VAGUE = {"total", "type", "name"}
# Bookkeeping, and gpumodel's own results: near some setting's name, but no slip of the hand.
_ORDINARY = re.compile(
    r"id|names?|notes?|codes?|link|source|url|grade|assumed|errors?|warnings?|fits|mfu|bottleneck|time|date|loss"
    r"|(steptime|compute|memory|overhead|exposedcomm|bubble|comm)s|commbytesgpu|(allocated|device)gib"
    r"|((tokens|samples)sgpu|(prefill|decode)tokenss)(low|high)?|activeparams|measured(memory(gib|kind)|oom)"
    r"|measured((tokens|samples)sgpu|(prefill|decode)tokenss|steptimes)"
)

_OTHER_UNITS = {  # by the end of a setting's name: how its header would show the wrong unit, and what to do
    "_gb_s": (r"Gb/s", "gigabytes per second. If it holds gigabits, divide by 8"),
    "_gbps_per_node": (r"GBps", "gigabits a second. If it holds gigabytes, multiply by 8"),
}


def _key(header: str) -> str:
    """What 'GPUs per node', 'GPUs/node' and 'gpusPerNode' have in common."""
    return "".join(words_of(header)).replace("per", "")


class Headers:
    """The known columns, by any spelling of their names and aliases."""

    def __init__(self, names: Iterable[str], aliases: Mapping[str, str]) -> None:
        self.names = list(names)
        spellings = {alias: name for alias, name in aliases.items() if name in self.names}
        self._by_key = {_key(text): name for text, name in (spellings | {name: name for name in self.names}).items()}

    def name(self, header: object) -> str | None:
        return self._by_key.get(_key(header)) if isinstance(header, str) else None

    def count(self, row: Sequence[object]) -> int:
        """How many known columns a row would name, if it were the header."""
        return len({self.name(cell) for cell in row} - {None})

    def places(self, row: Sequence[str]) -> dict[int, str]:
        """The known column at each place of a header row. Another tool's name counts where ours is absent."""
        synonyms = {at: name for at, header in enumerate(row) if (name := synonym(header)) in self.names and name}
        own = {at: name for at, header in enumerate(row) if (name := self.name(header))}
        taken = {at: name for at, name in synonyms.items() if name not in own.values()}
        return dict(sorted((own | taken).items()))

    def doubts(self, row: Sequence[str], places: Mapping[int, str]) -> dict[int, str]:
        """A sentence for each header that is probably not read as its writer meant."""
        absent = [name for name in self.names if name not in map(self.name, row)]
        found = {}
        for at, header in enumerate(row):
            name = places.get(at)
            if name is None and (advice := self._advice(header, absent)):
                found[at] = f"Column {shown(header)} is not used. {advice}"
            elif name == "max_seq_len" and "seq_len" in absent:
                found[at] = f"Column {shown(header)} is read as the model's limit. If you train at it, name it seq_len."
            for end, (pattern, advice) in _OTHER_UNITS.items():
                if name and name.endswith(end) and re.search(pattern, header):
                    found[at] = f"Column {shown(header)} is read as {advice}."
        return found

    def _advice(self, header: str, absent: list[str]) -> str | None:
        """What to do about an unknown header, if it may hold a setting that the table lacks."""
        key = _key(header)
        if not key or _ORDINARY.fullmatch(key):
            return None
        if factors := [name for name in factors_of(header) if name in self.names]:
            return f"Give {' and '.join(factors)} instead." if set(factors) & set(absent) else None
        if others := [name for name in meant_by(header) if name in self.names]:
            meant = [name for name in others[:1] if name in absent]
        else:
            meant = self._mistyped(key) + _sharing_words(
                [word for word in main_words(header) if word not in _VAGUE], absent
            )
        return f"If it means {' or '.join(list(dict.fromkeys(meant))[:2])}, rename it." if meant else None

    def _mistyped(self, key: str) -> list[str]:
        swapped = [known for known in self._by_key if sorted(known) == sorted(key)]
        return [self._by_key[known] for known in swapped + difflib.get_close_matches(key, self._by_key, 1, 0.8)]


def _sharing_words(words: list[str], names: list[str]) -> list[str]:
    """The names that a header is part of ('accum'), or that it ends with or spells out ('grad_checkpointing')."""
    if len("".join(words)) < 2:
        return []
    found = []
    for name in names:
        own = set(main_words(name))
        if set(words) <= own or own == {words[-1]} or (len(own) > 1 and own <= set(words)):
            found.append(name)
    return found
