"""What one GPU and its host do in a step, before any waiting for links."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.timing.constants import Constants
from gpumodel.core.timing.inputs import StepInputs
from gpumodel.core.timing.roofline import Cost, Roof, cost, roof
from gpumodel.core.workload.op import Op, amended
from gpumodel.core.workload.operators import runs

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
class KernelTimes:
    """Times are an average GPU's; those up to `copies_s` are for one micro-batch."""

    roof: Roof
    forward_s: Array = 0.0
    backward_s: Array = 0.0  # with what checkpointing recomputes
    compute_s: Array = 0.0  # the part of those two that arithmetic limits
    flops: Array = 0.0
    embedding_and_head_s: Array = 0.0  # the part that is outside the layers: mostly the head and the loss
    launch_forward_s: Array = 0.0
    launch_backward_s: Array = 0.0
    copies_s: Array = 0.0  # offloaded weights and gradients crossing PCIe
    optimizer_s: Array = 0.0
    optimizer_compute_s: Array = 0.0
    offload_s: Array = 0.0  # an offloaded optimizer's step
    timed: list[Timed] = dataclasses.field(default_factory=list)


def recomputed(op: Op, inputs: StepInputs, selective_share: Array) -> Array:
    """How much of `op` checkpointing repeats. Selective takes eager attention's scores, else a share of everything."""
    recipe = inputs.recipe
    selective = where(recipe.flash, selective_share, op.makes_scores)
    return op.in_layers * (recipe.full_recompute * op.repeated + recipe.selective * selective)


def kernel_times(inputs: StepInputs, constants: Constants) -> KernelTimes:
    shape, recipe = inputs.shape, inputs.recipe
    ceiling = roof(inputs.device, recipe, constants, inputs.factors)
    kernels = KernelTimes(roof=ceiling)
    launch_s = 1e-6 * where(recipe.native, NATIVE_LAUNCH_US, constants.launch_us) * inputs.factors.host_overhead
    for op in (*inputs.ops, *_weight_ops(inputs)):
        forward, backward = cost(op, ceiling, constants)
        times, repeats = runs(op, shape) / recipe.dims.pp, recomputed(op, inputs, constants.selective_recompute)
        forward_s, backward_s = times * forward.seconds, times * (backward.seconds + repeats * forward.seconds)
        launches_s = times * op.launches * launch_s
        kernels.forward_s = kernels.forward_s + forward_s
        kernels.backward_s = kernels.backward_s + backward_s
        kernels.launch_forward_s = kernels.launch_forward_s + launches_s
        kernels.launch_backward_s = kernels.launch_backward_s + launches_s * (op.backward_ratio + repeats)
        if op.kind != "elementwise":
            kernels.compute_s = kernels.compute_s + times * ((1 + repeats) * forward.compute_s + backward.compute_s)
            kernels.flops = kernels.flops + times * ((1 + repeats) * op.flops + op.backward_flops)
        kernels.timed.append(Timed(op, times, forward, backward, forward_s, backward_s))
    if anywhere(recipe.dims.pp > 1):  # of the model's own operators: traffic over the weights falls on every stage
        kernels.embedding_and_head_s = sum(
            one.forward_s + one.backward_s for one in kernels.timed[: len(inputs.ops)] if not one.op.in_layers
        )
    _add_collective_launches(kernels, inputs, constants)
    _add_optimizer(kernels, inputs, ceiling, constants)
    if anywhere(recipe.offload_optimizer + recipe.offload_params):
        _add_offload(kernels, inputs, constants)
    return kernels


