"""An answer in words: the decision, the figures, and what would help."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpumodel.analysis.answer import Answer
from gpumodel.analysis.host_advice import HardwareChange, other_hosts_lines
from gpumodel.analysis.scenario import DAY_S, DAYS, Scenario
from gpumodel.analysis.trials import FAST_LOADER
from gpumodel.analysis.uncertainty import LEAST_LEAD, cluster_rate, may_not_fit, surely_faster
from gpumodel.analysis.what_if import Change, tried
from gpumodel.core.memory import offloaded_bytes
from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import MixedStep
from gpumodel.inputs.cluster import COUNTS, Cluster
from gpumodel.inputs.training import DEGREES
from gpumodel.jobs.notes import edit_words, job_notes
from gpumodel.reports.notes import Naming, Note, flag, keyword, sentences
from gpumodel.reports.words import apart, count, data_size, duration, gain, lined_up, listed, number, wrapped
from gpumodel.vectorized.arrays import GIB

PARTS = {  # of a step
    "compute_s": "arithmetic",
    "memory_s": "memory traffic",
    "overhead_s": "waiting for the host",
    "exposed_comm_s": "waiting for communication",
    "bubble_s": "the pipeline bubble",
}
_LIMITS = {
    "compute_s": "Compute-bound",
    "memory_s": "Memory-bandwidth-bound",
    "overhead_s": "Slowed by its host",
    "exposed_comm_s": "Slowed by communication",
    "bubble_s": "Pipeline-bound",
}
_COSTS = {
    "same": "",
    "rounding": "changes rounding",
    "batch": "larger batch",
    "method": "changes what is learned",
    "hardware": "changes the machine",
}
SHOWN = 4  # changes in a short answer
EFFICIENT = 0.9  # below this scaling efficiency, an answer says what communication costs


def cluster_words(cluster: Cluster) -> str:
    nodes = f"{cluster.nodes} nodes of " if cluster.nodes > 1 else ""
    return str(cluster.machines or f"{nodes}{cluster.gpus_per_node} x {cluster.gpu.name}")


def title(scenario: Scenario) -> str:
    """The scenario in one line."""
    cluster, run, model = scenario.cluster, scenario.training, scenario.model
    name = model.name or (f"A {count(model.params)} model" if model.params else f"A {model.family} model")
    words = [run.strategy] if scenario.dims.replicas > 1 else []
    words += [f"{name}={getattr(run, name)}" for name in DEGREES if getattr(run, name) > 1]
    if run.cp > 1:
        words.append("Ulysses" if scenario.unchecked_inputs().recipe.ulysses else "ring attention")
    words += [scenario.precision, *([run.finetune] if run.finetune != "full" else [])]
    words += [f"micro-batch {run.micro_batch} x {scenario.seq_len:.0f}"]
    words += [f"accumulating {run.grad_accum}"] * (run.grad_accum > 1)
    words += ["balanced by speed"] * bool(cluster.machines and run.balance == "speed")
    return f"{name} on {cluster_words(cluster)} ({', '.join(words)})"


def rates(answer: Answer) -> list[float]:
    """Throughput per GPU in the model's unit, and the low and high ends of its range."""
    return [getattr(answer, f"{answer.scenario.unit}_per_s_per_gpu{end}") for end in ("", "_low", "_high")]


def throughput(answer: Answer) -> str:
    middle, low, high = map(number, rates(answer))
    return f"{middle} {answer.scenario.unit}/s per GPU (80% range {low} to {high})"


def length_words(answer: Answer) -> str:
    """How long the whole job takes."""
    middle, low, high = (duration(DAY_S * getattr(answer, name)) for name in DAYS)
    return f"{count(answer.scenario.tokens)} tokens take {middle} (80% range {low} to {high})"


def capacity_gib(answer: Answer) -> float:
    return float(answer.step.capacity_bytes / GIB)


def memory_words(answer: Answer) -> str:
    """What the fullest card needs and has, such as '33.9 GiB of the RTX 3070's 8'."""
    needs, has = apart(answer.device_gib, capacity_gib(answer))
    whose = f"the {answer.step.fullest_gpu.name}'s" if isinstance(answer.step, MixedStep) else "each card's"
    return f"all of {whose} {has} GiB" if needs == has else f"{needs} GiB of {whose} {has}"


