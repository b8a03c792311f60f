"""The what-if search, sure leads, notes, and the words that carry them."""

import math
import pickle
import random
import re

import pytest

import gpumodel as gm
from gpumodel.analysis import roots
from gpumodel.analysis.answer_text import change_words, estimate_text, shown_changes
from gpumodel.analysis.uncertainty import lead_margin, may_not_fit, surely_faster
from gpumodel.analysis.what_if import KINDS, helpful_changes, tried
from gpumodel.core.constants import Factors
from gpumodel.inputs.rig import Rig
from gpumodel.reports.notes import flag, sentences
from gpumodel.reports.words import duration, money

TINY = {"model": "tinyllama-1.1b", "gpu": "4x4090", "grad_accum": 8}
SLOW_NETWORK = {"model": "gpt2", "gpu": "4090", "nodes": 2, "micro_batch": 4, "inter_gbps_per_node": 1}
JOBS = [
    TINY,
    SLOW_NETWORK,
    {**TINY, "strategy": "fsdp", "framework": "hf-trainer"},
    {"model": "llama-3-8b", "gpu": "4090"},
    {"model": "llama-3-8b", "gpu": "4090", "framework": "pytorch"},
    {"model": "llama-3-8b", "gpu": "2x8x4090", "micro_batch": 4},
    {
        "model": "llama-3-8b",
        "gpu": "2x8xH100 SXM",
        "inter_gbps_per_node": 10,
        "strategy": "fsdp",
        "framework": "deepspeed",
    },
    {"model": "llama-3.1-70b", "gpu": "4x3090", "finetune": "lora"},
    {"model": "llama-3.1-70b", "gpu": "2x3090", "tp": 2},
    {"model": "resnet-50", "gpu": "2x3090", "micro_batch": 1024},
]


def rate(answer):
    return answer.tokens_per_s_per_gpu * answer.scenario.cluster.gpus


def offered(**job):
    return [change.settings for change in gm.estimate(**job).changes]


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_advice_can_be_followed_and_gains_what_it_says(job):
    before = gm.estimate(**job)
    assert before.changes
    for change in before.changes:
        cluster = {name: getattr(before.scenario.cluster, name) for name in ("gpu", "gpus_per_node", "nodes")}
        after = gm.estimate(**job | cluster | change.settings)
        assert after.fits
        assert after.scenario.ready_made()
        assert rate(after) / rate(before) == pytest.approx(change.gain)
    order = [(0 if before.fits else list(KINDS).index(one.kind), -one.gain) for one in before.changes]
    assert order == sorted(order)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_an_answer_fits_a_screen(job):
    lines = estimate_text(gm.estimate(**job), flag).splitlines()
    assert len(lines) <= 28
    assert max(map(len, lines)) <= 120


def test_remedies_are_shown_fastest_first_under_the_mildest():
    answer = gm.estimate(**TINY)
    gains = [change.gain for change in shown_changes(answer)]
    assert gains == sorted(gains, reverse=True)
    assert gains[0] > answer.changes[0].gain
    assert "--strategy zero1" in estimate_text(answer, flag).splitlines()[0]


@pytest.mark.parametrize("gpu", ["4090", "4x4090", "3090+4090"])
def test_a_remedy_leaves_room_where_the_usual_savings_can(gpu):
    changes = gm.estimate("llama-3-8b", gpu=gpu).changes
    assert {"method", "same"} <= {change.kind for change in changes}
    assert not any(may_not_fit(change.step) for change in changes if change.kind != "hardware")


@pytest.mark.parametrize("gpu", ["4090", "4x4090"])
def test_local_steps_on_one_machine_bring_no_remedy_that_cannot_run(gpu):
    changes = gm.estimate("llama-3-8b", gpu=gpu, local_steps=8).changes
    assert changes
    assert all(change.scenario.ready_made() for change in changes)


def test_sharding_the_optimizer_is_offered_before_anything_that_changes_what_is_learned():
    first = gm.estimate(**TINY).changes[0]
    assert (first.settings, first.kind) == ({"strategy": "zero1"}, "same")


