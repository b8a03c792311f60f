"""A model from whatever names it: a preset, a size, or a config.json or saved trace, on disk or on the hub."""

from __future__ import annotations

import dataclasses
import functools
import json
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from gpumodel.core.trace import Precision, Trace
from gpumodel.errors import InputError, printable, refused_in, shown, suggestion
from gpumodel.inputs.model import FEWEST_PARAMS, FLOAT_FORMATS, Model, Operator, presets
from gpumodel.inputs.settings import parse_count, squeezed
from gpumodel.paths import DATA, ON_SITE
from gpumodel.readers.architectures import Keys, NoShape, Settings, architectures, shape_settings
from gpumodel.readers.saved import FileKind, non_default, plain_fields
from gpumodel.readers.text import MAX_JSON_BYTES, FilePath, decode, label, parse_json, read_bytes
from gpumodel.tracing import INSTALL

# A Model from a Hugging Face config.json or a saved trace: a file, a folder or a name on the hub.
#
# No code of the model's is run. What the table of architectures lacks is traced, where PyTorch is installed.

_USUAL_HEADS = ("", "ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration", "ForImageClassification")
_SIZE_KEYS = {"layers": "num_hidden_layers", "hidden": "hidden_size"}


def read_config(path: FilePath) -> Model:
    """The model of a file, or of the folder that holds its config.json."""
    file = Path(path) / "config.json" if os.path.isdir(path) else Path(path)  # noqa: PTH112  (it takes any text)
    name = file.absolute().parent.name if file.name == "config.json" else file.stem
    return model_of(_content(read_bytes(file, MAX_JSON_BYTES), str(file)), label(name), label(file))


def parse_model(data: bytes, name: str) -> Model:
    """The model of an uploaded file."""
    config, called = _content(data, name), label(name).removesuffix(".json")
    if called == "config":  # every model's file has this name
        called = label(config.get("_name_or_path") or config.get("model_type")).rstrip("/").rpartition("/")[2]
    return model_of(config, called, label(name))


def _content(data: bytes, name: str) -> dict[str, Any]:
    if name.lower().endswith((".yml", ".yaml")):
        raise InputError(f"{label(name)}: a model's config is JSON. Give a training config as the `job` (--job).")
    return parse_json(decode(data, name), name, infinity=True)  # as Python writes it, in keys that a shape never uses


@functools.lru_cache(maxsize=256)
def read_hub_config(name: str) -> Model:
    """The model that the hub calls `name`. Only its config.json is downloaded."""
    if ON_SITE:
        raise InputError(
            f"model: {shown(name)} is no preset, and the hub needs the installed package. Give a config.json."
        )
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
    return model_of(_content(read_bytes(file, MAX_JSON_BYTES), name), name, name)


def model_of(config: dict[str, Any], name: str, source: str) -> Model:
    """`name` is what a config's model is called, and `source` is what a refusal starts with."""
    with refused_in(source):
        if config.get("format") == TRACE_FILE.format:
            return saved_model(config)
        stored = config.get("quantization_config")
        keys = ("quant_method", "quant_algo", "format") if isinstance(stored, dict) else ()
        method = " ".join(str(stored[key]) for key in keys if stored and key in stored)
        return _as_stored(_shape_or_trace(config, name), stored_bits(config), method.lower())


def _as_stored(model: Model, bits: int, words: str) -> Model:
    """`words` may name a format. Any that they name takes the place of a preset's own."""
    named = next((name for name in FLOAT_FORMATS if name in words), "")
    if not (bits or named or re.search(r"(bf|fp?)16", words)):
        return model
    return dataclasses.replace(
        model, stored_bits=4 if named == "nvfp4" else bits * (named != "mxfp4"), stored_format=named
    )


def _shape_or_trace(config: dict[str, Any], name: str) -> Model:
    try:
        text = _text_part(config)
        return Model(name, **_settings(text or config), text_part=text is not None)
    except NoShape as refusal:
        if not (find_spec("torch") and find_spec("transformers")):
            remedy = "use the installed package, and open the trace here" if ON_SITE else f"run {INSTALL}"
            raise InputError(f"{refusal} To trace the model instead, {remedy}.") from None
    return _traced(json.dumps(config), name)


