"""`gpumodel rig`, `gpumodel diagnose`, and --rig on the other commands."""

import io
import json
import shlex

import pandas as pd
import pytest

from gpumodel.cli import main
from tests.rig_inputs import NCCL, TOPO

JOB = "--model tinyllama-1.1b --strategy fsdp"
HOST = "--gpu 4090 --gpus-per-node 4"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, *files, status=0):
        assert main([*line.split(), *map(str, files)]) == status
        return capsys.readouterr()[status == 2]

    return run


def test_json_lists_the_readings(run):
    test, host = json.loads(run("rig --json", NCCL, TOPO))["readings"]
    assert test.items() >= {"kind": "nccl-tests", "collective": "all_reduce", "ranks": 4, "bus_gb_s": 6}.items()
    assert host.items() >= {"kind": "topology", "gpus": 4, "worst_link": "SYS"}.items()


def test_text_draws_the_host_and_saves_nothing_unasked(run, tmp_path):
    marked = [line for line in run("rig", TOPO).splitlines() if "<== slowest" in line]
    assert ["switch -- GPU0 GPU1" in marked[0], "switch -- GPU2 GPU3" in marked[1], len(marked)] == [True, True, 2]
    assert not list(tmp_path.iterdir())


def test_standard_input_and_flags_fill_a_table(run, monkeypatch):
    table = b"micro_batch,measured_step_time_s\n2,1.2\n2,soon\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(table)))
    made = json.loads(run(f"rig - {JOB} {HOST} --out rig.json --json", status=1))
    assert [(check["row"], check["measured_step_time_s"]) for check in made["checks"]] == [(2, 1.2)]
    assert "Row 3" in made["warnings"][0]
    answer = json.loads(run(f"estimate {JOB} --micro-batch 2 --rig rig.json --json"))
    assert answer["step_time_s"] == pytest.approx(1.2, rel=0.05)


def test_a_card_of_your_own(run, tmp_path):
    (tmp_path / "gpus.csv").write_text("name,fp32_tflops,bf16_tflops,memory_gib,memory_gb_s\nZ9000,80,160,32,1000\n")
    (tmp_path / "test.txt").write_text(NCCL.read_text().replace("NVIDIA GeForce RTX 4090", "Z9000"))
    assert "Give the gpu" in run("rig test.txt")
    run("rig test.txt --gpu-table gpus.csv --out rig.json")
    assert "4 x Z9000" in run(f"estimate {JOB} --rig rig.json")


def test_an_input_is_not_overwritten(run, tmp_path):
    (tmp_path / "test.txt").write_bytes(NCCL.read_bytes())
    assert "Choose another name" in run("rig test.txt --out test.txt", status=2)
    assert (tmp_path / "test.txt").read_bytes() == NCCL.read_bytes()


def test_the_other_commands_take_the_rig(run, tmp_path):
    run("rig --out rig.json", NCCL)
    (tmp_path / "jobs.csv").write_text("micro_batch\n1\n4\n")
    with_rig, typed = f"{JOB} --rig rig.json", f"{JOB} {HOST} --bus-gb-s 6"
    for command in ("sweep --micro-batch 1 4", "predict jobs.csv"):
        found, expected = (pd.read_csv(io.StringIO(run(f"{command} {flags}"))) for flags in (with_rig, typed))
        assert list(found.tokens_per_s_per_gpu_low) == list(expected.tokens_per_s_per_gpu_low)
    narrow, wide = (json.loads(run(f"crossover --json {flags}")) for flags in (with_rig, f"{JOB} {HOST}"))
    assert narrow["high"] / narrow["low"] < wide["high"] / wide["low"] / 2


def test_diagnose(run):
    line = f"diagnose {JOB} {HOST} --grad-accum 1 --seq-len 2048 --bus-gb-s 20 --measured-step-time-s 3"
    found = json.loads(run(f"{line} --json"))
    assert (found["normal"], found["status"], found["causes"][0]["name"]) == (False, "slow", "bus_gb_s")
    assert "all_reduce_perf -b 8 -e 1G -f 2 -g 4" in run(line)
    assert "measured_step_time_s" in run(f"diagnose {JOB} {HOST}", status=2)


def test_replacing_a_rig_names_the_readings_that_go(run):
    run("rig --out rig.json", NCCL, TOPO)
    assert "all_reduce" not in run("rig rig.json --out rig.json").partition("Saved")[2]
    said = run("rig --out rig.json", TOPO).partition("Saved")[2]
    assert ("all_reduce" in said, "Topology" in said) == (True, False)


def test_a_reading_is_removed_by_its_number(run):
    assert "2. Topology" in run("rig --out rig.json", NCCL, TOPO)
    assert [one["kind"] for one in json.loads(run("rig rig.json --remove 2 --json"))["readings"]] == ["nccl-tests"]


def test_the_saved_path_is_printed_as_a_shell_reads_it(tmp_path, capsys):
    path = str(tmp_path / f"my rig; $(x) {'long ' * 30}.json")
    assert main(["rig", str(NCCL), "--out", path]) == 0
    assert shlex.split(capsys.readouterr().out.partition("Give other commands")[2]) == ["--rig", path]
