"""Time a machine with PyTorch alone: one process for each GPU, all working at once as they do in training."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import platform
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from gpumodel.calibration.rigs.nccl_output import transports_in
from gpumodel.errors import InputError
from gpumodel.inputs.rig import Reading
from gpumodel.readers.saved import rounded
from gpumodel.vectorized.arrays import GB, GIB

MIB = 2**20
ROUNDS = 5  # of each measurement; the median counts
LAUNCH_SIDE = 128  # a matmul this small takes the host longer to launch than the GPU to run
TIMEOUT = timedelta(seconds=90)  # for a collective
HANG_S = 20.0  # after so long without an answer, the user is told what to try
CPU_PROCESSES = 2
ROOT = Path("/")  # of /proc and /sys
_P2P_ADVICE = "A driver that claims P2P but lacks it makes NCCL hang: try NCCL_P2P_DISABLE=1."
_ADVICE = {  # by words in the error
    r"/dev/shm|shared memory|SIGBUS": "NCCL needs room in /dev/shm. In Docker, add --shm-size=1g or --ipc=host.",
    r"out of memory": "The GPUs must be idle: `nvidia-smi` lists what is running.",
    r"[Tt]ime(d )?out|SIGABRT": _P2P_ADVICE,
    r"[Ss]ocket|[Cc]onnect": "Name the network interface, as in NCCL_SOCKET_IFNAME=eth0, and check the firewall.",
    r"": "The GPUs must be idle. `nvidia-smi` shows whether the driver works.",
}


class Sizes(NamedTuple):
    round_s: float  # the least that a round lasts
    matmul_side: int
    copy_bytes: int  # several times the largest GPU cache
    bus_bytes: tuple[int, ...]  # each is tried until one outlasts a round, so a slow network is not given the largest


SIZES = {
    "cuda": Sizes(0.6, 8192, 512 * MIB, (4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)),
    "cpu": Sizes(0.01, 256, 8 * MIB, (4 * MIB,)),
}


def _say(text: str) -> None:
    """Once on each machine."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    """A hung collective raises nothing, and its timeout aborts the process. So a second thread gives the advice."""
    timer = threading.Timer(HANG_S, _say, [f"No answer for {HANG_S:.0f} s. {_P2P_ADVICE}"])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Bench:
    """One rank's measurements. All ranks make the same calls in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.sizes = device, SIZES[device.type]

    @_watched()
    def _timed(self, work: Callable[[], object], count: int) -> float:
        """Kernels are only queued, so the clock starts and stops on an idle device."""
        wait = torch.cuda.synchronize if self.device.type == "cuda" else torch.cpu.synchronize
        self.slowest(0.0)  # start together
        wait(self.device)
        start = time.perf_counter()
        for _ in range(count):
            work()
        wait(self.device)
        return time.perf_counter() - start

    @_watched()
    def slowest(self, seconds: float) -> float:
        value = torch.tensor([seconds], device=self.device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return float(value.item())

    def seconds(self, work: Callable[[], object]) -> float:
        """For one call. The first sets libraries up, and those that find the count bring the clocks up."""
        self._timed(work, 1)
        count = 1
        while self.slowest(self._timed(work, count)) < self.sizes.round_s:
            count *= 2
        return statistics.median(self._timed(work, count) for _ in range(ROUNDS)) / count

    def matmul_s(self, side: int, dtype: torch.dtype) -> float:
        """On random values, since zeros draw less power and so run faster."""
        a, b, product = (torch.randn(side, side, dtype=dtype, device=self.device) for _ in range(3))
        return self.seconds(lambda: torch.mm(a, b, out=product))

    def copy_gb_s(self) -> float:
        """What is read, plus what is written."""
        source, target = (torch.rand(self.sizes.copy_bytes // 4, device=self.device) for _ in range(2))
        return 2 * self.sizes.copy_bytes / self.seconds(lambda: target.copy_(source)) / GB

    def slot(self) -> tuple[str | None, str]:
        """The card's PCIe link, such as pcie4x16, and its address. Idle links train down, so it copies meanwhile."""
        if self.device.type != "cuda":
            return None, ""
        uuid = str(torch.cuda.get_device_properties(self.device).uuid).removeprefix("GPU-")
        query = "--query-gpu=pcie.link.gen.current,pcie.link.width.current,pci.bus_id"
        command = ["nvidia-smi", f"--id=GPU-{uuid}", query, "--format=csv,noheader"]
        values = torch.empty(16 * MIB // 4)
        self._timed(lambda: values.to(self.device), 20)
        try:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as smi:
                deadline = time.monotonic() + HANG_S
                while smi.poll() is None and time.monotonic() < deadline:
                    values.to(self.device)
                smi.kill()
                shown = re.match(r"([1-7]), (1|2|4|8|16|32), \w{4}(\S+)", smi.communicate()[0])
        except OSError:  # it is not installed
            return None, ""
        return (f"pcie{shown[1]}x{shown[2]}", shown[3].lower()) if shown else (None, "")

    def bus(self, group: Any = None) -> tuple[float | None, int]:
        """The bus bandwidth as nccl-tests defines it, or None if the sums are wrong, and the size that gave it."""
        ranks, wrong = dist.get_world_size(group), False

        def work() -> None:
            dist.all_reduce(values, group=group)

        for size in self.sizes.bus_bytes:
            values = torch.ones(size // 4, device=self.device)
            self._timed(work, 1)
            wrong = wrong or bool((values != ranks).any())
            values.zero_()  # so that repeated sums stay finite
            if self.slowest(self._timed(work, 1)) > self.sizes.round_s:
                break
        rate = 2 * (ranks - 1) / ranks * size / self.slowest(self.seconds(work)) / GB
        return None if self.slowest(float(wrong)) else rounded(rate), size


@_watched()
def _gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _card(device: torch.device) -> dict[str, Any]:
    """Its `format` is the best that it multiplies at full speed: fp16 from Volta on, and bf16 from Ampere on."""
    if device.type == "cpu":
        return {"name": "CPU", "memory_gib": None, "format": "fp32"}
    card = torch.cuda.get_device_properties(device)
    number_format = "bf16" if card.major >= 8 else "fp16" if card.major == 7 else "fp32"
    return {"name": card.name, "memory_gib": rounded(card.total_memory / GIB), "format": number_format}


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:  # only Linux has these files, and containers hide some
        return ""


def _host(address: str) -> dict[str, Any]:
    """This machine's CPU and NUMA nodes, and the socket of the card at a PCI address, as far as Linux shows them."""
    links = ROOT.glob("sys/devices/system/cpu/cpu[0-9]*/node[0-9]*")
    sockets = {link.name: id_ for link in links if (id_ := _text_of(link.parent / "topology/physical_package_id"))}
    info = _text_of(ROOT / "proc/cpuinfo")
    names = re.findall(r"(?m)^model name\s*: (.+)", info) or [platform.processor()]
    count = len(set(re.findall(r"(?m)^physical id\s*: (\d+)", info)))
    return {
        "cpu": names[0] and " ".join([f"{count}x"] * (count > 1) + names[0].split()),
        "numa_nodes": len(sockets) or None,
        "socket": sockets.get("node" + _text_of(ROOT / "sys/bus/pci/devices" / address / "numa_node")),
    }


def _measure(device: torch.device, nccl_log: Path) -> Reading:
    """The slowest card decides a step's time, so each figure is the slowest rank's."""
    bench, card = Bench(device), _card(device)
    link, address = bench.slot()
    cards = _gathered({**card, **_host(address), "link": link, "index": device.index, "node": os.getenv("GROUP_RANK")})
    nodes = dict.fromkeys(one["node"] for one in cards)
    machines = [[rank for rank, one in enumerate(cards) if one["node"] == node] for node in nodes]
    sockets = [{cards[rank]["socket"] for rank in ranks} for ranks in machines]
    beside = [one["index"] for one in cards if one["node"] == os.getenv("GROUP_RANK") and device.type == "cuda"]
    pairs = _gathered([torch.cuda.can_device_access_peer(*pair) for pair in itertools.permutations(beside, 2)])
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[card["format"]]

    _say("1/4 Timing matmuls...")
    side = bench.sizes.matmul_side
    tflops = _gathered(rounded(2 * side**3 / bench.matmul_s(side, dtype) / 1e12))
    _say("2/4 Timing memory...")
    copy_gb_s = min(_gathered(bench.copy_gb_s()))
    _say("3/4 Timing launches...")
    launch_s = bench.slowest(bench.matmul_s(LAUNCH_SIDE, dtype))
    bus_gb_s, bus_bytes, node_bus_gb_s = None, bench.sizes.bus_bytes[0], None
    if len(cards) > 1:
        _say("4/4 Timing an all-reduce across all GPUs...")
        bus_gb_s, bus_bytes = bench.bus()
    if len(machines) > 1 and min(map(len, machines)) > 1:
        _say("    And inside each machine...")
        node_bus_gb_s = bench.bus(dist.new_subgroups_by_enumeration(machines, timeout=TIMEOUT)[0])[0]
    host = {
        "transports": sorted(set().union(*_gathered(transports_in(_text_of(nccl_log))))),
        "cpus": [cards[ranks[0]]["cpu"] for ranks in machines if cards[ranks[0]]["cpu"]],
        "numa_nodes": cards[0]["numa_nodes"],
        "sockets": None if any(None in found for found in sockets) else max(map(len, sockets)),
        "links": [one["link"] for one in cards] if any(one["link"] for one in cards) else None,
    }
    return {
        "kind": "probe",
        "device": device.type,
        "torch": str(torch.__version__),
        "machines": [[cards[rank]["name"] for rank in ranks] for ranks in machines],
        "memory_gib": cards[0]["memory_gib"],
        "p2p": all(itertools.chain(*pairs)) if any(pairs) else None,
        "bus_gb_s": bus_gb_s,
        "node_bus_gb_s": node_bus_gb_s,
        "bus_bytes": bus_bytes,
        "number_format": cards[tflops.index(min(tflops))]["format"],
        "matmul_side": side,
        "matmul_tflops": tflops,
        "copy_gb_s": rounded(copy_gb_s),
        "launch_us": rounded(1e6 * launch_s),
        "backend": str(dist.get_backend()),
        **{name: value for name, value in host.items() if value},
    }


def _as_rank(device: torch.device, folder: str, **joining: Any) -> Reading | None:
    """Join the others and measure. Only the first rank reports."""
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            raise InputError("probe: this machine has more processes than GPUs. Give torchrun --nproc-per-node gpu.")
        torch.cuda.set_device(device)  # before any collective, since NCCL uses the current one
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
    nccl_log = Path(folder, f"nccl-{os.getpid()}.log")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(nccl_log))
    torch.set_num_threads(1)
    dist.init_process_group(backend, timeout=TIMEOUT, **joining)
    first, reading = dist.get_rank() == 0, _measure(device, nccl_log)
    dist.destroy_process_group()
    return reading if first else None


def _started(rank: int, devices: list[torch.device], folder: str) -> None:
    os.environ["LOCAL_RANK"] = str(rank)
    for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:  # a host's own name may not resolve
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    store = dist.FileStore(str(Path(folder, "store")), len(devices))
    if reading := _as_rank(devices[rank], folder, store=store, rank=rank, world_size=len(devices)):
        Path(folder, "reading.json").write_text(json.dumps(reading), encoding="utf-8")


def _training_gpus() -> list[torch.device]:
    """A card without tensor cores, beside cards that have them, is taken to drive the display."""
    cards = {device: _card(device) for device in (torch.device("cuda", n) for n in range(torch.cuda.device_count()))}
    newer = [device for device, card in cards.items() if card["format"] != "fp32"]
    if not newer or "CUDA_VISIBLE_DEVICES" in os.environ:
        return list(cards)
    for device in cards.keys() - newer:
        _say(f"GPU {device.index} ({cards[device]['name']}) is left out. To include it, set CUDA_VISIBLE_DEVICES.")
    return newer


def probe(kind: str) -> Reading | None:
    """Under torchrun, be one of its ranks. Otherwise start a process for each GPU."""
    if kind == "cuda" and not torch.cuda.is_available():
        raise InputError(f"probe: PyTorch {torch.__version__} finds no CUDA GPU. Run this where the GPUs are.")
    if not dist.is_available():
        raise InputError("probe: this build of PyTorch has no torch.distributed. Install one that has.")
    _say("The probe takes about a minute, and needs idle GPUs.")
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if dist.is_torchelastic_launched():
                return _as_rank(torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if kind == "cuda" else kind), folder)
            devices = _training_gpus() if kind == "cuda" else [torch.device(kind)] * CPU_PROCESSES
            torch.multiprocessing.spawn(_started, (devices, folder), len(devices))
            return json.loads(Path(folder, "reading.json").read_text(encoding="utf-8"))
    except (RuntimeError, ProcessException) as failure:
        raise InputError(failure_words(failure)) from None


def failure_words(failure: Exception) -> str:
    """The message may hold a child's traceback. PyTorch puts NCCL's own reason after a line 'Last error:'."""
    lines = str(failure).strip().splitlines() or [type(failure).__name__]
    of_nccl = [after for line, after in itertools.pairwise(lines) if line.endswith("Last error:") and after.strip()]
    reason = (of_nccl or [line for line in lines if line.partition(":")[0].endswith("Error")] or lines)[0][:200]
    advice = next(advice for words, advice in _ADVICE.items() if re.search(words, reason))
    return f"probe: a process failed ({reason}). {advice}"
