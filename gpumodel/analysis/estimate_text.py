"""An estimate in words: the decision, what limits the step, and the changes that would help."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.trials import BETTER_HOST, FAST_LOADER, NVLINK_BRIDGE
from gpumodel.analysis.uncertainty import LEAST_LEAD, may_not_fit
from gpumodel.analysis.what_if import Change
from gpumodel.core.arrays import GB, GIB
from gpumodel.core.memory import offloaded_bytes
from gpumodel.heterogeneous.shares_text import cluster_words, share_rows, without_slowest
from gpumodel.jobs.job_text import job_naming, job_notes
from gpumodel.reports.naming import Naming, flag, keyword, settings_words
from gpumodel.reports.notes import Note, sentences
from gpumodel.reports.words import count, duration, gain, lined_up, listed, number, wrapped

PARTS = {  # of a step
    "compute_s": "arithmetic",
    "memory_s": "memory traffic",
    "overhead_s": "waiting for the host",
    "exposed_comm_s": "waiting for links",
    "bubble_s": "the pipeline bubble",
}
_LIMITS = {
    "compute_s": "Compute-bound",
    "memory_s": "Memory-bandwidth-bound",
    "overhead_s": "Slowed by its host",
    "exposed_comm_s": "Slowed by its links",
    "bubble_s": "Pipeline-bound",
}
_HARDWARE = (
    (BETTER_HOST, "a host with P2P and x16 to every card"),
    (NVLINK_BRIDGE, "an NVLink bridge"),
    (FAST_LOADER, "a data loader that keeps up"),
)
_COSTS = {
    "same": "",
    "rounding": "changes rounding",
    "batch": "larger batch",
    "method": "changes what is learned",
    "hardware": "other hardware",
}
SHOWN = 4  # changes in a short answer


def title(scenario: Scenario) -> str:
    """The scenario in one line."""
    cluster, run, model = scenario.cluster, scenario.training, scenario.model
    name = model.name or (f"A {count(model.params)} model" if model.params else f"A {model.family} model")
    words = [run.strategy] if scenario.dims.replicas > 1 else []
    words += [f"{name}={degree}" for name, degree in (("tp", run.tp), ("pp", run.pp)) if degree > 1]
    words += [scenario.precision, *([run.finetune] if run.finetune != "full" else [])]
    words += [f"micro-batch {run.micro_batch} x {scenario.seq_len:.0f}"]
    words += [f"accumulating {run.grad_accum}"] * (run.grad_accum > 1)
    words += ["dealt by speed"] * bool(cluster.machines and run.balance == "speed")
    return f"{name} on {cluster_words(cluster)} ({', '.join(words)})"


def rates(answer: Estimate) -> list[float]:
    """Throughput per GPU in the model's unit, and the low and high ends of its range."""
    return [getattr(answer, f"{answer.scenario.unit}_per_s_per_gpu{end}") for end in ("", "_low", "_high")]


def throughput(answer: Estimate) -> str:
    middle, low, high = map(number, rates(answer))
    return f"{middle} {answer.scenario.unit}/s a GPU (80% range {low} to {high})"


def capacity_gib(answer: Estimate) -> float:
    return float(answer.step.capacity_bytes / GIB)


def memory_words(answer: Estimate) -> str:
    """Whose memory it is."""
    if not answer.cards:
        return "each card's"
    return f"the {max(answer.cards, key=lambda cards: (not cards.fits, cards.device_gib == answer.device_gib)).gpu}'s"


def limiting_part(answer: Estimate) -> str:
    """The largest part, unless the links or the host need longer than the GPU and so set the pace."""
    pace = {"communication": "exposed_comm_s", "overhead": "overhead_s"}.get(answer.bottleneck)
    return pace or max(PARTS, key=lambda part: getattr(answer, part))


