"""Run the code in README.md and docs/, and check their links and tables. The conventions:

- A page's `python` blocks run in order and share their names, in a folder that holds a copy of examples/.
- An `output` block is exactly what the `python` block before it prints, and a block without one prints nothing.
  A page that has one runs on real weights. Other pages get a quick stand-in for each model.
- In a `console` block, each line that starts with `$ ` runs, on real weights, and the lines below it are what it
  prints. There `...` stands for any text, and a decimal fraction may be off by 0.01.
- An `sh` block never runs, so it may hold only make, pip, bench/, and `serve`, which test_server.py runs.
- `<!-- not run -->` on the line before a block skips it.
"""

import dataclasses
import re
import shlex
import shutil
import sys
from itertools import zip_longest
from pathlib import Path
from unittest.mock import patch

import pytest
from stand_ins import ROOT, load_stand_in, real_models, replace_load

from generate import main
from model import ACTIVATIONS, FAMILIES
from nanobatch.request.options import OPTIONS
from nanobatch.request.result import Result

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:python3? generate\.py|nanobatch|torchrun .*?generate\.py) (?!serve)(.*)")
FRACTION = r"(0\.\d+)"


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    """Each block's language and code, moved down to its line in the page so that tracebacks point there."""
    text = read(page)
    found = (block for block in BLOCK.finditer(text) if block[2] in languages and not block[1])
    return [(block[2], "\n" * text.count("\n", 0, block.start(3)) + block[3]) for block in found]


def commands(page):
    """Each command, and what it prints."""
    shown = [part for _, code in blocks(page, "console") for part in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]]
    return [part.partition("\n")[::2] for part in shown]


def assert_shows(shown, printed):
    parts = re.split(FRACTION, shown)  # text and fractions, in turn
    pattern = FRACTION.join(re.escape(text).replace(r"\.\.\.", ".*?") for text in parts[::2])
    assert (match := re.fullmatch(pattern, printed, re.DOTALL)), printed
    assert list(map(float, match.groups())) == pytest.approx(list(map(float, parts[1::2])), abs=0.01), printed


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
    names, found = {"__name__": "__main__"}, blocks(page, "python", "output")
    for (language, code), (following, shown) in zip_longest(found, found[1:], fillvalue=(None, "")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            assert capsys.readouterr().out.strip() == (shown.strip() if following == "output" else "")


@each(page for page in PAGES if commands(page))
def test_commands(page, folder, request, monkeypatch, capsys):
    """A torchrun line runs as one rank; test_journal.py tests several."""
    replace_load(monkeypatch, real_models(request))
    for command, shown in commands(page):
        if command.startswith("cat "):
            print(Path(command.removeprefix("cat ")).read_text(encoding="utf-8-sig"), end="")
        else:
            assert main(shlex.split(COMMAND.match(command)[1])) == 0, f"{command}\n{capsys.readouterr().err}"
        out, err = capsys.readouterr()
        assert_shows(shown, err + out)


@each(PAGES)
def test_no_command_goes_without_its_output(page):
    lines = [line for _, code in blocks(page, "sh", "bash") for line in code.splitlines()]
    assert list(filter(COMMAND.match, lines)) == []


def test_what_make_run_shows(folder, request, monkeypatch, capsys):
    [flags] = re.findall(r"python generate\.py (.*)", read(ROOT / "Makefile"))
    [(_, shown)] = blocks(ROOT / "README.md", "text")
    replace_load(monkeypatch, real_models(request))
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main([*shlex.split(flags), "--limit", "2"]) == 0
    assert_shows(shown.lstrip(), capsys.readouterr().out)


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


def test_readme_says_what_share_the_scripts_are():
    def lines(paths):
        return sum(len(read(path).splitlines()) for path in paths)

    scripts = lines(ROOT.glob("[a-z]*.py"))
    package = lines(path for pattern in ("*.py", "*.[ch]") for path in (ROOT / "nanobatch").rglob(pattern))
    [stated] = re.findall(r"(\d+)% of the source", read(ROOT / "README.md"))
    assert 100 * scripts / (scripts + package) == pytest.approx(int(stated), abs=1)
