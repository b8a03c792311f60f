"""Traces the model of any config.json that transformers knows. Only transformers' own classes run."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from gpumodel.errors import InputError, shown
from gpumodel.inputs.model import Model
from gpumodel.tracing import trace

USUAL_TOKENS = 2048
TOKENS = 256  # of the example: enough for the fit, and quick where the code loops over them
MOST_TOKENS = 8192
TARGET_TOKENS = 128  # of a transcript or a caption
IMAGE_SIDE = 224
AUDIO_SAMPLES = 160_000  # ten seconds
MOST_LAYERS = 1000

# The heads that have a loss, in the order in which they are tried where a config names no class
_TOKEN_LOSSES = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")
_CLASS_LOSSES = ("IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION")


def _classes(task: str) -> dict[str, Any]:
    """transformers' class for each model_type; sometimes several."""
    return getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES")


def _names(task: str, kind: str) -> tuple[str, ...]:
    names = _classes(task).get(kind, ())
    return (names,) if isinstance(names, str) else tuple(names)


def traced_config(keys: dict[str, Any], name: str) -> Model:
    kind, verbosity = keys["model_type"], transformers.logging.get_verbosity()
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"model_type: {shown(kind)} is not known to transformers {transformers.__version__}, and no remote code "
            "runs here. Upgrade transformers, or build the model and give it to gpumodel.trace."
        )
    transformers.logging.set_verbosity_error()
    try:
        config, text_part = _config(keys)
        network = _network(config)
        model = trace(lambda: network(config), **_example(network, config))
    finally:
        transformers.logging.set_verbosity(verbosity)
    if model.trace and model.trace.any_length:
        usual = dataclasses.replace(model.trace, tokens=USUAL_TOKENS)
        model = dataclasses.replace(model, trace=usual, max_seq_len=_limit(config))
    return dataclasses.replace(model, name=name, text_part=text_part)


def _config(keys: dict[str, Any]) -> tuple[Any, bool]:
    """Of the text part, where that is a language model in its own right."""
    ignored = ("auto_map", "quantization_config", "gradient_checkpointing")
    try:
        config = transformers.CONFIG_MAPPING[keys["model_type"]](**_without(keys, ignored))
    except Exception as error:  # its checks raise many classes
        raise InputError(f"transformers refuses it: {' '.join(str(error).split())[:300]}") from None
    text = getattr(config, "text_config", None)
    text_part = text is not None and text.model_type in _classes("CAUSAL_LM")
    config = text if text is not None and text_part else config
    layers = getattr(config, "num_hidden_layers", 1)
    if isinstance(layers, int) and not 1 <= layers <= MOST_LAYERS:
        raise InputError(f"num_hidden_layers: {layers} is not supported. Use from 1 to {MOST_LAYERS:,}.")
    config.use_cache = False
    return config, text_part


def _without(keys: dict[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    """A file may name kernels to download, under keys that end in _implementation."""
    kept = ((key, value) for key, value in keys.items() if key not in ignored and "_implementation" not in key)
    return {key: _without(value, ignored) if isinstance(value, dict) else value for key, value in kept}


def _network(config: Any) -> Any:
    usual = (name for task in (*_TOKEN_LOSSES, *_CLASS_LOSSES, "") for name in _names(task, config.model_type))
    for name in (*(config.architectures or ()), *usual):
        network = getattr(transformers, str(name), None)
        if isinstance(config, getattr(network, "config_class", None) or ()):
            return network
    raise InputError(f"architectures: transformers has no class for {shown(config.model_type)}. Use gpumodel.trace.")


def _limit(config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and 0 < limit <= 10**9 else None


def _length(config: Any) -> int:
    """A sliding window shows only in samples that are longer."""
    window = getattr(config, "sliding_window", None)
    return min(max(TOKENS, 2 * window if isinstance(window, int) else 0), MOST_TOKENS, _limit(config) or MOST_TOKENS)


def _example(network: Any, config: Any) -> dict[str, torch.Tensor]:
    """One sample, with labels where the head has a loss."""
    takes, main = inspect.signature(network.forward).parameters, network.main_input_name
    tasks = [task for task in (*_TOKEN_LOSSES, *_CLASS_LOSSES) if network.__name__ in _names(task, config.model_type)]
    tokens = torch.ones(1, _length(getattr(config, "text_config", None) or config), dtype=torch.long)
    inputs = {}
    if main == "input_ids":
        inputs[main] = tokens
    if main == "pixel_values" or (main == "input_ids" and "pixel_values" in takes and not tasks):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", IMAGE_SIDE)
        sides = side if isinstance(side, list | tuple) else (side, side)
        inputs = {"pixel_values": torch.empty(1, getattr(vision, "num_channels", 3), *sides, device="meta"), **inputs}
    elif main == "input_values":
        inputs[main] = torch.empty(1, AUDIO_SAMPLES, device="meta")
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        inputs[main] = torch.empty(1, config.num_mel_bins, 2 * config.max_source_positions, device="meta")
    if not inputs:
        raise InputError(f"{network.__name__} takes {main}, whose size is not known. Give it to gpumodel.trace.")
    targets = tokens if main == "input_ids" else tokens[:, :TARGET_TOKENS]
    if tasks:
        return inputs | {"labels": targets if tasks[0] in _TOKEN_LOSSES else torch.zeros(1, dtype=torch.long)}
    return inputs | ({"decoder_input_ids": targets} if "decoder_input_ids" in takes else {})
