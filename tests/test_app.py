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
from gpumodel.reports.words import number
from gpumodel.views import launch, share
from gpumodel.views.app import app
from gpumodel.views.questions import QUESTIONS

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
    return page.files()[name][1]


@pytest.fixture(params=[None, SAVED], ids=["plain", "with a rig"])
def page(request, tmp_path, monkeypatch):
    made = app(request.param)
    monkeypatch.chdir(tmp_path)
    for name in made.files():
        Path(name).write_text(content(made, name), encoding="utf-8")
    return made


def test_each_question_has_an_answer_and_stays_chosen_until_a_control_moves():
    page = app()
    for text, question in reversed(QUESTIONS.items()):
        page.question.value = text
        assert page.answer.to_dict() == gm.estimate(**question.settings).to_dict()
        assert page.question.value == text
        assert ("times as fast" in page.compared.value) == (question.pinned is not None)
    page.controls["micro_batch"].value = 3
    assert page.question.value not in QUESTIONS


def test_a_question_switches_the_rig_off_and_keeps_it():
    page = app(SAVED)
    rig, page.question.value = page.rig, next(iter(QUESTIONS))
    assert page.rig is None
    page._rig_switch.value = True
    assert page.scenario.rig == rig


def test_the_pin_compares_whole_clusters():
    page = app()
    before = 8 * page.answer.tokens_per_s_per_gpu
    page.pin.click()
    page.set(gpus_per_node=4, checkpointing="none", micro_batch=8)
    assert f"{number(4 * page.answer.tokens_per_s_per_gpu / before)} times" in page.compared.value
    assert "GPUs per machine: 8; Micro-batch: 1; Checkpointing: full" in page.compared.value
    assert "cannot run" in page.compared.value
    page.pin.click()
    assert page.compared.value == ""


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
    other.open(content(page, "scenario.json").encode(), "scenario.json")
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
    page.pin.click()
    page.set(model=gm.Model("=<script>x</script>", layers=2, hidden=256))
    page.tabs.selected_index = page.tabs.titles.index("Save and share")
    report = content(page, "gpumodel-report.html")
    assert "<script" not in report + page.sharing.value + page.compared.value
    assert re.findall(r'(?:src|href)="(\w+):', report) == ["data"] * 3
    assert "times as fast" in report
    rows = csv.DictReader(io.StringIO(content(page, "gpumodel-results.csv")))
    assert [row["model"] for row in rows] == ["'=<script>x</script>", "llama-3-8b"]


def test_a_refused_file_changes_nothing():
    page = app(SAVED)
    before = page.scenario
    with pytest.raises(gm.InputError, match="Upgrade gpumodel"):
        page.open(SAVED.read_bytes().replace(b'"version": 1', b'"version": 2', 1), "new.json")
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
