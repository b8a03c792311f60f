"""YAML, JSON or a command line, as keys and values."""

from __future__ import annotations

import re
from typing import Any

from gpumodel.errors import InputError
from gpumodel.readers.text import MAX_JSON_DEPTH, parse_json

MAX_CONFIG_BYTES = 1_000_000
MAX_VALUES = 20_000  # with each alias counted as what it stands for
_FLAG = re.compile(r"(?<!\S)--([\w-]+)(?:=|[ \t]+(?!--))?((?:[^\s\\]|[ \t]+(?!--|[>|&#]|\d>))*)")


def parse_document(text: str, name: str) -> dict[str, Any]:
    text = re.sub(r"(?m)^```\w*$", "", text.replace("\xa0", " "))  # as pasted from a web page
    if text.lstrip().startswith("{") and not name.lower().endswith((".yml", ".yaml")):
        return parse_json(text, name)
    return _flags(text) if is_command(text) else _parse_yaml(text, name)


def is_command(text: str) -> bool:
    return bool(_FLAG.search(text)) and not re.search(r"(?m)^[ \t{]*[\"']?\w+[\"']? *:", text)


def _flags(text: str) -> dict[str, Any]:
    """A flag without a value is on. The launcher's flags are followed by the script, which is no part of a value."""
    found = _FLAG.findall(re.sub(r"(?m)^[ \t]*#.*", "", text))
    values = {key.replace("-", "_"): re.sub(r"[ \t]+\S+\.py\b.*|[\"']", "", value).strip() for key, value in found}
    return {key: "true" if not value or value.endswith(".py") else value for key, value in values.items()}


def _parse_yaml(text: str, name: str) -> dict[str, Any]:
    import yaml

    try:
        _check_extent(text)
        document = yaml.safe_load(text)
    except InputError as refusal:
        raise InputError(f"{name}: {refusal} Check that it is the right file.") from None
    except (yaml.YAMLError, ValueError) as error:  # a date such as 2024-13-01 is a ValueError
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = " ".join(str(getattr(error, "problem", error)).split())[:100]
        raise InputError(f"{name}: not valid YAML{where} ({problem}). Correct it there.") from None
    return document if isinstance(document, dict) else {}


def _check_extent(text: str) -> None:
    """Count the values before any is built: a few lines of aliases can stand for billions."""
    import yaml

    values, sizes, open_ = 0, dict[str | None, int](), []
    for event in yaml.parse(text, yaml.SafeLoader):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_.pop()
            sizes[anchor] = values - start
        if len(open_) > MAX_JSON_DEPTH:
            raise InputError(f"nested more than {MAX_JSON_DEPTH} levels deep.")
        if values > MAX_VALUES:
            raise InputError(f"more than {MAX_VALUES:,} values, with its aliases written out.")


def flattened(document: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Every key by its dotted path, the outer ones too. What is left empty is not stated."""
    flat = {}
    for key, value in document.items():
        path = prefix + (str(key).removeprefix("fsdp_") if prefix == "fsdp_config." else str(key))
        if value not in (None, "", [], {}):
            flat[path] = value
        if isinstance(value, dict):
            flat |= flattened(value, path + ".")
    return flat
