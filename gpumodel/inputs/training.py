"""How a model is trained: the settings, as a user gives them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from gpumodel.errors import InputError, shown
from gpumodel.inputs.frameworks import FRAMEWORKS, STRATEGIES
from gpumodel.inputs.settings import YES, check_settings, choice, setting, settings_class
from gpumodel.vectorized.arrays import Array

PRECISIONS = ("fp32", "tf32", "fp16-mixed", "bf16-mixed", "bf16", "fp8")
DEGREES = ("tp", "pp", "virtual_stages", "ep", "cp")  # of parallelism, beside the replicas
KERNELS = ("eager", "fused", "compiled")
OPTIMIZER_STATES = {"adamw": 2, "adam": 2, "adamw8bit": 2, "sgd": 1, "lamb": 2, "muon": 1, "lion": 1}
OPTIMIZER_STATES |= {"adafactor": 0, "none": 0}
"""Tensors that each optimizer keeps for a parameter. SGD has momentum; Adafactor keeps only rows' and columns' sums."""

# What other tools call a choice, without case or punctuation
_STRATEGY_NAMES = {name: strategy.spellings for name, strategy in STRATEGIES.items()}
_FRAMEWORK_NAMES = {name: framework.spellings for name, framework in FRAMEWORKS.items()}
_PRECISION_NAMES = {
    "fp32": "(torch)?float32",
    "fp16-mixed": "fp16|(torch)?float16|(float)?16mixed",  # fp16 training keeps fp32 master weights
    "bf16-mixed": "bfloat16mixed",
    "bf16": "(torch)?bfloat16|bf16true",
}
_OPTIMIZER_NAMES = {
    "adamw": "(paged)?adamw(torch|hf|apex)?(fused)?(32bit)?",
    "adamw8bit": "(paged)?adamw?(bnb|torch)?8bit",
    "lion": "(paged)?lion(32bit)?",
}
_ATTENTION_NAMES = {
    "flash": "flash(attention|attn)?v?2?|fa2|flex(attention)?",
    "flash3": "flash(attention|attn)?v?[34]|fa[34]|cudnn",
}
_LINEAR_NAMES = {"fused": "fla|flashlinearattention", "eager": "(py)?torch|fallback"}
_KERNEL_NAMES = {"fused": "liger(kernel)?|unsloth", "compiled": "(torch)?compile|inductor"}
_LOSS_NAMES = {**_KERNEL_NAMES, "fused": "liger(kernel)?|unsloth|chunked|cce|cutcrossentropy"}
_EXPERTS_NAMES = {"loop": "eager", "grouped": "grouped(mm|gemm)", "fused": "(scatter|sonic)moe|triton|deepgemm"}
_CP_NAMES = {"ring": "ring(attention|attn)|zigzag|p2p", "ulysses": "deepspeedulysses|alst|a2a"}
_OBJECTIVE_NAMES = {"standard": "sft|pt|pretrain(ing)?"}
_EMBEDDING_NAMES = {"embedding": "embedtokens", "head": "lmhead", "both": YES}

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
ATTENTION = "+".join(PROJECTIONS[:4])  # as lora_targets
_TARGET_NAMES = {  # other names, in transformers' models and in the tools' configs
    **dict.fromkeys(("all", "alllinear", "linear"), PROJECTIONS),
    **dict.fromkeys(("attention", "attn", "selfattn"), PROJECTIONS[:4]),
    **dict.fromkeys(("mlp", "ffn"), PROJECTIONS[4:]),
    **dict.fromkeys(("qkv", "cattn", "querykeyvalue", "wqkv"), PROJECTIONS[:3]),
    **dict.fromkeys(("fc1", "cfc", "densehto4h", "w3", "wi"), ("up",)),
    **dict.fromkeys(("fc2", "dense4htoh", "w2"), ("down",)),
    **dict.fromkeys(("other", "linearattn", "inprojqkv", "inprojz", "inproja", "inprojb"), ("other",)),
    **dict.fromkeys(("inprojqkvz", "inprojba"), ("other",)),
    **dict.fromkeys(("qa", "qb"), ("q",)),
    "kvaprojwithmqa": ("k",),
    "kvb": ("v",),
    **dict.fromkeys(("out", "output", "dense"), ("o",)),
    "query": ("q",),
    "key": ("k",),
    "value": ("v",),
    "w1": ("gate",),
    "gateup": ("gate", "up"),
    **{name: (name,) for name in PROJECTIONS},
}


def _modules(given: Any) -> Iterator[tuple[Any, str, str]]:
    """Each module as it was given, the path before its name, and that name as _TARGET_NAMES has it."""
    words = given if isinstance(given, list | tuple | set) else re.findall(r"[^\s,;+|\[\]'\"]+", str(given))
    for word in words or [""]:
        path, _, name = str(word).lower().rpartition(".")
        yield word, path, re.sub(r"[\W_]|proj$", "", name)


def spares_experts(targets: Any) -> bool:
    """Whether the MLP is named only by paths that lead past the experts, as in shared_expert.up_proj."""
    paths = [path for _, path, key in _modules(targets) if {*_TARGET_NAMES.get(key, ())} & {*PROJECTIONS[4:]}]
    return bool(paths) and all(re.search(r"(mlp|shared_experts?)$", path) for path in paths)


def target_names(given: Any) -> str:
    """The standard form of lora_targets: 'q_proj, v_proj', or a list of those two, is 'q+v'."""
    found: set[str] = set()
    for word, _, key in _modules(given):
        if key not in _TARGET_NAMES:
            each = "+".join(PROJECTIONS)
            raise InputError(f"lora_targets: {shown(word)} is not known. Use all, attention, mlp or {each}.")
        found.update(_TARGET_NAMES[key])
    return "all" if found >= {*PROJECTIONS} else "+".join(name for name in (*PROJECTIONS, "other") if name in found)


@settings_class(kw_only=True)
class Training:
    """One optimizer step's settings. What is left out takes the framework's default."""

    seq_len: Array = setting(None, int, "Tokens in a sample; patches for vit; the image side for resnet", most=1e8)
    mean_seq_len: Array = setting(
        None, float, "The mean padded length of unpacked samples, where seq_len is only a cap", most=1e8
    )
    target_len: Array = setting(None, int, "For t5, the decoder's tokens. Default: seq_len", most=1e8)
    micro_batch: Array = setting(1, int, "Samples in one forward pass of one replica")
    grad_accum: Array = setting(1, int, "Micro-batches in one optimizer step", most=1e7)
    balance: str = choice("equal", "How mixed GPUs share the batch, or a pipeline's layers", ("equal", "speed"))
    strategy: str = choice("ddp", "The data-parallel scheme; fsdp is ZeRO-3", STRATEGIES, _STRATEGY_NAMES)
    sync: str | None = choice(
        None, "When gradients are reduced. Default: step for ddp, zero1 and the Trainer's fsdp", ("step", "micro_batch")
    )
    grad_bits: Array = setting(None, int, "Bits per gradient value sent. Default: the framework's", choices=(16, 32))
    compression: str = choice("none", "How DDP compresses gradients; it changes what is learned", ("none", "powersgd"))
    powersgd_rank: Array = setting(4, int, "The rank of PowerSGD's factors", most=1e4)
    local_steps: Array = setting(1, int, "Steps between the nodes' exchanges of weights: local SGD, DiLoCo", most=1e6)
    overlap: bool | None = setting(None, bool, "Whether communication overlaps compute. Default: the framework's")
    reshard: bool = setting(True, bool, "Whether FSDP drops gathered weights after the forward pass")
    tp: Array = setting(1, int, "Tensor-parallel degree", most=1e5)
    pp: Array = setting(1, int, "Pipeline stages", most=1e5)
    pipeline: str = choice("1f1b", "Whether all stages work at once, or one at a time", ("1f1b", "sequential"))
    virtual_stages: Array = setting(1, int, "Chunks of layers per GPU in an interleaved pipeline", most=1e5)
    cp: Array = setting(1, int, "Context-parallel degree: the GPUs that split each sample's tokens", most=1e5)
    cp_kind: str | None = choice(
        None,
        "How those GPUs run attention. Default: ulysses where it divides the heads",
        ("ring", "ulysses"),
        _CP_NAMES,
    )
    linear_cp: str | None = choice(
        None, "What those GPUs exchange in linear attention. Default: states, or heads in Megatron", ("states", "heads")
    )
    ep: Array = setting(1, int, "Expert-parallel degree: the replicas that divide the experts among them", most=1e5)
    precision: str | None = choice(
        None, "Default: bf16-mixed, or fp16-mixed on a card without bf16", PRECISIONS, _PRECISION_NAMES
    )
    master_weights: bool | None = setting(
        None, bool, "Mixed precision with 16-bit weights and an fp32 copy, not autocast. Default: the framework's"
    )
    optimizer: str = choice("adamw", "The optimizer", OPTIMIZER_STATES, _OPTIMIZER_NAMES)
    checkpointing: str = choice(
        "none",
        "Activations that are recomputed. offloaded is full, with the layers' inputs kept in the host's memory",
        ("none", "selective", "full", "offloaded"),
        {"full": YES, "offloaded": "offload|unsloth"},
    )
    attention: str | None = choice(
        None,
        "The kernel. flash3 is FlashAttention-3 or 4, or cuDNN. sdpa skips no masked scores. Default: the framework's",
        ("flash", "flash3", "sdpa", "eager"),
        _ATTENTION_NAMES,
    )
    linear_attention: str = choice(
        "fused", "fused is flash-linear-attention; eager is transformers' fallback", ("fused", "eager"), _LINEAR_NAMES
    )
    kernels: str = choice("eager", "How norms, activations and the loss run", KERNELS, _KERNEL_NAMES)
    loss: str | None = choice(None, "How the loss alone runs. Default: as kernels", KERNELS, _LOSS_NAMES)
    experts_kernel: str | None = choice(
        None, "How a mixture's experts run. Default: the framework's", ("loop", "grouped", "fused"), _EXPERTS_NAMES
    )
    objective: str = choice("standard", "With dpo a sample is two sequences", ("standard", "dpo"), _OBJECTIVE_NAMES)
    finetune: str = choice("full", "Which weights train", ("full", "lora", "qlora"))
    lora_rank: Array = setting(16, int, "The adapters' rank", most=1e5)
    lora_targets: str = setting("all", str, "The linear layers with adapters: all, attention, mlp, or some such as q+v")
    train_embeddings: str = choice(
        "none", "What is fully trained as well as the adapters", ("none", "embedding", "head", "both"), _EMBEDDING_NAMES
    )
    base_bits: Array = setting(None, int, "Bits of a frozen weight. Default: 4 for qlora, else 16", choices=(4, 8, 16))
    upcast: bool | None = setting(None, bool, "Frozen weights that are not quantised are held in fp32. Default: no")
    lora_on_experts: bool | None = setting(
        None, bool, "Experts get peft's target_parameters, or no adapters. Default: what lora_targets finds"
    )
    quantize_experts: bool | None = setting(
        None, bool, "Whether the experts are quantised too. Default: yes, but bitsandbytes leaves grouped ones"
    )
    offload: str = choice("none", "What is offloaded to CPU memory", ("none", "optimizer", "params", "both"))
    framework: str = choice("pytorch", "Whose defaults apply", FRAMEWORKS, _FRAMEWORK_NAMES)
    loader_samples_per_s: Array = setting(
        None, float, "Samples per second from one replica's data loader", least=1e-6, most=1e12
    )

    _given: ClassVar[frozenset[str]] = frozenset()  # a default that was typed is a choice too: see settings.stated

    def __post_init__(self) -> None:
        check_settings(self)
        if self.lora_targets is not Training.lora_targets:
            if self.lora_on_experts is None and spares_experts(self.lora_targets):
                vars(self)["lora_on_experts"] = False
            vars(self)["lora_targets"] = target_names(self.lora_targets)
