"""An operator takes the longer of its arithmetic and its memory traffic, at the rates that a card really reaches."""

from __future__ import annotations

from typing import NamedTuple

from gpumodel.arrays import Array, maximum, minimum, where
from gpumodel.hardware.card import Card, Rate
from gpumodel.hardware.rig import Factors
from gpumodel.timing.constants import Constants
from gpumodel.workload.job import Job
from gpumodel.workload.op import Op

# From the consumer cards of data/specs.csv, which all hold their clocks: FP32 TFLOP/s per watt in 2020, and how
# much that grew each year until 2022 (0.054 on a 2080 Ti, 0.10 on a 3090, 0.18 on a 4090 and a 5090).
FP32_TFLOPS_PER_W = 0.10
YEARLY_GAIN = 1.35
# Without tensor cores cuDNN runs 3 x 3 convolutions, two fifths of a ResNet's FLOPs, in 4/9 of the multiplications
WINOGRAD_GAIN = 1 / (1 - 0.4 * 5 / 9)


class Roof(NamedTuple):
    """What a card delivers on large operators."""

    flops_per_s: dict[str, Array]  # by kind of operator
    bytes_per_s: Array
    traffic: Array  # elementwise operators move this much more than is counted


def capped_clock(power_share: Array) -> Array:
    """Power goes as the clock cubed, until the voltage can fall no further, near half power."""
    return minimum(power_share ** (1 / 3), 1.6 * power_share)


def matmul_flops_per_s(card: Card, rate: Rate, k: Constants, power: Array = 1.0) -> Array:
    """A large matmul's rate: the rated one, less what the card cannot feed or cannot power."""
    tensor = where(card.consumer, k.consumer_efficiency, k.pro_efficiency) * where(card.amd, k.amd_efficiency, 1)
    plain = k.fp32_efficiency * maximum(1, card.dual_issue) ** -k.dual_issue_loss
    tensor_per_w = where(card.hbm, k.hbm_tflops_per_w, k.gddr_tflops_per_w) * 16 / rate.bits
    per_w = where(rate.tensor_cores, tensor_per_w, FP32_TFLOPS_PER_W) * YEARLY_GAIN ** (minimum(card.year, 2022) - 2020)
    powered = minimum(1, power * card.watts * per_w * 1e12 / rate.flops_per_s) ** k.throttle_exponent
    return rate.flops_per_s * where(rate.tensor_cores, tensor, plain) * powered * capped_clock(card.power_share)


def roof(card: Card, job: Job, k: Constants, factors: Factors = Factors()) -> Roof:
    untuned = card.hopper_class * card.matmul.tensor_cores * (1 - job.native)
    speed = factors.kernel_speed * where(untuned, k.hopper_efficiency, k.training_efficiency)
    power = where(card.hbm, 1, k.sustained_power)
    matmul = speed * matmul_flops_per_s(card, card.matmul, k, power)
    attention = matmul * k.attention_efficiency * where(untuned, k.untuned_attention, 1)
    rates = {
        "linear": speed * matmul_flops_per_s(card, card.linear, k, power),
        "matmul": matmul,
        "convolution": matmul * where(card.matmul.tensor_cores, k.convolution_efficiency, WINOGRAD_GAIN),
        "attention": attention * factors.attention_speed,
        "vector": speed * k.fp32_efficiency * card.vector_flops_per_s * capped_clock(card.power_share),
    }
    reached = where(card.hbm, k.hbm_efficiency, where(card.ecc, k.ecc_efficiency, k.gddr_efficiency))
    memory = card.bytes_per_s * reached * factors.memory_speed
    return Roof(rates, memory, where(job.native, 1, where(job.fused, k.fused_traffic, k.eager_traffic)))


class Cost(NamedTuple):
    """One pass of one operator."""

    arithmetic_s: Array
    traffic_s: Array
    seconds: Array

    @property
    def compute_s(self) -> Array:
        """Its time, if arithmetic is what limits it."""
        return self.seconds * (self.arithmetic_s > self.traffic_s)


def cost(op: Op, roof: Roof, k: Constants) -> tuple[Cost, Cost]:
    """The forward and the backward pass."""
    s_per_byte = (roof.traffic if op.kind == "elementwise" else 1) / roof.bytes_per_s
    s_per_flop = 0 if op.kind == "elementwise" else _padding(op, k) / roof.flops_per_s[op.kind]
    backward_s_per_flop = s_per_flop / k.attention_backward if op.kind == "attention" else s_per_flop
    start_s = op.launches * k.kernel_us * 1e-6 / (1 + (op.kind == "elementwise"))  # they have no tiles to drain
    return (
        _longer(op.flops * s_per_flop, op.bytes * s_per_byte, start_s),
        _longer(op.backward_flops * backward_s_per_flop, op.backward_bytes * s_per_byte, op.backward_ratio * start_s),
    )


def _longer(arithmetic_s: Array, traffic_s: Array, start_s: Array) -> Cost:
    return Cost(arithmetic_s, traffic_s, start_s + maximum(arithmetic_s, traffic_s))


def _padding(op: Op, k: Constants) -> Array:
    """Arithmetic done over arithmetic needed."""
    if op.kind == "attention":
        return 1 + k.attention_keys / op.sides[0]
    return 1 + sum(k.tile_side / (side + k.tile_side) for side in op.sides)
