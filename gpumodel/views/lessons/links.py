"""Lesson 4: the ring, the links under it, and what DDP and FSDP send over them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpumodel.api import estimate
from gpumodel.core.arrays import GB, Array
from gpumodel.core.collectives import all_reduce
from gpumodel.core.links import link_of
from gpumodel.inputs.cluster import Cluster, fabric
from gpumodel.inputs.constants import fitted
from gpumodel.reports.words import number
from gpumodel.views.display import Live, choice, live, slider
from gpumodel.views.lessons.common import curve, dots, fit_words, published, time_bars, unmeasured, upright
from gpumodel.views.theme import BLUE, GREEN, ORANGE, SERIES, Figure, faint, figure

SIZES = {"1 KiB": 2**10, "32 KiB": 2**15, "1 MiB": 2**20, "32 MiB": 2**25, "1 GiB": 2**30}
ACCUMULATIONS = [1, 2, 4, 8, 16, 32, 64]
RIGS: dict[str, dict[str, Any]] = {
    "4090s on mining risers": {"host": "risers"},
    "4090s on x4 lanes": {"host": "direct", "intra_link": "pcie4x4"},
    "4090s behind switches": {"host": "switched"},
    "4090s, x16 each": {"host": "direct"},
    "4090s, x16 with P2P": {"host": "patched"},
    "4090s, 2 x 4 over 10 GbE": {"host": "direct", "gpus_per_node": 4, "nodes": 2, "inter_gbps_per_node": 10},
    "H100s on NVSwitch": {"gpu": "H100 SXM"},
}


def ring(ranks: int, hops: int) -> list[list[set[int]]]:
    """For each GPU and chunk, whose gradients are summed in it after some hops of a ring all-reduce."""
    held = [[{gpu} for _ in range(ranks)] for gpu in range(ranks)]
    for hop in range(hops):
        for gpu in range(ranks):
            chunk = (gpu - hop) % ranks
            held[(gpu + 1) % ranks][chunk] |= held[gpu][chunk]
    return held


def _draw_ring(ranks: int, hop: int) -> tuple[str, Figure]:
    last = 2 * (ranks - 1)
    hop = min(hop, last)
    boxes, notes = [], []
    for gpu, chunks in enumerate(ring(ranks, hop)):
        for chunk, summed in enumerate(chunks):
            fill = faint(GREEN, 0.5) if len(summed) == ranks else faint(BLUE, 0.5 * len(summed) / ranks)
            arrived = hop > 0 and chunk == (gpu - hop) % ranks
            place = {"x0": chunk - 0.46, "x1": chunk + 0.46, "y0": gpu - 0.4, "y1": gpu + 0.4}
            outline = {"color": ORANGE, "width": 3 * arrived}
            boxes.append({"type": "rect", **place, "fillcolor": fill, "line": outline, "layer": "below"})
            notes.append({"x": chunk, "y": gpu, "text": "+".join("ABCDEF"[owner] for owner in sorted(summed))})
    if hop == 0:
        words = "<b>Start.</b> Each GPU holds its own gradients, cut into as many chunks as there are GPUs."
    elif hop < ranks:
        words = "<b>Reduce-scatter.</b> Each GPU passed one chunk to the next, which added its own to it."
    else:
        words = "<b>All-gather.</b> Each GPU passed a finished chunk to the next, which kept a copy."
    sent = f" Sent so far: {hop}/{ranks} of the buffer from each GPU.{' <b>Done.</b>' if hop == last else ''}"
    places = {"tickvals": list(range(ranks)), "showgrid": False, "zeroline": False, "fixedrange": True}
    return words + sent, figure(
        [{"x": [], "y": []}],
        title=f"After hop {hop} of {last} (outlined: just arrived; green: the whole sum)",
        xaxis={**places, "ticktext": [f"chunk {n + 1}" for n in range(ranks)], "range": [-0.5, ranks - 0.5]},
        yaxis={**places, "ticktext": [f"GPU {name}" for name in "ABCDEF"[:ranks]], "range": [ranks - 0.5, -0.5]},
        shapes=boxes,
        annotations=notes,
        height=280,
    )


def ring_view() -> Live:
    """A ring all-reduce, one hop at a time."""
    view = live(_draw_ring, ranks=slider("GPUs", range(2, 7), 4), hop=slider("Hop", range(7), 2))

    def fit_hops(_change: object) -> None:
        control, last = view.controls["hop"], 2 * (view.controls["ranks"].value - 1)
        hop = min(control.value, last)
        control.options = range(last + 1)  # which puts it back to the first
        control.value = hop

    view.controls["ranks"].observe(fit_hops, names="value")
    return view


def bus_gb_s(cluster: Cluster, payload_bytes: Array = 2**30) -> Array:
    """The bus bandwidth that the package expects nccl-tests to print for an all-reduce of this size."""
    transfer = all_reduce(payload_bytes, link_of(fabric(cluster), cluster.gpus, 1, fitted()))
    return transfer.bytes / transfer.seconds / GB


def nccl_test(run: str) -> pd.DataFrame:
    """The published all-reduces whose ids start with `run`, smallest first."""
    rows = published("collectives", collective="all_reduce")
    return rows[rows.id.str.startswith(run)].sort_values("bytes").reset_index(drop=True)


def curves_figure(machines: Mapping[str, tuple[Cluster, pd.DataFrame]]) -> Figure:
    """For each named cluster and its published test: the predicted curve and the measured dots."""
    sizes, traces = np.geomspace(2**10, 2**33, 47), []
    hover = "%{y:.3~r} GB/s for %{x:.3~s}B"
    for color, (name, (cluster, rows)) in zip(SERIES, machines.items(), strict=False):
        measured = dots(f"{name}, measured", rows.bytes, rows.measured_bus_gb_s, color, hover)
        traces += [curve(name, sizes, bus_gb_s(cluster, sizes), color, hover), measured | {"showlegend": False}]
    return figure(
        traces,
        title="All-reduce: predicted lines, measured dots",
        x="Buffer size",
        y="Bus bandwidth (GB/s)",
        log_x=True,
        log_y=True,
        xaxis={"tickvals": list(SIZES.values()), "ticktext": list(SIZES)},
        yaxis={"dtick": 1},
        height=460,
    )


def steps_figure(runs: pd.DataFrame) -> Figure:
    """Published runs on several GPU counts, after `predict`."""
    names = {"single": "GPU", "ddp": "GPUs, DDP", "fsdp": "GPUs, FSDP"}
    steps = {f"{run.gpus_per_node} {names[str(run.strategy)]}, {run.precision}": run for run in runs.itertuples()}
    measured_s = runs.micro_batch / runs.measured_samples_per_s_per_gpu
    return time_bars(steps, f"{runs.gpu.iloc[0]}s: predicted bars, measured diamonds", measured_s)


def _draw_strategies(rig: dict[str, Any], grad_accum: int, **job: Any) -> tuple[str, Figure, Figure]:
    settings = {"gpu": "RTX 4090", "gpus_per_node": 8, "seq_len": 1024, **rig, **job}
    steps, lines, words = {}, [], []
    for name, color in (("DDP", BLUE), ("FSDP", GREEN)):
        steps[name] = step = estimate(strategy=name.lower(), grad_accum=grad_accum, **settings)
        shares = estimate(strategy=name.lower(), grad_accum=ACCUMULATIONS, **settings).scaling_efficiency
        lines.append(curve(name, ACCUMULATIONS, shares, color, "%{y:.0%} with %{x} micro-batches", width=3))
        words.append(
            f"<b>{name}</b> sends {number(step.comm_bytes_per_gpu / GB)} GB a step from each GPU and keeps "
            f"<b>{step.scaling_efficiency:.0%}</b> of its speed. It needs {number(step.device_gib)} GiB a card"
            f", and {fit_words(step)}."
        )
    efficiency = figure(
        lines,
        title="What accumulation buys",
        x="Gradient accumulation (micro-batches a step)",
        y="Scaling efficiency",
        log_x=True,
        xaxis={"tickvals": ACCUMULATIONS},
        yaxis={"range": [0, 1.03], "tickformat": ".0%"},
        shapes=[upright(grad_accum)],
        height=300,
    )
    return "<br>".join(words) + unmeasured(step), time_bars(steps, "Where the time goes"), efficiency


def strategies_view() -> Live:
    """DDP against FSDP on eight GPUs, over any link."""
    return live(
        _draw_strategies,
        rig=choice("Eight GPUs", RIGS, RIGS["4090s behind switches"]),
        model=choice("Model", ["gpt2", "500M", "tinyllama-1.1b", "llama-3-8b"], "500M"),
        micro_batch=slider("Tokens a micro-batch", {f"{1024 * samples:,}": samples for samples in (1, 2, 4, 8, 16)}, 2),
        grad_accum=slider("Accumulation", ACCUMULATIONS, 8),
    )
