"""How one check of a claim came out, in words: its condition, its figures and the published ones beside them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from gpumodel.analysis.note_text import sentences
from gpumodel.calibration.measurements import Row
from gpumodel.guides.check import Value, accepted
from gpumodel.guides.claims_file import Check
from gpumodel.guides.evidence import published
from gpumodel.guides.judge import ONLY_IF, UNJUDGED, Point, Ruling, Solved, Trial, ruling_on, tried
from gpumodel.guides.metrics import metric_named
from gpumodel.guides.results import Evidence, Working
from gpumodel.guides.subject import Settings
from gpumodel.reports.naming import value_words
from gpumodel.reports.words import listed, number

_NOTES = {
    "misfit": "this job does not fit the {gpu}'s memory.",
    "other_kind": "{name} is a setting of {kind}, so it has no effect here.",
}
_QUANTITIES = {  # a published figure's unit, and what it counts
    "tokens_per_s_per_gpu": (" tokens/s", "training, for each GPU"),
    "samples_per_s_per_gpu": (" samples/s", "training, for each GPU"),
    "decode_tokens_per_s": (" tokens/s", "decoding"),
    "prefill_tokens_per_s": (" tokens/s", "prefill"),
    "bus_gb_s": (" GB/s", "bus bandwidth"),
    "tflops": (" TFLOP/s", "one kernel"),
    "gb_s": (" GB/s", "one kernel"),
}


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(f"{op.name} of {op.flops:,.0f} FLOPs and {op.bytes:,.0f} bytes" for op in value)
    return "not stated" if value is None else value_words(getattr(value, "name", value))


def solved_words(solved: Solved) -> str:
    """Such as 'bus_gb_s is at least 12'."""
    setting, values, good = solved
    if not setting.is_span:
        return f"{setting.name} is {' or '.join(map(value_text, good))}"
    spans = []
    for run in (list(run) for is_good, run in itertools.groupby(values, good.__contains__) if is_good):
        first, last, from_start, to_end = (
            *map(value_text, (run[0], run[-1])),
            run[0] == values[0],
            run[-1] == values[-1],
        )
        if first == last:
            spans.append(first if from_start or to_end else f"about {first}")
        else:
            spans.append(
                f"at most {last}" if from_start else f"at least {first}" if to_end else f"between {first} and {last}"
            )
    return f"{setting.name} is {' or '.join(spans)}"


def ruling_words(ruling: Ruling) -> tuple[str, str | None, str | None]:
    """The verdict, its condition, and what is missing for one."""
    conditions = [f"{name} is {value_text(value)}" for settings in ruling.defaults for name, value in settings.items()]
    conditions += map(solved_words, ruling.solved)
    conditions += ["the cards get more memory: the job does not fit"] * ruling.needs_memory
    narrower = "a narrower range: {} is {}. Measure a run, and give it with --rig."
    missing = (point.missing or narrower.format(point.check.metric, _computed(point)) for point in ruling.unsure)
    return (
        ruling.verdict,
        ", and ".join(dict.fromkeys(conditions)) if ruling.verdict == ONLY_IF else None,
        " Also ".join(missing) if ruling.verdict == UNJUDGED else None,
    )


def _claimed(check: Check) -> str:
    if check.comparison == "equals":
        return value_words(bool(check.figures[0]))
    figures = " and ".join(f"{figure:,.10g}" for figure in check.figures)
    return f"{check.comparison.replace('_', ' ')} {figures}{'x' if check.versus else ''}"


def _computed(point: Point) -> str:
    if point.value is None:
        return "unknown"
    if point.check.comparison == "equals":
        return value_words(bool(point.value.middle))
    middle, low, high = map(number, point.value)
    return middle if low == high else f"{middle} ({low} to {high})"


def _traits(row: Row) -> list[str]:
    count = int(row.get("gpus_per_node") or 1) * int(row.get("nodes") or 1)
    words = (row.get(name) for name in ("model", "kind", "dtype", "precision", "weight_format", "intra_link"))
    named = (
        name for name in ("micro_batch", "checkpointing", "offload", "p2p") if row.get(name, "") not in ("", "none")
    )
    return [f"{count} x {row['gpu']}", *filter(None, words), *(f"{name}={row[name]}" for name in named)]


def _evidence(ids: str) -> Evidence:
    rows, result, value, predicted = published(ids)
    (unit, what), traits = _QUANTITIES[result], _traits(rows[0])
    if len(rows) == 2:
        others = [trait for trait in _traits(rows[1]) if trait not in traits]
        unit, traits = "x", [*traits, f"against {', '.join(others) or 'another run'}"]
    text = f"{number(value)}{unit} ({what}): {', '.join(traits)}."
    text += "" if predicted is None else f" For those settings gpumodel gives {number(predicted)}{unit}."
    return Evidence(ids, value, unit, what, predicted, text, list(dict.fromkeys(row["url"] for row in rows)))


def _notes(check: Check, points: Sequence[Point]) -> Iterator[str]:
    asked = metric_named(check.metric).about == "memory"  # whether it fits is then the answer
    for subject in (subject for point in points for subject in point.subjects):
        yield from sentences((one for one in subject.notes() if one.topic != "misfit" or not asked), own=_NOTES)
        yield from subject.served.notes if subject.serves else ()
    least, most = accepted(check)
    met = [point.value for point in points if point.outcome == "met" and point.value]
    if any(not least <= value.middle <= most for value in met):
        yield "A close call: the estimate misses the claimed figure, but its range reaches it."
    elif check.comparison.startswith("at_") and any(value.low < least or value.high > most for value in met):
        yield "A close call: the estimate meets the bound, but part of its range does not."


def _label(trial: Trial) -> str:
    """A label may name the claim's own card or model, so it says where the user has put another."""
    changes, versus = trial.changes, trial.changes.versus if trial.check.versus else {}
    others = [
        f"{prefix}{name}={value_text(settings[name])}"
        for prefix, settings in (("", changes.settings), ("versus.", versus))
        for name in ("gpu", "model")
        if settings.get(name) is not None
    ]
    return (trial.check.label or trial.check.metric) + (f" (changed to {listed(others)})" if others else "")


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
    return Working(
        _label(trial),
        check.metric,
        *ruling_words(ruling_on([trial])),
        claimed=_claimed(check),
        computed=", ".join(_computed(one) + f" for {value_text(at)}" * (at is not None) for at, one in shown.items()),
        **_figures(first.value),
        accepted=(least, None if most == math.inf else most),
        scenario=_words(subject.settings, {}),
        versus=_words(versus[0].settings, subject.settings) if versus else None,
        solved_over=_solved_over(trial),
        tried=[
            {"at": at if isinstance(at, int | float) else value_text(at), **_figures(one.value), "outcome": one.outcome}
            for at, one in points.items()
        ],
        measured=[_evidence(ids) for ids in check.measured],
        notes=list(dict.fromkeys(_notes(check, list(shown.values())))),
    )
