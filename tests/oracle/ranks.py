"""One rank's side of the launch tests: run printed code on a tiny Hugging Face Llama, and watch what it does.

The ranks are forked from one server that has imported this module, so the libraries load once. One group of ranks runs
many cases, so PyTorch's caches fill once too.
"""

import contextlib
import functools
import gc
import itertools
import json
import os
import socket
import threading
import time
import traceback
import weakref
from datetime import timedelta
from pathlib import Path
from unittest import mock

import accelerate
import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # ZeRO would import it in each rank, which takes seconds
import peft  # noqa: F401
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.pipelining
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaForCausalLM, Trainer, modeling_utils, training_args
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from gpumodel.planning.launch import LEARNING_RATE
from tests.oracle.references import config_of

BUCKET_BYTES = 10**7  # nothing else is as large as DeepSpeed's buckets
ALL_REDUCE = dist.all_reduce
DEEPSPEED_GROUPS = dict(vars(deepspeed.utils.groups))


class Loading(TorchFunctionMode):
    """The most bytes alive at once in tensors that were made or sent to the device: all but the checkpoint's own.

    On the CPU a move to the device copies nothing, so here it is made to.
    """

    def __init__(self, checkpoint):
        super().__init__()
        self.on_disk = {weight.untyped_storage() for weight in checkpoint}
        self.counted, self.alive, self.peak = weakref.WeakSet(), 0, 0

    def add(self, size):
        self.alive += size
        self.peak = max(self.peak, self.alive)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        places = [one for one in (*args[1:], *(kwargs or {}).values()) if isinstance(one, torch.device | str)]
        if func is torch.Tensor.to and places and result.is_cpu and result.untyped_storage() in self.on_disk:
            result = result.clone()
        for one in tree_leaves(result):
            if type(one) in (torch.Tensor, nn.Parameter) and one.is_cpu and one.nbytes < BUCKET_BYTES:
                storage = one.untyped_storage()
                if storage not in self.on_disk and storage not in self.counted:
                    self.counted.add(storage)
                    self.add(storage.nbytes())
                    weakref.finalize(storage, self.add, -storage.nbytes())
        return result


class Recorder(TorchDispatchMode):
    """Adds up what one rank of a ring sends, and notes the formats of the matmuls. Broadcasts are left out."""

    def __init__(self):
        super().__init__()
        self.sent, self.matmuls, self.elsewhere = 0, set(), []

        def counted(tensor, *args, **kwargs):  # PowerSGD sends from gloo's threads, which this mode does not see
            if threading.current_thread() is not threading.main_thread():
                self.elsewhere.append(2 * tensor.nbytes * (1 - 1 / dist.get_world_size()))
            return ALL_REDUCE(tensor, *args, **kwargs)

        dist.all_reduce = counted

    def take(self):
        """What was sent since the last call."""
        sent, self.sent, self.elsewhere = self.sent + sum(self.elsewhere), 0, []
        return sent

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        name = func.name().replace("_", "")
        if name == "aten::mm":
            self.matmuls.add(str(result.dtype))
        elif name == "c10d::send":
            self.sent += args[0][0].nbytes
        elif "c10d" in name and any(word in name for word in ("allreduce", "allgather", "reducescatter")):
            if "functional" in name:
                group, sides = dist.distributed_c10d._resolve_process_group(args[-1]), (args[0], result)
            else:
                group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
                sides = args[:2]
            whole = max(map(bytes_in, sides))  # the whole side of a gather or a scatter
            self.sent += (1 + ("allreduce" in name)) * whole * (1 - 1 / group.size())
        return result


