"""A model from whatever names it: a preset, a size, a config.json, its folder, a saved trace or a hub name."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import re

from gpumodel.errors import InputError, shown, suggestion
from gpumodel.inputs.model import FEWEST_PARAMS, Model, presets
from gpumodel.inputs.settings import parse_count, squeezed
from gpumodel.paths import DATA
from gpumodel.readers.config import read_config, read_hub_config

TRACES = DATA / "traces"

_SIZE = re.compile(r"e?[\dx.]+[bm]")
# Words that follow a model's size and leave its shape alone: its tuning, its number format, its month of release
_SAME_SHAPE = re.compile(
    r"instruct|it|chat|base|pt|thinking|hf|unsloth|2\d[01]\d|[01]\d2\d|"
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
    """The preset that a hub's or a folder's name means. Any word that might change the shape rules a preset out."""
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
    return dataclasses.replace(preset, stored_bits=bits_in_name(name)) if preset and bits_in_name(name) else preset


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
    near = suggestion(name, preset_names())
    raise InputError(f"model: {shown(name)} is not known.{near} Give a preset, a size such as 8B, or a config.json.")