def stored_bits(config: dict[str, Any]) -> int:
    """The bits of a quantised checkpoint's weights, or 0. FP8 and MXFP4 are loaded in 16 bits for training."""
    stored = config.get("quantization_config")
    if not isinstance(stored, dict):
        return 0
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        return 4 if stored.get("load_in_4bit") else 8
    # GPTQ and AWQ say bits, HQQ nbits, and compressed-tensors num_bits in the group of the weights
    bits = re.search(r'"(?:bits|w_bit|nbits|weights": {[^{}]*"num_bits)": ([1-8])\b', json.dumps(stored))
    return int(bits[1]) if bits else 0


@functools.lru_cache(maxsize=32)
def _traced(config: str, name: str) -> Model:
    from gpumodel.tracing.from_config import traced_config

    return traced_config(json.loads(config), name)


def _kind(config: dict[str, Any]) -> str:
    kind = config.get("model_type")
    if kind is None and "_class_name" in config:
        raise InputError(
            f"this is a diffusers file, of a {shown(config['_class_name'])}, and does not say what its inputs are. "
            "Build the model in Python and give it to gpumodel.trace with an example, or use the preset sdxl-unet."
        )
    if not isinstance(kind, str):
        found = "missing" if kind is None else f"{shown(kind)} is not a name"
        raise InputError(f"model_type: {found}. Give the model's own config.json, as transformers saves it.")
    return kind


def _text_part(config: dict[str, Any]) -> dict[str, Any] | None:
    """The config of a multimodal model's language model, if the table has that. Older files keep it at the top."""
    usual = architectures().get(_kind(config), {}).get("text")
    text = config.get("text_config", config | {"model_type": usual})
    if usual and not isinstance(text, dict):
        raise Keys(config, {}).refusal("text_config", "Use an object.")
    kind = usual or (text.get("model_type") if isinstance(text, dict) else None)
    if not isinstance(kind, str) or kind not in architectures():
        return None
    outer = {key: config[key] for key in ("architectures", "tie_word_embeddings", "id2label") if key in config}
    return {**text, **outer, "model_type": kind}


def _settings(config: dict[str, Any]) -> Settings:
    kind = _kind(config)
    entry = architectures().get(kind, {})
    if "family" not in entry:
        raise NoShape(f"model_type: {shown(kind)} is not in the table of shapes.")
    keys = Keys(config, entry["defaults"], entry["names"], entry["fixed"])
    keys.require(entry["only"])
    model, head = shape_settings(keys, entry["family"]), _head(keys)
    model["unstated"] = " ".join(name for name, key in _SIZE_KEYS.items() if name in model and not keys.states(key))
    if head == "ForPreTraining" and kind == "bert":  # the usual head, the pooler and two next-sentence classes
        model["extra_params"] += (model["hidden"] + 1) * (model["hidden"] + 2)
    elif head not in _USUAL_HEADS:
        return model | {"lm_head": False, "extra_params": _head_params(head, keys, model) + model["extra_params"]}
    if keys.flag("head_bias"):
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
        return keys.flag("pooler") * dense
    if family not in ("t5", "resnet", "vit"):
        if head == "ForSequenceClassification":
            return dense + (hidden + 1) * keys.labels() if family == "bert" else width * keys.labels()
        if head in ("ForTokenClassification", "ForQuestionAnswering"):
            return (width + 1) * (keys.labels() if head == "ForTokenClassification" else 2)
    raise NoShape(keys.refusal("architectures", "Remove the key to get the usual head."))


# A model from whatever names it: a preset, a size, a config.json, its folder, a saved trace or a hub name.

TRACES = DATA / "traces"

_SIZE = re.compile(r"e?[\dx.]+[bm]")
# Words that follow a model's size and leave its shape alone: its tuning, its number format, its month of release
_MONTH = re.compile(r"2\d[01]\d|[01]\d2\d")
_SAME_SHAPE = re.compile(
    rf"instruct|it|chat|base|pt|thinking|hf|unsloth|{_MONTH.pattern}|"
    r"bnb|awq|gptq|gguf|qat|(?:b?f|(?:mx|nv)?fp|int|nf)\d+|\d+bit|w\da\d+"
)
_FIRST_VERSION = re.compile(r"v0\.1|v1(?:\.0)?")


