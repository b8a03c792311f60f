"""The planner's PyTorch code runs on four gloo processes, and takes the step that one plain process takes."""

import ast
import copy
import dataclasses
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import TrainingArguments

import gpumodel as gm

RANKS, SAMPLES, WIDTH, LAYERS = 4, 16, 16, 4
PLANS = [
    {"strategy": "ddp", "grad_bits": 16},
    {"strategy": "ddp", "precision": "bf16-mixed", "checkpointing": "selective"},
    {"strategy": "fsdp", "checkpointing": "full"},
    {"strategy": "fsdp", "precision": "bf16-mixed", "checkpointing": "selective", "sync": "step", "reshard": False},
    {"strategy": "hsdp", "gpus_per_node": 2, "nodes": 2},
    {"strategy": "single", "tp": 4},
    {"strategy": "ddp", "tp": 2},
    {"strategy": "fsdp", "tp": 2, "checkpointing": "selective"},
    {"strategy": "single", "pp": 4},
    {"strategy": "single", "pp": 4, "micro_batch": 8},
    {"strategy": "ddp", "pp": 2},
    {"strategy": "fsdp", "pp": 2},
    {"strategy": "single", "pp": 2, "tp": 2},
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.mlp = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("up_proj", "down_proj")})

    def forward(self, x):
        return x + self.mlp["down_proj"](self.mlp["up_proj"](self.norm(x)).tanh())


def loss_fn(output, target):
    return nn.functional.mse_loss(output.float(), target)


def code_of(fixed):
    usual = {"gpus_per_node": RANKS, "tp": 1, "pp": 1, "micro_batch": 2, "checkpointing": "none", "offload": "none"}
    settings = {**usual, "precision": "fp32", "optimizer": "sgd", **fixed}
    plan = gm.plan("gpt2", gpu="H200", global_batch_samples=SAMPLES, **settings)[0]
    code = plan.launch_settings().replace("torch.cuda.set_device(device)", "device = torch.device('cpu')")
    return plan.settings, code.replace("momentum=0.9", "momentum=0.9, foreach=True")  # as on a GPU


def error_of(fixed):
    """How far this rank's update is from the plain one, over the size of the update."""
    torch.manual_seed(0)
    start = nn.Sequential(*(Block() for _ in range(LAYERS)))
    inputs, targets = torch.randn(2, SAMPLES, WIDTH)
    loss_fn(start(inputs), targets).backward()

    settings, code = code_of(fixed)
    tp, pp, size = settings["tp"], settings["pp"], settings["micro_batch"]
    replicas = RANKS // (tp * pp)
    stage, replica = divmod(dist.get_rank() // tp, replicas)
    part = start[stage * LAYERS // pp : (stage + 1) * LAYERS // pp]
    model = copy.deepcopy(part)
    model.zero_grad()
    names = {"model": model, "layers": list(model), "loss_fn": loss_fn}
    exec(code, names)
    own = inputs.chunk(replicas)[replica], targets.chunk(replicas)[replica]
    if pp > 1:
        names["train_step"](*own)
    else:
        micro_batches = zip(own[0].split(size), own[1].split(size), strict=True)
        names["train_step"](micro_batches, lambda model, batch: loss_fn(model(batch[0]), batch[1]))
    after = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]
    taken = torch.cat([(old - new).ravel() for old, new in zip(part.parameters(), after, strict=True)])
    expected = torch.cat([1e-2 * weight.grad.ravel() for weight in part.parameters()])
    return ((taken - expected).norm() / expected.norm()).item()


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.save([error_of(fixed) for fixed in PLANS], f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, args=(folder,), nprocs=RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("index", range(len(PLANS)), ids=[str(fixed) for fixed in PLANS])
def test_the_code_takes_the_plain_step(errors, index):
    assert max(rank[index] for rank in errors) < (0.03 if "precision" in PLANS[index] else 0.002)


@pytest.mark.parametrize("fixed", [{"strategy": "ddp"}, {"strategy": "fsdp", "offload": "both"}, {"strategy": "zero2"}])
def test_the_trainer_takes_its_arguments(fixed):
    settings = {"framework": "hf-trainer", "checkpointing": "full", "offload": "none", "micro_batch": 2, **fixed}
    plan = gm.plan("gpt2", gpu="H200", gpus_per_node=RANKS, global_batch_samples=SAMPLES, **settings)[0]
    call = ast.parse(plan.launch_settings()).body[1].value
    given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    assert given.keys() <= {field.name for field in dataclasses.fields(TrainingArguments)}
    given.pop("deepspeed", None)  # it is not installed
    args = TrainingArguments(**given, use_cpu=True)
    assert args.per_device_train_batch_size * args.gradient_accumulation_steps * RANKS == SAMPLES
    assert (args.fsdp_plugin_args or {}).get("cpu_offload", False) == (settings["offload"] == "both")
