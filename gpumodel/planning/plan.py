"""The planner: what fits, fastest first."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import SETTINGS, ModelLike, RigLike, Scenario
from gpumodel.core.arrays import GIB
from gpumodel.core.errors import InputError, shown
from gpumodel.core.hardware.cluster import Cluster
from gpumodel.core.hardware.gpu import FIGURES, listed_gpus
from gpumodel.core.settings import Setting, settings_of, stated
from gpumodel.core.timing.memory import offloaded_bytes
from gpumodel.core.workload.model import Model
from gpumodel.core.workload.training import Training
from gpumodel.planning import plan_advice
from gpumodel.planning.launch_settings import launch_settings
from gpumodel.planning.remedies import why_none
from gpumodel.planning.search import LACKS, NEAR, ON_REQUEST, SEARCHED, Candidate, Search
from gpumodel.reports.words import Report, duration, lined_up, number

if TYPE_CHECKING:
    import pandas as pd

BATCH = {
    "global_batch_tokens": Setting(int, "Tokens in one optimizer step, over all GPUs", most=1e13),
    "global_batch_samples": Setting(int, "The same in samples, such as images", most=1e7),
}
SHOWN_PLANS = 10


class Plan(Estimate):
    """One way to run the job: an estimate, with the settings that give it."""

    def __init__(self, scenario: Scenario, candidate: Candidate, fixed: Mapping[str, Any]) -> None:
        super().__init__(scenario.replace(**candidate.settings))
        self.choices = {name: candidate.settings[name] for name in (*SEARCHED, *candidate.settings)}
        self.settings = {**fixed, **self.choices}
        self.unit = scenario.unit
        self.needed_gib = candidate.needed_gib  # device_gib less the cache that PyTorch gives back
        self.global_batch_samples = candidate.samples
        self.global_batch_tokens = candidate.samples * scenario.seq_len

    @functools.cached_property
    def host_memory_gib(self) -> float:
        """The RAM that offloading takes in each node."""
        return float(offloaded_bytes(self._step.inputs) / GIB)

    def to_dict(self) -> dict[str, Any]:
        """The settings and the results by name."""
        own = {name: getattr(self, name) for name in (*BATCH, "needed_gib", "host_memory_gib")}
        return {**self.settings, **own, **super().to_dict()}

    def launch_settings(self) -> str:
        """The PyTorch code, Trainer arguments or DeepSpeed JSON that runs this plan."""
        return Report(launch_settings(self._scenario, self.settings.get("framework", "")))


class Plans(Sequence[Plan]):
    """The plans that fit, fastest first. It is empty if none does, and `why` then says what would help."""

    def __init__(self, search: Search, fixed: Mapping[str, Any], exact: bool = True) -> None:
        self._search, self._fixed = search, fixed
        self._all = sorted(search.candidates(), key=lambda one: (-one.samples_per_s, self._effort(one.settings)))
        if not search.free & {"micro_batch", "grad_accum"}:
            self._all = [one for one in self._all if 1 <= one.samples / search.samples <= NEAR]
            if not self._all:
                raise _unreachable(search)
        self._fitting = [candidate for candidate in self._all if candidate.fits]
        self._on_target = search.on_target(self._fitting, exact)
        kinds: dict[tuple[Any, ...], Candidate] = {}  # each kind of plan once, at its best batch split and offload
        for candidate in self._on_target:
            kind = (v for name, v in candidate.settings.items() if name not in ("micro_batch", "grad_accum", "offload"))
            kinds.setdefault(tuple(kind), candidate)
        self._plans = [Plan(search.scenario, candidate, fixed) for candidate in kinds.values()]
        self._plans.sort(key=lambda plan: (-plan.tokens_per_s_per_gpu, self._effort(plan.choices)))

    def _effort(self, settings: Mapping[str, Any]) -> tuple[int, ...]:
        return plan_advice.effort(settings, self._search.scenario.training.framework)

    def __len__(self) -> int:
        return len(self._plans)

    def __getitem__(self, index: Any) -> Any:
        return self._plans[index]

    @functools.cached_property
    def recommended(self) -> Plan | None:
        """The plan to try first: the fastest, unless a simpler or roomier one is within 5%. None if nothing fits."""
        if not self:
            return None
        easiest = plan_advice.easiest(self[0], self._on_target)
        if easiest is None:
            return self[0]
        listed = (plan for plan in self if plan.choices == easiest.settings)
        return next(listed, None) or Plan(self._search.scenario, easiest, self._fixed)

    def _launches(self) -> dict[str, str]:
        """Launch settings by their heading."""
        if self.recommended is None:
            return {}
        other = {"recommended": self.recommended} if self.recommended is not self[0] else {}
        plans = {**other, "fastest": self[0]}
        return {f"How to run the {word} plan": plan.launch_settings() for word, plan in plans.items()}

    @functools.cached_property
    def why(self) -> str:
        """What to run and why the first plan wins; or what comes closest to fitting, and what would make it fit."""
        if self.recommended is None:
            return why_none(self._search, self._all)
        fastest = " ".join(plan_advice.why_best(self, self._search.on_target(self._all)))
        if self.recommended is self[0]:
            return fastest
        return f"{plan_advice.why_recommended(self.recommended, self[0])}\n{fastest}"

    @functools.cached_property
    def notes(self) -> list[str]:
        """What to watch in the best plan, what it assumed, and what was searched."""
        searched = [name for name in (*SEARCHED, *ON_REQUEST) if name in self._search.free]
        within = f", within what framework={self._search.framework} can run" * (self._search.framework in LACKS)
        scope = f"Searched: {', '.join(searched) or 'nothing'}{within}. All other settings stayed fixed."
        if not self:
            return [scope]
        batch = plan_advice.batch_notes(self._search, self[0], self._fitting)
        return [*batch, *plan_advice.cautions(self[0], self._on_target), *self[0].notes, scope]

    def table(self) -> pd.DataFrame:
        """One row a plan, with its settings and results."""
        import pandas as pd

        return pd.DataFrame([plan.to_dict() for plan in self])

    def _rows(self) -> list[list[str]]:
        unit = self[0].unit
        rows = [[*self[0].choices, f"{unit}/s a GPU (range)", "step", "GiB needed", "limit"]]
        for plan in self[:SHOWN_PLANS]:
            middle, low, high = (number(getattr(plan, f"{unit}_per_s_per_gpu{end}")) for end in ("", "_low", "_high"))
            figures = [f"{middle} ({low} to {high})", duration(plan.step_time_s), number(plan.needed_gib)]
            rows.append([*map(str, plan.choices.values()), *figures, plan.bottleneck])
        return rows

    def __repr__(self) -> str:
        if not self:
            return "\n\n".join([self.why, *self.notes])
        more = f"\n{len(self) - SHOWN_PLANS} slower plans also fit." if len(self) > SHOWN_PLANS else ""
        return "\n\n".join([self.why, lined_up(self._rows()) + more, "\n".join(self.notes)])

    def _repr_html_(self) -> str:
        from gpumodel.views.buying import plans_html

        return plans_html(self)


def _unreachable(search: Search) -> InputError:
    run = search.scenario.training
    return InputError(
        f"grad_accum: {run.grad_accum} with micro_batch={run.micro_batch} cannot make a global batch of "
        f"{number(search.samples)} samples on these GPUs. Leave one of the two out, or change the global batch."
    )


def _samples(scenario: Scenario, tokens: Any, samples: Any) -> float:
    if (tokens is None) == (samples is None):
        raise InputError("global_batch_tokens: give either it, such as 524288, or global_batch_samples.")
    if tokens is None:
        return float(one_value("global_batch_samples", samples, BATCH))
    if scenario.model.family == "resnet":  # its seq_len is the image's side
        raise InputError("global_batch_tokens: a resnet model has no tokens. Give global_batch_samples, in images.")
    count = one_value("global_batch_tokens", tokens, BATCH) / scenario.seq_len
    if not 1 <= count <= BATCH["global_batch_samples"].most:
        raise InputError(
            f"global_batch_tokens: {shown(tokens)} is not allowed. "
            f"Use from one to ten million samples of seq_len={scenario.seq_len} tokens."
        )
    return float(count)


def one_value(name: str, value: Any, settings: Mapping[str, Setting]) -> Any:
    checked = settings[name].check(name, value)
    if isinstance(checked, np.ndarray):
        raise InputError(f"{name}: {shown(value)} is several values. Give one.")
    return checked


def _free(given: set[str], search: str | Iterable[str]) -> frozenset[str]:
    words = search if isinstance(search, Iterable) and not isinstance(search, str) else [search or ""]
    asked = [name for word in words for name in str(word).replace(",", " ").split()]
    for name in asked:
        if name not in (*ON_REQUEST, *SEARCHED):
            raise InputError(f"search: {shown(name)} cannot be searched. Use {', '.join(ON_REQUEST)}.")
        if name in given:
            raise InputError(f"search: {name} is also given a value. Leave out one of the two.")
    return frozenset({*SEARCHED, *asked} - given)


def _flat(scenario: Scenario, model: ModelLike | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The scenario in the vocabulary, as `estimate` takes it back."""
    cluster, gpu = scenario.given, scenario.cluster.gpu
    listed = next((card for card in listed_gpus() if card.name == gpu.name), gpu)
    figures = {name: getattr(gpu, name) for name in FIGURES if np.any(getattr(gpu, name) != getattr(listed, name))}
    shape = stated(scenario.model)
    if model is None or isinstance(model, type(scenario.model)):
        named = {"model": scenario.model.name} if scenario.model.name else {}
    else:
        named = {"model": str(model)}
        shape = {name: getattr(scenario.model, name) for name in settings if name in settings_of(Model)}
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
    **settings: Any,
) -> Plans:
    """Search strategy, tp, pp, micro_batch, grad_accum, checkpointing and offload for one global batch.

    A setting that is given, by keyword or in `training`, stays fixed.
    `search` adds precision, finetune, optimizer or kernels.
    `exact_batch=False` also admits plans up to 5% over the batch when some meet it exactly.
    """
    scenario = Scenario.of(model, cluster, training, rig, **settings)
    for name, value in settings.items():
        if value is not None:
            one_value(name, value, SETTINGS)
    fixed = _flat(scenario, model, settings)
    samples = _samples(scenario, global_batch_tokens, global_batch_samples)
    given = {name for name, value in settings.items() if value is not None} | {*(stated(training) if training else ())}
    framework = scenario.training.framework if "framework" in given else ""
    fixed |= {"framework": framework} if framework else {}
    return Plans(Search(scenario, _free(given, search), samples, framework), fixed, exact_batch)
