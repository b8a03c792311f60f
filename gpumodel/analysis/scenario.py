"""A model, a cluster and training settings together, and their way to numbers."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpumodel.core.recipe import ParallelDims
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError, shown
from gpumodel.heterogeneous.step import MixedInputs
from gpumodel.inputs import runnable
from gpumodel.inputs.as_numbers.hardware import device_of, fabric_of
from gpumodel.inputs.as_numbers.training import workload_for
from gpumodel.inputs.cluster import COUNTS, SIZE, Cluster, with_counts
from gpumodel.inputs.frameworks import FRAMEWORKS, STRATEGIES
from gpumodel.inputs.gpu import FIGURES, GPU
from gpumodel.inputs.model import Model, resized
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.runnable import usual_precision
from gpumodel.inputs.settings import Setting, changed, refuse_unknown, settings_of, stated
from gpumodel.inputs.training import Training
from gpumodel.jobs import Job
from gpumodel.jobs.edits import brought_along, derived_settings, filled_settings
from gpumodel.readers.models import read_model
from gpumodel.vectorized.arrays import Array, any_of, anywhere, maximum, minimum

ModelLike = Model | str | os.PathLike[str]

SETTINGS: dict[str, Setting] = {
    "model": Setting(str, "A preset, a size such as 8B, a config.json or its folder, a saved trace, or a hub name"),
    **settings_of(Cluster),
    **settings_of(Training),
    **settings_of(Model),
    **FIGURES,
}
"""Every setting of a scenario, by its one name."""

WORK = {
    "global_batch_tokens": Setting(
        int, "Tokens in one optimizer step on all GPUs, such as 2M. It sets grad_accum", most=1e13
    ),
    "tokens": Setting(float, "Tokens to train on, such as 10B. It gives the result days", most=1e18),
}
"""What `estimate`, `sweep` and `crossover` take beside the settings."""

DAY_S = 86400
DAYS = ("days", "days_low", "days_high")
RESULTS = (
    *("step_time_s", "compute_s", "memory_s", "overhead_s", "exposed_comm_s", "bubble_s"),
    *("comm_s", "comm_bytes_per_gpu", "bottleneck"),
    *(f"{unit}_per_s_per_gpu{end}" for unit in ("tokens", "samples") for end in ("", "_low", "_high")),
    *("mfu", "scaling_efficiency", "allocated_gib", "device_gib", "fits", "device_gib_low", "device_gib_high"),
)


def _among(settings: Mapping[str, Any], names: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names}


def _changed(cluster: Cluster, settings: Mapping[str, Any]) -> Cluster:
    """Another gpu takes the place of mixed GPUs. A count alone does not say which of them would change."""
    if cluster.machines and not settings.keys().isdisjoint(SIZE):
        settings = with_counts({"machines": None if settings.get("gpu") else cluster.machines, **settings})
    return changed(cluster, settings)


def model_from(settings: Mapping[str, Any], files: bool = True) -> Model:
    """`model` is a label where the shape is given. Otherwise it names a model, which shape settings may change."""
    name, shape = settings.get("model"), _among(settings, settings_of(Model))
    shape = {key: value for key, value in shape.items() if value is not None}
    whole = {"layers", "hidden"} <= shape.keys() or shape.get("family") == "resnet"
    label = isinstance(name, str) and whole and ("family" in shape or not _is_model(name, files))
    if name is None or label:
        if not shape:
            raise InputError("model: missing. Name a preset such as llama-3-8b, a size such as 8B, or a config.json.")
        return Model(name or "", **shape)
    if isinstance(name, str) and "params" in shape and not _is_model(name, files):
        return Model(name, **shape)
    return resized(read_model(name, files=files), shape)


def _is_model(name: str, files: bool) -> bool:
    try:
        return not read_model(name, hub=False, files=files).shape_assumed
    except InputError:
        return False


@dataclasses.dataclass(frozen=True)
class Scenario:
    model: Model
    given: Cluster  # before the rig fills it in
    training: Training = dataclasses.field(default_factory=Training)
    rig: Rig | None = None
    job: Job | None = None
    from_job: frozenset[str] = frozenset()  # the settings that the job's files gave, and not the user
    global_batch_tokens: Array = None  # if it is given, the accumulation follows from it, also after `replace`
    asked_micro_batch: Array = None  # before a global batch that is too small for it reduced it
    tokens: Array = None

    @staticmethod
    def of(
        model: ModelLike | None = None,
        cluster: Cluster | None = None,
        training: Training | None = None,
        rig: Rig | None = None,
        gpus: Sequence[GPU] = (),
        job: Job | None = None,
        **settings: Any,
    ) -> Scenario:
        """From settings by name, then objects, then a job's files, then a rig. `gpus` are a user's own cards."""
        refuse_unknown(settings, SETTINGS)
        if gpus and not (isinstance(gpus, list | tuple) and all(isinstance(gpu, GPU) for gpu in gpus)):
            raise InputError(f"gpus: {shown(gpus)} is not a list of your own cards. For a count, use gpus_per_node.")
        for name, value, kind in (("cluster", cluster, Cluster), ("training", training, Training)):
            if value is not None and not isinstance(value, kind):
                raise InputError(
                    f"{name}: {shown(value)} is not a gpumodel.{kind.__name__}. Make one, or use keywords."
                )
        settings = with_counts(settings, gpus)
        if job:
            return Scenario._of_job(
                job, {"model": model, "cluster": cluster, "training": training, "rig": rig} | settings
            )
        if cluster is None:
            given = {name: value for name, value in _among(settings, settings_of(Cluster)).items() if value is not None}
            own = {} if rig is None else rig.settings
            counts = (str(given[name]) == str(own.get(name)) for name in COUNTS if name in given)
            sizes = (*SIZE, "machines") if "gpu" not in given and all(counts) else SIZE
            settings = {**settings, **{name: own[name] for name in sizes if name in own}, **given}
        cluster = Cluster(**_among(settings, settings_of(Cluster))) if cluster is None else _changed(cluster, settings)
        training = (
            Training(**_among(settings, settings_of(Training))) if training is None else changed(training, settings)
        )
        if defaults := FRAMEWORKS[training.framework].defaults:
            training = changed(training, {**defaults, **stated(training)})
        scenario = Scenario(model_from({"model": model, **settings}), cluster, training, rig)
        figures = {name: value for name, value in _among(settings, FIGURES).items() if value is not None}
        if training.finetune != "full" and training.base_bits is None and scenario.model.stored_bits in (4, 8):
            figures["base_bits"] = scenario.model.stored_bits  # adapters train on a quantised checkpoint as it is
        return scenario.replace(**figures) if figures else scenario

    @staticmethod
    def _of_job(job: Job, arguments: dict[str, Any]) -> Scenario:
        """What the user gives beside a job's files wins over them."""
        given = job.edits() | {name: value for name, value in arguments.items() if value is not None}
        chosen = given | (stated(given["training"]) if "training" in given else {})
        if "cluster" in given:
            chosen = dict.fromkeys(settings_of(Cluster)) | chosen
        filled = filled_settings(job, chosen)
        first = Scenario.of(**filled, **{name: value for name, value in given.items() if value is not None})
        batch = None if first.arrays() else (first.training.micro_batch, first.seq_len, int(first.dims.data_parallel))
        derived = derived_settings(job, chosen, filled, first.cluster.gpu, batch)
        return dataclasses.replace(first.replace(**derived), job=job, from_job=frozenset(filled | derived))

    def replace(self, **settings: Any) -> Scenario:
        refuse_unknown(settings, SETTINGS)
        settings = with_counts(settings)
        model = resized(read_model(settings["model"]) if "model" in settings else self.model, settings)
        cluster, figures = _changed(self.given, settings), _among(settings, FIGURES)
        if figures and cluster.machines:
            raise InputError(
                f"{next(iter(figures))}: machines names several cards. Define this one as a GPU of your own."
            )
        if figures:
            cluster = dataclasses.replace(cluster, gpu=GPU.named(cluster.gpu, **figures))
        along = brought_along(self, settings)
        training, from_job = changed(self.training, along | settings), self.from_job.difference(settings).union(along)
        after = dataclasses.replace(self, model=model, given=cluster, training=training, from_job=from_job)
        if self.global_batch_tokens is None:
            return after
        if "grad_accum" in settings:
            return dataclasses.replace(after, global_batch_tokens=None, asked_micro_batch=None)
        return after.accumulating(after.training.micro_batch if "micro_batch" in settings else self.asked_micro_batch)

    def with_work(self, global_batch_tokens: Any = None, tokens: Any = None, strict: bool = True) -> Scenario:
        """With the settings of WORK. `strict` refuses a stated accumulation that contradicts the global batch."""
        given = {"global_batch_tokens": global_batch_tokens, "tokens": tokens}
        work = {name: WORK[name].check(name, value) for name, value in given.items() if value is not None}
        if not work:
            return self
        if self.model.family == "resnet":  # its seq_len is the image's side
            raise InputError(f"{next(iter(work))}: a resnet model has no tokens. Use micro_batch and grad_accum.")
        sized = dataclasses.replace(self, **work)
        sized.check_lengths()
        if global_batch_tokens is None:
            return sized
        sized = sized.accumulating(self.training.micro_batch)
        typed = "grad_accum" in self.stated and "grad_accum" not in self.from_job
        if strict and typed and anywhere(sized.training.grad_accum != self.training.grad_accum):
            raise InputError("global_batch_tokens: it sets grad_accum, which is given another value. Keep one.")
        return dataclasses.replace(sized, from_job=self.from_job - {"grad_accum"})

    def at_fixed_batch(self) -> Scenario:
        """The same scenario, whose global batch then stays as it is when GPUs are added or removed."""
        if self.global_batch_tokens is not None:
            return self
        tokens = self.global_batch * self.tokens_per_sample
        return dataclasses.replace(self, global_batch_tokens=tokens, asked_micro_batch=self.training.micro_batch)

    def accumulating(self, micro_batch: Array) -> Scenario:
        """With the whole number of micro-batches that comes nearest to the global batch. One may be too many."""
        size = minimum(micro_batch, maximum(1, (self.samples_per_replica + 0.5) // 1))
        count = minimum(SETTINGS["grad_accum"].most, maximum(1, (self.samples_per_replica / size + 0.5) // 1))
        batch = {"grad_accum": count} | ({"micro_batch": size} if anywhere(size != self.training.micro_batch) else {})
        return dataclasses.replace(self, training=changed(self.training, batch), asked_micro_batch=micro_batch)

    @property
    def samples_per_replica(self) -> Array:
        """What `global_batch_tokens` asks of each replica in a step. It need not be whole."""
        return self.global_batch_tokens / self.tokens_per_sample / self.dims.data_parallel

    @property
    def tokens_per_sample(self) -> Array:
        """On average, and for DPO in both answers of a pair."""
        run = self.training
        return (self.seq_len if run.mean_seq_len is None else run.mean_seq_len) * (2 if run.objective == "dpo" else 1)

    def batch_figures(self) -> dict[str, Array]:
        """How a step's batch is made up."""
        run, tokens = self.training, 1.0 * self.tokens_per_sample * self.global_batch
        return {"micro_batch": run.micro_batch, "grad_accum": run.grad_accum, "tokens_per_step": tokens}

    def days(self, tokens_per_s_per_gpu: Array) -> Array:
        """How long `tokens` take at this rate. None if they were not given."""
        return None if self.tokens is None else self.tokens / (tokens_per_s_per_gpu * self.cluster.gpus) / DAY_S

    @functools.cached_property
    def cluster(self) -> Cluster:
        return self.given if self.rig is None else self.rig.fill(self.given)

    @functools.cached_property
    def dims(self) -> ParallelDims:
        cluster, run = self.cluster, self.training
        dims = ParallelDims.of(cluster.gpus_per_node, cluster.nodes, run.tp, run.pp, self._in_nodes)
        dims = ParallelDims(dims.replicas, run.tp, run.pp, dims.shards, run.cp, run.ep, run.virtual_stages)
        if not cluster.machines:
            return dims
        replicas = maximum(1, cluster.gpus // dims.model_parallel)
        return dataclasses.replace(dims, replicas=replicas, shards=minimum(dims.shards, replicas))

    @property
    def _in_nodes(self) -> Array:
        return STRATEGIES[self.training.strategy].hybrid | (self.training.local_steps > 1)

    @functools.cached_property
    def stated(self) -> dict[str, Any]:
        """The cluster's and the training's settings that the user chose. All others are defaults, or the rig's."""
        return stated(self.given) | stated(self.training)

    def unavailable(self) -> list[str]:
        """The settings whose values the stated framework cannot run."""
        return [name for lacked, name in runnable.lacked(self.training, self.stated) if anywhere(lacked)]

    def gaps(self) -> Iterator[tuple[Array, tuple[str, ...]]]:
        """Where no library has this mix of settings ready made, and the settings that make it up."""
        return runnable.gaps(self.model, self.training, self.dims, self.given.machines)

    def ready_made(self) -> Array:
        """Where the stated framework, or else PyTorch or DeepSpeed, runs this mix of settings as it stands."""
        lacked = runnable.lacked(self.training, stated(self.training))
        return np.logical_not(any_of(missing for missing, _ in (*self.gaps(), *lacked)))

    @property
    def global_batch(self) -> Array:
        """Samples in one optimizer step, over all replicas. Those that share a micro-batch count once."""
        return self.training.micro_batch * self.training.grad_accum * self.dims.data_parallel

    @property
    def precision(self) -> str:
        return self.training.precision or usual_precision(self.cluster.gpu)

    @property
    def seq_len(self) -> Array:
        """The longest sample."""
        run = self.training
        if run.seq_len is not None:
            return run.seq_len
        usual = self.model.usual_seq_len
        return usual if run.mean_seq_len is None else maximum(usual, -(-run.mean_seq_len // 1))

    def arrays(self) -> dict[str, tuple[int, ...]]:
        """The shape of each setting that is an array."""
        return {
            name: value.shape
            for record in (self.model, self.given.gpu, self.given, self.training, self)
            if np.ndarray in map(type, vars(record).values())
            for name, value in vars(record).items()
            if type(value) is np.ndarray and name != "asked_micro_batch"
        }

    @property
    def unit(self) -> str:
        """What people count when they train this model."""
        return self.model.traits.unit

    def check_lengths(self) -> None:
        if shapes := self.arrays():
            try:
                np.broadcast_shapes(*shapes.values())
            except ValueError:
                raise InputError(f"{', '.join(shapes)}: lists of different lengths. Use sweep for a grid.") from None

    def step_inputs(self) -> StepInputs:
        """The scenario as numbers, refused if any of its points is impossible."""
        self.check_lengths()
        inputs = self.unchecked_inputs()
        runnable.refuse(self.impossible(inputs))
        return inputs

    def unchecked_inputs(self) -> StepInputs:
        cluster, run, form = self.cluster, self.training, self.precision.removesuffix("-mixed")
        work = workload_for(self.model, run, cluster.gpu, self.precision, self.seq_len, self.dims)
        device = device_of(cluster.gpu, form, cluster.power_limit_w)
        inputs = StepInputs(work.shape, work.recipe, work.sharding, device, fabric_of(cluster), workload=work)
        if self.rig is not None:
            inputs.factors, inputs.uncertainty = self.rig.factors_for(cluster), self.rig.uncertainty_for(cluster)
            if self.given.bus_gb_s is None:
                inputs.fabric.bus_gpus_per_node = self.rig.bus_gpus_per_node
                inputs.fabric.bus_nodes = self.rig.bus_nodes
        if not cluster.machines:
            return inputs
        return MixedInputs(
            **vars(inputs),
            machines=cluster.machines,
            devices=[device_of(kind.gpu, form, cluster.power_limit_w) for kind in cluster.machines.kinds],
            balanced=run.balance == "speed",
            in_nodes=self._in_nodes & (cluster.nodes > 1),
        )

    def impossible(self, inputs: StepInputs) -> Iterator[tuple[Array, str]]:
        """Where the settings contradict each other, and why. If a job's key gave the setting, that is named too."""
        for applies, why in self._contradictions(inputs):
            if self.job and anywhere(applies):
                settings = self.from_job.intersection(why.partition(":")[0].split())
                if keys := sorted(filter(None, map(self.job.key_of, settings))):
                    why = f"{why} It comes from {' and '.join(keys)}."
            yield applies, why

    def _contradictions(self, inputs: StepInputs) -> Iterator[tuple[Array, str]]:
        if self.job and "cp" in self.from_job and not self.job.stated.keys().isdisjoint(("ring", "ulysses")):
            yield (
                (self.training.cp > 1) & (inputs.shape.linear_share > 0),
                "cp: accelerate and DeepSpeed cannot split linear-attention layers. Use cp=1, or axolotl or ms-swift.",
            )
        yield from runnable.impossible(self.model, inputs.shape, self.cluster, self.training, self.dims, self.seq_len)
        if bits := self.model.stored_bits:
            stored = f"this checkpoint is quantised to {bits} bits"
            yield (
                self.training.finetune == "full",
                f"finetune: {stored}, so only adapters can train on it. Use finetune=lora, or name the 16-bit model.",
            )
            unknown = bits not in (4, 8) and self.training.base_bits is None
            yield unknown, f"base_bits: {stored}, which is not modelled. Give 4 or 8 for the nearest job that is."
        if self.model.attention_sinks and "attention" not in self.from_job:
            yield self.training.attention == "sdpa", "attention: SDPA cannot run attention sinks. Use flash or eager."
        if self.job and self.job.facts.get("narrow_heads") and "attention" in self.from_job:
            yield (
                runnable.wide_heads(inputs.shape),
                "attention: the job names FlashAttention, which cannot run this model's heads of over 256. Set sdpa "
                "there, or axolotl's gemma4_hybrid_attn_impl: true.",
            )
        if self.global_batch_tokens is not None:
            yield from runnable.impossible_batch(self.samples_per_replica, self.training, self.dims)
