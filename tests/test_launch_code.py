"""What `plan` prints, without PyTorch. tests/oracle/test_launch_settings.py runs it."""

import ast
import itertools
import json

import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import Scenario
from gpumodel.inputs.frameworks import STRATEGIES
from gpumodel.inputs.runnable import LAUNCHED, TRAINERS
from gpumodel.planning.launch import launch_settings

RIG = {"model": "llama-3.2-1b", "gpu": "4090", "gpus_per_node": 4, "nodes": 2, "micro_batch": 2, "grad_accum": 4}
EXTRAS = [
    {},
    {"tp": 2, "checkpointing": "selective"},
    {"pp": 2, "precision": "fp16-mixed", "pipeline": "sequential"},
    {"finetune": "qlora", "lora_targets": "attention", "train_embeddings": "head", "optimizer": "adamw8bit"},
    {"offload": "optimizer", "checkpointing": "offloaded", "objective": "dpo", "mean_seq_len": 100},
    {"offload": "both", "kernels": "compiled", "precision": "fp8", "grad_bits": 32},
    {"local_steps": 8, "loss": "fused", "precision": "tf32", "overlap": False},
    {"model": "resnet-50", "finetune": "full", "precision": "bf16", "optimizer": "sgd"},
]


def printed(**settings):
    """The code, and the DeepSpeed JSON if there is one."""
    code, _, config = launch_settings(Scenario.of(**{**RIG, **settings})).partition("ds_config.json.\n")
    return code, json.loads(config or "null")


@pytest.mark.parametrize("extra", EXTRAS, ids=str)
def test_there_is_code_exactly_where_a_mix_is_ready_made(extra):
    for framework, strategy in itertools.product(LAUNCHED, STRATEGIES.keys() - {"single"}):
        settings = {**extra, "framework": framework, "strategy": strategy}
        scenario = Scenario.of(**{**RIG, **settings})
        if not scenario.unavailable():
            code, _ = printed(**settings)
            assert bool(ast.parse(code).body) == scenario.ready_made(), settings
            assert [line for line in code.splitlines() if len(line) > 120] == []


@pytest.mark.parametrize(
    "mix",
    [
        {"finetune": "lora", "tp": 2},
        {"strategy": "zero2", "pp": 2},
        {"strategy": "fsdp", "pp": 2},
        {"strategy": "hsdp", "offload": "optimizer"},
        {"strategy": "ddp", "offload": "optimizer"},
        {"strategy": "zero2", "sync": "step"},
    ],
    ids=str,
)
def test_a_mix_that_no_library_has_gets_no_code_and_is_named(mix):
    code, config = printed(**mix)
    assert (ast.parse(code).body, config) == ([], None)
    assert all(f"{name}={value}" in code for name, value in mix.items())


@pytest.mark.parametrize(("strategy", "stage"), [("zero1", 1), ("zero2", 2), ("fsdp", 3)])
def test_deepspeed_json_matches_its_plan(strategy, stage):
    settings = {"strategy": strategy, "offload": "optimizer", "micro_batch": 2, "grad_bits": 32, "tp": 1}
    text = gm.plan("gpt2", gpu="4x4090", global_batch_samples=64, **settings)[0].launch_settings()
    config = json.loads(text[text.index("{") :])
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    assert [config[name] for name in batch] == [64, 2, 8]
    assert config["zero_optimization"]["stage"] == stage
    assert config["zero_optimization"]["offload_optimizer"]["device"] == "cpu"
    assert "offload_param" not in config["zero_optimization"]
    assert (config["bf16"], config["communication_data_type"]) == ({"enabled": True}, "fp32")


def test_a_card_s_name_stays_in_its_comment():
    card = gm.GPU("my card\r\nZZ = 1", fp32_tflops=80, bf16_tflops=160, memory_gib=24, memory_gb_s=1000)
    code = gm.plan("gpt2", machines=[[card], ["3090"]], framework="pytorch").recommended.launch_settings()
    lines = [line for line in code.splitlines() if "ZZ" in line]
    assert lines
    assert all(line.startswith("#") for line in lines)


@pytest.mark.parametrize("framework", [None, *LAUNCHED])
def test_every_listed_plan_has_code_for_its_own_framework(framework):
    plans = gm.plan("tinyllama-1.1b", gpu="4x4090", global_batch_tokens=2**18, framework=framework)
    for plan in plans:
        text = plan.launch_settings()
        assert ("Trainer(" in text, "train_step" in text) == (framework in TRAINERS, framework not in TRAINERS)
        if framework in ("pytorch", "deepspeed"):
            assert ("import deepspeed" in text) == (framework == "deepspeed")


@pytest.mark.parametrize(
    ("settings", "deepspeed"),
    [
        ({"framework": "pytorch", "strategy": "zero2"}, True),
        ({"framework": "hf-trainer", "pp": 2}, False),
        ({"framework": "deepspeed", "strategy": "hsdp"}, False),
        ({"framework": "megatron", "strategy": "zero1"}, True),
    ],
)
def test_code_for_another_framework_says_so_first(settings, deepspeed):
    code, config = printed(**settings)
    assert f"framework={settings['framework']}" in code.splitlines()[0]
    assert ("train_step" in code, config is not None) == (True, deepspeed)


@pytest.mark.parametrize(
    ("gpu", "attention", "plain", "masked"),
    [
        ("4090", "flash", "sdpa", "flash_attention_2"),
        ("4090", "flash3", "sdpa", "flash_attention_2"),
        ("H200", "flash", "flash_attention_2", "flash_attention_2"),
        ("H200", "flash3", "sdpa", "flash_attention_3"),
        ("B200", "flash3", "sdpa", "flash_attention_4"),
        ("B200", "sdpa", "sdpa", "sdpa"),
    ],
)
def test_the_code_names_the_attention_that_was_timed(gpu, attention, plain, masked):
    for mean_seq_len, name in ((None, plain), (100, masked)):
        assert f'attn_implementation="{name}"' in printed(gpu=gpu, attention=attention, mean_seq_len=mean_seq_len)[0]
    assert ("hybrid" in printed(model="gemma-4-12b", gpu=gpu, attention=attention)[0]) == (attention != "sdpa")
