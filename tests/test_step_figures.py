"""The explorer's figures and bars say what `estimate` and `crossover` say."""

import re

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import Scenario
from gpumodel.heterogeneous.step import step_of
from gpumodel.views.bound import Bound
from gpumodel.views.machines import grown, machine_bars, scaling_figure
from gpumodel.views.working import WAIT, spans_of, waterfall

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
def test_the_maps_line_parts_the_two_verdicts(changes):
    buses = Bound(gm.estimate(**JOB | changes)).buses([1, 4, 16])
    for batch, (bus, low, high) in zip([1, 4, 16], buses, strict=True):
        below, above = (gm.estimate(**JOB | changes, micro_batch=batch, bus_gb_s=bus * by) for by in (0.97, 1.03))
        assert (below.bottleneck == "communication", above.bottleneck == "communication") == (True, False)
        assert low < bus < high


def test_the_picture_has_the_estimates_times_the_crossover_and_the_memory_limit():
    job = JOB | {"model": "tinyllama-1.1b", "micro_batch": 3, "bus_gb_s": 2}
    named = {trace.get("name"): trace for trace in Bound(gm.estimate(**job)).figure()["data"]}

    def drawn(name, tokens):
        return np.interp(tokens, named[name]["x"], named[name]["y"])

    assert named["you"]["x"] == [3 * 2048] * 2
    for batch in (1, 3, 8):
        answer = gm.estimate(**job | {"micro_batch": batch})
        assert drawn("communication", 2048 * batch) == pytest.approx(answer.comm_s, rel=0.01)
        assert drawn("compute", 2048 * batch) == pytest.approx(answer.step_time_s - answer.exposed_comm_s, rel=0.01)
    (crossing,) = named["crossover"]["x"]
    assert drawn("compute", crossing) == pytest.approx(drawn("communication", crossing), rel=0.01)
    largest = int(named["out of memory"]["x"][0] // 2048)
    assert [gm.estimate(**job | {"micro_batch": batch}).fits for batch in (largest, largest + 1)] == [True, False]


@pytest.mark.parametrize("changes", [{}, {"gpus_per_node": 1}, {"pp": 2, "grad_accum": 4}])
def test_the_waterfall_walks_without_a_gap_from_the_textbook_to_the_step(changes):
    answer = gm.estimate(**JOB | changes)
    first, *corrections, last = waterfall(answer).bars
    at = first.pieces[0][0]
    assert (at, len(corrections)) == (answer.textbook_s, len(answer.corrections))
    for bar in corrections:
        (start, _), (length, _) = bar.pieces
        assert at == pytest.approx(start if bar.value.startswith("+") else start + length)
        at = start + length * bar.value.startswith("+")
    assert at == pytest.approx(last.pieces[0][0]) == pytest.approx(answer.step_time_s)


def test_each_measured_machine_has_the_jobs_speed_on_it_and_its_source():
    answer, hosts = gm.estimate(**JOB), gm.hosts().set_index("name")
    bars = machine_bars(answer).bars
    assert [bar.name for bar in bars if bar.strong] == [""]  # the user's own, unnamed machine
    assert {bar.name for bar in bars} > set(hosts[(hosts.gpu == "RTX 4090") & (hosts.gpus_per_node == 8)].index)
    for bar in (bar for bar in bars if bar.name):
        assert bar.pieces[0][0] == gm.estimate(**JOB, host=bar.name).tokens_per_s_per_gpu
        assert bar.url == hosts.url[bar.name]
    everywhere = {bar.name for bar in machine_bars(gm.estimate("gpt2", gpu="4090"), own_cards=True).bars}
    assert everywhere == {"", *hosts.index[~hosts.gpu.str.contains("+", regex=False)]}  # a mix of unlisted cards


def test_scaling_fills_a_node_and_then_adds_nodes():
    answers = grown(Scenario.of(**JOB))
    assert list(answers) == [1, 2, 4, 8, 16, 32, 64]
    for gpus, answer in answers.items():
        alone = gm.estimate(**JOB | {"gpus_per_node": min(8, gpus), "nodes": max(1, gpus // 8)})
        assert answer.to_dict() == alone.to_dict()
    assert list(grown(Scenario.of(**JOB | {"gpus_per_node": 6, "pp": 3}))) == [6, 12, 24, 48]


def test_a_fixed_global_batch_is_not_split_over_more_gpus_than_it_has_samples():
    assert list(grown(Scenario.of(**JOB).with_work(16 * 2048))) == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    "changes",
    [
        {"cp": 4, "seq_len": 32768},
        {"tp": 2},
        {"pp": 2},
        {"objective": "dpo"},
        {"mean_seq_len": 300},
        {"model": "resnet-50"},
    ],
)
def test_the_users_points_lie_on_the_curves(changes):
    traces = Bound(gm.estimate(**JOB | changes, micro_batch=2)).figure()["data"]
    for curve in (trace for trace in traces if trace.get("name") in ("compute", "communication")):
        (dot,) = (trace for trace in traces if trace.get("marker", {}).get("color") == curve["line"]["color"])
        assert np.interp(dot["x"], curve["x"], curve["y"]) == pytest.approx(dot["y"], rel=0.03)


def test_one_nodes_bus_does_not_hide_the_network_when_nodes_are_added():
    last = grown(Scenario.of(**JOB, bus_gb_s=25))[64]
    assert last.comm_bytes_per_gpu / last.comm_s < 10e9 / 8


def test_scaling_shows_three_kinds_of_card_beside_the_users():
    names = {trace["name"] for trace in scaling_figure(Scenario.of(**JOB | {"gpu": "3090"}))["data"]}
    assert names == {"ideal", "you", "RTX 3090", "RTX 4090", "RTX 6000 Ada", "H100 SXM"}


@pytest.mark.parametrize("machine", [{"host": "cvgl-n2"}, {"cpu": "2x EPYC 7402"}, {"bus_gb_s": 1.3}])
def test_other_pcie_cards_are_drawn_in_the_same_machine(machine):
    """At 1.3 GB/s a step is nearly all communication, so the card hardly matters."""
    curves = {trace["name"]: trace for trace in scaling_figure(Scenario.of(**JOB | machine))["data"]}
    on_eight = [curves[name]["y"][curves[name]["x"].index(8)] for name in ("RTX 4090", "RTX 6000 Ada")]
    assert on_eight[1] == pytest.approx(on_eight[0], rel=0.05)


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
