"""Text to token ids and back: prompts, chat templates, and the bytes that each token stands for.

    tokenizer = load_tokenizer(folder)
    tokenizer.decode(tokenizer.encode("Hello"))

The `tokenizers` library splits text into tokens. The way back is done here, by joining bytes, because a token need not
be whole characters and because the library drops the space at the start of a SentencePiece continuation.

Read the class `Tokenizer`. The sections after it are for look-up: the bytes of a token, chat templates,
keeping users' text from being read as control tokens (such as <|im_end|>), and loading.
"""

import json
import re
import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

# Byte-level BPE spells each byte as one printable character: itself where it can be, otherwise one from U+0100 on.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
CHARACTER_TO_BYTE = {256 + i: byte for i, byte in enumerate(UNPRINTABLE)}
TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
SPACE = "▁"  # how SentencePiece spells a space
MARK = str(10**30 + secrets.randbits(96))  # in no real text, and of digits, which no filter of a template changes


class Tokenizer:
    def __init__(self, source: str, settings: Json, eos_ids: Iterable[int] = (), bos_id: int | None = None) -> None:
        """`source` is the text of tokenizer.json, `settings` is tokenizer_config.json, and the ids are the model's."""
        self.settings, self.splitter = settings, make_splitter(source)
        self.source = self.splitter.to_str() if add_listed_tokens(self.splitter, settings) else source
        templates = named_templates(settings.get("chat_template"))
        self.chat_template, self.tool_template = templates.get("default"), templates.get("tool_use")
        self.has_chat_template = self.chat_template is not None
        self.named_tokens = named_tokens(settings)  # {"eos_token": "</s>", ...}, which templates refer to
        named_ids = {name: self.splitter.token_to_id(token) for name, token in self.named_tokens.items()}

        self.byte_level = is_byte_level(self.splitter)
        self.token_bytes = read_token_bytes(self.splitter, self.byte_level)  # b"" for special tokens and unused ids
        known = range(len(self.token_bytes))
        self.eos_ids = frozenset(i for i in (*eos_ids, named_ids.get("eos_token")) if i is not None and i in known)
        for eos_id in self.eos_ids:  # an end is never text, even if the file forgets to call it special
            self.token_bytes[eos_id] = b""
        starts = (*self.splitter.encode("").ids[:1], named_ids.get("bos_token"), bos_id)
        self.bos_id = next((i for i in starts if i is not None and i in known), None)  # starts an empty prompt

        added = self.splitter.get_added_tokens_decoder()
        self.control_names: dict[int, str] = {i: added[i].content for i in added if not self.token_bytes[i]}
        self.control_ids = {name: i for i, name in self.control_names.items()}
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self.control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # finds their spellings

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a prompt, with a BOS token in front if this tokenizer adds one and the text has none."""
        if MARK in checked(text):
            return encode_quoted(self, text, add_special_tokens)
        encoding = split(self.splitter, text, add_special_tokens)
        return with_one_bos(encoding.ids, encoding)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without special tokens. A character that is cut short becomes U+FFFD."""
        size = len(self.token_bytes)  # a model may have spare ids beyond these
        return b"".join(self.token_bytes[i] for i in ids if 0 <= i < size).decode(errors="replace")

    def encode_chat(self, messages: Messages, tools: Sequence[Json] | None = None, **variables: Any) -> list[int]:
        """The ids of a conversation. Only the template's own text holds control tokens, BOS among them."""
        messages, tools = quote_all(self, [messages, tools])
        variables |= quote_all(self, {key: variables[key] for key in variables.keys() - self.named_tokens})
        return self.encode(self.render_chat(messages, tools, **variables), add_special_tokens=False)

    def render_chat(self, messages: Messages, tools: Sequence[Json] | None = None, **variables: Any) -> str:
        """A conversation as text, up to where the assistant's answer will begin."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; give it plain text, or choose a chat model")
        template = self.tool_template if tools and self.tool_template else self.chat_template
        usual = {"add_generation_prompt": True, "documents": None, **self.named_tokens}
        try:
            return compile_template(template).render(usual | variables, messages=messages, tools=tools)
        except Exception as error:  # a template is a program, and can fail as any can
            raise ValueError(f"the model's chat template failed on these messages: {one_line(error)}") from error

    def spell(self, data: bytes) -> list[int]:
        """Take the longest token that fits, again and again: for rare text that the splitter changes, such as "▁"."""
        ids, at, longest = [], 0, max(map(len, self.token_bytes))
        while at < len(data):
            starts = (data[at:end] for end in range(min(at + longest, len(data)), at, -1))
            if (piece := next(filter(self.ids_by_bytes.__contains__, starts), None)) is None:
                raise ValueError(f"this model has no token for the byte {data[at : at + 1]!r}; remove it from the text")
            ids.append(self.ids_by_bytes[piece])
            at += len(piece)
        return ids

    @cached_property
    def ids_by_bytes(self) -> dict[bytes, int]:
        return {data: i for i, data in enumerate(self.token_bytes)}


def split(splitter: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
    if len(text) > 20_000:  # only as a batch, for which it starts threads, does the library let other threads run
        return splitter.encode_batch([text], add_special_tokens=add_special_tokens)[0]
    return splitter.encode(text, add_special_tokens=add_special_tokens)


def with_one_bos(ids: list[int], encoding: tokenizers.Encoding) -> list[int]:
    doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]  # 1: not from the text
    return ids[1:] if doubled else ids


def checked(text: object) -> str:
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, not {type(text).__name__}")
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"text has the lone surrogate {surrogate[0]!r}, which is not a character; remove it")
    return text


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


# ------------------------------------------------------------------------------------------- the bytes of a token


def make_splitter(source: str) -> tokenizers.Tokenizer:
    splitter: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(source)
    splitter.no_truncation()  # a file may have been saved with these on, and would cut prompts without a word
    splitter.no_padding()
    return splitter


def add_listed_tokens(splitter: tokenizers.Tokenizer, settings: Json) -> bool:
    """Add the tokens that only tokenizer_config.json lists, as transformers does. True if there were any."""
    known = {token.content: token.special for token in splitter.get_added_tokens_decoder().values()}
    listed = sorted((int(i), token) for i, token in (settings.get("added_tokens_decoder") or {}).items())
    new = [(i, token) for i, token in listed if known.get(token["content"]) not in (True, token.get("special", False))]
    for i, token in new:
        content, flags = token["content"], {flag: token[flag] for flag in TOKEN_FLAGS if flag in token}
        splitter.add_tokens([tokenizers.AddedToken(content, **flags)])
        if (given := splitter.token_to_id(content)) != i:
            warnings.warn(f"added_tokens_decoder lists {content!r} as token {i}, but it is {given}", stacklevel=1)
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    extra = [name for name in extra if isinstance(name, str) and name not in known] if isinstance(extra, list) else []
    splitter.add_special_tokens([name for name in extra if all(name != token["content"] for _, token in new)])
    return bool(new or extra)


def stages(stage: Json | None, key: str) -> Iterator[Json]:
    """The steps of one part of tokenizer.json, which is nothing, one step, or a sequence of steps under `key`."""
    if stage is not None:
        yield stage
        for inner in stage.get(key, []):
            yield from stages(inner, key)


def is_byte_level(splitter: tokenizers.Tokenizer) -> bool:
    """True for byte-level BPE and False for SentencePiece. With any other kind, tokens are not runs of bytes."""
    decoder = None if splitter.decoder is None else json.loads(splitter.decoder.__getstate__())
    kinds = {stage["type"] for stage in stages(decoder, "decoders")}
    if not kinds & {"ByteLevel", "Metaspace", "ByteFallback", "Replace"}:
        raise ValueError(f"its decoder is {', '.join(sorted(kinds)) or 'absent'}")
    return "ByteLevel" in kinds


def read_token_bytes(splitter: tokenizers.Tokenizer, byte_level: bool) -> list[bytes]:
    spelling_to_bytes = byte_level_bytes if byte_level else sentencepiece_bytes
    table = {i: spelling_to_bytes(token) for token, i in splitter.get_vocab(with_added_tokens=False).items()}
    for i, added in splitter.get_added_tokens_decoder().items():  # these are written as plain text
        if added.special:
            table[i] = b""
        else:
            table[i] = added.content.encode() if byte_level else sentencepiece_bytes(added.content)
    return [table.get(i, b"") for i in range(max(table) + 1)]


def byte_level_bytes(token: str) -> bytes:
    try:
        return token.translate(CHARACTER_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:  # not in the byte alphabet, so plain text
        return token.encode()


def sentencepiece_bytes(token: str) -> bytes:
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace(SPACE, " ").encode()


# ------------------------------------------------------------------------------------------------- chat templates


def named_templates(template: str | list[Json] | None) -> dict[str, str]:
    """A model has one template, or several with names such as "default" and "tool_use"."""
    if isinstance(template, list):
        return {named["name"]: named["template"] for named in template}
    return {"default": template} if template else {}


def named_tokens(settings: Json) -> dict[str, str]:
    tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in settings.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}


@cache
def compile_template(source: str) -> jinja2.Template:
    """Templates come with downloads, so they run in a sandbox. It offers what their authors count on."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:  # Jinja's own escapes HTML
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    # A {% generation %} block marks text for training. Here it only has to write its body, as {% with %} does.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source))


