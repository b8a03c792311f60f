"""The one error that users see."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Refused input. The message is one line: the field, the value and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """IPython prints this in place of a traceback."""
        return [f"gpumodel: {self}"]


@contextlib.contextmanager
def refused_in(place: str) -> Iterator[None]:
    """Start the message of any refusal with the file, the row or the claim that it is about."""
    try:
        yield
    except InputError as refusal:
        raise InputError(f"{place}: {refusal}") from None


def printable(text: str) -> str:
    """Text with a visible mark for each character that a terminal would obey or XML would refuse."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def shown(value: object) -> str:
    """A user's value as a message quotes it: on one line, and short."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    text = (
        repr(value) if isinstance(value, str) else f"{value:.0f}" if whole else printable(" ".join(str(value).split()))
    )
    return text if len(text) <= 80 else text[:77] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the names nearest to `word`, or '' if none is near."""
    names = {name.lower(): name for name in known}
    bare = {name.lstrip("-"): name for name in names}  # dashes that all flags share are no likeness
    near = [bare[name] for name in difflib.get_close_matches(word.lower().lstrip("-")[:80], bare, cutoff=0.65)]
    return f" Did you mean {' or '.join(names[name] for name in near)}?" if near else ""
