"""A GPU's data sheet, and the table of them in data/specs.csv."""

from __future__ import annotations

import csv
import dataclasses
import difflib
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from gpumodel.errors import InputError, printable, shown
from gpumodel.inputs.settings import check_settings, choice, setting, settings_class, settings_of
from gpumodel.paths import DATA, ON_SITE
from gpumodel.vectorized.arrays import Array


def _figure(help: str) -> Any:
    return setting(None, float, help, least=0.01, most=1e7)


def _one_line(text: Any) -> str:
    """A spreadsheet's cell may break a name into lines, which would end a table's row or a comment in printed code."""
    return printable(" ".join(str(text).split()))


@settings_class(repr=False)
class GPU:
    """One card. Rates are dense, with FP32 accumulation; link rates are one way; None means the card lacks it.

    A card of your own needs `fp32_tflops`, `memory_gib`, `memory_gb_s` and a rate for each format that it has.
    To change one figure of a listed card, use `GPU.named("4090", memory_gb_s=1100)`.
    """

    name: str = setting("custom GPU", str, "What the card is called")
    _: dataclasses.KW_ONLY
    vendor: str = setting("NVIDIA", str, "Who makes it")
    architecture: str = setting("", str, "The chip's generation")
    segment: str = choice("consumer", "Its market", ("consumer", "workstation", "datacenter"))
    year: int = setting(2022, int, "Year of launch", least=1990, most=2100)
    sm_count: Array = setting(None, int, "Streaming multiprocessors")
    boost_mhz: Array = _figure("Boost clock")
    fp32_tflops: Array = _figure("FP32 rate, without tensor cores")
    tf32_tflops: Array = _figure("TF32 tensor rate")
    fp16_tflops: Array = _figure("FP16 tensor rate with FP32 accumulation")
    fp16_acc16_tflops: Array = _figure("FP16 tensor rate with FP16 accumulation, which training does not use")
    bf16_tflops: Array = _figure("BF16 tensor rate")
    fp8_tflops: Array = _figure("FP8 tensor rate")
    int8_tops: Array = _figure("INT8 rate")
    memory_gib: Array = _figure("The card's memory")
    memory_gb_s: Array = _figure("The card's memory bandwidth")
    l2_mib: Array = _figure("L2 cache")
    pcie_gen: Array = setting(4, int, "The card's PCIe generation", most=7)
    pcie_lanes: Array = setting(16, int, "The card's PCIe lanes", most=32)
    nvlink_gb_s: Array = _figure("NVLink or Infinity Fabric rate, one way")
    p2p: bool = setting(False, bool, "Whether the stock driver allows PCIe peer-to-peer")
    tma: bool = setting(False, bool, "Whether it has the Tensor Memory Accelerator")
    tdp_w: Array = _figure("Rated power")
    slots: Array = _figure("Width in slots; none for an SXM or OAM module")
    launch_price_usd: Array = _figure("List price at launch")
    devices: int = setting(1, int, "Devices that share the figures above; each runs one process", most=8)
    shared_memory: bool = setting(False, bool, "Whether the CPU shares its memory, so that offloading frees nothing")
    hbm: Array = setting(None, bool, "Whether its memory is HBM. Default: datacenter parts from 880 GB/s up")
    source: str = setting("", str, "Where the figures come from")
    unverified: str = setting("", str, "The columns that no source confirms")

    def __post_init__(self) -> None:
        check_settings(self)
        vars(self).update({name: _one_line(getattr(self, name)) for name in ("name", "vendor", "architecture")})
        for needed in ("fp32_tflops", "memory_gib", "memory_gb_s"):
            if getattr(self, needed) is None:
                raise InputError(f"{needed}: missing for the GPU {shown(self.name)}. Give it from the data sheet.")
        if self.hbm is None:
            vars(self)["hbm"] = (self.segment == "datacenter") & (self.memory_gb_s >= 880)

    def __repr__(self) -> str:
        return f"GPU({self.name!r})"

    @staticmethod
    def named(name: str | GPU, **figures: Any) -> GPU:
        """The listed card that `name` means ("4090", "NVIDIA GeForce RTX 4090"), with any figures changed."""
        gpu = name if isinstance(name, GPU) else _find_listed(str(name).removesuffix(".0"))
        return dataclasses.replace(gpu, **figures) if figures else gpu

    @property
    def is_module(self) -> bool:
        """SXM and OAM modules sit on a board that joins them; cards sit in PCIe slots."""
        return self.slots is None and self.nvlink_gb_s is not None and self.segment == "datacenter"

    def tflops(self, number_format: str) -> Array:
        """The rated matmul rate in fp32, tf32, fp16, bf16, fp8 or int8; None if the card lacks the format."""
        if number_format == "fp16" and self.fp16_tflops is None:  # without tensor cores fp16 runs at the fp32 rate
            return self.fp32_tflops if self.bf16_tflops is None else self.bf16_tflops
        return self.int8_tops if number_format == "int8" else getattr(self, f"{number_format}_tflops")


