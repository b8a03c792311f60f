"""A setting that a claim leaves open: the values to try, and the condition under which the claim holds."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gpumodel.core.arrays import GB
from gpumodel.core.errors import InputError, shown
from gpumodel.core.settings import refuse_unknown
from gpumodel.guides.subject import CLAIM_SETTINGS, Settings, Subject, checked
from gpumodel.readers.claims import Check
from gpumodel.readers.machine import rounded

BEST_BUS = 0.8  # of the PCIe wire: the best published hosts, which have the P2P patch
SPANS = {"micro_batch": (1, 1024), "grad_accum": (1, 1024), "batch": (1, 1024), "seq_len": (16, 32768)}
FIRST_POINTS = 5


@dataclasses.dataclass(frozen=True)
class Open:
    """Either every number between two `values`, or else each of `values`, which `cases` may spell out."""

    name: str
    values: Sequence[Any]
    is_span: bool = False
    all_inputs: Mapping[str, Settings] | None = None

    def settings(self, value: Any) -> Settings:
        return {self.name: value} if self.all_inputs is None else self.all_inputs[value]

    def tried(self, outcomes: Callable[[Any], object]) -> list[Any]:
        """The values to report on, in order. A span is halved wherever the outcomes change, to two figures."""
        if not self.is_span:
            return list(self.values)
        first, last = self.values
        inner = (self._rounded(first * (last / first) ** (i / FIRST_POINTS)) for i in range(1, FIRST_POINTS))
        points = sorted({first, last, *(value for value in inner if first < value < last)})

        def between(low: float, high: float) -> list[float]:
            middle = self._rounded(math.sqrt(low * high))
            if not low < middle < high or outcomes(low) == outcomes(high):
                return []
            return [*between(low, middle), middle, *between(middle, high)]

        return sorted([*points, *(value for pair in itertools.pairwise(points) for value in between(*pair))])

    def _rounded(self, value: float) -> float:
        return round(rounded(value, 2)) if CLAIM_SETTINGS[self.name].kind is int else rounded(value, 2)

    def condition(self, tried: Sequence[Any], good: Collection[Any]) -> str:
        """Such as 'bus_gb_s is at least 12'."""
        if not self.is_span:
            return f"{self.name} is {' or '.join(value_text(value) for value in tried if value in good)}"
        spans = []
        for is_good, run in itertools.groupby(tried, key=lambda value: value in good):
            values = list(run)
            first, last = value_text(values[0]), value_text(values[-1])
            if is_good and first == last and values[0] in (tried[0], tried[-1]):
                spans.append(first)
            elif is_good and (values[0] == tried[0] or values[-1] == tried[-1]):
                spans.append(f"at most {last}" if values[0] == tried[0] else f"at least {first}")
            elif is_good:
                spans.append(f"about {first}" if first == last else f"between {first} and {last}")
        return f"{self.name} is {' or '.join(spans)}"

    def __str__(self) -> str:
        values = [value_text(value) for value in self.values]
        return f"{self.name} from {' to '.join(values)}" if self.is_span else f"{self.name}: {', '.join(values)}"


def value_text(value: Any) -> str:
    if value is None:
        return "not stated"
    if isinstance(value, list):
        return ", ".join(f"{op.name} of {op.flops:,.0f} FLOPs and {op.bytes:,.0f} bytes" for op in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.12g}" if isinstance(value, int | float) else str(getattr(value, "name", value))


def hosts(subject: Subject) -> Open:
    """Bus bandwidths from that of a slow host, at the low end of the 80% range, to the best known."""
    speed, wire = subject.step.communication.link.speed, subject.step.inputs.fabric.pcie_bytes_per_s
    ends = (min(speed.low, BEST_BUS * wire / 2), max(speed.high, BEST_BUS * wire))
    return Open("bus_gb_s", [rounded(end / GB, 2) for end in ends], is_span=True)


def open_setting(check: Check, subject: Subject) -> Open:
    """What `solve` and `over` describe."""
    name = str(check.solve)
    if isinstance(check.over, Mapping):
        return Open(
            name, list(check.over), all_inputs={inputs: checked(settings) for inputs, settings in check.over.items()}
        )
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
