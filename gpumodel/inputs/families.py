"""The families of models: which operators each runs, and its defaults. A transformer's row is all that it needs."""

from __future__ import annotations

from typing import Literal, NamedTuple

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
