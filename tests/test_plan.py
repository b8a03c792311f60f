"""The planner, against a search by single estimates and against arithmetic on its own answers."""

import itertools
import json

import plotly.graph_objects as go
import pytest

import gpumodel as gm
from gpumodel.analysis.caveats import learning_notes
from gpumodel.analysis.scenario import RESULTS, SETTINGS
from gpumodel.analysis.uncertainty import surely_faster
from gpumodel.cli import main
from gpumodel.planning.recommendation import plan_notes
from gpumodel.views.buying import plan_speeds

BATCH = 2**19
FOUR = {"gpu": "4090", "gpus_per_node": 4}


def tokens_of(row):
    replicas = row["gpus_per_node"] * row["nodes"] // (row["tp"] * row["pp"])
    return row["micro_batch"] * row["grad_accum"] * row["seq_len"] * replicas


def flags(settings):
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), str(value))]


@pytest.mark.parametrize(
    ("model", "cluster"),
    [
        ("gpt2", gm.Cluster("3090")),
        ("tinyllama-1.1b", gm.Cluster("4090", 6)),
        ("qwen2.5-7b", gm.Cluster("A100 SXM 80GB", 8, 2)),
        ("mixtral-8x7b", gm.Cluster("H100 SXM", 8, 8)),
    ],
)
def test_plans_fit_meet_the_batch_and_come_fastest_first(model, cluster):
    rows = gm.plan(model, cluster, global_batch_tokens=BATCH).table().to_dict("records")
    assert len(rows) > 1
    assert all(row["fits"] and tokens_of(row) == row["global_batch_tokens"] == BATCH for row in rows)
    speeds = [row["tokens_per_s_per_gpu"] for row in rows]
    assert speeds == sorted(speeds, reverse=True)
    kinds = [(row["strategy"], row["tp"], row["pp"], row["ep"], row["checkpointing"]) for row in rows]
    assert len(set(kinds)) == len(kinds)
    assert all((row["strategy"] == "single") == (row["tp"] * row["pp"] == cluster.gpus) for row in rows)


