"""The first layer: what cards reach on single kernels, from kernels.csv."""

from __future__ import annotations

import functools

import numpy as np

from gpumodel.calibration.fit.solver import names_of, robust, solve
from gpumodel.calibration.measurements import Row, column, measured_rows, source_weights
from gpumodel.core.arrays import GB, Array
from gpumodel.core.constants import Constants
from gpumodel.core.op import Op
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import Device, cost, roof
from gpumodel.core.tables import stack
from gpumodel.inputs.as_numbers import device_of
from gpumodel.inputs.gpu import GPU

# Rows that time something else than a training kernel on the GPU: the host too, another algorithm or an unstated cap
_OTHER_SUBJECTS = ("launch cost included", "eager;", "power-capped", "application", "launch-bound")
_LARGE = 8192  # stands in for a side, or a count of sequences, that a row does not give


def _tagged(rows: list[Row], tag: str) -> Array:
    return np.array([tag in row["notes"] for row in rows])


@functools.cache
def _rows(kind: str) -> tuple[list[Row], Device]:
    rows = [row for row in measured_rows("kernels") if row["kind"] == kind and row["dtype"] != "fp16-acc16"]
    rows = [row for row in rows if not any(tag in row["notes"] for tag in _OTHER_SUBJECTS)]
    return rows, stack([device_of(GPU.named(row["gpu"]), "fp32" if kind == "copy" else row["dtype"]) for row in rows])


def _matmuls(constants: Constants) -> Array:
    rows, cards = _rows("gemm")
    m, n, inner = (np.nan_to_num(column(rows, side), nan=_LARGE) for side in "mnk")
    moved = cards.linear.bits / 8 * (m * n + n * inner + m * inner) * ~_tagged(rows, "l2-resident")
    op = Op("", "linear", 2 * m * n * inner, moved, sides=(m, n, inner))
    rate = op.flops / cost(op, roof(cards, Recipe(1, 1), constants), constants)[0].seconds
    return (
        rate
        * np.where(_tagged(rows, "best-of-search"), constants.search_gain, 1)
        / (1e12 * column(rows, "measured_tflops"))
    )


def _attention(constants: Constants) -> Array:
    rows, cards = _rows("attention")
    keys = column(rows, "seq_len") / np.array([2 if row["causal"] == "yes" else 1 for row in rows])
    flops = 4 * _LARGE * column(rows, "seq_len") * keys * column(rows, "head_dim")
    job = Recipe(1, 1, native=_tagged(rows, "FlashAttention-3"))
    passes = cost(Op("", "attention", flops, 0, 2.5 * flops, sides=(keys,)), roof(cards, job, constants), constants)
    forward, backward = (np.array([way in row["direction"] for row in rows]) for way in ("forward", "backward"))
    rate = flops * (forward + 2.5 * backward) / (forward * passes[0].seconds + backward * passes[1].seconds)
    return rate / (1e12 * column(rows, "measured_tflops"))


def _copies(constants: Constants) -> Array:
    rows, cards = _rows("copy")
    return roof(cards, Recipe(1, 1), constants).bytes_per_s / (GB * column(rows, "measured_gb_s"))


def kernel_ratios(constants: Constants) -> Array:
    """Predicted over measured rates."""
    constants = constants.in_benchmark()
    return np.hstack([np.atleast_2d(ratios(constants)) for ratios in (_matmuls, _attention, _copies)])


def fit_kernels(constants: Constants, without: str | None) -> Constants:
    weights = np.hstack([source_weights(_rows(kind)[0], without) for kind in ("gemm", "attention", "copy")])
    return solve(constants, names_of("kernels"), lambda trial: robust(np.log(kernel_ratios(trial)), weights)).constants
