"""Readings from nccl-tests output: which collective ran on how many GPUs, and how fast."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

from gpumodel.calibration.rigs.nccl_output import Line, NcclTable, read_tables
from gpumodel.errors import InputError
from gpumodel.inputs.rig import Reading
from gpumodel.readers.saved import rounded

COMMAND = "all_reduce_perf -b 8 -e 1G -f 2 -g <GPUs>"
_MIB = 2**20
_SHARDED = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter", "hypercube")


class _Identified(NamedTuple):
    run: NcclTable
    collective: str
    ranks: int
    warnings: list[str]


def bus_factor(collective: str, ranks: int) -> float:
    """busbw over algbw: the bytes that cross a link for each byte of the message."""
    share = (ranks - 1) / ranks
    return 2 * share if collective == "all_reduce" else share if collective in _SHARDED else 1.0


def read_nccl(lines: Sequence[str]) -> list[Reading]:
    """A reading for each stretch of runs of one collective on the same ranks.

    A table that measures no link is left out, with a warning.
    """
    usable, problems = [], []
    for number, run in enumerate(read_tables(lines), 1):
        try:
            usable.append(_identify(run))
        except InputError as problem:
            problems.append(f"nccl-tests table {number} {problem}")
    if not usable:
        no_rows = f"No nccl-tests result rows found. Paste the whole output of a run that finished: {COMMAND}"
        raise InputError(problems[0] if problems else no_rows)
    groups = groupby(usable, key=lambda one: (one.collective, one.ranks, one.run.everyone))
    first, *rest = (_reading(list(group)) for _, group in groups)
    return [{**first, "warnings": [*first["warnings"], *problems[:5]]}, *rest]


def _identify(run: NcclTable) -> _Identified:
    """The collective and the ranks: as stated, if the table's own numbers agree, else from those numbers."""
    if len(run.devices) == 1 and not any(line.busbw for line in run.lines):
        raise InputError(f"ran on one GPU, so it measures no link. Run {COMMAND}")
    largest = max(run.lines, key=lambda line: line.bytes)
    if not (largest.bytes and largest.time_s and largest.algbw and largest.busbw):
        raise InputError(f"shows no bandwidth: its sizes are too small, or it ran on one GPU. Run {COMMAND}")
    line = max(run.lines, key=lambda line: (line.bytes == largest.bytes, line.algbw * line.busbw))
    possible = _possible_collectives(run, line)
    named = [program for program in run.programs if program in possible]
    collective = named[-1] if named else possible[0]
    warnings = [] if named else [f"The output does not name its collective: {collective} is inferred from the table."]

    listed = len(run.devices) or None, max(run.devices, default=0) + 1  # the second, if lines were cut out
    stated = [ranks for ranks in (line.shards, *listed, run.logged_ranks) if ranks and ranks > 1]
    agreeing = [ranks for ranks in stated if _has_factor(line, bus_factor(collective, ranks))]
    if agreeing:
        return _Identified(run, collective, agreeing[0], warnings)
    if ranks := _ranks_from_ratio(run, collective):
        warnings.append(f"The output does not list all its ranks: {ranks} is inferred from busbw / algbw.")
        return _Identified(run, collective, ranks, warnings)
    if stated:  # some old versions print the same figure as algbw and busbw
        return _Identified(run, collective, stated[0], warnings)
    raise InputError("does not show how many GPUs ran. Paste the whole output, with its 'Rank' lines.")


def _has_factor(line: Line, factor: float) -> bool:
    """Whether busbw is algbw x factor, given that both are rounded to two decimals."""
    return abs(line.busbw - factor * line.algbw) <= 0.0051 * (1 + factor)


def _possible_collectives(run: NcclTable, line: Line) -> list[str]:
    """The collectives that print such a row, the likeliest first."""
    reduces = line.redop not in ("", "none")
    unit_factor = _has_factor(line, 1)
    sharded = line.shards > 1 or (line.busbw < line.algbw and not unit_factor)
    if line.root >= 0 and (sharded or unit_factor):
        return ["gather", "scatter"] if sharded else ["reduce"] if reduces else ["broadcast"]
    if sharded and reduces:
        return ["reduce_scatter"]
    # all_to_all and sendrecv have no in-place form to check; the old all_to_all left its redop cell blank.
    exchanges = line.checked_out_of_place_only or ("redop" in run.header and not line.redop)
    if sharded:
        return ["all_to_all", "all_gather"] if exchanges else ["all_gather", "all_to_all", "hypercube"]
    if not unit_factor:
        return ["all_reduce"]
    if exchanges or not reduces or len(run.devices) > 2:
        return ["sendrecv", "broadcast", "all_gather", "all_reduce"]
    return ["all_reduce", "sendrecv"]  # on two GPUs the factor of all_reduce is 1 too