def _weight_ops(inputs: StepInputs) -> list[Op]:
    """Traffic over the weights in every micro-batch: autocast's casts, FSDP's copies, and adding up gradients."""
    recipe, trained = inputs.recipe, inputs.trained_params / inputs.dims.tp
    casts = recipe.autocast * 6 * trained
    gathered = (
        inputs.sharding.shards_weights * (inputs.dims.shards > 1) * (1 - recipe.native)
    )  # copied out of the collective's buffer
    copies = gathered * 2 * sum(inputs.weight_bytes(recipe.value_bytes)) / recipe.dims.tp
    sums = (
        (1 - 1 / recipe.grad_accum)
        * 3
        * recipe.grad_bytes
        * trained
        / where(inputs.sharding.shards_grads, inputs.dims.shards, 1)
    )
    forward = casts + copies
    backward = casts + copies * inputs.sharding.reshard + gathered * 2 * recipe.value_bytes * trained + sums
    if not anywhere(backward > 0):
        return []
    cast_launches = recipe.autocast * inputs.shape.layers * (4 + (2 + inputs.shape.gated) * inputs.shape.experts)
    op = Op("weight casts, copies and sums", "vector", bytes=forward, backward_bytes=backward, in_layers=False)
    return [amended(op, launches=cast_launches, backward_ratio=1)]


def _add_collective_launches(kernels: KernelTimes, inputs: StepInputs, constants: Constants) -> None:
    """Tensor parallelism and FSDP run Python around each collective, in every layer."""
    recipe = inputs.recipe
    each_s = (
        inputs.shape.layers
        / recipe.dims.pp
        * 1e-6
        * constants.collective_launch_us
        * (1 - recipe.native)
        * inputs.factors.host_overhead
    )
    tensor, fsdp = 4 * (recipe.dims.tp > 1), 1 * inputs.sharding.shards_weights * (inputs.dims.shards > 1)
    kernels.launch_forward_s = kernels.launch_forward_s + each_s * (tensor + fsdp)
    kernels.launch_backward_s = kernels.launch_backward_s + each_s * (tensor * (1 + recipe.full_recompute) + 2 * fsdp)


def _optimized_params(inputs: StepInputs) -> Array:
    return (
        inputs.trained_params
        / inputs.dims.model_parallel
        / where(inputs.sharding.shards_optimizer, inputs.dims.shards, 1)
    )


def _add_optimizer(kernels: KernelTimes, inputs: StepInputs, ceiling: Roof, constants: Constants) -> None:
    """A fused step reads each gradient, and reads and writes each weight and state."""
    recipe = inputs.recipe
    params = _optimized_params(inputs) * (recipe.optimizer_bytes > 0) * (1 - recipe.offload_optimizer * recipe.cpu_step)
    moved = params * (recipe.grad_bytes + 2 * recipe.weight_bytes + 2 * recipe.optimizer_bytes)
    flops = (
        recipe.muon
        * NEWTON_SCHULZ_FLOPS
        * params
        * minimum(inputs.shape.hidden, where(recipe.lora_rank, recipe.lora_rank, 1e9))
    )
    kernels.optimizer_compute_s = flops / ceiling.flops_per_s["matmul"]
    kernels.optimizer_s = (
        moved * where(recipe.foreach, constants.foreach_traffic, 1) / ceiling.bytes_per_s + kernels.optimizer_compute_s
    )


def _add_offload(kernels: KernelTimes, inputs: StepInputs, constants: Constants) -> None:
    recipe, fabric, sharding = inputs.recipe, inputs.fabric, inputs.sharding
    copy_bytes_per_s = (
        COPY_EFFICIENCY * fabric.pcie_bytes_per_s / maximum(1, minimum(fabric.gpus_per_uplink, fabric.gpus_per_node))
    )
    split = recipe.dims.model_parallel
    weights = (
        sum(inputs.weight_bytes(recipe.value_bytes)) / split / where(sharding.shards_weights, inputs.dims.shards, 1)
    )
    grads = inputs.trained_params * recipe.value_bytes / split / where(sharding.shards_grads, inputs.dims.shards, 1)
    each_micro_batch = recipe.offload_params * 2 * weights + recipe.offload_optimizer * recipe.cpu_step * grads
    kernels.copies_s = each_micro_batch / copy_bytes_per_s

    params = _optimized_params(inputs)
    on_cpu = (
        params * fabric.gpus_per_node / constants.cpu_params_per_s * inputs.factors.host_overhead
    )  # the CPUs are shared
    on_cpu = on_cpu + params * (4 + recipe.value_bytes) / copy_bytes_per_s  # fp32 gradients down, weights back
    kernels.offload_s = recipe.offload_optimizer * where(
        recipe.cpu_step, on_cpu, 2 * params * recipe.optimizer_bytes / copy_bytes_per_s
    )
