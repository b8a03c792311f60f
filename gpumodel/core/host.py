"""The host's time in a step: launching kernels, starting collectives, and the copies and updates of offloading."""

from __future__ import annotations

import operator
from typing import NamedTuple

from gpumodel.core.constants import Constants
from gpumodel.core.roofline import Timed
from gpumodel.core.state import layer_tensors
from gpumodel.core.step_inputs import StepInputs
from gpumodel.vectorized.arrays import GB, Number, anywhere, maximum, minimum, where

NATIVE_LAUNCH_US = 3.0  # from C++: 1.6-3.6 us in the latency tests of four Linux hosts
LOOPED_LAUNCH_US = 7.0  # of each expert's matmul in PyTorch's grouped_mm, as transformers measured it
# A backward launch costs this share of a forward one. Autograd runs in C++, which on a CPU halves an operator's
# overhead, while the call to the driver takes as long as before
BACKWARD_LAUNCH = 0.58
# Python's work around the kernels, counted in launches. Both were timed on a CPU, beside a layer's own operators
LOOP_LAUNCHES = 150  # in a transformer's micro-batch: the Trainer's loop, fetching data, and code outside the layers
CHECKPOINT_LAUNCHES = 30  # in a layer's forward pass, for a hook on each saved tensor. Backward, it is twice that
# A host that waits for the GPU in every layer cannot queue kernels ahead. The two then work side by side at best, and
# by turns at worst. This share of the GPU's time is added to the host's
WAITED_SHARE = 0.5
COPY_EFFICIENCY = 0.8  # plain copies reach 75-90% of PCIe's rated speed
NATIVE_COPY_OVERLAP = 0.9  # copy engines leave the SMs alone; the first and last layers' copies still show


class Calls(NamedTuple):
    """A figure for each kind of call that the host makes: how many there are in a pass, or the seconds of one."""

    pytorch: Number  # PyTorch's own kernels, launched from Python
    autograd: Number  # the same kernels, launched by autograd from C++
    custom: Number  # kernels with a launcher written in Python, such as Triton's and bitsandbytes'
    looped: Number  # kernels that a loop in C++ launches
    python: Number  # Python's other work, counted in launches
    collectives: Number

    def seconds(self, each_s: Calls) -> Number:
        return sum(map(operator.mul, self, each_s))


def call_seconds(inputs: StepInputs, constants: Constants) -> Calls:
    custom_cuda, seconds = inputs.recipe.custom_cuda, 1e-6 * inputs.factors.host_overhead
    launch_s = seconds * where(custom_cuda, NATIVE_LAUNCH_US, constants.launch_us)
    return Calls(
        pytorch=launch_s,
        autograd=launch_s * where(custom_cuda, 1, BACKWARD_LAUNCH),
        custom=seconds * where(custom_cuda, NATIVE_LAUNCH_US, constants.fused_launch_us),
        looped=minimum(seconds * LOOPED_LAUNCH_US, launch_s),
        python=where(custom_cuda, 0, launch_s),
        collectives=seconds * where(custom_cuda, 0, constants.collective_launch_us),
    )


def calls_of(inputs: StepInputs, timed: list[Timed]) -> tuple[Calls, Calls]:
    """The calls of one micro-batch's forward pass, and of its backward pass with what that recomputes."""
    recipe = inputs.recipe
    forward = recomputed = backward = custom_forward = custom_backward = looped_forward = looped_backward = 0.0
    for op, runs, forwards, again, *_ in timed:
        launches = runs * op.launches
        each_forward, each_backward = launches * op.launch_cost, launches * op.backward_ratio
        custom = op.from_python or (op.kind == "elementwise" and recipe.fused)
        if anywhere(custom):
            custom_forward = custom_forward + custom * forwards * each_forward
            custom_backward = custom_backward + custom * (again * each_forward + each_backward)
            each_forward, each_backward = (1 - custom) * each_forward, (1 - custom) * each_backward
        elif anywhere(op.looped):
            looped_forward = looped_forward + op.looped * forwards * each_forward
            looped_backward = looped_backward + op.looped * (again * each_forward + each_backward)
            each_forward, each_backward = (1 - op.looped) * each_forward, (1 - op.looped) * each_backward
        forward, recomputed = forward + forwards * each_forward, recomputed + again * each_forward
        backward = backward + each_backward

    # torch.utils.checkpoint needs those hooks to stop early. Reentrant checkpointing and compiled code have none
    hooked = where(recipe.compiled, 0, recipe.full_recompute * recipe.stops_early)
    hooks = hooked * CHECKPOINT_LAUNCHES * inputs.shape.layers / inputs.dims.pp
    loop = LOOP_LAUNCHES if inputs.shape.kind == "transformer" else 0  # every stage of a pipeline runs its own loop
    collectives = _collective_calls(inputs)
    return (
        Calls(forward, 0, custom_forward, looped_forward, loop + hooks, collectives[0]),
        Calls(recomputed, backward, custom_backward, looped_backward, 2 * hooks, collectives[1]),
    )


