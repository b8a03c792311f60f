"""The catalogue of measured machines, as a table and as text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpumodel.errors import InputError
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.hosts import MeasuredHost, measured_hosts
from gpumodel.reports.words import lined_up, number, publisher, wrapped

if TYPE_CHECKING:
    import pandas as pd


def hosts_with(gpu: str | None) -> list[MeasuredHost]:
    """The machines that were measured with this card, or a variant of it. A count, as in 8x4090, must match too."""
    if gpu is None:
        return measured_hosts()
    asked = Cluster(gpu)
    found = [
        host
        for host in measured_hosts()
        if asked.gpu.name in host.gpu and asked.gpus_per_node in (1, host.gpus_per_node)
    ]
    if not found:
        raise InputError(f"gpu: no PCIe machine was measured with {gpu}. Leave it out to list all the machines.")
    return found


def host_records(gpu: str | None = None) -> list[dict[str, Any]]:
    return [{**host._asdict(), "driver": host.driver} for host in hosts_with(gpu)]


def hosts(gpu: str | None = None) -> pd.DataFrame:
    """The PCIe machines whose all-reduce bandwidth has been published, the slowest first. `host=` takes a `name`."""
    import pandas as pd

    return pd.DataFrame(host_records(gpu))


def hosts_text(gpu: str | None = None) -> str:
    rows = [("name", "GB/s", "cards", "driver", "machine", "source and board")]
    for host in hosts_with(gpu):
        cards = f"{host.gpus_per_node} mixed" if "+" in host.gpu else f"{host.gpus_per_node}x{host.gpu}"
        cards = cards.replace("RTX ", "").removesuffix(" Blackwell").replace(" PCIe", "")
        source = publisher(host.url).partition("/")[0] + (f", {host.board}" if host.board else "")
        rows.append((host.name, number(host.bus_gb_s), cards, host.driver, host.label, source))
    about = (
        "GB/s is the bus bandwidth of a large all-reduce, as its source published it. Give a name as --host to time a "
        "job on that machine. --json has each source's address."
    )
    return f"{lined_up(rows)}\n\n{wrapped(about)}"
