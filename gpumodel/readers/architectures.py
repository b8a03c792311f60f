"""The architectures of Hugging Face transformers that a Model describes exactly, with their defaults.

Each function turns a config's keys into a Model's settings. `extra_params` holds the vectors that an architecture has
beyond its family's, or lacks. tests/oracle checks every entry against transformers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gpumodel.readers.config_keys import Keys

Settings = dict[str, Any]


def _transformer(keys: Keys, family: str) -> Settings:
    hidden, heads = keys.count("hidden_size"), keys.count("num_attention_heads")
    if keys.value("head_dim") is None and hidden % heads:
        raise keys.refusal("num_attention_heads", f"Use a number of heads that divides the width, {hidden}.")
    return {
        "family": family,
        "layers": keys.count("num_hidden_layers"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": keys.count("num_key_value_heads", heads),
        "head_dim": keys.count("head_dim", hidden // heads),
        "ffn": keys.count("intermediate_size", 4 * hidden if keys.defaults["intermediate_size"] is None else None),
        "dropout": keys.drops("hidden_dropout") | keys.drops("attention_dropout"),
        "unfused_gelu": keys.word("hidden_act") in ("gelu_new", "gelu_fast"),
        "fp32_loss": True,
        "extra_params": 0,
    }


def _text(keys: Keys, family: str) -> Settings:
    return _transformer(keys, family) | {
        "vocab": keys.count("vocab_size"),
        "tied_embeddings": keys.flag("tie_word_embeddings"),
        "max_seq_len": keys.count("max_position_embeddings"),
    }


def _plus(model: Settings, each_layer: int = 0, once: int = 0) -> Settings:
    return model | {"extra_params": model["extra_params"] + model["layers"] * each_layer + once}


def llama(keys: Keys) -> Settings:
    model, attention_bias = _text(keys, "llama"), keys.flag("attention_bias")
    biases = attention_bias * model["hidden"] + keys.flag("mlp_bias") * (2 * model["ffn"] + model["hidden"])
    return _plus(model, biases) | {"bias": "qkv" if attention_bias else "none"}


def qwen2(keys: Keys) -> Settings:
    return llama(keys) | {"bias": "qkv"}


def qwen3(keys: Keys) -> Settings:
    """A norm on each head's queries and keys."""
    model = llama(keys)
    return _plus(model, 2 * model["head_dim"])


def olmo2(keys: Keys) -> Settings:
    """A norm on all queries, and one on all keys."""
    model = llama(keys)
    return _plus(model, (model["heads"] + model["kv_heads"]) * model["head_dim"])


def gemma2(keys: Keys) -> Settings:
    """Four norms in a layer."""
    return _plus(llama(keys), 2 * keys.count("hidden_size"))


def gemma3(keys: Keys) -> Settings:
    return _plus(qwen3(keys), 2 * keys.count("hidden_size"))


def _experts(keys: Keys) -> Settings:
    return {"family": "moe", "experts": keys.count("num_experts"), "active_experts": keys.count("num_experts_per_tok")}


def mixtral(keys: Keys) -> Settings:
    return llama(keys) | _experts(keys)


def olmoe(keys: Keys) -> Settings:
    return olmo2(keys) | _experts(keys)


def qwen3_moe(keys: Keys) -> Settings:
    keys.require({"decoder_sparse_step": 1, "mlp_only_layers": []})  # dense layers among the sparse ones
    return qwen3(keys) | _experts(keys) | {"ffn": keys.count("moe_intermediate_size")}


def gpt_oss(keys: Keys) -> Settings:
    """Biases in the router and in every expert, and an attention sink for each head."""
    model = mixtral(keys)
    return _plus(model, model["heads"] + model["experts"] * (1 + 2 * model["ffn"] + model["hidden"]))


def gpt2(keys: Keys) -> Settings:
    return _text(keys, "gpt2") | {"positions": keys.count("max_position_embeddings")}


def gpt_neox(keys: Keys) -> Settings:
    model = _text(keys, "gpt2")
    return _plus(model, 0 if keys.flag("attention_bias") else -4 * model["hidden"])


def gptj(keys: Keys) -> Settings:
    """One norm in a layer, and no bias in attention."""
    return _plus(_text(keys, "gpt2"), -6 * keys.count("hidden_size"))


