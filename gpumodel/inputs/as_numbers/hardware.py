"""A GPU's data sheet and a cluster's links, as numbers."""

from __future__ import annotations

from gpumodel.core.links import Fabric
from gpumodel.core.roofline import Device, Rate
from gpumodel.errors import InputError
from gpumodel.inputs.as_numbers.cache import remembered
from gpumodel.inputs.cluster import Cluster, fabric
from gpumodel.inputs.gpu import GPU
from gpumodel.vectorized.arrays import GB, GIB, Number, minimum, where

FORMAT_BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8}
HOPPER_OPERATIONS = 4096  # 16-bit, for each SM and clock. The H20 has a quarter of them
ECC_SHARE = 1 / 16  # datacenter GDDR cards keep their check bits in the same memory: an L40S shows 45 of 48 GiB


def _rate(gpu: GPU, number_format: str) -> Rate:
    tensor_cores = number_format != "fp32" and (gpu.fp16_tflops is not None or gpu.bf16_tflops is not None)
    return Rate(gpu.tflops(number_format) * 1e12 / gpu.devices, FORMAT_BITS[number_format], tensor_cores)


@remembered
def device_of(gpu: GPU, number_format: str, power_limit_w: Number | None = None, field: str = "precision") -> Device:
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
    linear = _rate(gpu, number_format)
    return Device(
        linear=linear,
        matmul=_rate(gpu, half) if FORMAT_BITS[number_format] == 8 else linear,
        vector_flops_per_s=gpu.fp32_tflops * 1e12 / gpu.devices,
        dual_issue=gpu.fp32_tflops * 1e6 / (128 * gpu.sm_count * gpu.boost_mhz) if known_clock else 2.0,
        bytes_per_s=gpu.memory_gb_s * GB / gpu.devices,
        capacity_bytes=gpu.memory_gib * GIB / gpu.devices * where(ecc, 1 - ECC_SHARE, 1),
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
        hopper_class=where(cut_down, False, gpu.hbm & (amd or gpu.architecture in ("Hopper", "Blackwell"))),
    )


_remembered_fabric = remembered(fabric)


def fabric_of(cluster: Cluster) -> Fabric:
    """The cluster's links, as a copy that the caller may change."""
    return Fabric(*vars(_remembered_fabric(cluster)).values())
