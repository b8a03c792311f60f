"""YAML, JSON or a shell script, as keys and values; and keys and values as they are typed in each. Nothing is run."""

from __future__ import annotations

import json
import operator
import re
import shlex
from collections.abc import Iterator
from typing import Any

from gpumodel.errors import InputError
from gpumodel.readers.text import MAX_JSON_DEPTH, parse_json

Document = dict[str, Any]

MAX_CONFIG_BYTES = 1_000_000
MAX_VALUES = 20_000  # with each alias counted as what it stands for
_LONGEST_WORD = 10_000  # of a script; the rest is dropped

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*+\""""
_SHELL_TOKEN = re.compile(
    r"(?P<skipped>[\\`^][ \t]*\n|#[^\n]*|(?:\d|&)?>[>&]? *[^\s;|&]*)"  # a continued line, a comment, a redirection
    r"|(?P<end>[\n;|&]\s*+(?!--))|\s+"
    rf"|(?P<word>(?:{_QUOTED}|[$=]\((?:[^()]|\([^()]*+\))*+\)|\\\S|[^\s;|&>\\])++)",
    re.DOTALL,
)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:\[[@*]\])?(?::?[-=]([^{}]*))?\})")
_ARITHMETIC = re.compile(r"\$\((?:expr |\() *(\w+) *\\?([-+*/]) *(\w+) *\)\)?")  # $((16 / n)) or $(expr 16 / 2)
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_LAUNCH_VARIABLES = re.compile(r"CUDA_VISIBLE_DEVICES|NPROC_PER_NODE|NNODES|USE_\w+|\w*MAX_(PIXELS|TOKEN_NUM|FRAMES)")


def parse_documents(text: str, name: str) -> tuple[str, list[Document]]:
    """The text's style (yaml, json or flags), and its keys and values. A script has a document for each command."""
    text = re.sub(r"(?m)^```\w*$", "", text.replace("\xa0", " "))  # as pasted from a web page
    start = re.sub(r"(?m)^[ \t]*(//|/\*).*", "", text[:10_000]).lstrip()
    if start.startswith("{") and not name.lower().endswith((".yml", ".yaml")):
        if comment := re.search(r"(?m)(?:^|[,{])[ \t]*(//|/\*|#)", text[:10_000]):
            line = text.count("\n", 0, comment.end()) + 1
            raise InputError(f"{name}: line {line} has a comment, which JSON does not allow. Remove it.")
        return "json", [parse_json(text, name)]
    if is_script(text):
        return "flags", list(_commands(text, name))
    return "yaml", [_parse_yaml(text, name)]


def without_comments(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*", "", text)


def is_script(text: str) -> bool:
    """Whether a command comes before any line that starts with a key."""
    code = without_comments(text)
    command = re.search(r"(?m)(?<!\S)--\w|^[^:\n]{0,200} \S{1,300}\.(ya?ml|json)\b", code)
    key = re.search(r"(?m)^[ \t{]*[\"']?(?!run sh)\w+[\"']? *:", code)
    return bool(command) and (not key or (command is not None and command.start() < key.start()))


def _commands(text: str, name: str) -> Iterator[Document]:
    """Each command of a script, with the variables and arrays that earlier lines set."""
    variables: dict[str, str] = {}
    words: list[str] = []
    for count, token in enumerate(_SHELL_TOKEN.finditer(text + "\n")):
        if len(words) > MAX_VALUES or count > 10 * MAX_VALUES:
            raise InputError(f"{name}: more than {MAX_VALUES:,} values. Check that it is the right file.")
        if token["end"] and words:
            yield _flags(words, variables, name)
            words = []
        elif (word := token["word"]) and not (word in ("export", "$", "env") and not words):
            if not words and (assigned := re.fullmatch(r"(?s)([A-Za-z_]\w*)=(.*)", word)):
                value = re.sub(r"(?<!\S)#.*", "", assigned[2][1:-1]) if assigned[2][:1] == "(" else assigned[2]
                variables[assigned[1]] = _expanded(value, variables)
            elif re.fullmatch(rf'{_VARIABLE.pattern}|"\$\{{\w+\[@\]\}}"', word):  # it may hold several words
                words += _expanded(word, variables).replace("\\\n", " ").split()
            else:
                words.append(_expanded(word, variables))


def _expanded(word: str, variables: dict[str, str]) -> str:
    """A word without its quotes. A variable that is not set, or a command, stays as written, for its key to refuse."""
    parts = re.findall(rf"(?s){_QUOTED}|\\?.", word[:_LONGEST_WORD])
    plain = "".join(part[1:-1].replace('\\"', '"') if part[0] in "'\"" else part for part in parts)
    whole = _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[3] or found[0]), plain)[
        :_LONGEST_WORD
    ]
    if not (found := _ARITHMETIC.fullmatch(whole)):
        return whole
    left, right = (variables.get(operand, operand) for operand in (found[1], found[3]))
    whole_numbers = re.fullmatch(r"\d{1,9} [1-9]\d{0,8}", f"{left} {right}")
    return str(_OPERATORS[found[2]](int(left), int(right))) if whole_numbers else whole


