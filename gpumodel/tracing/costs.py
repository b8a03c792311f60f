"""The FLOPs and bytes of one of PyTorch's kernels, from the shapes of its arguments."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpumodel.core.trace import KernelKind
from gpumodel.tracing.fake_tensors import is_view, tensors_in


class KernelCost(NamedTuple):
    name: str
    kind: KernelKind
    bytes: float
    flops: float = 0
    sides: tuple[float, ...] = ()  # of a matmul; attention's keys
    launches: int = 1
    causal: bool = False
    window: int = 0
    known: bool = True  # otherwise it is taken to read its inputs and write its outputs, and no more


# Patterns of operators' names, without the underscores around them
NO_KERNEL = (
    r".*empty.*|local_scalar_dense|scalar_tensor|sym_.*|is_.*|assert.*|promote_types|result_type|linalg_check_errors"
)
MATMULS = r"(add|b|badd|addb|grouped_)?mm|(add)?mv|v?dot"
ONLY_WRITE = r"(new_)?(zeros?|ones|full|fill|rand|randn|randint)(_like)?|bernoulli|normal|uniform|nll_loss.*_backward"
GATHER = r"embedding|index|index_select|gather|take|nll_loss.*_forward"
SCATTER = r"index_(put|add|copy|fill)(_impl)?|scatter(_add|_reduce)?"
READ_TWICE = r".*(batch|group)_norm.*|.*norm_backward"  # once for the statistics, and once to apply them
NORMS = r".*_norm(_backward|_legit.*|_with_update)?"
COPIES = (
    r"to_copy|copy|clone|cat|stack|repeat.*|roll|flip|.*pad(_nd|\dd)?(_backward)?|(slice|select)_(backward|scatter)"
)
ONE_PASS = (  # beside those that PyTorch tags as pointwise
    r".*softmax.*|.*pool.*|upsample.*|.*dropout.*|.*_loss.*|binary_cross_entropy.*|embedding.*|pixel_(un)?shuffle|"
    r"(gelu|silu|mish|elu|glu|prelu_kernel|leaky_relu|softplus|hard\w+|threshold|log_sigmoid)(_forward|_backward)?|"
    r"arange|linspace|eye|tri[lu]|masked_.*|where|cum(sum|prod)|sort|topk|histc|bincount|nonzero|unique.*|equal|isin|"
    r"floor_divide|im2col|col2im|(unfold|diagonal|as_strided)_backward|diag_embed|complex|polar|weight_norm.*|"
    r"(nan)?sum|mean|prod|a?m(ax|in)|aminmax|argm(ax|in)|any|all|(var|std)(_mean)?|logsumexp|norm|count_nonzero|"
    r"searchsorted|bucketize|randperm|grid_sampler.*|rsub"
)


def size(tensor: Tensor) -> int:
    """Bytes. What is broadcast is read once."""
    if 0 not in tensor.stride():
        return tensor.nbytes
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not side)
    return math.prod(sides) * tensor.element_size()


@functools.cache
def _is(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, name))


@functools.cache
def runs_kernel(func: Any) -> bool:
    return not is_view(func) and func.namespace != "profiler" and not _is(NO_KERNEL, _name(func))


def _name(func: Any) -> str:
    return func.overloadpacket.__name__.strip("_")


def cost_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> KernelCost:
    name = _name(func)
    reads, written = [size(tensor) for tensor in tensors_in((args, kwargs))], sum(map(size, tensors_in(result)))
    if _is(MATMULS, name):
        return _matmul(name, args, sum(reads) + written)
    if name in ("convolution", "convolution_backward"):
        return _convolution(args, result) if name == "convolution" else _convolution_backward(args)
    if name in ("fft_c2c", "fft_r2c", "fft_c2r"):  # 5 n log2 n, and half of that for a real signal
        signal = result if name == "fft_c2r" else args[0]
        flops = (5 if name == "fft_c2c" else 2.5) * signal.numel() * sum(math.log2(signal.shape[i]) for i in args[1])
        return KernelCost("FFT", "vector", sum(reads) + written, flops)
    if name == "linalg_solve_triangular":
        return KernelCost("triangular solve", "vector", sum(reads) + written, result.numel() * args[0].shape[-1])
    return _elementwise(func, name, reads, written)


def _elementwise(func: Any, name: str, reads: list[int], written: int) -> KernelCost:
    moved, known = sum(reads) + written, True
    if _is(ONLY_WRITE, name):
        moved = written
    elif name == "copy":
        moved -= reads[0]
    elif _is(GATHER, name):  # the indices, and each value that they pick
        moved = sum(reads[1:]) + 2 * written
    elif _is(SCATTER, name):  # the indices, and the values, which are added to those that are there
        moved = sum(reads[1:]) + 2 * reads[-1] + (not func._schema.is_mutable) * 2 * written
    elif _is(READ_TWICE, name) or _is("(slice|select)_backward", name):
        moved += sum(reads)
    else:
        tagged = torch.Tag.pointwise in func.tags
        known = tagged or _is(NORMS, name) or _is(COPIES, name) or _is(ONE_PASS, name)
    group = "norms" if _is(NORMS, name) else "casts and copies" if _is(COPIES, name) else "elementwise"
    return KernelCost(group, "elementwise", moved, known=known and func.namespace == "aten")


def _matmul(name: str, args: tuple[Any, ...], moved: int) -> KernelCost:
    left, right = args[1:3] if "add" in name else args[:2]
    rows, inner = left.shape[-2] if left.dim() > 1 else 1, left.shape[-1]
    columns = right.shape[-1] if right.dim() > 1 else 1
    if name != "grouped_mm" or left.dim() == 3:
        return KernelCost("matmul", "matmul", moved, 2 * left.numel() * columns, (rows, inner, columns))
    groups = len(args[2])  # each expert has an equal share of the rows, and a kernel of its own
    return KernelCost("experts", "matmul", moved, 2 * left.numel() * columns, (rows / groups, inner, columns), groups)


def _convolved(inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool, groups: int) -> KernelCost:
    """A matmul of each position's neighbourhood by the weight. A depthwise one cannot use tensor cores."""
    dense = inputs if transposed else outputs
    positions, moved = dense.numel() // dense.shape[1], size(inputs) + size(weight) + size(outputs)
    flops = 2 * positions * weight.numel()
    if groups > 1 and weight.shape[1] == 1:
        return KernelCost("depthwise convolution", "vector", moved, flops)
    return KernelCost("convolution", "convolution", moved, flops, (positions, weight[0].numel(), len(weight) / groups))


