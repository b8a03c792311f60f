"""A traced module: what its kernels compute, move and save, as functions of the batch and the length."""

from __future__ import annotations

import dataclasses
from typing import Literal

Polynomial = tuple[float, ...]
"""The factors of 1, b, s, b s, s^2 and b s^2, for a batch of b samples of s tokens. Zeros at the end are left out."""

KernelKind = Literal["matmul", "convolution", "attention", "vector", "elementwise"]
Precision = Literal["fp32", "autocast", "16-bit"]
GapKind = Literal["no formula", "unfused", "branch", "equal shares", "all experts", "unused", "uneven"]


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Like kernels, added up over the whole module."""

    name: str
    kind: KernelKind
    in_blocks: bool = False
    last: bool = False  # they run after their block has saved its last tensor, so checkpointing need not repeat them
    causal: bool = False  # attention's mask
    window: int = 0
    flops: Polynomial = ()  # attention's are those of the full square
    bytes: Polynomial = ()
    launches: Polynomial = ()
    backward_flops: Polynomial = ()
    backward_bytes: Polynomial = ()
    backward_launches: Polynomial = ()
    faces: tuple[Polynomial, ...] = ()  # FLOPs over each side of a matmul, or over attention's keys: these add up


@dataclasses.dataclass(frozen=True)
class Passes:
    """The forward and the backward pass in one precision. Sizes are in bytes."""

    precision: Precision
    kernels: tuple[Kernels, ...]
    saved_in_blocks: Polynomial = ()
    saved_outside: Polynomial = ()
    largest_block: Polynomial = ()  # what it saves
    block_inputs: Polynomial = ()  # all that checkpointing keeps of the blocks
    scratch: Polynomial = ()  # the outputs and the first gradients


@dataclasses.dataclass(frozen=True)
class Gap:
    """Something that the trace could not follow or price exactly."""

    kind: GapKind
    what: str  # an operator
    place: str  # in the module


@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    passes: tuple[Passes, ...]
    params: int  # with the frozen ones
    blocks: int = 0  # the repeated modules, which FSDP wraps and checkpointing recomputes
    block_params: int = 0
    frozen_params: int = 0
    frozen_block_params: int = 0
    embedding_params: int = 0  # trained, and used before the first block
    cast_params: int = 0  # outside the blocks, of which autocast makes a 16-bit copy
    idle_params: int = 0  # of the experts that a token does not use
    width: int = 1  # the shorter side of a mean weight
    tokens: int = 0  # in a usual sample; 0 if it is not text
    any_length: bool = False
    gaps: tuple[Gap, ...] = ()

    def __repr__(self) -> str:
        return f"<Trace of {self.params:,} parameters, {self.frozen_params:,} frozen, in {self.blocks} blocks>"

    def __hash__(self) -> int:
        return hash((self.params, self.passes[0].saved_in_blocks))  # enough to tell traces apart, and quick
