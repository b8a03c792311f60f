"""A trace's kernels as operators, like those of any other model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.op import Op
from gpumodel.core.recipe import Recipe
from gpumodel.core.trace import Kernels, Passes, Polynomial, Trace
from gpumodel.core.traffic import FP32


def value(polynomial: Polynomial, terms: tuple[Array, ...]) -> Array:
    return sum(factor * term for factor, term in zip(polynomial, terms, strict=False) if factor)


def terms_of(batch: Array, length: Array) -> tuple[Array, ...]:
    return 1, batch, length, batch * length, length**2, batch * length**2


def _used(trace: Trace, recipe: Recipe) -> Iterator[tuple[Passes, Array]]:
    """The passes that any point of a sweep runs, and which points do."""
    fp32 = recipe.value_bytes == FP32
    runs = {"fp32": 1 * fp32, "autocast": 1 * recipe.autocast, "16-bit": (1 - fp32) * (1 - recipe.autocast)}
    return ((passes, runs[passes.precision]) for passes in trace.passes if anywhere(runs[passes.precision]))


def block_input_bytes(trace: Trace, recipe: Recipe) -> Array:
    """Of a mean block."""
    terms = terms_of(recipe.sequences, recipe.seq_len)
    return sum(runs * value(passes.block_inputs, terms) for passes, runs in _used(trace, recipe)) / max(1, trace.blocks)


def traced_ops(trace: Trace, recipe: Recipe) -> list[Op]:
    at = functools.partial(value, terms=terms_of(recipe.sequences, recipe.seq_len))
    blocks, ops = max(1, trace.blocks), []
    for passes, runs in _used(trace, recipe):
        for kernels in passes.kernels:
            launches = maximum(1, at(kernels.launches))
            op = Op(kernels.name, kernels.kind, in_layers=kernels.in_blocks)
            op.flops, op.backward_flops = at(kernels.flops) / launches, at(kernels.backward_flops) / launches
            op.bytes, op.backward_bytes = at(kernels.bytes) / launches, at(kernels.backward_bytes) / launches
            op.count = runs * launches / (blocks if kernels.in_blocks else 1)  # so one run is a mean kernel
            op.backward_ratio = at(kernels.backward_launches) / launches
            op.sides = tuple(maximum(1, op.flops * launches / maximum(1, at(face))) for face in kernels.faces)
            op.repeated = 1 - kernels.last * recipe.stops_early
            ops.append(_masked(op, kernels, recipe) if kernels.kind == "attention" else op)
        scratch = maximum(at(passes.scratch), recipe.full_recompute * at(passes.largest_block))
        inside = Op("saved", "elementwise", saved_bytes=at(passes.saved_in_blocks) / blocks, launches=0, count=runs)
        outside = dataclasses.replace(inside, saved_bytes=at(passes.saved_outside), scratch_bytes=scratch)
        outside.in_layers = False
        ops += [inside, outside]
    return ops


def _masked(op: Op, kernels: Kernels, recipe: Recipe) -> Op:
    """Fused attention skips what is masked, and its backward pass makes the scores again."""
    (keys,) = op.sides
    window = minimum(kernels.window, keys) if kernels.window else keys
    seen = where(recipe.flash * kernels.causal, window * (1 - window / keys / 2), keys)
    op.flops, op.sides = op.flops * seen / keys, (seen,)
    op.backward_flops = op.backward_flops * seen / keys * where(recipe.flash, 5 / 4, 1)
    return op
