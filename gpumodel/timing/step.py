"""One optimizer step, from a case to its named results."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from gpumodel.arrays import GIB, Array, anywhere, maximum, minimum, where
from gpumodel.timing.case import Case
from gpumodel.timing.constants import Constants, fitted
from gpumodel.timing.memory import Memory, memory_of
from gpumodel.timing.schedule import Schedule, schedule_of
from gpumodel.timing.traffic import traffic_of
from gpumodel.timing.work import work_of
from gpumodel.workload.operators import forward_flops

BOTTLENECKS = ("communication", "bubble", "overhead", "compute", "memory")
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


class Step:
    """The terms of one step. The cheap ones are computed at once, the others when they are first read."""

    def __init__(self, case: Case, k: Constants | None = None) -> None:
        self.case, self.k = case, k or fitted()
        self.work = work_of(case, self.k)
        self.traffic = traffic_of(case, self.k)
        self.schedule = self.scaled()
        job = case.job
        self.gpu_s = job.grad_accum * (self.work.forward_s + self.work.backward_s) + self.work.optimizer_s
        self.samples_per_gpu = job.micro_batch * job.grad_accum / job.tp / job.pp

    def scaled(self, gpu: Array = 1.0, link: Array = 1.0) -> Schedule:
        return schedule_of(self.case, self.work, self.traffic, gpu, link)

    @functools.cached_property
    def free(self) -> Schedule:
        """The same step if communication took no time."""
        return self.scaled(link=0.0)

    @functools.cached_property
    def memory(self) -> Memory:
        return memory_of(self.case, self.k)

    @functools.cached_property
    def model_flops(self) -> Array:
        """One GPU's share of the step: forward, and twice that backward (once, past frozen weights)."""
        shape, job = self.case.shape, self.case.job
        if shape.kind == "custom":
            return self.samples_per_gpu * sum(op.flops * (1 + op.backward) for op in shape.operators)
        return self.samples_per_gpu * forward_flops(shape, job.seq_len) * (3 - (job.lora_rank > 0))

    @property
    def fits(self) -> Array:
        return self.memory.device_bytes <= self.case.card.capacity_bytes

    @property
    def host_s(self) -> Array:
        """All that the host does, hidden or not. The loader works beside the rest."""
        work, count = self.work, self.case.job.grad_accum
        launches_s = count * maximum(work.launch_forward_s + work.launch_backward_s, work.copies_s)
        return maximum(launches_s + work.offload_s, self.case.job.loader_s)

    @functools.cached_property
    def scales(self) -> Scales:
        k, work, doubts, speed = self.k, self.work, self.case.doubts, self.traffic.link.speed
        count = self.case.job.grad_accum
        on_host = minimum(1, self.host_s / self.gpu_s) ** 2  # a step near its launch floor inherits the host's doubt
        arithmetic = (count * work.compute_s + work.optimizer_compute_s) / self.gpu_s
        on_gpu = (1 - on_host) * (arithmetic * doubts.kernel_speed + (1 - arithmetic) * doubts.memory_speed)
        host = k.launch_spread ** (on_host * doubts.host_overhead)
        waiting = k.parallel_slow ** ((self.traffic.link.ranks > 1) * doubts.kernel_speed)
        rated_s = count * work.flops / (ABOVE_RATED * self.case.card.linear.flops_per_s)
        fast = maximum(1 / (host * k.gpu_fast**on_gpu), minimum(1, rated_s / self.gpu_s))
        return Scales(host * k.gpu_slow**on_gpu * waiting, fast, speed.middle / speed.low, speed.middle / speed.high)

    def shifts(self) -> Scales:
        """The log of the step's time at each of the four scales, over its estimate."""
        step_s, scales = self.schedule.step_s, self.scales
        sends = anywhere(self.case.fabric.gpus_per_node * self.case.fabric.nodes > 1)
        gpu = (np.log(self.scaled(gpu=scale).step_s / step_s) for scale in scales[:2])
        link = (np.log(self.scaled(link=scale).step_s / step_s) if sends else 0.0 for scale in scales[2:])
        return Scales(*gpu, *link)

    def range(self) -> tuple[Array, Array]:
        """The 80% range of throughput over its estimate. GPU and link errors are independent, so squares add."""
        shift = self.shifts()
        low = np.exp(-np.sqrt(shift.gpu_slow**2 + shift.link_slow**2))
        high = np.exp(np.sqrt(shift.gpu_fast**2 + shift.link_fast**2))
        both_fast = self.scaled(self.scales.gpu_fast, self.scales.link_fast)
        return low, minimum(high, self.schedule.step_s / both_fast.step_s)

    def times(self) -> dict[str, Array]:
        """The step's time, its five parts, and all communication."""
        schedule, count = self.schedule, self.case.job.grad_accum
        compute_s = count * self.work.compute_s + self.work.optimizer_compute_s
        exposed_s = minimum(schedule.busy_s - self.free.busy_s, schedule.step_s - self.free.step_s)
        overhead_s = self.free.step_s - self.free.bubble_s - self.gpu_s
        sent = self.traffic.total(count)
        return {
            "step_time_s": schedule.step_s,
            "compute_s": compute_s,
            "memory_s": maximum(0.0, self.gpu_s - compute_s),
            "overhead_s": overhead_s * (overhead_s > 1e-12 * self.gpu_s),  # not rounding's dust
            "exposed_comm_s": exposed_s,
            "bubble_s": self.free.bubble_s + (schedule.step_s - self.free.step_s - exposed_s),
            "comm_s": sent.seconds,
            "comm_bytes_per_gpu": sent.bytes,
        }

    def results(self) -> dict[str, Array]:
        """Every named result. `bottleneck` is an index into BOTTLENECKS."""
        case, times = self.case, self.times()
        step_s = times["step_time_s"]
        on_gpu = where(self.host_s > self.gpu_s, 2, where(times["compute_s"] >= times["memory_s"], 3, 4))
        off_link = where(times["bubble_s"] > step_s / 2, 1, on_gpu)
        samples = self.samples_per_gpu / step_s
        tokens = samples * case.job.seq_len
        low, high = self.range()
        return {
            **times,
            "bottleneck": where(times["comm_s"] > self.gpu_s + times["overhead_s"], 0, off_link),
            "tokens_per_s_per_gpu": tokens,
            "tokens_per_s_per_gpu_low": tokens * low,
            "tokens_per_s_per_gpu_high": tokens * high,
            "samples_per_s_per_gpu": samples,
            "samples_per_s_per_gpu_low": samples * low,
            "samples_per_s_per_gpu_high": samples * high,
            "mfu": self.model_flops / case.card.linear.flops_per_s / step_s,
            "scaling_efficiency": self.free.step_s / step_s,
            "allocated_gib": self.memory.allocated_bytes / GIB,
            "device_gib": self.memory.device_bytes / GIB,
            "fits": self.fits,
        }
