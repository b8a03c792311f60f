"""The dated prices of data/prices.csv. Their sources are weak, so they are defaults for a user to replace."""

from __future__ import annotations

import functools
from typing import NamedTuple

from gpumodel.inputs.gpu import GPU, listed_gpus
from gpumodel.paths import data_rows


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
