"""Lesson 1: a card's roofs, with kernels under them."""

from __future__ import annotations

import html
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpumodel.inputs.as_numbers.hardware import FORMAT_BITS, device_of
from gpumodel.inputs.gpu import GPU
from gpumodel.reports.words import duration, number
from gpumodel.vectorized.arrays import Array
from gpumodel.views.display import Live, choice, live, slider
from gpumodel.views.lessons.common import Trace, curve, dots, published
from gpumodel.views.theme import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, SKY, VERMILION, Figure, figure

FORMAT_COLORS = {"fp32": GREY, "tf32": SKY, "fp16": BLUE, "bf16": BLUE, "fp8": ORANGE, "int8": PURPLE}
CARDS = ("GTX 1070", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "A100 SXM 80GB", "H100 SXM")
LEFT, RIGHT = 0.4, 10_000  # FLOP per byte
HOVER = "%{y:.3~r} TFLOP/s at %{x:.3~r} FLOP/byte"


def ridge(gpu: GPU, number_format: str) -> float:
    """The intensity at which arithmetic and memory traffic take equally long. A format that it lacks is refused."""
    device = device_of(gpu, number_format, field="format")
    return device.linear.flops_per_s / device.bytes_per_s


def _ceiling(gpu: GPU, number_format: str, intensity: Array) -> Array:
    return np.minimum(intensity, ridge(gpu, number_format)) * gpu.memory_gb_s / 1e3


def _roofs(gpu: GPU, formats: Sequence[str]) -> list[Trace]:
    roofs = []
    for name in formats:
        corners = np.array([LEFT, ridge(gpu, name), RIGHT])
        label = f"{name} roof, ridge at {number(corners[1])}"
        roofs.append(curve(label, corners, _ceiling(gpu, name, corners), FORMAT_COLORS[name], HOVER, width=2.5))
    return roofs


def _chart(gpu: GPU, traces: list[Trace], title: str, top_tflops: float) -> Figure:
    return figure(
        traces,
        title=f"{html.escape(gpu.name)}: {title}",
        x="Arithmetic intensity (FLOP/byte)",
        y="Speed (TFLOP/s)",
        log_x=True,
        log_y=True,
        xaxis={"range": np.log10([LEFT, RIGHT]), "dtick": 1},
        yaxis={"range": [-1, np.log10(top_tflops)], "dtick": 1},
        showlegend=True,
    )


def _measured_matmuls(rows: pd.DataFrame) -> Trace:
    size = rows.dtype.map(FORMAT_BITS) / 8
    intensity = 2 * rows.m * rows.k * rows.n / (size * (rows.m * rows.k + rows.k * rows.n + rows.m * rows.n))
    shapes = [f"{row.m:.0f} x {row.k:.0f} x {row.n:.0f}, source: {row.source}" for row in rows.itertuples()]
    marks = dots("measured matmuls", intensity, rows.measured_tflops, VERMILION, HOVER + "<br>%{text}", size=7)
    return marks | {"text": shapes}


def matmuls_figure(gpu: GPU, rows: pd.DataFrame) -> Figure:
    """Rows of kernels.csv under the 16-bit roof."""
    chart = _chart(gpu, [*_roofs(gpu, ["fp16"]), _measured_matmuls(rows)], "a slope, a ridge and a flat roof", 400)
    above = {"y": np.log10(2 * gpu.tflops("fp16"))}
    chart["layout"]["annotations"] = [
        {"x": 0.5, **above, "text": "memory-bound"},
        {"x": 3, **above, "text": "compute-bound"},
    ]
    return chart


def kernels_figure(gpu: GPU, kernels: pd.DataFrame) -> Figure:
    """Named kernels, from the columns `FLOP/byte`, `roofline` and `measured`."""
    across, names = kernels["FLOP/byte"], [html.escape(name) for name in kernels.index]
    limits = dots("the roofline's limit", across, kernels["roofline"], INK, HOVER, symbol="circle-open", size=13)
    sides = ["top right" if intensity == across.max() else "top left" for intensity in across]
    limits |= {"mode": "markers+text", "text": names, "textposition": sides}
    measured = dots("measured", across, kernels["measured"], VERMILION, HOVER, symbol="diamond")
    return _chart(gpu, [*_roofs(gpu, ["fp32", "fp16"]), limits, measured], "four kernels under its roofs", 600)


def _draw_layer(gpu: str, number_format: str, tokens: int, width: int) -> tuple[str, Figure]:
    sheet = GPU.named(gpu)
    flops = 2 * tokens * width**2
    intensity = flops / (FORMAT_BITS[number_format] / 8 * (2 * tokens * width + width**2))
    tflops = _ceiling(sheet, number_format, intensity)
    limit = "Memory-bound" if intensity < ridge(sheet, number_format) else "Compute-bound"
    alike = ["fp16", "bf16"] if FORMAT_BITS[number_format] == 16 else [number_format]
    rows = published("kernels", gpu=gpu, kind="gemm", dtype=alike).dropna(subset="m")
    sentence = (
        f"<b>{limit}</b> at {number(intensity)} FLOP/byte: at best {number(tflops)} TFLOP/s, "
        f"{tflops / sheet.tflops(number_format):.0%} of the rated speed. "
        f"The layer takes at least {duration(flops / tflops / 1e12)}.<br>"
        + (
            "Small matmuls cannot fill the card, and fall far under the roof."
            if len(rows)
            else f"<i>gpumodel has no measured {number_format} matmul for this card.</i>"
        )
    )
    layer = dots("your layer", [intensity], [tflops], GREEN, HOVER, symbol="diamond", size=16)
    traces = [*_roofs(sheet, [number_format]), _measured_matmuls(rows), layer]
    return sentence, _chart(sheet, traces, f"{tokens:,} tokens through a {width:,} x {width:,} layer", 4000)


def layer_view() -> Live:
    """One square layer on any card's roof, among the matmuls that were measured there."""
    return live(
        _draw_layer,
        gpu=choice("GPU", CARDS, "RTX 3090"),
        number_format=choice("Number format", FORMAT_COLORS.keys(), "fp16"),
        tokens=slider("Tokens", [2**power for power in range(15)], 16),
        width=slider("Layer width", [2**power for power in range(6, 15)], 4096),
    )
