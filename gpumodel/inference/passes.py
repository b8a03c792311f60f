"""Prefill and decode: forward passes over the same operators and roofline as training."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import NamedTuple

from gpumodel.core.attention import CONVOLUTION_TAPS
from gpumodel.core.collectives import all_reduce, send
from gpumodel.core.constants import Constants, Factors
from gpumodel.core.host import LOOPED_LAUNCH_US
from gpumodel.core.links import Fabric, Speed, link_of
from gpumodel.core.op import Op, amended, linear
from gpumodel.core.operators import operators, runs
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import Device, Roof, cost, roof
from gpumodel.core.shape import Attention, Shape
from gpumodel.core.traffic import FP32, HALF
from gpumodel.inference.settings import Serving
from gpumodel.vectorized.arrays import GIB, Number, ceil, maximum, minimum, where

CONTEXT_GIB = 0.5  # a bare CUDA context, as assumed: training's fitted one includes PyTorch's and NCCL's workspaces
PREFILL_TOKENS = 2048  # engines bound their working memory by prefilling about this many tokens at once


@dataclasses.dataclass
class ServingInputs:
    shape: Shape
    serving: Serving
    device: Device
    fabric: Fabric
    most_flops_per_s: Number  # the highest rated rate that this engine's matmuls may have
    factors: Factors = Factors()

    @cached_property
    def prompt_recipe(self) -> Recipe:
        serving = self.serving
        return _recipe(
            serving, serving.batch, maximum(1, serving.prompt_tokens), where(serving.fp32_graph, False, True)
        )

    @property
    def chunks(self) -> Number:
        """The parts in which the prompts go through the model."""
        return maximum(1, ceil(self.prompt_recipe.tokens / self.serving.chunk_tokens))

    @property
    def dense_bytes(self) -> Number:
        """A weight in the layers that is not an expert's."""
        return where(self.shape.routed, self.serving.beside_experts_bytes, self.serving.linear_bytes)

    def layer_bytes(self, experts: Number) -> Number:
        """The layers' weights, with so many experts in each."""
        shape, routed = self.shape, minimum(self.shape.expert_params, self.shape.layer_params)
        dense_bytes = (shape.layer_params - routed) * self.dense_bytes
        return dense_bytes + routed * experts / shape.experts * self.serving.linear_bytes

    @cached_property
    def chunk_ops(self) -> list[Op]:
        return _token_ops(self, self.prompt_recipe.tokens / self.chunks)

    @cached_property
    def prompt_attention_ops(self) -> list[Op]:
        return [op for op in operators(self.shape, self.prompt_recipe) if op.kind == "attention" or op.makes_scores]

    @cached_property
    def decode_ops(self) -> list[Op]:
        """One token updates linear attention's state directly, without the matmuls over a chunk."""
        return [op for op in _token_ops(self, self.serving.batch) if (op.kind, op.part) != ("matmul", "attention")]


class Pass(NamedTuple):
    """One forward pass through all layers."""

    compute_s: Number
    memory_s: Number
    launches_s: Number  # the host's, beside the GPU's work
    overhead_s: Number  # starting kernels, and the host's work between passes
    comm_s: Number
    link: Speed
    rated_s: Number  # at the card's rated arithmetic and bandwidth, with nothing else to wait for

    def seconds(self, link: Number = 1.0) -> Number:
        return maximum(self.compute_s + self.memory_s + self.overhead_s + link * self.comm_s, self.launches_s)


def _recipe(serving: Serving, batch: Number, seq_len: Number, flash: bool = True) -> Recipe:
    return Recipe(
        batch,
        seq_len,
        dims=serving.dims,
        value_bytes=where(serving.fp32_graph, FP32, HALF),
        flash=flash,
        fused=where(serving.eager + serving.fp32_graph, False, True),
        custom_cuda=where(serving.eager, False, True),
    )


def _with_weight_bytes(op: Op, recipe: Recipe, weight_bytes: Number) -> Op:
    """A linear layer whose weights have another size than its activations."""
    _, inputs, outputs = op.sides
    return amended(op, bytes=op.bytes + (weight_bytes - recipe.value_bytes) * inputs * outputs)


