"""A fault is put into a simulated run, and the diagnosis must find it with its size."""

import random

import pytest

import gpumodel as gm
from gpumodel.core.constants import Factors
from gpumodel.inputs.rig import Rig
from tests.rig_inputs import JOB, NCCL, nccl, runs

ONE_GPU = {**JOB, "gpus_per_node": 1}
DDP = {**JOB, "strategy": "ddp", "grad_accum": 8, "bus_gb_s": 5}
NODES = {"model": "llama-3-8b", "gpu": "H100 SXM", "gpus_per_node": 8, "nodes": 2, "strategy": "fsdp"}


def causes(found):
    return {cause.name: cause.value for cause in found.causes}


def with_fault(job, **fault):
    return gm.diagnose(**job, measured_step_time_s=gm.estimate(**{**job, **fault}).step_time_s)


def test_a_run_as_expected_is_normal():
    found = with_fault(JOB)
    assert (found.normal, found.status, found.causes, found.speed_ratio) == (True, "normal", (), pytest.approx(1))


@pytest.mark.parametrize(
    ("end", "nudge", "status"), [("low", 0.99, "slow"), ("low", 1.01, "normal"), ("high", 1.01, "fast")]
)
def test_the_range_is_the_estimates(end, nudge, status):
    rate = getattr(gm.estimate(**JOB), f"tokens_per_s_per_gpu_{end}") * nudge
    assert gm.diagnose(**JOB, measured_tokens_per_s_per_gpu=rate).status == status


@pytest.mark.parametrize(
    ("job", "name", "value"),
    [
        ({**JOB, "bus_gb_s": 15}, "bus_gb_s", 2.4),
        ({**JOB, "bus_gb_s": 3}, "bus_gb_s", 12.0),
        ({**JOB, "cpu": "EPYC Genoa"}, "intra_link", "pcie4x4"),
        (NODES, "rdma", False),
        (DDP, "sync", "micro_batch"),
        (ONE_GPU, "loader_samples_per_s", 1.5),
        (ONE_GPU, "precision", "fp32"),
    ],
)
def test_a_fault_is_found_with_its_value(job, name, value):
    found = with_fault(job, **{name: value})
    assert causes(found)[name] == (pytest.approx(value, rel=0.01) if isinstance(value, float) else value)
    assert all(cause.words and cause.confirm for cause in found.causes)
    assert len(repr(found).splitlines()) <= 24
    assert max(map(len, repr(found).splitlines())) <= 120


def test_one_gpu_is_never_blamed_on_a_link():
    found = with_fault(ONE_GPU, loader_samples_per_s=1.5)
    assert not causes(found).keys() & {"bus_gb_s", "intra_link", "rdma", "sync", "p2p", "host", "overlap"}


def test_a_slow_run_inside_a_wide_range_is_still_explained():
    expected = gm.estimate(**JOB)
    found = gm.diagnose(**JOB, measured_tokens_per_s_per_gpu=expected.tokens_per_s_per_gpu_low * 1.02)
    assert found.normal
    bus = causes(found)["bus_gb_s"]
    assert gm.estimate(**JOB, bus_gb_s=bus).step_time_s == pytest.approx(found.measured_step_time_s, rel=0.01)


@pytest.mark.parametrize(
    ("measure", "factor", "slip"),
    [
        ("tokens_per_s_per_gpu", 4, "whole_job_rate"),
        ("step_time_s", 1 / 8, "micro_batch_time"),
        ("step_time_s", 1000, "milliseconds"),
    ],
)
def test_a_miscounted_figure_is_recognised(measure, factor, slip):
    found = gm.diagnose(**DDP, **{f"measured_{measure}": factor * getattr(gm.estimate(**DDP), measure)})
    assert not found.normal
    assert slip in causes(found)


def test_a_measured_bus_rules_out_the_lanes():
    seconds = gm.estimate(**JOB, bus_gb_s=2).step_time_s
    found = gm.diagnose(**JOB, rig=gm.rig(NCCL), measured_step_time_s=seconds)
    assert found.status == "slow"
    assert "intra_link" not in causes(found)


