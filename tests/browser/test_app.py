"""`gpumodel app`, used as a buyer would. The tests share one page; the last two end it."""

import csv
import json
import re

import pytest
from playwright.sync_api import expect

import gpumodel as gm
from gpumodel.reports.words import duration, number
from gpumodel.views.examples import BOUND, MACHINE, RUN, START, TABS
from tests.rig_inputs import JOB_CONFIG, JOB_LOG, NCCL

from . import harness
from .harness import control, press, type_into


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
    page.set_viewport_size({"width": 1366, "height": 768})
    restart(page)
    yield page
    assert page.outside == []


def restart(page):
    if page.locator("[data-action=clear], [name='rig.json']").count():
        tab(page, RUN)
        page.locator("[data-action=clear]").evaluate_all("buttons => buttons.forEach(button => button.click())")
    start = {"format": "gpumodel-scenario", "version": 1, "settings": START}
    upload(page, "Open a saved scenario", "start.json", json.dumps(start))
    if page.locator("[role=tab][aria-selected=true]").inner_text() != BOUND:
        tab(page, BOUND)
    folds(page, False)
    page.evaluate("scrollTo(0, 0)")


def folds(page, opened):
    page.locator(".gpumodel-side details").evaluate_all("(all, open) => all.forEach(one => one.open = open)", opened)
    page.locator(".gpumodel-share").evaluate("menu => menu.open = false")


def tab(page, name):
    press(page, name, "tab")


def upload(page, button, name, text):
    control(page, button).set_input_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})
    harness.settle(page)


def share(page, button):
    page.locator(".gpumodel-share").evaluate("menu => menu.open = true")
    press(page, button)


def download(page, button):
    with page.expect_download() as arriving:
        share(page, button)
    return arriving.value.path().read_text()


def paste(page, text):
    tab(page, RUN)
    control(page, "Text to add").fill(text)
    press(page, "Add pasted text")


def shows(page, **settings):
    """The first tab's answer is that of `estimate`."""
    rate = gm.estimate(**settings).tokens_per_s_per_gpu
    expect(page.locator(".gpumodel-key-figures b").first).to_have_text(number(rate))


