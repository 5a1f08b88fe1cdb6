"""Long jobs: however one is stopped, resumed or shared among ranks, it ends with the same file."""

import errno
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import fake_backend
import pytest
from fake_backend import Fake, die_at, read_results

from generate import main
from nanobatch.jobs.journal import journal, ranks

ROWS = 40
OUT, FOLDER = Path("out.jsonl"), Path("out.jsonl.journal")
UNSEEDED = ["--prompts", "p.txt", "--output", "out.jsonl", "--temperature", "1", "--n", "2"]
JOB = [*UNSEEDED, "--seed", "7"]


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    """The output of JOB when nothing gets in its way."""
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("".join(f"é{i}\n" for i in range(ROWS)), encoding="utf-8")
    assert Fake()(*JOB, "--quiet") == 0
    content = OUT.read_bytes()
    OUT.unlink()
    Path("out.jsonl.job.json").unlink()
    return content


def assert_complete(expected):
    assert OUT.read_bytes() == expected and not FOLDER.exists()


def interrupt(*flags, at=21):
    fake = Fake(before=lambda request: request.index == at and signal.raise_signal(signal.SIGINT))
    assert fake(*flags) == 130
    return fake


def journalled():
    lines = [line for path in FOLDER.glob("*.jsonl") for line in path.read_bytes().split(b"\n")[1:-1]]
    return sorted(json.loads(line)["index"] for line in lines)


def fork(function, **environment):
    """Run it in a process of its own, without the seconds that a fresh one takes to import torch."""

    def child():
        os.environ.update({name: str(value) for name, value in environment.items()})
        os._exit(function())

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    return process


def status(process):
    process.join(60)
    return process.exitcode


def run_ranks(count, *flags, die=-1):
    def command():
        return Fake(before=die_at(die))(*flags)

    return [status(process) for process in [fork(command, RANK=rank, WORLD_SIZE=count) for rank in range(count)]]


def test_the_file_is_what_stdout_would_get(capsys, expected):
    assert Fake()(*JOB, "--output", "-") == 0
    assert capsys.readouterr().out.encode() == expected
    assert [result["index"] for result in read_results(expected)] == sorted([*range(ROWS)] * 2)
    assert os.listdir() == ["p.txt"]


@pytest.mark.parametrize("seed", range(12))
def test_killed_at_random_points_and_resumed(expected, seed):
    """A point is any line of journal.py or ranks.py, so kills land in set-up and in the merge too."""

    def killed_after(lines):
        def trace(frame, event, argument):
            nonlocal lines
            if frame.f_code.co_filename not in (journal.__file__, ranks.__file__):
                return None
            if (lines := lines - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        return Fake()(*JOB, "--resume")

    draw = random.Random(seed)
    points = [draw.randrange(100, 900), draw.randrange(3000), draw.randrange(4000)]
    statuses = [status(fork(lambda point=point: killed_after(point))) for point in points]
    assert statuses[0] == -signal.SIGKILL and set(statuses) <= {0, -signal.SIGKILL}
    done = list(range(ROWS)) if OUT.exists() and not journalled() else journalled()
    assert (fake := Fake())(*JOB, "--resume") == 0
    assert sorted(done + fake.indices) == list(range(ROWS))  # none lost, doubled or redone
    assert_complete(expected)


def test_resume_keeps_a_drawn_seed_and_allows_other_hardware():
    first = interrupt(*UNSEEDED)
    assert Fake()(*UNSEEDED, "--resume", "--batch-size", 3, "--max-memory", "1GB", "--device", "cpu", "--plain") == 0
    resumed = OUT.read_bytes()
    assert Fake()(*UNSEEDED, "--overwrite", "--seed", first.requests[0].seed) == 0
    assert_complete(resumed)


def test_torn_and_damaged_lines_are_done_again(expected):
    interrupt(*JOB, at=7)
    [path] = FOLDER.glob("*.jsonl")
    header, three, two, one, zero = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(header + three + b"\0" * 50 + two[50:] + one + one + zero[:-1])
    assert (fake := Fake())(*JOB, "--resume") == 0
    assert fake.indices == [0, 2, *range(4, ROWS)]
    assert_complete(expected)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--temperature 0.5", "--temperature was 1.0 and is now 0.5"),
        ("--stop x", "--stop was not given and is now ['x']"),
        ("--seed 8", "--seed was 7"),
        ("--template {prompt}!", "--template"),
        ("--model other", "--model"),
        ("--revision step9", "--revision was not given and is now 'step9'"),
        ("--adapter my/lora", "--adapter"),
        ("--min-tokens 2", "--min-new-tokens was 0 and is now 2"),
        ("--quantize int8", "--quantize"),
        ("--prompts changed.txt", "none of the results"),
    ],
)
def test_resume_refuses_another_job(capsys, expected, flags, cause):
    interrupt(*JOB)
    Path("changed.txt").write_bytes(Path("p.txt").read_bytes().replace(b"\n", b"!\n"))
    assert (fake := Fake())(*JOB, "--resume", *flags.split()) == 2
    assert cause in capsys.readouterr().err and not fake.loads
    assert Fake()(*JOB, "--resume") == 0
    assert_complete(expected)


