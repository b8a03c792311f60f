"""Redraw docs/explorer.png from the app as it starts: python -m tests.browser.readme_picture"""

from pathlib import Path

from . import harness

PICTURE = Path(__file__).resolve().parents[2] / "docs" / "explorer.png"

if __name__ == "__main__":
    with harness.app_server() as server, harness.chromium() as browser, harness.new_page(browser, 1280, 716) as page:
        harness.open_app(page, server)
        page.screenshot(path=PICTURE)
    print(f"{PICTURE.name}: {PICTURE.stat().st_size / 1000:.0f} kB")
