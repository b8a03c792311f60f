"""CPUs as people name them, NCCL's choice of path, and the measured machines."""

import json
import re

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.cli import main
from gpumodel.inputs.hosts import cpu_families, host_measurements, read_cpu
from gpumodel.inputs.rig import Rig
from tests.scenarios import step_of

JOB = {"model": "llama-3-8b", "strategy": "fsdp", "checkpointing": "full", "loss": "fused"}


def speed(gpu="8x4090", **settings):
    return step_of(**JOB, gpu=gpu, **settings).communication.link.speed


def gb_s(gpu="8x4090", **settings):
    return speed(gpu, **settings).middle / 1e9


def answer(gpu="8x4090", **settings):
    return gm.estimate(**JOB | settings, gpu=gpu)


def said(gpu="8x4090", **settings):
    return " ".join(repr(answer(gpu, **settings)).split())


NAMES = {
    "EPYC Rome": ["EPYC 7402", "AMD EPYC 7K62 48-Core Processor", "epyc7302p", "7H12", "rome", "Zen 2"],
    "EPYC Milan": ["AMD EPYC™ 7763", "EPYC 7B13", "EPYC 7773X", "epyc 74F3", "Milan"],
    "EPYC Genoa": ["EPYC 9554", "EPYC 9374F", "AMD EPYC 9V84", "EPYC 9754", "Genoa"],
    "EPYC Turin": ["EPYC 9575F", "epyc turin"],
    "EPYC Naples": ["EPYC 7551P"],
    "Threadripper Pro 3000/5000": ["AMD Ryzen Threadripper PRO 3975WX 32-Cores", "TR5995WX", "5955WX"],
    "Threadripper Pro 7000/9000": ["Threadripper Pro 7975WX", "TR Pro 9995WX"],
    "Threadripper 3000": ["Threadripper 3970X", "3960X"],
    "Threadripper 7000/9000": ["AMD Ryzen Threadripper 7960X 24-Cores"],
    "Threadripper 1000/2000": ["Threadripper 2990WX", "Threadripper 1950X"],
    "Ryzen 3000/5000": ["Ryzen 9 3900X", "Ryzen 7 5800X3D", "5950X", "Ryzen 5 3600"],
    "Ryzen 1000/2000 or APU": ["AMD Ryzen 7 5700G with Radeon Graphics", "Ryzen 7 2700X"],
    "Ryzen 7000/9000": ["Ryzen 9 7950X", "AMD Ryzen 7 9800X3D 8-Core Processor", "EPYC 4564P", "7950X3D"],
    "Xeon Sapphire Rapids": ["Xeon Silver 4416+", "Intel(R) Xeon(R) Platinum 8480C", "Xeon 8462Y+"],
    "Xeon Emerald/Granite Rapids": ["INTEL(R) XEON(R) GOLD 6530", "Xeon 6767P", "Xeon Platinum 8568Y+"],
    "Xeon Ice Lake": ["Intel(R) Xeon(R) Gold 6330 CPU @ 2.00GHz", "Xeon Platinum 8358P", "Xeon Platinum 8352V"],
    "Xeon Skylake/Cascade Lake": ["Xeon Gold 6230", "Xeon Platinum 8259CL", "Xeon Silver 4210R"],
    "Xeon E5": ["Intel(R) Xeon(R) CPU E5-2680 v4 @ 2.40GHz", "E5-2697A v4"],
    "Xeon W 3400/3500": ["Xeon w9-3495X"],
    "Core X or Xeon W 2100/3200": ["i9-10980XE", "Core i9-9900X", "Xeon W-2295"],
    "Core 10th gen or older": ["i9-9900K", "Core i7-10700K"],
    "Core 12th gen or newer": ["13th Gen Intel(R) Core(TM) i9-13900K", "i7 14700KF", "Core Ultra 9 285K", "14900K"],
}


