"""The figures that a claim can state, each computed with its uncertainty."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpumodel.analysis import break_even, crossover, uncertainty
from gpumodel.analysis.uncertainty import Scales, likeness, range_around, ratio_moves
from gpumodel.errors import InputError, shown, suggestion
from gpumodel.guides.subject import MissingError, Subject
from gpumodel.heterogeneous.step import step_of
from gpumodel.planning import power
from gpumodel.vectorized.arrays import GB, GIB, Array

MOST_TP = 64
EVEN = 1.01  # two results within this factor are a tie

Trials = Array
"""A figure five times: as estimated, with the GPU at each end of its 80% range, and with communication at each."""


class Metric(NamedTuple):
    help: str
    trials: Callable[[Subject], Trials]
    on_links: bool = False  # it depends on the host's bus bandwidth
    statements: tuple[str, ...] = ()  # if it is no or yes, what each means
    most: float = math.inf
    about: str = ""  # "speed" or "memory", which other settings for the same job can improve


def _ranged(middle: float, low: float, high: float) -> Trials:
    return np.array([middle, low, high, middle, middle], dtype=float)


def _exact(help: str, figure: Callable[[Subject], float]) -> Metric:
    return Metric(help, lambda subject: np.full(5, float(figure(subject))))


def _flag(help: str, no: str, yes: str, figure: Callable[[Subject], bool], about: str = "") -> Metric:
    return _exact(help, figure)._replace(statements=(no, yes), about=about)


def _timed(
    help: str, figure: Callable[[Subject, Array, Array], Array], most: float = math.inf, about: str = "speed"
) -> Metric:
    """`figure` takes the factors by which GPU time and link time are scaled."""

    def trials(subject: Subject) -> Trials:
        gpu, link = np.array(uncertainty.scales(subject.step).trials()).T
        return figure(subject, gpu, link) * np.ones(5)

    return Metric(help, trials, on_links=True, most=most, about=about)


def _step_s(subject: Subject, gpu: Array, link: Array) -> Array:
    return subject.step.scaled(gpu, link).step_s


def _samples(subject: Subject, gpu: Array, link: Array) -> Array:
    return subject.step.samples_per_gpu / _step_s(subject, gpu, link)


def _tokens(subject: Subject, gpu: Array, link: Array) -> Array:
    return _samples(subject, gpu, link) * subject.scenario.tokens_per_sample


def _all_tokens(subject: Subject, gpu: Array, link: Array) -> Array:
    return _tokens(subject, gpu, link) * subject.cluster.gpus


def _sent_gb(subject: Subject) -> float:
    return subject.step.communication.total(subject.step.inputs.recipe.grad_accum).bytes / GB


def _bytes_per_param(subject: Subject) -> float:
    inputs = subject.step.inputs
    ring_share = 1 - 1 / max(2, inputs.dims.replicas)
    return _sent_gb(subject) * GB / ring_share / max(1, inputs.shape.params)


def _crossover_tokens(subject: Subject) -> Trials:
    found = crossover.solve(subject.scenario, "tokens_per_gpu")
    if found.value is None:
        raise MissingError(f"a crossover. {found.reason}")
    return _ranged(found.value, found.low or found.value, found.high or break_even.AXES["tokens_per_gpu"][1])


def _compute_bound_tp(subject: Subject, gpu: Array, link: Array) -> Array:
    """Where the all-reduces take as long as the GPUs compute, between whole degrees, on one node of as many."""
    degrees = np.arange(1, min(MOST_TP, subject.step.inputs.shape.heads) + 1)
    step = step_of(subject.scenario.replace(tp=degrees, gpus_per_node=degrees).step_inputs())
    shares = np.maximum.accumulate(step.comm_s / step.gpu_s * np.ones(len(degrees)))
    return np.interp(gpu / link, shares, degrees)


def _most_nodes(subject: Subject) -> float:
    scenario = subject.scenario
    replicas = subject.cluster.gpus_per_node / scenario.dims.gpus_per_sample
    per_node = replicas * scenario.training.micro_batch * scenario.seq_len
    return subject.needs("global_batch_tokens") // per_node


def _memory_share(subject: Subject) -> float:
    return subject.step.times()["memory_s"] / subject.step.gpu_s


def _device_gib(subject: Subject) -> Trials:
    return _ranged(subject.step.memory.device_bytes, *uncertainty.memory_range(subject.step)) / GIB


def _scores(subject: Subject) -> float:
    recipe = subject.step.inputs.recipe
    return (1 - recipe.flash) * recipe.seq_len**2


def _served(help: str, name: str) -> Metric:
    def trials(subject: Subject) -> Trials:
        if getattr(subject.served, name) is None:
            raise InputError(f"{name}: that phase has no tokens. Give prompt_tokens and new_tokens above 0.")
        return _ranged(*(getattr(subject.served, name + end) for end in ("", "_low", "_high")))

    return Metric(help, trials, on_links=True, about="speed")


def _rated_tflops(subject: Subject) -> float:
    return subject.gpu.tflops(subject.settings.get("number_format", "fp16")) or 0


def _ridge_batch(subject: Subject) -> float:
    """A batch of b does 2b operations for each weight that it reads."""
    weight_bytes = subject.settings.get("weight_bits", 16) / 8
    return _rated_tflops(subject) * 1e12 / (subject.gpu.memory_gb_s * GB) * weight_bytes / 2


def _priced(subject: Subject, usd: float | None, setting: str = "card_price_usd") -> float:
    if usd is None:
        raise MissingError(f"a price for the {subject.gpu.name}. Give {setting}.")
    return usd


def _price_usd(subject: Subject) -> float:
    return _priced(subject, subject.costs.cards_usd)


def _hours(subject: Subject, gpu: Array, link: Array) -> Array:
    if "samples" in subject.settings:
        return subject.settings["samples"] / _samples(subject, gpu, link) / subject.cluster.gpus / 3600
    return subject.needs("tokens") / _all_tokens(subject, gpu, link) / 3600


def _rent_usd(subject: Subject, gpu: Array, link: Array) -> Array:
    return _hours(subject, gpu, link) * _priced(subject, subject.costs.rent_usd_per_hour, "rent_usd_per_gpu_hour")


def _own_usd(subject: Subject, gpu: Array, link: Array) -> Array:
    return _hours(subject, gpu, link) * _priced(subject, subject.costs.own_usd_per_hour)


def _wall_w(subject: Subject) -> float:
    return subject.costs.wall_w / subject.cluster.nodes


def _bus_gb_s(subject: Subject, _: Array, link: Array) -> Array:
    if subject.cluster.gpus == 1:
        raise MissingError("a second GPU: one alone has no bus.")
    return subject.step.communication.link.bytes_per_s / GB / link


def _lane_share(subject: Subject) -> float:
    return power.lanes_needed(subject.cluster) / max(power.CPU_LANES.values()) / subject.cluster.stated("sockets", 1)


_FITS = ("it does not fit", "it fits")

# In the one-line metrics, s is the subject and t the two scales of time
METRICS: dict[str, Metric] = {
    "tokens_per_s": _timed("Training tokens per second, over all GPUs", _all_tokens),
    "tokens_per_s_per_gpu": _timed("Training tokens per second per GPU", _tokens),
    "samples_per_s": _timed(
        "Training samples per second, over all GPUs", lambda s, *t: _samples(s, *t) * s.cluster.gpus
    ),
    "samples_per_s_per_gpu": _timed("Training samples per second per GPU", _samples),
    "unhindered_tokens_per_s_per_gpu": _timed(
        "Tokens per second per GPU if communication were free", lambda s, gpu, _: _tokens(s, gpu, 0.0)
    )._replace(on_links=False, about=""),
    "tokens_per_joule": _timed(
        "Training tokens per second per watt of the cards' rating or cap",
        lambda s, *t: _all_tokens(s, *t) / power.card_w(s.cluster) / power.all_cards(s.cluster).total(),
    ),
    "usd_per_token_per_s": _timed(
        "The cards' price per token per second", lambda s, *t: _price_usd(s) / _all_tokens(s, *t)
    ),
    "step_time_s": _timed("One optimizer step", _step_s),
    "hours": _timed("The time to train on the given tokens or samples", _hours),
    "gpu_hours": _timed("Those hours times the GPUs", lambda s, *t: _hours(s, *t) * s.cluster.gpus),
    "rent_usd": _timed("The cost of renting the GPUs for those hours", _rent_usd),
    "own_usd": _timed("Those hours' share of buying the machine, plus electricity", _own_usd),
    "bus_gb_s": _timed("The bus bandwidth of a large all-reduce", _bus_gb_s, about=""),
    "comm_s": _timed("Communication time per step, hidden or not", lambda s, _, link: link * s.step.comm_s, about=""),
    "scaling_efficiency": _timed(
        "Throughput relative to that with free communication",
        lambda s, gpu, link: _step_s(s, gpu, 0.0) / _step_s(s, gpu, link),
        most=1,
    ),
    "crossover_tokens_per_gpu": Metric(
        "Tokens in a micro-batch at which compute takes as long as communication", _crossover_tokens, on_links=True
    ),
    "compute_bound_tp": _timed("The tp at which all-reduces take as long as compute", _compute_bound_tp, about=""),
    "comm_gb_per_gpu": _exact("GB that one GPU sends per step", _sent_gb),
    "comm_bytes_per_param": _exact("Bytes sent per parameter per step, on a large ring", _bytes_per_param),
    "most_nodes": _exact("Nodes that global_batch_tokens gives a whole micro-batch for each GPU", _most_nodes),
    "memory_share": _exact("The share of GPU time that memory bandwidth limits", _memory_share),
    "device_gib": Metric("Peak memory of the fullest GPU in training", _device_gib, about="memory"),
    "fits": _flag("Whether the training job fits", *_FITS, lambda s: s.step.fits, about="memory"),
    "score_entries": _exact("Attention scores that one head stores for one sample", _scores),
    "score_mib": _exact("The same in MiB", lambda s: _scores(s) * s.step.inputs.recipe.value_bytes / 2**20),
    "prefill_tokens_per_s": _served("Prompt tokens per second in inference", "prefill_tokens_per_s"),
    "decode_tokens_per_s": _served("Generated tokens per second, over the batch", "decode_tokens_per_s"),
    "kv_cache_gib": _exact("The KV cache on the fullest GPU", lambda s: s.served.kv_cache_gib),
    "fits_for_inference": _flag("Whether weights and KV cache fit", *_FITS, lambda s: s.served.fits, about="memory"),
    "ridge_batch": _exact("The decode batch at which rated arithmetic takes as long as reading weights", _ridge_batch),
    "rated_tflops": _exact("The dense rate in number_format, with FP32 accumulation; 0 if absent", _rated_tflops),
    "memory_gib": _exact("The memory that one process can use", lambda s: s.gpu.memory_gib / s.gpu.devices),
    "memory_gb_s": _exact("Rated memory bandwidth", lambda s: s.gpu.memory_gb_s),
    "nvlink_gb_s": _exact("NVLink's rate, one way; 0 if absent", lambda s: s.gpu.nvlink_gb_s or 0),
    "p2p": _flag(
        "Whether the driver allows PCIe peer-to-peer",
        "it has no P2P",
        "it has P2P",
        lambda s: s.cluster.stated("p2p", s.gpu.p2p),
    ),
    "tma": _flag(
        "Whether the card has the Tensor Memory Accelerator",
        "it has no TMA",
        "it has a TMA",
        lambda s: s.settings.get("tma", s.gpu.tma),
    ),
    "price_usd": _exact("The price of all cards", _price_usd),
    "wall_w": _exact("What one node draws from the wall at full load", _wall_w),
    "wall_w_per_rack_unit": _exact("The same for each of rack_units", lambda s: _wall_w(s) / s.needs("rack_units")),
    "lanes": _exact("PCIe lanes that one node's cards take", lambda s: power.lanes_needed(s.cluster)),
    "lane_share": _exact("Those lanes over what server CPUs have left for GPUs", _lane_share),
}


def metric_named(name: str) -> Metric:
    if name not in METRICS:
        remedy = suggestion(name, METRICS) or " `gpumodel claims --metrics` lists all."
        raise InputError(f"metric: {shown(name)} is not known.{remedy}")
    return METRICS[name]


class Value(NamedTuple):
    middle: float
    low: float
    high: float


def _moves(trials: Trials) -> Scales:
    return Scales(*(math.log(trial / trials[0]) if trial > 0 and trials[0] > 0 else 0.0 for trial in trials[1:]))


def value_of(name: str, subject: Subject, versus: Subject | None = None) -> Value:
    """A metric, or its ratio between two scenarios, in which the errors that they share cancel."""
    metric = metric_named(name)
    trials = metric.trials(subject)
    if versus is None:
        low, high = range_around(trials[0], _moves(trials))
        return Value(float(trials[0]), low, min(high, metric.most))
    others = metric.trials(versus)
    if not np.all(others > 0):
        raise MissingError(f"something to divide by: {name} is 0 in the second scenario.")
    ratio = float(trials[0] / others[0])
    if np.ptp(trials) == 0:  # a figure of the spec table, or a count
        return Value(ratio, ratio, ratio)
    alike, same_links = (
        likeness(subject.step, versus.step) if subject.trains else (subject.gpu.name == versus.gpu.name, True)
    )
    low, high = range_around(ratio, ratio_moves(ratio, _moves(trials), _moves(others), alike, same_links))
    if alike and same_links:  # errors that cannot each reverse the order can at most make a tie together
        low = max(low, min(1, ratio)) if np.all(EVEN * trials > others) else low
        high = min(high, max(1, ratio)) if np.all(trials < EVEN * others) else high
    return Value(ratio, low, high)
