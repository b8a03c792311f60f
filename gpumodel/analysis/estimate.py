"""What `estimate` returns, and its HTML."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpumodel.analysis import answer_text as words
from gpumodel.analysis.answer import Answer
from gpumodel.analysis.answer_text import estimate_text, share_rows, verdict, without_slowest
from gpumodel.analysis.break_even import tokens_of_sample
from gpumodel.analysis.corrections import corrections_of, textbook_of
from gpumodel.analysis.crossover import Crossover, range_words, reason
from gpumodel.analysis.explain import explanation
from gpumodel.analysis.host_advice import other_host_rows, other_hosts_heading
from gpumodel.analysis.scenario import DAY_S
from gpumodel.analysis.uncertainty import may_not_fit
from gpumodel.jobs.notes import job_notes
from gpumodel.reports.notes import Naming, Note, keyword
from gpumodel.reports.palette import COLORS, GREEN, VERMILION
from gpumodel.reports.render import render
from gpumodel.reports.words import apart, count, data_size, duration, number
from gpumodel.vectorized.arrays import GIB


class Estimate(Answer):
    """One optimizer step. Results are plain numbers, or arrays if a setting was one."""

    @functools.cached_property
    def verdict(self) -> str:
        """What limits the step, and the changes that would help most."""
        return verdict(self)

    @functools.cached_property
    def notes(self) -> list[str]:
        """What makes the range wide, what was assumed, and any warnings."""
        return [*map(str, self.typed_notes), *job_notes(self.scenario)]

    @property
    def textbook_s(self) -> float:
        """The step's time by the one-page model of gpumodel.textbook."""
        self._one_point()
        return textbook_of(self.step).step_s

    @property
    def corrections(self) -> dict[str, float]:
        """What the textbook leaves out, as named seconds that add up from `textbook_s` to `step_time_s`."""
        self._one_point()
        return {one.name: one.seconds for one in corrections_of(self.step).all()}

    def explain(self) -> str:
        """The textbook's formulas with their numbers put in, the corrections, and where each number comes from."""
        self._one_point()
        return explanation(self.scenario, self.step)

    def _repr_html_(self) -> str | None:
        """In a notebook: the verdict, the time bar, the memory bar and the notes."""
        return None if self._is_grid else answer_html(self)

    def __repr__(self) -> str:
        return f"Estimate of {self.step_time_s.size} scenarios" if self._is_grid else estimate_text(self)


# An estimate as HTML: the decision, the key figures, the time bar, the memory bar, the advice and the notes.
#
# It needs no script and no style sheet, so it reads the same in a saved notebook, in the explorer and in a report.

TIME_PARTS = {  # result: its label, its colour, and what it means
    "compute_s": ("arithmetic", COLORS["compute"], "Kernels limited by the card's arithmetic"),
    "memory_s": ("memory traffic", COLORS["memory"], "Kernels limited by the card's memory bandwidth"),
    "overhead_s": ("waiting for the host", COLORS["overhead"], "Launches, the data loader or a CPU optimizer"),
    "exposed_comm_s": ("waiting for communication", COLORS["communication"], "Communication that no compute hides"),
    "bubble_s": ("pipeline bubble", COLORS["bubble"], "Waiting for other pipeline stages"),
}
MEMORY_PARTS = {  # shades that no part of the time has
    "weights": ("#00694d", "The model's weights, or this GPU's shard of them"),
    "gradients": (GREEN, "One for each weight that trains"),
    "optimizer": ("#7fd1b9", "The optimizer's states"),
    "buffers": ("#6b5b95", "Gathered weights, gradient buckets and 16-bit copies"),
    "activations": ("#a99bd0", "Saved for the backward pass; they grow with the batch"),
    "temporaries": ("#b5a642", "The loss, a recomputed layer or the optimizer's scratch space"),
    "reserve": ("#b9b0a5", "The CUDA context, the allocator's slack, and a cache that shrinks on a full card"),
}


class Part(NamedTuple):
    label: str
    color: str
    meaning: str
    size: float
    shown: str


class Bar(NamedTuple):
    heading: str
    remark: str
    parts: list[Part]
    whole: float
    card: float | None = None  # where the card's memory ends, if the bar goes beyond it


class Tile(NamedTuple):
    label: str
    value: str
    unit: str
    detail: str


def time_bar(answer: Answer) -> Bar:
    times = answer.to_dict()
    parts = [Part(*about, times[name], duration(times[name])) for name, about in TIME_PARTS.items()]
    return Bar(f"One step takes {duration(answer.step_time_s)}", "", parts, answer.step_time_s)


