"""A model's shape, as a user gives it, and the families that have its defaults."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from gpumodel.core.trace import Trace
from gpumodel.errors import InputError, printable, shown
from gpumodel.inputs.settings import (
    changed,
    check_settings,
    choice,
    name_and_value,
    setting,
    settings_class,
    settings_of,
    stated,
)
from gpumodel.paths import data_rows
from gpumodel.vectorized.arrays import Array, anywhere, ceil, maximum, minimum, where

Kind = Literal["transformer", "resnet", "mlp", "custom", "traced"]
"""Which list of operators a model has (operators.py)."""


class Family(NamedTuple):
    kind: Kind
    unit: Literal["tokens", "samples"]  # what people count when they train it
    seq_len: int  # the usual one
    vocab: int  # or classes, or outputs
    stack: Literal["decoder", "encoder", "encoder-decoder"] = "encoder"  # a decoder's attention is causal
    rms_norm: bool = False  # rather than LayerNorm; such models have no biases either
    rotary: bool = False  # rather than learned or relative positions
    gated_mlp: bool = False
    grouped_queries: bool = False  # in a shape that is assumed from a parameter count
    routed: bool = False  # it must have experts
    tied_embeddings: bool = False
    masked_lm_head: bool = False  # a dense layer and a norm come before the head
    patches: bool = False  # it projects an image's patches, and classifies one token
    dropout: bool = False
    gpt2_extras: bool = False  # dropout and gelu_new, as GPT-2 had: some frameworks keep them, and others do not


_LLAMA = Family(
    "transformer", "tokens", 2048, 32000, "decoder", rms_norm=True, rotary=True, gated_mlp=True, grouped_queries=True
)

FAMILIES = {
    "llama": _LLAMA,
    "gpt2": Family("transformer", "tokens", 2048, 50257, "decoder", tied_embeddings=True, gpt2_extras=True),
    "moe": _LLAMA._replace(routed=True),
    "bert": Family("transformer", "tokens", 2048, 30522, tied_embeddings=True, masked_lm_head=True, dropout=True),
    "t5": Family(
        "transformer", "tokens", 2048, 32128, "encoder-decoder", rms_norm=True, tied_embeddings=True, dropout=True
    ),
    "vit": Family("transformer", "samples", 197, 1000, patches=True),
    "resnet": Family("resnet", "samples", 224, 1000),
    "mlp": Family("mlp", "samples", 1, 1),
    "custom": Family("custom", "samples", 1, 1),
}
TRACED = Family("traced", "samples", 1, 1)  # no choice of the user's: a trace makes it


# A model's shape, as a user gives it.

FLOAT_FORMATS = ("mxfp4", "nvfp4", "fp8")  # of checkpoints. Only NVFP4 stays quantised in training
FEWEST_PARAMS = 1000  # a smaller count has lost its unit, unless it is that of an MLP or of a user's own operators

_NEEDS = {  # settings that mean nothing without another
    **dict.fromkeys(("q_rank", "rope_dim", "value_head_dim"), "kv_rank"),
    **dict.fromkeys(("linear_heads", "linear_key_heads", "linear_head_dim"), "linear_layers"),
    **dict.fromkeys(("global_head_dim", "global_kv_heads"), "sliding_window"),
    "dense_layers": "dense_ffn",
}
_OF_DECODERS = ("gated_attention", "keys_as_values", "shared_kv_layers", "shared_ffn", "layer_embedding")
_IN_PROPORTION = {  # what follows a size that is changed
    **dict.fromkeys(("ffn", "shared_ffn", "dense_ffn"), "hidden"),
    **dict.fromkeys(("sliding_layers", "linear_layers", "shared_kv_layers", "dense_layers"), "layers"),
}


@settings_class()
class Operator:
    """One step of a workload of your own, such as an FFT. Figures are for one sample."""

    name: str = setting("operator", str, "What it is called")
    flops: float = setting(0.0, float, "Arithmetic in the forward pass", least=0, most=1e24)
    bytes: float = setting(0.0, float, "Memory read and written in the forward pass", least=0, most=1e18)
    _: dataclasses.KW_ONLY
    tensor_cores: bool = setting(False, bool, "Whether it is a matmul; other arithmetic runs at the FP32 rate")
    backward: float = setting(2.0, float, "The backward pass's cost, in forward passes; 0 for none", least=0, most=100)
    saved_bytes: float = setting(0.0, float, "Memory kept for the backward pass", least=0, most=1e18)
    launches: int = setting(1, int, "Kernels in the forward pass")

    def __post_init__(self) -> None:
        check_settings(self)


@settings_class()
class Model:
    """A network by its shape. Give `layers` and `hidden`, or `params` alone; the rest follows the family."""

    name: str = ""
    _: dataclasses.KW_ONLY
    family: str | None = choice(None, "The kind of network. Default: llama, or moe with experts", FAMILIES)
    params: Array = setting(None, int, "The parameter count. Default: counted from the shape", most=1e15)
    layers: Array = setting(None, int, "Blocks; for t5, the encoder's", most=1e5)
    hidden: Array = setting(None, int, "Width", most=1e7)
    heads: Array = setting(None, int, "Attention heads. Default: one for each 128 of width, or 64", most=1e5)
    kv_heads: Array = setting(None, int, "Key and value heads. Default: heads", most=1e5)
    head_dim: Array = setting(None, int, "A head's width. Default: hidden / heads", most=1e7)
    ffn: Array = setting(None, int, "The MLP's width, per expert. Default: 4 x hidden, 8/3 x if gated", most=1e8)
    gated_mlp: bool | None = setting(None, bool, "Three MLP matrices, not two. Default: yes for llama and moe")
    vocab: Array = setting(None, int, "Vocabulary; classes for vit and resnet; outputs for mlp", most=1e8)
    tied_embeddings: bool | None = setting(None, bool, "The head reuses the embedding. Default: gpt2, bert and t5")
    lm_head: bool = setting(True, bool, "Whether a projection onto the vocabulary runs")
    experts: Array = setting(1, int, "Experts in each layer", most=1e5)
    active_experts: Array = setting(None, int, "Experts that each token uses. Default: 2", most=1e5)
    experts_by_name: bool = setting(True, bool, "peft finds the experts from the names in target_modules")
    clamped_swiglu: bool = setting(False, bool, "The experts have biases and a clamped SwiGLU (gpt-oss)")
    decoder_layers: Array = setting(None, int, "For t5, the decoder's blocks. Default: layers", most=1e5)
    inputs: Array = setting(None, int, "Features of a sample (mlp) or a patch (vit); the embedding's width if narrower")
    max_seq_len: Array = setting(None, int, "The longest sequence that it was built for")
    sliding_window: Array = setting(None, int, "Tokens that a layer with a sliding window attends to")
    sliding_layers: Array = setting(None, int, "Layers that have that window. Default: all", least=0, most=1e5)
    global_head_dim: Array = setting(None, int, "head_dim of the layers without a window (Gemma 4)", most=1e7)
    global_kv_heads: Array = setting(None, int, "kv_heads of the layers without a window", most=1e5)
    keys_as_values: bool = setting(False, bool, "The layers without a window have no projection for their values")
    shared_kv_layers: Array = setting(0, int, "The last layers, which reuse keys and values", least=0, most=1e5)
    attention_sinks: bool = setting(False, bool, "Each head has a learned sink, which SDPA cannot run (gpt-oss)")
    gated_attention: bool = setting(False, bool, "The query projection also makes a gate for the output (Qwen3.5)")
    linear_layers: Array = setting(0, int, "Layers with linear attention: Gated DeltaNet (Qwen3.5)", least=0, most=1e5)
    linear_heads: Array = setting(None, int, "Their value heads. Default: heads", most=1e5)
    linear_key_heads: Array = setting(None, int, "Their query and key heads. Default: linear_heads", most=1e5)
    linear_head_dim: Array = setting(None, int, "The width of their heads. Default: 128", most=1e5)
    kv_rank: Array = setting(None, int, "For latent attention (MLA), the compressed width of keys and values", most=1e7)
    q_rank: Array = setting(0, int, "The compressed width of its queries, if any", least=0, most=1e7)
    rope_dim: Array = setting(0, int, "The part of its head_dim that all heads share", least=0, most=1e7)
    value_head_dim: Array = setting(None, int, "The width of its values' heads. Default: head_dim", most=1e7)
    shared_ffn: Array = setting(0, int, "The width of an MLP beside the experts", least=0, most=1e8)
    dense_layers: Array = setting(0, int, "Layers whose one MLP is dense_ffn wide, with no experts", least=0, most=1e5)
    dense_ffn: Array = setting(None, int, "The width of that MLP", most=1e8)
    layer_embedding: Array = setting(0, int, "The width of each layer's own embedding (Gemma 4)", least=0, most=1e7)
    positions: Array = setting(0, int, "Rows of learned position tables", least=0)
    bias: str | None = choice(None, "Which projections have a bias", ("none", "qkv", "all"))
    extra_params: Array = setting(
        0, int, "Parameters that the shape leaves out, or counts in excess", least=-1e12, most=1e12
    )
    qk_norm: bool = setting(False, bool, "Queries and keys are normalised (Qwen3). extra_params has the weights")
    post_norms: bool = setting(False, bool, "A norm also follows each attention and MLP (Gemma 2)")
    extra_norms: Array = setting(0, int, "Further norms in each layer", least=0, most=100)
    dropout: bool | None = setting(None, bool, "Whether dropout runs. Default: yes for bert and t5; gpt2 by framework")
    unfused_gelu: bool | None = setting(None, bool, "GELU as eight kernels (gelu_new). Default: gpt2 under hf-trainer")
    fp32_loss: bool | None = setting(None, bool, "Logits are cast to fp32 for the loss. Default: yes")
    operators: tuple[Operator, ...] = ()
    trace: Trace | None = None  # from gpumodel.trace, in place of a shape
    text_part: bool = dataclasses.field(default=False, compare=False)  # of a model that also takes images or sound
    stored_bits: int = 0  # of a quantised checkpoint's weights, or 0
    stored_format: str = ""  # one of FLOAT_FORMATS, if its weights are so
    unstated: str = dataclasses.field(default="", compare=False)  # the sizes that its config.json left to defaults

    def __post_init__(self) -> None:
        if self.trace is not None and self.family == TRACED.kind:
            vars(self)["family"] = None
        check_settings(self)
        vars(self)["name"] = printable(str(self.name))
        values = vars(self)
        if not isinstance(self.operators, list | tuple) or not all(isinstance(op, Operator) for op in self.operators):
            raise InputError(f"operators: {shown(self.operators)} is not allowed. Use a list of gpumodel.Operator.")
        values["operators"] = tuple(self.operators)
        for name, allowed in (("unstated", ("layers", "hidden", "layers hidden")), ("stored_format", FLOAT_FORMATS)):
            if values[name] not in ("", *allowed):
                raise InputError(f"{name}: {shown(values[name])} is not allowed. Leave it out.")
        if self.trace is not None:
            self._check_traced()
            values["family"] = TRACED.kind
            return
        if self.family is None:
            values["family"] = "custom" if self.operators else "moe" if anywhere(self.experts > 1) else "llama"
        kind = self.traits.kind
        if (kind == "custom") != any(op.flops + op.bytes > 0 for op in self.operators):
            raise InputError("operators: the custom family, and it alone, takes operators with some flops or bytes.")
        if self.params is not None and kind != "custom":
            self._check_params()
        if kind in ("custom", "resnet"):
            if self.layers is not None or self.hidden is not None:
                raise InputError(f"layers, hidden: a {self.family} model's shape is fixed. Leave them out.")
            return
        by_count = self.params is not None and self.layers is None and self.hidden is None and kind != "mlp"
        if not by_count and (self.layers is None or self.hidden is None):
            missing = "layers" if self.layers is None else "hidden"
            raise InputError(f"{missing}: missing. Give a model by name, by params alone, or by layers and hidden.")
        self._check_proportions()

    def _check_traced(self) -> None:
        if not isinstance(self.trace, Trace):
            raise InputError(f"trace: {shown(self.trace)} is not allowed. Use the Model that gpumodel.trace returns.")
        for name in sorted(stated(self).keys() - {"max_seq_len"}) + ["operators"] * bool(self.operators):
            raise InputError(f"{name}: a traced model's shape is fixed. Change the module, and trace it again.")

    def _check_params(self) -> None:
        """A stated count may differ from the shape's, but not by an order of magnitude."""
        too_few = f"params: {shown(self.params)} is too few"
        if self.traits.kind != "mlp" and anywhere(self.params < FEWEST_PARAMS):
            raise InputError(f"{too_few}. Give the size with its unit, as in 8B.")
        if self.layers is None or self.hidden is None:
            return
        if self.traits.kind == "mlp":
            inputs = self.hidden if self.inputs is None else self.inputs
            roughly = (inputs + (self.layers - 1) * self.hidden) * self.hidden
        else:
            roughly = 12 * self.layers * self.hidden**2
        if anywhere(self.params < roughly / 10):
            raise InputError(
                f"{too_few} for {shown(self.layers)} layers of width {shown(self.hidden)}. "
                "Give all the parameters, as in 8B, or leave params out to count them."
            )

    def _check_proportions(self) -> None:
        if self.traits.routed and not anywhere(self.experts > 1):
            raise InputError(f"experts: missing. A {self.family} model needs two or more.")
        if self.active_experts is not None and anywhere(self.active_experts > self.experts):
            raise InputError(f"active_experts: {shown(self.active_experts)} is too many. Use at most experts.")
        if self.sliding_window is None and self.sliding_layers is not None and anywhere(self.sliding_layers):
            raise InputError("sliding_window: missing. Give it with sliding_layers, in tokens.")
        self._check_mixed_layers()
        if self.heads is None:
            return
        if self.kv_heads is not None and anywhere(self.heads % self.kv_heads):
            raise InputError(f"kv_heads: {shown(self.kv_heads)} must divide the {shown(self.heads)} heads.")
        if self.head_dim is None and self.hidden is not None and anywhere(self.hidden % self.heads):
            raise InputError(f"heads: {shown(self.heads)} must divide hidden ({shown(self.hidden)}), or give head_dim.")

    def _check_mixed_layers(self) -> None:
        given = {name for name in (*_NEEDS, *_NEEDS.values(), *_OF_DECODERS) if anywhere(getattr(self, name))}
        for name in sorted(given):
            if not self.traits.rotary and name != "sliding_window":
                raise InputError(f"{name}: only the llama and moe families have it. Leave it out.")
            if name in _NEEDS and _NEEDS[name] not in given:
                raise InputError(f"{_NEEDS[name]}: missing. Give it with {name}.")
            if name.endswith("_layers") and self.layers is None:
                raise InputError(f"layers: missing. Give layers and hidden with {name}.")
        if anywhere(self.shared_ffn) and not self.traits.routed:
            raise InputError("shared_ffn: this model has no experts. Use ffn alone.")
        if self.layers is not None and anywhere(self.shared_kv_layers + self.linear_layers > self.layers):
            name = "linear_layers" if "linear_layers" in given else "shared_kv_layers"
            raise InputError(f"{name}: {shown(getattr(self, name))} is too many for {shown(self.layers)} layers.")
        if anywhere(self.rope_dim) and (self.head_dim is None or anywhere(self.rope_dim > self.head_dim)):
            raise InputError("rope_dim: it is a part of head_dim. Give a head_dim that is at least as large.")

    def __repr__(self) -> str:
        stated = (f"{name}={value!r}" for name, value in vars(self).items() if _differs(value, getattr(Model, name)))
        return f"Model({', '.join(stated)})"

    @property
    def traits(self) -> Family:
        if self.trace is None:
            return FAMILIES[str(self.family)]
        return TRACED._replace(unit="tokens", seq_len=self.trace.tokens) if self.trace.tokens else TRACED

    @property
    def usual_seq_len(self) -> Array:
        """The family's usual length, or the model's limit if lower. An image model runs at its limit."""
        if self.max_seq_len is None:
            return self.traits.seq_len
        return self.max_seq_len if self.traits.patches else minimum(self.traits.seq_len, self.max_seq_len)

    @property
    def shape_assumed(self) -> bool:
        """Whether only a parameter count was given."""
        return self.layers is None and self.traits.kind == "transformer"


