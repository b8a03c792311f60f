"""Seeded random scenarios over the whole vocabulary, and shorthands that the core's tests share."""

import functools
import random

import gpumodel as gm
from gpumodel.analysis.scenario import SETTINGS, Scenario
from gpumodel.heterogeneous import step as heterogeneous
from gpumodel.inputs.gpu import listed_gpus
from gpumodel.inputs.hosts import KINDS
from gpumodel.inputs.model import presets

PARTS = ("compute_s", "memory_s", "overhead_s", "exposed_comm_s", "bubble_s")
FFT = gm.Model("FFT", params=1000, operators=[gm.Operator("FFT", flops=5e8, bytes=7e7, saved_bytes=1e6)])
MLP = gm.Model("MLP", family="mlp", inputs=784, layers=3, hidden=512, vocab=10)
PRESETS = [[name for name, model in presets().items() if model.family == family] for family in ("llama", "moe")]
# Groups that are drawn equally often, so that the many decoders do not crowd out the other families
MODELS = [*PRESETS, *PRESETS, sorted(presets().keys() - {*PRESETS[0], *PRESETS[1]}), ["1M", "350M", "13B", FFT, MLP]]
WORDS = ("strategy", "sync", "pipeline", "precision", "optimizer", "checkpointing", "attention", "kernels")
WORDS += ("finetune", "offload", "framework", "grad_bits", "base_bits", "loss", "train_embeddings", "balance")
WORDS += ("linear_attention", "experts_kernel")
OPTIONS = {
    **{name: SETTINGS[name].choices for name in WORDS},
    **dict.fromkeys(("overlap", "reshard", "p2p", "rdma"), (True, False)),
    "intra_link": ("pcie3x1", "pcie3x16", "pcie4x4", "pcie5x16", "nvlink-bridge", "nvlink-mesh", "nvswitch", "xgmi"),
    "host": (*KINDS, "cvgl-n2", "cvgl-n5-p2p", "4090x8-rollout"),
    "cpu": ("2x EPYC 7402", "EPYC 9554", "Xeon Gold 6230", "Ryzen 9 7950X", "EPYC"),
    "nodes": (2, 3, 16, 256),
    "sockets": (1, 2),
    "gpus_per_uplink": (1, 2, 8),
    "inter_gbps_per_node": (0.1, 1, 10, 99, 100, 3200),
    "bus_gb_s": (0.3, 2.5, 25, 400),
    "power_limit_w": (100, 250, 1000),
    "seq_len": (1, 77, 512, 32768),
    "micro_batch": (2, 7, 256),
    "grad_accum": (2, 5, 64),
    "tp": (2, 4),
    "pp": (2, 3, 4),
    "lora_rank": (1, 256),
    "lora_targets": ("q+v", "mlp"),
    "loader_samples_per_s": (0.5, 100, 1e5),
}
RARE = {  # many scenarios refuse these
    "objective": SETTINGS["objective"].choices,
    "compression": SETTINGS["compression"].choices,
    "local_steps": (2, 500),
    "cp": (2, 4),
    "cp_kind": SETTINGS["cp_kind"].choices,
    "linear_cp": SETTINGS["linear_cp"].choices,
    "ep": (2, 4),
    "virtual_stages": (2,),
}


def step_of(model=None, **settings):
    """The terms behind an estimate."""
    return heterogeneous.step_of(Scenario.of(model, **settings).step_inputs())


@functools.cache
def scenarios(count, seed=0):
    """The settings of `count` possible scenarios. Each optional setting is stated in about a third of them."""
    draw, found = random.Random(seed), []
    while len(found) < count:
        settings = {name: draw.choice(values) for name, values in OPTIONS.items() if draw.random() < 0.35}
        settings |= {name: draw.choice(values) for name, values in RARE.items() if draw.random() < 0.1}
        settings["model"] = draw.choice(draw.choice(MODELS))
        settings["gpu"] = draw.choice(listed_gpus()).name
        settings["gpus_per_node"] = draw.choice((1, 1, 2, 3, 4, 6, 8, 8))
        if settings.get("strategy") == "single":  # or it is nearly always refused
            settings |= {"gpus_per_node": 1}
        try:
            Scenario.of(**settings).step_inputs()
        except gm.InputError:
            continue
        found.append(settings)
    return found