def _flags(words: list[str], variables: dict[str, str], name: str) -> Document:
    """A flag without a value is on. `command` holds the words outside any flag, and `config` a file among them."""
    values: dict[str, list[str]] = {"command": []}
    key = "command"
    for word in words:
        if word.startswith("--"):
            key, _, value = word[2:].partition("=")
            key = key.replace("-", "_")
            values[key] = [value] if value else []
        elif word.endswith(".py") or word == "-m":  # a launcher's flags end at the script
            key = "command"
            values[key].append(word)
        elif key == "command" and word.endswith((".yml", ".yaml", ".json")):
            values["config"] = [word]
        elif key == "command" and "config" in values and "=" in word:  # LLaMA-Factory's overrides
            values[word.partition("=")[0]] = [word.partition("=")[2]]
        elif word not in ("$@", "--"):
            values[key].append(word)
    document: Document = {key: value for key, value in variables.items() if _LAUNCH_VARIABLES.fullmatch(key)}
    if devices := document.pop("CUDA_VISIBLE_DEVICES", None):
        document |= {} if "$" in devices else {"CUDA_VISIBLE_DEVICES": devices.count(",") + 1}
    command = " ".join(values.pop("command"))
    for key, given in values.items():
        text = given[0] if len(given) == 1 else ""
        document[key] = parse_json(text, f"{name}: {key}") if re.match(r'\{\s*"', text) else text or given or True
    return document | {"command": command}


def _parse_yaml(text: str, name: str) -> Document:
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


def flattened(document: dict[Any, Any], prefix: str = "") -> Document:
    """Every key by its dotted path, the outer ones too. What is left empty is not stated."""
    flat = {}
    for key, value in document.items():
        path = prefix + (str(key).removeprefix("fsdp_") if prefix == "fsdp_config." else str(key))
        if value not in (None, "", [], {}):
            flat[path] = value
        if isinstance(value, dict):
            flat |= flattened(value, path + ".")
    return flat


def typed(changes: Document, style: str) -> list[str]:
    """Each key with its value, as it is written in a file of this style."""
    import yaml

    if style == "json":
        return [json.dumps({key: value})[1:-1] for key, value in changes.items()]
    if style == "yaml":
        lines = (
            yaml.safe_dump(dict([one]), default_flow_style=True, sort_keys=False, width=10**6)
            for one in changes.items()
        )
        return [line.strip()[1:-1] for line in lines]
    words = {key: value if isinstance(value, str) else json.dumps(value) for key, value in changes.items()}
    return [f"no --{key}" if changes[key] is None else f"--{key} {shlex.quote(word)}" for key, word in words.items()]