def _token_ops(inputs: ServingInputs, tokens: Number) -> list[Op]:
    """Training's operators that work on each token alone: all but attention itself, the head and the loss."""
    shape, serving, recipe = inputs.shape, inputs.serving, _recipe(inputs.serving, 1, tokens)
    ops = [
        _with_weight_bytes(op, recipe, serving.linear_bytes if op.part == "experts" else inputs.dense_bytes)
        if op.kind == "linear"
        else op
        for op in operators(shape, recipe)
        if op.kind != "attention" and op.part != "head"
    ]
    # Before each of a layer's four matmuls, its input is read and written in 8 bits
    casts = where(serving.eight_bit + serving.block_scaled, 4, 0)
    return [*ops, Op("8-bit casts", "elementwise", bytes=(HALF + 1) * tokens * shape.hidden, count=casts)]


def _with_grouped_experts(ops: list[Op], inputs: ServingInputs, tokens: Number, constants: Constants) -> list[Op]:
    """An engine runs all experts in one kernel, whose tiles the few rows of each expert do not fill.

    So does transformers on Hopper and datacenter Blackwell. Elsewhere PyTorch's two grouped matmuls loop in C++.
    """
    routed = tokens * inputs.shape.active_experts
    busy = minimum(inputs.shape.experts, routed)
    device, shape = inputs.device, inputs.shape
    loops = inputs.serving.eager * where(device.amd, True, (device.hopper_class + device.cut_down) == 0)
    launches = 2 * busy * LOOPED_LAUNCH_US / constants.launch_us
    loop = Op("the loop over the experts", "elementwise", launches=launches, count=loops * shape.routed_share)
    padding = where(routed > busy, 1 + constants.expert_tile_rows * busy / routed, 1)
    grouped = (
        amended(op, launches=op.launches / busy, flops=op.flops * padding) if op.part == "experts" else op for op in ops
    )
    return [*grouped, loop]


def _head(inputs: ServingInputs) -> Op:
    """It runs on each request's last token alone."""
    shape, serving, recipe = inputs.shape, inputs.serving, _recipe(inputs.serving, 1, 1)
    sides = serving.batch, shape.hidden, shape.vocab / serving.dims.tp
    head = linear("head", sides, recipe.value_bytes, "matmul", in_layers=False, part="head")
    return _with_weight_bytes(head, recipe, serving.outer_bytes)


def _cached_tokens(kind: Attention, tokens: Number) -> Number:
    """A sliding window includes the token that comes next."""
    return minimum(tokens, kind.window - 1)


def _cache_copies(inputs: ServingInputs, kind: Attention) -> Number:
    """How many GPUs of a tp group keep each KV head, which cannot be split. A latent vector serves all heads."""
    kv_heads = where(inputs.shape.latent, 1, inputs.shape.kv_heads_of(kind))
    return maximum(1, inputs.serving.dims.tp / kv_heads)


def _cache_bytes(inputs: ServingInputs, tokens: Number) -> Number:
    """The keys and values of all requests, each so many tokens long, and linear attention's states."""
    shape, serving = inputs.shape, inputs.serving
    values = sum(
        kind.share * kind.cache_width * _cached_tokens(kind, tokens) * _cache_copies(inputs, kind)
        for kind in shape.attention_kinds
    )
    layer = serving.batch * values * serving.kv_bytes + shape.linear_share * _state_bytes(inputs)
    return shape.layers * layer


def _state_bytes(inputs: ServingInputs) -> Number:
    """A layer with linear attention keeps an fp32 matrix for each head, and its convolution's last inputs."""
    shape = inputs.shape
    request = FP32 * shape.linear_width * shape.linear_head_dim + HALF * CONVOLUTION_TAPS * shape.linear_qkv_width
    return inputs.serving.batch * request


