"""A GPU, a model and training settings as the numbers that the core reads, with every default filled in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gpumodel.core import other_models
from gpumodel.core.arrays import GB, GIB, Number, anywhere, ceil, maximum, minimum, where
from gpumodel.core.attention import CONVOLUTION_TAPS, attention_weights
from gpumodel.core.links import Fabric
from gpumodel.core.recipe import ExpertsKernel, ParallelDims, Projection, Recipe, Sharding
from gpumodel.core.roofline import Device, Rate
from gpumodel.core.shape import CustomOp, Shape
from gpumodel.core.trace import Trace
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import Cluster, fabric
from gpumodel.inputs.frameworks import FRAMEWORKS, STRATEGIES, Framework
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import Model, typical_widths
from gpumodel.inputs.runnable import on_deepspeed
from gpumodel.inputs.training import OPTIMIZER_STATES, Training

P = ParamSpec("P")
T = TypeVar("T")

FORMAT_BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8}
HOPPER_OPERATIONS = 4096  # 16-bit, for each SM and clock. The H20 has a quarter of them
ECC_SHARE = 1 / 16  # datacenter GDDR cards keep their check bits in the same memory: an L40S shows 45 of 48 GiB
NF4_BYTES = 4.127 / 8  # 4 bits and doubly quantised scales (Dettmers et al. 2023)
# Of the logits' size, at the loss's peak. Eager: log-probabilities and two gradients. Compiled: the logits and their
# gradient. Fused losses work in chunks
LOSS_TENSORS = {"eager": 3, "compiled": 2, "fused": 0}


def _remembered(convert: Callable[P, T]) -> Callable[P, T]:
    """A plan, a table or a slider asks again and again about one model or card. Arrays have no hash, so not those."""
    cached = functools.lru_cache(maxsize=256)(convert)

    @functools.wraps(convert)
    def remembering(*args: P.args, **keywords: P.kwargs) -> T:
        try:
            return cached(*args, **keywords)  # type: ignore[arg-type]
        except TypeError:
            return convert(*args, **keywords)

    return remembering


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


# The hardware


def _rate(gpu: GPU, number_format: str) -> Rate:
    tensor_cores = number_format != "fp32" and (gpu.fp16_tflops is not None or gpu.bf16_tflops is not None)
    return Rate(gpu.tflops(number_format) * 1e12 / gpu.devices, FORMAT_BITS[number_format], tensor_cores)


@_remembered
def device_of(gpu: GPU, number_format: str, power_limit_w: Number | None = None, field: str = "precision") -> Device:
    """`gpu` running its layers in `number_format`. A format that it lacks is refused, in the name of `field`."""
    if gpu.tflops(number_format) is None:
        has = [name for name in ("fp32", "tf32", "fp16", "bf16", "fp8") if gpu.tflops(name) is not None]
        raise InputError(f"{field}: the {gpu.name} has no {number_format}. Use one based on {' or '.join(has)}.")
    half = "fp16" if gpu.bf16_tflops is None else "bf16"
    known_clock = gpu.sm_count is not None and gpu.boost_mhz is not None
    watts = float("inf") if gpu.tdp_w is None else gpu.tdp_w
    if power_limit_w is not None and gpu.tdp_w is None:
        raise InputError(f"power_limit_w: the {gpu.name} has no tdp_w to compare it with. Give tdp_w too.")
    amd = gpu.vendor.upper() == "AMD"
    hopper = gpu.architecture == "Hopper" and known_clock and gpu.bf16_tflops is not None
    cut_down = hopper and gpu.bf16_tflops * 1e6 / (gpu.sm_count * gpu.boost_mhz) < HOPPER_OPERATIONS / 2
    ecc = where(gpu.hbm, False, gpu.segment == "datacenter")
    linear = _rate(gpu, number_format)
    return Device(
        linear=linear,
        matmul=_rate(gpu, half) if FORMAT_BITS[number_format] == 8 else linear,
        vector_flops_per_s=gpu.fp32_tflops * 1e12 / gpu.devices,
        dual_issue=gpu.fp32_tflops * 1e6 / (128 * gpu.sm_count * gpu.boost_mhz) if known_clock else 2.0,
        bytes_per_s=gpu.memory_gb_s * GB / gpu.devices,
        capacity_bytes=gpu.memory_gib * GIB / gpu.devices * where(ecc, 1 - ECC_SHARE, 1),
        cache_bytes=0 if gpu.l2_mib is None else gpu.l2_mib * 2**20 / gpu.devices,
        watts=watts / gpu.devices,
        power_share=1.0 if power_limit_w is None else minimum(1.0, power_limit_w / watts),
        year=gpu.year,
        consumer=gpu.segment == "consumer",
        hbm=gpu.hbm,
        ecc=ecc,
        amd=amd,
        shared_memory=gpu.shared_memory,
        cut_down=cut_down,
        hopper_class=where(cut_down, False, gpu.hbm & (amd or gpu.architecture in ("Hopper", "Blackwell"))),
    )


_remembered_fabric = _remembered(fabric)


def fabric_of(cluster: Cluster) -> Fabric:
    """The cluster's links, as a copy that the caller may change."""
    return Fabric(*vars(_remembered_fabric(cluster)).values())


