"""The timeline of a step: how much communication overlaps with compute, and how long a pipeline idles."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core.kernels import KernelTimes
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.strategies import Communication
from gpumodel.vectorized.arrays import Number, anywhere, ceil, maximum, minimum, where


class Schedule(NamedTuple):
    forward_s: Number  # one micro-batch's forward pass, including its launches and the activations that it sends
    backward_s: Number
    gather_wait_s: Number  # how long each forward pass waits for weights
    backward_wait_s: Number  # how long each backward pass but the last waits
    last_wait_s: Number  # how long the last backward pass waits
    busy_s: Number  # all passes, those waits and the optimizer
    bubble_s: Number
    step_s: Number


def exposed_s(transfer_s: Number, pass_s: Number, overlap: Number, hideable: Number = 1.0) -> Number:
    """The part of a transfer that overlapping with a pass does not hide. The two slow each other, so some remains."""
    if not anywhere(transfer_s):
        return 0.0
    return transfer_s - overlap * minimum(hideable * transfer_s, pass_s)


def _pass_s(kernels_s: Number, sending_s: Number, launches_s: Number) -> Number:
    """The CPU queues kernels ahead of the GPU, so a pass takes as long as the slower of the two, not their sum."""
    return maximum(kernels_s + sending_s, launches_s)


def ring_hidden_s(
    inputs: StepInputs, kernels: KernelTimes, comm: Communication, gpu_scale: Number = 1.0, comm_scale: Number = 1.0
) -> tuple[Number, Number]:
    """The time that each pass hides of ring attention's sends. Computing a block overlaps with receiving the next."""
    if not anywhere(comm.ring_overlap):
        return 0.0, 0.0
    attention = [one for one in kernels.timed if one.op.kind == "attention"]
    share = gpu_scale * (1 - 1 / inputs.dims.cp)
    forward_s = minimum(comm_scale * comm.ring_forward_s, share * sum(one.forward_s for one in attention))
    backward_s = minimum(comm_scale * comm.ring_backward_s, share * sum(one.backward_s for one in attention))
    return comm.ring_overlap * forward_s, comm.ring_overlap * backward_s


def schedule_of(
    inputs: StepInputs, kernels: KernelTimes, comm: Communication, gpu_scale: Number = 1.0, comm_scale: Number = 1.0
) -> Schedule:
    """The step, with GPU and host times scaled by `gpu_scale`, and communication times by `comm_scale`."""
    recipe, count = inputs.recipe, inputs.recipe.grad_accum

    def sending_s(seconds: Number) -> Number:
        """Nothing takes a plain 0, which keeps a sweep's arrays small."""
        return comm_scale * seconds if anywhere(comm_scale) and anywhere(seconds) else 0.0

    forward_sending_s, backward_sending_s = sending_s(comm.forward.seconds), sending_s(comm.backward.seconds)
    forward_hidden_s, backward_hidden_s = ring_hidden_s(inputs, kernels, comm, gpu_scale, comm_scale)
    forward_waits_s, backward_waits_s = forward_sending_s - forward_hidden_s, backward_sending_s - backward_hidden_s
    forward_s = _pass_s(gpu_scale * kernels.forward_s, forward_waits_s, gpu_scale * kernels.launch_forward_s)
    backward_s = _pass_s(gpu_scale * kernels.backward_s, backward_waits_s, gpu_scale * kernels.launch_backward_s)
    passes_s = forward_s + backward_s

    # Sending weights and gradients overlaps with a pass, except while that pass is itself sending activations
    gather_s, regather_s, reduce_s = map(sending_s, (comm.gather.seconds, comm.regather.seconds, comm.reduce.seconds))
    gather_wait_s = exposed_s(gather_s, forward_s - forward_sending_s, comm.overlap, comm.hideable)
    computing_s = backward_s - backward_sending_s
    last_wait_s = backward_wait_s = exposed_s(regather_s + reduce_s, computing_s, comm.overlap, comm.hideable)
    once_a_step = comm.reductions < count
    if anywhere(once_a_step):  # with no_sync, gradients are sent only during the last backward pass
        regather_wait_s = exposed_s(regather_s, computing_s, comm.overlap, comm.hideable)
        backward_wait_s = where(once_a_step, regather_wait_s, last_wait_s)

    optimizer_s = gpu_scale * (kernels.optimizer_s + kernels.offload_s)
    updates_s = sending_s(comm.update.seconds + comm.exchange.seconds)
    busy_s = (count * passes_s + optimizer_s + updates_s) + count * gather_wait_s + last_wait_s
    if anywhere(count > 1):
        busy_s = busy_s + (count - 1) * backward_wait_s
    if anywhere(kernels.copies_s):  # offload copies use the same PCIe lanes, so they hide only while those are idle
        lanes_idle_s = busy_s - optimizer_s - sending_s(comm.total(count).seconds)
        busy_s = busy_s + exposed_s(count * kernels.copies_s, lanes_idle_s, kernels.copy_overlap)

    step_s, bubble_s = busy_s, 0.0
    if anywhere(recipe.dims.pp > 1):
        kernels_s, launches_s = _fullest_stage_s(inputs, kernels)
        fullest_s = _pass_s(gpu_scale * kernels_s, forward_waits_s + backward_waits_s, gpu_scale * launches_s)
        bubble_s = _bubble_s(inputs, passes_s, fullest_s)
        step_s = busy_s + bubble_s
    if anywhere(recipe.loader_s):
        step_s = maximum(step_s, recipe.loader_s)
    return Schedule(forward_s, backward_s, gather_wait_s, backward_wait_s, last_wait_s, busy_s, bubble_s, step_s)


def _bubble_s(inputs: StepInputs, average_s: Number, fullest_s: Number) -> Number:
    """How long an average pipeline stage idles, given its time for a micro-batch and the fullest stage's."""
    recipe, stages = inputs.recipe, inputs.dims.pp
    others_s = (stages - 1) * average_s  # the first micro-batch has to pass through all other stages
    if anywhere(inputs.dims.virtual_stages > 1):
        # Interleaved, v virtual stages cut that to 1/v. Too few micro-batches leave a gap in each round
        gaps_s, rounds = maximum(0, stages - recipe.grad_accum) * average_s, inputs.dims.virtual_stages
        others_s = (others_s + (rounds - 1) * gaps_s) / rounds
    behind_s = where(stages > 1, maximum(0.0, fullest_s - average_s), 0.0)  # later micro-batches wait for the fullest
    return others_s + (recipe.grad_accum - 1) * where(recipe.sequential, others_s, behind_s)


def _fullest_stage_s(inputs: StepInputs, kernels: KernelTimes) -> tuple[Number, Number]:
    """The slowest stage's kernel and launch times per micro-batch. The stage with the head gets fewer layers."""
    stages, layers = inputs.dims.pp, inputs.shape.layers
    layer_s = stages * (kernels.forward_s + kernels.backward_s - kernels.embedding_and_head_s) / layers
    head = stages * kernels.embedding_and_head_s / layer_s  # the head takes as long as this many layers

    def fullest(last: Number) -> Number:
        """The slowest stage's load in layers, if the last stage has `last` layers and the others share the rest."""
        return maximum(last + head, ceil((layers - last) / maximum(1, stages - 1)))

    even = maximum(0, (layers + head) / stages - head) // 1
    launches_s = stages * (kernels.launch_forward_s + kernels.launch_backward_s)
    return minimum(fullest(even), fullest(even + 1)) * layer_s, launches_s * inputs.stage_layers / layers
