"""A layer's attention: its projections, and softmax attention or linear attention between them."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core import traffic
from gpumodel.core.op import KernelList, Op, Split, Weight, amended, elementwise, in_share, linear, traffic_of
from gpumodel.core.recipe import Projection, Recipe
from gpumodel.core.shape import Attention, Shape
from gpumodel.core.traffic import CAST, FP32, HALF, MASK
from gpumodel.vectorized.arrays import Number, anywhere, ceil, minimum, where

WIDEST_FLASH_HEAD = 256  # wider heads go to SDPA's memory-efficient kernel
CHUNK = 64  # linear attention processes this many tokens at a time
CONVOLUTION_TAPS = 4  # the kernel size of the short convolution before linear attention


class Tokens(NamedTuple):
    """The tokens of one micro-batch. They differ only where a decoder's sequence is not as long as its encoder's."""

    layer: Number  # through an average layer
    queries: Number  # of an average attention
    keys: Number
    outputs: Number  # through the head


def tokens_of(shape: Shape, recipe: Recipe) -> Tokens:
    source = recipe.tokens
    if recipe.target_len is None:
        return Tokens(source, source, source, source)
    target = recipe.sequences * recipe.target_len
    decoder = shape.attentions - 1  # the share of layers that attend to themselves, and then to the source
    layer = (1 - decoder) * source + decoder * target
    queries, keys = layer + decoder * target, layer + decoder * source
    return Tokens(layer, queries / shape.attentions, keys / shape.attentions, where(shape.causal, target, source))


def attention_ops(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """The attention operators of an average layer. Each kind of attention is weighted by its share of the layers."""
    ops, scores = [], _fused_attention if recipe.flash else _eager_attention
    for kind in shape.attention_kinds:
        own = [op for part in (_projections, _around_scores, scores) for op in part(kind, shape, recipe, tokens)]
        ops += in_share([amended(op, name=kind.name + op.name) for op in own] if kind.name else own, kind.share)
    if anywhere(shape.linear_share):
        ops += in_share(_linear_attention(shape, recipe, tokens.layer), shape.linear_share)
    return ops


# The projections


class Matrices(NamedTuple):
    """Linear layers that read the same input, and that fused code runs as one."""

    name: str
    split: Split
    weights: tuple[Weight, ...]


def attention_weights(shape: Shape) -> list[tuple[Number, Weight]]:
    """Every matrix of an attention, with the share of the layers that have it."""
    kinds = [(kind.share, _matrices(kind, shape)) for kind in shape.attention_kinds]
    if anywhere(shape.linear_share):
        kinds.append((shape.linear_share, _linear_matrices(shape)))
    return [(share, weight) for share, groups in kinds for group in groups for weight in group.weights]


def _matrices(kind: Attention, shape: Shape) -> list[Matrices]:
    hidden, queries = shape.hidden, kind.width * (1 + shape.gated_attention)
    output = Matrices("output projection", Split.BY_ROWS, (Weight(kind.out_width, hidden, 1, Projection.O),))
    if shape.latent:
        return [*_latent_matrices(kind, shape), output]
    qkv = (
        Weight(hidden, queries, 1, Projection.Q),
        Weight(hidden, kind.key_width, kind.own_keys, Projection.K),
        Weight(hidden, kind.value_width, kind.own_values, Projection.V),
    )
    return [Matrices("q, k, v projections", Split.BY_COLUMNS, qkv), output]


def _latent_matrices(kind: Attention, shape: Shape) -> list[Matrices]:
    """Keys and values are expanded from one compressed vector, which is all that the KV cache has to keep."""
    down = (
        Weight(shape.hidden, shape.q_rank, where(shape.q_rank, 1, 0), Projection.Q),
        Weight(shape.hidden, shape.kv_rank + shape.rope_dim, 1, Projection.K),
    )
    queries = Weight(where(shape.q_rank, shape.q_rank, shape.hidden), kind.width, 1, Projection.Q)
    expanded = Weight(shape.kv_rank, kind.key_width - shape.heads * shape.rope_dim + kind.value_width, 1, Projection.V)
    return [
        Matrices("latent projections", Split.NOT_AT_ALL, down),
        Matrices("q projection", Split.BY_COLUMNS, (queries,)),
        Matrices("k, v projection", Split.BY_COLUMNS, (expanded,)),
    ]


def _linear_matrices(shape: Shape) -> list[Matrices]:
    inputs = (
        Weight(shape.hidden, shape.linear_qkv_width, 1, Projection.OTHER),
        Weight(shape.hidden, shape.linear_width, 1, Projection.OTHER),  # the output's gate
        Weight(shape.hidden, shape.linear_heads, 2, Projection.OTHER),  # how fast each head learns, and forgets
    )
    output = Weight(shape.linear_width, shape.hidden, 1, Projection.OTHER)
    return [
        Matrices("DeltaNet inputs", Split.BY_COLUMNS, inputs),
        Matrices("DeltaNet output", Split.BY_ROWS, (output,)),
    ]


def _matmul(group: Matrices, rows: Number, recipe: Recipe) -> Op:
    inputs, outputs = group.weights[0].inputs, sum(weight.count * weight.outputs for weight in group.weights)
    return linear(
        group.name,
        (rows, inputs, outputs),
        recipe.value_bytes,
        part="attention",
        split=group.split,
        launches=1 if recipe.fused else sum(weight.count for weight in group.weights),
        weights=group.weights,
        saved_bytes=recipe.value_bytes * rows * inputs if group.split is Split.BY_ROWS else 0.0,
    )


def _qkv_rows(kind: Attention, tokens: Tokens) -> Number:
    kv_width = kind.key_width + kind.value_width
    return (tokens.queries * kind.width + tokens.keys * kv_width) / (kind.width + kv_width)


def _projections(kind: Attention, shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    *inputs, output = _matrices(kind, shape)
    rows = _qkv_rows(kind, tokens)
    ops = [*(_matmul(group, rows, recipe) for group in inputs), _matmul(output, tokens.queries, recipe)]
    return in_share(ops, shape.attentions)


# Softmax attention


def _around_scores(kind: Attention, shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Copies, rotary positions, the output's gate, and all of a layer's biases, with those of its MLP."""
    size, ops, kernels = recipe.value_bytes, [], KernelList()
    if not recipe.fused or (recipe.compiled and not recipe.flash):
        # q, k, v and the output are copied into another layout. Rotary positions do that for q and k on their way
        pairs = 1 if shape.rotary else 2
        kernels.append((shape.attentions * pairs * (kind.out_width + kind.value_width), traffic.RESHAPE))
    if shape.biased:  # on the outputs of q, k and v, of the output and the down projection, and of the up projection
        outputs = shape.attentions * (kind.width + 2 * kind.key_width) + 2 * shape.hidden + shape.ffn
        kernels.append((outputs, traffic.BIAS))
    if kernels:
        ops.append(elementwise("reshapes and biases", size * _qkv_rows(kind, tokens), kernels, launches=4))
    if shape.rotary:
        rotated = tokens.queries * (kind.width + kind.own_keys * kind.key_width)
        ops.append(elementwise("rotary positions", rotated, _rotary_kernels(recipe), part="attention"))
    if shape.gated_attention:
        ops.append(_gate("attention's gate", tokens.queries * kind.out_width, recipe, size))
    return ops


