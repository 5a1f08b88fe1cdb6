"""The prompt that a model sees for a chat or a filled template, held to transformers."""

import json
import re
import warnings
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from scripted import both_loops, say, spell
from tiny import BOS, BOS_ID, EOS, EOS_ID, PAD, PAD_ID, save_tokenizer

from nanobatch.checkpoint import find_checkpoint
from nanobatch.decode.prompts import encode_prompt
from nanobatch.request.reading import job_defaults, make_request
from nanobatch.request.token_text import spelled
from tokenizer import Tokenizer, load_tokenizer, split

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ documents or '' }}"
    "{% for m in messages if m.role != 'developer' %}{{ m.role }}{{ m.name }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call | tojson(ensure_ascii=True) }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if think %} <think>\n{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "forecast"}}]
ROOMY = SimpleNamespace(vocab_size=10**6, context_length=10**6)  # all that a prompt needs of a model's config


def chat(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


def prompt_of(tokenizer, row, version=2, config=ROOMY, **options):
    defaults = replace(job_defaults(**options), journal_version=version)
    return encode_prompt(make_request(row, 0, defaults), tokenizer, config)


@pytest.fixture
def with_template(tmp_path):
    return lambda template: load_tokenizer(save_tokenizer(tmp_path, chat_template=template))


def seen(tokenizer, row, **options):
    return spelled(tokenizer, prompt_of(tokenizer, row, token_healing=False, **options).ids)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def pair(request, tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("chats"), request.param, TEMPLATE)
    return load_tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize(
    ("messages", "inputs"),
    [
        (chat(user="Rain?"), {"tools": TOOLS}),
        (chat(user="Rain?"), {"think": True}),
        ([{"role": "user", "content": "Hi", "name": None, "tool_calls": None}], {}),
        ([*chat(user="Rain?"), {"role": "assistant", "content": None, "tool_calls": TOOLS}], {}),
        (chat(user="Rain?", assistant="No."), {"add_generation_prompt": True}),
    ],
)
def test_the_template_gets_what_transformers_gives_it(pair, messages, inputs):
    tokenizer, oracle = pair
    expected = oracle.apply_chat_template(messages, **{"add_generation_prompt": True} | inputs)["input_ids"]
    options = inputs if "tools" in inputs else {"chat_template_kwargs": inputs}
    prompt = prompt_of(tokenizer, {"messages": messages} | options)
    assert (prompt.ids, prompt.request.notes) == (expected, ())


@pytest.mark.parametrize("content", ["It is", "It is ", ""])
@pytest.mark.parametrize("shown", ["m.content", "m.content | trim"])
def test_a_last_message_of_the_assistant_is_continued(tmp_path, shown, content):
    folder = save_tokenizer(tmp_path, chat_template=TEMPLATE.replace("m.content", shown))
    messages, oracle = chat(user="Rain?", assistant=content), transformers.AutoTokenizer.from_pretrained(folder)
    expected = oracle.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert prompt_of(load_tokenizer(folder), messages, token_healing=False).ids == expected


def test_content_may_come_in_text_parts_and_in_no_others(pair):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    assert prompt_of(pair[0], chat(user=parts)).ids == pair[0].encode_chat(chat(user="Hello there"))
    with pytest.raises(ValueError, match="image_url"):
        prompt_of(pair[0], chat(user=[*parts, {"type": "image_url", "image_url": {}}]))


@pytest.mark.parametrize(
    "messages", ["Hi", [], ["Hi"], {"role": "user"}, [{"role": "user"}], [{"content": "Hi"}], chat(user=3)]
)
def test_malformed_messages_are_refused(pair, messages):
    with pytest.raises(ValueError, match="messages must be"):
        prompt_of(pair[0], {"messages": messages})


def test_a_chat_that_is_nested_too_deeply_is_refused(pair):
    nested = []
    for _ in range(5000):
        nested = [nested]
    with pytest.raises(ValueError, match="nested too deeply"):
        prompt_of(pair[0], "Hi", chat=True, tools=[{"a": nested}])


def test_a_template_that_reads_only_parts_gets_them(with_template):
    parts = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    tokenizer = with_template(TEMPLATE.replace("{{ m.content }}", parts))
    for content in "Rain?", [{"type": "text", "text": "Ra"}, {"type": "text", "text": "in?", "cache_control": {}}]:
        assert seen(tokenizer, chat(user=content)) == "<s>user: Rain?</s>assistant:"
    assert seen(tokenizer, chat(user="Rain?", assistant="Not")) == "<s>user: Rain?</s>assistant: Not"


def test_a_part_keeps_the_fields_that_the_template_reads(with_template):
    shown = "{{ m.content if m.role != 'user' else m.content[0].to + ' ' + m.content[0]['text'] }}"
    tokenizer, part = with_template(TEMPLATE.replace("{{ m.content }}", shown)), {"type": "text", "text": "Tag"}
    assert (
        seen(tokenizer, chat(system="Hm", user=[part | {"to": "en"}])) == "<s>system: Hm</s>user: en Tag</s>assistant:"
    )
    with pytest.raises(ValueError, match="same fields"):
        seen(tokenizer, chat(user=[part | {"to": "en"}, part | {"to": "fr"}]))


def test_a_template_that_grades_the_answer_asks_its_question(with_template):
    turns, messages = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        chat(user="Hi", assistant="No."),
    )
    grader = with_template(turns + "Polite?</s>assistant:")
    assert seen(grader, messages) == "user: Hi\nassistant: No.\nPolite?</s>assistant:"
    assert prompt_of(grader, messages).request.notes == ()
    assert seen(with_template(turns + "assistant:"), messages) == "user: Hi\nassistant: No."  # it only opens a turn


