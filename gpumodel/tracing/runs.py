"""Finds a module's repeated blocks, and runs it in each precision, at a few batches and lengths."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Tensor, nn

from gpumodel.core.trace import Precision
from gpumodel.errors import InputError, shown
from gpumodel.inputs.model import Model
from gpumodel.tracing.fake_tensors import mapped, tensors_in
from gpumodel.tracing.recorder import Recorder
from gpumodel.tracing.summary import Runs, Size, trace_of

CHUNK = 64  # tokens. Some attentions pad to a multiple of it
PER_TOKEN = 10  # kernels in a block. More mean a loop over the tokens, which is slow to run
SHORT = 16  # tokens, which show as much of such a loop
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def traced_model(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Model:
    first = next((tensor for tensor in tensors_in((args, kwargs)) if tensor.dim()), None)
    if first is None or not first.numel():
        raise InputError("trace: no example input. Give the torch tensors that it takes, with the batch first.")
    tokens = first.shape[1] if first.dim() == 2 and first.dtype in (torch.int64, torch.int32) else 0
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.enable_grad():
        module = _module(source)
        blocks = block_paths(module)
        results: dict[Any, Any] = {}

        @functools.cache
        def run(precision: Precision, size: Size) -> Recorder:
            recorder, resized = Recorder(precision, results), functools.partial(_resized, first, size)
            try:
                return recorder.run(module, blocks, lambda: mapped(resized, (args, kwargs)))
            except Exception as error:  # the module's own code may raise anything
                raise recorder.refusal(error, f" at a batch of {size.batch}") from error

        def runs(sizes: list[Size]) -> dict[Precision, Runs]:
            return {precision: {size: run(precision, size) for size in sizes} for precision in get_args(Precision)}

        example, found = run("fp32", Size(2, tokens)), None
        if tokens >= 4:
            loops = len(example.launches) > PER_TOKEN * tokens * max(1, example.blocks)
            with contextlib.suppress(InputError):  # it may take one length only
                found = runs(_lengths(min(tokens, SHORT) if loops else tokens))
        found = found or runs([Size(batch, 0) for batch in (2, 4, 6)])
    return Model(type(module).__name__, trace=trace_of(module, blocks, tokens, found))


def _module(source: Any) -> nn.Module:
    module = source
    if callable(source) and not isinstance(source, nn.Module):
        builder = Recorder("fp32", {})
        try:
            with builder, builder.as_cuda():
                module = source()
        except Exception as error:
            raise builder.refusal(error, " while building it") from error
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"trace: {shown(type(module).__name__)} is not an eager nn.Module, nor builds one.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("trace: the module has lazy weights. Call it once first, so that they get their shapes.")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError("trace: no weight trains. Set requires_grad on those that should.")
    return getattr(module, "_orig_mod", module)  # what torch.compile wraps


def _lengths(tokens: int) -> list[Size]:
    """None above the example's, which may be the module's limit. A batch of one would take short cuts."""
    step = tokens // 4 // CHUNK * CHUNK or tokens // 4
    return [Size(batch, tokens - shorter * step) for shorter in range(3) for batch in (2, 4)]


def _resized(first: Tensor, size: Size, tensor: Tensor) -> Tensor:
    """An input, repeated or cut along the axes that it shares with the first one."""
    for axis, side in enumerate(size):
        if not side or tensor.dim() <= axis or tensor.shape[axis] != first.shape[axis]:
            break
        tensor = tensor.index_select(axis, torch.arange(side, device=tensor.device) % tensor.shape[axis])
    return tensor


def _likeness(module: nn.Module) -> tuple[object, ...]:
    return type(module), *(weight.shape for weight in module.parameters())


def block_paths(root: nn.Module) -> list[str]:
    """The outermost modules of a class that some list holds twice with equal weights; failing that, twice at all."""
    lists = [module for module in root.modules() if isinstance(module, _LISTS)]
    for likeness in (_likeness, lambda module: (type(module),)):
        repeated = {
            like[0] for held in lists for like, count in Counter(map(likeness, _members(held))).items() if count > 1
        }
        if paths := list(_outermost(root, "", repeated)):
            return paths
    return []


def _members(held: nn.Module) -> Iterator[nn.Module]:
    """Those that are made of other modules, have weights, and can be called."""
    for module in held.children():
        callable_ = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        if callable_ and list(module.children()) and list(module.parameters()):
            yield module


def _outermost(module: nn.Module, prefix: str, classes: set[object]) -> Iterator[str]:
    members = list(_members(module)) if isinstance(module, _LISTS) else []
    for name, child in module.named_children():
        if type(child) in classes and child in members:
            yield prefix + name
        else:
            yield from _outermost(child, f"{prefix}{name}.", classes)
