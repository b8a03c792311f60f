"""A model, a cluster and training settings together, and their way to numbers."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpumodel.core import traced
from gpumodel.core.arrays import Array, anywhere, maximum, minimum
from gpumodel.core.device import device_of
from gpumodel.core.parallel import ParallelDims
from gpumodel.core.recipe import recipe_of, sharding_of
from gpumodel.core.shape import shape_of
from gpumodel.core.step_inputs import StepInputs
from gpumodel.errors import InputError, shown
from gpumodel.heterogeneous.step_inputs import UnlikeInputs, impossible_on
from gpumodel.inputs.cluster import COUNTS, SIZE, Cluster, fabric, with_counts
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.gpu import FIGURES, GPU
from gpumodel.inputs.libraries import gaps
from gpumodel.inputs.model import Model
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import Setting, changed, refuse_unknown, settings_of, stated
from gpumodel.inputs.strategies import STRATEGIES
from gpumodel.inputs.training import Training
from gpumodel.jobs import Job
from gpumodel.jobs.scenario import derived_settings, filled_settings
from gpumodel.readers.models import read_model

ModelLike = Model | str | os.PathLike[str]

SETTINGS: dict[str, Setting] = {
    "model": Setting(str, "A preset, a size such as 8B, a config.json or its folder, a saved trace, or a hub name"),
    **settings_of(Cluster),
    **settings_of(Training),
    **settings_of(Model),
    **FIGURES,
}
"""Every setting of a scenario, by its one name."""


RESULTS = (
    *("step_time_s", "compute_s", "memory_s", "overhead_s", "exposed_comm_s", "bubble_s"),
    *("comm_s", "comm_bytes_per_gpu", "bottleneck"),
    *(f"{unit}_per_s_per_gpu{end}" for unit in ("tokens", "samples") for end in ("", "_low", "_high")),
    *("mfu", "scaling_efficiency", "allocated_gib", "device_gib", "fits", "device_gib_low", "device_gib_high"),
)


def _among(settings: Mapping[str, Any], names: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names}


def _changed(cluster: Cluster, settings: Mapping[str, Any]) -> Cluster:
    """Another gpu takes the place of unlike machines. A count alone does not say which of them would change."""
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
    return changed(read_model(name, files=files), shape)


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
        return scenario.replace(**figures) if figures else scenario

    @staticmethod
    def _of_job(job: Job, arguments: dict[str, Any]) -> Scenario:
        """What the user gives beside a job's files wins over them."""
        given = job.edits() | {name: value for name, value in arguments.items() if value is not None}
        chosen = given | (stated(given["training"]) if "training" in given else {})
        if "cluster" in given:
            chosen = dict.fromkeys(settings_of(Cluster)) | chosen
        filled = filled_settings(job, chosen)
        first = Scenario.of(**filled, **given)
        batch = None if first.arrays() else (first.training.micro_batch, first.seq_len, first.dims.replicas)
        derived = derived_settings(job, chosen, filled, first.cluster.gpu, batch)
        return dataclasses.replace(first.replace(**derived), job=job, from_job=frozenset(filled | derived))

    def replace(self, **settings: Any) -> Scenario:
        refuse_unknown(settings, SETTINGS)
        settings = with_counts(settings)
        model = changed(read_model(settings["model"]) if "model" in settings else self.model, settings)
        cluster, figures = _changed(self.given, settings), _among(settings, FIGURES)
        if figures and cluster.machines:
            raise InputError(
                f"{next(iter(figures))}: machines names several cards. Define this one as a GPU of your own."
            )
        if figures:
            cluster = dataclasses.replace(cluster, gpu=GPU.named(cluster.gpu, **figures))
        return Scenario(model, cluster, changed(self.training, settings), self.rig, self.job, self.from_job)

    @functools.cached_property
    def cluster(self) -> Cluster:
        return self.given if self.rig is None else self.rig.fill(self.given)

    @functools.cached_property
    def dims(self) -> ParallelDims:
        cluster, run = self.cluster, self.training
        dims = ParallelDims.of(cluster.gpus_per_node, cluster.nodes, run.tp, run.pp, self._in_nodes)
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

    def _lacked(self) -> Iterator[tuple[Array, str]]:
        """Where the stated framework cannot run a setting's value. Without one, some framework runs it."""
        run, framework = self.training, FRAMEWORKS[self.training.framework]
        if "framework" in self.stated:
            yield from ((getattr(run, name) in values, name) for name, values in framework.lacks.items())
            yield from ((getattr(run, name) > 1, name) for name in ("tp", "pp") if not framework.model_parallel)

    def unavailable(self) -> list[str]:
        """The settings whose values the stated framework cannot run."""
        return [name for lacked, name in self._lacked() if anywhere(lacked)]

    def gaps(self) -> Iterator[tuple[Array, tuple[str, ...]]]:
        """Where no library has this mix of settings ready made, and the settings that make it up."""
        return gaps(self.training, self.dims, self.given.machines)

    def ready_made(self) -> Array:
        """Where the stated framework, or else PyTorch or DeepSpeed, runs this mix of settings as it stands."""
        return sum(missing for missing, _ in (*self.gaps(), *self._lacked())) == 0

    @property
    def global_batch(self) -> Array:
        """Samples in one optimizer step, over all replicas."""
        return self.training.micro_batch * self.training.grad_accum * self.dims.replicas

    @property
    def precision(self) -> str:
        return self.training.precision or ("fp16-mixed" if self.cluster.gpu.bf16_tflops is None else "bf16-mixed")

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
        values = {**vars(self.model), **vars(self.given.gpu), **vars(self.given), **vars(self.training)}
        return {name: value.shape for name, value in values.items() if isinstance(value, np.ndarray)}

    @property
    def unit(self) -> str:
        """What people count when they train this model."""
        return self.model.traits.unit

    def step_inputs(self) -> StepInputs:
        """The scenario as numbers, refused if any of its points is impossible."""
        if shapes := self.arrays():
            try:
                np.broadcast_shapes(*shapes.values())
            except ValueError:
                raise InputError(f"{', '.join(shapes)}: lists of different lengths. Use sweep for a grid.") from None
        inputs = self.unchecked_inputs()
        for impossible, reason in self.impossible(inputs):
            if anywhere(impossible):
                raise InputError(reason)
        return inputs

    def unchecked_inputs(self) -> StepInputs:
        cluster, run = self.cluster, self.training
        recipe = recipe_of(run, self.precision, self.seq_len, self.dims)
        inputs = StepInputs(
            shape=shape_of(self.model, run.framework),
            recipe=recipe,
            sharding=sharding_of(run, recipe),
            device=device_of(cluster.gpu, self.precision.removesuffix("-mixed"), cluster.power_limit_w),
            fabric=fabric(cluster),
        )
        if self.rig is not None:
            inputs.factors, inputs.uncertainty = self.rig.factors_for(cluster), self.rig.uncertainty_for(cluster)
            if self.given.bus_gb_s is None:
                inputs.fabric.bus_gpus_per_node = self.rig.bus_gpus_per_node
                inputs.fabric.bus_nodes = self.rig.bus_nodes
        if not cluster.machines:
            return inputs
        form, kinds = self.precision.removesuffix("-mixed"), cluster.machines.kinds
        return UnlikeInputs(
            **vars(inputs),
            machines=cluster.machines,
            devices=[device_of(kind.gpu, form, cluster.power_limit_w) for kind in kinds],
            balanced=run.balance == "speed",
            in_nodes=self._in_nodes & (cluster.nodes > 1),
        )

    def impossible(self, inputs: StepInputs) -> Iterator[tuple[Array, str]]:
        """Where the settings contradict each other, and why."""
        run, gpus, shape = self.training, self.cluster.gpus, inputs.shape
        if shape.trace is not None:
            yield from traced.refusals(shape.trace, run)
        elif shape.kind != "transformer":
            family = self.model.family
            yield run.tp > 1, f"tp: {_one(run.tp)}needs a transformer, and this model is {family}. Use tp=1."
            yield run.pp > 1, f"pp: {_one(run.pp)}needs a transformer, and this model is {family}. Use pp=1."
            yield run.finetune != "full", f"finetune: {run.finetune} needs a transformer, not {family}. Use full."
        yield (
            gpus != self.dims.gpus,
            f"tp x pp: {_one(self.dims.model_parallel)}does not divide the {_one(gpus)}GPUs. "
            "Change tp, pp or the GPU count.",
        )
        yield run.tp > shape.heads, f"tp: {_one(run.tp)}exceeds the {_one(shape.heads)}attention heads. Use fewer."
        yield run.pp > shape.layers, f"pp: {_one(run.pp)}exceeds the {_one(shape.layers)}layers. Use fewer stages."
        if run.mean_seq_len is not None:
            yield (
                run.mean_seq_len > self.seq_len,
                f"mean_seq_len: {_one(run.mean_seq_len)}is above the cap, seq_len. Lower it, or raise seq_len.",
            )
            yield self.unit != "tokens", "mean_seq_len: this model's samples all have one size. Leave it out."
        if run.target_len is not None:
            yield self.model.traits.stack != "encoder-decoder", "target_len: only t5 has one. Use seq_len alone."
        if run.objective == "dpo":
            yield self.unit != "tokens", f"objective: dpo needs a language model, not {self.model.family}."
        if run.compression != "none":
            yield STRATEGIES[run.strategy].stage > 0, f"compression: {run.compression} is a hook of DDP. Use ddp."
            yield shape.kind == "custom", "compression: the sizes of this model's matrices are not known. Use none."
            yield (
                run.local_steps > 1,
                "compression: local steps send no gradients between machines. Use one of the two.",
            )
        if anywhere(run.local_steps > 1):
            yield (
                (run.local_steps > 1)
                & (self.cluster.nodes > 1)
                & ((run.pp > 1) | (run.tp > self.cluster.gpus_per_node)),
                "local_steps: each machine needs a whole copy of the model. Use pp=1, and tp inside a machine.",
            )
        if not STRATEGIES[run.strategy].replicates:
            idle = f"strategy: {run.strategy} leaves some of the {_one(gpus)}GPUs idle. Use ddp or fsdp."
            yield self.dims.replicas > 1, idle
        if self.cluster.machines:
            yield from impossible_on(self.cluster.machines, run)


def _one(value: Array) -> str:
    """A setting's value for a message, unless it varies over a grid."""
    return "" if isinstance(value, np.ndarray) else f"{value:.0f} "
