"""A mixture of experts: a router sends each token through a few of a layer's many MLPs.

The arithmetic is the same however the experts are run. What differs is the CPU's time: 128 experts take a few kernel
launches if they are grouped, and well over a thousand in a Python loop.
"""

from __future__ import annotations

from gpumodel.core import traffic
from gpumodel.core.op import Op, Split, Weight, amended, elementwise, linear
from gpumodel.core.recipe import ExpertsKernel, Projection, Recipe
from gpumodel.core.shape import Shape
from gpumodel.vectorized.arrays import Number, maximum, minimum

MERGE_LAUNCHES = 30  # peft adds a parametrization to the weights and removes it, which costs this many launches


def expert_batches(shape: Shape, tokens: Number) -> tuple[Number, Number]:
    """How many tokens each expert gets under even routing, and how many experts get any."""
    routed = tokens * shape.active_experts
    busy = minimum(shape.experts, maximum(routed, 1))
    return routed / busy, busy


def mixture_of_experts(mlp: list[Op], shape: Shape, recipe: Recipe, tokens: Number) -> list[Op]:
    """A layer's router and experts, given the operators of the experts as separate MLPs."""
    size = recipe.value_bytes
    router = linear(
        "router",
        (tokens, shape.hidden, shape.experts),
        size,
        "matmul",
        part="router",
        split=Split.NOT_AT_ALL,
        launches=8,  # the matmul, softmax, top-k, two kernels to normalise, and three for the masks
    )
    if recipe.experts_kernel is not ExpertsKernel.LOOP:
        mlp = [_grouped(op, recipe) for op in mlp]
    return [*mlp, router, _dispatch(shape, recipe, tokens)]


def _grouped(op: Op, recipe: Recipe) -> Op:
    """All experts share each launch, and gate and up are one matrix. Only a loop in C++ still takes them one by one."""
    if not op.weights:
        return amended(op, launches=op.launches / op.count)
    if recipe.experts_kernel is ExpertsKernel.CPP_LOOP:
        return amended(op, launches=1, looped=True, waits=True)
    return amended(op, launches=1 / op.count, grouped=True)


def _dispatch(shape: Shape, recipe: Recipe, tokens: Number) -> Op:
    """Tokens are copied to their experts, and the results are weighted and summed. This is one expert's part."""
    size, (rows, busy) = recipe.value_bytes, expert_batches(shape, tokens)
    elements, kernel = rows * shape.hidden, recipe.experts_kernel
    launches: Number
    saves_inputs = True
    if kernel is ExpertsKernel.LOOP:  # eager code also looks up each expert's tokens and weights
        moved, launches = traffic.DISPATCH, 2 if recipe.fused else 3 + 4
        saves_inputs = not recipe.fused
    elif kernel is ExpertsKernel.FUSED:
        moved, launches, saves_inputs = traffic.FUSED_DISPATCH, traffic.FUSED_DISPATCH.launches / busy, False
    else:
        moved, launches = traffic.SORTED_DISPATCH, traffic.SORTED_DISPATCH.launches / busy
    return elementwise(
        "expert dispatch",
        elements,
        [(size, moved)],
        count=busy,
        part="experts",
        launches=launches,
        backward_ratio=2 if kernel is ExpertsKernel.LOOP else 0.6,  # the kernels that sort have no gradient
        waits=kernel is ExpertsKernel.LOOP and not recipe.fused,  # to learn which tokens those are
        grouped=kernel is not ExpertsKernel.LOOP and not recipe.megatron,  # which has fused kernels for this
        # The experts' outputs, for the router's gradient. Fused code scales each token inside the activation instead
        saved_bytes=0 if recipe.fused else size * elements,
        saved_output=size * elements if saves_inputs else 0,
        readers=((Projection.GATE_UP, 1),),
    )


def stacked_weights(weights: list[Weight]) -> list[Weight]:
    """Grouped experts keep gate and up in one tensor, which gets an adapter as a whole."""
    first = [weight for weight in weights if weight.name in Projection.GATE_UP]
    if len(first) < 2:
        return weights
    gate, up = first
    both = Weight(gate.inputs, gate.outputs + up.outputs, gate.count, Projection.GATE_UP, gate.active_share)
    return [both, *(weight for weight in weights if weight.name not in Projection.GATE_UP)]


def merged_adapters(stacks: list[Weight], recipe: Recipe) -> Op:
    """peft adds B x A to the weights of every expert in each forward pass, and the experts run on that copy."""
    adapters, flops, copy_bytes = [], 0.0, 0.0
    for stack in stacks:
        doubled = recipe.adapts_by_name and stack.name == Projection.GATE_UP  # it stands for two adapters
        rank, values = recipe.lora_rank * (2 if doubled else 1), stack.count * stack.inputs * stack.outputs
        adapters += [Weight(stack.inputs, rank, stack.count), Weight(rank, stack.outputs, stack.count)]
        flops, copy_bytes = flops + 2 * values * rank, copy_bytes + recipe.value_bytes * values
    moved = traffic.MERGED_ADAPTER
    return Op(
        "adapters merged into the experts",
        "matmul",
        flops=2 * flops,  # PyTorch tries a new parametrization out once
        bytes=moved.forward * copy_bytes,
        backward_flops=2 * flops,
        backward_bytes=moved.backward * copy_bytes,
        launches=len(stacks) * moved.launches,
        backward_ratio=1,
        launch_cost=1 + MERGE_LAUNCHES / moved.launches,
        part="adapters",
        weights=tuple(adapters),
        saved_bytes=copy_bytes,
    )


def grouped_adapters(adapters: Op, stacks: list[Weight], recipe: Recipe, busy: Number) -> Op:
    """Adapters that stay apart from the weights run as the experts do: A and B are two more grouped matmuls."""
    if recipe.experts_kernel is ExpertsKernel.CPP_LOOP:
        launches = len(stacks) * 2 * busy
        return amended(adapters, launches=launches, backward_ratio=2, looped=True, waits=True)
    return amended(adapters, launches=adapters.launches / stacks[0].count, grouped=True)
