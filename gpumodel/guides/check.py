"""One check on one scenario: the computed figure, its 80% range, and whether it meets the claimed one."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from gpumodel.analysis.uncertainty import Scales, likeness, range_around, ratio_moves
from gpumodel.errors import InputError
from gpumodel.guides.claims_file import Check
from gpumodel.guides.metrics import Trials, metric_named
from gpumodel.guides.subject import MissingError, Subject

ABOUT = 1.1  # "about" allows this factor between the figure and the estimate, for rounding
TOO_WIDE = 3.0  # a range whose ends differ by more than this factor confirms nothing that it only touches
EVEN = 1.01  # two results within this factor are a tie

Outcome = Literal["met", "too low", "too high", "unsure"]


class Value(NamedTuple):
    middle: float
    low: float
    high: float


def _moves(trials: Trials) -> Scales:
    return Scales(*(math.log(trial / trials[0]) if trial > 0 and trials[0] > 0 else 0.0 for trial in trials[1:]))


def value_of(name: str, subject: Subject, versus: Subject | None = None) -> Value:
    """A metric, or its ratio between two scenarios, in which the errors that they share cancel."""
    metric = metric_named(name)
    trials = metric.trials(subject)
    if versus is None:
        low, high = range_around(trials[0], _moves(trials))
        return Value(float(trials[0]), low, min(high, metric.most))
    others = metric.trials(versus)
    if not np.all(others > 0):
        raise MissingError(f"something to divide by: {name} is 0 in the second scenario.")
    ratio = float(trials[0] / others[0])
    if np.ptp(trials) == 0:  # a figure of the spec table, or a count
        return Value(ratio, ratio, ratio)
    alike, same_links = (
        likeness(subject.step, versus.step) if subject.trains else (subject.gpu.name == versus.gpu.name, True)
    )
    low, high = range_around(ratio, ratio_moves(ratio, _moves(trials), _moves(others), alike, same_links))
    if alike and same_links:  # errors that cannot each reverse the order can at most make a tie together
        low = max(low, min(1, ratio)) if np.all(EVEN * trials > others) else low
        high = min(high, max(1, ratio)) if np.all(trials < EVEN * others) else high
    return Value(ratio, low, high)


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


def refuse_mismatch(check: Check) -> None:
    is_flag = metric_named(check.metric).flag
    if is_flag and (check.comparison != "equals" or check.versus):
        raise InputError(f"{check.metric}: it is yes or no. Use equals = true or false, on one scenario.")
    if not check.versus and accepted(check)[0] > metric_named(check.metric).most:
        raise InputError(f"{check.metric}: {check.figures[0]:g} is more than it can be. Write 90% as 0.9.")
    if not is_flag and check.comparison == "equals":
        raise InputError(f"equals: {check.metric} is a number. Use about, at_least, at_most or between.")
