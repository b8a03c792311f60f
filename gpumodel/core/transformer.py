"""A plain transformer's operators, for one micro-batch, on one GPU that holds and trains the whole model.

traffic.py counts what each kernel between the matmuls moves. tests/oracle checks the FLOPs, the traffic and the saved
bytes against PyTorch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gpumodel.core import traffic
from gpumodel.core.arrays import Number, anywhere, maximum, minimum, where
from gpumodel.core.experts import expert_batches, mixture_of_experts
from gpumodel.core.op import KernelList, Op, Part, Split, Weight, elementwise, linear
from gpumodel.core.recipe import Projection, Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.traffic import CAST, FP32, HALF, MASK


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


def transformer_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    tokens = tokens_of(shape, recipe)
    attention = _fused_attention if recipe.flash else _eager_attention
    mlp = _mixture_of_experts if shape.routed else _dense_mlp
    layer = (_norms_and_residuals, _inner_norms, _attention_projections, attention, mlp)
    return [op for section in (*layer, _embedding, _head_and_loss) for op in section(shape, recipe, tokens)]


# Norms and the residual stream


def _bare_norm(shape: Shape, recipe: Recipe, size: int) -> tuple[KernelList, int, int]:
    """The kernels of a norm whose input has `size` bytes a value, and what it saves for its input and its weight."""
    if recipe.compiled:
        return [(size, traffic.COMPILED_NORM_RESIDUAL)], size, 0
    if recipe.fused or not shape.rms_norm:
        return [(size, traffic.FUSED_NORM)], size, 0
    # Unfused RMSNorm works in fp32, and saves its input so. Its weight's gradient needs the normalised values too
    kernels: KernelList = [(FP32, traffic.RMS_STATISTICS), (size, traffic.NORM_WEIGHT)]
    if size == HALF:
        kernels.append((CAST, traffic.CAST_AND_BACK))
    return kernels, FP32, size


def _norm(name: str, shape: Shape, recipe: Recipe, tokens: Number, linear_layers: Number, **fields: Any) -> Op:
    """A norm of the residual stream, whose output so many `linear_layers` read."""
    kernels, saved, saved_for_weight = _bare_norm(shape, recipe, recipe.residual_bytes)
    copies: Number = 1
    if recipe.compiled:
        kernels.append((recipe.value_bytes, traffic.COMPILED_NORM_VALUES))
    elif recipe.autocast and not recipe.fused:  # each linear layer casts the output, and saves its own copy
        copies = 1 if shape.joint_qkv else linear_layers
        kernels.append((copies * CAST, traffic.ONE_CAST))
    statistics = FP32 if shape.rms_norm else 2 * FP32  # for each token its scale, and LayerNorm's mean
    elements = tokens * shape.hidden
    return elementwise(
        name,
        elements,
        kernels,
        part="norm",
        split=Split.BY_TOKENS,
        saved_bytes=elements * saved + tokens * statistics,
        saved_for_weight=elements * saved_for_weight,
        saved_output=elements * (copies * recipe.value_bytes),
        **fields,
    )


def _norms_and_residuals(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    blocks = shape.blocks
    block_tokens = (shape.attentions * tokens.queries + tokens.layer) / blocks
    readers = (Projection.QKV, shape.attentions / blocks), (Projection.GATE_UP, 1 / blocks)
    norms = _norm("norms", shape, recipe, block_tokens, shape.block_inputs, count=blocks, readers=readers)

    elements, kernels, saved = block_tokens * shape.hidden, KernelList(), 0.0
    if not recipe.compiled:  # compiled code adds inside the next norm's kernel
        kernels.append((recipe.residual_bytes, traffic.FUSED_RESIDUAL if recipe.fused else traffic.EAGER_RESIDUAL))
    if shape.dropout:
        saved = elements * MASK
        kernels.append((MASK, traffic.DROPOUT_MASK))
        if not recipe.fused:
            kernels.append((recipe.value_bytes, traffic.DROPOUT))
    return [norms, elementwise("residuals", elements, kernels, count=blocks, saved_bytes=saved)]


def _inner_norms(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Some models also normalise the queries and the keys, or the outputs of the attention and the MLP."""
    widths = []
    if shape.qk_norm:
        widths += [shape.width, shape.kv_width]
    if shape.post_norms:
        widths += [shape.hidden, shape.hidden]
    if not widths:
        return []
    elements = tokens.layer * sum(widths) / len(widths)
    kernels, saved, saved_for_weight = _bare_norm(shape, recipe, recipe.value_bytes)
    kept = {"saved_bytes": elements * saved, "saved_for_weight": elements * saved_for_weight}
    return [elementwise("inner norms", elements, kernels, count=len(widths), part="norm", **kept)]


# Attention


