"""What a probe's reading does to a rig. tests/oracle/test_probe_runs.py takes real ones, on CPU processes."""

import importlib.util
import json

import pytest

import gpumodel as gm
from gpumodel.calibration.rigs.nccl_output import transports_in
from gpumodel.calibration.rigs.probe_reading import expected_rates
from gpumodel.calibration.rigs.rig import with_probe
from gpumodel.cli import main
from gpumodel.core.constants import Factors
from gpumodel.inputs.rig import Rig

CARD = "NVIDIA GeForce RTX 4090"
PROBE = {
    "kind": "probe",
    "device": "cuda",
    "torch": "2.13.0",
    "machines": [[CARD] * 4],
    "memory_gib": 23.5,
    "p2p": False,
    "bus_gb_s": 11.5,
    "node_bus_gb_s": None,
    "bus_bytes": 2**28,
    "number_format": "bf16",
    "matmul_side": 8192,
    "matmul_tflops": [165.0] * 4,
    "copy_gb_s": 900.0,
    "launch_us": 6.0,
}
JOB = {"model": "llama-3.2-1b", "strategy": "fsdp", "micro_batch": 2}


def probed(earlier=None, **changes):
    return with_probe(earlier or Rig(), {**PROBE, **changes})


def run_on_one_card(step_time_s):
    return f"model,gpus_per_node,micro_batch,measured_step_time_s\ngpt2,1,16,{step_time_s}\n"


def test_a_probe_sets_the_hardware_and_narrows_the_range():
    rig = probed()
    assert rig.settings == {"gpu": "RTX 4090", "gpus_per_node": 4, "nodes": 1, "p2p": False, "bus_gb_s": 11.5}
    assert rig.warnings == ()
    for size in (1, 4):
        before, after = (gm.estimate(**JOB, gpu="4090", gpus_per_node=size, rig=one) for one in (None, rig))
        widths = [one.tokens_per_s_per_gpu_high / one.tokens_per_s_per_gpu_low for one in (before, after)]
        assert widths[1] < widths[0]


def test_a_card_at_its_published_rates_is_the_default_machine():
    """A 4090 is rated at 165 TFLOP/s, and benchmarks find about that, and about 900 GB/s."""
    assert list(vars(probed().factors).values()) == pytest.approx([1] * len(vars(Factors())), abs=0.06)


def test_factors_follow_the_slowest_card():
    usual, slow = probed().factors, probed(matmul_tflops=[165, 132, 165, 165], copy_gb_s=810, launch_us=24).factors
    assert slow.kernel_speed / usual.kernel_speed == pytest.approx(0.8, abs=0.002)
    assert slow.memory_speed / usual.memory_speed == pytest.approx(0.9, abs=0.002)
    assert slow.host_overhead / usual.host_overhead == pytest.approx(2, abs=0.002)


def test_a_power_limit_is_not_counted_twice():
    capped = gm.rig(probed(matmul_tflops=[140] * 4), power_limit_w=280)
    assert capped.factors.kernel_speed * expected_rates(capped, PROBE).matmul_tflops == pytest.approx(140, rel=0.002)
    assert capped.factors.kernel_speed > probed(matmul_tflops=[140] * 4).factors.kernel_speed


@pytest.mark.parametrize(
    "changes",
    [
        {"matmul_tflops": [30] * 4},
        {"device": "cpu", "machines": [["CPU"] * 4], "memory_gib": None},
        {"machines": [["NVIDIA Unheard Of"] * 4]},
        {"machines": [[CARD] * 3 + ["NVIDIA GeForce RTX 3090"]]},
    ],
    ids=["busy", "cpu", "unlisted", "mixed"],
)
def test_rates_of_no_one_healthy_card_give_no_factors_but_keep_the_bus(changes):
    rig = probed(**changes)
    assert (rig.factors, rig.doubts, rig.settings["bus_gb_s"]) == (Factors(), Factors(), 11.5)
    assert "11.5" in repr(rig)


def test_an_unlisted_card_gets_its_factors_once_it_is_named():
    assert gm.rig(probed(machines=[["NVIDIA Unheard Of"] * 4]), gpu="4090").factors == probed().factors


def test_several_machines_keep_both_buses():
    rig = probed(machines=[[CARD] * 2] * 2, bus_gb_s=1.1, node_bus_gb_s=14.0)
    assert [rig.settings[name] for name in ("gpus_per_node", "nodes", "bus_gb_s")] == [2, 2, 1.1]
    assert rig.smaller_buses == ((1, 2, 14.0),)


ROME = {"cpus": ["2x AMD EPYC 7402 24-Core Processor"], "numa_nodes": 2, "sockets": 1, "backend": "nccl"}


def test_a_probe_records_the_host_and_names_the_card_that_trained_down(tmp_path):
    rig = probed(**ROME, links=["pcie4x16", "pcie4x16", "pcie4x8", "pcie4x16"], transports=["SHM"])
    rig.save(tmp_path / "rig.json")
    assert gm.rig(tmp_path / "rig.json") == rig
    cluster = gm.estimate(**JOB, rig=rig).scenario.cluster
    assert (cluster.cpu_family.name, cluster.numa_nodes, cluster.sockets, cluster.pcie) == ("EPYC Rome", 2, 1, (4, 8))
    assert "pcie4x8 for GPU 2" in repr(rig)


