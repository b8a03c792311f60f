"""How a model is served: the formats of its weights, the settings, and what each engine does."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

from gpumodel.core.recipe import ParallelDims
from gpumodel.inputs.settings import check_settings, setting, settings_class, squeezed
from gpumodel.vectorized.arrays import Array, Number

GGUF_BITS = {
    "Q1_0": (1.125, 3.84),
    "Q2_0": (2.25, 4.41),
    "IQ1_S": (1.67, 4.06),
    "IQ1_M": (1.83, 4.06),
    "TQ1_0": (1.69, 5.53),
    "TQ2_0": (2.06, 5.53),
    "IQ2_XXS": (2.11, 4.06),
    "IQ2_XS": (2.35, 4.06),
    "IQ2_S": (2.46, 4.47),
    "IQ2_M": (2.68, 4.47),
    "Q2_K_S": (2.72, 4.59),
    "Q2_K": (2.94, 4.59),
    "IQ3_XXS": (3.21, 4.47),
    "IQ3_XS": (3.27, 5.00),
    "IQ3_S": (3.46, 5.00),
    "IQ3_M": (3.58, 5.00),
    "Q3_K_S": (3.46, 5.00),
    "Q3_K_M": (3.85, 5.00),
    "Q3_K_L": (4.19, 5.00),
    "IQ4_XS": (4.31, 5.41),
    "IQ4_NL": (4.54, 5.53),
    "Q4_0": (4.50, 5.53),
    "Q4_1": (5.00, 5.78),
    "Q4_K_S": (4.54, 5.53),
    "Q4_K_M": (4.80, 5.53),
    "Q5_0": (5.50, 6.03),
    "Q5_1": (6.00, 6.28),
    "Q5_K_S": (5.50, 6.03),
    "Q5_K_M": (5.65, 6.03),
    "Q6_K": (6.56, 6.56),
    "Q8_0": (8.50, 8.50),
}
"""Bits of a weight in the layers, and in the embedding and head, from `llama-quantize --dry-run` (build 9222) on
Llama-3-70B's shape. Llama-3-8B's layers are within 0.03 bits of these. Q1_0 and Q2_0 are their block
sizes in llama.cpp's quantize.cpp, with a Q6_K head."""
_GGUF_AS_TYPED = {squeezed(name): bits for name, bits in GGUF_BITS.items()}
_GGUF_AS_TYPED |= {f"q{digit}k": _GGUF_AS_TYPED[f"q{digit}km"] for digit in "345"}  # llama.cpp's own aliases
_FP4_BITS = {"nvfp4": 4 + 8 / 16, "mxfp4": 4 + 8 / 32}  # an 8-bit scale for each block of 16 or 32
USUAL_GROUP = 128  # weights that share a scale and a zero point


class WeightFormat(NamedTuple):
    bits: float  # of a weight in the layers
    outer_bits: float = 16  # of a weight in the embedding or the head
    arithmetic: str | None = None  # the 8-bit format that the matmuls run in, if weights are not unpacked to 16 bits
    gguf: bool = False
    listed: bool = True
    guessed: bool = False  # its size is only read off its name
    experts_only: bool = False  # in a mixture, as in gpt-oss, the other weights keep 16 bits


def _gguf_format(name: str, stem: str, digit: int) -> WeightFormat:
    """A publisher's own mix, such as Q4_K_L, is taken as the largest of its kind, with a Q8_0 embedding and head."""
    if name in _GGUF_AS_TYPED:
        return WeightFormat(*_GGUF_AS_TYPED[name], gguf=True)
    kin = [bits for other, (bits, _) in _GGUF_AS_TYPED.items() if other.startswith(stem)]
    return WeightFormat(max(kin, default=digit + 0.5), GGUF_BITS["Q8_0"][1], gguf=True, guessed=True)


def format_named(name: object) -> WeightFormat:
    word = squeezed(str(name))
    if word in ("fp16", "bf16", "f16", "16", "16bit", "float16", "bfloat16"):
        return WeightFormat(16)
    weights_only = re.search(r"a16|weightonly", word)
    if re.match(r"(w8a8)?(fp?8|float8|e4m3|e5m2)", word):
        return WeightFormat(8, arithmetic=None if weights_only else "fp8")
    if re.match(r"(int8)?w8a8", word):
        return WeightFormat(8, arithmetic="int8")
    if word in ("fp32", "f32", "float32"):
        return WeightFormat(32, 32, listed=False)
    if gguf := re.fullmatch(r"(?:ud)?(([it]?q([1-8])k?)[01]?[a-z]*)", word.replace("gguf", "")):
        return _gguf_format(gguf[1], gguf[2], int(gguf[3]))
    if word in ("int8", "8", "8bit"):
        return WeightFormat(8)
    if fp4 := next((bits for label, bits in _FP4_BITS.items() if label in word), None):
        return WeightFormat(fp4, experts_only="mxfp4" in word)
    return _grouped_format(str(name)[:80].lower(), known=re.match(r"(int|gptq|awq|exl[23]|\dbit|4$)", word) is not None)


def _grouped_format(name: str, known: bool) -> WeightFormat:
    """GPTQ, AWQ and the like, as in gptq-4bit-32g. A group has a 16-bit scale, and a zero point of a weight's bits."""
    group = re.search(r"(?<![a-z])g([1-9]\d+)|([1-9]\d+)g(?![a-z])", name)
    digit = re.search(r"(?<![\d.])([2-8](?:\.\d+)?)(?!\d)", re.sub(r"exl\d", "", name))
    if not (digit or known):
        return WeightFormat(16, listed=False, guessed=True)
    bits, size = float(digit[1]) if digit else 4, int(group[1] or group[2]) if group else USUAL_GROUP
    return WeightFormat(round(bits + (16 + bits) / size, 2), listed=known, guessed=not (known and digit))


# How a model is served: the settings, and what each engine does, in numbers.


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
    beside_experts_bytes: Number  # one in a mixture's layers that is not an expert's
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
        beside_experts_bytes=2 if weights.experts_only and run.weight_bits is None and not engine.gguf else size,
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
