"""Plans in words: what to run, what else comes close, and what to watch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from gpumodel.analysis.answer import (
    capacity_gib,
    change_cost,
    limit,
    memory_words,
    rates,
    remedies_heading,
    share_rows,
    throughput,
    without_words,
)
from gpumodel.analysis.caveats import learning_notes
from gpumodel.analysis.note_text import sentences
from gpumodel.analysis.notes import Note, note
from gpumodel.analysis.uncertainty import LEAST_LEAD, cluster_rate, surely_faster
from gpumodel.inputs.strategies import STRATEGIES
from gpumodel.jobs import Job
from gpumodel.jobs.job_text import job_naming, job_notes
from gpumodel.planning.plan import Plans
from gpumodel.planning.ranking import Plan, tokens_per_sample
from gpumodel.planning.search import ON_REQUEST, SEARCHED, UNLIKE, effort
from gpumodel.reports.naming import Naming, flag, keyword, settings_words
from gpumodel.reports.render import render
from gpumodel.reports.words import duration, lined_up, number, wrapped

SHOWN_PLANS, DETAILED_PLANS = 5, 10
_UNSAID = {"strategy": "single", "tp": 1, "pp": 1, "checkpointing": "none", "offload": "none"}
_UNSAID |= {"local_steps": 1, "compression": "none", "balance": "equal"}
SENTENCES = {
    "assumed_batch": "Assumed: a global batch of {samples} samples. Give yours as {@global_batch_tokens} or "
    "{@global_batch_samples}.",
    "rounded_batch": "Each replica takes whole micro-batches, so the global batch is {got} {unit}, not {wanted}.",
    "not_ready_made": "no library runs this mix of the settings that you gave as it stands.",
    "offloaded_checkpoints": "it fits only with checkpoints kept in the host's RAM, as Unsloth and axolotl can.",
    "selective": "Selective checkpointing differs between code bases: this plan keeps {kept:percent} of the "
    "activations, and repeats {repeated:percent} of the forward pass.",
    "searched": "Searched: {names:names}. Everything else stayed fixed.",
}


def typed(choices: Mapping[str, Any], naming: Naming = keyword) -> str:
    """A plan's settings as a user would type them."""
    return settings_words({name: value for name, value in choices.items() if value != _UNSAID.get(name)}, naming)


def _edits(choices: Mapping[str, Any], job: Job, naming: Naming) -> str:
    """What to change in the job's own config."""
    now = {"grad_accum": 1, **_UNSAID, **job.settings}
    now |= {"strategy": "single"} if choices.get("strategy") == "single" else {}  # one replica needs no setting
    edits = {name: value for name, value in choices.items() if value != now.get(name)}
    return f"Set {settings_words(edits, job_naming(job, naming))}" if edits else "Your config is this plan already."


def label(plan: Plan) -> str:
    """The kind of plan as a practitioner would name it: FSDP + CPU offload."""
    run = plan.scenario.training
    parts = [STRATEGIES[run.strategy].label] * bool(plan.scenario.dims.replicas > 1)
    parts += [f"{degree}-way {name}" for name, degree in (("TP", run.tp), ("pipeline", run.pp)) if degree > 1]
    parts += ["CPU offload"] * (run.offload != "none")
    parts += [f"{run.local_steps} local steps"] * (run.local_steps > 1) + ["PowerSGD"] * (run.compression != "none")
    return (" + ".join(parts) or "one GPU") + ", dealt by speed" * bool(plan.cards and run.balance == "speed")


def _instead(plan: Plan, best: Plan, naming: Naming) -> str:
    """What another plan changes."""
    changes = {name: value for name, value in plan.choices.items() if value != best.choices.get(name)}
    return settings_words({name: value for name, value in changes.items() if value != "single"}, naming)


def _speed(plan: Plan, best: Plan) -> str:
    ratio = plan.samples_per_s_per_gpu / best.samples_per_s_per_gpu
    if 1 / LEAST_LEAD < ratio < LEAST_LEAD:
        return "about as fast"
    if ratio < 1:
        return f"{ratio:.0%} as fast"
    return f"{ratio:.1f} times as fast" if ratio >= 1.5 else f"{ratio - 1:.0%} faster"


