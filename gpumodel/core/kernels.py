"""What one GPU and its host do in a step, before any waiting for links."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.arrays import GB, Array, anywhere, maximum, minimum, where
from gpumodel.core.constants import Constants
from gpumodel.core.op import Op, amended
from gpumodel.core.operators import runs
from gpumodel.core.powersgd import HOOK_TENSORS
from gpumodel.core.roofline import Cost, Roof, cost, roof
from gpumodel.core.shape import Shape
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.traffic import BUCKET_COPIES, CAST, CLIPPING, FOREACH_ADAM, FP32, FUSED_ADAM, MAP, PAIR

NATIVE_LAUNCH_US = 3.0  # from C++: 1.6-3.6 us in the latency tests of four Linux hosts
COPY_EFFICIENCY = 0.8  # plain copies reach 75-90% of the PCIe wire
NATIVE_COPY_OVERLAP = 0.9  # copy engines leave the SMs alone; the first and last layers' copies still show
# Muon, for each weight and unit of width: five rounds of X.X', its square (about half the work), and that times X
NEWTON_SCHULZ_FLOPS = 5 * (2 + 1 + 2)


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
    copy_overlap: Array = 0.0  # the share of them that hides behind the passes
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
    shape, recipe, stages = inputs.shape, inputs.recipe, inputs.dims.pp
    times = KernelTimes(roof(inputs.device, recipe, constants, inputs.factors))
    own_us = where(recipe.native, NATIVE_LAUNCH_US, constants.launch_us)
    elementwise_us = where(recipe.fused * (1 - recipe.native), constants.fused_launch_us, own_us)
    launch_s, elementwise_launch_s = (1e-6 * us * inputs.factors.host_overhead for us in (own_us, elementwise_us))
    for op in (*inputs.ops, *_weight_ops(inputs)):
        forward, backward = cost(op, times.roof, constants)
        count, repeats = runs(op, shape) / stages, recomputed(op, inputs, constants.selective_recompute)
        forwards = 1 + recipe.dpo * op.in_reference
        forward_s = count * forwards * forward.seconds
        backward_s = count * (backward.seconds + repeats * forward.seconds)
        launches_s = count * op.launches * (elementwise_launch_s if op.kind == "elementwise" else launch_s)
        times.forward_s = times.forward_s + forward_s
        times.backward_s = times.backward_s + backward_s
        times.launch_forward_s = times.launch_forward_s + launches_s * forwards
        times.launch_backward_s = times.launch_backward_s + launches_s * (op.backward_ratio + repeats)
        if op.kind != "elementwise":
            times.compute_s = times.compute_s + count * ((forwards + repeats) * forward.compute_s + backward.compute_s)
            times.flops = times.flops + count * ((forwards + repeats) * op.flops + op.backward_flops)
        times.timed.append(Timed(op, count, forward, backward, forward_s, backward_s))
    if anywhere(stages > 1):  # of the model's own operators: traffic over the weights falls on every stage
        outside = (one for one in times.timed[: len(inputs.ops)] if not one.op.in_layers)
        times.embedding_and_head_s = sum(one.forward_s + one.backward_s for one in outside)
    _add_collective_launches(times, inputs, constants)
    _add_optimizer(times, inputs)
    if anywhere(recipe.offload_optimizer + recipe.offload_params + recipe.offload_checkpoints):
        _add_offload(times, inputs, constants)
    return times


def _weight_ops(inputs: StepInputs) -> list[Op]:
    """Traffic over the weights in every micro-batch: autocast's casts, FSDP's copies, and adding up gradients."""
    shape, recipe, sharding, dims = inputs.shape, inputs.recipe, inputs.sharding, inputs.dims
    trained = inputs.trained_params / dims.tp
    casts = recipe.autocast * CAST * trained
    # FSDP reads and writes what goes through a collective's buffer: weights out of it, and gradients into it
    copied = MAP.tensors * sharding.shards_weights * (dims.shards > 1) * (1 - recipe.native)
    copies = copied * sum(inputs.weight_bytes(recipe.value_bytes)) / dims.tp
    # Each micro-batch but the first reads two gradients and writes their sum
    grads = recipe.grad_bytes * trained / where(sharding.shards_grads, dims.shards, 1)
    sums = (1 - 1 / recipe.grad_accum) * PAIR.tensors * grads
    backward = casts + copies * sharding.reshard + copied * recipe.value_bytes * trained + sums
    if not anywhere(backward > 0):
        return []
    op = Op("weight casts, copies and sums", "vector", bytes=casts + copies, backward_bytes=backward, in_layers=False)
    return [amended(op, launches=recipe.autocast * shape.layers * _layer_matrices(shape), backward_ratio=1)]


def _layer_matrices(shape: Shape) -> Array:
    return 4 + (2 + shape.gated) * shape.experts  # q, k, v, the output, and each MLP's


def _add_collective_launches(times: KernelTimes, inputs: StepInputs, constants: Constants) -> None:
    """Tensor parallelism and FSDP run Python around each collective, in every layer."""
    recipe, dims = inputs.recipe, inputs.dims
    each_s = 1e-6 * constants.collective_launch_us * (1 - recipe.native) * inputs.factors.host_overhead
    layers_s = each_s * inputs.shape.layers / dims.pp
    tensor = 4 * (dims.tp > 1)  # before and after both the attention and the MLP
    units = where(inputs.sharding.gathers_each_matrix, _layer_matrices(inputs.shape), 1)
    fsdp = units * inputs.sharding.shards_weights * (dims.shards > 1)  # a gather; backward, a scatter too
    times.launch_forward_s = times.launch_forward_s + layers_s * (tensor + fsdp)
    times.launch_backward_s = times.launch_backward_s + layers_s * (tensor * (1 + recipe.full_recompute) + 2 * fsdp)


def _optimized_params(inputs: StepInputs) -> Array:
    dims = inputs.dims
    return inputs.trained_params / dims.model_parallel / where(inputs.sharding.shards_optimizer, dims.shards, 1)


def _add_optimizer(times: KernelTimes, inputs: StepInputs) -> None:
    """A fused step reads each gradient, and reads and writes each weight and state."""
    recipe, own = inputs.recipe, _optimized_params(inputs)
    params = own * recipe.steps * (1 - recipe.offload_optimizer * recipe.cpu_step)
    moved = params * (recipe.grad_bytes + 2 * recipe.weight_bytes + 2 * recipe.optimizer_bytes)
    moved = moved * where(recipe.foreach, FOREACH_ADAM.tensors / FUSED_ADAM.tensors, 1)
    copies = inputs.sharding.copies_grads * (inputs.dims.replicas > 1) * BUCKET_COPIES.tensors
    moved = moved + params * (recipe.grad_bytes * (CLIPPING.tensors + copies) + recipe.widens_grads * CAST)
    if anywhere(inputs.sharding.powersgd_rank):
        compresses = (inputs.sharding.powersgd_rank > 0) * (inputs.dims.replicas > 1)
        moved = moved + compresses * own * recipe.grad_bytes * (HOOK_TENSORS.forward + HOOK_TENSORS.backward)
    side = where(recipe.lora_rank, minimum(recipe.lora_rank, inputs.shape.hidden), inputs.shape.hidden)
    times.optimizer_compute_s = recipe.muon * NEWTON_SCHULZ_FLOPS * params * side / times.roof.flops_per_s["matmul"]
    times.optimizer_s = moved / times.roof.bytes_per_s + times.optimizer_compute_s


def _add_offload(times: KernelTimes, inputs: StepInputs, constants: Constants) -> None:
    recipe, fabric, sharding, dims = inputs.recipe, inputs.fabric, inputs.sharding, inputs.dims
    sharing = maximum(1, minimum(fabric.gpus_per_uplink, fabric.gpus_per_node))
    host_bytes_per_s = constants.host_copy_gb_s * GB / fabric.gpus_per_node
    copy_bytes_per_s = minimum(COPY_EFFICIENCY * fabric.pcie_bytes_per_s / sharing, host_bytes_per_s)
    times.copy_overlap = where(recipe.native, NATIVE_COPY_OVERLAP, constants.copy_overlap)
    weights = sum(inputs.weight_bytes(recipe.value_bytes)) / where(sharding.shards_weights, dims.shards, 1)
    grads = inputs.trained_params * recipe.value_bytes / where(sharding.shards_grads, dims.shards, 1)
    grads = grads * (1 - inputs.holds_whole_grads) * (2 - 1 / recipe.grad_accum)
    # Weights come up for each pass. Gradients go down, after their sum so far has come up. Checkpoints go both ways
    state = recipe.offload_params * 2 * weights + recipe.offload_optimizer * recipe.cpu_step * grads
    checkpoints = recipe.offload_checkpoints * 2 * inputs.stage_layers * inputs.checkpoint_bytes
    times.copies_s = (state / dims.model_parallel + checkpoints) / copy_bytes_per_s

    params = _optimized_params(inputs)
    node_params = params * fabric.gpus_per_node  # the CPUs are shared
    on_cpu_s = node_params / constants.cpu_params_per_s * inputs.factors.host_overhead
    on_cpu_s = on_cpu_s + params * (FP32 + recipe.value_bytes) / copy_bytes_per_s  # gradients down, weights back
    streamed_s = 2 * params * recipe.optimizer_bytes / copy_bytes_per_s  # the state comes up, and goes down again
    returned_s = recipe.offload_params * params * recipe.value_bytes / copy_bytes_per_s  # what the GPU has updated
    times.offload_s = where(recipe.offload_optimizer, where(recipe.cpu_step, on_cpu_s, streamed_s), returned_s)
