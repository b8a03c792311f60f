"""nccl-tests output, printed here from a known latency and bandwidth, reads back as those."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumodel.core.errors import InputError
from gpumodel.readers.nccl import looks_like_nccl, read_nccl
from gpumodel.readers.text import decode
from gpumodel.readers.topo import looks_like_topo, read_topo

FUZZ = settings(derandomize=True, deadline=None, database=None, max_examples=100)
FIXTURES = Path(__file__).parent / "fixtures"
SAMPLE = (FIXTURES / "nccl_all_reduce.txt").read_text()
TOPO = (FIXTURES / "topo_switched.txt").read_text()
SIZES = [2**power for power in range(12, 33)]


def output(collective="all_reduce", ranks=4, bus=6.0, sizes=SIZES, *, old=False, hosts=1, first_device=0):
    """What nccl-tests prints for a link with 20 us of latency. With no `hosts`, it lists no ranks."""
    factor = {"all_reduce": 2 * (ranks - 1) / ranks, "sendrecv": 1, "broadcast": 1}.get(collective, 1 - 1 / ranks)
    shards = ranks if collective in ("all_gather", "reduce_scatter", "all_to_all") else 1
    redop = "sum" if collective in ("all_reduce", "reduce_scatter", "sendrecv") else "" if old else "none"
    root = "0" if collective == "broadcast" else "" if old else "-1"
    check = "2e-07" if old else "0"
    in_place = "N/A" if collective in ("all_to_all", "sendrecv") else check
    lines = [
        f"#  Rank {rank:2} Pid 7 on n{rank * hosts // ranks} device {first_device + rank} [0x1a] Tesla T4"
        for rank in range(ranks if hosts else 0)
    ]
    lines.append(f"# size count type {'' if old and collective == 'all_gather' else 'redop'} time algbw busbw error")
    for size in sizes:
        time = 20 + size * factor / bus / 1e3
        half = f"{time:.{2 if time < 1e4 else 0}f} {size / time / 1e3:.2f} {factor * size / time / 1e3:.2f}"
        lines.append(f"{size:12} {size // 4 // shards} float {redop} {root} {half} {check} {half} {in_place}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1.234", ""])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_whole_run_beside_a_topology(encoding):
    text = decode((TOPO + SAMPLE + TOPO).replace("\n", "\r\n").encode(encoding), "paste")
    (reading,) = read_nccl(text)
    assert (reading.collective, reading.ranks, reading.nodes) == ("all_reduce", 4, 1)
    assert (reading.gpu, reading.bus_gb_s, reading.warnings) == ("NVIDIA GeForce RTX 4090", 6.0, ())
    assert (len(reading.rows), reading.largest_bytes) == (11, 2**30)
    assert (reading.latency_s, reading.fitted_bus_gb_s) == pytest.approx((20e-6, 6), rel=0.01)
    assert len(read_topo(text)) == 2
    assert looks_like_nccl(text) and not looks_like_nccl(TOPO) and not looks_like_topo(SAMPLE)


@FUZZ
@given(
    st.sampled_from(["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "sendrecv", "broadcast"]),
    st.sampled_from([2, 4, 6, 8, 16]),
    st.floats(2, 500),
    st.booleans(),
    st.sampled_from([0, 1, 2]),
)
def test_an_unnamed_run_reads_back(collective, ranks, bus, old, hosts):
    hosts = hosts or int(collective in ("sendrecv", "broadcast"))  # their rows do not depend on the ranks
    (reading,) = read_nccl(output(collective, ranks, bus, old=old, hosts=hosts))
    assert (reading.collective, reading.ranks, reading.nodes) == (collective, ranks, hosts or None)
    assert (reading.latency_s, reading.fitted_bus_gb_s, reading.bus_gb_s) == pytest.approx((20e-6, bus, bus), rel=0.01)
    assert "inferred" in reading.warnings[0]


def test_only_consecutive_runs_on_the_same_ranks_join():
    runs = [output(sizes=[2**29]), output(sizes=[2**30]), output(first_device=4), output("all_gather"), output(ranks=2)]
    readings = read_nccl("".join(runs))
    assert [(one.collective, one.ranks, len(one.rows)) for one in readings] == [
        ("all_reduce", 4, 2),
        ("all_reduce", 4, 21),
        ("all_gather", 4, 21),
        ("all_reduce", 2, 21),
    ]


def test_a_command_names_the_collective_unless_the_table_disagrees():
    assert read_nccl("$ ./alltoall_perf -g 4\n" + output("all_gather"))[0].collective == "all_to_all"
    assert read_nccl("$ ./all_reduce_perf -g 4\n" + output("all_gather"))[0].collective == "all_gather"


def test_logs_prefixes_and_colours_change_nothing():
    log = "box:42:42 [0] NCCL INFO Launch mode Parallel\n"
    broken = log + SAMPLE.replace("sum      -1", "sum      -1" + log + log)
    prefixed = "".join(f"[1,0]<stdout>:\x1b[32m{line}\x1b[0m\n{log}" for line in SAMPLE.splitlines())
    assert read_nccl(broken) == read_nccl(prefixed) == read_nccl(SAMPLE)


def test_a_slow_first_row_does_not_move_the_latency():
    assert read_nccl(output().replace("21.02", "2100.0"))[0].latency_s == pytest.approx(20e-6, rel=0.01)


def test_a_row_that_was_cut_short_is_not_read():
    assert read_nccl(SAMPLE[: SAMPLE.rindex("6.00") + 3])[0].largest_bytes == 2**28


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (output(sizes=SIZES[:8]), "stop at 0.5 MiB"),
        (output(sizes=[2**25]), "stop at 32 MiB"),
        (output(bus=400, sizes=SIZES[:14]), "plateau"),
        (SAMPLE.replace("6.00      0", "6.00  1.2e+07"), "wrong values"),
        (SAMPLE.replace("0 OK", "3 FAILED"), "wrong values"),
        (output() + output(bus=25), "range from 6 to 25"),
        (output(hosts=0), "4 is inferred"),
        (output(ranks=1) + output(), "table 1 ran on one GPU"),
    ],
    ids=lambda value: value[:16],
)
def test_warnings(text, warning):
    assert warning in " ".join(read_nccl(text)[0].warnings)


def test_one_size_shows_no_latency():
    (reading,) = read_nccl(output(sizes=[2**30]))
    assert (reading.latency_s, reading.fitted_bus_gb_s, reading.reached_plateau) == (None, 6.0, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Avg bus bandwidth : 4.85", "No nccl-tests result rows"),
        (output(sizes=[16]), "too small"),
        (output("sendrecv", hosts=0), "how many GPUs"),
        ("\n".join(piece * 50_000 for piece in ["1", "1 ", ":1", "[1;", "Rank 1 ", "8 2 float "]), "No nccl-tests"),
    ],
    ids=lambda value: value[:16],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        read_nccl(text)


@FUZZ
@given(st.data(), st.sampled_from([SAMPLE, output(sizes=[2**20, 2**30], hosts=0), TOPO]))
def test_edited_output_gives_a_reading_or_a_refusal(data, text):
    words = text.replace("\n", " \n ").replace("\t", " ").split(" ")
    words = [word for word in words if word]
    other = st.sampled_from(["", "0", "0.00", "-1", "9" * 15, "1e99", "nan", "NV2", *words]) | st.text(max_size=3)
    for at, word in data.draw(st.lists(st.tuples(st.integers(0, len(words) - 1), other), max_size=8)):
        words[at] = word
    try:
        if text is TOPO:
            assert all(len(one.matrix) == one.gpus >= 1 for one in read_topo(" ".join(words)))
        else:
            assert all(one.ranks > 1 and one.bus_gb_s > 0 < one.fitted_bus_gb_s for one in read_nccl(" ".join(words)))
    except InputError as refusal:
        assert len(str(refusal).splitlines()) == 1
