"""What a figure quoted from a data sheet is, and what training gets instead."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import pcie_bytes_per_s
from gpumodel.inputs.gpu import GPU
from gpumodel.reports.words import number
from gpumodel.vectorized.arrays import GB

ROUNDING = 0.025  # data sheets and their readers round: PCIe's 63 GB/s is quoted as 64
ARITHMETIC, BANDWIDTH = "TFLOP/s", "GB/s"

# Facts of each architecture that the spec table has no column for
_SPARSE = ("Ampere", "Ada", "Hopper", "Blackwell", "CDNA3")
_FOUR_BITS = {"Turing": "INT4", "Ampere": "INT4", "Ada": "INT4", "Blackwell": "FP4"}
_NO_TENSOR_INT8 = ("Pascal", "Volta")


class Meaning(NamedTuple):
    name: str
    value: float
    unit: str = ARITHMETIC
    sparse: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class SpecReading:
    """What a quoted figure may be: `meanings` is empty if it is none of the card's figures."""

    gpu: str
    figure: float
    meanings: tuple[str, ...]
    training_tflops: float  # rated: dense 16-bit with FP32 accumulation
    text: str

    def __repr__(self) -> str:
        return self.text


def _tensor_rates(gpu: GPU) -> Iterator[Meaning]:
    doubled = gpu.fp16_tflops is not None and (gpu.fp16_acc16_tflops or 0) > 1.5 * gpu.fp16_tflops
    half = "FP16" if gpu.bf16_tflops is None else "BF16 or FP16"
    rates = {
        "TF32": gpu.tf32_tflops,
        f"{half} with FP32 accumulation": gpu.bf16_tflops or gpu.fp16_tflops,
        "FP16 with FP16 accumulation": doubled and gpu.fp16_acc16_tflops,
        "FP8 with FP32 accumulation": gpu.fp8_tflops,
        "FP8 with FP16 accumulation": doubled and 2 * (gpu.fp8_tflops or 0),
        "INT8": gpu.architecture not in _NO_TENSOR_INT8 and gpu.int8_tops,
        _FOUR_BITS.get(gpu.architecture, ""): gpu.architecture in _FOUR_BITS and 2 * (gpu.int8_tops or 0),
    }
    for name, rate in rates.items():
        if rate:
            yield Meaning(f"dense {name}", rate)
            if gpu.architecture in _SPARSE:
                yield Meaning(f"sparse {name}", 2 * rate, sparse=True)


def _plain_rates(gpu: GPU) -> Iterator[Meaning]:
    yield Meaning("FP32 without tensor cores", gpu.fp32_tflops)
    if gpu.fp16_tflops is None and gpu.fp16_acc16_tflops:
        yield Meaning("FP16 without tensor cores", gpu.fp16_acc16_tflops)
    elif gpu.vendor == "NVIDIA" and gpu.architecture and gpu.fp16_tflops:
        packed = gpu.hbm or gpu.architecture == "Turing"  # two values an instruction, and four on the A100
        times = 4 if packed and gpu.architecture == "Ampere" else 2 if packed else 1
        yield Meaning("FP16 without tensor cores", times * gpu.fp32_tflops)
    if gpu.architecture in _NO_TENSOR_INT8 and gpu.int8_tops:
        yield Meaning("INT8 without tensor cores", gpu.int8_tops)


def links_gb_s(gpu: GPU) -> dict[str, float]:
    """One way, in GB/s."""
    links = {f"PCIe {gpu.pcie_gen}.0 x{gpu.pcie_lanes}": pcie_bytes_per_s(gpu.pcie_gen, gpu.pcie_lanes) / GB}
    fabric = "Infinity Fabric" if gpu.vendor.upper() == "AMD" else "NVLink"
    return links if gpu.nvlink_gb_s is None else {fabric: gpu.nvlink_gb_s, **links}


def quotable(gpu: GPU) -> list[Meaning]:
    """Every figure that a data sheet may print for this card."""
    figures = [*_plain_rates(gpu), *_tensor_rates(gpu), Meaning("memory bandwidth", gpu.memory_gb_s, BANDWIDTH)]
    for name, rate in links_gb_s(gpu).items():
        figures.append(Meaning(f"{name}, one way", rate, BANDWIDTH))
        figures.append(Meaning(f"{name}, both directions summed", 2 * rate, BANDWIDTH))
    return figures


def _parse(figure: float | str) -> tuple[float, str | None]:
    """The figure in TFLOP/s or GB/s, and which of the two if it says."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", str(figure).strip().lower())
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{0,20})?) *(?:(?:ai )?([tp])(?:fl)?op(?:s|/s)?|([gt])b(?:/s|ps))?", text)
    if match is None or float(match[1]) == 0:
        raise InputError(f"figure: {shown(figure)} is not allowed. Use a number, such as 330, 1321 TOPS or 900 GB/s.")
    scale = 1000 if match[2] == "p" or match[3] == "t" else 1
    return float(match[1]) * scale, ARITHMETIC if match[2] else BANDWIDTH if match[3] else None


def explain_spec(gpu: GPU | str, figure: float | str) -> SpecReading:
    """Say what a quoted figure is, as in `explain_spec("4090", 330)` or `explain_spec("H100 SXM", "900 GB/s")`."""
    card, (value, unit) = GPU.named(gpu), _parse(figure)
    candidates = [meaning for meaning in quotable(card) if unit in (None, meaning.unit)]
    found = [meaning for meaning in candidates if abs(value / meaning.value - 1) <= ROUNDING]
    nearest = sorted(candidates, key=lambda meaning: max(value / meaning.value, meaning.value / value))[:3]
    text = "\n".join(_lines(card, value, unit, found or nearest, matches=bool(found)))
    return SpecReading(card.name, value, tuple(meaning.name for meaning in found), card.tflops("fp16"), text)


def _lines(gpu: GPU, value: float, unit: str | None, meanings: list[Meaning], matches: bool) -> Iterator[str]:
    """`meanings` are those that match the figure, or else the nearest."""
    quoted = f"{value:,g}{f' {unit}' if unit else ''} on the {gpu.name}"
    if matches:
        yield f"{quoted} {'is' if len(meanings) == 1 else 'is one of'}:"
    else:
        yield f"{quoted} is none of its rated figures. The nearest are:"
    yield from (f"  {meaning.name} ({round(meaning.value, 1):,g} {meaning.unit})" for meaning in meanings)
    if any(meaning.sparse for meaning in meanings):
        yield "Sparse rates need two of every four weights to be zero, which ordinary training does not have."
    units = {meaning.unit for meaning in meanings}
    if ARITHMETIC in units:
        how = "dense 16-bit with FP32 accumulation" if gpu.fp16_tflops or gpu.bf16_tflops else "its FP32 rate"
        yield f"Training is rated at {number(gpu.tflops('fp16'))} TFLOP/s: {how}."
        if gpu.fp8_tflops:
            yield f"FP8 training runs the layers' matmuls at {number(gpu.fp8_tflops)}."
    if BANDWIDTH in units:
        links = " and ".join(f"{number(rate)} GB/s over {name}" for name, rate in links_gb_s(gpu).items())
        yield f"A GPU sends at most {links}, and reads its own memory at up to {gpu.memory_gb_s:,.0f} GB/s."
