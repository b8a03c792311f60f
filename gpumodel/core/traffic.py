"""The memory traffic of the kernels between matmuls, counted in tensors that are read or written.

For example, x + y reads two tensors and writes one, so it moves 3 x elements x bytes per value. The counts for eager
code come from a trace of transformers, and those for compiled code from the kernels that torch.compile generates.
Most constants below are `passes(forward kernels, backward kernels)`.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

FP32 = 4  # bytes per value
HALF = 2
FP8 = 1
MASK = 1  # a dropout mask
CAST = FP32 + HALF  # bytes that a cast moves for each value: it reads one format and writes the other


@dataclasses.dataclass(frozen=True)
class Traffic:
    """One kernel, or a sum of several."""

    reads: float = 0
    writes: float = 0
    launches: float = 1

    @property
    def tensors(self) -> float:
        return self.reads + self.writes

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.reads + other.reads, self.writes + other.writes, self.launches + other.launches)

    def __rmul__(self, times: float) -> Traffic:
        return Traffic(times * self.reads, times * self.writes, times * self.launches)


class Tensors(NamedTuple):
    """The tensors that an operator moves in each pass, and the kernels of its forward pass."""

    forward: float
    backward: float
    launches: float


def passes(forward: Traffic, backward: Traffic) -> Tensors:
    return Tensors(forward.tensors, backward.tensors, forward.launches)


NOTHING = Traffic(launches=0)
SMALL = Traffic()  # a kernel on one value per row, which costs a launch and no traffic
MAP = Traffic(reads=1, writes=1)  # f(x): a copy, an activation, or x times a row's or a column's factor
PAIR = Traffic(reads=2, writes=1)  # x + y or x * y; also a gradient that needs its function's input
SUM = Traffic(reads=1)
FILL = Traffic(writes=1)
MAP_OF_HALF = Traffic(reads=0.5, writes=0.5)

# A cast is counted as one tensor of CAST bytes. Its gradient is the cast back
ONE_CAST = passes(Traffic(reads=1), Traffic(reads=1))
CAST_AND_BACK = passes(2 * Traffic(reads=1), 2 * Traffic(reads=1))

# Norms. LayerNorm's forward pass is one kernel. Backward, one kernel makes the input's gradient and one the weight's
FUSED_NORM = passes(MAP, PAIR + 2 * SUM)
# An eager RMSNorm works in fp32: x^2, its mean, + eps, rsqrt, and x times that
RMS_STATISTICS = passes(
    MAP + SUM + 2 * SMALL + MAP,
    (MAP + PAIR + SUM) + FILL + (2 * MAP + PAIR) + PAIR,  # of the product, the mean and the square; adding both paths
)
NORM_WEIGHT = passes(MAP, MAP + PAIR + SUM)

# A batch norm reads once for its statistics, and once to apply them. Backward it does both with two tensors
BATCH_NORM_AND_RELU = passes(SUM + MAP + MAP, PAIR + 2 * SUM + PAIR)
FUSED_BATCH_NORM = passes(SUM + PAIR, 3 * SUM + PAIR)  # with the ReLU and the shortcut

# x + f(x). Backward, the gradients of the two paths are added. Eager code also adds those of the layers after the norm
FUSED_RESIDUAL = passes(PAIR, PAIR)
EAGER_RESIDUAL = passes(PAIR, 2 * PAIR)
# Inductor adds the residual inside the next norm's kernel. That reads the residual stream and writes it. Backward, it
# reads the norm's input and the incoming gradient, writes the next gradient, and reads the input again for the weight's
COMPILED_NORM_RESIDUAL = passes(MAP, PAIR + SUM)
# That kernel also reads a matmul's output and writes the next matmul's input, whose gradient both backward kernels read
COMPILED_NORM_VALUES = passes(Traffic(reads=1, writes=1, launches=0), 2 * SUM + FILL)
DROPOUT = passes(MAP, MAP)
DROPOUT_MASK = passes(Traffic(writes=1, launches=0), SUM)

# x * cos + rotate_half(x) * sin, for the queries and the keys, which take half of the elements each
EAGER_ROTARY = passes(
    MAP + (MAP_OF_HALF + MAP) + MAP + PAIR,  # rotate_half negates one half, then joins the two
    MAP + MAP_OF_HALF + 2 * Traffic(reads=0.5, writes=1) + PAIR + MAP + PAIR,  # the halves are padded and added
)._replace(launches=2 * 5)
FUSED_ROTARY = passes(MAP, MAP)._replace(launches=2)
RESHAPE = passes(MAP, MAP)  # heads are copied into place, or back
BIAS = passes(NOTHING, SUM)  # the matmul adds it; its gradient is a sum over the matmul's output

# Eager attention's scores
SOFTMAX = passes(MAP + SMALL, PAIR)
SCALE_AND_MASK = passes(2 * MAP, MAP)
COMPILED_SCORES = passes(MAP, MAP)  # inductor writes the masked scores in fp32 and reads them back, in each pass

# Linear attention. flash-linear-attention normalises q and k, sums the decays, builds and solves each chunk's triangle,
# applies it to k and v, writes each chunk's state, and reads those for the output. Backward, it makes the states again
DELTA_RULE = Tensors(16, 40, launches=8)
DECAY = passes(7 * MAP, 7 * PAIR)  # a sigmoid, and -exp(A) * softplus(a + bias), for each head
# transformers' own code, in fp32: what comes before its loop over the chunks, and one round of that loop
DELTA_SETUP = Tensors(62, 130, launches=45)
DELTA_ROUND = Tensors(32, 70, launches=9)
DELTA_SAVED = 17  # the fp32 tensors, each as large as the values, that this code saves for the backward pass
DELTA_SLICES = passes(NOTHING, 5.5 * (FILL + PAIR))  # a slice's gradient is padded to the whole sequence, and added

# The MLP's activation function. A tensor here is tokens x ffn
ACTIVATION = passes(MAP, PAIR)
GATE_PRODUCT = passes(PAIR, 2 * PAIR)
JOINED_GRADIENTS = passes(NOTHING, 2 * MAP)  # where gate and up are the halves of one tensor
FUSED_GATED_ACTIVATION = passes(PAIR, Traffic(reads=3, writes=2))
# 0.5 * x * (1 + tanh(c * (x + 0.044715 * x^3))), one kernel for each operation
UNFUSED_GELU = passes(6 * MAP + 2 * PAIR, 5 * MAP + 6 * PAIR)
# gpt-oss in transformers: gate and up are clamped, and then (up + 1) * gate * sigmoid(1.702 * gate). Backward, each
# clamp makes masks, and the interleaved halves are padded and added. Each routed token also gathers its expert's biases
CLAMPED_SWIGLU = passes(5 * MAP + 2 * PAIR, MAP + 6 * PAIR + 5.5 * MAP + 4 * PAIR)
GATHERED_BIASES = passes(3 * (FILL + PAIR), 3 * SUM)._replace(launches=4)

# Each routed token is gathered, weighted by the router, and added into the output
DISPATCH = passes(MAP + MAP + PAIR, MAP + (MAP + PAIR + SUM) + (FILL + PAIR))
# For a grouped matmul, six small kernels sort the tokens. They are gathered, put back in order, weighted and summed
SORTED_DISPATCH = passes(6 * SMALL + 3 * MAP + SUM, FILL + (MAP + SUM) + MAP + SUM)
FUSED_DISPATCH = passes(4 * SMALL + SUM, SUM + FILL + SUM)  # its matmuls gather and scatter, which leaves the sum

# Ring attention: out - sigmoid(...) * (out - the block's), and the same for the sums. Backward, gradients are added up
RING_MERGE = passes(PAIR + MAP + PAIR + 6 * SMALL, PAIR)
AROUND_ALL_TO_ALL = passes(2 * MAP, 2 * MAP)  # a copy into rank order before sending, and one back afterwards
STATE_SUMMARY = passes(Traffic(reads=3) + 3 * SMALL, Traffic(reads=5))  # one more pass over linear attention's inputs

# A LoRA adapter: y + scale * B(A(x)). The rank-sized tensor between A and B is negligible
ADAPTER_INPUT = passes(SUM, SUM + FILL + PAIR)  # A reads x; backward, A's gradient reads it, and x's is made and added
ADAPTER_OUTPUT = passes(FILL + MAP + PAIR, MAP + 2 * SUM)  # B writes, then scale and add; B's two gradients each read
COMPILED_ADAPTER_INPUT = passes(SUM, SUM + FILL + SUM)  # the add joins the next kernel
COMPILED_ADAPTER_OUTPUT = passes(FILL + Traffic(reads=1, launches=0), 2 * SUM)
# W + BA, for each weight: W is copied, and the product added to it. PyTorch does that once more, to check its shape.
# Backward, the gradients of A and of B each read the copy's gradient
MERGED_ADAPTER = passes(2 * (MAP + MAP), 2 * SUM)

# bitsandbytes' 8-bit linear layer, in 16-bit tensors. Its input is cast to fp16, searched for large values (abs, >=,
# two of `any`) and quantised. Six small kernels find those columns and take them out of the input and the weights
INT8_INPUT = passes(2 * MAP + 2 * Traffic(reads=1, writes=0.5) + 2 * Traffic(reads=0.5) + 6 * SMALL, NOTHING)
# The matmul writes 32-bit integers, which are scaled to 16 bits. The large columns' product is added to a copy of that
INT8_OUTPUT = passes(Traffic(writes=1, launches=0) + Traffic(reads=2, writes=1) + 2 * MAP, NOTHING)
INT8_WEIGHT = passes(NOTHING, Traffic(reads=0.5, writes=1) + SMALL + MAP)  # backward, it is cast to 16 bits and scaled

# An fp32 optimizer's step, for each weight. Adam in one kernel reads four tensors, and writes three. As `foreach` it is
# weight decay, lerp, the second moment's decay and update, sqrt, div, + eps, and the update
FUSED_ADAM = Traffic(reads=4, writes=3)
FOREACH_ADAM = MAP + PAIR + (MAP + PAIR) + 3 * MAP + Traffic(reads=3, writes=1)
CLIPPING = SUM + MAP  # the gradients' norm, then their scaling
BUCKET_COPIES = 2 * MAP  # DDP copies gradients into its buckets, and back

# An embedding copies rows out of its table. Backward, they are sorted and added into its gradient
EMBEDDING = passes(MAP + 5 * SMALL, PAIR)  # the small kernels make positions and masks

# Cross-entropy, for each logit
EAGER_LOSS = passes(MAP + 3 * SMALL, FILL + PAIR)  # log_softmax; the labels' one-hot gradient, then log_softmax's
FUSED_LOSS = passes(SUM + 3 * SMALL, MAP)  # one pass finds the sum of exponentials, and one writes the gradient

# PowerSGD's hook, for each gradient: add the last error and keep a copy, make each of the two factors, multiply them
# out, and compute the new error
POWERSGD_HOOK = PAIR + MAP + 2 * SUM + FILL + PAIR