def _over_the_cache(inputs: ServingInputs, tokens: Number) -> list[Op]:
    """Decoding's attention. A layer that reuses another's keys and values reads them all the same."""
    shape, serving, tp = inputs.shape, inputs.serving, inputs.serving.dims.tp
    state = 2 * _state_bytes(inputs) / tp  # it is read and written
    ops = [Op("linear attention's state", "vector", bytes=state, count=shape.linear_share)]
    for kind in shape.attention_kinds:
        cached = serving.batch * _cached_tokens(kind, tokens)
        read = where(shape.latent, kind.cache_width, kind.key_width + kind.value_width)
        read = read * _cache_copies(inputs, kind) / tp
        # Each query head multiplies and adds each value that it reads. Engines let it read the latent vector itself
        used = where(shape.latent, shape.heads * (kind.cache_width + shape.kv_rank), kind.width + kind.out_width) / tp
        costs = 2 * cached * used, cached * read * serving.kv_bytes
        ops.append(Op("attention over the cache", "matmul", *costs, launches=3, count=kind.share))
    return ops


def _rated_s(inputs: ServingInputs, tokens: Number, cache_bytes: Number = 0) -> Number:
    """The roofline: every active weight of the layers multiplies every token; they, the head and the cache are read."""
    shape, serving = inputs.shape, inputs.serving
    active = shape.layer_params - (shape.params - shape.active_params)
    read = inputs.layer_bytes(shape.active_experts) + shape.hidden * shape.vocab * serving.outer_bytes + cache_bytes
    return maximum(2 * active * tokens / inputs.most_flops_per_s, read / inputs.device.bytes_per_s) / serving.dims.tp


def _comm(inputs: ServingInputs, tokens: Number, constants: Constants) -> tuple[Number, Speed]:
    """Two all-reduces in each layer, and a handover between stages."""
    shape, dims = inputs.shape, inputs.serving.dims
    activations, calls = HALF * tokens * shape.hidden, 2 * shape.layers
    tensors = link_of(inputs.fabric, *dims.tensor_group, constants, inputs.factors)
    quick = where(inputs.serving.eager, 1, constants.engine_latency)  # engines replay low-latency all-reduce kernels
    tensors = tensors._replace(start_s=quick * tensors.start_s, hop_s=quick * tensors.hop_s)
    stages = link_of(inputs.fabric, *dims.pipeline_group, constants, inputs.factors)
    handovers_s = (dims.pp - 1) * send(activations, stages).seconds
    return all_reduce(calls * activations, tensors, calls).seconds + handovers_s, tensors.speed


def _timed(inputs: ServingInputs, ops: list[Op], tokens: Number, ceiling: Roof, constants: Constants) -> Pass:
    compute_s = memory_s = overhead_s = launches = 0.0
    kernel_us = where(inputs.device.hbm, constants.hbm_engine_kernel_us, constants.gddr_engine_kernel_us)
    starts = constants.replace(kernel_us=kernel_us)
    for op in ops:
        forward, count = cost(op, ceiling, starts)[0], runs(op, inputs.shape)
        work_s, computes = maximum(forward.arithmetic_s, forward.traffic_s), forward.arithmetic_s > forward.traffic_s
        compute_s = compute_s + where(computes, count * work_s, 0)
        memory_s = memory_s + where(computes, 0, count * work_s)
        overhead_s = overhead_s + count * (forward.seconds - work_s)
        launches = launches + count * op.launches
    host_us = where(inputs.serving.eager, launches * constants.launch_us, 0) * inputs.factors.host_overhead
    comm_s, link = _comm(inputs, tokens, constants)
    return Pass(compute_s, memory_s, 1e-6 * host_us, overhead_s, comm_s, link, _rated_s(inputs, tokens))