# ----------------------------------------------------------------------------------------- users' text stays text
# Control tokens are how a model knows who is speaking. A raw prompt or a template may spell them. What a user wrote
# into one may not, or a row of data could end its own turn. So it is quoted before it goes into the template.


def quote(tokenizer: Tokenizer, text: str, spans: Sequence[range] | None = None) -> str:
    """Disguise the first character of each control token (that touches one of `spans`) as MARK and a number."""
    pieces, copied, at = [], 0, 0
    while match := tokenizer.control.search(text, at):
        at = match.start() + 1  # not its end, as spellings may overlap
        if spans is None or any(match.start() < span.stop and span.start < match.end() for span in spans if span):
            pieces += [text[copied : match.start()], f"{MARK}{ord(match[0][0]):07}"]
            copied = at
    return "".join(pieces) + text[copied:]


def quote_all(tokenizer: Tokenizer, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {quote_all(tokenizer, key): quote_all(tokenizer, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [quote_all(tokenizer, item) for item in value]
    return quote(tokenizer, value) if isinstance(value, str) else value


def encode_quoted(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Give the true control tokens secret names, take off the disguises, and split with only those names known."""
    splitter, true_ids = secret_splitter(tokenizer)
    text = tokenizer.control.sub(lambda match: f"{MARK}#{tokenizer.control_ids[match[0]]}#", text)
    text = re.sub(MARK + r"(\d{7})", lambda match: chr(int(match[1])), text)
    encoding, names, ids = split(splitter, text, add_special_tokens), tokenizer.control_names, []
    for i, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        in_vocabulary = i in names and names[i] in text[start:end]  # a unigram model finds them all the same
        ids += tokenizer.spell(text[start:end].encode()) if in_vocabulary else [true_ids.get(i, i)]
    return with_one_bos(ids, encoding)


@lru_cache(maxsize=8)
def secret_splitter(tokenizer: Tokenizer) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
    """A splitter that knows control tokens only by their secret names, and the true id for each of its own."""
    splitter, added = make_splitter(tokenizer.source), tokenizer.splitter.get_added_tokens_decoder()
    splitter.encode_special_tokens = True
    names = {i: f"{MARK}#{i}#" for i in tokenizer.control_names}
    flags = {i: {flag: getattr(added[i], flag) for flag in TOKEN_FLAGS if flag != "special"} for i in names}
    splitter.add_tokens([tokenizers.AddedToken(names[i], **flags[i]) for i in names])
    own = splitter.get_added_tokens_decoder()
    return splitter, {i: int(own[i].content.split("#")[1]) for i in own if own[i].content.startswith(MARK)}


# -------------------------------------------------------------------------------------------------------- loading


def load_tokenizer(folder: str | Path) -> Tokenizer:
    """Load the tokenizer in a checkpoint's folder."""
    folder = Path(folder).expanduser()
    path = folder / "tokenizer.json"
    if not path.is_file():
        cure = "write one with transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
        raise FileNotFoundError(f"{folder} has no tokenizer.json; {cure}")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    if not settings.get("chat_template"):  # a model that also reads pictures may keep it in its processor's file
        settings |= read_json(folder / "chat_template.json")
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = read_text(folder / "chat_template.jinja")
    if (tool_use := folder / "additional_chat_templates/tool_use.jinja").is_file():
        templates = named_templates(settings.get("chat_template")) | {"tool_use": read_text(tool_use)}
        settings["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]

    # Checkpoints disagree about which file names the end of a text, so an id from any of them counts.
    configs = [read_json(folder / "generation_config.json"), read_json(folder / "config.json")]
    eos_ids = [i for config in configs for i in listed_ids(config.get("eos_token_id"))]
    bos_ids = [i for config in configs for i in listed_ids(config.get("bos_token_id"))]
    try:
        return Tokenizer(read_text(path), settings, eos_ids, bos_ids[0] if bos_ids else None)
    except Exception as error:  # the library raises plain Exceptions
        cure = "it must be a whole byte-level BPE or SentencePiece tokenizer, so download it again or choose another"
        raise ValueError(f"cannot use {path} ({one_line(error)}); {cure}") from error


def listed_ids(value: object) -> list[int]:
    """A config gives one id, a list of them, or null."""
    return [i for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; download it again") from None


def read_json(path: Path) -> Json:
    """The object in an optional file."""
    try:
        raw = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(raw, dict):
        raise ValueError(f"{path} must hold a JSON object; mend it or download it again")
    return raw
