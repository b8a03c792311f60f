"""Claims as data: the TOML format of data/claims.toml, which users write too. docs/claims.md describes it.

pydantic is slow to import, so this module is imported where a claim is read.
"""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from gpumodel.errors import InputError, printable, refused_in, shown
from gpumodel.readers.saved import check_version
from gpumodel.readers.schema import Form, checked
from gpumodel.readers.text import FilePath, decode, label, read_bytes

VERSION = 1
MAX_BYTES = 1_000_000
COMPARISONS = ("about", "at_least", "at_most", "between", "equals")
MAX_ITEMS = 50  # checks in a claim, or values to solve over

_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_SEVERAL = Field(min_length=2, max_length=MAX_ITEMS)
Text = Annotated[str, AfterValidator(lambda text: printable(" ".join(text.split())))]
Texts = Annotated[tuple[Text, ...], _ONE_OR_MORE]
Figure = Annotated[float, Field(strict=True, ge=0, lt=1e30)]
Settings = dict[str, Any]


class _Shared(Form):
    """Stated on a claim, these apply to each of its checks."""

    scenario: Settings = Field(default={})
    versus: Settings = Field(default={})  # what differs in a second scenario
    solve: Text = ""  # a setting that is left open; `over` has its values, or named cases
    over: Annotated[list[Any], _SEVERAL] | Annotated[dict[str, Settings], _SEVERAL] | None = None

    @model_validator(mode="after")
    def _over_needs_solve(self) -> Self:
        if self.over is not None and not self.solve:
            raise InputError("solve: missing. Name the setting whose values `over` gives.")
        return self


class Check(_Shared):
    """One figure that a claim states: a metric of `scenario`, or its ratio to the same metric of `versus`."""

    label: Text = ""
    metric: Text = ""
    about: Figure | None = None
    at_least: Figure | None = None
    at_most: Figure | None = None
    between: tuple[Figure, Figure] | None = None
    equals: StrictBool | None = None
    measured: Texts = ()  # ids of published rows, or "id/id" for a ratio

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.metric:
            raise InputError("metric: missing. Name one, such as tokens_per_s; `gpumodel claims --metrics` lists all.")
        if (count := sum(getattr(self, name) is not None for name in COMPARISONS)) != 1:
            raise InputError(f"{shown(self.metric)} has {count} comparisons. Give one of {', '.join(COMPARISONS)}.")
        if self.between and self.between[0] > self.between[1]:
            low, high = map(shown, self.between)
            raise InputError(f"between: [{low}, {high}] is not allowed. Put the smaller first.")
        return self

    @property
    def comparison(self) -> str:
        return next(name for name in COMPARISONS if getattr(self, name) is not None)

    @property
    def figures(self) -> tuple[float, ...]:
        return self.between or (float(getattr(self, self.comparison)),)


class _About(_Shared):
    id: Annotated[int, Field(strict=True, ge=1, lt=10**9)] = 0
    title: Text = ""  # a few words, for the scorecard
    text: Text = ""
    source: Text = ""
    assumptions: Texts = ()
    remark: Text = ""


class Claim(_About):
    check: Annotated[list[Check], Field(min_length=1, max_length=MAX_ITEMS), _ONE_OR_MORE]

    @property
    def checks(self) -> list[Check]:
        """Each with what the claim states for all of them."""
        found = []
        for one in self.check:
            shared = {"scenario": self.scenario | one.scenario, "versus": self.versus | one.versus}
            found.append(
                one.model_copy(update=shared if one.solve else shared | {"solve": self.solve, "over": self.over})
            )
        return found


class _OneCheck(_About, Check):
    """A claim with one check may state that check's fields itself."""


class ClaimsFile(Form):
    claim: Annotated[list[Settings], Field(min_length=1, max_length=1000), _ONE_OR_MORE]


def claim_of(table: Mapping[str, Any], position: int = 1) -> Claim:
    if "check" in table:
        claim = checked(Claim, table)
    else:
        only = checked(_OneCheck, table)
        claim = Claim.model_construct(**only.model_dump(include=set(_About.model_fields)), check=[only])
    return claim if claim.id else claim.model_copy(update={"id": position})


def read_claims(path: FilePath) -> list[Claim]:
    text = decode(read_bytes(path, MAX_BYTES), str(path))
    with refused_in(label(path)):
        try:
            fields = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid TOML: {label(error)}. Correct it there.") from None
        check_version(fields.pop("version", VERSION), VERSION)
        if "claim" not in fields and "metric" not in fields and "check" not in fields:
            raise InputError("claim: missing. Start each claim with [[claim]].")
        tables = checked(ClaimsFile, fields).claim if "claim" in fields else [fields]
        claims: dict[int, Claim] = {}
        for position, table in enumerate(tables, 1):
            with refused_in(f"claim {shown(table.get('id', position))}"):
                claim = claim_of(table, position)
                if claims.setdefault(claim.id, claim) is not claim:
                    raise InputError(f"id: {claim.id} stands twice. Give each claim its own.")
        return list(claims.values())
