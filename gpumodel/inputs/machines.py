"""Machines card by card, as in "2x3090; 4x4090" (two machines) or "1x3090+1x4090" (one)."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpumodel.errors import InputError, shown
from gpumodel.inputs.gpu import GPU, find_gpu, listed_gpus

MOST_CARDS = 1024
MOST_KINDS = 16  # each is timed by a step of its own
_COUNTS_FIRST = re.compile(r"(?:(\d{1,9}) ?[x×*] ?)?(\d{1,9}) ?[x×*] ?(?!tx?\b)(.+)", re.I)  # not the X of 7900 XTX
_COUNT_LAST = re.compile(r"(.+?) ?(?:(?<![a-z])x|[×*]) ?(\d{1,2})", re.I)  # nor that of RTX
_EXAMPLE = "as in '2x3090; 4x4090' for two machines, or '1x3090+1x4090' for one"


def split_counts(text: str) -> tuple[str | None, str | None, str]:
    """'2x8x4090' as its machines, the cards in each, and the card. A count that is left out is None."""
    last = _COUNT_LAST.fullmatch(text.strip()[:200])
    first = _COUNTS_FIRST.fullmatch(f"{last[2]}x{last[1]}" if last else text.strip()[:200])
    if first and last and first[1]:
        raise InputError(f"gpu: {shown(text)} has counts on both sides. For two nodes of four, write '2x4x4090'.")
    return (first[1], first[2], first[3]) if first else (None, None, text)


class CardRun(NamedTuple):
    """Identical cards in one machine."""

    gpu: GPU
    count: int  # type: ignore[assignment]


Node = tuple[CardRun, ...]


def size_of(node: Node) -> int:
    return sum(run.count for run in node)


class Kind(NamedTuple):
    """GPUs that are timed as one: the same card, in machines with as many cards."""

    gpu: GPU
    gpus_per_node: int
    ranks: tuple[int, ...]  # counted through the machines in the order given


class Machines(str):
    """A cluster of any GPUs, as the text that files and flags carry. `nodes` holds each machine's cards."""

    nodes: tuple[Node, ...]

    @staticmethod
    def of(nodes: Iterable[Iterable[CardRun]]) -> Machines:
        merged = tuple(filter(None, map(_merged, nodes)))
        made = Machines("; ".join(" + ".join(f"{count} x {gpu.name}" for gpu, count in node) for node in merged))
        made.nodes = merged
        return made

    def __eq__(self, other: object) -> bool:
        """A user's own card may have a listed card's name."""
        return str.__eq__(self, other) is True and getattr(other, "nodes", self.nodes) == self.nodes

    __hash__ = str.__hash__

    @functools.cached_property
    def cards(self) -> dict[GPU, int]:
        """How many there are of each."""
        return dict(_merged(itertools.chain(*self.nodes)))

    @functools.cached_property
    def kinds(self) -> tuple[Kind, ...]:
        ranks: dict[tuple[GPU, int], list[int]] = {}
        numbers = itertools.count()
        for node in self.nodes:
            for gpu, count in node:
                ranks.setdefault((gpu, size_of(node)), []).extend(itertools.islice(numbers, count))
        return tuple(Kind(*kind, tuple(own)) for kind, own in ranks.items())

    @functools.cached_property
    def gpus(self) -> int:
        return sum(map(size_of, self.nodes))

    @property
    def mixed(self) -> bool:
        """Whether some machine has more than one kind of card."""
        return any(len(node) > 1 for node in self.nodes)

    @property
    def listed(self) -> bool:
        """Whether the text says it all: no card is a user's own."""
        return all(gpu in listed_gpus() for gpu in self.cards)

    @property
    def uneven(self) -> bool:
        """Whether the machines have different numbers of cards."""
        return len({kind.gpus_per_node for kind in self.kinds}) > 1

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What a Cluster holds for them. Its gpu is the least capable card, since that decides the precision."""
        least = min(self.cards, key=lambda gpu: (bool(gpu.bf16_tflops), bool(gpu.fp8_tflops), gpu.memory_gib))
        sizes = {"gpus_per_node": max(map(size_of, self.nodes)), "nodes": len(self.nodes)}
        return {"gpu": least, **sizes, "machines": self if len(self.kinds) > 1 else None}

    @functools.cached_property
    def links(self) -> GPU:
        """A card with the slowest interconnect of any. Mixed GPUs in one machine have neither NVLink nor P2P."""
        cards, mixed = self.cards, self.mixed
        base = min(cards, key=lambda gpu: (gpu.is_module, (gpu.nvlink_gb_s or 0) / gpu.devices))
        return dataclasses.replace(
            base,
            name="machine with mixed GPUs" if mixed else base.name,
            nvlink_gb_s=None if mixed else base.nvlink_gb_s,
            p2p=not mixed and all(gpu.p2p for gpu in cards),
            pcie_gen=min(gpu.pcie_gen for gpu in cards),
            pcie_lanes=min(gpu.pcie_lanes for gpu in cards),
        )


def _merged(runs: Iterable[CardRun]) -> Node:
    counts: Counter[GPU] = Counter()
    for gpu, count in runs:
        counts[gpu] += count
    return tuple(itertools.starmap(CardRun, counts.items()))


def read_machines(value: Any, own: Sequence[GPU] = ()) -> Machines:
    """From text, or from a list of machines, each of them text or a list of cards. `own` are a user's own cards."""
    if isinstance(value, Machines):
        return value
    if not isinstance(value, str | list | tuple) or re.fullmatch(r"[\d.\s]+", str(value)):
        raise InputError(f"machines: {shown(value)} is not allowed. For a count, use nodes. Name the cards {_EXAMPLE}.")
    given = [one for part in ([value] if isinstance(value, str) else value) for one in _parts(part, r"[;\n]")]
    nodes: list[Node] = []
    for machine in given:
        copies, node = _node(machine if isinstance(machine, list | tuple) else _parts(machine, r"\+"), own)
        if sum(map(size_of, nodes)) + copies * size_of(node) > MOST_CARDS:
            raise InputError(f"machines: more than {MOST_CARDS:,} cards. Use gpu, gpus_per_node and nodes.")
        nodes += [node] * copies
    machines = Machines.of(nodes)
    if not machines:
        raise InputError(f"machines: no card is named. Name them {_EXAMPLE}.")
    if len(machines.kinds) > MOST_KINDS:
        raise InputError(f"machines: more than {MOST_KINDS} kinds of card and machine. Name fewer.")
    if len(vendors := {gpu.vendor.upper(): gpu.vendor for gpu in machines.cards}) > 1:
        raise InputError(
            f"machines: {' and '.join(vendors.values())} cards cannot train together, since each needs its own build "
            "of PyTorch and its own library of collectives. Use one maker's cards."
        )
    return machines


def _parts(value: Any, separator: str) -> list[Any]:
    return [part.strip() for part in re.split(separator, value) if part.strip()] if isinstance(value, str) else [value]


def _node(parts: Sequence[Any], own: Sequence[GPU]) -> tuple[int, Node]:
    """One machine, and how many there are of it."""
    copies, runs = 1, []
    for part in parts:
        if isinstance(part, GPU):
            runs.append(CardRun(part, 1))
            continue
        try:
            nodes, count, name = split_counts(str(part))
            runs.append(CardRun(find_gpu(name, [*own, *listed_gpus()]) if own else GPU.named(name), int(count or 1)))
        except InputError as refusal:
            hint = " Put ; between machines, and + between cards in one." if "," in str(part) else ""
            raise InputError(f"machines: {str(refusal).removeprefix('gpu: ')}{hint}") from None
        copies = int(nodes or 1)
        if not (copies and runs[-1].count) or (nodes and len(parts) > 1):
            raise InputError(f"machines: the count in {shown(part)} is not allowed. Name the cards {_EXAMPLE}.")
    return copies, tuple(runs)
