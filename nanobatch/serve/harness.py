"""A back end for lm-evaluation-harness, with the figures of its transformers back end ("hf").

    python -m nanobatch.serve.harness --model nanobatch --model_args pretrained=gpt2 --tasks arc_easy --batch_size auto

That is the harness's own command line, with one more model to pick. Equal figures take equal tokens, so BOS, the split
of a pair, truncation and decoding follow the harness's rules here, and not those of `generate` and `score`.
"""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from nanobatch.checkpoint.bridge import Bridged
from nanobatch.checkpoint.load import load
from nanobatch.decode.chat_template import plain_messages, render
from nanobatch.decode.scoring import scoring_row
from nanobatch.decode.start import check_batch_size, start_task
from nanobatch.decode.task import Task
from nanobatch.engine.engine import Engine
from nanobatch.model import Transformer
from nanobatch.request.options import Request
from nanobatch.request.reading import job_defaults
from nanobatch.request.result import Result
from nanobatch.request.rules import whole

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    cure = "this needs lm-evaluation-harness: pip install 'lm_eval>=0.4.13'"
    raise (SystemExit if __name__ == "__main__" else ImportError)(cure) from error

UNFINISHED = "ended inside their reasoning, so their answers are empty; raise max_gen_toks"
UNMARKED = "lack think_end_token, so any reasoning in them is graded too"
log = logging.getLogger("lm_eval.models.nanobatch")  # so that it shows among the harness's own lines

Pair = tuple[list[int], list[int]]  # a context and its continuation


