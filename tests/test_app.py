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
from gpumodel.views.examples import EXAMPLES, TABS
from gpumodel.views.explorer import app
from gpumodel.views.page import File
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


def test_each_example_has_an_answer_on_every_tab():
    page = app()
    for text, example in EXAMPLES.items():
        page.page.act("example", text)
        assert page.answer.to_dict() == gm.estimate(**example.settings).to_dict()
        assert (page.pinned is None, page.tab) == (example.rival is None, example.tab)
        for tab in TABS:
            page.page.act("tab", tab)
            assert "bug report" not in page.page.channel.html


def test_an_examples_comparison_follows_the_job():
    page = app()
    page.page.act("example", "Two RTX 3090s, or one RTX 4090?")
    page.page.act("set", "model", "gpt2")
    assert page.pinned.to_dict() == gm.estimate(**page.settings | {"gpu": "4090", "gpus_per_node": 1}).to_dict()


def test_an_example_switches_the_rig_off_and_keeps_it():
    page = app(SAVED)
    rig = page.rig
    page.page.act("example", next(iter(EXAMPLES)))
    assert page.rig is None
    assert "switched off" in page.notice
    page.page.act("use_rig", "", True)
    assert page.scenario.rig == rig


def test_a_dropped_scenario_that_replaces_the_rig_and_the_pin_says_so_and_can_be_undone():
    page = app(rig=gm.rig(NCCL))
    page.page.act("add", "", [File("job.yml", JOB_CONFIG.encode())])
    page.page.act("pin")
    before = page.state, page.runs.held
    page.page.act("add", "", [File("scenario.json", SAVED.read_bytes())])
    assert all(loss in page.notice for loss in ("settings", "rig", "comparison", "files"))
    page.page.act("undo")
    assert (page.state, page.runs.held) == before


def test_the_whole_state_is_data_that_can_be_watched_and_set(page):
    seen, other = [], app()
    page.on_change(lambda: seen.append(page.state))
    page.set(bus_gb_s=15)
    page.page.act("pin")
    page.controls["nodes"].value = 2
    assert len(seen) == 3
    other.state = json.loads(json.dumps(seen[-1]))
    assert (other.state, other.page.channel.figures) == (page.state, page.page.channel.figures)


def test_the_pin_compares_whole_clusters():
    page = app()
    page.set(model="tinyllama-1.1b")
    page.page.act("pin")
    page.set(gpus_per_node=4, checkpointing="none", micro_batch=2)
    compared = share.comparison(page.answer, page.pinned)
    assert all(pinned in compared for pinned in ("8 x RTX 4090;", "Micro-batch: 1;", "Checkpointing: full"))
    for gpus, answer in ((4, page.answer), (8, page.pinned)):
        assert (
            f"{number(gpus * answer.tokens_per_s_per_gpu)} tokens/s in total, {duration(answer.step_time_s)}"
            in compared
        )
    assert compared in page.page.channel.html
    page.page.act("pin")
    assert page.pinned is None


def test_a_comparison_names_a_changed_figure_and_a_bus_that_follows_from_the_card():
    own = [gm.estimate("gpt2", gpu="4090", memory_gib=size) for size in (32, 48)]
    assert re.findall(r"memory_gib=(\d+)", share.comparison(*own)) == ["32", "48"]
    cards = [gm.estimate("gpt2", gpu=gpu) for gpu in ("8x4090", "8xH100 SXM")]
    assert share.comparison(*cards).count("GB/s") == 2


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
    report = content(page, "gpumodel-report.html")
    assert "<script" not in report + page.page.channel.html
    assert re.findall(r'src="(\w+):', report) == ["data"] * 3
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
