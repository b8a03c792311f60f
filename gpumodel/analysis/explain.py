"""Each formula with its numbers put in. This formats the terms that the timing code returned, and computes no time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpumodel.analysis.words import count, duration, number
from gpumodel.arrays import GB, GIB
from gpumodel.timing.memory import Holdings
from gpumodel.timing.step import Step

PARTS = ("compute_s", "memory_s", "overhead_s", "exposed_comm_s", "bubble_s")


def explanation(step: Step, results: dict[str, Any]) -> str:
    sections = (_operators(step), _traffic(step), _schedule(step, results), _memory(step, results))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _operators(step: Step) -> Iterator[str]:
    case, roof = step.case, step.work.roof
    yield f"1. Operators: {count(case.shape.params)} parameters, micro-batches of {case.job.micro_batch:g} x {case.job.seq_len:g}"
    yield "   Each takes max(FLOPs / rate, bytes / bandwidth), plus the time to start its kernels."
    yield (
        f"   Large matmuls reach {number(roof.flops_per_s['linear'] / 1e12)} of the rated "
        f"{number(case.card.linear.flops_per_s / 1e12)} TFLOP/s, and memory "
        f"{number(roof.bytes_per_s / GB)} of {number(case.card.bytes_per_s / GB)} GB/s."
    )
    yield f"   {'forward, each run':<32}{'GFLOP':>8}{'MB':>8}{'arithmetic':>12}{'traffic':>10}{'runs':>6}{'both passes':>13}"
    for timed in step.work.timed:
        op, forward = timed.op, timed.forward
        yield (
            f"   {op.name[:31]:<32}{number(op.flops / 1e9):>8}{number(op.bytes / 1e6):>8}{duration(forward.arithmetic_s):>12}"
            f"{duration(forward.traffic_s):>10}{number(timed.runs):>6}{duration(timed.forward_s + timed.backward_s):>13}"
        )


def _traffic(step: Step) -> Iterator[str]:
    traffic, micro_batches = step.traffic, step.case.job.grad_accum
    if traffic.link.ranks == 1:
        yield "2. Communication: one GPU sends nothing."
        return
    yield f"2. Communication: bytes / bus bandwidth + latency, at {number(traffic.link.bytes_per_s / GB)} GB/s across all GPUs"
    for name, transfer, times in (
        ("all-gather weights, forward", traffic.gather, micro_batches),
        ("all-gather weights, backward", traffic.regather, micro_batches),
        ("reduce gradients", traffic.reduce, traffic.reductions),
        ("all-gather updated weights", traffic.update, 1),
        ("activations, forward", traffic.forward, micro_batches),
        ("activations, backward", traffic.backward, micro_batches),
    ):
        if transfer.bytes:
            yield f"   {name:<32}{number(transfer.bytes / GB):>8} GB in {duration(transfer.seconds)}, {times:g} x a step"


def _schedule(step: Step, results: dict[str, Any]) -> Iterator[str]:
    work, schedule, traffic = step.work, step.schedule, step.traffic
    yield f"3. Schedule: {step.case.job.grad_accum:g} x (forward + backward), then the optimizer"
    for name, kernels_s, waits, launches_s, pass_s in (
        ("forward ", work.forward_s, traffic.forward, work.launch_forward_s, schedule.forward_s),
        ("backward", work.backward_s, traffic.backward, work.launch_backward_s, schedule.backward_s),
    ):
        sent = f" + activations sent {duration(waits.seconds)}" if waits.bytes else ""
        yield f"   {name} = max(kernels {duration(kernels_s)}{sent}, launches {duration(launches_s)}) = {duration(pass_s)}"
    yield f"   optimizer = {duration(work.optimizer_s)} on the GPU + {duration(work.offload_s)} offloaded"
    if step.loader_s:
        yield f"   the data loader needs {duration(step.loader_s)} a step, which is a floor"
    if traffic.reduce.bytes:
        yield f"   wait = transfer - {traffic.overlap:.2f} x min({traffic.hideable:.2f} x transfer, the pass beside it)"
        yield f"        = {duration(schedule.gather_wait_s)} forward, {duration(schedule.last_wait_s)} in the last backward pass"
    yield f"   step_time_s = {' + '.join(PARTS)}"
    yield f"               = {' + '.join(number(results[part]) for part in PARTS)} = {number(results['step_time_s'])} s"
    yield (
        f"   samples_per_s_per_gpu = {number(step.samples_per_gpu)} / {number(results['step_time_s'])} "
        f"= {number(results['samples_per_s_per_gpu'])}, or {number(results['tokens_per_s_per_gpu'])} tokens"
    )


def _memory(step: Step, results: dict[str, Any]) -> Iterator[str]:
    yield "4. Memory of the fullest GPU, in GiB: the peak is the largest row"
    yield f"   {'':<22}" + "".join(f"{name:>12}" for name in (*Holdings._fields, "total"))
    for moment, holdings in step.memory.moments.items():
        yield f"   {moment:<22}" + "".join(f"{size / GIB:>12.2f}" for size in (*holdings, sum(holdings)))
    yield (
        f"   device_gib = {number(results['allocated_gib'])} + allocator slack and CUDA context = {number(results['device_gib'])}, "
        f"which {'fits' if results['fits'] else 'does not fit'} in {number(step.case.card.capacity_bytes / GIB)}"
    )
