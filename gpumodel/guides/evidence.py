"""Published measurements to show beside a claim, looked up by their ids in data/measurements."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.infer import INFERENCE_SETTINGS, infer
from gpumodel.calibration.measurements import Row, measured_rows, scenario_of
from gpumodel.core.errors import InputError, shown
from gpumodel.reports.words import number

TABLES = ("training", "inference", "collectives", "kernels")
_UNITS = {  # a row's figure is the first of these that it has: its unit, and what it counts
    "tokens_per_s_per_gpu": ("tokens/s", "training, for each GPU"),
    "samples_per_s_per_gpu": ("samples/s", "training, for each GPU"),
    "decode_tokens_per_s": ("tokens/s", "decoding"),
    "prefill_tokens_per_s": ("tokens/s", "prefill"),
    "bus_gb_s": ("GB/s", "bus bandwidth"),
    "tflops": ("TFLOP/s", "one kernel"),
    "gb_s": ("GB/s", "one kernel"),
}
_WORDS = ("model", "kind", "dtype", "precision", "weight_format", "intra_link")
_NAMED = ("micro_batch", "checkpointing", "offload", "p2p")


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


class Figure(NamedTuple):
    row: Row
    result: str
    value: float
    predicted: float | None


@functools.cache
def _by_id() -> dict[str, tuple[str, Row]]:
    """An id that two tables use means the first; `kernels:ID` names the table."""
    rows = [(table, row) for table in reversed(TABLES) for row in measured_rows(table)]
    return {name: (table, row) for table, row in rows for name in (row["id"], f"{table}:{row['id']}")}


def _predicted(table: str, row: Row, result: str) -> float | None:
    if table == "training":
        return getattr(Estimate(scenario_of(row)), result)
    settings: dict[str, Any] = {name: cell for name, cell in row.items() if cell and name in INFERENCE_SETTINGS}
    return getattr(infer(**settings), result) if table == "inference" else None


def _figure(name: str) -> Figure:
    table, row = _by_id().get(name.strip(), ("", {}))
    for result in _UNITS:
        if cell := row.get(f"measured_{result}"):
            return Figure(row, result, float(cell), _predicted(table, row, result))
    raise InputError(f"measured: {shown(name)} is not a row with a figure. Use an id from data/measurements.")


def _traits(row: Row) -> list[str]:
    count = int(row.get("gpus_per_node") or 1) * int(row.get("nodes") or 1)
    named = (f"{name}={row[name]}" for name in _NAMED if row.get(name, "") not in ("", "none"))
    return [f"{count} x {row['gpu']}", *(row[name] for name in _WORDS if row.get(name)), *named]


@functools.lru_cache(maxsize=256)
def evidence(rows: str) -> Evidence:
    """One row's figure, or for "id/id" the ratio of two."""
    figures = [_figure(name) for name in rows.split("/", 1)]
    first, last = figures[0], figures[-1]
    value, predicted, (unit, what) = first.value, first.predicted, _UNITS[first.result]
    unit, traits = f" {unit}", _traits(first.row)
    if len(figures) == 2:
        if first.result != last.result:
            raise InputError(f"measured: {shown(rows)} divides {first.result} by {last.result}. Use rows of one kind.")
        value, unit = value / last.value, "x"
        predicted = predicted / last.predicted if predicted and last.predicted else None
        others = [trait for trait in _traits(last.row) if trait not in traits]
        traits.append(f"against {', '.join(others) or 'another run'}")
    text = f"{number(value)}{unit} ({what}): {', '.join(traits)}."
    if predicted is not None:
        text += f" For those settings gpumodel gives {number(predicted)}{unit}."
    urls = list(dict.fromkeys(one.row["url"] for one in figures))
    return Evidence(rows, value, unit, what, predicted, text, urls)
