"""Training configs and logs, as settings and a step time."""

import itertools
import json

import pytest

import gpumodel as gm
from gpumodel.jobs import Named
from gpumodel.jobs.facts import parse_facts
from gpumodel.jobs.tools import reason, tables, tools
from tests.job_files import ACCELERATE, AXOLOTL, DEEPSPEED, LLAMA_FACTORY, SWIFT, TRAINER, TRL, bar, header, trainer_log

BARE = "base_model: gpt2\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([AXOLOTL], {"finetune": "qlora", "lora_rank": 32, "optimizer": "adamw8bit", "grad_accum": 8, "seq_len": 2048}),
        # Each tool's defaults
        ([BARE], {"seq_len": 512, "micro_batch": 1, "checkpointing": "none", "precision": "bf16", "lora_rank": None}),
        ([LLAMA_FACTORY], {"finetune": "lora", "lora_rank": 8, "checkpointing": "full", "seq_len": 2048}),
        (
            [TRL],
            {"seq_len": 1024, "micro_batch": 8, "checkpointing": "full", "precision": "bf16-mixed", "loss": "fused"},
        ),
        ([TRL + "use_peft: true"], {"finetune": "lora", "lora_rank": 16, "lora_targets": "q+v"}),
        ([TRAINER], {"micro_batch": 4, "checkpointing": "none", "precision": "bf16", "seq_len": None}),
        ([ACCELERATE], {"gpus_per_node": 4, "nodes": 2, "precision": "bf16-mixed", "micro_batch": None}),
        ([DEEPSPEED], {"strategy": "zero2", "offload": "optimizer", "framework": "deepspeed", "precision": None}),
        # Sharding keeps an fp32 copy of 16-bit weights
        ([BARE + "fsdp_config: {fsdp_offload_params: true}"], {"strategy": "fsdp", "offload": "both"}),
        ([BARE + "fsdp: [shard_grad_op, auto_wrap]"], {"reshard": False, "precision": "bf16-mixed"}),
        ([BARE + "fsdp: [hybrid_shard]\nfsdp_config: {fsdp_version: 1}"], {"strategy": "hsdp"}),
        ([BARE, DEEPSPEED], {"precision": "bf16-mixed", "micro_batch": 1, "framework": "deepspeed"}),
        ([BARE + "deepspeed: " + DEEPSPEED.replace("\n", " ")], {"strategy": "zero2", "framework": "deepspeed"}),
        ([BARE + "liger_rms_norm: true"], {"kernels": "fused", "loss": "eager"}),
        ([BARE + "cut_cross_entropy: true"], {"kernels": "eager", "loss": "fused"}),
        ([BARE + "batch_size: 32\nmicro_batch_size: 4"], {"grad_accum": 8}),
        ([BARE + "adapter: lora\nload_in_8bit: true\nlora_modules_to_save: [lm_head]"], {"train_embeddings": "head"}),
        ([BARE + "adapter: lora\nload_in_8bit: true"], {"finetune": "lora", "base_bits": 8}),
        ([LLAMA_FACTORY.replace("sft", "dpo") + "quantization_bit: 4"], {"objective": "dpo", "finetune": "qlora"}),
        ([LLAMA_FACTORY + "use_unsloth: true"], {"checkpointing": "offloaded", "kernels": "fused"}),
        ([BARE + "adapter: lora"], {"kernels": "fused", "loss": "eager", "lora_targets": "q+v"}),
        ([BARE + "adapter: lora\nlora_mlp_kernel: false"], {"kernels": "eager"}),
        ([BARE + "fsdp_version: 2\nfsdp_config: {offload_params: false}"], {"strategy": "fsdp", "precision": "bf16"}),
        (
            [BARE + "adapter: lora\n" r"lora_target_modules: layers.[\d]+.mlp.(up|down)_proj"],
            {"lora_targets": "up+down"},
        ),
        ([BARE + "fsdp: [full_shard]\ndp_shard_size: 4\ndp_replicate_size: 2"], {"strategy": "hsdp", "nodes": 2}),
        ([BARE + "deepspeed: deepspeed_configs/zero2.json"], {"strategy": "zero2", "offload": "optimizer"}),
        ([LLAMA_FACTORY.replace("sft", "dpo") + "enable_liger_kernel: true"], {"kernels": "fused", "loss": "eager"}),
        (["trl dpo --model_name_or_path gpt2\n"], {"objective": "dpo", "checkpointing": "full"}),
        ([TRL + "beta: 0.1\noutput_dir: mine-sft-dpo"], {"objective": "dpo"}),
        ([SWIFT + "\n"], {"finetune": "lora", "lora_rank": 8, "checkpointing": "full", "micro_batch": 1}),
        (
            [f"n=2\nCUDA_VISIBLE_DEVICES=0,1 \\\nNPROC_PER_NODE=$n \\\n{SWIFT} --tuner_type full --deepspeed zero3\n"],
            {"gpus_per_node": 2, "grad_accum": 8, "strategy": "fsdp", "finetune": "full", "precision": "bf16-mixed"},
        ),
        ([f"n=2\n{SWIFT} --gradient_accumulation_steps $(expr 16 / $n)\n"], {"grad_accum": 8}),
        ([f"n=2\n{SWIFT} --gradient_accumulation_steps $((3 * n))\n"], {"grad_accum": 6}),
        (["model: gpt2\ntuner_type: lora\nquant_bits: 4\n"], {"finetune": "qlora", "model": "gpt2"}),
        (
            ['export M="gpt2"\nARGS=(\n --lora_rank ${R:-4} # a\n)\nlmf train --model_name_or_path $M "${ARGS[@]}"'],
            {"model": "gpt2", "lora_rank": 4},
        ),
        ([ACCELERATE, '{"train_batch_size": 256, "train_micro_batch_size_per_gpu": 4}'], {"grad_accum": 8}),
        (
            ["torchrun --nproc_per_node 4 sft.py \\\n --model_name_or_path 'gpt2' --use_peft \\\n --lora_r=4 > log\n"],
            {"gpus_per_node": 4, "model": "gpt2", "finetune": "lora", "lora_rank": 4},
        ),
    ],
)
def test_configs(files, expected):
    job = gm.read_job(*files)
    assert {name: job["settings"].get(name) for name in expected} == expected
    assert (job["measured"], job["ignored"]) == ({}, [])


