"""One operator's costs, and the two ways to make one."""

from __future__ import annotations

import dataclasses
from typing import Literal

from gpumodel.core.arrays import Array, anywhere
from gpumodel.core.recipe import Recipe
from gpumodel.core.traffic import Passes

Kind = Literal["linear", "matmul", "convolution", "attention", "vector", "elementwise"]
"""Which rate does the arithmetic. An elementwise operator has none, and its traffic depends on fusion."""


@dataclasses.dataclass
class Op:
    """Costs on one GPU, for one micro-batch, each time that the operator runs."""

    name: str
    kind: Kind
    flops: Array = 0.0
    bytes: Array = 0.0
    backward_flops: Array = 0.0
    backward_bytes: Array = 0.0
    saved_bytes: Array = 0.0  # kept for the backward pass
    launches: Array = 1  # kernels in the forward pass
    sides: tuple[Array, ...] = ()  # a matmul's three sides: short ones waste part of each tile
    backward_ratio: Array = 2  # kernels in the backward pass for each one in the forward pass
    count: Array = 1  # runs in each layer, or in the whole model if not `in_layers`
    scratch_bytes: Array = 0.0  # held beyond that while the backward pass runs
    in_layers: bool = True
    makes_scores: bool = False  # what selective checkpointing recomputes first
    repeated: Array = 1  # whether full checkpointing runs it again
    masked_flops: Array = 0.0  # that it skips, and that MFU counts all the same
    in_reference: bool = True  # whether DPO's reference model runs it too


def linear(name: str, rows: Array, inputs: Array, outputs: Array, recipe: Recipe, kind: Kind = "linear") -> Op:
    """(rows x inputs) by a weight (inputs x outputs). Backward has two such matmuls, or one if the weight is frozen."""
    flops = 2 * rows * inputs * outputs
    weight_bytes = recipe.linear_bytes if kind == "linear" else recipe.value_bytes
    moved = recipe.value_bytes * rows * (inputs + outputs) + weight_bytes * inputs * outputs
    backward = 2 - (recipe.lora_rank > 0)
    return Op(name, kind, flops, moved, backward * flops, backward * moved, sides=(rows, inputs, outputs))


def elementwise(name: str, elements: Array, *parts: tuple[Array, Passes]) -> Op:
    """Each part is the bytes of a value, or 0 where it does not run, and the tensors that its kernels move."""
    forward = backward = launches = 0
    for size, part in parts:
        if anywhere(size):
            forward, backward = forward + size * part.forward, backward + size * part.backward
            launches = launches + (size > 0) * part.launches
    return Op(name, "elementwise", bytes=elements * forward, backward_bytes=elements * backward, launches=launches)


def amended(op: Op, **fields: Array) -> Op:
    vars(op).update(fields)
    return op
