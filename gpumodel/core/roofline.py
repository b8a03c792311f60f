"""An operator takes the longer of its arithmetic and its memory traffic, at the rates that a card really reaches."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from gpumodel.core.constants import Constants, Factors
from gpumodel.core.op import Op
from gpumodel.core.recipe import Recipe
from gpumodel.vectorized.arrays import Number, anywhere, maximum, minimum, where

# From the consumer cards of data/specs.csv, which all hold their clocks: FP32 TFLOP/s per watt in 2020, and how
# much that grew each year until 2022 (0.054 on a 2080 Ti, 0.10 on a 3090, 0.18 on a 4090 and a 5090).
FP32_TFLOPS_PER_W = 0.10
YEARLY_GAIN = 1.35
# Without tensor cores cuDNN runs 3 x 3 convolutions, two fifths of a ResNet's FLOPs, in 4/9 of the multiplications
WINOGRAD_GAIN = 1 / (1 - 0.4 * 5 / 9)


@dataclasses.dataclass
class Rate:
    """The data sheet's FLOP/s for one number format."""

    flops_per_s: Number
    bits: Number
    tensor_cores: bool


@dataclasses.dataclass
class Device:
    """One GPU's data sheet, at one number format."""

    linear: Rate  # the layers' matmuls, which alone use 8-bit formats
    matmul: Rate  # attention, the head and all other matmuls
    vector_flops_per_s: Number
    dual_issue: Number  # the rated fp32 FLOP/s, divided by that of 128 operations per SM per clock
    bytes_per_s: Number
    capacity_bytes: Number
    cache_bytes: Number  # L2
    watts: Number
    power_share: Number  # the power limit divided by the rated power
    year: Number
    consumer: bool
    hbm: bool
    ecc: bool  # check bits take some of its GDDR memory and bandwidth
    amd: bool
    shared_memory: bool  # the GPU shares its memory with the CPU, so offloading frees nothing
    cut_down: bool  # a Hopper with a reduced tensor rate, such as the H20, which any kernel can saturate
    hopper_class: bool  # Hopper, datacenter Blackwell or CDNA: ordinary kernels leave its fastest instructions unused


class Roof(NamedTuple):
    """What a card delivers on large operators."""

    flops_per_s: dict[str, Number]  # by kind of operator
    bytes_per_s: Number
    traffic: Number  # elementwise kernels take this much longer than their counted bytes would
    cache_bytes: Number = 0


def capped_clock(power_share: Number) -> Number:
    """The clock under a power limit. Power grows as the clock cubed, but linearly below half power."""
    return minimum(power_share ** (1 / 3), 0.5 ** (1 / 3) * power_share / 0.5)


def matmul_flops_per_s(device: Device, rate: Rate, constants: Constants, power: Number = 1.0) -> Number:
    """A large matmul's rate: the rated one, reduced by the card's efficiency and by its power limit."""
    professional = where(device.cut_down, constants.cut_down_efficiency, constants.pro_efficiency)
    tensor = where(device.consumer, constants.consumer_efficiency, professional)
    tensor = tensor * where(device.amd, constants.amd_efficiency, 1)
    plain = constants.fp32_efficiency * maximum(1, device.dual_issue) ** -constants.dual_issue_loss
    tensor_per_w = where(device.hbm, constants.hbm_tflops_per_w, constants.gddr_tflops_per_w) * 16 / rate.bits
    years = minimum(device.year, 2022) - 2020
    per_w = where(rate.tensor_cores, tensor_per_w, FP32_TFLOPS_PER_W) * YEARLY_GAIN**years
    powered = minimum(1, power * device.watts * per_w * 1e12 / rate.flops_per_s) ** constants.throttle_exponent
    return rate.flops_per_s * where(rate.tensor_cores, tensor, plain) * powered * capped_clock(device.power_share)


