"""Example inputs and figures for the lesson on a user's own rig."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd

from gpumodel.analysis.estimate import Estimate
from gpumodel.views.lessons.common import bars, dots, measured_marks
from gpumodel.views.theme import BLUE, INK, Figure, faint, figure


def as_nccl_tests(rows: pd.DataFrame) -> str:
    """Published all-reduces on one node, laid out as nccl-tests prints them."""
    lines = []
    for (gpu, gpus), test in rows.groupby(["gpu", "gpus_per_node"]):
        lines.append("# Collective test starting: all_reduce_perf")
        lines += [f"#  Rank {rank} Group 0 Pid 1 on example device {rank} {gpu}" for rank in range(int(str(gpus)))]
        lines.append("#     size (B)       count   type  redop  root  time (us)  algbw  busbw  #wrong")
        for size, us, bus in test[["bytes", "measured_time_us", "measured_bus_gb_s"]].itertuples(index=False):
            lines.append(
                f"{size:14} {size // 4:11}  float    sum    -1 {us:10.1f} {size / us / 1e3:6.2f} {bus:6.2f}     N/A"
            )
    return "\n".join(lines)


def ranges(steps: Mapping[str, Estimate], measured: float, title: str) -> Figure:
    """Each estimate's 80% range of throughput, beside a measurement."""
    lows = {label: step.tokens_per_s_per_gpu_low for label, step in steps.items()}
    widths = {label: step.tokens_per_s_per_gpu_high - lows[label] for label, step in steps.items()}
    band = bars("80% range", widths, faint(BLUE, 0.45), "") | {"base": list(lows.values()), "width": 0.6}
    band["hovertemplate"] = "%{base:,.0f} to %{x:,.0f} tokens/s"
    rates = [step.tokens_per_s_per_gpu for step in steps.values()]
    middles = dots("estimate", rates, band["y"], INK, "%{x:,.0f} tokens/s", symbol="circle-open", size=18)
    return figure(
        [band, middles, measured_marks([measured] * len(steps), band["y"], "tokens/s")],
        title=title,
        x="Throughput (tokens/s per GPU)",
        xaxis={"range": [0, 1.05 * max(measured, *(step.tokens_per_s_per_gpu_high for step in steps.values()))]},
        yaxis={"type": "category", "autorange": "reversed"},
        barmode="overlay",
        height=150 + 36 * len(steps),
    )
