"""How one check of a claim came out, in words: its condition, its figures and the published ones beside them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.analysis.estimate import Estimate
from gpumodel.calibration.published import Row, measured_rows, scenario_of, settings_in
from gpumodel.errors import InputError, shown
from gpumodel.guides.judge import NAMED, ONLY_IF, UNJUDGED, Point, Ruling, Solved, Trial, accepted, ruling_on, tried
from gpumodel.guides.metrics import Value, metric_named
from gpumodel.guides.subject import Settings, Subject
from gpumodel.inference.infer import INFERENCE_SETTINGS, infer
from gpumodel.readers.saved import rounded
from gpumodel.reports.notes import sentences, value_words
from gpumodel.reports.words import listed, number
from gpumodel.vectorized.arrays import GB

if TYPE_CHECKING:
    from gpumodel.guides.claims_file import Check

TABLES = ("training", "inference", "collectives", "hosts", "kernels")  # of data/measurements
TYPICAL_HOSTS: dict[str, Settings] = {
    "EPYC Rome or Milan without P2P": {"cpu": "EPYC Rome", "p2p": False},
    "Genoa": {"cpu": "EPYC Genoa", "p2p": False},
    "a recent Xeon": {"cpu": "Xeon Sapphire Rapids", "p2p": False},
    "Rome with P2P": {"cpu": "EPYC Rome", "p2p": True},
}
_OUTCOMES = {"met": "it holds", "unsure": "it may hold", "too low": "it fails", "too high": "it fails"}
_CLAUSES = {  # a setting, or one value of it, as part of a condition
    "bus_gb_s": "the bus bandwidth is {} GB/s",
    "grad_bits": "gradients are sent in {} bits",
    "grad_accum": "a step has {} micro-batches",
    "micro_batch": "a micro-batch has {} samples",
    "seq_len": "a sample has {} tokens",
    "gpus_per_node": "a node has {} GPUs",
    "nodes": "there are {} nodes",
    "gpu": "the card is the {}",
    "cpu": "the CPU is {}",
    "tp": "the tensor-parallel degree is {}",
    "pp": "the pipeline has {} stages",
    "inter_gbps_per_node": "the network carries {} Gbit/s per node",
    "intra_link": "the link inside a node is {}",
    "power_limit_w": "the power limit is {} W",
    "memory_gib": "the card has {} GiB",
    "kernels": "kernels are {}",
    "attention": "attention is {}",
    "checkpointing=full": "activations are checkpointed",
    "checkpointing=none": "activations are not checkpointed",
    "precision=bf16": "training is in pure bf16",
    "optimizer=adamw8bit": "the optimizer is 8-bit AdamW",
    "offload=optimizer": "the optimizer is offloaded to the CPU",
    "offload=params": "the weights are offloaded to the CPU",
    "offload=both": "the weights and the optimizer are offloaded to the CPU",
    "p2p=yes": "NCCL uses P2P",
    "p2p=no": "NCCL does not use P2P",
}
_QUANTITIES = {  # a published figure's unit, and what it counts. A row's figure is the first that it has
    "tokens_per_s_per_gpu": (" tokens/s", "training, per GPU"),
    "samples_per_s_per_gpu": (" samples/s", "training, per GPU"),
    "decode_tokens_per_s": (" tokens/s", "decoding"),
    "prefill_tokens_per_s": (" tokens/s", "prefill"),
    "bus_gb_s": (" GB/s", "bus bandwidth"),
    "tflops": (" TFLOP/s", "one kernel"),
    "gb_s": (" GB/s", "one kernel"),
}


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A published figure, or the ratio of two. `predicted` is what gpumodel gives for those runs' own settings."""

    rows: str
    value: float
    unit: str
    quantity: str  # what was measured, which need not be the metric of the check
    predicted: float | None
    text: str
    urls: list[str]


@dataclasses.dataclass(frozen=True)
class Working:
    """How one check came out. `value` is for the scenario as stated, or the first of several listed values."""

    label: str
    metric: str
    verdict: str
    condition: str | None
    missing: str | None
    claimed: str
    computed: str
    value: float | None
    low: float | None
    high: float | None
    accepted: tuple[float, float | None]  # the least and the most that the claim allows
    scenario: dict[str, str]
    versus: dict[str, str] | None
    defaults: dict[str, Any]  # other values, with which it holds, for settings that the claim leaves unstated
    solved_over: str | None
    tried: list[dict[str, Any]]
    measured: list[Evidence]
    notes: list[str]


@functools.cache
def _by_id() -> dict[str, tuple[str, Row]]:
    """An id that two tables use means the first; `kernels:ID` names the table."""
    rows = [(table, row) for table in reversed(TABLES) for row in measured_rows(table)]
    return {name: (table, row) for table, row in rows for name in (row["id"], f"{table}:{row['id']}")}


