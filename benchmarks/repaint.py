"""How fast the explorer follows a slider: in the kernel, and from key press to repaint in Chromium."""

import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gpumodel as gm
from tests.browser import harness

MOVES = 30
KERNEL_TARGET_MS, REPAINT_TARGET_MS = 50, 200

# Press a key on the slider, wait until the answer and every figure in view are redrawn, and then for the paint.
MOVE = """async (handle, key) => {
    const plots = [...document.querySelectorAll('.js-plotly-plot')].filter(plot => plot.clientWidth);
    const drawn = plots.map(plot => new Promise(done => plot.once('plotly_afterplot', done)));
    const summary = document.querySelector('.gpumodel-summary');
    drawn.push(new Promise(done => new MutationObserver((_, observer) => done(observer.disconnect()))
        .observe(summary, {childList: true, subtree: true})));
    const start = performance.now();
    handle.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}));
    await Promise.race([Promise.all(drawn), new Promise((_, fail) => setTimeout(fail, 60000, 'nothing was redrawn'))]);
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def kernel_ms(view):
    times = []
    for move in range(MOVES):
        start = time.perf_counter()
        view.controls["micro_batch"].value = 2 + move % 6
        times.append(1e3 * (time.perf_counter() - start))
    return times


def repaint_ms(page, tab):
    page.get_by_text(tab, exact=True).click()
    harness.settle(page)
    handle, times = harness.control(page, "Micro-batch"), []
    for move in range(MOVES):
        times.append(handle.evaluate(MOVE, "ArrowRight" if move % 10 < 5 else "ArrowLeft"))
        page.wait_for_timeout(100)
    return times


def report(what, times, target_ms):
    median, worst = statistics.median(times), statistics.quantiles(times, n=10)[-1]
    met = median < target_ms
    print(f"{what:32} median {median:4.0f} ms, 90% {worst:4.0f} ms; target {target_ms}: {'met' if met else 'MISSED'}")
    return met


def main():
    print(f"{MOVES} moves of the micro-batch slider, on {os.cpu_count()} cores")
    view, met = gm.explorer(), []
    tabs = view.tabs.titles[:2]
    for index, tab in enumerate(tabs):
        view.tabs.selected_index = index
        met.append(report(f"Kernel, {tab}", kernel_ms(view), KERNEL_TARGET_MS))
    with harness.app_server() as server, harness.chromium() as browser, harness.new_page(browser) as page:
        harness.open_app(page, server)
        if not page.locator(".gpumodel-verdict").count():
            sys.exit(f"The app did not start: {page.inner_text('body')}\n{(server.home / 'server.log').read_text()}")
        met += [report(f"Slider to repaint, {tab}", repaint_ms(page, tab), REPAINT_TARGET_MS) for tab in tabs]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