@pytest.mark.parametrize("gpu", ["4090", "2x4090", "8x3090"])
def test_full_training_is_offered_where_the_planner_finds_that_it_fits(gpu):
    assert len(gm.plan("llama-3-8b", gpu=gpu, global_batch_tokens=2**16)) > 0
    assert gm.estimate("llama-3-8b", gpu=gpu).changes[0].kind == "same"


def test_compiling_is_offered_to_fused_kernels():
    job = {"model": "llama-3-8b", "gpu": "4090", "finetune": "qlora", "seq_len": 4096, "checkpointing": "full"}
    assert {"kernels": "compiled"} in offered(**job, kernels="fused")


def test_another_micro_batch_keeps_the_global_batch_where_it_can():
    assert {"micro_batch": 4, "grad_accum": 2} in offered(model="gpt2", gpu="4090", seq_len=128, grad_accum=8)


def test_settings_that_must_stay_are_left_alone():
    answer = gm.estimate(**TINY)
    changes = helpful_changes(answer.scenario, answer.step, keep=["strategy"])
    assert changes
    assert not any("strategy" in change.settings for change in changes)


def test_a_rigs_slow_kernels_are_no_gain_of_a_better_host():
    job = {"model": "gpt2", "gpu": "2x4090", "micro_batch": 8}
    rig = Rig(factors=Factors(kernel_speed=0.5, memory_speed=0.5))
    answer = gm.estimate(**job, rig=rig)
    (host,) = (one for one in answer.changes if one.kind == "hardware")
    assert 1 < host.gain <= 1 / answer.scaling_efficiency


def test_lossy_ways_to_send_less_are_offered_only_where_the_network_is_the_limit():
    def lossy(**job):
        return [one for one in gm.estimate(**job).changes if {"local_steps", "compression"} & one.settings.keys()]

    assert sorted(said.topic for one in lossy(**SLOW_NETWORK) for said in one.notes) == ["local_steps", "powersgd"]
    assert not lossy(**SLOW_NETWORK | {"inter_gbps_per_node": 400})
    assert not lossy(**SLOW_NETWORK | {"inter_gbps_per_node": 400, "gpus_per_node": 4, "host": "risers"})
    assert not lossy(model="gpt2", gpu="4x4090", host="risers")


@pytest.mark.parametrize("lossy", [{"local_steps": 8}, {"compression": "powersgd"}])
def test_an_answer_that_uses_one_carries_its_note(lossy):
    assert {"local_steps", "powersgd"} & {one.topic for one in gm.estimate(**SLOW_NETWORK, **lossy).typed_notes}


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_the_verdict_gives_the_largest_part_first(job):
    answer = gm.estimate(**job)
    largest = max(answer.compute_s, answer.memory_s, answer.overhead_s, answer.exposed_comm_s, answer.bubble_s)
    assert re.search(r"takes (\d+%)", answer.verdict)[1] == f"{largest / answer.step_time_s:.0%}"


def test_a_job_at_the_cards_limit_may_not_fit():
    needed_gib = gm.estimate("gpt2", gpu="4090", micro_batch=8).step.memory.needed_bytes / 2**30
    tight, roomy = (gm.estimate("gpt2", gpu="4090", micro_batch=8, memory_gib=needed_gib * x) for x in (1.01, 3))
    assert tight.fits
    assert tight.verdict.partition(":")[0].endswith("-bound, and may not fit")
    assert tight.sure_fit.scenario.training != tight.scenario.training
    assert not may_not_fit(tight.sure_fit.step)
    assert "may not fit" not in roomy.verdict.partition(":")[0]


