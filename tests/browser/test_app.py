"""`gpumodel app`, used as a buyer would."""

import json
from pathlib import Path

from playwright.sync_api import expect

from . import harness

NCCL = Path(__file__).parents[1] / "fixtures" / "nccl_all_reduce.txt"


def download(page, button, folder):
    with page.expect_download() as arriving:
        page.get_by_text(button, exact=True).click()
    path = folder / arriving.value.suggested_filename
    arriving.value.save_as(path)
    return path


def upload(page, button, path):
    with page.expect_file_chooser() as choosing:
        page.get_by_title(button, exact=True).click()
    choosing.value.set_files(path)


def test_the_answer_and_the_basic_controls_need_no_scrolling_and_nothing_is_clipped(app):
    app.set_viewport_size({"width": 1280, "height": 720})
    harness.settle(app)
    for part in (app.locator(".gpumodel-summary"), harness.control(app, "What trains")):
        expect(part).to_be_in_viewport(ratio=1)
    clipped = "labels => labels.filter(label => label.scrollWidth > label.clientWidth).map(label => label.innerText)"
    for fold in app.locator(".jupyter-widget-Collapse-header").all():
        fold.click()
        assert app.locator(".widget-label, .widget-readout, .gpumodel-app").evaluate_all(clipped) == []
    assert "import" not in app.locator("body").inner_text()
    assert harness.problems(app) == []
    assert app.outside == []


def test_ask_compare_save_and_open_again(app, tmp_path):
    verdict, compared = app.locator(".gpumodel-verdict"), app.locator(".gpumodel-comparison")
    harness.control(app, "Start from a question:").select_option(label="Two RTX 3090s, or one RTX 4090?")
    expect(compared).to_contain_text("times as fast")
    app.get_by_text("Save and share", exact=True).click()
    expect(app.locator(".gpumodel-code").last).to_contain_text("--gpu 'RTX 3090'")
    saved = download(app, "Save this scenario", tmp_path)
    assert json.loads(saved.read_text())["settings"]["gpu"] == "RTX 3090"
    assert len(download(app, "Results for a spreadsheet (CSV)", tmp_path).read_text().splitlines()) == 3
    report = download(app, "Report to send (HTML)", tmp_path)

    for _ in range(2):  # the same file opens twice
        harness.nudge(harness.control(app, "Micro-batch"))
        expect(verdict).to_contain_text("micro_batch=2, seq")
        upload(app, "Open a saved scenario", saved)
        expect(verdict).to_contain_text("micro_batch=1, seq")
    upload(app, "Open a saved scenario", report)
    expect(app.get_by_role("alert")).to_contain_text("not valid JSON")
    assert harness.problems(app) == []

    shown = verdict.inner_text()
    app.goto(report.as_uri())
    assert verdict.inner_text() == shown
    assert app.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 0)") == [True] * 3
    assert app.outside == []


def test_a_config_a_typed_value_and_a_pasted_measurement_reach_the_answer(app, tmp_path):
    summary, config = app.locator(".gpumodel-summary"), tmp_path / "tiny.json"
    config.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2}))
    app.get_by_text("Your own model", exact=True).click()
    upload(app, "Open a config.json", config)
    expect(summary).to_contain_text("tiny on 8 x")
    expect(harness.control(app, "Model")).to_have_value("tiny (yours)")

    app.get_by_text("An exact value", exact=True).click()
    harness.control(app, "Setting").select_option(label="micro_batch")
    harness.control(app, "Value").fill("2000")
    harness.control(app, "Value").press("Enter")
    expect(summary).to_contain_text("micro_batch=2000,")
    harness.control(app, "Micro-batch").press("ArrowLeft")
    expect(summary).to_contain_text("micro_batch=1024,")

    app.get_by_text("Your own rig", exact=True).click()
    app.locator("textarea").fill(NCCL.read_text())
    app.get_by_text("Add pasted text").click()
    expect(summary).to_contain_text("Your rig's measurements apply")
    assert harness.problems(app) == []
