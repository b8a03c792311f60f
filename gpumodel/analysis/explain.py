"""The working behind an answer: the textbook's lines, the corrections to them, and where each number comes from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpumodel.analysis.answer import PARTS, title
from gpumodel.analysis.corrections import (
    compute_time_s,
    corrections_of,
    counts_samples,
    textbook_lines,
    textbook_of,
    without_latency,
)
from gpumodel.analysis.host_advice import bus_derivation
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.arrays import GB, GIB
from gpumodel.core.collectives import Transfer
from gpumodel.core.memory import MemoryBreakdown
from gpumodel.core.parallel import ring_width, ulysses_width
from gpumodel.core.roofline import matmul_flops_per_s
from gpumodel.core.schedule import ring_hidden_s
from gpumodel.core.step import Step
from gpumodel.core.strategies import model_parallel
from gpumodel.reports.words import Report, count, data_size, duration, lined_up, number, wrapped

_SENT = {
    "tensor": "activations of tp",
    "pipeline": "activations of pp",
    "ring": "keys and values",
    "Ulysses": "q, k, v and output",
    "experts": "routed tokens",
}


def explanation(scenario: Scenario, step: Step) -> str:
    """Of an estimate."""
    return _page([_textbook(scenario, step), _walk(step), *_sources(scenario, step), _memory(step)])


def crossover_explanation(scenario: Scenario, asked: Step, found: Step, tokens: float | None) -> str:
    """`found` is the step at the crossover, and `tokens` its value if that is in tokens per GPU."""
    walk = _walk(found, "At the crossover, from") if tokens is None else _walk_in_tokens(found, tokens)
    first = _textbook(scenario, found if tokens is None else asked)
    return _page([first, walk, *_sources(scenario, found)])


def _page(sections: Iterable[Iterator[str]]) -> str:
    """Each section's first line is its heading."""
    parts = []
    for place, (heading, *lines) in enumerate(sections, start=1):
        body = (wrapped(f"   {line}", "     ") for text in lines for line in text.split("\n"))
        parts.append("\n".join([wrapped(f"{place}. {heading}", "   "), *body]))
    return Report("\n\n".join(parts))


def _textbook(scenario: Scenario, step: Step) -> Iterator[str]:
    yield f"The textbook's step (gpumodel.textbook) for {title(scenario)}"
    if (split := step.inputs.dims.model_parallel) > 1:
        yield f"Each GPU has 1/{split:g} of the {count(step.inputs.shape.params)} parameters."
    if (cp := step.inputs.dims.cp) > 1:
        yield f"Each GPU has 1/{cp:g} of each sample's tokens."
    if step.slowest is not step:
        yield "Mixed GPUs count as identical cards of their mean speed. Later sections describe the slowest card."
    for name, formula, result in textbook_lines(step):
        yield f"{name:<19}{formula} = {result}"


def _walk(step: Step, start: str = "From") -> Iterator[str]:
    yield f"{start} the textbook's step to the full model's"
    total_s = textbook_of(step).step_s
    rows = [["textbook", "", duration(total_s), ""]]
    for name, seconds, why in corrections_of(step).all():
        total_s += seconds
        rows.append([name, f"{'+' if seconds > 0 else '-'}{duration(abs(seconds))}", duration(max(0, total_s)), why])
    yield lined_up([*rows, ["step_time_s", "", duration(step.schedule.step_s), ""]])
    if step.comm_s:
        yield f"In total, compute takes {duration(compute_time_s(step))} and communication {duration(step.comm_s)}."


