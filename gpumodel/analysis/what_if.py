"""The one what-if search: the changes that can run, fit and speed a step up, or that make it fit."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator

from gpumodel.analysis import trials
from gpumodel.analysis.caveats import BATCH_TOLERANCE, learning_notes
from gpumodel.analysis.host_advice import Settings
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import LEAST_LEAD, cluster_rate, may_not_fit, memory_ends
from gpumodel.core.step import Step
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import MixedStep, step_of
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.runnable import cuts_kv_heads
from gpumodel.inputs.settings import settings_of
from gpumodel.inputs.training import Training
from gpumodel.jobs.edits import config_edits
from gpumodel.reports.notes import Note
from gpumodel.vectorized.arrays import GIB

_SENDING_LESS = ("local_steps", "compression")
KINDS = {
    "same": (),
    "rounding": ("precision", "optimizer", "grad_bits"),
    "batch": (),  # a step has more samples
    "method": ("finetune", "lora_targets", "quantize_experts", "lora_on_experts", "seq_len", *_SENDING_LESS),
    "hardware": (*settings_of(Cluster), "loader_samples_per_s"),
}
"""What a change alters besides the speed, the mildest first, and the settings that do so."""

LOCAL_STEPS = 30  # the period whose cost in loss is published
POWERSGD_RANK = 32  # what PyTorch's documentation gives for language models
NETWORK_LIMIT = 1.25  # the network is the limit if all but doing without it gains this much


@dataclasses.dataclass(frozen=True)
class Change:
    settings: Settings
    kind: str  # of KINDS
    scenario: Scenario  # after
    step: Step
    before: Step
    start: Scenario  # the one that it changes

    @functools.cached_property
    def gain(self) -> float:
        """All GPUs' throughput, after over before."""
        return float(cluster_rate(self.step) / cluster_rate(self.before))

    @property
    def changes_memory(self) -> bool:
        return bool(self.step.memory.needed_bytes != self.before.memory.needed_bytes)

    @property
    def device_gib(self) -> float:
        return float(self.step.memory.device_bytes / GIB)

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
    return step_of(_after(scenario, settings).step_inputs())


def tried(scenario: Scenario, step: Step, candidates: Iterable[Settings]) -> Iterator[Change]:
    """Each trial that is possible and that the stated framework can run, whether it fits or not."""
    tolerance = 0 if scenario.global_batch_tokens is None else 2 * BATCH_TOLERANCE  # both are rounded
    for settings in candidates:
        try:
            after = _after(scenario, settings)
            timed = step_of(after.step_inputs())
        except InputError:
            continue
        if not _lacks(scenario, after, settings):
            kinds = [kind for kind, names in KINDS.items() if not settings.keys().isdisjoint(names)]
            kinds += ["batch"] * (_global_batch(timed) > _global_batch(step) * (1 + tolerance))
            kind = max(kinds, key=list(KINDS).index, default="same")
            yield Change(settings, kind, after, timed, step, scenario)


def _lacks(before: Scenario, after: Scenario, settings: Settings) -> bool:
    """Whether these settings are part of a mix that cannot be launched. A gap that the job had before is not theirs."""
    if config_edits(before, settings) is None:  # the job's own tool cannot run them
        return True
    lacked = [*after.unavailable(), *(name for where, names in after.gaps() if where for name in names)]
    return bool(lacked and (settings.keys() & lacked or before.ready_made()))


def _global_batch(step: Step) -> float:
    return float(step.samples_per_gpu * step.inputs.dims.gpus)


def helpful_changes(scenario: Scenario, step: Step, keep: Collection[str] = ()) -> list[Change]:
    """`keep` names settings that must stay as they are."""
    return speed_ups(scenario, step, keep) if step.fits else fit_remedies(scenario, step, keep)