def test_files_come_in_any_order_and_encoding():
    files = [TRL, ACCELERATE, DEEPSPEED, header(8, 1, 8) + trainer_log(3)]
    expected = json.dumps(gm.read_job(*files))
    assert {json.dumps(gm.read_job(*order)) for order in itertools.permutations(files)} == {expected}
    assert json.dumps(gm.read_job(*(text.replace("\n", "\r\n").encode("utf-16") for text in files))) == expected


def test_text_as_pasted_from_a_web_page():
    files = [AXOLOTL, DEEPSPEED, header(1, 8, 2) + trainer_log(3)]
    pasted = ["```text\n" + text.replace(" ", "\xa0") + "\n```" for text in files]
    assert gm.read_job(*pasted) == gm.read_job(*files)


def test_a_file_that_another_names(tmp_path):
    for name, text in {"runs/a.yml": BARE + "deepspeed: ds/zero.json", "ds/zero.json": DEEPSPEED}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    config = tmp_path / "runs/a.yml"
    assert gm.read_job(config)["settings"]["strategy"] == "zero2"
    assert gm.read_job(config, '{"zero_optimization": {"stage": 1}}')["settings"]["strategy"] == "zero1"
    upload = gm.read_job(Named("a.yml", f"{BARE}deepspeed: {tmp_path}/ds/zero.json"))
    assert (upload["ignored"], upload["settings"].get("strategy")) == (["deepspeed"], None)


def test_a_key_that_matters_little_or_is_not_known_is_named():
    job = gm.read_job(BARE + "ddp_bucket_cap_mb: 50\nsome_new_key: {depth: 3}\nrelora: false\nseed: 1")
    assert job["ignored"] == ["ddp_bucket_cap_mb", "some_new_key.depth"]
    assert all(key in repr(gm.estimate(job=job, gpu="4090")) for key in job["ignored"])


