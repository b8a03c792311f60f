"""The compute time of a step: one GPU's kernels and its host's launches, without any waiting for communication."""

from __future__ import annotations

import dataclasses

from gpumodel.core import host
from gpumodel.core.constants import Constants
from gpumodel.core.op import Op
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import Roof, Timed, cost, roof
from gpumodel.core.step_inputs import StepInputs
from gpumodel.vectorized.arrays import Number, anywhere, where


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
    layers, passes = inputs.shape.layers / stages, recipe.forward_passes
    timed: list[Timed] = []
    forward_s = backward_s = compute_s = flops = outside_s = 0.0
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
        timed.append(Timed(op, runs, forwards, again, forward, backward, own_forward_s, own_backward_s))
    if anywhere(stages > 1):  # weight casts and gradient sums happen on every stage, so they are not the head's time
        outside_s = sum(one.forward_s + one.backward_s for one in timed[: len(workload.ops)] if not one.op.in_layers)

    optimizer_compute_s = workload.optimizer.flops / rates.flops_per_s["matmul"]
    (forward_calls, backward_calls), each_s = host.calls_of(inputs, timed), host.call_seconds(inputs, constants)
    launch_forward_s, launch_backward_s = forward_calls.seconds(each_s), backward_calls.seconds(each_s)
    if anywhere(waited := host.waited_share(timed)):
        launch_forward_s = launch_forward_s + waited * forward_s
        launch_backward_s = launch_backward_s + waited * backward_s
    copies_s, offload_s = host.offload_times(inputs, constants)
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
        copy_overlap=where(recipe.custom_cuda, host.NATIVE_COPY_OVERLAP, constants.copy_overlap),
        optimizer_s=workload.optimizer.bytes / rates.bytes_per_s + optimizer_compute_s,
        optimizer_compute_s=optimizer_compute_s,
        offload_s=offload_s,
    )
