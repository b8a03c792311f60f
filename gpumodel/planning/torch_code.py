"""A scenario as PyTorch code: DDP, FSDP2, tensor parallelism and pipelines."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.analysis.scenario import Scenario
from gpumodel.core.hardware.cluster import Cluster

_SET_UP = """import os
import torch
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
torch.cuda.set_device(device)"""

_TENSOR_PARALLEL = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
# These are Llama's names. The estimate also splits the embedding, the head and the norms, as Megatron does.
split = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
split |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
for layer in layers:
    parallelize_module(layer, mesh["tp"], split)"""

_SELECTIVE = """
from collections import Counter
from torch.utils.checkpoint import create_selective_checkpoint_contexts
def selective():  # keep fused attention's output and that of one matmul in {every}; recompute the rest
    matmuls = Counter()
    def keep(context, op, *args, **kwargs):
        if op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.convolution.default):
            return "scaled_dot_product" in str(op)
        matmuls[context.is_recompute] += 1
        return (matmuls[context.is_recompute] - 1) % {every} == 0
    return create_selective_checkpoint_contexts(keep)
"""

_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW(trained, lr=1e-4{fused})",
    "adam": "torch.optim.Adam(trained, lr=1e-4{fused})",
    "sgd": "torch.optim.SGD(trained, lr=1e-2, momentum=0.9{fused})",
    "adamw8bit": "AdamW8bit(trained, lr=1e-4)  # from torchao.optim",
}


def torchrun(cluster: Cluster) -> str:
    nodes = f" --nnodes {cluster.nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29500" if cluster.nodes > 1 else ""
    return f"torchrun --nproc-per-node {cluster.gpus_per_node}{nodes} train.py"


def model_advice(scenario: Scenario) -> Iterator[str]:
    """The settings that belong to the model, and not to its launcher."""
    run = scenario.training
    if run.finetune != "full":
        yield f'Add adapters with peft: LoraConfig(r={run.lora_rank}, target_modules="all-linear").'
        frozen = "NF4, with double quantisation" if run.finetune == "qlora" else "the format of the matmuls"
        yield f"Load the frozen weights in {frozen}."
    if scenario.step_inputs().shape.kind == "transformer":
        attention = "sdpa" if run.attention == "flash" else "eager"
        yield f'Use attn_implementation="{attention}", and samples of {scenario.seq_len} tokens.'
    if scenario.precision == "fp8":
        yield "Convert the layers' matmuls with torchao.float8.convert_to_float8_training."
    if scenario.precision == "tf32":
        yield 'Call torch.set_float32_matmul_precision("high").'
    if run.kernels != "eager":
        yield (
            "Call layer.compile() on each layer."
            if run.kernels == "compiled"
            else "Use fused kernels, such as Liger's."
        )


