"""What one GPU and its host do in a step, before any waiting for links."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.timing.case import Case
from gpumodel.timing.constants import Constants
from gpumodel.timing.roofline import Cost, Roof, cost, roof
from gpumodel.workload.op import Op, amended
from gpumodel.workload.operators import runs

NATIVE_LAUNCH_US = 3.0  # from C++: 1.6-3.6 us in the latency tests of four Linux hosts
COPY_EFFICIENCY = 0.8  # plain copies reach 75-90% of the PCIe wire
NEWTON_SCHULZ_FLOPS = 25  # Muon, for each weight and unit of width: five rounds of three matmuls


class Timed(NamedTuple):
    op: Op
    runs: Array  # on one GPU, in one micro-batch
    forward: Cost
    backward: Cost
    forward_s: Array  # of all its runs
    backward_s: Array


@dataclasses.dataclass
class Work:
    """Times are an average GPU's; those up to `copies_s` are for one micro-batch."""

    roof: Roof
    forward_s: Array = 0.0
    backward_s: Array = 0.0  # with what checkpointing recomputes
    compute_s: Array = 0.0  # the part of those two that arithmetic limits
    flops: Array = 0.0
    ends_s: Array = 0.0  # the part that is outside the layers: mostly the head and the loss
    launch_forward_s: Array = 0.0
    launch_backward_s: Array = 0.0
    copies_s: Array = 0.0  # offloaded weights and gradients crossing PCIe
    optimizer_s: Array = 0.0
    optimizer_compute_s: Array = 0.0
    offload_s: Array = 0.0  # an offloaded optimizer's step
    timed: list[Timed] = dataclasses.field(default_factory=list)


def recomputed(op: Op, case: Case, selective_share: Array) -> Array:
    """How much of `op` checkpointing repeats. Selective takes eager attention's scores, else a share of everything."""
    job = case.job
    selective = where(job.flash, selective_share, op.makes_scores)
    return op.in_layers * (job.full_recompute * op.repeated + job.selective * selective)


def work_of(case: Case, k: Constants) -> Work:
    shape, job = case.shape, case.job
    ceiling = roof(case.card, job, k, case.factors)
    work = Work(roof=ceiling)
    launch_s = 1e-6 * where(job.native, NATIVE_LAUNCH_US, k.launch_us) * case.factors.host_overhead
    for op in (*case.ops, *_weight_ops(case)):
        forward, backward = cost(op, ceiling, k)
        times, repeats = runs(op, shape) / job.pp, recomputed(op, case, k.selective_recompute)
        forward_s, backward_s = times * forward.seconds, times * (backward.seconds + repeats * forward.seconds)
        launches_s = times * op.launches * launch_s
        work.forward_s = work.forward_s + forward_s
        work.backward_s = work.backward_s + backward_s
        work.launch_forward_s = work.launch_forward_s + launches_s
        work.launch_backward_s = work.launch_backward_s + launches_s * (op.backward_ratio + repeats)
        if op.kind != "elementwise":
            work.compute_s = work.compute_s + times * ((1 + repeats) * forward.compute_s + backward.compute_s)
            work.flops = work.flops + times * ((1 + repeats) * op.flops + op.backward_flops)
        work.timed.append(Timed(op, times, forward, backward, forward_s, backward_s))
    if anywhere(job.pp > 1):  # of the model's own operators: traffic over the weights falls on every stage
        work.ends_s = sum(one.forward_s + one.backward_s for one in work.timed[: len(case.ops)] if not one.op.in_layers)
    _add_collective_launches(work, case, k)
    _add_optimizer(work, case, ceiling, k)
    if anywhere(job.offload_optimizer + job.offload_params):
        _add_offload(work, case, k)
    return work


