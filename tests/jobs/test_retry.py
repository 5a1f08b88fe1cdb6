"""A finished job: the record of what made it, and --retry."""

import json
import os
import random
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet
import pytest
from fake_backend import Fake, answer, die_before_change, read_results
from test_batch_files import line, save
from test_journal import fork, status
from test_tables import load_book, load_csv, save_lines

from generate import main
from nanobatch import __version__

KINDS = ["jsonl", "csv", "xlsx", "parquet"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nanobatch.jobs.cli.check_job", lambda *_: None)  # the fake tokenizer cannot spell a constraint


def by_length(request):
    """A prompt needs as many tokens as it has characters, and each further sample one more. "=" needs --system."""
    if request.prompt == "=" and request.system is None:
        return answer(replace(request, error="no system"))
    results = []
    for result in answer(request):
        if result.error or len(request.prompt) + result.sample <= request.max_new_tokens:
            results.append(replace(result, json=None if result.error else {"size": len(request.prompt)}))
        else:
            results.append(replace(result, text=result.text[: request.max_new_tokens], finish_reason="length"))
    return results


def run(*flags, **fake_options):
    fake = Fake(answer=by_length, chat_model=True, **fake_options)
    fake.status = fake(*flags)
    return fake


def table(name):
    """Each row's cells that are not empty, by column."""
    if name.endswith(".jsonl"):
        return read_results(Path(name).read_text())
    if name.endswith(".parquet"):
        rows = pyarrow.parquet.read_table(name).to_pylist()
    else:
        header, *rows = load_csv(name) if name.endswith(".csv") else [[c.value for c in row] for row in load_book(name)]
        rows = [dict(zip(header, row, strict=True)) for row in rows]
    return [{name: cell for name, cell in row.items() if cell not in (None, "")} for row in rows]


def test_the_record_says_what_made_the_output(capsys):
    job = ["--prompts", save_lines("a", "b"), "--output", "out.csv", "--model", "m", "--revision", "r"]
    first = run(*job, "--template", "{prompt}!", "--choices", "x", "y")
    record = json.loads(Path("out.csv.job.json").read_text())
    assert (
        record.items()
        >= {"nanobatch": __version__, "model": "m", "revision": "r", "seed": first.requests[0].seed}.items()
    )
    assert (record["template"], record["options"]["choices"]) == ("{prompt}!", ["x", "y"])
    before = Path("out.csv").read_bytes()
    capsys.readouterr()
    other = run(*job, "--template", "{prompt}?", "--choices", "x", "z", "--resume")
    assert other.status == 2 and not other.loads and Path("out.csv").read_bytes() == before
    [error] = capsys.readouterr().err.splitlines()
    assert "--template was '{prompt}!' and is now '{prompt}?'; --choices was ['x', 'y'] and is now ['x', 'z']" in error
    assert run(*job, "--template", "{prompt}!", "--choices", "x", "y", "--resume", "--batch-size", 3).status == 0


@pytest.mark.parametrize(
    "old, new", [('"version": 2', '"version": 3'), ('"options"', '"o"'), ("{", ""), ("[]\n}", "1}")]
)
def test_a_damaged_or_newer_record_is_named(old, new, capsys):
    job = ["--prompts", save_lines("abc"), "--output", "out.jsonl", "--max-tokens", 1, "--quiet"]
    run(*job)
    (record := Path("out.jsonl.job.json")).write_text(record.read_text().replace(old, new))
    assert run(*job, "--resume").status == run(*job, "--retry").status == 2
    assert capsys.readouterr().err.count("out.jsonl.job.json is damaged, or is from a newer") == 2
    assert run(*job, "--overwrite").status == run(*job, "--resume").status == 0


def test_a_version_1_record_is_read():
    shutil.copytree(Path(__file__).parents[1] / "data/job_v1", ".", dirs_exist_ok=True)
    job = ["--prompts", "prompts.txt", "--output", "out.jsonl", "--temperature", 1, "--max-tokens"]
    assert [run(*job, limit, "--resume").status for limit in (1, 2, 3)] == [0, 0, 2]
    assert [(request.index, request.seed) for request in run(*job, 3, "--retry").requests] == [(2, 5)]


def released(name):
    """Copy a job that a release wrote with `by_length`, and give its flags. Its rows are a, abcd, nothing and ab."""
    data = Path(__file__).parents[1] / "data"
    shutil.copytree(data / name, ".", dirs_exist_ok=True)
    return ["--prompts", "in.csv", "--template", "{q}", "--model", data / "packed_v1", "--temperature", 1, "--output"]


@pytest.mark.parametrize("name", ["killed.csv", "out.csv", "out.xlsx", "out.parquet"])
def test_a_table_of_release_0_2_goes_on_under_its_own_rules(name):
    """Its template is raw text, an empty row is answered, and it runs in floats. All stays so from run to run."""
    job = [*released("job_v1_tables"), name]
    runs = [run(*job, "--max-tokens", 2, "--resume")]
    kept = table(name)
    for row in "5,abc,20\n", "6,,0\n":
        Path("in.csv").write_text(Path("in.csv").read_text() + row)
        runs.append(run(*job, "--max-tokens", 9, "--retry"))
    assert [fake.indices for fake in runs] == [[0, 1] if name == "killed.csv" else [], [1, 4], [5]]
    assert {(r.journal_version, r.chat, r.seed) for fake in runs for r in fake.requests} == {(1, False, 5)}
    assert {load["quantize"] for fake in runs for load in fake.loads} == {None}
    rows = table(name)
    assert [rows[at] for at in (0, 2, 3)] == [kept[at] for at in (0, 2, 3)]
    assert [int(row["size"]) for row in rows] == [1, 4, 0, 2, 3, 0] and not list(Path().glob("*.old*"))


def test_a_version_2_record_and_journal_are_read():
    """The first two rows had finished, a reader added a note, and the run for the other two was killed."""
    fake = run(*released("job_v2"), "out.csv", "--max-tokens", 2, "--resume")
    assert [(r.index, r.seed, r.chat, r.now.year) for r in fake.requests] == [(2, 5, True, 2026)]
    assert fake.status == 1 and fake.loads[0]["quantize"] == "int16"
    assert [(row.get("size"), row.get("error")) for row in table("out.csv")] == [
        ("1", "a note"), (None, None), (None, None), ("2", None),
    ]  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_a_retry_gives_what_a_job_with_its_flags_would(kind, seed):
    draw = random.Random(seed)
    rows = [
        {"id": f"-{i}a", "prompt": draw.choice(["=", "=\n", "abc", "abcd"]), "n": draw.choice([1, 1, 2])}
        for i in range(6)
    ]
    job = ["--prompts", save_lines(*rows), "--temperature", 1, "--output"]
    first = run(*job, out := f"out.{kind}", "--max-tokens", draw.randint(1, 3))
    bad = [request.index for request in first.requests if {r.finish_reason for r in by_length(request)} != {"stop"}]
    if seed % 3 == 0:  # as the first release left it
        os.remove(f"{out}.job.json")
        job = ["--seed", first.requests[0].seed, *job]
    again = run(*job, out, "--max-tokens", 9, "--system", "s", "--retry")
    assert (again.status, again.indices) == (0, sorted(bad))
    run(*job, f"whole.{kind}", "--max-tokens", 9, "--system", "s", "--seed", first.requests[0].seed)
    assert table(out) == table(f"whole.{kind}")
    assert (
        not run(*job, out, "--retry").loads
        and run(*job, out, "--max-tokens", 9, "--system", "s", "--resume").status == 0
    )


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_the_other_results_stay_byte_for_byte(kind, capsys):
    rows = save_lines("é", {"prompt": "ab", "n": 2}, "=", "abcd", "FAIL")
    job = ["--prompts", rows, "--output", f"out.{kind}", "--temperature", 1, "--quiet"]
    assert run(*job, "--max-tokens", 2, "--seed", 1).status == 1
    before = Path(f"out.{kind}").read_bytes().splitlines()
    assert run(*job, "--max-tokens", 9, "--seed", 2, "--system", "s", "--retry").status == 1
    after = Path(f"out.{kind}").read_bytes().splitlines()
    assert [old == new for old, new in zip(before, after, strict=True)][-6:] == [True, True, False, False, False, True]
    assert "will not be like the others: --system was not given and is now 's'\n" in capsys.readouterr().err
    [retry] = json.loads(Path(f"out.{kind}.job.json").read_text())["retries"]
    assert (retry["seed"], retry["options"]["max_new_tokens"]) == (2, 9)


def test_beams_are_replaced_together():
    job = ["--prompts", save_lines("a"), "--output", "out.jsonl", "--n", 2, "--num-beams", 2, "--temperature", 1]
    run(*job, "--max-tokens", 1, "--seed", 1), run(*job, "--seed", 2, "--retry")
    assert [result["seed"] for result in table("out.jsonl")] == [2, 2]


def test_a_field_of_json_named_error_is_not_mixed_up_with_a_failure():
    def with_error_field(request):
        return [replace(result, json=None if result.error else {"error": "none"}) for result in answer(request)]

    job = ["--prompts", save_lines("a", "FAIL"), "--output", "out.csv"]
    Fake(answer=with_error_field)(*job)
    before = table("out.csv")
    assert Fake(answer=with_error_field)(*job, "--retry") == 1 and table("out.csv") == before


def test_a_batch_file():
    save(line("a", prompt="a"), line("b", prompt=["a", "abc"]), "{oops", line("d", prompt="abcd"))
    job = ["--prompts", "in.jsonl", "--output", "out.jsonl"]
    assert run(*job, "--max-tokens", 2).status == 1
    before = Path("out.jsonl").read_bytes().splitlines()
    assert (again := run(*job, "--max-tokens", 3, "--retry")).status == 1 and again.indices == [1, 2, 3, 5]
    assert Path("out.jsonl").read_bytes().splitlines()[0] == before[0]
    bodies = [answer["response"]["body"] for answer in table("out.jsonl")]
    reasons = [[choice["finish_reason"] for choice in body.get("choices", [])] for body in bodies]
    assert reasons == [["stop"], ["stop", "stop"], [], ["length"]]


@pytest.mark.parametrize(
    "flags, cause",
    [("--model m", "--model"), ("--template {prompt}", "--template"), ("--n 2", "--n was 1"), ("--limit 1", "--limit")]
    + [("--prompts other.txt", "none of the results"), ("--output-format csv", "holds jsonl")],
)
def test_a_retry_refuses_another_job(flags, cause, capsys):
    job = ["--prompts", save_lines("a", "abc"), "--output", "out.jsonl", "--quiet"]
    run(*job, "--max-tokens", 2)
    Path("other.txt").write_text("x\nxyz\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert (again := run(*job, "--retry", *flags.split())).status == 2 and not again.loads
    assert cause in capsys.readouterr().err and before == {path: path.read_bytes() for path in Path().iterdir()}


def test_unfinished_jobs_and_retries_are_not_confused(capsys):
    def stop_at_2(request):
        if request.index == 2:
            signal.raise_signal(signal.SIGINT)

    job = ["--prompts", save_lines("a", *["abc"] * 4), "--output", "out.jsonl", "--quiet", "--max-tokens"]
    assert run(*job, 2, before=stop_at_2).status == 130
    assert run(*job, 2, "--retry").status == 2 and "finish it with --resume" in capsys.readouterr().err
    assert run(*job, 2, "--resume").status == 0
    assert run(*job, 3, "--retry", before=stop_at_2).status == 130
    assert run(*job, 4, "--retry").status == 2 and "drop the unfinished --retry" in capsys.readouterr().err
    assert run(*job, 3, "--resume").indices == [1, 2]
    assert {result["finish_reason"] for result in table("out.jsonl")} == {"stop"}


@pytest.mark.parametrize(
    "first, again, cause",
    [
        ("--regex a+", "", "--regex was 'a+' and is now not given"),
        ("--system s --stop x", "--stop x", "--system was 's'"),
        ("--quantize int8", "", "--quantize was 'int8'"),
        ("--max-tokens 300", "", "--max-new-tokens was 300 and is now 256"),
        ("--regex a+ --temperature 1", "--choices a b --temperature 0", None),
    ],
)
def test_a_retry_refuses_a_forgotten_flag_and_takes_a_changed_one(first, again, cause, capsys):
    job = ["--prompts", save_lines("a" * 400), "--output", "out.jsonl"]
    run(*job, *first.split())
    assert run(*job, *again.split(), "--retry").status == (2 if cause else 0)
    assert (cause or "will not be like the others") in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_a_retry_that_is_killed_anywhere_never_loses_the_output(kind):
    job = ["--prompts", save_lines(*["a", "abc", "abcd", "="] * 2), "--output", f"out.{kind}", "--temperature", 1]
    retry = [*job, "--max-tokens", 3, "--retry"]
    run(*job, "--max-tokens", 2)
    files = [Path(f"out.{kind}"), Path(f"out.{kind}.job.json")]
    old = [path.read_bytes() for path in files]
    run(*retry)
    new = [path.read_bytes() for path in files]

    for nth in range(100):
        for path, content in zip(files, old, strict=True):
            path.write_bytes(content)
        ended = status(fork(lambda nth=nth: die_before_change(nth) or run(*retry).status, TMPDIR=os.getcwd()))
        assert files[0].read_bytes() in (old[0], new[0])
        assert run(*retry).status == 1 and [path.read_bytes() for path in files] == new
        if ended != -signal.SIGKILL:
            break
    assert ended == 1 and nth > 8 and not Path(f"out.{kind}.journal").exists()


def test_several_ranks_share_a_retry():
    job = ["--prompts", save_lines(*["a", "abc", "abcd"] * 4), "--temperature", 1, "--output"]
    seed = run(*job, "out.jsonl", "--max-tokens", 2).requests[0].seed
    ranks = [fork(lambda: run(*job, "out.jsonl", "--retry").status, RANK=rank, WORLD_SIZE=3) for rank in range(3)]
    assert list(map(status, ranks)) == [0, 0, 0]
    run(*job, "whole.jsonl", "--seed", seed)
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_with_a_model(tiny_folder):
    rows = save_lines("Once", "long " * 5000, {"prompt": "Count:", "regex": r"\d"})
    job = ["--model", str(tiny_folder), "--prompts", rows, "--temperature", "1", "--seed", "3", "--output"]
    more = ["--max-tokens", "8", "--max-prompt-tokens", "20"]
    assert main([*job, "out.jsonl", "--max-tokens", "3"]) == 1
    assert main([*job, "out.jsonl", *more, "--retry"]) == main([*job, "whole.jsonl", *more]) == 0
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
