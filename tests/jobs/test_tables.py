"""A table in, the same table out: Parquet, workbooks and gzip as input, and CSV, Parquet and workbooks as output."""

import csv
import gzip
import io
import json
import os
import random
import resource
import shutil
import signal
import sys
import zipfile
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from fake_backend import Fake, answer, read_results
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHEET_MAIN_NS
from test_journal import fork, interrupt, run_ranks, status

from nanobatch.jobs.inputs import formats
from nanobatch.jobs.outputs import columns, joining


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_csv(rows, name="in.csv"):
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def load_csv(name="out.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def save_book(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("in.xlsx")
    return book


def save_parquet(columns, **settings):
    pyarrow.parquet.write_table(table := pyarrow.table(columns), "in.parquet", **settings)
    return table


def save_lines(*rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "in.jsonl"


def with_json(request):
    """The prompt is what the model writes."""
    return [replace(result, text=request.prompt, json=json.loads(request.prompt)) for result in answer(request)]


def inputs(capsys):
    return [result["input"] for result in read_results(capsys.readouterr().out)]


# ------------------------------------------------------------------------------------------------------------- in


@pytest.mark.parametrize(
    "name, text", [("a.txt", "é\nb\n"), ("a.jsonl", '"é"\n"b"\n'), ("a.json", '["é", "b"]'), ("a.CSV", "prompt\né\nb")]
)
def test_gzip(name, text, monkeypatch):
    Path(f"{name}.gz").write_bytes(packed := gzip.compress(text.encode()))
    assert (fake := Fake())("--prompts", f"{name}.gz") == 0
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(packed)))
    assert fake("--prompts", "-", "--format", name[2:].lower()) == 0
    assert [request.prompt for request in fake.requests] == ["b", "é"] * 2


@pytest.mark.parametrize("name", ["in.txt.gz", "in.parquet", "in.xlsx"])
def test_a_damaged_file_is_refused(name, capsys):
    Path("in.txt.gz").write_bytes(gzip.compress("".join(f"{n}\n" for n in range(9999)).encode()))
    save_parquet({"prompt": ["a"] * 99}), save_book(a=[["prompt"], ["a"]])
    whole = Path(name).read_bytes()
    for damaged in whole[:-30], whole[:20] + bytes(len(whole) // 2) + whole[20 + len(whole) // 2 :]:
        Path(name).write_bytes(damaged)
        assert (fake := Fake())("--prompts", name) == 2 and not fake.loads
        assert capsys.readouterr().err.startswith(f"error: {name}")


def test_parquet_rows_have_options_chats_and_data_of_any_type(capsys):
    chat = [{"role": "user", "content": "Hi"}]
    data = {"day": [date(2024, 1, 2), None], "price": [Decimal("1.50"), None], "blob": [b"\xff", None]}
    save_parquet({"Prompt": ["a ", None], "messages": [None, chat], "max_tokens": [3.0, float("nan")], **data})
    assert (fake := Fake())("--prompts", "in.parquet", "--max-tokens", 9) == 0
    second, first = fake.requests
    assert (first.prompt, first.max_new_tokens, second.messages, second.max_new_tokens) == ("a ", 3, chat, 9)
    assert inputs(capsys)[0].items() >= {"day": "2024-01-02", "price": "1.50", "blob": "/w=="}.items()


def test_parquet_is_read_in_batches():
    draw = random.Random(0)
    save_parquet({"prompt": [draw.randbytes(1000).hex() for _ in range(8000)]}, use_dictionary=False)  # one row group
    before, held = pyarrow.total_allocated_bytes(), []
    fake = Fake(before=lambda request: held.append(pyarrow.total_allocated_bytes() - before))
    assert fake("--prompts", "in.parquet", "--limit", 600, "--output", "out.jsonl") == 0
    assert len(held) == 600 and max(held) < os.path.getsize("in.parquet") / 2


def test_a_workbook_is_read_as_excel_shows_it(capsys):
    header = [None, "Code", "Prompt ", "n", "day", "sum"]
    rows = [[None, 7, "a_x000D_\nb ", 2, date(2024, 1, 2), 0.1 + 0.2], [], [None, "007", 12]]
    book = save_book(data=[[], header, *rows])
    book["data"]["B3"].number_format = "000"
    book.save("in.xlsx")
    assert (fake := Fake())("--prompts", "in.xlsx") == 0
    assert [(request.prompt, request.n) for request in fake.requests] == [("12", 1), ("a\nb ", 2)]
    first, _, last = inputs(capsys)
    assert first == {"column 1": "", "Code": "007", "Prompt": "a\nb ", "n": 2, "day": "2024-01-02", "sum": 0.3}
    assert last == {"column 1": "", "Code": "007", "Prompt": 12, "n": "", "day": "", "sum": ""}


def rewrite_sheet(old, new):
    with zipfile.ZipFile("in.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile("in.xlsx", "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))


