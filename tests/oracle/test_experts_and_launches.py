"""Adapters on experts against peft's, and kernel launches against the operators that PyTorch dispatches."""

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from gpumodel.analysis.scenario import Scenario
from gpumodel.planning.launch import Launch
from gpumodel.readers.architectures import architectures
from tests.scenarios import step_of

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"head_dim": 16, "vocab_size": 16, "use_cache": False}
SHAPE = {"hidden": 32, "ffn": 48, "heads": 2, "vocab": 16, "gpu": "H100 SXM", "seq_len": 32, "lora_rank": 8}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PAST_EXPERTS = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
NO_KERNEL = ("_unsafe_view", "empty", "empty_like", "split", "set_", "promote_types")


def module(layers, experts=0, **lora):
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=layers)
    if experts:
        routing = {"num_experts": experts, "num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}
        config = transformers.Qwen3MoeConfig(**SIZES, **routing, num_hidden_layers=layers, moe_intermediate_size=48)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, **lora)) if lora else model


class Counted(TorchDispatchMode):
    kernels = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.kernels += not function.is_view and function.overloadpacket.__name__ not in NO_KERNEL
        return function(*args, **kwargs or {})


def dispatched(model, autocast):
    tokens = torch.arange(32)[None] % 16
    with Counted() as forward, torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(tokens, labels=tokens).loss
    with Counted() as backward:
        loss.backward()
    return torch.tensor([forward.kernels, backward.kernels])


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        ({"target_modules": "all-linear"}, {}),
        ({"target_modules": ATTENTION}, {"lora_on_experts": False}),
        (
            {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
            {"lora_on_experts": True},
        ),
        ({"target_modules": ["q_proj", *PAST_EXPERTS]}, {"lora_targets": ",".join(["q_proj", *PAST_EXPERTS])}),
    ],
    ids=["all-linear", "attention", "target_parameters", "paths"],
)
def test_adapters_on_experts_are_pefts(lora, settings):
    trained = sum(weight.numel() for weight in module(2, 4, **lora).parameters() if weight.requires_grad)
    step = step_of(**SHAPE, layers=2, experts=4, finetune="lora", framework="hf-trainer", **settings)
    assert step.inputs.trained_params == pytest.approx(trained)


@pytest.mark.parametrize(
    ("experts", "lora", "settings"),
    [
        (0, {}, {"precision": "bf16"}),
        (0, {"target_modules": "all-linear"}, {"finetune": "lora"}),
        (0, {"target_modules": ["q_proj", "v_proj"]}, {"finetune": "lora", "lora_targets": "q+v"}),
        (8, {}, {"precision": "bf16", "experts": 8, "qk_norm": True}),
        (8, {"target_modules": "all-linear"}, {"finetune": "lora", "experts": 8, "qk_norm": True}),
    ],
    ids=["full", "lora", "lora on two", "grouped experts", "lora on experts"],
)
def test_a_layers_launches(experts, lora, settings):
    """The CPU's attention is one kernel and copies no heads, where CUDA's takes three and four copies."""
    real = dispatched(module(3, experts, **lora), bool(lora)) - dispatched(module(2, experts, **lora), bool(lora))
    ops = [op for op in step_of(**SHAPE, layers=2, **settings).inputs.ops if op.in_layers]
    forward = sum(op.count * op.launches for op in ops) - 6
    backward = sum(op.count * op.launches * op.backward_ratio for op in ops) - 12
    assert [forward, backward] == pytest.approx(real.tolist(), rel=0.12)


MIXTURES = [kind for kind, entry in architectures().items() if entry.get("family") == "moe"] + ["gemma4_text"]


@pytest.mark.parametrize("asked", [None, False, True])
@pytest.mark.parametrize("kind", MIXTURES)
def test_the_printed_lora_config_adapts_the_experts_that_were_timed(kind, asked, tmp_path):
    sizes = {"num_hidden_layers": 6, "num_experts_per_tok": 2}
    if kind == "gemma4_text":
        sizes |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    config.save_pretrained(tmp_path)
    scenario = Scenario.of(str(tmp_path), gpu="B200", finetune="lora", framework="hf-trainer", lora_on_experts=asked)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
        model = peft.get_peft_model(model, peft.LoraConfig(**Launch(scenario).lora))
    real = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name and "lora_" in name)
    timed, without = (one.step_inputs().trained_params for one in (scenario, scenario.replace(lora_on_experts=False)))
    assert timed - without == pytest.approx(real, rel=0.01)  # all-linear takes the router too


@pytest.mark.parametrize(
    ("kind", "targets"), [("deepseek_v3", "attention"), ("deepseek_v3", "q+v"), ("qwen3_5_text", "q+other")]
)
def test_the_printed_lora_config_names_the_attention_that_was_timed(kind, targets, tmp_path):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4)
    config.save_pretrained(tmp_path)
    scenario = Scenario.of(str(tmp_path), gpu="B200", finetune="lora", lora_targets=targets)
    with torch.device("meta"):
        model = peft.get_peft_model(
            transformers.AutoModel.from_config(config), peft.LoraConfig(**Launch(scenario).lora)
        )
    real = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert scenario.step_inputs().trained_params == pytest.approx(real)


@pytest.mark.parametrize("gpu", ["4090", "H200", "B200"])
def test_the_printed_attention_for_sinks_is_one_that_transformers_lists(gpu):
    listed = transformers.GptOssForCausalLM
    assert listed._supports_flex_attn and not listed._supports_sdpa
    name = Launch(Scenario.of("gpt-oss-20b", gpu=gpu, finetune="lora")).attention
    assert name in ("flex_attention", *listed._compatible_flash_implementations)