def _walk_in_tokens(step: Step, tokens: float) -> Iterator[str]:
    """At the crossover, T x (the textbook's seconds per token) + the other compute = all communication."""
    page, terms = textbook_of(step), corrections_of(step)
    per_s, unit = (
        tokens / page.compute_s,
        "samples" if counts_samples(step) and step.inputs.recipe.seq_len == 1 else "tokens",
    )
    yield "From the textbook's crossover to the full model's"
    yield (
        f"The textbook computes {number(per_s)} {unit} of a micro-batch per second of the step. So each second of "
        "other compute lowers the crossover by that much, and each second of other communication raises it."
    )
    moves = [(one.name, -one.seconds, one.why) for one in terms.compute] + list(terms.communication)
    if page.memory_s > page.compute_s:
        moves.insert(0, ("reading weights", page.compute_s - page.memory_s, "it takes longer than their arithmetic"))
    if step.slowest is not step:
        own = textbook_of(step.slowest)
        own_s = (
            own.communication_s - max(own.compute_s, own.memory_s) + compute_time_s(step.slowest) - step.slowest.comm_s
        )
        mean_s = page.communication_s - max(page.compute_s, page.memory_s)
        moves.insert(0, ("slowest card", own_s - mean_s, "all wait for it, and it is slower than the mean card"))
    total, digits = page.communication_s * per_s, 0 if tokens >= 100 else 2
    rows = [["textbook", "", "", f"{total:,.{digits}f}", ""]]
    for name, seconds, why in moves:
        total += seconds * per_s
        rows.append([name, duration(abs(seconds)), f"{seconds * per_s:+,.{digits}f}", f"{total:,.{digits}f}", why])
    yield lined_up([*rows, ["crossover", "", "", f"{tokens:,.{digits}f}", f"{unit} per GPU"]])
    yield f"There, compute and communication both take {duration(step.comm_s)}. The sections below describe that step."


def _sources(scenario: Scenario, step: Step) -> list[Iterator[str]]:
    slowest = step.slowest
    return [_rates(scenario, step), _operators(slowest), _transfers(slowest), _schedule(step)]


def _rates(scenario: Scenario, step: Step) -> Iterator[str]:
    device, roof = step.slowest.inputs.device, step.slowest.kernels.roof
    rated, alone = device.linear.flops_per_s, matmul_flops_per_s(device, device.linear, step.constants)
    reached = roof.flops_per_s["linear"]
    yield "The rates. Each factor is fitted to published measurements (data/constants.csv)"
    boost = " A card can beat its rating, since it boosts above its rated clock." if reached > rated else ""
    yield (
        f"Large matmuls: {number(rated / 1e12)} TFLOP/s rated x {alone / rated:.3f} for a matmul alone on this kind of "
        f"card x {reached / alone:.3f} within a training step = {number(reached / 1e12)} TFLOP/s.{boost}"
    )
    if any(one.op.kind == "attention" for one in step.slowest.kernels.timed):
        attention = roof.flops_per_s["attention"]
        yield f"Attention kernels: {attention / reached:.2f} of that = {number(attention / 1e12)} TFLOP/s."
    yield (
        f"Memory: {number(device.bytes_per_s / GB)} GB/s rated x {roof.bytes_per_s / device.bytes_per_s:.3f} that a "
        f"large copy reaches = {number(roof.bytes_per_s / GB)} GB/s."
    )
    if step.communication.link.ranks > 1:
        yield from bus_derivation(scenario, step)


def _operators(step: Step) -> Iterator[str]:
    recipe, roof = step.inputs.recipe, step.kernels.roof
    batch = f"{number(recipe.micro_batch)} x {recipe.seq_len:g}"
    yield f"Operators: {count(step.inputs.shape.params)} parameters, micro-batches of {batch}"
    yield "Each takes max(FLOPs / rate, bytes / bandwidth), plus the time to start its kernels."
    line = "{:<32.31}{:>8}{:>8}{:>12}{:>10}{:>7}{:>23}".format
    yield line("one forward run", "GFLOP", "MB", "arithmetic", "traffic", "runs", "all runs, both passes")
    for one in step.kernels.timed:
        if one.op.launches or one.forward_s + one.backward_s:  # others only hold memory
            sizes = number(one.op.flops / 1e9), number(one.forward.traffic_s * roof.bytes_per_s / 1e6)
            limits = duration(one.forward.arithmetic_s), duration(one.forward.traffic_s)
            yield line(one.op.name, *sizes, *limits, number(one.runs), duration(one.forward_s + one.backward_s))


