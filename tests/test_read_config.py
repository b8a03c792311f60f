"""config.json files. tests/oracle checks every architecture against transformers; these need no PyTorch."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumodel as gm
from gpumodel.analysis.catalogue import model_figures
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.model import presets
from gpumodel.readers.architectures import architectures
from gpumodel.readers.models import model_of, read_config, read_hub_config, read_model

LLAMA_3 = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def read(kind, **keys):
    return model_of({"model_type": kind, **keys}, "mine", "config.json")


def params(model):
    return model_figures(model, 1)["params"]


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    monkeypatch.setattr("gpumodel.readers.models.find_spec", lambda _: None)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text(json.dumps(LLAMA_3))
    return tmp_path / "mine"


def test_a_file_or_its_folder_gives_the_same_model(folder):
    assert read_config(folder) == read_config(folder / "config.json") == read_model(str(folder))
    assert read_config(folder).name == "mine"
    assert gm.estimate(folder, gpu="H100 SXM").to_dict() == gm.estimate("llama-3-8b", gpu="H100 SXM").to_dict()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps(LLAMA_3, indent=2), encoding=encoding, newline="\r\n")
    assert params(read_config(tmp_path / "a.json")) == 8_030_261_248


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),  # counted by transformers
    [
        ("llama", {}, 6_738_415_616),
        ("gpt2", {}, 124_439_808),
        ("phi", {}, 1_418_270_720),
        ("phi3", {}, 3_821_079_552),
        ("mixtral", {}, 46_702_792_704),
        ("falcon", {}, 6_921_720_704),
        ("bert", {}, 109_514_298),
        ("bert", {"architectures": ["BertModel"]}, 108_891_648 + 769 * 768),
        ("roberta", {"max_position_embeddings": 514, "type_vocab_size": 1}, 124_697_433),
        ("t5", {}, 60_506_624),
        ("vit", {"num_labels": 1000}, 86_567_656),
        ("resnet", {"id2label": dict.fromkeys(map(str, range(1000)), "a class")}, 25_557_032),
        ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, 20_914_757_184),
        ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}, 30_532_122_624),
        (
            "gemma3",
            {"text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}},
            3_880_263_168,
        ),
        (
            "opt",
            {"hidden_size": 1024, "ffn_dim": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
            | {"word_embed_proj_dim": 512, "do_layer_norm_before": False},
            331_196_416,
        ),
        (
            "RefinedWebModel",
            {"n_layer": 32, "n_head": 71, "hidden_size": 4544, "vocab_size": 65024}
            | {"multi_query": True, "parallel_attn": True, "bias": False},
            6_921_720_704,
        ),
    ],
)
def test_parameters(kind, keys, expected):
    model = read(kind, **keys)
    assert model.params is None
    assert params(model) == expected


@pytest.mark.parametrize(("kind", "preset"), [("gpt2", "gpt2"), ("phi", "phi-1.5"), ("t5", "t5-small")])
def test_a_config_and_its_preset_agree(kind, preset):
    assert shape_of(read(kind)) == shape_of(presets()[preset])
    assert read(kind).max_seq_len == presets()[preset].max_seq_len


def test_dropout_and_the_activation_follow_the_file():
    plain = read("gpt2", attn_pdrop=0, resid_pdrop=0.0, activation_function="gelu_pytorch_tanh")
    assert (plain.dropout, plain.unfused_gelu) == (False, False)
    assert (read("gpt2").dropout, read("gpt2").unfused_gelu) == (True, True)


def test_null_heads_mean_one_for_each_query_and_omitted_ones_the_default():
    assert (read("mistral", num_key_value_heads=None).kv_heads, read("mistral").kv_heads) == (32, 8)


def test_a_classifier_has_no_vocabulary_head():
    model = read("llama", architectures=["LlamaForSequenceClassification"], num_labels=3)
    assert not model.lm_head
    assert params(model) == 6_738_415_616 - 4096 * 32000 + 4096 * 3


def topics(model):
    return {note.topic for note in gm.estimate(model, gpu="4090").typed_notes}


def test_sizes_under_another_architectures_names_are_reported_as_assumed():
    assert read("llama", n_layer=12, n_embd=768).unstated == "layers hidden"
    assert "partial_shape" in topics(read("llama", hidden_size=1024))
    assert "partial_shape" not in topics(read("gpt2", n_layer=12, n_embd=768))


def test_flan_t5_as_transformers_5_saves_it_keeps_its_own_head():
    flan = {"num_layers": 12, "d_model": 768, "num_heads": 12, "feed_forward_proj": "gated-gelu"}
    assert params(read("t5", **flan, tie_word_embeddings=True, scale_decoder_outputs=False)) == 247_577_856


def test_infinity_in_a_key_that_is_not_used(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(LLAMA_3 | {"time_step_limit": [0, float("inf")]}))
    assert params(read_config(tmp_path / "a.json")) == 8_030_261_248


QWEN3_8B = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
QWEN2_7B = {"num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}


@pytest.mark.parametrize(
    ("kind", "keys", "preset"),
    [
        ("qwen3_vl", {"text_config": QWEN3_8B}, "qwen3-8b"),
        ("qwen2_5_vl", QWEN2_7B | {"num_key_value_heads": 4}, "qwen2.5-7b"),
        ("llava", {"text_config": LLAMA_3}, "llama-3-8b"),
    ],
)
def test_a_multimodal_config_gives_its_text_part_and_says_so(kind, keys, preset):
    assert shape_of(read(kind, **keys)) == shape_of(presets()[preset])
    assert "text_part" in topics(read(kind, **keys)) - topics(preset)


def test_roberta_loses_two_positions_to_padding():
    assert read("roberta", max_position_embeddings=514).max_seq_len == 512


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        (None, {}, "model_type: missing"),
        ("mamba", {"hidden_size": 768}, "model_type: 'mamba'"),
        (["llama"], {}, "model_type"),
        ("jamba", {}, r"'jamba'.*gpumodel\[trace\]"),
        ("llama4", {"text_config": {"model_type": "llama4_text"}}, r"'llama4'.*gpumodel\[trace\]"),
        ("qwen3_5_text", {"linear_key_head_dim": 64}, r"linear_key_head_dim: 64.*gpumodel\[trace\]"),
        ("gemma4_text", {"per_layer_config": {"5": 512}}, "per_layer_config"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts: missing"),
        ("glm4_moe_lite", {"mlp_layer_types": "dense"}, "mlp_layer_types"),
        (None, {"_class_name": "UNet2DConditionModel"}, "diffusers.*gpumodel.trace"),
        ("llama", {"hidden_size": float("inf")}, "hidden_size: Infinity"),
        ("gemma2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"mlp_only_layers: \[0\]"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step: 2"),
        ("resnet", {"depths": [3, 4, 23, 3]}, "depths"),
        ("resnet", {"layer_type": "basic"}, "layer_type"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention: true"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "architectures.*T5EncoderModel"),
        ("llama", {"architectures": ["LlamaForRewardModel"]}, "architectures"),
        ("llama", {"architectures": "LlamaForCausalLM"}, "architectures"),
        ("llama", {"hidden_size": "4096"}, 'hidden_size: "4096"'),
        ("llama", {"hidden_size": True}, "hidden_size: true"),
        ("llama", {"hidden_size": None}, "hidden_size: null"),
        ("llama", {"intermediate_size": None}, "intermediate_size: null"),
        ("llama", {"num_hidden_layers": 2.5}, "num_hidden_layers: 2.5"),
        ("llama", {"vocab_size": -1}, "vocab_size: -1"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("llama", {"num_attention_heads": 7}, "num_attention_heads: 7"),
        ("llama", {"num_key_value_heads": 5}, "kv_heads: 5"),
        ("gpt2", {"n_layer": 0}, "n_layer: 0"),
        ("gpt2", {"attn_pdrop": 2}, "attn_pdrop: 2"),
        ("gpt2", {"n_embd": 768, "hidden_size": 384}, "n_embd and hidden_size"),
        ("RefinedWebModel", {"hidden_size": 64}, "n_head: missing"),
        ("gemma3", {"text_config": 3}, "text_config: 3"),
    ],
)
def test_refusals_name_the_file_and_the_key(kind, keys, words):
    with pytest.raises(gm.InputError, match=f"^config.json: .*{words}"):
        read(kind, **keys)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("NousResearch/Meta-Llama-3-8B", "llama-3-8b"),
        ("Qwen/Qwen3-30B-A3B-Base", "qwen3-30b-a3b"),
        ("unsloth/gemma-3-12b-it-unsloth-bnb-4bit", "gemma-3-12b"),
        ("someone/llama-3-70b-fp16", "llama-3-70b"),
        ("/no/such/folder/Qwen3-14B/", "qwen3-14b"),
        ("D:\\models\\Llama-2-7b-chat-hf", "llama-2-7b"),
        ("mistralai/Mistral-7B-Instruct-v0.1", "mistral-7b-v0.1"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral-8x7b"),
        ("microsoft/phi-1_5", "phi-1.5"),
        ("google/flan-t5-base", "flan-t5-base"),
    ],
)
def test_a_name_that_means_a_preset_needs_no_hub(name, preset):
    quantised = {"stored_bits": 4, "name": name} if name.endswith("4bit") else {}
    assert read_model(name, hub=False) == dataclasses.replace(presets()[preset], **quantised)


def test_a_dated_release_has_its_presets_shape_but_not_its_longest_sample():
    name = "Qwen/Qwen3-4B-Instruct-2507"  # it takes 262,144 tokens, and Qwen3-4B 40,960
    assert read_model(name, hub=False) == dataclasses.replace(presets()["qwen3-4b"], name=name, max_seq_len=None)
    warned = ["beyond the limit" in str(gm.estimate(one, gpu="4090", seq_len=65536)) for one in (name, "qwen3-4b")]
    assert warned == [False, True]


@pytest.mark.parametrize(
    "name",
    [
        *(
            "mistralai/Mistral-7B-v0.2",
            "Qwen/Qwen3-VL-32B-Instruct",
            "Qwen/Qwen3-30B",
            "google/flan-t5",
            "x/gpt2-small-v2",
        ),
        *("x/Llama-3.1-8B-pruned", "x/EAGLE-Llama-3-8B", "x/Llama-3-8B-v2", "google/gemma-3n-4b", "x/Qwen3-8B-A1B"),
    ],
)
def test_a_name_that_may_mean_another_shape_is_not_guessed(name):
    with pytest.raises(gm.InputError):
        read_model(name, hub=False)


@pytest.mark.parametrize(
    ("name", "expected"),  # counted by transformers; for Gemma 3, the text part
    [
        ("gpt2-medium", 354_823_168),
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.2-3b", 3_212_749_824),
        ("llama-3.3-70b", 70_553_706_496),
        ("mistral-7b-v0.1", 7_241_732_096),
        ("qwen2.5-0.5b", 494_032_768),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-1.7b", 1_720_574_976),
        ("qwen3-4b", 4_022_468_096),
        ("qwen3-14b", 14_768_307_200),
        ("qwen3-32b", 32_762_123_264),
        ("gemma-3-1b", 999_885_952),
        ("gemma-3-4b", 3_880_263_168),
        ("gemma-3-12b", 11_766_034_176),
        ("gemma-3-27b", 27_009_346_304),
        ("gpt-oss-20b", 20_914_757_184),
    ],
)
def test_presets_have_their_models_parameters(name, expected):
    assert params(presets()[name]) == expected


def test_a_missing_or_broken_file_is_refused(tmp_path):
    with pytest.raises(gm.InputError, match=r"config\.json: no such file"):
        read_config(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama",')
    with pytest.raises(gm.InputError, match="not valid JSON at line 1"):
        read_config(tmp_path)


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for huggingface_hub, so that nothing is downloaded."""
    module = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "huggingface_hub", module)
    yield module
    read_hub_config.cache_clear()


