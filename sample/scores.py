"""A row's options, applied to its logits: logit bias, penalties, a logits processor and the mask, in that order."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from row import Row
from row.callbacks import run_processor
from sample.device import upload

HUGE = 1e30  # as good as infinite, but within float32


def adjust(row: Row, scores: Tensor) -> None:
    """Apply one row's bias, penalties, processor and mask to its scores (V,), in place."""
    request = row.request
    if request.logit_bias:
        scores[upload([*request.logit_bias], scores)] += upload([*request.logit_bias.values()], scores)
    if (penalty := min(request.repetition_penalty, HUGE)) != 1:
        seen = upload([*set(row.tokens)], scores)
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if (request.presence_penalty or request.frequency_penalty) and (counts := Counter(row.tokens[row.n_prompt :])):
        penalties = [request.presence_penalty + request.frequency_penalty * count for count in counts.values()]
        scores[upload([*counts], scores)] -= upload(penalties, scores)
    if request.logits_processor:
        run_processor(row, request.logits_processor, scores)
    vocabulary = len(row.tokenizer.token_bytes)
    if vocabulary < scores.shape[0]:  # an output head is often padded to a round size
        scores[vocabulary:].fill_(-math.inf)
    with row.failing_alone():
        if (allowed := row.allowed()) is not None:
            # -inf for the tokens that are not allowed. This is masked_fill_, which a CPU does six times as slowly.
            ceiling = upload(allowed[: len(scores)].astype(np.float32), scores).sub_(0.5).mul_(math.inf)
            scores[:vocabulary].clamp_(max=ceiling)
