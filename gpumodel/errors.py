"""The one error that users see."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Refused input. The message is one line: the field, the value and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """IPython prints this in place of a traceback."""
        return [f"gpumodel: {self}"]


def shown(value: object) -> str:
    """A user's value as a message quotes it: on one line, and short."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    text = repr(value) if isinstance(value, str) else f"{value:.0f}" if whole else " ".join(str(value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the names nearest to `word`, or '' if none is near."""
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower()[:80], names, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(names[name] for name in near)}?" if near else ""