def test_a_formula_gives_its_saved_value_or_a_warning(capsys):
    save_book(a=[["prompt"], ["=1+1"], ["=2+2"]])
    rewrite_sheet(b"<f>1+1</f><v></v>", b"<f>1+1</f><v>2</v>")
    rewrite_sheet(b'<dimension ref="A1:A3"', b'<dimension ref="A1:A1"')  # as some programs write it
    assert (fake := Fake())("--prompts", "in.xlsx") == 0
    assert [request.prompt for request in fake.requests] == ["=2+2", "2"]
    assert "A3 has a formula but no value" in capsys.readouterr().err


def test_sheets(capsys, monkeypatch):
    save_book(one=[["prompt"], ["a"]], two=[["prompt"], ["b"]])
    assert (fake := Fake())("--prompts", "in.xlsx", "--quiet") == 0
    assert "of the sheets one, two only one is read; see --sheet" in capsys.readouterr().err
    assert fake("--prompts", "in.xlsx", "--sheet", "two", "--quiet") == 0 and not capsys.readouterr().err
    assert [request.prompt for request in fake.requests] == ["a", "b"]
    assert fake("--prompts", "in.xlsx", "--sheet", "three") == fake("--prompts", save_lines("a"), "--sheet", "one") == 2
    monkeypatch.setattr(formats, "MAX_WORKBOOK", 1000)
    assert fake("--prompts", "in.xlsx") == 2
    unknown, no_book, large = capsys.readouterr().err.splitlines()
    assert "one of one, two" in unknown and "leave out --sheet" in no_book and "the limit" in large


def test_a_table_behind_a_cover_sheet_and_one_without_a_header(capsys):
    save_book(cover=[["Reviews"], ["from", "March"]], data=[["id", "text"], [1, "a", "late"], [2, "b"]])
    assert (fake := Fake())("--prompts", "in.xlsx", "--template", "{text}") == 1  # "late" has no heading
    assert "only data is read" in capsys.readouterr().err
    assert fake("--prompts", "in.xlsx", "--template", "{2}{3}", "--no-header", "--sheet", "data") == 0
    assert [request.prompt for request in fake.requests] == ["b", None, "b", "alate", "text"]


