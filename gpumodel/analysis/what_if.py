"""The one what-if search: the changes that can run, fit and speed a step up, or that make it fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from gpumodel.analysis.caveats import learning_notes
from gpumodel.analysis.notes import Note
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import LEAST_LEAD, cluster_rate, memory_ends
from gpumodel.core.arrays import GIB
from gpumodel.core.errors import InputError
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.core.settings import settings_of
from gpumodel.core.timing.constants import fitted
from gpumodel.core.timing.memory import memory_of
from gpumodel.core.timing.step import Step
from gpumodel.core.workload.libraries import gaps
from gpumodel.core.workload.strategies import STRATEGIES

Settings = dict[str, Any]

KINDS = {
    "same": (),
    "rounding": ("precision", "optimizer", "grad_bits"),
    "batch": (),  # a step has more samples
    "method": ("finetune", "seq_len", "local_steps", "compression"),
    "hardware": (*settings_of(Cluster), "loader_samples_per_s"),
}
"""What a change alters besides the speed, the mildest first, and the settings that do so."""

BETTER_HOST = {"host": "direct", "gpus_per_uplink": 1, "intra_link": "pcie5x16", "p2p": True, "bus_gb_s": None}
NVLINK_BRIDGE = {"intra_link": "nvlink-bridge", "bus_gb_s": None}
FAST_LOADER = {"loader_samples_per_s": None}
LOCAL_STEPS = 30  # the period whose cost in loss is published
POWERSGD_RANK = 32  # what PyTorch's documentation gives for language models
NETWORK_LIMIT = 1.25  # the network is the limit if all but doing without it gains this much
FULL_NODE = 8  # GPUs


@dataclasses.dataclass(frozen=True)
class Change:
    settings: Settings
    kind: str  # of KINDS
    gain: float  # all GPUs' throughput, after over before
    scenario: Scenario  # after
    step: Step

    @property
    def device_gib(self) -> float:
        return float(self.step.memory.device_bytes / GIB)

    @property
    def changes_learning(self) -> bool:
        return self.kind in ("rounding", "batch", "method")

    @property
    def notes(self) -> list[Note]:
        """What it is known to cost in loss."""
        return [note for applies, note in learning_notes(self.scenario) if applies]


def _after(scenario: Scenario, settings: Settings) -> Scenario:
    """bus_gb_s=None stands for other links, so it also drops what the rig measured on the present ones."""
    if scenario.rig is not None and settings.get("bus_gb_s", 0) is None:
        factors = dataclasses.replace(scenario.rig.factors, link_speed=1.0)
        rig = dataclasses.replace(scenario.rig, settings={}, factors=factors)
        scenario = Scenario(scenario.model, scenario.cluster, scenario.training, rig)
    return scenario.replace(**settings)


def step_with(scenario: Scenario, settings: Settings) -> Step:
    """The step with other settings, which may be arrays. An impossible one is refused."""
    return Step(_after(scenario, settings).step_inputs())


def tried(scenario: Scenario, step: Step, trials: Iterable[Settings]) -> Iterator[Change]:
    """Each trial that is possible and that the stated framework can run, whether it fits or not."""
    for settings in trials:
        try:
            after = _after(scenario, settings)
            timed = Step(after.step_inputs())
        except InputError:
            continue
        if not _lacks(after, settings):
            kinds = [kind for kind, names in KINDS.items() if not settings.keys().isdisjoint(names)]
            kinds += ["batch"] * (_global_batch(timed) > _global_batch(step))
            kind = max(kinds, key=list(KINDS).index, default="same")
            yield Change(settings, kind, float(cluster_rate(timed) / cluster_rate(step)), after, timed)


def _lacks(after: Scenario, settings: Settings) -> bool:
    """Whether these settings are part of a mix that cannot be launched. A gap that the job had before is not theirs."""
    gaps_here = (name for where, names in gaps(after.training, after.dims) if where for name in names)
    return not settings.keys().isdisjoint([*after.unavailable(), *gaps_here])


def _global_batch(step: Step) -> float:
    return float(step.samples_per_gpu * step.inputs.dims.gpus)


def helpful_changes(scenario: Scenario, step: Step, keep: Collection[str] = ()) -> list[Change]:
    """`keep` names settings that must stay as they are."""
    return speed_ups(scenario, step, keep) if step.fits else fit_remedies(scenario, step, keep)


def speed_ups(scenario: Scenario, step: Step, keep: Collection[str] = ()) -> list[Change]:
    """The changes that fit and gain enough to tell, the fastest first, and only the best of each setting."""
    changes = list(tried(scenario, step, _work_trials(scenario)))
    if step.free.step_s * LEAST_LEAD < step.schedule.step_s:
        changes += tried(scenario, step, [*_traffic_trials(scenario, step), *_link_trials(scenario, step)])
        changes += _network_changes(scenario, step)
    best: dict[str, Change] = {}
    for change in sorted(changes, key=lambda change: -change.gain):
        if change.gain >= LEAST_LEAD and change.step.fits and change.settings.keys().isdisjoint(keep):
            best.setdefault(next(iter(change.settings)), change)
    return list(best.values())


def _micro_batch(scenario: Scenario, size: int) -> Settings:
    """Another micro-batch, with the accumulation that keeps the global batch, if there is one."""
    samples = scenario.training.micro_batch * scenario.training.grad_accum
    return {"micro_batch": size, **({"grad_accum": samples // size} if samples % size == 0 else {})}


def _work_trials(scenario: Scenario) -> Iterator[Settings]:
    run = scenario.training
    yield from (_micro_batch(scenario, run.micro_batch * times) for times in (4, 2))
    if run.checkpointing == "none":
        yield {**_micro_batch(scenario, run.micro_batch * 4), "checkpointing": "full"}
    else:
        yield from _new(scenario, [{"checkpointing": "none"}, {"checkpointing": "full"}])
    yield {"grad_accum": run.grad_accum * 8}
    yield from _new(scenario, [{"kernels": "compiled"}, {"kernels": "fused"}, {"attention": "flash"}])
    yield from _new(scenario, [{"offload": "none"}, FAST_LOADER, {"pipeline": "1f1b"}])
    if scenario.precision in ("fp32", "tf32"):
        yield {"precision": "fp16-mixed" if scenario.cluster.gpu.bf16_tflops is None else "bf16-mixed"}


def _new(scenario: Scenario, trials: Iterable[Settings]) -> list[Settings]:
    """Each trial without the settings that the scenario has already, if any are left."""
    now = {**vars(scenario.cluster), **vars(scenario.training), "precision": scenario.precision}
    changed = ({name: value for name, value in trial.items() if now[name] != value} for trial in trials)
    return [trial for trial in changed if trial]


def _traffic_trials(scenario: Scenario, step: Step) -> Iterator[Settings]:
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


def _link_trials(scenario: Scenario, step: Step) -> Iterator[Settings]:
    cluster = scenario.cluster
    if cluster.nodes > 1:
        yield {"inter_gbps_per_node": max(100, 2 * cluster.network_gbps), "rdma": True}
    if cluster.gpus_per_node > max(1, step.inputs.fabric.nvlink_gpus):
        yield BETTER_HOST
        if cluster.gpus_per_node == 2:
            yield NVLINK_BRIDGE


def _network_changes(scenario: Scenario, step: Step) -> list[Change]:
    """These may cost loss, so they are offered only where the network between machines is the limit."""
    times = step.times()
    waits_most = times["exposed_comm_s"] > max(times["compute_s"], times["memory_s"]) or times["comm_s"] > step.gpu_s
    if scenario.cluster.nodes == 1 or scenario.training.local_steps >= LOCAL_STEPS or not waits_most:
        return []
    local = list(tried(scenario, step, [{"local_steps": LOCAL_STEPS}]))
    if not local or local[0].gain < NETWORK_LIMIT:
        return []
    return [*local, *tried(scenario, step, [{"compression": "powersgd", "powersgd_rank": POWERSGD_RANK}])]


def fit_remedies(scenario: Scenario, step: Step, keep: Collection[str] = ()) -> list[Change]:
    """What makes a job fit: the mildest kind first, and the fastest first within a kind.

    A remedy is a base, a place for the weights and their state, and the savings on activations that it still needs.
    One that changes more than another is left out unless it is faster.
    """
    savings = [saving for saving in _activation_savings(scenario) if saving.keys().isdisjoint(keep)]

    def first_fit(starts: Iterable[Settings], surely: bool = False) -> list[Settings]:
        return _first_fit(scenario, (start for start in starts if start.keys().isdisjoint(keep)), savings, surely)

    on_cards, offloaded = _sharded(scenario), _offloaded(scenario)
    trials = [trial for places in on_cards for trial in first_fit(places)]
    trials = trials or [*first_fit(_split(scenario)), *first_fit(offloaded)]  # these are hard to set up, or slow
    on_host_alone = all("offload" in trial for trial in trials)
    more_gpus = first_fit(_more_gpus(scenario)) if on_host_alone else []
    places = [*(place for places in on_cards for place in places), *offloaded]
    if trials and not any(_fits(scenario, trial, surely=True) for trial in trials):
        trials += first_fit(places, surely=True)
    for base in _bases(scenario):
        trials += first_fit({**base, **place} for place in places)
    lengths = (scenario.seq_len // part for part in (2, 4, 16, 64) if scenario.seq_len >= 128 * part)
    trials = trials or first_fit({"seq_len": length} for length in lengths)
    kept: list[Change] = []
    for remedy in sorted(tried(scenario, step, trials), key=lambda one: (list(KINDS).index(one.kind), -one.gain)):
        if remedy.kind == "same" or all(_beats(remedy, milder) for milder in kept):
            kept.append(remedy)
    return [*kept, *tried(scenario, step, more_gpus)]


def _beats(remedy: Change, milder: Change) -> bool:
    """LoRA and QLoRA train different things, so neither rules the other out."""
    return remedy.gain > LEAST_LEAD * milder.gain or remedy.kind == milder.kind == "method"


def _activation_savings(scenario: Scenario) -> list[Settings]:
    """Those that the framework has, the cheapest first."""
    run = scenario.training
    savings: list[Settings] = [{"attention": "flash"}]
    savings += [{"loss": "fused"}] * (scenario.unit == "tokens")
    savings += [{"kernels": "fused"}] * (run.kernels == "eager")
    savings += [_micro_batch(scenario, size) for size in dict.fromkeys((max(1, run.micro_batch // 2), 1))]
    savings += [{"checkpointing": "full"}, {"checkpointing": "offloaded"}] * (run.checkpointing != "offloaded")
    return [saving for saving in _new(scenario, savings) if not _lacks(scenario.replace(**saving), saving)]


def _sharded(scenario: Scenario) -> list[list[Settings]]:
    """Places on the cards: as they are, sharded in part, and sharded whole. In a group, a later one saves more."""
    if scenario.dims.replicas == 1:
        return [[{}]]
    stage = STRATEGIES[scenario.training.strategy].stage
    partly = [{"strategy": name} for name, one in STRATEGIES.items() if stage < one.stage and not one.shards_weights]
    wholly: list[Settings] = [{"strategy": "hsdp"}] * (scenario.cluster.nodes > 1 and stage < 3)
    return [[{}], partly, _new(scenario, [*wholly, {"strategy": "fsdp", "reshard": True}])]


def _offloaded(scenario: Scenario) -> list[Settings]:
    if scenario.dims.replicas == 1:
        return _new(scenario, [{"offload": "optimizer"}, {"offload": "both"}])
    return _new(scenario, [{"strategy": "zero2", "offload": "optimizer"}, {"strategy": "fsdp", "offload": "both"}])


def _split(scenario: Scenario) -> list[Settings]:
    """One replica in each machine, which does the work of all its GPUs."""
    size, count = scenario.cluster.gpus_per_node, scenario.training.grad_accum
    whole = scenario.dims.model_parallel == 1 and size > 1
    return [{split: size, "grad_accum": count * size} for split in ("pp", "tp") if whole]


def _bases(scenario: Scenario) -> list[Settings]:
    """Smaller weights or state, which change what is learned."""
    run = scenario.training
    half = {"precision": "bf16"} if scenario.cluster.gpu.bf16_tflops is not None else {}
    small = {"optimizer": "adamw8bit"} if run.optimizer in ("adam", "adamw") else {}
    bases = _new(scenario, [half, small, half | small]) if run.finetune == "full" else []
    return bases + _new(scenario, [{"finetune": method} for method in ("lora", "qlora") if run.finetune != "qlora"])


def _more_gpus(scenario: Scenario) -> list[Settings]:
    """Fuller machines, then more of them."""
    cluster = scenario.cluster
    sizes = [{"gpus_per_node": size} for size in (2, 4, FULL_NODE) if size > cluster.gpus_per_node]
    full = max(FULL_NODE, cluster.gpus_per_node)
    sizes += [{"gpus_per_node": full, "nodes": cluster.nodes * times} for times in (2, 4, 8, 16, 32, 64)]
    return _new(scenario, [{**size, "strategy": "fsdp"} for size in sizes])


def _fits(scenario: Scenario, settings: Settings, surely: bool) -> bool:
    """`surely`: at the high end of the memory's range too."""
    try:
        after = scenario.replace(**settings)
        inputs = after.step_inputs()
    except InputError:
        return False
    if _lacks(after, settings) or inputs.shape.heads % inputs.dims.tp:
        return False
    memory = memory_of(inputs.at_longest, fitted())
    needed_bytes = memory_ends(memory, fitted())[1][0] if surely else memory.needed_bytes
    return bool(needed_bytes <= inputs.device.capacity_bytes)


def _merged(parts: Iterable[Settings]) -> Settings:
    return {name: value for part in parts for name, value in part.items()}


def _first_fit(scenario: Scenario, starts: Iterable[Settings], savings: list[Settings], surely: bool) -> list[Settings]:
    """The first start that can be made to fit, with only the savings that it needs. Empty if there is none."""
    for start in starts:
        own = [_beside(scenario, start, saving) for saving in savings]
        if not _fits(scenario, _merged([start, *own]), surely):
            continue
        if _fits(scenario, start, surely):
            return [start]
        for saving in own[::-1]:  # the costliest goes first
            others = [other for other in own if other is not saving]
            if _fits(scenario, _merged([start, *others]), surely):
                own = others
        return [_merged([start, *own])]
    return []


def _beside(scenario: Scenario, start: Settings, saving: Settings) -> Settings:
    """`saving`, with its accumulation scaled as `start` scales the scenario's."""
    if "grad_accum" not in start or "grad_accum" not in saving:
        return saving
    return {**saving, "grad_accum": saving["grad_accum"] * start["grad_accum"] // scenario.training.grad_accum}
