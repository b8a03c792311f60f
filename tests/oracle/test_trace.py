"""gpumodel.trace, against hand counts, PyTorch on real tensors, and the formulas of known families."""

import copy
import re
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gpumodel as gm
from gpumodel.analysis.catalogue import model_figures
from gpumodel.analysis.scenario import Scenario
from gpumodel.core.operators import runs
from gpumodel.paths import DATA
from gpumodel.readers.models import model_of, read_model
from gpumodel.tracing.from_config import traced_config
from tests.oracle import traces
from tests.oracle.references import PRESETS, config_of, tiny

WIDTH, VOCAB = 64, 100
ROWS = torch.randn(3, WIDTH)


def ids(tokens=32, batch=1):
    return torch.ones(batch, tokens, dtype=torch.long)


def summed(model, quantity, **settings):
    inputs = Scenario.of(model, gpu="4090", **settings).step_inputs()
    return sum(runs(op, inputs.shape) * getattr(op, quantity) for op in inputs.ops)


def gaps(model):
    return {gap.kind: gap for gap in model.trace.gaps}


class Wrapped(nn.Module):
    """Two linear maps, with any function between them."""

    def __init__(self, function):
        super().__init__()
        self.first, self.middle, self.second = nn.Linear(WIDTH, WIDTH), Middle(function), nn.Linear(WIDTH, WIDTH)

    def forward(self, rows):
        return self.second(self.middle(self.first(rows)))


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True), 2)

    def forward(self, tokens):
        return self.head(self.stack(self.embedding(tokens).cuda()))


@pytest.fixture(scope="module")
def encoder():
    return gm.trace(Encoder, ids())


@pytest.mark.parametrize(("batch", "tokens"), [(1, 32), (7, 1000), (64, 5)])
def test_flops_at_other_sizes_than_the_examples(encoder, batch, tokens):
    token = 2 * (2 * (12 * WIDTH**2 + 2 * tokens * WIDTH) + WIDTH * VOCAB)
    assert summed(encoder, "flops", micro_batch=batch, seq_len=tokens) == pytest.approx(batch * tokens * token, 1e-5)


def test_parameters_and_blocks(encoder):
    layer = 12 * WIDTH**2 + 13 * WIDTH
    found = encoder.trace
    assert (found.params, found.block_params, found.blocks) == (2 * layer + (2 * WIDTH + 1) * VOCAB, 2 * layer, 2)
    assert (found.embedding_params, found.gaps) == (VOCAB * WIDTH, ())


def test_convolutions_in_both_passes():
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.BatchNorm2d(16),
        nn.Conv2d(16, 16, 7, groups=16),
        nn.Conv2d(16, 32, 1, groups=2),
        nn.ConvTranspose2d(32, 8, 2, stride=2),
    )
    first = 2 * 15**2 * 27 * 16
    others = 2 * 9**2 * (49 * 16 + 8 * 32 + 32 * 8 * 4)
    model = gm.trace(network, torch.randn(1, 3, 32, 32))
    assert summed(model, "flops", micro_batch=5) == pytest.approx(5 * (first + others), 1e-5)
    assert summed(model, "backward_flops", micro_batch=5) == pytest.approx(5 * (first + 2 * others), 1e-5)


def test_saved_bytes_are_those_of_real_tensors():
    network = transformers.LlamaForCausalLM(config_of(tiny("llama", num_hidden_layers=2), use_cache=False))
    model = gm.trace(network, ids(), labels=ids())
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.add(one.untyped_storage()) or one, lambda one: one):
        network(ids(48, 3), labels=ids(48, 3))
    real = sum(storage.nbytes() for storage in saved - {weight.untyped_storage() for weight in network.parameters()})
    assert summed(model, "saved_bytes", micro_batch=3, seq_len=48, precision="fp32") == pytest.approx(real, 0.01)


