"""Training settings as numbers, filled in as each framework behaves. docs/model.md has the sources."""

from __future__ import annotations

import dataclasses
import functools

from gpumodel.core.recipe import ExpertsKernel, ParallelDims, Projection, Recipe, Sharding
from gpumodel.core.step_inputs import Workload, workload_of
from gpumodel.inputs.as_numbers.cache import remembered
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.frameworks import FRAMEWORKS, STRATEGIES, Framework
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import Model
from gpumodel.inputs.runnable import attention_of, on_deepspeed, passes_states, uses_ulysses
from gpumodel.inputs.training import OPTIMIZER_STATES, Training
from gpumodel.vectorized.arrays import Number, anywhere, where

NF4_BYTES = 4.127 / 8  # 4 bits and doubly quantised scales (Dettmers et al. 2023)
NVFP4_BYTES = 4.5 / 8  # an 8-bit scale for each 16 weights
# Of the logits' size, at the loss's peak. Eager: log-probabilities and two gradients. Compiled: the logits and their
# gradient. Fused losses work in chunks
LOSS_TENSORS = {"eager": 3, "compiled": 2, "fused": 0}


@remembered
def workload_for(
    model: Model, run: Training, gpu: GPU, precision: str, seq_len: Number, dims: ParallelDims
) -> Workload:
    """A job's FLOPs and bytes on one card. Another host, link or rig leaves them the same, so they are kept."""
    shape, recipe = shape_of(model, run.framework), _recipe(run, precision, attention_of(run, model), seq_len, dims)
    recipe = _with_experts(recipe, run, gpu, precision, shape.routed, model)
    if model.stored_format == "nvfp4":
        recipe.frozen_bytes = where(recipe.frozen_bytes < 1, NVFP4_BYTES, recipe.frozen_bytes)
    if model.stored_bits:  # GPTQ and AWQ quantise only the weights, and not the inputs as bitsandbytes' 8 bits do
        recipe.int8 = False
    recipe.ulysses, recipe.passes_states = uses_ulysses(shape, run), passes_states(run)
    return workload_of(shape, recipe, _sharding(run, recipe), gpu.shared_memory)


def engine_of(run: Training) -> Framework:
    """The framework that holds and sends the state. Others hand to DeepSpeed what only it can do."""
    return FRAMEWORKS["deepspeed" if on_deepspeed(run) else run.framework]


@functools.cache
def _projections(names: str) -> Projection:
    return Projection(sum(Projection[name.upper()] for name in names.split("+")))


def _recipe(run: Training, precision: str, attention: str, seq_len: Number, dims: ParallelDims) -> Recipe:
    framework, engine, strategy = FRAMEWORKS[run.framework], engine_of(run), STRATEGIES[run.strategy]
    if precision == "bf16" and run.finetune != "full" and framework.fp32_adapters:
        precision = "bf16-mixed"
    value_bytes = 4 if precision in ("fp32", "tf32") else 2
    mixed = precision in ("fp16-mixed", "bf16-mixed", "fp8")
    usual_master = engine.master_weights or strategy.gathers_updates
    master = mixed and (usual_master if run.master_weights is None else run.master_weights)
    # Master weights hand the layers 16-bit weights, so that nothing is cast on the way. So does FSDP, if it shards
    casts = mixed and not master
    if casts and strategy.shards_weights:
        casts = anywhere(dims.replicas == 1) and dims.replicas == 1
    full, native = run.finetune == "full", framework.native
    weight_bytes = 4 if mixed and not master else value_bytes
    state_bytes = 1 if run.optimizer == "adamw8bit" else 2 if precision == "bf16" else 4
    offloaded = run.offload in ("optimizer", "both")
    steps, loss = run.optimizer != "none", run.loss or run.kernels
    own_copy = precision == "bf16" and engine.always_copies and not offloaded
    master_bytes = 0 if not steps else 4 if master else 2 if own_copy else 0
    one_pass = engine.fused_optimizer or master or run.kernels == "fused" or run.optimizer == "adamw8bit"
    mean_len = seq_len if run.mean_seq_len is None else run.mean_seq_len
    base_bits = (4 if run.finetune == "qlora" else 16) if run.base_bits is None else run.base_bits
    quantized = not full and base_bits < 16
    upcast = casts & (not full and bool(run.upcast))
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
        autocast=casts & full | upcast,
        fp8=precision == "fp8",
        flash=attention != "eager",
        sdpa=attention == "sdpa",
        tuned_attention=attention in ("flash3", "sdpa"),
        padded=run.mean_seq_len is not None and run.micro_batch * (2 if run.objective == "dpo" else 1) > 1,
        eager_linear_attention=run.linear_attention == "eager",
        fused=run.kernels != "eager",
        compiled=run.kernels == "compiled",
        custom_cuda=native,
        megatron=framework.megatron_models,
        any_code=framework.any_code,
        eager_loss=loss == "eager" or unchunked,
        loss_tensors=2 if unchunked else LOSS_TENSORS[loss],
        full_recompute=run.checkpointing in ("full", "offloaded"),
        offload_checkpoints=run.checkpointing == "offloaded",
        stops_early=not framework.recomputes_whole_layer,
        selective=run.checkpointing == "selective",
        lora=not full,
        lora_rank=0 if full else run.lora_rank,
        lora_targets=Projection.ALL if full else _projections(run.lora_targets),
        trains_embedding=not full and run.train_embeddings in ("embedding", "both"),
        trains_head=not full and run.train_embeddings in ("head", "both"),
        casts_adapters=not full and run.kernels == "eager" and casts & (base_bits == 16) & (not run.upcast),
        quantized=quantized,
        int8=not full and base_bits == 8,
        frozen_bytes=where(base_bits == 4, NF4_BYTES, where(base_bits == 8, 1, where(upcast, 4, value_bytes))),
        weight_bytes=weight_bytes,
        grad_bytes=4 if engine.fp32_grads and precision == "bf16-mixed" else weight_bytes,
        optimizer_bytes=OPTIMIZER_STATES[run.optimizer] * state_bytes + master_bytes,
        keeps_grads=master or engine.flat_grads,
        has_optimizer=steps,
        foreach=not one_pass,
        widens_grads=master and engine.widens_grads,
        muon=run.optimizer == "muon",
        offload_optimizer=offloaded,
        offload_params=run.offload in ("params", "both"),
        cpu_step=steps and not native and run.optimizer != "adamw8bit",
        loader_samples_per_s=float("inf") if run.loader_samples_per_s is None else run.loader_samples_per_s,
    )


