"""A table of scenarios, one a row."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.analysis.batch import Batch
from gpumodel.analysis.caveats import MAY_NOT_FIT, applying
from gpumodel.analysis.scenario import RESULTS, SETTINGS, Scenario
from gpumodel.analysis.uncertainty import may_not_fit, results_with_ranges
from gpumodel.core.step import BOTTLENECKS, Step
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.cluster import with_counts
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import refuse_unknown
from gpumodel.readers.gpus import own_gpus
from gpumodel.readers.progress import with_progress

if TYPE_CHECKING:
    import pandas as pd

CHUNK_ROWS = 2000
Rows = Sequence[Mapping[str, Any]]


def predict(table: Any, *, rig: Rig | None = None, gpus: Any = None, **settings: Any) -> pd.DataFrame:
    """Each row of a DataFrame, CSV, TSV or xlsx file as given, then its results, `caveats` and `error`.

    A bad row fills `error` and spoils no other. `settings` fill the cells that are empty. `gpus` is a table of your
    own cards, with the columns of data/specs.csv.
    """
    refuse_unknown(settings, SETTINGS)
    for name, value in settings.items():
        if isinstance(value, Iterable) and not isinstance(value, str) and name != "machines":
            raise InputError(f"{name}: one value fills the empty cells. Put several in a column, or use sweep.")
    own = own_gpus(gpus)
    settings = with_counts(settings, own)

    def answer(rows: Rows) -> list[dict[str, Any]]:
        answers: list[dict[str, Any]] = [{} for _ in rows]
        all_inputs = {}
        for index, row in enumerate(rows):
            try:
                scenario = Scenario.of(rig=rig, gpus=own, **{**settings, **with_counts(row, own)})
                all_inputs[index] = inputs = scenario.step_inputs()
                answers[index]["caveats"] = " ".join(map(str, applying(scenario, inputs)))
            except InputError as refusal:
                answers[index]["error"] = str(refusal)
        if all_inputs:
            columns = Batch(list(all_inputs.values())).map(lambda inputs, _: _results(step_of(inputs)))
            for index, tight, *values in zip(
                all_inputs, *(columns[name].tolist() for name in ("tight", *RESULTS)), strict=True
            ):
                found = answers[index]
                if tight:
                    found["caveats"] = f"{MAY_NOT_FIT} {found['caveats']}".rstrip()
                found.update(zip(RESULTS, values, strict=True))
                found.update(bottleneck=BOTTLENECKS[int(found["bottleneck"])], fits=bool(found["fits"]))
        return answers

    return answered_table(table, {name: declared.kind for name, declared in SETTINGS.items()}, answer, RESULTS)


def _results(step: Step) -> dict[str, Any]:
    return {**results_with_ranges(step), "tight": may_not_fit(step)}


def answered_table(
    source: Any, columns: Mapping[str, type], answer: Callable[[Rows], list[dict[str, Any]]], results: Sequence[str]
) -> pd.DataFrame:
    """Read a table, answer its rows a chunk at a time, and put the answers beside them."""
    import pandas as pd

    from gpumodel.readers.tables import read_table

    table = read_table(source, columns)
    for warning in table.warnings:
        warnings.warn(warning, stacklevel=4)
    parts = []
    for start in with_progress(range(0, len(table.rows), CHUNK_ROWS), "Timing"):
        rows, errors = table.rows[start : start + CHUNK_ROWS], table.errors[start : start + CHUNK_ROWS]
        answers = iter(answer([row for row, error in zip(rows, errors, strict=True) if not error]))
        records = [{"caveats": "", "error": error, **({} if error else next(answers))} for error in errors]
        parts.append(pd.DataFrame(records, columns=[*results, "caveats", "error"]))
    found = pd.concat(parts, ignore_index=True).infer_objects()
    given = pd.DataFrame(table.given, dtype=object).infer_objects()
    if isinstance(source, pd.DataFrame) and len(source) == len(found):
        given, found = source, found.set_axis(source.index)
    renamed = {name: _unused(name, given.columns) for name in given.columns if name in found.columns}
    return pd.concat([given.rename(columns=renamed), found], axis=1)


def _unused(name: str, taken: Any) -> str:
    """A new name for a given column that a result would hide."""
    return name if name not in taken else _unused(f"given_{name}", taken)
