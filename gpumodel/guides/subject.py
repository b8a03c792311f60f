"""What a claim is about: settings, and the card, cluster, training step or inference run that they describe."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpumodel.analysis import caveats
from gpumodel.analysis.scenario import SETTINGS, WORK, Scenario
from gpumodel.analysis.what_if import helpful_changes
from gpumodel.core.step import Step
from gpumodel.errors import InputError, shown
from gpumodel.heterogeneous.step import step_of
from gpumodel.inference.infer import INFERENCE_SETTINGS, Served, infer
from gpumodel.inputs.as_numbers.hardware import FORMAT_BITS
from gpumodel.inputs.cluster import FABRIC_PEERS, HOST_SETTINGS, SIZE, Cluster
from gpumodel.inputs.gpu import FIGURES, GPU
from gpumodel.inputs.hosts import KINDS
from gpumodel.inputs.model import Model, Operator
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import Setting, name_and_value, refuse_unknown, settings_of
from gpumodel.planning.prices import PRICES, Costs, Prices, as_typed
from gpumodel.reports.notes import Note

Settings = Mapping[str, Any]

_CARD = {**FIGURES, "tma": settings_of(GPU)["tma"]}
CLAIM_SETTINGS: dict[str, Setting] = {
    **SETTINGS,
    **INFERENCE_SETTINGS,
    **_CARD,
    "number_format": Setting(str, "The format of a rated figure. Default: fp16", tuple(FORMAT_BITS)),
    **PRICES,
    **WORK,
    "samples": Setting(float, "Samples to train on, in place of tokens", most=1e18),
    "rack_units": Setting(float, "A node's height", most=100),
    "cpu_slowdown": Setting(float, "How many times longer the host takes than a usual one", least=0.01, most=100),
}

_BELONGS_TO = (  # settings that lose their meaning when one of these changes
    (("gpu",), (*_CARD, "card_price_usd", "rent_usd_per_gpu_hour")),
    ((*SIZE, *HOST_SETTINGS), ("bus_gb_s",)),
    (("model",), (*settings_of(Model), "operators")),
)


class MissingError(Exception):
    """A figure that cannot be computed. The message says what is missing."""


def checked(settings: Settings) -> dict[str, Any]:
    """Each setting in standard form. Empty text stands for 'not stated'."""
    refuse_unknown(settings, [*CLAIM_SETTINGS, "operators"])
    return {name: _checked(name, value) for name, value in settings.items()}


def _checked(name: str, value: Any) -> Any:
    if value is None or (isinstance(value, str) and not value):
        return None
    if name == "operators":
        if not isinstance(value, list | tuple) or not all(isinstance(one, Mapping | Operator) for one in value):
            raise InputError(f"operators: {shown(value)} is not allowed. Use a list of {{ name, flops, bytes }}.")
        return [one if isinstance(one, Operator) else Operator(**one) for one in value]
    if isinstance(value, np.ndarray | list | tuple | range | Mapping):
        raise InputError(f"{name}: {shown(value)} is not allowed. Give one value; to try several, use solve and over.")
    return CLAIM_SETTINGS[name].check(name, as_typed(name, value))


def typed_changes(words: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """From words such as bus_gb_s=15 and versus.gpu=3090: the changes to the first scenario, and to the second."""
    first: dict[str, str] = {}
    second: dict[str, str] = {}
    for name, value in map(name_and_value, words):
        (second if name.startswith("versus.") else first)[name.removeprefix("versus.")] = value
    return checked(first), checked(second)


def overlaid(base: Settings, changes: Settings) -> dict[str, Any]:
    """`base` with `changes`. One card's figures or NVLink, or one machine's bus bandwidth, do not pass to another."""
    changed = {name for name, value in changes.items() if value != base.get(name)}
    dropped = {name for owners, names in _BELONGS_TO if changed.intersection(owners) for name in names}
    if "gpu" in changed and base.get("intra_link") in FABRIC_PEERS:
        dropped.add("intra_link")
    if "host" in changed and changes["host"] not in (None, *KINDS):  # a measured machine has its own CPU
        dropped.update(("cpu", "sockets", "numa_nodes"))
    kept = {name: value for name, value in base.items() if name not in dropped}
    return {name: value for name, value in {**kept, **changes}.items() if value is not None}


@dataclasses.dataclass
class Subject:
    settings: Settings
    measured_rig: Rig | None = None
    own_gpus: Sequence[GPU] = ()  # they replace listed cards of the same name

    def _among(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name in names}

    def needs(self, name: str) -> Any:
        if name not in self.settings:
            raise InputError(f"{name}: missing, and this metric needs it. Give it in the scenario.")
        return self.settings[name]

    @functools.cached_property
    def _stated(self) -> Cluster:
        """The hardware is the same for any model, and a claim about a card names none."""
        return Scenario.of("gpt2", gpus=self.own_gpus, **self._among({*settings_of(Cluster), *FIGURES})).given

    @property
    def gpu(self) -> GPU:
        return self._stated.gpu

    @property
    def rig(self) -> Rig | None:
        """A rig says nothing of other cards, or of a host that the claim describes itself."""
        rig = self.measured_rig
        if rig is None or self._among(HOST_SETTINGS) or rig.is_of_another_card(self.gpu):
            return None
        return rig

    @property
    def cluster(self) -> Cluster:
        return self._stated if self.rig is None else self.rig.fill(self._stated)

    def _workload(self, names: Collection[str]) -> dict[str, Any]:
        settings = self._among(set(names) - set(FIGURES) - set(settings_of(Cluster)))
        if "operators" in self.settings:
            settings["model"] = Model(operators=self.settings["operators"])
        return settings

    @functools.cached_property
    def scenario(self) -> Scenario:
        scenario = Scenario.of(cluster=self._stated, rig=self.rig, **self._workload(SETTINGS))
        return scenario.with_work(**self._among(WORK))

    @functools.cached_property
    def costs(self) -> Costs:
        prices = Prices(**self._among(PRICES)).filled(self.cluster, ram_gib=0)
        return Costs(self.cluster, prices, prices.utilisation)

    @functools.cached_property
    def step(self) -> Step:
        inputs = self.scenario.step_inputs()
        slower = inputs.factors.host_overhead * self.settings.get("cpu_slowdown", 1)
        inputs.factors = dataclasses.replace(inputs.factors, host_overhead=slower)
        return step_of(inputs)

    @functools.cached_property
    def served(self) -> Served:
        return infer(cluster=self._stated, rig=self.rig, **self._workload(INFERENCE_SETTINGS))

    @property
    def host_unknown(self) -> bool:
        """Whether a timed step crosses the PCIe links of a host that nothing describes."""
        cluster = self.cluster
        stated = (getattr(cluster, name) is not None for name in ("host", "cpu", "gpus_per_uplink", "bus_gb_s"))
        on_pcie = cluster.gpus_per_node > 1 and cluster.nodes == 1 and cluster.link.startswith("pcie")
        return on_pcie and not cluster.p2p and not any(stated)

    @property
    def trains(self) -> bool:
        """Whether a metric has asked for its training step."""
        return "step" in vars(self)

    @property
    def serves(self) -> bool:
        return "served" in vars(self)

    @property
    def misfit(self) -> bool:
        return (self.trains and not self.step.fits) or (self.serves and not self.served.fits)

    def improvements(self, training: bool, keep: Collection[str]) -> list[Settings]:
        """Other settings for the same job on the same hardware, that make it fit or run faster."""
        if training:
            changes = helpful_changes(self.scenario, self.step, keep)
            return [change.settings for change in changes if change.kind not in ("method", "hardware")]
        stated = {"weight_format", "weight_bits"}.intersection([*keep, *self.settings])
        return [] if stated else [{"weight_format": name} for name in ("Q8_0", "Q4_K_M")]

    def notes(self) -> Iterator[Note]:
        if self.misfit:
            yield Note("warning", "misfit", f"this job does not fit the {self.gpu.name}'s memory.")
        if self.trains:
            yield from caveats.applying(self.scenario, self.step.inputs)
        for ran, own, others, kind in (
            (self.trains, SETTINGS, INFERENCE_SETTINGS, "inference"),
            (self.serves, INFERENCE_SETTINGS, SETTINGS, "training"),
        ):
            ignored = self._among(others.keys() - own.keys()) if ran else ()
            for name in ignored:
                yield Note("warning", "other_kind", f"{name} is a setting of {kind}, so it has no effect here.")
