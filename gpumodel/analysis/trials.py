"""The changes that what_if.py tries, as settings. Whether they can run, fit or help is for it to find."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from gpumodel.analysis.host_advice import Settings, host_remedies
from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.core.step import Step
from gpumodel.inputs.cluster import USUAL_NODE
from gpumodel.inputs.frameworks import FRAMEWORKS, STRATEGIES
from gpumodel.inputs.runnable import TRAINERS, flash_beats_sdpa, usual_precision, wide_heads
from gpumodel.inputs.training import ATTENTION

FAST_LOADER = {"loader_samples_per_s": None}
LEAST_CP_TOKENS = 2048  # on each GPU. With fewer, activations are not what fills its memory
LONG_SAMPLE = 16_384  # tokens. Shorter ones fit on one GPU, and splitting them only adds communication
MOST_CP = 64


def _accumulating(scenario: Scenario, count: int) -> Settings:
    """Where the global batch is given, the accumulation follows from it and cannot be given too."""
    return {"grad_accum": count} if scenario.global_batch_tokens is None else {}


def _micro_batch(scenario: Scenario, size: int) -> Settings:
    """Another micro-batch, with the accumulation that keeps the global batch, if there is one."""
    samples = scenario.training.micro_batch * scenario.training.grad_accum
    keeps = samples % size == 0 and samples // size <= SETTINGS["grad_accum"].most
    return {"micro_batch": size, **(_accumulating(scenario, samples // size) if keeps else {})}


def _new(scenario: Scenario, trials: Iterable[Settings]) -> list[Settings]:
    """Each trial without the settings that the scenario has already, if any are left."""
    now = {**vars(scenario.cluster), **vars(scenario.training), "precision": scenario.precision}
    changed = ({name: value for name, value in trial.items() if now[name] != value} for trial in trials)
    return list({tuple(trial.items()): trial for trial in changed if trial}.values())


def by_speed(scenario: Scenario) -> list[Settings]:
    return _new(scenario, [{"balance": "speed"}]) if scenario.cluster.machines else []


def _better_attention(scenario: Scenario) -> list[Settings]:
    """SDPA comes with PyTorch, so FlashAttention-2 is worth installing only where it does less."""
    inputs = scenario.step_inputs()
    trials = [{"attention": "flash" if scenario.model.attention_sinks else "sdpa"}] * (not inputs.recipe.flash)
    if (inputs.recipe.sdpa or not inputs.recipe.flash) and not scenario.model.attention_sinks:
        trials += [{"attention": "flash"}] * flash_beats_sdpa(inputs.shape, inputs.recipe)
    return trials + [{"linear_attention": "fused"}] * inputs.recipe.eager_linear_attention


def _tuned_attention(scenario: Scenario) -> list[Settings]:
    """Only on the cards that those kernels were written for. A config's edit names FlashAttention-3, for Hopper."""
    inputs, hopper = scenario.step_inputs(), scenario.cluster.gpu.architecture == "Hopper"
    runs = inputs.device.hopper_class and inputs.recipe.value_bytes == 2 and (hopper or scenario.job is None)
    return [{"attention": "flash3"}] * bool(runs and not wide_heads(inputs.shape))


def less_compute(scenario: Scenario) -> Iterator[Settings]:
    run = scenario.training
    yield from (_micro_batch(scenario, run.micro_batch * times) for times in (4, 2))
    if run.checkpointing == "none":
        yield {**_micro_batch(scenario, run.micro_batch * 4), "checkpointing": "full"}
    else:
        yield from _new(scenario, [{"checkpointing": "none"}, {"checkpointing": "full"}])
    yield from _new(scenario, [_accumulating(scenario, run.grad_accum * 8)])
    yield from by_speed(scenario)
    yield from _new(scenario, [{"kernels": "compiled"}, {"kernels": "fused"}, *_better_attention(scenario)])
    yield from _new(scenario, _tuned_attention(scenario))
    yield from _new(scenario, [{"offload": "none"}, FAST_LOADER, {"pipeline": "1f1b"}])
    if scenario.precision in ("fp32", "tf32"):
        yield {"precision": usual_precision(scenario.cluster.gpu)}


