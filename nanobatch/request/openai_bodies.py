"""From the body of an OpenAI request to our prompts, for the server and for batch files alike.

A field is honoured, or refused by name. Our own options pass as extra fields, and are checked by their own rules.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from nanobatch.request.options import ALIASES, Request
from nanobatch.request.reading import job_defaults, make_request, near_miss
from nanobatch.request.rules import SWITCH, TEXT, Rule, number, whole
from nanobatch.request.spellings import LACKING, OPTION_KEYS, is_lacking

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_N = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 256  # each is looked for after every token, in a step that all callers share

# These label a request, or are hints for speed. No answer depends on them.
LABELS = {"user", "metadata", "safety_identifier", "service_tier", "prediction"}
LABELS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
PENALTY = number("between -2 and 2", lambda x: abs(x) <= 2)
RANGES = {  # where OpenAI's are narrower than ours
    "temperature": number("between 0 and 2", lambda x: 0 <= x <= 2),
    "presence_penalty": PENALTY,
    "frequency_penalty": PENALTY,
    "n": whole(1, MAX_N),
}
LIMITS = {"n": MAX_N, "num_beams": MAX_N, "logprobs": MAX_TOP_LOGPROBS}
THINKING = [  # a field and a value by which clients switch reasoning, and what that means for our `thinking`
    ("thinking", {"type": "disabled"}, False),
    ("thinking", {"type": "enabled"}, True),
    ("enable_thinking", False, False),
    ("enable_thinking", True, True),
    ("reasoning_effort", "none", False),
]
OBJECT = Rule(dict, "an object", lambda value: isinstance(value, dict))
LIST = Rule(list, "a list", lambda value: isinstance(value, list))


class Refusal(ValueError):
    """A request that gets one of OpenAI's errors. `param` is the field to blame."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


@dataclass
class Call:
    """One request: what to run, and what its reply must look like."""

    chat: bool
    prompts: list[Json] = field(default_factory=list)  # with their options; only completions can have several
    model: str | None = None
    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report
    keep_best: int | None = None  # under best_of, how many of a prompt's samples to return
    must_call: bool = False  # the text is JSON that stands for tool calls
    max_calls: float = 0  # how many the model may choose to make, where it need not
    shares_cache: bool = False  # with other clients, so cached_tokens would tell how far their prompts match its own
    warnings: list[str] = field(default_factory=list)  # of what could not be done as asked, for the reply

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def request(self, prompt: Json, index: int, defaults: Request) -> Request:
        """One of `prompts`, ready for the engine."""
        return replace(make_request(prompt, index, defaults), max_calls=self.max_calls)


def read_body(url: str, body: Any, preset: Collection[str] = ()) -> Call:
    """The call that a body asks for, or a Refusal. OpenAI's defaults fill in, except for the options in `preset`."""
    if url not in (CHAT, COMPLETIONS):
        raise Refusal(f"url must be {CHAT} or {COMPLETIONS}, not {url!r:.80}", "url", "unknown_url", 404)
    if not isinstance(body, dict):
        raise Refusal(f"the body must be a JSON object, not {type(body).__name__}")
    # Each reader takes its fields out of this, so that those left at the end must be options.
    fields = {key: value for key, value in body.items() if value is not None and key not in LABELS}
    call = Call(url == CHAT, model=take(fields, "model", TEXT), stream=take(fields, "stream", SWITCH, False))
    if "stream_options" in fields and not call.stream:
        raise Refusal("stream_options needs stream to be true", "stream_options")
    call.include_usage = take(dict(take(fields, "stream_options", OBJECT, {})), "include_usage", SWITCH, False)
    prompts = read_chat(call, fields) if call.chat else read_completions(call, fields)
    # A chat goes on until its model stops or its context is full.
    defaults = {"temperature": 1.0} | (
        {"max_new_tokens": 2**31} if call.chat else {"max_new_tokens": 16, "chat": False}
    )
    options = read_options(fields)
    named = {*preset, *(ALIASES.get(key, key) for key in options), *(["chat"] if "system" in options else [])}
    options |= {name: value for name, value in defaults.items() if name not in named}
    call.prompts = [prompt | options for prompt in prompts]
    return call


def take(fields: Json, key: str, rule: Rule, default: Any = None) -> Any:
    value = fields.pop(key, None)
    if value is not None and not rule.allows(value):
        raise Refusal(f"{key} must be {rule.wording}, not {value!r:.80}", key)
    return default if value is None else value


def read_options(fields: Json) -> Json:
    for key, value, on in THINKING:
        if fields.get(key) == value:
            del fields[key]
            if fields.setdefault("thinking", on) != on:
                raise Refusal(f"{key} contradicts another field that switches thinking; give only one", key)
    for key in [key for key in fields if key not in OPTION_KEYS]:
        if key not in LACKING or is_lacking(key, fields.pop(key)):  # such as "store": false, which asks for nothing
            hint = f"; did you mean {meant!r}?" if (meant := near_miss(key)) else ""
            raise Refusal(f"the field {key!r:.80} is not supported here{hint}", key, "unsupported_parameter")
    fields |= {key: take(fields, key, rule) for key, rule in RANGES.items() if key in fields}
    if fields.get("top_p") == 0 and fields["top_p"] is not False:  # OpenAI's way to say: the likeliest token alone
        fields["top_p"] = 1e-9
    if whole(-(2**63), -1).allows(fields.get("seed")):
        fields["seed"] += 2**64
    try:
        request = job_defaults(**fields)
    except ValueError as error:
        blamed = next((word for word in re.findall(r"\w+", str(error)) if word in fields), None)
        raise Refusal(str(error), blamed) from None
    check_limits(request)
    if request.stops and request.constraint:
        raise Refusal("stop does not go with a format or a forced tool call, which decides where the text ends", "stop")
    return fields


