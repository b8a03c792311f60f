"""Picture a whole notebook, or the app: python -m tests.browser.screenshot NOTEBOOK|app OUT_PREFIX [--dark]"""

import argparse
import sys
from pathlib import Path

from . import harness

PAGE_HEIGHT = 1500


def save(page, area, prefix):
    """Grow the window until `area` needs no scrolling, and save it as pictures of a readable height."""
    content = "area => area.scrollHeight - area.clientHeight"
    page.set_viewport_size({**page.viewport_size, "height": page.viewport_size["height"] + area.evaluate(content) + 50})
    area.evaluate("area => area.scrollTop = 0")
    harness.settle(page)
    width, height = page.viewport_size["width"], page.viewport_size["height"]
    for number, top in enumerate(range(0, height, PAGE_HEIGHT), start=1):
        path = f"{prefix}-{number}.png"
        page.screenshot(path=path, clip={"x": 0, "y": top, "width": width, "height": min(PAGE_HEIGHT, height - top)})
        print(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", help="a notebook's path, or 'app'")
    parser.add_argument("prefix", help="pictures are saved as PREFIX-1.png, PREFIX-2.png, ...")
    parser.add_argument("--dark", action="store_true", help="JupyterLab's dark theme")
    parser.add_argument("--stored", action="store_true", help="show the stored outputs: run nothing")
    parser.add_argument("--code", default=harness.APP_CODE, help="for 'app': the code behind the page")
    parser.add_argument("--width", type=int, default=1280)
    args = parser.parse_args()
    is_app = args.notebook == "app"
    serving = harness.app_server(args.code) if is_app else harness.lab_server(args.notebook, dark=args.dark)
    with serving as server, harness.chromium() as browser, harness.new_page(browser, args.width) as page:
        if is_app:
            harness.open_app(page, server)
        else:
            harness.open_notebook(page, server, Path(args.notebook).name)
            if not args.stored:
                harness.run_all(page)
        save(page, page.locator("html" if is_app else ".jp-WindowedPanel-outer").first, args.prefix)
        found = harness.problems(page) + [f"asked for {url}" for url in page.outside]
    for problem in found:
        print("PROBLEM:", problem)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
