"""What each strategy sends, and when."""

from __future__ import annotations

import dataclasses

from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.timing.collectives import Transfer, all_gather, all_reduce, send
from gpumodel.core.timing.constants import Constants
from gpumodel.core.timing.inputs import StepInputs
from gpumodel.core.timing.links import Link, link_of
from gpumodel.core.workload.parallel import Group
from gpumodel.core.workload.transformer import repeats_last_matmul

BUCKET_BYTES = 25 * 2**20  # DDP's default


@dataclasses.dataclass
class Communication:
    """One GPU's transfers. Collectives of a group queue on one stream, so their times add."""

    link: Link  # of the widest group, which sets the range
    gather: Transfer = Transfer()  # weights, before each forward pass
    regather: Transfer = Transfer()  # weights, before each backward pass
    reduce: Transfer = Transfer()  # gradients, each time that they are synchronised
    reductions: Array = 1  # in a step
    update: Transfer = Transfer()  # weights, after the optimizer's step
    forward: Transfer = Transfer()  # activations, which the next operator waits for, in each micro-batch
    backward: Transfer = Transfer()
    overlap: Array = 0.0  # the share of the shorter of a transfer and a pass that hides behind the other
    hideable: Array = 0.0  # the share of weights and gradients that travels while other layers compute

    def total(self, micro_batches: Array) -> Transfer:
        each = self.gather.plus(self.regather).plus(self.forward).plus(self.backward)
        return each.times(micro_batches).plus(self.reduce.times(self.reductions)).plus(self.update)


def communication_of(inputs: StepInputs, constants: Constants) -> Communication:
    recipe, sharding, fabric = inputs.recipe, inputs.sharding, inputs.fabric

    dims = recipe.dims

    def link(group: Group) -> Link:
        return link_of(fabric, *group, constants, inputs.factors, inputs.uncertainty)

    communication = Communication(link(Group(fabric.gpus_per_node * fabric.nodes, 1)))
    if anywhere(recipe.dims.replicas > 1):
        _add_data_parallel(communication, inputs, link(dims.shard_group))
        if anywhere(dims.copy_group.ranks > 1):  # HSDP all-reduces each gradient shard across nodes
            shard = inputs.trained_params * sharding.wire_grad_bytes / recipe.dims.model_parallel / inputs.dims.shards
            across = all_reduce(shard, link(dims.copy_group), inputs.shape.layers / recipe.dims.pp)
            communication.reduce = communication.reduce.plus(across)
        communication.overlap = sharding.overlap * minimum(1, constants.hidden_share * inputs.factors.overlap)
    activations = recipe.micro_batch * recipe.seq_len * inputs.shape.hidden * recipe.value_bytes
    if anywhere(recipe.dims.tp > 1):  # one all-reduce after each attention and each MLP, in every pass
        calls = inputs.shape.layers / recipe.dims.pp * (inputs.shape.attentions + 1)
        communication.forward = all_reduce(activations * calls, link(dims.tensor_group), calls)
        skipped = (1 - repeats_last_matmul(inputs.shape, recipe)) / (inputs.shape.attentions + 1)
        communication.backward = communication.forward.times(1 + recipe.full_recompute * (1 - skipped))
    if anywhere(recipe.dims.pp > 1):  # all stages but one hand their activations on, and their gradients back
        handover = send(activations / recipe.dims.tp, link(dims.pipeline_group)).times(1 - 1 / recipe.dims.pp)
        communication.forward, communication.backward = (
            communication.forward.plus(handover),
            communication.backward.plus(handover),
        )
    return communication


def _add_data_parallel(communication: Communication, inputs: StepInputs, link: Link) -> None:
    shape, recipe, sharding = inputs.shape, inputs.recipe, inputs.sharding
    split, units = (
        recipe.dims.model_parallel,
        shape.layers / recipe.dims.pp + 1,
    )  # FSDP wraps each layer, and the rest as the root
    layers, root = (weights / split for weights in inputs.weight_bytes(recipe.value_bytes))
    trained = inputs.trained_params / split
    grads = trained * sharding.wire_grad_bytes

    communication.gather = all_gather(layers + root, link, units).times(sharding.shards_weights)
    again = all_gather(layers + root * sharding.regathers_root, link, units)
    communication.regather = again.times(sharding.shards_weights * sharding.reshard)
    scattered = all_gather(grads, link, units).times(sharding.scatters)
    communication.reduce = scattered.plus(
        all_reduce(grads, link, 1 + grads / BUCKET_BYTES).times(1 - sharding.scatters)
    )
    communication.reductions = where(sharding.syncs_each_micro_batch, recipe.grad_accum, 1)
    communication.update = all_gather(trained * recipe.value_bytes, link).times(sharding.gathers_updates)

    # Nothing runs beside the first gather or the last reduction: the embedding and one layer
    embedding = (recipe.lora_rank == 0) * shape.embedding_params / maximum(1, shape.params)
    communication.hideable = (1 - embedding) * (1 - 1 / (units + 1))
