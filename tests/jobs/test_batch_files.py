"""OpenAI's batch files as --prompts."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from fake_backend import Fake, read_results
from openai.types import Completion
from openai.types.chat import ChatCompletion
from test_journal import interrupt, run_ranks

from generate import main
from nanobatch import generate, load

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
JOB = ["--prompts", "in.jsonl", "--output", "out.jsonl"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line(name, url=COMPLETIONS, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def save(*lines):
    Path("in.jsonl").write_text("".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines))


def answers():
    return read_results(Path("out.jsonl").read_text())


def texts(answer):
    return [choice["text"] for choice in answer["response"]["body"]["choices"]]


def test_with_a_model_the_replies_are_openais_and_hold_what_generate_writes(tiny_folder):
    shutil.copytree(tiny_folder, "model")
    Path("model/chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}A:")
    messages, greedy = [{"role": "user", "content": "Hi"}], {"temperature": 0, "max_tokens": 5}
    save(
        line("chat", CHAT, messages=messages, logprobs=True, top_logprobs=2, **greedy),
        line("text", prompt=["Once", "Twice"], **greedy),
        line("long", prompt="long " * 5000),
    )
    assert main([*JOB, "--model", "model", "--device", "cpu"]) == 1
    chat, text, long = (answer["response"] for answer in answers())
    prompts = [{"messages": messages}, "Once", "Twice"]
    expected = generate(*load("model", "cpu"), prompts, chat=False, quiet=True, **greedy)
    [choice] = ChatCompletion.model_validate(chat["body"]).choices
    assert choice.message.content == expected[0].text and len(choice.logprobs.content[0].top_logprobs) == 2
    completion = Completion.model_validate(text["body"])
    assert [choice.text for choice in completion.choices] == [result.text for result in expected[1:]]
    assert completion.usage.prompt_tokens == expected[1].prompt_tokens + expected[2].prompt_tokens
    assert (long["status_code"], long["body"]["error"]["code"]) == (400, "context_length_exceeded")


def test_a_bad_line_fails_alone_with_its_cause(capsys):
    bad = {
        "not valid JSON": "{oops",
        "needs custom_id": {"url": COMPLETIONS, "body": {}},
        "url must be": line("a", "/v1/embeddings", input="x"),
        "must be POST": line("b", prompt="x") | {"method": "GET"},
        "temperature must be": line("c", prompt="x", temperature=-1),
        "cannot stream": line("d", prompt="x", stream=True),
        "only the server": line("e", prompt="x", echo=True, logprobs=1),
        "too long": line("f", prompt=["x", "FAIL"]),
    }
    save(*bad.values(), line("good", prompt="x", temperature=0, model="gpt-4o"))
    assert Fake()(*JOB) == Fake()(*JOB, "--resume") == 1
    *failed, good = answers()
    for number, (cause, answer) in enumerate(zip(bad, failed, strict=True), 1):
        assert answer["error"]["message"].startswith(f"line {number}: ") and cause in answer["error"]["message"]
        assert answer["response"]["status_code"] >= 400 and cause in answer["response"]["body"]["error"]["message"]
    assert [answer["custom_id"] for answer in failed] == [None, None, *"abcdef"]
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("good", None, 200)
    assert texts(good) == ["<x>"]
    err = capsys.readouterr().err
    assert "the requests name gpt-4o" in err and "is complete, with 8 failed" in err


def test_a_body_beats_the_flags_and_they_beat_openais_defaults():
    save(line("a", prompt="a"), line("b", prompt="b", max_tokens=3))
    for flags, expected in ([], [(1.0, 3), (1.0, 16)]), (["--temperature", 0, "--max-tokens", 9], [(0, 3), (0, 9)]):
        assert (fake := Fake(chat_model=True))("--prompts", "in.jsonl", *flags) == 0
        assert [(request.temperature, request.max_new_tokens) for request in fake.requests] == expected
        assert not any(request.chat for request in fake.requests)


@pytest.mark.parametrize(
    "names, flags, cause",
    [
        ("aba", "", "lines 1 and 3 have the custom_id 'a'"),
        ("ab", "--output out.csv", "not a table"),
        ("ab", "--logprobs 1", "each body"),
    ],
)
def test_faults_of_the_whole_file(capsys, names, flags, cause):
    save(*(line(name, prompt="x") for name in names))
    assert (fake := Fake())(*JOB, *flags.split()) == 2 and not fake.loads
    assert cause in capsys.readouterr().err


def test_rows_with_a_prompt_or_a_template_are_not_a_batch_file(capsys):
    save(line("a", prompt="inner") | {"prompt": "outer"})
    assert Fake()("--prompts", "in.jsonl") == 0
    save(line("a", prompt="inner"))
    assert Fake()("--prompts", "in.jsonl", "--template", "{custom_id}") == 0
    assert [result["text"] for result in read_results(capsys.readouterr().out)] == ["<outer>", "<a>"]


def test_resume_and_ranks(capsys, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 0)  # of `created`
    save(*(line(f"r{number}", prompt=["same"] * (1 + number % 3), n=2) for number in range(30)))
    job = [*JOB, "--seed", 3]
    assert Fake()(*job) == 0
    whole = Path("out.jsonl").read_bytes()
    written = [text for answer in answers() for text in texts(answer)]
    assert len(set(written)) == len(written) == 120

    interrupt(*job, "--overwrite", at=7)
    assert Fake()(*job, "--resume", "--temperature", 0) == 2
    assert "--temperature was not given and is now 0.0" in capsys.readouterr().err
    assert run_ranks(2, *job, "--resume", die=21) == [0, -signal.SIGKILL]
    assert run_ranks(3, *job, "--resume") == [0, 0, 0]
    assert Path("out.jsonl").read_bytes() == whole and Fake()(*job, "--resume") == 0
    Path("in.jsonl").write_text(Path("in.jsonl").read_text().replace("same", "other", 1))
    assert (fake := Fake())(*job, "--resume") == 0 and fake.indices == [0]
