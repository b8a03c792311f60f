"""Weights, gradients and optimizer state: their size, what one GPU holds of them, and the cost of updating them."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core.op import Op
from gpumodel.core.recipe import ExpertsKernel, Recipe, Sharding
from gpumodel.core.shape import Shape
from gpumodel.core.traffic import (
    BUCKET_COPIES,
    CAST,
    CLIPPING,
    FOREACH_ADAM,
    FP32,
    FUSED_ADAM,
    MAP,
    PAIR,
    POWERSGD_HOOK,
)
from gpumodel.vectorized.arrays import Number, anywhere, ceil, maximum, minimum, where
from gpumodel.vectorized.tables import grouped_by

OUTER_OPTIMIZER_BYTES = 4 + 4  # DiLoCo keeps the last exchange's weights and a momentum, in fp32
# Muon's FLOPs per weight, divided by the matrix's shorter side: five rounds of A = X.X', A.A (half as many), and A.X
NEWTON_SCHULZ_FLOPS = 5 * (2 + 1 + 2)


class WeightBytes(NamedTuple):
    layers: Number
    root: Number  # FSDP's word for all the rest: the embedding, the last norm and the head


class Params(NamedTuple):
    """The parameters of the whole model, before it is split or sharded."""

    trained: Number
    in_use: WeightBytes  # in the dtype in which the passes read them and FSDP sends them
    stored: WeightBytes  # in mixed precision, trainable weights may be stored in fp32


@grouped_by(recipe="lora trains_embedding trains_head")
def params_of(shape: Shape, recipe: Recipe, adapter_params: Number) -> Params:
    root_params = shape.params - shape.layer_params
    if recipe.lora:
        trained_layers, trained_root = adapter_params, 0.0
        if recipe.trains_embedding:  # peft trains a copy, and keeps the frozen original too
            trained_root = trained_root + shape.embedding_params
        if recipe.trains_head:
            trained_root = trained_root + shape.head_width * shape.vocab
        plain = where(recipe.plain_experts, minimum(shape.expert_params, shape.layer_params), 0)
        layer_bytes = (shape.layer_params - plain) * recipe.frozen_bytes + plain * recipe.residual_bytes
        frozen = WeightBytes(layer_bytes, root_params * recipe.residual_bytes)
    else:
        frozen_root = shape.frozen_params - shape.frozen_layer_params
        trained_layers, trained_root = shape.layer_params - shape.frozen_layer_params, root_params - frozen_root
        frozen = WeightBytes(shape.frozen_layer_params * recipe.value_bytes, frozen_root * recipe.value_bytes)

    def with_trained(size: Number) -> WeightBytes:
        return WeightBytes(frozen.layers + trained_layers * size, frozen.root + trained_root * size)

    return Params(trained_layers + trained_root, with_trained(recipe.value_bytes), with_trained(recipe.weight_bytes))


def stage_layers(shape: Shape, recipe: Recipe) -> Number:
    """The layers on the fullest pipeline stage."""
    return ceil(shape.layers / recipe.dims.pp)


def layer_tensors(shape: Shape, recipe: Recipe) -> Number:
    """How many tensors hold a layer's matrices. Grouped experts share two: one for gate and up, and one for down."""
    apart = (shape.mlp_inputs + 1) * shape.experts
    return shape.layer_matrices - where(recipe.experts_kernel == ExpertsKernel.LOOP, 0, apart - 2)


def kept_share(shape: Shape, recipe: Recipe, sharding: Sharding) -> Number:
    """The share of the weights that stays gathered between the passes, although the rest is resharded."""
    return minimum(1, sharding.kept_params * recipe.dims.model_parallel / maximum(1, shape.params))


@grouped_by(recipe="custom_cuda offload_optimizer", sharding="stage syncs_each_micro_batch")
def holds_whole_grads(recipe: Recipe, sharding: Sharding) -> bool:
    """Gradients stay unsharded on the GPU until they are reduced. Only custom CUDA code offloads them before that."""
    if recipe.custom_cuda and recipe.offload_optimizer:
        return False
    if not sharding.shards_grads:
        return recipe.dims.replicas > 1
    if sharding.syncs_each_micro_batch:
        return False
    return (recipe.dims.replicas > 1) & (recipe.grad_accum > 1)


# What a GPU holds


