"""The planner: what fits, fastest first, and the plan to try."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.scenario import SETTINGS, ModelLike, Scenario
from gpumodel.analysis.uncertainty import cluster_rate
from gpumodel.calibration.rigs.stored_runs import RigLike, as_rig
from gpumodel.errors import InputError, shown
from gpumodel.heterogeneous.shares import fewer_machines
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import FIGURES, listed_gpus
from gpumodel.inputs.model import Model
from gpumodel.inputs.settings import Setting, settings_of, stated
from gpumodel.inputs.training import Training
from gpumodel.jobs import JobLike, as_job
from gpumodel.planning.ranking import Plan, Ranking, tokens_per_sample
from gpumodel.planning.search import ON_REQUEST, SEARCHED, UNLIKE, Search
from gpumodel.readers.progress import with_progress

if TYPE_CHECKING:
    import pandas as pd

USUAL_BATCH_SAMPLES = 256
BATCH = {
    "global_batch_tokens": Setting(int, "Tokens in one optimizer step, over all GPUs", most=1e13),
    "global_batch_samples": Setting(int, f"The same in samples. Default: {USUAL_BATCH_SAMPLES}", most=1e7),
}


class Plans(Sequence[Plan]):
    """The plans that fit, fastest first. It is empty if none does, and `why` then says what would help."""

    def __init__(self, search: Search, fixed: Mapping[str, Any], exact: bool, batch_assumed: bool) -> None:
        self.scenario, self._search, self._batch_assumed = search.scenario, search, batch_assumed
        self._ranking = Ranking(search, fixed, exact)
        if not self and "checkpointing" in search.free:  # few tools have this, so it is the last resort
            last = search.fixing(checkpointing="offloaded")
            if "checkpointing" not in last.scenario.unavailable():
                found = Ranking(last, fixed, exact)
                self._ranking = found if len(found.listed) else self._ranking

    def __len__(self) -> int:
        return len(self._ranking.listed)

    def __getitem__(self, index: Any) -> Any:
        rows = self._ranking.listed[index]
        return [*map(self._ranking.plan, rows)] if isinstance(index, slice) else self._ranking.plan(rows)

    @property
    def recommended(self) -> Plan | None:
        """The plan to try first: plain DDP or FSDP, unless one that surely fits is surely faster."""
        return self._ranking.recommended

    @functools.cached_property
    def without_slowest(self) -> Plan | None:
        """On unlike machines, the best plan for the same batch that leaves out the slowest cards or machines."""
        found = []
        for settings in fewer_machines((self.recommended or self._ranking.closest).step):
            with contextlib.suppress(InputError):  # a fixed setting may need all the cards
                fewer = self._search.fixing(machines=settings["machines"])
                fixed = {**self._ranking.fixed, **settings["machines"].settings, "gpu": fewer.scenario.cluster.gpu.name}
                found.append(Ranking(fewer, fixed, exact=False).recommended)
        return max(filter(None, found), key=lambda one: cluster_rate(one.step), default=None)

    def _fixing(self, **settings: Any) -> Plans:
        return Plans(self._search.fixing(**settings), self._ranking.fixed, self._ranking.exact, self._batch_assumed)

    @functools.cached_property
    def why(self) -> str:
        """What to run, and what else comes close; or what is closest to fitting, and what would make it fit."""
        from gpumodel.planning.plan_text import why

        return "\n".join(why(self))

    @functools.cached_property
    def notes(self) -> list[str]:
        """What to watch in the recommended plan, what it assumed, and what was searched."""
        from gpumodel.planning.plan_text import notes

        return notes(self, details=True)

    def _dicts(self) -> list[dict[str, Any]]:
        return [plan.to_dict() for plan in with_progress(self, "Listing plans")]

    def table(self) -> pd.DataFrame:
        """One row a plan, with its settings and results."""
        import pandas as pd

        return pd.DataFrame(self._dicts())

    def __repr__(self) -> str:
        from gpumodel.planning.plan_text import plans_text

        return plans_text(self)

    def _repr_html_(self) -> str:
        from gpumodel.planning.plan_text import plans_html

        return plans_html(self)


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
    size = tokens_per_sample(scenario)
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


def _free(scenario: Scenario, search: str | Iterable[str]) -> frozenset[str]:
    given = scenario.stated.keys() - scenario.from_job
    words = search if isinstance(search, Iterable) and not isinstance(search, str) else [search or ""]
    asked = [name for word in words for name in str(word).replace(",", " ").split()]
    for name in asked:
        if name not in (*ON_REQUEST, *SEARCHED, *UNLIKE):
            raise InputError(f"search: {shown(name)} cannot be searched. Use {', '.join(ON_REQUEST)}.")
        if name in given:
            raise InputError(f"search: {name} is also given a value. Leave out one of the two.")
    return frozenset({*SEARCHED, *UNLIKE, *asked}).difference(given, () if scenario.cluster.machines else UNLIKE)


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
    rig: RigLike = None,
    job: JobLike = None,
    **settings: Any,
) -> Plans:
    """Search strategy, tp, pp, micro_batch, grad_accum, checkpointing and offload for one global batch.

    On unlike machines it searches balance too.
    A setting that is given, by keyword or in `training`, stays fixed. Without a global batch, 256 samples are assumed.
    `search` adds precision, finetune, optimizer, kernels, local_steps or compression.
    `job` is a training config: it gives the global batch and the rest, but its choices are searched all the same.
    `exact_batch=False` also admits plans up to 5% over the batch when some meet it exactly.
    """
    scenario = Scenario.of(model, cluster, training, as_rig(rig), job=as_job(job), **settings)
    for name, value in settings.items():
        if value is not None:
            one_value(name, value, SETTINGS)
    fixed = _flat(scenario, model, settings)
    samples = _samples(scenario, global_batch_tokens, global_batch_samples)
    assumed, free = samples is None, _free(scenario, search)
    found = Search(scenario, free, samples or max(USUAL_BATCH_SAMPLES, scenario.cluster.gpus))
    return Plans(found, fixed, exact_batch and not assumed, assumed)
