"""Faults that users reported in other calculators, and surprises that they met on their rigs."""

import re

import pytest

import gpumodel as gm
from gpumodel.analysis.catalogue import model_figures, model_report
from gpumodel.core.collectives import all_gather, all_reduce
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.readers.models import model_of, read_model
from tests.scenarios import step_of


def figures(model, seq_len=512):
    return model_figures(read_model(model), seq_len)


def held(model, phase="optimizer step", **settings):
    return step_of(model, gpu="4090", **settings).memory.phases[phase]


def config(**keys):
    return model_of(keys, "mine", "config.json")


def test_a_gated_mlp_has_three_matrices():
    """EleutherAI/cookbook issue 36"""
    model = gm.Model(layers=80, hidden=8192, ffn=24576, vocab=152064, bias="qkv")
    assert figures(model)["params"] == 72_287_920_128


def test_the_mlp_is_not_taken_as_four_times_the_width():
    """cli99/llm-analysis pull 8"""
    assert shape_of(read_model("llama-3-8b")).mlp_weights == 176_160_768


def test_the_kv_cache_counts_kv_heads():
    """hahnyuan/LLM-Viewer issue 12"""
    models = ("llama-3-8b", "llama-2-7b", config(model_type="falcon"))
    assert [figures(model)["kv_bytes_per_token"] for model in models] == [131_072, 524_288, 8_192]


def test_a_dtype_in_the_config_changes_no_bytes_and_gib_are_not_gb():
    """huggingface/accelerate issue 3379"""
    sizes = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    model = config(model_type="llama", **sizes, num_attention_heads=64, num_key_value_heads=8, torch_dtype="bfloat16")
    assert held(model, precision="bf16").weights == 2 * 70_553_706_496
    step = gm.estimate(model, gpu="4090", precision="bf16", optimizer="none", seq_len=1)
    assert step.allocated_gib == pytest.approx(2 * 131.4, abs=0.1)  # weights and gradients


def test_what_memory_counts_is_shown():
    """huggingface/accelerate issue 3297"""
    assert figures("llama-3-8b")["kv_bytes_per_token"] * 4096 == 512 * 2**20
    text = gm.estimate("llama-3-8b", gpu="4090").explain()
    assert all(item in text for item in ("weights", "gradients", "optimizer", "activations", "CUDA context"))


def test_activations_do_not_shrink_with_more_gpus_or_offload():
    """deepspeedai/DeepSpeed issues 4527 and 4093"""
    job = {"strategy": "fsdp", "framework": "deepspeed", "offload": "both"}
    sizes = {held("llama-2-7b", "loss", **job, gpus_per_node=gpus).activations for gpus in (1, 2, 4, 8)}
    assert len(sizes) == 1
    assert sizes.pop() > 10e9


@pytest.mark.parametrize(("strategy", "gb"), [("ddp", 112), ("zero1", 38.5), ("zero2", 26.25), ("fsdp", 14)])
def test_each_zero_stage_shards_one_thing_more(strategy, gb):
    """deepspeedai/DeepSpeed issue 5102"""
    assert sum(held("7B", gpus_per_node=8, strategy=strategy, framework="deepspeed")[:3]) == pytest.approx(gb * 1e9)


def test_qlora_is_smaller_than_lora_and_a_config_agrees_with_a_size():
    """RahulSChand/gpu_poor issue 1"""
    lora, qlora = (held("llama-2-7b", finetune=kind) for kind in ("lora", "qlora"))
    assert lora.weights == 2 * 6_738_415_616 + 4 * 39_976_960
    assert lora.weights / 4 < qlora.weights < lora.weights / 3
    routes = ("llama-2-7b", config(model_type="llama"), "6.74B")
    preset, read, typed = (gm.estimate(model, gpu="4090", finetune="lora").allocated_gib for model in routes)
    assert preset == read == pytest.approx(typed, rel=0.1)


def test_the_loss_peaks_at_12_to_14_bytes_a_logit():
    """cli99/llm-analysis pull 25"""
    small, large = (held("llama-3-8b", "loss", seq_len=4096, vocab=vocab) for vocab in (1, 128257))
    more = large.activations + large.temporaries - small.activations - small.temporaries
    assert 12 <= more / (4096 * 128256) <= 14


def test_a_stage_holds_its_own_layers():
    """cli99/llm-analysis pull 23"""
    whole, stage = (held("llama-2-7b", gpus_per_node=pp, pp=pp, precision="bf16").weights for pp in (1, 4))
    layer = 4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096
    assert stage == pytest.approx(2 * (8 * layer + 32000 * 4096), rel=1e-4)
    assert 8 * held("llama-2-7b", gpus_per_node=8, strategy="fsdp", precision="bf16").weights == whole


@pytest.mark.parametrize("settings", [{}, {"tp": 8}])
def test_two_nodes_of_four_cross_the_network(settings):
    """cli99/llm-analysis pull 28"""
    step = gm.estimate("llama-2-7b", gpu="H100 SXM", gpus_per_node=4, nodes=2, inter_gbps_per_node=10, **settings)
    assert step.comm_s > step.comm_bytes_per_gpu / 1.25e9