def _predicted(table: str, row: Row, result: str) -> float | None:
    if table == "training":
        return getattr(Estimate(scenario_of(row)), result)
    return getattr(infer(**settings_in(row, INFERENCE_SETTINGS)), result) if table == "inference" else None


@functools.lru_cache(maxsize=256)
def _evidence(ids: str) -> Evidence:
    """From "id", or from "id/id" for a ratio."""
    tables, rows = zip(*(_by_id().get(one.strip(), ("", {})) for one in ids.split("/")), strict=True)
    results = {next((name for name in _QUANTITIES if row.get(f"measured_{name}")), "") for row in rows}
    if "" in results or len(rows) > 2:
        raise InputError(f"measured: {shown(ids)} is not a row with a figure. Use an id from data/measurements.")
    if len(results) > 1:
        raise InputError(f"measured: {shown(ids)} mixes {listed(sorted(results))}. Use rows of one kind.")
    (result,) = results
    (unit, what), traits = _QUANTITIES[result], _traits(rows[0])
    value, predicted = float(rows[0][f"measured_{result}"]), _predicted(tables[0], rows[0], result)
    if len(rows) == 2:
        value, under = value / float(rows[1][f"measured_{result}"]), _predicted(tables[1], rows[1], result)
        predicted = predicted / under if predicted and under else None
        others = [trait for trait in _traits(rows[1]) if trait not in traits]
        unit, traits = "x", [*traits, f"against {', '.join(others) or 'another run'}"]
    text = f"{number(value)}{unit} ({what}): {', '.join(traits)}."
    text += "" if predicted is None else f" For those settings gpumodel gives {number(predicted)}{unit}."
    return Evidence(ids, value, unit, what, predicted, text, list(dict.fromkeys(row["url"] for row in rows)))


def _traits(row: Row) -> list[str]:
    count = int(row.get("gpus_per_node") or 1) * int(row.get("nodes") or 1)
    words = (row.get(name) for name in ("cpu", "model", "kind", "dtype", "precision", "weight_format", "intra_link"))
    named = (
        name for name in ("micro_batch", "checkpointing", "offload", "p2p") if row.get(name, "") not in ("", "none")
    )
    return [f"{count} x {row['gpu']}", *filter(None, words), *(f"{name}={row[name]}" for name in named)]


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(f"{op.name} of {op.flops:,.0f} FLOPs and {op.bytes:,.0f} bytes" for op in value)
    return "not stated" if value is None else value_words(getattr(value, "name", value))


def _clause(name: str, value: str) -> str:
    """Such as 'the bus bandwidth is at least 12 GB/s'. A claim's own word for its cases may be a phrase: 'the card'."""
    subject = name if " " in name else f"the {name.replace('_', ' ')}"
    clause = _CLAUSES.get(f"{name}={value}") or _CLAUSES.get(name, "").replace("{}", value) or f"{subject} is {value}"
    return clause.replace(" 1 samples", " 1 sample").replace(" 1 micro-batches", " 1 micro-batch")


def solved_words(solved: Solved) -> str:
    setting, values, good, unsure = solved
    if not setting.is_span:
        perhaps = f" (and perhaps {' or '.join(map(value_text, unsure))})" if unsure else ""
        return _clause(setting.name, " or ".join(map(value_text, good))) + perhaps
    spans = []
    for run in (list(run) for is_good, run in itertools.groupby(values, good.__contains__) if is_good):
        first, last = value_text(run[0]), value_text(run[-1])
        from_start, to_end = run[0] == values[0], run[-1] == values[-1]
        if first == last:
            spans.append(first if from_start or to_end else f"about {first}")
        else:
            spans.append(
                f"at most {last}" if from_start else f"at least {first}" if to_end else f"between {first} and {last}"
            )
    return _clause(setting.name, " or ".join(spans))


def ruling_words(ruling: Ruling) -> tuple[str, str | None, str | None]:
    """The verdict, its condition, and what is missing for one."""
    conditions = [_clause(name, value_text(value)) for settings in ruling.defaults for name, value in settings.items()]
    conditions += map(solved_words, ruling.solved)
    conditions += ["the cards get more memory: the job does not fit"] * ruling.needs_memory
    conditions += ["each model has the settings that its check names"] * ruling.by_model
    narrower = "a narrower range: {} is {}. Measure a run, and give it with --rig."
    missing = (point.missing or narrower.format(point.check.metric, _computed(point)) for point in ruling.unsure)
    return (
        ruling.verdict,
        ", and ".join(dict.fromkeys(conditions)) if ruling.verdict == ONLY_IF else None,
        " Also ".join(missing) if ruling.verdict == UNJUDGED else None,
    )


def _claimed(check: Check) -> str:
    if check.comparison == "equals":
        return metric_named(check.metric).statements[int(check.figures[0])]
    figures = " and ".join(f"{figure:,.10g}" for figure in check.figures)
    return f"{check.comparison.replace('_', ' ')} {figures}{'x' if check.versus else ''}"


