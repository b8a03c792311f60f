"""What the explorer's first two tabs show of an estimate, live and as a stand-in."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from gpumodel.analysis import answer_text as words
from gpumodel.analysis.estimate import Estimate, answer_html, memory_bar, notes_html, time_bar
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import may_not_fit
from gpumodel.analysis.what_if import Change
from gpumodel.errors import InputError
from gpumodel.reports.words import number
from gpumodel.views.bound import Bound
from gpumodel.views.controls import work_fields
from gpumodel.views.examples import EXAMPLES, MACHINE
from gpumodel.views.labels import labelled
from gpumodel.views.machines import machine_bars, machines_headline, scaling_figure, scaling_rows
from gpumodel.views.page import Content
from gpumodel.views.screens import Headline, field_html, screen
from gpumodel.views.working import timeline, working_html

USUAL_TOKENS = 1e9  # in a job, until the user says


def suggested(answer: Estimate) -> dict[str, Change]:
    """By their words: what would speed the step up or make it fit, and then what would make sure that it fits."""
    changes = [*words.shown_changes(answer), *filter(None, [answer.sure_fit])]
    return {words.change_words(change, labelled): change for change in changes}


def without_rig(scenario: Scenario) -> Estimate | None:
    with contextlib.suppress(InputError):
        return Estimate(dataclasses.replace(scenario, rig=None))
    return None


def headline_html(headline: Headline) -> str:
    """With no style sheet."""
    return screen("headline", headline=headline)


def _key_figures(answer: Estimate) -> list[tuple[str, str, str, str]]:
    """Each one's number, unit, small print and tone."""
    middle, low, high = map(number, words.rates(answer))
    speed = middle, f"{answer.scenario.unit}/s per GPU", f"80% range {low}\N{EN DASH}{high}", ""
    if answer.comm_s:
        use = f"{answer.scaling_efficiency:.0%}", "scaling efficiency", f"MFU {answer.mfu:.0%}", ""
    else:
        use = f"{answer.mfu:.0%}", "MFU", "of the card's rated FLOP/s", ""
    fit = ("Does not fit", "bad") if not answer.fits else ("Tight", "") if may_not_fit(answer.step) else ("Fits", "")
    return [speed, use, (number(answer.device_gib), f"of {number(words.capacity_gib(answer))} GiB", *fit)]


def _suggestions(answer: Estimate) -> list[tuple[str, str, str, str]]:
    """Each one's words and effect, its cost, and the last part of that: a change of hardware speaks for itself."""
    rows = []
    for said, change in suggested(answer).items():
        effect = "fits with room to spare" if change is answer.sure_fit else words.change_effect(answer, change)
        cost = words.change_cost(change)
        rows.append((said, effect, cost, "" if change.kind == "hardware" else cost.rpartition(", ")[2]))
    return rows


def bound_tab(answer: Estimate, with_working: bool, moving: bool) -> Content:
    """While a slider moves, only the sentence, the picture and the key figures are worked out."""
    bound = Bound(answer)
    figures, below = {"bound": bound.figure()}, dict[str, Any]()
    if not moving:
        figures |= {"timeline": timeline(answer.step)} | ({"map": bound.map()} if answer.comm_s else {})
        below = {
            "suggestions": _suggestions(answer),
            "depends_on_host": bool(answer.other_hosts),
            "warnings": notes_html((one for one in answer.typed_notes if one.label), labelled),
            "working": working_html(answer) if with_working else "",
            "bars": [time_bar(answer), memory_bar(answer)],
            "whole": answer_html(answer, bound.crossover, naming=labelled, advice=False),
        }
    shown = {"headline": bound.headline(), "key_figures": _key_figures(answer), "figures": figures, "below": below}
    return screen(
        "bound", **shown, fits=answer.fits, with_working=with_working, examples=EXAMPLES, machine_tab=MACHINE
    ), figures


def _work_of(scenario: Scenario, work: Mapping[str, float]) -> dict[str, float]:
    return {"tokens": USUAL_TOKENS, **work} if scenario.unit == "tokens" else {}


def _sized(scenario: Scenario, work: Mapping[str, float]) -> Scenario:
    return scenario.with_work(**_work_of(scenario, work), strict=False)


def machine_tab(answer: Estimate, work: Mapping[str, float], network: str, everywhere: bool, moving: bool) -> Content:
    bars, sized = machine_bars(answer), _sized(answer.scenario, work)
    html = screen(
        "machines",
        headline=machines_headline(answer, bars),
        fits=answer.fits,
        shares=words.share_rows(answer),
        bars=bars.html("host") if bars.bars else "",
        all_bars=machine_bars(answer, own_cards=True).html("machine") if everywhere and not moving else "",
        everywhere=everywhere,
        rows=[] if moving else scaling_rows(sized),
        fields=[network, *(field_html(field, "work") for field in work_fields(_work_of(answer.scenario, work)))],
        moving=moving,
    )
    return html, {} if moving else {"scaling": scaling_figure(sized)}


def still(answer: Estimate, tab: str, work: Mapping[str, float]) -> tuple[Any, ...]:
    """A tab's HTML and figures, for a reader without Python."""
    if tab == MACHINE:
        bars, scaling = machine_bars(answer), scaling_figure(_sized(answer.scenario, work))
        return headline_html(machines_headline(answer, bars)), bars.html() if bars.bars else "", scaling
    bound = Bound(answer)
    key_figures = screen("key_figures", key_figures=_key_figures(answer))
    return headline_html(bound.headline()), bound.figure(), key_figures, timeline(answer.step)
