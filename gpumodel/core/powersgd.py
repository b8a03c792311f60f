"""PowerSGD, as PyTorch's DDP hook runs it: an n x m gradient travels as two factors of rank x (n + m) values."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.core import resnet
from gpumodel.core.adapters import linear_maps
from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.traffic import FILL, MAP, PAIR, SUM, passes

LEAST_GAIN = 2  # a matrix that would not shrink by more than this is sent whole
# Add the last error and keep a copy; make each of the two factors; multiply them out; and work out the new error
HOOK_TENSORS = passes(PAIR + MAP + 2 * SUM + FILL, PAIR)


def _matrices(inputs: StepInputs) -> Iterator[tuple[Array, Array, Array]]:
    """The matrices that train: how many there are of each size, and its two sides."""
    shape, recipe = inputs.shape, inputs.recipe
    if shape.kind == "resnet":
        yield from ((1, *sides) for stage in resnet.stages() for sides in stage.matrices)
        yield 1, shape.hidden, shape.vocab
    elif shape.kind == "mlp":
        yield from ((1, shape.width, shape.hidden), (shape.layers - 1, shape.hidden, shape.hidden))
        yield 1, shape.hidden, shape.vocab
    elif shape.kind == "transformer":
        full, layers, hidden = recipe.lora_rank == 0, shape.layers, shape.hidden
        for width in (shape.width, shape.kv_width):  # q and the output; k and v
            yield full * layers * shape.attentions * 2, hidden, width
        yield full * layers * shape.experts * (2 + shape.gated), hidden, shape.ffn
        own_head = (shape.params - shape.layer_params - shape.embedding_params) // maximum(1, shape.vocab * hidden)
        yield full + recipe.trains_embedding, shape.embedding_params / hidden, hidden
        yield full * minimum(1, maximum(0, own_head)) + recipe.trains_head, shape.vocab, hidden
        maps = linear_maps(shape, shape.experts, recipe.lora_targets)
        for widths in (maps.inputs, maps.outputs):
            yield (1 - full) * layers * maps.count, recipe.lora_rank, widths / maximum(1, maps.count)


def sent_share(inputs: StepInputs) -> Array:
    """The values that are sent, over those of the gradients. Biases and norms are sent whole."""
    rank = inputs.sharding.powersgd_rank
    if not anywhere(rank):
        return 1
    spared = 0
    for count, rows, columns in _matrices(inputs):
        whole, factors = rows * columns, rank * (rows + columns)
        spared = spared + count * where(LEAST_GAIN * factors < whole, whole - factors, 0)
    return 1 - (rank > 0) * minimum(1, spared / maximum(1, inputs.trained_params))
