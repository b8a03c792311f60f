"""A fault is put into a simulated run, and the diagnosis must find it with its size."""

import pytest

import gpumodel as gm
from tests.rig_inputs import JOB, NCCL, nccl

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
        ({**JOB, "host": "direct"}, "intra_link", "pcie4x4"),
        (NODES, "rdma", False),
        (DDP, "sync", "micro_batch"),
        (ONE_GPU, "loader_samples_per_s", 1.5),
        (ONE_GPU, "precision", "fp32"),
    ],
)
def test_a_fault_is_found_with_its_value(job, name, value):
    found = with_fault(job, **{name: value})
    assert causes(found)[name] == (pytest.approx(value, rel=0.01) if isinstance(value, float) else value)
    assert all(cause.confirm in repr(found) for cause in found.causes)


def test_one_gpu_is_never_blamed_on_a_link():
    found = with_fault(ONE_GPU, loader_samples_per_s=1.5)
    assert not causes(found).keys() & {"bus_gb_s", "intra_link", "rdma", "sync", "p2p", "host", "overlap"}


def test_a_slow_run_inside_a_wide_range_is_still_explained():
    expected = gm.estimate(**JOB)
    found = gm.diagnose(**JOB, measured_tokens_per_s_per_gpu=expected.tokens_per_s_per_gpu_low * 1.02)
    assert found.normal
    assert "well below its middle" in found.verdict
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
    assert any("seems to have it already" in note for note in found.notes)


def test_a_job_that_should_not_fit_still_gets_its_limit():
    found = with_fault({**JOB, "strategy": "ddp", "memory_gib": 16})
    assert "communication-bound" in found.notes[0]
    assert "does not fit" in found.notes[0]
