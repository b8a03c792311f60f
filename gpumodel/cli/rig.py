"""The commands for a user's own runs and machines: `gpumodel job`, `probe`, `rig` and `diagnose`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from gpumodel.calibration.rigs.diagnose import checks, diagnosis, diagnosis_text
from gpumodel.calibration.rigs.factors import as_rig
from gpumodel.calibration.rigs.rig import KINDS, rig, with_probe
from gpumodel.calibration.rigs.rig_file import read_rig, rig_to_dict
from gpumodel.calibration.rigs.runs import MEASURES
from gpumodel.calibration.rigs.summary import saved_words
from gpumodel.cli import options
from gpumodel.errors import InputError
from gpumodel.inputs.rig import Rig
from gpumodel.jobs import read_job
from gpumodel.readers.text import label
from gpumodel.reports.notes import flag


def register(commands: options.Commands) -> None:
    show = commands.add_parser("job", help="show what is read from a training job's configs and logs")
    show.add_argument("files", nargs="+", metavar="FILE", help="configs and logs, in any order; - is standard input")
    options.add_json(show)
    show.set_defaults(run=_job)

    about = (
        "It needs PyTorch and idle GPUs, and takes about a minute. For two machines, run this on each, with "
        "--node-rank 1 on the second: torchrun --nnodes 2 --node-rank 0 --master-addr IP_OF_THE_FIRST "
        "--nproc-per-node gpu -m gpumodel probe"
    )
    parser = commands.add_parser("probe", help="time this machine's GPUs and bus, for a rig.json", description=about)
    parser.add_argument("--out", metavar="FILE", default="rig.json", help="the rig to write or add to (rig.json)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for tests")
    parser.set_defaults(run=_probe)

    about = "Flags fill what the files omit, and correct what a topology matrix only suggests."
    make = commands.add_parser("rig", help="turn your own measurements into a rig.json", description=about)
    make.add_argument("files", nargs="*", metavar="FILE", help=f"{KINDS}; - is standard input")
    make.add_argument("--out", metavar="FILE", help="write the rig here, for the --rig of other commands")
    make.add_argument("--remove", type=int, metavar="N", help="leave out the reading that the summary numbers N")
    make.set_defaults(run=_rig)

    check = commands.add_parser("diagnose", help="say whether a measured run is normal, and if not, why")
    options.add_flags(check, MEASURES, "what you measured (one of these, or a log as --job)")
    options.add_details(check, "also print every cause and note")
    check.set_defaults(run=_diagnose)
    for parser in (make, check):
        options.add_job(parser)
        options.add_json(parser)
        options.add_scenario(parser)


def _job(args: argparse.Namespace) -> int:
    job = read_job(*map(options.source, args.files))
    return options.print_answer(args, job, job)


def _earlier(out: str) -> Rig:
    """The rig that is there, if any. A path that cannot be written is refused before the minute is spent."""
    path = Path(os.path.expanduser(out)).absolute()  # noqa: PTH111  (unlike Path, os.path takes any text)
    if os.path.isdir(path) or not os.access(path.parent, os.W_OK):  # noqa: PTH112
        raise InputError(f"{label(out)}: cannot be written. Give --out a file in a folder of your own.")
    return read_rig(out) if os.path.isfile(path) and path.stat().st_size else Rig()  # noqa: PTH113


def _probe(args: argparse.Namespace) -> int:
    earlier = _earlier(args.out) if os.environ.get("RANK", "0") == "0" else Rig()
    if importlib.util.find_spec("torch") is None:
        raise InputError("probe: PyTorch is not installed here. Install gpumodel where your training runs.")
    from gpumodel.calibration.rigs.probe import probe

    reading = probe(args.device)
    if reading is not None:
        made = with_probe(earlier, reading)
        made.save(args.out)
        print(made, saved_words(made, None, args.out), sep="\n\n")
    return 0


def _rig(args: argparse.Namespace) -> int:
    sources = [*([as_rig(args.rig)] if args.rig else []), *map(options.source, args.files)]
    made = rig(*sources, *map(options.source, args.job), gpus=args.gpu_table, **options.given(args))
    if args.remove is not None:
        made = made.without(args.remove - 1)
    tables = [reading for reading in made.readings if reading["kind"] == "runs"]
    earlier = _rig_at(args.out)
    if args.out is not None:
        made.save(args.out)
    if args.json:
        checked = [check.to_dict() for table in tables for check in checks(made, table)]
        options.print_json({**rig_to_dict(made), "checks": checked})
        if earlier is not None:
            print(saved_words(made, earlier, args.out), file=sys.stderr)
    else:
        print(made, saved_words(made, earlier, args.out), sep="\n\n")
    return 1 if any(table["refused"] for table in tables) else 0


def _rig_at(path: str | None) -> Rig | None:
    try:
        return read_rig(path) if path and os.path.isfile(path) else None  # noqa: PTH113  (os.path takes any text)
    except InputError:
        return None


def _diagnose(args: argparse.Namespace) -> int:
    found = diagnosis(options.scenario(args), options.given(args, MEASURES))
    return options.print_answer(args, found.to_dict(), diagnosis_text(found, flag, args.details))
