"""What `claims` returns. guides/claims_text.py fills in the words."""

from __future__ import annotations

import dataclasses
from typing import Any

from gpumodel.guides.judge import VERDICTS


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A published figure, or the ratio of two. `predicted` is what gpumodel gives for those runs' own settings."""

    rows: str
    value: float
    unit: str
    quantity: str  # what was measured, which need not be the metric of the check
    predicted: float | None
    text: str
    urls: list[str]


@dataclasses.dataclass(frozen=True)
class Working:
    """How one check came out. `value` is for the scenario as stated, or the first of several listed values."""

    label: str
    metric: str
    verdict: str
    condition: str | None
    missing: str | None
    claimed: str
    computed: str
    value: float | None
    low: float | None
    high: float | None
    accepted: tuple[float, float | None]  # the least and the most that the claim allows
    scenario: dict[str, str]
    versus: dict[str, str] | None
    solved_over: str | None
    tried: list[dict[str, Any]]
    measured: list[Evidence]
    notes: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Judgement:
    """A claim with its verdict. `condition` goes with "holds only if", and `missing` with "cannot be judged"."""

    id: int
    claim: str
    verdict: str
    condition: str | None
    missing: str | None
    claimed: str
    computed: str
    assumptions: list[str]
    source: str
    remark: str
    checks: list[Working]
    title: str
    changed: list[str]  # by the user; these end the assumptions too

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def explain(self) -> str:
        """The working: each check's scenario, its figures and the published ones."""
        from gpumodel.guides.claims_text import working_text

        return working_text(self)

    def __repr__(self) -> str:
        return str(self.explain())

    def _repr_html_(self) -> str:
        from gpumodel.guides.claims_text import claims_html

        return claims_html(Scorecard([self]), opened=True)


class Scorecard(list[Judgement]):
    """Judgements, in order."""

    def counts(self) -> dict[str, int]:
        return {verdict: sum(one.verdict == verdict for one in self) for verdict in VERDICTS}

    def tally(self) -> str:
        return "; ".join(f"{verdict}: {count}" for verdict, count in self.counts().items())

    def __repr__(self) -> str:
        from gpumodel.guides.claims_text import scorecard_text

        return scorecard_text(self)

    def _repr_html_(self) -> str:
        from gpumodel.guides.claims_text import claims_html

        return claims_html(self, opened=False)
