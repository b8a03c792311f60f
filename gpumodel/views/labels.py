"""What the explorer's controls call each setting and its values. A setting that is not named here gets plain words."""

from __future__ import annotations

import re
from typing import Any

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.inputs.as_numbers import shape_of
from gpumodel.inputs.model import Model
from gpumodel.inputs.strategies import STRATEGIES
from gpumodel.reports.naming import keyword
from gpumodel.reports.words import count
from gpumodel.views.scenario_file import DEFAULTS

GROUPS = {  # the first is always in view, and the others are folded
    "Basics": {
        "model": "Model",
        "gpu": "GPU",
        "gpus_per_node": "GPUs per machine",
        "nodes": "Identical machines",
        "machines": "Mix of cards",
        "balance": "Shares of work",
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
        "master_weights": "Master weights",
        "optimizer": "Optimizer",
        "attention": "Attention",
        "kernels": "Kernels",
        "loss": "Loss kernel",
        "offload": "Offload to CPU",
        "framework": "Framework",
    },
    "Fine-tuning and data": {
        "lora_rank": "LoRA rank",
        "lora_targets": "LoRA targets",
        "train_embeddings": "Also train",
        "base_bits": "Frozen weights, bits",
        "objective": "Objective",
        "mean_seq_len": "Mean length",
        "target_len": "T5 target length",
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
        "local_steps": "Local steps",
        "compression": "Compression",
        "powersgd_rank": "PowerSGD rank",
    },
}
if _others := [name for name in DEFAULTS if all(name not in group for group in GROUPS.values())]:
    GROUPS["Other settings"] = {name: name.replace("_", " ").capitalize() for name in _others}
LABELS = {name: label for group in GROUPS.values() for name, label in group.items()}

SIZES = ("125M", "350M", "1B", "3B", "7B", "13B", "30B", "70B")
_WORDS: dict[str, dict[Any, str]] = {
    "model": {size: f"any {size} model" for size in SIZES},
    "host": {
        None: "unknown",
        "desktop": "desktop, x8/x8",
        "risers": "mining risers, x1",
        "direct": "server, x16 to each",
        "switched": "server, PCIe switches",
        "patched": "server, P2P patch",
        "nvswitch": "NVSwitch node",
    },
    "strategy": {name: strategy.label for name, strategy in STRATEGIES.items()},
    "finetune": {"full": "all weights", "lora": "LoRA", "qlora": "QLoRA"},
    "sync": {"step": "each step", "micro_batch": "each micro-batch"},
    "pipeline": {"1f1b": "together (1F1B)", "sequential": "one card at a time"},
    "machines": {None: "e.g. 2x3090; 4x4090"},
    "balance": {"speed": "by speed"},
    "bus_gb_s": {None: "unknown"},
    "mean_seq_len": {None: "packed"},
    "power_limit_w": {None: "none"},
    "loader_samples_per_s": {None: "no limit"},
}
_HINTS = {
    "model": "What is trained. For another, open 'Your own model'",
    "nodes": "How many machines there are, all alike",
    "machines": "Unlike cards, in place of the GPU: put ; between machines, and + between the cards in one",
    "bus_gb_s": "How fast the cards exchange data: the all-reduce bus bandwidth, measured on this many machines",
    "strategy": "How the GPUs share the model: DDP keeps a whole copy on each, and the others split more and more",
    "checkpointing": "Saves memory by computing activations twice",
}


def hint_of(name: str) -> str:
    return f"{_HINTS.get(name, SETTINGS[name].help)} ({name})"


def label_of(name: str, value: Any) -> str:
    """A setting's value as its control shows it."""
    if isinstance(value, Model):
        return f"{value.name or name} (yours, {count(shape_of(value).params)})"
    if not isinstance(value, str | int | float | None):
        return f"{getattr(value, 'name', value) or name} (yours)"
    if value in _WORDS.get(name, {}):
        return _WORDS[name][value]
    if value is None or isinstance(value, bool):
        return {None: "default", True: "yes", False: "no"}[value]
    return value if isinstance(value, str) else f"{value:,.10g}"


def labelled(name: str, value: Any = None) -> str:
    """The explorer's naming: 'Bus speed', or 'Bus speed: 15 GB/s'."""
    if name not in LABELS:
        return keyword(name, value)
    label, _, unit = LABELS[name].partition(", ")
    return label if value is None else f"{label}: {label_of(name, value)} {unit}".rstrip()


_CODE_WORDS = re.compile(r"'[^']*'|`[^`]*`|\b(\w+)(?:=([\w-]+))?")  # what is quoted is the user's own


def relabelled(message: str) -> str:
    """A refusal of a setting, in the controls' words. One about a file keeps the file's own."""
    subject = re.split("[:, ]", message)[0]

    def reworded(match: re.Match[str]) -> str:
        word, value = match[1] or "", match[2]
        if word in LABELS and (value or "_" in word or word in ("tp", "pp") or match.start() == 0):
            return labelled(word, value)
        return _WORDS.get(subject, {}).get(match[0], match[0])

    return _CODE_WORDS.sub(reworded, message) if subject in LABELS else message
