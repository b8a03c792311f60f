"""Training tools' configs, read by the tables of data/tools.toml, whose first lines explain them."""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpumodel.errors import InputError, refused_in
from gpumodel.inputs.training import spares_experts
from gpumodel.jobs.documents import Document, flattened, without_comments
from gpumodel.jobs.facts import JobFile, Unmodelled, checked, parse_facts
from gpumodel.paths import DATA

_OFF = ("false", "no", "none", "null", "0", "auto")  # DeepSpeed's auto leaves a value to the Trainer
_OPEN_ENDED = {
    "optimizer": "optimizer",
    "lora_targets": "targets",
}  # tools know more values: the reason to refuse those
_METHOD = "name or command"  # stands as a key for the method that those give
_METHODS = re.compile(r"(?<![a-z])(sft|dpo|orpo|kto|cpo|simpo|grpo|rloo|ppo|reward|gkd|distillation)(?![a-z])")


class Tool(NamedTuple):
    label: str
    command: str
    marks: list[str]
    rank: int
    defaults: str
    states: str
    deepspeed_if: str
    keys: dict[str, str | dict[str, str]]
    kinds: dict[str, re.Pattern[str]]  # of the other keys: harmless, slight, or a reason to refuse them
    implies: dict[str, str]
    conflicts: list[str]
    edits: list[tuple[str, str]]
    sharding: list[tuple[str, str]]


class Reason(NamedTuple):
    says: str
    flags: str = ""
    remedy: str = ""
    when: str = ""


@functools.cache
def tables() -> dict[str, Any]:
    return tomllib.loads((DATA / "tools.toml").read_text(encoding="utf-8"))


def reason(name: str) -> Reason:
    return Reason(**tables()["reasons"][name])


@functools.cache
def tools() -> dict[str, Tool]:
    return {name: _tool(table) for name, table in tables().items() if "label" in table}


def _tool(own: dict[str, Any]) -> Tool:
    shared = [*(tables()[other] for other in own.get("uses", ())), own]

    def rows(part: str) -> list[tuple[str, Any]]:
        return [row for table in shared for row in table.get(part, {}).items()]

    patterns = {kind: " ".join(table.get(kind, "") for table in shared) for kind in ("harmless", "slight")}
    for kind, keys in sorted(rows("refused"), key=lambda row: row[0] == "other"):
        patterns[kind] = f"{patterns.get(kind, '')} {keys}"
    return Tool(
        **{field: own.get(field, "") for field in ("label", "command", "marks", "rank", "defaults", "states")},
        deepspeed_if=next((table["deepspeed_if"] for table in shared if "deepspeed_if" in table), ""),
        keys=dict(rows("keys")),
        kinds={kind: re.compile(rf"(?:{'|'.join(keys.split())})(?:\..*)?") for kind, keys in patterns.items()},
        implies=dict(rows("implies")),
        conflicts=[condition for table in shared for condition in table.get("conflicts", ())],
        edits=rows("edits"),
        sharding=rows("sharding"),
    )


def word(value: Any) -> str:
    return str(value).strip().lower().removesuffix(".0")[:300]


@functools.cache
def tests_in(condition: str) -> list[tuple[str, bool, re.Pattern[str]]]:
    """Each name of a condition, whether its pattern should fit, and that pattern."""
    parts = (part.partition("=") for part in condition.split())
    return [(name.rstrip("!"), name[-1] != "!", re.compile(pattern)) for name, _, pattern in parts]


