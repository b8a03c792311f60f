"""Lesson 10: on which networks a second, slower machine is worth joining."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpumodel.analysis.estimate import Estimate
from gpumodel.api import estimate
from gpumodel.vectorized.arrays import Array
from gpumodel.views.display import Live, choice, live, slider
from gpumodel.views.lessons.common import Trace, curve, dots, fit_words, unmeasured
from gpumodel.views.theme import BLUE, GREEN, ORANGE, SERIES, VERMILION, Figure, faint, figure

Settings = Mapping[str, Any]

BATCHES = 2 ** np.arange(15, 24)  # global, in tokens
NETWORKS = np.r_[np.geomspace(0.01, 99.9, 41), np.geomspace(100, 10_000, 21)]  # Gbit/s, with TCP and then with RDMA
ENOUGH = 0.9  # of the speed on the last of those, which stands for an unlimited network
_HOVER = "%{y:.2~r} Gbit/s at %{x:.2~s} tokens"


def at_batch(tokens: Array, **settings: Any) -> Estimate:
    """The estimate with as much accumulation as makes a global batch of `tokens`."""
    return estimate(**settings, global_batch_tokens=tokens)


def total(step: Estimate) -> Array:
    """Tokens per second, over all GPUs."""
    return step.tokens_per_s_per_gpu * step.scenario.cluster.gpus


def slowest_network(joined: Settings, rates: Array = None) -> Array:
    """For each of BATCHES, the Gbit/s at which the job reaches these total rates, or else at which they suffice."""
    grid = total(at_batch(BATCHES, **joined, inter_gbps_per_node=NETWORKS[:, None]))
    wanted = ENOUGH * grid[-1] if rates is None else rates
    return np.exp([np.interp(rate, column, np.log(NETWORKS)) for rate, column in zip(wanted, grid.T, strict=True)])


def _map(traces: list[Trace], title: str) -> Figure:
    return figure(
        traces,
        title=title,
        x="Tokens between exchanges (global batch x local steps)",
        y="Network (Gbit/s)",
        log_x=True,
        log_y=True,
        xaxis={"dtick": 1},
        yaxis={"range": np.log10([0.05, 500]), "tickvals": [0.1, 1, 10, 100]},
        showlegend=True,
    )


def map_figure(joined: Settings, ways: Mapping[str, Settings]) -> Figure:
    """For each way to train, the slowest network that suffices."""
    traces = [
        curve(name, BATCHES * way.get("local_steps", 1), slowest_network({**joined, **way}), color, _HOVER, width=3)
        for color, (name, way) in zip(SERIES, ways.items(), strict=False)
    ]
    return _map(traces, "Above its line, the network costs a method under 10%")


def _draw(
    job: Settings, machines: str, ways: Mapping[str, Settings], method: str, gbps: float, batch: int
) -> tuple[str, Figure]:
    joined = {**job, **ways[method], "machines": machines, "balance": "speed"}
    alone = {**job, "gpu": machines.split("; ")[-1]}
    step = at_batch(batch, **joined, inter_gbps_per_node=gbps)
    gain = total(step) / total(at_batch(batch, **alone))
    sentence = (
        f"<b>{'Joining wins' if gain > 1 else 'One machine wins'}:</b> with {method}, both together train {gain:.2f} "
        f"times as fast as {alone['gpu']} alone, which needs no network. Waiting for communication takes "
        f"{step.exposed_comm_s / step.step_time_s:.0%} of a step, and the job {fit_words(step)}."
    )
    steps = joined.get("local_steps", 1)
    x, floor = BATCHES * steps, np.full(len(BATCHES), NETWORKS[0])
    even = slowest_network(joined, total(at_batch(BATCHES, **alone)))
    fill = {"fill": "tonexty", "fillcolor": faint(ORANGE)}
    traces = [
        curve("", x, floor, VERMILION, "", width=0) | {"showlegend": False, "hoverinfo": "skip"},
        curve("below: one machine wins", x, even, VERMILION, _HOVER) | fill,
        curve("above: the network suffices", x, slowest_network(joined), GREEN, _HOVER, dash="dash"),
        dots("you", [batch * steps], [gbps], BLUE, _HOVER, size=13),
    ]
    return sentence + unmeasured(step), _map(traces, "Is the slower machine worth joining?")


def joining_view(job: Settings, ways: Mapping[str, Settings]) -> Live:
    """Two machines against the faster one alone."""
    pairs = ["4x3090; 4x4090", "2x3090; 2x4090", "4x4090; 4x4090", "4x3090; 4x5090"]
    return live(
        lambda **moved: _draw(job, ways=ways, **moved),
        machines=choice("Machines", pairs),
        method=choice("Method", list(ways)),
        gbps=slider("Network (Gbit/s)", [0.1, 1, 2.5, 10, 25, 40, 100, 200], 10),
        batch=slider("Global batch (tokens)", {f"{tokens:,}": int(tokens) for tokens in BATCHES}, 2**18),
    )
