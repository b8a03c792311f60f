"""The lines of nccl-tests output, sorted into runs. What a run means is in nccl.py."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumodel.readers.text import terminal_lines

_LONGEST_LINE = 2000
_TYPE_BYTES = dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1)
_TYPE_BYTES |= dict.fromkeys(("half", "bfloat16"), 2) | dict.fromkeys(("int", "int32", "uint32", "float"), 4)
_TYPE_BYTES |= dict.fromkeys(("int64", "uint64", "double"), 8)
_NUMBER = r"\d{1,12}(?:\.\d{1,6})?(?:e[+-]?\d\d?)?"
_RATE = r"\d{1,6}\.\d{1,6}"
_CHECK = rf"(?:{_NUMBER}|N/A)(?!\S)"
# These patterns see lines whose white space is single blanks, and ignore what a launcher prints in front.
_ROW_START = re.compile(rf"(?<![\w.])(?P<size>\d{{1,15}}) (?P<count>\d{{1,15}}) (?P<type>{'|'.join(_TYPE_BYTES)})")
_ROW = re.compile(
    rf"{_ROW_START.pattern}(?: (?P<redop>[a-z]{{1,10}}))?(?: (?P<root>-1|\d{{1,6}}))?"
    rf" (?P<time>{_NUMBER}) (?P<algbw>{_RATE}) (?P<busbw>{_RATE}) (?P<check>{_CHECK})"
    rf"(?: {_NUMBER} {_RATE} {_RATE} (?P<in_place>{_CHECK}))?"
)
_RANK = re.compile(
    r"\bRank (?P<rank>\d{1,6}) (?:Group (?P<group>\d+) )?(?:Pid \d+ )?on (?P<host>\S+) "
    r"device (?P<device>\d+(?: \[\S{0,20}\])?) ?(?P<gpu>.{0,80})"
)
_PROGRAM = re.compile(
    r"(?<![a-z_])(all_reduce|all_gather|reduce_scatter|alltoall|broadcast|reduce|sendrecv|gather|scatter|hypercube)_perf"
)
_THREADS = re.compile(r"\bnThread (\d{1,4}) nGpus (\d{1,4})\b")
_LOG = re.compile(r":\d+:\d+ \[\d+\] ")  # follows the host's name in each of NCCL's own log lines
_LOGGED_RANKS = re.compile(r"\bn[rR]anks (\d{1,6})\b(?: nNodes (\d{1,6})\b)?")
_FAILED = re.compile(r"Out of bounds values ?: ?(?:[1-9]|\d+ FAILED)")


class Line(NamedTuple):
    """The out-of-place half of a table row."""

    bytes: int
    time_s: float
    algbw: float
    busbw: float
    shards: int  # the size over the bytes of `count` elements: the ranks, where each holds one shard
    redop: str
    root: int
    checked_out_of_place_only: bool


@dataclass
class Run:
    """One table, and what was printed around it."""

    lines: list[Line] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)  # named in a banner or a command line before it
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)  # rank -> host, device
    gpu: str | None = None
    gpus_per_process: int | None = None
    logged_ranks: int | None = None
    logged_nodes: int | None = None
    has_redop_column: bool = False
    wrong: bool = False
    ended: bool = False


def is_header(line: str) -> bool:
    return "algbw" in line and "busbw" in line and "count" in line


def clean_lines(text: str) -> list[str]:
    return [" ".join(line[:_LONGEST_LINE].split()) for line in terminal_lines(text)]


def is_row(line: str) -> bool:
    return _ROW.search(line) is not None


def read_runs(text: str) -> list[Run]:
    """Every run in the text that has at least one row."""
    runs = [Run()]
    for line in _mend(clean_lines(text)):
        run = runs[-1]
        row = _ROW.search(line)
        if run.lines and (_starts_run(line) or (row and run.ended)):
            runs.append(Run())
        elif run.lines and (is_header(line) or (row and int(row["size"]) < run.lines[-1].bytes)):
            # A further table: of the same run, unless that has printed its closing lines.
            runs.append(Run() if run.ended else Run([], run.programs, run.devices, run.gpu, run.gpus_per_process))
        if row:
            _add_row(runs[-1], row)
        else:
            _add_remark(runs[-1], line)
    return [run for run in runs if run.lines]


def _mend(lines: list[str]) -> list[str]:
    """Join the halves of a row that NCCL's log broke into, and move that log line out of the way."""
    hosts = {
        line[: log.start()].rpartition(" ")[2] for line in lines if (log := _LOG.search(line)) and not _row_in(line)
    }
    longest_first = sorted(hosts, key=len, reverse=True)[:1000]
    mended, start = [], ""
    for line in lines:
        log = _LOG.search(line)
        if log and _row_in(line):
            before = line[: log.start()]
            host = next((host for host in longest_first if before.endswith(host)), before.rpartition(" ")[2])
            mended += [start, line[log.start() :]]
            start = before.removesuffix(host).strip()
        elif log or not line:
            mended.append(line)
        else:
            is_rest = start and line[0].isdigit() and not _row_in(line)
            mended += [f"{start} {line}"] if is_rest else [start, line]
            start = ""
    return [line for line in [*mended, start] if line]


def _row_in(line: str) -> bool:
    return _ROW_START.search(line) is not None


def _starts_run(line: str) -> bool:
    return bool(_THREADS.search(line) or _RANK.search(line) or _program(line))


def _program(line: str) -> str | None:
    found = _PROGRAM.search(line) if "_perf" in line and "concluded" not in line and not _LOG.search(line) else None
    return found[1].replace("alltoall", "all_to_all") if found else None


def _add_row(run: Run, row: re.Match[str]) -> None:
    size, count = int(row["size"]), int(row["count"])
    run.lines.append(
        Line(
            bytes=size,
            time_s=float(row["time"]) / 1e6,
            algbw=float(row["algbw"]),
            busbw=float(row["busbw"]),
            shards=round(size / (count * _TYPE_BYTES[row["type"]])) if count else 1,
            redop=row["redop"] or "",
            root=int(row["root"] or -1),
            checked_out_of_place_only=row["check"] != "N/A" and row["in_place"] == "N/A",
        )
    )
    # New versions count wrong elements. Old ones print the largest error, which rounding keeps far below 1.
    run.wrong |= any(float(check) >= 1 for check in row.group("check", "in_place") if check not in (None, "N/A"))


def _add_remark(run: Run, line: str) -> None:
    if rank := _RANK.search(line):
        if not (rank["group"] or "").strip("0"):  # a split run: each group is a collective of its own
            run.devices[int(rank["rank"])] = rank["host"], rank["device"]
            run.gpu = run.gpu or rank["gpu"].strip() or None
    elif threads := _THREADS.search(line):
        run.gpus_per_process, run.devices = int(threads[1]) * int(threads[2]), {}
    elif logged := _LOGGED_RANKS.search(line):
        if not run.ended:
            run.logged_ranks, run.logged_nodes = int(logged[1]), int(logged[2] or 0) or run.logged_nodes
    elif program := _program(line):
        run.programs = [*run.programs[-9:], program]
    elif is_header(line):
        run.has_redop_column = "redop" in line
    elif run.lines and ("Out of bounds values" in line or "Avg bus bandwidth" in line):
        run.ended = True
        run.wrong |= bool(_FAILED.search(line))