def less_communication(scenario: Scenario, step: Step) -> Iterator[Settings]:
    run, sharding = scenario.training, step.inputs.sharding
    if sharding.wire_grad_bytes > 2:
        yield {"grad_bits": 16}
    if sharding.syncs_each_micro_batch and run.grad_accum > 1:
        yield {"sync": "step"}
    if not sharding.overlap:
        yield {"overlap": True}
    if sharding.shards_weights:
        yield {"reshard": False}
    if scenario.dims.replicas > 1:  # the strategies that shard less, and so send less
        stage, across = STRATEGIES[run.strategy].stage, scenario.cluster.nodes > 1
        lighter = [name for name, one in STRATEGIES.items() if one.stage < stage or (one.hybrid and across)]
        yield from _new(scenario, [{"strategy": name} for name in lighter])
    if run.tp > 1:
        yield {"tp": 1}
    if run.cp > 1 and not step.inputs.recipe.ulysses:
        yield {"cp_kind": "ulysses"}
    for fewer in {1, run.cp // 2} if run.cp > 1 else ():
        yield from _new(scenario, [{"cp": fewer, **_accumulating(scenario, max(1, run.grad_accum * fewer // run.cp))}])


def better_links(scenario: Scenario, step: Step) -> Iterator[Settings]:
    cluster = scenario.cluster
    if cluster.nodes > 1:
        yield from _new(scenario, [{"inter_gbps_per_node": max(100, 2 * cluster.network_gbps), "rdma": True}])
    yield from host_remedies(scenario, step.inputs.fabric)


def activation_savings(scenario: Scenario) -> list[Settings]:
    """The cheapest first."""
    run = scenario.training
    savings, trace = by_speed(scenario), scenario.model.trace
    if trace is None:  # a trace runs its own kernels
        savings += [*_better_attention(scenario), *[{"loss": "fused"}] * (scenario.unit == "tokens")]
        savings += [{"kernels": "fused"}] * (run.kernels == "eager")
    savings += [_micro_batch(scenario, size) for size in dict.fromkeys((max(1, run.micro_batch // 2), 1))]
    if run.checkpointing != "offloaded" and (trace is None or trace.blocks):
        savings += [{"checkpointing": "full"}, {"checkpointing": "offloaded"}]
    return _new(scenario, savings)


def sharded(scenario: Scenario) -> list[list[Settings]]:
    """Places on the cards: as they are, sharded in part, and sharded whole. In a group, a later one saves more."""
    if scenario.dims.replicas == 1:
        return [[{}]]
    stage = STRATEGIES[scenario.training.strategy].stage
    partly = [{"strategy": name} for name, one in STRATEGIES.items() if stage < one.stage and not one.shards_weights]
    wholly: list[Settings] = [{"strategy": "hsdp"}] * (scenario.cluster.nodes > 1 and stage < 3)
    return [[{}], partly, _new(scenario, [*wholly, {"strategy": "fsdp", "reshard": True}])]


def offloaded(scenario: Scenario) -> list[Settings]:
    """Few libraries offload a model that tp or pp splits, so the last one undoes that."""
    whole = {"strategy": "fsdp", "offload": "both", "tp": 1, "pp": 1}
    if scenario.cluster.gpus == 1:
        return _new(scenario, [{"offload": "optimizer"}, {"offload": "both"}])
    return _new(scenario, [{"strategy": "zero2", "offload": "optimizer"}, whole])


def without_waiting_gradients(scenario: Scenario, places: Iterable[Settings]) -> Iterator[Settings]:
    """Each place, and then the same without the whole gradients that FSDP holds while it accumulates under no_sync."""
    run = scenario.training
    defers = run.sync == "step" or (run.sync is None and FRAMEWORKS[run.framework].defers_sync)
    for place in places:
        yield place
        if defers and run.grad_accum > 1 and STRATEGIES[place.get("strategy", run.strategy)].shards_weights:
            yield place | _micro_batch(scenario, run.micro_batch * run.grad_accum)
            yield place | {"sync": "micro_batch"}


def usual_places(scenario: Scenario) -> list[Settings]:
    """From the one that costs least to the one that saves most."""
    as_it_is, *groups = sharded(scenario)
    partly, wholly = groups or ([], [])
    return [*as_it_is, *partly[:1], *wholly, *offloaded(scenario)]


def split(scenario: Scenario) -> list[Settings]:
    """One replica in each node or in all of them, which takes the batch of those that it replaces."""
    run, dims, size = scenario.training, scenario.dims, scenario.cluster.gpus_per_node
    layouts = dict.fromkeys([(1, size), (size, 1), (1, dims.gpus), (size, scenario.cluster.nodes)])
    wider = [(tp, pp) for tp, pp in layouts if tp * pp > dims.model_parallel and tp * pp % dims.model_parallel == 0]
    each = run.grad_accum / dims.model_parallel
    return _new(scenario, [{"tp": tp, "pp": pp, **_accumulating(scenario, round(each * tp * pp))} for tp, pp in wider])


def long_samples(scenario: Scenario, places: Iterable[Settings]) -> Iterator[Settings]:
    """Each place with its samples split over more and more GPUs, which take the batches of those that they replace."""
    run, replicas = scenario.training, int(scenario.dims.replicas)
    degrees = [cp for cp in range(2 * run.cp, min(replicas, MOST_CP) + 1, run.cp) if replicas % cp == 0]
    for place, cp in itertools.product(places, degrees):
        if scenario.seq_len / cp >= LEAST_CP_TOKENS:
            yield place | {"cp": cp} | _accumulating(scenario, run.grad_accum * cp // run.cp)


def bases(scenario: Scenario) -> list[list[Settings]]:
    """Smaller weights or state, which change what is learned. A group's last does what its others do."""
    run = scenario.training
    half = {"precision": "bf16"} if scenario.cluster.gpu.bf16_tflops is not None else {}
    small = {"optimizer": "adamw8bit"} if run.optimizer in ("adam", "adamw") else {}
    short_of_qlora: list[list[Settings]] = [[small, half, half | small], [{"finetune": "lora"}]]
    qlora: Settings = {"finetune": "qlora", **({"base_bits": 4} if run.base_bits else {})}
    groups = [*short_of_qlora * (run.finetune == "full"), [qlora]]
    if scenario.model.experts > 1:  # they hold most of the weights, and most of the adapters
        can_quantize = run.framework in TRAINERS or "framework" not in scenario.stated or scenario.job is not None
        smallest = qlora | ({"quantize_experts": True} if can_quantize else {})
        spared: Settings = {"lora_on_experts": False}
        if scenario.job:  # a config has no key for that alone: peft finds the experts by the MLP's names
            spared["lora_targets"] = ATTENTION
        groups += [[smallest]] * can_quantize + [[smallest | spared]]
    return [new for group in groups if (new := _new(scenario, group))]


def shorter(scenario: Scenario) -> list[Settings]:
    return [{"seq_len": scenario.seq_len // part} for part in (2, 4, 16, 64) if scenario.seq_len >= 128 * part]


def more_gpus(scenario: Scenario) -> list[Settings]:
    """Fuller nodes, then more of them."""
    cluster = scenario.cluster
    sizes = [{"gpus_per_node": size} for size in (2, 4, USUAL_NODE) if size > cluster.gpus_per_node]
    full = max(USUAL_NODE, cluster.gpus_per_node)
    sizes += [{"gpus_per_node": full, "nodes": cluster.nodes * times} for times in (2, 4, 8, 16, 32, 64)]
    return _new(scenario, [{**size, "strategy": "fsdp"} for size in sizes])
