"""A model from whatever names it: a preset, a parameter count, a config.json, its folder, or a hub name."""

from __future__ import annotations

import functools
import numbers
import os
import re

from gpumodel.core.errors import InputError, shown, suggestion
from gpumodel.core.settings import parse_count, squeezed
from gpumodel.core.workload.model import FEWEST_PARAMS, Model, presets


def _key(name: str) -> str:
    """A name without case or punctuation, except between digits: llama-27b is not llama-2-7b."""
    return squeezed(re.sub(r"(?<=\d)[\W_]+(?=\d)", "dot", name))


@functools.cache
def _presets_as_typed() -> dict[str, Model]:
    return {_key(name): model for name, model in presets().items()}


def read_model(source: object, hub: bool = True) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, numbers.Real):
        return Model(params=source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"model: {shown(source)} is not allowed. Use a name, a path or a gpumodel.Model.")
    name = os.fspath(source).strip()
    if isinstance(source, str) and "/" not in name:
        if _key(name) in _presets_as_typed():
            return _presets_as_typed()[_key(name)]
        if (params := parse_count(name)) is not None:
            if params < FEWEST_PARAMS:
                raise InputError(f"model: {shown(name)} is too few parameters. Give the size with its unit, as in 8B.")
            return Model(name, params=params)
    path = os.path.expanduser(name)  # noqa: PTH111
    on_disk = name and os.path.exists(path)  # noqa: PTH110  (unlike Path.exists, it takes any text)
    if on_disk or not isinstance(source, str) or name.lower().endswith(".json") or name.startswith((".", "/", "~")):
        from gpumodel.readers.config import read_config

        return read_config(path)
    if hub and re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        from gpumodel.readers.config import read_hub_config

        return read_hub_config(name)
    near = suggestion(name, presets()) or f" The presets are {', '.join(presets())}."
    raise InputError(f"model: {shown(name)} is not known.{near} A size such as 8B or a config.json also works.")
