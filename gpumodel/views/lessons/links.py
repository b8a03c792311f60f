"""Lesson 4: the ring, the machines that it runs on, and what DDP and FSDP send through it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpumodel.api import estimate
from gpumodel.core.collectives import all_reduce
from gpumodel.core.links import link_of
from gpumodel.inputs.cluster import Cluster, fabric
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.hosts import host_measurements, read_cpu
from gpumodel.reports.words import number
from gpumodel.vectorized.arrays import GB, Array
from gpumodel.views.display import Live, choice, live, slider
from gpumodel.views.lessons.common import (
    bars,
    curve,
    fit_words,
    line_and_dots,
    published,
    stacked,
    step_bars,
    time_bars,
    unmeasured,
    upright,
)
from gpumodel.views.theme import BLUE, GREEN, ORANGE, SERIES, Figure, faint, figure

SIZES = {"1 KiB": 2**10, "32 KiB": 2**15, "1 MiB": 2**20, "32 MiB": 2**25, "1 GiB": 2**30}
GROUPS = ("EPYC Rome or Milan", "Xeon or EPYC Genoa", "Shared switch, or unknown family")
ACCUMULATIONS = [1, 2, 4, 8, 16, 32, 64]
RIGS: dict[str, dict[str, Any]] = {
    "4090s on mining risers": {"host": "risers"},
    "4090s, dual EPYC Rome": {"host": "cvgl-n2"},
    "4090s, dual EPYC Rome with P2P": {"host": "cvgl-n2-p2p"},
    "4090s, dual Xeon": {"host": "4090-48g-xeon4416"},
    "4090s behind one switch": {"host": "4090x8-cloud-switch"},
    "4090s on x4 lanes": {"cpu": "EPYC Genoa", "intra_link": "pcie4x4"},
    "4090s, 2 x 4 over 10 GbE": {"cpu": "EPYC Genoa", "gpus_per_node": 4, "nodes": 2, "inter_gbps_per_node": 10},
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
        traces += line_and_dots(
            name, (sizes, bus_gb_s(cluster, sizes)), (rows.bytes, rows.measured_bus_gb_s), color, hover
        )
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


def measured_machines() -> pd.DataFrame:
    """Each layout of RTX 3090s or 4090s that was measured without P2P, and its bandwidth with P2P if that was too."""
    rows = pd.DataFrame(host_measurements()).query("gpu.str.fullmatch('RTX [34]090( 48GB)?')")
    layout = ["source", "gpus_per_node", "sockets", "intra_link"]
    patched = rows[rows.p2p][[*layout, "bus_gb_s"]].rename(columns={"bus_gb_s": "p2p_gb_s"})
    rows = rows[~rows.p2p].merge(patched, how="left", on=layout)
    families = [read_cpu(cpu).family.host_memory.name if cpu else "" for cpu in rows.cpu]
    groups = pd.Series(families).map({"ROME": GROUPS[0], "FAST": GROUPS[1]}).mask(rows.gpus_per_uplink > 1)
    return rows.assign(group=groups.fillna(GROUPS[2]), gain=rows.p2p_gb_s / rows.bus_gb_s)


def hosts_figure() -> Figure:
    """Every measured machine with four or more such cards, all of them in the ring."""
    machines = measured_machines().query("gpus_per_node >= 4").sort_values("gpus_per_node", kind="stable")
    machines = machines.drop_duplicates("source", keep="last").sort_values("bus_gb_s")
    stock, added, words = {}, {}, []
    for group in GROUPS:
        stock[group.upper()] = added[group.upper()] = 0  # a heading
        for host in machines[machines.group == group].to_dict("records"):
            name = f"{host['gpus_per_node']} x {host['gpu'].removeprefix('RTX ')}, {host['cpu'] or 'unknown CPU'}"
            name += ", switch" if host["gpus_per_uplink"] > 1 else ""
            stock[name], added[name] = host["bus_gb_s"], np.nan_to_num(host["p2p_gb_s"] - host["bus_gb_s"])
            said = f"{stock[name]:.1f}" + f" → {host['p2p_gb_s']:.1f} ({host['gain']:.2g}x)" * bool(added[name])
            said += ", a card at x8" * host["intra_link"].endswith("x8") + ", 8 NUMA nodes" * (host["numa_nodes"] == 8)
            words.append({"x": stock[name] + added[name], "y": name, "text": said, "xanchor": "left", "xshift": 6})
    traces = [bars("stock driver", stock, ORANGE, "GB/s"), bars("added by the P2P patch", added, GREEN, "GB/s")]
    return stacked(
        traces,
        title="The same cards communicate at very different speeds",
        x="Measured bus bandwidth of a large all-reduce (GB/s)",
        xaxis={"range": [0, 46], "tickvals": [0, 5, 10, 15, 20, 25]},
        annotations=words,
        height=110 + 23 * len(stock),
    )


def steps_figure(runs: pd.DataFrame) -> Figure:
    """Published runs on several GPU counts, after `predict`."""
    names = {"single": "GPU", "ddp": "GPUs, DDP", "fsdp": "GPUs, FSDP"}
    labels = [f"{run.gpus_per_node} {names[str(run.strategy)]}, {run.precision}" for run in runs.itertuples()]
    return step_bars(labels, runs)


def _draw_strategies(rig: dict[str, Any], grad_accum: int, **job: Any) -> tuple[str, Figure, Figure]:
    settings = {"gpu": "RTX 4090", "gpus_per_node": 8, "seq_len": 1024, **rig, **job}
    steps, lines, words = {}, [], []
    for name, color in (("DDP", BLUE), ("FSDP", GREEN)):
        steps[name] = step = estimate(strategy=name.lower(), grad_accum=grad_accum, **settings)
        shares = estimate(strategy=name.lower(), grad_accum=ACCUMULATIONS, **settings).scaling_efficiency
        lines.append(curve(name, ACCUMULATIONS, shares, color, "%{y:.0%} with %{x} micro-batches", width=3))
        words.append(
            f"<b>{name}</b> sends {number(step.comm_bytes_per_gpu / GB)} GB per GPU per step and keeps "
            f"<b>{step.scaling_efficiency:.0%}</b> of its speed. It needs {number(step.device_gib)} GiB per GPU"
            f", and {fit_words(step)}."
        )
    efficiency = figure(
        lines,
        title="What accumulation buys",
        x="Gradient accumulation (micro-batches per step)",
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
        rig=choice("Eight GPUs", RIGS, RIGS["4090s, dual EPYC Rome"]),
        model=choice("Model", ["gpt2", "500M", "tinyllama-1.1b", "llama-3-8b"], "500M"),
        micro_batch=slider(
            "Tokens per micro-batch", {f"{1024 * samples:,}": samples for samples in (1, 2, 4, 8, 16)}, 2
        ),
        grad_accum=slider("Accumulation", ACCUMULATIONS, 8),
    )
