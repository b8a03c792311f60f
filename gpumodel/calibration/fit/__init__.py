"""Fit every constant, layer by layer: once on all measurements, and once without each family of sources."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence

from tqdm import tqdm

from gpumodel.calibration.fit.kernels import fit_kernels
from gpumodel.calibration.fit.links import fit_collectives, fit_hosts
from gpumodel.calibration.fit.ranges import fit_ranges
from gpumodel.calibration.fit.solver import starting_values
from gpumodel.calibration.fit.training import fit_inference, fit_memory, fit_training
from gpumodel.calibration.measurements import family_of, measured_rows
from gpumodel.calibration.published import Folds
from gpumodel.core.paths import DATA
from gpumodel.core.timing.constants import Constants, constant_rows
from gpumodel.readers.text import write_atomic


def fit_layers(without: str | None = None) -> Constants:
    """All constants but the ranges, from their starting values."""
    constants = fit_collectives(fit_kernels(starting_values(), without), without)
    constants = fit_training(fit_hosts(constants, [], without), without)
    return fit_inference(fit_memory(constants, without), without)


def refit() -> tuple[Constants, Folds]:
    families = sorted({family_of(row["source"]) for table in ("training", "inference") for row in measured_rows(table)})
    folds = {family: fit_layers(family) for family in tqdm(families, "constants", leave=False)}
    ranged = {
        family: fit_ranges(constants, folds, family) for family, constants in tqdm(folds.items(), "ranges", leave=False)
    }
    return fit_ranges(fit_layers(), folds, None), ranged


def store(constants: Constants, folds: Folds) -> None:
    rows = [{**row, "value": f"{getattr(constants, row['name']):.4g}"} for row in constant_rows()]
    _write("constants.csv", [list(rows[0]), *(row.values() for row in rows)])
    names = [row["name"] for row in rows]
    values = ([family, *(f"{getattr(fold, name):.4g}" for name in names)] for family, fold in folds.items())
    _write("left_out.csv", [["without", *names], *values])


def _write(name: str, lines: Sequence[Iterable[str]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    write_atomic(DATA / name, text.getvalue())