def _rotary_kernels(recipe: Recipe) -> KernelList:
    if recipe.fused:
        return [(recipe.value_bytes, traffic.FUSED_ROTARY)]
    if recipe.autocast:  # cos and sin are fp32, like the residual stream
        return [(FP32, traffic.EAGER_ROTARY), (CAST, traffic.ONE_CAST)]
    return [(recipe.value_bytes, traffic.EAGER_ROTARY)]


def _gate(name: str, elements: Number, recipe: Recipe, size: int) -> Op:
    """x times an activation of the gate, which eager code computes at `size` bytes per value."""
    kernels: KernelList = [(recipe.value_bytes, traffic.FUSED_GATED_ACTIVATION)]
    saved = 2 * recipe.value_bytes
    if not recipe.fused:
        kernels, saved = [(size, traffic.ACTIVATION), (size, traffic.GATE_PRODUCT)], recipe.value_bytes + size
        if size != recipe.value_bytes:
            kernels, saved = [*kernels, (CAST, traffic.CAST_AND_BACK)], saved + size
    return elementwise(name, elements, kernels, part="attention", saved_bytes=elements * saved)


def _keys_per_query(kind: Attention, shape: Shape, recipe: Recipe) -> tuple[Number, Number]:
    """How many keys an average query has in total, and how many of those are not masked."""
    source = keys = target = recipe.seq_len
    causal = shape.causal
    if recipe.target_len is not None:  # encoder, decoder and cross-attention are weighted by their queries
        target, decoder = recipe.target_len, shape.attentions - 1
        queries = (1 - decoder) * source + 2 * decoder * target
        keys = ((1 - decoder) * source * source + decoder * target * (target + source)) / queries
        causal = causal * shape.attentions * target / queries
    # On average a causal query sees half of its s keys, or w (1 - w / 2s) of them under a sliding window of w
    window = minimum(kind.window, target)
    seen = window * (1 - window / target / 2)
    return keys, keys - causal * (target - seen)


