"""What a rig costs to own and to rent. The listed prices are rough and dated: defaults for a user to replace."""

from __future__ import annotations

import dataclasses
import functools
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpumodel.errors import InputError, shown
from gpumodel.inputs.cluster import Cluster
from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.inputs.settings import check_settings, parse_count, setting, settings_class, settings_of
from gpumodel.paths import data_rows
from gpumodel.planning import power

HOURS_PER_YEAR = 24 * 365
HOST_USD_PER_CARD = 500.0  # an assumption: more cards need a dearer board, CPU and supply, and more memory
LEAST_HOST_USD = 1000.0
USUAL_RAM_GIB = 128  # an assumption: the most that such a host is taken to have
LISTED = ("card_price_usd", "rent_usd_per_gpu_hour")
SHARES = ("utilisation", "psu_efficiency")


class Price(NamedTuple):
    usd: float
    date: str
    note: str
    source: str


@functools.cache
def listed_prices() -> dict[tuple[str, str], Price]:
    """By the card's name and the setting that the price fills."""
    return {
        (row["gpu"], row["setting"]): Price(float(row["usd"]), row["date"], row["note"], row["source"])
        for row in data_rows("prices.csv")
    }


def listed_price(gpu: GPU | str, setting: str = "card_price_usd") -> Price | None:
    """A card's `card_price_usd` or `rent_usd_per_gpu_hour`; None if none is listed, or if its figures were changed."""
    card = GPU.named(gpu)
    return listed_prices().get((card.name, setting)) if card in listed_gpus() else None


def as_typed(name: str, value: Any) -> Any:
    """Dollars such as '$8,000' or '8k', and a share such as '30%', as numbers. Anything else is left for the check."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if name in SHARES and (percent := re.fullmatch(r"(\d+(?:\.\d+)?) ?%", text)):
        return float(percent[1]) / 100
    dollars = re.fullmatch(r"\$? ?([1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d*\.?\d+) ?([km]?)(?: ?usd)?", text)
    if "usd" in name and dollars:
        amount = dollars[1].replace(",", "")
        return (parse_count(amount + dollars[2]) or value) if dollars[2] else float(amount)
    return value


@settings_class(kw_only=True)
class Prices:
    """What owning and renting cost. The first two default to data/prices.csv; all other defaults are assumptions."""

    card_price_usd: Any = setting(None, float, "One card. Default: data/prices.csv", least=0, most=1e7)
    rent_usd_per_gpu_hour: Any = setting(None, float, "One rented card. Default: data/prices.csv", least=1e-4, most=1e4)
    host_price_usd: Any = setting(None, float, "A node without cards. Default: 500 per card, at least 1000", least=0)
    electricity_usd_per_kwh: float = setting(0.15, float, "Electricity. Default: 0.15", least=0, most=10)
    utilisation: float = setting(0.5, float, "The share of its life that a rig works", least=1e-3, most=1)
    lifetime_years: float = setting(3.0, float, "How long an owned rig lasts. Default: 3", least=0.01, most=100)
    host_w: Any = setting(None, float, "A node's draw without cards. Default: 200 per socket", least=0, most=1e5)
    psu_efficiency: float = setting(power.PSU_EFFICIENCY, float, "The supply's. Default: 0.92", least=0.1, most=1)

    def __post_init__(self) -> None:
        vars(self).update({name: as_typed(name, value) for name, value in vars(self).items()})
        check_settings(self)
        for name, value in vars(self).items():
            if not isinstance(value, float | None):
                raise InputError(f"{name}: {shown(value)} is several values. Give one.")

    def filled(self, cluster: Cluster, ram_gib: float) -> Prices:
        """With the defaults that depend on the rig. An unlisted price stays None, as does that of an unusual host.

        On mixed machines each is the mean over the cards or the machines, so that the totals are their sums.
        """
        nodes, cards = power.nodes_of(cluster), power.all_cards(cluster).items()
        defaults = {name: _mean([(_listed_usd(gpu, name), count) for gpu, count in cards]) for name in LISTED}
        if ram_gib <= USUAL_RAM_GIB:
            hosts = [(max(LEAST_HOST_USD, HOST_USD_PER_CARD * power.cards_per_node(one)), n) for one, n in nodes]
            defaults["host_price_usd"] = _mean(hosts)
        defaults["host_w"] = _usual_host_w(cluster)
        return dataclasses.replace(self, **{name: v for name, v in defaults.items() if getattr(self, name) is None})


PRICES = settings_of(Prices)


def _listed_usd(gpu: GPU, name: str) -> float | None:
    price = listed_price(gpu, name) if name in LISTED else None
    return price.usd if price else None


def _mean(counted: Sequence[tuple[Any, int]]) -> Any:
    """Of values and how often each occurs. None if any is."""
    values, counts = zip(*counted, strict=True)
    return None if None in values else statistics.fmean(values, counts) if len(values) > 1 else values[0]


def _usual_host_w(cluster: Cluster) -> float:
    return float(_mean([(power.usual_host_w(node), count) for node, count in power.nodes_of(cluster)]))


def prices_on(cluster: Cluster, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The prices among `settings` that apply to these cards. One that is given for some only is listed for the rest."""
    cards = [(gpu, count, prices_for(gpu, settings)) for gpu, count in power.all_cards(cluster).items()]
    found = {}
    for name in dict.fromkeys(name for *_, given in cards for name in given):
        own = [
            (getattr(Prices(**given), name) if name in given else _listed_usd(gpu, name), n) for gpu, n, given in cards
        ]
        found[name] = _mean(own)
    return {name: value for name, value in found.items() if value is not None}


