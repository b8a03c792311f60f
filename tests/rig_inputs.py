"""Made-up measurements for the rig's tests."""

from pathlib import Path

import pandas as pd

FIXTURES = Path(__file__).parent / "fixtures"
NCCL, TOPO, RIG = (FIXTURES / name for name in ("nccl_all_reduce.txt", "topo_switched.txt", "rig_version_1.json"))
JOB = {"model": "tinyllama-1.1b", "gpu": "4090", "gpus_per_node": 4, "strategy": "fsdp", "micro_batch": 2}
JOB_CONFIG = """base_model: meta-llama/Meta-Llama-3-8B
adapter: qlora
load_in_4bit: true
sequence_len: 1024
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
gradient_checkpointing: true
"""
JOB_LOG = "".join(f" {n}%|# | {n}/100 [00:{4 * n:02}<06:00,  4.00s/it]\n" for n in range(1, 15))


def nccl(bus_gb_s, ranks, nodes=1, collective="all_reduce", gpu="NVIDIA GeForce RTX 4090", wrong=0, largest=30):
    """The output of a link with no latency. With nodes=None it has no Rank lines."""
    lines = [f"# Collective test starting: {collective}_perf"]
    for rank in range(ranks if nodes else 0):
        node, device = divmod(rank, ranks // nodes)
        lines.append(f"#  Rank {rank} Group 0 Pid 1 on box{node} device {device} [0x1{device}] {gpu}")
    reduces = collective == "all_reduce"
    algbw = bus_gb_s / ((1 + reduces) * (ranks - 1) / ranks)
    for size in (2 ** (largest - 1), 2**largest):
        half = f"{size / algbw / 1e3:.1f} {algbw:.2f} {bus_gb_s:.2f} {wrong}"
        count, redop = (size // 4, "sum") if reduces else (size // 4 // ranks, "none")
        lines.append(f"{size} {count} float {redop} -1 {half} {half}")
    return "\n".join(lines) + "\n"


def topo(gpus, link):
    """A matrix in which link(a, b) joins two GPUs."""
    rows = [[f"GPU{a}", *("X" if a == b else link(a, b) for b in range(gpus)), "0-15"] for a in range(gpus)]
    return "\n".join("\t".join(row) for row in [["", *(row[0] for row in rows), "CPU Affinity"], *rows])


def runs(*changes):
    """A table with one row of JOB for each set of changes."""
    return pd.DataFrame([{**JOB, **change} for change in changes])
