"""A Model's settings from a config's keys, for the architectures of data/architectures.toml.

`extra_params` holds the vectors that an architecture has beyond its family's, or lacks.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import tomllib
from typing import Any

from gpumodel.errors import InputError, shown
from gpumodel.inputs.model import FAMILIES
from gpumodel.paths import DATA

Settings = dict[str, Any]

MOST = 10**9
SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads"),
    *("intermediate_size", "vocab_size", "max_position_embeddings"),
)
_TABLES = ("defaults", "names", "fixed", "only")
_USUAL: dict[str, Any] = {
    "defaults": {"tie_word_embeddings": False, "attention_dropout": 0.0},
    "only": {"add_cross_attention": False, "use_bidirectional_attention": False},
}


class NoShape(InputError):
    """The file is sound, but a shape cannot describe its model."""


@dataclasses.dataclass(frozen=True)
class Keys:
    """A file's values over its architecture's defaults. Like transformers, it ignores a key that has no default."""

    given: dict[str, Any]
    defaults: dict[str, Any]
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # the architecture's own name for a usual key
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)  # whatever the file says

    def states(self, key: str) -> bool:
        return key in self.given or self.names.get(key) in self.given

    def value(self, key: str) -> Any:
        if key in self.fixed or key not in self.defaults:
            return self.fixed.get(key)
        own = self.names.get(key, key)
        if own != key and own in self.given and self.given.get(key, self.given[own]) != self.given[own]:
            raise InputError(f"{own} and {key} mean the same, and differ. Keep one.")
        return self.given.get(own, self.given.get(key, self.defaults[key]))

    def refusal(self, key: str, remedy: str) -> InputError:
        name = key if key in self.given else self.names.get(key, key)
        found = f"{shown(json.dumps(self.given[name]))[1:-1]} is not supported" if name in self.given else "missing"
        return InputError(f"{name}: {found}. {remedy}")

    def count(self, key: str, otherwise: int | None = None, least: int = 1) -> int:
        """A whole number; `otherwise` stands for null."""
        value = self.value(key)
        if value is None and otherwise is not None:
            return otherwise
        if type(value) not in (int, float) or not least <= value <= MOST or value % 1:
            raise self.refusal(key, f"Use a whole number from {least} to {MOST:,}.")
        return int(value)

    def flag(self, key: str, otherwise: bool = False) -> bool:
        """`otherwise` is for an architecture that has no such key."""
        if key in self.defaults and not isinstance(self.value(key), bool):
            raise self.refusal(key, "Use true or false.")
        return otherwise if self.value(key) is None else bool(self.value(key))

    def drops(self, key: str) -> bool:
        """Whether a dropout probability is above zero."""
        value = self.value(key)
        if key in self.defaults and (type(value) not in (int, float) or not 0 <= value <= 1):
            raise self.refusal(key, "Use a number from 0 to 1.")
        return bool(value)

    def word(self, key: str) -> str:
        if key in self.defaults and not isinstance(self.value(key), str):
            raise self.refusal(key, "Use a name in quotes.")
        return str(self.value(key) or "")

    def labels(self) -> int:
        """A classifier's classes."""
        names = self.given.get("id2label")
        if names is None:
            return Keys(self.given, {"num_labels": 2}).count("num_labels")
        if not isinstance(names, dict) or not names:
            raise self.refusal("id2label", "Use an object with an entry for each class.")
        return len(names)

    def require(self, only: dict[str, Any]) -> None:
        """Refuse a variant that a shape cannot describe: each of these keys must be left out, null, or as in `only`."""
        for key, value in only.items():
            if self.given.get(key) not in (None, value):
                raise NoShape(self.refusal(key, f"A shape describes {json.dumps(value)} alone."))


@functools.cache
def architectures() -> dict[str, dict[str, Any]]:
    """The entries by model_type, each with all that it takes from another."""
    entries = tomllib.loads((DATA / "architectures.toml").read_text(encoding="utf-8"))

    def whole(entry: dict[str, Any]) -> dict[str, Any]:
        base = whole(entries[entry["like"]]) if "like" in entry else _USUAL
        merged = base | entry | {table: base.get(table, {}) | entry.get(table, {}) for table in _TABLES}
        defaults = merged["defaults"] | dict(zip(SIZES, entry.get("sizes", ()), strict=False))
        return merged | {"defaults": {key: None if value == "null" else value for key, value in defaults.items()}}

    return {kind: whole(entry) for kind, entry in entries.items()}


