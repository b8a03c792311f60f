"""A table of scenarios, one a row."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.caveats import MAY_NOT_FIT, applying, caveats
from gpumodel.analysis.scenario import RESULTS, SETTINGS, Scenario
from gpumodel.analysis.uncertainty import may_not_fit, results_with_ranges
from gpumodel.core.step import BOTTLENECKS, Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.cluster import COUNTS, with_counts
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import refuse_unknown
from gpumodel.readers.tables import own_gpus, read_table
from gpumodel.reports.words import with_progress
from gpumodel.vectorized.arrays import Array, anywhere
from gpumodel.vectorized.tables import stack

if TYPE_CHECKING:
    import pandas as pd


CHUNK_ROWS = 50_000  # that are grouped and timed between two updates of the progress bar
SMALLEST_GROUP = 12  # fewer rows are quicker one at a time than as arrays
SIZES = frozenset(  # rows that differ only in these are one scenario, whose settings are arrays
    (
        *("params", "seq_len", "mean_seq_len", "target_len", "micro_batch", "grad_accum", "tp", "pp", "lora_rank"),
        *("cp", "ep", "virtual_stages"),
        *("powersgd_rank", "loader_samples_per_s", "bus_gb_s", "inter_gbps_per_node", "power_limit_w"),
    )
)
Row = Mapping[str, Any]
Rows = Sequence[Row]
Answers = dict[int, dict[str, Any]]  # by the row's place


def predict(table: Any, *, rig: Rig | None = None, gpus: Any = None, **settings: Any) -> pd.DataFrame:
    """See `gpumodel.predict`."""
    refuse_unknown(settings, SETTINGS)
    for name, value in settings.items():
        if isinstance(value, Iterable) and not isinstance(value, str) and name != "machines":
            raise InputError(f"{name}: one value fills the empty cells. Put several in a column, or use sweep.")
    own = own_gpus(gpus)
    settings = with_counts(settings, own)

    def scenario_of(row: Row) -> Scenario:
        return Scenario.of(rig=rig, gpus=own, **{**settings, **with_counts(row, own)})

    def answer(rows: Rows) -> list[dict[str, Any]]:
        answers, sizes = Answers(), SIZES if rig else SIZES.union(COUNTS)  # counts decide whether a rig's cards apply
        for places in _groups(rows, sizes):
            if len(places) >= SMALLEST_GROUP:
                answers |= _answered_together(scenario_of, rows, places, sizes)
        left = {place: row for place, row in enumerate(rows) if place not in answers}
        answers |= _answered_singly(scenario_of, left)
        return [answers[place] for place in range(len(rows))]

    kinds = {name: declared.kind for name, declared in SETTINGS.items()}
    return answered_table(table, kinds, answer, RESULTS, CHUNK_ROWS)


def _groups(rows: Rows, sizes: frozenset[str]) -> Iterable[list[int]]:
    """The places of rows that differ only in their sizes. A size that is not allowed keeps its row apart."""

    @functools.cache
    def choice(name: str, value: Any) -> object:
        try:
            return name if name in sizes and SETTINGS[name].check(name, value) is not None else (name, value)
        except InputError:
            return name, value

    groups = collections.defaultdict(list)
    for place, row in enumerate(rows):
        groups[tuple(map(choice, row, row.values()))].append(place)
    return groups.values()


def _answered_together(
    scenario_of: Callable[[Row], Scenario], rows: Rows, places: list[int], sizes: frozenset[str]
) -> Answers:
    """A group of rows as one scenario. Those that it refuses are left out, so that each gets its own message."""
    first = rows[places[0]]
    columns = {name: [rows[place][name] for place in places] for name in sizes.intersection(first)}
    try:
        scenario = scenario_of({**first, **{name: np.array(own) for name, own in columns.items() if len(set(own)) > 1}})
        inputs = scenario.unchecked_inputs()
    except InputError:
        return {}
    refused = np.broadcast_to(sum(applies for applies, _ in scenario.impossible(inputs)), len(places))
    if refused.any():
        kept = [place for place, is_refused in zip(places, refused, strict=True) if not is_refused]
        return _answered_together(scenario_of, rows, kept, sizes) if kept else {}
    notes = np.full(len(places), "", object)
    for applies, note in caveats(scenario, inputs):
        if anywhere(applies):
            notes += np.where(applies, f" {note}", "").astype(object)
    return dict(zip(places, _records(_results(step_of(inputs)), notes), strict=True))


def _answered_singly(scenario_of: Callable[[Row], Scenario], rows: Mapping[int, Row]) -> Answers:
    answers, all_inputs, notes = Answers(), {}, []
    for place, row in rows.items():
        try:
            scenario = scenario_of(row)
            all_inputs[place] = inputs = scenario.step_inputs()
            notes.append("".join(f" {note}" for note in applying(scenario, inputs)))
        except InputError as refusal:
            answers[place] = {"error": str(refusal)}
    if all_inputs:
        results = Batch(list(all_inputs.values())).map(lambda inputs, _: _results(step_of(inputs)))
        answers.update(zip(all_inputs, _records(results, notes), strict=True))
    return answers


def _results(step: Step) -> dict[str, Array]:
    return {**results_with_ranges(step), "may_not_fit": may_not_fit(step)}


def _records(results: dict[str, Array], notes: Array) -> Iterator[dict[str, Any]]:
    """Each row's results by name, with its notes as `caveats`."""
    columns = {name: np.broadcast_to(values, len(notes)).astype(float).tolist() for name, values in results.items()}
    warning, tight = str(MAY_NOT_FIT), columns.pop("may_not_fit")
    columns["caveats"] = [warning + own if warned else own.lstrip() for own, warned in zip(notes, tight, strict=True)]
    columns["bottleneck"] = [BOTTLENECKS[int(index)] for index in columns["bottleneck"]]
    columns["fits"] = list(map(bool, columns["fits"]))
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def answered_table(
    source: Any,
    columns: Mapping[str, type],
    answer: Callable[[Rows], list[dict[str, Any]]],
    results: Sequence[str],
    chunk_rows: int = 2000,
) -> pd.DataFrame:
    """Read a table, answer its rows a chunk at a time, and put the answers beside them."""
    import pandas as pd

    table = read_table(source, columns)
    for warning in table.warnings:
        warnings.warn(warning, stacklevel=4)
    parts = []
    for start in with_progress(range(0, len(table.rows), chunk_rows), "Timing"):
        rows, errors = table.rows[start : start + chunk_rows], table.errors[start : start + chunk_rows]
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


# Many different scenarios, timed in a few calls.


class Batch:
    """Many steps' inputs, stacked into one for each kind of model, so that a few calls time them all."""

    def __init__(self, all_inputs: Sequence[StepInputs]) -> None:
        self.size = len(all_inputs)
        kinds: dict[object, list[int]] = {}
        for index, inputs in enumerate(all_inputs):
            kind = inputs.shape.kind, inputs.shape.operators, inputs.shape.trace, inputs.recipe.target_len is None
            kinds.setdefault((kind, getattr(inputs, "machines", None)), []).append(index)
        self.groups = [(np.array(rows), stack([all_inputs[row] for row in rows])) for rows in kinds.values()]

    def map(self, function: Callable[[StepInputs, Array], dict[str, Array]]) -> dict[str, Array]:
        """`function(inputs, rows)` for each group, with the last axis of its results put back in row order."""
        columns: dict[str, Array] = {}
        found = [(rows, function(inputs, rows)) for rows, inputs in self.groups]
        for name in found[0][1]:
            leading = np.broadcast_shapes(*(np.shape(results[name])[:-1] for _, results in found))
            columns[name] = np.empty((*leading, self.size))
            for rows, results in found:
                columns[name][..., rows] = results[name]
        return columns
