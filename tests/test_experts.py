"""A mixture's experts, as each library runs, adapts and quantises them; and bitsandbytes' 8-bit layers."""

import itertools

import pandas as pd
import pytest

import gpumodel as gm
from gpumodel.core.recipe import ExpertsKernel
from tests.job_files import AXOLOTL
from tests.scenarios import step_of

MODEL = "qwen3-30b-a3b"
LAYERS, EXPERTS, HIDDEN, FFN = 48, 128, 2048, 768
EXPERT_PARAMS = LAYERS * EXPERTS * 3 * HIDDEN * FFN
ATTENTION_ADAPTERS = LAYERS * 16 * (2 * (HIDDEN + 4096) + 2 * (HIDDEN + 512))


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ({"gpu": "H100 SXM"}, "GROUPED"),
        ({"gpu": "B200", "framework": "unsloth"}, "GROUPED"),
        ({"gpu": "H100 SXM", "precision": "fp16-mixed"}, "CPP_LOOP"),
        ({"gpu": "H100 SXM", "framework": "megatron"}, "CPP_LOOP"),
        ({"gpu": "4090"}, "CPP_LOOP"),
        ({"gpu": "5090", "framework": "hf-trainer"}, "CPP_LOOP"),
        ({"gpu": "4090", "framework": "unsloth"}, "FUSED"),
        ({"gpu": "4090", "framework": "unsloth", "experts_kernel": "grouped_mm"}, "CPP_LOOP"),
        ({"gpu": "H100 SXM", "experts_kernel": "eager"}, "LOOP"),
    ],
)
def test_the_kernel_follows_the_framework_and_the_card(settings, kernel):
    assert step_of(MODEL, **settings).inputs.recipe.experts_kernel is ExpertsKernel[kernel]


def launches(**settings):
    return sum(op.count * op.launches for op in step_of(MODEL, **settings).inputs.ops if op.in_layers)


@pytest.mark.parametrize(
    ("gpu", "kernel", "each"), [("H100 SXM", "grouped", 0), ("4090", "grouped", 2), ("4090", "loop", 12)]
)
def test_launches_for_each_further_expert(gpu, kernel, each):
    few, many = (launches(gpu=gpu, experts_kernel=kernel, experts=experts) for experts in (8, 128))
    assert many - few == pytest.approx(120 * each, abs=1e-9)


def test_a_mixture_is_faster_than_a_dense_model_of_its_size():
    job = {"gpu": "8xH200", "strategy": "fsdp", "checkpointing": "full"}
    assert gm.estimate(MODEL, **job).tokens_per_s_per_gpu > gm.estimate("qwen3-32b", **job).tokens_per_s_per_gpu


@pytest.mark.parametrize(
    ("settings", "of_an_expert"),
    [
        ({"framework": "unsloth"}, (HIDDEN + 2 * FFN) + (FFN + HIDDEN)),  # 642.5M in all, as Unsloth reports
        ({"lora_targets": "attention", "lora_on_experts": True}, (HIDDEN + 2 * FFN) + (FFN + HIDDEN)),
        ({"experts_kernel": "loop"}, 3 * (HIDDEN + FFN)),
        ({"lora_on_experts": False}, 0),
        ({"lora_targets": "attention"}, 0),
    ],
)
def test_adapters_on_experts(settings, of_an_expert):
    trained = step_of(MODEL, gpu="4090", finetune="lora", **settings).inputs.trained_params
    assert trained == pytest.approx(ATTENTION_ADAPTERS + LAYERS * EXPERTS * 16 * of_an_expert)


def test_only_layers_with_experts_have_their_adapters():
    """GLM-4.7-Flash has 47 layers. The first is dense, and the others have 64 experts of 2048 x 1536."""
    job = {"model": "zai-org/GLM-4.7-Flash", "gpu": "4090", "framework": "unsloth"}
    more = step_of(**job).inputs.trained_params - step_of(**job, lora_on_experts=False).inputs.trained_params
    assert more == pytest.approx(46 * 64 * 16 * ((2048 + 2 * 1536) + (1536 + 2048)))


def test_a_30b_mixture_fits_a_4090_only_with_quantised_experts():
    job = {"model": MODEL, "gpu": "4090", "finetune": "qlora", "checkpointing": "full", "seq_len": 512}
    job |= {"framework": "hf-trainer", "lora_on_experts": False}
    plain, quantised = gm.estimate(**job), gm.estimate(**job, quantize_experts=True)
    weights = [one.step.inputs.workload.state.weights for one in (plain, quantised)]
    assert weights[0] - weights[1] == pytest.approx(EXPERT_PARAMS * (2 - 4.127 / 8))
    assert (plain.fits, quantised.fits) == (False, True)
    assert "leaves the experts in 16 bits" in repr(plain)
    assert gm.estimate(MODEL, gpu="4090", framework="unsloth", seq_len=190, micro_batch=2).fits  # a published run


