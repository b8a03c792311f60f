"""An estimate's notes: its warnings, where it extrapolates, what it assumed, and what makes its range wide.

To add one, yield it here and give its topic a sentence in analysis/note_text.py.
"""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.analysis import uncertainty
from gpumodel.analysis.notes import Kind, Note, note
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.arrays import GB, GIB, Array, anywhere
from gpumodel.core.factors import Factors
from gpumodel.core.links import Fabric
from gpumodel.core.memory import offloaded_bytes
from gpumodel.core.shape import Shape
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.inputs.cluster import HOST_SETTINGS, HOSTS, NETWORK_SETTINGS, Cluster
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.model import Model
from gpumodel.inputs.rig import Rig

Caveats = Iterator[tuple[Array, Note]]
"""Notes, each with where it applies. These work on grids too."""


def notes_of(scenario: Scenario, step: Step, on_link: bool | None = None) -> list[Note]:
    """All notes of one estimate. The first is the cause of its range."""
    return [*range_notes(step, on_link), *assumptions(scenario, step), *applying(scenario, step.inputs)]


def applying(scenario: Scenario, inputs: StepInputs) -> list[Note]:
    return [found for applies, found in caveats(scenario, inputs) if anywhere(applies)]


MAY_NOT_FIT = note("warning", "may_not_fit")  # for a table's row; other answers lead with it


def caveats(scenario: Scenario, inputs: StepInputs) -> Caveats:
    yield from _extrapolations(scenario, inputs.fabric)
    yield from _idle_settings(scenario, inputs)
    yield from _job_warnings(scenario, inputs)
    yield from learning_notes(scenario)
    yield from _link_warnings(scenario.cluster, inputs.fabric)
    if scenario.rig is not None:
        uses_bus = (scenario.cluster.gpus > 1) & (inputs.fabric.bus_bytes_per_s > 0)
        yield from _rig_caveats(scenario.rig, scenario.given, uses_bus)


def _on_pcie(cluster: Cluster, fabric: Fabric) -> Array:
    return (cluster.gpus > 1) & (fabric.nvlink_gpus < cluster.gpus_per_node)


def _extrapolations(scenario: Scenario, fabric: Fabric) -> Caveats:
    cluster, gpu, family = scenario.cluster, scenario.cluster.gpu, scenario.model.family
    recent_consumer = gpu.segment == "consumer" and gpu.year >= 2020 and not cluster.machines
    yield (cluster.nodes > 1) & recent_consumer, note("extrapolated", "consumer_network", gpu=gpu.name)
    yield _on_pcie(cluster, fabric) & (cluster.pcie[1] <= 4), note("extrapolated", "few_lanes")
    yield bool(cluster.machines), note("extrapolated", "unlike_machines")
    if family in ("mlp", "custom", "traced"):
        yield True, note("extrapolated", f"unmeasured_{family}")
    yield scenario.training.objective == "dpo", note("extrapolated", "unmeasured_dpo")
    yield not gpu.source, note("extrapolated", "own_gpu", gpu=gpu.name)
    larger = (cluster.gpus_per_node > fabric.bus_gpus_per_node) | (cluster.nodes > fabric.bus_nodes)
    yield (fabric.bus_bytes_per_s > 0) & larger, note("extrapolated", "larger_than_rig")


def _idle_settings(scenario: Scenario, inputs: StepInputs) -> Caveats:
    """Settings that were stated and change nothing."""
    run, cluster = scenario.training, scenario.cluster
    for topic, idle, names in (
        ("needs_adapters", run.finetune == "full", ("lora_rank", "lora_targets", "train_embeddings", "base_bits")),
        ("needs_powersgd", run.compression == "none", ("powersgd_rank",)),
        ("needs_machines", cluster.nodes == 1, ("local_steps", "inter_gbps_per_node", "rdma")),
        ("needs_replicas", inputs.dims.replicas == 1, ("compression", "sync", "grad_bits")),
        ("needs_fsdp", not inputs.sharding.shards_weights, ("reshard",)),
        ("needs_unlike", not cluster.machines, ("balance",)),
        ("needs_stages", run.pp == 1, ("pipeline",)),
    ):
        if stated := tuple(name for name in names if name in scenario.stated and _asks_for_more(scenario, name)):
            yield idle, note("warning", topic, names=stated)
    if cluster.power_limit_w is not None:
        yield cluster.power_limit_w > cluster.gpu.tdp_w, note("warning", "power_above_rated")


