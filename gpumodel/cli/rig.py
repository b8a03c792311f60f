"""`gpumodel rig` and `gpumodel diagnose`."""

from __future__ import annotations

import argparse
import sys

from gpumodel.analysis.scenario import as_rig
from gpumodel.calibration.rigs.diagnose import diagnosis
from gpumodel.calibration.rigs.rig import KINDS, Named, rig
from gpumodel.calibration.rigs.runs import MEASURES
from gpumodel.calibration.rigs.summary import checks
from gpumodel.cli import options
from gpumodel.readers.rig_file import rig_to_dict
from gpumodel.readers.text import MAX_FILE_BYTES, label, read_bytes


def register(commands: options.Commands) -> None:
    about = "Flags fill what the files omit, and correct what a topology matrix only suggests."
    make = commands.add_parser("rig", help="turn your own measurements into a rig.json", description=about)
    make.add_argument("files", nargs="+", metavar="FILE", help=f"{KINDS}; - is standard input")
    make.add_argument("--out", metavar="FILE", help="write the rig here, for the --rig of other commands")
    options.add_json(make)
    options.add_scenario(make)
    make.set_defaults(run=_rig)

    check = commands.add_parser("diagnose", help="say whether a measured run is normal, and if not, why")
    options.add_flags(check.add_argument_group("what you measured (one of these)"), MEASURES)
    options.add_json(check)
    options.add_scenario(check)
    check.set_defaults(run=_diagnose)


def _source(file: str) -> Named:
    if file == "-":
        return Named("Standard input", sys.stdin.buffer.read(MAX_FILE_BYTES + 1))
    return Named(file, read_bytes(file))


def _rig(args: argparse.Namespace) -> int:
    earlier = [as_rig(args.rig)] if args.rig else []
    made = rig(*earlier, *map(_source, args.files), gpus=args.gpu_table, **options.given(args))
    tables = [reading for reading in made.readings if reading["kind"] == "runs"]
    if args.out is not None:
        made.save(args.out)
    if args.json:
        checked = [check.to_dict() for table in tables for check in checks(made, table)]
        options.print_json({**rig_to_dict(made), "checks": checked})
    elif args.out is None:
        print(f"{made}\n\nNothing was saved. Add --out rig.json, then give other commands --rig rig.json.")
    else:
        print(f"{made}\n\nSaved. Give other commands --rig {label(args.out)}.")
    return 1 if any(table["refused"] for table in tables) else 0


def _diagnose(args: argparse.Namespace) -> int:
    found = diagnosis(options.scenario(args), options.given(args, MEASURES))
    return options.print_answer(args, found.to_dict(), found)
