"""Bad input gets one line that names the field, and never another kind of error."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumodel as gm
from gpumodel.analysis.scenario import SETTINGS

JOB = {"model": "llama-3-8b", "gpu": "4090"}
NUMBERS = [name for name, declared in SETTINGS.items() if declared.kind in (int, float)]


def refusal(**stated):
    with pytest.raises(gm.InputError) as caught:
        gm.estimate(**JOB | stated)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


@pytest.mark.parametrize("name", NUMBERS)
def test_bad_numbers(name):
    declared = SETTINGS[name]
    bad = [math.nan, math.inf, -math.inf, 10**400, "many", "", True, 1j, {}, [1, math.nan], np.array([math.nan])]
    bad += [0] * (declared.least > 0) + [-1] * (declared.least >= 0) + [1.5] * (declared.kind is int)
    for value in bad:
        assert refusal(**{name: value}).startswith(f"{name}: "), value


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in NUMBERS])
def test_unknown_words(name):
    message = refusal(**{name: "nonesuch"})
    assert message.startswith(f"{name}: 'nonesuch'")
    assert all(choice in message for choice in SETTINGS[name].choices)


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"model": None}, "^model: missing"),
        ({"gpu": None}, "^gpu: missing"),
        ({"model": "llama-3-7b"}, "^model: .*Did you mean .*llama-3-8b"),
        ({"model": "llama-27b"}, "^model: 'llama-27b' is not known"),
        ({"model": "resnet-50", "layers": 101}, "^layers, hidden: a resnet"),
        ({"gpus": 4}, "^gpus: 4 .*gpus_per_node"),
        ({"gpu": "RTX 4091"}, "^gpu: .*Did you mean .*RTX 4090"),
        ({"microbatch": 2}, "'microbatch' is not a setting. Did you mean micro_batch"),
        ({"seq_len": "2k"}, "^seq_len: '2k'"),
        ({"bus_gb_s": "5 Gb/s"}, "^bus_gb_s: '5 Gb/s' .*in GB/s"),
        ({"inter_gbps_per_node": "5 GB/s"}, "^inter_gbps_per_node: '5 GB/s' .*in Gbit/s"),
        ({"offload": "yes"}, "^offload: 'yes'"),
        ({"strategy": "zero"}, "^strategy: 'zero'"),
        ({"precision": "mixed"}, "^precision: 'mixed'"),
        ({"grad_bits": 8}, "^grad_bits: 8 .*16 or 32"),
        ({"gpus_per_node": 8, "tp": 3}, "^tp x pp: 3 does not divide the 8 GPUs"),
        ({"gpus_per_node": 64, "tp": 64}, "^tp: 64 exceeds the 32 attention heads"),
        ({"gpus_per_node": 64, "pp": 64}, "^pp: 64 exceeds the 32 layers"),
        ({"gpus_per_node": 2, "strategy": "single"}, "^strategy: single"),
        ({"intra_link": "nvlink-bridge"}, "^intra_link: the RTX 4090 has no NVLink"),
        ({"host": "nvswitch"}, "^host: the RTX 4090 has no NVLink"),
        ({"model": "resnet-50", "finetune": "lora"}, "^finetune: lora needs a transformer"),
        ({"model": "resnet-50", "gpus_per_node": 2, "tp": 2}, "^tp: 2 needs a transformer"),
        ({"model": None, "layers": 2}, "^hidden: missing"),
        ({"model": None, "layers": 2, "hidden": 100, "heads": 3}, "^heads: 3 must divide"),
        ({"params": 8}, "^params: 8 is too few.*8B"),
        ({"model": None, "params": 8}, "^params: 8 is too few.*8B"),
        ({"model": "resnet-50", "params": 25}, "^params: 25 is too few"),
        ({"params": "8030k"}, "^params: 8030000 is too few for 32 layers of width 4096"),
        ({"model": None, "family": "mlp", "layers": 3, "hidden": 512, "params": 1}, "^params: 1 is too few for 3"),
        ({"kv_heads": 5}, "^kv_heads: 5 must divide"),
        ({"experts": 2, "active_experts": 3}, "^active_experts: 3"),
        ({"family": "moe"}, "^experts: missing"),
        ({"family": "custom"}, "^operators: "),
        ({"extra_params": -(10**11)}, "^extra_params: "),
        ({"cluster": "4090"}, "^cluster: '4090' is not a gpumodel.Cluster"),
        ({"training": {"seq_len": 8}}, "^training: "),
        ({"micro_batch": []}, "^micro_batch: "),
        ({"micro_batch": [1, 2], "seq_len": [1, 2, 3]}, "^seq_len, micro_batch: .*sweep"),
    ],
    ids=str,
)
def test_contradictions_and_slips(stated, words):
    assert re.search(words, refusal(**stated))


@pytest.mark.parametrize("kind", [gm.Cluster, gm.Training, gm.Model, gm.GPU, gm.Operator])
def test_a_mistyped_keyword_is_no_type_error(kind):
    with pytest.raises(gm.InputError, match="'nonesuch' is not a setting"):
        kind(nonesuch=1)


def test_values_as_people_write_them_are_no_error():
    typed = {
        "strategy": "ZeRO-3",
        "precision": "BF16 mixed",
        "micro_batch": "4.0",
        "checkpointing": "off",
        "p2p": "Yes",
    }
    clean = {"strategy": "fsdp", "precision": "bf16-mixed", "micro_batch": 4, "p2p": True}
    assert (
        gm.estimate(**JOB, gpus_per_node=2, **typed).to_dict() == gm.estimate(**JOB, gpus_per_node=2, **clean).to_dict()
    )


@pytest.mark.parametrize(
    ("name", "meant", "spellings"),
    [
        ("precision", "fp16-mixed", ["fp16", "torch.float16", "16-mixed"]),
        ("precision", "bf16", ["bfloat16", "bf16-true"]),
        ("precision", "fp32", ["float32"]),
        ("strategy", "fsdp", ["FSDP2", "ZeRO stage 3"]),
        ("strategy", "zero2", ["ZeRO stage 2"]),
        ("attention", "flash", ["Flash Attention 2", "flash_attn", "FA2"]),
        ("attention", "flash3", ["FA3", "flash_attention_3", "FA4", "flash_attention_4", "cuDNN"]),
        ("attention", "sdpa", ["SDPA"]),
        ("optimizer", "adamw", ["adamw_torch_fused"]),
        ("checkpointing", "full", ["yes", "TRUE", True]),
        ("checkpointing", "none", ["N", "FALSE", False]),
        ("bus_gb_s", 5, ["5 GB/s", "5GB/s"]),
        ("inter_gbps_per_node", 100, ["100 Gbit/s", "100 Gbps"]),
        ("power_limit_w", 300, ["300 W"]),
    ],
)
def test_other_spellings(name, meant, spellings):
    assert {SETTINGS[name].check(name, spelling) for spelling in spellings} == {meant}


def values_of(name):
    declared = SETTINGS[name]
    if declared.choices or declared.kind is bool:
        return declared.choices or (True, False)
    words = {"model": ("1", "1k", "1e15", "gpt2", "resnet-50", "t5-small"), "gpu": ("1070", "MI250X")}
    return words.get(name, ("pcie1x1",)) if declared.kind is str else (declared.least, 1, 2, 3, declared.most)


EXTREMES = st.sampled_from([(name, value) for name in SETTINGS for value in values_of(name)])


@given(st.lists(EXTREMES, max_size=5).map(dict), st.sampled_from([1, 2]))
@settings(max_examples=400, derandomize=True, deadline=None)
def test_the_ends_of_every_range_give_an_answer_or_a_refusal(stated, gpus):
    try:
        answer = gm.estimate(**JOB | {"gpus_per_node": gpus} | stated)
    except gm.InputError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert all(0 <= value < math.inf for value in answer.to_dict().values() if not isinstance(value, str))
        assert "step_time_s" in answer.explain()


@pytest.mark.parametrize(("slip", "hint"), [({"batch_size": 4}, "micro_batch"), ({"model": "8"}, "8B")])
def test_a_common_slip_gets_its_remedy(slip, hint):
    with pytest.raises(gm.InputError, match=hint):
        gm.estimate(**{"model": "gpt2", "gpu": "4090", **slip})


@pytest.mark.parametrize("idle", [{"lora_rank": 16}, {"power_limit_w": 600}])
def test_a_setting_without_effect_is_noted(idle):
    assert any(next(iter(idle)) in note for note in gm.estimate("gpt2", gpu="4090", **idle).notes)
