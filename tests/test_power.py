"""Wall power, lanes, slots and listed prices, against sums worked out in the comments."""

import pytest

from gpumodel import GPU, Cluster, InputError
from gpumodel.planning import power
from gpumodel.planning.prices import Costs, Prices, listed_price, listed_prices


def test_wall_draw_is_cards_and_host_over_the_supply_efficiency():
    assert power.wall_w(Cluster("4090", 4), host_w=200, psu_efficiency=0.8) == 2500  # (4 x 450 + 200) / 0.8
    assert power.wall_w(Cluster("3090", 4, power_limit_w=280), 0, 1) == 1120
    assert power.wall_w(Cluster("3090", 4, 5, power_limit_w=999), 0, 1) == 1400  # one node, at its rated power
    assert power.wall_w(Cluster("MI250X", 8), 0, 1) == 4 * 560  # two devices a card


def test_the_suggested_limit_fills_the_circuit():
    circuit = power.Circuit(15, 120)
    limit_w = power.power_limit_for(circuit, Cluster("3090", 4))
    assert power.wall_w(Cluster("3090", 4, power_limit_w=limit_w)) == pytest.approx(1440)  # 80% of 15 x 120


@pytest.mark.parametrize(("cards", "volts"), [(2, []), (4, [120]), (8, [120, 230])])
def test_overloaded_circuits_are_those_of_one_node(cards, volts):
    cluster = Cluster("4090", cards, nodes=3)
    advice = " ".join(need.advice for need in Costs(cluster, Prices().filled(cluster, 0), 1).needs)
    assert [circuit.volts for circuit in power.CIRCUITS if f"at {circuit.volts} V" in advice] == volts


def test_lanes_and_slots():
    assert power.lanes_needed(Cluster("4090", 8)) == 128
    assert power.lanes_needed(Cluster("4060 Ti", 4)) == 32  # an x8 card
    hosts = [Cluster("4090", 2, host="desktop"), Cluster("4090", 8), Cluster("4090", 8, host="switched")]
    assert [power.lacks_lanes(cluster) for cluster in hosts] == [False, True, False]
    cases = [Cluster("4090", 8), Cluster("4090", 8, host="risers"), Cluster("H100 SXM")]
    assert [power.slots_needed(cluster) for cluster in cases] == [24, 0, 0]


@pytest.mark.parametrize(
    ("host", "sockets", "lanes"),
    [
        ({}, 2, "more PCIe lanes than a desktop has to run at x16"),
        ({"cpu": "2x EPYC 7402"}, 2, None),
        ({"cpu": "2x EPYC 7402", "sockets": 1, "gpus_per_uplink": 1}, 2, "more PCIe lanes than its CPU has"),
        ({"cpu": "1x Xeon Silver 4416+"}, 1, "a board with PCIe switches"),
        ({"cpu": "Ryzen 9 7950X"}, 1, None),  # it is timed on the few lanes that it has
        ({"cpu": "Ryzen 9 7950X", "intra_link": "pcie4x16"}, 1, "more PCIe lanes than its CPU has"),
        ({"host": "cvgl-n2"}, 2, None),  # it exists
    ],
)
def test_the_advice_for_eight_cards_follows_the_host(host, sockets, lanes):
    cluster = Cluster("4090", 8, **host)
    assert power.wall_w(cluster, psu_efficiency=1) == 8 * 450 + 200 * sockets
    assert next((need.what for need in power.needs(cluster) if "PCIe" in need.what), None) == lanes


def test_a_card_without_a_rated_power_is_refused_by_field():
    with pytest.raises(InputError, match="tdp_w"):
        power.wall_w(Cluster(GPU("mine", fp32_tflops=10, memory_gib=8, memory_gb_s=300)))


def test_every_price_has_a_listed_card_a_date_and_a_source():
    for (name, setting), price in listed_prices().items():
        assert GPU.named(name).name == name
        assert setting in ("card_price_usd", "rent_usd_per_gpu_hour")
        assert price.usd > 0
        assert price.date
        assert price.source.startswith("https://")
    assert listed_price("NVIDIA GeForce RTX 4090") == listed_prices()["RTX 4090", "card_price_usd"]
    assert listed_price("T4") is None
