"""rig.json: what is written is read back, and nonsense is refused."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumodel as gm
from gpumodel.calibration.rigs.rig_file import read_rig, rig_from_dict, rig_to_dict
from tests.rig_inputs import JOB, NCCL, RIG, TOPO, runs


def test_version_1_keeps_its_meaning():
    job = {"model": "gpt2", "micro_batch": 8}
    assert rig_to_dict(read_rig(RIG)) == json.loads(RIG.read_text())
    for gpus, bus in ((4, 6.0), (2, 9.0)):  # the file's bus_speed is 0.5
        plain = gm.estimate(**job, gpu="4090", gpus_per_node=gpus, bus_gb_s=bus / 2)
        assert gm.estimate(**job, rig=RIG, gpus_per_node=gpus).comm_s == pytest.approx(plain.comm_s)


def test_a_saved_rig_reads_back_equal_and_is_small(tmp_path):
    made = gm.rig(NCCL, TOPO, runs({"measured_step_time_s": 1.3}))
    made.save(tmp_path / "rig.json")
    assert read_rig(tmp_path / "rig.json") == made == gm.rig(tmp_path / "rig.json")
    assert len((tmp_path / "rig.json").read_bytes()) < 4000
    assert [path.name for path in tmp_path.iterdir()] == ["rig.json"]


def test_a_rig_needs_no_other_file(tmp_path):
    card = gm.GPU("Mine", fp32_tflops=80, bf16_tflops=160, memory_gib=32, memory_gb_s=1000)
    fft = gm.Model("fft", operators=[gm.Operator("fft", 1e10, 1e9)])
    made = gm.rig("micro_batch,measured_step_time_s\n8,0.035\n", gpu="mine", gpus=[card], model=fft)
    made.save(tmp_path / "rig.json")
    again = gm.rig(tmp_path / "rig.json", TOPO, gpus_per_node=1)
    assert again.settings["gpu"] == card
    assert again.factors == made.factors
    assert gm.estimate(fft, rig=again, micro_batch=8).step_time_s == pytest.approx(0.035, rel=0.05)


@pytest.mark.parametrize("content", ["a,b\n1,2\n", '{"name": "a config"}', '{"format": "gpumodel-rig", "version": 2}'])
def test_no_other_file_is_overwritten(tmp_path, content):
    (tmp_path / "out").write_text(content)
    with pytest.raises(gm.InputError, match="Choose another name"):
        gm.rig(NCCL).save(tmp_path / "out")
    assert (tmp_path / "out").read_text() == content


def test_an_earlier_rig_is_replaced(tmp_path):
    for source in (TOPO, NCCL):
        gm.rig(source).save(tmp_path / "rig.json")
    assert read_rig(tmp_path / "rig.json").settings["bus_gb_s"] == 6


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"version": 2}, "version 2.* Upgrade gpumodel"),
        ({"format": None}, "not a rig"),
        ({"setings": {}}, "Did you mean settings"),
        ({"settings": {"bus_gb_s": -1}}, "bus_gb_s: -1"),
        ({"settings": {"bus_gb_s": [1, 2]}}, "single value"),
        ({"settings": {"gpu": "4091"}}, "gpu: '4091'"),
        ({"factors": {"kernel_speed": 0}}, "factors.kernel_speed: 0"),
        ({"doubts": {"overlap": "much"}}, "doubts.overlap: 'much'"),
        ({"measured_nodes": 1.5}, "measured_nodes: 1.5"),
        ({"readings": [{"kind": "nccl-tests"}]}, "readings.collective"),
    ],
)
def test_nonsense_is_refused_by_name(edit, message):
    with pytest.raises(gm.InputError, match=message):
        rig_from_dict({**json.loads(RIG.read_text()), **edit})


def test_a_version_written_as_a_fraction_is_read():
    assert rig_from_dict({**json.loads(RIG.read_text()), "version": 1.0}) == read_rig(RIG)


def test_a_measurement_is_not_taken_for_a_rig():
    with pytest.raises(gm.InputError, match="gpumodel rig FILE"):
        gm.estimate(**JOB, rig=NCCL)


def places(value):
    """Each (container, key) of some JSON."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from([None, True, -1, 0, 2.5, 1e30, "", "<b>", [], [1], [[]], {}, {"a": 1}, ...]))
def test_any_edit_gives_an_answer_or_a_refusal(data, junk):
    content = json.loads(RIG.read_text())
    container, key = data.draw(st.sampled_from(list(places(content))))
    if junk is ...:
        del container[key]
    else:
        container[key] = junk
    with contextlib.suppress(gm.InputError):
        edited = gm.rig(json.dumps(content))
        assert "Your rig" in repr(edited)
        assert "<li><b>" not in edited._repr_html_()
        assert 0 < gm.estimate("gpt2", rig=edited).step_time_s < float("inf")
        assert gm.rig(edited, NCCL).settings["bus_gb_s"] > 0
