"""Encoding, the bytes of tokens, chat templates and EOS ids, held to the `tokenizers` and transformers libraries."""

import json
import weakref
from functools import partial

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import BOS, BOS_ID, CHAT_TEMPLATE, EOS, EOS_ID, PAD_ID, save_tokenizer

from nanobatch.checkpoint import find_checkpoint
from nanobatch.request.token_text import encode_continuation
from tokenizer import load_tokenizer

REAL = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXTS = ["Hello there", " Hello", "a  1\n\n\tx    y ", "é, 日本語 and 🦆", '{"a": 1200}', ""]
CHAT = [{"role": "system", "content": "Be brief & <kind>."}, {"role": "user", "content": "Un café?"}]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def write_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.fixture(scope="module", params=REAL)
def real(request):
    folder = find_checkpoint(request.param)
    return load_tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=["bytes", "bytes with a prefix space", "sentencepiece", "metaspace"])
def small(request, tmp_path_factory):
    kind = "bytes" if "bytes" in request.param else "sentencepiece"
    folder = save_tokenizer(tmp_path_factory.mktemp("tokenizer"), kind)
    if request.param == "metaspace":  # the newer way to write a SentencePiece tokenizer
        write_json(folder / "tokenizer.json", normalizer=None, pre_tokenizer=METASPACE)
    elif request.param == "bytes with a prefix space":
        stage = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
        write_json(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [stage]})
    return load_tokenizer(folder)


# ---------------------------------------------------------------------------------------------------- text and ids


def test_real_tokenizers_encode_as_their_file_says(real):
    tokenizer, oracle = real
    for text in TEXTS:
        assert tokenizer.encode(text) == encode_continuation(tokenizer, text) == oracle.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_every_real_token_has_the_right_bytes(real):
    tokenizer, oracle = real
    ids = [[i] for i in range(oracle.get_vocab_size())]
    assert [data.decode(errors="replace") for data in tokenizer.token_bytes] == oracle.decode_batch(ids)


def test_real_continuations_are_neither_normalised_nor_special(real):
    for text in ("cafe\u0301", "<|endoftext|>"):
        assert real[0].decode(encode_continuation(real[0], text)) == text


def test_a_byte_without_a_token_is_refused_in_a_continuation():
    with pytest.raises(ValueError, match=r"no token for the byte b'\\x04'"):
        encode_continuation(load_tokenizer(find_checkpoint(REAL[2])), "a\x04")


@settings(deadline=None, database=None)
@given(st.lists(st.text(max_size=5) | st.sampled_from([" ", "▁", BOS, EOS, "<0x41>", " there", "\n"])).map("".join))
def test_a_continuation_has_exactly_the_bytes_of_its_text(small, text):
    pieces = [small.token_bytes[i] for i in encode_continuation(small, text)]
    assert all(pieces)
    assert b"".join(pieces) == text.encode()


def test_a_continuation_keeps_its_tokens_and_its_leading_space(small):
    hello, there = encode_continuation(small, "Hello there")
    assert (small.decode([hello]), small.decode([there])) == ("Hello", " there")
    assert small.encode("Hello there")[-1] == there


def test_a_character_split_over_tokens(small):
    ids = encode_continuation(small, "\n🦆")
    assert len(ids) == 5
    assert small.decode(ids) == "\n🦆"
    assert small.decode(ids[:3]) == "\n\ufffd"


def test_special_and_spare_ids_are_not_text(small):
    assert [small.token_bytes[i] for i in (BOS_ID, EOS_ID, PAD_ID)] == [b""] * 3
    assert small.decode([BOS_ID, *encode_continuation(small, "no"), PAD_ID, len(small.token_bytes), -1, EOS_ID]) == "no"
    assert {bytes([byte]) for byte in range(256)} <= set(small.token_bytes)


def test_added_tokens_are_plain_text_and_holes_are_empty(tmp_path):
    spec = json.loads((save_tokenizer(tmp_path) / "tokenizer.json").read_text())
    spec["model"]["vocab"]["Ġfar"] = 500
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 309, "content": "Ġé   ", "special": False})
    write_json(tmp_path / "tokenizer.json", **spec)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.token_bytes[499:501] == [b"", b" far"]
    assert [tokenizer.token_bytes[i] for i in tokenizer.encode("Ġé   ")] == ["Ġé   ".encode()]


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    expected = load_tokenizer(save_tokenizer(tmp_path)).encode("Hello there and the")
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    saved.enable_truncation(2)
    saved.enable_padding(length=9)
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("Hello there and the") == encode_continuation(tokenizer, "Hello there and the") == expected


@pytest.mark.parametrize("text", [None, 7, b"bytes", ["a", "b"], "half \ud83e"])
def test_what_is_not_text_is_refused(small, text):
    for encode in (small.encode, partial(encode_continuation, small)):
        with pytest.raises(ValueError, match="string|surrogate"):
            encode(text)


def test_a_tokenizer_can_key_a_weak_cache(tmp_path):
    first, second = load_tokenizer(save_tokenizer(tmp_path)), load_tokenizer(tmp_path)
    cache = weakref.WeakKeyDictionary({first: 1, second: 2})
    del second
    assert list(cache.values()) == [1]


