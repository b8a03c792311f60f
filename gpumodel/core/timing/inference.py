"""Prefill and decode: forward passes over the same operators and roofline as training."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from gpumodel.core.arrays import GIB, Array, ceil, maximum, minimum, where
from gpumodel.core.hardware.cluster import Fabric
from gpumodel.core.hardware.device import Device
from gpumodel.core.hardware.rig import Factors
from gpumodel.core.timing.collectives import all_reduce, send
from gpumodel.core.timing.constants import Constants
from gpumodel.core.timing.links import Speed, link_of
from gpumodel.core.timing.roofline import Roof, cost, roof
from gpumodel.core.workload.inference import Serving
from gpumodel.core.workload.op import Op, amended, linear
from gpumodel.core.workload.operators import operators, runs
from gpumodel.core.workload.parallel import ParallelDims
from gpumodel.core.workload.recipe import Recipe
from gpumodel.core.workload.shape import Shape

UNLISTED = 1.6  # an unlisted engine or format raises the range's ratios to this power
PREFILL_TOKENS = 2048  # engines bound their working memory by prefilling about this many tokens at once


@dataclasses.dataclass
class ServingCase:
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
    launches_s: Array
    comm_s: Array
    link: Speed
    rated_s: Array  # at the card's rated arithmetic and bandwidth, with nothing else to wait for

    def seconds(self, link: Array = 1.0) -> Array:
        return maximum(self.compute_s + self.memory_s + link * self.comm_s, self.launches_s)


def _recipe(inputs: ServingCase, seq_len: Array, flash: Array) -> Recipe:
    serving = inputs.serving
    return Recipe(
        serving.batch,
        seq_len,
        dims=ParallelDims(tp=serving.tp),
        value_bytes=where(serving.fp32_graph, 4, 2),
        linear_bytes=serving.linear_bytes,
        fp8=serving.eight_bit,
        flash=flash,
        fused=1 - maximum(serving.eager, serving.fp32_graph),
        native=1 - serving.eager,
    )


def _ops(inputs: ServingCase, recipe: Recipe) -> list[Op]:
    """Training's operators without the loss, and with the head on each request's last token alone."""
    shape, serving = inputs.shape, inputs.serving
    head = linear(
        "head",
        serving.batch,
        shape.hidden,
        shape.vocab / recipe.dims.tp,
        dataclasses.replace(recipe, linear_bytes=serving.outer_bytes),
    )
    ops = [op for op in operators(shape, recipe) if op.name not in ("head", "loss")]
    for op in ops:
        if op.name == "FP8 casts":  # the weights were cast beforehand, and the activations are cast in fused kernels
            op.bytes, op.launches = 3 * recipe.micro_batch * recipe.seq_len * shape.hidden, 2
    return [*ops, amended(head, kind="matmul", in_layers=False)]


def _rated_s(inputs: ServingCase, recipe: Recipe, cached_tokens: Array) -> Array:
    """The roofline: every active weight of the layers multiplies every token; they, the head and the cache are read."""
    shape, serving = inputs.shape, inputs.serving
    active = shape.layer_params - (shape.params - shape.active_params)
    weights = active * serving.linear_bytes + shape.hidden * shape.vocab * serving.outer_bytes
    cache = cached_tokens * shape.kv_bytes_per_token / 2 * serving.kv_bytes
    flops = 2 * active * recipe.micro_batch * recipe.seq_len
    return maximum(flops / inputs.most_flops_per_s, (weights + cache) / inputs.device.bytes_per_s) / serving.tp


def _timed(
    inputs: ServingCase, recipe: Recipe, ops: list[Op], ceiling: Roof, constants: Constants, cached_tokens: Array = 0
) -> Pass:
    shape, serving = inputs.shape, inputs.serving
    compute_s = total_s = launches = 0.0
    for op in ops:
        forward, _ = cost(op, ceiling, constants)
        compute_s = compute_s + runs(op, shape) * forward.compute_s
        total_s = total_s + runs(op, shape) * forward.seconds
        launches = launches + runs(op, shape) * op.launches
    activations, calls = 2 * recipe.micro_batch * recipe.seq_len * shape.hidden, 2 * shape.layers
    tensors = link_of(inputs.fabric, serving.tp, 1, constants, inputs.factors)
    quick = where(serving.eager, 1, constants.engine_latency)  # engines replay low-latency all-reduce kernels
    tensors = tensors._replace(start_s=quick * tensors.start_s, hop_s=quick * tensors.hop_s)
    stages = link_of(inputs.fabric, serving.pp, serving.tp, constants, inputs.factors)
    comm_s = (
        all_reduce(calls * activations, tensors, calls).seconds + (serving.pp - 1) * send(activations, stages).seconds
    )
    launches_s = serving.eager * launches * 1e-6 * constants.launch_us * inputs.factors.host_overhead
    return Pass(
        compute_s, total_s - compute_s, launches_s, comm_s, tensors.speed, _rated_s(inputs, recipe, cached_tokens)
    )


def prefill(inputs: ServingCase, constants: Constants) -> Pass:
    """All prompts. Cards that split the layers work in turn, unless chunks of the prompt follow each other."""
    serving = inputs.serving
    recipe = _recipe(inputs, maximum(1, serving.prompt_tokens), serving.flash)
    chunks = maximum(1, ceil(recipe.micro_batch * recipe.seq_len / serving.chunk_tokens))
    ceiling = roof(inputs.device, recipe, constants, inputs.factors)
    ops = _ops(inputs, recipe)
    for op in ops:
        if op.kind == "linear":
            op.flops = (
                op.flops
                / constants.prefill_efficiency
                / where(serving.unpacks * (1 - serving.fp32_graph), constants.unpacked_prefill, 1)
            )
        if op.makes_scores:  # a chunk attends only to what came before it
            op.count = op.count * (1 + 1 / chunks) / 2
    weights = inputs.shape.layer_params / inputs.shape.layers / serving.tp
    unpack = Op("unpacking", "elementwise", bytes=weights * serving.unpacks * (serving.linear_bytes + 2), launches=0)
    whole = _timed(inputs, recipe, [*ops, amended(unpack, count=chunks)], ceiling, constants)
    share = (1 + (serving.pp - 1) / chunks) / serving.pp
    return whole._replace(
        compute_s=share * whole.compute_s,
        memory_s=share * whole.memory_s + 1e-3 * constants.first_token_ms,
        rated_s=share * whole.rated_s,
    )


def decode(inputs: ServingCase, constants: Constants) -> Pass:
    """One token for each request, halfway through generation: it reads every weight, and each request's cache."""
    shape, serving = inputs.shape, inputs.serving
    recipe = _recipe(inputs, 1, True)
    ceiling = roof(inputs.device, recipe, constants, inputs.factors)
    ceiling = ceiling._replace(
        bytes_per_s=ceiling.bytes_per_s * where(inputs.device.hbm, constants.hbm_decode_efficiency, 1)
    )
    cached_tokens = serving.batch * (serving.prompt_tokens + serving.new_tokens / 2)
    keys = cached_tokens / serving.tp
    cache = Op(
        "attention over the cache", "matmul", 4 * keys * shape.width, 2 * keys * shape.kv_width * serving.kv_bytes
    )
    cache.bytes, cache.launches = cache.bytes / constants.cache_efficiency, 3
    ops = [op for op in _ops(inputs, recipe) if op.kind != "attention"]
    for op in ops:
        if op.kind == "linear":
            op.bytes = op.bytes / where(serving.unpacks, constants.unpacked_decode, 1)
    return _timed(
        inputs, recipe, [*ops, cache], ceiling, constants.replace(kernel_us=constants.decode_kernel_us), cached_tokens
    )


