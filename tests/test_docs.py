"""Run the code in README.md and docs/, and check their links and tables. The conventions:

- A page's `python` blocks run in order and share their names, in a folder that holds a copy of examples/.
- An `output` block is exactly what the `python` block before it prints. A page that has one runs on real weights.
  Other pages, and all commands, get a quick stand-in for each model.
- In a `sh` or `bash` block, the lines that start with `python generate.py`, `nanobatch` or `torchrun` run, up to
  any `|` or `>`, unless they name a cuda or mps device, or `serve`, which test_server.py runs.
  Other lines (make, pip, bench/) never run.
- `<!-- not run -->` on the line before a block skips it.
"""

import dataclasses
import re
import shlex
import shutil
from itertools import takewhile
from unittest.mock import patch

import pytest
from stand_ins import ROOT, load_stand_in, real_models, replace_load

from generate import main
from model import ACTIVATIONS, FAMILIES
from nanobatch.request.options import OPTIONS
from nanobatch.request.result import Result

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:python3? generate\.py|nanobatch|torchrun .*?generate\.py) (.*)")


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    """Each block's language and code, moved down to its line in the page so that tracebacks point there."""
    text = read(page)
    found = (block for block in BLOCK.finditer(text) if block[2] in languages and not block[1])
    return [(block[2], "\n" * text.count("\n", 0, block.start(3)) + block[3]) for block in found]


def commands(page):
    """The flags of each command. A torchrun line runs as one rank; test_journal.py tests several."""
    lines = [line for _, code in blocks(page, "sh", "bash") for line in code.replace("\\\n", " ").splitlines()]
    words = [shlex.split(match[1], comments=True) for line in lines if (match := COMMAND.match(line))]
    flags = [list(takewhile(lambda word: word not in ("|", ">"), command)) for command in words]
    return [command for command in flags if not any(word.startswith(("cuda", "mps", "serve")) for word in command)]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    with patch.dict(FAMILIES), patch.dict(ACTIVATIONS):  # the walkthrough adds to them
        yield


@each(page for page in PAGES if blocks(page, "python"))
def test_python_blocks(page, folder, request, monkeypatch, capsys):
    replace_load(monkeypatch, real_models(request) if blocks(page, "output") else load_stand_in)
    names, printed = {"__name__": "__main__"}, ""
    for language, code in blocks(page, "python", "output"):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            printed = capsys.readouterr().out
        else:
            assert printed.strip() == code.strip()


@each(page for page in PAGES if commands(page))
def test_commands(page, folder, monkeypatch, capsys):
    replace_load(monkeypatch, load_stand_in)
    for flags in commands(page):
        assert main(flags) == 0, f"{shlex.join(flags)}\n{capsys.readouterr().err}"


def prose(page):
    return BLOCK.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [target for target, _ in targets if not target.exists()] == []
    assert [(target, anchor) for target, anchor in targets if anchor and anchor not in anchors(target)] == []


def test_every_option_and_result_field_has_a_row():
    first_cells = re.findall(r"^\| (.*?) \|", read(ROOT / "docs/options.md"), re.MULTILINE)
    documented = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    assert {*OPTIONS, *(field.name for field in dataclasses.fields(Result))} - documented == set()


def test_readme_maps_the_files():
    """A row links to files or folders in its first cell, and has their lines in its last."""
    rows = re.findall(r"^\| (\[.*?) \|.*\| *([\d,]+) \|$", read(ROOT / "README.md"), re.MULTILINE)
    mapped = set()
    for links, stated in rows:
        paths = [ROOT / path for path in re.findall(r"\]\((?!https?:)(.*?)\)", links)]
        files = [file for path in paths for file in (path.glob("*.py") if path.is_dir() else [path])]
        if files:
            lines = sum(len(read(file).splitlines()) for file in files)
            assert int(stated.replace(",", "")) == pytest.approx(lines, rel=0.15), links
        mapped.update(files)
    assert set(ROOT.glob("[a-z]*.py")) <= mapped