def _asks_for_more(scenario: Scenario, name: str) -> bool:
    """A value that asks for nothing, such as compression=none, gets what it asks for. Job files list many of those."""
    if name in scenario.from_job:
        return False
    nothing = {"train_embeddings": "none", "local_steps": 1, "compression": "none", "reshard": True, "pipeline": "1f1b"}
    nothing["balance"] = "equal"
    return name not in nothing or anywhere(scenario.stated[name] != nothing[name])


def _job_warnings(scenario: Scenario, inputs: StepInputs) -> Caveats:
    run, longest = scenario.training, scenario.model.max_seq_len
    for name in scenario.unavailable():
        value, framework = getattr(run, name), FRAMEWORKS[run.framework].label
        is_degree = not isinstance(value, str)
        settings = ((name, None if is_degree else value),)
        yield value > 1 if is_degree else True, note("warning", "unavailable", framework=framework, settings=settings)
    if longest is not None:
        yield scenario.seq_len > longest, note("warning", "beyond_max_seq_len")
    yield inputs.shape.heads % inputs.dims.tp != 0, note("warning", "uneven_heads")


def learning_notes(scenario: Scenario) -> Caveats:
    """Ways to send less that may cost loss."""
    run = scenario.training
    yield (run.local_steps > 1) & (scenario.cluster.nodes > 1), note("warning", "local_steps")
    yield (run.compression == "powersgd") & (scenario.dims.replicas > 1), note("warning", "powersgd")


def _link_warnings(cluster: Cluster, fabric: Fabric) -> Caveats:
    gpu, many = cluster.gpu, cluster.gpus_per_node > 2
    yield (cluster.host == "desktop" and cluster.intra_link is None) & many, note("warning", "desktop_lanes")
    in_slots = gpu.slots is not None and cluster.link in ("nvswitch", "nvlink-mesh")
    yield in_slots & many, note("warning", "bridge_only", gpu=gpu.name)
    if anywhere(fabric.bus_bytes_per_s):
        only_pcie = _on_pcie(cluster, fabric) & (fabric.nvlink_gpus == 0)
        yield only_pcie & (fabric.bus_bytes_per_s > fabric.pcie_bytes_per_s), note("warning", "bus_above_pcie")
        yield (fabric.bus_nodes > 1) & (cluster.inter_gbps_per_node is None), note("assumed", "bus_across_nodes")
        yield (cluster.nodes > 1) & _above_wire(fabric), note("warning", "bus_above_wire")


def _rig_caveats(rig: Rig, given: Cluster, uses_bus: Array) -> Caveats:
    yield rig.is_of_another_card(given.gpu), note("extrapolated", "rig_of_another_card", gpu=str(rig.measured_gpu))
    odd = rig.factors.odd()
    yield bool(odd), note("warning", "odd_rig", factor=odd)
    links = HOST_SETTINGS + NETWORK_SETTINGS * (rig.bus_nodes > 1)
    unused = tuple(name for name in links if name not in rig.settings and getattr(given, name) is not None)
    if unused and given.bus_gb_s is None:
        yield uses_bus, note("warning", "rig_overrides", names=unused)


def _above_wire(fabric: Fabric) -> Array:
    """Whether a bus that is said to cross the nodes is faster than their stated network."""
    return (fabric.bus_nodes > 1) & fabric.network_stated & (fabric.bus_bytes_per_s > fabric.network_bytes_per_s)


