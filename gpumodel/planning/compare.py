"""Rigs side by side for one job, each at its best plan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.analysis import uncertainty
from gpumodel.analysis.predict import own_gpus
from gpumodel.analysis.scenario import SETTINGS, ModelLike, RigLike, Scenario, as_rig
from gpumodel.analysis.uncertainty import Scales
from gpumodel.core.errors import InputError, shown
from gpumodel.core.hardware.gpu import find_gpu, listed_gpus
from gpumodel.core.settings import Setting, refuse_unknown
from gpumodel.core.workload.training import Training
from gpumodel.planning import compare_words
from gpumodel.planning.cost import PRICES, Costs, Prices, as_typed
from gpumodel.planning.plan import BATCH, Plans, one_value, plan
from gpumodel.planning.rig_names import read_rigs

if TYPE_CHECKING:
    import pandas as pd

JOB = {
    "tokens": Setting(float, "Tokens to train on, such as 10B", most=1e18),
    "samples": Setting(float, "The same in samples; image models need this", most=1e18),
    "budget_usd": Setting(float, "Money to spend: which rigs it buys, and how long it rents them", most=1e12),
}
USUAL_BATCH_SAMPLES = 256
ENDS = {"": "", "_low": "_high", "_high": "_low"}  # a low cost goes with a high throughput


def _times(rate: float | None, amount: float | None) -> float | None:
    return None if rate is None or amount is None else rate * amount


def _over(amount: float | None, rate: float | None) -> float | None:
    return None if amount is None or not rate else amount / rate


@dataclasses.dataclass(frozen=True)
class Entry:
    """One rig of a comparison."""

    name: str
    scenario: Scenario
    plans: Plans
    given_prices: Mapping[str, Any]
    samples: float  # in the whole job
    budget_usd: float | None

    @property
    def ram_gib(self) -> float:
        return self.plans[0].host_memory_gib if self.plans else 0.0

    @functools.cached_property
    def costs(self) -> Costs:
        cluster = self.scenario.cluster
        return Costs(cluster, Prices(**self.given_prices).filled(cluster, self.ram_gib))

    @property
    def host_is_priced(self) -> bool:
        return self.costs.prices.host_price_usd is not None

    def _budget_buys_it(self) -> bool | None:
        costs, budget_usd = self.costs, self.budget_usd
        if budget_usd is None or costs.cards_usd is None:
            return None
        if costs.purchase_usd is None:
            return False if costs.cards_usd > budget_usd else None
        return costs.purchase_usd <= budget_usd

    @functools.cached_property
    def shifts(self) -> Scales:
        return uncertainty.shifts(self.plans[0]._step)

    def _per_s(self, name: str) -> float | None:
        return getattr(self.plans[0], name) * self.scenario.cluster.gpus if self.plans else None

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        """A result is None where nothing fits, or a price or the budget is missing."""
        costs, tokens = self.costs, self.samples * self.scenario.seq_len
        hourly = {
            "days": 1 / 24,
            "energy_kwh": costs.wall_w / 1000,
            "electricity_usd": costs.electricity_usd_per_hour,
            "own_usd": costs.own_usd_per_hour,
            "rent_usd": costs.rent_usd_per_hour,
        }
        hours = {end: _over(self.samples / 3600, self._per_s(f"samples_per_s_per_gpu{ENDS[end]}")) for end in ENDS}
        found = {name + end: _times(rate, hours[end]) for name, rate in hourly.items() for end in ENDS}
        for unit, amount in (("tokens", tokens), ("samples", self.samples)):
            found[f"{unit}_per_s"] = self._per_s(f"{unit}_per_s_per_gpu")
            found.update({f"{unit}_per_usd_{way}": _over(amount, found[f"{way}_usd"]) for way in ("own", "rent")})
        budget_usd = self.budget_usd if self.host_is_priced else None  # nor does a usual rent cover such a host
        return {
            "fits": bool(self.plans),
            **found,
            "wall_w": costs.wall_w,
            "purchase_usd": costs.purchase_usd,
            "break_even_days": costs.break_even_days,
            "budget_buys_it": self._budget_buys_it(),
            "budget_rented_hours": _over(budget_usd, costs.rent_usd_per_hour),
            "budget_rented_jobs": _over(budget_usd, found["rent_usd"]),
        }


class Comparison(Sequence[dict[str, Any]]):
    """One flat dict a rig, in the order given."""

    def __init__(self, entries: Sequence[Entry], assumed: Sequence[str] = ()) -> None:
        self._entries = entries
        self.unit = entries[0].scenario.unit
        self.plans = {entry.name: entry.plans for entry in entries}
        self._rows = [self._row(entry) for entry in entries]
        self.summary = "\n".join(compare_words.summary(entries))
        self.notes = [*assumed, *compare_words.assumptions(entries)]

    def _row(self, entry: Entry) -> dict[str, Any]:
        cluster = entry.scenario.cluster
        return {
            "name": entry.name,
            "gpu": cluster.gpu.name,
            "gpus_per_node": cluster.gpus_per_node,
            "nodes": cluster.nodes,
            "plan": compare_words.plan_of(entry),
            **entry.results,
            **dataclasses.asdict(entry.costs.prices),
            "within_uncertainty_of": "; ".join(other.name for other in compare_words.close_to(entry, self._entries)),
            "warnings": " ".join(compare_words.warnings(entry)),
        }

    def __len__(self) -> int:
        return len(self._rows)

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
        return compare_words.report(self)

    def _repr_html_(self) -> str:
        from gpumodel.views.buying import comparison_html
        from gpumodel.views.display import picture

        return comparison_html(self) + picture(self.figure())


def _unique(names: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for name in names:
        copies = (f"{name} ({copy})" for copy in range(2, len(seen) + 3))
        name = next(one for one in (name, *copies) if one not in seen)
        seen.add(name)
        yield name


def _entry(
    settings: dict[str, Any], training: Training | None, job: Mapping[str, float], options: Mapping[str, Any]
) -> Entry:
    name, rig = settings.pop("name", None), as_rig(settings.pop("rig", None))
    prices = {key: settings.pop(key) for key in PRICES if key in settings}
    scenario = Scenario.of(training=training, rig=rig, **settings)
    if "tokens" in job and scenario.unit != "tokens":
        raise InputError(f"tokens: a {scenario.model.family} model trains on samples, not tokens. Give samples.")
    plans = plan(training=training, rig=rig, exact_batch=False, **options, **settings)
    cluster = scenario.cluster
    name = name or f"{f'{cluster.nodes} x ' * (cluster.nodes > 1)}{cluster.gpus_per_node} x {cluster.gpu.name}"
    samples = job["samples"] if "samples" in job else job["tokens"] / scenario.seq_len
    if samples < 1:
        raise InputError(f"tokens: {shown(job['tokens'])} is less than one sample. For billions, write 10B.")
    entry = Entry(" ".join(str(name).split()), scenario, plans, prices, samples, job.get("budget_usd"))
    entry.results  # noqa: B018  (a bad price is refused here, in the rig's name)
    return entry


def compare(
    model: ModelLike | None = None,
    rigs: Any = None,
    training: Training | None = None,
    *,
    tokens: float | str | None = None,
    samples: float | str | None = None,
    budget_usd: float | str | None = None,
    search: str | Sequence[str] = (),
    rig: RigLike = None,
    gpus: Any = None,
    **settings: Any,
) -> Comparison:
    """Days, energy and cost to train on `tokens` (or `samples`), for each rig at its best plan.

    `rigs` is a list of names such as "8x3090,card_price_usd=700", Clusters, dicts of settings or rig.json files; a
    dict of those by name; or a table. `settings` (a scenario's, the global batch and prices) apply to every rig that
    does not give its own. `rig` is what you measured: it applies to the rigs with its card, or else is one more.
    `gpus` is a table of your own cards.
    """
    refuse_unknown(settings, SETTINGS | PRICES | BATCH)
    if (tokens is None) == (samples is None):
        raise InputError("tokens: give either it, such as 10B, or samples, as the size of the job.")
    given = {"tokens": tokens, "samples": samples, "budget_usd": budget_usd}
    job = {name: one_value(name, as_typed(name, value), JOB) for name, value in given.items() if value is not None}
    shared = {name: value for name, value in {"model": model, **settings}.items() if value is not None}
    batch = {name: shared.pop(name) for name in BATCH if name in shared}
    assumed = [] if batch else [f"Assumed: global_batch_samples={USUAL_BATCH_SAMPLES}."]
    options = {"search": search, **(batch or {"global_batch_samples": USUAL_BATCH_SAMPLES})}
    entries, own, measured = [], own_gpus(gpus), as_rig(rig)
    for place, one in enumerate(read_rigs(rigs) if rigs is not None or rig is None else [], 1):
        merged = {**shared, **one}
        try:
            if isinstance(merged.get("gpu"), str):
                merged["gpu"] = find_gpu(merged["gpu"], [*own, *listed_gpus()])
            if measured is not None and measured.measured_gpu == getattr(merged.get("gpu"), "name", ""):
                merged.setdefault("rig", measured)
            entries.append(_entry(merged, training, job, options))
        except InputError as refusal:
            raise InputError(f"Rig {shown(one.get('name', place))}: {refusal}") from None
    if measured is not None and not any(entry.scenario.rig is measured for entry in entries):
        entries.append(_entry({**shared, "name": "your rig", "rig": measured}, training, job, options))
    names = _unique(entry.name for entry in entries)
    return Comparison([dataclasses.replace(entry, name=next(names)) for entry in entries], assumed)
