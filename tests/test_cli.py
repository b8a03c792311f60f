"""`gpumodel estimate`, `explain`, `crossover`, `sweep`, `predict`, `gpus` and `model`."""

import csv
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import SETTINGS
from gpumodel.cli import main
from gpumodel.cli.options import EXAMPLES
from gpumodel.inputs.gpu import listed_gpus

FLAGS = "--model llama-3-8b --gpu 4090 --gpus-per-node 8 --strategy fsdp --checkpointing full"
JOB = {"model": "llama-3-8b", "gpu": "4090", "gpus_per_node": 8, "strategy": "fsdp", "checkpointing": "full"}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        assert main(shlex.split(line)) == status
        return capsys.readouterr()

    return command


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_estimate_prints_the_time_that_python_gives(run):
    assert f"{gm.estimate(**JOB).step_time_s:.3g} s" in " ".join(run(f"estimate {FLAGS}").out.split())


def test_estimate_as_one_flat_object(run):
    found = json.loads(run(f"estimate {FLAGS} --p2p --reshard no --json").out)
    assert found.items() >= gm.estimate(**JOB, p2p=True, reshard=False).to_dict().items()
    assert all(isinstance(value, float | str | bool) for value in found.values())


def test_explain_puts_the_numbers_in(run):
    text = run(f"explain {FLAGS}").out
    assert text == run(f"estimate {FLAGS} --explain").out
    assert "14.1 GB" in text  # 7/8 of 8.03B weights of two bytes


def test_the_verdict_names_the_limit_and_computed_gains(run):
    job = {"model": "gpt2", "gpu": "4090", "gpus_per_node": 4, "bus_gb_s": 0.1}
    gain = gm.estimate(**job, grad_accum=8).tokens_per_s_per_gpu / gm.estimate(**job).tokens_per_s_per_gpu
    text = run("estimate --model gpt2 --gpu 4090 --gpus-per-node 4 --bus-gb-s 0.1").out
    assert "Communication-bound" in text
    assert any(f"{gain:.1f}x" in line and "--grad-accum 8" in line for line in text.splitlines())


def test_crossover(run):
    found = json.loads(run(f"crossover {FLAGS} --over bus_gb_s --efficiency 0.7 --json").out)
    same = gm.crossover(**JOB, over="bus_gb_s", efficiency=0.7)
    assert (found["value"], found["low"], found["high"]) == (same.value, same.low, same.high)
    none = json.loads(run("crossover --model gpt2 --gpu 4090 --json").out)
    assert (none["value"], none["reason"]) == (None, "One GPU sends nothing.")


def test_sweep_takes_lists_and_ranges(run):
    table = rows(run(f"sweep {FLAGS} --micro-batch 1..3 --bus-gb-s 2.5,0.5 15").out)
    assert len(table) == 9
    single = gm.estimate(**JOB, micro_batch=3, bus_gb_s=15)
    assert float(table[-1]["step_time_s"]) == pytest.approx(single.step_time_s, rel=1e-5)


def test_predict_exits_1_if_a_row_is_bad(run):
    Path("runs.csv").write_text("note,model\n=1+1,gpt2\n")
    assert not rows(run("predict runs.csv --gpu 4090").out)[0]["note"].startswith("=")
    Path("runs.csv").write_text("model,gpu\ngpt2,4090\ngpt2,4091\n")
    printed = run("predict runs.csv", 1)
    assert [(bool(row["step_time_s"]), bool(row["error"])) for row in rows(printed.out)] == [
        (True, False),
        (False, True),
    ]
    assert "1 of 2 rows" in printed.err


def test_gpus(run):
    table = run("gpus").out
    assert all(gpu.name in table for gpu in listed_gpus())
    assert json.loads(run("gpus 4090 --json").out)[0]["bf16_tflops"] == 165.2


def test_a_listed_card_can_be_saved_renamed_and_used(run):
    Path("mine.csv").write_text(run("gpus 4090 --csv").out.replace("RTX 4090", "Mine"))
    found = json.loads(run("estimate --model gpt2 --gpu mine --gpu-table mine.csv --json").out)
    assert found["step_time_s"] == gm.estimate("gpt2", gpu="4090").step_time_s


def test_a_card_in_ones_own_table_replaces_the_listed_one_of_that_name(run):
    Path("mine.csv").write_text("name,fp32_tflops,memory_gib,memory_gb_s\nRTX 3060 12GB,10,96,900\n")
    assert json.loads(run("gpus 3060 --gpu-table mine.csv --json").out)[0]["memory_gib"] == 96


