"""What can run. There are three degrees, and each function yields the points of a grid at which a rule applies.

`impossible`: the settings contradict each other, and are refused.
`lacked`: the stated framework has no such option. It is timed as others run it, with a warning.
`gaps`: no library has this mix ready made. It can be estimated, but is never proposed.

As of torch 2.13, transformers 5.27 and DeepSpeed 0.20. The Trainer hands its work to one of the two.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from gpumodel.core.attention import WIDEST_FLASH_HEAD
from gpumodel.core.recipe import ParallelDims, Recipe
from gpumodel.core.shape import Shape
from gpumodel.core.trace import Trace
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.frameworks import FRAMEWORKS, STRATEGIES
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.machines import Machines, size_of
from gpumodel.inputs.model import Model
from gpumodel.inputs.training import Training
from gpumodel.vectorized.arrays import Array, anywhere, maximum

Refusals = Iterator[tuple[Array, str]]
"""Where settings are impossible, and the message that says why."""

TRAINERS = ("hf-trainer", "unsloth")
LAUNCHED = ("pytorch", "deepspeed", *TRAINERS)  # the frameworks whose limits are known, and whose code is printed
LACKS: dict[str, dict[str, tuple[str, ...]]] = {  # the choices that a framework does not have, by setting
    "pytorch": {"strategy": ("zero1", "zero2"), "offload": ("optimizer", "params")},
    "deepspeed": {"strategy": ("hsdp",), "compression": ("powersgd",)},
    **{trainer: {"checkpointing": ("selective",)} for trainer in TRAINERS},
}


def usual_precision(gpu: GPU) -> str:
    """Cards from before Ampere have no bf16."""
    return "fp16-mixed" if gpu.bf16_tflops is None else "bf16-mixed"


def attention_of(run: Training, model: Model) -> str:
    """The kernel that runs. transformers has no SDPA for attention sinks, and falls back to eager attention."""
    kernel = run.attention or FRAMEWORKS[run.framework].attention
    return "eager" if kernel == "sdpa" and model.attention_sinks else kernel


def wide_heads(shape: Shape) -> Array:
    """Whether FlashAttention cannot run some layers, as with Gemma 4's full ones."""
    return shape.kind == "transformer" and shape.global_width > WIDEST_FLASH_HEAD * shape.heads


def flash_beats_sdpa(shape: Shape, recipe: Recipe) -> bool:
    """Whether FlashAttention can run all of this model's layers, and skips work that SDPA would do."""
    kinds = shape.attention_kinds if shape.kind == "transformer" else []
    masked = any(recipe.padded or recipe.seq_len >= kind.window for kind in kinds)
    return masked and all(kind.width / shape.heads <= WIDEST_FLASH_HEAD for kind in kinds)


def refuse(refusals: Iterable[tuple[Array, str]]) -> None:
    """Raise the first that applies."""
    for applies, reason in refusals:
        if anywhere(applies):
            raise InputError(reason)


def _one(value: Array) -> str:
    """A setting's value for a message, unless it varies over a grid."""
    return "" if isinstance(value, np.ndarray) else f"{value:.0f} "