def phi(keys: Keys) -> Settings:
    """One norm in a layer, and perhaps one on each head's queries and keys."""
    model = _text(keys, "gpt2")
    return _plus(model, keys.flag("qk_layernorm") * 4 * model["head_dim"] - 2 * model["hidden"])


def starcoder2(keys: Keys) -> Settings:
    return _text(keys, "gpt2") | {"bias": "all" if keys.flag("use_bias") else "none"}


def bloom(keys: Keys) -> Settings:
    """A norm after the embedding."""
    return _plus(_text(keys, "gpt2"), once=2 * keys.count("hidden_size"))


def opt(keys: Keys) -> Settings:
    keys.require({"layer_norm_elementwise_affine": True})
    model = _text(keys, "gpt2")
    last_norm = keys.flag("do_layer_norm_before") and not keys.flag("_remove_final_layer_norm")
    return _plus(model, once=0 if last_norm else -2 * model["hidden"]) | {
        "bias": "all" if keys.flag("enable_bias") else "none",
        "positions": model["max_seq_len"] + 2,
        "inputs": keys.count("word_embed_proj_dim", model["hidden"]),
    }


def falcon(keys: Keys) -> Settings:
    model, new = _text(keys, "gpt2"), keys.flag("new_decoder_architecture")
    if new:
        model["kv_heads"] = keys.count("num_kv_heads", model["heads"])
    elif keys.flag("multi_query"):
        model["kv_heads"] = 1
    one_norm = keys.flag("parallel_attn") and keys.count("num_ln_in_parallel_attn", 1 + new) != 2
    return _plus(model, -2 * model["hidden"] * one_norm) | {"bias": "all" if keys.flag("bias") else "none"}


def bert(keys: Keys) -> Settings:
    keys.require({"is_decoder": False, "position_embedding_type": "absolute"})
    model = _text(keys, "bert")
    return model | {"positions": model["max_seq_len"] + keys.count("type_vocab_size", 0)}


def roberta(keys: Keys) -> Settings:
    """The first two positions are padding."""
    return bert(keys) | {"max_seq_len": keys.count("max_position_embeddings") - 2}


def t5(keys: Keys) -> Settings:
    """The encoder and the decoder each have a last norm and a table of relative positions."""
    model, activation = _text(keys, "t5"), keys.word("feed_forward_proj")
    return _plus(model, once=model["hidden"] + 2 * model["heads"] * keys.count("relative_attention_num_buckets")) | {
        "decoder_layers": keys.count("num_decoder_layers", model["layers"]),
        "gated_mlp": activation.startswith("gated-"),
        "unfused_gelu": activation == "gated-gelu" or activation.endswith("gelu_new"),
    }


def vit(keys: Keys) -> Settings:
    model, patch = _transformer(keys, "vit"), keys.count("patch_size")
    if patch > keys.count("image_size"):
        raise keys.refusal("image_size", f"Use at least the patch's side, {patch}.")
    tokens = (keys.count("image_size") // patch) ** 2 + 1
    return _plus(model, 0 if keys.flag("qkv_bias") else -3 * model["hidden"]) | {
        "vocab": keys.labels(),
        "inputs": keys.count("num_channels") * patch**2,
        "positions": tokens,
        "max_seq_len": tokens,
    }


def resnet(keys: Keys) -> Settings:
    keys.require({"depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048], "layer_type": "bottleneck"})
    keys.require({"embedding_size": 64, "num_channels": 3})
    keys.require({"downsample_in_first_stage": False, "downsample_in_bottleneck": False})
    return {"family": "resnet", "vocab": keys.labels()}


_WINDOWS = {"mistral": 4096, "gemma2": 4096, "gemma3_text": 4096, "gpt_oss": 128, "qwen2": 4096, "qwen3": 4096}


def window(keys: Keys, kind: str, layers: int) -> Settings:
    given = keys.given
    size = given.get("sliding_window", _WINDOWS.get(kind))
    if size is None or (kind.startswith(("qwen", "smollm")) and not given.get("use_sliding_window")):
        return {}
    every = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6}.get(kind)
    sliding = layers - layers // every if every else layers
    if isinstance(given.get("layer_types"), list):
        sliding = given["layer_types"].count("sliding_attention")
    return {"sliding_window": size, "sliding_layers": sliding}


class Architecture(NamedTuple):
    read: Callable[[Keys], Settings]
    defaults: dict[str, Any]  # under the usual names of the keys; None if it follows from others, or must be given
    names: dict[str, str]  # its own names for those keys
    head_bias: bool = False


_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size"),
    "max_position_embeddings",
)


def _entry(
    read: Callable[[Keys], Settings], sizes: tuple[int | None, ...], names: dict[str, str] | None = None, **others: Any
) -> Architecture:
    usual = {"tie_word_embeddings": False, "attention_dropout": 0.0}
    return Architecture(read, dict(zip(_SIZES, sizes, strict=True)) | usual | others, names or {})


def _grouped(kv_heads: int | None = None, head_dim: int | None = None) -> dict[str, Any]:
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim}


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_BIASES: dict[str, Any] = {"attention_bias": False, "mlp_bias": False}
_GEMMA: dict[str, Any] = {"attention_bias": False, **_TIED}
_DROPS: dict[str, Any] = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
_GELU: dict[str, Any] = {"hidden_act": "gelu", "hidden_dropout": 0.0}
_GELU_NEW: dict[str, Any] = {"hidden_act": "gelu_new", "hidden_dropout": 0.0}
_BERT: dict[str, Any] = _GELU | _DROPS | _TIED
_FALCON: dict[str, Any] = {"num_kv_heads": None, "num_ln_in_parallel_attn": None, **_GELU, **_TIED}
_T5: dict[str, Any] = {"head_dim": 64, "num_decoder_layers": None, "relative_attention_num_buckets": 32}
_T5 |= {"attention_dropout": 0.1, **_TIED}

