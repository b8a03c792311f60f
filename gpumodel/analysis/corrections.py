"""From the textbook's step to the full model's, by named terms that add up exactly.

With G the textbook's time on the GPU and C its communication, the textbook's step is max(G, C) = G + C - min(G, C).
One group of terms corrects G, one corrects C, and one corrects how much of the two overlaps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Final, NamedTuple

from gpumodel.core.op import Op
from gpumodel.core.operators import forward_flops
from gpumodel.core.roofline import Timed
from gpumodel.core.schedule import Schedule, ring_hidden_s, schedule_of
from gpumodel.core.step import Step
from gpumodel.heterogeneous.step import step_of
from gpumodel.reports.words import count, data_size, duration, number
from gpumodel.textbook import TextbookStep
from gpumodel.vectorized.arrays import GB, GIB

_STRATEGIES: Final = ("ddp", "zero1", "zero2", "fsdp")  # by ZeRO stage
_MATMULS = ("linear", "matmul", "convolution")


class Correction(NamedTuple):
    name: str
    seconds: float
    why: str  # with the numbers that give it


class Corrections(NamedTuple):
    mixed_gpus: list[Correction]  # the other groups are of the kind of card that all wait for
    compute: list[Correction]  # these add up to the GPU's and its host's time, less the textbook's
    communication: list[Correction]  # to comm_s, less the textbook's
    overlap: list[Correction]

    def all(self) -> list[Correction]:
        return [*self.mixed_gpus, *self.compute, *self.communication, *self.overlap]


class TextbookLine(NamedTuple):
    name: str
    formula: str  # with the numbers put in
    result: str


def counts_samples(step: Step) -> bool:
    """Whether a sample takes the place of a token. A convolution uses each weight many times in one image."""
    shape = step.inputs.shape
    return shape.kind != "transformer" and not (shape.trace is not None and shape.trace.tokens)


def textbook_of(step: Step) -> TextbookStep:
    """With tp or pp, each GPU has its part of the weights. Mixed GPUs count as so many of their mean card."""
    inputs = step.inputs
    shape, recipe, sharding, split = inputs.shape, inputs.recipe, inputs.sharding, inputs.dims.model_parallel
    by_sample = counts_samples(step)
    active = forward_flops(shape, recipe.seq_len) / 2 if by_sample else shape.active_params
    return TextbookStep(
        params=float(shape.params / split),
        tokens=float(recipe.micro_batch if by_sample else recipe.tokens),
        flops_per_s=float(step.rated_flops_per_s),
        memory_bytes_per_s=float(step.slowest.inputs.device.bytes_per_s),
        gpus=int(inputs.dims.replicas),
        bus_bytes_per_s=float(step.communication.link.bytes_per_s),
        strategy=_STRATEGIES[sharding.stage],
        micro_batches=float(recipe.grad_accum),
        checkpointing=bool(recipe.full_recompute),
        weight_bytes=float(recipe.value_bytes),
        grad_bytes=float(sharding.wire_grad_bytes),
        active_params=float(active / split),
        lora_params=float(inputs.trained_params / split) if recipe.lora else 0.0,
    )


def textbook_lines(step: Step) -> list[TextbookLine]:
    """Each formula of gpumodel/textbook.py, with this step's numbers in it."""
    page, unit = textbook_of(step), "samples" if counts_samples(step) else "tokens"
    rate, bus = f"{number(page.flops_per_s / 1e12)} TFLOP/s", f"{number(step.communication.link.bytes_per_s / GB)} GB/s"
    repeats = f"{page.micro_batches:g} micro-batches x " if page.micro_batches != 1 else ""
    active = f"{count(page.active_params or 0)} {'uses of weights' if counts_samples(step) else 'parameters'}"
    each = f"{page.passes} passes x 2 FLOPs x {active}"
    read = f"{page.passes} passes x {count(page.params)} x {page.weight_bytes:g} bytes"
    times = [page.compute_s, page.memory_s, *[page.communication_s] * (page.gpus > 1)]
    lines = [
        ("arithmetic", f"{repeats}{number(page.tokens)} {unit} x {each} / {rate}", duration(page.compute_s)),
        ("memory traffic", f"{repeats}{read} / {number(page.memory_bytes_per_s / GB)} GB/s", duration(page.memory_s)),
    ]
    if page.gpus > 1:
        sent = data_size(page.sent_bytes)
        lines.append(("bytes sent", _sent_formula(page), sent))
        lines.append(("communication", f"{sent} / {bus}", duration(page.communication_s)))
    lines.append(("step", f"the longest of {', '.join(map(duration, times))}", duration(page.step_s)))
    if page.gpus > 1 and page.flops_per_token:
        formula = f"{number(page.tokens)} {unit} x {duration(page.communication_s)} / {duration(page.compute_s)}"
        lines.append(("crossover", formula, f"{number(page.crossover_tokens)} {unit}"))
    lines.append(("weights and state", _state_formula(page), f"{number(page.state_bytes / GIB)} GiB"))
    return [TextbookLine(*line) for line in lines]


