"""A transformer's operators, for one micro-batch on one GPU.

traffic.py counts what the kernels between matmuls move. tests/oracle checks FLOPs, traffic and saved bytes against
PyTorch. Under tensor parallelism every operator is split, the norms along the sequence.
"""

from __future__ import annotations

from gpumodel.core import traffic
from gpumodel.core.adapters import linear_maps
from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.attention import Tokens, attention_ops, tokens_of
from gpumodel.core.op import Op, amended, elementwise, linear
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.traffic import CAST, FP32, HALF

FP8 = 1  # byte


def transformer_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    tokens = tokens_of(shape, recipe)
    layer = (_norms, _inner_norms, _projections, attention_ops, _mlp, _experts, _adapters, _narrow_weights)
    groups = (*layer, _embedding_and_head)
    return [op for group in groups for op in group(shape, recipe, tokens) if anywhere(op.count > 0)]


def _norm_kernels(shape: Shape, recipe: Recipe, size: Array) -> list[tuple[Array, traffic.Passes]]:
    """Of a norm whose input has values of `size` bytes."""
    in_steps = (1 - recipe.fused) * shape.rms_norm
    return [
        ((1 - in_steps - recipe.compiled) * size, traffic.FUSED_NORM),
        (recipe.compiled * size, traffic.COMPILED_NORM_STREAM),
        (in_steps * FP32, traffic.RMS_STATISTICS),
        (in_steps * (size == HALF) * CAST, traffic.CAST_AND_BACK),
        (in_steps * size, traffic.NORM_WEIGHT),
    ]


def _norm_saved_bytes(shape: Shape, recipe: Recipe, size: Array) -> Array:
    """Its input. In steps that is fp32, and a weight that trains needs the normalised value too."""
    return where((1 - recipe.fused) * shape.rms_norm, FP32 + (recipe.lora_rank == 0) * size, size)


def _norm(shape: Shape, recipe: Recipe, tokens: Array, readers: Array, kept: Array) -> Op:
    """A norm whose output `readers` matmuls read. If `kept`, that is whole under tp, and a copy each under autocast."""
    stream, tp, casts = recipe.stream_bytes, recipe.dims.tp, (1 - recipe.fused) * recipe.autocast
    one_qkv = (1 - shape.rms_norm) * (shape.causal == 1)  # GPT-2 makes q, k and v in one matmul
    copies = where(casts * (1 - one_qkv), readers, 1)
    elements = tokens * shape.hidden / tp
    op = elementwise(
        "norms",
        elements,
        *_norm_kernels(shape, recipe, stream),
        (recipe.compiled * recipe.value_bytes, traffic.COMPILED_NORM_VALUES),
        (casts * copies * CAST, traffic.ONE_CAST),
    )
    outputs = kept * copies * recipe.value_bytes * tp
    statistics = (2 - shape.rms_norm) * FP32  # for each token its scale, and a LayerNorm's mean
    op.saved_bytes = elements * (_norm_saved_bytes(shape, recipe, stream) + outputs) + tokens / tp * statistics
    return op


