"""The planner: from what was asked to the settings that are searched, and those that stay fixed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpumodel.analysis.scenario import SETTINGS, WORK, ModelLike, Scenario
from gpumodel.analysis.trials import LONG_SAMPLE
from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.gpu import FIGURES, listed_gpus
from gpumodel.inputs.model import Model
from gpumodel.inputs.runnable import LAUNCHED
from gpumodel.inputs.settings import Setting, settings_of, stated
from gpumodel.inputs.training import DEGREES, Training
from gpumodel.jobs import JobLike, as_job
from gpumodel.jobs.edits import config_edits, in_configs
from gpumodel.planning.launch import can_chunk_loss
from gpumodel.planning.ranking import Ranking
from gpumodel.planning.recommendation import Plans
from gpumodel.planning.search import ON_REQUEST, SEARCHABLE, SEARCHED, WHERE_THEY_APPLY, Search

USUAL_BATCH_SAMPLES = 256
BATCH = {
    "global_batch_tokens": WORK["global_batch_tokens"],
    "global_batch_samples": Setting(int, f"The same in samples. Default: {USUAL_BATCH_SAMPLES}", most=1e7),
}


def _samples(scenario: Scenario, tokens: Any, samples: Any) -> float | None:
    """The global batch, if it was given or follows from the settings."""
    if tokens is not None and samples is not None:
        raise InputError("global_batch_tokens: give either it or global_batch_samples, not both.")
    if samples is not None:
        return float(one_value("global_batch_samples", samples, BATCH))
    if tokens is None:
        return float(scenario.global_batch) if {"micro_batch", "grad_accum"} <= scenario.stated.keys() else None
    if scenario.model.family == "resnet":  # its seq_len is the image's side
        raise InputError("global_batch_tokens: a resnet model has no tokens. Give global_batch_samples, in images.")
    size = scenario.tokens_per_sample
    count = one_value("global_batch_tokens", tokens, BATCH) / size
    if not 1 <= count <= BATCH["global_batch_samples"].most:
        raise InputError(
            f"global_batch_tokens: {shown(tokens)} is not allowed. "
            f"Use from one to ten million samples of {size:,g} tokens."
        )
    return float(count)


def one_value(name: str, value: Any, settings: Mapping[str, Setting]) -> Any:
    checked = settings[name].check(name, value)
    if isinstance(checked, np.ndarray):
        raise InputError(f"{name}: {shown(value)} is several values. Give one.")
    return checked


def _asked(search: str | Iterable[str]) -> list[str]:
    parts = search if isinstance(search, Iterable) and not isinstance(search, str) else [search or ""]
    return [name for part in parts for name in str(part).replace(",", " ").split()]


def _free(scenario: Scenario, typed: Iterable[str], asked: Sequence[str]) -> frozenset[str]:
    """The settings to search. What a job's file or a framework's defaults filled in was not the user's choice."""
    run = scenario.training
    given = scenario.stated.keys() - scenario.from_job - FRAMEWORKS[run.framework].defaults.keys() | {*typed}
    for name in asked:
        if name not in SEARCHABLE:
            raise InputError(f"search: {shown(name)} cannot be searched. Use {', '.join(DEGREES + ON_REQUEST)}.")
        if name in given:
            raise InputError(f"search: {name} is also given a value. Leave out one of the two.")
    free = {*SEARCHED, *asked}.difference(WHERE_THEY_APPLY)
    if scenario.cluster.machines:
        free.add("balance")
    helps = {
        "virtual_stages": run.pp > 1 or "pp" in asked or run.framework not in LAUNCHED,  # where pipelines are wanted
        "ep": scenario.model.experts > 1,
        "cp": scenario.seq_len >= LONG_SAMPLE or run.cp > 1,
    }
    free -= {name for name, useful in helps.items() if not useful and name not in asked}
    if can_chunk_loss(scenario) and (run.loss or run.kernels) != "fused" and "kernels" not in asked:
        free.add("loss")
    return frozenset(free - given)


