"""How sure an estimate is: its 80% range, and the one way in which errors combine."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpumodel.core.arrays import Array, anywhere, maximum, minimum
from gpumodel.core.timing.step import Step

ABOVE_RATED = 1.13  # the most by which a measured matmul beats its card's rated rate


class Scales(NamedTuple):
    """How much longer GPU time and link time may be than estimated, at the ends of their 80% ranges."""

    gpu_slow: Array
    gpu_fast: Array
    link_slow: Array
    link_fast: Array

    def trials(self) -> list[tuple[Array, Array]]:
        """GPU and link scales: the estimate, then each of the four ends alone."""
        return [(1, 1), (self.gpu_slow, 1), (self.gpu_fast, 1), (1, self.link_slow), (1, self.link_fast)]


def combined(*log_errors: Array) -> Array:
    """The ratio that independent errors come to. Each is the log of a ratio, and their squares add."""
    return np.e ** sum(error * error for error in log_errors) ** 0.5


def scales(step: Step) -> Scales:
    constants, kernels, open_share = step.constants, step.kernels, step.inputs.uncertainty
    count, link = step.inputs.recipe.grad_accum, step.communication.link
    on_host = minimum(1, step.host_s / step.gpu_s) ** 2  # a step near its launch floor inherits the host's spread
    arithmetic = (count * kernels.compute_s + kernels.optimizer_compute_s) / step.gpu_s
    on_gpu = (1 - on_host) * (arithmetic * open_share.kernel_speed + (1 - arithmetic) * open_share.memory_speed)
    host = constants.launch_spread ** (on_host * open_share.host_overhead)
    waiting = constants.parallel_slow ** ((link.ranks > 1) * open_share.kernel_speed)
    rated_s = count * kernels.flops / (ABOVE_RATED * step.inputs.device.linear.flops_per_s)
    return Scales(
        gpu_slow=host * constants.gpu_slow**on_gpu * waiting,
        gpu_fast=maximum(1 / (host * constants.gpu_fast**on_gpu), minimum(1, rated_s / step.gpu_s)),
        link_slow=link.speed.middle / link.speed.low,
        link_fast=link.speed.middle / link.speed.high,
    )


def shifts(step: Step, ends: Scales | None = None) -> Scales:
    """The log of the step's time at each of the four scales, over its estimate."""
    step_s, ends = step.schedule.step_s, ends or scales(step)
    sends = anywhere(step.communication.link.ranks > 1)
    gpu = (np.log(step.scaled(gpu=scale).step_s / step_s) for scale in ends[:2])
    link = (np.log(step.scaled(link=scale).step_s / step_s) if sends else 0.0 for scale in ends[2:])
    return Scales(*gpu, *link)


def rate_range(step: Step) -> tuple[Array, Array]:
    """The 80% range of throughput over its estimate."""
    ends = scales(step)
    shift, both_fast = shifts(step, ends), step.scaled(ends.gpu_fast, ends.link_fast)
    high = minimum(combined(shift.gpu_fast, shift.link_fast), step.schedule.step_s / both_fast.step_s)
    return 1 / combined(shift.gpu_slow, shift.link_slow), high


def results_with_ranges(step: Step) -> dict[str, Array]:
    """Every named result of a step, with the ends of its ranges."""
    results, (low, high) = step.results(), rate_range(step)
    for rate in ("tokens_per_s_per_gpu", "samples_per_s_per_gpu"):
        results[f"{rate}_low"], results[f"{rate}_high"] = results[rate] * low, results[rate] * high
    return results
