"""A setting that a claim leaves open, and the values to try."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpumodel.analysis import roots
from gpumodel.core.arrays import GB
from gpumodel.errors import InputError, shown
from gpumodel.guides.claims_file import Check
from gpumodel.guides.subject import CLAIM_SETTINGS, Settings, Subject, checked
from gpumodel.inputs.settings import refuse_unknown
from gpumodel.readers.values import rounded

BEST_BUS = 0.8  # of the PCIe wire: the best published hosts, which have the P2P patch
SPANS = {"micro_batch": (1, 1024), "grad_accum": (1, 1024), "batch": (1, 1024), "seq_len": (16, 32768)}
FIRST_POINTS = 5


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


def case_for(check: Check, changes: Settings) -> Settings | None:
    """Named cases are cards or models, so another one leaves a single case: its own, or else what all agree on."""
    cases = [checked(case) for case in check.over.values()] if isinstance(check.over, Mapping) else []
    names = [name for name in ("gpu", "model") if changes.get(name) is not None and any(name in one for one in cases)]
    if not names:
        return None
    shared = {
        name: value for name, value in cases[0].items() if name in names or all(one.get(name) == value for one in cases)
    }
    return next((one for one in cases if all(one.get(name) == changes[name] for name in names)), shared)


def hosts(subject: Subject) -> Open:
    """Bus bandwidths from that of a slow host, at the low end of the 80% range, to the best known."""
    speed, wire = subject.step.communication.link.speed, subject.step.inputs.fabric.pcie_bytes_per_s
    ends = (min(speed.low, BEST_BUS * wire / 2), max(speed.high, BEST_BUS * wire))
    return Open("bus_gb_s", [rounded(end / GB, 2) for end in ends], is_span=True)


def open_setting(check: Check, subject: Subject) -> Open:
    """What `solve` and `over` describe."""
    name = str(check.solve)
    if isinstance(check.over, Mapping):
        return Open(name, list(check.over), cases={case: checked(settings) for case, settings in check.over.items()})
    refuse_unknown([name], CLAIM_SETTINGS)
    declared = CLAIM_SETTINGS[name]
    if name == "bus_gb_s" and check.over is None:
        return hosts(subject)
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
