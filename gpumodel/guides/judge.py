"""From a claim's checks to its verdict. docs/claims.md states the rule."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpumodel.core.errors import InputError
from gpumodel.core.hardware.gpu import GPU
from gpumodel.core.hardware.rig import Rig
from gpumodel.guides.check import (
    Outcome,
    Value,
    accepted,
    claimed_text,
    computed_text,
    outcome_of,
    refuse_mismatch,
    value_of,
)
from gpumodel.guides.conditions import Open, hosts, open_setting, value_text
from gpumodel.guides.evidence import Evidence, evidence
from gpumodel.guides.metrics import metric_named
from gpumodel.guides.subject import MissingError, Settings, Subject, checked, overlaid
from gpumodel.readers.claims import Check
from gpumodel.reports.words import number

VERDICTS = HOLDS, ONLY_IF, UNJUDGED, FAILS = ("holds", "holds only if", "cannot be judged", "does not hold")
"""From best to worst: a claim gets the worst of its checks'."""


@dataclasses.dataclass(frozen=True)
class Changes:
    """What the user changes, over everything that a claim states."""

    settings: Settings = dataclasses.field(default_factory=dict)
    versus: Settings = dataclasses.field(default_factory=dict)
    rig: Rig | None = None
    gpus: Sequence[GPU] = ()


class Point(NamedTuple):
    """A check at one value of its open setting."""

    outcome: Outcome
    value: Value | None
    subjects: tuple[Subject, ...]
    missing: str = ""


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


class Trial:
    """A check under the user's changes, at any value of the setting that it leaves open."""

    def __init__(self, check: Check, changes: Changes) -> None:
        refuse_mismatch(check)
        self.check, self.changes = check, changes
        self._stated = overlaid({}, checked(check.scenario))
        self._versus = {**checked(check.versus), **changes.versus} if check.versus else None
        self.open = self._open()
        self.at = functools.cache(self._at)

    def _subjects(self, solved: Settings) -> tuple[Subject, ...]:
        first = overlaid(overlaid(self._stated, solved), self.changes.settings)
        both = [first] if self._versus is None else [first, overlaid(first, self._versus)]
        return tuple(Subject(settings, self.changes.rig, self.changes.gpus) for settings in both)

    def _open(self) -> Open | None:
        """What the check names, or else an unknown host. A setting that the user gives is no longer open."""
        name, subject = self.check.solve, self._subjects({})[0]
        if name is None:
            return hosts(subject) if metric_named(self.check.metric).on_links and subject.host_unknown else None
        measured = name == "bus_gb_s" and subject.cluster.bus_gb_s is not None and name not in self._stated
        return None if measured or self.changes.settings.get(name) is not None else open_setting(self.check, subject)

    def cannot_run(self, setting: Any) -> bool:
        """Whether the check is about the speed of a job that does not fit."""
        about_speed = self.check.metric.startswith(("tokens_", "samples_", "step_time", "prefill", "decode"))
        return about_speed and any(subject.misfit for subject in self.at(setting).subjects)

    def _at(self, setting: Any) -> Point:
        subjects = self._subjects({} if setting is None or self.open is None else self.open.settings(setting))
        try:
            value = value_of(self.check.metric, *subjects)
        except MissingError as missing:
            return Point("unsure", None, subjects, str(missing))
        except InputError as refusal:
            if setting is None or self.open is None or not self.open.is_span or setting == self.open.values[0]:
                raise
            return Point("unsure", None, subjects, f"a possible scenario. {refusal}")  # such as a tp that cannot be
        outcome = outcome_of(self.check, value)
        narrower = f"a narrower range: {self.check.metric} is {value}. Measure a run, and give it with --rig."
        return Point(outcome, value, subjects, narrower if outcome == "unsure" else "")


class Ruling(NamedTuple):
    verdict: str
    condition: str | None = None
    missing: str | None = None


