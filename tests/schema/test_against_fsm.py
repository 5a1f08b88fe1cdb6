"""The large automaton in schema/ gives the same masks as the small FSM in constrain.py."""

import random

import numpy as np
import pytest
from root.test_fsm import EOS, PIECES, V, random_regex

from constrain import FSM
from nanobatch.schema import Guide, from_regex

COUNTED = [
    r"(\w{1,3} ?){2,9}",
    r"[ab]*a[ab]{5}",
    r"(a?b?){3,12}1",
    r"[^\n]{10,20}",
    "|".join(map(str, range(7, 300, 3))),
]


@pytest.mark.parametrize("seed", range(4))
def test_masks_are_equal_along_random_walks(seed):
    rng = random.Random(seed)
    likely = np.array([len(piece) > 1 or piece in b"ab1 " for piece in PIECES])
    for pattern in [*COUNTED[seed::4], *(random_regex(rng, depth=4) for _ in range(20))]:
        fsm, guide = FSM(pattern, PIECES, [EOS]), Guide(from_regex(pattern), PIECES, [EOS])
        for _ in range(3):
            small, large = fsm.start, guide.start
            for _ in range(15):
                mask = fsm.mask(small, V)
                assert guide.mask(large).tolist() == mask.tolist(), pattern
                token = rng.choice(np.flatnonzero(mask & likely if rng.random() < 0.7 and any(mask & likely) else mask))
                small, large = fsm.advance(small, token), guide.advance(large, token)
            for token in guide.closing(large):
                small = fsm.advance(small, token)
            assert fsm.mask(small, V)[EOS], pattern