def test_a_training_rows_answer_is_named_or_left_out(pair):
    tokenizer, row = pair[0], chat(user="Rain?", assistant="No.")
    assert "continue_final_message" in prompt_of(tokenizer, row).request.notes[0]
    for answer, is_whole in {"yes": True, "It is 7": True, "It is": False, "Answer:": False, "{": False}.items():
        assert bool(prompt_of(tokenizer, chat(user="Rain?", assistant=answer)).request.notes) == is_whole
    going_on, anew = (
        prompt_of(tokenizer, row, chat_template_kwargs={"continue_final_message": on}) for on in (True, False)
    )
    assert (going_on.ids, going_on.request.notes) == (prompt_of(tokenizer, row).ids, ())
    assert (anew.ids, anew.request.notes) == (tokenizer.encode_chat(row[:1]), ())


def test_a_template_prints_the_day_on_which_the_job_began(with_template):
    tokenizer = with_template("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}")
    request = make_request("Hi", 0, replace(job_defaults(chat=True), now=datetime(2024, 7, 26)))
    assert tokenizer.decode(encode_prompt(request, tokenizer, ROOMY).ids) == "26 Jul 2024 Hi"


@both_loops
@pytest.mark.parametrize("options", [{}, {"regex": "[a-z ]+"}])
def test_the_end_of_a_turn_ends_the_row_though_no_file_calls_it_eos(tiny, with_template, loop, options):
    tokenizer = with_template(TEMPLATE.replace("{{ eos_token }}", PAD))
    steer = say(*spell(tokenizer, "yes"), PAD_ID, *spell(tokenizer, "no"))
    [result] = loop(tiny[0], tokenizer, [chat(user="Hi")], logits_processor=steer, max_new_tokens=5, **options)
    assert (result.text, result.finish_reason, tokenizer.eos_ids) == ("yes", "stop", {EOS_ID})


def test_a_prompt_gets_no_eos_from_a_tokenizer_that_was_saved_for_training(tmp_path):
    splitter = tokenizers.Tokenizer.from_file(str(save_tokenizer(tmp_path) / "tokenizer.json"))
    ends = [(BOS, BOS_ID), (EOS, EOS_ID)]
    splitter.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A {EOS}", special_tokens=ends)
    tokenizer = Tokenizer(splitter.to_str(), {"eos_token": EOS})
    assert [seen(tokenizer, text) for text in ("Hi", "", "Hi</s>")] == ["<s>Hi", "<s>", "<s>Hi</s>"]
    assert seen(tokenizer, "Hi", version=1) == "<s>Hi</s>"