def _sent_formula(page: TextbookStep) -> str:
    ring = f"{page.gpus - 1}/{page.gpus}"
    repeats = f"{page.micro_batches:g} micro-batches x " * (page.micro_batches != 1)
    gradients = f"{count(page.trained_params)} x {page.grad_bytes:g} bytes of gradients"
    weights = f"{count(page.params if page.strategy == 'fsdp' else page.trained_params)} x {page.weight_bytes:g} bytes"
    return {
        "ddp": f"2 x {ring} x {gradients}",
        "zero1": f"{ring} x ({gradients} + {weights} of weights)",
        "zero2": f"{ring} x ({repeats}{gradients} + {weights} of weights)",
        "fsdp": f"{repeats}{ring} x (2 x {weights} of weights + {gradients})",
    }[page.strategy]


def _state_formula(page: TextbookStep) -> str:
    weights, trained = f"2 x {count(page.params)}", count(page.trained_params)
    return {
        "ddp": f"{weights} + (2 + 12) x {trained} bytes",
        "zero1": f"{weights} + (2 + 12 / {page.gpus}) x {trained} bytes",
        "zero2": f"{weights} + (2 + 12) / {page.gpus} x {trained} bytes",
        "fsdp": f"({weights} + (2 + 12) x {trained}) bytes / {page.gpus}",
    }[page.strategy] + " in the usual recipe"


def corrections_of(step: Step) -> Corrections:
    slowest = step.slowest
    page, dust_s = textbook_of(slowest), 1e-13 * step.schedule.step_s

    def kept(*terms: Correction) -> list[Correction]:
        return [term._replace(seconds=float(term.seconds)) for term in terms if abs(term.seconds) > dust_s]

    bubble = Correction("pipeline bubble", step.times()["bubble_s"], "stages wait while the pipeline fills and drains")
    return Corrections(
        mixed_gpus=kept(*_mixed_gpu_terms(step)),
        compute=kept(*_kernel_terms(slowest, page), *_host_terms(slowest)),
        communication=kept(*_communication_terms(slowest, page)),
        overlap=kept(*_overlap_terms(slowest, textbook_of(step)), bubble),
    )


def _mixed_gpu_terms(step: Step) -> Iterator[Correction]:
    mean, own = textbook_of(step), textbook_of(step.slowest)
    why = f"all wait for it. At {number(own.flops_per_s / 1e12)} TFLOP/s it computes for {duration(_gpu_s(own))}"
    yield Correction("slowest card", _gpu_s(own) + own.communication_s - _gpu_s(mean) - mean.communication_s, why)
    all_s, own_s = (one.schedule.step_s - one.times()["bubble_s"] for one in (step, step.slowest))
    why = f"with its communication, another kind of card is busy for {duration(all_s)}, and not {duration(own_s)}"
    yield Correction("other cards", all_s - own_s, why)


def _gpu_s(page: TextbookStep) -> float:
    return max(page.compute_s, page.memory_s)


def _group(op: Op) -> str:
    if op.part in ("adapters", "casts"):
        return op.part
    if op.kind in ("elementwise", "vector") and not op.flops:
        return "elementwise"
    if op.kind == "attention" or (op.kind != "linear" and op.part == "attention"):
        return "attention"
    return "matmul" if op.kind in _MATMULS else "other"


def _forward_runs(timed: Timed) -> tuple[float, float, float]:
    """An operator's forward runs in a micro-batch: the usual ones, those recomputed, and DPO's reference model's."""
    return float(timed.runs), float(timed.runs * timed.again), float(timed.runs * (timed.forwards - 1))


def _flops(timed: Timed) -> tuple[float, float, float]:
    """The FLOPs of those three. The first has the backward pass too."""
    usual, recomputed, reference = (float(runs * timed.op.flops) for runs in _forward_runs(timed))
    return usual + float(timed.runs * timed.op.backward_flops), recomputed, reference


