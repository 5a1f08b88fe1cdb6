"""Prompt-lookup speculation: guess that a row goes on as it did the last time that it had these tokens.

    ... the quick brown fox jumps ... the quick brown     guess: fox jumps

The guesses are fed with the row's newest token, and each gets logits. While the row then chooses just what was guessed,
its next logits are there already. A wrong guess changes nothing: its keys and values are written over.
"""

from itertools import product

from nanobatch.decode.row import Row

KEYS = (2, 1)  # a row's last two tokens are looked up; failing that, its last one


class Lookup:
    def __init__(self) -> None:
        self.ends: dict[tuple[int, ...], list[int]] = {}  # a key -> the latest few places after it
        self.indexed = max(KEYS)

    def guess(self, row: Row, most: int) -> list[int]:
        tokens = row.tokens
        for end, size in product(range(self.indexed, len(tokens)), KEYS):
            places = self.ends.setdefault(tuple(tokens[end - size : end]), [])
            places[:] = *places[-7:], end
        self.indexed = max(self.indexed, len(tokens))

        def matched(end: int) -> int:
            reach = min(end, 2 * most)
            return next((n for n in range(1, reach) if tokens[end - 1 - n] != tokens[-1 - n]), reach)

        ends = next(filter(None, (self.ends.get(tuple(tokens[-size:])) for size in KEYS)), [])
        # The longer a match has held, the longer it is likely to go on.
        length, end = max(((matched(end), end) for end in ends), default=(0, 0))
        return list(tokens[end : end + min(most, length)])
