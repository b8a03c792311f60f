"""What the explorer shows for each kind of preset on every tab, as JSON. It runs natively, and in the site's Python."""

import json
from unittest import mock

from gpumodel.inputs.settings import stated
from gpumodel.readers.models import preset_names, read_model
from gpumodel.views.examples import START, TABS
from gpumodel.views.explorer import app
from gpumodel.views.machines import OTHER_CARDS
from gpumodel.views.scenario_file import Saved
from gpumodel.views.svg import words

LARGE = {"micro_batch": 1024, "grad_accum": 512, "nodes": 4}  # their products pass 32 bits
LARGE["gpu"] = "RTX 3090"  # which few machines were measured with, so that the second tab is quick


def shown(view, settings):
    view.load(Saved(START | settings))
    pages = {}
    for tab in TABS if view.answer else ():
        view.page.act("tab", tab)
        html = view.page.channel.html.partition('role="tabpanel"')[2].partition('aria-label="Settings"')[0]
        points = [trace[axis] for one in view.page.channel.figures.values() for trace in one["data"] for axis in "xy"]
        pages[tab] = {"text": " ".join(words(html).split()), "points": points}
    return pages


def one_of_each_kind():
    """Presets that state the same settings run the same code. The last of each is the newest or the largest."""
    models = map(read_model, preset_names())
    return {(model.family, model.trace, *sorted(stated(model))): model.name for model in models}.values()


def everything():
    view, found = app(), {}
    view.unfolded.add("working")
    found["the opening"] = shown(view, {})
    found["a pipeline"] = shown(view, {"pp": 2, "micro_batch": 64, "model": "gpt2", "strategy": "ddp"})
    found["mixed GPUs"] = shown(view, {"machines": "2x3090; 4x4090", "gpu": None, "gpus_per_node": None})
    with mock.patch.dict(OTHER_CARDS, clear=True):
        for model in one_of_each_kind():
            found[model] = shown(view, LARGE | {"model": model, "pp": 2}) or shown(view, LARGE | {"model": model})
    return json.dumps(found)
