"""Properties of plans and comparisons over seeded jobs, and a lead in words."""

import random

import pytest

import gpumodel as gm
from gpumodel.jobs.edits import config_edits
from gpumodel.planning.ranking import lead_words

SEEDS = range(12)


def seeded(seed):
    draw = random.Random(seed).choice
    job = {
        "model": draw(["gpt2", "llama-3.2-1b", "llama-3.2-3b", "qwen3-8b"]),
        "finetune": draw(["full", "lora", "qlora"]),
        "seq_len": draw([512, 1024, 4096]),
        "global_batch_samples": draw([8, 24, 128]),
        "framework": draw([None, None, "hf-trainer", "pytorch"]),
    }
    rig = {
        "gpu": draw(["3090", "4090", "5090"]),
        "gpus_per_node": draw([1, 2, 3, 4, 8]),
        "memory_gib": draw([8, 12, 16, 24]),
        "bus_gb_s": draw([1.3, 5, 15]),
    }
    return job, rig


def better_rigs(rig):
    card = gm.GPU.named(rig["gpu"])
    yield rig | {"memory_gib": rig["memory_gib"] * 1.1}
    yield rig | {"memory_gib": rig["memory_gib"] * 2}
    yield rig | {"bus_gb_s": rig["bus_gb_s"] * 1.5}
    yield rig | {"bf16_tflops": card.bf16_tflops * 1.2, "memory_gb_s": card.memory_gb_s * 1.2}
    yield rig | {"grad_bits": 16}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_better_card_or_setting_never_makes_a_rig_rank_worse(seed):
    job, rig = seeded(seed)
    rigs, plan = [rig, *better_rigs(rig)], gm.compare(rigs={"mine": rig}, tokens="1B", **job).plans["mine"].recommended
    # Fused kernels take longer to launch, so they are no better in a step that launches limit
    if plan is None or gm.estimate(**plan.settings | {"kernels": "fused"}).step_time_s <= plan.step_time_s:
        rigs.append(rig | {"kernels": "fused"})
    first, *better = gm.compare(rigs=rigs, tokens="1B", **job)
    slower = [row["name"] for row in better if (row["tokens_per_s"] or 0) < (first["tokens_per_s"] or 0) * (1 - 1e-9)]
    assert slower == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plan_s_settings_apply_and_give_its_speed_and_its_code(seed):
    job, rig = seeded(seed)
    plans, compared = gm.plan(**job, **rig), gm.compare(rigs={"mine": rig}, tokens="1B", **job).plans["mine"]
    for plan in filter(None, [plans.recommended, compared.recommended, *plans[:3]]):
        again = gm.estimate(**plan.settings)
        assert (again.step_time_s, again.fits) == (plan.step_time_s, True)
        assert "No library" not in plan.launch_settings()
        assert plan.needs_custom_code == (plan.settings["tp"] * plan.settings["pp"] > 1)
    if any(not plan.needs_custom_code for plan in plans):
        assert not plans.recommended.needs_custom_code


@pytest.mark.parametrize("gpu", ["4090", "4x4090", "2xH100 SXM"])
@pytest.mark.parametrize(
    "config",
    [
        "base_model: Qwen/Qwen3-1.7B\nsequence_len: 2048\nmicro_batch_size: 1\ngradient_accumulation_steps: 8\n",
        "model_name_or_path: Qwen/Qwen3-8B\nstage: sft\nfinetuning_type: lora\ncutoff_len: 2048\nbf16: true\n"
        "per_device_train_batch_size: 1\ngradient_accumulation_steps: 8\n",
    ],
    ids=["axolotl", "LLaMA-Factory"],
)
def test_a_job_gets_only_plans_that_its_tool_can_run(config, gpu):
    plans = gm.plan(job=config, gpu=gpu)
    for plan in [plans.recommended, *plans]:
        assert config_edits(plans.scenario, plan.choices) is not None
        assert gm.estimate(**plan.settings).step_time_s == plan.step_time_s


def lead(first, second):
    job = {"model": "llama-3.2-1b", "gpu": "8x4090", "strategy": "fsdp"}
    answers = gm.estimate(**job | first), gm.estimate(**job | second)
    return answers[0].tokens_per_s_per_gpu / answers[1].tokens_per_s_per_gpu, *lead_words(*answers, ("A", "B"))


def test_a_sure_lead_is_given_with_its_size_and_no_doubt():
    ratio, headline, doubt = lead({"bus_gb_s": 2}, {"bus_gb_s": 12})
    assert (headline, doubt) == (f"B is {1 / ratio:.1f} times as fast as A.", "")


def test_a_likely_lead_names_the_winner_and_what_is_unknown():
    ratio, headline, doubt = lead({"bus_gb_s": 10}, {})
    assert headline == f"A is probably {ratio:.1f} times as fast as B."
    assert "bandwidth between the GPUs of" in doubt
    assert doubt.endswith("B.")


def test_only_a_small_lead_is_too_close_to_call():
    assert lead({"bus_gb_s": 10}, {"bus_gb_s": 10.1})[1].startswith("Too close to call")


def test_a_chunked_loss_is_searched_where_only_the_layers_are_fused():
    """axolotl fuses LoRA's kernels by itself. These logits are 5 GB in fp32, and the loss holds several copies."""
    job = "base_model: Qwen/Qwen2.5-7B\nadapter: qlora\nload_in_4bit: true\nsequence_len: 8192\n"
    for plans in (gm.plan(job=job, gpu="4090"), gm.compare(rigs={"mine": "4090"}, job=job, tokens="1B").plans["mine"]):
        assert plans.recommended.surely_fits
        assert "liger_fused_linear_cross_entropy: true" in plans.why


def test_deepspeed_s_third_stage_is_not_called_fsdp():
    assert (
        "Recommended: ZeRO-3"
        in gm.plan("llama-3-8b", gpu="8xA100 SXM 80GB", framework="deepspeed", strategy="fsdp").why
    )


def test_no_plan_is_recommended_for_the_casts_that_it_saves():
    plans = gm.plan("gpt2", gpu="2xA100 SXM 80GB", strategy=None, loss="eager", checkpointing="none", micro_batch=8)
    ddp, zero1 = (next(plan for plan in plans if plan.choices["strategy"] == name) for name in ("ddp", "zero1"))
    assert zero1.gain_from_casts(ddp) == pytest.approx(zero1.speed_over(ddp), rel=0.1)
    assert ddp.gain_from_casts(zero1) == 1
    assert plans.recommended is not zero1
    assert "no published run measures" in gm.plan("gpt2", gpu="4090").why


def test_single_gpus_are_ranked_on_deepspeed_only_beside_rigs_that_have_its_gain():
    def strategy(*others):
        return gm.compare("gpt2", ["4090", *others], tokens="1B").plans["4090"].recommended.choices["strategy"]

    assert (strategy("3090"), strategy("2x4090")) == ("ddp", "zero1")
    compared = gm.compare("gpt2", ["4090", "2x4090"], tokens="1B")
    assert "strategy=ddp, offload=none ranks all rigs without it" in " ".join(repr(compared).split())
    plain = gm.compare("gpt2", ["4090", "2x4090"], tokens="1B", strategy="ddp", offload="none")
    assert all(plans.recommended.step.inputs.recipe.autocast for plans in plain.plans.values())
