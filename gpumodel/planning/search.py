"""The ways to run one global batch on a cluster, timed as arrays."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpumodel.analysis.scenario import Scenario
from gpumodel.core.arrays import GIB, Array
from gpumodel.core.errors import InputError
from gpumodel.core.settings import settings_of
from gpumodel.core.timing.step import Step
from gpumodel.core.workload.shape import shape_of
from gpumodel.core.workload.training import Training

SEARCHED = ("strategy", "tp", "pp", "micro_batch", "grad_accum", "checkpointing", "offload")
ON_REQUEST = ("precision", "finetune", "optimizer", "kernels")  # these change what is learnt, or need other code
NEAR = 1.05  # a batch that cannot be met exactly may grow by this much
LACKS: dict[str, dict[str, tuple[str, ...]]] = {  # what a stated framework cannot run
    "pytorch": {"strategy": ("zero1", "zero2"), "offload": ("optimizer",)},
    "hf-trainer": {"strategy": ("hsdp",), "checkpointing": ("selective",)},
}
UNSPLIT = ("hf-trainer",)  # frameworks that have no tp or pp to search
ROUND_SIZES = np.outer([1, 3], 2 ** np.arange(16)).ravel()


class Candidate(NamedTuple):
    settings: dict[str, Any]  # the searched ones
    samples: int  # in a step
    samples_per_s: float
    needed_gib: float
    fits: bool


def divisors(count: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(count) + 1) if count % factor == 0]
    return sorted({*small, *(count // factor for factor in small)})


def can_run(framework: str, settings: Mapping[str, Any]) -> bool:
    splits = settings["tp"] * settings["pp"] > 1
    lacks = any(settings[name] in values for name, values in LACKS.get(framework, {}).items())
    return not lacks and not (splits and framework in UNSPLIT)


def offered(strategy: str, offload: str, tp: Array, pp: Array) -> Array:
    """Whether PyTorch or DeepSpeed has this mix ready made."""
    if offload == "params":  # both libraries send the optimizer with the weights
        return False
    if offload == "both":
        return strategy in ("single", "fsdp", "hsdp")
    if offload == "optimizer" and strategy in ("ddp", "hsdp"):
        return False
    if strategy == "zero2":  # DeepSpeed pipelines stage 1 only
        return pp == 1
    return (tp * pp == 1) | (strategy != "fsdp" or offload == "none")


@dataclasses.dataclass(frozen=True)
class Search:
    scenario: Scenario  # holds the settings that are fixed
    free: frozenset[str]
    samples: float  # the global batch that was asked for
    framework: str = ""  # if it was stated: the search keeps to what it can run

    def fixing(self, **settings: Any) -> Search:
        return dataclasses.replace(
            self, scenario=self.scenario.replace(**settings), free=self.free.difference(settings)
        )

    def layouts(self) -> list[tuple[int, int]]:
        """Pairs of tp and pp. A searched tp stays inside a node, and gives each GPU whole heads."""
        scenario, run, gpus = self.scenario, self.scenario.training, self.scenario.cluster.gpus
        shape = shape_of(scenario.model)
        splits = shape.kind == "transformer" and self.framework not in UNSPLIT
        kv_heads = round(shape.kv_heads) if splits else 1
        tps = divisors(math.gcd(kv_heads, scenario.cluster.gpus_per_node)) if "tp" in self.free else [run.tp]
        pps = [pp for pp in divisors(gpus) if pp <= (shape.layers if splits else 1)] if "pp" in self.free else [run.pp]
        pairs = [(tp, pp) for tp in tps for pp in pps if gpus % (tp * pp) == 0]
        if "strategy" not in self.free:  # sharding among one replica is not the strategy that was asked for
            pairs = [pair for pair in pairs if (math.prod(pair) == gpus) == (run.strategy == "single")] or pairs
        tp, pp = pairs[0] if pairs else (run.tp, run.pp)
        scenario.replace(tp=tp, pp=pp).step_inputs()  # refuses fixed settings that contradict each other
        if shape.heads % tp:
            raise InputError(f"tp: {tp} does not divide the {shape.heads:.0f} attention heads. Use a divisor.")
        return pairs

    def batches(self, replicas: int) -> list[tuple[int, int]]:
        """Pairs of micro_batch and grad_accum that reach the global batch, rounding up where they must."""
        run, each = self.scenario.training, math.ceil(self.samples / replicas)
        if "grad_accum" not in self.free:
            return [
                (math.ceil(each / run.grad_accum) if "micro_batch" in self.free else run.micro_batch, run.grad_accum)
            ]
        if "micro_batch" not in self.free:
            return [(run.micro_batch, math.ceil(each / run.micro_batch))]
        sizes = divisors(each)
        if each * replicas != self.samples:
            sizes = sorted({*sizes, *(int(size) for size in ROUND_SIZES if -each % size <= (NEAR - 1) * each)})
        return [(size, math.ceil(each / size)) for size in sizes]

    def _values(self, name: str) -> list[Any]:
        scenario = self.scenario
        if name not in self.free:
            return [getattr(scenario.training, name)]
        if name == "precision":
            gpu = scenario.cluster.gpu
            return (
                ["fp16-mixed"] if gpu.bf16_tflops is None else ["bf16-mixed", "bf16"] + ["fp8"] * bool(gpu.fp8_tflops)
            )
        if name == "finetune" and shape_of(scenario.model).kind != "transformer":
            return ["full"]
        if name == "optimizer":
            return ["adamw", "adamw8bit"]
        lacks = LACKS.get(self.framework, {}).get(name, ())
        return [value for value in settings_of(Training)[name].choices if value not in lacks]

    def _distinct(self, strategy: str, tp: Array, pp: Array) -> Array:
        """Where a strategy is not another one by a different name."""
        cluster = self.scenario.cluster
        if "strategy" not in self.free:
            return tp > 0
        if strategy == "hsdp":  # some replicas share a node, and some do not
            return (tp < cluster.gpus_per_node) & (pp < cluster.nodes) & (cluster.nodes % pp == 0)
        return (tp * pp == cluster.gpus) == (strategy == "single")

    def _groups(self) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
        """Each mix of choices, with the arrays of degrees and batches that go with it."""
        gpus = self.scenario.cluster.gpus
        points = [(tp, pp, *batch) for tp, pp in self.layouts() for batch in self.batches(gpus // (tp * pp))]
        numbers = dict(zip(("tp", "pp", "micro_batch", "grad_accum"), np.array(points).T, strict=True))
        tp, pp = numbers["tp"], numbers["pp"]
        mixes = list(itertools.product(self._values("offload"), self._values("strategy")))
        possible = [self._distinct(strategy, tp, pp) for _, strategy in mixes]
        usual = [kept & offered(mix[1], mix[0], tp, pp) for mix, kept in zip(mixes, possible, strict=True)]
        others = ["checkpointing", *(name for name in ON_REQUEST if name in self.free)]
        for (offload, strategy), kept in zip(mixes, usual if np.any(usual) else possible, strict=True):
            for values in itertools.product(*map(self._values, others)) if kept.any() else ():
                choices = {"strategy": strategy, "offload": offload, **dict(zip(others, values, strict=True))}
                yield choices, {name: column[kept] for name, column in numbers.items()}

    def candidates(self) -> list[Candidate]:
        """All of them, fitting or not, fastest first. The last few searches are kept, for a change of price."""
        return list(_remembered(self)) if self.scenario.rig is None else self._timed()  # a rig cannot be hashed

    def _timed(self) -> list[Candidate]:
        found, gpus = [], self.scenario.cluster.gpus
        for choices, numbers in self._groups():
            step = Step(self.scenario.replace(**choices, **numbers).step_inputs())
            samples, held = np.round(step.samples_per_gpu * gpus), step.memory.needed_bytes
            columns = np.broadcast_arrays(samples.astype(int), samples / step.schedule.step_s, held / GIB, step.fits)
            points = zip(*(column.tolist() for column in numbers.values()), strict=True)
            for point, *results in zip(points, *(column.tolist() for column in columns), strict=True):
                found.append(Candidate({**choices, **dict(zip(numbers, point, strict=True))}, *results))
        return sorted(found, key=lambda candidate: -candidate.samples_per_s)

    def on_target(self, candidates: list[Candidate], exact: bool = True) -> list[Candidate]:
        """Those that meet the batch exactly; else those near it; else those that exceed it least."""
        least = min((candidate.samples for candidate in candidates), default=0)
        most = least if exact and least == self.samples else max(least, NEAR * self.samples)
        return [candidate for candidate in candidates if candidate.samples <= most]


_remembered = functools.lru_cache(maxsize=8)(Search._timed)
