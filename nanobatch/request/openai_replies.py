"""From our results to the bodies of OpenAI's replies and errors."""

import codecs
import json
import re
import secrets
import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from nanobatch.request.openai_bodies import Call, Json, Refusal
from nanobatch.request.result import Result
from nanobatch.request.token_text import showing
from nanobatch.tokenizer import Tokenizer

UNLIKELY = -9999.0  # OpenAI's log-probability for the impossible; JSON has no infinity
EXTRAS = ("score", "choice_probs", "probability", "prompt_tokens_cut")  # what our own options add to a choice


class Decoded:
    """The text of a growing list of tokens, and the character in which each starts. A stream decodes each only once."""

    def __init__(self, call: Call, tokenizer: Tokenizer) -> None:
        self.tokenizer = showing(tokenizer) if call.prompts[0].get("skip_special_tokens") is False else tokenizer
        self.text = ""
        self.starts: list[int] = []
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def update(self, ids: list[int]) -> None:
        pieces, at = [], len(self.text)
        for token in ids[len(self.starts) :]:
            self.starts.append(at)
            pieces.append(self.decoder.decode(bytes_of(token, self.tokenizer)))
            at += len(pieces[-1])
        self.text += "".join(pieces)


def reply_body(
    call: Call, results: list[list[Result]], model: str, tokenizer: Tokenizer, scored: Sequence[Result] = ()
) -> Json:
    """The reply to a call, from each of its prompts' results. A Refusal if any of them has failed.

    Where `call.scores_prompt`, `scored` has a result for each prompt whose new tokens are the prompt's, less the first.
    """
    refuse_failed(call, [*scored, *(result for samples in results for result in samples)])
    choices: list[Json] = []
    for place, samples in enumerate(results):
        if call.keep_best:
            samples = sorted(samples, key=lambda r: -sum(r.logprobs or []) / (r.completion_tokens or 1))
        for result in samples[: call.keep_best]:
            decoded = Decoded(call, tokenizer)
            if call.chat:
                choice = {"message": message(call, result), "logprobs": chat_logprobs(call, result, decoded)}
            else:
                choice = completion(call, place, result, decoded, scored, first=True)
            choices.append({"index": len(choices)} | choice | ending(call, result))
    return heading(call, model) | {"choices": choices, "usage": usage(call, results)}


def error_body(error: Refusal) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def refuse_failed(call: Call, results: list[Result]) -> None:
    for result in results:
        if result.error is not None:
            if re.search(r"prompt has \d+ tokens.* context", result.error):
                raise Refusal(result.error, "messages" if call.chat else "prompt", "context_length_exceeded")
            raise Refusal(result.error)


def heading(call: Call, model: str) -> Json:
    kind = "text_completion" if not call.chat else "chat.completion.chunk" if call.stream else "chat.completion"
    name = f"{'chatcmpl' if call.chat else 'cmpl'}-{secrets.token_hex(12)}"
    fields = {"id": name, "object": kind, "created": int(time.time()), "model": model}
    return fields | ({"warnings": call.warnings} if call.warnings else {})


def usage(call: Call, results: list[list[Result]]) -> Json:
    """A prompt counts once, however many samples it has."""
    read = sum(samples[0].prompt_tokens for samples in results)
    cached = sum(min(result.cached_tokens for result in samples) for samples in results)
    written = sum(result.completion_tokens for samples in results for result in samples)
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return counts if call.shares_cache else counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def ending(call: Call, result: Result) -> Json:
    called = call.must_call or result.tool_calls
    reason = "tool_calls" if called and result.finish_reason == "stop" else result.finish_reason
    return {"finish_reason": reason} | {name: value for name in EXTRAS if (value := getattr(result, name)) is not None}


# ---------------------------------------------------------------------------------------------------------- chats


def message(call: Call, result: Result) -> Json:
    said: Json = {"role": "assistant", "content": result.text, "refusal": None} | reasoning(result)
    if calls := tool_calls(call, result):
        said |= {"content": None if call.must_call else result.text or None, "tool_calls": calls}
    return said


def reasoning(result: Result) -> Json:
    return {} if result.reasoning is None else {"reasoning": result.reasoning}


