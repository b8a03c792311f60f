"""From a claim's checks to its verdict. docs/claims.md states the rule."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gpumodel.analysis import roots
from gpumodel.errors import InputError, shown
from gpumodel.guides.metrics import Value, metric_named, value_of
from gpumodel.guides.subject import CLAIM_SETTINGS, MissingError, Settings, Subject, checked, overlaid
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import refuse_unknown
from gpumodel.readers.saved import rounded
from gpumodel.vectorized.arrays import GB

if TYPE_CHECKING:
    from gpumodel.guides.claims_file import Check

VERDICTS = HOLDS, ONLY_IF, UNJUDGED, FAILS = ("holds", "holds only if", "cannot be judged", "does not hold")
"""From best to worst: a claim gets the worst of its checks'."""

ABOUT = 1.1  # "about" allows this factor between the figure and the estimate, for rounding
TOO_WIDE = 3.0  # a range whose ends differ by more than this factor confirms nothing that it only touches
BEST_BUS = 0.8  # of the PCIe wire: the best published hosts, which have the P2P patch
SPANS = {"micro_batch": (1, 1024), "grad_accum": (1, 1024), "batch": (1, 1024), "seq_len": (16, 32768)}
FIRST_POINTS = 5
NAMED = ("gpu", "model", "cpu", "host")  # the settings that a claim's labels and cases may name
ROUNDS = 3  # of changes to defaults, each on top of the best one before it

# What people use in place of a default, the commonest first
USUAL_CHOICES = {
    "checkpointing": "full",
    "precision": "bf16",
    "kernels": "fused",
    "strategy": "fsdp",
    "optimizer": "adamw8bit",
    "seq_len": 512,
    "grad_accum": 8,  # alone among these it takes more: gradients are then held beside the activations
}
MORE_MEMORY = [{"micro_batch": size} for size in (2, 4, 8, 16, 32, 64)] + [
    {"precision": "fp32"},
    {"attention": "eager"},
]

Outcome = Literal["met", "too low", "too high", "unsure"]


def accepted(check: Check) -> tuple[float, float]:
    """The least and the most that the claim allows."""
    first, last = check.figures[0], check.figures[-1]
    special = {"about": (first / ABOUT, first * ABOUT), "at_least": (first, math.inf), "at_most": (0, first)}
    return special.get(check.comparison, (first, last))


def outcome_of(check: Check, value: Value) -> Outcome:
    least, most = accepted(check)
    # "About" allows for rounding or for the range, never for one on top of the other
    to_reach = check.figures * 2 if check.comparison == "about" else (least, most)
    if value.middle < least and value.high < to_reach[0]:
        return "too low"
    if value.middle > most and value.low > to_reach[1]:
        return "too high"
    if least <= value.low and value.high <= most:
        return "met"
    if value.high > TOO_WIDE * value.low:
        return "unsure"
    # The range straddles an edge. It cannot refute a figure; a bound must also have the estimate on its side.
    return "met" if check.comparison in ("about", "between") or least <= value.middle <= most else "unsure"


def _refuse_mismatch(check: Check) -> None:
    is_flag = bool(metric_named(check.metric).statements)
    if is_flag and (check.comparison != "equals" or check.versus):
        raise InputError(f"{check.metric}: it is yes or no. Use equals = true or false, on one scenario.")
    if not check.versus and accepted(check)[0] > metric_named(check.metric).most:
        raise InputError(f"{check.metric}: {check.figures[0]:g} is more than it can be. Write 90% as 0.9.")
    if not is_flag and check.comparison == "equals":
        raise InputError(f"equals: {check.metric} is a number. Use about, at_least, at_most or between.")


@dataclasses.dataclass(frozen=True)
class Open:
    """Either every number between two `values`, or else each of `values`, which `cases` may spell out."""

    name: str
    values: Sequence[Any]
    is_span: bool = False
    cases: Mapping[str, Settings] | None = None

    def settings(self, value: Any) -> Settings:
        return {self.name: value} if self.cases is None else self.cases[value]

    def tried(self, outcomes: Callable[[Any], object]) -> list[Any]:
        """The values to report on, in order. A span is halved wherever the outcomes change, to two figures."""
        if not self.is_span:
            return list(self.values)
        first, last = self.values
        inner = (self._rounded(first * (last / first) ** (i / FIRST_POINTS)) for i in range(1, FIRST_POINTS))
        points = sorted({first, last, *(value for value in inner if first < value < last)})
        return roots.refined(points, outcomes, self._rounded)

    def _rounded(self, value: float) -> float:
        return round(rounded(value, 2)) if CLAIM_SETTINGS[self.name].kind is int else rounded(value, 2)


def _case_for(check: Check, changes: Settings) -> Settings | None:
    """Giving the card, model or host that the cases name leaves one case: its own, or else what all agree on."""
    cases = [checked(case) for case in check.over.values()] if isinstance(check.over, Mapping) else []
    names = [name for name in NAMED if changes.get(name) is not None and any(name in one for one in cases)]
    if not names:
        return None
    shared = {
        name: value for name, value in cases[0].items() if name in names or all(one.get(name) == value for one in cases)
    }
    return next((one for one in cases if all(one.get(name) == changes[name] for name in names)), shared)