@pytest.mark.parametrize("flag", ["--model", "--adapter"])
@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "chat_template.jinja"])
def test_a_model_may_move_but_no_byte_of_it_may_change(flag, file, capsys):
    Path("a").mkdir()
    for name in "model.safetensors", "tokenizer.json":
        Path("a", name).write_bytes(b"1" * 999_000)
    interrupt(*JOB, flag, "a")
    shutil.copytree("a", "b")
    Path("a", file).write_bytes(b"1" * 998_999 + b"2")
    for _ in "unfinished", "finished":
        assert Fake()(*JOB, "--resume", flag, "a") == 2 and f"in {flag}, {file} changed" in capsys.readouterr().err
        assert Fake()(*JOB, "--resume", flag, "b") == 0
    assert Fake()(*JOB, "--retry", flag, "a") == 2


def test_a_job_keeps_its_arithmetic_and_its_date():
    for flags, arithmetic, asked in ([], "int16", "int16"), (["--save", "m"], "float32", None):
        first = interrupt(*JOB, "--overwrite", *flags)
        assert (fake := Fake())(*JOB, "--resume") == 0 and fake.loads[0]["quantize"] == asked
        assert json.loads(Path("out.jsonl.job.json").read_text())["arithmetic"] == arithmetic
        Path("p.txt").write_text(Path("p.txt").read_text() + "more\n")
        assert fake(*JOB, "--retry") == 0 and fake.loads[1]["quantize"] == asked
        assert {request.now for request in fake.requests} == {first.requests[0].now}


def test_samples_that_were_drawn_do_not_go_on_as_copies():
    job = ["--prompts", "p.txt", "--output", "out.jsonl", "--n", 2, "--resume"]
    interrupt(*job)
    assert Fake()(*job, "--temperature", 0) == 2 and Fake()(*job) == 0


def test_resume_of_a_finished_job_checks_it_and_keeps_its_failures(capsys):
    Path("p.txt").write_text("FAIL\n" + "a\n" * ROWS)
    interrupt(*JOB)
    assert Fake()(*JOB, "--resume") == 1
    finished = OUT.read_bytes()
    assert (fake := Fake())(*JOB, "--resume") == 1
    assert "is complete, with 2 failed" in capsys.readouterr().err
    assert not fake.loads
    assert_complete(finished)


def test_nothing_is_replaced_without_overwrite_or_before_the_end(capsys, expected):
    OUT.write_text("old")
    OUT.chmod(0o600)
    assert Fake()(*JOB) == Fake()(*JOB, "--resume") == 2
    interrupt(*JOB, "--overwrite")
    done = journalled()
    assert Fake()(*JOB) == 2
    assert "holds an unfinished job" in capsys.readouterr().err
    assert Fake()(*JOB, "--overwrite", "--chat") == 2  # a fault that shows only once the model is loaded
    assert OUT.read_text() == "old" and journalled() == done
    assert Fake()(*JOB, "--resume") == 0
    assert_complete(expected)
    assert OUT.stat().st_mode & 0o777 == 0o600


def test_an_output_that_appears_meanwhile_is_kept(expected):
    assert Fake(before=lambda request: OUT.write_text("theirs"))(*JOB) == 2
    assert OUT.read_text() == "theirs"
    OUT.unlink()
    assert (fake := Fake())(*JOB, "--resume") == 0 and not fake.requests
    assert_complete(expected)


def test_a_second_job_on_the_same_output_is_refused(capsys, expected):
    statuses = []
    first = Fake(before=lambda request: request.index == 9 and statuses.append(Fake()(*JOB, "--overwrite")))
    assert first(*JOB) == 0 and statuses == [2]
    assert "another job is using" in capsys.readouterr().err
    assert_complete(expected)


def test_prompts_that_change_during_the_job_stop_it(capsys):
    Path("p.txt").write_text(f"{'a' * 9999}\n" * 9)
    assert Fake(before=lambda request: Path("p.txt").write_text(f"{'b' * 9999}\n" * 9))(*JOB) == 2
    assert "p.txt changed while the job ran" in capsys.readouterr().err and not OUT.exists()


@pytest.mark.parametrize("room", [100, 3000, 9000])
def test_a_write_that_runs_out_of_room(expected, room):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))  # the write stops in mid-line, as on a full disk
        sys.stderr = said = io.StringIO()
        code = Fake()(*JOB)
        assert "size limit" in said.getvalue() and ("--resume" in said.getvalue()) == FOLDER.exists()
        return code

    assert status(fork(cramped)) == 2 and not OUT.exists()
    done = journalled()
    assert (fake := Fake())(*JOB, "--resume") == 0
    assert sorted(done + fake.indices) == list(range(ROWS))
    assert_complete(expected)


