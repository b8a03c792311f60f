"""What each way of using several GPUs sends, and when. Each strategy is one function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpumodel.core.attention import tokens_of
from gpumodel.core.collectives import Transfer, all_gather, all_reduce, all_to_all, send
from gpumodel.core.constants import Constants
from gpumodel.core.links import Link, link_of
from gpumodel.core.op import Split
from gpumodel.core.parallel import regrouped_linear_width, ring_width, state_values, ulysses_width
from gpumodel.core.recipe import Group, Sharding, ZeroStage
from gpumodel.core.state import kept_share
from gpumodel.core.step_inputs import StepInputs, Workload
from gpumodel.core.traffic import FP32
from gpumodel.vectorized.arrays import Number, anywhere, maximum, minimum, where
from gpumodel.vectorized.tables import grouped_by

BUCKET_BYTES = 25 * 2**20  # DDP's default
POWERSGD_LEAST_GAIN = 2  # a matrix that would not shrink by more than this is sent whole
NOTHING = Transfer()


class Payload(NamedTuple):
    """One GPU's part of the model, before the replicas shard it. Sizes are in bytes."""

    weights: Number
    regathered_weights: Number  # gathered again for backward, if all were resharded after the forward pass
    regathered_share: Number  # the share of those that really is resharded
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


def ddp(payload: Payload, link: Link) -> Transfers:
    """Nothing is sharded. Gradients are all-reduced in buckets, as the backward pass fills them."""
    return Transfers(reduce=all_reduce(payload.grads, link, calls=1 + payload.grads / BUCKET_BYTES))


def zero(payload: Payload, sharding: Sharding, link: Link) -> Transfers:
    """Stage 1 shards the optimizer's state, and stage 2 the gradients too.

    Each GPU updates its own 1/N of the weights, and then gathers the rest. It needs only that part of the gradients,
    which is what Megatron sends. DeepSpeed all-reduces them as DDP does.
    """
    reduce = all_gather(payload.grads, link, payload.units) if sharding.scatters else ddp(payload, link).reduce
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
    """DDP with PyTorch's PowerSGD hook. Each bucket takes three all-reduces: uncompressed values and two factors."""
    return Transfers(reduce=all_reduce(payload.grads * sent_share, link, calls=3 * (1 + payload.grads / BUCKET_BYTES)))


def hsdp(payload: Payload, shards: Number, link: Link) -> Transfer:
    """Each node shards its own copy of the model. GPUs that hold the same shard all-reduce it, layer by layer."""
    return all_reduce(payload.grads / shards, link, calls=payload.units - 1)


@grouped_by(sharding="stage reshard scatters powersgd")
def _data_parallel(payload: Payload, sharding: Sharding, link: Link, sent_share: Number) -> Transfers:
    if sharding.stage == ZeroStage.WEIGHTS:
        return fsdp(payload, sharding, link)
    if sharding.stage != ZeroStage.NOTHING:
        return zero(payload, sharding, link)
    return powersgd(payload, link, sent_share) if sharding.powersgd else ddp(payload, link)


def payload_of(workload: Workload) -> Payload:
    shape, recipe, sharding, params = workload.shape, workload.recipe, workload.sharding, workload.params
    split, (layers, root) = recipe.dims.model_parallel, params.in_use
    return Payload(
        weights=(layers + root) / split,
        regathered_weights=(layers + root * sharding.regathers_root) / split,
        regathered_share=1 - kept_share(shape, recipe, sharding),
        updated_weights=params.trained * recipe.value_bytes / split,
        grads=params.trained * sharding.wire_grad_bytes / split,
        units=shape.layers / recipe.dims.pp + 1,
    )


