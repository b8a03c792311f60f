"""The commands that look something up: `gpumodel hosts`, `gpus`, `model`, `claims`, `spec` and `validate`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Sequence

from gpumodel.analysis.catalogue import gpu_text, gpus_text, host_records, hosts_text, model_figures, model_report
from gpumodel.analysis.scenario import SETTINGS, model_from
from gpumodel.calibration.validate import validate
from gpumodel.cli import options
from gpumodel.errors import InputError
from gpumodel.guides.claims import claims, command_text
from gpumodel.guides.metrics import METRICS
from gpumodel.guides.spec_sheet import explain_spec
from gpumodel.guides.subject import typed_changes
from gpumodel.inputs.gpu import GPU, find_gpu
from gpumodel.inputs.model import Model
from gpumodel.inputs.settings import settings_of
from gpumodel.readers.models import preset_names, save_trace
from gpumodel.readers.tables import csv_text


def register(commands: options.Commands) -> None:
    hosts = commands.add_parser("hosts", help="list the machines whose bus bandwidth has been measured")
    hosts.add_argument("--gpu", metavar="NAME", help="only those with this card, such as 4090 or 8x4090")
    options.add_json(hosts)
    hosts.set_defaults(run=_hosts)

    gpus = commands.add_parser("gpus", help="list the GPUs and their figures")
    gpus.add_argument("name", nargs="?", help="show every figure of one card, with its sources")
    gpus.add_argument("--gpu-table", metavar="FILE", help="your own GPUs, listed first")
    gpus.add_argument("--csv", action="store_true", help="print every column as CSV")
    options.add_json(gpus)
    gpus.set_defaults(run=_gpus)

    about = f"Presets: {', '.join(preset_names())}."
    model = commands.add_parser("model", help="a model's parameters, FLOPs and KV cache", description=about)
    model.add_argument("model", nargs="?", metavar="NAME_OR_PATH", help=SETTINGS["model"].help)
    options.add_flags(model, {"seq_len": SETTINGS["seq_len"], **settings_of(Model)})
    model.add_argument("--save", metavar="FILE", help="save the trace of a config.json that had to be traced")
    options.add_json(model)
    model.set_defaults(run=_model)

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

    parser = commands.add_parser("validate", help="errors against published runs, leaving one source out at a time")
    parser.add_argument("--markdown", action="store_true", help="print only the summary, as docs/accuracy.md has it")
    options.add_json(parser)
    parser.set_defaults(run=_validate)


def _hosts(args: argparse.Namespace) -> int:
    return options.print_answer(args, host_records(args.gpu), hosts_text(args.gpu))


def _gpus(args: argparse.Namespace) -> int:
    gpus = options.known_gpus(args)
    if args.name is not None:
        gpus = [find_gpu(args.name, gpus)]
    if args.json:
        options.print_json([vars(gpu) for gpu in gpus])
    elif args.csv:
        print(csv_text([vars(gpu) for gpu in gpus]), end="")
    else:
        print(gpus_text(gpus) if args.name is None else gpu_text(gpus[0]))
    return 0


def _model(args: argparse.Namespace) -> int:
    model = model_from(options.given(args))
    seq_len = model.usual_seq_len if args.seq_len is None else SETTINGS["seq_len"].check("seq_len", args.seq_len)
    if args.save is not None:
        save_trace(model, args.save)
    return options.print_answer(args, model_figures(model, seq_len), "\n".join(model_report(model, seq_len)))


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


def _validate(args: argparse.Namespace) -> int:
    found = validate()
    if args.json:
        tables = {"summary": found.summary(), "sources": found.sources()}
        figures = {name: json.loads(table.to_json(orient="index")) for name, table in tables.items()}
        options.print_json({**figures, "fits": found.fit_counts()})
    else:
        print(found.headline() if args.markdown else found)
    return 0
