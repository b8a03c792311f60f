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
from gpumodel.reports.words import duration, number
from gpumodel.views import answers
from gpumodel.views.answers import suggested
from gpumodel.views.bound import Bound
from gpumodel.views.examples import BOUND, EXAMPLES, MACHINE, START, TABS
from gpumodel.views.machines import grown, scaling_rows
from gpumodel.views.page import File
from gpumodel.views.state import CARD_SETTINGS
from gpumodel.views.svg import words
from tests.rig_inputs import JOB_CONFIG, JOB_LOG, NCCL, TOPO

NO_HOST = {name: value for name, value in START.items() if name != "host"}


@pytest.fixture
def view():
    return gm.explorer()


def headline(view):
    return " ".join(
        words(re.search(r'<div class="gpumodel-headline".*?</div>', view.page.channel.html, re.S)[0]).split()
    )


def total(answer):
    return answer.tokens_per_s_per_gpu * answer.scenario.cluster.gpus


def test_every_setting_has_a_control(view):
    assert view.controls.keys() == {"model", *settings_of(gm.Cluster), *settings_of(gm.Training)}
    assert [name for name in view.controls if f'name="{name}"' not in view.page.channel.html] == []


def test_it_opens_on_a_measured_machine_and_says_from_what_batch_compute_catches_up(view):
    answer = gm.estimate(**START)
    assert view.settings == START
    assert gm.hosts().set_index("name").loc[START["host"], ["gpu", "gpus_per_node"]].tolist() == ["RTX 4090", 8]
    batch = int(re.search(r"a micro-batch of (\d+)", headline(view))[1])
    below, there = (gm.estimate(**START, micro_batch=size) for size in (batch - 1, batch))
    assert (below.bottleneck == "communication", there.bottleneck == "communication") == (True, False)
    assert ("does not fit" in headline(view)) == (not there.fits)
    for shown in (repr(view), view.page.channel.html):
        assert f"wait for {answer.exposed_comm_s / answer.step_time_s:.0%}" in shown
        assert (
            f"{number(answer.tokens_per_s_per_gpu_low)}\N{EN DASH}{number(answer.tokens_per_s_per_gpu_high)}" in shown
        )


@pytest.mark.parametrize("changes", [{"strategy": "ddp"}, {"micro_batch": 64}, {"model": "gpt2"}, {"tp": 8}])
def test_the_headline_is_about_communication_also_where_the_job_does_not_fit(view, changes):
    view.set(**changes)
    verdict = headline(view).partition(":")[0].lower()
    assert verdict.endswith("communication-bound")
    assert ("not" not in verdict) == (view.answer.bottleneck == "communication")
    assert ("does not fit in memory" in headline(view)) == (not view.answer.fits)


@pytest.mark.parametrize(("machines", "faster"), [("4x3090; 4x4090", "4x4090"), ("2x3090; 2x4090", "2x4090")])
def test_joining_mixed_machines_is_judged_against_the_users_own_faster_one(view, machines, faster):
    view.page.act("example", next(question for question in EXAMPLES if "join them" in question))
    view.page.act("set", "machines", machines)
    alone = gm.estimate(
        **{name: value for name, value in view.settings.items() if name not in CARD_SETTINGS}, gpu=faster
    )
    assert f"{total(view.answer) / total(alone):.2f} times as fast as your {faster[0]} x RTX 4090" in headline(view)


@pytest.mark.parametrize(
    ("name", "typed", "used"),
    [
        ("seq_len", "4k", 4096),
        ("seq_len", " 8 192 ", 8192),
        ("micro_batch", "2,000", 2000),
        ("bus_gb_s", "4,7", 4.7),
        ("bus_gb_s", "12 GB/s", 12),
        ("inter_gbps_per_node", "25GbE", 25),
        ("power_limit_w", "350 W", 350),
    ],
)
def test_a_control_takes_numbers_as_people_type_them(view, name, typed, used):
    view.page.act("set", name, typed)
    assert view.settings[name] == used


