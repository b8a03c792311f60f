"""What PyTorch's ring and interleaved schedule, DeepSpeed's Ulysses and transformers' experts really send."""

import json
import multiprocessing
import os
import socket
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import gpumodel as gm
from gpumodel.core.memory import in_flight
from tests.scenarios import step_of

RANKS, TOKENS, HEADS, KV_HEADS, HEAD, EXPERTS, ACTIVE, VIRTUAL, MICRO_BATCHES = 4, 64, 8, 2, 16, 8, 2, 3, 8
HIDDEN, OWN = HEADS * HEAD, TOKENS // RANKS
SHAPE = {"hidden": HIDDEN, "heads": HEADS, "kv_heads": KV_HEADS, "ffn": 32, "vocab": 100}


class Sent(TorchDispatchMode):
    """Bytes of activations that leave this rank. Counts and shapes are integers, and are left out."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, first = func.name(), args[0] if args else None
        if name == "c10d::send":
            self.add(first[0], 1)
        elif name == "c10d::alltoall_base_":
            self.add(args[1], 1 - 1 / RANKS)
        elif name == "_c10d_functional::all_gather_into_tensor":
            self.add(first, RANKS - 1)
        elif name.endswith("functional::all_to_all_single"):
            self.add(first, 1 - args[2][dist.get_rank()] / len(first))
        elif "all_to_all" in name and "c10d" not in name:  # DeepSpeed's own operator
            self.add(first, 1 - 1 / RANKS)
        return func(*args, **(kwargs or {}))

    def add(self, tensor, share):
        self.bytes += tensor.nbytes * share * tensor.is_floating_point()


def values(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def both_passes(forward, backward=lambda output: output.sum().backward()):
    with Sent() as first:
        output = forward()
    with Sent() as second:
        backward(output)
    return [first.bytes, second.bytes]


def ring():
    from torch.distributed.tensor.experimental._context_parallel import _attention as attention

    q, k, v = (values(1, heads, OWN, HEAD).detach() for heads in (HEADS, KV_HEADS, KV_HEADS))
    kernel, group = "_scaled_dot_product_flash_attention_for_cpu", dist.group.WORLD
    forward, backward = getattr(torch.ops.aten, kernel), getattr(torch.ops.aten, f"{kernel}_backward")
    return both_passes(
        lambda: attention._templated_ring_attention(group, 2, forward, q, k, v, is_causal=True),
        lambda saved: attention._templated_ring_attention_backward(
            group, 2, backward, saved[0], "grad_out", q, k, v, *saved, is_causal=True, dropout_p=0.0
        ),
    )


def ulysses():
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    def attend(module, q, k, v, mask, **_):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2), None

    with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):  # compiling it takes minutes
        deepspeed.init_distributed("gloo")
    layer = UlyssesSPAttentionHF(attend, 1, HEADS, HEAD, KV_HEADS, 1, dist.group.WORLD, False, OWN, TOKENS)
    q, k, v = (values(1, heads, OWN, HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS))
    module, positions = SimpleNamespace(training=True, num_key_value_groups=1), torch.arange(OWN)[None]
    return both_passes(lambda: layer(module, q, k, v, None, position_ids=positions)[0])


def experts():
    from transformers.distributed.expert_parallel import AllToAllEP

    mesh = dist.init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("ep", "tp"))
    own = SimpleNamespace(forward=lambda rows, *_: 2 * rows, num_experts=EXPERTS // RANKS)
    evenly = (torch.arange(TOKENS * ACTIVE) % EXPERTS).view(TOKENS, ACTIVE)
    layer = AllToAllEP(own, mesh["ep"], mesh["tp"])
    return both_passes(lambda: layer(values(TOKENS, HIDDEN), evenly, values(TOKENS, ACTIVE)))


def interleaved():
    """The bytes of a whole step, and the most virtual stages whose activations are held at once."""
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

    held = [0]

    def stage(index):
        layer = torch.nn.Linear(HIDDEN, HIDDEN, dtype=torch.bfloat16)
        layer.register_forward_hook(lambda *_: held.append(held[-1] + 1))
        layer.weight.register_hook(lambda _: held.append(held[-1] - 1))
        return PipelineStage(layer, index, RANKS * VIRTUAL, torch.device("cpu"))

    stages = [stage(index) for index in range(dist.get_rank(), RANKS * VIRTUAL, RANKS)]
    schedule = ScheduleInterleaved1F1B(stages, MICRO_BATCHES, torch.nn.functional.mse_loss)
    batch = values(MICRO_BATCHES, TOKENS, HIDDEN).detach()
    for _ in range(2):  # the first step also finds the shapes
        held[:] = [0]
        with Sent() as sent:
            schedule.step(*[batch] * (dist.get_rank() == 0), target=batch)
    return [sent.bytes, max(held)]


def run_rank(rank, folder):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=1))
    (folder / str(rank)).write_text(json.dumps({run.__name__: run() for run in (ring, experts, interleaved, ulysses)}))
    dist.barrier()
    os._exit(0)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    context, folder = multiprocessing.get_context("forkserver"), tmp_path_factory.mktemp("ranks")
    context.set_forkserver_preload(["tests.oracle.ranks", __name__])
    ranks = [context.Process(target=run_rank, args=(rank, folder)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [json.loads((folder / str(rank)).read_text()) for rank in range(RANKS)]


def modelled(model, **settings):
    return step_of(model, gpu="4090", gpus_per_node=RANKS, seq_len=TOKENS, precision="bf16", **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ring", {"cp": RANKS, "cp_kind": "ring"}),
        ("ulysses", {"cp": RANKS, "cp_kind": "ulysses"}),
        ("experts", {"ep": RANKS}),
    ],
)
def test_one_layer_sends_what_the_library_sends(seen, kind, settings):
    model = gm.Model("tiny", family="moe", layers=1, experts=EXPERTS, active_experts=ACTIVE, **SHAPE)
    sent = modelled(model, **settings).communication
    assert [rank[kind] for rank in seen] == [pytest.approx([sent.forward.bytes, sent.backward.bytes])] * RANKS


def test_an_interleaved_pipeline_hands_over_and_holds_what_pytorchs_does(seen):
    model = gm.Model("tiny", family="llama", layers=RANKS * VIRTUAL, **SHAPE)
    step = modelled(model, pp=RANKS, virtual_stages=VIRTUAL, grad_accum=MICRO_BATCHES)
    assert sum(rank["interleaved"][0] for rank in seen) / RANKS == pytest.approx(step.sent.bytes)
    assert seen[0]["interleaved"][1] / VIRTUAL == pytest.approx(in_flight(step.inputs.recipe))
