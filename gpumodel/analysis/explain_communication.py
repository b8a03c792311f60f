"""The working behind a step's communication: the bus bandwidth, each group's link, and each transfer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumodel.analysis.corrections import without_latency
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.collectives import Transfer
from gpumodel.core.constants import Constants
from gpumodel.core.links import UNLIMITED, Fabric, HostMemory, Link, network_speed, p2p_limits, shm_limits
from gpumodel.core.parallel import regrouped_linear_width, ring_width, state_values, ulysses_width
from gpumodel.core.recipe import Group
from gpumodel.core.step import Step
from gpumodel.core.strategies import (
    BUCKET_BYTES,
    Payload,
    data_parallel,
    group_link,
    hsdp,
    model_parallel,
    payload_of,
)
from gpumodel.inputs.cluster import Cluster
from gpumodel.reports.words import count, counted, data_size, duration, gb_s, number
from gpumodel.vectorized.arrays import GB

_ACTIVATIONS = {  # for each kind of model parallelism: what it sends, and its group
    "tensor": ("activations of tp", "tensor_group"),
    "pipeline": ("activations of pp", "pipeline_group"),
    "ring": ("keys and values", "context_group"),
    "Ulysses": ("q, k, v and output", "context_group"),
    "heads": ("DeltaNet heads", "context_group"),
    "states": ("DeltaNet states", "context_group"),
    "experts": ("routed tokens", "expert_group"),
}
_STATE = {
    "gather": "all-gather weights, forward",
    "regather": "all-gather weights, backward",
    "reduce": "reduce gradients",
    "update": "all-gather updated weights",
}


# The bus bandwidth


def bus_derivation(scenario: Scenario, step: Step) -> list[str]:
    """Where the bus bandwidth of all the GPUs together comes from, line by line."""
    fabric, constants, cluster = step.inputs.fabric, step.constants, scenario.cluster
    lines = []
    if fabric.bus_bytes_per_s:
        where = "given" if cluster.bus_gb_s is not None else f"measured on {cluster.host}"
        lines.append(f"the bus bandwidth {where}: {gb_s(fabric.bus_bytes_per_s)}")
    elif fabric.on_pcie or fabric.gpus_per_node == 1:
        lines += _pcie_lines(cluster, step)
    else:
        used = min(1, (fabric.gpus_per_node - 1) / fabric.nvlink_peers) * fabric.nvlink_bytes_per_s
        share = constants.nvlink_efficiency
        lines.append(f"{cluster.link}: {share:.2f} (fitted) x {gb_s(used)} rated = {gb_s(share * used)}")
    bus = step.communication.link.speed.middle
    if fabric.nodes > 1:
        wire, transport = fabric.network_bytes_per_s, "RDMA" if fabric.rdma else "TCP"
        lines.append(f"the network carries {number(8 * wire / GB)} Gbit/s / 8 = {gb_s(wire)}, by {transport}")
        if not fabric.bus_bytes_per_s:
            gets = network_speed(fabric, 1, constants, step.inputs.factors, step.inputs.uncertainty).middle
            lines.append(f"NCCL gets {gets / wire:.2f} of that = {gb_s(gets)}")
    measured = " and the rig's measured factor" if scenario.rig is not None else ""
    return [*lines, f"bus bandwidth = the lowest limit{measured} = {gb_s(bus)}"]


def _pcie_lines(cluster: Cluster, step: Step) -> Iterator[str]:
    fabric, (generation, lanes) = step.inputs.fabric, cluster.pcie
    wire, direct = fabric.pcie_bytes_per_s, fabric.p2p or fabric.gpus_per_node == 1
    yield f"PCIe {generation:.0f}.0 x{lanes:.0f} carries {lanes:.0f} x {gb_s(wire / lanes)} = {gb_s(wire)} each way"
    limits = (p2p_limits if direct else shm_limits)(fabric, step.constants)
    for name, (meaning, formula) in _limit_formulas(fabric, step.constants, direct).items():
        if limits[name].middle < UNLIMITED:
            yield f"{meaning}: {formula}".removesuffix(": ") + f" = {gb_s(limits[name].middle)}"


def _limit_formulas(fabric: Fabric, fit: Constants, direct: bool) -> dict[str, tuple[str, str]]:
    """What each limit of core/links.py is, and its formula with the numbers put in."""
    wire, across = gb_s(fabric.pcie_bytes_per_s), bool(fabric.sockets > 1)
    if direct:
        through_intel = bool(fabric.intel and fabric.gpus_per_uplink < fabric.gpus_per_node)
        intel = f" x {fit.intel_p2p:.3f} through an Intel CPU" * through_intel
        between = f"{fit.socket_p2p:.3f} x {gb_s(fabric.socket_bytes_per_s)} of sixteen of the CPU's lanes"
        return {
            "lanes": ("a card's lanes", f"{wire} x {fit.p2p_efficiency:.3f} with P2P{intel}"),
            "sockets": ("the link between the sockets", between),
        }
    lanes = (
        f"{wire} x {fit.shm_efficiency:.3f} through host memory" + f" x {fit.socket_shm:.3f} across sockets" * across
    )
    sharing = min(fabric.gpus_per_uplink, fabric.gpus_per_node)
    rome = f"{number(fit.rome_gb_s)} GB/s in one socket" + f" x {fit.socket_rome:.3f} across sockets" * across
    middle = f"{wire} x {fit.host_efficiency:.4f} that two cards reach"
    if fabric.gpus_per_node > 2:
        middle += f" / ({fabric.gpus_per_node:.0f}/2)^{fit.host_crowding:.3f} as more cards share the host"
    middle += f" x (16/{fabric.pcie_lanes:.0f})^0.5 for fewer lanes" * bool(fabric.pcie_lanes != 16)
    return {
        "lanes": ("a card's lanes", lanes),
        "uplink": ("a switch's uplink", f"{wire} x {fit.uplink_efficiency:.3f} / {sharing:.0f} cards that share it"),
        "cpu": {
            HostMemory.UNKNOWN: ("the middle of all measured machines, for an unknown CPU", middle),
            HostMemory.NPS4: ("the memory of an EPYC with four NUMA nodes per socket", ""),
        }.get(fabric.host_memory, ("the memory of an EPYC Rome or Milan", rome)),
    }


# Each transfer


class _Row(NamedTuple):
    name: str
    formula: str  # of its bytes
    transfer: Transfer
    group: Group
    times: float  # per step
    kind: str = ""  # of model parallelism, as in _ACTIVATIONS
    way: str = ""  # forward or backward

    @property
    def all_to_all(self) -> bool:
        return self.kind in ("Ulysses", "heads", "experts")


def transfer_lines(step: Step) -> Iterator[str]:
    sent = step.communication
    if sent.link.ranks == 1:
        yield "Transfers: one GPU sends nothing."
        return
    yield "Transfers. Each of N GPUs sends (N-1)/N of a tensor to gather or scatter it, and twice that to all-reduce it"
    yield _latency_rule(step)
    # A row's calls are what its time grows by if each call takes a second to start
    bare = without_latency(step)
    slow = bare.constants.replace(collective_us=1e6)
    explained = set()
    for row, wire, started in zip(*(_rows(step, own) for own in (step.constants, bare.constants, slow)), strict=True):
        transfer, wire_s = row.transfer, wire.transfer.seconds
        if not transfer.bytes:
            continue
        size, calls = data_size(transfer.bytes), started.transfer.seconds - wire_s
        latency = f"{counted(round(calls, 6), 'call')} x {duration(max(0, transfer.seconds - wire_s) / calls)}"
        often = "once" if row.times == 1 else f"{number(row.times)} times"
        yield f"{row.name:<32}{row.formula} = {size}"
        if (key := (row.group, row.all_to_all)) not in explained:
            explained.add(key)
            yield from (f"{'':<32}{line}" for line in _group_rate(step, row))
            if row.kind == "experts":
                yield f"{'':<32}Each layer makes a third, tiny call, which sends the tokens' counts."
        if (row.kind, row.way) == ("Ulysses", "forward"):
            layers = step.inputs.shape.layers * (1 - step.inputs.shape.linear_share) / step.inputs.dims.pp
            yield f"{'':<32}Each of {number(layers)} layers exchanges all four, with at least one KV head for each GPU."
        rate = gb_s(transfer.bytes / wire_s)
        yield f"{'':<32}{size} / {rate} + {latency} = {duration(transfer.seconds)}, {often} per step"
    total = sent.total(step.micro_batches)
    yield f"{'total':<32}{data_size(total.bytes)} in {duration(total.seconds)}"


def _latency_rule(step: Step) -> str:
    link, sharding = step.communication.link, step.inputs.sharding
    hops = f"{duration(link.hop_s)} for each hop" + f" ({duration(link.network_hop_s)} between nodes)" * (
        link.nodes > 1
    )
    words = (
        f"A call takes {duration(link.start_s)} to start, and {hops}. A gather has N-1 hops, and an all-reduce twice "
        "as many, or fewer where NCCL uses a tree."
    )
    if step.inputs.dims.replicas == 1:
        return words
    if sharding.scatters:
        return f"{words} Each layer is one call, and the embedding and head are one more."
    buckets = f"Gradients are all-reduced in buckets of {BUCKET_BYTES / 2**20:g} MiB"
    return f"{words} {buckets}" + (", as DeepSpeed does under ZeRO too." if sharding.shards_optimizer else ".")


def _group_rate(step: Step, row: _Row) -> Iterator[str]:
    """Why a group of GPUs has another bandwidth than all of them together."""
    inputs, whole, (ranks, stride) = step.inputs, step.communication.link, row.group
    link, size = group_link(inputs, row.group, step.constants), inputs.fabric.gpus_per_node
    if link.nodes == 1 and link.bytes_per_s != whole.bytes_per_s:
        yield f"These {ranks:g} GPUs are in one node, and their own link gives {gb_s(link.bytes_per_s)}."
    elif link.nodes > 1 and row.all_to_all:
        network = group_link(inputs, Group(inputs.fabric.nodes, size), step.constants).bytes_per_s
        leaves = (1 - 1 / link.nodes) / (1 - 1 / ranks)
        each = f"1/{size:g} of its node's network, or {gb_s(network)}"
        yield f"Each GPU has {each}, for the {leaves:.0%} of these bytes that leave the node."
    elif link.bytes_per_s != whole.bytes_per_s:
        yield f"{min(stride, size):g} such groups share each node's network, which leaves {gb_s(link.bytes_per_s)}."


def _rows(step: Step, constants: Constants) -> Iterator[_Row]:
    inputs, dims, repeats, sent = step.inputs, step.inputs.dims, step.micro_batches, step.communication
    if dims.replicas > 1:
        among_all = group_link(inputs, Group(sent.link.ranks, 1), constants)
        groups = (False, dims.shard_group), (True, dims.expert_shard_group)
        for (of_experts, group), (payload, link, own) in zip(groups, data_parallel(inputs, constants, among_all)):  # noqa: B905
            times = repeats * inputs.recipe.forward_passes, repeats, sent.reductions, 1
            for (part, name), transfer, often in zip(_STATE.items(), own, times, strict=True):
                formula = _state_formula(step, part, payload, link, transfer) if transfer.bytes else ""
                own_name = re.sub("weights|gradients", "experts", name) if of_experts else name
                yield _Row(own_name, formula, transfer, group, often)
    if dims.replicas > dims.shards:
        payload, period = payload_of(inputs.workload), inputs.sharding.local_steps
        across = hsdp(payload, dims.shards, group_link(inputs, dims.copy_group, constants))
        nodes, name = dims.copy_group.ranks, "exchange weights between nodes" if period > 1 else "reduce between nodes"
        formula = f"2 x {nodes - 1:g}/{nodes:g} x {data_size(payload.grads)} / {dims.shards:g} GPUs in a node"
        yield _Row(name, formula, across, dims.copy_group, 1 / period if period > 1 else sent.reductions)
    for kind, _, *passes in model_parallel(inputs, constants):
        name, among = _ACTIVATIONS[kind]
        for way, transfer in zip(("forward", "backward"), passes, strict=True):
            formula = _states_formula(step, transfer) if kind == "states" else _sent_formula(step, kind, way, transfer)
            yield _Row(f"{name}, {way}", formula, transfer, getattr(dims, among), repeats, kind, way)


def _state_formula(step: Step, part: str, payload: Payload, link: Link, transfer: Transfer) -> str:
    recipe, sharding = step.inputs.recipe, step.inputs.sharding
    ring, share = f"{link.ranks - 1:g}/{link.ranks:g}", 1 - 1 / link.ranks
    if part == "update":
        return f"{ring} x {count(payload.updated_weights / recipe.value_bytes)} x {recipe.value_bytes:g} bytes"
    if part == "reduce":
        rings, wire = 1 if sharding.scatters else 2, sharding.wire_grad_bytes
        formula = f"{'2 x ' * (rings - 1)}{ring} x {count(payload.grads / wire)} x {wire:g} bytes"
        left = transfer.bytes / (rings * share * payload.grads)
        return formula + f" x {number(left)} after compression" * bool(left < 0.999)
    kept = payload.weights - transfer.bytes / share
    if recipe.lora:  # its weights are in several formats
        formula = f"{data_size(payload.weights)} of frozen weights and adapters"
    else:
        formula = f"{count(payload.weights / recipe.value_bytes)} x {recipe.value_bytes:g} bytes"
    if kept <= 1e-6 * payload.weights:
        return f"{ring} x {formula}"
    return f"{ring} x ({formula} - {data_size(kept)} that stay gathered)"


def _states_formula(step: Step, transfer: Transfer) -> str:
    shape, dims = step.inputs.shape, step.inputs.dims
    times = transfer.bytes / ((dims.cp - 1) * state_values(shape) / dims.tp * 4)
    matrices = f"{shape.linear_heads / dims.tp:g} heads x 2 x {shape.linear_head_dim:g} x {shape.linear_head_dim:g}"
    return f"{number(times)} all-gathers x {dims.cp - 1:g} other GPUs x {matrices} x 4 bytes"


def _sent_formula(step: Step, kind: str, way: str, transfer: Transfer) -> str:
    """One tensor's bytes, the share of it that leaves the GPU, and how often."""
    shape, recipe, dims = step.inputs.shape, step.inputs.recipe, step.inputs.dims
    softmax_width = ulysses_width(shape, recipe) / (1 - shape.linear_share or 1)  # in a layer of that kind
    linear_width = regrouped_linear_width(shape, recipe) / (shape.linear_share or 1)
    calls, width, share, ranks = {
        "tensor": ("all-reduces x 2", shape.hidden, 2 * (1 - 1 / dims.tp), dims.tp),
        "pipeline": ("handovers per GPU", shape.hidden / dims.tp, 1, None),
        "ring": ("sends", ring_width(shape) / dims.tp, 1, None),
        "Ulysses": ("exchanges", softmax_width / dims.tp, 1 - 1 / dims.cp, dims.cp),
        "heads": ("exchanges", linear_width / dims.tp, 1 - 1 / dims.cp, dims.cp),
        "experts": ("all-to-alls", shape.active_experts * shape.hidden / dims.tp, 1 - 1 / dims.ep, dims.ep),
    }[kind]
    size = recipe.residual_bytes if kind == "pipeline" else recipe.value_bytes
    tensor, sent, gradients = f"{number(recipe.tokens)} tokens x {width:g} values", transfer.bytes, ""
    if (kind, way) == ("ring", "backward"):
        sends = shape.layers / dims.pp * dims.cp
        sent, gradients = sent - sends * recipe.tokens * width * 4, f" + {number(sends)} x {tensor} x 4 bytes"
    leaves = f" x {ranks - 1:g}/{ranks:g}" if ranks else ""
    times = sent / (share * recipe.tokens * width * size)
    return f"{number(times)} {calls}{leaves} x {tensor} x {size:g} bytes{gradients}"
