"""Linear, latent and sliding attention, and SDPA's masks, against derivations. tests/oracle checks the counts."""

from pathlib import Path

import pytest

import gpumodel as gm
from gpumodel.analysis.catalogue import model_figures
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.trials import less_compute
from gpumodel.readers.models import read_model

MIXED = ("qwen3.5-4b", "qwen3.5-35b-a3b", "gemma-4-e2b", "gemma-4-26b-a4b", "glm-4.7-flash")
GIB = 2**30


def ops_of(model, **settings):
    return {op.name: op for op in Scenario.of(model, gpu="4090", **settings).step_inputs().ops}


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("Qwen/Qwen3.5-4B-Base", "qwen3.5-4b"),
        ("google/gemma-4-E2B-it", "gemma-4-e2b"),
        ("zai-org/GLM-4.7-Flash-FP8", "glm-4.7-flash"),
        ("microsoft/Phi-3-mini-4k-instruct", "phi-3-mini-4k"),
        ("allenai/OLMoE-1B-7B-0924", "olmoe-1b-7b"),
        ("nvidia/Qwen3-Next-80B-A3B-Instruct", "qwen3-next-80b-a3b"),
    ],
)
def test_hub_names_resolve_offline(name, preset):
    found = read_model(name, hub=False)
    assert found.name == (name if name.endswith(("FP8", "0924")) else preset)
    assert model_figures(found, 1)["params"] == model_figures(read_model(preset), 1)["params"]


def test_gemma_4_agrees_with_its_saved_trace():
    trace = Path(__file__).parent / "fixtures" / "trace_v1.json"
    traced, shape = (model_figures(read_model(name), 4096) for name in (trace, "gemma-4-26b-a4b"))
    assert shape["params"] == traced["params"]
    assert shape["forward_flops"] == pytest.approx(traced["forward_flops"], rel=0.02)


def test_the_delta_rule_costs_the_same_for_each_token_at_any_length():
    for tokens in (512, 65536):
        rule = ops_of("qwen3.5-9b", seq_len=tokens)["delta rule"]
        assert rule.count == 3 / 4
        assert rule.flops == tokens * 32 * (6 * 128 * 128 + 2 * 64 * (3 * 128 + 2 * 128))
        assert rule.saved_bytes == tokens * 20 * 1024


def test_the_fallback_is_slower_and_larger_and_the_kernel_is_advised():
    fused, eager = (gm.estimate("qwen3.5-0.8b", gpu="4090", linear_attention=name) for name in ("fla", "torch"))
    assert eager.step_time_s > fused.step_time_s
    assert eager.allocated_gib > fused.allocated_gib
    assert {"linear_attention": "fused"} in less_compute(eager.scenario)


@pytest.mark.parametrize(
    ("settings", "sliding_keys", "full_keys"),
    [
        ({"seq_len": 4096}, 1024 * (1 - 1 / 8), 2048),
        ({"seq_len": 4096, "attention": "sdpa"}, 4096, 2048),
        ({"seq_len": 4096, "framework": "hf-trainer"}, 4096, 2048),
        ({"seq_len": 4096, "framework": "unsloth"}, 1024 * (1 - 1 / 8), 2048),
        ({"seq_len": 512, "attention": "sdpa"}, 256, 256),  # it does not fill the window
        ({"mean_seq_len": 512, "attention": "sdpa"}, 256, 256),  # one sample needs no padding
        ({"mean_seq_len": 512, "attention": "sdpa", "micro_batch": 2}, 512, 512),
        ({"mean_seq_len": 512, "micro_batch": 2}, 256, 512),  # heads of 512 run on SDPA all the same
    ],
    ids=str,
)
def test_the_keys_that_a_query_meets(settings, sliding_keys, full_keys):
    ops = ops_of("gemma-4-12b", **settings)
    assert ops["sliding fused attention"].sides + ops["fused attention"].sides == (sliding_keys, full_keys)


@pytest.mark.parametrize(("model", "advised"), [("gemma-3-4b", True), ("gemma-4-12b", False), ("llama-3-8b", False)])
def test_flash_attention_is_advised_where_it_runs_and_skips_more(model, advised):
    scenario = Scenario.of(model, gpu="4090", seq_len=8192, framework="hf-trainer")
    assert ({"attention": "flash"} in less_compute(scenario)) == advised


@pytest.mark.parametrize(
    ("model", "cache_bytes"),
    [
        # 8 full layers of 4 KV heads; 24 with an fp32 state for 32 heads, and four inputs of the convolution
        ("qwen3.5-9b", 8 * 10000 * 2 * 4 * 256 * 2 + 24 * (32 * 128 * 128 * 4 + 4 * 8192 * 2)),
        # Of the 15 layers that make keys, 3 are full
        ("gemma-4-e2b", (3 * 10000 * 512 + 12 * 511 * 256) * 2 * 2),
        ("glm-4.7-flash", 47 * 10000 * (512 + 64) * 2),
    ],
)
def test_what_decoding_keeps(model, cache_bytes):
    answer = gm.infer(model, gpu="H200", batch=3, prompt_tokens=9000, new_tokens=1000)
    assert answer.kv_cache_gib * GIB == pytest.approx(3 * cache_bytes)


def test_adapters_by_name_pass_over_linear_attention():
    inputs = Scenario.of("qwen3.5-9b", gpu="4090", finetune="lora", lora_targets="q_proj,v_proj").step_inputs()
    assert inputs.trained_params == pytest.approx(8 * 16 * ((4096 + 2 * 4096) + (4096 + 1024)))


def test_qwen3_6_has_the_adapters_that_a_published_run_counted():
    """The experts4bit rows of data/measurements: 3.4M on the full attentions, and 926M with the experts."""
    settings = {"gpu": "5090", "framework": "unsloth", "lora_targets": "attention"}
    counts = [
        Scenario.of("qwen3.6-35b-a3b", **settings, lora_on_experts=experts).step_inputs().trained_params / 1e6
        for experts in (False, True)
    ]
    assert (round(counts[0], 1), round(counts[1])) == (3.4, 926)


def test_a_table_of_mixed_models_equals_single_estimates():
    axes = {"model": [*MIXED, "llama-3-8b"], "attention": ["flash", "sdpa"], "seq_len": [300, 5000]}
    fixed = {"gpu": "2x4090", "finetune": "qlora", "strategy": "fsdp"}
    for row in gm.sweep(**axes, **fixed).to_dict("records"):
        one = gm.estimate(**{name: row[name] for name in axes}, **fixed)
        assert (row["step_time_s"], row["device_gib"]) == pytest.approx((one.step_time_s, one.device_gib))


def test_fewer_layers_keep_the_mix():
    assert Scenario.of("qwen3.5-9b", gpu="4090", layers=8).model.linear_layers == 6


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"linear_layers": 9}, "linear_layers"),
        ({"linear_heads": 4}, "linear_layers"),
        ({"q_rank": 64}, "kv_rank"),
        ({"kv_rank": 64, "rope_dim": 32}, "rope_dim"),
        ({"dense_layers": 1}, "dense_ffn"),
        ({"shared_ffn": 64}, "shared_ffn"),
        ({"global_head_dim": 64}, "sliding_window"),
        ({"family": "bert", "linear_layers": 2}, "linear_layers"),
    ],
    ids=str,
)
def test_a_mix_that_makes_no_sense_is_refused_by_name(settings, name):
    with pytest.raises(gm.InputError, match=f"^{name}: "):
        gm.Model(layers=8, hidden=512, **settings)
