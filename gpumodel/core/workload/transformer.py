"""A transformer's operators.

Traffic and saved bytes follow the kernels that Hugging Face's eager models run; the fused figures are one read of
each input and one write of each output. tests/oracle checks FLOPs and saved bytes against PyTorch.
Under tensor parallelism every operator is split, the norms along the sequence.
"""

from __future__ import annotations

from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.workload.op import Op, amended, elementwise, linear
from gpumodel.core.workload.recipe import NF4_BYTES, Recipe
from gpumodel.core.workload.shape import Shape


def transformer_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    tokens = recipe.micro_batch * recipe.seq_len
    groups = (_norms, _projections, _attention, _mlp, _extras, _embedding_and_head)
    return [op for group in groups for op in group(shape, recipe, tokens) if anywhere(op.count > 0)]


def _norm(shape: Shape, recipe: Recipe, tokens: Array, readers: Array) -> Op:
    """A norm whose output `readers` matmuls read. Each keeps it whole under tp, and its own copy under autocast."""
    size, stream = recipe.value_bytes, where(recipe.autocast, 4, recipe.value_bytes)
    in_steps = where(recipe.fused, False, shape.rms_norm)  # an eager RMSNorm is eight kernels, in fp32
    copies = where(recipe.autocast * in_steps, readers, 1)
    casts = where(recipe.fused, 0, 6 * recipe.autocast * copies)
    elements = tokens * shape.hidden / recipe.dims.tp
    forward, backward = where(in_steps, 36, 2 * stream), where(in_steps, 80, 5 * stream)
    op = elementwise("norms", elements, forward + casts, backward + casts, where(in_steps, 8, 1))
    op.saved_bytes = elements * (
        4 * in_steps + stream + copies * size * recipe.dims.tp
    ) + tokens / recipe.dims.tp * where(shape.rms_norm, 4, 8)
    return op


def _norms(shape: Shape, recipe: Recipe, tokens: Array) -> list[Op]:
    size, stream = recipe.value_bytes, where(recipe.autocast, 4, recipe.value_bytes)
    blocks = shape.attentions + 1
    readers = (3 * shape.attentions + 1 + shape.gated) / blocks
    elements = tokens * shape.hidden / recipe.dims.tp
    dropout = shape.dropout * where(recipe.fused, 1, 2 * size + 1)
    residuals = elementwise(
        "residuals", elements, 3 * stream + dropout, where(recipe.fused, 3, 6) * stream + dropout, 1
    )
    return [
        amended(_norm(shape, recipe, tokens, readers), count=blocks),
        amended(residuals, count=blocks, saved_bytes=elements * shape.dropout, launches=1 + shape.dropout),
    ]


def _projections(shape: Shape, recipe: Recipe, tokens: Array) -> list[Op]:
    size, width, kv_width = recipe.value_bytes, shape.width / recipe.dims.tp, shape.kv_width / recipe.dims.tp
    qkv = linear("q, k, v projections", tokens, shape.hidden, width + 2 * kv_width, recipe)
    out = linear("output projection", tokens, width, shape.hidden, recipe)
    passes = where(recipe.fused, 2, 10)
    rotary = elementwise("rotary positions", tokens * (width + kv_width), passes * size, 1.5 * passes * size, passes)
    # Heads are copied into place and back, and a bias's gradient is a sum over its layer's output
    reshaped = where(recipe.fused, 0, 4) * shape.attentions * (width + kv_width) * (1 - shape.rotary / 2)
    outputs = shape.biased * (
        shape.attentions * (width + 2 * kv_width) + (2 * shape.hidden + shape.ffn) / recipe.dims.tp
    )
    reshapes = elementwise("reshapes and biases", size * tokens, reshaped, reshaped + outputs, 4)
    return [
        amended(reshapes, count=reshaped + outputs > 0),
        amended(qkv, count=shape.attentions, launches=where(recipe.fused, 1, 3)),
        amended(out, count=shape.attentions, saved_bytes=size * tokens * width),
        amended(rotary, count=shape.rotary),
    ]


def _attention(shape: Shape, recipe: Recipe, tokens: Array) -> list[Op]:
    """A fused kernel skips the masked half and recomputes scores backward. Eager attention stores every score."""
    size, width, heads = recipe.value_bytes, shape.width / recipe.dims.tp, shape.heads / recipe.dims.tp
    keys = recipe.seq_len * (1 - shape.causal / 2)
    flops = 4 * tokens * keys * width
    qkv = size * tokens * (width + 2 * shape.kv_width / recipe.dims.tp)
    fused = Op("fused attention", "attention", flops, qkv + size * tokens * width, 2.5 * flops, 3 * qkv, sides=(keys,))

    scores = tokens * heads * recipe.seq_len
    square, moved = 4 * tokens * recipe.seq_len * width, size * (2 * scores + 4 * tokens * width)
    sides = (recipe.seq_len, recipe.seq_len, shape.width / shape.heads)
    matmuls = Op(
        "attention matmuls", "matmul", square, moved, 2 * square, 2 * moved, 3 * size * tokens * width, 6, sides
    )
    upcast = where(recipe.fused, False, (size == 2) * maximum(shape.rms_norm, recipe.autocast))  # softmax in fp32
    extra = where(recipe.fused, 0, 4 * size + 12 * upcast) + shape.dropout * (2 * size + 1)  # scale, mask, dropout
    softmax = elementwise("softmax", scores, 2 * size + extra, 3 * size + extra, where(recipe.fused, 2, 5))
    softmax.saved_bytes = scores * (where(upcast, 4, size) + maximum(upcast, shape.dropout) * size + shape.dropout)

    eager = shape.attentions * (1 - recipe.flash)
    return [
        amended(fused, count=shape.attentions * recipe.flash, saved_bytes=qkv + 4 * tokens * heads, launches=3),
        amended(matmuls, count=eager, makes_scores=True),
        amended(softmax, count=eager, makes_scores=True),
    ]


