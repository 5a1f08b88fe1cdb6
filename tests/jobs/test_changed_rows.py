"""A result belongs to its row's content: rows come, go and move between runs, and a reader works on the output."""

import json
import os
import random
import signal
from collections import Counter
from dataclasses import replace
from datetime import date
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from fake_backend import Fake, answer, die_before_change
from openpyxl.comments import Comment
from openpyxl.styles import Font
from test_batch_files import line, save
from test_journal import fork, interrupt, run_ranks, status
from test_retry import KINDS, run, table
from test_tables import load_csv, save_book, save_csv, save_lines, save_parquet


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_prompts(*prompts):
    return save_csv([["prompt"], *([prompt] for prompt in prompts)])


def texts(name):
    """Each prompt's texts, in order."""
    found = {}
    for row in table(name):
        found.setdefault(row.get("input", row)["prompt"], []).append(row.get("text"))
    return found


def edit(name, change):
    """As a reader would: `change` gets the rows as dicts, and returns them."""
    if name.endswith(".jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, change(table(name)))))
        return
    names = list(dict.fromkeys(key for row in table(name) for key in row))
    rows = change([dict.fromkeys(names) | row for row in table(name)])
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    elif name.endswith(".csv"):
        save_csv(cells, name)
    else:
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(name)


def beside():
    return sorted(name for name in os.listdir() if ".old" in name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_unchanged_rows_keep_their_results_and_only_the_others_run(kind, seed, capsys):
    draw, out, n = random.Random(seed), f"out.{kind}", 1 + seed % 2
    job = ["--prompts", "in.csv", "--output", out, "--temperature", 1, "--n", n, "--resume"]
    rows, before = ["first"], {}
    for week in range(4):
        earlier = Counter(rows if week else [])
        rows = [row for row in rows if row == "first" or draw.random() < 0.8] + draw.choices("abcdefg", k=4)
        draw.shuffle(rows)
        save_prompts(*rows)
        assert (fake := Fake())(*job) == 0
        new, gone = Counter(rows) - earlier, earlier - Counter(rows)
        assert Counter(request.prompt for request in fake.requests) == new
        counts = f"{len(rows) - new.total()} kept, {new.total()} to run, {gone.total()} gone\n"
        assert (counts in capsys.readouterr().err) == (week > 0)
        assert [row.get("input", row)["prompt"] for row in table(out)] == [row for row in rows for _ in range(n)]
        for prompt, now in texts(out).items():
            then = before.get(prompt, [])
            assert now[: len(then)] == then[: len(now)] and len(set(now)) == len(now)
        if gone:
            assert texts(beside()[-1]) == before
        before = texts(out)
    assert kind != "jsonl" or [row["index"] for row in table(out)] == sorted([*range(len(rows))] * n)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_trial_and_then_the_rest_give_the_file_of_one_run(kind, is_killed):
    job = ["--prompts", save_prompts(*"aaabaaabaaab"), "--temperature", 1, "--seed", 1, "--output"]
    if is_killed:
        interrupt(*job, f"out.{kind}", "--limit", 8, at=5)
    else:
        assert Fake()(*job, f"out.{kind}", "--limit", 6) == 0
    assert (fake := Fake())(*job, f"out.{kind}", "--resume") == Fake()(*job, f"whole.{kind}") == 0
    assert len(fake.requests) == 6 and not beside()
    assert Path(f"out.{kind}").read_bytes() == Path(f"whole.{kind}").read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_job_goes_on_under_ranks_with_other_rows(kind):
    job = ["--prompts", save_prompts(*"abcdefgh"), "--output", f"out.{kind}", "--temperature", 1]
    first = interrupt(*job, at=5)
    done = {request.prompt: [answer(request)[0].text] for request in first.requests}
    save_prompts(*"xyhgfedcb")
    assert run_ranks(2, *job, "--resume", die=5) == [0, -signal.SIGKILL]
    save_prompts(*"zxyhgfedcb")
    assert run_ranks(3, *job, "--resume") == [0, 0, 0]
    assert list(texts(f"out.{kind}")) == list("zxyhgfedcb")
    assert texts("out.old1.jsonl") == {"a": done.pop("a")} and texts(f"out.{kind}").items() >= done.items()


@pytest.mark.parametrize("kind", KINDS)
def test_a_readers_cells_follow_their_rows(kind):
    out = f"out.{kind}"
    job = ["--prompts", save_prompts("a", "abc", "FAIL", "b"), "--output", out, "--max-tokens"]
    run(*job, 2)

    def annotate(rows):
        notes = [{"note": f"- see {row.get('input', row)['prompt']}", **row} for row in reversed(rows)]
        return [row | {"text": "mended"} if row["text"] == "<b>" else row for row in notes]

    edit(out, annotate)
    edited = Path(out).read_bytes()
    assert not run(*job, 2, "--resume").loads and Path(out).read_bytes() == edited
    save_prompts("new", "b", "FAIL", "abc", "a")
    assert run(*job, 9, "--retry").indices == [0, 2, 3]
    assert [(row.get("note"), row.get("text")) for row in table(out)] == [
        (None, "<new>"), ("- see b", "mended"), ("- see FAIL", None), ("- see abc", "<abc>"), ("- see a", "<a>"),
    ]  # fmt: skip
    assert beside() == ["out.old1.xlsx"] * (kind == "xlsx")


def test_a_readers_column_with_the_name_of_a_results_is_not_taken():
    job = ["--prompts", save_prompts("abc"), "--output", "out.csv"]
    run(*job, "--max-tokens", 2)
    edit("out.csv", lambda rows: [row | {"error": "typo", "size": "=1+1"} for row in rows])
    Path("out.csv").write_bytes(Path("out.csv").read_bytes().replace(b",", b";").rstrip() + b";no heading\r\n\r\n")
    save_prompts("abc", "FAIL")
    assert run(*job, "--retry").status == 1
    assert load_csv()[:2] == [
        ["prompt", "text", "finish_reason", "error", "size", "", "json_size", "result_error"],
        ["abc", "<abc>", "stop", "typo", "=1+1", "no heading", "3", ""],
    ]


def test_a_workbook_keeps_comments_styles_formulas_and_sheets():
    job = ["--prompts", save_prompts("a", "abc"), "--output", "out.xlsx"]
    run(*job, "--max-tokens", 2)
    book = openpyxl.load_workbook("out.xlsx")
    sheet = book.active
    sheet["B3"].comment, sheet["A3"].font, sheet["F3"] = Comment("Cut?", "me"), Font(bold=True), "=LEN(B3)"
    sheet["A3"].hyperlink = "notes.html"
    book.create_sheet("notes", 0)["A1"] = "mine"
    book.save("out.xlsx")
    for rows in ["abc", "new", "a"], ["more", "new", "a", "abc"]:
        save_prompts(*rows)
        assert run(*job, "--retry").status == 0
        book, at = openpyxl.load_workbook("out.xlsx"), rows.index("abc") + 2
        prompt, text, *_, formula = book["results"][at]
        assert (text.value, text.comment.text, formula.value) == ("<abc>", "Cut?", f"=LEN(B{at})")
        assert prompt.font.bold and prompt.hyperlink.target == "notes.html" and book["notes"]["A1"].value == "mine"
        assert [cell.value for cell in book["results"]["B"][1:]] == [f"<{row}>" for row in rows]


def test_parquet_keeps_the_type_of_a_readers_column_and_knows_rows_of_any_type():
    rows = [
        {"prompt": "a", "x": 1, "y": {"p": 1, "q": 2.0}, "z": 1.0},
        {"prompt": "b", "x": 2.5, "y": {"q": 1, "p": 0}},
    ]
    rows += [{"prompt": "c", "z": {"b": 1, "a": 2}}, [True]]
    job = ["--prompts", save_lines(*rows), "--output", "out.parquet", "--resume"]
    Fake()(*job)
    price = pyarrow.array([Decimal("1.50")] * 4)
    pyarrow.parquet.write_table(pyarrow.parquet.read_table("out.parquet").append_column("price", price), "out.parquet")
    save_lines("d", *rows)
    assert (fake := Fake())(*job) == 1 and fake.indices == [0]
    assert pyarrow.parquet.read_table("out.parquet")["price"].to_pylist() == [None, *price.to_pylist()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["in.xlsx", "in.parquet"])
def test_dates_and_numbers_are_known_again_and_a_new_column_edits_only_its_rows(kind, source):
    def save_rows(*rows):
        save_book(a=[list(rows[0]), *(list(row.values()) for row in rows)])
        save_parquet({name: [row[name] for row in rows] for name in rows[0]})

    rows = [{"prompt": "=a", "day": date(2024, 1, day), "share": day / 3, "ok": day == 1} for day in (1, 2, 3)]
    job = ["--prompts", source, "--output", f"out.{kind}", "--resume"]
    save_rows(*rows)
    Fake()(*job)
    save_rows(*({"max_tokens": limit} | row for limit, row in zip([None, None, 5], reversed(rows), strict=True)))
    assert (fake := Fake())(*job) == 0 and [(r.index, r.max_new_tokens) for r in fake.requests] == [(2, 5)]


def test_an_edit_past_what_a_workbook_holds_is_an_edit():
    job = ["--prompts", "in.jsonl", "--output", "out.xlsx", "--template", "{id}", "--resume"]
    for ends, ran in ("ab", [0, 1]), ("ac", [1]):
        save_lines(*({"id": at, "notes": "_x0041_" * 6000 + end} for at, end in enumerate(ends)))
        assert (fake := Fake())(*job) == 0 and fake.indices == ran


@pytest.mark.parametrize("kind", KINDS)
def test_a_mended_row_runs_and_a_failure_names_the_line_where_it_now_stands(kind):
    job = ["--prompts", "in.csv", "--output", f"out.{kind}", "--resume"]
    Path("in.csv").write_text("id,prompt\n1,FAIL\n2,b,c\n3,\n")
    assert Fake()(*job) == 1
    Path("in.csv").write_text("id,prompt\n3,\n2,b,c\n1,short\n")
    assert (fake := Fake())(*job) == 1 and fake.indices == [2] and not beside()
    assert [row.get("error", "")[:6] for row in table(f"out.{kind}")] == ["line 2", "line 3", ""]


def test_a_batch_file_may_change_too():
    job = ["--prompts", "in.jsonl", "--output", "out.jsonl", "--resume"]
    save(line("a", prompt="a"), line("b", prompt="b"))
    Fake()(*job)
    before = table("out.jsonl")
    save(line("c", prompt="c"), line("b", prompt="b"), line("a", prompt="a"))
    assert (fake := Fake())(*job) == 0 and fake.indices == [0] and table("out.jsonl")[1:] == before[::-1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("slip, cause", [("--prompts other.txt", "none of the results"), ("--limit 2", "would drop")])
def test_a_slip_that_would_drop_many_results_is_refused(kind, is_killed, slip, cause, capsys):
    job = ["--prompts", save_prompts(*"abcdef"), "--output", f"out.{kind}"]
    interrupt(*job, at=5) if is_killed else Fake()(*job)
    Path("other.txt").write_text("x\ny\n")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert (fake := Fake())(*job, "--resume", *slip.split()) == 2 and not fake.loads
    assert cause in capsys.readouterr().err and before == {path: path.read_bytes() for path in before}


def test_what_a_reader_saves_while_the_job_runs_is_kept():
    job = ["--prompts", save_prompts("a"), "--output", "out.csv", "--resume"]
    Fake()(*job)
    save_prompts("a", "b")
    assert Fake(before=lambda _: edit("out.csv", lambda rows: [row | {"note": "hm"} for row in rows]))(*job) == 0
    assert [row.get("note") for row in table("out.csv")] == ["hm", None]


@pytest.mark.parametrize("kind", KINDS)
def test_a_retry_that_fails_keeps_the_cut_text(kind):
    job = ["--prompts", save_prompts("a", "abc"), "--output", f"out.{kind}"]
    run(*job, "--max-tokens", 2)
    before = table(f"out.{kind}")
    assert Fake(answer=lambda request: answer(replace(request, error="no room")))(*job, "--retry") == 1
    assert table(f"out.{kind}") == before


def test_files_beside_a_private_output_are_private():
    job = ["--prompts", save_prompts("a", "b"), "--output", "out.csv"]
    Path("out.csv").touch(0o600)
    modes = []
    Fake(before=lambda _: modes.append(os.stat("out.csv.journal").st_mode))(*job, "--overwrite")
    save_prompts("a")
    assert Fake()(*job, "--resume") == 0
    modes += [os.stat(name).st_mode for name in ("out.csv", "out.csv.job.json", "out.old1.csv")]
    assert [mode & 0o077 for mode in modes] == [0] * 5


def test_an_output_that_is_open_in_excel_is_named(capsys, monkeypatch):
    def held(source, target, real=os.replace):
        if Path(target).name == "out.csv":
            raise PermissionError(13, "Access is denied", str(source))
        real(source, target)

    job = ["--prompts", save_prompts("a"), "--output", "out.csv", "--resume"]
    Fake()(*job)
    save_prompts("a", "FAIL")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", held)
        assert Fake()(*job) == 2 and "out.csv; close it" in capsys.readouterr().err
    assert (fake := Fake())(*job) == 1 and not fake.loads
    assert load_csv()[0] == ["prompt", "text", "finish_reason", "error"]


def test_an_update_that_is_killed_anywhere_loses_nothing():
    job = ["--prompts", save_prompts("a", "b", "a"), "--output", "out.csv", "--temperature", 1, "--resume"]
    Fake()(*job)
    old = {path: path.read_bytes() for path in map(Path, ["out.csv", "out.csv.job.json"])}
    save_prompts("FAIL", "a", "c", "a", "a")
    Fake()(*job)
    new = Path("out.csv").read_bytes()
    for nth in range(100):
        for path, content in old.items():
            path.write_bytes(content)
        os.remove("out.old1.csv")
        ended = status(fork(lambda nth=nth: die_before_change(nth) or Fake()(*job)))
        assert Fake()(*job) == 1 and Path("out.csv").read_bytes() == new
        assert [Path(name).read_bytes() for name in beside()] == [old[Path("out.csv")]]
        if ended != -signal.SIGKILL:
            break
    assert ended == 1 and nth > 8