def _transfers(step: Step) -> Iterator[str]:
    sent, bare, repeats = step.communication, without_latency(step).communication, step.micro_batches
    if sent.link.ranks == 1:
        yield "Transfers: one GPU sends nothing."
        return
    yield "Transfers. Each of N GPUs sends (N-1)/N of a tensor to gather or scatter it, and twice that to all-reduce it"
    rows = []
    for name, part, times in (
        ("all-gather weights, forward", "gather", repeats),
        ("all-gather weights, backward", "regather", repeats),
        ("reduce gradients", "reduce", sent.reductions),
        ("all-gather updated weights", "update", 1),
        ("exchange weights between nodes", "exchange", 1),
    ):
        if (transfer := getattr(sent, part)).bytes:
            rows.append((name, _bytes_formula(step, part, transfer), transfer, getattr(bare, part).seconds, times))
    kinds = model_parallel(step.inputs, step.constants), model_parallel(step.inputs, without_latency(step).constants)
    for (kind, _, *passes), (_, _, *wires) in zip(*kinds, strict=True):
        for way, transfer, wire in zip(("forward", "backward"), passes, wires, strict=True):
            formula = _activations_formula(step, kind, way, transfer)
            rows.append((f"{_SENT[kind]}, {way}", formula, transfer, wire.seconds, repeats))
    for name, formula, transfer, wire_s, times in rows:
        if transfer.bytes:
            size, rate = data_size(transfer.bytes), f"{number(transfer.bytes / wire_s / GB)} GB/s"
            latency = duration(max(0, transfer.seconds - wire_s))
            yield f"{name:<32}{formula} = {size}"
            often = "once" if times == 1 else f"{number(times)} times"
            yield f"{'':<32}{size} / {rate} + {latency} of latency = {duration(transfer.seconds)}, {often} per step"
    total = sent.total(repeats)
    yield f"{'total':<32}{data_size(total.bytes)} in {duration(total.seconds)}"


def _activations_formula(step: Step, kind: str, way: str, transfer: Transfer) -> str:
    """One tensor's bytes, the share of it that leaves the GPU, and how often."""
    shape, recipe, dims = step.inputs.shape, step.inputs.recipe, step.inputs.dims
    calls, width, share, ranks = {
        "tensor": ("all-reduces x 2", shape.hidden, 2 * (1 - 1 / dims.tp), dims.tp),
        "pipeline": ("handovers per GPU", shape.hidden / dims.tp, 1, None),
        "ring": ("sends", ring_width(shape) / dims.tp, 1, None),
        "Ulysses": ("exchanges", ulysses_width(shape, recipe) / dims.tp, 1 - 1 / dims.cp, dims.cp),
        "experts": ("all-to-alls", shape.active_experts * shape.hidden / dims.tp, 1 - 1 / dims.ep, dims.ep),
    }[kind]
    size = recipe.residual_bytes if kind == "pipeline" else recipe.value_bytes
    tensor, sent, gradients = f"{number(recipe.tokens)} tokens x {width:g}", transfer.bytes, ""
    if (kind, way) == ("ring", "backward"):
        sends = shape.layers / dims.pp * dims.cp
        sent, gradients = sent - sends * recipe.tokens * width * 4, f" + {number(sends)} x {tensor} x 4 bytes"
    leaves = f" x {ranks - 1:g}/{ranks:g}" if ranks else ""
    times = sent / (share * recipe.tokens * width * size)
    return f"{number(times)} {calls}{leaves} x {tensor} x {size:g} bytes{gradients}"


