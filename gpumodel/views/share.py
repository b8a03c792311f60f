"""A view in forms that can leave the page: Python, a command line, CSV and a report."""

from __future__ import annotations

import importlib.metadata
import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.analysis.answer import cluster_words, decision, rates, title
from gpumodel.analysis.answer_html import answer_html
from gpumodel.analysis.crossover import solve
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import RESULTS, Scenario
from gpumodel.analysis.uncertainty import surely_faster
from gpumodel.inputs.cluster import SIZE
from gpumodel.inputs.gpu import FIGURES, GPU, listed_gpus
from gpumodel.inputs.machines import Machines
from gpumodel.inputs.model import Model, Operator
from gpumodel.inputs.settings import settings_of
from gpumodel.readers.csv_output import csv_text
from gpumodel.readers.values import non_default
from gpumodel.reports.words import duration, number
from gpumodel.views.labels import LABELS, label_of, labelled
from gpumodel.views.scenario_file import gpu_setting, model_setting
from gpumodel.views.screens import screen

RIG_FILE = "rig.json"


def named_settings(scenario: Scenario) -> dict[str, Any]:
    """What the scenario states. The counts are always there, or a rig would fill them in."""
    cluster = scenario.given
    first = {"model": model_setting(scenario.model), "gpu": gpu_setting(cluster.gpu)}
    counts = {"gpus_per_node": cluster.gpus_per_node, "nodes": cluster.nodes}
    settings = first | counts | non_default(cluster) | first | non_default(scenario.training)
    return {name: value for name, value in settings.items() if not (cluster.machines and name in SIZE)}


def _changed_figures(gpu: GPU) -> dict[str, Any] | None:
    """How a card differs from the listed one of its name, if figures that a scenario may change say it all."""
    for listed in listed_gpus():
        changed = {name: value for name, value in vars(gpu).items() if value != vars(listed)[name]}
        if changed.keys() <= FIGURES.keys() and None not in changed.values():
            return changed
    return None


def _trace_file(model: Model) -> str:
    """A trace is too long to spell out, so code names the file that it was saved to."""
    return f"{model.name or 'trace'}.json"


def flat_settings(scenario: Scenario) -> dict[str, Any]:
    """The settings as flags and columns take them: a model by its shape, and a card by its changed figures."""
    settings, gpu = named_settings(scenario), scenario.given.gpu
    if isinstance(settings["model"], Model) and scenario.model.trace:
        settings["model"] = _trace_file(scenario.model)
    elif isinstance(settings["model"], Model):
        shape = {name: value for name, value in non_default(scenario.model).items() if name in settings_of(Model)}
        settings |= {"model": scenario.model.name or "my model", **shape}
    if "gpu" in settings:
        settings |= {"gpu": gpu.name, **(_changed_figures(gpu) or {})}
    return {name: label_of(name, value) if isinstance(value, bool) else value for name, value in settings.items()}


def _source(value: Any) -> str:
    if isinstance(value, GPU) and (figures := _changed_figures(value)):
        return f"gm.GPU.named({_source(value.name)}, {_keywords(figures)})"
    if isinstance(value, Machines) and not value.listed:
        return _source(tuple(tuple(gpu for gpu, count in box for _ in range(count)) for box in value.boxes))
    if isinstance(value, Model) and value.trace:
        return _source(_trace_file(value))
    if isinstance(value, GPU | Model | Operator):
        return f"gm.{type(value).__name__}({_keywords(non_default(value))})"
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
    machines = scenario.given.machines
    if scenario.model.operators or (machines and not machines.listed) or _changed_figures(scenario.given.gpu) is None:
        return "# Flags cannot describe your own operators or your own card. Use the Python."
    settings = flat_settings(scenario) | ({"rig": RIG_FILE} if scenario.rig else {})
    flags = (
        f"--{name.replace('_', '-')}{'=' if str(value).startswith('-') else ' '}{shlex.quote(str(value))}"
        for name, value in settings.items()
    )
    return " ".join(["gpumodel estimate", *flags])


def code_html(scenario: Scenario) -> str:
    codes = {"The same in Python": python_code(scenario), "In a terminal": command_line(scenario)}
    traced = scenario.model.trace and isinstance(model_setting(scenario.model), Model)
    files = [RIG_FILE] * bool(scenario.rig) + [f"your trace as {_trace_file(scenario.model)}"] * bool(traced)
    return screen("code", codes=codes, files=files)


def _rig_used(answer: Estimate, shown: Estimate) -> str:
    rig = answer.scenario.rig
    return "no rig" if rig is None else "your rig" if rig == shown.scenario.rig else "your rig as it was pinned"


def results_csv(shown: Estimate, pinned: Estimate | None = None) -> str:
    """A row for each answer: its label, its settings and its results."""
    answers = {"shown": shown, **({"pinned": pinned} if pinned else {})}
    settings = [flat_settings(answer.scenario) for answer in answers.values()]
    blank = dict.fromkeys(name for row in settings for name in row)
    return csv_text(
        [
            {"label": name, "calibrated_with": _rig_used(answer, shown), **blank, **own}
            | {key: getattr(answer, key) for key in RESULTS}
            | {"verdict": answer.verdict, "notes": " ".join(answer.notes)}
            for (name, answer), own in zip(answers.items(), settings, strict=True)
        ]
    )


def _totals(answer: Estimate) -> list[float]:
    return [rate * answer.scenario.cluster.gpus for rate in rates(answer)]


def comparison(shown: Estimate, pinned: Estimate) -> str:
    """Two answers in a table, each named by the settings in which they differ."""
    ours, theirs = named_settings(shown.scenario), named_settings(pinned.scenario)
    unlike = "machines" in ours | theirs  # then that names the cards of both
    differing = [name for name in LABELS if ours.get(name) != theirs.get(name) and not (unlike and name in SIZE)]
    rigs_differ = shown.scenario.rig != pinned.scenario.rig
    rows = []
    for name, answer in (("This", shown), ("Pinned", pinned)):
        scenario = answer.scenario
        values = {**vars(scenario.cluster), **vars(scenario.training), **named_settings(scenario)}
        values |= {"machines": cluster_words(scenario.cluster)} if unlike else {}
        words = [labelled(key, values[key]) + f": {label_of(key, None)}" * (values[key] is None) for key in differing]
        words += [f"with {_rig_used(answer, shown)}"] * rigs_differ
        rate, low, high = map(number, _totals(answer))
        speed = f"{rate} {scenario.unit}/s in all ({low} to {high})"
        rows.append((name, "; ".join(words), decision(answer)[0], f"{duration(answer.step_time_s)} a step", speed))
    return screen(
        "comparison",
        rows=rows if differing or rigs_differ else [],
        ratio=number(_totals(shown)[0] / _totals(pinned)[0]) if shown.scenario.unit == pinned.scenario.unit else "",
        fit=shown.fits and pinned.fits,
        sure=surely_faster(shown.step, pinned.step) or surely_faster(pinned.step, shown.step),
    )


def report(answer: Estimate, pinned: Estimate | None, pictures: Sequence[str]) -> str:
    """One HTML file with no script, which fetches nothing."""
    scenario = answer.scenario
    return screen(
        "report",
        title=title(scenario),
        answer=answer_html(answer, solve(scenario, "tokens_per_gpu"), naming=labelled),
        compared=comparison(answer, pinned) if pinned and pinned.scenario != scenario else "",
        pictures=pictures,
        settings=[(LABELS[name], name, label_of(name, value)) for name, value in named_settings(scenario).items()],
        code=code_html(scenario),
        version=importlib.metadata.version("gpumodel"),
    )
