"""What each strategy sends, and what hides it."""

import pytest

import gpumodel as gm
from tests.scenarios import step_of

P = 8_030_261_248
ROOT = 2 * 128256 * 4096 + 4096  # the embedding, the head and the last norm
LAYERS, ADAPTERS = P - ROOT, 41_943_040
ACTIVATIONS = 2 * 2048 * 4096
NODE = {"model": "llama-3-8b", "gpu": "4090", "gpus_per_node": 8}


def estimate(**settings):
    return gm.estimate(**NODE | settings)


def test_llama_3_under_fsdp_sends_40_3_gb_a_micro_batch():
    assert round(estimate(strategy="fsdp").comm_bytes_per_gpu / 1e9, 1) == 40.3


def test_tinyllama_under_ddp_sends_7_70_gb_a_step():
    assert round(estimate(model="tinyllama-1.1b", grad_accum=4).comm_bytes_per_gpu / 1e9, 2) == 7.70


@pytest.mark.parametrize(
    ("settings", "payload"),  # an all-reduce counts twice
    [
        ({}, 2 * 4 * P),
        ({"grad_accum": 4}, 2 * 4 * P),
        ({"grad_accum": 4, "sync": "micro_batch"}, 4 * 2 * 4 * P),
        ({"grad_bits": 16}, 2 * 2 * P),
        ({"precision": "bf16"}, 2 * 2 * P),
        ({"precision": "bf16", "grad_bits": 32}, 2 * 4 * P),
        ({"precision": "fp32"}, 2 * 4 * P),
        ({"finetune": "lora"}, 2 * 4 * ADAPTERS),
        ({"finetune": "qlora", "lora_rank": 32}, 2 * 4 * 2 * ADAPTERS),
        ({"framework": "hf-trainer"}, 2 * 4 * P),
        ({"framework": "other"}, 2 * 4 * P),
        ({"framework": "deepspeed"}, 2 * 2 * P),
        ({"framework": "megatron"}, 2 * 4 * P),
        ({"framework": "custom-cuda"}, 2 * 2 * P),
        ({"strategy": "zero1", "framework": "deepspeed", "grad_accum": 4}, 2 * 2 * P + 2 * P),
        ({"strategy": "zero2", "framework": "deepspeed", "grad_accum": 4}, 4 * 2 * 2 * P + 2 * P),
        ({"strategy": "zero1", "framework": "custom-cuda"}, 2 * P + 2 * P),
        ({"strategy": "fsdp"}, 2 * P + 2 * LAYERS + 2 * P),
        ({"strategy": "hsdp"}, 2 * P + 2 * LAYERS + 2 * P),
        ({"strategy": "fsdp", "checkpointing": "full"}, 2 * P + 2 * LAYERS + 2 * P),
        ({"strategy": "fsdp", "framework": "deepspeed"}, 3 * 2 * P - 2 * 5e8),  # the last weights stay gathered
        ({"strategy": "fsdp", "grad_bits": 32}, 2 * P + 2 * LAYERS + 4 * P),
        ({"strategy": "fsdp", "reshard": False}, 2 * P + 2 * P),
        ({"strategy": "fsdp", "grad_accum": 4}, 4 * (2 * P + 2 * LAYERS + 2 * P)),
        ({"strategy": "fsdp", "grad_accum": 4, "sync": "step"}, 4 * (2 * P + 2 * LAYERS) + 2 * P),
        ({"strategy": "fsdp", "finetune": "lora"}, 2 * P + 2 * LAYERS + 3 * 2 * ADAPTERS),
        ({"tp": 8}, 32 * 4 * 2 * ACTIVATIONS),
        ({"tp": 8, "checkpointing": "full", "grad_accum": 2, "framework": "megatron"}, 2 * 32 * 6 * 2 * ACTIVATIONS),
        ({"tp": 8, "checkpointing": "full"}, 32 * 5 * 2 * ACTIVATIONS),  # the MLP's is not repeated
        ({"pp": 8, "grad_accum": 4, "precision": "bf16"}, 4 * 2 * ACTIVATIONS),
        ({"pp": 8, "grad_accum": 4}, 4 * 2 * 2 * ACTIVATIONS),  # autocast leaves them in fp32
    ],
    ids=str,
)
def test_bytes_sent_by_each_of_eight_gpus(settings, payload):
    assert estimate(**settings).comm_bytes_per_gpu == pytest.approx(7 / 8 * payload, rel=1e-12)


