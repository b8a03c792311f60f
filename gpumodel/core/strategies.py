"""What each way of using several GPUs sends, and when. Each strategy is one function."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from gpumodel.core.arrays import Number, anywhere, maximum, minimum, where
from gpumodel.core.collectives import Transfer, all_gather, all_reduce, send
from gpumodel.core.constants import Constants
from gpumodel.core.links import Link, link_of
from gpumodel.core.op import Split
from gpumodel.core.recipe import Group, Sharding, Stage
from gpumodel.core.state import kept_share
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.tables import grouped_by
from gpumodel.core.transformer import tokens_of

BUCKET_BYTES = 25 * 2**20  # DDP's default
POWERSGD_LEAST_GAIN = 2  # a matrix that would not shrink by more than this is sent whole
NOTHING = Transfer()


class Payload(NamedTuple):
    """One GPU's part of the model, before the replicas shard it. Sizes are in bytes."""

    weights: Number
    regathered_weights: Number  # if all were resharded after the forward pass
    regathered_share: Number  # of those, that really are
    updated_weights: Number
    grads: Number
    units: Number  # FSDP wraps each layer as a unit, and all the rest as one more


class Transfers(NamedTuple):
    """The weights and gradients that one GPU exchanges with the other replicas."""

    gather: Transfer = NOTHING  # before each forward pass
    regather: Transfer = NOTHING  # before each backward pass
    reduce: Transfer = NOTHING  # after each backward pass, or only after the last
    update: Transfer = NOTHING  # after the optimizer's step


# Data parallelism


def ddp(payload: Payload, sharding: Sharding, link: Link) -> Transfers:
    """Nothing is sharded. Gradients are all-reduced in buckets, as the backward pass fills them."""
    return Transfers(reduce=all_reduce(payload.grads, link, calls=1 + payload.grads / BUCKET_BYTES))


def zero(payload: Payload, sharding: Sharding, link: Link) -> Transfers:
    """Stage 1 shards the optimizer's state, and stage 2 the gradients too.

    Each GPU updates its own 1/N of the weights, and then gathers the rest. It needs only that part of the gradients,
    but DeepSpeed and nanotron all-reduce them as DDP does.
    """
    reduce = (
        all_gather(payload.grads, link, payload.units) if sharding.scatters else ddp(payload, sharding, link).reduce
    )
    return Transfers(reduce=reduce, update=all_gather(payload.updated_weights, link))


def fsdp(payload: Payload, sharding: Sharding, link: Link) -> Transfers:
    """The weights are sharded too (ZeRO stage 3). Each GPU holds 1/N of every layer, and gathers the rest to use it."""
    regather = NOTHING
    if sharding.reshard:
        regather = all_gather(payload.regathered_weights, link, payload.units).times(payload.regathered_share)
    return Transfers(
        gather=all_gather(payload.weights, link, payload.units),
        regather=regather,
        reduce=all_gather(payload.grads, link, payload.units),  # a reduce-scatter, which costs the same
    )


def powersgd(payload: Payload, link: Link, sent_share: Number) -> Transfers:
    """DDP with PyTorch's PowerSGD hook. Each bucket takes three all-reduces: what stays whole, and then two factors."""
    return Transfers(reduce=all_reduce(payload.grads * sent_share, link, calls=3 * (1 + payload.grads / BUCKET_BYTES)))


def hsdp(payload: Payload, shards: Number, link: Link) -> Transfer:
    """Each node shards its own copy of the model. GPUs that hold the same shard all-reduce it, layer by layer."""
    return all_reduce(payload.grads / shards, link, calls=payload.units - 1)


@grouped_by(sharding="stage reshard scatters powersgd")
def _data_parallel(payload: Payload, sharding: Sharding, link: Link, sent_share: Number) -> Transfers:
    if sharding.stage == Stage.WEIGHTS:
        return fsdp(payload, sharding, link)
    if sharding.stage != Stage.NOTHING:
        return zero(payload, sharding, link)
    return powersgd(payload, link, sent_share) if sharding.powersgd else ddp(payload, sharding, link)


def _payload(inputs: StepInputs) -> Payload:
    shape, recipe, sharding, params = inputs.shape, inputs.recipe, inputs.sharding, inputs.workload.params
    split, (layers, root) = recipe.dims.model_parallel, params.in_use
    return Payload(
        weights=(layers + root) / split,
        regathered_weights=(layers + root * sharding.regathers_root) / split,
        regathered_share=1 - kept_share(shape, recipe, sharding),
        updated_weights=params.trained * recipe.value_bytes / split,
        grads=params.trained * sharding.wire_grad_bytes / split,
        units=shape.layers / recipe.dims.pp + 1,
    )


def _trained_matrices(inputs: StepInputs) -> Iterator[tuple[Number, Number, Number]]:
    """How many matrices of each size train, and their two sides. Routers and outer projections are left out."""
    shape, recipe = inputs.shape, inputs.recipe
    for op in inputs.ops:
        if op.part not in ("embedding", "router", "head"):
            copies = where(op.trains, shape.layers if op.in_layers else 1, 0)
            yield from ((copies * weight.count, weight.inputs, weight.outputs) for weight in op.weights)
    if shape.kind == "transformer":  # a head that is tied to the embedding has no matrix of its own
        own_head = shape.params - shape.layer_params - shape.embedding_params >= shape.vocab * shape.hidden
        yield where(recipe.lora, recipe.trains_embedding, True), shape.embedding_params / shape.hidden, shape.hidden
        yield where(recipe.lora, recipe.trains_head, own_head), shape.vocab, shape.hidden


