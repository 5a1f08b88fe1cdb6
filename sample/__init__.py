"""From logits to the next token. Every row has its own options and its own random numbers.

proposals.py  one step for a batch of rows: their tokens and log-probabilities. Start here, at `extend`
scores.py     logit bias, penalties, a logits processor and a constraint's mask
draws.py      greedy decoding, or a draw after temperature, top-k, top-p and min-p
sums.py       softmax and sums, with the same bits on every CPU
device.py     copies to the device, and how many rows to take at once
"""

from sample.device import in_groups, upload
from sample.draws import COLDEST, argmax, choose, draw, filtered_probs, in_squares, nucleus_floor
from sample.proposals import extend
from sample.scores import HUGE, adjust

__all__ = [
    "COLDEST", "HUGE", "adjust", "argmax", "choose", "draw", "extend", "filtered_probs", "in_groups", "in_squares",
    "nucleus_floor", "upload",
]  # fmt: skip
