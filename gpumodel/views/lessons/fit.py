"""Lesson 3: what a card holds at the peak of a step."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any

import pandas as pd

from gpumodel.analysis.estimate import MEMORY_PARTS
from gpumodel.api import estimate
from gpumodel.core.step import Step
from gpumodel.reports.words import duration, number
from gpumodel.vectorized.arrays import GIB
from gpumodel.views.display import Live, choice, live, slider
from gpumodel.views.lessons.common import bars, fit_words, line_and_dots, stacked, upright
from gpumodel.views.theme import SERIES, VERMILION, Figure, faint, figure

Parts = dict[str, float]  # GiB of each part


def _phases(step: Step) -> dict[str, Parts]:
    slack = step.memory.device_bytes - step.memory.allocated_bytes
    return {
        phase: {part: float(size / GIB) for part, size in {**parts._asdict(), "reserve": slack}.items()}
        for phase, parts in step.memory.phases.items()
    }


def _peak(step: Step) -> Parts:
    return max(_phases(step).values(), key=lambda parts: sum(parts.values()))


def _bars(rows: Mapping[str, Parts], step: Step, title: str) -> Figure:
    traces = [
        bars(part, {label: parts[part] for label, parts in rows.items()}, color, "GiB")
        for part, (color, _) in MEMORY_PARTS.items()
        if any(parts[part] for parts in rows.values())
    ]
    capacity = step.inputs.device.capacity_bytes / GIB
    title = f"{title} (shaded: beyond the card's {number(capacity)} GiB)"
    longest = max(capacity, *(sum(parts.values()) for parts in rows.values()))
    axis = {"range": [0, 1.04 * longest]}
    edge = upright(capacity) | {"line": {"color": VERMILION, "width": 2.5}}
    beyond = edge | {"type": "rect", "x1": 1.04 * longest, "line": {"width": 0}, "fillcolor": faint(VERMILION, 0.12)}
    return stacked(
        traces, title=title, x="Memory on one GPU (GiB)", xaxis=axis, shapes=[edge, beyond | {"layer": "below"}]
    )


def moments_figure(**settings: Any) -> Figure:
    """One scenario's memory, in each phase of the step."""
    step = estimate(**settings).step
    return _bars(_phases(step), step, "Through one step")


def peaks_figure(job: Mapping[str, Any], changes: Mapping[str, Mapping[str, Any]]) -> Figure:
    """The peak of `job` under each named change of its settings."""
    steps = {label: estimate(**{**job, **change}).step for label, change in changes.items()}
    return _bars({label: _peak(step) for label, step in steps.items()}, next(iter(steps.values())), "At the peak")


def batches_figure(runs: pd.DataFrame) -> Figure:
    """Published runs after `predict`: a line and dots for each strategy."""
    traces = []
    hover = "%{y:.1f} GiB at a batch of %{x}"
    for color, (strategy, rows) in zip(SERIES, runs.groupby("strategy", sort=False), strict=False):
        name = "one GPU" if strategy == "single" else f"{rows.gpus_per_node.iloc[0]} GPUs, {str(strategy).upper()}"
        batch = rows.micro_batch
        traces += line_and_dots(name, (batch, rows.allocated_gib), (batch, rows.measured_memory_gib), color, hover)
    title = f"{runs.gpu.iloc[0]}: predicted lines, measured dots"
    return figure(traces, title=title, x="Micro-batch", y="Peak on each GPU (GiB)", yaxis={"rangemode": "tozero"})


def _draw_fit(**settings: Any) -> tuple[str, Figure]:
    step = estimate(**settings)
    peak = _peak(step.step)
    largest = max(peak, key=peak.__getitem__)
    sentence = (
        f"<b>It {fit_words(step)}:</b> {number(step.device_gib)} GiB on each {html.escape(settings['gpu'])} (80% range "
        f"{number(step.device_gib_low)} to {number(step.device_gib_high)}). The largest part at the peak: {largest}, "
        f"{number(peak[largest])} GiB. "
        f"A step {'takes' if step.fits else 'would take'} about {duration(step.step_time_s)}."
    )
    return sentence, _bars(_phases(step.step), step.step, "Through one step")


def fit_view() -> Live:
    """Every setting of the lesson at once."""
    models = ["llama-3.2-1b", "tinyllama-1.1b", "llama-2-7b", "llama-3-8b", "llama-3.1-70b"]
    cards = ["RTX 3060 12GB", "RTX 4090", "RTX 5090", "RTX 6000 Ada", "H100 SXM"]
    return live(
        _draw_fit,
        model=choice("Model", models, "llama-3-8b"),
        gpu=choice("GPU", cards, "RTX 4090"),
        seq_len=slider("Sequence length", [2**power for power in range(8, 16)], 2048),
        micro_batch=slider("Micro-batch", [1, 2, 4, 8, 16, 32]),
        gpus_per_node=slider("GPUs", [1, 2, 4, 8]),
        strategy=choice("Strategy", ["ddp", "zero1", "zero2", "fsdp"]),
        precision=choice("Precision", ["bf16", "bf16-mixed", "fp32"]),
        finetune=choice("Fine-tuning", ["full", "lora", "qlora"], "lora"),
        checkpointing=choice("Checkpointing", ["none", "selective", "full"]),
        attention=choice("Attention", ["flash", "eager"]),
    )
