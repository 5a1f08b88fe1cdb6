"""Prompts in: every format as people save it, and templates."""

import codecs
import json
import os
import random
import threading

import pytest

from nanobatch.jobs.inputs import files, formats
from nanobatch.jobs.inputs.prompts import RULES, open_prompts
from nanobatch.request.options import Request
from nanobatch.request.template import fill

pytestmark = pytest.mark.filterwarnings("ignore:.*rows (give no prompt|may be misread)")
PROMPTS = ["Écris, s'il te plaît; merci", 'Say "四" 🦆']
SAMPLES = {
    "txt": 'Écris, s\'il te plaît; merci\nSay "四" 🦆\n',
    "jsonl": '{"prompt": "Écris, s\'il te plaît; merci"}\n"Say \\"四\\" 🦆"\n',
    "json": '[\n{"prompt": "Écris, s\'il te plaît; merci"},\n"Say \\"四\\" 🦆"\n]\n',
    "csv": 'id,prompt\n1,"Écris, s\'il te plaît; merci"\n2,"Say ""四"" 🦆"\n',
    "tsv": 'id\tprompt\n1\tÉcris, s\'il te plaît; merci\n2\tSay "四" 🦆\n',
}
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\r\n")).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, kind=None, template=None, rules=RULES, **more):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_prompts(str(path), [], formats.Reading(kind, template, **more), rules) as prompts:
            return [request for request, _ in prompts.requests(Request(), lambda index: True)]

    return read


def outcomes(requests):
    return [request.error.partition(":")[0] if request.error else request.prompt for request in requests]


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_encodings_and_line_ends(read, kind, saved_as):
    assert outcomes(read(f"p.{kind.upper()}", SAVED_AS[saved_as](SAMPLES[kind]))) == PROMPTS


@pytest.mark.parametrize("kind", SAMPLES)
def test_without_an_extension_the_content_decides(read, kind):
    assert outcomes(read("prompts", SAMPLES[kind])) == PROMPTS


@pytest.mark.parametrize("size", [70_000, 300_000])
@pytest.mark.parametrize("name", ["p", "p.jsonl", "p.json"])
def test_a_long_first_row_does_not_hide_the_format(read, monkeypatch, name, size):
    rows = [{"prompt": "a", "source": "x" * size}, {"prompt": "b"}]
    assert outcomes(read(name, "\n".join(map(json.dumps, rows)))) == ["a", "b"]
    assert outcomes(read(name, json.dumps(rows))) == outcomes(read(name, " \n" * size + json.dumps(rows))) == ["a", "b"]
    assert outcomes(read(name, json.dumps(["x" * size, "b"]))) == ["x" * size, "b"]
    for module in files, formats:
        monkeypatch.setattr(module, "MAX_RECORD", size)
    assert outcomes(read(name, "\n".join(map(json.dumps, rows)))) == ["line 1", "b"]


def test_json_arrays_and_json_lines_go_by_either_name(read):
    assert outcomes(read("p.json", SAMPLES["jsonl"])) == outcomes(read("p.jsonl", SAMPLES["json"])) == PROMPTS
    assert outcomes(read("p.jsonl", json.dumps(PROMPTS))) == PROMPTS


def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[SAMPLES["csv"].encode()], daemon=True).start()
    with open_prompts(str(pipe), [], formats.Reading()) as prompts:
        assert [request.prompt for request, _ in prompts.requests(Request(), lambda index: True)] == PROMPTS


def test_text_keeps_all_but_trailing_white_space(read):
    text = '{"name":\n  indented \t\na\u2028b\x0cc\n\ufeffjoined\nno \\n escape'
    assert outcomes(read("p.txt", text)) == ['{"name":', "  indented", "a\u2028b\x0cc", "joined", "no \\n escape"]


def test_a_malformed_line_fails_alone(read):
    lines = [b"[true]", b'"a"', b"", b'{"prompt": "b"', b'"caf\xe9"', b"[" * 300 + b"]" * 300, b"[" * 9999, b"9" * 5000]
    requests = read("p.jsonl", b"\n".join([*lines, b'{"prompt": "x", "top_p": 2}', b'{"text": "y"}', b'"c"']))
    assert outcomes(requests) == ["line 1", "a", *(f"line {line}" for line in range(4, 11)), "c"]
    assert [request.index for request in requests] == list(range(10))
    causes = ["a JSON object", "not valid JSON", "not UTF-8", "nested", "nested", "digits", "top_p", "keys are text"]
    for request, cause in zip([request for request in requests if request.error], causes, strict=True):
        assert cause in request.error