# The model


@_remembered
def shape_of(model: Model, framework: str = "pytorch") -> Shape:
    kind = model.traits.kind
    if model.trace is not None:
        return _traced(model.trace)
    if kind == "custom":
        params = _given(model.params, 0)
        own = tuple(CustomOp(**vars(operator)) for operator in model.operators)
        return Shape("custom", operators=own, params=params, layer_params=params)
    if kind == "resnet":
        shape = _resnet(model)
    elif kind == "mlp":
        shape = _mlp(model)
    else:
        shape = _transformer(with_assumed_shape(model) if model.shape_assumed else model, framework)
    if anywhere(model.extra_params < -shape.layer_params):
        raise InputError(f"extra_params: {shown(model.extra_params)} takes away more than the layers hold. Use less.")
    if model.params is not None:  # position tables and tied heads explain the difference, so the layers keep theirs
        shape.params = model.params
        shape.layer_params = minimum(shape.layer_params, model.params)
        shape.embedding_params = minimum(shape.embedding_params, model.params)
    return shape


def with_assumed_shape(model: Model) -> Model:
    """A typical shape for a model known by its parameter count alone, with the MLP sized to meet the count."""
    widths = typical_widths(model)
    hidden = widths["hidden"]
    vocab = _given(model.vocab, maximum(1, minimum(model.traits.vocab, model.params // (8 * hidden))))

    def shaped(layers: Number, ffn: Number) -> Model:
        return dataclasses.replace(model, **widths, params=None, vocab=vocab, layers=layers, ffn=ffn)

    def count(layers: Number, ffn: Number) -> Number:
        return _transformer(shaped(layers, ffn)).params

    usual = _given(model.ffn, (3.5 if model.traits.gated_mlp else 4) * hidden)
    per_layer = count(2, usual) - count(1, usual)
    layers = maximum(1, 1 + (model.params - count(1, usual) + per_layer / 2) // per_layer)
    exact = 1 + (model.params - count(layers, 1)) / (count(layers, 2) - count(layers, 1))
    step = where(hidden > 1024, 64, 8)
    return shaped(layers, _given(model.ffn, step * maximum(1, (exact + step / 2) // step)))


def _traced(trace: Trace) -> Shape:
    return Shape(
        "traced",
        layers=max(1, trace.blocks),
        hidden=trace.width,
        outer_weights=trace.cast_params,
        layer_params=trace.block_params,
        embedding_params=trace.embedding_params,
        params=trace.params,
        frozen_params=trace.frozen_params,
        frozen_layer_params=trace.frozen_block_params,
        trace=trace,
    )


def _resnet(model: Model) -> Shape:
    classes = _given(model.vocab, model.traits.vocab)
    body = sum(stage.params for stage in other_models.resnet_stages())
    params = body + (other_models.RESNET_FEATURES + 1) * classes
    return Shape(
        "resnet",
        other_models.RESNET_BLOCKS,
        other_models.RESNET_FEATURES,
        vocab=classes,
        layer_params=body,
        params=params,
    )


def _mlp(model: Model) -> Shape:
    """`layers` hidden layers between the inputs and the outputs."""
    hidden, inputs, outputs = model.hidden, _given(model.inputs, model.hidden), _given(model.vocab, model.traits.vocab)
    body = (model.layers - 1) * (hidden + 1) * hidden
    params = body + (inputs + 1) * hidden + (hidden + 1) * outputs
    return Shape("mlp", model.layers, hidden, width=inputs, vocab=outputs, layer_params=body, params=params)


def _transformer(model: Model, framework: str = "pytorch") -> Shape:
    family, hidden, code = model.traits, model.hidden, FRAMEWORKS[framework]
    gated = _given(model.gated_mlp, family.gated_mlp)
    heads = _given(model.heads, maximum(1, hidden // where(hidden > 1024, 128, 64)))
    head_dim = _given(model.head_dim, hidden / heads)
    decoder = _given(model.decoder_layers, model.layers) if family.stack == "encoder-decoder" else 0
    layers = model.layers + decoder
    shape = Shape(
        "transformer",
        layers=layers,
        hidden=hidden,
        heads=heads,
        width=heads * head_dim,
        kv_width=_given(model.kv_heads, heads) * head_dim,
        ffn=_given(model.ffn, 64 * ceil(hidden / 24) if gated else 4 * hidden),
        gated=gated,
        routed=model.experts > 1,
        experts=model.experts,
        active_experts=_given(model.active_experts, minimum(2, model.experts)),
        attentions=1 + decoder / layers,
        causal=1 if family.stack == "decoder" else decoder / (layers + decoder),
        rms_norm=family.rms_norm,
        qk_norm=model.qk_norm,
        post_norms=model.post_norms,
        joint_qkv=family.stack == "decoder" and not family.rms_norm,
        rotary=family.rotary,
        dropout=_given(model.dropout, family.dropout or (family.gpt2_extras and code.dropout)),
        unfused_gelu=_given(model.unfused_gelu, family.gpt2_extras and code.transformers_models),
        fp32_loss=_given(model.fp32_loss, True),
        vocab=_given(model.vocab, family.vocab),
    )
    _mix_layers(shape, model)
    _count_layers(shape, _given(model.bias, "none" if shape.rms_norm else "all"))
    _count_embedding_and_head(shape, model)
    return shape


def _norm_params(shape: Shape) -> Number:
    return shape.hidden if shape.rms_norm else 2 * shape.hidden  # LayerNorm has a bias too


def _mix_layers(shape: Shape, model: Model) -> None:
    """What some or all layers have beyond a plain attention and MLP."""
    for name in ("gated_attention", "keys_as_values", "shared_kv_layers", "extra_norms", "layer_embedding"):
        setattr(shape, name, getattr(model, name))
    head_dim = _given(model.global_head_dim, shape.width / shape.heads)
    shape.global_width = shape.heads * head_dim
    shape.global_kv_width = _given(model.global_kv_heads, _given(model.kv_heads, shape.heads)) * head_dim
    if anywhere(model.linear_layers):
        shape.linear_share = minimum(1, model.linear_layers / shape.layers)
        shape.linear_heads = _given(model.linear_heads, shape.heads)
        shape.linear_key_heads = _given(model.linear_key_heads, shape.linear_heads)
        shape.linear_head_dim = _given(model.linear_head_dim, 128)
    if model.sliding_window is not None:
        shape.sliding_window = model.sliding_window
        shape.sliding_share = minimum(1 - shape.linear_share, _given(model.sliding_layers, shape.layers) / shape.layers)
    if model.kv_rank is not None:
        shape.latent, shape.kv_rank, shape.q_rank, shape.rope_dim = True, model.kv_rank, model.q_rank, model.rope_dim
        shape.value_ratio = _given(model.value_head_dim, head_dim) / head_dim
    shape.shared_ffn, shape.dense_ffn = model.shared_ffn, _given(model.dense_ffn, 0)
    shape.dense_share = minimum(1, model.dense_layers / shape.layers)


def _count_layers(shape: Shape, bias: str) -> None:
    """The parameters and the matrices of an average layer."""
    weights, hidden, usual = attention_weights(shape), shape.hidden, 1 - shape.dense_share
    attention = sum(share * weight.count * weight.inputs * weight.outputs for share, weight in weights)
    # Linear attention also has its convolution, two numbers for each head, and a norm
    vectors = CONVOLUTION_TAPS * shape.linear_qkv_width + 2 * shape.linear_heads + shape.linear_head_dim
    attention = attention + shape.linear_share * vectors + shape.q_rank + shape.kv_rank  # and latent attention's norms
    mlps = usual * (shape.experts + where(shape.shared_ffn, 1, 0)) + shape.dense_share
    ffn = usual * (shape.experts * shape.ffn + shape.shared_ffn) + shape.dense_share * shape.dense_ffn
    mlp = (shape.mlp_inputs + 1) * hidden * ffn + shape.routed_share * shape.experts * hidden  # with the router
    if bias != "none":
        attention = attention + shape.width + 2 * shape.kv_width
    if bias == "all":
        shape.biased = True
        attention, mlp = attention + hidden, mlp + shape.mlp_inputs * ffn + mlps * hidden
    others = shape.blocks * _norm_params(shape) + 2 * hidden * shape.layer_embedding
    shape.layer_params = (shape.layers * (shape.attentions * attention + mlp + others) + 0.5) // 1
    shape.layer_matrices = sum(share * weight.count for share, weight in weights) + (shape.mlp_inputs + 1) * mlps


def _count_embedding_and_head(shape: Shape, model: Model) -> None:
    """What lies before and after the layers: embeddings, a last norm and the head."""
    hidden = shape.hidden
    others = _norm_params(shape) + model.extra_params
    shape.embedding_params = model.positions * hidden
    if model.traits.patches:  # patches are projected, and one token of each image is classified
        shape.outer_weights = _given(model.inputs, 3 * 16 * 16) * hidden
        others = others + 2 * hidden + ((hidden + 1) * shape.vocab if model.lm_head else 0)
    else:
        narrow = _given(model.inputs, hidden)  # a narrower embedding is projected in, and out again
        shape.outer_weights = where(narrow != hidden, 2 * narrow * hidden, 0)
        own = shape.layers * shape.layer_embedding  # each layer's is looked up, and also projected from the first
        shape.outer_weights = shape.outer_weights + hidden * own
        shape.embedding_params = shape.embedding_params + shape.vocab * (narrow + own)
        if model.lm_head:
            shape.has_head, shape.head_width = True, narrow
            if not _given(model.tied_embeddings, model.traits.tied_embeddings):
                others = others + narrow * shape.vocab
            if model.traits.masked_lm_head:
                shape.outer_weights = shape.outer_weights + hidden * hidden
                others = others + 3 * hidden + shape.vocab
    shape.params = shape.layer_params + shape.embedding_params + shape.outer_weights + others


# Training. docs/model.md has the sources


def engine_of(run: Training) -> Framework:
    """The framework that holds and sends the state. Others hand to DeepSpeed what only it can do."""
    return FRAMEWORKS["deepspeed" if on_deepspeed(run) else run.framework]


@functools.cache
def _projections(names: str) -> Projection:
    return Projection(sum(Projection[name.upper()] for name in names.split("+")))


def recipe_of(run: Training, precision: str, seq_len: Number, dims: ParallelDims) -> Recipe:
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
        flash=run.attention != "eager",
        sdpa=(run.attention or framework.attention) == "sdpa",
        tuned_attention=(run.attention or framework.attention) in ("flash3", "sdpa"),
        padded=run.mean_seq_len is not None and run.micro_batch * (2 if run.objective == "dpo" else 1) > 1,
        delta_loop=run.linear_attention == "eager",
        fused=run.kernels != "eager",
        compiled=run.kernels == "compiled",
        native=native,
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
        steps=steps,
        foreach=not one_pass,
        widens_grads=master and engine.widens_grads,
        muon=run.optimizer == "muon",
        offload_optimizer=offloaded,
        offload_params=run.offload in ("params", "both"),
        cpu_step=steps and not native and run.optimizer != "adamw8bit",
        loader_samples_per_s=float("inf") if run.loader_samples_per_s is None else run.loader_samples_per_s,
    )


def with_experts(recipe: Recipe, run: Training, gpu: GPU, precision: str, routed: bool, model: Model) -> Recipe:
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


def sharding_of(run: Training, recipe: Recipe) -> Sharding:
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
