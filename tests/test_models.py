"""Parameters and FLOPs against derivations, and what one GPU does with them."""

import math

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.analysis.catalogue import model_figures
from gpumodel.analysis.scenario import Scenario
from gpumodel.inputs.as_numbers.model import shape_of, with_assumed_shape
from gpumodel.inputs.model import presets
from gpumodel.readers.models import read_model
from tests.scenarios import MLP, step_of

SMALL = {"layers": 2, "hidden": 64, "heads": 4, "ffn": 100, "vocab": 1000}
ATTENTION, EMBEDDING = 4 * 64 * 64, 1000 * 64
BIASES = 4 * 64 + 100 + 64
LARGE = {"model": "llama-2-7b", "gpu": "A100 SXM 80GB", "micro_batch": 8}


def figures(model, seq_len=1):
    return model_figures(read_model(model), seq_len)


def flops_run(step):
    return step.kernels.flops * step.inputs.recipe.grad_accum


@pytest.mark.parametrize(
    ("name", "params", "flops"),  # counted by PyTorch, at 512 tokens
    [
        ("gpt2", 124_439_808, 136_160_477_184),
        ("tinyllama-1.1b", 1_100_048_384, 1_106_490_949_632),
        ("phi-1.5", 1_418_270_720, 1_395_864_371_200),
        ("llama-2-7b", 6_738_415_616, 6_903_086_186_496),
        ("llama-3-8b", 8_030_261_248, 7_822_209_187_840),
        ("llama-3.1-70b", 70_553_706_496, 71_856_950_345_728),
        ("qwen2.5-7b", 7_615_616_512, 7_345_199_382_528),
        ("mixtral-8x7b", 46_702_792_704, 13_191_992_049_664),
        ("bert-large-uncased", 335_174_458, 368_085_827_584),
        ("t5-small", 60_506_624, 71_605_157_888),
    ],
)
def test_presets(name, params, flops):
    assert (figures(name)["params"], figures(name, 512)["forward_flops"]) == (params, flops)


def test_image_models():
    assert figures("resnet-50")["params"] == 25_557_032
    assert figures("resnet-50", 224)["forward_flops"] == 8_178_368_512
    assert figures("resnet-50", 448)["forward_flops"] == pytest.approx(4 * 8_178_368_512, rel=1e-3)
    assert figures("vit-base-patch16-224")["params"] == 86_567_656
    assert figures("vit-base-patch16-224", 197)["forward_flops"] == pytest.approx(35_127_656_448, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "layer", "ends"),
    [
        ({"family": "llama"}, ATTENTION + 3 * 6400 + 2 * 64, 2 * EMBEDDING + 64),
        ({"bias": "none", "tied_embeddings": True}, ATTENTION + 3 * 6400 + 2 * 64, EMBEDDING + 64),
        ({"bias": "qkv", "lm_head": False}, ATTENTION + 3 * 6400 + 2 * 64 + 3 * 64, EMBEDDING + 64),
        ({"bias": "all", "gated_mlp": False}, ATTENTION + 2 * 6400 + 2 * 64 + BIASES, 2 * EMBEDDING + 64),
        ({"kv_heads": 1, "head_dim": 32}, 2 * 64 * (128 + 32) + 3 * 6400 + 2 * 64, 2 * EMBEDDING + 64),
        ({"experts": 8}, ATTENTION + 8 * 3 * 6400 + 8 * 64 + 2 * 64, 2 * EMBEDDING + 64),
        ({"family": "gpt2", "positions": 10}, ATTENTION + 2 * 6400 + 4 * 64 + BIASES, EMBEDDING + 640 + 2 * 64),
        ({"family": "bert", "lm_head": False}, ATTENTION + 2 * 6400 + 4 * 64 + BIASES, EMBEDDING + 2 * 64),
    ],
)
def test_parameters_by_shape(settings, layer, ends):
    assert figures(gm.Model(**SMALL, **settings))["params"] == 2 * layer + ends


def test_only_the_chosen_experts_compute():
    found = figures(gm.Model(**SMALL, experts=8, active_experts=3), 10)
    assert found["params"] - found["active_params"] == 2 * 5 * 3 * 6400
    assert found["forward_flops"] == 2 * 10 * (2 * (ATTENTION + 3 * 3 * 6400 + 8 * 64 + 2 * 10 * 64) + EMBEDDING)


