"""What could explain a run's time, and the command or check that settles each cause."""

from __future__ import annotations

from gpumodel.analysis.note_text import filled
from gpumodel.analysis.notes import Note

_BUS = "A bus of {value} GB/s, not the expected {expected}"
_NCCL_TEST = "`gpumodel probe`, or the last busbw of nccl-tests' `all_reduce_perf -b 8 -e 1G -f 2 -g {gpus}`"
_LANES = "`nvidia-smi --query-gpu=pcie.link.gen.current,pcie.link.width.current --format=csv` during a run"
_TRANSPORT = "`NCCL_DEBUG=INFO` on the job: NET/Socket in its log is TCP, NET/IB is RDMA"
_COLLECTIVES = "`NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL` on the job logs each collective with its size and type"
_SYNC = f"{_COLLECTIVES}. DDP needs `no_sync()` round all micro-batches but the last"
_P2P = "`nvidia-smi topo -p2p r`; with `NCCL_DEBUG=INFO` the log says via P2P or via SHM"
_TRACE = "`nsys profile -t cuda,nccl python train.py`, or a torch.profiler trace: "
_DTYPES = "`torch.is_autocast_enabled()` inside the forward pass, and `torch.backends.cuda.matmul.allow_tf32`"
_ATTENTION = "`model.config._attn_implementation`, or the attention kernels' names in a trace"
_ONE_GPU = "time the same micro-batch on one GPU; `nvidia-smi` lists other jobs"

CAUSES = {
    "mean_seq_len": (
        "Short samples, of about {value} tokens: without packing, {cap} is only a cap",
        "print `input_ids.shape` of a few batches, or log with the Trainer's `include_num_input_tokens_seen`",
    ),
    # Links
    "bus_gb_s": (_BUS, _NCCL_TEST),
    "bus_across_nodes": (_BUS, _NCCL_TEST + ", on all nodes"),
    "inter_gbps_per_node": (
        "TCP on an interface of {value} Gbit/s",
        _TRANSPORT + ". It also names the interface; `ethtool INTERFACE` gives its speed",
    ),
    "rdma": ("TCP instead of RDMA", _TRANSPORT),
    "no_nvlink": ("PCIe instead of NVLink", "`nvidia-smi nvlink --status`, and `env | grep NCCL_P2P`"),
    "lanes": ("x{fewer} lanes, not x{lanes}", _LANES),
    "p2p=False": ("P2P is off", _P2P),
    "p2p=True": ("P2P works", _P2P),
    "host": ("Another kind of host: {description}", "`nvidia-smi topo -m`, and " + _LANES),
    # A miscounted figure
    "whole_job_rate": (
        "The rate is that of all {value} GPUs, so a step took {step_s:duration}",
        "divide it by the GPUs",
    ),
    "micro_batch_time": (
        "The time is one micro-batch's, not all {value}, so a step took {step_s:duration}",
        "time an optimizer step",
    ),
    "milliseconds": ("The time is in milliseconds, so a step took {step_s:duration}", "check the unit in your log"),
    "unsynchronized_timer": (
        "The clock stopped before the GPU finished",
        "call `torch.cuda.synchronize()` before reading the clock",
    ),
    # Settings
    "sync=micro_batch": ("A sync on every micro-batch", _SYNC),
    "sync=step": ("One sync a step", _SYNC),
    "grad_bits=32": ("32-bit gradients on the wire", _COLLECTIVES),
    "grad_bits=16": ("16-bit gradients on the wire", _COLLECTIVES),
    "overlap=False": ("No overlap of communication with compute", _TRACE + "see whether NCCL runs alone"),
    "precision=fp32": ("Matmuls in fp32, without tensor cores", _DTYPES),
    "precision=tf32": ("Matmuls in tf32", _DTYPES),
    "attention=eager": ("Eager attention", _ATTENTION),
    "attention=flash": ("Fused attention", _ATTENTION),
    "checkpointing=full": ("Checkpointing is on", "`model.is_gradient_checkpointing`"),
    "checkpointing=none": ("Checkpointing is off", "`model.is_gradient_checkpointing`"),
    "kernels=eager": ("Unfused kernels", "`TORCH_LOGS=graph_breaks` on the job"),
    "kernels=compiled": ("Fused or compiled kernels", _TRACE + "look for triton kernels"),
    # The host and the card
    "host_overhead": (
        "A CPU that takes {value} times as long to launch kernels",
        "`top` shows python at 100% while `nvidia-smi dmon -s u` is low",
    ),
    "slow_kernels": ("Kernels at {value:percent} of the usual speed, from the code or a shared card", _ONE_GPU),
    "fast_kernels": ("Kernels at {value:percent} of the usual speed", _ONE_GPU),
    "power_limit_w": (
        "A card held to {value} W, by a limit or by heat",
        "`nvidia-smi -q -d POWER,PERFORMANCE` during a run shows the limit, and why the clocks are down",
    ),
    "loader_samples_per_s": (
        "A starved loader, which gives {value} samples/s to each replica",
        "time `for batch in loader: pass` alone, or train on one fixed batch",
    ),
}


def cause_words(cause: Note) -> tuple[str, str]:
    """The cause, and how to confirm it."""
    (words, confirm), values = CAUSES[cause.topic], dict(cause.values)
    words += " ({would_take_s:duration} a step)" * ("would_take_s" in values)
    return filled(words, values), filled(confirm, values)
