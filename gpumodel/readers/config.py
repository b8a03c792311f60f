"""A Model from a Hugging Face config.json: a file, a folder or a name on the hub. No code of the model's is run."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Any

from gpumodel.core.errors import InputError, shown
from gpumodel.core.workload.model import Model
from gpumodel.readers.architectures import ARCHITECTURES, Settings, window
from gpumodel.readers.config_keys import Keys
from gpumodel.readers.text import FilePath, label, read_json

_LATENT = "its latent attention and shared experts are not modelled"
_WHY_NOT = {
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "qwen2_moe": "its shared expert is not modelled",
    "whisper": "its audio encoder is not modelled",
}
_USUAL_HEADS = ("", "ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration", "ForImageClassification")


def read_config(path: FilePath) -> Model:
    """The model of a config.json, or of the folder that holds one."""
    file = Path(path) / "config.json" if os.path.isdir(path) else Path(path)  # noqa: PTH112  (it takes any text)
    config = read_json(file)
    name = file.absolute().parent.name if file.name == "config.json" else file.stem
    return model_of(config, label(name), label(file))


@functools.lru_cache(maxsize=256)
def read_hub_config(name: str) -> Model:
    """The model that the hub calls `name`. Only its config.json is downloaded."""
    start = f"model: {shown(name)} is no file or folder here, and"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f"{start} reading the hub needs `pip install huggingface_hub` (the hub extra). Or give a config.json."
        ) from None
    try:
        file = hf_hub_download(name, "config.json")
    except Exception as error:  # which classes it raises depends on its version and its HTTP library
        raise InputError(
            f"{start} the hub did not give its config.json ({type(error).__name__}). "
            "Check the name and the network, log in if the model is gated, or give a config.json."
        ) from None
    return model_of(read_json(file), name, name)


def model_of(config: dict[str, Any], name: str, source: str) -> Model:
    """`name` is what the model is called, and `source` is what a refusal starts with."""
    try:
        if config.get("model_type") == "gemma3":
            config, name = _gemma3_text(config), f"{name} (text part)"
        return Model(name, **_settings(config))
    except InputError as refusal:
        raise InputError(f"{source}: {refusal}") from None


def _gemma3_text(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config", {})
    if not isinstance(text, dict):
        raise Keys(config, {}).refusal("text_config", "Use an object.")
    outer = {key: config[key] for key in ("architectures", "tie_word_embeddings", "id2label") if key in config}
    return {"model_type": "gemma3_text", **text, **outer}


def _settings(config: dict[str, Any]) -> Settings:
    kind = config.get("model_type")
    if kind is None:
        raise InputError("model_type: missing. Give the model's own config.json, as transformers saves it.")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        why = _WHY_NOT.get(str(kind), "docs/models.md lists those that are")
        raise InputError(f"model_type: {shown(kind)} is not supported: {why}. Describe the model by its shape instead.")
    architecture = ARCHITECTURES[kind]
    keys = Keys(config, architecture.defaults, architecture.names)
    keys.require({"add_cross_attention": False, "use_bidirectional_attention": False})
    model, head = architecture.read(keys), _head(keys)
    model |= window(keys, kind, model.get("layers", 0))
    if head == "ForPreTraining" and kind == "bert":  # the usual head, the pooler and two next-sentence classes
        model["extra_params"] += (model["hidden"] + 1) * (model["hidden"] + 2)
    elif head not in _USUAL_HEADS:
        return model | {"lm_head": False, "extra_params": _head_params(head, keys, model) + model["extra_params"]}
    if architecture.head_bias:
        model["extra_params"] += model["vocab"]
    return model


def _head(keys: Keys) -> str:
    """How the name of the model's class ends, such as ForCausalLM; Model if it has no head."""
    classes = keys.given.get("architectures")
    if classes in (None, []):
        return ""
    if not isinstance(classes, list) or not isinstance(classes[0], str):
        raise keys.refusal("architectures", 'Use a list such as ["LlamaForCausalLM"].')
    ending = re.search(r"(For[A-Z]\w*|(?:LMHead|DoubleHeads|Encoder)?Model)$", classes[0][:200])
    return ending[0] if ending else "unknown"


def _head_params(head: str, keys: Keys, model: Settings) -> int:
    """The parameters of a head other than the usual one. Its arithmetic is too small to count."""
    family, hidden = model["family"], int(model.get("hidden", 0))
    dense, width = (hidden + 1) * hidden, int(model.get("inputs", hidden))
    if head == "Model" and family not in ("t5", "resnet"):
        return dense if family in ("bert", "vit") and keys.given["model_type"] != "distilbert" else 0  # the pooler
    if family not in ("t5", "resnet", "vit"):
        if head == "ForSequenceClassification":
            return dense + (hidden + 1) * keys.labels() if family == "bert" else width * keys.labels()
        if head in ("ForTokenClassification", "ForQuestionAnswering"):
            return (width + 1) * (keys.labels() if head == "ForTokenClassification" else 2)
    raise keys.refusal("architectures", "Its head is not modelled; remove the key to get the usual head.")
