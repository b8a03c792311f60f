"""How a model is served: the settings, and what each engine does, in numbers."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

from gpumodel.core.arrays import Array, Number
from gpumodel.core.recipe import ParallelDims
from gpumodel.inference.weight_formats import format_named
from gpumodel.inputs.settings import check_settings, setting, settings_class, squeezed


@settings_class(kw_only=True)
class Inference:
    """One batch of requests, all of the same length."""

    batch: Array = setting(1, int, "Requests served together", most=1e6)
    prompt_tokens: Array = setting(512, int, "Tokens in each prompt", least=0, most=1e8)
    new_tokens: Array = setting(128, int, "Tokens generated for each request", least=0, most=1e8)
    weight_format: str = setting("fp16", str, "fp16, bf16, fp8, int8, w8a8, int4, or a label such as Q4_K_M or AWQ-4")
    weight_bits: Array = setting(None, float, "Bits of a weight, with its scales. Default: from the format", most=32)
    kv_bits: Array = setting(None, int, "Bits of a cached key or value. Default: 16", choices=(4, 8, 16, 32))
    engine: str | None = setting(None, str, "llama.cpp, vllm, sglang, hf-transformers or any other name")
    tp: Array = setting(1, int, "GPUs that split each tensor", most=1e5)
    pp: Array = setting(None, int, "GPUs that split the layers. Default: all that tp leaves", most=1e5)

    def __post_init__(self) -> None:
        check_settings(self)


class Engine(NamedTuple):
    """How an engine works. The defaults are the general case: fused kernels, replayed from a CUDA graph."""

    spellings: str = ""  # a pattern for its other names, without case or punctuation
    eager: bool = False  # unfused kernels, each launched from Python
    fp32_graph: bool = False  # one kernel an operation on fp32 activations, and attention that stores its scores
    scheduler: bool = True  # Python picks the batch and samples between two tokens
    gguf: bool = False  # it reads GGUF files, which quantise the embedding and head too
    block_scaled: bool = False  # quantised matmuls run in int8, and each block's sum is then scaled in fp32
    fp16_sums: bool = False  # 16-bit matmuls accumulate in 16 bits, which GeForce cards do twice as fast
    chunk_tokens: float = float("inf")  # a prompt goes through in chunks, which keeps several cards busy
    fp8_cache: bool = False  # FP8 weights come with an FP8 cache


_LLAMA_CPP = Engine(scheduler=False, gguf=True, fp16_sums=True, chunk_tokens=512)

ENGINES = {
    "llama.cpp": _LLAMA_CPP._replace(spellings="llamaserver|llamabench", block_scaled=True),
    "llama.cpp-2024": _LLAMA_CPP._replace(fp32_graph=True),  # May 2024, without flash attention
    "hf-transformers": Engine("hf|transformers", eager=True),
    "tensorrt-llm": Engine("trtllm", fp8_cache=True),
    "vllm": Engine(),
    "sglang": Engine(),
    "exllama": Engine(scheduler=False, fp16_sums=True),
    "exllamav2": Engine(scheduler=False, fp16_sums=True),
    "exllamav3": Engine(),
    "mlc-llm": Engine("mlc", scheduler=False),
    "gpt-fast": Engine(scheduler=False),
    "autoawq": Engine(scheduler=False),
}
"""The engines that the measurements cover."""


def engine_named(name: object) -> Engine | None:
    word = squeezed(str(name))
    named = (engine for own, engine in ENGINES.items() if re.fullmatch(f"{squeezed(own)}|{engine.spellings}", word))
    return next(named, None) if word else None


def engine_of(run: Inference) -> Engine:
    """The named engine, or else the general case. For a GGUF file that is llama.cpp."""
    return engine_named(run.engine) or (ENGINES["llama.cpp"] if format_named(run.weight_format).gguf else Engine())


@dataclasses.dataclass
class Serving:
    """Inference settings as numbers."""

    batch: Number
    prompt_tokens: Number
    new_tokens: Number
    dims: ParallelDims
    linear_bytes: Number  # a weight in the layers
    outer_bytes: Number  # a weight of the embedding or the head
    kv_bytes: Number
    unpacks: bool  # weights are turned into 16 bits for each matmul
    block_scaled: bool
    eight_bit: bool  # activations are cast to 8 bits for each matmul
    eager: bool
    fp32_graph: bool
    scheduler: bool
    chunk_tokens: Number
    listed: bool  # the measurements cover this engine and format


def serving_of(run: Inference, pp: Number) -> Serving:
    engine, weights = engine_of(run), format_named(run.weight_format)
    size = (weights.bits if run.weight_bits is None else run.weight_bits) / 8
    whole_file = (weights.gguf or engine.gguf) and run.weight_bits is not None  # weight_bits is then its mean
    kv_bits = 8 if engine.fp8_cache and weights.arithmetic == "fp8" else 16
    quantized = (size < 2) & (weights.arithmetic is None)
    return Serving(
        batch=run.batch,
        prompt_tokens=run.prompt_tokens,
        new_tokens=run.new_tokens,
        dims=ParallelDims(tp=run.tp, pp=pp),
        linear_bytes=size,
        outer_bytes=size if whole_file else weights.outer_bits / 8,
        kv_bytes=(kv_bits if run.kv_bits is None else run.kv_bits) / 8,
        unpacks=quantized & (not engine.block_scaled),
        block_scaled=quantized & engine.block_scaled,
        eight_bit=weights.arithmetic is not None,
        eager=engine.eager,
        fp32_graph=engine.fp32_graph,
        scheduler=engine.scheduler,
        chunk_tokens=engine.chunk_tokens,
        listed=weights.listed and (run.engine is None or engine_named(run.engine) is not None),
    )