def _dense_and_experts(inputs: StepInputs) -> tuple[Payload, Payload]:
    """Under expert parallelism: the weights that all replicas have, and the experts that only 1/ep of them have."""
    whole, own, others = payload_of(inputs.workload), payload_of(inputs.workload.own), inputs.dims.expert_replicas - 1
    sizes = ("weights", "regathered_weights", "updated_weights", "grads")
    experts = {name: (getattr(whole, name) - getattr(own, name)) / maximum(1, others) for name in sizes}
    dense = {name: getattr(own, name) - experts[name] for name in sizes}
    return whole._replace(**dense), whole._replace(**experts)


def data_parallel(
    inputs: StepInputs, constants: Constants, among_all: Link
) -> Iterator[tuple[Payload, Link, Transfers]]:
    """What is sent among the GPUs that shard the model. Under expert parallelism the experts follow, on their link."""
    dims, sharding = inputs.dims, inputs.sharding
    link = group_link(inputs, dims.shard_group, constants) if anywhere(dims.shards != among_all.ranks) else among_all
    sent_share = _powersgd_share(inputs) if anywhere(sharding.powersgd) else 1
    parts = [(payload_of(inputs.workload), link)]
    if anywhere(dims.ep > 1):
        dense, experts = _dense_and_experts(inputs)
        parts = [(dense, link), (experts, group_link(inputs, dims.expert_shard_group, constants))]
    for payload, own_link in parts:
        yield payload, own_link, _data_parallel(payload, sharding, own_link, sent_share)


def _trained_matrices(inputs: StepInputs) -> Iterator[tuple[Number, Number, Number]]:
    """The trainable matrices, as (count, rows, columns). Routers and outer projections are left out."""
    shape, recipe = inputs.shape, inputs.recipe
    for op in inputs.ops:
        if op.part not in ("embedding", "router", "head"):
            copies = where(op.trains, shape.layers if op.in_layers else 1, 0)
            yield from ((copies * weight.count, weight.inputs, weight.outputs) for weight in op.weights)
    if shape.kind == "transformer":
        yield where(recipe.lora, recipe.trains_embedding, True), shape.embedding_params / shape.hidden, shape.hidden
        yield where(recipe.lora, recipe.trains_head, shape.has_own_head), shape.vocab, shape.hidden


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
    # Checkpointing repeats the forward all-reduces, except after a matmul that it skips
    again = where(recipe.full_recompute, 1 - skipped / shape.blocks, 0)
    return forward, forward.times(where(inputs.sharding.reduces_each_matrix, shape.block_inputs, 1) + again)


def pipeline_parallel(inputs: StepInputs, link: Link) -> tuple[Transfer, Transfer]:
    """Each GPU holds some of the layers. All stages but one send their activations on, and their gradients back.

    An interleaved pipeline has several virtual stages on each GPU, and each of those sends as much.
    """
    shape, recipe, dims = inputs.shape, inputs.recipe, inputs.dims
    activations = tokens_of(shape, recipe).layer * shape.hidden * recipe.residual_bytes / dims.tp
    handover = send(activations, link).times(dims.virtual_stages - 1 / dims.pp)
    return handover, handover


def ring(inputs: StepInputs, link: Link) -> tuple[Transfer, Transfer]:
    """Ring attention passes each GPU's keys and values to all others. Backward adds their fp32 gradients."""
    shape, recipe, dims = inputs.shape, inputs.recipe, inputs.dims
    values, layers = recipe.tokens * ring_width(shape) / dims.tp, shape.layers / dims.pp
    forward = send(values * recipe.value_bytes, link).times(layers * (dims.cp - 1))
    gradients = send(values * FP32, link).times(layers * where(dims.cp > 1, dims.cp, 0))
    return forward, gradients.plus(forward.times(1 + recipe.full_recompute))


def ulysses(inputs: StepInputs, link: Link, network: Link) -> tuple[Transfer, Transfer]:
    """Three all-to-alls give each GPU all tokens of some heads of q, k and v. A fourth brings the output back."""
    shape, recipe, dims = inputs.shape, inputs.recipe, inputs.dims
    each, layers = recipe.tokens * ulysses_width(shape, recipe) / dims.tp * recipe.value_bytes, shape.layers / dims.pp
    forward = all_to_all(layers * each, link, network, calls=4 * layers * (1 - shape.linear_share))
    return forward, forward.times(1 + recipe.full_recompute)


