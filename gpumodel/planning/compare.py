"""Rigs side by side for one job, each at its fastest plan that runs as printed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.analysis.scenario import SETTINGS, ModelLike
from gpumodel.calibration.rigs.factors import RigLike, as_rig
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import with_counts
from gpumodel.inputs.gpu import GPU, find_gpu, listed_gpus
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import Setting, refuse_unknown
from gpumodel.inputs.training import Training
from gpumodel.jobs import JobLike, as_job
from gpumodel.planning.buying import Entry, least
from gpumodel.planning.comparison import PLAIN, Comparison
from gpumodel.planning.plan import BATCH, one_value, plan
from gpumodel.planning.prices import PRICES, as_typed, prices_on
from gpumodel.planning.recommendation import Plans
from gpumodel.planning.rigs import left_out, names_of, read_rigs, rigs_within
from gpumodel.readers.tables import own_gpus
from gpumodel.reports.words import with_progress

WORK = {
    "tokens": Setting(float, "Tokens to train on, such as 10B", most=1e18),
    "samples": Setting(float, "The same in samples; image models need this", most=1e18),
    "jobs_per_year": Setting(float, "How often you would run such a job. Default: just once", least=0.01),
    "budget_usd": Setting(float, "Money to spend. With no rigs named, it lists rigs that this buys", most=1e12),
}
SHORTLIST = 5  # rigs that are proposed for a budget


def _entry(settings: Mapping[str, Any], work: Mapping[str, float]) -> Entry:
    """`settings` are those of `plan`, with the rig's name and prices."""
    of_plan = {name: value for name, value in settings.items() if name not in ("name", *PRICES)}
    plans = plan(exact_batch=False, by_speed=True, **of_plan)
    scenario = plans.scenario
    if "tokens" in work and scenario.unit != "tokens":
        raise InputError(f"tokens: a {scenario.model.family} model trains on samples, not tokens. Give samples.")
    samples = work["samples"] if "samples" in work else work["tokens"] / scenario.tokens_per_sample
    if samples < 1:
        raise InputError(f"tokens: {shown(work['tokens'])} is less than one sample. For billions, write 10B.")
    prices = prices_on(scenario.cluster, settings)
    if "utilisation" in prices and "jobs_per_year" in work:
        raise InputError("jobs_per_year: it and utilisation both say how much work the rig gets. Give one.")
    entry = Entry("", plans, prices, samples, work.get("budget_usd"), work.get("jobs_per_year"))
    if entry.host_is_priced or "budget_usd" not in work or "offload" not in plans.search.free:
        return entry
    # No price is known for a host with that much RAM, but the budget may buy the rig for a plan that needs less
    others = (dataclasses.replace(entry, plans=Plans(plans.ranking.fixing(offload=one))) for one in ("none", "both"))
    return least([other for other in others if other.host_is_priced], "days") or entry


def _without_deepspeed(entries: list[Entry]) -> list[Entry]:
    """Single GPUs on plain PyTorch, if the job surely fits on all of them that way.

    DeepSpeed's gain on one GPU is not measured. Beside a rig that shards or offloads, and so has that gain anyway,
    they keep it, so that it does not decide the ranking.
    """
    if any(one.plans.scenario.cluster.gpus > 1 for one in entries):
        return entries
    plain = [
        Plans(one.plans.ranking.fixing(**{name: PLAIN[name] for name in one.plans.search.free & PLAIN.keys()}))
        for one in entries
    ]
    pairs = list(zip(entries, plain, strict=True))
    if any(one.plan and not (plans.recommended and plans.recommended.surely_fits) for one, plans in pairs):
        return entries
    return [dataclasses.replace(one, plans=plans) if one.plan else one for one, plans in pairs]


def _fastest_of_each_card(entries: Sequence[Entry]) -> list[Entry]:
    """Fastest first. Rigs that cannot run the job are left out, unless none can."""
    ranked = sorted(entries, key=lambda entry: (not entry.results["budget_buys_it"], entry.hours() or math.inf))
    by_card: dict[str, Entry] = {}
    for entry in [entry for entry in ranked if entry.plan] or ranked:
        by_card.setdefault(entry.costs.cluster.gpu.name, entry)
    return list(by_card.values())


