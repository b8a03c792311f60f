"""Lesson 2: jobs in which the card waits for its host."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpumodel.analysis.estimate import Estimate
from gpumodel.api import estimate
from gpumodel.inputs.model import Model
from gpumodel.reports.words import duration, number
from gpumodel.views.display import Live, choice, live, slider
from gpumodel.views.lessons.common import bars, curve, log_axis, step_bars, time_bars, unmeasured, upright
from gpumodel.views.theme import COLORS, GREEN, GREY, Figure, figure

OLD = "GTX 1070"
BATCHES = [2**power for power in range(17)]


def queue(launch_s: float, kernel_s: float, kernels: int) -> list[float]:
    """When each kernel starts: once the host has launched it, and the one before it has ended."""
    starts = [launch_s]
    for launched in range(2, kernels + 1):
        starts.append(max(launched * launch_s, starts[-1] + kernel_s))
    return starts


def queue_figure(launch_s: float, kernel_s: Mapping[str, float], kernels: int = 8) -> Figure:
    """The host's launches, and the same kernels on each card."""
    lanes = [("CPU", "launching a kernel", "overhead", [turn * launch_s for turn in range(kernels)], launch_s)]
    lanes += [(name, "running it", "compute", queue(launch_s, each, kernels), each) for name, each in kernel_s.items()]
    traces = []
    for place, (lane, name, part, starts, each_s) in enumerate(lanes):
        trace = bars(name, {lane: 1e6 * each_s}, COLORS[part], "µs")
        trace |= {"x": trace["x"] * kernels, "y": trace["y"] * kernels, "base": 1e6 * np.array(starts)}
        trace["marker"]["line"] = {
            "color": "white",
            "width": int(place == 0),
        }  # launches touch, so draw a line between them
        traces.append(trace | {"showlegend": place < 2, "hovertemplate": f"{duration(each_s)} per kernel"})
    rows = {"autorange": "reversed"}
    return figure(traces, title="The first kernels of a step", x="Time (µs)", barmode="overlay", yaxis=rows, height=240)


def floor_figure(runs: pd.DataFrame) -> Figure:
    """Published runs on one GPU, after `predict`."""
    return step_bars([f"batch {batch}" for batch in runs.micro_batch], runs)


def race_figure(model: Model | str, new: str = "RTX 4090", **settings: Any) -> Figure:
    """Each card's speed at every batch that fits it."""
    traces = []
    for gpu, color, dash in ((OLD, GREY, "solid"), (new, GREEN, "dot")):  # where they coincide, both still show
        steps = estimate(model, gpu=gpu, micro_batch=BATCHES, **settings)
        rates = np.where(steps.fits, steps.samples_per_s_per_gpu, np.nan)
        hover = "%{y:,.3~r} samples/s at a batch of %{x:,}"
        trace = curve(html.escape(gpu), BATCHES, rates, color, hover, width=3, dash=dash)
        traces.append(trace | {"mode": "lines+markers"})
    title = "Speed at every batch that fits the card"
    ticks = {"tickvals": BATCHES[::2], "ticktext": [f"{batch:,}" for batch in BATCHES[::2]], "range": [-0.1, 5]}
    axes: dict[str, Any] = {"xaxis": ticks, "yaxis": log_axis([trace["y"] for trace in traces])}
    return figure(traces, title=title, x="Batch (samples)", y="Speed (samples/s)", log_x=True, height=340, **axes)


def limit(step: Estimate, batch: int, loader: float) -> str:
    """The bottleneck, telling the two kinds of host time apart."""
    if step.step_time_s <= batch / loader * (1 + 1e-9):
        return "loader-bound"
    return "launch-bound" if step.bottleneck == "overhead" else f"{step.bottleneck}-bound"


def _draw_race(job: dict[str, Any], new: str, batch: int, loader: float) -> tuple[str, Figure, Figure]:
    settings = {**job, "loader_samples_per_s": loader}
    steps = {gpu: estimate(gpu=gpu, micro_batch=batch, **settings) for gpu in (OLD, new)}
    states = [
        f"The {gpu} is {limit(step, batch, loader)}{'' if step.fits else ', and <b>this batch does not fit it</b>'}."
        for gpu, step in steps.items()
    ]
    ratio = steps[OLD].step_time_s / steps[new].step_time_s
    race = race_figure(new=new, **settings)
    race["layout"]["shapes"] = [upright(batch)]
    sentence = f"<b>The {new} is {ratio:.1f} times as fast.</b> {' '.join(states)}{unmeasured(steps[new])}"
    return sentence, time_bars(steps, f"One step of {batch:,} samples"), race


def race_view(network: Model) -> Live:
    """The old card against a new one, on `network` and on larger jobs."""
    jobs = {
        "The small network, fp32": {"model": network, "precision": "fp32"},
        "ResNet-50": {"model": "resnet-50"},
        "BERT-base, 32 tokens": {"model": "bert-base-uncased", "seq_len": 32},
        "GPT-2, 512 tokens": {"model": "gpt2", "seq_len": 512},
    }
    loaders = {"no limit": 1e12} | {number(rate): rate for rate in (1e6, 1e5, 2e4, 5000, 1000, 200, 50)}
    return live(
        _draw_race,
        job=choice("Job", jobs),
        new=choice("New card", ["RTX 3060 12GB", "RTX 3090", "RTX 4090", "RTX 5090", "H100 SXM"], "RTX 4090"),
        batch=slider("Batch", BATCHES, 256),
        loader=slider("Loader (samples/s)", loaders),
    )
