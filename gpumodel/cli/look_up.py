"""`gpumodel gpus` and `gpumodel model`."""

from __future__ import annotations

import argparse
import sys

from gpumodel.analysis.describe import model_figures, model_report
from gpumodel.analysis.scenario import SETTINGS, model_from
from gpumodel.cli import options
from gpumodel.core.hardware.gpu import GPU, find_gpu
from gpumodel.core.settings import settings_of
from gpumodel.core.workload.model import Model, presets

_SHOWN = (
    "fp32_tflops",
    "fp16_tflops",
    "bf16_tflops",
    "fp8_tflops",
    "memory_gib",
    "memory_gb_s",
    "nvlink_gb_s",
    "p2p",
    "tdp_w",
)


def register(commands: options.Commands) -> None:
    gpus = commands.add_parser("gpus", help="list the GPUs and their figures")
    gpus.add_argument("name", nargs="?", help="show every figure of one card, with its sources")
    gpus.add_argument("--gpu-table", metavar="FILE", help="your own GPUs, listed first")
    gpus.add_argument("--csv", action="store_true", help="print every column as CSV")
    options.add_json(gpus)
    gpus.set_defaults(run=_gpus)

    about = f"Presets: {', '.join(presets())}."
    model = commands.add_parser("model", help="a model's parameters, FLOPs and KV cache", description=about)
    model.add_argument("model", nargs="?", metavar="NAME_OR_PATH", help=SETTINGS["model"].help)
    options.add_flags(model, {"seq_len": SETTINGS["seq_len"], **settings_of(Model)})
    options.add_json(model)
    model.set_defaults(run=_model)


def _cell(gpu: GPU, name: str) -> str:
    """A figure, starred if no source confirms it."""
    value = getattr(gpu, name)
    if isinstance(value, bool):
        text = "yes" if value else "no"
    else:
        text = "-" if value is None else str(value).removesuffix(".0")
    return text + ("*" if name in gpu.unverified.split(";") else " ")


def _gpus(args: argparse.Namespace) -> int:
    gpus = options.known_gpus(args)
    if args.name is not None:
        gpus = [find_gpu(args.name, gpus)]
    if args.json:
        options.print_json([vars(gpu) for gpu in gpus])
        return 0
    if args.csv:
        import pandas as pd

        from gpumodel.readers.tables import write_csv

        sys.stdout.write(write_csv(pd.DataFrame([vars(gpu) for gpu in gpus], dtype=object)))
        return 0
    if args.name is not None:
        print("\n".join(f"{name:<20}{_cell(gpus[0], name)}" for name in settings_of(GPU) if name != "unverified"))
    else:
        print(f"{'name':<23}{'pcie':>5}" + "".join(f"{name + ' ':>{len(name) + 2}}" for name in _SHOWN))
        for gpu in gpus:
            cells = "".join(f"{_cell(gpu, name):>{len(name) + 2}}" for name in _SHOWN)
            print(f"{gpu.name:<23}{f'{gpu.pcie_gen}x{gpu.pcie_lanes}':>5}{cells}")
    print("\nRates are dense, with FP32 accumulation; links are one way. * No cited source confirms this figure.")
    return 0


def _model(args: argparse.Namespace) -> int:
    model = model_from(options.given(args))
    seq_len = model.usual_seq_len if args.seq_len is None else SETTINGS["seq_len"].check("seq_len", args.seq_len)
    if args.json:
        options.print_json(model_figures(model, seq_len))
    else:
        print("\n".join(model_report(model, seq_len)))
    return 0
