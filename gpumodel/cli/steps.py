"""`gpumodel estimate`, `explain`, `crossover`, `sweep` and `predict`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any

from gpumodel.analysis.answer_text import estimate_text
from gpumodel.analysis.break_even import AXES as CROSSOVER_AXES
from gpumodel.analysis.crossover import crossover_text, solve
from gpumodel.analysis.estimate import Estimate
from gpumodel.analysis.scenario import WORK
from gpumodel.analysis.sweep import AXES
from gpumodel.api import predict, sweep
from gpumodel.cli import options
from gpumodel.reports.notes import flag


def register(commands: options.Commands) -> None:
    estimate = commands.add_parser("estimate", help="time one training step, and name what limits it")
    estimate.add_argument(
        "--explain", action="store_true", help="first show the working, from the textbook's formulas on"
    )
    options.add_details(estimate, "every change that helps, the step's parts and all notes")
    options.add_json(estimate)
    explain = commands.add_parser("explain", help="the same, worked out from the textbook's formulas")
    explain.set_defaults(explain=True, json=False, details=True)
    for parser in (estimate, explain):
        options.add_flags(parser, WORK)
        options.add_job(parser)
        options.add_scenario(parser)
        parser.set_defaults(run=_estimate)

    crossover = commands.add_parser("crossover", help="find where communication takes over")
    crossover.add_argument("--over", default="tokens_per_gpu", metavar="AXIS", help=", ".join(CROSSOVER_AXES))
    crossover.add_argument("--efficiency", metavar="X", help="solve for this scaling efficiency, such as 0.9")
    crossover.add_argument(
        "--explain", action="store_true", help="first show the working, from the textbook's formula on"
    )
    options.add_flags(crossover, WORK)
    options.add_json(crossover)
    options.add_job(crossover)
    options.add_scenario(crossover)
    crossover.set_defaults(run=_crossover)

    about = "Give any flag several values (1 2 4, or 1,2,4) or a range of whole numbers (1..32). Prints CSV."
    grid = commands.add_parser("sweep", help="every combination of several values, as CSV", description=about)
    options.add_flags(grid, {**WORK, "tokens_per_gpu": AXES["tokens_per_gpu"]}, nargs="+")
    options.add_scenario(grid, nargs="+", const=None)
    grid.set_defaults(run=_sweep)

    table = commands.add_parser("predict", help="a table of scenarios, as CSV", description="Flags fill empty cells.")
    table.add_argument("table", metavar="TABLE", help="CSV, TSV or xlsx: one scenario a row, settings as columns")
    options.add_scenario(table)
    table.set_defaults(run=_predict)


def _estimate(args: argparse.Namespace) -> int:
    answer = Estimate(options.scenario(args).with_work(args.global_batch_tokens, args.tokens))
    if args.json:
        working = {"textbook_s": answer.textbook_s, "corrections": answer.corrections} if args.explain else {}
        options.print_json({**answer.to_dict(), **working, "verdict": answer.verdict, "notes": " ".join(answer.notes)})
    else:
        text = estimate_text(answer, flag, args.details or args.explain)
        print(f"{answer.explain()}\n\n{text}" if args.explain else text)
    return 0


def _crossover(args: argparse.Namespace) -> int:
    scenario = options.scenario(args).with_work(args.global_batch_tokens, args.tokens, strict=args.over != "nodes")
    found = solve(scenario, args.over, args.efficiency)
    text = (f"{found.explain()}\n\n" if args.explain else "") + crossover_text(found, flag)
    return options.print_answer(args, {**found.to_dict(), "notes": " ".join(found.notes)}, text)


def _values(words: Sequence[str]) -> Any:
    """One value, a list, or a range."""
    values = [value for word in words for value in word.split(",")] or ["yes"]
    if len(values) > 1:
        return values
    span = re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", values[0])
    return range(int(span[1]), int(span[2]) + 1) if span else values[0]


def _sweep(args: argparse.Namespace) -> int:
    for name in AXES:
        if getattr(args, name) is not None:
            setattr(args, name, _values(getattr(args, name)))
    options.print_table(sweep(rig=args.rig, gpus=args.gpu_table, **options.given(args, AXES)))
    return 0  # impossible points are part of a grid's answer


def _predict(args: argparse.Namespace) -> int:
    return options.print_table(predict(args.table, rig=args.rig, gpus=args.gpu_table, **options.given(args)))
