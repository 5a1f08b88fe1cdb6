"""The tokens of rows that have one prompt between them: samples, beams and ranked choices."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Self, cast


class SharedPrompt(Sequence[int]):
    """Does what a Row asks of its list of tokens, but a copy copies only those after the prompt."""

    def __init__(self, prompt: list[int], own: list[int]) -> None:
        self.prompt, self.own = prompt, own

    def __len__(self) -> int:
        return len(self.prompt) + len(self.own)

    def __iter__(self) -> Iterator[int]:
        return chain(self.prompt, self.own)

    def __getitem__(self, at: Any) -> Any:
        n = len(self.prompt)
        if not isinstance(at, slice):
            at = range(n + len(self.own))[at]
            return self.prompt[at] if at < n else self.own[at - n]
        start, stop, step = at.indices(n + len(self.own))
        if step != 1:
            return [*self][at]
        return self.prompt[start:stop] + self.own[max(start - n, 0) : max(stop - n, 0)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SharedPrompt) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr([*self])

    def __add__(self, tokens: Iterable[int]) -> list[int]:
        return [*self, *tokens]

    def __iadd__(self, tokens: Iterable[int]) -> Self:
        self.own += tokens
        return self

    def __copy__(self) -> "SharedPrompt":
        return SharedPrompt(self.prompt, list(self.own))

    def append(self, token: int) -> None:
        self.own.append(token)


def sharing(prompt: list[int], own: Iterable[int] = ()) -> list[int]:
    return cast(list[int], SharedPrompt(prompt, list(own)))