def test_what_is_not_stated_is_a_placeholder_and_typing_it_states_it(view):
    field = view.controls["inter_gbps_per_node"].field()
    assert (field.text, field.placeholder) == ("", "10")
    view.page.act("set", "inter_gbps_per_node", "10")
    view.page.act("set", "gpu", "H100 SXM")
    assert view.scenario.cluster.network_gbps == 10
    assert "Machine" in view.notice and "host" not in view.settings  # a module does not go into a PCIe machine


def test_a_cpu_and_a_measured_machine_take_each_others_place(view):
    view.page.act("set", "cpu", "2x EPYC 7402")
    assert view.answer.to_dict() == gm.estimate(**NO_HOST, cpu="2x EPYC 7402").to_dict()
    view.page.act("set", "bus_gb_s", "3")
    view.page.act("set", "host", START["host"])
    assert view.settings == START and "CPU" in view.notice and "Bus bandwidth" in view.notice
    host = gm.hosts().query("gpu == 'RTX 3090'").iloc[0]
    assert gm.explorer(host=host["name"]).scenario.cluster == gm.estimate("gpt2", host=host["name"]).scenario.cluster


def test_the_controls_show_a_frameworks_defaults_and_can_overrule_them():
    view, other = gm.explorer(gpu="4090"), gm.explorer()
    view.page.act("set", "framework", "unsloth")
    assert view.controls["finetune"].value == view.scenario.training.finetune == "qlora"
    view.page.act("set", "finetune", "all weights")
    other.state = view.state
    assert view.scenario.training.finetune == other.scenario.training.finetune == "full"


def test_undo_goes_back_through_every_change_and_a_drag_is_one(view):
    states = [view.state]
    for action in [("set", "nodes", "2"), ("pin",), ("example", [*EXAMPLES][1]), ("example", [*EXAMPLES][3])]:
        view.page.act(*action)
        view.page.act("tab", MACHINE)
        states.append(view.state)
    for size in "234":
        view.page.act("set", "micro_batch", size, moving=True)
    for state in reversed(states):
        view.page.act("undo")
        assert view.state == state


def test_the_global_batch_and_the_tokens_are_taken_saved_and_used():
    view, other = gm.explorer(global_batch_tokens=2**20, tokens="10B"), gm.explorer()
    other.state = view.state
    other.page.act("tab", MACHINE)
    two_nodes = gm.estimate(**START, nodes=2, global_batch_tokens=2**20, tokens=1e10)
    assert f"<td>{duration(two_nodes.days * 86400)}</td>" in other.page.channel.html
    other.page.act("work", "fixed", "Batch per GPU")
    other.page.act("work", "tokens", "2B")
    assert other.state["work"] == {"tokens": 2e9}


def test_it_starts_where_it_is_told_also_between_a_sliders_stops():
    given = ("2.7B", gm.Cluster(gm.GPU.named("3090", memory_gib=48), 9, bus_gb_s=4.7), gm.Training(micro_batch=37))
    assert gm.explorer(*given, seq_len=777).answer.to_dict() == gm.estimate(*given, seq_len=777).to_dict()
    assert gm.explorer(gpu="2x3090").settings == NO_HOST | {"gpu": "RTX 3090", "gpus_per_node": 2}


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


def test_only_the_tabs_figures_are_drawn_and_under_a_moving_slider_only_the_first(view):
    assert view.page.channel.figures.keys() == {"bound", "timeline", "map"}
    view.page.act("set", "micro_batch", "2", moving=True)
    assert view.page.channel.figures.keys() == {"bound"}
    view.page.act("tab", MACHINE)
    assert view.page.channel.figures.keys() == {"scaling"}


def test_a_fault_in_a_figure_is_shown_and_the_controls_stay(view, monkeypatch):
    monkeypatch.setattr(answers, "timeline", lambda _: 1 / 0)
    view.page.act("set", "micro_batch", "3")
    assert "ZeroDivisionError" in view.page.channel.html
    assert 'aria-valuetext="3"' in view.page.channel.html