def speed_ups(scenario: Scenario, step: Step, keep: Collection[str] = ()) -> list[Change]:
    """The changes that fit and gain enough to tell, the fastest first, and only the best of each setting."""
    changes = list(tried(scenario, step, trials.less_compute(scenario)))
    if step.without_communication.step_s * LEAST_LEAD < step.schedule.step_s:
        changes += tried(
            scenario, step, [*trials.less_communication(scenario, step), *trials.better_links(scenario, step)]
        )
        changes += _network_changes(scenario, step)
    best: dict[str, Change] = {}
    possible = (change for change in changes if change.settings.keys().isdisjoint(keep) and change.step.has_room)
    for change in sorted(possible, key=lambda change: -change.gain):
        if change.gain >= LEAST_LEAD and change.step.fits:
            best.setdefault(next(iter(change.settings)), change)
    return list(best.values())


def _network_changes(scenario: Scenario, step: Step) -> list[Change]:
    """These may cost loss, so they are offered only where the network between nodes is the bottleneck."""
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
    first_fit = functools.partial(_first_fit, scenario, _savings(scenario, keep), keep)
    split_samples = functools.partial(_with_split_samples, scenario, keep)
    found = [trial for places in trials.sharded(scenario) for trial in first_fit(places)]
    places = trials.usual_places(scenario)
    if not found:  # these are hard to set up, or slow
        found = [*first_fit(trials.split(scenario)), *first_fit(trials.offloaded(scenario))]
        found += split_samples(places)
    more_gpus = first_fit(trials.more_gpus(scenario)) if all("offload" in trial for trial in found) else []
    if found and not any(_fits(scenario, trial, surely=True) for trial in found):
        found += first_fit(places, surely=True)
        found += split_samples(places) if scenario.seq_len >= trials.LONG_SAMPLE else []
    for *milder, base in trials.bases(scenario):
        alone = [one for one in milder if one.keys().isdisjoint(keep) and _fits(scenario, one, surely=True)]
        starts = [base | place for place in places]
        if not milder or alone != milder:
            alone += first_fit(starts) or split_samples(starts)
        found += alone
    if not found and scenario.job and scenario.training.finetune == "qlora":  # some tools shard only 16-bit weights
        found = first_fit([{"finetune": "lora"} | place for place in places])
    found = found or first_fit(trials.shorter(scenario))
    # Where LoRA fits as it stands, quantising the base too is needless
    found = [trial for trial in found if trial.get("finetune") != "qlora" or trial | {"finetune": "lora"} not in found]
    found = [trial for place, trial in enumerate(found) if trial not in found[:place]]
    kept: list[Change] = []
    for remedy in sorted(tried(scenario, step, found), key=lambda one: (list(KINDS).index(one.kind), -one.gain)):
        if remedy.kind == "same" or all(_beats(remedy, milder) for milder in kept):
            kept.append(remedy)
    return [*kept, *tried(scenario, step, more_gpus)]


def _with_split_samples(scenario: Scenario, keep: Collection[str], places: list[Settings]) -> list[Settings]:
    """Context parallelism: enough of it for a sure fit with the usual savings, or else the most that there is."""
    if not (starts := list(trials.long_samples(scenario, places))):
        return []
    savings, most = _savings(scenario, keep), max(start["cp"] for start in starts)
    usual = [saving for saving in savings if saving.get("checkpointing") != "offloaded"]
    widest = [start for start in starts if start["cp"] == most]
    return _first_fit(scenario, usual, keep, starts, surely=True) or _first_fit(scenario, savings, keep, widest)


def sure_fit(scenario: Scenario, step: Step) -> Change | None:
    """For a job that may not fit: the least that leaves room for the high end of its memory range."""
    found = _first_fit(scenario, _savings(scenario, ()), (), trials.usual_places(scenario), surely=True)
    return next((one for one in tried(scenario, step, filter(None, found)) if not may_not_fit(one.step)), None)


def _savings(scenario: Scenario, keep: Collection[str]) -> list[Settings]:
    savings = (saving for saving in trials.activation_savings(scenario) if saving.keys().isdisjoint(keep))
    return [saving for saving in savings if not _lacks(scenario, scenario.replace(**saving), saving)]


