"""What fine-tuning jobs do: short samples, LoRA's targets, trained embeddings, narrow bases, offloading and DPO."""

import pytest

import gpumodel as gm
from tests.scenarios import step_of

GIB = 2**30
LORA = {"model": "llama-3-8b", "gpu": "4090", "finetune": "lora", "lora_rank": 32, "checkpointing": "full"}
LAYER_PARAMS = 6_979_584_000


def test_the_mean_length_sets_the_time_and_the_cap_sets_the_memory():
    unpacked = gm.estimate(**LORA, seq_len=4096, mean_seq_len=300)
    short, long = gm.estimate(**LORA, seq_len=300), gm.estimate(**LORA, seq_len=4096)
    assert (unpacked.step_time_s, unpacked.tokens_per_s_per_gpu) == (short.step_time_s, short.tokens_per_s_per_gpu)
    assert unpacked.allocated_gib == pytest.approx(long.allocated_gib)


def test_a_mean_above_the_cap_is_refused():
    with pytest.raises(gm.InputError, match="mean_seq_len"):
        gm.estimate(**LORA, seq_len=256, mean_seq_len=300)


@pytest.mark.parametrize(
    ("settings", "params"),
    [
        ({}, 83_886_080),
        ({"train_embeddings": "both"}, 1_134_559_232),
        ({"lora_targets": "q_proj, v_proj"}, 32 * 32 * ((4096 + 4096) + (4096 + 1024))),
        ({"lora_targets": "mlp"}, 32 * 32 * 3 * (4096 + 14336)),
    ],
)
def test_trained_parameters(settings, params):
    assert step_of(**LORA | settings).inputs.trained_params == params


@pytest.mark.parametrize("typed", ["q_proj,v_proj", "v + q", ["query", "value"], "['self_attn.q_proj', 'v_proj']"])
def test_targets_as_people_type_them(typed):
    assert gm.Training(lora_targets=typed).lora_targets == "q+v"


def test_an_eight_bit_base_takes_one_byte_a_weight():
    wide, narrow = (step_of(**LORA, base_bits=bits).memory.phases["loss"].weights for bits in (16, 8))
    assert wide - narrow == LAYER_PARAMS


def test_a_fused_loss_holds_no_logits():
    eager, fused = (step_of(**LORA, loss=loss).memory.phases["loss"] for loss in ("eager", "liger"))
    assert sum(eager) - sum(fused) == 14 * 2048 * 128256  # three fp32 tensors, and the 16-bit logits


def test_offloading_moves_every_layers_input_to_the_host():
    job = {**LORA, "seq_len": 65536, "finetune": "qlora", "kernels": "fused"}
    kept, moved = (step_of(**job | {"checkpointing": how}).memory.phases["loss"] for how in ("full", "unsloth"))
    assert kept.activations - moved.activations == 32 * 65536 * 4096 * 2 == 16 * GIB


def test_dpo_runs_two_sequences_and_a_reference_pass():
    job = {"model": "tinyllama-1.1b", "gpu": "4090", "precision": "bf16"}
    dpo, pair = step_of(**job, objective="dpo"), step_of(**job, micro_batch=2)
    assert (dpo.kernels.forward_s, dpo.kernels.backward_s) == pytest.approx(
        (2 * pair.kernels.forward_s, pair.kernels.backward_s)
    )
    assert dpo.memory.phases["loss"].weights == 2 * pair.memory.phases["loss"].weights


def test_a_window_shortens_attention():
    """Of 4,096 queries, the first 1,024 see 512 keys on average, and the others see 1,024."""
    job = {"model": "mistral-7b-v0.3", "gpu": "4090", "seq_len": 4096}
    whole, sliding = (
        next(op.flops for op in step_of(**job, **window).inputs.ops if op.kind == "attention")
        for window in ({}, {"sliding_window": 1024})
    )
    assert sliding / whole == pytest.approx((1024 * 512 + 3072 * 1024) / (4096 * 2048))


def test_t5_counts_its_two_lengths():
    """t5-small: 6 + 6 layers of width 512, an MLP of 2,048 and 32,128 words. 2 FLOPs a weight, 4 a pair and width."""
    source, target, width = 256, 32, 512
    projection, mlp = 2 * width * width, 4 * width * 2048
    encoder = source * (4 * projection + mlp) + 4 * source * source * width
    decoder = target * (6 * projection + mlp) + source * 2 * projection + 4 * target * (target + source) * width
    step = step_of("t5-small", gpu="4090", seq_len=source, target_len=target)
    assert step.model_flops / 3 == pytest.approx(6 * (encoder + decoder) + 2 * target * width * 32128)