def limit(answer: Estimate) -> tuple[str, str]:
    """A name for what limits the step, and its largest parts."""
    step, step_s = answer.step, answer.step_time_s
    largest, *others = sorted(PARTS, key=lambda part: -getattr(answer, part))
    starved = step.inputs.recipe.loader_s >= step.host_s
    names = {**PARTS, "overhead_s": f"waiting for {'the data loader' if starved else 'the CPU'}"}
    shares = [f"{names[largest]} takes {getattr(answer, largest) / step_s:.0%} of the {duration(step_s)} step"]
    for part in others:
        if (share := getattr(answer, part) / step_s) >= 0.1:
            shares.append(f"{names[part]} {share:.0%}")
    parts = f"{listed(shares)}."
    if answer.bottleneck == "communication":
        work_s = answer.compute_s + answer.memory_s + answer.overhead_s
        return "Communication-bound", f"{parts} The links need {duration(answer.comm_s)}, the work {duration(work_s)}."
    if answer.bottleneck == "overhead" and largest != "overhead_s":  # the shares alone would not show it
        parts += f" The host needs {duration(step.host_s)}, the GPU {duration(step.gpu_s)}."
    return "Overhead-bound" if answer.bottleneck == "overhead" else _LIMITS[largest], parts


def limit_words(answer: Estimate) -> str:
    return ": ".join(limit(answer))


def decision(answer: Estimate, naming: Naming = keyword) -> tuple[str, str]:
    """The answer's first words, and what follows them."""
    needs = f"{number(answer.device_gib)} GiB of {memory_words(answer)} {number(capacity_gib(answer))}"
    if not answer.fits:
        fix = f" The mildest fix is {change_words(answer.changes[0], naming)}." if answer.changes else ""
        return "Does not fit", f"it needs {needs}.{fix}"
    if not may_not_fit(answer.step):
        return limit(answer)
    safer = answer.sure_fit
    room = f" There is room with {change_words(safer, naming)} (speed {gain(safer.gain)})." if safer else ""
    return "May not fit", f"it needs {needs}, and perhaps {number(answer.device_gib_high)}.{room} {limit_words(answer)}"


def change_words(change: Change, naming: Naming = keyword) -> str:
    """What to change. Hardware that takes several settings is named as it is sold."""
    named = (words for settings, words in _HARDWARE if settings == change.settings)
    return next(named, None) or settings_words(change.settings, job_naming(change.scenario.job, naming))


def change_rate(change: Change) -> str:
    unit = change.scenario.unit
    return f"{number(change.step.results()[f'{unit}_per_s_per_gpu'])} {unit}/s a GPU"


def change_cost(change: Change) -> str:
    """What it takes besides the setting, if anything."""
    ram_gib = offloaded_bytes(change.step.inputs) / GIB if "offload" in change.settings else 0
    ram = f"{number(ram_gib)} GiB of host RAM" if ram_gib else ""
    tight = "may not fit" if change.changes_memory and may_not_fit(change.step) else ""
    return ", ".join(filter(None, [_COSTS[change.kind], ram, tight]))


def shown_changes(answer: Estimate, most: int | None = SHOWN) -> list[Change]:
    """The best few, fastest first. Of the remedies, each kind has a place, and more GPUs come last."""
    changes = answer.changes
    if answer.fits:
        return changes[:most]
    firsts = {change.kind: index for index, change in reversed(list(enumerate(changes)))}.values()
    chosen = [changes[index] for index in dict.fromkeys([*firsts, *range(len(changes))])][:most]
    return sorted(chosen, key=lambda change: (change.kind == "hardware", -change.gain))


def remedies_heading(found: bool) -> str:
    return "It would fit with:" if found else "It needs larger cards, or a smaller model."


def advice_heading(answer: Estimate) -> str:
    if answer.fits:
        return "What would help most:" if answer.changes else f"No usual change would gain {LEAST_LEAD - 1:.0%}."
    return remedies_heading(bool(answer.changes))


def change_effect(answer: Estimate, change: Change) -> str:
    """Its gain, or its speed where the job did not fit before."""
    return gain(change.gain) if answer.fits else change_rate(change)