class ModelState(NamedTuple):
    """The bytes that the model itself takes on one GPU."""

    weights: Number
    grads: Number
    optimizer: Number
    buckets: Number  # the buffers in which gradients are sent
    stepping: Number  # the optimizer's temporaries
    gathered: Number  # unsharded weights, while FSDP or offloading has them on the GPU
    whole_grads: Number  # their gradients, before the reduce-scatter


@grouped_by(
    recipe="lora dpo custom_cuda offload_optimizer offload_params",
    sharding="stage reshard syncs_each_micro_batch copies_grads powersgd",
)
def state_of(shape: Shape, recipe: Recipe, sharding: Sharding, params: Params, shared_memory: bool) -> ModelState:
    """The state on the first pipeline stage, which has a full share of the layers, and the embedding."""
    dims, layers_here, root_params = recipe.dims, stage_layers(shape, recipe), shape.params - shape.layer_params
    layer_share = layers_here / shape.layers / dims.tp
    root_share = where(shape.has_own_head, 1 / minimum(dims.pp, 2), 1) / dims.tp  # the head is on the last stage
    layers, root = params.in_use.layers * layer_share, params.in_use.root * root_share

    def kept(sharded: bool, offloaded: bool) -> Number:
        """The share of a tensor that stays on this GPU."""
        share = 1 / dims.shards if sharded else 1
        return where(shared_memory, share, 0) if offloaded else share

    weights = params.stored.layers * layer_share + params.stored.root * root_share
    if recipe.lora:
        trained, trained_share = params.trained * layer_share, 0.0
    else:
        trained = shape.layer_params * layer_share + root_params * root_share - shape.frozen_params
        trained_share = params.trained / maximum(1, shape.params)
        if recipe.dpo:  # the reference is a second model. With LoRA it is this one, without its adapters
            weights = weights + layers + root

    whole_grad = sharding.wire_grad_bytes if sharding.shards_weights else recipe.grad_bytes
    own_grad = recipe.grad_bytes * kept(sharding.shards_grads, recipe.offload_optimizer)
    grads = trained * where(holds_whole_grads(recipe, sharding), whole_grad, own_grad)
    grad_copies = sharding.copies_grads + sharding.powersgd  # DDP's buckets, and the error that PowerSGD feeds back

    optimized = trained * kept(sharding.shards_optimizer, recipe.offload_optimizer)
    outer_bytes = where((sharding.local_steps > 1) & (dims.replicas > dims.shards), OUTER_OPTIMIZER_BYTES, 0)
    temporary_bytes = where(recipe.foreach, recipe.optimizer_bytes / 2, 0) + where(recipe.widens_grads, FP32, 0)

    gathered = whole_grads = 0.0
    if sharding.shards_weights or recipe.offload_params:
        at_once = 1.0
        if sharding.reshard:  # the layer in use, and the next
            at_once = minimum(1, maximum(2 / layers_here, kept_share(shape, recipe, sharding)))
        gathers = recipe.offload_params or dims.shards > 1
        gathered = where(gathers, root + layers * at_once, 0.0)
        whole_grads = where(gathers, trained_share * (root + layers / layers_here), 0.0)
    return ModelState(
        weights=weights * kept(sharding.shards_weights, recipe.offload_params),
        grads=grads,
        optimizer=optimized * (recipe.optimizer_bytes + outer_bytes),
        buckets=where(dims.replicas > 1, grad_copies, 0) * grads + sharding.bucket_bytes,
        stepping=optimized * temporary_bytes,
        gathered=gathered,
        whole_grads=whole_grads,
    )


# The cost of casting, updating and offloading that state, on an average GPU


@grouped_by(recipe="autocast custom_cuda", sharding="stage reshard")
def weight_traffic(shape: Shape, recipe: Recipe, sharding: Sharding, params: Params) -> list[Op]:
    """Memory traffic per micro-batch that grows with the weights: gradient accumulation, casts and FSDP's copies."""
    dims, trained = recipe.dims, params.trained / recipe.dims.tp
    grads = recipe.grad_bytes * trained / (dims.shards if sharding.shards_grads else 1)
    # Each micro-batch but the first reads two gradients and writes their sum
    forward, backward, launches = 0.0, (1 - 1 / recipe.grad_accum) * PAIR.tensors * grads, 0.0
    if recipe.autocast:
        forward, backward = CAST * trained, backward + CAST * trained
        launches = shape.layers * layer_tensors(shape, recipe)
    if sharding.shards_weights and not recipe.custom_cuda:  # weights are copied out of a buffer, and gradients into one
        copy = where(dims.shards > 1, MAP.tensors, 0)
        weights = copy * sum(params.in_use) / dims.tp
        forward = forward + weights
        backward = backward + copy * recipe.value_bytes * trained + (weights if sharding.reshard else 0)
    if not anywhere(backward):
        return []
    name = "weight casts, copies and sums"
    return [Op(name, "vector", 0.0, forward, 0.0, backward, launches, backward_ratio=1, in_layers=False, part="casts")]


