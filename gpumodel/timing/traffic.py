"""What each strategy sends, and when."""

from __future__ import annotations

import dataclasses

from gpumodel.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.timing.case import Case
from gpumodel.timing.collectives import Transfer, all_gather, all_reduce, send
from gpumodel.timing.constants import Constants
from gpumodel.timing.links import Link, link_of
from gpumodel.workload.transformer import repeats_last_matmul

BUCKET_BYTES = 25 * 2**20  # DDP's default


@dataclasses.dataclass
class Traffic:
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


def traffic_of(case: Case, k: Constants) -> Traffic:
    job, sharding, fabric = case.job, case.sharding, case.fabric

    def link(ranks: Array, stride: Array) -> Link:
        return link_of(fabric, ranks, stride, k, case.factors, case.doubts)

    # Ranks are numbered as in Megatron: tensor groups are neighbours, then come replicas, then pipeline stages
    traffic = Traffic(link(fabric.gpus_per_node * fabric.nodes, 1))
    if anywhere(sharding.replicas > 1):
        copies = sharding.replicas / case.shards
        _add_data_parallel(traffic, case, link(case.shards, job.tp))
        if anywhere(copies > 1):  # HSDP all-reduces each gradient shard across nodes
            shard = case.trained_params * sharding.wire_grad_bytes / job.tp / job.pp / case.shards
            across = all_reduce(shard, link(copies, job.tp * case.shards), case.shape.layers / job.pp)
            traffic.reduce = traffic.reduce.plus(across)
        traffic.overlap = sharding.overlap * minimum(1, k.hidden_share * case.factors.overlap)
    activations = job.micro_batch * job.seq_len * case.shape.hidden * job.value_bytes
    if anywhere(job.tp > 1):  # one all-reduce after each attention and each MLP, in every pass
        calls = case.shape.layers / job.pp * (case.shape.attentions + 1)
        traffic.forward = all_reduce(activations * calls, link(job.tp, 1), calls)
        skipped = (1 - repeats_last_matmul(case.shape, job)) / (case.shape.attentions + 1)
        traffic.backward = traffic.forward.times(1 + job.full_recompute * (1 - skipped))
    if anywhere(job.pp > 1):  # all stages but one hand their activations on, and their gradients back
        handover = send(activations / job.tp, link(job.pp, job.tp * sharding.replicas)).times(1 - 1 / job.pp)
        traffic.forward, traffic.backward = traffic.forward.plus(handover), traffic.backward.plus(handover)
    return traffic


def _add_data_parallel(traffic: Traffic, case: Case, link: Link) -> None:
    shape, job, sharding = case.shape, case.job, case.sharding
    split, units = job.tp * job.pp, shape.layers / job.pp + 1  # FSDP wraps each layer, and the rest as the root
    layers, root = (weights / split for weights in case.weight_bytes(job.value_bytes))
    trained = case.trained_params / split
    grads = trained * sharding.wire_grad_bytes

    traffic.gather = all_gather(layers + root, link, units).times(sharding.shards_weights)
    again = all_gather(layers + root * sharding.regathers_root, link, units)
    traffic.regather = again.times(sharding.shards_weights * sharding.reshard)
    scattered = all_gather(grads, link, units).times(sharding.scatters)
    traffic.reduce = scattered.plus(all_reduce(grads, link, 1 + grads / BUCKET_BYTES).times(1 - sharding.scatters))
    traffic.reductions = where(sharding.syncs_each_micro_batch, job.grad_accum, 1)
    updates = sharding.shards_optimizer * (1 - sharding.shards_weights)
    traffic.update = all_gather(trained * job.value_bytes, link).times(updates)

    # Nothing runs beside the first gather or the last reduction: the embedding and one layer
    embedding = (job.lora_rank == 0) * shape.embedding_params / maximum(1, shape.params)
    traffic.hideable = (1 - embedding) * (1 - 1 / (units + 1))