def _formula_with_experts(step: Step, part: str, transfer: Transfer) -> str:
    """All replicas exchange the dense part. A GPU's experts go only to those that hold the same ones."""
    dims, payloads = step.inputs.dims, dense_and_experts(step.inputs)
    name = {"gather": "weights", "regather": "regathered_weights", "update": "updated_weights"}.get(part, "grads")
    parts = list(
        zip((dims.shards, dims.expert_shard_group.ranks), (getattr(one, name) for one in payloads), strict=True)
    )
    dense, experts = (f"{ranks - 1:g}/{ranks:g} x {data_size(size)}" for ranks, size in parts)
    once = sum((1 - 1 / ranks) * size for ranks, size in parts)
    if part == "reduce" and dims.replicas > dims.shards:
        return f"{dense} + {experts} of its experts + {data_size(transfer.bytes - once)} between nodes"
    both, times = f"{dense} + {experts} of its experts", number(transfer.bytes / once)
    return both if times == "1" else f"{times} x ({both})"


def _bytes_formula(step: Step, part: str, transfer: Transfer) -> str:
    inputs, dims, recipe = step.inputs, step.inputs.dims, step.inputs.recipe
    if dims.ep > 1:
        return _formula_with_experts(step, part, transfer)
    trained, wire = inputs.trained_params / dims.model_parallel, inputs.sharding.wire_grad_bytes
    ring, share = f"{dims.shards - 1:g}/{dims.shards:g}", (dims.shards - 1) / dims.shards
    if part == "exchange":
        nodes = dims.replicas / dims.shards
        shard = f"{count(trained / dims.shards)} x {wire:g} bytes"
        return f"2 x {nodes - 1:g}/{nodes:g} x {shard} / {inputs.sharding.local_steps:g} steps"
    if part == "update":
        return f"{ring} x {count(trained)} x {recipe.value_bytes:g} bytes"
    if part == "reduce":
        rings = 1 if inputs.sharding.scatters else 2
        formula, whole = (
            f"{'2 x ' * (rings - 1)}{ring} x {count(trained)} x {wire:g} bytes",
            rings * share * trained * wire,
        )
        if transfer.bytes > 1.001 * whole:
            return f"{formula} + {data_size(transfer.bytes - whole)} between nodes"
        return formula + f" x {number(transfer.bytes / whole)} after compression" * (transfer.bytes < 0.999 * whole)
    params, passes = inputs.shape.params / dims.model_parallel, 2 if recipe.dpo and part == "gather" else 1
    each = step.communication.gather.bytes / share / params / (2 if recipe.dpo else 1)
    formula = f"{'2 models x ' * (passes - 1)}{ring} x {count(params)} x {number(each)} bytes"
    kept = share * params * each * passes - transfer.bytes
    if kept <= 1e-6 * transfer.bytes:
        return formula
    return f"{ring} x ({count(params)} - {count(kept / share / each)} that stay gathered) x {number(each)} bytes"