@pytest.mark.parametrize(("job", "advised"), [(JOB, True), (ONE_GPU, False), (NODES, False)])
def test_p2p_advice_is_for_several_geforce_cards(job, advised):
    text = " ".join(with_fault(job).notes)
    assert ("NCCL_P2P_LEVEL=SYS" in text, "NCCL_P2P_DISABLE=1" in text) == (advised, advised)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "No measurement"),
        ({"measured_step_time_s": 0}, "measured_step_time_s: 0"),
        ({"measured_step_time_s": float("nan")}, "measured_step_time_s: nan"),
        ({"measured_step_time": 1}, "Did you mean measured_step_time_s"),
        ({"measured_step_time_s": 1, "measured_samples_per_s_per_gpu": 9}, "disagree"),
        ({"measured_step_time_s": 1, "grad_accum": [1, 2]}, "single values"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(gm.InputError, match=message):
        gm.diagnose(**JOB, **settings)


@pytest.mark.parametrize("fault", [{"intra_link": "pcie4x4"}, {"p2p": False}])
def test_a_measured_machine_can_lose_its_lanes_or_its_p2p(fault):
    rig = gm.rig(nccl(24, 4))
    lost = {"host": "patched", **fault} if "intra_link" in fault else {}
    found = gm.diagnose(**JOB, rig=rig, measured_step_time_s=gm.estimate(**JOB, **lost).step_time_s)
    assert fault.items() <= causes(found).items()
    assert "p2p_shown" in [note.topic for note in found.typed_notes]


def test_a_job_that_should_not_fit_still_gets_its_limit():
    found = with_fault({**JOB, "strategy": "ddp", "memory_gib": 16})
    assert not found.expected.fits
    assert f"{found.expected.device_gib:.3g} GiB" in found.verdict


def test_a_diagnosis_does_not_ask_for_the_run_that_it_was_given():
    assert "time_a_run" in [note.topic for note in gm.estimate(**ONE_GPU).typed_notes]
    assert "time_a_run" not in [note.topic for note in with_fault(ONE_GPU).typed_notes]


def test_short_samples_are_the_first_cause_of_a_fast_run():
    job = {"model": "llama-3-8b", "gpu": "4090", "finetune": "lora", "checkpointing": "full", "micro_batch": 4}
    first = with_fault({**job, "seq_len": 2048}, mean_seq_len=300).causes[0]
    assert (first.name, first.value) == ("mean_seq_len", pytest.approx(300, rel=0.01))
    assert "mean_seq_len" not in causes(with_fault({**job, "mean_seq_len": 900}, mean_seq_len=300))


def test_a_token_rate_counts_the_tokens_that_ran():
    job = {**ONE_GPU, "mean_seq_len": 300, "objective": "dpo", "finetune": "lora"}
    rate = gm.estimate(**job).tokens_per_s_per_gpu
    assert gm.diagnose(**job, measured_tokens_per_s_per_gpu=rate).speed_ratio == pytest.approx(1)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    {
        "14.5s/it": 14.5,
        "2it/s": 0.5,
        "2 it/s": 0.5,
        "4 steps/s": 0.25,
        "340 ms": 0.34,
        "340ms/step": 0.34,
        "25 sec": 25,
        "3 seconds per step": 3,
        "1:05": 65,
        "1m 5s": 65,
        "1.5 min": 90,
    }.items(),
)
def test_a_time_as_a_progress_bar_prints_it(typed, seconds):
    assert gm.diagnose(**JOB, measured_step_time_s=typed).measured_step_time_s == seconds
    rig = gm.rig(f"model,gpu,measured_step_time_s\ngpt2,4090,{typed}\n")
    assert rig.readings[0]["runs"][0]["measured_step_time_s"] == seconds


def test_a_slow_run_is_not_normal_by_a_rig_that_was_fitted_to_it():
    seconds = 2.2 * gm.estimate(**ONE_GPU).step_time_s
    rig = gm.rig(runs({**ONE_GPU, "measured_step_time_s": seconds}))
    assert gm.estimate(**ONE_GPU, rig=rig).step_time_s == pytest.approx(seconds, rel=0.05)
    assert gm.diagnose(**ONE_GPU, rig=rig, measured_step_time_s=seconds).status == "slow"

    other = {**ONE_GPU, "micro_batch": 4, "rig": rig}
    found = gm.diagnose(**other, measured_step_time_s=gm.estimate(**other).step_time_s)
    assert (found.status, [remark.topic for remark in found.remarks]) == ("normal", ["slow_rig"])


