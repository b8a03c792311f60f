"""A model's size, and the GPUs' figures, as tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpumodel.analysis.caveats import shape_notes
from gpumodel.core.operators import forward_flops, operators, runs
from gpumodel.core.recipe import Recipe
from gpumodel.inputs.as_numbers import shape_of
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.model import Model
from gpumodel.inputs.runnable import impossible_for_trace, refuse
from gpumodel.inputs.settings import settings_of
from gpumodel.inputs.training import Training
from gpumodel.reports.words import count, number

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
_LEGEND = "\nDense TFLOP/s with FP32 accumulation; NVLink in GB/s one way. * No cited source confirms this figure."


def model_figures(model: Model, seq_len: int) -> dict[str, int]:
    shape = shape_of(model)
    figures = {
        "params": shape.params,
        "active_params": shape.active_params,
        "forward_flops": forward_flops(shape, seq_len),
        "kv_bytes_per_token": shape.kv_bytes_per_token,
        "seq_len": seq_len,
    }
    if model.trace is not None:
        refuse(impossible_for_trace(model.trace, Training(seq_len=seq_len)))
        del figures["kv_bytes_per_token"]  # a trace does not show it
    return {name: round(value) for name, value in figures.items()}


def model_report(model: Model, seq_len: int) -> Iterator[str]:
    shape, figures = shape_of(model), model_figures(model, seq_len)
    yield f"{model.name or 'The model'}: {model.family} family"
    yield from map(str, shape_notes(model, shape))
    yield from (f"  {name:<20}{value:>24,}" for name, value in figures.items())
    others = shape.params - shape.layer_params - shape.embedding_params
    yield "\nParameters"
    for name, size in (
        ("layers", shape.layer_params),
        ("embeddings", shape.embedding_params),
        ("head and others", others),
    ):
        if size > 0:
            yield f"  {name:<28}{count(size):>10}{size / shape.params:>8.1%}"
    yield "\nForward GFLOP of one sample, with the full attention square"
    for op in operators(shape, Recipe(1, seq_len, flash=False)):
        if flops := runs(op, shape) * op.flops:
            yield f"  {op.name:<28}{number(flops / 1e9):>10}{flops / forward_flops(shape, seq_len):>8.1%}"


def _cell(gpu: GPU, name: str) -> str:
    """A figure, starred if no source confirms it."""
    value = getattr(gpu, name)
    if isinstance(value, bool):
        text = "yes" if value else "no"
    else:
        text = "-" if value is None else str(value).removesuffix(".0")
    return text + ("*" if name in gpu.unverified.split(";") else " ")


def gpu_text(gpu: GPU) -> str:
    lines = [f"{name:<20}{_cell(gpu, name)}" for name in settings_of(GPU) if name != "unverified"]
    return "\n".join([*lines, _LEGEND])


def gpus_text(gpus: Sequence[GPU]) -> str:
    width = max(len(gpu.name) for gpu in gpus)
    lines = [f"{'name':<{width}}{'PCIe':>5}" + "".join(f"{title:>8} " for title in _SHOWN.values())]
    for gpu in gpus:
        cells = "".join(f"{_cell(gpu, name):>9}" for name in _SHOWN)
        lines.append(f"{gpu.name:<{width}}{f'{gpu.pcie_gen}x{gpu.pcie_lanes}':>5}{cells}")
    return "\n".join([*lines, _LEGEND])
