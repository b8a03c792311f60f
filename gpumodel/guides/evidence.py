"""Published measurements to show beside a claim, looked up by their ids in data/measurements."""

from __future__ import annotations

import functools
from typing import NamedTuple

from gpumodel.analysis.estimate import Estimate
from gpumodel.calibration.measurements import Row, measured_rows, scenario_of, settings_in
from gpumodel.errors import InputError, shown
from gpumodel.inference.infer import infer
from gpumodel.inference.serving import INFERENCE_SETTINGS

TABLES = ("training", "inference", "collectives", "kernels")
RESULTS = (  # a row's figure is the first of these that it has
    *("tokens_per_s_per_gpu", "samples_per_s_per_gpu", "decode_tokens_per_s", "prefill_tokens_per_s"),
    *("bus_gb_s", "tflops", "gb_s"),
)


class Published(NamedTuple):
    """One row's figure, or the ratio of two rows'. `predicted` is what gpumodel gives for their own settings."""

    rows: tuple[Row, ...]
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
    return getattr(infer(**settings_in(row, INFERENCE_SETTINGS)), result) if table == "inference" else None


@functools.lru_cache(maxsize=256)
def published(ids: str) -> Published:
    """From "id", or "id/id"."""
    if "/" not in ids:
        table, row = _by_id().get(ids.strip(), ("", {}))
        for result in RESULTS:
            if cell := row.get(f"measured_{result}"):
                return Published((row,), result, float(cell), _predicted(table, row, result))
    if ids.count("/") != 1:
        raise InputError(f"measured: {shown(ids)} is not a row with a figure. Use an id from data/measurements.")
    over, under = map(published, ids.split("/"))
    if over.result != under.result:
        raise InputError(f"measured: {shown(ids)} divides {over.result} by {under.result}. Use rows of one kind.")
    predicted = over.predicted / under.predicted if over.predicted and under.predicted else None
    return Published(over.rows + under.rows, over.result, over.value / under.value, predicted)
