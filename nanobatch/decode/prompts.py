"""From a prompt as it was given to the ids that the model sees."""

from dataclasses import dataclass, replace
from typing import Any

from nanobatch.decode.chats import END_THINK, encode_within, ends_thinking, messages_of, passed_over
from nanobatch.decode.healing import heal, unhealed
from nanobatch.model import Config
from nanobatch.request.options import Request
from nanobatch.request.rules import whole
from nanobatch.tokenizer import Tokenizer, checked, is_continued, quote


@dataclass
class Prompt:
    request: Request  # with what has been learnt on the way: notes, and the end of an open <think>
    ids: list[int]
    tokens_cut: int = 0  # by max_prompt_tokens
    boundary: str = ""  # see healing.py


def encode_prompt(request: Request, tokenizer: Tokenizer, config: Config) -> Prompt:
    if request.error is not None:
        raise ValueError(request.error)
    request = with_layers(request, config)
    if request.prompt_ids is None and request.messages is None and not isinstance(request.prompt, str):
        raise ValueError(f"prompt must be text, not {type(request.prompt).__name__}")
    if request.prompt_ids is None and (request.messages is not None or request.chat or request.system is not None):
        prompt = chat_prompt(request, tokenizer, config)
    else:
        unused = [name for name in ("system", "tools", "chat_template_kwargs") if getattr(request, name)]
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


def chat_prompt(request: Request, tokenizer: Tokenizer, config: Config) -> Prompt:
    if not tokenizer.has_chat_template:
        raise ValueError("this model has no chat template; give it plain text, or choose a chat model")
    chat = messages_of(request, tokenizer)
    ids, tokens_cut = encode_within(chat, request, tokenizer)
    if request.reasoning_end is None and ends_thinking(chat, ids, request, tokenizer):
        request = replace(request, reasoning_end=END_THINK)
    request = request.noting(*passed_over(chat, request, tokenizer))
    if is_continued(chat, request.chat_template_kwargs or {}) and chat[-1]["content"]:  # it ends as a raw prompt does
        return replace(healed_prompt(request, tokenizer.decode(ids), ids, tokenizer, config), tokens_cut=tokens_cut)
    return Prompt(request, ids, tokens_cut)


def raw_prompt(request: Request, tokenizer: Tokenizer, config: Config) -> Prompt:
    if request.prompt_ids is not None:
        ids = checked_ids(request.prompt_ids, "prompt_ids", config)
        return Prompt(request, *shorten(ids, request.max_prompt_tokens))
    text = checked(request.prompt)
    ids = tokenizer.encode(quote(tokenizer, text, request.holes) if request.holes else text)
    return healed_prompt(request, text, ids, tokenizer, config)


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
