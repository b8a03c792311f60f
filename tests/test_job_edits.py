"""The edits that a job is offered. tests/oracle/test_fine_tuning_tools.py gives them to the tools themselves."""

import itertools

import pytest
import yaml

import gpumodel as gm
from gpumodel.jobs.edits import config_edits
from gpumodel.jobs.notes import edit_words
from tests.job_files import ACCELERATE, AXOLOTL, CHANGES, DEEPSPEED, FULL, LLAMA_FACTORY, SWIFT, TRAINER, TRL, edited

FSDP2 = "fsdp_version: 2\nfsdp_config: {fsdp_offload_params: true}\n"


def edits(job, gpu="8x4090", **settings):
    return config_edits(gm.estimate("qwen3-8b", job=job, gpu=gpu).scenario, settings)


@pytest.mark.parametrize(
    ("job", "settings", "expected"),
    [
        (
            FULL + "batch_size: 8",
            {"micro_batch": 2, "grad_accum": 4},
            {"gradient_accumulation_steps": 4, "batch_size": None},
        ),
        (FULL, {"finetune": "lora"}, {"adapter": "lora", "lora_r": 16, "lora_alpha": 32, "lora_target_linear": True}),
        (
            FULL + "optimizer: adamw_bnb_8bit",
            {"strategy": "fsdp"},
            {"fsdp_version": 2, "optimizer": "adamw_torch_8bit"},
        ),
        (FULL + FSDP2, {"offload": "none"}, {"fsdp_config": {"fsdp_offload_params": False}}),
        (FULL + FSDP2, {"strategy": "ddp", "offload": "none"}, {"fsdp_config": None}),
        (FULL + "chunked_cross_entropy: true", {"loss": "fused"}, {"chunked_cross_entropy": False}),
        (FULL + "adapter: lora\nload_in_8bit: true", {"finetune": "qlora", "base_bits": 4}, {"load_in_8bit": False}),
        (TRL + "activation_checkpointing: true", {"checkpointing": "none"}, {"activation_checkpointing": False}),
        (LLAMA_FACTORY, {"strategy": "fsdp"}, {"deepspeed": "examples/deepspeed/ds_z3_config.json"}),
        (LLAMA_FACTORY + "fsdp: full_shard", {"strategy": "zero2"}, {"fsdp": None}),
    ],
    ids=range(10),
)
def test_an_edit_is_whole_and_removes_what_conflicts_with_it(job, settings, expected):
    found = edits(job, **settings)
    assert expected.items() <= yaml.safe_load("\n".join(found)).items()
    assert len({line.partition(":")[0] for line in found}) == len(found)


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        (FULL + "optimizer: muon", {"strategy": "zero1"}),
        (FULL, {"offload": "both", "strategy": "fsdp", "gpu": "4090"}),
        (FULL + "rl: dpo", {"loss": "fused"}),
        (FULL + "optimizer: adamw_bnb_8bit", {"strategy": "zero2", "offload": "optimizer"}),
        (LLAMA_FACTORY + "quantization_bit: 8", {"strategy": "fsdp"}),
        (LLAMA_FACTORY.replace("8B", "8B-GPTQ"), {"strategy": "fsdp"}),
        (LLAMA_FACTORY + "pure_bf16: true", {"strategy": "fsdp"}),
        ([LLAMA_FACTORY, DEEPSPEED], {"pp": 8}),
        ([LLAMA_FACTORY, DEEPSPEED], {"checkpointing": "selective"}),
        ([FULL, DEEPSPEED], {"precision": "bf16"}),  # DeepSpeed keeps fp32 weights all the same
        (TRAINER, {"finetune": "lora"}),
        (LLAMA_FACTORY + "deepspeed: examples/deepspeed/ds_z3_config.json", {"kernels": "compiled"}),
        (LLAMA_FACTORY.replace("8B", "8B-AWQ"), {"kernels": "compiled"}),
    ],
    ids=range(13),
)
def test_what_a_tool_cannot_run_is_not_offered(job, settings):
    assert edits(job, **settings) is None


def test_each_edit_is_written_for_the_file_that_decides_it():
    assert edits([AXOLOTL, DEEPSPEED], micro_batch=4) == ["micro_batch_size: 4 (in The text)"]
    assert edits(DEEPSPEED, strategy="zero1") == ['"zero_optimization": {"stage": 1}']
    assert edits(ACCELERATE, strategy="zero2")[0] == "distributed_type: DEEPSPEED"
    assert edits(SWIFT + "\n", strategy="zero2") == ["--deepspeed zero2"]
    scenario = gm.estimate(job=AXOLOTL, gpu="4090").scenario
    assert edit_words(scenario, {"micro_batch": 2, "gpus_per_node": 2}) == "micro_batch_size: 2, gpus_per_node=2"


@pytest.mark.parametrize("job", [AXOLOTL, FULL, FULL + FSDP2, LLAMA_FACTORY, TRL, TRAINER], ids=range(6))
def test_the_edited_file_is_the_job_that_was_timed(job):
    hardware = {"model": "qwen3-8b", "gpu": "4x4090"}
    job = yaml.safe_dump(yaml.safe_load(job))
    before, offered = gm.estimate(job=job, **hardware).scenario, 0
    for settings in itertools.chain(CHANGES, (a | b for a, b in itertools.pairwise(CHANGES))):
        if found := config_edits(before, settings):
            offered += 1
            timed = gm.estimate(job=yaml.safe_dump(edited(job, found)), **hardware)
            for same in (type(timed)(before.replace(**settings)), gm.estimate(job=job, **hardware, **settings)):
                assert (same.step_time_s, same.device_gib) == pytest.approx((timed.step_time_s, timed.device_gib)), (
                    found
                )
    assert offered >= 10


@pytest.mark.parametrize(
    ("job", "attention"),
    [
        (FULL + "attn_implementation: flash_attention_2", "flash"),
        (FULL + "attn_implementation: flash_attention_3", "flash3"),
        (FULL + "attn_implementation: flex_attention", "flash"),
        (TRL + "attn_implementation: kernels-community/vllm-flash-attn3", "flash3"),
        (LLAMA_FACTORY + "flash_attn: fa3", "flash3"),
        (SWIFT + " --attn_impl flash_attention_4\n", "flash3"),
    ],
    ids=range(6),
)
def test_each_flash_attention_is_read(job, attention):
    assert gm.read_job(job + "\n")["settings"]["attention"] == attention


@pytest.mark.parametrize(("gpu", "advised"), [("H200", True), ("RTX PRO 6000", False)])
def test_flash_attention_3_is_advised_where_it_is_faster(gpu, advised):
    job = AXOLOTL.replace("2048", "32768") + "flash_attention: true\n"
    assert ("flash_attention_3" in repr(gm.estimate(job=job, gpu=gpu, loss="fused"))) == advised


def test_flash_attention_alone_is_refused_for_heads_that_it_cannot_take():
    job = FULL.replace("Qwen/Qwen3-8B", "google/gemma-4-12B-it") + "attn_implementation: flash_attention_2\n"
    with pytest.raises(gm.InputError, match="gemma4_hybrid_attn_impl"):
        gm.estimate(job=job, gpu="B200")
    hybrid = gm.estimate(job=job + "gemma4_hybrid_attn_impl: true\n", gpu="B200")
    assert hybrid.step_time_s == gm.estimate(job=job, gpu="B200", attention="flash").step_time_s