def _schedule(step: Step) -> Iterator[str]:
    kernels, schedule, sent, results = step.kernels, step.schedule, step.communication, step.results()
    yield f"Schedule: {number(step.micro_batches)} x (forward + backward), then the optimizer"
    hidden = ring_hidden_s(step.inputs, kernels, sent)
    if sent.ring_overlap:
        cp = step.inputs.dims.cp
        yield f"A ring hides {sent.ring_overlap:.2f} x min(its transfers, {cp - 1:g}/{cp:g} of attention's time)."
    for name, kernels_s, waits, hidden_s, launches_s, pass_s in (
        ("forward ", kernels.forward_s, sent.forward, hidden[0], kernels.launch_forward_s, schedule.forward_s),
        ("backward", kernels.backward_s, sent.backward, hidden[1], kernels.launch_backward_s, schedule.backward_s),
    ):
        activations = f" + activations sent {duration(waits.seconds)}" if waits.bytes else ""
        activations += f" - {duration(hidden_s)} hidden" if hidden_s else ""
        terms = f"kernels {duration(kernels_s)}{activations}, launches {duration(launches_s)}"
        yield f"{name} = max({terms}) = {duration(pass_s)}"
    offloaded = f" + {duration(kernels.offload_s)} offloaded" if kernels.offload_s else ""
    yield f"optimizer = {duration(kernels.optimizer_s)} on the GPU{offloaded}"
    if (dims := step.inputs.dims).pp > 1 and step.slowest is step and not step.inputs.recipe.sequential:
        fill = f"({dims.pp:g} - 1) x (forward + backward)" + f" / {dims.virtual_stages:g}" * (dims.virtual_stages > 1)
        yield f"bubble = {fill}, and waits for the fullest stage or for micro-batches = {duration(schedule.bubble_s)}"
    if step.inputs.recipe.loader_s:
        yield f"The data loader needs {duration(step.inputs.recipe.loader_s)} per step, and no step is shorter."
    if sent.reduce.bytes and sent.overlap:
        yield from _waits(step)
    yield f"step_time_s = {' + '.join(PARTS)}"
    yield f"            = {' + '.join(number(results[part]) for part in PARTS)} = {number(results['step_time_s'])} s"
    yield (
        f"samples_per_s_per_gpu = {number(step.samples_per_gpu)} / {number(results['step_time_s'])} "
        f"= {number(results['samples_per_s_per_gpu'])}, or {number(results['tokens_per_s_per_gpu'])} tokens"
    )


def _waits(step: Step) -> Iterator[str]:
    sent, schedule, inputs = step.slowest.communication, step.slowest.schedule, step.slowest.inputs
    parts = inputs.shape.layers / inputs.dims.pp + 2
    embedding = max(0, 1 - sent.hideable / (1 - 1 / parts))
    yield (
        "Nothing overlaps with the first gather or the last reduction, which are the embedding and one layer. "
        f"The share that can be hidden is (1 - {embedding:.3f}) x (1 - 1/{number(parts)}) = {sent.hideable:.2f}."
    )
    yield (
        f"There, {embedding:.3f} is the embedding's share of the weights that are sent, and {number(parts)} counts the "
        f"{number(parts - 2)} layers, the embedding and the head."
    )
    gained = f"only {sent.overlap:.2f} of their overlap is gained"
    yield f"A transfer and a pass slow each other down, so {gained}, as in a benchmark on an RTX 4090."
    for name, transfer_s, pass_s, wait_s in (
        ("each forward pass", sent.gather.seconds, schedule.forward_s - sent.forward.seconds, schedule.gather_wait_s),
        (
            "the last backward pass",
            sent.regather.seconds + sent.reduce.seconds,
            schedule.backward_s - sent.backward.seconds,
            schedule.last_wait_s,
        ),
    ):
        if transfer_s:
            hidden = f"{sent.overlap:.2f} x min({sent.hideable:.2f} x {duration(transfer_s)}, {duration(pass_s)})"
            yield f"wait in {name} = {duration(transfer_s)} - {hidden} = {duration(wait_s)}"


def _memory(step: Step) -> Iterator[str]:
    memory = step.memory
    yield "Memory of the fullest GPU, in GiB: the peak is the largest row"
    yield f"{'':<22}" + "".join(f"{name:>12}" for name in (*MemoryBreakdown._fields, "total"))
    for phase, breakdown in memory.phases.items():
        yield f"{phase:<22}" + "".join(f"{size / GIB:>12.2f}" for size in (*breakdown, sum(breakdown)))
    sizes = (
        memory.allocated_bytes,
        memory.needed_bytes - memory.allocated_bytes,
        memory.device_bytes - memory.needed_bytes,
    )
    tensors, reserve, cache = (number(size / GIB) for size in sizes)
    yield (
        f"device_gib = {tensors} + {reserve} for the CUDA context and the allocator's slack + {cache} cached "
        f"= {number(memory.device_bytes / GIB)}"
    )
    yield f"That {'fits' if step.fits else 'does not fit'} in {number(step.capacity_bytes / GIB)}."
