"""The planner's answer: what fits, fastest first, the plan to try, and all that in words."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpumodel.analysis import answer_text as words
from gpumodel.analysis.caveats import attention_notes, learning_notes, unmodelled_remedies
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import LEAST_LEAD, cluster_rate, surely_faster
from gpumodel.errors import InputError
from gpumodel.heterogeneous.shares import fewer_machines
from gpumodel.inputs.frameworks import STRATEGIES
from gpumodel.inputs.runnable import on_deepspeed
from gpumodel.inputs.training import DEGREES
from gpumodel.jobs.notes import edit_words, job_notes
from gpumodel.planning.ranking import CLOSE_CALL, Plan, Ranking, as_fast
from gpumodel.planning.search import ON_REQUEST, SEARCHABLE
from gpumodel.reports.notes import Naming, Note, flag, keyword, names_words, sentences, settings_words
from gpumodel.reports.render import render
from gpumodel.reports.words import duration, lined_up, number, with_progress, wrapped

if TYPE_CHECKING:
    import pandas as pd

SHOWN_PLANS, DETAILED_PLANS = 5, 10
_UNSAID = {"strategy": "single", **dict.fromkeys(DEGREES, 1), "checkpointing": "none", "offload": "none"}
_UNSAID |= {"local_steps": 1, "compression": "none", "balance": "equal"}


class Plans(Sequence[Plan]):
    """The plans that fit, fastest first. It is empty if none does, and `why` then says what would help."""

    def __init__(self, ranking: Ranking) -> None:
        self.ranking, self.search, self.scenario = ranking, ranking.search, ranking.search.scenario

    def __len__(self) -> int:
        return len(self.ranking.listed)

    def __getitem__(self, index: Any) -> Any:
        rows = self.ranking.listed[index]
        return [*map(self.ranking.plan, rows)] if isinstance(index, slice) else self.ranking.plan(rows)

    @property
    def recommended(self) -> Plan | None:
        """The plan to try first. It runs as printed, unless only a model that is split by hand fits."""
        return self.ranking.recommended

    @functools.cached_property
    def without_slowest(self) -> Plan | None:
        """On mixed GPUs, the best plan for the same batch that leaves out the slowest cards or machines."""
        found = []
        for settings in fewer_machines((self.recommended or self.ranking.closest).step):
            with contextlib.suppress(InputError):  # a fixed setting may need all the cards
                fewer = self.search.fixing(machines=settings["machines"])
                fixed = {**self.ranking.fixed, **settings["machines"].settings, "gpu": fewer.scenario.cluster.gpu.name}
                found.append(dataclasses.replace(self.ranking, search=fewer, fixed=fixed, exact=False).best_printed)
        return max(filter(None, found), key=lambda one: cluster_rate(one.step), default=None)

    @functools.cached_property
    def why(self) -> str:
        """What to run, and what else comes close; or what is closest to fitting, and what would make it fit."""
        return "\n".join(_why(self, keyword))

    @functools.cached_property
    def notes(self) -> list[str]:
        """What to watch in the recommended plan, what it assumed, and what was searched."""
        return _notes(self, keyword, details=True)

    def to_dicts(self) -> list[dict[str, Any]]:
        return [plan.to_dict() for plan in with_progress(self, "Listing plans")]

    def table(self) -> pd.DataFrame:
        """One row a plan, with its settings and results."""
        import pandas as pd

        return pd.DataFrame(self.to_dicts())

    def __repr__(self) -> str:
        return plans_text(self)

    def _repr_html_(self) -> str:
        return plans_html(self)


# The answer in words


def label(plan: Plan) -> str:
    """The kind of plan as a practitioner would name it: FSDP + CPU offload."""
    run, replicas = plan.scenario.training, plan.scenario.dims.replicas
    parts = {
        "ZeRO-3" if run.strategy == "fsdp" and on_deepspeed(run) else STRATEGIES[run.strategy].label: replicas > 1,
        "one GPU" + " with DeepSpeed" * (run.strategy == "zero1"): plan.scenario.cluster.gpus == 1,
        f"{run.tp}-way TP": run.tp > 1,
        f"{run.pp}-way {'interleaved ' * (run.virtual_stages > 1)}pipeline": run.pp > 1,
        f"{run.ep}-way EP": run.ep > 1,
        f"{run.cp}-way CP": run.cp > 1,
        "CPU offload": run.offload != "none",
        "offloaded checkpoints": run.checkpointing == "offloaded",
        "chunked loss": plan.choices.get("loss") == "fused",
        f"{run.local_steps} local steps": run.local_steps > 1,
        "PowerSGD": run.compression != "none",
        "load balancing": plan.scenario.cluster.machines and run.balance == "speed",
    }
    return " + ".join(part for part, applies in parts.items() if applies)


def choices_words(plan: Plan, naming: Naming = keyword) -> str:
    """A plan's choices as a user would type them."""
    unsaid = {**_UNSAID, "loss": plan.scenario.training.kernels}
    return settings_words({name: value for name, value in plan.choices.items() if value != unsaid.get(name)}, naming)


