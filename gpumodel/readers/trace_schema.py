"""What a saved trace must be. pydantic is slow to import: import this module where a file is read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, get_args

from gpumodel.core.trace import Precision, Trace
from gpumodel.errors import InputError, printable
from gpumodel.readers.schema import Form, checked

MOST = 1e24  # of a factor
MOST_PARAMS = 10**15
MOST_TEXT = 300


class _Saved(Form, extra="forbid"):
    trace: Trace


def checked_trace(data: Any) -> Trace:
    try:
        trace = checked(_Saved, {"trace": data}).trace
        for name, sound in _conditions(trace):
            if not sound:
                raise InputError(f"trace.{name}: not possible.")
    except InputError as fault:
        raise InputError(f"{fault} The trace is damaged: make it again.") from None
    return trace


def _conditions(trace: Trace) -> Iterator[tuple[str, bool]]:
    yield from _in_range("", trace)
    outside = trace.params - trace.block_params
    yield "params", trace.frozen_params < trace.params and trace.idle_params < trace.params and outside >= 0
    yield "frozen_block_params", trace.frozen_block_params <= min(trace.frozen_params, trace.block_params)
    yield "frozen_params", trace.frozen_params - trace.frozen_block_params <= outside
    yield "embedding_params", max(trace.embedding_params, trace.cast_params) <= outside
    yield "passes", sorted(passes.precision for passes in trace.passes) == sorted(get_args(Precision))
    for passes in trace.passes:
        yield "passes.kernels", 0 < len(passes.kernels) < 1000
        yield "passes.kernels.faces", all(len(one.faces) == 1 for one in passes.kernels if one.kind == "attention")


def _in_range(name: str, value: Any) -> Iterator[tuple[str, bool]]:
    if dataclasses.is_dataclass(value):
        for field, inner in vars(value).items():
            yield from _in_range(f"{name}.{field}".lstrip("."), inner)
    elif isinstance(value, tuple):
        yield name, len(value) <= 6 or not isinstance(value[0], float)  # a polynomial's terms
        for inner in value:
            yield from _in_range(name, inner)
    elif isinstance(value, str):
        yield name, len(value) <= MOST_TEXT and value == printable(value)
    else:
        yield name, 0 <= value <= (MOST if isinstance(value, float) else MOST_PARAMS)