@pytest.mark.parametrize(
    ("idle", "used"),
    [
        ({"lora_rank": 16}, {"finetune": "lora"}),
        ({"lora_targets": "attention"}, {"finetune": "qlora"}),
        ({"local_steps": 8}, {"nodes": 2}),
        ({"powersgd_rank": 8}, {"compression": "powersgd", "nodes": 2}),
        ({"reshard": False}, {"strategy": "fsdp", "nodes": 2}),
    ],
    ids=str,
)
def test_a_setting_is_called_idle_only_where_it_is(idle, used):
    def called_idle(**settings):
        notes = gm.estimate("gpt2", gpu="4090", **settings).typed_notes
        return [one.text().partition(":")[0] for one in notes if one.topic == "no_effect"]

    assert (called_idle(**idle), called_idle(**idle, **used)) == (list(idle), [])


def test_notes_are_said_once_in_the_callers_names():
    idle, again = (gm.estimate("gpt2", gpu="4090", lora_rank=8).typed_notes[-1] for _ in range(2))
    (said,) = sentences([idle, again], flag)
    assert "--lora-rank" in said
    assert "--finetune lora" in said
    assert "finetune=lora" in str(idle)


def test_an_answer_can_be_pickled_with_its_notes():
    answer = gm.estimate("gpt2", gpu="4x4090", lora_rank=8)
    assert answer.notes == pickle.loads(pickle.dumps(answer)).notes


def test_a_stated_network_is_not_called_assumed():
    def topics(**network):
        return {note.topic for note in gm.estimate("gpt2", gpu="2x4x4090", **network).typed_notes}

    said = [topics(), topics(inter_gbps_per_node=25), topics(inter_gbps_per_node=25, rdma=True)]
    assert [one & {"network", "transport"} for one in said] == [{"network"}, {"transport"}, set()]


def step(**job):
    return gm.estimate(**job).step


def test_a_lead_is_sure_though_the_ranges_overlap():
    job = {"model": "llama-3-8b", "finetune": "lora", "checkpointing": "full", "gpus_per_node": 4, "bus_gb_s": 15}
    fast, slow = (gm.estimate(**job, gpu=gpu) for gpu in ("5090", "4090"))
    assert fast.tokens_per_s_per_gpu_low < 1.1 * slow.tokens_per_s_per_gpu_high
    assert surely_faster(fast.step, slow.step)
    assert not surely_faster(slow.step, fast.step)


def test_no_lead_is_sure_between_twins_or_where_the_unknown_host_decides():
    job = {"model": "tinyllama-1.1b", "precision": "bf16", "micro_batch": 2}
    one, two = step(**job, gpu="4090"), step(**job, gpu="2x4090")
    assert not any([surely_faster(one, one), surely_faster(one, two), surely_faster(two, one)])
    assert lead_margin(step(**job, gpu="2x4090", bus_gb_s=10), one) < lead_margin(two, one)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_root_is_found_either_way(sign):
    assert roots.root(lambda x: sign * (x * x - 2), 0.1, 100) == pytest.approx(math.sqrt(2), rel=1e-5)
    assert roots.root(lambda x: sign * (x + 1), 0.1, 100) is None


def test_durations_and_money_are_in_everyday_units():
    assert list(map(duration, (0.34, 46.2, 0.011 * 86400, 5 * 3600, 2.1 * 86400))) == [
        *("340 ms", "46.2 s", "16 min", "5 h", "2.1 days")
    ]
    assert list(map(money, (0.272, 70.4, 9203))) == ["$0.27", "$70", "$9,200"]


def test_lora_is_offered_before_qlora_where_it_fits():
    changes = gm.estimate("tinyllama-1.1b", gpu="4x4090", grad_accum=8).changes
    assert next(change.settings["finetune"] for change in changes if "finetune" in change.settings) == "lora"


