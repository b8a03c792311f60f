"""The operator list and its transforms, and tables whose rows differ in their choices."""

import copy
import itertools

import numpy as np
import pytest

import gpumodel as gm
from gpumodel.analysis.predict import Batch
from gpumodel.analysis.scenario import Scenario
from gpumodel.core import operators
from gpumodel.core.transformer import transformer_ops
from gpumodel.heterogeneous.step import step_of


def inputs_of(model, **settings):
    return Scenario.of(model, **{"gpu": "8x4090", **settings}).step_inputs()


def test_the_operators_weights_are_llamas_matrices():
    inputs = inputs_of("llama-3-8b")
    weights = [weight for op in inputs.ops if op.in_layers for weight in op.weights]
    assert {weight.name.name: (weight.inputs, weight.outputs) for weight in weights} == {
        **dict.fromkeys("QO", (4096, 4096)),
        **dict.fromkeys("KV", (4096, 1024)),
        **dict.fromkeys(("GATE", "UP"), (4096, 14336)),
        "DOWN": (14336, 4096),
    }


def test_transforms_leave_the_list_that_they_are_given_alone():
    inputs = inputs_of("mixtral-8x7b", finetune="qlora", precision="fp8", tp=2)
    plain = transformer_ops(inputs.shape, inputs.recipe)
    before = copy.deepcopy(plain)
    for transform in (operators.with_lora, operators.with_quantized_weights, operators.with_fp8):
        assert transform(plain, inputs.shape, inputs.recipe) != before
    assert operators.with_tensor_parallelism(plain, inputs.recipe) != before
    assert plain == before


def test_tensor_parallelism_divides_all_flops_but_the_routers():
    whole, split = ({op.name: op.flops for op in inputs_of("mixtral-8x7b", tp=tp).ops} for tp in (1, 4))
    assert split == {name: flops if name == "router" else flops / 4 for name, flops in whole.items()}


CHOICES = {
    "model": ["gpt2", "qwen3-8b", "mixtral-8x7b", "bert-base-uncased", "t5-small", "resnet-50"],
    "strategy": ["ddp", "zero1", "zero2", "fsdp", "hsdp"],
    "precision": ["fp32", "bf16-mixed", "bf16", "fp8"],
    "framework": ["pytorch", "hf-trainer", "deepspeed", "megatron", "custom-cuda"],
    "finetune": ["full", "full", "lora", "qlora"],
    "lora_targets": ["all", "q+v", "down"],
    "train_embeddings": ["none", "embedding", "head"],
    "kernels": ["eager", "fused", "compiled"],
    "attention": ["flash", "eager"],
    "checkpointing": ["none", "selective", "full", "offloaded"],
    "optimizer": ["adamw", "adamw8bit", "muon", "none"],
    "offload": ["none", "none", "optimizer", "params"],
    "compression": ["none", "none", "none", "powersgd"],
    "objective": ["standard", "standard", "dpo"],
    "reshard": [True, False],
    "grad_accum": [1, 4],
    "nodes": [1, 2],
    "tp": [1, 1, 2],
    "pp": [1, 1, 2],
}


def test_a_table_of_mixed_choices_gives_each_row_its_own_result():
    random, rows = np.random.default_rng(0), []
    while len(rows) < 200:
        try:
            rows.append(inputs_of(**{name: values[random.integers(len(values))] for name, values in CHOICES.items()}))
        except gm.InputError:
            continue
    together = Batch(rows).map(lambda inputs, _: step_of(inputs).results())
    singly = [step_of(inputs).results() for inputs in rows]
    for name, values in together.items():
        assert values == pytest.approx([float(one[name]) for one in singly], rel=1e-9, abs=1e-12), name


def test_a_sweep_whose_numbers_change_a_choice():
    """FSDP on one replica leaves autocast on, and 16 bits are no quantisation. These vary along three axes."""
    job = {"gpu": "4090", "strategy": "fsdp", "finetune": "lora", "framework": "hf-trainer"}
    axes = {"gpus_per_node": [2, 4], "tp": [1, 2], "base_bits": [4, 8, 16], "lora_rank": [8, 64]}
    table = gm.sweep("gpt2", **job, **axes)
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    singly = [gm.estimate("gpt2", **job, **point) for point in points]
    for name in ("step_time_s", "device_gib"):
        assert table[name].tolist() == pytest.approx([getattr(one, name) for one in singly], rel=1e-9)
