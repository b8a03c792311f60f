"""The table of GPUs, their names, and cards of one's own."""

import pytest

import gpumodel as gm
from gpumodel.inputs.as_numbers.hardware import device_of
from gpumodel.inputs.gpu import listed_gpus
from gpumodel.planning.prices import listed_price
from tests.scenarios import step_of

OWN = {"fp32_tflops": 50, "bf16_tflops": 100, "memory_gib": 20, "memory_gb_s": 800}


@pytest.mark.parametrize("gpu", listed_gpus(), ids=lambda gpu: gpu.name)
def test_each_listed_card_has_a_source_answers_to_its_name_and_trains(gpu):
    assert gpu.source
    assert set(filter(None, gpu.unverified.split(";"))) <= set(vars(gpu))
    assert gm.GPU.named(gpu.name.lower()) is gpu
    assert 0 < gm.estimate("gpt2", gpu=gpu).mfu < 1


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4090", "RTX 4090"),
        (4090, "RTX 4090"),
        (4090.0, "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        (" rtx4090 ", "RTX 4090"),
        ("4090D", "RTX 4090 D"),
        ("3090ti", "RTX 3090 Ti"),
        ("NVIDIA A100-SXM4-80GB", "A100 SXM 80GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100 SXM"),
        ("Tesla V100-SXM2-16GB", "V100 SXM 16GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("A6000", "RTX A6000"),
        ("Tesla T4", "T4"),
        ("3070", "RTX 3070"),
        ("NVIDIA GeForce RTX 4060 Ti", "RTX 4060 Ti 16GB"),
        ("4060ti 8GB", "RTX 4060 Ti 8GB"),
        ("PRO 5000", "RTX PRO 5000 Blackwell"),
        ("NVIDIA RTX PRO 5000 72GB Blackwell", "RTX PRO 5000 Blackwell 72GB"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Blackwell Max-Q"),
        ("NVIDIA GB10", "DGX Spark"),
        ("AMD Instinct MI300X", "MI300X"),
        ("4090 48GB", "RTX 4090 48GB"),
        ("RTX 4090 48G", "RTX 4090 48GB"),
        ("4090 24GB", "RTX 4090"),
        ("H200 141GB", "H200"),
        ("H200 SXM", "H200"),
        ("NVIDIA H200 NVL", "H200 NVL"),
        ("RTX PRO 6000", "RTX PRO 6000 Blackwell"),
        ("PRO 6000 server", "RTX PRO 6000 Blackwell Server Edition"),
        ("Quadro RTX 6000", "Quadro RTX 6000"),
        ("Quadro RTX A6000", "RTX A6000"),
        ("NVIDIA A10G", "A10G"),
    ],
)
def test_names_match_as_people_type_them(typed, name):
    assert gm.GPU.named(typed).name == name


@pytest.mark.parametrize(("typed", "variant"), [("H200", "SXM module"), ("PRO 6000", "Workstation Edition")])
def test_an_answer_says_which_variant_a_short_name_means(typed, variant):
    answers = gm.estimate("gpt2", gpu=typed), gm.plan("gpt2", gpu=typed), gm.compare("gpt2", typed, tokens="1B")
    assert all(variant in " ".join(repr(answer).split()) for answer in answers)
    assert "means" not in repr(gm.estimate("gpt2", gpu="H200 NVL"))


def test_an_ambiguous_name_lists_the_choices():
    with pytest.raises(gm.InputError, match=r"ambiguous.*A100 PCIe 40GB.*A100 SXM 80GB"):
        gm.GPU.named("A100")


@pytest.mark.parametrize("typed", ["4091", "RTX 4090 Ti", "RTX 6000", "Quadro RTX 5000", "A100 SXM 64GB", "", "RTX"])
def test_an_unlisted_card_is_never_replaced_by_a_near_one(typed):
    with pytest.raises(gm.InputError, match=r"^gpu: .* is not known"):
        gm.GPU.named(typed)


@pytest.mark.parametrize(("typed", "near"), [("Quadro RTX 5000", []), ("NVIDIA L30", []), ("NVIDIA A40G", ["A40"])])
def test_only_a_relative_is_suggested(typed, near):
    with pytest.raises(gm.InputError) as refusal:
        gm.GPU.named(typed)
    offered = str(refusal.value).partition("not known")[2]
    assert [gpu.name for gpu in listed_gpus() if gpu.name in offered] == near


def test_one_figure_can_be_changed_without_touching_the_table():
    job = {"model": "tinyllama-1.1b", "micro_batch": 4}
    assert gm.estimate(**job, gpu=gm.GPU.named("4090", memory_gib=96)).fits
    assert gm.estimate(**job, gpu="4090", memory_gib=96).fits
    assert not gm.estimate(**job, gpu="4090").fits


def test_a_48_gb_4090_is_a_4090_with_other_memory_and_no_listed_price():
    job = {"model": "llama-3-8b", "strategy": "fsdp"}
    modded, changed = gm.estimate(**job, gpu="8x4090 48GB"), gm.estimate(**job, gpu="8x4090", memory_gib=48)
    assert (modded.step_time_s, modded.fits) == (changed.step_time_s, changed.fits)
    assert listed_price("4090")
    assert listed_price("4090 48GB") is listed_price(gm.GPU.named("4090", memory_gib=48)) is None


def test_a_card_of_ones_own_is_timed_and_marked():
    step = gm.estimate("gpt2", gpu=gm.GPU("Mine", **OWN))
    assert any("Mine is your own definition" in note for note in step.notes)
    assert step.mfu * 100e12 * step.step_time_s == pytest.approx(step_of("gpt2", gpu="4090").model_flops)


def test_a_card_of_ones_own_needs_its_basic_figures():
    with pytest.raises(gm.InputError, match=r"^memory_gb_s: missing"):
        gm.GPU("Mine", fp32_tflops=50, memory_gib=20)


def test_a_table_of_ones_own_cards(tmp_path):
    path = tmp_path / "gpus.csv"
    path.write_text("Name;FP32 TFLOPS;bf16_tflops;memory_gib;Memory GB/s\nMine;50,0;100;20;800\n")
    assert gm.read_gpus(path) == [gm.GPU("Mine", **OWN)]
    path.write_text("name,fp32_tflops,memory_gib,memory_gb_s\nMine,50,20,800\nOther,50,-1,800\n")
    with pytest.raises(gm.InputError, match="row 3: memory_gib"):
        gm.read_gpus(path)


@pytest.mark.parametrize(("gpu", "precision"), [("3090", "fp8"), ("1070", "bf16-mixed"), ("T4", "tf32")])
def test_a_format_that_the_card_lacks_is_refused(gpu, precision):
    with pytest.raises(gm.InputError, match=rf"^precision: .* has no {precision.removesuffix('-mixed')}"):
        gm.estimate("gpt2", gpu=gpu, precision=precision)


def test_fp16_on_a_gtx_1070_is_the_default_and_runs_at_the_fp32_rate():
    assert (
        gm.estimate("gpt2", gpu="1070").to_dict() == gm.estimate("gpt2", gpu="1070", precision="fp16-mixed").to_dict()
    )
    assert step_of("gpt2", gpu="1070").inputs.device.linear.flops_per_s == 6.5e12


@pytest.mark.parametrize(
    ("precision", "tflops"),  # from NVIDIA's Ada whitepaper: dense, with FP32 accumulation
    [("fp32", 82.6), ("tf32", 82.6), ("fp16-mixed", 165.2), ("bf16-mixed", 165.2), ("bf16", 165.2), ("fp8", 330.3)],
)
def test_each_precision_has_its_rate(precision, tflops):
    rated = step_of("gpt2", gpu="4090", precision=precision).inputs.device
    assert rated.linear.flops_per_s == pytest.approx(tflops * 1e12)
    assert rated.matmul.flops_per_s == pytest.approx(
        min(tflops, 165.2) * 1e12
    )  # attention and the head stay in 16 bits


def test_each_half_of_an_mi250x_is_one_device():
    half = device_of(gm.GPU.named("MI250X"), "bf16")
    assert (half.capacity_bytes, half.linear.flops_per_s) == (64 * 2**30, 191.5e12)


def test_a_power_limit_slows_a_card_only_below_its_rated_power():
    free, above, capped = (gm.estimate("llama-2-7b", gpu="4090", power_limit_w=w).step_time_s for w in (None, 600, 250))
    assert free == above < capped < free * 450 / 250