def _attention_projections(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    size, hidden, count = recipe.value_bytes, shape.hidden, shape.attentions
    qkv_width = shape.width + 2 * shape.kv_width
    rows = (tokens.queries * shape.width + tokens.keys * 2 * shape.kv_width) / qkv_width
    qkv = linear(
        "q, k, v projections",
        (rows, hidden, qkv_width),
        size,
        count=count,
        part="attention",
        split=Split.BY_COLUMNS,
        launches=1 if recipe.fused else 3,
        weights=(
            Weight(hidden, shape.width, count, Projection.Q),
            Weight(hidden, shape.kv_width, count, Projection.K),
            Weight(hidden, shape.kv_width, count, Projection.V),
        ),
    )
    output = linear(
        "output projection",
        (tokens.queries, shape.width, hidden),
        size,
        count=count,
        part="attention",
        split=Split.BY_ROWS,
        weights=(Weight(shape.width, hidden, count, Projection.O),),
        saved_bytes=size * tokens.queries * shape.width,
    )
    return [*_reshapes_and_biases(shape, recipe, rows), qkv, output, *_rotary_positions(shape, recipe, tokens)]


def _reshapes_and_biases(shape: Shape, recipe: Recipe, rows: Number) -> list[Op]:
    kernels = KernelList()
    if not recipe.fused or (recipe.compiled and not recipe.flash):
        # q, k, v and the output are copied into another layout. Rotary positions do that for q and k on their way
        pairs = 1 if shape.rotary else 2
        kernels.append((shape.attentions * pairs * (shape.width + shape.kv_width), traffic.RESHAPE))
    if shape.biased:  # on the outputs of q, k and v, of the output and the down projection, and of the up projection
        outputs = shape.attentions * (shape.width + 2 * shape.kv_width) + 2 * shape.hidden + shape.ffn
        kernels.append((outputs, traffic.BIAS))
    return [elementwise("reshapes and biases", recipe.value_bytes * rows, kernels, launches=4)] if kernels else []


def _rotary_positions(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    if not shape.rotary:
        return []
    kernels: KernelList
    if recipe.fused:
        kernels = [(recipe.value_bytes, traffic.FUSED_ROTARY)]
    elif recipe.autocast:  # cos and sin are fp32, like the residual stream
        kernels = [(FP32, traffic.EAGER_ROTARY), (CAST, traffic.ONE_CAST)]
    else:
        kernels = [(recipe.value_bytes, traffic.EAGER_ROTARY)]
    return [elementwise("rotary positions", tokens.queries * (shape.width + shape.kv_width), kernels, part="attention")]


def _keys_per_query(shape: Shape, recipe: Recipe) -> tuple[Number, Number]:
    """For an average query of an average attention: all its keys, and those that no mask hides."""
    source = keys = target = recipe.seq_len
    causal = shape.causal
    if recipe.target_len is not None:  # each kind of attention counts by its queries
        target, decoder = recipe.target_len, shape.attentions - 1
        queries = (1 - decoder) * source + 2 * decoder * target
        keys = ((1 - decoder) * source * source + decoder * target * (target + source)) / queries
        causal = causal * shape.attentions * target / queries
    # A causal query sees half of its sequence on average. With a window, the queries past it see the window alone
    window = minimum(shape.sliding_window, target)
    seen = (1 - shape.sliding_share) * target / 2 + shape.sliding_share * window * (1 - window / target / 2)
    return keys, keys - causal * (target - seen)


def _fused_attention(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """FlashAttention skips what is masked, and saves only q, k, v and one sum for each row of scores."""
    all_keys, seen_keys = _keys_per_query(shape, recipe)
    flops_per_key = 2 * 2 * tokens.queries * shape.width  # two matmuls: q.k, and scores.v
    q_bytes = recipe.value_bytes * tokens.queries * shape.width
    qkv_bytes = q_bytes + 2 * recipe.value_bytes * tokens.keys * shape.kv_width
    flops = flops_per_key * seen_keys
    attention = Op(
        "fused attention",
        "attention",
        flops=flops,
        bytes=qkv_bytes + q_bytes,  # the output is as large as q
        backward_flops=5 / 2 * flops,  # two gradients for each matmul, and q.k again
        backward_bytes=3 * qkv_bytes,  # q, k and v, their gradients, and about as much for the output and its gradient
        launches=3,
        sides=(seen_keys,),
        masked_flops=flops_per_key * all_keys - flops,
        count=shape.attentions,
        part="attention",
        saved_bytes=qkv_bytes + FP32 * tokens.queries * shape.heads,
    )
    return [attention]


def _eager_attention(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Every score is written and then read, masked or not. Keys and values are repeated for each head."""
    keys, _ = _keys_per_query(shape, recipe)
    flops, scores = 2 * 2 * tokens.queries * shape.width * keys, tokens.queries * shape.heads * keys
    q_bytes = recipe.value_bytes * tokens.queries * shape.width
    moved = 2 * recipe.value_bytes * scores + 4 * q_bytes  # the scores twice; q, k, v and the output
    matmuls = Op(
        "attention matmuls",
        "matmul",
        flops=flops,
        bytes=moved,
        backward_flops=2 * flops,
        backward_bytes=2 * moved,
        launches=2 + 4,  # q, k, v and the output are each copied too
        sides=(keys, keys, shape.width / shape.heads),
        count=shape.attentions,
        part="attention",
        saved_bytes=3 * q_bytes,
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


# The MLP


def _dense_mlp(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    return _mlp(shape, recipe, tokens.layer, count=1, part="mlp")


def _mlp(shape: Shape, recipe: Recipe, rows: Number, count: Number, part: Part) -> list[Op]:
    """`count` MLPs, each of which takes so many `rows`."""
    size, hidden, ffn, active = recipe.value_bytes, shape.hidden, shape.ffn, shape.active_experts / shape.experts
    names = (Projection.GATE, Projection.UP) if shape.gated else (Projection.UP,)
    up = linear(
        "MLP up",
        (rows, hidden, len(names) * ffn),
        size,
        count=count,
        part=part,
        split=Split.BY_COLUMNS,
        launches=1 if recipe.fused else len(names),
        weights=tuple([Weight(hidden, ffn, shape.experts, name, active) for name in names]),
    )
    kernels, saved = _activation(shape, recipe)
    elements = rows * ffn
    activation = elementwise(
        "activation",
        elements,
        kernels,
        count=count,
        part=part,
        saved_bytes=elements * saved,
        saved_output=elements * size,
        readers=((Projection.DOWN, 1),),
    )
    # Checkpointing need not repeat a layer's last matmul, unless something after it saves a tensor
    ends_layer = not (shape.dropout or shape.routed or shape.post_norms)
    down = linear(
        "MLP down",
        (rows, ffn, hidden),
        size,
        count=count,
        part=part,
        split=Split.BY_ROWS,
        weights=(Weight(ffn, hidden, shape.experts, Projection.DOWN, active),),
        repeated=not (recipe.stops_early and ends_layer),
    )
    return [up, activation, down]


def _activation(shape: Shape, recipe: Recipe) -> tuple[KernelList, int]:
    """Its kernels, and the bytes that it saves for each element, beside its output."""
    size = recipe.value_bytes
    if recipe.fused and shape.gated:
        return [(size, traffic.FUSED_GATED_ACTIVATION)], 2 * size  # both inputs
    kernels: KernelList = [(size, traffic.ACTIVATION)]
    saved = size  # its input
    if shape.unfused_gelu and not recipe.fused:
        own_size = recipe.residual_bytes  # CUDA's autocast runs x^3, and so all that follows it, in fp32
        kernels, saved = [(own_size, traffic.UNFUSED_GELU)], 3 * own_size + size  # x, tanh, 1 + tanh, and 0.5 x
        if recipe.autocast:
            kernels.append((CAST, traffic.CAST_AND_BACK))
    if shape.gated:
        kernels.append((size, traffic.GATE_PRODUCT))
        saved += 2 * size  # both factors of the product
    return kernels, saved


def _mixture_of_experts(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    rows, busy = expert_batches(shape, tokens.layer)
    return mixture_of_experts(_mlp(shape, recipe, rows, count=busy, part="experts"), shape, recipe, tokens.layer)


# Before and after the layers


def _embedding(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    size, outside = recipe.value_bytes, {"in_layers": False, "part": "embedding"}
    ops = [elementwise("embedding", tokens.layer * shape.hidden, [(size, traffic.EMBEDDING)], **outside)]
    if anywhere(shape.outer_weights):  # of an image's patches, or of a narrow embedding
        sides = tokens.layer, shape.hidden, maximum(1, shape.outer_weights / shape.hidden)
        count = where(shape.outer_weights, 1, 0)
        ops.append(linear("outer projections", sides, size, "matmul", count=count, split=Split.BY_COLUMNS, **outside))
    return ops


def _head_and_loss(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    norm = _norm("last norm", shape, recipe, tokens.outputs, 1, in_layers=False)
    if not shape.has_head:
        return [norm]
    sides = tokens.outputs, shape.head_width, shape.vocab
    head = linear("head", sides, recipe.value_bytes, "matmul", in_layers=False, part="head", split=Split.BY_COLUMNS)
    return [norm, head, _loss(shape, recipe, tokens.outputs * shape.vocab)]


def _loss(shape: Shape, recipe: Recipe, logits: Number) -> Op:
    """At its peak it holds the log-probabilities and their gradients, and in eager code the logits beside them."""
    size = own_size = recipe.value_bytes
    kernels: KernelList
    if not recipe.eager_loss:
        kernels, peak = [(size, traffic.FUSED_LOSS)], recipe.loss_tensors * size
    elif size == HALF and (recipe.autocast or shape.fp32_loss):
        own_size = FP32
        kernels, peak = [(FP32, traffic.EAGER_LOSS), (CAST, traffic.ONE_CAST)], recipe.loss_tensors * FP32 + size
    else:
        kernels, peak = [(size, traffic.EAGER_LOSS)], recipe.loss_tensors * size + size
    saved = minimum(peak, own_size)
    kept = {"saved_bytes": logits * saved, "scratch_bytes": logits * (peak - saved)}
    return elementwise("loss", logits, kernels, in_layers=False, part="head", **kept)
