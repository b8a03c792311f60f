"""The training frameworks and their defaults, and the data-parallel strategies. runnable.py says what can run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from gpumodel.core.recipe import Staged, ZeroStage


class Framework(NamedTuple):
    """Documented behaviour, never a multiplier. The defaults are plain PyTorch's."""

    label: str
    spellings: str = ""  # a pattern for its other names, without case or punctuation
    defaults: Mapping[str, str] = {}  # of settings that the user leaves out
    any_code: bool = False  # the name says nothing of how the model is written, so the range is wider
    native: bool = False  # launches hand-picked kernels from C++
    # The model's code
    transformers_models: bool = False  # its models are those of Hugging Face transformers
    megatron_models: bool = False  # its models are Megatron's, whose grouped matmul loops over the experts on any card
    attention: str = "flash3"  # its kernel, unless one is named. PyTorch's own picks cuDNN where that is faster
    dropout: bool = False  # it runs the dropout of a family that has some by default
    fp32_adapters: bool = False  # even beside bf16 weights
    recomputes_whole_layer: bool = False  # torch.utils.checkpoint stops at the last tensor that backward needs
    unchunked_loss: bool = False  # even beside fused kernels, its loss is eager code on whole fp32 logits
    # A mixture's experts
    experts_kernel: str = "grouped"  # its default where PyTorch's grouped matmul is one kernel
    experts_kernel_elsewhere: str = "grouped"
    own_experts: bool = False  # its own code adapts and quantises grouped experts, rather than peft and bitsandbytes
    # The engine, which holds and sends the state
    master_weights: bool = False  # mixed precision is 16-bit weights with an fp32 copy in the optimizer, not autocast
    always_copies: bool = False  # the optimizer has its own copy of bf16 weights too
    fused_optimizer: bool = False
    fp32_grads: bool = False  # with bf16 weights
    flat_grads: bool = False  # gradients live in one buffer, which is never freed and is sent as it is
    widens_grads: bool = False  # the optimizer's step makes an fp32 copy of its 16-bit gradients
    scatters_grads: bool = False  # under ZeRO-1 and 2 it reduce-scatters gradients, where DeepSpeed all-reduces them
    defers_sync: bool = False  # all micro-batches but the last run under no_sync, with FSDP too
    bucket_values: float = 0  # of a bucket of fixed size that gradients are sent in. To overlap, ZeRO-1 and 2 take two
    overlaps_from_stage: float = 0  # the first ZeRO stage at which transfers run beside the passes
    overlaps_pipeline: bool = True
    gathers_each_matrix: bool = False  # ZeRO-3's hooks sit on every module, where FSDP's sit on whole layers
    reduces_each_matrix: bool = False  # AutoTP all-reduces the input's gradient for each of q, k, v, gate and up
    regathers_root: float = 0  # the share of the embedding and head that is gathered again for the backward pass
    kept_params: float = 0  # so many of the last parameters stay gathered, since they are soon used again


_OWN_ENGINE = Framework("", master_weights=True, fused_optimizer=True, flat_grads=True)
_TRAINER = Framework(
    "the Hugging Face Trainer",
    "hf|huggingface|(transformers|trainer)+|trl|axolotl|llamafactory",
    transformers_models=True,
    attention="sdpa",
    dropout=True,
    fused_optimizer=True,
    defers_sync=True,
    regathers_root=1 / 2,  # the embedding
)

FRAMEWORKS = {
    "pytorch": Framework("PyTorch", "torch", any_code=True),
    "hf-trainer": _TRAINER,
    "unsloth": _TRAINER._replace(
        label="Unsloth",
        spellings="",
        attention="flash",
        defaults={"finetune": "qlora", "checkpointing": "offloaded", "optimizer": "adamw8bit", "kernels": "fused"},
        fp32_adapters=True,
        recomputes_whole_layer=True,
        experts_kernel_elsewhere="fused",
        own_experts=True,
    ),
    "deepspeed": _OWN_ENGINE._replace(
        label="DeepSpeed",
        dropout=True,
        recomputes_whole_layer=True,
        always_copies=True,
        widens_grads=True,
        bucket_values=5e8,
        overlaps_from_stage=3,
        overlaps_pipeline=False,
        gathers_each_matrix=True,
        reduces_each_matrix=True,
        regathers_root=1,
        kept_params=1e9 / 2,  # stage3_max_reuse_distance counts each on its way forward, and again on the way back
    ),
    "megatron": _OWN_ENGINE._replace(
        label="Megatron-LM",
        fp32_grads=True,
        scatters_grads=True,
        overlaps_from_stage=float("inf"),
        recomputes_whole_layer=True,
        unchunked_loss=True,
        megatron_models=True,
        own_experts=True,
        dropout=True,
    ),
    "custom-cuda": _OWN_ENGINE._replace(
        label="hand-written CUDA",
        native=True,
        scatters_grads=True,
        experts_kernel="fused",
        experts_kernel_elsewhere="fused",
        own_experts=True,
    ),
    "other": Framework("another framework", any_code=True, own_experts=True),
}


# The data-parallel strategies: their names, and what each shards. core/strategies.py has what each sends.


@dataclasses.dataclass(frozen=True)
class Strategy(Staged):
    label: str
    spellings: str  # a pattern for what other tools call it, without case or punctuation
    replicates: bool  # several GPUs, or groups of them, each take a part of the batch
    stage: ZeroStage  # what it shards
    hybrid: bool  # shards inside a node, and replicates across nodes

    @property
    def gathers_updates(self) -> bool:
        """Each GPU updates its part of the weights, and all parts are gathered after the optimizer's step."""
        return self.shards_optimizer and not self.shards_weights


STRATEGIES = {
    "single": Strategy("one copy", "", replicates=False, stage=ZeroStage.NOTHING, hybrid=False),
    "ddp": Strategy("DDP", "noshard|zero(stage)?0", replicates=True, stage=ZeroStage.NOTHING, hybrid=False),
    "zero1": Strategy("ZeRO-1", "zerostage1", replicates=True, stage=ZeroStage.OPTIMIZER, hybrid=False),
    "zero2": Strategy("ZeRO-2", "zerostage2", replicates=True, stage=ZeroStage.GRADIENTS, hybrid=False),
    "fsdp": Strategy(
        "FSDP", "fsdp[12]|zero(stage)?3|fullshard", replicates=True, stage=ZeroStage.WEIGHTS, hybrid=False
    ),
    "hsdp": Strategy("HSDP", "hybridshard", replicates=True, stage=ZeroStage.WEIGHTS, hybrid=True),
}
