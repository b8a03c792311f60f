"""The pieces that the live pages are made of. Their layouts are in templates/screens."""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpumodel.errors import InputError
from gpumodel.paths import ON_SITE
from gpumodel.reports.render import render
from gpumodel.views.labels import LABELS, labelled


class Field(NamedTuple):
    """A control as a page draws it."""

    name: str
    label: str
    kind: str  # slider, list, buttons or text
    text: str  # empty while nothing is stated
    options: Sequence[str] = ()
    at: int | None = None  # the option that is chosen
    hint: str = ""
    placeholder: str = ""
    groups: Sequence[str] = ()  # the heading over each option of a long list
    note: str = ""
    url: str = ""  # of the note's source
    problem: str = ""  # why what was typed here is refused, as HTML


class Headline(NamedTuple):
    """A tab's answer: a verdict, the rest of its sentence, and a line below."""

    verdict: str
    rest: str = ""
    detail: str = ""
    tone: str = ""  # the verdict's colour: communication, compute, good or bad


class BarRow(NamedTuple):
    label: str
    pieces: Sequence[tuple[float, str]]  # end to end, each with its length and colour
    value: str
    note: str = ""
    url: str = ""  # of the note's source
    strong: bool = False
    name: str = ""  # for a page's action on it


@dataclass(frozen=True, repr=False)
class Bars:
    """A figure of labelled bars, as HTML that needs no script or style sheet. End a notebook cell with it."""

    caption: str
    bars: Sequence[BarRow]
    keys: Sequence[tuple[str, str]] = ()  # what each colour means

    def html(self, action: str = "") -> str:
        """With an action, each named bar's label is a button."""
        longest = max((sum(length for length, _ in bar.pieces) for bar in self.bars), default=1)
        return screen("bars", caption=self.caption, keys=self.keys, bars=self.bars, longest=longest, action=action)

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        return "\n".join([self.caption, *(f"{bar.label}: {bar.value}" for bar in self.bars)])


def screen(template: str, /, **values: Any) -> str:
    return render(f"screens/{template}.html", labelled=labelled, **values)


@functools.lru_cache(maxsize=256)
def field_html(field: Field, action: str = "set") -> str:
    """Cached, since a move changes one of the explorer's many controls."""
    return screen("field", f=field, action=action)


def refusal_words(refusal: InputError) -> str:
    """For a page, where a setting goes by its control's label, there are no flags, and the site has no commands."""
    words = re.sub(r"^\w+(?=: )", lambda name: labelled(name[0]) if name[0] in LABELS else name[0], str(refusal))
    words = re.sub(r" \(--[a-z][^()]*\)", "", words)
    return re.sub(r"`gpumodel [^`]*`", r"\g<0> (in the installed package)", words) if ON_SITE else words


def problem_html(error: Exception) -> str:
    """Refused input, or a fault of the program, to show where the answer would have been."""
    if isinstance(error, InputError):
        return screen("problem", message=refusal_words(error), trace="")
    return screen("problem", message=repr(error), trace="".join(traceback.format_exception(error)))
