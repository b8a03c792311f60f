"""Break-evens, each checked by estimating on both sides of it."""

import math

import pytest

import gpumodel as gm

JOB = {"model": "llama-3-8b", "gpu": "4090", "gpus_per_node": 8, "strategy": "fsdp"}
TWO_NODES = {"gpu": "H100 SXM", "nodes": 2, "micro_batch": 4, "rdma": True}


def comm_bound(**settings):
    return gm.estimate(**JOB | settings).bottleneck == "communication"


def test_tokens_per_gpu():
    found = gm.crossover(**JOB, seq_len=256)
    assert comm_bound(seq_len=256, micro_batch=math.floor(0.99 * found.value / 256))
    assert not comm_bound(seq_len=256, micro_batch=math.ceil(1.01 * found.value / 256))
    assert found.low < found.value < found.high
    assert found.fits is False
    assert found.micro_batch == found.value / 256
    assert f"micro_batch={math.ceil(found.value / 256)}" in found.verdict


def test_tokens_per_gpu_is_near_the_back_of_the_envelope():
    """FSDP sends 6 bytes x 7/8 for each parameter, and a token costs 6 FLOPs of it."""
    at_peak = 7 / 8 * 165.2e12 / 5e9
    assert at_peak / 3 < gm.crossover(**JOB, bus_gb_s=5).value < 1.13 * at_peak


@pytest.mark.parametrize(("over", "settings"), [("bus_gb_s", {}), ("inter_gbps_per_node", TWO_NODES)])
def test_link_speeds(over, settings):
    value = gm.crossover(**JOB | settings, over=over).value
    assert comm_bound(**settings, **{over: 0.99 * value})
    assert not comm_bound(**settings, **{over: 1.01 * value})


def test_accumulation_under_ddp():
    settings = {"strategy": "ddp", "bus_gb_s": 1}
    value = gm.crossover(**JOB | settings, over="grad_accum").value
    assert comm_bound(**settings, grad_accum=math.floor(0.99 * value))
    assert not comm_bound(**settings, grad_accum=math.ceil(1.01 * value))


def test_local_steps():
    settings = {"model": "gpt2", "strategy": "ddp", "gpus_per_node": 1, "nodes": 2, "inter_gbps_per_node": 1}
    found = gm.crossover(**JOB | settings, over="local_steps")
    assert comm_bound(**settings, local_steps=found.value - 1)
    assert not comm_bound(**settings, local_steps=found.value)
    assert "local_steps" in [note.topic for note in found.typed_notes]


def test_a_scaling_efficiency():
    value = gm.crossover(**JOB, over="bus_gb_s", efficiency=0.8).value
    assert gm.estimate(**JOB, bus_gb_s=value).scaling_efficiency == pytest.approx(0.8, abs=1e-3)


def test_nodes_at_a_fixed_global_batch():
    job = JOB | {"gpu": "H100 SXM", "strategy": "ddp", "inter_gbps_per_node": 100}
    samples = 8 * math.lcm(*range(1, 9))
    nodes = int(gm.crossover(**job, over="nodes", global_batch_tokens=samples * 2048).value)
    assert not comm_bound(**job, nodes=nodes, grad_accum=math.ceil(samples / 8 / nodes))
    assert comm_bound(**job, nodes=nodes + 1, grad_accum=math.floor(samples / 8 / (nodes + 1)))
    assert gm.crossover(**job, over="nodes", grad_accum=samples // 8).value == nodes


def test_nodes_of_a_model_that_spans_nodes():
    job = {"gpu": "H100 SXM", "gpus_per_node": 2, "nodes": 2, "pp": 4, "grad_accum": 512, "inter_gbps_per_node": 25}
    assert gm.crossover("llama-3-8b", **job, over="nodes").value % 2 == 0


def test_a_measurement_narrows_the_range():
    unknown, measured = gm.crossover(**JOB), gm.crossover(**JOB, bus_gb_s=5)
    assert measured.high / measured.low < unknown.high / unknown.low


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gpus_per_node": 1}, "one_gpu"),
        ({"over": "inter_gbps_per_node"}, "one_node"),
        ({"over": "local_steps"}, "one_node"),
        ({"over": "grad_accum", "bus_gb_s": 2}, "each_micro_batch"),
        ({"tp": 8, "bus_gb_s": 0.5}, "activations"),
        ({"over": "inter_gbps_per_node", "nodes": 2, "host": "risers"}, "inside_nodes"),
        ({"over": "local_steps", "nodes": 2, "host": "risers"}, "inside_nodes"),
        ({"over": "bus_gb_s", "nodes": 2, "inter_gbps_per_node": 1}, "network"),
        ({"over": "inter_gbps_per_node", "nodes": 2, "bus_gb_s": 2}, "measured_network"),
        ({"over": "nodes", "host": "risers"}, "fewest_nodes"),
        ({"gpu": "H100 SXM", "strategy": "ddp", "finetune": "lora"}, "always_met"),
    ],
    ids=str,
)
def test_where_there_is_none_it_says_why(settings, cause):
    found = gm.crossover(**JOB | settings)
    assert (found.value, found.low, found.high, found.cause) == (None, None, None, cause)
    assert found.reason in found.verdict