def bytes_in(value):
    return sum(map(bytes_in, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def held():
    """gloo's threads let go of a collective's buffers some time after it ends, so the least of a few looks counts."""
    return min((reachable() for _ in range(3)), key=lambda found: found["held"])


def reachable():
    """The bytes of every tensor that Python can reach: DeepSpeed's buckets, and all others."""
    dist.barrier()
    time.sleep(0.02)
    gc.collect()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
    plain = [one._local_tensor if isinstance(one, DTensor) else one for one in tensors]
    storages = [one.untyped_storage() for one in plain if type(one) in (torch.Tensor, nn.Parameter) and one.is_cpu]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}.values()
    return {"held": sum(n for n in sizes if n < BUCKET_BYTES), "buckets": sum(n for n in sizes if n >= BUCKET_BYTES)}


class Block(nn.Module):
    """A layer as a pipeline wants it: from one tensor to one."""

    def __init__(self, layer, rotary):
        super().__init__()
        self.layer, self.rotary = layer, rotary

    def forward(self, hidden):
        return self.layer(hidden, position_embeddings=self.rotary(hidden, torch.arange(hidden.shape[1])[None]))


class ZeroStage(nn.Module):
    """A part of a Llama, under the whole one's names."""

    def __init__(self, llama, index, sizes):
        super().__init__()
        body, count = llama.model, len(sizes)
        self.model = nn.ModuleDict({"embed_tokens": body.embed_tokens} if index == 0 else {})
        layers = body.layers[sum(sizes[:index]) : sum(sizes[: index + 1])]
        self.model["blocks"] = nn.Sequential(*(Block(layer, body.rotary_emb) for layer in layers))
        if index == count - 1:
            self.model["norm"], self.lm_head = body.norm, llama.lm_head

    def forward(self, hidden):
        for part in self.model.values():
            hidden = part(hidden)
        return self.lm_head(hidden) if hasattr(self, "lm_head") else hidden


def loss_fn(logits, targets):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def next_tokens(ids):
    return nn.functional.pad(ids[:, 1:], (0, 1), value=-100)


def llama_of(case):
    """In bf16 and with its KV cache on, as from_pretrained leaves one."""
    torch.manual_seed(0)
    config = config_of(case["keys"], attn_implementation=case["attention"])
    llama = LlamaForCausalLM(config).train()
    for weight in llama.parameters():
        weight.data = weight.data.bfloat16()
    return llama


def part_of(llama, case):
    """What this rank gives the printed code."""
    body, stages = llama.model, case["pp"]
    if stages == 1:
        return {"model": llama, "layers": list(body.layers)}
    if case["library"] == "deepspeed":
        blocks = [Block(layer, body.rotary_emb) for layer in body.layers]
        return {"layers": [body.embed_tokens, *blocks, body.norm, llama.lm_head]}
    sizes = case["stage_layers"] or [len(body.layers) // stages] * stages
    stage = ZeroStage(llama, dist.get_rank() * stages // dist.get_world_size(), sizes)
    return {"model": stage, "layers": [block.layer for block in stage.model["blocks"]]}


def on_the_cpu(case):
    """The printed code, with its JSON saved. Only what needs CUDA or a compiler changes, and limits for the size."""
    code, _, config = case["text"].partition("# Save the rest as ds_config.json.")
    if config:
        config = json.loads(config.replace('"pin_memory": true', '"pin_memory": false'))
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0  # or no tiny matrix is ever sharded
        config.get("fp16", {})["initial_scale_power"] = 8  # or the few steps are skipped, while it finds a scale
        config.get("optimizer", {}).get("params", {})["torch_adam"] = True
        Path("ds_config.json").write_text(json.dumps(config))
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.ops.__compatible_ops__ = {}  # it would compile an all-reduce over shared memory
    nn.parallel.DistributedDataParallel._check_comm_hook = lambda *_: None  # it wants NCCL for bf16
    code = code.replace("torch.cuda.set_device(device)", "device = torch.device('cpu')")
    code = code.replace("CPUOffloadPolicy()", "CPUOffloadPolicy(pin_memory=False)")
    quiet = f"max_steps={case['steps']}, save_strategy='no', disable_tqdm=True, dataloader_pin_memory=False,"
    return code.replace("TrainingArguments(", f"TrainingArguments({quiet}").replace("trainer.train()", "")


def pose_as_gpus():
    """accelerate wraps a model in FSDP or DeepSpeed only where it finds GPUs."""
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    training_args.is_torch_bf16_gpu_available = lambda: True
    modeling_utils.save_on_cpu = lambda **_: torch.autograd.graph.save_on_cpu(pin_memory=False)
    offload = torch.distributed.fsdp.CPUOffloadPolicy
    offload.__init__ = functools.partialmethod(offload.__init__, pin_memory=False)
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # DDP then gets no device_ids


def run_trainer(trainer, case, seen, recorder):
    calls, training_step = itertools.count(1), trainer.training_step

    def watched(*args):
        within = next(calls) - (case["steps"] - 1) * case["grad_accum"]
        if within == 1:
            recorder.take()
        if within == case["grad_accum"]:
            seen.update(held())
        return training_step(*args)

    trainer.training_step = watched
    trainer.train()
    seen["sent"] = recorder.take()


def run_loop(names, case, own, seen, recorder):
    """Memory is read before the last micro-batch, when gradients are held, or else before a pipeline's update."""
    batches = own.split(names.get("sizes", case["micro_batch"]))

    def loss_of(model, batch):
        if batch is batches[-1]:
            seen.update(held())
        return model(input_ids=batch, labels=batch).loss

    if case["pp"] == 1:
        given = batches, loss_of
    elif case["library"] == "deepspeed":
        given = ([(batch, next_tokens(batch)) for batch in batches],)
    else:
        given = own, next_tokens(own)
        names["optimizer"].register_step_pre_hook(lambda *_: seen.update(held()))
    for _ in range(case["steps"]):
        names["train_step"](*given)
        seen["sent"] = recorder.take()
        names.get("exchange", lambda: None)()
        seen["sent"] += recorder.take() / case["local_steps"]
    if "held" not in seen:
        seen.update(held())


def whole_weights(model):
    return torch.cat([(w.full_tensor() if isinstance(w, DTensor) else w).detach().ravel() for w in model.parameters()])


def error_of(trained, case, ids):
    """How far this rank's weights are from those of one plain process, over how far those moved."""
    plain = llama_of(case).float()
    part = part_of(plain, case)["model"]
    start, optimizer = whole_weights(part), torch.optim.SGD(plain.parameters(), lr=LEARNING_RATE, momentum=0.9)
    for _ in range(case["steps"]):
        plain(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return ((whole_weights(trained) - whole_weights(part)).norm() / (whole_weights(part) - start).norm()).item()


def loading_peak(case, names):
    """Up to the first step. The Trainer shards the model only as it starts to train."""
    with Loading(names["model"].parameters()) as loading:
        exec(on_the_cpu(case), names)
        if "trainer" in names:
            names["trainer"].training_step = mock.Mock(side_effect=InterruptedError)
            with contextlib.suppress(InterruptedError):
                names["trainer"].train()
    return {"peak": loading.peak}


def observe(case):
    replicas = dist.get_world_size() // (case["tp"] * case["pp"])
    torch.manual_seed(1)
    ids = torch.randint(
        case["keys"]["vocab_size"], (replicas * case["grad_accum"] * case["micro_batch"], case["seq_len"])
    )
    names = {**part_of(llama_of(case), case), "loss_fn": loss_fn, "Optimizer": torch.optim.RAdam}
    names["dataset"] = [{"input_ids": row, "labels": row} for row in ids] * case["steps"]
    if case["library"] == "trainer":
        pose_as_gpus()
    if case["loads"]:
        return loading_peak(case, names)
    exec(on_the_cpu(case), names)
    seen, recorder = {}, Recorder()
    with recorder:
        if isinstance(names.get("trainer"), Trainer):
            run_trainer(names["trainer"], case, seen, recorder)
        else:
            shares = [samples for samples, _ in names.get("shares", [])][:: case["tp"]]
            parts = ids.split(shares) if shares else ids.chunk(replicas)
            run_loop(names, case, parts[dist.get_rank() // case["tp"] % replicas], seen, recorder)
    weights = list(names["model"].parameters())
    seen["trained"] = sorted({str(weight.dtype) for weight in weights if weight.requires_grad})
    seen["frozen"] = sorted({str(weight.dtype) for weight in weights if not weight.requires_grad})
    if case["local_steps"] > 1:
        seen["sum"] = whole_weights(names["model"]).double().sum().item()
    if case["exact"]:
        seen["error"] = error_of(names["model"], case, ids)
    return {**seen, "matmuls": sorted(recorder.matmuls)}


def forget():
    """What a case leaves in the libraries' globals. Its tensors are frozen, and so out of the next case's count."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    unset_hf_deepspeed_config()
    deepspeed.comm.comm.cdb = None  # each script must start DeepSpeed's communication itself
    vars(deepspeed.utils.groups).update(DEEPSPEED_GROUPS)
    gc.freeze()


def main(rank, cases, folder):
    """Writes what it saw of each case, or its traceback, in a folder of its own. It stops at the first failure."""
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))
    ranks, loopback = cases[0]["ranks"], next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=1))
    seen = []
    try:
        for case in cases:
            forget()
            with mock.patch.dict(os.environ):
                seen.append(observe(case))
            dist.barrier()
    except Exception:
        seen.append({"failure": traceback.format_exc()})
    Path("seen.json").write_text(json.dumps(seen))
    os._exit(0)
