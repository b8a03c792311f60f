"""Inference, against derivations and published rows."""

import json

import numpy as np
import pandas as pd
import pytest

import gpumodel as gm
from gpumodel.calibration.published import inference_runs
from gpumodel.cli import main
from gpumodel.inference.settings import format_named
from gpumodel.inputs.constants import fitted
from gpumodel.paths import DATA

GIB = 2**30


def llama(**settings):
    return gm.infer("llama-3-8b", **{"gpu": "4090", **settings})


def topics(served):
    return {note.topic for note in served.typed_notes}


def test_sliding_layers_keep_only_their_window():
    # 8 full layers of 65,536 tokens and 40 of 1,023, each with 2 x 8 heads x 256 x 2 bytes a token
    served = gm.infer("gemma-3-12b", gpu="4090", weight_format="Q4_K_M", prompt_tokens=65536, new_tokens=0)
    assert served.kv_cache_gib * GIB == pytest.approx((8 * 65536 + 40 * 1023) * 8192)
    assert served.fits


@pytest.mark.parametrize(("label", "bits"), [("Q1_0", 1.125), ("Q2_0", 2.25)])
def test_the_narrowest_gguf_types(label, bits):
    assert format_named(label).bits == bits


def test_a_mixture_of_experts_decodes_as_its_active_weights_do():
    slow, fast = (gm.infer("qwen3-30b-a3b", gpu=gpu, weight_format="Q4_K_M") for gpu in ("3090", "5090"))
    assert slow.decode_tokens_per_s_low < 141 * 1.1 and slow.decode_tokens_per_s_high > 141  # a reported rate
    assert fast.decode_tokens_per_s > 1.2 * slow.decode_tokens_per_s


def test_naming_llama_cpp_changes_nothing_for_a_gguf_file():
    job = {"weight_format": "Q4_K_M", "prompt_tokens": 32000}
    assert llama(**job).to_dict() == llama(**job, engine="llama.cpp").to_dict()
    assert "old_build" in topics(llama(**job, engine="llama.cpp-2024"))


def test_each_remedy_fits_and_is_the_mildest_of_its_kind():
    job = {"model": "qwen3-32b", "gpu": "4090", "weight_format": "Q5_K_M", "prompt_tokens": 32000}
    served = gm.infer(**job)
    remedies = {name: value for remedy in served.remedies() for name, value in remedy.items()}
    assert not served.fits and remedies.keys() == {"weight_format", "gpus_per_node", "prompt_tokens"}
    assert all(repr(gm.infer(**job | {name: value})).startswith("Fits") for name, value in remedies.items())
    assert remedies["gpus_per_node"] == 2
    assert not repr(gm.infer(**job | {"prompt_tokens": round(1.11 * remedies["prompt_tokens"])})).startswith("Fits")
    assert repr(served).index("fit") < repr(served).index("tokens/s")


def test_kv_cache_counts_kv_heads():
    # 2 x 32 layers x 8 heads x 128 x 2 bytes x 4,096 tokens; then 80 layers and 8 requests
    assert llama(prompt_tokens=4000, new_tokens=96).kv_cache_gib == 0.5
    assert llama(prompt_tokens=4000, new_tokens=96, kv_bits=8).kv_cache_gib == 0.25
    assert gm.infer("llama-2-70b", gpu="H200", batch=8, prompt_tokens=4096, new_tokens=0).kv_cache_gib == 10


def test_weights_take_their_bits():
    assert llama().weights_gib == pytest.approx(8_030_261_248 * 2 / GIB)
    assert llama(weight_format="Q4_K_M", weight_bits=4.9).weights_gib == pytest.approx(8_030_261_248 * 4.9 / 8 / GIB)


@pytest.mark.parametrize(
    ("label", "bits"),
    [
        ("BF16", 16),
        ("fp8", 8),
        ("w8a8", 8),
        ("int8", 8),
        ("int4", 4.16),
        ("GPTQ-4-g128", 4.16),
        ("AWQ", 4.16),
        ("Q8_0", 8.5),
        ("NVFP4", 4.5),
        ("MXFP4", 4.25),
        ("gptq-4bit-32g", 4.62),
        ("int4-g64", 4.31),
    ],
)
def test_a_format_names_its_bits(label, bits):
    assert llama(weight_format=label).weights_gib == llama(weight_format=label, weight_bits=bits).weights_gib


