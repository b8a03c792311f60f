"""nvidia-smi and p2pBandwidthLatencyTest, printed here for a known machine, read back as that machine."""

import pytest

import gpumodel as gm
from tests.rig_inputs import nccl, topo


def smi(*names, watts=300, mib=24564):
    lines = ["| GPU  Name   Persistence-M | Bus-Id  Disp.A | Volatile Uncorr. ECC |"]
    for number, name in enumerate(names):
        lines.append(f"|   {number}  {name}   Off |   00000000:0{number}:00.0 Off |   N/A |")
        lines.append(f"| 30%   41C    P8     12W /  {watts}W |    4MiB /  {mib}MiB |   0%   Default |")
    return "\n".join([*lines, "|    0   N/A  N/A   2210   G   /usr/lib/xorg/Xorg    4MiB |", ""])


def p2p_test(works):
    lines = [f"Device: {n}, NVIDIA GeForce RTX 4090, pciBusID: {n}, pciDeviceID: 0, pciDomainID:0" for n in (0, 1)]
    lines += ["P2P Connectivity Matrix", " D\\D 0 1", f" 0 1 {works:d}", f" 1 {works:d} 1"]
    for state, rate in (("Disabled", 11), ("Enabled", 26 if works else 11)):
        lines += [f"Unidirectional P2P={state} Bandwidth Matrix (GB/s)", " D\\D 0 1"]
        lines += [f" 0 900.00 {rate}.50", f" 1 {rate}.00 900.00"]
    return "\n".join(lines)


RTX_4090 = "NVIDIA GeForce RTX 4090"


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (smi(RTX_4090, RTX_4090), {"gpu": "RTX 4090", "gpus_per_node": 2, "power_limit_w": 300}),
        (smi(RTX_4090, watts=450), {"gpu": "RTX 4090", "gpus_per_node": 1}),
        (smi("NVIDIA GeForce RTX 4060 Ti", mib=8188), {"gpu": "RTX 4060 Ti 8GB", "gpus_per_node": 1}),
        (
            smi(RTX_4090, "NVIDIA GeForce RTX 3090"),
            {"machines": "1 x RTX 4090 + 1 x RTX 3090", "gpu": "RTX 3090", "gpus_per_node": 2, "nodes": 1},
        ),
        (
            smi("NVIDIA GeForce ...") + f"GPU 0: {RTX_4090} (UUID: GPU-1)",
            {"gpu": "RTX 4090", "gpus_per_node": 1, "power_limit_w": 300},
        ),
        (p2p_test(False), {"gpu": "RTX 4090", "gpus_per_node": 2, "p2p": False}),
        (topo(2, lambda a, b: "OK").replace("0-15", ""), {"gpus_per_node": 2}),
        (topo(3, lambda a, b: "OK" if a + b == 1 else "TNS").replace("0-15", ""), {"gpus_per_node": 3, "p2p": False}),
    ],
    ids=range(8),
)
def test_the_settings_that_each_tool_shows(text, settings, tmp_path):
    rig = gm.rig(text)
    assert rig.settings == settings
    rig.save(tmp_path / "rig.json")
    assert gm.rig(tmp_path / "rig.json") == rig


@pytest.mark.parametrize(("works", "rate"), [(False, 11), (True, 26)])
def test_a_copy_rate_is_kept_but_is_no_bus_bandwidth(works, rate):
    rig = gm.rig(p2p_test(works))
    assert (rig.readings[0]["copy_gb_s"], rig.readings[0]["p2p"], "bus_gb_s" in rig.settings) == (rate, works, False)


def test_a_matrix_of_nvlink_says_nothing_of_p2p():
    lacking = "\n$ nvidia-smi topo -p2p n\n" + topo(2, lambda a, b: "NS").replace("0-15", "")
    assert "p2p" not in gm.rig(topo(2, lambda a, b: "PHB") + lacking).settings


def test_the_size_of_memory_settles_which_card_a_test_ran_on():
    name = "NVIDIA GeForce RTX 4060 Ti"
    settings = gm.rig(nccl(3, 2, gpu=name), smi(name, name, mib=8188)).settings
    assert (settings["gpu"], settings["bus_gb_s"]) == ("RTX 4060 Ti 8GB", 3)


@pytest.mark.parametrize(("mib", "given", "gib"), [(49140, {}, 48), (32760, {}, 32), (24564, {"memory_gib": 48}, 48)])
def test_a_rebuilt_card_keeps_its_memory(mib, given, gib, tmp_path):
    gm.rig(smi(RTX_4090, mib=mib), **given).save(tmp_path / "rig.json")
    for rig in (tmp_path / "rig.json", gm.rig(tmp_path / "rig.json", topo(1, None))):
        assert gm.estimate("gpt2", rig=rig).scenario.cluster.gpu.memory_gib == gib


def test_naming_a_rebuilt_card_keeps_its_memory_unless_that_is_stated():
    rig = gm.rig(smi(RTX_4090, mib=32760))
    assert any("32" in warning for warning in rig.warnings)
    for stated, gib in (({}, 32), ({"memory_gib": 24}, 24)):
        assert gm.estimate("gpt2", gpu="4090", rig=rig, **stated).scenario.cluster.gpu.memory_gib == gib


@pytest.mark.parametrize(
    ("gpus", "path", "cpu", "used"),
    [
        (2, "PHB", "EPYC 7402", True),
        (4, "PHB", "EPYC 7402", False),
        (2, "PHB", "Xeon Silver 4416+", False),
        (4, "PIX", "Xeon Silver 4416+", True),
    ],
)
def test_p2p_that_the_driver_allows_is_used_only_where_nccl_would(gpus, path, cpu, used):
    """NCCL's graph/paths.cc: below a PCIe switch, or between at most two GPUs on an AMD CPU."""
    allowed = topo(gpus, lambda a, b: "OK").replace("0-15", "")
    rig = gm.rig(allowed, topo(gpus, lambda a, b: path), gpu="4090", cpu=cpu)
    assert gm.estimate("gpt2", rig=rig).scenario.cluster.uses_p2p == used
    assert any("NCCL_P2P_LEVEL=SYS" in warning for warning in rig.warnings) == (not used)


@pytest.mark.parametrize(
    ("ranks", "via", "p2p"), [(4, "P2P/CUMEM", True), (4, "SHM/direct", False), (2, "P2P/IPC", None)]
)
def test_nccls_log_settles_p2p_if_it_is_of_the_whole_node(ranks, via, p2p):
    log = f"box0:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via {via}\n"
    assert gm.rig(log + nccl(9, ranks), gpus_per_node=4).settings.get("p2p") == p2p


def test_the_cpus_name_tells_numa_nodes_from_sockets():
    matrix = topo(4, lambda a, b: "SYS")
    assert [gm.rig(matrix, cpu=cpu).settings["sockets"] for cpu in ("2x EPYC 7402", "Threadripper Pro 3975WX")] == [
        2,
        1,
    ]