def test_model(run):
    Path("config.json").write_text('{"model_type": "gpt2"}')
    for name in ("gpt2", "config.json", "."):
        found = json.loads(run(f"model {name} --seq-len 512 --json").out)
        assert (found["params"], found["active_params"]) == (124_439_808, 124_439_808)
        assert (found["forward_flops"], found["kv_bytes_per_token"]) == (136_160_477_184, 36_864)
    assert "124,439,808" in run("model gpt2").out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("estimate --gpu 4090", "model: missing"),
        ("estimate --model gpt2 --gpu A100", "ambiguous"),
        (f"estimate {FLAGS} --micro-batch 0", "micro_batch: '0'"),
        (f"estimate {FLAGS} --bus-gb-s -3", "bus_gb_s: '-3'"),
        (f"estimate {FLAGS} --seq-len nan --json", "seq_len: 'nan'"),
        (f"estimate {FLAGS} --micro-bacth 2", "Did you mean --micro-batch"),
        (f"estimat {FLAGS}", "Did you mean estimate"),
        ("estimate --model gpt2 --gpu 4009", "Did you mean RTX 4090"),
        (f"estimate {FLAGS} --nodes", "--nodes"),
        (f"estimate {FLAGS} --rig none.json", "none.json: no such file"),
        (f"crossover {FLAGS} --over speed", "over: 'speed'"),
        (f"sweep {FLAGS} --micro-batch 5..1", "micro_batch"),
        (f"sweep {FLAGS} --seq-len 1,024", "seq_len: '024' looks like the end of a number"),
        (f"sweep {FLAGS} --tokens-per-gpu 512 16,000", "tokens_per_gpu: '000' looks like"),
        ("estimate --model gpt2 --gpu 4x4090 --gpus-per-node 2", "gpus_per_node"),
        ("sweep --model gpt2 --gpu 2x4090 4x4090 --gpus-per-node 2 4", "gpus_per_node"),
        (f"estimate {FLAGS} --budget-usd 9k", "gpumodel compare"),
        ("predict none.csv", "none.csv: no such file"),
        ("model none.json", "none.json: no such file"),
        ("model", "model: missing"),
        ("gpus 4091", "gpu: '4091'"),
        ("estimat", "estimat"),
    ],
)
def test_refused_input_exits_2_with_one_line(run, line, words):
    printed = run(line, 2)
    assert (printed.out, len(printed.err.splitlines())) == ("", 1)
    assert words in printed.err


@pytest.mark.parametrize("command", [name for name in EXAMPLES if name != "probe"])
def test_help_opens_with_an_example_and_is_short(run, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        run(f"{command} --help")
    lines = capsys.readouterr().out.splitlines()
    assert f"gpumodel {command}" in lines[0]
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 120


@pytest.mark.parametrize("command", ["estimate", "explain", "crossover", "sweep", "compare", "infer", "model", "spec"])
def test_the_example_runs(run, command):
    assert run(EXAMPLES[command].partition(">")[0]).out


def test_every_command_has_an_example_for_its_help(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--help")
    listed = re.findall(r"^    (\w+)  ", capsys.readouterr().out, re.MULTILINE)
    assert {"", *listed} == EXAMPLES.keys()


def test_the_long_help_explains_every_setting(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("estimate --help-all")
    text = "".join(capsys.readouterr().out.split())
    assert all("".join(declared.described().split()) in text for declared in SETTINGS.values())


@pytest.mark.parametrize("gpu", ["8x4090", "'8 × RTX 4090'", "4090x8", "1x8x4090", "8x4090 --gpus-per-node 8"])
def test_a_card_can_carry_its_count(run, gpu):
    assert run(f"estimate --model gpt2 --json --gpu {gpu}") == run(
        "estimate --model gpt2 --json --gpu 4090 --gpus-per-node 8"
    )


def test_counts_work_in_clusters_sweeps_and_tables(run):
    assert gm.Cluster("2x4x4090") == gm.Cluster("4090", 4, 2)
    assert gm.Cluster("7900 XTX").gpus == gm.Cluster("MI300X").gpus == 1
    times = [gm.estimate("gpt2", gpu="4090", gpus_per_node=count).step_time_s for count in (2, 4)]
    Path("runs.csv").write_text("model,gpu\ngpt2,\ngpt2,4x4090\n")
    for line in ("sweep --model gpt2 --gpu 2x4090 4x4090", "predict runs.csv --gpu 2x4090"):
        assert [float(row["step_time_s"]) for row in rows(run(line).out)] == pytest.approx(times)


def test_counts_work_in_tables_of_runs_and_of_inference(run):
    text = "model,gpu,micro_batch,measured_step_time_s\ngpt2,{},8,0.3\n"
    assert gm.rig(text.format("4x4090")).readings[0]["shared"]["gpus_per_node"] == 4
    Path("serve.csv").write_text("model,gpu\nllama-3-8b,4x4090\n")
    (row,) = rows(run("infer serve.csv --gpu 2x4090").out)
    assert float(row["device_gib"]) == pytest.approx(gm.infer("llama-3-8b", gpu="4090", gpus_per_node=4).device_gib)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a POSIX shell")
@pytest.mark.parametrize(
    "line",
    [
        "{} gpus > /dev/full",
        "{} gpus >&-",
        "{} rig - <&-",
        "ulimit -f 1; PYTHONUNBUFFERED=1 {} gpus --csv > part.csv",
    ],
)
def test_a_stream_that_fails_gives_one_line_and_a_failing_status(line, tmp_path):
    done = subprocess.run(
        line.format(f"{sys.executable} -B -m gpumodel"), shell=True, cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_control_characters_in_a_name_do_not_reach_the_terminal(run):
    assert "\x1b" not in run("estimate --model '\x1b[31mzq' --params 1B --gpu 4090").out
    assert gm.GPU("\x1b[31m", fp32_tflops=50, memory_gib=20, memory_gb_s=800).name.isprintable()


def test_the_program_returns_the_status():
    done = subprocess.run([sys.executable, "-m", "gpumodel", "estimate"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_ctrl_c_while_numpy_loads_ends_the_command_quietly():
    code = """if True:
        import runpy, sys
        class Interrupt:
            def find_spec(self, name, *_):
                if name == "numpy":
                    raise KeyboardInterrupt
        sys.meta_path.insert(0, Interrupt())
        runpy.run_module("gpumodel", run_name="__main__")
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize("flag", ["--ep", "--cp"])
def test_a_training_flag_given_to_infer_is_placed(flag, capsys):
    assert main(["infer", "--model", "gpt2", "--gpu", "4090", flag, "2"]) == 2
    assert "belongs to `gpumodel estimate`" in capsys.readouterr().err