def test_a_shared_string_is_unescaped_once(capsys):
    """Excel keeps texts in a table of their own, and saves _x1080_ as _x005F_x1080_."""
    save_book(a=[["prompt"], ["x"]])
    rewrite_sheet(b't="inlineStr"><is><t>x</t></is>', b't="s"><v>0</v>')
    kind = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    rewrite_sheet(b"</Types>", b'<Override PartName="/xl/texts.xml" ContentType="%s"/></Types>' % kind)
    with zipfile.ZipFile("in.xlsx", "a") as archive:
        texts = "<si><t>scan_x005F_x1080_b_x000A_x005F_</t></si>"
        archive.writestr("xl/texts.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{texts}</sst>')
    assert Fake()("--prompts", "in.xlsx") == 0 and inputs(capsys) == [{"prompt": "scan_x1080_b\nx005F_"}]


@pytest.mark.parametrize(
    "flags, package",
    [("in.parquet", "pyarrow"), ("in.xlsx", "openpyxl"), ("in.jsonl --output out.parquet", "pyarrow")],
)
def test_a_missing_extra_is_one_line_before_the_model_loads(flags, package, capsys, monkeypatch):
    save_parquet({"prompt": ["a"]}), save_book(a=[["prompt"], ["a"]]), save_lines("a")
    monkeypatch.setitem(sys.modules, package, None)
    assert (fake := Fake())("--prompts", *flags.split()) == 2 and not fake.loads
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith(f"pip install {package}")


def test_limit_reads_no_further(capsys):
    Path("in.json").write_text('["a", "b", "c", oops')
    job = ["--prompts", "in.json", "--output", "out.csv", "--resume"]
    interrupt(*job, "--limit", 2, at=0)
    assert Fake()(*job, "--limit", 2) == 0
    assert load_csv() == [["prompt", "text", "finish_reason"], ["a", "<a>", "stop"], ["b", "<b>", "stop"]]
    assert Fake()(*job) == 2 and "not valid JSON" in capsys.readouterr().err


# ------------------------------------------------------------------------------------------------------------ out


def test_csv_keeps_the_inputs_cells():
    cells = ["007", "1e5", "-5", "+1.50", "-0,7", " a ", "a, b", ' say "hi" ', "two\nlines", "四🦆", "", "NA", "'x"]
    rows = [["code", "prompt"], *([cell, f"p{at}"] for at, cell in enumerate(cells))]
    assert Fake()("--prompts", save_csv(rows), "--output", "out.CSV") == 0
    assert Path("out.CSV").read_bytes().startswith(b'\xef\xbb\xbf"code","prompt","text","finish_reason"\r\n')
    assert load_csv("out.CSV")[1:] == [[*row, f"<{row[1]}>", "stop"] for row in rows[1:]]


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "＝1", "-1e1+A1"])
def test_no_cell_of_a_csv_is_a_formula(formula):
    rows = save_lines({"prompt": json.dumps({formula + "k": formula}), formula: formula})

    def written(request):
        return [replace(with_json(request)[0], text=formula)]

    assert Fake(answer=written)("--prompts", rows, "--output", "out.csv") == 0
    header, row = load_csv()
    assert header[1:] == [f"'{formula}", "text", "finish_reason", f"'{formula}k"]
    assert row[1:] == [f"'{formula}", f"'{formula}", "stop", f"'{formula}"]


def test_a_clash_of_names_loses_no_column():
    written = json.dumps({"text": 1, "id": 2, "ID": 3, "tags": ["é"], "ok": True})
    rows = [["id", "Text", "result_text", "prompt"], ["a", "b", "c", written]]
    assert Fake(answer=with_json)("--prompts", save_csv(rows), "--output", "out.csv") == 0
    header, row = load_csv()
    assert header[:6] == [*rows[0], "result_result_text", "finish_reason"]
    assert header[6:] == ["json_text", "json_id", "json_json_ID", "tags", "ok"]
    assert row == [*rows[1], written, "stop", "1", "2", "3", '["é"]', "true"]


def test_samples_failures_and_unreadable_rows_get_columns():
    Path("in.jsonl").write_text('{"prompt": "a", "n": 2}\n{"id": 7, "prompt": "FAIL"}\n{oops\n"\\ud800"\n')
    for name in "out.csv", "out.parquet":
        assert Fake()("--prompts", "in.jsonl", "--output", name, "--temperature", 0) == 1
    header, *rows = load_csv()
    assert header == ["prompt", "n", "id", "text", "finish_reason", "sample", "error", "input"]
    assert rows[:3] == [
        ["a", "2", "", "<a>", "stop", "0", "", ""],
        ["a", "2", "", "<a>", "stop", "1", "", ""],
        ["FAIL", "", "7", "", "error", "0", "too long", ""],
    ]
    assert rows[3][-1] == "{oops" and rows[4][0] == "\\ud800"
    table = pyarrow.parquet.read_table("out.parquet")
    assert table.column_names == header and table["id"].to_pylist() == [None, None, 7, None, None]


