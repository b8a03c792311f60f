"""A job's files as the input of the commands."""

import json
import subprocess
import sys

import pytest

import gpumodel as gm
from gpumodel.cli import main
from tests.job_files import ACCELERATE, AXOLOTL, LLAMA_FACTORY, TRL, header, trainer_log

TYPED = {"model": "llama-3-8b", "finetune": "qlora", "lora_rank": 32, "seq_len": 2048, "grad_accum": 8}
TYPED |= {"optimizer": "adamw8bit", "checkpointing": "full", "framework": "hf-trainer"}
TYPED |= {"kernels": "fused", "loss": "eager", "upcast": False}  # what axolotl does by itself


@pytest.mark.parametrize("changes", [{}, {"micro_batch": 4, "finetune": "lora"}, {"model": "qwen3-8b"}])
def test_a_job_is_its_settings_and_keywords_win(changes):
    assert gm.estimate(job=AXOLOTL, gpu="2x4090", **changes).to_dict() == (
        gm.estimate(gpu="2x4090", **TYPED | changes).to_dict()
    )


def test_an_edit_to_what_was_read_counts():
    job = gm.read_job(AXOLOTL)
    job["settings"]["micro_batch"] = 2
    assert gm.estimate(job=job, gpu="4090").to_dict() == gm.estimate(gpu="4090", **TYPED, micro_batch=2).to_dict()


def test_objects_win_too():
    found = gm.estimate(None, gm.Cluster("4090"), gm.Training(grad_accum=1), job=[AXOLOTL, ACCELERATE])
    assert found.to_dict() == gm.estimate(gpu="4090", **TYPED | {"grad_accum": 1}).to_dict()


def test_unsloths_defaults_fill_what_is_left_out():
    job = {"model": "llama-3-8b", "gpu": "4090", "finetune": "lora"}
    run = gm.estimate(**job, framework="unsloth", optimizer="adamw").scenario.training
    assert (run.finetune, run.optimizer, run.checkpointing, run.kernels) == ("lora", "adamw", "offloaded", "fused")
    assert (
        gm.estimate(**job, job="Unsloth 2025.3: Fast Llama patching.\n" + trainer_log(3)).scenario.training.kernels
        == "fused"
    )


def test_the_tool_decides_which_frozen_weights_are_fp32():
    def weights(job, **settings):
        return gm.estimate("llama-3-8b", job=job, gpu="4090", **settings).step.memory.phases["loss"].weights

    embedding_and_head = 2 * 128256 * 4096
    for job in (AXOLOTL, LLAMA_FACTORY + "quantization_bit: 4\n"):
        assert weights(job, upcast=True) - weights(job) == pytest.approx(2 * embedding_and_head, rel=0.01)
    lora = TRL + "use_peft: true\n"  # TRL loads a model in fp32 unless it is told otherwise
    assert weights(lora) - weights(lora + "dtype: bfloat16\n") == pytest.approx(2 * 8.03e9, rel=0.01)


def test_adapters_on_a_quantised_checkpoint_need_no_job_to_say_so():
    qlora = gm.estimate("llama-3-8b", gpu="4090", finetune="qlora")
    assert gm.estimate("someone/Llama-3-8B-AWQ", gpu="4090", finetune="lora").device_gib == qlora.device_gib


@pytest.mark.parametrize("ask", [gm.estimate, gm.plan])
def test_nothing_else_trains_on_a_quantised_checkpoint(ask):
    with pytest.raises(gm.InputError, match="quantised to 4 bits, so only adapters"):
        ask("someone/Llama-3-8B-GPTQ", gpu="H200")
    with pytest.raises(gm.InputError, match="quantised to 3 bits, which is not modelled"):
        ask("someone/Llama-3-8B-3bit", gpu="H200", finetune="lora")


def test_bf16_auto_follows_the_card():
    assert gm.estimate(job=AXOLOTL, gpu="T4").scenario.precision == "fp16-mixed"


def test_a_global_batch_is_shared_among_the_gpus():
    job = '{"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4}'
    assert [gm.estimate("gpt2", job=job, gpu=f"{n}x4090").scenario.training.grad_accum for n in (2, 8)] == [8, 2]


