"""The app's questions, pin, files and reproductions, without a browser."""

import csv
import io
import json
import re
import shlex
from pathlib import Path

import pytest

import gpumodel as gm
from gpumodel.cli import main
from gpumodel.reports.words import duration, number
from gpumodel.views import launch, share
from gpumodel.views.explorer import app
from gpumodel.views.page import File
from gpumodel.views.questions import QUESTIONS
from tests.rig_inputs import JOB_CONFIG, NCCL

SAVED = Path(__file__).parent / "fixtures" / "scenario_v1.json"
CHANGES = [
    {},
    {"model": "2.7B", "gpus_per_node": 1, "p2p": False, "memory_gib": 48, "reshard": False},
    {"model": "gpt2", "layers": 3, "bus_gb_s": 4.7},
    {"model": gm.Model('-it\'s "<b>" $(x)', layers=2, hidden=256, extra_params=-5, lm_head=False)},
    {"model": gm.Model(params=3e8, family="gpt2")},
    {"model": "resnet-50", "micro_batch": 64},
]


def content(page, name):
    return page.page.act("download", name).content.decode()


@pytest.fixture(params=[None, SAVED], ids=["plain", "with a rig"])
def page(request, tmp_path, monkeypatch):
    made = app(request.param)
    monkeypatch.chdir(tmp_path)
    for name in ["scenario.json", *["rig.json"] * bool(made.rig)]:
        Path(name).write_text(content(made, name), encoding="utf-8")
    return made


def test_each_question_has_an_answer_and_stays_chosen_until_a_control_moves():
    page = app()
    for text, question in reversed(QUESTIONS.items()):
        page.page.act("ask", "", text)
        assert page.answer.to_dict() == gm.estimate(**question.settings).to_dict()
        assert f"selected>{text}" in page.page.channel.html
        assert (page.pinned is None, page.notices) == (question.pinned is None, [])
    page.controls["micro_batch"].value = 3
    assert f"selected>{text}" not in page.page.channel.html


def test_a_question_switches_the_rig_off_and_keeps_it():
    page = app(SAVED)
    rig = page.rig
    page.page.act("ask", "", next(iter(QUESTIONS)))
    assert page.rig is None
    assert "rig off" in dict(page.notices)
    page.page.act("use_rig", "", True)
    assert page.scenario.rig == rig


def test_a_file_that_replaces_the_rig_and_the_pin_says_so_and_can_be_undone():
    page = app(rig=gm.rig(NCCL))
    page.page.act("add", "", [File("job.yml", JOB_CONFIG.encode())])
    page.page.act("pin")
    before = page.state, page.rig_box.held
    page.page.act("open", "", [File("scenario.json", SAVED.read_bytes())])
    assert dict(page.notices).keys() >= {"rig replaced", "pin"}
    page.page.act("undo")
    assert (page.state, page.rig_box.held) == before


def test_the_whole_state_is_data_that_can_be_watched_and_set(page):
    seen, other = [], app()
    page.on_change(lambda: seen.append(page.state))
    page.set(bus_gb_s=15)
    page.page.act("pin")
    page.controls["nodes"].value = 2
    assert len(seen) == 3
    other.state = json.loads(json.dumps(seen[-1]))
    assert (other.state, other.page.channel.html) == (page.state, page.page.channel.html)


def test_the_pin_compares_whole_clusters():
    page = app()
    page.page.act("pin")
    page.set(gpus_per_node=4, checkpointing="none", micro_batch=8)
    compared = share.comparison(page.answer, page.pinned)
    assert f"{number(4 * page.answer.tokens_per_s_per_gpu / 8 / page.pinned.tokens_per_s_per_gpu)} times" in compared
    assert all(pinned in compared for pinned in ("GPUs per machine: 8;", "Micro-batch: 1;", "Checkpointing: full"))
    assert duration(page.pinned.step_time_s) in compared
    assert compared in page.page.channel.html
    page.page.act("pin")
    assert page.pinned is None


@pytest.mark.parametrize("changes", CHANGES)
def test_the_code_the_command_the_csv_and_the_saved_file_give_the_same_answer(page, changes, capsys):
    page.set(**changes)
    expected = page.answer.to_dict()
    exec(share.python_code(page.scenario), {})
    assert capsys.readouterr().out.startswith(repr(page.answer))
    assert main([*shlex.split(share.command_line(page.scenario))[1:], "--json"]) == 0
    assert expected.items() <= json.loads(capsys.readouterr().out).items()
    (row,) = csv.DictReader(io.StringIO(content(page, "gpumodel-results.csv")))
    assert float(row["step_time_s"]) == expected["step_time_s"]
    Path("row.csv").write_text(content(page, "gpumodel-results.csv"), encoding="utf-8")
    assert gm.predict("row.csv", rig=page.rig).step_time_s[0] == pytest.approx(expected["step_time_s"])
    other = app()
    other.page.act("open", "", [page.page.act("download", "scenario.json")])
    assert other.answer.to_dict() == expected


def test_what_flags_cannot_say_is_left_to_python(capsys):
    page = app()
    card = gm.GPU("mine", fp32_tflops=9, memory_gib=8, memory_gb_s=300)
    page.set(model=gm.Model("FFT", operators=[gm.Operator("fft", 1e9, 1e8)]), gpu=card)
    assert share.command_line(page.scenario).startswith("# ")
    exec(share.python_code(page.scenario), {})
    assert capsys.readouterr().out.startswith(repr(page.answer))


def test_the_report_stands_alone_and_text_stays_text():
    page = app()
    page.page.act("pin")
    page.set(model=gm.Model("=<script>x</script>", layers=2, hidden=256))
    page.page.act("tab", "Save and share")
    report = content(page, "gpumodel-report.html")
    assert "<script" not in report + page.page.channel.html
    assert re.findall(r'(?:src|href)="(\w+):', report) == ["data"] * 3
    assert "times as fast" in report
    rows = csv.DictReader(io.StringIO(content(page, "gpumodel-results.csv")))
    assert [row["model"] for row in rows] == ["'=<script>x</script>", "llama-3-8b"]


def test_a_refused_file_changes_nothing():
    page = app(SAVED)
    before = page.scenario
    with pytest.raises(gm.InputError, match="Upgrade gpumodel"):
        page.state = page.state | {"version": 99}
    assert page.scenario == before


def test_the_command_passes_its_files_to_the_page(page, monkeypatch):
    served = []
    monkeypatch.setattr(launch, "app", lambda *_, code, **__: served.append(code) or 0)
    assert main(["app", "scenario.json", *(["--rig", "rig.json"] if page.rig else [])]) == 0
    assert eval(served[0].splitlines()[-1], {"app": app}).scenario == page.scenario


@pytest.mark.parametrize("arguments", [["missing.json"], ["--rig", str(SAVED)]])
def test_a_bad_file_is_refused_before_a_server_starts(arguments, capsys):
    assert main(["app", *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
