"""A model's sizes, with every default filled in and its parameters counted."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

from gpumodel.core.arrays import Number, minimum
from gpumodel.core.trace import Trace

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


@dataclasses.dataclass
class Shape:
    kind: Kind
    layers: Number = 1
    hidden: Number = 1  # the width of the residual stream
    # Attention
    heads: Number = 1
    width: Number = 0  # of the queries: heads x head_dim
    kv_width: Number = 0  # of the keys, and of the values
    attentions: Number = 1  # in a layer, on average: T5's decoder layers have two
    causal: Number = 0  # the share of those that have a causal mask
    sliding_window: Number = 1  # tokens that a sliding-window layer looks back
    sliding_share: Number = 0  # of the layers
    joint_qkv: bool = False  # one matmul makes q, k and v, as in GPT-2
    rotary: bool = False
    # The MLP
    ffn: Number = 0  # its width; in a mixture of experts, one expert's
    gated: bool = False
    routed: bool = False  # a router sends each token to some of the experts
    experts: Number = 1
    active_experts: Number = 1
    unfused_gelu: bool = False
    # What runs between the matmuls
    rms_norm: bool = False  # rather than LayerNorm
    qk_norm: bool = False
    post_norms: bool = False
    biased: bool = False
    dropout: bool = False
    # Before and after the layers
    vocab: Number = 1
    has_head: bool = False  # every token is projected onto the vocabulary
    head_width: Number = 0  # what the head projects from
    outer_weights: Number = 0  # of the other linear layers there, which also run on every token
    fp32_loss: bool = True
    # Parameters
    params: Number = 0
    layer_params: Number = 0  # of all layers together
    embedding_params: Number = 0
    frozen_params: Number = 0  # only a traced module has these
    frozen_layer_params: Number = 0
    operators: tuple[CustomOp, ...] = ()
    trace: Trace | None = None

    @property
    def kv_heads(self) -> Number:
        return self.heads * self.kv_width / self.width

    @property
    def mlp_inputs(self) -> Number:
        """The linear layers that read an MLP's input: the up projection, and the gate if there is one."""
        return 1 + self.gated

    @property
    def blocks(self) -> Number:
        """A layer's attentions and its MLP. Each has a norm before it and a residual add after it."""
        return self.attentions + 1

    @property
    def block_inputs(self) -> Number:
        """The linear layers that read a block's input, on average. An attention has three: q, k and v."""
        return (3 * self.attentions + self.mlp_inputs) / self.blocks

    @property
    def layer_matrices(self) -> Number:
        """The weight matrices of a layer: q, k, v, the output projection, and those of each MLP."""
        return 4 + (self.mlp_inputs + 1) * self.experts

    @property
    def layer_norms(self) -> Number:
        """One before each block, and a pair each for q and k and for the blocks' outputs if the model has those."""
        return self.blocks + 2 * self.qk_norm + 2 * self.post_norms

    @property
    def mlp_weights(self) -> Number:
        """The parameters of one expert in one layer."""
        return (self.mlp_inputs + 1) * self.hidden * self.ffn

    @property
    def expert_params(self) -> Number:
        """The parameters of all experts in all layers."""
        return self.routed * self.layers * self.experts * self.mlp_weights

    @property
    def active_params(self) -> Number:
        """The parameters that one token passes through."""
        if self.trace is not None:
            return self.params - self.trace.idle_params
        idle = self.layers * (self.experts - self.active_experts) * self.mlp_weights
        return self.params - minimum(idle, self.layer_params * (1 - self.active_experts / self.experts))

    @property
    def kv_bytes_per_token(self) -> Number:
        """The 16-bit keys and values of the causal attentions."""
        return 2 * 2 * self.kv_width * self.layers * self.attentions * self.causal
