"""How fast the explorer follows a slider: the kernel's CPU time, and from move to repaint in the app and the site."""

import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gpumodel as gm
from gpumodel.views.examples import TABS
from tests.browser import harness, site_server

MOVES = 30
KERNEL_TARGET_MS, REPAINT_TARGET_MS, SITE_TARGET_MS = 50, 100, 150

# Move the slider, wait until the answer and its picture are redrawn, and then for the paint. What lies below them is
# drawn once the slider rests.
MOVE = """async (slider, step) => {
    const plots = [...document.querySelectorAll('.gpumodel-answer .js-plotly-plot')];
    const drawn = plots.map(plot => new Promise(done => plot.once('plotly_afterplot', done)));
    const summary = document.querySelector('.gpumodel-headline');
    drawn.push(new Promise(done => new MutationObserver((_, observer) => done(observer.disconnect()))
        .observe(summary, {childList: true, subtree: true, characterData: true})));
    const start = performance.now();
    slider.stepUp(step);
    slider.dispatchEvent(new Event('input', {bubbles: true}));
    await Promise.race([Promise.all(drawn), new Promise((_, fail) => setTimeout(fail, 60000, 'nothing was redrawn'))]);
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def kernel_ms(view, moving):
    times = []
    for move in range(MOVES):
        start = time.process_time()
        view.page.act("set", "micro_batch", str(2 + move % 6), moving)
        times.append(1e3 * (time.process_time() - start))
    return times


def repaint_ms(page, tab):
    page.get_by_role("tab", name=tab).click()
    harness.settle(page)
    slider, times = harness.control(page, "Micro-batch"), []
    for move in range(MOVES):
        times.append(slider.evaluate(MOVE, 1 if move % 10 < 5 else -1))
        harness.settle(page)
    return times


def report(what, times, target_ms):
    median, worst = statistics.median(times), statistics.quantiles(times, n=10)[-1]
    met = median < target_ms
    print(f"{what:46} median {median:4.0f} ms, 90% {worst:4.0f} ms; target {target_ms}: {'met' if met else 'MISSED'}")
    return met


def main():
    print(f"{MOVES} moves of the micro-batch slider, on {os.cpu_count()} cores")
    view, met = gm.explorer(), []
    for tab in TABS:
        view.tab = tab
        met.append(report(f"Kernel CPU, {tab}", kernel_ms(view, moving=True), KERNEL_TARGET_MS))
        at_rest = statistics.median(kernel_ms(view, moving=False))
        print(f"{'  and for the whole tab, once the slider rests':46} median {at_rest:4.0f} ms")
    with harness.app_server() as server, harness.chromium() as browser, harness.new_page(browser) as page:
        harness.open_app(page, server)
        if not page.locator(".gpumodel-headline").count():
            sys.exit(f"The app did not start: {page.inner_text('body')}\n{(server.home / 'server.log').read_text()}")
        met += [report(f"Slider to repaint, {tab}", repaint_ms(page, tab), REPAINT_TARGET_MS) for tab in TABS]
    with site_server.serve() as server, harness.chromium() as browser, harness.new_page(browser) as page:
        start = time.perf_counter()
        page.goto(server.url + "index.html")
        site_server.wait_for_python(page)
        print(f"The site's first live answer, over loopback: {time.perf_counter() - start:.1f} s")
        met += [report(f"On the site, {tab}", repaint_ms(page, tab), SITE_TARGET_MS) for tab in TABS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
