"""The probe's progress, and its part of a rig's summary."""

from __future__ import annotations

import sys

from gpumodel.calibration.rigs.hardware_text import machines_words
from gpumodel.calibration.rigs.probe_factors import expected_rates, factors_of, measured_rates
from gpumodel.calibration.rigs.readings import Reading
from gpumodel.errors import printable
from gpumodel.inputs.rig import Rig
from gpumodel.reports.words import number

STRAGGLER = 0.85  # of the fastest card's rate
_STAGES = {
    "start": "The probe takes about a minute, and needs idle GPUs.",
    "matmul": "1/4 Timing matmuls...",
    "copy": "2/4 Timing memory...",
    "launch": "3/4 Timing launches...",
    "bus": "4/4 Timing an all-reduce across all GPUs...",
    "node_bus": "    And inside each machine...",
}


def show_progress(stage: str) -> None:
    print(_STAGES[stage], file=sys.stderr, flush=True)


def probe_lines(rig: Rig, probe: Reading) -> list[str]:
    p2p = {True: ", with P2P", False: ", without P2P", None: ""}[probe["p2p"]]
    lines = [printable(f"{machines_words(probe['machines'])}{p2p}, under PyTorch {probe['torch']}.")]
    if probe["bus_gb_s"] is not None:
        inside = f", and {number(probe['node_bus_gb_s'])} inside a machine" if probe["node_bus_gb_s"] else ""
        lines.append(f"All-reduce: {number(probe['bus_gb_s'])} GB/s of bus bandwidth{inside}.")
    elif sum(map(len, probe["machines"])) > 1:
        lines.append("An all-reduce gave wrong sums, and so would training. Try NCCL_P2P_DISABLE=1, or a newer driver.")
    measured, expected = measured_rates(probe), expected_rates(rig, probe)
    subjects = (f"{probe['number_format']} matmuls: {{}} TFLOP/s", "Memory: {} GB/s", "A launch: {} us")
    for index, subject in enumerate(subjects):
        usual = f" (expected {number(expected[index])})" if expected else ""
        lines.append(f"{subject.replace('{}', number(measured[index]))}{usual}.")
    rates = probe["matmul_tflops"]
    if probe["device"] != "cuda":
        lines.append("These are CPU processes, so the figures say nothing of any GPU.")
    elif min(rates) < STRAGGLER * max(rates):
        lines.append(f"GPU {rates.index(min(rates))} sets that pace: the fastest reaches {number(max(rates))} TFLOP/s.")
    if expected and (odd := factors_of(measured, expected).odd()):
        lines.append(f"{odd} is far from 1, so the rates are not used. Was another job running?")
    return lines
