"""The one-page model against published figures, and the corrections that join it to the full model."""

import ast
import dataclasses
import doctest
import random
import re
import sys
from pathlib import Path

import pytest
from scenarios import scenarios

import gpumodel as gm
from gpumodel import textbook
from gpumodel.analysis.corrections import corrections_of, textbook_of
from gpumodel.cli import main
from gpumodel.textbook import TextbookStep

CARD = {"flops_per_s": 165.2e12, "memory_bytes_per_s": 1008e9}
STRATEGIES = ("ddp", "zero1", "zero2", "fsdp")
DDP = {"model": "tinyllama-1.1b", "gpu": "8x4090", "bus_gb_s": 15}


def test_it_is_one_page_of_the_standard_library_and_its_example_runs():
    source = Path(textbook.__file__).read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", None) or node.names[0].name for node in imports} <= sys.stdlib_module_names
    assert len(source.splitlines()) <= 150
    failed, tried = doctest.testmod(textbook)
    assert (failed, tried > 0) == (0, True)


def test_state_and_bytes_are_those_of_the_zero_paper():
    """Rajbhandari et al. 2020: figure 1 has 7.5B parameters on 64 GPUs, and section 7 has 2, 2, 2 and 3 times P."""
    steps = [TextbookStep(7.5e9, 1, **CARD, gpus=64, strategy=strategy) for strategy in STRATEGIES]
    assert [round(step.state_bytes / 1e9, 1) for step in steps] == [120, 31.4, 16.6, 1.9]
    assert [step.sent_bytes / (2 * 7.5e9 * 63 / 64) for step in steps] == pytest.approx([2, 2, 2, 3])


