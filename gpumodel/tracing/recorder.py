"""One forward and backward pass of a copy of a module, as a list of kernels and of what is saved."""

from __future__ import annotations

import copy
import dataclasses
import functools
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch import UntypedStorage as Storage
from torch.utils._pytree import tree_leaves

from gpumodel.core.trace import Gap, GapKind, Precision
from gpumodel.errors import InputError
from gpumodel.tracing.as_cuda import HALF, AsCuda, autocast
from gpumodel.tracing.costs import KernelCost, cost_of, runs_kernel
from gpumodel.tracing.fake_tensors import FakeTensors, mapped, tensors_in

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


@dataclasses.dataclass
class Site:
    """Where an operator of the forward pass ran. Its gradient's kernels count there too."""

    path: str
    in_blocks: bool
    last: bool = False  # nothing in its block is saved after it
    casts_weight: bool = False  # the timing code counts those casts itself


class Kernel(NamedTuple):
    cost: KernelCost
    site: Site
    backward: bool


def total(storages: Iterable[Storage]) -> int:
    return sum(storage.nbytes() for storage in storages)


def storages_in(value: Any) -> set[Storage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)}


class Recorder(FakeTensors):
    def __init__(self, precision: Precision, results: dict[Any, Any]) -> None:
        super().__init__(results)
        self.precision, self.dtype = precision, HALF if precision == "16-bit" else torch.float32
        self.launches: list[Kernel] = []
        self.gaps: dict[Gap, None] = {}
        self.paths = [""]  # of the modules that are running
        self.sites: list[Site] = []
        self.site_of_node: dict[int, Site] = {}
        self.state: set[Storage] = set()  # weights, buffers and autocast's copies
        self.trained: set[Storage] = set()
        self.cast: set[Storage] = set()  # the weights that autocast copies outside the blocks
        self.early: set[Storage] = set()  # the weights that are used before the first block
        self.saved: dict[Storage, int | None] = {}  # by which run of a block
        self.block: int | None = None
        self.blocks = self.block_start = self.last_save = 0
        self.block_inputs: set[Storage] = set()
        self.entered: set[Storage] = set()  # the inputs of the block that is running
        self.outputs: set[Storage] = set()
        self.unused: Counter[str] = Counter()

    def run(self, module: nn.Module, blocks: list[str], example: Callable[[], tuple[Any, Any]]) -> Recorder:
        copied = self._fake_copy(module, set(blocks))
        args, kwargs = mapped(self._input, example())
        weights = {name: weight for name, weight in copied.named_parameters() if weight.requires_grad}
        with self, torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor):
            with autocast(self.precision == "autocast"), self.as_cuda():
                output = copied(*args, **kwargs)
            loss, self.outputs = _loss(output), storages_in(output)
            self.backward = True
            wanted = [*weights.values(), *(tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad)]
            gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
        for (name, weight), gradient in zip(weights.items(), gradients, strict=False):
            self.unused[".".join(name.split(".")[:-1][:2])] += (gradient is None) * weight.numel()
        return self

    def as_cuda(self) -> AsCuda:
        return AsCuda(self, self.dtype, self.launch)

    def _fake_copy(self, module: nn.Module, blocks: set[str]) -> nn.Module:
        """A copy with fake tensors, in this precision. Frozen weights need no fp32 copy."""
        fakes: dict[int, Any] = {}
        for weight in module.parameters():
            dtype = self.dtype if weight.requires_grad or self.precision == "fp32" else HALF
            blank = torch.empty(
                weight.shape, dtype=dtype if weight.is_floating_point() else weight.dtype, device="meta"
            )
            fakes[id(weight)] = nn.Parameter(blank, weight.requires_grad)
        self.trained = storages_in([weight for weight in fakes.values() if weight.requires_grad])
        for part in module.modules():
            for tensor in tensors_in(vars(part)):
                if id(tensor) not in fakes:
                    fakes[id(tensor)] = self.fake(self._in_dtype(tensor))
        self.state = storages_in(list(fakes.values()))
        copied = copy.deepcopy(module, fakes)
        for path, part in copied.named_modules():
            enter = functools.partial(self._enter, path, path in blocks)
            part.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
            part.register_forward_hook(functools.partial(self._leave, path in blocks))
        return copied if copied.training else copied.train()

    def _in_dtype(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.dtype if tensor.is_floating_point() else tensor.dtype)

    def _input(self, tensor: Tensor) -> Tensor:
        """Tokens, labels and masks keep their values. Other data is not what the example holds."""
        if not tensor.is_floating_point():
            return self.fake(tensor)
        return torch.empty_like(tensor, dtype=self.dtype, device="meta", requires_grad=tensor.requires_grad)

    def _enter(self, path: str, is_block: bool, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.paths.append(path)
        if self.backward:
            raise InputError("the module checkpoints itself. Trace it without, and use the setting checkpointing")
        if is_block and self.block is None:
            self.block, self.block_start, self.entered = self.blocks, len(self.sites), storages_in((args, kwargs))

    def _leave(self, is_block: bool, _: nn.Module, __: Any, output: Any) -> None:
        self.paths.pop()
        if not is_block or self.block is None:
            return
        trains = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(output))
        for place, site in enumerate(self.sites[self.block_start :], self.block_start):
            site.in_blocks, site.last = trains, trains and place >= self.last_save
        if trains:  # otherwise there is nothing to checkpoint
            self.blocks += 1
            self.block_inputs |= self.entered - self.state
        self.block = None

    def _save(self, tensor: Tensor) -> Tensor:
        self.last_save = len(self.sites)
        if tensor.untyped_storage() not in self.state:
            self.saved.setdefault(tensor.untyped_storage(), self.block)
        return tensor

    def _site(self) -> Site:
        if self.backward:
            node = torch._C._current_autograd_node()
            return self.site_of_node.get(-1 if node is None else node._sequence_nr(), Site("", False))
        self.sites.append(Site(self.paths[-1], self.block is not None))
        self.site_of_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, self.sites[-1])
        return self.sites[-1]

    def launch(self, cost: KernelCost) -> None:
        self.launches.append(Kernel(cost, self._site(), self.backward))

    def ran(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        site = self._site()
        if site.casts_weight or not runs_kernel(func):
            return
        cost = cost_of(func, args, kwargs, result)
        inputs = tensors_in(args)
        if not self.backward and self.block is None and not self.blocks:
            self.early |= storages_in(inputs) & self.trained
        if func is torch.ops.aten._to_copy.default and self.precision == "autocast" and result.dtype == HALF:
            weight = args[0].untyped_storage()
            if weight in self.trained and not self.backward:
                site.casts_weight = True
                self.state.add(result.untyped_storage())
                self.cast |= set() if site.in_blocks else {weight}
                return
        if cost.sides and self.precision != "fp32" and inputs[0].dtype == torch.float32:
            cost = cost._replace(kind="vector", sides=())  # no tensor cores
        if not cost.known:
            self.gap("no formula", func.name().removeprefix("aten::"), site.path)
        if cost.name == "experts" and not self.backward:
            self.gap("equal shares", "grouped_mm")
        self.launches.append(Kernel(cost, site, self.backward))

    def gap(self, kind: GapKind, what: str, path: str | None = None) -> None:
        place = self.place(path) + (_line(traceback.extract_stack()) if kind == "branch" else "")
        self.gaps[Gap(kind, what, place)] = None

    def place(self, path: str | None = None) -> str:
        """A module's path, with a star for each number: its copies are alike."""
        return _starred(self.paths[-1] if path is None else path) or "the top module"

    def refusal(self, error: Exception, when: str) -> InputError:
        first_line = str(error).strip().partition("\n")[0][:300].rstrip(".")
        cause = first_line if isinstance(error, InputError) else f"{type(error).__name__}{when}: {first_line}"
        return InputError(f"trace: in {self.place()}{_line(traceback.extract_tb(error.__traceback__))}: {cause}.")


@functools.lru_cache(maxsize=4096)
def _starred(path: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


def _line(stack: traceback.StackSummary) -> str:
    """The last line of the module's own code."""
    ours = [place for place, frame in enumerate(stack) if frame.filename == str(Path(__file__).with_name("runs.py"))]
    own = [frame for frame in stack[ours[-1] if ours else 0 :] if not frame.filename.startswith(_LIBRARIES)]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def _loss(output: Any) -> Tensor:
    """What the output calls its loss, or else its scalars, or else the sum of all of it."""
    named = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    held = vars(output) if dataclasses.is_dataclass(output) and not isinstance(output, dict) else output
    tensors = [leaf for leaf in tree_leaves(held if named is None else named) if isinstance(leaf, Tensor)]
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    if not tensors:
        raise InputError("no output depends on a weight that trains. Return the loss, or tensors with gradients")
    scalars = [tensor for tensor in tensors if tensor.dim() == 0]
    return functools.reduce(torch.add, scalars or [tensor.real.sum() for tensor in tensors])
