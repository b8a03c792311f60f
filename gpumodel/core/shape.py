"""A model's dimensions, with every default filled in and its parameters counted."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal, NamedTuple

from gpumodel.core.trace import Trace
from gpumodel.vectorized.arrays import Number, anywhere, ceil, maximum, minimum, where

Kind = Literal["transformer", "resnet", "mlp", "custom", "traced"]
"""Which list of operators a model has."""


class CustomOp(NamedTuple):
    """One operator of a workload that a user describes, for one sample. gpumodel.Operator explains the fields."""

    name: str
    flops: Number
    bytes: Number
    tensor_cores: bool
    backward: Number
    saved_bytes: Number
    launches: Number


class Attention(NamedTuple):
    """The layers that have one kind of softmax attention. Widths are those of all heads together."""

    name: str
    share: Number  # of all layers
    window: Number  # how many earlier tokens a query attends to
    width: Number  # of the queries
    key_width: Number
    value_width: Number
    out_width: Number
    own_keys: Number  # the share of these layers that make keys and values; the others reuse an earlier layer's
    own_values: Number  # the share that have a projection for the values, rather than using the keys
    cache_width: Number  # the values per token in the KV cache, averaged over these layers


@dataclasses.dataclass
class Shape:
    """Layers may differ, so a transformer is described by its average layer. A `_share` is a fraction of the layers."""

    kind: Kind
    layers: Number = 1
    hidden: Number = 1  # the hidden size, which is the width of the residual stream
    # Attention
    heads: Number = 1
    width: Number = 0  # of the queries: heads x head_dim. For the mlp family, of its input
    kv_width: Number = 0  # of the keys, and of the values
    attentions: Number = 1  # attention blocks per layer, on average: T5's decoder layers have two
    causal: Number = 0  # the share of those that have a causal mask
    sliding_window: Number = 1  # how many earlier tokens a sliding-window layer attends to
    sliding_share: Number = 0
    joint_qkv: bool = False  # one matmul makes q, k and v, as in GPT-2
    rotary: bool = False
    gated_attention: bool = False  # the query projection also makes a gate for the output
    # The layers without a window may have other heads, and the last layers may make no keys and values (Gemma 4)
    global_width: Number = 0
    global_kv_width: Number = 0
    keys_as_values: bool = False
    shared_kv_layers: Number = 0
    # Latent attention (MLA): queries, keys and values pass through low-rank projections
    latent: bool = False
    q_rank: Number = 0  # 0 if the queries are not compressed
    kv_rank: Number = 0
    rope_dim: Number = 0  # the part of a key that all heads share
    value_ratio: Number = 1  # a value head's size divided by a key head's
    # Linear attention (Gated DeltaNet): each head keeps a state of a fixed size, in place of all keys and values
    linear_share: Number = 0
    linear_heads: Number = 1
    linear_key_heads: Number = 1
    linear_head_dim: Number = 1
    # The MLP
    ffn: Number = 0  # its width; in a mixture of experts, one expert's
    gated: bool = False
    routed: bool = False  # a router sends each token to some of the experts
    experts: Number = 1
    active_experts: Number = 1
    shared_ffn: Number = 0  # the width of an MLP beside the experts, which every token passes through
    dense_share: Number = 0  # these layers have one plain MLP of width dense_ffn, and no experts
    dense_ffn: Number = 0
    layer_embedding: Number = 0  # the width of an embedding that each layer has to itself
    unfused_gelu: bool = False
    # What runs between the matmuls
    rms_norm: bool = False  # rather than LayerNorm
    qk_norm: bool = False
    post_norms: bool = False
    extra_norms: Number = 0  # in a layer
    biased: bool = False
    dropout: bool = False
    # Before and after the layers
    vocab: Number = 1
    has_head: bool = False  # every token is projected onto the vocabulary
    head_width: Number = 0  # what the head projects from
    outer_weights: Number = 0  # parameters of other linear layers outside the blocks, such as a patch embedding
    fp32_loss: bool = True
    # Parameters
    params: Number = 0
    layer_params: Number = 0  # of all layers together
    embedding_params: Number = 0
    layer_matrices: Number = 6  # the number of weight matrices in an average layer, counting each expert's
    frozen_params: Number = 0  # only a traced module has these
    frozen_layer_params: Number = 0
    operators: tuple[CustomOp, ...] = ()
    trace: Trace | None = None

    @property
    def kv_heads(self) -> Number:
        return self.heads * self.kv_width / self.width

    def kv_heads_of(self, kind: Attention) -> Number:
        return self.heads * kind.key_width / kind.width

    @property
    def attention_kinds(self) -> list[Attention]:
        """The kinds of softmax attention that the model has: over the whole sequence, and over a sliding window."""
        full_share = 1 - self.sliding_share - self.linear_share
        shared_full = ceil(self.shared_kv_layers * full_share - 1e-9)  # layers come in groups that end with a full one
        full = self.global_width, self.global_kv_width, self.keys_as_values
        sliding = self.sliding_window, self.width, self.kv_width, False
        kinds = []
        if anywhere(full_share > 1e-9):
            kinds.append(self._attention("", full_share, shared_full, math.inf, *full))
        if anywhere(self.sliding_share):
            kinds.append(self._attention("sliding ", self.sliding_share, self.shared_kv_layers - shared_full, *sliding))
        return kinds

    def _attention(
        self, name: str, share: Number, shared: Number, window: Number, width: Number, keys: Number, as_values: bool
    ) -> Attention:
        own, values = maximum(0, 1 - shared / maximum(1, share * self.layers)), keys * self.value_ratio
        cached = own * where(self.latent, self.kv_rank + self.rope_dim, keys + values)
        widths = width, keys, values, width * self.value_ratio
        return Attention(name, share, window, *widths, own, where(as_values, 0, own), cached)

    @property
    def linear_width(self) -> Number:
        """The width of linear attention's values, and of its output."""
        return self.linear_heads * self.linear_head_dim

    @property
    def linear_qkv_width(self) -> Number:
        return 2 * self.linear_key_heads * self.linear_head_dim + self.linear_width

    @property
    def routed_share(self) -> Number:
        """The share of the layers that have experts."""
        return where(self.routed, 1 - self.dense_share, 0)

    @property
    def mlp_inputs(self) -> Number:
        """How many linear layers read an MLP's input: the up projection, and the gate if there is one."""
        return 1 + self.gated

    @property
    def blocks(self) -> Number:
        """The number of attention and MLP blocks in a layer. Each has a norm before it and a residual add after it."""
        return self.attentions + 1

    @property
    def block_inputs(self) -> Number:
        """How many linear layers read a block's input, on average. An attention has three: q, k and v."""
        return (3 * self.attentions + self.mlp_inputs) / self.blocks

    @property
    def layer_norms(self) -> Number:
        """The norms in a layer: one before each block, and in some models on q and k or on the blocks' outputs."""
        return self.blocks + 2 * self.qk_norm + 2 * self.post_norms + self.extra_norms

    @property
    def mlp_weights(self) -> Number:
        """The parameters of one expert in one layer."""
        return (self.mlp_inputs + 1) * self.hidden * self.ffn

    @property
    def expert_params(self) -> Number:
        """The parameters of the routed experts in all layers."""
        return self.layers * self.routed_share * self.experts * self.mlp_weights

    @property
    def has_own_head(self) -> bool:
        """Whether the head has a matrix of its own, rather than being tied to the embedding."""
        return self.params - self.layer_params - self.embedding_params >= 2 / 3 * self.embedding_params

    @property
    def active_params(self) -> Number:
        """The parameters that one token passes through."""
        if self.trace is not None:
            return self.params - self.trace.idle_params
        return self.params - minimum(self.expert_params, self.layer_params) * (1 - self.active_experts / self.experts)
