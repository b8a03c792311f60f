"""Inference settings on their way to numbers, and the results with their ranges."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.analysis.uncertainty import combined
from gpumodel.core.arrays import Array, anywhere, maximum, minimum, where
from gpumodel.core.constants import Constants
from gpumodel.core.step import Bottleneck
from gpumodel.errors import InputError
from gpumodel.inference.passes import Pass, ServingInputs, decode, prefill, serving_memory
from gpumodel.inference.settings import Inference, engine_of, serving_of
from gpumodel.inference.weight_formats import format_named
from gpumodel.inputs.as_numbers import device_of, shape_of
from gpumodel.inputs.cluster import fabric
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.runnable import impossible_to_serve, refuse
from gpumodel.inputs.settings import refuse_unknown, settings_of
from gpumodel.inputs.training import Training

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
    return Scenario.of(**objects, **others), run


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
    """Tokens a second with the 80% range, which stops at the roofline."""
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