def _for_these_gpus(scenario: Scenario) -> Scenario:
    """Without the degrees of a job's file that cannot run on these GPUs, where an edit removes them."""
    run, gpus = scenario.training, scenario.cluster.gpus
    if not (degrees := scenario.from_job.intersection(("tp", "cp", "ep"))):
        return scenario
    refused = {why.partition(":")[0] for applies, why in scenario.impossible(scenario.unchecked_inputs()) if applies}
    undone = {name: 1 for name in sorted(degrees) if gpus % getattr(run, name) or name in refused}
    return scenario.replace(**undone) if undone and config_edits(scenario, undone) else scenario


def _flat(scenario: Scenario, model: ModelLike | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The scenario in the vocabulary, as `estimate` takes it back."""
    cluster, gpu = scenario.given, scenario.cluster.gpu
    listed = next((card for card in listed_gpus() if card.name == gpu.name), gpu)
    figures = {name: getattr(gpu, name) for name in FIGURES if np.any(getattr(gpu, name) != getattr(listed, name))}
    named: dict[str, Any] = {"model": scenario.model.name or None}
    shape = {name: getattr(scenario.model, name) for name in settings if name in settings_of(Model)}
    if model is not None and not isinstance(model, Model):
        named["model"] = str(model)
    elif scenario.model.trace is None:
        shape = stated(scenario.model)
    elif model is not None:  # no settings describe a traced model
        named["model"] = model
    counts = {"gpu": gpu.name, "gpus_per_node": cluster.gpus_per_node, "nodes": cluster.nodes}
    run = {"seq_len": scenario.seq_len, "precision": scenario.precision, "finetune": scenario.training.finetune}
    flat = {**named, **shape, **counts, **stated(cluster), **counts, **figures, **stated(scenario.training), **run}
    return {name: one_value(name, value, SETTINGS) for name, value in flat.items() if value is not None}


def plan(
    model: ModelLike | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    global_batch_tokens: float | str | None = None,
    *,
    global_batch_samples: int | str | None = None,
    search: str | Iterable[str] = (),
    exact_batch: bool = True,
    by_speed: bool = False,
    rig: RigLike = None,
    job: JobLike = None,
    **settings: Any,
) -> Plans:
    """Search strategy, tp, pp, cp, ep, micro_batch, grad_accum, checkpointing, offload and loss for one global batch.

    On mixed GPUs it searches balance too.
    A setting that is given, by keyword or in `training`, stays fixed. Without a global batch, 256 samples are assumed.
    `search` adds precision, finetune, optimizer, kernels, local_steps or compression. With tp, pp, cp, ep or
    virtual_stages in it, a plan may be recommended that needs the model split by hand.
    `job` is a training config: it gives the global batch and the rest, but its choices are searched all the same.
    `exact_batch=False` also admits plans up to 5% over the batch when some meet it exactly.
    `by_speed=True` recommends the fastest plan, as `compare` does, and not the simplest that is nearly as fast.
    It may use cp, which takes one key in axolotl, ms-swift or accelerate.
    """
    scenario = Scenario.of(model, cluster, training, as_rig(rig), job=as_job(job), **settings)
    typed = {name: one_value(name, value, SETTINGS) for name, value in settings.items() if value is not None}
    samples, asked = _samples(scenario, global_batch_tokens, global_batch_samples), _asked(search)
    free = _free(scenario, typed | (stated(training) if training else {}), asked)
    scenario = _for_these_gpus(scenario)
    splits = free & {*DEGREES} if scenario.training.framework in LAUNCHED else frozenset()  # Megatron has them all
    by_key = in_configs(scenario.job, DEGREES) if scenario.job else {"cp"} if by_speed else set()
    batch = samples or max(USUAL_BATCH_SAMPLES, scenario.cluster.gpus)
    found = Search(scenario, free, batch, by_speed or scenario.training.checkpointing == "offloaded")
    ranking = Ranking(
        found,
        fixed=_flat(scenario, model, settings),
        by_hand=splits.difference(asked, by_key),
        exact=exact_batch and samples is not None,
        batch_assumed=samples is None,
        by_speed=by_speed,
    )
    if ranking.best_printed is None and "checkpointing" in free:  # few tools can do this, so it is the last resort
        ranking = dataclasses.replace(ranking, search=dataclasses.replace(found, offloads_checkpoints=True))
    return Plans(ranking)
