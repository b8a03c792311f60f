"""How a step unfolds: what runs at the same time, and what waits."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core.arrays import Number, anywhere, ceil, maximum, minimum, where
from gpumodel.core.kernels import KernelTimes
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.strategies import Communication


class Schedule(NamedTuple):
    forward_s: Number  # of one micro-batch, with its launches and the activations that it sends
    backward_s: Number
    gather_wait_s: Number  # how long each forward pass waits for weights
    backward_wait_s: Number  # how long each backward pass but the last waits
    last_wait_s: Number
    busy_s: Number  # all passes, those waits and the optimizer
    bubble_s: Number
    step_s: Number


def exposed_s(transfer_s: Number, pass_s: Number, overlap: Number, hideable: Number = 1.0) -> Number:
    """What is left of a transfer that runs beside a pass. Overlap is never perfect, since the two slow each other."""
    if not anywhere(transfer_s):
        return 0.0
    return transfer_s - overlap * minimum(hideable * transfer_s, pass_s)


def _pass_s(kernels_s: Number, sending_s: Number, launches_s: Number) -> Number:
    """The host queues kernels ahead of the GPU, so its time does not add: the slower of the two sets the pace."""
    return maximum(kernels_s + sending_s, launches_s)


def ring_hidden_s(
    inputs: StepInputs, kernels: KernelTimes, sent: Communication, gpu: Number = 1.0, link: Number = 1.0
) -> tuple[Number, Number]:
    """How much of a ring's transfers each pass hides. The next block travels beside every block but the last."""
    if not anywhere(sent.ring_overlap):
        return 0.0, 0.0
    attention, share = [one for one in kernels.timed if one.op.kind == "attention"], gpu * (1 - 1 / inputs.dims.cp)
    forward_s = minimum(link * sent.ring_forward_s, share * sum(one.forward_s for one in attention))
    backward_s = minimum(link * sent.ring_backward_s, share * sum(one.backward_s for one in attention))
    return sent.ring_overlap * forward_s, sent.ring_overlap * backward_s


def schedule_of(
    inputs: StepInputs, kernels: KernelTimes, sent: Communication, gpu: Number = 1.0, link: Number = 1.0
) -> Schedule:
    """The step, with GPU and host times scaled by `gpu`, and communication times by `link`."""
    recipe, count = inputs.recipe, inputs.recipe.grad_accum

    def sending_s(seconds: Number) -> Number:
        return link * seconds if anywhere(link) and anywhere(seconds) else 0.0  # a plain 0 keeps a sweep's arrays small

    forward_sending_s, backward_sending_s = sending_s(sent.forward.seconds), sending_s(sent.backward.seconds)
    forward_hidden_s, backward_hidden_s = ring_hidden_s(inputs, kernels, sent, gpu, link)
    forward_waits_s, backward_waits_s = forward_sending_s - forward_hidden_s, backward_sending_s - backward_hidden_s
    forward_s = _pass_s(gpu * kernels.forward_s, forward_waits_s, gpu * kernels.launch_forward_s)
    backward_s = _pass_s(gpu * kernels.backward_s, backward_waits_s, gpu * kernels.launch_backward_s)
    passes_s = forward_s + backward_s

    # Weights and gradients hide behind a pass, but not behind the part of it that is itself sending activations
    gather_s, regather_s, reduce_s = map(sending_s, (sent.gather.seconds, sent.regather.seconds, sent.reduce.seconds))
    gather_wait_s = exposed_s(gather_s, forward_s - forward_sending_s, sent.overlap, sent.hideable)
    computing_s = backward_s - backward_sending_s
    last_wait_s = backward_wait_s = exposed_s(regather_s + reduce_s, computing_s, sent.overlap, sent.hideable)
    once_a_step = sent.reductions < count
    if anywhere(once_a_step):  # only the last backward pass has gradients to send, and to hide them
        regather_wait_s = exposed_s(regather_s, computing_s, sent.overlap, sent.hideable)
        backward_wait_s = where(once_a_step, regather_wait_s, last_wait_s)

    optimizer_s = gpu * (kernels.optimizer_s + kernels.offload_s)
    updates_s = sending_s(sent.update.seconds + sent.exchange.seconds)
    busy_s = (count * passes_s + optimizer_s + updates_s) + count * gather_wait_s + last_wait_s
    if anywhere(count > 1):
        busy_s = busy_s + (count - 1) * backward_wait_s
    if anywhere(kernels.copies_s):  # offloading shares the PCIe lanes, so it hides only where no transfer already does
        lanes_idle_s = busy_s - optimizer_s - sending_s(sent.total(count).seconds)
        busy_s = busy_s + exposed_s(count * kernels.copies_s, lanes_idle_s, kernels.copy_overlap)

    step_s, bubble_s = busy_s, 0.0
    if anywhere(recipe.dims.pp > 1):
        kernels_s, launches_s = _fullest_stage_s(inputs, kernels)
        fullest_s = _pass_s(gpu * kernels_s, forward_waits_s + backward_waits_s, gpu * launches_s)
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
        # Interleaved, it reaches the last GPU after 1/v of that. Too few micro-batches leave a gap in each round
        gaps_s, rounds = maximum(0, stages - recipe.grad_accum) * average_s, inputs.dims.virtual_stages
        others_s = (others_s + (rounds - 1) * gaps_s) / rounds
    behind_s = where(stages > 1, maximum(0.0, fullest_s - average_s), 0.0)  # the rest follow at the fullest's pace
    return others_s + (recipe.grad_accum - 1) * where(recipe.sequential, others_s, behind_s)


def _fullest_stage_s(inputs: StepInputs, kernels: KernelTimes) -> tuple[Number, Number]:
    """Its kernels and its launches for one micro-batch. The last stage has the head, and so gets fewer layers."""
    stages, layers = inputs.dims.pp, inputs.shape.layers
    layer_s = stages * (kernels.forward_s + kernels.backward_s - kernels.embedding_and_head_s) / layers
    head = stages * kernels.embedding_and_head_s / layer_s  # the head takes as long as so many layers

    def fullest(last: Number) -> Number:
        """In layers, if the last stage has `last` of them and the other stages share the rest."""
        return maximum(last + head, ceil((layers - last) / maximum(1, stages - 1)))

    even = maximum(0, (layers + head) / stages - head) // 1
    launches_s = stages * (kernels.launch_forward_s + kernels.launch_backward_s)
    return minimum(fullest(even), fullest(even + 1)) * layer_s, launches_s * inputs.stage_layers / layers
