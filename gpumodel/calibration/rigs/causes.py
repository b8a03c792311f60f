"""What would turn an expected step time into a measured one. Each cause is checked by timing the step with it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpumodel.analysis.roots import root
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import rate_range
from gpumodel.analysis.what_if import step_with, tried
from gpumodel.core.links import BEST_SHM, Fabric
from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.hosts import KINDS
from gpumodel.readers.saved import rounded
from gpumodel.reports.words import duration, number
from gpumodel.vectorized.arrays import GB, Array

MATCH = 1.1  # a cause gives the measured time to within this ratio
NEAR = 1.3  # one that only comes this near explains most of the gap
FAR_FETCHED = 0.05  # a bus below this share of the expected one is the last cause to look for
SHORTEST = 8  # tokens in a sample

# How to confirm a cause
_LANES = "`nvidia-smi --query-gpu=pcie.link.gen.current,pcie.link.width.current --format=csv` during a run"
_NETWORK = "`NCCL_DEBUG=INFO` on the job: NET/Socket in its log is TCP, NET/IB is RDMA"
_COLLECTIVES = "`NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL` on the job logs each collective with its size and type"
_SHAPES = "print `input_ids.shape` of a few batches, or log with the Trainer's `include_num_input_tokens_seen`"
_TRACE = "`nsys profile -t cuda,nccl python train.py`, or a torch.profiler trace"

OFTEN_MISTAKEN: dict[str, tuple[dict[Any, str], str]] = {  # a setting's values in words, and how to confirm one
    "sync": (
        {"micro_batch": "A gradient sync on every micro-batch", "step": "One gradient sync per step"},
        f"{_COLLECTIVES}. DDP needs `no_sync()` around all micro-batches but the last",
    ),
    "grad_bits": ({32: "Gradients are sent in 32 bits", 16: "Gradients are sent in 16 bits"}, _COLLECTIVES),
    "overlap": ({False: "No overlap of communication with compute"}, f"{_TRACE}: see whether NCCL runs alone"),
    "precision": (
        {"fp32": "Matmuls in fp32, without tensor cores", "tf32": "Matmuls in tf32"},
        "`torch.is_autocast_enabled()` inside the forward pass, and `torch.backends.cuda.matmul.allow_tf32`",
    ),
    "attention": (
        {
            "eager": "Eager attention",
            "flash": "Fused attention at FlashAttention-2's speed",
            "flash3": "Attention runs on FlashAttention-3 or 4, or cuDNN",
            "sdpa": "SDPA, which skips nothing under a mask",
        },
        "`model.config._attn_implementation`, or the attention kernels' names in a trace",
    ),
    "linear_attention": ({"eager": "Linear attention runs on its slow fallback"}, '`python -c "import fla"`'),
    "checkpointing": (
        {"full": "Checkpointing is on", "none": "Checkpointing is off"},
        "`model.is_gradient_checkpointing`",
    ),
    "kernels": (
        {"eager": "Unfused kernels", "compiled": "Fused or compiled kernels"},
        f"{_TRACE}: look for Triton kernels. `TORCH_LOGS=graph_breaks` shows what was not compiled",
    ),
}


@dataclasses.dataclass(frozen=True)
class Cause:
    """One thing that would, alone, explain a gap."""

    name: str  # the setting or factor that would differ
    value: Any  # what it would have to be
    words: str = dataclasses.field(repr=False)
    confirm: str = dataclasses.field(repr=False)  # the command or check that settles it
    settings: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)  # that give the measured time
    factors: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)  # or a rig's factors that do


class Causes(NamedTuple):
    whole: list[Cause]
    partial: list[Cause]  # these would explain only most of the gap


class Discrepancy(NamedTuple):
    """A step as it was expected, and the time that it took."""

    scenario: Scenario
    step: Step
    measured_s: float
    measure: str = "measured_step_time_s"  # what that time was worked out from
    typed: bool = True  # by the user, who may have miscounted, and not read from a log

    @property
    def slow(self) -> bool:
        return bool(self.measured_s > self.step.schedule.step_s)

    @property
    def bus_gb_s(self) -> float:
        return float(self.step.communication.link.bytes_per_s / GB)

    def miss(self, step: Step) -> float:
        """The ratio by which a step's time is off the measured one, either way."""
        return math.exp(abs(math.log(step.schedule.step_s / self.measured_s)))

    def solve(self, steps: Callable[[Array], Step], first: float, last: float) -> float | None:
        """The value between the two at which the step takes the measured time, if there is one."""
        found = root(lambda values: steps(values).schedule.step_s - self.measured_s, first, last)
        return found and rounded(found, 3)

    def solve_setting(self, name: str, first: float, last: float, **others: Any) -> float | None:
        return self.solve(lambda values: step_with(self.scenario, {name: values, **others}), first, last)

    def with_factors(self, factors: dict[str, Array]) -> Step:
        inputs = self.step.inputs
        return step_of(dataclasses.replace(inputs, factors=dataclasses.replace(inputs.factors, **factors)))

    def is_guessed(self, name: str) -> bool:
        """Whether a setting is a default: neither the user nor the job's files state it."""
        scenario, run = self.scenario, self.scenario.training
        if scenario.job is not None and name in scenario.from_job:
            return name in scenario.job.assumed
        return name not in scenario.stated or FRAMEWORKS[run.framework].defaults.get(name) == getattr(run, name)


