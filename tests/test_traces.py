"""Saved traces, which need no PyTorch. tests/oracle/test_trace.py checks the tracer."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumodel as gm
from gpumodel.analysis.catalogue import model_figures
from gpumodel.calibration.validate import unfitted_errors
from gpumodel.inputs.as_numbers.model import shape_of
from gpumodel.readers.models import TRACES, model_of, parse_model, read_model
from gpumodel.views.scenario_file import Saved, parse_scenario, scenario_text

VIT, TEXT = "vit-base-patch32-224", str(Path(__file__).parent / "fixtures" / "trace_v1.json")  # Gemma 4 26B-A4B
PARAMS = {  # counted by transformers and diffusers; of a multimodal model, the text part
    "whisper-small": 241_734_912,
    "whisper-large-v3": 1_543_490_560,
    "sdxl-unet": 2_567_463_684,
    "convnext-base-224": 88_591_464,
    "vit-base-patch32-224": 88_224_232,
}


def content(name=VIT):
    return json.loads((TRACES / f"{name}.json").read_text())


@pytest.fixture
def saved(tmp_path):
    """A file that is no preset."""
    (tmp_path / "mine.json").write_text(json.dumps(content()).replace(VIT, "mine"))
    return tmp_path / "mine.json"


def test_presets_have_their_models_parameters():
    assert {file.stem: shape_of(read_model(file.stem)).params for file in TRACES.glob("*.json")} == PARAMS


def test_a_hub_name_finds_a_saved_trace():
    assert read_model("openai/whisper-small", hub=False) is read_model("whisper-small")


def test_a_traced_vit_agrees_with_its_shape():
    shape = model_of({"model_type": "vit", "patch_size": 32, "num_labels": 1000}, "shape", "shape")
    traced, formula = (gm.estimate(model, gpu="4090", micro_batch=512) for model in (VIT, shape))
    assert traced.step_time_s == pytest.approx(formula.step_time_s, rel=0.1)
    assert traced.allocated_gib == pytest.approx(formula.allocated_gib, rel=0.1)


def test_ddp_sends_each_gradient_and_fsdp_each_block_twice():
    params, block = PARAMS[VIT], 12 * 768**2 + 13 * 768
    sent = {name: gm.estimate(VIT, gpu="4x4090", strategy=name).comm_bytes_per_gpu for name in ("ddp", "fsdp")}
    assert sent == pytest.approx({"ddp": 2 * 3 / 4 * 4 * params, "fsdp": 3 / 4 * 2 * (2 * params + 12 * block)})


def test_checkpointing_keeps_each_blocks_input():
    def activations(batch):
        answer = gm.estimate(VIT, gpu="4090", micro_batch=batch, checkpointing="full", precision="bf16")
        return answer.step.memory.phases["start of backward"].activations

    assert activations(100) == pytest.approx(100 * 12 * 50 * 768 * 2)


def test_a_sweep_equals_single_estimates():
    axes = {"gpus_per_node": [1, 4], "seq_len": [300, 5000], "micro_batch": [1, 3], "precision": ["bf16-mixed", "fp32"]}
    for row in gm.sweep(TEXT, gpu="4090", strategy="fsdp", **axes).to_dict("records"):
        one = gm.estimate(TEXT, gpu="4090", strategy="fsdp", **{name: row[name] for name in axes})
        assert (row["step_time_s"], row["device_gib"]) == pytest.approx((one.step_time_s, one.device_gib))


def test_the_same_links_hold_back_the_model_with_less_arithmetic_for_each_weight():
    convnet, transformer = (gm.estimate(model, gpu="4x4090", micro_batch=128) for model in ("convnext-base-224", VIT))
    assert convnet.comm_s == pytest.approx(transformer.comm_s, rel=0.02)
    assert convnet.scaling_efficiency > transformer.scaling_efficiency


@pytest.mark.parametrize(
    "setting",
    [
        *({"tp": 2}, {"pp": 2}, {"finetune": "lora"}, {"kernels": "compiled"}, {"attention": "eager"}, {"layers": 2}),
        *({"loss": "fused"}, {"precision": "fp8"}, {"compression": "powersgd"}, {"seq_len": 512}, {"family": "llama"}),
    ],
    ids=str,
)
def test_what_cannot_apply_is_refused_by_name(setting):
    with pytest.raises(gm.InputError, match=f"^{next(iter(setting))}: "):
        gm.estimate(VIT, gpu="2x4090", **setting)


def test_figures_that_a_trace_does_not_know_are_not_given():
    assert "kv_bytes_per_token" not in model_figures(read_model(TEXT), 512)
    with pytest.raises(gm.InputError, match=r"^seq_len: "):
        model_figures(read_model(VIT), 512)


def test_infer_refuses_a_trace_by_name():
    with pytest.raises(gm.InputError, match="gemma-4-26b-a4b"):
        gm.infer(TEXT, gpu="4090")


def test_without_torch_tracing_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr("gpumodel.tracing.find_spec", lambda _: None)
    with pytest.raises(gm.InputError, match=r"gpumodel\[trace\]"):
        gm.trace(None)


def test_a_file_an_upload_and_a_scenario_hold_the_same_model(saved, tmp_path):
    model = read_model(saved)
    gm.save_trace(model, tmp_path / "again.json")
    assert parse_model((tmp_path / "again.json").read_bytes(), "upload.json") == model
    assert (
        parse_scenario(scenario_text(Saved({"model": model, "gpu": "RTX 4090"})).encode(), "a.json")[0]["model"]
        == model
    )
    assert hash(read_model(saved)) == hash(model)


def test_a_rig_keeps_the_trace_of_its_run(saved, tmp_path):
    job = {"gpu": "RTX 4090", "micro_batch": 256}
    slower = 1.3 * gm.estimate(saved, **job).step_time_s
    (tmp_path / "runs.csv").write_text(f"model,gpu,micro_batch,measured_step_time_s\n{saved},4090,256,{slower}\n")
    gm.rig(tmp_path / "runs.csv").save(tmp_path / "rig.json")
    saved.unlink()
    assert gm.estimate(VIT, rig=tmp_path / "rig.json", **job).step_time_s == pytest.approx(slower, rel=0.05)


def test_a_plan_for_a_trace_fits_and_splits_no_layer():
    best = gm.plan("sdxl-unet", gpu="4x4090", global_batch_samples=16)[0]
    assert best.fits
    assert (best.choices["tp"], best.choices["pp"]) == (1, 1)


def places(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places(inner, (*path, key))


DAMAGE = st.sampled_from(
    [None, -1, 0, 1e30, 10**14, float("nan"), "", "x\x1b", True, [], [1] * 9, {}, {"a": 1}, "gone"]
)


@given(
    st.sampled_from(
        [path for path in places(content()) if path and all(key in (0, 1) or isinstance(key, str) for key in path)]
    ),
    DAMAGE,
)
@settings(max_examples=400, derandomize=True, deadline=None)
def test_a_damaged_file_gives_an_answer_or_one_line(path, damage):
    holder = whole = content()
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = damage
    if damage == "gone":
        del holder[path[-1]]
    try:
        answer = gm.estimate(model_of(whole, "mine", "mine.json"), gpu="2x4090")
    except gm.InputError as refusal:
        assert len(str(refusal).splitlines()) == 1
    else:
        assert np.isfinite([answer.step_time_s, answer.device_gib, answer.mfu]).all()


def test_a_newer_file_asks_for_an_upgrade():
    with pytest.raises(gm.InputError, match=r"version 2.*Upgrade"):
        model_of(content() | {"version": 2}, "mine", "mine.json")


def test_the_range_holds_the_published_diffusion_runs():
    runs = unfitted_errors("diffusion")
    assert len(runs) == 14
    assert runs["measured"].between(runs["low"], runs["high"]).all()


def test_few_lanes_cost_what_they_did_in_the_one_published_comparison():
    assert unfitted_errors("diffusion").set_index("intra_link").loc[["pcie4x1", "pcie4x4"], "error"].max() < 0.25


@pytest.mark.parametrize("job", [{"model": "whisper-small", "micro_batch": 64}, {"model": TEXT, "gpus_per_node": 8}])
def test_a_trace_that_does_not_fit_gets_remedies_that_do(job):
    answer = gm.estimate(gpu="4090", **job)
    assert not answer.fits
    assert gm.estimate(gpu="4090", **job | answer.changes[0].settings).fits


@pytest.mark.parametrize(
    "other", ['{"format": "gpumodel-rig", "version": 1}', '{"format": "gpumodel-trace", "version": 2}', "{}", "notes"]
)
def test_saving_a_trace_replaces_no_other_kind_of_file(tmp_path, other):
    (tmp_path / "file.json").write_text(other)
    with pytest.raises(gm.InputError, match="exists, and is no trace"):
        gm.save_trace(read_model(VIT), tmp_path / "file.json")
    assert (tmp_path / "file.json").read_text() == other


def test_a_trace_replaces_an_earlier_one_whole_or_not_at_all(saved, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    gm.save_trace(read_model("sdxl-unet"), saved)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(gm.InputError, match="No space left"):
        gm.save_trace(read_model(VIT), saved)
    assert read_model(saved) == read_model("sdxl-unet")
