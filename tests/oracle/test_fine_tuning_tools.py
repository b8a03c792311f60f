"""What a job's keys are taken to mean, against peft and TRL themselves."""

import copy
import dataclasses
import itertools
import json
import sys
import types

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, ModelConfig, SFTConfig

import gpumodel as gm
from gpumodel.jobs.edits import config_edits
from tests.job_files import AXOLOTL, CHANGES, FULL, TRL, edited
from tests.oracle.references import config_of, tiny

TINY = tiny("llama", num_key_value_heads=2, tie_word_embeddings=False)


@pytest.fixture
def folder(tmp_path):
    config_of(TINY).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize(
    ("targets", "saved"),
    [
        (None, None),
        ("all-linear", None),
        (["k_proj", "o_proj", "gate_proj"], ["lm_head"]),
        (["down_proj"], ["embed_tokens", "lm_head"]),
    ],
)
def test_what_trains_is_what_peft_trains(folder, targets, saved):
    keys = {"lora_r": 4, "lora_target_modules": targets, "lora_modules_to_save": saved}
    step = gm.estimate(job=json.dumps({"model_name_or_path": folder, "use_peft": True, **keys}), gpu="2x4090")
    adapters = LoraConfig(r=4, target_modules=targets, modules_to_save=saved)
    model = get_peft_model(AutoModelForCausalLM.from_config(config_of(TINY)), adapters)
    # An all-reduce between two GPUs sends each fp32 gradient once
    assert step.comm_bytes_per_gpu == pytest.approx(4 * model.get_nb_trainable_parameters()[0])


def test_dpo_runs_a_pair_and_a_reference_pass(folder, tmp_path):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "end": 2}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_config(config_of(TINY)),
        args=DPOConfig(
            str(tmp_path),
            per_device_train_batch_size=3,
            max_steps=1,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
        ),
        train_dataset=Dataset.from_list([{"prompt": "a " * 8, "chosen": "a " * 7, "rejected": "b " * 7}] * 3),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end"),
        peft_config=LoraConfig(r=4, task_type="CAUSAL_LM"),
    )
    passes = []
    layer = trainer.model.get_base_model().model.layers[0].mlp
    layer.register_forward_hook(lambda _, given, __: passes.append((torch.is_grad_enabled(), *given[0].shape[:2])))
    trainer.train()
    assert sorted(passes) == [(False, 6, 16), (True, 6, 16)]

    job = {"model": folder, "gpu": "4090", "finetune": "lora", "lora_rank": 4, "seq_len": 16}
    dpo, pairs = gm.estimate(**job, micro_batch=3, objective="dpo"), gm.estimate(**job, micro_batch=6)
    assert dpo.tokens_per_s_per_gpu * dpo.step_time_s == pytest.approx(6 * 16)
    # A frozen model's backward pass costs about one forward pass, so the reference makes two passes three
    assert dpo.step.kernels.flops / pairs.step.kernels.flops == pytest.approx(1.5, rel=0.05)


def test_trls_defaults():
    settings, run = gm.read_job("use_peft: true\n")["settings"], SFTConfig(use_cpu=True)
    assert (settings["seq_len"], settings["micro_batch"]) == (run.max_length, run.per_device_train_batch_size)
    assert (settings["lora_rank"], settings["grad_accum"]) == (ModelConfig().lora_r, run.gradient_accumulation_steps)
    assert (settings["checkpointing"], settings["precision"]) == ("full", "bf16-mixed")
    assert run.bf16
    assert run.gradient_checkpointing or run.activation_checkpointing


def offered(job):
    """The config after each change that gets edits, and the settings that are timed for it."""
    before = gm.estimate("qwen3-8b", job=job, gpu="4x4090").scenario
    for settings in (*CHANGES, *(one | other for one, other in itertools.pairwise(CHANGES))):
        if edits := config_edits(before, settings):
            yield edited(job, edits), before.replace(**settings).training