def test_a_plain_mlp():
    weights = 784 * 512 + 2 * 512 * 512 + 512 * 10
    assert (figures(MLP)["params"], figures(MLP)["forward_flops"]) == (weights + 3 * 512 + 10, 2 * weights)


def test_a_tiny_count_stands_where_it_can_be_true():
    xor = gm.Model(family="mlp", inputs=2, layers=1, hidden=2, params=9)  # 2 x 2 + 2, then 2 + 1
    own = gm.Model(params=7, operators=[gm.Operator(flops=1e6)])
    assert (figures(xor)["params"], figures(own)["params"]) == (9, 7)


def test_stated_params_decide_the_bytes_and_the_shape_the_flops():
    stated, counted = gm.Model(**SMALL, params=10**6), gm.Model(**SMALL)
    assert figures(stated, 8)["forward_flops"] == figures(counted, 8)["forward_flops"]
    assert gm.estimate(stated, gpu="4090", gpus_per_node=2).comm_bytes_per_gpu == 4 * 10**6


@pytest.mark.parametrize(
    ("size", "params"), [("8B", 8e9), ("124 M", 124e6), ("1.5b", 1.5e9), ("7e10", 7e10), (1e12, 1e12)]
)
def test_a_size_alone_gets_a_shape_and_says_so(size, params):
    assert figures(size)["params"] == params
    assert 0.7 * 2 * params < figures(size)["forward_flops"] <= 2 * params  # all but the embedding multiplies
    assert any(note.startswith("Assumed shape") for note in gm.estimate(size, gpu="4090").notes)


