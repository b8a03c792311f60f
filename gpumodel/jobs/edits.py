"""A job with other settings: the edits to its configs, and what its tool would then do.

An edit is made on a copy of the configs, which are then read again. It is offered only if they give the settings
that were asked for, and meet none of the tool's conflicts. So the job that is timed is the job that would run.
"""

from __future__ import annotations

import dataclasses
import functools
import string
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpumodel.errors import InputError
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import Model
from gpumodel.inputs.settings import settings_of
from gpumodel.inputs.training import ATTENTION, Training
from gpumodel.jobs.documents import Document, flattened, typed
from gpumodel.jobs.facts import ADAPTER_SETTINGS, LAUNCHER, TRAINER, JobFile, checked
from gpumodel.jobs.job import SHARDING, Job, key_words, pairs
from gpumodel.jobs.tools import holds, read_config, tests_in, tools
from gpumodel.readers.models import read_model
from gpumodel.vectorized.arrays import anywhere

Settings = Mapping[str, Any]

IN_CONFIGS = frozenset(settings_of(Training)) - {"mean_seq_len", "loader_samples_per_s"}  # those two are the data's
# A change to one of the first may make the tool change the second: ZeRO means DeepSpeed, which keeps fp32 weights
LEADING = ("finetune", "strategy", "offload", "framework", "kernels", "loss", "objective")
FOLLOWING = ("framework", "precision", "overlap", "reshard", "grad_bits", "kernels", "loss")
_FORCED = ("finetune", "strategy", "framework", "objective")  # facts by the same names


class JobScenario(Protocol):
    """What this folder reads of a scenario."""

    @property
    def job(self) -> Job | None: ...
    @property
    def from_job(self) -> frozenset[str]: ...
    @property
    def stated(self) -> dict[str, Any]: ...
    @property
    def model(self) -> Model: ...
    @property
    def training(self) -> Training: ...
    @property
    def cluster(self) -> Cluster: ...


class Setup(NamedTuple):
    """What a tool's conflicts may depend on besides its configs."""

    gpus: int
    linear_attention: bool = False


def filled_settings(job: Job, chosen: Settings) -> dict[str, Any]:
    """The job's settings that the user has not `chosen`, with its model read."""
    if refusal := job.refusal(chosen):
        raise InputError(refusal)
    guessed = {"nodes"} & job.assumed if "gpus_per_node" in chosen else set()
    derived = {"mean_seq_len", "grad_accum"} - job.facts.keys()  # they depend on the cluster
    settings = job.settings | _following(job, chosen)
    filled = {name: settings[name] for name in settings if name not in {*chosen, *guessed, *derived}}
    if "model" in filled:
        try:
            filled["model"] = read_model(filled["model"])
        except InputError as unknown:
            raise InputError(f"{unknown} The job names this model: give `model` (--model) in its place.") from None
    return {name: value for name, value in filled.items() if value is not None}


def derived_settings(
    job: Job, chosen: Settings, filled: Settings, gpu: GPU, batch: tuple[int, int, int] | None
) -> dict[str, Any]:
    """What follows once the cluster is known. `batch` is the micro-batch, the length and the replicas."""
    derived: dict[str, Any] = {}
    if batch is not None:
        micro_batch, seq_len, replicas = batch
        degrees = _single({name: chosen.get(name) for name in ("tp", "cp")})
        now = {"micro_batch": micro_batch, "seq_len": seq_len} | degrees
        derived = job.batch(job.settings | now, replicas, "seq_len" in chosen or "seq_len" in filled)
    if job.facts.get("or_fp16") and gpu.bf16_tflops is None:
        derived["precision"] = "fp16-mixed"
    return {name: value for name, value in derived.items() if name not in chosen}


def brought_along(scenario: JobScenario, settings: Settings) -> dict[str, Any]:
    """The other settings that a job's tool changes with these. None stands for a setting's default."""
    job = scenario.job
    if job is None or settings.keys().isdisjoint(LEADING):
        return {}
    chosen = _chosen(scenario)
    before, after = _following(job, chosen), _following(job, {**chosen, **settings})
    kept = {*chosen, *settings, *["precision"] * (scenario.training.precision == "fp16-mixed")}
    return {name: value for name, value in after.items() if value != before[name] and name not in kept}


def config_edits(scenario: JobScenario, settings: Settings, whole: bool = False) -> list[str] | None:
    """What to change in a job's configs to get these settings, or None if its tool cannot run them.

    `whole` adds the changes for what the user chose beside the files.
    """
    job = scenario.job
    if job is None or not in_configs(job, settings):
        return []
    earlier, asked = _single(_chosen(scenario)), _single(settings)
    if not asked.keys().isdisjoint(("micro_batch", "grad_accum")):  # a file may give only their product
        asked = _single({name: getattr(scenario.training, name) for name in ("micro_batch", "grad_accum")}) | asked
    gpus = max(scenario.cluster.gpus, settings.get("gpus_per_node", 1), settings.get("nodes", 1))
    return edits_between(job, earlier, asked, Setup(gpus, anywhere(scenario.model.linear_layers)), whole)


