"""The verdict rule, the solved conditions, and the listed claims. Expected figures are derived or from data sheets."""

import itertools
import json
import re

import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import SETTINGS
from gpumodel.analysis.uncertainty import lead_margin
from gpumodel.calibration.published import measured_rows
from gpumodel.cli import main
from gpumodel.guides.claims_file import claim_of
from gpumodel.guides.judge import Open, Solved, outcome_of
from gpumodel.guides.metrics import METRICS, Value, value_of
from gpumodel.guides.subject import Subject, checked
from gpumodel.guides.working import solved_words
from gpumodel.inputs.rig import Rig
from gpumodel.paths import DATA

FSDP = {"model": "llama-3-8b", "gpu": "4090", "gpus_per_node": 8, "strategy": "fsdp", "checkpointing": "full"}


@pytest.fixture(scope="module")
def card():
    return {one.id: one for one in gm.claims()}


def test_every_claim_is_judged_with_its_source_and_assumptions(card):
    assert list(card) == list(range(1, 40))
    for one in card.values():
        assert one.verdict in ("holds", "holds only if", "does not hold", "cannot be judged")
        assert all([one.claim, one.source, one.assumptions, one.claimed, one.computed])
        assert bool(one.condition) == (one.verdict == "holds only if")
        assert bool(one.missing) == (one.verdict == "cannot be judged")
    assert sum(one.verdict == "cannot be judged" for one in card.values()) <= 3


def test_no_verdict_is_stored():
    lines = (DATA / "claims.toml").read_text(encoding="utf-8").splitlines()
    assert [line for line in lines if "verdict" in line and not line.startswith("#")] == []


@pytest.mark.parametrize(
    ("number", "verdict", "figure"),
    [
        (4, "holds", 256 / (4 * 8)),
        (14, "holds", 4096**2),
        (17, "holds", 0),
        (18, "does not hold", 24),
        (21, "holds only if", 660.6 / 1978.9),
        (22, "does not hold", 0),
        (26, "does not hold", 165.2),
        (29, "does not hold", 165.2e12 / 1008e9),
        (30, "does not hold", 8 * 4096 * 80 * 2 * 8 * 128 * 2 / 2**30),
    ],
)
def test_claims_that_arithmetic_settles(card, number, verdict, figure):
    assert (card[number].verdict, card[number].checks[0].value) == (verdict, pytest.approx(figure))


def test_claims_that_published_runs_settle(card):
    assert [card[number].verdict for number in (23, 31, 34)] == ["does not hold", "holds", "holds"]
    assert gm.claims(6, gpus_per_node=2)[0].verdict == "holds"  # as it was measured; eight on a dual Rome may not


def test_the_patch_gains_what_was_measured_on_each_cpu(card):
    """Published: 6 to 24 times the bus on Rome and Milan, and 14.2 against 20.5 GB/s on eight cards of a Xeon."""
    gains = {point["at"]: point["value"] for point in card[7].checks[1].tried}
    assert 6 < gains["EPYC Rome or Milan"] < 24
    assert gains["Xeon"] == pytest.approx(20.5 / 14.2, rel=0.2)
    assert card[7].condition.startswith("the CPU is EPYC Rome or Milan")


def test_an_open_host_is_tried_on_real_ones(card):
    (note,) = (note for note in card[2].checks[1].notes if "Rome" in note)
    rome, *_, patched = note.split(";")
    assert (rome.endswith("it fails"), patched.endswith("it holds.")) == (True, True)
    assert gm.claims(2, host="cvgl-n2")[0].verdict == "does not hold"  # a dual Rome that measured 1.3 GB/s


def test_conditions_name_what_decides_in_words(card):
    assert re.fullmatch(r"gradients are sent in 32 bits, and the bus bandwidth is at least \d+ GB/s", card[1].condition)
    assert card[21].condition == "the number format is int8"
    assert card[25].condition == "the card is the A100 SXM 80GB or H100 SXM"  # 156 / 19.5 and 495 / 67; a 4090's is 1
    assert [one.condition for one in card.values() if "_" in (one.condition or "")] == []


def test_a_yes_or_no_check_reads_as_the_statement_that_was_tested(card):
    assert "The 4090 has no P2P: holds" in card[17].explain()
    assert "It does not fit without checkpointing: holds" in card[3].explain()
    assert gm.check_claim("p2p", gpu="4090", equals=False).claim == "It has no P2P"


def test_half_the_price_is_not_about_the_same_price():
    assert gm.claims(9, card_price_usd=30000 / 16)[0].checks[1].verdict == "does not hold"
    assert gm.claims(9, card_price_usd=30000 / 8)[0].checks[1].verdict == "holds"


