"""The planner, against a search by single estimates and against arithmetic on its own answers."""

import itertools
import json
import re

import plotly.graph_objects as go
import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import RESULTS, SETTINGS
from gpumodel.cli import main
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
    kinds = [(row["strategy"], row["tp"], row["pp"], row["checkpointing"]) for row in rows]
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
        speeds.append(step.tokens_per_s_per_gpu * step.fits)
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


def test_tp_divides_the_heads():
    plans = gm.plan("qwen2.5-7b", gpu="H200", gpus_per_node=8, global_batch_tokens=BATCH)  # 28 heads
    assert {plan.settings["tp"] for plan in plans} == {1, 2, 4}


def test_a_batch_that_is_not_whole_samples_rounds_up_and_says_so():
    plans = gm.plan("tinyllama-1.1b", global_batch_tokens=1_000_000, **FOUR)
    assert all(1e6 < tokens_of(plan.settings) == plan.global_batch_tokens <= 1.05e6 for plan in plans)
    assert "does not meet 1,000,000 tokens exactly" in plans.notes[0]


@pytest.mark.parametrize("model", ["resnet-50", "vit-base-patch16-224"])
def test_image_models_are_planned_in_samples(model):
    plans = gm.plan(model, global_batch_samples=1024, **FOUR)
    assert {plan.global_batch_samples for plan in plans} == {1024}
    assert "samples/s" in repr(plans)
    assert go.Figure(plan_speeds(plans)).data[0].x[0] == plans[0].samples_per_s_per_gpu


def test_an_image_s_side_is_not_a_count_of_tokens():
    with pytest.raises(gm.InputError, match="Give global_batch_samples"):
        gm.plan("resnet-50", global_batch_tokens=BATCH, **FOUR)


