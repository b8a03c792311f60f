"""Mixed GPUs in the planner, a comparison, a rig, saved files and the explorer."""

import ast
import dataclasses
import json
import re

import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import Scenario
from gpumodel.calibration.validate import TARGETS, figures, unfitted_errors
from gpumodel.heterogeneous.step import step_of
from gpumodel.planning.launch import launch_settings
from gpumodel.views.bound import Bound
from gpumodel.views.examples import TABS
from gpumodel.views.explorer import explorer
from gpumodel.views.share import python_code

BOXES = "2x3090; 4x4090"
JOB = {"model": "tinyllama-1.1b", "precision": "bf16", "seq_len": 1024}
PLANNED = {**JOB, "global_batch_samples": 384}
OWN = dataclasses.replace(gm.GPU.named("4090"), name="mine", memory_gib=48)


def test_the_planner_searches_the_balance_and_its_plans_can_be_estimated():
    plans = gm.plan(**PLANNED, machines=BOXES, inter_gbps_per_node=100)
    equal = gm.plan(**PLANNED, machines=BOXES, inter_gbps_per_node=100, balance="equal")
    assert plans.recommended.choices["balance"] == "speed"
    assert plans[0].tokens_per_s_per_gpu > 1.2 * equal[0].tokens_per_s_per_gpu
    speeds = [plan.tokens_per_s_per_gpu for plan in plans]
    assert speeds == pytest.approx(sorted(speeds, reverse=True))
    for plan in plans[:8]:
        again = gm.estimate(**json.loads(json.dumps(plan.settings)))
        assert (again.step_time_s, again.fits, plan.global_batch_samples) == (plan.step_time_s, True, 384)
        assert "No library" not in plan.launch_settings()
    assert "balance" not in gm.plan(**PLANNED, gpu="4x4090").recommended.choices


def test_on_a_slow_network_a_pipeline_wins_and_one_box_may_do_better():
    plans = gm.plan(**PLANNED, machines=BOXES, inter_gbps_per_node=1)
    assert (plans[0].choices["pp"] > 1, plans[0].choices["balance"]) == (True, "speed")
    alone = gm.plan(**PLANNED, gpu="4x4090").recommended
    assert plans.without_slowest.step_time_s == alone.step_time_s
    assert all(plan.scenario.training.local_steps == 1 for plan in plans)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("size", [1, 4, 9, 14, 18, 24, 40])
@pytest.mark.parametrize("count", [1, 4])
def test_the_quick_check_of_room_agrees_with_dealing(strategy, size, count):
    job = {"machines": "2x3060+A6000", "balance": "speed", "strategy": strategy}
    step = step_of(Scenario.of("gpt2", **job, micro_batch=size, grad_accum=count).step_inputs())
    assert step.has_room == step.fits


@pytest.mark.parametrize(
    "settings", [{"grad_accum": 7}, {"micro_batch": 5}, {"grad_accum": 9, "micro_batch": 4, "tp": 2}]
)
def test_printed_shares_add_up_to_the_global_batch(settings):
    scenario = Scenario.of(**JOB, machines="2x3090; 4x4090; 4x4090", balance="speed", **settings)
    runs = re.findall(r"\[(\(.*?\))\] \* (\d+)", launch_settings(scenario))
    samples = [ast.literal_eval(share)[0] for share, count in runs for _ in range(int(count))]
    run = scenario.training
    assert (len(samples), sum(samples)) == (10, 10 * run.micro_batch * run.grad_accum)
    assert samples[:: run.tp] == samples[run.tp - 1 :: run.tp]
    assert samples[0] < samples[-1]


def test_a_comparison_prices_card_by_card_and_box_by_box():
    rigs = ["2x3090; 8x4090", "2x3090", "8x4090"]
    for prices in ({}, {"card_price_usd": {"3090": "$600"}}):
        both, *boxes = gm.compare(**JOB, rigs=rigs, tokens="1B", **prices)
        for name in ("purchase_usd", "wall_w"):
            assert both[name] == pytest.approx(sum(box[name] for box in boxes))
        assert both["rent_usd"] / both["days"] == pytest.approx(sum(box["rent_usd"] / box["days"] for box in boxes))
    assert both["machines"] == "2 x RTX 3090; 8 x RTX 4090"


def test_a_rig_of_mixed_gpus_is_saved_fitted_and_filled_in(tmp_path):
    expected_s = gm.estimate("gpt2", machines=BOXES, micro_batch=8).step_time_s
    rig = gm.rig(f"machines,model,micro_batch,measured_step_time_s\n{BOXES},gpt2,8,{1.3 * expected_s}\n")
    rig.save(tmp_path / "rig.json")
    assert gm.rig(tmp_path / "rig.json") == rig
    assert gm.estimate("gpt2", rig=tmp_path / "rig.json", micro_batch=8).step_time_s > 1.1 * expected_s
    assert len(gm.estimate("gpt2", rig=rig, gpus_per_node=4, nodes=2).cards) == 2
    own = gm.rig(machines=[[OWN, "3090"]])
    own.save(tmp_path / "own.json")
    assert [cards.capacity_gib for cards in gm.estimate("gpt2", rig=tmp_path / "own.json").cards] == [48, 24]


@pytest.mark.parametrize("machines", [BOXES, [[OWN], "2x3090"]], ids=["listed", "own"])
def test_the_explorer_saves_and_shares_them(machines):
    view, other = explorer(**JOB, machines=machines, balance="speed"), explorer()
    other.state = json.loads(json.dumps(view.state))
    assert other.answer.to_dict() == view.answer.to_dict()
    names = {"print": lambda _: None}
    exec(python_code(view.scenario), names)
    assert gm.estimate(**names["settings"]).to_dict() == view.answer.to_dict()


def test_the_explorers_controls_switch_between_identical_and_mixed_gpus():
    view = explorer(**JOB, strategy="ddp", grad_accum=8)
    view.controls["machines"].value = BOXES
    assert [(cards.gpu, cards.gpus) for cards in view.answer.cards] == [("RTX 3090", 2), ("RTX 4090", 4)]
    for tab in TABS:
        view.page.act("tab", tab)
        assert "bug report" not in view.page.channel.html
    view.controls["nodes"].value = 3
    assert (view.controls["machines"].value, view.scenario.cluster.gpus) == (None, 12)
    view.controls["machines"].value = "2x4090; 2x4090"
    assert [view.controls[name].value for name in ("machines", "gpu", "gpus_per_node", "nodes")] == [
        None,
        "RTX 4090",
        2,
        2,
    ]
    view.runs.hold(view.runs.held._replace(rig=gm.rig(machines="3090+4090")))
    assert view.scenario.cluster.machines == "1 x RTX 3090 + 1 x RTX 4090"


@pytest.mark.parametrize("cards", ["1x4090", "3090+4090", BOXES])
def test_the_map_shows_where_the_smallest_card_runs_out_of_memory(cards):
    sizes = gm.sweep("gpt2", machines=cards, micro_batch=range(1, 40))
    found = Bound(gm.estimate("gpt2", machines=cards, micro_batch=20))
    assert int(found.largest_batch) == sizes[sizes.fits].micro_batch.max()


def test_published_runs_on_mixed_gpus():
    runs = unfitted_errors("unlike")
    assert len(runs) == 8
    assert figures(runs)["median"] < TARGETS["Mixed GPUs"]