def tool_calls(call: Call, result: Result) -> list[Json]:
    """Those of a result that has ended. They are valid, even if the token limit has closed one early."""
    functions = result.tool_calls or []
    if call.must_call:
        written = json.loads(result.text or "[]")
        functions = [
            {"name": one["name"], "arguments": json.dumps(one["arguments"], ensure_ascii=False)}
            for one in (written if isinstance(written, list) else [written])
        ]
    return [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": one} for one in functions]


def chat_logprobs(call: Call, result: Result, decoded: Decoded, start: int = 0) -> Json | None:
    """From token `start` on. A chat reports the tokens of its message, and so neither EOS nor a stop string."""
    if call.logprobs is None:
        return None

    def entry(token: int, logprob: float) -> Json:
        name, piece = spelling(token, decoded.tokenizer), bytes_of(token, decoded.tokenizer)
        return {"token": name, "logprob": max(logprob, UNLIKELY), "bytes": list(piece) or None}

    count = len(result.token_ids)
    if result.tool_calls:
        count -= result.token_ids[-1] in decoded.tokenizer.eos_ids
    elif result.finish_reason != "length":
        decoded.update(result.token_ids)
        text, whole = result.text or "", decoded.text + decoded.decoder.getstate()[0].decode(errors="replace")
        end = (whole.rfind(text) if result.reasoning else whole.find(text)) + len(text)
        count = bisect_left(decoded.starts, end)
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(other["id"], other["logprob"]) for other in top]}
        for token, logprob, top in scores(result, start, count)
    ]
    return {"content": content, "refusal": None}


# ---------------------------------------------------------------------------------------------------- completions


def completion(
    call: Call, place: int, result: Result, decoded: Decoded, scored: Sequence[Result], first: bool, start: int = 0
) -> Json:
    """The text of prompt `place`'s result, and log-probabilities from token `start` on. The `first` part may echo."""
    choice: Json = {"text": result.text, "logprobs": None} | reasoning(result)
    given, tokenizer = call.prompts[place].get("prompt"), decoded.tokenizer
    if call.echo and first:
        choice["text"] = (tokenizer.decode(result.prompt_ids) if given is None else given) + choice["text"]
    if call.logprobs is None:
        return choice
    entries: Sequence[tuple[int, float | None, list[Json]]] = scores(result, start)
    start += len(result.prompt_ids)
    if call.echo and first:  # nothing predicts the first token
        entries, start = [(result.prompt_ids[0], None, []), *scores(scored[place]), *entries], 0
    added_space = bool(given) and not str(given).startswith(" ") and tokenizer.decode(result.prompt_ids[:2])[:1] == " "
    decoded.update([*result.prompt_ids, *result.token_ids])
    places = decoded.starts[start : start + len(entries)]

    def likeliest(token: int, logprob: float, top: list[Json]) -> Json:
        """With the token itself. Where two are spelled alike, the likelier stays."""
        found: Json = {}
        for other in [*top, {"id": token, "logprob": logprob}]:
            found.setdefault(spelling(other["id"], tokenizer), max(other["logprob"], UNLIKELY))
        return found

    choice["logprobs"] = {
        "tokens": [spelling(token, tokenizer) for token, _, _ in entries],
        "token_logprobs": [None if logprob is None else max(logprob, UNLIKELY) for _, logprob, _ in entries],
        "top_logprobs": [None if p is None else likeliest(token, p, top) for token, p, top in entries],
        "text_offset": [max(0, at - added_space) for at in places],  # SentencePiece adds one before a prompt
    }
    return choice


# --------------------------------------------------------------------------------------------------------- tokens


def scores(result: Result, start: int = 0, end: int | None = None) -> list[tuple[int, float, list[dict[str, Any]]]]:
    """Each new token that has been scored, with its log-probability and the likeliest tokens in its place."""
    logprobs, tops = result.logprobs or [], result.top_logprobs
    return [(result.token_ids[i], logprobs[i], tops[i] if tops else []) for i in range(len(logprobs))[start:end]]


def spelling(token: int, tokenizer: Tokenizer) -> str:
    """A special token has its name, and part of a character is written as OpenAI does: bytes:\\xe2\\x80."""
    piece = bytes_of(token, tokenizer)
    try:
        return piece.decode() or tokenizer.splitter.id_to_token(token) or ""
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def bytes_of(token: int, tokenizer: Tokenizer) -> bytes:
    return tokenizer.token_bytes[token] if token < len(tokenizer.token_bytes) else b""  # a model may have spare ids
