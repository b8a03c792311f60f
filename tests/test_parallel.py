"""Context parallelism, expert parallelism and interleaved pipelines, against derivations by hand."""

import math

import pandas as pd
import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import Scenario
from gpumodel.calibration.published import measured_rows
from gpumodel.core.collectives import all_to_all
from gpumodel.core.links import Link, Speed
from gpumodel.jobs.edits import config_edits
from gpumodel.planning.launch import launch_settings
from tests.job_files import ACCELERATE, FULL, SWIFT
from tests.scenarios import PARTS, step_of

EIGHT = {"gpu": "4090", "gpus_per_node": 8, "precision": "bf16"}
LLAMA = {"model": "llama-3.1-8b", "seq_len": 32768, **EIGHT}  # 32 layers, 32 heads and 8 KV heads of 128
QWEN = {"model": "qwen3-30b-a3b", "seq_len": 4096, **EIGHT}  # 48 layers, hidden 2048, 8 of 128 experts of width 768
# 8 layers have 16 heads and 4 KV heads of 256. The other 24 have linear attention: 32 heads and 16 key heads of 128
HYBRID = {"model": "qwen3.5-9b", "seq_len": 32768, **EIGHT}
EXPERTS = 48 * 128 * 3 * 2048 * 768
DENSE = 30_532_122_624 - EXPERTS
MIXES = [
    LLAMA | {"cp": 4, "cp_kind": "ring", "strategy": "fsdp", "checkpointing": "full"},
    LLAMA | {"cp": 2, "tp": 2, "pp": 2, "virtual_stages": 4, "grad_accum": 8},
    QWEN | {"ep": 4, "cp": 2, "cp_kind": "ring", "strategy": "hsdp", "nodes": 2},
    QWEN | {"ep": 16, "strategy": "zero1", "nodes": 2, "finetune": "qlora", "objective": "dpo"},
    QWEN | {"ep": 8, "tp": 4, "framework": "megatron"},
    LLAMA | {"model": "gemma-4-31b", "cp": 8},
    HYBRID | {"cp": 8, "checkpointing": "full"},
    HYBRID | {"cp": 4, "linear_cp": "heads"},
    HYBRID | {"cp": 4, "tp": 2, "framework": "megatron"},
]


def activations(**settings):
    sent = step_of(**settings).communication
    return sent.forward.bytes, sent.backward.bytes


def test_a_ring_passes_keys_and_values_round_and_their_gradients_in_fp32():
    block = 2 * (32768 / 8) * 1024
    forward = 32 * 7 * block * 2
    assert activations(**LLAMA, cp=8, cp_kind="ring") == pytest.approx((forward, forward + 32 * 8 * block * 4))
    again = activations(**LLAMA, cp=8, cp_kind="ring", checkpointing="full")
    assert again == pytest.approx((forward, 2 * forward + 32 * 8 * block * 4))


@pytest.mark.parametrize(("cp", "kv_heads"), [(4, 8), (16, 16)])
def test_ulysses_exchanges_q_k_v_and_the_output_with_a_kv_head_for_each_gpu(cp, kv_heads):
    each = 32 * 4 * (32768 / cp) * (32 + kv_heads) * 128 * (cp - 1) / cp
    assert activations(**LLAMA, nodes=2, cp=cp) == pytest.approx((each, each))


@pytest.mark.parametrize(
    ("settings", "each_linear_layer"),
    [
        ({}, 3 * 32 * 128 * (128 + 128) * 4),  # three other GPUs' heads x K x (K + V), in fp32
        ({"linear_cp": "heads"}, 3 / 4 * 8192 * (2 * 2048 + 4096 + 2 * 32 + 4096) * 2),  # q, k, v, a, b, the output
        ({"framework": "megatron"}, 3 / 4 * 8192 * (2 * 2048 + 4096 + 4096 + 2 * 32 + 4096) * 2),  # and z
    ],
)
def test_linear_attention_exchanges_its_states_or_its_heads(settings, each_linear_layer):
    each = 8 * 3 / 4 * 8192 * 2 * (16 + 4) * 256 * 2 + 24 * each_linear_layer
    assert activations(**HYBRID, cp=4, **settings) == pytest.approx((each, each))
    assert activations(**HYBRID, cp=4, **settings, checkpointing="full") == pytest.approx((each, 2 * each))
    plain, split = step_of(**HYBRID, **settings), step_of(**HYBRID, cp=4, **settings)
    assert split.kernels.flops == pytest.approx(plain.kernels.flops / 4)


