"""How a model is served: the settings, and what each engine and weight format means in numbers."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

from gpumodel.arrays import Array
from gpumodel.vocabulary import Settings, check_settings, setting, squeezed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inference(metaclass=Settings):
    """One batch of requests, all of the same length."""

    batch: Array = setting(1, int, "Requests served together", most=1e6)
    prompt_tokens: Array = setting(512, int, "Tokens in each prompt", least=0, most=1e8)
    new_tokens: Array = setting(128, int, "Tokens generated for each request", least=0, most=1e8)
    weight_format: str = setting("fp16", str, "fp16, bf16, fp8, int8, w8a8, int4, or a label such as Q4_K_M or AWQ-4")
    weight_bits: Array = setting(None, float, "Bits of a weight, with its scales. Default: from the format", most=32)
    kv_bits: Array = setting(None, int, "Bits of a cached key or value. Default: 16", choices=(4, 8, 16, 32))
    engine: str | None = setting(None, str, "llama.cpp, vllm, tensorrt-llm, hf-transformers or any other name")
    tp: Array = setting(1, int, "GPUs that split each tensor", most=1e5)
    pp: Array = setting(None, int, "GPUs that split the layers. Default: all that tp leaves", most=1e5)

    def __post_init__(self) -> None:
        check_settings(self)


class Engine(NamedTuple):
    """How an engine works. The defaults are the general case: fused kernels, replayed without Python."""

    eager: bool = False  # unfused kernels, each launched from Python
    fp32_graph: bool = False  # one kernel an operation, on fp32 activations, with attention scores in memory
    fp16_sums: bool = False  # matmuls accumulate in 16 bits, which GeForce cards do twice as fast
    chunk_tokens: float = float("inf")  # a prompt goes through in chunks, which keeps several cards busy
    fp8_cache: bool = False  # FP8 weights come with an FP8 cache


ENGINES = {
    "llama.cpp": Engine(fp32_graph=True, fp16_sums=True, chunk_tokens=512),
    "hf-transformers": Engine(eager=True),
    "tensorrt-llm": Engine(fp8_cache=True),
    "vllm": Engine(),
    "exllamav2": Engine(fp16_sums=True),
    "gpt-fast": Engine(),
    "autoawq": Engine(),
}
"""The engines that the measurements cover."""
_ENGINES_AS_TYPED = {squeezed(name): engine for name, engine in ENGINES.items()}


def engine_named(name: object) -> Engine | None:
    word = squeezed(str(name))
    return _ENGINES_AS_TYPED.get("hftransformers" if word in ("hf", "transformers") else word)


class WeightFormat(NamedTuple):
    bits: float
    arithmetic: str | None = None  # the 8-bit format that the matmuls run in, if weights are not unpacked to 16 bits
    whole_file: bool = False  # the embedding and the head are quantised too
    listed: bool = True


def format_named(name: object) -> WeightFormat:
    word = squeezed(str(name))
    if word in ("fp16", "bf16", "f16", "16", "16bit", "float16", "bfloat16"):
        return WeightFormat(16)
    if word in ("fp8", "w8a8"):
        return WeightFormat(8, "fp8" if word == "fp8" else "int8")
    if word in ("fp32", "f32", "float32"):
        return WeightFormat(32, listed=False)
    if gguf := re.match(r"(?:gguf)?i?q([1-8])", word):  # with scales: Q4_0 is 4.5 bits, Q4_K_M about 4.85
        return WeightFormat(int(gguf[1]) + (0.85 if word.endswith("km") else 0.5), whole_file=True)
    if word in ("int8", "8", "8bit"):
        return WeightFormat(8)
    known = re.match(r"(int|gptq|awq|exl2|\dbit|4$)", word)
    digit = re.search(r"(?<![\d.])([2-8](?:\.\d+)?)(?!\d)", re.sub(r"(?i)exl\d", "", str(name)[:80]))
    # In groups of 128, a 16-bit scale and a zero point add 0.16 bits
    return WeightFormat(float(digit[1]) + 0.16 if digit else 4.16 if known else 16, listed=known is not None)


@dataclasses.dataclass
class Serving:
    """Inference settings as numbers."""

    batch: Array
    prompt_tokens: Array
    new_tokens: Array
    tp: Array
    pp: Array
    linear_bytes: Array  # a weight in the layers
    outer_bytes: Array  # a weight of the embedding or the head
    kv_bytes: Array
    unpacks: Array  # weights are turned into 16 bits for each matmul
    eight_bit: Array  # activations are cast to 8 bits for each matmul
    eager: Array
    fp32_graph: Array
    chunk_tokens: Array
    listed: Array  # the measurements cover this engine and format


def serving_of(run: Inference, pp: Array) -> Serving:
    listed, weights = engine_named(run.engine), format_named(run.weight_format)
    engine = listed or Engine()
    size = (weights.bits if run.weight_bits is None else run.weight_bits) / 8
    kv_bits = 8 if engine.fp8_cache and weights.arithmetic == "fp8" else 16
    return Serving(
        batch=run.batch,
        prompt_tokens=run.prompt_tokens,
        new_tokens=run.new_tokens,
        tp=run.tp,
        pp=pp,
        linear_bytes=size,
        outer_bytes=size if weights.whole_file or weights.bits == 32 else 2,
        kv_bytes=(kv_bits if run.kv_bits is None else run.kv_bits) / 8,
        unpacks=(size < 2) & (weights.arithmetic is None),
        eight_bit=weights.arithmetic is not None,
        eager=engine.eager,
        fp32_graph=engine.fp32_graph,
        chunk_tokens=engine.chunk_tokens,
        listed=weights.listed and (listed is not None or run.engine is None),
    )