def _key(name: str) -> str:
    """A name without case or punctuation, except between digits: llama-27b is not llama-2-7b."""
    return squeezed(re.sub(r"(?<=\d)[\W_]+(?=\d)", "dot", name))


@functools.cache
def preset_names() -> list[str]:
    """The shapes of data/models.csv, then the saved traces of data/traces."""
    return [*presets(), *sorted(file.stem for file in TRACES.glob("*.json"))]


@functools.cache
def _preset(name: str) -> Model:
    return presets().get(name) or read_config(TRACES / f"{name}.json")


@functools.cache
def _names_as_typed() -> dict[str, str]:
    return {_key(name): name for name in preset_names()}


def bits_in_name(name: str) -> int:
    """The bits of the weights of a checkpoint whose name says that it is quantised, as in -AWQ or -bnb-4bit; or 0."""
    last = re.split(r"[/\\]", name.lower().rstrip("/\\"))[-1]
    if stated := re.search(r"[-_.](?:(?:int|nf|nvfp)([1-8])|([1-8])-?bits?|w([1-8])a\d+)(?![a-z\d])", last):
        return int(next(filter(None, stated.groups())))
    return 4 if re.search(r"[-_.](?:awq|gptq)(?![a-z])", last) else 0


def preset_named(name: str) -> Model | None:
    """The preset that a hub's or a folder's name means. Any word that might change the shape rules a preset out.

    A quantised or dated checkpoint keeps its own name, which tells it from the preset in a table.
    """
    last = re.split(r"[/\\]", name.lower().rstrip("/\\"))[-1]
    words = re.split(r"[-_ ]", last.removeprefix("meta-"))
    sized = next((place + 1 for place, word in enumerate(words) if _SIZE.fullmatch(word)), None)
    keys = []
    for end in [sized] if sized else range(len(words), 0, -1)[:4]:  # a name with no size may end anywhere
        rest = [word for word in words[end:] if not _SAME_SHAPE.fullmatch(word)]
        unversioned = [word for word in rest if not _FIRST_VERSION.fullmatch(word)]
        keys += [_key("-".join(words[:end] + ending)) for ending in (rest, unversioned)]
    found = map(_names_as_typed().get, keys)
    preset = next(map(_preset, filter(None, found)), None)
    stored = preset and _as_stored(preset, bits_in_name(name), last)
    # With rotary positions a later release may take longer samples, as Qwen3's 2507 does
    if stored and stored.family in ("llama", "moe") and any(map(_MONTH.fullmatch, words)):
        stored = dataclasses.replace(stored, max_seq_len=None)
    return stored and (preset if stored == preset else dataclasses.replace(stored, name=name))


def read_model(source: object, hub: bool = True, files: bool = True) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, numbers.Real):
        return Model(params=source)
    if hasattr(source, "named_parameters"):
        raise InputError("model: a PyTorch module must be traced first. Give gpumodel.trace(module, example_input).")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"model: {shown(source)} is not allowed. Use a name, a path or a gpumodel.Model.")
    name = os.fspath(source).strip()
    if isinstance(source, str) and "/" not in name:
        if _key(name) in _names_as_typed():
            return _preset(_names_as_typed()[_key(name)])
        if (params := parse_count(name)) is not None:
            if params < FEWEST_PARAMS:
                raise InputError(f"model: {shown(name)} is too few parameters. Give the size with its unit, as in 8B.")
            return Model(name, params=params)
    path = os.path.expanduser(name)  # noqa: PTH111
    on_disk = files and name and os.path.exists(path)  # noqa: PTH110  (unlike Path.exists, it takes any text)
    if not on_disk and isinstance(source, str) and (preset := preset_named(name)):
        return preset
    if not files:
        raise InputError(f"model: {shown(name)} is not known. Use a preset's name, a size such as 8B, or a shape.")
    if on_disk or not isinstance(source, str) or name.lower().endswith(".json") or name.startswith((".", "/", "~")):
        return read_config(path)
    if hub and re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        return read_hub_config(name)
    longer = [preset for preset in preset_names() if preset.startswith(f"{name.lower()}-")]
    near = suggestion(name, longer) or suggestion(name, preset_names())
    raise InputError(f"model: {shown(name)} is not known.{near} Give a preset, a size such as 8B, or a config.json.")