def test_json_that_is_no_record_stays_in_one_column(monkeypatch):
    monkeypatch.setattr(columns, "MAX_FIELDS", 2)
    for written in ["[1]", "2"], ['{"a": 1, "b": 2}', '{"c": 3}']:
        assert Fake(answer=with_json)("--prompts", save_lines(*written), "--output", "out.csv", "--overwrite") == 0
        assert [row[3:] for row in load_csv()] == [["json"], *([text] for text in written)]


@pytest.mark.parametrize("flags, count, n", [([], 700, 1), (["--n", 2, "--temperature", 1, "--limit", 400], 400, 2)])
def test_parquet_columns_pass_through(flags, count, n):
    numbers = range(700)
    columns = {
        "code": [f"{number:03}" for number in numbers],
        "small": pyarrow.array([number % 7 or None for number in numbers], pyarrow.int8()),
        "when": pyarrow.array(numbers, pyarrow.timestamp("ns", "UTC")),
        "price": [Decimal(number) / 4 for number in numbers],
        "blob": [bytes([number % 256]) for number in numbers],
        "kind": pyarrow.array(["ab"[number % 2] for number in numbers]).dictionary_encode(),
        "text": ["=1+1"] * 700,
    }
    table = save_parquet(columns, row_group_size=300)
    assert Fake()("--prompts", "in.parquet", "--template", "{code}", "--output", "out.parquet", *flags) == 0
    out = pyarrow.parquet.read_table("out.parquet")
    expected = table.take([number for number in range(count) for _ in range(n)])
    assert out.select(list(columns)).combine_chunks().equals(expected)
    assert [text[:5] for text in out["result_text"].to_pylist()] == [f"<{code}>" for code in out["code"].to_pylist()]


@pytest.mark.parametrize(
    "values, kept",
    [
        (["007", None], True),
        ([1, 2.5], True),
        ([2**62 + 1, 1], True),
        ([[], [1], None], True),
        ([[{"role": "user", "content": None}], [{"content": "Hi", "role": "user"}]], True),
        ([1, "a", True], False),
        ([2**62 + 1, 0.5], False),
        ([2**64], False),
        ([{}], False),
        ([{"a": 1}, {"b": 2}], False),
        ([[1, "a"]], False),
        ([json.loads("[" * 99 + "]" * 99)], False),
    ],
)
def test_a_column_of_parquet_gets_the_type_that_holds_all_its_values(values, kept):
    values = [None] * 300 + values  # past the first batch
    rows = save_lines(*({"prompt": "a", "x": value} for value in values))
    assert Fake()("--prompts", rows, "--output", "out.parquet") == 0
    texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    assert pyarrow.parquet.read_table("out.parquet")["x"].to_pylist() == (values if kept else texts)


def test_parquet_from_spark_and_polars():
    metadata = {b"org.apache.spark.sql.parquet.row.metadata": b"its own list of columns", b"owner": b"me"}
    table = pyarrow.table({"prompt": pyarrow.array(["a", "b"], pyarrow.string_view())}, metadata=metadata)
    pyarrow.parquet.write_table(table, "in.parquet")
    assert Fake()("--prompts", "in.parquet", "--output", "out.parquet", "--n", 2) == 0
    out = pyarrow.parquet.read_table("out.parquet")
    assert out["prompt"].to_pylist() == list("aabb") and out.schema.metadata == {b"owner": b"me"}


def test_the_probability_of_a_label_is_a_column():
    fake = Fake(answer=lambda request: [replace(answer(request)[0], probability=0.75)])
    assert fake("--prompt", "a", "--output", "out.xlsx") == 0
    assert [[cell.value for cell in row[2:]] for row in load_book()] == [
        ["finish_reason", "probability"],
        ["stop", 0.75],
    ]