def impossible(
    model: Model, shape: Shape, cluster: Cluster, run: Training, dims: ParallelDims, seq_len: Array
) -> Refusals:
    gpus = cluster.gpus
    if shape.trace is not None:
        yield from impossible_for_trace(shape.trace, run)
    elif shape.kind != "transformer":
        family = model.family
        yield run.tp > 1, f"tp: {_one(run.tp)}needs a transformer, and this model is {family}. Use tp=1."
        yield run.pp > 1, f"pp: {_one(run.pp)}needs a transformer, and this model is {family}. Use pp=1."
        yield run.finetune != "full", f"finetune: {run.finetune} needs a transformer, not {family}. Use full."
    yield (
        gpus != dims.gpus,
        f"tp x pp: {_one(dims.model_parallel)}does not divide the {_one(gpus)}GPUs. Change tp, pp or the GPU count.",
    )
    yield from _too_many_parts(shape, run.tp, run.pp)
    for name, refusals in (("cp", _impossible_cp), ("ep", _impossible_ep), ("virtual_stages", _impossible_stages)):
        if anywhere(used := getattr(run, name) > 1):
            yield used & bool(cluster.machines), f"{name}: it is estimated on identical GPUs only. Use {name}=1."
            yield used & (shape.kind != "transformer"), f"{name}: it needs a transformer's shape. Use {name}=1."
            if shape.kind == "transformer":
                yield from ((used & applies, why) for applies, why in refusals(model, shape, run, dims, seq_len))
    if run.mean_seq_len is not None:
        yield (
            run.mean_seq_len > seq_len,
            f"mean_seq_len: {_one(run.mean_seq_len)}is above the cap, seq_len. Lower it, or raise seq_len.",
        )
        yield model.traits.unit != "tokens", "mean_seq_len: this model's samples all have one size. Leave it out."
    if run.target_len is not None:
        yield model.traits.stack != "encoder-decoder", "target_len: only t5 has one. Use seq_len alone."
    if run.objective == "dpo":
        yield model.traits.unit != "tokens", f"objective: dpo needs a language model, not {model.family}."
    if run.compression != "none":
        yield STRATEGIES[run.strategy].stage > 0, f"compression: {run.compression} is a hook of DDP. Use ddp."
        yield shape.kind == "custom", "compression: the sizes of this model's matrices are not known. Use none."
        yield (
            run.local_steps > 1,
            "compression: local steps send no gradients between nodes. Use one of the two.",
        )
    if anywhere(run.local_steps > 1):
        yield (
            (run.local_steps > 1) & (cluster.nodes > 1) & ((run.pp > 1) | (run.tp > cluster.gpus_per_node)),
            "local_steps: each node needs a whole copy of the model. Use pp=1, and tp inside a node.",
        )
    if not STRATEGIES[run.strategy].replicates:
        idle = f"strategy: {run.strategy} leaves some of the {_one(gpus)}GPUs idle. Use ddp or fsdp."
        yield dims.replicas > 1, idle
    if cluster.machines:
        yield from _impossible_on_mixed_gpus(cluster.machines, run)


def _not_among_replicas(name: str, degree: Array, run: Training, dims: ParallelDims) -> Refusals:
    yield (
        dims.replicas % degree != 0,
        f"{name}: {_one(degree)}does not divide the {_one(dims.replicas)}data-parallel replicas (GPUs / tp / pp). "
        f"Change {name} or the GPU count.",
    )
    yield not STRATEGIES[run.strategy].replicates, f"{name}: its GPUs must share their gradients. Use ddp or fsdp."
    yield run.local_steps > 1, f"{name}: it is not estimated together with local_steps. Use one of the two."


def _impossible_cp(model: Model, shape: Shape, run: Training, dims: ParallelDims, seq_len: Array) -> Refusals:
    cp = run.cp
    yield from _not_among_replicas("cp", cp, run, dims)
    yield model.traits.stack == "encoder-decoder", "cp: it is not estimated for an encoder-decoder. Use cp=1."
    yield seq_len < 2 * cp, f"cp: {_one(cp)}GPUs need two tokens each of a sample. Raise seq_len, or lower cp."
    linear, ulysses, states = shape.linear_share > 0, uses_ulysses(shape, run), passes_states(run)
    yield (
        linear & (states and run.linear_attention == "eager"),
        "cp: only flash-linear-attention passes states between GPUs. Use linear_attention=fused.",
    )
    yield (
        linear & (shape.linear_key_heads % (cp * run.tp) != 0) & (not states),
        f"cp: the {_one(shape.linear_key_heads)}key heads of linear attention do not divide among the "
        f"{_one(cp * run.tp)}GPUs (cp x tp). Use a divisor, or linear_cp=states.",
    )
    divides = _divides_heads(shape, run, cp)
    degrees = _ulysses_degrees(shape, run, dims) if anywhere(divides == 0) else ""
    uneven = (
        f"Ulysses cannot divide {_one(shape.heads)}attention heads and {_one(shape.kv_heads)}KV heads among the "
        f"{_one(cp * run.tp)}GPUs (cp x tp)"
    )
    for no_ring, what in (
        (shape.sliding_share > 0, "sliding-window layers"),
        (run.attention == "eager", "attention=eager"),
        (linear & (states or run.framework != "megatron"), "linear-attention layers, except as Megatron runs them"),
    ):
        yield no_ring & (divides == 0), f"cp: {uneven}, and a ring is not modelled with {what}. Use {degrees}."
        yield no_ring & (ulysses == 0), f"cp: a ring is not modelled with {what}. Use cp_kind=ulysses."
    yield ulysses & (divides == 0), f"cp: {uneven}. Use {degrees}, or cp_kind=ring."


