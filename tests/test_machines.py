"""Mixed GPUs. Expected values come from the estimates for identical GPUs, which other tests check."""

import dataclasses
import itertools
import json
import pickle

import numpy as np
import pandas as pd
import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import RESULTS
from gpumodel.cli import main
from gpumodel.core.step import Step
from gpumodel.heterogeneous.partition import Worker, partition

BOXES = "2x3090; 4x4090"
JOB = {"model": "tinyllama-1.1b", "precision": "bf16", "seq_len": 1024}
FREE_LINKS = {"bus_gb_s": 1e6}
PARTS = ("compute_s", "memory_s", "overhead_s", "exposed_comm_s", "bubble_s")


def alone(gpu, **settings):
    return gm.estimate(**JOB | settings, gpu=gpu)


@pytest.mark.parametrize("balance", ["equal", "speed"])
@pytest.mark.parametrize("machines", ["4x4090; 4x4090", "2x4x4090", ["4 x RTX 4090", "4090x4"], "2x4090+2x4090;4x4090"])
def test_like_machines_give_exactly_the_plain_answer(machines, balance):
    job = {**JOB, "strategy": "fsdp", "grad_accum": 4}
    plain = gm.estimate(**job, gpu="4090", gpus_per_node=4, nodes=2)
    assert gm.estimate(**job, machines=machines, balance=balance).to_dict() == plain.to_dict()


@pytest.mark.parametrize(
    "settings",
    [{}, {"strategy": "fsdp"}, {"tp": 2}, {"local_steps": 10}, {"strategy": "hsdp"}, {"offload": "optimizer"}],
)
@pytest.mark.parametrize("balance", ["equal", "speed"])
def test_a_renamed_card_is_timed_as_the_card_itself(settings, balance):
    card = gm.GPU.named("4090")
    twin = dataclasses.replace(card, name="twin")
    job = {"model": "gpt2", "micro_batch": 2, "grad_accum": 4, **settings}
    found = gm.estimate(**job, machines=[[card] * 2, [twin] * 2], balance=balance).to_dict()
    assert len(found.pop("cards")) == 2
    assert found == pytest.approx(gm.estimate(**job, gpu="2x2x4090").to_dict())


@pytest.mark.parametrize("pipeline", ["1f1b", "sequential"])
def test_a_pipeline_of_renamed_cards_is_close_to_the_plain_one(pipeline):
    cards = [[dataclasses.replace(gm.GPU.named("4090"), name=name)] * 2 for name in ("one", "other")]
    job = {**JOB, "pp": 4, "grad_accum": 16, "pipeline": pipeline, **FREE_LINKS}
    plain = gm.estimate(**job, gpu="2x2x4090")
    assert gm.estimate(**job, machines=cards).step_time_s == pytest.approx(plain.step_time_s, rel=0.03)


def test_with_equal_batches_all_wait_for_the_slowest():
    found = gm.estimate(**JOB, **FREE_LINKS, machines=BOXES, grad_accum=32)
    slow, fast = (alone(gpu, grad_accum=32).step_time_s for gpu in ("3090", "4090"))
    assert found.step_time_s == pytest.approx(slow, rel=0.02)
    assert [cards.waiting_s for cards in found.cards] == pytest.approx([0, slow - fast], rel=0.03)
    assert [cards.share for cards in found.cards] == pytest.approx([2 / 6, 4 / 6])


@pytest.mark.parametrize("machines, counts", [(BOXES, (2, 4)), ("3x3090+5x4090", (3, 5))])
def test_balanced_cards_add_their_rates(machines, counts):
    found = gm.estimate(**JOB, **FREE_LINKS, machines=machines, grad_accum=64, balance="speed")
    rates = counts * np.array([alone(gpu, grad_accum=64).tokens_per_s_per_gpu for gpu in ("3090", "4090")])
    assert sum(counts) * found.tokens_per_s_per_gpu == pytest.approx(rates.sum(), rel=0.03)
    assert [cards.share for cards in found.cards] == pytest.approx(rates / rates.sum(), abs=0.02)
    assert found.samples_per_s_per_gpu * found.step_time_s == pytest.approx(64)


def test_dealing_is_as_good_as_trying_every_split():
    random = np.random.default_rng(0)
    for _ in range(100):
        unit_s, fixed_s, room = random.uniform(1, 4, 3), random.uniform(0, 3, 3), random.integers(4, 12, 3)
        total = random.integers(3, room.sum() + 1)
        dealt = np.array(partition(total, [Worker(1, *worker) for worker in zip(unit_s, fixed_s, room, strict=True)]))
        splits = np.array(
            [one for one in itertools.product(*(range(1, most + 1) for most in room)) if sum(one) == total]
        )
        assert (splits == dealt).all(axis=1).any()
        assert max(fixed_s + dealt * unit_s) == pytest.approx((fixed_s + splits * unit_s).max(axis=1).min())