def limiting_part(answer: Answer) -> str:
    """The largest part, unless communication or the host needs longer than the GPU and so is the bottleneck."""
    slowest = {"communication": "exposed_comm_s", "overhead": "overhead_s"}.get(answer.bottleneck)
    return slowest or max(PARTS, key=lambda part: getattr(answer, part))


def limit(answer: Answer) -> tuple[str, str]:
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
        times = f"Communication needs {duration(answer.comm_s)}, and compute {duration(step.compute_time_s)}."
        return "Communication-bound", f"{parts} {times}"
    if answer.bottleneck == "overhead" and largest != "overhead_s":  # the shares alone would not show it
        parts += f" The host needs {duration(step.host_s)}, the GPU {duration(step.gpu_s)}."
    name = "Overhead-bound" if answer.bottleneck == "overhead" else _LIMITS[largest]
    if answer.scaling_efficiency >= EFFICIENT:
        return name, parts
    cost = f"Communication is not the bottleneck yet, but it costs {1 - answer.scaling_efficiency:.0%} of the speed."
    return name if name.startswith("Slowed") else f"{name}, and slowed by communication", f"{parts} {cost}"


def limit_words(answer: Answer) -> str:
    return ": ".join(limit(answer))


def decision(answer: Answer, naming: Naming = keyword) -> tuple[str, str]:
    """The answer's first words, and what follows them."""
    if not answer.fits:
        mildest = answer.changes and change_words(_surest_first(answer)[0], naming)
        fix = f" The fix that changes least is {mildest}." if mildest else ""
        if answer.device_gib_low <= capacity_gib(answer):
            least = number(answer.device_gib_low)
            return (
                "Probably does not fit",
                f"it needs {memory_words(answer)}, although the low end of its range is {least}.{fix}",
            )
        return "Does not fit", f"it needs {memory_words(answer)}.{fix}"
    name, parts = limit(answer)
    if not may_not_fit(answer.step):
        return name, parts
    safer, needs = answer.sure_fit, f"It needs {memory_words(answer)}, and perhaps {number(answer.device_gib_high)}."
    room = f" There is room with {change_words(safer, naming)} (speed {gain(safer.gain)})." if safer else ""
    return f"{name.replace(', and', ',')}, and may not fit", f"{parts} {needs}{room}"


def change_words(change: Change, naming: Naming = keyword) -> str:
    """What to change. Hardware that takes several settings is named as it is sold."""
    if isinstance(change.settings, HardwareChange):
        return change.settings.words
    if change.settings == FAST_LOADER:
        return "a data loader that keeps up"
    others = {name: value for name, value in change.settings.items() if name not in COUNTS}
    words = edit_words(change.start, change.settings, naming, without=COUNTS)
    if others == change.settings:
        return words
    # A count is refused as a flag beside `--gpu 2x3090` or `--machines`
    return " with ".join(filter(None, [cluster_words(change.scenario.cluster), words]))


def change_rate(change: Change) -> str:
    unit = change.scenario.unit
    return f"{number(change.step.results()[f'{unit}_per_s_per_gpu'])} {unit}/s per GPU"


def change_cost(change: Change) -> str:
    """What it takes besides the setting, if anything."""
    ram_gib = offloaded_bytes(change.step.inputs) / GIB if change.settings.keys() & {"offload", "checkpointing"} else 0
    ram = f"{number(ram_gib)} GiB of host RAM" if ram_gib else ""
    tight = "may not fit" if change.changes_memory and may_not_fit(change.step) else ""
    return ", ".join(filter(None, [_COSTS[change.kind], ram, tight]))


def _surest_first(answer: Answer) -> list[Change]:
    """The remedies by kind, and within each kind those that surely fit before those that may not."""
    kinds = [change.kind for change in answer.changes]
    return sorted(answer.changes, key=lambda change: (kinds.index(change.kind), bool(may_not_fit(change.step))))


