"""Run each example. Those that are quick enough keep their real weights."""

import asyncio
import csv
import json
import runpy

import pytest
from fastapi.testclient import TestClient
from stand_ins import ROOT, real_models, replace_load

from nanobatch import generate


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.fixture
def real(request, monkeypatch):
    replace_load(monkeypatch, real_models(request))


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example_fits_a_screen_and_has_a_test(path):
    assert len(path.read_text(encoding="utf-8").splitlines()) <= 50
    assert f"test_{path.stem}" in globals()


def test_stories(real, monkeypatch, capsys):
    """The first two of its hundred, which are the same however many follow."""
    monkeypatch.setattr("nanobatch.generate", lambda *given, **options: generate(*given, **options | {"n": 2}))
    stories = run_example("stories")["stories"]
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("  1. Once upon a time, in a lighthouse by the sea, there lived a young woman named Eliza.")
    assert "there lived a young girl named Luna." in second and all(story.finish_reason == "stop" for story in stories)


def test_tweets(real):
    reports = run_example("tweets")["reports"]
    assert [report.city for report in reports] == ["Lisbon", "Boston", "Tokyo", "Amsterdam"]
    assert [report.mood for report in reports] == ["happy", "angry", "happy", "angry"]


def test_instructions(real, capsys):
    run_example("instructions")
    outputs = {row["id"]: row["output"] for row in map(json.loads, capsys.readouterr().out.splitlines())}
    assert outputs["a1"].startswith("The town library will close for two weeks in May")
    assert outputs["a2"].startswith("The owl hunts at night") and outputs["a3"].endswith("is Madrid.")


def test_label_csv(real, capsys):
    run_example("label_csv")
    rows = {row["id"]: row for row in csv.DictReader(capsys.readouterr().out.splitlines())}
    assert [rows[number]["label"] for number in "1245"] == ["positive", "negative", "positive", "negative"]
    for row in rows.values():
        assert float(row["positive"]) + float(row["negative"]) == pytest.approx(1, abs=0.002)


def test_server(real):
    example, texts = (
        run_example("server"),
        ["What a wonderful day", "My dog died today", "How dare they charge me twice"],
    )
    question = {"prompt": "What is the capital of France?", "max_new_tokens": 20}
    with example["engine"], TestClient(example["app"]) as client:
        moods = [client.get("/mood", params={"text": text}).json() for text in texts]
        reply = client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2, "ignore_eos": True})
        rows = [client.post(path, json=question).json()["results"][0] for path in ("/", "/generate")]
    assert [mood["mood"] for mood in moods] == ["happy", "sad", "angry"] and moods[0]["probability"] > 0.9
    assert all("Paris" in row["text"] for row in rows) and reply.json()["usage"]["completion_tokens"] == 2


def test_train_and_sample():
    example = run_example("train_and_sample")  # on a model of its own, as training changes it
    assert example["losses"] == sorted(set(example["losses"]), reverse=True)
    assert "Biscuit" not in example["samples"][0] and "a small grey cat named Biscuit" in example["samples"][-1]


def test_steering(real):
    gloomy, plain, joyful = (result.text for result in run_example("steering")["results"])
    assert gloomy.startswith(" terrible") and plain.startswith(" great, but") and joyful.startswith(" great and")


def test_guide_in_transformers():
    example = run_example("guide_in_transformers")
    assert example["date"] == " July 4, 1776"


def test_programs(smollm):
    """test_async_programs.py runs more of them, and counts their tokens."""
    example = run_example("programs")
    with example["Engine"](*smollm) as engine:
        kettle, toaster = asyncio.run(example["triage_all"](engine, example["REVIEWS"][:27:26]))
    assert (kettle["mood"], kettle["about"]) == ("Positive", "The kettle") and "Thank you" in kettle["reply"]
    assert (toaster["mood"], toaster["about"]) == ("Negative", "The toaster") and "I apologize" in toaster["reply"]
    assert "because the kettle is working perfectly" in kettle["reason"]
