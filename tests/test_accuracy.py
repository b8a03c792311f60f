"""The model against published measurements, and the stored constants against a fresh fit."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpumodel as gm
from gpumodel.analysis.rig_fit import fit_factors
from gpumodel.analysis.scenario import Scenario
from gpumodel.calibration.fit import fit_layers
from gpumodel.calibration.fit.kernels import kernel_ratios
from gpumodel.calibration.fit.links import collective_ratios
from gpumodel.calibration.fit.ranges import fit_ranges
from gpumodel.calibration.fit.solver import source_weights
from gpumodel.calibration.measurements import family_of, measured_rows, scenario_of
from gpumodel.calibration.published import stored_folds
from gpumodel.calibration.validate import error
from gpumodel.cli import main
from gpumodel.core.hardware.rig import Factors, Rig
from gpumodel.core.paths import DATA
from gpumodel.core.timing.constants import constant_rows, fitted

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module")
def found():
    return gm.validate()


@pytest.mark.parametrize("without", [None, "minitrain", "gpullm"])
def test_stored_constants_are_not_stale(without):
    stored = fitted() if without is None else stored_folds()[without]
    fresh = fit_ranges(fit_layers(without), stored_folds(), without)
    assert vars(stored) == pytest.approx(vars(fresh), rel=0.03), "run `make fit`"


def test_every_source_has_constants_that_never_saw_it():
    families = {family_of(row["source"]) for table in ("training", "inference") for row in measured_rows(table)}
    assert set(stored_folds()) == families
    rows = [{"source": name} for name in ("pollux", "sia", "sia", "mosaic")]
    assert (source_weights(rows, without="pollux") > 0).tolist() == [False, False, False, True]


def test_constants_are_described_and_within_their_bounds():
    rows = constant_rows()
    for row in rows:
        assert float(row["least"]) <= float(row["value"]) <= float(row["most"]), row["name"]
        assert row["unit"] and row["meaning"] and row["fitted_on"]
    assert len({row["name"] for row in rows}) == len(rows)
    assert sum(row["fitted_on"] in ("training", "memory") for row in rows) <= 20


def test_error_is_the_same_either_way():
    assert error(np.array([2.0, 1.0, 3.0]), np.array([1.0, 2.0, 3.0])).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("group", "most"),
    [
        ("Throughput, all rows", 0.14),
        ("One GPU", 0.11),
        ("Several GeForce cards", 0.25),
        ("Several nodes", 0.18),
        ("bus_gb_s known", 0.10),
        ("After two of its own runs", 0.07),
        ("Inference: decode", 0.15),
        ("Inference: prefill", 0.25),
        ("Peak memory", 0.08),
    ],
)
def test_median_error_on_left_out_sources(found, group, most):
    assert found.summary().loc[group, "median"] <= most


def test_ranges_hold_four_runs_in_five_without_being_wide(found):
    summary = found.summary()
    assert 0.75 <= summary.loc["Throughput, all rows", "inside"] <= 0.88
    assert summary.loc["One GPU", "width"] <= 1.6


def test_fit_is_right(found):
    counts = found.fit_counts()
    assert counts["right"] >= 0.95 * counts["rows"]
    assert counts["foreseen"] >= counts["out_of_memory"] - 1


def test_two_own_runs_cut_the_error_on_the_others(found):
    rest = found.calibrated
    assert rest["error"].median() < rest["error_before"].median()
    assert rest["error"].mean() < rest["error_before"].mean()


def test_accuracy_page_and_readme_have_todays_figures(found):
    assert found.headline() in (ROOT / "docs" / "accuracy.md").read_text(encoding="utf-8")
    readme, summary = (ROOT / "README.md").read_text(encoding="utf-8"), found.summary()
    for group in ("Throughput, all rows", "One GPU", "Several GeForce cards", "Peak memory"):
        assert f"| {summary.loc[group, 'median']:.0%} | {summary.loc[group, 'p90']:.0%} |" in readme, group


def test_validate_command(found, capsys):
    assert main(["validate", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["summary"]["Throughput, all rows"]["rows"] == found.training["measured"].count()
    assert set(printed["sources"]) == {row["source"] for row in measured_rows("training")}
    assert found.training.nlargest(1, "error")["id"].item() in repr(found)


def test_kernels_and_collectives_match_their_benchmarks():
    assert np.median(np.abs(np.log(kernel_ratios(fitted())))) < 0.1
    assert np.median(np.abs(np.log(collective_ratios(fitted())))) < 0.2


def test_every_published_run_is_predicted_from_its_settings_alone():
    table = pd.read_csv(DATA / "measurements" / "training.csv")
    whole = gm.predict(table)
    blind = gm.predict(
        table.drop(columns=["id", "source", "url", "notes", *table.filter(like="measured_")]).assign(model="x")
    )
    assert (whole["error"] == "").all()
    assert whole["step_time_s"].tolist() == blind["step_time_s"].tolist()


def minitrain(first, **settings):
    """The six runs from micro-batch 1 to 32 that start at row `first`."""
    rows = {row["id"]: row for row in measured_rows("training")}
    scenarios = [scenario_of(rows[f"minitrain-{first + n:03}"]) for n in range(6)]
    return [gm.estimate(one.model, one.cluster, one.training, **settings) for one in scenarios]


def test_minitrain_has_a_floor_on_one_gpu():
    steps = minitrain(1)
    assert steps[0].step_time_s == pytest.approx(1024 / 12278.5, rel=0.15)
    assert steps[1].step_time_s < 1.1 * steps[0].step_time_s
    assert (steps[0].bottleneck, steps[-1].bottleneck) == ("overhead", "compute")


@pytest.mark.parametrize("first", [7, 13], ids=["ddp", "fsdp"])
def test_minitrain_is_flat_on_four_gpus_and_then_scales(first):
    """The source gives no bus bandwidth. Its pairs are all SYS, as on the dual-EPYC host that measures 14.5 GB/s."""
    steps = minitrain(first, bus_gb_s=14.5)
    assert steps[2].step_time_s < 1.1 * steps[0].step_time_s
    efficiencies = [step.scaling_efficiency for step in steps]
    assert efficiencies[2:] == sorted(efficiencies[2:])
    assert efficiencies[0] < 0.4 and 0.84 < efficiencies[-1] < 0.96


def test_default_4090_host_spans_the_measured_ones():
    """Stock hosts of eight deliver 2.6 to 15.8 GB/s."""

    def rate(**host):
        return gm.estimate("llama-3-8b", gpu="4090", gpus_per_node=8, strategy="fsdp", **host)

    unknown = rate()
    assert rate(bus_gb_s=4).tokens_per_s_per_gpu < unknown.tokens_per_s_per_gpu < rate(bus_gb_s=8).tokens_per_s_per_gpu
    assert unknown.tokens_per_s_per_gpu_low < rate(bus_gb_s=3).tokens_per_s_per_gpu
    assert unknown.tokens_per_s_per_gpu_high > rate(bus_gb_s=12).tokens_per_s_per_gpu


def test_calibration_finds_a_planted_link_and_leaves_the_network_open():
    truth = Rig(factors=Factors(link_speed=2.0))
    jobs = [{"model": "tinyllama-1.1b", "gpu": "4090", "gpus_per_node": gpus} for gpus in (1, 4)]
    times = [gm.estimate(**job, rig=truth).step_time_s for job in jobs]
    factors, doubts = fit_factors([Scenario.of(**job).step_inputs() for job in jobs], times)
    assert factors.link_speed == pytest.approx(2.0, rel=0.05)
    assert factors.kernel_speed == pytest.approx(1.0, rel=0.03)
    assert doubts.link_speed < 0.3
    assert (factors.network_speed, doubts.network_speed) == (1, 1)
