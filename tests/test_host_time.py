"""The CPU's calls, and what differs between attention kernels and frameworks on the newest cards."""

import pytest
from scenarios import step_of

from gpumodel.core.host import calls_of

LLAMA = {"model": "llama-3-8b", "gpu": "8xH100 SXM"}  # 32 layers, each with 7 matrices


def calls(**settings):
    step = step_of(**LLAMA | settings)
    return calls_of(step.inputs, step.kernels.timed)


@pytest.mark.parametrize(
    ("settings", "forward"),
    [
        ({}, 0),  # DDP's reducer is C++
        ({"strategy": "fsdp"}, 32),
        ({"cp": 8, "cp_kind": "ulysses"}, 32 * 4),  # q, k, v and the output
        ({"cp": 8, "cp_kind": "ring"}, 32 * 7),
        ({"model": "mixtral-8x7b", "ep": 8}, 32 * 3),  # the counts, the tokens, and the results
        ({"pp": 8, "virtual_stages": 2, "grad_accum": 8}, 2 * 2),  # each virtual stage receives, and sends
    ],
    ids=str,
)
def test_the_collectives_that_python_starts(settings, forward):
    assert calls(**settings)[0].collectives == forward


def test_bitsandbytes_launches_three_kernels_from_python_for_each_matrix_in_each_pass():
    """Two unpack the nested scales and one the weights: `_dequant_linear_fallback` and `MatMul4Bit.backward`."""
    assert [one.custom for one in calls(finetune="qlora")] == [32 * 7 * 3] * 2
    assert [one.custom for one in calls(finetune="lora")] == [0, 0]


@pytest.mark.parametrize(
    ("settings", "hooks"),
    [
        ({"framework": "hf-trainer"}, True),
        ({"framework": "unsloth"}, False),  # it forces use_reentrant=True
        ({"framework": "deepspeed"}, False),
        ({"kernels": "compiled"}, False),
    ],
    ids=str,
)
def test_only_non_reentrant_checkpointing_pays_for_hooks(settings, hooks):
    assert (calls(checkpointing="full", **settings)[1].python > 0) == hooks


def attention_tflops(**settings):
    """Forward, over a causal sequence of 8,192 tokens with heads of 128."""
    step = step_of(**LLAMA | {"seq_len": 8192} | settings)
    (timed,) = (one for one in step.kernels.timed if one.op.kind == "attention")
    return timed.op.flops / timed.forward.seconds / 1e12


def test_attention_kernels_on_an_h100_are_near_their_benchmarks():
    """flashattn-029 and flashattn-035 of kernels.csv. A training step is somewhat slower than a benchmark."""
    assert 0.8 < attention_tflops(attention="flash") / 333 < 1.05
    assert 0.8 < attention_tflops(attention="flash3") / 602 < 1.05
    assert attention_tflops(attention="sdpa") == attention_tflops(attention="flash3")
    assert attention_tflops(gpu="4090", attention="flash3") == attention_tflops(gpu="4090", attention="flash")


def test_megatron_divides_all_of_a_layers_activations_among_its_tensor_ranks():
    """Korthikanti et al. 2022, equation 4: with sequence parallelism a layer saves 1/t of what it would alone."""

    def saved(tp):
        ops = step_of(**LLAMA, framework="megatron", kernels="fused", tp=tp).inputs.ops
        return sum(op.count * (op.saved_bytes + op.saved_output + op.saved_for_weight) for op in ops if op.in_layers)

    assert saved(8) == pytest.approx(saved(1) / 8)


def test_megatrons_distributed_optimizer_scatters_fp32_gradients_and_gathers_bf16_weights():
    step = step_of(**LLAMA, framework="megatron", strategy="zero1")
    assert step.sent.bytes == pytest.approx(7 / 8 * (4 + 2) * 8_030_261_248)