def shown_changes(answer: Answer, most: int | None = SHOWN) -> list[Change]:
    """The best few, fastest first. Of the remedies, each kind has a place, and more GPUs come last."""
    if answer.fits:
        return answer.changes[:most]
    changes = _surest_first(answer)
    firsts = {change.kind: index for index, change in reversed(list(enumerate(changes)))}.values()
    chosen = [changes[index] for index in dict.fromkeys([*firsts, *range(len(changes))])][:most]
    return sorted(chosen, key=lambda change: (change.kind == "hardware", -change.gain))


def remedies_heading(found: bool) -> str:
    return "It would fit with:" if found else "It needs larger cards, or a smaller model."


def advice_heading(answer: Answer) -> str:
    if answer.fits:
        return "What would help most:" if answer.changes else f"No usual change would gain {LEAST_LEAD - 1:.0%}."
    return remedies_heading(bool(answer.changes))


def change_effect(answer: Answer, change: Change) -> str:
    """Its gain, or its speed where the job did not fit before."""
    return gain(change.gain) if answer.fits else change_rate(change)


def share_rows(answer: Answer, memory_as: str = "device_gib") -> list[list[str]]:
    """On mixed GPUs, a heading and a row for each kind of card."""
    piped = answer.scenario.training.pp > 1
    rows = [["cards", f"share of the {'layers' if piped else 'batch'}", "each waits for slower cards", "memory"]]
    for cards in answer.cards:
        each = f"up to {cards.layers:g}" if piped else f"{cards.micro_batch:g} x {cards.grad_accum:g}"
        idle = cards.waiting_s / answer.step_time_s
        memory = "{} of {} GiB".format(*apart(getattr(cards, memory_as), cards.capacity_gib))
        memory += ", too much" * (not cards.fits)
        waits = f"{duration(cards.waiting_s)} ({idle:.0%} of the step)" if idle >= 0.005 else "no"
        rows.append([f"{cards.gpus} x {cards.gpu}", f"{cards.share:.0%} ({each} per GPU)", waits, memory])
    return rows if answer.cards else []


def without_words(joined: Step, fewer: Step, left: Cluster) -> str:
    """Whether the job is faster on the cards that are `left` than on all of them."""
    rest, ratio = f"{cluster_words(left)} alone", cluster_rate(fewer) / cluster_rate(joined)
    if not fewer.fits:
        return f"It would not fit on {rest}, as it is set up." if joined.fits else ""
    if not joined.fits:
        return f"It would fit on {rest}."
    unsure = "" if surely_faster(fewer, joined) or surely_faster(joined, fewer) else ", which is within the uncertainty"
    if ratio >= LEAST_LEAD:
        faster = f"{ratio:.1f} times as fast" if ratio >= 2 else f"{ratio - 1:.0%} faster"
        return f"Dropping the slowest cards helps: {rest} would be {faster}{unsure}."
    if ratio * LEAST_LEAD > 1:
        return f"The slowest cards add nothing: {rest} would be as fast."
    return f"The slowest cards help: {rest} would give {ratio:.0%} of this throughput{unsure}."


def without_slowest(answer: Answer) -> str:
    """Each card that is left keeps the mean card's batch."""
    fewer = answer.without_slowest
    return without_words(answer.step, fewer.step, fewer.scenario.cluster) if fewer else ""


def verdict(answer: Answer, naming: Naming = keyword) -> str:
    """The decision and the advice as one paragraph."""
    effects = ((change, [change_effect(answer, change), change_cost(change)]) for change in shown_changes(answer))
    advice = "; ".join(f"{change_words(one, naming)} ({', '.join(filter(None, said))})" for one, said in effects)
    parts = [
        ": ".join(decision(answer, naming)),
        f"{length_words(answer)}." if answer.days and answer.fits else "",
        without_slowest(answer),
        advice_heading(answer),
        advice and f"{advice}.",
    ]
    return " ".join(filter(None, [*parts, "" if answer.fits else f"If it did fit: {limit_words(answer)}"]))


def notes_with(answer: Answer, changes: Sequence[Change]) -> list[Note]:
    """The estimate's notes, and those of the changes that are shown beside it."""
    return [*answer.typed_notes, *(note for change in changes for note in change.notes)]