def _powersgd_share(inputs: StepInputs) -> Number:
    """The share of the gradients' values that is sent. An n x m matrix travels as rank x (n + m) values."""
    spared = 0.0
    for count, rows, columns in _trained_matrices(inputs):
        whole, factors = rows * columns, inputs.sharding.powersgd_rank * (rows + columns)
        spared = spared + count * where(POWERSGD_LEAST_GAIN * factors < whole, whole - factors, 0)
    return 1 - minimum(1, spared / maximum(1, inputs.trained_params))


# Model parallelism. Each function returns what one micro-batch sends in its forward pass and in its backward pass


def tensor_parallel(inputs: StepInputs, link: Link) -> tuple[Transfer, Transfer]:
    """Each GPU holds a slice of every matrix. The output of each attention and MLP is all-reduced, in every pass."""
    shape, recipe = inputs.shape, inputs.recipe
    calls = shape.layers / recipe.dims.pp * shape.blocks
    forward = all_reduce(calls * tokens_of(shape, recipe).layer * shape.hidden * recipe.value_bytes, link, calls)
    skipped = sum(where(op.repeated, 0, minimum(1, op.count)) for op in inputs.ops if op.split is Split.BY_ROWS)
    again = where(recipe.full_recompute, 1 - skipped / shape.blocks, 0)  # checkpointing repeats the forward pass's
    return forward, forward.times(where(inputs.sharding.reduces_each_matrix, shape.block_inputs, 1) + again)


def pipeline_parallel(inputs: StepInputs, link: Link) -> tuple[Transfer, Transfer]:
    """Each GPU holds some of the layers. All stages but one send their activations on, and their gradients back."""
    shape, recipe, dims = inputs.shape, inputs.recipe, inputs.dims
    activations = tokens_of(shape, recipe).layer * shape.hidden * recipe.residual_bytes / dims.tp
    handover = send(activations, link).times(1 - 1 / dims.pp)
    return handover, handover


# All of them together


@dataclasses.dataclass
class Communication:
    """One GPU's transfers. A group's collectives queue on one CUDA stream, so their times add."""

    link: Link  # among all GPUs
    gather: Transfer = NOTHING  # weights, before each forward pass
    regather: Transfer = NOTHING  # weights, before each backward pass
    reduce: Transfer = NOTHING  # gradients, each time that they are synchronised
    reductions: Number = 1  # how often that is in a step
    update: Transfer = NOTHING  # weights, after the optimizer's step
    exchange: Transfer = NOTHING  # between nodes that take local steps: an average step's share
    forward: Transfer = NOTHING  # activations, which the next operator waits for, in each micro-batch
    backward: Transfer = NOTHING
    # How much longer the activations may take, at the slow and at the fast end of their own links' ranges
    activations_slow_s: Number = 0.0
    activations_fast_s: Number = 0.0
    overlap: Number = 0.0  # when a transfer runs beside a pass, the share of the shorter that the longer hides
    hideable: Number = 0.0  # the share of weights and gradients that travels while other layers compute

    def total(self, micro_batches: Number) -> Transfer:
        each = (self.gather, self.regather, self.forward, self.backward)
        seconds, sent = (
            micro_batches * sum(parts) + self.reductions * reduce + update + exchange
            for *parts, reduce, update, exchange in zip(*each, self.reduce, self.update, self.exchange, strict=True)
        )
        return Transfer(seconds, sent)


def communication_of(inputs: StepInputs, constants: Constants) -> Communication:
    def link(group: Group) -> Link:
        return link_of(inputs.fabric, *group, constants, inputs.factors, inputs.uncertainty)

    shape, recipe, sharding, dims = inputs.shape, inputs.recipe, inputs.sharding, inputs.dims
    sent = Communication(link(Group(inputs.fabric.gpus_per_node * inputs.fabric.nodes, 1)))
    if anywhere(dims.replicas > 1):
        payload = _payload(inputs)
        among_shards = link(dims.shard_group) if anywhere(dims.shards != sent.link.ranks) else sent.link
        sent_share = _powersgd_share(inputs) if anywhere(sharding.powersgd) else 1
        gather, sent.regather, sent.reduce, sent.update = _data_parallel(payload, sharding, among_shards, sent_share)
        sent.gather = gather.times(recipe.forward_passes)
        sent.reductions = where(sharding.syncs_each_micro_batch, recipe.grad_accum, 1)
        if anywhere(dims.replicas > dims.shards):
            # With local steps the nodes send as much as under HSDP, but only once in so many steps
            across, period = hsdp(payload, dims.shards, link(dims.copy_group)), sharding.local_steps
            sent.reduce = sent.reduce.plus(across.times(where(period > 1, 0, 1)))
            sent.exchange = across.times(where(period > 1, 1 / period, 0))
        sent.overlap = where(sharding.overlap, minimum(1, constants.hidden_share * inputs.factors.overlap), 0)
        # Nothing runs beside the first gather or the last reduction, which carry the embedding and one layer
        embedding = where(recipe.lora, 0, shape.embedding_params / maximum(1, shape.params))
        sent.hideable = (1 - embedding) * (1 - 1 / (payload.units + 1))
    for group, strategy in ((dims.tensor_group, tensor_parallel), (dims.pipeline_group, pipeline_parallel)):
        if anywhere(group.ranks > 1):
            own = link(group)
            forward, backward = strategy(inputs, own)
            forward = forward.times(recipe.forward_passes)
            sent.forward, sent.backward = sent.forward.plus(forward), sent.backward.plus(backward)
            seconds, speed = forward.seconds + backward.seconds, own.speed
            sent.activations_slow_s = sent.activations_slow_s + seconds * (speed.middle / speed.low - 1)
            sent.activations_fast_s = sent.activations_fast_s + seconds * (speed.middle / speed.high - 1)
    return sent