def test_when_nothing_fits_the_cures_do(capsys):
    job = {"model": "llama-3-8b", "gpu": "4090", "offload": "none", "global_batch_tokens": BATCH}
    assert main(["plan", *flags(job), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == []  # 8 billion weights at 16 bytes are 120 GiB
    assert "Nothing fits. The closest is" in printed.err
    cures = printed.err.splitlines()[0].partition("It would fit with ")[2].split("; or ")
    assert "offload left open" in cures
    changes = [dict(pair.split("=") for pair in cure.split(", ")) for cure in cures if "=" in cure]
    assert any("finetune" in change for change in changes)
    assert all(gm.plan(**job, **change) for change in changes)


def test_remedies_are_combined_and_state_their_ram():
    job = {"gpu": "4090", "gpus_per_node": 2, "global_batch_tokens": 2**16, "offload": "none", "memory_gib": 80}
    lean = {"finetune": "qlora", "kernels": "fused"}
    job["memory_gib"] = min(plan.needed_gib for plan in gm.plan("llama-3.1-70b", micro_batch=1, **job, **lean)) + 0.1
    why = gm.plan("llama-3.1-70b", **job).why
    assert "finetune=qlora, kernels=fused" in why
    ram_gib = float(re.search(r"offload left open, offloading takes about ([\d,]+) GiB", why)[1].replace(",", ""))
    assert ram_gib == pytest.approx(70.6e9 * 16 / 2**30, rel=0.15)


@pytest.mark.parametrize(
    ("model", "name", "cluster"),
    [("llama-3.1-70b", "nodes", {"gpus_per_node": 8, "nodes": nodes}) for nodes in (3, 6)]
    + [("tinyllama-1.1b", "gpus_per_node", {"memory_gib": 8})],
)
def test_no_more_gpus_are_asked_for_than_it_takes(model, name, cluster):
    job = {"model": model, "gpu": "4090", "global_batch_tokens": 2**16, "offload": "none", **cluster}
    asked = int(re.search(rf"{name}=(\d+)", gm.plan(**job).why)[1])
    assert [bool(gm.plan(**job | {name: count})) for count in (asked - 1, asked)] == [False, True]


def test_host_memory_is_the_offloaded_state():
    plans = gm.plan("llama-3-8b", global_batch_tokens=BATCH, strategy="fsdp", offload="both", tp=1, pp=1, **FOUR)
    assert plans[0].host_memory_gib == pytest.approx(8.03e9 * 16 / 2**30, rel=0.01)
    assert any("of RAM" in note for note in plans.notes)


@pytest.mark.parametrize("memory_gib", [16, 20, 24, 32])
def test_the_memory_warning_agrees_with_the_table(memory_gib):
    plans = gm.plan("tinyllama-1.1b", global_batch_tokens=2**18, memory_gib=memory_gib, **FOUR)
    header, first = plans._rows()[:2]
    shown = float(first[header.index("GiB needed")])
    assert shown == pytest.approx(plans[0].needed_gib, abs=0.05)
    assert any("may run out of memory" in note for note in plans.notes) == (plans[0].needed_gib > 0.92 * memory_gib)
    smaller = [gm.estimate(**plans[0].settings | {"memory_gib": shown + change}).fits for change in (0.1, -0.1)]
    assert smaller == [True, False]


def test_a_simpler_plan_that_is_nearly_as_fast_is_recommended(capsys):
    job = {"model": "llama-3-8b", "gpu": "A6000", "gpus_per_node": 4, "finetune": "qlora", "global_batch_tokens": BATCH}
    plans = gm.plan(**job)  # the adapters are tiny, so sharding their optimizer gains next to nothing
    plain = plans.recommended
    assert [plain.settings[name] for name in ("strategy", "tp", "pp", "offload")] == ["ddp", 1, 1, "none"]
    assert 1 < plans[0].tokens_per_s_per_gpu / gm.estimate(**plain.settings).tokens_per_s_per_gpu <= 1.05
    assert main(["plan", *flags(job)]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Recommended: strategy=ddp")
    assert text.index(plain.launch_settings()) < text.index(plans[0].launch_settings())


def test_a_roomier_plan_is_recommended_over_a_tight_one():
    job = {"gpu": "4090", "global_batch_samples": 64, "checkpointing": "none", "offload": "none"}
    best = gm.plan("gpt2", **job)[0]
    plans = gm.plan("gpt2", **job, memory_gib=best.needed_gib * 1.01)
    assert plans[0].choices == best.choices
    assert plans.recommended.settings["micro_batch"] == best.settings["micro_batch"] / 2
    assert "has room to spare" in plans.why


def test_exact_ties_go_to_the_simplest():
    plans = gm.plan("gpt2", global_batch_samples=64, loader_samples_per_s=0.01, tp=1, pp=1, **FOUR)  # all wait alike
    tied = [plan.settings["strategy"] for plan in plans if plan.step_time_s == plans[0].step_time_s]
    assert {"zero1", "fsdp"} <= set(tied)
    assert tied == sorted(tied, key=lambda strategy: strategy.startswith("zero"))
    assert plans.recommended is plans[0]
    assert "Recommended" not in plans.why


def launched(**fixed):
    return gm.plan("gpt2", global_batch_samples=64, **{"tp": 1, "pp": 1, "offload": "none", **FOUR, **fixed})[0]


@pytest.mark.parametrize(("strategy", "stage"), [("zero1", 1), ("zero2", 2), ("fsdp", 3)])
def test_deepspeed_json_matches_its_plan(strategy, stage):
    text = launched(strategy=strategy, offload="optimizer", micro_batch=2, grad_bits=32).launch_settings()
    config = json.loads(text[text.index("{") :])
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    assert [config[name] for name in batch] == [64, 2, 8]
    assert config["zero_optimization"]["stage"] == stage
    assert config["zero_optimization"]["offload_optimizer"]["device"] == "cpu"
    assert "offload_param" not in config["zero_optimization"]
    assert (config["bf16"], config["communication_data_type"]) == ({"enabled": True}, "fp32")


@pytest.mark.parametrize(
    ("fixed", "present", "absent"),
    [
        ({"strategy": "ddp", "grad_accum": 4}, "no_sync() if index < 4", "fully_shard"),
        ({"strategy": "ddp", "grad_accum": 4, "sync": "micro_batch"}, "DistributedDataParallel", "no_sync"),
        ({"strategy": "fsdp", "offload": "both"}, "CPUOffloadPolicy()", "autocast"),
        ({"strategy": "hsdp", "nodes": 2}, "(1, 2, 4, 1)", "DistributedDataParallel"),
        ({"gpu": "V100 SXM 32GB", "gpus_per_node": 1}, "GradScaler", "mesh"),
        ({"pp": 4, "checkpointing": "none"}, "PipelineStage", "checkpoint("),
    ],
)
def test_pytorch_code_matches_its_plan(fixed, present, absent):
    code = launched(**fixed).launch_settings()
    compile(code, "train.py", "exec")
    assert present in code
    assert absent not in code


@pytest.mark.parametrize("stated", [{"framework": "pytorch"}, {"training": gm.Training(framework="pytorch")}])
def test_a_stated_pytorch_gets_no_deepspeed(stated):
    plans = gm.plan("tinyllama-1.1b", global_batch_tokens=2**18, **FOUR, **stated)
    assert {plan.settings["strategy"] for plan in plans} == {"single", "ddp", "fsdp"}
    assert not any("deepspeed" in plan.launch_settings().lower() for plan in plans)


def test_the_trainer_gets_its_own_arguments_and_no_pipeline():
    plans = gm.plan("tinyllama-1.1b", global_batch_tokens=2**18, framework="hf-trainer", **FOUR)
    assert {(plan.settings["tp"], plan.settings["pp"]) for plan in plans} == {(1, 1)}
    for plan in plans:
        text = plan.launch_settings()
        assert f"per_device_train_batch_size={plan.settings['micro_batch']}," in text
        assert ("deepspeed='ds_config.json'" in text) == ('"zero_optimization"' in text)


@pytest.mark.parametrize(
    "fixed",
    [{"framework": "pytorch", "strategy": "zero2"}, {"framework": "hf-trainer", "pp": 2}, {"framework": "megatron"}],
)
def test_settings_for_another_library_say_so(fixed):
    assert f"framework={fixed['framework']}: these are the nearest" in launched(**fixed).launch_settings()


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"global_batch_tokens": None}, "global_batch_tokens"),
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