def causes_of(gap: Discrepancy) -> Causes:
    """Guessed settings come before the machine. Slow kernels or a slow loader explain almost any gap, so come last."""
    settings = _checked(gap, _mistaken_settings())
    guessed = [cause for cause in settings.whole if gap.is_guessed(cause.name)]
    stated = [cause for cause in settings.whole if cause not in guessed]
    sizes, short = _checked(gap, _guessed_sizes(gap)), _short_samples(gap)
    links = _checked(gap, _links(gap)) if gap.scenario.cluster.gpus > 1 else Causes([], [])
    machine = _checked(gap, _host_and_gpu(gap))
    found = [*short.whole, *_miscounts(gap), *sizes.whole, *guessed, *links.whole, *stated, *machine.whole]
    if gap.typed and gap.measured_s < gap.step.gpu_s / NEAR:
        confirm = "call `torch.cuda.synchronize()` before reading the clock"
        found.append(Cause("unsynchronized_timer", True, "The clock stopped before the GPU finished", confirm))
    found.sort(key=lambda cause: cause.name == "bus_gb_s" and cause.value < FAR_FETCHED * gap.bus_gb_s)
    return Causes(found, [*short.partial, *sizes.partial, *settings.partial, *links.partial])


def _checked(gap: Discrepancy, candidates: Iterable[Cause]) -> Causes:
    """Put each candidate back in. Of each setting's values, only the nearest counts."""
    nearest: dict[str, tuple[Step, Cause]] = {}
    for cause in candidates:
        changes = tried(gap.scenario, gap.step, [cause.settings])
        for step in [gap.with_factors(cause.factors)] if cause.factors else [change.step for change in changes]:
            closes_half = gap.miss(step) ** 2 < gap.miss(gap.step)
            if closes_half and (cause.name not in nearest or gap.miss(step) < gap.miss(nearest[cause.name][0])):
                nearest[cause.name] = step, cause
    return Causes(
        [cause for step, cause in nearest.values() if gap.miss(step) < MATCH],
        [
            dataclasses.replace(cause, words=f"{cause.words} ({duration(step.schedule.step_s)} per step)")
            for step, cause in nearest.values()
            if MATCH <= gap.miss(step) < NEAR
        ],
    )


def _setting(name: str, value: Any, words: str, confirm: str, **others: Any) -> Cause:
    return Cause(name, value, words, confirm, {name: value, **others})


def _mistaken_settings() -> Iterator[Cause]:
    for name, (values, confirm) in OFTEN_MISTAKEN.items():
        yield from (_setting(name, value, words, confirm) for value, words in values.items())


def _guessed_sizes(gap: Discrepancy) -> Iterator[Cause]:
    """A step's time says little if its size is not known. A rate has the size divided out."""
    scenario, run = gap.scenario, gap.scenario.training
    batch = "the config's batch size and accumulation steps, or the total batch that the log prints at its start"
    sizes = []
    if gap.measure == "measured_step_time_s" and not (scenario.job and "samples_per_step" in scenario.job.measured):
        sizes += [("grad_accum", run.grad_accum, 100_000, "{} micro-batches per step", batch)]
        sizes += [("micro_batch", run.micro_batch, 100_000, "A micro-batch of {}", batch)]
    if "tokens" not in gap.measure and gap.slow and scenario.unit == "tokens" and run.mean_seq_len is None:
        sizes += [("seq_len", scenario.seq_len, 2**20, "Sequences of {} tokens", _SHAPES)]
    for name, now, most, words, confirm in sizes:
        if gap.is_guessed(name) and (size := _whole_size(gap, name, most)):
            yield _setting(name, size, f"{words.format(f'{size:,}')}, where {now:,} was assumed", confirm)