_MOE_NAMES = {"num_experts": "num_local_experts"}
_PHI_NAMES = {"hidden_dropout": "resid_pdrop"}
_LAYER_NAMES = {"num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
_GPT_NAMES = {"hidden_size": "n_embd", "intermediate_size": "n_inner", "max_position_embeddings": "n_positions"}
_GPT_NAMES |= {"hidden_act": "activation_function", "attention_dropout": "attn_pdrop", **_PHI_NAMES, **_LAYER_NAMES}
_OPT_NAMES = {"intermediate_size": "ffn_dim", "hidden_act": "activation_function", "hidden_dropout": "dropout"}
_FALCON_NAMES = {"hidden_size": "n_embed", "intermediate_size": "ffn_hidden_size", "hidden_act": "activation"}
_BERT_NAMES = {"hidden_dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"}
_DISTILBERT_NAMES = {"num_hidden_layers": "n_layers", "hidden_size": "dim", "num_attention_heads": "n_heads"}
_DISTILBERT_NAMES |= {"intermediate_size": "hidden_dim", "hidden_act": "activation", "hidden_dropout": "dropout"}
_T5_NAMES = {"num_hidden_layers": "num_layers", "hidden_size": "d_model", "num_attention_heads": "num_heads"}
_T5_NAMES |= {"intermediate_size": "d_ff", "head_dim": "d_kv", "attention_dropout": "dropout_rate"}
_T5_NAMES |= {"max_position_embeddings": "n_positions"}

# fmt: off
ARCHITECTURES = {  # by model_type. The sizes are layers, width, heads, the MLP's width, vocabulary and longest sequence
    "llama": _entry(llama, (32, 4096, 32, 11008, 32000, 2048), **_grouped(), **_BIASES),
    "granite": _entry(llama, (32, 4096, 32, 11008, 32000, 2048), **_grouped(), **_BIASES),
    "smollm3": _entry(llama, (36, 2048, 16, 11008, 128256, 32768), **_grouped(4), **_BIASES, **_TIED),
    "mistral": _entry(llama, (32, 4096, 32, 14336, 32000, 131072), **_grouped(8)),
    "phi3": _entry(llama, (32, 3072, 32, 8192, 32064, 4096), _PHI_NAMES, **_grouped(), hidden_dropout=0.0),
    "qwen2": _entry(qwen2, (32, 4096, 32, 22016, 151936, 32768), **_grouped(32)),
    "qwen3": _entry(qwen3, (32, 4096, 32, 22016, 151936, 32768), **_grouped(32, 128), attention_bias=False),
    "olmo2": _entry(olmo2, (32, 4096, 32, 11008, 50304, 2048), **_grouped(), attention_bias=False),
    "gemma": _entry(llama, (28, 3072, 16, 24576, 256000, 8192), **_grouped(16, 256), **_GEMMA),
    "gemma2": _entry(gemma2, (26, 2304, 8, 9216, 256000, 8192), **_grouped(4, 256), **_GEMMA),
    "gemma3_text": _entry(gemma3, (26, 2304, 8, 9216, 262208, 131072), **_grouped(4, 256), **_GEMMA),

    "mixtral": _entry(mixtral, (32, 4096, 32, 14336, 32000, 131072), _MOE_NAMES, **_grouped(8),
                      num_experts=8, num_experts_per_tok=2),
    "qwen3_moe": _entry(qwen3_moe, (24, 2048, 32, 6144, 151936, 32768), _MOE_NAMES, **_grouped(4),
                        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, attention_bias=False),
    "olmoe": _entry(olmoe, (16, 2048, 16, 2048, 50304, 4096), _MOE_NAMES, **_grouped(),
                    num_experts=64, num_experts_per_tok=8, attention_bias=False),
    "gpt_oss": _entry(gpt_oss, (36, 2880, 64, 2880, 201088, 131072), _MOE_NAMES, **_grouped(8, 64),
                      num_experts=128, num_experts_per_tok=4, attention_bias=True),

    "gpt2": _entry(gpt2, (12, 768, 12, None, 50257, 1024), _GPT_NAMES, **_GELU_NEW | _DROPS | _TIED),
    "gptj": _entry(gptj, (28, 4096, 16, None, 50400, 2048), _GPT_NAMES, **_GELU_NEW)._replace(head_bias=True),
    "phi": _entry(phi, (24, 2048, 32, 8192, 51200, 2048), _PHI_NAMES, **_grouped(), **_GELU_NEW,
                  qk_layernorm=False)._replace(head_bias=True),
    "gpt_neox": _entry(gpt_neox, (44, 6144, 64, 24576, 50432, 2048), **_GELU, attention_bias=True),
    "starcoder2": _entry(starcoder2, (30, 3072, 24, 12288, 49152, 4096), {"hidden_dropout": "residual_dropout"},
                         **_grouped(2), **_GELU, **_TIED, use_bias=True),
    "bloom": _entry(bloom, (2, 64, 8, None, 250880, 2048), _LAYER_NAMES | {"hidden_size": "n_embed"}, **_GELU, **_TIED),
    "opt": _entry(opt, (12, 768, 12, 3072, 50272, 2048), _OPT_NAMES, **_TIED, hidden_act="relu", hidden_dropout=0.1,
                  word_embed_proj_dim=None, enable_bias=True, do_layer_norm_before=True,
                  _remove_final_layer_norm=False),
    "falcon": _entry(falcon, (32, 4544, 71, None, 65024, 2048), _FALCON_NAMES,
                     **_FALCON, new_decoder_architecture=False, multi_query=True, parallel_attn=True, bias=False),
    # Falcon's first files. Their defaults were in remote code, so they must state what matters
    "RefinedWebModel": _entry(falcon, (None, None, None, None, None, 2048), _FALCON_NAMES | _LAYER_NAMES,
                              **_FALCON, multi_query=None, parallel_attn=None, bias=None),

    "bert": _entry(bert, (12, 768, 12, 3072, 30522, 512), _BERT_NAMES, **_BERT, type_vocab_size=2),
    "roberta": _entry(roberta, (12, 768, 12, 3072, 50265, 512), _BERT_NAMES, **_BERT, type_vocab_size=2),
    "xlm-roberta": _entry(roberta, (12, 768, 12, 3072, 30522, 512), _BERT_NAMES, **_BERT, type_vocab_size=2),
    "distilbert": _entry(bert, (6, 768, 12, 3072, 30522, 512), _DISTILBERT_NAMES, **_BERT),
    "t5": _entry(t5, (6, 512, 8, 2048, 32128, 512), _T5_NAMES, **_T5, feed_forward_proj="relu"),
    "mt5": _entry(t5, (8, 512, 6, 1024, 250112, 1024), _T5_NAMES, **_T5, feed_forward_proj="gated-gelu"),
    "vit": _entry(vit, (12, 768, 12, 3072, None, None), _BERT_NAMES, **_GELU,
                  image_size=224, patch_size=16, num_channels=3, qkv_bias=True),
    "resnet": Architecture(resnet, {}, {}),
}
# fmt: on