@pytest.mark.parametrize(
    ("config", "key", "flags"),
    [
        (LLAMA_FACTORY + "finetuning_type: freeze", "finetuning_type", {"finetune": "full"}),
        (LLAMA_FACTORY + "use_galore: true", "use_galore", {"optimizer": "adamw8bit"}),
        (LLAMA_FACTORY + "pref_loss: simpo", "pref_loss", {"objective": "dpo"}),
        (LLAMA_FACTORY + "quantization_bit: 3", "quantization_bit", {"base_bits": 4}),
        (LLAMA_FACTORY + "deepspeed: mine.json", "deepspeed", {"strategy": "zero2"}),
        (BARE + "rl: orpo", "rl", {"objective": "dpo"}),
        (BARE + "optimizer: galore_adamw", "optimizer", {"optimizer": "adamw8bit"}),
        (BARE + "unfrozen_parameters: [lm_head]", "unfrozen_parameters", {"finetune": "full"}),
        (
            BARE + r"adapter: lora" "\n" r"lora_target_modules: .*\.(3|7)\.q_proj",
            "lora_target",
            {"lora_targets": "all"},
        ),
        (BARE + "adapter: lora\nactivation_offloading: true", "activation_offloading", {"checkpointing": "none"}),
        (TRL + "beta: 0.1", "beta", {"objective": "dpo"}),
        (TRL + "beta: 0.1\noutput_dir: runs/mine-orpo", "name or command", {"objective": "dpo"}),
        ("python mine.py --model_name_or_path gpt2 --lora_r 8\n", "lora_r", {"finetune": "lora"}),
        (SWIFT + " --lisa_activated_layers 2\n", "lisa_activated_layers", {"finetune": "lora"}),
    ],
    ids=range(14),
)
def test_a_key_that_changes_the_job_refuses_it_until_flags_describe_another(config, key, flags):
    ((name, value),) = flags.items()
    with pytest.raises(gm.InputError, match=f"{key}.*--{name.replace('_', '-')} {value}"):
        gm.estimate(job=config + "\n", gpu="2x4090")
    assert key in repr(gm.estimate(job=config + "\n", gpu="2x4090", **flags))


@pytest.mark.parametrize("key", ["use_new_method: true", "new_parallel_degree: 2", "lora_new_kind: x", "freeze_odd: 3"])
@pytest.mark.parametrize("config", [AXOLOTL, LLAMA_FACTORY, TRL], ids=range(3))
def test_a_newer_versions_key_is_refused_by_its_name(config, key):
    with pytest.raises(gm.InputError, match=f"{key} .*not modelled"):
        gm.estimate(job=config + key, gpu="2x4090")


def test_every_reason_and_fact_in_the_tables_exists():
    outcomes = [row for tool in tools().values() for row in tool.implies.values()]
    outcomes += [
        row
        for tool in tools().values()
        for rule in tool.keys.values()
        if isinstance(rule, dict)
        for row in rule.values()
    ]
    for facts, _, why in (outcome.partition("!") for outcome in outcomes):
        assert len(parse_facts(facts)) == len(facts.split())
        assert not why or reason(why.split()[0]).says
    assert {kind for tool in tools().values() for kind in tool.kinds} <= {"harmless", "slight", *tables()["reasons"]}


def test_a_quantised_checkpoint_is_held_in_its_own_bits(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "quantization_config": {"bits": 4}}')
    for model in ("someone/Llama-2-7b-AWQ", tmp_path):
        job = f"model_name_or_path: {model}\nstage: sft\nbf16: true\nper_device_train_batch_size: 1\n"
        (tmp_path / "job.yaml").write_text(job)
        settings = gm.read_job(tmp_path / "job.yaml")["settings"]
        assert (settings["finetune"], settings["base_bits"]) == ("qlora", 4)
        # 6.7 billion weights would take 12.6 GiB in 16 bits
        assert gm.estimate(job=tmp_path / "job.yaml", gpu="4090", seq_len=128).device_gib < 8
        (tmp_path / "job.yaml").write_text(job + "finetuning_type: full")
        with pytest.raises(gm.InputError, match="only adapters"):
            gm.estimate(job=tmp_path / "job.yaml", gpu="4090")


