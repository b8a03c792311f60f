"""How fast the model is, beside the llm-analysis package in the same run. `make bench` runs this."""

import contextlib
import io
import itertools
import logging
import os
import platform
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
import pandas as pd

import gpumodel as gm

ROUNDS = 7
MODEL = "gpt2-xl"  # the peer needs an MLP of four times the width
SHAPE = {"family": "gpt2", "layers": 48, "hidden": 1600, "heads": 25}
GRID = {"micro_batch": range(1, 101), "seq_len": range(32, 3201, 32), "bus_gb_s": np.geomspace(1, 400, 100)}
POINTS = 100**3
ROWS = 100_000
SEARCH = "plan --search precision,finetune,optimizer,kernels"
PLAN_8 = f"{SEARCH} --model llama-3-8b --gpu 8x4090 --global-batch-tokens 524288"
PLAN_960 = f"{SEARCH} --model llama-3.1-70b --gpu 120x8x4090 --global-batch-tokens 16M"

model = gm.Model(MODEL, **SHAPE)
cluster = gm.Cluster("A100 SXM 80GB", gpus_per_node=8)
training = gm.Training(strategy="fsdp", seq_len=1024, micro_batch=2)
# More jobs than gpumodel keeps the counts of, so that each is counted anew
new_jobs = itertools.cycle([gm.Training(strategy="fsdp", seq_len=600 + more, micro_batch=2) for more in range(1000)])


def sweep():
    table = gm.sweep(model, cluster, training, **GRID)
    assert table.step_time_s.notna().sum() == POINTS


def estimate():
    return gm.estimate(model, cluster, next(new_jobs))


def estimate_again():
    """As when only the host or a link changes: the job's FLOPs and bytes are kept, and only timed again."""
    return gm.estimate(model, cluster, training)


def estimate_with_ranges():
    """The peer gives no range, and ours are worked out when one is first read."""
    return estimate().tokens_per_s_per_gpu_low


def predict_s():
    """The CPU time for a table of runs in random order: a few hundred mixes of choices, at many sizes."""
    pick = np.random.default_rng(0).choice
    columns = {
        "model": ["gpt2", "tinyllama-1.1b", "llama-3-8b", "mistral-7b-v0.3", "13B"],
        "gpu": ["3090", "4090", "A100 SXM 80GB", "H100 SXM"],
        "strategy": ["ddp", "zero2", "fsdp"],
        "finetune": ["full", "lora"],
        "checkpointing": ["none", "full"],
        "gpus_per_node": [1, 2, 4, 8],
        "micro_batch": range(1, 65),
        "seq_len": [512, 1024, 2048, 4096],
    }
    table = pd.DataFrame({name: pick(values, ROWS) for name, values in columns.items()})
    start = time.process_time()
    assert gm.predict(table).step_time_s.notna().all()
    return time.process_time() - start


def peer_estimate():
    """The same scenario in llm-analysis, with its configs loaded beforehand as ours are."""
    logging.disable(logging.CRITICAL)
    with contextlib.redirect_stdout(io.StringIO()):
        from llm_analysis import analysis, config
    configs = config.get_model_config_by_name(MODEL), config.get_gpu_config_by_name("a100-sxm-80gb")
    dtype, parallelism = config.get_dtype_config_by_name("w16a16e16"), config.ParallelismConfig(dp_size=8)
    return lambda: analysis.LLMAnalysis(*configs, dtype, parallelism).training(
        batch_size_per_gpu=2, gradient_accumulation_steps=1, seq_len=1024, ds_zero=analysis.DSZeRO.STAGE_3
    )


def seconds(function, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def command_s(arguments):
    """The CPU time of a whole command, with Python's start."""
    before = os.times()
    subprocess.run([sys.executable, "-m", "gpumodel", *arguments.split()], check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def peak_mib(who=resource.RUSAGE_SELF):
    """Of the whole process so far, with Python, NumPy and pandas; or of the largest command that it ran."""
    return resource.getrusage(who).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def explorer_update_s(**settings):
    """The median time from a slider's new value to new text and figures, in each round; then the best round."""
    from gpumodel.views.explorer import explorer

    view = explorer(**settings)
    moves = itertools.cycle([("micro_batch", 2), ("bus_gb_s", 5), ("micro_batch", 4), ("bus_gb_s", 15)])

    def move():
        name, value = next(moves)
        before = view.answer
        view.controls[name].value = value
        assert view.answer is not None and view.answer is not before and not view.page.problem

    return min(statistics.median(seconds(move) for _ in range(8)) for _ in range(ROUNDS))


def main():
    plan_8_s, plan_960_s, plan_mib = command_s(PLAN_8), command_s(PLAN_960), peak_mib(resource.RUSAGE_CHILDREN)
    sweep()
    memory = peak_mib()  # before anything else is loaded
    peer = peer_estimate()
    # In turns, so that a machine whose speed drifts slows both alike. Each ratio is the median of the rounds' own
    calls = (peer, estimate, estimate_again, estimate_with_ranges)
    rounds = np.array([[*(seconds(one, 100) for one in calls), seconds(sweep)] for _ in range(3 * ROUNDS)])
    peer_s, estimate_s, _, ranges_s, sweep_s = np.median(rounds, axis=0)
    _, estimate_ratio, again_ratio, ranges_ratio, sweep_over_peer = np.median(rounds / rounds[:, :1], axis=0)
    sweep_ratio, update_ms = POINTS / sweep_over_peer, 1e3 * explorer_update_s()
    mixed_ms = 1e3 * explorer_update_s(machines="4x3090; 4x4090", balance="speed")

    print(f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.machine()}")
    print(f"One estimate: {1e6 * estimate_s:,.0f} us; in llm-analysis: {1e6 * peer_s:,.0f} us")
    print(f"With its ranges: {1e6 * ranges_s:,.0f} us, {ranges_ratio:.2f} times the peer's")
    print(f"A sweep of {POINTS:,} points: {sweep_s:.3f} s")
    print(f"A table of {ROWS:,} rows: {predict_s():.1f} s of CPU time\n")
    for name, value, target, met in (
        ("Sweep: scenarios a second, over the peer's", sweep_ratio, "at least 1,500", sweep_ratio >= 1500),
        ("Sweep: peak memory of the process, MiB", memory, "under 600", memory < 600),
        ("Estimate, new job: time, over the peer's", estimate_ratio, "at most 1", estimate_ratio <= 1),
        ("Estimate, same job: time, over the peer's", again_ratio, "at most 1", again_ratio <= 1),
        ("Widest plan, 8 GPUs: CPU time, s", plan_8_s, "under 3", plan_8_s < 3),
        ("Widest plan, 960 GPUs: CPU time, s", plan_960_s, "under 10", plan_960_s < 10),
        ("Widest plan, 960 GPUs: peak memory, MiB", plan_mib, "under 570", plan_mib < 570),
        ("Explorer: one update in the kernel, ms", update_ms, "under 50", update_ms < 50),
        ("Explorer: the same on mixed GPUs, ms", mixed_ms, "under 50", mixed_ms < 50),
    ):
        print(f"{name:<44}{value:>9,.2f}   {target:<16}{'met' if met else 'MISSED'}")


if __name__ == "__main__":
    main()
