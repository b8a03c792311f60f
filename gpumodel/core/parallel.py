"""Context and expert parallelism: what is left for one GPU to compute. strategies.py has what they send.

Under context parallelism a GPU takes 1/cp of each sample's tokens (Recipe.sequences), and each of its queries still
attends to all keys. So each operator shrinks to 1/cp, except for reading its weights. Only attention needs extra code.
"""

from __future__ import annotations

import dataclasses

from gpumodel.core import traffic
from gpumodel.core.op import Op, amended, elementwise, matmul_costs
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.traffic import FP32
from gpumodel.vectorized.arrays import Number, maximum, where


def ring_width(shape: Shape) -> Number:
    """How many values per token ring attention sends in an average layer: the keys and the values."""
    return sum(kind.share * (kind.key_width + kind.value_width) for kind in shape.attention_kinds)


def ulysses_width(shape: Shape, recipe: Recipe) -> Number:
    """The values per token that Ulysses sends: q, k, v and the output. KV heads are copied if GPUs outnumber them."""
    width, gpus = 0.0, recipe.dims.cp * recipe.dims.tp
    for kind in shape.attention_kinds:
        copies = maximum(1, gpus / shape.kv_heads_of(kind))
        width = width + kind.share * (kind.width + kind.out_width + copies * (kind.key_width + kind.value_width))
    return width


def regrouped_linear_width(shape: Shape, recipe: Recipe) -> Number:
    """The same for linear attention: q, k, v, two rates for each head, and the output. Megatron sends the gate too."""
    width = shape.linear_qkv_width + 2 * shape.linear_heads + where(recipe.megatron, 2, 1) * shape.linear_width
    return where(recipe.passes_states, 0, shape.linear_share * width)


def state_values(shape: Shape) -> Number:
    """What a GPU's tokens do to a linear-attention state: for each head, a matrix to multiply it by, and one to add."""
    return 2 * shape.linear_heads * shape.linear_head_dim**2


def with_ring(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """Attention runs once for each GPU's block of keys, and the partial outputs are merged in fp32.

    A GPU holds an early and a late piece of the sample, so that a causal mask leaves all with the same work.
    """
    blocks = where(recipe.ulysses, 1, recipe.dims.cp)

    def in_blocks(op: Op) -> Op:
        moved = {"bytes": blocks * op.bytes, "backward_bytes": blocks * op.backward_bytes}
        return amended(op, **moved, launches=blocks * op.launches, sides=(op.sides[0] / blocks,))

    outputs, count = recipe.tokens * shape.width, (blocks - 1) * (1 - shape.linear_share)
    merges = elementwise("merging blocks", outputs, [(FP32, traffic.RING_MERGE)], count=count, part="attention")
    return [*(in_blocks(op) if op.kind == "attention" else op for op in ops), merges]


def with_ulysses(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """Attention takes all tokens and 1/cp of the heads, so its FLOPs are the same. Regrouping them takes copies."""
    exchanges = maximum(1e-9, 4 * (1 - shape.linear_share))  # of q, k, v and the output, in an average layer
    elements = recipe.tokens * ulysses_width(shape, recipe) / exchanges
    count = where(recipe.ulysses, recipe.dims.cp > 1, False) * exchanges
    kernels = [(1.0 * recipe.value_bytes, traffic.AROUND_ALL_TO_ALL)]
    return [*ops, elementwise("regrouping heads", elements, kernels, count=count, part="attention")]


def with_split_linear_attention(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """A GPU either takes all tokens of some heads, or first sums up what its own tokens do to the state."""
    share, size = where(recipe.dims.cp > 1, shape.linear_share, 0), 1.0 * recipe.value_bytes
    regrouped = recipe.tokens * regrouped_linear_width(shape, recipe) / maximum(1e-9, shape.linear_share)
    kernels = [
        (size * regrouped, traffic.AROUND_ALL_TO_ALL),
        (size * recipe.tokens * shape.linear_width * recipe.passes_states, traffic.STATE_SUMMARY),
    ]
    return [*ops, elementwise("splitting linear attention", 1.0, kernels, count=share, part="attention")]


def with_own_experts(shape: Shape, recipe: Recipe) -> Shape:
    """The model that one GPU holds under expert parallelism.

    It has 1/ep of the experts, and ep GPUs send them tokens. With even routing, it receives as many as it sends.
    """
    elsewhere = 1 - 1 / recipe.dims.expert_replicas
    params = elsewhere * shape.expert_params
    return dataclasses.replace(
        shape,
        experts=shape.experts / recipe.dims.expert_replicas,
        params=shape.params - params,
        layer_params=shape.layer_params - params,
        layer_matrices=shape.layer_matrices - elsewhere * shape.routed_share * shape.experts * (shape.mlp_inputs + 1),
    )


def with_expert_parallelism(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """`ops` are those of a GPU's own experts. The router still scores all experts, and incoming tokens are sorted.

    In each layer the CPU waits for the GPU, to learn how many tokens arrive.
    """

    def whole(router: Op) -> Op:
        sides = *router.sides[:2], router.sides[2] * recipe.dims.expert_replicas
        return amended(router, **matmul_costs(sides, recipe.value_bytes, gradients=where(router.trains, 2, 1)))

    elements = recipe.tokens * shape.active_experts * shape.hidden
    used = where(recipe.dims.ep > 1, shape.routed_share, 0)
    kernels = [(1.0 * recipe.value_bytes, traffic.AROUND_ALL_TO_ALL)]
    sorting = elementwise("sorting arrived tokens", elements, kernels, count=used, part="experts", waits=True)
    return [*(whole(op) if op.part == "router" and op.sides else op for op in ops), sorting]
