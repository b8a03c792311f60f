"""The explorer's callbacks, without a browser."""

import datetime
import json
import random
import re
from html import escape
from pathlib import Path

import plotly.graph_objects as go
import pytest

import gpumodel as gm
from gpumodel.core.hardware.rig import Rig
from gpumodel.core.settings import settings_of
from gpumodel.reports.words import number
from gpumodel.views.entry import exact_box, model_box

START = {"model": "llama-3-8b", "gpu": "RTX 4090", "gpus_per_node": 8, "strategy": "fsdp", "checkpointing": "full"}
NOW = datetime.datetime(2025, 1, 1, tzinfo=datetime.UTC)
NCCL = (Path(__file__).parent / "fixtures" / "nccl_all_reduce.txt").read_text()


@pytest.fixture
def view():
    return gm.explorer()


def drawn(view, name):
    return view.plots[name].to_dict()["data"]


def test_every_setting_has_a_control(view):
    assert view.controls.keys() == {"model", *settings_of(gm.Cluster), *settings_of(gm.Training)}


def test_it_shows_the_verdict_both_ranges_and_the_notes(view):
    answer, found = gm.estimate(**START), gm.crossover(**START)
    assert view.settings == START
    assert answer.verdict in repr(view)
    assert f"{number(answer.tokens_per_s_per_gpu_low)} to {number(answer.tokens_per_s_per_gpu_high)}" in repr(view)
    assert f"{number(found.low)} to {number(found.high)}" in repr(view)
    assert answer.notes[0].replace("`", "") in repr(view)
    view.controls["nodes"].value = 2
    assert "Outside the measured ground" in view.summary.value


def test_it_starts_where_it_is_told_also_between_a_sliders_stops():
    given = ("2.7B", gm.Cluster(gm.GPU.named("3090", memory_gib=48), 9, bus_gb_s=4.7), gm.Training(micro_batch=37))
    assert gm.explorer(*given, seq_len=777).answer.to_dict() == gm.estimate(*given, seq_len=777).to_dict()


def test_a_control_takes_any_allowed_value_and_goes_back_to_unknown(view):
    bus = view.controls["bus_gb_s"]
    bus.value = 4.7
    assert [label for label, _ in bus.options][bus.index - 1 : bus.index + 2] == ["4", "4.7", "5"]
    bus.index = 0
    assert (bus.label, view.settings) == ("unknown", START)
    with pytest.raises(gm.InputError, match="bus_gb_s: -1"):
        bus.value = -1


@pytest.mark.parametrize("bad", [{"micro_batch": [1, 2]}, {"layers": [1, 2]}, {"memory_gib": [8, 9]}, {"gpu": "4091"}])
def test_a_bad_argument_is_refused_by_name(bad):
    with pytest.raises(gm.InputError, match=f"^{next(iter(bad))}: "):
        gm.explorer(**bad)


def test_only_the_figures_in_view_are_redrawn(view):
    before = drawn(view, "map")
    view.controls["micro_batch"].value = 2
    after = drawn(view, "map")
    assert after != before
    assert drawn(view, "scaling") == []
    view.tabs.selected_index = 1
    view.controls["micro_batch"].value = 1
    assert drawn(view, "scaling")
    assert drawn(view, "map") == after
    view.tabs.selected_index = 0
    assert drawn(view, "map") == before


def test_an_impossible_combination_is_explained_and_can_be_left(view):
    before = view.summary.value
    view.controls["host"].value = "nvswitch"
    assert "has no NVLink" in view.summary.value
    assert view.tabs.children[0].layout.visibility == "hidden"
    view.controls["host"].value = None
    assert (view.summary.value, view.tabs.children[0].layout.visibility) == (before, "visible")


def test_a_pasted_measurement_sets_the_cluster_and_narrows_the_range():
    view, rig = gm.explorer(gpu="T4", nodes=3), gm.rig(NCCL.encode())
    view.rig_box.text.value = NCCL
    view.rig_box.add.click()
    job = {"model": "llama-3-8b", "strategy": "fsdp", "checkpointing": "full"}
    measured = view.answer
    assert measured.to_dict() == gm.estimate(**job, rig=rig).to_dict()
    assert view.controls["bus_gb_s"].value is None
    assert "fill in" in view.summary.value
    view.rig_box.clear.click()
    spreads = [a.tokens_per_s_per_gpu_high / a.tokens_per_s_per_gpu_low for a in (measured, view.answer)]
    assert view.rig is None
    assert spreads[0] < spreads[1]


def test_a_rig_given_at_the_start_yields_to_the_controls():
    rig = Rig({"gpu": "RTX 3090", "gpus_per_node": 4, "bus_gb_s": 3.0}, bus_gpus_per_node=4)
    view = gm.explorer(rig=rig)
    assert (view.controls["gpu"].value, view.scenario.cluster.bus_gb_s) == ("RTX 3090", 3)
    view.set(gpus_per_node=1, bus_gb_s=9)
    assert (view.scenario.cluster.gpus, view.scenario.cluster.bus_gb_s) == (1, 9)


def test_a_model_by_size_or_by_config(view):
    _, typed, upload, message = model_box(view.set).children
    typed.value = "lama-3-8b"
    assert "Did you mean llama-3-8b" in message.value
    assert (typed.value, view.settings) == ("lama-3-8b", START)
    typed.value = "2.7B"
    assert (message.value, typed.value, view.scenario.model.params) == ("", "", 2.7e9)
    for layers in (3, 5):  # the second takes the first's place in the list
        config = json.dumps({"model_type": "llama", "num_hidden_layers": layers}).encode()
        upload.value = [
            {"name": "<i>.json", "content": memoryview(config), "type": "", "size": 1, "last_modified": NOW}
        ]
        assert view.answer.to_dict() == gm.estimate(**START | {"model": view.scenario.model}).to_dict()
        assert view.scenario.model.layers == layers
    assert "&lt;i&gt; on 8" in view.summary.value


def test_any_figure_can_be_typed(view):
    name, typed, *_ = exact_box(view.set).children
    name.value, typed.value = "memory_gib", "48"
    assert view.answer.to_dict() == gm.estimate(**START, memory_gib=48).to_dict()
    assert view.controls["gpu"].label == "RTX 4090 (yours)"


@pytest.mark.parametrize("seed", range(6))
def test_random_controls_give_the_estimate_or_its_refusal(seed):
    chance, view, answered = random.Random(seed), gm.explorer(), 0
    for _ in range(80):
        control = chance.choice(list(view.controls.values()))
        before, view.tabs.selected_index = control.index, chance.randrange(2)
        control.index = chance.randrange(len(control.options))
        try:
            expected = gm.estimate(**{name: control.value for name, control in view.controls.items()})
        except gm.InputError as refusal:
            assert escape(str(refusal)) in view.summary.value
            control.index = before
            continue
        answered += 1
        assert view.answer.to_dict() == expected.to_dict()
        assert not re.search(r"\b(nan|inf)\b", view.summary.value)
        for plot in view.plots.values():
            assert all(None not in (*trace["x"], *trace["y"]) for trace in plot._data)
    assert answered > 40
    for figure in view._figures.values():
        go.Figure(figure)  # it raises on a key that plotly lacks