# ----------------------------------------------------------------------------------------------------- BOS and EOS


def test_exactly_one_bos(tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, "sentencepiece", CHAT_TEMPLATE))
    for ids in (
        tokenizer.encode("Hi"),
        tokenizer.encode(f"{BOS}Hi"),
        tokenizer.encode(""),
        tokenizer.encode_chat(CHAT),
    ):
        assert ids[0] == BOS_ID
        assert ids.count(BOS_ID) == 1
    assert BOS_ID not in tokenizer.encode("Hi", add_special_tokens=False)


def test_what_the_text_itself_repeats_is_kept(tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path))
    assert tokenizer.encode(BOS + BOS) == [BOS_ID, BOS_ID]
    assert len(tokenizer.encode("zz")) == 2


def test_bos_comes_from_the_tokenizer_and_then_from_the_model(tmp_path):
    write_json(save_tokenizer(tmp_path) / "config.json", bos_token_id=PAD_ID)
    assert load_tokenizer(tmp_path).bos_id == BOS_ID
    (tmp_path / "tokenizer_config.json").unlink()
    assert load_tokenizer(tmp_path).bos_id == PAD_ID
    (tmp_path / "config.json").unlink()
    assert load_tokenizer(tmp_path).bos_id is None


def test_eos_ids_come_from_every_file(tmp_path):
    write_json(save_tokenizer(tmp_path) / "generation_config.json", eos_token_id=[40, 41])
    write_json(tmp_path / "config.json", eos_token_id=42)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.eos_ids == {EOS_ID, 40, 41, 42}
    assert tokenizer.decode(tokenizer.eos_ids) == ""


def test_eos_in_an_old_special_tokens_map(tmp_path):
    (save_tokenizer(tmp_path) / "tokenizer_config.json").unlink()
    write_json(tmp_path / "config.json", eos_token_id=50256)  # a default that this vocabulary does not reach
    assert load_tokenizer(tmp_path).eos_ids == frozenset()
    write_json(tmp_path / "special_tokens_map.json", eos_token={"content": EOS, "lstrip": False})
    assert load_tokenizer(tmp_path).eos_ids == {EOS_ID}


# -------------------------------------------------------------------------------------------------- chat templates

FANCY_TEMPLATE = """{{ bos_token }}
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {%- generation -%}
        {{ m | tojson }}{{ messages[0] | tojson(indent=1) }}
    {% endgeneration %}
{% endfor %}
{{ tools is none }} {{ strftime_now('%Y') | length }}{{ eos_token }}{{ pad_token }}"""


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, FANCY_TEMPLATE], ids=["plain", "fancy"])
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_chat_matches_transformers(tmp_path, kind, template):
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(save_tokenizer(tmp_path, kind, template))
    expected = oracle.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert load_tokenizer(tmp_path).encode_chat(CHAT) == expected


def test_real_chat_matches_transformers():
    folder = find_checkpoint(REAL[2])
    tokenizer, oracle = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for chat in (CHAT, CHAT[1:]):
        assert tokenizer.encode_chat(chat) == oracle.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert tokenizer.eos_ids == {oracle.eos_token_id}


def test_where_the_template_is_found(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, chat_template=named))
    assert tokenizer.has_chat_template
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "listed"
    (tmp_path / "chat_template.jinja").write_text("filed")
    assert tokenizer.decode(load_tokenizer(tmp_path).encode_chat(CHAT)) == "filed"


def test_the_processors_file_has_the_template_if_no_other_does(tmp_path):
    write_json(save_tokenizer(tmp_path) / "chat_template.json", chat_template="processed")
    assert load_tokenizer(tmp_path).render_chat(CHAT) == "processed"
    assert load_tokenizer(save_tokenizer(tmp_path, chat_template="own")).render_chat(CHAT) == "own"


def test_chat_without_a_template_is_refused(small):
    assert not small.has_chat_template
    with pytest.raises(ValueError, match="no chat template"):
        small.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].clear() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_a_value_error(tmp_path, template, named):
    with pytest.raises(ValueError, match=named):
        load_tokenizer(save_tokenizer(tmp_path, chat_template=template)).encode_chat(CHAT)


# --------------------------------------------------------------------------------------------------------- loading


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b"", b'{"cut": ', b"[]", b"\xff"])
def test_damaged_files_are_refused_by_name(tmp_path, file, content):
    (save_tokenizer(tmp_path) / file).write_bytes(content)
    with pytest.raises(ValueError, match=rf"\A.*{file}.*\Z"):
        load_tokenizer(tmp_path)


def test_a_missing_tokenizer_is_refused(tmp_path):
    with pytest.raises(OSError, match="no tokenizer.json"):
        load_tokenizer(tmp_path)


def test_wordpiece_is_refused(tmp_path):
    wordpiece = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    write_json(save_tokenizer(tmp_path) / "tokenizer.json", decoder=wordpiece)
    with pytest.raises(ValueError, match="WordPiece"):
        load_tokenizer(tmp_path)
