"""Tables of scenarios. tests/test_properties.py compares random rows with single estimates."""

import pandas as pd
import pytest

import gpumodel as gm
from gpumodel.analysis.predict import CHUNK_ROWS
from gpumodel.analysis.scenario import RESULTS
from gpumodel.calibration.published import measured_rows


@pytest.fixture
def predict(tmp_path):
    def from_text(text, encoding="utf-8", **settings):
        (tmp_path / "runs.csv").write_text(text, encoding=encoding)
        return gm.predict(tmp_path / "runs.csv", **settings)

    return from_text


def seconds(**settings):
    return pytest.approx(gm.estimate(**{"model": "gpt2", "gpu": "4090"} | settings).step_time_s)


def test_rows_come_back_as_given_with_their_results(predict):
    table = predict("owner,model,gpu,micro_batch\nlab,gpt2,4090,8\nhome,resnet-50,3090,\n")
    assert list(table.columns) == ["owner", "model", "gpu", "micro_batch", *RESULTS, "caveats", "error"]
    assert table.owner.tolist() == ["lab", "home"]
    assert table.step_time_s.tolist() == [seconds(micro_batch=8), seconds(model="resnet-50", gpu="3090")]


def test_a_bad_row_spoils_no_other(predict):
    table = predict("model,gpu,micro_batch\ngpt2,A100,1\ngpt2,4090,2\ngpt2,4090,0\ngpt2,4090,x\nno.json,4090,1\n")
    assert table.step_time_s.notna().tolist() == [False, True, False, False, False]
    assert table.step_time_s[1] == seconds(micro_batch=2)
    for error, words in zip(table.error, ["ambiguous", "", "micro_batch", "micro_batch", "no such file"], strict=True):
        assert words in error
        assert bool(error) == bool(words)


def test_a_table_of_bad_rows_only(predict):
    assert predict("model,gpu\ngpt2,\n").error[0].startswith("gpu: missing")


def test_settings_fill_empty_cells_only(predict):
    table = predict("model,micro_batch\ngpt2,2\ngpt2,\n", gpu="4090", micro_batch=16)
    assert table.step_time_s.tolist() == [seconds(micro_batch=2), seconds(micro_batch=16)]


def test_a_list_cannot_fill_cells(predict):
    with pytest.raises(gm.InputError, match=r"^micro_batch: "):
        predict("model,gpu\ngpt2,4090\n", micro_batch=[1, 2])


def test_a_table_as_a_european_spreadsheet_saves_it(predict):
    table = predict("My runs\n\nModel;GPU;GPUs per node;Bus GB/s;Strategy\nGPT2;4090;4,0;2,5;FSDP\n", "utf-16")
    assert table.step_time_s.tolist() == [seconds(gpus_per_node=4, bus_gb_s=2.5, strategy="fsdp")]


def test_a_mistyped_column_is_reported(predict):
    with pytest.warns(UserWarning, match="micro_bacth.*micro_batch"):
        predict("model,gpu,micro_bacth\ngpt2,4090,8\n")


def test_a_model_is_a_label_where_the_shape_is_given(predict):
    table = predict("model,gpu,layers,hidden\nmy run,4090,2,256\n")
    assert table.step_time_s[0] == seconds(model=gm.Model(layers=2, hidden=256))


def test_a_frame_keeps_its_index_and_a_column_that_a_result_would_hide():
    frame = pd.DataFrame({"model": "gpt2", "gpu": "4090", "mfu": [0.1, 0.2]}, index=["a", "b"])
    table = gm.predict(frame)
    assert table.given_mfu.to_dict() == {"a": 0.1, "b": 0.2}
    assert table.step_time_s["b"] == seconds()
    assert list(frame.columns) == ["model", "gpu", "mfu"]


def test_cards_of_ones_own(predict):
    figures = {"fp32_tflops": 50, "bf16_tflops": 100, "memory_gib": 20, "memory_gb_s": 800}
    table = predict("model,gpu\ngpt2,mine\ngpt2,4090\n", gpus=pd.DataFrame([{"name": "Mine", **figures}]))
    assert table.step_time_s.tolist() == [seconds(gpu=gm.GPU("Mine", **figures)), seconds()]


def test_rows_keep_their_order_across_chunks():
    table = gm.predict(pd.DataFrame({"model": "gpt2", "gpu": "4090", "grad_accum": range(CHUNK_ROWS + 5)}))
    assert table.error.ne("").tolist() == [True] + [False] * (CHUNK_ROWS + 4)
    assert table.step_time_s.iloc[-1] == seconds(grad_accum=CHUNK_ROWS + 4)


def test_every_published_run_gets_a_prediction_from_its_settings():
    table = gm.predict(pd.DataFrame(measured_rows("training")))
    assert set(table.error) == {""}
    assert (table.step_time_s > 0).all()


def test_rows_that_are_timed_together_keep_their_own_notes_and_errors():
    sizes = {"tp": [1, 2, 3, 0] * 10, "seq_len": [512, 2048, 512, 512, 1024] * 8, "micro_batch": range(1, 41)}
    frame = pd.DataFrame({"model": "gpt2", "gpu": "4x4090", **sizes})
    singly = pd.concat([gm.predict(frame[start : start + 5]) for start in range(0, 40, 5)])  # too few to group
    pd.testing.assert_frame_equal(gm.predict(frame), singly, check_dtype=False)
    assert singly.error.nunique() == 3 and singly.caveats.nunique() > 2
