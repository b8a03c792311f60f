"""The spec table, and one card's figures, as text."""

from __future__ import annotations

from collections.abc import Sequence

from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.settings import settings_of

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