def _collective_calls(inputs: StepInputs) -> tuple[Number, Number]:
    """The collectives that Python starts in each of the two passes. DDP's are started from C++."""
    shape, recipe, sharding, dims = inputs.shape, inputs.recipe, inputs.sharding, inputs.dims
    gathers = where(sharding.gathers_each_matrix, layer_tensors(shape, recipe) + shape.layer_norms, 1)
    gathers = where(sharding.shards_weights & (dims.shards > 1), gathers, 0)
    activations: Number = where(dims.tp > 1, 4, 0)  # each of two all-reduces is a gather and a scatter
    if anywhere(dims.cp * dims.ep > 1):
        # Linear attention takes two all-to-alls, or gathers its states and the last tokens for its convolution
        context = (1 - shape.linear_share) * where(recipe.ulysses, 4, dims.cp - 1) + shape.linear_share * 2
        activations = activations + where(dims.cp > 1, context, 0)
        activations = activations + where(dims.ep > 1, 3 * shape.routed_share, 0)
    backward = (1 + recipe.full_recompute) * activations + 2 * gathers  # FSDP gathers again, and scatters
    if anywhere(dims.cp > 1):  # a ring also passes on the gradients of its keys and values
        backward = backward + where(recipe.ulysses, 0, (dims.cp > 1) * dims.cp * (1 - shape.linear_share))
    layers, handovers = shape.layers / dims.pp, where(dims.pp > 1, 2 * dims.virtual_stages, 0)
    return layers * (activations + gathers) + handovers, layers * backward + handovers


def waited_share(timed: list[Timed]) -> Number:
    """The share of the GPU's time during which the host launches nothing, since it waits for a result."""
    share = 0.0
    for one in timed:
        if anywhere(one.op.waits):
            share = maximum(share, WAITED_SHARE * one.op.waits * (one.op.count > 0))
    return share


def copy_bytes_per_s(inputs: StepInputs, constants: Constants) -> Number:
    """One GPU's copies to and from host memory, while all GPUs of its node make theirs."""
    fabric = inputs.fabric
    sharing = maximum(1, minimum(fabric.gpus_per_uplink, fabric.gpus_per_node))
    host_bytes_per_s = constants.host_copy_gb_s * GB / fabric.gpus_per_node
    return minimum(COPY_EFFICIENCY * fabric.pcie_bytes_per_s / sharing, host_bytes_per_s)


def offload_times(inputs: StepInputs, constants: Constants) -> tuple[Number, Number]:
    """The time of offloading's copies in each micro-batch, and of its optimizer step."""
    recipe = inputs.recipe
    if not anywhere(recipe.offload_optimizer + recipe.offload_params + recipe.offload_checkpoints):
        return 0.0, 0.0
    offload, bytes_per_s = inputs.workload.offload, copy_bytes_per_s(inputs, constants)
    # Checkpoints are copied to the host in the forward pass, and back in the backward pass
    checkpoints = where(recipe.offload_checkpoints, 2 * inputs.stage_layers * inputs.workload.checkpoint_bytes, 0)
    copies_s = (offload.micro_batch_bytes + checkpoints) / bytes_per_s
    node_params = offload.cpu_params * inputs.fabric.gpus_per_node  # a node's GPUs share its CPUs
    cpu_s = node_params / constants.cpu_params_per_s * inputs.factors.host_overhead
    return copies_s, cpu_s + offload.step_bytes / bytes_per_s
