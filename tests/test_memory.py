"""Peak memory, item by item. tests/oracle checks the saved activations against PyTorch."""

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.analysis.uncertainty import may_not_fit
from tests.scenarios import step_of

P, H, KV, FFN, HEADS, LAYERS, VOCAB = 1_100_048_384, 2048, 256, 5632, 32, 22, 32000
JOB = {"model": "tinyllama-1.1b", "gpu": "4090"}


def held(phase="optimizer step", **settings):
    return step_of(**JOB | settings).memory.phases[phase]


@pytest.mark.parametrize(
    ("settings", "weights", "gradients", "optimizer"),
    [
        ({"precision": "fp32"}, 4, 4, 8),
        ({"precision": "tf32"}, 4, 4, 8),
        ({"precision": "fp16-mixed"}, 4, 4, 8),
        ({"precision": "bf16-mixed"}, 4, 4, 8),
        ({"precision": "fp8"}, 4, 4, 8),
        ({"precision": "bf16"}, 2, 2, 4),
        ({"framework": "deepspeed"}, 2, 2, 12),
        ({"framework": "deepspeed", "precision": "bf16"}, 2, 2, 6),
        ({"master_weights": True}, 2, 2, 12),
        ({"framework": "megatron"}, 2, 4, 12),
        ({"optimizer": "adamw"}, 4, 4, 8),
        ({"optimizer": "adam"}, 4, 4, 8),
        ({"optimizer": "lamb"}, 4, 4, 8),
        ({"optimizer": "adamw8bit"}, 4, 4, 2),
        ({"optimizer": "sgd"}, 4, 4, 4),
        ({"optimizer": "muon"}, 4, 4, 4),
        ({"optimizer": "lion"}, 4, 4, 4),
        ({"optimizer": "adafactor"}, 4, 4, 0),
        ({"optimizer": "none"}, 4, 4, 0),
        ({"offload": "optimizer"}, 2, 0, 0),  # only DeepSpeed offloads one of the two
        ({"offload": "params"}, 0, 2, 12),
        ({"offload": "both"}, 0, 0, 0),
        ({"gpus_per_node": 4}, 4, 4, 8),
        ({"gpus_per_node": 4, "tp": 4}, 1, 1, 2),
        ({"gpus_per_node": 4, "nodes": 2, "strategy": "fsdp"}, 0.5, 0.5, 1),
        ({"gpus_per_node": 4, "nodes": 2, "strategy": "hsdp"}, 1, 1, 2),
    ],
    ids=str,
)
def test_bytes_held_for_each_parameter(settings, weights, gradients, optimizer):
    assert held(**settings)[:3] == pytest.approx((weights * P, gradients * P, optimizer * P))


def test_lora_keeps_frozen_weights_in_16_bits_and_trains_only_adapters():
    adapters = 12_615_680
    assert held(finetune="lora")[:3] == pytest.approx((2 * P + 4 * adapters, 4 * adapters, 8 * adapters))


@pytest.mark.parametrize(("precision", "per_width"), [("bf16", 20), ("bf16-mixed", 30)])
def test_a_llama_layer_saves_what_pytorch_does(precision, per_width):
    per_token = per_width * H + 4 * KV + 8 * FFN + 4 * HEADS + 8
    assert held("start of backward", precision=precision, micro_batch=3).activations == 3 * 2048 * LAYERS * per_token


def test_eager_attention_stores_six_bytes_a_score_and_whole_keys():
    eager, flash = (held("start of backward", attention=kind).activations for kind in ("eager", "flash"))
    assert eager - flash == 2048 * LAYERS * (6 * HEADS * 2048 + 4 * (H - KV) - 4 * HEADS)


@pytest.mark.parametrize(("precision", "size"), [("bf16", 2), ("bf16-mixed", 4)])
def test_checkpointing_keeps_each_layers_input(precision, size):
    none, selective, full = (
        held("start of backward", precision=precision, checkpointing=kind).activations
        for kind in ("none", "selective", "full")
    )
    assert full == size * 2048 * H * LAYERS
    assert full < selective < none


