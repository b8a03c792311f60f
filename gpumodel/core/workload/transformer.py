"""A transformer's operators, for one micro-batch on one GPU.

traffic.py counts what the kernels between matmuls move. tests/oracle checks FLOPs, traffic and saved bytes against
PyTorch. Under tensor parallelism every operator is split, the norms along the sequence.
"""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.workload import traffic
from gpumodel.core.workload.adapters import linear_maps
from gpumodel.core.workload.op import Op, amended, elementwise, linear
from gpumodel.core.workload.recipe import Recipe
from gpumodel.core.workload.shape import Shape
from gpumodel.core.workload.traffic import CAST, FP32, HALF

FP8 = 1  # byte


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


def transformer_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    tokens = tokens_of(shape, recipe)
    groups = (_norms, _projections, _attention, _mlp, _experts, _adapters, _narrow_weights, _embedding_and_head)
    return [op for group in groups for op in group(shape, recipe, tokens) if anywhere(op.count > 0)]


def _norm(shape: Shape, recipe: Recipe, tokens: Array, readers: Array) -> Op:
    """A norm whose output `readers` matmuls read. Each keeps it whole under tp, and its own copy under autocast."""
    stream, tp = recipe.stream_bytes, recipe.dims.tp
    in_steps = (1 - recipe.fused) * shape.rms_norm
    copies = where(recipe.autocast * in_steps, readers, 1)
    elements = tokens * shape.hidden / tp
    op = elementwise(
        "norms",
        elements,
        ((1 - in_steps) * stream, traffic.FUSED_NORM),
        (in_steps * FP32, traffic.RMS_STATISTICS),
        (in_steps * (stream == HALF) * CAST, traffic.CAST_AND_BACK),
        (in_steps * stream, traffic.NORM_WEIGHT),
        ((1 - recipe.fused) * recipe.autocast * copies * CAST, traffic.ONE_CAST),
    )
    # It saves its input, in steps the normalised values too, and for each token its scale and a LayerNorm's mean
    saved = stream + in_steps * FP32 + copies * recipe.value_bytes * tp
    op.saved_bytes = elements * saved + tokens / tp * (2 - shape.rms_norm) * FP32
    return op


def _norms(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Each attention and each MLP is a block, with a norm before it and a residual add after it."""
    blocks, eager = shape.attentions + 1, 1 - recipe.fused
    mean_tokens = (shape.attentions * tokens.queries + tokens.layer) / blocks
    readers = (3 * shape.attentions + 1 + shape.gated) / blocks  # q, k and v; up, and the gate
    elements = mean_tokens * shape.hidden / recipe.dims.tp
    residuals = elementwise(
        "residuals",
        elements,
        (recipe.fused * recipe.stream_bytes, traffic.FUSED_RESIDUAL),
        (eager * recipe.stream_bytes, traffic.EAGER_RESIDUAL),
        (shape.dropout * eager * recipe.value_bytes, traffic.DROPOUT),
        (shape.dropout, traffic.DROPOUT_MASK),
    )
    return [
        amended(_norm(shape, recipe, mean_tokens, readers), count=blocks),
        amended(residuals, count=blocks, saved_bytes=elements * shape.dropout),
    ]


def _projections(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    size, tp, eager = recipe.value_bytes, recipe.dims.tp, 1 - recipe.fused
    width, kv_width = shape.width / tp, shape.kv_width / tp
    qkv_width = width + 2 * kv_width  # keys and values
    rows = (tokens.queries * width + tokens.keys * 2 * kv_width) / qkv_width
    qkv = linear("q, k, v projections", rows, shape.hidden, qkv_width, recipe)
    out = linear("output projection", tokens.queries, width, shape.hidden, recipe)
    rotary = elementwise(
        "rotary positions",
        tokens.queries * (width + kv_width),
        (eager * size, traffic.EAGER_ROTARY),
        (recipe.fused * size, traffic.FUSED_ROTARY),
    )
    # q, k, v and the output change their layout, which for q and k the rotation does on its way
    reshaped = eager * shape.attentions * (2 - shape.rotary) * (width + kv_width)
    # The outputs of q, k and v; of the output projection and the MLP's last matmul; and of its first
    biased = shape.biased * (shape.attentions * qkv_width + (2 * shape.hidden + shape.ffn) / tp)
    reshapes = elementwise("reshapes and biases", size * rows, (reshaped, traffic.RESHAPE), (biased, traffic.BIAS))
    return [
        amended(reshapes, count=reshaped + biased > 0, launches=4),
        amended(qkv, count=shape.attentions, launches=where(recipe.fused, 1, 3)),
        amended(out, count=shape.attentions, saved_bytes=size * tokens.queries * width),
        amended(rotary, count=shape.rotary),
    ]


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


def _attention(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Two matmuls, q.k and scores.v, each of 2 FLOPs for every query, key and unit of width."""
    size, tp = recipe.value_bytes, recipe.dims.tp
    (all_keys, seen_keys), width = _keys_per_query(shape, recipe), shape.width / tp
    flops_per_key, rows = 2 * 2 * tokens.queries * width, tokens.queries * shape.heads / tp
    q_bytes, ops = size * tokens.queries * width, []
    if anywhere(recipe.flash):  # it skips what is masked, and saves q, k, v and one sum a row
        flops, qkv_bytes = flops_per_key * seen_keys, q_bytes + 2 * size * tokens.keys * shape.kv_width / tp
        fused = Op("fused attention", "attention", flops, qkv_bytes + q_bytes, sides=(seen_keys,), launches=3)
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
        (shape.dropout * size, traffic.DROPOUT),
        (shape.dropout, traffic.DROPOUT_MASK),
    )
    # Its output; what the next matmul reads, if a cast or dropout made that a new tensor; and dropout's mask
    return amended(op, saved_bytes=scores * (own_size + maximum(upcast, shape.dropout) * size + shape.dropout))