def _optimized_params(recipe: Recipe, sharding: Sharding, params: Params) -> Number:
    on_gpu = params.trained / recipe.dims.model_parallel
    return on_gpu / recipe.dims.shards if sharding.shards_optimizer else on_gpu


class OptimizerStep(NamedTuple):
    """What the GPU does once in each step."""

    params: Number  # how many it updates
    # For each of those
    update_bytes: Number
    clipping_bytes: Number
    copy_bytes: Number  # gradients are widened to fp32, or copied into DDP's buckets and back
    compression_bytes: Number
    muon_flops: Number

    @property
    def bytes(self) -> Number:
        return self.params * (self.update_bytes + self.clipping_bytes + self.copy_bytes + self.compression_bytes)

    @property
    def flops(self) -> Number:
        return self.params * self.muon_flops


@grouped_by(
    recipe="has_optimizer foreach widens_grads muon offload_optimizer cpu_step", sharding="stage copies_grads powersgd"
)
def optimizer_step(shape: Shape, recipe: Recipe, sharding: Sharding, params: Params) -> OptimizerStep:
    replicated = recipe.dims.replicas > 1
    update = clipping = copies = compression = flops = 0.0
    if recipe.has_optimizer and not (recipe.offload_optimizer and recipe.cpu_step):
        # A fused step reads each gradient, and reads and writes each weight and its state
        update = recipe.grad_bytes + 2 * recipe.weight_bytes + 2 * recipe.optimizer_bytes
        if recipe.foreach:
            update = update * FOREACH_ADAM.tensors / FUSED_ADAM.tensors
        clipping = recipe.grad_bytes * CLIPPING.tensors
        if recipe.widens_grads:
            copies = CAST
        if sharding.copies_grads:
            copies = copies + recipe.grad_bytes * where(replicated, BUCKET_COPIES.tensors, 0)
        if recipe.muon:  # its cost grows with a matrix's shorter side
            flops = NEWTON_SCHULZ_FLOPS * where(recipe.lora, minimum(recipe.lora_rank, shape.hidden), shape.hidden)
    if sharding.powersgd:
        compression = recipe.grad_bytes * where(replicated, POWERSGD_HOOK.tensors, 0)
    return OptimizerStep(_optimized_params(recipe, sharding, params), update, clipping, copies, compression, flops)


class Offload(NamedTuple):
    """What one GPU copies to and from host memory, and leaves to the CPU."""

    micro_batch_bytes: Number
    step_bytes: Number
    cpu_params: Number  # how many parameters the CPU's optimizer updates


@grouped_by(recipe="custom_cuda offload_optimizer offload_params cpu_step", sharding="stage syncs_each_micro_batch")
def offload_of(recipe: Recipe, sharding: Sharding, params: Params) -> Offload:
    dims, own = recipe.dims, _optimized_params(recipe, sharding, params)
    copied = step_bytes = cpu_params = 0.0
    if recipe.offload_params:  # weights are copied to the GPU for each pass, and back after it has updated them
        copied = 2 * sum(params.in_use) / (dims.shards if sharding.shards_weights else 1)
        step_bytes = own * recipe.value_bytes
    if recipe.offload_optimizer and recipe.cpu_step:
        # In each micro-batch the accumulated gradients are copied to the GPU, and the new sum back to the host
        grads = params.trained * recipe.value_bytes / (dims.shards if sharding.shards_grads else 1)
        copied = copied + where(holds_whole_grads(recipe, sharding), 0, grads * (2 - 1 / recipe.grad_accum))
        step_bytes, cpu_params = own * (FP32 + recipe.value_bytes), own  # gradients to the host, weights back
    elif recipe.offload_optimizer:  # the state is copied to the GPU for its step, and back again
        step_bytes = 2 * own * recipe.optimizer_bytes
    return Offload(copied / dims.model_parallel, step_bytes, cpu_params)
