"""One operator: what it computes, moves, saves and launches."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any, Literal

from gpumodel.core.recipe import Projection
from gpumodel.core.traffic import Tensors
from gpumodel.vectorized.arrays import Number, anywhere

Kind = Literal["linear", "matmul", "convolution", "attention", "vector", "elementwise"]
"""Which of the card's FLOP/s rates applies. Only the layers' own matmuls are "linear", and may use 8 bits."""

Part = Literal["embedding", "norm", "attention", "mlp", "router", "experts", "adapters", "head", "casts", "other"]
"""The part of the model that an operator belongs to, which is also the group of its parameters."""


class Split(enum.Enum):
    """How tensor parallelism divides an operator among GPUs."""

    EVENLY = enum.auto()  # by attention heads, or by the columns of the linear layer before it
    BY_TOKENS = enum.auto()  # sequence parallelism. The output is then gathered
    BY_COLUMNS = enum.auto()  # column-parallel: each GPU computes some of the outputs
    BY_ROWS = enum.auto()  # row-parallel: each GPU reads some of the inputs, and the results are all-reduced
    NOT_AT_ALL = enum.auto()


@dataclasses.dataclass(slots=True)
class Weight:
    """Weight matrices of one shape, before any parallelism."""

    inputs: Number
    outputs: Number
    count: Number = 1  # in each layer; or in the whole model, for an operator outside the layers
    name: Projection = Projection.NONE
    active_share: Number = 1  # the share of these matrices that one token passes through


@dataclasses.dataclass
class Op:
    """The costs on one GPU, for one micro-batch, each time that the operator runs."""

    name: str
    kind: Kind
    flops: Number = 0.0
    bytes: Number = 0.0
    backward_flops: Number = 0.0
    backward_bytes: Number = 0.0
    launches: Number = 1  # kernels in the forward pass
    backward_ratio: Number = 2  # kernels in the backward pass for each one in the forward pass
    launch_cost: Number = 1  # the CPU time of each forward launch, as a multiple of the usual time
    from_python: bool = False  # Python launches its kernels in both passes, through Triton or ctypes
    looped: bool = False  # a loop in C++ launches its kernels, with no Python and no autograd between them
    grouped: bool = False  # it takes the tokens of all experts at once, by their indices
    waits: bool = False  # the host reads a result back, and so waits until the GPU has caught up
    sides: tuple[Number, ...] = ()  # a matmul's rows, inputs and outputs: a short side wastes part of each tile
    masked_flops: Number = 0.0  # FLOPs that take no time but that MFU counts: masked scores, half of an int8 matmul
    # Its place in the model
    count: Number = 1  # how many times it runs in each layer, or in the whole model if not `in_layers`
    in_layers: bool = True
    part: Part = "other"
    split: Split = Split.EVENLY
    weights: tuple[Weight, ...] = ()
    trains: bool = True
    # What it keeps for the backward pass
    saved_bytes: Number = 0.0  # needed for its input's gradient
    saved_for_weight: Number = 0.0  # needed for its own weight's gradient
    saved_output: Number = 0.0  # needed for the weight gradients of the linear layers that read its output
    readers: tuple[tuple[Projection, Number], ...] = ()  # those layers, and the share of its runs that each reads
    scratch_bytes: Number = 0.0  # temporary memory that it needs on top of that during the backward pass
    # Checkpointing
    repeated: bool = True  # full checkpointing runs it again
    makes_scores: bool = False  # selective checkpointing runs it again

    @property
    def key(self) -> object:
        """What identifies this operator when the results for a table's rows are joined."""
        return self.name, self.kind, self.part, self.in_layers, len(self.sides), len(self.weights)


def amended(op: Op, **changes: Any) -> Op:
    """A copy with some fields changed. It is dataclasses.replace, but several times as fast."""
    return Op(*(vars(op) | changes).values())


def matmul_costs(sides: tuple[Number, ...], value_bytes: int, gradients: int = 2) -> dict[str, Any]:
    """(rows x inputs) times (inputs x outputs). Each of the two gradients costs as much as the forward pass."""
    rows, inputs, outputs = sides
    flops = 2 * rows * inputs * outputs
    moved = value_bytes * (rows * (inputs + outputs) + inputs * outputs)
    return {
        "sides": sides,
        "flops": flops,
        "bytes": moved,
        "backward_flops": gradients * flops,
        "backward_bytes": gradients * moved,
    }


def linear(name: str, sides: tuple[Number, ...], value_bytes: int, kind: Kind = "linear", **fields: Any) -> Op:
    """A linear layer, whose `sides` are its tokens, its inputs and its outputs."""
    weights = fields.pop("weights", None) or (Weight(sides[1], sides[2], fields.get("count", 1)),)
    return Op(name, kind, weights=weights, **matmul_costs(sides, value_bytes), **fields)


def in_share(ops: list[Op], share: Number) -> list[Op]:
    """Scale a layer's operators, for a kind of layer that makes up only `share` of the model's layers."""
    if not anywhere(share != 1):
        return ops
    scaled = []
    for op in ops:
        weights = [dataclasses.replace(weight, count=weight.count * share) for weight in op.weights]
        scaled.append(amended(op, count=op.count * share, weights=tuple(weights)))
    return scaled


KernelList = list[tuple[Number, Tensors]]
"""The kernels of an elementwise operator: for each, the bytes of a value, and the tensors that it moves."""


def traffic_of(elements: Number, kernels: Iterable[tuple[Number, Tensors]]) -> tuple[Number, Number, Number]:
    """The bytes that kernels move in the forward pass and in the backward pass, and their launches."""
    forward = backward = launches = 0.0
    for value_bytes, tensors in kernels:
        forward = forward + value_bytes * tensors.forward
        backward = backward + value_bytes * tensors.backward
        launches = launches + tensors.launches
    return elements * forward, elements * backward, launches


def elementwise(name: str, elements: Number, kernels: KernelList, **fields: Any) -> Op:
    """An operator that only moves memory."""
    forward, backward, launches = traffic_of(elements, kernels)
    return Op(name, "elementwise", 0.0, forward, 0.0, backward, fields.pop("launches", launches), **fields)