def _whole_size(gap: Discrepancy, name: str, most: int) -> int | None:
    """The size that takes the measured time. The job ran, so it must fit. Accumulation takes little memory."""
    size = round(gap.solve(lambda values: step_with(gap.scenario, {name: np.rint(values)}), 1, most) or 0)
    return size if size and (name == "grad_accum" or step_with(gap.scenario, {name: size}).fits) else None


def _short_samples(gap: Discrepancy) -> Causes:
    """Without packing, seq_len is only a cap. Short samples raise no rate of tokens."""
    scenario, job, cap = gap.scenario, gap.scenario.job, gap.scenario.seq_len
    known = scenario.training.mean_seq_len is not None or (job is not None and job.facts.get("packed"))
    if gap.slow or known or "tokens" in gap.measure or scenario.unit != "tokens" or cap <= SHORTEST:
        return Causes([], [])
    if length := round(gap.solve_setting("mean_seq_len", SHORTEST, cap) or 0):
        words = f"Short samples, of about {length:,} tokens: without packing, {cap:,} is only a cap"
        return _checked(gap, [_setting("mean_seq_len", float(length), words, _SHAPES)])
    # Even the shortest samples take longer, since a usual CPU cannot launch their kernels in that time
    most = root(lambda values: step_with(scenario, {"mean_seq_len": values}).gpu_s - gap.measured_s, SHORTEST, cap)
    words = f"Short samples, of at most {most or 0:,.0f} tokens, with faster kernel launches than usual"
    return Causes([], [Cause("mean_seq_len", most, words, _SHAPES)] if most else [])


def _miscounts(gap: Discrepancy) -> Iterator[Cause]:
    """The figure is off, and not the run. The factor is exact, so the run need only come to lie in the range."""
    gpus, accum, time = gap.scenario.cluster.gpus, gap.scenario.training.grad_accum, "time" in gap.measure
    low, high = rate_range(gap.step)
    for applies, name, factor, near, words, confirm in (
        (not time, "whole_job_rate", gpus, MATCH, f"The rate is that of all {gpus} GPUs", "divide it by the GPUs"),
        (time, "micro_batch_time", accum, MATCH, f"The time is of one micro-batch in {accum}", "time a whole step"),
        (time, "milliseconds", 1e-3, 3, "The time is in milliseconds", "check the unit in your log"),
    ):
        step_s = gap.measured_s * factor
        ratio = gap.step.schedule.step_s / step_s
        nearer = factor != 1 and max(ratio, 1 / ratio) < gap.miss(gap.step)
        if gap.typed and applies and nearer and min(low, 1 / near) <= ratio <= max(high, near):
            yield Cause(name, factor, f"{words}, so a step took {duration(step_s)}", confirm)


def shows_p2p(fabric: Fabric) -> bool:
    """Whether a measured bus is faster than any that goes through host memory."""
    return bool(fabric.bus_bytes_per_s > BEST_SHM * fabric.pcie_bytes_per_s)


def _links(gap: Discrepancy) -> Iterator[Cause]:
    cluster, fabric = gap.scenario.cluster, gap.step.inputs.fabric
    wire = max(fabric.pcie_bytes_per_s, fabric.nvlink_bytes_per_s) / GB
    if bus := gap.solve_setting("bus_gb_s", min(gap.bus_gb_s, 1) / 50, max(wire, gap.bus_gb_s)):
        test = f"`all_reduce_perf -b 8 -e 1G -f 2 -g {cluster.gpus_per_node}`{', on all nodes' * (cluster.nodes > 1)}"
        words = f"A bus of {number(bus)} GB/s, not the expected {number(gap.bus_gb_s)}"
        yield _setting("bus_gb_s", bus, words, f"`gpumodel probe`, or the last busbw of nccl-tests' {test}")
    if cluster.nodes > 1 and gap.slow:
        now = cluster.network_gbps
        if gbps := gap.solve_setting("inter_gbps_per_node", min(now, 0.1), now, bus_gb_s=None):
            confirm = "`NCCL_DEBUG=INFO` on the job names the interface, and `ethtool INTERFACE` gives its speed"
            yield _other_link(gap, "inter_gbps_per_node", gbps, f"A network of {number(gbps)} Gbit/s", confirm)
    if cluster.nodes > 1 and fabric.rdma:
        yield _other_link(gap, "rdma", False, "TCP instead of RDMA", _NETWORK)
    if cluster.gpus_per_node > 1:
        yield from _links_in_a_node(gap)