FROM_SHOPS_AND_FORUMS = {
    "EPYC Rome": ["Model name:  AMD EPYC 7542 32-Core Processor", "epyc 7742 64 cores 128 threads", "7742 ES"],
    "EPYC Genoa": ["AMD EPYC™ 9354 32C/64T 3.25GHz 256MB Cache 280W", "AMD EPYC 9374F 32 Core 3.85 GHz Socket SP5"],
    "Ryzen 7000/9000": ["AMD Ryzen 9 9950X 16-Core, 32-Thread Unlocked Desktop Processor", "R9 7950X", "AM5"],
    "Ryzen 1000/2000 or APU": ["Ryzen 5 5500", "Ryzen 7 5700"],  # APUs without their graphics, with PCIe 3.0
    "Xeon Sapphire Rapids": ["Gold 6430", "Platinum 8470Q"],
    "Xeon Skylake/Cascade Lake": ["Intel Xeon Processor (Skylake, IBRS)", "Xeon Platinum 8380H"],
    "Xeon E5": ["Intel(R) Xeon(R) CPU E5-2670 0 @ 2.60GHz"],
    "Core X or Xeon W 2100/3200": ["i7-5960X", "i7-6850K", "7980XE"],
    "Core 10th gen or older": ["i7-4790K", "9900K", "Xeon E3-1270 v6"],
    "Core 12th gen or newer": ["Intel Core i9-14900K 3.2 GHz 24-Core LGA 1700 Processor", "285K"],
}


@pytest.mark.parametrize(("family", "names"), [*NAMES.items(), *FROM_SHOPS_AND_FORUMS.items()])
def test_parts_are_read_as_people_type_them(family, names):
    assert {name: read_cpu(name).family.name for name in names} == dict.fromkeys(names, family)


@pytest.mark.parametrize("typed", ["5960X", "Ryzen 5 8500G", "Xeon 6369P", "EPYC 7402 / 9554"])
def test_a_part_that_only_resembles_a_family_is_not_taken_for_it(typed):
    with pytest.raises(gm.InputError, match="is not known"):
        read_cpu(typed)


@pytest.mark.parametrize("part", ["EPYC 7402P", "EPYC 9654P", "Xeon Gold 5412U", "Xeon W-3375", "E5-1650 v4", "7950X"])
def test_a_part_for_one_socket_never_gets_a_second(part):
    assert gm.Cluster("8x4090", cpu=part).spanned_sockets == 1
    assert gm.Cluster("8x4090", cpu=part, sockets=2).spanned_sockets == 1
    with pytest.raises(gm.InputError, match="at most 1"):
        gm.Cluster("4090", cpu=f"2x {part}")


def test_every_family_answers_to_its_own_name():
    assert [read_cpu(family.name).family for family in cpu_families()] == list(cpu_families())


@pytest.mark.parametrize(
    "typed", ["2x EPYC 7402", "2 × Rome", "2xEPYC7402", "dual Rome", "EPYC 7402 x2", "2 EPYC 7402", "7402 (2 sockets)"]
)
def test_a_count_gives_the_sockets_unless_they_are_stated(typed):
    assert gb_s("4x4090", cpu=typed) == gb_s("4x4090", cpu="Rome", sockets=2) < gb_s("4x4090", cpu=typed, sockets=1)


@pytest.mark.parametrize("typed", ["Pentium 4", "EPYC 740", "Apple M2", "x" * 5000, 7])
def test_an_unknown_cpu_gets_one_line_with_the_families(typed):
    with pytest.raises(gm.InputError, match=r"^cpu: .* EPYC Rome, .*Xeon Sapphire Rapids.*\.$"):
        gm.Cluster("4090", cpu=typed)


@pytest.mark.parametrize(
    ("gpu", "cpu", "link"),
    [
        ("8x5090", "2x EPYC 7402", (4, 16)),
        ("2x4090", "Ryzen 9 7950X", (4, 8)),
        ("4x4090", "i9-13900K", (4, 4)),
        ("4x4090", "Threadripper 3970X", (4, 8)),
        ("4x4090", "Xeon Gold 6230", (3, 16)),
    ],
)
def test_a_cpu_limits_the_pcie_generation_and_the_lanes(gpu, cpu, link):
    assert gm.Cluster(gpu, cpu=cpu).pcie == link