@pytest.mark.parametrize(
    ("label", "gib"),
    [
        ("Q2_K", 2.96),
        ("Q3_K_S", 3.41),
        ("Q3_K_M", 3.74),
        ("q3_k", 3.74),
        ("Q3_K_L", 4.03),
        ("Q4_0", 4.34),
        ("Q4_1", 4.78),
        ("Q4_K_S", 4.37),
        ("GGUF Q4_K_M", 4.58),
        ("Q5_K_M.gguf", 5.33),
        ("Q6_K", 6.14),
        ("Q8_0", 7.96),
    ],
)
def test_gguf_sizes_are_those_that_llama_quantize_lists_for_llama_3_8b(label, gib):
    served = llama(weight_format=label)
    assert served.weights_gib == pytest.approx(gib, rel=0.01)
    assert "guessed_bits" not in topics(served)


@pytest.mark.parametrize("label", ["e4m3", "E5M2", "fp8_e4m3", "fp8-dynamic", "float8_e4m3fn", "W8A8-FP8"])
def test_fp8_under_other_names_has_8_bits_and_needs_fp8_arithmetic(label):
    assert llama(weight_format=label).to_dict() == llama(weight_format="fp8").to_dict()
    with pytest.raises(gm.InputError, match="has no fp8"):
        llama(gpu="3090", weight_format=label)


def test_fp8_weights_with_16_bit_activations_run_on_any_card():
    assert llama(gpu="3090", weight_format="fp8-w8a16").to_dict() == llama(gpu="3090", weight_format="int8").to_dict()


def test_a_70b_model_in_q2_k_does_not_fit_24_gib():
    served = gm.infer("llama-3.1-70b", gpu="4090", weight_format="Q2_K")
    assert served.weights_gib == pytest.approx(25145.77 / 1024, rel=0.005)  # llama-quantize --dry-run, in MiB
    assert not served.fits


def test_a_publishers_own_mix_is_larger_than_the_one_that_it_extends():
    # llama-quantize --dry-run of Q4_K_M with the embedding and the head in Q8_0
    assert llama(weight_format="Q4_K_L").weights_gib == pytest.approx(5057.14 / 1024, rel=0.005)


@pytest.mark.parametrize("label", ["Q4_K_L", "UD-Q2_K_XL", "Q7", "EXL2", "q4f16_1", "my-format"])
def test_a_guessed_size_says_so(label):
    assert "guessed_bits" in topics(llama(weight_format=label))
    assert "guessed_bits" not in topics(llama(weight_format=label, weight_bits=5))


@pytest.mark.parametrize("engine", [None, "llama.cpp", "vllm", "hf-transformers", "something new"])
def test_decode_never_beats_reading_the_weights(engine):
    assert llama(engine=engine).decode_tokens_per_s_high <= 1008e9 / (2 * (6_979_321_856 + 4096 * 128_256))


def test_decode_never_beats_reading_the_cache():
    served = llama(gpu="H200", batch=64, prompt_tokens=8000, engine="something new")  # 128 KiB a token
    assert served.decode_tokens_per_s_high <= 4800e9 / (8000 * 2**17)


def test_a_gguf_file_gets_todays_llama_cpp_without_naming_it():
    prefill = llama(weight_format="Q4_K_S", prompt_tokens=512, new_tokens=0).prefill_tokens_per_s
    assert prefill == pytest.approx(12382.64, rel=0.25)  # llama.cpp pull 24127


@pytest.mark.parametrize("engine", [None, "llama.cpp", "ollama"])
@pytest.mark.parametrize("gpus", [1, 2])
def test_flash_attention_makes_llama_cpp_no_slower(engine, gpus):
    job = {"weight_format": "Q4_K_M", "gpus_per_node": gpus, "prompt_tokens": np.array([128, 512, 8192])}
    assert (
        llama(engine=engine, **job).prefill_tokens_per_s >= llama(engine="llama.cpp-2024", **job).prefill_tokens_per_s
    ).all()


