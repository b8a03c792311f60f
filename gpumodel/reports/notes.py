"""What an answer says beside its figures."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal

from gpumodel.reports.naming import Naming, keyword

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