def test_a_fast_card_takes_no_more_than_it_holds():
    job = {"model": "gpt2", "seq_len": 1024}
    sizes = gm.sweep(**job, gpu="2x4080", micro_batch=range(1, 40))
    most = sizes[sizes.fits].micro_batch.max()
    job |= {"machines": "4080+A6000", "micro_batch": most + 2}
    assert not gm.estimate(**job).fits
    found = gm.estimate(**job, balance="speed")
    assert found.fits
    assert [cards.micro_batch for cards in found.cards] == [most, most + 4]


def test_fsdp_shards_equally_and_keeps_the_count_of_micro_batches():
    job = {"model": "llama-3.2-3b", "strategy": "fsdp", "checkpointing": "full", "seq_len": 512, "grad_accum": 3}
    small = gm.estimate(**job, machines="3xH100 PCIe+3060")
    assert small.device_gib == gm.estimate(**job, gpu="4x3060").device_gib
    assert (small.fits, [cards.fits for cards in small.cards]) == (False, [True, False])
    dealt = gm.estimate(**job, **FREE_LINKS, machines=BOXES, micro_batch=5, balance="speed")
    assert [(cards.micro_batch, cards.grad_accum) for cards in dealt.cards] == [(3, 3), (6, 3)]


def test_a_pipeline_deals_layers_by_speed_and_memory():
    job = {**JOB, **FREE_LINKS, "machines": "3090; 4090", "pp": 2, "grad_accum": 256, "seq_len": 2048}
    equal, dealt = gm.estimate(**job), gm.estimate(**job, balance="speed")
    assert sum(cards.layers for cards in dealt.cards) == 22
    both = sum(alone(gpu, grad_accum=256, seq_len=2048).tokens_per_s_per_gpu for gpu in ("3090", "4090"))
    assert equal.tokens_per_s_per_gpu * 1.2 < dealt.tokens_per_s_per_gpu == pytest.approx(both / 2, rel=0.07)
    large = {**job, "model": "llama-3.2-3b", "machines": "4070; A6000"}
    assert (gm.estimate(**large).fits, gm.estimate(**large, balance="speed").fits) == (False, True)


def test_one_card_without_bf16_decides_the_precision():
    job = {"model": "gpt2", "machines": "4090+T4"}
    assert gm.estimate(**job).to_dict() == gm.estimate(**job, precision="fp16-mixed").to_dict()
    assert "no_bf16" in [note.topic for note in gm.estimate(**job).typed_notes]


def test_the_slowest_link_decides_the_collective():
    found = gm.estimate(**JOB, machines=BOXES, inter_gbps_per_node=1)
    sent = 2 * 5 / 6 * 2 * 1.1e9  # a ring of six, and two bytes a gradient
    assert found.comm_bytes_per_gpu == pytest.approx(sent, rel=0.01)
    assert sent / 125e6 < found.comm_s < 1.25 * sent / 125e6
    narrow = gm.estimate("gpt2", machines="4090+4060 Ti").comm_s  # which has eight lanes
    assert narrow == gm.estimate("gpt2", gpu="2x4060 Ti").comm_s > gm.estimate("gpt2", gpu="2x4090").comm_s


@pytest.mark.parametrize("gbps, faster", [(1, True), (400, False)])
def test_it_says_whether_the_slowest_box_earns_its_place(gbps, faster):
    job = {**JOB, "grad_accum": 64, "balance": "speed"}
    found = gm.estimate(**job, machines=BOXES, inter_gbps_per_node=gbps)
    gain = 4 * gm.estimate(**job, gpu="4x4090").tokens_per_s_per_gpu / (6 * found.tokens_per_s_per_gpu)
    assert found.without_slowest.gain == pytest.approx(gain)
    assert (gain > 1) == faster
    assert "4 x RTX 4090 alone" in repr(found) and "4 x RTX 4090 alone" in found._repr_html_()
    assert "mixed_gpus" in [note.topic for note in found.typed_notes]


@pytest.mark.parametrize(
    "settings, named",
    [
        ({"machines": "4090; MI300X"}, "machines: NVIDIA and AMD"),
        ({"machines": "2x3090; 2x4090", "tp": 4}, "tp:"),
        ({"machines": "3090+4090", "tp": 2, "balance": "speed"}, "balance:"),
        ({"machines": BOXES, "strategy": "hsdp"}, "strategy:"),
        ({"machines": "4090+T4", "precision": "bf16"}, "precision: the T4"),
        ({"machines": "3090+4090", "intra_link": "nvlink-bridge"}, "intra_link:"),
        ({"machines": BOXES, "nodes": 3}, "machines:.*nodes"),
        ({"machines": BOXES, "gpu": "H100 SXM"}, "machines:.*gpu"),
        ({"machines": BOXES, "memory_gib": 48}, "memory_gib:"),
        *(({"machines": count}, "machines:.*nodes") for count in (2, "2", 2.0)),
        *(({"machines": text}, "machines:") for text in ("", ";", [], "0x4090;3090", "2x9999", "2x3090, 4x4090")),
        ({"machines": "999999999x8x4090; 3090"}, "machines:"),
    ],
)
def test_impossible_mixes_are_refused_by_name(settings, named):
    with pytest.raises(gm.InputError, match=f"^{named}"):
        gm.estimate(**{"model": "tinyllama-1.1b", **settings})


