"""Single causes that would turn an expected step time into a measured one, each solved with the model itself."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import rate_range
from gpumodel.core.arrays import GB, Array
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.cluster import HOSTS, Fabric
from gpumodel.core.timing.constants import fitted
from gpumodel.core.timing.links import BEST_STAGED
from gpumodel.core.timing.step import Step
from gpumodel.reports.words import duration, number

NEAR = 1.25  # a cause with a fixed size explains the gap if it comes this near, and closes half of the gap
_POINTS = 200

NCCL_TEST = "`all_reduce_perf -b 8 -e 1G -f 2 -g {}` from nccl-tests{}; read busbw in the last row"
LANES = "`nvidia-smi --query-gpu=pcie.link.gen.current,pcie.link.width.current --format=csv` during a run"
TRANSPORT = "`NCCL_DEBUG=INFO` on the job: NET/Socket in its log is TCP, NET/IB is RDMA"
COLLECTIVES = "`NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL` on the job, which logs each collective with its size and type"
P2P = "`nvidia-smi topo -p2p r`; with `NCCL_DEBUG=INFO` the log says via P2P or via SHM"
POWER = "`nvidia-smi -q -d POWER,PERFORMANCE` during a run shows the limit, and why the clocks are down"
TRACE = "`nsys profile -t cuda,nccl python train.py`, or a torch.profiler trace: "


@dataclasses.dataclass(frozen=True)
class Cause:
    """One thing that would, alone, explain a gap."""

    name: str  # the setting or factor that would differ
    value: Any  # what it would have to be
    words: str
    confirm: str  # the command or check that settles it


class _Gap(NamedTuple):
    scenario: Scenario
    step: Step
    measured_s: float

    @property
    def slow(self) -> bool:
        return bool(self.measured_s > self.step.schedule.step_s)

    def miss(self, step_s: float) -> float:
        return abs(math.log(step_s / self.measured_s))

    def explained_by(self, step_s: float) -> bool:
        return self.miss(step_s) < min(math.log(NEAR), self.miss(self.step.schedule.step_s) / 2)

    def time_with(self, **settings: Any) -> Array:
        """The step with other settings. bus_gb_s=None also drops the rig's measured bus."""
        scenario = self.scenario
        if scenario.rig is not None and settings.get("bus_gb_s", 0) is None:
            scenario = Scenario(
                scenario.model, scenario.cluster, scenario.training, dataclasses.replace(scenario.rig, settings={})
            )
        return Step(scenario.replace(**settings).step_inputs()).schedule.step_s

    def time_scaled(self, **scales: Array) -> Array:
        """The step with some of the rig's factors scaled."""
        inputs = self.step.inputs
        factors = {name: getattr(inputs.factors, name) * scale for name, scale in scales.items()}
        return Step(dataclasses.replace(inputs, factors=dataclasses.replace(inputs.factors, **factors))).schedule.step_s

    def solve(self, times: Callable[[Array], Array], fastest: float, slowest: float) -> float | None:
        """The value between the two at which the step takes the measured time, if there is one."""
        values = np.geomspace(fastest, slowest, _POINTS)
        found = np.broadcast_to(times(values), values.shape)
        if not found[0] < self.measured_s < found[-1]:
            return None
        return float(f"{np.exp(np.interp(math.log(self.measured_s), np.log(found), np.log(values))):.3g}")


def causes_of(scenario: Scenario, step: Step, measured_s: float, as_rate: bool | None = None) -> list[Cause]:
    """Links first. The GPU's and the loader's speed can explain almost any gap, so they come last.

    `as_rate` says whether a rate or a time was measured, if that is known.
    """
    gap = _Gap(scenario, step, measured_s)
    links = [*_bus(gap), *_nearest(gap, _link_trials(gap))] if scenario.cluster.gpus > 1 else []
    return [*links, *_miscounts(gap, as_rate), *_nearest(gap, _job_trials(gap)), *_host_and_gpu(gap)]


