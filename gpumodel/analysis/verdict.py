"""The verdict: what limits a step, and the changes that would help most, each with its computed gain."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumodel.analysis.scenario import Scenario
from gpumodel.core.arrays import GIB
from gpumodel.core.errors import InputError
from gpumodel.core.timing.step import Step
from gpumodel.reports.words import duration, gain, number

WORTH_SAYING = 1.03
Trial = tuple[str, dict[str, Any]]


class Change(NamedTuple):
    words: str
    settings: dict[str, Any]
    gain: float  # throughput after over before
    device_gib: float


def _speed_trials(scenario: Scenario) -> Iterator[Trial]:
    run, gpu = scenario.training, scenario.cluster.gpu
    for times in (4, 2):
        yield f"micro_batch={run.micro_batch * times}", {"micro_batch": run.micro_batch * times}
    if run.checkpointing == "none":
        larger = {"micro_batch": run.micro_batch * 4, "checkpointing": "full"}
        yield f"micro_batch={run.micro_batch * 4} with checkpointing=full", larger
    else:
        yield "checkpointing=none", {"checkpointing": "none"}
    yield f"grad_accum={run.grad_accum * 8}", {"grad_accum": run.grad_accum * 8}
    if run.kernels == "eager":
        yield "kernels=compiled", {"kernels": "compiled"}
    if run.attention == "eager":
        yield "attention=flash", {"attention": "flash"}
    if scenario.precision in ("fp32", "tf32"):
        mixed = "fp16-mixed" if gpu.bf16_tflops is None else "bf16-mixed"
        yield f"precision={mixed}", {"precision": mixed}
    if run.offload != "none":
        yield "offload=none", {"offload": "none"}
    if run.loader_samples_per_s is not None:
        yield "a data loader that keeps up", {"loader_samples_per_s": None}
    if run.pipeline == "sequential":
        yield "pipeline=1f1b", {"pipeline": "1f1b"}


def _traffic_trials(scenario: Scenario, step: Step) -> Iterator[Trial]:
    run, sharding = scenario.training, step.inputs.sharding
    if sharding.wire_grad_bytes > 2:
        yield "grad_bits=16", {"grad_bits": 16}
    if sharding.syncs_each_micro_batch and run.grad_accum > 1:
        yield "sync=step", {"sync": "step"}
    if not sharding.overlap:
        yield "overlap=yes", {"overlap": True}
    if sharding.shards_weights:
        yield "reshard=no", {"reshard": False}
    if run.strategy not in ("ddp", "single"):
        yield "strategy=ddp", {"strategy": "ddp"}
    if run.strategy == "fsdp" and scenario.cluster.nodes > 1:
        yield "strategy=hsdp", {"strategy": "hsdp"}
    if run.tp > 1:
        yield "tp=1", {"tp": 1}


def _link_trials(scenario: Scenario, step: Step) -> Iterator[Trial]:
    cluster, fabric = scenario.cluster, step.inputs.fabric
    if cluster.nodes > 1 and cluster.network_gbps < 100:
        yield "100 Gbit/s RDMA", {"inter_gbps_per_node": 100, "rdma": True}
    elif cluster.nodes > 1:
        yield "twice the network", {"inter_gbps_per_node": 2 * cluster.network_gbps, "rdma": True}
    if cluster.gpus_per_node == 1 or fabric.nvlink_gpus >= cluster.gpus_per_node:
        return
    best = {"host": "direct", "gpus_per_uplink": 1, "intra_link": "pcie5x16", "p2p": True, "bus_gb_s": None}
    yield "a host with P2P and all lanes to every card", best
    if cluster.gpus_per_node == 2 and cluster.gpu.nvlink_gb_s is not None:
        yield "an NVLink bridge", {"intra_link": "nvlink-bridge", "bus_gb_s": None}


def _savings(scenario: Scenario) -> list[dict[str, Any]]:
    """Changes that save memory, those that cost least first."""
    run = scenario.training
    shard: list[dict[str, Any]] = [{"strategy": "fsdp"}] if scenario.cluster.gpus > run.tp * run.pp else []
    savings = [*shard, {"attention": "flash"}, {"checkpointing": "full"}, {"kernels": "fused"}, {"micro_batch": 1}]
    savings += [{"offload": "optimizer"}, {"finetune": "lora"}, {"finetune": "qlora"}]
    return [saving for saving in savings if not saving.items() <= vars(run).items()]


def _fit_remedies(scenario: Scenario, step: Step) -> list[Change]:
    """The first two mixes of savings that fit, each without the savings that it does not need."""

    def fitting(settings: dict[str, Any]) -> Change | None:
        words = " with ".join(f"{name}={value}" for name, value in settings.items())
        return next(_tried(scenario, step, [(words, settings)]), None)

    found: dict[str, Change] = {}
    together: dict[str, Any] = {}
    for saving in _savings(scenario):
        together = {**together, **saving}
        cure = fitting(together)
        if cure is None:
            continue
        for name in [name for name in reversed(together) if name not in saving]:
            cure = fitting({key: value for key, value in cure.settings.items() if key != name}) or cure
        if not any(earlier.settings.items() <= cure.settings.items() for earlier in found.values()):
            found[cure.words] = cure
        if len(found) == 2:
            break
    return list(found.values())


def _tried(scenario: Scenario, step: Step, trials: list[Trial]) -> Iterator[Change]:
    """The trials that are possible and fit. New hardware is timed without what was measured on the old."""
    rate = step.samples_per_gpu / step.schedule.step_s
    for words, settings in trials:
        start = Scenario(scenario.model, scenario.cluster, scenario.training) if "bus_gb_s" in settings else scenario
        try:
            after = Step(start.replace(**settings).step_inputs())
        except InputError:
            continue
        if after.fits:
            yield Change(
                words, settings, after.samples_per_gpu / after.schedule.step_s / rate, after.memory.device_bytes / GIB
            )


def helpful_changes(scenario: Scenario, step: Step, fits: bool) -> list[Change]:
    """The best three that speed the job up, or the first two that make it fit."""
    if not fits:
        return _fit_remedies(scenario, step)
    trials = list(_speed_trials(scenario))
    if scenario.cluster.gpus > 1:
        trials += [*_traffic_trials(scenario, step), *_link_trials(scenario, step)]
    best: dict[str, Change] = {}  # one for each leading setting
    for change in sorted(_tried(scenario, step, trials), key=lambda change: -change.gain):
        if change.gain >= WORTH_SAYING:
            best.setdefault(next(iter(change.settings)), change)
    return list(best.values())[:3]


def limit_words(results: dict[str, Any], step: Step) -> str:
    def share(name: str) -> str:
        return f"{results[name] / results['step_time_s']:.0%} of the {duration(results['step_time_s'])} step"

    work_s = results["compute_s"] + results["memory_s"] + results["overhead_s"]
    host = "the data loader" if step.inputs.recipe.loader_s >= step.host_s else "the host's CPU"
    waits = f", and waiting for links {results['exposed_comm_s'] / results['step_time_s']:.0%}"
    waits = waits if results["exposed_comm_s"] > 0.05 * results["step_time_s"] else ""
    return {
        "communication": f"Communication-bound: the links need {duration(results['comm_s'])} against "
        f"{duration(work_s)} of work, so the GPUs wait for {share('exposed_comm_s')}.",
        "bubble": f"Pipeline-bound: each GPU idles in the bubble for {share('bubble_s')}.",
        "overhead": f"Overhead-bound: the GPU waits for {host} for {share('overhead_s')}{waits}.",
        "compute": f"Compute-bound: arithmetic takes {share('compute_s')}{waits}.",
        "memory": f"Memory-bandwidth-bound: memory traffic takes {share('memory_s')}{waits}.",
    }[results["bottleneck"]]


def verdict(scenario: Scenario, step: Step, results: dict[str, Any]) -> str:
    changes, limit = helpful_changes(scenario, step, results["fits"]), limit_words(results, step)
    if not results["fits"]:
        capacity = number(step.inputs.device.capacity_bytes / GIB)
        need = f"it needs {number(results['device_gib'])} GiB of each card's {capacity}"
        cures = ", or ".join(f"{change.words} ({number(change.device_gib)} GiB)" for change in changes)
        cure = f"It would fit with {cures}." if changes else "It needs more or larger cards."
        return f"Does not fit: {need}. {cure} If it did fit: {limit}"
    if not changes:
        return f"{limit} None of the usual changes would gain {WORTH_SAYING - 1:.0%}."
    gains = "; ".join(f"{change.words} ({gain(change.gain)})" for change in changes)
    return f"{limit} What would help most: {gains}."
