"""Quoted figures are those of the vendors' data sheets."""

import json

import pytest

import gpumodel as gm
from gpumodel.cli import main
from gpumodel.inputs.gpu import listed_gpus


def test_330_on_a_4090_has_three_meanings_and_none_is_the_training_rate():
    reading = gm.explain_spec("4090", "330 TFLOPS")
    assert set(reading.meanings) == {
        "dense FP16 with FP16 accumulation",
        "sparse BF16 or FP16 with FP32 accumulation",
        "dense FP8 with FP32 accumulation",
    }
    assert reading.training_tflops == 165.2
    assert "Training is rated at 165 TFLOP/s" in str(reading)


@pytest.mark.parametrize(
    ("gpu", "figure", "meaning"),
    [
        ("4090", "1,321 AI TOPS", "sparse INT8"),
        ("4090", 82.6, "FP32 without tensor cores"),
        ("4090", "64 GB/s", "PCIe 4.0 x16, both directions summed"),
        ("5090", "3352 TOPS", "sparse FP4"),
        ("3090", 112.5, "NVLink, both directions summed"),
        ("A100 SXM 80GB", 77.97, "FP16 without tensor cores"),
        ("A100 SXM 80GB", 312, "dense BF16 or FP16 with FP32 accumulation"),
        ("H100 SXM", 1979, "sparse BF16 or FP16 with FP32 accumulation"),
        ("H100 SXM", "900GB/s", "NVLink, both directions summed"),
        ("H100 SXM", "3.35 TB/s", "memory bandwidth"),
        ("B200", "18 PFLOPS", "sparse FP4"),
        ("V100 SXM 16GB", 31.4, "FP16 without tensor cores"),
    ],
)
def test_data_sheet_figures_are_recognised(gpu, figure, meaning):
    assert meaning in gm.explain_spec(gpu, figure).meanings


def test_a_unit_rules_out_the_other_kind():
    assert gm.explain_spec("4090", "330 GB/s").meanings == ()


def test_cards_before_ampere_have_no_sparse_rates():
    reading = gm.explain_spec("V100 SXM 16GB", "250 TFLOPS")
    assert reading.meanings == ()
    assert "none of its rated figures" in str(reading)


@pytest.mark.parametrize("gpu", listed_gpus(), ids=lambda gpu: gpu.name)
def test_every_card_knows_its_own_training_rate(gpu):
    assert gm.explain_spec(gpu, gpu.tflops("fp16")).meanings


@pytest.mark.parametrize("figure", [0, -3, "fast", float("nan"), "330 watts", None, "1,5"])
def test_a_bad_figure_is_refused(figure):
    with pytest.raises(gm.InputError, match=r"^figure: "):
        gm.explain_spec("4090", figure)


def test_the_command(capsys):
    assert main(["spec", "4090", "330", "TFLOPS", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["meanings"]) == 3
    assert main(["spec", "A100", "312"]) == 2
    assert "ambiguous" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "gpu", "figure"),
    [
        ("RTX 4090 330", "RTX 4090", 330),
        ("GeForce RTX 4090 1,321 AI TOPS", "RTX 4090", 1321),
        ("A100 SXM 80GB 600 GB/s", "A100 SXM 80GB", 600),
    ],
)
def test_a_name_needs_no_quotes(capsys, words, gpu, figure):
    assert main(["spec", *words.split(), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["gpu"], printed["figure"]) == (gpu, figure)


@pytest.mark.parametrize(
    ("words", "message"),
    [("RTX 4090", "figure: missing"), ("RTX 4090 fast", "figure: 'fast'"), ("RTX 4099 330", "gpu: 'RTX 4099'")],
)
def test_the_wrong_half_is_named(capsys, words, message):
    assert main(["spec", *words.split()]) == 2
    assert message in capsys.readouterr().err
