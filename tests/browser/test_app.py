"""`gpumodel app`, used as a buyer would. The tests share one page; the last two end it."""

import csv
import json
import re

import pytest
from playwright.sync_api import expect

import gpumodel as gm
from gpumodel.reports.words import duration
from tests.rig_inputs import JOB_CONFIG, JOB_LOG, NCCL

from . import harness
from .harness import control, press, type_into

START = {"model": "llama-3-8b", "gpu": "RTX 4090", "gpus_per_node": 8, "strategy": "fsdp", "checkpointing": "full"}


@pytest.fixture(scope="module")
def server():
    with harness.app_server() as server:
        yield server


@pytest.fixture(scope="module")
def page(browser, server):
    with harness.new_page(browser) as page:
        harness.open_app(page, server)
        yield page


@pytest.fixture
def app(page):
    """The page, put back as it starts."""
    page.set_viewport_size({"width": 1280, "height": 720})
    page.locator("[data-action=clear]").evaluate("button => button.click()")
    start = {"format": "gpumodel-scenario", "version": 1, "settings": START}
    upload(page, "Open a saved scenario", "start.json", json.dumps(start))
    tab(page, "This step")
    page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = false)")
    yield page
    assert page.outside == []


def tab(page, name):
    press(page, name, "tab")


def upload(page, button, name, text):
    control(page, button).set_input_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})
    harness.settle(page)


def download(page, button):
    tab(page, "Save and share")
    with page.expect_download() as arriving:
        press(page, button)
    return arriving.value.path().read_text()


def paste(page, text):
    tab(page, "Your own rig")
    control(page, "Text to add").fill(text)
    press(page, "Add pasted text")


def shows(page, **settings):
    """The page's answer is that of `estimate`."""
    step_s = gm.estimate(**settings).step_time_s
    expect(page.locator(".gpumodel-summary")).to_contain_text(f"One step takes {duration(step_s)}")


def test_the_answer_and_the_basic_controls_need_no_scrolling(app):
    app.locator("h1").scroll_into_view_if_needed()
    for part in (app.locator(".gpumodel-summary"), app.locator(".gpumodel-advice"), control(app, "What trains")):
        expect(part).to_be_in_viewport(ratio=1)
    assert "import" not in app.locator("body").inner_text()
    assert harness.problems(app) == []


def test_a_typed_number_is_the_one_that_is_used(app):
    expect(app.get_by_role("textbox", name="Sequence length")).to_have_value("2,048")
    type_into(app, "Micro-batch", "2000")
    shows(app, **START, micro_batch=2000)
    box = type_into(app, "Micro-batch", "1,5")
    expect(app.get_by_role("alert")).to_contain_text("Micro-batch: '1,5'")
    expect(box).to_have_value("2,000")
    control(app, "Micro-batch").press("ArrowLeft")
    shows(app, **START, micro_batch=1024)
    expect(box).to_have_value("1,024")

    app.get_by_text("An exact value").press("Enter")
    control(app, "Setting").select_option("layers")
    type_into(app, "Value", "4")
    expect(app.locator(".gpumodel-verdict")).to_contain_text("changed llama-3-8b")
    shows(app, **START, micro_batch=1024, layers=4)


def test_a_dragged_slider_ends_where_it_is_let_go(app):
    place = control(app, "Accumulation").bounding_box()
    app.mouse.move(place["x"] + 8, place["y"] + 8)
    app.mouse.down()
    app.mouse.move(place["x"] + place["width"], place["y"] + 8, steps=12)
    app.mouse.up()
    shows(app, **START, grad_accum=512)
    expect(control(app, "Accumulation")).to_have_attribute("aria-valuetext", "512")


def test_a_refusal_is_in_the_controls_words_and_can_be_left(app):
    control(app, "Strategy").select_option("one copy")
    expect(app.get_by_role("alert")).to_contain_text("Strategy: one copy")
    expect(app.locator("figcaption").first).to_be_hidden()
    control(app, "Strategy").select_option("FSDP")
    expect(app.locator("figcaption").first).to_be_visible()


def test_a_suggested_change_is_a_button_that_applies_it(app):
    press(app.get_by_role("group", name="Suggested changes"), "Micro-batch: 2")
    shows(app, **START, micro_batch=2)
    press(app, "Undo")
    shows(app, **START)