def repeats_last_matmul(shape: Shape, recipe: Recipe) -> Array:
    """Checkpointing skips a layer's last matmul, unless dropout, an adapter or a router saves something after it."""
    adapted = (recipe.lora_rank > 0) * recipe.lora_targets.down
    return 1 - recipe.stops_early * (1 - shape.dropout) * (1 - adapted) * (shape.experts == 1)


def _busy_experts(shape: Shape, tokens: Tokens) -> tuple[Array, Array]:
    """The experts that have any token, and each one's equal share of the tokens."""
    routed = tokens.layer * shape.active_experts
    experts = minimum(shape.experts, maximum(routed, 1))
    return experts, routed / experts


def _mlp(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    size, ffn, gated = recipe.value_bytes, shape.ffn / recipe.dims.tp, shape.gated
    experts, rows = _busy_experts(shape, tokens)
    up = linear("MLP up", rows, shape.hidden, (1 + gated) * ffn, recipe)
    down = linear("MLP down", rows, ffn, shape.hidden, recipe)
    eager_gate, fused_gate = gated * (1 - recipe.fused), gated * recipe.fused
    in_steps = shape.unfused_gelu * (1 - recipe.fused)
    activation = elementwise(
        "activation",
        rows * ffn,
        ((1 - fused_gate) * (1 - in_steps) * size, traffic.ACTIVATION),
        (in_steps * size, traffic.GELU_IN_STEPS),
        (eager_gate * size, traffic.GATE_PRODUCT),
        (fused_gate * size, traffic.FUSED_GATED_ACTIVATION),
    )
    # Its input and output; the gate's other input, and in eager code the activated one; 0.5 x, tanh and 1 + tanh
    saved = 2 + gated + eager_gate + 3 * in_steps
    return [
        amended(up, count=experts, launches=1 + eager_gate),
        amended(activation, count=experts, saved_bytes=saved * size * rows * ffn),
        amended(down, count=experts, repeated=repeats_last_matmul(shape, recipe)),
    ]


def _experts(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    sparse = shape.experts > 1
    if not anywhere(sparse):
        return []
    experts, rows = _busy_experts(shape, tokens)
    router = linear("router", tokens.layer, shape.hidden, shape.experts, recipe, "matmul")
    elements = rows * shape.hidden / recipe.dims.tp
    dispatch = elementwise("expert dispatch", elements, (recipe.value_bytes, traffic.DISPATCH))
    # Eager code saves each expert's input and output. It also finds the expert's tokens and their weights
    saved, launches = (1 - recipe.fused) * 2 * recipe.value_bytes * elements, where(recipe.fused, 2, 3 + 4)
    return [
        amended(router, count=sparse, launches=8),  # the matmul, softmax, top-k, two to normalise, three for the masks
        amended(dispatch, count=sparse * experts, saved_bytes=saved, launches=launches),
    ]


def _adapters(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    if not anywhere(recipe.lora_rank):
        return []
    size, rows, eager = recipe.value_bytes, tokens.layer / recipe.dims.tp, 1 - recipe.compiled
    used = linear_maps(shape, shape.active_experts, recipe.lora_targets)
    op = elementwise(
        "LoRA adapters",
        size * rows,
        (eager * used.inputs, traffic.ADAPTER_INPUT),
        (eager * used.outputs, traffic.ADAPTER_OUTPUT),
        (recipe.compiled * used.inputs, traffic.COMPILED_ADAPTER_INPUT),
        (recipe.compiled * used.outputs, traffic.COMPILED_ADAPTER_OUTPUT),
    )
    op.kind, op.flops = "matmul", 2 * rows * (used.inputs + used.outputs) * recipe.lora_rank
    maps = linear_maps(shape, shape.experts, recipe.lora_targets).count
    op.backward_flops, op.launches, op.in_reference = 2 * op.flops, maps * op.launches, False
    return [amended(op, count=recipe.lora_rank > 0, saved_bytes=size * tokens.layer * recipe.lora_rank * maps)]


def _narrow_weights(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """What quantised weights and FP8 add around each of a layer's linear maps."""
    if not anywhere(recipe.quantized + recipe.fp8):
        return []
    size, tp = recipe.value_bytes, recipe.dims.tp
    weights, maps = shape.layer_params / shape.layers / tp, linear_maps(shape, shape.experts).count
    unpacked = weights * (recipe.frozen_bytes + size)  # in each pass: two kernels for the scales, one for the weights
    unpack = Op("unpacking weights", "elementwise", bytes=unpacked, backward_bytes=unpacked, launches=3 * maps)

    # An FP8 operand is read for its largest value, then read again and written. Native code fuses the first read
    cast, used = (2 - recipe.native) * size + FP8, linear_maps(shape, shape.active_experts)
    inputs, outputs = tokens.layer * used.inputs / tp, tokens.layer * used.outputs / tp
    casts = Op("FP8 casts", "elementwise", bytes=cast * (inputs + weights), launches=2 * maps)
    casts.backward_bytes = cast * outputs + FP8 * (inputs + weights + outputs)  # each is also written transposed
    return [amended(unpack, count=recipe.quantized), amended(casts, count=recipe.fp8)]


def _embedding_and_head(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    tp, has_head = recipe.dims.tp, shape.head_width > 0
    embedding = elementwise("embedding", tokens.layer * shape.hidden / tp, (recipe.value_bytes, traffic.EMBEDDING))
    head = linear("head", tokens.outputs, maximum(1, shape.head_width), shape.vocab / tp, recipe, "matmul")
    if anywhere(recipe.trains_head):  # beside frozen layers, its weight's gradient is a second matmul
        head.backward_flops = head.backward_flops + recipe.trains_head * head.flops
        head.backward_bytes = head.backward_bytes + recipe.trains_head * head.bytes
    ops = [embedding, amended(_norm(shape, recipe, tokens.outputs, 1), name="last norm")]
    if anywhere(shape.outer_weights):
        width = maximum(1, shape.outer_weights / shape.hidden / tp)
        outer = linear("outer projections", tokens.layer, shape.hidden, width, recipe, "matmul")
        ops.append(amended(outer, count=shape.outer_weights > 0))
    loss = _loss(shape, recipe, tokens.outputs * shape.vocab / tp)
    ops += [amended(head, count=has_head), amended(loss, count=has_head)]
    return [amended(op, in_layers=False) for op in ops]


def _loss(shape: Shape, recipe: Recipe, logits: Array) -> Op:
    size, eager = recipe.value_bytes, recipe.eager_loss
    upcast = (size == HALF) * maximum(recipe.autocast, shape.fp32_loss)
    own_size = where(upcast, FP32, size)
    op = elementwise(
        "loss",
        logits,
        (eager * own_size, traffic.EAGER_LOSS),
        (eager * upcast * CAST, traffic.ONE_CAST),
        ((1 - eager) * size, traffic.FUSED_LOSS),
    )
    # At the peak: the log-probabilities, the gradients that are alive, and the logits if they are another format's
    peak = recipe.loss_tensors * own_size + (recipe.loss_tensors > 0) * upcast * HALF
    saved = minimum(peak, own_size)
    return amended(op, saved_bytes=logits * saved, scratch_bytes=logits * (peak - saved))
