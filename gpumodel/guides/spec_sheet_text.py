"""What a quoted figure is, and what training gets instead."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.guides.spec_sheet import ARITHMETIC, BANDWIDTH, Meaning, links_gb_s
from gpumodel.inputs.gpu import GPU
from gpumodel.reports.words import number


def spec_lines(gpu: GPU, value: float, unit: str | None, meanings: list[Meaning], matches: bool) -> Iterator[str]:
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
