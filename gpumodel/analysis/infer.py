"""Inference: prefill and decode speed, the KV cache and fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.caveats import shape_assumption
from gpumodel.analysis.estimate import readable
from gpumodel.analysis.predict import Rows, answered_table, own_gpus
from gpumodel.analysis.scenario import SETTINGS, ModelLike, RigLike, Scenario, as_rig
from gpumodel.core.arrays import Array, anywhere, maximum
from gpumodel.core.errors import InputError, shown
from gpumodel.core.hardware.cluster import Cluster, fabric
from gpumodel.core.hardware.device import device_of
from gpumodel.core.hardware.gpu import GPU
from gpumodel.core.settings import refuse_unknown, settings_of
from gpumodel.core.timing.constants import fitted
from gpumodel.core.timing.inference import ServingCase, serving_results
from gpumodel.core.workload.inference import Inference, engine_named, engine_of, format_named, serving_of
from gpumodel.core.workload.shape import shape_of
from gpumodel.core.workload.training import Training
from gpumodel.reports.words import number

if TYPE_CHECKING:
    import pandas as pd

INFERENCE_SETTINGS = {
    **{name: declared for name, declared in SETTINGS.items() if name not in settings_of(Training)},
    **settings_of(Inference),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Served:
    """Rates are summed over the batch; memory is the fullest GPU's. A phase with no tokens has None for its rates."""

    prefill_tokens_per_s: Array
    prefill_tokens_per_s_low: Array
    prefill_tokens_per_s_high: Array
    decode_tokens_per_s: Array
    decode_tokens_per_s_low: Array
    decode_tokens_per_s_high: Array
    decode_bottleneck: Any
    weights_gib: Array
    kv_cache_gib: Array
    device_gib: Array
    fits: Any
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """The results by name."""
        return {name: getattr(self, name) for name in RESULTS}

    def __repr__(self) -> str:
        if isinstance(self.fits, np.ndarray):
            return f"Inference estimate of {self.fits.size} scenarios"
        lines = []
        for phase, limit in (("prefill", ""), ("decode", f", limited by {self.decode_bottleneck}")):
            middle, low, high = (getattr(self, f"{phase}_tokens_per_s{end}") for end in ("", "_low", "_high"))
            if middle is not None:
                lines.append(f"{phase:<9}{number(middle)} tokens/s (80% range {number(low)} to {number(high)}){limit}")
        parts = f"weights {number(self.weights_gib)}, KV cache {number(self.kv_cache_gib)}"
        lines.append(
            f"memory   {number(self.device_gib)} GiB a GPU ({parts}): {'fits' if self.fits else 'DOES NOT FIT'}"
        )
        return "\n".join([*lines, *self.notes])


RESULTS = tuple(field.name for field in dataclasses.fields(Served) if field.name != "notes")


def _inputs(settings: dict[str, Any], **objects: Any) -> tuple[Scenario, Inference]:
    refuse_unknown(settings, INFERENCE_SETTINGS)
    run = Inference(**{name: value for name, value in settings.items() if name in settings_of(Inference)})
    others = {name: value for name, value in settings.items() if name not in settings_of(Inference)}
    if (
        objects.get("cluster") is None
        and others.get("gpus_per_node") is None
        and anywhere(run.tp * _or_one(run.pp) > 1)
    ):
        others["gpus_per_node"] = None if others.get("nodes") or objects.get("rig") else run.tp * _or_one(run.pp)
    return Scenario.of(**objects, **others), run


def _or_one(value: Array) -> Array:
    return 1 if value is None else value


def _with_fp16_sums(gpu: GPU) -> GPU:
    if gpu.fp16_tflops is None or gpu.fp16_acc16_tflops is None:
        return gpu
    return dataclasses.replace(gpu, fp16_tflops=maximum(gpu.fp16_tflops, gpu.fp16_acc16_tflops))


