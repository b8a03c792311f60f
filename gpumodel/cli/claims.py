"""`gpumodel claims` and `gpumodel spec`."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence

from gpumodel.cli import options
from gpumodel.errors import InputError
from gpumodel.guides.claims import claims
from gpumodel.guides.metrics import METRICS
from gpumodel.guides.scorecard import command_text
from gpumodel.guides.spec_sheet import explain_spec
from gpumodel.guides.subject import typed_changes
from gpumodel.inputs.gpu import GPU, find_gpu


def register(commands: options.Commands) -> None:
    about = "With no ID, print a scorecard of all claims; with IDs, print their working."
    judge = commands.add_parser("claims", help="judge what buying guides and forums claim", description=about)
    judge.add_argument("ids", nargs="*", metavar="ID", help="a claim's number")
    judge.add_argument("--file", metavar="FILE", help="your own claims, as TOML")
    judge.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change an assumption or a figure of the card; versus.NAME changes the second scenario of a ratio",
    )
    judge.add_argument("--metrics", action="store_true", help="list the metrics that a claim can state")
    options.add_details(judge, "each claim in full, with its claimed and computed figures")
    options.add_files(judge)
    options.add_json(judge)
    judge.set_defaults(run=_claims)

    spec = commands.add_parser("spec", help="say what a quoted TFLOPS, TOPS or GB/s figure is")
    spec.add_argument("gpu", metavar="GPU", help="the card, such as 4090 or H100 SXM")
    spec.add_argument("figure", nargs="+", metavar="FIGURE", help="such as 330, 1321 TOPS or 900 GB/s")
    spec.add_argument("--gpu-table", metavar="FILE", help="your own GPUs")
    options.add_json(spec)
    spec.set_defaults(run=_spec)


def _claims(args: argparse.Namespace) -> int:
    if args.metrics:
        helps = {name: metric.help for name, metric in METRICS.items()}
        return options.print_answer(args, helps, "\n".join(f"{name:<33}{text}" for name, text in helps.items()))
    settings, versus = typed_changes(args.set)
    card = claims(*args.ids, file=args.file, versus=versus, rig=args.rig, gpus=args.gpu_table, **settings)
    text = command_text(card, chosen=bool(args.ids), details=args.details)
    return options.print_answer(args, [one.to_dict() for one in card], text)


def _card_and_figure(words: list[str], gpus: Sequence[GPU]) -> tuple[GPU, str]:
    """Either may take several words. The card is the longest start that names one."""
    for end in range(len(words), 0, -1):
        try:
            gpu = find_gpu(" ".join(words[:end]), gpus)
        except InputError:
            continue
        if end == len(words):
            raise InputError(f"figure: missing. Give it after the {gpu.name}'s name, such as 330 or 900 GB/s.")
        return gpu, " ".join(words[end:])
    last_number = max((at for at, word in enumerate(words) if at and word[:1].isdigit()), default=-1)
    return find_gpu(" ".join(words[:last_number]), gpus), ""  # refused, with what it may mean


def _spec(args: argparse.Namespace) -> int:
    reading = explain_spec(*_card_and_figure([args.gpu, *args.figure], options.known_gpus(args)))
    return options.print_answer(args, dataclasses.asdict(reading), reading)