def test_the_gpus_turn_a_steps_tokens_into_a_length():
    files = [LLAMA_FACTORY, trainer_log(2, tokens_per_step=2 * 4 * 300)]
    assert gm.estimate(job=files, gpu="4x4090").scenario.training.mean_seq_len == 300


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qlora.yml").write_text(AXOLOTL + "ddp_bucket_cap_mb: 50\n")
    (tmp_path / "train.log").write_text(trainer_log(14.5), encoding="utf-8")

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[status == 2]

    return run


def test_the_job_command(run):
    job = json.loads(run("job train.log qlora.yml --json"))
    assert list(job) == ["settings", "measured", "ignored"]
    assert job == gm.read_job("qlora.yml", "train.log")


@pytest.mark.parametrize(
    "line",
    [
        "estimate --gpu 2x4090",
        "crossover --gpu 2x4090",
        "plan --gpu 2x4090",
        "compare 2x4090 2x3090 --tokens 1B",
        "diagnose --gpu 2x4090",
        "rig --gpu 2x4090",
    ],
)
def test_each_command_takes_a_job_and_names_what_is_not_modelled(run, line):
    assert "ddp_bucket_cap_mb" in run(f"{line} --job qlora.yml --job train.log")


@pytest.mark.parametrize("line", ["estimate", "crossover", "plan", "diagnose", "rig"])
def test_each_command_refuses_a_job_that_trains_something_else(run, tmp_path, line):
    (tmp_path / "dora.yml").write_text(AXOLOTL + "peft_use_dora: true\n")
    line += " --gpu 2x4090 --job dora.yml --job train.log"
    refusal = run(line, status=2)
    assert "peft_use_dora" in refusal
    assert "--finetune qlora" in refusal
    assert "Not modelled: peft_use_dora" in run(f"{line} --finetune qlora")


def test_advice_is_in_the_tools_keys(run):
    assert "gradient_checkpointing: false" in run("estimate --job qlora.yml --gpu 2x4090 --model qwen3-0.6b")


def test_a_plan_says_what_to_switch_off_too():
    plans = gm.plan(job=AXOLOTL, model="gpt2", gpu="4090", seq_len=256)
    assert plans.recommended.choices["checkpointing"] == "none"
    assert "gradient_checkpointing: false" in repr(plans)


def test_a_diagnosis_takes_its_time_from_the_log(run):
    line = "diagnose --job qlora.yml --job train.log --gpu 2x4090 --json"
    found = json.loads(run(line))
    assert found["measured_step_time_s"] == pytest.approx(14.5, rel=0.01)
    assert found["step_time_s"] == gm.estimate(gpu="2x4090", **TYPED).step_time_s
    assert json.loads(run(f"{line} --measured-step-time-s 3s/it"))["measured_step_time_s"] == 3
    assert "log" in run("diagnose --job qlora.yml --gpu 2x4090", status=2)


def test_a_log_of_another_size_of_cluster_is_pointed_out():
    found = gm.diagnose(job=[AXOLOTL, header(1, 8, 4) + trainer_log(14)], gpu="2x4090")
    assert "differs_from_the_log" in [note.topic for note in found.typed_notes]


def test_a_config_and_its_log_are_a_run():
    log = trainer_log(1.3 * gm.estimate(gpu="2x4090", **TYPED).step_time_s)
    rig = gm.rig(log, AXOLOTL, gpu="2x4090")
    assert rig == gm.rig(job=[AXOLOTL, log], gpu="2x4090")
    seconds = gm.read_job(log)["measured"]["step_time_s"]
    assert gm.estimate(job=AXOLOTL, rig=rig).step_time_s == pytest.approx(seconds, rel=0.05)
    assert gm.rig(AXOLOTL, gpu="4090").readings == ()


def test_several_runs_come_one_after_another():
    files = [AXOLOTL, header(1, 8, 1) + trainer_log(14), LLAMA_FACTORY, header(2, 1, 2) + trainer_log(2)]
    shared = [reading["shared"] for reading in gm.rig(*files, gpu="4090").readings]
    assert [(run["model"], run["gpus_per_node"]) for run in shared] == [("llama-3-8b", 1), ("qwen3-8b", 2)]


