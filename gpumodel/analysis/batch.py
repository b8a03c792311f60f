"""Many different scenarios, timed in a few calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gpumodel.core.arrays import Array
from gpumodel.core.step_inputs import StepInputs
from gpumodel.core.tables import stack


class Batch:
    """Many steps' inputs, stacked into one for each kind of model, so that a few calls time them all."""

    def __init__(self, all_inputs: Sequence[StepInputs]) -> None:
        self.size = len(all_inputs)
        kinds: dict[object, list[int]] = {}
        for index, inputs in enumerate(all_inputs):
            kind = inputs.shape.kind, inputs.shape.operators, inputs.shape.trace, inputs.recipe.target_len is None
            kinds.setdefault((kind, getattr(inputs, "machines", None)), []).append(index)
        self.groups = [(np.array(rows), stack([all_inputs[row] for row in rows])) for rows in kinds.values()]

    def map(self, function: Callable[[StepInputs, Array], dict[str, Array]]) -> dict[str, Array]:
        """`function(inputs, rows)` for each group, with the last axis of its results put back in row order."""
        columns: dict[str, Array] = {}
        found = [(rows, function(inputs, rows)) for rows, inputs in self.groups]
        for name in found[0][1]:
            leading = np.broadcast_shapes(*(np.shape(results[name])[:-1] for _, results in found))
            columns[name] = np.empty((*leading, self.size))
            for rows, results in found:
                columns[name][..., rows] = results[name]
        return columns
