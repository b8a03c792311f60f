"""Comparing rigs, against sums that a buyer could do on paper."""

import json
import math

import pandas as pd
import plotly.graph_objects as go
import pytest

import gpumodel as gm
from gpumodel.cli import main
from gpumodel.core.hardware.rig import Rig
from gpumodel.planning.lead import doubt
from gpumodel.planning.rig_names import parse_rig
from gpumodel.readers.rig_file import write_rig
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
    step = gm.estimate(**comparison.plans["2x4090"][0].settings)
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
        "budget_rented_hours": 5000,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert row["budget_buys_it"] is True
    assert all(row[f"{name}_low"] < row[name] < row[f"{name}_high"] for name in ("days", "own_usd", "rent_usd"))
    owned, rented = go.Figure(money_spent(comparison)).data
    assert owned.y[-1] == pytest.approx(rented.y[-1])


def test_dear_electricity_never_breaks_even():
    comparison = compared("2x4090", **PRICES | {"electricity_usd_per_kwh": 2})
    assert comparison[0]["break_even_days"] is None
    assert "never pay for itself" in comparison[0]["warnings"]
    assert "Buy or rent? Rent" in comparison.summary
    assert "pays at no utilisation" in comparison.summary


@pytest.mark.parametrize(("utilisation", "answer"), [(0.02, "Rent"), (0.24, "Rent"), (0.26, "Buy")])
def test_buy_or_rent_turns_at_the_utilisation_that_it_names(utilisation, answer):
    summary = compared("2x4090", **PRICES | {"utilisation": utilisation}).summary
    assert f"Buy or rent? {answer}:" in summary
    assert "pays above a utilisation of 25%" in summary  # 4,380 USD, saving 1 USD in each of 17,520 hours


def test_buying_is_judged_against_the_cheapest_rental_and_the_budget():
    rigs = ["2x4090", "2x4090,rent_usd_per_gpu_hour=0.35,card_price_usd=5000"]
    summary = compared(rigs, **PRICES | {"utilisation": 0.4}).summary
    assert "Buy or rent? Rent:" in summary
    assert "your own 2x4090 if" in summary
    assert "pays above a utilisation of 50%" in summary  # it now saves 0.50 USD an hour
    assert "Buy or rent? Rent:" in compared("2x4090", budget_usd=4000, **PRICES | {"utilisation": 1}).summary


def test_rents_from_different_providers_are_flagged():
    assert "different providers (Lambda's list for the RTX A6000;" in compared(["A6000", "4090"]).summary
    assert "providers" not in compared(["3090", "4090", "A6000,rent_usd_per_gpu_hour=0.5"]).summary


def test_only_close_rigs_are_within_the_uncertainty():
    comparison = compared(["4090", "4090 D", "GTX 1070"])
    assert [row["within_uncertainty_of"] for row in comparison] == ["4090 D", "4090", ""]
    assert "lead over 4090 D is within the model's uncertainty" in comparison.summary
    assert "uncertainty" not in repr(compared(["H100 SXM", "GTX 1070"]))


@pytest.mark.parametrize("dearer", ["rent_usd_per_gpu_hour=0.35", "card_price_usd=1850"])
def test_on_the_same_hardware_the_lower_price_surely_wins(dearer):
    comparison = compared(["4x4090", f"4x4090,{dearer}"])
    assert "uncertainty" not in repr(comparison)
    assert f"days), level with 4x4090,{dearer}." in comparison.summary


@pytest.mark.parametrize("rigs", [["3x4090", "2x4090"], ["4x4090,host=direct", "4x4090,host=risers"]])
def test_an_error_that_both_rigs_share_cancels(rigs):
    fast, slow = gm.compare("tinyllama-1.1b", rigs, tokens="10B")
    assert fast["days"] < slow["days"] / 1.3
    assert fast["within_uncertainty_of"] == slow["within_uncertainty_of"] == ""


def test_the_errors_of_different_cards_add_as_squares():
    fast, slow = comparison = compared(["4090", "3090"])
    expected = math.hypot(math.log(fast["days_high"] / fast["days"]), math.log(slow["days"] / slow["days_low"]))
    assert math.log(doubt(*comparison._entries)) == pytest.approx(expected)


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
    assert "Nothing fits" in small["warnings"]
    assert (unpriced["fits"], unpriced["own_usd"]) == (True, None)
    assert "give card_price_usd" in unpriced["warnings"]
    assert large["days"] < unpriced["days"]
    assert main(words) == 0
    text = capsys.readouterr().out
    assert "nothing fits" in text
    assert "Assumed, with no source" in text
    assert not {"nan", "None"} & set(text.split())


def test_a_host_with_a_terabyte_of_ram_has_no_default_price():
    rigs = ["3x4090", "8xH100 SXM", "6x3090,host_price_usd=3000"]  # 70 billion weights at 16 bytes are over 1 TiB
    small, dear, priced = comparison = gm.compare("llama-3.1-70b", rigs, tokens="1B", budget_usd=8000)
    unknown = ("purchase_usd", "own_usd", "break_even_days", "budget_buys_it", "budget_rented_jobs")
    assert [small[name] for name in unknown] == [None] * len(unknown)
    assert "give host_price_usd" in small["warnings"]
    assert dear["budget_buys_it"] is False  # the cards alone cost more
    assert (priced["purchase_usd"], priced["budget_buys_it"]) == (6 * 750 + 3000, True)
    assert "Cheapest to own of those with a price: 6x3090" in comparison.summary
    assert "8,000 USD buys 6x3090" in comparison.summary
    assert "never" not in repr(comparison)


def test_a_rig_s_own_settings_win_and_only_defaults_are_called_assumed():
    comparison = compared(["3090,card_price_usd=700", "3090"], card_price_usd=900, utilisation=1)
    assert [row["card_price_usd"] for row in comparison] == [700, 900]
    assert "utilisation" not in " ".join(comparison.notes)
    assert "electricity_usd_per_kwh=0.15" in " ".join(comparison.notes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4x4090", {"gpus_per_node": "4", "gpu": "4090"}),
        ("2 × 8 × RTX 4090", {"nodes": "2", "gpus_per_node": "8", "gpu": "RTX 4090"}),
        ("1xH100 SXM, host-w = 300", {"gpus_per_node": "1", "gpu": "H100 SXM", "host_w": "300"}),
        ("4090x4", {"gpus_per_node": "4", "gpu": "4090"}),
        ("H100 SXM x 8", {"gpus_per_node": "8", "gpu": "H100 SXM"}),
        ("MI300X", {"gpu": "MI300X"}),
        ("4xT4", {"gpus_per_node": "4", "gpu": "T4"}),
        ("7900 XTX", {"gpu": "7900 XTX"}),
        ("4x/rig.json,nodes=2", {"rig": "4x/rig.json", "nodes": "2"}),
    ],
)
def test_rig_names(text, expected):
    assert parse_rig(text) == {"name": text, **expected}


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
    ],
)
def test_bad_input_is_refused(rigs, settings, message):
    with pytest.raises(gm.InputError, match=message):
        compared(rigs, **settings)