@pytest.mark.parametrize("name", ["llama-3.2-1b", "mistral-7b-v0.3", "llama-3-8b", "llama-3.1-70b", "mixtral-8x7b"])
def test_an_assumed_shape_is_like_the_real_model_of_that_size(name):
    real = presets()[name]
    assumed = with_assumed_shape(gm.Model(params=figures(real)["params"], experts=real.experts))
    assert (assumed.hidden, assumed.heads, assumed.kv_heads) == (real.hidden, real.heads, real.kv_heads)
    assert figures(assumed)["kv_bytes_per_token"] == pytest.approx(figures(real)["kv_bytes_per_token"], rel=0.3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_an_assumed_shape_holds_the_count_and_splits_eight_ways(family):
    sizes = np.geomspace(2e8, 2e12, 300).round()
    assumed = with_assumed_shape(gm.Model(family=family, params=sizes))
    assert shape_of(assumed).params == pytest.approx(sizes, rel=0.01)
    assert not np.any([assumed.heads % 8, assumed.kv_heads % 8, assumed.ffn % 8])


@pytest.mark.parametrize("stated", [{"heads": 28}, {"kv_heads": 5}, {"head_dim": 96}, {"ffn": 11008}], ids=str)
def test_an_assumed_shape_keeps_what_is_stated(stated):
    assert vars(with_assumed_shape(gm.Model(params=7e9, **stated))).items() >= stated.items()


def test_presets_match_in_any_case_and_can_be_changed():
    assert read_model("Llama 3 8B") is presets()["llama-3-8b"]
    assert step_of("llama-2-7b", gpu="4090", vocab=32001).inputs.shape.params == 6_738_415_616 + 2 * 4096


@pytest.mark.parametrize(("name", "seq_len"), [("llama-3-8b", 2048), ("gpt2", 1024), ("bert-base-uncased", 512)])
def test_seq_len_defaults_to_2048_or_the_limit(name, seq_len):
    step = gm.estimate(name, gpu="4090")
    assert step.tokens_per_s_per_gpu / step.samples_per_s_per_gpu == pytest.approx(seq_len)


def test_a_sequence_beyond_the_limit_is_a_warning():
    assert any(
        "beyond the limit of 1,024 tokens" in note for note in gm.estimate("gpt2", gpu="4090", seq_len=4096).notes
    )


def test_mfu_is_three_forward_passes_over_the_rated_rate():
    step = gm.estimate("llama-2-7b", gpu="4090", seq_len=512, checkpointing="full")
    assert step.mfu == pytest.approx(3 * 6_903_086_186_496 / 165.2e12 / step.step_time_s)


def test_checkpointing_repeats_the_layers_or_their_attention():
    job = {"model": gm.Model(**SMALL), "gpu": "4090", "seq_len": 10, "attention": "eager"}
    none, selective, full = (flops_run(step_of(**job, checkpointing=kind)) for kind in ("none", "selective", "full"))
    squares, matmuls = 2 * 4 * 10 * 10 * 64, 2 * 2 * 10 * (ATTENTION + 3 * 6400)
    assert none == 3 * (squares + matmuls + 2 * 10 * EMBEDDING)
    down = 2 * 2 * 10 * 6400  # nothing saves its output, so PyTorch's recomputation stops before it
    assert (selective - none, full - none) == (squares, squares + matmuls - down)
    assert flops_run(step_of(**job, checkpointing="full", framework="megatron")) - none == squares + matmuls


def test_flash_attention_skips_the_masked_half_and_recomputes_scores():
    job = {"model": gm.Model(**SMALL), "gpu": "4090", "seq_len": 10}
    squares = 2 * 4 * 10 * 10 * 64
    assert flops_run(step_of(**job, attention="eager")) - flops_run(step_of(**job)) == (3 - 3.5 / 2) * squares


def test_frozen_weights_need_no_weight_gradients():
    assert flops_run(step_of(**LARGE, finetune="lora")) / flops_run(step_of(**LARGE)) == pytest.approx(2 / 3, abs=0.03)
    qlora, lora = (gm.estimate(**LARGE | {"precision": "bf16"}, finetune=how) for how in ("qlora", "lora"))
    assert qlora.step_time_s > lora.step_time_s  # in bf16, where no adapter casts its input


@pytest.mark.parametrize("kernels", ["fused", "compiled"])
def test_fusion_saves_memory_traffic(kernels):
    assert gm.estimate(**LARGE, kernels=kernels).memory_s < gm.estimate(**LARGE, kernels="eager").memory_s


def test_only_muon_does_arithmetic_and_no_optimizer_takes_no_time():
    assert step_of(**LARGE, optimizer="none").kernels.optimizer_s == 0
    assert gm.estimate(**LARGE, optimizer="muon").compute_s > gm.estimate(**LARGE).compute_s


def test_large_jobs_are_compute_bound_and_tiny_ones_wait_for_launches():
    assert gm.estimate(**LARGE).bottleneck == "compute"
    one, two = (gm.estimate(MLP, gpu="4090", micro_batch=size) for size in (1, 2))
    assert one.bottleneck == "overhead"
    assert two.step_time_s == pytest.approx(one.step_time_s)


def test_the_loader_is_a_floor():
    starved = gm.estimate("resnet-50", gpu="4090", micro_batch=64, grad_accum=2, loader_samples_per_s=8)
    assert (starved.step_time_s, starved.bottleneck) == (16, "overhead")
    assert "data loader" in starved.verdict


def test_an_fft_is_bound_by_memory_and_a_large_matmul_by_arithmetic():
    points = 2**26
    fft = gm.Operator("FFT", flops=5 * points * math.log2(points), bytes=16 * points, backward=0)
    step = gm.estimate(gm.Model(operators=[fft]), gpu="4090")
    assert step.bottleneck == "memory"
    assert 1 < step.step_time_s / (16 * points / 1008e9) < 2
    matmul = gm.Operator("matmul", flops=2 * 16384**3, bytes=6 * 16384**2, tensor_cores=True)
    step = gm.estimate(gm.Model(operators=[matmul]), gpu="4090")
    assert step.bottleneck == "compute"
    assert 1 / 1.13 < step.step_time_s / (6 * 16384**3 / 165.2e12) < 2


def test_a_widened_preset_keeps_its_proportions():
    large = {"layers": 36, "hidden": 1280, "heads": 20}
    base = Scenario.of("gpt2", gpu="4090")
    for scenario in (Scenario.of("gpt2", gpu="4090", **large), base.replace(**large)):
        assert shape_of(scenario.model).params == 774_030_080  # GPT-2 Large, as transformers counts it
    assert base.replace(**large, ffn=3072).model.ffn == 3072
    assert Scenario.of("llama-3-8b", gpu="4090", hidden=2048).model.ffn == 3.5 * 2048
    half_sliding = gm.Model(layers=8, hidden=512, sliding_window=64, sliding_layers=4)
    assert Scenario.of(half_sliding, gpu="4090", layers=4).model.sliding_layers == 2