def test_jobs_and_rigs_need_neither_pandas_nor_scipy(run):
    code = """import sys
sys.modules.update(pandas=None, scipy=None)
import gpumodel as gm
rig = gm.rig("qlora.yml", "train.log", "model,measured_step_time_s\\ngpt2,0.3\\n", gpu="2x4090")
rig._repr_html_(), gm.diagnose(job=["qlora.yml", "train.log"], rig=rig)._repr_html_()"""
    root = gm.__path__[0].removesuffix("gpumodel")
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r})\n{code}"], check=True)


def test_qlora_beside_a_job_replaces_its_8_bit_base():
    eight_bits = AXOLOTL.replace("qlora", "lora").replace("4bit", "8bit")
    found = gm.estimate(job=eight_bits, gpu="4090", finetune="qlora")
    assert found.to_dict() == gm.estimate(gpu="4090", **TYPED).to_dict()


@pytest.mark.parametrize("words", [["diagnose"], ["estimate", "--model"]])
def test_a_config_in_the_wrong_place_is_pointed_to_its_flag(words, tmp_path, capsys):
    (tmp_path / "job.yml").write_text(AXOLOTL)
    assert main([*words, str(tmp_path / "job.yml"), "--gpu", "4090"]) == 2
    assert "--job" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["whisper-small", "smollm2-135m", "gpt2-medium"])
def test_a_model_with_room_to_spare_is_not_offloaded(model):
    plans = gm.plan(model, gpu="4090")
    assert plans.recommended.choices["offload"] == plans[0].choices["offload"] == "none"


def test_an_8_bit_job_that_does_not_fit_is_offered_qlora():
    job = AXOLOTL.replace("qlora", "lora").replace("4bit", "8bit").replace("Meta-Llama-3-8B", "Qwen3-32B")
    answer = gm.estimate(job=job, gpu="5090")
    assert any(one.settings.get("finetune") == "qlora" for one in answer.changes)
    assert "load_in_8bit: false" in repr(answer)


def test_a_plan_for_a_job_names_no_setting_in_keywords():
    job = LLAMA_FACTORY + "finetuning_type: full\ngradient_accumulation_steps: 32\n"
    plans = gm.plan(job=job, model="qwen3-1.7b", gpu="4x4090")
    assert plans.recommended.choices["strategy"] != "ddp"
    assert "strategy=" not in repr(plans).partition("Read from")[0]


def test_a_host_that_only_just_limits_is_given_its_time():
    job = {"model": "gpt2", "gpu": "4090", "micro_batch": 8}
    host_s = 1.05 * gm.estimate(**job).step_time_s
    assert f"host needs {1000 * host_s:.3g} ms" in gm.estimate(**job, loader_samples_per_s=8 / host_s).verdict


def test_a_script_that_is_named_for_lora_is_not_read_as_full_training():
    flags = ".py --model_name_or_path gpt2 --per_device_train_batch_size 1\n"
    with pytest.raises(gm.InputError, match="suggests LoRA"):
        gm.estimate(job=f"python train_lora{flags}", gpu="4090")
    assert gm.estimate(job=f"python train_lora{flags}", gpu="4090", finetune="lora").fits
    assert gm.estimate(job=f"python lora/explorative{flags}", gpu="4090").fits


def test_a_compared_rig_keeps_its_own_gpus_and_the_job_its_samples():
    """The job ran on 8 GPUs, with 2 samples of 300 tokens on each."""
    log, rigs = trainer_log(4, tokens_per_step=8 * 2 * 300), ["H100 SXM", "2x4090", "4090x8-epyc7542"]
    compared = gm.compare(rigs=rigs, job=[LLAMA_FACTORY, ACCELERATE, log], tokens="1B")
    assert [(row["nodes"], row["gpus_per_node"]) for row in compared] == [(1, 1), (1, 2), (1, 8)]
    assert [plans.scenario.training.mean_seq_len for plans in compared.plans.values()] == [300] * 3
    with pytest.raises(gm.InputError, match="how many GPUs"):
        gm.compare(rigs=rigs, job=[LLAMA_FACTORY, log], tokens="1B")
    assert gm.compare(rigs=rigs, job=[LLAMA_FACTORY, log], tokens="1B", mean_seq_len=300)[0]["fits"]