def test_a_disk_that_fills_during_the_merge(capsys, expected, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert Fake()(*JOB, "--quiet") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "the disk is full" in line and "--resume" in line
    assert not OUT.exists() and not (FOLDER / "merged").exists()
    assert (fake := Fake())(*JOB, "--resume") == 0 and not fake.requests
    assert_complete(expected)


def test_a_version_1_journal_resumes(capsys):
    shutil.copytree(Path(__file__).parents[1] / "data/journal_v1", ".", dirs_exist_ok=True)
    job = ["--prompts", "prompts.jsonl", "--output", "out.jsonl", "--temperature", "0.5", "--stop", "."]
    [path, _] = sorted(FOLDER.glob("*.jsonl"))
    original = path.read_bytes()
    path.write_bytes(original.replace(b'"version": 1', b'"version": 999'))
    assert Fake()(*job, "--resume") == 2
    assert "newer nanobatch" in capsys.readouterr().err
    path.write_bytes(original)
    assert (fake := Fake())(*job, "--resume") == 1
    assert [(request.index, request.seed) for request in fake.requests] == [(3, 1234), (2, 1234)]
    texts = [result["text"] for result in read_results(OUT.read_text(encoding="utf-8"))]
    assert texts[:3] == ["kept 0", "kept 1", None] and len(texts) == 5


def test_memory_grows_by_a_few_bytes_a_row():
    def peak(rows):
        Path("p.txt").write_text("".join(f"{'x' * 100}{i}\n" for i in range(rows)))
        fake = Fake(before=lambda request: fake.requests.clear())
        tracemalloc.start()
        try:
            assert fake("--prompts", "p.txt", "--output", OUT, "--overwrite") == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak(200), peak(1200)
    assert many - few < 1000 * 60


def test_any_number_of_ranks_resumes_what_any_number_began(expected):
    assert run_ranks(3, *JOB, die=22) == [0, -signal.SIGKILL, 0]  # the others do not wait for the dead one
    assert not OUT.exists()
    assert run_ranks(2, *JOB, "--resume", die=37) == [0, -signal.SIGKILL]
    assert journalled() == sorted(set(journalled()))
    assert run_ranks(5, *JOB, "--resume") == [0] * 5
    assert_complete(expected)


@pytest.mark.parametrize("late", [0, 1])
def test_ranks_share_a_seed_and_ignore_what_an_earlier_run_left(late):
    assert run_ranks(2, *JOB, "--n", 3, die=21) == [0, -signal.SIGKILL]
    (FOLDER / "rank1-00000000.waiting").touch()

    def command(rank):
        time.sleep(0.3 * (rank == late))
        return Fake()(*UNSEEDED, "--overwrite")

    processes = [fork(lambda rank=rank: command(rank), RANK=rank, WORLD_SIZE=2) for rank in range(2)]
    assert [status(process) for process in processes] == [0, 0]
    shared = OUT.read_bytes()
    [seed] = {result["seed"] for result in read_results(shared)}
    assert seed != 7 and Fake()(*UNSEEDED, "--overwrite", "--seed", seed) == 0
    assert_complete(shared)


def test_only_the_last_rank_reports_failed_rows():
    Path("p.txt").write_text("FAIL\n" * 4)
    assert sorted(run_ranks(3, *JOB)) == [0, 0, 1]


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_rank_that_is_alone_gives_up(capsys, monkeypatch, rank):
    monkeypatch.setattr(ranks, "MEETING_SECONDS", 0.1)
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Fake()(*JOB) == Fake()("--prompts", "p.txt") == 2
    unmet, no_output = capsys.readouterr().err.splitlines()
    assert "heard nothing from" in unmet and "cannot share stdin or stdout" in no_output
    assert os.listdir() == ["p.txt"]


def torchrun(script, *flags, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", "--", script, *flags]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def test_torchrun_with_one_rank_killed(expected):
    assert torchrun(fake_backend.__file__, *JOB, DIE_AT="21").returncode != 0
    assert journalled() and not OUT.exists()
    assert run_ranks(2, *JOB, "--resume") == [0, 0]  # the next test has torchrun go to the end
    assert_complete(expected)


def test_torchrun_with_a_model(tiny_folder):
    flags = [*JOB, "--model", str(tiny_folder), "--device", "cpu", "--max-tokens", "6"]
    assert main(flags) == 0
    alone = OUT.read_bytes()
    together = torchrun(sys.modules["generate"].__file__, *flags, "--overwrite")
    assert together.returncode == 0, together.stderr
    assert "40 rows" in together.stderr  # rank 0's half of the 80 results
    assert_complete(alone)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_where_an_open_file_cannot_be_removed_or_replaced(expected, monkeypatch, platform):
    """As on Windows, and on a share that it serves."""

    def refusing(function):
        def guarded(*paths, **options):
            if {*map(os.path.realpath, paths)} & {*map(os.path.realpath, Path("/proc/self/fd").iterdir())}:
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return function(*paths, **options)

        return guarded

    for name in "unlink", "replace", "rename":
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(ranks, "sys", SimpleNamespace(platform=platform))
    statuses = []
    first = Fake(before=lambda request: request.index == 9 and statuses.append(Fake()(*JOB, "--overwrite")))
    assert first(*JOB) == 0 and statuses == [2]
    assert_complete(expected)
