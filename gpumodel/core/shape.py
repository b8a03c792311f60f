"""A model as numbers: every default filled in, and its parameters counted."""

from __future__ import annotations

import dataclasses
from typing import Any

from gpumodel.core import resnet
from gpumodel.core.arrays import Array, anywhere, ceil, maximum, minimum, where
from gpumodel.core.trace import Trace
from gpumodel.errors import InputError, shown
from gpumodel.inputs.families import Kind
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.model import Model, Operator, typical_widths


@dataclasses.dataclass
class Shape:
    kind: Kind
    layers: Array = 1
    hidden: Array = 1
    heads: Array = 1
    width: Array = 0  # heads x head_dim
    kv_width: Array = 0
    ffn: Array = 0
    gated: Array = False
    experts: Array = 1
    active_experts: Array = 1
    attentions: Array = 1  # in a layer, on average: T5's decoder layers have two
    causal: Array = 0  # the share of them that is masked
    sliding_window: Array = 1  # tokens that a sliding layer looks back
    sliding_share: Array = 0  # of the layers
    rms_norm: Array = False
    qk_norm: Array = False
    post_norms: Array = False
    rotary: Array = False
    biased: Array = False
    dropout: Array = False
    unfused_gelu: Array = False
    fp32_loss: Array = True
    vocab: Array = 1
    head_width: Array = 0  # what the head projects from, at every token; 0 if it does not run
    outer_weights: Array = 0  # of other matmuls outside the layers, at every token
    layer_params: Array = 0  # of all layers together
    embedding_params: Array = 0  # whose gradients are ready last
    params: Array = 0
    frozen_params: Array = 0  # of those, in a traced module
    frozen_layer_params: Array = 0
    operators: tuple[Operator, ...] = ()
    trace: Trace | None = None

    @property
    def kv_heads(self) -> Array:
        return self.heads * self.kv_width / self.width

    @property
    def mlp_weights(self) -> Array:
        """Of one expert in one layer."""
        return (2 + self.gated) * self.hidden * self.ffn

    @property
    def attention_weights(self) -> Array:
        return self.attentions * 2 * self.hidden * (self.width + self.kv_width)

    @property
    def active_params(self) -> Array:
        if self.trace is not None:
            return self.params - self.trace.idle_params
        idle = self.layers * (self.experts - self.active_experts) * self.mlp_weights
        return self.params - minimum(idle, self.layer_params * (1 - self.active_experts / self.experts))

    @property
    def kv_bytes_per_token(self) -> Array:
        """The 16-bit keys and values that decoding keeps, for the masked attentions."""
        return 2 * 2 * self.kv_width * self.layers * self.attentions * self.causal

    def cached_tokens(self, tokens: Array) -> Array:
        """Of a sequence, in a mean layer's KV cache. A window includes the token that comes next."""
        return tokens - self.sliding_share * maximum(0, tokens - (self.sliding_window - 1))


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def shape_of(model: Model, framework: str = "pytorch") -> Shape:
    kind = model.traits.kind
    if model.trace is not None:
        return _traced(model.trace)
    if kind == "custom":
        params = _given(model.params, 0)
        return Shape("custom", operators=model.operators, params=params, layer_params=params)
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

    def shaped(layers: Array, ffn: Array) -> Model:
        return dataclasses.replace(model, **widths, params=None, vocab=vocab, layers=layers, ffn=ffn)

    def count(layers: Array, ffn: Array) -> Array:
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
    body = sum(stage.params for stage in resnet.stages())
    params = body + (resnet.FEATURES + 1) * classes
    return Shape("resnet", resnet.BLOCKS, resnet.FEATURES, vocab=classes, layer_params=body, params=params)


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
        experts=model.experts,
        active_experts=_given(model.active_experts, minimum(2, model.experts)),
        attentions=1 + decoder / layers,
        causal=1 if family.stack == "decoder" else decoder / (layers + decoder),
        sliding_window=_given(model.sliding_window, 1),
        sliding_share=0 if model.sliding_window is None else minimum(1, _given(model.sliding_layers, layers) / layers),
        rms_norm=family.rms_norm,
        qk_norm=model.qk_norm,
        post_norms=model.post_norms,
        rotary=family.rotary,
        dropout=_given(model.dropout, family.dropout or (family.gpt2_extras and code.dropout)),
        unfused_gelu=_given(model.unfused_gelu, family.gpt2_extras and code.transformers_models),
        fp32_loss=_given(model.fp32_loss, True),
        vocab=_given(model.vocab, family.vocab),
    )
    _count_layers(shape, _given(model.bias, "none" if shape.rms_norm else "all"))
    _count_embedding_and_head(shape, model)
    return shape


def _count_layers(shape: Shape, bias: str) -> None:
    shape.biased = bias == "all"
    norms = (shape.attentions + 1) * (2 - shape.rms_norm) * shape.hidden  # LayerNorm has a bias, RMSNorm has none
    router = (shape.experts > 1) * shape.experts * shape.hidden
    biases = (bias != "none") * shape.attentions * (shape.width + 2 * shape.kv_width)
    if bias == "all":
        biases = (
            biases + shape.attentions * shape.hidden + shape.experts * ((1 + shape.gated) * shape.ffn + shape.hidden)
        )
    layer = shape.attention_weights + shape.experts * shape.mlp_weights + router + norms + biases
    shape.layer_params = shape.layers * layer


def _count_embedding_and_head(shape: Shape, model: Model) -> None:
    """What lies before and after the layers: embeddings, a last norm and the head."""
    hidden = shape.hidden
    others = (2 - shape.rms_norm) * hidden + model.extra_params
    if model.traits.patches:  # patches are projected, and one token of each image is classified
        shape.outer_weights = _given(model.inputs, 3 * 16 * 16) * hidden
        shape.embedding_params = model.positions * hidden
        others = others + 2 * hidden + model.lm_head * (hidden + 1) * shape.vocab
    else:
        narrow = _given(model.inputs, hidden)
        tied = _given(model.tied_embeddings, model.traits.tied_embeddings)
        masked_lm = model.traits.masked_lm_head and model.lm_head
        shape.head_width = model.lm_head * narrow
        shape.outer_weights = (narrow != hidden) * 2 * narrow * hidden + masked_lm * hidden * hidden
        shape.embedding_params = shape.vocab * narrow + model.positions * hidden
        others = others + (not tied) * shape.head_width * shape.vocab + masked_lm * (3 * hidden + shape.vocab)
    shape.params = shape.layer_params + shape.embedding_params + shape.outer_weights + others