def _ulysses_degrees(shape: Shape, run: Training, dims: ParallelDims) -> str:
    """The values of cp that Ulysses can run on these GPUs, for a message."""
    if np.ndim(_divides_heads(shape, run, dims.replicas)):
        return "a cp that divides the heads"
    fewer = range(2, int(min(dims.replicas, shape.heads)) + 1)
    degrees = [cp for cp in fewer if dims.replicas % cp == 0 and _divides_heads(shape, run, cp)]
    return " or ".join(f"cp={cp}" for cp in degrees or [1])


def passes_states(run: Training) -> bool:
    """axolotl splits linear attention as flash-linear-attention does. Megatron and ms-swift regroup its heads."""
    return run.framework != "megatron" if run.linear_cp is None else run.linear_cp == "states"


def _whole_kv_heads(shape: Shape) -> Array:
    return (shape.kv_heads + 0.5) // 1


def _divides_heads(shape: Shape, run: Training, cp: Array) -> Array:
    """Whether each GPU gets whole heads. A KV head may be copied, except by the libraries that regroup linear heads."""
    parts, kv_heads = cp * run.tp, _whole_kv_heads(shape)
    copied = (parts % kv_heads == 0) & ((shape.linear_share == 0) | passes_states(run))
    return (shape.heads % parts == 0) & ((kv_heads % parts == 0) | copied)


def cuts_kv_heads(shape: Shape, run: Training) -> Array:
    """Whether tensor parallelism would cut a KV head. Where the GPUs outnumber them, Megatron copies them instead."""
    if shape.kind != "transformer" or not anywhere(run.tp > 1):
        return False
    kv_heads = _whole_kv_heads(shape)
    return (kv_heads % run.tp != 0) & ((run.tp % kv_heads != 0) | (run.framework in LAUNCHED))


def uses_ulysses(shape: Shape, run: Training) -> Array:
    """Unless the kind is given, wherever it can run, as in axolotl and ms-swift. It sends less than a ring."""
    if shape.kind != "transformer" or not anywhere(run.cp > 1):
        return False
    return _divides_heads(shape, run, run.cp) if run.cp_kind is None else run.cp_kind == "ulysses"


def _impossible_ep(model: Model, shape: Shape, run: Training, dims: ParallelDims, seq_len: Array) -> Refusals:
    ep = run.ep
    yield shape.experts == 1, "ep: this model has no experts. Use ep=1."
    yield shape.experts % ep != 0, f"ep: {_one(ep)}does not divide the {_one(shape.experts)}experts. Use a divisor."
    # Megatron also lets the experts span the tensor ranks
    folded = (run.framework == "megatron") & (ep % dims.replicas == 0) & (dims.replicas * run.tp % ep == 0)
    yield from ((applies & (folded == 0), why) for applies, why in _not_among_replicas("ep", ep, run, dims))
    yield (
        dims.shards % dims.expert_replicas != 0,
        f"ep: {_one(ep)}does not divide the {_one(dims.shards)}replicas in a node. Lower it, or use fsdp.",
    )
    yield (
        (run.cp > 1) & (on_deepspeed(run) and STRATEGIES[run.strategy].shards_weights),
        "ep: DeepSpeed's ZeRO-3 cannot run it together with cp. Use one of the two, or zero2.",
    )
    yield run.compression != "none", "ep: PowerSGD would mix different experts' gradients. Use compression=none."