SLIPS = {"whole_job_rate", "micro_batch_time", "milliseconds", "unsynchronized_timer"}  # of the figure, not the run


@pytest.mark.parametrize("seed", range(24))
def test_every_cause_put_back_in_gives_the_measured_figure(seed):
    choice = random.Random(seed).choice
    job = {"model": choice(["gpt2", "llama-3.2-1b"]), "gpu": choice(["4090", "4x4090", "2x2x3090", "2x8xH100 SXM"])}
    job |= choice([{}, {"micro_batch": 2}, {"micro_batch": 4, "grad_accum": 8, "seq_len": 1024}])
    job |= choice([{}, {"strategy": "fsdp"}, {"finetune": "lora", "framework": "hf-trainer"}])
    job |= choice([{}, {}, {"bus_gb_s": 9}, {"host": "patched"}, {"rig": Rig({"bus_gb_s": 20}, bus_gpus_per_node=8)}])
    measure = choice(["step_time_s", "step_time_s", "tokens_per_s_per_gpu", "samples_per_s_per_gpu"])
    slowdown = choice([0.3, 0.45, 1.9, 2.5, 4, 9])
    figure = getattr(gm.estimate(**job), measure) * slowdown ** (1 if measure == "step_time_s" else -1)
    found = gm.diagnose(**job, **{f"measured_{measure}": figure})
    assert found.causes or slowdown < 1
    for cause in found.causes:
        assert bool(cause.settings or cause.factors) == (cause.name not in SLIPS)
        if cause.name not in SLIPS:
            rig = Rig(**vars(job.get("rig", Rig())) | {"factors": Factors(**cause.factors)})
            again = gm.estimate(**job | cause.settings | {"rig": rig})
            assert 1 / 1.1 < getattr(again, measure) / figure < 1.1, cause


def test_short_samples_that_a_usual_cpu_could_not_launch_so_fast_are_no_whole_cause():
    job = {"model": "llama-3.2-1b", "gpu": "4090", "finetune": "lora", "micro_batch": 1, "grad_accum": 16}
    fastest_s = gm.estimate(**job, mean_seq_len=8).step_time_s
    found = gm.diagnose(**job, measured_step_time_s=0.6 * fastest_s)
    assert "mean_seq_len" not in causes(found)
    assert found.partial_causes[0].startswith("Short samples")
    assert all(found.partial_causes[0] in text for text in (repr(found), found._repr_html_()))


def test_a_guessed_batch_is_suspected_before_the_machine():
    log = "".join(f"iter {step}: loss 9.0000, time 4500.00ms, mfu 29.93%\n" for step in range(10, 50, 10))
    found = gm.diagnose("gpt2", gpu="4090", job=log)
    first = found.causes[0]
    assert first.name == "grad_accum"
    assert gm.estimate("gpt2", gpu="4090", grad_accum=first.value).step_time_s == pytest.approx(4.5, rel=0.02)
    assert "batch" in found.verdict
    stated = gm.diagnose("gpt2", gpu="4090", job=log, micro_batch=1, grad_accum=1)
    assert not causes(stated).keys() & {"grad_accum", "micro_batch"}


@pytest.mark.parametrize(("stated", "first"), [({}, True), ({"sync": "step"}, False)])
def test_a_guessed_setting_comes_before_the_bus_and_a_stated_one_after(stated, first):
    names = list(causes(with_fault(DDP | stated, sync="micro_batch")))
    assert (names.index("sync") < names.index("bus_gb_s")) == first


@pytest.mark.parametrize(("gpu", "fits"), [("A100 SXM 80GB", True), ("4090", False)])
def test_a_run_of_short_samples_is_judged_by_their_memory(gpu, fits):
    job = {"model": "qwen3-14b", "gpu": gpu, "finetune": "lora", "checkpointing": "full", "micro_batch": 2}
    found = with_fault(job | {"seq_len": 32768, "mean_seq_len": 300})
    short = gm.estimate(**job, seq_len=300)
    assert (found.expected.fits, short.fits) == (False, fits)
    for text in (found.verdict, repr(found), found._repr_html_()):
        assert f"{short.device_gib:.3g} GiB" in text
        assert ("not fit" not in text) == fits
