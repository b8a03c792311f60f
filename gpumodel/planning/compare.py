"""Rigs side by side for one job, each at its recommended plan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.analysis.scenario import SETTINGS, ModelLike
from gpumodel.calibration.rigs.stored_runs import RigLike, as_rig
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import with_counts
from gpumodel.inputs.gpu import GPU, find_gpu, listed_gpus
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import Setting, refuse_unknown
from gpumodel.inputs.training import Training
from gpumodel.jobs import JobLike, as_job
from gpumodel.planning.buying import Entry, buy_or_rent, close_to, least
from gpumodel.planning.cost import PRICES, as_typed, prices_on
from gpumodel.planning.plan import BATCH, one_value, plan
from gpumodel.planning.ranking import tokens_per_sample
from gpumodel.planning.rig_names import read_rigs
from gpumodel.planning.shortlist import best_of, rigs_within
from gpumodel.readers.gpus import own_gpus
from gpumodel.readers.progress import with_progress

if TYPE_CHECKING:
    import pandas as pd

WORK = {
    "tokens": Setting(float, "Tokens to train on, such as 10B", most=1e18),
    "samples": Setting(float, "The same in samples; image models need this", most=1e18),
    "jobs_per_year": Setting(float, "How often you would run such a job. Default: just once", least=0.01),
    "budget_usd": Setting(float, "Money to spend. With no rigs named, it lists rigs that this buys", most=1e12),
}


class Comparison(Sequence[dict[str, Any]]):
    """One flat dict a rig, in the order given. `decision` is buy, rent, tie or, without prices, unknown."""

    def __init__(self, entries: Sequence[Entry], proposed: bool = False) -> None:
        self._entries, self._proposed, self._decision = entries, proposed, buy_or_rent(entries)
        self.unit = entries[0].plans.scenario.unit
        self.plans = {entry.name: entry.plans for entry in entries}
        self.decision = self._decision.answer

    @functools.cached_property
    def summary(self) -> str:
        """Whether to buy or rent, the fastest and the cheapest rigs, and what the budget gets."""
        from gpumodel.planning.compare_text import summary

        return "\n".join(summary(self, details=True))

    @functools.cached_property
    def notes(self) -> list[str]:
        """The close calls, the prices with their sources, and what was assumed."""
        from gpumodel.planning.compare_notes import assumptions

        return list(assumptions(self._entries))

    @functools.cached_property
    def _rows(self) -> list[dict[str, Any]]:
        from gpumodel.planning.compare_notes import row_words

        rows, rented = [], least(self._entries, "rent_usd")
        for entry in self._entries:
            cluster, jobs, hours = entry.costs.cluster, entry.break_even_jobs(rented), entry.hours()
            words = row_words(entry)
            rig = {"name": entry.name, "gpu": cluster.gpu.name, "gpus_per_node": cluster.gpus_per_node}
            rows.append(
                {
                    **rig,
                    "nodes": cluster.nodes,
                    **({"machines": cluster.machines} if any(e.costs.cluster.machines for e in self._entries) else {}),
                    "plan": words["plan"],
                    **entry.results,
                    "break_even_jobs_per_year": jobs,
                    "break_even_hours_per_year": jobs and hours and jobs * hours,
                    "decision": self.decision,
                    **dataclasses.asdict(entry.costs.prices),
                    "utilisation": entry.costs.utilisation,
                    "within_uncertainty_of": "; ".join(other.name for other in close_to(entry, self._entries)),
                    **words,
                }
            )
        return rows

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self._rows)

    def figure(self) -> dict[str, Any]:
        """Cost against time, as a plotly figure's dict."""
        from gpumodel.views.buying import cost_against_time

        return cost_against_time(self)

    def __repr__(self) -> str:
        from gpumodel.planning.compare_text import comparison_text

        return comparison_text(self)

    def _repr_html_(self) -> str:
        from gpumodel.planning.compare_text import comparison_html
        from gpumodel.views.display import picture

        return comparison_html(self) + picture(self.figure())


def _unique(names: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for name in names:
        copies = (f"{name} ({copy})" for copy in range(2, len(seen) + 3))
        name = next(one for one in (name, *copies) if one not in seen)
        seen.add(name)
        yield name


def _entry(settings: Mapping[str, Any], work: Mapping[str, float]) -> Entry:
    """`settings` are those of `plan`, with the rig's name and prices."""
    plans = plan(exact_batch=False, **{key: v for key, v in settings.items() if key not in ("name", *PRICES)})
    scenario, cluster = plans.scenario, plans.scenario.cluster
    if "tokens" in work and scenario.unit != "tokens":
        raise InputError(f"tokens: a {scenario.model.family} model trains on samples, not tokens. Give samples.")
    samples = work["samples"] if "samples" in work else work["tokens"] / tokens_per_sample(scenario)
    if samples < 1:
        raise InputError(f"tokens: {shown(work['tokens'])} is less than one sample. For billions, write 10B.")
    prices = prices_on(cluster, settings)
    if "utilisation" in prices and "jobs_per_year" in work:
        raise InputError("jobs_per_year: it and utilisation both say how much work the rig gets. Give one.")
    counts = f"{cluster.nodes} x " * (cluster.nodes > 1) + f"{cluster.gpus_per_node} x "
    name = " ".join(str(settings.get("name") or cluster.machines or counts + cluster.gpu.name).split())
    entry = Entry(name, plans, prices, samples, work.get("budget_usd"), work.get("jobs_per_year"))
    if entry.host_is_priced or "budget_usd" not in work or "offload" not in plans._search.free:
        return entry
    # No price is known for a host with that much RAM, but the budget may buy the rig for a plan that needs less
    others = (dataclasses.replace(entry, plans=plans._fixing(offload=offload)) for offload in ("none", "both"))
    return least([other for other in others if other.host_is_priced], "days") or entry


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
        raise InputError("tokens: give either it, such as 10B, or samples, as the size of the job.")
    given = {"tokens": tokens, "samples": samples, "jobs_per_year": jobs_per_year, "budget_usd": budget_usd}
    work = {name: one_value(name, as_typed(name, value), WORK) for name, value in given.items() if value is not None}
    shared = {"model": model, "training": training, "search": search, "job": as_job(job), **settings}
    shared = {name: value for name, value in shared.items() if value is not None}
    cards, measured = own_gpus(gpus), as_rig(rig)
    shared, unnamed = with_counts(shared, cards), rigs is None and rig is None
    proposed = unnamed and "budget_usd" in work and not shared.keys() & {"gpus_per_node", "nodes"}
    if proposed:
        named = rigs_within(work["budget_usd"], shared)
    elif unnamed and "gpu" in shared:
        named = [{}]
    else:
        named = read_rigs(rigs) if rigs is not None or rig is None else []
    entries, refusals = [], []
    for place, one in enumerate(with_progress(named, "Planning rigs"), 1):
        try:
            entries.append(_entry(_merged(shared, one, cards, measured), work))
        except InputError as refusal:
            refusals.append(InputError(f"Rig {shown(one.get('name', place))}: {refusal}"))
    if refusals and not (proposed and entries):  # a proposal that the settings rule out is no fault of the user's
        raise refusals[0]
    if measured is not None and not any(entry.plans.scenario.rig is measured for entry in entries):
        entries.append(_entry({**shared, "name": "your rig", "rig": measured}, work))
    entries = best_of(entries) if proposed else entries
    names = _unique(entry.name for entry in entries)
    return Comparison([dataclasses.replace(entry, name=next(names)) for entry in entries], proposed)
