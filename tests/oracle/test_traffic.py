"""What eager kernels between matmuls read and write, against a trace of every operator that PyTorch dispatches."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from gpumodel.analysis.scenario import Scenario
from gpumodel.core.operators import runs
from gpumodel.readers.models import model_of
from tests.oracle.references import config_of, tiny

BATCH, LENGTH = 32, 48  # many more tokens than a weight has rows, so that traffic over weights is negligible
MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_scaled_dot_product")
NO_KERNEL = ("_unsafe_view", "empty", "detach")
WRITES_ONLY = ("zeros_like", "new_zeros", "ones_like", "fill_", "zero_")


def stored_bytes(tensor):
    """A broadcast tensor is read once."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


class Traffic(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **(kwargs or {})), operator.__name__.partition(".")[0]
        if not (operator.is_view or name.startswith(MATMULS + NO_KERNEL)):
            read = () if name in WRITES_ONLY or name.startswith("nll_loss") else args  # it picks one logit a row
            self.bytes += sum(stored_bytes(leaf) for leaf in tree_leaves((read, result)) if torch.is_tensor(leaf))
        return result


def traced(keys, precision, attention):
    config = config_of(keys, attn_implementation="sdpa" if attention == "flash" else "eager", use_cache=False)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    ids = torch.zeros(BATCH, LENGTH, dtype=torch.long)
    with Traffic() as traffic:
        network.train()(ids, labels=ids).loss.backward()
    return traffic.bytes


def inputs_of(keys, **settings):
    model = model_of(keys, "oracle", "oracle")
    return Scenario.of(model, gpu="4090", micro_batch=BATCH, seq_len=LENGTH, **settings).step_inputs()


@pytest.mark.parametrize("attention", ["flash", "eager"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_elementwise_traffic(kind, precision, attention):
    inputs = inputs_of(tiny(kind), precision=precision, attention=attention)
    elementwise = [op for op in inputs.ops if op.kind == "elementwise"]
    counted = sum(runs(op, inputs.shape) * (op.bytes + op.backward_bytes) for op in elementwise)
    assert counted == pytest.approx(traced(tiny(kind), precision, attention), rel=0.1)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_traffic_of_each_token_that_goes_to_an_expert(kind):
    """It is what two more active experts add. gpt-oss moves over twice as much as the others."""
    sizes = tiny(kind, num_key_value_heads=4, head_dim=32, num_local_experts=4, experts_implementation="grouped_mm")
    sizes |= {"intermediate_size": 128} | ({"moe_intermediate_size": 128} if kind == "qwen3_moe" else {})
    few, many = (sizes | {"num_experts_per_tok": count} for count in (1, 3))

    def counted(keys):
        inputs = inputs_of(keys, precision="bf16", attention="eager")
        elementwise = [op for op in inputs.ops if op.kind == "elementwise"]
        return sum(runs(op, inputs.shape) * (op.bytes + op.backward_bytes) for op in elementwise)

    real = traced(many, "bf16", "eager") - traced(few, "bf16", "eager")
    assert counted(many) - counted(few) == pytest.approx(real, rel=0.1)


def test_peft_casts_each_adapters_input_to_fp32_and_back():
    def traffic(wide):
        network = AutoModelForCausalLM.from_config(config_of(tiny("llama"), use_cache=False), dtype=torch.bfloat16)
        network = get_peft_model(network, LoraConfig(r=1, target_modules="all-linear"), autocast_adapter_dtype=wide)
        with torch.autocast("cpu", torch.bfloat16), Traffic() as found:
            network(torch.zeros(BATCH, LENGTH, dtype=torch.long))
        return found.bytes

    def counted(precision):
        inputs = inputs_of(tiny("llama"), precision=precision, finetune="lora", lora_rank=1)
        return sum(runs(op, inputs.shape) * op.bytes for op in inputs.ops)

    assert counted("bf16-mixed") - counted("bf16") == pytest.approx(traffic(True) - traffic(False), rel=0.02)
