"""Each kind of printed code trains a tiny Llama on CPU processes, and holds and sends what the estimate says."""

import functools
import json
import multiprocessing
import re
import tempfile
from pathlib import Path

import pytest

from gpumodel.analysis.scenario import Scenario
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.gpu import GPU
from gpumodel.planning.launch import Launch, launch_settings
from gpumodel.readers.models import model_of

KEYS = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 176}
KEYS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256}
USUAL = {"gpu": "4090", "gpus_per_node": 2, "seq_len": 8, "micro_batch": 2, "grad_accum": 2}
EXACT = {"precision": "fp32", "optimizer": "sgd"}  # such a run must also take the steps of one plain process
FOUR, TWO_NODES, ONE = {"gpus_per_node": 4}, {"nodes": 2}, {"gpus_per_node": 1}
SLOW, FAST = (
    GPU(f"{speed}", fp32_tflops=speed / 100, bf16_tflops=speed / 100, memory_gib=8, memory_gb_s=speed / 100)
    for speed in (1, 3)
)
LORA = {"finetune": "lora", "lora_rank": 4}

PYTORCH = [
    {**ONE, "checkpointing": "offloaded"},
    {**ONE, "offload": "both"},
    {},
    {**EXACT, "sync": "micro_batch", "checkpointing": "full", "attention": "eager"},
    {"grad_bits": 16, "checkpointing": "selective"},
    {"precision": "bf16", "optimizer": "lamb"},
    {"precision": "fp16-mixed"},
    {"compression": "powersgd"},
    {"compression": "powersgd", "powersgd_rank": 16, "grad_bits": 16},
    {**LORA, "lora_targets": "q+v", "train_embeddings": "both", "checkpointing": "full"},
    {"strategy": "fsdp"},
    {"strategy": "fsdp", **EXACT, "checkpointing": "selective", "sync": "step", "reshard": False},
    {"strategy": "fsdp", "sync": "step"},
    {"strategy": "fsdp", **EXACT, "loss": "fused", "tied_embeddings": True},
    {**LORA, "train_embeddings": "head", "loss": "fused"},
    {"strategy": "fsdp", "gpus_per_node": 1, **TWO_NODES, "local_steps": 4, "offload": "both"},
    {"strategy": "fsdp", "grad_bits": 32, "checkpointing": "full"},
    {"strategy": "fsdp", "precision": "bf16"},
    {"strategy": "fsdp", **LORA, "checkpointing": "selective"},
    {"strategy": "hsdp", **TWO_NODES, **EXACT},
    {**TWO_NODES, "local_steps": 4},
    {"strategy": "fsdp", **TWO_NODES, "local_steps": 4},
    {"tp": 2, "tied_embeddings": True},
    {"tp": 2, **FOUR, **EXACT},
    {"pp": 2, "checkpointing": "full"},
    {"pp": 2, **LORA, "grad_accum": 1},
    {"pp": 2, **FOUR, **EXACT},
    {"pp": 2, "tp": 2, **FOUR, **EXACT},
]
DEEPSPEED = [
    {"framework": "deepspeed"},
    {"strategy": "zero1", "precision": "fp16-mixed"},
    {"strategy": "zero2", "grad_bits": 32, "checkpointing": "selective"},
    {"strategy": "zero2", "precision": "bf16"},
    {"strategy": "zero2", "offload": "optimizer", "optimizer": "sgd"},
    {**ONE, "offload": "optimizer"},
    {"strategy": "fsdp", "framework": "deepspeed"},
    {"strategy": "fsdp", "framework": "deepspeed", "loss": "fused"},
    {**ONE, "strategy": "zero1"},
    {**ONE, "offload": "params", **LORA, "checkpointing": "full", "reshard": False},
    {"framework": "deepspeed", "tp": 2},
    {"framework": "deepspeed", "pp": 2, "checkpointing": "full"},
]
TRAINER = [
    {"checkpointing": "full"},
    {"sync": "micro_batch", "grad_bits": 16, **LORA, "checkpointing": "offloaded"},
    {"compression": "powersgd"},
    {"finetune": "qlora"},  # on weights that are not quantised, since that needs CUDA
    {"strategy": "fsdp", "checkpointing": "full", "offload": "both"},
    {"strategy": "fsdp"},
    {"strategy": "fsdp", "sync": "micro_batch", "grad_bits": 32},
    {"strategy": "fsdp", "precision": "bf16", "reshard": False},
    {"strategy": "hsdp", **TWO_NODES},
    {"strategy": "fsdp", "loss": "fused"},
    {"strategy": "zero2", "checkpointing": "full"},
    {"strategy": "fsdp", "offload": "optimizer", "loss": "fused"},
]
MIXED = [  # a card that is three times as slow takes a smaller share
    {"machines": [[SLOW, FAST]], **EXACT, "grad_accum": 5},
    {"machines": [[SLOW], [FAST]], **EXACT, "strategy": "fsdp", "micro_batch": 4},
    {"machines": [[SLOW], [FAST]], **EXACT, "pp": 2, "layers": 5},
    {"machines": [[SLOW], [FAST, FAST]], "local_steps": 4, "grad_accum": 4},
]
CASES = [*MIXED, *PYTORCH, *DEEPSPEED, *({"framework": "hf-trainer", **settings} for settings in TRAINER)]
SHARDED, FROZEN = {"strategy": "fsdp", "layers": 16}, {"finetune": "lora", "lora_rank": 1, "lora_targets": "q"}
LOADING = [  # these only load a deep model
    SHARDED,
    {**SHARDED, **FOUR, "tp": 2},
    {**SHARDED, **FROZEN, "framework": "deepspeed"},
    {**SHARDED, "framework": "hf-trainer"},
    {**SHARDED, **FROZEN, "framework": "hf-trainer", "offload": "optimizer"},
]
ALL, SEEN = [*CASES, *LOADING], {}


