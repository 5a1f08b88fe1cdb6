"""The command: flags, faults, and what reaches stdout and stderr."""

import errno
import io
import json
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import fake_backend
import pytest
from fake_backend import Fake, answer, read_results

from generate import main
from nanobatch.jobs.row_flags import ROW_FLAGS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("".join(f"p{i}\n" for i in range(10)))


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Call this to make stdout pass for a terminal."""
    monkeypatch.setenv("NO_COLOR", "1")
    return lambda: monkeypatch.setattr(sys.stdout, "isatty", lambda: True)


def write_rows(*rows):
    Path("p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "p.jsonl"


def assert_one_line(capsys, cause):
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("error: ") and err.count("\n") == 1 and cause in err
    assert os.listdir() == ["p.txt"]


def test_help_has_every_option(capsys):
    assert Fake()("--help") == 0
    text = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')}" in text for name in ROW_FLAGS) and " serve " in text
    assert all(flag in text for flag in ("--reference", "--save", "--retry"))


def test_flags_reach_the_request_and_the_backend(monkeypatch):
    monkeypatch.setattr("nanobatch.jobs.cli.check_job", lambda *_: None)  # the fake tokenizer cannot spell a constraint
    fake = Fake()
    row = r"--max-tokens 5 --stop \n --stop a\\n --top-p 0.5 --no-token-healing --choices A B --seed 0"
    model = "--model m --device cpu --batch-size 3 --max-memory 4GiB"
    assert fake("--prompt", "Hi ", *row.split(), *model.split()) == 0
    [request] = fake.requests
    assert (request.prompt, request.max_new_tokens, request.stop, request.top_p) == ("Hi ", 5, ["\n", r"a\n"], 0.5)
    assert (request.token_healing, request.choices, request.seed) == (False, ["A", "B"], 0)
    given = {"name": "m", "device": "cpu", "batch_size": 3, "max_memory": "4GiB"}
    assert fake.loads == [given | {"dtype": None, "quantize": "auto", "plain": False}]


def test_flags_for_options_that_are_json_lists_or_files(monkeypatch):
    monkeypatch.setattr("nanobatch.jobs.cli.check_job", lambda *_: None)
    Path("g.gbnf").write_text('root ::= "a\\n"\n')
    Path("tools.json").write_text('[{"type": "function"}]')
    flags = r"--grammar g.gbnf --tools tools.json --stop-token-ids 1 2 --reasoning-end \nA: --max-reasoning-tokens 9"
    flags += ' --logit-bias {"5":-1} --chat-template-kwargs {"a":true} --presence-penalty -1 --min-tokens 2'
    flags += " --ignore-eos --max-completion-tokens 7 --top-logprobs 3 --revision step1 --adapter my/lora"
    assert (fake := Fake())("--prompt", "x", *flags.split()) == 0
    expected = {"grammar": 'root ::= "a\\n"\n', "tools": [{"type": "function"}], "stop_token_ids": [1, 2]}
    expected |= {"reasoning_end": "\nA:", "max_reasoning_tokens": 9, "logit_bias": {"5": -1}, "presence_penalty": -1}
    expected |= {"chat_template_kwargs": {"a": True}, "min_new_tokens": 2, "ignore_eos": True, "max_new_tokens": 7}
    assert vars(fake.requests[0]).items() >= (expected | {"logprobs": 3}).items()
    assert fake.loads[0].items() >= {"revision": "step1", "adapter": "my/lora"}.items()
    assert fake("--prompt", "x", "--response-format", '{"type": "json_object"}') == 0
    assert fake.requests[1].json_schema == {"type": "object"}


def test_schema_and_template_come_as_text_or_file(monkeypatch):
    monkeypatch.setattr("nanobatch.jobs.cli.check_job", lambda *_: None)
    Path("schema.json").write_text('{"type": "integer"}', encoding="utf-16")
    Path("template.txt").write_bytes(b"Q: {prompt}\r\nA:\r\n")
    for schema, template in [("schema.json", "template.txt"), ('{"type": "integer"}', r"Q: {prompt}\nA:")]:
        assert (fake := Fake())("--prompt", "x", "--json-schema", schema, "--template", template) == 0
        assert (fake.requests[0].json_schema, fake.requests[0].prompt) == ({"type": "integer"}, "Q: x\nA:")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--prompts missing.txt", "cannot read missing.txt: No such file"),
        ("--prompts .", "Is a directory"),
        ("--prompt x", "either --prompts FILE or --prompt TEXT"),
        ("--temperature -1", "--temperature: must be a number, 0 or more, not '-1'"),
        ("--temperature nan", "--temperature: must be"),
        ("--top-p 1.5", "--top-p: must be above 0 and at most 1"),
        ("--repetition-penalty 0", "--repetition-penalty: must be"),
        ("--batch-size 0", "--batch-size: must be a whole number, 1 or more"),
        ("--max-tokens many", "not 'many'"),
        ("--stop=", "--stop: must not be empty"),
        ("--seed", "--seed: expected one argument"),
        ("--temprature 1", "did you mean --temperature?"),
        ("--top_k=1", "did you mean --top-k?"),
        ("--system be brief", "'brief' belongs to no flag"),
        ("--system x --no-chat", "chat is off"),
        ("--regex a --choices b", "at most one constraint"),
        ("--regex (a", "regex"),
        ("--json-schema shema.json", "neither a file nor valid JSON"),
        ("--json-schema null", "must be a JSON object"),
        ('--json-schema {"$ref":"#/nowhere"}', "$ref"),
        ("--grammar g.gbnf", "neither a file nor a rule of GBNF"),
        ("--grammar root::=missing", "missing"),
        ("--tools {}", "tools must be a list"),
        ("--logit-bias 5", "--logit-bias must be a JSON object"),
        ("--limit 0", "--limit: must be a whole number, 1 or more"),
        ("--plain --num-beams 2", "no beam search"),
        ("--choices red,green,blue", "write --choices red green blue"),
        ("--choices red, green, blue", "write --choices red green blue"),
        ('--choices ["red","green"]', "write --choices red green"),
        ("--choices red|green", "write --choices red green"),
        ('--json-schema {"city":"string"}', "no keyword"),
        ("--do-sample", "did you mean --temperature?"),
        ("--num_return_sequences=3", "did you mean --n?"),
        ("--enable-thinking", "did you mean --thinking?"),
        ("--encoding rot13", "must be an encoding such as cp1252"),
        ("--no-header", "--no-header is for CSV and workbooks"),
        ("--rank-choices", "add --choices"),
        ("--template {text}", "'text', but the row's columns are: prompt"),
        ("--resume --overwrite", "only one"),
        ("--retry --overwrite", "only one"),
        ("--retry", "there is no"),
        ("--retry --output -", "name it with --output"),
        ("--save p.txt", "--save needs the name of a folder"),
        ("--resume --output -", "name it with --output"),
        ("--output ./p.txt --overwrite", "also an input"),
        ("--output .", "not a regular file"),
        ("--output nowhere/out.jsonl", "make it first"),
    ],
)
def test_a_fault_of_the_job_is_one_line_before_the_model_loads(capsys, flags, cause):
    assert (fake := Fake())("--prompts", "p.txt", "--output", "out.jsonl", *flags.split()) == 2
    assert_one_line(capsys, cause)
    assert not fake.loads


def test_an_output_named_like_another_format_gets_a_warning(capsys):
    assert Fake()("--prompt", "x", "--output", "out.tsv", "--quiet") == 0
    assert capsys.readouterr().err == "warning: out.tsv will hold JSON Lines, whatever its name says\n"


def test_chat_needs_a_chat_model(capsys):
    assert Fake()("--prompts", "p.txt", "--output", "out.jsonl", "--chat") == 2
    assert_one_line(capsys, "this model has none")


@pytest.mark.parametrize(
    "flags, chat_model, chat, note",
    [
        ([], True, True, "--no-chat sends"),
        (["--no-chat"], True, False, None),
        (["--template", "Summarise: {prompt}"], True, True, "reads as an instruction; --no-chat"),
        (["--template", "{prompt} Mood:"], True, False, "ends in a cue; --chat wraps"),
        (["--template", "{prompt} Mood:", "--chat"], True, True, None),
        ([], False, None, None),
    ],
)
def test_chat_turns_itself_on_and_says_so(capsys, flags, chat_model, chat, note):
    assert (fake := Fake(chat_model=chat_model))("--prompt", "x", *flags) == 0
    assert fake.requests[0].chat is chat
    err = capsys.readouterr().err
    assert note in err.splitlines()[0] if note else "chat" not in err


def test_options_in_rows_are_named_once_and_near_misses_too(capsys):
    rows = write_rows(*[{"prompt": "a", "max_tokens": 3, "temprature": 1, "id": 1}] * 3)
    assert Fake()("--prompts", rows, "--seed", 5) == 0
    warning, note, summary = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: 'temprature'") and "did you mean 'temperature'" in warning
    assert "options: max_tokens (" in note
    assert summary.startswith("3 rows, 0 failed") and summary.endswith("seed 5")
    assert Fake()("--prompts", rows, "--quiet") == 0
    assert capsys.readouterr().err.splitlines() == [warning]


def test_results_come_in_input_order_and_a_bad_row_fails_alone(capsys):
    rows = write_rows("a", {"prompt": "FAIL", "id": 7}, {"prompt": "c", "n": 2}, "d", "e")
    assert Fake()("--prompts", rows) == 1
    out, err = capsys.readouterr()
    results = read_results(out)
    assert [(r["index"], r["sample"]) for r in results] == [(0, 0), (1, 0), (2, 0), (2, 1), (3, 0), (4, 0)]
    counts = {"prompt_tokens": 1, "completion_tokens": 1}
    assert results[0] == {"index": 0, "sample": 0, "text": "<a>", "finish_reason": "stop", **counts, "input": "a"}
    assert (results[1]["text"], results[1]["error"]) == (None, "too long")
    assert results[1]["input"] == {"prompt": "FAIL", "id": 7}
    assert "warning: line 2 failed: too long\n" in err


def test_lines_are_valid_json_whatever_they_hold(capsys):
    def odd(request):
        return [replace(answer(request)[0], logprobs=[-math.inf], score=math.nan)]

    text = "\ud800 \u2028 \x85"
    rows = write_rows({"prompt": text, "x": [math.nan]}, {"prompt": "b", "json_schema": {"type": "null"}})
    assert Fake(answer=odd)("--prompts", rows) == 0
    first, second = read_results(capsys.readouterr().out)
    assert (first["logprobs"], first["score"], first["input"]) == ([None], None, {"prompt": text, "x": [None]})
    assert "json" not in first and second["json"] is None


def test_stdin(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO('{"idx": 7, "Instruction": "é"}'.encode())))
    assert Fake()("--prompts", "-", "--template", "Do: {Instruction}") == 0
    [result] = read_results(capsys.readouterr().out)
    assert (result["text"], result["input"]) == ("<Do: é>", {"idx": 7, "Instruction": "é"})


def test_a_terminal_gets_prompts_and_answers_but_no_control_codes(capsys, terminal):
    terminal()
    assert Fake()("--prompts", write_rows("a\x1b[2J", "FAIL", {"prompt": "c", "n": 2}), "--temperature", 0) == 1
    shown = "a\\x1b[2J\n<a\\x1b[2J>\n\nFAIL\n[failed: too long]\n\nc\n<c> [sample 1 of 2]\n<c> [sample 2 of 2]\n\n"
    assert capsys.readouterr().out == shown


def test_one_prompt_streams_on_a_terminal(capsys, terminal):
    terminal()
    assert (fake := Fake())("--prompt", "Hi") == 0
    out, err = capsys.readouterr()
    assert out == "Hi\n<Hi>\n" and err.startswith("1 row, 0 failed") and not fake.requests
    assert fake("--prompt", "FAIL") == 1
    assert capsys.readouterr().err == "error: too long\n"


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_job_cleanly(capsys, number, status):
    fake = Fake(before=lambda request: request.index == 5 and signal.raise_signal(number))
    assert fake("--prompts", "p.txt", "--output", "out.jsonl") == status
    assert fake.closed
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("interrupted") and "--resume" in line


def test_ctrl_c_is_named_whatever_a_library_makes_of_it(capsys):
    def careless(request):
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:
            raise RuntimeError("the file is damaged") from None

    assert Fake(before=careless)("--prompts", "p.txt", "--output", "out.jsonl") == 130
    assert capsys.readouterr().err.startswith("interrupted; finished rows are saved")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_that_strikes_a_finaliser_is_not_lost(capsys, number, status):
    class Garbage:
        def __del__(self):
            signal.raise_signal(number)

    def long_step(request):
        if request.index == 5:
            Garbage()
            for _ in range(2000):
                time.sleep(0.01)

    hook = sys.unraisablehook
    assert Fake(before=long_step)("--prompts", "p.txt", "--output", "out.jsonl") == status
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("interrupted") and sys.unraisablehook is hook


def test_a_full_disk_under_piped_input_names_the_folder(capsys, monkeypatch):
    def full(*files):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a")))
    monkeypatch.setattr("shutil.copyfileobj", full)
    assert Fake()("--prompts", "-") == 2
    assert_one_line(capsys, "the disk is full; free some space; piped input is copied to")


def test_utf8_in_an_ascii_locale_and_a_closed_pipe():
    Path("p.txt").write_text("四\n" * 20_000, encoding="utf-8")
    command = [sys.executable, fake_backend.__file__, "--prompts", "p.txt", "--template", "é{prompt}"]
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ascii_locale) as process:
        assert '"<é四>"'.encode() in process.stdout.readline()
        process.stdout.close()
        [line] = process.stderr.read().decode().splitlines()
    assert process.returncode == 141 and "closed the pipe" in line and "--output" in line


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--model ./nowhere", "nowhere"),
        ("--device tpu9", "tpu9"),
        ("--dtype float7", "float7"),
        ("--quantize int3", "int3"),
        ("--max-memory lots", "lots"),
    ],
)
def test_a_fault_in_loading_is_one_line(capsys, tiny_folder, flags, cause):
    assert main(["--prompts", "p.txt", "--output", "out.jsonl", "--model", str(tiny_folder), *flags.split()]) == 2
    assert_one_line(capsys, cause)


def test_a_truncated_checkpoint_is_one_line(capsys, tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("truncated")
    for path in tiny_folder.iterdir():
        (folder / path.name).write_bytes(path.read_bytes()[: -100 if path.suffix == ".safetensors" else None])
    assert main(["--prompts", "p.txt", "--output", "out.jsonl", "--model", str(folder)]) == 2
    assert_one_line(capsys, "model.safetensors")


def test_with_a_model_both_loops_agree_and_a_long_prompt_fails_alone(capsys, tiny_folder):
    rows = write_rows("Once", "long " * 5000, {"prompt": "Count:", "regex": r"\d\d"}, {"prompt": "a", "n": 2})
    flags = ["--model", str(tiny_folder), "--prompts", rows, "--max-tokens", "6", "--temperature", "1", "--seed", "3"]
    assert main(flags) == 1
    out, err = capsys.readouterr()
    results = read_results(out)
    assert ["error" in result for result in results] == [False, True, False, False, False]
    assert "context" in results[1]["error"] and results[2]["text"].isdecimal()
    assert err.count("warning: line 2 failed") == 1
    assert main([*flags, "--plain"]) == 1
    assert capsys.readouterr().out == out


def test_save_needs_no_prompts_and_what_it_wrote_gives_the_same_text(capsys, tiny_folder):
    job = ["--prompts", "p.txt", "--max-tokens", "4", "--quiet"]
    assert main(["--model", str(tiny_folder), "--save", "alone"]) == 0
    assert capsys.readouterr() == ("", "saved the model to alone; --model alone loads it\n")
    assert main(["--model", str(tiny_folder), "--save", "beside", *job]) == 0
    texts = capsys.readouterr().out
    for name in "alone", "beside":
        assert main(["--model", name, *job]) == 0 and capsys.readouterr().out == texts != ""


def test_save_is_never_ignored_and_ignores_no_flag(capsys):
    for flags in ["--output", "out.jsonl"], ["--temperature", 0], ["--no-chat"], ["--plain"]:
        assert (fake := Fake())("--save", "m", *flags) == 2 and not fake.loads
        assert_one_line(capsys, "does nothing for --save")
    job = ["--prompts", "p.txt", "--output", "out.jsonl", "--resume", "--save", "m"]
    assert fake(*job) == fake(*job) == 0  # the second time, the output is complete
    assert [load["save_to"] for load in fake.loads] == ["m", "m"]


def test_save_replaces_another_model_only_with_overwrite(tiny_folder):
    Path("m").mkdir()
    Path("m/config.json").write_text("{}")
    assert main(["--model", str(tiny_folder), "--save", "m"]) == 2 and Path("m/config.json").read_text() == "{}"
    assert main(["--model", str(tiny_folder), "--save", "m", "--overwrite"]) == 0


@pytest.mark.parametrize("flags", [[], ["--device", "cuda"]])
def test_each_rank_takes_its_own_gpu_and_all_take_the_same_arithmetic(flags, monkeypatch):
    def load(name, device, dtype, quantize, **more):
        raise ValueError(asked.append((device, quantize)))

    asked = []
    monkeypatch.setattr("nanobatch.jobs.backend.load", load)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    for name, value in {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    for save in [], ["--save", "m"]:
        main(["--prompts", "p.txt", "--output", "out.jsonl", *flags, *save])
    assert asked == [("cuda:3", "auto"), ("cuda:3", None)]