def test_a_table_of_linear_and_plain_models_gives_each_rows_own_estimate():
    rows = [mix for mix in MIXES if "cp" in mix] + [HYBRID]
    times = [gm.estimate(**row).step_time_s for row in rows]
    assert list(gm.predict(pd.DataFrame(rows)).step_time_s) == pytest.approx(times)


def test_a_job_splits_linear_attention_as_its_tool_does():
    axolotl, swift = FULL + "context_parallel_size: 4\n", SWIFT + " --sequence_parallel_size 4\n"
    for text, linear_cp in (axolotl, "states"), (swift, "heads"):
        sent = gm.estimate(**HYBRID, job=gm.read_job(text)).step.communication.forward.bytes
        assert sent == pytest.approx(activations(**HYBRID, cp=4, linear_cp=linear_cp)[0])
    accelerate = gm.read_job(ACCELERATE + "parallelism_config:\n  parallelism_config_sp_size: 4\n")
    with pytest.raises(gm.InputError, match="accelerate and DeepSpeed cannot split linear-attention"):
        gm.estimate(**HYBRID, job=accelerate)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (SWIFT + " --sequence_parallel_size 3\n", "sequence_parallel_size: 3"),
        (FULL + "tensor_parallel_size: 3\n", "tensor_parallel_size: 3"),
        (FULL + "expert_parallel_size: 2\n", "expert_parallel_size: 2"),
    ],
)
def test_a_refusal_names_the_jobs_key(text, key):
    with pytest.raises(gm.InputError, match=f"It comes from {key} in "):
        gm.estimate(gpu="8x4090", job=gm.read_job(text))


@pytest.mark.parametrize(("gpus", "warned"), [(4, False), (8, True), (2, True)])
def test_a_shard_size_for_other_gpus_is_named(gpus, warned):
    job = gm.read_job(FULL + "fsdp_version: 2\nfsdp_config: {reshard_after_forward: true}\ndp_shard_size: 4\n")
    assert ("dp_shard_size: 4" in str(gm.estimate(gpu=f"{gpus}x4090", job=job))) == warned


@pytest.mark.parametrize(("tp", "framework", "warned"), [(4, "pytorch", 0), (8, "pytorch", 1), (8, "megatron", 0)])
def test_only_megatron_runs_tp_over_more_gpus_than_kv_heads(tp, framework, warned):
    assert ("does not divide the KV heads" in str(gm.estimate(**QWEN, tp=tp, framework=framework))) == warned


LONG_JOB = """base_model: {model}
sequence_len: 131072
micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
flash_attention: true
cut_cross_entropy: true
fsdp_version: 2
fsdp_config: {{reshard_after_forward: true}}
"""


def test_advice_for_linear_attention_keeps_to_what_axolotl_splits():
    job = gm.read_job(LONG_JOB.format(model="Qwen/Qwen3.5-27B") + "context_parallel_size: 4\n")
    found = [*gm.plan(job=job, gpu="8xH200"), *gm.estimate(job=job, gpu="8xH100 SXM").changes]
    split = [one.scenario.training for one in found if one.scenario.training.cp > 1]
    assert split and {(run.framework, run.micro_batch) for run in split} == {("hf-trainer", 1)}
    assert "no library runs this mix" in str(gm.estimate(**HYBRID, cp=4, strategy="zero2"))
    assert "no library runs this mix" not in str(gm.estimate(**HYBRID, cp=4, strategy="zero2", linear_cp="heads"))