def _scaling_words(answer: Answer) -> str:
    """The scaling efficiency, and what the other nodes add to the first at the same global batch."""
    scenario, cluster = answer.scenario, answer.scenario.cluster
    words = f"{answer.scaling_efficiency:.0%} efficiency"
    if cluster.nodes == 1 or cluster.machines or answer.step.inputs.fabric.bus_bytes_per_s:
        return words
    for alone in tried(scenario.at_fixed_batch(), answer.step, [{"nodes": 1}]):
        if alone.step.fits:
            words += f"; at this global batch, {cluster.nodes} nodes are {1 / alone.gain:.2f} times as fast as one"
    return words


def _figures(answer: Answer, details: bool) -> Iterator[tuple[str, str]]:
    scenario, if_it_fit = answer.scenario, "" if answer.fits else "if it did fit, "
    yield "job", title(scenario)
    speed = f"{throughput(answer)}, MFU {answer.mfu:.0%}"
    if answer.cards:
        speed += f"; {number(rates(answer)[0] * scenario.cluster.gpus)} in total"
    yield "speed", if_it_fit + speed
    if not answer.fits:
        name = limit(answer)[0]
        yield "limit", f"{if_it_fit}{name[0].lower()}{name[1:]}, with a step of {duration(answer.step_time_s)}"
    if answer.days and not answer.fits:
        yield "time", if_it_fit + length_words(answer)
    span = f"80% range {number(answer.device_gib_low)} to {number(answer.device_gib_high)}"
    yield "memory", "{} of {} GiB per GPU ({})".format(*apart(answer.device_gib, capacity_gib(answer)), span)
    if answer.comm_s:
        sent = f"{data_size(answer.comm_bytes_per_gpu)} per GPU per step in {duration(answer.comm_s)}"
        yield "sends", sent
        yield "scaling", _scaling_words(answer)
    if details:
        parts = (f"{name} {duration(getattr(answer, part))}" for part, name in PARTS.items() if getattr(answer, part))
        yield "step", f"{duration(answer.step_time_s)}: {', '.join(parts)}"
    if details or not answer.fits:
        peak = max(answer.step.memory.phases.values(), key=sum)._asdict()
        held = ", ".join(f"{name} {number(round(size / GIB, 2))}" for name, size in peak.items() if size > GIB / 100)
        yield "tensors", f"{number(answer.allocated_gib)} GiB: {held}"


def _change_lines(answer: Answer, changes: Sequence[Change], naming: Naming) -> list[str]:
    """The effect first, since the settings may be long."""
    rows = [("", change_effect(answer, change), f"{number(change.device_gib)} GiB") for change in changes]
    costs = (f"  ({cost})" if (cost := change_cost(change)) else "" for change in changes)
    starts = lined_up([(*row, "|") for row in rows]).replace("|", "").splitlines()
    return [
        wrapped(f"{start}{change_words(change, naming)}{cost}", " " * len(start))
        for start, change, cost in zip(starts, changes, costs, strict=True)
    ]


def estimate_text(answer: Answer, naming: Naming = keyword, details: bool = False) -> str:
    changes = shown_changes(answer, None if details else SHOWN)
    notes = [note for note in notes_with(answer, changes) if details or note.kind != "detail"]
    notes.sort(key=lambda note: note.kind == "range")
    figures = [wrapped(f"  {name:<9}{text}", " " * 11) for name, text in _figures(answer, details)]
    if rows := share_rows(answer):
        figures += ["", lined_up([["", *row] for row in rows]), *filter(None, [wrapped(without_slowest(answer))])]
    if answer.fits and (hosts := other_hosts_lines(answer.scenario, answer.other_hosts, naming)):
        figures += ["", wrapped(hosts[0]), hosts[1]]
    advice = [advice_heading(answer), *_change_lines(answer, changes, naming)]
    length = [f"{length_words(answer)}."] if answer.days and answer.fits else []
    blocks = [
        [*length, wrapped(": ".join(decision(answer, naming)))],
        *([figures, advice] if answer.fits else [advice, figures]),
    ]
    planner = "" if answer.fits else " These speeds keep your batch: `gpumodel plan` searches larger ones too."
    more = [f"More: --details, or --explain for the formulas.{planner}"] * (naming is flag and not details)
    said = [*job_notes(answer.scenario, naming), *sentences(notes, naming)]
    blocks.append([*(wrapped(text, "  ") for text in said), *more])
    return "\n\n".join("\n".join(lines) for lines in blocks)