@pytest.mark.parametrize(
    ("job", "gib"), [({"finetune": "qlora", "gpu": "4090"}, 7.5), ({"gpu": "H200"}, 56), ({"gpu": "H200"}, 200)]
)
def test_a_default_refutes_no_claim_about_memory(job, gib):
    (check,) = gm.check_claim("device_gib", model="llama-2-7b", **job, about=gib).checks
    assert check.verdict == "holds only if"
    assert gm.estimate("llama-2-7b", **job, **check.defaults).device_gib == pytest.approx(gib, rel=0.2)


def test_less_memory_than_the_weights_take_does_not_hold():
    assert (
        gm.check_claim("device_gib", model="llama-2-7b", finetune="lora", gpu="4090", about=10).verdict
        == "does not hold"
    )


def test_the_usual_table_of_vram_is_not_refuted_by_defaults(card):
    assert {card[number].verdict for number in (37, 38, 39)} <= {"holds", "holds only if"}


def test_a_guides_hours_and_dollars():
    job = {"model": "gpt2", "gpu": "8xA100 SXM 80GB", "micro_batch": 32}
    hours = 10e9 / (8 * gm.estimate(**job).tokens_per_s_per_gpu) / 3600
    prices = {"rent_usd_per_gpu_hour": "$1.75", "card_price_usd": "10k", "host_price_usd": 7600}
    prices |= {"electricity_usd_per_kwh": 0, "lifetime_years": 1, "utilisation": 1}  # 87,600 USD over 8,760 hours
    for size in ({"tokens": "10B"}, {"samples": 10e9 / 1024}):
        for metric, value in (("hours", 1), ("gpu_hours", 8), ("rent_usd", 14), ("own_usd", 10)):
            found = gm.check_claim(metric, **job, **size, **prices, about=value * hours)
            assert (found.verdict, found.checks[0].value) == ("holds", pytest.approx(value * hours))
    with pytest.raises(gm.InputError, match="tokens: missing"):
        gm.check_claim("hours", **job, about=1)


def test_the_scorecard_says_what_a_measurement_is_of():
    assert "measured (bus bandwidth) 1.3 GB/s, 2.62 GB/s, 15.8 GB/s" in " ".join(repr(gm.claims(1)).split())


def test_published_figures_come_from_the_tables(card):
    rows = {row["id"]: row for row in measured_rows("training")}
    fp8, bf16 = (float(rows[name]["measured_tokens_per_s_per_gpu"]) for name in ("torchao-002", "torchao-001"))
    found = card[23].checks[1].measured[0]  # kernels.csv has rows of the same ids
    assert (found.value, found.urls) == (fp8 / bf16, [rows["torchao-001"]["url"]])


@pytest.mark.parametrize(
    ("comparison", "value", "outcome"),
    [
        ({"about": 100}, (109, 109, 109), "met"),
        ({"about": 100}, (111, 111, 111), "too high"),
        ({"about": 100}, (80, 65, 101), "met"),
        ({"about": 100}, (95, 85, 98), "met"),
        ({"about": 100}, (80, 65, 95), "too low"),  # the 10% is not added to the range
        ({"about": 100}, (125, 105, 150), "too high"),
        ({"about": 100}, (70, 60, 85), "too low"),
        ({"about": 100}, (100, 40, 250), "unsure"),  # a wide range confirms nothing
        ({"between": [2, 3]}, (2.5, 2.1, 2.9), "met"),
        ({"between": [2, 3]}, (3.1, 3.1, 3.1), "too high"),
        ({"at_least": 1}, (1.1, 0.9, 1.3), "met"),
        ({"at_least": 1}, (0.9, 0.8, 1.1), "unsure"),
        ({"at_least": 1}, (0.8, 0.7, 0.9), "too low"),
        ({"at_least": 1}, (5, 1.5, 20), "met"),
        ({"at_most": 1}, (1, 1, 1), "met"),
    ],
)
def test_the_rule(comparison, value, outcome):
    assert outcome_of(claim_of({"metric": "comm_s", **comparison}).checks[0], Value(*value)) == outcome