def _rates(name: str, tokens: Array, one: Pass, spread: Array) -> dict[str, Array]:
    """Tokens a second with the 80% range, in which GPU and link errors are independent. It stops at the roofline."""
    rate = tokens / one.seconds()
    slow, fast = (np.log(one.seconds(one.link.middle / end) / one.seconds()) for end in (one.link.low, one.link.high))
    low, high = (np.exp(sign * np.hypot(np.log(spread), shift)) for sign, shift in ((-1, slow), (1, fast)))
    return {
        f"{name}_tokens_per_s": rate,
        f"{name}_tokens_per_s_low": rate * low,
        f"{name}_tokens_per_s_high": maximum(rate, minimum(rate * high, tokens / one.rated_s)),
    }


def _memory(inputs: ServingCase, constants: Constants) -> dict[str, Array]:
    """Of the fullest GPU, at the end of generation."""
    shape, serving = inputs.shape, inputs.serving
    share = ceil(shape.layers / serving.pp) / shape.layers
    layers, outer = shape.layer_params * serving.linear_bytes, (shape.params - shape.layer_params) * serving.outer_bytes
    weights = maximum(layers * share, (layers + outer) / serving.pp) / serving.tp  # the end cards take fewer layers
    tokens = serving.batch * (serving.prompt_tokens + serving.new_tokens)
    cache = tokens * shape.kv_bytes_per_token / 2 * serving.kv_bytes * share / serving.tp
    at_once = minimum(minimum(tokens, PREFILL_TOKENS), serving.chunk_tokens)
    working = at_once * 2 * (4 * shape.hidden + 3 * shape.ffn * shape.active_experts) + 4 * serving.batch * shape.vocab
    device = weights + cache + working + constants.context_gib * GIB
    return {
        "weights_gib": weights / GIB,
        "kv_cache_gib": cache / GIB,
        "device_gib": device / GIB,
        "fits": device <= inputs.device.capacity_bytes,
    }


def serving_results(inputs: ServingCase, constants: Constants) -> dict[str, Array]:
    """Every named result. `decode_bottleneck` is an index into step.BOTTLENECKS."""
    serving, first, each = inputs.serving, prefill(inputs, constants), decode(inputs, constants)
    power = where(serving.listed, 1, UNLISTED)
    gpu_s = each.compute_s + each.memory_s
    on_gpu = where(each.launches_s > gpu_s, 2, where(each.compute_s > each.memory_s, 3, 4))
    return {
        **_rates("prefill", serving.batch * serving.prompt_tokens, first, constants.prefill_spread**power),
        **_rates("decode", serving.batch, each, constants.decode_spread**power),
        "decode_bottleneck": where(each.comm_s > maximum(gpu_s, each.launches_s), 0, on_gpu),
        **_memory(inputs, constants),
    }
