"""What an answer says beside its figures, with each setting named as its reader types it: a keyword, or a flag."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from gpumodel.inputs.machines import Machines
from gpumodel.reports.words import listed

Naming = Callable[[str, Any], str]
"""Words for a setting with a value, or for the setting alone if the value is None."""


def value_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Machines):  # it has spaces and semicolons
        return f'"{value}"'
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def keyword(name: str, value: Any = None) -> str:
    """micro_batch=4"""
    return name if value is None else f"{name}={value if isinstance(value, bool) else value_words(value)}"


def flag(name: str, value: Any = None) -> str:
    """--micro-batch 4"""
    return f"--{name.replace('_', '-')}" + ("" if value is None else f" {value_words(value)}")


def names_words(names: Iterable[str], naming: Naming = keyword) -> str:
    """Several settings, without values."""
    return listed(naming(name, None) for name in names)


def settings_words(settings: Mapping[str, Any], naming: Naming = keyword) -> str:
    """Several settings, as they would be typed."""
    return (" " if naming is flag else ", ").join(naming(name, value) for name, value in settings.items())


# What an answer says beside its figures.

Kind = Literal["warning", "extrapolated", "assumed", "range", "detail"]
"""From the most urgent to the least. A short answer leaves the details out."""

_LABELS = {"warning": "Warning: ", "extrapolated": "Extrapolated: "}


@dataclasses.dataclass(eq=False)
class Note:
    """A sentence that names a setting is a function of the reader's naming: a keyword, a flag or a control's label."""

    kind: Kind
    topic: str  # what code and tests know it by
    words: str | Callable[[Naming], str]

    @property
    def label(self) -> str:
        return _LABELS.get(self.kind, "")

    def text(self, naming: Naming = keyword) -> str:
        """The sentence without its label."""
        return self.words if isinstance(self.words, str) else self.words(naming)

    def sentence(self, naming: Naming = keyword) -> str:
        return self.label + self.text(naming)

    def __str__(self) -> str:
        return self.sentence()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Note) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A lambda cannot be pickled, and an answer must be able to come back from another process."""
        return Note, (self.kind, self.topic, self.text())


def sentences(notes: Iterable[Note], naming: Naming = keyword) -> list[str]:
    """Each sentence once."""
    return list(dict.fromkeys(note.sentence(naming) for note in notes))
