"""The same job on 1 to 64 GPUs, for three kinds of card and the user's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import results_with_ranges
from gpumodel.core.step import BOTTLENECKS
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.cluster import USUAL_NODE, Cluster
from gpumodel.reports.words import count, number
from gpumodel.views.theme import BLUE, GREEN, INK, PURPLE, VERMILION, Figure, faint, figure

CARDS = {"RTX 4090": BLUE, "RTX 6000 Ada": VERMILION, "H100 SXM": GREEN}
MOST_GPUS = 64
_RATES = [factor * 10.0**power for power in range(-3, 12) for factor in (1, 3)]  # the ticks


def _machine_size(scenario: Scenario) -> int:
    """The user's own, unless that is a single card alone."""
    return USUAL_NODE if scenario.cluster.gpus == 1 else scenario.cluster.gpus_per_node


def scaling_rows(scenario: Scenario) -> list[dict[str, Any]]:
    """Fill one machine, and then add machines. Counts on which the job cannot run are left out."""
    size, own = _machine_size(scenario), scenario.cluster
    powers = [2**power for power in range(MOST_GPUS.bit_length())]
    counts = {n for n in powers if n < size} | {size * n for n in [*powers, own.nodes] if size * n <= MOST_GPUS}
    gpus = np.array(sorted(n for n in counts if n % scenario.dims.model_parallel == 0))
    if not gpus.size:
        return []
    strategy = scenario.training.strategy.replace("single", "ddp")
    grown = scenario.replace(gpus_per_node=np.minimum(gpus, size), nodes=np.ceil(gpus / size), strategy=strategy)
    inputs = grown.unchecked_inputs()
    refusals = sum((impossible for impossible, _ in grown.impossible(inputs)), np.zeros(gpus.shape))
    if scenario.given.bus_gb_s is not None:  # it holds for the user's cluster, and must not hide a network beyond it
        inputs.fabric.bus_gpus_per_node, inputs.fabric.bus_nodes = own.gpus_per_node, own.nodes
    results = {"gpus": gpus, **results_with_ranges(step_of(inputs))}
    columns = np.broadcast_arrays(*results.values())
    rows = [dict(zip(results, (value.item() for value in row), strict=True)) for row in zip(*columns, strict=True)]
    return [
        {**row, "bottleneck": BOTTLENECKS[row["bottleneck"]]} for row, no in zip(rows, refusals, strict=True) if not no
    ]


def _rivals(scenario: Scenario) -> Iterator[Scenario]:
    """The user's card keeps its host and rig. The others get their usual host, and any network that is stated."""
    own, size = scenario.cluster, _machine_size(scenario)
    if own.machines:  # machines of each of its cards alone
        yield from (scenario.replace(gpu=gpu) for gpu in own.machines.cards)
        return
    yield scenario.replace(gpus_per_node=size)
    for name in CARDS:
        if name != own.gpu.name:
            cluster = Cluster(name, size, inter_gbps_per_node=own.inter_gbps_per_node, rdma=own.rdma)
            yield dataclasses.replace(scenario, given=cluster, rig=None)


def _named(cluster: Cluster) -> str:
    if cluster.machines:
        return "your machines"
    by_bus = cluster.nodes > 1 and cluster.bus_gb_s is not None and cluster.inter_gbps_per_node is None
    return f"{escape(cluster.gpu.name)}, {'measured bus' if by_bus else f'{number(cluster.network_gbps)} Gbit/s'}"


def _traces(scenario: Scenario, rows: list[dict[str, Any]], size: int) -> list[dict[str, Any]]:
    unlike, unit = scenario.cluster.machines, scenario.unit
    name = "your cards" if unlike else scenario.cluster.gpu.name
    color, gpus = INK if unlike else CARDS.get(name, PURPLE), [row["gpus"] for row in rows]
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
    line = {"x": gpus, "y": middle, "name": _named(scenario.cluster), "hovertext": hover, "hoverinfo": "text"}
    return [
        {**band, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False},
        {**line, "mode": "lines+markers", "line": {"color": color}, "marker": {"size": size, "symbol": symbols}},
    ]


def scaling_figure(scenario: Scenario) -> Figure:
    unit, traces = scenario.unit, []
    marker_sizes = (8 if scenario.cluster.machines else 14, 8, 8, 8)  # the user's card shows behind another
    for rival, size in zip(_rivals(scenario), marker_sizes, strict=False):
        if rows := scaling_rows(rival):
            traces += _traces(rival, rows, size)
    if scenario.cluster.machines:
        traces += _traces(scenario, [{"gpus": scenario.cluster.gpus, **Estimate(scenario).to_dict()}], 14)
    ticks = sorted({gpus for trace in traces for gpus in trace["x"]})
    return figure(
        traces,
        title="Adding GPUs with the same batch on each (bands: 80% range; hollow: does not fit)",
        x=f"GPUs ({_machine_size(scenario)} to a machine)",
        y=f"All GPUs together ({unit}/s)",
        log_x=True,
        log_y=True,
        xaxis={"tickvals": ticks, "automargin": False},
        yaxis={"tickvals": _RATES, "ticktext": [count(rate) for rate in _RATES], "automargin": False},
        legend={"font": {"size": 12}},
        margin={"l": 86, "r": 24, "t": 34, "b": 96},
        height=340,
    )
