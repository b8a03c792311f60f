"""Parameters, forward FLOPs and the KV cache, against transformers on the meta device."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from gpumodel.analysis.catalogue import model_figures
from gpumodel.analysis.scenario import Scenario
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.model import presets
from gpumodel.readers.architectures import architectures
from gpumodel.readers.models import model_of
from tests.oracle.references import PRESETS, config_of, tiny

SEQ_LEN = 256
MULTIMODAL = {kind: entry["text"] for kind, entry in architectures().items() if "text" in entry}
# RefinedWebModel needs remote code, and the text parts of vision models have no class of their own
NATIVE = [kind for kind in architectures() if kind not in (*MULTIMODAL, "RefinedWebModel") and "_vl" not in kind]
REQUIRED = {  # transformers has no default for these
    "deepseek_v2": {"num_experts_per_tok": 6},
    "mistral4": {"architectures": ["Mistral4ForCausalLM"]},
}
AUTO = {"bert": "MaskedLM", "t5": "Seq2SeqLM", "vit": "ImageClassification", "resnet": "ImageClassification"}


def build(keys, family):
    config = config_of(keys, attn_implementation="eager")
    if family == "moe":
        config._experts_implementation = "batched_mm"  # runs only the chosen experts, on shapes that meta can follow
    with torch.device("meta"):
        if "architectures" in keys:
            network = getattr(transformers, keys["architectures"][0])(config)
        else:
            network = getattr(transformers, f"AutoModelFor{AUTO.get(family, 'CausalLM')}").from_config(config)
        untied = keys.get("tie_word_embeddings") is False or keys["model_type"] == "mt5"
        if family == "t5" and untied:  # transformers 5 ties what checkpoints do not
            network.lm_head.weight = torch.nn.Parameter(torch.empty_like(network.lm_head.weight))
    return network.eval()


def usual(config, key, default):
    """A config's value; the first layer's, where layers differ."""
    return getattr(config.per_layer_config[0] if config.is_heterogeneous else config, key, default)


def params_of(network):
    return sum(weight.numel() for weight in network.parameters())


def run(network, family):
    """The FLOPs of one sample, and the output."""
    network.requires_grad_(False)  # or the counter looks for the gradient of a weight's view
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        if family in ("vit", "resnet"):
            side = getattr(network.config, "image_size", 224)
            output = network(torch.empty(1, network.config.num_channels, side, side))
        else:
            ids = torch.zeros(1, SEQ_LEN, dtype=torch.long)
            output = network(ids, **({"decoder_input_ids": ids} if family == "t5" else {}))
    return counter.get_total_flops(), output


def check(model, keys):
    network = build(keys, model.family)
    figures = model_figures(model, model.usual_seq_len if model.family in ("vit", "resnet") else SEQ_LEN)
    flops, output = run(network, model.family)
    assert figures["params"] == params_of(network)
    # The counter misses the triangular solves of linear attention
    assert figures["forward_flops"] == pytest.approx(flops, rel=1e-2 if model.linear_layers else 1e-3)
    if model.family in ("bert", "vit", "resnet"):
        assert figures["kv_bytes_per_token"] == 0
    elif cache := output.get("past_key_values") or output.get("cache"):
        layers = getattr(cache, "self_attention_cache", cache).layers
        layers = [layer for layer in layers if getattr(layer, "keys", None) is not None]
        kept = sum((layer.keys.numel() + layer.values.numel()) / layer.keys.shape[-2] for layer in layers)
        assert figures["kv_bytes_per_token"] == 2 * kept


def shallow(keys):
    """Layers repeat, so one of each kind shows as much as eighty, and runs much faster."""
    kind = keys["model_type"]
    layers = 4 if kind.startswith(("qwen3_5", "qwen3_next", "deepseek")) else 2
    return keys if kind == "resnet" else {"num_layers" if "t5" in kind else "num_hidden_layers": layers} | keys


def read(keys):
    return model_of(keys, "oracle", "oracle")


@pytest.mark.parametrize("name", presets())
def test_presets(name):
    """The other tests show that a config's shape has the FLOPs and the cache of its model."""
    model, keys = presets()[name], PRESETS[name]
    assert shape_of(model).params == params_of(build(keys, model.family))
    assert shape_of(model) == shape_of(read(keys))


@pytest.mark.parametrize("name", ["qwen3.5-0.8b", "gemma-4-e2b", "gemma-4-26b-a4b", "deepseek-v2-lite", "gpt2"])
def test_presets_at_full_depth(name):
    check(presets()[name], PRESETS[name])


@pytest.mark.parametrize("kind", NATIVE)
def test_omitted_keys_take_the_defaults_of_transformers(kind):
    keys = {"model_type": kind, **REQUIRED.get(kind, {})}
    model, config = read(keys), config_of(keys)
    assert model.layers == getattr(config, "num_hidden_layers", None)
    check(read(shallow(keys)), shallow(keys))


@pytest.mark.parametrize("kind", NATIVE)
def test_every_default_in_the_table_is_that_of_transformers(kind):
    entry, config = architectures()[kind], config_of(keys := {"model_type": kind, **REQUIRED.get(kind, {})})
    for key, default in entry["defaults"].items():
        switched_off = key == "sliding_window" and "use_sliding_window" in entry["defaults"]
        assert switched_off or default in (None, usual(config, entry["names"].get(key, key), default)), key
    assert read(config.to_dict()) == read(keys)


VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "head_dim": 48}),
    ("llama", {"tie_word_embeddings": True}),
    ("mistral", {"num_key_value_heads": 32, "attention_bias": True}),  # which Mistral ignores
    ("qwen2", {"num_key_value_heads": None, "num_attention_heads": 16}),
    ("qwen3", {"attention_bias": True, "hidden_size": 1024}),
    ("olmo2", {"attention_bias": True, "num_key_value_heads": 8}),
    ("gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
    ("qwen3_moe", {"num_local_experts": 16, "num_experts_per_tok": 3}),
    ("gpt_oss", {"attention_bias": False, "num_local_experts": 32}),
    ("qwen3_5_text", {"full_attention_interval": 2, "linear_num_value_heads": 48, "num_key_value_heads": 2}),
    ("qwen3_next", {"layer_types": ["full_attention", "linear_attention"] * 2}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 384}),
    ("gemma4_text", {"num_global_key_value_heads": 1}),  # which counts only with attention_k_eq_v
    ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 3, "first_k_dense_replace": 2}),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "sparse"]}),
    ("gpt2", {"n_inner": 1000, "n_positions": 300, "tie_word_embeddings": False}),
    ("gpt2", {"hidden_size": 384}),
    ("gpt_neox", {"attention_bias": False}),
    ("phi", {"qk_layernorm": True, "num_key_value_heads": 8}),
    ("starcoder2", {"use_bias": False}),
    ("bloom", {"n_embed": 1024}),
    ("opt", {"word_embed_proj_dim": 512, "do_layer_norm_before": False, "enable_bias": False}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("falcon", {"new_decoder_architecture": True, "num_attention_heads": 64, "hidden_size": 4096, "num_kv_heads": 8}),
    ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1, "ffn_hidden_size": 1000}),
    ("roberta", {"type_vocab_size": 1, "max_position_embeddings": 514}),
    ("t5", {"num_decoder_layers": 5, "d_kv": 32, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("vit", {"image_size": 384, "patch_size": 32, "num_channels": 1, "qkv_bias": False, "num_labels": 10}),
]
CLASSES = {
    "llama": ["LlamaModel", "LlamaForSequenceClassification", "LlamaForTokenClassification"],
    "phi": ["PhiForCausalLM", "PhiForSequenceClassification"],
    "opt": ["OPTForQuestionAnswering"],
    "bert": ["BertModel", "BertForPreTraining", "BertForSequenceClassification", "BertForQuestionAnswering"],
    "roberta": ["RobertaModel", "RobertaForSequenceClassification", "RobertaForTokenClassification"],
    "distilbert": ["DistilBertModel", "DistilBertForSequenceClassification"],
    "vit": ["ViTModel"],
}
VARIANTS += [(kind, {"architectures": [name], "num_labels": 2}) for kind, names in CLASSES.items() for name in names]


@pytest.mark.parametrize(("kind", "changes"), VARIANTS, ids=str)
def test_variants_and_heads(kind, changes):
    keys = shallow({"model_type": kind, **changes})
    check(read(keys), keys)


def test_an_untied_bert_leaves_out_the_second_head_bias_that_transformers_holds():
    keys = shallow({"model_type": "bert", "tie_word_embeddings": False})
    assert model_figures(read(keys), SEQ_LEN)["params"] == params_of(build(keys, "bert")) - 30522


@pytest.mark.parametrize("kind", [*MULTIMODAL, "llava"])
def test_a_multimodal_config_gives_its_text_part(kind):
    keys = {"model_type": kind, "text_config": {"model_type": MULTIMODAL.get(kind, "llama"), "num_hidden_layers": 2}}
    ours = model_figures(read(keys), SEQ_LEN)["params"]
    with torch.device("meta"):
        network = transformers.AutoModelForImageTextToText.from_config(config_of(keys))
    assert ours == params_of(torch.nn.ModuleList([network.model.language_model, network.lm_head]))


@pytest.mark.parametrize("kind", [kind for kind in NATIVE if "sliding_window" in architectures()[kind]["defaults"]])
@pytest.mark.parametrize("changes", [{}, {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 3}])
def test_sliding_layers_are_those_of_transformers_cache(kind, changes):
    keys = {"model_type": kind, "num_hidden_layers": 13, **changes}
    layers = transformers.DynamicCache(config=config_of(keys)).layers
    model = read(keys)
    assert [model.sliding_window] * (model.sliding_layers or 0) == [
        one.sliding_window for one in layers if one.is_sliding
    ]


def lora_params(keys, rank):
    model = read(keys)
    adapted = get_peft_model(build(keys, model.family), LoraConfig(r=rank, target_modules="all-linear"))
    ours = Scenario.of(model, gpu="4090", finetune="lora", lora_rank=rank).step_inputs().trained_params
    return ours, adapted.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize("name", ["llama-3-8b", "qwen3-8b", "phi-1.5", "t5-small", "flan-t5-base", "qwen3.5-9b"])
@pytest.mark.parametrize("rank", [4, 16])
def test_lora_parameters(name, rank):
    ours, theirs = lora_params(PRESETS[name] | shallow({"model_type": PRESETS[name]["model_type"]}), rank)
    assert ours == theirs


@pytest.mark.parametrize("name", ["gemma-4-e2b", "gemma-4-12b"])
def test_lora_parameters_where_layers_differ(name):
    ours, theirs = lora_params(PRESETS[name], 16)
    assert ours == pytest.approx(theirs, rel=0.01)  # E2B has one more linear layer, before its layers


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_counts_q_k_and_v_apart_where_a_model_fuses_them():
    ours, theirs = lora_params(tiny("gpt2"), 16)
    assert ours - theirs == 4 * 2 * 128 * 16  # two more input matrices in each of four layers
