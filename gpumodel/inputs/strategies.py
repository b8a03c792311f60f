"""The data-parallel strategies: their names, and what each shards. core/strategies.py has what each sends."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.core.recipe import Stage


class Strategy(NamedTuple):
    label: str
    spellings: str  # a pattern for what other tools call it, without case or punctuation
    replicates: bool  # several GPUs, or groups of them, each take a part of the batch
    stage: Stage  # what it shards
    hybrid: bool  # shards inside a node, and replicates across nodes

    @property
    def shards_optimizer(self) -> bool:
        return self.stage >= Stage.OPTIMIZER

    @property
    def shards_grads(self) -> bool:
        """A GPU keeps only its own part, so gradients are reduced after every micro-batch and not once per step."""
        return self.stage >= Stage.GRADIENTS

    @property
    def shards_weights(self) -> bool:
        """Each layer's weights are gathered before it runs, and its gradients are reduce-scattered."""
        return self.stage == Stage.WEIGHTS

    @property
    def gathers_updates(self) -> bool:
        """Each GPU updates its part of the weights, and all parts are gathered after the optimizer's step."""
        return self.shards_optimizer and not self.shards_weights


STRATEGIES = {
    "single": Strategy("one copy", "", replicates=False, stage=Stage.NOTHING, hybrid=False),
    "ddp": Strategy("DDP", "noshard|zero(stage)?0", replicates=True, stage=Stage.NOTHING, hybrid=False),
    "zero1": Strategy("ZeRO-1", "zerostage1", replicates=True, stage=Stage.OPTIMIZER, hybrid=False),
    "zero2": Strategy("ZeRO-2", "zerostage2", replicates=True, stage=Stage.GRADIENTS, hybrid=False),
    "fsdp": Strategy("FSDP", "fsdp[12]|zero(stage)?3|fullshard", replicates=True, stage=Stage.WEIGHTS, hybrid=False),
    "hsdp": Strategy("HSDP", "hybridshard", replicates=True, stage=Stage.WEIGHTS, hybrid=True),
}