def shape_settings(keys: Keys, family: str) -> Settings:
    if family == "resnet":
        return {"family": family, "vocab": keys.labels()}
    hidden, heads = keys.count("hidden_size"), keys.count("num_attention_heads")
    if keys.value("head_dim") is None and "kv_lora_rank" not in keys.defaults and hidden % heads:
        raise keys.refusal("num_attention_heads", f"Use a number of heads that divides the width, {hidden}.")
    model: Settings = {
        "family": family,
        "layers": keys.count("num_hidden_layers"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": _kv_heads(keys, heads),
        "head_dim": keys.count("head_dim", hidden // heads),
        "ffn": keys.count("intermediate_size", 4 * hidden if keys.defaults["intermediate_size"] is None else None),
        "qk_norm": keys.flag("qk_layernorm"),
        "attention_sinks": keys.flag("attention_sinks"),
        "post_norms": _norms(keys) == 4,
        "dropout": keys.drops("hidden_dropout") | keys.drops("attention_dropout"),
        "unfused_gelu": keys.word("hidden_act") in ("gelu_new", "gelu_fast"),
        "fp32_loss": True,
    }
    if "kv_lora_rank" in keys.defaults:
        model |= _latent_attention(keys, heads)
    if "linear_num_value_heads" in keys.defaults:
        model |= _linear_attention(keys, model["layers"])
    if family == "moe" or keys.flag("enable_moe_block"):
        model |= _experts(keys, model)
    model |= _patches(keys) if family == "vit" else _text(keys) | _window(keys, model["layers"])
    model |= _t5(keys, model) if family == "t5" else _vectors(keys, model)
    if "global_head_dim" in keys.defaults:
        model |= _gemma4(keys, model)
    return model


def _kv_heads(keys: Keys, heads: int) -> int:
    if keys.flag("new_decoder_architecture"):  # of Falcon
        return keys.count("num_kv_heads", heads)
    return 1 if keys.flag("multi_query") else keys.count("num_key_value_heads", heads)


def _norms(keys: Keys) -> int:
    """In a layer. Where attention and the MLP run side by side, they may share one."""
    if keys.flag("parallel_attn"):
        return min(2, keys.count("num_ln_in_parallel_attn", 1 + keys.flag("new_decoder_architecture")))
    return keys.count("norms", 2)


def _text(keys: Keys) -> Settings:
    longest = keys.count("max_position_embeddings")
    text = {
        "vocab": keys.count("vocab_size"),
        "tied_embeddings": keys.flag("tie_word_embeddings"),
        "max_seq_len": longest - keys.count("padding_positions", 0),
        "positions": keys.flag("learned_positions") * (longest + keys.count("more_positions", 0)),
    }
    if "word_embed_proj_dim" in keys.defaults:
        text["inputs"] = keys.count("word_embed_proj_dim", keys.count("hidden_size"))
    return text


def _patches(keys: Keys) -> Settings:
    patch, side = keys.count("patch_size"), keys.count("image_size")
    if patch > side:
        raise keys.refusal("image_size", f"Use at least the patch's side, {patch}.")
    tokens, inputs = (side // patch) ** 2 + 1, keys.count("num_channels") * patch**2
    return {"vocab": keys.labels(), "inputs": inputs, "positions": tokens, "max_seq_len": tokens}


def _listed(keys: Keys, key: str, layers: int) -> list[Any] | None:
    """A list that says of which kind each layer is, if the file has one."""
    kinds = keys.given.get(key)
    if kinds is not None and (not isinstance(kinds, list) or len(kinds) != layers):
        raise keys.refusal(key, f"Use a list with an entry for each of the {layers} layers.")
    return kinds


def _window(keys: Keys, layers: int) -> Settings:
    if keys.value("sliding_window") is None or not keys.flag("use_sliding_window", True):
        return {}
    ends_full = keys.flag("last_layer_full")
    if kinds := _listed(keys, "layer_types", layers):
        sliding = kinds[: layers - ends_full].count("sliding_attention")
    else:  # each pattern ends in a full layer, or the first layers are full
        pattern = keys.count("sliding_window_pattern", layers + 1)
        full = (layers - ends_full) // pattern + ends_full + keys.count("max_window_layers", 0, least=0)
        sliding = (layers - full) // keys.count("sliding_every", 1)
    return {"sliding_window": keys.count("sliding_window"), "sliding_layers": sliding} if sliding > 0 else {}


def _latent_attention(keys: Keys, heads: int) -> Settings:
    rope = keys.count("qk_rope_head_dim")
    return {
        "kv_heads": heads,
        "head_dim": keys.count("qk_nope_head_dim") + rope,
        "value_head_dim": keys.count("v_head_dim"),
        "rope_dim": rope,
        "kv_rank": keys.count("kv_lora_rank"),
        "q_rank": keys.count("q_lora_rank", 0),
    }


def _linear_attention(keys: Keys, layers: int) -> Settings:
    kinds, width = _listed(keys, "layer_types", layers), keys.count("linear_value_head_dim")
    if keys.count("linear_key_head_dim") != width:
        raise NoShape(keys.refusal("linear_key_head_dim", "A shape describes keys that are as wide as the values."))
    linear = kinds.count("linear_attention") if kinds else layers - layers // keys.count("full_attention_interval")
    heads = {"linear_heads": keys.count("linear_num_value_heads"), "linear_head_dim": width}
    heads["linear_key_heads"] = keys.count("linear_num_key_heads")
    return {"gated_attention": True, "linear_layers": linear, **(heads if linear else {})}


def _experts(keys: Keys, model: Settings) -> Settings:
    """So far `ffn` is the width of a plain MLP: that of the first layers, or of one beside the experts."""
    plain, layers = model["ffn"], model["layers"]
    ffn, kinds = keys.count("moe_intermediate_size", plain), _listed(keys, "mlp_layer_types", layers)
    dense = kinds.count("dense") if kinds else min(layers, keys.count("first_k_dense_replace", 0, least=0))
    shared = keys.count("shared_expert_intermediate_size", ffn * keys.count("n_shared_experts", 0, least=0))
    return {
        "family": "moe",
        "experts": keys.count("num_experts"),
        "active_experts": keys.count("num_experts_per_tok"),
        "experts_by_name": keys.flag("experts_by_name", True),
        "clamped_swiglu": keys.flag("clamped_swiglu"),
        "ffn": ffn,
        "shared_ffn": plain if keys.flag("enable_moe_block") else shared,
        **({"dense_layers": dense, "dense_ffn": plain} if dense else {}),
    }


def _gemma4(keys: Keys, model: Settings) -> Settings:
    """Its two kinds of attention, the layers that reuse keys and values, and each layer's own embedding."""
    layers, hidden, sliding = model["layers"], model["hidden"], model.get("sliding_layers", 0)
    head_dim, kv_heads = _global_heads(keys, model)
    shared = keys.count("num_kv_shared_layers", least=0)
    own = keys.count("hidden_size_per_layer_input", 0, least=0)
    kinds = _listed(keys, "layer_types", layers) or []
    shared_full = math.ceil(shared * (layers - sliding) / layers)
    if not sliding or shared >= layers or (kinds and kinds[layers - shared :].count("full_attention") != shared_full):
        raise NoShape("layer_types: a shape describes sliding and full layers in a regular pattern alone.")
    if own and keys.count("vocab_size_per_layer_input") != model["vocab"]:
        raise NoShape(keys.refusal("vocab_size_per_layer_input", "A shape describes one vocabulary alone."))
    # Norms of q and k: the full layers' are wider, and layers that make no keys have no norm for them
    vectors = (head_dim - model["head_dim"]) * (2 * (layers - sliding) - shared_full) - shared * model["head_dim"]
    norms = 4 * ("experts" in model) + (own > 0)  # around the experts and their router, and after the own embedding
    vectors += layers * (norms * hidden + model.get("experts", 0)) + own
    wide = shared and keys.flag("use_double_wide_mlp")
    if wide and "experts" in model:
        raise NoShape(keys.refusal("use_double_wide_mlp", "A shape describes it without experts alone."))
    return {
        "global_head_dim": head_dim,
        "global_kv_heads": kv_heads,
        "keys_as_values": keys.flag("attention_k_eq_v"),
        "shared_kv_layers": shared,
        "layer_embedding": own,
        "extra_norms": norms + 1,  # the values have one too, with no weight
        "extra_params": model["extra_params"] + vectors,
        **({"dense_layers": shared, "dense_ffn": 2 * model["ffn"]} if wide else {}),
    }


def _global_heads(keys: Keys, model: Settings) -> tuple[int, int]:
    """The width and the number of the full layers' KV heads. transformers saves them for each such layer."""
    each = keys.given.get("per_layer_config")
    if each is None:
        kv_heads = keys.count("num_global_key_value_heads", model["kv_heads"])
        return keys.count("global_head_dim"), kv_heads if keys.flag("attention_k_eq_v") else model["kv_heads"]
    changes = list(each.values()) if isinstance(each, dict) else []
    usual = {"head_dim": model["head_dim"], "num_key_value_heads": model["kv_heads"]}
    alike = changes and isinstance(changes[0], dict) and changes.count(changes[0]) == len(changes)
    if not alike or changes[0].keys() - usual or len(changes) != model["layers"] - model.get("sliding_layers", 0):
        raise NoShape("per_layer_config: a shape describes other heads in the full layers alone.")
    full = Keys(changes[0], usual)
    return full.count("head_dim"), full.count("num_key_value_heads")


def _vectors(keys: Keys, model: Settings) -> Settings:
    """Biases and norms."""
    hidden, heads, family = model["hidden"], model["heads"], FAMILIES[model["family"]]
    norm = 1 if family.rms_norm else 2  # vectors in one
    normed_heads = heads + model["kv_heads"] if keys.flag("norm_across_heads") else 2
    layer = norm * (_norms(keys) - 2) * hidden + keys.flag("shared_expert_gate") * hidden
    softmax_layers = model["layers"] - model.get("linear_layers", 0)
    qk_norms = softmax_layers * norm * model["qk_norm"] * normed_heads * model["head_dim"]
    if family.rms_norm:  # the family has no biases
        bias = "qkv" if keys.flag("attention_bias") or keys.flag("qkv_bias") else "none"
        experts = model.get("experts", 1)
        mlp = experts * (2 * model["ffn"] + hidden) + family.routed * experts  # and the router's
        layer += keys.flag("attention_bias") * hidden + keys.flag("mlp_bias") * mlp
        layer += keys.flag("attention_sinks") * heads
    else:  # it has them all
        bias = "all" if keys.flag("use_bias", True) else "none"
        layer -= (not keys.flag("attention_bias", True)) * 4 * hidden + (not keys.flag("qkv_bias", True)) * 3 * hidden
    no_last_norm = not keys.flag("do_layer_norm_before", True) or keys.flag("_remove_final_layer_norm")
    once = (keys.flag("embedding_norm") - no_last_norm) * norm * hidden
    return {"bias": bias, "extra_params": model["layers"] * layer + qk_norms + once}


def _t5(keys: Keys, model: Settings) -> Settings:
    """The encoder and the decoder each have a last norm and a table of relative positions."""
    activation = keys.word("feed_forward_proj")
    return {
        "decoder_layers": keys.count("num_decoder_layers", model["layers"]),
        "gated_mlp": activation.startswith("gated-"),
        "unfused_gelu": activation == "gated-gelu" or activation.endswith("gelu_new"),
        # transformers 5 saves every T5 as tied. Those with a head of their own are the ones that it does not scale
        "tied_embeddings": model["tied_embeddings"] and keys.flag("scale_decoder_outputs"),
        "extra_params": model["hidden"] + 2 * model["heads"] * keys.count("relative_attention_num_buckets"),
    }