def prefill(inputs: ServingInputs, constants: Constants) -> Pass:
    """All prompts. Cards that split the layers work in turn, unless chunks of the prompt follow each other."""
    shape, serving, device = inputs.shape, inputs.serving, inputs.device
    recipe, chunks = inputs.prompt_recipe, inputs.chunks
    # A server's kernel for a mixture unpacks the experts in its registers, and writes no 16-bit copy
    packed = where(serving.scheduler, shape.routed * minimum(shape.expert_params, shape.layer_params), 0)
    unpacked = (shape.layer_params - packed) / shape.layers / serving.dims.tp * (serving.linear_bytes + HALF)
    unpack = Op("unpacking", "elementwise", bytes=where(serving.unpacks, unpacked, 0), launches=0)
    each_chunk = [*_with_grouped_experts(inputs.chunk_ops, inputs, recipe.tokens / chunks, constants), unpack]
    ops = [amended(op, count=op.count * chunks) for op in each_chunk]
    for op in inputs.prompt_attention_ops:  # a chunk's scores reach only to its own end
        ops.append(amended(op, count=op.count * (1 + 1 / chunks) / 2) if op.makes_scores else op)

    ceiling = roof(device, recipe, constants.replace(sustained_power=1), inputs.factors)  # a burst, not a long run
    s_per_flop = 1 / (ceiling.flops_per_s["linear"] * constants.prefill_efficiency)
    s_per_flop = s_per_flop + where(serving.block_scaled, constants.block_scaling, 0) / device.vector_flops_per_s
    ceiling = ceiling._replace(flops_per_s={**ceiling.flops_per_s, "linear": 1 / s_per_flop})
    whole = _timed(inputs, [*ops, _head(inputs)], recipe.tokens, ceiling, constants)
    share = (1 + (serving.dims.pp - 1) / chunks) / serving.dims.pp
    return whole._replace(
        compute_s=share * whole.compute_s,
        memory_s=share * whole.memory_s,
        overhead_s=share * whole.overhead_s + where(serving.scheduler, 1e-3 * constants.first_token_ms, 0),
        rated_s=share * whole.rated_s,
    )


def decode(inputs: ServingInputs, constants: Constants) -> Pass:
    """One token for each request, halfway through generation: it reads every weight, and each request's cache."""
    serving = inputs.serving
    length = serving.prompt_tokens + serving.new_tokens / 2
    cache_bytes = _cache_bytes(inputs, length)
    # A quantised weight is turned into a number outside the tensor cores, once for the whole batch
    ops = _with_grouped_experts(inputs.decode_ops, inputs, serving.batch, constants)
    weights = sum(op.count * op.sides[1] * op.sides[2] for op in ops if op.kind == "linear")
    unpack_flops = where(serving.unpacks + serving.block_scaled, weights * constants.unpack_flops, 0)
    unpack = Op("unpacking", "vector", unpack_flops, launches=0)

    ceiling = roof(inputs.device, _recipe(serving, serving.batch, 1), constants, inputs.factors)
    one = _timed(
        inputs, [*ops, unpack, *_over_the_cache(inputs, length), _head(inputs)], serving.batch, ceiling, constants
    )
    between_s = where(serving.scheduler, 1e-3 * constants.scheduler_ms, 0) * inputs.factors.host_overhead
    return one._replace(overhead_s=one.overhead_s + between_s, rated_s=_rated_s(inputs, serving.batch, cache_bytes))


def serving_memory(inputs: ServingInputs) -> dict[str, Number]:
    """Of the fullest GPU, at the end of generation."""
    shape, serving, dims = inputs.shape, inputs.serving, inputs.serving.dims
    share = ceil(shape.layers / dims.pp) / shape.layers
    layers, outer = inputs.layer_bytes(shape.experts), (shape.params - shape.layer_params) * serving.outer_bytes
    weights = maximum(layers * share, (layers + outer) / dims.pp) / dims.tp  # the end cards take fewer layers
    length = serving.prompt_tokens + serving.new_tokens
    cache = _cache_bytes(inputs, length) * share / dims.tp
    at_once = minimum(minimum(serving.batch * length, PREFILL_TOKENS), serving.chunk_tokens)
    # One layer's input, q, k and v; its MLP's gate, up and their product; and each request's logits
    working = at_once * HALF * (4 * shape.hidden + 3 * (shape.ffn * shape.active_experts + shape.shared_ffn))
    device = weights + cache + working + FP32 * serving.batch * shape.vocab + CONTEXT_GIB * GIB
    return {
        "weights_gib": weights / GIB,
        "kv_cache_gib": cache / GIB,
        "device_gib": device / GIB,
        "fits": device <= inputs.device.capacity_bytes,
    }