def verdict(answer: Estimate, naming: Naming = keyword) -> str:
    """The decision and the advice as one paragraph."""
    effects = ((change, [change_effect(answer, change), change_cost(change)]) for change in shown_changes(answer))
    advice = "; ".join(f"{change_words(one, naming)} ({', '.join(filter(None, said))})" for one, said in effects)
    parts = [
        ": ".join(decision(answer, naming)),
        without_slowest(answer),
        advice_heading(answer),
        advice and f"{advice}.",
    ]
    return " ".join(filter(None, [*parts, "" if answer.fits else f"If it did fit: {limit_words(answer)}"]))


def notes_with(answer: Estimate, changes: Sequence[Change]) -> list[Note]:
    """The estimate's notes, and those of the changes that are shown beside it."""
    return [*answer.typed_notes, *(note for change in changes for note in change.notes)]


def _figures(answer: Estimate, details: bool) -> Iterator[tuple[str, str]]:
    scenario = answer.scenario
    yield "job", title(scenario)
    speed = f"{throughput(answer)}, MFU {answer.mfu:.0%}"
    if answer.cards:
        speed += f"; {number(rates(answer)[0] * scenario.cluster.gpus)} on all {scenario.cluster.gpus}"
    yield "speed", speed if answer.fits else f"if it did fit, {speed}"
    span = f"80% range {number(answer.device_gib_low)} to {number(answer.device_gib_high)}"
    yield "memory", f"{number(answer.device_gib)} of {number(capacity_gib(answer))} GiB a GPU ({span})"
    if answer.comm_s:
        sent = f"{number(answer.comm_bytes_per_gpu / GB)} GB a GPU a step in {duration(answer.comm_s)}"
        yield "links", f"{sent}, scaling efficiency {answer.scaling_efficiency:.0%}"
    if details:
        parts = (f"{name} {duration(getattr(answer, part))}" for part, name in PARTS.items() if getattr(answer, part))
        yield "step", f"{duration(answer.step_time_s)}: {', '.join(parts)}"
    if details or not answer.fits:
        peak = max(answer.step.memory.phases.values(), key=sum)._asdict()
        held = ", ".join(f"{name} {number(round(size / GIB, 2))}" for name, size in peak.items() if size > GIB / 100)
        yield "tensors", f"{number(answer.allocated_gib)} GiB: {held}"


def _change_lines(answer: Estimate, changes: Sequence[Change], naming: Naming) -> list[str]:
    """The effect first, since the settings may be long."""
    rows = [("", change_effect(answer, change), f"{number(change.device_gib)} GiB") for change in changes]
    costs = (f"  ({cost})" if (cost := change_cost(change)) else "" for change in changes)
    starts = lined_up([(*row, "|") for row in rows]).replace("|", "").splitlines()
    return [
        wrapped(f"{start}{change_words(change, naming)}{cost}", " " * len(start))
        for start, change, cost in zip(starts, changes, costs, strict=True)
    ]


def estimate_text(answer: Estimate, naming: Naming = keyword, details: bool = False) -> str:
    changes = shown_changes(answer, None if details else SHOWN)
    notes = [note for note in notes_with(answer, changes) if details or note.kind != "detail"]
    notes.sort(key=lambda note: note.kind == "range")
    figures = [wrapped(f"  {name:<9}{text}", " " * 11) for name, text in _figures(answer, details)]
    if rows := share_rows(answer):
        figures += ["", lined_up([["", *row] for row in rows]), *filter(None, [wrapped(without_slowest(answer))])]
    advice = [advice_heading(answer), *_change_lines(answer, changes, naming)]
    blocks = [
        [wrapped(": ".join(decision(answer, naming)))],
        *([figures, advice] if answer.fits else [advice, figures]),
    ]
    planner = "" if answer.fits else " These speeds keep your batch: `gpumodel plan` searches larger ones too."
    more = [f"More: --details, or --explain for the formulas.{planner}"] * (naming is flag and not details)
    said = [*job_notes(answer.scenario, naming), *sentences(notes, naming)]
    blocks.append([*(wrapped(text, "  ") for text in said), *more])
    return "\n\n".join("\n".join(lines) for lines in blocks)
