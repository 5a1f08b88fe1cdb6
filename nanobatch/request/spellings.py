"""The keys of OpenAI's and vLLM's requests: those that are our options by another name, and those that we lack."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from nanobatch.request.options import ALIASES, OPTIONS, PROMPT_KEYS

VLLM_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
ANY_PROMPT_KEY = (*PROMPT_KEYS, "prompt_token_ids")
ANY_OBJECT = {"type": "object"}


def response_format(value: Any) -> tuple[str, Any]:
    match value:
        case {"type": "text"}:
            return "json_schema", None
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return "json_schema", schema
        case {"type": "json_object"}:
            return "json_schema", value.get("schema") or ANY_OBJECT
        case type():  # as the openai package's `parse` takes it
            return "json_schema", value
    kinds = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
    raise ValueError(f"response_format must be {kinds}, not {value!r:.80}")


def structured_outputs(value: Any) -> tuple[str, Any]:
    given = [(key, item) for key, item in value.items() if item] if isinstance(value, Mapping) else []
    match given:
        case [("json_object", True)]:
            return "json_schema", ANY_OBJECT
        case [(kind, source)] if kind in VLLM_CONSTRAINTS:
            return VLLM_CONSTRAINTS[kind], source
    kinds = ", ".join(VLLM_CONSTRAINTS)
    raise ValueError(f"structured_outputs must be a dict with one of {kinds} and json_object, not {value!r:.80}")


TRANSLATED: dict[str, Callable[[Any], tuple[str, Any]]] = {
    "response_format": response_format,
    "structured_outputs": structured_outputs,
}
RENAMED = ALIASES | {"top_logprobs": "logprobs"} | {f"guided_{kind}": name for kind, name in VLLM_CONSTRAINTS.items()}
OPTION_KEYS = frozenset([*OPTIONS, *RENAMED, *TRANSLATED])
NESTED_KEYS = ("messages", "tools", "chat_template_kwargs", "json_schema", "guided_json", *TRANSLATED)


def in_our_words(key: str, value: Any) -> tuple[str, Any]:
    """The name and the value of the option that one of OPTION_KEYS sets."""
    value = from_json_text(value) if key in NESTED_KEYS else value
    if key == "tools" and isinstance(value, list):
        return key, list(map(from_json_text, value))
    if key in TRANSLATED:
        return TRANSLATED[key](value)
    if key == "logprobs" and isinstance(value, bool):  # a switch in OpenAI's chats
        return key, 0 if value else None
    if key == "top_k" and isinstance(value, int) and value == -1:  # vLLM's and SGLang's way to say "off"
        return key, 0
    return RENAMED.get(key, key), value


def from_json_text(value: Any) -> Any:
    """Data sets keep nested values as JSON text, so that Arrow leaves them alone."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def without_arrows_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, as nulls. Those are taken out again.

    A value whose nulls all stand where null means something has not been through Arrow, and stays as it is.
    """

    def cleaned(value: Any, spared: tuple[str, ...] = ()) -> Any:
        if isinstance(value, dict):
            kept = (key for key in value if key in spared or value[key] is not None)
            return {key: value[key] if key in spared else cleaned(value[key], spared) for key in kept}
        return [cleaned(item, spared) for item in value] if isinstance(value, list) else value

    is_clean = cleaned(value, ("const", "default", "enum", "examples", "arguments", "content")) == value
    return value if is_clean else cleaned(value)


def prompt_keys(row: Mapping[str, Any]) -> dict[str, Any]:
    """The prompts that a row gives, under our own names. A sound row gives one."""
    given = {key: row[key] for key in PROMPT_KEYS if row.get(key) is not None}
    if not given and row.get("prompt_token_ids") is not None:  # vLLM's name
        return {"prompt_ids": row["prompt_token_ids"]}
    if "messages" in given:
        given["messages"] = from_json_text(given["messages"])
    if given.keys() == {"prompt"}:  # TRL puts messages there, and OpenAI ids
        return {prompt_kind(given["prompt"]) or "prompt": given["prompt"]}
    return given


def prompt_kind(value: Any) -> str | None:
    """Which of PROMPT_KEYS a list is, judging by its first item; None if it is neither ids nor messages."""
    if getattr(value, "ndim", None) == 1 and not hasattr(value, "iloc"):  # a tensor or an array
        value = value[:1].tolist()
    first = value[0] if isinstance(value, list | tuple) and value else None
    if isinstance(first, Integral) and not isinstance(first, bool):
        return "prompt_ids"
    if isinstance(first, Mapping) and "role" in first and not any(key in first for key in ANY_PROMPT_KEY):
        return "messages"
    return None


# What we lack, each with the value that asks for nothing, or for what is done anyway. `user`, `metadata` and the like
# only label a request, which a row's data does too.
LACKING: dict[str, Any] = {
    **dict.fromkeys(["detokenize", "include_reasoning", "parallel_tool_calls"], True),
    **dict.fromkeys(["add_generation_prompt", "add_special_tokens", "continue_final_message"]),
    **dict.fromkeys(["early_stopping", "echo", "include_stop_str_in_output"], False),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "store", "stream", "use_beam_search"], False),
    **{"best_of": 1, "modalities": ["text"], "priority": 0, "spaces_between_special_tokens": False},
    **dict.fromkeys([
        "allowed_token_ids", "audio", "bad_words", "cache_salt", "chat_template", "documents", "extra_args",
        "extra_body", "function_call", "functions", "guided_decoding", "guided_decoding_backend",
        "guided_whitespace_pattern", "kv_transfer_params", "logits_processors", "logprob_token_ids", "lora_request",
        "media_io_kwargs", "mm_processor_kwargs", "model", "moderation", "output_kind",
        "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prompt_embeds",
        "prompt_logprobs", "reasoning_effort", "repetition_detection", "service_tier", "stream_options",
        "structural_tag", "suffix", "tool_choice", "truncation_side", "verbosity", "vllm_xargs", "web_search_options",
    ]),
    # Those of transformers' generate and llama.cpp, and a request's options in a dict of their own.
    **dict.fromkeys([
        "bad_words_ids", "generation_config", "no_repeat_ngram_size", "sampling_params", "suppress_tokens", "typical_p",
    ]),
}  # fmt: skip
# Keys that we lack, but for which an option of ours does the job. Errors and warnings name it.
OURS_INSTEAD = {
    **{"do_sample": "temperature", "num_return_sequences": "n", "repeat_penalty": "repetition_penalty"},
    **{"enable_thinking": "thinking", "thinking_token_budget": "max_reasoning_tokens"},
    **{"eos_token_id": "stop_token_ids", "truncate_prompt_tokens": "max_prompt_tokens"},
    **dict.fromkeys(["max_length", "max_output_tokens", "n_predict"], "max_new_tokens"),
    **dict.fromkeys(["stop_sequences", "stop_strings"], "stop"),
}


def is_lacking(key: Any, value: Any) -> bool:
    """Whether the key asks another library for something that will not happen here."""
    if key not in LACKING or value is None:
        return False
    return type(value) is not type(LACKING[key]) or value != LACKING[key]
