"""What each strategy sends, and when."""

from __future__ import annotations

import dataclasses

from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.attention import tokens_of
from gpumodel.core.collectives import Transfer, all_gather, all_reduce, send
from gpumodel.core.constants import Constants
from gpumodel.core.links import Link, link_of
from gpumodel.core.parallel import Group
from gpumodel.core.powersgd import sent_share
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.transformer import repeats_last_matmul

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
    exchange: Transfer = Transfer()  # between machines that take local steps: a mean step's share
    forward: Transfer = Transfer()  # activations, which the next operator waits for, in each micro-batch
    backward: Transfer = Transfer()
    overlap: Array = 0.0  # the share of the shorter of a transfer and a pass that hides behind the other
    hideable: Array = 0.0  # the share of weights and gradients that travels while other layers compute

    def total(self, micro_batches: Array) -> Transfer:
        each = self.gather.plus(self.regather).plus(self.forward).plus(self.backward)
        return each.times(micro_batches).plus(self.reduce.times(self.reductions)).plus(self.update).plus(self.exchange)


def communication_of(inputs: StepInputs, constants: Constants) -> Communication:
    def link(group: Group) -> Link:
        return link_of(inputs.fabric, *group, constants, inputs.factors, inputs.uncertainty)

    dims = inputs.dims
    sent = Communication(link(Group(inputs.fabric.gpus_per_node * inputs.fabric.nodes, 1)))
    if anywhere(dims.replicas > 1):
        among_all = not anywhere(dims.shards != sent.link.ranks)
        _add_data_parallel(sent, inputs, sent.link if among_all else link(dims.shard_group))
        if anywhere(dims.copy_group.ranks > 1):
            _add_across_nodes(sent, inputs, link(dims.copy_group))
        sent.overlap = inputs.sharding.overlap * minimum(1, constants.hidden_share * inputs.factors.overlap)
    if anywhere(dims.model_parallel > 1):
        _add_model_parallel(sent, inputs, link(dims.tensor_group), link(dims.pipeline_group))
    return sent


def _add_data_parallel(sent: Communication, inputs: StepInputs, link: Link) -> None:
    shape, recipe, sharding, dims = inputs.shape, inputs.recipe, inputs.sharding, inputs.dims
    trained = inputs.trained_params / dims.model_parallel
    grads = trained * sharding.wire_grad_bytes
    units = shape.layers / dims.pp + 1  # FSDP wraps each layer, and the rest as the root
    if anywhere(sharding.shards_weights):
        layers, root = (weights / dims.model_parallel for weights in inputs.weight_bytes(recipe.value_bytes))
        sent.gather = all_gather(layers + root, link, units).times(sharding.shards_weights * (1 + recipe.dpo))
        again = all_gather(layers + root * sharding.regathers_root, link, units).times(1 - inputs.kept_share)
        sent.regather = again.times(sharding.shards_weights * sharding.reshard)
    if anywhere(sharding.scatters):
        sent.reduce = all_gather(grads, link, units).times(sharding.scatters)
    if anywhere(1 - sharding.scatters):
        calls = (1 + grads / BUCKET_BYTES) * where(sharding.powersgd_rank, 3, 1)  # what stays whole, then two factors
        sent.reduce = sent.reduce.plus(all_reduce(grads * sent_share(inputs), link, calls).times(1 - sharding.scatters))
    sent.reductions = where(sharding.syncs_each_micro_batch, recipe.grad_accum, 1)
    if anywhere(sharding.gathers_updates):
        sent.update = all_gather(trained * recipe.value_bytes, link).times(sharding.gathers_updates)

    # Nothing runs beside the first gather or the last reduction: the embedding and one layer
    embedding = (recipe.lora_rank == 0) * shape.embedding_params / maximum(1, shape.params)
    sent.hideable = (1 - embedding) * (1 - 1 / (units + 1))


def _add_across_nodes(sent: Communication, inputs: StepInputs, link: Link) -> None:
    """HSDP all-reduces each shard of the gradients. With local steps, the weights' changes go in their place."""
    dims, period = inputs.dims, inputs.sharding.local_steps
    shard = inputs.trained_params * inputs.sharding.wire_grad_bytes / dims.model_parallel / dims.shards
    across = all_reduce(shard, link, inputs.shape.layers / dims.pp)
    sent.reduce = sent.reduce.plus(across.times(period == 1))
    sent.exchange = across.times((period > 1) / period)


def _add_model_parallel(sent: Communication, inputs: StepInputs, tensors: Link, stages: Link) -> None:
    shape, recipe, dims = inputs.shape, inputs.recipe, inputs.dims
    values = tokens_of(shape, recipe).layer * shape.hidden
    blocks = shape.attentions + 1  # tp all-reduces after each attention and each MLP, in every pass
    calls = shape.layers / dims.pp * blocks
    reduced = all_reduce(values * recipe.value_bytes * calls, tensors, calls)
    recomputed = recipe.full_recompute * (1 - (1 - repeats_last_matmul(shape, recipe)) / blocks)
    # All stages but one hand their activations on, and their gradients back
    handover = send(values * recipe.stream_bytes / dims.tp, stages).times(1 - 1 / dims.pp)
    sent.forward = reduced.plus(handover).times(1 + recipe.dpo)
    readers = where(inputs.sharding.reduces_each_matrix, (3 * shape.attentions + 1 + shape.gated) / blocks, 1)
    sent.backward = reduced.times(readers + recomputed).plus(handover)
