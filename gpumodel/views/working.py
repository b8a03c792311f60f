"""The working of an estimate: the textbook's lines, and a waterfall from its step time to the full model's."""

from __future__ import annotations

from gpumodel.analysis.corrections import corrections_of, textbook_lines
from gpumodel.analysis.estimate import Estimate
from gpumodel.reports.words import duration
from gpumodel.views.screens import BarRow, Bars, screen
from gpumodel.views.theme import COLORS, GREY, faint


def waterfall(answer: Estimate) -> Bars:
    """The textbook's step time, each named correction, and the step time that they add up to."""
    found, total = corrections_of(answer.step), answer.textbook_s
    colors = {one.name: COLORS["compute"] for one in (*found.mixed_gpus, *found.compute)}
    bars = [BarRow("The textbook's step", [(total, GREY)], duration(total), strong=True)]
    for name, seconds, why in found.all():
        color = colors.get(name, COLORS["communication"])
        pieces = [
            (min(total, total + seconds), "transparent"),
            (abs(seconds), color if seconds > 0 else faint(color, 0.45)),
        ]
        sign = "+" if seconds > 0 else "\N{MINUS SIGN}"
        bars.append(BarRow(name[0].upper() + name[1:], pieces, sign + duration(abs(seconds)), why))
        total += seconds
    bars.append(BarRow("The full model's step", [(total, GREY)], duration(answer.step_time_s), strong=True))
    keys = [(name, COLORS[name]) for name in ("compute", "communication")]
    return Bars("From the textbook to the full model. Pale bars take time away", bars, keys)


def working_html(answer: Estimate) -> str:
    return screen("working", lines=textbook_lines(answer.step), waterfall=waterfall(answer).html())
