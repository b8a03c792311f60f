"""A model as a short list of operators. Time and memory both come from this list."""

from __future__ import annotations

from gpumodel.core import resnet, traffic
from gpumodel.core.arrays import Array
from gpumodel.core.op import Op, amended, elementwise, linear
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.traced import traced_ops
from gpumodel.core.transformer import transformer_ops

SHORTCUT_SHARE = 0.5  # of a ResNet-50's outputs are those of a block, to which its shortcut is added


def operators(shape: Shape, recipe: Recipe) -> list[Op]:
    """The operators of one micro-batch on one GPU."""
    if shape.trace is not None:
        return traced_ops(shape.trace, recipe)
    lists = {"transformer": transformer_ops, "resnet": _resnet_ops, "mlp": _mlp_ops, "custom": _custom_ops}
    return lists[shape.kind](shape, recipe)


def runs(op: Op, shape: Shape) -> Array:
    """How often `op` runs in the whole model."""
    return op.count * shape.layers if op.in_layers else op.count


def forward_flops(shape: Shape, seq_len: Array) -> Array:
    """One sample's matmuls, at 2 FLOPs a multiply-add, with the full attention square."""
    return sum(runs(op, shape) * op.flops for op in operators(shape, Recipe(1, seq_len, flash=False)))


def _resnet_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    size, images = recipe.value_bytes, recipe.micro_batch * (recipe.seq_len / resnet.SIDE) ** 2
    ops = [
        amended(linear("classifier", recipe.micro_batch, shape.hidden, shape.vocab, recipe, "matmul"), in_layers=False)
    ]
    for stage in resnet.stages():
        flops, moved = images * stage.flops, size * (images * (stage.inputs + stage.outputs) + stage.params)
        convolutions = Op(f"{stage.name} convolutions", "convolution", flops, moved, 2 * flops, 2 * moved)
        convolutions.sides = (stage.channels, 4 * stage.channels)
        values = size * images * stage.outputs
        norms = elementwise(
            f"{stage.name} norms",
            values,
            (recipe.fused, traffic.FUSED_BATCH_NORM),
            (1 - recipe.fused, traffic.BATCH_NORM_AND_RELU),
            ((1 - recipe.fused) * SHORTCUT_SHARE, traffic.FUSED_RESIDUAL),
        )
        norms.kind, norms.saved_bytes = "vector", 2 * values  # the norm's input and ReLU's output
        ops += [
            amended(convolutions, launches=stage.convolutions, count=1 / shape.layers),
            amended(norms, launches=(2 + SHORTCUT_SHARE) * stage.convolutions, count=1 / shape.layers),
        ]
    return ops


def _mlp_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    size, rows, hidden = recipe.value_bytes, recipe.micro_batch * recipe.seq_len, shape.hidden
    activation = elementwise("activation", rows * hidden, (size, traffic.ACTIVATION))
    return [
        amended(
            linear("input layer", rows, shape.width, hidden, recipe),
            in_layers=False,
            saved_bytes=size * rows * shape.width,
        ),
        amended(linear("hidden layers", rows, hidden, hidden, recipe), count=1 - 1 / shape.layers),
        amended(activation, saved_bytes=size * rows * hidden),
        amended(linear("output layer", rows, hidden, shape.vocab, recipe, "matmul"), in_layers=False),
        amended(elementwise("loss", rows * shape.vocab, (traffic.FP32, traffic.EAGER_LOSS)), in_layers=False),
    ]


def _custom_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    ops = []
    for own in shape.operators:
        flops, moved = recipe.micro_batch * own.flops, recipe.micro_batch * own.bytes
        op = Op(
            own.name,
            "matmul" if own.tensor_cores else "vector",
            flops,
            moved,
            own.backward * flops,
            own.backward * moved,
        )
        ops.append(
            amended(
                op, saved_bytes=recipe.micro_batch * own.saved_bytes, launches=own.launches, backward_ratio=own.backward
            )
        )
    return ops