def memory_bar(answer: Answer) -> Bar:
    """The fullest phase of the step."""
    memory, card, needs = answer.step.memory, words.capacity_gib(answer), answer.device_gib
    held = {name: size / GIB for name, size in max(memory.phases.values(), key=sum)._asdict().items()}
    held["reserve"] = needs - answer.allocated_gib
    parts = [Part(name, *MEMORY_PARTS[name], size, number(round(size, 2))) for name, size in held.items()]
    if memory.device_bytes > memory.needed_bytes:
        parts[-1] = parts[-1]._replace(shown=f"{parts[-1].shown} (shrinks on a full card)")
    shown_needs, shown_card = apart(needs, card)
    whose = "The fullest" if answer.cards else "Each"
    heading = f"{whose} GPU {'uses' if answer.fits else 'needs'} {shown_needs} of its {shown_card} GiB"
    if answer.fits:
        return Bar(heading, "it may not fit" if may_not_fit(answer.step) else "it fits", parts, card)
    return Bar(heading, f"{number(needs - card)} too many", parts, needs, card)


def _crossover_tile(found: Crossover, naming: Naming) -> Tile:
    if found.value is None or found.micro_batch is None:
        return Tile("Crossover batch", "None", "", reason(found, naming) or "")
    scenario = found.scenario
    tokens = f"{number(found.value)} tokens per GPU; " if scenario.unit == "tokens" else ""
    span, fits = range_words(found, tokens_of_sample(scenario)), "that fits" if found.fits else "too big to fit"
    return Tile("Communication-bound below a micro-batch of", number(found.micro_batch), "", f"{span}; {tokens}{fits}")


def _tiles(answer: Answer, found: Crossover | None, naming: Naming) -> Iterator[Tile]:
    scenario, (middle, low, high) = answer.scenario, words.rates(answer)
    gpus = scenario.cluster.gpus
    detail = f"80% range {number(low)} to {number(high)}" + f"; {number(gpus * middle)} in total" * (gpus > 1)
    label = "Throughput" if answer.fits else "Throughput, if it did fit"
    yield Tile(label, number(middle), f"{scenario.unit}/s per GPU", detail)
    if answer.days:
        least, most = (duration(DAY_S * end) for end in (answer.days_low, answer.days_high))
        yield Tile(
            f"Time for {count(scenario.tokens)} tokens",
            duration(DAY_S * answer.days),
            "",
            f"80% range {least} to {most}",
        )
    if found is not None:
        yield _crossover_tile(found, naming)
    if answer.comm_s:
        sent = f"Sends {data_size(answer.comm_bytes_per_gpu)} per GPU per step; MFU\N{NO-BREAK SPACE}{answer.mfu:.0%}"
        yield Tile("Scaling efficiency", f"{answer.scaling_efficiency:.0%}", "of the ideal", sent)
    else:
        yield Tile(
            "Use of the card (MFU)", f"{answer.mfu:.0%}", "of its rated speed", "Model FLOP/s divided by its peak"
        )


def _note_lines(notes: Iterable[Note | str], naming: Naming) -> list[tuple[str, str]]:
    """Each note's label, which is set in bold, and the rest of it."""
    labelled = ((one.label, one.text(naming)) if isinstance(one, Note) else ("", one) for one in notes)
    return list(dict.fromkeys(labelled))


def notes_html(notes: Iterable[Note | str], naming: Naming = keyword) -> str:
    return render("notes.html", notes=_note_lines(notes, naming))


def answer_html(
    answer: Answer,
    found: Crossover | None = None,
    naming: Naming = keyword,
    advice: bool = True,
) -> str:
    """The whole answer, with the crossover over tokens per GPU if it is given."""
    changes = words.shown_changes(answer)
    notes: list[Note | str] = [*words.notes_with(answer, changes), *job_notes(answer.scenario, naming)]
    causes = found.typed_notes[:1] if found else ()
    notes += [f"Crossover: {cause.sentence(naming)}" for cause in causes if cause not in notes]
    rows = [
        (words.change_effect(answer, one), words.change_words(one, naming), words.change_cost(one)) for one in changes
    ]
    return render(
        "answer.html",
        title=words.title(answer.scenario),
        decision=words.decision(answer, naming),
        color=TIME_PARTS[words.limiting_part(answer)][1] if answer.fits else VERMILION,
        beyond=VERMILION,
        tiles=list(_tiles(answer, found, naming)),
        shares=share_rows(answer),
        without=without_slowest(answer),
        hosts=other_host_rows(answer.scenario, answer.other_hosts if answer.fits else [], naming),
        hosts_heading=other_hosts_heading(answer.other_hosts),
        bars=[time_bar(answer), memory_bar(answer)],
        advice=words.advice_heading(answer) if advice else "",
        changes=rows,
        notes=_note_lines(notes, naming),
    )