def holds(condition: str, facts: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Whether a condition holds for these facts, in a file with these keys' values."""
    for name, wanted, pattern in tests_in(condition):
        found = values.get(name[4:]) if name.startswith("has.") else facts.get(name)
        if isinstance(found, bool) and not name.startswith("has."):
            found = "yes" if found else "no"
        if bool(pattern.fullmatch("" if found is None else word(found))) != wanted:
            return False
    return True


def refuse_foreign(text: str, name: str) -> None:
    """Other tools use some of the same keys, with other meanings and defaults."""
    code = without_comments(text)
    for tool, pattern in tables()["foreign"].items():
        if re.search(pattern, code, re.MULTILINE):
            raise InputError(f"{name}: a job of {tool}, whose files are not read. Describe it with flags instead.")


def has_mark(text: str) -> bool:
    """Whether the text seems meant as a config, before it is parsed."""
    marks = "|".join(mark.partition("+")[0].replace("_", "[_-]") for tool in tools().values() for mark in tool.marks)
    commands = "|".join(tool.command for tool in tools().values() if tool.command)
    return bool(re.search(rf"(?:^[ \t]*|[\"'{{])(?:{marks})[\"']? *:|--(?:{marks}|config)\b|{commands}", text, re.M))


def tool_of(document: Document, style: str) -> str:
    """The tool that a command starts, or else the first whose marks the keys have; '' if there is none."""
    command = str(document.get("command"))[:2000] if style == "flags" else ""
    for name, tool in tools().items():
        if tool.command and re.search(tool.command, command):
            return name
    for name, tool in tools().items():
        takes_style = style != "flags" or name not in ("axolotl", "deepspeed")  # flags like theirs are a script's own
        if takes_style and any(document.keys() >= set(mark.split("+")) for mark in tool.marks):
            return name
    return ""


def method_in(document: Document, name: str) -> str | None:
    """TRL's configs do not say which trainer takes them, so its command or script does, or else the names in them."""
    if found := _METHODS.findall(str(document.get("command", "")).lower()):
        return found[-1]
    names = [name, *(str(document.get(key, "")) for key in ("output_dir", "hub_model_id", "run_name"))]
    methods = {found for one in names for found in _METHODS.findall(re.split(r"[/\\]", one.lower())[-1])}
    if len(methods) > 1 and "beta" in document:  # the model that it starts from
        methods.discard("sft")
    return methods.pop() if len(methods) == 1 and methods != {"sft"} else None


def read_config(document: Document, name: str, tool: str, style: str) -> Iterator[JobFile]:
    """The config, and then a DeepSpeed config that is written inside it."""
    table, inner = tools()[tool], document.get("deepspeed")
    values = flattened({**document, "deepspeed": None} if isinstance(inner, dict) else document)
    if _METHOD in table.keys and (method := method_in(document, name)):
        values[_METHOD] = method
    file = JobFile(name, table.label, table.rank, tool, style, document, values)
    file.stated |= parse_facts(table.states)
    file.defaults |= parse_facts(table.defaults)
    with refused_in(name):
        # A section's own rule comes before those of the keys inside it
        for key in sorted((key for key in table.keys if key in values), key=lambda key: "." in key):
            _read_key(file, key, table.keys[key])
    for key, value in values.items():
        if key in table.keys or isinstance(value, dict) or _is_off(key, value):
            continue
        kind = _kind(tool, key[:200])
        if kind == "slight":
            file.ignored[key] = value
        elif kind != "harmless":
            file.unmodelled.append(Unmodelled(name, key, value, kind))
    yield file
    if isinstance(inner, dict):
        for one in read_config(inner, name, "deepspeed", style):
            one.document = {}  # it is edited as part of the file that holds it
            yield one


@functools.lru_cache(maxsize=4096)
def _kind(tool: str, key: str) -> str:
    """A key that no table has counts as slight: it is named in the answer."""
    return next((kind for kind, pattern in tools()[tool].kinds.items() if pattern.fullmatch(key)), "slight")


def _is_off(key: str, value: Any) -> bool:
    return word(value) in _OFF or (word(value) == "1" and key.endswith(("_size", "_degree")))


def _read_key(file: JobFile, key: str, rule: str | dict[str, str]) -> None:
    """Add what the key says to the file's facts."""
    value = file.values[key]
    if isinstance(rule, dict):
        several = isinstance(value, str) and key != "command"
        for one in value.replace(",", " ").split() if several else value if isinstance(value, list) else [value]:
            rows = (row for pattern, row in rule.items() if re.fullmatch(pattern, word(one), re.DOTALL))
            if word(one) in _OFF:  # it needs a row that names it
                rows = (row for pattern, row in rule.items() if word(one) in pattern.split("|"))
            facts, _, refusal = next(rows, "" if word(one) in _OFF else "!other").partition("!")
            file.stated |= parse_facts(facts)
            file.unmodelled += [Unmodelled(file.name, key, one, refusal)] * bool(refusal)
    elif rule in ("file", "deepspeed"):
        if isinstance(value, str) and word(value) not in _OFF:
            file.names[key] = value
            file.stated |= {"framework": "deepspeed"} if rule == "deepspeed" else {}
    elif word(value) not in ("auto", "none", "gpu"):
        try:
            file.stated[rule] = checked(rule, value, key)
            if rule == "lora_targets" and isinstance(value, list) and spares_experts(value):
                file.stated["lora_on_experts"] = False
        except InputError:
            if rule not in _OPEN_ENDED:
                raise
            file.unmodelled.append(Unmodelled(file.name, key, value, _OPEN_ENDED[rule]))


def shipped_config(path: str) -> JobFile | None:
    """The DeepSpeed config that a tool ships under this name."""
    for pattern, facts in tables()["shipped"].items():
        if re.fullmatch(pattern, path[-300:]):
            stated = {"framework": "deepspeed", **parse_facts(facts)}
            return JobFile(path, "as the tool ships it", tools()["deepspeed"].rank, stated=stated)
    return None