def test_axolotl_gives_experts_and_samples_their_own_gpus():
    job = gm.read_job(LONG_JOB.format(model="Qwen/Qwen3-30B-A3B") + "expert_parallel_size: 8\n")
    assert max(plan.choices["cp"] * plan.choices["ep"] for plan in gm.plan(job=job, gpu="8xH200")) == 8
    assert "axolotl cannot run this mix: ep=8, cp=2, gpus=8" in str(gm.estimate(job=job, gpu="8xH200", cp=2))
    assert ["axolotl" in launch_settings(Scenario.of(**QWEN, cp=cp, ep=4)) for cp in (2, 4)] == [True, False]


@pytest.mark.parametrize(("gpu", "size", "degrees"), [("6xH200", 4, {1, 2}), ("8xH200", 8, {1, 2, 4})])
def test_a_plan_replaces_a_jobs_degree_that_cannot_run(gpu, size, degrees):
    command = f"swift sft --model Qwen/Qwen3.5-9B --dataset mine --max_length 32768 --sequence_parallel_size {size}"
    command += " --gradient_accumulation_steps 24"  # a batch that every degree divides
    assert {plan.choices["cp"] for plan in gm.plan(job=gm.read_job(command + "\n"), gpu=gpu)} == degrees


def test_ms_swifts_default_accumulation_counts_gpus_and_not_groups():
    job = gm.read_job(f"NPROC_PER_NODE=8 {SWIFT} --sequence_parallel_size 4\n")
    assert job["settings"]["grad_accum"] == 2  # ceil(16 / micro-batch / world size), in swift/trainers/arguments.py
    assert [Scenario.of(job=job, gpu="8x4090", cp=cp).training.grad_accum for cp in (None, 1, 8)] == [2, 2, 2]
    assert gm.plan(job=job, gpu="6xH200").recommended.choices["cp"] == 1


def test_splitting_is_offered_where_the_other_remedies_may_not_fit():
    job = {"gpu": "8xH100 SXM", "seq_len": 131072, "strategy": "fsdp", "checkpointing": "full", "loss": "fused"}
    assert any("cp" in change.settings for change in gm.estimate("qwen3.5-9b", **job).changes)


def test_an_edit_switches_off_what_the_edit_before_it_added():
    start = Scenario.of(job=gm.read_job(FULL), gpu="8x4090").replace(strategy="fsdp", offload="optimizer")
    assert "offload_optimizer: null" in " ".join(config_edits(start, {"offload": "params"}))


def test_a_misspelt_key_gets_a_suggestion():
    assert "did you mean context_parallel_size?" in " ".join(gm.read_job(FULL + "context_paralel_size: 8").warnings())


def test_each_token_goes_to_its_experts_and_comes_back():
    each = 48 * 2 * (2 * 4096 * 8 * 2048) * 3 / 4
    assert activations(**QWEN, ep=4) == pytest.approx((each, each))


@pytest.mark.parametrize("kind", ["ring", "ulysses"])
def test_a_group_shares_one_batch_and_its_work_but_holds_and_syncs_weights_as_replicas(kind):
    plain, split = (gm.estimate(**LLAMA, strategy="fsdp", cp=cp, cp_kind=kind) for cp in (1, 4))
    assert (plain.scenario.global_batch, split.scenario.global_batch) == (8, 2)
    assert split.tokens_per_s_per_gpu * 8 * split.step_time_s == pytest.approx(2 * 32768)
    assert split.step.kernels.flops == pytest.approx(plain.step.kernels.flops / 4)
    assert split.step.inputs.workload.state == plain.step.inputs.workload.state
    assert split.step.communication.reduce == plain.step.communication.reduce
    held = [one.step.memory.phases["loss"].activations for one in (plain, split)]
    assert held[1] == pytest.approx(held[0] / 4)
    assert gm.estimate(**LLAMA, cp=4, global_batch_tokens=16 * 32768).scenario.training.grad_accum == 8


def test_attention_hides_part_of_a_ring_and_none_of_ulysses():
    ring, ulysses = (step_of(**LLAMA, cp=8, cp_kind=kind) for kind in ("ring", "ulysses"))
    waits = [step.schedule.forward_s - step.kernels.forward_s for step in (ring, ulysses)]
    assert 0 < waits[0] < 0.9 * ring.communication.forward.seconds
    assert waits[1] == pytest.approx(ulysses.communication.forward.seconds)


