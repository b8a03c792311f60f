"""How a step unfolds: what runs at the same time, and what waits."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core.arrays import Array, anywhere, ceil, maximum, minimum, where
from gpumodel.core.communication import Communication
from gpumodel.core.kernels import KernelTimes
from gpumodel.core.step_inputs import StepInputs


class Schedule(NamedTuple):
    forward_s: Array  # of one micro-batch, with launches and tensor-parallel waits
    backward_s: Array
    gather_wait_s: Array  # what each forward pass waits for weights
    backward_wait_s: Array  # what each backward pass but the last waits
    last_wait_s: Array
    busy_s: Array  # all passes, those waits and the optimizer
    bubble_s: Array
    step_s: Array


def exposed_s(transfer_s: Array, pass_s: Array, overlap: Array, hideable: Array = 1.0) -> Array:
    """What is left of a transfer that runs beside a pass. Overlap is never perfect: the two slow each other."""
    if not anywhere(transfer_s):
        return 0.0
    return transfer_s - overlap * minimum(hideable * transfer_s, pass_s)


def schedule_of(
    inputs: StepInputs, kernels: KernelTimes, communication: Communication, gpu: Array = 1.0, link: Array = 1.0
) -> Schedule:
    """The step, with GPU and host times scaled by `gpu` and link times by `link`."""
    recipe, count = inputs.recipe, inputs.recipe.grad_accum

    def pass_s(kernels_s: Array, waits_s: Array, launches_s: Array) -> Array:
        """The host queues kernels ahead of the GPU, so its time is a floor and not an addend."""
        return maximum(gpu * kernels_s + (link * waits_s if anywhere(waits_s) else 0), gpu * launches_s)

    def computing_s(whole_s: Array, waits_s: Array) -> Array:
        """Nothing hides behind the part of a pass that itself waits for a link."""
        return whole_s - link * waits_s if anywhere(waits_s) else whole_s

    def wait_s(transfer_s: Array, beside_s: Array) -> Array:
        return exposed_s(link * transfer_s, beside_s, communication.overlap, communication.hideable)

    forward_s = pass_s(kernels.forward_s, communication.forward.seconds, kernels.launch_forward_s)
    backward_s = pass_s(kernels.backward_s, communication.backward.seconds, kernels.launch_backward_s)
    passes_s = forward_s + backward_s
    gather_wait_s = wait_s(communication.gather.seconds, computing_s(forward_s, communication.forward.seconds))
    beside_s = computing_s(backward_s, communication.backward.seconds)
    last_wait_s = backward_wait_s = wait_s(communication.regather.seconds + communication.reduce.seconds, beside_s)
    deferred = communication.reductions < count
    if anywhere(deferred):  # only the last backward pass has gradients to send, and to hide them
        backward_wait_s = where(deferred, wait_s(communication.regather.seconds, beside_s), last_wait_s)

    after_s = gpu * (kernels.optimizer_s + kernels.offload_s)
    busy_s = (count * passes_s + after_s) + count * gather_wait_s + last_wait_s
    updates_s = communication.update.seconds + communication.exchange.seconds
    if anywhere(updates_s):
        busy_s = busy_s + link * updates_s
    if anywhere(count > 1):
        busy_s = busy_s + (count - 1) * backward_wait_s
    if anywhere(kernels.copies_s):  # copies share the lanes, so they hide only where no transfer already does
        unhidden_s = busy_s - after_s - link * communication.total(count).seconds
        busy_s = busy_s + exposed_s(count * kernels.copies_s, unhidden_s, kernels.copy_overlap)
    bubble_s = 0.0
    if anywhere(recipe.dims.pp > 1):  # a stage idles while the pipeline fills and drains, and behind a fuller stage
        kernels_s, launches_s = _fullest_stage_s(inputs, kernels)
        fullest_s = pass_s(kernels_s, communication.forward.seconds + communication.backward.seconds, launches_s)
        behind_s = where(
            recipe.sequential,
            (recipe.dims.pp - 1) * passes_s,
            (recipe.dims.pp > 1) * maximum(0.0, fullest_s - passes_s),
        )
        bubble_s = (recipe.dims.pp - 1) * passes_s + (count - 1) * behind_s
    step_s = busy_s + bubble_s if anywhere(bubble_s) else busy_s
    if anywhere(recipe.loader_s):
        step_s = maximum(step_s, recipe.loader_s)
    return Schedule(forward_s, backward_s, gather_wait_s, backward_wait_s, last_wait_s, busy_s, bubble_s, step_s)


def _fullest_stage_s(inputs: StepInputs, kernels: KernelTimes) -> tuple[Array, Array]:
    """Its kernels and its launches for one micro-batch. The last stage has the head, and so gets fewer layers."""
    stages, layers = inputs.dims.pp, inputs.shape.layers
    layer_s = stages * (kernels.forward_s + kernels.backward_s - kernels.embedding_and_head_s) / layers
    head = stages * kernels.embedding_and_head_s / layer_s  # in layers
    even = maximum(0, (layers + head) / stages - head) // 1  # the last stage's layers, rounded down
    fullest = minimum(
        *(maximum(last + head, ceil((layers - last) / maximum(1, stages - 1))) for last in (even, even + 1))
    )
    launches_s = stages * (kernels.launch_forward_s + kernels.launch_backward_s)
    return fullest * layer_s, launches_s * inputs.stage_layers / layers
