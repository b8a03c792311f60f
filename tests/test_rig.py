"""Making a rig, and what it does to the answers."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import gpumodel as gm
from gpumodel.calibration.rigs.factors import TAILS, t_quantile
from gpumodel.calibration.rigs.runs import MOST_RUNS
from gpumodel.core.constants import Factors
from gpumodel.inputs.rig import Rig
from gpumodel.paths import DATA
from tests.rig_inputs import JOB, NCCL, TOPO, nccl, runs, topo


def step(rig=None, **changes):
    return gm.estimate(rig=rig, **{**JOB, **changes})


def width(rig=None, **changes):
    answer = step(rig, **changes)
    return answer.tokens_per_s_per_gpu_high / answer.tokens_per_s_per_gpu_low


def bus(rig, **changes):
    """The bandwidth that a job gets, from bytes and seconds. Its large messages make latency small."""
    answer = step(rig, model="llama-3-8b", **changes)
    return answer.comm_bytes_per_gpu / answer.comm_s / 1e9


def said(rig, words):
    return any(words in warning for warning in rig.warnings)


def test_one_test_sets_the_hardware_and_collapses_the_range():
    rig = gm.rig(NCCL)
    assert rig.settings == {"gpu": "RTX 4090", "gpus_per_node": 4, "nodes": 1, "bus_gb_s": 6}
    assert step(rig).to_dict() == step(bus_gb_s=6).to_dict()
    assert np.log(width(rig)) < np.log(width()) / 2
    assert step(rig, bus_gb_s=3).comm_s == step(bus_gb_s=3).comm_s


@pytest.mark.parametrize("beyond", [{"gpus_per_node": 8}, {"nodes": 2}, {"gpu": "3090"}])
@pytest.mark.parametrize("timed", [False, True])
def test_the_range_widens_beyond_what_was_measured(beyond, timed):
    rig = gm.rig(runs({"measured_step_time_s": step().step_time_s}) if timed else NCCL)
    assert width(rig, **beyond) > 1.05 * width(rig)


@pytest.mark.parametrize("ratio", [0.7, 1.6])
@pytest.mark.parametrize("gpus", [1, 4])
def test_one_run_moves_the_prediction_to_it(gpus, ratio):
    seconds = ratio * step(gpus_per_node=gpus).step_time_s
    rig = gm.rig(runs({"gpus_per_node": gpus, "measured_step_time_s": seconds}))
    assert step(rig, gpus_per_node=gpus).step_time_s == pytest.approx(seconds, rel=0.05)
    assert width(rig, gpus_per_node=gpus) < width(gpus_per_node=gpus)


def test_what_a_run_cannot_determine_stays_uncertain():
    rig = gm.rig(runs({"gpus_per_node": 1, "measured_step_time_s": step(gpus_per_node=1).step_time_s * 1.2}))
    assert (rig.factors.link_speed, rig.doubts.link_speed) == (1, 1)
    assert "link_speed" in repr(rig).partition("Still uncertain")[2]


def test_a_known_machine_is_recovered_from_its_runs():
    truth = Rig(factors=Factors(kernel_speed=0.85, memory_speed=0.85, link_speed=0.5))
    jobs = [{"gpus_per_node": gpus, "micro_batch": batch} for gpus in (1, 4) for batch in (1, 4)]
    rig = gm.rig(runs(*({**job, "measured_step_time_s": step(truth, **job).step_time_s} for job in jobs)))
    unseen = {"gpus_per_node": 2, "strategy": "ddp", "grad_accum": 4}
    assert step(rig, **unseen).step_time_s == pytest.approx(step(truth, **unseen).step_time_s, rel=0.05)


def test_runs_that_no_factors_match_leave_the_range_wide():
    rig = gm.rig(NCCL, runs({"measured_step_time_s": 1000 * step(bus_gb_s=6).step_time_s}))
    assert said(rig, "gpumodel diagnose")
    assert rig.doubts == Factors()


def test_sources_come_in_any_form_and_order(tmp_path):
    table = runs({"measured_step_time_s": 1.25}).drop(columns=["gpu", "gpus_per_node"])
    expected = gm.rig(NCCL, TOPO, table)
    table.to_excel(tmp_path / "runs.xlsx", index=False)
    saved = "My runs\r\n\r\nModel;Strategy;Micro batch;Measured step time (s)\r\ntinyllama-1.1b;FSDP;2;1,25\r\n"
    forms = [*itertools.permutations([NCCL.read_text(), TOPO.read_bytes(), saved.encode("utf-16")])]
    forms += [(TOPO.read_text() + NCCL.read_text(), tmp_path / "runs.xlsx"), (table, gm.rig(TOPO, str(NCCL)))]
    forms += [(gm.rig(NCCL, table), TOPO), (expected, NCCL), ([NCCL, TOPO], table)]
    for sources in forms:
        rig = gm.rig(*sources)
        assert (rig.settings, rig.factors, len(rig.readings)) == (expected.settings, expected.factors, 3)


def test_adding_runs_refits_the_earlier_ones_too():
    first, second = runs({"gpus_per_node": 1, "measured_step_time_s": 0.7}), runs({"measured_step_time_s": 2.0})
    assert gm.rig(gm.rig(first), second).factors == gm.rig(pd.concat([first, second])).factors


def test_a_table_that_has_grown_counts_its_earlier_runs_once():
    table = runs({"measured_step_time_s": 2.0}, {"micro_batch": 4, "measured_step_time_s": 2.6})
    assert gm.rig(gm.rig(table[:1]), table).factors == gm.rig(table).factors


def test_settings_correct_a_guess_and_outlive_additions():
    rig = gm.rig(gm.rig(TOPO, sockets=1, gpu="3090", bus_gb_s=9), runs({"gpu": "3090", "measured_step_time_s": 1.5}))
    assert [rig.settings[name] for name in ("sockets", "gpu", "bus_gb_s")] == [1, "RTX 3090", 9]
    assert gm.rig(gm.rig(TOPO, bus_gb_s=9), NCCL).settings["bus_gb_s"] == 6


@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ([nccl(5, 8), nccl(8, 2), nccl(4, 8, collective="all_gather")], 5),
        ([nccl(8, 2), nccl(4, 8, collective="all_gather")], 4),
        ([nccl(5, 8), nccl(50, 8, wrong=7)], 5),
        ([nccl(50, 8, wrong=7)], None),
        ([nccl(0.5, 8, largest=16)], None),
        ([nccl(5, 8), nccl(20, 8)], 20),
        ([nccl(5, 8), nccl(300, 4, gpu="NVIDIA H100 80GB HBM3")], 5),
    ],
)
def test_the_best_evidence_sets_the_bus(tests, expected):
    rig = gm.rig(*tests)
    assert rig.settings.get("bus_gb_s") == expected
    assert len(rig.readings) == len(tests)


def test_each_size_of_cluster_gets_its_own_test():
    rig = gm.rig(nccl(8, 2), nccl(2.5, 8), nccl(1, 16, nodes=2))
    found = [bus(rig, gpus_per_node=gpus, nodes=nodes) for gpus, nodes in ((2, 1), (8, 1), (8, 2))]
    assert found == pytest.approx([8, 2.5, 1], rel=0.03)
    grid = gm.sweep(rig=rig, **{**JOB, "gpus_per_node": [2, 8], "nodes": [1, 2]})
    single = [step(rig, gpus_per_node=row.gpus_per_node, nodes=row.nodes).step_time_s for row in grid.itertuples()]
    assert list(grid.step_time_s) == pytest.approx(single, rel=0.01)


@pytest.mark.parametrize("nodes", [1, None])
def test_a_one_node_figure_does_not_hide_the_network(nodes):
    assert bus(gm.rig(nccl(20, 4, nodes)), nodes=2) <= 10 / 8  # the default network's wire


def test_a_slow_network_does_not_slow_one_node():
    rig = gm.rig(nccl(0.5, 8, nodes=2))
    assert step(rig, nodes=1).comm_s == step().comm_s


def test_unknown_nodes_follow_the_matrix_or_are_announced():
    assert gm.rig(nccl(9, 8, None), TOPO).bus_nodes == 2
    assert said(gm.rig(nccl(9, 16, None)), "2 is assumed")


def test_a_test_on_a_bridged_pair_does_not_speak_for_the_whole_node():
    pairs = topo(8, lambda a, b: "NV4" if a // 2 == b // 2 else "PHB")
    rig = gm.rig(pairs, nccl(45, 2, gpu="NVIDIA GeForce RTX 3090"))
    assert bus(rig, gpu="3090", gpus_per_node=2) == pytest.approx(45, rel=0.03)
    assert bus(rig, gpu="3090", gpus_per_node=8) < 31.5  # the wire of PCIe 4.0 x16
    assert said(rig, "2 of a node's 8 GPUs")
    assert bus(rig, gpu="4090", gpus_per_node=2) < 31.5  # a card without NVLink


def test_a_bus_is_not_lent_to_other_links():
    rig = gm.rig(nccl(20, 4), intra_link="pcie4x16")
    assert step(rig, intra_link="pcie3x1").comm_s == step(intra_link="pcie3x1").comm_s


def test_only_settings_on_which_the_runs_agree_become_the_rigs():
    one, time = {"gpus_per_node": 1}, {"measured_step_time_s": 1.0}
    rig = gm.rig(runs(one | time, {"intra_link": "PCIe 4.0 x8", "power_limit_w": 300} | time))
    assert rig.settings == {"gpu": "RTX 4090", "gpus_per_node": 4, "intra_link": "pcie4x8"}


def test_a_slice_of_the_published_runs_is_a_table_of_runs():
    published = pd.read_csv(DATA / "measurements" / "training.csv").query("source == 'minitrain'")
    rig = gm.rig(published.to_csv(index=False))
    assert rig.readings[0]["count"] == published.measured_tokens_per_s_per_gpu.count() < len(published)
    assert rig.readings[0]["refused"] == 0
    ratios = gm.predict(published, rig=rig).tokens_per_s_per_gpu / published.measured_tokens_per_s_per_gpu
    assert np.log(ratios).abs().median() < 0.1


def test_the_three_measures_mean_the_same_step():
    job = {"grad_accum": 3, "tp": 2}  # 2 x 3 samples of 2,048 tokens on each pair of GPUs
    measures = {"step_time_s": 4, "samples_per_s_per_gpu": 0.75, "tokens_per_s_per_gpu": 1536}
    for name, value in measures.items():
        assert gm.rig(runs({**job, f"measured_{name}": value})).readings[0]["runs"][0]["measured_step_time_s"] == 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"measured_step_time_s": -1}, "measured_step_time_s: -1"),
        ({"measured_step_time_s": 1, "gpu": "4091"}, "gpu: '4091'"),
        ({"measured_step_time_s": 1, "measured_tokens_per_s_per_gpu": 100}, "The measurements disagree"),
        ({"measured_tokens_per_s_per_gpu": 1e6}, "a step .* is faster than the card's rated arithmetic"),
    ],
)
def test_a_bad_run_is_named_and_spoils_no_other(row, message):
    with pytest.raises(gm.InputError, match=f"Row 1: {message}"):
        gm.rig(runs(row))
    good = {"measured_step_time_s": 1.2}
    rig = gm.rig(runs(good, row))
    assert rig.factors == gm.rig(runs(good)).factors
    assert said(rig, "Left out: Row 2")


def test_many_runs_make_a_small_rig_that_keeps_the_rare_size():
    rows = [{"gpus_per_node": 1, "seq_len": 1000 + index, "measured_step_time_s": 0.4} for index in range(600)]
    table = gm.rig(runs(*rows, {"measured_step_time_s": 1.2})).readings[0]
    assert (table["count"], len(table["runs"]), table["runs"][-1]["gpus_per_node"]) == (601, MOST_RUNS, 4)


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        ((), {}, "nothing to read"),
        (("hello\nworld",), {}, "not nccl-tests output"),
        (("",), {}, "not nccl-tests output"),
        (("missing.txt",), {}, "no such file"),
        ((42,), {}, "cannot read 42"),
        ((io.StringIO(),), {}, "cannot read"),
        ((runs({}),), {}, "no row has a measurement"),
        ((NCCL.read_text() + "model,measured_step_time_s\ngpt2,1\n",), {}, "table on its own"),
        ((NCCL,), {"gpu_per_node": 4}, "Did you mean gpus_per_node"),
        ((NCCL,), {"nodes": [1, 2]}, "single value"),
        ((NCCL,), {"intra_link": "nvswitch"}, "no NVLink"),
    ],
)
def test_refusals(sources, settings, message):
    with pytest.raises(gm.InputError, match=message):
        gm.rig(*sources, **settings)


def test_a_pcie_rig_says_nothing_of_an_nvswitch_node():
    rig = Rig({"gpu": "4090", "bus_gb_s": 2.0}, Factors(link_speed=0.1), measured_gpu="RTX 4090")
    job = {"model": "8B", "gpu": "H100 SXM", "gpus_per_node": 8, "strategy": "fsdp"}
    assert gm.estimate(**job, rig=rig).comm_s == gm.estimate(**job).comm_s


def test_runs_that_differ_only_in_an_unread_column_are_refused():
    table = "model,gpu,GPUs,measured_step_time_s\ngpt2,4090,1,0.05\ngpt2,4090,4,0.3\n"
    with pytest.raises(gm.InputError, match=r"same job.*gpus_per_node"):
        gm.rig(table.encode())


def test_oom_in_place_of_a_time_is_no_measurement():
    rig = gm.rig(b"model,gpu,micro_batch,measured_step_time_s\ngpt2,4090,1,0.05\ngpt2,4090,64,OOM\n")
    assert (rig.readings[0]["count"], rig.readings[0]["refused"]) == (1, 0)


def test_compare_applies_a_rig_to_its_own_card():
    rig = Rig({"gpu": "4090"}, Factors(kernel_speed=0.5, memory_speed=0.5, host_overhead=2), measured_gpu="RTX 4090")
    plain, measured = (gm.compare("gpt2", ["4090", "3090"], tokens="1B", rig=one) for one in (None, rig))
    assert measured.plans["4090"].recommended.choices == plain.plans["4090"].recommended.choices
    assert 1.95 < measured[0]["days"] / plain[0]["days"] <= 2  # no factor scales the fixed start of each kernel
    assert measured[1]["days"] == plain[1]["days"]
    assert [row["name"] for row in gm.compare("gpt2", ["3090"], tokens="1B", rig=rig)] == ["3090", "your rig"]


def test_a_reading_can_be_removed():
    table = runs({"measured_step_time_s": 1.3}).drop(columns="gpu")
    whole = gm.rig(NCCL, TOPO, table)
    assert whole.without(2) == gm.rig(NCCL, TOPO)
    assert whole.without(0).factors == gm.rig(TOPO, table, gpu="4090").factors
    assert "bus_gb_s" not in whole.without(0).settings
    with pytest.raises(gm.InputError, match="3 readings"):
        whole.without(3)


def test_the_fits_quantiles_are_students():
    shares = np.linspace(0.001, 0.999, 40)
    assert t_quantile(shares) == pytest.approx(scipy.stats.t.ppf(shares, TAILS))


def test_a_short_and_a_long_run_tell_attention_from_other_kernels():
    truth = Rig(factors=Factors(attention_speed=0.5))
    jobs = [{"gpus_per_node": 1, "seq_len": length, "micro_batch": 32768 // length} for length in (512, 32768, 8192)]
    rig = gm.rig(runs(*({**job, "measured_step_time_s": step(truth, **job).step_time_s} for job in jobs[:2])))
    assert step(rig, **jobs[2]).step_time_s == pytest.approx(step(truth, **jobs[2]).step_time_s, rel=0.03)
    assert rig.factors.attention_speed == pytest.approx(0.5, rel=0.15)


def test_a_time_in_milliseconds_does_not_become_a_slow_machine():
    plain_s = step(gpus_per_node=1).step_time_s
    rig = gm.rig(runs({"gpus_per_node": 1, "measured_step_time_s": 1000 * plain_s}))
    assert rig.factors == rig.doubts == Factors()
    assert said(rig, "not used")


def test_a_bus_does_not_carry_over_to_lanes_that_could_not_carry_it():
    nvswitch, patched = gm.rig(nccl(480, 8, gpu="NVIDIA H100 80GB HBM3")), gm.rig(nccl(25, 4))
    assert step(nvswitch, gpu="4090").comm_s == step().comm_s
    assert bus(patched, intra_link="pcie4x4") < 7.9
    assert bus(patched, intra_link="pcie4x16") == pytest.approx(25, rel=0.03)


def test_a_link_setting_that_the_measured_bus_overrides_is_named():
    rig = gm.rig(NCCL)
    assert any("overrides host" in note for note in step(rig, host="patched").notes)
    assert not any("overrides" in note for note in step(rig).notes)


def test_naming_the_host_does_not_count_its_speed_twice():
    fast = step(cpu="Genoa")
    rig = gm.rig(runs({"measured_step_time_s": fast.step_time_s}))
    assert rig.factors.link_speed > 2
    assert step(rig, cpu="Genoa").comm_s == fast.comm_s
    described = gm.rig(runs({"cpu": "Genoa", "measured_step_time_s": 2 * fast.step_time_s}))
    assert step(described, cpu="Genoa").comm_s > 1.8 * fast.comm_s


def test_a_starved_run_leaves_the_range_wide_and_warns_in_every_answer():
    images = {"model": "resnet-50", "gpus_per_node": 1, "micro_batch": 64}
    rig = gm.rig(runs({**images, "measured_step_time_s": 4 * step(**images).step_time_s}))
    assert rig.doubts == Factors()
    assert any("faulty or mistyped run" in note for note in step(rig).notes)