def check_limits(request: Request) -> None:
    """These hold on every route, however an option was spelled."""
    for name, most in LIMITS.items():
        if (getattr(request, name) or 0) > most:
            raise Refusal(f"{name} may be {most} at most, not {getattr(request, name)}", name)
    if len(request.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in request.stops):
        raise Refusal(f"stop may hold {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters at most", "stop")


# ---------------------------------------------------------------------------------------------------- completions


def read_completions(call: Call, fields: Json) -> list[Json]:
    call.echo = take(fields, "echo", SWITCH, False)
    call.logprobs = take(fields, "logprobs", whole(0, MAX_TOP_LOGPROBS))
    if take(fields, "suffix", TEXT):
        raise Refusal("suffix is not supported: nothing is written into the middle", "suffix", "unsupported_parameter")
    if "top_logprobs" in fields:
        raise Refusal("top_logprobs belongs to chats; here logprobs is the number", "top_logprobs")
    if call.logprobs is not None:
        fields["logprobs"] = call.logprobs
    if call.scores_prompt and fields.setdefault("token_healing", False):
        raise Refusal("echo with logprobs scores the prompt's own tokens, which healing would change", "token_healing")
    n = fields["n"] if RANGES["n"].allows(fields.get("n")) else 1
    if (best_of := take(fields, "best_of", whole(n, MAX_N), n)) > n:
        if call.stream:
            raise Refusal("best_of cannot be streamed", "best_of")
        call.keep_best = take(fields, "n", RANGES["n"], 1)
        fields |= {"n": best_of, "logprobs": call.logprobs or 0}

    given = fields.pop("prompt", "")  # without one, the model starts a new document
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = given if several else [given]
    if not all(isinstance(prompt, str | list) and prompt != [] for prompt in prompts):
        raise Refusal("prompt must be a string, a list of token ids, or a list of either", "prompt")
    return [{"prompt" if isinstance(prompt, str) else "prompt_ids": prompt} for prompt in prompts]


# ---------------------------------------------------------------------------------------------------------- chats


def read_chat(call: Call, fields: Json) -> list[Json]:
    messages = take(fields, "messages", LIST)
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise Refusal("messages must be a list of one or more objects, each with a role and content", "messages")
    top = take(fields, "top_logprobs", whole(0, MAX_TOP_LOGPROBS), 0)
    if take(fields, "logprobs", SWITCH):
        call.logprobs = fields["logprobs"] = top
    elif top:
        raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
    if (schema := read_tools(call, fields)) is not None:
        if fields.pop("response_format", {"type": "text"}) != {"type": "text"} or "json_schema" in fields:
            raise Refusal("a forced tool call has no text for a format to shape; give only one", "tool_choice")
        call.must_call, fields["json_schema"] = True, schema
    return [{"messages": messages}]


def read_tools(call: Call, fields: Json) -> Json | None:
    """Leave in `fields` the tools that the model is to see. If it must call one, return the schema of its text."""
    tools, choice = take(fields, "tools", LIST, []), fields.pop("tool_choice", "auto")
    parallel = take(fields, "parallel_tool_calls", SWITCH)
    by_name = {function_name(tool, "tools"): tool for tool in tools}
    if len(by_name) < len(tools):
        raise Refusal("tools has two functions of one name", "tools")
    names = list(by_name)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = dict(take(dict(choice), "allowed_tools", OBJECT, {}))
        names = [function_name(tool, "tool_choice") for tool in take(allowed, "tools", LIST, [])]
        choice = allowed.get("mode")
    elif isinstance(choice, dict):
        names, choice, parallel = [function_name(choice, "tool_choice")], "required", False
    if choice not in ("none", "auto", "required"):
        raise Refusal(
            f'tool_choice must be "none", "auto", "required" or a function, not {choice!r:.80}', "tool_choice"
        )
    if missing := [name for name in names if name not in by_name]:
        raise Refusal(f"tool_choice names the function {missing[0]!r:.80}, which is not in tools", "tool_choice")
    if names and choice != "none":
        fields["tools"] = [by_name[name] for name in names]
    if names and choice == "auto":
        call.max_calls = 1 if parallel is False else math.inf
    if choice != "required":
        return None
    if not names:
        raise Refusal("tool_choice asks for a call, but there are no tools", "tool_choice")
    one = {"anyOf": [call_schema(by_name[name]["function"], i) for i, name in enumerate(names)]}
    return {"type": "array", "items": one, "minItems": 1} if parallel else one


def function_name(tool: Any, param: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    shape = '{"type": "function", "function": {"name": ...}}'
    raise Refusal(f"{param} takes only functions, as in {shape}, not {tool!r:.80}", param)


def call_schema(function: Json, place: int) -> Json:
    """{"name": ..., "arguments": {...}}, which is how most models have learnt to write a call."""
    # An $id makes the parameters a document of their own, so that a "$ref" in them still points where it did.
    arguments = {"$id": f"function{place}"} | arguments_schema(function)
    properties = {"name": {"const": function["name"]}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def arguments_schema(function: Json) -> Json:
    parameters: Json = take(dict(function), "parameters", OBJECT) or {"additionalProperties": False}
    return {"type": "object"} | parameters