def _is_masked(kind: Attention, shape: Shape, recipe: Recipe) -> Number:
    """Whether SDPA gets a mask. transformers passes one for padding, and for a sequence that fills its window."""
    by_sdpa = where(recipe.sdpa, True, kind.width / shape.heads > WIDEST_FLASH_HEAD)
    return where(by_sdpa, where(recipe.padded, 1, recipe.seq_len >= kind.window), 0)


def _fused_attention(kind: Attention, shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """FlashAttention skips masked scores, and saves only q, k, v and one sum for each row of scores.

    It cannot take an explicit mask. SDPA's other kernels can, but they compute every score. Keys and values are then
    repeated for each head, and each layer saves the mask.
    """
    size, masked = recipe.value_bytes, _is_masked(kind, shape, recipe)
    all_keys, seen_keys = _keys_per_query(kind, shape, recipe)
    keys = where(masked, all_keys, seen_keys)
    flops_per_key = 2 * tokens.queries * (kind.width + kind.out_width)  # two matmuls: q.k, and scores.v
    kv_width = where(masked, kind.width + kind.out_width, kind.key_width + kind.value_width)
    inputs = size * (tokens.queries * (kind.width + masked * all_keys) + tokens.keys * kv_width)
    flops = flops_per_key * keys
    attention = Op(
        "fused attention",
        "attention",
        flops=flops,
        bytes=inputs + size * tokens.queries * kind.out_width,
        backward_flops=5 / 2 * flops,  # two gradients for each matmul, and q.k again
        backward_bytes=3 * inputs,  # q, k and v, their gradients, and about as much for the output and its gradient
        launches=3,
        sides=(keys,),
        masked_flops=flops_per_key * all_keys - flops,
        count=shape.attentions,
        part="attention",
        saved_bytes=inputs + FP32 * tokens.queries * shape.heads,
    )
    return [attention]


def _eager_attention(kind: Attention, shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Every score is written and then read, masked or not. Keys and values are repeated for each head."""
    keys, _ = _keys_per_query(kind, shape, recipe)
    flops, scores = 2 * tokens.queries * (kind.width + kind.out_width) * keys, tokens.queries * shape.heads * keys
    q_bytes, out_bytes = (recipe.value_bytes * tokens.queries * width for width in (kind.width, kind.out_width))
    moved = 2 * (recipe.value_bytes * scores + q_bytes + out_bytes)  # the scores twice; q and k; v and the output
    matmuls = Op(
        "attention matmuls",
        "matmul",
        flops=flops,
        bytes=moved,
        backward_flops=2 * flops,
        backward_bytes=2 * moved,
        launches=2 + 4,  # q, k, v and the output are each copied too
        sides=(keys, keys, kind.width / shape.heads),
        count=shape.attentions,
        part="attention",
        saved_bytes=2 * q_bytes + out_bytes,
        makes_scores=True,
    )
    return [matmuls, _softmax(shape, recipe, scores)]


def _softmax(shape: Shape, recipe: Recipe, scores: Number) -> Op:
    size = recipe.value_bytes
    in_fp32 = not recipe.fused and size == HALF and (shape.rms_norm or recipe.autocast)
    kernels: KernelList = (
        [(FP32, traffic.SOFTMAX), (CAST, traffic.CAST_AND_BACK)] if in_fp32 else [(size, traffic.SOFTMAX)]
    )
    saved = FP32 if in_fp32 else size  # its output; or its input, in compiled code
    if recipe.compiled:
        kernels.append((FP32, traffic.COMPILED_SCORES))
    elif not recipe.fused:
        kernels.append((size, traffic.SCALE_AND_MASK))
    if shape.dropout:
        kernels += [(size, traffic.DROPOUT), (MASK, traffic.DROPOUT_MASK)]
        saved += MASK
    if in_fp32 or shape.dropout or recipe.compiled:  # the next matmul reads, and saves, a second tensor
        saved += size
    return elementwise(
        "softmax",
        scores,
        kernels,
        count=shape.attentions,
        part="attention",
        saved_bytes=scores * saved,
        makes_scores=True,
    )


# Linear attention


def _linear_attention(shape: Shape, recipe: Recipe, tokens: Number) -> list[Op]:
    """Gated DeltaNet: a short convolution over q, k and v, the delta rule, and a gate. Its cost per token is fixed."""
    size, mixed = recipe.value_bytes, tokens * shape.linear_qkv_width
    kernels: KernelList = [(size, traffic.ACTIVATION)]  # causal-conv1d's one kernel moves as much as an activation
    if recipe.eager_linear_attention:
        kernels += [(size, traffic.RESHAPE), (size, traffic.ACTIVATION)]
    decay = traffic.ACTIVATION if recipe.fused else traffic.DECAY
    saved = size * mixed * (1 + recipe.eager_linear_attention)
    return [
        *(_matmul(group, tokens, recipe) for group in _linear_matrices(shape)),
        elementwise("short convolution", mixed, kernels, part="attention", saved_bytes=saved),
        elementwise("decay", tokens * shape.linear_heads, [(FP32, decay)], part="attention"),
        *(_delta_loop if recipe.eager_linear_attention else _delta_kernels)(shape, recipe, tokens),
        _gate("DeltaNet's gate", tokens * shape.linear_width, recipe, FP32),
    ]


def _delta_flops(shape: Shape, tokens: Number) -> Number:
    """Per head and token, three matmuls involve the state, and five involve the other tokens of the chunk."""
    return 2 * tokens * shape.linear_width * (3 * shape.linear_head_dim + 5 * CHUNK)


def _delta_kernels(shape: Shape, recipe: Recipe, tokens: Number) -> list[Op]:
    """flash-linear-attention saves q, k, v and a triangular matrix for each chunk. It is memory-bound."""
    size, flops = recipe.value_bytes, _delta_flops(shape, tokens)
    forward, backward, launches = traffic_of(tokens * shape.linear_width, [(size, traffic.DELTA_RULE)])
    saved = size * tokens * (shape.linear_qkv_width + shape.linear_heads * CHUNK)
    costs = flops, forward, 5 / 2 * flops, backward, launches
    sides = CHUNK, shape.linear_head_dim, shape.linear_head_dim
    return [Op("delta rule", "matmul", *costs, from_python=True, sides=sides, part="attention", saved_bytes=saved)]


def _delta_loop(shape: Shape, recipe: Recipe, tokens: Number) -> list[Op]:
    """transformers' fallback pads to whole chunks, and loops over them in fp32."""
    chunks = ceil(recipe.seq_len / CHUNK)
    padded = tokens * chunks * CHUNK / recipe.seq_len
    elements, flops = padded * shape.linear_width, _delta_flops(shape, padded)
    saved = FP32 * elements * traffic.DELTA_SAVED
    setup = elementwise("delta rule's setup", elements, [(FP32, traffic.DELTA_SETUP)], saved_bytes=saved)
    rounds = elementwise("delta rule's loop", elements / chunks, [(FP32, traffic.DELTA_ROUND)], count=chunks)
    slices = elementwise("delta rule's slices", elements, [(FP32, traffic.DELTA_SLICES)], count=chunks)
    matmuls = Op("delta rule", "vector", flops, backward_flops=2 * flops, launches=0)
    return [amended(op, part="attention") for op in (setup, rounds, slices, matmuls)]