def seeded_jobs(count):
    """Jobs as people run them. About half do not fit."""
    draw = random.Random(7)
    options = {
        "strategy": ["zero1", "zero2", "fsdp"],
        "framework": ["hf-trainer", "deepspeed", "unsloth"],
        "finetune": ["lora", "qlora"],
        "micro_batch": [2, 6, 16],
        "seq_len": [512, 8192],
        "checkpointing": ["full"],
        "bus_gb_s": [1, 10],
    }
    for _ in range(count):
        job = {name: draw.choice(values) for name, values in options.items() if draw.random() < 0.35}
        job["model"] = draw.choice(["gpt2", "llama-3.2-1b", "llama-3.2-3b", "llama-3-8b", "qwen3-14b"])
        job |= {"gpu": draw.choice(["3060", "4090", "A6000"]), "gpus_per_node": draw.choice([1, 2, 4, 8])}
        job |= draw.choice([{}, {}, {"nodes": 2}]) | draw.choice(
            [{}, {"grad_accum": 4}, {"global_batch_tokens": 2**21}]
        )
        yield job


def test_advice_applies_without_refusal_and_gives_its_gain():
    for job in seeded_jobs(60):
        before = gm.estimate(**job)
        for change in before.changes:
            after = gm.estimate(**job | change.settings)
            assert after.fits, (job, change.settings)
            assert after.scenario.ready_made() or not before.scenario.ready_made(), (job, change.settings)
            assert rate(after) / rate(before) == pytest.approx(change.gain), (job, change.settings)
            if "global_batch_tokens" in job:
                assert after.to_dict()["tokens_per_step"] == pytest.approx(job["global_batch_tokens"], rel=0.2)


def test_a_remedy_has_no_part_that_it_does_not_need():
    """Without any one of its settings the job cannot run, does not fit, or loses the room that the remedy gave."""
    checked = 0
    for job in seeded_jobs(60):
        before = gm.estimate(**job)
        for change in [] if before.fits else before.changes:
            for name in change.settings.keys() - {"grad_accum"}:
                rest = {other: value for other, value in change.settings.items() if other != name}
                if name in ("micro_batch", "tp", "pp"):
                    rest.pop("grad_accum", None)
                for less in tried(before.scenario, before.step, [rest]):
                    has_room = less.step.fits and (may_not_fit(change.step) or not may_not_fit(less.step))
                    assert not has_room, (job, change.settings, name)
                    checked += 1
    assert checked > 100


def test_the_same_batch_rearranged_comes_before_lora():
    """The Trainer accumulates under no_sync, where FSDP holds whole gradients. One micro-batch of two needs none."""
    job = {"model": "qwen3-14b", "gpu": "2x4090", "framework": "hf-trainer", "strategy": "fsdp", "offload": "both"}
    first = offered(**job, checkpointing="full", loss="fused", grad_accum=2)[0]
    assert first == {"micro_batch": 2, "grad_accum": 1}


@pytest.mark.parametrize("cards", [{"machines": "2x3090"}, {"gpu": "2x3090"}])
def test_more_gpus_are_not_offered_as_a_flag_that_would_be_refused(cards):
    text = estimate_text(gm.estimate("llama-3.2-3b", **cards), flag, details=True)
    assert "4 x RTX 3090" in text
    assert "--gpus-per-node" not in text


@pytest.mark.parametrize("machines", ["1x3090; 1x3070", "1x3070; 1x3090", "1x4090+1x3070+1x3060"])
def test_a_verdict_names_the_card_whose_memory_it_gives(machines):
    assert "of the RTX 3070's 8." in gm.estimate("llama-3-8b", finetune="lora", machines=machines).verdict


def test_a_need_just_above_the_card_does_not_read_as_equal_to_it():
    needed_gib = gm.estimate("gpt2", gpu="4090", micro_batch=16).step.memory.needed_bytes / 2**30
    verdict = gm.estimate("gpt2", gpu="4090", micro_batch=16, memory_gib=needed_gib - 0.004).verdict
    needs, has = map(float, re.search(r"needs ([\d.]+) GiB of each card's (\d+\.\d+)", verdict).groups())
    assert needs > has


def test_the_mildest_fix_is_a_sure_one_where_there_is_one():
    answer = gm.estimate("llama-3-8b", finetune="lora", machines="1x3090; 1x3070")
    sure = next(change for change in answer.changes if change.kind == "same" and not may_not_fit(change.step))
    assert f"The fix that changes least is {change_words(sure)}." in " ".join(repr(answer).split())