def _computed(point: Point) -> str:
    if point.value is None:
        return "unknown"
    if point.check.comparison == "equals":
        return metric_named(point.check.metric).statements[int(point.value.middle)]
    middle, low, high = map(number, point.value)
    return middle if low == high else f"{middle} ({low} to {high})"


def _notes(check: Check, points: Sequence[Point]) -> Iterator[str]:
    asked = metric_named(check.metric).about == "memory"  # whether it fits is then the answer
    for subject in (subject for point in points for subject in point.subjects):
        yield from sentences(one for one in subject.notes() if one.topic != "misfit" or not asked)
        yield from subject.served.notes if subject.serves else ()
    least, most = accepted(check)
    met = [point.value for point in points if point.outcome == "met" and point.value]
    if any(not least <= value.middle <= most for value in met):
        yield "A close call: the estimate misses the claimed figure, but its range reaches it."
    elif check.comparison.startswith("at_") and any(value.low < least or value.high > most for value in met):
        yield "A close call: the estimate meets the bound, but part of its range does not."


def _host_notes(trial: Trial) -> Iterator[str]:
    """Where the host is left open: which real ones have the bus that the check needs."""
    if trial.open is None or trial.open.name != "bus_gb_s":
        return
    subject = trial.at(None).subjects[0]
    if subject.serves or not subject.host_unknown or not metric_named(trial.check.metric).on_links:
        return
    found = []
    for name, host in TYPICAL_HOSTS.items():
        there = Subject({**subject.settings, **host, "gpus_per_uplink": 1}, own_gpus=subject.own_gpus)
        bus = float(there.step.communication.link.bytes_per_s / GB)
        found.append(f"{name} gives about {number(rounded(bus, 2))} GB/s, where {_OUTCOMES[trial.at(bus).outcome]}")
    yield f"The CPU's family, and whether NCCL uses P2P, decide the bus: {'; '.join(found)}."


def _label(trial: Trial) -> str:
    """A label may name the claim's own card, model or host, so it says where the user has put another."""
    changes, versus = trial.changes, trial.changes.versus if trial.check.versus else {}
    unlabelled = (
        _claimed(trial.check).replace("it", "It", 1) if trial.check.comparison == "equals" else trial.check.metric
    )
    others = [
        f"{prefix}{name}={value_text(settings[name])}"
        for prefix, settings in (("", changes.settings), ("versus.", versus))
        for name in NAMED
        if settings.get(name) is not None
    ]
    return (trial.check.label or unlabelled) + (f" (changed to {listed(others)})" if others else "")


def _solved_over(trial: Trial) -> str | None:
    setting = trial.open
    if setting is None:
        return None
    if not setting.is_span:
        return f"{setting.name}: {', '.join(map(value_text, setting.values))}"
    first, last = (trial.at(end).value for end in setting.values)
    gives = f", which gives {number(first.middle)} to {number(last.middle)}" if first and last else ""
    return f"{setting.name} from {' to '.join(map(value_text, setting.values))}{gives}"


def _figures(value: Value | None) -> dict[str, Any]:
    return dict(zip(("value", "low", "high"), value or (None, None, None), strict=True))


def _words(settings: Settings, others: Settings) -> dict[str, str]:
    """Where `settings` differ from `others`."""
    names = (name for name in {**settings, **others} if settings.get(name) != others.get(name))
    return {name: value_text(settings.get(name)) for name in names}


def working(trial: Trial) -> Working:
    check, setting = trial.check, trial.open
    points = {} if setting is None else {at: trial.at(at) for at in tried([trial])}
    shown = points if setting is not None and not setting.is_span else {None: trial.at(None)}
    first = next(iter(shown.values()))
    subject, *versus = first.subjects
    least, most = accepted(check)
    ruling = ruling_on([trial])
    defaults = dict(ruling.defaults[0]) if ruling.defaults else {}
    computed = ", ".join(_computed(one) + f" for {value_text(at)}" * (at is not None) for at, one in shown.items())
    if defaults and setting is None:
        computed += f" by default, and {_computed(Trial(check, trial.changes, defaults).at(None))} on that condition"
    return Working(
        _label(trial),
        check.metric,
        *ruling_words(ruling),
        claimed=_claimed(check),
        computed=computed,
        **_figures(first.value),
        accepted=(least, None if most == math.inf else most),
        scenario=_words(subject.settings, {}),
        versus=_words(versus[0].settings, subject.settings) if versus else None,
        defaults=defaults,
        solved_over=_solved_over(trial),
        tried=[
            {"at": at if isinstance(at, int | float) else value_text(at), **_figures(one.value), "outcome": one.outcome}
            for at, one in points.items()
        ],
        measured=[_evidence(ids) for ids in check.measured],
        notes=list(dict.fromkeys([*_notes(check, list(shown.values())), *_host_notes(trial)])),
    )
