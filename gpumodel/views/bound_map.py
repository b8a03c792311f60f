"""The map of batch size against bus bandwidth: where a job is communication-bound, and where it does not fit."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from gpumodel.analysis import uncertainty
from gpumodel.analysis.scenario import Scenario
from gpumodel.calibration.measurements import Row, measured_rows
from gpumodel.core.arrays import GB, Array
from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import step_of
from gpumodel.readers.values import rounded
from gpumodel.reports.words import number
from gpumodel.views.theme import BLUE, COLORS, GREEN, GREY, INK, VERMILION, Figure, faint, figure

_BUSES = np.geomspace(1e-3, 1e5, 161)  # GB/s, between which the boundary is interpolated
_COLUMNS = 49
_LINK = COLORS["communication"]


class Boundary(NamedTuple):
    """For each micro-batch, the bus bandwidth below which the links set the pace, with its 80% range."""

    bus_gb_s: Array
    low: Array
    high: Array
    largest_micro_batch: float  # that fits; 0 or infinity if that lies beyond the micro-batches given


def boundary(scenario: Scenario, micro_batches: Array) -> Boundary:
    inputs = scenario.replace(bus_gb_s=_BUSES[:, None]).step_inputs()
    inputs.fabric.network_stated = False  # the axis is the whole cluster's bus, which no one network should cap
    step = step_of(inputs.with_batch(micro_batches, inputs.recipe.grad_accum))
    comm_s = np.maximum(step.communication.total(step.micro_batches).seconds, 1e-30)
    scales = uncertainty.scales(step)

    def work_s(gpu: Array) -> Array:
        free = step.scaled(gpu, 0.0)
        return free.step_s - free.bubble_s

    def zeros(excess: Array) -> Array:
        columns = np.broadcast_to(excess, (len(_BUSES), len(micro_batches))).T
        return np.exp([np.interp(0, -column, np.log(_BUSES)) for column in columns])

    work = work_s(1.0)
    excess = np.log(comm_s / work)  # it falls as the bus gets faster; GPU and link errors are independent
    better = np.log(uncertainty.combined(np.log(work_s(scales.gpu_slow) / work), np.log(scales.link_fast)))
    worse = np.log(uncertainty.combined(np.log(work_s(scales.gpu_fast) / work), np.log(scales.link_slow)))
    fill = np.broadcast_to(step.memory.device_bytes / step.capacity_bytes, (len(_BUSES), len(micro_batches)))[-1]
    largest = np.interp(1, fill, micro_batches, left=0, right=np.inf)
    return Boundary(zeros(excess), zeros(excess - better), zeros(excess + worse), float(largest))


@functools.cache
def measured_hosts() -> list[Row]:
    """Each published RTX 4090 machine's largest all-reduce on the most cards, with P2P and without."""
    rows = [
        row
        for row in measured_rows("collectives")
        if (row["gpu"], row["nodes"], row["collective"]) == ("RTX 4090", "1", "all_reduce")
    ]
    rows.sort(key=lambda row: (int(row["gpus_per_node"]), float(row["bytes"] or 0)))
    return list({(row["source"], row["p2p"]): row for row in rows}.values())


def _hosts(x: float) -> dict[str, Any]:
    hosts = measured_hosts()
    return {
        "name": "4090 hosts",
        "mode": "markers",
        "x": [x] * len(hosts),
        "y": [float(row["measured_bus_gb_s"]) for row in hosts],
        "marker": {"symbol": "diamond-open", "size": 8, "color": GREEN},
        "hoverinfo": "text",
        "hovertext": [
            f"{row['measured_bus_gb_s']} GB/s on {row['gpus_per_node']} x RTX 4090, {row['intra_link']}, "
            f"P2P {row['p2p'] or 'unknown'}<br>Source: {row['source']}"
            for row in hosts
        ],
    }


def _you(step: Step, x: float, unit: str) -> dict[str, Any]:
    middle, low, high = (rate / GB / step.inputs.factors.bus_speed for rate in step.communication.link.speed)
    return {
        "name": "you",
        "mode": "markers",
        "x": [x],
        "y": [middle],
        "error_y": {"array": [high - middle], "arrayminus": [middle - low], "color": BLUE, "width": 4},
        "marker": {"size": 13, "color": BLUE},
        "hoverinfo": "text",
        "hovertext": f"You: {number(x)} {unit} a GPU at {number(middle)} GB/s ({number(low)} to {number(high)})",
    }