def test_the_hub_is_asked_once_and_only_for_the_config(hub, folder):
    asked = []
    hub.hf_hub_download = lambda *what: asked.append(what) or folder / "config.json"
    assert params(read_model("owner/model")) == 8_030_261_248
    assert read_model("owner/model").name == "owner/model"
    assert asked == [("owner/model", "config.json")]


def test_the_hub_offline(hub):
    def offline(*_):
        raise ConnectionError("several\nlines")

    hub.hf_hub_download = offline
    with pytest.raises(gm.InputError, match=r"^model: 'owner/model' .*ConnectionError.*network.*$"):
        read_model("owner/model")


def test_the_hub_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(gm.InputError, match="pip install huggingface_hub"):
        read_model("owner/model")


VALUES = st.one_of(
    st.sampled_from([1, 2, 8, 64, 1024, 10**9, None, True, False, [], {}, ["XModel"], ["XForTokenClassification"]]),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=8),
    st.lists(st.integers() | st.text(max_size=3), max_size=2),
)


@st.composite
def configs(draw):
    kind = draw(st.sampled_from(list(architectures())))
    names = [*architectures()[kind]["defaults"], *architectures()[kind]["names"].values(), "layer_types"]
    names += ["architectures", "id2label", "num_labels", "model_type", "text_config"]
    return {"model_type": kind, **draw(st.dictionaries(st.sampled_from(names), VALUES, max_size=3))}


