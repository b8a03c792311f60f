"""A global batch and a job's size, in estimate, sweep and crossover."""

import json

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.cli import main

JOB = {"model": "tinyllama-1.1b", "gpu": "8x4090", "micro_batch": 4, "precision": "bf16", "kernels": "compiled"}
JOB |= {"cpu": "Genoa", "inter_gbps_per_node": 10}
MICRO_BATCHES = 4 * 2048 * 8  # tokens in one micro-batch on each GPU of a node
WORK = {"global_batch_tokens": 24 * MICRO_BATCHES, "tokens": "10B"}


def test_a_global_batch_sets_the_accumulation_and_tokens_give_the_days():
    sized, by_hand = gm.estimate(**JOB, nodes=2, **WORK), gm.estimate(**JOB, nodes=2, grad_accum=12)
    assert sized.step_time_s == by_hand.step_time_s
    assert sized.days == pytest.approx(10e9 / (24 * MICRO_BATCHES) * by_hand.step_time_s / 86400)
    assert sized.days_low < sized.days < sized.days_high
    assert by_hand.days is None
    assert "days" not in by_hand.to_dict()
    assert repr(sized).startswith("10B tokens take")


def test_days_count_the_mean_length_and_both_answers_of_a_pair():
    found = gm.estimate("gpt2", gpu="4090", mean_seq_len=100, objective="dpo", global_batch_tokens=2000, tokens=4000)
    assert found.scenario.training.grad_accum == 10
    assert found.days * 86400 == pytest.approx(2 * found.step_time_s)


@pytest.mark.parametrize(
    ("micro_batches", "batch", "topics"),
    [(3.02, (4, 3), set()), (1.4, (4, 1), {"rounded_batch"}), (0.5, (2, 1), {"smaller_micro_batch"})],
)
def test_a_batch_that_does_not_divide_is_rounded_and_says_so(micro_batches, batch, topics):
    found = gm.estimate(**JOB, global_batch_tokens=round(micro_batches * MICRO_BATCHES))
    assert (found.to_dict()["micro_batch"], found.to_dict()["grad_accum"]) == batch
    assert {note.topic for note in found.typed_notes} & {"rounded_batch", "smaller_micro_batch"} == topics


@pytest.mark.parametrize("ask", [gm.estimate, gm.crossover])
@pytest.mark.parametrize(
    "settings",
    [
        {"global_batch_tokens": 7 * 2048},
        {"global_batch_tokens": "2M", "grad_accum": 3},
        {"global_batch_tokens": "9T"},
        {"global_batch_tokens": "lots"},
        {"tokens": 0},
        {"tokens": "1B", "model": "resnet-50"},
    ],
    ids=str,
)
def test_refusals(ask, settings):
    with pytest.raises(gm.InputError, match=f"^{next(iter(settings))}: "):
        ask(**JOB | settings)


def test_a_sweep_gives_nodes_against_speed_up_and_days():
    grid = gm.sweep(**JOB | {"inter_gbps_per_node": [10, 100]}, nodes=[1, 2, 3, 1000], **WORK)
    assert list(grid.error.str.startswith("global_batch_tokens: ")) == [False, False, False, True] * 2
    for row in grid[grid.error == ""].itertuples():
        job = JOB | {"inter_gbps_per_node": row.inter_gbps_per_node}
        one, many = (gm.estimate(**job, nodes=nodes, grad_accum=24 // nodes, tokens=1e10) for nodes in (1, row.nodes))
        assert (row.grad_accum, row.days) == (24 // row.nodes, pytest.approx(many.days))
        assert row.speedup == pytest.approx(one.step_time_s / many.step_time_s)


def test_a_speed_up_is_over_the_first_cluster_that_can_run_the_job():
    grid = gm.sweep("gpt2", gpu="4090", tp=2, gpus_per_node=[1, 2, 4], tokens=["1B", "2B"])
    assert np.isnan(grid.speedup[:2]).all()
    assert list(grid.speedup[2:4]) == [1, 1]
    assert grid.days[3] == pytest.approx(2 * grid.days[2])


def test_the_crossover_over_nodes_agrees_with_estimates_at_that_batch():
    found = gm.crossover(**JOB, **WORK, over="nodes")
    there, beyond = (gm.estimate(**JOB, **WORK, nodes=found.value + more) for more in (0, 1))
    assert there.bottleneck != "communication"
    assert beyond.bottleneck == "communication"
    assert (found.scaling_efficiency, found.days) == pytest.approx((there.scaling_efficiency, there.days))
    efficient, less = (gm.estimate(**JOB, **WORK, nodes=found.value_90 + more) for more in (0, 1))
    assert less.scaling_efficiency < 0.9 <= efficient.scaling_efficiency


def test_nodes_stop_where_the_batch_cannot_be_split_further():
    found = gm.crossover("llama-3-8b", gpu="8xH100 SXM", finetune="lora", over="nodes", global_batch_tokens=32 * 2048)
    assert found.value is None
    assert "up to 4 nodes" in found.reason


def test_an_estimate_says_what_communication_costs_before_it_is_the_bottleneck():
    job = JOB | {"micro_batch": 2}
    one, two = (gm.estimate(**job, nodes=nodes, global_batch_tokens=32 * MICRO_BATCHES) for nodes in (1, 2))
    assert two.bottleneck != "communication"
    assert f"costs {two.exposed_comm_s / two.step_time_s:.0%} of the speed" in two.verdict
    assert f"2 nodes are {one.step_time_s / two.step_time_s:.2f} times as fast" in repr(two)
    assert "of the speed" not in one.verdict


@pytest.mark.parametrize("command", ["estimate", "crossover", "crossover --over nodes", "sweep"])
def test_commands_take_counts_as_people_write_them(command, capsys):
    def printed(batch, tokens):
        flags = ["--model", "gpt2", "--gpu", "4x4090", "--global-batch-tokens", batch, "--tokens", tokens]
        assert main([*command.split(), *flags, *["--json"] * (command != "sweep")]) == 0
        return capsys.readouterr().out

    text = printed("2M", "10B")
    assert text == printed("2000000", "1e10")
    assert text == printed("2 million" if command == "sweep" else "2,000,000", "10 billion")  # a sweep splits at commas
    assert "days" in (text.splitlines()[0].split(",") if command == "sweep" else json.loads(text))
