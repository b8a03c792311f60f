"""A scenario as the PyTorch code, the Trainer arguments or the DeepSpeed JSON that runs it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from gpumodel.analysis.scenario import Scenario
from gpumodel.planning.search import can_run
from gpumodel.planning.torch_code import model_advice, torch_code, torchrun

LEARNING_RATE = 1e-4  # a placeholder, on which the Trainer and DeepSpeed must agree
_STAGES = {"zero1": 1, "zero2": 2, "fsdp": 3, "hsdp": 3}
_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "lamb": "Lamb"}


def needs_deepspeed(strategy: str, offload: str, framework: str) -> bool:
    """ZeRO-1 and ZeRO-2 are timed with DeepSpeed's traffic, and PyTorch offloads either everything or nothing."""
    return framework == "deepspeed" or strategy in ("zero1", "zero2") or offload in ("optimizer", "params")


def deepspeed_config(scenario: Scenario) -> dict[str, Any]:
    run, inputs = scenario.training, scenario.step_inputs()
    stage = _STAGES.get(run.strategy, 0)
    if inputs.recipe.offload_params:
        stage = 3
    elif inputs.recipe.offload_optimizer and not stage:
        stage = 2 if run.pp == 1 else 1
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": bool(inputs.sharding.overlap)}
    for key, offloaded in (
        ("offload_optimizer", inputs.recipe.offload_optimizer),
        ("offload_param", inputs.recipe.offload_params),
    ):
        if offloaded:
            zero[key] = {"device": "cpu", "pin_memory": True}
    if run.strategy == "hsdp":
        zero["mics_shard_size"] = int(inputs.dims.shards)
    if stage == 3 and not run.reshard:
        zero.update(stage3_max_live_parameters=10**15, stage3_max_reuse_distance=10**15)
    config: dict[str, Any] = {
        "train_batch_size": int(run.micro_batch * run.grad_accum * inputs.dims.replicas),
        "train_micro_batch_size_per_gpu": run.micro_batch,
        "gradient_accumulation_steps": run.grad_accum,
        "zero_optimization": zero,
    }
    half = "fp16" if scenario.precision == "fp16-mixed" or scenario.cluster.gpu.bf16_tflops is None else "bf16"
    if inputs.recipe.value_bytes == 2:
        config[half] = {"enabled": True}
    if run.grad_bits is not None:
        config["communication_data_type"] = "fp32" if run.grad_bits == 32 else half
    if run.tp > 1 and run.pp == 1:
        config["tensor_parallel"] = {"autotp_size": run.tp}
    if run.optimizer in _OPTIMIZERS:
        config["optimizer"] = {"type": _OPTIMIZERS[run.optimizer], "params": {"lr": LEARNING_RATE}}
    return config


def _beside_deepspeed(scenario: Scenario) -> Iterator[str]:
    """What the JSON cannot say."""
    run, inputs = scenario.training, scenario.step_inputs()
    yield from model_advice(scenario)
    if run.checkpointing == "full":
        yield "Checkpoint every layer: model.gradient_checkpointing_enable()."
    elif run.checkpointing == "selective":
        yield "Checkpoint selectively: keep the matmuls' outputs, and recompute the rest."
    if run.pp > 1:
        library = (
            f"Megatron-DeepSpeed, with a tensor-parallel size of {run.tp},"
            if run.tp > 1
            else "deepspeed.PipelineModule"
        )
        yield f"Build the model in {library} with {run.pp} stages."
    if run.optimizer not in (*_OPTIMIZERS, "none"):
        yield f"Pass your {run.optimizer} optimizer to deepspeed.initialize, and set zero_allow_untested_optimizer."
    if run.strategy == "ddp" and run.offload != "none" and inputs.dims.replicas > 1:
        yield "No library offloads under plain DDP: this is the nearest ZeRO stage, which also shards."
    if run.sync is not None:
        yield "DeepSpeed has no sync setting: stage 1 reduces once a step, stages 2 and 3 in each micro-batch."
    if scenario.precision == "bf16":
        yield "DeepSpeed adds fp32 master weights, so it needs the memory of precision=bf16-mixed."
    elif run.framework != "deepspeed" and (run.strategy not in ("zero1", "zero2") or inputs.dims.replicas == 1):
        yield "DeepSpeed holds 16-bit weights on the GPU. Plan with framework=deepspeed to time exactly that."


def _deepspeed_json(scenario: Scenario) -> str:
    comments = [
        "DeepSpeed: save the JSON as ds_config.json, with your own learning rate.",
        *_beside_deepspeed(scenario),
    ]
    return "\n".join([*(f"# {comment}" for comment in comments), json.dumps(deepspeed_config(scenario), indent=2)])


def _trainer_arguments(scenario: Scenario) -> str:
    """For the Trainer of transformers 5."""
    run, cluster = scenario.training, scenario.cluster
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": run.micro_batch,
        "gradient_accumulation_steps": run.grad_accum,
    }
    if scenario.step_inputs().recipe.value_bytes == 2:
        arguments["fp16" if scenario.precision == "fp16-mixed" else "bf16"] = True
    if run.checkpointing == "full":
        arguments["gradient_checkpointing"] = True
    deepspeed = needs_deepspeed(run.strategy, run.offload, run.framework)
    if deepspeed:
        arguments |= {"deepspeed": "ds_config.json", "learning_rate": LEARNING_RATE}
    elif run.strategy == "fsdp" or run.offload == "both":
        options = {"reshard_after_forward": run.reshard, "cpu_offload": run.offload == "both"}
        arguments |= {"fsdp": True, "fsdp_config": options}
    comments = [f"Hugging Face Trainer, transformers 5: {torchrun(cluster)}"]
    if not deepspeed:
        comments += model_advice(scenario)
        comments += [f"Pass the Trainer your {run.optimizer} optimizer."] * (run.optimizer not in ("adamw", "none"))
    comments += ["Load the model in bfloat16."] * (scenario.precision == "bf16")
    lines = [f"    {name}={value!r}," for name, value in arguments.items()]
    code = [*(f"# {comment}" for comment in comments), "from transformers import TrainingArguments"]
    code += ["args = TrainingArguments(", *lines, ")"]
    return "\n".join([*code, *(["", _deepspeed_json(scenario)] if deepspeed else [])])


def launch_settings(scenario: Scenario, framework: str = "") -> str:
    """`framework` is the one that was stated, if any."""
    run = scenario.training
    deepspeed = needs_deepspeed(run.strategy, run.offload, run.framework)
    if framework == "hf-trainer" and can_run(framework, vars(run)):
        return _trainer_arguments(scenario)
    text = _deepspeed_json(scenario) if deepspeed else torch_code(scenario)
    if framework in ("", "deepspeed" if deepspeed else "pytorch"):
        return text
    return f"# No settings for this plan are written for framework={framework}: these are the nearest.\n{text}"
