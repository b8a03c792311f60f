"""The built site, served as plain files. Python loads once: the tests share one page."""

import contextlib
import csv
import gzip
import io
import json
import random
import re
from urllib.parse import urlsplit

import nbformat
import openpyxl
import pytest
from playwright.sync_api import expect

import gpumodel as gm
from gpumodel.cli import main
from gpumodel.guides.claims import listed_claims
from gpumodel.paths import DATA, NOTEBOOKS
from gpumodel.reports.words import duration
from gpumodel.views.examples import RUN, START, TABS
from gpumodel.views.scenario_file import Saved
from gpumodel.views.state import State
from tests.rig_inputs import JOB, JOB_CONFIG, JOB_LOG, NCCL, RIG, TOPO, runs
from tests.test_link import STORED, STORED_PIN, STORED_SETTINGS, packed, rig_with, scenario, unpacked

from . import harness, site_server
from .harness import control, press, type_into
from .site_server import BUILT
from .test_app import download, folds, paste, restart, share, shows, tab, upload

LESSONS = sorted(NOTEBOOKS.glob("*.ipynb"))
MODEL_FILE = "Open a config.json or a trace"


@pytest.fixture(scope="module")
def server():
    with site_server.serve() as server:
        yield server


@contextlib.contextmanager
def watched_page(browser, server):
    """It must raise no error, and ask only for this site's files, which all exist."""
    with harness.new_page(browser) as page:
        wanted, errors = [], []
        page.context.on("request", lambda request: wanted.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.wanted = wanted
        yield page
        assert [url for url in wanted if not url.startswith((server.url, "blob:", "data:"))] == []
        assert [one for one in server.asked if one[0] != "GET" or "?" in one[1] or one[2] >= 400] == []
        assert errors == []


@pytest.fixture(scope="module")
def page(browser, server):
    """Opened from the stored link. `page.at_first` is what it showed while Python was held back."""
    with watched_page(browser, server) as page:
        server.open.clear()
        page.goto(f"{server.url}index.html#{STORED}")
        page.wait_for_function("document.querySelector('progress').position > 0.1")
        page.locator("#explorer .main-svg").first.wait_for()
        page.at_first = {
            "text": page.inner_text("main"),
            "progress": page.get_by_role("progressbar").evaluate("bar => bar.position"),
            "enabled": control(page, "Micro-batch").is_enabled(),
        }
        server.open.set()
        site_server.wait_for_python(page)
        page.opened = page.inner_text("main")
        yield page


@pytest.fixture
def site(page):
    """The page, put back as it starts."""
    page.set_viewport_size({"width": 1280, "height": 900})
    restart(page)
    folds(page, True)
    yield page
    assert harness.problems(page) == []


@pytest.fixture(scope="module")
def reader(browser, server):
    with watched_page(browser, server) as page:
        page.set_viewport_size({"width": 360, "height": 700})
        yield page


def follow(page, fragment):
    """Paste a link into the address bar of the open page."""
    page.goto(f"{page.url.partition('#')[0]}#{fragment}")


def copied(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    share(page, "Copy link")
    expect(page.locator("#copied")).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def answers_as_the_command(page, capsys, rig=None, **settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (settings | {"rig": rig}).items() if value]
    main(["estimate", *flags, "--json"])
    command = json.loads(capsys.readouterr().out)
    row = next(csv.DictReader(io.StringIO(download(page, "Spreadsheet").lstrip("\ufeff"))))
    for name in ("step_time_s", "tokens_per_s_per_gpu", "device_gib"):
        assert float(row[name]) == pytest.approx(command[name], rel=1e-5)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_all_of_it_is_at_most_20_mb_compressed():
    assert sum(len(gzip.compress(path.read_bytes(), 1)) for path in BUILT.rglob("*") if path.is_file()) <= 20e6


def test_the_default_answer_shows_while_python_loads(page):
    assert f"One step takes {duration(gm.estimate(**START).step_time_s)}" in page.at_first["text"]
    assert "not your link" in page.at_first["text"]
    assert 0 < page.at_first["progress"] < 1
    assert not page.at_first["enabled"]


def test_a_stored_link_restores_the_answer_with_its_rig_and_its_pin(page):
    assert f"One step takes {duration(gm.estimate(**STORED_SETTINGS, rig=RIG).step_time_s)}" in page.opened
    assert duration(gm.estimate(**STORED_PIN).step_time_s) in page.opened


def test_the_address_follows_the_controls_and_its_copy_restores_them(site, capsys):
    answers_as_the_command(site, capsys, **START)
    press(site, re.compile("^Compare"))
    harness.nudge(control(site, "Micro-batch"))
    site.get_by_role("textbox", name="Accumulation").fill("3")  # it is still being typed when the button is pressed
    link, settings = copied(site), START | {"micro_batch": 2, "grad_accum": 3}
    expect(site).to_have_url(link)
    assert unpacked(link) == scenario(settings, pinned={"settings": START})
    assert json.loads(download(site, "Save this scenario")) == unpacked(link)
    follow(site, packed(scenario(JOB)))
    shows(site, **JOB)
    site.goto(link)
    shows(site, **settings)
    answers_as_the_command(site, capsys, **settings)
    expect(site.get_by_role("button", name="Stop comparing")).to_be_visible()


def test_without_a_clipboard_the_link_is_shown_selected(site):
    site.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject(); }")
    share(site, "Copy link")
    expect(control(site, "Link")).to_be_focused()
    assert unpacked(control(site, "Link").input_value())["settings"] == START
    site.evaluate("delete navigator.clipboard.writeText")


def test_a_scenario_too_large_for_a_link_leaves_no_stale_one(site):
    rig = json.loads(RIG.read_text()) | {"warnings": [random.Random(n).randbytes(200).hex() for n in range(500)]}
    upload(site, "Open a saved scenario", "large.json", json.dumps(scenario(JOB, rig=rig)))
    share(site, "Copy link")
    expect(site.locator("#copied")).to_contain_text("too large")
    expect(site).to_have_url(re.compile(r"index\.html$"))


def test_a_bad_link_gets_a_message_and_changes_nothing(site):
    for fragment, cause in [
        (STORED[:-20], "damaged"),
        (packed(b" " * 60_000_000), "too large"),
        ("v7" + STORED[2:], "version 7"),
        ("v1." + "A" * 200_000, "too large"),
        (packed(b"[" * 900_000), "nested"),
        (packed(scenario(JOB | {"model": "/lib/python314.zip"})), "is not known"),
    ]:
        follow(site, fragment)
        expect(site.get_by_role("alert")).to_contain_text(cause)
        expect(site.locator("#refused")).to_be_visible()
        shows(site, **START)
    harness.nudge(control(site, "Micro-batch"))
    expect(site.locator("#refused")).to_be_hidden()


def test_the_text_of_a_link_stays_text(site):
    name = '"><img id=planted src=x onerror=alert(1)>{{7*7}}'
    run = JOB | {"model": {"name": name, "params": 1e9}, "measured_step_time_s": 2}
    rig = rig_with(run, warnings=[name])
    settings = JOB | {"model": run["model"], "gpu": vars(gm.GPU.named("4090")) | {"name": name}}
    follow(site, packed(scenario(settings, rig=rig, pinned={"settings": settings})))
    expect(site.locator(".gpumodel-verdict").last).to_contain_text(name)
    for title in TABS:
        tab(site, title)
        assert site.locator("#planted").count() == 0
    assert "<img id=planted" not in download(site, "Report")


def test_a_config_and_a_trace_are_read_and_what_cannot_be_is_explained(site, tmp_path, capsys):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "gpt2", "n_layer": 6, "n_embd": 512, "n_head": 8, "vocab_size": 9000}')
    trace = DATA / "traces/whisper-small.json"
    upload(site, MODEL_FILE, config.name, config.read_text())
    answers_as_the_command(site, capsys, **START | {"model": config})
    upload(site, MODEL_FILE, trace.name, trace.read_text())
    answers_as_the_command(site, capsys, **START | {"model": trace})

    upload(site, MODEL_FILE, "config.json", '{"model_type": "mamba", "hidden_size": 768}')
    expect(site.get_by_role("alert")).to_contain_text(re.compile("trace.*installed package"))
    type_into(site, "Size or name", "someone/their-model")
    expect(site.get_by_role("alert")).to_contain_text(re.compile("hub.*installed package"))