def _with_experts(recipe: Recipe, run: Training, gpu: GPU, precision: str, routed: bool, model: Model) -> Recipe:
    """`recipe` with the way that the framework runs, adapts and quantises experts, where the model is `routed`.

    Unless peft finds the experts by name, they get adapters only if those are asked for.
    """
    if not anywhere(routed):
        return recipe
    framework = FRAMEWORKS[run.framework]
    # torch.nn.functional.grouped_mm has a kernel for bf16 on compute capabilities 9 and 10, and loops elsewhere
    one_kernel = gpu.hbm & (gpu.architecture in ("Hopper", "Blackwell") and precision in ("bf16", "bf16-mixed", "fp8"))
    there = ExpertsKernel[(run.experts_kernel or framework.experts_kernel).upper()]
    elsewhere = ExpertsKernel[(run.experts_kernel or framework.experts_kernel_elsewhere).upper()]
    kernel = where(one_kernel, there, elsewhere)
    grouped = kernel == ExpertsKernel.GROUPED
    kernel = where(grouped, where(one_kernel & (not framework.megatron_models), kernel, ExpertsKernel.CPP_LOOP), kernel)
    stock = grouped & (not framework.own_experts)  # transformers' stacked weights, which are no linear layers
    mlp = Projection.GATE_UP | Projection.DOWN
    targets = recipe.lora_targets & mlp
    adapted = run.lora_on_experts
    if adapted is None and not (model.experts_by_name or framework.own_experts):
        adapted = False
    if adapted is not None:
        targets = (targets or mlp) if adapted else Projection.NONE
    if targets & Projection.GATE_UP:  # gate and up are one tensor, except in a loop
        targets = where(kernel == ExpertsKernel.LOOP, targets, targets | Projection.GATE_UP)
    merges = routed & stock & (recipe.lora and adapted is not False)
    # bitsandbytes passes stacked weights by, whatever kernel runs them. A quantised checkpoint's are quantised already
    passed_by = (kernel != ExpertsKernel.LOOP) & (not (framework.own_experts or model.stored_bits))
    plain = passed_by if run.quantize_experts is None else not run.quantize_experts
    unfused = (kernel != ExpertsKernel.FUSED) & (not (framework.own_experts or recipe.compiled))  # Liger leaves it too
    return dataclasses.replace(
        recipe,
        experts_kernel=where(routed, kernel, ExpertsKernel.LOOP),
        clamped_swiglu=routed & unfused & model.clamped_swiglu,
        expert_targets=targets if recipe.lora else Projection.NONE,
        merges_adapters=merges,
        adapts_by_name=merges & (adapted is None),
        plain_experts=routed & recipe.quantized & plain,
    )


def _sharding(run: Training, recipe: Recipe) -> Sharding:
    engine, strategy = engine_of(run), STRATEGIES[run.strategy]
    wire_grad_bytes = recipe.value_bytes if strategy.shards_weights else recipe.grad_bytes
    each_micro_batch = strategy.shards_grads and not engine.defers_sync
    powersgd = run.compression == "powersgd"  # its hook waits for the GPU after each bucket
    overlap = (strategy.stage >= engine.overlaps_from_stage if run.overlap is None else run.overlap) and not powersgd
    if overlap and not engine.overlaps_pipeline:
        overlap = recipe.dims.pp == 1
    buckets = 0
    if engine.bucket_values:  # ZeRO has them. One replica takes the ZeRO stage that its offloading needs
        zero = (strategy.shards_optimizer or recipe.dims.replicas == 1) & (recipe.dims.pp == 1)
        buckets = where(zero, where(strategy.gathers_updates and overlap, 2, 1), 0)
    return Sharding(
        stage=strategy.stage,
        reshard=run.reshard,
        regathers_root=engine.regathers_root,
        kept_params=engine.kept_params,
        gathers_each_matrix=engine.gathers_each_matrix,
        reduces_each_matrix=engine.reduces_each_matrix and recipe.dims.pp == 1,  # a pipeline's layers are Megatron's
        scatters=strategy.shards_weights or (strategy.shards_optimizer and engine.scatters_grads),
        syncs_each_micro_batch=each_micro_batch if run.sync is None else run.sync == "micro_batch",
        wire_grad_bytes=wire_grad_bytes if run.grad_bits is None else run.grad_bits / 8,
        copies_grads=not strategy.shards_optimizer and not engine.flat_grads,
        bucket_bytes=buckets * engine.bucket_values * recipe.value_bytes,
        overlap=overlap,
        powersgd=powersgd,
        powersgd_rank=run.powersgd_rank if powersgd else 0,
        local_steps=run.local_steps,
    )
