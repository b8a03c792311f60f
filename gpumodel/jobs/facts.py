"""What one file says of a job, and how such facts come to settings."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import USUAL_NODE, Cluster
from gpumodel.inputs.frameworks import STRATEGIES
from gpumodel.inputs.settings import Setting, name_and_value, settings_of
from gpumodel.inputs.training import Training, target_names

Facts = dict[str, Any]

LAUNCHER, TRAINER, LOG = 1, 2, 4  # ranks, as in data/tools.toml. A log shows what ran, so it is above any config
SETTINGS = {"model": Setting(str, ""), **settings_of(Cluster), **settings_of(Training)}
_FACTS = {  # what tools say, and no single setting does
    "compute": Setting(str, "What matmuls run in; pure is bf16 throughout", ("off", "bf16", "fp16", "fp8", "pure")),
    "or_fp16": Setting(bool, "A card without bf16 gets fp16"),
    "tf32": Setting(bool, "fp32 matmuls may use tensor cores"),
    "weights": Setting(int, "Bits of a weight that trains"),
    "bits": Setting(int, "Bits of a quantised base"),
    "stored_bits": Setting(int, "Bits of a weight in a checkpoint that is already quantised"),
    "dequantised": Setting(bool, "Such a checkpoint is loaded in 16 bits"),
    "whole_language_model": Setting(bool, "The weights that are named to train are all of the language model's"),
    "layers_fused": Setting(bool, "Norms or activations run as fused kernels, whatever the loss does"),
    "narrow_heads": Setting(bool, "Every layer runs FlashAttention-2 or 3, which take heads of up to 256"),
    "cut_loss": Setting(bool, "The plugin for cut cross-entropy is loaded"),
    "offloads_checkpoints": Setting(bool, "What checkpointing keeps lives in the host's memory"),
    "fsdp_version": Setting(int, "FSDP1 or FSDP2"),
    "shards": Setting(int, "GPUs that share one copy of the weights"),
    "copies": Setting(int, "Groups of such GPUs"),
    "ring": Setting(int, "GPUs that split each sample by ring attention"),
    "ulysses": Setting(int, "GPUs that split each sample by Ulysses"),
    "visible": Setting(int, "GPUs that the processes can see"),
    "embedding": Setting(bool, "It trains beside the adapters"),
    "head": Setting(bool, "It trains beside the adapters"),
    "offload_optimizer": Setting(bool, "Its state lives in the host's memory"),
    "offload_params": Setting(bool, "They live in the host's memory"),
    "packed": Setting(bool, "Every row is seq_len long, by packing or padding"),
    "gpus": Setting(int, "In all nodes"),
    "samples_per_replica": Setting(int, "In one optimizer step"),
    "samples_per_step": Setting(int, "Of all replicas"),
    "counts_every_gpu": Setting(bool, "Those samples are divided by all GPUs, even by ones that share a micro-batch"),
    "tokens_per_step": Setting(float, "Of all replicas", most=1e12),
}
_MADE_OF = {  # a setting is stated if one of these facts is
    "precision": ("compute", "weights"),
    "grad_accum": ("samples_per_replica", "samples_per_step", "tokens_per_step"),
    "finetune": ("bits",),
    "base_bits": ("bits", "stored_bits"),
    "kernels": ("layers_fused",),
    "cp": ("ring", "ulysses"),
    "cp_kind": ("ring", "ulysses"),
    "loss": ("cut_loss",),
    "checkpointing": ("offloads_checkpoints",),
    "train_embeddings": ("embedding", "head"),
    "offload": ("offload_optimizer", "offload_params"),
    "gpus_per_node": ("gpus", "samples_per_step", "shards"),
}
ADAPTER_SETTINGS = (  # they follow `finetune`, and mean nothing when every weight is trained
    "lora_rank",
    "lora_targets",
    "train_embeddings",
    "base_bits",
    "upcast",
    "lora_on_experts",
    "quantize_experts",
)
_OTHER_NAMES = {  # of optimizers with the same state and a like step, and of modules in the same place
    "optimizer": {
        r"(optimi|adopt|stable|schedule_free)_adamw|adamc|adamw_(anyprecision|torch_npu_fused)|fused_?adam": "adamw",
        r"ao_adamw_(8bit|fp8)": "adamw8bit",
    },
    "lora_targets": {
        r".*\bin_proj": "qkv",
        r".*shared_expert_gate": "other",
        r"mlp_up": "up",
        r"mlp_down": "down",
    },
}


class Unmodelled(NamedTuple):
    """A key that changes what trains or is computed, in a way that no setting describes."""

    file: str
    key: str
    value: Any
    reason: str  # of [reasons] in data/tools.toml


@dataclasses.dataclass
class JobFile:
    """One config or log."""

    name: str
    label: str  # what kind of file it is
    rank: int  # where files disagree, the higher one wins
    tool: str = ""  # its table in data/tools.toml; a log has none
    style: str = "yaml"  # or json, or flags
    document: dict[str, Any] = dataclasses.field(default_factory=dict)  # as it was written
    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # the same, by each key's dotted path
    folder: Path | None = None  # where it lies, if it was read from the disk
    stated: Facts = dataclasses.field(default_factory=dict)
    defaults: Facts = dataclasses.field(default_factory=dict)
    ignored: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys that matter little or are not known
    unmodelled: list[Unmodelled] = dataclasses.field(default_factory=list)
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # keys that name other files, and those files
    measured: dict[str, float] = dataclasses.field(default_factory=dict)
    steady: bool = False  # its step time is that of single steps, and not the mean of a whole run


def checked(name: str, value: Any, key: str) -> Any:
    """A fact's value in its standard form. `key` is what the user's file calls it."""
    if name == "lora_targets":
        return target_names([_usual_name(name, module) for module in _modules(value)])
    if isinstance(value, list | dict | set | bytes):
        raise InputError(f"{key}: {shown(value)} is not allowed. Give a single value.")
    if name == "model":
        return str(value)
    return (SETTINGS.get(name) or _FACTS[name]).check(key, _usual_name(name, value) if name == "optimizer" else value)


def _usual_name(name: str, value: Any) -> Any:
    rows = _OTHER_NAMES[name].items()
    return next((usual for pattern, usual in rows if re.fullmatch(pattern, str(value).lower()[:200])), value)


def _modules(targets: Any) -> list[Any]:
    """peft takes a list of names, or one regular expression. That is read for the projections it names, and not run."""
    if isinstance(targets, list) and len(targets) != 1:
        return targets
    text = str(targets[0] if isinstance(targets, list) else targets)
    if not re.search(r"[(*\\]|\[\d", text):
        return re.findall(r"[^\s,;+|\[\]'\"]+", text)
    if re.search(r"\d", text.replace("0-9", "")):
        raise InputError(f"lora_targets: {shown(text)} picks layers by their numbers.")
    return re.findall(r"\b(?:in_proj_[a-z]+|(?:qkv|gate_up|q|k|v|o|out|gate|up|down)(?=\b|_proj))", text)


@functools.cache
def parse_facts(text: str) -> Mapping[str, Any]:
    """From 'name=value name=value'."""
    return {name: checked(name, value, name) for name, value in map(name_and_value, text.split())}


def facts_of(setting: str) -> tuple[str, ...]:
    """The facts that state this setting."""
    return setting, *_MADE_OF.get(setting, ())


def is_stated(name: str, stated: Mapping[str, Any]) -> bool:
    return any(fact in stated for fact in facts_of(name))


def settings_from(facts: Facts) -> dict[str, Any]:
    settings = facts | _size(facts)
    if "compute" in facts:
        settings["precision"] = _precision(facts)
    bits = facts.get("stored_bits") or facts.get("bits")
    if bits == 8 or facts.get("stored_bits") == 4:  # a checkpoint's bits hold whatever finetune says
        settings["base_bits"] = bits
    if bits == 4 and facts.get("finetune") == "lora":
        settings["finetune"] = "qlora"
    for kind in ("ring", "ulysses"):
        if facts.get(kind, 1) > 1:
            settings |= {"cp": facts[kind], "cp_kind": kind}
    if facts.get("copies", 1) > 1 and facts.get("strategy") == "fsdp":
        settings["strategy"] = "hsdp"
    for name, pair in (
        ("train_embeddings", {"embedding": "embedding", "head": "head"}),
        ("offload", {"offload_optimizer": "optimizer", "offload_params": "params"}),
    ):
        if chosen := [value for fact, value in pair.items() if facts.get(fact)]:
            settings[name] = chosen[0] if len(chosen) == 1 else "both"
    unused = [*ADAPTER_SETTINGS] if settings.get("finetune") == "full" else []
    unused += ["loss"] if settings.get("loss") == settings.get("kernels") else []
    return {name: settings[name] for name in SETTINGS if name in settings and name not in unused}


def gpus_per_sample(facts: Facts) -> int:
    """The GPUs that share a micro-batch."""
    return int(facts.get("tp", 1) * max(facts.get(name, 1) for name in ("cp", "ring", "ulysses")))


def _size(facts: Facts) -> dict[str, int]:
    """From a count of all GPUs, or from the sizes of the groups. HSDP keeps one copy of the weights in each node."""
    gpus = facts.get("gpus")
    if facts.get("shards", 1) > 1 and "gpus_per_node" not in facts and (gpus is None or "copies" in facts):
        group = facts["shards"] * gpus_per_sample(facts) * facts.get("ep", 1)
        if facts.get("copies", 1) > 1:
            return {"gpus_per_node": group, "nodes": facts["copies"]}
        gpus = group
    if gpus is None or "gpus_per_node" in facts:
        return {}
    nodes = facts.get("nodes", gpus // USUAL_NODE if gpus % USUAL_NODE == 0 else 1)
    if gpus % nodes:
        raise InputError(f"{gpus} processes do not divide among {nodes} nodes. Correct one of the two.")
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
