"""The command line. Each module here adds its commands."""

from __future__ import annotations

import argparse
import importlib.metadata
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from gpumodel.cli import claims, infer, lab, look_up, plan, rig, steps, validate
from gpumodel.core.errors import InputError, shown, suggestion

MODULES = (steps, rig, plan, infer, look_up, claims, validate, lab)


class _Parser(argparse.ArgumentParser):
    """Refuses with one line, and takes no abbreviation for a flag."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="gpumodel", description="Estimate a training step's time, memory and communication.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("gpumodel"))
    parser.set_defaults(run=lambda _: parser.parse_args(["--help"]))
    commands: Any = parser.add_subparsers(dest="command", metavar="COMMAND")
    for module in MODULES:
        module.register(commands)
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        command = commands.choices.get(args.command, parser)
        near = (
            suggestion(unknown[0].partition("=")[0], command._option_string_actions) if unknown[0][:2] == "--" else ""
        )
        raise InputError(f"{shown(unknown[0])} is not an option of `{command.prog}`.{near or ' See --help.'}")
    return args


def _warn(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"gpumodel: warning: {message}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit 0, or 1 if some rows of a table were refused, or 2 if the input was."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = _warn
            args = _parse(arguments)
            status = int(args.run(args))
            sys.stdout.flush()
            return status
    except InputError as refusal:
        print(f"gpumodel: {refusal}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