def _convolution(args: tuple[Any, ...], outputs: Tensor) -> KernelCost:
    inputs, weight, bias, *_, transposed, _, groups = args
    cost = _convolved(inputs, weight, outputs, transposed, groups)
    return cost if bias is None else cost._replace(bytes=cost.bytes + 2 * size(outputs))  # cuDNN adds it afterwards


def _convolution_backward(args: tuple[Any, ...]) -> KernelCost:
    gradient, inputs, weight, *_, transposed, _, groups, (for_inputs, for_weight, for_bias) = args
    one, count = _convolved(inputs, weight, gradient, transposed, groups), for_inputs + for_weight
    moved = count * one.bytes + for_bias * size(gradient)
    return one._replace(flops=count * one.flops, bytes=moved, launches=count + for_bias)


def attention_cost(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> tuple[KernelCost, KernelCost]:
    """Forward and backward, for the full square. `mask` holds real values, or is None."""
    keys, window = key.shape[-2], 0
    rows = query.numel() // query.shape[-1]
    if mask is not None and mask.dim() > 1 and mask.shape[-2] == keys > 1:
        seen = mask[(0,) * (mask.dim() - 2)]
        seen = seen if seen.dtype == torch.bool else seen == 0
        causal = not seen[0, 1:].any() and not seen[-1, 0]  # any other mask is passed at every length
        window = int(seen[-1].sum()) if causal else 0
    inputs, output = size(query) + size(key) + size(value), rows * value.shape[-1] * value.element_size()
    flops = 2 * rows * keys * (query.shape[-1] + value.shape[-1])
    forward = KernelCost("fused attention", "attention", inputs + output, flops, (keys,), causal=causal, window=window)
    return forward, forward._replace(bytes=2 * forward.bytes, flops=2 * flops, launches=3)
