"""Lesson 5: a measured crossover."""

from __future__ import annotations

import pandas as pd

from gpumodel.views.lessons.common import curve, dots
from gpumodel.views.theme import BLUE, GREY, VERMILION, Figure, faint, figure


def step_times(runs: pd.DataFrame, blind: pd.DataFrame, told: pd.DataFrame) -> Figure:
    """Measured step times, beside those predicted with the host unknown and with its bus known."""
    tokens, hover = list(runs.tokens), "%{x:,} tokens: %{y:.3f} s"
    slow, fast = (list(runs.tokens / blind[f"tokens_per_s_per_gpu_{end}"]) for end in ("low", "high"))
    band = {"x": tokens + tokens[::-1], "y": slow + fast[::-1], "fill": "toself", "fillcolor": faint(GREY)}
    return figure(
        [
            {**band, "name": "host unknown: 80% range", "mode": "none", "hoverinfo": "skip"},
            curve("bus known", tokens, told.step_time_s, BLUE, hover),
            dots("measured", tokens, runs.measured_s, VERMILION, hover),
        ],
        title="The step stays flat until compute catches up",
        x="Batch (tokens per GPU)",
        y="One step (s)",
        log_x=True,
        log_y=True,
        xaxis={"tickvals": tokens, "ticktext": [f"{count:,}" for count in tokens]},
        yaxis={"tickvals": [0.1, 0.2, 0.3, 0.5, 1, 2]},
        height=340,
    )