def test_inference_refuses_mixed_gpus_only():
    with pytest.raises(gm.InputError, match=r"^machines:"):
        gm.infer("llama-3-8b", machines=BOXES)
    assert gm.infer("llama-3-8b", machines="2x4090").to_dict() == gm.infer("llama-3-8b", gpu="2x4090").to_dict()


def test_a_sweep_and_a_table_agree_with_single_estimates():
    axes = {"machines": [BOXES, "3060+4090; 2x3090+2x4090", "6x4090"], "balance": ["equal", "speed"]}
    axes |= {"strategy": ["ddp", "fsdp"], "micro_batch": [1, 8], "grad_accum": [1, 8], "pp": [1, 3]}
    axes |= {"local_steps": [1, 20]}
    grid = gm.sweep(**JOB, **axes)
    grid = grid[grid.error == ""]
    table = gm.predict(grid[list(axes)], **JOB)
    pd.testing.assert_frame_equal(
        table[list(RESULTS)], grid[list(RESULTS)].astype({"bottleneck": table.bottleneck.dtype})
    )
    for row in grid.to_dict("records")[::5]:
        one = gm.estimate(**JOB, **{name: row[name] for name in axes})
        assert {name: getattr(one, name) for name in RESULTS} == pytest.approx({name: row[name] for name in RESULTS})
    assert (grid[list(PARTS)] >= -1e-9).all(axis=None)
    assert np.allclose(grid[list(PARTS)].sum(axis=1), grid.step_time_s)
    flat = grid[grid.pp == 1].set_index(list(axes))
    equal, dealt = (flat.xs(balance, level="balance") for balance in axes["balance"])
    assert (dealt.step_time_s <= equal.step_time_s)[equal.fits].all()
    assert dealt.fits[equal.fits].all()


@pytest.mark.parametrize("over", ["inter_gbps_per_node", "local_steps", "grad_accum"])
def test_a_crossover_is_where_the_links_take_as_long_as_the_work(over):
    job = {**JOB, "machines": BOXES, "grad_accum": 16, "balance": "speed", "inter_gbps_per_node": 1}
    value = gm.crossover(**job, over=over).value
    steps = [gm.estimate(**job | {over: max(1, round(value * factor))}) for factor in (0.8, 1.2)]
    assert [step.bottleneck == "communication" for step in steps] == [True, False]


def test_a_count_in_a_machines_column_stays_a_hint():
    with pytest.warns(UserWarning, match="nodes"):
        table = gm.predict(pd.DataFrame({"model": ["gpt2"], "gpu": ["4090"], "machines": [2]}))
    assert table.step_time_s[0] == gm.estimate("gpt2", gpu="4090").step_time_s


def test_every_way_to_name_them_gives_one_answer(capsys):
    expected = gm.estimate("gpt2", machines=BOXES).to_dict()
    cluster = gm.Cluster(machines=["2 x RTX 3090", "4090x4"])
    assert cluster.gpus == 6
    assert gm.estimate("gpt2", pickle.loads(pickle.dumps(cluster))).to_dict() == expected
    assert gm.estimate("gpt2", gpu=BOXES).to_dict() == expected
    assert gm.estimate("gpt2", cluster, gpu="4x4090", nodes=1).to_dict() == gm.estimate("gpt2", gpu="4x4090").to_dict()
    assert main(["estimate", "--model", "gpt2", "--machines", BOXES, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cards"] == expected["cards"]


@pytest.mark.parametrize("machines", ["1x3090; 1x3070", "1x3070; 1x3090", "1x4090; 2x3070; 1x3090"])
def test_a_memory_verdict_names_the_card_whose_capacity_it_gives(machines):
    answer = gm.estimate("llama-3-8b", finetune="lora", machines=machines)
    assert answer.step.fullest_gpu.name == "RTX 3070"
    assert "of the RTX 3070's 8" in " ".join(repr(answer).split())


@pytest.mark.parametrize("machines", [BOXES, "4x3090; 4x4090"])
@pytest.mark.parametrize("settings", [{}, {"strategy": "fsdp"}, {"tp": 2}, {"local_steps": 8}, {"grad_accum": 6}])
def test_what_each_kind_of_card_reuses_is_what_it_would_work_out(machines, settings):
    mixed = gm.estimate(**JOB, **settings, machines=machines, micro_batch=4, balance="speed").step
    for step in (one for share in mixed.shares for one in (share.timed, share.held)):
        fresh = Step(dataclasses.replace(step.inputs, workload=None), step.constants)
        assert step.results() == fresh.results()


@pytest.mark.parametrize("balance", ["equal", "speed"])
def test_offloading_frees_nothing_on_a_card_that_shares_the_hosts_memory(balance):
    job = {"strategy": "fsdp", "offload": "both", "checkpointing": "offloaded", "balance": balance}
    answer = gm.estimate("llama-3.1-70b", machines="1xDGX Spark; 1xH100 SXM", **job)
    assert {cards.gpu: cards.fits for cards in answer.cards} == {"DGX Spark": False, "H100 SXM": True}
    assert not answer.fits
