"""A reader with a calculator can redo `explain`: each figure follows from others that the page prints."""

import re

import pytest

import gpumodel as gm

UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "GB": 1e9, "MB": 1e6, "GB/s": 1e9, "B": 1e9, "M": 1e6}
TIME = r"[\d,.]+ [um]?s\b"
JOBS = [
    {"model": "tinyllama-1.1b", "gpu": "8x4090", "bus_gb_s": 15},
    {"model": "tinyllama-1.1b", "gpu": "2x4x4090", "compression": "powersgd", "grad_accum": 4},
    {"model": "llama-3-8b", "gpu": "8x4090", "strategy": "fsdp", "objective": "dpo", "grad_accum": 4},
    {"model": "llama-3-8b", "gpu": "4x4090", "strategy": "fsdp", "finetune": "qlora", "checkpointing": "offloaded"},
    {"model": "llama-3-8b", "gpu": "4x4090", "pp": 4, "pipeline": "sequential", "grad_accum": 2},
    {"model": "llama-3-8b", "gpu": "4x8xH100 SXM", "strategy": "hsdp", "grad_accum": 2, "cp": 4, "cp_kind": "ring"},
    {"model": "llama-3-70b", "gpu": "8x8xH100 SXM", "strategy": "zero1", "tp": 4, "pp": 4, "framework": "megatron"},
    {"model": "tinyllama-1.1b", "gpu": "2xL4", "power_limit_w": 50, "mean_seq_len": 300, "finetune": "lora"},
    {"model": "mixtral-8x7b", "gpu": "4x8xH100 SXM", "strategy": "fsdp", "ep": 8},
    {"model": "qwen3.5-9b", "gpu": "8x4090", "seq_len": 32768, "cp": 8, "checkpointing": "full"},
    {"model": "qwen3.5-9b", "gpu": "8xH100 SXM", "seq_len": 32768, "cp": 4, "tp": 2, "framework": "megatron"},
    {"model": "llama-3-8b", "gpu": "2x4x4090", "strategy": "zero2", "offload": "optimizer", "local_steps": 30},
]


def worked_out(formula):
    """The value of a printed formula, with its units multiplied in and its words left out."""
    formula = re.sub(r"(?<=\d),(?=\d)", "", formula).replace(" x ", " * ")
    formula = re.sub(
        r"([\d.]+) ?(GB/s|GB|MB|us|ms|s|B|M)\b", lambda found: f"({found[1]} * {UNITS[found[2]]:f})", formula
    )
    return eval(re.sub(r"\b(?!min\(|max\()[A-Za-z][\w'-]*", "", formula))


@pytest.fixture(scope="module", params=JOBS, ids=str)
def sections(request):
    return re.sub(r"\n {5}(?=\S)(?!.*  )", " ", gm.estimate(**request.param).explain()).split("\n\n")


def test_each_operators_time_follows_from_its_row(sections):
    rates, table = sections[2], sections[3]
    bandwidth = worked_out(re.search(r"reaches = (.*GB/s)", rates)[1])
    rate = 1e12 * worked_out(re.search(r"training step = (\S+) TFLOP/s", rates)[1])
    kernel_s = worked_out(re.search(rf"({TIME}) for each kernel", table)[1])
    rows = re.findall(rf"\n +(MLP up|norms) +\S+ +([\d.]+ +)?([\d.]+) +(\S+) +(\S+) +(\S+) +({TIME}) +\d", table)
    assert len(rows) == 2
    for name, tiles, slower, kernels, gflop, megabytes, printed in rows:
        arithmetic_s = worked_out(gflop) * 1e9 * float(tiles or 1) / rate
        traffic_s = worked_out(megabytes) * 1e6 * float(slower) / bandwidth
        start_s = float(kernels) * kernel_s / (2 if name == "norms" else 1)
        assert max(arithmetic_s, traffic_s) + start_s == pytest.approx(worked_out(printed), rel=0.02)


def test_each_transfers_bytes_and_time_follow_from_their_lines(sections):
    lines = [line[35:].partition(" per step")[0] for line in sections[4].splitlines()[2:] if " = " in line]
    assert len(lines) >= 2
    for line in lines:
        formula, result = line.split(" = ")
        assert worked_out(formula) == pytest.approx(worked_out(result.partition(", ")[0]), rel=0.02), line


def test_the_schedule_follows_from_its_lines(sections):
    lines = re.findall(
        r"\n +(?:forward|backward|\w* ?optimizer|bubble|wait in .*?|all these waits|step) += (.*) = (.*)", sections[5]
    )
    assert len(lines) >= 3
    for formula, result in lines:
        if formula != "all of its transfers":
            assert worked_out(formula) == pytest.approx(worked_out(result), rel=0.02), formula


def test_the_launches_follow_from_the_calls(sections):
    calls = re.findall(rf"({TIME}) +([\d,.]+) +([\d,.]+)\n", sections[5])
    waits = re.search(rf"its time +({TIME}) +({TIME})", sections[5])
    totals = re.search(rf"launches +({TIME}) +({TIME})\n", sections[5])
    for way in (1, 2):
        by_hand = sum(worked_out(row[0]) * worked_out(row[way]) for row in calls) + (
            worked_out(waits[way]) if waits else 0
        )
        assert by_hand == pytest.approx(worked_out(totals[way]), rel=0.02)


def test_the_matmul_rate_follows_from_its_factors(sections):
    formula, rate = re.search(r"Large matmuls: (.*?) = (\S+) TFLOP/s", sections[2]).groups()
    factors = re.findall(r"(?:^| x )([\d,.]+)", formula)
    assert worked_out(" x ".join(factors)) == pytest.approx(worked_out(rate), rel=0.01)


def test_the_slowest_card_is_a_correction_even_where_communication_takes_longer():
    """2,048 tokens cost 6P FLOPs each. A 3090 does 71.2 TFLOP/s, and the mean of these six cards 133.9."""
    found = gm.estimate("tinyllama-1.1b", machines="2x3090; 4x4090", precision="bf16", inter_gbps_per_node=10)
    assert found.bottleneck == "communication"
    flops = 6 * 1.1e9 * 2048
    assert found.corrections["slowest card"] == pytest.approx(flops / 71.2e12 - flops / 133.9e12, rel=0.01)


@pytest.mark.parametrize(("strategy", "share"), [("ddp", 0), ("fsdp", 128256 * 4096 / 8.03e9)])
def test_a_frozen_embedding_holds_up_only_fsdp(strategy, share):
    text = " ".join(gm.estimate("llama-3-8b", gpu="4x4090", finetune="lora", strategy=strategy).explain().split())
    assert f"which is {share:.3f} of what is sent" in text
