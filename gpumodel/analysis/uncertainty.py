"""How sure an estimate is: its 80% range, the one way in which errors combine, and when a lead is sure."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpumodel.core.constants import Constants
from gpumodel.core.links import Fabric
from gpumodel.core.memory import Memory, shown_bytes
from gpumodel.core.recipe import ExpertsKernel
from gpumodel.core.step import Step
from gpumodel.vectorized.arrays import GIB, Array, anywhere, log, maximum, minimum

TRACED_SPREAD = 1.1  # no constant was fitted on a trace. This holds the runs of data/measurements/diffusion.csv
ABOVE_RATED = 1.13  # the most by which a measured matmul beats its card's rated rate
RATIO_SPREAD = 1.2  # four in five published ratios of two cards are within this factor of the estimate
UNEVEN_ROUTING = 1.5  # under ep all wait for the busiest GPU. In one published run, it had 1.4 times its share
LEAST_LEAD = 1.03  # a smaller gain is lost in the noise between two runs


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
    return np.exp(np.sqrt(sum(error * error for error in log_errors)))


def _link_ends(step: Step) -> tuple[Array, Array]:
    """The factors on communication time at the ends of the bandwidth's range. Activations may use other links."""
    sent, count = step.communication, step.micro_batches
    slow, fast = sent.link.speed.middle / sent.link.speed.low, sent.link.speed.middle / sent.link.speed.high
    activations_s = count * (sent.forward.seconds + sent.backward.seconds)
    if not anywhere(activations_s):
        return slow, fast
    whole_s = maximum(step.comm_s, 1e-30)
    weights = 1 - activations_s / whole_s  # their share, with the gradients'
    return (
        1 + weights * (slow - 1) + count * sent.activations_slow_s / whole_s,
        1 + weights * (fast - 1) + count * sent.activations_fast_s / whole_s,
    )


def scales(step: Step) -> Scales:
    constants, kernels, open_share = step.constants, step.kernels, step.inputs.uncertainty
    count, link = step.micro_batches, step.communication.link
    on_host = minimum(1, step.host_s / step.gpu_s) ** 2  # a step near its launch floor inherits the host's spread
    arithmetic = (count * kernels.compute_s + kernels.optimizer_compute_s) / step.gpu_s
    on_gpu = (1 - on_host) * (arithmetic * open_share.kernel_speed + (1 - arithmetic) * open_share.memory_speed)
    host = constants.launch_spread ** (on_host * open_share.host_overhead)
    waiting = constants.parallel_slow ** ((link.ranks > 1) * open_share.kernel_speed)
    waiting = waiting * UNEVEN_ROUTING ** (step.inputs.dims.ep > 1)
    unknown_code = step.inputs.recipe.any_code * (minimum(open_share.kernel_speed, open_share.memory_speed) == 1)
    slow = constants.gpu_spread * constants.any_code_slow**unknown_code
    fast = constants.gpu_spread * constants.any_code_fast**unknown_code
    traced = TRACED_SPREAD ** (step.inputs.shape.trace is not None)
    # Libraries' kernels for experts, and routers that load them unevenly, are often much slower than modelled
    experts = (step.inputs.recipe.experts_kernel != ExpertsKernel.LOOP) * open_share.kernel_speed
    # The range of a measured bus already holds what code makes of it
    own_traffic = constants.any_code_link ** (unknown_code * (step.inputs.fabric.bus_bytes_per_s == 0))
    rated_s = count * kernels.flops / (ABOVE_RATED * step.slowest.rated_flops_per_s)
    link_slow, link_fast = _link_ends(step)
    return Scales(
        gpu_slow=combined(log(host * (slow * traced) ** on_gpu * waiting), experts * log(constants.experts_slow)),
        gpu_fast=maximum(1 / (host * (fast * traced) ** on_gpu), minimum(1, rated_s / step.gpu_s)),
        link_slow=combined(log(link_slow), log(own_traffic)),
        link_fast=link_fast,
    )


def shifts(step: Step, ends: Scales | None = None) -> Scales:
    """The log of the step's time at each of the four scales, over its estimate."""
    step_s, ends = step.schedule.step_s, ends or scales(step)
    sends = anywhere(step.communication.link.ranks > 1)
    gpu = (log(step.scaled(gpu_scale=scale).step_s / step_s) for scale in ends[:2])
    link = (log(step.scaled(comm_scale=scale).step_s / step_s) if sends else 0.0 for scale in ends[2:])
    return Scales(*gpu, *link)


def rate_range(step: Step) -> tuple[Array, Array]:
    """The 80% range of throughput over its estimate."""
    ends = scales(step)
    shift, both_fast = shifts(step, ends), step.scaled(ends.gpu_fast, ends.link_fast)
    high = minimum(combined(shift.gpu_fast, shift.link_fast), step.schedule.step_s / both_fast.step_s)
    return 1 / combined(shift.gpu_slow, shift.link_slow), high


