"""The prompt that a model sees for a chat or a filled template, held to transformers."""

import json
import re
import warnings
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from tiny import BOS, BOS_ID, EOS, EOS_ID, PAD, save_tokenizer

from nanobatch.checkpoint import find_checkpoint
from nanobatch.decode.prompts import encode_prompt
from nanobatch.request.reading import job_defaults, make_request
from tokenizer import Tokenizer, load_tokenizer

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


def prompt_of(tokenizer, row, **options):
    return encode_prompt(make_request(row, 0, job_defaults(**options)), tokenizer, ROOMY)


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
    assert load_tokenizer(folder).encode_chat(messages) == expected


def test_content_may_come_in_text_parts_and_in_no_others(pair):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    assert pair[0].encode_chat(chat(user=parts)) == pair[0].encode_chat(chat(user="Hello there"))
    with pytest.raises(ValueError, match="image_url"):
        pair[0].encode_chat(chat(user=[*parts, {"type": "image_url", "image_url": {}}]))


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


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": chat(developer="Hi", user="Hi")}, "'developer'"),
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
    assert prompt.request.reasoning_end == ("</think>" if is_open else None)
