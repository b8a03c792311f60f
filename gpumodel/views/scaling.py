"""The same job on 1 to 64 GPUs, for three kinds of card and the user's own."""

from __future__ import annotations

import contextlib
import dataclasses
from html import escape
from typing import Any

import numpy as np

from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.words import number
from gpumodel.errors import InputError
from gpumodel.hardware.cluster import Cluster
from gpumodel.timing.step import BOTTLENECKS, Step
from gpumodel.views.answer import unit_of
from gpumodel.views.theme import BLUE, GREEN, PURPLE, VERMILION, Figure, faint, figure

CARDS = {"RTX 4090": BLUE, "RTX 6000 Ada": VERMILION, "H100 SXM": GREEN}
MOST_GPUS = 64


def _machine_size(scenario: Scenario) -> int:
    """The user's own, unless that is a single card alone."""
    return 8 if scenario.cluster.gpus == 1 else scenario.cluster.gpus_per_node


def _rows(scenario: Scenario) -> list[dict[str, Any]]:
    """Fill one machine, and then add machines. Counts that tp and pp do not divide are left out."""
    size, own = _machine_size(scenario), scenario.cluster
    powers = [2**power for power in range(MOST_GPUS.bit_length())]
    counts = {n for n in powers if n < size} | {size * n for n in [*powers, own.nodes] if size * n <= MOST_GPUS}
    gpus = np.array(sorted(n for n in counts if n % (scenario.training.tp * scenario.training.pp) == 0))
    if not gpus.size:
        return []
    strategy = scenario.training.strategy.replace("single", "ddp")
    case = scenario.replace(gpus_per_node=np.minimum(gpus, size), nodes=np.ceil(gpus / size), strategy=strategy).case()
    if scenario.given.bus_gb_s is not None:  # it holds for the user's cluster, and must not hide a network beyond it
        case.fabric.bus_gpus_per_node, case.fabric.bus_nodes = own.gpus_per_node, own.nodes
    results = {"gpus": gpus, **Step(case).results()}
    columns = np.broadcast_arrays(*results.values())
    rows = [dict(zip(results, (value.item() for value in row), strict=True)) for row in zip(*columns, strict=True)]
    return [{**row, "bottleneck": BOTTLENECKS[row["bottleneck"]]} for row in rows]


def scaling_rows(scenario: Scenario) -> dict[str, list[dict[str, Any]]]:
    """Results by card. The user's card keeps its host and rig; the others get their usual host and the same network."""
    own, size = scenario.cluster, _machine_size(scenario)
    found = {own.gpu.name: _rows(scenario)}
    for name in [name for name in CARDS if name not in found]:
        cluster = Cluster(name, size, inter_gbps_per_node=own.inter_gbps_per_node, rdma=own.rdma)
        with contextlib.suppress(InputError):
            found[name] = _rows(dataclasses.replace(scenario, given=cluster, rig=None))
    return found


def _traces(name: str, rows: list[dict[str, Any]], unit: str) -> list[dict[str, Any]]:
    color, gpus = CARDS.get(name, PURPLE), [row["gpus"] for row in rows]
    middle, low, high = (
        [round(row["gpus"] * row[f"{unit}_per_s_per_gpu{end}"], 9) for row in rows] for end in ("", "_low", "_high")
    )
    hover = [
        f"{row['gpus']} x {escape(name)}: {number(rate)} {unit}/s ({number(least)} to {number(most)})<br>"
        f"limit: {row['bottleneck']}; scaling efficiency {row['scaling_efficiency']:.0%}<br>"
        f"{number(row['device_gib'])} GiB a GPU: {'fits' if row['fits'] else 'does not fit'}"
        for row, rate, least, most in zip(rows, middle, low, high, strict=True)
    ]
    band = {"x": gpus + gpus[::-1], "y": low + high[::-1], "fill": "toself", "fillcolor": faint(color, 0.14)}
    symbols = ["circle" if row["fits"] else "circle-open" for row in rows]
    line = {"x": gpus, "y": middle, "name": escape(name), "hovertext": hover, "hoverinfo": "text"}
    return [
        {**band, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False},
        {**line, "mode": "lines+markers", "line": {"color": color}, "marker": {"size": 10, "symbol": symbols}},
    ]


def scaling_figure(scenario: Scenario) -> Figure:
    unit, found = unit_of(scenario), scaling_rows(scenario)
    ticks = sorted({row["gpus"] for rows in found.values() for row in rows})
    return figure(
        [trace for name, rows in found.items() if rows for trace in _traces(name, rows, unit)],
        title="Adding GPUs (bands: 80% range; hollow: does not fit)",
        x=f"GPUs ({_machine_size(scenario)} to a machine, the same batch on each)",
        y=f"All GPUs together ({unit}/s)",
        log_x=True,
        log_y=True,
        xaxis={"tickvals": ticks, "automargin": False},
        yaxis={"automargin": False},
        margin={"l": 70, "r": 24, "t": 34, "b": 76},
        height=320,
    )