def test_a_gpu_holds_and_syncs_only_its_own_experts():
    step, plain = step_of(**QWEN, ep=4), step_of(**QWEN)
    assert step.inputs.workload.state.weights == pytest.approx(2 * (DENSE + EXPERTS / 4), rel=1e-3)
    assert step.communication.reduce.bytes == pytest.approx(4 * (7 / 8 * DENSE + 1 / 2 * EXPERTS / 4), rel=1e-3)
    assert step.kernels.flops == pytest.approx(plain.kernels.flops)
    assert step.inputs.trained_params == plain.inputs.trained_params


def test_fsdp_holds_as_much_with_ep_but_gathers_no_experts():
    step, plain = step_of(**QWEN, ep=8, strategy="fsdp"), step_of(**QWEN, strategy="fsdp")
    assert step.inputs.workload.state[:3] == pytest.approx(plain.inputs.workload.state[:3])
    assert step.communication.gather.bytes == pytest.approx(2 * 7 / 8 * DENSE, rel=1e-3)


def test_an_all_to_all_across_nodes_gets_each_gpus_share_of_the_network():
    def link(ranks, nodes, rate):
        return Link(ranks, nodes, Speed(rate, rate, rate), 0, 0, 0)

    sent = all_to_all(1600, link(16, 2, 80), network=link(2, 2, 10))
    assert sent == pytest.approx((800 / 10, 1500))


def test_measured_all_to_alls_follow_from_the_same_machines_all_gathers():
    best = {}
    for row in measured_rows("collectives"):
        key = row["source"], int(row["gpus_per_node"]), int(row["nodes"]), row["collective"]
        best[key] = max(best.get(key, 0), float(row["measured_bus_gb_s"]))
    machines = [key[:3] for key in best if key[3] == "all_to_all"]
    assert len(machines) >= 4
    for source, size, nodes in machines:
        ring = best[source, size, nodes, "all_gather"]
        links = (Link(size * nodes, nodes, Speed(*[rate] * 3), 0, 0, 0) for rate in (ring, ring / size))
        seconds, sent = all_to_all(1, *links)
        assert sent / seconds == pytest.approx(best[source, size, nodes, "all_to_all"], rel=0.2)


@pytest.mark.parametrize(("micro_batches", "idle", "held"), [(16, 3 / 2, 4 + 3 / 2), (4, 3 / 2, 4), (1, 3, 1)])
def test_interleaving_shrinks_the_bubble_for_more_handovers_and_memory(micro_batches, idle, held):
    model = gm.Model("even", family="llama", layers=16, hidden=4096, ffn=2**20, vocab=8)  # only its layers take time
    job = {"gpu": "A100 SXM 80GB", "gpus_per_node": 4, "precision": "bf16", "seq_len": 4096, "pp": 4}
    step, one = step_of(model, **job, virtual_stages=2, grad_accum=micro_batches), step_of(model, **job)
    assert step.schedule.bubble_s / (step.schedule.forward_s + step.schedule.backward_s) == pytest.approx(idle, 0.02)
    assert step.communication.forward.bytes == pytest.approx((8 - 1) / 4 * 4096 * 4096 * 2)
    saved = [each.memory.phases["start of backward"].activations for each in (step, one)]
    assert saved[0] == pytest.approx(held * saved[1])