def test_a_job_and_its_log_are_diagnosed(site):
    tab(site, RUN)
    upload(site, "Choose files", "job.yml", JOB_CONFIG)
    upload(site, "Choose files", "train.log", JOB_LOG)
    found = gm.diagnose(job=[JOB_CONFIG, JOB_LOG], gpu="4090")
    for seconds in (found.measured_step_time_s, found.step_time_s_high):
        expect(site.locator("h2")).to_contain_text(duration(seconds))


def test_a_refusal_points_to_no_terminal(site):
    for label, text in {"Size or name": "no-such-model", "Mixed GPUs": "2x4091; 2x4090", "CPU": "Z80"}.items():
        type_into(site, label, text)
        assert not re.search(r"`gpumodel |\s--\w", site.get_by_role("alert").inner_text())


def test_rig_output_and_timed_runs_make_the_rig_that_the_package_makes(site, tmp_path, capsys):
    table, book = tmp_path / "runs.csv", tmp_path / "more.xlsx"
    runs({"measured_step_time_s": 1.4}, {"micro_batch": 4, "measured_step_time_s": 1.9}).to_csv(table, index=False)
    workbook = openpyxl.Workbook()
    for row in zip(*(JOB | {"micro_batch": 3, "measured_step_time_s": 1.6}).items(), strict=True):
        workbook.active.append(row)
    workbook.save(book)
    paste(site, NCCL.read_text())
    control(site, "Choose files").set_input_files([TOPO, table, book])
    harness.settle(site)
    press(site, "Calibrate with this run")
    expect(site.get_by_role("button", name=re.compile("^Remove.*1.6 s"))).to_be_visible()
    saved = tmp_path / "rig.json"
    saved.write_text(download(site, "Your rig"))
    made = gm.rig(NCCL, TOPO, table, book)
    assert gm.rig(saved).settings == made.settings
    assert vars(gm.rig(saved).factors) == pytest.approx(vars(made.factors), rel=0.01)
    state = unpacked(copied(site))
    assert state["rig"] == json.loads(saved.read_text())
    answers_as_the_command(site, capsys, rig=saved, **state["settings"])