def test_without_checkpointing_peft_keeps_a_merged_copy_of_all_experts():
    job = {"model": MODEL, "gpu": "B200", "finetune": "lora", "seq_len": 1, "lora_on_experts": True}
    held = step_of(**job).memory.phases["start of backward"].activations
    assert held == pytest.approx(2 * EXPERT_PARAMS, rel=0.001)


def test_a_table_of_mixtures_gives_each_row_its_own_result():
    names = ("model", "gpu", "framework", "finetune", "experts_kernel")
    choices = (
        (MODEL, "gpt2"),
        ("4090", "H100 SXM"),
        ("hf-trainer", "unsloth"),
        ("full", "qlora"),
        (None, "loop", "fused"),
    )
    rows = [dict(zip(names, values, strict=True)) for values in itertools.product(*choices)]
    table = gm.predict(pd.DataFrame(rows))
    for name in ("step_time_s", "device_gib"):
        assert table[name].tolist() == pytest.approx([getattr(gm.estimate(**row), name) for row in rows])


def test_a_sweep_from_dense_to_many_experts():
    job = {"model": "350M", "gpu": "4090", "finetune": "qlora", "layers": 8, "hidden": 1024, "family": "llama"}
    singly = [gm.estimate(**job, experts=experts).step_time_s for experts in (1, 8, 64)]
    assert gm.sweep(**job, experts=[1, 8, 64])["step_time_s"].tolist() == pytest.approx(singly)


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ("use_scattermoe: true", {"experts_kernel": "fused", "quantize_experts": False}),
        ("use_sonicmoe: true\nquantize_moe_experts: true", {"experts_kernel": "fused", "quantize_experts": True}),
        ("experts_implementation: eager", {"experts_kernel": "loop", "quantize_experts": False}),
        ("lora_target_parameters: [mlp.experts.gate_up_proj, mlp.experts.down_proj]", {"lora_on_experts": True}),
    ],
)
def test_a_jobs_keys_for_experts_are_read(keys, settings):
    assert settings.items() <= gm.read_job(f"{AXOLOTL}{keys}\n")["settings"].items()


def test_8_bit_layers_save_their_inputs_and_hold_up_a_small_step():
    job = {"model": "llama-3-8b", "gpu": "4090", "finetune": "lora", "precision": "bf16", "seq_len": 256}
    narrow, wide = step_of(**job, base_bits=8), step_of(**job)
    saved = [step.memory.phases["start of backward"].activations for step in (narrow, wide)]
    assert saved[0] - saved[1] == pytest.approx(32 * 256 * 2 * (6 * 4096 + 14336))
    assert narrow.schedule.step_s > wide.schedule.step_s
    assert narrow.model_flops == pytest.approx(wide.model_flops)


@pytest.mark.parametrize("model", ["qwen3.5-35b-a3b", "gemma-4-26b-a4b", "gpt-oss-20b"])
def test_experts_that_peft_cannot_find_get_adapters_only_when_asked(model):
    def trained(**settings):
        return step_of(model, gpu="B200", finetune="lora", **settings).inputs.trained_params

    assert trained() == trained(lora_on_experts=False) < trained(lora_on_experts=True) / 10
    assert trained(framework="unsloth") == trained(lora_on_experts=True)


@pytest.mark.parametrize(("framework", "offered"), [("hf-trainer", True), ("pytorch", False)])
def test_quantising_the_experts_is_a_remedy_where_the_framework_can(framework, offered):
    answer = gm.estimate(MODEL, gpu="4090", finetune="qlora", framework=framework)
    on_the_card = [one for one in answer.changes if one.kind == "method" and "offload" not in one.settings]
    assert any(one.settings.get("quantize_experts") for one in on_the_card) == offered


@pytest.mark.parametrize("path", ["shared_expert.", "mlp.shared_experts.", "mlp.", "", "mlp.experts."])
def test_a_path_that_leads_past_the_experts_gives_them_no_adapters(path):
    names = [f"{path}{name}_proj" for name in ("gate", "up", "down")]
    job = {"model": "qwen3-next-80b-a3b", "gpu": "B200", "finetune": "lora"}
    shared = 48 * 16 * 3 * (2048 + 512)
    for given in ({"lora_targets": ",".join(names)}, {"job": f"sequence_len: 8\nlora_target_modules: {names}\n"}):
        trained = gm.estimate(**job, **given).step.inputs.trained_params
        assert (trained == pytest.approx(shared)) == (path not in ("", "mlp.experts."))


