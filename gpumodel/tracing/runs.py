"""Finds a module's repeated blocks, and runs it in each precision, at a few batches and lengths."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from gpumodel.core.trace import Gap, KernelKind, Kernels, Passes, Polynomial, Precision, Trace, terms_of, value
from gpumodel.errors import InputError, shown
from gpumodel.inputs.model import Model
from gpumodel.tracing.fake_tensors import mapped, tensors_in
from gpumodel.tracing.recorder import Kernel, Recorder, total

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


# A Trace from a module's runs: like kernels are added up, and each sum is fitted as a polynomial in the sizes.

NAMED_GROUPS = 10  # of those with the most arithmetic. The rest are merged, to keep an estimate quick
MISFIT = 0.05  # of a pass's FLOPs or bytes, beyond which the fit is reported
LOOP = 0.05  # of the kernels, beyond which those that a longer sample adds are reported
UNUSED = 0.01  # of the parameters, beyond which those without a gradient are reported


class Size(NamedTuple):
    batch: int
    tokens: int  # 0: the example's own


Runs = dict[Size, Recorder]
"""The longest come first."""


class KernelGroup(NamedTuple):
    name: str
    kind: KernelKind
    in_blocks: bool
    last: bool
    causal: bool = False
    window: int = 0


def trace_of(module: nn.Module, paths: list[str], tokens: int, found: dict[Precision, Runs]) -> Trace:
    size, usual = next(iter(found["autocast"].items()))
    weights = set(module.parameters())
    in_blocks = {weight for path in paths for weight in module.get_submodule(path).parameters() if usual.blocks}
    frozen = {weight for weight in weights if not weight.requires_grad}
    matrices = [weight for weight in weights - frozen if weight.dim() > 1 and weight.numel()]
    params, passes = _count(weights), {precision: _passes(precision, runs) for precision, runs in found.items()}
    experts = expert_params(module, usual.experts) if usual.experts > 1 else 0
    outside = _count(weights - in_blocks - frozen)
    return Trace(
        tuple(passes.values()),
        params,
        blocks=usual.blocks,
        block_params=_count(in_blocks),
        frozen_params=_count(frozen),
        frozen_block_params=_count(frozen & in_blocks),
        embedding_params=min(outside, total(usual.early) // 4) if usual.blocks else 0,
        cast_params=min(outside, total(usual.cast) // 4),
        idle_params=experts // usual.experts * (usual.experts - usual.active_experts),
        width=max(1, sum(w.numel() * min(len(w), w.numel() // len(w)) for w in matrices) // max(1, _count(matrices))),
        tokens=tokens,
        any_length=size.tokens > 0,
        gaps=tuple(_gaps(found["autocast"], passes["autocast"], params, experts > 0)),
    )


def _gaps(runs: Runs, passes: Passes, params: int, has_experts: bool) -> Iterator[Gap]:
    recorders = list(runs.values())
    usual, everywhere = recorders[0], recorders[0].place("")
    for gap in usual.gaps:  # a choice among things that are not experts is a branch like any other
        yield Gap("branch", "spread evenly", gap.place) if gap.kind == "equal shares" and not has_experts else gap
    if has_experts and not any(gap.kind == "equal shares" for gap in usual.gaps):
        yield Gap("all experts", str(usual.experts), everywhere)
    for path, count in usual.unused.items():
        if count > UNUSED * params:
            yield Gap("unused", f"{count:,}", usual.place(path))
    if not _fits(passes, runs):
        yield Gap("uneven", "", everywhere)
    if (loop := _loop(recorders)) and not any(gap.kind == "unfused" for gap in usual.gaps):
        yield Gap("unfused", "the loop over the tokens", loop)


def _loop(recorders: Sequence[Recorder]) -> str | None:
    """The place that launches many more kernels for the longest sample than for the shortest."""
    longest, shortest = (
        Counter(one.place(launch.site.path) for launch in one.launches) for one in (recorders[0], recorders[-2])
    )
    growth = longest - shortest
    return growth.most_common(1)[0][0] if growth.total() > LOOP * longest.total() else None


def expert_params(root: nn.Module, experts: int) -> int:
    """Of a module that routes to so many experts: they are stacked in one tensor, or are a list with no list inside."""
    found = {weight for weight in root.parameters() if weight.dim() == 3 and len(weight) == experts}
    for held in root.modules():
        if isinstance(held, nn.ModuleList) and len(held) == experts:
            nested = any(isinstance(inner, nn.ModuleList) for inner in held[0].modules())
            if not nested and found.isdisjoint(held.parameters()):
                found.update(held.parameters())
    return sum(weight.numel() for weight in found)


def _count(weights: Any) -> int:
    return sum(weight.numel() for weight in weights)


def _passes(precision: Precision, runs: Runs) -> Passes:
    sizes, recorders = list(runs), list(runs.values())
    groups = _groups(recorders)
    sums: dict[KernelGroup, list[dict[Any, float]]] = defaultdict(lambda: [defaultdict(float) for _ in sizes])
    for place, recorder in enumerate(recorders):
        for launch in recorder.launches:
            cost, summed, prefix = launch.cost, sums[groups[_key(launch)]][place], "backward_" * launch.backward
            for name in ("flops", "bytes", "launches"):
                summed[prefix + name] += getattr(cost, name)
            for index, side in enumerate(() if launch.backward else cost.sides):
                summed[index] += cost.flops / side if side else 0

    def kernels(group: KernelGroup, summed: list[dict[Any, float]]) -> Kernels:
        fits: dict[Any, Any] = {name: _fit(sizes, [one[name] for one in summed]) for name in set().union(*summed)}
        faces = tuple(fits.pop(index) for index in range(3) if index in fits)
        return Kernels(*group, **fits, faces=faces)

    memory = [_memory(recorder) for recorder in recorders]
    return Passes(
        precision,
        tuple(kernels(*item) for item in sums.items()),
        **{name: _fit(sizes, [one[name] for one in memory]) for name in memory[0]},
    )


def _key(launch: Kernel) -> tuple[Any, ...]:
    cost, site = launch.cost, launch.site
    return cost.name, cost.kind, site.path, site.in_blocks, site.last


def _groups(recorders: Sequence[Recorder]) -> dict[tuple[Any, ...], KernelGroup]:
    """Matmuls and convolutions go by the name of their module, and the others by what they do."""
    groups: dict[tuple[Any, ...], KernelGroup] = {}
    flops: Counter[KernelGroup] = Counter()
    for launch in (launch for recorder in recorders for launch in recorder.launches):
        cost, site = launch.cost, launch.site
        if _key(launch) not in groups:  # the first run is the longest, and so shows any window
            if cost.kind == "elementwise":
                group = KernelGroup(
                    cost.name if site.in_blocks else "outside the blocks", cost.kind, site.in_blocks, False
                )
            elif cost.kind == "attention":
                name = "sliding attention" if cost.window else cost.name
                group = KernelGroup(name, cost.kind, site.in_blocks, False, cost.causal, cost.window)
            else:
                module = next((part for part in reversed(site.path.split(".")) if not part.isdigit()), "")[:100]
                name = module if module and cost.name in ("matmul", "convolution") else cost.name
                group = KernelGroup(name, cost.kind, site.in_blocks, site.last)
            groups[_key(launch)] = group
        if cost.kind not in ("elementwise", "attention"):
            flops[groups[_key(launch)]] += int(cost.flops)
    minor = {group for group, _ in flops.most_common()[NAMED_GROUPS:]}
    others = {"matmul": "other matmuls", "convolution": "other convolutions", "vector": "other arithmetic"}
    return {
        key: one._replace(name=others[one.kind], last=False) if one in minor else one for key, one in groups.items()
    }


def _memory(recorder: Recorder) -> dict[str, int]:
    by_block: Counter[int | None] = Counter()
    for storage, block in recorder.saved.items():
        by_block[block] += storage.nbytes()
    outside = by_block.pop(None, 0)
    widest = max((storage.nbytes() for storage, block in recorder.saved.items() if block is None), default=0)
    return {
        "saved_in_blocks": by_block.total(),
        "saved_outside": outside,
        "largest_block": max(by_block.values(), default=0),
        "block_inputs": total(recorder.block_inputs),
        "scratch": total(recorder.outputs - recorder.saved.keys()) + 2 * widest,  # a gradient, and the next one
    }


def _fit(sizes: Sequence[Size], values: Sequence[float]) -> Polynomial:
    """Exact where the cost is such a polynomial. No factor is negative, so a cost that is not still scales sensibly."""
    if not any(values):
        return ()
    terms = np.array([terms_of(*size) for size in sizes], dtype=float)[:, : 6 if sizes[0].tokens else 2]
    weights = np.array([100 if size.tokens == sizes[0].tokens else 1 for size in sizes])  # the example's length first
    scaled, _ = nnls(weights[:, None] * terms / terms[0], weights * np.array(values) / max(values))
    factors = np.where(scaled > 1e-9, scaled * max(values) / terms[0], 0)
    return tuple(float(f"{factor:.7g}") for factor in np.trim_zeros(factors, "b"))


def _fits(passes: Passes, runs: Runs) -> bool:
    for size, recorder in runs.items():
        for name in ("flops", "bytes"):
            real = sum(getattr(launch.cost, name) for launch in recorder.launches if not launch.backward)
            fitted = sum(value(getattr(kernels, name), terms_of(*size)) for kernels in passes.kernels)
            if abs(fitted - real) > MISFIT * real:
                return False
    return True
