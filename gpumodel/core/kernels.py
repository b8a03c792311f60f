"""The compute time of a step: one GPU's kernels and its host's launches, without any waiting for communication."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.arrays import GB, Number, anywhere, maximum, minimum, where
from gpumodel.core.constants import Constants
from gpumodel.core.op import Op
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import Cost, Roof, cost, roof
from gpumodel.core.state import layer_tensors
from gpumodel.core.step_inputs import StepInputs

NATIVE_LAUNCH_US = 3.0  # from C++: 1.6-3.6 us in the latency tests of four Linux hosts
LOOPED_LAUNCH_US = 7.0  # of each expert's matmul in PyTorch's grouped_mm, as transformers measured it
# Autograd runs in C++. On a CPU, a traced layer's operators take half as long backward as forward, and the call to the
# driver is the same in both
BACKWARD_LAUNCH = 0.58
# A host that waits for the GPU in every layer cannot queue kernels ahead. The two then work side by side at best, and
# by turns at worst. This share of the GPU's time is added to the host's
WAITED_SHARE = 0.5
COPY_EFFICIENCY = 0.8  # plain copies reach 75-90% of PCIe's rated speed
NATIVE_COPY_OVERLAP = 0.9  # copy engines leave the SMs alone; the first and last layers' copies still show


class Timed(NamedTuple):
    """One operator's times, on one GPU and in one micro-batch."""

    op: Op
    runs: Number
    forward: Cost  # of one run
    backward: Cost
    forward_s: Number  # of all its runs
    backward_s: Number  # with what checkpointing recomputes


@dataclasses.dataclass
class KernelTimes:
    """The times of an average GPU."""

    roof: Roof
    timed: list[Timed]
    # In one micro-batch
    forward_s: Number
    backward_s: Number
    compute_s: Number  # the part of those two that arithmetic limits
    flops: Number
    embedding_and_head_s: Number  # the part that a pipeline cannot spread over its stages
    launch_forward_s: Number  # the host's time to launch the kernels
    launch_backward_s: Number
    copies_s: Number  # offloaded tensors crossing PCIe
    copy_overlap: Number  # the share of those copies that hides behind the passes
    # Once per step
    optimizer_s: Number
    optimizer_compute_s: Number
    offload_s: Number  # an offloaded optimizer's step


def recomputed(ops: list[Op], recipe: Recipe, selective_share: Number) -> list[Number]:
    """How much of each operator checkpointing runs again.

    Selective checkpointing recomputes eager attention's scores. With fused attention, code bases differ in what they
    pick, so the model recomputes a fitted share of every operator.
    """
    if not anywhere(recipe.full_recompute) and not anywhere(recipe.selective):
        return [0] * len(ops)
    of_scores, of_others = (where(recipe.selective, where(recipe.flash, selective_share, own), 0) for own in (1, 0))
    return [
        where(recipe.full_recompute, op.repeated, of_scores if op.makes_scores else of_others) if op.in_layers else 0
        for op in ops
    ]


def kernel_times(inputs: StepInputs, constants: Constants) -> KernelTimes:
    recipe, workload, stages = inputs.recipe, inputs.workload, inputs.dims.pp
    rates, ops = roof(inputs.device, recipe, constants, inputs.factors), workload.ops + workload.weight_traffic
    launch_s, elementwise_launch_s = _launch_s(inputs, constants)
    launch_forward_s, launch_backward_s = _collective_launches_s(inputs, constants)
    layers, passes = inputs.shape.layers / stages, recipe.forward_passes
    looped_s = minimum(1e-6 * LOOPED_LAUNCH_US * inputs.factors.host_overhead, launch_s[0])
    timed: list[Timed] = []
    forward_s = backward_s = compute_s = flops = outside_s = waits = 0.0
    for op, again in zip(ops, recomputed(ops, recipe, constants.selective_recompute), strict=True):
        forward, backward = cost(op, rates, constants)
        runs = op.count * layers if op.in_layers else op.count / stages
        forwards = 1 if op.part == "adapters" else passes  # DPO's reference is the model without its adapters
        own_forward_s = runs * forwards * forward.seconds
        own_backward_s = runs * (backward.seconds + again * forward.seconds)
        forward_s, backward_s = forward_s + own_forward_s, backward_s + own_backward_s
        if op.kind != "elementwise":
            compute_s = compute_s + runs * ((forwards + again) * forward.compute_s + backward.compute_s)
            flops = flops + runs * ((forwards + again) * op.flops + op.backward_flops)
        each_s, each_backward_s = elementwise_launch_s if op.kind == "elementwise" else launch_s
        if anywhere(op.looped):
            each_s, each_backward_s = (where(op.looped, looped_s, usual) for usual in (each_s, each_backward_s))
        launches = runs * op.launches
        launches_s = launches * op.launch_cost * each_s
        launch_forward_s = launch_forward_s + launches_s * forwards
        launch_backward_s = launch_backward_s + launches * op.backward_ratio * each_backward_s + launches_s * again
        if anywhere(op.waits):
            waits = maximum(waits, op.waits * (op.count > 0))
        timed.append(Timed(op, runs, forward, backward, own_forward_s, own_backward_s))
    if anywhere(waits):
        launch_forward_s = launch_forward_s + waits * WAITED_SHARE * forward_s
        launch_backward_s = launch_backward_s + waits * WAITED_SHARE * backward_s
    if anywhere(stages > 1):  # traffic over the weights is left out, since it falls on every stage
        outside_s = sum(one.forward_s + one.backward_s for one in timed[: len(workload.ops)] if not one.op.in_layers)

    optimizer_compute_s = workload.optimizer.flops / rates.flops_per_s["matmul"]
    copies_s, offload_s = _offload_s(inputs, constants)
    return KernelTimes(
        roof=rates,
        timed=timed,
        forward_s=forward_s,
        backward_s=backward_s,
        compute_s=compute_s,
        flops=flops,
        embedding_and_head_s=outside_s,
        launch_forward_s=launch_forward_s,
        launch_backward_s=launch_backward_s,
        copies_s=copies_s,
        copy_overlap=where(recipe.native, NATIVE_COPY_OVERLAP, constants.copy_overlap),
        optimizer_s=workload.optimizer.bytes / rates.bytes_per_s + optimizer_compute_s,
        optimizer_compute_s=optimizer_compute_s,
        offload_s=offload_s,
    )


