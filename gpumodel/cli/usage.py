"""A command's help: an example, the common flags, and the names of the rest."""

from __future__ import annotations

import argparse
import textwrap
from typing import Any, NoReturn

from gpumodel.errors import InputError, shown, suggestion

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


class RareFlag(argparse.Action):
    """A flag that --help only names, and --help-all explains."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values)


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(parser.format_help(everything=True), end="")
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Refuses with one line, and takes no abbreviation for a flag."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)
        self.add_argument("--help-all", action=_HelpAll, nargs=0, help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.dest == "command" and value not in (names := action.choices or ()):
            raise InputError(f"{shown(value)} is not a command.{suggestion(value, names) or ' See --help.'}")
        super()._check_value(action, value)

    def format_help(self, everything: bool = False) -> str:
        page = argparse.HelpFormatter(self.prog, max_help_position=30, width=WIDTH)
        places = [action for action in self._actions if not action.option_strings]
        page.add_usage(None, places, [], prefix="usage: ")
        page.add_text(self.description)
        rare = []
        for group in self._action_groups:
            actions = group._group_actions
            named = [] if everything else [action for action in actions if isinstance(action, RareFlag)]
            page.start_section(group.title)
            page.add_arguments([action for action in actions if action not in named])
            page.end_section()
            if named:
                text = f"{group.title}: {' '.join(action.option_strings[0] for action in named)}"
                rare += textwrap.wrap(
                    text, WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
                )
        example = f"example: gpumodel {EXAMPLES[self.prog.removeprefix('gpumodel').strip()]}\n"
        more = "\n".join(["", "more flags, which --help-all explains:", *rare, ""]) if rare else ""
        return example + page.format_help() + more
