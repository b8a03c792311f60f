"""The PyTorch code, Trainer arguments or DeepSpeed JSON that runs the step that was timed.

`Launch` makes the decisions, and templates/launch/ turns them into code.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any

from gpumodel.analysis.scenario import Scenario
from gpumodel.core.recipe import Projection
from gpumodel.heterogeneous.shares import rank_shares
from gpumodel.heterogeneous.step import MixedStep
from gpumodel.inputs.constants import fitted
from gpumodel.inputs.frameworks import STRATEGIES
from gpumodel.inputs.machines import size_of
from gpumodel.inputs.runnable import LAUNCHED, TRAINERS, flash_beats_sdpa, on_deepspeed, wide_heads
from gpumodel.planning.other_libraries import keys_of_other_libraries
from gpumodel.reports.render import render

LEARNING_RATE = 1e-4  # a placeholder, on which the Trainer and DeepSpeed must agree
NO_LIMIT = 10**15  # parameters
_TORCH_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("AdamW", {}),
    "adam": ("Adam", {}),
    "sgd": ("SGD", {"momentum": 0.9}),
    "none": ("SGD", {}),
}
_DEEPSPEED_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam"}
_COPIED_MODULES = {"embedding": ["embed_tokens"], "head": ["lm_head"], "both": ["embed_tokens", "lm_head"]}
_ATTENTION_MODULES = ".*attn[.].*proj.*"
_LATENT_MODULES = {"q": ["q_proj", "q_a_proj", "q_b_proj"], "k": ["kv_a_proj_with_mqa"], "v": ["kv_b_proj"]}
_LINEAR_ATTENTION_MODULES = [*(f"in_proj_{name}" for name in ("qkv", "z", "a", "b", "qkvz", "ba")), "out_proj"]
_FLASH_3_WITH_SINKS = "kernels-community/vllm-flash-attn3"
_EXPERT_WEIGHTS = {Projection.GATE_UP: "experts.gate_up_proj", Projection.DOWN: "experts.down_proj"}


def nearest(scenario: Scenario) -> Scenario:
    """The scenario itself, unless its framework has no printed code or cannot run it: then in one that may."""
    if scenario.training.framework in LAUNCHED and not scenario.unavailable():
        return scenario
    plain = scenario.replace(framework="pytorch")
    return plain.replace(framework="deepspeed") if on_deepspeed(plain.training) else plain


def can_chunk_loss(scenario: Scenario) -> bool:
    """Whether the printed code can chunk the loss: that of a causal language model, predicting its next token."""
    model, run = scenario.model, scenario.training
    causal = model.traits.stack == "decoder" and model.lm_head
    overflows = scenario.precision == "fp16-mixed"  # the summed loss would
    return bool(causal and run.objective == "standard" and run.framework in LAUNCHED and not overflows)


@dataclasses.dataclass
class Launch:
    """Every decision is read from the step's own inputs, so that the script and the estimate cannot part."""

    scenario: Scenario

    def __post_init__(self) -> None:
        self.run, self.cluster, self.dims = self.scenario.training, self.scenario.cluster, self.scenario.dims
        inputs = self.scenario.step_inputs()
        self.recipe, self.sharding = inputs.recipe, inputs.sharding
        self.mixed_step = MixedStep(inputs, fitted()) if self.cluster.machines else None
        self.transformer = inputs.shape.kind == "transformer"
        self.shape, self.device = inputs.shape, inputs.device
        self.deepspeed = on_deepspeed(self.run)
        self.trainer = self.run.framework in TRAINERS

    @property
    def missing(self) -> list[str]:
        """The settings of a mix that the library lacks, if there is one."""
        return next((list(names) for found, names in self.scenario.gaps() if found), [])

    @property
    def attention(self) -> str:
        """transformers' name for the kernel. Without a mask SDPA runs cuDNN where that is faster, and else Flash 2."""
        recipe = self.recipe
        if not recipe.flash:
            return "eager"
        if recipe.sdpa or recipe.value_bytes == 4 or wide_heads(self.shape):
            return "flex_attention" if self.scenario.model.attention_sinks else "sdpa"
        masked, has_tuned = flash_beats_sdpa(self.shape, recipe), self.device.hopper_class and not self.device.amd
        tuned, hopper = has_tuned and recipe.tuned_attention, self.cluster.gpu.architecture == "Hopper"
        if self.scenario.model.attention_sinks:  # transformers lists the few kernels that have them
            return "flex_attention" if not tuned else _FLASH_3_WITH_SINKS if hopper else "flash_attention_4"
        if tuned:
            return f"flash_attention_{3 if hopper else 4}" if masked else "sdpa"
        return "flash_attention_2" if masked or has_tuned else "sdpa"

    @property
    def hybrid_attention(self) -> bool:
        """Whether FlashAttention was timed in just the layers whose heads it can take."""
        return bool(self.recipe.flash and not self.recipe.sdpa and wide_heads(self.shape))

    # Number formats

    @property
    def half(self) -> str:
        return "fp16" if self.scenario.precision == "fp16-mixed" or self.cluster.gpu.bf16_tflops is None else "bf16"

    def dtype(self, value_bytes: float) -> str:
        return "torch.float32" if value_bytes == 4 else "torch.float16" if self.half == "fp16" else "torch.bfloat16"

    @property
    def mixed(self) -> bool:
        """Whether fp32 weights are cast for the matmuls: by autocast, or as FSDP gathers them."""
        return bool(self.recipe.weight_bytes > self.recipe.value_bytes)

    @property
    def scales_loss(self) -> bool:
        return self.scenario.precision == "fp16-mixed"

    @property
    def trainer_casts(self) -> bool:
        """With FSDP the Trainer makes the fp32 weights itself, on one rank only, and sends each rank its shards."""
        return self.trainer and self.fsdp and self.mixed and not self.lora

    @property
    def chunks_loss(self) -> bool:
        """Whether the script has its own chunked loss. Fused kernels bring one, and a split model needs another."""
        alone = self.run.loss == "fused" and self.run.kernels != "fused"
        return bool(alone and self.dims.model_parallel == 1 and can_chunk_loss(self.scenario))

    # Who holds and sends what

    @property
    def machines(self) -> int:
        """Those that take local steps."""
        if self.uneven_machines:
            return int(self.cluster.nodes)
        return int(self.dims.copy_group.ranks) if self.run.local_steps > 1 else 1

    @property
    def replicas(self) -> int:
        """Those that average their gradients in every step."""
        return int(self.dims.shards) if self.uneven_machines else int(self.dims.replicas) // self.machines

    @property
    def shards(self) -> int:
        return int(self.dims.shards) if self.sharding.shards_weights else 1

    @property
    def fsdp(self) -> bool:
        """FSDP2 also offloads, and with shards of one it serves tensor parallelism.

        There DDP cannot replicate the split weights, and autocast would send activations in fp32.
        """
        for_tp = self.run.tp > 1 and (self.replicas > 1 or (self.mixed and self.run.pp == 1))
        return (self.shards > 1 or self.run.offload == "both" or for_tp) and not self.deepspeed

    @property
    def ddp(self) -> bool:
        return self.replicas > 1 and not self.fsdp and not self.deepspeed

    @property
    def mesh(self) -> dict[str, int]:
        """The GPUs along each axis that is used, in the order of ParallelDims."""
        if self.uneven_machines:
            return {"all": self.cluster.gpus}
        sizes = {"pp": self.run.pp, "machines": self.machines, "replicate": self.replicas // self.shards}
        sizes |= {"shard": self.shards, "tp": self.run.tp}
        return {axis: size for axis, size in sizes.items() if size > 1 or (axis == "shard" and self.fsdp)}

    @property
    def defers_sync(self) -> bool:
        return self.run.grad_accum > 1 and self.replicas > 1 and not self.sharding.syncs_each_micro_batch

    @property
    def halves_grads(self) -> bool:
        return bool(self.sharding.wire_grad_bytes < self.recipe.grad_bytes)

    @property
    def powersgd(self) -> dict[str, int]:
        """The hook's state. It cannot start sooner, since DDP rebuilds its buckets after the first step."""
        rank = int(self.sharding.powersgd_rank)
        return {"matrix_approximation_rank": rank, "start_powerSGD_iter": 2} if rank else {}

    @property
    def reentrant(self) -> bool:
        """The older kind of checkpoint repeats a whole layer. Under the newer, ZeRO-3 frees adapters too soon."""
        return self.deepspeed and self.recipe.full_recompute and (self.zero_stage == 3 or not self.recipe.stops_early)

    # Mixed GPUs

    @property
    def uneven_machines(self) -> bool:
        """Whether machines with different numbers of cards take local steps, for which no mesh has the shape."""
        return bool(self.cluster.machines and self.cluster.machines.uneven and self.run.local_steps > 1)

    @property
    def machine_ranks(self) -> list[list[int]]:
        ranks = itertools.count()
        return [list(itertools.islice(ranks, size_of(node))) for node in self.cluster.layout.nodes]

    @functools.cached_property
    def shares(self) -> list[tuple[int, int]]:
        """Each rank's samples and micro-batches in a step. Empty if the usual code serves."""
        found = rank_shares(self.mixed_step) if self.mixed_step and self.run.pp == 1 else []
        usual = self.run.micro_batch * self.run.grad_accum, self.run.grad_accum
        return found if self.uneven_machines or set(found) - {usual} else []

    @property
    def share_runs(self) -> list[tuple[tuple[int, int], int]]:
        return [(share, len(list(same))) for share, same in itertools.groupby(self.shares)]

    @property
    def stage_layers(self) -> list[int]:
        return [int(stage.layers) for stage in self.mixed_step.stages] if self.mixed_step else []

    # Arguments

    def _modules(self, target: str) -> list[str]:
        """transformers' names for one of lora_targets. They are Llama's, except in latent and linear attention."""
        if target == "other":
            return _LINEAR_ATTENTION_MODULES
        return _LATENT_MODULES[target] if self.shape.latent and target in _LATENT_MODULES else [f"{target}_proj"]

    @property
    def lora(self) -> dict[str, Any]:
        """The arguments of LoraConfig."""
        run = self.run
        if run.finetune == "full":
            return {}
        model, everything, targets = self.scenario.model, "all-linear", run.lora_targets.split("+")
        stated = model.experts > 1 and run.lora_on_experts is not None
        if stated and model.experts_by_name:  # peft would take any MLP's name for the experts too
            everything, targets = _ATTENTION_MODULES, [name for name in targets if name not in ("gate", "up", "down")]
        names = everything if run.lora_targets == "all" else [one for name in targets for one in self._modules(name)]
        config = {"r": run.lora_rank, "target_modules": names}
        if stated and run.lora_on_experts:
            adapted = self.recipe.expert_targets
            config["target_parameters"] = [name for part, name in _EXPERT_WEIGHTS.items() if part & adapted]
        copied = _COPIED_MODULES.get(run.train_embeddings)
        return config | ({"modules_to_save": copied} if copied else {})

    @property
    def own_optimizer(self) -> bool:
        """Whether the script makes it. DeepSpeed and the Trainer make their own fused Adam."""
        if self.deepspeed:
            return self.run.optimizer not in _DEEPSPEED_OPTIMIZERS
        return not (self.trainer and self.run.optimizer == "adamw")

    @property
    def torch_optimizer(self) -> tuple[str, dict[str, Any]] | None:
        """A class of torch.optim and its arguments. None if the user must bring one."""
        if self.run.optimizer not in _TORCH_OPTIMIZERS:
            return None
        name, arguments = _TORCH_OPTIMIZERS[self.run.optimizer]
        # The estimate's step on the CPU is one pass too
        fused = not self.deepspeed and (not self.recipe.foreach or self.recipe.offload_optimizer)
        return name, {"lr": LEARNING_RATE, **arguments, **({"fused": True} if fused else {})}

    @property
    def trainer_arguments(self) -> dict[str, Any]:
        run = self.run
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": run.micro_batch,
            "gradient_accumulation_steps": run.grad_accum,
            "learning_rate": LEARNING_RATE,
        }
        if self.mixed or (self.deepspeed and self.recipe.value_bytes == 2):  # with FSDP it would upcast bf16 weights
            arguments[self.half] = True
        if self.recipe.full_recompute:
            arguments["activation_checkpointing"] = True
        if self.recipe.offload_checkpoints or self.reentrant:
            how = {"use_reentrant": self.reentrant, "offload": self.recipe.offload_checkpoints}
            arguments["activation_checkpointing_kwargs"] = how
        if self.deepspeed:
            return arguments | {"deepspeed": "ds_config.json"}
        if self.fsdp:
            options = {"reshard_after_forward": run.reshard} | ({"cpu_offload": True} if run.offload == "both" else {})
            if self.trainer_casts:
                options["cpu_ram_efficient_loading"] = True
            if run.checkpointing == "full":  # the Trainer asks for FSDP's own
                options["activation_checkpointing"] = arguments.pop("activation_checkpointing")
            arguments |= {"fsdp": True, "fsdp_config": options}
        if self.ddp:
            arguments["ddp_find_unused_parameters"] = False
        if run.grad_accum > 1 and self.replicas > 1 and not self.defers_sync:
            arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        return arguments

    @property
    def zero_stage(self) -> int:
        """One replica has nothing to shard, and takes the least stage that offloads what was asked."""
        if self.dims.replicas > 1:
            return STRATEGIES[self.run.strategy].stage
        return 3 if self.recipe.offload_params else 2 if self.recipe.offload_optimizer else int(self.run.pp == 1)

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        run, recipe = self.run, self.recipe
        zero: dict[str, Any] = {"stage": self.zero_stage, "overlap_comm": bool(self.sharding.overlap)}
        offloads = {"offload_optimizer": recipe.offload_optimizer, "offload_param": recipe.offload_params}
        zero |= {key: {"device": "cpu", "pin_memory": True} for key, offloaded in offloads.items() if offloaded}
        if self.zero_stage == 3 and not run.reshard:
            zero |= {"stage3_max_live_parameters": NO_LIMIT, "stage3_max_reuse_distance": NO_LIMIT}
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": run.micro_batch,
            "gradient_accumulation_steps": run.grad_accum,
            "zero_optimization": zero,
        }
        if run.tp > 1:  # train_batch_size would be checked against all GPUs, and not against the replicas
            config["tensor_parallel"] = {
                "autotp_size": run.tp,
                "vocab_parallel_embedding": True,
                "vocab_parallel_lm_head": True,
            }
        else:
            config["train_batch_size"] = run.micro_batch * run.grad_accum * self.replicas
        if recipe.value_bytes == 2:
            config[self.half] = {"enabled": True}
        if self.scenario.precision == "bf16":
            config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        if self.sharding.wire_grad_bytes != recipe.value_bytes:
            config["communication_data_type"] = "fp32" if self.sharding.wire_grad_bytes == 4 else self.half
        if self.own_optimizer:
            return config | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
        return config | {"optimizer": {"type": _DEEPSPEED_OPTIMIZERS[run.optimizer], "params": {"lr": LEARNING_RATE}}}