def _launch_s(inputs: StepInputs, constants: Constants) -> tuple[tuple[Number, Number], tuple[Number, Number]]:
    """The host's time to launch a matmul, and an elementwise kernel, in each of the two passes.

    Autograd launches PyTorch's own kernels from C++. Fused ones go through a slow launcher in Python, in both passes.
    """
    recipe, seconds = inputs.recipe, 1e-6 * inputs.factors.host_overhead
    forward_s = seconds * where(recipe.native, NATIVE_LAUNCH_US, constants.launch_us)
    backward_s = forward_s * where(recipe.native, 1, BACKWARD_LAUNCH)
    fused_s = seconds * where(recipe.native, NATIVE_LAUNCH_US, constants.fused_launch_us)
    return (forward_s, backward_s), (where(recipe.fused, fused_s, forward_s), where(recipe.fused, fused_s, backward_s))


def _collective_launches_s(inputs: StepInputs, constants: Constants) -> tuple[Number, Number]:
    """Tensor parallelism and FSDP run Python around each collective. This is its time in each of the two passes."""
    shape, recipe, sharding, dims = inputs.shape, inputs.recipe, inputs.sharding, inputs.dims
    tensor = where(dims.tp > 1, 4, 0)  # before and after both the attention and the MLP
    gathers = where(sharding.gathers_each_matrix, layer_tensors(shape, recipe) + shape.layer_norms, 1)
    gathers = where(sharding.shards_weights & (dims.shards > 1), gathers, 0)
    backward = where(recipe.full_recompute, 2 * tensor, tensor) + 2 * gathers  # FSDP gathers again, and scatters
    each_s = where(recipe.native, 0, 1e-6 * constants.collective_launch_us) * inputs.factors.host_overhead
    layers = shape.layers / dims.pp
    return each_s * (layers * (tensor + gathers)), each_s * (layers * backward)


def _offload_s(inputs: StepInputs, constants: Constants) -> tuple[Number, Number]:
    """The time of offloading's copies in each micro-batch, and of its optimizer step."""
    recipe, fabric = inputs.recipe, inputs.fabric
    if not anywhere(recipe.offload_optimizer + recipe.offload_params + recipe.offload_checkpoints):
        return 0.0, 0.0
    sharing = maximum(1, minimum(fabric.gpus_per_uplink, fabric.gpus_per_node))
    host_bytes_per_s = constants.host_copy_gb_s * GB / fabric.gpus_per_node
    bytes_per_s = minimum(COPY_EFFICIENCY * fabric.pcie_bytes_per_s / sharing, host_bytes_per_s)
    offload = inputs.workload.offload
    # Checkpoints are copied to the host in the forward pass, and back in the backward pass
    checkpoints = where(recipe.offload_checkpoints, 2 * inputs.stage_layers * inputs.workload.checkpoint_bytes, 0)
    copies_s = (offload.micro_batch_bytes + checkpoints) / bytes_per_s
    node_params = offload.cpu_params * fabric.gpus_per_node  # a node's GPUs share its CPUs
    cpu_s = node_params / constants.cpu_params_per_s * inputs.factors.host_overhead
    return copies_s, cpu_s + offload.step_bytes / bytes_per_s
