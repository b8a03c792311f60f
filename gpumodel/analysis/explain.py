"""The working behind an answer: the textbook's lines, the corrections to them, and where each number comes from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpumodel.analysis.answer_text import PARTS, title
from gpumodel.analysis.corrections import corrections_of, counts_samples, textbook_lines, textbook_of, waits_s
from gpumodel.analysis.explain_communication import bus_derivation, transfer_lines
from gpumodel.analysis.explain_compute import card_rates, launch_lines, operator_table, optimizer_lines
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.memory import MemoryBreakdown, cast_bytes, in_flight, saved_of
from gpumodel.core.schedule import ring_hidden_s
from gpumodel.core.step import Step
from gpumodel.reports.words import Report, count, counted, data_size, duration, lined_up, listed, number, wrapped
from gpumodel.vectorized.arrays import GIB


def explanation(scenario: Scenario, step: Step) -> str:
    """Of an estimate."""
    return _page([_textbook(scenario, step), _walk(step), *_sources(scenario, step), _memory(step)])


def crossover_explanation(scenario: Scenario, asked: Step, found: Step, in_tokens: bool) -> str:
    """`found` is the step at the crossover, and `in_tokens` says whether that was solved for the micro-batch."""
    walk = _walk_in_tokens(found) if in_tokens else _walk(found, "At the crossover, from")
    return _page([_textbook(scenario, asked if in_tokens else found), walk, *_sources(scenario, found)])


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
    if step.inputs.recipe.dpo:
        yield "Under DPO a sample has two sequences: the chosen answer and the rejected one."
    if step.inputs.recipe.longest_over_mean != 1:
        yield f"Times are those of the mean sample, of {number(step.inputs.recipe.seq_len)} tokens."
    if step.inputs.dims.shards < step.inputs.dims.replicas:
        period = step.inputs.sharding.local_steps
        own = f"exchanges weights between nodes every {period:g} steps" if period > 1 else "shards inside each node"
        yield f"The textbook treats all GPUs as one group. This job {own}, which the corrections add."
    if step.slowest is not step:
        own_recipe = step.slowest.inputs.recipe
        yield (
            "Mixed GPUs count as cards of their mean FLOP/s. Other rates, and later sections, are those of the slowest "
            f"card, which takes {counted(own_recipe.grad_accum, 'micro-batch', 'micro-batches')} of "
            f"{counted(own_recipe.micro_batch, 'sample')}."
        )
    for name, formula, result in textbook_lines(step):
        yield f"{name:<19}{formula} = {result}"
    yield "That recipe has 16-bit weights and gradients, and Adam's state in fp32. A job's settings may change it."
    if (page := textbook_of(step)).memory_s > page.communication_s > 0:
        yield "Memory traffic outlasts communication here, so below that crossover the step is limited by memory."


def _signed(seconds: float) -> str:
    return f"{'+' if seconds > 0 else '-'}{duration(abs(seconds))}"


def _walk(step: Step, start: str = "From") -> Iterator[str]:
    yield f"{start} the textbook's step to the full model's"
    total_s = textbook_of(step).step_s
    rows = [["textbook", "", duration(total_s), ""]]
    for name, seconds, why in corrections_of(step).all():
        total_s += seconds
        rows.append([name, _signed(seconds), duration(max(0, total_s)), why])
    yield lined_up([*rows, ["step_time_s", "", duration(step.schedule.step_s), ""]])
    if step.comm_s:
        yield (
            f"In total, compute takes {duration(step.compute_time_s)} and communication {duration(step.comm_s)}. "
            "Compute is all that the GPU and its CPU do, and not the arithmetic alone."
        )


def _walk_in_tokens(step: Step) -> Iterator[str]:
    """At the crossover, T x (the textbook's seconds per token) + the other compute = all communication."""
    page, terms = textbook_of(step), corrections_of(step)
    tokens, unit = page.tokens, "samples" if counts_samples(step) else "tokens"
    per_s = tokens / page.compute_s
    yield "From the textbook's crossover to the full model's"
    yield (
        f"In the textbook, each second of arithmetic in a step makes room for {number(per_s)} {unit} in a micro-batch. "
        "So each second of other compute lowers the crossover by that much, and each second of other communication "
        f"raises it. From here on, all times are those of the step at the crossover, with {number(tokens)} {unit}."
    )
    moves = [(*one, -1) for one in terms.compute] + [(*one, 1) for one in terms.communication]
    if page.memory_s > page.compute_s:
        moves.insert(0, ("reading weights", page.memory_s - page.compute_s, "slower than their arithmetic", -1))
    if step.slowest is not step:
        own = textbook_of(step.slowest)
        own_s = (
            own.communication_s - max(own.compute_s, own.memory_s) + step.slowest.compute_time_s - step.slowest.comm_s
        )
        mean_s = page.communication_s - max(page.compute_s, page.memory_s)
        moves.insert(0, ("slowest card", mean_s - own_s, "all wait for it, and it is slower than the mean card", -1))
    total, digits = page.communication_s * per_s, 0 if tokens >= 100 else 2
    rows = [["textbook", "", "", f"{total:,.{digits}f}", ""]]
    for name, seconds, why, sign in moves:
        move = sign * seconds * per_s
        total += move
        rows.append([name, _signed(seconds), f"{move:+,.{digits}f}", f"{total:,.{digits}f}", why])
    yield lined_up([*rows, ["crossover", "", "", f"{tokens:,.{digits}f}", f"{unit} per GPU"]])
    samples = counted(step.inputs.recipe.micro_batch, "sample")
    yield f"That is a micro-batch of {samples}. There, compute and communication both take {duration(step.comm_s)}."


def _sources(scenario: Scenario, step: Step) -> list[Iterator[str]]:
    slowest = step.slowest
    return [_rates(scenario, step), operator_table(slowest), transfer_lines(slowest), _schedule(step)]


def _rates(scenario: Scenario, step: Step) -> Iterator[str]:
    yield "The rates. Their factors come from constants that are fitted to published measurements (data/constants.csv)"
    yield from card_rates(step.slowest)
    if step.communication.link.ranks > 1:
        yield from bus_derivation(scenario, step)


def _schedule(step: Step) -> Iterator[str]:
    kernels, schedule, sent, results = step.kernels, step.schedule, step.communication, step.results()
    yield f"Schedule: {number(step.micro_batches)} x (forward + backward), then the optimizer"
    yield from launch_lines(step.slowest)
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
    yield from optimizer_lines(step.slowest)
    if step.inputs.dims.pp > 1:
        yield _bubble(step)
    if step.inputs.recipe.loader_s:
        yield f"The data loader needs {duration(step.inputs.recipe.loader_s)} per step, and no step is shorter."
    if sent.reduce.bytes:
        yield from _waits(step)
    if step.slowest is step and not kernels.copies_s and schedule.step_s > step.inputs.recipe.loader_s:
        yield _whole_step(step)
    yield (
        "The results split the kernels' time in two. compute_s is that of the operators whose FLOPs take longer than "
        "their bytes, and memory_s is the rest, with the optimizer. overhead_s is how long the GPU would wait for the "
        "CPU if communication were free. exposed_comm_s is what communication adds to that, with the activations."
    )
    yield f"step_time_s = {' + '.join(PARTS)}"
    yield f"            = {' + '.join(number(results[part]) for part in PARTS)} = {number(results['step_time_s'])} s"
    samples, tokens = results["samples_per_s_per_gpu"], results["tokens_per_s_per_gpu"]
    yield f"samples_per_s_per_gpu = {number(step.samples_per_gpu)} / {number(schedule.step_s)} = {number(samples)}"
    if not counts_samples(step):
        yield f"tokens_per_s_per_gpu = {number(samples)} x {number(round(tokens / samples, 6))} = {number(tokens)}"


def _whole_step(step: Step) -> str:
    schedule, sent = step.schedule, step.communication
    parts = {
        "for the optimizer": step.kernels.optimizer_s + step.kernels.offload_s,
        "of waits": waits_s(step, schedule) + sent.update.seconds + sent.exchange.seconds,
        "of bubble": schedule.bubble_s,
    }
    passes = f"{number(step.micro_batches)} x ({duration(schedule.forward_s)} + {duration(schedule.backward_s)})"
    others = "".join(f" + {duration(seconds)} {name}" for name, seconds in parts.items() if seconds)
    return f"step = {passes}{others} = {duration(schedule.step_s)}"


def _bubble(step: Step) -> str:
    dims, schedule, repeats = step.inputs.dims, step.schedule, step.micro_batches
    if step.slowest is not step:
        return f"bubble = the wait for the other stages, mostly for the slowest = {duration(schedule.bubble_s)}"
    formula = f"({dims.pp:g} - 1) x {duration(schedule.forward_s + schedule.backward_s)} for both passes"
    fill_s = (dims.pp - 1) * (schedule.forward_s + schedule.backward_s) / dims.virtual_stages
    if step.inputs.recipe.sequential:
        formula, fill_s = f"{number(repeats)} x {formula}", repeats * fill_s
    formula += f" / {dims.virtual_stages:g} virtual stages" * bool(dims.virtual_stages > 1)
    if (rest_s := schedule.bubble_s - fill_s) > 1e-9 * fill_s:
        formula += f" + {duration(rest_s)} of waiting for the fullest stage or for micro-batches"
    return f"bubble = {formula} = {duration(schedule.bubble_s)}"


def _waits(step: Step) -> Iterator[str]:
    """What the passes wait for of the weights and gradients, and all communication that is not hidden."""
    own = step.slowest
    sent, schedule, repeats = own.communication, own.schedule, own.micro_batches
    forward_s, backward_s = schedule.forward_s - sent.forward.seconds, schedule.backward_s - sent.backward.seconds
    last_s = sent.regather.seconds + sent.reduce.seconds
    earlier_s = last_s if sent.reductions == repeats else sent.regather.seconds
    if sent.overlap:
        yield from _overlap_rule(own)
    terms = []
    for name, times, transfer_s, pass_s, wait_s in (
        ("each forward pass", repeats, sent.gather.seconds, forward_s, schedule.gather_wait_s),
        ("each earlier backward pass", repeats - 1, earlier_s, backward_s, schedule.backward_wait_s),
        ("the last backward pass", 1, last_s, backward_s, schedule.last_wait_s),
    ):
        if times and transfer_s:
            hidden = f"{sent.overlap:.2f} x min({sent.hideable:.2f} x {duration(transfer_s)}, {duration(pass_s)})"
            formula = f"{duration(transfer_s)} - {hidden} = " if sent.overlap else "all of its transfers = "
            yield f"wait in {name} = {formula}{duration(wait_s)}"
            terms.append(f"{number(times)} x " * bool(times != 1) + duration(wait_s))
    if after_s := sent.update.seconds + sent.exchange.seconds:
        terms.append(f"{duration(after_s)} after the optimizer")
    if len(terms) > 1 or " x " in "".join(terms):
        yield f"all these waits = {' + '.join(terms)} = {duration(waits_s(own, schedule) + after_s)}"


def _overlap_rule(step: Step) -> Iterator[str]:
    sent, inputs = step.communication, step.inputs
    parts = inputs.shape.layers / inputs.dims.pp + 2
    embedding = max(0, 1 - sent.hideable / (1 - 1 / parts))
    first = "the first gather or " * bool(sent.gather.bytes)
    yield (
        f"Nothing overlaps with {first}the last reduction. That holds the embedding, which is {embedding:.3f} of what "
        f"is sent, and about one layer, or 1/{number(parts)} of the rest. The share that can be hidden is "
        f"(1 - {embedding:.3f}) x (1 - 1/{number(parts)}) = {sent.hideable:.2f}."
    )
    gained = f"only {sent.overlap:.2f} of their overlap is gained"
    yield f"A transfer and a pass slow each other down, so {gained}, as in a benchmark on an RTX 4090."


def _bytes_held(step: Step) -> Iterator[str]:
    inputs = step.inputs.at_longest
    recipe, saved = inputs.recipe, saved_of(inputs, step.constants)
    frozen = f" A frozen weight in a layer takes {number(recipe.frozen_bytes)}." * bool(recipe.lora)
    yield (
        f"Before sharding or offloading, each of the {count(inputs.trained_params)} parameters that train takes "
        f"{recipe.weight_bytes:g} bytes, its gradient {recipe.grad_bytes:g}, and its optimizer state "
        f"{recipe.optimizer_bytes:g}.{frozen}"
    )
    sharding, dims = inputs.sharding, inputs.dims
    sharded = ("optimizer state", "gradients", "weights")[: int(sharding.stage)]
    if dims.ep > 1:
        own = inputs.workload.own.shape.params
        yield (
            f"A GPU runs 1/{dims.expert_replicas:g} of the {count(inputs.shape.expert_params)} parameters in experts, "
            f"so it holds {count(own)} in place of {count(inputs.shape.params)} wherever it does not shard."
        )
    if sharded and dims.shards > 1:
        yield f"Each GPU keeps 1/{dims.shards:g} of the {listed(sharded[::-1])}."
    if recipe.grad_accum == 1 and not recipe.keeps_grads:
        yield "PyTorch frees the gradients after each step, so there are none until the backward pass."
    longest = " of the longest samples" * bool(step.inputs.recipe.longest_over_mean != 1)
    at_once = f" The first stage holds {number(in_flight(recipe))} at once." * bool(in_flight(recipe) > 1)
    yield (
        f"One micro-batch{longest} saves {number(inputs.stage_layers)} layers x {data_size(saved.layer)} of "
        f"activations, and {data_size(saved.embedding_and_head)} outside the layers.{at_once}"
    )
    state = inputs.workload.state
    buffers = {"gathered weights": state.gathered, "their gradients": state.whole_grads}
    buffers |= {"gradient buckets": state.buckets, "autocast's 16-bit copies": cast_bytes(inputs)}
    if held := [f"{name} ({number(size / GIB)})" for name, size in buffers.items() if size]:
        yield f"Buffers are, while they are needed, {listed(held)}."
    yield "Temporaries are those of the loss, of one layer's backward pass, or of the optimizer."


def _memory(step: Step) -> Iterator[str]:
    memory = step.memory
    yield "Memory of the fullest GPU, in GiB: the peak is the largest row"
    yield from _bytes_held(step.fullest)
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
        f"device_gib = {tensors} + {reserve} for the CUDA context and the allocator's slack + {cache} of freed "
        f"temporaries that it caches while there is room = {number(memory.device_bytes / GIB)}"
    )
    yield f"That {'fits' if step.fits else 'does not fit'} in {number(step.capacity_bytes / GIB)}."