def memory_ends(memory: Memory, constants: Constants) -> list[tuple[Array, Array]]:
    """Needed and cached bytes, at the low and at the high end. Code bases differ most in what is not model state."""
    state, rest, cached = memory.state_bytes, memory.needed_bytes - memory.state_bytes, memory.cached_bytes
    return [
        (state / constants.state_spread + rest / constants.memory_low, cached / constants.cache_spread),
        (state * constants.state_spread + rest * constants.memory_high, cached * constants.cache_spread),
    ]


def memory_range(step: Step) -> tuple[Array, Array]:
    """The 80% range of device memory, in bytes."""
    low, high = (shown_bytes(*end, step.capacity_bytes) for end in memory_ends(step.memory, step.constants))
    return low, high


def may_not_fit(step: Step) -> Array:
    """Whether a job fits by its estimate, but not at the high end of its memory range."""
    return step.fits & (memory_range(step)[1] > step.capacity_bytes)


def results_with_ranges(step: Step) -> dict[str, Array]:
    """Every named result of a step, with the ends of its ranges."""
    results = step.results()
    return results | range_ends(step, results)


def range_ends(step: Step, results: Mapping[str, Array]) -> dict[str, Array]:
    """The results that end in _low and _high."""
    ends, (low, high) = {}, rate_range(step)
    for rate in ("tokens_per_s_per_gpu", "samples_per_s_per_gpu"):
        ends[f"{rate}_low"], ends[f"{rate}_high"] = results[rate] * low, results[rate] * high
    ends["device_gib_low"], ends["device_gib_high"] = (end / GIB for end in memory_range(step))
    return ends


def range_around(middle: float, moves: Sequence[float]) -> tuple[float, float]:
    """The range of a figure that each of several independent errors moves by the log of a ratio."""
    down, up = (combined(*(move for move in moves if sign * move > 1e-9)) for sign in (-1, 1))
    return float(middle / down), float(middle * up)


def cluster_rate(step: Step) -> Array:
    """Tokens per second on all GPUs together."""
    return step.samples_per_gpu * step.inputs.dims.gpus * step.inputs.recipe.seq_len / step.schedule.step_s


def _kind_of_links(fabric: Fabric) -> tuple[Array, ...]:
    """What decides how a link's speed is estimated, whatever its rate and the number of cards."""
    network = fabric.rdma if fabric.nodes > 1 else None
    host = fabric.p2p, fabric.host_memory, fabric.gpus_per_uplink
    return *host, fabric.nvlink_gpus > 0, fabric.bus_bytes_per_s > 0, network


def _card_and_split(step: Step) -> tuple[float, ...]:
    """Steps that agree in these run the same kernels: a model that is split otherwise runs other code."""
    device, dims = step.inputs.device, step.inputs.dims
    return device.vector_flops_per_s, device.bytes_per_s, dims.tp, dims.pp, dims.cp, dims.ep


def ratio_moves(ratio: float, over: Scales, under: Scales, alike: bool, same_links: bool) -> list[float]:
    """How each error moves the ratio of two figures, given the logs by which it moves each.

    Code that is slow on one card is slow on the other, and so are links of the same kind: such an error counts only by
    how much more it moves one figure than the other. What is then left is RATIO_SPREAD between two cards. Where the two
    are `alike`, it grows to that as the figures come to differ twofold.
    """
    shared = [first - second for first, second in zip(over, under, strict=True)]
    links = shared[2:] if same_links else [*over[2:], -under.link_slow, -under.link_fast]
    own = math.log(RATIO_SPREAD) * (min(1, abs(math.log2(ratio))) if alike and ratio > 0 else 1)
    return [*shared[:2], *links, own, -own]


def likeness(a: Step, b: Step) -> tuple[bool, bool]:
    """Whether two steps are alike in their cards and code, and whether they are in their links."""
    return _card_and_split(a) == _card_and_split(b), _kind_of_links(a.inputs.fabric) == _kind_of_links(b.inputs.fabric)


def lead_margin(leader: Step, other: Step) -> float:
    """The factor by which `leader`'s time, over `other`'s, may be longer than estimated, within the 80% range."""
    ratio = cluster_rate(other) / cluster_rate(leader)
    moves = ratio_moves(ratio, shifts(leader), shifts(other), *likeness(leader, other))
    return max(LEAST_LEAD, range_around(1, moves)[1])


def surely_faster(a: Step, b: Step) -> bool:
    """Whether all of `a`'s GPUs together outrun `b`'s by more than the estimates may be off."""
    return bool(cluster_rate(a) > cluster_rate(b) * lead_margin(a, b))
