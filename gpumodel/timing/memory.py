"""Peak memory on the fullest GPU: the largest of the step's moments, itemised. Cards never pool."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.arrays import GIB, Array, maximum, minimum, where
from gpumodel.timing.case import Case
from gpumodel.timing.constants import Constants
from gpumodel.timing.work import recomputed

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
        checkpoint = layer / 4
    return Saved(layer - dropped + job.full_recompute * checkpoint, dropped, ends, loss)


def cast_bytes(case: Case) -> Array:
    """Autocast keeps a 16-bit copy of each weight that a matmul used, unless checkpointing drops it."""
    shape, job = case.shape, case.job
    outside = shape.head_width * shape.vocab + shape.end_weights
    return job.autocast * 2 * (outside + shape.layer_params * (1 - job.full_recompute)) / job.tp / job.pp


def memory_of(case: Case, k: Constants) -> Memory:
    shape, job, sharding = case.shape, case.job, case.sharding
    # The first pipeline stage holds the embedding, a full share of the layers, and the most micro-batches in flight
    layer_share, root_share = case.stage_layers / shape.layers / job.tp, 1 / minimum(job.pp, 2) / job.tp
    root_share = where(shape.embedding_params > (shape.params - shape.layer_params) * 0.6, 1 / job.tp, root_share)
    in_flight = where(job.sequential, 1, minimum(job.pp, job.grad_accum))

    def on_gpu(trained_bytes: Array) -> tuple[Array, Array]:
        layers, root = case.weight_bytes(trained_bytes)
        return layers * layer_share, root * root_share

    def kept(sharded: Array, offloaded: Array) -> Array:
        return (1 - offloaded) / where(sharded, case.shards, 1)

    own_params = shape.layer_params * layer_share + (shape.params - shape.layer_params) * root_share
    trained = where(job.lora_rank > 0, case.trained_params * layer_share, own_params)
    sharded_grads = sharding.shards_grads * maximum(sharding.syncs_each_micro_batch, job.grad_accum == 1)
    weights = sum(on_gpu(job.weight_bytes)) * kept(sharding.shards_weights, job.offload_params)
    grads = trained * job.grad_bytes * kept(sharded_grads, job.offload_optimizer)
    optimizer = trained * job.optimizer_bytes * kept(sharding.shards_optimizer, job.offload_optimizer)

    layers, root = on_gpu(job.value_bytes)
    gathers = maximum(sharding.shards_weights * (case.shards > 1), job.offload_params)
    at_once = where(sharding.reshard, minimum(1, 2 / case.stage_layers), 1)  # the layer in use and the next
    gathered = gathers * (root + layers * at_once)
    whole_grads = gathers * (job.lora_rank == 0) * (root + layers / case.stage_layers)  # before they are scattered
    buckets = sharding.copies_grads * grads + sharding.bucket_bytes
    buckets = (sharding.replicas > 1) * buckets

    saved = saved_of(case, k)
    activations = in_flight * case.stage_layers * saved.layer
    # PyTorch frees gradients after each step, so the first micro-batch starts without them
    early_grads = grads * maximum(job.grad_accum > 1, job.keeps_grads)
    scratch = job.foreach * optimizer / 2
    casts, one_layer = cast_bytes(case), saved.layer + saved.recomputed

    def moment(grads: Array, buffers: Array, activations: Array, temporaries: Array) -> Holdings:
        return Holdings(weights, grads, optimizer, buffers + buckets, activations, temporaries)

    last_stage = case.stage_layers * saved.layer + saved.ends
    moments = {
        "loss": moment(early_grads, gathered + casts, last_stage, saved.loss),
        "start of backward": moment(early_grads, gathered + casts, activations, saved.recomputed + one_layer / 4),
        "end of backward": moment(grads, gathered + whole_grads, saved.layer, saved.recomputed + one_layer / 4),
        "optimizer step": moment(grads, 0.0, 0.0, scratch),
    }
    allocated = 0.0
    for holdings in moments.values():
        allocated = maximum(allocated, sum(holdings))
    needed = allocated * (1 + k.allocator_slack * (1 - job.native)) + k.context_gib * GIB
    # While the card has room, PyTorch also keeps freed blocks; it gives them back before it runs out
    room = maximum(0.0, case.card.capacity_bytes - needed)
    churned = (
        gathered + whole_grads + saved.loss + saved.recomputed + one_layer
    )  # freed in sizes that nothing else fits
    cached = minimum(churned * k.allocator_cache, allocated * k.most_cached) * (1 - job.native)
    device = needed + minimum(cached, ROOM_TAKEN * room)
    return Memory(moments, allocated, device - k.context_gib * GIB, device, needed)
