"""Other libraries' spellings, keys that stay data, templates and tables. Little of this needs a model."""

import json
import re
import warnings
from dataclasses import replace

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from nanobatch import generate, score
from nanobatch.request.options import PROMPT_KEYS
from nanobatch.request.reading import as_many, job_defaults, make_request, near_miss
from nanobatch.request.spellings import LACKING, OPTION_KEYS
from nanobatch.request.template import fill

SCHEMA = {"type": "integer"}


def read(**keys):
    return make_request({"prompt": "Hi"} | keys, 0, job_defaults())


@pytest.mark.parametrize(
    ("keys", "name", "value"),
    [
        ({"max_completion_tokens": 3}, "max_new_tokens", 3),
        ({"min_tokens": 3}, "min_new_tokens", 3),
        ({"logprobs": True}, "logprobs", 0),
        ({"logprobs": False}, "logprobs", None),
        ({"top_logprobs": 3, "logprobs": True}, "logprobs", 3),
        ({"response_format": {"type": "text"}, "regex": "a"}, "constraint", "regex"),
        ({"response_format": {"type": "json_object"}}, "json_schema", {"type": "object"}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, "json_schema", SCHEMA),
        ({"guided_choice": ["a"]}, "choices", ["a"]),
        ({"structured_outputs": {"regex": "a", "json": None}}, "regex", "a"),
    ],
)
def test_other_spellings_work_for_a_job_and_for_a_row(keys, name, value):
    for request in job_defaults(**keys), read(**keys):
        assert (getattr(request, name), request.error, request.notes) == (value, None, ())


@pytest.mark.parametrize(
    "keys",
    [
        {"grammar": "good"},
        {"tools": ["hammer"]},
        {"response_format": "json"},
        {"ignore_eos": "perhaps"},
        {"top_logprobs": [[{"id": 3}]]},
        {"frequency_penalty": 30},
        {"logit_bias": {"red": 1}},
        {"max_tokens": 5, "max_completion_tokens": 9},
        {"regex": "a", "response_format": {"type": "json_object"}},
    ],
)
def test_a_bad_option_fails_its_row_or_its_job(keys):
    named = f"{[*keys][-1]}|one constraint"
    assert re.search(named, read(**keys).error)
    with pytest.raises(ValueError, match=named):
        job_defaults(**keys)


def test_a_lacking_option_is_warned_of_once_and_other_data_not_at_all(tiny):
    labels = {"id": 1, "user": "ann", "metadata": {}, "tool": "saw", "n_tokens": 4, "stream": False, "echo": None}
    rows = [{"prompt": "Hi", "echo": True}] * 2 + [{"prompt": "Hi"} | labels]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not any(result.error for result in generate(*tiny, rows, max_new_tokens=1))
    assert [str(warning.message).split()[2] for warning in caught] == ["'echo'"]
    assert near_miss("presense_penalty") == "presence_penalty"


@pytest.mark.parametrize(
    ("key", "ours"), [("do_sample", "temperature"), ("num_return_sequences", "n"), ("enable_thinking", "thinking")]
)
def test_another_librarys_keyword_gets_our_spelling(key, ours):
    with pytest.raises(ValueError, match=f"did you mean '{ours}'"):
        job_defaults(**{key: 1})
    assert near_miss(key.replace("_", "-")) == ours


def test_several_samples_are_drawn_unless_a_temperature_is_given(tiny):
    def texts(prompt, **options):
        return [result.text for result in generate(*tiny, prompt, max_new_tokens=8, seed=0, **options)]

    drawn = texts("Hi", n=4, temperature=1)
    assert texts("Hi", n=4) == texts({"prompt": "Hi", "n": 4}) == drawn and len(set(drawn)) == 4
    with pytest.warns(match="all the same"):
        assert texts({"prompt": "Hi", "n": 4}, temperature=0) == texts("Hi") * 4
    assert read(n=2, num_beams=2).temperature == 0


def test_degrees_are_not_taken_for_a_temperature():
    assert "rename" in read(temperature=21.5).error
    assert read(Temperature=21.5).temperature == 0
    assert make_request("Hi", 0, job_defaults(temperature=5)).temperature == 5