def _how(plan: Plan, start: Scenario, naming: Naming) -> str:
    """The settings to give, or what to change in the job's own config."""
    if start.job is None:
        return choices_words(plan, naming)
    edits = edit_words(start, _differences(plan, start), naming, whole=True)
    return f"Set {edits}" if edits else "Your config is this plan already."


def _differences(plan: Plan, start: Scenario) -> dict[str, Any]:
    now = vars(start.training) | {"loss": start.training.loss or start.training.kernels}
    changes = {name: value for name, value in plan.choices.items() if value != now[name]}
    if changes.get("strategy") == "single" and now["strategy"] == "ddp":  # on one replica they are the same
        del changes["strategy"]
    return changes


def _instead(plan: Plan, best: Plan, naming: Naming) -> str:
    """What another plan changes."""
    return edit_words(best.scenario, _differences(plan, best.scenario), naming)


def nothing_fits(plans: Plans, naming: Naming = keyword) -> tuple[str, list[str]]:
    """The closest plan with a heading, and each remedy with what it costs.

    A remedy names only what the user must change: the planner finds the rest.
    """
    closest = plans.ranking.closest
    needs = words.memory_words(closest)
    costs: dict[str, str] = {}
    for change in plans.ranking.remedies:
        own = {name: value for name, value in change.settings.items() if name not in plans.search.free}
        costs.setdefault(edit_words(plans.scenario, own or change.settings, naming), words.change_cost(change))
    opening = f"Nothing fits: the closest plan ({label(closest)}) needs {needs}.\n{words.remedies_heading(bool(costs))}"
    return opening, [f"{way}  ({cost})" if cost else way for way, cost in costs.items()]


def _by_hand_words(plan: Plan) -> str:
    run = plan.scenario.training
    if run.tp * run.pp > 1:
        return "custom code that splits the model"
    return f"a library that splits {'each sample' if run.cp > 1 else 'the experts'}"


def _why(plans: Plans, naming: Naming) -> Iterator[str]:
    best = plans.recommended
    if best is None:
        opening, remedies = nothing_fits(plans, naming)
        yield from opening.splitlines()
        yield from (f"  {remedy}" for remedy in remedies)
        yield from _without_slowest(plans, plans.ranking.closest, naming)
        return
    start = f"It fits only with {_by_hand_words(best)}" if best.needs_custom_code else "Recommended"
    memory = f"{number(best.needed_gib)} of {number(words.capacity_gib(best))} GiB"
    yield f"{start}: {label(best)}, at {words.throughput(best)}, in {memory}."
    yield f"  {_how(best, plans.scenario, naming)}"
    if not best.surely_fits:
        yield "It may not fit: try it before you buy."
        yield from _ways_to_make_room(plans, best, naming)
    yield from _rivals(plans.ranking, best, naming)
    yield from _without_slowest(plans, best, naming)


def _ways_to_make_room(plans: Plans, best: Plan, naming: Naming) -> Iterator[str]:
    """What the search left out, but would surely fit."""
    if plans.scenario.job is not None:
        return
    ways: list[tuple[str, Any, str]] = []
    if "checkpointing" in plans.search.free and not plans.search.offloads_checkpoints:
        ways.append(("checkpointing", "offloaded", "which few tools have"))
    if best.step.inputs.recipe.expert_targets and "lora_on_experts" not in plans.scenario.stated:
        ways.append(("lora_on_experts", False, "which changes what is learned"))
    for name, value, cost in ways:
        other = plans.ranking.fixing(**{name: value}).best_printed
        if other and other.surely_fits:
            yield f"With {naming(name, value)}, {cost}, it surely fits and is {as_fast(other.speed_over(best))}."


