"""Comparing rigs, against sums that a buyer could do on paper."""

import json

import pandas as pd
import plotly.graph_objects as go
import pytest

import gpumodel as gm
from gpumodel.calibration.rigs.rig_file import write_rig
from gpumodel.cli import main
from gpumodel.inputs.gpu import listed_gpus
from gpumodel.inputs.rig import Rig
from gpumodel.planning.prices import listed_price
from gpumodel.views.buying import money_spent

PRICES = {
    "card_price_usd": 1000,
    "host_price_usd": 2380,
    "rent_usd_per_gpu_hour": 0.6,
    "electricity_usd_per_kwh": 0.2,
    "host_w": 100,
    "psu_efficiency": 1,
    "utilisation": 0.25,
    "lifetime_years": 2,
}


def compared(rigs, **settings):
    return gm.compare("gpt2", rigs, **{"tokens": "10B", **settings})


def test_costs_follow_from_the_hours():
    (row,) = comparison = compared("2x4090", budget_usd=6000, **PRICES)
    step = gm.estimate(**comparison.plans["2x4090"].recommended.settings)
    hours = 1e10 / (2 * step.tokens_per_s_per_gpu) / 3600
    # 2 x 450 + 100 W is 1 kW, or 0.20 USD an hour. 4,380 USD over 2 x 8,760 / 4 hours is 1 USD an hour.
    expected = {
        "days": hours / 24,
        "days_high": 1e10 / (2 * step.tokens_per_s_per_gpu_low) / 86400,
        "energy_kwh": hours,
        "purchase_usd": 4380,
        "own_usd": 1.2 * hours,
        "rent_usd": 1.2 * hours,
        "tokens_per_usd_rent": 1e10 / (1.2 * hours),
        "break_even_days": 730,  # at equal hourly costs it pays off on its last day
        "break_even_hours_per_year": 2190,  # 4,380 USD, saving 1 USD an hour, in two years
        "break_even_jobs_per_year": 2190 / hours,
        "budget_rented_hours": 5000,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert row["budget_buys_it"] is True
    assert all(row[f"{name}_low"] < row[name] < row[f"{name}_high"] for name in ("days", "own_usd", "rent_usd"))
    owned, rented = go.Figure(money_spent(comparison)).data
    assert owned.y[-1] == pytest.approx(rented.y[-1])


def test_dear_electricity_never_breaks_even():
    (row,) = compared("2x4090", **PRICES | {"electricity_usd_per_kwh": 2})
    assert (row["break_even_days"], row["break_even_hours_per_year"], row["decision"]) == (None, None, "rent")


@pytest.mark.parametrize(("utilisation", "answer"), [(0.2, "rent"), (0.24, "tie"), (0.26, "tie"), (0.3, "buy")])
def test_a_stated_utilisation_decides_and_a_near_tie_is_a_tie(utilisation, answer):
    assert compared("2x4090", **PRICES | {"utilisation": utilisation}).decision == answer  # they are even at 25%


@pytest.mark.parametrize(("hours", "answer"), [(1, "rent"), (1000, "rent"), (4380, "tie"), (15000, "buy")])
def test_the_decision_follows_the_hours_of_work_in_one_job_or_in_many(hours, answer):
    prices = PRICES | {"utilisation": None}
    tokens = compared("2x4090", **prices)[0]["tokens_per_s"] * 3600 * hours
    (once,) = compared("2x4090", tokens=tokens, **prices)
    (often,) = compared("2x4090", tokens=tokens / 100, jobs_per_year=50, **prices)  # for two years
    assert once["decision"] == often["decision"] == answer
    assert once["buy_usd"] == pytest.approx(4380 + 0.2 * hours) == 100 * often["buy_usd"]
    assert often["utilisation"] == pytest.approx(hours / 17520)


def test_a_tie_is_a_matter_of_cost_and_not_of_doubt_about_the_speed():
    prices = PRICES | {"utilisation": None}
    (row,) = compared("2x4090", **prices)
    jobs = 4380 / 2 / (1.15 * row["rent_usd"] - row["electricity_usd"])  # owning then costs 15% more than renting
    (row,) = comparison = compared("2x4090", jobs_per_year=jobs, **prices)
    assert row["rent_usd"] * 1.1 < row["buy_usd"] < row["rent_usd_high"]
    assert (comparison.decision, "likely, not sure" in comparison.summary) == ("rent", True)
    shares = [row[f"own_usd{end}"] - row[f"electricity_usd{end}"] for end in ("_low", "", "_high")]
    assert shares == pytest.approx([4380 / 2 / jobs] * 3)  # of the purchase, whatever the speed


def test_a_rig_on_which_the_job_may_not_fit_is_not_the_one_to_buy_or_rent():
    job = {"micro_batch": 4, "checkpointing": "none", "offload": "none", "strategy": "single", "loss": "eager"}
    tight_gib = gm.plan("gpt2", gpu="4090", **job).recommended.needed_gib * 1.01
    rigs = {"tight": {"gpu": "4090", "memory_gib": tight_gib, "card_price_usd": 1, "rent_usd_per_gpu_hour": 0.1}}
    comparison = compared(rigs | {"roomy": "4090"}, **job)
    assert [(row["fits"], row["surely_fits"]) for row in comparison] == [(True, False), (True, True)]
    assert "tight" not in comparison.summary.splitlines()[0]


@pytest.mark.parametrize("jobs_per_year", [25, 300])
def test_the_lines_of_money_spent_cross_only_where_the_headline_says_buy(jobs_per_year):
    rigs = ["2x4090,rent_usd_per_gpu_hour=2", "2x4090,rent_usd_per_gpu_hour=0.6,card_price_usd=9000"]
    comparison = compared(rigs, **PRICES | {"utilisation": None}, jobs_per_year=jobs_per_year)
    *owned, rented = go.Figure(money_spent(comparison)).data
    assert rented.name == f"{rigs[1]}, rented"
    assert (min(line.y[-1] for line in owned) < rented.y[-1]) == (comparison.decision == "buy")
    assert owned[0].y[-1] / rented.y[-1] == pytest.approx(comparison[0]["buy_usd"] / comparison[1]["rent_usd"])


def test_a_changed_card_has_no_price_and_is_not_recommended():
    comparison = compared(["2x4090", "4090,memory_gib=48", "4090 48GB"], utilisation=1)
    assert [row["purchase_usd"] is None for row in comparison] == [False, True, True]
    assert comparison.verdict.owned.name == comparison.verdict.rented.name == "2x4090"


def test_a_budget_accounts_for_every_card():
    comparison = compared(None, budget_usd="25k")
    assert [gpu.name for gpu in listed_gpus() if gpu.name not in repr(comparison) + comparison.summary] == []
    assert "RTX 4090 48GB" in comparison.left_out["for lack of a listed price"]


def test_hosts_are_set_against_each_other_under_names_that_tell_them_apart():
    rome = {"gpu": "8x4090", "cpu": "2x EPYC 7402"}
    rigs = [rome, rome | {"p2p": True}, gm.Cluster("4090", 8, host="cvgl-n2"), "cvgl-n2-p2p"]
    stock, patched, measured, measured_patched = comparison = gm.compare("llama-3-8b", rigs, tokens="1B")
    assert [row["name"] for row in comparison] == [
        "8 x RTX 4090, cpu=2x EPYC 7402",
        "8 x RTX 4090, cpu=2x EPYC 7402, p2p=yes",
        "8 x RTX 4090, host=cvgl-n2",
        "cvgl-n2-p2p",
    ]
    assert min(stock["days"], measured["days"]) > 2 * max(patched["days"], measured_patched["days"])
    assert ["no P2P with the stock driver" in row["warnings"] for row in comparison] == [False, True, False, True]
    assert "two outcomes" in stock["warnings"]


def test_no_rig_is_ranked_by_offloading_next_to_nothing():
    comparison = gm.compare("llama-3-8b", ["5090", "2x4090"], finetune="lora", tokens="1B")
    assert all(plans.recommended.settings["offload"] != "optimizer" for plans in comparison.plans.values())


def test_what_a_rig_needs_is_said_with_its_name():
    (line,) = (line for line in repr(compared(["4090", "3x4090"])).splitlines() if line.startswith("Before you buy"))
    assert line.startswith("Before you buy: 3x4090 needs more power")


def test_a_rig_that_cannot_get_through_the_work_is_not_bought():
    assert compared("2x4090", jobs_per_year=1e6).decision == "rent"


def test_buying_is_judged_against_the_cheapest_rental_and_the_budget():
    rigs = ["2x4090", "2x4090,rent_usd_per_gpu_hour=0.35,card_price_usd=5000"]
    row = compared(rigs, **PRICES | {"utilisation": 0.4})[0]
    assert (row["decision"], row["break_even_hours_per_year"]) == ("rent", pytest.approx(4380))  # 0.50 USD an hour
    busy = PRICES | {"utilisation": 1}
    assert [compared("2x4090", budget_usd=usd, **busy).decision for usd in (4000, 5000)] == ["rent", "buy"]


@pytest.mark.parametrize("budget_usd", [2500, 15000, 25000])
def test_a_budget_alone_lists_rigs_that_it_buys_with_the_dates_of_their_prices(budget_usd):
    comparison = compared(None, budget_usd=budget_usd)
    assert 1 <= len(comparison) == len({row["gpu"] for row in comparison}) <= 5
    for row in comparison:
        price = listed_price(row["gpu"])
        assert row["nodes"] * row["gpus_per_node"] * price.usd < row["purchase_usd"] <= budget_usd
        assert row["card_price_date"] == price.date
        assert price.date in " ".join(repr(comparison).split())
        assert compared(row["name"])[0]["days"] == row["days"]


def test_a_budget_keeps_to_a_stated_card_and_to_the_sizes_that_the_settings_allow():
    (row,) = compared(None, gpu="3090", card_price_usd=750, budget_usd=4000, tp=2)  # it would buy three
    assert (row["gpu"], row["gpus_per_node"]) == ("RTX 3090", 2)


def test_a_budget_that_buys_nothing_can_still_rent():
    comparison = compared(None, budget_usd=100)
    assert comparison.decision == "rent"
    assert not any(row["budget_buys_it"] for row in comparison)


def test_a_budget_considers_the_plan_that_needs_no_special_host():
    job = {"finetune": "lora", "tokens": "100M", "strategy": "fsdp", "pp": 1, "memory_gib": 32, "card_price_usd": 750}
    (row,) = gm.compare("llama-3.1-70b", "8x3090", budget_usd="15k", **job)  # its weights alone are 131 GiB
    assert (row["purchase_usd"], row["budget_buys_it"]) == (8 * (750 + 500), True)


def test_rigs_are_costed_at_their_fastest_plan_that_runs_as_printed():
    job = {"finetune": "lora", "global_batch_samples": 64}
    (row,) = gm.compare("llama-3-8b", "4x4090", tokens="1B", **job)
    best = gm.plan("llama-3-8b", gpu="4x4090", tp=1, pp=1, by_speed=True, **job).recommended
    assert row["tokens_per_s"] == pytest.approx(4 * best.tokens_per_s_per_gpu)


def test_six_rigs_fit_a_screen_and_each_warning_is_said_once(capsys):
    rigs = ["4x4090", "8x3090,card_price_usd=700,power_limit_w=280", "1xH100 SXM", "2x5090", "2x4x4090", "2x8x4090"]
    command = ["compare", "--model", "llama-3-8b", "--tokens", "10B", "--budget-usd", "15k", *rigs]
    assert main(command) == 0
    short = capsys.readouterr().out
    assert main([*command, "--details"]) == 0
    long = capsys.readouterr().out
    assert len(short.split()) <= 450 < len(long.split())
    assert max(map(len, (short + long).splitlines())) <= 120
    assert short.count("Extrapolated") == long.count("Extrapolated") == 1


def test_rents_from_different_providers_are_flagged():
    assert "Lambda" in " ".join(note for note in compared(["A6000", "4090"]).notes if "providers" in note)
    assert "providers" not in repr(compared(["3090", "4090", "A6000,rent_usd_per_gpu_hour=0.5"]))


def test_only_close_rigs_are_within_the_uncertainty():
    comparison = compared(["4090", "4090 D", "GTX 1070"])
    assert [row["within_uncertainty_of"] for row in comparison] == ["4090 D", "4090", ""]
    assert "probably" in repr(comparison)
    assert "probably" not in repr(compared(["H100 SXM", "GTX 1070"]))


def test_a_lead_that_is_sure_on_one_card_is_sure_on_four_where_links_hardly_matter():
    rows = gm.compare("llama-3-8b", ["4x3090", "4x4090", "4x5090"], finetune="lora", tokens="1B", bus_gb_s=15)
    assert [row["within_uncertainty_of"] for row in rows] == ["", "", ""]


def test_an_error_that_both_rigs_share_cancels():
    fast, slow = gm.compare("tinyllama-1.1b", ["3x4090", "2x4090"], tokens="10B")
    assert fast["days"] < slow["days"] / 1.3
    assert fast["within_uncertainty_of"] == slow["within_uncertainty_of"] == ""


def test_an_unknown_host_keeps_its_doubt_against_a_measured_one():
    settings = {"strategy": "fsdp", "tp": 1, "pp": 1, "micro_batch": 1, "offload": "none"}  # bound by the link
    known, unknown = gm.compare("tinyllama-1.1b", ["4x4090,bus_gb_s=11", "4x4090"], tokens="1B", **settings)
    assert unknown["days_low"] < known["days"] < unknown["days_high"]
    assert known["within_uncertainty_of"] == "4x4090"


def test_a_missing_price_and_a_misfit_stay_in_the_table(capsys):
    words = ["compare", "--model", "llama-3-8b", "--tokens", "1B", "--offload", "none", "4090", "8xA40", "8xH100 SXM"]
    assert main([*words, "--json"]) == 0
    small, unpriced, large = json.loads(capsys.readouterr().out)
    assert (small["fits"], small["days"]) == (False, None)
    assert "finetune=lora" in small["warnings"]
    assert gm.plan("llama-3-8b", gpu="4090", offload="none", finetune="lora")[0].fits
    assert (unpriced["fits"], unpriced["own_usd"]) == (True, None)
    assert "give card_price_usd" in unpriced["warnings"]
    assert large["days"] < unpriced["days"]
    assert main(words) == 0
    text = capsys.readouterr().out
    assert "--card-price-usd" in text
    assert not {"nan", "None"} & set(text.split())


def test_a_host_with_a_terabyte_of_ram_has_no_default_price():
    rigs = ["3x4090", "8xH100 SXM", "6x3090,card_price_usd=750,host_price_usd=3000"]  # the state is over 1 TiB
    small, dear, priced = gm.compare("llama-3.1-70b", rigs, tokens="1B", budget_usd=8000)
    unknown = ("purchase_usd", "own_usd", "break_even_days", "budget_buys_it", "budget_rented_jobs")
    assert [small[name] for name in unknown] == [None] * len(unknown)
    assert "give host_price_usd" in small["warnings"]
    assert dear["budget_buys_it"] is False  # the cards alone cost more
    assert (priced["purchase_usd"], priced["budget_buys_it"]) == (6 * 750 + 3000, True)


def test_a_rig_s_own_settings_win_and_only_defaults_are_called_assumed():
    comparison = compared(["3090,card_price_usd=700", "3090"], card_price_usd=900, utilisation=1)
    assert [row["card_price_usd"] for row in comparison] == [700, 900]
    assert "utilisation" not in " ".join(comparison.notes)
    assert "electricity_usd_per_kwh=0.15" in " ".join(comparison.notes)


def test_every_spelling_of_a_card_follows_its_shared_price_unless_it_has_its_own():
    rigs = ["2x4090", "4090x2", "2 × RTX 4090", gm.Cluster("4090", 2), "2x4090, card-price-usd = 2600", "3090", "5090"]
    rows = compared(rigs, card_price_usd={"4090": 1000, "RTX 3090": "$550"})
    assert [row["card_price_usd"] for row in rows] == [1000] * 4 + [2600, 550, listed_price("5090").usd]


def test_names_objects_and_tables_agree(tmp_path):
    (tmp_path / "rigs.csv").write_text("Name;GPU;GPUs per node;Card price USD\nmine;3090;2;750\n")
    frame = pd.DataFrame({"gpu": ["3090"], "gpus_per_node": [2]})
    rigs = [
        "2x3090",
        "2x3090",
        gm.Cluster("3090", 2),
        {"gpu": "3090", "gpus_per_node": 2},
        tmp_path / "rigs.csv",
        frame,
    ]
    table = compared(rigs).table()
    assert table["days"].nunique() == 1
    assert table["name"].tolist() == [
        "2x3090",
        "2x3090 (2)",
        "2 x RTX 3090",
        "2 x RTX 3090 (2)",
        "mine",
        "2 x RTX 3090 (3)",
    ]


def test_a_measured_rig_is_planned_on_its_own_bus(tmp_path):
    path = tmp_path / "rig.json"
    write_rig(Rig({"gpu": "RTX 4090", "gpus_per_node": 4, "bus_gb_s": 0.5}, bus_gpus_per_node=4), path)
    measured, same, usual = compared([f"{path},card_price_usd=1", "4x4090,bus_gb_s=0.5", "4x4090"], strategy="fsdp")
    assert measured["days"] == pytest.approx(same["days"])
    assert measured["days"] > usual["days"]
    assert measured["card_price_usd"] == 1


def test_images_are_counted_in_samples():
    comparison = gm.compare("resnet-50", "4090", samples=86400)
    assert comparison[0]["days"] == pytest.approx(1 / comparison[0]["samples_per_s"])
    assert "tokens" not in repr(comparison)
    with pytest.raises(gm.InputError, match=r"tokens: .* Give samples"):
        gm.compare("resnet-50", "4090", tokens="10B")


@pytest.mark.parametrize("budget", ["8k", "8,000", "$8,000", "$8K", "8,000.00 USD"])
def test_money_and_shares_are_read_as_people_write_them(budget):
    (row,) = compared("4090,card_price_usd=1.5k", budget_usd=budget, utilisation="30%", rent_usd_per_gpu_hour="$0.50")
    assert (row["card_price_usd"], row["utilisation"], row["budget_rented_hours"]) == (1500, 0.3, 16000)


def test_names_stay_text_in_html_and_figures():
    comparison = compared({"<b>mine</b>": "4090", "unpriced": "T4"})
    assert "<b>mine" not in comparison._repr_html_()
    names = [trace.name for trace in go.Figure(comparison.figure()).data]
    assert names == ["&lt;b&gt;mine&lt;/b&gt;, owned", "&lt;b&gt;mine&lt;/b&gt;, rented"]


@pytest.mark.parametrize(
    ("rigs", "settings", "message"),
    [
        ([], {}, "rigs: 0"),
        ([4090], {}, "not a rig"),
        ([""], {}, "names no card"),
        (["0x4090"], {}, "gpus_per_node: '0'"),
        (["4xA100"], {}, "Rig '4xA100': gpu: 'A100' is ambiguous"),
        (["4090,card_price_usd=1,800"], {}, "without commas"),
        (["4090,card_price=1"], {}, "Did you mean card_price_usd"),
        (["4090"], {"card_price_usd": -1}, "card_price_usd: -1"),
        (["4090"], {"utilisation": 50}, "utilisation: 50"),
        (["4090"], {"electricity_usd_per_kwh": "0,150"}, "electricity_usd_per_kwh: '0,150'"),
        (["4090"], {"budget_usd": "80,00"}, "budget_usd: '80,00'"),
        (["4090"], {"budget_usd": "30%"}, "budget_usd: '30%'"),
        (["2x4090x4"], {}, "both sides"),
        (["4090"], {"host_w": [1, 2]}, "host_w"),
        (["4090"], {"tokens": None}, "tokens"),
        (["4090"], {"budget_usd": "lots"}, "budget_usd"),
        (["4090"], {"jobs_per_year": 0}, "jobs_per_year"),
        (["4090"], {"jobs_per_year": 2, "utilisation": 1}, "jobs_per_year"),
        (["4090"], {"card_price_usd": {"4091": 1}}, "4091"),
    ],
)
def test_bad_input_is_refused(rigs, settings, message):
    with pytest.raises(gm.InputError, match=message):
        compared(rigs, **settings)
