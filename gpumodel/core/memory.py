"""Peak memory on the fullest GPU: the largest of the step's phases, itemised. Cards never pool."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from gpumodel.core.arrays import GIB, Array, maximum, minimum, where
from gpumodel.core.constants import Constants
from gpumodel.core.kernels import recomputed
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.traffic import FP32, HALF

LAYER_GRADIENTS = 0.25  # gradients alive in a layer's backward pass, over its activations: about its widest tensor
INPUT_SHARE = 0.25  # of what a block saves, where it is not a transformer's: about one tensor in four is its input
OUTER_OPTIMIZER_BYTES = 4 + 4  # DiLoCo keeps the last exchange's weights and a momentum, in fp32
POWERSGD_COPIES = 1  # of the gradients: the error that it feeds back
ROOM_TAKEN = 0.7  # the most of a card's spare room that the allocator's cache is taken to fill


class MemoryBreakdown(NamedTuple):
    """Bytes held in one phase of the step."""

    weights: Array
    gradients: Array
    optimizer: Array
    buffers: Array  # gathered weights, gradient buckets and autocast's copies
    activations: Array
    temporaries: Array  # the loss, a recomputed layer or the optimizer's


class Memory(NamedTuple):
    phases: dict[str, MemoryBreakdown]
    allocated_bytes: Array
    device_bytes: Array  # what nvidia-smi would show
    needed_bytes: Array  # the smallest card that would do
    state_bytes: Array  # weights and optimizer state, which every code base holds alike
    cached_bytes: Array  # freed blocks that the allocator would keep on an endless card


class Saved(NamedTuple):
    """What one micro-batch saves for its backward pass, in bytes."""

    layer: Array  # kept for each layer
    recomputed: Array  # of one layer, while its backward pass runs
    embedding_and_head: Array
    loss: Array  # the peak, beyond what is saved


def saved_of(inputs: StepInputs, constants: Constants) -> Saved:
    shape, recipe = inputs.shape, inputs.recipe
    layer = dropped = embedding_and_head = loss = 0.0
    for op in inputs.ops:
        saved = op.count * op.saved_bytes
        if op.in_layers:
            layer, dropped = layer + saved, dropped + saved * recomputed(op, inputs, 1 - constants.selective_saved)
        else:
            embedding_and_head, loss = embedding_and_head + saved, loss + op.count * op.scratch_bytes
    known = shape.kind == "transformer" or shape.trace
    checkpoint = recipe.full_recompute * (inputs.checkpoint_bytes if known else INPUT_SHARE * layer)
    moved = recipe.offload_checkpoints * (1 - inputs.device.shared_memory) * checkpoint
    # A recomputed layer saves its input again, which is the checkpoint itself unless that had to come back
    again = maximum(0.0, dropped - checkpoint) + moved
    return Saved(layer - dropped + checkpoint - moved, again, embedding_and_head, loss)


def cast_bytes(inputs: StepInputs) -> Array:
    """Autocast keeps a 16-bit copy of each weight that a matmul used, unless checkpointing drops it."""
    shape, recipe = inputs.shape, inputs.recipe
    outside = shape.head_width * shape.vocab + shape.outer_weights
    inside = (shape.layer_params - shape.frozen_layer_params) * (1 - recipe.full_recompute) * (recipe.lora_rank == 0)
    return recipe.autocast * HALF * (outside + inside) / recipe.dims.model_parallel


class State(NamedTuple):
    """What the model itself takes on one GPU, in bytes."""

    weights: Array
    grads: Array
    optimizer: Array
    buckets: Array  # in which gradients are sent
    stepping: Array  # temporaries: foreach makes one the size of one of Adam's two states, and DeepSpeed fp32 gradients
    gathered: Array  # whole weights, while FSDP or offloading has them on the card
    whole_grads: Array  # their gradients, before they are scattered


def _kept(inputs: StepInputs, sharded: Array, offloaded: Array) -> Array:
    """The share of a tensor that is on one card."""
    return (1 - offloaded * (1 - inputs.device.shared_memory)) / where(sharded, inputs.dims.shards, 1)


def _grad_bytes(inputs: StepInputs) -> Array:
    """On one card, for each parameter that trains."""
    recipe, sharding = inputs.recipe, inputs.sharding
    whole = where(sharding.shards_weights, sharding.wire_grad_bytes, recipe.grad_bytes)  # FSDP's are as it sends them
    part = recipe.grad_bytes * _kept(inputs, sharding.shards_grads, recipe.offload_optimizer)
    return where(inputs.holds_whole_grads, whole, part)


def state_of(inputs: StepInputs) -> State:
    """Of the first pipeline stage, which has a full share of the layers and the embedding."""
    shape, recipe, sharding = inputs.shape, inputs.recipe, inputs.sharding
    root_params = shape.params - shape.layer_params
    own_head = shape.embedding_params <= 0.6 * root_params  # an untied head is about half, and on the last stage
    layer_share = inputs.stage_layers / shape.layers / recipe.dims.tp
    root_share = where(own_head, 1 / minimum(recipe.dims.pp, 2), 1) / recipe.dims.tp

    def on_gpu(trained_bytes: Array) -> tuple[Array, Array]:
        layers, root = inputs.weight_bytes(trained_bytes)
        return layers * layer_share, root * root_share

    own_params = shape.layer_params * layer_share + root_params * root_share
    trained = where(recipe.lora_rank > 0, inputs.trained_params * layer_share, own_params - shape.frozen_params)
    grads = trained * _grad_bytes(inputs)
    optimized = trained * _kept(inputs, sharding.shards_optimizer, recipe.offload_optimizer)

    layers, root = on_gpu(recipe.value_bytes)
    gathers = maximum(sharding.shards_weights * (inputs.dims.shards > 1), recipe.offload_params)
    # The layer in use and the next
    at_once = where(sharding.reshard, minimum(1, maximum(2 / inputs.stage_layers, inputs.kept_share)), 1)
    # DPO's reference is a second model, unless switching the adapters off gives it
    weights = sum(on_gpu(recipe.weight_bytes)) + recipe.dpo * (recipe.lora_rank == 0) * (layers + root)
    outer = (sharding.local_steps > 1) * (inputs.dims.copy_group.ranks > 1) * OUTER_OPTIMIZER_BYTES
    copies = 1 * sharding.copies_grads + (sharding.powersgd_rank > 0) * POWERSGD_COPIES
    trained_share = (recipe.lora_rank == 0) * (1 - shape.frozen_params / maximum(1, shape.params))
    return State(
        weights=weights * _kept(inputs, sharding.shards_weights, recipe.offload_params),
        grads=grads,
        optimizer=optimized * (recipe.optimizer_bytes + outer),
        buckets=(recipe.dims.replicas > 1) * copies * grads + sharding.bucket_bytes,
        stepping=optimized * (recipe.foreach * recipe.optimizer_bytes / 2 + recipe.widens_grads * FP32),
        gathered=gathers * (root + layers * at_once),
        whole_grads=gathers * trained_share * (root + layers / inputs.stage_layers),
    )


def offloaded_bytes(inputs: StepInputs) -> Array:
    """What offloading moves from one node's GPUs into its RAM."""
    recipe = dataclasses.replace(inputs.recipe, offload_optimizer=False, offload_params=False)
    before, after = state_of(dataclasses.replace(inputs, recipe=recipe)), state_of(inputs)
    moved = sum(getattr(before, part) - getattr(after, part) for part in ("weights", "grads", "optimizer"))
    checkpoints = inputs.recipe.offload_checkpoints * inputs.stage_layers * inputs.at_longest.checkpoint_bytes
    return (moved + checkpoints) * inputs.fabric.gpus_per_node


