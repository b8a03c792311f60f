"""Makes a module that runs on fake tensors choose the kernels and the precisions that it would on a CUDA GPU."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from gpumodel.tracing.costs import KernelCost, attention_cost
from gpumodel.tracing.fake_tensors import FakeTensors, mapped, tensors_in

HALF = torch.bfloat16  # fp16 moves the same bytes

# CUDA's autocast, from ATen/autocast_mode.h, under the names that Python calls. The CPU's lists differ
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
IN_HALF = {
    *("linear", "matmul", "__matmul__", "__rmatmul__", "einsum", "mm", "bmm", "mv", "multi_dot", "linalg_multi_dot"),
    *("addmm", "addmv", "addr", "addbmm", "baddbmm", "linalg_vecdot", "prelu", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", *RECURRENT),
    "_grouped_mm",  # as the loop over experts that it stands for
}
IN_FP32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log2", "log10", "log1p", "softplus"),
    *("pow", "__pow__", "__rpow__", "rsqrt", "reciprocal", "__rdiv__", "__rtruediv__", "interpolate"),
    *("layer_norm", "rms_norm", "group_norm", "norm", "normalize", "renorm", "linalg_vector_norm"),
    *("softmax", "softmin", "log_softmax", "logsumexp", "sum", "prod", "cumsum", "cumprod"),
    *("cosine_similarity", "dist", "pdist", "cdist", "cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
}
IN_WIDEST = {"dot", "vdot", "tensordot", "bilinear", "cross", "grid_sample", "scatter_add", "index_put"}

# The same function, but one that lets a mode see the calls that it makes
_multi_head_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


@contextlib.contextmanager
def autocast(enabled: bool) -> Iterator[None]:
    """The CPU's switch stands for CUDA's, also where the module turns autocast on or off itself."""
    initialise = torch.autocast.__init__

    def on_cpu(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        initialise(self, "cpu", HALF, enabled)

    with mock.patch.object(torch.autocast, "__init__", on_cpu), torch.autocast("cpu", enabled=enabled):
        yield


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, torch.device) or (isinstance(value, str) and value[:4] == "cuda") else value


def _cast(arguments: Any, dtype: torch.dtype) -> Any:
    return mapped(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, arguments)


class AsCuda(TorchFunctionMode):
    """Fake tensors say that they are on the CPU, which every build of PyTorch has. Moving them does nothing."""

    def __init__(self, fakes: FakeTensors, dtype: torch.dtype, launch: Callable[[KernelCost], None]) -> None:
        super().__init__()
        self.fakes, self.dtype, self.launch = fakes, dtype, launch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return torch.device("cpu") if func.__self__ is Tensor.device else func(*args)
        if name in ("cuda", "cpu", "pin_memory"):
            return args[0]
        if name == "to":
            dtypes = (getattr(value, "dtype", value) for value in (*args[1:], *kwargs.values()))
            dtype = next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype)), args[0].dtype)
            return args[0].to(dtype, memory_format=kwargs.get("memory_format", torch.preserve_format))
        if name in ("tolist", "numpy", "__array__") and args[0].is_meta:
            with _disable_current_modes():
                return func(self.fakes.read(args[0], name), *args[1:], **kwargs)
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if func is functional.multi_head_attention_forward:
            with self:
                return _multi_head_attention(*args, **kwargs)
        if name in RECURRENT:  # cuDNN has one kernel for these, which fake tensors cannot run
            self.fakes.gap("unfused", name)
        args, kwargs = self._in_precision(name, (args, kwargs))
        return getattr(self, f"fused_{name}", func)(*args, **kwargs)

    def _in_precision(self, name: str, arguments: Any) -> Any:
        casts = torch.is_autocast_enabled("cpu")
        if casts and name in IN_HALF:
            return _cast(arguments, HALF)
        if name in IN_HALF or name in IN_WIDEST:  # without autocast too: the module may be written for one precision
            mixed = len({tensor.dtype for tensor in tensors_in(arguments) if tensor.is_floating_point()}) > 1
            return _cast(arguments, self.dtype) if mixed else arguments
        if casts and (name in IN_FP32 or name.endswith("_loss")):
            return _cast(arguments, torch.float32)
        return arguments

    def fused_dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    def fused_rms_norm(self, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        return functional.layer_norm(input, normalized_shape, weight)  # one kernel, which moves as much

    def fused_scaled_dot_product_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        with _disable_current_modes():
            mask = None if attn_mask is None else self.fakes.values(attn_mask)
            forward, backward = attention_cost(query, key, value, mask, is_causal)
        return _Attention.apply(self.launch, forward, backward, query, key, value, attn_mask)


def _by_token(like: Tensor, width: int) -> Tensor:
    """As FlashAttention lays out its results: a token's heads lie together."""
    if like.dim() != 4:
        return like.new_empty(*like.shape[:-1], width)
    batch, heads, tokens, _ = like.shape
    return like.new_empty_strided((batch, heads, tokens, width), (tokens * heads * width, width, heads * width, 1))


class _Attention(torch.autograd.Function):
    """One kernel in each pass. It saves its inputs, its output and one sum a row."""

    @staticmethod
    def forward(
        ctx: Any, launch: Callable[[KernelCost], None], forward: KernelCost, backward: KernelCost, *inputs: Any
    ) -> Tensor:
        query, _, value, _ = inputs
        output = _by_token(query, value.shape[-1])
        ctx.save_for_backward(*inputs, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        ctx.launch = lambda: launch(backward)
        launch(forward)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.launch()
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=False)
        return None, None, None, *(_by_token(one, one.shape[-1]) if needed else None for one, needed in inputs)
