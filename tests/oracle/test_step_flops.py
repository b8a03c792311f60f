"""The FLOPs of a whole training step, with its backward pass and what checkpointing repeats."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from gpumodel.analysis.scenario import Scenario
from gpumodel.heterogeneous.step import step_of
from gpumodel.readers.models import model_of
from tests.oracle.references import config_of, tiny

SHAPES = {"llama": tiny("llama"), "gpt2": tiny("gpt2"), "gpt2 with dropout": tiny("gpt2", resid_pdrop=0.1)}


def measured(keys, checkpointing, framework="pytorch", finetune="full"):
    network = AutoModelForCausalLM.from_config(config_of(keys, attn_implementation="eager", use_cache=False))
    if checkpointing == "full":  # Megatron and DeepSpeed have reentrant checkpoints of their own
        network.gradient_checkpointing_enable({"use_reentrant": framework == "megatron"})
    if finetune == "lora":
        network = get_peft_model(network, LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.zeros(2, 64, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        network.train()(ids, labels=ids).loss.backward()
    return counter.get_total_flops()


def modelled(keys, **settings):
    settings |= {"gpu": "4090", "precision": "fp32", "attention": "eager", "micro_batch": 2, "seq_len": 64}
    return step_of(Scenario.of(model_of(keys, "oracle", "oracle"), **settings).step_inputs()).kernels.flops


@pytest.mark.parametrize(
    ("checkpointing", "framework"), [("none", "pytorch"), ("full", "pytorch"), ("full", "megatron")]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_step(shape, checkpointing, framework):
    settings = {"checkpointing": checkpointing, "framework": framework}
    assert modelled(SHAPES[shape], **settings) == pytest.approx(measured(SHAPES[shape], **settings), rel=1e-3)


def test_lora_repeats_the_whole_layer():
    settings = {"checkpointing": "full", "finetune": "lora"}
    assert modelled(SHAPES["llama"], **settings) == pytest.approx(measured(SHAPES["llama"], **settings), rel=0.005)
