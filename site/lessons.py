"""A notebook's stored cells and outputs as the parts of a page. Nothing is run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple
from urllib.parse import quote

from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from gpumodel.views.scenario_file import fragment_of

_LIVE = '<a class="explore" href="index.html">Try your own settings in the live explorer</a>'


class Part(NamedTuple):
    kind: str  # templates/lesson.html lays out each
    html: str  # for a scenario, its address
    label: str = ""


class _Renderer(IPythonRenderer):
    """Jupyter's Markdown, with its mathematics marked for typeset.js."""

    def inline_math(self, body: str) -> str:
        return f"<tex>{quote(body)}</tex>"

    def block_math(self, body: str) -> str:
        return f"<tex block>{quote(body)}</tex>"

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(rf"\begin{{{name}}}{body}\end{{{name}}}")


def _for_the_site(html: str) -> str:
    """A reader here has no kernel. "The explorer" is the live one, and other links to notebooks lead to pages."""
    html = re.sub(r'<span class="gpumodel-asleep">.*?</span>', _LIVE, html)
    html = re.sub(r'(?s)<span class="in-notebook">.*?</span>', "", html)
    html = re.sub(r'href="[\w-]+\.ipynb"(?=>the explorer<)', 'href="index.html"', html)
    return re.sub(r'(href="[\w-]+)\.ipynb', r"\1.html", html)


def _markdown(source: str) -> str:
    """What stands in a comment `<!-- on the site: ... -->` is shown here, and not in a notebook."""
    source = re.sub(r"(?s)<!-- on the site:\s*(.*?)\s*-->", r"\1", source)
    return _for_the_site(MarkdownWithMath(_Renderer(escape=False, exclude_anchor_links=True)).render(source))


def explorer_address(scenario: dict[str, Any]) -> str:
    return f"index.html#{fragment_of(scenario)}"


def _output(output: Any) -> Part:
    data = output.get("data", {})
    if named := output.get("metadata", {}).get("gpumodel"):
        return Part("scenario", explorer_address(named["scenario"]), named["label"])
    if "text/html" in data:
        return Part("output", _for_the_site(data["text/html"]))
    if "text/markdown" in data:
        return Part("output", _markdown(data["text/markdown"]))
    return Part("output", f"<pre>{escape(output['text'] if 'text' in output else data['text/plain'])}</pre>")


def parts_of(notebook: Any) -> Iterator[Part]:
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            yield Part("prose", _markdown(cell.source))
        elif cell.cell_type == "code":
            folded = cell.metadata.get("jupyter", {}).get("source_hidden")
            comment = re.match(r"# (.*)", cell.source)
            code = _Renderer().block_code(cell.source, "python")
            yield Part("folded code" if folded else "source", code, comment[1] if comment else "")
            yield from map(_output, cell.outputs)


def title_of(notebook: Any) -> str:
    return notebook.cells[0].source.partition("\n")[0].lstrip("# ")