def test_the_first_screen_is_short_and_every_tab_fits_a_phone(site):
    restart(site)  # a second time, which replaces nothing and so leaves no notice
    site.set_viewport_size({"width": 1366, "height": 768})
    seen = harness.first_screen(site)
    assert len(seen["words"]) <= 150 and seen["controls"] <= 8
    site.set_viewport_size({"width": 360, "height": 700})
    for name in TABS:
        tab(site, name)
        assert harness.problems(site) == [] and not overflows(site)
    report = download(site, "Report")
    assert duration(gm.estimate(**START).step_time_s) in report
    assert report.count("<img") == 3


def scenarios_linked(page):
    """Each link to the explorer must give an answer, and each other link within the site must lead to a file."""
    targets = [urlsplit(url) for url in page.locator("a").evaluate_all("all => all.map(a => a.getAttribute('href'))")]
    assert [url for url in targets if not url.scheme and not (BUILT / url.path).exists()] == []
    states = [unpacked(url.fragment) for url in targets if url.path == "index.html" and url.fragment]
    explorer = State(Saved(START))  # which draws nothing
    for explorer.state in states:
        assert explorer.answer is not None
    return states


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_has_its_figures_mathematics_answers_and_scenarios(reader, server, path):
    cells = nbformat.read(path, as_version=4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    stored = "".join(one.get("data", {}).get(kind, "") for one in outputs for kind in ("text/html", "text/markdown"))
    prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
    reader.goto(f"{server.url}{path.stem}.html")
    drawn = reader.locator("img").evaluate_all("all => all.filter(one => one.naturalWidth).length")
    assert drawn == stored.count("<img")
    assert reader.locator(".katex-display").count() == prose.count("$$") / 2
    answers = reader.locator("details:not([open]) > summary").get_by_text("Answer", exact=True)
    assert answers.count() == (prose + stored).count("<summary>Answer<")
    named = [one.metadata.gpumodel.scenario for one in outputs if "gpumodel" in one.get("metadata", {})]
    assert scenarios_linked(reader) == named
    assert reader.locator(".gpumodel-asleep, .in-notebook").count() == 0
    reader.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    assert not overflows(reader)


def test_a_claim_has_an_address_and_its_verdict_and_leads_to_the_explorer(reader, server, site, capsys):
    main(["claims", "2", "--json"])
    (judged,) = json.loads(capsys.readouterr().out)
    reader.goto(f"{server.url}claims.html#claim-2")
    expect(reader.locator("details[open] > summary > b").first).to_have_text(judged["verdict"])
    link = reader.locator("#claim-2").get_by_role("link", name="explorer").first.get_attribute("href")
    assert reader.locator("details").count() == len(listed_claims())
    reader.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    assert scenarios_linked(reader) and not overflows(reader)
    site.goto(server.url + link)
    shows(site, **judged["checks"][0]["scenario"])


def test_the_worker_is_barred_from_other_hosts(page):
    """The other host is a second server of this test. `no-cors` would let a request go, but for the page's policy."""
    ask = "url => fetch(url, {mode: 'no-cors'}).catch(() => {}).then(() => {})"
    assert any(url.endswith("packages.zip") for url in page.wanted)  # so its requests are watched too
    with site_server.serve() as other:
        page.workers[0].evaluate(ask, other.url + "LICENSE")
        assert other.asked == []


@pytest.mark.parametrize(("fault", "name"), [("missing", "packages.zip"), ("cut", "pyodide.asm.wasm")])
def test_a_download_that_fails_is_announced(browser, fault, name):
    with site_server.serve() as server, harness.new_page(browser) as page:
        setattr(server, fault, name)
        page.goto(server.url + "index.html")
        expect(page.get_by_role("alert")).to_contain_text(re.compile(f"could not be downloaded.*{name}", re.S))
        expect(page.get_by_role("progressbar")).to_be_hidden()
