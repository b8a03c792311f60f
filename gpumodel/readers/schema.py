"""The form of a saved file, checked by pydantic. That is slow to import: import this module where a file is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from gpumodel.errors import InputError, printable, shown, suggestion

F = TypeVar("F", bound="Form")


class Form(BaseModel, allow_inf_nan=False, defer_build=True):
    """An object with known keys. A null is the same as a key left out."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            raise InputError(f"{shown(data)} is not allowed. Use names with values.")
        for key in data:
            if key not in cls.model_fields:
                remedy = suggestion(str(key), cls.model_fields) or f" Use {', '.join(cls.model_fields)}."
                raise InputError(f"{shown(key)} is not a field here.{remedy}")
        needed = {name: None for name, field in cls.model_fields.items() if field.is_required()}
        return needed | {key: value for key, value in data.items() if value is not None}


def checked(form: type[F], data: Any, within: str = "") -> F:
    """`data` in this form, or one line on its first fault. `within` is the key that holds it."""
    try:
        return form.model_validate(data)
    except ValidationError as faults:
        fault = faults.errors()[0]
    keys = [key for key in (within, *fault["loc"]) if isinstance(key, str) and key.isidentifier()]
    if fault["type"] == "value_error":
        problem = str(fault["ctx"]["error"])
    elif fault["input"] is None:
        problem = "missing. Give it a value."
    else:
        problem = f"{shown(fault['input'])} is not allowed. {fault['msg'].replace('Input should', 'It should')}."
    raise InputError(printable(f"{'.'.join(keys)[:80]}: {problem}" if keys else problem))
