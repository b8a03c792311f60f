"""From a claim's checks to its verdict. docs/claims.md states the rule."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpumodel.errors import InputError
from gpumodel.guides.check import Outcome, Value, outcome_of, refuse_mismatch, value_of
from gpumodel.guides.claims_file import Check
from gpumodel.guides.conditions import Open, case_for, hosts, open_setting
from gpumodel.guides.metrics import metric_named
from gpumodel.guides.subject import MissingError, Settings, Subject, checked, overlaid
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.rig import Rig

VERDICTS = HOLDS, ONLY_IF, UNJUDGED, FAILS = ("holds", "holds only if", "cannot be judged", "does not hold")
"""From best to worst: a claim gets the worst of its checks'."""

ROUNDS = 3  # of changes to defaults, each on top of the best one before it


@dataclasses.dataclass(frozen=True)
class Changes:
    """What the user changes, over everything that a claim states."""

    settings: Settings = dataclasses.field(default_factory=dict)
    versus: Settings = dataclasses.field(default_factory=dict)
    rig: Rig | None = None
    gpus: Sequence[GPU] = ()


class Point(NamedTuple):
    """A check at one value of its open setting."""

    check: Check
    subjects: tuple[Subject, ...]
    outcome: Outcome = "unsure"
    value: Value | None = None
    missing: str = ""  # why there is no value

    @property
    def cannot_run(self) -> bool:
        """Whether it is about the speed of a job that does not fit."""
        return metric_named(self.check.metric).about == "speed" and any(one.misfit for one in self.subjects)


class Solved(NamedTuple):
    """The values of an open setting at which checks are met, among those tried."""

    open: Open
    tried: Sequence[Any]
    good: Sequence[Any]


class Ruling(NamedTuple):
    verdict: str
    solved: tuple[Solved, ...] = ()
    defaults: tuple[Settings, ...] = ()  # other values for settings that the claim never stated
    needs_memory: bool = False
    unsure: tuple[Point, ...] = ()


class Trial:
    """A check under the user's changes, at any value of the setting that it leaves open."""

    def __init__(self, check: Check, changes: Changes, defaults: Settings | None = None) -> None:
        refuse_mismatch(check)
        self.check, self.changes = check, changes
        case = case_for(check, changes.settings)
        self._stated = overlaid(defaults or {}, {**checked(check.scenario), **(case or {})})
        self._versus = {**checked(check.versus), **changes.versus} if check.versus else None
        self.open = self._open() if case is None else None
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

    def _at(self, setting: Any) -> Point:
        point = Point(
            self.check, self._subjects({} if setting is None or not self.open else self.open.settings(setting))
        )
        try:
            value = value_of(self.check.metric, *point.subjects)
        except MissingError as missing:
            return point._replace(missing=str(missing))
        except InputError as refusal:
            if setting is None or self.open is None or not self.open.is_span or setting == self.open.values[0]:
                raise
            return point._replace(missing=f"a possible scenario. {refusal}")  # such as a tp that cannot be
        return point._replace(outcome=outcome_of(self.check, value), value=value)


def tried(trials: Sequence[Trial]) -> list[Any]:
    setting = trials[0].open
    return [None] if setting is None else setting.tried(lambda value: [trial.at(value).outcome for trial in trials])


def _as_stated(trials: Sequence[Trial]) -> Ruling:
    points = {value: [trial.at(value) for trial in trials] for value in tried(trials)}
    good = [value for value in points if all(point.outcome == "met" for point in points[value])]
    if good:
        setting = trials[0].open
        solved = (Solved(setting, list(points), good),) if setting is not None and len(good) < len(points) else ()
        needs_memory = all(any(point.cannot_run for point in points[value]) for value in good)
        return Ruling(ONLY_IF if solved or needs_memory else HOLDS, solved, needs_memory=needs_memory)
    for at_one_value in points.values():
        if all(point.outcome in ("met", "unsure") for point in at_one_value):
            return Ruling(UNJUDGED, unsure=(next(point for point in at_one_value if point.outcome == "unsure"),))
    return Ruling(FAILS)


def _other_defaults(trials: Sequence[Trial]) -> Iterator[Settings]:
    """What the what-if search finds for the first check that stands in the way, among settings that none states."""
    first = tried(trials)[0]
    points = [trial.at(first) for trial in trials]
    keep = {name for point in points for subject in point.subjects for name in subject.settings}
    missed = (point for point in points if point.outcome in ("too low", "too high") or point.cannot_run)
    point = next(missed, points[0])
    if not metric_named(point.check.metric).about or point.value is None:
        return
    subject, so_far = point.subjects[0], dict[str, Any]()
    for _ in range(ROUNDS):
        found = dataclasses.replace(subject, settings={**subject.settings, **so_far}).improvements(subject.trains, keep)
        yield from ({**so_far, **settings} for settings in found)
        if not found:
            return
        so_far = {**so_far, **found[0]}


def ruling_on(trials: Sequence[Trial]) -> Ruling:
    """On checks that leave the same setting open: they must all be met at one value of it.

    A default that the claim never stated does not refute it.
    """
    ruling = _as_stated(trials)
    for defaults in _other_defaults(trials) if ruling.verdict == FAILS or ruling.needs_memory else ():
        try:
            other = _as_stated([Trial(trial.check, trial.changes, defaults) for trial in trials])
        except InputError:  # the other scenario, or another value of the open setting, cannot run so
            continue
        if other.verdict in (HOLDS, ONLY_IF) and not other.needs_memory:
            return other._replace(verdict=ONLY_IF, defaults=(defaults,))
    return ruling


def judge(checks: Sequence[Check], changes: Changes) -> tuple[Ruling, list[Trial]]:
    trials = [Trial(check, changes) for check in checks]
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(repr(trial.open), []).append(trial)
    rulings = [ruling_on(group) for group in groups.values()]
    return Ruling(
        verdict=max((ruling.verdict for ruling in rulings), key=VERDICTS.index),
        solved=tuple(solved for ruling in rulings for solved in ruling.solved),
        defaults=tuple(defaults for ruling in rulings for defaults in ruling.defaults),
        needs_memory=any(ruling.needs_memory for ruling in rulings),
        unsure=tuple(point for ruling in rulings for point in ruling.unsure),
    ), trials