def test_a_command_and_the_config_that_it_names_are_one(tmp_path):
    (tmp_path / "a{1}|.yaml").write_text(TRL)
    (tmp_path / "mine.yaml").write_text(TRL + "per_device_train_batch_size: 2\nmax_length: 256")
    (tmp_path / "run.sh").write_text("trl dpo --config mine.yaml --max_length 512\n")
    for files in (["run.sh"], ["run.sh", "mine.yaml"]):
        settings = gm.read_job(*(tmp_path / name for name in files))["settings"]
        assert (settings["objective"], settings["micro_batch"], settings["seq_len"]) == ("dpo", 2, 512)
    assert gm.read_job(str(tmp_path / "a{1}|.yaml")) == gm.read_job(TRL)


def test_a_comment_is_no_log_and_a_pasted_terminal_is_both():
    log = "{'train_runtime': 100.0, 'train_samples_per_second': 8.0, 'train_steps_per_second': 0.5, 'epoch': 1.0}\n"
    assert gm.read_job(f"{SWIFT}\n# {log}") == gm.read_job(SWIFT + "\n")
    both = gm.read_job(f"$ {SWIFT}\n{log}")
    assert (both["settings"]["finetune"], both["measured"]["step_time_s"]) == ("lora", 2)


@pytest.mark.parametrize(
    ("samples", "steps", "batch"), [(8, 0.25, 32), (14.427, 0.128, 112), (0.9, 0.3, 3), (1, 0.004, None)]
)
def test_the_trainers_two_rates_give_the_batch(samples, steps, batch):
    log = json.dumps(RESULTS | {"train_samples_per_second": samples, "train_steps_per_second": steps})
    assert gm.read_job(log)["measured"].get("samples_per_step") == batch


def test_a_log_overrules_the_config():
    job = gm.read_job(AXOLOTL, header(4, 8, 2))
    assert (job["settings"]["micro_batch"], job["settings"]["gpus_per_node"]) == (4, 2)
    assert [one.fact for one in job.overruled] == ["micro_batch"]


def stamped(step_s, line, every=10):
    return "".join(
        f"2025-01-31 10:00:{step * step_s:06.3f} ".replace(".", ",") + line.format(step) + "\n"
        for step in range(every, 6 * every, every)
    )


SWIFT_LINE = "{{'loss': 1.2, 'epoch': 0.1, 'global_step/max_steps': '{}/500', 'elapsed_time': '{}m {}s'}}\n"
RESULTS = {"train_runtime": 1000.0, "train_samples_per_second": 8.0, "train_steps_per_second": 0.25}
STATE = {
    "log_history": [{"epoch": 1, "loss": float("nan"), "step": 200, "train_runtime": 900.0}],
    "train_batch_size": 2,
}


@pytest.mark.parametrize(
    ("log", "seconds"),
    [
        (trainer_log(14.5), 14.5),
        (trainer_log(0.4, steps=499), 0.4),
        (trainer_log(9, steps=40) + trainer_log(3), 3),  # started again
        (bar(40, 500, 58, "1.50s/it"), 1.45),
        (bar(400, 500, 60, "2.00it/s"), 0.5),  # resumed
        (bar(3, 500, 100, "5.00s/it"), 5),  # mostly warm-up
        (json.dumps(RESULTS), 4),
        (str({name: str(value) for name, value in RESULTS.items()}), 4),
        (json.dumps(STATE, indent=2), 4.5),
        ("".join(f'{{"current_steps": {n}0, "elapsed_time": "0:0{n}:00"}}\n' for n in range(1, 9)), 6),
        ("iter 0: loss 9.1, time 30000.00ms, mfu -100%\niter 10: loss 8.0, time 250.00ms, mfu 30%\n", 0.25),
        ("step 00200/21400 (0.93%) | loss: 4.1 | lrm: 1.00 | dt: 500.00ms | tok/sec: 1,048,576 | mfu: 48\n", 0.5),
        (" iteration   20/  100 | consumed samples: 640 | elapsed time per iteration (ms): 2500.0 | x |\n", 2.5),
        (stamped(0.75, "- INFO - \x1b[31mstep: {}  \x1b[32mloss: 3.1  \x1b[34mtps: 9,000  mfu: 40%"), 0.75),
        (stamped(0.6, "[INFO] [logging.py:96:log_dist] [Rank 0] step={}, skipped=0, lr=[0.1]"), 0.6),
        ("iter 0: loss 9.1, time 30000.00ms\n", 0),
        (bar(1, 500, 80, "80.00s/it"), 0),
        ("".join(SWIFT_LINE.format(step, *divmod(4 * step, 60)) for step in (50, 100)), 4),
        ("{'elapsed_time': '3m 20s', 'epoch': 0.1, 'global_step/max_steps': '50/500'}\n", 4),  # sorted by name
        *((" 8%|█▏\xa0| 40/500 [00:58<11:30,\xa01.50s/it]\r\n".encode(code), 1.45) for code in ("utf-8", "utf-16")),
    ],
    ids=range(21),
)
def test_the_steady_step_time(log, seconds):
    assert gm.read_job(log)["measured"].get("step_time_s", 0) == pytest.approx(seconds, rel=0.02)