def _hosts(subject: Subject) -> Open:
    """Bus bandwidths from that of the slowest usual host, an EPYC Rome without P2P, to the best known."""
    speed, wire = subject.step.communication.link.speed, subject.step.inputs.fabric.pcie_bytes_per_s
    rome = dataclasses.replace(subject, settings={**subject.settings, "cpu": "EPYC Rome"}).step.communication.link
    ends = (min(speed.low, rome.bytes_per_s, BEST_BUS * wire / 2), max(speed.high, BEST_BUS * wire))
    return Open("bus_gb_s", [rounded(end / GB, 2) for end in ends], is_span=True)


def _open_setting(check: Check, subject: Subject) -> Open:
    """What `solve` and `over` describe."""
    name = check.solve
    if isinstance(check.over, Mapping):
        return Open(name, list(check.over), cases={case: checked(settings) for case, settings in check.over.items()})
    refuse_unknown([name], CLAIM_SETTINGS)
    declared = CLAIM_SETTINGS[name]
    if name == "bus_gb_s" and check.over is None:
        return _hosts(subject)
    over = check.over or declared.choices or ((False, True) if declared.kind is bool else SPANS.get(name))
    if over is None:
        raise InputError(f"over: missing. Give the values of {name} to try, such as over = [1, 8].")
    values = [checked({name: value})[name] for value in over]
    if None in values:
        raise InputError(f"over: {shown(over)} has an empty value. Give values of {name}.")
    is_span = declared.kind in (int, float) and not declared.choices and len(values) == 2
    if is_span and not 0 < values[0] < values[1]:
        raise InputError(f"over: {shown(over)} is not allowed. Use two numbers above 0, the smaller first.")
    return Open(name, values, is_span)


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
    unsure: Sequence[Any] = ()  # those at which they are neither met nor missed


class Ruling(NamedTuple):
    verdict: str
    solved: tuple[Solved, ...] = ()
    defaults: tuple[Settings, ...] = ()  # other values for settings that the claim never stated
    needs_memory: bool = False
    by_model: bool = False  # each model's checks are met, but with other defaults for each
    unsure: tuple[Point, ...] = ()


class Trial:
    """A check under the user's changes, at any value of the setting that it leaves open."""

    def __init__(self, check: Check, changes: Changes, defaults: Settings | None = None) -> None:
        _refuse_mismatch(check)
        self.check, self.changes = check, changes
        case = _case_for(check, changes.settings)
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
        if not name:
            return _hosts(subject) if metric_named(self.check.metric).on_links and subject.host_unknown else None
        measured = name == "bus_gb_s" and subject.cluster.bus_gb_s is not None and name not in self._stated
        return None if measured or self.changes.settings.get(name) is not None else _open_setting(self.check, subject)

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
    possible = [value for value in points if all(point.outcome in ("met", "unsure") for point in points[value])]
    if good:
        setting, unsure = trials[0].open, [value for value in possible if value not in good]
        solved = (Solved(setting, list(points), good, unsure),) if setting and len(good) < len(points) else ()
        needs_memory = all(any(point.cannot_run for point in points[value]) for value in good)
        return Ruling(ONLY_IF if solved or needs_memory else HOLDS, solved, needs_memory=needs_memory)
    if possible:
        return Ruling(UNJUDGED, unsure=(next(point for point in points[possible[0]] if point.outcome == "unsure"),))
    return Ruling(FAILS)


def _other_memory(trial: Trial, at: Any, keep: Collection[str]) -> Iterator[Settings]:
    """Usual choices with which a check of memory is met, the fewest changes first."""

    def outcome(defaults: Settings) -> Outcome:
        try:
            return Trial(trial.check, trial.changes, defaults).at(at).outcome
        except InputError:  # such as bf16 on a card without it
            return "unsure"

    choices = [(name, value) for name, value in USUAL_CHOICES.items() if name not in keep]
    mixes = (dict(mix) for count in range(len(choices)) for mix in itertools.combinations(choices, count + 1))
    choices_matter = outcome(dict(choices)) != trial.at(at).outcome
    larger = (settings for settings in MORE_MEMORY if settings.keys().isdisjoint(keep))
    yield from (settings for settings in (mixes if choices_matter else larger) if outcome(settings) == "met")


def _other_defaults(trials: Sequence[Trial]) -> Iterator[Settings]:
    """What might help the first check that stands in the way, among the settings that none states."""
    first = tried(trials)[0]
    points = [trial.at(first) for trial in trials]
    keep = {name for point in points for subject in point.subjects for name in subject.settings}
    missed = (point for point in points if point.outcome in ("too low", "too high") or point.cannot_run)
    point = next(missed, points[0])
    if not metric_named(point.check.metric).about or point.value is None:
        return
    subject, so_far = point.subjects[0], dict[str, Any]()
    if metric_named(point.check.metric).about == "memory" and subject.trains:
        yield from _other_memory(trials[points.index(point)], first, keep)
        if not subject.misfit or point.check.comparison != "equals":
            return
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
    models = {str(trial.check.scenario.get("model")) for trial in trials}
    separate_jobs = trials[0].open is None and len(models) == len(trials) > 1  # such as the rows of a table
    if (
        ruling.verdict == FAILS
        and separate_jobs
        and all(ruling_on([one]).verdict in (HOLDS, ONLY_IF) for one in trials)
    ):
        return Ruling(ONLY_IF, by_model=True)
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
        by_model=any(ruling.by_model for ruling in rulings),
        unsure=tuple(point for ruling in rulings for point in ruling.unsure),
    ), trials
