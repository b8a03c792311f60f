"""A model's settings as a Shape, with its parameters counted."""

from __future__ import annotations

import dataclasses
from typing import Any

from gpumodel.core import other_models
from gpumodel.core.attention import CONVOLUTION_TAPS, attention_weights
from gpumodel.core.shape import CustomOp, Shape
from gpumodel.core.trace import Trace
from gpumodel.errors import InputError, shown
from gpumodel.inputs.as_numbers.cache import remembered
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.model import Model, typical_widths
from gpumodel.vectorized.arrays import Number, anywhere, ceil, maximum, minimum, where


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


@remembered
def shape_of(model: Model, framework: str = "pytorch") -> Shape:
    kind = model.traits.kind
    if model.trace is not None:
        return _traced(model.trace)
    if kind == "custom":
        params = _given(model.params, 0)
        own = tuple(CustomOp(**vars(operator)) for operator in model.operators)
        return Shape("custom", operators=own, params=params, layer_params=params)
    if kind == "resnet":
        shape = _resnet(model)
    elif kind == "mlp":
        shape = _mlp(model)
    else:
        shape = _transformer(with_assumed_shape(model) if model.shape_assumed else model, framework)
    if anywhere(model.extra_params < -shape.layer_params):
        raise InputError(f"extra_params: {shown(model.extra_params)} takes away more than the layers hold. Use less.")
    if model.params is not None:  # position tables and tied heads explain the difference, so the layers keep theirs
        shape.params = model.params
        shape.layer_params = minimum(shape.layer_params, model.params)
        shape.embedding_params = minimum(shape.embedding_params, model.params)
    return shape


