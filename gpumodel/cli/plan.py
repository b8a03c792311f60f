"""`gpumodel plan`, `compare` and `infer`."""

from __future__ import annotations

import argparse
import sys

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.api import infer, infer_table
from gpumodel.cli import options
from gpumodel.errors import InputError
from gpumodel.inference.infer import INFERENCE_SETTINGS, served_text
from gpumodel.inference.settings import Inference
from gpumodel.inputs.settings import settings_of
from gpumodel.planning.compare import WORK, compare
from gpumodel.planning.comparison import comparison_text
from gpumodel.planning.plan import BATCH, plan
from gpumodel.planning.prices import PRICES
from gpumodel.planning.recommendation import plans_text
from gpumodel.planning.search import ON_REQUEST
from gpumodel.reports.notes import flag


def register(commands: options.Commands) -> None:
    planner = commands.add_parser(
        "plan", help="find the fastest settings that fit", description="Settings that you give stay fixed."
    )
    planner.set_defaults(run=_plan)
    planner.add_argument("--launch", action="store_true", help="also print the code that runs the recommended plan")
    rigs = commands.add_parser(
        "compare",
        help="rigs side by side: days, energy, owning against renting",
        description="Flags apply to every rig that does not give its own value.",
    )
    about = "4x4090, 2x8x4090 (two nodes), '2x3090; 4x4090', 8x4090,host=NAME, a rig.json or a table"
    rigs.add_argument("rigs", nargs="*", metavar="RIG", help=about)
    options.add_flags(rigs, WORK)
    options.add_flags(rigs, PRICES, "prices and power", rare=True)
    rigs.set_defaults(run=_compare)
    for parser in (planner, rigs):
        options.add_flags(parser, BATCH)
        about = f"also search these, joined by commas: {', '.join(ON_REQUEST)}; tp, pp, cp and ep allow custom code"
        parser.add_argument("--search", action="append", default=[], metavar="NAMES", help=about)
        options.add_job(parser)
        options.add_details(parser)
        options.add_json(parser)
        options.add_scenario(parser)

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


def _plan(args: argparse.Namespace) -> int:
    plans = plan(rig=args.rig, job=options.job(args), search=args.search, **options.given(args, SETTINGS | BATCH))
    if args.json:
        files = {name: getattr(args, name) for name in ("rig", "gpu_table") if getattr(args, name)}
        options.print_json([files | row for row in plans.to_dicts()])
        print(plans.why, *plans.notes, sep="\n", file=sys.stderr)
    else:
        print(plans_text(plans, flag, args.details, args.launch))
        if args.launch and plans.recommended:
            print(f"\n{plans.recommended.launch_settings()}")
    return 0


def _compare(args: argparse.Namespace) -> int:
    settings = options.given(args, SETTINGS | BATCH | PRICES | WORK)
    settings.update(rig=args.rig, job=options.job(args), search=args.search, gpus=args.gpu_table)
    comparison = compare(rigs=args.rigs or None, **settings)
    if args.json:
        options.print_json(list(comparison))
        print(comparison.summary, *comparison.notes, sep="\n", file=sys.stderr)
    else:
        print(comparison_text(comparison, flag, args.details))
    return 0


def _infer(args: argparse.Namespace) -> int:
    settings = options.given(args, INFERENCE_SETTINGS)
    if args.table is not None:
        if args.json:
            raise InputError("--json: a table is printed as CSV. Leave the flag out.")
        return options.print_table(infer_table(args.table, rig=args.rig, gpus=args.gpu_table, **settings))
    served = infer(rig=args.rig, **settings)
    return options.print_answer(args, {**served.to_dict(), "notes": " ".join(served.notes)}, served_text(served, flag))
