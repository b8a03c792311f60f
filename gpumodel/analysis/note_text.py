"""The sentence of each note.

{rate} is one of the note's values, {size:count} is one put through a function of FORMS, and {@seq_len} or {@tp=1} is a
setting, in the reader's own words for it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpumodel.analysis.notes import Note
from gpumodel.reports import notes as written
from gpumodel.reports.naming import Naming, keyword, settings_words
from gpumodel.reports.words import count, duration, listed, number

LABELS = {"warning": "Warning: ", "extrapolated": "Extrapolated: "}
FORMS: dict[str, Callable[[Any, Naming], str]] = {
    "": lambda value, _: value if isinstance(value, str) else number(value),
    "whole": lambda value, _: f"{value:.0f}",
    "percent": lambda value, _: f"{value:.0%}",
    "count": lambda value, _: count(value),
    "duration": lambda value, _: duration(value),
    "names": lambda names, naming: listed(naming(name, None) for name in names),
    "settings": lambda pairs, naming: settings_words(dict(pairs), naming),
}

SENTENCES: dict[str, str] = {}


def filled(template: str, values: Mapping[str, Any], naming: Naming = keyword) -> str:
    def field(match: re.Match[str]) -> str:
        if match["setting"]:
            return naming(match["name"], match["more"])
        return FORMS[match["more"] or ""](values[match["name"]], naming)

    return re.sub(r"\{(?P<setting>@)?(?P<name>\w+)(?:[:=](?P<more>[\w-]+))?\}", field, template)


def unlabelled(note: Note, naming: Naming = keyword, own: Mapping[str, str] | None = None) -> str:
    """`own` has the sentences of a caller's own topics."""
    template = own[note.topic] if own and note.topic in own else SENTENCES[note.topic]
    return filled(template, dict(note.values), naming)


def sentence(note: Note, naming: Naming = keyword, own: Mapping[str, str] | None = None) -> str:
    if isinstance(note, written.Note):
        return note.sentence(naming)
    return LABELS.get(note.kind, "") + unlabelled(note, naming, own)


def sentences(notes: Iterable[Note], naming: Naming = keyword, own: Mapping[str, str] | None = None) -> list[str]:
    """Each sentence once."""
    return list(dict.fromkeys(sentence(note, naming, own) for note in notes))
