"""The bytes that DDP and FSDP2 really send, on two gloo processes on loopback."""

import contextlib
import datetime
import json
import os
import socket

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import gpumodel as gm
from gpumodel.readers.config import model_of
from tests.oracle.references import config_of, tiny

RANKS = 2
KEYS = tiny("llama", hidden_size=64, intermediate_size=176, num_key_value_heads=2)
SHARED = [
    {},
    {"grad_accum": 3},
    {"grad_accum": 2, "checkpointing": "full"},
    {"grad_accum": 2, "sync": "micro_batch"},
    {"grad_accum": 2, "sync": "step"},
    {"grad_bits": 16},
    {"grad_bits": 32},
    {"precision": "bf16"},
    {"precision": "fp32"},
    {"finetune": "lora"},
    {"finetune": "lora", "grad_accum": 2, "checkpointing": "full"},
]
CASES = [{"strategy": strategy, **settings} for strategy in ("ddp", "fsdp") for settings in SHARED]
CASES += [{"strategy": "fsdp", "reshard": False}, {"strategy": "fsdp", "reshard": False, "grad_accum": 2}]


class Recorder(TorchDispatchMode):
    """Adds up what one rank of a ring sends. DDP's broadcast of buffers, a few bytes, is left out."""

    sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, dist.tensor.DTensor) for kind in types):
            return NotImplemented
        share = (RANKS - 1) / RANKS
        if func.namespace == "c10d" and "allreduce" in func.name():
            self.sent += 2 * share * sum(tensor.nbytes for tensor in args[0])
        elif func.namespace == "c10d" and "broadcast" not in func.name():  # the whole side of a gather or a scatter
            self.sent += share * max(args[0].nbytes, args[1].nbytes)
        return func(*args, **(kwargs or {}))


def network_of(run):
    dtype = torch.bfloat16 if run.precision == "bf16" else torch.float32
    network = AutoModelForCausalLM.from_config(config_of(KEYS, use_cache=False), dtype=dtype).train()
    layers = network.model.layers
    if run.checkpointing == "full":
        network.gradient_checkpointing_enable({"use_reentrant": False})
    if run.finetune == "lora":
        network = get_peft_model(network, LoraConfig(r=run.lora_rank, target_modules="all-linear"))
    if run.strategy == "ddp":
        network = DistributedDataParallel(network)
        if run.grad_bits == 16:
            network.register_comm_hook(None, fp16_compress_hook)
        return network
    gathered = torch.float32 if run.precision == "fp32" else torch.bfloat16
    policy = MixedPrecisionPolicy(gathered, torch.float32 if run.grad_bits == 32 else None)
    for unit in (*layers, network):
        fully_shard(unit, mp_policy=policy, reshard_after_forward=None if run.reshard else False)
    return network


def sent_in_a_step(run):
    network, ids = network_of(run), torch.zeros(1, 8, dtype=torch.long)
    autocast = run.strategy == "ddp" and run.precision is None
    each_time = run.sync == "micro_batch" or (run.sync is None and run.strategy == "fsdp")
    with Recorder() as recorder:
        for number in range(1, run.grad_accum + 1):
            syncs = each_time or number == run.grad_accum
            if run.strategy == "fsdp":
                network.set_requires_gradient_sync(syncs)
            with network.no_sync() if run.strategy == "ddp" and not syncs else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    loss = network(input_ids=ids, labels=ids).loss
                loss.backward()
    return recorder.sent


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=2))
    sent = [sent_in_a_step(gm.Training(**settings)) for settings in CASES]
    (folder / f"{rank}.json").write_text(json.dumps(sent))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    torch.multiprocessing.spawn(rank_main, (folder,), nprocs=RANKS)
    return json.loads((folder / "0.json").read_text())


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_bytes_sent(settings, sent):
    step = gm.estimate(model_of(KEYS, "oracle", "oracle"), gpu="4090", gpus_per_node=RANKS, seq_len=8, **settings)
    assert step.comm_bytes_per_gpu == sent[CASES.index(settings)]
