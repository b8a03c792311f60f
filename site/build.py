"""Assemble build/site. `make site` first downloads what package-lock.json and requirements.txt pin."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import zipfile
from collections.abc import Iterator, Mapping
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import nbformat
from pygments.formatters import HtmlFormatter

from gpumodel.paths import DATA, NOTEBOOKS
from gpumodel.views.display import picture
from gpumodel.views.explorer import app
from lessons import parts_of, title_of
from scorecard import scorecard_html

SITE = Path(__file__).resolve().parent
PACKAGE, OUT = SITE.parent / "gpumodel", SITE.parent / "build/site"
WHEELS, NPM = SITE.parent / "build/site-packages", SITE / "node_modules"

COPIED = {  # modules end in .js, since some hosts do not know the type of .mjs
    "page.js": PACKAGE / "views/page.js",
    "page.css": PACKAGE / "views/page.css",
    "plotly.js": NPM / "plotly.js-cartesian-dist-min/plotly-cartesian.min.js",
    "katex/katex.min.css": NPM / "katex/dist/katex.min.css",
    "katex/LICENSE": NPM / "katex/LICENSE",
    "LICENSE": SITE.parent / "LICENSE",
    "pyodide/pyodide.js": NPM / "pyodide/pyodide.mjs",
    "pyodide/pyodide.asm.js": NPM / "pyodide/pyodide.asm.mjs",
}
RUNTIME = ["pyodide/pyodide.asm.wasm", "pyodide/python_stdlib.zip", "pyodide/pyodide-lock.json"]
_UNUSED = re.compile(
    r"(^|/)(\.|(__pycache__|tests|bin|share|etc|include|f2py|nbextension|labextension)/)|(\.pyi|\.a|-linux-gnu\.so)$"
)


def _files(folder: Path, prefix: str = "") -> dict[str, bytes]:
    found = {prefix + path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not _UNUSED.search(name)}


def _archive(name: str, files: Mapping[str, bytes]) -> None:
    """Without dates, so that the same sources give the same bytes."""
    with zipfile.ZipFile(OUT / name, "w") as archive:
        for inside, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(inside), content, zipfile.ZIP_DEFLATED)


def _opening() -> dict[str, Any]:
    """The explorer as it opens: for the widget to show while Python loads, and before that with images for figures."""
    page = app().page
    html, figures = page.channel.html, page.channel.figures
    for name, figure in figures.items():
        shown = f"<figcaption>{escape(figure['caption'])}</figcaption>{picture(figure)}"
        html = re.sub(f'<figure data-figure="{name}"[^>]*>', f"<figure>{shown}", html)
    return {"picture": html, "stored": {"html": page.channel.html, "figures": figures, "limit": page.setup["limit"]}}


def _pages(notebooks: list[Path]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each page's name, its template and its values."""
    fetched = sum((OUT / name).stat().st_size for name in (*RUNTIME, "packages.zip", "gpumodel.zip"))
    yield "index", "index", {"title": "Is it communication-bound?", "download_bytes": fetched, **_opening()}
    yield "claims", "claims", {"title": "The claims scorecard", "scorecard": scorecard_html()}
    for path in notebooks:
        notebook = nbformat.read(path, as_version=4)
        yield path.stem, "lesson", {"title": title_of(notebook), "parts": parts_of(notebook)}


def _write_pages(notebooks: list[Path]) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SITE / "templates"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages = {
        name: templates.get_template(f"{template}.html").render(values, name=name, first_lesson=notebooks[0].stem)
        for name, template, values in _pages(notebooks)
    }
    typeset = subprocess.check_output(["node", SITE / "typeset.js"], input=json.dumps([*pages.values()]).encode())
    for name, html in zip(pages, json.loads(typeset), strict=True):
        (OUT / f"{name}.html").write_text(html, encoding="utf-8")
    light, dark = (HtmlFormatter(style=style).get_style_defs(".highlight") for style in ("default", "github-dark"))
    styles = (f"@media (prefers-color-scheme: {name}) {{{css}}}" for name, css in (("light", light), ("dark", dark)))
    (OUT / "code.css").write_text("\n".join(styles), encoding="utf-8")


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    shutil.copytree(SITE / "web", OUT)
    notebooks = sorted(NOTEBOOKS.glob("*.ipynb"))
    fonts = {f"katex/fonts/{path.name}": path for path in NPM.glob("katex/dist/fonts/*.woff2")}
    copied = COPIED | fonts | {name: NPM / name for name in RUNTIME} | {path.name: path for path in notebooks}
    for name, path in copied.items():
        (OUT / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, OUT / name)
    _archive("packages.zip", _files(WHEELS))
    shipped = _files(PACKAGE, "gpumodel/") | _files(DATA, "gpumodel/_shipped/data/")
    shipped["gpumodel.dist-info/METADATA"] = f"Name: gpumodel\nVersion: {version('gpumodel')}\n".encode()
    _archive("gpumodel.zip", shipped | _files(SITE / "python"))
    _write_pages(notebooks)
    print(f"Built {OUT}. To look at it: python3 -m http.server --bind 127.0.0.1 --directory build/site")


if __name__ == "__main__":
    main()
