"""A strategy, a framework or a family is one row of a table, and a half-added one fails at once."""

import dataclasses
import inspect

import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.recipe import ParallelDims
from gpumodel.inputs.frameworks import FRAMEWORKS, STRATEGIES, Strategy
from gpumodel.inputs.model import FAMILIES, Family
from gpumodel.inputs.runnable import LACKS
from gpumodel.inputs.settings import settings_of

LAYER = {"layers": 2, "hidden": 256, "vocab": 1000}


@pytest.mark.parametrize("row", [Strategy, Family])
def test_a_row_with_a_name_alone_is_refused(row):
    with pytest.raises(TypeError, match="missing"):
        row("new")


def test_the_tables_are_the_choices():
    assert settings_of(gm.Training)["strategy"].choices == tuple(STRATEGIES)
    assert settings_of(gm.Training)["framework"].choices == tuple(FRAMEWORKS)
    assert settings_of(gm.Model)["family"].choices == tuple(FAMILIES)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_lacks_real_choices(framework):
    for name, values in LACKS.get(framework, {}).items():
        assert set(values) < set(settings_of(gm.Training)[name].choices)


def test_a_new_strategy_is_timed_from_its_row(monkeypatch):
    """ZeRO-1 inside each node: the optimizer's state is split among a node's 4 GPUs, and not among all 8."""
    job = {"model": "gpt2", "gpu": "4090", "gpus_per_node": 4, "nodes": 2, "strategy": "zero1"}
    before = gm.estimate(**job).step.memory.phases["loss"].optimizer
    monkeypatch.setitem(STRATEGIES, "zero1", dataclasses.replace(STRATEGIES["zero1"], hybrid=True))
    assert gm.estimate(**job).step.memory.phases["loss"].optimizer == 2 * before


def test_a_new_family_is_counted_from_its_row(monkeypatch):
    """A Llama with two MLP matrices in place of three loses one hidden x ffn matrix a layer."""
    before = Scenario.of("gated", gpu="4090", ffn=512, **LAYER).step_inputs().shape.params
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES["llama"]._replace(gated_mlp=False))
    after = Scenario.of("not gated", gpu="4090", ffn=512, **LAYER)  # another name, since shapes are remembered
    assert after.step_inputs().shape.params == before - 2 * 256 * 512


def test_groups_follow_megatrons_order():
    dims = ParallelDims.of(gpus_per_node=8, nodes=4, tp=2, pp=2, hybrid=True)
    groups = dims.tensor_group, dims.shard_group, dims.copy_group, dims.pipeline_group
    assert (dims.replicas, groups) == (8, ((2, 1), (4, 2), (2, 8), (2, 16)))


def test_a_typed_default_is_stated_and_stays_so():
    scenario = Scenario.of("gpt2", gpu="4090", checkpointing="none").replace(micro_batch=1, host="direct")
    assert scenario.stated.keys() == {"gpu", "checkpointing", "micro_batch", "host"}


@pytest.mark.parametrize("owner", [gm.Training, gm.Cluster, gm.Model, gm.GPU, gm.Operator])
def test_help_shows_the_settings(owner):
    assert settings_of(owner).keys() <= inspect.signature(owner).parameters.keys()
    assert all(declared.help.split(". ")[0] in owner.__doc__ for declared in settings_of(owner).values())
