"""What an answer assumed, where it leaves the measured ground, and what makes its range wide."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.analysis import uncertainty
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.arrays import GB, GIB, Array
from gpumodel.core.hardware.cluster import HOSTS, Cluster, Fabric
from gpumodel.core.hardware.rig import Factors, Rig
from gpumodel.core.timing.inputs import StepInputs
from gpumodel.core.timing.memory import offloaded_bytes
from gpumodel.core.timing.step import Step
from gpumodel.core.workload.model import Model
from gpumodel.core.workload.shape import Shape
from gpumodel.core.workload.training import Training
from gpumodel.reports.words import count, number


def caveats(scenario: Scenario, inputs: StepInputs) -> Iterator[tuple[Array, str]]:
    """Each warning, with where it applies. These work on grids too."""
    cluster, model, fabric = scenario.cluster, scenario.model, inputs.fabric
    gpu, several, measured = cluster.gpu, cluster.gpus > 1, fabric.bus_bytes_per_s > 0
    on_pcie = several & (fabric.nvlink_gpus < cluster.gpus_per_node)
    outside = "Outside the measured ground:"
    yield (
        (cluster.nodes > 1) & (gpu.segment == "consumer" and gpu.year >= 2020),
        f"{outside} no published run has gradients crossing a network between {gpu.name} nodes.",
    )
    yield on_pcie & (cluster.pcie[1] <= 4), f"{outside} no published run uses x4 lanes or fewer."
    yield (
        (inputs.dims.model_parallel > 1) & (fabric.nvlink_gpus == 0),
        f"{outside} no published run trains with tp or pp over PCIe.",
    )
    unmeasured = {"t5": "a T5 model", "mlp": "a plain MLP", "custom": "your own operators"}.get(str(model.family))
    yield unmeasured is not None, f"{outside} no published run trains {unmeasured}."
    yield not gpu.source, f"{outside} the {gpu.name} is your own definition, timed like listed cards of its kind."
    run = scenario.training
    yield (
        (run.finetune == "full") & (run.lora_rank != Training.lora_rank),
        "lora_rank has no effect: all weights train unless finetune is lora or qlora.",
    )
    if cluster.power_limit_w is not None:
        yield cluster.power_limit_w > gpu.tdp_w, "power_limit_w is above the card's rated power, so it has no effect."
    if model.max_seq_len is not None:
        yield scenario.seq_len > model.max_seq_len, "Warning: seq_len is beyond the limit that the model was built for."
    yield (
        inputs.shape.heads % inputs.dims.tp != 0,
        "Warning: tp does not divide the heads, which most frameworks refuse.",
    )
    yield (
        (cluster.host == "desktop" and cluster.intra_link is None) & (cluster.gpus_per_node > 2),
        "Warning: a desktop board has x8 lanes for two cards only; more cards get x4 or less, and are timed so.",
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
        (cluster.nodes > 1) & _above_wire(fabric),
        "bus_gb_s is more than the network's wire, so the estimate takes the whole wire, which is the best case. "
        "If it is one node's figure, leave it out or give it through a rig.",
    )
    yield (
        measured & ((cluster.gpus_per_node > fabric.bus_gpus_per_node) | (cluster.nodes > fabric.bus_nodes)),
        "This cluster is larger than the rig that was measured, so the range is wider.",
    )
    if scenario.rig is not None:
        yield from _rig_caveats(scenario.rig, scenario.given, several & measured)


def _rig_caveats(rig: Rig, given: Cluster, uses_bus: Array) -> Iterator[tuple[Array, str]]:
    yield (
        rig.is_of_another_card(given.gpu),
        f"The rig was measured on the {rig.measured_gpu}: its factors apply, with the default range.",
    )
    odd = rig.factors.odd()
    yield bool(odd), f"Warning: the rig has {odd}, as from a faulty or mistyped run. It applies all the same."
    links = ["host", "intra_link", "p2p", "gpus_per_uplink", "sockets"]
    links += ["inter_gbps_per_node", "rdma"] * (rig.bus_nodes > 1)
    unused = [name for name in links if name not in rig.settings and getattr(given, name) is not None]
    yield (
        uses_bus & (bool(unused) and given.bus_gb_s is None),
        f"The rig's measured bus overrides {' and '.join(unused)}. To try other links, leave the rig out.",
    )


def _above_wire(fabric: Fabric) -> Array:
    """Whether a bus that is said to cross the nodes is faster than their stated network."""
    return (fabric.bus_nodes > 1) & fabric.network_stated & (fabric.bus_bytes_per_s > fabric.network_bytes_per_s)


def shape_assumption(model: Model, shape: Shape) -> str:
    return (
        f"Assumed shape for {count(shape.params)} parameters: {model.family} family, {shape.layers:.0f} layers, "
        f"hidden {shape.hidden:.0f}, {shape.heads:.0f} heads, "
        f"{shape.kv_heads:.0f} kv_heads, ffn {shape.ffn:.0f}, vocab {shape.vocab:.0f}."
    )


def assumptions(scenario: Scenario, step: Step) -> Iterator[str]:
    """The defaults that one estimate leaned on."""
    cluster, shape, fabric = scenario.cluster, step.inputs.shape, step.inputs.fabric
    if scenario.model.shape_assumed:
        yield shape_assumption(scenario.model, shape)
    generation, lanes = cluster.pcie
    agreed = f"pcie{generation:.0f}x{lanes:.0f}"
    if cluster.intra_link is not None and cluster.link.startswith("pcie") and cluster.link != agreed:
        yield f"The {cluster.gpu.name} runs a {cluster.link} slot at {agreed}."
    if cluster.host is not None:
        yield f"Host: {HOSTS[cluster.host].description}."
    if scenario.training.offload != "none":
        ram = number(offloaded_bytes(step.inputs) / GIB)
        yield f"Offloading needs at least {ram} GiB of RAM in each host, which `fits` does not check."
    if cluster.nodes > 1 and not (fabric.bus_bytes_per_s and fabric.bus_nodes > 1):
        network = f"{number(cluster.network_gbps)} Gbit/s a node over {'RDMA' if fabric.rdma else 'TCP'}"
        if cluster.inter_gbps_per_node is None or cluster.rdma is None:
            yield f"Assumed network: {network}."


def range_cause(step: Step, on_link: bool | None = None) -> str:
    """What makes the range as wide as it is, and the one measurement that would narrow it."""
    shifts, fabric, speed = uncertainty.shifts(step), step.inputs.fabric, step.communication.link.speed
    calibrated = step.inputs.factors != Factors()
    own_run = (
        "Jobs differ even on one rig." if calibrated else "Time one run and give it to `gpumodel rig` to narrow it."
    )
    if on_link is None:
        on_link = shifts.link_slow - shifts.link_fast > shifts.gpu_slow - shifts.gpu_fast
    if not on_link:
        if step.host_s > 0.8 * step.gpu_s:
            task = "stepping the optimizer" if step.kernels.offload_s > step.host_s / 2 else "launching kernels"
            return f"The range comes mostly from the CPU, whose speed at {task} varies widely. {own_run}"
        return f"The range comes mostly from how kernel speed varies between code bases. {own_run}"
    rates = f"{number(speed.middle / GB)} GB/s ({number(speed.low / GB)} to {number(speed.high / GB)})"
    if fabric.bus_bytes_per_s and fabric.bus_nodes >= fabric.nodes and not _above_wire(fabric):
        return f"The range comes mostly from how much of the measured bus bandwidth training gets: {rates}. {own_run}"
    unknown_host = not fabric.gpus_per_uplink and fabric.nvlink_gpus < fabric.gpus_per_node
    cause = "the network" if fabric.nodes > 1 else "the unknown host" if unknown_host else "the host's links"
    if cause == "the host's links" and not fabric.p2p and speed.low < speed.middle / 1.5:
        cause = "the CPU, since some pass data between cards slowly whatever the layout"
    return (
        f"The range comes mostly from {cause}: the bus bandwidth is taken as {rates}. "
        "Measure it with nccl-tests' all_reduce_perf and give it as bus_gb_s to narrow the range."
    )
