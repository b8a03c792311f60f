"""The keys of a config.json, each checked as it is read."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from gpumodel.errors import InputError, shown

MOST = 10**9


class NoShape(InputError):
    """The file is sound, but a shape cannot describe its model."""


@dataclasses.dataclass(frozen=True)
class Keys:
    """A file's values over its architecture's defaults. Like transformers, it ignores a key that has no default."""

    given: dict[str, Any]
    defaults: dict[str, Any]
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # the architecture's own name for a usual key
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)  # whatever the file says

    def states(self, key: str) -> bool:
        return key in self.given or self.names.get(key) in self.given

    def value(self, key: str) -> Any:
        if key in self.fixed or key not in self.defaults:
            return self.fixed.get(key)
        own = self.names.get(key, key)
        if own in self.given and self.given.get(key, self.given[own]) != self.given[own]:
            raise InputError(f"{own} and {key} mean the same, and differ. Keep one.")
        return self.given.get(own, self.given.get(key, self.defaults[key]))

    def refusal(self, key: str, remedy: str) -> InputError:
        name = key if key in self.given else self.names.get(key, key)
        found = f"{shown(json.dumps(self.given[name]))[1:-1]} is not supported" if name in self.given else "missing"
        return InputError(f"{name}: {found}. {remedy}")

    def count(self, key: str, otherwise: int | None = None, least: int = 1) -> int:
        """A whole number; `otherwise` stands for null."""
        value = self.value(key)
        if value is None and otherwise is not None:
            return otherwise
        if type(value) not in (int, float) or not least <= value <= MOST or value % 1:
            raise self.refusal(key, f"Use a whole number from {least} to {MOST:,}.")
        return int(value)

    def flag(self, key: str, otherwise: bool = False) -> bool:
        """`otherwise` is for an architecture that has no such key."""
        if key in self.defaults and not isinstance(self.value(key), bool):
            raise self.refusal(key, "Use true or false.")
        return otherwise if self.value(key) is None else bool(self.value(key))

    def drops(self, key: str) -> bool:
        """Whether a dropout probability is above zero."""
        value = self.value(key)
        if key in self.defaults and (type(value) not in (int, float) or not 0 <= value <= 1):
            raise self.refusal(key, "Use a number from 0 to 1.")
        return bool(value)

    def word(self, key: str) -> str:
        if key in self.defaults and not isinstance(self.value(key), str):
            raise self.refusal(key, "Use a name in quotes.")
        return str(self.value(key) or "")

    def labels(self) -> int:
        """A classifier's classes."""
        names = self.given.get("id2label")
        if names is None:
            return Keys(self.given, {"num_labels": 2}).count("num_labels")
        if not isinstance(names, dict) or not names:
            raise self.refusal("id2label", "Use an object with an entry for each class.")
        return len(names)

    def require(self, only: dict[str, Any]) -> None:
        """Refuse a variant that a shape cannot describe: each of these keys must be left out, null, or as in `only`."""
        for key, value in only.items():
            if self.given.get(key) not in (None, value):
                raise NoShape(self.refusal(key, f"A shape describes {json.dumps(value)} alone."))
