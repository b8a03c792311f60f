"""A grid of scenarios as a tidy table."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from gpumodel.analysis.caveats import MAY_NOT_FIT, caveats
from gpumodel.analysis.scenario import DAYS, RESULTS, SETTINGS, WORK, ModelLike, Scenario
from gpumodel.analysis.uncertainty import may_not_fit, results_with_ranges
from gpumodel.core.step import BOTTLENECKS
from gpumodel.errors import InputError
from gpumodel.heterogeneous.step import step_of
from gpumodel.inputs.cluster import Cluster, link_name, with_counts
from gpumodel.inputs.gpu import GPU
from gpumodel.inputs.machines import read_machines
from gpumodel.inputs.model import Model
from gpumodel.inputs.rig import Rig
from gpumodel.inputs.settings import Setting, refuse_unknown, settings_of
from gpumodel.inputs.training import Training
from gpumodel.readers.models import read_model
from gpumodel.readers.tables import own_gpus
from gpumodel.reports.words import with_progress
from gpumodel.vectorized.arrays import Array, anywhere

if TYPE_CHECKING:
    import pandas as pd

MOST_POINTS = 5_000_000
MOST_COMBINATIONS = 20_000  # of choices, each of which is one pass through the model
BLOCK_POINTS = 65_536  # timed at once: small enough to stay in the CPU's cache

AXES = {
    **SETTINGS,
    **WORK,
    "tokens_per_gpu": Setting(float, "micro_batch x seq_len / cp, varied at a fixed seq_len", most=1e12),
}
SIZES = ("gpu", "gpus_per_node", "nodes", "machines")  # the axes along which a speed-up is given
_LOOKUPS: dict[str, Callable[[Any], Any]] = {"model": read_model, "intra_link": link_name, "machines": read_machines}
_ONE_AT_A_TIME = settings_of(Model).keys() - {"params", "layers", "ffn", "vocab"}  # a model refuses some mixes of these


def sweep(
    model: ModelLike | Iterable[ModelLike] | None = None,
    cluster: Cluster | None = None,
    training: Training | None = None,
    *,
    rig: Rig | None = None,
    gpus: Any = None,
    **axes: Any,
) -> pd.DataFrame:
    """See `gpumodel.sweep`."""
    refuse_unknown(axes, AXES)
    if {"tokens_per_gpu", "micro_batch"} <= axes.keys():
        raise InputError("tokens_per_gpu: it sets micro_batch, which is also given. Use one of the two.")
    if "tokens_per_gpu" in axes and axes.get("global_batch_tokens") is not None:
        raise InputError("tokens_per_gpu: it cannot be used with global_batch_tokens. Use micro_batch.")
    own = own_gpus(gpus)
    if _is_axis(axes.get("machines")):  # a list is an axis here, and not one cluster's machines
        given = {"model": model, **axes, "machines": [read_machines(one, own) for one in axes["machines"]]}
        with_counts({**axes, "machines": next(iter(given["machines"]), None)})  # refuses cards that are given twice
    else:
        given = {"model": model, **with_counts(axes, own)}
    if _is_axis(given.get("gpu")):
        given["gpu"] = [_card(name, axes, own) for name in given["gpu"]]
    elif given.get("gpu") is not None:
        given["gpu"] = GPU.named(given["gpu"])
    fixed = {name: _checked(name, value) for name, value in given.items() if not _is_axis(value)}
    grid = _Grid({name: value for name, value in given.items() if _is_axis(value)}, _work_columns(given))
    fixed.update(cluster=cluster, training=training, rig=rig, gpus=own)
    refusals: list[InputError] = []
    blocks = list(grid.blocks())
    for index, settings in with_progress(blocks, "Timing"):
        try:
            grid.fill(index, {**fixed, **settings})
        except InputError as refusal:
            refusals.append(refusal)
            grid.mask(index, True, str(refusal))
    if len(refusals) == len(blocks) and not grid.choices:  # the fault lies in no axis
        raise refusals[0]
    return grid.table()


def _work_columns(given: dict[str, Any]) -> list[str]:
    """The results that `tokens` and `global_batch_tokens` add."""
    days = DAYS if given.get("tokens") is not None else ()
    batch = ("micro_batch", "grad_accum", "tokens_per_step") if given.get("global_batch_tokens") is not None else ()
    added = [name for name in (*days, *batch) if not _is_axis(given.get(name))]
    return [*added, "tokens_per_s"] if added else []


def _is_axis(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _card(name: Any, settings: dict[str, Any], own: Sequence[GPU]) -> GPU | str:
    """One value of the gpu axis. With counts it stays text, such as '4 x RTX 4090'."""
    with_counts({**settings, "gpu": name}, own)  # refuses counts that are given twice
    found = with_counts({"gpu": name}, own)
    if "machines" in found:
        return read_machines(name, own)
    card = GPU.named(found.pop("gpu"))
    return " x ".join([*map(str, found.values()), card.name]) if found else card


def _checked(name: str, value: Any) -> Any:
    if value is None:
        return None
    return _LOOKUPS[name](value) if name in _LOOKUPS else AXES[name].check(name, value)


def _size(values: Any) -> int:
    try:
        return len(values)
    except OverflowError:  # a vast range
        return 2**63


class _Grid:
    """The axes and the result arrays. Numeric axes broadcast; each mix of the other axes is a pass of its own."""

    def __init__(self, axes: dict[str, Any], added: list[str]) -> None:
        axes = {n: v if isinstance(v, Sized) else list(itertools.islice(v, MOST_POINTS + 1)) for n, v in axes.items()}
        axes = {name: values.ravel() if isinstance(values, np.ndarray) else values for name, values in axes.items()}
        self.shape = tuple(_size(values) for values in axes.values())
        if math.prod(self.shape) > MOST_POINTS:
            raise InputError(
                f"The sweep has {math.prod(self.shape):,} points, and the limit is {MOST_POINTS:,}. Use fewer values."
            )
        self.choices = [
            name
            for name, values in axes.items()
            if AXES[name].kind not in (int, float) or name in _ONE_AT_A_TIME or any(value is None for value in values)
        ]
        if math.prod(len(axes[name]) for name in self.choices) > MOST_COMBINATIONS:
            raise InputError(
                f"{', '.join(self.choices)}: more than {MOST_COMBINATIONS:,} combinations. Use fewer values."
            )
        self.axes: dict[str, Any] = {}
        for name, values in axes.items():
            if len(values) == 0:
                raise InputError(f"{name}: the list is empty. Give at least one value.")
            numbers = values if isinstance(values, np.ndarray) else list(values)
            self.axes[name] = [_checked(name, v) for v in values] if name in self.choices else _checked(name, numbers)
        kinds = {"bottleneck": np.int8, "fits": np.bool_}
        self.results: dict[str, Array] = {
            name: np.empty(self.shape, kinds.get(name, np.float64)) for name in (*added, *RESULTS)
        }
        self.texts = {name: {"": 0} for name in ("caveats", "error")}
        self.codes: dict[str, Array] = {name: np.zeros(self.shape, np.int32) for name in self.texts}

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], dict[str, Any]]]:
        """Parts of the grid: where each lies, and its settings. The longest numeric axis is cut into lengths."""
        sizes = dict(zip(self.axes, self.shape, strict=True))
        numeric = {name: size for name, size in sizes.items() if name not in self.choices}
        lengths = {name: numeric.get(name, 1) for name in sizes}
        if numeric:
            longest = max(numeric, key=numeric.__getitem__)
            lengths[longest] = math.ceil(BLOCK_POINTS * numeric[longest] / math.prod(numeric.values()))
        cuts = [
            [slice(start, start + lengths[name]) for start in range(0, size, lengths[name])]
            for name, size in sizes.items()
        ]
        for index in itertools.product(*cuts):
            yield (
                index,
                {
                    name: values[cut][0] if name in self.choices else self._along(name, values[cut])
                    for (name, values), cut in zip(self.axes.items(), index, strict=True)
                },
            )

    def _along(self, name: str, values: Array) -> Array:
        return values.reshape([-1 if other == name else 1 for other in self.axes])

    def fill(self, index: tuple[slice, ...], settings: dict[str, Any]) -> None:
        tokens, work = settings.pop("tokens_per_gpu", None), {name: settings.pop(name, None) for name in WORK}
        scenario = Scenario.of(**settings).with_work(**work)
        inputs = scenario.unchecked_inputs()
        if tokens is not None:
            inputs = inputs.with_batch(tokens * inputs.dims.cp / inputs.recipe.seq_len, inputs.recipe.grad_accum)
        step = step_of(inputs)
        results = results_with_ranges(step)
        if "tokens_per_s" in self.results:
            rates = [results[f"tokens_per_s_per_gpu{end}"] for end in ("", "_high", "_low")]
            results |= dict(zip(DAYS, map(scenario.days, rates), strict=True)) | scenario.batch_figures()
            results["tokens_per_s"] = rates[0] * scenario.cluster.gpus
        for name, values in self.results.items():
            values[index] = results[name]
        notes = [(may_not_fit(step), MAY_NOT_FIT), *caveats(scenario, inputs)]
        warnings = [(applies, str(note)) for applies, note in notes if anywhere(applies)]
        mixes = np.asarray(sum(applies * 2**bit for bit, (applies, _) in enumerate(warnings)))
        for mix in np.unique(mixes[mixes > 0]):
            text = " ".join(text for bit, (_, text) in enumerate(warnings) if mix >> bit & 1)
            self._mark("caveats", index, mixes == mix, text)
        for impossible, reason in scenario.impossible(inputs):
            if anywhere(impossible):
                self.mask(index, impossible, reason)

    def _mark(self, column: str, index: tuple[slice, ...], points: Array, text: str) -> None:
        code = self.texts[column].setdefault(text, len(self.texts[column]))
        np.copyto(self.codes[column][*index, ...], code, where=points)

    def mask(self, index: tuple[slice, ...], points: Array, reason: str) -> None:
        self._mark("error", index, points, reason)
        for name, values in self.results.items():
            np.copyto(values[*index, ...], {"bottleneck": -1, "fits": False}.get(name, np.nan), where=points)

    def _speedup(self) -> Array:
        """Each point's throughput over that of the first cluster which has a result, with the other axes the same."""
        sizes = [place for place, name in enumerate(self.axes) if name in SIZES]
        rates = np.moveaxis(self.results["tokens_per_s"], sizes, range(len(sizes)))
        by_cluster = rates.reshape(-1, *rates.shape[len(sizes) :])
        first = np.take_along_axis(by_cluster, np.isfinite(by_cluster).argmax(axis=0)[np.newaxis], axis=0)
        return np.moveaxis(rates / first[0], range(len(sizes)), sizes)

    def table(self) -> pd.DataFrame:
        import pandas as pd

        columns: dict[str, Any] = {}
        for name, values in self.axes.items():
            if name in self.choices:
                values = pd.Series([getattr(value, "name", value) for value in values]).to_numpy()
            elif AXES[name].kind is int:
                values = values.astype(np.int64)
            columns[name] = np.broadcast_to(self._along(name, values), self.shape).flatten()
        if "tokens_per_s" in self.results and not self.axes.keys().isdisjoint(SIZES):
            columns["speedup"] = self._speedup().ravel()
        columns.update({name: values.ravel() for name, values in self.results.items()})
        columns["bottleneck"] = pd.Categorical.from_codes(columns["bottleneck"], pd.Index(BOTTLENECKS))
        for name, texts in self.texts.items():
            columns[name] = pd.Categorical.from_codes(self.codes[name].ravel(), pd.Index(list(texts)))
        return pd.DataFrame(columns, copy=False)
