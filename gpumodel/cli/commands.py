"""The list of commands, and what is the same for all of them. Each module here adds its own."""

from __future__ import annotations

import argparse
import functools
import io
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gpumodel.cli import lab, look_up, plan, rig, steps
from gpumodel.cli.options import Parser
from gpumodel.errors import InputError, shown, suggestion
from gpumodel.inputs.other_names import meant_by, setting_suggestion

MODULES = (steps, rig, plan, look_up, lab)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        import importlib.metadata  # it is slow to import

        print(importlib.metadata.version("gpumodel"))
        parser.exit()


def _parsers(only: str | None = None) -> tuple[Parser, Mapping[str, Parser]]:
    """The main parser and each command's. Together they have over a thousand flags, so `only` one may get its own."""
    parser = Parser(prog="gpumodel", description="Estimate a training step's time, memory and communication.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show program's version number and exit")
    parser.set_defaults(run=lambda _: parser.parse_args(["--help"]))
    kind: Any = functools.partial(Parser, only=only)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND [--help]", parser_class=kind)
    for module in MODULES:
        module.register(commands)
    return parser, commands.choices


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    name = arguments[0] if arguments and not arguments[0].startswith("-") else None
    parser, commands = _parsers(only=name)
    if name is not None and name not in commands:
        near = suggestion(name, commands) or " See --help."
        raise InputError(f"{shown(name)} is not a command.{near}")
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        parser, commands = _parsers()
        command = commands.get(args.command, parser)
        remedy = _remedy(unknown[0], command, commands)
        raise InputError(f"{shown(unknown[0])} is not an option of `{command.prog}`.{remedy}")
    return args


def _remedy(word: str, command: Parser, commands: Mapping[str, Parser]) -> str:
    """The commands that do take a flag, or the flag that was probably meant."""
    flag = word.partition("=")[0]
    if not word.startswith("-") and "--job" in command.flags() and os.path.isfile(word):  # noqa: PTH113
        return " Put --job before each config or log. Tables are for `gpumodel predict` and `gpumodel rig`."
    others = [f"`{other.prog}`" for other in commands.values() if flag in other.flags()]
    near = setting_suggestion(flag, command.flags()) if flag.startswith("--") else ""
    if others and not any(f"--{name.replace('_', '-')}" in command.flags() for name in meant_by(flag)):
        return f" It belongs to {' and '.join(others[:2])}."
    return near or " See --help."


def _warn(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"gpumodel: warning: {message}", file=sys.stderr)


def _prepare_streams() -> None:
    """A closed stream is None in Python, and an unbuffered one drops in silence what a short write leaves over."""
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    sys.stderr = sys.stderr or io.StringIO()
    if sys.stdout is None:
        raise InputError("the output cannot be written: standard output is closed.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        if isinstance(sys.stdout.buffer, io.FileIO) and sys.stdout is sys.__stdout__:
            sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, closefd=False)  # noqa: SIM115
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")


def _run(arguments: Sequence[str] | None) -> int:
    _prepare_streams()
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = _warn
        try:
            args = _parse(sys.argv[1:] if arguments is None else arguments)
            return int(args.run(args))
        finally:
            sys.stdout.flush()


def run(arguments: Sequence[str] | None = None) -> int:
    """Exit 0, or 1 if some rows of a table were refused, or 2 if the input was or the output cannot be written."""
    try:
        return _run(arguments)
    except InputError as refusal:
        print(f"gpumodel: {refusal}", file=sys.stderr)
        return 2
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            return 0
        print(
            f"gpumodel: {error.filename or 'the output cannot be written'}: {error.strerror or error}.", file=sys.stderr
        )
        return 2
