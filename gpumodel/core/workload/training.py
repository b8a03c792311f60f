"""How a model is trained: the settings, as a user gives them."""

from __future__ import annotations

from typing import ClassVar

from gpumodel.core.arrays import Array
from gpumodel.core.settings import YES, check_settings, choice, setting, settings_class
from gpumodel.core.workload.frameworks import FRAMEWORKS
from gpumodel.core.workload.strategies import STRATEGIES

PRECISIONS = ("fp32", "tf32", "fp16-mixed", "bf16-mixed", "bf16", "fp8")
OPTIMIZER_STATES = {"adamw": 2, "adam": 2, "adamw8bit": 2, "sgd": 1, "lamb": 2, "muon": 1, "none": 0}
"""Tensors that each optimizer keeps for a parameter. SGD has momentum."""

# What other tools call a choice, without case or punctuation
_STRATEGY_NAMES = {name: strategy.spellings for name, strategy in STRATEGIES.items()}
_FRAMEWORK_NAMES = {name: framework.spellings for name, framework in FRAMEWORKS.items()}
_PRECISION_NAMES = {
    "fp32": "(torch)?float32",
    "fp16-mixed": "fp16|(torch)?float16|(float)?16mixed",  # fp16 training keeps fp32 master weights
    "bf16-mixed": "bfloat16mixed",
    "bf16": "(torch)?bfloat16|bf16true",
}
_OPTIMIZER_NAMES = {"adamw": "adamwtorch(fused)?", "adamw8bit": "adamwbnb8bit"}
_ATTENTION_NAMES = {"flash": "sdpa|flash(attention|attn)?v?[234]?|fa[234]"}


@settings_class(kw_only=True)
class Training:
    """One optimizer step's settings. What is left out takes the framework's default."""

    seq_len: Array = setting(None, int, "Tokens in a sample; patches for vit; the image side for resnet", most=1e8)
    micro_batch: Array = setting(1, int, "Samples in one forward pass of one replica")
    grad_accum: Array = setting(1, int, "Micro-batches in one optimizer step", most=1e7)
    strategy: str = choice("ddp", "The data-parallel scheme; fsdp is ZeRO-3", STRATEGIES, _STRATEGY_NAMES)
    sync: str | None = choice(
        None, "When gradients are reduced. Default: step for ddp and zero1", ("step", "micro_batch")
    )
    grad_bits: Array = setting(None, int, "Bits of a gradient on the wire. Default: the framework's", choices=(16, 32))
    overlap: bool | None = setting(None, bool, "Whether communication overlaps compute. Default: the framework's")
    reshard: bool = setting(True, bool, "Whether FSDP drops gathered weights after the forward pass")
    tp: Array = setting(1, int, "Tensor-parallel degree", most=1e5)
    pp: Array = setting(1, int, "Pipeline stages", most=1e5)
    pipeline: str = choice("1f1b", "Stages work together, or one card at a time", ("1f1b", "sequential"))
    precision: str | None = choice(
        None, "Default: bf16-mixed, or fp16-mixed on a card without bf16", PRECISIONS, _PRECISION_NAMES
    )
    optimizer: str = choice("adamw", "The optimizer", OPTIMIZER_STATES, _OPTIMIZER_NAMES)
    checkpointing: str = choice("none", "Activations that are recomputed", ("none", "selective", "full"), {"full": YES})
    attention: str = choice(
        "flash", "flash is any fused kernel that stores no scores", ("flash", "eager"), _ATTENTION_NAMES
    )
    kernels: str = choice("eager", "How norms, activations and the loss run", ("eager", "fused", "compiled"))
    finetune: str = choice("full", "Which weights train", ("full", "lora", "qlora"))
    lora_rank: Array = setting(16, int, "The adapters' rank, on every linear layer", most=1e5)
    offload: str = choice("none", "What lives in the host's memory", ("none", "optimizer", "params", "both"))
    framework: str = choice("pytorch", "Whose defaults apply", FRAMEWORKS, _FRAMEWORK_NAMES)
    loader_samples_per_s: Array = setting(
        None, float, "Samples a second that one replica's loader gives", least=1e-6, most=1e12
    )

    _given: ClassVar[frozenset[str]] = frozenset()  # a default that was typed is a choice too: see settings.stated

    def __post_init__(self) -> None:
        check_settings(self)