def _miscounts(gap: _Gap, as_rate: bool | None) -> Iterator[Cause]:
    """The figure, not the run, is off. The factor is exact, so the run need only come to lie in the range."""
    gpus, accum = gap.scenario.cluster.gpus, gap.scenario.training.grad_accum
    of_rates = [Cause("whole_job_rate", gpus, f"The rate is that of all {gpus} GPUs", "divide it by the GPUs")]
    of_times = [
        Cause("micro_batch_time", accum, f"The time is one micro-batch's, not all {accum}", "time an optimizer step"),
        Cause("milliseconds", 1e-3, "The time is in milliseconds, not seconds", "check the unit in your log"),
    ]
    expected_s, (low, high) = gap.step.schedule.step_s, rate_range(gap.step)
    for slip in {True: of_rates, False: of_times, None: of_rates + of_times}[as_rate]:
        step_s = gap.measured_s * slip.value
        nearer = abs(math.log(step_s / expected_s)) < gap.miss(expected_s)
        near = 3 if slip.name == "milliseconds" else NEAR  # nothing else is a thousand times off
        if slip.value != 1 and nearer and min(low, 1 / near) <= expected_s / step_s <= max(high, near):
            yield dataclasses.replace(slip, words=f"{slip.words}, so a step took {duration(step_s)}")


def _bus(gap: _Gap) -> Iterator[Cause]:
    cluster, fabric = gap.scenario.cluster, gap.step.inputs.fabric
    now = gap.step.communication.link.bytes_per_s / GB
    wire = max(fabric.pcie_bytes_per_s, fabric.nvlink_bytes_per_s) / GB
    bus = gap.solve(lambda values: gap.time_with(bus_gb_s=values), max(wire, now), min(now, 1) / 50)
    if bus is not None:
        test = NCCL_TEST.format(cluster.gpus_per_node, ", under mpirun on all nodes" if cluster.nodes > 1 else "")
        yield Cause("bus_gb_s", bus, f"A bus of {number(bus)} GB/s, not the expected {number(now)}", test)
    if cluster.nodes > 1 and gap.slow:
        stated = cluster.network_gbps
        tcp = {"rdma": False, "bus_gb_s": None}
        gbps = gap.solve(lambda values: gap.time_with(inter_gbps_per_node=values, **tcp), stated, min(stated, 0.1))
        if gbps is not None:
            words = f"TCP{' instead of RDMA' if fabric.rdma else ''}, on an interface of {number(gbps)} Gbit/s"
            confirm = f"{TRANSPORT}. It also names the interface; `ethtool INTERFACE` gives its speed"
            yield Cause("inter_gbps_per_node", gbps, words, confirm)


Trial = tuple[Cause, dict[str, Any]]  # and the settings that change beside the cause's own


def shows_p2p(fabric: Fabric) -> bool:
    """Whether a measured bus is faster than any that goes through host memory."""
    return bool(fabric.bus_bytes_per_s > BEST_STAGED * fitted().staged_efficiency * fabric.pcie_bytes_per_s)


def _link_trials(gap: _Gap) -> Iterator[Trial]:
    cluster, fabric = gap.scenario.cluster, gap.step.inputs.fabric
    unmeasured = {"bus_gb_s": None}
    if cluster.nodes > 1 and fabric.rdma:
        yield Cause("rdma", False, "TCP instead of RDMA", TRANSPORT), unmeasured
    if cluster.gpus_per_node == 1:
        return
    generation, lanes = map(int, cluster.pcie)
    if fabric.nvlink_gpus:
        unused = "`nvidia-smi nvlink --status`, and `env | grep NCCL_P2P`"
        yield Cause("intra_link", f"pcie{generation}x{lanes}", "PCIe instead of NVLink", unused), unmeasured
        return
    # A measured bus includes the lanes and P2P as they were then. A card may since have lost either
    measured, p2p = fabric.bus_bytes_per_s / GB, fabric.p2p or shows_p2p(fabric)
    for fewer in (width for width in (8, 4, 2, 1) if width < lanes):
        cause = Cause("intra_link", f"pcie{generation}x{fewer}", f"x{fewer} lanes, not x{lanes}", LANES)
        yield cause, {"bus_gb_s": measured * fewer / lanes} if measured else {}
    if p2p or not measured:
        yield Cause("p2p", not p2p, "P2P is off" if p2p else "P2P works", P2P), unmeasured if measured else {}
    if measured:  # the switches and risers are in it, and do not change
        return
    for host in ("risers", "switched", "direct"):
        words, confirm = HOSTS[host].description, LANES if host == "risers" else "`nvidia-smi topo -m`"
        yield Cause("host", host, words[0].upper() + words[1:], confirm), {}


