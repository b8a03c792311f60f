"""`gpumodel gpus` and `gpumodel model`."""

from __future__ import annotations

import argparse

from gpumodel.analysis.describe import model_figures
from gpumodel.analysis.scenario import SETTINGS, model_from
from gpumodel.cli import options
from gpumodel.core.hardware.gpu import GPU, find_gpu
from gpumodel.core.settings import settings_of
from gpumodel.core.workload.model import Model
from gpumodel.readers.csv_output import csv_text
from gpumodel.readers.model_file import save_trace
from gpumodel.readers.models import preset_names
from gpumodel.reports.describe import model_report

_SHOWN = {  # figure -> its heading
    "fp32_tflops": "FP32",
    "fp16_tflops": "FP16",
    "bf16_tflops": "BF16",
    "fp8_tflops": "FP8",
    "memory_gib": "GiB",
    "memory_gb_s": "GB/s",
    "nvlink_gb_s": "NVLink",
    "p2p": "P2P",
    "tdp_w": "Watts",
}


def register(commands: options.Commands) -> None:
    gpus = commands.add_parser("gpus", help="list the GPUs and their figures")
    gpus.add_argument("name", nargs="?", help="show every figure of one card, with its sources")
    gpus.add_argument("--gpu-table", metavar="FILE", help="your own GPUs, listed first")
    gpus.add_argument("--csv", action="store_true", help="print every column as CSV")
    options.add_json(gpus)
    gpus.set_defaults(run=_gpus)

    about = f"Presets: {', '.join(preset_names())}."
    model = commands.add_parser("model", help="a model's parameters, FLOPs and KV cache", description=about)
    model.add_argument("model", nargs="?", metavar="NAME_OR_PATH", help=SETTINGS["model"].help)
    options.add_flags(model, {"seq_len": SETTINGS["seq_len"], **settings_of(Model)})
    model.add_argument("--save", metavar="FILE", help="save the trace of a config.json that had to be traced")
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
        print(csv_text([vars(gpu) for gpu in gpus]), end="")
        return 0
    if args.name is not None:
        print("\n".join(f"{name:<20}{_cell(gpus[0], name)}" for name in settings_of(GPU) if name != "unverified"))
    else:
        width = max(len(gpu.name) for gpu in gpus)
        print(f"{'name':<{width}}{'PCIe':>5}" + "".join(f"{title:>8} " for title in _SHOWN.values()))
        for gpu in gpus:
            cells = "".join(f"{_cell(gpu, name):>9}" for name in _SHOWN)
            print(f"{gpu.name:<{width}}{f'{gpu.pcie_gen}x{gpu.pcie_lanes}':>5}{cells}")
    print("\nDense TFLOP/s with FP32 accumulation; NVLink in GB/s one way. * No cited source confirms this figure.")
    return 0


def _model(args: argparse.Namespace) -> int:
    model = model_from(options.given(args))
    seq_len = model.usual_seq_len if args.seq_len is None else SETTINGS["seq_len"].check("seq_len", args.seq_len)
    if args.save is not None:
        save_trace(model, args.save)
    if args.json:
        options.print_json(model_figures(model, seq_len))
    else:
        print("\n".join(model_report(model, seq_len)))
    return 0
