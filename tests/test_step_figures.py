"""The explorer's figures and bars say what `estimate` and `crossover` say."""

import re

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import Scenario
from gpumodel.heterogeneous.step import step_of
from gpumodel.views.bound_map import bound_map, boundary, measured_hosts
from gpumodel.views.scaling import scaling_figure, scaling_rows
from gpumodel.views.timeline import WAIT, spans_of

JOB = {"model": "llama-3-8b", "gpu": "4090", "gpus_per_node": 8, "strategy": "fsdp", "checkpointing": "full"}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"grad_accum": 3, "micro_batch": 16},
        {"strategy": "ddp", "grad_accum": 64},
        {"strategy": "ddp", "grad_accum": 2, "sync": "micro_batch", "overlap": False},
        {"strategy": "zero1", "offload": "optimizer"},
        {"tp": 2, "pp": 2, "grad_accum": 4},
        {"gpus_per_node": 1, "loader_samples_per_s": 0.01},
    ],
)
def test_the_timeline_fills_the_step_and_carries_all_traffic(changes):
    answer, spans = gm.estimate(**JOB | changes), spans_of(step_of(Scenario.of(**JOB | changes).step_inputs()))
    assert sum(span.seconds for span in spans if span.lane == "GPU") == pytest.approx(answer.step_time_s)
    assert sum(span.seconds for span in spans if span.lane != "GPU") == pytest.approx(answer.comm_s)
    if not changes.keys() & {"pp", "offload"}:  # there, transfers also lengthen the bubble or the copies
        assert sum(span.seconds for span in spans if span.color == WAIT) == pytest.approx(answer.exposed_comm_s)
    for lane in {span.lane for span in spans}:
        edges = [edge for s in spans if s.lane == lane for edge in (s.start_s, s.start_s + s.seconds)]
        assert np.diff([0, *edges, answer.step_time_s]).min() > -1e-9


@pytest.mark.parametrize("changes", [{}, {"strategy": "ddp", "grad_accum": 8}, {"tp": 8}, {"nodes": 2}])
def test_the_boundary_parts_the_two_verdicts(changes):
    found = boundary(Scenario.of(**JOB | changes), np.array([1, 4, 16]))
    for batch, bus, low, high in zip([1, 4, 16], *found[:3], strict=True):
        below, above = (gm.estimate(**JOB | changes, micro_batch=batch, bus_gb_s=bus * by) for by in (0.97, 1.03))
        assert (below.bottleneck == "communication", above.bottleneck == "communication") == (True, False)
        solved = gm.crossover(**JOB | changes, micro_batch=batch, bus_gb_s=bus, over="bus_gb_s")
        assert (low, high) == pytest.approx((solved.low, solved.high), rel=0.05)


def test_the_map_marks_the_scenario_the_memory_limit_and_the_hosts():
    job = JOB | {"model": "tinyllama-1.1b", "micro_batch": 3, "bus_gb_s": 7}
    scenario = Scenario.of(**job)
    drawn = bound_map(scenario, step_of(scenario.step_inputs()))
    named = {trace.get("name"): trace for trace in drawn["data"]}
    assert (named["you"]["x"], named["you"]["y"]) == ([3 * 2048], [pytest.approx(7)])
    largest = int(drawn["layout"]["shapes"][0]["x0"] // 2048)
    assert [gm.estimate(**job | {"micro_batch": batch}).fits for batch in (largest, largest + 1)] == [True, False]
    assert len(named["4090 hosts"]["y"]) == len(measured_hosts()) > 5
    assert min(float(row["bytes"]) for row in measured_hosts()) > 1e7  # large enough to show bandwidth, not latency


def test_scaling_fills_a_machine_and_then_adds_machines():
    rows = scaling_rows(Scenario.of(**JOB))
    assert [row["gpus"] for row in rows] == [1, 2, 4, 8, 16, 32, 64]
    for row in rows:
        alone = gm.estimate(**JOB | {"gpus_per_node": min(8, row["gpus"]), "nodes": max(1, row["gpus"] // 8)})
        assert {name: row[name] for name in alone.to_dict()} == pytest.approx(alone.to_dict())
    assert [row["gpus"] for row in scaling_rows(Scenario.of(**JOB | {"gpus_per_node": 6, "pp": 3}))] == [6, 12, 24, 48]


def test_one_machines_bus_does_not_hide_the_network_when_machines_are_added():
    last = scaling_rows(Scenario.of(**JOB, bus_gb_s=25))[-1]
    assert last["comm_bytes_per_gpu"] / last["comm_s"] < 10e9 / 8


def test_scaling_shows_three_kinds_of_card_beside_the_users():
    names = [trace.get("name") for trace in scaling_figure(Scenario.of(**JOB | {"gpu": "3090"}))["data"]]
    assert [name.split(",")[0] for name in names if name] == ["RTX 3090", "RTX 4090", "RTX 6000 Ada", "H100 SXM"]


def widths(answer):
    """Of the parts of the time bar, and of the memory bar."""
    bars = answer._repr_html_().split("Each GPU")
    return [[float(width) for width in re.findall(r"width: ([\d.]+)%; height: 20px", bar)] for bar in bars]


def test_the_bars_are_drawn_to_scale():
    answer = gm.estimate(**JOB | {"model": "tinyllama-1.1b"})
    time, memory = widths(answer)
    assert sum(time) == pytest.approx(100, abs=0.5)
    assert time[0] == pytest.approx(100 * answer.compute_s / answer.step_time_s, abs=0.2)
    assert sum(memory) == pytest.approx(100 * answer.device_gib / 24, abs=0.5)
    assert sum(widths(gm.estimate(**JOB | {"strategy": "ddp"}))[1]) == pytest.approx(100, abs=0.5)


def test_an_estimates_display_is_repeatable_and_keeps_text_as_text():
    first, second = (gm.estimate(gm.Model("<img src=x>", params=1e9), gpu="4090")._repr_html_() for _ in range(2))
    assert first == second
    assert "&lt;img src=x&gt;" in first
    assert "<img" not in first
    assert "Assumed shape" in first
    assert gm.estimate("gpt2", gpu="4090", micro_batch=[1, 2])._repr_html_() is None