def _literal(value: Any) -> str:
    """Python for a value. It has no braces, so that the first one in the text opens the JSON."""
    if isinstance(value, dict):
        return f"dict({_keywords(value)})"
    return repr(value).replace("'", '"')


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_literal(value)}" for name, value in arguments.items())


def launch_settings(scenario: Scenario) -> str:
    keys = list(keys_of_other_libraries(scenario))
    launch = Launch(scenario if keys else nearest(scenario))
    run = launch.run
    if launch.missing:
        mix = ", ".join(f"{name}={getattr(run, name)}" for name in launch.missing)
        return f"# No library runs this mix as it was timed: {mix}.\n# Change one of these to get the code."
    if keys:
        return "\n".join(["# No code is printed for this plan. These settings of other libraries give it:", *keys])
    library = "trainer" if launch.trainer else "deepspeed" if launch.deepspeed else "pytorch"
    helpers = {"literal": _literal, "keywords": _keywords, "tuple": tuple}
    text = render(f"launch/{library}.jinja", launch=launch, run=run, recipe=launch.recipe, **helpers).rstrip()
    if launch.scenario is not scenario:
        stated = scenario.training.framework
        text = f"# No settings for this plan are written for framework={stated}: these are the nearest.\n{text}"
    if launch.deepspeed:
        text += f"\n\n# Save the rest as ds_config.json.\n{json.dumps(launch.deepspeed_config, indent=2)}"
    return text
