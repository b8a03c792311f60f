"""One check on one scenario: the computed figure, its 80% range, and whether it meets the claimed one."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from gpumodel.core.errors import InputError
from gpumodel.guides.metrics import Trials, metric_named
from gpumodel.guides.subject import MissingError, Subject
from gpumodel.readers.claims import Check
from gpumodel.reports.words import number

ABOUT = 1.1  # "about" allows this factor between the figure and the estimate, for rounding
TOO_WIDE = 3.0  # a range whose ends differ by more than this factor confirms nothing that it only touches
RATIO_SPREAD = 1.2  # four in five published ratios of two cards are within this factor of the estimate
EVEN = 1.01  # two results within this factor are a tie

Outcome = Literal["met", "too low", "too high", "unsure"]


class Value(NamedTuple):
    middle: float
    low: float
    high: float

    def __str__(self) -> str:
        middle, low, high = map(number, self)
        return middle if low == high else f"{middle} ({low} to {high})"


def _shifts(trials: Trials) -> list[float]:
    return [math.log(trial / trials[0]) for trial in trials[1:] if trial > 0 and trials[0] > 0]


def _value(middle: float, shifts: list[float], most: float = math.inf) -> Value:
    """The errors are independent, so their squares add."""
    down, up = (math.hypot(*(shift for shift in shifts if sign * shift > 1e-9)) for sign in (-1, 1))
    return Value(float(middle), float(middle * math.exp(-down)), float(min(most, middle * math.exp(up))))


def value_of(name: str, subject: Subject, versus: Subject | None = None) -> Value:
    """A metric, or its ratio between two scenarios.

    In a ratio both scenarios err the same way at once, so what they share cancels. What is left of an estimate's error
    is RATIO_SPREAD. On one card it grows to that as the two results come to differ by a factor of 2, and it is
    doubt about the size of the gap, not its sign: the range passes 1 only if one of the trials does.
    """
    metric = metric_named(name)
    trials = metric.trials(subject)
    if versus is None:
        return _value(trials[0], _shifts(trials), metric.most)
    others = metric.trials(versus)
    if not np.all(others > 0):
        raise MissingError(f"something to divide by: {name} is 0 in the second scenario.")
    ratios = trials / others
    same_card = subject.gpu.name == versus.gpu.name and ratios[0] > 0
    estimated = np.ptp(trials[:3]) > 0
    own = estimated * math.log(RATIO_SPREAD) * (min(1, abs(math.log2(ratios[0]))) if same_card else 1)
    value = _value(ratios[0], [*_shifts(ratios), own, -own])
    if same_card and value.middle < 1 and np.all(ratios < EVEN):
        return value._replace(high=min(value.high, 1.0))
    if same_card and value.middle > 1 and np.all(ratios > 1 / EVEN):
        return value._replace(low=max(value.low, 1.0))
    return value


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


def claimed_text(check: Check) -> str:
    if check.comparison == "equals":
        return "yes" if check.figures[0] else "no"
    figures = " and ".join(f"{figure:,.10g}" for figure in check.figures)
    return f"{check.comparison.replace('_', ' ')} {figures}{'x' if check.versus else ''}"


def computed_text(check: Check, value: Value) -> str:
    return ("yes" if value.middle else "no") if check.comparison == "equals" else str(value)
