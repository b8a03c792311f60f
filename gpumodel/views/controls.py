"""A control for every setting of a cluster and of training, with labels in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import ipywidgets
import traitlets

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.cluster import FABRIC_PEERS, link_name
from gpumodel.core.hardware.gpu import GPU, listed_gpus
from gpumodel.core.settings import settings_of
from gpumodel.core.workload.model import presets
from gpumodel.readers.models import read_model
from gpumodel.readers.rig_file import single
from gpumodel.readers.scenario_file import DEFAULTS, gpu_setting, model_setting

GROUPS = {  # the first is always in view, and the others are folded
    "Basics": {
        "model": "Model",
        "gpu": "GPU",
        "gpus_per_node": "GPUs per machine",
        "nodes": "Machines",
        "host": "Kind of machine",
        "bus_gb_s": "Bus speed, GB/s",
        "strategy": "Strategy",
        "micro_batch": "Micro-batch",
        "seq_len": "Sequence length",
        "grad_accum": "Accumulation",
        "checkpointing": "Checkpointing",
        "finetune": "What trains",
    },
    "Links and power": {
        "inter_gbps_per_node": "Network, Gbit/s",
        "rdma": "RDMA network",
        "intra_link": "Link in a machine",
        "p2p": "PCIe peer-to-peer",
        "sockets": "CPU sockets",
        "gpus_per_uplink": "GPUs per uplink",
        "power_limit_w": "Power limit, W",
    },
    "Precision and software": {
        "precision": "Precision",
        "optimizer": "Optimizer",
        "attention": "Attention",
        "kernels": "Kernels",
        "lora_rank": "LoRA rank",
        "offload": "Offload to CPU",
        "framework": "Framework",
        "loader_samples_per_s": "Loader, samples/s",
    },
    "Parallelism": {
        "tp": "Tensor parallel",
        "pp": "Pipeline stages",
        "pipeline": "Pipeline order",
        "sync": "Sync gradients",
        "grad_bits": "Gradient bits",
        "overlap": "Overlap",
        "reshard": "Reshard weights",
    },
}
LABELS = {name: label for group in GROUPS.values() for name, label in group.items()}


def _doubling(first: int, last: int) -> list[int]:
    return [first * 2**power for power in range((last // first).bit_length())]


_SLIDERS: dict[str, list[float]] = {
    "gpus_per_node": [*range(1, 9), 10, 12, 16],
    "nodes": [1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128],
    "bus_gb_s": [0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 50, 100, 200, 400],
    "micro_batch": [*range(1, 9), 12, 16, 24, 32, 48, *_doubling(64, 1024)],
    "seq_len": [*_doubling(128, 131_072)],
    "grad_accum": [*_doubling(1, 512)],
    "inter_gbps_per_node": [1, 2.5, 10, 25, 40, 50, *_doubling(100, 3200)],
    "power_limit_w": [*range(100, 701, 50)],
    "lora_rank": [*_doubling(4, 256)],
    "loader_samples_per_s": [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000],
    "tp": [1, 2, 4, 8, 16],
    "pp": [1, 2, 3, 4, 6, 8, 16],
}
_UNSTATED_AT = {"seq_len": 2047, "inter_gbps_per_node": 9, "power_limit_w": math.inf, "loader_samples_per_s": math.inf}
"""Where on its slider 'not stated' sits, if not first: beside the value that it usually means."""
_LISTS: dict[str, list[Any]] = {
    "intra_link": [*(f"pcie{gen}x{lanes}" for gen in (3, 4, 5) for lanes in (1, 4, 8, 16)), *FABRIC_PEERS],
    "sockets": [1, 2, 4],
    "gpus_per_uplink": [1, 2, 4, 8],
}
_SIZES = ("125M", "350M", "1B", "3B", "7B", "13B", "30B", "70B")
_WORDS: dict[str, dict[Any, str]] = {
    "model": {size: f"any {size} model" for size in _SIZES},
    "host": {
        None: "unknown",
        "desktop": "desktop, x8/x8",
        "risers": "mining risers, x1",
        "direct": "server, x16 to each",
        "switched": "server, PCIe switches",
        "patched": "server, P2P patch",
        "nvswitch": "NVSwitch node",
    },
    "strategy": {
        "single": "one copy",
        "ddp": "DDP: a copy on each",
        "zero1": "ZeRO-1",
        "zero2": "ZeRO-2",
        "fsdp": "FSDP: split over all",
        "hsdp": "HSDP: split in each node",
    },
    "finetune": {"full": "all weights", "lora": "LoRA adapters", "qlora": "QLoRA, 4-bit base"},
    "sync": {"step": "each step", "micro_batch": "each micro-batch"},
    "pipeline": {"1f1b": "together (1F1B)", "sequential": "one card at a time"},
    "bus_gb_s": {None: "unknown"},
    "power_limit_w": {None: "none"},
    "loader_samples_per_s": {None: "no limit"},
}
_HINTS = {
    "model": "What is trained. For another, open 'Your own model'",
    "bus_gb_s": "How fast the cards exchange data: nccl-tests' all-reduce bus bandwidth, measured on this cluster",
    "strategy": "How the GPUs share the model: DDP keeps a whole copy on each, and the others split more and more",
    "checkpointing": "Saves memory by computing activations twice",
}


def checked(name: str, value: Any) -> Any:
    """A setting's value as its control holds it."""
    if value is None:
        if name not in DEFAULTS:
            raise InputError(f"{name}: missing. Name one.")
        return DEFAULTS[name]
    if name == "model":
        return model_setting(_one_point(read_model(value)))
    if name == "gpu":
        return gpu_setting(_one_point(GPU.named(value)))
    return link_name(value) if name == "intra_link" else SETTINGS[name].check(name, single(name, value))


