"""The sentence of each note.

{rate} is one of the note's values, {size:count} is one put through a function of FORMS, and {@seq_len} or {@tp=1} is a
setting, in the reader's own words for it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpumodel.analysis.notes import Note
from gpumodel.reports.naming import Naming, keyword, settings_words
from gpumodel.reports.words import count, duration, listed, number

LABELS = {"warning": "Warning: ", "extrapolated": "Extrapolated: "}
FORMS: dict[str, Callable[[Any, Naming], str]] = {
    "": lambda value, _: value if isinstance(value, str) else number(value),
    "whole": lambda value, _: f"{value:.0f}",
    "percent": lambda value, _: f"{value:.0%}",
    "count": lambda value, _: count(value),
    "duration": lambda value, _: duration(value),
    "names": lambda names, naming: listed(naming(name, None) for name in names),
    "settings": lambda pairs, naming: settings_words(dict(pairs), naming),
}

_BUS = "{middle} GB/s ({low} to {high})"
_MEASURE_BUS = f": the bus bandwidth is taken as {_BUS}. To narrow it, run `gpumodel probe` on the machine, or give "
_MEASURE_BUS += "the busbw of nccl-tests' all_reduce_perf as {@bus_gb_s}."
_MOSTLY = "The range comes mostly from "

SENTENCES = {
    # Extrapolated
    "consumer_network": "no published run has gradients crossing a network between {gpu} nodes.",
    "few_lanes": "the only published runs on x4 lanes or fewer are two of SDXL on 2 x RTX 4090, at x1 and x4.",
    "unlike_machines": "the only published runs on unlike cards are one study's, with equal batches on 1 Gbit/s.",
    "unmeasured_mlp": "no published run trains a plain MLP.",
    "unmeasured_custom": "no published run trains your own operators.",
    "unmeasured_traced": "traces are checked on published runs of diffusion models only, so the range is wider.",
    "unmeasured_dpo": "no published run times DPO.",
    "own_gpu": "the {gpu} is your own definition, timed like listed cards of its kind.",
    "larger_than_rig": "this cluster is larger than the rig that was measured, so the range is wider.",
    "rig_of_another_card": "the rig was measured on the {gpu}. Its factors apply, with the default range.",
    # Settings without effect
    "needs_adapters": "{names:names}: no effect, since all weights train without {@finetune=lora} or qlora.",
    "needs_powersgd": "{names:names}: no effect without {@compression=powersgd}.",
    "needs_machines": "{names:names}: no effect on one machine.",
    "needs_replicas": "{names:names}: no effect on one copy of the model.",
    "needs_fsdp": "{names:names}: no effect without {@strategy=fsdp} or hsdp.",
    "needs_unlike": "{names:names}: no effect, since the cards are all alike.",
    "needs_stages": "{names:names}: no effect unless {@pp} is above 1.",
    "power_above_rated": "{@power_limit_w}: no effect, since it is above the card's rated power.",
    "rig_overrides": "the rig's measured bus overrides {names:names}. To try other links, leave the rig out.",
    # Warnings
    "may_not_fit": "it may not fit, since the high end of its memory range is more than the card has.",
    "unavailable": "{framework} cannot run {settings:settings}. It is timed as other frameworks run it.",
    "beyond_max_seq_len": "{@seq_len} is beyond the limit that the model was built for.",
    "uneven_heads": "{@tp} does not divide the heads, which most frameworks refuse.",
    "desktop_lanes": "a desktop board has x8 lanes for two cards only; more cards get x4 or less, and are timed so.",
    "bridge_only": "NVLink on the {gpu} is a bridge between two cards, so this machine cannot be bought.",
    "bus_above_pcie": "{@bus_gb_s} is more than this PCIe link can carry.",
    "bus_above_wire": "{@bus_gb_s} is more than the network's wire, so the estimate takes the whole wire, which is the "
    "best case. If it is one node's figure, leave it out or give it through a rig.",
    "odd_rig": "the rig has {factor}, as from a faulty or mistyped run. It applies all the same.",
    "local_steps": "{@local_steps} changes what is learned. With 30 steps between exchanges, DiLoCo's pretraining loss "
    "was within 0.3% of data parallelism's on 2 machines, and 1.1% to 2.3% higher on 8 (180M to 2.4B parameters, "
    "arXiv 2503.09799).",
    "powersgd": "{@compression=powersgd} changes what is learned, by an amount that this model does not know. PyTorch "
    "advises a rank of up to 32 for language models, and no compression for the first tenth of training.",
    # Assumed
    "shape": "Assumed shape for {params:count} parameters: {family} family, {layers:whole} layers, "
    "hidden {hidden:whole}, {heads:whole} heads, {kv_heads:whole} KV heads, ffn {ffn:whole}, vocab {vocab:whole}.",
    "framework_defaults": "As in {framework} by default: {settings:settings}.",
    "partial_shape": "Assumed, since the config does not say: {settings:settings}.",
    "text_part": "This is the model's text part alone, without its encoders of images or sound.",
    "trace_equal_shares": "Assumed: each expert in {place} takes an equal share of the tokens.",
    "trace_no_formula": "{what} in {place} has no formula. Only its reading and writing are timed, not its arithmetic.",
    "trace_unfused": "{what} in {place} is timed step by step. A fused kernel, such as those of cuDNN "
    "or flash-linear-attention, can be several times as fast.",
    "trace_all_experts": "{place} chooses among {what} experts, but its code runs them all, and is timed so.",
    "trace_branch": "the code in {place} reads a tensor's value. It was traced as if that were {what}.",
    "trace_unused": "{what} parameters in {place} got no gradient from the example. They are counted as trained.",
    "trace_uneven": "this module's cost grows unevenly with the batch or the length. Trust it near the example's size.",
    "network": "Assumed network: {gbps} Gbit/s a node over {transport}.",
    "bus_across_nodes": "{@bus_gb_s} is taken as measured across the nodes; if it is one node's figure, give "
    "{@inter_gbps_per_node}.",
    "no_bf16": "The {gpu} has no bf16, so all cards train in fp16.",
    "host_ram": "Offloading needs at least {gib} GiB of RAM in each host, which is not checked.",
    # Details
    "unequal_nodes": "NCCL accepts machines with different numbers of cards, but torchrun does not promise to.",
    "slot": "The {gpu} runs a {slot} slot at {agreed}.",
    "host": "Host: {description}.",
    # What makes the range wide
    "range_optimizer": _MOSTLY + "the CPU, whose speed at stepping the optimizer varies widely.",
    "range_launches": _MOSTLY + "the CPU, whose speed at launching kernels varies widely.",
    "range_kernels": _MOSTLY + "how kernel speed varies between code bases.",
    "range_measured_bus": _MOSTLY + f"how much of the measured bus bandwidth training gets: {_BUS}.",
    "range_unknown_host": _MOSTLY + "the unknown host" + _MEASURE_BUS,
    "range_links": _MOSTLY + "the host's links" + _MEASURE_BUS,
    "range_slow_cpu": _MOSTLY + "the CPU, since some pass data between cards slowly whatever the layout" + _MEASURE_BUS,
    "range_network": _MOSTLY + f"the network: the bus bandwidth is taken as {_BUS}. To narrow it, run nccl-tests' "
    "all_reduce_perf across the nodes and give its busbw as {@bus_gb_s}.",
    "time_a_run": "To narrow the range, time one run and give it to `gpumodel rig`.",
}


def filled(template: str, values: Mapping[str, Any], naming: Naming = keyword) -> str:
    def field(match: re.Match[str]) -> str:
        if match["setting"]:
            return naming(match["name"], match["more"])
        return FORMS[match["more"] or ""](values[match["name"]], naming)

    return re.sub(r"\{(?P<setting>@)?(?P<name>\w+)(?:[:=](?P<more>[\w-]+))?\}", field, template)


def unlabelled(note: Note, naming: Naming = keyword, own: Mapping[str, str] | None = None) -> str:
    """`own` has the sentences of a caller's own topics."""
    template = own[note.topic] if own and note.topic in own else SENTENCES[note.topic]
    return filled(template, dict(note.values), naming)


def sentence(note: Note, naming: Naming = keyword, own: Mapping[str, str] | None = None) -> str:
    return LABELS.get(note.kind, "") + unlabelled(note, naming, own)


def sentences(notes: Iterable[Note], naming: Naming = keyword, own: Mapping[str, str] | None = None) -> list[str]:
    """Each sentence once."""
    return list(dict.fromkeys(sentence(note, naming, own) for note in notes))