def test_prefill_never_beats_the_tensor_cores():
    rated = 165.2e12 / (2 * 6_979_321_856)
    assert llama(prompt_tokens=4096).prefill_tokens_per_s < rated
    assert llama(batch=64).prefill_tokens_per_s_high <= rated
    for engine in ("exllamav2", "something new"):  # 16-bit accumulation doubles a GeForce card's rate
        assert rated < llama(batch=64, engine=engine).prefill_tokens_per_s_high <= 2 * rated


def test_no_published_rate_is_above_the_roofline():
    runs = inference_runs()
    widest = runs.predicted(lambda _: fitted().replace(prefill_spread=100, decode_spread=100))
    for phase, measured in runs.tokens_per_s.items():
        assert not (measured > widest[f"{phase}_tokens_per_s_high"]).any()


def test_decode_turns_from_memory_to_compute_as_the_batch_grows():
    served = llama(batch=np.array([1, 8, 1024]), prompt_tokens=16, new_tokens=16)
    assert served.decode_bottleneck.tolist() == ["memory", "memory", "compute"]
    assert served.decode_tokens_per_s[1] == pytest.approx(8 * served.decode_tokens_per_s[0], rel=0.05)
    assert served.decode_tokens_per_s[1] == pytest.approx(
        llama(batch=8, prompt_tokens=16, new_tokens=16).decode_tokens_per_s
    )


def test_a_split_by_layers_gives_room_and_a_split_by_tensors_gives_speed():
    one, layers, tensors = (llama(gpu="H100 SXM", **split) for split in ({}, {"pp": 4}, {"tp": 4}))
    assert layers.decode_tokens_per_s == pytest.approx(one.decode_tokens_per_s, rel=0.03)
    assert one.decode_tokens_per_s * 1.3 < tensors.decode_tokens_per_s < one.decode_tokens_per_s * 4
    assert layers.weights_gib == tensors.weights_gib == pytest.approx(one.weights_gib / 4)


@pytest.mark.parametrize(("tp", "warned"), [(4, False), (6, True)])
def test_a_tp_that_does_not_divide_the_64_heads_is_warned_of(tp, warned):
    assert ("uneven_heads" in topics(gm.infer("llama-3.1-70b", gpu="4090", tp=tp))) == warned


def test_the_cluster_that_a_split_implies_is_named():
    assert "6 x RTX 4090" in repr(llama(tp=2, pp=3))


@pytest.mark.parametrize("unlisted", [{"engine": "my-engine"}, {"weight_format": "my-format", "weight_bits": 16}])
def test_an_unlisted_name_gets_the_general_case_and_a_wider_range(unlisted):
    general, served = llama(), llama(**unlisted)
    assert served.decode_tokens_per_s == general.decode_tokens_per_s
    assert served.decode_tokens_per_s_low < general.decode_tokens_per_s_low
    assert "unlisted" in topics(served)


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"gpu": "3090", "weight_format": "fp8"}, "weight_format"),
        ({"batch": 0}, "batch"),
        ({"weight_bits": float("nan")}, "weight_bits"),
        ({"prompt_tokens": 0, "new_tokens": 0}, "new_tokens"),
        ({"tp": 4, "gpus_per_node": 2}, "tp"),
        ({"micro_batch": 4}, "micro_batch"),
    ],
)
def test_refusals_name_the_field(settings, field):
    with pytest.raises(gm.InputError, match=field):
        llama(**settings)


def test_an_encoder_is_refused():
    with pytest.raises(gm.InputError, match="bert-base-uncased"):
        gm.infer("bert-base-uncased", gpu="4090")


def test_every_published_row_is_answered_and_its_fit_is_right():
    table = gm.infer_table(DATA / "measurements" / "inference.csv")
    assert (table["error"] == "").all()
    assert (table["fits"] == (table["measured_oom"] == "no")).all()


def test_a_bad_row_spoils_no_other():
    table = gm.infer_table(pd.DataFrame({"gpu": ["4090", "4091"]}), model="llama-3-8b")
    assert table["decode_tokens_per_s"][0] == llama().decode_tokens_per_s
    assert "4091" in table["error"][1]