def _case(scenario: Scenario, run: Inference) -> ServingCase:
    cluster, shape = scenario.cluster, shape_of(scenario.model)
    pp = maximum(1, cluster.gpus // run.tp) if run.pp is None else run.pp
    if shape.kind != "transformer" or anywhere(shape.causal != 1):
        raise InputError(f"model: the {scenario.model.family} family is not a decoder. Use a llama, gpt2 or moe model.")
    for impossible, reason in (
        (run.prompt_tokens + run.new_tokens == 0, "prompt_tokens, new_tokens: both are 0. Give one of them."),
        (
            run.tp * pp > cluster.gpus,
            f"tp x pp: {shown(run.tp * pp)} is more than the {shown(cluster.gpus)} GPUs. Add GPUs.",
        ),
        (run.tp > shape.heads, f"tp: {shown(run.tp)} exceeds the {shown(shape.heads)} attention heads. Use fewer."),
        (pp > shape.layers, f"pp: {shown(pp)} exceeds the {shown(shape.layers)} layers. Use fewer."),
    ):
        if anywhere(impossible):
            raise InputError(reason)
    arithmetic = format_named(run.weight_format).arithmetic
    if arithmetic is not None and cluster.gpu.tflops(arithmetic) is None:
        raise InputError(
            f"weight_format: the {cluster.gpu.name} has no {arithmetic}. Use int8, which unpacks to 16 bits."
        )
    serving = serving_of(run, pp)
    plain, fast = (
        device_of(gpu, arithmetic or "fp16", cluster.power_limit_w)
        for gpu in (cluster.gpu, _with_fp16_sums(cluster.gpu))
    )
    used = fast if engine_of(run).fp16_sums else plain
    most = used if serving.listed else fast  # what is not measured may accumulate in 16 bits
    inputs = ServingCase(shape, serving, used, fabric(cluster), most.linear.flops_per_s)
    return inputs if scenario.rig is None else dataclasses.replace(inputs, factors=scenario.rig.factors_for(cluster))


def serving_case(settings: dict[str, Any]) -> ServingCase:
    return _case(*_inputs(settings))


def _notes(scenario: Scenario, run: Inference, inputs: ServingCase) -> Iterator[str]:
    model, cluster, serving = scenario.model, scenario.cluster, inputs.serving
    weights = format_named(run.weight_format)
    if model.shape_assumed and np.ndim(model.params) == 0:
        yield shape_assumption(model, inputs.shape)
    if run.engine is not None and engine_named(run.engine) is None:
        yield f"The engine {shown(run.engine)} is not measured: it gets the general case and a wider range."
    if weights.gguf and engine_named(run.engine) is None:
        yield "A GGUF file is timed as llama.cpp runs it, with flash attention."
    if not weights.listed:
        yield f"The format {shown(run.weight_format)} is not measured: it gets the general case and a wider range."
    if run.weight_bits is None and (weights.bits % 8 or weights.guessed):
        start = f"The size of {shown(run.weight_format)} is a guess:" if weights.guessed else "Assumed"
        outer = f"{weights.outer_bits:g} in the embedding and head"
        yield f"{start} {weights.bits:g} bits a weight in the layers, and {outer}; weight_bits sets it."
    if np.ndim(cluster.gpus) == 0 and cluster.gpus > 1:
        nodes = "one node" if cluster.nodes == 1 else f"{cluster.nodes:.0f} nodes"
        yield f"Cluster: {nodes} of {cluster.gpus_per_node:.0f} x {cluster.gpu.name}, with intra_link {cluster.link}."
    if anywhere(inputs.shape.heads % serving.tp != 0):
        yield "Warning: tp does not divide the heads, which most engines refuse."
    if run.pp is None and anywhere(serving.pp > 1):
        yield "The layers are split among the GPUs, which take turns; tp splits the tensors instead."
    if anywhere(serving.tp * serving.pp < cluster.gpus):
        yield "Rates are for one copy of the model, on tp x pp of the GPUs."
    if model.max_seq_len is not None and anywhere(run.prompt_tokens + run.new_tokens > model.max_seq_len):
        yield "Warning: the prompt and the new tokens are beyond the length that the model was built for."
    if cluster.gpu.segment == "consumer" and anywhere((serving.batch > 8) | (serving.tp > 1)):
        yield "Outside the measured ground: no published row has a consumer card with tp, or a batch above 8."


def _served(scenario: Scenario, run: Inference) -> Served:
    inputs = _case(scenario, run)
    results = readable(serving_results(inputs, fitted()), "decode_bottleneck")
    for phase, tokens in (("prefill", run.prompt_tokens), ("decode", run.new_tokens)):
        if not anywhere(tokens):
            results.update({name: None for name in results if name.startswith(phase)})
    return Served(**results, notes=list(_notes(scenario, run, inputs)))


def infer(
    model: ModelLike | None = None, cluster: Cluster | None = None, *, rig: RigLike = None, **settings: Any
) -> Served:
    """Serve one batch of requests, as in `infer("llama-3-8b", gpu="4090", weight_format="Q4_K_M", batch=4)`."""
    return _served(*_inputs(settings, model=model, cluster=cluster, rig=rig))


def infer_table(table: Any, *, rig: RigLike = None, gpus: Any = None, **settings: Any) -> pd.DataFrame:
    """`infer` for each row of a table, in the manner of `predict`."""
    refuse_unknown(settings, INFERENCE_SETTINGS)
    measured, own = as_rig(rig), own_gpus(gpus)

    def answer(rows: Rows) -> list[dict[str, Any]]:
        answers = []
        for row in rows:
            try:
                served = _served(*_inputs({**settings, **row}, rig=measured, gpus=own))
                answers.append({**served.to_dict(), "caveats": " ".join(served.notes)})
            except InputError as refusal:
                answers.append({"error": str(refusal)})
        return answers

    return answered_table(
        table, {name: declared.kind for name, declared in INFERENCE_SETTINGS.items()}, answer, RESULTS
    )
