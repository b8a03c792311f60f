"""Bytes saved for the backward pass, against what autograd really keeps."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoModelForCausalLM

from gpumodel.analysis.scenario import Scenario
from gpumodel.core.memory import cast_bytes, saved_of
from gpumodel.inputs.constants import fitted
from gpumodel.readers.models import model_of
from tests.oracle.references import PRESETS, config_of, tiny


def measured(keys, micro_batch, seq_len, precision, attention, checkpointing, use_cache=False):
    """Each saved storage once, without the weights, the buffers and the one causal mask that all layers share."""
    config = config_of(keys, attn_implementation="sdpa" if attention == "flash" else "eager", use_cache=use_cache)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    if checkpointing == "full":
        network.gradient_checkpointing_enable({"use_reentrant": True})  # it saves its inputs where the hooks see them
    storages = {}

    def pack(tensor):
        if tensor.shape != (micro_batch, 1, seq_len, seq_len):
            storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    ids = torch.zeros(micro_batch, seq_len, dtype=torch.long)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed")
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), autocast:
        network.train()(ids, labels=ids)
    held = {tensor.untyped_storage()._cdata for tensor in (*network.parameters(), *network.buffers())}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in held)


def modelled(keys, **settings):
    inputs = Scenario.of(model_of(keys, "oracle", "oracle"), gpu="4090", **settings).step_inputs()
    saved = saved_of(inputs, fitted())
    return inputs.shape.layers * saved.layer + saved.embedding_and_head + cast_bytes(inputs)


SHAPES = {
    "llama": tiny("llama"),
    "llama with one KV head": tiny("llama", num_key_value_heads=1),
    "gpt2": tiny("gpt2"),
    "gpt2 with a fused GELU": tiny("gpt2", activation_function="gelu_pytorch_tanh"),
}


@pytest.mark.parametrize("checkpointing", ["none", "full"])
@pytest.mark.parametrize("attention", ["flash", "eager"])
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp32"])
@pytest.mark.parametrize("shape", SHAPES)
def test_small_models(shape, precision, attention, checkpointing):
    if (shape, precision, checkpointing) == ("gpt2", "bf16-mixed", "none"):
        pytest.skip("CUDA's autocast runs gelu_new's x^3 in fp32, and the CPU's does not")
    settings = {"precision": precision, "attention": attention, "checkpointing": checkpointing}
    settings |= {"micro_batch": 4, "seq_len": 64}
    assert modelled(SHAPES[shape], **settings) == pytest.approx(measured(SHAPES[shape], **settings), rel=0.02)


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_a_full_size_model(precision):
    keys = PRESETS["tinyllama-1.1b"]
    settings = {"precision": precision, "attention": "flash", "checkpointing": "none"}
    settings |= {"micro_batch": 4, "seq_len": 2048}
    with FakeTensorMode(allow_non_fake_inputs=True):  # tensors with sizes and no contents
        expected = measured(keys, **settings, use_cache=True)  # or it reads position ids to choose its kernel
    assert modelled(keys, **settings) == pytest.approx(expected, rel=0.02)
