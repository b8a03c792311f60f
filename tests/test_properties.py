"""What must hold for every scenario, whatever the fitted constants are. The scenarios are random, and seeded."""

import functools
import math
import re

import pandas as pd
import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import SETTINGS
from gpumodel.analysis.uncertainty import ABOVE_RATED
from gpumodel.inputs.cluster import HOST_SETTINGS
from gpumodel.inputs.gpu import FIGURES, GPU
from gpumodel.inputs.hosts import KINDS
from tests.scenarios import OPTIONS, PARTS, RARE, scenarios, step_of

MANY, FEW = scenarios(400), scenarios(400)[:90]
ROUNDING = 1 + 1e-9


@functools.cache
def answers():
    return [(settings, gm.estimate(**settings), step_of(**settings)) for settings in MANY]


def pairs(worse, better, among=FEW):
    """The same scenario with each of two changes, where both are possible."""
    found = []
    for settings in among:
        try:
            found.append((settings, step_of(**settings | worse), step_of(**settings | better)))
        except gm.InputError:
            continue
    assert len(found) >= 10
    return found


def only_changing(name, value, settings):
    """`settings`, with what would otherwise change along with the host's setting `name` held still."""
    if name in HOST_SETTINGS and settings.get("host") not in KINDS:  # a measurement would give way to a prediction
        settings = settings | {"host": None}
    if name == "sockets" and "cpu" in settings:  # one socket has too few lanes, so switches would be assumed
        return {"gpus_per_uplink": 1} | settings
    if name == "gpus_per_uplink":  # a switch lets NCCL use P2P, and gives a desktop's cards more lanes
        return settings | {"p2p": False, "cpu": None, "host": None}
    if value == "nvlink-bridge":  # a stated PCIe link replaces the lanes that a desktop's cards share
        return settings | {"cpu": None, "host": None}
    return settings


def test_the_scenarios_use_every_listed_value():
    for name, values in OPTIONS.items():
        assert {settings.get(name) for settings in MANY} == {None, *values}, name
    assert {name for name, declared in SETTINGS.items() if declared.choices} - {*OPTIONS, *RARE} == {"family", "bias"}
    assert {answer.scenario.model.family for _, answer, _ in answers()} == set(SETTINGS["family"].choices)


def test_results_are_finite_and_the_parts_sum_to_the_step():
    for settings, answer, _ in answers():
        numbers = [value for name, value in answer.to_dict().items() if name != "bottleneck"]
        assert all(0 <= value < math.inf for value in numbers), settings
        assert sum(getattr(answer, part) for part in PARTS) == pytest.approx(answer.step_time_s, rel=1e-9), settings


def test_the_estimate_lies_in_its_range():
    for settings, answer, _ in answers():
        for unit in ("tokens", "samples"):
            low, middle, high = (getattr(answer, f"{unit}_per_s_per_gpu{end}") for end in ("_low", "", "_high"))
            assert 0 < low <= middle * ROUNDING, settings
            assert middle <= high * ROUNDING, settings


def test_throughput_is_the_batch_over_the_step():
    for settings, answer, _ in answers():
        stated = {"micro_batch": 1, "grad_accum": 1, "tp": 1, "pp": 1, "cp": 1} | settings
        samples = stated["micro_batch"] * stated["grad_accum"] / stated["tp"] / stated["pp"] / stated["cp"]
        assert answer.samples_per_s_per_gpu * answer.step_time_s == pytest.approx(samples), settings


def test_nothing_beats_its_wire():
    for settings, answer, step in answers():
        fabric = step.inputs.fabric
        if "bus_gb_s" not in settings:
            assert answer.comm_bytes_per_gpu <= answer.comm_s * max(fabric.pcie_bytes_per_s, fabric.nvlink_bytes_per_s)
        assert answer.exposed_comm_s <= answer.comm_s * ROUNDING, settings
        assert answer.comm_s <= answer.step_time_s * ROUNDING, settings
        assert 0 < answer.scaling_efficiency <= ROUNDING, settings


def test_nothing_beats_its_roofline():
    for settings, answer, step in answers():
        card, runs = step.inputs.device, step.inputs.recipe.grad_accum
        flops = runs * sum(each.runs * (each.op.flops + each.op.backward_flops) for each in step.kernels.timed)
        matmuls = [each for each in step.kernels.timed if each.op.kind != "elementwise"]
        moved = runs * sum(each.runs * (each.op.bytes + each.op.backward_bytes) for each in matmuls)
        fastest_s = answer.step_time_s * answer.samples_per_s_per_gpu / answer.samples_per_s_per_gpu_high
        assert flops <= fastest_s * ABOVE_RATED * card.linear.flops_per_s * ROUNDING, settings
        assert moved <= answer.step_time_s * card.bytes_per_s, settings


def test_the_bottleneck_follows_its_definition():
    for settings, answer, _ in answers():
        work_s = answer.compute_s + answer.memory_s + answer.overhead_s
        assert (answer.bottleneck == "communication") == (answer.comm_s > work_s), settings
        if answer.bottleneck != "communication":
            assert (answer.bottleneck == "bubble") == (answer.bubble_s > answer.step_time_s / 2), settings
        if answer.bottleneck in ("compute", "memory"):
            assert getattr(answer, f"{answer.bottleneck}_s") == max(answer.compute_s, answer.memory_s), settings
    assert len({answer.bottleneck for _, answer, _ in answers()}) == 5


