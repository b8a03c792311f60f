"""A view in forms that can leave the page: Python, a command line, CSV and a report."""

from __future__ import annotations

import importlib.metadata
import json
import shlex
from collections.abc import Mapping
from typing import Any

from gpumodel.analysis.answer_text import cluster_words, rates, title
from gpumodel.analysis.crossover import solve
from gpumodel.analysis.estimate import Estimate, answer_html
from gpumodel.analysis.scenario import RESULTS, SETTINGS, Scenario
from gpumodel.inputs.cluster import SIZE
from gpumodel.inputs.gpu import FIGURES, GPU, listed_gpus
from gpumodel.inputs.machines import Machines
from gpumodel.inputs.model import Model, Operator
from gpumodel.inputs.settings import settings_of, stated
from gpumodel.planning.ranking import lead_words
from gpumodel.readers.saved import non_default
from gpumodel.readers.tables import csv_text
from gpumodel.reports.words import duration, number
from gpumodel.vectorized.arrays import GB
from gpumodel.views.answers import still
from gpumodel.views.display import picture
from gpumodel.views.examples import BOUND, MACHINE
from gpumodel.views.labels import LABELS, label_of, labelled
from gpumodel.views.scenario_file import chosen, gpu_setting, model_setting
from gpumodel.views.screens import screen

RIG_FILE = "rig.json"


def named_settings(scenario: Scenario) -> dict[str, Any]:
    """What the scenario states. The counts are always there, or a rig would fill them in."""
    cluster = scenario.given
    first = {"model": model_setting(scenario.model), "gpu": gpu_setting(cluster.gpu)}
    counts = {"gpus_per_node": cluster.gpus_per_node, "nodes": cluster.nodes}
    settings = first | counts | non_default(cluster) | first | chosen(stated(scenario.training))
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
        return _source(tuple(tuple(gpu for gpu, count in node for _ in range(count)) for node in value.nodes))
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


def _described(answer: Estimate) -> dict[str, str]:
    """Each setting, figure and assumption by which two answers may differ, in words."""
    scenario, cluster = answer.scenario, answer.scenario.cluster
    values = {**vars(cluster), **vars(scenario.training), **flat_settings(scenario), **named_settings(scenario)}
    values["gpu"] = cluster.gpu.name
    said = {name: labelled(name, values[name]) for name in values if name in SETTINGS and values[name] is not None}
    if cluster.gpus > 1 and cluster.bus_gb_s is None:
        said["bus_gb_s"] = f"a bus of {number(answer.step.communication.link.speed.middle / GB)} GB/s"
    return {"cluster": cluster_words(cluster)} | {name: said[name] for name in said if name not in (*SIZE, "machines")}


def _lead(shown: Estimate, pinned: Estimate) -> str:
    if shown.scenario.unit != pinned.scenario.unit:
        return "The two count their work in different units."
    headline, doubt = lead_words(shown, pinned, ("this setup", "the pinned one"))
    on_paper = "" if shown.fits and pinned.fits else "That is only on paper: what does not fit cannot run."
    return " ".join(filter(None, [headline[0].upper() + headline[1:], on_paper or doubt]))


def comparison(shown: Estimate, pinned: Estimate) -> str:
    """Two answers, each named by all in which they differ."""
    ours, theirs = _described(shown), _described(pinned)
    rigs_differ = shown.scenario.rig != pinned.scenario.rig
    rows = []
    for name, answer, own, other in (("This", shown, ours, theirs), ("Pinned", pinned, theirs, ours)):
        words = [own[key] for key in own if own[key] != other.get(key)]
        words += [f"with {_rig_used(answer, shown)}"] * rigs_differ
        speed = f"{number(rates(answer)[0] * answer.scenario.cluster.gpus)} {answer.scenario.unit}/s in total"
        figures = f"{speed}, {duration(answer.step_time_s)} per step" + ", does not fit" * (not answer.fits)
        rows.append((name, "; ".join(words) or "the defaults", figures))
    differ = ours != theirs or rigs_differ
    return screen("comparison", rows=rows if differ else [], lead=_lead(shown, pinned) if differ else "")


def report(answer: Estimate, pinned: Estimate | None, work: Mapping[str, float]) -> str:
    """One HTML file with no script, which fetches nothing."""
    scenario = answer.scenario
    parts = [part for tab in (BOUND, MACHINE) for part in still(answer, tab, work)]
    return screen(
        "report",
        title=title(scenario),
        parts=[part if isinstance(part, str) else picture(part) for part in parts],
        answer=answer_html(answer, solve(scenario, "tokens_per_gpu"), naming=labelled),
        compared=comparison(answer, pinned) if pinned and pinned.scenario != scenario else "",
        settings=[(LABELS[name], name, label_of(name, value)) for name, value in named_settings(scenario).items()],
        code=code_html(scenario),
        version=importlib.metadata.version("gpumodel"),
    )
