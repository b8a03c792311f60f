"""The common questions to start from. Each is a scenario, and what differs in the one to compare it with."""

from __future__ import annotations

from typing import Any, NamedTuple

START_MODEL = "llama-3-8b"
START_CLUSTER = {"gpu": "RTX 4090", "gpus_per_node": 8}
START_TRAINING = {"strategy": "fsdp", "checkpointing": "full"}


class Question(NamedTuple):
    settings: dict[str, Any]
    pinned: dict[str, Any] | None = None


_SERVER = {"model": START_MODEL, **START_CLUSTER, **START_TRAINING}
_SMALL = {"model": "tinyllama-1.1b", "gpu": "RTX 4090", "precision": "bf16", "grad_accum": 16}
_PAIR = {**_SMALL, "gpus_per_node": 2, "host": "desktop"}
_BOXES = {"model": "tinyllama-1.1b", "precision": "bf16", "grad_accum": 64, "host": "direct"}
_QLORA = {"gpu": "RTX 4090", "finetune": "qlora", "checkpointing": "full"}

QUESTIONS = {
    "When do the links hold back a server with 8 x RTX 4090?": Question(_SERVER),
    "Can I fine-tune an 8B model on one RTX 4090?": Question({**_QLORA, "model": START_MODEL}),
    "Can I fine-tune a 70B model on four RTX 4090s?": Question(
        {**_QLORA, "model": "llama-3.1-70b", "gpus_per_node": 4, "strategy": "fsdp", "kernels": "fused"}
    ),
    "Is a second RTX 4090 in my desktop worth it?": Question(_PAIR, {"gpus_per_node": 1}),
    "Two RTX 3090s, or one RTX 4090?": Question({**_PAIR, "gpu": "RTX 3090"}, {"gpu": "RTX 4090", "gpus_per_node": 1}),
    "Is an NVLink bridge worth it on two RTX 3090s?": Question(
        {**_PAIR, "gpu": "RTX 3090", "grad_accum": 2, "intra_link": "nvlink-bridge"}, {"intra_link": None}
    ),
    "Will mining risers do for four cards?": Question(
        {**_SMALL, "gpus_per_node": 4, "host": "risers"}, {"host": "direct"}
    ),
    "How much does the P2P driver patch help?": Question({**_SERVER, "host": "patched"}, {"host": "direct"}),
    "Is 10 Gbit/s Ethernet enough to join two machines?": Question(
        {**_SMALL, "gpus_per_node": 4, "host": "direct", "nodes": 2, "inter_gbps_per_node": 10}, {"nodes": 1}
    ),
    "I have a box of 3090s and a box of 4090s. Should I join them?": Question(
        {**_BOXES, "machines": "4x3090; 4x4090", "balance": "speed", "inter_gbps_per_node": 10},
        {"machines": "4x4090"},
    ),
    "How does a rented 8 x H100 node compare with 8 x RTX 4090?": Question(
        {**_SERVER, "gpu": "H100 SXM", "kernels": "fused", "micro_batch": 4}, {"gpu": "RTX 4090"}
    ),
}