def keys_of(settings):
    return KEYS | {
        "tie_word_embeddings": settings.get("tied_embeddings", False),
        "num_hidden_layers": settings.get("layers", 2),
    }


def scenario_of(settings):
    mixed = {"gpu": None, "gpus_per_node": None, "balance": "speed"} if "machines" in settings else {}
    return Scenario.of(model_of(keys_of(settings), "oracle", "oracle"), **USUAL | mixed | settings)


def case_of(settings):
    scenario = scenario_of(settings)
    launch, run = Launch(scenario), scenario.training
    return {
        **{name: getattr(run, name) for name in ("tp", "pp", "micro_batch", "grad_accum", "seq_len", "local_steps")},
        "library": "trainer" if launch.trainer else "deepspeed" if launch.deepspeed else "pytorch",
        "attention": "eager" if run.attention == "eager" else "sdpa",
        "exact": EXACT.items() <= settings.items(),
        "loads": settings in LOADING,
        "steps": 4 if launch.powersgd else 2,  # the last is watched. PowerSGD starts in the third
        "stage_layers": launch.stage_layers,
        "ranks": scenario.cluster.gpus,
        "text": launch_settings(scenario),
        "keys": keys_of(settings),
    }


def run_rank(*arguments):
    from tests.oracle.ranks import main

    main(*arguments)


@functools.cache
def group_of(index):
    """Cases with the same library and number of ranks share their processes."""
    case = case_of(ALL[index])
    return case["library"], case["ranks"]


def observed(index):
    """What each rank saw. A failure ends a group's run, so the cases after it start another."""
    while index not in SEEN:
        waiting = [other for other in range(len(ALL)) if other not in SEEN and group_of(other) == group_of(index)]
        context, group = multiprocessing.get_context("forkserver"), [case_of(ALL[other]) for other in waiting]
        context.set_forkserver_preload(["tests.oracle.ranks", __name__])
        with tempfile.TemporaryDirectory() as name:
            numbers = range(group[0]["ranks"])
            ranks = [context.Process(target=run_rank, args=(rank, group, Path(name))) for rank in numbers]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
            by_rank = [json.loads(Path(name, str(rank), "seen.json").read_text()) for rank in numbers]
        SEEN.update(zip(waiting, zip(*by_rank, strict=False), strict=False))
    return SEEN[index]


def run_of(settings):
    seen = observed(ALL.index(settings))
    assert [rank["failure"] for rank in seen if "failure" in rank] == []
    return seen, step_of(scenario_of(settings).step_inputs())