class _Script:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.run, self.inputs = scenario, scenario.training, scenario.step_inputs()
        self.replicas = int(self.inputs.dims.replicas)
        self.shards = int(self.inputs.dims.shards) if self.inputs.sharding.shards_weights else 1
        # FSDP2 also offloads, and with shards of one it replicates tensor-parallel weights, which DDP does not take
        self.fsdp = self.shards > 1 or self.run.offload == "both" or (self.replicas > 1 and self.run.tp > 1)
        self.ddp = self.replicas > 1 and not self.fsdp
        self.fp16 = scenario.precision == "fp16-mixed"
        self.scaled = self.fp16 and self.run.pp == 1
        self.dtype = (
            "torch.float32" if self.inputs.recipe.value_bytes == 4 else f"torch.{'' if self.fp16 else 'b'}float16"
        )
        self.autocast = scenario.precision not in ("fp32", "tf32", "bf16") and not self.fsdp

    def cast(self, line: str, indent: str) -> str:
        """A line of the forward pass, under autocast if that is what makes it 16-bit."""
        return indent + f"with torch.autocast(device.type, {self.dtype}):\n{indent}    " * self.autocast + line

    def header(self) -> Iterator[str]:
        cluster, run = self.scenario.cluster, self.run
        library = " FSDP2" if self.fsdp else " DDP" if self.ddp else ""
        yield f"# PyTorch{library}: {torchrun(cluster)}"
        part = f"this rank's stage, one of {run.pp}" if run.pp > 1 else "your model"
        yield f"# `model` is {part}, and `layers` are its blocks. Choose your own learning rate."
        yield from (f"# {advice}" for advice in model_advice(self.scenario))
        yield _SET_UP
        if cluster.gpus > 1 or self.fsdp:
            sizes = (run.pp, self.replicas // self.shards, self.shards, run.tp)
            yield "from torch.distributed.device_mesh import init_device_mesh"
            yield f'mesh = init_device_mesh(device.type, {sizes}, mesh_dim_names=("pp", "replicate", "shard", "tp"))'
        if self.scenario.precision == "bf16":
            yield "model.to(torch.bfloat16)"

    def split(self) -> Iterator[str]:
        if self.run.tp > 1:
            yield _TENSOR_PARALLEL
        if self.run.checkpointing != "none":
            selective = self.run.checkpointing == "selective"
            context = ", context_fn=selective" if selective else ""
            yield _SELECTIVE.format(every=1 + self.inputs.recipe.flash) if selective else ""
            yield "from functools import partial\nfrom torch.utils.checkpoint import checkpoint\nfor layer in layers:"
            yield f"    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False{context})"

    def wrap(self) -> Iterator[str]:
        run, sharding = self.run, self.inputs.sharding
        if self.fsdp:
            reduce = "torch.float32" if sharding.wire_grad_bytes == 4 else self.dtype
            mesh = '"replicate", "shard"' if self.replicas > self.shards else '"shard"'
            offload = ", offload_policy=CPUOffloadPolicy()" if run.offload == "both" else ""
            names = "CPUOffloadPolicy, " * bool(offload) + "MixedPrecisionPolicy, fully_shard"
            yield f"\nfrom torch.distributed.fsdp import {names}"
            yield f"precision = MixedPrecisionPolicy(param_dtype={self.dtype}, reduce_dtype={reduce})"
            yield f"options = dict(mesh=mesh[{mesh}], mp_policy=precision{offload})"
            yield f"for layer in layers:\n    fully_shard(layer, reshard_after_forward={run.reshard}, **options)"
            yield "fully_shard(model, reshard_after_forward=False, **options)"
            return
        yield "\nmodel.to(device)"
        if self.ddp:
            yield 'group = mesh["replicate"].get_group()'
            yield "model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)"
            if sharding.wire_grad_bytes < self.inputs.recipe.grad_bytes:
                hook = "bf16" if self.dtype == "torch.bfloat16" else "fp16"
                yield f"from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import {hook}_compress_hook"
                yield f"model.register_comm_hook(group, {hook}_compress_hook)"

    def optimizer(self) -> Iterator[str]:
        call = _OPTIMIZERS.get(self.run.optimizer, f"your_optimizer(trained)  # {self.run.optimizer}")
        yield "trained = [weight for weight in model.parameters() if weight.requires_grad]"
        if self.run.tp > 1 and not self.fsdp:
            yield "kinds = dict.fromkeys(map(type, trained))  # split and whole weights cannot share a fused update"
            yield 'trained = [{"params": [weight for weight in trained if type(weight) is kind]} for kind in kinds]'
        yield "optimizer = " + call.format(fused=", fused=True" * (self.run.kernels == "fused"))
        if self.scaled:
            yield "scaler = torch.amp.GradScaler(device.type)"

    def data_parallel_step(self) -> Iterator[str]:
        count = self.run.grad_accum
        defers = count > 1 and self.replicas > 1 and not self.inputs.sharding.syncs_each_micro_batch
        loss = f"(loss / {count})"
        yield f"\ndef train_step(micro_batches, loss_of):  # {count} micro-batches of {self.run.micro_batch} samples"
        yield "    for index, batch in enumerate(micro_batches, 1):"
        if defers and self.fsdp:
            yield f"        model.set_requires_gradient_sync(index == {count})"
        indent = " " * 8
        if defers and self.ddp:
            yield "from contextlib import nullcontext"
            yield f"        with model.no_sync() if index < {count} else nullcontext():"
            indent += " " * 4
        yield self.cast("loss = loss_of(model, batch)", indent)
        yield f"{indent}{'scaler.scale' * self.scaled}{loss}.backward()"

    def pipeline_step(self) -> Iterator[str]:
        run = self.run
        schedule = "Schedule1F1B" if run.grad_accum >= run.pp else "ScheduleGPipe"
        yield f"\nfrom torch.distributed.pipelining import PipelineStage, {schedule}"
        if self.fp16:
            yield "# fp16 needs a scaled loss: scale it in loss_fn, and unscale and check the gradients on all stages."
        if run.pipeline == "sequential":
            yield "# This keeps all stages busy, so it is faster than the pipeline=sequential that was timed."
        yield 'stages = mesh["pp"]'
        yield f"stage = PipelineStage(model, stages.get_local_rank(), {run.pp}, device, group=stages.get_group())"
        yield f"schedule = {schedule}(stage, n_microbatches={run.grad_accum}, loss_fn=loss_fn)"
        yield f"\ndef train_step(inputs, targets):  # {run.micro_batch * run.grad_accum} samples"
        yield "    given = [inputs] if stage.is_first else []"
        yield self.cast("schedule.step(*given, target=targets if stage.is_last else None)", " " * 4)

    def update(self) -> Iterator[str]:
        yield "    scaler.step(optimizer)\n    scaler.update()" if self.scaled else "    optimizer.step()"
        yield "    optimizer.zero_grad()"


def torch_code(scenario: Scenario) -> str:
    script = _Script(scenario)
    step = script.pipeline_step if scenario.training.pp > 1 else script.data_parallel_step
    parts = (script.header, script.split, script.wrap, script.optimizer, step, script.update)
    lines = "\n".join(text for part in parts for text in part()).splitlines()
    imports = sorted(
        (line for line in lines if line.startswith(("import ", "from "))), key=lambda line: line.split()[1]
    )
    start = lines.index("import os")
    return "\n".join([*lines[:start], *imports, "", *(line for line in lines[start:] if line not in imports)])
