"""`gpumodel probe`."""

from __future__ import annotations

import argparse
import importlib.util
import os
from pathlib import Path

from gpumodel.calibration.rigs.rig import with_probe
from gpumodel.calibration.rigs.rig_file import read_rig
from gpumodel.calibration.rigs.summary import saved_words
from gpumodel.cli import options
from gpumodel.errors import InputError
from gpumodel.inputs.rig import Rig
from gpumodel.readers.text import label


def register(commands: options.Commands) -> None:
    about = (
        "It needs PyTorch and idle GPUs, and takes about a minute. For two machines, run this on each, with "
        "--node-rank 1 on the second: torchrun --nnodes 2 --node-rank 0 --master-addr IP_OF_THE_FIRST "
        "--nproc-per-node gpu -m gpumodel probe"
    )
    parser = commands.add_parser("probe", help="time this machine's GPUs and bus, for a rig.json", description=about)
    parser.add_argument("--out", metavar="FILE", default="rig.json", help="the rig to write or add to (rig.json)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for tests")
    parser.set_defaults(run=_probe)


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
