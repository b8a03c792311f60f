"""Where a model's parameters and FLOPs are, as a table."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.analysis.caveats import shape_notes
from gpumodel.analysis.describe import model_figures
from gpumodel.core.operators import forward_flops, operators, runs
from gpumodel.core.recipe import Recipe
from gpumodel.core.shape import shape_of
from gpumodel.inputs.model import Model
from gpumodel.reports.words import count, number


def model_report(model: Model, seq_len: int) -> Iterator[str]:
    shape, figures = shape_of(model), model_figures(model, seq_len)
    yield f"{model.name or 'The model'}: {model.family} family"
    yield from map(str, shape_notes(model, shape))
    yield from (f"  {name:<20}{value:>24,}" for name, value in figures.items())
    others = shape.params - shape.layer_params - shape.embedding_params
    yield "\nParameters"
    for name, size in (
        ("layers", shape.layer_params),
        ("embeddings", shape.embedding_params),
        ("head and others", others),
    ):
        if size > 0:
            yield f"  {name:<26}{count(size):>10}{size / shape.params:>8.1%}"
    yield "\nForward GFLOP of one sample, with the full attention square"
    for op in operators(shape, Recipe(1, seq_len, flash=False)):
        if flops := runs(op, shape) * op.flops:
            yield f"  {op.name:<26}{number(flops / 1e9):>10}{flops / forward_flops(shape, seq_len):>8.1%}"
