"""A view in forms that can leave the page: Python, a command line, CSV and a report."""

from __future__ import annotations

import importlib.metadata
import json
import shlex
from collections.abc import Mapping
from html import escape
from typing import Any

from gpumodel.analysis.crossover import solve
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.hardware.gpu import FIGURES, GPU, listed_gpus
from gpumodel.core.workload.model import Model, Operator
from gpumodel.readers.scenario_file import gpu_setting, model_setting, stated
from gpumodel.reports.estimate import title
from gpumodel.reports.words import number
from gpumodel.views.answer import answer_html, rates
from gpumodel.views.bound_map import bound_map
from gpumodel.views.controls import LABELS, label_of
from gpumodel.views.display import picture
from gpumodel.views.scaling import scaling_figure
from gpumodel.views.theme import GRID
from gpumodel.views.timeline import timeline

RIG_FILE = "rig.json"


def named_settings(scenario: Scenario) -> dict[str, Any]:
    """What the scenario states. The counts are always there, or a rig would fill them in."""
    cluster = scenario.given
    first = {"model": model_setting(scenario.model), "gpu": gpu_setting(cluster.gpu)}
    counts = {"gpus_per_node": cluster.gpus_per_node, "nodes": cluster.nodes}
    return first | counts | stated(cluster) | first | stated(scenario.training)


def _changed_figures(gpu: GPU) -> dict[str, Any] | None:
    """How a card differs from the listed one of its name, if figures that a scenario may change say it all."""
    for listed in listed_gpus():
        changed = {name: value for name, value in vars(gpu).items() if value != vars(listed)[name]}
        if changed.keys() <= FIGURES.keys() and None not in changed.values():
            return changed
    return None


def flat_settings(scenario: Scenario) -> dict[str, Any]:
    """The settings as flags and columns take them: a model by its shape, and a card by its changed figures."""
    settings, gpu = named_settings(scenario), scenario.given.gpu
    if isinstance(settings["model"], Model):
        shape = {name: value for name, value in stated(scenario.model).items() if name not in ("name", "operators")}
        settings |= {"model": scenario.model.name or "my model", **shape}
    settings |= {"gpu": gpu.name, **(_changed_figures(gpu) or {})}
    return {name: label_of(name, value) if isinstance(value, bool) else value for name, value in settings.items()}


def _source(value: Any) -> str:
    if isinstance(value, GPU) and (figures := _changed_figures(value)):
        return f"gm.GPU.named({_source(value.name)}, {_keywords(figures)})"
    if isinstance(value, GPU | Model | Operator):
        return f"gm.{type(value).__name__}({_keywords(stated(value))})"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_source, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _keywords(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_source(value)}" for name, value in settings.items())


def python_code(scenario: Scenario) -> str:
    settings = named_settings(scenario) | ({"rig": RIG_FILE} if scenario.rig else {})
    return (
        f"import gpumodel as gm\n\nsettings = dict({_keywords(settings)})\n"
        "print(gm.estimate(**settings))\nprint(gm.crossover(**settings))"
    )


def command_line(scenario: Scenario) -> str:
    if scenario.model.operators or _changed_figures(scenario.given.gpu) is None:
        return "# Flags cannot describe your own operators or your own card. Use the Python."
    settings = flat_settings(scenario) | ({"rig": RIG_FILE} if scenario.rig else {})
    flags = (
        f"--{name.replace('_', '-')}{'=' if str(value).startswith('-') else ' '}{shlex.quote(str(value))}"
        for name, value in settings.items()
    )
    return " ".join(["gpumodel estimate", *flags])


def results_csv(answers: Mapping[str, Estimate]) -> str:
    """A row for each answer: its label, its settings and its results."""
    import pandas as pd

    from gpumodel.readers.tables import write_csv

    settings = [{"label": name, **flat_settings(answer._scenario)} for name, answer in answers.items()]
    results = [{**a.to_dict(), "verdict": a.verdict, "notes": " ".join(a.notes)} for a in answers.values()]
    return write_csv(pd.DataFrame(settings, dtype=object).join(pd.DataFrame(results)))


def _totals(answer: Estimate) -> list[float]:
    return [rate * answer._scenario.cluster.gpus for rate in rates(answer)]