def linear_heads(inputs: StepInputs, link: Link, network: Link) -> tuple[Transfer, Transfer]:
    """Linear attention split as Ulysses splits attention: one all-to-all before it, and one after."""
    shape, recipe, layers = inputs.shape, inputs.recipe, inputs.shape.layers / inputs.dims.pp
    each = recipe.tokens * regrouped_linear_width(shape, recipe) / inputs.dims.tp * recipe.value_bytes
    forward = all_to_all(layers * each, link, network, calls=2 * layers * shape.linear_share)
    return forward, forward.times(1 + recipe.full_recompute)


def linear_states(inputs: StepInputs, link: Link) -> tuple[Transfer, Transfer]:
    """Each GPU keeps its tokens, and gathers what the others' tokens do to the state. No length changes that size."""
    shape, dims = inputs.shape, inputs.dims
    layers = shape.layers * shape.linear_share / dims.pp
    forward = all_gather(layers * dims.cp * state_values(shape) / dims.tp * FP32, link, calls=layers)
    return forward, forward.times(1 + inputs.recipe.full_recompute)


def expert_parallel(inputs: StepInputs, link: Link, network: Link) -> tuple[Transfer, Transfer]:
    """One all-to-all takes each token to its experts, and one brings it back. A tiny one first sends the counts."""
    shape, recipe, dims = inputs.shape, inputs.recipe, inputs.dims
    each = recipe.tokens / dims.tp * shape.active_experts * shape.hidden * recipe.value_bytes
    layers = shape.layers * shape.routed_share / dims.pp
    forward = all_to_all(2 * layers * each, link, network, calls=3 * layers)
    return forward, forward.times(1 + recipe.full_recompute)


def model_parallel(inputs: StepInputs, constants: Constants) -> Iterator[tuple[str, Link, Transfer, Transfer]]:
    """For each kind of model parallelism in use: its name, its link, and what it sends forward and backward."""
    dims, fabric, by_heads = inputs.dims, inputs.fabric, inputs.recipe.ulysses
    if not anywhere(dims.gpus_per_sample * dims.ep > 1):
        return
    linear, by_states = (dims.cp > 1) & (inputs.shape.linear_share > 0), inputs.recipe.passes_states
    kinds: list[tuple[str, object, Group, Callable[..., tuple[Transfer, Transfer]]]] = [
        ("tensor", dims.tp > 1, dims.tensor_group, tensor_parallel),
        ("pipeline", dims.pp > 1, dims.pipeline_group, pipeline_parallel),
        ("ring", (dims.cp > 1) & (by_heads == 0), dims.context_group, ring),
        ("Ulysses", (dims.cp > 1) & (by_heads == 1), dims.context_group, ulysses),
        ("heads", linear & (by_states == 0), dims.context_group, linear_heads),
        ("states", linear & (by_states == 1), dims.context_group, linear_states),
        ("experts", dims.ep > 1, dims.expert_group, expert_parallel),
    ]
    for name, used, group, strategy in kinds:
        if anywhere(used):
            links = [group_link(inputs, group, constants)]
            if strategy in (ulysses, linear_heads, expert_parallel):
                links.append(group_link(inputs, Group(fabric.nodes, fabric.gpus_per_node), constants))
            forward, backward = (one.times(where(used, 1, 0)) for one in strategy(inputs, *links))
            yield name, links[0], forward.times(inputs.recipe.forward_passes), backward


# All of them together