@pytest.mark.parametrize(
    ("row", "options", "fails"),
    [
        ({"title": "", "text": " \n"}, {"template": "{title} {text} Mood:"}, True),
        ({"title": "", "text": "It leaks"}, {"template": "{title} {text} Mood:"}, False),
        ({"title": 0}, {"template": "{title}"}, False),
        (" ", {"choices": ["good", "bad"]}, True),
        ({"prompt": ""}, {"chat": True, "json_schema": SCHEMA}, True),
        ("", {"regex": "[a-z]+"}, False),
    ],
)
def test_an_empty_row_gets_no_label(row, options, fails):
    assert ("is empty" in (make_request(row, 0, job_defaults(**options)).error or "")) == fails


def test_a_job_of_the_first_journal_format_keeps_its_rules():
    old = replace(job_defaults(choices=["a"]), journal_version=1)
    rows = ["", {"prompt": "Hi", "n": 2}, {"prompt": "Hi", "temperature": 21.5}]
    requests = [make_request(row, 0, old) for row in rows]
    assert [(request.error, request.temperature) for request in requests] == [(None, 0), (None, 0), (None, 21.5)]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": "Hi", "min_tokens": 9}, "min_new_tokens"),
        ({"prompt": "Hi", "do_sample": True}, "'do_sample'.* 'temperature'"),
        ({"prompt": "Hi", "tools": [{"name": "saw"}]}, "tools"),
        ({"prompt": "Hi", "max_reasoning_tokens": 1}, "max_reasoning_tokens"),
        ({"prompt": "Hi", "choices": ["a", "b"], "rank_choices": True, "logit_bias": {40: 9}}, "logit_bias"),
        ({"prompt": "Hi", "thinking": False}, "thinking"),
        ({"prompt_ids": [40], "system": "Be brief."}, "system"),
    ],
)
def test_an_option_that_will_do_nothing_is_named(tiny, row, named):
    with pytest.warns(UserWarning, match=named):
        assert generate(*tiny, row, max_new_tokens=2)[0].error is None


def test_every_key_of_openai_is_taken_or_named():
    kinds = (
        completion_create_params.CompletionCreateParamsStreaming,
        chat_create_params.CompletionCreateParamsStreaming,
    )
    labels = {"user", "metadata", "safety_identifier"}
    assert {key for kind in kinds for key in kind.__annotations__} - labels <= {*OPTION_KEYS, *PROMPT_KEYS, *LACKING}


def test_logprobs_has_a_stated_limit():
    assert read(logprobs=1000).error is None and "1000" in read(logprobs=1001).error


# ------------------------------------------------------------------------------------------------------- templates

ROW = {"q": "Why?", "choices": ["a", "b"], "price": 2.5, "cell": "7", "user": {"name": "Ann"}, "Full Name": "Ann B"}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{q} {choices[1]} {choices[-2]} {choices}", 'Why? b a ["a", "b"]'),
        ("{price:.2f} {cell:03d} {q!r} {q:>5}", "2.50 007 'Why?'  Why?"),
        ("{user.name} {user[name]} {user['name']} {full_name} { q }", "Ann Ann Ann Ann B Why?"),
        ('{q} {{q}} {{price:.2f}} {"q": {price}}', 'Why? {q} {price:.2f} {"q": 2.5}'),
        ("{q} a{3} {color:red} {q: string} {yes|no} {}", "Why? a{3} {color:red} {q: string} {yes|no} {}"),
    ],
)
def test_holes_are_filled_and_other_braces_stay(template, prompt):
    assert fill(template, ROW)[0] == prompt


@pytest.mark.parametrize(
    "hole",
    ["choices[2]", "choises[0]", "prise:.2f", "q:.2f", "q[0]", "user.age", "q.__class__", "q|upper", "q:>99999999"],
)
def test_a_hole_that_cannot_be_filled_is_named(hole):
    with pytest.raises(ValueError) as error:
        fill(f"{{q}} {{{hole}}}", ROW)
    assert repr(hole) in str(error.value)


def test_jinjas_braces_are_not_taken_for_text():
    with pytest.raises(ValueError, match="write {q}"):
        fill("{{ q }}", ROW)


def test_under_a_template_every_key_is_data(tiny):
    rows = [{"q": "{n}", "n": 3, "prompt": "No", "temprature": 1}, {"other": 1}]
    with pytest.warns(match="row 1 failed") as caught:
        filled, failed = generate(*tiny, rows, template="Q: {q}", max_new_tokens=1)
    assert (tiny[1].decode(filled.prompt_ids), len(caught)) == ("Q: {n}", 1) and "'q'" in failed.error
    assert score(*tiny, rows[:1], ["a"], template="Q: {q}") == score(*tiny, ["Q: {n}"], ["a"])


