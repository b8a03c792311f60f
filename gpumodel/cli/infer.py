"""`gpumodel infer`."""

from __future__ import annotations

import argparse

from gpumodel.api import infer, infer_table
from gpumodel.cli import options
from gpumodel.errors import InputError
from gpumodel.inference.infer import served_text
from gpumodel.inference.serving import INFERENCE_SETTINGS
from gpumodel.inference.settings import Inference
from gpumodel.inputs.settings import settings_of
from gpumodel.reports.naming import flag


def register(commands: options.Commands) -> None:
    parser = commands.add_parser("infer", help="prefill and decode speed, the KV cache and fit")
    parser.add_argument(
        "table", nargs="?", metavar="TABLE", help="one scenario a row; prints CSV, and flags fill empty cells"
    )
    options.add_json(parser)
    common = {name: INFERENCE_SETTINGS[name] for name in ("model", "gpu", "gpus_per_node", *settings_of(Inference))}
    options.add_flags(parser, common)
    options.add_flags(
        parser, {name: each for name, each in INFERENCE_SETTINGS.items() if name not in common}, rare=True
    )
    options.add_files(parser)
    parser.set_defaults(run=_infer)


def _infer(args: argparse.Namespace) -> int:
    settings = options.given(args, INFERENCE_SETTINGS)
    if args.table is not None:
        if args.json:
            raise InputError("--json: a table is printed as CSV. Leave the flag out.")
        return options.print_table(infer_table(args.table, rig=args.rig, gpus=args.gpu_table, **settings))
    served = infer(rig=args.rig, **settings)
    return options.print_answer(args, {**served.to_dict(), "notes": " ".join(served.notes)}, served_text(served, flag))
