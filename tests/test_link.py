"""The link format. Links are packed here with the standard library, as docs/site.md describes them."""

import base64
import json
import random
import tracemalloc
import zlib

import pytest

from gpumodel import InputError
from gpumodel.views.examples import RUN, TABS
from gpumodel.views.explorer import app
from gpumodel.views.scenario_file import content_of, fragment_of
from tests.rig_inputs import FIXTURES, JOB, RIG

STORED = (FIXTURES / "link_v1.txt").read_text().strip()  # never to be written again: people have posted such links
STORED_SETTINGS = JOB | {"gpu": "RTX 4090"}
STORED_PIN = {"model": "tinyllama-1.1b", "gpu": "RTX 3090", "micro_batch": 2}


def packed(content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return "v1." + base64.urlsafe_b64encode(zlib.compress(data)).decode().rstrip("=")


def unpacked(address):
    return json.loads(zlib.decompress(base64.urlsafe_b64decode(address.partition("v1.")[2] + "==")))


def scenario(settings, **more):
    return {"format": "gpumodel-scenario", "version": 2, "settings": settings, **more}


def rig_with(run, warnings=()):
    reading = {"kind": "runs", "count": 1, "refused": 0, "shared": {}, "runs": [run], "warnings": [*warnings]}
    return json.loads(RIG.read_text()) | {"readings": [reading], "warnings": [*warnings]}


def test_a_stored_link_opens_with_its_rig_and_its_pin():
    explorer = app()
    explorer.state = json.loads(content_of(STORED))
    assert explorer.settings == STORED_SETTINGS
    assert explorer.rig.settings == json.loads(RIG.read_text())["settings"]
    assert explorer.saved.pinned.settings == STORED_PIN


def test_a_link_is_written_as_documented():
    state = scenario({"model": {"name": "模型 <b>&#%", "params": 1e9}, "gpu": "4090"})
    assert unpacked(fragment_of(state)) == json.loads(content_of(packed(state))) == state


def test_no_cut_or_changed_character_gives_another_scenario():
    for place in range(len(STORED)):
        with pytest.raises(InputError):
            content_of(STORED[:place])
        try:
            content = content_of(STORED[:place] + "AB"[STORED[place] == "A"] + STORED[place + 1 :])
        except InputError:
            continue
        assert content == content_of(STORED)  # the bit was padding


@pytest.mark.parametrize(
    ("fragment", "cause"),
    [
        ("v2." + STORED[3:], "version 2"),
        ("v1.é", "damaged"),
        ("v" + "9" * 5000 + ".A", "damaged"),
        ("v1." + "A" * 100_000, "too large"),
    ],
    ids=["newer", "accent", "long version", "long"],
)
def test_a_refusal_names_its_cause(fragment, cause):
    with pytest.raises(InputError, match=cause):
        content_of(fragment)


def test_a_bomb_is_refused_without_being_unpacked():
    bomb = packed(b" " * 60_000_000)
    assert len(bomb) < 100_000
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="too large"):
            content_of(bomb)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", [" " * 1_000_000, random.Random(0).randbytes(100_000).hex()], ids=["blank", "noise"])
def test_no_link_is_written_that_could_not_be_opened(name):
    with pytest.raises(InputError, match="too large"):
        fragment_of(scenario({"model": {"name": name}}))


def test_a_link_names_no_file(tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "gpt2", "n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 1000}')
    explorer = app()
    explorer.set(model=str(config))  # it is a model, to one who types its path
    run = {"model": str(config), "gpu": "RTX 4090", "measured_step_time_s": 1}
    for state in (scenario(JOB | {"model": str(config)}), scenario(JOB, rig=rig_with(run))):
        with pytest.raises(InputError, match="is not known"):
            explorer.state = state


@pytest.mark.parametrize("tab", TABS)
def test_a_link_opens_the_question_that_it_was_copied_from(tab):
    sender, reader = app(), app()
    sender.page.act("set", "micro_batch", "2")
    sender.page.act("fill", "measured_step_time_s", "9.5 s/it")
    sender.page.act("tab", tab)
    reader.page.act("link", "", sender.fragment())
    assert (reader.page.problem, reader.tab, reader.state) == ("", tab, sender.state)
    assert [run.measured_step_time_s for run in reader.runs.diagnoses] == [9.5] * (tab == RUN)


@pytest.mark.parametrize("fragment", ["tab=run&step=1", f"tab=run&step=soon&{STORED}", f"tab=run&{STORED[:-9]}"])
def test_a_link_that_is_cut_short_or_has_a_bad_step_time_changes_nothing(fragment):
    reader = app()
    reader.page.act("link", "", fragment)
    assert reader.page.problem and "bug report" not in reader.page.problem
    assert (reader.tab, reader.state) == (TABS[0], app().state)