def _impossible_stages(model: Model, shape: Shape, run: Training, dims: ParallelDims, seq_len: Array) -> Refusals:
    yield run.pp == 1, "virtual_stages: it interleaves a pipeline. Give pp too, or use virtual_stages=1."
    yield run.pipeline == "sequential", "virtual_stages: stages that take turns gain nothing by it. Use pipeline=1f1b."
    yield (
        on_deepspeed(run),
        "virtual_stages: DeepSpeed has no interleaved 1F1B, and these settings run on it. Use virtual_stages=1, or "
        "framework=megatron.",
    )
    yield (
        (run.framework == "megatron") & (run.grad_accum % run.pp != 0),
        "virtual_stages: Megatron interleaves micro-batches in groups of pp. Raise grad_accum to pp or a multiple.",
    )
    yield (
        (run.framework in LAUNCHED) & (run.grad_accum % maximum(1, run.grad_accum // run.pp) != 0),
        f"virtual_stages: PyTorch cannot cut {_one(run.grad_accum)}micro-batches into equal rounds for "
        f"{_one(run.pp)}stages. Make grad_accum a multiple of pp.",
    )
    yield (
        run.pp * run.virtual_stages > shape.layers + 2,  # the embedding and the head may each be a stage
        f"virtual_stages: the {_one(shape.layers)}layers cannot fill {_one(run.pp * run.virtual_stages)}stages "
        "(pp x virtual_stages). Use fewer.",
    )


def impossible_batch(samples_per_replica: Array, run: Training, dims: ParallelDims) -> Refusals:
    """For a global batch that is given in tokens."""
    yield (
        samples_per_replica < 1 - 1e-9,
        f"global_batch_tokens: it has fewer samples than the {_one(dims.data_parallel)}copies of the model that "
        "share it. Raise it, or use fewer GPUs or a shorter seq_len.",
    )
    yield (
        samples_per_replica / run.micro_batch > run.grad_accum + 1,
        "global_batch_tokens: it takes over ten million micro-batches per step. Is it meant to be tokens?",
    )


def impossible_for_trace(trace: Trace, run: Training) -> Refusals:
    """The settings that cannot apply to a trace, and why."""
    for name in ("tp", "pp", "cp", "ep"):
        yield getattr(run, name) > 1, f"{name}: a trace does not say how to split the model. Use {name}=1, and fsdp."
    yield (
        run.finetune != "full",
        f"finetune: {run.finetune} cannot be added to a traced model. Trace it with peft's adapters in, as "
        "docs/models.md shows, or for a rough answer name a similar model whose shape is known, such as qwen3-32b.",
    )
    for name, traced in (
        ("kernels", ["eager"]),
        ("loss", ["eager", None]),
        ("attention", ["flash", "flash3", "sdpa", None]),
    ):
        yield (
            getattr(run, name) not in traced,
            f"{name}: {getattr(run, name)} cannot apply, since a trace runs the module's own kernels. Leave it out.",
        )
    yield run.precision == "fp8", "precision: fp8 cannot apply to a trace. Use bf16-mixed."
    yield run.compression != "none", "compression: a trace does not keep the sizes of its matrices. Use none."
    yield (
        run.checkpointing != "none" and not trace.blocks,
        "checkpointing: this module has no repeated blocks. Use none.",
    )
    for name in () if trace.any_length else ("seq_len", "mean_seq_len"):
        yield (
            getattr(run, name) is not None and getattr(run, name) != max(1, trace.tokens),
            f"{name}: this trace's samples have one size. Leave it out, or trace an example of another size.",
        )


def _impossible_on_mixed_gpus(machines: Machines, run: Training) -> Refusals:
    yield (
        math.gcd(*map(size_of, machines.nodes)) % run.tp != 0,
        "tp: a group would span different nodes, which would then wait for each other and for the network in "
        "every layer. Use a tp that divides each node's cards, and pp between nodes.",
    )
    yield (
        STRATEGIES[run.strategy].hybrid and machines.uneven,
        "strategy: hsdp needs equally many cards in every node, since each holds the same shards. Use fsdp or ddp.",
    )
    alike = math.gcd(*(count for node in machines.nodes for _, count in node))
    yield (
        (run.balance == "speed") & (run.pp == 1) & (alike % run.tp != 0),
        "balance: different cards in one tp group take equal parts of every layer. Use balance=equal, or a smaller tp.",
    )


def impossible_to_serve(model: Model, shape: Shape, cluster: Cluster, tp: Array, pp: Array) -> Refusals:
    yield bool(cluster.machines), "machines: inference is estimated on identical GPUs only. Ask for each kind with gpu."
    yield (
        shape.kind != "transformer" or shape.causal != 1,
        f"model: {shown(model.name or model.family)} is not a decoder whose shape is known. "
        "Use a llama, gpt2 or moe model.",
    )
    yield tp * pp > cluster.gpus, f"tp x pp: {_one(tp * pp)}is more than the {_one(cluster.gpus)}GPUs. Add GPUs."
    yield from _too_many_parts(shape, tp, pp)


def _too_many_parts(shape: Shape, tp: Array, pp: Array) -> Refusals:
    yield tp > shape.heads, f"tp: {_one(tp)}exceeds the {_one(shape.heads)}attention heads. Use fewer."
    yield pp > shape.layers, f"pp: {_one(pp)}exceeds the {_one(shape.layers)}layers. Use fewer stages."


def lacked(run: Training, stated: Collection[str]) -> Iterator[tuple[Array, str]]:
    """Where the stated framework cannot run a setting's value, and that setting. With none stated, some other can."""
    if "framework" in stated:
        yield from ((getattr(run, name) in values, name) for name, values in LACKS.get(run.framework, {}).items())
        yield from ((getattr(run, name) > 1, name) for name in ("tp", "pp") if run.framework in TRAINERS)


def on_deepspeed(run: Training) -> bool:
    """ZeRO-1 and ZeRO-2 are DeepSpeed's, and PyTorch offloads either everything or nothing."""
    only_there = STRATEGIES[run.strategy].gathers_updates or run.offload in ("optimizer", "params")
    return run.framework == "deepspeed" or (only_there and run.framework in LAUNCHED)


def gaps(
    model: Model, run: Training, dims: ParallelDims, machines: Machines | None = None
) -> Iterator[tuple[Array, tuple[str, ...]]]:
    """Where the library lacks a mix, and the settings that make up that mix."""
    if run.framework not in LAUNCHED:
        return
    strategy, replicated, offloads = STRATEGIES[run.strategy], dims.replicas > 1, run.offload != "none"
    tp, pp, powersgd = dims.tp > 1, dims.pp > 1, run.compression != "none"
    yield tp & (run.finetune != "full"), ("finetune", "tp")  # only a plain nn.Linear is split
    yield pp & (run.objective == "dpo"), ("objective", "pp")  # a schedule has no pass for the reference
    # DeepSpeed refuses this. PyTorch's schedules keep a stage's whole weights and gradients, which undoes the sharding
    yield pp & replicated & strategy.shards_grads, ("strategy", "pp")
    yield pp & offloads, ("offload", "pp")
    unsloth = run.framework == "unsloth"
    # DPO's loss needs a whole answer's sum, which only Unsloth gathers
    yield (dims.cp > 1) & (run.objective == "dpo" and not unsloth), ("objective", "cp")
    # axolotl divides adapters with the experts, but not bitsandbytes' weights. Unsloth leaves it all to transformers
    yield (dims.ep > 1) & bool(run.quantize_experts), ("quantize_experts", "ep")
    yield (dims.ep > 1) & (run.finetune != "full" and unsloth), ("finetune", "ep", "framework")
    yield (dims.replicas == 1) & (offloads and unsloth), ("offload", "framework")  # its FSDP needs several GPUs
    # Only what is sharded can be offloaded
    least_stage = {"none": 0, "optimizer": 1, "params": 3, "both": 3}[run.offload]
    yield replicated & (strategy.stage < least_stage), ("offload", "strategy")
    yield run.master_weights not in (None, on_deepspeed(run)), ("master_weights", "framework")
    if machines:
        others = ("framework",) if run.framework != "pytorch" else ("offload",) if offloads else ("strategy",)
        one_size = on_deepspeed(run) or run.framework in TRAINERS  # of batch, or of stage, on all ranks
        yield one_size and run.balance == "speed", ("balance", *others)
        # A device mesh has as many ranks in every node
        yield machines.uneven & (run.local_steps > 1) & (tp | (strategy.stage > 0)), ("local_steps", "strategy", "tp")
    if on_deepspeed(run):
        yield replicated & strategy.hybrid, ("strategy", "offload" if offloads else "framework")  # MiCS was removed
        yield pp & tp, ("tp", "pp")
        yield (dims.cp > 1) & pp, ("cp", "pp")
        # Under DeepSpeed axolotl hands cp to its Ulysses, which cannot split linear attention. ms-swift has its own
        yield (dims.cp > 1) & (anywhere(model.linear_layers) and passes_states(run)), ("cp", "strategy", "framework")
        if run.precision == "bf16":  # only ZeRO does without fp32 master weights, and when offloading only with Adam
            yield pp | (replicated & (strategy.stage == 0)), ("precision", "strategy", "pp")
            yield offloads and run.optimizer not in ("adamw", "adam"), ("precision", "offload", "optimizer")
        yield replicated & (run.sync == ("step" if strategy.shards_grads else "micro_batch")), ("strategy", "sync")
        yield replicated & powersgd, ("compression", "framework")
        yield run.local_steps > 1, ("local_steps", "strategy")
    else:
        yield tp & offloads, ("offload", "tp")
        yield (tp | pp) & powersgd, ("compression", "tp", "pp")
        yield (run.local_steps > 1) & (run.framework in TRAINERS), ("local_steps", "framework")
