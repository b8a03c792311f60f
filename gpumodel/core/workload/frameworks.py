"""The training frameworks: their defaults, and what they can run. docs/model.md has the sources."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Framework(NamedTuple):
    """Documented behaviour, never a multiplier. The defaults are plain PyTorch's."""

    label: str
    lacks: Mapping[str, tuple[str, ...]]  # the choices that it cannot run, by setting. Mixes are in libraries.py
    spellings: str = ""  # a pattern for its other names, without case or punctuation
    model_parallel: bool = True  # its own settings offer tensor and pipeline parallelism
    native: bool = False  # launches hand-picked kernels from C++
    master_weights: bool = False  # mixed precision is 16-bit weights with an fp32 copy in the optimizer, not autocast
    fp32_grads: bool = False  # with bf16 weights
    flat_grads: bool = False  # gradients live in one buffer, which is never freed and is sent as it is
    bucket_values: float = 0  # of a bucket of fixed size that gradients are sent in
    overlaps_from_stage: float = 0  # the first ZeRO stage at which transfers run beside the passes
    regathers_root: bool = False  # ZeRO-3 gathers the embedding and head again for the backward pass
    recomputes_whole_layer: bool = False  # torch.utils.checkpoint stops at the last tensor that backward needs
    unchunked_loss: bool = False  # its fused loss keeps whole fp32 logits
    dropout: bool = False  # it runs the dropout of a family that has some by default
    transformers_models: bool = False  # its models are those of Hugging Face transformers


_OWN_ENGINE = Framework("", {}, master_weights=True, flat_grads=True)

FRAMEWORKS = {
    "pytorch": Framework("PyTorch", {"strategy": ("zero1", "zero2"), "offload": ("optimizer", "params")}, "torch"),
    "hf-trainer": Framework(
        "the Hugging Face Trainer",
        {"checkpointing": ("selective",)},
        "hf|huggingface|(transformers|trainer)+|trl|axolotl|llamafactory",
        model_parallel=False,
        dropout=True,
        transformers_models=True,
    ),
    "deepspeed": _OWN_ENGINE._replace(
        label="DeepSpeed",
        lacks={"strategy": ("hsdp",), "compression": ("powersgd",)},
        bucket_values=5e8,
        overlaps_from_stage=3,
        regathers_root=True,
        recomputes_whole_layer=True,
        dropout=True,
    ),
    "megatron": _OWN_ENGINE._replace(
        label="Megatron-LM",
        fp32_grads=True,
        overlaps_from_stage=float("inf"),
        recomputes_whole_layer=True,
        unchunked_loss=True,
        dropout=True,
    ),
    "custom-cuda": _OWN_ENGINE._replace(label="hand-written CUDA", native=True),
    "other": Framework("another framework", {}),
}