def test_compute_is_that_of_the_gpt3_paper():
    """Brown et al. 2020, table D.1: 174.6B parameters and 300B tokens take 3.14e23 FLOPs."""
    assert TextbookStep(174.6e9, 300e9, 1, 1).compute_s == pytest.approx(3.14e23, rel=2e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_at_the_crossover_compute_takes_as_long_as_communication(strategy):
    step = TextbookStep(1e9, 512, **CARD, gpus=4, bus_bytes_per_s=5e9, strategy=strategy, micro_batches=3)
    there = dataclasses.replace(step, tokens=step.crossover_tokens)
    assert there.compute_s == pytest.approx(there.communication_s)
    assert dataclasses.replace(step, params=70e9).crossover_tokens == pytest.approx(step.crossover_tokens)


def mixed_scenarios(count):
    draw = random.Random(1)
    for _ in range(count):
        yield {
            "model": draw.choice(["gpt2", "llama-3.2-1b", "llama-3-8b"]),
            "machines": draw.choice(["2x3090; 2x4090", "2x3060+2x4090", "2x4090; 4x3090; 2xA100 SXM 80GB"]),
            "balance": draw.choice(["equal", "speed"]),
            "strategy": draw.choice(STRATEGIES),
            "pp": draw.choice([1, 1, 2]),
            "tp": draw.choice([1, 1, 2]),
            "micro_batch": draw.choice([1, 4]),
            "grad_accum": draw.choice([1, 8]),
            "offload": draw.choice(["none", "none", "both"]),
        }


def test_the_corrections_add_up_and_each_applies_only_to_its_own_cause():
    seen = set()
    ring = {"model": "llama-3.1-8b", "gpu": "8x4090", "seq_len": 32768, "cp": 8, "cp_kind": "ring"}  # seldom drawn
    for settings in [*scenarios(250), *mixed_scenarios(30), ring]:
        answer = gm.estimate(**settings)
        terms, step, run = answer.corrections, answer.step, answer.scenario.training
        assert answer.textbook_s + sum(terms.values()) == pytest.approx(answer.step_time_s, rel=1e-9), settings
        possible = {
            "slowest card": "machines" in settings,
            "other cards": "machines" in settings,
            "recomputation": run.checkpointing != "none",
            "LoRA adapters": run.finetune != "full",
            "reference model": run.objective == "dpo",
            "offloaded optimizer": run.offload != "none",
            "offload copies": run.offload != "none" or run.checkpointing == "offloaded",
            "shared lanes": run.offload != "none" or run.checkpointing == "offloaded",
            "data loader": run.loader_samples_per_s is not None,
            "activations sent": run.tp * run.pp * run.cp * run.ep > 1,
            "pipeline bubble": run.pp > 1,
            "ring beside attention": run.cp > 1,
            **dict.fromkeys(
                ["exact bytes", "hidden by overlap", "no overlap", "nothing to hide behind", "imperfect overlap"],
                step.inputs.dims.replicas > 1,
            ),
            **dict.fromkeys(["latency", "other links"], answer.comm_s > 0),
            "sent during CPU waits": run.tp * run.pp * run.cp * run.ep > 1 or run.loader_samples_per_s is not None,
        }
        assert all(possible.get(name, True) for name in terms), (settings, terms)
        signed = {"exact FLOPs", "recomputation", "matmul rate", "memory-bound matmuls", "exact bytes", "other links"}
        signed |= {"slowest card", "hidden by overlap", "sent during CPU waits", "ring beside attention"}
        assert all(seconds > 0 for name, seconds in terms.items() if name not in signed), (settings, terms)
        # Each group is complete by itself, so the overlap cannot hide a term that another group lacks
        page, groups, own = textbook_of(step.slowest), corrections_of(step), step.slowest
        compute_s = max(page.compute_s, page.memory_s) + sum(one.seconds for one in groups.compute)
        assert compute_s == pytest.approx(own.compute_time_s), settings
        assert page.communication_s + sum(one.seconds for one in groups.communication) == pytest.approx(own.comm_s)
        seen |= terms.keys()
    assert seen >= {*possible, "attention", "elementwise traffic", "optimizer", "launches"}


def test_every_scenario_can_be_explained():
    for settings in [*scenarios(250)[:80], *mixed_scenarios(8)]:
        text = gm.estimate(**settings).explain()
        assert text.startswith("1. The textbook's step")
        assert not re.search(r"\b(nan|inf)\b", text), settings


def test_the_textbook_and_its_first_corrections_by_hand():
    answer, params = gm.estimate(**DDP), 1_100_048_384
    assert answer.textbook_s == pytest.approx(2 * 7 / 8 * 4 * params / 15e9)
    assert gm.estimate("tinyllama-1.1b", gpu="4090").textbook_s == pytest.approx(6 * params * 2048 / 165.2e12)
    no_matmul = 32000 * 2048 + (2 * 22 + 1) * 2048  # the embedding and the norms
    assert answer.corrections["exact FLOPs"] == pytest.approx(-6 * no_matmul * 2048 / 165.2e12)
    assert "exact bytes" not in answer.corrections


def walked(text):
    """The first total of a crossover's walk, its moves, and its last total."""
    table = text.split("\n\n")[1]
    first, last = (re.search(rf"\n +{name} +([\d,.]+)", table)[1] for name in ("textbook", "crossover"))
    moves = re.findall(r"\d [um]?s +([+-][\d,.]+) ", table)
    return [float(figure.replace(",", "")) for figure in (first, *moves, last)]


@pytest.mark.parametrize(
    "job",
    [
        DDP,
        {"model": "llama-3-8b", "gpu": "8x4090", "strategy": "fsdp", "finetune": "lora", "objective": "dpo"},
        {"model": "gpt2", "machines": "2x3090; 2x4090", "balance": "speed"},
        {"model": "resnet-50", "gpu": "4x4090"},
    ],
    ids=str,
)
def test_the_walk_from_the_textbooks_crossover_ends_at_the_full_one(job):
    found = gm.crossover(**job)
    *terms, last = walked(found.explain())
    # The textbook counts a ResNet's images, and the tokens of both of a DPO sample's sequences
    per_sample = 1 if job["model"] == "resnet-50" else found.scenario.tokens_per_sample
    assert sum(terms) == pytest.approx(found.micro_batch * per_sample, rel=2e-3)
    assert last == pytest.approx(found.micro_batch * per_sample, abs=0.5)
    first = re.search(r"\n +crossover .* = ([\d,.]+) ", found.explain())[1]
    assert terms[0] == pytest.approx(float(first.replace(",", "")), rel=5e-3)


def test_the_commands_begin_with_the_textbook(capsys):
    """DDP sends 2 x 7/8 x 4 bytes for each parameter, and a token costs 6 FLOPs of it."""
    flags = ["--model", "tinyllama-1.1b", "--gpu", "8x4090", "--bus-gb-s", "15"]
    for command in (["explain"], ["crossover", "--over", "bus_gb_s", "--explain"], ["crossover", "--explain"]):
        assert main([*command, *flags]) == 0
        text = capsys.readouterr().out
        assert text.startswith("1. The textbook's step")
        assert "2 x 7/8 x 1.1B x 4 bytes" in text
    assert walked(text)[0] == round(2 * 7 / 8 * 4 / 6 * 165.2e12 / 15e9)


def test_the_manuals_worked_example_is_current():
    """docs/textbook.md rounds these to hundreds of tokens."""
    found = gm.crossover(**DDP)
    per_s = found.value / textbook_of(found.step).compute_s
    moves = {one.name: one.seconds * per_s for one in corrections_of(found.step).compute}
    figures = [found.value, moves["elementwise traffic"], moves["optimizer"], moves["attention"]]
    assert figures == pytest.approx([4600, 4200, 3300, 600], rel=0.1)
    assert gm.crossover(**DDP, kernels="compiled").value > found.value


@pytest.mark.parametrize(
    "wrong",
    [
        {"checkpointing": "none"},
        {"gpus": 0.5},
        {"tokens": -1},
        {"params": "8B"},
        {"strategy": "zero3"},
        {"bus_bytes_per_s": 0},
        {"bus_bytes_per_s": float("nan")},
        {"bus_bytes_per_s": None},
    ],
    ids=str,
)
def test_the_textbook_names_a_wrong_input(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}: "):
        _ = TextbookStep(**{"params": 8e9, "tokens": 1, **CARD, "gpus": 8, "bus_bytes_per_s": 1e9, **wrong}).step_s


def test_a_job_without_a_crossover_says_what_outlasts_its_communication():
    """The bytes of DDP at 15 GB/s, and a little latency."""
    reason = gm.crossover(**DDP, grad_accum=8).reason
    compute_ms, sending_ms = map(float, re.findall(r"([\d.]+) ms", reason))
    assert compute_ms > sending_ms == pytest.approx(2 * 7 / 8 * 4 * 1.1 / 15 * 1e3, rel=0.03)


def test_a_crossover_of_images_is_said_in_samples():
    found = gm.crossover("resnet-50", gpu="8x4090")
    assert f"under {found.micro_batch:.3g} samples per GPU" in found.verdict
    assert "token" not in found.verdict


def test_a_crossover_with_split_samples_gives_the_length_too():
    job = {"model": "llama-3.1-8b", "gpu": "8x4090", "seq_len": 131072, "finetune": "lora", "strategy": "fsdp", "cp": 8}
    assert f"under {gm.crossover(**job, over='seq_len').value:,.0f} tokens per sample" in gm.crossover(**job).verdict


@pytest.mark.parametrize("tokens", [None, "2048", float("nan"), -1, [1, 2]])
def test_what_is_not_one_number_is_refused_by_name(tokens):
    with pytest.raises(ValueError, match=r"^tokens: .* is not allowed"):
        TextbookStep(1e9, tokens, **CARD)
