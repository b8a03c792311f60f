"""Verdicts on claims: those of data/claims.toml, or a user's own."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from gpumodel.analysis.predict import own_gpus
from gpumodel.analysis.scenario import RigLike, as_rig
from gpumodel.core.errors import InputError, shown
from gpumodel.core.paths import DATA
from gpumodel.guides.conditions import value_text
from gpumodel.guides.judge import UNJUDGED, VERDICTS, Changes, Ruling, Working, judge
from gpumodel.guides.metrics import METRICS
from gpumodel.guides.subject import Settings, Subject, checked
from gpumodel.readers.claims import COMPARISONS, Claim, claim_of, read_claims
from gpumodel.readers.models import read_model
from gpumodel.readers.text import FilePath, label
from gpumodel.reports.words import Report, number

WIDTH = 118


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

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def explain(self) -> str:
        """The working: each check's scenario, its figures and the published ones."""
        lines = [*_heading(self), _line(self.source, "Source: "), _line(self.remark, "Background: ")]
        lines += [_line(assumption, "Assumed: ") for assumption in self.assumptions]
        for check in self.checks:
            lines.append("\n" + _line(f"{check.label}: {ruling_text(check)}"))
            lines += [_line(text, f"  {name:<10}") for name, text in working_rows(check)]
        return Report("\n".join(line for line in lines if line))

    def __repr__(self) -> str:
        return str(self.explain())

    def _repr_html_(self) -> str:
        from gpumodel.views.scorecard import claim_html

        return claim_html(self, opened=True)


class Scorecard(list[Judgement]):
    """Judgements, in order."""

    def tally(self) -> str:
        counts = {verdict: sum(one.verdict == verdict for one in self) for verdict in VERDICTS}
        return "; ".join(f"{verdict}: {count}" for verdict, count in counts.items())

    def __repr__(self) -> str:
        return "\n\n".join([*("\n".join(_summary(one)) for one in self), self.tally()])

    def _repr_html_(self) -> str:
        from gpumodel.views.scorecard import scorecard_html

        return scorecard_html(self)


def ruling_text(judged: Judgement | Working) -> str:
    if judged.missing:
        return f"{judged.verdict}. Missing: {judged.missing}"
    return f"{judged.verdict} {judged.condition}" if judged.condition else judged.verdict


def working_rows(check: Working) -> Iterator[tuple[str, str]]:
    """A check's working, as a name and a text for each line."""
    yield "metric", f"{check.metric}. {METRICS[check.metric].help}"
    for name, settings in (("scenario", check.scenario), ("versus", check.versus)):
        if settings is not None:
            yield name, ", ".join(f"{setting}={value}" for setting, value in settings.items()) or "the same"
    if check.solved_over:
        yield "tried", check.solved_over
    yield "claimed", check.claimed
    yield "computed", check.computed
    yield from (("measured", f"{found.text} [{found.rows}]") for found in check.measured)
    yield from (("note", note) for note in check.notes)


def _line(text: str, start: str = "", indent: str = "    ") -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent=indent + start, subsequent_indent=" " * len(indent + start), break_on_hyphens=False
    )


def _heading(judged: Judgement) -> list[str]:
    verdict = judged.verdict.upper() + ruling_text(judged).removeprefix(judged.verdict)
    return [_line(judged.claim, f"{judged.id:>2}. ", ""), _line(verdict)]


def _summary(judged: Judgement) -> Iterator[str]:
    yield from _heading(judged)
    for check in judged.checks:
        text = f"{check.label}: claimed {check.claimed}; computed {check.computed}"
        for quantity, alike in itertools.groupby(check.measured, key=lambda found: found.quantity):
            text += f"; measured ({quantity}) " + ", ".join(f"{number(found.value)}{found.unit}" for found in alike)
        yield _line(text, "- ")