FIGURES = {
    name: declared
    for name, declared in settings_of(GPU).items()
    if name.endswith(("_tflops", "_tops", "_gib", "_gb_s", "_w")) or name.startswith("pcie")
}
"""The figures that a scenario, a table or a sweep may change by name."""


@functools.cache
def listed_gpus() -> tuple[GPU, ...]:
    with (DATA / "specs.csv").open(encoding="utf-8", newline="") as file:
        rows: list[dict[str, Any]] = list(csv.DictReader(file))
    return tuple(GPU(**{name: cell for name, cell in row.items() if cell}) for row in rows)


@functools.lru_cache(maxsize=1024)
def _find_listed(name: str) -> GPU:
    return find_gpu(name, listed_gpus())


_VARIANTS = {"ti", "super", "d", "maxq"}  # another card, not a longer name for this one
_GENERATIONS = {"quadro", "ada", "blackwell"}  # workstation cards reuse their numbers: there have been three RTX 6000s


def _words(name: str) -> frozenset[str]:
    """The words of a name that tell cards apart: 'NVIDIA A100-SXM4-80GB' gives a100, sxm and 80gb."""
    text = unicodedata.normalize("NFKC", name[:200]).lower()
    text = re.sub(r"nvidia|geforce|tesla|amd|radeon|instinct|generation|workstation edition|[rg]tx|\brx", " ", text)
    text = re.sub(r"\bgb10\b", "dgx spark", text)  # the driver names the chip
    text = re.sub(r"max.?q", " maxq ", text)
    text = re.sub(r"sxm\d?|hbm3e?", " sxm ", text)  # the driver calls the SXM H100 "H100 80GB HBM3"
    text = re.sub(r"(?<![a-z\d])(\d+) ?g(?:i?b)?\b", r" \1gb ", text)
    text = re.sub(r"(?<=\d)(ti|d|ada|pcie|nvl|xtx)|(super|pro|quadro)", r" \1\2 ", text)
    return frozenset(re.findall(r"[^\W_]+", text))


def _chip(words: frozenset[str]) -> set[str]:
    """The model numbers among a name's words."""
    return {word for word in words if re.search(r"\d", word) and not word.endswith("gb")}


def _means(typed: frozenset[str], gpu: GPU) -> bool:
    words = _words(gpu.name)
    implied = {f"{gpu.memory_gib:g}gb", "sxm" if gpu.is_module else "pcie", "quadro"}
    if words & _GENERATIONS and typed - {"quadro"} == _chip(typed):
        return False
    return bool(_chip(typed & words)) and typed <= words | implied and words & _VARIANTS <= typed


def find_gpu(name: str, gpus: Sequence[GPU]) -> GPU:
    """The one card of `gpus` that `name` means. A near miss is suggested, never taken.

    A card wins over siblings whose names only add words to its own, as the H200 does over the H200 NVL. Outside the
    datacenter one name can cover two sizes of memory, as with the RTX 4060 Ti: the first listed wins.
    """
    typed = _words(name)
    matches: dict[frozenset[str], GPU] = {}
    for gpu in gpus:
        words = _words(gpu.name)
        if words == typed:
            return gpu
        if _means(typed, gpu) and gpu.name not in [other.name for other in matches.values()]:
            sizes = {word for word in words if word.endswith("gb") and gpu.segment != "datacenter"}
            matches.setdefault(words - sizes, gpu)
    for words, gpu in matches.items():
        if all(words <= others for others in matches):
            return gpu
    if matches:
        choices = " or ".join(gpu.name for gpu in matches.values())
        raise InputError(f"gpu: {shown(name)} is ambiguous. Choose {choices}.")
    listing = "The GPU list has all" if ON_SITE else "`gpumodel gpus` lists all"
    raise InputError(f"gpu: {shown(name)} is not known.{_near(name, gpus)} {listing}; you can also define your own.")


@functools.lru_cache(maxsize=256)
def variant_words(name: str) -> str:
    """Which variant a listed card is, where a sibling's name only adds a form or an edition to its own. Else empty."""
    cards = {gpu.name: gpu for gpu in listed_gpus()}
    siblings = [other for other in cards if other in (f"{name} NVL", f"{name} Server Edition")]
    if name not in cards or not siblings:
        return ""
    return (
        f"{name} means the {'SXM module' if cards[name].is_module else 'Workstation Edition'}, not the {siblings[0]}."
    )


def _near(name: str, gpus: Sequence[GPU]) -> str:
    """' Did you mean ...?' for the cards with the nearest model number."""
    if "quadro" in name.lower():  # an older line, whose numbers later cards reuse
        return ""
    numbers = [(" ".join(sorted(_chip(_words(gpu.name)) or _words(gpu.name))), gpu.name) for gpu in gpus]
    typed = " ".join(sorted(_chip(_words(name)) or _words(name)))
    swapped = [number for number, _ in numbers if sorted(number) == sorted(typed)]
    nearest = difflib.get_close_matches(typed, swapped or [number for number, _ in numbers], n=1, cutoff=0.75)
    near = [card for number, card in numbers if number in nearest]
    return f" Did you mean {' or '.join(near)}?" if near else ""