def test_one_machines_bus_is_not_taken_for_the_network(app):
    type_into(app, "Bus speed, GB/s", "15")
    press(app, "Pin to compare")
    harness.nudge(control(app, "Identical machines"))
    compared = app.locator(".gpumodel-comparison").inner_text()
    assert float(re.search(r"([\d.]+) times", compared)[1]) < 0.3  # 10 Gbit/s is a twelfth of 15 GB/s
    assert duration(gm.estimate(**START, bus_gb_s=15).step_time_s) in compared


def test_stating_the_default_network_leaves_the_map_as_it_is(app):
    harness.nudge(control(app, "Identical machines"))
    boundary = "plot => plot.data.find(trace => trace.name === 'boundary').y"
    before = app.locator(".gpumodel-plot").first.evaluate(boundary)
    app.get_by_text("Links and power").press("Enter")
    harness.nudge(control(app, "Network, Gbit/s"))
    expect(control(app, "Network, Gbit/s")).to_have_attribute("aria-valuetext", "10")
    assert app.locator(".gpumodel-plot").first.evaluate(boundary) == pytest.approx(before, rel=0.1)


def test_a_measurement_replaces_the_slider_and_a_later_slider_says_that_it_wins(app):
    rig, job = gm.rig(NCCL), {name: START[name] for name in ("model", "strategy", "checkpointing")}
    type_into(app, "Bus speed, GB/s", "15")
    paste(app, NCCL.read_text())
    shows(app, **job, rig=rig)
    expect(app.get_by_role("status").first).to_contain_text("15 GB/s")
    expect(app.get_by_role("textbox", name="Bus speed")).to_have_value(f"{rig.settings['bus_gb_s']:g}")
    type_into(app, "Bus speed, GB/s", "15")
    shows(app, **job, rig=rig, bus_gb_s=15)
    press(app, "Use the rig's Bus speed")
    shows(app, **job, rig=rig)


def test_two_uploads_with_one_name_stay_apart(app):
    app.get_by_text("Your own model").press("Enter")
    for layers in (2, 3):
        config = json.dumps({"model_type": "llama", "num_hidden_layers": layers})
        upload(app, "Open a config.json or a trace", "config.json", config)
    own = control(app, "Model").locator("option", has_text="config").all_inner_texts()
    assert [re.fullmatch(r"(config.*) \(yours, \d+M\)", label)[1] for label in own] == ["config", "config 2"]
    control(app, "Model").select_option(own[0])
    assert json.loads(download(app, "Save this scenario"))["settings"]["model"]["layers"] == 2


def test_what_is_saved_holds_the_pin_and_a_rig_that_is_off(app, browser):
    paste(app, NCCL.read_text())
    press(app, "Pin to compare")
    app.get_by_role("checkbox").press("Space")
    rows = list(csv.DictReader(download(app, "Results for a spreadsheet").splitlines()))
    assert [row["calibrated_with"] == "no rig" for row in rows] == [True, False]
    saved, report = download(app, "Save this scenario"), download(app, "Report to send")
    before = harness.output(app.locator(".gpumodel-summary")), app.locator(".gpumodel-comparison").inner_text()

    control(app, "Start from a question").select_option("Two RTX 3090s, or one RTX 4090?")
    expect(app.get_by_role("status").first).to_contain_text("pinned")
    press(app, "Undo")
    assert download(app, "Save this scenario") == saved
    press(app, "Unpin")
    upload(app, "Open a saved scenario", "report.html", report)
    expect(app.get_by_role("alert")).to_contain_text("report.html")
    upload(app, "Open a saved scenario", "scenario.json", saved)
    assert (
        harness.output(app.locator(".gpumodel-summary")),
        app.locator(".gpumodel-comparison").inner_text(),
    ) == before

    with harness.new_page(browser) as other:
        other.set_content(report)
        assert other.locator(".gpumodel-verdict").inner_text() == app.locator(".gpumodel-verdict").inner_text()
        assert other.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 3
        assert other.outside == []