# A Model as JSON: inside rigs and scenarios, and on its own as a saved trace. Reading one needs no PyTorch.

TRACE_FILE = FileKind("trace", 1, "Make one with `gpumodel model CONFIG --save FILE`.")
MOST = 1e24  # of a factor
MOST_PARAMS = 10**15
MOST_TEXT = 300


@functools.cache
def _trace_form() -> Any:
    from gpumodel.readers.schema import Form  # pydantic is slow to import

    class Traced(Form, extra="forbid"):
        trace: Trace

    return Traced


def model_to_dict(model: Any) -> dict[str, Any]:
    """The fields of a Model or a GPU that differ from their defaults."""
    fields = non_default(model)
    if "operators" in fields:
        fields["operators"] = list(map(non_default, model.operators))
    if "trace" in fields:
        fields |= _trace_form().model_construct(trace=model.trace).model_dump(mode="json", exclude_defaults=True)
    return fields


def model_from_dict(fields: Any) -> Model:
    plain = plain_fields("model", fields, nested=("operators", "trace"))
    if isinstance(plain.get("operators"), list):
        plain["operators"] = [Operator(**plain_fields("operators", op)) for op in plain["operators"]]
    if "trace" in plain:
        plain["trace"] = _checked_trace(plain["trace"])
    return Model(**plain)


def save_trace(model: Model, path: FilePath) -> None:
    """Write a traced model as JSON. The file works wherever a model is named, without PyTorch."""
    if not isinstance(model, Model) or model.trace is None:
        raise InputError("model: it is not traced, so there is no trace to save. A shape needs no PyTorch.")
    text = json.dumps(TRACE_FILE.stamped({"model": model_to_dict(model)}), separators=(",", ":"))
    TRACE_FILE.write(path, re.sub(r'(?={"(name|precision|kind)":)', "\n", text) + "\n")


def saved_model(content: Mapping[str, Any]) -> Model:
    """The model in a saved trace."""
    model = model_from_dict(TRACE_FILE.fields(content).get("model"))
    if model.trace is None:
        raise InputError("trace: missing. Trace the model again.")
    return model


def _checked_trace(data: Any) -> Trace:
    from gpumodel.readers.schema import checked

    try:
        trace = checked(_trace_form(), {"trace": data}).trace
        for name, sound in _conditions(trace):
            if not sound:
                raise InputError(f"trace.{name}: not possible.")
    except InputError as fault:
        raise InputError(f"{fault} The trace is damaged: make it again.") from None
    return trace


def _conditions(trace: Trace) -> Iterator[tuple[str, bool]]:
    yield from _in_range("", trace)
    outside = trace.params - trace.block_params
    yield "params", trace.frozen_params < trace.params and trace.idle_params < trace.params and outside >= 0
    yield "frozen_block_params", trace.frozen_block_params <= min(trace.frozen_params, trace.block_params)
    yield "frozen_params", trace.frozen_params - trace.frozen_block_params <= outside
    yield "embedding_params", max(trace.embedding_params, trace.cast_params) <= outside
    yield "passes", sorted(passes.precision for passes in trace.passes) == sorted(get_args(Precision))
    for passes in trace.passes:
        yield "passes.kernels", 0 < len(passes.kernels) < 1000
        yield "passes.kernels.faces", all(len(one.faces) == 1 for one in passes.kernels if one.kind == "attention")


def _in_range(name: str, value: Any) -> Iterator[tuple[str, bool]]:
    if dataclasses.is_dataclass(value):
        for field, inner in vars(value).items():
            yield from _in_range(f"{name}.{field}".lstrip("."), inner)
    elif isinstance(value, tuple):
        yield name, len(value) <= 6 or not isinstance(value[0], float)  # a polynomial's terms
        for inner in value:
            yield from _in_range(name, inner)
    elif isinstance(value, str):
        yield name, len(value) <= MOST_TEXT and value == printable(value)
    else:
        yield name, 0 <= value <= (MOST if isinstance(value, float) else MOST_PARAMS)