def test_an_unknown_cpu_is_shown_but_not_set():
    rig = probed(**ROME | {"cpus": ["Hygon C86 7185"]})
    assert ("cpu" in rig.settings, rig.settings["bus_gb_s"]) == (False, 11.5)
    assert "Hygon C86 7185" in rig.warnings[0]
    assert gm.rig(rig, cpu="Naples").warnings == ()


@pytest.mark.parametrize(
    ("transports", "settings"),
    [
        (["P2P"], {"p2p": True}),
        (["SHM"], {"p2p": False}),
        (["NET/Socket", "SHM"], {"p2p": False, "rdma": False}),
        (["NET/IB", "P2P"], {"p2p": True, "rdma": True}),
        ([], {}),
    ],
)
def test_the_path_is_that_of_nccls_log_and_not_of_peer_access(transports, settings):
    rig = probed(**ROME, p2p=True, transports=transports)
    assert {name: rig.settings[name] for name in ("p2p", "rdma") if name in rig.settings} == settings
    assert ("NCCL_P2P_LEVEL=SYS" in repr(rig)) == ("P2P" not in transports)


def test_the_lines_of_nccls_log():
    """The formats are those in libnccl 2.30.7."""
    lines = {
        "Channel 00/0 : 0[0] -> 1[1] via P2P/direct pointer/read": "P2P",
        "Channel 01 : 1[1] -> 0[0] via SHM/direct": "SHM",
        "Channel 00/0 : 3[3] -> 4[0] [receive] via NET/Socket/0": "NET/Socket",
        "Channel 00/0 : 3[3] -> 4[0] [send] via NET/IB/0(1)/GDRDMA": "NET/IB",
        "NET/Socket : Using [0]eth0:10.0.0.2<0>": None,
        "Connected all rings, use ring PXN 0 GDR 1": None,
    }
    for line, path in lines.items():
        assert transports_in(f"box:71:71 [0] NCCL INFO {line}\n") == {path} - {None}


def test_a_bus_faster_than_the_slot_is_not_limited_by_it():
    assert "intra_link" not in probed(links=["pcie4x8"] * 4, bus_gb_s=40.0).settings


def test_gloos_figure_is_no_bus():
    assert "bus_gb_s" not in probed(backend="gloo").settings
    assert probed(gm.rig(bus_gb_s=7), backend="gloo").settings["bus_gb_s"] == 7


@pytest.mark.parametrize("other", [{"cpu": "Xeon"}, {"host": "4090x8-cloud-direct"}])
def test_another_machine_gets_nothing_of_the_rigs_host(other):
    rig = probed(**ROME, links=["pcie4x8"] * 4, bus_gb_s=3.0)
    plain = gm.estimate(**JOB, gpu="4x4090", **other)
    assert gm.estimate(**JOB, rig=rig, **other).comm_s == pytest.approx(plain.comm_s)
    assert gm.estimate(**JOB, rig=rig, cpu="Rome").comm_s == gm.estimate(**JOB, rig=rig).comm_s


def test_wrong_sums_set_no_bus():
    assert "bus_gb_s" not in probed(bus_gb_s=None).settings


def test_a_probe_survives_its_file_and_more_readings(tmp_path):
    first, path = probed(copy_gb_s=700), tmp_path / "rig.json"
    first.save(path)
    assert gm.rig(path) == first
    expected_s = gm.estimate("gpt2", gpus_per_node=1, micro_batch=16, rig=first).step_time_s
    more = gm.rig(path, run_on_one_card(expected_s))
    assert (more.readings[0], more.settings["bus_gb_s"]) == (first.readings[0], 11.5)
    # A run that the probe foretold leaves its factors where they were, and narrows them
    assert more.factors.memory_speed == pytest.approx(first.factors.memory_speed, rel=0.03)
    assert more.doubts.memory_speed <= first.doubts.memory_speed
    assert more.without(1).factors == first.factors


def test_a_second_probe_replaces_the_first_and_keeps_the_runs():
    again = probed(gm.rig(probed(), run_on_one_card(0.2)), bus_gb_s=20.0)
    assert [reading["kind"] for reading in again.readings] == ["runs", "probe"]
    assert again.settings["bus_gb_s"] == 20


def test_a_cards_name_stays_text():
    assert "<b>GPU" not in probed(machines=[["<b>GPU</b>"]], bus_gb_s=None, matmul_tflops=[1])._repr_html_()


def test_without_pytorch_it_exits_2_with_one_line(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["probe", "--out", str(tmp_path / "rig.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "PyTorch" in line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["other.json", "missing/rig.json", "."])
def test_a_bad_path_is_refused_before_anything_is_timed(name, tmp_path, capsys):
    (tmp_path / "other.json").write_text('{"mine": 1}')
    assert main(["probe", "--device", "cpu", "--out", str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "PyTorch" not in line
    assert json.loads((tmp_path / "other.json").read_text()) == {"mine": 1}
