"""A faster head for greedy rows, which need to know the largest logit and no other.

The int8 head gives every logit roughly, and there is a limit to how wrong each can be. Nearly all tokens are then too
far behind to win even at that limit. The few that are left are computed again with the real weights. So the best
token is the one that the real head would give: this is a short cut, not an approximation.

The limit: if rounding moves a row w of the weights by dw and the input x by dx, then w x moves by
dw x + (w + dw) dx, and by Cauchy and Schwarz that is at most |dw| |x| + (|w| + |dw|) |dx|.
"""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .kernels import PACKS, SLAB, fingerprint, fits_16_bits, is_current
from .quantize import Int8Head, Int8Linear, normalised

if TYPE_CHECKING or __package__ == "engine":
    from request import OPTIONS
    from row import Row
else:
    from ..request import OPTIONS
    from ..row import Row

# Options that leave the logits alone. Any other one, a newly added one too, gets the real head when it is set.
HARMLESS = {"max_new_tokens", "max_prompt_tokens", "chat", "system", "stop", "token_healing", "seed", "n"}
MUST_BE_UNSET = {name: option.default for name, option in OPTIONS.items() if name not in HARMLESS}
MOST_CANDIDATES = 1 / 100  # of all logits; beyond that, picking them out takes longer than computing them all


def takes_the_best(row: Row) -> bool:
    """Whether all that this row wants from its next logits is which of them is the largest."""
    is_plain = all(getattr(row.request, name) == unset for name, unset in MUST_BE_UNSET.items())
    return is_plain and row.logprobs is None and row.allowed() is None


def length_and_error(rows: Tensor, levels: int) -> Tensor:
    """(N, 2): each row's length, and how far it moves when Int8Linear rounds it."""
    unit, peaks = normalised(rows)
    error = (unit * levels).round_().div_(levels).sub_(unit)
    return torch.stack([unit.norm(dim=1), error.norm(dim=1)], 1) * peaks


class Screen(nn.Module):
    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.rough, self.fingerprint = Int8Head(head), fingerprint(head)
        slabs = map(self.rough.standardised, head.weight.detach().split(SLAB))
        length, error = torch.cat([length_and_error(rows, Int8Linear.LEVELS) for rows in slabs]).T
        self.slack = torch.stack([error, length + error], 1)  # (V, 2): what |x| and |dx| are multiplied by
        self.most_slack = self.slack.amax(0)

    def forward(self, x: Tensor, weight: Tensor, n_tokens: int) -> Tensor | None:
        """Logits (R, V) whose largest among the first n_tokens is right, or None if too many tokens come close."""
        logits: Tensor = self.rough.forward(x)
        scores = logits.numpy()[:, :n_tokens]  # numpy searches faster
        sizes = length_and_error(x * self.rough.spread, Int8Linear.INPUT_LEVELS)  # (R, 2): |x| and |dx|
        favourites = torch.tensor([row.argmax() for row in scores], dtype=torch.long)
        to_beat = torch.linalg.vecdot(x, weight[favourites])  # (R,): the winner's real logit is at least this

        # One limit for a whole row is quick to apply to all logits. Each token's own then thins out what is left.
        found = np.flatnonzero(scores >= (to_beat - sizes @ self.most_slack)[:, None].numpy())
        if len(found) > MOST_CANDIDATES * scores.size:
            return None
        rows, tokens = map(torch.from_numpy, np.divmod(found, scores.shape[1]))
        may_win = logits[rows, tokens] + torch.linalg.vecdot(sizes[rows], self.slack[tokens]) >= to_beat[rows]
        rows, tokens = rows[may_win], tokens[may_win]
        logits[rows, tokens] = torch.linalg.vecdot(x[rows], weight[tokens])
        return logits


SCREENS: WeakKeyDictionary[nn.Linear, Screen] = WeakKeyDictionary()  # from call to call, like the packs


def screen_for(head: nn.Linear) -> Screen | None:
    """A screen for the head as it is now, if one pays. It does not where the weights can be packed into 16 bits."""
    if head in PACKS and PACKS[head].narrow:  # they fitted last time, and finding that out again is slow
        return None
    if (known := SCREENS.pop(head, None)) and is_current(known, head):
        return SCREENS.setdefault(head, known)
    if type(head.weight) is not nn.Parameter or head.bias is not None or fits_16_bits(head.weight):
        return None
    screen = Screen(head)
    has_kernel = all(slab.packed is not None for slab in screen.rough.slabs)
    return SCREENS.setdefault(head, screen) if has_kernel and screen.slack.isfinite().all() else None