def _waits_for_memory_s(timed: Timed) -> float:
    forward_s, backward_s = (
        max(0.0, float(one.traffic_s - one.arithmetic_s)) for one in (timed.forward, timed.backward)
    )
    return sum(_forward_runs(timed)) * forward_s + float(timed.runs) * backward_s


def _tflop(flops: float) -> str:
    return f"{number(flops / 1e12)} TFLOP"


def _kernel_terms(step: Step, page: TextbookStep) -> Iterator[Correction]:
    """These add up to the time of the GPU's kernels, less the textbook's."""
    kernels, repeats, rated = step.kernels, step.micro_batches, page.flops_per_s

    def seconds(group: str) -> float:
        return float(repeats * sum(one.forward_s + one.backward_s for one in kernels.timed if _group(one.op) == group))

    matmuls = [one for one in kernels.timed if _group(one.op) == "matmul"]
    plain, recomputed, reference = (repeats * sum(_flops(one)[part] for one in matmuls) for part in range(3))
    again = page.compute_s * rated * page.checkpointing / page.passes
    usual = page.compute_s * rated - again
    counted = f"{_tflop(plain)} of matmuls, not {number(usual / 1e12)}"
    causes = ["embeddings are only looked up"] * bool(plain < usual and step.inputs.shape.embedding_params)
    causes += ["bitsandbytes' 8-bit FLOPs count half"] * bool(step.inputs.recipe.int8)
    causes += ["peft computes the experts' whole gradient"] * bool(step.inputs.recipe.merges_adapters)
    yield Correction("exact FLOPs", (plain - usual) / rated, f"{counted}: {'; '.join(causes)}".removesuffix(": "))
    why = f"checkpointing repeats {_tflop(recomputed)} of matmuls, not {number(again / 1e12)}"
    yield Correction("recomputation", (recomputed - again) / rated, why)
    yield Correction("reference model", reference / rated, f"DPO runs one more forward pass, of {_tflop(reference)}")

    flops = plain + recomputed + reference
    large_s = repeats * sum(sum(_flops(one)) / kernels.roof.flops_per_s[one.op.kind] for one in matmuls)
    why = f"large matmuls average {number(flops / large_s / 1e12) if flops else 0} TFLOP/s, not {number(rated / 1e12)}"
    yield Correction("matmul rate", large_s - flops / rated, why)
    memory_s, before_s = repeats * sum(map(_waits_for_memory_s, matmuls)), _gpu_s(page) - page.compute_s
    small_s = seconds("matmul") - large_s - memory_s
    yield Correction("small matmuls", small_s, "they fill their last tiles only in part, and take time to start")
    why = f"they wait {duration(memory_s)} for memory, not {duration(before_s)}"
    yield Correction("memory-bound matmuls", memory_s - before_s, why)
    moved = "copy the experts' weights" if step.inputs.recipe.merges_adapters else "read and write the activations"
    yield Correction("LoRA adapters", seconds("adapters"), f"they have few FLOPs, but {moved}")
    yield Correction("attention", seconds("attention"), "the attention scores use no weights, so 6PT leaves them out")
    yield Correction("elementwise traffic", seconds("elementwise"), "norms, activations and the loss only move memory")
    yield Correction("other arithmetic", seconds("other"), "it does not run on the tensor cores")
    yield Correction("casts and copies", seconds("casts"), "weights are cast or dequantised, and gradients accumulated")
    yield Correction("optimizer", kernels.optimizer_s, "its update, and the passes over the gradients before that")


def _host_terms(step: Step) -> Iterator[Correction]:
    """What the GPU would wait for even if communication were free."""
    kernels, free, repeats = step.kernels, step.without_communication, step.micro_batches
    passes_s = repeats * (free.forward_s + free.backward_s)
    launches_s = repeats * (kernels.launch_forward_s + kernels.launch_backward_s)
    idle_s = passes_s - repeats * (kernels.forward_s + kernels.backward_s)
    yield Correction(
        "launches", idle_s, f"the CPU needs {duration(launches_s)} to launch the kernels, and falls behind"
    )
    yield Correction("offloaded optimizer", kernels.offload_s, "its step runs on the CPU, or its state crosses PCIe")
    copies_s = free.busy_s - passes_s - kernels.optimizer_s - kernels.offload_s
    why = f"what is not hidden of {duration(repeats * kernels.copies_s)} of copies to and from host memory"
    yield Correction("offload copies", copies_s, why)
    why = f"it needs {duration(step.inputs.recipe.loader_s)} per step"
    yield Correction("data loader", free.step_s - free.busy_s - free.bubble_s, why)


