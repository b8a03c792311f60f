"""nccl-tests output, printed here from a known latency and bandwidth, reads back as those."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumodel as gm
from gpumodel.calibration.rigs.rig import machine_readings
from gpumodel.errors import InputError
from gpumodel.readers.text import decode

FUZZ = settings(derandomize=True, deadline=None, database=None, max_examples=100)
FIXTURES = Path(__file__).parent / "fixtures"
SAMPLE = (FIXTURES / "nccl_all_reduce.txt").read_text()
TOPO = (FIXTURES / "topo_switched.txt").read_text()
SIZES = [2**power for power in range(12, 33)]


def read(text, kind):
    return [SimpleNamespace(**reading) for reading in machine_readings(text) if reading["kind"] == kind]


def read_nccl(text):
    return read(text, "nccl-tests")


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
    assert (reading.gpu, reading.bus_gb_s, reading.warnings) == ("NVIDIA GeForce RTX 4090", 6.0, [])
    assert reading.largest_bytes == 2**30
    assert (reading.latency_s, reading.fitted_bus_gb_s) == pytest.approx((20e-6, 6), rel=0.01)
    assert len(read(text, "topology")) == 2
    assert read_nccl(TOPO) == read(SAMPLE, "topology") == []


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
    assert [(one.collective, one.ranks, one.largest_bytes) for one in readings] == [
        ("all_reduce", 4, 2**30),
        ("all_reduce", 4, 2**32),
        ("all_gather", 4, 2**32),
        ("all_reduce", 2, 2**32),
    ]


def test_a_command_names_the_collective_unless_the_table_disagrees():
    assert read_nccl("$ ./alltoall_perf -g 4\n" + output("all_gather"))[0].collective == "all_to_all"
    assert read_nccl("$ ./all_reduce_perf -g 4\n" + output("all_gather"))[0].collective == "all_gather"


def test_logs_prefixes_and_colours_change_nothing():
    log = "box:42:42 [0] NCCL INFO Launch mode Parallel\n"
    broken = log + SAMPLE.replace("sum      -1", "sum      -1" + log + log)
    prefixed = "".join(f"[1,0]<stdout>:\x1b[32m{line}\x1b[0m\n{log}" for line in SAMPLE.splitlines())
    assert read_nccl(broken) == read_nccl(prefixed) == read_nccl(SAMPLE)


@pytest.mark.parametrize("tag", ["[1,0]<stdout>:", "[prterun-box-77@1,0]<stdout>: ", "[rank0]:", "[0] ", " 0: "])
def test_a_rank_tag_may_stand_anywhere(tag):
    lines = (tag + line.replace("sum      -1", f"sum      -1{tag}") for line in SAMPLE.splitlines())
    assert read_nccl("\n".join(lines)) == read_nccl(SAMPLE)


@pytest.mark.parametrize("wrong", [0, 7])
def test_columns_are_found_by_their_header(wrong):
    names, half = "time algbw busbw #wrong i_min i_max i_p99 i_cv%", "268435 4.00 6.00 {} 268000 269000 269000 2.31"
    row = f"{2**30} {2**28} float sum -1 {half.format(0)} {half.format(wrong)}"
    (reading,) = read_nccl(f"# size count type redop root {names} {names}\n{row}")
    assert (reading.ranks, reading.bus_gb_s, reading.wrong_values) == (4, 6, bool(wrong))


def test_the_json_report_is_read():
    half = {"time": 268435.456, "alg_bw": 4.0, "bus_bw": 6.0, "nwrong": 0.0}
    row = {"size": 2**30, "count": 2**28, "type": "float", "redop": "sum", "root": "    -1"}
    devices = [{"rank": n, "hostname": f"n{n // 2}", "device": n % 2, "device_info": "Tesla T4"} for n in range(4)]
    report = {"args": ["./all_reduce_perf"], "config": {"devices": devices}}
    (reading,) = read_nccl(json.dumps({**report, "results": [{**row, "out_of_place": half, "in_place": half}]}))
    assert (reading.ranks, reading.nodes, reading.gpu, reading.bus_gb_s, reading.warnings) == (4, 2, "Tesla T4", 6, [])
    with pytest.raises(InputError, match="-J"):
        read_nccl(json.dumps({"results": [{"out_of_place": 3}]}))


@pytest.mark.parametrize(("hosts", "threads", "gpus"), [(1, 1, 8), (2, 1, 8), (2, 2, 4)])
def test_the_json_report_lists_processes_and_keeps_its_decimals(hosts, threads, gpus):
    ranks, bus = 8 * hosts, 0.599512
    algbw = bus * ranks / 2 / (ranks - 1)
    half = {"time": 2**30 / algbw / 1e3, "alg_bw": algbw, "bus_bw": bus, "nwrong": 0.0}
    row = {"size": 2**30, "count": 2**28, "type": "float", "redop": "sum", "root": "    -1", "out_of_place": half}
    devices = [{"rank": 8 * n, "hostname": f"n{n}", "device": 0, "device_info": "Tesla T4"} for n in range(hosts)]
    config = {"nthreads": threads, "ngpus": gpus, "devices": devices}
    rig = gm.rig(json.dumps({"args": ["all_reduce_perf"], "env": ["TOKEN=secret"], "config": config, "results": [row]}))
    assert [rig.settings[name] for name in ("nodes", "gpus_per_node", "bus_gb_s")] == [hosts, 8, bus]
    assert "secret" not in repr(rig.readings)


def test_mixed_gpus_become_the_rigs_machines():
    rig = gm.rig(output(hosts=2).replace("Tesla T4", "NVIDIA L4", 1))
    assert rig.readings[0]["machines"] == [["NVIDIA L4", "Tesla T4"], ["Tesla T4", "Tesla T4"]]
    assert rig.settings["machines"] == "1 x L4 + 1 x T4; 2 x T4"
    assert [(cards.gpu, cards.gpus) for cards in gm.estimate("gpt2", rig=rig).cards] == [("L4", 1), ("T4", 3)]
    assert gm.estimate("gpt2", rig=rig, gpu="L4").cards == []
    unknown = gm.rig(output(hosts=2).replace("Tesla T4", "NVIDIA Unheard Of", 1))
    assert "gpu" not in unknown.settings
    assert any("Unheard Of" in warning and "T4" in warning for warning in unknown.warnings)


def test_split_groups_share_the_network():
    ranks = "".join(f"# Rank {n} Group {n % 4} Pid 7 on n{n // 4} device {n % 4} [0x1a] Tesla T4\n" for n in range(8))
    settings = gm.rig(ranks + output(ranks=2, bus=3, hosts=0)).settings
    assert (settings["nodes"], settings["gpus_per_node"], settings["bus_gb_s"]) == (2, 4, 4 * 3)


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
        ("# nThread 1 nGpus 2\n# Avg bus bandwidth : 4.85", "No nccl-tests result rows"),
        (output(sizes=[16]), "too small"),
        (output("sendrecv", hosts=0), "how many GPUs"),
        (
            "\n".join(piece * 50_000 for piece in ["1", "1 ", ":1", "[1;", "Rank 1 ", "8 2 float ", "nThread "]),
            "No nccl-tests",
        ),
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
            assert all(one.gpus >= 1 for one in read(" ".join(words), "topology"))
        else:
            assert all(one.ranks > 1 and one.bus_gb_s > 0 < one.fitted_bus_gb_s for one in read_nccl(" ".join(words)))
    except InputError as refusal:
        assert len(str(refusal).splitlines()) == 1