@pytest.mark.parametrize(
    ("holds", "condition"),
    [
        (lambda n: n >= 13, "batch is at least 13"),
        (lambda n: n <= 40, "batch is at most 40"),
        (lambda n: 5 <= n <= 30, "batch is between 5 and 30"),
        (lambda n: n <= 2 or n >= 70, "batch is at most 2 or at least 70"),
        (lambda n: n == 1, "batch is 1"),
    ],
)
def test_a_span_is_solved(holds, condition):
    span = Open("batch", [1, 100], is_span=True)
    tried = span.tried(holds)
    assert solved_words(Solved(span, tried, [n for n in tried if holds(n)])) == f"the {condition}"


def test_a_narrow_window_between_the_first_points_is_found():
    # Llama-2-7B keeps half a MiB for each token, so 2,048 tokens take 1 GiB a request
    cache = {"model": "llama-2-7b", "gpu": "4090", "prompt_tokens": 2048, "new_tokens": 0}
    found = gm.check_claim("kv_cache_gib", between=[29.5, 33.5], solve="batch", **cache)
    assert found.condition == "the batch is between 30 and 33"


def test_an_unknown_host_gives_a_condition_and_a_known_one_a_verdict():
    found = gm.check_claim("comm_s", at_most=4, **FSDP)
    name, least = found.condition.removesuffix(" GB/s").split(" is at least ")
    assert (name, float(least)) == ("the bus bandwidth", pytest.approx(40.3 / 4, rel=0.2))  # it sends 40.3 GB
    assert gm.check_claim("comm_s", at_most=4, bus_gb_s=float(least), **FSDP).verdict == "holds"
    assert gm.check_claim("comm_s", at_most=4, bus_gb_s=3, **FSDP).verdict == "does not hold"


def test_checks_that_need_different_values_of_one_setting_cannot_both_hold(tmp_path):
    path = tmp_path / "both.toml"
    check = '[[check]]\nmetric = "lanes"\n'
    path.write_text(
        f'scenario.gpu = "4090"\nsolve = "gpus_per_node"\nover = [1, 8]\n{check}at_most = 32\n{check}at_least = 64'
    )
    (found,) = gm.claims(file=path)
    assert [one.condition for one in found.checks] == ["a node has at most 2 GPUs", "a node has at least 4 GPUs"]
    assert found.verdict == "does not hold"


@pytest.mark.parametrize("claimed", [{"about": 78}, {"about": 70}, {"between": [68, 80]}, {"at_least": 68}])
def test_a_speed_that_bandwidth_rules_out_does_not_hold(claimed):
    # 1,008 GB/s over the 15 GB that each token reads is 67 tokens/s
    job = {"model": "llama-3-8b", "gpu": "4090", "weight_format": "fp16"}
    assert gm.check_claim("decode_tokens_per_s", **job, **claimed).verdict == "does not hold"


def test_a_range_is_the_estimates_own():
    step = gm.estimate("gpt2", gpu="4090", micro_batch=8)
    check = gm.check_claim("tokens_per_s", about=1, model="gpt2", gpu="4090", micro_batch=8).checks[0]
    expected = (step.tokens_per_s_per_gpu, step.tokens_per_s_per_gpu_low, step.tokens_per_s_per_gpu_high)
    assert (check.value, check.low, check.high) == pytest.approx(expected)


def test_shared_errors_cancel_in_a_ratio():
    def width(**versus):
        (check,) = gm.check_claim(
            "tokens_per_s", about=1, model="gpt2", gpu="4090", micro_batch=8, versus=versus
        ).checks
        return check.high / check.low

    assert width(micro_batch=8) == 1
    assert 1 < width(power_limit_w=400) < width(gpu="3090") < 1.5


def test_no_range_makes_fewer_lanes_faster():
    job = {"model": "tinyllama-1.1b", "gpu": "3090", "gpus_per_node": 2, "host": "direct", "precision": "bf16"}
    x4, x16 = (Subject(checked({**job, "intra_link": link})) for link in ("pcie4x4", "pcie4x16"))
    assert value_of("tokens_per_s", x4, x16).high <= 1 <= value_of("tokens_per_s", x16, x4).low


def test_a_range_passes_1_where_the_host_decides_which_is_faster():
    job = {"model": "tinyllama-1.1b", "gpu": "4090", "precision": "bf16", "micro_batch": 2}
    two, one = (Subject(checked({**job, "gpus_per_node": count})) for count in (2, 1))
    ratio = value_of("tokens_per_s", two, one)
    assert ratio.low < 1 < ratio.high


