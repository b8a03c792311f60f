"""Wires, hosts, networks and collectives."""

import pytest

import gpumodel as gm
from gpumodel.core.collectives import all_gather, all_reduce, send
from gpumodel.core.links import Link, Speed
from gpumodel.inputs.cluster import fabric, link_name
from gpumodel.inputs.hosts import KINDS
from tests.scenarios import step_of

JOB = {"model": "tinyllama-1.1b", "gpu": "4090", "gpus_per_node": 8}


def speed(**settings):
    return step_of(**JOB | settings).communication.link.speed


def gb_s(**settings):
    return speed(**settings).middle / 1e9


def notes(**settings):
    return " ".join(gm.estimate(**JOB | settings).notes)


def kinds_of_notes(**settings):
    return {note.kind for note in gm.estimate(**JOB | settings).typed_notes}


@pytest.mark.parametrize(
    ("link", "expected"),
    [("pcie1x16", 4), ("pcie2x8", 4), ("pcie3x1", 0.985), ("pcie3x16", 15.75), ("pcie4x4", 7.88), ("pcie5x16", 63.0)],
)
def test_pcie_rates(link, expected):
    assert fabric(gm.Cluster("5090", intra_link=link)).pcie_bytes_per_s == pytest.approx(expected * 1e9, rel=1e-3)


@pytest.mark.parametrize("typed", ["pcie4x16", "PCIe 4.0 x16", "PCIe Gen4 x16", "gen4x16"])
def test_link_names(typed):
    assert link_name(typed) == "pcie4x16"


def test_a_card_and_its_slot_agree_on_the_lesser_of_each():
    assert gm.Cluster("4060 Ti", intra_link="pcie5x16").pcie == (4, 8)
    assert "runs a pcie5x16 slot at pcie4x16" in notes(intra_link="pcie5x16")


@pytest.mark.parametrize(
    ("gpu", "link"),
    [
        ("3090", "pcie"),
        ("H100 PCIe", "pcie"),
        ("H100 SXM", "nvswitch"),
        ("V100 SXM 16GB", "nvlink-mesh"),
        ("MI300X", "xgmi"),
    ],
)
def test_modules_get_their_fabric_and_cards_a_bridge_only_on_request(gpu, link):
    assert gm.Cluster(gpu, 8).link == link


@pytest.mark.parametrize(
    ("gpu", "link", "gpus", "wire"),
    [
        ("3090", "nvlink-bridge", 2, 56.25),
        ("V100 SXM 16GB", "nvlink-mesh", 8, 150),
        ("H100 SXM", "nvswitch", 8, 450),
        ("H100 SXM", "nvswitch", 2, 450),
        ("MI300X", "xgmi", 8, 448),
        ("MI300X", "xgmi", 2, 448 / 7),
    ],
)
def test_a_fabric_delivers_most_of_its_wire(gpu, link, gpus, wire):
    found = speed(gpu=gpu, intra_link=link, gpus_per_node=gpus)
    assert wire / 2 <= found.middle / 1e9 <= found.high / 1e9 <= wire


def test_a_bridge_joins_pairs_only():
    assert gb_s(gpu="3090", gpus_per_node=4, intra_link="nvlink-bridge") == gb_s(gpu="3090", gpus_per_node=4)


def test_named_hosts_rank_as_their_lanes_do():
    rates = {host: gb_s(gpu="A100 PCIe 80GB", p2p=host == "patched", host=host) for host in KINDS}
    assert rates["risers"] < 0.985 < rates["switched"] < rates["direct"] < rates["patched"] < 31.5 < rates["nvswitch"]
    assert rates["risers"] < rates["desktop"] < rates["direct"]
    assert gb_s(host="patched") == gb_s(host="direct", p2p=True)


def test_a_stated_setting_beats_the_named_host():
    assert gb_s(host="switched", gpus_per_uplink=1) == gb_s(host="direct")


def test_without_p2p_cards_share_their_uplink():
    assert gb_s(gpus_per_uplink=8) == pytest.approx(gb_s(gpus_per_uplink=4) / 2)
    assert gb_s(gpus_per_uplink=8) < 31.5 / 8
    assert gb_s(gpus_per_uplink=8, p2p=True) == gb_s(gpus_per_uplink=1, p2p=True)


def test_an_unknown_host_is_wide_and_one_measurement_narrows_it():
    unknown, measured = speed(), speed(bus_gb_s=5)
    assert unknown.high / unknown.low > 1.5 * measured.high / measured.low
    assert measured.middle == 5e9
    assert "unknown host" in notes()
    assert "bus_gb_s" in notes()


@pytest.mark.parametrize("gbps", [1, 10, 25, 100])
def test_a_network_stays_under_its_wire_and_rdma_beats_tcp(gbps):
    cluster = {"gpu": "H100 SXM", "nodes": 2, "inter_gbps_per_node": gbps}
    assert (
        gb_s(**cluster, rdma=False) <= gb_s(**cluster, rdma=True) <= speed(**cluster, rdma=True).high / 1e9 <= gbps / 8
    )
    assert gb_s(**cluster) == gb_s(**cluster, rdma=gbps >= 100)


def test_the_assumed_network_is_named():
    assert "10 Gbit/s per node over TCP" in notes(nodes=2)
    assert "1,600 Gbit/s per node over RDMA" in notes(nodes=2, gpu="H100 SXM")


def test_one_nodes_bus_bandwidth_does_not_hide_a_stated_network():
    assert gb_s(bus_gb_s=20, nodes=2, inter_gbps_per_node=10) <= 1.25


@pytest.mark.parametrize("settings", [{"nodes": 2}, {"intra_link": "pcie4x4"}])
def test_what_no_run_has_measured_is_called_extrapolated(settings):
    assert "extrapolated" in kinds_of_notes(**settings)
    assert "extrapolated" not in kinds_of_notes()


def test_a_ring_pays_latency_for_each_hop_and_bandwidth_for_each_byte():
    link = Link(ranks=4, nodes=1, speed=Speed(1e9, 1e9, 1e9), start_s=0.1, hop_s=0.01, network_hop_s=5)
    assert all_gather(4e9, link) == pytest.approx((0.1 + 3 * 0.01 + 3, 3e9))
    assert all_reduce(4e9, link) == pytest.approx((0.1 + 6 * 0.01 + 6, 6e9))
    assert all_reduce(4e9, link, calls=10) == pytest.approx((10 * (0.1 + 6 * 0.01) + 6, 6e9))
    assert send(4e9, link) == pytest.approx((0.1 + 0.01 + 4, 4e9))
    assert all_gather(4e9, link._replace(nodes=2)).seconds == pytest.approx(0.1 + 2 * 0.01 + 5 + 3)


@pytest.mark.parametrize(("cards", "lanes"), [(2, 8), (3, 4), (4, 4), (6, 1)])
def test_a_desktops_cards_divide_its_lanes(cards, lanes):
    assert gb_s(host="desktop", gpus_per_node=cards) == gb_s(
        cpu="Xeon", gpus_per_uplink=1, sockets=1, intra_link=f"pcie4x{lanes}", gpus_per_node=cards
    )


def test_a_bus_above_the_networks_wire_is_called_the_best_case():
    notes = gm.estimate(**JOB, nodes=2, inter_gbps_per_node=100, rdma=False, bus_gb_s=15).notes
    assert any("best case" in note for note in notes)
    assert not any("measured bus bandwidth training gets" in note for note in notes)
