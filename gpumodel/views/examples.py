"""Where the explorer opens, and other questions to start from."""

from __future__ import annotations

from typing import Any, NamedTuple

START_MODEL = "llama-3-8b"
START_CLUSTER = {"gpu": "RTX 4090", "gpus_per_node": 8}
START_HOST = "4090x8-epyc7542"
START_TRAINING = {"strategy": "fsdp", "checkpointing": "full"}
START = {"model": START_MODEL, **START_CLUSTER, "host": START_HOST, **START_TRAINING}

BOUND, MACHINE, RUN = TABS = ("Is it communication-bound?", "Which machine?", "Is my run normal?")


class Example(NamedTuple):
    settings: dict[str, Any]
    rival: dict[str, Any] | None = None  # what differs in the scenario to compare it with
    tab: str = BOUND


_SMALL = {"model": "tinyllama-1.1b", "gpu": "RTX 4090", "precision": "bf16", "grad_accum": 16}
_PAIR = {**_SMALL, "gpus_per_node": 2, "host": "desktop"}
_MIXED = {"model": "tinyllama-1.1b", "precision": "bf16", "grad_accum": 64, "host": START_HOST, "balance": "speed"}
_QLORA = {"gpu": "RTX 4090", "finetune": "qlora", "checkpointing": "full"}

EXAMPLES = {
    "When does a server with 8 x RTX 4090 become communication-bound?": Example(START),
    "Can I fine-tune an 8B model on one RTX 4090?": Example({**_QLORA, "model": START_MODEL}),
    "Can I fine-tune a 70B model on four RTX 4090s?": Example(
        {**_QLORA, "model": "llama-3.1-70b", "gpus_per_node": 4, "strategy": "fsdp", "kernels": "fused"}
    ),
    "Is a second RTX 4090 in my desktop worth it?": Example(_PAIR, {"gpus_per_node": 1}),
    "Two RTX 3090s, or one RTX 4090?": Example({**_PAIR, "gpu": "RTX 3090"}, {"gpu": "RTX 4090", "gpus_per_node": 1}),
    "Is an NVLink bridge worth it on two RTX 3090s?": Example(
        {**_PAIR, "gpu": "RTX 3090", "grad_accum": 2, "intra_link": "nvlink-bridge"}, {"intra_link": None}
    ),
    "Will mining risers do for four cards?": Example(
        {**_SMALL, "gpus_per_node": 4, "host": "risers"}, {"host": START_HOST}
    ),
    "How much does the P2P driver patch help?": Example(START, tab=MACHINE),
    "Is 10 Gbit/s Ethernet enough to join two machines?": Example(
        {**_SMALL, "gpus_per_node": 4, "host": START_HOST, "nodes": 2, "inter_gbps_per_node": 10}, {"nodes": 1}
    ),
    "I have a machine with 3090s and one with 4090s. Should I join them?": Example(
        {**_MIXED, "machines": "4x3090; 4x4090", "inter_gbps_per_node": 10}, tab=MACHINE
    ),
    "How does a rented 8 x H100 node compare with 8 x RTX 4090?": Example(
        {**START, "gpu": "H100 SXM", "host": None, "kernels": "fused"}, {"gpu": "RTX 4090", "host": START_HOST}
    ),
}
