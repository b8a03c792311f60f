"""Fit every constant, layer by layer: once on all measurements, and once without each family of sources."""

from __future__ import annotations

import csv
import functools
import io
from collections.abc import Callable, Iterable, Sequence

from tqdm.contrib.concurrent import process_map

from gpumodel.calibration.fit.benchmarks import fit_collectives, fit_hosts, fit_kernels
from gpumodel.calibration.fit.runs import (
    fit_experts,
    fit_inference,
    fit_inference_ranges,
    fit_memory,
    fit_ranges,
    fit_training,
)
from gpumodel.calibration.fit.solver import starting_values
from gpumodel.calibration.published import FILES, Folds, families_in, stored_folds
from gpumodel.core.constants import Constants
from gpumodel.inputs.constants import constant_rows, fitted
from gpumodel.paths import DATA
from gpumodel.readers.saved import write_atomic


@functools.cache
def _fit_benchmarks(without: str | None) -> Constants:
    return fit_hosts(fit_collectives(fit_kernels(starting_values(), without), without), [], without)


def training_layers(without: str | None = None) -> Constants:
    """All of training's constants but the ranges, from their starting values."""
    benchmarked = without in families_in("kernels") + families_in("collectives") + families_in("hosts")
    constants = fit_training(_fit_benchmarks(without if benchmarked else None), without)
    return fit_experts(fit_memory(constants, without), without)


def inference_layers(without: str | None = None) -> Constants:
    """Inference's constants but the ranges, on top of the stored ones of training."""
    stored = stored_folds("training").get(without or "", fitted())
    starts = {row["name"]: float(row["start"]) for row in constant_rows([FILES["inference"].constants])}
    return fit_inference(stored.replace(**starts), without)


SUBJECTS: dict[str, tuple[Callable[[str | None], Constants], Callable[[Constants, Folds, str | None], Constants]]] = {
    "training": (training_layers, fit_ranges),
    "inference": (inference_layers, fit_inference_ranges),
}


def refit(subject: str) -> None:
    """Fit the constants of training or of inference, and rewrite their two files."""
    layers, ranges = SUBJECTS[subject]
    families, progress = families_in(subject), {"desc": subject, "leave": False, "disable": None}
    folds = dict(zip(families, process_map(layers, families, **progress), strict=True))
    with_ranges = process_map(ranges, folds.values(), [folds] * len(folds), families, **progress)
    ranged = dict(zip(families, with_ranges, strict=True))
    constants, files = ranges(layers(None), folds, None), FILES[subject]

    rows = [{**row, "value": f"{getattr(constants, row['name']):.4g}"} for row in constant_rows([files.constants])]
    _write(files.constants, [list(rows[0]), *(row.values() for row in rows)])
    names = [row["name"] for row in rows]
    values = ([family, *(f"{getattr(fold, name):.4g}" for name in names)] for family, fold in ranged.items())
    _write(files.left_out, [["without", *names], *values])
    fitted.cache_clear()
    stored_folds.cache_clear()


def _write(name: str, lines: Sequence[Iterable[str]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    write_atomic(DATA / name, text.getvalue())
