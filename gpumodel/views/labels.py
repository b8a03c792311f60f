"""What the explorer's controls call each setting and its values. A setting that is not named here gets plain words."""

from __future__ import annotations

from typing import Any

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.frameworks import STRATEGIES
from gpumodel.inputs.hosts import measured_hosts
from gpumodel.inputs.model import Model
from gpumodel.reports.notes import keyword
from gpumodel.reports.words import count
from gpumodel.views.scenario_file import DEFAULTS

MAIN = {  # always in view
    "model": "Model",
    "gpus_per_node": "GPUs per node",
    "gpu": "GPU",
    "host": "Machine",
    "strategy": "Strategy",
    "micro_batch": "Micro-batch",
    "seq_len": "Sequence length",
}
GROUPS = {  # under "More settings"
    "Training": {
        "grad_accum": "Accumulation",
        "checkpointing": "Checkpointing",
        "finetune": "Fine-tuning",
    },
    "Nodes and network": {
        "nodes": "Nodes",
        "inter_gbps_per_node": "Network, Gbit/s",
        "rdma": "RDMA",
        "machines": "Mixed GPUs",
        "balance": "Load balancing",
    },
    "Inside the machine": {
        "bus_gb_s": "Bus bandwidth, GB/s",
        "cpu": "CPU",
        "p2p": "PCIe peer-to-peer",
        "intra_link": "Link between GPUs",
        "sockets": "CPU sockets",
        "numa_nodes": "NUMA nodes",
        "gpus_per_uplink": "GPUs per uplink",
        "power_limit_w": "Power limit, W",
    },
    "Precision and software": {
        "precision": "Precision",
        "master_weights": "Master weights",
        "optimizer": "Optimizer",
        "attention": "Attention",
        "linear_attention": "Linear attention",
        "kernels": "Kernels",
        "loss": "Loss kernel",
        "experts_kernel": "Experts kernel",
        "offload": "Offload to CPU",
        "framework": "Framework",
    },
    "Adapters and data": {
        "lora_rank": "LoRA rank",
        "lora_targets": "LoRA targets",
        "train_embeddings": "Also train",
        "base_bits": "Frozen weights, bits",
        "upcast": "Frozen weights in fp32",
        "lora_on_experts": "LoRA on experts",
        "quantize_experts": "Quantise experts",
        "objective": "Objective",
        "mean_seq_len": "Mean length",
        "target_len": "T5 target length",
        "loader_samples_per_s": "Data loader, samples/s",
    },
    "Parallelism": {
        "tp": "Tensor parallel",
        "pp": "Pipeline stages",
        "pipeline": "Pipeline schedule",
        "virtual_stages": "Virtual stages",
        "cp": "Context parallel",
        "cp_kind": "Context parallel by",
        "linear_cp": "Linear attention sends",
        "ep": "Expert parallel",
        "sync": "Sync gradients",
        "grad_bits": "Gradient bits",
        "overlap": "Overlap",
        "reshard": "Reshard weights",
        "local_steps": "Local steps",
        "compression": "Compression",
        "powersgd_rank": "PowerSGD rank",
    },
}
if _others := [name for name in DEFAULTS if all(name not in group for group in (MAIN, *GROUPS.values()))]:
    GROUPS["Other settings"] = {name: name.replace("_", " ").capitalize() for name in _others}
LABELS = {name: label for group in (MAIN, *GROUPS.values()) for name, label in group.items()}


def _host_labels() -> dict[str, str]:
    """Machines that are described alike go by their names too."""
    hosts = measured_hosts()
    labels = [host.label for host in hosts]
    return {host.name: host.label + f" ({host.name})" * (labels.count(host.label) > 1) for host in hosts}


SIZES = ("125M", "350M", "1B", "3B", "7B", "13B", "30B", "70B")
_WORDS: dict[str, dict[Any, str]] = {
    "model": {size: f"any {size} model" for size in SIZES},
    "host": {
        None: "Not known",
        "desktop": "Desktop, x8/x8",
        "risers": "Mining risers, x1",
        "direct": "Server, x16 to each card",
        "switched": "Server with PCIe switches",
        "patched": "Server with the P2P patch",
        "nvswitch": "NVSwitch node",
        **_host_labels(),
    },
    "strategy": {name: strategy.label for name, strategy in STRATEGIES.items()},
    "finetune": {"full": "all weights", "lora": "LoRA", "qlora": "QLoRA"},
    "sync": {"step": "each step", "micro_batch": "each micro-batch"},
    "pipeline": {"1f1b": "together (1F1B)", "sequential": "one card at a time"},
    "machines": {None: "such as 2x3090; 4x4090"},
    "cpu": {None: "such as 2x EPYC 7402"},
    "balance": {"speed": "by speed"},
    "bus_gb_s": {None: "unknown"},
    "mean_seq_len": {None: "packed"},
    "power_limit_w": {None: "none"},
    "loader_samples_per_s": {None: "no limit"},
}
_HINTS = {
    "model": "What is trained. For another, see 'Your own model' under 'More settings'",
    "host": "The machine that holds the GPUs. It decides how fast they exchange data",
    "machines": "Mixed GPUs, in place of the GPU: put ; between nodes, and + between the cards in one",
    "bus_gb_s": "How fast the cards exchange data: the all-reduce bus bandwidth, measured on this many nodes",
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
    """The explorer's naming: 'Bus bandwidth', or 'Bus bandwidth: 15 GB/s'."""
    if name not in LABELS:
        return keyword(name, value)
    label, _, unit = LABELS[name].partition(", ")
    return label if value is None else f"{label}: {label_of(name, value)} {unit}".rstrip()