def tool_refusal(scenario: JobScenario) -> str | None:
    """What the job's tool would reject in its configs, once what the user chose beside them is written in."""
    if (job := scenario.job) is None:
        return None
    edited, framework = _edited(job, _single(_chosen(scenario))), _in_effect(_edited(job, {}))["framework"]
    conflicts = _conflicts(edited, framework, Setup(scenario.cluster.gpus, anywhere(scenario.model.linear_layers)))
    return next((_conflict_words(rule, *found) for rule, found in conflicts.items()), None)


def _conflict_words(rule: str, file: JobFile, facts: Settings) -> str:
    """The keys and the settings that a rule names, with the values that they have in this job."""
    parts = []
    for name in dict.fromkeys(name for name, _, _ in tests_in(rule) if not name.startswith(("old.", "is."))):
        key = name.removeprefix("has.")
        if (value := (facts if key == name else file.values).get(key)) is None:
            parts.append(f"no {key}")
        else:
            parts.append(pairs(facts, [key]) if key == name else key_words(key, value))
    return f"{tools()[file.tool].label} cannot run this mix: {', '.join(parts)}."


def edits_between(job: Job, earlier: Settings, asked: Settings, setup: Setup, whole: bool = False) -> list[str] | None:
    """The edits from the `earlier` settings to those and the `asked` ones. What was wrong before is not their fault."""
    both = {**earlier, **asked}
    before, after = _edited(job, earlier), _edited(job, both)
    excused = _faults(job, before, earlier, setup) - {name for name in asked if asked[name] != earlier.get(name)}
    if _faults(job, after, both, setup) - excused:
        return None
    old, new = _configs(job if whole else before), _configs(after)
    edits = []
    for was, now in zip(old, new, strict=True):
        lines = typed(_difference(was.document, now.document), now.style)
        edits += [*lines[:-1], lines[-1] + f" (in {now.name})" * (len(new) > 1)] if lines else []
    return edits


def in_configs(job: Job, names: Iterable[str]) -> set[str]:
    """Those of the settings that the job's configs decide. Without a trainer's config, the code decides most."""
    configs = _configs(job)
    if any(file.rank == TRAINER for file in configs):
        return set(names) & IN_CONFIGS
    return set(names) & {"strategy", "offload", "reshard"} if configs else set()


def _configs(job: Job) -> list[JobFile]:
    return [file for file in job.sources if file.document]


def _chosen(scenario: JobScenario) -> dict[str, Any]:
    return {name: value for name, value in scenario.stated.items() if name not in scenario.from_job}


def _single(settings: Settings) -> dict[str, Any]:
    """Those that a config can hold, each with one value in its standard form. One replica needs no strategy."""
    given = ((name, value) for name, value in settings.items() if name in IN_CONFIGS and value is not None)
    single = {name: checked(name, value, name) for name, value in given if np.ndim(value) == 0}
    return {name: value for name, value in single.items() if value != "single"}


def _following(job: Job, chosen: Settings) -> dict[str, Any]:
    leading = _single({name: chosen[name] for name in LEADING if name in chosen})
    settings = _edited(job, leading, force=True).settings
    return {name: settings.get(name) for name in (*FOLLOWING, *ADAPTER_SETTINGS)}


def _in_effect(job: Job) -> dict[str, Any]:
    """Every training setting, with the defaults written out."""
    settings = {name: job.settings.get(name, getattr(Training, name)) for name in IN_CONFIGS}
    bits = settings["base_bits"] or (4 if settings["finetune"] == "qlora" else 16)
    if settings["lora_on_experts"] is None and settings["lora_targets"] == ATTENTION:
        settings["lora_on_experts"] = False
    return settings | {"loss": settings["loss"] or settings["kernels"], "base_bits": bits}


def _faults(job: Job, edited: Job, chosen: Settings, setup: Setup) -> set[str]:
    """The settings that the edited configs get wrong or change unasked, and the conflicts that they meet."""
    old, new = _in_effect(_edited(job, {})), _in_effect(edited)
    wanted = {name: value for name, value in old.items() if name not in FOLLOWING + ADAPTER_SETTINGS} | dict(chosen)
    faults = {name for name in in_configs(job, wanted) if new[name] != wanted[name]}
    faults |= {one.reason for one in edited.unmodelled}
    return faults | _conflicts(edited, old["framework"], setup).keys()


def _conflicts(edited: Job, old_framework: str, setup: Setup) -> dict[str, tuple[JobFile, Settings]]:
    """The rules of data/tools.toml that the configs break, each with the file and the facts that break it."""
    facts = edited.facts | _in_effect(edited)
    facts |= {"gpus": setup.gpus, "old.framework": old_framework, "is.linear": setup.linear_attention}
    facts["is.divided"] = bool(np.all(setup.gpus % (facts["tp"] * facts["cp"] * facts["ep"]) == 0))
    rules = ((rule, file) for file in _configs(edited) for rule in tools()[file.tool].conflicts)
    return {rule: (file, facts) for rule, file in rules if holds(rule, facts, file.values)}


