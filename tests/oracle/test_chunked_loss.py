"""The printed chunked loss against the model's own, where the logits are capped, scaled or biased."""

import copy

import pytest
import torch
import transformers

from gpumodel.analysis.scenario import Scenario
from gpumodel.planning.launch import launch_settings

SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
GEMMA4 = {"final_logit_softcapping": 2.0, "head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 64}


@pytest.mark.parametrize(
    ("kind", "keys", "finetune"),
    [
        ("llama", {}, "full"),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 16}, "full"),
        ("gemma4_text", GEMMA4, "lora"),
        ("granite", {"logits_scaling": 8.0}, "full"),
        ("cohere", {"logit_scale": 0.25}, "lora"),
        ("phi", {}, "full"),
    ],
)
def test_the_loss_and_the_gradients_are_the_models_own(kind, keys, finetune):
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **keys))
    if plain.lm_head.bias is not None:
        torch.nn.init.normal_(plain.lm_head.bias)
    ids = torch.randint(3, 64, (2, 150))
    labels, found = ids.masked_fill(ids < 10, -100), []
    for loss in ("eager", "fused"):
        code = launch_settings(Scenario.of("1B", gpu="4090", precision="fp32", finetune=finetune, loss=loss))
        assert ("linear_cross_entropy" in code) == (loss == "fused")
        names = {"model": copy.deepcopy(plain)}
        torch.manual_seed(1)
        exec(code.replace("torch.cuda.set_device(device)", "device = torch.device('cpu')"), names)
        value = names["model"](input_ids=ids, labels=labels).loss
        value.backward()
        found.append((value, torch.cat([weight.grad.ravel() for weight in names["trained"]])))
    assert found[0][1].norm() > 0
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)
