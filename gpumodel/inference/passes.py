"""Prefill and decode: forward passes over the same operators and roofline as training."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.arrays import GIB, Array, ceil, maximum, minimum, where
from gpumodel.core.collectives import all_reduce, send
from gpumodel.core.constants import Constants
from gpumodel.core.device import Device
from gpumodel.core.factors import Factors
from gpumodel.core.links import Fabric, Speed, link_of
from gpumodel.core.op import Op, amended, linear
from gpumodel.core.operators import operators, runs
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import Roof, cost, roof
from gpumodel.core.shape import Shape
from gpumodel.core.traffic import FP32, HALF
from gpumodel.inference.settings import Serving

CONTEXT_GIB = 0.5  # a bare CUDA context, as assumed: training's fitted one includes PyTorch's and NCCL's workspaces
PREFILL_TOKENS = 2048  # engines bound their working memory by prefilling about this many tokens at once
_EXPERTS = ("MLP up", "activation", "MLP down", "expert dispatch")  # the operators that run once for each expert


@dataclasses.dataclass
class ServingInputs:
    shape: Shape
    serving: Serving
    device: Device
    fabric: Fabric
    most_flops_per_s: Array  # the highest rated rate that this engine's matmuls may have
    factors: Factors = Factors()


class Pass(NamedTuple):
    """One forward pass through all layers."""

    compute_s: Array
    memory_s: Array
    launches_s: Array  # the host's, beside the GPU's work
    overhead_s: Array  # starting kernels, and the host's work between passes
    comm_s: Array
    link: Speed
    rated_s: Array  # at the card's rated arithmetic and bandwidth, with nothing else to wait for

    def seconds(self, link: Array = 1.0) -> Array:
        return maximum(self.compute_s + self.memory_s + self.overhead_s + link * self.comm_s, self.launches_s)


def _recipe(inputs: ServingInputs, batch: Array, seq_len: Array, flash: Array = True) -> Recipe:
    serving = inputs.serving
    return Recipe(
        batch,
        seq_len,
        dims=serving.dims,
        value_bytes=where(serving.fp32_graph, FP32, HALF),
        linear_bytes=serving.linear_bytes,
        flash=flash,
        fused=1 - maximum(serving.eager, serving.fp32_graph),
        native=1 - serving.eager,
    )


def _weight_ops(inputs: ServingInputs, tokens: Array, constants: Constants) -> list[Op]:
    """Training's operators for so many tokens, without attention, the head and the loss."""
    shape, serving = inputs.shape, inputs.serving
    ops = operators(shape, _recipe(inputs, 1, tokens))
    ops = [op for op in ops if op.kind != "attention" and op.name not in ("head", "loss")]
    experts = minimum(shape.experts, tokens * shape.active_experts)
    rows = tokens * shape.active_experts / experts
    for op in ops:
        if (
            op.name in _EXPERTS
        ):  # an engine runs all experts in one kernel, whose tiles the few rows of each do not fill
            op.launches = op.launches / where(serving.eager, 1, experts)
            op.flops = op.flops * (1 + (shape.experts > 1) * (rows > 1) * constants.expert_tile_rows / rows)
    # Before each of a layer's four matmuls, its input is read and written in 8 bits
    casts = Op("8-bit casts", "elementwise", bytes=(HALF + 1) * tokens * shape.hidden)
    return [*ops, amended(casts, count=4 * maximum(serving.eight_bit, serving.block_scaled))]


def _head(inputs: ServingInputs) -> Op:
    """It runs on each request's last token alone."""
    shape, serving = inputs.shape, inputs.serving
    recipe = dataclasses.replace(_recipe(inputs, 1, 1), linear_bytes=serving.outer_bytes)
    head = linear("head", serving.batch, shape.hidden, shape.vocab / serving.dims.tp, recipe)
    return amended(head, kind="matmul", in_layers=False)


def _cache_bytes(inputs: ServingInputs, tokens: Array) -> Array:
    """Of all requests, each so many tokens long."""
    shape, serving = inputs.shape, inputs.serving
    return serving.batch * shape.cached_tokens(tokens) * shape.kv_bytes_per_token / HALF * serving.kv_bytes


def _rated_s(inputs: ServingInputs, tokens: Array, cache_bytes: Array = 0) -> Array:
    """The roofline: every active weight of the layers multiplies every token; they, the head and the cache are read."""
    shape, serving = inputs.shape, inputs.serving
    active = shape.layer_params - (shape.params - shape.active_params)
    read = active * serving.linear_bytes + shape.hidden * shape.vocab * serving.outer_bytes + cache_bytes
    return maximum(2 * active * tokens / inputs.most_flops_per_s, read / inputs.device.bytes_per_s) / serving.dims.tp


def _comm(inputs: ServingInputs, tokens: Array, constants: Constants) -> tuple[Array, Speed]:
    """Two all-reduces in each layer, and a handover between stages."""
    shape, dims = inputs.shape, inputs.serving.dims
    activations, calls = HALF * tokens * shape.hidden, 2 * shape.layers
    tensors = link_of(inputs.fabric, *dims.tensor_group, constants, inputs.factors)
    quick = where(inputs.serving.eager, 1, constants.engine_latency)  # engines replay low-latency all-reduce kernels
    tensors = tensors._replace(start_s=quick * tensors.start_s, hop_s=quick * tensors.hop_s)
    stages = link_of(inputs.fabric, *dims.pipeline_group, constants, inputs.factors)
    handovers_s = (dims.pp - 1) * send(activations, stages).seconds
    return all_reduce(calls * activations, tensors, calls).seconds + handovers_s, tensors.speed


