"""Redraw docs/hosts.svg, lesson 4's figure of the measured machines: python -m tests.browser.hosts_picture"""

from pathlib import Path

from gpumodel.views import static
from gpumodel.views.lessons.links import hosts_figure

PICTURE = Path(__file__).resolve().parents[2] / "docs" / "hosts.svg"

if __name__ == "__main__":
    PICTURE.write_text(static.svg(hosts_figure()) + "\n", encoding="utf-8")
    print(f"{PICTURE.name}: {PICTURE.stat().st_size / 1000:.0f} kB")