def _beats(remedy: Change, other: Change) -> bool:
    """LoRA is milder than QLoRA, so it stays even where it is slower."""
    lora = remedy.kind == other.kind and remedy.scenario.training.finetune == "lora"
    return lora or remedy.gain > LEAST_LEAD * other.gain


def _fits(scenario: Scenario, settings: Settings, surely: bool) -> bool:
    """`surely`: at the high end of the memory's range too."""
    try:
        after = scenario.replace(**settings)
        inputs = after.step_inputs()
    except InputError:
        return False
    if _lacks(scenario, after, settings) or inputs.shape.heads % inputs.dims.tp:
        return False
    if "tp" in settings and cuts_kv_heads(inputs.shape, after.training):
        return False
    step = step_of(inputs)
    if not surely:
        return step.has_room
    if isinstance(step, MixedStep):  # balancing takes time, so a sure fit is judged at equal shares
        step = step_of(dataclasses.replace(step.inputs, balanced=False))
    return bool(memory_ends(step.memory, step.constants)[1][0] <= step.capacity_bytes)


def _first_fit(
    scenario: Scenario, savings: list[Settings], keep: Collection[str], starts: Iterable[Settings], surely: bool = False
) -> list[Settings]:
    """The first start that can be made to fit, with only the savings that it needs. Empty if there is none.

    It gets a sure fit wherever the usual savings give one. Few tools can offload checkpoints.
    """

    def merged(start: Settings, parts: list[Settings]) -> Settings:
        return {name: value for part in (start, *parts) for name, value in _beside(scenario, start, part).items()}

    def fits(start: Settings, parts: list[Settings]) -> bool:
        return _fits(scenario, merged(start, parts), surely)

    starts = trials.without_waiting_gradients(scenario, starts)
    start = next((start for start in starts if start.keys().isdisjoint(keep) and fits(start, savings)), None)
    if start is None:
        return []
    usual = [saving for saving in savings if saving.get("checkpointing") != "offloaded"]
    surely = surely or _fits(scenario, merged(start, usual), surely=True)
    needed = savings[: bisect.bisect(range(len(savings)), False, key=lambda count: fits(start, savings[:count]))]
    for saving in reversed(needed[:-1]):  # the costliest goes first
        if fits(start, others := [other for other in needed if other is not saving]):
            needed = others
    return [_without_needless_parts(scenario, merged(start, needed), surely)]


def _without_needless_parts(scenario: Scenario, remedy: Settings, surely: bool) -> Settings:
    """Drop each setting without which the job fits as well. The accumulation goes with what it makes up for."""
    run = scenario.training
    for name in sorted(remedy.keys() - {"grad_accum"}, key=list(remedy).index):
        rest = {other: value for other, value in remedy.items() if other not in (name, "grad_accum")}
        count = remedy.get("grad_accum", 0) * _samples_per_gpu(run, remedy) / _samples_per_gpu(run, rest)
        if round(count) not in (0, run.grad_accum):
            rest["grad_accum"] = round(count)
        if _fits(scenario, rest, surely):
            return _without_needless_parts(scenario, rest, surely)
    return remedy


def _samples_per_gpu(run: Training, settings: Settings) -> float:
    """In one micro-batch."""
    size, tp, pp, cp = (settings.get(name, getattr(run, name)) for name in ("micro_batch", "tp", "pp", "cp"))
    return float(size / tp / pp / cp)


def _beside(scenario: Scenario, start: Settings, saving: Settings) -> Settings:
    """`saving`, with its accumulation scaled as `start` scales the scenario's. A start's micro-batch stays."""
    if saving is not start and "micro_batch" in saving and "micro_batch" in start:
        return {}
    if saving is start or "grad_accum" not in start or "grad_accum" not in saving:
        return saving
    return {**saving, "grad_accum": saving["grad_accum"] * start["grad_accum"] // scenario.training.grad_accum}
