"""What an answer says beside its figures, as data. analysis/note_text.py has a sentence for each topic."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

Kind = Literal["warning", "extrapolated", "assumed", "range", "detail"]
"""From the most urgent to the least. A short answer leaves the details out."""


class Note(NamedTuple):
    """Equal notes are equal keys, so `dict.fromkeys(notes)` says each once."""

    kind: Kind
    topic: str
    values: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        from gpumodel.analysis.note_text import sentence

        return sentence(self)


def note(kind: Kind, topic: str, /, **values: Any) -> Note:
    return Note(kind, topic, tuple(values.items()))