def shape_notes(model: Model, shape: Shape) -> Iterator[Note]:
    if model.shape_assumed:
        sizes = {name: getattr(shape, name) for name in ("params", "layers", "hidden", "heads", "kv_heads", "ffn")}
        yield note("assumed", "shape", family=str(model.family), vocab=shape.vocab, **sizes)
    if model.unstated:
        sizes = {name: getattr(model, name) for name in model.unstated.split()}
        yield note("assumed", "partial_shape", settings=tuple(sizes.items()))
    if model.text_part:
        yield note("assumed", "text_part")
    for gap in model.trace.gaps if model.trace else ():
        kind: Kind = "assumed" if gap.kind == "equal shares" else "warning"
        yield note(kind, "trace_" + gap.kind.replace(" ", "_"), what=gap.what, place=gap.place)


def assumptions(scenario: Scenario, step: Step) -> Iterator[Note]:
    """The defaults that one estimate leaned on."""
    cluster, fabric = scenario.cluster, step.inputs.fabric
    yield from shape_notes(scenario.model, step.inputs.shape)
    framework = FRAMEWORKS[scenario.training.framework]
    if kept := tuple(pair for pair in framework.defaults.items() if pair in scenario.stated.items()):
        yield note("assumed", "framework_defaults", framework=framework.label, settings=kept)
    if cluster.machines:
        older = cluster.gpu.bf16_tflops is None and any(gpu.bf16_tflops for gpu in cluster.machines.cards)
        if older and scenario.training.precision is None:
            yield note("assumed", "no_bf16", gpu=cluster.gpu.name)
        if cluster.machines.uneven:
            yield note("detail", "unequal_nodes")
    generation, lanes = cluster.pcie
    agreed = f"pcie{generation:.0f}x{lanes:.0f}"
    if cluster.intra_link is not None and cluster.link.startswith("pcie") and cluster.link != agreed:
        yield note("detail", "slot", gpu=cluster.linked.name, slot=cluster.link, agreed=agreed)
    if cluster.host is not None:
        yield note("detail", "host", description=HOSTS[cluster.host].description)
    if ram_bytes := offloaded_bytes(step.inputs):
        yield note("assumed", "host_ram", gib=ram_bytes / GIB)
    measured = fabric.bus_bytes_per_s and fabric.bus_nodes > 1
    if cluster.nodes > 1 and not measured and (cluster.inter_gbps_per_node is None or cluster.rdma is None):
        yield note("assumed", "network", gbps=cluster.network_gbps, transport="RDMA" if fabric.rdma else "TCP")


def range_notes(step: Step, on_link: bool | None = None) -> Iterator[Note]:
    """What makes the range as wide as it is, and the one measurement that would narrow it."""
    fabric, speed = step.inputs.fabric, step.communication.link.speed
    if on_link is None:
        shifts = uncertainty.shifts(step)
        on_link = shifts.link_slow - shifts.link_fast > shifts.gpu_slow - shifts.gpu_fast
    if on_link:
        topic = _link_cause(fabric, speed.middle / speed.low)
        yield note("range", topic, middle=speed.middle / GB, low=speed.low / GB, high=speed.high / GB)
    else:
        on_host = "range_optimizer" if step.kernels.offload_s > step.host_s / 2 else "range_launches"
        topic = on_host if step.host_s > 0.8 * step.gpu_s else "range_kernels"
        yield note("range", topic)
    if (not on_link or topic == "range_measured_bus") and step.inputs.factors == Factors():
        yield note("range", "time_a_run")


def _link_cause(fabric: Fabric, may_be_slower: float) -> str:
    if fabric.bus_bytes_per_s and fabric.bus_nodes >= fabric.nodes and not _above_wire(fabric):
        return "range_measured_bus"
    if fabric.nodes > 1:
        return "range_network"
    if not fabric.gpus_per_uplink and fabric.nvlink_gpus < fabric.gpus_per_node:
        return "range_unknown_host"
    return "range_slow_cpu" if not fabric.p2p and may_be_slower > 1.5 else "range_links"
