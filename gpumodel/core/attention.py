"""Attention's operators, fused or eager, and the tokens that pass through them."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core import traffic
from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.op import Op, amended, elementwise
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.traffic import CAST, FP32, HALF


class Tokens(NamedTuple):
    """Of one micro-batch. They differ only where a decoder's sequence is not as long as its encoder's."""

    layer: Array  # through a mean layer
    queries: Array  # of a mean attention
    keys: Array
    outputs: Array  # through the head


def tokens_of(shape: Shape, recipe: Recipe) -> Tokens:
    if recipe.target_len is None:
        return Tokens(*[recipe.tokens] * 4)
    source, target = recipe.tokens, recipe.sequences * recipe.target_len
    decoder = shape.attentions - 1  # the share of layers that attend to themselves, and then to the source
    layer = (1 - decoder) * source + decoder * target
    queries, keys = layer + decoder * target, layer + decoder * source
    return Tokens(layer, queries / shape.attentions, keys / shape.attentions, where(shape.causal, target, source))


def _keys_per_query(shape: Shape, recipe: Recipe) -> tuple[Array, Array]:
    """For a mean query of a mean attention: all keys, and those that no mask hides."""
    source = keys = target = recipe.seq_len
    causal = shape.causal
    if recipe.target_len is not None:  # each kind of attention counts by its queries
        target, decoder = recipe.target_len, shape.attentions - 1
        queries = (1 - decoder) * source + 2 * decoder * target
        keys = ((1 - decoder) * source * source + decoder * target * (target + source)) / queries
        causal = causal * shape.attentions * target / queries
    # A query sees half of its sequence on average. With a window, the queries past it see the window alone
    window = minimum(shape.sliding_window, target)
    seen = (1 - shape.sliding_share) * target / 2 + shape.sliding_share * window * (1 - window / target / 2)
    return keys, keys - causal * (target - seen)


def attention_ops(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Two matmuls, q.k and scores.v, each of 2 FLOPs for every query, key and unit of width."""
    size, tp = recipe.value_bytes, recipe.dims.tp
    (all_keys, seen_keys), width = _keys_per_query(shape, recipe), shape.width / tp
    flops_per_key, rows = 2 * 2 * tokens.queries * width, tokens.queries * shape.heads / tp
    q_bytes, ops = size * tokens.queries * width, []
    if anywhere(recipe.flash):  # it skips what is masked, and saves q, k, v and one sum a row
        flops, qkv_bytes = flops_per_key * seen_keys, q_bytes + 2 * size * tokens.keys * shape.kv_width / tp
        fused = Op("fused attention", "attention", flops, qkv_bytes + q_bytes, sides=(seen_keys,), launches=3)
        fused.masked_flops = flops_per_key * all_keys - flops
        fused.backward_flops = 5 / 2 * flops  # two gradients for each matmul, and q.k again
        fused.backward_bytes = 3 * qkv_bytes  # q, k and v, their gradients, and about as much for the output and its
        ops.append(amended(fused, count=shape.attentions * recipe.flash, saved_bytes=qkv_bytes + FP32 * rows))
    if anywhere(1 - recipe.flash):  # every score is written, then read; keys and values are repeated for each head
        flops, scores, count = flops_per_key * all_keys, rows * all_keys, shape.attentions * (1 - recipe.flash)
        moved = 2 * size * scores + 4 * q_bytes  # q, k, v and the output
        matmuls = Op("attention matmuls", "matmul", flops, moved, 2 * flops, 2 * moved, saved_bytes=3 * q_bytes)
        matmuls.sides = (all_keys, all_keys, shape.width / shape.heads)
        ops.append(amended(matmuls, count=count, launches=2 + 4, makes_scores=True))  # and a copy of each of the four
        ops.append(amended(_softmax(shape, recipe, scores), count=count, makes_scores=True))
    return ops


def _softmax(shape: Shape, recipe: Recipe, scores: Array) -> Op:
    size, eager = recipe.value_bytes, 1 - recipe.fused
    upcast = eager * (size == HALF) * maximum(shape.rms_norm, recipe.autocast)
    own_size = where(upcast, FP32, size)
    op = elementwise(
        "softmax",
        scores,
        (own_size, traffic.SOFTMAX),
        (upcast * CAST, traffic.CAST_AND_BACK),
        (eager * size, traffic.SCALE_AND_MASK),
        (recipe.compiled * FP32, traffic.COMPILED_SCORES),
        (shape.dropout * size, traffic.DROPOUT),
        (shape.dropout, traffic.DROPOUT_MASK),
    )
    # Its output; what the next matmul reads, if a cast or dropout made that a new tensor; and dropout's mask
    # Compiled code keeps the input in place of the output, so that what the matmul reads is always a second tensor
    second = maximum(maximum(upcast, shape.dropout), recipe.compiled)
    return amended(op, saved_bytes=scores * (own_size + second * size + shape.dropout))
