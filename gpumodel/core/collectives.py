"""The time and the bytes of a collective: latency for each hop, plus bytes over bus bandwidth."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core.links import Link
from gpumodel.vectorized.arrays import Number, log, maximum, minimum


class Transfer(NamedTuple):
    seconds: Number = 0.0
    bytes: Number = 0.0  # sent by one GPU

    def times(self, count: Number) -> Transfer:
        return Transfer(count * self.seconds, count * self.bytes)

    def plus(self, other: Transfer) -> Transfer:
        return Transfer(self.seconds + other.seconds, self.bytes + other.bytes)


def _ring_latency_s(link: Link) -> Number:
    """The latency of one trip round the ring: ranks - 1 hops, of which nodes - 1 cross the network."""
    return (link.ranks - link.nodes) * link.hop_s + (link.nodes - 1) * link.network_hop_s


def all_gather(payload_bytes: Number, link: Link, calls: Number = 1) -> Transfer:
    """Each rank passes on ranks - 1 shards. A reduce-scatter costs the same. Each of `calls` adds latency."""
    sent = payload_bytes * (link.ranks - 1) / link.ranks
    latency_s = (link.ranks > 1) * link.start_s + _ring_latency_s(link)
    return Transfer(calls * latency_s + sent / link.bytes_per_s, sent)


def all_reduce(payload_bytes: Number, link: Link, calls: Number = 1) -> Transfer:
    """A reduce-scatter, then an all-gather. On many nodes NCCL's tree has fewer hops, at half the bandwidth."""
    sent = 2 * payload_bytes * (link.ranks - 1) / link.ranks
    wire_s = sent / link.bytes_per_s
    tree_s = 2 * ((link.ranks / link.nodes - 1) * link.hop_s + log(link.nodes) / log(2) * link.network_hop_s)
    slower_s = minimum(calls * 2 * _ring_latency_s(link), calls * tree_s + wire_s)
    return Transfer(calls * (link.ranks > 1) * link.start_s + wire_s + slower_s, sent)


def all_to_all(payload_bytes: Number, link: Link, network: Link, calls: Number = 1) -> Transfer:
    """Each rank sends an equal piece of its own payload to every other, all at once.

    In a ring, only one GPU per node sends over the network. Here every GPU does, and they share the node's `network`.
    """
    sent = payload_bytes * (link.ranks - 1) / link.ranks
    wire_s = maximum(sent / link.bytes_per_s, payload_bytes * (1 - 1 / link.nodes) / network.bytes_per_s)
    return Transfer(calls * (link.ranks > 1) * send(0, link).seconds + wire_s, sent)


def send(payload_bytes: Number, link: Link) -> Transfer:
    """A point-to-point send to the next rank."""
    latency_s = link.start_s + link.hop_s + (link.nodes > 1) * link.network_hop_s
    return Transfer(latency_s + payload_bytes / link.bytes_per_s, payload_bytes)
