"""A model as a short list of operators, from which both time and memory come.

The list starts as the plain model's. Each way of training it differently is one function from a list to a new list.
"""

from __future__ import annotations

import dataclasses

from gpumodel.core import parallel, traffic
from gpumodel.core.attention import tokens_of
from gpumodel.core.experts import expert_batches, grouped_adapters, merged_adapters, stacked_weights
from gpumodel.core.op import KernelList, Op, Split, Weight, amended, elementwise, in_share, matmul_costs, traffic_of
from gpumodel.core.other_models import custom_ops, mlp_ops, resnet_ops
from gpumodel.core.recipe import ExpertsKernel, Projection, Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.trace import traced_ops
from gpumodel.core.traffic import CAST, FP8, HALF
from gpumodel.core.transformer import transformer_ops
from gpumodel.vectorized.arrays import Number, anywhere, maximum, where
from gpumodel.vectorized.tables import grouped_by

_SIZES = (  # the fields of an operator that grow with its tensors
    *("flops", "bytes", "backward_flops", "backward_bytes", "masked_flops"),
    *("saved_bytes", "saved_for_weight", "saved_output", "scratch_bytes"),
)


def operators(shape: Shape, recipe: Recipe) -> list[Op]:
    """The operators of one micro-batch on one GPU."""
    if shape.kind != "transformer":
        return _whole_model_ops(shape, recipe)
    if anywhere(recipe.dims.ep > 1):
        ops = _whole_model_ops(parallel.with_own_experts(shape, recipe), recipe)
        ops = parallel.with_expert_parallelism(ops, shape, recipe)
    else:
        ops = _whole_model_ops(shape, recipe)
    if anywhere(recipe.dims.cp > 1) and anywhere(recipe.ulysses):
        ops = parallel.with_ulysses(ops, shape, recipe)
    if anywhere(recipe.dims.cp > 1) and anywhere(recipe.ulysses == 0):
        ops = parallel.with_ring(ops, shape, recipe)
    if anywhere(recipe.dims.cp > 1) and anywhere(shape.linear_share):
        ops = parallel.with_split_linear_attention(ops, shape, recipe)
    if anywhere(recipe.dims.tp > 1):
        ops = with_tensor_parallelism(ops, recipe)
    return ops


@grouped_by(
    shape="joint_qkv rotary gated routed unfused_gelu rms_norm qk_norm post_norms biased dropout has_head fp32_loss "
    "gated_attention latent",
    recipe="value_bytes autocast fp8 flash eager_linear_attention fused compiled custom_cuda megatron eager_loss "
    "stops_early lora lora_targets trains_head casts_adapters quantized int8 "
    "experts_kernel clamped_swiglu expert_targets merges_adapters adapts_by_name plain_experts",
)
def _whole_model_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    if shape.trace is not None:
        return traced_ops(shape.trace, recipe)
    if shape.kind != "transformer":
        return {"resnet": resnet_ops, "mlp": mlp_ops, "custom": custom_ops}[shape.kind](shape, recipe)
    ops = transformer_ops(shape, recipe)
    if recipe.lora:
        ops = with_lora(ops, shape, recipe)
    if recipe.int8:
        ops = with_int8_weights(ops, shape, recipe)
    elif recipe.quantized:
        ops = with_quantized_weights(ops, shape, recipe)
    if recipe.fp8:
        ops = with_fp8(ops, shape, recipe)
    return ops


def runs(op: Op, shape: Shape) -> Number:
    """How often `op` runs in the whole model."""
    return op.count * shape.layers if op.in_layers else op.count


def forward_flops(shape: Shape, seq_len: Number) -> Number:
    """One sample's matmuls, at 2 FLOPs for each multiply-add, counting masked attention scores too."""
    return sum(runs(op, shape) * op.flops for op in operators(shape, Recipe(1, seq_len, flash=False)))


def _layer_weights(ops: list[Op]) -> list[Weight]:
    return [weight for op in ops if op.kind == "linear" for weight in op.weights]


def _widths_per_token(weights: list[Weight]) -> tuple[Number, Number]:
    """All the values that one token feeds into these linear layers, and all that come out."""
    inputs = sum(weight.count * weight.active_share * weight.inputs for weight in weights)
    return inputs, sum(weight.count * weight.active_share * weight.outputs for weight in weights)


