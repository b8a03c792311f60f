"""Load balancing: samples or layers are divided among mixed GPUs so that the last one finishes soonest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpumodel.vectorized.arrays import Array

HALVINGS = 16  # of the search for the finishing time, after which cards that finish so close together count as tied


class Worker(NamedTuple):
    """Cards, or a pipeline stage, that take units of work."""

    cards: Array
    unit_s: Array  # one card's time for a unit
    fixed_s: Array  # its time whatever it takes
    room: Array  # the most units that it can hold


def unstacked(values: Array) -> list[Array]:
    """Along the first axis, as plain numbers if that is the only one."""
    return values.tolist() if values.ndim == 1 else list(values)


def partition(total: Array, workers: Sequence[Worker], whole: bool = True) -> list[Array]:
    """The units of each worker, over all its cards. A card takes at least one, and two of a kind may differ by one.

    If the cards have no room for the total, all overflow in proportion to their room.
    """
    columns = np.broadcast_arrays(total, *(field for worker in workers for field in worker))[1:]
    cards, unit_s, fixed_s, room = (np.array(columns[field::4], dtype=float) for field in range(4))
    least = 1 if whole else 0.01 * total / cards.sum(0)
    room = np.clip(np.floor(room) if whole else room, least, total)
    room = room * np.maximum(1, total / (cards * room).sum(0))
    room = np.ceil(room - 1e-9) if whole else room

    def done_by(seconds: Array) -> Array:
        units = (seconds - fixed_s) // unit_s if whole else (seconds - fixed_s) / unit_s
        return cards * np.minimum(room, np.maximum(least, units))

    early, late = 0.0, (fixed_s + (room + 1) * unit_s).max(0)
    for _ in range(HALVINGS):
        late = late / 2
        early = early + late * (done_by(early + late).sum(0) < total)
    sure = done_by(early)
    # These units would all finish last, give or take rounding. The first workers get as many as are needed
    tied = done_by(early + 2 * late) - sure
    return unstacked(sure + np.clip(total - sure.sum(0) - (tied.cumsum(0) - tied), 0, tied))