def without_latency(step: Step) -> Step:
    """The step if its transfers took only their bytes over their bandwidth."""
    latencies = {name: 0.0 for name in vars(step.constants) if name.endswith("_us")}
    return step_of(step.inputs, step.constants.replace(**latencies))


def _communication_terms(step: Step, page: TextbookStep) -> Iterator[Correction]:
    """These add up to comm_s, less the textbook's."""
    repeats, bus = step.micro_batches, step.communication.link.bytes_per_s
    bare = without_latency(step).communication
    total, activations = bare.total(repeats), bare.forward.plus(bare.backward).times(repeats)
    sent, wire_s = total.bytes - activations.bytes, total.seconds - activations.seconds
    why = f"{data_size(sent)} are sent, not {data_size(page.sent_bytes)}: see the list of transfers"
    yield Correction("exact bytes", (sent - page.sent_bytes) / bus, why)
    why = f"the transfers' own links average {number(sent / wire_s / GB) if wire_s else 0} GB/s, not {number(bus / GB)}"
    yield Correction("other links", wire_s - sent / bus, why)
    why = f"splitting the model or its samples sends {data_size(activations.bytes)} of activations"
    yield Correction("activations sent", activations.seconds, why)
    yield Correction("latency", step.comm_s - total.seconds, "each collective takes time to start, and for each hop")


def waits_s(step: Step, schedule: Schedule) -> float:
    """How long all passes of a step wait for weights and gradients."""
    count = step.micro_batches
    return count * schedule.gather_wait_s + (count - 1) * schedule.backward_wait_s + schedule.last_wait_s


def _overlap_terms(step: Step, page: TextbookStep) -> Iterator[Correction]:
    """The next layer waits for the activations that are sent, except for a ring's. Weights and gradients can hide."""
    sent, schedule, free = step.communication, step.schedule, step.without_communication
    activations_s = step.micro_batches * (sent.forward.seconds + sent.backward.seconds)
    state_s = step.comm_s - activations_s
    before_s, ideal_s = min(_gpu_s(page), page.communication_s), min(free.busy_s, state_s)
    why = f"perfect overlap hides {duration(ideal_s)}, where the textbook took off {duration(before_s)}"
    yield Correction("hidden by overlap", before_s - ideal_s, why)

    possible_s = min(free.busy_s, state_s - sent.update.seconds - sent.exchange.seconds) if sent.overlap else 0.0
    waits = "DeepSpeed" if step.inputs.sharding.bucket_bytes else "this setup"
    why = "the updated weights are sent after the passes" if sent.overlap else f"{waits} does not send during a pass"
    yield Correction("no overlap", ideal_s - possible_s, why)

    perfect = dataclasses.replace(sent, overlap=float(sent.overlap > 0), hideable=1.0)
    beside_s, hidden_s = (
        state_s - waits_s(step, one) - sent.update.seconds - sent.exchange.seconds
        for one in (schedule_of(step.inputs, step.kernels, perfect), schedule)
    )
    why = f"a transfer overlaps only with its own pass, which hides at most {duration(max(0, beside_s))}"
    yield Correction("nothing to hide behind", possible_s - beside_s, why)
    why = f"only {duration(max(0, hidden_s))} of that is hidden: see the schedule"
    yield Correction("imperfect overlap", beside_s - hidden_s, why)

    longer_s = step.micro_batches * (schedule.forward_s + schedule.backward_s - free.forward_s - free.backward_s)
    lanes_s = schedule.busy_s - free.busy_s - longer_s - (state_s - hidden_s)
    yield Correction("shared lanes", lanes_s, "offload copies cannot be hidden while collectives use the PCIe lanes")
    ring_s = step.micro_batches * sum(ring_hidden_s(step.inputs, step.kernels, sent))
    yield Correction("ring beside attention", -ring_s, "the next keys and values travel while attention runs")
    idle_s = activations_s - ring_s - longer_s + schedule.busy_s - free.busy_s - step.times()["exposed_comm_s"]
    yield Correction("sent during CPU waits", -idle_s, "the GPU would wait for launches or its data loader anyway")