def cases(keep=lambda settings: True):
    return pytest.mark.parametrize("settings", list(filter(keep, CASES)), ids=str)


def quantised(settings):
    return settings.get("finetune") == "qlora"


def keeps_some_on_the_host(settings):
    """Here the host's memory cannot be told from the card's. A DeepSpeed pipeline leaves the other stages there."""
    return "offload" in settings or (settings in DEEPSPEED and "pp" in settings)


def mean(seen, name):
    return sum(rank[name] for rank in seen) / len(seen)


@cases(lambda settings: not quantised(settings))
def test_number_formats(settings):
    (first, *_), step = run_of(settings)
    recipe, half = step.inputs.recipe, "float16" if settings.get("precision") == "fp16-mixed" else "bfloat16"
    names = {4: ["torch.float32"], 2: [f"torch.{half}"]}
    assert first["trained"] == names[recipe.weight_bytes]
    assert first["frozen"] == (names[recipe.frozen_bytes] if recipe.lora_rank else [])
    assert first["matmuls"] == names[recipe.value_bytes]


@cases(lambda settings: settings in MIXED)
def test_the_mixed_cases_are_uneven(settings):
    launch = Launch(scenario_of(settings))
    assert len(set(launch.shares or launch.stage_layers)) > 1


@cases(lambda settings: not ("machines" in settings and "local_steps" in settings))  # the mean is not the busiest card
def test_bytes_sent(settings):
    seen, step = run_of(settings)
    recipe, expected = step.inputs.recipe, step.times()["comm_bytes_per_gpu"]
    # The estimate leaves out tp's exchanges at the embedding, the head and the norms: about those of one layer
    layer = "tp" in settings and 5.5 * recipe.grad_accum * recipe.tokens * KEYS["hidden_size"] * recipe.value_bytes
    assert expected * 0.999 <= mean(seen, "sent") <= expected * 1.005 + layer


@cases(lambda settings: not (quantised(settings) or keeps_some_on_the_host(settings) or settings in MIXED))
def test_bytes_held(settings):
    seen, step = run_of(settings)
    state, launch = step.inputs.workload.state, Launch(scenario_of(settings))
    expected = state.weights + state.grads + state.optimizer + launch.ddp * state.buckets
    if "tp" in settings and settings.get("optimizer") == "sgd":  # a split embedding's momentum is whole
        expected += 4 * KEYS["vocab_size"] * KEYS["hidden_size"] / 2
    assert mean(seen, "held") == pytest.approx(expected, rel=0.03, abs=16_000)
    if launch.deepspeed and launch.zero_stage != 2:  # ZeRO-2's last only as long as a backward pass
        assert mean(seen, "buckets") == state.buckets


@cases(lambda settings: EXACT.items() <= settings.items())
def test_the_code_takes_the_steps_of_one_plain_process(settings):
    assert max(rank["error"] for rank in run_of(settings)[0]) < 1e-3


@cases(lambda settings: "local_steps" in settings)
def test_an_exchange_leaves_all_machines_with_the_same_weights(settings):
    assert len({rank["sum"] for rank in run_of(settings)[0]}) == 1


@pytest.mark.parametrize("settings", LOADING, ids=str)
def test_a_model_is_sharded_as_it_loads(settings):
    """No rank ever holds more than its shard and one part, a layer or the embedding and head, in two formats."""
    seen, step = run_of(settings)
    state, params = step.inputs.workload.state, step.inputs.shape.params
    whole, part = params * (2 if "finetune" in settings else 4), params / settings["layers"] * (4 + 2)
    peaks = [rank["peak"] for rank in seen]
    if settings.get("framework") == "hf-trainer" and "finetune" not in settings:
        assert peaks.pop(0) > whole  # one rank casts the model, in the host's RAM, and sends the others their shards
    assert all(state.weights <= peak <= state.weights + 2 * part < 0.9 * whole for peak in peaks), peaks


@cases(lambda settings: settings in PYTORCH and "offload" in settings)
def test_what_is_offloaded_is_reduced_by_a_backend_for_the_cpu(settings):
    (backend,) = re.findall(r'init_process_group\("(.*?)"', launch_settings(scenario_of(settings)))
    assert dict(pair.split(":") for pair in backend.split(",")) == {"cpu": "gloo", "cuda": "nccl"}
