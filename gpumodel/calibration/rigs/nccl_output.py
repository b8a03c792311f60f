"""The text of nccl-tests and of NCCL's log: its lines, sorted into tables with what was printed around them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpumodel.errors import InputError
from gpumodel.readers.text import parse_json

MOST_RANKS = 100_000
TYPE_BYTES = dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1)
TYPE_BYTES |= dict.fromkeys(("half", "bfloat16"), 2) | dict.fromkeys(("int", "int32", "uint32", "float"), 4)
TYPE_BYTES |= dict.fromkeys(("int64", "uint64", "double"), 8)
_NUMBER = r"\d{1,12}(?:\.\d{1,6})?(?:e[+-]?\d\d?)?"
_RATE = r"\d{1,6}\.\d{1,6}"
_CHECK = rf"(?:{_NUMBER}|N/A)(?!\S)"
# These patterns see lines whose white space is single blanks, and ignore what a launcher prints in front.
_ROW_START = re.compile(rf"(?<![\w.])(?P<size>\d{{1,15}}) (?P<count>\d{{1,15}}) (?P<type>{'|'.join(TYPE_BYTES)})")
_ROW = re.compile(
    rf"{_ROW_START.pattern}(?: (?P<redop>[a-z]{{1,10}}))?(?: (?P<root>-1|\d{{1,6}}))?"
    rf" (?P<time>{_NUMBER}) (?P<algbw>{_RATE}) (?P<busbw>{_RATE}) (?P<check>{_CHECK})"
)
# A row is printed in pieces, so a launcher's tag for the rank may stand anywhere: Open MPI's and torchrun's...
_TAG = re.compile(r"\[[\w@.-]{1,80},\d{1,6}\] ?<std(?:out|err)>:|\[(?:rank|default)\d{1,6}\]:")
_BARE_TAG = re.compile(r"\[\d{1,6}\]:? |(?<!\S)\d{1,6}: ")  # ...and MPICH's and srun's, which look like NCCL's log
_RANK = re.compile(
    r"\bRank (?P<rank>\d{1,6}) (?:Group (?P<group>\d{1,6}) )?(?:Pid \d+ )?on (?P<host>\S+) "
    r"device (?P<device>\d+(?: \[\S{0,20}\])?) ?(?P<gpu>.{0,80})"
)
_PROGRAM = re.compile(
    r"(?<![a-z_])(all_reduce|all_gather|reduce_scatter|alltoall|broadcast|reduce|sendrecv|gather|scatter|hypercube)_perf"
)
_THREADS = re.compile(r"\bnThread (\d{1,4}) nGpus (\d{1,4})\b")
_LOG = re.compile(r":\d+:\d+ \[\d+\] ")  # follows the host's name in each of NCCL's own log lines
_LOGGED_RANKS = re.compile(r"\bn[rR]anks (\d{1,6})\b(?: nNodes (\d{1,6})\b)?")
_CHANNEL = re.compile(r"\] (?:\[send\] |\[receive\] )?via (P2P|SHM|NET/[\w ]{1,40})")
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


class Rank(NamedTuple):
    group: int  # in a split run, each group is a collective of its own
    host: str
    device: str
    card: str


@dataclass
class NcclTable:
    """One table, and what was printed around it."""

    lines: list[Line] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)  # named in a banner or a command line before it
    everyone: dict[int, Rank] = field(default_factory=dict)  # by rank
    gpus_per_process: int | None = None
    logged_ranks: int | None = None
    logged_nodes: int | None = None
    header: list[str] = field(default_factory=list)
    transports: set[str] = field(default_factory=set)
    wrong: bool = False
    ended: bool = False

    @property
    def devices(self) -> dict[int, Rank]:
        """The group whose figures are printed."""
        return {rank: device for rank, device in self.everyone.items() if device.group == 0}


def transports_in(log: str) -> set[str]:
    """How NCCL joined the GPUs, by its log: P2P, SHM (through host memory), or a network such as NET/Socket or NET/IB.

    It logs each connection, as in 'Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM'.
    """
    return set(_CHANNEL.findall(log))


def is_header(line: str) -> bool:
    return "algbw" in line and "busbw" in line and "count" in line


def is_row(line: str) -> bool:
    return _ROW.search(_untagged(line, _TAG, _BARE_TAG)) is not None


def looks_like_nccl(lines: Sequence[str]) -> bool:
    return any(is_header(line) or is_row(line) or "nThread " in line for line in lines)


def _untagged(line: str, *tags: re.Pattern[str]) -> str:
    for tag in tags:
        line = " ".join(tag.sub(" ", line).split())
    return line


def json_as_lines(text: str) -> list[str]:
    """The report that nccl-tests writes with -J, as the lines that it prints."""
    report = parse_json(text, "the nccl-tests report")
    try:
        lines = [str(word) for word in report.get("args", [])[:1]]
        config = report.get("config", {})
        each = config.get("nthreads", 1) * config.get("ngpus", 1)  # `devices` has one entry for each process
        if not 1 <= each * max(1, len(config.get("devices", []))) <= MOST_RANKS:
            raise ValueError
        for rank, (one, device) in enumerate(itertools.product(config.get("devices", []), range(each))):
            place = f"on {one['hostname']} device {one['device'] + device} {one.get('device_info', '')}"
            lines.append(f"Rank {rank} Group {one.get('group', 0)} {place}")
        for row in report["results"]:
            line = " ".join(str(row.get(key, "")) for key in ("size", "count", "type", "redop", "root"))
            for half in filter(None, (row.get("out_of_place"), row.get("in_place"))):
                check = "N/A" if half.get("nwrong") is None else f"{float(half['nwrong']):.0f}"
                time = half.get("time", half.get("cpu_time"))
                line += f" {float(time):.6f} {float(half['alg_bw']):.6f} {float(half['bus_bw']):.6f} {check}"
            lines.append(line)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError("not an nccl-tests report as -J writes it. Give the text that the run printed.") from None
    return [" ".join(line.split()) for line in lines]


def read_tables(lines: Sequence[str]) -> list[NcclTable]:
    """Every run that has at least one row."""
    runs = [NcclTable()]
    for mended in _mend([_untagged(line, _TAG) for line in lines]):
        run, line = runs[-1], mended if _LOG.search(mended) else _untagged(mended, _BARE_TAG)
        row = _ROW.search(line)
        if run.lines and (_starts_run(line) or (row and run.ended)):
            runs.append(NcclTable())
        elif run.lines and (is_header(line) or (row and int(row["size"]) < run.lines[-1].bytes)):
            # A further table: of the same run, unless that has printed its closing lines.
            runs.append(NcclTable() if run.ended else replace(run, lines=[], wrong=False))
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


def _add_row(run: NcclTable, row: re.Match[str]) -> None:
    size, count = int(row["size"]), int(row["count"])
    checks = [row["check"], *_in_place_check(run.header, row.string[row.start("time") :].split())]
    run.lines.append(
        Line(
            bytes=size,
            time_s=float(row["time"]) / 1e6,
            algbw=float(row["algbw"]),
            busbw=float(row["busbw"]),
            shards=round(size / (count * TYPE_BYTES[row["type"]])) if count else 1,
            redop=row["redop"] or "",
            root=int(row["root"] or -1),
            checked_out_of_place_only=checks[0] != "N/A" and checks[1:] == ["N/A"],
        )
    )
    # New versions count wrong elements. Old ones print the largest error, which rounding keeps far below 1.
    run.wrong |= any(float(check) >= 1 for check in checks if check != "N/A")


def _in_place_check(header: list[str], cells: list[str]) -> list[str]:
    """The second check among the cells from the first time on, if the row has one. Options add columns before it."""
    if header.count("busbw") == 2:
        first = header.index("busbw")
        at = header.index("busbw", first + 1) - first + 3
    else:
        at = 7 if len(cells) < 12 else len(cells)
    return [cell for cell in cells[at : at + 1] if re.fullmatch(_CHECK, cell)]


def _add_remark(run: NcclTable, line: str) -> None:
    if rank := _RANK.search(line):
        device = Rank(int(rank["group"] or 0), rank["host"], rank["device"], rank["gpu"].strip())
        run.everyone[int(rank["rank"])] = device
    elif threads := _THREADS.search(line):
        run.gpus_per_process, run.everyone = int(threads[1]) * int(threads[2]), {}
    elif logged := _LOGGED_RANKS.search(line):
        if not run.ended:
            run.logged_ranks, run.logged_nodes = int(logged[1]), int(logged[2] or 0) or run.logged_nodes
    elif transports := transports_in(line):
        run.transports |= transports
    elif program := _program(line):
        run.programs = [*run.programs[-9:], program]
    elif is_header(line):
        run.header = line.split()
    elif run.lines and ("Out of bounds values" in line or "Avg bus bandwidth" in line):
        run.ended = True
        run.wrong |= bool(_FAILED.search(line))