@pytest.mark.parametrize(
    ("gpu", "layout", "used"),
    [
        ("2xA6000", {"cpu": "EPYC 7402"}, True),
        ("2xA6000", {"cpu": "Xeon"}, False),
        ("4xA6000", {"cpu": "EPYC 7402"}, False),
        ("8xA6000", {"gpus_per_uplink": 1}, False),
        ("4xA6000", {"gpus_per_uplink": 4}, True),
        ("8xA6000", {"p2p": True}, True),
        ("2x4090", {"cpu": "EPYC 7402"}, False),
        ("4x4090", {"gpus_per_uplink": 4}, False),
    ],
)
def test_p2p_follows_nccls_defaults(gpu, layout, used):
    """graph/paths.cc in NCCL 2.27: below a PCIe switch, or between two GPUs on an AMD CPU."""
    assert bool(gm.Cluster(gpu, **layout).uses_p2p) is used


def test_a_dual_rome_server_is_as_slow_as_the_one_that_was_measured():
    """It measured 1.3 GB/s, and 40.3 GB per step then allow 2,048 tokens in 31 s."""
    assert answer(cpu="2x EPYC 7402", host="direct").tokens_per_s_per_gpu == pytest.approx(66, rel=0.15)


def test_direct_lanes_alone_promise_no_fast_cpu():
    found = speed(host="direct")
    assert found.low < 2.6e9 and found.middle < 8e9 and found.high > 12e9


def test_the_patch_gains_far_more_on_rome_than_on_a_xeon():
    """Measured: 5.6 to 24 times on Rome and Milan, and 1.2 to 1.4 times on a Xeon."""
    for gpu, cpu, least, most in [
        ("8x4090", "Rome", 5.6, 24),
        ("4x4090", "Milan", 5.6, 24),
        ("4x4090", "Xeon", 1.2, 1.45),
    ]:
        assert least < gb_s(gpu, cpu=cpu, p2p=True) / gb_s(gpu, cpu=cpu) < most


def test_a_card_at_x8_halves_p2p_and_changes_little_on_rome():
    rome = {"gpu": "4x4090", "cpu": "Rome"}
    assert gb_s(**rome, p2p=True, intra_link="pcie4x8") == pytest.approx(gb_s(**rome, p2p=True) / 2)
    assert gb_s(**rome, intra_link="pcie4x8") == gb_s(**rome)


def test_an_unmeasured_family_says_what_it_borrows_and_is_wider():
    own, borrowed = speed("4x4090", cpu="EPYC 7402"), speed("4x4090", cpu="Threadripper Pro 3975WX")
    assert borrowed.middle == own.middle and borrowed.high / borrowed.low > 1.3 * own.high / own.low
    assert "borrowed from EPYC Rome" in said("4x4090", model="tinyllama-1.1b", cpu="Threadripper Pro 3975WX")


def test_dual_rome_shows_both_outcomes_until_its_numa_nodes_are_given():
    slow, fast = answer(cpu="2x EPYC 7402").other_hosts
    assert (slow.bus_gb_s, fast.bus_gb_s) == pytest.approx((1.3, 14.5), rel=0.2)
    assert "NPS4" in said(cpu="2x EPYC 7402")
    assert answer(cpu="2x EPYC 7402", numa_nodes=8).other_hosts == []
    assert "nps4" in {note.topic for note in answer("4x4090", cpu="EPYC 7402", numa_nodes=4).typed_notes}


def test_an_unnamed_machine_gets_three_typical_ones_that_can_be_asked_for():
    hosts = answer().other_hosts
    assert len(hosts) == 3
    for host in hosts:
        assert answer(**host.settings).step_time_s == host.step.schedule.step_s
    assert hosts[0].label in repr(gm.crossover(**JOB, gpu="8x4090"))
    assert answer(grad_accum=4096, strategy="ddp", model="gpt2").other_hosts == answer(bus_gb_s=5).other_hosts == []


