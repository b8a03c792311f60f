"""The model against published measurements, each predicted with constants that never saw its source."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.batch import Batch
from gpumodel.analysis.uncertainty import results_with_ranges
from gpumodel.calibration.measurements import column, family_of
from gpumodel.calibration.published import by_row, inference_runs, stored_folds, training_runs
from gpumodel.calibration.rigs.calibrate import fit_factors
from gpumodel.core.arrays import Array
from gpumodel.core.timing.step import BOTTLENECKS, Step
from gpumodel.reports.words import lined_up

if TYPE_CHECKING:
    import pandas as pd

BASELINE_MFU = 0.4
TARGETS = {  # for the median error
    "Throughput, all rows": 0.14,
    "One GPU": 0.11,
    "Several GeForce cards": 0.25,
    "Several nodes": 0.18,
    "bus_gb_s known": 0.10,
    "After two of its own runs": 0.07,
    "Inference: decode": 0.15,
    "Inference: prefill": 0.25,
    "Peak memory": 0.08,
}


def error(predicted: Array, measured: Array) -> Array:
    """Twice too fast and twice too slow are both 100% off."""
    return np.maximum(predicted / measured, measured / predicted) - 1


def training_errors() -> pd.DataFrame:
    """A row for each published run. Rates are samples a second per GPU."""
    import pandas as pd

    runs = training_runs()
    left_out = by_row(runs.rows, stored_folds())
    found = runs.batch.map(lambda inputs, rows: results_with_ranges(Step(inputs, left_out(rows))))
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
        predicted_gib=runs.predicted_memory(left_out)["gib"],
        out_of_memory=runs.out_of_memory,
        fits=found["fits"] > 0,
    )


def inference_errors() -> pd.DataFrame:
    """A row for each published prefill or decode rate, in tokens a second."""
    import pandas as pd

    runs = inference_runs()
    found = runs.predicted(by_row(runs.rows, stored_folds()))
    labels = ("id", "source", "url", "gpu", "model", "engine", "weight_format")
    table = pd.DataFrame([{name: row[name] for name in labels} for row in runs.rows])
    phases = []
    for phase, measured in runs.tokens_per_s.items():
        middle, low, high = (found[f"{phase}_tokens_per_s{end}"] for end in ("", "_low", "_high"))
        phases.append(table.assign(phase=phase, measured=measured, predicted=middle, low=low, high=high))
    rates = pd.concat(phases, ignore_index=True).dropna(subset="measured")
    return rates.assign(error=error(rates["predicted"], rates["measured"]))


def calibrated_errors() -> pd.DataFrame:
    """For each source and kind of GPU: fit a rig to two runs, with its fewest and its most GPUs, and predict the rest.

    Among runs with equally many GPUs, the first in the table stands for the fewest, and the last for the most.
    """
    import pandas as pd

    runs, table = training_runs(), training_errors().dropna(subset="measured")
    parts = []
    for _, group in table.groupby(["source", "gpu"], sort=False):
        if len(group) < 3:
            continue
        first, *others, last = group.sort_values("gpus", kind="stable").index.tolist()
        constants = stored_folds()[family_of(group["source"].iloc[0])]
        given = [runs.all_inputs[first], runs.all_inputs[last]]
        times = [
            Step(inputs).samples_per_gpu / rate
            for inputs, rate in zip(given, runs.samples_per_s[[first, last]], strict=True)
        ]
        factors, uncertainty = fit_factors(given, times, constants)
        batch = Batch(
            [dataclasses.replace(runs.all_inputs[row], factors=factors, uncertainty=uncertainty) for row in others]
        )
        found = batch.map(lambda inputs, _, constants=constants: results_with_ranges(Step(inputs, constants)))  # type: ignore[misc]
        ends = {
            name: found[f"samples_per_s_per_gpu{end}"]
            for name, end in (("predicted", ""), ("low", "_low"), ("high", "_high"))
        }
        parts.append(group.loc[others].rename(columns={"error": "error_before"}).assign(**ends))
    rest = pd.concat(parts)
    return rest.assign(error=error(rest["predicted"], rest["measured"]))


def in_groups(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        "Throughput, all rows": runs,
        "One GPU": runs[runs["gpus"] == 1],
        "Several GeForce cards": runs[runs["geforce"] & (runs["gpus"] > 1)],
        "Several nodes": runs[runs["nodes"] > 1],
        "bus_gb_s known": runs[runs["bus_known"]],
    }


def _figures(rows: pd.DataFrame) -> dict[str, Any]:
    return {
        "rows": len(rows),
        "median": rows["error"].median(),
        "p90": rows["error"].quantile(0.9),
        "inside": rows["measured"].between(rows["low"], rows["high"]).mean(),
        "width": (rows["high"] / rows["low"]).median(),
    }


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """Errors row by row, and their summaries. An error is max(predicted / measured, measured / predicted) - 1."""

    training: pd.DataFrame
    inference: pd.DataFrame
    calibrated: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """For each group: the median and 90th-percentile error, the share inside the range, and its high over low."""
        import pandas as pd

        timed, inference = self.training.dropna(subset="measured"), self.inference
        groups = {
            **in_groups(timed),
            "After two of its own runs": self.calibrated,
            **{f"Inference: {phase}": rates for phase, rates in inference.groupby("phase")},
        }
        rows = {name: _figures(group) for name, group in groups.items()}
        memory = error(self.training["predicted_gib"], self.training["measured_gib"]).dropna()
        baseline = f"Baseline: 6 x parameters x tokens at {BASELINE_MFU:.0%} of peak"
        for name, errors in (("Peak memory", memory), (baseline, error(timed["baseline"], timed["measured"]))):
            rows[name] = {"rows": len(errors), "median": errors.median(), "p90": errors.quantile(0.9)}
        return pd.DataFrame.from_dict(rows, orient="index").assign(target=pd.Series(TARGETS))

    def sources(self) -> pd.DataFrame:
        """The same for each source, with `bias`: the median of predicted over measured."""
        import pandas as pd

        timed = self.training.dropna(subset="measured")
        rows = {
            source: {**_figures(group), "bias": (group["predicted"] / group["measured"]).median()}
            for source, group in timed.groupby("source")
        }
        return pd.DataFrame.from_dict(rows, orient="index").sort_values("median")

    def fit_counts(self) -> dict[str, int]:
        right, failed = self.training["fits"] != self.training["out_of_memory"], self.training["out_of_memory"]
        counts = {
            "rows": len(right),
            "right": right.sum(),
            "out_of_memory": failed.sum(),
            "foreseen": right[failed].sum(),
        }
        return {name: int(count) for name, count in counts.items()}

    def headline(self) -> str:
        """The summary as a Markdown table."""
        lines = [
            "| Left out by source | Rows | Median error | Target | 90th percentile | Inside the range | High / low |"
        ]
        lines.append("|---|--:|--:|--:|--:|--:|--:|")
        for name, row in self.summary().iterrows():
            cells = (
                ("rows", ".0f"),
                ("median", ".1%"),
                ("target", ".0%"),
                ("p90", ".0%"),
                ("inside", ".0%"),
                ("width", ".2f"),
            )
            texts = ["" if np.isnan(row[cell]) else format(row[cell], form) for cell, form in cells]
            lines.append(f"| {name} | {' | '.join(texts)} |")
        fit = self.fit_counts()
        lines.append(
            f"\n`fits` is right for {fit['right']} of {fit['rows']} rows ({fit['right'] / fit['rows']:.1%}; "
            f"target 95%), and for {fit['foreseen']} of the {fit['out_of_memory']} that ran out of memory."
        )
        return "\n".join(lines)

    def __repr__(self) -> str:
        shares = dict.fromkeys(("median", "p90", "inside"), "{:.0%}".format) | dict.fromkeys(
            ("width", "bias"), "{:.2f}".format
        )
        worst = self.training.nlargest(10, "error").assign(ratio=lambda rows: rows["predicted"] / rows["measured"])
        return "\n".join(
            [
                _aligned(self.headline()),
                "\nEach source (bias: predicted over measured)",
                self.sources().to_string(formatters=shares),
                "\nThe worst rows (ratio: predicted over measured)",
                worst[["id", "gpu", "gpus", "model", "bottleneck", "ratio"]].round(2).to_string(index=False),
            ]
        )


def _aligned(markdown: str) -> str:
    """A Markdown table in columns, for a terminal."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines() if line.startswith("| ")]
    return f"{lined_up(rows)}\n\n{markdown.splitlines()[-1]}"


def validate() -> Validation:
    """Predict every published run with constants that were fitted without its source."""
    return Validation(training_errors(), inference_errors(), calibrated_errors())
