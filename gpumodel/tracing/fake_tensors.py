"""Runs PyTorch's operators on fake tensors: they are on the meta device, with a shape and no data.

Masks, positions and indices decide which kernels run, so their values are worked out beside them. Whatever depends on
a weight has no value, except that a router's choice is taken to go round the experts.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpumodel.core.trace import GapKind
from gpumodel.errors import InputError

MOST_KNOWN_BYTES = 2**27  # the mask of two sequences of 8,192 tokens
MOST_BRANCHES = 10_000
_SEQUENCES = (list, tuple)
_UNTAGGED_VIEWS = ("_unsafe_view", "unsafe_split")
_CHOICES = ("topk", "argmax", "max")
_BY_VALUE = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Known(NamedTuple):
    storage: torch.UntypedStorage
    routed: bool  # it follows from a router's choice


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ()
    return [tensor for item in items if type(item) is not int for tensor in tensors_in(item)]


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Arguments, with each of their tensors put through `function`."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in _SEQUENCES:
        return type(value)([item if type(item) is int else mapped(function, item) for item in value])
    return {key: mapped(function, item) for key, item in value.items()} if type(value) is dict else value


@functools.cache
def is_view(func: Any) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags or func.__name__.startswith(_UNTAGGED_VIEWS)


@functools.cache
def _needs_values(func: Any) -> bool:
    return func is not torch.ops.aten.index.Tensor and any(tag in func.tags for tag in _BY_VALUE)


def _arbitrary(func: Any) -> bool:
    return "empty" in func.__name__ or torch.Tag.nondeterministic_seeded in func.tags


def _worth_knowing(tensor: Tensor) -> bool:
    activation = tensor.is_floating_point() and tensor.dim() > 2
    return not activation and tensor.numel() * tensor.element_size() <= MOST_KNOWN_BYTES


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _blank(tensor: Tensor, device: str = "meta") -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class FakeTensors(TorchDispatchMode):
    """A subclass watches through `ran` and `gap`."""

    def __init__(self, results: dict[Any, Any]) -> None:
        super().__init__()
        self.known: weakref.WeakKeyDictionary[torch.UntypedStorage, Known] = weakref.WeakKeyDictionary()
        self.results = results  # by operator and shapes. PyTorch is slow to work them out, and blocks repeat
        self.experts, self.active_experts = 1, 1
        self.branches = 0
        self.backward = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against it slows every operator."""
        return False

    def ran(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """An operator has run."""

    def gap(self, kind: GapKind, what: str) -> None:
        """Something could not be followed."""

    def fake(self, tensor: Tensor, routed: bool = False) -> Tensor:
        """A fake tensor for a real one. It has a copy of the values, so the tensor itself never changes."""
        if tensor.is_meta:
            return tensor
        fake = torch.empty_like(tensor, device="meta")
        self._learn(fake, tensor, routed)
        return fake

    def _learn(self, fake: Tensor, values: Tensor, routed: bool) -> None:
        if _worth_knowing(fake):
            self.known[fake.untyped_storage()] = Known(_blank(fake, "cpu").copy_(values).untyped_storage(), routed)

    def values(self, fake: Tensor) -> Tensor | None:
        """Call this where the mode is off."""
        if (known := self.known.get(fake.untyped_storage())) is None:
            return None
        real = torch.empty(0, dtype=fake.dtype, device="cpu")
        return real.set_(known.storage, fake.storage_offset(), fake.shape, fake.stride())

    def read(self, fake: Tensor, what: str) -> Tensor:
        """Values that the module cannot do without."""
        if (values := self.values(fake)) is None:
            raise InputError(f"{what} depends on a tensor's values, and a trace has none. Use fixed sizes there")
        if self.known[fake.untyped_storage()].routed:
            self.gap("equal shares", what)
        return values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(func) and args[0].is_meta:  # most operators
            self.ran(func, args, kwargs, None)
            return func(*args, **kwargs)
        args, kwargs = mapped(self.fake, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
            kwargs.pop("pin_memory", None)
        if func is torch.ops.aten.index.Tensor:
            args = args[0], [place for index in args[1] for place in self._places(index)]
        if is_view(func):
            result = func(*args, **kwargs)
        elif _needs_values(func):
            result = self._by_value(func, args, kwargs)
        else:
            result = self._shapes(func, args, kwargs)
            self._follow(func, args, kwargs, result)
        self.ran(func, args, kwargs, result)
        return result

    def _places(self, index: Tensor | None) -> list[Tensor | None]:
        """A mask as the indices that it picks."""
        if index is None or index.dtype != torch.bool:
            return [index]
        return [self.fake(place) for place in self.read(index, "indexing by a mask").nonzero(as_tuple=True)]

    def _by_value(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An operator that gives a Python number, or a tensor whose size depends on values."""
        name, first = func.overloadpacket.__name__, args[0]
        known = [self.known.get(tensor.untyped_storage()) for tensor in tensors_in(args)]
        if not all(known) and kwargs.get("output_size") is not None:
            return func(*args, **kwargs)
        asks = name in ("equal", "allclose") or first.dtype == torch.bool
        if not all(known) and torch.Tag.data_dependent_output in func.tags and (asks or first.is_floating_point()):
            self.branches += 1
            if self.branches > MOST_BRANCHES:
                raise InputError("a loop waits for a tensor's value, and a trace has none. Give it a fixed count")
            self.gap("branch", "false" if asks else "1")
            return False if asks else 1.0
        what = "item" if name == "_local_scalar_dense" else name
        args, kwargs = mapped(lambda tensor: self.read(tensor, what), (args, kwargs))
        routed = any(one and one.routed for one in known)
        return mapped(lambda tensor: self.fake(tensor, routed), func(*args, **kwargs))

    def _shapes(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.overloadpacket.__name__ == "_grouped_mm":  # PyTorch's own rule takes bf16 alone
            left, right = args[:2]
            groups = {4: [len(args[2])], 5: [], 6: [len(left)]}[left.dim() + right.dim()] if args[2:] else [len(left)]
            return left.new_empty(*groups, left.shape[-2], right.shape[-1])
        if kwargs.get("out") is not None:
            return func(*args, **kwargs)
        key = func, repr(mapped(_layout, (args, kwargs)))
        if key in self.results:
            return args[0] if self.results[key] is None else mapped(_blank, self.results[key])
        result = func(*args, **kwargs)
        if args and result is args[0]:
            self.results[key] = None
        elif result is not None:
            self.results[key] = mapped(_blank, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Work out the result's values, where those of the arguments are known."""
        name, outputs = func.overloadpacket.__name__, tensors_in(result)
        known = [self.known.get(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))]
        if all(known) and not self.backward and not _arbitrary(func) and all(map(_worth_knowing, outputs)):
            real_args, real_kwargs = mapped(self.values, (args, kwargs))
            real = func(*real_args, **real_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
            routed = any(one and one.routed for one in known)
            for fake, values in zip(outputs, tensors_in(real), strict=True):
                if (held := self.known.get(fake.untyped_storage())) is None:
                    self._learn(fake, values, routed)
                else:  # it was changed in place
                    self.known[fake.untyped_storage()] = held._replace(routed=routed)
            return
        if func._schema.is_mutable:
            for fake in outputs:
                self.known.pop(fake.untyped_storage(), None)
        if name in _CHOICES and outputs[-1].dtype == torch.int64 and args[0].dim() > 1:
            self._route(args[0], outputs[-1], chosen=args[1] if name == "topk" else 1)

    def _route(self, scores: Tensor, indices: Tensor, chosen: int) -> None:
        """Each token takes the experts after those of the token before it."""
        experts = scores.numel() * chosen // max(1, indices.numel())
        self._learn(indices, torch.arange(indices.numel()).view(indices.shape) % experts, routed=True)
        if experts > self.experts:
            self.experts, self.active_experts = experts, chosen
