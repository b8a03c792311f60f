"""A control for every setting of a cluster and of training. One with no stops or choices here is a text box."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import traitlets

from gpumodel.analysis.scenario import SETTINGS
from gpumodel.errors import InputError
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.inputs.cluster import FABRIC_PEERS, link_name
from gpumodel.inputs.frameworks import STRATEGIES
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.inputs.hosts import KINDS, MeasuredHost, host_name, measured_hosts
from gpumodel.inputs.machines import read_machines
from gpumodel.inputs.model import Model
from gpumodel.inputs.settings import parse_count, settings_of
from gpumodel.inputs.training import Training
from gpumodel.readers.models import preset_names, read_model
from gpumodel.readers.saved import single
from gpumodel.reports.words import count
from gpumodel.views.examples import START
from gpumodel.views.labels import LABELS, SIZES, hint_of, label_of
from gpumodel.views.scenario_file import DEFAULTS, gpu_setting, model_setting
from gpumodel.views.screens import Field
from gpumodel.views.selectors import typed_number


def _doubling(first: int, last: int) -> list[int]:
    return [first * 2**power for power in range((last // first).bit_length())]


_SLIDERS: dict[str, list[Any]] = {
    "nodes": [1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128],
    "bus_gb_s": [0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 50, 100, 200, 400],
    "micro_batch": [*range(1, 9), 12, 16, 24, 32, 48, *_doubling(64, 1024)],
    "seq_len": _doubling(128, 131_072),
    "mean_seq_len": _doubling(32, 32_768),
    "grad_accum": _doubling(1, 512),
    "inter_gbps_per_node": [1, 2.5, 10, 25, 40, 50, *_doubling(100, 3200)],
    "power_limit_w": [*range(100, 701, 50)],
    "lora_rank": _doubling(4, 256),
    "loader_samples_per_s": [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000],
    "tp": _doubling(1, 16),
    "pp": [1, 2, 3, 4, 6, 8, 16],
    "virtual_stages": [1, 2, 3, 4, 6, 8],
    "cp": _doubling(1, 64),
    "ep": _doubling(1, 64),
    "local_steps": [1, 2, 5, 10, 30, 100, 500],
    "powersgd_rank": _doubling(1, 64),
}
_UNSTATED_AT = {"seq_len": 2047, "inter_gbps_per_node": 9} | dict.fromkeys(
    ("power_limit_w", "loader_samples_per_s", "mean_seq_len"), math.inf
)
"""Where on its slider 'not stated' sits, if not first: beside the value that it usually means."""
_MEASURED = {
    host.name: host
    for host in sorted(measured_hosts(), key=lambda host: (host.gpu != START["gpu"], host.gpu, -host.gpus_per_node))
}
_LISTS: dict[str, list[Any]] = {
    "model": [*preset_names(), *SIZES],
    "gpus_per_node": [*range(1, 9), 10, 12, 16],
    "host": [*KINDS, *_MEASURED],
    "strategy": [name for name, strategy in STRATEGIES.items() if strategy.replicates],
    "gpu": [gpu.name for gpu in listed_gpus()],
    "intra_link": [*(f"pcie{gen}x{lanes}" for gen in (3, 4, 5) for lanes in (1, 4, 8, 16)), *FABRIC_PEERS],
    "sockets": [1, 2, 4],
    "gpus_per_uplink": [1, 2, 4, 8],
}
_WORK_STOPS = {"global_batch_tokens": _doubling(2**16, 2**24), "tokens": [10**power for power in range(6, 14)]}
FIXED_BATCHES = {"Batch per GPU": None, "Global batch": 2**20}


def as_typed(name: str, text: str) -> Any:
    """The number that was typed for a numeric setting, such as 4,096 for '4k'. Any other text stays as it is."""
    is_numeric = name not in SETTINGS or SETTINGS[name].kind in (int, float)
    number = typed_number(text, 1024 if name.endswith(("_len", "_batch_tokens")) else 1000) if is_numeric else None
    return text.strip() if number is None else number


def checked(name: str, value: Any) -> Any:
    """A setting's value as its control holds it."""
    if value is None or value is DEFAULTS.get(name):
        if name not in DEFAULTS:
            raise InputError(f"{name}: missing. Name one.")
        return DEFAULTS[name]
    if name == "model":
        return _truly_named(model_setting(_one_point(read_model(value))))
    if name == "gpu":
        return gpu_setting(_one_point(GPU.named(value)))
    if name == "host":
        return host_name(str(value))
    if name == "machines":
        return read_machines(value)
    if name in settings_of(Training):
        return getattr(Training(**{name: single(name, value)}), name)
    return link_name(value) if name == "intra_link" else SETTINGS[name].check(name, single(name, value))


