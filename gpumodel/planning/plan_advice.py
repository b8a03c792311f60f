"""The planner's words: why the fastest plan wins, which to try first, and what to watch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.core.arrays import GIB
from gpumodel.planning.launch_settings import needs_deepspeed
from gpumodel.planning.search import SEARCHED, Candidate, Search
from gpumodel.reports.words import number

if TYPE_CHECKING:
    from gpumodel.planning.plan import Plan

TIGHT = 0.92  # of the card: the memory estimate's usual error could take such a plan over the edge
WORTH_SAYING = 1.05  # a smaller gain does not pay for a plan that is harder to run
SAVINGS = {
    "compute_s": "in arithmetic",
    "memory_s": "in memory traffic",
    "overhead_s": "waiting for the host",
    "exposed_comm_s": "waiting for links",
    "bubble_s": "idle in the pipeline",
}
_UNSAID = {"tp": 1, "pp": 1, "offload": "none"}


def in_words(settings: Mapping[str, Any]) -> str:
    """Settings as a user would type them."""
    names = [name for name in dict.fromkeys([*SEARCHED, *settings]) if name in settings]
    return ", ".join(f"{name}={settings[name]}" for name in names if settings[name] != _UNSAID.get(name))


def faster(ratio: float) -> str:
    return f"{ratio:.1f} times as fast" if ratio >= 1.5 else f"{ratio - 1:.0%} faster"


def _differences(settings: Mapping[str, Any], best: Mapping[str, Any]) -> str:
    changed = [name for name in dict.fromkeys([*SEARCHED, *settings]) if settings[name] != best[name]]
    return ", ".join(f"{name}={settings[name]}" for name in changed if name != "grad_accum")


def why_best(plans: Sequence[Plan], on_target: list[Candidate]) -> Iterator[str]:
    best = plans[0]
    yield f"Fastest: {in_words(best.choices)}."
    for rival in plans[1:2]:
        scale = best.global_batch_samples / rival.global_batch_samples
        saved = max(SAVINGS, key=lambda part: getattr(rival, part) * scale - getattr(best, part))
        ratio = best.samples_per_s_per_gpu / rival.samples_per_s_per_gpu
        versus = f"the next ({_differences(rival.choices, best.choices)})"
        if ratio < 1.01:
            yield f"It ties with {versus}."
        else:
            yield f"Against {versus} it is {faster(ratio)}, mostly by spending less time {SAVINGS[saved]}."
        if best.samples_per_s_per_gpu_low <= rival.samples_per_s_per_gpu_high:
            yield "That is within the model's uncertainty, so time both."
    rate = best.global_batch_samples / best.step_time_s
    too_large = [one for one in on_target if not one.fits and one.samples_per_s >= WORTH_SAYING * rate]
    if too_large:
        nearest = min(too_large, key=lambda one: one.needed_gib)
        yield (
            f"Memory holds it back: the same with {_differences(nearest.settings, best.choices)} would be "
            f"{faster(nearest.samples_per_s / rate)}, but needs {number(nearest.needed_gib)} GiB a GPU."
        )


def is_tight(on: Plan, needed_gib: float) -> bool:
    return bool(needed_gib * GIB > TIGHT * on._step.inputs.device.capacity_bytes)


def _needs(plan: Plan) -> str:
    risk = f": over {TIGHT:.0%}, so a real run may run out of memory" * is_tight(plan, plan.needed_gib)
    capacity = number(plan._step.inputs.device.capacity_bytes / GIB)
    return f"needs {number(plan.needed_gib)} of the card's {capacity} GiB{risk}"


def effort(settings: Mapping[str, Any], framework: str) -> tuple[int, bool, bool]:
    """What a plan takes to set up, hardest first: splitting the model, RAM in the host, and a second library."""
    deepspeed = framework != "deepspeed" and needs_deepspeed(settings["strategy"], settings["offload"], framework)
    return (settings["tp"] > 1) + (settings["pp"] > 1), settings["offload"] != "none", deepspeed


def easiest(best: Plan, others: list[Candidate]) -> Candidate | None:
    """The simplest of the plans that are nearly as fast and no tighter, if it is simpler or roomier than the best."""
    rate, framework = best.global_batch_samples / best.step_time_s, best._scenario.training.framework
    tight = is_tight(best, best.needed_gib)

    def burden(one: Candidate) -> tuple[int, ...]:
        return (*effort(one.settings, framework), is_tight(best, one.needed_gib))

    near = [one for one in others if one.samples_per_s * WORTH_SAYING >= rate]
    found = min((one for one in near if tight or not is_tight(best, one.needed_gib)), key=burden)
    return found if burden(found) < (*effort(best.choices, framework), tight) else None


def why_recommended(plan: Plan, best: Plan) -> str:
    framework, ratio = best._scenario.training.framework, plan.samples_per_s_per_gpu / best.samples_per_s_per_gpu
    gains = ["is simpler to set up"] * (effort(plan.choices, framework) < effort(best.choices, framework))
    gains += ["has room to spare"] * (is_tight(best, plan.needed_gib) < is_tight(best, best.needed_gib))
    return (
        f"Recommended: {in_words(plan.choices)}. It {' and '.join(gains)}, at {ratio:.0%} of the top speed. "
        f"It {_needs(plan)}."
    )


def cautions(best: Plan, others: list[Candidate]) -> Iterator[str]:
    """What could go wrong with the best plan, and the fastest of the others that avoids it."""
    inputs = best._step.inputs

    def instead(what: str, avoids: Callable[[Candidate], bool]) -> str:
        other = next(filter(avoids, others), None)
        if other is None:
            return ""
        ratio = other.samples_per_s * best.step_time_s / best.global_batch_samples
        figures = f"{ratio:.0%} of the speed, {number(other.needed_gib)} GiB a GPU"
        return f" The fastest {what} is {in_words(other.settings)} ({figures})."

    def plain(settings: Mapping[str, Any]) -> bool:
        splits, _, deepspeed = effort(settings, best._scenario.training.framework)
        return not splits and not deepspeed

    if best.host_memory_gib and (without := instead("without it", lambda one: one.settings["offload"] == "none")):
        yield f"The fastest plan offloads to the host's RAM.{without}"
    if is_tight(best, best.needed_gib):
        roomier = instead("with room to spare", lambda one: not is_tight(best, one.needed_gib))
        yield f"The fastest plan {_needs(best)}.{roomier}"
    if not plain(best.choices) and (simpler := instead("of those", lambda one: plain(one.settings))):
        yield f"The fastest plan takes more setting up than plain DDP or FSDP.{simpler}"
    if best.choices["checkpointing"] == "selective" and inputs.recipe.flash:
        yield (
            "Selective checkpointing differs between code bases: this plan keeps "
            f"{best._step.constants.selective_saved:.0%} of the activations, and repeats "
            f"{best._step.constants.selective_recompute:.0%} of the forward pass."
        )


def batch_notes(search: Search, best: Plan, fitting: list[Candidate]) -> Iterator[str]:
    seq_len = search.scenario.seq_len
    unit, size = ("tokens", seq_len) if best.unit == "tokens" else ("samples", 1)
    if best.global_batch_samples != search.samples:
        yield (
            f"The fastest plan does not meet {search.samples * size:,.0f} {unit} exactly: "
            f"each replica takes whole micro-batches, so it rounds up to {best.global_batch_samples * size:,} "
            f"({best.global_batch_samples / search.samples - 1:+.1%})."
        )
    for other in [one for one in fitting if one.samples <= 2 * search.samples][:1]:
        ratio = other.samples_per_s * best.step_time_s / best.global_batch_samples
        if ratio >= WORTH_SAYING:
            yield (
                f"global_batch_{unit}={other.samples * size} divides better among these GPUs, "
                f"and would be {faster(ratio)} with {in_words(other.settings)}."
            )
