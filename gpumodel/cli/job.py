"""`gpumodel job`."""

from __future__ import annotations

import argparse

from gpumodel.cli import options
from gpumodel.jobs import read_job


def register(commands: options.Commands) -> None:
    show = commands.add_parser("job", help="show what is read from a training job's configs and logs")
    show.add_argument("files", nargs="+", metavar="FILE", help="configs and logs, in any order; - is standard input")
    options.add_json(show)
    show.set_defaults(run=_job)


def _job(args: argparse.Namespace) -> int:
    job = read_job(*map(options.source, args.files))
    return options.print_answer(args, job, job)