def _links_in_a_node(gap: Discrepancy) -> Iterator[Cause]:
    fabric, (generation, lanes) = gap.step.inputs.fabric, map(int, gap.scenario.cluster.pcie)
    if fabric.nvlink_gpus:
        confirm = "`nvidia-smi nvlink --status`, and `env | grep NCCL_P2P`"
        yield _other_link(gap, "intra_link", f"pcie{generation}x{lanes}", "PCIe instead of NVLink", confirm)
        return
    # A measured bus includes the lanes and P2P as they were then. A card may since have lost either
    measured, p2p = fabric.bus_bytes_per_s / GB, bool(fabric.p2p or shows_p2p(fabric))
    for fewer in (width for width in (8, 4, 2, 1) if width < lanes):
        bus = {"bus_gb_s": rounded(measured * fewer / lanes, 3)} if measured else {}
        yield _setting("intra_link", f"pcie{generation}x{fewer}", f"x{fewer} lanes, not x{lanes}", _LANES, **bus)
    if p2p or not measured:
        words, confirm = f"NCCL {'does not use' if p2p else 'uses'} P2P", "`gpumodel probe` shows NCCL's path"
        yield _other_link(gap, "p2p", not p2p, words, f"{confirm}, as does `NCCL_DEBUG=INFO`: via P2P or via SHM")
    if not measured and gap.scenario.cluster.cpu_family is None:
        for cpu in ("EPYC Rome", "EPYC Genoa"):  # the slowest and the fastest family at passing data between GPUs
            yield _setting("cpu", cpu, f"A host with a CPU like {cpu}", "`lscpu` names it; give that as cpu")
    if not measured:  # else the switches and risers are in it, and do not change
        for host in ("risers", "switched"):
            words = f"Another kind of host: {KINDS[host].description}"
            yield _setting("host", host, words, f"`nvidia-smi topo -m`, and {_LANES}")


def _other_link(gap: Discrepancy, name: str, value: Any, words: str, confirm: str) -> Cause:
    """A measured bus does not hold on other links, so the modelled one takes its place."""
    if not gap.step.inputs.fabric.bus_bytes_per_s:
        return _setting(name, value, words, confirm)
    modelled = step_with(gap.scenario, {name: value, "bus_gb_s": None}).communication.link.bytes_per_s
    bus = rounded(float(modelled / GB), 3)
    return _setting(name, value, f"{words}, which gives a bus of {number(bus)} GB/s", confirm, bus_gb_s=bus)


def _scaled_factors(
    gap: Discrepancy, names: tuple[str, ...], first: float, last: float
) -> tuple[float, dict[str, float]]:
    """The one scale of these factors that gives the measured time, or 0, and the factors that it gives."""
    now = {name: getattr(gap.step.inputs.factors, name) for name in names}
    scale = gap.solve(lambda scales: gap.with_factors({name: now[name] * scales for name in names}), first, last) or 0
    return scale, {name: rounded(now[name] * scale, 3) for name in names}


def _host_and_gpu(gap: Discrepancy) -> Iterator[Cause]:
    run, cluster = gap.scenario.training, gap.scenario.cluster
    overhead, factors = _scaled_factors(gap, ("host_overhead",), 0.2, 6)
    if overhead:
        words = f"A CPU that takes {number(overhead)} times as long to launch kernels"
        confirm = "`top` shows python at 100% while `nvidia-smi dmon -s u` is low"
        yield Cause("host_overhead", overhead, words, confirm, factors=factors)
    speed, factors = _scaled_factors(gap, ("kernel_speed", "memory_speed"), 0.25, 1.5)
    if speed:
        words = f"Kernels at {speed:.0%} of the usual speed{', from the code or a shared card' * gap.slow}"
        confirm = "time the same micro-batch on one GPU; `nvidia-smi` lists other jobs"
        yield Cause("kernel_speed", speed, words, confirm, factors=factors)
    if not gap.slow:
        return
    most = cluster.stated("power_limit_w", cluster.gpu.tdp_w)
    if cluster.gpu.tdp_w is not None and (watts := gap.solve_setting("power_limit_w", max(10, most / 4), most)):
        confirm = "`nvidia-smi -q -d POWER,PERFORMANCE` during a run shows the limit, and why the clocks are down"
        yield _setting("power_limit_w", watts, f"A card held to {number(watts)} W, by a limit or by heat", confirm)
    rate = run.micro_batch * run.grad_accum / gap.measured_s
    if loader := gap.solve_setting("loader_samples_per_s", max(rate / 2, 1e-6), rate * 1000):
        words = f"A slow data loader, which gives {number(loader)} samples/s to each replica"
        confirm = "time `for batch in loader: pass` alone, or train on one fixed batch"
        yield _setting("loader_samples_per_s", loader, words, confirm)
