"""What makes an estimate's range wide, and how to narrow it."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.analysis import uncertainty
from gpumodel.core.constants import Factors
from gpumodel.core.links import Fabric, HostMemory
from gpumodel.core.recipe import ExpertsKernel
from gpumodel.core.step import Step
from gpumodel.reports.notes import Note
from gpumodel.reports.words import number
from gpumodel.vectorized.arrays import GB, Array


def bus_exceeds_network(fabric: Fabric) -> Array:
    """Whether a bus that is said to cross the nodes is faster than their stated network."""
    return (fabric.bus_nodes > 1) & fabric.network_stated & (fabric.bus_bytes_per_s > fabric.network_bytes_per_s)


def range_notes(step: Step, on_link: bool | None = None) -> Iterator[Note]:
    """What makes the range as wide as it is, and the one measurement that would narrow it."""
    if on_link is None:
        shifts = uncertainty.shifts(step)
        on_link = shifts.link_slow - shifts.link_fast > shifts.gpu_slow - shifts.gpu_fast
    cause = _link_range(step) if on_link else _gpu_range(step)
    yield cause
    if (not on_link or cause.topic == "range_measured_bus") and step.inputs.factors == Factors():
        yield Note("range", "time_a_run", "To narrow the range, time one run and give it to `gpumodel rig`.")


def _gpu_range(step: Step) -> Note:
    if step.inputs.recipe.experts_kernel is not ExpertsKernel.LOOP:
        topic, cause = "range_experts", "the experts' kernels, whose speed differs severalfold between libraries"
    elif step.host_s <= 0.8 * step.gpu_s:
        topic, cause = "range_kernels", "how kernel speed varies between code bases"
    elif step.kernels.offload_s > step.host_s / 2:
        topic, cause = "range_optimizer", "the CPU, whose speed at stepping the optimizer varies widely"
    else:
        topic, cause = "range_launches", "the CPU, whose speed at launching kernels varies widely"
    return Note("range", topic, f"The range comes mostly from {cause}.")


def _link_range(step: Step) -> Note:
    fabric, speed = step.inputs.fabric, step.communication.link.speed
    bus = f"{number(speed.middle / GB)} GB/s ({number(speed.low / GB)} to {number(speed.high / GB)})"
    if fabric.bus_bytes_per_s and fabric.bus_nodes >= fabric.nodes and not bus_exceeds_network(fabric):
        words = f"The range comes mostly from how much of the measured bus bandwidth training gets: {bus}."
        return Note("range", "range_measured_bus", words)
    measure = "run `gpumodel probe` on the machine, or give the busbw of nccl-tests' all_reduce_perf"
    if fabric.nodes > 1:
        topic, cause = "range_network", "the network"
        measure = "run nccl-tests' all_reduce_perf across the nodes and give its busbw"
    elif fabric.host_memory == HostMemory.UNKNOWN and not fabric.p2p and fabric.nvlink_gpus < fabric.gpus_per_node:
        lead = f"The range comes mostly from the unknown host: the bus bandwidth is taken as {bus}. To narrow it, give"
        ways = "a machine from `gpumodel hosts` as"
        return Note(
            "range",
            "range_unknown_host",
            lambda name: f"{lead} {name('cpu', None)}, {ways} {name('host', None)}, or {name('bus_gb_s', None)}.",
        )
    else:
        topic, cause = "range_links", "the host's links"
    lead = f"The range comes mostly from {cause}: the bus bandwidth is taken as {bus}."
    return Note("range", topic, lambda name: f"{lead} To narrow it, {measure} as {name('bus_gb_s', None)}.")
