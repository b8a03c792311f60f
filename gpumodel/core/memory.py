"""Peak memory on the fullest GPU: the largest of the step's four phases. GPUs never pool their memory."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.constants import Constants
from gpumodel.core.kernels import recomputed
from gpumodel.core.parallel import ring_width
from gpumodel.core.recipe import ExpertsKernel, Recipe
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.traffic import FP32, HALF
from gpumodel.vectorized.arrays import GIB, Number, anywhere, maximum, minimum, most_of, where

LAYER_GRADIENTS = 0.25  # a layer's live gradients, as a share of its activations: about its widest tensor
INPUT_SHARE = 0.25  # in a model that is not a transformer, about a quarter of what a block saves is its input
ROOM_TAKEN = 0.7  # the largest share of a card's free memory that the allocator's cache is assumed to fill


class MemoryBreakdown(NamedTuple):
    """The bytes held in one phase of the step."""

    weights: Number
    gradients: Number
    optimizer: Number
    buffers: Number  # gathered weights, gradient buckets and autocast's copies
    activations: Number
    temporaries: Number  # those of the loss, of a recomputed layer or of the optimizer


class Memory(NamedTuple):
    phases: dict[str, MemoryBreakdown]
    allocated_bytes: Number
    device_bytes: Number  # what nvidia-smi would show
    needed_bytes: Number  # the smallest card that would hold the job
    state_bytes: Number  # weights and optimizer state, which are the same in every code base
    cached_bytes: Number  # freed blocks that the allocator would keep if the card had no limit


class SavedBytes(NamedTuple):
    """The bytes that one micro-batch saves for its backward pass."""

    layer: Number  # for each layer
    recomputed: Number  # what checkpointing saves again for one layer, while that layer's backward pass runs
    embedding_and_head: Number
    loss: Number  # the loss's temporaries at their peak


def saved_of(inputs: StepInputs, constants: Constants) -> SavedBytes:
    shape, recipe, ops = inputs.shape, inputs.recipe, inputs.ops
    layer = dropped = embedding_and_head = loss = 0.0
    for op, again in zip(ops, recomputed(ops, recipe, 1 - constants.selective_saved), strict=True):
        saved = op.count * (op.saved_for_weight + op.saved_output + op.saved_bytes)
        if op.in_layers:
            layer, dropped = layer + saved, dropped + saved * again
        else:
            embedding_and_head, loss = embedding_and_head + saved, loss + op.count * op.scratch_bytes
    if not anywhere(recipe.full_recompute):
        return SavedBytes(layer - dropped, dropped, embedding_and_head, loss)
    layer_input = inputs.workload.checkpoint_bytes if shape.kind in ("transformer", "traced") else INPUT_SHARE * layer
    checkpoint = where(recipe.full_recompute, layer_input, 0)
    offloaded = where(inputs.device.shared_memory, 0, where(recipe.offload_checkpoints, checkpoint, 0))
    # A recomputed layer saves its input again. That is the checkpoint itself, unless it had to come back from the host
    again = maximum(0.0, dropped - checkpoint) + offloaded
    return SavedBytes(layer - dropped + checkpoint - offloaded, again, embedding_and_head, loss)


def cast_bytes(inputs: StepInputs) -> Number:
    """Autocast keeps a 16-bit copy of each fp32 weight that a matmul used, unless checkpointing drops it."""
    shape, recipe = inputs.workload.own.shape, inputs.recipe
    outside = shape.head_width * shape.vocab + shape.outer_weights
    inside = where(recipe.full_recompute, 0, where(recipe.quantized, 0, shape.layer_params - shape.frozen_layer_params))
    return where(recipe.autocast, HALF * (outside + inside), 0) / recipe.dims.model_parallel


def in_flight(recipe: Recipe) -> Number:
    """The micro-batches whose activations a pipeline's first GPU holds at once.

    That is one for each stage. Interleaved, it starts pp - 1 more of its virtual stages (Korthikanti et al. 2022).
    """
    pp, virtual = recipe.dims.pp, recipe.dims.virtual_stages
    started = pp + where(virtual > 1, (pp - 1) / virtual, 0)
    return where(recipe.sequential, 1, minimum(started, recipe.grad_accum))


def _ring_bytes(inputs: StepInputs) -> Number:
    """PyTorch's ring gathers one layer's keys and values whole. Their fp32 gradients come and go a block at a time."""
    recipe, dims = inputs.recipe, inputs.dims
    if not anywhere(dims.cp > 1):
        return 0.0
    block = recipe.tokens * ring_width(inputs.shape) / dims.tp
    return where((dims.cp > 1) & (recipe.ulysses == 0), block * (dims.cp * recipe.value_bytes + 2 * FP32), 0.0)


def _phases(inputs: StepInputs, saved: SavedBytes) -> dict[str, MemoryBreakdown]:
    shape, recipe, state = inputs.workload.own.shape, inputs.recipe, inputs.workload.state
    # PyTorch frees the gradients after each step, so the first micro-batch starts without them
    early_grads = where(recipe.keeps_grads, state.grads, where(recipe.grad_accum > 1, state.grads, 0.0))
    copies = state.gathered + cast_bytes(inputs)
    activations = inputs.stage_layers * saved.layer
    # The largest quantised tensor is unpacked whole: one matrix, or the gate and up matrices of all grouped experts
    stacked = where(recipe.plain_experts, False, recipe.experts_kernel != ExpertsKernel.LOOP)
    matrices = where(stacked, shape.experts / recipe.dims.ep * shape.mlp_inputs, 1)
    width = most_of((matrices * shape.ffn, shape.shared_ffn, shape.dense_ffn)) / recipe.dims.tp
    unpacked = where(recipe.quantized, recipe.value_bytes * shape.hidden * width, 0)
    working = saved.recomputed + LAYER_GRADIENTS * (saved.layer + saved.recomputed) + unpacked + _ring_bytes(inputs)

    def phase(grads: Number, buffers: Number, activations: Number, temporaries: Number) -> MemoryBreakdown:
        return MemoryBreakdown(state.weights, grads, state.optimizer, buffers + state.buckets, activations, temporaries)

    return {
        "loss": phase(early_grads, copies, activations + saved.embedding_and_head, saved.loss),
        "start of backward": phase(early_grads, copies, in_flight(recipe) * activations, working),
        "end of backward": phase(state.grads, state.gathered + state.whole_grads, saved.layer, working),
        "optimizer step": phase(state.grads, 0.0, 0.0, state.stepping),
    }


def memory_of(inputs: StepInputs, constants: Constants) -> Memory:
    state, saved, custom_cuda = inputs.workload.state, saved_of(inputs, constants), inputs.recipe.custom_cuda
    phases = _phases(inputs, saved)
    allocated: Number = most_of(map(sum, phases.values()))
    needed = allocated * (1 + where(custom_cuda, 0, constants.allocator_slack)) + constants.context_gib * GIB
    # PyTorch's allocator caches freed blocks that it cannot reuse, and releases them only when memory runs short.
    # A recomputed layer leaves two sets of them: its activations, and their gradients
    freed = state.gathered + state.whole_grads + saved.loss + 2 * saved.recomputed + saved.layer
    cached = where(custom_cuda, 0.0, minimum(freed * constants.allocator_cache, allocated * constants.most_cached))
    device = shown_bytes(needed, cached, inputs.device.capacity_bytes)
    return Memory(phases, allocated, device, needed, state.weights + state.optimizer, cached)


def shown_bytes(needed: Number, cached: Number, capacity: Number) -> Number:
    """What nvidia-smi shows. The cache never pushes it above the card's capacity."""
    return needed + minimum(cached, ROOM_TAKEN * maximum(0.0, capacity - needed))


def offloaded_bytes(inputs: StepInputs) -> Number:
    """What offloading moves from one node's GPUs into host memory."""
    recipe = dataclasses.replace(inputs.recipe, offload_optimizer=False, offload_params=False)
    on_gpu = dataclasses.replace(inputs, recipe=recipe).workload
    on_gpu.params = inputs.workload.params  # they are the same, and counting them takes every operator
    after, before = inputs.workload.state, on_gpu.state
    moved = (before.weights - after.weights) + (before.grads - after.grads) + (before.optimizer - after.optimizer)
    checkpoints = inputs.stage_layers * inputs.at_longest.workload.checkpoint_bytes
    return (moved + where(recipe.offload_checkpoints, checkpoints, 0)) * inputs.fabric.gpus_per_node