def test_a_workbooks_numbers_and_dates_reach_parquet():
    rows = [[1, datetime(2024, 1, 2, 3, 4), "a"], [None, None, "b"]]
    save_book(a=[["id", "when", "prompt"], *rows])
    assert Fake()("--prompts", "in.xlsx", "--output", "out.parquet") == 0
    assert [list(row.values())[:3] for row in pyarrow.parquet.read_table("out.parquet").to_pylist()] == rows


def load_book(name="out.xlsx"):
    [sheet] = openpyxl.load_workbook(name).worksheets
    return list(sheet.rows)


@pytest.mark.parametrize("seed", range(3))
def test_text_in_a_workbook_stays_that_text(seed):
    pieces = ["=", "1", "+A1", "@", "#N/A", " ", "\n", "\r", "\t", "\0", "\x1b", "_", "_x0041", "<&", "四🦆", "\uffff"]
    draw = random.Random(seed)
    texts = ["=1+1", "#N/A", "007", "TRUE", *("".join(draw.choices(pieces, k=draw.randint(1, 4))) for _ in range(200))]
    job = ["--prompts", save_lines(*({"=x": text, "prompt": text} for text in texts)), "--output", "out.xlsx"]
    fake = Fake(answer=lambda request: [replace(answer(request)[0], text=request.prompt)])
    assert fake(*job) == fake(*job, "--resume") == 0
    header, *rows = load_book()
    assert [cell.value for cell in header] == ["=x", "prompt", "text", "finish_reason"]
    assert [[unescape(cell.value) for cell in row[:3]] for row in rows] == [[text] * 3 for text in texts]
    assert {cell.data_type for row in [header, *rows] for cell in row} == {"s"} and rows[0][0].quotePrefix


def test_a_workbook_keeps_numbers_and_dates_where_excel_can():
    cells = [7, 0.1, 1e300, True, datetime(2024, 1, 2, 3, 4, 5), date(2024, 1, 2), time(3, 4), None]
    save_book(a=[["prompt", *"abcdefgh"], ["x", *cells]])
    job = ["--output", "out.xlsx", "--prompts"]
    assert Fake()(*job, "in.xlsx") == Fake()(*job, "in.xlsx", "--resume") == 0
    assert [cell.value for cell in load_book()[1][1:9]] == [*cells[:5], datetime(2024, 1, 2), *cells[6:]]
    rows = save_lines({"prompt": "x", "id": 2**60 + 1, "tags": ["é"], "nan": float("nan"), "a": 1 / 3, "b": 2.0**70})
    assert Fake()(*job, rows, "--overwrite") == Fake()(*job, rows, "--resume") == 0
    assert [cell.value for cell in load_book()[1][1:4]] == [str(2**60 + 1), '["é"]', None]


def test_what_excel_cannot_hold_is_named_and_no_result_is_lost(capsys):
    job = ["--prompts", save_lines({"prompt": "a", "notes": "\r" * 40_000}), "--output", "out.xlsx", "--quiet"]
    assert Fake()(*job) == Fake()(*job, "--resume") == 0
    assert "an input is cut to Excel's 32,767 characters" in capsys.readouterr().err
    save_lines("a" * 40_000)
    assert Fake()(*job, "--overwrite") == 2
    assert "'text' in line 2 has over 32,767 characters" in capsys.readouterr().err
    assert (fake := Fake())(*job, "--resume", "--output-format", "csv") == 0 and not fake.requests
    assert len(load_csv("out.xlsx")[1][1]) == 40_002


# --------------------------------------------------------------------------------------------------------- resume


