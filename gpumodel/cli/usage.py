"""A command's help: an example, the common flags, and the names of the rest."""

from __future__ import annotations

import argparse
import functools
import itertools
import re
import textwrap
from typing import Any, NoReturn, Protocol

from gpumodel.errors import InputError

WIDTH = 110
EXAMPLES = {
    "": "estimate --model llama-3-8b --gpu 4x4090 --finetune lora --checkpointing full",
    "estimate": "estimate --model llama-3-8b --gpu 4x4090 --finetune lora --checkpointing full",
    "explain": "explain --model gpt2 --gpu 4x4090 --micro-batch 8",
    "crossover": "crossover --model llama-3-8b --gpu 8x4090 --strategy fsdp --over bus_gb_s",
    "sweep": "sweep --model gpt2 --gpu 2x4090 4x4090 --micro-batch 1..16 > sweep.csv",
    "predict": "predict runs.csv --gpu 4090 > results.csv",
    "rig": "rig nccl.txt topo.txt runs.csv --out rig.json",
    "diagnose": "diagnose --model gpt2 --gpu 2x4090 --micro-batch 8 --measured-step-time-s 0.4",
    "job": "job qlora.yml train.log",
    "probe": "probe --out rig.json",
    "plan": "plan --model llama-3-8b --gpu 8x4090 --global-batch-tokens 1M",
    "compare": "compare 4x4090 8x3090 --model gpt2 --tokens 20B",
    "infer": "infer --model llama-3-8b --gpu 4090 --prompt-tokens 2000",
    "gpus": "gpus 4090",
    "model": "model llama-3-8b",
    "claims": "claims 3",
    "spec": "spec 4090 330 TFLOPS",
    "validate": "validate",
    "lab": "lab",
    "app": "app",
}


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        parser.explain_rare_flags()
        parser.print_help()
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Refuses with one line, and takes no abbreviation for a flag."""

    def __init__(self, **keywords: Any) -> None:
        layout = functools.partial(argparse.HelpFormatter, max_help_position=30, width=WIDTH)
        super().__init__(allow_abbrev=False, formatter_class=layout, **keywords)
        self.add_argument("--help-all", action=_HelpAll, nargs=0, help=argparse.SUPPRESS)
        self.rare: dict[str, list[tuple[argparse.Action, str | None]]] = {}  # by title, each with its help

    def make_rare(self, flag: argparse.Action, title: str = "options") -> None:
        """--help then only names the flag, and --help-all explains it."""
        self.rare.setdefault(title, []).append((flag, flag.help))
        flag.help = argparse.SUPPRESS

    def explain_rare_flags(self) -> None:
        for flag, about in itertools.chain(*self.rare.values()):
            flag.help = about
        self.rare = {}

    def flags(self) -> list[str]:
        rare = (flag.option_strings[0] for flag, _ in itertools.chain(*self.rare.values()))
        return [*re.findall(r"--[\w-]+", self.format_usage()), *rare, "--help", "--help-all"]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        example = f"example: gpumodel {EXAMPLES[self.prog.removeprefix('gpumodel').strip()]}\n"
        more = ["", "more flags, which --help-all explains:"] if self.rare else []
        for title, flags in self.rare.items():
            text = f"{title}: {' '.join(flag.option_strings[0] for flag, _ in flags)}"
            more += textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
        usage = self.format_usage()
        without_flags = " ".join(re.sub(r"\[-[^\]]*\]+", "", usage).split())
        return (
            example + super().format_help().replace(usage, f"{without_flags}\n") + "".join(f"{line}\n" for line in more)
        )


class Commands(Protocol):
    """What argparse's `add_subparsers` returns."""

    def add_parser(self, name: str, *, help: str, description: str | None = None) -> Parser: ...
