"""`gpumodel validate`."""

from __future__ import annotations

import argparse
import json

from gpumodel.calibration.validate import validate
from gpumodel.cli import options


def register(commands: options.Commands) -> None:
    parser = commands.add_parser("validate", help="errors against published runs, leaving one source out at a time")
    parser.add_argument("--markdown", action="store_true", help="print only the summary, as docs/accuracy.md has it")
    options.add_json(parser)
    parser.set_defaults(run=_validate)


def _validate(args: argparse.Namespace) -> int:
    found = validate()
    if args.json:
        tables = {"summary": found.summary(), "sources": found.sources()}
        figures = {name: json.loads(table.to_json(orient="index")) for name, table in tables.items()}
        options.print_json({**figures, "fits": found.fit_counts()})
    else:
        print(found.headline() if args.markdown else found)
    return 0
