"""Local steps and PowerSGD: their bytes and their memory, from derivations."""

import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import Scenario

LAYERS, HIDDEN, FFN, VOCAB = 4, 512, 2048, 8000
SHAPE = {"family": "llama", "layers": LAYERS, "hidden": HIDDEN, "heads": 8, "kv_heads": 8, "ffn": FFN, "vocab": VOCAB}
JOB = {**SHAPE, "tied_embeddings": False, "precision": "fp32"}
MATRICES = LAYERS * ([(HIDDEN, HIDDEN)] * 4 + [(HIDDEN, FFN)] * 3) + [(VOCAB, HIDDEN)] * 2
NORMS = (2 * LAYERS + 1) * HIDDEN
BYTES = 4 * (sum(rows * columns for rows, columns in MATRICES) + NORMS)  # of the weights, and of their gradients


def ring(ranks):
    """What an all-reduce sends from each rank, over its payload."""
    return 2 * (ranks - 1) / ranks


def state(**settings):
    return Scenario.of(**JOB, **settings).step_inputs().workload.state


@pytest.mark.parametrize("period", [2, 30, 500])
@pytest.mark.parametrize("cards", [1, 4])
def test_machines_exchange_their_weights_once_a_period(period, cards):
    found = gm.estimate(**JOB, gpu="4090", gpus_per_node=cards, nodes=3, local_steps=period)
    assert found.comm_bytes_per_gpu == pytest.approx(ring(cards) * BYTES + ring(3) * BYTES / cards / period)


def test_nothing_hides_an_exchange_and_the_network_carries_one_copy_for_each_machine():
    job = {**JOB, "gpu": "2x4x4090", "inter_gbps_per_node": 0.1}
    often, seldom = (gm.estimate(**job, local_steps=period).step_time_s for period in (2, 10**6))
    wire_s = ring(2) * BYTES / (0.1e9 / 8)
    assert wire_s < 2 * (often - seldom) < 1.25 * wire_s


@pytest.mark.parametrize("strategy, shards", [("ddp", 1), ("fsdp", 4)])
def test_the_outer_optimizer_keeps_old_weights_and_a_momentum(strategy, shards):
    local = state(gpu="2x4x4090", strategy=strategy, local_steps=30)
    assert local.optimizer - state(gpu="4x4090", strategy=strategy).optimizer == pytest.approx(2 * BYTES / shards)


def test_local_steps_change_nothing_on_one_machine():
    assert gm.estimate(**JOB, gpu="4x4090", local_steps=30).to_dict() == gm.estimate(**JOB, gpu="4x4090").to_dict()


@pytest.mark.parametrize("rank", [1, 32, 150, 400])
def test_powersgd_sends_two_factors_of_each_matrix_that_they_halve(rank):
    sizes = [(rank * (rows + columns), rows * columns) for rows, columns in MATRICES]
    values = sum(factors if 2 * factors < whole else whole for factors, whole in sizes) + NORMS
    found = gm.estimate(**JOB, gpu="4x4090", compression="powersgd", powersgd_rank=rank)
    assert found.comm_bytes_per_gpu == pytest.approx(ring(4) * 4 * values)
    assert found.exposed_comm_s == pytest.approx(found.comm_s)


def test_powersgd_keeps_an_error_as_large_as_the_gradients():
    assert state(gpu="4x4090", compression="powersgd").buckets - state(gpu="4x4090").buckets == pytest.approx(BYTES)


@pytest.mark.parametrize("gbps, offered", [(1, True), (400, False)])
def test_they_are_offered_only_where_the_network_is_the_limit(gbps, offered):
    found = gm.estimate("gpt2", machines="2x3090; 2x4090", micro_batch=4, grad_accum=8, inter_gbps_per_node=gbps)
    changes = [one for one in found.changes if one.settings.keys() & {"local_steps", "compression"}]
    assert len(changes) == 2 * offered
    assert all(one.kind == "method" and one.notes for one in changes)