@dataclasses.dataclass
class Communication:
    """One GPU's transfers. A group's collectives queue on one CUDA stream, so their times add."""

    link: Link  # among all GPUs
    gather: Transfer = NOTHING  # weights, before each forward pass
    regather: Transfer = NOTHING  # weights, before each backward pass
    reduce: Transfer = NOTHING  # gradients, each time that they are synchronised
    reductions: Number = 1  # how many times per step that happens
    update: Transfer = NOTHING  # weights, after the optimizer's step
    exchange: Transfer = NOTHING  # weights between nodes under local SGD, averaged over the steps
    forward: Transfer = NOTHING  # activations, in each micro-batch. The next operator waits for them
    backward: Transfer = NOTHING
    ring_forward_s: Number = 0.0  # the part of `forward` that can overlap with attention
    ring_backward_s: Number = 0.0
    ring_overlap: Number = 0.0
    # How much longer the activations may take, at the slow and at the fast end of their own links' ranges
    activations_slow_s: Number = 0.0
    activations_fast_s: Number = 0.0
    overlap: Number = 0.0  # when a transfer overlaps with a pass, the share of the shorter one's time that is saved
    hideable: Number = 0.0  # the share of weights and gradients that can be sent while other layers compute

    def total(self, micro_batches: Number) -> Transfer:
        each = (self.gather, self.regather, self.forward, self.backward)
        seconds, sent = (
            micro_batches * sum(parts) + self.reductions * reduce + update + exchange
            for *parts, reduce, update, exchange in zip(*each, self.reduce, self.update, self.exchange, strict=True)
        )
        return Transfer(seconds, sent)


def group_link(inputs: StepInputs, group: Group, constants: Constants) -> Link:
    return link_of(inputs.fabric, *group, constants, inputs.factors, inputs.uncertainty)


def communication_of(inputs: StepInputs, constants: Constants) -> Communication:
    overlap = minimum(1, constants.hidden_share * inputs.factors.overlap)
    shape, recipe, sharding, dims = inputs.shape, inputs.recipe, inputs.sharding, inputs.dims
    sent = Communication(group_link(inputs, Group(inputs.fabric.gpus_per_node * inputs.fabric.nodes, 1), constants))
    if anywhere(dims.replicas > 1):
        (payload, _, transfers), *of_experts = data_parallel(inputs, constants, sent.link)
        for _, _, more in of_experts:
            transfers = Transfers(*map(Transfer.plus, transfers, more))
        gather, sent.regather, sent.reduce, sent.update = transfers
        sent.gather = gather.times(recipe.forward_passes)
        sent.reductions = where(sharding.syncs_each_micro_batch, recipe.grad_accum, 1)
        if anywhere(dims.replicas > dims.shards):
            # With local steps the nodes send as much as under HSDP, but only once every `period` steps
            across = hsdp(payload_of(inputs.workload), dims.shards, group_link(inputs, dims.copy_group, constants))
            period = sharding.local_steps
            sent.reduce = sent.reduce.plus(across.times(where(period > 1, 0, 1)))
            sent.exchange = across.times(where(period > 1, 1 / period, 0))
        sent.overlap = where(sharding.overlap, overlap, 0)
        # Nothing overlaps with the first gather or the last reduction, which carry the embedding and one layer
        stays_home = where(sharding.shards_weights, False, recipe.lora)  # a frozen embedding is sent only by FSDP
        embedding = where(stays_home, 0, shape.embedding_params / maximum(1, shape.params))
        sent.hideable = (1 - embedding) * (1 - 1 / (payload.units + 1))
    for name, own, forward, backward in model_parallel(inputs, constants):
        sent.forward, sent.backward = sent.forward.plus(forward), sent.backward.plus(backward)
        if name == "ring":
            sent.ring_forward_s, sent.ring_backward_s, sent.ring_overlap = forward.seconds, backward.seconds, overlap
        seconds, speed = forward.seconds + backward.seconds, own.speed
        sent.activations_slow_s = sent.activations_slow_s + seconds * (speed.middle / speed.low - 1)
        sent.activations_fast_s = sent.activations_fast_s + seconds * (speed.middle / speed.high - 1)
    return sent
