"""Giving each row the result that an earlier run has for the same content, in linear time and little memory."""

import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

NONE = -1  # in an array of places: there is no earlier result


class Spool:
    """A list that is kept in a temporary file. It is filled first, and then read in any order."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self.starts = array("Q")

    def __len__(self) -> int:
        return len(self.starts)

    def append(self, value: Any) -> None:
        self.starts.append(self.file.tell())
        pickle.dump(value, self.file)

    def __getitem__(self, place: int) -> Any:
        self.file.seek(self.starts[place])
        return pickle.load(self.file)


def pair(new: Iterable[int], old: Sequence[int]) -> "array[int]":
    """For each of the new hashes, its place among the old. Of equal ones, the nth gets the nth."""
    first: dict[int, int] = {}  # for each hash, its first place that is still free
    following = array("q", [NONE]) * len(old)  # for each place, the next with the same hash
    for place in reversed(range(len(old))):
        following[place], first[old[place]] = first.get(old[place], NONE), place
    places = array("q")
    for value in new:
        places.append(place := first.get(value, NONE))
        if place != NONE:
            first[value] = following[place]
    return places


def unpaired(places: Iterable[int], count: int) -> list[int]:
    """The places below `count` that are not among these."""
    taken = bytearray(count + 1)  # NONE falls on the last
    for place in places:
        taken[place] = 1
    return [place for place in range(count) if not taken[place]]