def nothing_fits(plans: Plans, naming: Naming = keyword) -> tuple[str, str, dict[str, str]]:
    """The closest plan, a heading, and each remedy with what it costs.

    A remedy names only what the user must change: the planner finds the rest.
    """
    ranking = plans._ranking
    closest = ranking.closest
    needs = f"needs {number(closest.needed_gib)} GiB of {memory_words(closest)} {number(capacity_gib(closest))}"
    ways: dict[str, str] = {}
    for change in ranking.remedies:
        own = {name: value for name, value in change.settings.items() if name not in plans._search.free}
        ways.setdefault(settings_words(own or change.settings, naming), change_cost(change))
    return f"Nothing fits: the closest plan ({label(closest)}) {needs}.", remedies_heading(bool(ways)), ways


def why(plans: Plans, naming: Naming = keyword) -> Iterator[str]:
    best = plans.recommended
    if best is None:
        *opening, ways = nothing_fits(plans, naming)
        yield from opening
        yield from (f"  {words}" + f"  ({cost})" * bool(cost) for words, cost in ways.items())
        yield from _without_slowest(plans, plans._ranking.closest, naming)
        return
    memory = f"{number(best.needed_gib)} of {number(capacity_gib(best))} GiB a GPU"
    yield f"Recommended: {label(best)}, at {throughput(best)}, in {memory}."
    job = plans.scenario.job
    yield f"  {typed(best.choices, naming) if job is None else _edits(best.choices, job, naming)}"
    fastest, safe, plain = plans[0], plans._ranking.fastest_safe, plans._ranking.plain
    if not best.surely_fits:
        yield "It may not fit, and no plan surely does: try it before you buy."
    elif safe and safe.samples_per_s_per_gpu > LEAST_LEAD * best.samples_per_s_per_gpu:
        lead = "" if surely_faster(safe.step, best.step) else ", and its lead is within the uncertainty"
        name = label(safe) if label(safe) != label(best) else f"With {_instead(safe, best, naming)} it"
        yield f"{name} is {_speed(safe, best)}, but takes more setting up{lead}."
    if not fastest.surely_fits and fastest.samples_per_s_per_gpu > LEAST_LEAD * best.samples_per_s_per_gpu:
        risk = f"may need {number(fastest.device_gib_high)} GiB"
        yield f"With {_instead(fastest, best, naming)} it is {_speed(fastest, best)}, but {risk}."
    if effort(best.scenario) and plain:
        risk = ", and may not fit" * (not plain.surely_fits)
        how = f": {typed(plain.choices, naming)}" if job is None else f". {_edits(plain.choices, job, naming)}"
        yield f"The plain plan ({label(plain)}) is {_speed(plain, best)}{risk}{how}"
    yield from _without_slowest(plans, best, naming)


def _without_slowest(plans: Plans, joined: Plan, naming: Naming) -> Iterator[str]:
    if fewer := plans.without_slowest:
        yield without_words(joined.step, fewer.step, fewer.scenario.cluster)
        if not joined.fits or cluster_rate(fewer.step) > cluster_rate(joined.step):
            yield f"  {typed({'machines': fewer.scenario.cluster.boxes} | fewer.choices, naming)}"
    elif joined.cards and joined.fits:
        yield "It needs all these cards: no plan fits without the slowest."


def plan_notes(plans: Plans) -> Iterator[Note]:
    """Of the recommended plan. A comparison repeats these."""
    best, wanted = plans.recommended, plans._search.samples
    if plans._batch_assumed:
        yield note("assumed", "assumed_batch", samples=wanted)
    if best is None:
        return
    if not best.scenario.ready_made() and not best.scenario.unavailable():
        yield note("warning", "not_ready_made")
    if best.choices["checkpointing"] == "offloaded" and "checkpointing" in plans._search.free:
        yield note("warning", "offloaded_checkpoints")
    if best.global_batch_samples != wanted:
        unit, size = ("tokens", tokens_per_sample(best.scenario)) if best.unit == "tokens" else ("samples", 1)
        unit, size = ("samples", 1) if plans._batch_assumed else (unit, size)
        sizes = {"got": f"{best.global_batch_samples * size:,.0f}", "wanted": f"{wanted * size:,.0f}"}
        yield note("assumed" if plans._ranking.exact else "detail", "rounded_batch", unit=unit, **sizes)
    if best.choices["checkpointing"] == "selective" and best.step.inputs.recipe.flash:
        constants = best.step.constants
        yield note("detail", "selective", kept=constants.selective_saved, repeated=constants.selective_recompute)
    yield from best.typed_notes