class NanobatchLM(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: Any,
        tokenizer: Any = None,
        *,
        revision: str | None = None,
        peft: str | None = None,
        dtype: str | torch.dtype | None = None,
        quantize: str | None = None,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        max_memory: int | str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        trust_remote_code: bool = False,  # the harness passes this on from its flag for data sets; no model needs it
    ) -> None:
        """pretrained: whatever `load` takes, or the model that it gave. The other names are the harness's."""
        super().__init__()
        if device in ("cuda", "cuda:0") and not torch.cuda.is_available():  # the harness's default, on any machine
            log.warning("There is no CUDA device, so the model runs on the CPU.")
            device = "cpu"
        revision = None if revision is None else str(revision)  # the harness reads revision=1000 as a number
        given = {"revision": revision, "adapter": peft, "dtype": dtype, "quantize": quantize, "device": device}
        loading: dict[str, Any] = {name: value for name, value in given.items() if value not in (None, "auto")}
        if not isinstance(pretrained, Transformer | Bridged):
            pretrained, tokenizer = load(pretrained, tokenizer=tokenizer, trainable=False, **loading)
        elif tokenizer is None or loading:
            raise ValueError("give a loaded model with its tokenizer, and its device, dtype and the like to `load`")
        self.model, self.tokenizer, self._device = pretrained, tokenizer, pretrained.device

        if batch_size is None or str(batch_size).startswith("auto"):  # the engine fits its batch to memory by itself
            batch_size = max_batch_size
        self.batch_size = check_batch_size(None if batch_size is None else int(batch_size))
        if self.batch_size == 1:
            log.warning("batch_size is 1, the harness's default. With --batch_size auto, nanobatch is much faster.")
        self.max_memory = max_memory
        window = self.model.config.context_length
        self.max_length: int = window if max_length is None else max_length
        if not whole(1, window).allows(self.max_length):
            raise ValueError(f"max_length must be from 1 to the model's context of {window}, not {max_length!r}")

        self.add_bos_token, self.own_prefix_id = add_bos_token, prefix_token_id
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, or the reasoning would be taken for the answer")
        self.think_end_token, self.enable_thinking = think_end_token, enable_thinking
        if isinstance(think_end_token, int) or str(think_end_token).isdigit():
            self.think_end_token = int(str(think_end_token))
        elif think_end_token in self.tokenizer.control_ids:  # by its id, as a special token leaves no trace in the text
            self.think_end_token = self.tokenizer.control_ids[think_end_token]
        self.template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self.template_args["enable_thinking"] = enable_thinking

    # ------------------------------------------------------------------------------------------------------ tokens

    def named_id(self, name: str) -> int | None:
        token = self.tokenizer.named_tokens.get(name)
        return None if token is None else self.tokenizer.splitter.token_to_id(token)

    @property
    def eot_token_id(self) -> int | None:
        named = self.named_id("eos_token")
        return min(self.tokenizer.eos_ids, default=None) if named is None else named

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows: BOS, or else EOS, which is the end of the document before it."""
        named = self.named_id("bos_token"), self.named_id("eos_token")
        for token in (self.own_prefix_id, *named, self.tokenizer.bos_id, self.eot_token_id):
            if token is not None:
                return token
        raise ValueError("this model has no BOS or EOS token for a text to follow; give prefix_token_id")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        add = self.add_bos_token if add_special_tokens is None else add_special_tokens
        ids: list[int] = self.tokenizer.encode(string, add_special_tokens=add is not False)
        return [self.tokenizer.bos_id, *ids] if add and ids[:1] != [self.tokenizer.bos_id] else ids

    def last_tokens(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        """Each context as the model gets it: never empty, and cut from the left to its room."""
        if cut := sum(len(context) > room for context, room in zip(contexts, rooms, strict=True)):
            log.warning(f"{cut} of {len(contexts)} contexts lose their start, to fit max_length={self.max_length}.")
        return [context[-room:] or [self.prefix_token_id] for context, room in zip(contexts, rooms, strict=True)]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the start of the assistant's answer, and is left open."""
        variables = self.template_args | {"add_generation_prompt": add_generation_prompt}
        return render(self.tokenizer, plain_messages(chat_history), variables)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if chat_template and isinstance(chat_template, str):
            raise ValueError(f"only the default chat template can be applied, so leave out the name {chat_template!r}")
        return self.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness caches templated prompts under this name, so it covers all that shapes them."""
        shapes = self.tokenizer.chat_template, self.tokenizer.named_tokens, self.template_args
        return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]

    # ------------------------------------------------------------------------------------- the three kinds of request

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """TemplateLM's `loglikelihood` splits each pair of texts into tokens, and calls this."""
        if self.enable_thinking:
            raise ValueError("with enable_thinking, choices would be scored as reasoning; use it on generative tasks")
        if any(self.opens_reasoning(context) for (context, _), _, _ in requests):
            log.warning(
                "Contexts end where the reasoning begins, so choices are scored as reasoning. See enable_thinking."
            )
        for (context, continuation), _, given in requests:
            if continuation and not given:  # a score of 0 would make it the likeliest choice
                raise ValueError(f"{continuation!r} has no token of its own after {context[-40:]!r}; add a space")
        answers = [(0.0, True)] * len(requests)
        for result in self.score([(ids, given) for _, ids, given in requests], top=1, quiet=disable_tqdm):
            likeliest = [top[0]["id"] for top in result.top_logprobs or []]
            answers[result.index] = sum(result.logprobs or [], 0.0), likeliest == result.token_ids
            self.cache_hook.add_partial("loglikelihood", requests[result.index][0], answers[result.index])
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """A text of any length is scored in windows, which between them predict each of its tokens once."""
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [
            (index, make_disjoint_window(window))
            for index, ids in enumerate(texts)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1)
        ]
        scored: list[list[float]] = [[] for _ in texts]
        for result in self.score([pair for _, pair in windows], top=0, quiet=disable_tqdm):
            index, _ = windows[result.index]
            scored[index] += result.logprobs or []
            if len(scored[index]) == len(texts[index]):
                self.cache_hook.add_partial("loglikelihood_rolling", requests[index].args, math.fsum(scored[index]))
        return [math.fsum(logprobs) for logprobs in scored]  # fsum is the same in whatever order the windows end

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        seed = int(torch.randint(2**32, ()))  # the harness's --seed has seeded torch
        asked = [self.read_gen_kwargs(request.args[1], seed) for request in requests]
        contexts = [self.tok_encode(request.args[0]) for request in requests]
        contexts = self.last_tokens(contexts, [self.max_length - request.max_new_tokens for request in asked])

        def start(index: int) -> Task:
            request = replace(asked[index], index=index, prompt_ids=contexts[index])
            if self.think_end_token is not None:  # text may end the answer, but not the reasoning before it
                request = replace(request, stop=[stop for stop in request.stops if stop in self.tokenizer.control_ids])
            return start_task(request, self.tokenizer, self.model.config)

        texts, troubles = [""] * len(requests), Counter[str | None]()
        for result in self.run(start, contexts, "Running generate_until requests", disable_tqdm):
            args = requests[result.index].args
            trouble = self.trouble_with(args[0], result)
            texts[result.index] = "" if trouble == UNFINISHED else self.answer(result, asked[result.index].stops)
            troubles[trouble] += 1
            self.cache_hook.add_partial("generate_until", args, texts[result.index])
        for trouble in filter(None, troubles):
            log.warning(f"{troubles[trouble]} of {len(requests)} texts {trouble}.")
        return texts

    def read_gen_kwargs(self, gen_kwargs: dict[str, Any], seed: int) -> Request:
        """A task's `until`, `max_gen_toks` and `do_sample` become our options. Any other key has to be one already."""
        options = normalize_gen_kwargs(gen_kwargs)
        del options["do_sample"]  # normalize_gen_kwargs has set the temperature to match
        if not options.get("temperature"):  # a greedy task may carry any value for these, as transformers skips them
            options = {name: value for name, value in options.items() if name not in ("top_k", "top_p", "min_p")}
        stops = [stop for stop in options.pop("until") if stop]
        limit = options.pop("max_gen_toks")
        if limit >= self.max_length:
            raise ValueError(f"max_gen_toks={limit} leaves no room for a context within max_length={self.max_length}")
        request = job_defaults(**{"seed": seed, "stop": stops or None, "max_new_tokens": limit} | options)
        if request.n > 1:
            raise ValueError("a request has one answer, so n must be 1; a task asks for several with `repeats`")
        return request

    def answer(self, result: Result, stops: list[str]) -> str:
        """Decoded as transformers does it, which drops the space at the start of a SentencePiece text."""
        if result.reasoning is not None:  # asked for with our own option, reasoning_end
            return (result.text or "").lstrip()
        ids, marker = [token for token in result.token_ids if token not in self.tokenizer.eos_ids], self.think_end_token
        if isinstance(marker, int):  # by its id, as a special token leaves no trace in the text
            after = max((at + 1 for at, token in enumerate(ids) if token == marker), default=0)
            return str(postprocess_generated_text(self.tokenizer.splitter.decode(ids[after:]).lstrip(), stops, None))
        return str(postprocess_generated_text(self.tokenizer.splitter.decode(ids), stops, marker))

    def trouble_with(self, context: str, result: Result) -> str | None:
        """What to warn of, if the text should have an end of reasoning and has none."""
        if result.reasoning is not None or self.think_end_token is None:
            return None
        opening, end = self.think_tags
        spelled = self.tokenizer.splitter.decode(result.token_ids, skip_special_tokens=False)
        if end in spelled:
            return None
        if self.opens_reasoning(context) or (opening != end and opening in spelled):
            return UNFINISHED
        return None if context.rstrip().endswith(end) else UNMARKED

    @property
    def think_tags(self) -> tuple[str, str]:
        """The text before and after reasoning. They are the same where the marker is no closing tag."""
        end = self.think_end_token or "</think>"
        if isinstance(end, int):
            end = str(self.tokenizer.splitter.decode([end], skip_special_tokens=False))
        return end.replace("/", "", 1), end

    def opens_reasoning(self, context: str) -> bool:
        opening, end = self.think_tags
        return opening != end and context.rstrip().endswith(opening)

    # -------------------------------------------------------------------------------------------------- the engine

    def score(self, pairs: list[Pair], top: int, quiet: bool) -> Iterator[Result]:
        """The log-probability of each token of each continuation, and the `top` likeliest tokens in its place."""
        rooms = [self.max_length + 1 - len(given) for _, given in pairs]  # + 1: the last token is never fed
        if min(rooms, default=1) < 1:
            longest = max(len(given) for _, given in pairs)
            raise ValueError(f"a continuation has {longest} tokens, and max_length is {self.max_length}")
        contexts = self.last_tokens([context for context, _ in pairs], rooms)

        def start(index: int) -> Task:
            request, (_, given) = Request(index=index, logprobs=top), pairs[index]
            return Task(request, [scoring_row(request, self.tokenizer, self.model.config, contexts[index], given)])

        return self.run(start, contexts, "Running loglikelihood requests", quiet)

    def run(self, start: Callable[[int], Task], contexts: list[list[int]], title: str, quiet: bool) -> Iterator[Result]:
        """Each request's result, as it ends. Contexts that begin alike run together, for the prefix cache."""
        order = sorted(range(len(contexts)), key=contexts.__getitem__)
        with Engine(self.model, self.tokenizer, self.batch_size, self.max_memory) as engine:
            for _, [result] in tqdm(engine.run_tasks(map(start, order)), title, len(order), disable=quiet):
                if result.error is not None:
                    raise ValueError(f"request {result.index}: {result.error}")
                yield result


register_model("nanobatch")(NanobatchLM)

if __name__ == "__main__":
    cli_evaluate()
