"""A transformer's operators, for one micro-batch, on one GPU that holds and trains the whole model.

traffic.py counts what each kernel between the matmuls moves. tests/oracle checks the FLOPs, the traffic and the saved
bytes against PyTorch.
"""

from __future__ import annotations

from typing import Any

from gpumodel.core import traffic
from gpumodel.core.attention import Tokens, attention_ops, tokens_of
from gpumodel.core.experts import expert_batches, mixture_of_experts
from gpumodel.core.op import KernelList, Op, Part, Split, Weight, elementwise, in_share, linear
from gpumodel.core.recipe import ExpertsKernel, Projection, Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.traffic import CAST, FP32, HALF, MASK
from gpumodel.vectorized.arrays import Number, anywhere, maximum, minimum, where


def transformer_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    tokens = tokens_of(shape, recipe)
    layer = (_norms_and_residuals, _inner_norms, attention_ops, _mlps, _layer_embedding)
    return [op for section in (*layer, _embedding, _head_and_loss) for op in section(shape, recipe, tokens)]


# Norms and the residual stream


def _bare_norm(shape: Shape, recipe: Recipe, size: int) -> tuple[KernelList, int, int]:
    """A norm's kernels at `size` bytes per value, and the bytes per value that it saves for each of its gradients."""
    if recipe.compiled:
        return [(size, traffic.COMPILED_NORM_RESIDUAL)], size, 0
    if recipe.fused or not shape.rms_norm:
        return [(size, traffic.FUSED_NORM)], size, 0
    # Unfused RMSNorm saves its input in fp32. Its weight's gradient needs the normalised values too
    kernels: KernelList = [(FP32, traffic.RMS_STATISTICS), (size, traffic.NORM_WEIGHT)]
    if size == HALF:
        kernels.append((CAST, traffic.CAST_AND_BACK))
    return kernels, FP32, size


def _norm(name: str, shape: Shape, recipe: Recipe, tokens: Number, linear_layers: Number, **fields: Any) -> Op:
    """A norm of the residual stream, whose output is read by `linear_layers` linear layers."""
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
    norms = [(2 * shape.post_norms + shape.extra_norms, shape.hidden), (shape.linear_share, shape.linear_width)]
    if shape.qk_norm:
        for kind in shape.attention_kinds:
            norms += [(kind.share, kind.width), (kind.share * kind.own_keys, kind.key_width)]
    if shape.latent:
        norms += [(1, shape.kv_rank), (where(shape.q_rank, 1, 0), shape.q_rank)]
    count = sum(times for times, _ in norms)
    if not anywhere(count):
        return []
    elements = tokens.layer * sum(times * width for times, width in norms) / where(count, count, 1)
    kernels, saved, saved_for_weight = _bare_norm(shape, recipe, recipe.value_bytes)
    kept = {"saved_bytes": elements * saved, "saved_for_weight": elements * saved_for_weight}
    return [elementwise("inner norms", elements, kernels, count=count, part="norm", **kept)]


# The MLP


def _mlps(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """A layer has one MLP, or experts and perhaps an MLP beside them. Some layers may have a wider MLP instead."""
    rows, usual = tokens.layer, 1 - shape.dense_share
    ops = _mixture_of_experts(shape, recipe, tokens) if shape.routed else _mlp(shape, recipe, rows, shape.ffn)
    ops = in_share(ops, usual)
    others = ("shared MLP", shape.shared_ffn, usual), ("wide MLP", shape.dense_ffn, shape.dense_share)
    for name, ffn, share in others:
        if anywhere(ffn):
            ops += in_share(_mlp(shape, recipe, rows, maximum(1, ffn), name), where(ffn, share, 0))
    return ops


def _mlp(
    shape: Shape, recipe: Recipe, rows: Number, ffn: Number, name: str = "MLP", count: Number = 1, part: Part = "mlp"
) -> list[Op]:
    """The operators of `count` MLPs, each of which processes `rows` tokens."""
    size, hidden = recipe.value_bytes, shape.hidden
    held, active = (shape.experts, shape.active_experts / shape.experts) if part == "experts" else (1, 1)
    names = (Projection.GATE, Projection.UP) if shape.gated else (Projection.UP,)
    up = linear(
        f"{name} up",
        (rows, hidden, len(names) * ffn),
        size,
        count=count,
        part=part,
        split=Split.BY_COLUMNS,
        launches=1 if recipe.fused else len(names),
        weights=tuple([Weight(hidden, ffn, held, one, active) for one in names]),
    )
    kernels, saved = _activation(shape, recipe, of_experts=part == "experts")
    elements = rows * ffn
    activation = elementwise(
        name.removesuffix("MLP") + "activation",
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
        f"{name} down",
        (rows, ffn, hidden),
        size,
        count=count,
        part=part,
        split=Split.BY_ROWS,
        weights=(Weight(ffn, hidden, held, Projection.DOWN, active),),
        repeated=not (recipe.stops_early and ends_layer),
    )
    return [up, activation, down]


def _activation(shape: Shape, recipe: Recipe, of_experts: bool = False) -> tuple[KernelList, int]:
    """The activation function's kernels, and the bytes that it saves per element, not counting its output."""
    size = recipe.value_bytes
    if of_experts and recipe.clamped_swiglu:
        return [(size, traffic.CLAMPED_SWIGLU), (size, traffic.GATHERED_BIASES)], 6 * size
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
        if of_experts and recipe.experts_kernel is not ExpertsKernel.LOOP:
            kernels.append((size, traffic.JOINED_GRADIENTS))
    return kernels, saved


def _mixture_of_experts(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    rows, busy = expert_batches(shape, tokens.layer)
    mlps = _mlp(shape, recipe, rows, shape.ffn, count=busy, part="experts")
    return mixture_of_experts(mlps, shape, recipe, tokens.layer)


def _layer_embedding(shape: Shape, recipe: Recipe, tokens: Tokens) -> list[Op]:
    """Gemma 4's per-layer embedding: a small third block, in which a gate multiplies the layer's own embedding."""
    if not anywhere(shape.layer_embedding):
        return []
    size, rows, width = recipe.value_bytes, tokens.layer, maximum(1, shape.layer_embedding)
    ops = []
    for name, sides in ("layer embedding in", (shape.hidden, width)), ("layer embedding out", (width, shape.hidden)):
        weights = (Weight(sides[0], sides[1], 1, Projection.OTHER),)
        ops.append(linear(name, (rows, *sides), size, weights=weights, split=Split.NOT_AT_ALL))
    kernels, saved = _activation(shape, recipe)
    saved_bytes = rows * (width * (saved + size) + shape.hidden * size)
    ops.append(elementwise("layer embedding's gate", rows * width, kernels, saved_bytes=saved_bytes))
    return in_share(ops, where(shape.layer_embedding, 1, 0))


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
    """At its peak the loss holds the log-probabilities and their gradients. Eager code holds the logits too."""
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