def _ratio(shown: Estimate, pinned: Estimate) -> str:
    if shown._scenario.unit != pinned._scenario.unit:
        return "The two count their work in different units."
    (rate, low, high), (other, other_low, other_high) = _totals(shown), _totals(pinned)
    sentence = f"<b>As set, this is {number(rate / other)} times as fast as the pinned scenario</b>"
    if not (shown.fits and pinned.fits):
        return f"{sentence}, but only on paper: what does not fit cannot run."
    overlap = low <= other_high and other_low <= high
    return f"{sentence}; their ranges {'overlap, so treat the gap with care' if overlap else 'do not overlap'}."


def comparison(shown: Estimate, pinned: Estimate) -> str:
    """Two answers in a table, each named by the settings in which they differ."""
    ours, theirs = named_settings(shown._scenario), named_settings(pinned._scenario)
    differing = [name for name in LABELS if ours.get(name) != theirs.get(name)]
    rigs_differ = shown._scenario.rig != pinned._scenario.rig
    if not differing and not rigs_differ:
        return '<div class="gpumodel-comparison"><b>Pinned.</b> Now change a setting to compare.</div>'
    rows = []
    for name, answer in (("This", shown), ("Pinned", pinned)):
        scenario = answer._scenario
        values = {**vars(scenario.given), **vars(scenario.training), **named_settings(scenario)}
        words = [f"{LABELS[setting]}: {label_of(setting, values[setting])}" for setting in differing]
        words += ["with your rig" if scenario.rig else "without your rig"] * rigs_differ
        rate, low, high = map(number, _totals(answer))
        speed = f"{rate} {scenario.unit}/s in all ({low} to {high})"
        cells = [f"<b>{name}</b>", escape("; ".join(words)), speed, "fits" if answer.fits else "<b>does not fit</b>"]
        rows.append(_row(cells))
    return f'<div class="gpumodel-comparison">{_ratio(shown, pinned)}{_table(rows)}</div>'


def _row(cells: list[str]) -> str:
    style = f"padding: 1px 14px 1px 0; border-top: 1px solid {GRID}; text-align: left; vertical-align: top"
    return "<tr>" + "".join(f'<td style="{style}">{cell}</td>' for cell in cells) + "</tr>"


def _table(rows: list[str]) -> str:
    style = "border-collapse: collapse; width: 100%; margin: 3px 0 6px; font-size: 13px; overflow-wrap: normal"
    return f'<table style="{style}">{"".join(rows)}</table>'


def code_html(scenario: Scenario) -> str:
    needs = f" (with {RIG_FILE} in the same folder)" if scenario.rig else ""
    return "".join(
        f'<div style="margin-top: 10px"><b>{name}</b>{needs}</div><pre class="gpumodel-code">{escape(code)}</pre>'
        for name, code in (("The same in Python", python_code(scenario)), ("In a terminal", command_line(scenario)))
    )


_REPORT = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 14px/1.4 system-ui, sans-serif; color: #222; max-width: 780px; margin: 24px auto; padding: 0 12px; }}
* {{ print-color-adjust: exact; }} img {{ max-width: 100%; margin-top: 16px; }} h2 {{ font-size: 17px; }}
pre {{ white-space: pre-wrap; background: #f2f2f2; padding: 8px 10px; font-size: 12px; }}
</style></head><body>
<h1>A training step, estimated</h1>
{answer}
{figures}
<h2>Settings</h2>
{settings}
{code}
<p>Estimated by gpumodel {version} from the cards' specifications and published measurements. This scenario was not
run: expect a real run outside its 80% range one time in five.</p>
</body></html>
"""


def report(answer: Estimate, pinned: Estimate | None = None) -> str:
    """One HTML file with no script, which fetches nothing."""
    scenario, step = answer._scenario, answer._step
    compared = comparison(answer, pinned) if pinned and pinned._scenario != scenario else ""
    rows = [
        _row([LABELS[name], f"<code>{name}</code>", escape(label_of(name, value))])
        for name, value in named_settings(scenario).items()
    ]
    return _REPORT.format(
        title=escape(title(scenario)),
        answer=answer_html(answer, solve(scenario, "tokens_per_gpu")) + (compared and f"<h2>Compared</h2>{compared}"),
        figures="\n".join(map(picture, (bound_map(scenario, step), timeline(step), scaling_figure(scenario)))),
        settings=_table(rows),
        code=code_html(scenario),
        version=importlib.metadata.version("gpumodel"),
    )
