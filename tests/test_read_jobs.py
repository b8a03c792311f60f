"""Training configs and logs, as settings and a step time."""

import itertools
import json

import pytest
import yaml

import gpumodel as gm
from gpumodel.jobs import Named
from gpumodel.jobs.tools import spelling, tools
from tests.job_files import ACCELERATE, AXOLOTL, DEEPSPEED, LLAMA_FACTORY, TRAINER, TRL, bar, header, trainer_log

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


def test_what_is_not_modelled_is_named():
    extra = "peft_use_dora: true\nrl: grpo\noptimizer: galore_adamw\nsome_new_key: {depth: 3}\nrelora: false\nseed: 1"
    job = gm.read_job(BARE + extra)
    assert set(job["ignored"]) == {"peft_use_dora", "rl", "optimizer", "some_new_key.depth"}
    assert all(key in repr(job) for key in job["ignored"])


def test_a_log_overrules_the_config():
    job = gm.read_job(AXOLOTL, header(4, 8, 2))
    assert (job["settings"]["micro_batch"], job["settings"]["gpus_per_node"]) == (4, 2)
    assert [one.fact for one in job.overruled] == ["micro_batch"]


ADVICE = [
    (tool, *change.split("="))
    for tool in tools()
    for change, words in tools()[tool].advice.items()
    if "a config with" not in words
]
STARTS = {"axolotl": BARE, "llamafactory": LLAMA_FACTORY, "accelerate": ACCELERATE, "trl": TRL, "trainer": TRAINER}
STARTS |= {"deepspeed": DEEPSPEED, "run_clm": "block_size: 512\n"}


@pytest.mark.parametrize(
    ("tool", "name", "value"), [*ADVICE, *((tool, "grad_accum", 3) for tool in STARTS if tool != "accelerate")]
)
def test_advice_in_a_tools_keys_reads_back_as_its_setting(tool, name, value):
    start = yaml.safe_load(STARTS[tool]) | ({"dtype": "float32"} if value == "bf16-mixed" else {})
    if name == "base_bits":  # it is advised together with qlora, to a job in 8 bits
        start |= {"quantization_bit": 8} if tool == "llamafactory" else {"load_in_8bit": True}
        start |= yaml.safe_load(f"{{{spelling(tool, 'finetune', 'qlora')}}}")
    job = gm.read_job(json.dumps(start | yaml.safe_load(f"{{{spelling(tool, name, value)}}}")))
    found = {"loss": job["settings"].get("kernels"), "base_bits": job.facts.get("bits")} | job.facts | job["settings"]
    assert str(found.get(name, "ddp")).replace("True", "yes") == str(value).replace("True", "yes")
    assert job["ignored"] == []


def stamped(step_s, line, every=10):
    return "".join(
        f"2025-01-31 10:00:{step * step_s:06.3f} ".replace(".", ",") + line.format(step) + "\n"
        for step in range(every, 6 * every, every)
    )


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
    ],
    ids=range(17),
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
    ],
    ids=range(18),
)
def test_refusals_take_one_line(files, message):
    with pytest.raises(gm.InputError, match=message) as refusal:
        gm.read_job(*files)
    assert "\n" not in str(refusal.value)