@pytest.mark.parametrize(
    "settings",
    [
        {"over": "speed"},
        {"efficiency": 90},
        {"efficiency": [0.5, 0.9]},
        {"global_batch_tokens": -1},
        {"micro_batch": [1, 2]},
    ],
    ids=str,
)
def test_refusals(settings):
    with pytest.raises(gm.InputError, match=f"^{next(iter(settings))}: "):
        gm.crossover(**JOB, **settings)


def test_one_nodes_bus_does_not_hide_the_assumed_network():
    job = JOB | {"model": "tinyllama-1.1b", "strategy": "ddp", "grad_accum": 256, "host": "direct", "over": "nodes"}
    measured = gm.crossover(**job, bus_gb_s=15)
    assert measured.value == gm.crossover(**job).value > 1
    assert "network" in [note.topic for note in measured.typed_notes]


def test_it_gives_the_efficiency_there_and_where_that_reaches_90_percent():
    found = gm.crossover(**JOB, over="bus_gb_s")
    there, later = (gm.estimate(**JOB, bus_gb_s=value) for value in (found.value, found.value_90))
    assert found.scaling_efficiency == pytest.approx(there.scaling_efficiency)
    assert later.scaling_efficiency == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize(
    ("network", "rdma"), [({}, False), ({"inter_gbps_per_node": 200}, True), ({"rdma": True}, True)]
)
def test_solving_for_the_network_holds_its_transport_fixed(network, rdma):
    """The default transport changes at 100 Gbit/s, and that jump is no crossover."""
    job = {"model": "tinyllama-1.1b", "gpu": "4x8x4090", "cpu": "Genoa", "micro_batch": 4, "grad_accum": 16}
    found = gm.crossover(**job, **network, over="inter_gbps_per_node", efficiency=0.9)
    there = gm.estimate(**job, inter_gbps_per_node=found.value, rdma=rdma)
    assert (found.rdma, there.scaling_efficiency) == (rdma, pytest.approx(0.9, abs=1e-3))
    assert ("over RDMA" in found.verdict, "over TCP" in found.verdict) == (True, "rdma" not in network)


def test_fit_is_judged_at_the_first_whole_micro_batch():
    job = {"model": "tinyllama-1.1b", "gpu": "2x4090", "strategy": "fsdp", "bus_gb_s": 5}
    found = gm.crossover(**job)
    whole = gm.estimate(**job, micro_batch=math.ceil(found.micro_batch)).step
    between_gib = (found.step.memory.needed_bytes + whole.memory.needed_bytes) / 2 / 2**30
    tight = gm.crossover(**job, memory_gib=between_gib)
    assert (bool(tight.step.fits), tight.fits) == (True, False)


def test_one_of_a_thing_is_singular():
    assert (
        "above 1 node (" in gm.crossover("gpt2", gpu="4090", grad_accum=8, inter_gbps_per_node=1, over="nodes").verdict
    )