@pytest.mark.parametrize(
    ("name", "settings", "bits"),
    [
        ("Qwen/Qwen3-30B-A3B-GPTQ-Int4", {"finetune": "lora"}, 4.127),
        ("Qwen/Qwen3-30B-A3B-GPTQ-Int8", {"finetune": "lora"}, 8),
        (None, {"job": "base_model: nvidia/Qwen3-30B-A3B-NVFP4\nadapter: lora\nuse_sonicmoe: true\n"}, 4.5),
        (MODEL, {"finetune": "qlora", "framework": "hf-trainer", "experts_kernel": "fused"}, 16),
    ],
)
def test_the_checkpoint_and_not_the_kernel_decides_the_experts_bits(name, settings, bits):
    few, many = (gm.estimate(name, gpu="B200", lora_on_experts=False, ffn=ffn, **settings) for ffn in (FFN, 2 * FFN))
    more = many.step.inputs.workload.state.weights - few.step.inputs.workload.state.weights
    assert more == pytest.approx(EXPERT_PARAMS * bits / 8)


def test_a_30b_mixture_on_one_card_is_offered_quantised_experts_without_adapters():
    answer = gm.estimate(MODEL, gpu="4090", finetune="qlora", checkpointing="full", loss="fused")
    assert {"quantize_experts": True, "lora_on_experts": False} in [one.settings for one in answer.changes]
    job = AXOLOTL.replace("meta-llama/Meta-Llama-3-8B", MODEL)
    why = " ".join(gm.plan(job=job, gpu="4090").why.split())
    assert all(key in why for key in ("quantize_moe_experts: true", "lora_target_linear: false", "o_proj]"))
    plans = gm.plan(MODEL, gpu="4090", framework="unsloth")
    assert {plan.settings["offload"] for plan in plans} == {"none"}
    assert "lora_on_experts=no" in plans.why.replace("False", "no")


def test_a_tool_that_shards_only_16_bit_weights_is_offered_that():
    job = f"model_name_or_path: {MODEL}\nstage: sft\nquantization_bit: 4\nper_device_train_batch_size: 1\nbf16: true\n"
    answer = gm.estimate(job=job, gpu="8x4090")
    assert {"finetune": "lora", "strategy": "fsdp"}.items() <= answer.changes[0].settings.items()
    assert "give its FSDP config" in " ".join(answer.notes)
    assert gm.estimate(job=[job, "distributed_type: FSDP\nnum_processes: 8\n"], gpu="4090").fits


def test_a_job_on_deepspeed_is_offered_quantised_experts():
    job = AXOLOTL.replace("meta-llama/Meta-Llama-3-8B", "mixtral-8x7b") + "deepspeed: deepspeed_configs/zero2.json\n"
    assert "quantize_moe_experts: true" in " ".join(repr(gm.estimate(job=job, gpu="2xL40S")).split())


def test_attention_sinks_are_never_timed_on_sdpa():
    job = {"model": "gpt-oss-20b", "gpu": "H200", "finetune": "lora", "framework": "hf-trainer", "seq_len": 32768}
    found = gm.estimate(**job, checkpointing="full", loss="fused")
    assert found.device_gib == gm.estimate(**job, checkpointing="full", loss="fused", attention="eager").device_gib
    assert found.changes[0].settings == {"attention": "flash"} and "attention sinks" in " ".join(found.notes)
    with pytest.raises(gm.InputError, match="SDPA cannot run attention sinks"):
        gm.estimate(**job, attention="sdpa")


def test_a_sweep_over_checkpoints_can_be_predicted_again():
    job = {"gpu": "H200", "finetune": "lora"}
    table = gm.sweep(model=[MODEL, "Qwen/Qwen3-30B-A3B-GPTQ-Int4", "nvidia/Qwen3-30B-A3B-NVFP4"], **job)
    assert table.allocated_gib.nunique() == 3
    assert gm.predict(table[["model"]], **job).allocated_gib.tolist() == pytest.approx(table.allocated_gib.tolist())


def test_a_checkpoint_of_8_bit_weights_multiplies_in_16_bits_and_is_loaded_as_it_is():
    job = {"gpu": "H200", "finetune": "lora", "global_batch_samples": 1, "checkpointing": "none"}
    stored, plain = (gm.plan(name, **job).recommended for name in ("Qwen/Qwen3-8B-GPTQ-Int8", "qwen3-8b"))
    assert stored.step.kernels.flops == pytest.approx(plain.step.kernels.flops)
    assert "as it is stored" in stored.launch_settings() and "bitsandbytes" not in stored.launch_settings()


def test_settings_that_the_jobs_tool_refuses_are_named():
    job = f"model_name_or_path: {MODEL}\nstage: sft\nquantization_bit: 4\nper_device_train_batch_size: 1\nbf16: true\n"
    for strategy, refused in (("zero2", False), ("fsdp", True)):
        notes = " ".join(gm.estimate(job=job, gpu="8xH200", strategy=strategy).notes)
        assert (
            "LLaMA-Factory cannot run this mix: strategy=fsdp, framework=deepspeed, base_bits=4" in notes
        ) == refused