def _phases(inputs: StepInputs, state: State, saved: Saved) -> dict[str, MemoryBreakdown]:
    recipe = inputs.recipe
    # PyTorch frees gradients after each step, so the first micro-batch starts without them
    early_grads = state.grads * maximum(recipe.grad_accum > 1, recipe.keeps_grads)
    copies = state.gathered + cast_bytes(inputs)
    activations = inputs.stage_layers * saved.layer
    # Micro-batches, on the first stage
    in_flight = where(recipe.sequential, 1, minimum(recipe.dims.pp, recipe.grad_accum))
    unpacked = recipe.quantized * recipe.value_bytes * inputs.shape.hidden * inputs.shape.ffn  # the largest matrix
    working = saved.recomputed + LAYER_GRADIENTS * (saved.layer + saved.recomputed) + unpacked

    def phase(grads: Array, buffers: Array, activations: Array, temporaries: Array) -> MemoryBreakdown:
        return MemoryBreakdown(state.weights, grads, state.optimizer, buffers + state.buckets, activations, temporaries)

    return {
        "loss": phase(early_grads, copies, activations + saved.embedding_and_head, saved.loss),
        "start of backward": phase(early_grads, copies, in_flight * activations, working),
        "end of backward": phase(state.grads, state.gathered + state.whole_grads, saved.layer, working),
        "optimizer step": phase(state.grads, 0.0, 0.0, state.stepping),
    }


def memory_of(inputs: StepInputs, constants: Constants) -> Memory:
    state, saved, pytorch = state_of(inputs), saved_of(inputs, constants), 1 - inputs.recipe.native
    phases = _phases(inputs, state, saved)
    allocated = functools.reduce(maximum, map(sum, phases.values()))
    needed = allocated * (1 + constants.allocator_slack * pytorch) + constants.context_gib * GIB
    # While the card has room, PyTorch keeps freed blocks whose sizes nothing else fits. It gives them back in need.
    # A recomputed layer leaves two sets of them: its activations, and their gradients
    freed = state.gathered + state.whole_grads + saved.loss + 2 * saved.recomputed + saved.layer
    cached = pytorch * minimum(freed * constants.allocator_cache, allocated * constants.most_cached)
    device = shown_bytes(needed, cached, inputs.device.capacity_bytes)
    return Memory(phases, allocated, device, needed, state.weights + state.optimizer, cached)


def shown_bytes(needed: Array, cached: Array, capacity: Array) -> Array:
    """What nvidia-smi shows. It is above the card's capacity only if what is needed is."""
    return needed + minimum(cached, ROOM_TAKEN * maximum(0.0, capacity - needed))