def _inner_norms(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Some models also normalise the queries and the keys, or the outputs of the attention and the MLP."""
    count = 2 * shape.qk_norm + 2 * shape.post_norms
    if not anywhere(count):
        return []
    widths = shape.qk_norm * (shape.width + shape.kv_width) + shape.post_norms * 2 * shape.hidden
    size, elements = recipe.value_bytes, tokens.layer * widths / maximum(1, count) / recipe.dims.tp
    op = elementwise("inner norms", elements, *_norm_kernels(shape, recipe, size))
    return [amended(op, count=count, saved_bytes=elements * _norm_saved_bytes(shape, recipe, size))]


def _norms(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Each attention and each MLP is a block, with a norm before it and a residual add after it."""
    blocks, eager = shape.attentions + 1, 1 - recipe.fused
    mean_tokens = (shape.attentions * tokens.queries + tokens.layer) / blocks
    readers = (3 * shape.attentions + 1 + shape.gated) / blocks  # q, k and v; up, and the gate
    to = recipe.lora_targets
    kept = recipe.saves_input((shape.attentions * minimum(1, to.q + to.k + to.v) + maximum(to.gate, to.up)) / blocks)
    elements = mean_tokens * shape.hidden / recipe.dims.tp
    residuals = elementwise(
        "residuals",
        elements,
        ((recipe.fused - recipe.compiled) * recipe.stream_bytes, traffic.FUSED_RESIDUAL),
        (eager * recipe.stream_bytes, traffic.EAGER_RESIDUAL),
        (shape.dropout * eager * recipe.value_bytes, traffic.DROPOUT),
        (shape.dropout, traffic.DROPOUT_MASK),
    )
    return [
        amended(_norm(shape, recipe, mean_tokens, readers, kept), count=blocks),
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
        (eager * recipe.stream_bytes, traffic.EAGER_ROTARY),  # cos and sin have the stream's format
        (eager * recipe.autocast * CAST, traffic.ONE_CAST),
        (recipe.fused * size, traffic.FUSED_ROTARY),
    )
    # q, k, v and the output change their layout, which for q and k the rotation does on its way
    copies = maximum(eager, recipe.compiled * (1 - recipe.flash))
    reshaped = copies * shape.attentions * (2 - shape.rotary) * (width + kv_width)
    # The outputs of q, k and v; of the output projection and the MLP's last matmul; and of its first
    biased = shape.biased * (shape.attentions * qkv_width + (2 * shape.hidden + shape.ffn) / tp)
    reshapes = elementwise("reshapes and biases", size * rows, (reshaped, traffic.RESHAPE), (biased, traffic.BIAS))
    return [
        amended(reshapes, count=reshaped + biased > 0, launches=4),
        amended(qkv, count=shape.attentions, launches=where(recipe.fused, 1, 3)),
        amended(out, count=shape.attentions, saved_bytes=size * tokens.queries * width),
        amended(rotary, count=shape.rotary),
    ]


def repeats_last_matmul(shape: Shape, recipe: Recipe) -> Array:
    """Checkpointing skips a layer's last matmul, unless dropout, an adapter, a router or a norm saves after it."""
    adapted = (recipe.lora_rank > 0) * recipe.lora_targets.down
    return 1 - recipe.stops_early * (1 - shape.dropout) * (1 - adapted) * (shape.experts == 1) * (1 - shape.post_norms)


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
    own_size = where(in_steps, recipe.stream_bytes, size)  # CUDA's autocast runs x^3, and so all after it, in fp32
    activation = elementwise(
        "activation",
        rows * ffn,
        ((1 - fused_gate) * (1 - in_steps) * size, traffic.ACTIVATION),
        (in_steps * own_size, traffic.GELU_IN_STEPS),
        (in_steps * recipe.autocast * CAST, traffic.CAST_AND_BACK),
        (eager_gate * size, traffic.GATE_PRODUCT),
        (fused_gate * size, traffic.FUSED_GATED_ACTIVATION),
    )
    # Its input, and in steps tanh and 1 + tanh. Its output; the gate's other input, the activated one; and 0.5 x
    saved = own_size * (1 + 2 * in_steps) + size * (
        recipe.saves_input(recipe.lora_targets.down) + gated + eager_gate + in_steps
    )
    return [
        amended(up, count=experts, launches=1 + eager_gate),
        amended(activation, count=experts, saved_bytes=saved * rows * ffn),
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
        (recipe.casts_adapters * used.inputs * CAST / size, traffic.CAST_AND_BACK),
        (eager * used.outputs, traffic.ADAPTER_OUTPUT),
        (recipe.compiled * used.inputs, traffic.COMPILED_ADAPTER_INPUT),
        (recipe.compiled * used.outputs, traffic.COMPILED_ADAPTER_OUTPUT),
    )
    op.kind, op.flops = "matmul", 2 * rows * (used.inputs + used.outputs) * recipe.lora_rank
    maps = linear_maps(shape, shape.experts, recipe.lora_targets).count
    op.backward_flops, op.launches, op.in_reference = 2 * op.flops, maps * op.launches, False
    saved = recipe.lora_rank * maps + recipe.casts_adapters * used.inputs  # A's output, and its own copy of its input
    return [amended(op, count=recipe.lora_rank > 0, saved_bytes=size * tokens.layer * saved)]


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
    last_kept = maximum(recipe.lora_rank == 0, recipe.trains_head)
    ops = [embedding, amended(_norm(shape, recipe, tokens.outputs, 1, last_kept), name="last norm")]
    if anywhere(shape.outer_weights):
        width = maximum(1, shape.outer_weights / shape.hidden / tp)
        outer = linear("outer projections", tokens.layer, shape.hidden, width, recipe, "matmul")
        ops.append(amended(outer, count=shape.outer_weights > 0))
    loss = _loss(shape, recipe, tokens.outputs * shape.vocab / tp)
    ops += [amended(head, count=has_head), amended(loss, count=has_head)]
    return [amended(op, in_layers=False) for op in ops]


def _loss(shape: Shape, recipe: Recipe, logits: Array) -> Op:
    size, eager = recipe.value_bytes, recipe.eager_loss
    upcast = eager * (size == HALF) * maximum(recipe.autocast, shape.fp32_loss)
    own_size = where(upcast, FP32, size)
    op = elementwise(
        "loss",
        logits,
        (eager * own_size, traffic.EAGER_LOSS),
        (eager * upcast * CAST, traffic.ONE_CAST),
        ((1 - eager) * size, traffic.FUSED_LOSS),
    )
    # At the peak: the log-probabilities, the gradients that are alive, and in eager code the logits beside them
    peak = recipe.loss_tensors * own_size + eager * size
    saved = minimum(peak, own_size)
    return amended(op, saved_bytes=logits * saved, scratch_bytes=logits * (peak - saved))