def test_a_line_past_the_limit_fails_alone(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD", 10)
    requests = read("p.txt", f"{'a' * 10}\n{'b' * 11}\n{'c' * 95}\nd")
    assert outcomes(requests) == ["a" * 10, "line 2", "line 3", "d"]
    assert "limit of 10 characters" in requests[1].error


def test_an_array_is_read_in_pieces_that_end_anywhere(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD", 20_000)
    draw = random.Random(0)
    rows = [{"prompt": '],"\\\n' * draw.choice([1, 7, 50, 2000]), "id": i} for i in range(200)]
    for indent in (None, 2):
        assert outcomes(read("p.json", json.dumps(rows, indent=indent))) == [row["prompt"] for row in rows]
    numbers = read("p.json", json.dumps(["a", *[123456.789] * 2000], indent=0))
    assert outcomes(numbers) == ["a", *(f"line {line}" for line in range(3, 2003))]
    with pytest.raises(ValueError, match="line 2: .* longer than 20,000"):
        read("p.json", json.dumps(["a" * 20_000], indent=0))


@pytest.mark.parametrize(
    "text, expected",
    [
        ("ID;Prompt \n1;a, b\n", ["a, b"]),
        ("prompt;net, gross, tax\na;1\n", ["a"]),
        ('"a;b;c","PROMPT"\n1,x\n', ["x"]),
        ("sep=|\nid|prompt\n1|a,b;c\n", ["a,b;c"]),
        ('prompt\nHello, world\n"two\n\nlines"\n"Hi" he said\n', ["Hello, world", "two\n\nlines", '"Hi" he said']),
        ('id, prompt,\n1, a ,\n,,\n2, "Answer: ",\n', ["a", "Answer: "]),
        (",prompt\n0,a\n", ["a"]),
        ('id\tprompt\n1\t"Hi" he said\n2\t"open\n3\tc\n', ['"Hi" he said', '"open', "c"]),
        (
            'id,prompt\n1,"open\n2,b\n3,"c"\n4,d,e\n5\n6,\n7,"cut',
            ["line 2", "b", "c", *(f"line {n}" for n in range(5, 9))],
        ),
        (f"id,prompt\n1,{'x' * 200_000}\n", ["x" * 200_000]),
        (b'id,prompt\n1,"a\ncaf\xe9"\n2,b\n', ["line 2", "b"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_tables(read, text, expected):
    assert outcomes(read("p.csv", text)) == expected


@pytest.mark.parametrize(
    "text, last",
    [
        ('id,prompt,stars\n1,"Best ever,5\n2,Heavy,2\n3,I wanted the 15",3\n4,Fine,3\n', 4),
        ('id;prompt\n1;"Best, ever\n2;the 15"\n3;Fine\n', 3),
        ('id, prompt\n1, "Best\n\n2, the 15"\n3, Fine\n', 4),
        ('prompt\tstars\n"Best\t5\nragged\nLoud\t1\nthe 15"\t3\nFine\t3\n', 5),
        ('prompt\n"Best\nHeavy\nthe 15"\nFine\n', 4),
        ('id,prompt,stars\n1,"Dear Sir\nand Madam",5\n', None),
        ('id,prompt\n1,"Dear Sir,\nHello, world"\n', None),
    ],
)
def test_rows_between_two_stray_quotes_are_pointed_out(read, recwarn, text, last):
    read("p.csv", text)
    said = [str(warning.message) for warning in recwarn]
    assert [f"line 2: a quote opens here and closes on line {last}" in line for line in said] == [True] * bool(last)


def test_cells_become_options_of_the_right_type(read):
    header = "prompt;Max Tokens;temperature;chat;stop;choices;json-schema;seed"
    first, second, third = read(
        "p.csv", f'{header}\n12;5.0;0,7;FALSE;\\n;["1", "2"];;7\nb;;;;[".", "!"];;{{"type": "null"}};\nc;1.000;;;;;;\n'
    )
    assert (first.prompt, first.max_new_tokens, first.temperature, first.chat) == ("12", 5, 0.7, False)
    assert (first.stop, first.choices, first.seed, first.own_seed) == ("\n", ["1", "2"], 7, True)
    assert second == Request(prompt="b", stop=[".", "!"], json_schema={"type": "null"}, index=1, place="line 3")
    assert third.error == "line 4: max_tokens must be a whole number, 0 or more, not '1.000'"


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("p.txt", " \n", "no prompts"),
        ("p.json", "[]", "no prompts"),
        ("p.csv", "id,prompt\n", "no prompts"),
        ("p.csv", "id,text\n1,a\n", "are id, text.*--template"),
        ("p.csv", "Report,\n\nid,text\n1,a\n", r"header has 1 \(Report\).* remove a title above it"),
        ("p.csv", "1,Great kettle\n2,It leaks\n", "are 1, Great kettle.*add --no-header"),
        ("p.csv", "City,Prompt,Temperature\nOslo,a,1.5\n", "line 2: 'Temperature' may be data or an option"),
        ("p.csv", "Prompt,Seed,N\na,,\nb,,120\n", "line 3: 'N' may be data.*--template '{prompt}'"),
        ("p.csv", "prompt,temperature\na,1.5\nb,21.5\n", "line 3: .*21.5 must be data"),
        ("p.csv", "kind,text\nprompt,Write it\nreply,Done\n", "are kind, text.*--template"),
        ("p.csv", "prompt,Prompt\na,b\n", "'Prompt' twice"),
        ("p.csv", "a,b;c\n1,2;3\n", "as many commas as semicolons"),
        ("p.txt", SAMPLES["jsonl"], "--format txt or --format jsonl"),
        ("p.txt", SAMPLES["tsv"], "--format txt or --format csv"),
        ("p.json", '{\n"prompts": [\n"a"\n]\n}', "one JSON array of rows"),
        ("p.json", '[\n"a",\n{"b":\n}]', "line 4: not valid JSON"),
        ("p.json", '[\n"a",\n"b"', "line 3: .* closing ]"),
        ("p.json", '["a"]\n["b"]', "line 2: text follows"),
        ("p.csv", b"PK\x03\x04\x14\x00", "not a whole zip archive"),
        ("p.txt", "Здравствуйте, коллеги\nРасскажите".encode("utf-16-le"), "line 1: a NUL byte"),
        ("p.jsonl", json.dumps("Здравствуйте, коллеги", ensure_ascii=False).encode("utf-16-le"), "NUL byte"),
        ("p.csv", "id,prompt\n1,a\n2,b\0\n", "line 3: a NUL byte"),
        ("p.json", '["a", "b"' + "\0" * 9, "NUL byte"),
        ("p.parquet", "version https://git-lfs.github.com/spec/v1", "named .parquet, but holds text"),
        ("p", "a\n".encode("utf-32-le"), "NUL byte"),
        ("p", '{"prompt": "cut\n{"prompt": "b"}', "--format txt or --format jsonl"),
        ("p", "Report\n\nid,prompt\n1,a", "--format txt or --format csv"),
        ("p.csv", "id,prompt\n" + 'a","b\n' * 999, "row after row leaves a quote open"),
        ("p.jsonl", b"\x1f\x8b\x08\x00", "gzip"),
        ("p.txt", "café".encode("latin-1"), "line 1: not UTF-8.*--encoding cp1252"),
        ("p.txt", "abc".encode("utf-16")[:-1], "UTF-16 .* damaged"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(read, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(name, content)


def test_sharegpt(read):
    def chat(*speakers):
        return {"conversations": [{"from": speaker, "value": speaker.lower()} for speaker in speakers]}

    rows = [chat("system", "Human", "gpt", "user"), chat("human", "gpt") | {"n": 2}, chat("human") | {"prompt": "own"}]
    rows += [chat("gpt"), chat("narrator"), {"conversations": [{"from": "human"}]}]
    long, answered, own, *bad = read("p.json", json.dumps(rows))
    turns = [("system", "system"), ("user", "human"), ("assistant", "gpt"), ("user", "user")]
    assert [(message["role"], message["content"]) for message in long.messages] == turns
    assert (answered.messages, answered.n) == ([{"role": "user", "content": "human"}], 2)
    assert (own.prompt, own.messages) == ("own", None)
    for request, cause in zip(bad, ["no turn from", "narrator", "must be like"], strict=True):
        assert cause in request.error


def test_under_earlier_rules_a_column_stays_data_where_it_cannot_be_its_option(read):
    header = "prompt,Grammar,tools,response_format,logit_bias,ignore_eos,min_tokens,top_logprobs,stop_token_ids"
    data, options = read(
        "p.csv",
        f"{header}\na,good,[1],json,low,maybe,few,[],none\n"
        'b,root ::= [a-z],[{}],{"type": "text"},{"5": 1},yes,3.0,2,[7]\n',
        rules=1,
    )
    assert data == Request(prompt="a", place="line 2")
    taken = {"grammar": "root ::= [a-z]", "tools": [{}], "logit_bias": {"5": 1}, "ignore_eos": True, "logprobs": 2}
    assert options == Request(prompt="b", index=1, min_new_tokens=3, stop_token_ids=[7], place="line 3", **taken)


def test_sharegpt_function_calls(read):
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    turns = [[("human", "Rain?"), ("function_call", text), ("observation", "dry")] for text in (call, [call] * 2, 1)]
    rows = [[{"from": who, "value": x if isinstance(x, str) else json.dumps(x)} for who, x in row] for row in turns]
    one, two, bad = read("p.json", json.dumps([{"conversations": row} for row in rows]))
    assert one.messages[1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": call}],
    }
    assert len(two.messages[1]["tool_calls"]) == 2 and two.messages[2] == {"role": "tool", "content": "dry"}
    assert bad.error.startswith("line 1, item 3: a function_call must be JSON")


def test_a_named_encoding(read):
    text = "id;prompt\r\n1;Café “5 €”\r\n"
    assert outcomes(read("p.csv", text.encode("cp1252"), encoding="cp1252")) == ["Café “5 €”"]
    assert outcomes(read("p.txt", "四月\n".encode("shift_jis"), encoding="sjis")) == ["四月"]
    with pytest.raises(ValueError, match="p.txt is not ascii; give another --encoding"):
        read("p.txt", "a\n" * 9000 + "é", encoding="ascii")


@pytest.mark.parametrize(
    "text, template, expected",
    [
        ('1,Great\n2,"Loud, slow"\n', "{2}", ["Great", "Loud, slow"]),
        ("1;Loud, slow\n2;Fine, cheap\n", "{1}: {2}", ["1: Loud, slow", "2: Fine, cheap"]),
        ("1\ta;b\n2\tc;d\n", "{2}", ["a;b", "c;d"]),
        ("sep=|\n1|a\n", "{2}", ["a"]),
        ("prompt\nLoud, slow\nFine\n", None, ["prompt", "Loud, slow", "Fine"]),
        ("1,Loud, slow\n2,b\n3,c\n4,d\n", "{2}", ["line 1", "b", "c", "d"]),
    ],
)
def test_a_table_without_a_header(read, text, template, expected):
    assert outcomes(read("p.csv", text, template=template, no_header=True)) == expected
    with pytest.raises(ValueError, match=r"the template has \{3\}, but the columns are 1 to"):
        read("p.csv", text, template="{1} {3}", no_header=True)


def test_format_overrides_name_and_content(read):
    assert outcomes(read("p.txt", SAMPLES["jsonl"], kind="jsonl")) == PROMPTS
    assert outcomes(read("p.jsonl", '{"a": 1}', kind="txt")) == ['{"a": 1}']


@pytest.mark.parametrize(
    "template, row, prompt",
    [
        ("### {Instruction} ({idx})", {"idx": 7, "Instruction": "Go"}, "### Go (7)"),
        ("{user name}/{Price ($)}", {"User_Name": "a", "price ($)": "b"}, "a/b"),
        ("{a}{A}", {"a": "x", "A": "y"}, "xy"),
        ('{"k": {"v": {a}}} \\d{3} {} { x }', {"a": ["é", True]}, '{"k": {"v": ["é", true]}} \\d{3} {} { x }'),
        ("{{a}} {a}", {"a": "{a} \\1"}, "{a} {a} \\1"),
        ("Q: {prompt}", "a line", "Q: a line"),
    ],
)
def test_template(template, row, prompt):
    assert fill(template, row)[0] == prompt


def test_under_a_template_every_key_is_data(read):
    rows = '{"q": "a", "n": 0, "choices": 3}\n{"n": 2, "text": "b"}\n{"q": null}'
    good, missing, null = read("p.jsonl", rows, template="Q: {q}")
    assert good == Request(prompt="Q: a", template="Q: {q}", holes=(range(3, 4),), place="line 1")
    assert missing.error == "line 2: the template needs the column 'q', but the row's columns are: n, text"
    assert "null" in null.error
    with pytest.raises(ValueError, match="neither a file nor text with a {column}; the columns are: q"):
        read("p.jsonl", rows, template="templte.txt")
