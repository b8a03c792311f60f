"""Time a machine with PyTorch alone: one process for each GPU, all working at once as they do in training."""

from __future__ import annotations

import itertools
import json
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from gpumodel.calibration.rigs.readings import Reading
from gpumodel.core.arrays import GB, GIB
from gpumodel.errors import InputError
from gpumodel.readers.values import rounded

MIB = 2**20
ROUNDS = 5  # of each measurement; the median counts
LAUNCH_SIDE = 128  # a matmul this small takes the host longer to launch than the GPU to run
TIMEOUT = timedelta(minutes=3)  # for a collective, and for the other machines to join
CPU_PROCESSES = 2
Progress = Callable[[str], None]


class Sizes(NamedTuple):
    round_s: float  # the least that a round lasts
    matmul_side: int
    copy_bytes: int  # several times the largest GPU cache
    bus_bytes: tuple[int, ...]  # each is tried until one outlasts a round, so a slow network is not given the largest


SIZES = {
    "cuda": Sizes(0.6, 8192, 512 * MIB, (4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)),
    "cpu": Sizes(0.01, 256, 8 * MIB, (4 * MIB,)),
}


class Bench:
    """One rank's measurements. All ranks make the same calls in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.sizes = device, SIZES[device.type]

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


def _gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _card(device: torch.device) -> dict[str, Any]:
    """`formats` are those that it multiplies at full speed: fp16 from Volta on, and bf16 from Ampere on."""
    if device.type == "cpu":
        return {"name": "CPU", "memory_gib": None, "formats": 1}
    card = torch.cuda.get_device_properties(device)
    formats = 1 + (card.major >= 7) + (card.major >= 8)
    return {"name": card.name, "memory_gib": rounded(card.total_memory / GIB), "formats": formats}


def _has_p2p(device: torch.device, count: int) -> bool | None:
    """Whether NCCL may copy directly between all of this machine's `count` GPUs."""
    if device.type == "cpu" or count == 1:
        return None
    pairs = itertools.permutations(range(count), 2)
    return os.environ.get("NCCL_P2P_DISABLE", "0") == "0" and all(torch.cuda.can_device_access_peer(*p) for p in pairs)


def _measure(device: torch.device, progress: Progress) -> Reading:
    """The slowest card sets a step's pace, so each figure is the slowest rank's."""
    bench, machine = Bench(device), int(os.environ.get("GROUP_RANK", 0))
    cards = _gathered({**_card(device), "machine": machine})
    numbers = sorted({card["machine"] for card in cards})
    machines = [[rank for rank, card in enumerate(cards) if card["machine"] == number] for number in numbers]
    p2p = [found for found in _gathered(_has_p2p(device, len(machines[numbers.index(machine)]))) if found is not None]
    formats = [("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)]
    number_format, dtype = formats[min(card["formats"] for card in cards) - 1]

    progress("matmul")
    side = bench.sizes.matmul_side
    tflops = _gathered(rounded(2 * side**3 / bench.matmul_s(side, dtype) / 1e12))
    progress("copy")
    copy_gb_s = min(_gathered(bench.copy_gb_s()))
    progress("launch")
    launch_s = bench.slowest(bench.matmul_s(LAUNCH_SIDE, dtype))
    bus_gb_s, bus_bytes, node_bus_gb_s = None, bench.sizes.bus_bytes[0], None
    if len(cards) > 1:
        progress("bus")
        bus_gb_s, bus_bytes = bench.bus()
    if len(machines) > 1 and min(map(len, machines)) > 1:
        progress("node_bus")
        node_bus_gb_s = bench.bus(dist.new_subgroups_by_enumeration(machines, timeout=TIMEOUT)[0])[0]
    return {
        "kind": "probe",
        "device": device.type,
        "torch": str(torch.__version__),
        "machines": [[cards[rank]["name"] for rank in ranks] for ranks in machines],
        "memory_gib": cards[0]["memory_gib"],
        "p2p": all(p2p) if p2p else None,
        "bus_gb_s": bus_gb_s,
        "node_bus_gb_s": node_bus_gb_s,
        "bus_bytes": bus_bytes,
        "number_format": number_format,
        "matmul_side": side,
        "matmul_tflops": tflops,
        "copy_gb_s": rounded(copy_gb_s),
        "launch_us": rounded(1e6 * launch_s),
    }


def _as_rank(kind: str, local_rank: int, progress: Progress, **joining: Any) -> Reading | None:
    """Join the others and measure. Only the first rank reports."""
    device, backend = torch.device("cpu"), "gloo"
    if kind == "cuda":
        if local_rank >= torch.cuda.device_count():
            raise InputError("probe: this machine has more processes than GPUs. Give torchrun --nproc-per-node gpu.")
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)  # before any collective, since NCCL uses the current one
        backend = "nccl" if dist.is_nccl_available() else "gloo"  # Windows has no NCCL
    torch.set_num_threads(1)
    dist.init_process_group(backend, timeout=TIMEOUT, **joining)
    first = dist.get_rank() == 0
    reading = _measure(device, progress if first else lambda _: None)
    dist.destroy_process_group()
    return reading if first else None


def _started(rank: int, ranks: int, kind: str, folder: str, progress: Progress) -> None:
    for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:  # a host's own name may not resolve
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    store = dist.FileStore(str(Path(folder, "store")), ranks)
    if reading := _as_rank(kind, rank, progress, store=store, rank=rank, world_size=ranks):
        Path(folder, "reading.json").write_text(json.dumps(reading), encoding="utf-8")


def probe(kind: str, progress: Progress) -> Reading | None:
    """Under torchrun, be one of its ranks. Otherwise start a process for each GPU, to which `progress` is pickled."""
    if kind == "cuda" and not torch.cuda.is_available():
        raise InputError(f"probe: PyTorch {torch.__version__} finds no CUDA GPU. Run this where the GPUs are.")
    if not dist.is_available():
        raise InputError("probe: this build of PyTorch has no torch.distributed. Install one that has.")
    if os.environ.get("RANK", "0") == "0":
        progress("start")
    try:
        if dist.is_torchelastic_launched():
            return _as_rank(kind, int(os.environ["LOCAL_RANK"]), progress)
        ranks = torch.cuda.device_count() if kind == "cuda" else CPU_PROCESSES
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_started, (ranks, kind, folder, progress), ranks)
            return json.loads(Path(folder, "reading.json").read_text(encoding="utf-8"))
    except (RuntimeError, ProcessException) as failure:
        raise InputError(
            f"probe: a process failed ({_cause(failure)}). The GPUs must be idle; if NCCL hung, try NCCL_P2P_DISABLE=1."
        ) from None


def _cause(failure: Exception) -> str:
    """The line that names the error, of a message that may hold a child's traceback."""
    lines = str(failure).strip().splitlines() or [type(failure).__name__]
    named = [line for line in lines if line.partition(":")[0].endswith("Error")]
    return (named or lines)[0][:200]
