"""From a prompt as it was given to the ids that the model sees."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nanobatch.decode import chats
from nanobatch.decode.chat_template import is_continued
from nanobatch.decode.healing import heal, unhealed
from nanobatch.model import Config
from nanobatch.request.options import Request
from nanobatch.request.reading import TOO_DEEP
from nanobatch.request.rules import whole
from nanobatch.request.template import wrapping
from nanobatch.request.token_text import encode_ends, n_appended
from nanobatch.tokenizer import Tokenizer, checked, quote


@dataclass
class Prompt:
    request: Request  # with what has been learnt on the way: notes, and the markers of its reasoning
    ids: list[int]
    tokens_cut: int = 0  # by max_prompt_tokens
    boundary: str = ""  # see healing.py


def encode_prompt(request: Request, tokenizer: Tokenizer, config: Config) -> Prompt:
    if request.error is not None:
        raise ValueError(request.error)
    request = with_wrapping(with_layers(request, config), tokenizer)
    if request.prompt_ids is None and request.messages is None and not isinstance(request.prompt, str):
        raise ValueError(f"prompt must be text, not {type(request.prompt).__name__}")
    if request.prompt_ids is None and (request.messages is not None or request.chat or request.system is not None):
        try:
            prompt = chat_prompt(request, tokenizer, config)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
    else:
        unused = [name for name in ("system", "tools", "chat_template_kwargs") if getattr(request, name)]
        unused += [] if request.thinking is None else ["thinking"]
        request = request.noting(*(f"{name} is for the chat template, which a raw prompt skips" for name in unused))
        prompt = raw_prompt(request, tokenizer, config)
    if not prompt.ids:
        if tokenizer.bos_id is None:
            raise ValueError("the prompt is empty, and this model has no BOS token to start from")
        prompt.ids = [tokenizer.bos_id]
    if (highest := max(prompt.ids)) >= config.vocab_size:
        raise ValueError(f"the prompt holds token {highest}, but the model knows only {config.vocab_size} tokens")
    return prompt


def with_layers(request: Request, config: Config) -> Request:
    """The request with its hooks' layers counted from 0. A negative one counts from the end, as in a list."""
    if not request.hooks:
        return request
    n = config.n_layers
    if outside := [layer for layer in request.hooks if not -n <= layer < n]:
        raise ValueError(f"hooks names layer {outside[0]}, but the model's layers are 0 to {n - 1}")
    hooks = {int(layer) % n: hook for layer, hook in request.hooks.items()}
    if len(hooks) < len(request.hooks):
        raise ValueError("hooks names one layer twice, from the start and from the end")
    return replace(request, hooks=hooks)


def with_wrapping(request: Request, tokenizer: Tokenizer) -> Request:
    """Where nobody has said whether a template's text is a chat, the template itself tells."""
    unsaid = request.chat is None and request.system is None and request.journal_version > 1
    if request.template is None or not unsaid or not tokenizer.has_chat_template:
        return request
    wraps, why = wrapping(request.template, tokenizer)
    if not wraps:
        return request.noting(f"the template is sent raw, as {why}: say chat=True, or chat=False if you mean it")
    return replace(request, chat=True)


def chat_prompt(request: Request, tokenizer: Tokenizer, config: Config) -> Prompt:
    if not tokenizer.has_chat_template:
        raise ValueError("this model has no chat template; give it plain text, or choose a chat model")
    is_current = request.journal_version > 1
    if is_current and request.rank_choices and request.thinking is None:  # choices are scored where an answer stands
        request = replace(request, thinking=False)
    chat, inputs = chats.messages_of(request, tokenizer), chats.template_inputs(request, tokenizer)
    if is_current:
        request = chats.settle_last_answer(request, chat, inputs, tokenizer)
    text = chats.chat_text(chat, inputs, tokenizer)
    request, ending = chats.settle_reasoning(request, text, chat, inputs, tokenizer)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    ids, unread = encode_up_to_limit(encode, text + ending, request, config)
    n_whole, most = len(ids) + unread, request.max_prompt_tokens
    if most is not None and n_whole > most:
        ids = chats.encode_within(chat, lambda cut: chats.chat_text(cut, inputs, tokenizer) + ending, most, tokenizer)
    request, tokens_cut = request.noting(*chats.passed_over(request, chat, inputs, tokenizer)), n_whole - len(ids)
    if is_continued(chat, inputs) and chat[-1]["content"]:  # it ends as a raw prompt does
        return replace(healed_prompt(request, tokenizer.decode(ids), ids, tokenizer, config), tokens_cut=tokens_cut)
    return Prompt(request, ids, tokens_cut)


def raw_prompt(request: Request, tokenizer: Tokenizer, config: Config) -> Prompt:
    if request.prompt_ids is not None:
        ids = checked_ids(request.prompt_ids, "prompt_ids", config)
        return Prompt(request, *shorten(ids, request.max_prompt_tokens))
    text = checked(request.prompt)
    quoted = quote(tokenizer, text, request.holes) if request.holes else text
    ids, unread = encode_up_to_limit(tokenizer.encode, quoted, request, config)
    if request.journal_version > 1:  # a prompt is to be continued
        ids = ids[: len(ids) - n_appended(tokenizer)]
    prompt = healed_prompt(request, text, ids, tokenizer, config)
    return replace(prompt, tokens_cut=prompt.tokens_cut + unread)


def encode_up_to_limit(
    encode: Callable[[str], list[int]], text: str, request: Request, config: Config
) -> tuple[list[int], int]:
    """The ids, and how many from the middle of a huge text are missing, as max_prompt_tokens will cut them anyway."""
    most = min(request.max_prompt_tokens or config.context_length, config.context_length)
    ids, unread = encode_ends(encode, text, most)
    if unread and most != request.max_prompt_tokens:
        raise ValueError(
            f"the prompt has {len(ids) + unread} tokens or so, far more than the model's context of "
            f"{config.context_length}; shorten it or set max_prompt_tokens"
        )
    return ids, unread


def healed_prompt(request: Request, text: str, ids: list[int], tokenizer: Tokenizer, config: Config) -> Prompt:
    """The text's ids, healed and cut to max_prompt_tokens."""
    most = request.max_prompt_tokens
    healed, boundary = heal(text, ids, tokenizer) if request.token_healing else (ids, "")
    if not unhealed(boundary):
        return Prompt(request, *shorten(healed, most), boundary)
    ids, tokens_cut = shorten(ids, most)  # what token healing writes again counts as prompt
    has_room = request.max_new_tokens > 0 and 1 < len(ids) <= config.context_length - len(unhealed(boundary))
    return Prompt(request, ids[:-1], tokens_cut, boundary) if has_room else Prompt(request, ids, tokens_cut)


def checked_ids(ids: Any, name: str, config: Config) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids  # a tensor or an array
    is_id = whole(0).allows
    if not isinstance(ids, list | tuple) or not all(
        (type(token) is int or is_id(token)) and 0 <= token < config.vocab_size for token in ids
    ):
        raise ValueError(f"{name} must be a list of whole numbers from 0 to {config.vocab_size - 1}")
    return [int(token) for token in ids]


def shorten(ids: list[int], most: int | None) -> tuple[list[int], int]:
    """Cut from the middle: instructions tend to open a prompt, and the question to end it."""
    if most is None or len(ids) <= most:
        return ids, 0
    head = most // 2
    return ids[:head] + ids[head - most :], len(ids) - most
