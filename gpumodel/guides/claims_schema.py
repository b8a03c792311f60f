"""What a claim may hold."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from gpumodel.errors import InputError, printable, shown
from gpumodel.readers.schema import Form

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
    versus: Settings = Field(default={})
    solve: Text = ""
    over: Annotated[list[Any], _SEVERAL] | Annotated[dict[str, Settings], _SEVERAL] | None = None

    @model_validator(mode="after")
    def _over_needs_solve(self) -> Self:
        if self.over is not None and not self.solve:
            raise InputError("solve: missing. Name the setting whose values `over` gives.")
        return self


class CheckForm(_Shared):
    label: Text = ""
    metric: Text = ""
    about: Figure | None = None
    at_least: Figure | None = None
    at_most: Figure | None = None
    between: tuple[Figure, Figure] | None = None
    equals: StrictBool | None = None
    measured: Texts = ()

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.between and self.between[0] > self.between[1]:
            low, high = map(shown, self.between)
            raise InputError(f"between: [{low}, {high}] is not allowed. Put the smaller first.")
        return self


class ClaimForm(_Shared):
    id: Annotated[int, Field(strict=True, ge=1, lt=10**9)] | None = None
    title: Text = ""
    text: Text = ""
    source: Text = ""
    assumptions: Texts = ()
    remark: Text = ""


class WithChecks(ClaimForm):
    check: Annotated[list[CheckForm], Field(min_length=1, max_length=MAX_ITEMS), _ONE_OR_MORE]


class OneCheck(ClaimForm, CheckForm):
    """A claim with one check may state that check's fields itself."""


class ClaimsFile(Form):
    claim: Annotated[list[Settings], Field(min_length=1, max_length=1000), _ONE_OR_MORE]