def _alternatives(plans: Plans, best: Plan, naming: Naming, details: bool) -> Iterator[str]:
    if other := plans._ranking.at_better_batch:
        batch = naming("global_batch_samples", other.global_batch_samples)
        yield f"{batch} divides better among these GPUs, and allows {label(other)} ({_speed(other, best)})."
    if details and (other := plans._ranking.too_large):
        yield (
            f"Memory holds it back: {_instead(other, best, naming)} would be {_speed(other, best)}, "
            f"but needs {number(other.needed_gib)} GiB a GPU."
        )


def notes(plans: Plans, naming: Naming = keyword, details: bool = False) -> list[str]:
    in_loss = (one for plan in plans[:SHOWN_PLANS] for applies, one in learning_notes(plan.scenario) if applies)
    shown = [*plan_notes(plans), *in_loss]
    if searched := tuple(name for name in (*SEARCHED, *UNLIKE, *ON_REQUEST) if name in plans._search.free):
        shown.append(note("detail", "searched", names=searched))
    shown = [one for one in shown if details or one.kind not in ("detail", "range")]
    others = _alternatives(plans, plans.recommended, naming, details) if plans.recommended else ()
    return [*sentences(shown, naming, SENTENCES), *others, *job_notes(plans.scenario, naming, plans._search.free)]


def table_rows(plans: Plans, count: int) -> list[list[str]]:
    """The fastest, and the recommended plan, which is starred. Searched settings that do not vary are left out."""
    best = plans.recommended
    shown = list(dict.fromkeys([*plans[:count], *filter(None, [best])]))
    shown.sort(key=lambda plan: -plan.samples_per_s_per_gpu)
    asked = [name for name in ON_REQUEST[:4] if len({plan.choices.get(name) for plan in shown}) > 1]
    rows = [["", "plan", "batch", "checkpoint", *asked, f"{plans[0].unit}/s a GPU", "step", "GiB"]]
    for plan in shown:
        run, (middle, low, high) = plan.scenario.training, map(number, rates(plan))
        settings = [f"{run.micro_batch} x {run.grad_accum}", run.checkpointing, *(plan.choices[n] for n in asked)]
        speed = middle if len(asked) > 1 else f"{middle} ({low} to {high})"
        memory = number(plan.needed_gib) + ", may not fit" * (not plan.surely_fits)
        rows.append(["*" * (plan is best), label(plan), *settings, speed, duration(plan.step_time_s), memory])
    return rows


def _caption(plans: Plans, count: int) -> str:
    which = f"The {count} fastest of {len(plans):,} plans" if len(plans) > count else "All plans"
    return f"{which} (* recommended; batch is micro-batch x accumulation):"


def plans_text(plans: Plans, naming: Naming = keyword, details: bool = False) -> str:
    count, best = DETAILED_PLANS if details else SHOWN_PLANS, plans.recommended
    blocks, said = [wrapped("\n".join(why(plans, naming)), "  ")], notes(plans, naming, details)
    if best:
        blocks += [lined_up(share_rows(best, "needed_gib"))] if best.cards else []
        blocks.append(f"{_caption(plans, count)}\n{lined_up(table_rows(plans, count))}")
        said = [": ".join(limit(best))] * details + said
        said += ["More: --launch prints the code that runs it, --details the reasons, --json every plan."] * (
            naming is flag
        )
    return "\n\n".join(filter(None, [*blocks, wrapped("\n".join(said), "  ")]))


def plans_html(plans: Plans) -> str:
    best, short = plans.recommended, notes(plans)
    return render(
        "buying.html",
        lines=list(why(plans)),
        caption=_caption(plans, SHOWN_PLANS) if best else "",
        rows=table_rows(plans, SHOWN_PLANS) if best else [],
        shares=share_rows(best, "needed_gib") if best else [],
        notes=short,
        folds={"Details": {"notes": [text for text in plans.notes if text not in short]}}
        | ({"How to run the recommended plan": {"code": best.launch_settings()}} if best else {}),
    )
