"""The first two layers of the fit: what cards reach on single kernels (kernels.csv), and what links deliver."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpumodel.calibration.fit.solver import names_of, robust, solve
from gpumodel.calibration.published import Row, column, family_of, measured_rows, quantile, source_weights
from gpumodel.core.collectives import all_gather, all_reduce
from gpumodel.core.constants import Constants
from gpumodel.core.links import Fabric, HostMemory, link_of, pcie_speed
from gpumodel.core.op import Op
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import Device, cost, roof
from gpumodel.inputs.as_numbers.hardware import device_of
from gpumodel.inputs.cluster import Cluster, fabric
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.hosts import MeasuredHost, cards_per_uplink, host_measurements, is_firsthand
from gpumodel.vectorized.arrays import GB, Array
from gpumodel.vectorized.tables import stack

# Rows that time something else than a training kernel on the GPU: the host too, another algorithm or an unstated cap
_OTHER_SUBJECTS = ("launch cost included", "eager;", "power-capped", "application", "launch-bound")
_LARGE = 8192  # stands in for a side, or a count of sequences, that a row does not give


def _tagged(rows: list[Row], tag: str) -> Array:
    return np.array([tag in row["notes"] for row in rows])


@functools.cache
def _rows(kind: str) -> tuple[list[Row], Device]:
    rows = [row for row in measured_rows("kernels") if row["kind"] == kind and row["dtype"] != "fp16-acc16"]
    rows = [row for row in rows if not any(tag in row["notes"] for tag in _OTHER_SUBJECTS)]
    return rows, stack([device_of(GPU.named(row["gpu"]), "fp32" if kind == "copy" else row["dtype"]) for row in rows])


def _matmuls(constants: Constants) -> Array:
    rows, cards = _rows("gemm")
    m, n, inner = (np.nan_to_num(column(rows, side), nan=_LARGE) for side in "mnk")
    moved = cards.linear.bits / 8 * (m * n + n * inner + m * inner) * ~_tagged(rows, "l2-resident")
    op = Op("", "linear", 2 * m * n * inner, moved, sides=(m, n, inner))
    rate = op.flops / cost(op, roof(cards, Recipe(1, 1), constants), constants)[0].seconds
    return (
        rate
        * np.where(_tagged(rows, "best-of-search"), constants.search_gain, 1)
        / (1e12 * column(rows, "measured_tflops"))
    )


def _attention(constants: Constants) -> Array:
    rows, cards = _rows("attention")
    keys = column(rows, "seq_len") / np.array([2 if row["causal"] == "yes" else 1 for row in rows])
    flops = 4 * _LARGE * column(rows, "seq_len") * keys * column(rows, "head_dim")
    job = Recipe(1, 1, custom_cuda=_tagged(rows, "FlashAttention-3"))
    passes = cost(Op("", "attention", flops, 0, 2.5 * flops, sides=(keys,)), roof(cards, job, constants), constants)
    forward, backward = (np.array([way in row["direction"] for row in rows]) for way in ("forward", "backward"))
    rate = flops * (forward + 2.5 * backward) / (forward * passes[0].seconds + backward * passes[1].seconds)
    return rate / (1e12 * column(rows, "measured_tflops"))


def _copies(constants: Constants) -> Array:
    rows, cards = _rows("copy")
    return roof(cards, Recipe(1, 1), constants).bytes_per_s / (GB * column(rows, "measured_gb_s"))


def kernel_ratios(constants: Constants) -> Array:
    """Predicted over measured rates."""
    constants = constants.in_benchmark()
    return np.hstack([np.atleast_2d(ratios(constants)) for ratios in (_matmuls, _attention, _copies)])


def fit_kernels(constants: Constants, without: str | None) -> Constants:
    weights = np.hstack([source_weights(_rows(kind)[0], without) for kind in ("gemm", "attention", "copy")])
    return solve(constants, names_of("kernels"), lambda trial: robust(np.log(kernel_ratios(trial)), weights)).constants


# Links, from collectives.csv and hosts.csv; and the spread of machines around that.

SMALL_BYTES = 2**16  # up to here, a collective shows latency alone
_LAYOUT = ("gpus_per_node", "intra_link", "p2p", "cpu", "sockets", "numa_nodes")


def _cluster(gpu: str, settings: dict[str, Any]) -> Cluster:
    """Of mixed cards the first stands for all, since a row gives the narrowest link of its ring."""
    return Cluster(gpu.partition("+")[0], **{name: value for name, value in settings.items() if value != ""})


def cluster_of(host: MeasuredHost) -> Cluster:
    """A measured machine as a user would describe it, without its measurement."""
    return _cluster(host.gpu, {name: getattr(host, name) for name in (*_LAYOUT, "gpus_per_uplink")})


def _fabric(row: Row) -> Fabric:
    settings = {name: row.get(name, "") for name in (*_LAYOUT, "nodes", "inter_gbps_per_node", "rdma")}
    return fabric(_cluster(row["gpu"], settings | {"gpus_per_uplink": cards_per_uplink(row)}))


def is_described(links: Fabric) -> bool:
    """Whether a measurement says what decides its speed: P2P, the CPU's family, or a switch that cards share."""
    return bool(links.p2p or links.host_memory != HostMemory.UNKNOWN or links.gpus_per_uplink > 1)


