"""What an answer assumed, where it leaves the measured ground, and what makes its range wide."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.words import count, number
from gpumodel.arrays import GB, Array
from gpumodel.hardware.cluster import HOSTS
from gpumodel.hardware.rig import Factors
from gpumodel.timing.case import Case
from gpumodel.timing.step import Step
from gpumodel.workload.model import Model
from gpumodel.workload.shape import Shape
from gpumodel.workload.training import Training


def caveats(scenario: Scenario, case: Case) -> Iterator[tuple[Array, str]]:
    """Each warning, with where it applies. These work on grids too."""
    cluster, model, fabric = scenario.cluster, scenario.model, case.fabric
    gpu, several, measured = cluster.gpu, cluster.gpus > 1, fabric.bus_bytes_per_s > 0
    on_pcie = several & (fabric.nvlink_gpus < cluster.gpus_per_node)
    outside = "Outside the measured ground:"
    yield (
        (cluster.nodes > 1) & (gpu.segment == "consumer" and gpu.year >= 2020),
        f"{outside} no published run has gradients crossing a network between {gpu.name} nodes.",
    )
    yield on_pcie & (cluster.pcie[1] <= 4), f"{outside} no published run uses x4 lanes or fewer."
    yield (
        (case.job.tp * case.job.pp > 1) & (fabric.nvlink_gpus == 0),
        f"{outside} no published run trains with tp or pp over PCIe.",
    )
    unmeasured = {"t5": "a T5 model", "mlp": "a plain MLP", "custom": "your own operators"}.get(str(model.family))
    yield unmeasured is not None, f"{outside} no published run trains {unmeasured}."
    yield not gpu.source, f"{outside} the {gpu.name} is your own definition, timed like listed cards of its kind."
    run = scenario.training
    yield (
        (run.finetune == "full") & ((run.lora_rank != Training.lora_rank) | ("lora_rank" in run._typed)),
        "lora_rank has no effect: all weights train unless finetune is lora or qlora.",
    )
    if cluster.power_limit_w is not None:
        yield cluster.power_limit_w > gpu.tdp_w, "power_limit_w is above the card's rated power, so it has no effect."
    if model.max_seq_len is not None:
        yield scenario.seq_len > model.max_seq_len, "Warning: seq_len is beyond the limit that the model was built for."
    yield case.shape.heads % case.job.tp != 0, "Warning: tp does not divide the heads, which most frameworks refuse."
    yield (
        (cluster.host == "desktop") & (cluster.gpus_per_node > 2),
        "Warning: a desktop board has x8 lanes for two cards only; more cards get x4 or less.",
    )
    yield (
        (gpu.slots is not None and cluster.link in ("nvswitch", "nvlink-mesh")) & (cluster.gpus_per_node > 2),
        f"Warning: NVLink on the {gpu.name} is a bridge between two cards, so this machine cannot be bought.",
    )
    yield (
        measured & on_pcie & (fabric.nvlink_gpus == 0) & (fabric.bus_bytes_per_s > fabric.pcie_bytes_per_s),
        "Warning: bus_gb_s is more than this PCIe link can carry.",
    )
    yield (
        measured & (fabric.bus_nodes > 1) & (cluster.inter_gbps_per_node is None),
        "bus_gb_s is taken as measured across the nodes; if it is one node's figure, give inter_gbps_per_node.",
    )
    yield (
        measured & ((cluster.gpus_per_node > fabric.bus_gpus_per_node) | (cluster.nodes > fabric.bus_nodes)),
        "This cluster is larger than the rig that was measured, so the range is wider.",
    )
    if scenario.rig is not None:
        other = scenario.rig.measured_gpu
        yield (
            other not in (None, gpu.name),
            f"The rig was measured on the {other}: its factors apply, with the default range.",
        )


def shape_assumption(model: Model, shape: Shape) -> str:
    return (
        f"Assumed shape for {count(shape.params)} parameters: {model.family} family, {shape.layers:.0f} layers, "
        f"hidden {shape.hidden:.0f}, {shape.heads:.0f} heads, ffn {shape.ffn:.0f}, vocab {shape.vocab:.0f}."
    )


def assumptions(scenario: Scenario, step: Step) -> Iterator[str]:
    """The defaults that one estimate leaned on."""
    cluster, shape, fabric = scenario.cluster, step.case.shape, step.case.fabric
    if scenario.model.shape_assumed:
        yield shape_assumption(scenario.model, shape)
    generation, lanes = cluster.pcie
    agreed = f"pcie{generation:.0f}x{lanes:.0f}"
    if cluster.intra_link is not None and cluster.link.startswith("pcie") and cluster.link != agreed:
        yield f"The {cluster.gpu.name} runs a {cluster.link} slot at {agreed}."
    if cluster.host is not None:
        yield f"Host: {HOSTS[cluster.host].description}."
    if cluster.nodes > 1 and not (fabric.bus_bytes_per_s and fabric.bus_nodes > 1):
        network = f"{number(cluster.network_gbps)} Gbit/s a node over {'RDMA' if fabric.rdma else 'TCP'}"
        if cluster.inter_gbps_per_node is None or cluster.rdma is None:
            yield f"Assumed network: {network}."


def range_cause(step: Step, on_link: bool | None = None) -> str:
    """What makes the range as wide as it is, and the one measurement that would narrow it."""
    shifts, fabric, speed = step.shifts(), step.case.fabric, step.traffic.link.speed
    calibrated = step.case.factors != Factors()
    own_run = (
        "Jobs differ even on one rig." if calibrated else "Time one run and give it to `gpumodel rig` to narrow it."
    )
    if on_link is None:
        on_link = shifts.link_slow - shifts.link_fast > shifts.gpu_slow - shifts.gpu_fast
    if not on_link:
        if step.host_s > 0.8 * step.gpu_s:
            return f"The range comes mostly from the CPU, whose speed at launching kernels varies widely. {own_run}"
        return f"The range comes mostly from how kernel speed varies between code bases. {own_run}"
    rates = f"{number(speed.middle / GB)} GB/s ({number(speed.low / GB)} to {number(speed.high / GB)})"
    if fabric.bus_bytes_per_s and fabric.bus_nodes >= fabric.nodes:
        return f"The range comes mostly from how much of the measured bus bandwidth training gets: {rates}. {own_run}"
    unknown_host = not fabric.gpus_per_uplink and fabric.nvlink_gpus < fabric.gpus_per_node
    cause = "the network" if fabric.nodes > 1 else "the unknown host" if unknown_host else "the host's links"
    if cause == "the host's links" and not fabric.p2p and speed.low < speed.middle / 1.5:
        cause = "the CPU, since some pass data between cards slowly whatever the layout"
    return (
        f"The range comes mostly from {cause}: the bus bandwidth is taken as {rates}. "
        "Measure it with nccl-tests' all_reduce_perf and give it as bus_gb_s to narrow the range."
    )
