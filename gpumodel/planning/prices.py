"""The dated prices of data/prices.csv. Their sources are weak, so they are defaults for a user to replace."""

from __future__ import annotations

import csv
import functools
from typing import NamedTuple

from gpumodel.core.hardware.gpu import GPU
from gpumodel.core.paths import DATA


class Price(NamedTuple):
    usd: float
    date: str
    note: str
    source: str


@functools.cache
def listed_prices() -> dict[tuple[str, str], Price]:
    """By the card's name and the setting that the price fills."""
    with (DATA / "prices.csv").open(encoding="utf-8", newline="") as file:
        return {
            (row["gpu"], row["setting"]): Price(float(row["usd"]), row["date"], row["note"], row["source"])
            for row in csv.DictReader(file)
        }


def listed_price(gpu: GPU | str, setting: str = "card_price_usd") -> Price | None:
    """A card's `card_price_usd` or `rent_usd_per_gpu_hour`; None if none is listed."""
    return listed_prices().get((GPU.named(gpu).name, setting))