def _one_point(record: Any) -> Any:
    for name in settings_of(record.__class__):
        single(name, getattr(record, name))
    return record


def label_of(name: str, value: Any) -> str:
    """A setting's value in plain words."""
    if value in _WORDS.get(name, {}):
        return _WORDS[name][value]
    if value is None or isinstance(value, bool):
        return {None: "default", True: "yes", False: "no"}[value]
    if isinstance(value, int | float):
        return f"{value:,.10g}"
    return value if isinstance(value, str) else f"{value.name or name} (yours)"


class _Control(traitlets.HasTraits):
    """Makes a selector take any value of its setting, listed or not, with None for 'not stated'."""

    options: Any
    index: Any
    label: Any

    def __init__(self, name: str, values: Iterable[Any]) -> None:
        self.name = name
        options = self._in_order([(label_of(name, value), value) for value in values])
        hint = f"{_HINTS.get(name, SETTINGS[name].help)} ({name})"
        super().__init__(options=options, description=LABELS[name], tooltip=hint)

    @traitlets.validate("value")
    def _validate_value(self, proposal: Any) -> Any:
        value = checked(self.name, proposal.value)
        if all(value != listed for _, listed in self.options):
            self._offer(value)
        return value

    def _offer(self, value: Any) -> None:
        label = label_of(self.name, value)
        options = [*(option for option in self.options if option[0] != label), (label, value)]
        self._initializing_traits_ = True  # or the selector would jump to its first option
        self.options = self._in_order(options)
        self._initializing_traits_ = False

    def _in_order(self, options: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        if SETTINGS[self.name].kind not in (int, float):
            return options
        return sorted(options, key=lambda option: option[1] or _UNSTATED_AT.get(self.name, 0))

    @traitlets.observe("value")
    def _propagate_value(self, change: Any) -> None:
        self.index = [value for _, value in self.options].index(change.new)
        self.label = self.options[self.index][0]


class _Slider(_Control, ipywidgets.SelectionSlider):
    pass


class _List(_Control, ipywidgets.Dropdown):
    pass


def control(name: str) -> ipywidgets.ValueWidget:
    """A slider or a list, at the setting's default."""
    if name == "model":
        return _List(name, [*presets(), *_SIZES])
    if name == "gpu":
        return _List(name, [gpu.name for gpu in listed_gpus()])
    unstated = [None] if DEFAULTS[name] is None else []
    values = _SLIDERS.get(name) or _LISTS.get(name) or SETTINGS[name].choices or (True, False)
    made = (_Slider if name in _SLIDERS else _List)(name, [*unstated, *values])
    made.value = DEFAULTS[name]
    return made
