"""What `gpumodel validate` prints."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gpumodel.reports.words import lined_up

if TYPE_CHECKING:
    from gpumodel.calibration.validate import Validation

_COLUMNS = {
    "rows": ("Rows", ".0f"),
    "median": ("Median error", ".1%"),
    "target": ("Target", ".0%"),
    "p90": ("90th percentile", ".0%"),
    "inside": ("Inside the range", ".0%"),
    "width": ("High / low", ".2f"),
}


def _summary(found: Validation) -> list[list[str]]:
    rows = [["Sources left out, and weighed equally", *(title for title, _ in _COLUMNS.values())]]
    for name, row in found.summary().iterrows():
        cells = ("" if math.isnan(row[key]) else format(row[key], form) for key, (_, form) in _COLUMNS.items())
        rows.append([str(name), *cells])
    return rows


def _fits(found: Validation) -> str:
    fit = found.fit_counts()
    return (
        f"`fits` is right for {fit['right_share']:.1%} of runs (target 95%), and for {fit['foreseen_share']:.0%} "
        f"of the {fit['out_of_memory']} that ran out of memory (target 80%).\n"
        f'With "may not fit", {fit["warned"]} of those get a warning, as do {fit["needless_share"]:.0%} of the runs '
        "that did fit."
    )


def headline(found: Validation) -> str:
    titles, *rows = (f"| {' | '.join(row)} |" for row in _summary(found))
    return "\n".join([titles, "|---|" + "--:|" * len(_COLUMNS), *rows, "", _fits(found)])


def report(found: Validation) -> str:
    shares = dict.fromkeys(("median", "p90", "inside"), "{:.0%}".format)
    ratios = dict.fromkeys(("width", "bias"), "{:.2f}".format)
    worst = found.training.nlargest(10, "error").assign(ratio=lambda rows: rows["predicted"] / rows["measured"])
    return "\n".join(
        [
            lined_up(_summary(found)),
            f"\n{_fits(found)}",
            "\nEach source (bias: predicted over measured)",
            found.sources().to_string(formatters=shares | ratios),
            "\nThe worst rows (ratio: predicted over measured)",
            worst[["id", "gpu", "gpus", "model", "bottleneck", "ratio"]].round(2).to_string(index=False),
        ]
    )
