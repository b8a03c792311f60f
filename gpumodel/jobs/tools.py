"""Training tools' configs, read and written by the tables of data/tools.toml."""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumodel.errors import InputError, refused_in
from gpumodel.inputs.cluster import SIZE
from gpumodel.jobs.documents import flattened
from gpumodel.jobs.facts import LAUNCHER, File, checked, parse_facts
from gpumodel.paths import DATA

_OFF = ("false", "no", "none", "null", "0", "auto")  # DeepSpeed's auto leaves a value to the Trainer
_OPEN_ENDED = ("optimizer", "attention", "lora_targets")  # tools know more of these than the model does


class Tool(NamedTuple):
    label: str
    marks: list[str]
    rank: int
    defaults: str
    states: str
    keys: dict[str, str | dict[str, str]]
    harmless: re.Pattern[str]
    advice: dict[str, str]


@functools.cache
def tools() -> dict[str, Tool]:
    tables = tomllib.loads((DATA / "tools.toml").read_text(encoding="utf-8"))
    found = {}
    for name, own in tables.items():
        shared = [*(tables[other] for other in own.get("uses", ())), own]
        harmless = "|".join(pattern for table in shared for pattern in table.get("harmless", "").split())
        found[name] = Tool(
            **{field: own.get(field, "") for field in ("label", "marks", "rank", "defaults", "states")},
            keys={key: rule for table in shared for key, rule in table.get("keys", {}).items()},
            harmless=re.compile(f"(?:{harmless})(?:\\..*)?"),
            advice={change: text for table in shared for change, text in table.get("advice", {}).items()},
        )
    return found


def has_mark(text: str) -> bool:
    """Whether the text seems meant as a config, before it is parsed."""
    marks = "|".join(mark.replace("_", "[_-]") for tool in tools().values() for mark in tool.marks)
    return bool(re.search(rf"(?:^[ \t]*|[\"'{{])(?:{marks})[\"']? *:|--(?:{marks})\b", text, re.MULTILINE))


def read_config(document: dict[str, Any], name: str, tool: str = "") -> Iterator[File]:
    """The config, and a DeepSpeed config that is written inside it. Nothing, if it is no tool's."""
    # On a command line, the launcher's flags stand beside the trainer's
    by_rank = sorted(tools(), key=lambda one: tools()[one].rank == LAUNCHER)
    tool = tool or next((one for one in by_rank if document.keys() & tools()[one].marks), "")
    if not tool:
        return
    if isinstance(document.get("deepspeed"), dict):
        yield from read_config(document["deepspeed"], name, "deepspeed")
        document = {**document, "deepspeed": None}
    table, values = tools()[tool], flattened(document)
    file = File(name, table.label, table.rank, tool, None, parse_facts(table.states), parse_facts(table.defaults))
    # A section's own rule comes before those of the keys inside it
    for key in sorted((key for key in table.keys if key in values), key=lambda key: "." in key):
        with refused_in(name):
            if not _read_key(file, key, values[key], table.keys[key]):
                file.ignored[key] = values[key]
    for key, value in values.items():
        if not (key in table.keys or isinstance(value, dict) or _is_off(value) or table.harmless.fullmatch(key)):
            file.ignored[key] = value
    yield file


def _is_off(value: Any) -> bool:
    return _word(value) in _OFF


def _word(value: Any) -> str:
    return str(value).strip().lower().removesuffix(".0")


def _read_key(file: File, key: str, value: Any, rule: str | dict[str, str]) -> bool:
    """Add what the key says to the file's facts. False if the model has no setting for that."""
    if isinstance(rule, dict):
        words = (
            value
            if isinstance(value, list)
            else [value]
            if isinstance(value, dict)
            else str(value).replace(",", " ").split()
        )
        rows = [rule.get(_word(word), "" if _is_off(word) else rule.get("*")) for word in words]
        file.stated |= parse_facts(" ".join(filter(None, rows)))
        return None not in rows
    if rule in ("file", "deepspeed"):
        if isinstance(value, str) and not _is_off(value):
            file.names[key] = value
            file.stated |= {"framework": "deepspeed"} if rule == "deepspeed" else {}
    elif _word(value) not in ("auto", "none"):
        try:
            file.stated[rule] = checked(rule, value, key)
        except InputError:
            if rule not in _OPEN_ENDED:
                raise
            return False
    return True


def spelling(tool: str, name: str, value: Any) -> str | None:
    """How this tool's config sets a setting, if it can."""
    table = tools()[tool]
    key = next((key for key in reversed(table.keys) if table.keys[key] == name), None)
    if advice := table.advice.get(f"{name}={value}"):
        return advice.replace("{key}", key or "")
    if key is None or "." in key or isinstance(value, str) or name in SIZE:  # a launcher's flag is no key
        return None
    return f'"{key}": {value:g}' if tool == "deepspeed" else f"{key}: {value:g}"