def _timed(inputs: ServingInputs, ops: list[Op], tokens: Array, ceiling: Roof, constants: Constants) -> Pass:
    compute_s = memory_s = overhead_s = launches = 0.0
    kernel_us = where(inputs.device.hbm, constants.hbm_engine_kernel_us, constants.gddr_engine_kernel_us)
    starts = constants.replace(kernel_us=kernel_us)
    for op in ops:
        forward, count = cost(op, ceiling, starts)[0], runs(op, inputs.shape)
        work_s, computes = maximum(forward.arithmetic_s, forward.traffic_s), forward.arithmetic_s > forward.traffic_s
        compute_s = compute_s + count * computes * work_s
        memory_s = memory_s + count * (1 - computes) * work_s
        overhead_s = overhead_s + count * (forward.seconds - work_s)
        launches = launches + count * op.launches
    host_us = inputs.serving.eager * launches * constants.launch_us * inputs.factors.host_overhead
    comm_s, link = _comm(inputs, tokens, constants)
    return Pass(compute_s, memory_s, 1e-6 * host_us, overhead_s, comm_s, link, _rated_s(inputs, tokens))


def prefill(inputs: ServingInputs, constants: Constants) -> Pass:
    """All prompts. Cards that split the layers work in turn, unless chunks of the prompt follow each other."""
    shape, serving, device = inputs.shape, inputs.serving, inputs.device
    recipe = _recipe(inputs, serving.batch, maximum(1, serving.prompt_tokens), flash=1 - serving.fp32_graph)
    chunks = maximum(1, ceil(recipe.tokens / serving.chunk_tokens))
    weights = shape.layer_params / shape.layers / serving.dims.tp
    unpack = Op("unpacking", "elementwise", bytes=weights * serving.unpacks * (serving.linear_bytes + HALF), launches=0)
    ops = [
        amended(op, count=op.count * chunks) for op in (*_weight_ops(inputs, recipe.tokens / chunks, constants), unpack)
    ]
    for op in operators(shape, recipe):
        if op.kind == "attention" or op.makes_scores:  # a chunk's scores reach only to its own end
            ops.append(amended(op, count=op.count * ((1 + 1 / chunks) / 2 if op.makes_scores else 1)))

    ceiling = roof(device, recipe, constants.replace(sustained_power=1), inputs.factors)  # a burst, not a long run
    s_per_flop = 1 / (ceiling.flops_per_s["linear"] * constants.prefill_efficiency)
    s_per_flop = s_per_flop + serving.block_scaled * constants.block_scaling / device.vector_flops_per_s
    ceiling = ceiling._replace(flops_per_s={**ceiling.flops_per_s, "linear": 1 / s_per_flop})
    whole = _timed(inputs, [*ops, _head(inputs)], recipe.tokens, ceiling, constants)
    share = (1 + (serving.dims.pp - 1) / chunks) / serving.dims.pp
    return whole._replace(
        compute_s=share * whole.compute_s,
        memory_s=share * whole.memory_s,
        overhead_s=share * whole.overhead_s + 1e-3 * constants.first_token_ms * serving.scheduler,
        rated_s=share * whole.rated_s,
    )


def decode(inputs: ServingInputs, constants: Constants) -> Pass:
    """One token for each request, halfway through generation: it reads every weight, and each request's cache."""
    shape, serving = inputs.shape, inputs.serving
    cache_bytes = _cache_bytes(inputs, serving.prompt_tokens + serving.new_tokens / 2)
    layer_bytes = cache_bytes / shape.layers / serving.dims.tp
    flops = (
        2 * layer_bytes / serving.kv_bytes * shape.width / shape.kv_width
    )  # each head multiplies and adds each value
    cache = Op("attention over the cache", "matmul", flops, layer_bytes, launches=3)
    # A quantised weight is turned into a number outside the tensor cores, once for the whole batch
    ops = _weight_ops(inputs, serving.batch, constants)
    weights = sum(op.count * op.sides[1] * op.sides[2] for op in ops if op.kind == "linear")
    quantized = serving.unpacks + serving.block_scaled
    unpack = Op("unpacking", "vector", quantized * weights * constants.unpack_flops, launches=0)

    ceiling = roof(inputs.device, _recipe(inputs, serving.batch, 1), constants, inputs.factors)
    one = _timed(inputs, [*ops, unpack, cache, _head(inputs)], serving.batch, ceiling, constants)
    between_s = 1e-3 * constants.scheduler_ms * serving.scheduler * inputs.factors.host_overhead
    return one._replace(overhead_s=one.overhead_s + between_s, rated_s=_rated_s(inputs, serving.batch, cache_bytes))


def serving_memory(inputs: ServingInputs) -> dict[str, Array]:
    """Of the fullest GPU, at the end of generation."""
    shape, serving, dims = inputs.shape, inputs.serving, inputs.serving.dims
    share = ceil(shape.layers / dims.pp) / shape.layers
    layers, outer = shape.layer_params * serving.linear_bytes, (shape.params - shape.layer_params) * serving.outer_bytes
    weights = maximum(layers * share, (layers + outer) / dims.pp) / dims.tp  # the end cards take fewer layers
    length = serving.prompt_tokens + serving.new_tokens
    cache = _cache_bytes(inputs, length) * share / dims.tp
    at_once = minimum(minimum(serving.batch * length, PREFILL_TOKENS), serving.chunk_tokens)
    # One layer's input, q, k and v; its MLP's gate, up and their product; and each request's logits
    working = at_once * HALF * (4 * shape.hidden + 3 * shape.ffn * shape.active_experts)
    device = weights + cache + working + FP32 * serving.batch * shape.vocab + CONTEXT_GIB * GIB
    return {
        "weights_gib": weights / GIB,
        "kv_cache_gib": cache / GIB,
        "device_gib": device / GIB,
        "fits": device <= inputs.device.capacity_bytes,
    }