@pytest.mark.parametrize(
    "keys", ["", "activation_checkpointing: true\nuse_peft: true", "fsdp: true\ngradient_checkpointing: false"]
)
def test_trl_takes_each_edit_and_does_what_was_timed(keys):
    jobs, of_model = list(offered(f"{TRL}{keys}\n")), {field.name for field in dataclasses.fields(ModelConfig)}
    assert len(jobs) > 20
    for config, timed in jobs:
        config.pop("dataset_name")
        model = ModelConfig(**{key: value for key, value in config.items() if key in of_model})
        run = SFTConfig(use_cpu=True, **{key: value for key, value in config.items() if key not in of_model})
        zero = run.hf_deepspeed_config.config["zero_optimization"] if run.deepspeed else {}
        assert not (run.fsdp and run.deepspeed)
        assert timed.strategy == ("fsdp" if run.fsdp else ["ddp", "zero1", "zero2", "fsdp"][zero.get("stage", 0)])
        assert (timed.framework == "deepspeed") == bool(run.deepspeed)
        assert (timed.offload != "none") == ("offload_optimizer" in zero)
        assert not run.fsdp or timed.reshard == run.fsdp_plugin_args["reshard_after_forward"]
        assert (timed.checkpointing != "none") == run.activation_checkpointing
        assert (timed.micro_batch, timed.seq_len) == (run.per_device_train_batch_size, run.max_length)
        assert timed.finetune == ("qlora" if model.load_in_4bit else "lora" if model.use_peft else "full")


@pytest.mark.parametrize(
    "job",
    [
        AXOLOTL + "lora_alpha: 16\n",
        FULL + "optimizer: adamw_bnb_8bit\nchunked_cross_entropy: true\n",
        FULL + "adapter: lora\nlora_r: 8\nlora_alpha: 16\nload_in_8bit: true\nrl: dpo\n",
        FULL + "optimizer: muon\nfsdp_version: 2\nfsdp_config: {cpu_ram_efficient_loading: true}\n",
    ],
    ids=range(4),
)
def test_axolotls_schema_takes_each_edit(job):
    jobs = list(offered(job))
    assert len(jobs) > 10
    for config, timed in jobs:
        run = as_axolotl_reads(config)
        assert (run.adapter or "full") == timed.finetune
        assert bool(run.deepspeed) == (timed.framework == "deepspeed")
        assert bool(run.lora_mlp_kernel or run.liger_rms_norm) == (timed.kernels == "fused")
        assert not run.adapter or (run.lora_r == timed.lora_rank and run.lora_alpha)


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        ({"cp": 4}, "context_parallel_size", 4),
        ({"cp": 4, "micro_batch": 2}, "context_parallel_size", None),
        ({"attention": "flash3"}, "attn_implementation", "flash_attention_3"),
        ({"quantize_experts": True}, "quantize_moe_experts", None),
        ({"quantize_experts": True, "lora_targets": "attention"}, "quantize_moe_experts", True),
    ],
)
def test_axolotl_takes_the_edits_for_long_samples_and_experts_that_are_offered(settings, key, value, monkeypatch):
    monkeypatch.setitem(sys.modules, "ring_flash_attn", types.ModuleType("ring_flash_attn"))  # it needs CUDA
    job = AXOLOTL + "lora_alpha: 16\nflash_attention: true\n"
    edits = config_edits(gm.estimate("qwen3-30b-a3b", job=job, gpu="4x4090").scenario, settings)
    assert (edits and getattr(as_axolotl_reads(edited(job, edits)), key)) == value


def as_axolotl_reads(config):
    schema = pytest.importorskip("axolotl.utils.schemas.config", reason="`make oracle` installs axolotl")
    liger = pytest.importorskip("axolotl.integrations.liger.args")

    class WithLiger(schema.AxolotlConfigWCapabilities, liger.LigerArgs):
        pass

    needed = {"learning_rate": 1e-4, "datasets": [{"path": "mine"}], "env_capabilities": {"torch_version": "2.13.0"}}
    needed["capabilities"] = {"bf16": True, "tf32": True, "n_gpu": 4, "compute_capability": "sm_89"}
    return WithLiger(**copy.deepcopy(config | needed))