def measured_host(name: str | None) -> MeasuredHost | None:
    """The measured machine that a value of `host` names."""
    return _MEASURED.get(name or "")


def _one_point(record: Any) -> Any:
    for name in settings_of(record.__class__):
        single(name, getattr(record, name))
    return record


def _truly_named(model: str | Model) -> str | Model:
    """A preset or a size whose figures were changed must not pass for the original."""
    if not isinstance(model, Model) or not (model.name in preset_names() or parse_count(model.name)):
        return model
    if model.name in preset_names() and shape_of(model) == shape_of(read_model(model.name)):
        return model  # an older file spells out the preset's defaults
    return dataclasses.replace(model, name=f"changed {model.name}")


class Control(traitlets.HasTraits):
    """A setting's `value`: any that is allowed, listed or not, with None for 'not stated'."""

    value: Any = traitlets.Any()

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.description = name, LABELS[name]
        declared = SETTINGS[name]
        values = (
            _SLIDERS.get(name) or _LISTS.get(name) or ((True, False) if declared.kind is bool else declared.choices)
        )
        self.kind = "slider" if name in _SLIDERS else "list" if values else "text"
        values = [None, *values] if DEFAULTS.get(name, "") is None else values
        self._listed = {label_of(name, value): value for value in values}
        self.implied: Any = None  # what the answer takes while nothing is stated

    @traitlets.validate("value")
    def _allowed(self, proposal: Any) -> Any:
        value = checked(self.name, proposal.value)
        if self.name in ("model", "gpu"):  # the user's own stay on offer
            self._listed[label_of(self.name, value)] = value
        return value

    @property
    def label(self) -> str:
        return label_of(self.name, self.value)

    @property
    def options(self) -> list[tuple[str, Any]]:
        options = list((self._listed | {self.label: self.value}).items())
        unstated = _UNSTATED_AT.get(self.name, 0)
        rising = self.kind == "slider" or self.name == "gpus_per_node"
        return sorted(options, key=lambda option: option[1] or unstated) if rising else options

    def named_apart(self, model: Model) -> str | Model:
        """An uploaded model, numbered if another in the list has its name."""
        own = checked("model", model)
        if isinstance(own, str):
            return own
        if own.name in preset_names():
            own = dataclasses.replace(own, name=f"uploaded {own.name}")
        offered = {getattr(value, "name", value): value for value in self._listed.values()}
        names = [own.name, *(f"{own.name} {number}" for number in range(2, len(offered) + 2))]
        renamed = (dataclasses.replace(own, name=name) for name in names)
        return next(one for one in renamed if offered.get(one.name, one) == one)

    def meant(self, text: str) -> Any:
        """The value for an option's words, or for what was typed."""
        text = text.strip()
        unstated = text.partition(":")[0] in ("", label_of(self.name, None))
        return self._listed.get(text, None if unstated else as_typed(self.name, text))

    def field(self) -> Field:
        """While nothing is stated, the box is empty, and what applies is its placeholder."""
        options = self.options
        labels, text, hint = [label for label, _ in options], self.label, hint_of(self.name)
        at, placeholder = labels.index(text), ""
        if self.value is None:
            text, placeholder = "", label_of(self.name, self.implied)
            labels[at] += f": {placeholder}" * (self.implied is not None)
        kind = "buttons" if self.name == "strategy" else self.kind
        field = Field(self.name, self.description, kind, text, (*labels,), at, hint, placeholder)
        if self.name == "host":
            field = field._replace(groups=tuple(_host_group(value) for _, value in options))
        if self.name == "host" and (host := measured_host(self.value)):
            field = field._replace(note=f"Measured: {host.bus_gb_s:.3g} GB/s", url=host.url)
        return field


def _host_group(name: str | None) -> str:
    host = measured_host(name)
    return f"Measured with {host.gpus_per_node} x {host.gpu}" if host else "Kinds of machine" * (name is not None)


def work_fields(work: Mapping[str, float]) -> list[Field]:
    """For the figure of added GPUs: what stays fixed, and how many tokens the job has."""
    fixed = "global_batch_tokens" in work
    fields = [Field("fixed", "As GPUs are added, keep the", "buttons", "", (*FIXED_BATCHES,), int(fixed))]
    fields = fields if work else []  # the model does not count tokens
    for name, label in {"global_batch_tokens": "Global batch, tokens", "tokens": "Tokens to train on"}.items():
        if name in work:
            words = count if name == "tokens" and work[name] in _WORK_STOPS[name] else "{:,.0f}".format
            stops = sorted({*_WORK_STOPS[name], work[name]})
            labels = tuple(map(words, stops))
            fields.append(Field(name, label, "slider", words(work[name]), labels, stops.index(work[name])))
    return fields
