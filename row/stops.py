"""Stop strings. A request may have many long ones, so no step looks at them all, or at the whole text."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache


class Stops:
    def __init__(self, strings: Iterable[str]) -> None:
        self.all = {string.encode() for string in strings}
        self.in_order = sorted(self.all)
        self.lengths = sorted({len(stop) for stop in self.all})

    def find(self, data: bytes, start: int, n_new: int) -> int | None:
        """Where the earliest stop string begins, of those in data[start:] that end in its last `n_new` bytes."""
        found = []
        for end in range(max(len(data) - n_new, start) + 1, len(data) + 1):
            short_enough = self.lengths[: bisect_right(self.lengths, end - start)]
            found += [end - length for length in short_enough if data[end - length : end] in self.all]
        return min(found, default=None)

    def partial(self, data: bytes, start: int = 0) -> int:
        """The first place, from `start` on, where more text could complete a stop string; len(data) if none."""
        longest = self.lengths[-1] if self.lengths else 0
        for at in range(max(start, len(data) - longest + 1), len(data)):
            tail = data[at:]
            following = bisect_right(self.in_order, tail)  # strings that start with the tail sort right after it
            if following < len(self.in_order) and self.in_order[following].startswith(tail):
                return at
        return len(data)


@lru_cache(maxsize=16)  # a job's rows share theirs
def stops_for(*strings: str) -> Stops:
    return Stops(strings)


def whole_characters(data: bytes) -> str:
    """The text, less any half character at its end."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace").decode(data)