def _rivals(ranking: Ranking, best: Plan, naming: Naming) -> Iterator[str]:
    """The plans that a user may prefer to the recommended one: faster, riskier, simpler, or split by hand."""
    safe, plain, by_hand = ranking.fastest_safe, ranking.plain, ranking.best_by_hand
    if safe and safe.speed_over(best) > LEAST_LEAD:
        unmeasured = safe.gain_from_casts(best) > CLOSE_CALL
        probably = "" if surely_faster(safe.step, best.step) and not unmeasured else "probably "
        speed = probably + as_fast(safe.speed_over(best))
        yield f"With {_instead(safe, best, naming)} it is {speed}, but takes more setting up ({label(safe)})."
        if unmeasured:
            yield "  Its 16-bit weights are taken to save autocast's work, which no published run measures."
    for fastest in ranking.fastest_printed(1):
        if not fastest.surely_fits and fastest.speed_over(safe or best) > LEAST_LEAD:
            risk = f"may need {number(fastest.device_gib_high)} GiB"
            yield f"With {_instead(fastest, best, naming)} it is {as_fast(fastest.speed_over(best))}, but {risk}."
    if plain and plain is not best:
        how = _how(plain, ranking.search.scenario, naming)
        risk = "" if plain.surely_fits else ", and may not fit"
        yield f"The plain plan ({label(plain)}) is {as_fast(plain.speed_over(best))}{risk}: {how}"
    if by_hand and by_hand is not best:
        speed = as_fast(by_hand.speed_over(best))
        used = ",".join(name for name in DEGREES if name in ranking.by_hand and by_hand.choices.get(name, 1) > 1)
        fit = ", and surely fits" if by_hand.surely_fits > best.surely_fits else ""
        yield (
            f"With {_by_hand_words(by_hand)} ({label(by_hand)}) it is {speed}{fit}. "
            f"To plan for that, give {naming('search', used)}."
        )


def _without_slowest(plans: Plans, joined: Plan, naming: Naming) -> Iterator[str]:
    if fewer := plans.without_slowest:
        yield words.without_words(joined.step, fewer.step, fewer.scenario.cluster)
        if not joined.fits or cluster_rate(fewer.step) > cluster_rate(joined.step):
            machines = settings_words({"machines": fewer.scenario.cluster.layout}, naming)
            yield f"  {machines}{' ' if naming is flag else ', '}{choices_words(fewer, naming)}"
    elif joined.cards and joined.fits:
        yield "It needs all these cards: no plan that runs as printed fits without the slowest."


def host_doubt(plan: Plan, naming: Naming) -> str:
    """For a plan with `other_hosts`: what is unknown about the machine, and how to give it."""
    if plan.scenario.cluster.cpu_family:
        return f"Machines with this CPU have two outcomes: give {naming('numa_nodes', None)} to say which."
    return f"The speed depends on the machine: give {naming('cpu', None)} or {naming('host', None)}."


def _on_other_hosts(plan: Plan, naming: Naming) -> Iterator[str]:
    if plan.other_hosts:
        rate = f"{plan.unit}_per_s_per_gpu"
        speeds = "; ".join(f"{number(host.step.results()[rate])} on {host.label}" for host in plan.other_hosts)
        yield f"{host_doubt(plan, naming)} In {plan.unit}/s per GPU, this plan gives {speeds}."


def plan_notes(plans: Plans) -> Iterator[Note]:
    """Of the recommended plan. A comparison repeats these."""
    best, wanted = plans.recommended, plans.search.samples
    if best is None:
        yield from (*attention_notes(plans.scenario), *unmodelled_remedies(plans.scenario))
        return
    if best.choices["checkpointing"] == "offloaded" and "checkpointing" in plans.search.free:
        yield Note("assumed", "offloaded_checkpoints", "This plan keeps its activation checkpoints in the host's RAM.")
    if best.global_batch_samples != wanted:
        in_tokens = best.unit == "tokens" and not plans.ranking.batch_assumed
        unit, size = ("tokens", best.scenario.tokens_per_sample) if in_tokens else ("samples", 1)
        batch = f"{best.global_batch_samples * size:,.0f} {unit}, not {wanted * size:,.0f}"
        text = f"Each replica takes whole micro-batches, so the global batch is {batch}."
        yield Note("assumed" if plans.ranking.exact else "detail", "rounded_batch", text)
    if best.choices["checkpointing"] == "selective" and best.step.inputs.recipe.flash:
        kept, repeated = best.step.constants.selective_saved, best.step.constants.selective_recompute
        text = f"this plan keeps {kept:.0%} of the activations, and repeats {repeated:.0%} of the forward pass"
        yield Note("detail", "selective", f"Selective checkpointing differs between code bases: {text}.")
    yield from best.typed_notes