def _weight_ops(case: Case) -> list[Op]:
    """Traffic over the weights in every micro-batch: autocast's casts, FSDP's copies, and adding up gradients."""
    job, trained = case.job, case.trained_params / case.job.tp
    casts = job.autocast * 6 * trained
    gathered = (
        case.sharding.shards_weights * (case.shards > 1) * (1 - job.native)
    )  # copied out of the collective's buffer
    copies = gathered * 2 * sum(case.weight_bytes(job.value_bytes)) / job.tp
    sums = (1 - 1 / job.grad_accum) * 3 * job.grad_bytes * trained / where(case.sharding.shards_grads, case.shards, 1)
    forward = casts + copies
    backward = casts + copies * case.sharding.reshard + gathered * 2 * job.value_bytes * trained + sums
    if not anywhere(backward > 0):
        return []
    cast_launches = job.autocast * case.shape.layers * (4 + (2 + case.shape.gated) * case.shape.experts)
    op = Op("weight casts, copies and sums", "vector", bytes=forward, backward_bytes=backward, in_layers=False)
    return [amended(op, launches=cast_launches, backward_ratio=1)]


def _add_collective_launches(work: Work, case: Case, k: Constants) -> None:
    """Tensor parallelism and FSDP run Python around each collective, in every layer."""
    job = case.job
    each_s = case.shape.layers / job.pp * 1e-6 * k.collective_launch_us * (1 - job.native) * case.factors.host_overhead
    tensor, fsdp = 4 * (job.tp > 1), 1 * case.sharding.shards_weights * (case.shards > 1)
    work.launch_forward_s = work.launch_forward_s + each_s * (tensor + fsdp)
    work.launch_backward_s = work.launch_backward_s + each_s * (tensor * (1 + job.full_recompute) + 2 * fsdp)


def _optimized_params(case: Case) -> Array:
    return case.trained_params / case.job.tp / case.job.pp / where(case.sharding.shards_optimizer, case.shards, 1)


def _add_optimizer(work: Work, case: Case, ceiling: Roof, k: Constants) -> None:
    """A fused step reads each gradient, and reads and writes each weight and state."""
    job = case.job
    params = _optimized_params(case) * (job.optimizer_bytes > 0) * (1 - job.offload_optimizer * job.cpu_step)
    moved = params * (job.grad_bytes + 2 * job.weight_bytes + 2 * job.optimizer_bytes)
    flops = (
        job.muon * NEWTON_SCHULZ_FLOPS * params * minimum(case.shape.hidden, where(job.lora_rank, job.lora_rank, 1e9))
    )
    work.optimizer_compute_s = flops / ceiling.flops_per_s["matmul"]
    work.optimizer_s = moved * where(job.foreach, k.foreach_traffic, 1) / ceiling.bytes_per_s + work.optimizer_compute_s


def _add_offload(work: Work, case: Case, k: Constants) -> None:
    job, fabric, sharding = case.job, case.fabric, case.sharding
    copy_bytes_per_s = (
        COPY_EFFICIENCY * fabric.pcie_bytes_per_s / maximum(1, minimum(fabric.gpus_per_uplink, fabric.gpus_per_node))
    )
    split = job.tp * job.pp
    weights = sum(case.weight_bytes(job.value_bytes)) / split / where(sharding.shards_weights, case.shards, 1)
    grads = case.trained_params * job.value_bytes / split / where(sharding.shards_grads, case.shards, 1)
    each_micro_batch = job.offload_params * 2 * weights + job.offload_optimizer * job.cpu_step * grads
    work.copies_s = each_micro_batch / copy_bytes_per_s

    params = _optimized_params(case)
    on_cpu = params * fabric.gpus_per_node / k.cpu_params_per_s * case.factors.host_overhead  # the CPUs are shared
    on_cpu = on_cpu + params * (4 + job.value_bytes) / copy_bytes_per_s  # fp32 gradients down, weights back
    work.offload_s = job.offload_optimizer * where(
        job.cpu_step, on_cpu, 2 * params * job.optimizer_bytes / copy_bytes_per_s
    )