@pytest.mark.parametrize(
    ("function", "saved"),  # bytes for each value, beside the two maps' 16-bit inputs
    [
        (functional.gelu, 2),
        (lambda rows: rows.softmax(-1), 4),  # the CPU's autocast would leave these three in 16 bits
        (lambda rows: rows.exp(), 4),
        (lambda rows: functional.layer_norm(rows, [WIDTH]), 4 + 8 / WIDTH),
        (lambda rows: functional.dropout(rows, 0.1), 1),  # and would save a mask of floats
    ],
)
def test_precision_follows_cudas_autocast(function, saved):
    assert summed(gm.trace(Wrapped(function), ROWS), "saved_bytes") == pytest.approx((4 + saved) * WIDTH)


def test_a_module_may_switch_autocast_off():
    def in_fp32(rows):
        with torch.autocast("cuda", enabled=False):
            return rows.float() @ torch.eye(WIDTH, device="cuda")

    ops = Scenario.of(gm.trace(Wrapped(in_fp32), ROWS), gpu="4090").step_inputs().ops
    assert {op.name: op.kind for op in ops if op.flops} == {"first": "matmul", "middle": "vector", "second": "matmul"}


def test_weights_that_hooks_compute():
    assert gm.trace(nn.utils.spectral_norm(nn.Linear(WIDTH, 8)), ROWS).trace.params == (WIDTH + 1) * 8


def test_the_module_is_left_as_it_was():
    network = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout()).double().eval()
    before, seed = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        gm.trace(network, ROWS)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert not any(part.training or part._forward_hooks or part._forward_pre_hooks for part in network.modules())
    assert all(weight.grad is None for weight in network.parameters())
    assert torch.equal(seed, torch.get_rng_state())
    assert not torch.is_autocast_enabled("cpu")


def test_frozen_weights_are_held_but_not_sent_or_stepped():
    network, each = Wrapped(torch.relu), (WIDTH + 1) * WIDTH
    network.first.requires_grad_(False)
    model = gm.trace(network, ROWS)
    answer = gm.estimate(model, gpu="4090", gpus_per_node=2)
    held = answer.step.memory.phases["optimizer step"]
    assert answer.comm_bytes_per_gpu == 4 * each
    assert (held.weights, held.gradients, held.optimizer) == ((2 + 4) * each, 4 * each, 8 * each)
    assert summed(model, "backward_flops") == 2 * WIDTH**2  # the second weight's gradient alone


def test_adapters_that_peft_added():
    adapted = get_peft_model(
        transformers.LlamaForCausalLM(config_of(tiny("llama", num_hidden_layers=2))), LoraConfig(r=4)
    )
    found = gm.trace(adapted, input_ids=ids(16), attention_mask=ids(16), labels=ids(16)).trace
    assert (found.params - found.frozen_params, found.params) == adapted.get_nb_trainable_parameters()


def test_the_manuals_way_to_trace_lora(tmp_path, monkeypatch):
    section = (Path(__file__).parents[2] / "docs/models.md").read_text().partition("### LoRA")[2]
    config = config_of(tiny("llama", num_hidden_layers=2))
    config.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(section.partition("```py")[2].partition("```")[0], {})
    found = gm.estimate("lora.json", gpu="4090").scenario.model.trace
    adapted = get_peft_model(transformers.LlamaForCausalLM(config), LoraConfig(r=16, target_modules="all-linear"))
    assert (found.params - found.frozen_params, found.params) == adapted.get_nb_trainable_parameters()


def test_a_module_in_a_models_place_is_sent_to_the_tracer():
    with pytest.raises(gm.InputError, match=r"gpumodel\.trace"):
        gm.estimate(nn.Linear(4, 4), gpu="4090")


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 8, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8))

    def forward(self, samples):
        rows = samples.flatten(0, 1)
        weights, chosen = self.router(rows).topk(2)
        output = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            if (taken := (chosen == number).any(-1)).any():
                output[taken] += expert(rows[taken]) * weights[chosen == number][:, None]
        return output


