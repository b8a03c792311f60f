"""The explorer's actions, without a browser."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import plotly.graph_objects as go
import pytest

import gpumodel as gm
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import settings_of
from gpumodel.readers.models import TRACES
from gpumodel.reports.words import number
from gpumodel.views import explorer
from gpumodel.views.labels import relabelled
from gpumodel.views.page import File
from gpumodel.views.scaling import scaling_rows
from gpumodel.views.screens import suggested
from tests.rig_inputs import JOB_CONFIG, JOB_LOG, NCCL, TOPO

START = {"model": "llama-3-8b", "gpu": "RTX 4090", "gpus_per_node": 8, "strategy": "fsdp", "checkpointing": "full"}


@pytest.fixture
def view():
    return gm.explorer()


def total(answer):
    return answer.tokens_per_s_per_gpu * answer.scenario.cluster.gpus


def test_every_setting_has_a_control(view):
    assert view.controls.keys() == {"model", *settings_of(gm.Cluster), *settings_of(gm.Training)}
    assert [name for name in view.controls if f'name="{name}"' not in view.page.channel.html] == []


def test_it_shows_both_ranges_and_the_crossover_as_a_micro_batch(view):
    answer, found = gm.estimate(**START), gm.crossover(**START)
    assert view.settings == START
    for shown in (repr(view), view.page.channel.html):
        assert f"{number(answer.tokens_per_s_per_gpu_low)} to {number(answer.tokens_per_s_per_gpu_high)}" in shown
        assert f"{number(found.low / 2048)} to {number(found.high / 2048)}" in shown


def test_it_starts_where_it_is_told_also_between_a_sliders_stops():
    given = ("2.7B", gm.Cluster(gm.GPU.named("3090", memory_gib=48), 9, bus_gb_s=4.7), gm.Training(micro_batch=37))
    assert gm.explorer(*given, seq_len=777).answer.to_dict() == gm.estimate(*given, seq_len=777).to_dict()
    assert gm.explorer(gpu="2x3090").settings == START | {"gpu": "RTX 3090", "gpus_per_node": 2}


def test_a_control_takes_any_allowed_value_and_goes_back_to_unknown(view):
    bus = view.controls["bus_gb_s"]
    bus.value = 4.7
    assert "4|4.7|5" in "|".join(label for label, _ in bus.options)
    view.page.act("set", "bus_gb_s", "")
    assert (bus.label, view.settings) == ("unknown", START)
    with pytest.raises(gm.InputError, match="bus_gb_s: -1"):
        bus.value = -1


@pytest.mark.parametrize("bad", [{"micro_batch": [1, 2]}, {"layers": [1, 2]}, {"memory_gib": [8, 9]}, {"gpu": "4091"}])
def test_a_bad_argument_is_refused_by_name(bad):
    with pytest.raises(gm.InputError, match=f"^{next(iter(bad))}: "):
        gm.explorer(**bad)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("finetune: lora needs a transformer. Use full.", "What trains: LoRA needs a transformer. Use all weights."),
        ("tp: use pp=1, or seq_len.", "Tensor parallel: use Pipeline stages: 1, or Sequence length."),
        ("bus_gb_s: 'micro_batch' is not allowed.", "Bus speed: 'micro_batch' is not allowed."),
        ("mine.json: bus_gb_s: -1 is not allowed.", "mine.json: bus_gb_s: -1 is not allowed."),
    ],
)
def test_a_refusal_takes_the_controls_words(message, shown):
    assert relabelled(message) == shown


def test_only_the_figures_in_view_are_drawn(view):
    assert view.page.channel.figures.keys() == {"map", "timeline"}
    view.page.act("tab", "Adding GPUs")
    assert view.page.channel.figures.keys() == {"scaling"}


def test_a_fault_in_a_figure_is_shown_and_the_controls_stay(view, monkeypatch):
    monkeypatch.setitem(explorer.FIGURES, "map", lambda _: 1 / 0)
    view.page.act("set", "micro_batch", "3")
    assert "ZeroDivisionError" in view.page.channel.html
    assert 'aria-valuetext="3"' in view.page.channel.html


@pytest.mark.parametrize("rig", [None, NCCL])
def test_one_machines_bus_holds_inside_each_as_in_the_scaling_figure(rig):
    view = gm.explorer(rig=rig and gm.rig(rig), gpus_per_node=8, bus_gb_s=15)
    one, rows = view.answer, {row["gpus"]: row for row in scaling_rows(view.scenario)}
    view.controls["nodes"].value = 2
    assert view.answer.step_time_s == pytest.approx(rows[16]["step_time_s"])
    assert view.answer.to_dict() == gm.estimate(**view.settings, rig=view.rig).to_dict()
    view.set(nodes=1)
    assert view.answer.to_dict() == one.to_dict()
    view.set(nodes=2, bus_gb_s=15)  # measured across both
    assert total(view.answer) > total(one)


@pytest.mark.parametrize("start", [{}, {"model": "llama-3.1-70b"}, {"nodes": 2, "finetune": "lora"}, {"rig": NCCL}])
def test_each_suggested_change_gives_what_it_promised(start):
    view = gm.explorer(**{name: gm.rig(value) if name == "rig" else value for name, value in start.items()})
    changes = suggested(view.answer)
    assert changes
    for place, change in enumerate(changes):
        before = view.answer
        view.page.act("apply", str(place))
        assert view.answer.fits
        assert total(view.answer) / total(before) == pytest.approx(change.gain)
        view.page.act("undo")


def test_a_rig_given_at_the_start_yields_to_the_controls():
    rig = Rig({"gpu": "RTX 3090", "gpus_per_node": 4, "bus_gb_s": 3.0}, bus_gpus_per_node=4)
    view = gm.explorer(rig=rig)
    assert (view.controls["gpu"].value, view.scenario.cluster.bus_gb_s) == ("RTX 3090", 3)
    view.set(gpus_per_node=1, bus_gb_s=9)
    assert (view.scenario.cluster.gpus, view.scenario.cluster.bus_gb_s) == (1, 9)


def test_a_model_by_size_or_by_config(view):
    view.page.act("type", "model", "lama-3-8b")
    assert ("llama-3-8b" in view.page.problem, view.settings) == (True, START)
    view.page.act("type", "model", "2.7B")
    assert (view.page.problem, view.scenario.model.params) == ("", 2.7e9)
    for layers, name in ((3, "<i>"), (5, "<i> 2"), (3, "<i>")):
        config = json.dumps({"model_type": "llama", "num_hidden_layers": layers}).encode()
        view.page.act("model", "", [File("<i>.json", config)])
        assert (view.scenario.model.layers, view.scenario.model.name) == (layers, name)
    assert "<i>" not in view.page.channel.html


def test_a_saved_trace_is_uploaded_saved_and_opened_again(view):
    preset = min(TRACES.glob("*.json"))
    view.page.act("model", "", [File("mine.json", preset.read_bytes().replace(preset.stem.encode(), b"mine"))])
    assert view.answer.to_dict() == gm.estimate(**START | {"model": preset}).to_dict()
    other = gm.explorer()
    other.state = view.state
    assert other.scenario.model == view.scenario.model
    view.page.act("tab", "Save and share")
    assert "--model mine.json" in view.page.channel.html
    view.page.act("set", "model", preset.stem)
    assert view.state["settings"]["model"] == preset.stem


def test_any_figure_can_be_typed(view):
    view.page.act("type", "memory_gib", "48")
    assert view.answer.to_dict() == gm.estimate(**START, memory_gib=48).to_dict()
    assert view.controls["gpu"].label == "RTX 4090 (yours)"


@pytest.mark.parametrize("seed", range(4))
def test_random_controls_give_the_estimate_or_its_refusal(seed):
    chance, view, answered = random.Random(seed), gm.explorer(), 0
    for _ in range(50):
        field = chance.choice(list(view.controls.values())).field()
        view.tab = chance.choice(list(explorer.TABS))
        view.page.act("set", field.name, chance.choice(field.options or ["512"]))
        assert "bug report" not in view.page.channel.html
        assert not view.page.problem or field.kind == "text"
        if view.answer is None:
            with pytest.raises(gm.InputError, match=re.escape(str(view.refusal))):
                gm.estimate(**{"gpus_per_node": 1} | view.settings, rig=view.rig)
            view.page.act("undo")
            continue
        answered += 1
        assert view.answer.to_dict() == gm.estimate(**view.settings, rig=view.rig).to_dict()
        assert not re.search(r"\b(nan|inf)\b", view.page.channel.html)
        for figure in view.page.channel.figures.values():
            assert all(None not in (*trace["x"], *trace["y"]) for trace in figure["data"])
    assert answered > 25
    for draw in explorer.FIGURES.values():
        go.Figure(draw(view.answer))  # it raises on a key that plotly lacks


WITHOUT_PANDAS = """
import sys
sys.modules.update(dict.fromkeys(["pandas", "scipy", "openpyxl"]))
from gpumodel.views.explorer import TABS, app
from gpumodel.views.page import File
view = app()
def act(*event):
    download = view.page.act(*event)
    assert not view.page.problem and "bug report" not in view.page.channel.html, (event, view.page.problem)
    return download
act("fill", "gpu", "4090")
for text in sys.argv[1:]:
    act("add", "", [File("file", text.encode())])
assert len(view.rig.readings) == 4 and len(view.rig_box.diagnoses) == 2
act("use_job")
act("pin")
act("model", "", [File("config.json", b'{"model_type": "llama"}')])
for tab in TABS:
    act("tab", tab)
for name in ("rig.json", "report.html", "results.csv", "scenario.json"):
    saved = act("download", name)
act("open", "", [saved])
"""


def test_every_tab_upload_and_download_works_without_pandas_and_scipy():
    table = "model,micro_batch,measured_step_time_s\ngpt2,8,0.12"
    texts = [NCCL.read_text(), TOPO.read_text(), table, JOB_CONFIG, JOB_LOG]
    subprocess.run([sys.executable, "-c", WITHOUT_PANDAS, *texts], cwd=Path(__file__).parents[1], check=True)