def _ranks_from_ratio(run: NcclTable, collective: str) -> int | None:
    """Solve bus_factor for the ranks. Summing over the rows averages their rounding out."""
    if collective != "all_reduce" and collective not in _SHARDED:
        return None
    ratio = sum(line.busbw for line in run.lines) / sum(line.algbw for line in run.lines)
    share = ratio / 2 if collective == "all_reduce" else ratio
    ranks = round(1 / (1 - share)) if share < 0.999 else 0
    precise = max(line.algbw for line in run.lines) * 0.1 > 0.005 * ranks  # rounding moves the answer by under ~10%
    return ranks if ranks > 1 and precise else None


def _nodes(run: NcclTable, ranks: int) -> int | None:
    if len(run.devices) == ranks:
        return len({device.host for device in run.devices.values()})
    if run.logged_ranks == ranks and run.logged_nodes:
        return run.logged_nodes
    return 1 if run.gpus_per_process == ranks else None


def _layout(run: NcclTable) -> dict[str, Any]:
    """The card, or each machine's cards if they are mixed; and how many groups shared the printed group's machines."""
    hosts = {device.host for device in run.devices.values()}
    beside = [device for _, device in sorted(run.everyone.items()) if device.host in hosts]
    cards = {device.card for device in beside} - {""}
    layout: dict[str, Any] = {"gpu": min(cards) if len(cards) == 1 else None}
    machines: dict[str, list[str]] = {}
    for device in beside:
        machines.setdefault(device.host, []).append(device.card)
    if cards and (len(cards) > 1 or len(set(map(len, machines.values()))) > 1):
        layout["machines"] = list(machines.values())
    if (groups := len({device.group for device in beside})) > 1:
        layout["groups"] = groups
    return layout


def _reading(group: list[_Identified]) -> Reading:
    """All figures are out of place. time = latency_s + bytes x bus_factor / fitted_bus_gb_s"""
    run, collective, ranks, _ = group[0]
    rows = [line for one in group for line in one.run.lines]
    by_size = {size: list(same) for size, same in groupby(sorted(rows), key=lambda row: row.bytes) if size}
    bus = {size: median(row.busbw for row in same) for size, same in by_size.items()}
    largest = max(bus)
    latency_s, s_per_byte = _fit({size: median(row.time_s for row in same) for size, same in by_size.items()})
    plateau = _reached_plateau(bus)
    wrong = any(one.run.wrong for one in group)

    warnings = min(group, key=lambda one: len(one.warnings)).warnings.copy()  # one run that names itself is enough
    if not plateau:
        warnings.append(
            f"The sizes stop at {largest / _MIB:.4g} MiB, short of a clear plateau: the link may be faster than "
            f"{bus[largest]:g} GB/s. Run again with -b 8 -e {'1G' if largest < 2**30 else '8G'} -f 2."
        )
    if wrong:
        warnings.append(
            "The run reports wrong values, so its speed means nothing and training may be corrupted too. "
            "Update the driver, or run again with NCCL_P2P_DISABLE=1."
        )
    repeats = [row.busbw for row in by_size[largest]]
    if max(repeats) > 1.2 * min(repeats):
        warnings.append(
            f"Repeats of the largest size range from {min(repeats):g} to {max(repeats):g} GB/s, and their median is "
            "used. If their settings differed, give only the run that matches your training."
        )
    fitted = bus_factor(collective, ranks) / s_per_byte / 1e9 if s_per_byte else bus[largest]
    return {
        "kind": "nccl-tests",
        "collective": collective,
        "ranks": ranks,
        "bus_gb_s": rounded(bus[largest], 8),
        "nodes": _nodes(run, ranks),
        **_layout(run),
        "largest_bytes": largest,
        "latency_s": latency_s and rounded(latency_s),  # of the whole collective, not of one hop
        "fitted_bus_gb_s": rounded(fitted),
        "reached_plateau": plateau,
        "wrong_values": wrong,
        "warnings": warnings,
        **({"transports": sorted(run.transports)} if run.transports else {}),
    }


def _fit(times: dict[int, float]) -> tuple[float | None, float | None]:
    """Latency and seconds per byte of the line time = latency + bytes x slope; None for what the sizes cannot show.

    The small sizes set the latency and the large ones the slope, each by a median: the first row often includes
    start-up, and NCCL changes protocol in between, so least squares over all rows would miss both ends.
    """
    sizes = sorted(times)
    if sizes[-1] < 4 * sizes[0]:
        return None, None
    small, large = sizes[: max(1, len(sizes) // 4)], sizes[-min(3, max(1, len(sizes) // 3)) :]
    latency = slope = 0.0
    for _ in range(30):  # each estimate corrects the other
        slope = median((times[size] - latency) / size for size in large)
        latency = median(times[size] - slope * size for size in small)
    if latency < 0.1 * median(times[size] for size in small):  # lost in the noise of long transfers
        return None, None
    return latency, slope if slope * sizes[-1] > latency else None


def _reached_plateau(bus: dict[int, float]) -> bool:
    """Whether the largest size is at most 5% faster than half that size, or else large enough to trust alone."""
    largest = max(bus)
    halves = [size for size in bus if largest / 8 <= size <= largest / 2]
    if not halves:
        return largest >= 256 * _MIB
    return largest >= 16 * _MIB and bus[largest] <= 1.05 * bus[max(halves)]