def _edited(job: Job, chosen: Settings, force: bool = False) -> Job:
    """The job that its configs give once the settings are written into them, as far as they have keys for them.

    With `force`, it has those settings even where they have none, and keeps what its logs say.
    """
    key = (force, *sorted(chosen.items()))
    if key not in job.edited:
        configs = _written(job, chosen) if chosen else [file for file in job.sources if file.tool]
        forced = {name: chosen[name] for name in _FORCED if name in chosen and force}
        if forced.get("finetune") == "qlora":  # four bits, whatever the file says
            forced["bits"] = 4
        job.edited[key] = Job([*configs, *(file for file in job.sources if force and not file.tool)], forced)
    return job.edited[key]


def _written(job: Job, chosen: Settings) -> list[JobFile]:
    unedited = _edited(job, {})
    old = _in_effect(unedited)
    changed = {name for name, value in chosen.items() if value != old[name]}
    changed |= {"grad_accum"} & chosen.keys() - unedited.facts.keys()  # the tool works it out, unless it is told
    facts = unedited.facts | old | dict(chosen) | {f"old.{name}": value for name, value in old.items()}
    if "kernels" in changed and "loss" not in chosen and facts["kernels"] == "fused":
        facts["loss"], changed = "fused", changed | {"loss"}
    configs = _configs(job)
    deciding = max(configs, key=_say_on_sharding, default=None)
    files: list[JobFile] = []
    for file in configs:
        document = _applied(file.document, tools()[file.tool].edits, facts, changed)
        if file is deciding and not changed.isdisjoint((*SHARDING, "framework")):
            document = _with_sharding(document, file.tool, facts)
        if isinstance(inner := document.get("deepspeed"), dict):
            document = document | {"deepspeed": _applied(inner, tools()["deepspeed"].edits, facts, changed)}
        again = list(read_config(document, file.name, file.tool, file.style))
        kept = {name: file.stated[name] for name in ("model", "stored_bits") if name in file.stated}  # from the disk
        files += [dataclasses.replace(again[0], stated=again[0].stated | kept), *again[1:]]
    return files


def _say_on_sharding(file: JobFile) -> int:
    """DeepSpeed's own file decides, then a launcher that shards, then the trainer."""
    shards = not file.stated.keys().isdisjoint(("strategy", "framework"))
    return 3 if file.tool == "deepspeed" else 2 if file.rank == LAUNCHER and shards else int(file.rank == TRAINER)


def _with_sharding(document: Document, tool: str, facts: Settings) -> Document:
    table = tools()[tool]
    needs_deepspeed = facts["strategy"] in ("zero1", "zero2") or facts["offload"] in ("optimizer", "params")
    prefers_deepspeed = table.deepspeed_if and holds(table.deepspeed_if, facts, {})
    on_deepspeed = facts["framework"] == "deepspeed" or needs_deepspeed or prefers_deepspeed
    facts = {**facts, "engine": "deepspeed" if on_deepspeed else "torch"}
    if not isinstance(document.get("deepspeed"), dict):
        document = _applied(document, table.sharding, facts)
    if isinstance(inner := document.get("deepspeed"), dict):
        document = document | {"deepspeed": _applied(inner, tools()["deepspeed"].sharding, facts)}
    return document


def _applied(
    document: Document, rows: list[tuple[str, str]], facts: Settings, changed: set[str] | None = None
) -> Document:
    """With the edits whose conditions hold, and name a setting that has changed."""
    values = flattened(document)
    for condition, edit in rows:
        concerned = changed is None or any(name in changed for name, _, _ in tests_in(condition))
        if concerned and holds(condition, facts, values):
            document = _merged(document, _parsed(string.Template(edit).substitute(facts)))
    return document


@functools.lru_cache(maxsize=1024)
def _parsed(edit: str) -> Document:
    import yaml

    return yaml.safe_load(f"{{{edit}}}")


def _switched_off(value: Any) -> bool | None:
    return False if value is True else None


def _merged(document: Document, edit: Document) -> Document:
    """None switches a key off if it is there. Sections are merged, and lists of plugins are joined."""
    merged = dict(document)
    for name, value in edit.items():
        key = f"fsdp_{name}" if f"fsdp_{name}" in document else name  # FSDP's keys have two spellings
        old = merged.get(key)
        if isinstance(value, dict):
            section = _merged(old if isinstance(old, dict) else {}, value)
            merged |= {key: section} if section else {}
        elif key == "plugins" and isinstance(old, list):
            merged[key] = old + [item for item in value if item not in old]
        elif value is None and old:
            merged[key] = _switched_off(old)
        elif value is not None and str(value).lower() != str(old).lower():
            merged[key] = value
    return merged


def _difference(old: Document, new: Document) -> Document:
    """The keys to set. One that an earlier edit added, and that is no longer wanted, is switched off."""
    changed = {key: value for key, value in new.items() if value is not old.get(key) and value != old.get(key)}
    changed |= {key: _switched_off(value) for key, value in old.items() if value and key not in new}
    sections = (key for key in changed if isinstance(old.get(key), dict) and isinstance(new.get(key), dict))
    return changed | {key: _difference(old[key], new[key]) for key in sections}
