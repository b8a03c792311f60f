"""An estimate as HTML: the verdict, the key figures, the time bar, the memory bar and the notes.

It needs no script and no style sheet, so it reads the same in a saved notebook, in the explorer and in a report.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from gpumodel.analysis.crossover import Crossover
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.arrays import GB, GIB
from gpumodel.reports.estimate import title
from gpumodel.reports.words import duration, number
from gpumodel.views.markup import with_code
from gpumodel.views.theme import COLORS, GREEN, GRID, VERMILION, faint

TIME_PARTS = {  # result: its label, its colour, and what it means
    "compute_s": ("arithmetic", COLORS["compute"], "Kernels limited by the card's arithmetic"),
    "memory_s": ("memory traffic", COLORS["memory"], "Kernels limited by the card's memory bandwidth"),
    "overhead_s": ("waiting for the host", COLORS["overhead"], "Launches, the data loader or a CPU optimizer"),
    "exposed_comm_s": ("waiting for links", COLORS["communication"], "Communication that no work hides"),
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
_SMALL = "font-size: 12px; line-height: 1.5"


class Part(NamedTuple):
    label: str
    color: str
    meaning: str
    size: float
    shown: str


def rates(answer: Estimate) -> list[float]:
    """Throughput per GPU in the model's unit, and the low and high ends of its range."""
    return [getattr(answer, f"{answer._scenario.unit}_per_s_per_gpu{end}") for end in ("", "_low", "_high")]


def _columns(cells: Iterable[str], least_px: int) -> str:
    """Side by side where there is room, and otherwise one under another."""
    boxes = "".join(f'<div style="flex: 1 1 {least_px}px; min-width: 0">{cell}</div>' for cell in cells)
    return f'<div style="display: flex; flex-wrap: wrap; gap: 8px 24px; margin: 10px 0">{boxes}</div>'


def _block(width: str, color: str, hover: str = "", height: int = 20) -> str:
    style = f"display: inline-block; width: {width}; height: {height}px; background-color: {color}"
    return f'<span title="{escape(hover)}" style="{style}"></span>'


def _bar(heading: str, parts: Sequence[Part], whole: float, under: str = "") -> str:
    parts = [part for part in parts if part.size > whole / 1000]
    blocks = "".join(
        _block(f"{99.9 * part.size / whole:.1f}%", part.color, f"{part.label}: {part.shown}. {part.meaning}.")
        for part in parts
    )
    keys = " ".join(
        f'<span title="{escape(part.meaning)}" style="white-space: nowrap; margin-right: 8px">'
        f"{_block('9px', part.color, height=9)} {part.label} {part.shown}</span>"
        for part in parts
    )
    track = f"white-space: nowrap; overflow: hidden; line-height: 0; margin: 3px 0; background-color: {GRID}"
    return f'<div>{heading}</div><div style="{track}">{blocks}{under}</div><div style="{_SMALL}">{keys}</div>'


def time_bar(answer: Estimate) -> str:
    times = answer.to_dict()
    parts = [Part(*about, times[name], duration(times[name])) for name, about in TIME_PARTS.items()]
    return _bar(f"<b>One step takes {duration(answer.step_time_s)}</b>", parts, answer.step_time_s)


def memory_bar(answer: Estimate) -> str:
    """The fullest moment of the step. What lies beyond the card is underlined in red."""
    step = answer._step
    card, needs = step.inputs.device.capacity_bytes / GIB, answer.device_gib
    held = {name: size / GIB for name, size in max(step.memory.phases.values(), key=sum)._asdict().items()}
    held["reserve"] = needs - answer.allocated_gib
    parts = [Part(name, *MEMORY_PARTS[name], size, number(round(size, 2))) for name, size in held.items()]
    if step.memory.device_bytes > step.memory.needed_bytes:
        parts[-1] = parts[-1]._replace(shown=f"{parts[-1].shown} (shrinks on a full card)")
    heading = f"<b>Each GPU {'uses' if needs <= card else 'needs'} {number(needs)} of its {number(card)} GiB</b>"
    if answer.fits:
        return _bar(f"{heading}: it fits", parts, card)
    inside = _block(f"{100 * card / needs:.1f}%", "transparent", "What the card holds", 5)
    beyond = _block("100%", VERMILION, "Beyond the card's memory", 5)
    return _bar(f"{heading}: {number(needs - card)} too many", parts, needs, f"<br>{inside}{beyond}")


