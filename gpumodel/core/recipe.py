"""Training settings as numbers: what each choice makes the frameworks do.

`Recipe` is what one GPU runs, and `Sharding` is what the replicas split and send. docs/model.md has the sources.
"""

from __future__ import annotations

import dataclasses

from gpumodel.core.adapters import Targets, targets_of
from gpumodel.core.arrays import Array, where
from gpumodel.core.parallel import ParallelDims
from gpumodel.inputs.frameworks import FRAMEWORKS, Framework
from gpumodel.inputs.runnable import on_deepspeed
from gpumodel.inputs.strategies import STRATEGIES
from gpumodel.inputs.training import OPTIMIZER_STATES, Training

NF4_BYTES = 4.127 / 8  # 4 bits and doubly quantised scales (Dettmers et al. 2023)
# Of the logits' size, at the loss's peak. Eager: log-probabilities and two gradients. Compiled: the logits and their
# gradient. Fused losses work in chunks
LOSS_TENSORS = {"eager": 3, "compiled": 2, "fused": 0}


@dataclasses.dataclass
class Recipe:
    """The defaults are a 16-bit model with fused kernels and nothing to train."""

    micro_batch: Array
    seq_len: Array  # the mean, which sets the time
    grad_accum: Array = 1
    dims: ParallelDims = ParallelDims()
    longest_over_mean: Array = 1  # the cap on a sequence, which sets the peak memory, over seq_len
    target_len: Array = None  # of an encoder-decoder; None: seq_len
    dpo: Array = False  # a sample is two sequences, and a frozen reference model scores them too
    sequential: Array = False
    value_bytes: Array = 2  # an activation, and a weight as a matmul reads it
    linear_bytes: Array = 2  # a weight as the layers' matmuls read it
    autocast: Array = False  # fp32 weights and residuals, cast for each matmul
    fp8: Array = False
    flash: Array = True
    fused: Array = True
    compiled: Array = False
    native: Array = False  # launched from C++, with hand-picked kernels
    any_code: Array = False  # nothing is known of how it is written
    eager_loss: Array = False
    loss_tensors: Array = 0  # of the logits' size, that the loss makes and holds at its peak
    full_recompute: Array = False
    stops_early: Array = False  # recomputing ends at the last tensor that the backward pass needs
    selective: Array = False
    offload_checkpoints: Array = False
    lora_rank: Array = 0  # 0: all weights train
    lora_targets: Targets = Targets()
    trains_embedding: Array = False  # a copy of it, beside the adapters
    trains_head: Array = False
    casts_adapters: Array = False  # peft casts an fp32 adapter's input to fp32, and autocast casts it back
    quantized: Array = False
    frozen_bytes: Array = 2  # the next four are held for each parameter
    weight_bytes: Array = 2
    grad_bytes: Array = 0
    optimizer_bytes: Array = 0
    keeps_grads: Array = False  # gradients live in a buffer that is never freed
    steps: Array = False  # an optimizer runs
    foreach: Array = False  # it makes many passes, through a temporary
    widens_grads: Array = False  # it makes an fp32 copy of its gradients
    muon: Array = False
    offload_optimizer: Array = False
    offload_params: Array = False
    cpu_step: Array = False  # an offloaded optimizer steps on the CPU, rather than streaming through the GPU
    loader_samples_per_s: Array = float("inf")

    @property
    def sequences(self) -> Array:
        """In a micro-batch."""
        return self.micro_batch * (1 + self.dpo)

    @property
    def tokens(self) -> Array:
        return self.sequences * self.seq_len

    @property
    def stream_bytes(self) -> Array:
        """A value of the residual stream, which autocast leaves in fp32."""
        return where(self.autocast, 4, self.value_bytes)

    def saves_input(self, adapted: Array) -> Array:
        """Whether a matmul keeps its input. A frozen one need not, but its adapter does, unless it makes a copy."""
        return where(self.lora_rank, adapted * (1 - self.casts_adapters), 1)

    @property
    def loader_s(self) -> Array:
        """What the data loader needs for one step."""
        return self.grad_accum * self.micro_batch / self.loader_samples_per_s


@dataclasses.dataclass
class Sharding:
    shards_optimizer: Array
    shards_grads: Array
    shards_weights: Array
    gathers_updates: Array
    reshard: Array
    regathers_root: Array  # the embeddings and head are gathered again for the backward pass
    kept_params: Array  # that stay gathered between the passes, although the rest are resharded
    gathers_each_matrix: Array
    reduces_each_matrix: Array
    scatters: Array  # gradients are reduce-scattered, at half the bytes of an all-reduce
    syncs_each_micro_batch: Array
    wire_grad_bytes: Array
    copies_grads: Array  # DDP's buckets are a second copy
    bucket_bytes: Array  # DeepSpeed's have a fixed size
    overlap: Array
    powersgd_rank: Array  # 0: gradients are sent whole
    local_steps: Array


def engine_of(run: Training) -> Framework:
    """The framework that holds and sends the state. Others hand to DeepSpeed what only it can do."""
    return FRAMEWORKS["deepspeed" if on_deepspeed(run) else run.framework]