@given(configs())
@settings(max_examples=600, derandomize=True, deadline=None)
def test_any_config_gives_a_model_or_a_one_line_refusal(config):
    try:
        model = model_of(config, "mine", "config.json")
    except gm.InputError as refusal:
        assert len(str(refusal).splitlines()) == 1
    else:
        assert params(model) > 0
        assert 0 < gm.estimate(model, gpu="4090").step_time_s < float("inf")


@pytest.mark.parametrize(
    ("stored", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4),
        ({"quant_method": "gptq", "bits": 8}, 8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 4),
        ({"quant_method": "fp8"}, 0),
        ({"config_groups": {"group_0": {"input_activations": {"num_bits": 8}, "weights": {"num_bits": 4}}}}, 4),
        (None, 0),
    ],
)
def test_a_quantised_checkpoint_says_its_bits(stored, bits):
    assert model_of({"model_type": "llama", "quantization_config": stored}, "m", "m").stored_bits == bits


@pytest.mark.parametrize(
    ("ending", "bits"), [("", 0), ("-AWQ", 4), ("-GPTQ-Int8", 8), ("-unsloth-bnb-4bit", 4), ("-FP8", 0), ("-bf16", 0)]
)
def test_so_does_its_name(ending, bits):
    assert read_model(f"someone/Llama-3.1-8B-Instruct{ending}").stored_bits == bits


def test_a_nan_is_refused_as_a_number():
    with pytest.raises(gm.InputError, match=r"attention_dropout: NaN is not supported.*Use a number from 0 to 1"):
        model_of({"model_type": "llama", "attention_dropout": float("nan")}, "m", "m")


@pytest.mark.parametrize(
    ("stored", "name"),
    [({"quant_method": "mxfp4"}, "mxfp4"), ({"quant_algo": "NVFP4"}, "nvfp4"), ({"quant_method": "fp8"}, "fp8")],
)
def test_a_checkpoint_in_floats_says_its_format(stored, name):
    model = model_of({"model_type": "gpt_oss", "quantization_config": stored}, "m", "m")
    assert (model.stored_format, model.stored_bits) == (name, 4 * (name == "nvfp4"))