# ---------------------------------------------------------------------------------------------------------- tables

ROWS = [
    {"prompt": "Hello", "max_new_tokens": 2, "choices": None, "temperature": None},
    {"prompt": "Hi", "max_new_tokens": None, "choices": ["yes", "no"], "temperature": 1.0},
]


@pytest.mark.parametrize(
    "make",
    [
        pandas.DataFrame,
        lambda rows: pandas.DataFrame(rows, index=[9, 4]).convert_dtypes(),
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).to_pandas(),  # lists become arrays
        lambda rows: datasets.Dataset.from_list(rows).data.table,
    ],
)
def test_a_table_is_a_list_of_rows(tiny, make):
    assert generate(*tiny, make(ROWS), seed=0) == generate(*tiny, ROWS, seed=0)


def row_about(key):
    schema = {"type": "object", "properties": {key: {"type": "string", "const" if key == "city" else "default": "a"}}}
    call = {"type": "function", "function": {"name": "find", "arguments": {key: "a"}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    tools = [{"type": "function", "function": {"name": "find", "parameters": schema}}]
    return {"messages": messages, "tools": tools, "json_schema": schema}


@pytest.mark.parametrize(
    "stored",
    [
        pyarrow.Table.from_pylist,
        lambda rows: pyarrow.Table.from_pylist(rows).to_pandas(),
        lambda rows: [{key: json.dumps(value) for key, value in row.items()} for row in rows],
        lambda rows: [row | {"tools": [*map(json.dumps, row["tools"])]} for row in rows],
    ],
)
def test_nested_values_are_as_they_were_before_they_were_stored(stored):
    rows = [row_about("city"), row_about("isbn")]
    requests = [make_request(row, 0, job_defaults()) for row in as_many(stored(rows))]
    assert [{key: getattr(request, key) for key in rows[0]} for request in requests] == rows


def test_a_null_that_is_meant_stays():
    schema = {"properties": {"a": {"const": None}, "b": {"default": None}, "c": {"enum": [None, {"d": None}]}}}
    assert read(json_schema=schema).json_schema == schema
    assert (read(tools="").tools, read(tools="").error) == (None, None)


def test_a_row_that_is_nested_too_deeply_fails_alone():
    tool = {}
    for _ in range(5000):
        tool = {"a": tool}
    assert "nested too deeply" in read(tools=[tool]).error


def test_a_data_frames_cells_reach_a_template_as_they_look():
    day = pandas.Timestamp("2024-05-01")
    frame = pandas.DataFrame({"year": [1999, None], "price": [2.0, 3.0], "day": [day, day], "ids": [np.arange(2)] * 2})
    whole, with_gap = as_many(frame)
    assert fill("{year} {price} {day:%d.%m.} {ids}", whole)[0] == "1999 2.0 01.05. [0, 1]"
    with pytest.raises(ValueError, match="'year', but it is null"):
        fill("{year}", with_gap)
    with pytest.raises(ValueError, match="two columns named 'a'"):
        as_many(pandas.DataFrame([[1, 2]], columns=["a", "a"]))


def test_one_row_of_a_data_frame_is_one_prompt_and_a_column_is_many():
    frame = pandas.DataFrame({"prompt": ["a", "b"], "id": ["x", "y"], "n": [1, 2]})
    assert list(as_many(frame.iloc[1])) == [{"prompt": "b", "id": "y", "n": 2}]
    assert list(as_many(frame["prompt"])) == ["a", "b"]


def test_an_empty_cell_is_named():
    assert "prompt (null)" in read(prompt=None).error
    with pytest.raises(ValueError, match="'price', but it is null"):
        fill("It costs {price}", {"price": float("nan")})


def test_results_make_a_data_frame(tiny):
    results = generate(*tiny, ["Hello", "Hi"], json_schema={"enum": [{"a": 1}]})
    frame = pandas.DataFrame(results)
    assert frame["index"].tolist() == [0, 1] and frame["text"].tolist() == [result.text for result in results]
    assert pandas.json_normalize(frame["json"])["a"].tolist() == [1, 1]
