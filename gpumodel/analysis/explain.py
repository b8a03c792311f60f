"""Each formula with its numbers put in. This formats the terms that the timing code returned, and computes no time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpumodel.analysis.answer import PARTS
from gpumodel.core.arrays import GB, GIB
from gpumodel.core.memory import MemoryBreakdown
from gpumodel.core.step import Step
from gpumodel.reports.words import Report, count, duration, number


def explanation(step: Step, results: dict[str, Any]) -> str:
    sections = (_operators(step.slowest), _traffic(step.slowest), _schedule(step, results), _memory(step, results))
    unlike = [["Parts 1 to 3 are of the kind of card that the others wait for."]] * (step.slowest is not step)
    return Report("\n\n".join("\n".join(lines) for lines in (*unlike, *sections)))


def _operators(step: Step) -> Iterator[str]:
    recipe, device, roof = step.inputs.recipe, step.inputs.device, step.kernels.roof
    batch = f"{recipe.micro_batch:g} x {recipe.seq_len:g}"
    yield f"1. Operators: {count(step.inputs.shape.params)} parameters, micro-batches of {batch}"
    yield "   Each takes max(FLOPs / rate, bytes / bandwidth), plus the time to start its kernels."
    yield (
        f"   Large matmuls reach {number(roof.flops_per_s['linear'] / 1e12)} of the rated "
        f"{number(device.linear.flops_per_s / 1e12)} TFLOP/s, and memory "
        f"{number(roof.bytes_per_s / GB)} of {number(device.bytes_per_s / GB)} GB/s."
    )
    line = "   {:<32.31}{:>8}{:>8}{:>12}{:>10}{:>7}{:>23}".format
    yield line("one forward run", "GFLOP", "MB", "arithmetic", "traffic", "runs", "all runs, both passes")
    for op, runs, forward, _, forward_s, backward_s in step.kernels.timed:
        if not op.launches:  # it only holds memory
            continue
        sizes = number(op.flops / 1e9), number(forward.traffic_s * roof.bytes_per_s / 1e6)
        limits = duration(forward.arithmetic_s), duration(forward.traffic_s)
        yield line(op.name, *sizes, *limits, number(runs), duration(forward_s + backward_s))


def _traffic(step: Step) -> Iterator[str]:
    traffic, micro_batches = step.communication, step.inputs.recipe.grad_accum
    if traffic.link.ranks == 1:
        yield "2. Communication: one GPU sends nothing."
        return
    bus = number(traffic.link.bytes_per_s / GB)
    yield f"2. Communication: bytes / bus bandwidth + latency, at {bus} GB/s across all GPUs"
    for name, transfer, times in (
        ("all-gather weights, forward", traffic.gather, micro_batches),
        ("all-gather weights, backward", traffic.regather, micro_batches),
        ("reduce gradients", traffic.reduce, traffic.reductions),
        ("all-gather updated weights", traffic.update, 1),
        ("exchange weights (a mean step)", traffic.exchange, 1),
        ("activations, forward", traffic.forward, micro_batches),
        ("activations, backward", traffic.backward, micro_batches),
    ):
        if transfer.bytes:
            sent = f"{number(transfer.bytes / GB):>8} GB in {duration(transfer.seconds)}"
            yield f"   {name:<32}{sent}, {times:g} x a step"


def _schedule(step: Step, results: dict[str, Any]) -> Iterator[str]:
    kernels, schedule, traffic = step.kernels, step.schedule, step.communication
    yield f"3. Schedule: {step.micro_batches:g} x (forward + backward), then the optimizer"
    for name, kernels_s, waits, launches_s, pass_s in (
        ("forward ", kernels.forward_s, traffic.forward, kernels.launch_forward_s, schedule.forward_s),
        ("backward", kernels.backward_s, traffic.backward, kernels.launch_backward_s, schedule.backward_s),
    ):
        sent = f" + activations sent {duration(waits.seconds)}" if waits.bytes else ""
        terms = f"kernels {duration(kernels_s)}{sent}, launches {duration(launches_s)}"
        yield f"   {name} = max({terms}) = {duration(pass_s)}"
    yield f"   optimizer = {duration(kernels.optimizer_s)} on the GPU + {duration(kernels.offload_s)} offloaded"
    if step.inputs.recipe.loader_s:
        yield f"   the data loader needs {duration(step.inputs.recipe.loader_s)} a step, which is a floor"
    if traffic.reduce.bytes:
        yield f"   wait = transfer - {traffic.overlap:.2f} x min({traffic.hideable:.2f} x transfer, its pass)"
        forward, backward = duration(schedule.gather_wait_s), duration(schedule.last_wait_s)
        yield f"        = {forward} in each forward pass, {backward} in the last backward pass"
    yield f"   step_time_s = {' + '.join(PARTS)}"
    yield f"               = {' + '.join(number(results[part]) for part in PARTS)} = {number(results['step_time_s'])} s"
    yield (
        f"   samples_per_s_per_gpu = {number(step.samples_per_gpu)} / {number(results['step_time_s'])} "
        f"= {number(results['samples_per_s_per_gpu'])}, or {number(results['tokens_per_s_per_gpu'])} tokens"
    )


def _memory(step: Step, results: dict[str, Any]) -> Iterator[str]:
    yield "4. Memory of the fullest GPU, in GiB: the peak is the largest row"
    yield f"   {'':<22}" + "".join(f"{name:>12}" for name in (*MemoryBreakdown._fields, "total"))
    for phase, breakdown in step.memory.phases.items():
        yield f"   {phase:<22}" + "".join(f"{size / GIB:>12.2f}" for size in (*breakdown, sum(breakdown)))
    allocated, device = number(results["allocated_gib"]), number(results["device_gib"])
    yield f"   device_gib = {allocated} + the allocator's slack and cache + the CUDA context = {device}"
    fits = "fits" if results["fits"] else "does not fit"
    yield f"   That {fits} in {number(step.capacity_bytes / GIB)}."
