"""The probe's own code, on gloo processes over loopback, and against a stand-in for a GPU's queue."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import gpumodel as gm
from gpumodel.calibration.rigs import probe
from gpumodel.cli import main

# Two machines of two ranks, with the variables that torchrun sets. Forking spares three imports of PyTorch
TWO_MACHINES = """
import os, sys, torch
from gpumodel.cli import main
machine, local = int(os.fork() == 0), int(os.fork() == 0)
os.environ.update(GROUP_RANK=str(machine), LOCAL_RANK=str(local), RANK=str(2 * machine + local))
sys.exit(main(["probe", "--device", "cpu", "--out", sys.argv[1] + os.environ["RANK"]]))
"""


def test_it_starts_its_own_processes_and_writes_a_rig(tmp_path, capsys):
    assert main(["probe", "--device", "cpu", "--out", str(tmp_path / "rig.json")]) == 0
    rig = gm.rig(tmp_path / "rig.json")
    (reading,) = rig.readings
    assert rig.settings == {"gpus_per_node": 2, "nodes": 1, "bus_gb_s": reading["bus_gb_s"]}
    assert len(reading["matmul_tflops"]) == 2
    assert repr(rig) in capsys.readouterr().out


def test_on_several_machines_only_the_first_rank_writes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env |= {"GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-c", TWO_MACHINES, tmp_path / "rank"]
    subprocess.run(command, env=os.environ | env, check=True, capture_output=True, timeout=300)
    assert [path.name for path in tmp_path.iterdir()] == ["rank0"]
    saved = json.loads((tmp_path / "rank0").read_text())
    assert (saved["settings"]["nodes"], saved["settings"]["gpus_per_node"]) == (2, 2)
    assert [(bus["nodes"], bus["gpus_per_node"]) for bus in saved["smaller_buses"]] == [(1, 2)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_cuda_it_exits_2_with_one_line(tmp_path, capsys):
    assert main(["probe", "--out", str(tmp_path / "rig.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "CUDA" in line


class Queue:
    """As on a GPU, launching takes no time and waiting takes all of it. The first kernel is slow."""

    def __init__(self, monkeypatch):
        self.now, self.queued, self.first = 0.0, 0.0, 30.0
        monkeypatch.setattr(probe.time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(torch.cuda, "synchronize", self.wait)
        monkeypatch.setattr(probe.Bench, "slowest", lambda _, seconds: seconds)
        self.bench = probe.Bench(torch.device("cuda", 0))

    def launch(self, seconds):
        self.queued, self.first = self.queued + seconds + self.first, 0.0

    def wait(self, _):
        self.now, self.queued = self.now + self.queued, 0.0


def test_the_clock_waits_for_the_queue_and_leaves_out_the_warm_up(monkeypatch):
    gpu = Queue(monkeypatch)
    gpu.queued = 100  # of earlier work
    assert gpu.bench.seconds(lambda: gpu.launch(0.007)) == pytest.approx(0.007)


@pytest.mark.parametrize(("wire_gb_s", "mib"), [(20, 256), (0.01, 4)])
@pytest.mark.parametrize("adds", [True, False])
def test_the_bus_is_that_of_a_ring(monkeypatch, wire_gb_s, mib, adds):
    """Each of 4 ranks sends 6 quarters of the message. A slow wire is not given the largest one."""
    gpu = Queue(monkeypatch)

    def all_reduce(values, group):
        gpu.launch(6 * values.nbytes / 4 / (wire_gb_s * 1e9))
        values.value *= 4 if adds else 1

    class Values(SimpleNamespace):
        def __ne__(self, other):
            return torch.tensor(self.value != other)

        def zero_(self):
            self.value = 0

    monkeypatch.setattr(torch, "ones", lambda count, device: Values(nbytes=4 * count, value=1))
    monkeypatch.setattr(probe, "dist", SimpleNamespace(all_reduce=all_reduce, get_world_size=lambda _: 4))
    assert gpu.bench.bus() == (wire_gb_s if adds else None, mib * 2**20)
