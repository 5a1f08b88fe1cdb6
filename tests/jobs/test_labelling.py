"""What a labeller brings: a title above the header, empty cells, a template in a file, a Python type."""

import json
import sys
from pathlib import Path

import pytest
from fake_backend import Fake, read_results
from test_tables import save_book, save_lines

from generate import main
from nanobatch import generate
from nanobatch.request.reading import job_defaults, make_request


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def prompts(fake):
    return [request.prompt for request in sorted(fake.requests, key=lambda request: request.index)]


TITLES = ["Report", "Report{s}{s}\n{s}{s}", "Reviews, March 2024", '15" laptops; all, new', '"Report', "a{s}b{s}c\n"]
TITLES += ["\n# exported today\n# by{s}someone", "Write a prompt for each"]


@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("column, flags", [("Prompt", []), ("Review Text", ["--template", "{review_text} {{x}} {}"])])
def test_a_title_above_the_header_is_skipped_and_named_once(title, separator, column, flags, capsys):
    table = f'id{separator}{column}\n1{separator}"a,\nb"\n2{separator}prompt\n'
    Path("clean.csv").write_text(table)
    Path("titled.csv").write_text(above := title.format(s=separator) + "\n")
    with open("titled.csv", "a") as file:
        file.write(table)
    assert Fake()("--prompts", "clean.csv", "--output", "a.csv", "--quiet", *flags) == 0
    assert capsys.readouterr().err == ""
    assert Fake()("--prompts", "titled.csv", "--output", "b.csv", "--quiet", *flags) == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert f"the header is line {len(above.splitlines()) + 1};" in warning
    assert Path("a.csv").read_bytes() == Path("b.csv").read_bytes()


def test_a_title_in_a_workbook_and_below_sep(capsys):
    save_book(
        a=[["Report", None, None, "a note far to the right"], [], ["id", "prompt", "more"], [1, "a"], [2, "b", 3]]
    )
    Path("in.csv").write_text("sep=:\nReport\nid:prompt\n1:a\n2:b\n")
    for name in "in.xlsx", "in.csv":
        assert (fake := Fake())("--prompts", name) == 0 and prompts(fake) == ["a", "b"]
        assert capsys.readouterr().err.count("the header is line 3") == 1


def test_a_header_of_several_lines_is_no_title(capsys):
    Path("in.csv").write_text('id,"long\nname",prompt\n1,x,a\n')
    assert (fake := Fake())("--prompts", "in.csv", "--quiet") == 0 and prompts(fake) == ["a"]
    assert capsys.readouterr().err == ""


def test_empty_cells_under_a_template_are_counted_once(capsys):
    Path("in.csv").write_text('id,text,note\n1,a,\n2,,x\n3," ",x\n4,0,\n')
    assert (fake := Fake())("--prompts", "in.csv", "--template", "{id}: {text}", "--output", "o.csv", "--quiet") == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert "2 of 4 rows" in warning and "line 3: {text} is empty" in warning
    assert prompts(fake) == ["1: a", "2: ", "3:  ", "4: 0"]


def test_a_row_that_gives_the_template_nothing_fails_and_is_named_by_its_line(capsys):
    Path("in.csv").write_text("id,text\n1,a\n\n2,\n")
    assert Fake()("--prompts", "in.csv", "--template", "{text} Mood:", "--quiet") == 1
    out, err = capsys.readouterr()
    assert [result["text"] for result in read_results(out)] == ["<a Mood:>", None]
    assert err.startswith("warning: line 4 failed: ") and err.count("line") == 1


def test_other_kinds_of_prompt_in_files():
    chat = [{"role": "user", "content": "Hi"}]
    rows = save_lines([1, 2], chat, {"prompt": chat}, {"prompt_token_ids": [3]})
    Path("in.csv").write_text('id,prompt_token_ids\n1,"[4, 5]"\n')
    assert (fake := Fake())("--prompts", "in.csv") == fake("--prompts", rows, "--top-k", "-1") == 0
    given = [request.prompt_ids or request.messages for request in fake.requests]
    assert given == [[4, 5], [3], chat, chat, [1, 2]] and fake.requests[-1].top_k == 0


def test_in_python_a_template_may_be_a_file(tiny):
    Path("t.txt").write_bytes("\ufeffQ: {q}\r\nA:\r\n".encode())
    for template in "t.txt", Path("t.txt"):
        assert make_request({"q": "é"}, 0, job_defaults(template=template)).prompt == "Q: é\nA:"
    [result] = generate(*tiny, [{"q": "a"}], template="t.txt", max_new_tokens=1, chat=False)
    assert tiny[1].decode(result.prompt_ids) == "Q: a\nA:"
    for content, cause in [(b"Q:", "t.txt has no {column}"), (b"\xe9 {q}", "not UTF-8")]:
        Path("t.txt").write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            job_defaults(template="t.txt")
    with pytest.raises(FileNotFoundError):
        job_defaults(template=Path("missing.txt"))


TYPES = """
from __future__ import annotations
from typing import Literal
from pydantic import BaseModel, field_validator
from limits import WORST

class Stars(BaseModel):
    n: Literal[1]

class Review(BaseModel):
    stars: Stars

class Picky(Review):
    @field_validator("stars")
    def not_the_worst(cls, stars):
        assert stars.n != WORST, "too few stars"
"""


@pytest.mark.parametrize("module", ["schema", "./schema.py", "shop.kinds"])  # the first is also a folder of ours
def test_json_schema_names_a_python_type(module, tiny_folder, capsys):
    Path("shop").mkdir()
    for name, text in {"schema.py": TYPES, "shop/kinds.py": TYPES, "limits.py": "WORST = 1"}.items():
        Path(name).write_text(text)
    job = ["--model", str(tiny_folder), "--prompt", "a", "--output", "out.jsonl", "--json-schema"]
    assert main([*job, f"{module}:Review"]) == main([*job, f"{module}:Review", "--resume"]) == 0
    assert json.loads(read_results(Path("out.jsonl").read_text())[0]["text"]) == {"stars": {"n": 1}}
    assert main([*job, f"{module}:Picky", "--overwrite"]) == 1
    assert "too few stars" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, cause",
    [("nowhere:A", "No module named 'nowhere'"), ("json:A", "no attribute 'A'"), ("json:loads", "must be a Pydantic")]
    + [("broken:A", "ZeroDivisionError"), ("no.py:A", "No such file")],
)
def test_a_type_that_cannot_be_had_is_one_line(name, cause, capsys):
    Path("broken.py").write_text("1 / 0")
    assert (fake := Fake())("--prompt", "a", "--json-schema", name) == 2 and not fake.loads
    [line] = capsys.readouterr().err.splitlines()
    assert name in line and cause in line
