"""`gpumodel spec`."""

from __future__ import annotations

import argparse
import dataclasses

from gpumodel.analysis.predict import own_gpus
from gpumodel.analysis.spec_sheet import explain_spec
from gpumodel.cli import options
from gpumodel.hardware.gpu import find_gpu, listed_gpus


def register(commands: options.Commands) -> None:
    spec = commands.add_parser("spec", help="say what a quoted TFLOPS, TOPS or GB/s figure is")
    spec.add_argument("gpu", metavar="GPU", help="the card, such as 4090 or 'H100 SXM'")
    spec.add_argument("figure", nargs="+", metavar="FIGURE", help="such as 330, 1321 TOPS or 900 GB/s")
    spec.add_argument("--gpu-table", metavar="FILE", help="your own GPUs")
    options.add_json(spec)
    spec.set_defaults(run=_spec)


def _spec(args: argparse.Namespace) -> int:
    reading = explain_spec(find_gpu(args.gpu, [*own_gpus(args.gpu_table), *listed_gpus()]), " ".join(args.figure))
    if args.json:
        options.print_json(dataclasses.asdict(reading))
    else:
        print(reading)
    return 0
