"""Factors are relative to a version of the model. A rig that another version saved must still match its own runs."""

import json

import pytest

import gpumodel as gm
from gpumodel.calibration.rigs.rig_file import read_rig
from tests.rig_inputs import FIXTURES, JOB

RELEASED = FIXTURES / "rig_fitted_by_release.json"  # by `gpumodel rig` of version 0.1.0, from these made-up runs
RUNS = {1: 0.5, 4: 1.4}
pytestmark = pytest.mark.filterwarnings("ignore:The rig")


def times(rig):
    return {gpus: gm.estimate(**{**JOB, "gpus_per_node": gpus}, rig=rig).step_time_s for gpus in RUNS}


def edited(tmp_path, **changes):
    (tmp_path / "rig.json").write_text(json.dumps(json.loads(RELEASED.read_text()) | changes))
    return tmp_path / "rig.json"


@pytest.mark.parametrize("load", [str, read_rig, gm.rig])
def test_a_released_rig_matches_its_runs(load):
    assert times(load(RELEASED)) == pytest.approx(RUNS, rel=0.04)


def test_factors_of_other_constants_are_fitted_again_and_it_is_said(tmp_path):
    stale = edited(tmp_path, factors={"kernel_speed": 0.512, "link_speed": 3.217}, fitted_with="00000000")
    with pytest.warns(UserWarning, match="another version"):
        assert times(stale) == pytest.approx(RUNS, rel=0.04)


@pytest.mark.filterwarnings("error")
def test_edits_to_a_rig_of_this_version_stay(tmp_path):
    now = gm.rig("model,gpu,measured_step_time_s\ngpt2,4090,0.05\n").fitted_with
    assert gm.rig(edited(tmp_path, factors={"kernel_speed": 0.512}, fitted_with=now)).factors.kernel_speed == 0.512


@pytest.mark.parametrize(
    "changes", [{"factors": {"kernel_speed": 0.512}, "readings": []}, {"factors": {"overlap": 0.5}}]
)
def test_factors_that_no_fit_gave_stay(tmp_path, changes):
    path = edited(tmp_path, **changes)
    assert gm.rig(path).factors == read_rig(path).factors