def test_fitting_means_that_the_card_holds_it():
    for settings, answer, step in answers():
        assert answer.allocated_gib < answer.device_gib, settings
        assert answer.fits == (answer.device_gib * 2**30 <= step.inputs.device.capacity_bytes), settings


@pytest.mark.parametrize(
    ("name", "worse", "better"),
    [
        ("bus_gb_s", 1, 3),
        ("bus_gb_s", 12, 13),
        ("bus_gb_s", 13, 500),
        ("inter_gbps_per_node", 1, 10),
        ("inter_gbps_per_node", 99, 100),
        ("intra_link", "pcie3x4", "pcie3x8"),
        ("intra_link", "pcie3x16", "pcie4x16"),
        ("intra_link", "pcie5x16", "nvlink-bridge"),
        ("intra_link", "nvlink-bridge", "nvswitch"),
        ("p2p", False, True),
        ("rdma", False, True),
        ("sockets", 2, 1),
        ("gpus_per_uplink", 4, 1),
        ("power_limit_w", 150, 300),
        ("loader_samples_per_s", 1, 10),
        ("overlap", False, True),
        ("reshard", True, False),
        ("grad_bits", 32, 16),
        ("sync", "micro_batch", "step"),
        ("checkpointing", "full", "none"),
        ("micro_batch", 4, 2),
        ("grad_accum", 4, 2),
    ],
)
def test_a_faster_link_or_less_work_never_makes_a_step_longer(name, worse, better):
    found = pairs({name: worse}, {name: better}, [only_changing(name, better, settings) for settings in FEW])
    for settings, slow, fast in found:
        assert fast.schedule.step_s <= slow.schedule.step_s * ROUNDING, settings
    assert any(fast.schedule.step_s < slow.schedule.step_s for _, slow, fast in found)


@pytest.mark.parametrize("figure", FIGURES)
def test_a_card_that_is_better_in_one_figure_is_never_slower(figure):
    for settings in FEW:
        value = getattr(GPU.named(settings["gpu"]), figure)
        if value is None or (figure == "tdp_w" and "power_limit_w" in settings):  # the same cap would bite harder
            continue
        better = step_of(**settings, **{figure: value + 1 if figure == "pcie_gen" else 2 * value})
        assert better.schedule.step_s <= step_of(**settings).schedule.step_s * ROUNDING, settings


@pytest.mark.parametrize(
    ("name", "larger", "smaller"),
    [
        ("checkpointing", "none", "full"),
        ("micro_batch", 4, 2),
        ("finetune", "lora", "qlora"),
        ("offload", "none", "optimizer"),
        ("optimizer", "adamw", "adamw8bit"),
    ],
)
def test_a_saving_never_costs_memory(name, larger, smaller):
    """Within one framework that adds nothing of its own: DeepSpeed brings buckets, and peft upcasts."""
    transformers = [settings | {"framework": "other"} for settings in FEW if isinstance(settings["model"], str)]
    for settings, large, small in pairs({name: larger}, {name: smaller}, transformers):
        assert small.memory.allocated_bytes <= large.memory.allocated_bytes * 1.01, settings


def assert_same(row, answer, settings):
    for name, value in answer.to_dict().items():
        assert row[name] == (value if isinstance(value, str | bool) else pytest.approx(value)), (name, settings)


def test_a_sweep_equals_the_single_estimates():
    axes = {"micro_batch": [1, 8], "nodes": [1, 2], "grad_accum": [1, 3]}
    for settings in FEW[:25]:
        for row in gm.sweep(**settings | axes).to_dict("records"):
            point = settings | {name: row[name] for name in axes}
            if row["error"]:
                with pytest.raises(gm.InputError):
                    gm.estimate(**point)
            else:
                assert_same(row, gm.estimate(**point), point)


def test_predict_equals_the_single_estimates():
    named = [(settings, answer) for settings, answer, _ in answers() if isinstance(settings["model"], str)]
    rows = gm.predict(pd.DataFrame([settings for settings, _ in named])).to_dict("records")
    for row, (settings, answer) in zip(rows, named, strict=True):
        assert_same(row, answer, settings)


def test_every_answer_can_be_put_in_words():
    for settings, answer, _ in answers()[:50]:
        assert not re.search(r"\b(nan|inf|None\b(?! of))\b", f"{answer!r} {answer.explain()}"), settings


@pytest.mark.parametrize("over", ["tokens_per_gpu", "grad_accum", "bus_gb_s", "inter_gbps_per_node", "nodes"])
def test_a_crossover_lies_in_its_range_or_has_a_reason(over):
    for settings in FEW[:40]:
        if settings.get("strategy") != "single":
            found = gm.crossover(**settings, over=over)
            assert (found.value is None) == bool(found.reason), settings
            assert found.value is None or (found.low or 0) <= found.value <= (found.high or math.inf), settings