def roof(device: Device, recipe: Recipe, constants: Constants, factors: Factors = Factors()) -> Roof:
    # PyTorch's usual kernels leave the fastest instructions of the newest datacenter cards unused
    untuned = where(recipe.custom_cuda, False, where(device.matmul.tensor_cores, device.hopper_class, False))
    speed = factors.kernel_speed * where(untuned, constants.hopper_efficiency, constants.training_efficiency)
    # A GeForce has a large cooler and holds its clock. Passive and blower cards throttle as they warm up
    power = where(device.hbm, 1, where(device.consumer, 1, constants.sustained_power))
    matmul = speed * matmul_flops_per_s(device, device.matmul, constants, power)
    linear = matmul
    if device.linear is not device.matmul:
        linear = speed * matmul_flops_per_s(device, device.linear, constants, power)
    untuned_attention = where(recipe.tuned_attention, untuned * device.amd, untuned)  # the tuned kernels are NVIDIA's
    attention = matmul * constants.attention_efficiency * where(untuned_attention, constants.untuned_attention, 1)
    rates = {
        "linear": linear,
        "matmul": matmul,
        "convolution": matmul * where(device.matmul.tensor_cores, constants.convolution_efficiency, WINOGRAD_GAIN),
        "attention": attention * factors.attention_speed,
        "vector": speed * constants.fp32_efficiency * device.vector_flops_per_s * capped_clock(device.power_share),
    }
    gddr = where(device.ecc, constants.ecc_efficiency, constants.gddr_efficiency)
    memory = device.bytes_per_s * where(device.hbm, constants.hbm_efficiency, gddr) * factors.memory_speed
    fused = where(recipe.compiled, constants.compiled_traffic, constants.fused_traffic)
    traffic = where(recipe.custom_cuda, 1, where(recipe.fused, fused, constants.eager_traffic))
    return Roof(rates, memory, traffic, device.cache_bytes)


@dataclasses.dataclass(slots=True)
class Cost:
    """One pass of one operator."""

    arithmetic_s: Number
    traffic_s: Number
    seconds: Number
    compute_s: Number  # equal to `seconds` if it is compute-bound, and otherwise 0


class Timed(NamedTuple):
    """One operator's times, on one GPU and in one micro-batch."""

    op: Op
    runs: Number
    forwards: Number  # forward passes for each run. DPO's reference model makes a second one
    again: Number  # how much of a forward pass checkpointing repeats
    forward: Cost  # of one run
    backward: Cost
    forward_s: Number  # of all its runs
    backward_s: Number  # with what checkpointing recomputes


def cost(op: Op, roof: Roof, constants: Constants) -> tuple[Cost, Cost]:
    """The forward and the backward pass."""
    start_s = op.launches * constants.kernel_us * 1e-6
    # Kernels that gather and scatter rows, and grouped matmuls as thin as an adapter, reach less of the bandwidth
    indexed = anywhere(op.grouped) and not op.sides
    bytes_per_s = roof.bytes_per_s / where(op.grouped, constants.experts_traffic, 1) if indexed else roof.bytes_per_s
    if op.kind == "elementwise":  # it has no arithmetic to speak of, and no tiles to drain
        s_per_byte, start_s = roof.traffic * _uncached(op, roof, constants) / bytes_per_s, start_s / 2
        forward_s, backward_s = op.bytes * s_per_byte, op.backward_bytes * s_per_byte
        backward_start_s = op.backward_ratio * start_s
        return Cost(0, forward_s, start_s + forward_s, 0), Cost(0, backward_s, backward_start_s + backward_s, 0)
    s_per_flop = padding_of(op, constants) / roof.flops_per_s[op.kind]
    backward_s_per_flop = s_per_flop / constants.attention_backward if op.kind == "attention" else s_per_flop
    backward_s, backward_start_s = op.backward_flops * backward_s_per_flop, op.backward_ratio * start_s
    forward = _longer(op.flops * s_per_flop, op.bytes / bytes_per_s, start_s)
    return forward, _longer(backward_s, op.backward_bytes / bytes_per_s, backward_start_s)


def _uncached(op: Op, roof: Roof, constants: Constants) -> Number:
    """The share of its traffic that reaches memory. A small tensor is still in L2 when the next kernel reads it."""
    kernel_bytes = op.bytes / maximum(1, op.launches)
    return 1 - constants.cached_share * roof.cache_bytes / (roof.cache_bytes + kernel_bytes + 1)


def _longer(arithmetic_s: Number, traffic_s: Number, start_s: Number) -> Cost:
    seconds = start_s + maximum(arithmetic_s, traffic_s)
    return Cost(arithmetic_s, traffic_s, seconds, seconds * (arithmetic_s > traffic_s))


def padding_of(op: Op, constants: Constants) -> Number:
    """The FLOPs executed, divided by those needed. This fitted curve stands for a matmul's partly filled tiles."""
    if op.kind == "attention":
        return 1 + constants.attention_keys / op.sides[0]
    padding, tile = 1.0, constants.tile_side
    if anywhere(op.grouped):
        tile = where(op.grouped, constants.grouped_tile_side, tile)
    for side in op.sides:
        padding = padding + tile / (side + tile)
    return padding
