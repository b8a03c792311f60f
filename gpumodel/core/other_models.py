"""The operators of models that are not transformers: an MLP, a user's own workload, and ResNet-50."""

from __future__ import annotations

import functools
from typing import NamedTuple

from gpumodel.core import traffic
from gpumodel.core.op import KernelList, Op, Weight, amended, elementwise, linear
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import Shape


def mlp_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    size, rows, hidden = recipe.value_bytes, recipe.micro_batch * recipe.seq_len, shape.hidden
    return [
        linear(
            "input layer", (rows, shape.width, hidden), size, in_layers=False, saved_bytes=size * rows * shape.width
        ),
        linear("hidden layers", (rows, hidden, hidden), size, count=1 - 1 / shape.layers),
        elementwise("activation", rows * hidden, [(size, traffic.ACTIVATION)], saved_bytes=size * rows * hidden),
        linear("output layer", (rows, hidden, shape.vocab), size, "matmul", in_layers=False),
        elementwise("loss", rows * shape.vocab, [(traffic.FP32, traffic.EAGER_LOSS)], in_layers=False),
    ]


def custom_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    samples = recipe.micro_batch
    return [
        Op(
            own.name,
            "matmul" if own.tensor_cores else "vector",
            flops=samples * own.flops,
            bytes=samples * own.bytes,
            backward_flops=samples * own.flops * own.backward,
            backward_bytes=samples * own.bytes * own.backward,
            launches=own.launches,
            backward_ratio=own.backward,
            saved_bytes=samples * own.saved_bytes,
        )
        for own in shape.operators
    ]


SIDE = 224  # an image's side, in pixels
RESNET_FEATURES = 2048
_STAGES = ((3, 64), (4, 128), (6, 256), (3, 512))  # bottleneck blocks, and their inner channels
RESNET_BLOCKS = sum(blocks for blocks, _ in _STAGES)
SHORTCUT_SHARE = 0.5  # the share of all convolution outputs that end a block, and so get a shortcut added


class ResNetStage(NamedTuple):
    """Totals for one 224 x 224 image."""

    name: str
    convolutions: int
    channels: int
    flops: int
    inputs: int  # elements that the convolutions read
    outputs: int
    params: int
    matrices: tuple[tuple[int, int], ...]  # each weight as (output channels, input channels x kernel area)


def _stage(name: str, channels: int, convolutions: list[tuple[int, int, int, int, int]]) -> ResNetStage:
    """Each convolution is (input channels, output channels, kernel side, input side, output side)."""
    flops = inputs = outputs = params = 0
    for channels_in, channels_out, kernel, side_in, side_out in convolutions:
        weights = channels_in * channels_out * kernel**2
        flops += 2 * weights * side_out**2
        inputs += channels_in * side_in**2
        outputs += channels_out * side_out**2
        params += weights + 2 * channels_out  # batch norm's scale and shift
    matrices = tuple((channels_out, channels_in * kernel**2) for channels_in, channels_out, kernel, *_ in convolutions)
    return ResNetStage(name, len(convolutions), channels, flops, inputs, outputs, params, matrices)


@functools.cache
def resnet_stages() -> tuple[ResNetStage, ...]:
    """ResNet-50 (He et al. 2015, with the stride on the 3 x 3 convolution), summed stage by stage."""
    found = [_stage("stem", 64, [(3, 64, 7, SIDE, SIDE // 2)])]
    wide, side = 64, SIDE // 4
    for number, (blocks, inner) in enumerate(_STAGES, start=1):
        small = side if number == 1 else side // 2
        convolutions = [(wide, 4 * inner, 1, side, small)]  # the first block's shortcut
        for _ in range(blocks):
            convolutions += [
                (wide, inner, 1, side, side),
                (inner, inner, 3, side, small),
                (inner, 4 * inner, 1, small, small),
            ]
            wide, side = 4 * inner, small
        found.append(_stage(f"stage {number}", inner, convolutions))
    return tuple(found)


def resnet_ops(shape: Shape, recipe: Recipe) -> list[Op]:
    size, images = recipe.value_bytes, recipe.micro_batch * (recipe.seq_len / SIDE) ** 2
    once = 1 / shape.layers  # an operator here is a whole stage, which runs once and not in every block
    kernels: KernelList = [(size, traffic.FUSED_BATCH_NORM)]
    if not recipe.fused:
        kernels = [(size, traffic.BATCH_NORM_AND_RELU), (size * SHORTCUT_SHARE, traffic.FUSED_RESIDUAL)]
    ops = [linear("classifier", (recipe.micro_batch, shape.hidden, shape.vocab), size, "matmul", in_layers=False)]
    for stage in resnet_stages():
        flops, moved = images * stage.flops, size * (images * (stage.inputs + stage.outputs) + stage.params)
        convolutions = Op(
            f"{stage.name} convolutions",
            "convolution",
            flops=flops,
            bytes=moved,
            backward_flops=2 * flops,
            backward_bytes=2 * moved,
            launches=stage.convolutions,
            sides=(stage.channels, 4 * stage.channels),
            count=once,
            weights=tuple(Weight(inputs, outputs, once) for outputs, inputs in stage.matrices),
        )
        outputs, launches = images * stage.outputs, (2 + SHORTCUT_SHARE) * stage.convolutions
        norms = elementwise(f"{stage.name} norms", outputs, kernels, launches=launches, count=once)
        # cuDNN's kernels run at the speed of a plain copy. The norm saves its input, and ReLU its output
        ops += [convolutions, amended(norms, kind="vector", saved_bytes=2 * size * outputs)]
    return ops
