"""A traced module: what its kernels compute, move and save, as functions of the batch and the length."""

from __future__ import annotations

import dataclasses
import functools
from typing import Literal

from gpumodel.core.op import Op, amended
from gpumodel.core.recipe import Recipe
from gpumodel.core.traffic import FP32
from gpumodel.vectorized.arrays import Number, maximum, where

Polynomial = tuple[float, ...]
"""The coefficients of 1, b, s, b s, s^2 and b s^2, for a batch of b samples of s tokens, without trailing zeros."""

KernelKind = Literal["matmul", "convolution", "attention", "vector", "elementwise"]
Precision = Literal["fp32", "autocast", "16-bit"]
GapKind = Literal["no formula", "unfused", "branch", "equal shares", "all experts", "unused", "uneven"]


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Kernels of one kind, added up over the whole module."""

    name: str
    kind: KernelKind
    in_blocks: bool = False
    last: bool = False  # they run after their block has saved its last tensor, so checkpointing need not repeat them
    causal: bool = False  # attention's mask
    window: int = 0
    flops: Polynomial = ()  # for attention, these include the masked scores
    bytes: Polynomial = ()
    launches: Polynomial = ()
    backward_flops: Polynomial = ()
    backward_bytes: Polynomial = ()
    backward_launches: Polynomial = ()
    faces: tuple[Polynomial, ...] = ()  # FLOPs / each side of a matmul (or / attention's keys), which can be summed


@dataclasses.dataclass(frozen=True)
class Passes:
    """The forward and the backward pass in one precision. Sizes are in bytes."""

    precision: Precision
    kernels: tuple[Kernels, ...]
    saved_in_blocks: Polynomial = ()
    saved_outside: Polynomial = ()
    largest_block: Polynomial = ()  # what the largest block saves
    block_inputs: Polynomial = ()  # all that checkpointing keeps of the blocks
    scratch: Polynomial = ()  # the outputs and the first gradients


@dataclasses.dataclass(frozen=True)
class Gap:
    """Something that the trace could not follow or time exactly."""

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
    cast_params: int = 0  # parameters outside the blocks that autocast copies to 16 bits
    idle_params: int = 0  # of the experts that a token does not use
    width: int = 1  # the shorter side of an average weight matrix
    tokens: int = 0  # in a usual sample; 0 if it is not text
    any_length: bool = False
    gaps: tuple[Gap, ...] = ()

    def __repr__(self) -> str:
        return f"<Trace of {self.params:,} parameters, {self.frozen_params:,} frozen, in {self.blocks} blocks>"

    def __hash__(self) -> int:
        return hash((self.params, self.passes[0].saved_in_blocks))  # enough to tell traces apart, and quick


def terms_of(batch: Number, length: Number) -> tuple[Number, ...]:
    return 1, batch, length, batch * length, length**2, batch * length**2


def value(polynomial: Polynomial, terms: tuple[Number, ...]) -> Number:
    return sum(factor * term for factor, term in zip(polynomial, terms, strict=False) if factor)


def _passes(trace: Trace, recipe: Recipe) -> Passes:
    precision = "autocast" if recipe.autocast else "fp32" if recipe.value_bytes == FP32 else "16-bit"
    return next(passes for passes in trace.passes if passes.precision == precision)


def block_input_bytes(trace: Trace, recipe: Recipe) -> Number:
    """The input of an average block."""
    return value(_passes(trace, recipe).block_inputs, terms_of(recipe.sequences, recipe.seq_len)) / max(1, trace.blocks)


def traced_ops(trace: Trace, recipe: Recipe) -> list[Op]:
    """A trace's kernels as operators, like those of any other model. One run of an operator is an average kernel."""
    at = functools.partial(value, terms=terms_of(recipe.sequences, recipe.seq_len))
    passes, blocks, ops = _passes(trace, recipe), max(1, trace.blocks), []
    for kernels in passes.kernels:
        launches, flops = maximum(1, at(kernels.launches)), at(kernels.flops)
        op = Op(
            kernels.name,
            kernels.kind,
            flops=flops / launches,
            bytes=at(kernels.bytes) / launches,
            backward_flops=at(kernels.backward_flops) / launches,
            backward_bytes=at(kernels.backward_bytes) / launches,
            backward_ratio=at(kernels.backward_launches) / launches,
            sides=tuple(maximum(1, flops / maximum(1, at(face))) for face in kernels.faces),
            count=launches / blocks if kernels.in_blocks else launches,
            in_layers=kernels.in_blocks,
            repeated=not (kernels.last and recipe.stops_early),
        )
        ops.append(_fused(op, kernels, recipe) if kernels.kind == "attention" and recipe.flash else op)
    scratch = maximum(at(passes.scratch), where(recipe.full_recompute, at(passes.largest_block), 0))
    inside = Op("saved", "elementwise", launches=0, saved_bytes=at(passes.saved_in_blocks) / blocks)
    return [*ops, inside, amended(inside, in_layers=False, saved_bytes=at(passes.saved_outside), scratch_bytes=scratch)]


def _fused(attention: Op, kernels: Kernels, recipe: Recipe) -> Op:
    """SDPA skips the scores above the diagonal, unless it gets a mask. Its backward pass makes the scores again."""
    (keys,) = attention.sides
    masked = where(recipe.padded, True, keys >= kernels.window - 0.5 if kernels.window else False)
    seen = where(masked, keys, keys / 2) if kernels.causal else keys
    flops, backward_flops = attention.flops * seen / keys, attention.backward_flops * seen / keys * 5 / 4
    return amended(attention, flops=flops, backward_flops=backward_flops, sides=(seen,))
