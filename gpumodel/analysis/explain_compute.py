"""The working behind a step's compute: the card's rates, each operator, the optimizer and the CPU's time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from gpumodel.core import host
from gpumodel.core.recipe import Recipe
from gpumodel.core.roofline import Cost, Timed, capped_clock, matmul_flops_per_s, padding_of
from gpumodel.core.step import Step
from gpumodel.core.traffic import FOREACH_ADAM, FUSED_ADAM
from gpumodel.reports.words import count, data_size, duration, gb_s, number
from gpumodel.vectorized.arrays import GB

_CALLS = (  # in the order of host.Calls
    "kernels launched from Python",
    "kernels launched by autograd",
    "kernels of Triton or bitsandbytes",
    "kernels launched by a C++ loop",
    "launches' worth of other Python",
    "collectives started from Python",
)


def _tflop_s(flops_per_s: float) -> str:
    return f"{number(flops_per_s / 1e12)} TFLOP/s"


def card_rates(step: Step) -> Iterator[str]:
    device, roof, constants = step.inputs.device, step.kernels.roof, step.constants
    rated, alone = device.linear.flops_per_s, matmul_flops_per_s(device, device.linear, constants)
    reached, kinds = roof.flops_per_s["linear"], {one.op.kind for one in step.kernels.timed if one.op.flops}
    boost = " A card can beat its rating, since it boosts above its rated clock." if reached > rated else ""
    unlimited = dataclasses.replace(device, watts=math.inf, power_share=1.0)
    cool, capped = matmul_flops_per_s(unlimited, device.linear, constants), capped_clock(device.power_share)
    factors = {
        "for a matmul alone on this kind of card": cool / rated,
        "since it lacks the power to hold its clock": alone / cool / capped,
        f"at {device.power_share:.0%} of its rated power": capped,
        "within a training step": reached / alone,
    }
    product = " x ".join(f"{factor:.3f} {why}" for why, factor in factors.items() if abs(factor - 1) > 1e-9)
    yield f"Large matmuls: {_tflop_s(rated)} rated x {product} = {_tflop_s(reached)}.{boost}"
    for kind, name in (
        ("matmul", "The head and other matmuls that stay in 16 bits"),
        ("attention", "Attention kernels"),
        ("convolution", "Convolutions"),
        ("vector", "Arithmetic without tensor cores"),
    ):
        if kind in kinds and (rate := roof.flops_per_s[kind]) != reached:
            backward = f", and {constants.attention_backward:.2f} of that backward" * (kind == "attention")
            yield f"{name}: {rate / reached:.3f} of the rate of large matmuls = {_tflop_s(rate)}{backward}."
    yield (
        f"Memory: {gb_s(device.bytes_per_s)} rated x {roof.bytes_per_s / device.bytes_per_s:.3f} that a large copy "
        f"reaches = {gb_s(roof.bytes_per_s)}."
    )


def operator_table(step: Step) -> Iterator[str]:
    recipe, roof, constants = step.inputs.recipe, step.kernels.roof, step.constants
    shown = [one for one in step.kernels.timed if one.op.launches or one.forward_s + one.backward_s]
    yield f"Operators, in one micro-batch of {number(recipe.micro_batch)} x {recipe.seq_len:g}"
    yield (
        f"One run takes max(FLOPs x tiles / rate, bytes x slower / bandwidth) + {number(constants.kernel_us)} us for "
        "each kernel, or half that for an elementwise one."
    )
    side, keys = number(constants.tile_side), number(constants.attention_keys)
    grouped = f" Grouped experts have {number(constants.grouped_tile_side)} in place of {side}."
    yield (
        f"tiles: a matmul's short sides leave part of each tile unused, which gives 1 + {side} / (side + {side}) "
        f"summed over its three sides. For attention it is 1 + {keys} / keys."
        + grouped
        * any(one.op.grouped and one.op.sides for one in shown)
    )
    yield (
        f"slower: elementwise kernels take {number(roof.traffic)} times as long as a copy, less up to "
        f"{constants.cached_share:.0%} while their tensors fit in L2."
        + f" Kernels that index experts take {number(constants.experts_traffic)} times as long again."
        * any(one.op.grouped and not one.op.sides for one in shown)
    )
    again = any(one.again or one.forwards > 1 for one in shown)
    yield f"total = runs x ({'forwards x ' * again}forward + backward)"
    passes = "{:>8}{:>7}{:>7}{:>8}"
    line = ("{:<34.34}{:>6}{:>6}{:>7}" + 2 * passes + "{:>8}").format
    yield f"{'':<53}{'one run, forward':>30}{'one run, backward':>30}"
    yield line("", "runs", "tiles", "slower", *2 * ("kernels", "GFLOP", "MB", "time"), "total")
    for one in shown:
        op, tiles = one.op, "" if not one.op.flops else f"{padding_of(one.op, constants):.2f}"
        forward = _one_run(op.launches, op.flops, op.bytes, one.forward)
        backward = _one_run(op.launches * op.backward_ratio, op.backward_flops, op.backward_bytes, one.backward)
        total = duration(one.forward_s + one.backward_s)
        yield line(op.name, number(one.runs), tiles, _slower(one, roof.bytes_per_s), *forward, *backward, total)
    if again:
        yield from _forwards(shown)


def _one_run(kernels: float, flops: float, moved: float, cost: Cost) -> tuple[str, ...]:
    return number(kernels), _short(flops / 1e9), _short(moved / 1e6), duration(cost.seconds)


def _short(value: float) -> str:
    """At most six characters."""
    return f"{value:.0e}".replace("e+0", "e") if value >= 99_950 else number(round(value, 3))


def _slower(one: Timed, bytes_per_s: float) -> str:
    moved = one.op.bytes + one.op.backward_bytes
    return f"{(one.forward.traffic_s + one.backward.traffic_s) * bytes_per_s / moved:.2f}" if moved else ""


def _forwards(timed: list[Timed]) -> Iterator[str]:
    """Checkpointing and DPO's reference model run an operator's forward pass more than once."""
    names: dict[str, list[str]] = {}
    for one in timed:
        names.setdefault(number(one.forwards + one.again), []).append(one.op.name)
    usual = max(names, key=lambda times: len(names[times]))
    others = "".join(f", but {times} for {'; '.join(own)}" for times, own in names.items() if times != usual)
    yield f"forwards = {usual}, with what checkpointing or a reference model runs again{others}."


def _optimizer_formula(step: Step) -> str:
    own, roof = step.inputs.workload.optimizer, step.kernels.roof
    parts = {
        "the update": own.update_bytes,
        "clipping": own.clipping_bytes,
        "copies of gradients": own.copy_bytes,
        "PowerSGD": own.compression_bytes,
    }
    moved = " + ".join(f"{number(size)} for {name}" for name, size in parts.items() if size)
    muon = f" + Muon's {number(own.flops / 1e12)} TFLOP / {_tflop_s(roof.flops_per_s['matmul'])}" * bool(own.flops)
    return f"{count(own.params)} parameters x ({moved}) bytes / {gb_s(roof.bytes_per_s)}{muon}"


def _update_rule(recipe: Recipe) -> str:
    moved = f"{recipe.grad_bytes:g} + 2 x {recipe.weight_bytes:g} + 2 x {recipe.optimizer_bytes:g} bytes"
    unfused = f" PyTorch's foreach kernels move {FOREACH_ADAM.tensors:g}/{FUSED_ADAM.tensors:g} of that."
    rule = f"The update reads a gradient, and reads and writes a weight and its state: {moved}."
    return rule + unfused * bool(recipe.foreach)


def optimizer_lines(step: Step) -> Iterator[str]:
    kernels, inputs = step.kernels, step.inputs
    if kernels.optimizer_s:
        yield f"optimizer = {_optimizer_formula(step)} = {duration(kernels.optimizer_s)}"
    if inputs.workload.optimizer.update_bytes:
        yield _update_rule(inputs.recipe)
    if not kernels.offload_s and not kernels.copies_s:
        return
    offload, fabric, rate = inputs.workload.offload, inputs.fabric, host.copy_bytes_per_s(inputs, step.constants)
    sharing = max(1, min(fabric.gpus_per_uplink, fabric.gpus_per_node))
    lanes = f"{host.COPY_EFFICIENCY} x {gb_s(fabric.pcie_bytes_per_s)}" + f" / {sharing:g} cards" * bool(sharing > 1)
    memory = f"{gb_s(step.constants.host_copy_gb_s * GB)} per node / {fabric.gpus_per_node:g}"
    yield f"Copies to and from host memory run at min({lanes}, {memory}) = {gb_s(rate)}."
    if kernels.offload_s:
        each = number(offload.step_bytes / inputs.workload.optimizer.params)
        terms = [f"{count(inputs.workload.optimizer.params)} parameters x {each} bytes there and back / {gb_s(rate)}"]
        if offload.cpu_params:
            per_s = count(step.constants.cpu_params_per_s / inputs.factors.host_overhead)
            terms.append(f"{count(offload.cpu_params * fabric.gpus_per_node)} parameters per node / {per_s} per second")
        yield f"offloaded optimizer = {' + '.join(terms)} = {duration(kernels.offload_s)}"
    if kernels.copies_s:
        state = offload.micro_batch_bytes
        recipe = inputs.recipe
        offloaded = ["weights"] * bool(recipe.offload_params) + ["gradients"] * bool(recipe.offload_optimizer)
        sizes = {" and ".join(offloaded): state, "checkpoints": kernels.copies_s * rate - state}
        moved = " + ".join(f"{data_size(size)} of {name}" for name, size in sizes.items() if size > 1e-9 * rate)
        yield (
            f"offload copies = ({moved}) / {gb_s(rate)} = {duration(kernels.copies_s)} per micro-batch. Of that time, "
            f"{kernels.copy_overlap:.2f} is hidden, for as long as the passes run and no collective uses the lanes."
        )


def launch_lines(step: Step) -> Iterator[str]:
    """The CPU's time in each pass."""
    kernels, each_s = step.kernels, host.call_seconds(step.inputs, step.constants)
    waited, (forward, backward) = host.waited_share(kernels.timed), host.calls_of(step.inputs, kernels.timed)
    line = "{:<42}{:>9}{:>10}{:>10}".format
    yield line("The CPU's calls in one micro-batch", "each", "forward", "backward")
    for name, seconds, *calls in zip(_CALLS, each_s, forward, backward, strict=True):
        if seconds and any(calls):
            yield line(f"  {name}", duration(seconds), *map(number, calls))
    if waited:
        waits = (duration(waited * seconds) for seconds in (kernels.forward_s, kernels.backward_s))
        yield line(f"  waits for the GPU: {waited:g} x its time", "", *waits)
    yield line("  launches", "", duration(kernels.launch_forward_s), duration(kernels.launch_backward_s))
    if step.inputs.dims.model_parallel > 1:
        yield "An all-reduce of tp takes two calls, to gather and to scatter. A handover of pp is a send and a receive."
