"""The scenario file: version 1 stays readable, and anything else is read or refused in one line."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumodel as gm
from gpumodel.views.controls import checked
from gpumodel.views.scenario_file import SCENARIO_FILE, Saved, parse_scenario, read_scenario, scenario_text

VERSION_1 = Path(__file__).parent / "fixtures" / "scenario_v1.json"
GOOD = {"format": "gpumodel-scenario", "version": 1, "settings": {"model": "gpt2", "gpu": "RTX 4090"}}


def parsed(**changes):
    return parse_scenario(json.dumps(GOOD | changes).encode(), "mine.json")


def test_version_1_is_read():
    saved, rig, *_ = read_scenario(VERSION_1)
    model = gm.Model("my model", layers=12, hidden=1024, heads=16, vocab=32000)
    rest = {"gpu": "RTX 3090", "gpus_per_node": 4, "strategy": "zero2", "micro_batch": 11, "overlap": False}
    assert saved == {"model": model, **rest}
    assert (rig.settings["bus_gb_s"], rig.factors.kernel_speed) == (6.5, 0.9)
    assert json.loads(scenario_text(Saved(saved, rig)))["version"] == 1
    whole = Saved(saved, rig, use_rig=False, bus_nodes=2, pinned=Saved(GOOD["settings"], rig))
    assert json.loads(scenario_text(whole))["version"] == 2
    assert parse_scenario(scenario_text(whole).encode(), "again") == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "saved",
    [
        {"model": "2.7B", "gpu": gm.GPU.named("4090", memory_gib=48), "p2p": False},
        {"model": gm.Model("FFT é", operators=[gm.Operator("fft", 1e9, 1e8, backward=0)]), "gpu": "T4"},
        {"model": "gpt2", "gpu": gm.GPU("mine", fp32_tflops=9, memory_gib=8, memory_gb_s=300), "reshard": False},
    ],
)
def test_what_is_saved_comes_back(saved, encoding):
    assert parse_scenario(scenario_text(Saved(saved)).encode(encoding), "mine.json") == Saved(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": SCENARIO_FILE.version + 1, "new": 1}, "Upgrade"),
        ({"version": True}, "version: True is not allowed"),
        ({"format": "gpumodel-rig"}, "not a scenario"),
        ({"nodes": 2}, "'nodes'"),
        ({"rig": []}, "not a rig"),
        ({"settings": None}, "settings: None"),
        ({"pinned": []}, "pinned"),
        ({"bus_nodes": 0}, "bus_nodes"),
        ({"settings": {"model": "gpt2"}}, "gpu: missing"),
        ({"settings": {"model": "./config.json", "gpu": "T4"}}, "model: './config.json' is not known"),
        ({"settings": GOOD["settings"] | {"micro_bach": 2}}, "Did you mean micro_batch"),
        ({"settings": GOOD["settings"] | {"nodes": [1, 2]}}, "nodes: .* single value"),
        ({"settings": GOOD["settings"] | {"nodes": 0}}, "nodes: 0 is not allowed"),
    ],
)
def test_a_bad_file_is_refused_by_name(changes, message):
    with pytest.raises(gm.InputError, match=f"^mine.json: .*{message}"):
        parsed(**changes)


KEYS = st.sampled_from(["name", "params", "layers", "hidden", "operators", "flops", "memory_gib", "family", "vendor"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**10) | st.text(max_size=4) | st.sampled_from(["8B", "4090", "moe"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(["model", "gpu", "nodes", "p2p", "intra_link", "host"]), VALUES, max_size=2))
def test_any_settings_are_read_or_refused_in_a_line(changes):
    try:
        saved = parsed(settings=GOOD["settings"] | changes)
    except gm.InputError as refusal:
        assert "\n" not in str(refusal)
    else:
        assert parse_scenario(scenario_text(saved).encode(), "again") == saved


@pytest.mark.parametrize(("layers", "name"), [(32, "llama-2-7b"), (16, "changed llama-2-7b")])
def test_a_preset_that_a_file_spells_out_keeps_its_name(layers, name):
    shape = {"layers": layers, "hidden": 4096, "heads": 32, "head_dim": 128, "ffn": 11008, "vocab": 32000}
    model = {"name": "llama-2-7b", "family": "llama", "max_seq_len": 2048, "tied_embeddings": False, **shape}
    assert checked("model", parsed(settings={"model": model, "gpu": "RTX 4090"}).settings["model"]).name == name