@pytest.mark.parametrize("settings", MIXES, ids=str)
def test_the_parts_and_the_corrections_add_up(settings):
    answer = gm.estimate(**settings)
    assert sum(getattr(answer, part) for part in PARTS) == pytest.approx(answer.step_time_s)
    assert answer.textbook_s + sum(answer.corrections.values()) == pytest.approx(answer.step_time_s)
    assert answer.corrections.get("sent during CPU waits", 0) <= 1e-9
    assert "nan" not in answer.explain()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_sweep_gives_each_points_own_estimate(strategy):
    job = QWEN | {"model": "mixtral-8x7b", "strategy": strategy, "nodes": 3, "pp": 2, "grad_accum": 4}
    table = gm.sweep(**job, cp=[1, 3, 4], ep=[1, 4], virtual_stages=[1, 2])
    assert len(table) == 12
    for row in table.itertuples():
        one = gm.estimate(**job, cp=row.cp, ep=row.ep, virtual_stages=row.virtual_stages)
        assert (row.step_time_s, row.device_gib) == pytest.approx((one.step_time_s, one.device_gib))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cp": 3}, "cp: 3 does not divide the 8 data-parallel replicas"),
        ({"cp": 2, "strategy": "single"}, "strategy: single|cp: its GPUs"),
        ({"cp": 6, "gpus_per_node": 6, "cp_kind": "ulysses"}, "Ulysses cannot divide 32 attention heads"),
        ({"cp": 2, "cp_kind": "ring", "model": "gpt-oss-20b"}, "ring is not modelled with sliding-window"),
        ({"cp": 2, "cp_kind": "ring", "attention": "eager"}, "ring is not modelled with attention=eager"),
        (HYBRID | {"cp": 2, "cp_kind": "ring"}, "a ring is not modelled with linear-attention.* Use cp_kind=ulysses"),
        (HYBRID | {"cp": 8, "linear_cp": "heads"}, "4 KV heads among the 8 GPUs.* Use cp=2 or cp=4.$"),
        (HYBRID | {"cp": 32, "nodes": 4, "framework": "megatron"}, "16 key heads of linear attention"),
        (HYBRID | {"cp": 2, "linear_attention": "eager"}, "only flash-linear-attention passes states"),
        ({"cp": 6, "gpus_per_node": 6, "model": "gpt-oss-20b"}, "sliding-window layers. Use cp=2.$"),
        ({"cp": 8, "seq_len": 8}, "two tokens each"),
        ({"cp": 2, "model": "resnet-50", "seq_len": 224}, "cp: it needs a transformer"),
        ({"cp": 2, "gpu": None, "gpus_per_node": None, "machines": "1x4090+1x3090"}, "identical GPUs"),
        ({"ep": 2}, "no experts"),
        (QWEN | {"ep": 3, "gpus_per_node": 6}, "does not divide the 128 experts"),
        (QWEN | {"ep": 8, "tp": 2}, "ep: 8 does not divide the 4 data-parallel replicas"),
        (QWEN | {"ep": 16, "nodes": 2, "strategy": "hsdp"}, "replicas in a node"),
        ({"virtual_stages": 2}, "Give pp too"),
        ({"virtual_stages": 2, "pp": 2, "framework": "deepspeed"}, "DeepSpeed has no interleaved"),
        ({"virtual_stages": 2, "pp": 4, "grad_accum": 2, "framework": "megatron"}, "Raise grad_accum to pp"),
        ({"virtual_stages": 2, "pp": 4, "grad_accum": 6, "framework": "megatron"}, "in groups of pp"),
        ({"virtual_stages": 2, "pp": 4, "grad_accum": 9}, "cannot cut 9 micro-batches"),
        ({"virtual_stages": 2, "pp": 4, "grad_accum": 8, "strategy": "zero1"}, "DeepSpeed has no interleaved"),
        (QWEN | {"ep": 8, "cp": 8, "strategy": "fsdp", "framework": "deepspeed"}, "ZeRO-3 cannot run it"),
        ({"seq_len": "128K"}, "131072 or 128000"),
        ({"objective": "GRPO"}, "infer` times its rollouts"),
        ({"finetune": "grpo"}, "infer` times its rollouts"),
        ({"virtual_stages": 8, "pp": 8}, "32 layers cannot fill 64 stages"),
        ({"virtual_stages": 2, "pp": 2, "pipeline": "sequential"}, "take turns"),
    ],
)
def test_what_cannot_run_is_refused_by_name(settings, message):
    with pytest.raises(gm.InputError, match=message):
        gm.estimate(**LLAMA | settings)


