"""Run each example. Those that are quick enough keep their real weights."""

import asyncio
import csv
import json
import runpy

import pytest
from fastapi.testclient import TestClient
from stand_ins import ROOT, SMOLLM, load_stand_in, real_models, replace_load, stand_in


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.fixture
def real(request, monkeypatch):
    replace_load(monkeypatch, real_models(request))


@pytest.fixture
def quick(monkeypatch):
    replace_load(monkeypatch, load_stand_in)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example_fits_a_screen_and_has_a_test(path):
    assert len(path.read_text(encoding="utf-8").splitlines()) <= 50
    assert f"test_{path.stem}" in globals()


def test_stories(monkeypatch, capsys):
    model, tokenizer = load_stand_in(SMOLLM)
    replace_load(monkeypatch, lambda name: (model, tokenizer))
    line_break = tokenizer.encode_continuation("\n")

    def favour_line_breaks(module, inputs, logits):  # as a random network would hardly ever write one
        logits[..., 1000:1500] += 20  # a few hundred pieces of words
        logits[..., line_break] += 24

    with model.head.register_forward_hook(favour_line_breaks):
        stories = run_example("stories")["stories"]
    assert len(capsys.readouterr().out.split("\n")) == 100 + 1
    assert all(story.finish_reason == "stop" for story in stories)
    assert len({story.text for story in stories}) > 50


def test_tweets(real):
    reports = run_example("tweets")["reports"]
    assert [report.city for report in reports] == ["Lisbon", "Boston", "Tokyo", "Amsterdam"]


def test_instructions(quick, capsys):
    example = run_example("instructions")
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] == ["a1", "a2", "a3"]
    assert [result.completion_tokens for result in example["results"]] == [48, 48, 16]
    for row, result in zip(example["rows"], example["results"], strict=True):
        assert f"user\n{row['instruction']}\n\n{row['input']}" in example["tokenizer"].decode(result.prompt_ids)


def test_label_csv(real, capsys):
    run_example("label_csv")
    rows = {row["id"]: row for row in csv.DictReader(capsys.readouterr().out.splitlines())}
    assert [rows[number]["label"] for number in "1245"] == ["positive", "negative", "positive", "negative"]
    for row in rows.values():
        assert float(row["positive"]) + float(row["negative"]) == pytest.approx(1, abs=0.002)


def test_server(quick):
    example = run_example("server")
    with example["engine"], TestClient(example["app"]) as client:
        mood = client.get("/mood", params={"text": "What a day!"}).json()
        reply = client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2, "ignore_eos": True})
        rows = [client.post(path, json={"prompt": "Hi", "max_new_tokens": 2}).json() for path in ("/", "/generate")]
    assert rows[0]["results"][0]["token_ids"] == rows[1]["results"][0]["token_ids"] != []
    assert set(mood) == {"happy", "sad", "angry"} and sum(mood.values()) == pytest.approx(1)
    assert reply.json()["usage"]["completion_tokens"] == 2


def test_train_and_sample(monkeypatch):
    replace_load(monkeypatch, stand_in.__wrapped__)  # a fresh one, as training changes it
    example = run_example("train_and_sample")
    assert example["losses"] == sorted(set(example["losses"]), reverse=True)
    assert example["samples"][0] != example["samples"][-1]


def test_steering(real):
    example = run_example("steering")
    model, tokenizer, prompt = example["model"], example["tokenizer"], example["PROMPT"]
    rows = [row | {"prompt": prompt} for row in example["rows"]]
    results = example["generate"](model, tokenizer, rows, choices=["bad", "good"], rank_choices=True)
    gloomy, plain, joyful = (result.choice_probs["good"] for result in results)
    assert gloomy < plain < joyful and len({result.text for result in example["results"]}) == 3


def test_guide_in_transformers():
    example = run_example("guide_in_transformers")
    assert example["date"] == " July 4, 1776"


def test_programs():
    """test_async_programs.py runs all 200, and counts their tokens."""
    example = run_example("programs")
    with example["Engine"](*load_stand_in(SMOLLM)) as engine:
        [report] = asyncio.run(example["triage_all"](engine, example["REVIEWS"][:1]))
    assert report["action"] in {"Negative": ["Refund", "Repair"], "Positive": ["Thanks", "Coupon"]}[report["mood"]]