@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx"])
def test_a_table_survives_ranks_a_kill_and_a_full_disk(kind, capfd):
    rows = [["id", "prompt"], *([f"{number:03}", "FAIL" if number == 3 else f"=p{number}"] for number in range(20))]
    job = ["--prompts", save_csv(rows), "--n", 2, "--temperature", 1, "--seed", 1, "--resume", "--output"]
    assert Fake()(*job, f"whole.{kind}") == 1
    assert run_ranks(2, *job, f"out.{kind}", die=9) == [0, -signal.SIGKILL]

    def cramped():
        def fill_up(*arguments):
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
            return original(*arguments)

        original, joining.Joined.rows = joining.Joined.rows, fill_up
        sys.stderr = io.StringIO()
        return Fake()(*job, f"out.{kind}") + ("size limit" in (said := sys.stderr.getvalue())) + ("--resume" in said)

    assert status(fork(cramped)) == 4 and not Path(f"out.{kind}").exists()
    assert (fake := Fake())(*job, f"out.{kind}") == fake(*job, f"out.{kind}") == 1
    assert not fake.requests and "is complete, with 2 failed" in capfd.readouterr().err
    assert Path(f"out.{kind}").read_bytes() == Path(f"whole.{kind}").read_bytes()
    assert sorted(name for name in os.listdir() if ".job.json" not in name) == [
        "in.csv",
        f"out.{kind}",
        f"whole.{kind}",
    ]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "xlsx"])
def test_resume_takes_nothing_less_than_the_whole_output_for_complete(kind):
    job = ["--prompts", save_lines("a", "b", {"prompt": "c", "n": 3}), "--output", f"out.{kind}", "--resume"]
    assert Fake()(*job) == Fake()(*job) == 0
    os.remove(f"out.{kind}.job.json")  # as earlier releases left it
    assert Fake()(*job) == 0 and Fake()(*job, "--n", 2) == 2
    whole = (output := Path(f"out.{kind}")).read_bytes()
    lines = whole.splitlines(keepends=True)
    for less in b"", whole[:-5], b"".join(lines[:-1]), b"".join(lines[:-2] + lines[-1:]), whole + lines[-1]:
        output.write_bytes(less)
        if kind in ("jsonl", "csv") or len(less) < len(whole):
            assert Fake()(*job) == 2 and output.read_bytes() == less
    output.write_bytes(whole)
    save_lines("a", "B", {"prompt": "c", "n": 3})
    assert Fake()(*job) == 2


def test_output_format_beats_the_name_and_is_remembered(capsys):
    job = ["--prompts", save_lines(*"abcdefgh"), "--output", "out.csv", "--quiet"]
    interrupt(*job, "--output-format", "jsonl", at=5)
    assert "warning" not in capsys.readouterr().err
    assert Fake()(*job, "--resume") == Fake()(*job, "--resume") == 0
    assert [result["input"] for result in read_results(Path("out.csv").read_text())] == list("abcdefgh")
    assert Fake()(*job, "--resume", "--output-format", "csv") == 2
    assert Fake()("--prompt", "a", "--output", "table", "--output-format", "csv") == 0
    assert load_csv("table")[1] == ["a", "<a>", "stop"]
    assert Fake()("--prompt", "a", "--output-format", "csv") == 2


@pytest.mark.parametrize("flags", [[], ["--output-format", "csv"]])
def test_a_job_of_the_first_release_resumes_as_it_began(flags, capsys):
    """Version 0.1 wrote this journal. To it, out.csv was JSON Lines, and min_tokens and grammar were data."""
    shutil.copytree(Path(__file__).parents[1] / "data/journal_v1_csv", ".", dirs_exist_ok=True)
    job = ["--prompts", "prompts.csv", "--output", "out.csv", "--temperature", 1, "--resume"]
    interrupt(*job, at=0)  # which adds a journal of its own
    assert "out.csv will hold JSON Lines" in capsys.readouterr().err
    assert (fake := Fake())(*job, *flags) == fake(*job, *flags) == 0
    assert [(request.index, request.seed, request.min_new_tokens) for request in fake.requests] == [(0, 5, 0)]
    if flags:
        ids = [row[0] for row in load_csv()[1:]]
    else:
        ids = [result["input"]["id"] for result in read_results(Path("out.csv").read_text())]
    assert ids == ["001", "002", "003", "004", "005"]