def test_a_sample_too_long_for_one_card_is_split():
    job = {"model": "llama-3.1-8b", "gpu": "8x4090", "seq_len": 131072, "finetune": "qlora"}
    assert "--cp" in str(gm.estimate(**job)).replace("cp=", "--cp ")
    best = gm.plan(**job, global_batch_samples=8).recommended
    assert best.choices["cp"] > 1 and best.fits and best.needs_custom_code and best.global_batch_samples == 8
    assert "sp_size" in best.launch_settings() and "import" not in best.launch_settings()
    assert not gm.plan(**job, search="cp").recommended.needs_custom_code


def test_a_plan_divides_the_experts_where_that_is_faster_than_gathering_them():
    plans = gm.plan(**QWEN | {"gpu": "H100 SXM", "seq_len": 1024}, global_batch_samples=8, tp=1, pp=1, search="ep")
    assert plans[0].choices["ep"] > 1


def test_a_ring_stops_being_communication_bound_with_longer_samples_and_not_more_of_them():
    job = LLAMA | {"seq_len": 8192, "cp": 8, "cp_kind": "ring", "finetune": "qlora", "bus_gb_s": 2}
    assert "seq_len" in gm.crossover(**job).reason
    length = gm.crossover(**job, over="seq_len").value
    bound = [gm.estimate(**job | {"seq_len": math.ceil(length * times)}).bottleneck for times in (0.98, 1.02)]
    assert [one == "communication" for one in bound] == [True, False]


def test_a_crossover_counts_the_tokens_on_one_gpu():
    found = gm.crossover(**LLAMA | {"seq_len": 4096}, cp=2, strategy="fsdp", bus_gb_s=20)
    assert found.micro_batch == pytest.approx(found.value / 2048)
    assert found.step.inputs.recipe.tokens == pytest.approx(found.value)
    one = gm.estimate(**LLAMA, cp=8, micro_batch=2)
    assert gm.sweep(**LLAMA, cp=8, tokens_per_gpu=[2 * 4096]).step_time_s[0] == pytest.approx(one.step_time_s)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([FULL + "context_parallel_size: 4\n"], {"cp": 4}),
        ([FULL + "context_parallel: {size: 4, backend: ring, load_balance: auto}\n"], {"cp": 4, "cp_kind": "ring"}),
        ([FULL + "context_parallel_size: 2\ndp_shard_size: 2\n"], {"cp": 2, "gpus_per_node": 4}),
        ([FULL + "expert_parallel_size: 2\ndp_shard_size: 4\n"], {"ep": 2, "gpus_per_node": 8}),
        ([SWIFT + " --sequence_parallel_size 2\n"], {"cp": 2}),
        ([ACCELERATE + "parallelism_config:\n  parallelism_config_cp_size: 2\n"], {"cp": 2, "cp_kind": "ring"}),
        ([ACCELERATE + "parallelism_config:\n  parallelism_config_sp_size: 4\n"], {"cp": 4, "cp_kind": "ulysses"}),
    ],
)
def test_a_jobs_keys_are_read(files, expected):
    job = gm.read_job(*files)
    assert job["settings"].items() >= expected.items() and not job["ignored"]


def test_deepspeeds_global_batch_counts_a_group_once():
    config = '{"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "sequence_parallel_size": 4}'
    assert Scenario.of(**LLAMA, job=gm.read_job(config)).training.grad_accum == 4


def test_what_lesson_5_says_of_splitting_a_sample():
    job = {"model": "llama-3.1-8b", "gpu": "8x4090", "finetune": "qlora", "kernels": "fused", "cp": 8}
    genoa, rome = (gm.crossover(**job, cp_kind="ring", cpu=cpu, over="seq_len") for cpu in ("2x Genoa", "2x Rome"))
    assert genoa.cause == "always_met"
    assert 2e5 < rome.value < 1e6


def test_a_job_just_over_the_card_is_not_flatly_refused():
    job = {"model": "llama-3.1-8b", "gpu": "8x4090", "cp": 8, "seq_len": 32768, "finetune": "qlora"}
    needed = gm.estimate(**job, memory_gib=1).device_gib
    assert gm.estimate(**job, memory_gib=0.99 * needed).verdict.startswith("Probably does not fit")
    assert gm.estimate(**job, memory_gib=0.5 * needed).verdict.startswith("Does not fit")


