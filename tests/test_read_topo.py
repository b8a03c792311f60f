"""`nvidia-smi topo -m` matrices, drawn here from a known machine, read back as that machine."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumodel.calibration.rigs.rig import machine_readings
from gpumodel.errors import InputError

SAMPLE = (Path(__file__).parent / "fixtures" / "topo_switched.txt").read_text()
P2P = "\tGPU0\tGPU1\n GPU0\tX\tCNS\n GPU1\tCNS\tX\n"


def read_topo(text):
    return [SimpleNamespace(**reading) for reading in machine_readings(text) if reading["kind"] == "topology"]


def matrix(gpus, link, near=lambda gpu: "0-15\tN/A"):
    lines = ["".join(f"\tGPU{gpu}" for gpu in range(gpus)) + "\tCPU Affinity\tNUMA Affinity"]
    for a in range(gpus):
        lines.append("\t".join([f"GPU{a}", *(" X " if a == b else link(a, b) for b in range(gpus)), near(a)]))
    return "\n".join(lines)


def test_a_switched_host():
    (topology,) = read_topo(SAMPLE)
    assert (topology.gpus, topology.numa_nodes, topology.worst_link) == (4, 2, "SYS")
    assert topology.nics == ["NIC0"]
    assert topology.switch_groups == topology.numa_groups == [[0, 1], [2, 3]]
    assert topology.settings == {"gpus_per_node": 4, "sockets": 2, "gpus_per_uplink": 2}
    assert topology.slowest_kind == "uplink"


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE.expandtabs(),
        SAMPLE.strip().replace("\n", "\r\n\r\n"),
        SAMPLE.replace("\tGPU0", "\t\x1b[4mGPU0").replace(" ID", " ID\x1b[0m"),
        SAMPLE.replace("\tGPU0", "\t[4mGPU0").replace(" ID", " ID[0m"),
        SAMPLE.replace("SYS", "SOC"),
        "$ nvidia-smi topo -m\n> " + SAMPLE.replace("\n", "\n> "),
        P2P + SAMPLE + P2P,
    ],
    ids=["spaces", "blank lines", "colour", "pasted colour", "old driver", "quoted", "p2p matrix"],
)
def test_the_layout_changes_nothing(text):
    assert read_topo(text) == read_topo(SAMPLE)


@pytest.mark.parametrize(
    ("gpus", "link", "worst", "intra_link", "slowest"),
    [
        (1, None, None, None, "none"),
        (2, lambda a, b: "PHB", "PHB", None, "host"),
        (2, lambda a, b: "NV4", "NV4", "nvlink-bridge", "nvlink"),
        (4, lambda a, b: "NV12" if a // 2 == b // 2 else "SYS", "SYS", "nvlink-bridge", "sockets"),
        (3, lambda a, b: "NV4" if a + b == 1 else "NODE", "NODE", None, "host"),
        (4, lambda a, b: "NV6", "NV6", "nvlink-mesh", "nvlink"),
        (8, lambda a, b: {1: "NV1", 2: "NV2", 4: "NV2"}.get(a ^ b, "SYS"), "SYS", "nvlink-mesh", "nvlink"),
        (4, lambda a, b: "NV12", "NV12", "nvswitch", "nvlink"),
        (16, lambda a, b: "NV6", "NV6", "nvswitch", "nvlink"),
    ],
)
def test_kinds_of_host(gpus, link, worst, intra_link, slowest):
    (topology,) = read_topo(matrix(gpus, link))
    assert (topology.worst_link, topology.settings.get("intra_link"), topology.slowest_kind) == (
        worst,
        intra_link,
        slowest,
    )


@pytest.mark.parametrize(
    ("near", "expected"),
    [(["0-7 N/A"] * 2, None), (["8-15 1"] * 2, 1), (["0 0-3"] * 2, 4), (["0-7", "8-15"], 2), (["", ""], None)],
)
def test_numa_nodes(near, expected):
    assert read_topo(matrix(2, lambda a, b: "SYS", near.__getitem__))[0].numa_nodes == expected


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3)), min_size=1, max_size=12))
def test_any_pcie_tree_reads_back(places):
    def link(a, b):
        return "PXB" if places[a] == places[b] else "NODE" if places[a][0] == places[b][0] else "SYS"

    (topology,) = read_topo(matrix(len(places), link, lambda gpu: f"0-7\t{places[gpu][0]}"))
    sockets, sharing = len({socket for socket, _ in places}), max(map(places.count, places))
    assert topology.settings == {"gpus_per_node": len(places), "sockets": sockets, "gpus_per_uplink": sharing}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAMPLE.partition("\n")[2], "no header"),
        (SAMPLE[: SAMPLE.index("\nGPU3")], "lacks row GPU3"),
        (SAMPLE.replace("GPU1\tPIX", "GPU1\tPXI"), "'PXI' in row GPU1, column 'GPU0'"),
        (SAMPLE.replace("GPU1\tPIX", "GPU1\tPHB"), "PIX from GPU0 to GPU1, but PHB back"),
        ("GPU0 " * 100_000 + "\nGPU0 X SYS", "more than 256"),
    ],
    ids=lambda value: value[:16],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        read_topo(text)
