"""What one file says of a job, and how such facts come to settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpumodel.core.adapters import target_names
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import USUAL_NODE, Cluster
from gpumodel.inputs.settings import Setting, settings_of
from gpumodel.inputs.strategies import STRATEGIES
from gpumodel.inputs.training import Training

Facts = dict[str, Any]

LAUNCHER, TRAINER, LOG = 1, 2, 4  # ranks, as in data/tools.toml. A log shows what ran, so it is above any config
_SETTINGS = {"model": Setting(str, ""), **settings_of(Cluster), **settings_of(Training)}
_FACTS = {  # what tools say, and no single setting does
    "compute": Setting(str, "What matmuls run in; pure is bf16 throughout", ("off", "bf16", "fp16", "fp8", "pure")),
    "or_fp16": Setting(bool, "A card without bf16 gets fp16"),
    "tf32": Setting(bool, "fp32 matmuls may use tensor cores"),
    "weights": Setting(int, "Bits of a weight that trains"),
    "bits": Setting(int, "Bits of a quantised base"),
    "embedding": Setting(bool, "It trains beside the adapters"),
    "head": Setting(bool, "It trains beside the adapters"),
    "offload_optimizer": Setting(bool, "Its state lives in the host's memory"),
    "offload_params": Setting(bool, "They live in the host's memory"),
    "packed": Setting(bool, "Every row is seq_len long, by packing or padding"),
    "gpus": Setting(int, "In all nodes"),
    "samples_per_replica": Setting(int, "In one optimizer step"),
    "samples_per_step": Setting(int, "Of all replicas"),
    "tokens_per_step": Setting(float, "Of all replicas", most=1e12),
}
_MADE_OF = {  # a setting is stated if one of these facts is
    "precision": ("compute", "weights"),
    "grad_accum": ("samples_per_replica", "samples_per_step", "tokens_per_step"),
    "finetune": ("bits",),
    "base_bits": ("bits",),
    "train_embeddings": ("embedding", "head"),
    "offload": ("offload_optimizer", "offload_params"),
    "gpus_per_node": ("gpus", "samples_per_step"),
}
_OF_ADAPTERS = ("lora_rank", "lora_targets", "train_embeddings", "base_bits")


@dataclasses.dataclass
class File:
    """One config or log."""

    name: str
    label: str  # what kind of file it is
    rank: int  # where files disagree, the higher one wins
    tool: str = ""  # its table in data/tools.toml; a log has none
    folder: Path | None = None  # where it lies, if it was read from the disk
    stated: Facts = dataclasses.field(default_factory=dict)
    defaults: Facts = dataclasses.field(default_factory=dict)
    ignored: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys that are not modelled, and their values
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # keys that name other files, and those files
    measured: dict[str, float] = dataclasses.field(default_factory=dict)
    steady: bool = False  # its step time is that of single steps, and not the mean of a whole run


def checked(name: str, value: Any, key: str) -> Any:
    """A fact's value in its standard form. `key` is what the user's file calls it."""
    if name == "lora_targets":
        return target_names(value)
    if isinstance(value, list | dict | set | bytes):
        raise InputError(f"{key}: {shown(value)} is not allowed. Give a single value.")
    return str(value) if name == "model" else (_SETTINGS | _FACTS)[name].check(key, value)


def parse_facts(text: str) -> Facts:
    """From 'name=value name=value'."""
    return {name: checked(name, value, name) for name, _, value in (pair.partition("=") for pair in text.split())}


def is_stated(name: str, stated: Mapping[str, Any]) -> bool:
    return any(fact in stated for fact in (name, *_MADE_OF.get(name, ())))


def settings_from(facts: Facts) -> dict[str, Any]:
    settings = facts | _size(facts)
    if "compute" in facts:
        settings["precision"] = _precision(facts)
    if facts.get("bits") == 8:
        settings["base_bits"] = 8
    elif facts.get("bits") == 4 and facts.get("finetune") == "lora":
        settings["finetune"] = "qlora"
    for name, pair in (
        ("train_embeddings", {"embedding": "embedding", "head": "head"}),
        ("offload", {"offload_optimizer": "optimizer", "offload_params": "params"}),
    ):
        if chosen := [value for fact, value in pair.items() if facts.get(fact)]:
            settings[name] = chosen[0] if len(chosen) == 1 else "both"
    unused = [*_OF_ADAPTERS] if settings.get("finetune") == "full" else []
    unused += ["loss"] if settings.get("loss") == settings.get("kernels") else []
    return {name: settings[name] for name in _SETTINGS if name in settings and name not in unused}


def _size(facts: Facts) -> dict[str, int]:
    """From a count of all GPUs."""
    gpus = facts.get("gpus")
    if gpus is None or "gpus_per_node" in facts:
        return {}
    nodes = facts.get("nodes", gpus // USUAL_NODE if gpus % USUAL_NODE == 0 else 1)
    if gpus % nodes:
        raise InputError(f"{gpus} processes do not divide among {nodes} machines. Correct one of the two.")
    return {"gpus_per_node": gpus // nodes, "nodes": nodes}


def _precision(facts: Facts) -> str:
    """FSDP and DeepSpeed keep an fp32 copy of weights that were loaded in 16 bits, and adapters are fp32."""
    compute, adapters = facts["compute"], facts.get("finetune", "full") != "full"
    copied = facts.get("framework") == "deepspeed" or STRATEGIES[facts.get("strategy", "ddp")].shards_weights
    half = facts.get("weights") == 16 and not adapters
    if compute == "pure" or (half and compute == "off") or (half and compute == "bf16" and not copied):
        return "bf16"
    if compute == "off":
        return "bf16-mixed" if adapters else "tf32" if facts.get("tf32") else "fp32"
    return "fp8" if compute == "fp8" else f"{compute}-mixed"