def _ruling(trials: Sequence[Trial], tried: Sequence[Any]) -> Ruling:
    """On checks that leave the same setting open: they must all be met at one value of it."""
    points = {value: [trial.at(value) for trial in trials] for value in tried}
    good = [value for value in tried if all(point.outcome == "met" for point in points[value])]
    if good:
        setting = trials[0].open
        conditions = [setting.condition(tried, good)] if setting is not None and len(good) < len(tried) else []
        if all(any(trial.cannot_run(value) for trial in trials) for value in good):
            conditions.append("the cards get more memory: the job does not fit")
        return Ruling(ONLY_IF, ", and ".join(conditions)) if conditions else Ruling(HOLDS)
    for at_one_value in points.values():
        if all(point.outcome in ("met", "unsure") for point in at_one_value):
            return Ruling(UNJUDGED, missing=next(point.missing for point in at_one_value if point.missing))
    return Ruling(FAILS)


def _tried(trials: Sequence[Trial]) -> list[Any]:
    setting = trials[0].open
    return [None] if setting is None else setting.tried(lambda value: [trial.at(value).outcome for trial in trials])


def judge(checks: Sequence[Check], changes: Changes) -> tuple[Ruling, list[Working]]:
    trials = [Trial(check, changes) for check in checks]
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(str(trial.open), []).append(trial)
    rulings = [_ruling(group, _tried(group)) for group in groups.values()]
    verdict = max((ruling.verdict for ruling in rulings), key=VERDICTS.index)
    condition = ", and ".join(dict.fromkeys(ruling.condition for ruling in rulings if ruling.condition))
    missing = " Also ".join(ruling.missing for ruling in rulings if ruling.missing)
    ruling = Ruling(verdict, condition if verdict == ONLY_IF else None, missing if verdict == UNJUDGED else None)
    return ruling, [_working(trial) for trial in trials]


def _text(check: Check, point: Point) -> str:
    return "unknown" if point.value is None else computed_text(check, point.value)


def _notes(check: Check, points: Sequence[Point]) -> list[str]:
    about_memory = check.metric.startswith(("fits", "device", "kv_", "score"))  # whether it fits is then the answer
    notes = [note for point in points for one in point.subjects for note in one.warnings(about_memory)]
    least, most = accepted(check)
    if any(point.outcome == "met" and point.value and not least <= point.value.middle <= most for point in points):
        notes.append("A close call: the estimate misses the claimed figure, but its range reaches it.")
    elif check.comparison.startswith("at_") and any(
        point.outcome == "met" and point.value and not least <= point.value.low <= point.value.high <= most
        for point in points
    ):
        notes.append("A close call: the estimate meets the bound, but part of its range does not.")
    return list(dict.fromkeys(notes))


def _words(settings: Settings) -> dict[str, str]:
    return {name: value_text(value) for name, value in settings.items()}


def _differences(first: Settings, second: Settings) -> Settings:
    return {name: second.get(name) for name in {**second, **first} if second.get(name) != first.get(name)}


def _solved_over(trial: Trial) -> str | None:
    setting = trial.open
    if setting is None:
        return None
    if not setting.is_span:
        return str(setting)
    first, last = (trial.at(end).value for end in setting.values)
    return f"{setting}, which gives {number(first.middle)} to {number(last.middle)}" if first and last else str(setting)


def _working(trial: Trial) -> Working:
    check, setting, tried = trial.check, trial.open, _tried([trial])
    listed = setting is not None and not setting.is_span
    if listed:
        shown = [trial.at(value) for value in tried]
        computed = ", ".join(f"{_text(check, trial.at(value))} for {value_text(value)}" for value in tried)
    else:
        shown = [trial.at(None)]
        computed = _text(check, shown[0])
    subject, *versus = shown[0].subjects
    least, most = accepted(check)
    return Working(
        check.label or check.metric,
        check.metric,
        *_ruling([trial], tried),
        claimed=claimed_text(check),
        computed=computed,
        **_figures(shown[0]),
        accepted=(least, None if most == math.inf else most),
        scenario=_words(subject.settings),
        versus=_words(_differences(subject.settings, versus[0].settings)) if versus else None,
        solved_over=_solved_over(trial),
        tried=[] if setting is None else [_row(at, trial.at(at)) for at in tried],
        measured=[evidence(rows) for rows in check.measured],
        notes=_notes(check, shown),
    )


def _figures(point: Point) -> dict[str, Any]:
    return dict(zip(("value", "low", "high"), point.value or (None, None, None), strict=True))


def _row(at: Any, point: Point) -> dict[str, Any]:
    return {"at": at if isinstance(at, int | float) else value_text(at), **_figures(point), "outcome": point.outcome}