def _differs(value: Any, default: Any) -> bool:
    return isinstance(value, np.ndarray) or bool(value != default)


def resized(model: Model, settings: Mapping[str, Any]) -> Model:
    """`model` with these settings. Its MLPs widen with `hidden`, and each kind of layer grows with `layers`."""
    if settings.keys().isdisjoint(settings_of(model)):
        return model
    in_proportion = {}
    for name, follows in _IN_PROPORTION.items():
        size, old, new = getattr(model, name), getattr(model, follows), settings.get(follows)
        if name not in settings and old is not None and new is not None and anywhere(size):
            in_proportion[name] = ceil(size * settings_of(model)[follows].check(follows, new) / old)
    return changed(model, {**settings, **in_proportion})


def typical_widths(model: Model) -> dict[str, Array]:
    """The width and heads of a typical transformer with `model.params` parameters. What the model states is kept."""
    # About 12 x hidden^2 a layer and expert, and a layer for each 100 of width
    exact = (model.params / model.experts / 12 * 100) ** (1 / 3)
    step = where(exact > 2048, 1024, where(exact > 1024, 512, where(exact > 128, 128, 16)))  # 8 heads, where large
    hidden = step * maximum(1, (exact + step / 2) // step)
    heads, kv_heads, head_dim = model.heads, model.kv_heads, model.head_dim
    if head_dim is None:
        head_dim = minimum(hidden, where(hidden > 2048, 128, 64)) if heads is None else ceil(hidden / heads)
    if heads is None:
        group = 1 if kv_heads is None else kv_heads
        heads = group * ceil(hidden / head_dim / group)
    if kv_heads is None:  # as in Llama 3, Mistral and Qwen: 8, or as many as divide the heads
        kv_heads = np.gcd(np.int64(heads), 8) if model.traits.grouped_queries else heads
    return {"hidden": hidden, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}


@functools.cache
def presets() -> dict[str, Model]:
    """The models of data/models.csv, by name. Its column `others` holds the rarer settings, as name=value."""
    models = {}
    for row in data_rows("models.csv"):
        cells: dict[str, Any] = {name: cell for name, cell in row.items() if cell and name not in ("others", "source")}
        cells |= dict(map(name_and_value, row["others"].split()), text_part="text_part" in cells)
        models[row["name"]] = Model(**cells)
    return models
