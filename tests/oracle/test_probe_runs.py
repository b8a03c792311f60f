"""The probe's own code, on gloo processes over loopback, and against a stand-in for a GPU's queue."""

import json
import os
import socket
import subprocess
import sys
import threading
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
    assert rig.settings.items() >= {"gpus_per_node": 2, "nodes": 1, "bus_gb_s": reading["bus_gb_s"]}.items()
    assert reading["backend"] == "gloo"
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


def test_a_hang_gets_its_advice_while_it_lasts(monkeypatch):
    said, advised = [], threading.Event()
    monkeypatch.setattr(probe, "HANG_S", 0.01)
    monkeypatch.setattr(probe, "_say", lambda text: (said.append(text), advised.set()))
    monkeypatch.setattr(probe.dist, "all_reduce", lambda *_: advised.wait(60))
    probe.Bench(torch.device("cpu")).slowest(0.0)
    assert "NCCL_P2P_DISABLE=1" in said[0]


def test_a_full_dev_shm_is_named_and_not_blamed_on_p2p():
    reason = (
        "Error while creating shared memory segment /dev/shm/nccl-a (size 9637888), error: No space left on device (28)"
    )
    lines = ["torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, unhandled system error"]
    words = probe.failure_words(
        RuntimeError("\n".join([*lines, "ncclSystemError: System call failed.", "Last error:", reason]))
    )
    assert reason in words
    assert ("--shm-size" in words, "P2P" in words) == (True, False)


def test_the_host_is_read_from_linuxs_files(monkeypatch, tmp_path):
    """Two sockets of two NUMA nodes each, with a card on the last node."""
    files = {"sys/bus/pci/devices/0000:c1:00.0/numa_node": "3\n", "proc/cpuinfo": ""}
    for cpu in range(4):
        files["proc/cpuinfo"] += f"model name\t: AMD EPYC 7402 24-Core Processor\nphysical id\t: {cpu // 2}\n\n"
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"] = f"{cpu // 2}\n"
        files[f"sys/devices/system/cpu/cpu{cpu}/node{cpu}"] = ""
    monkeypatch.setattr(probe, "ROOT", tmp_path)
    assert probe._host("0000:c1:00.0").items() >= {"numa_nodes": None, "socket": None}.items()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert probe._host("0000:c1:00.0") == {"cpu": "2x AMD EPYC 7402 24-Core Processor", "numa_nodes": 4, "socket": "1"}


def test_the_link_is_read_under_load(monkeypatch, tmp_path):
    """This nvidia-smi answers only once a copy is made while it runs."""
    gpu, started, copied = Queue(monkeypatch), tmp_path / "started", tmp_path / "copied"
    smi = tmp_path / "nvidia-smi"
    smi.write_text(f"#!/bin/sh\n: > {started}\nuntil [ -e {copied} ]; do :; done\necho '4, 8, 00000000:C1:00.0'\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="1"))
    monkeypatch.setattr(torch, "empty", lambda _: SimpleNamespace(to=lambda _: started.exists() and copied.touch()))
    assert gpu.bench.slot() == (None, "")  # it cannot be run
    smi.chmod(0o755)
    assert gpu.bench.slot() == ("pcie4x8", "0000:c1:00.0")


def test_an_old_display_card_is_left_out_unless_it_is_asked_for(monkeypatch):
    cards = [SimpleNamespace(name="card", major=major, total_memory=2**30) for major in (6, 8, 8)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [device.index for device in probe._training_gpus()] == [1, 2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert [probe._card(device)["format"] for device in probe._training_gpus()] == ["fp32", "bf16", "bf16"]