def _job_trials(gap: _Gap) -> Iterator[Trial]:
    """Settings that are often other than their user thinks."""
    sync = f"{COLLECTIVES}. DDP needs `no_sync()` round all micro-batches but the last"
    dtypes = "`torch.is_autocast_enabled()` inside the forward pass, and `torch.backends.cuda.matmul.allow_tf32`"
    attention = "`model.config._attn_implementation`, or the attention kernels' names in a trace"
    checkpointing = "`model.is_gradient_checkpointing`"
    for cause in (
        Cause("sync", "micro_batch", "A sync on every micro-batch", sync),
        Cause("sync", "step", "One sync a step", sync),
        Cause("grad_bits", 32, "32-bit gradients on the wire", COLLECTIVES),
        Cause("grad_bits", 16, "16-bit gradients on the wire", COLLECTIVES),
        Cause("overlap", False, "No overlap of communication with compute", TRACE + "see whether NCCL runs alone"),
        Cause("precision", "fp32", "Matmuls in fp32, without tensor cores", dtypes),
        Cause("precision", "tf32", "Matmuls in tf32", dtypes),
        Cause("attention", "eager", "Eager attention", attention),
        Cause("attention", "flash", "Fused attention", attention),
        Cause("checkpointing", "full", "Checkpointing is on", checkpointing),
        Cause("checkpointing", "none", "Checkpointing is off", checkpointing),
        Cause("kernels", "eager", "Unfused kernels", "`TORCH_LOGS=graph_breaks` on the job"),
        Cause("kernels", "compiled", "Fused or compiled kernels", TRACE + "look for triton kernels"),
    ):
        yield cause, {}


def _nearest(gap: _Gap, trials: Iterator[Trial]) -> list[Cause]:
    """The trials that explain the gap, the nearest first, and only the nearest value of each setting."""
    timed = []
    for cause, others in trials:
        try:
            timed.append((float(gap.time_with(**{cause.name: cause.value}, **others)), cause))
        except InputError:  # not possible on this card
            continue
    found: dict[str, Cause] = {}
    for step_s, cause in sorted(timed, key=lambda trial: gap.miss(trial[0])):
        if gap.explained_by(step_s):
            found.setdefault(cause.name, dataclasses.replace(cause, words=f"{cause.words} ({duration(step_s)} a step)"))
    return list(found.values())


def _host_and_gpu(gap: _Gap) -> Iterator[Cause]:
    run, cluster = gap.scenario.training, gap.scenario.cluster
    overhead = gap.solve(lambda scales: gap.time_scaled(host_overhead=scales), 0.2, 6)
    if overhead is not None:
        words = f"A CPU that takes {number(overhead)} times as long to launch kernels"
        yield Cause("host_overhead", overhead, words, "`top` shows python at 100% while `nvidia-smi dmon -s u` is low")
    speed = gap.solve(lambda scales: gap.time_scaled(kernel_speed=scales, memory_speed=scales), 1.5, 0.25)
    if speed is not None:
        words = f"Kernels at {speed:.0%} of the usual speed" + (", from the code or a shared card" if gap.slow else "")
        yield Cause("kernel_speed", speed, words, "time the same micro-batch on one GPU; `nvidia-smi` lists other jobs")
    if not gap.slow:
        if gap.measured_s < gap.step.gpu_s / NEAR:
            words = "The clock stopped before the GPU finished"
            yield Cause("unsynchronized_timer", True, words, "call `torch.cuda.synchronize()` before reading the clock")
        return
    if cluster.gpu.tdp_w is not None:
        most = cluster.stated("power_limit_w", cluster.gpu.tdp_w)
        watts = gap.solve(lambda values: gap.time_with(power_limit_w=values), most, max(10, most / 4))
        if watts is not None:
            yield Cause("power_limit_w", watts, f"A card held to {number(watts)} W, by a limit or by heat", POWER)
    rate = float(f"{run.micro_batch * run.grad_accum / gap.measured_s:.3g}")
    words = f"A starved loader, which gives {number(rate)} samples/s to each replica"
    yield Cause(
        "loader_samples_per_s", rate, words, "time `for batch in loader: pass` alone, or train on one fixed batch"
    )