@pytest.mark.parametrize(("framework", "samples"), [("megatron", 64), ("pytorch", 18)])
def test_a_plan_interleaves_only_what_the_schedule_takes(framework, samples):
    job = {"gpu": "8xH200", "pp": 4, "virtual_stages": 2, "tp": 1, "framework": framework}
    counts = {plan.choices["grad_accum"] for plan in gm.plan("llama-3-8b", **job, global_batch_samples=samples)}
    assert counts and counts <= ({4, 8, 16, 32} if framework == "megatron" else {1, 3})


def test_a_mix_that_no_library_has_is_named():
    for framework, named in (("hf-trainer", True), ("unsloth", False)):
        notes = gm.estimate(**LLAMA, cp=8, objective="dpo", framework=framework).notes
        assert any("no library runs" in note for note in notes) == named
    text = gm.plan(**QWEN, finetune="lora", ep=8, global_batch_samples=8, offload="none").recommended.launch_settings()
    assert "expert_parallel_size: 8" in text and "DistributedConfig" not in text


LONG = "base_model: llama-3.1-8b\nsequence_len: 131072\nsample_packing: true\nadapter: lora\nflash_attention: true\n"


def test_a_job_is_offered_its_tools_key_for_cp():
    plans = gm.plan(job=LONG, gpu="8x4090", strategy="fsdp", offload="none")
    assert plans.why.startswith("Recommended") and "context_parallel_size: " in plans.why
    assert {plan.choices["micro_batch"] for plan in plans} == {1}
    with_sdpa = gm.plan(job=LONG.replace("flash", "sdp"), gpu="8x4090", strategy="fsdp", offload="none")
    assert {plan.choices["cp"] for plan in with_sdpa} == {1}  # axolotl's schema refuses any other


def test_rigs_are_ranked_with_cp_whatever_the_jobs_own_degree():
    job = {"job": LONG + "context_parallel_size: 8\n", "offload": "none", "checkpointing": "full"}
    for given in (job, {"model": "llama-3.1-8b", "seq_len": 131072, "finetune": "lora", "global_batch_samples": 8}):
        eight, one = gm.compare(rigs=["8x4090", "1xH200"], tokens="100M", **given).entries
        assert eight.plan.choices["cp"] > 1 == one.plan.choices["cp"]


def test_a_jobs_own_ep_takes_no_setting_up():
    job = "base_model: qwen3-30b-a3b\nsequence_len: 4096\nadapter: lora\nexpert_parallel_size: 4\n"
    plans = gm.plan(job=job, gpu="4xL40S", offload="none", strategy="ddp")
    assert plans.why.startswith("Recommended") and plans.recommended.choices["ep"] == 4
    assert "no library" not in repr(plans)


def test_a_long_sample_of_a_linear_attention_model_is_split_to_fit():
    job = {"model": "qwen3.5-9b", "gpu": "8x4090", "seq_len": 131072, "finetune": "qlora"}
    assert "cp=8" in str(gm.estimate(**job))
    assert "8-way CP" in str(gm.plan(**job, global_batch_samples=8))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cp": 4}, "axolotl"),
        ({"cp": 4, "linear_cp": "heads"}, "ms-swift"),
        ({"cp": 8, "framework": "megatron"}, "Ring attention in Megatron"),
        ({"cp": 4, "seq_len": 30001}, "a multiple of 4 tokens"),
    ],
)
def test_launch_names_the_library_that_splits_linear_attention_that_way(settings, words):
    assert words in launch_settings(Scenario.of(**HYBRID | settings))


def test_a_crossover_that_the_host_decides_says_so_without_a_value():
    text = repr(gm.crossover("qwen3-8b", gpu="8x4090", seq_len=32768, finetune="lora", checkpointing="full", cp=8))
    assert all(words in text for words in ("did not name", "never communication-bound", "always communication-bound"))
