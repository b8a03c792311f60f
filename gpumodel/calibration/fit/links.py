"""The second layer: what links deliver, from collectives.csv; and later, the middle and spread of unknown hosts."""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np

from gpumodel.calibration.fit.solver import names_of, robust, solve
from gpumodel.calibration.measurements import Row, column, family_of, measured_rows, quantile, source_weights
from gpumodel.core.arrays import GB, Array, stack
from gpumodel.core.collectives import all_gather, all_reduce
from gpumodel.core.constants import Constants
from gpumodel.core.links import Fabric, link_of, pcie_speed
from gpumodel.inputs.cluster import Cluster, fabric

LARGE_BYTES = 32 * 2**20  # from here on, a PCIe host shows its bandwidth and not its latency
_CLUSTER = ("gpu", "gpus_per_node", "nodes", "intra_link", "p2p", "sockets", "inter_gbps_per_node", "rdma")


def _fabric(row: Row) -> Fabric:
    """A switch is taken to serve all the cards of its socket."""
    settings: dict[str, Array] = {name: row[name] for name in _CLUSTER if row[name]}
    behind_switch = max(1, int(row["gpus_per_node"]) // int(row["sockets"] or 1))
    return fabric(Cluster(**settings, gpus_per_uplink={"yes": behind_switch, "no": 1}.get(row["pcie_switch"])))


@functools.cache
def _firsthand() -> list[Row]:
    rows = [row for row in measured_rows("collectives") if not row["notes"].startswith(("SECONDHAND", "PROSE"))]
    return [row for row in rows if row["collective"] != "all_to_all"]


@functools.cache
def described_rows() -> tuple[list[Row], Fabric]:
    """Rows that say enough of their machine for the link model to predict them."""
    rows = [row for row in _firsthand() if row["nodes"] == "1" or row["inter_gbps_per_node"]]
    rows = [
        row
        for row in rows
        if row["pcie_switch"] or row["nodes"] != "1" or _fabric(row).nvlink_gpus >= int(row["gpus_per_node"])
    ]
    return rows, stack([_fabric(row) for row in rows])


def collective_ratios(constants: Constants) -> Array:
    """Predicted over measured times."""
    rows, fabrics = described_rows()
    link, payload = link_of(fabrics, fabrics.gpus_per_node * fabrics.nodes, 1, constants), column(rows, "bytes")
    reduces = np.array([row["collective"] == "all_reduce" for row in rows])
    seconds = np.where(reduces, all_reduce(payload, link).seconds, all_gather(payload, link).seconds)
    return seconds / (1e-6 * column(rows, "measured_time_us"))


def fit_collectives(constants: Constants, without: str | None) -> Constants:
    """Some hosts fit no link figure at all, so the loss is Cauchy's, under which a far miss has almost no pull."""
    weights = source_weights(described_rows()[0], without)

    def residuals(trial: Constants) -> Array:
        misses = np.log(collective_ratios(trial))
        return np.sign(misses) * 0.2 * np.sqrt(weights * np.log1p((misses / 0.2) ** 2))

    return solve(constants, names_of("collectives"), residuals).constants


class Host(NamedTuple):
    """One machine's bus bandwidth over PCIe, with one number of cards."""

    machine: str
    family: str
    fabric: Fabric
    bytes_per_s: float


@functools.cache
def benchmarked_hosts() -> list[Host]:
    """The largest all-reduce of each layout of each PCIe machine."""
    found = {}
    for row in sorted(_firsthand(), key=lambda row: float(row["bytes"])):
        links = _fabric(row)
        on_pcie = row["nodes"] == "1" and links.nvlink_gpus < links.gpus_per_node
        if on_pcie and row["collective"] == "all_reduce" and float(row["bytes"]) >= LARGE_BYTES:
            host = Host(row["source"], family_of(row["source"]), links, GB * float(row["measured_bus_gb_s"]))
            found[row["source"], row["gpus_per_node"], row["p2p"], row["sockets"]] = host
    return list(found.values())


def fit_hosts(constants: Constants, implied: list[Host], without: str | None) -> Constants:
    """The middle and the spread of hosts, benchmarked or implied by training runs, each machine counted once."""
    hosts = [host for host in (*benchmarked_hosts(), *implied) if host.family != without]
    layouts = Counter((host.machine, host.fabric.p2p) for host in hosts)
    weights = np.array([1 / layouts[host.machine, host.fabric.p2p] for host in hosts])
    measured, described = np.array([host.bytes_per_s for host in hosts]), stack([host.fabric for host in hosts])
    unknown = Fabric(**{**vars(described), "gpus_per_uplink": 0})

    def misses(trial: Constants, fabrics: Fabric = unknown) -> Array:
        return np.log(pcie_speed(fabrics, trial).middle / measured)

    middle = ("host_efficiency", "host_crowding", "p2p_host_efficiency")
    constants = solve(constants, middle, lambda trial: robust(misses(trial), weights / 10, scale=1)).constants
    staged, known = described.p2p == 0, described.gpus_per_uplink > 0
    direct = staged & (described.gpus_per_uplink == 1)
    return constants.replace(
        host_slow=np.exp(quantile(misses(constants)[staged], weights[staged], 0.9)),
        host_fast=np.exp(quantile(-misses(constants)[staged], weights[staged], 0.9)),
        described_host_slow=np.exp(
            quantile(np.abs(misses(constants, described))[known & ~direct], weights[known & ~direct], 0.8)
        ),
        slow_cpu_gb_s=quantile(measured[direct], weights[direct], 0.1) / GB,
    )