def test_ratio_ranges_cover_most_published_pairs():
    """Pairs of one-GPU runs from one source, on two cards."""
    rows = [
        row
        for row in measured_rows("training")
        if row["gpus_per_node"] == row["nodes"] == "1" and row["measured_samples_per_s_per_gpu"]
    ]
    inside = []
    for pair in itertools.combinations(rows, 2):
        same = all(pair[0][name] == pair[1][name] for name in ("source", "model", "precision", "seq_len"))
        if same and pair[0]["gpu"] != pair[1]["gpu"]:
            subjects = [
                Subject(checked({name: cell for name, cell in row.items() if name in SETTINGS and cell}))
                for row in pair
            ]
            first, second = (float(row["measured_samples_per_s_per_gpu"]) for row in pair)
            ratio = value_of("samples_per_s", *subjects)
            inside.append(ratio.low <= first / second <= ratio.high)
    assert len(inside) > 30
    assert 0.7 <= sum(inside) / len(inside) <= 0.95


@pytest.mark.parametrize(
    ("number", "change", "verdict"),
    [
        (26, {"bf16_tflops": 330}, "holds"),  # the A100 keeps its own figure
        (22, {"gpu": "H100 SXM"}, "holds"),
        (22, {"tma": True}, "holds"),
        (30, {"kv_heads": 64}, "holds"),
        (21, {"fp8_tflops": 660}, "holds"),
        (21, {"number_format": "fp8"}, "does not hold"),
        (14, {"attention": "flash"}, "does not hold"),
        (2, {"bus_gb_s": 2.6}, "does not hold"),
        (4, {"global_batch_tokens": 2**20}, "does not hold"),
        (26, {"versus": {"gpu": "A6000"}}, "does not hold"),
    ],
)
def test_a_changed_assumption_changes_the_verdict(card, number, change, verdict):
    (found,) = gm.claims(number, **change)
    assert found.verdict == verdict
    assert [one.verdict for one in found.checks] != [one.verdict for one in card[number].checks]
    assert found.assumptions[-1].startswith("Changed: ")


def test_a_rig_settles_an_open_host_and_leaves_other_cards_alone(card):
    rig = Rig({"bus_gb_s": 2.6}, measured_gpu="RTX 4090", measured_gpus_per_node=8, bus_gpus_per_node=8)
    slow, other = gm.claims(2, 19, rig=rig)
    assert (slow.verdict, other.computed) == ("does not hold", card[19].computed)


def test_what_is_missing_is_said():
    found = gm.check_claim("price_usd", gpu="T4", about=1000)
    assert (found.verdict, found.missing) == ("cannot be judged", "a price for the T4. Give card_price_usd.")
    assert "has no fp8" in gm.claims(15, precision="fp8")[0].missing
    assert "divide by" in gm.check_claim("nvlink_gb_s", gpu="3090", versus={"gpu": "4090"}, about=2).missing


def test_a_job_that_does_not_fit_and_an_ignored_setting_are_noted():
    notes = gm.check_claim("tokens_per_s", about=2000, model="llama-3-8b", gpu="4090", batch=8).checks[0].notes
    assert "does not fit" in notes[0]
    assert "batch is a setting of inference" in notes[1]


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("gpus", [1, 2])
def test_every_metric_gives_plain_json(name, gpus):
    comparison = {"equals": True} if METRICS[name].statements else {"about": 1}
    settings = {"model": "gpt2", "gpu": "4090", "gpus_per_node": gpus, "rack_units": 4, "global_batch_tokens": 2**16}
    settings["tokens"] = "1B"
    found = json.loads(json.dumps(gm.check_claim(name, **comparison, **settings).to_dict(), allow_nan=False))
    check = found["checks"][0]
    assert found["missing"] or check["low"] <= check["value"] <= check["high"]


def run(capsys, *words):
    status = main(["claims", *map(str, words)])
    return status, *capsys.readouterr()


def test_the_command_prints_json_a_scorecard_and_a_working(capsys):
    listed = json.loads(run(capsys, "--json")[1])
    assert [one["id"] for one in listed] == list(range(1, 40))
    assert {"id", "claim", "verdict", "claimed", "computed", "assumptions", "condition"} <= listed[0].keys()
    lines = run(capsys)[1].splitlines()
    assert (len(lines) <= 45, max(map(len, lines)) <= 120) == (True, True)
    assert run(capsys, "--details")[1].count("DOES NOT HOLD") == sum(
        one["verdict"] == "does not hold" for one in listed
    )
    assert "NCCL_P2P_DISABLE=1" in run(capsys, 17)[1]
    assert "kv_cache_gib" in run(capsys, "--metrics")[1]


