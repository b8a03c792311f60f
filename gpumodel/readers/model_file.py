"""A Model as JSON: inside rigs and scenarios, and on its own as a saved trace. Reading one needs no PyTorch."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from gpumodel.core.trace import Precision, Trace
from gpumodel.errors import InputError, printable
from gpumodel.inputs.model import Model, Operator
from gpumodel.readers.saved import FileKind, non_default, plain_fields
from gpumodel.readers.text import FilePath

TRACE_FILE = FileKind("trace", 1, "Make one with `gpumodel model CONFIG --save FILE`.")
MOST = 1e24  # of a factor
MOST_PARAMS = 10**15
MOST_TEXT = 300


@functools.cache
def _trace_form() -> Any:
    from gpumodel.readers.schema import Form  # pydantic is slow to import

    class Traced(Form, extra="forbid"):
        trace: Trace

    return Traced


def model_to_dict(model: Any) -> dict[str, Any]:
    """The fields of a Model or a GPU that differ from their defaults."""
    fields = non_default(model)
    if "operators" in fields:
        fields["operators"] = list(map(non_default, model.operators))
    if "trace" in fields:
        fields |= _trace_form().model_construct(trace=model.trace).model_dump(mode="json", exclude_defaults=True)
    return fields


def model_from_dict(fields: Any) -> Model:
    plain = plain_fields("model", fields, nested=("operators", "trace"))
    if isinstance(plain.get("operators"), list):
        plain["operators"] = [Operator(**plain_fields("operators", op)) for op in plain["operators"]]
    if "trace" in plain:
        plain["trace"] = _checked_trace(plain["trace"])
    return Model(**plain)


def save_trace(model: Model, path: FilePath) -> None:
    """Write a traced model as JSON. The file works wherever a model is named, without PyTorch."""
    if not isinstance(model, Model) or model.trace is None:
        raise InputError("model: it is not traced, so there is no trace to save. A shape needs no PyTorch.")
    text = json.dumps(TRACE_FILE.stamped({"model": model_to_dict(model)}), separators=(",", ":"))
    TRACE_FILE.write(path, re.sub(r'(?={"(name|precision|kind)":)', "\n", text) + "\n")


def saved_model(content: Mapping[str, Any]) -> Model:
    """The model in a saved trace."""
    model = model_from_dict(TRACE_FILE.fields(content).get("model"))
    if model.trace is None:
        raise InputError("trace: missing. Trace the model again.")
    return model


def _checked_trace(data: Any) -> Trace:
    from gpumodel.readers.schema import checked

    try:
        trace = checked(_trace_form(), {"trace": data}).trace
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
