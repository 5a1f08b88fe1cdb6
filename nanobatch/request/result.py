"""What comes back: one Result for each sample of each prompt."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Result:
    index: int
    sample: int
    text: str | None  # new text only; None after an error
    finish_reason: str  # "stop", "length" or "error"
    prompt_ids: list[int] = field(default_factory=list, repr=False)
    token_ids: list[int] = field(default_factory=list, repr=False)  # with the final EOS, if there was one
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # The rest are None where they do not apply.
    error: str | None = None
    prompt_tokens_cut: int | None = None
    seed: int | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[list[dict[str, Any]]] | None = None  # for each token, the likeliest: {id, text, bytes, logprob}
    score: float | None = None
    choice_probs: dict[str, float] | None = None
    json: Any = None
    reasoning: str | None = None  # what came before reasoning_end
    parsed: Any = None  # an instance of the Python type that was given as json_schema
    cached_tokens: int = field(default=0, compare=False, repr=False)  # of the prompt's, those not computed again
    sampling_logprobs: list[float] | None = field(default=None, repr=False)  # after temperature, filters and mask
    tool_calls: list[dict[str, Any]] | None = field(default=None, repr=False)  # the server's: name, arguments as JSON
    probability: float | None = None  # of the chosen choice, among the choices