def test_the_first_screen_is_one_answer_and_its_whole_picture(page):
    page.set_viewport_size({"width": 1366, "height": 768})
    harness.settle(page)
    seen = harness.first_screen(page)
    assert len(seen["words"]) <= 150 and seen["controls"] <= 8
    expect(page.locator("h2")).to_contain_text("Communication-bound")
    for part in ("h2", "[data-figure=bound]", ".gpumodel-key-figures"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert harness.problems(page) == []


def test_a_typed_number_replaces_what_the_box_showed(app):
    app.get_by_role("textbox", name="Sequence length").click()
    app.keyboard.type("4k\n")
    box = type_into(app, "Micro-batch", "2000")
    shows(app, **START, micro_batch=2000, seq_len=4096)
    type_into(app, "Micro-batch", "many")
    expect(app.get_by_role("group", name="Settings").get_by_role("alert")).to_contain_text("'many'")
    expect(box).to_have_value("2,000")
    control(app, "Micro-batch").press("ArrowLeft")
    expect(box).to_have_value("1,024")
    folds(app, True)
    control(app, "Setting").select_option("layers")
    type_into(app, "Value", "4")
    shows(app, **START, micro_batch=1024, seq_len=4096, layers=4)


def test_a_dragged_slider_ends_where_it_is_let_go_and_all_figures_then_follow(app):
    timeline = app.locator("[data-figure=timeline]")
    before, place = harness.output(timeline), control(app, "Micro-batch").bounding_box()
    app.mouse.move(place["x"] + 8, place["y"] + 16)
    app.mouse.down()
    app.mouse.move(place["x"] + place["width"], place["y"] + 16, steps=12)
    app.mouse.up()
    shows(app, **START, micro_batch=1024)
    harness.settle(app)
    assert harness.output(timeline) != before
    expect(app.locator("[data-keep]")).to_have_count(0)


def test_a_refusal_can_be_left(app):
    folds(app, True)
    type_into(app, "Tensor parallel", "3")
    expect(app.get_by_role("alert")).to_contain_text("does not divide")
    press(app, re.compile("^Undo$"))
    shows(app, **START)


def test_a_double_click_applies_one_suggestion(app):
    app.get_by_role("group", name="Suggested changes").get_by_role("button", name="Micro-batch: 2").dblclick(delay=300)
    harness.settle(app)
    shows(app, **START, micro_batch=2)
    press(app, re.compile("^Undo$"))
    shows(app, **START)


def test_a_measured_machine_is_chosen_from_its_bar(app):
    tab(app, MACHINE)
    slowest = app.locator(".gpumodel-bar").last
    assert slowest.get_by_role("link").get_attribute("href").startswith("https://")
    host = slowest.get_by_role("button").get_attribute("name")
    slowest.get_by_role("button").click()
    tab(app, BOUND)
    shows(app, **START | {"host": host})


def test_a_measurement_replaces_the_slider_and_a_later_slider_says_that_it_wins(app):
    rig, job = gm.rig(NCCL), {name: START[name] for name in ("model", "strategy", "checkpointing")}
    folds(app, True)
    type_into(app, "Bus bandwidth, GB/s", "15")
    paste(app, NCCL.read_text())
    tab(app, BOUND)
    shows(app, **job, rig=rig)
    expect(app.get_by_role("status").first).to_contain_text("Bus bandwidth is no longer set")
    type_into(app, "Bus bandwidth, GB/s", "15")
    shows(app, **job, rig=rig, bus_gb_s=15)
    press(app, "Use the rig's bus bandwidth")
    shows(app, **job, rig=rig)


def test_what_is_saved_holds_the_pin_and_a_rig_that_is_off(app, browser):
    paste(app, NCCL.read_text())
    press(app, "Compare")
    app.get_by_role("checkbox").press("Space")
    tab(app, BOUND)
    rows = list(csv.DictReader(download(app, "Spreadsheet").splitlines()))
    assert [row["calibrated_with"] == "no rig" for row in rows] == [True, False]
    saved, report = download(app, "Save this scenario"), download(app, "Report")
    before = app.locator("h2").inner_text(), app.locator(".gpumodel-comparison").inner_text()
    press(app, "Stop comparing")
    upload(app, "Open a saved scenario", "report.html", report)
    expect(app.get_by_role("alert")).to_contain_text("report.html")
    upload(app, "Open a saved scenario", "scenario.json", saved)
    assert (app.locator("h2").inner_text(), app.locator(".gpumodel-comparison").inner_text()) == before

    with harness.new_page(browser) as other:
        other.set_content(report)
        assert before[0] in other.inner_text("body")
        assert other.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 3
        assert other.outside == []
    tab(app, RUN)  # from which the next test removes the rig


def test_a_config_and_a_long_log_dropped_anywhere_get_their_verdict(app):
    files = """([config, log]) => {
        const dropped = new DataTransfer();
        dropped.items.add(new File([config], 'job.yml'));
        dropped.items.add(new File([('x'.repeat(99) + '\\n').repeat(120_000), log], 'train.log'));  // 12 MB
        return dropped;
    }"""
    app.locator("body").dispatch_event("drop", {"dataTransfer": app.evaluate_handle(files, [JOB_CONFIG, JOB_LOG])})
    found = gm.diagnose(job=[JOB_CONFIG, JOB_LOG], gpu="4090")
    for seconds in (found.measured_step_time_s, found.step_time_s_low):
        expect(app.locator("h2")).to_contain_text(duration(seconds))
    expect(app.locator("h2")).to_be_in_viewport()
    control(app, "Text to add").fill("half a log")
    tab(app, BOUND)
    shows(app, job=[JOB_CONFIG, JOB_LOG], gpu="4090")
    tab(app, RUN)
    expect(control(app, "Text to add")).to_have_value("half a log")


def test_a_file_over_the_limit_gets_a_message(app, tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(101_000_000)
    control(app, "Open a saved scenario").set_input_files(tmp_path / "huge.log")
    expect(app.get_by_role("alert")).to_contain_text(re.compile("huge.log.* 100 MB"))


def test_the_tab_key_reaches_every_setting_and_each_has_a_name(app):
    folds(app, True)
    app.evaluate(
        "() => { window.reached = []; document.addEventListener('focusin', e => reached.push(e.target.name)) }"
    )
    control(app, "Model").focus()
    for _ in range(app.locator(".gpumodel-side :is(input, select, summary, button, a)").count()):
        app.keyboard.press("Tab")
    assert set(app.evaluate("reached")) >= {*gm.explorer().controls}
    spoken = app.locator(".gpumodel-page").aria_snapshot()
    assert re.findall(r"- (?:slider|combobox|textbox|button|checkbox|tab)\b(?! \").*", spoken) == []
    app.get_by_role("tab", name=BOUND).press("ArrowLeft")
    expect(app.get_by_role("tab", name=RUN)).to_have_attribute("aria-selected", "true")


def test_on_a_phone_the_answer_comes_first_and_stays_and_nothing_is_off_screen(app):
    app.set_viewport_size({"width": 360, "height": 740})
    harness.settle(app)
    for scrolled_to in (app.locator("h1"), control(app, "Machine")):
        scrolled_to.scroll_into_view_if_needed()
        for part in ("h2", "[data-figure=bound]"):
            expect(app.locator(part)).to_be_in_viewport(ratio=1)
    press(app, "Show the working")
    press(app, re.compile("^Compare"))
    paste(app, NCCL.read_text())
    folds(app, True)
    astray = """all => all.filter(e => e.checkVisibility() && (e.getBoundingClientRect().right > 360
        || (/auto|scroll/.test(getComputedStyle(e).overflowY) && e.scrollHeight > e.clientHeight + 2)))
        .map(e => e.outerHTML.slice(0, 100))"""
    for name in TABS:
        tab(app, name)
        assert app.locator(".gpumodel-page :not(.gpumodel-plot *, span)").evaluate_all(astray) == []
        assert harness.problems(app) == []


def test_reloading_stops_the_old_kernel(page, server):
    kernel = json.loads(page.locator("#jupyter-config-data").text_content())["kernelId"]
    address = server.url(f"api/kernels/{kernel}")
    assert page.request.get(address).ok
    harness.open_app(page, server)
    assert page.request.get(address).status == 404


def test_a_lost_server_is_announced_and_nothing_stale_is_saved(page, server):
    server.process.terminate()
    server.process.wait()
    saved = []
    page.on("download", saved.append)
    control(page, "Micro-batch").press("ArrowRight")
    page.get_by_text("Share", exact=True).click()
    page.get_by_role("button", name="Save this scenario").click()
    expect(page.locator(".gpumodel-silence")).to_be_in_viewport()
    assert saved == []
