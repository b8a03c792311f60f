"""Which of a layer's linear maps LoRA adapts, and how large that makes the adapters."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any, NamedTuple

from gpumodel.core.arrays import Array
from gpumodel.core.shape import Shape
from gpumodel.errors import InputError, shown

MAPS = ("q", "k", "v", "o", "gate", "up", "down")
_GROUPS = {  # other names, in transformers' models and in the tools' configs
    **dict.fromkeys(("all", "alllinear", "linear"), MAPS),
    **dict.fromkeys(("attention", "attn", "selfattn"), MAPS[:4]),
    **dict.fromkeys(("mlp", "ffn"), MAPS[4:]),
    **dict.fromkeys(("qkv", "cattn", "querykeyvalue", "wqkv"), MAPS[:3]),
    **dict.fromkeys(("fc1", "cfc", "densehto4h", "w3", "wi"), ("up",)),
    **dict.fromkeys(("fc2", "dense4htoh", "w2"), ("down",)),
    **dict.fromkeys(("out", "output", "dense"), ("o",)),
    "query": ("q",),
    "key": ("k",),
    "value": ("v",),
    "w1": ("gate",),
    "gateup": ("gate", "up"),
    **{name: (name,) for name in MAPS},
}


def target_names(given: Any) -> str:
    """The standard form of lora_targets: 'q_proj, v_proj', or a list of those two, is 'q+v'."""
    words = given if isinstance(given, list | tuple | set) else re.findall(r"[^\s,;+|\[\]'\"]+", str(given))
    found: set[str] = set()
    for word in words or [""]:
        key = re.sub(r"[\W_]|proj$", "", str(word).lower().rpartition(".")[2])
        if key not in _GROUPS:
            raise InputError(f"lora_targets: {shown(word)} is not known. Use all, attention, mlp or {'+'.join(MAPS)}.")
        found.update(_GROUPS[key])
    return "all" if len(found) == len(MAPS) else "+".join(name for name in MAPS if name in found)


@dataclasses.dataclass(frozen=True)
class Targets:
    """Whether each map has an adapter."""

    q: Array = 1
    k: Array = 1
    v: Array = 1
    o: Array = 1
    gate: Array = 1
    up: Array = 1
    down: Array = 1


@functools.cache
def targets_of(names: str) -> Targets:
    return Targets(*(int(names == "all" or name in names.split("+")) for name in MAPS))


class Maps(NamedTuple):
    """Some of one layer's linear maps: how many, and the sums of their widths."""

    count: Array
    inputs: Array
    outputs: Array


def linear_maps(shape: Shape, experts: Array, targets: Targets = Targets()) -> Maps:
    """Those of `targets`, in a layer with so many experts."""
    q, kv, o = (shape.attentions * chosen for chosen in (targets.q, targets.k + targets.v, targets.o))
    up, down = experts * (targets.up + shape.gated * targets.gate), experts * targets.down
    return Maps(
        count=q + kv + o + up + down,
        inputs=(q + kv + up) * shape.hidden + o * shape.width + down * shape.ffn,
        outputs=q * shape.width + kv * shape.kv_width + (o + down) * shape.hidden + up * shape.ffn,
    )


def adapter_params(shape: Shape, rank: Array, targets: Targets = Targets()) -> Array:
    """An adapter has rank x (inputs + outputs) weights."""
    maps = linear_maps(shape, shape.experts, targets)
    return rank * shape.layers * (maps.inputs + maps.outputs)
