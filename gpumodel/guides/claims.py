"""Verdicts on claims: those of data/claims.toml, or a user's own."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.errors import InputError, refused_in, shown
from gpumodel.guides.judge import FAILS, HOLDS, ONLY_IF, UNJUDGED, VERDICTS, Changes, Point, Ruling, Trial, judge
from gpumodel.guides.metrics import METRICS
from gpumodel.guides.subject import Settings, Subject, checked
from gpumodel.guides.working import Working, ruling_words, value_text, working
from gpumodel.paths import DATA
from gpumodel.readers.models import read_model
from gpumodel.readers.tables import own_gpus
from gpumodel.readers.text import FilePath, label
from gpumodel.reports.palette import GREEN, GREY, ORANGE, VERMILION
from gpumodel.reports.render import render
from gpumodel.reports.words import Report, listed, number, publisher, wrapped

if TYPE_CHECKING:
    from gpumodel.guides.claims_file import Claim


def _judged(claim: Claim, changes: Changes) -> Judgement:
    try:
        return judgement(claim, changes, *judge(claim.checks, changes))
    except InputError as refusal:
        if changes == Changes():
            raise
        # Without the changes, a mistake of the claim's own is refused
        judgement(claim, changes, *judge(claim.checks, Changes(gpus=changes.gpus)))
        point = Point(claim.checks[0], (), missing=f"a scenario that is possible after the change. {refusal}")
        return judgement(claim, changes, Ruling(UNJUDGED, unsure=(point,)), [])


def _read(file: FilePath) -> list[Claim]:
    from gpumodel.guides.claims_file import read_claims  # pydantic is slow to import

    return read_claims(file)


@functools.cache
def listed_claims() -> list[Claim]:
    return _read(DATA / "claims.toml")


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
            Subject({"gpu": stated["gpu"]}, own_gpus=changes.gpus).gpu  # noqa: B018  (an unknown card is refused at once)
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
    for claim in _chosen(listed_claims() if file is None else _read(file), ids):
        with refused_in(f"claim {claim.id}" if file is None else f"{label(file)}: claim {claim.id}"):
            card.append(_judged(claim, changes))
    return card


def check_claim(metric: str, *, rig: RigLike = None, gpus: Any = None, **keywords: Any) -> Judgement:
    """Judge one new claim, as in `check_claim("memory_gb_s", gpu="3090", versus={"gpu": "4090"}, about=1)`.

    Give one of `about`, `at_least`, `at_most`, `between` and `equals`; optionally `versus`, `solve`, `over`, `text`
    and `measured`, as in a claims file. Every other keyword is a setting of the scenario.
    """
    from gpumodel.guides.claims_file import COMPARISONS, claim_of

    fields = (*COMPARISONS, "versus", "solve", "over", "text", "source", "assumptions", "measured")
    table = {name: value for name, value in keywords.items() if name in fields and value is not None}
    scenario = {name: value for name, value in keywords.items() if name not in fields}
    return _judged(claim_of({"metric": metric, "scenario": scenario, **table}), _changes({}, None, rig, gpus))


# Claims with their verdicts: what `claims` returns, and its text and HTML.

COLORS = {HOLDS: GREEN, ONLY_IF: ORANGE, UNJUDGED: GREY, FAILS: VERMILION}
FEW = 3  # claims: so many fit a screen with their figures
_TITLE_WIDTH = 70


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
        return working_text(self)

    def __repr__(self) -> str:
        return str(self.explain())

    def _repr_html_(self) -> str:
        return claims_html(Scorecard([self]), opened=True)


class Scorecard(list[Judgement]):
    """Judgements, in order."""

    def counts(self) -> dict[str, int]:
        return {verdict: sum(one.verdict == verdict for one in self) for verdict in VERDICTS}

    def tally(self) -> str:
        return "; ".join(f"{verdict}: {count}" for verdict, count in self.counts().items())

    def __repr__(self) -> str:
        return scorecard_text(self)

    def _repr_html_(self) -> str:
        return claims_html(self, opened=False)


def _changed(changes: Changes) -> Iterator[str]:
    for prefix, settings in (("", changes.settings), ("versus.", changes.versus)):
        yield from (f"Changed: {prefix}{name} is {value_text(value)}." for name, value in settings.items())
    if changes.gpus:
        yield f"Changed: your own figures for {listed(gpu.name for gpu in changes.gpus)}."
    if changes.rig is not None:
        yield "Changed: your rig stands in wherever the claim has its card and describes no host."


def judgement(claim: Claim, changes: Changes, ruling: Ruling, trials: Sequence[Trial]) -> Judgement:
    checks, changed = [working(trial) for trial in trials], list(_changed(changes))

    def joined(field: str) -> str:
        return "; ".join(f"{check.label}: " * (len(checks) > 1) + getattr(check, field) for check in checks)

    text = claim.text or "; ".join(
        check.label if METRICS[check.metric].statements else f"{check.label} is {check.claimed}" for check in checks
    )
    return Judgement(
        claim.id,
        text,
        *ruling_words(ruling),
        claimed=joined("claimed"),
        computed=joined("computed"),
        assumptions=[*claim.assumptions, *changed],
        source=claim.source,
        remark=claim.remark,
        checks=checks,
        title=claim.title or textwrap.shorten(text, _TITLE_WIDTH, placeholder="..."),
        changed=changed,
    )


def _after_verdict(judged: Judgement | Working) -> str:
    if judged.missing:
        return f". Missing: {judged.missing}"
    return f" {judged.condition}" if judged.condition else ""


def ruling_text(judged: Judgement | Working) -> str:
    return judged.verdict + _after_verdict(judged)


def _about(judged: Judgement) -> list[tuple[str, str]]:
    about = [("source", judged.source), ("background", judged.remark)]
    about += [("assumed", one) for one in judged.assumptions if one not in judged.changed]
    return [(name, text) for name, text in about if text]


def _working_rows(check: Working) -> Iterator[tuple[str, str]]:
    yield "metric", f"{check.metric}. {METRICS[check.metric].help}"
    for name, settings in (("scenario", check.scenario), ("versus", check.versus), ("if", check.defaults or None)):
        if settings is not None:
            yield name, ", ".join(f"{setting}={value}" for setting, value in settings.items()) or "the same"
    if check.solved_over:
        yield "tried", check.solved_over
    yield "claimed", check.claimed
    yield "computed", check.computed
    yield from (("measured", f"{found.text} [{found.rows}]") for found in check.measured)
    yield from (("note", note) for note in check.notes)


def _line(text: str, start: str = "", indent: str = "    ") -> str:
    return wrapped(indent + start + text, " " * len(indent + start))


def _heading(judged: Judgement) -> list[str]:
    verdict = judged.verdict.upper() + _after_verdict(judged)
    return [_line(judged.claim, f"{judged.id:>2}. ", ""), *map(_line, [*judged.changed, verdict])]


def working_text(judged: Judgement) -> str:
    lines = [*_heading(judged), *(_line(text, f"{name.capitalize()}: ") for name, text in _about(judged))]
    for check in judged.checks:
        lines += ["", _line(f"{check.label}: {ruling_text(check)}")]
        lines += [_line(text, f"  {name:<10}") for name, text in _working_rows(check)]
    return Report("\n".join(lines))


def _summary(judged: Judgement) -> Iterator[str]:
    yield from _heading(judged)
    for check in judged.checks:
        text = f"{check.label}: claimed {check.claimed}; computed {check.computed}"
        for quantity, alike in itertools.groupby(check.measured, key=lambda found: found.quantity):
            text += f"; measured ({quantity}) " + ", ".join(f"{number(found.value)}{found.unit}" for found in alike)
        yield _line(text, "- ")


def scorecard_text(card: Scorecard, details: bool = False) -> str:
    """A line for each claim, under its verdict; or with `details`, each claim whole with its figures."""
    if details or len(card) <= FEW:
        return "\n\n".join([*[card.tally()] * (len(card) > 1), *("\n".join(_summary(one)) for one in card)])
    lines = [_line(text, indent="") for one in card[:1] for text in one.changed]
    for verdict, count in card.counts().items():
        lines += [f"{verdict.capitalize()} ({count} of {len(card)})"] * (count > 0)
        for one in (one for one in card if one.verdict == verdict):
            lines.append(_line(one.title + (f": if {one.condition}" if one.condition else ""), f"{one.id:>4}  ", ""))
    return "\n".join(lines)


def command_text(card: Scorecard, chosen: bool, details: bool) -> str:
    """What `gpumodel claims` prints. Claims that were `chosen` by number show their working."""
    if chosen or len(card) == 1:
        return "\n\n".join(one.explain() for one in card)
    if details or len(card) <= FEW:
        more = "Brackets hold the 80% range. A claim's number gives its working."
        return f"{scorecard_text(card, details=True)}\n\n{more}"
    return f"{scorecard_text(card)}\nMore: --details for the figures, or a claim's number for its working."


def claims_html(card: Scorecard, opened: bool, addresses: Mapping[int, Sequence[str]] | None = None) -> str:
    """`addresses` has, by a claim's id, a link to the explorer or '' for each of its checks."""
    words = {"about": _about, "working_rows": _working_rows, "ruling_text": ruling_text, "publisher": publisher}
    values = {"card": card, "opened": opened, "counts": card.counts(), "addresses": addresses}
    return render("claims.html", colors=COLORS, **values, **words)