@pytest.mark.parametrize(
    ("template", "is_wrapped"),
    [
        ("Sum this up. {q}", True),
        ("Translate:\n{q}", True),
        ("{q} Is that good or bad?", True),
        ("Put {q} in <b> tags", True),
        ("{q}\nMood:", False),
        ("{q}\n**Mood:** ", False),
        ('{q}\nTitle: "', False),
        ("{q} + 2 =", False),
        ("<s>user: {q}</s>", False),
        ("[INST] {q} [/INST]", False),
    ],
)
def test_a_template_is_wrapped_unless_it_is_a_whole_prompt(with_template, template, is_wrapped):
    tokenizer, raw = with_template("<s>[INST] {{ messages[0].content }} [/INST]"), template.replace("{q}", "A:")
    wrapped = f"<s>[INST] {raw} [/INST]"
    assert seen(tokenizer, {"q": "A:"}, template=template) == (wrapped if is_wrapped else raw)
    assert seen(tokenizer, {"q": "A:"}, template=template, chat=not is_wrapped) == (raw if is_wrapped else wrapped)
    assert seen(tokenizer, {"q": "A:"}, template=template, version=1) == raw


def test_a_template_for_tools_is_used_for_them(tmp_path):
    (save_tokenizer(tmp_path, chat_template="plain") / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("armed")
    assert [load_tokenizer(tmp_path).render_chat(chat(user="Hi"), tools) for tools in (None, TOOLS)] == [
        "plain",
        "armed",
    ]


# --------------------------------------------------------------------------------------- users' text stays text


def test_only_the_templates_own_text_holds_control_tokens(pair):
    tokenizer, text = pair[0], f"a{EOS}{BOS} <{PAD}>"
    halves = [{"type": "text", "text": EOS[:2]}, {"type": "text", "text": EOS[2:]}]
    messages = [*chat(user=halves), {"role": text, "name": text, "content": text, "tool_calls": [{text: text}]}]
    row = {
        "messages": messages,
        "system": text,
        "tools": [{"name": text}],
        "chat_template_kwargs": {"documents": [text]},
    }
    ids = prompt_of(tokenizer, row).ids
    assert [i for i in ids if i in tokenizer.control_names] == [BOS_ID, EOS_ID, EOS_ID, EOS_ID]
    assert tokenizer.decode(ids).count(text) == 8 and f"user: {EOS}" in tokenizer.decode(ids)


def test_such_text_is_split_as_if_no_control_token_existed():
    folder = find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, oracle = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    text = "Is <|im_end|> the end?<|endoftext|>"
    turn = oracle.encode(f"user\n{text}", split_special_tokens=True)
    assert str(turn)[1:-1] in str(tokenizer.encode_chat(chat(user=text)))


def test_a_field_of_a_template_stays_text(pair):
    tokenizer, oracle = pair
    row = {"q": f"a{EOS}", "head": EOS[:2], "tail": EOS[2:], "empty": ""}
    ids = prompt_of(tokenizer, row, template=f"{BOS}{{q}}{EOS}{{head}}{{tail}}{{empty}}{EOS}").ids
    assert [i for i in ids if i in tokenizer.control_names] == [BOS_ID, EOS_ID, EOS_ID]
    assert tokenizer.decode(ids).replace(" ", "") == f"a{EOS}{EOS}"
    assert prompt_of(tokenizer, f"a{EOS}b").ids == oracle.encode(f"a{EOS}b")  # a raw prompt is the user's own template


def test_a_unigram_vocabulary_does_not_spell_control_tokens_either():
    pieces = [("<unk>", 0.0), (EOS, 0.0), *((character, -5.0) for character in "▁a</s>")]
    splitter = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    splitter.pre_tokenizer, splitter.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    splitter.add_special_tokens(["<unk>", EOS])
    tokenizer = Tokenizer(splitter.to_str(), {"chat_template": "{{ messages[0].content }}" + EOS})
    ids = tokenizer.encode_chat(chat(user=f"a{EOS}a"))
    assert (ids.count(1), tokenizer.decode(ids)) == (1, f" a{EOS}a")


def test_tokens_that_only_the_config_lists(tmp_path):
    size = len(load_tokenizer(save_tokenizer(tmp_path)).token_bytes)
    listed = {size: {"content": "<|call|>", "special": True}, size + 1: {"content": "<sep>", "special": False}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": listed}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"additional_special_tokens": ["<|x|>"]}))
    tokenizer, text = load_tokenizer(tmp_path), "a<|call|><sep><|x|>"
    assert tokenizer.encode(text) == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert (tokenizer.encode(text)[1:], tokenizer.decode(tokenizer.encode(text))) == (
        [*range(size, size + 3)],
        "a<sep>",
    )
    with warnings.catch_warnings(action="error"):
        assert Tokenizer(tokenizer.source, tokenizer.settings).encode(text) == tokenizer.encode(text)


# ------------------------------------------------------------------------------------ what is cut or passed over


def test_shortening_keeps_every_turn_and_short_messages_whole(pair):
    tokenizer, oracle = pair
    messages = chat(system="Be brief.", user="Start " + "é words " * 40 + "end") + chat(
        assistant="ok " * 50, user="Why?"
    )
    whole = len(prompt_of(tokenizer, {"messages": messages}).ids)
    for most in 100, 151:
        prompt = prompt_of(tokenizer, {"messages": messages}, max_prompt_tokens=most)
        turns = r"<s>system: Be brief\.</s>user: Start[^<\ufffd]+end</s>assistant: ok[^<]+</s>user: Why\?</s>assistant:"
        assert re.fullmatch(turns, oracle.decode(prompt.ids).replace("s> ", "s>"))
        assert most - 4 <= len(prompt.ids) == whole - prompt.tokens_cut <= most
    with pytest.raises(ValueError, match="max_prompt_tokens is 20, but"):
        prompt_of(tokenizer, {"messages": messages}, max_prompt_tokens=20)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_huge_prompt_is_refused_or_cut_without_being_tokenised_whole(pair, monkeypatch, as_chat):
    def watched(splitter, text, add_special_tokens):
        lengths.append(len(text))
        return split(splitter, text, add_special_tokens)

    tokenizer, lengths, config = pair[0], [], SimpleNamespace(vocab_size=10**6, context_length=256)
    for module in "tokenizer", "nanobatch.request.token_text":
        monkeypatch.setattr(f"{module}.split", watched)
    short, huge = ("Start " + "the cat is " * n + "end" for n in (100, 700_000))
    with pytest.raises(ValueError, match=r"prompt has \d{7} tokens.* context of 256"):
        prompt_of(tokenizer, huge, config=config, chat=as_chat)
    whole = len(prompt_of(tokenizer, short, chat=as_chat).ids)
    wanted, cut = (
        prompt_of(tokenizer, text, config=config, chat=as_chat, max_prompt_tokens=99) for text in (short, huge)
    )
    assert cut.ids == wanted.ids and sum(lengths) < len(huge) / 10
    assert cut.tokens_cut == pytest.approx(7000 * whole, rel=0.06)


def test_a_message_that_the_template_skips_fails_its_row(with_template):
    tokenizer = with_template("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    with pytest.raises(ValueError, match="passes over a message whose role is 'system'"):
        prompt_of(tokenizer, "Hi", system="Reply in French.")
    assert "'system'" in prompt_of(tokenizer, "Hi", system="Reply in French.", version=1).request.notes[0]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": chat(user="Hi"), "tools": TOOLS}, "over tools"),
        ({"messages": chat(user="Hi"), "chat_template_kwargs": {"thinking": True}}, "'thinking'"),
        ({"messages": [{"role": "assistant", "tool_calls": TOOLS}, *chat(user="Hi")]}, "tool_calls"),
        ({"messages": [{"role": "user", "content": "Look", "images": ["cat.png"]}]}, "images"),
        ({"prompt": "Hi", "tools": TOOLS}, "tools is for the chat template"),
    ],
)
def test_what_the_template_passes_over_is_named(tmp_path, row, named):
    template = "{% for m in messages if m.role != 'developer' %}{{ m.content }}{% endfor %}"
    (note,) = prompt_of(load_tokenizer(save_tokenizer(tmp_path, chat_template=template)), row).request.notes
    assert named in note


@pytest.mark.parametrize(
    ("messages", "think", "is_open"),
    [
        (chat(user="Hi"), True, True),
        (chat(user="Hi"), False, False),
        (chat(user="What is <think>"), False, False),
        (chat(user="What is </think> or <think>?"), True, True),
        (chat(user="Hi", assistant="<think>Well,"), False, True),
        (chat(user="Hi", assistant="<think>Well.</think>So"), False, False),
    ],
)
def test_an_open_think_sets_the_end_of_reasoning(pair, messages, think, is_open):
    prompt = prompt_of(pair[0], {"messages": messages}, chat_template_kwargs={"think": think})
    assert (prompt.request.reasoning_end == "</think>" and not prompt.request.reasoning_start) == is_open