def test_no_single_estimate_beats_the_best_plan():
    best = gm.plan("tinyllama-1.1b", global_batch_tokens=64 * 2048, offload="none", **FOUR)[0]
    speeds = []
    for strategy, (tp, pp), micro_batch, checkpointing in itertools.product(
        ["ddp", "zero1", "fsdp"],
        [(1, 1), (2, 1), (1, 2), (1, 4), (2, 2)],
        [1, 2, 4, 8, 16],
        ["none", "selective", "full"],
    ):
        batch = {"micro_batch": micro_batch, "grad_accum": 16 * tp * pp // micro_batch}
        step = gm.estimate(
            "tinyllama-1.1b", strategy=strategy, tp=tp, pp=pp, checkpointing=checkpointing, **batch, **FOUR
        )
        replicated = tp * pp < 4 or strategy == "ddp"  # ZeRO-1 on one replica only names another library
        speeds.append(step.tokens_per_s_per_gpu * step.fits * replicated)
    assert best.tokens_per_s_per_gpu >= max(speeds) > 0


@pytest.mark.parametrize(
    "given",
    [
        {"model": "llama-3-8b", "bus_gb_s": 5, "memory_gib": 48, "layers": 16, "reshard": "no", "finetune": "lora"},
        {"layers": 12, "hidden": 1024, "host": "switched", "seq_len": 512, "framework": "deepspeed"},
    ],
)
def test_a_json_plan_gives_the_same_results_in_estimate(given, capsys):
    assert main(["plan", *flags(given | FOUR), "--global-batch-tokens", str(BATCH), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    for row in (rows[0], rows[-1]):
        assert main(["estimate", *flags({name: row[name] for name in row if name in SETTINGS}), "--json"]) == 0
        again = json.loads(capsys.readouterr().out)
        assert [again[name] for name in RESULTS] == [row[name] for name in RESULTS]


@pytest.mark.parametrize(
    "fixed",
    [
        {"strategy": "ddp"},
        {"micro_batch": 1, "checkpointing": "none"},
        {"grad_accum": 1, "offload": "none"},
        {"tp": 1, "pp": 1},
        {"tp": 2, "strategy": "zero2"},
        {"offload": "params"},
        {"micro_batch": 4, "grad_accum": 4},
    ],
)
def test_given_settings_stay_fixed_even_at_their_defaults(fixed):
    plans = gm.plan("gpt2", global_batch_samples=64, **FOUR, **fixed)
    assert plans
    assert all(fixed.items() <= plan.settings.items() and plan.global_batch_samples == 64 for plan in plans)


def test_a_training_object_fixes_what_differs_from_the_default():
    plans = gm.plan("gpt2", gm.Cluster("4090", 4), gm.Training(strategy="fsdp", seq_len=512), BATCH)
    assert {(plan.settings["strategy"], plan.settings["seq_len"]) for plan in plans} == {("fsdp", 512)}
    assert len({plan.settings["checkpointing"] for plan in plans}) > 1


def test_a_training_object_also_fixes_a_default_that_was_typed():
    plans = gm.plan("gpt2", gm.Cluster("4090", 4), gm.Training(strategy="ddp", checkpointing="none"), BATCH)
    assert {(plan.settings["strategy"], plan.settings["checkpointing"]) for plan in plans} == {("ddp", "none")}


def test_precision_and_finetune_change_only_on_request():
    def seen(**keywords):
        plans = gm.plan("tinyllama-1.1b", gpu="3090", global_batch_tokens=BATCH, **keywords)
        return [{plan.settings[name] for plan in plans} for name in ("precision", "finetune")]

    assert seen() == [{"bf16-mixed"}, {"full"}]
    assert seen(search="precision,finetune") == [{"bf16-mixed", "bf16"}, {"full", "lora", "qlora"}]  # it has no fp8


def test_fixed_settings_that_no_library_runs_together_are_planned_with_a_warning():
    plans = gm.plan("gpt2", compression="powersgd", offload="both", tp=1, pp=1, **FOUR)
    assert {plan.settings["strategy"] for plan in plans} == {"ddp"}
    assert "not_ready_made" in [one.topic for one in plan_notes(plans)]


def test_tp_divides_the_heads():
    plans = gm.plan("qwen2.5-7b", gpu="H200", gpus_per_node=8, global_batch_tokens=BATCH)  # 28 heads
    assert {plan.settings["tp"] for plan in plans} == {1, 2, 4}


def test_a_batch_that_is_not_whole_samples_rounds_up_and_says_so():
    plans = gm.plan("tinyllama-1.1b", global_batch_tokens=1_000_000, **FOUR)
    assert all(1e6 < tokens_of(plan.settings) == plan.global_batch_tokens <= 1.05e6 for plan in plans)
    assert f"{plans.recommended.global_batch_tokens:,}" in repr(plans)


@pytest.mark.parametrize("model", ["resnet-50", "vit-base-patch16-224"])
def test_image_models_are_planned_in_samples(model):
    plans = gm.plan(model, global_batch_samples=1024, **FOUR)
    assert {plan.global_batch_samples for plan in plans} == {1024}
    assert "samples/s" in repr(plans)
    assert go.Figure(plan_speeds(plans)).data[0].x[0] == plans[0].samples_per_s_per_gpu


def test_an_image_s_side_is_not_a_count_of_tokens():
    with pytest.raises(gm.InputError, match="Give global_batch_samples"):
        gm.plan("resnet-50", global_batch_tokens=BATCH, **FOUR)


@pytest.mark.parametrize(
    "job",
    [
        {"model": "llama-3-8b", "gpu": "4090"},  # 8 billion weights at 16 bytes are 120 GiB
        {"model": "llama-3.1-70b", "gpu": "4090", "gpus_per_node": 8, "nodes": 3},
    ],
)
def test_when_nothing_fits_each_remedy_gives_a_plan(job, capsys):
    job = {**job, "offload": "none", "global_batch_tokens": BATCH}
    assert main(["plan", *flags(job), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == []
    remedies = [line.split("  ")[1] for line in gm.plan(**job).why.splitlines() if line.startswith("  ")]
    changes = [dict(pair.split("=") for pair in remedy.split(", ")) for remedy in remedies]
    assert any("finetune" in change for change in changes)
    assert all(gm.plan(**job | change) for change in changes)


def test_host_memory_is_the_offloaded_state():
    plans = gm.plan("llama-3-8b", global_batch_tokens=BATCH, strategy="fsdp", offload="both", tp=1, pp=1, **FOUR)
    assert plans[0].host_memory_gib == pytest.approx(8.03e9 * 16 / 2**30, rel=0.01)
    assert "120 GiB" in repr(plans)


def test_needed_memory_is_the_smallest_card_that_would_do():
    best = gm.plan("tinyllama-1.1b", global_batch_tokens=2**18, **FOUR)[0]
    fits = [gm.estimate(**best.settings | {"memory_gib": best.needed_gib + more}).fits for more in (0.1, -0.1)]
    assert fits == [True, False]


def is_plain(plan):
    run = plan.settings
    return run["strategy"] in ("ddp", "fsdp", "hsdp") and (run["tp"], run["pp"], run["offload"]) == (1, 1, "none")


@pytest.mark.parametrize("finetune", ["lora", "qlora"])
@pytest.mark.parametrize("samples", [64, 256])
def test_adapters_on_one_machine_get_plain_data_parallelism(finetune, samples):
    plans = gm.plan("llama-3-8b", finetune=finetune, global_batch_samples=samples, **FOUR)
    assert is_plain(plans.recommended)


@pytest.mark.parametrize("gpu", ["4090", "3090", "H100 SXM"])
def test_a_small_model_is_not_offloaded(gpu):
    assert gm.plan("gpt2", gpu=gpu).recommended.settings["offload"] == "none"


# 1 MB of activations a sample cross this network, against 4 GB of gradients
SLOW_NETWORK = {"gpu": "2x1xH200", "inter_gbps_per_node": 1, "global_batch_samples": 16, "seq_len": 256}


def test_a_faster_pipeline_is_shown_beside_the_plan_that_runs_as_printed():
    plans = gm.plan("tinyllama-1.1b", **SLOW_NETWORK)
    best, fastest = plans.recommended, plans[0]
    assert (best.settings["pp"], best.needs_custom_code) == (1, False)
    assert (fastest.settings["pp"], fastest.needs_custom_code) == (2, True)
    assert "custom code" in plans.why
    assert "2-way pipeline" in plans.why


@pytest.mark.parametrize("willing", [{"search": "pp"}, {"framework": "megatron"}])
def test_a_pipeline_is_recommended_to_one_who_can_split_the_model(willing):
    plans = gm.plan("tinyllama-1.1b", **SLOW_NETWORK, **willing)
    assert (plans.recommended.settings["pp"], plans.recommended.needs_custom_code) == (2, False)
    assert all(surely_faster(plans.recommended.step, plan.step) for plan in plans if is_plain(plan))


def test_where_only_a_split_model_fits_the_answer_says_so_first():
    job = {"model": "llama-3-8b", "gpu": "4xA100 SXM 80GB", "offload": "none", "strategy": "single"}  # 120 GiB of state
    assert gm.plan(**job).why.startswith("It fits only with custom code")
    (row,) = comparison = gm.compare(**job, tokens="1B")
    assert (row["days"], row["days_with_custom_code"] > 0) == (None, True)
    assert "without custom code" in comparison.summary


def test_a_chunked_loss_is_searched_unless_the_loss_is_given():
    job = {"model": "qwen3-8b", "finetune": "lora", "seq_len": 32768, "gpu": "4x5090"}
    assert gm.plan(**job).recommended.settings["loss"] == "fused"
    assert not gm.plan(**job, loss="eager", cp=1)  # 32,768 x 151,936 logits in fp32 are 18.5 GiB, thrice over
    assert "loss" not in gm.plan("resnet-50", gpu="4090").recommended.choices


def test_a_framework_s_default_is_searched_and_the_same_value_typed_is_not():
    job = {"model": "llama-3.2-1b", "gpu": "4090", "framework": "unsloth", "seq_len": 1024, "global_batch_samples": 64}
    assert gm.plan(**job).recommended.settings["checkpointing"] == "none"
    assert {plan.settings["checkpointing"] for plan in gm.plan(**job, checkpointing="offloaded")} == {"offloaded"}


def test_a_plan_that_surely_fits_is_preferred_and_one_that_may_not_says_so():
    job = {"gpu": "4090", "global_batch_samples": 64, "checkpointing": "none", "offload": "none"}
    best = gm.plan("gpt2", **job)[0]
    job["memory_gib"] = best.needed_gib * 1.01
    plans = gm.plan("gpt2", **job)
    assert plans[0].choices == best.choices
    assert plans[0].device_gib_high > job["memory_gib"] >= plans.recommended.device_gib_high
    job["micro_batch"] = best.choices["micro_batch"]
    assert "may not fit" in gm.plan("gpt2", **job).why
    assert "may not fit" in repr(gm.compare("gpt2", tokens="1B", **job))


@pytest.mark.parametrize("gpu", ["4x3090", "4x4090", "2x4090"])
@pytest.mark.parametrize("finetune", ["full", "lora"])
def test_no_risk_is_recommended_while_a_plan_surely_fits(gpu, finetune):
    best = gm.plan("llama-3-8b", gpu=gpu, finetune=finetune, bus_gb_s=15).recommended
    assert best.surely_fits
    assert best.scenario.ready_made()


def test_exact_ties_go_to_the_simplest():
    plans = gm.plan("gpt2", global_batch_samples=64, loader_samples_per_s=0.01, tp=1, pp=1, **FOUR)  # all wait alike
    tied = [plan.settings["strategy"] for plan in plans if plan.step_time_s == plans[0].step_time_s]
    assert {"zero1", "fsdp"} <= set(tied)
    assert tied == sorted(tied, key=lambda strategy: strategy.startswith("zero"))
    assert plans.recommended is plans[0]


@pytest.mark.parametrize("stated", [{"framework": "pytorch"}, {"training": gm.Training(framework="pytorch")}])
def test_a_stated_framework_narrows_the_search(stated):
    job = {"global_batch_tokens": 2**18, **FOUR}
    assert "zero1" in {plan.settings["strategy"] for plan in gm.plan("tinyllama-1.1b", **job)}
    assert {plan.settings["strategy"] for plan in gm.plan("tinyllama-1.1b", **job, **stated)} == {
        "single",
        "ddp",
        "fsdp",
    }
    trainer = gm.plan("tinyllama-1.1b", framework="hf-trainer", **job)
    assert {(plan.settings["tp"], plan.settings["pp"]) for plan in trainer} == {(1, 1)}


def test_every_searched_candidate_is_timed_as_an_estimate_is():
    job = {"gpu": "2x2x4090", "global_batch_samples": 32, "search": "precision,finetune,local_steps"}
    ranking = gm.plan("tinyllama-1.1b", **job).ranking
    for row in ranking.rows[:: len(ranking.rows) // 150]:
        plan = ranking.plan(row)
        assert plan.scenario.ready_made()
        assert row["samples_per_s_per_gpu"] == pytest.approx(plan.samples_per_s_per_gpu)
        assert (row["needed_gib"], row["surely_fits"]) == (pytest.approx(plan.needed_gib), plan.surely_fits)


@pytest.mark.parametrize(("name", "usual"), [("local_steps", 1), ("compression", "none")])
def test_what_costs_loss_is_searched_only_on_request_and_with_its_warning(name, usual):
    job = {"gpu": "2x1x4090", "inter_gbps_per_node": 0.1, "global_batch_samples": 16}
    assert {plan.settings.get(name, usual) for plan in gm.plan("gpt2", **job)} == {usual}
    plans = gm.plan("gpt2", **job, search=name)
    assert plans.recommended.settings[name] != usual
    (warning,) = (one for applies, one in learning_notes(plans.recommended.scenario) if applies)
    assert str(warning) in plans.notes


def test_checkpoints_are_offloaded_only_if_nothing_else_fits():
    job = {"gpu": "4090", "finetune": "qlora", "kernels": "fused", "seq_len": 32768, "global_batch_samples": 1}
    job |= {"offload": "none", "memory_gib": 80}
    least = min(plan.needed_gib for plan in gm.plan("llama-3-8b", **job))
    for memory_gib, expected in ((least + 0.1, {"full"}), (least - 0.1, {"offloaded"})):
        plans = gm.plan("llama-3-8b", **job | {"memory_gib": memory_gib})
        assert {plan.settings["checkpointing"] for plan in plans} == expected
        assert ("checkpointing=offloaded, which few tools have" in plans.why) == (expected == {"full"})


@pytest.mark.parametrize(("settings", "tokens"), [({"mean_seq_len": 256}, 256), ({"objective": "dpo"}, 2 * 1024)])
def test_tokens_are_counted_as_they_are_trained_on(settings, tokens):
    best = gm.plan("gpt2", global_batch_tokens=2**16, **FOUR, **settings)[0]
    assert (best.global_batch_tokens, best.global_batch_samples) == (2**16, 2**16 / tokens)
    assert 4 * best.tokens_per_s_per_gpu * best.step_time_s == pytest.approx(2**16)
    (row,) = gm.compare("gpt2", "4x4090", tokens="1B", **settings)
    assert row["days"] * 86400 * row["samples_per_s"] * tokens == pytest.approx(1e9)


def test_a_batch_is_assumed_unless_the_settings_give_it():
    assumed, implied = gm.plan("gpt2", **FOUR), gm.plan("gpt2", micro_batch=2, grad_accum=3, **FOUR)
    assert (assumed[0].global_batch_samples, implied[0].global_batch_samples) == (256, 24)
    assert ["global_batch_tokens" in repr(plans) for plans in (assumed, implied)] == [True, False]


def test_a_job_gives_the_batch_and_its_choices_are_searched(tmp_path):
    path = tmp_path / "train.yml"
    path.write_text("base_model: gpt2\nsequence_len: 512\nmicro_batch_size: 1\ngradient_accumulation_steps: 8\n")
    best = gm.plan(job=path, **FOUR).recommended
    assert (best.global_batch_samples, best.settings["seq_len"]) == (32, 512)
    assert best.settings["micro_batch"] > 1
    assert gm.compare(rigs="4x4090", job=path, tokens="1B").plans["4x4090"].recommended.global_batch_samples == 32


@pytest.mark.parametrize("more", [[], ["--search", "precision,finetune,optimizer,kernels"]])
def test_the_answer_fits_a_screen_and_names_the_flag_for_the_code(more, capsys):
    command = ["plan", "--model", "llama-3-8b", "--gpu", "8x4090", *more]
    assert main(command) == main([*command, "--launch"]) == 0
    lines = capsys.readouterr().out.splitlines()
    short = lines[: lines.index(lines[0], 1)]
    assert len(short) <= 24 < len(lines) - len(short)
    assert max(map(len, short)) <= 120
    assert "--launch" in short[-1]


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"global_batch_samples": 8}, "global_batch_tokens"),
        ({"global_batch_tokens": 0}, "global_batch_tokens"),
        ({"global_batch_tokens": 100}, "global_batch_tokens"),
        ({"global_batch_tokens": float("nan")}, "global_batch_tokens"),
        ({"micro_batch": 3, "grad_accum": 5}, "grad_accum"),
        ({"micro_batch": [1]}, "micro_batch"),
        ({"tp": 3}, "tp"),
        ({"tp": 8, "gpus_per_node": 8}, "tp"),
        ({"search": "gpu"}, "search"),
        ({"search": "precision", "precision": "bf16"}, "search"),
    ],
)
def test_bad_input_is_refused_by_field(settings, field):
    with pytest.raises(gm.InputError, match=f"^{field}"):
        gm.plan("gpt2", **{**FOUR, "global_batch_tokens": BATCH, **settings})
