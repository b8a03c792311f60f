"""What DeepSpeed, the Trainer and peft hold and send, and cards that are unlike their kin."""

import pandas as pd
import pytest

import gpumodel as gm
from tests.scenarios import step_of

P, ROOT = 8_030_261_248, 2 * 128256 * 4096 + 4096
PAIR = {"model": "llama-3-8b", "gpu": "4090", "gpus_per_node": 2, "checkpointing": "full", "grad_accum": 8}
QLORA = {"model": "llama-3-8b", "gpu": "4090", "finetune": "qlora", "lora_rank": 32, "checkpointing": "full"}


def held(**settings):
    return step_of(**settings).memory.phases["loss"]


def test_zero1_keeps_whole_gradients_on_the_card_although_it_offloads():
    assert held(**PAIR, strategy="zero1", offload="optimizer")[:3] == (2 * P, 2 * P, 0)
    assert held(**PAIR, strategy="zero2", offload="optimizer")[:3] == (2 * P, 0, 0)
    assert not gm.estimate(**PAIR, strategy="zero1", offload="optimizer").fits


@pytest.mark.parametrize(
    ("settings", "gb"),
    [
        ({"strategy": "zero1"}, 1),
        ({"strategy": "zero2"}, 1),
        ({"strategy": "zero2", "overlap": True}, 2),
        ({"strategy": "ddp", "framework": "deepspeed"}, 0),
    ],
    ids=str,
)
def test_deepspeeds_buckets_whether_or_not_it_is_named(settings, gb):
    assert held(**PAIR, **settings).buffers == gb * 1e9


def test_the_trainer_reduces_once_a_step_under_fsdp_and_holds_whole_gradients():
    job = {**PAIR, "strategy": "fsdp", "framework": "hf-trainer"}
    assert (step_of(**job).communication.reductions, held(**job).gradients) == (1, 2 * P)
    assert held(**job, grad_bits=32).gradients == 4 * P
    job["sync"] = "micro_batch"
    assert (step_of(**job).communication.reductions, held(**job).gradients) == (8, 4 * P / 2)


def test_zero3_does_not_gather_a_small_model_twice():
    step = step_of("gpt2", gpu="4090", gpus_per_node=2, strategy="fsdp", framework="deepspeed")
    assert (step.communication.gather.bytes, step.communication.regather.bytes) == (2 * 124_439_808 / 2, 0)


def test_a_deepspeed_pipeline_overlaps_nothing():
    job = {**PAIR, "gpus_per_node": 4, "strategy": "zero1", "overlap": True}
    assert step_of(**job, pp=2).communication.overlap == 0 < step_of(**job).communication.overlap


def test_a_quantised_models_embedding_and_head_are_fp32_only_if_upcast():
    assert held(**QLORA, framework="hf-trainer").weights == held(**QLORA).weights
    assert held(**QLORA, framework="hf-trainer", upcast=True).weights - held(**QLORA).weights == pytest.approx(2 * ROOT)
    assert held(**QLORA, framework="hf-trainer", precision="bf16").weights < held(**QLORA).weights


def test_the_longest_plain_qlora_sequence_is_near_the_reported_one():
    """Unsloth's README gives 5,789 tokens for Hugging Face with FlashAttention-2 in 24 GB. In 2024, TRL upcast."""
    job = {**QLORA, "framework": "hf-trainer", "upcast": True, "optimizer": "adamw8bit"}
    assert gm.estimate(**job, seq_len=5789).fits
    assert not gm.estimate(**job, seq_len=round(1.15 * 5789)).fits


@pytest.mark.parametrize(
    ("settings", "reported_s"),
    [
        ({"gpu": "4090", "micro_batch": 4, "grad_accum": 64}, 13.78),
        ({"gpu": "A100 SXM 80GB", "gpus_per_node": 8, "strategy": "zero2", "micro_batch": 32}, 0.993),
    ],
    ids=["4090", "A100"],
)
def test_nanochat_is_inside_the_range(settings, reported_s):
    model = {"layers": 20, "hidden": 1280, "heads": 10, "ffn": 5120, "gated_mlp": False, "vocab": 65536}
    found = gm.estimate(**model, **settings, optimizer="muon", kernels="compiled")
    reported = found.tokens_per_s_per_gpu * found.step_time_s / reported_s
    assert found.tokens_per_s_per_gpu_low < reported < found.tokens_per_s_per_gpu_high


def test_deepspeed_hides_only_part_of_offloaded_weights():
    job = {"model": "llama-2-7b", "gpu": "A100 SXM 40GB", "gpus_per_node": 8, "strategy": "fsdp", "seq_len": 4096}
    job |= {"micro_batch": 2, "checkpointing": "full", "framework": "deepspeed"}
    wire_s = 3 * 2 * 6_738_415_616 / 8 / 31.5e9  # a shard goes up for each pass, and down after the step
    assert gm.estimate(**job, offload="params").step_time_s - gm.estimate(**job).step_time_s > wire_s


@pytest.mark.parametrize(("gpu", "least", "most"), [("H20", 0.93, 0.99), ("H100 SXM", 0.55, 0.8)])
def test_the_share_of_its_rating_that_a_hopper_reaches(gpu, least, most):
    step = step_of("llama-3-8b", gpu=gpu)
    assert least < step.kernels.roof.flops_per_s["linear"] / step.inputs.device.linear.flops_per_s < most


def test_a_p40_gains_no_arithmetic_from_16_bits():
    half, single = (step_of("gpt2", gpu="P40", precision=name).kernels.roof for name in ("fp16-mixed", "fp32"))
    assert half.flops_per_s["linear"] == single.flops_per_s["linear"] < 11.8e12


def test_the_range_is_widest_for_unknown_code():
    def width(**settings):
        found = gm.estimate("llama-3.2-1b", gpu="4090", micro_batch=2, **settings)
        return found.tokens_per_s_per_gpu_high / found.tokens_per_s_per_gpu_low

    run = {"model": "llama-3.2-1b", "gpu": "4090", "micro_batch": 2, "measured_step_time_s": 0.45}
    assert (
        max(width(framework="hf-trainer"), width(rig=gm.rig(pd.DataFrame([run]))))
        < width()
        == width(framework="other")
        < 1.9
    )
