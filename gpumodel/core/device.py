"""One device at one number format, as the numbers that the roofline needs."""

from __future__ import annotations

import dataclasses

from gpumodel.core.arrays import GB, GIB, Array, minimum, where
from gpumodel.errors import InputError
from gpumodel.inputs.gpu import GPU

FORMAT_BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8}
HOPPER_OPERATIONS = 4096  # 16-bit, for each SM and clock. The H20 has a quarter of them
ECC_SHARE = 1 / 16  # datacenter GDDR cards keep their check bits in the same memory: an L40S shows 45 of 48 GiB


@dataclasses.dataclass
class Rate:
    """A rated arithmetic rate."""

    flops_per_s: Array
    bits: Array
    tensor_cores: Array


@dataclasses.dataclass
class Device:
    linear: Rate  # the layers' matmuls, which alone use 8-bit formats
    matmul: Rate  # attention, the head and all other matmuls
    vector_flops_per_s: Array
    dual_issue: Array  # rated fp32 rate over that of 128 operations per SM and clock
    bytes_per_s: Array
    capacity_bytes: Array
    cache_bytes: Array  # L2
    watts: Array
    power_share: Array  # the power limit over the rated power
    year: Array
    consumer: Array
    hbm: Array
    ecc: Array  # check bits take some of its GDDR memory and bandwidth
    amd: Array
    shared_memory: Array  # with the CPU, so that offloading frees nothing
    cut_down: Array  # a Hopper with a fraction of its tensor rate, which any kernel can feed
    hopper_class: Array  # Hopper, datacenter Blackwell or CDNA: ordinary kernels leave its fastest instructions unused


def _rate(gpu: GPU, number_format: str) -> Rate:
    tensor_cores = number_format != "fp32" and (gpu.fp16_tflops is not None or gpu.bf16_tflops is not None)
    return Rate(gpu.tflops(number_format) * 1e12 / gpu.devices, FORMAT_BITS[number_format], tensor_cores)


def device_of(gpu: GPU, number_format: str, power_limit_w: Array = None, field: str = "precision") -> Device:
    """`gpu` running its layers in `number_format`. A format that it lacks is refused, in the name of `field`."""
    if gpu.tflops(number_format) is None:
        has = [name for name in ("fp32", "tf32", "fp16", "bf16", "fp8") if gpu.tflops(name) is not None]
        raise InputError(f"{field}: the {gpu.name} has no {number_format}. Use one based on {' or '.join(has)}.")
    half = "fp16" if gpu.bf16_tflops is None else "bf16"
    known_clock = gpu.sm_count is not None and gpu.boost_mhz is not None
    watts = float("inf") if gpu.tdp_w is None else gpu.tdp_w
    if power_limit_w is not None and gpu.tdp_w is None:
        raise InputError(f"power_limit_w: the {gpu.name} has no tdp_w to compare it with. Give tdp_w too.")
    amd = gpu.vendor.upper() == "AMD"
    hopper = gpu.architecture == "Hopper" and known_clock and gpu.bf16_tflops is not None
    cut_down = hopper and gpu.bf16_tflops * 1e6 / (gpu.sm_count * gpu.boost_mhz) < HOPPER_OPERATIONS / 2
    ecc = where(gpu.hbm, False, gpu.segment == "datacenter")
    return Device(
        linear=_rate(gpu, number_format),
        matmul=_rate(gpu, half if FORMAT_BITS[number_format] == 8 else number_format),
        vector_flops_per_s=gpu.fp32_tflops * 1e12 / gpu.devices,
        dual_issue=gpu.fp32_tflops * 1e6 / (128 * gpu.sm_count * gpu.boost_mhz) if known_clock else 2.0,
        bytes_per_s=gpu.memory_gb_s * GB / gpu.devices,
        capacity_bytes=gpu.memory_gib * GIB / gpu.devices * (1 - ECC_SHARE * ecc),
        cache_bytes=0 if gpu.l2_mib is None else gpu.l2_mib * 2**20 / gpu.devices,
        watts=watts / gpu.devices,
        power_share=1.0 if power_limit_w is None else minimum(1.0, power_limit_w / watts),
        year=gpu.year,
        consumer=gpu.segment == "consumer",
        hbm=gpu.hbm,
        ecc=ecc,
        amd=amd,
        shared_memory=gpu.shared_memory,
        cut_down=cut_down,
        hopper_class=gpu.hbm * (amd or gpu.architecture in ("Hopper", "Blackwell")) * (1 - cut_down),
    )