def test_the_mean_length_of_unpacked_samples():
    results = json.dumps(RESULTS | {"num_input_tokens_seen": 8000 * 300})
    for log in (results, header(2, 1, 4) + trainer_log(4, tokens_per_step=8 * 300)):
        assert gm.read_job(LLAMA_FACTORY, log)["settings"]["mean_seq_len"] == 300
    assert gm.read_job(LLAMA_FACTORY + "cutoff_len: 256", results)["settings"]["mean_seq_len"] == 256
    assert "mean_seq_len" not in gm.read_job(LLAMA_FACTORY + "packing: true", results)["settings"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "nothing to read"),
        (["missing.yml"], "no such file"),
        ([b""], "not a config"),
        ([bytes(range(256))], "not a config"),
        (["name: a workflow\non: push\n"], "not a config"),
        ([BARE + "  adapter: [lora\n"], "not valid YAML at line 2"),
        ([BARE + "a: !!python/name:os.getcwd\n"], "not valid YAML"),
        ([BARE + "when: 2024-13-45\n"], "not valid YAML"),
        ([DEEPSPEED[:-2]], "not valid JSON"),
        ([BARE + BOMB], "20,000 values"),
        ([BARE + "a: &a {b: *a}\n"], "20,000 values"),
        ([BARE + "a: " + "[" * 5000 + "]" * 5000], "32 levels"),
        ([BARE + "#" * 1_000_000], "limit of 1 MB"),
        ([BARE + "micro_batch_size: -1"], "micro_batch_size: -1"),
        ([BARE + "sequence_len: [1, 2]"], "sequence_len: .* single value"),
        ([BARE, AXOLOTL], "files of one job"),
        ([trainer_log(2), trainer_log(9)], "logs of one run"),
        ([ACCELERATE.replace("8", "7")], "7 processes"),
        (["// mine\n" + DEEPSPEED], "line 1 has a comment"),
        (
            ["model:\n  _component_: torchtune.models.llama3.lora_llama3_8b\ngradient_accumulation_steps: 4"],
            "torchtune",
        ),
        (['[job]\ndump_folder = "out"\n[training]\nseq_len = 2048'], "torchtitan"),
        (["model: gpt2\ncutoff_len: 512\npeft_config: {name: lora}"], "LLaMA-Factory v1"),
        (["megatron sft --model gpt2 --tuner_type lora\n"], "megatron sft"),
        ([TRL + "num_generations: 8\nbeta: 0.04"], "GRPO.*infer"),
        (["trl grpo --model_name_or_path gpt2\n"], "GRPO.*infer"),
        ([BARE + "rl: grpo"], "GRPO.*infer"),
        ([trainer_log(2) + "{'loss': 0.1, 'completions/mean_length': 200.0}"], "GRPO.*infer"),
        ([LLAMA_FACTORY + "do_predict: true"], "do_predict: true .*does not train"),
        ([f"{SWIFT}\n{SWIFT} --lora_rank 4\n"], "starts 2 jobs"),
        ([SWIFT + " --lora_rank $RANK\n"], r"lora_rank: '\$RANK'"),
        (["axolotl train mine.yml\n"], "'mine.yml', which was not found"),
    ],
    ids=range(31),
)
def test_refusals_take_one_line(files, message):
    with pytest.raises(gm.InputError, match=message) as refusal:
        gm.read_job(*files)
    assert "\n" not in str(refusal.value)