def test_routed_experts_take_equal_shares():
    model = gm.trace(Mixture(), torch.randn(1, 16, WIDTH))
    active = 8 * WIDTH + 2 * WIDTH**2
    assert summed(model, "flops", micro_batch=10) == pytest.approx(160 * 2 * active)
    assert (model_figures(model, 1)["active_params"], list(gaps(model))) == (active, ["equal shares"])


def test_what_cannot_be_priced_or_followed_is_named_with_its_place():
    unknown = gaps(gm.trace(Wrapped(lambda rows: torch.cdist(rows, rows.new_ones(WIDTH, WIDTH), p=1)), ROWS))
    assert ("cdist" in unknown["no formula"].what, unknown["no formula"].place) == (True, "middle")
    branching = gm.trace(Wrapped(lambda rows: rows * 2 if rows.sum() > 0 else rows), ROWS)
    assert gaps(branching)["branch"].place.startswith("middle (test_trace.py")
    assert "middle" in str(gm.estimate(branching, gpu="4090"))
    assert list(gaps(gm.trace(Wrapped(lambda rows: rows * rows.argmax().item()), ROWS))) == ["branch"]
    assert list(gaps(gm.trace(nn.LSTM(4, 4, batch_first=True), torch.randn(1, 3, 4)))) == ["unfused"]


class Checkpointed(Wrapped):
    def forward(self, rows):
        return checkpoint(super().forward, rows, use_reentrant=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((Wrapped(lambda rows: rows[rows[:, 0] > 0]), ROWS), "in middle .*mask"),
        ((Wrapped(lambda rows: rows.view(3, WIDTH)), ROWS), "in middle .*batch of 2"),
        ((Wrapped(torch.relu), torch.randn(3, 5)), "in first"),
        ((Checkpointed(torch.relu), ROWS), "checkpoint"),
        ((Wrapped(torch.relu),), "no example"),
        ((Wrapped(torch.relu).requires_grad_(False), ROWS), "no weight trains"),
        ((lambda: 1 / 0, ROWS), "ZeroDivisionError"),
        (("gpt2", ROWS), "nn.Module"),
    ],
)
def test_refusals_are_one_line(arguments, words):
    with pytest.raises(gm.InputError, match=f"^trace: .*{words}.*$"):
        gm.trace(*arguments)


@pytest.mark.parametrize(
    ("name", "batch"), [("llama-3.2-1b", 2), ("qwen3-4b", 2), ("gpt2", 8), ("vit-base-patch16-224", 64)]
)
def test_a_trace_agrees_with_its_familys_formula(name, batch):
    keys = PRESETS[name] | {"num_hidden_layers": 3}
    models = traced_config(keys, name), model_of(keys, name, name)
    traced, formula = (model_figures(model, model.usual_seq_len) for model in models)
    assert traced["params"] == formula["params"]
    assert traced["forward_flops"] == pytest.approx(formula["forward_flops"], rel=0.01)
    for settings in ({}, {"checkpointing": "full"}, {"gpus_per_node": 4, "strategy": "fsdp"}):
        traced, formula = (gm.estimate(model, gpu="4090", micro_batch=batch, **settings) for model in models)
        for result in ("step_time_s", "allocated_gib", "comm_bytes_per_gpu"):
            assert getattr(traced, result) == pytest.approx(getattr(formula, result), rel=0.1), (result, settings)


def test_experts_and_sliding_windows_agree_with_the_formula():
    keys = tiny("mixtral", num_hidden_layers=1, num_key_value_heads=2, intermediate_size=256, sliding_window=128)
    models = traced_config(keys, "traced"), model_of(keys, "formula", "formula")
    traced, formula = (summed(model, "flops", seq_len=3000, attention="sdpa") for model in models)
    assert traced == pytest.approx(formula, rel=0.01)