def test_autocast_keeps_a_16_bit_copy_of_the_matrices():
    assert held("loss").buffers == pytest.approx(2 * (P - VOCAB * H), rel=1e-3)
    assert held("loss", precision="bf16").buffers == 0


def test_accumulation_keeps_gradients_through_the_forward_pass():
    assert (held("loss").gradients, held("loss", grad_accum=2).gradients) == (0, 4 * P)


def test_the_first_stage_holds_a_micro_batch_for_each_stage():
    whole = held("start of backward").activations
    stages = {"gpus_per_node": 2, "pp": 2, "grad_accum": 8}
    assert held("start of backward", **stages).activations == whole
    assert held("start of backward", **stages, pipeline="sequential").activations == whole / 2


def test_fsdp_without_resharding_holds_every_gathered_layer():
    sharded = {"gpus_per_node": 8, "strategy": "fsdp"}
    assert held("loss", **sharded, reshard=False).buffers == 2 * P
    assert held("loss", **sharded).buffers < P / 2


@pytest.mark.parametrize("micro_batch", [1, 16])
def test_the_peak_is_the_largest_phase(micro_batch):
    phases = step_of(**JOB, micro_batch=micro_batch).memory.phases
    assert gm.estimate(**JOB, micro_batch=micro_batch).allocated_gib == max(map(sum, phases.values())) / 2**30


def test_a_job_that_does_not_fit_is_timed_marked_and_offered_remedies():
    step = gm.estimate("llama-2-7b", gpu="4090")
    assert not step.fits
    assert step.step_time_s > 0
    assert step.changes and all(change.step.fits for change in step.changes)
    assert gm.estimate("llama-2-7b", gpu="4090", finetune="qlora", checkpointing="full").fits


def test_offloading_says_what_the_host_must_hold():
    step = gm.estimate("llama-3-8b", gpu="4090", offload="both")  # fp32 weights, gradients and two moments
    assert any(f"{16 * 8_030_261_248 / 2**30:.0f} GiB" in note for note in step.notes)


def test_offloading_frees_nothing_where_the_cpu_shares_the_memory():
    job = {"gpu": "DGX Spark", "framework": "deepspeed", "checkpointing": "full"}
    kept, moved = held("loss", **job), held("loss", **job | {"offload": "both", "checkpointing": "offloaded"})
    assert (moved[:3], moved.activations) == (kept[:3], kept.activations)


def test_no_family_holds_less_than_its_preset():
    shape = {"family": "gpt2", "layers": 12, "hidden": 768, "positions": 1024}
    job = {"gpu": "4090", "gpus_per_node": 4, "strategy": "fsdp", "micro_batch": 16, "seq_len": 1024}
    logits = 16 * 1024 * 50257
    for model in ({"model": "gpt2"}, shape):
        assert step_of(**model, **job).memory.phases["loss"].temporaries == (14 - 4) * logits
    fp16, bf16 = (gm.estimate("bert-base-uncased", gpu="4090", precision=f"{half}-mixed") for half in ("fp16", "bf16"))
    assert fp16.allocated_gib == bf16.allocated_gib


def test_a_compiled_loss_holds_the_16_bit_logits_and_their_gradient():
    compiled, fused = (sum(held("loss", loss=loss)) for loss in ("compiled", "fused"))
    assert compiled - fused == (2 + 2) * 2048 * VOCAB


def test_the_range_holds_the_estimate_and_crosses_the_edge_first():
    lengths = np.arange(256, 16384, 64)
    found, step = (
        gm.estimate(**JOB, precision="bf16", seq_len=lengths),
        step_of(**JOB, precision="bf16", seq_len=lengths),
    )
    assert ((found.device_gib_low < found.device_gib) & (found.device_gib < found.device_gib_high)).all()
    assert (may_not_fit(step) == found.fits & (found.device_gib_high > 24)).all()
    assert 0 < may_not_fit(step).sum() < found.fits.sum() < len(lengths)