def headline(answer: Estimate) -> str:
    """The scenario and its verdict, edged in the colour of what limits it."""
    color = COLORS[answer.bottleneck] if answer.fits else VERMILION
    limit, _, rest = escape(answer.verdict).partition(": ")
    style = f"border-left: 5px solid {color}; background-color: {faint(color, 0.13)}; padding: 7px 12px"
    return (
        f'<div class="gpumodel-verdict" style="{style}">'
        f'<div style="{_SMALL}; opacity: 0.8">{escape(title(answer._scenario))}</div>'
        f'<b style="font-size: 16px">{limit}:</b> {rest}</div>'
    )


def _tile(label: str, value: str, unit: str, detail: str) -> str:
    return (
        f'<div style="{_SMALL}; opacity: 0.8">{label}</div>'
        f'<div><b style="font-size: 22px; line-height: 1.2">{value}</b> {unit}</div>'
        f'<div style="{_SMALL}">{detail}</div>'
    )


def _crossover_tile(scenario: Scenario, found: Crossover) -> str:
    if found.value is None:
        return _tile("Crossover batch", "None", "", escape(found.reason or ""))
    unit = scenario.unit
    each = 1 if unit == "tokens" else scenario.seq_len
    low, high = ("no bound" if end is None else number(end / each) for end in (found.low, found.high))
    detail = f"80% range {low} to {high}; {'that fits' if found.fits else 'too big to fit'}"
    return _tile("Links set the pace below", number(found.value / each), f"{unit}/GPU", detail)


def key_figures(answer: Estimate, found: Crossover | None = None) -> str:
    middle, low, high = map(number, rates(answer))
    label = "Throughput" if answer.fits else "Throughput, if it fitted"
    gpus = answer._scenario.cluster.gpus
    total = f"; {number(gpus * rates(answer)[0])} on all {gpus}" if gpus > 1 else ""
    tiles = [_tile(label, middle, f"{answer._scenario.unit}/s a GPU", f"80% range {low} to {high}{total}")]
    if found is not None:
        tiles.append(_crossover_tile(answer._scenario, found))
    mfu = f"MFU\N{NO-BREAK SPACE}{answer.mfu:.0%}"
    if answer.comm_s:
        sent = f"Sends {number(answer.comm_bytes_per_gpu / GB)} GB a GPU a step; {mfu}"
        tiles.append(_tile("Scaling efficiency", f"{answer.scaling_efficiency:.0%}", "of the ideal", sent))
    else:
        tiles.append(
            _tile(
                "Use of the card (MFU)", f"{answer.mfu:.0%}", "of its rated speed", "Model FLOPs over the card's peak"
            )
        )
    return _columns(tiles, 140)


def notes_html(notes: Iterable[str]) -> str:
    """A line for each note, with `commands` set as code."""
    lines = []
    for note in notes:
        text = with_code(note)
        label, colon, rest = text.partition(":")
        warns = label in ("Warning", "Outside the measured ground")
        lines.append(f"<div><b>{label}{colon}</b>{rest}</div>" if warns else f"<div>{text}</div>")
    return f'<div class="gpumodel-notes" style="{_SMALL}">{"".join(lines)}</div>'


def answer_html(answer: Estimate, found: Crossover | None = None, more_notes: Iterable[str] = ()) -> str:
    """The whole answer, with the crossover over tokens per GPU if it is given."""
    bars = _columns([time_bar(answer), memory_bar(answer)], 260)
    causes = [f"Crossover: {cause}" for cause in (found.notes[:1] if found else ()) if cause not in answer.notes]
    parts = headline(answer) + key_figures(answer, found) + bars + notes_html([*answer.notes, *causes, *more_notes])
    return f'<div style="font-size: 14px; line-height: 1.4; max-width: 1200px">{parts}</div>'
