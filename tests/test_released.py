"""What a release offered keeps working: names, signatures, attributes, flags, columns and JSON keys.

fixtures/released.json records them. It only grows: add to it at a release, and never take from it.
"""

import contextlib
import csv
import functools
import inspect
import io
import json
import pkgutil
import shlex
from pathlib import Path

import pytest

import gpumodel as gm
from gpumodel.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "released.json").read_text(encoding="utf-8"))


def printed(command):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.chdir(FIXTURES), contextlib.suppress(SystemExit):
        main(shlex.split(command))
    return out.getvalue()


def keys(value, prefix=""):
    """The path of every key in a JSON value."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in (prefix + name, *keys(item, f"{prefix}{name}."))}
    return set()


def parameters(function):
    """The names that may be given by position, in order; those by keyword alone; and those that must be given."""
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    found = [each for each in signature.parameters.values() if each.name != "self"]
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    names = {each: marks.get(each.kind, each.name) for each in found}
    return {
        "positional": [names[each] for each in found if each.kind < each.KEYWORD_ONLY],
        "keyword": [names[each] for each in found if each.kind >= each.KEYWORD_ONLY],
        "required": [each.name for each in found if each.default is each.empty and each.kind not in marks],
    }


@functools.cache
def result(call):
    return eval(call, {"gm": gm, "RIG": FIXTURES / "rig_version_1.json"})


def test_exported_names_stay():
    assert set(RELEASED["exported"]) <= set(gm.__all__)


@pytest.mark.parametrize("name", RELEASED["imports"])
def test_imports_take_the_same_arguments(name):
    found, then = pkgutil.resolve_name(name), RELEASED["imports"][name]
    if then is not None:
        now = parameters(found)
        assert now["positional"][: len(then["positional"])] == then["positional"]
        assert set(then["keyword"]) <= {*now["positional"], *now["keyword"]}
        assert set(now["required"]) <= set(then["required"])


@pytest.mark.parametrize("call", RELEASED["attributes"])
def test_results_keep_their_attributes(call):
    assert [name for name in RELEASED["attributes"][call] if not hasattr(result(call), name)] == []


@pytest.mark.parametrize("call", RELEASED["columns"])
def test_tables_keep_their_columns(call):
    assert set(RELEASED["columns"][call]) <= set(result(call).columns)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(command):
    assert set(RELEASED["flags"][command]) <= set(printed(f"{command} --help").replace(",", " ").split())


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_keeps_its_keys(command):
    assert set(RELEASED["json"][command]) <= keys(json.loads(printed(command)))


@pytest.mark.parametrize("command", RELEASED["csv"])
def test_csv_keeps_its_columns(command):
    assert set(RELEASED["csv"][command]) <= set(next(csv.reader(printed(command).splitlines())))


@pytest.mark.parametrize("setting", RELEASED["choices"])
def test_choices_are_still_taken(setting):
    for value in RELEASED["choices"][setting]:
        assert getattr(gm.Training(**{setting: value}), setting) == value


def test_card_names_keep_their_meaning():
    assert {typed: gm.GPU.named(typed).name for typed in RELEASED["gpus"]} == RELEASED["gpus"]
