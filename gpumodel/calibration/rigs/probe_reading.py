"""What a probe's reading says of a rig: its host, its bus, and its rates over those that the model expects."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumodel.core.constants import Factors
from gpumodel.core.op import Op
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import cost, roof
from gpumodel.inputs.as_numbers.hardware import device_of
from gpumodel.inputs.cluster import (
    pcie_bytes_per_s,
)
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.rig import Reading, Rig
from gpumodel.vectorized.arrays import GB

USUAL_LAUNCH_US = 6.0  # a 128 x 128 matmul in a Python loop takes 3.2 to 10.4 us in kernels.csv
LAUNCH_SHARE = 0.5  # of the log of that ratio: in training, much of a launch is the code around it
# Kernel benchmarks miss the model by about 10% and training runs by 20%. Errors add in squares, so a probe leaves
# this share of a factor's range open
LEFT_OPEN = 0.85


class Rates(NamedTuple):
    matmul_tflops: float
    copy_gb_s: float
    launch_us: float


def measured_rates(probe: Reading) -> Rates:
    return Rates(min(probe["matmul_tflops"]), probe["copy_gb_s"], probe["launch_us"])


def expected_rates(rig: Rig, probe: Reading) -> Rates | None:
    """On the rig's card. None if it has no one card, or if the probe timed something else."""
    if probe["device"] != "cuda" or "gpu" not in rig.settings or "machines" in rig.settings:
        return None
    gpu, side = GPU.named(rig.settings["gpu"]), probe["matmul_side"]
    if gpu.tflops(probe["number_format"]) is None:
        return None
    constants = fitted().in_benchmark()
    rates = roof(device_of(gpu, probe["number_format"], rig.settings.get("power_limit_w")), Recipe(1, 1), constants)
    matmul = Op("", "linear", 2 * side**3, sides=(side, side, side))
    tflops = matmul.flops / cost(matmul, rates, constants)[0].seconds / 1e12
    return Rates(float(tflops), float(rates.bytes_per_s / GB), USUAL_LAUNCH_US)


def factors_of(measured: Rates, expected: Rates) -> Factors:
    matmul, copy, launch = (ours / usual for ours, usual in zip(measured, expected, strict=True))
    ratios = {"kernel_speed": matmul, "memory_speed": copy, "host_overhead": launch**LAUNCH_SHARE}
    return Factors(**{name: round(ratio, 3) for name, ratio in ratios.items()})


def probed(rig: Rig) -> tuple[Factors, Factors]:
    """The factors that the last probe gives, and the share of their ranges that it leaves open."""
    probes = [reading for reading in rig.readings if reading["kind"] == "probe"]
    expected = expected_rates(rig, probes[-1]) if probes else None
    if expected is None or (factors := factors_of(measured_rates(probes[-1]), expected)).odd():
        return Factors(), Factors()
    return factors, Factors(kernel_speed=LEFT_OPEN, memory_speed=LEFT_OPEN, host_overhead=LEFT_OPEN)


def link_gb_s(link: str) -> float:
    """One way, of a link such as pcie4x16."""
    return float(pcie_bytes_per_s(*map(int, re.findall(r"\d+", link))) / GB)


def stands_for_nccl(probe: Reading) -> bool:
    """gloo copies GPU tensors through the CPU, so its speed says nothing of NCCL's. CPU processes have only gloo."""
    return bool(probe["device"] == "cpu" or probe.get("backend") != "gloo")


def as_tools(probe: Reading) -> Iterator[Reading]:
    """A probe's reading, as those of the two tools that it stands in for: nvidia-smi and nccl-tests."""
    counts = [len(cards) for cards in probe["machines"]]
    cards = {name: probe[name] for name in ("machines", "memory_gib") if probe["device"] == "cuda" and probe[name]}
    host = {name: probe[name] for name in ("p2p", "cpus", "numa_nodes", "sockets") if probe.get(name) is not None}
    narrowest = min(filter(None, probe.get("links", ())), key=link_gb_s, default=None)
    if narrowest and (probe["node_bus_gb_s"] or probe["bus_gb_s"] or 0) <= link_gb_s(narrowest):  # else it is NVLink
        host["intra_link"] = narrowest
    yield {"kind": "cards", "gpus": max(counts), **cards, **host}

    test = {"kind": "nccl-tests", "collective": "all_reduce", "largest_bytes": probe["bus_bytes"], **cards}
    test |= {"reached_plateau": True, "wrong_values": False, "transports": probe.get("transports", [])}
    for name, ranks, nodes in (("bus_gb_s", sum(counts), len(counts)), ("node_bus_gb_s", max(counts), 1)):
        if probe[name] is not None and stands_for_nccl(probe):
            yield {**test, "bus_gb_s": probe[name], "ranks": ranks, "nodes": nodes}