def recipe_of(run: Training, precision: str, seq_len: Array, dims: ParallelDims) -> Recipe:
    framework, engine, strategy = FRAMEWORKS[run.framework], engine_of(run), STRATEGIES[run.strategy]
    value_bytes = 4 if precision in ("fp32", "tf32") else 2
    mixed = precision in ("fp16-mixed", "bf16-mixed", "fp8")
    usual_master = engine.master_weights or strategy.gathers_updates
    master = mixed and (usual_master if run.master_weights is None else run.master_weights)
    # FSDP and master weights hand the layers 16-bit weights, so that nothing is cast on the way
    casts = where((dims.replicas > 1) & strategy.shards_weights, False, mixed and not master)
    full, native = run.finetune == "full", framework.native
    weight_bytes = 4 if mixed and not master else value_bytes
    state_bytes = 1 if run.optimizer == "adamw8bit" else 2 if precision == "bf16" else 4
    offloaded = run.offload in ("optimizer", "both")
    master_bytes = 4 if master else 2 * (precision == "bf16" and engine.always_copies and not offloaded)
    steps, loss = run.optimizer != "none", run.loss or run.kernels
    one_pass = engine.fused_optimizer or master or run.kernels == "fused" or run.optimizer == "adamw8bit"
    mean_len = seq_len if run.mean_seq_len is None else run.mean_seq_len
    base_bits = (4 if run.finetune == "qlora" else 16) if run.base_bits is None else run.base_bits
    quantized = (not full) * (base_bits < 16)
    unchunked = framework.unchunked_loss and loss != "eager"
    return Recipe(
        micro_batch=run.micro_batch,
        seq_len=mean_len,
        longest_over_mean=1 if run.mean_seq_len is None else seq_len / mean_len,
        target_len=run.target_len,
        dpo=run.objective == "dpo",
        grad_accum=run.grad_accum,
        dims=dims,
        sequential=run.pipeline == "sequential",
        value_bytes=value_bytes,
        linear_bytes=value_bytes,
        autocast=casts * (full + quantized * framework.upcasts_kbit),
        fp8=precision == "fp8",
        flash=run.attention == "flash",
        fused=run.kernels != "eager",
        compiled=run.kernels == "compiled",
        native=native,
        any_code=framework.any_code,
        eager_loss=loss == "eager" or unchunked,
        loss_tensors=2 if unchunked else LOSS_TENSORS[loss],
        full_recompute=run.checkpointing in ("full", "offloaded"),
        offload_checkpoints=run.checkpointing == "offloaded",
        stops_early=not framework.recomputes_whole_layer,
        selective=run.checkpointing == "selective",
        lora_rank=0 if full else run.lora_rank,
        lora_targets=targets_of(run.lora_targets),
        trains_embedding=not full and run.train_embeddings in ("embedding", "both"),
        trains_head=not full and run.train_embeddings in ("head", "both"),
        casts_adapters=casts * (not full and run.kernels == "eager") * (1 - quantized),
        quantized=quantized,
        frozen_bytes=where(base_bits == 4, NF4_BYTES, where(base_bits == 8, 1, value_bytes)),
        weight_bytes=weight_bytes,
        grad_bytes=4 if engine.fp32_grads and precision == "bf16-mixed" else weight_bytes,
        optimizer_bytes=OPTIMIZER_STATES[run.optimizer] * state_bytes + master_bytes * steps,
        keeps_grads=master or engine.flat_grads,
        steps=steps,
        foreach=not one_pass,
        widens_grads=master and engine.widens_grads,
        muon=run.optimizer == "muon",
        offload_optimizer=offloaded,
        offload_params=run.offload in ("params", "both"),
        cpu_step=steps and not native and run.optimizer != "adamw8bit",
        loader_samples_per_s=float("inf") if run.loader_samples_per_s is None else run.loader_samples_per_s,
    )


def sharding_of(run: Training, recipe: Recipe) -> Sharding:
    engine, strategy = engine_of(run), STRATEGIES[run.strategy]
    wire_grad_bytes = recipe.value_bytes if strategy.shards_weights else recipe.grad_bytes
    each_micro_batch = strategy.shards_grads and not engine.defers_sync
    powersgd = run.compression == "powersgd"  # its hook waits for the GPU after each bucket
    overlap = (strategy.stage >= engine.overlaps_from_stage if run.overlap is None else run.overlap) and not powersgd
    overlap = where(recipe.dims.pp > 1, overlap and engine.overlaps_pipeline, overlap)
    # One replica takes the ZeRO stage that its offloading needs
    zero = where(recipe.dims.replicas > 1, strategy.shards_optimizer, True) * (recipe.dims.pp == 1)
    buckets = zero * (1 + overlap * strategy.gathers_updates)
    return Sharding(
        shards_optimizer=strategy.shards_optimizer,
        shards_grads=strategy.shards_grads,
        shards_weights=strategy.shards_weights,
        gathers_updates=strategy.gathers_updates,
        reshard=run.reshard,
        regathers_root=engine.regathers_root,
        kept_params=engine.kept_params,
        gathers_each_matrix=engine.gathers_each_matrix,
        reduces_each_matrix=engine.reduces_each_matrix
        * (recipe.dims.pp == 1),  # with stages, the layers are Megatron's
        # Stages 1 and 2 all-reduce in DeepSpeed and nanotron, and each rank keeps its part
        scatters=strategy.shards_weights or (strategy.shards_optimizer and engine.native),
        syncs_each_micro_batch=each_micro_batch if run.sync is None else run.sync == "micro_batch",
        wire_grad_bytes=wire_grad_bytes if run.grad_bits is None else run.grad_bits / 8,
        copies_grads=not strategy.shards_optimizer and not engine.flat_grads,
        bucket_bytes=buckets * engine.bucket_values * recipe.value_bytes,
        overlap=overlap,
        powersgd_rank=powersgd * run.powersgd_rank,
        local_steps=run.local_steps,
    )