@pytest.mark.parametrize("strategy", ["single", "ddp", "zero1", "zero2", "fsdp", "hsdp"])
def test_one_gpu_sends_nothing_whatever_the_strategy(strategy):
    step = estimate(gpus_per_node=1, strategy=strategy)
    assert (step.comm_bytes_per_gpu, step.comm_s, step.exposed_comm_s, step.scaling_efficiency) == (0, 0, 0, 1)
    framework = "deepspeed" if strategy in ("zero1", "zero2") else "pytorch"
    assert step.step_time_s == estimate(gpus_per_node=1, framework=framework).step_time_s


def test_hsdp_shards_in_a_node_and_all_reduces_each_shard_across_nodes():
    across = 2 * 3 / 4 * 2 * P / 8
    expected = estimate(strategy="fsdp").comm_bytes_per_gpu + across
    assert estimate(strategy="hsdp", nodes=4).comm_bytes_per_gpu == pytest.approx(expected)
    slow_network = {"gpu": "H100 SXM", "nodes": 4, "inter_gbps_per_node": 10}
    assert estimate(strategy="hsdp", **slow_network).comm_s < estimate(strategy="fsdp", **slow_network).comm_s


def test_replicas_of_a_split_model_reduce_only_their_part():
    expected = 32 * 4 * 2 * 1 / 2 * ACTIVATIONS + 2 * 3 / 4 * 4 * P / 2
    assert estimate(tp=2).comm_bytes_per_gpu == pytest.approx(expected)


def test_link_time_is_bytes_over_bus_bandwidth_and_a_little_latency():
    assert 1 < estimate(bus_gb_s=2).comm_s / (2 * 7 / 8 * 4 * P / 2e9) < 1.02


@pytest.mark.parametrize("settings", [{"overlap": False}, {"framework": "deepspeed", "strategy": "zero2"}, {"tp": 8}])
def test_without_overlap_all_link_time_shows(settings):
    step = estimate(micro_batch=8, **settings)
    assert step.exposed_comm_s == pytest.approx(step.comm_s)


def test_overlap_helps_and_is_never_perfect():
    step = estimate(micro_batch=64, bus_gb_s=25)
    assert 0 < step.exposed_comm_s < step.comm_s


def test_only_the_last_backward_pass_hides_ddp():
    one, many = (estimate(bus_gb_s=2, grad_accum=count) for count in (1, 64))
    assert many.exposed_comm_s > one.comm_s - step_of(**NODE, grad_accum=64).schedule.backward_s


def test_accumulation_rescues_ddp_and_not_fsdp():
    assert estimate(bus_gb_s=2, grad_accum=1024).scaling_efficiency > 0.9
    assert estimate(bus_gb_s=2, grad_accum=1024, strategy="fsdp").scaling_efficiency < 0.2


@pytest.mark.parametrize(("pipeline", "idle"), [("1f1b", 3 / (3 + 12)), ("sequential", 3 / 4)])
def test_the_bubble_of_four_stages_and_twelve_micro_batches(pipeline, idle):
    even = {"layers": 128, "lm_head": False, "optimizer": "none", "bus_gb_s": 1e5}
    step = estimate(gpus_per_node=4, pp=4, grad_accum=12, pipeline=pipeline, **even)
    assert step.bubble_s / step.step_time_s == pytest.approx(idle, rel=0.01)
    assert (step.bottleneck == "bubble") == (pipeline == "sequential")


def test_no_pipeline_is_faster_than_the_stage_that_has_the_head():
    job = {"model": "qwen2-0.5b", "gpu": "A100 SXM 80GB", "precision": "bf16", "micro_batch": 2, "grad_accum": 128}
    head_flops = 128 * 2 * 2048 * 6 * 896 * 151_936
    whole_s, layers_s = (gm.estimate(**job, lm_head=head).step_time_s for head in (True, False))
    split_s = gm.estimate(**job, gpus_per_node=8, pp=8).step_time_s
    assert split_s > whole_s - layers_s > head_flops / 312e12
    assert split_s > 2 * whole_s / 8


def test_offloaded_weights_cross_pcie_twice_in_each_micro_batch():
    step = estimate(gpus_per_node=1, offload="params", intra_link="pcie3x4", grad_accum=2)
    assert step.step_time_s > 2 * 2 * 2 * P / 3.94e9
    assert (step.bottleneck, step.comm_s) == ("overhead", 0)
