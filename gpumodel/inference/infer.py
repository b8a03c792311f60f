"""Inference, from its settings to the results: prefill and decode speed, the KV cache and fit."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.answer import readable
from gpumodel.analysis.answer_text import cluster_words
from gpumodel.analysis.caveats import UNEVEN_HEADS, shape_notes
from gpumodel.analysis.host_advice import host_notes
from gpumodel.analysis.predict import Rows, answered_table
from gpumodel.analysis.scenario import SETTINGS, ModelLike, Scenario
from gpumodel.analysis.uncertainty import combined
from gpumodel.core.constants import Constants
from gpumodel.core.links import HostMemory
from gpumodel.core.step import Bottleneck
from gpumodel.errors import InputError, shown
from gpumodel.inference.passes import Pass, ServingInputs, decode, prefill, serving_memory
from gpumodel.inference.settings import Inference, engine_named, engine_of, format_named, serving_of
from gpumodel.inputs.as_numbers.hardware import device_of
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.cluster import Cluster, fabric, with_counts
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.runnable import impossible_to_serve, refuse
from gpumodel.inputs.settings import changed, refuse_unknown, settings_of
from gpumodel.inputs.training import Training
from gpumodel.readers.tables import own_gpus
from gpumodel.reports.notes import Naming, Note, keyword, sentences, settings_words
from gpumodel.reports.words import listed, number, wrapped
from gpumodel.vectorized.arrays import GIB, Array, anywhere, maximum, minimum, where

if TYPE_CHECKING:
    import pandas as pd


UNLISTED = 1.6  # an unlisted engine or format raises the range's ratios to this power
INFERENCE_SETTINGS = {
    **{name: declared for name, declared in SETTINGS.items() if name not in settings_of(Training)},
    **settings_of(Inference),
}


def parsed(settings: dict[str, Any], **objects: Any) -> tuple[Scenario, Inference]:
    """With no GPU count, the cluster is one node of tp x pp GPUs."""
    refuse_unknown(settings, INFERENCE_SETTINGS)
    run = Inference(**{name: value for name, value in settings.items() if name in settings_of(Inference)})
    others = {name: value for name, value in settings.items() if name not in settings_of(Inference)}
    if (
        objects.get("cluster") is None
        and others.get("machines") is None
        and others.get("gpus_per_node") is None
        and anywhere(run.tp * _or_one(run.pp) > 1)
    ):
        others["gpus_per_node"] = None if others.get("nodes") or objects.get("rig") else run.tp * _or_one(run.pp)
    scenario, name = Scenario.of(**objects, **others), objects.get("model") or others.get("model")
    if settings.get("weight_format") is None and isinstance(name, str) and name.lower().endswith("-gguf"):
        raise InputError("weight_format: a GGUF repository holds files of several sizes. Name one, such as Q4_K_M.")
    if settings.get("weight_format") is None and (stored := _stored_format(scenario)):
        run = changed(run, {"weight_format": stored})
    return scenario, run


def _stored_format(scenario: Scenario) -> str | None:
    """That of a quantised checkpoint. A card without FP8 unpacks such weights to 16 bits."""
    model = scenario.model
    if model.stored_format == "fp8" and not scenario.cluster.gpu.fp8_tflops:
        return "fp8-a16"
    return model.stored_format or (f"int{model.stored_bits}" if model.stored_bits else None)


def _or_one(value: Array) -> Array:
    return 1 if value is None else value


def _with_fp16_sums(gpu: GPU) -> GPU:
    if gpu.fp16_tflops is None or gpu.fp16_acc16_tflops is None:
        return gpu
    return dataclasses.replace(gpu, fp16_tflops=maximum(gpu.fp16_tflops, gpu.fp16_acc16_tflops))


def serving_inputs(scenario: Scenario, run: Inference) -> ServingInputs:
    cluster, shape = scenario.cluster, shape_of(scenario.model)
    pp = maximum(1, cluster.gpus // run.tp) if run.pp is None else run.pp
    refuse(impossible_to_serve(scenario.model, shape, cluster, run.tp, pp))
    if anywhere(run.prompt_tokens + run.new_tokens == 0):
        raise InputError("prompt_tokens, new_tokens: both are 0. Give one of them.")
    arithmetic = format_named(run.weight_format).arithmetic
    if arithmetic is not None and cluster.gpu.tflops(arithmetic) is None:
        raise InputError(
            f"weight_format: the {cluster.gpu.name} has no {arithmetic}. Use int8, which unpacks to 16 bits."
        )
    serving = serving_of(run, pp)
    plain = device_of(cluster.gpu, "fp16", cluster.power_limit_w)
    fast = device_of(_with_fp16_sums(cluster.gpu), "fp16", cluster.power_limit_w).linear
    linear = fast if engine_of(run).fp16_sums else plain.linear
    if arithmetic is not None or (anywhere(serving.block_scaled) and cluster.gpu.int8_tops is not None):
        linear = device_of(cluster.gpu, arithmetic or "int8", cluster.power_limit_w).linear
    most = linear.flops_per_s if serving.listed else maximum(linear.flops_per_s, fast.flops_per_s)
    inputs = ServingInputs(shape, serving, dataclasses.replace(plain, linear=linear), fabric(cluster), most)
    return inputs if scenario.rig is None else dataclasses.replace(inputs, factors=scenario.rig.factors_for(cluster))


def _rates(name: str, tokens: Array, one: Pass, spread: Array) -> dict[str, Array]:
    """Tokens per second with the 80% range, which stops at the roofline."""
    rate = tokens / one.seconds()
    slow, fast = (np.log(one.seconds(one.link.middle / end) / one.seconds()) for end in (one.link.low, one.link.high))
    high = minimum(rate * combined(np.log(spread), fast), tokens / one.rated_s)
    return {
        f"{name}_tokens_per_s": rate,
        f"{name}_tokens_per_s_low": rate / combined(np.log(spread), slow),
        f"{name}_tokens_per_s_high": maximum(rate, high),
    }


def serving_results(inputs: ServingInputs, constants: Constants) -> dict[str, Array]:
    """Every named result."""
    serving, first, each = inputs.serving, prefill(inputs, constants), decode(inputs, constants)
    power = where(serving.listed, 1, UNLISTED)
    gpu_s, overhead_s = each.compute_s + each.memory_s, maximum(each.overhead_s, each.launches_s)
    on_gpu = where(each.compute_s > each.memory_s, Bottleneck.COMPUTE, Bottleneck.MEMORY)
    on_node = where(overhead_s > gpu_s, Bottleneck.OVERHEAD, on_gpu)
    return {
        **_rates("prefill", serving.batch * serving.prompt_tokens, first, constants.prefill_spread**power),
        **_rates("decode", serving.batch, each, constants.decode_spread**power),
        "decode_bottleneck": where(each.comm_s > maximum(gpu_s, overhead_s), Bottleneck.COMMUNICATION, on_node),
        **serving_memory(inputs),
    }


# The result, and its notes

GGUF_LADDER = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")  # the usual files, widest first
NEAR_THE_EDGE = 0.95  # of the card. Engines' own buffers are not counted, and take about the rest
MOST_CARDS = 16  # that a remedy puts in a machine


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
    scenario: Scenario = dataclasses.field(compare=False)
    _run: Inference = dataclasses.field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The results by name."""
        return {name: getattr(self, name) for name in RESULTS}

    @functools.cached_property
    def inputs(self) -> ServingInputs:
        return serving_inputs(self.scenario, self._run)

    @property
    def typed_notes(self) -> list[Note]:
        return list(_notes(self.scenario, self._run, self.inputs))

    @property
    def notes(self) -> list[str]:
        """What was assumed, and any warnings."""
        return sentences(self.typed_notes)

    def remedies(self) -> list[dict[str, Any]]:
        """Changes that would each leave room: the widest format, the fewest cards, the longest prompt or batch."""
        scenario, run, serving = self.scenario, self._run, self.inputs.serving

        def first(trials: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
            return itertools.islice((trial for trial in trials if _fits(scenario, run, trial)), 1)

        ladder = GGUF_LADDER if engine_of(run).gguf or run.engine is None else ("int8", "int4")
        formats = (name for name in ladder if format_named(name).bits < 8 * serving.linear_bytes)
        cards = range(scenario.cluster.gpus_per_node + 1, MOST_CARDS + 1)
        lengths, batches = (_falling(getattr(run, name)) for name in ("prompt_tokens", "batch"))
        return [
            *first({"weight_format": name} for name in formats),
            *first({"gpus_per_node": count} for count in cards if count % run.tp == 0),
            *first({"prompt_tokens": length} for length in lengths),
            *first({"batch": batch} for batch in batches),
        ]

    def __repr__(self) -> str:
        return f"Inference estimate of {self.fits.size} scenarios" if np.ndim(self.fits) else served_text(self)


RESULTS = tuple(field.name for field in dataclasses.fields(Served) if field.compare)


def _falling(count: int) -> Iterator[int]:
    """The numbers of two significant figures below `count`, largest first."""
    while count > 1:
        step = 10 ** max(0, len(str(count - 1)) - 2)
        count = (count - 1) // step * step
        yield count


def _fits(scenario: Scenario, run: Inference, trial: dict[str, Any]) -> bool:
    if "gpus_per_node" in trial:
        scenario, run = scenario.replace(**trial), changed(run, {"pp": None})
    elif "weight_format" in trial:
        run = changed(run, {"weight_bits": None})
    try:
        inputs = serving_inputs(scenario, changed(run, trial))
    except InputError:
        return False
    return bool(serving_memory(inputs)["device_gib"] * GIB <= NEAR_THE_EDGE * inputs.device.capacity_bytes)


def _notes(scenario: Scenario, run: Inference, inputs: ServingInputs) -> Iterator[Note]:
    model, cluster, dims = scenario.model, scenario.cluster, inputs.serving.dims
    weights, engine = format_named(run.weight_format), engine_named(run.engine)
    if anywhere(inputs.shape.heads % dims.tp != 0):
        yield UNEVEN_HEADS
    if model.max_seq_len is not None and anywhere(run.prompt_tokens + run.new_tokens > model.max_seq_len):
        words = "the prompt and the new tokens are beyond the length that the model was built for."
        yield Note("warning", "beyond_context", words)
    general = "so it gets the general case and a wider range."
    if run.engine is not None and engine is None:
        yield Note("extrapolated", "unlisted", f"no published row has the engine {shown(run.engine)}, {general}")
    if not weights.listed:
        yield Note("extrapolated", "unlisted", f"no published row has the format {shown(run.weight_format)}, {general}")
    if cluster.gpu.segment == "consumer" and anywhere((run.batch > 8) | (dims.tp > 2)):
        no_row = "no published row has consumer cards with a batch above 8"
        yield Note("extrapolated", "consumer_serving", lambda name: f"{no_row}, or {name('tp', None)} above 2.")
    if np.ndim(model.params) == 0:
        yield from shape_notes(model, inputs.shape)
    if engine is None and weights.gguf:
        yield Note("assumed", "gguf_engine", "Assumed engine: llama.cpp, as built in 2025-26.")
    elif engine is None:
        words = "Assumed engine: a server such as vLLM, with fused kernels and CUDA graphs."
        yield Note("assumed", "general_engine", words)
    elif engine.fp32_graph:
        yield Note("assumed", "old_build", "This is llama.cpp as built in May 2024, without flash attention.")
    if run.weight_format == _stored_format(scenario):
        yield Note("assumed", "stored_format", f"The checkpoint is quantised, and is served as {run.weight_format}.")
    if run.weight_bits is None and (weights.bits % 8 or weights.guessed):
        lead = f"The size of {shown(run.weight_format)} is a guess:" if weights.guessed else "Assumed"
        spared = anywhere(inputs.dense_bytes != inputs.serving.linear_bytes)
        part, rest = ("experts", "rest") if spared else ("layers", "embedding and head")
        bits = f"{number(weights.bits)} bits per weight in the {part}, and {number(weights.outer_bits)} in the {rest}"
        yield Note(
            "assumed",
            "guessed_bits" if weights.guessed else "bits",
            lambda name: f"{lead} {bits}; {name('weight_bits', None)} sets it.",
        )
    if anywhere(dims.tp > 1) and not scenario.arrays():
        yield from (note for note in host_notes(cluster, inputs.fabric) if note.kind != "detail")
        links = inputs.fabric
        if links.host_memory == HostMemory.UNKNOWN and not (links.p2p or links.nvlink_gpus or links.bus_bytes_per_s):
            host = "Assumed: a middling host. Without P2P its CPU decides the speed of prefill, so give"
            yield Note("assumed", "unknown_host", lambda name: f"{host} {name('cpu', None)} if you know it.")
    if run.pp is None and anywhere(dims.pp > 1):
        split = "The layers are split among the GPUs, which take turns"
        yield Note("assumed", "layer_split", lambda name: f"{split}; {name('tp', None)} splits the tensors instead.")
    if anywhere(dims.model_parallel < cluster.gpus):
        yield Note("assumed", "one_copy", "Rates are for one copy of the model, which uses only some of the GPUs.")


def _served(scenario: Scenario, run: Inference) -> Served:
    results = readable(serving_results(serving_inputs(scenario, run), fitted()), "decode_bottleneck")
    for phase, tokens in (("prefill", run.prompt_tokens), ("decode", run.new_tokens)):
        if not anywhere(tokens):
            results.update({name: None for name in results if name.startswith(phase)})
    return Served(**results, scenario=scenario, _run=run)


def infer(
    model: ModelLike | None = None, cluster: Cluster | None = None, *, rig: Rig | None = None, **settings: Any
) -> Served:
    """Serve one batch of requests, as in `infer("llama-3-8b", gpu="4090", weight_format="Q4_K_M", batch=4)`."""
    return _served(*parsed(settings, model=model, cluster=cluster, rig=rig))


def infer_table(table: Any, *, rig: Rig | None = None, gpus: Any = None, **settings: Any) -> pd.DataFrame:
    """`infer` for each row of a table, in the manner of `predict`."""
    refuse_unknown(settings, INFERENCE_SETTINGS)
    own = own_gpus(gpus)

    def answer(rows: Rows) -> list[dict[str, Any]]:
        answers = []
        for row in rows:
            try:
                served = _served(*parsed({**with_counts(settings, own), **with_counts(row, own)}, rig=rig, gpus=own))
                answers.append({**served.to_dict(), "caveats": " ".join(served.notes)})
            except InputError as refusal:
                answers.append({"error": str(refusal)})
        return answers

    return answered_table(
        table, {name: declared.kind for name, declared in INFERENCE_SETTINGS.items()}, answer, RESULTS
    )


_LIMITS = {
    "memory": "memory bandwidth",
    "compute": "arithmetic",
    "overhead": "launch overhead",
    "communication": "communication",
}


def _decision(served: Served, naming: Naming) -> str:
    cluster, capacity_gib = served.scenario.cluster, served.inputs.device.capacity_bytes / GIB
    cards = cluster_words(cluster)
    parts = f"weights {number(served.weights_gib)}, KV cache {number(served.kv_cache_gib)}"
    memory = f"{number(served.device_gib)} of each card's {number(capacity_gib)} GiB ({parts})"
    if served.fits:
        return f"{'May not fit' if served.device_gib > NEAR_THE_EDGE * capacity_gib else 'Fits'} on {cards}: {memory}."
    remedies = [settings_words(remedy, naming) for remedy in served.remedies()]
    remedy = f"It would fit with {listed(remedies, 'or')}." if remedies else "It needs larger cards."
    return f"Does not fit on {cards}: it needs {memory}.\n{remedy} If it did fit:"


def served_text(served: Served, naming: Naming = keyword) -> str:
    lines = [_decision(served, naming)]
    for phase in ("decode", "prefill"):
        middle, low, high = (getattr(served, f"{phase}_tokens_per_s{end}") for end in ("", "_low", "_high"))
        if middle is not None:
            limit = f", limited by {_LIMITS[served.decode_bottleneck]}" if phase == "decode" else ""
            lines.append(f"  {phase:<9}{number(middle)} tokens/s (80% range {number(low)} to {number(high)}){limit}")
    return wrapped("\n".join([*lines, *sentences(served.typed_notes, naming)]))