@pytest.mark.parametrize(
    ("gpu", "settings", "remedy"),
    [
        ("8x4090", {"host": "cvgl-n2"}, "P2P driver patch"),
        ("8xA6000", {"cpu": "Rome"}, "NCCL_P2P_LEVEL=SYS"),
        ("8x4090", {"host": "cvgl-n5-p2p"}, "every card at x16"),
        ("8x4090", {"host": "cvgl-n2", "model": "tinyllama-1.1b"}, "cards of one socket"),
        ("2x4090", {"cpu": "2x EPYC 7402", "model": "tinyllama-1.1b"}, "on one CPU socket"),
    ],
)
def test_advice_names_the_remedy_that_applies_and_it_gives_its_gain(gpu, settings, remedy):
    before = answer(gpu, **settings)
    (change,) = (one for one in before.changes if remedy in getattr(one.settings, "words", ""))
    after = gm.estimate(**JOB | settings | {"gpu": gpu[2:], "gpus_per_node": int(gpu[0])} | change.settings)
    cards = after.scenario.cluster.gpus / before.scenario.cluster.gpus
    assert cards * after.tokens_per_s_per_gpu / before.tokens_per_s_per_gpu == pytest.approx(change.gain)


@pytest.mark.parametrize("gpu", ["4x3060", "4xA6000"])
def test_the_patch_is_offered_only_for_cards_that_it_covers(gpu):
    assert "patch" not in said(gpu, model="gpt2", cpu="Rome")


def test_risers_say_what_was_assumed():
    assert "one PCIe 3.0 lane" in said(model="gpt2", host="risers")


def test_a_named_machine_gives_each_of_its_measurements():
    for host in host_measurements():
        layout = {name: getattr(host, name) for name in ("gpus_per_node", "sockets", "intra_link")}
        assert gb_s(host.gpu.partition("+")[0], host=host.name, **layout) == pytest.approx(host.bus_gb_s), host


def test_a_named_machine_brings_its_cards_and_follows_the_settings():
    assert gm.estimate(**JOB, host="cvgl-n2").step_time_s == answer(bus_gb_s=1.3).step_time_s
    assert gb_s(host="cvgl-n2", p2p=True) == gb_s(host="CVGL n2 p2p") == 20.6
    assert gb_s("4090", host="cvgl-n2", gpus_per_node=np.array([2, 3, 4, 8])).tolist() == [3.4, 3.9, 3.9, 1.3]
    assert gb_s(host="cvgl-n2-p2p", nodes=2, inter_gbps_per_node=10) < 1.25
    assert gb_s(host="cvgl-n2-p2p", intra_link="pcie4x4") < 7.88
    assert "was not measured with" in said(host="cvgl-n2-p2p", intra_link="pcie4x4")


@pytest.mark.parametrize(
    ("host", "gpu", "used"),
    [
        ("pro6000x8-switch", "8x4090", False),  # its stock driver gives GeForce cards no P2P
        ("a100pcie-x8", "8x4090", False),
        ("cvgl-n2-p2p", "8x4060 Ti", False),  # the patch does not cover it
        ("cvgl-n2-p2p", "8x3090", True),
        ("cvgl-n2", "2xA6000", True),  # a pair on an AMD CPU
        ("cvgl-n2", "8xA6000", False),
    ],
)
def test_other_cards_in_a_named_machine_have_their_own_p2p(host, gpu, used):
    cluster = gm.Cluster(gpu, host=host)
    assert bool(cluster.uses_p2p) is used
    assert bool(cluster.measured_bus_gb_s) is (used == cluster.measured_layouts[-1].p2p)


