"""The repeated blocks of a module, and its experts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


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


def expert_params(root: nn.Module, experts: int) -> int:
    """Of a module that routes to so many experts: they are stacked in one tensor, or are a list with no list inside."""
    found = {weight for weight in root.parameters() if weight.dim() == 3 and len(weight) == experts}
    for held in root.modules():
        if isinstance(held, nn.ModuleList) and len(held) == experts:
            nested = any(isinstance(inner, nn.ModuleList) for inner in held[0].modules())
            if not nested and found.isdisjoint(held.parameters()):
                found.update(held.parameters())
    return sum(weight.numel() for weight in found)