def test_a_phase_without_tokens_is_null_in_json(capsys):
    assert main(["infer", "--model", "llama-3-8b", "--gpu", "4090", "--prompt-tokens", "0", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["prefill_tokens_per_s"] is None
    assert printed["decode_tokens_per_s"] == llama(prompt_tokens=0).decode_tokens_per_s


@pytest.mark.parametrize("gpu", ["4090", "3090"])
@pytest.mark.parametrize(("ending", "bits"), [("", 16), ("-AWQ", 4.16), ("-GPTQ-Int8", 8), ("-FP8", 8)])
def test_a_quantised_checkpoint_is_served_as_it_is_stored(ending, bits, gpu):
    outer, name = 2 * 128256 * 4096, f"someone/Llama-3-8B{ending}"  # the embedding and the head stay in 16 bits
    expected = ((8.03e9 - outer) * bits / 8 + 2 * outer) / 2**30
    assert gm.infer(name, gpu=gpu).weights_gib == pytest.approx(expected, rel=0.01)
    assert gm.infer(name, gpu=gpu, weight_format="fp16").weights_gib == pytest.approx(2 * 8.03e9 / 2**30, rel=0.01)


def test_gpt_oss_is_served_with_mxfp4_experts_and_trained_in_16_bits():
    experts, params = 24 * 32 * 3 * 2880 * 2880, 20_914_757_184
    served = gm.infer("openai/gpt-oss-20b", gpu="4090")
    assert served.fits
    assert served.weights_gib == pytest.approx((experts * 4.25 / 8 + (params - experts) * 2) / 2**30)
    assert gm.infer("unsloth/gpt-oss-20b-BF16", gpu="4090").weights_gib == pytest.approx(2 * params / 2**30)
    trained = gm.estimate("gpt-oss-20b", gpu="B200", precision="bf16").step.inputs.workload.state
    assert trained.weights == pytest.approx(2 * params)


@pytest.mark.parametrize(("gpu", "each_us"), [("H200", 0), ("RTX PRO 6000", 2 * 7)])
def test_transformers_groups_the_experts_and_loops_in_cpp_on_other_cards(gpu, each_us):
    job = {"gpu": gpu, "engine": "hf-transformers", "prompt_tokens": 64, "ffn": 8}  # the host is the limit
    few, many = (64 / gm.infer("qwen3-30b-a3b", experts=count, **job).prefill_tokens_per_s for count in (8, 128))
    assert many - few == pytest.approx(48 * 120 * each_us * 1e-6, abs=1e-6)


@pytest.mark.parametrize(("tp", "heads_per_gpu"), [(1, 4), (2, 2), (4, 1), (8, 1)])
def test_a_kv_head_is_never_split_between_gpus(tp, heads_per_gpu):
    found = gm.infer("qwen3-30b-a3b", gpu=f"{tp}x4090", tp=tp, prompt_tokens=32000, new_tokens=0, batch=32)
    assert found.kv_cache_gib == pytest.approx(48 * heads_per_gpu * 128 * 2 * 2 * 32000 * 32 / 2**30)


def test_a_servers_quantised_experts_are_not_copied_for_a_prompt():
    """To unpack 115B weights of 4.25 bits into 16, and read them again, takes 105 ms at an H100's rated 3,350 GB/s."""
    prefill_s = 512 / gm.infer("gpt-oss-120b", gpu="H100 SXM", engine="vllm").prefill_tokens_per_s
    assert prefill_s < 115e9 * (2 * 4.25 / 8 + 2) / 3350e9


def test_each_note_keeps_its_own_words():
    notes = gm.infer("llama-3-8b", gpu="2x4090", tp=2, weight_format="int4").notes
    assert [note[:18] for note in notes if "bits per weight" in note] == ["Assumed 4.16 bits "]


def test_a_gguf_repository_needs_its_file_named():
    with pytest.raises(gm.InputError, match="GGUF repository"):
        gm.infer("Qwen/Qwen3-30B-A3B-GGUF", gpu="5090")
    assert gm.infer("Qwen/Qwen3-30B-A3B-GGUF", gpu="5090", weight_format="Q4_K_M").fits