def _changed(changes: Changes) -> Iterator[str]:
    for prefix, settings in (("", changes.settings), ("versus.", changes.versus)):
        for name, value in settings.items():
            yield f"Changed: {prefix}{name} is {value_text(value)}."
    if changes.gpus:
        yield f"Changed: your own figures for {', '.join(gpu.name for gpu in changes.gpus)}."
    if changes.rig is not None:
        yield "Changed: your rig stands in wherever the claim has its card and describes no host."


def judgement(claim: Claim, changes: Changes) -> Judgement:
    try:
        ruling, checks = judge(claim.checks, changes)
    except InputError as refusal:
        if changes == Changes():
            raise
        judge(claim.checks, Changes(gpus=changes.gpus))  # a mistake in the claim itself is still refused
        ruling, checks = Ruling(UNJUDGED, missing=f"a scenario that is possible after the change. {refusal}"), []

    def joined(field: str) -> str:
        return "; ".join(f"{check.label}: " * (len(checks) > 1) + getattr(check, field) for check in checks)

    text = claim.text or "; ".join(f"{check.label} is {check.claimed}" for check in checks) or "A claim"
    assumptions = [*claim.assumptions, *_changed(changes)]
    figures = joined("claimed"), joined("computed")
    return Judgement(claim.id, text, *ruling, *figures, assumptions, claim.source, claim.remark, checks)


@functools.cache
def listed_claims() -> list[Claim]:
    return read_claims(DATA / "claims.toml")


def _chosen(known: list[Claim], ids: tuple[int | str, ...]) -> list[Claim]:
    by_id = {str(claim.id): claim for claim in known}
    for one in ids:
        if str(one) not in by_id:
            numbers = [claim.id for claim in known]
            raise InputError(f"id: {shown(one)} is not a claim. The ids run from {min(numbers)} to {max(numbers)}.")
    return [by_id[str(one)] for one in ids] or known


def _changes(settings: Settings, versus: Settings | None, rig: RigLike, gpus: Any) -> Changes:
    if not isinstance(versus, Mapping | None):
        raise InputError(f"versus: {shown(versus)} is not allowed. Use settings, as in {{'gpu': '3090'}}.")
    changes = Changes(checked(settings), checked(versus or {}), as_rig(rig), own_gpus(gpus))
    for stated in (changes.settings, changes.versus):
        if stated.get("gpu") is not None:
            Subject(stated, own_gpus=changes.gpus).gpu  # noqa: B018  (an unknown card is refused at once)
        if stated.get("model") is not None:
            read_model(stated["model"])
    return changes


def claims(
    *ids: int | str,
    file: FilePath | None = None,
    versus: Settings | None = None,
    rig: RigLike = None,
    gpus: Any = None,
    **settings: Any,
) -> Scorecard:
    """Judge the listed claims, or those of a TOML file: all, or those with these ids.

    `settings` change each claim's scenario, and `versus` the second scenario of a ratio. `gpus` is a table or list of
    your own cards, which replace listed cards of the same name.
    """
    changes = _changes(settings, versus, rig, gpus)
    card = Scorecard()
    for claim in _chosen(listed_claims() if file is None else read_claims(file), ids):
        try:
            card.append(judgement(claim, changes))
        except InputError as refusal:
            raise InputError(f"{'' if file is None else label(file) + ': '}claim {claim.id}: {refusal}") from None
    return card


def check_claim(metric: str, *, rig: RigLike = None, gpus: Any = None, **keywords: Any) -> Judgement:
    """Judge one new claim, as in `check_claim("memory_gb_s", gpu="3090", versus={"gpu": "4090"}, about=1)`.

    Give one of `about`, `at_least`, `at_most`, `between` and `equals`; optionally `versus`, `solve`, `over`, `text`
    and `measured`, as in a claims file. Every other keyword is a setting of the scenario.
    """
    fields = (*COMPARISONS, "versus", "solve", "over", "text", "source", "assumptions", "measured")
    table = {name: value for name, value in keywords.items() if name in fields and value is not None}
    scenario = {name: value for name, value in keywords.items() if name not in fields}
    return judgement(claim_of({"metric": metric, "scenario": scenario, **table}), _changes({}, None, rig, gpus))