def test_a_gpu_table_replaces_a_listed_card(capsys, tmp_path):
    path = tmp_path / "cards.csv"
    path.write_text("name,fp32_tflops,bf16_tflops,memory_gib,memory_gb_s\nRTX 4090,82.6,330,24,1008\n")
    for change in (["--gpu-table", path], ["--set", "bf16-tflops=330"]):
        assert json.loads(run(capsys, 26, "--json", *change)[1])[0]["verdict"] == "holds"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([40], "id: '40' is not a claim"),
        (["--set", "bus_gb_s"], "is not NAME=VALUE"),
        (["--set", "bus_gbs=3"], "Did you mean bus_gb_s"),
        (["--set", "bus_gb_s=nan"], "bus_gb_s: 'nan' is not allowed"),
        (["--set", "versus.gpu=4099"], "gpu: '4099' is not known"),
        (["--set", "model=lama"], "model: 'lama' is not known"),
        (["--set", "file=x"], "'file' is not a setting"),
        (["--file", "absent.toml"], "no such file"),
    ],
)
def test_bad_options_are_refused_in_one_line(capsys, words, message):
    status, out, err = run(capsys, *words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_the_speed_of_a_job_that_does_not_fit_holds_only_with_more_memory():
    job = {"model": "llama-3.1-70b", "weight_format": "Q4_K_M", "gpu": "4090", "at_least": 5}  # 40 GiB of weights
    assert "does not fit" in gm.check_claim("decode_tokens_per_s", **job).condition
    assert gm.check_claim("decode_tokens_per_s", memory_gib=48, **job).verdict == "holds"


@pytest.mark.parametrize(
    "job", [{"model": "llama-2-7b", "finetune": "lora"}, {"model": "qwen3-32b", "finetune": "qlora"}]
)
def test_a_default_that_was_never_stated_refutes_nothing(job):
    found = gm.check_claim("fits", **job, gpu="4090", equals=True)
    assert found.verdict == "holds only if"
    needed = found.checks[0].defaults
    assert gm.estimate(**job, gpu="4090", **needed).fits
    stated = {"checkpointing": "none", "kernels": "eager", "loss": "eager", "offload": "none", "seq_len": 2048}
    assert gm.check_claim("fits", **job, **stated, gpu="4090", equals=True).verdict == "does not hold"


def test_nor_does_it_refute_a_speed():
    job = {"model": "gpt2", "gpu": "4090", "seq_len": 128}
    claimed = {"at_least": gm.estimate(**job, micro_batch=8).tokens_per_s_per_gpu}
    assert "micro_batch" in gm.check_claim("tokens_per_s", **job, **claimed).checks[0].defaults
    assert gm.check_claim("tokens_per_s", **job, **claimed, micro_batch=1, kernels="eager").verdict == "does not hold"
    assert "weight format" in gm.check_claim("fits_for_inference", model="qwen3-32b", gpu="4090", equals=True).condition


@pytest.mark.parametrize(
    ("number", "change", "stale"), [(27, {"gpu": "RTX 3090"}, "H100"), (32, {"model": "bert-large-uncased"}, "ResNet")]
)
def test_a_result_is_labelled_with_the_card_or_model_that_was_put_in(number, change, stale):
    (found,) = gm.claims(number, **change)
    assert stale not in f"{found.computed} {found.condition}"
    assert all(next(iter(change.values())) in check.label for check in found.checks)


def test_another_card_does_not_keep_the_price_of_the_named_ones():
    assert "card_price_usd" not in gm.claims(27, gpu="RTX 3090")[0].checks[1].scenario


def test_a_ratio_of_speeds_has_the_range_that_decides_a_sure_lead():
    job = {"model": "tinyllama-1.1b", "precision": "bf16", "gpus_per_node": 2, "micro_batch": 2}
    ratio = value_of("tokens_per_s", *(Subject(checked({**job, "gpu": gpu})) for gpu in ("4090", "3090")))
    margin = lead_margin(*(gm.estimate(**job, gpu=gpu).step for gpu in ("4090", "3090")))
    assert ratio.middle / ratio.low == pytest.approx(margin)


def test_a_bridge_does_not_pass_to_another_card():
    bridged = {"model": "gpt2", "gpu": "3090", "gpus_per_node": 2, "intra_link": "nvlink-bridge"}
    found = gm.check_claim("tokens_per_s", **bridged, versus={"gpu": "4090", "gpus_per_node": 1}, at_least=0.1)
    assert found.verdict == "holds"


def test_a_percentage_is_refused_where_a_share_is_meant():
    with pytest.raises(gm.InputError, match=r"0\.9"):
        gm.check_claim("scaling_efficiency", model="gpt2", gpu="4090", at_least=90)
