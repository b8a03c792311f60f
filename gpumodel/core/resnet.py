"""ResNet-50 (He et al. 2015, with the stride on the 3 x 3 convolution), summed stage by stage."""

from __future__ import annotations

import functools
from typing import NamedTuple

SIDE = 224
FEATURES = 2048
_STAGES = ((3, 64), (4, 128), (6, 256), (3, 512))  # bottleneck blocks, and their inner channels
BLOCKS = sum(blocks for blocks, _ in _STAGES)


class Stage(NamedTuple):
    """Totals for one 224 x 224 image."""

    name: str
    convolutions: int
    channels: int
    flops: int
    inputs: int  # elements that the convolutions read
    outputs: int
    params: int
    matrices: tuple[tuple[int, int], ...]  # each convolution's weight: outputs by all the rest


def _stage(name: str, channels: int, convolutions: list[tuple[int, int, int, int, int]]) -> Stage:
    """Each convolution is (input channels, output channels, kernel side, input side, output side)."""
    flops = inputs = outputs = params = 0
    for channels_in, channels_out, kernel, side_in, side_out in convolutions:
        weights = channels_in * channels_out * kernel**2
        flops += 2 * weights * side_out**2
        inputs += channels_in * side_in**2
        outputs += channels_out * side_out**2
        params += weights + 2 * channels_out  # batch norm's scale and shift
    matrices = tuple((channels_out, channels_in * kernel**2) for channels_in, channels_out, kernel, *_ in convolutions)
    return Stage(name, len(convolutions), channels, flops, inputs, outputs, params, matrices)


@functools.cache
def stages() -> tuple[Stage, ...]:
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