SDPA = functional.scaled_dot_product_attention
HEADS = {"hidden_size": 512, "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 1536}
MIXED = {
    "qwen3.5": tiny("qwen3_5_text", num_hidden_layers=2, full_attention_interval=2, **HEADS)
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gemma 4": tiny("gemma4_text", num_hidden_layers=2, sliding_window=128, global_head_dim=256, **HEADS)
    | {"vocab_size_per_layer_input": 512},
}


@pytest.mark.parametrize("name", MIXED)
def test_mixed_layers_agree_with_their_traces(name):
    models = traced_config(MIXED[name], "traced"), model_of(MIXED[name], "formula", "formula")
    settings = {"seq_len": 1024, "micro_batch": 16, "precision": "bf16", "attention": "sdpa"}
    traced, formula = (model_figures(model, 1024) for model in models)
    assert traced["params"] == formula["params"]
    assert traced["forward_flops"] == pytest.approx(formula["forward_flops"], rel=0.02)
    traced, formula = (gm.estimate(model, gpu="4090", linear_attention="eager", **settings) for model in models)
    assert traced.step_time_s == pytest.approx(formula.step_time_s, rel=0.15)
    assert traced.allocated_gib == pytest.approx(formula.allocated_gib, rel=0.15)


@pytest.mark.parametrize(("seq_len", "padded"), [(63, False), (64, False), (100, False), (32, True)])
def test_sdpa_works_out_the_whole_square_where_transformers_passes_a_mask(seq_len, padded):
    keys = tiny("mistral", num_hidden_layers=1, num_key_value_heads=2, intermediate_size=256, sliding_window=64)
    network, mask = transformers.AutoModelForCausalLM.from_config(config_of(keys)), torch.ones(2, seq_len)
    mask[0, -1] = not padded
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=SDPA) as sdpa:
        network(torch.ones(2, seq_len, dtype=torch.long), attention_mask=mask)
    lengths = {"seq_len": 2 * seq_len, "mean_seq_len": seq_len} if padded else {"seq_len": seq_len}
    scenario = Scenario.of(model_of(keys, "", ""), gpu="4090", micro_batch=2, framework="hf-trainer", **lengths)
    (attention,) = (op for op in scenario.step_inputs().ops if op.kind == "attention")
    assert (attention.masked_flops == 0) == (sdpa.call_args.kwargs["attn_mask"] is not None)


def test_a_config_that_the_table_lacks_is_traced_and_runs_no_remote_code():
    keys = tiny("cohere", num_hidden_layers=2, intermediate_size=256, pad_token_id=0)
    network = transformers.AutoModelForCausalLM.from_config(config_of(keys), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        network(ids(100))
    remote = {"auto_map": {"AutoModelForCausalLM": "theirs.Model"}, "attn_implementation": "someone/kernel"}
    figures = model_figures(model_of(keys | remote, "mine", "config.json"), 100)
    assert figures["params"] == network.num_parameters()
    assert figures["forward_flops"] == pytest.approx(counter.get_total_flops(), rel=0.01)
    with pytest.raises(gm.InputError, match="no remote code"):
        model_of({"model_type": "theirs", **remote}, "mine", "config.json")


def test_a_saved_trace_is_what_the_tracer_makes():
    assert traces.made("vit-base-patch32-224") == read_model("vit-base-patch32-224")


def test_a_saved_trace_reads_back_whole(encoder, tmp_path):
    gm.save_trace(encoder, tmp_path / "mine.json")
    assert read_model(tmp_path / "mine.json") == encoder


def test_no_weights_are_allocated():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = gm.trace(lambda: nn.Linear(10**5, 10**5, bias=False), torch.empty(1, 10**5))
    assert model.trace.params == 10**10
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n(.*?)```", (DATA.parent / "docs" / "models.md").read_text(), re.DOTALL)[1], {})
    assert read_model("mine.json").trace.blocks == 12
