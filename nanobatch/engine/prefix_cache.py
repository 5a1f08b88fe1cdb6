"""The prefix cache's index: a tree of pages, by the tokens that they hold.

    ROOT ── page 0 "You are a helpful" ─┬─ page 3 "assistant. Is it"  ── page 5 "raining?"
                                        └─ page 1 "assistant. Why"

A token's keys and values depend on all tokens before it, so a page is found only by way of the pages before it.
"""

from bisect import bisect_left, insort

ROOT = -1
Tokens = tuple[int, ...]


def common_length(a: Tokens, b: Tokens) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class PrefixTree:
    def __init__(self) -> None:
        self.places: dict[int, tuple[int, Tokens]] = {}  # page -> its parent, its tokens
        self.children: dict[int, list[tuple[Tokens, int]]] = {}  # page -> tokens and page of each child, sorted

    def closest(self, parent: int, tokens: Tokens) -> tuple[int, int]:
        """How many of these tokens the best child starts with, and that child. In sorted order it is a neighbour."""
        children = self.children.get(parent, [])
        at = bisect_left(children, (tokens,))
        neighbours = children[max(at - 1, 0) : at + 1]
        return max(((common_length(tokens, own), page) for own, page in neighbours), default=(0, ROOT))

    def length(self, page: int) -> int:
        return len(self.places[page][1]) if page in self.places else 0

    def put(self, page: int, parent: int, tokens: Tokens) -> None:
        self.remove(page)
        self.places[page] = parent, tokens
        insort(self.children.setdefault(parent, []), (tokens, page))

    def remove(self, page: int) -> None:
        if page in self.places:
            parent, tokens = self.places.pop(page)
            siblings = self.children[parent]
            del siblings[bisect_left(siblings, (tokens, page))]