def with_lora(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """The model's own weights are frozen, and each targeted linear layer gets an adapter: y + B(A(x))."""
    tokens, of_experts = tokens_of(shape, recipe).layer, [op for op in ops if op.part == "experts"]
    others = _layer_weights([op for op in ops if op.part != "experts"])
    targets = [weight for weight in others if weight.name in recipe.lora_targets]
    if recipe.adapts_by_name and recipe.lora_targets == Projection.ALL:  # peft's all-linear takes the router too
        targets += [weight for op in ops if op.part == "router" for weight in op.weights]
    adapters = [_adapters("LoRA adapters", targets, tokens, recipe)]
    if experts := [weight for weight in _layer_weights(of_experts) if weight.name in recipe.expert_targets]:
        adapters.append(_expert_adapters(experts, shape, recipe, tokens))
    return [*(_frozen(op, recipe) for op in ops), *adapters]


def _expert_adapters(targets: list[Weight], shape: Shape, recipe: Recipe, tokens: Number) -> Op:
    if recipe.experts_kernel is ExpertsKernel.LOOP:
        return _adapters("the experts' adapters", targets, tokens, recipe)
    share = where(shape.routed_share, shape.routed_share, 1)  # the weights were counted for an average layer
    stacks = stacked_weights([dataclasses.replace(weight, count=weight.count / share) for weight in targets])
    if recipe.merges_adapters:
        return in_share([merged_adapters(stacks, recipe)], share)[0]
    _, busy = expert_batches(shape, tokens)
    apart = _adapters("the experts' adapters", stacks, tokens, recipe)
    return in_share([grouped_adapters(apart, stacks, recipe, busy)], share)[0]


def _frozen(op: Op, recipe: Recipe) -> Op:
    """A frozen weight has no gradient. That halves a linear layer's backward pass, and less has to be saved."""
    targets = recipe.expert_targets if op.part == "experts" else recipe.lora_targets
    merged = op.part == "experts" and recipe.merges_adapters
    if op.weights:
        if op.part == "head" and recipe.trains_head:
            return op
        adapted = any(weight.name in targets for weight in op.weights)  # an adapter saves tensors after it
        if adapted and merged:  # the adapters' gradients are computed from the whole matrix's gradient
            return amended(op, trains=False)
        halved = {"backward_flops": op.flops, "backward_bytes": op.bytes, "backward_ratio": op.backward_ratio / 2}
        return amended(op, trains=False, **halved, repeated=op.repeated or adapted)
    if op.part != "norm" and not op.readers:
        return op
    # Its output is saved only where something that trains reads it
    if not op.in_layers:
        needed: Number = 1 if recipe.trains_head else 0
    elif recipe.casts_adapters and not merged:  # the adapters save their own copies instead
        needed = 0
    else:
        needed = sum(share for names, share in op.readers if names & targets)
    return amended(op, saved_for_weight=0.0, saved_output=needed * op.saved_output)


def _adapters(name: str, targets: list[Weight], tokens: Number, recipe: Recipe) -> Op:
    """All of one layer's adapters. A is inputs x rank and B is rank x outputs, so their time is memory traffic."""
    size, rank, count = recipe.value_bytes, recipe.lora_rank, sum(weight.count for weight in targets)
    inputs, outputs = _widths_per_token(targets)
    kernels: KernelList = [(size * inputs, traffic.ADAPTER_INPUT), (size * outputs, traffic.ADAPTER_OUTPUT)]
    if recipe.compiled:
        kernels = [(size * inputs, traffic.COMPILED_ADAPTER_INPUT), (size * outputs, traffic.COMPILED_ADAPTER_OUTPUT)]
    saved = rank * sum(weight.count * weight.active_share for weight in targets)  # A's output
    backward_launches: Number = 4 + 2  # two gradients each for A and B, the scale, and adding to the input's gradient
    if recipe.casts_adapters:
        backward_launches += 2
        kernels.append((CAST * inputs, traffic.CAST_AND_BACK))
        saved = saved + inputs
    forward_bytes, backward_bytes, launches = traffic_of(tokens, kernels)
    weight_casts = where(recipe.weight_bytes > size, 0 if recipe.fused else 2, 0)  # of fp32 A and B, in each pass
    launches, backward_launches = launches + weight_casts, backward_launches + weight_casts
    flops = 2 * tokens * (inputs + outputs) * rank
    mean_inputs = sum(weight.count * weight.inputs for weight in targets) / maximum(1e-9, count)
    mean_outputs = sum(weight.count * weight.outputs for weight in targets) / maximum(1e-9, count)
    return Op(
        name,
        "matmul",
        flops=flops,
        bytes=forward_bytes,
        backward_flops=2 * flops,
        backward_bytes=backward_bytes,
        launches=count * launches,
        backward_ratio=backward_launches / launches,
        part="adapters",
        split=Split.BY_TOKENS,
        weights=(Weight(mean_inputs, rank, count), Weight(rank, mean_outputs, count)),
        saved_output=size * tokens * saved,
    )


def _is_quantized(op: Op, recipe: Recipe) -> bool:
    return op.kind == "linear" and not (op.part == "experts" and recipe.plain_experts)


def _linear_sizes(linear_ops: list[Op], recipe: Recipe) -> tuple[list[Weight], Number, Number]:
    """The weights of these layers, their parameter count, and how many tensors hold them. Grouped experts share one."""
    weights, stacked = _layer_weights(linear_ops), recipe.experts_kernel is not ExpertsKernel.LOOP
    tensors = sum(1 if stacked and op.part == "experts" else sum(one.count for one in op.weights) for op in linear_ops)
    return weights, sum(weight.count * weight.inputs * weight.outputs for weight in weights), tensors


def with_quantized_weights(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """Each pass dequantises every frozen matrix to 16 bits, with two kernels for its scales and one for its weights."""
    _, params, tensors = _linear_sizes([op for op in ops if _is_quantized(op, recipe)], recipe)
    moved = params * (recipe.frozen_bytes + recipe.value_bytes)
    unpacking = Op("unpacking weights", "elementwise", bytes=moved, backward_bytes=moved, part="casts")
    return [*ops, amended(unpacking, launches=3 * tensors, backward_ratio=1, from_python=True)]


def with_int8_weights(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """LLM.int8() as bitsandbytes runs it. Forward, the matmuls take 8-bit inputs; backward, 16-bit weights."""
    weights, params, tensors = _linear_sizes([op for op in ops if _is_quantized(op, recipe)], recipe)
    inputs, outputs = (tokens_of(shape, recipe).layer * width for width in _widths_per_token(weights))
    kernels = [(inputs, traffic.INT8_INPUT), (outputs, traffic.INT8_OUTPUT), (params, traffic.INT8_WEIGHT)]
    casts = elementwise("8-bit casts", HALF, kernels, part="casts", saved_bytes=recipe.value_bytes * inputs)
    # It waits for the GPU in every linear layer, to learn which columns hold large values
    casts = amended(casts, launches=tensors * casts.launches, backward_ratio=3 / casts.launches, waits=True)
    # Integer matmuls run at twice the 16-bit rate, so half of the FLOPs that MFU counts take no time
    faster = (
        amended(op, flops=op.flops / 2, masked_flops=op.flops / 2) if _is_quantized(op, recipe) else op for op in ops
    )
    return [*faster, casts]


def with_fp8(ops: list[Op], shape: Shape, recipe: Recipe) -> list[Op]:
    """Both operands of each linear layer are cast to 8 bits. Backward, so is its output's gradient."""
    weights, params, tensors = _linear_sizes([op for op in ops if op.kind == "linear"], recipe)
    inputs, outputs = (tokens_of(shape, recipe).layer * width for width in _widths_per_token(weights))
    reads = 1 if recipe.custom_cuda else 2  # PyTorch first reads a tensor to find its largest value
    cast = reads * recipe.value_bytes + FP8
    casts = Op(
        "FP8 casts",
        "elementwise",
        bytes=cast * (inputs + params),
        backward_bytes=cast * outputs + FP8 * (inputs + params + outputs),  # all three are also written transposed
        launches=2 * tensors,
        part="casts",
    )
    return [*ops, casts]


def with_tensor_parallelism(ops: list[Op], recipe: Recipe) -> list[Op]:
    """One GPU's part of every operator, as in Megatron with sequence parallelism. strategies.py has what is sent."""
    return [op if op.split is Split.NOT_AT_ALL else _tensor_slice(op, recipe) for op in ops]


def _tensor_slice(op: Op, recipe: Recipe) -> Op:
    tp = recipe.dims.tp
    if op.split in (Split.BY_COLUMNS, Split.BY_ROWS):
        rows, inputs, outputs = op.sides
        sides = (rows, inputs / tp, outputs) if op.split is Split.BY_ROWS else (rows, inputs, outputs / tp)
        moved = matmul_costs(sides, recipe.value_bytes)["bytes"]
        sizes = {name: getattr(op, name) / tp for name in ("flops", "backward_flops", "masked_flops", "saved_bytes")}
        return amended(op, **sizes, sides=sides, bytes=moved, backward_bytes=moved * (op.backward_bytes / op.bytes))
    sizes = {name: getattr(op, name) / tp for name in _SIZES if anywhere(getattr(op, name))}
    if op.split is Split.BY_TOKENS:  # the next layer saves the gathered output. Megatron gathers it again instead
        sizes["saved_output"] = op.saved_output / where(recipe.megatron, tp, 1)
    return amended(op, **sizes)
