"""`gpumodel gpus` and `gpumodel model`."""

from __future__ import annotations

import argparse

from gpumodel.analysis.describe import gpu_text, gpus_text, model_figures, model_report
from gpumodel.analysis.scenario import SETTINGS, model_from
from gpumodel.cli import options
from gpumodel.inputs.gpu import find_gpu
from gpumodel.inputs.model import Model
from gpumodel.inputs.settings import settings_of
from gpumodel.readers.csv_output import csv_text
from gpumodel.readers.model_file import save_trace
from gpumodel.readers.models import preset_names


def register(commands: options.Commands) -> None:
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
    if args.json:
        options.print_json(model_figures(model, seq_len))
    else:
        print("\n".join(model_report(model, seq_len)))
    return 0
