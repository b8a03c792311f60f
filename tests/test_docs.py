"""The examples in the README and docs/ run, and their links lead somewhere.

A page's ```python blocks and the `$ gpumodel ...` lines of its ```console blocks run in order, in one empty folder.
"""

import contextlib
import io
import re
import shlex
from pathlib import Path

import pytest

import gpumodel as gm
from gpumodel.analysis.scenario import RESULTS, SETTINGS
from gpumodel.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(block):
    """The arguments of each gpumodel command in a console block, and the file that its output is sent to."""
    for line in re.findall(r"^\$ gpumodel\b(.*)", block.replace("\\\n", " "), re.MULTILINE):
        words = shlex.split(line, comments=True)
        yield (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)


def run(arguments, output_file):
    if arguments[:1] in (["lab"], ["app"], ["probe"]):  # these need a browser or PyTorch: check their flags only
        arguments = [*arguments, "--help"]
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        try:
            status = main(arguments)
        except SystemExit as done:
            status = done.code
    assert status == 0, f"gpumodel {shlex.join(arguments)}"
    if output_file:
        Path(output_file).write_text(printed.getvalue(), encoding="utf-8")


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, source = block.groups()
        if language == "python":
            blank_lines = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback names the page's own line
            exec(compile(blank_lines + source, str(page), "exec"), names)
        elif language == "console":
            for arguments, output_file in commands(source):
                run(arguments, output_file)


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_commands_are_read_from_a_console_block():
    block = '$ gpumodel estimate --gpu "RTX 4090" \\\n  --json > a.json  # why\nprinted text\n$ ls\n$ gpumodel gpus\n'
    assert list(commands(block)) == [(["estimate", "--gpu", "RTX 4090", "--json"], "a.json"), (["gpus"], None)]


def test_every_setting_and_result_is_listed():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in (*SETTINGS, *RESULTS) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(("host", "tokens"), [("4090x8-epyc7542", 5_400), ("cvgl-n2", 63_000)])
def test_the_readmes_opening_answer_is_current(host, tokens):
    found = gm.crossover("llama-3-8b", host=host, strategy="fsdp", checkpointing="full")
    assert f"**{tokens:,}" in PAGES[0].read_text(encoding="utf-8")
    assert (found.value, found.fits) == (pytest.approx(tokens, rel=0.03), False)
