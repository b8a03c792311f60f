"""Grids of scenarios. tests/test_properties.py compares random sweeps with single estimates."""

import itertools

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import RESULTS
from gpumodel.analysis.sweep import BLOCK_POINTS

JOB = {"model": "tinyllama-1.1b", "gpu": "4090", "gpus_per_node": 4}


def assert_rows_are_estimates(table, axes):
    for row in table.to_dict("records"):
        single = gm.estimate(**JOB | {name: row[name] for name in axes})
        assert (row["bottleneck"], row["fits"], row["error"]) == (single.bottleneck, single.fits, "")
        for name in ("step_time_s", "tokens_per_s_per_gpu_low", "device_gib"):
            assert row[name] == pytest.approx(getattr(single, name))


def test_one_row_for_each_combination_with_the_last_axis_fastest():
    axes = {"micro_batch": range(1, 4), "strategy": ["ddp", "fsdp"], "bus_gb_s": np.array([2.5, 25])}
    table = gm.sweep(**JOB, **axes)
    assert list(table.columns) == [*axes, *RESULTS, "caveats", "error"]
    assert list(table[list(axes)].itertuples(index=False, name=None)) == list(itertools.product(*axes.values()))
    assert_rows_are_estimates(table, axes)


@pytest.mark.parametrize(
    "axes",
    [
        {"model": ["gpt2", "resnet-50", "1B"], "gpu": ["4090", "1070"]},
        {"layers": [2, 22], "hidden": [1024, 2048], "vocab": [100, 32000]},
        {"memory_gb_s": [500, 2000], "memory_gib": [8, 96], "pcie_gen": [2, 5], "bf16_tflops": [50, 500]},
        {"tp": [1, 2], "pp": [1, 2], "gpus_per_node": [4, 8], "nodes": [1, 3]},
        {"nodes": [2], "inter_gbps_per_node": [10, 100], "sockets": [1, 2], "gpus_per_uplink": [1, 4]},
        {"finetune": ["full", "lora"], "lora_rank": [4, 64], "grad_bits": [16, 32], "overlap": [True, False]},
        {"power_limit_w": [200, 600], "loader_samples_per_s": [0.1, 1e4], "seq_len": (1, 4096)},
        {"gpus_per_node": [1, 2], "strategy": ["zero1", "zero2", "hsdp"], "offload": ["none", "both"]},
    ],
    ids=lambda axes: ",".join(axes),
)
def test_any_setting_can_be_an_axis(axes):
    table = gm.sweep(**JOB | axes)
    assert len(table) == np.prod([len(values) for values in axes.values()])
    assert_rows_are_estimates(table, axes)


def test_a_grid_of_several_blocks_is_put_together_in_order():
    axes = {"micro_batch": range(1, 41), "seq_len": range(32, 2049, 32), "bus_gb_s": np.geomspace(1, 30, 70)}
    table = gm.sweep(**JOB, **axes)
    assert len(table) > 2 * BLOCK_POINTS
    assert_rows_are_estimates(table.iloc[[0, *range(7, len(table), 9973), -1]], axes)


def test_objects_generators_and_no_axis():
    rig, run = gm.Cluster("4090", 4), gm.Training(strategy="fsdp")
    single = gm.estimate("gpt2", rig, run).step_time_s
    assert gm.sweep("gpt2", rig, run).step_time_s.tolist() == [single]
    assert gm.sweep("gpt2", rig, run, micro_batch=(2**n for n in range(3))).step_time_s[0] == pytest.approx(single)


def test_none_on_an_axis_means_not_stated():
    assert gm.sweep(**JOB, bus_gb_s=[None, 5]).step_time_s[0] == pytest.approx(gm.estimate(**JOB).step_time_s)


def test_tokens_per_gpu_varies_the_micro_batch():
    table = gm.sweep(**JOB, seq_len=1024, tokens_per_gpu=[512, 4096])
    assert table.step_time_s[1] == pytest.approx(gm.estimate(**JOB, seq_len=1024, micro_batch=4).step_time_s)


def test_impossible_points_are_masked_with_their_reason():
    table = gm.sweep(**JOB | {"gpu": ["4090", "3090"]}, precision="fp8", tp=[2, 3])
    assert table.step_time_s.notna().tolist() == [True, False, False, False]
    assert [error.partition(":")[0] for error in table.error] == ["", "tp x pp", "precision", "precision"]
    assert not table.fits[1:].any()


def test_caveats_mark_only_the_points_that_they_apply_to():
    assert ["beyond" in text for text in gm.sweep(**JOB, seq_len=[2048, 4096]).caveats] == [False, True]


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({"micro_batch": []}, "micro_batch: the list is empty"),
        ({"micro_batch": [1, 0]}, "micro_batch: 0"),
        ({"strategy": ["ddp", "dp"]}, "strategy: 'dp'"),
        ({"micro_batch": [1, 2], "gpu": "3090", "precision": "fp8"}, "precision: "),
        ({"batch": [1]}, "'batch' is not a setting"),
        ({"micro_batch": [1], "tokens_per_gpu": [1]}, "tokens_per_gpu: "),
        ({"micro_batch": range(1, 3000), "seq_len": range(1, 3000)}, "limit is 5,000,000"),
        ({"micro_batch": range(1, 10**30)}, "limit is 5,000,000"),
    ],
    ids=str,
)
def test_refusals(axes, words):
    with pytest.raises(gm.InputError, match=words):
        gm.sweep(**JOB | axes)


def test_an_estimate_takes_arrays_too():
    grid = gm.estimate(**JOB, micro_batch=np.array([1, 8]))
    assert grid.step_time_s[1] == pytest.approx(gm.estimate(**JOB, micro_batch=8).step_time_s)
    with pytest.raises(gm.InputError, match="sweep"):
        grid.explain()


def test_a_row_near_the_edge_of_memory_is_warned_of_in_sweeps_and_tables():
    job = {"model": "gpt2", "gpu": "4090", "seq_len": 256}
    swept = gm.sweep(**job, micro_batch=range(1, 120, 3))
    tight = swept.fits & (swept.device_gib_high > 24)
    assert tight.any() and not swept.fits.all()
    for table in (swept, gm.predict(swept[["micro_batch"]], **job)):
        assert table.caveats.str.contains("may not fit").tolist() == tight.tolist()
