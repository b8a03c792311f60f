"""Peak memory on the fullest GPU: the largest of the step's moments, itemised. Cards never pool."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from gpumodel.arrays import GIB, Array, maximum, minimum, where
from gpumodel.timing.case import Case
from gpumodel.timing.constants import Constants
from gpumodel.timing.work import recomputed

LAYER_GRADIENTS = 0.25  # gradients alive in a layer's backward pass, over its activations: about its widest tensor
ROOM_TAKEN = 0.7  # the most of a card's spare room that the allocator's cache is taken to fill


class Holdings(NamedTuple):
    """Bytes held at one moment."""

    weights: Array
    gradients: Array
    optimizer: Array
    buffers: Array  # gathered weights, gradient buckets and autocast's copies
    activations: Array
    temporaries: Array  # the loss, a recomputed layer or the optimizer's


class Memory(NamedTuple):
    moments: dict[str, Holdings]
    allocated_bytes: Array
    reserved_bytes: Array
    device_bytes: Array  # what nvidia-smi would show
    needed_bytes: Array  # the smallest card that would do


class Saved(NamedTuple):
    """What one micro-batch saves for its backward pass, in bytes."""

    layer: Array  # kept for each layer
    recomputed: Array  # of one layer, while its backward pass runs
    ends: Array
    loss: Array  # the peak, beyond what is saved


def saved_of(case: Case, k: Constants) -> Saved:
    shape, job = case.shape, case.job
    layer = dropped = ends = loss = 0.0
    for op in case.ops:
        saved = op.count * op.saved_bytes
        if op.in_layers:
            layer, dropped = layer + saved, dropped + saved * recomputed(op, case, 1 - k.selective_saved)
        else:
            ends, loss = ends + saved, loss + op.count * op.scratch_bytes
    tokens = job.micro_batch * job.seq_len / job.tp
    checkpoint = tokens * shape.hidden * where(job.autocast, 4, job.value_bytes)  # the layer's input
    if shape.kind != "transformer":
        checkpoint = layer / 4  # about one input among the tensors of a block
    return Saved(layer - dropped + job.full_recompute * checkpoint, dropped, ends, loss)


def cast_bytes(case: Case) -> Array:
    """Autocast keeps a 16-bit copy of each weight that a matmul used, unless checkpointing drops it."""
    shape, job = case.shape, case.job
    outside = shape.head_width * shape.vocab + shape.end_weights
    return job.autocast * 2 * (outside + shape.layer_params * (1 - job.full_recompute)) / job.tp / job.pp


class State(NamedTuple):
    """What the model itself takes on one GPU, in bytes."""

    weights: Array
    grads: Array
    optimizer: Array
    buckets: Array  # in which gradients are sent
    gathered: Array  # whole weights, while FSDP or offloading has them on the card
    whole_grads: Array  # their gradients, before they are scattered


def state_of(case: Case) -> State:
    """Of the first pipeline stage, which has a full share of the layers and the embedding."""
    shape, job, sharding = case.shape, case.job, case.sharding
    root_params = shape.params - shape.layer_params
    own_head = shape.embedding_params <= 0.6 * root_params  # an untied head is half of the root, on the last stage
    layer_share = case.stage_layers / shape.layers / job.tp
    root_share = where(own_head, 1 / minimum(job.pp, 2), 1) / job.tp

    def on_gpu(trained_bytes: Array) -> tuple[Array, Array]:
        layers, root = case.weight_bytes(trained_bytes)
        return layers * layer_share, root * root_share

    def kept(sharded: Array, offloaded: Array) -> Array:
        return (1 - offloaded) / where(sharded, case.shards, 1)

    own_params = shape.layer_params * layer_share + root_params * root_share
    trained = where(job.lora_rank > 0, case.trained_params * layer_share, own_params)
    sharded_grads = sharding.shards_grads * maximum(sharding.syncs_each_micro_batch, job.grad_accum == 1)
    grads = trained * job.grad_bytes * kept(sharded_grads, job.offload_optimizer)

    layers, root = on_gpu(job.value_bytes)
    gathers = maximum(sharding.shards_weights * (case.shards > 1), job.offload_params)
    at_once = where(sharding.reshard, minimum(1, 2 / case.stage_layers), 1)  # the layer in use and the next
    return State(
        weights=sum(on_gpu(job.weight_bytes)) * kept(sharding.shards_weights, job.offload_params),
        grads=grads,
        optimizer=trained * job.optimizer_bytes * kept(sharding.shards_optimizer, job.offload_optimizer),
        buckets=(sharding.replicas > 1) * (sharding.copies_grads * grads + sharding.bucket_bytes),
        gathered=gathers * (root + layers * at_once),
        whole_grads=gathers * (job.lora_rank == 0) * (root + layers / case.stage_layers),
    )


def offloaded_bytes(case: Case) -> Array:
    """What offloading moves from one node's GPUs into its RAM."""
    job = dataclasses.replace(case.job, offload_optimizer=False, offload_params=False)
    before, after = state_of(dataclasses.replace(case, job=job)), state_of(case)
    moved = sum(getattr(before, part) - getattr(after, part) for part in ("weights", "grads", "optimizer"))
    return moved * case.fabric.gpus_per_node


def _moments(case: Case, state: State, saved: Saved) -> dict[str, Holdings]:
    job = case.job
    # PyTorch frees gradients after each step, so the first micro-batch starts without them
    early_grads = state.grads * maximum(job.grad_accum > 1, job.keeps_grads)
    copies = state.gathered + cast_bytes(case)
    activations = case.stage_layers * saved.layer
    in_flight = where(job.sequential, 1, minimum(job.pp, job.grad_accum))  # micro-batches, on the first stage
    working = saved.recomputed + LAYER_GRADIENTS * (saved.layer + saved.recomputed)

    def moment(grads: Array, buffers: Array, activations: Array, temporaries: Array) -> Holdings:
        return Holdings(state.weights, grads, state.optimizer, buffers + state.buckets, activations, temporaries)

    return {
        "loss": moment(early_grads, copies, activations + saved.ends, saved.loss),
        "start of backward": moment(early_grads, copies, in_flight * activations, working),
        "end of backward": moment(state.grads, state.gathered + state.whole_grads, saved.layer, working),
        "optimizer step": moment(state.grads, 0.0, 0.0, job.foreach * state.optimizer / 2),
    }


def memory_of(case: Case, k: Constants) -> Memory:
    state, saved, pytorch = state_of(case), saved_of(case, k), 1 - case.job.native
    moments = _moments(case, state, saved)
    allocated = functools.reduce(maximum, map(sum, moments.values()))
    needed = allocated * (1 + k.allocator_slack * pytorch) + k.context_gib * GIB
    # While the card has room, PyTorch keeps freed blocks whose sizes nothing else fits. It gives them back in need
    freed = state.gathered + state.whole_grads + saved.loss + 2 * saved.recomputed + saved.layer
    cached = pytorch * minimum(freed * k.allocator_cache, allocated * k.most_cached)
    device = needed + minimum(cached, ROOM_TAKEN * maximum(0.0, case.card.capacity_bytes - needed))
    return Memory(moments, allocated, device - k.context_gib * GIB, device, needed)
