"""The model against published measurements, each predicted with constants that never saw its source."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.predict import Batch
from gpumodel.analysis.scenario import Scenario
from gpumodel.analysis.uncertainty import may_not_fit, results_with_ranges
from gpumodel.calibration.published import (
    TrainingRuns,
    by_row,
    column,
    equal_weights,
    family_of,
    inference_runs,
    measured_rows,
    quantile,
    scenario_of,
    stored_folds,
    training_runs,
)
from gpumodel.calibration.rigs.factors import fit_factors
from gpumodel.core.constants import Constants
from gpumodel.core.step import BOTTLENECKS
from gpumodel.core.step_inputs import StepInputs
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.hosts import host_measurements
from gpumodel.paths import DATA
from gpumodel.reports.words import lined_up
from gpumodel.vectorized.arrays import GB, Array

if TYPE_CHECKING:
    import pandas as pd

BASELINE_MFU = 0.4
DRAWS = 4  # of the two runs that a rig is given
CURRENT = "Current models: experts, linear attention, long samples"
TARGETS = {  # for the median error
    "Throughput, all rows": 0.14,
    "One GPU": 0.11,
    "Several GeForce cards": 0.22,
    "Several nodes": 0.16,
    "bus_gb_s known": 0.10,
    "After two of its own runs": 0.07,
    CURRENT: 0.25,
    "Inference: decode": 0.12,
    "Inference: prefill": 0.20,
    "Mixed GPUs": 0.25,
    "Bus bandwidth without P2P": 0.25,
    "Bus bandwidth with P2P": 0.12,
    "Peak memory": 0.08,
}
_COLUMNS = {  # of the printed summary: a title and a format
    "rows": ("Rows", ".0f"),
    "median": ("Median error", ".1%"),
    "p90": ("90th percentile", ".0%"),
    "inside": ("Inside the range", ".0%"),
    "width": ("High / low", ".2f"),
}


def error(predicted: Array, measured: Array) -> Array:
    """Twice too fast and twice too slow are both 100% off."""
    return np.maximum(predicted / measured, measured / predicted) - 1


def training_errors(runs: TrainingRuns | None = None) -> pd.DataFrame:
    """A row for each published run, of training.csv by default. Rates are samples per second per GPU."""
    import pandas as pd

    runs = runs or training_runs()
    left_out = by_row(runs.rows, stored_folds())

    def results(inputs: StepInputs, rows: Array) -> dict[str, Array]:
        step = step_of(inputs, left_out(rows))
        return {**results_with_ranges(step), "may_not_fit": may_not_fit(step)}

    found = runs.batch.map(results)
    memory = runs.predicted_memory(left_out)
    labels = ("id", "source", "url", "gpu", "model", "strategy", "precision", "framework")
    table = pd.DataFrame([{name: row[name] for name in labels} for row in runs.rows])
    cards = [inputs.device for inputs in runs.all_inputs]
    sample_flops = np.array([6 * inputs.shape.active_params * inputs.recipe.seq_len for inputs in runs.all_inputs])
    return table.assign(
        gpus=[inputs.fabric.gpus_per_node * inputs.fabric.nodes for inputs in runs.all_inputs],
        nodes=[inputs.fabric.nodes for inputs in runs.all_inputs],
        geforce=[card.consumer and not card.amd for card in cards],
        bus_known=~np.isnan(column(runs.rows, "bus_gb_s")),
        seq_len=[inputs.recipe.seq_len for inputs in runs.all_inputs],
        bottleneck=np.array(BOTTLENECKS)[found["bottleneck"].astype(int)],
        measured=runs.samples_per_s,
        predicted=found["samples_per_s_per_gpu"],
        low=found["samples_per_s_per_gpu_low"],
        high=found["samples_per_s_per_gpu_high"],
        error=error(found["samples_per_s_per_gpu"], runs.samples_per_s),
        baseline=BASELINE_MFU * np.array([card.linear.flops_per_s for card in cards]) / sample_flops,
        measured_gib=runs.memory_gib,
        predicted_gib=memory["gib"],
        low_gib=memory["low"],
        high_gib=memory["high"],
        out_of_memory=runs.out_of_memory,
        fits=found["fits"] > 0,
        may_not_fit=found["may_not_fit"] > 0,
    )


def inference_errors() -> pd.DataFrame:
    """A row for each published prefill or decode rate, in tokens per second."""
    import pandas as pd

    runs = inference_runs()
    found = runs.predicted(by_row(runs.rows, stored_folds("inference")))
    labels = ("id", "source", "url", "gpu", "model", "engine", "weight_format")
    table = pd.DataFrame([{name: row[name] for name in labels} for row in runs.rows])
    phases = []
    for phase, measured in runs.tokens_per_s.items():
        middle, low, high = (found[f"{phase}_tokens_per_s{end}"] for end in ("", "_low", "_high"))
        phases.append(table.assign(phase=phase, measured=measured, predicted=middle, low=low, high=high))
    rates = pd.concat(phases, ignore_index=True).dropna(subset="measured")
    return rates.assign(error=error(rates["predicted"], rates["measured"]))


def unfitted_errors(table: str) -> pd.DataFrame:
    """A row for each published run in diffusion.csv or unlike.csv. No constant is fitted on these."""
    import pandas as pd

    rows = []
    for row in measured_rows(table):
        saved = DATA / "measurements" / "traces" / f"{row['model']}.json"
        scenario = scenario_of(row | {"model": str(saved)} if saved.exists() else row)
        found = results_with_ranges(step_of(scenario.step_inputs()))
        middle, low, high = (found[f"samples_per_s_per_gpu{end}"] for end in ("", "_low", "_high"))
        labels = {name: row.get(name) for name in ("id", "source", "url", "gpu", "machines", "model", "intra_link")}
        measured = float(row["measured_samples_per_s_per_gpu"])
        rows.append({**labels, "measured": measured, "predicted": middle, "low": low, "high": high})
    return pd.DataFrame(rows).assign(error=lambda table: error(table["predicted"], table["measured"]))


def host_errors() -> pd.DataFrame:
    """A row for each large all-reduce on a described PCIe machine, predicted in GB/s without its lab's machines.

    The columns that start with job_ are the rate of a communication-bound job there. Its `job_measured` is the model's
    rate at the measured bus bandwidth, so those columns test the host model and not the rest.
    """
    import pandas as pd

    from gpumodel.calibration.fit.benchmarks import cluster_of, fit_collectives, fit_hosts, is_described
    from gpumodel.calibration.fit.solver import names_of, starting_values

    @functools.cache
    def without(lab: str) -> Constants:
        refitted = fit_hosts(fit_collectives(starting_values(), lab), [], lab)
        return fitted().replace(
            **{name: getattr(refitted, name) for name in names_of("collectives") + names_of("hosts")}
        )

    rows = []
    for host in host_measurements():
        job = Scenario.of("tinyllama-1.1b", cluster_of(host), strategy="fsdp", seq_len=256)
        step = step_of(job.step_inputs(), without(family_of(host.source)))
        if is_described(step.inputs.fabric):
            row = {name: getattr(host, name) for name in ("name", "source", "url", "cpu", "gpus_per_node", "p2p")}
            row |= zip(("predicted", "low", "high"), (rate / GB for rate in step.communication.link.speed), strict=True)
            results, told = results_with_ranges(step), step_of(job.replace(bus_gb_s=host.bus_gb_s).step_inputs())
            rates = (results[f"samples_per_s_per_gpu{end}"] for end in ("", "_low", "_high"))
            row |= zip(("job_predicted", "job_low", "job_high"), rates, strict=True)
            rows.append(row | {"measured": host.bus_gb_s, "job_measured": told.results()["samples_per_s_per_gpu"]})
    return pd.DataFrame(rows).assign(error=lambda table: error(table["predicted"], table["measured"]))


def calibrated_errors(training: pd.DataFrame) -> pd.DataFrame:
    """For each source and kind of GPU: fit a rig to two runs, and predict the rest. Each `draw` takes another two.

    One is drawn from the runs with the fewest GPUs, and one from those with the most.
    """
    import pandas as pd

    parts = []
    for (source, _), group in training.dropna(subset="measured").groupby(["source", "gpu"], sort=False):
        if len(group) < 3:
            continue
        fewest, most = (group.index[group["gpus"] == end] for end in (group["gpus"].min(), group["gpus"].max()))
        pairs = sorted({(min(one, other), max(one, other)) for one in fewest for other in most if one != other})
        drawn = np.resize(np.random.default_rng(0).permutation(len(pairs)), DRAWS)
        constants = stored_folds()[family_of(str(source))]
        found = {at: _after_two(group, list(pairs[at]), constants) for at in set(drawn)}
        parts += [found[at].assign(draw=draw) for draw, at in enumerate(drawn)]
    rest = pd.concat(parts)
    return rest.assign(error=error(rest["predicted"], rest["measured"]))


def _after_two(group: pd.DataFrame, pair: list[int], constants: Constants) -> pd.DataFrame:
    runs, others = training_runs(), group.drop(pair)
    given = [runs.all_inputs[row] for row in pair]
    times = [step_of(runs.all_inputs[row]).samples_per_gpu / runs.samples_per_s[row] for row in pair]
    factors, uncertainty = fit_factors(given, times, constants)
    rigged = (
        dataclasses.replace(runs.all_inputs[row], factors=factors, uncertainty=uncertainty) for row in others.index
    )
    found = Batch(list(rigged)).map(lambda inputs, _: results_with_ranges(step_of(inputs, constants)))
    middle, low, high = (found[f"samples_per_s_per_gpu{end}"] for end in ("", "_low", "_high"))
    return others.rename(columns={"error": "error_before"}).assign(predicted=middle, low=low, high=high)


def in_groups(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        "Throughput, all rows": runs,
        "One GPU": runs[runs["gpus"] == 1],
        "Several GeForce cards": runs[runs["geforce"] & (runs["gpus"] > 1)],
        "Several nodes": runs[runs["nodes"] > 1],
        "bus_gb_s known": runs[runs["bus_known"]],
        "Communication-bound runs": runs[runs["bottleneck"] == "communication"],
    }


def figures(rows: pd.DataFrame, predicted: str = "predicted") -> dict[str, Any]:
    """The errors of one column, and how the ranges hold, with each family of sources weighing the same."""
    weights, errors = equal_weights(rows["source"]), error(rows[predicted], rows["measured"])
    found = {"rows": len(rows), "median": quantile(errors, weights, 0.5), "p90": quantile(errors, weights, 0.9)}
    if predicted == "predicted":
        found["inside"] = np.average(rows["measured"].between(rows["low"], rows["high"]), weights=weights)
        found["width"] = quantile(rows["high"] / rows["low"], weights, 0.5)
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """Errors row by row, and their summaries. An error is max(predicted / measured, measured / predicted) - 1."""

    training: pd.DataFrame
    inference: pd.DataFrame
    calibrated: pd.DataFrame
    hosts: pd.DataFrame
    current: pd.DataFrame  # experts, linear attention and long samples, in the columns of `training`

    def summary(self) -> pd.DataFrame:
        """For each group: the median and 90th-percentile error, the share inside the range, and its high over low."""
        import pandas as pd

        timed = self.training.dropna(subset="measured")
        rows = {name: figures(group) for name, group in in_groups(timed).items()}
        draws = pd.DataFrame([figures(draw) for _, draw in self.calibrated.groupby("draw")])
        rows["After two of its own runs"] = {str(name): draws[name].mean() for name in draws}
        rows["After two of its own runs"]["rows"] = int(draws["rows"].max())
        rows[CURRENT] = figures(self.current.dropna(subset="measured"))
        rows |= {f"Inference: {phase}": figures(rates) for phase, rates in self.inference.groupby("phase")}
        rows["Traced diffusion models"] = figures(unfitted_errors("diffusion"))
        rows["Mixed GPUs"] = figures(unfitted_errors("unlike"))
        rows["Bus bandwidth without P2P"] = figures(self.hosts[~self.hosts["p2p"]])
        rows["Bus bandwidth with P2P"] = figures(self.hosts[self.hosts["p2p"]])
        job = {name: self.hosts[f"job_{name}"] for name in ("measured", "predicted", "low", "high")}
        rows["A communication-bound job on those machines"] = figures(self.hosts.assign(**job))
        for label, runs in (("Peak memory", self.training), ("Peak memory of current models", self.current)):
            peaks = runs.dropna(subset="measured_gib")
            in_gib = {name: peaks[f"{name}_gib"] for name in ("measured", "predicted", "low", "high")}
            rows[label] = figures(peaks.assign(**in_gib))
        rows[f"Baseline: 6 x parameters x tokens at {BASELINE_MFU:.0%} of peak"] = figures(timed, "baseline")
        return pd.DataFrame.from_dict(rows, orient="index").assign(target=pd.Series(TARGETS))

    def sources(self) -> pd.DataFrame:
        """The same for each source, with `bias`: the median of predicted over measured."""
        import pandas as pd

        timed = self.training.dropna(subset="measured")
        rows = {
            source: {**figures(group), "bias": (group["predicted"] / group["measured"]).median()}
            for source, group in timed.groupby("source")
        }
        return pd.DataFrame.from_dict(rows, orient="index").sort_values("median")

    def fit_counts(self) -> dict[str, float]:
        """Counts of runs, then shares with each family of sources weighing the same.

        A failure is `foreseen` if `fits` is false, and `warned` of if the answer is that or "may not fit".
        """
        runs = self.training.assign(right=self.training["fits"] != self.training["out_of_memory"])
        failed, ran = runs[runs["out_of_memory"]], runs[~runs["out_of_memory"]]
        warned = failed["right"] | failed["may_not_fit"]
        return {
            "rows": len(runs),
            "right": int(runs["right"].sum()),
            "out_of_memory": len(failed),
            "foreseen": int(failed["right"].sum()),
            "warned": int(warned.sum()),
            "right_share": float(np.average(runs["right"], weights=equal_weights(runs["source"]))),
            "foreseen_share": float(np.average(failed["right"], weights=equal_weights(failed["source"]))),
            "needless_share": float(np.average(ran["may_not_fit"], weights=equal_weights(ran["source"]))),
        }

    def _summary_rows(self) -> list[list[str]]:
        rows = [["Group of runs", *(title for title, _ in _COLUMNS.values())]]
        for name, row in self.summary().iterrows():
            cells = ("" if math.isnan(row[key]) else format(row[key], form) for key, (_, form) in _COLUMNS.items())
            rows.append([str(name), *cells])
        return rows

    def _fit_words(self) -> str:
        fit = self.fit_counts()
        return (
            f"`fits` is right for {fit['right_share']:.1%} of runs, and for {fit['foreseen_share']:.0%} "
            f"of the {fit['out_of_memory']} that ran out of memory.\n"
            f'With "may not fit", {fit["warned"]} of those get a warning, as do {fit["needless_share"]:.0%} of the '
            "runs that did fit."
        )

    def headline(self) -> str:
        """The summary as a Markdown table."""
        titles, *rows = (f"| {' | '.join(row)} |" for row in self._summary_rows())
        return "\n".join([titles, "|---|" + "--:|" * len(_COLUMNS), *rows, "", self._fit_words()])

    def __repr__(self) -> str:
        shares = dict.fromkeys(("median", "p90", "inside"), "{:.0%}".format)
        ratios = dict.fromkeys(("width", "bias"), "{:.2f}".format)
        worst = self.training.nlargest(10, "error").assign(ratio=lambda rows: rows["predicted"] / rows["measured"])
        return "\n".join(
            [
                lined_up(self._summary_rows()),
                f"\n{self._fit_words()}",
                "\nEach source (bias: predicted over measured)",
                self.sources().to_string(formatters=shares | ratios),
                "\nThe worst rows (ratio: predicted over measured)",
                worst[["id", "gpu", "gpus", "model", "bottleneck", "ratio"]].round(2).to_string(index=False),
            ]
        )


def validate() -> Validation:
    """Predict every published run with constants that were fitted without its source."""
    training = training_errors()
    current = training_errors(training_runs("current"))
    return Validation(training, inference_errors(), calibrated_errors(training), host_errors(), current)