def test_ring_volumes():
    """calculon-ai/calculon issue 7"""
    eight, one = (step_of("gpt2", gpu="4090", gpus_per_node=gpus).communication.link for gpus in (8, 1))
    assert (all_reduce(1e9, eight).bytes, all_gather(1e9, eight).bytes) == (1.75e9, 0.875e9)
    assert all_reduce(1e9, one) == all_gather(1e9, one) == (0, 0)


def test_attention_is_counted():
    """MrYxJ/calculate-flops.pytorch issue 48"""
    long, short = (figures("llama-3-8b", seq_len)["forward_flops"] for seq_len in (16384, 8192))
    assert round(long / short, 3) == 2.445
    long, short = (step_of("llama-3-8b", gpu="4090", seq_len=seq_len).kernels.flops for seq_len in (16384, 8192))
    assert long / short > 2.2  # fused attention too


@pytest.mark.parametrize("name", ["llama-3-8b", "mixtral-8x7b", "t5-small", "resnet-50"])
def test_shares_sum_to_100_percent(name):
    """MrYxJ/calculate-flops.pytorch issue 24"""
    for table in "\n".join(model_report(read_model(name), 224)).split("\n\n")[1:]:
        assert sum(map(float, re.findall(r"([\d.]+)%", table))) == pytest.approx(100, abs=0.3)


def test_the_answer_is_a_forecast_with_a_range_and_not_the_roofline():
    """hahnyuan/LLM-Viewer issue 4"""
    step = gm.estimate("llama-2-7b", gpu="A100 SXM 80GB", micro_batch=8)
    assert step.mfu < 0.8
    assert step.tokens_per_s_per_gpu_low < step.tokens_per_s_per_gpu < step.tokens_per_s_per_gpu_high


def test_peaks_are_dense_tensor_rates_with_fp32_accumulation():
    """apoorvkh/academic-pretraining issue 3"""
    rates = [gm.GPU.named(name).tflops("bf16") for name in ("3090", "4090", "A6000", "A100 SXM 80GB")]
    assert rates == pytest.approx([71, 165.2, 150, 312], rel=0.04)
    a100, rtx = (gm.estimate("llama-2-7b", gpu=name).step_time_s for name in ("A100 SXM 80GB", "4090"))
    assert a100 < rtx


@pytest.mark.parametrize(
    "cluster", [{"gpus_per_node": 4}, {"gpus_per_node": 2, "intra_link": "nvlink-bridge"}, {"nodes": 64}]
)
def test_ddp_does_not_pool_memory(cluster):
    """tloen/alpaca-lora issue 332"""
    alone, several = (gm.estimate("30B", gpu="3090", finetune="lora", **where) for where in ({}, cluster))
    assert not several.fits
    assert several.allocated_gib >= alone.allocated_gib > 2 * 30e9 / 2**30


def test_a_second_card_can_slow_a_job_down():
    """Reported for a 1.7B model on rented 4090s without P2P."""
    one, two = (gm.estimate("1.7B", gpu="4090", gpus_per_node=gpus, seq_len=256, bus_gb_s=3) for gpus in (1, 2))
    assert two.comm_bytes_per_gpu == pytest.approx(6.8e9)
    assert 2 * two.samples_per_s_per_gpu < one.samples_per_s_per_gpu


def test_a_measured_bus_bandwidth_overrides_the_host():
    """tinygrad/open-gpu-kernel-modules issue 17"""
    for p2p in (False, True):
        step = gm.estimate("llama-2-7b", gpu="4090", gpus_per_node=4, p2p=p2p, bus_gb_s=24.7)
        assert step.comm_bytes_per_gpu / step.comm_s == pytest.approx(24.7e9, rel=0.1)


def test_fsdp_gathers_frozen_weights():
    """Lightning-AI/litgpt issue 1472"""
    job = {"model": "llama-2-7b", "gpu": "A10", "gpus_per_node": 8, "finetune": "lora"}
    assert gm.estimate(**job, strategy="fsdp").comm_bytes_per_gpu > 50 * gm.estimate(**job).comm_bytes_per_gpu


def test_skipping_the_sync_under_fsdp_keeps_whole_gradients():
    """meta-pytorch/tnt pull 1057"""
    job = {"gpus_per_node": 8, "nodes": 2, "strategy": "fsdp", "precision": "bf16", "grad_accum": 4}
    assert [held("26B", **job, sync=sync).gradients for sync in ("step", "micro_batch")] == [52e9, 3.25e9]


@pytest.mark.parametrize(("link", "seconds"), [("pcie3x1", 7.8), ("pcie4x8", 0.49), ("pcie4x16", 0.24)])
def test_lanes_bound_the_link_time(link, seconds):
    """Are mining risers enough?"""
    assert gm.estimate("tinyllama-1.1b", gpu="4090", gpus_per_node=8, intra_link=link, p2p=True).comm_s > seconds


def test_four_cards_can_be_capped_to_one_outlet():
    """Four cards on one 1,800 W circuit, with 600 W left for the host."""
    free, capped = (gm.estimate("llama-2-7b", gpu="4090", power_limit_w=watts) for watts in (None, 300))
    assert 300 / 450 < capped.tokens_per_s_per_gpu / free.tokens_per_s_per_gpu < 1
