"""The ways to run one global batch on a cluster, timed as arrays.

A candidate is a point (degrees of parallelism and a split of the batch) under a mix (all other searched settings).
To search one more setting, name it in SEARCHED or ON_REQUEST. `Search.values` says what it tries.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.analysis.trials import LEAST_CP_TOKENS
from gpumodel.analysis.uncertainty import may_not_fit
from gpumodel.core.memory import offloaded_bytes
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.frameworks import STRATEGIES
from gpumodel.inputs.runnable import on_deepspeed
from gpumodel.inputs.training import DEGREES
from gpumodel.jobs.edits import config_edits, in_configs
from gpumodel.reports.words import with_progress
from gpumodel.vectorized.arrays import GIB, Array, any_of
from gpumodel.vectorized.tables import stack

SEARCHED = ("strategy", *DEGREES, "micro_batch", "grad_accum", "checkpointing", "offload")
WHERE_THEY_APPLY = ("loss", "balance")  # for a language model; on mixed GPUs
# These change what is learned, or need other code
ON_REQUEST = ("precision", "finetune", "optimizer", "kernels", "local_steps", "compression")
SEARCHABLE = (*SEARCHED, *WHERE_THEY_APPLY, *ON_REQUEST)
POINT = (*DEGREES, "micro_batch", "grad_accum")
TRIED = {  # where that is not every choice
    "optimizer": ("adamw", "adamw8bit"),
    "local_steps": (1, 8, 32, 128),
}
VIRTUAL_STAGES = (2, 4)
NEAR = 1.05  # a batch that cannot be met exactly may grow by this much
WORTH_OFFLOADING = 0.25  # of a card. What frees less seems faster only through DeepSpeed's 16-bit weights
ROUND_SIZES = np.outer([1, 3], 2 ** np.arange(16)).ravel()
AT_ONCE = 20_000  # candidates in one call: more are slower, as their arrays outgrow the CPU's cache

Mix = dict[str, Any]
CANDIDATE = np.dtype(
    [
        ("mix", "i4"),  # an index
        *((name, "i4") for name in POINT),
        ("samples", "i8"),  # in a step
        ("samples_per_s_per_gpu", "f8"),
        ("needed_gib", "f4"),
        ("fits", "?"),
        ("surely_fits", "?"),
        ("frees_little", "?"),
        ("effort", "i1"),
    ]
)


def divisors(count: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(count) + 1) if count % factor == 0]
    return sorted({*small, *(count // factor for factor in small)})


def effort(scenario: Scenario, start: Scenario) -> Array:
    """What a plan takes beyond plain DDP or FSDP, in the library that the search starts from.

    Each burden outweighs all that follow it.
    """
    run = scenario.training
    learns_less = run.local_steps > 1 or run.compression != "none"
    second_library = on_deepspeed(run) != on_deepspeed(start.training)
    offloads = run.offload != "none" or run.checkpointing == "offloaded"
    chunked_loss = run.loss == "fused" and (run.kernels != "fused" or start.training.loss not in (None, "fused"))
    splits = sum(getattr(run, name) > 1 for name in DEGREES if not (start.job and getattr(start.training, name) > 1))
    return 64 * learns_less + 8 * splits + 4 * offloads + 2 * second_library + chunked_loss


@dataclasses.dataclass(frozen=True)
class Search:
    scenario: Scenario  # holds the settings that are fixed
    free: frozenset[str]
    samples: float  # the global batch that was asked for
    offloads_checkpoints: bool  # whether to try that too

    def fixing(self, **settings: Any) -> Search:
        return dataclasses.replace(self, scenario=self.scenario.replace(**settings), free=self.free - {*settings})

    def values(self, name: str) -> Sequence[Any]:
        scenario, gpu = self.scenario, self.scenario.cluster.gpu
        if name not in self.free or (name == "local_steps" and scenario.cluster.nodes == 1):
            return [getattr(scenario.training, name)]
        if name == "precision":
            return ["bf16-mixed", "bf16"] + ["fp8"] * bool(gpu.fp8_tflops) if gpu.bf16_tflops else ["fp16-mixed"]
        if name == "checkpointing" and not self.offloads_checkpoints:
            return ["none", "selective", "full"]
        if name == "loss":
            return list(dict.fromkeys([scenario.training.loss or scenario.training.kernels, "fused"]))
        own = [scenario.stated[name]] if name in scenario.stated else []  # from a job's file
        return list(dict.fromkeys([*TRIED.get(name, SETTINGS[name].choices), *own]))

    def layouts(self) -> list[tuple[int, ...]]:
        """The values of DEGREES. A searched tp stays inside a node, and gives each GPU whole heads."""
        scenario, run, gpus = self.scenario, self.scenario.training, self.scenario.cluster.gpus
        shape = shape_of(scenario.model)
        kv_heads, layers = (round(shape.kv_heads), shape.layers) if shape.kind == "transformer" else (1, 1)
        free = self.free - in_configs(scenario.job, ("tp", "pp", "virtual_stages")) if scenario.job else self.free
        tps = divisors(math.gcd(kv_heads, scenario.cluster.gpus_per_node)) if "tp" in free else [run.tp]
        pps = [pp for pp in divisors(gpus) if pp <= layers] if "pp" in free else [run.pp]
        pairs = [(tp, pp) for tp in tps for pp in pps if gpus % (tp * pp * run.cp) == 0]
        pairs = [(tp, pp) for tp, pp in pairs if pp > 1 or run.virtual_stages == 1]
        if "strategy" not in self.free:  # sharding among one replica is not the strategy that was asked for
            pairs = [pair for pair in pairs if (math.prod(pair) < gpus) == STRATEGIES[run.strategy].replicates] or pairs
        tp, pp = pairs[0] if pairs else (run.tp, run.pp)
        batch = {"grad_accum": pp} if "grad_accum" in self.free else {}  # which any pipeline's schedule takes
        scenario.replace(tp=tp, pp=pp, **batch).step_inputs()  # refuses fixed settings that contradict each other
        if shape.heads % tp:
            raise InputError(f"tp: {tp} does not divide the {shape.heads:.0f} attention heads. Use a divisor.")
        return [(tp, pp, *rest) for tp, pp in pairs for rest in self._further_degrees(free, tp, pp)]

    def _further_degrees(self, free: frozenset[str], tp: int, pp: int) -> Iterator[tuple[int, ...]]:
        """virtual_stages, ep and cp, each where it can help. The last two take the place of a searched tp or pp."""
        scenario, run = self.scenario, self.scenario.training
        shape, replicas = shape_of(scenario.model), scenario.cluster.gpus // (tp * pp)
        stages, eps, cps = [run.virtual_stages], [run.ep], [run.cp]
        if "virtual_stages" in free and pp > 1:
            stages += [count for count in VIRTUAL_STAGES if shape.layers % (pp * count) == 0]
        if "ep" in free and tp == run.tp:
            eps = divisors(math.gcd(int(shape.experts), replicas))
        if "cp" in free and (tp, pp) == (run.tp, run.pp):
            cps = [cp for cp in divisors(replicas) if cp in (1, run.cp) or scenario.seq_len >= cp * LEAST_CP_TOKENS]
        return itertools.product(stages, eps, cps)

    def batches(self, replicas: int) -> list[tuple[int, int]]:
        """Pairs of micro_batch and grad_accum that reach the global batch, rounding up where they must."""
        run, each = self.scenario.training, math.ceil(self.samples / replicas)
        if "grad_accum" not in self.free:
            size = math.ceil(each / run.grad_accum) if "micro_batch" in self.free else run.micro_batch
            return [(size, run.grad_accum)]
        if "micro_batch" not in self.free:
            return [(run.micro_batch, math.ceil(each / run.micro_batch))]
        sizes = divisors(each)
        if each * replicas != self.samples:
            sizes = sorted({*sizes, *(int(size) for size in ROUND_SIZES if -each % size <= (NEAR - 1) * each)})
        return [(size, math.ceil(each / size)) for size in sizes]

    def mixes(self, names: Sequence[str]) -> list[Mix]:
        return [dict(zip(names, values, strict=True)) for values in itertools.product(*map(self.values, names))]

    def _distinct(self, scenario: Scenario) -> Array:
        """Where the strategy is not another one by a different name."""
        strategy, cluster, dims = STRATEGIES[scenario.training.strategy], scenario.cluster, scenario.dims
        if "strategy" not in self.free:
            return dims.replicas > 0
        if strategy.hybrid:  # some replicas share a node, and some do not
            return (dims.tp < cluster.gpus_per_node) & (dims.pp < cluster.nodes) & (cluster.nodes % dims.pp == 0)
        if cluster.gpus == 1 and (scenario.training.strategy, scenario.training.offload) == ("zero1", "none"):
            return dims.replicas > 0  # nothing is sharded, but DeepSpeed keeps 16-bit weights, as it does on more GPUs
        return (dims.replicas > 1) == strategy.replicates

    def _worth_timing(self, mix: Mix) -> bool:
        """A job that is short enough of memory to use the host's has first chunked its loss."""
        whole_logits = "fused" not in (mix.get("loss"), mix.get("kernels"))
        if mix.get("checkpointing") == "offloaded" and self.free & {"loss", "kernels"}:
            return not whole_logits
        return not (whole_logits and mix["offload"] != "none" and self.free >= {"loss", "offload"})

    def needs_what_it_offloads(self, scenario: Scenario) -> Array:
        """Few tools offload checkpoints, so they are tried to fit one sample, and not to grow the micro-batch."""
        run = scenario.training
        if run.checkpointing != "offloaded" or self.scenario.training.checkpointing == "offloaded":
            return True
        return run.micro_batch == np.min(run.micro_batch)

    def blocks(self, ready_made: bool) -> Iterator[tuple[list[Mix], Array]]:
        """Mixes that share a strategy and an offload, with the points that those two allow: each is one call."""
        gpus = self.scenario.cluster.gpus
        sides = [(layout, gpus // (layout[0] * layout[1] * layout[-1])) for layout in self.layouts()]  # tp, pp and cp
        points = np.array([(*layout, *batch) for layout, side_by_side in sides for batch in self.batches(side_by_side)])
        others = [name for name in SEARCHABLE if name in self.free and name not in POINT]
        inner = self.mixes([name for name in others if name not in ("offload", "strategy")])
        for outer in self.mixes(["offload", "strategy"]):
            scenario = self.scenario.replace(**outer, **_varying(self.scenario, POINT, points.T))
            kept = points[self._distinct(scenario) & _runs(scenario, scenario.unchecked_inputs(), ready_made)]
            mixes = [outer | mix for mix in inner if self._worth_timing(outer | mix)]
            if ready_made and self.scenario.job:  # only what its own tool can run
                mixes = [mix for mix in mixes if config_edits(self.scenario, mix) is not None]
            count = max(1, AT_ONCE // max(1, len(kept)))
            for start in range(0, len(mixes), count) if len(kept) else ():
                yield mixes[start : start + count], kept

    def candidates(self) -> tuple[list[Mix], Array]:
        """The mixes, and every CANDIDATE, fitting or not: fastest first, and of equals the simplest.

        The last few searches are kept, so that a change of price is instant. Rigs and jobs cannot be hashed.
        """
        scenario = self.scenario
        return _timed(self) if scenario.rig or scenario.job else _remembered(self, frozenset(scenario.stated))


def _varying(scenario: Scenario, names: Sequence[str], columns: Array) -> dict[str, Array]:
    """The points as settings. Few searches vary the rarer degrees, and a plain number takes less time than an array."""
    settings = zip(names, columns, strict=False)
    return {
        name: column
        for name, column in settings
        if name not in DEGREES[2:] or (column != getattr(scenario.training, name)).any()
    }


def _runs(scenario: Scenario, inputs: StepInputs, ready_made: bool) -> Array:
    possible = np.logical_not(any_of(where for where, _ in scenario.impossible(inputs)))
    return possible & scenario.ready_made() if ready_made else possible


def _has_edits(start: Scenario, mix: Mix, numbers: dict[str, Array], ready_made: bool) -> Array:
    """Where a job's tool runs a mix at these points' cp and ep. All micro-batches above 1 are alike to it."""
    run, columns = start.training, np.hstack([numbers["cp"], numbers["ep"], np.minimum(2, numbers["micro_batch"])])
    kinds, places = np.unique(columns, axis=0, return_inverse=True)
    found = [
        ((cp, ep) == (run.cp, run.ep) and (cp == 1 or not ready_made))
        or config_edits(start, mix | {"cp": cp, "ep": ep, "micro_batch": size}) is not None
        for cp, ep, size in kinds.tolist()
    ]
    return np.array(found)[places.reshape(-1, 1)]


def _frees_little(step: Step, mix: Mix, search: Search) -> tuple[Array, Array]:
    """Where offloading is pointless, and where it is hardly worth setting up.

    The first does not depend on the card's memory, so more of that never takes a plan away. On one GPU no offloading is
    worth it, nor is ZeRO, while the job fits without.
    """
    alone = search.scenario.cluster.gpus == 1
    if "offload" not in search.free or mix["offload"] == "none":
        return False, alone and "strategy" in search.free and mix["strategy"] == "zero1"
    freed_bytes = offloaded_bytes(step.inputs) / step.inputs.fabric.gpus_per_node
    proposed = mix["offload"] != search.scenario.training.offload  # a job's own stays in the running
    pointless = proposed and freed_bytes < (NEAR - 1) * step.memory.needed_bytes
    return pointless, alone or freed_bytes < WORTH_OFFLOADING * step.capacity_bytes


def _timed_block(search: Search, mixes: list[Mix], points: Array, ready_made: bool) -> Array:
    """Points are the rows and mixes the columns, until those that cannot run are dropped."""
    numbers = {name: points[:, [index]] for index, name in enumerate(POINT)}
    at_points = search.scenario.replace(**_varying(search.scenario, POINT, numbers.values()))
    scenarios = [at_points.replace(**mix) for mix in mixes]
    inputs = [scenario.unchecked_inputs() for scenario in scenarios]
    found, runs = np.empty((len(points), len(mixes)), CANDIDATE), np.empty((len(points), len(mixes)), bool)
    for index, scenario in enumerate(scenarios):
        runs[:, [index]] = _runs(scenario, inputs[index], ready_made) & search.needs_what_it_offloads(scenario)
        if search.scenario.job:
            runs[:, [index]] &= _has_edits(search.scenario, mixes[index], numbers, ready_made)
        found["effort"][:, [index]] = effort(scenario, search.scenario)
    step = step_of(stack(inputs))
    pointless, frees_little = _frees_little(step.fullest, mixes[0], search)
    columns = {
        **numbers,
        "mix": np.arange(len(mixes)),
        "samples": np.round(step.samples_per_gpu * search.scenario.cluster.gpus),
        "samples_per_s_per_gpu": step.samples_per_gpu / step.schedule.step_s,
        "needed_gib": step.memory.needed_bytes / GIB,
        "fits": step.fits,
        "surely_fits": step.fits & ~may_not_fit(step),
        "frees_little": frees_little,
    }
    for name, column in columns.items():
        found[name] = column
    return found[runs & np.logical_not(pointless)]


def _timed(search: Search) -> tuple[list[Mix], Array]:
    """Mixes that no library has ready made are timed only if the fixed settings leave no other."""
    blocks = list(search.blocks(ready_made=True))
    ready_made, all_mixes, parts = bool(blocks), list[Mix](), []
    blocks = blocks or list(search.blocks(ready_made=False))
    is_long = sum(len(mixes) * len(points) for mixes, points in blocks) > AT_ONCE  # a progress bar is slow to import
    for mixes, points in with_progress(blocks, "Searching") if is_long else blocks:
        parts.append(_timed_block(search, mixes, points, ready_made))
        parts[-1]["mix"] += len(all_mixes)
        all_mixes += mixes
    if not sum(map(len, parts)):
        raise InputError("global_batch_samples: no split of this batch runs with these settings. Change it, or them.")
    found = np.concatenate(parts)
    return all_mixes, found[np.lexsort((found["effort"], -found["samples_per_s_per_gpu"]))]


@functools.lru_cache(maxsize=16)
def _remembered(search: Search, stated: frozenset[str]) -> tuple[list[Mix], Array]:
    """Equal scenarios may differ in what was stated, and a stated framework narrows the search."""
    return _timed(search)