def with_assumed_shape(model: Model) -> Model:
    """A typical shape for a model known by its parameter count alone, with the MLP sized to meet the count."""
    widths = typical_widths(model)
    hidden = widths["hidden"]
    vocab = _given(model.vocab, maximum(1, minimum(model.traits.vocab, model.params // (8 * hidden))))

    def shaped(layers: Number, ffn: Number) -> Model:
        return dataclasses.replace(model, **widths, params=None, vocab=vocab, layers=layers, ffn=ffn)

    def count(layers: Number, ffn: Number) -> Number:
        return _transformer(shaped(layers, ffn)).params

    usual = _given(model.ffn, (3.5 if model.traits.gated_mlp else 4) * hidden)
    per_layer = count(2, usual) - count(1, usual)
    layers = maximum(1, 1 + (model.params - count(1, usual) + per_layer / 2) // per_layer)
    exact = 1 + (model.params - count(layers, 1)) / (count(layers, 2) - count(layers, 1))
    step = where(hidden > 1024, 64, 8)
    return shaped(layers, _given(model.ffn, step * maximum(1, (exact + step / 2) // step)))


def _traced(trace: Trace) -> Shape:
    return Shape(
        "traced",
        layers=max(1, trace.blocks),
        hidden=trace.width,
        outer_weights=trace.cast_params,
        layer_params=trace.block_params,
        embedding_params=trace.embedding_params,
        params=trace.params,
        frozen_params=trace.frozen_params,
        frozen_layer_params=trace.frozen_block_params,
        trace=trace,
    )


def _resnet(model: Model) -> Shape:
    classes = _given(model.vocab, model.traits.vocab)
    body = sum(stage.params for stage in other_models.resnet_stages())
    params = body + (other_models.RESNET_FEATURES + 1) * classes
    return Shape(
        "resnet",
        other_models.RESNET_BLOCKS,
        other_models.RESNET_FEATURES,
        vocab=classes,
        layer_params=body,
        params=params,
    )


def _mlp(model: Model) -> Shape:
    """`layers` hidden layers between the inputs and the outputs."""
    hidden, inputs, outputs = model.hidden, _given(model.inputs, model.hidden), _given(model.vocab, model.traits.vocab)
    body = (model.layers - 1) * (hidden + 1) * hidden
    params = body + (inputs + 1) * hidden + (hidden + 1) * outputs
    return Shape("mlp", model.layers, hidden, width=inputs, vocab=outputs, layer_params=body, params=params)


def _transformer(model: Model, framework: str = "pytorch") -> Shape:
    family, hidden, code = model.traits, model.hidden, FRAMEWORKS[framework]
    gated = _given(model.gated_mlp, family.gated_mlp)
    heads = _given(model.heads, maximum(1, hidden // where(hidden > 1024, 128, 64)))
    head_dim = _given(model.head_dim, hidden / heads)
    decoder = _given(model.decoder_layers, model.layers) if family.stack == "encoder-decoder" else 0
    layers = model.layers + decoder
    shape = Shape(
        "transformer",
        layers=layers,
        hidden=hidden,
        heads=heads,
        width=heads * head_dim,
        kv_width=_given(model.kv_heads, heads) * head_dim,
        ffn=_given(model.ffn, 64 * ceil(hidden / 24) if gated else 4 * hidden),
        gated=gated,
        routed=model.experts > 1,
        experts=model.experts,
        active_experts=_given(model.active_experts, minimum(2, model.experts)),
        attentions=1 + decoder / layers,
        causal=1 if family.stack == "decoder" else decoder / (layers + decoder),
        rms_norm=family.rms_norm,
        qk_norm=model.qk_norm,
        post_norms=model.post_norms,
        joint_qkv=family.stack == "decoder" and not family.rms_norm,
        rotary=family.rotary,
        dropout=_given(model.dropout, family.dropout or (family.gpt2_extras and code.dropout)),
        unfused_gelu=_given(model.unfused_gelu, family.gpt2_extras and code.transformers_models),
        fp32_loss=_given(model.fp32_loss, True),
        vocab=_given(model.vocab, family.vocab),
    )
    _mix_layers(shape, model)
    _count_layers(shape, _given(model.bias, "none" if shape.rms_norm else "all"))
    _count_embedding_and_head(shape, model)
    return shape


def _norm_params(shape: Shape) -> Number:
    return shape.hidden if shape.rms_norm else 2 * shape.hidden  # LayerNorm has a bias too


def _mix_layers(shape: Shape, model: Model) -> None:
    """What some or all layers have beyond a plain attention and MLP."""
    for name in ("gated_attention", "keys_as_values", "shared_kv_layers", "extra_norms", "layer_embedding"):
        setattr(shape, name, getattr(model, name))
    head_dim = _given(model.global_head_dim, shape.width / shape.heads)
    shape.global_width = shape.heads * head_dim
    shape.global_kv_width = _given(model.global_kv_heads, _given(model.kv_heads, shape.heads)) * head_dim
    if anywhere(model.linear_layers):
        shape.linear_share = minimum(1, model.linear_layers / shape.layers)
        shape.linear_heads = _given(model.linear_heads, shape.heads)
        shape.linear_key_heads = _given(model.linear_key_heads, shape.linear_heads)
        shape.linear_head_dim = _given(model.linear_head_dim, 128)
    if model.sliding_window is not None:
        shape.sliding_window = model.sliding_window
        shape.sliding_share = minimum(1 - shape.linear_share, _given(model.sliding_layers, shape.layers) / shape.layers)
    if model.kv_rank is not None:
        shape.latent, shape.kv_rank, shape.q_rank, shape.rope_dim = True, model.kv_rank, model.q_rank, model.rope_dim
        shape.value_ratio = _given(model.value_head_dim, head_dim) / head_dim
    shape.shared_ffn, shape.dense_ffn = model.shared_ffn, _given(model.dense_ffn, 0)
    shape.dense_share = minimum(1, model.dense_layers / shape.layers)


def _count_layers(shape: Shape, bias: str) -> None:
    """The parameters and the matrices of an average layer."""
    weights, hidden, usual = attention_weights(shape), shape.hidden, 1 - shape.dense_share
    attention = sum(share * weight.count * weight.inputs * weight.outputs for share, weight in weights)
    # Linear attention also has its convolution, two numbers for each head, and a norm
    vectors = CONVOLUTION_TAPS * shape.linear_qkv_width + 2 * shape.linear_heads + shape.linear_head_dim
    attention = attention + shape.linear_share * vectors + shape.q_rank + shape.kv_rank  # and latent attention's norms
    mlps = usual * (shape.experts + where(shape.shared_ffn, 1, 0)) + shape.dense_share
    ffn = usual * (shape.experts * shape.ffn + shape.shared_ffn) + shape.dense_share * shape.dense_ffn
    mlp = (shape.mlp_inputs + 1) * hidden * ffn + shape.routed_share * shape.experts * hidden  # with the router
    if bias != "none":
        attention = attention + shape.width + 2 * shape.kv_width
    if bias == "all":
        shape.biased = True
        attention, mlp = attention + hidden, mlp + shape.mlp_inputs * ffn + mlps * hidden
    others = shape.blocks * _norm_params(shape) + 2 * hidden * shape.layer_embedding
    shape.layer_params = (shape.layers * (shape.attentions * attention + mlp + others) + 0.5) // 1
    shape.layer_matrices = sum(share * weight.count for share, weight in weights) + (shape.mlp_inputs + 1) * mlps


def _count_embedding_and_head(shape: Shape, model: Model) -> None:
    """What lies before and after the layers: embeddings, a last norm and the head."""
    hidden = shape.hidden
    others = _norm_params(shape) + model.extra_params
    shape.embedding_params = model.positions * hidden
    if model.traits.patches:  # patches are projected, and one token of each image is classified
        shape.outer_weights = _given(model.inputs, 3 * 16 * 16) * hidden
        others = others + 2 * hidden + ((hidden + 1) * shape.vocab if model.lm_head else 0)
    else:
        narrow = _given(model.inputs, hidden)  # a narrower embedding is projected in, and out again
        shape.outer_weights = where(narrow != hidden, 2 * narrow * hidden, 0)
        own = shape.layers * shape.layer_embedding  # each layer's is looked up, and also projected from the first
        shape.outer_weights = shape.outer_weights + hidden * own
        shape.embedding_params = shape.embedding_params + shape.vocab * (narrow + own)
        if model.lm_head:
            shape.has_head, shape.head_width = True, narrow
            if not _given(model.tied_embeddings, model.traits.tied_embeddings):
                others = others + narrow * shape.vocab
            if model.traits.masked_lm_head:
                shape.outer_weights = shape.outer_weights + hidden * hidden
                others = others + 3 * hidden + shape.vocab
    shape.params = shape.layer_params + shape.embedding_params + shape.outer_weights + others
