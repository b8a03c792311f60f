"""Training settings as numbers: what each choice makes the frameworks do.

`Job` is what one GPU runs, and `Sharding` is what the replicas split and send. docs/model.md has the sources.
"""

from __future__ import annotations

import dataclasses

from gpumodel.arrays import Array, where
from gpumodel.workload.training import OPTIMIZER_STATES, Training

NF4_BYTES = 4.127 / 8  # 4 bits and doubly quantised scales (Dettmers et al. 2023)


@dataclasses.dataclass
class Job:
    """The defaults are a 16-bit model with fused kernels and nothing to train."""

    micro_batch: Array
    seq_len: Array
    grad_accum: Array = 1
    tp: Array = 1
    pp: Array = 1
    sequential: Array = False
    value_bytes: Array = 2  # an activation, and a weight as a matmul reads it
    linear_bytes: Array = 2  # a weight as the layers' matmuls read it
    autocast: Array = False  # fp32 weights and residuals, cast for each matmul
    fp8: Array = False
    flash: Array = True
    fused: Array = True
    compiled: Array = False
    native: Array = False  # launched from C++, with hand-picked kernels
    loss_bytes: Array = 0  # at the peak, for each logit
    full_recompute: Array = False
    stops_early: Array = False  # recomputing ends at the last tensor that the backward pass needs
    selective: Array = False
    lora_rank: Array = 0  # 0: all weights train
    quantized: Array = False
    frozen_bytes: Array = 2  # the next four are held for each parameter
    weight_bytes: Array = 2
    grad_bytes: Array = 0
    optimizer_bytes: Array = 0
    keeps_grads: Array = False  # gradients live in a buffer that is never freed
    foreach: Array = False  # the optimizer makes many passes, through a temporary
    muon: Array = False
    offload_optimizer: Array = False
    offload_params: Array = False
    cpu_step: Array = False  # an offloaded optimizer steps on the CPU, rather than streaming through the GPU
    loader_samples_per_s: Array = float("inf")

    @property
    def loader_s(self) -> Array:
        """What the data loader needs for one step."""
        return self.grad_accum * self.micro_batch / self.loader_samples_per_s


@dataclasses.dataclass
class Sharding:
    replicas: Array
    hybrid: Array  # shard inside a node, replicate across nodes
    shards_optimizer: Array
    shards_grads: Array
    shards_weights: Array
    reshard: Array
    regathers_root: Array  # the embeddings and head are gathered again for the backward pass
    scatters: Array  # gradients are reduce-scattered, at half the bytes of an all-reduce
    syncs_each_micro_batch: Array
    wire_grad_bytes: Array
    copies_grads: Array  # DDP's buckets are a second copy
    bucket_bytes: Array  # DeepSpeed's have a fixed size
    overlap: Array


def _keeps_master_copy(run: Training, replicas: Array) -> Array:
    """Whether mixed precision means 16-bit weights with an fp32 copy in the optimizer, as in DeepSpeed."""
    if run.framework in ("deepspeed", "megatron", "custom-cuda"):
        return True
    return (replicas > 1) & (run.strategy in ("zero1", "zero2"))


def _loss_bytes(run: Training) -> float:
    """Eager cross-entropy peaks at the logits and three fp32 tensors of their size; fused ones work in chunks."""
    if run.kernels == "eager":
        return 14
    return 10 if run.framework == "megatron" else 6 if run.kernels == "compiled" else 0


def job_of(run: Training, precision: str, seq_len: Array, replicas: Array, family: str | None = None) -> Job:
    value_bytes = 4 if precision in ("fp32", "tf32") else 2
    mixed = precision in ("fp16-mixed", "bf16-mixed", "fp8")
    master = mixed & _keeps_master_copy(run, replicas)
    fsdp = (replicas > 1) & (run.strategy in ("fsdp", "hsdp"))
    full = run.finetune == "full"
    native = run.framework == "custom-cuda"
    weight_bytes = where(master, 2, 4 if mixed else value_bytes)
    state_bytes = 1 if run.optimizer == "adamw8bit" else 2 if precision == "bf16" else 4
    # NVIDIA's reference BERT, which the published fp16 runs use, keeps its activations in 16 bits
    half_activations = family == "bert" and precision == "fp16-mixed" and run.framework != "hf-trainer"
    steps = run.optimizer != "none"
    return Job(
        micro_batch=run.micro_batch,
        seq_len=seq_len,
        grad_accum=run.grad_accum,
        tp=run.tp,
        pp=run.pp,
        sequential=run.pipeline == "sequential",
        value_bytes=value_bytes,
        linear_bytes=value_bytes,
        autocast=where(master | fsdp, False, mixed and full and not half_activations),
        fp8=precision == "fp8",
        flash=run.attention == "flash",
        fused=run.kernels != "eager",
        compiled=run.kernels == "compiled",
        native=native,
        loss_bytes=_loss_bytes(run),
        full_recompute=run.checkpointing == "full",
        stops_early=run.framework not in ("deepspeed", "megatron"),
        selective=run.checkpointing == "selective",
        lora_rank=0 if full else run.lora_rank,
        quantized=run.finetune == "qlora",
        frozen_bytes=NF4_BYTES if run.finetune == "qlora" else value_bytes,
        weight_bytes=weight_bytes,
        grad_bytes=4 if run.framework == "megatron" and precision == "bf16-mixed" else weight_bytes,
        optimizer_bytes=OPTIMIZER_STATES[run.optimizer] * state_bytes + 4 * master * steps,
        keeps_grads=master | (run.framework in ("deepspeed", "megatron", "custom-cuda")),
        foreach=where(master, False, run.kernels != "fused" and run.optimizer != "adamw8bit" and not native),
        muon=run.optimizer == "muon",
        offload_optimizer=run.offload in ("optimizer", "both"),
        offload_params=run.offload in ("params", "both"),
        cpu_step=steps and not native and run.optimizer != "adamw8bit",
        loader_samples_per_s=float("inf") if run.loader_samples_per_s is None else run.loader_samples_per_s,
    )


def sharding_of(run: Training, job: Job, replicas: Array) -> Sharding:
    stage = {"zero1": 1, "zero2": 2, "fsdp": 3, "hsdp": 3}.get(run.strategy, 0)
    overlaps = run.framework != "megatron" and (run.framework != "deepspeed" or stage == 3)
    wire_grad_bytes = job.value_bytes if stage == 3 else job.grad_bytes
    return Sharding(
        replicas=replicas,
        hybrid=run.strategy == "hsdp",
        shards_optimizer=stage >= 1,
        shards_grads=stage >= 2,
        shards_weights=stage == 3,
        reshard=run.reshard,
        regathers_root=run.framework == "deepspeed",
        # Stages 1 and 2 all-reduce in DeepSpeed and nanotron, and each rank keeps its part
        scatters=stage == 3 or (stage > 0 and job.native),
        syncs_each_micro_batch=stage >= 2 if run.sync is None else run.sync == "micro_batch",
        wire_grad_bytes=wire_grad_bytes if run.grad_bits is None else run.grad_bits / 8,
        copies_grads=stage == 0 and run.framework in ("pytorch", "hf-trainer", "other"),
        bucket_bytes=(run.framework == "deepspeed") * 5e8 * job.value_bytes,
        overlap=overlaps if run.overlap is None else run.overlap,
    )
