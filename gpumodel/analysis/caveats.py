"""An estimate's notes: its warnings, where it extrapolates, and what it assumed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpumodel.analysis.host_advice import host_notes
from gpumodel.analysis.range_notes import bus_exceeds_network, range_notes
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.links import Fabric
from gpumodel.core.memory import offloaded_bytes
from gpumodel.core.recipe import ExpertsKernel
from gpumodel.core.shape import Shape
from gpumodel.core.step import Step
from gpumodel.core.step_inputs import StepInputs
from gpumodel.inputs.cluster import HOST_SETTINGS, NETWORK_SETTINGS, Cluster
from gpumodel.inputs.frameworks import FRAMEWORKS
from gpumodel.inputs.gpu import variant_words
from gpumodel.inputs.model import Model
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.runnable import attention_of, cuts_kv_heads
from gpumodel.jobs.edits import brought_along, tool_refusal
from gpumodel.reports.notes import Naming, Note, names_words, settings_words
from gpumodel.reports.words import count, number
from gpumodel.vectorized.arrays import GIB, Array, anywhere

Caveats = Iterator[tuple[Array, Note]]
"""Notes, each with the points of a grid at which it applies."""

BATCH_TOLERANCE = 0.05  # a global batch that is rounded by less than this counts as the same batch
MAY_NOT_FIT = Note(  # for a table's row; other answers lead with it
    "warning", "may_not_fit", "it may not fit, since the high end of its memory range is more than the card has."
)
UNEVEN_HEADS = Note(
    "warning",
    "uneven_heads",
    lambda name: f"{name('tp', None)} does not divide the heads, which most frameworks refuse.",
)
UNEVEN_KV_HEADS = Note(
    "warning",
    "uneven_heads",
    lambda name: f"{name('tp', None)} does not divide the KV heads, so the GPUs cannot take equal slices of them.",
)


def notes_of(scenario: Scenario, step: Step, on_link: bool | None = None) -> list[Note]:
    """All notes of one estimate. The first is the cause of its range."""
    return [*range_notes(step, on_link), *assumptions(scenario, step), *applying(scenario, step.inputs)]


def applying(scenario: Scenario, inputs: StepInputs) -> list[Note]:
    return [note for applies, note in caveats(scenario, inputs) if anywhere(applies)]


def caveats(scenario: Scenario, inputs: StepInputs) -> Caveats:
    yield from _extrapolations(scenario, inputs)
    yield from _idle_settings(scenario, inputs)
    yield from _job_warnings(scenario, inputs)
    if scenario.global_batch_tokens is not None:
        yield from _batch_notes(scenario)
    yield from learning_notes(scenario)
    yield from _link_warnings(scenario.cluster)
    if anywhere(inputs.fabric.bus_bytes_per_s):
        yield from _measured_bus_notes(scenario.cluster, inputs.fabric)
    if scenario.rig is not None:
        uses_bus = (scenario.cluster.gpus > 1) & (scenario.cluster.bus_gb_s is not None)
        yield from _rig_caveats(scenario.rig, scenario.given, uses_bus)


def _on_pcie(cluster: Cluster, fabric: Fabric) -> Array:
    return (cluster.gpus > 1) & (fabric.nvlink_gpus < cluster.gpus_per_node)


def _extrapolations(scenario: Scenario, inputs: StepInputs) -> Caveats:
    cluster, gpu, family, fabric = scenario.cluster, scenario.cluster.gpu, scenario.model.family, inputs.fabric
    recent_consumer = gpu.segment == "consumer" and gpu.year >= 2020 and not cluster.machines
    larger = (cluster.gpus_per_node > fabric.bus_gpus_per_node) | (cluster.nodes > fabric.bus_nodes)
    for applies, topic, words in (
        (
            (cluster.nodes > 1) & recent_consumer,
            "consumer_network",
            f"no published run has gradients crossing a network between {gpu.name} nodes.",
        ),
        (
            _on_pcie(cluster, fabric) & (cluster.pcie[1] <= 4),
            "few_lanes",
            "the only published runs on x4 lanes or fewer are two of SDXL on 2 x RTX 4090, at x1 and x4.",
        ),
        (
            bool(cluster.machines),
            "mixed_gpus",
            "the only published runs on mixed GPUs are one study's, with equal batches on 1 Gbit/s.",
        ),
        (family == "mlp", "unmeasured_mlp", "no published run trains a plain MLP."),
        (family == "custom", "unmeasured_custom", "no published run trains your own operators."),
        (
            family == "traced",
            "unmeasured_traced",
            "traces are checked on published runs of diffusion models only, so the range is wider.",
        ),
        (scenario.training.base_bits == 8, "unmeasured_int8", "no published run times training on 8-bit weights."),
        (scenario.training.objective == "dpo", "unmeasured_dpo", "no published run times DPO."),
        (
            (scenario.training.cp > 1) & (inputs.shape.linear_share > 0),
            "unmeasured_linear_cp",
            "no published run splits linear attention over GPUs.",
        ),
        (not gpu.source, "own_gpu", f"the {gpu.name} is your own definition, timed like listed cards of its kind."),
        (
            (fabric.bus_bytes_per_s > 0) & larger,
            "larger_than_rig",
            "this cluster is larger than the one that was measured, so the range is wider.",
        ),
    ):
        if anywhere(applies):
            yield applies, Note("extrapolated", topic, words)


def _idle_settings(scenario: Scenario, inputs: StepInputs) -> Caveats:
    """Settings that were stated and change nothing."""
    run, cluster = scenario.training, scenario.cluster
    adapters = ("lora_rank", "lora_targets", "train_embeddings", "base_bits", "lora_on_experts", "quantize_experts")
    experts = ("experts_kernel", "lora_on_experts", "quantize_experts")
    for idle, names, why, needed in (
        (run.finetune == "full", adapters, "without", {"finetune": "lora"}),
        (inputs.shape.experts == 1, experts, "on a model without experts", {}),
        (run.compression == "none", ("powersgd_rank",), "without", {"compression": "powersgd"}),
        (cluster.nodes == 1, ("local_steps", "inter_gbps_per_node", "rdma"), "on one node", {}),
        (inputs.dims.replicas == 1, ("compression", "sync", "grad_bits"), "on one copy of the model", {}),
        (not inputs.sharding.shards_weights, ("reshard",), "without", {"strategy": "fsdp"}),
        (not cluster.machines, ("balance",), "on identical GPUs", {}),
        (run.cp == 1, ("cp_kind", "linear_cp"), "without context parallelism", {}),
        (inputs.shape.linear_share == 0, ("linear_cp",), "on a model without linear attention", {}),
        (cluster.cpu_family is None, ("numa_nodes",), "on an unknown CPU", {}),
        (run.pp == 1, ("pipeline",), "without pipeline stages", {}),
    ):
        if stated := [name for name in names if name in scenario.stated and _asks_for_more(scenario, name)]:
            yield idle, _no_effect(stated, why, needed)
    if cluster.power_limit_w is not None:
        yield (
            cluster.power_limit_w > cluster.gpu.tdp_w,
            _no_effect(["power_limit_w"], "above the card's rated power", {}),
        )


def _no_effect(names: list[str], why: str, needed: dict[str, Any]) -> Note:
    def words(name: Naming) -> str:
        return f"{names_words(names, name)}: no effect {why} {settings_words(needed, name)}".rstrip() + "."

    return Note("warning", "no_effect", words)


def _asks_for_more(scenario: Scenario, name: str) -> bool:
    """A value that asks for nothing, such as compression=none, gets what it asks for. Job files list many of those."""
    if name in scenario.from_job:
        return False
    nothing = {"train_embeddings": "none", "local_steps": 1, "compression": "none", "reshard": True, "pipeline": "1f1b"}
    nothing["balance"] = "equal"
    return name not in nothing or anywhere(scenario.stated[name] != nothing[name])


def _job_warnings(scenario: Scenario, inputs: StepInputs) -> Caveats:
    run, longest = scenario.training, scenario.model.max_seq_len
    for setting in scenario.unavailable():
        value, framework = getattr(run, setting), FRAMEWORKS[run.framework].label
        if isinstance(value, str):
            yield True, _unavailable(framework, setting, value)
        else:  # a degree of parallelism
            yield value > 1, _unavailable(framework, setting, None)
    yield from ((where, _gap(names)) for where, names in scenario.gaps() if anywhere(where))
    if scenario.job and not scenario.arrays() and (refusal := tool_refusal(scenario)):
        yield True, Note("warning", "tool_refuses", f"{refusal} It is timed as if it ran.")
    if scenario.job and "strategy" in scenario.from_job and (key := scenario.job.key_of("shards")):
        dims, shards = scenario.dims, scenario.job.facts["shards"]
        words = f"{key} is for another number of GPUs. The job is timed without that key, so remove it."
        yield (shards > 1) & (shards * dims.cp * dims.ep != dims.shards), Note("warning", "other_shards", words)
    if longest is not None:
        limit = "limit" if np.ndim(longest) else f"limit of {longest:,.0f} tokens"
        words = f"the samples are beyond the {limit} that the model was built for."
        yield scenario.seq_len > longest, Note("warning", "beyond_max_seq_len", words)
    yield inputs.shape.heads % run.tp != 0, UNEVEN_HEADS
    yield (inputs.shape.heads % run.tp == 0) & cuts_kv_heads(inputs.shape, run), UNEVEN_KV_HEADS
    if anywhere(inputs.recipe.ulysses):
        copied = inputs.recipe.ulysses & (run.cp > 1) & (run.cp * run.tp > inputs.shape.kv_heads + 0.5)
        words = "Ulysses is timed with copied KV heads, as in DeepSpeed. axolotl and ms-swift add a ring instead."
        yield copied, Note("assumed", "copied_kv_heads", words)
    even = "All experts are taken to get equally many tokens. With a skewed router, all GPUs wait for the busiest."
    yield run.ep > 1, Note("assumed", "even_routing", even)


def _unavailable(framework: str, setting: str, value: str | None) -> Note:
    timed = "It is timed as other frameworks run it."
    return Note("warning", "unavailable", lambda name: f"{framework} cannot run {name(setting, value)}. {timed}")


def _gap(names: tuple[str, ...]) -> Note:
    def words(name: Naming) -> str:
        return f"no library runs this mix of {names_words(names, name)} as it stands. It is timed as if one did."

    return Note("warning", "not_ready_made", words)


def unmodelled_remedies(scenario: Scenario) -> Iterator[Note]:
    """For a job that does not fit: what may help, but cannot be timed or written into its config."""
    run, model = scenario.training, scenario.model
    if scenario.dims.replicas == 1:
        return
    shards_with_deepspeed = brought_along(scenario, {"strategy": "fsdp"}).get("framework") == "deepspeed"
    if run.finetune == "qlora" and not model.stored_bits and shards_with_deepspeed:
        words = "FSDP can shard 4-bit weights if accelerate starts the job. To time that, give its FSDP config too."
        yield Note("assumed", "needs_launcher", words)


def _batch_notes(scenario: Scenario) -> Caveats:
    """Where whole micro-batches do not make up the global batch that was asked for."""
    run = scenario.training
    off = run.micro_batch * run.grad_accum / scenario.samples_per_replica - 1
    words = "The micro-batch was reduced, since the global batch does not give each GPU that many samples."
    yield run.micro_batch < scenario.asked_micro_batch, Note("assumed", "smaller_micro_batch", words)
    words = "Whole micro-batches miss the global batch by more than 5%. The nearest batch was timed."
    if not scenario.arrays():
        tokens = count(scenario.batch_figures()["tokens_per_step"])
        words = f"The nearest global batch in whole micro-batches is {tokens} tokens ({off:+.0%}), and that was timed."
    yield abs(off) > BATCH_TOLERANCE, Note("assumed", "rounded_batch", words)


def learning_notes(scenario: Scenario) -> Caveats:
    """Ways to communicate less that may raise the loss."""
    run = scenario.training

    def local_steps(name: Naming) -> str:
        return (
            f"{name('local_steps', None)} changes what is learned. With 30 steps between exchanges, DiLoCo's "
            "pretraining loss was within 0.3% of data parallelism's on 2 nodes, and 1.1% to 2.3% higher on 8 "
            "(180M to 2.4B parameters, arXiv 2503.09799)."
        )

    def powersgd(name: Naming) -> str:
        return (
            f"{name('compression', 'powersgd')} changes what is learned, by an amount that this model does not know. "
            "PyTorch advises a rank of up to 32 for language models, and no compression in the first tenth of training."
        )

    yield (run.local_steps > 1) & (scenario.cluster.nodes > 1), Note("warning", "local_steps", local_steps)
    yield (run.compression == "powersgd") & (scenario.dims.replicas > 1), Note("warning", "powersgd", powersgd)


def _link_warnings(cluster: Cluster) -> Caveats:
    gpu, many = cluster.gpu, cluster.gpus_per_node > 2
    if cluster.host == "desktop" and cluster.intra_link is None:
        words = "a desktop board has x8 lanes for two cards only; more cards get x4 or less, and are timed so."
        yield many, Note("warning", "desktop_lanes", words)
    if gpu.slots is not None and cluster.link in ("nvswitch", "nvlink-mesh"):
        words = f"NVLink on the {gpu.name} is a bridge between two cards, so this machine cannot be bought."
        yield many, Note("warning", "bridge_only", words)


def _measured_bus_notes(cluster: Cluster, fabric: Fabric) -> Caveats:
    def above_pcie(name: Naming) -> str:
        return f"{name('bus_gb_s', None)} is more than this PCIe link can carry."

    def across_nodes(name: Naming) -> str:
        return (
            f"{name('bus_gb_s', None)} is taken as measured across the nodes; if it is one node's figure, give "
            f"{name('inter_gbps_per_node', None)}."
        )

    def above_wire(name: Naming) -> str:
        return (
            f"{name('bus_gb_s', None)} is more than the network can carry, so the estimate takes the network's full "
            "rate, which is the best case. If it is one node's figure, leave it out or give it through a rig."
        )

    only_pcie = _on_pcie(cluster, fabric) & (fabric.nvlink_gpus == 0)
    yield only_pcie & (fabric.bus_bytes_per_s > fabric.pcie_bytes_per_s), Note("warning", "bus_above_pcie", above_pcie)
    yield (fabric.bus_nodes > 1) & (not fabric.network_stated), Note("assumed", "bus_across_nodes", across_nodes)
    yield (cluster.nodes > 1) & bus_exceeds_network(fabric), Note("warning", "bus_above_wire", above_wire)


def _rig_caveats(rig: Rig, given: Cluster, uses_bus: Array) -> Caveats:
    words = f"the rig was measured on the {rig.measured_gpu}. Its factors apply, with the default range."
    yield rig.is_of_another_card(given.gpu), Note("extrapolated", "rig_of_another_card", words)
    if odd := rig.factors.odd():
        words = f"the rig has {odd}, as from a faulty or mistyped run. It applies all the same."
        yield True, Note("warning", "odd_rig", words)
    links = HOST_SETTINGS + NETWORK_SETTINGS * (rig.bus_nodes > 1)
    unused = [name for name in links if name not in rig.settings and getattr(given, name) is not None]

    def overrides(name: Naming) -> str:
        return f"the rig's measured bus overrides {names_words(unused, name)}. To try other links, leave the rig out."

    if unused and given.bus_gb_s is None:
        yield uses_bus, Note("warning", "rig_overrides", overrides)


def shape_notes(model: Model, shape: Shape) -> Iterator[Note]:
    if model.shape_assumed:
        yield Note(
            "assumed",
            "shape",
            f"Assumed shape for {count(shape.params)} parameters: {model.family} family, {shape.layers:.0f} layers, "
            f"hidden {shape.hidden:.0f}, {shape.heads:.0f} heads, {shape.kv_heads:.0f} KV heads, ffn {shape.ffn:.0f}, "
            f"vocab {shape.vocab:.0f}.",
        )
    if model.unstated:
        sizes = {name: getattr(model, name) for name in model.unstated.split()}
        lead = "Assumed, since the config does not say"
        yield Note("assumed", "partial_shape", lambda name: f"{lead}: {settings_words(sizes, name)}.")
    if model.text_part:
        yield Note("assumed", "text_part", "This is the model's text part alone, without its image or audio encoders.")
    for gap in model.trace.gaps if model.trace else ():
        yield _trace_note(gap.kind, gap.what, gap.place)


def _trace_note(kind: str, what: str, place: str) -> Note:
    words = {
        "equal shares": f"Assumed: each expert in {place} takes an equal share of the tokens.",
        "no formula": f"{what} in {place} has no formula. Only its reading and writing are timed, not its arithmetic.",
        "unfused": f"{what} in {place} is timed step by step. A fused kernel, such as those of cuDNN or "
        "flash-linear-attention, can be several times as fast.",
        "all experts": f"{place} chooses among {what} experts, but its code runs them all, and is timed so.",
        "branch": f"the code in {place} reads a tensor's value. It was traced as if that were {what}.",
        "unused": f"{what} parameters in {place} got no gradient from the example. They are counted as trained.",
        "uneven": "this module's cost grows unevenly with the batch or the length. Trust it near the example's size.",
    }
    return Note("assumed" if kind == "equal shares" else "warning", f"trace_{kind.replace(' ', '_')}", words[kind])


def assumptions(scenario: Scenario, step: Step) -> Iterator[Note]:
    """The defaults that one estimate leaned on."""
    cluster = scenario.cluster
    yield from shape_notes(scenario.model, step.inputs.shape)
    framework = FRAMEWORKS[scenario.training.framework]
    if kept := dict(pair for pair in framework.defaults.items() if pair in scenario.stated.items()):
        lead = f"As in {framework.label} by default"
        yield Note("assumed", "framework_defaults", lambda name: f"{lead}: {settings_words(kept, name)}.")
    for card in cluster.machines.cards if cluster.machines else [cluster.gpu]:
        if variant := variant_words(card.name):
            yield Note("assumed", "variant", variant)
    if cluster.machines:
        older = cluster.gpu.bf16_tflops is None and any(gpu.bf16_tflops for gpu in cluster.machines.cards)
        if older and scenario.training.precision is None:
            yield Note("assumed", "no_bf16", f"The {cluster.gpu.name} has no bf16, so all cards train in fp16.")
        if cluster.machines.uneven:
            words = "NCCL accepts nodes with different numbers of GPUs, but torchrun does not promise to."
            yield Note("detail", "unequal_nodes", words)
    yield from attention_notes(scenario)
    if step.inputs.shape.routed:
        yield from _expert_notes(scenario, step.inputs)
    if not step.fits:
        yield from unmodelled_remedies(scenario)
    yield from host_notes(cluster, step.inputs.fabric)
    if ram_gib := offloaded_bytes(step.inputs) / GIB:
        words = f"Offloading needs at least {number(ram_gib)} GiB of RAM in each host, which is not checked."
        yield Note("assumed", "host_ram", words)
    yield from _network_assumptions(cluster, step.inputs.fabric)


def attention_notes(scenario: Scenario) -> Iterator[Note]:
    if scenario.training.attention != "eager" and attention_of(scenario.training, scenario.model) == "eager":
        eager = "transformers has no SDPA for this model's attention sinks, so it runs eager attention"
        yield Note("assumed", "sinks", lambda name: f"{eager}. For a fused kernel, give {name('attention', 'flash')}.")


def _expert_notes(scenario: Scenario, inputs: StepInputs) -> Iterator[Note]:
    """The three defaults that decide a mixture's speed and whether it fits."""
    run, recipe = scenario.training, inputs.recipe
    if recipe.experts_kernel is ExpertsKernel.CPP_LOOP and run.experts_kernel is None:
        loops = "The experts' grouped matmul launches a kernel for each expert here. For one kernel, give"
        yield Note("assumed", "experts_kernel", lambda name: f"{loops} {name('experts_kernel', 'fused')}.")
    if recipe.expert_targets and run.lora_on_experts is None:
        adapted = "Every expert gets adapters. For none on the experts, give"
        yield Note("assumed", "lora_on_experts", lambda name: f"{adapted} {name('lora_on_experts', False)}.")
    elif recipe.lora and run.lora_on_experts is None and not scenario.model.experts_by_name:
        missed = "The experts get no adapters. For those of peft's target_parameters, give"
        yield Note("assumed", "no_lora_on_experts", lambda name: f"{missed} {name('lora_on_experts', True)}.")
    if recipe.plain_experts and run.quantize_experts is None:
        plain = "bitsandbytes leaves the experts in 16 bits. Unsloth and axolotl can quantise them:"
        yield Note("assumed", "plain_experts", lambda name: f"{plain} {name('quantize_experts', True)}.")


def _network_assumptions(cluster: Cluster, fabric: Fabric) -> Iterator[Note]:
    if cluster.nodes == 1 or (fabric.bus_bytes_per_s and fabric.bus_nodes > 1):
        return
    used, other = ("RDMA", "TCP") if fabric.rdma else ("TCP", "RDMA")
    if cluster.inter_gbps_per_node is None:
        over = f" over {used}" if cluster.rdma is None else ""
        yield Note("assumed", "network", f"Assumed network: {number(cluster.network_gbps)} Gbit/s per node{over}.")
    elif cluster.rdma is None:
        lead = f"Assumed: the network uses {used}. For {other}, give"
        yield Note("assumed", "transport", lambda name: f"{lead} {name('rdma', not fabric.rdma)}.")
