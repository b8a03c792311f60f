"""What the commands share: settings as flags, the ways to print, and the layout of --help."""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.calibration.rigs.factors import as_rig
from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import with_counts
from gpumodel.inputs.gpu import FIGURES, GPU, listed_gpus
from gpumodel.inputs.model import Model
from gpumodel.inputs.settings import Setting, settings_of
from gpumodel.inputs.training import Training
from gpumodel.jobs import Job, Named, read_job
from gpumodel.jobs.logs import MAX_LOG_BYTES
from gpumodel.readers.tables import csv_chunks, own_gpus
from gpumodel.reports.notes import flag
from gpumodel.reports.words import WIDTH

if TYPE_CHECKING:
    import pandas as pd


COMMON = {"model", "gpu", "seq_len", "micro_batch", "grad_accum", "strategy", "finetune", "checkpointing"}
COMMON |= {"host", "cpu", "bus_gb_s"}
"""The settings of a scenario that --help explains. It names the others."""


def add_flags(
    parser: Parser, settings: Mapping[str, Setting], title: str = "", rare: bool = False, **keywords: Any
) -> None:
    """A flag for each setting. Values stay text: the settings check themselves. --help only names `rare` ones."""
    if not parser.in_use:
        return
    group = parser.add_argument_group(title) if title else parser
    for name, declared in settings.items():
        metavar = {bool: "yes|no", int: "N", float: "X"}.get(declared.kind, "NAME")
        alone = {"nargs": "?", "const": "yes"} if declared.kind is bool else {}
        about = declared.described().replace("%", "%%")
        added = group.add_argument(flag(name), metavar=metavar, help=about, **{**alone, **keywords})
        if rare or (name in SETTINGS and name not in COMMON):
            parser.make_rare(added, title or "options")


def add_files(parser: Parser) -> None:
    parser.add_argument("--rig", metavar="FILE", help="a rig.json from `gpumodel rig`")
    about = "your own GPUs, with the columns of `gpumodel gpus --csv`"
    parser.make_rare(parser.add_argument("--gpu-table", metavar="FILE", help=about))


def add_scenario(parser: Parser, **keywords: Any) -> None:
    """Every setting of a scenario, in groups."""
    groups = {"training": settings_of(Training), "the model's shape": settings_of(Model), "the GPU's figures": FIGURES}
    first = {
        name: declared for name, declared in SETTINGS.items() if all(name not in group for group in groups.values())
    }
    for title, settings in {"the model and the cluster": first, **groups}.items():
        add_flags(parser, settings, title, **keywords)
    add_files(parser)


def add_job(parser: Parser) -> None:
    about = "a training config or its log; repeat it for several. Flags override what they say"
    parser.add_argument("--job", action="append", default=[], metavar="FILE", help=about)


def source(file: str) -> Named | Path:
    return Named("Standard input", sys.stdin.buffer.read(MAX_LOG_BYTES + 1)) if file == "-" else Path(file)


def job(args: argparse.Namespace) -> Job | None:
    return read_job(*map(source, args.job)) if getattr(args, "job", None) else None


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_details(parser: Parser, about: str = "also print the breakdown and every note") -> None:
    parser.add_argument("--details", action="store_true", help=about)


def known_gpus(args: argparse.Namespace) -> list[GPU]:
    """The user's own cards, and then the listed ones."""
    return [*own_gpus(args.gpu_table), *listed_gpus()]


def given(args: argparse.Namespace, names: Mapping[str, Setting] = SETTINGS) -> dict[str, Any]:
    """The settings that were given as flags. `--gpu 4x4090` gives two, and may name a card of --gpu-table."""
    settings = {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}
    for name, value in settings.items():
        if isinstance(value, list) and names[name].kind in (int, float):
            _refuse_split_numbers(name, value)
    return with_counts(settings, own_gpus(getattr(args, "gpu_table", None)))


def _refuse_split_numbers(name: str, values: list[str]) -> None:
    """A value with a leading zero is the tail of a number such as 1,024."""
    for value in values[1:]:
        if re.match(r"0\d", value):
            raise InputError(
                f"{name}: {shown(value)} looks like the end of a number with a comma in it. "
                "Commas separate values here, so write numbers without them, as in 1024,2048."
            )


def scenario(args: argparse.Namespace) -> Scenario:
    return Scenario.of(rig=as_rig(args.rig), job=job(args), **given(args))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_answer(args: argparse.Namespace, data: object, text: object) -> int:
    """Print `data` under --json, and otherwise `text`. The exit status is 0."""
    if args.json:
        print_json(data)
    else:
        print(text)
    return 0


def print_table(table: pd.DataFrame) -> int:
    """Print CSV. The exit status is 1 if any row has an error."""
    sys.stdout.writelines(csv_chunks(table))
    refused = int((table["error"] != "").sum())
    if refused:
        print(
            f"gpumodel: {refused:,} of {len(table):,} rows have no result; the error column says why.", file=sys.stderr
        )
    return 1 if refused else 0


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
    "hosts": "hosts --gpu 8x4090",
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
    """Refuses with one line, and takes no abbreviation for a flag. `only` is the command that runs, if it is known."""

    def __init__(self, only: str | None = None, **keywords: Any) -> None:
        layout = functools.partial(argparse.HelpFormatter, max_help_position=30, width=WIDTH)
        super().__init__(allow_abbrev=False, formatter_class=layout, **keywords)
        self.command = self.prog.removeprefix("gpumodel").strip()
        self.in_use = only in (None, self.command)
        self.add_argument("--help-all", action=_HelpAll, nargs=0, help=argparse.SUPPRESS)
        self.rare: dict[str, list[tuple[argparse.Action, str | None]]] = {}  # by title, each with its help

    def make_rare(self, action: argparse.Action, title: str = "options") -> None:
        """--help then only names the flag, and --help-all explains it."""
        self.rare.setdefault(title, []).append((action, action.help))
        action.help = argparse.SUPPRESS

    def explain_rare_flags(self) -> None:
        for action, about in itertools.chain(*self.rare.values()):
            action.help = about
        self.rare = {}

    def flags(self) -> list[str]:
        rare = (flag.option_strings[0] for flag, _ in itertools.chain(*self.rare.values()))
        return [*re.findall(r"--[\w-]+", self.format_usage()), *rare, "--help", "--help-all"]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        example = f"example: gpumodel {EXAMPLES[self.command]}\n"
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