def repeats_last_matmul(shape: Shape, recipe: Recipe) -> Array:
    """Checkpointing skips a layer's last matmul, unless dropout, an adapter or a router saves something after it."""
    return 1 - recipe.stops_early * (1 - shape.dropout) * (recipe.lora_rank == 0) * (shape.experts == 1)


def _mlp(shape: Shape, recipe: Recipe, tokens: Array) -> list[Op]:
    """Each expert that has any token runs its own matmuls, on its share of the tokens."""
    size, ffn, gated = recipe.value_bytes, shape.ffn / recipe.dims.tp, shape.gated
    routed = tokens * shape.active_experts
    experts = minimum(shape.experts, maximum(routed, 1))
    rows = routed / experts
    up = linear("MLP up", rows, shape.hidden, (1 + gated) * ffn, recipe)
    down = linear("MLP down", rows, ffn, shape.hidden, recipe)
    slow_gelu = where(recipe.fused, False, shape.unfused_gelu)
    forward = 2 + gated * where(recipe.fused, 1, 3) + 16 * slow_gelu
    backward = 3 + gated * where(recipe.fused, 2, 6) + 32 * slow_gelu
    launches = where(recipe.fused, 1, 1 + gated + 7 * slow_gelu)
    activation = elementwise("activation", rows * ffn, size * forward, size * backward, launches)
    kept = 2 + gated * where(recipe.fused, 1, 2) + 3 * slow_gelu

    sparse = shape.experts > 1
    router = linear("router", tokens, shape.hidden, shape.experts, recipe, "matmul")
    elements = rows * shape.hidden / recipe.dims.tp
    dispatch = elementwise(
        "expert dispatch", elements, 7 * size, 12 * size, where(recipe.fused, 2, 7)
    )  # gather, weigh and scatter tokens
    return [
        amended(up, count=experts, launches=where(recipe.fused, 1, 1 + gated)),
        amended(activation, count=experts, saved_bytes=kept * size * rows * ffn),
        amended(down, count=experts, repeated=repeats_last_matmul(shape, recipe)),
        amended(router, count=sparse, launches=8),
        amended(dispatch, count=sparse * experts, saved_bytes=where(recipe.fused, 0, 2) * size * elements),
    ]


def _extras(shape: Shape, recipe: Recipe, tokens: Array) -> list[Op]:
    """What LoRA, 4-bit weights and FP8 add around each of a layer's linear maps."""
    size, matrices = recipe.value_bytes, 2 + shape.gated
    maps = 4 * shape.attentions + matrices * shape.experts
    idle = (shape.experts - shape.active_experts) * matrices * (shape.hidden + shape.ffn)
    edges = tokens * (shape.lora_params_per_rank / shape.layers - idle) / recipe.dims.tp  # the maps' inputs and outputs
    weights = shape.layer_params / shape.layers / recipe.dims.tp

    flops, passes = 2 * edges * recipe.lora_rank, where(recipe.compiled, 1.5, 4)
    adapters = Op("LoRA adapters", "matmul", flops, passes * size * edges, 2 * flops, 1.5 * passes * size * edges)
    unpack = elementwise("4-bit unpacking", weights, NF4_BYTES + size, NF4_BYTES + size, 3 * maps)
    casts = elementwise("FP8 casts", (edges + weights) / 2 / (1 + recipe.native), 4, 6, 2 * maps)
    return [
        amended(
            adapters, count=recipe.lora_rank > 0, launches=4 * maps, saved_bytes=size * tokens * recipe.lora_rank * maps
        ),
        amended(unpack, count=recipe.quantized),
        amended(casts, count=recipe.fp8),
    ]


def _embedding_and_head(shape: Shape, recipe: Recipe, tokens: Array) -> list[Op]:
    size, has_head = recipe.value_bytes, shape.head_width > 0
    embedding = elementwise("embedding", tokens * shape.hidden / recipe.dims.tp, 2 * size, 3 * size, 6)
    dense = linear(
        "outer projections",
        tokens,
        shape.hidden,
        maximum(1, shape.outer_weights / shape.hidden / recipe.dims.tp),
        recipe,
        "matmul",
    )
    head = linear("head", tokens, maximum(1, shape.head_width), shape.vocab / recipe.dims.tp, recipe, "matmul")
    logits = tokens * shape.vocab / recipe.dims.tp
    in_fp32 = maximum(size == 4, maximum(recipe.autocast, shape.fp32_loss))
    peak = where(in_fp32, recipe.loss_bytes, minimum(recipe.loss_bytes, 6))
    kept = minimum(peak, where(in_fp32, 4, 2))
    traffic = 6 + 2 * peak  # each tensor of the peak is written and read
    loss = elementwise("loss", logits, 0.4 * traffic, 0.6 * traffic, 5)
    return [
        amended(embedding, in_layers=False),
        amended(_norm(shape, recipe, tokens, 1), name="last norm", in_layers=False),
        amended(dense, count=shape.outer_weights > 0, in_layers=False),
        amended(head, count=has_head, in_layers=False),
        amended(loss, count=has_head, in_layers=False, saved_bytes=logits * kept, scratch_bytes=logits * (peak - kept)),
    ]