def prices_for(gpu: GPU, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The prices among `settings` that apply to this card. A price may be given by card, as in {"4090": 1600}."""
    given = {name: settings[name] for name in PRICES if name in settings}
    for name, value in given.items():
        if isinstance(value, Mapping):
            by_card = {card if card == gpu.name else GPU.named(str(card)).name: one for card, one in value.items()}
            given[name] = by_card.get(gpu.name)
    return {name: value for name, value in given.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Costs:
    """A rig's rates. Each is None if it needs a price that is missing."""

    cluster: Cluster
    prices: Prices  # filled
    utilisation: float  # that of `prices`, unless the user's jobs set it

    @property
    def cards(self) -> int:
        return power.all_cards(self.cluster).total()

    @property
    def wall_w(self) -> float:
        host_w, efficiency = self.prices.host_w, self.prices.psu_efficiency
        return float(sum(n * power.wall_w(node, host_w, efficiency) for node, n in power.nodes_of(self.cluster)))

    @property
    def cards_usd(self) -> float | None:
        return None if self.prices.card_price_usd is None else float(self.cards * self.prices.card_price_usd)

    @property
    def purchase_usd(self) -> float | None:
        if self.cards_usd is None or self.prices.host_price_usd is None:
            return None
        return float(self.cards_usd + self.cluster.nodes * self.prices.host_price_usd)

    @property
    def electricity_usd_per_hour(self) -> float:
        return self.wall_w / 1000 * self.prices.electricity_usd_per_kwh

    @property
    def own_usd_per_hour(self) -> float | None:
        """The purchase spread over all the hours that the rig will work, plus electricity."""
        if self.purchase_usd is None:
            return None
        working_hours = self.prices.lifetime_years * HOURS_PER_YEAR * self.utilisation
        return self.purchase_usd / working_hours + self.electricity_usd_per_hour

    @property
    def rent_usd_per_hour(self) -> float | None:
        rate = self.prices.rent_usd_per_gpu_hour
        return None if rate is None else float(self.cards * rate)

    @property
    def break_even_days(self) -> float | None:
        """Calendar days until the rent saved has paid for the rig. Also None if electricity costs more than rent."""
        if self.purchase_usd is None or self.rent_usd_per_hour is None:
            return None
        saved_per_day = (self.rent_usd_per_hour - self.electricity_usd_per_hour) * 24 * self.utilisation
        return self.purchase_usd / saved_per_day if saved_per_day > 0 else None

    @property
    def needs(self) -> list[power.Need]:
        """What each kind of machine asks of its room and its board."""
        found, nodes = [], power.nodes_of(self.cluster)
        host_w = None if self.prices.host_w == _usual_host_w(self.cluster) else self.prices.host_w
        for node, _ in nodes:
            which = f"{node.layout}: " if len(nodes) > 1 else ""
            needs = power.needs(node, host_w, self.prices.psu_efficiency)
            found += [power.Need(need.what, which + need.advice) for need in needs]
        return found