def _merged(shared: Mapping[str, Any], own: Mapping[str, Any], cards: Sequence[GPU], rig: Rig | None) -> dict[str, Any]:
    """One rig's settings over the shared ones. What was measured applies to the rigs with its card."""
    merged = {**shared, **({"machines": None} if "gpu" in own else {}), **with_counts(own, cards)}
    if isinstance(merged.get("gpu"), str):
        merged["gpu"] = find_gpu(merged["gpu"], [*cards, *listed_gpus()])
    if rig is not None and rig.measured_gpu == getattr(merged.get("gpu"), "name", ""):
        merged.setdefault("rig", rig)
    return merged


def compare(
    model: ModelLike | None = None,
    rigs: Any = None,
    training: Training | None = None,
    *,
    tokens: float | str | None = None,
    samples: float | str | None = None,
    jobs_per_year: float | str | None = None,
    budget_usd: float | str | None = None,
    search: str | Sequence[str] = (),
    rig: RigLike = None,
    gpus: Any = None,
    job: JobLike = None,
    **settings: Any,
) -> Comparison:
    """Days, energy and cost to train on `tokens` (or `samples`) on each rig, and whether to buy or to rent.

    `rigs` is a list of names such as "8x3090,card_price_usd=700" or "2x3090; 4x4090", Clusters, dicts of settings or
    rig.json files; a dict of those by name; or a table. Without it, `budget_usd` lists rigs that it buys. The work is
    this one job, unless `jobs_per_year` or `utilisation` says that there is more. `settings` (a scenario's, the global
    batch and prices) apply to every rig that does not give its own; a price may be by card, as in {"4090": 1600}. `rig`
    is what you measured: it applies to the rigs with its card, or else is one more. `gpus` is a table of your own
    cards. `job` is a training config, as for `plan`.
    """
    refuse_unknown(settings, SETTINGS | PRICES | BATCH)
    if (tokens is None) == (samples is None):
        raise InputError("tokens: give the size of the job, either as tokens, such as 10B, or as samples.")
    given = {"tokens": tokens, "samples": samples, "jobs_per_year": jobs_per_year, "budget_usd": budget_usd}
    work = {name: one_value(name, as_typed(name, value), WORK) for name, value in given.items() if value is not None}
    shared = {"model": model, "training": training, "search": search, "job": as_job(job), **settings}
    shared = {name: value for name, value in shared.items() if value is not None}
    cards, measured = own_gpus(gpus), as_rig(rig)
    shared, unnamed = with_counts(shared, cards), rigs is None and rig is None
    proposed = unnamed and "budget_usd" in work and not shared.keys() & {"gpus_per_node", "nodes"}
    if "job" in shared and (proposed or not unnamed):
        length_given = "mean_seq_len" in shared or bool(training and training.mean_seq_len)
        shared["job"] = shared["job"].for_other_rigs(length_given)
    if proposed:
        named = rigs_within(work["budget_usd"], shared)
    elif unnamed and "gpu" in shared:
        named = [{}]
    else:
        named = read_rigs(rigs) if rigs is not None or rig is None else []
    planned, refusals = [], []
    for place, one in enumerate(with_progress(named, "Planning rigs"), 1):
        try:
            planned.append((one, _entry(_merged(shared, one, cards, measured), work)))
        except InputError as refusal:
            refusals.append(InputError(f"Rig {shown(one.get('name', place))}: {refusal}"))
    if refusals and not (proposed and planned):  # a proposal that the settings rule out is no fault of the user's
        raise refusals[0]
    if measured is not None and not any(entry.plans.scenario.rig is measured for _, entry in planned):
        planned.append(({"name": "your rig"}, _entry({**shared, "rig": measured}, work)))
    names = names_of([one for one, _ in planned], [entry.plans.scenario.cluster for _, entry in planned])
    entries = [dataclasses.replace(entry, name=name) for (_, entry), name in zip(planned, names, strict=True)]
    entries = _without_deepspeed(entries)
    if not proposed:
        return Comparison(entries)
    best = _fastest_of_each_card(entries)
    return Comparison(best[:SHORTLIST], left_out([entry.costs.cluster.gpu for entry in best], SHORTLIST, shared))
