"""From logits to a token. Every row has its own options and its own random numbers.

`adjust` applies a row's logit bias, penalties, logits processor and mask, in that order. `choose` then takes the best
token, or draws one after temperature, top-k, top-p and min-p.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanobatch.decode.callbacks import run_processor
from nanobatch.decode.row import COLDEST, Row
from nanobatch.kernels.sums import log, row_sums, softmax
from nanobatch.request.options import Request


def in_groups(lines: list[int], logits: Tensor) -> list[list[int]]:
    """Few rows at a time, so that their copies stay in a CPU's cache, and small in a GPU's memory."""
    size = max(1, (2**19 if logits.is_cpu else 2**26) // logits.shape[1])
    return [lines[start : start + size] for start in range(0, len(lines), size)]


def upload(values: Any, beside: Tensor) -> Tensor:
    """Numbers from Python as a tensor on the other's device. A plain copy to a GPU would wait for all its work."""
    array = np.asarray(values)
    tensor = torch.from_numpy(array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array)
    return (tensor.pin_memory() if beside.is_cuda else tensor).to(beside.device, non_blocking=not beside.is_mps)


# ----------------------------------------------------------------------------------------------------- a row's options

HUGE = 1e30  # as good as infinite, but within float32
UNNATURAL = 100.0  # off the score of a token that the tokenizer would not write: a ban, unless a processor insists


def steer(row: Row, scores: Tensor, bias: dict[int, float] | None) -> None:
    """Apply a bias, and the row's penalties and processor, to its scores (V,), in place."""
    request = row.request
    if bias:
        scores[upload([*bias], scores)] += upload([*bias.values()], scores)
    if (penalty := min(request.repetition_penalty, HUGE)) != 1:
        seen = upload([*set(row.tokens)], scores)
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if (request.presence_penalty or request.frequency_penalty) and (counts := Counter(row.tokens[row.n_prompt :])):
        penalties = [request.presence_penalty + request.frequency_penalty * count for count in counts.values()]
        scores[upload([*counts], scores)] -= upload(penalties, scores)
    if request.logits_processor:
        run_processor(row, request.logits_processor, scores)
    if (opener := row.opener) is not None:  # a mask must not make a model reason that would not have
        scores[opener] = torch.where(scores[opener] < scores.max(), -math.inf, scores[opener])


def adjust(row: Row, scores: Tensor) -> None:
    """Apply all of a row's options to its scores (V,), in place: the mask comes last."""
    steer(row, scores, row.request.logit_bias)
    vocabulary = len(row.tokenizer.token_bytes)
    if vocabulary < scores.shape[0]:  # an output head is often padded to a round size
        scores[vocabulary:].fill_(-math.inf)
    with row.failing_alone():
        if (allowed := row.allowed()) is not None:
            # -inf for the tokens that are not allowed. This is masked_fill_, which a CPU does six times as slowly.
            ceiling = upload(allowed[: len(scores)].astype(np.float32), scores).sub_(0.5).mul_(math.inf)
            scores[:vocabulary].clamp_(max=ceiling)
        if unnatural := [token for token in row.unnatural() if token < len(scores)]:
            scores[upload(unnatural, scores)] -= UNNATURAL


# ------------------------------------------------------------------------------------------------------------ the draw


def choose(rows: list[Row], scores: Tensor, logprobs: Tensor | None = None) -> Tensor:
    """A token (R,) for each row of adjusted scores (R, V): the best, or a drawn one; -1 where none is possible.

    `logprobs` (R,), if given, receives each drawn token's log-probability under what it was drawn from.
    """
    tokens = argmax(scores)
    for warm in in_groups([i for i, row in enumerate(rows) if row.request.temperature >= COLDEST], scores):
        lines = upload(warm, scores)
        warm_scores = scores.index_select(0, lines)
        weights = filtered_probs(warm_scores, [rows[i].request for i in warm])
        drawn = draw(weights, [np.random.default_rng(rows[i].random_key(rows[i].n_new)) for i in warm])
        is_finite = warm_scores.amax(-1).isfinite()  # +inf simply wins
        tokens[lines] = torch.where(is_finite, drawn, tokens[lines])
        if logprobs is not None:
            share = weights.gather(1, drawn[:, None])[:, 0] / row_sums(row_sums(in_squares(weights)))
            logprobs[lines] = torch.where(is_finite, log(share), 0)
    return tokens


