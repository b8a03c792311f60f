"""Which mixes of settings PyTorch or DeepSpeed has ready made. Any mix can be estimated; only these are proposed.

As of torch 2.13, transformers 5.27 and DeepSpeed 0.20. The Trainer hands its work to one of the two.
"""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.core.arrays import Array
from gpumodel.core.parallel import ParallelDims
from gpumodel.inputs.machines import Machines
from gpumodel.inputs.strategies import STRATEGIES
from gpumodel.inputs.training import Training

TRAINERS = ("hf-trainer", "unsloth")
LAUNCHED = ("pytorch", "deepspeed", *TRAINERS)  # the frameworks whose limits are known, and whose code is printed


def on_deepspeed(run: Training) -> bool:
    """ZeRO-1 and ZeRO-2 are DeepSpeed's, and PyTorch offloads either everything or nothing."""
    only_there = STRATEGIES[run.strategy].gathers_updates or run.offload in ("optimizer", "params")
    return run.framework == "deepspeed" or (only_there and run.framework in LAUNCHED)


def gaps(
    run: Training, dims: ParallelDims, machines: Machines | None = None
) -> Iterator[tuple[Array, tuple[str, ...]]]:
    """Where the library lacks a mix, and the settings that make up that mix."""
    if run.framework not in LAUNCHED:
        return
    strategy, replicated, offloads = STRATEGIES[run.strategy], dims.replicas > 1, run.offload != "none"
    tp, pp, powersgd = dims.tp > 1, dims.pp > 1, run.compression != "none"
    yield tp & (run.finetune != "full"), ("finetune", "tp")  # only a plain nn.Linear is split
    yield pp & (run.objective == "dpo"), ("objective", "pp")  # a schedule has no pass for the reference
    # DeepSpeed refuses this. PyTorch's schedules keep a stage's whole weights and gradients, which undoes the sharding
    yield pp & replicated & strategy.shards_grads, ("strategy", "pp")
    yield pp & offloads, ("offload", "pp")
    # Only what is sharded can be offloaded
    least_stage = {"none": 0, "optimizer": 1, "params": 3, "both": 3}[run.offload]
    yield replicated & (strategy.stage < least_stage), ("offload", "strategy")
    yield run.master_weights not in (None, on_deepspeed(run)), ("master_weights", "framework")
    if machines:
        others = ("framework",) if run.framework != "pytorch" else ("offload",) if offloads else ("strategy",)
        one_size = on_deepspeed(run) or run.framework in TRAINERS  # of batch, or of stage, on all ranks
        yield one_size and run.balance == "speed", ("balance", *others)
        # A device mesh has as many ranks in every machine
        yield machines.uneven & (run.local_steps > 1) & (tp | (strategy.stage > 0)), ("local_steps", "strategy", "tp")
    if on_deepspeed(run):
        yield replicated & strategy.hybrid, ("strategy", "offload" if offloads else "framework")  # MiCS was removed
        yield pp & tp, ("tp", "pp")
        if run.precision == "bf16":  # only ZeRO does without fp32 master weights, and when offloading only with Adam
            yield pp | (replicated & (strategy.stage == 0)), ("precision", "strategy", "pp")
            yield offloads and run.optimizer not in ("adamw", "adam"), ("precision", "offload", "optimizer")
        yield replicated & (run.sync == ("step" if strategy.shards_grads else "micro_batch")), ("strategy", "sync")
        yield replicated & powersgd, ("compression", "framework")
        yield run.local_steps > 1, ("local_steps", "strategy")
    else:
        yield tp & offloads, ("offload", "tp")
        yield (tp | pp) & powersgd, ("compression", "tp", "pp")
        yield (run.local_steps > 1) & (run.framework in TRAINERS), ("local_steps", "framework")
