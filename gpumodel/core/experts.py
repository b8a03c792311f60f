"""A mixture of experts: a router sends each token through a few of a layer's many MLPs."""

from __future__ import annotations

from gpumodel.core import traffic
from gpumodel.core.arrays import Number, maximum, minimum
from gpumodel.core.op import Op, Split, amended, elementwise, linear
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import Shape


def expert_batches(shape: Shape, tokens: Number) -> tuple[Number, Number]:
    """The rows that each expert takes, if all take an equal share, and the experts that have any."""
    routed = tokens * shape.active_experts
    busy = minimum(shape.experts, maximum(routed, 1))
    return routed / busy, busy


def mixture_of_experts(mlp: list[Op], shape: Shape, recipe: Recipe, tokens: Number) -> list[Op]:
    """A layer's router and experts, given the operators of the experts as so many separate MLPs."""
    size, (rows, busy) = recipe.value_bytes, expert_batches(shape, tokens)
    router = linear(
        "router",
        (tokens, shape.hidden, shape.experts),
        size,
        "matmul",
        part="router",
        split=Split.NOT_AT_ALL,
        launches=8,  # the matmul, softmax, top-k, two kernels to normalise, and three for the masks
    )
    elements = rows * shape.hidden
    dispatch = elementwise(
        "expert dispatch", elements, [(size, traffic.DISPATCH)], count=busy, part="experts", launches=2
    )
    if not recipe.fused:  # eager code also looks up each expert's tokens and weights, and saves its input and output
        dispatch = amended(dispatch, launches=3 + 4, saved_bytes=2 * size * elements)
    return [*mlp, router, dispatch]