def test_a_named_machine_keeps_a_stated_count_of_cards():
    assert [gm.Cluster(host="cvgl-n2", **count).gpus for count in ({}, {"gpus_per_node": 1})] == [8, 1]
    assert gm.estimate("gpt2", host="cvgl-n2", gpus_per_node=1).comm_s == 0
    assert gm.Cluster(host="pro6000x8-aicr-a0007", gpus_per_node=8).spanned_sockets == 2


@pytest.mark.parametrize(
    "host",
    [
        {},
        {"intra_link": "pcie4x8"},
        {"cpu": "Rome"},
        {"cpu": "Genoa", "gpus_per_uplink": 4},
        {"cpu": "2x Xeon 6430", "p2p": True},
    ],
)
def test_each_limit_on_the_bus_can_be_worked_out_from_its_line(host):
    page = re.sub(r"\n {5}", " ", answer(**host).explain())
    lines = page.partition("each way\n")[2].partition("   bus bandwidth =")[0].splitlines()
    assert len(lines) >= 1 + ("cpu" not in host or "p2p" in host)
    for line in lines:
        formula, result = line.partition(": ")[2].replace(" x ", " * ").replace("^", "**").split(" = ")
        by_hand = eval(re.sub(r"[A-Za-z][\w/']*", "", formula))
        assert by_hand == pytest.approx(float(result.split()[0]), rel=0.01), line


def test_notes_do_not_contradict_what_was_timed():
    assert "x16 from the CPU" in " ".join(answer(host="direct", cpu="Genoa").notes)
    assert "x16 from the CPU" not in " ".join(answer(host="direct", cpu="Ryzen 9 7950X").notes)
    assert "with the P2P driver patch" not in " ".join(answer(host="patched", p2p=False).notes)
    assert "at most 1 of this CPU" in said(cpu="EPYC 7402P", sockets=2)
    assert "numa_nodes: no effect" in said(numa_nodes=8)
    rig = Rig({"gpu": "RTX 4090", "gpus_per_node": 8, "bus_gb_s": 1.5})
    assert "overrides" in said(rig=rig, p2p=True)
    assert "overrides" not in said(rig=rig, host="cvgl-n2-p2p")


def test_a_crossover_that_does_not_fit_offers_accumulation_where_it_helps():
    job = {"model": "tinyllama-1.1b", "host": "cvgl-n2", "strategy": "zero1"}
    steps = int(re.search(r"grad_accum=(\d+) or more", gm.crossover(**job).verdict)[1])
    bound = [gm.estimate(**job, grad_accum=n).bottleneck == "communication" for n in (steps - 1, steps)]
    assert bound == [True, False]
    for no_help in ("fsdp", "ddp"):  # FSDP sends in every micro-batch, and DDP's state does not fit
        assert "grad_accum" not in gm.crossover(**job | {"strategy": no_help}).verdict


def test_inference_over_pcie_says_which_host_it_took():
    assert "cvgl-n2" in " ".join(gm.infer("llama-3-70b", host="cvgl-n2", tp=8).notes)
    assert "borrowed" in " ".join(gm.infer("llama-3-8b", gpu="2x4090", cpu="7950X", tp=2).notes)
    assert "a middling host" in " ".join(gm.infer("llama-3-8b", gpu="2x4090", tp=2).notes)


def test_the_catalogue(capsys):
    table = gm.hosts().set_index("name")
    assert table.index.is_unique and table["url"].str.startswith("https://").all()
    assert table.loc["cvgl-n2", ["cpu", "p2p", "bus_gb_s"]].tolist() == ["2x EPYC 7402", False, 1.3]
    assert main(["hosts", "--gpu", "3090", "--json"]) == 0
    assert {host["gpu"][:8] for host in json.loads(capsys.readouterr().out)} == {"RTX 3090"}
    assert main(["hosts"]) == 0
    listing = capsys.readouterr().out
    assert "Supermicro 4124GS-TNR" in listing and "a post in NVIDIA/nccl" in listing
    with pytest.raises(gm.InputError, match="Did you mean cvgl-n"):
        gm.Cluster("4090", host="cvgl-n9")
