"""What the live pages say. Their layouts are in templates/screens."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpumodel.analysis import answer as estimate
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.what_if import Change
from gpumodel.calibration.rigs.summary import reading_title
from gpumodel.errors import InputError
from gpumodel.inputs.rig import Reading
from gpumodel.reports.render import render
from gpumodel.reports.words import duration
from gpumodel.views.labels import labelled

NO_ANSWER = (
    "No answer from Python: it is busy, or its server has stopped. What you see does not follow your last change, "
    "and nothing can be saved. If this message stays, start the app or run the notebook again."
)
FIELDS_HINT = "If the files do not name the GPU or the model, type it in the field for that."


class Field(NamedTuple):
    """A control as a page draws it."""

    name: str
    label: str
    kind: str  # slider, list or text
    text: str
    options: Sequence[str] = ()
    at: int | None = None  # the option that is chosen
    hint: str = ""
    placeholder: str = ""
    unstated: bool = False  # the text is a default, or the rig's


def screen(template: str, /, **values: Any) -> str:
    return render(f"screens/{template}.html", labelled=labelled, **values)


@functools.lru_cache(maxsize=256)
def field_html(field: Field, action: str = "set") -> str:
    """Cached, since a move changes one of the explorer's many controls."""
    return screen("field", f=field, action=action)


def problem_html(error: Exception) -> str:
    """Refused input, or a fault of the program, to show where the answer would have been."""
    if isinstance(error, InputError):
        return screen("problem", message=str(error), trace="")
    return screen("problem", message=repr(error), trace="".join(traceback.format_exception(error)))


def suggested(answer: Estimate) -> list[Change]:
    """What would speed the step up or make it fit, and then what would make sure that it fits."""
    return [*estimate.shown_changes(answer), *filter(None, [answer.sure_fit])]


def advice_html(answer: Estimate) -> str:
    """The suggested changes, each as a button that applies it."""
    changes = [
        (
            estimate.change_words(one, labelled),
            "room to spare" if one is answer.sure_fit else estimate.change_effect(answer, one),
            estimate.change_cost(one),
        )
        for one in suggested(answer)
    ]
    return screen("advice", heading=estimate.advice_heading(answer), changes=changes)


def reading_words(reading: Reading) -> str:
    """One of a rig's readings, in enough words to tell it from the others."""
    runs = [reading["shared"] | run for run in reading.get("runs", ())]
    figures = [f"{duration(run['measured_step_time_s'])} a step" for run in runs[:3]] + ["..."] * (len(runs) > 3)
    figures += [f"{reading['bus_gb_s']:g} GB/s"] if reading.get("bus_gb_s") else []
    return ", ".join([reading_title(reading), *figures])