@pytest.mark.parametrize("rig", [None, NCCL])
def test_one_machines_bus_holds_inside_each_as_in_the_scaling_figure(rig):
    view = gm.explorer(rig=rig and gm.rig(rig), gpus_per_node=8, bus_gb_s=15)
    one, rows = view.answer, grown(view.scenario)
    view.controls["nodes"].value = 2
    assert view.answer.step_time_s == pytest.approx(rows[16].step_time_s)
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
    for said, change in changes.items():
        before = view.answer
        for _click in range(2):
            view.page.act("apply", said)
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
    for _ in range(30):
        field = chance.choice(list(view.controls.values())).field()
        view.tab = chance.choice(TABS)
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
    assert answered > 15


def test_plotly_knows_every_key_of_the_figures(view):
    for tab in (BOUND, MACHINE):
        view.page.act("tab", tab)
        for figure in view.page.channel.figures.values():
            assert go.Figure(figure["data"], figure["layout"]).data


WITHOUT_PANDAS = """
import sys
sys.modules.update(dict.fromkeys(["pandas", "scipy", "openpyxl"]))
from gpumodel.views.examples import TABS
from gpumodel.views.explorer import app
from gpumodel.views.page import File
view = app()
def act(*event):
    download = view.page.act(*event)
    assert not view.page.problem and "bug report" not in view.page.channel.html, (event, view.page.problem)
    return download
for text in sys.argv[1:]:
    act("add", "", [File("file", text.encode())])
assert len(view.runs.diagnoses) == 2
act("keep_run")
assert len(view.rig.readings) == 4
act("fold", "working")
act("fold", "machines")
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


def test_a_refusal_names_the_control_and_no_flag(view):
    view.page.act("set", "micro_batch", "1.5")
    assert words(view.page.problem).startswith("Micro-batch: 1.5 is not allowed")
    view.page.act("model", "", [File("job.yml", b"a: 1")])
    assert "training config" in view.page.problem and "--job" not in view.page.problem


@pytest.mark.parametrize("on_site", [True, False])
def test_the_site_says_where_a_command_that_it_names_is_to_be_had(view, monkeypatch, on_site):
    monkeypatch.setattr("gpumodel.views.screens.ON_SITE", on_site)
    view.page.act("type", "objective", "grpo")
    assert "gpumodel infer" in view.page.problem and ("installed package" in view.page.problem) == on_site


def test_a_models_size_may_be_spelled_out(view):
    view.page.act("type", "model", "7 billion")
    assert view.answer.step_time_s == gm.estimate(**START | {"model": "7B"}).step_time_s


def test_the_keyboard_reaches_the_settings_before_the_tabs_own_buttons(view):
    html = view.page.channel.html
    assert html.index('role="tab"') < html.index('aria-label="Settings"') < html.index('role="tabpanel"')
    assert not re.search(r'tabindex="[1-9]', html)


def test_the_table_of_added_gpus_gives_the_waiting_that_the_headline_gives(view):
    heading, *rows = scaling_rows(view.scenario)
    own = dict(zip(heading, next(row for row in rows if row[0] == "8"), strict=True))
    assert f"wait for {own['Time waiting']}" in headline(view)


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_the_line_of_your_batch_does_not_run_through_the_crossovers_label(micro_batch):
    figure = Bound(
        gm.estimate("llama-3.2-1b", gpu="2x3090", strategy="fsdp", checkpointing="full", micro_batch=micro_batch)
    ).figure()
    crossover, batch = (
        next(note for note in figure["layout"]["annotations"] if text in note["text"]) for text in ("crossover", "your")
    )
    is_near = abs(batch["x"] - crossover["x"]) < 0.16 * figure["layout"]["xaxis"]["range"][1]
    assert not is_near or crossover["xanchor"] == ("left" if batch["x"] < crossover["x"] else "right")
