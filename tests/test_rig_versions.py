"""Factors are relative to a version of the model. A rig that another version saved must still match its own runs."""

import dataclasses
import json

import pytest

import gpumodel as gm
from gpumodel.calibration.rigs.rig_file import read_rig, rig_to_dict
from gpumodel.core.links import pcie_speed
from gpumodel.inputs.constants import fitted
from tests.rig_inputs import FIXTURES, JOB, nccl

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


@pytest.mark.parametrize("version", [{}, {"fitted_with": "00000000"}])
def test_an_edited_factor_stays_whatever_its_decimals_and_the_others_follow_the_model(tmp_path, version):
    made = gm.rig(RELEASED)
    content = rig_to_dict(made) | version
    content["factors"] |= {"overlap": 0.512}
    for part in ("factors", "fitted_factors") if version else ():
        content[part] |= {"kernel_speed": 0.5}
    (tmp_path / "new.json").write_text(json.dumps(content))
    assert gm.rig(tmp_path / "new.json").factors == dataclasses.replace(made.factors, overlap=0.512)


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: file["settings"].update(cpu="EPYC Rome"),
        lambda file: file.update(fitted_with="0", factors={"link_speed": 0.7}, fitted_factors={"link_speed": 0.7}),
        lambda file: file.update(fitted_with=None, fitted_factors=None, factors={"link_speed": 0.7}),
    ],
    ids=["another host", "another model", "an older file"],
)
def test_a_test_inside_one_node_keeps_its_bus(tmp_path, edit):
    """That bus is stored as a factor on the modelled link, so it must follow that link."""
    content = rig_to_dict(gm.rig(nccl(12, 4), nccl(1, 8, nodes=2)))
    edit(content)
    (tmp_path / "rig.json").write_text(json.dumps(content))
    inputs = gm.estimate("gpt2", rig=tmp_path / "rig.json").step.inputs
    assert pcie_speed(inputs.fabric, fitted(), inputs.factors.link_speed).middle == pytest.approx(12e9, rel=0.005)


@pytest.mark.parametrize(
    "changes", [{"factors": {"kernel_speed": 0.512}, "readings": []}, {"factors": {"overlap": 0.5}}]
)
def test_an_older_files_factors_that_no_fit_gave_stay(tmp_path, changes):
    path = edited(tmp_path, **changes)
    assert gm.rig(path).factors == read_rig(path).factors