def _says_enough(row: Row) -> bool:
    if row["nodes"] != "1":
        return bool(row["inter_gbps_per_node"])
    links, only_latency = _fabric(row), float(row["bytes"]) <= SMALL_BYTES
    return bool(links.nvlink_gpus >= links.gpus_per_node or (row["p2p"] and (is_described(links) or only_latency)))


@functools.cache
def described_rows() -> tuple[list[Row], Fabric, Array]:
    """The firsthand rows that say enough of their machine for the link model to predict them, and their seconds."""
    rows = [row for table in ("collectives", "hosts") for row in measured_rows(table) if is_firsthand(row)]
    rows = [row for row in rows if row["collective"] != "all_to_all" and _says_enough(row)]
    links = stack([_fabric(row) for row in rows])
    # What is left with an unknown CPU is limited by a switch, a network or latency, and not by that CPU
    known: Array = np.where(links.host_memory == HostMemory.UNKNOWN, HostMemory.FAST, links.host_memory)
    return rows, dataclasses.replace(links, host_memory=known), np.array([_seconds(row) for row in rows])


def _seconds(row: Row) -> float:
    if row.get("measured_time_us"):
        return 1e-6 * float(row["measured_time_us"])
    ranks = int(row["gpus_per_node"])  # hosts.csv gives the bus bandwidth of one node's all-reduce
    return 2 * (ranks - 1) / ranks * float(row["bytes"]) / (GB * float(row["measured_bus_gb_s"]))


def collective_ratios(constants: Constants) -> Array:
    """Predicted over measured times."""
    rows, fabrics, measured_s = described_rows()
    link, payload = link_of(fabrics, fabrics.gpus_per_node * fabrics.nodes, 1, constants), column(rows, "bytes")
    reduces = np.array([row["collective"] == "all_reduce" for row in rows])
    return np.where(reduces, all_reduce(payload, link).seconds, all_gather(payload, link).seconds) / measured_s


def fit_collectives(constants: Constants, without: str | None) -> Constants:
    """Some hosts fit no link figure at all, so the loss is Cauchy's, under which a far miss has almost no pull."""
    rows, links, _ = described_rows()
    weights = source_weights(rows, without)
    through_host = (links.p2p == 0) & (links.nodes == 1) & (links.nvlink_gpus == 0)
    far = np.where(through_host, 0.5, 0.2)  # in logs. Like machines differ more where the CPU carries the data

    def residuals(trial: Constants) -> Array:
        misses = np.log(collective_ratios(trial))
        return np.sign(misses) * far * np.sqrt(weights * np.log1p((misses / far) ** 2))

    return solve(constants, names_of("collectives"), residuals).constants


class HostBus(NamedTuple):
    """One machine's bus bandwidth over PCIe, with one choice of its cards."""

    family: str
    fabric: Fabric
    bytes_per_s: float


@functools.cache
def benchmarked_hosts() -> list[HostBus]:
    return [
        HostBus(family_of(host.source), fabric(cluster_of(host)), GB * host.bus_gb_s) for host in host_measurements()
    ]


def _stacked(hosts: Sequence[HostBus]) -> tuple[Fabric, Array, Array]:
    """Their links, their bandwidths, and weights with which each lab counts once."""
    sizes = Counter(host.family for host in hosts)
    weights = np.array([1 / sizes[host.family] for host in hosts])
    return stack([host.fabric for host in hosts]), np.array([host.bytes_per_s for host in hosts]), weights


def fit_hosts(constants: Constants, implied: list[HostBus], without: str | None) -> Constants:
    """The middle and the spread of unknown machines, and the spread of described ones around the model.

    `implied` are the machines behind training runs, whose bandwidth is worked back from their speed.
    """
    benchmarked = [host for host in benchmarked_hosts() if host.family != without]
    links, measured, weights = _stacked(
        [host for host in (*benchmarked, *implied) if host.family != without and not host.fabric.p2p]
    )
    unknown = dataclasses.replace(links, gpus_per_uplink=0, host_memory=HostMemory.UNKNOWN)

    def misses(trial: Constants) -> Array:
        return np.log(pcie_speed(unknown, trial).middle / measured)

    middle = ("host_efficiency", "host_crowding")
    constants = solve(constants, middle, lambda trial: robust(misses(trial), weights / 10, scale=1)).constants
    described = [host for host in benchmarked if is_described(host.fabric)]
    with_p2p = [host for host in described if host.fabric.p2p]
    without_p2p = [host for host in described if not host.fabric.p2p]
    return constants.replace(
        host_slow=np.exp(quantile(misses(constants), weights, 0.9)),
        host_fast=np.exp(quantile(-misses(constants), weights, 0.9)),
        shm_spread=_spread(constants, [host for host in without_p2p if host.fabric.host_memory != HostMemory.ROME]),
        rome_spread=_spread(constants, [host for host in without_p2p if host.fabric.host_memory == HostMemory.ROME]),
        p2p_spread=_spread(constants, [host for host in with_p2p if host.fabric.sockets == 1]),
        socket_p2p_spread=_spread(constants, [host for host in with_p2p if host.fabric.sockets > 1]),
    )


def _spread(constants: Constants, hosts: Sequence[HostBus]) -> float:
    """The factor within which four of five machines lie."""
    links, measured, weights = _stacked(hosts)
    return float(np.exp(quantile(np.abs(np.log(pcie_speed(links, constants).middle / measured)), weights, 0.8)))