def argmax(scores: Tensor) -> Tensor:
    """Greedy decoding: each row's best token, or -1 if that has a score of -inf or NaN."""
    if scores.is_cpu:  # numpy is several times as fast
        values = scores.numpy()
        ids = values.argmax(-1)
        return torch.from_numpy(np.where(values[np.arange(len(ids)), ids] > -math.inf, ids, -1))
    best, tokens = scores.max(-1)
    return torch.where(best > -math.inf, tokens, -1)


def filtered_probs(scores: Tensor, requests: list[Request]) -> Tensor:
    """Probabilities (R, V) at each row's temperature, set to 0 where a filter drops the token; not renormalised."""

    def column(values: Sequence[float]) -> Tensor:
        return upload(values, scores)[:, None]  # (R, 1)

    probs = softmax(scores / column([min(float(request.temperature), HUGE) for request in requests]))
    # Each filter keeps the tokens down to some probability, so together they are one floor for each row.
    vocabulary = probs.shape[1]
    floor, kept = column([0.0] * len(requests)), column([1.0] * len(requests))
    if any(ks := [min(request.top_k, vocabulary) for request in requests]):
        kth = probs.topk(max(ks)).values.gather(1, column([max(k - 1, 0) for k in ks]))
        floor = torch.where(column(ks) > 0, kth, floor)
        probs *= probs.clone().ge_(floor)
        kept = torch.where(column(ks) > 0, row_sums(row_sums(in_squares(probs)))[:, None], kept)
    if nucleus := [i for i, request in enumerate(requests) if request.top_p < 1]:
        lines, mass = upload(nucleus, probs), column([float(request.top_p) for request in requests]) * kept
        floor[lines] = nucleus_floor(probs.index_select(0, lines), mass[lines], 64 if probs.is_cpu else vocabulary)
    if any(min_ps := [float(request.min_p) for request in requests]):
        floor = floor.maximum(column(min_ps) * probs.amax(-1, keepdim=True))
    return probs.clone().ge_(floor).mul_(probs) if nucleus or any(min_ps) else probs


def nucleus_floor(probs: Tensor, mass: Tensor, width: int) -> Tensor:
    """The probability (R, 1) of the token at which the running sum, likeliest first, reaches `mass`.

    Sorting a whole vocabulary is slow on a CPU, so look at the `width` likeliest, and wider only where they fall short.
    """
    top = probs.topk(min(width, probs.shape[1])).values  # (R, width)
    below = (top.cumsum(-1) < mass).sum(-1, keepdim=True)
    floor = top.gather(1, below.clamp(max=top.shape[1] - 1))
    if width < probs.shape[1] and (short := below[:, 0] == width).any():
        floor[short] = nucleus_floor(probs[short], mass[short], width * 12)
    return floor


def draw(weights: Tensor, streams: list[np.random.Generator]) -> Tensor:
    """One token (R,) for each row of weights (R, V), in proportion to its weight.

    A race: each token runs for a random exponential time divided by its weight, and the first one home wins.
    Another batch rounds the weights a little differently. That hardly ever changes a race's winner, whereas it would
    shift a running sum past many rare tokens. To need few random numbers, groups race first, then the winner's members.
    """
    groups = in_squares(weights)
    side = groups.shape[1]
    times = np.stack([stream.standard_exponential((2, side), dtype=np.float32) for stream in streams])
    group_times, member_times = upload(times, weights).clamp(min=1e-20).unbind(1)  # each (R, side)
    group = (row_sums(groups) / group_times).argmax(-1)
    member = (groups[torch.arange(len(groups), device=groups.device), group] / member_times).argmax(-1)
    return group * side + member


def in_squares(weights: Tensor) -> Tensor:
    """(R, V) -> (R, side, side). Threads split one long sum in ways that change its rounding, but not short ones."""
    side = math.isqrt(weights.shape[1] - 1) + 1
    return F.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