def test_a_run_with_a_typo_can_be_removed(app):
    for seconds in (12, 0.12):
        paste(app, f"model,gpu,micro_batch,measured_step_time_s\ngpt2,4090,8,{seconds}")
    press(app, re.compile("Remove.* 12 s"))
    rig = json.loads(download(app, "Your rig"))
    assert [run["measured_step_time_s"] for reading in rig["readings"] for run in reading["runs"]] == [0.12]


def test_a_dropped_config_and_a_long_log_are_diagnosed_and_set_the_controls(app):
    tab(app, "Your own rig")
    files = """([config, log]) => {
        const dropped = new DataTransfer();
        dropped.items.add(new File([config], 'job.yml'));
        dropped.items.add(new File([('x'.repeat(99) + '\\n').repeat(120_000), log], 'train.log'));  // 12 MB
        return dropped;
    }"""
    control(app, "Text to add").dispatch_event(
        "drop", {"dataTransfer": app.evaluate_handle(files, [JOB_CONFIG, JOB_LOG])}
    )
    expect(app.get_by_role("listitem").filter(has_text="train.log")).to_be_visible()
    type_into(app, "GPU, if not in the files", "4090")
    found = gm.diagnose(job=[JOB_CONFIG, JOB_LOG], gpu="4090")
    for seconds in (found.measured_step_time_s, found.step_time_s):
        expect(app.locator(".gpumodel-diagnoses")).to_contain_text(duration(seconds))
    press(app, "Set the controls from this job")
    app.get_by_role("checkbox").press("Space")
    shows(app, job=[JOB_CONFIG, JOB_LOG], gpu="4090")


def test_a_file_over_the_limit_gets_a_message(app, tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(101_000_000)
    control(app, "Open a saved scenario").set_input_files(tmp_path / "huge.log")
    expect(app.get_by_role("alert")).to_contain_text(re.compile("huge.log.* 100 MB"))


def test_the_tab_key_reaches_every_setting_and_each_has_a_name(app):
    for fold in app.locator("summary").all():
        fold.press("Enter")
    control(app, "Model").focus()
    app.evaluate(
        "() => { window.reached = []; document.addEventListener('focusin', e => reached.push(e.target.name)) }"
    )
    for _ in range(app.locator(".gpumodel-side :is(input, select, summary)").count()):
        app.keyboard.press("Tab")
    assert set(app.evaluate("reached")) >= {*gm.explorer().controls, "0"}  # and the first advice
    spoken = app.locator(".gpumodel-page").aria_snapshot()
    assert re.findall(r"- (?:slider|combobox|textbox|button|checkbox|tab)\b(?! \").*", spoken) == []
    app.get_by_role("tab", name="This step").press("ArrowLeft")
    expect(app.get_by_role("tabpanel", name="Save and share")).to_be_visible()


def test_on_a_phone_nothing_is_off_screen_or_inside_a_scroller(app):
    app.set_viewport_size({"width": 360, "height": 740})
    press(app, "Pin to compare")
    paste(app, NCCL.read_text())
    app.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    astray = """all => all.filter(e => e.checkVisibility() && (e.getBoundingClientRect().right > 360
        || (/auto|scroll/.test(getComputedStyle(e).overflowY) && e.scrollHeight > e.clientHeight + 2)))
        .map(e => e.outerHTML.slice(0, 100))"""
    for name in app.get_by_role("tab").all_inner_texts():
        tab(app, name)
        assert (
            app.locator(".gpumodel-page :not(.gpumodel-plot *, span), .gpumodel-plot .legend").evaluate_all(astray)
            == []
        )
        assert harness.problems(app) == []


def test_reloading_stops_the_old_kernel(page, server):
    kernel = json.loads(page.locator("#jupyter-config-data").text_content())["kernelId"]
    address = server.url(f"api/kernels/{kernel}")
    assert page.request.get(address).ok
    harness.open_app(page, server)
    assert page.request.get(address).status == 404


def test_a_lost_server_is_announced_and_nothing_stale_is_saved(page, server):
    tab(page, "Save and share")
    server.process.terminate()
    server.process.wait()
    saved = []
    page.on("download", saved.append)
    control(page, "Micro-batch").press("ArrowRight")
    page.get_by_role("button", name="Save this scenario").click()
    expect(page.locator(".gpumodel-silence")).to_be_in_viewport()
    assert saved == []