def _curves(x: Array, found: Boundary, unit: str) -> list[dict[str, Any]]:
    def short(values: Array) -> list[float]:
        return [rounded(value) for value in values]

    line = {"x": short(x), "mode": "lines"}
    edge = {**line, "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False}
    hover = f"At %{{x:,.3~r}} {unit} a GPU, the links set the pace below %{{y:,.3~r}} GB/s<extra></extra>"
    fill = {"fill": "tonexty", "fillcolor": faint(_LINK, 0.16)}
    return [
        {**edge, "x": short(x[[0, -1]]), "y": [_BUSES[0]] * 2},
        {**edge, **fill, "y": short(found.low)},
        {**edge, **fill, "y": short(found.high), "fillcolor": faint(_LINK, 0.35)},
        {**line, "y": short(found.bus_gb_s), "name": "boundary", "hovertemplate": hover}
        | {"line": {"color": _LINK, "width": 2.5}},
    ]


def _note(text: str, x: float, y: float, color: str = INK) -> dict[str, Any]:
    """Words in a corner of the plot."""
    anchors = {"xanchor": "left" if x < 0.5 else "right", "yanchor": "bottom" if y < 0.5 else "top"}
    return {"text": text, "xref": "paper", "yref": "paper", "x": x, "y": y, "font": {"color": color}, **anchors}


def _log_axis(low: float, high: float) -> dict[str, Any]:
    """Whole decades, so that the axis stands still while a slider moves."""
    first, last = int(np.floor(np.log10(low))), int(np.ceil(np.log10(high)))
    ticks = [10.0**power for power in range(first, last + 1)]
    labels = [f"{tick / 1e6:,.0f}M" if tick >= 1e6 else f"{tick:,g}" for tick in ticks]
    return {"range": [first - 0.05, last + 0.05], "tickvals": ticks, "ticktext": labels, "automargin": False}


def bound_map(scenario: Scenario, step: Step) -> Figure:
    unit, several = scenario.unit, scenario.cluster.gpus > 1
    each = scenario.seq_len if unit == "tokens" else 1
    batch, speed = scenario.training.micro_batch * each, step.communication.link.speed
    least, most = (100, 1e5) if unit == "tokens" else (1, 1e3)
    xaxis = _log_axis(min(least, batch), max(most, batch))
    yaxis = _log_axis(min(1, speed.low / GB), max(100, speed.high / GB))
    x = np.logspace(xaxis["range"][0], xaxis["range"][1], _COLUMNS)
    found = boundary(scenario, x / each)
    alone = {"name": "you", "mode": "lines", "x": [batch] * 2, "y": _BUSES[[0, -1]], "line": {"color": BLUE}}
    traces = [*_curves(x, found, unit), _hosts(x[1]), _you(step, batch, unit)] if several else [alone]
    notes = [_note("<b>communication-bound</b>" if several else "nothing is sent", 0.05, 0.02)]
    shapes = []
    if found.largest_micro_batch < np.inf:
        edges = {"x0": max(x[0], found.largest_micro_batch * each), "x1": x[-1], "yref": "paper", "y0": 0, "y1": 1}
        outline = {"color": VERMILION, "width": 1, "dash": "dot"}
        shapes.append({"type": "rect", **edges, "fillcolor": faint(GREY, 0.22), "line": outline, "layer": "below"})
        notes.append(_note("<b>out of memory</b>", 0.99, 0.98, VERMILION))
    return figure(
        traces,
        title="Where links set the pace (80% range)",
        x=f"Batch ({unit} a GPU in one micro-batch)",
        y="Bus bandwidth (GB/s)",
        log_x=True,
        log_y=True,
        xaxis=xaxis,
        yaxis=yaxis,
        shapes=shapes,
        annotations=notes,
        showlegend=True,
        legend={"font": {"size": 12}},
        margin={"l": 62, "r": 24, "t": 34, "b": 80},
        height=320,
    )