def _better_batch(ranking: Ranking, best: Plan, naming: Naming) -> Iterator[str]:
    if other := ranking.at_better_batch:
        batch, speed = naming("global_batch_samples", other.global_batch_samples), as_fast(other.speed_over(best))
        yield f"{batch} divides better among these GPUs, and allows {label(other)} ({speed})."


def _notes(plans: Plans, naming: Naming, details: bool) -> list[str]:
    said, best = [], plans.recommended
    if plans.ranking.batch_assumed:
        ways = f"{naming('global_batch_tokens', None)} or {naming('global_batch_samples', None)}"
        said.append(f"Assumed: a global batch of {number(plans.search.samples)} samples. Give yours as {ways}.")
    in_loss = (
        one for plan in shown_plans(plans, SHOWN_PLANS) for applies, one in learning_notes(plan.scenario) if applies
    )
    notes = [one for one in (*plan_notes(plans), *in_loss) if details or one.kind not in ("detail", "range")]
    said += sentences(notes, naming)
    if details and (searched := [name for name in SEARCHABLE if name in plans.search.free]):
        said.append(f"Searched: {names_words(searched, naming)}. Everything else stayed fixed.")
    if best:
        said += [*_on_other_hosts(best, naming), *_better_batch(plans.ranking, best, naming)]
    return said + job_notes(plans.scenario, naming, plans.search.free)


def shown_plans(plans: Plans, count: int) -> list[Plan]:
    """The fastest that run as printed, the recommended plan, and the best with custom code."""
    found = [*plans.ranking.fastest_printed(count), *filter(None, [plans.recommended, plans.ranking.best_by_hand])]
    return sorted(dict.fromkeys(found), key=lambda plan: -plan.samples_per_s_per_gpu)


def _table(plans: Plans, count: int) -> list[list[str]]:
    """Searched settings that do not vary are left out."""
    best, shown = plans.recommended, shown_plans(plans, count)
    asked = [name for name in ON_REQUEST[:4] if len({plan.choices.get(name) for plan in shown}) > 1]
    if len({plan.choices["offload"] for plan in shown} - {"none"}) > 1:  # their labels do not say what is offloaded
        asked.append("offload")
    rows = [["", "plan", "batch", "checkpoint", *asked, f"{shown[0].unit}/s per GPU", "step", "GiB"]]
    for plan in shown:
        run, (middle, low, high) = plan.scenario.training, map(number, words.rates(plan))
        settings = [f"{run.micro_batch} x {run.grad_accum}", run.checkpointing, *(plan.choices[n] for n in asked)]
        speed = middle if len(asked) > 1 else f"{middle} ({low} to {high})"
        memory = number(plan.needed_gib) + ", may not fit" * (not plan.surely_fits)
        mark = "*" if plan is best else "+" if plan.needs_custom_code else ""
        rows.append([mark, label(plan), *settings, speed, duration(plan.step_time_s), memory])
    return rows


def _caption(plans: Plans) -> str:
    custom = "; + needs custom code" if plans.ranking.best_by_hand not in (None, plans.recommended) else ""
    return f"The fastest plans (* recommended{custom}; batch is micro-batch x accumulation):"


def plans_text(plans: Plans, naming: Naming = keyword, details: bool = False, launch: bool = False) -> str:
    count, best = DETAILED_PLANS if details else SHOWN_PLANS, plans.recommended
    blocks, said = [wrapped("\n".join(_why(plans, naming)), "  ")], _notes(plans, naming, details)
    if best:
        blocks += [lined_up(words.share_rows(best, "needed_gib"))] if best.cards else []
        blocks.append(f"{_caption(plans)}\n{lined_up(_table(plans, count))}")
        if details:
            said.insert(0, ": ".join(words.limit(best)))
        if naming is flag:
            code = "" if launch else "--launch shows how to run it, "
            said.append(f"More: {code}--details gives the reasons, and --json every plan.")
    return "\n\n".join(filter(None, [*blocks, wrapped("\n".join(said), "  ")]))


def plans_html(plans: Plans) -> str:
    best, short = plans.recommended, _notes(plans, keyword, details=False)
    return render(
        "buying.html",
        lines=plans.why.splitlines(),
        caption=_caption(plans) if best else "",
        rows=_table(plans, SHOWN_PLANS) if best else [],
        shares=words.share_rows(best, "needed_gib") if best else [],
        notes=short,
        folds={"Details": {"notes": [text for text in plans.notes if text not in short]}}
        | ({"How to run the recommended plan": {"code": best.launch_settings()}} if best else {}),
    )
