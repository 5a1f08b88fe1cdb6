"""Warnings, each given once for a job and from the line in the user's code that caused it."""

from nanobatch.request.options import OPTIONS, Request
from nanobatch.request.result import Result
from nanobatch.warn import warn, warn_once

# A ranking writes nothing, and reads the model's own probabilities.
FOR_WRITING = (
    "temperature", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logits_processor",
    "min_new_tokens", "stop_token_ids", "ignore_eos", "max_reasoning_tokens",
)  # fmt: skip


def warn_of_options(request: Request, has_chat_template: bool, said: set[str]) -> None:
    """Options that will not do what their user probably expects."""
    for note in request.notes:
        warn_once(note, said)
    unsaid = request.chat is None and request.system is None and request.template is None
    if has_chat_template and request.prompt is not None and unsaid:
        warn_once("this is a chat model, but the prompt is raw text: say chat=True, or chat=False if you mean it", said)
    if request.temperature == 0 and (request.top_k or request.top_p < 1 or request.min_p):
        warn_once("top_k, top_p and min_p do nothing without a temperature above 0", said)
    if request.temperature == 0 and request.n > 1 and request.num_beams == 1:
        warn_once("without a temperature above 0, the n samples of a prompt are all the same", said)
    if request.length_penalty != 1 and request.num_beams == 1:
        warn_once("length_penalty does nothing without num_beams", said)
    if request.min_new_tokens > request.max_new_tokens:
        warn_once("min_new_tokens is above max_new_tokens, which ends a row first", said)
    for name in FOR_WRITING if request.rank_choices else ():
        if getattr(request, name) != OPTIONS[name].default:
            warn_once(f"{name} does nothing under rank_choices, which scores the choices and writes none", said)
    if request.stop and request.constraint:
        warn_once("stop strings are ignored under a constraint, which decides where the text ends", said)


def warn_of_results(request: Request, results: list[Result], said: set[str]) -> None:
    for note in request.notes:  # starting its task may have added some
        warn_once(note, said)
    for error in dict.fromkeys(result.error for result in results if result.error):
        place = request.place or f"row {request.index}"
        warn(f"{place} failed: {error.removeprefix(f'{place}: ')}")
    if request.constraint and any(result.finish_reason == "length" for result in results):
        warn_once("some constrained rows ran short of tokens and were closed early: raise max_new_tokens", said)
