"""A user's file of claims gives verdicts or one clear refusal."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumodel as gm

GOOD = """
[[claim]]
text = "A 3090 has 24 GB – like a 4090"
metric = "memory_gib"
scenario = { gpu = 3090 }
about = 24
"""


def judged(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.toml"
    path.write_bytes(text.encode(encoding))
    return gm.claims(file=path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", [GOOD, "version = 1" + GOOD, GOOD.replace("\n", "\r\n"), GOOD.replace("[[claim]]", "")]
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    (found,) = judged(tmp_path, text, encoding)
    assert (found.id, found.claim, found.verdict) == (1, "A 3090 has 24 GB – like a 4090", "holds")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "claim: missing"),
        ("version = 2" + GOOD, "Upgrade gpumodel"),
        (GOOD + "about = 3", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("claim = 3", "claim: 3 is not allowed"),
        (GOOD + 'verdict = "holds"', "claim 1: 'verdict' is not a field"),
        (GOOD.replace("about", "abuot"), "Did you mean about"),
        (GOOD.replace("about = 24", ""), "has 0 comparisons"),
        (GOOD + "at_most = 3", "has 2 comparisons"),
        (GOOD.replace("= 24", '= "1 + 1"'), "about: '1 + 1' is not allowed"),
        (GOOD.replace("= 24", "= nan"), "about: nan is not allowed"),
        (GOOD.replace("about = 24", "between = [3, 2]"), "between: [3, 2] is not allowed"),
        (GOOD.replace("about = 24", "equals = true"), "memory_gib is a number"),
        (GOOD.replace("memory_gib", "p2p"), "p2p: it is yes or no"),
        (GOOD.replace("memory_gib", "memory_gb"), "metric: 'memory_gb' is not known"),
        (GOOD.replace("memory_gib", "tokens_per_s"), "model: missing"),
        (GOOD.replace("gpu = 3090", "gpus = 3"), "'gpus' is not a setting"),
        (GOOD.replace("gpu = 3090", "nodes = 2"), "gpu: missing"),
        (GOOD.replace("gpu = 3090", "gpu = 3090, nodes = [1, 2]"), "use solve and over"),
        (GOOD + "id = 1.5", "id: 1.5 is not allowed"),
        (GOOD + "id = 2" + GOOD, "id: 2 stands twice"),
        (GOOD + 'solve = "nodes"', "over: missing"),
        (GOOD + "over = [1, 2]", "solve: missing"),
        (GOOD + 'solve = "nodes"\nover = [8, 1]', "the smaller first"),
        (GOOD + 'measured = "nobody-001"', "measured: 'nobody-001' is not a row"),
        (GOOD + 'measured = "lambda-001/gpullm-044"', "Use rows of one kind"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_refused_by_field(tmp_path, text, message):
    with pytest.raises(gm.InputError) as refusal:
        judged(tmp_path, text)
    assert message in str(refusal.value)
    assert "mine.toml: " in str(refusal.value)
    assert "\n" not in str(refusal.value)


WORDS = ["gpu", "model", "tp", "bus_gb_s", "operators", "engine", "name", "4090", "gpt2", "comm_s", "fits", ""]
VALUES = st.recursive(
    st.sampled_from(WORDS) | st.booleans() | st.floats() | st.integers(-1, 9) | st.just(10**400) | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=4,
)
FIELDS = ["metric", "about", "versus", "solve", "over", "measured", "text", "gpu", "model", "tp", "operators", "engine"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2))
def test_any_value_in_any_field_gives_a_verdict_or_a_refusal(changes):
    try:
        found = gm.check_claim(**{"metric": "tokens_per_s", "about": 5, "model": "gpt2", "gpu": "4090", **changes})
    except gm.InputError as refusal:
        assert "\n" not in str(refusal)
    else:
        assert json.dumps(found.to_dict(), allow_nan=False)
