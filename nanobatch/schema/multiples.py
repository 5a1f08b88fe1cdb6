"""`multipleOf` a fraction such as 0.01.

The standard means exact decimals, but many validators divide floats, and find that 0.07 / 0.01 is not whole. We write
the numbers that pass both ways. Which those are depends on how the float and the quotient round, and between two
powers of two, of either, that error changes in a straight line. So digits after the point that pass at both ends of
such a stretch of whole parts pass all along it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache

from nanobatch.schema import numbers
from nanobatch.schema.nodes import EMPTY, NOTHING, Choice, Node, Repeat, Sequence, Symbol

MAX_PARTS = 1_000  # into which the divisor may cut 1
MAX_WHOLE = 10**10 - 1
FINE_BELOW = 10_000  # a stretch of smaller whole parts is halved until its ends agree


def is_supported(divisor: float) -> bool:
    exact = Fraction(repr(divisor))
    return exact.numerator == 1 and exact.denominator <= MAX_PARTS


def passes(text: str, divisor: float) -> bool:
    return (float(text) / divisor).is_integer()


@lru_cache(maxsize=16)
def endings(divisor: float) -> list[str]:
    """The digits after the point, without zeros at the end."""
    n_parts = Fraction(repr(divisor)).denominator
    return [f"{part * 10**9 // n_parts:09}".rstrip("0") for part in range(n_parts)]


def left_out(divisor: float) -> str | None:
    """A multiple that floats do not take for one, if there is any."""
    texts = (f"{whole}.{digits or 0}" for whole in range(20) for digits in endings(divisor))
    return next((text for text in texts if not passes(text, divisor)), None)


@lru_cache(maxsize=32)
def multiples(divisor: float, lower: tuple[numbers.Bound, ...], upper: tuple[numbers.Bound, ...], whole: bool) -> Node:
    """Bounds are as for `numbers.integers`."""
    low, negated_high = (max([-MAX_WHOLE, *(bound.least_float() for bound in bounds)]) for bounds in (lower, upper))
    negative = unsigned(divisor, max(negated_high, divisor), -low, whole)
    return Choice([unsigned(divisor, max(low, 0), -negated_high, whole), Sequence([numbers.MINUS, negative])])


def unsigned(divisor: float, low: float, high: float, is_whole: bool) -> Node:
    if not low <= min(high, MAX_WHOLE):
        return NOTHING

    def allowed(whole: int) -> frozenset[str]:
        texts = {digits: f"{whole}.{digits}" for digits in ([""] if is_whole else endings(divisor))}
        return frozenset(d for d, text in texts.items() if low <= float(text) <= high and passes(text, divisor))

    def stretches(first: int, last: int, at_first: frozenset[str]) -> Iterator[tuple[int, int, frozenset[str]]]:
        at_last = allowed(last) if first < last else at_first
        if at_first == at_last or first >= FINE_BELOW:
            yield first, last, at_first & at_last
        else:
            middle = (first + last) // 2
            yield from stretches(first, middle, at_first)
            yield from stretches(middle + 1, last, allowed(middle + 1))

    first, last = math.floor(low), math.floor(min(high, MAX_WHOLE))
    turns = {first, last} | {
        math.floor(2**power * unit) for power in range(48) for unit in (1, Fraction(repr(divisor)))
    }
    starts = sorted({start for turn in turns if first <= turn <= last for start in (turn, turn + 1)})
    found = [s for start, end in itertools.pairwise(starts) for s in stretches(start, end - 1, allowed(start))]
    wholes_of: dict[frozenset[str], list[Node]] = defaultdict(list)
    for digits, run in itertools.groupby(found, key=lambda stretch: stretch[2]):
        same = list(run)
        wholes_of[digits].append(numbers.unsigned(same[0][0], same[-1][1], 0))
    options: list[Node] = []
    for digits, wholes in wholes_of.items():
        fraction = NOTHING if is_whole else Sequence([numbers.POINT, trie(digits, len(repr(divisor)) - 2, True)])
        options.append(Sequence([Choice(wholes), Repeat(fraction, int("" not in digits), 1)]))
    return Choice(options)


@lru_cache(maxsize=4096)
def trie(texts: frozenset[str], n_places: int, is_first: bool = False) -> Node:
    """Any of these digits, filled up with zeros at will."""
    rests: dict[int, set[str]] = defaultdict(set)
    for text in texts if n_places else ():
        rests[ord(text[:1] or "0")].add(text[1:])
    firsts: dict[frozenset[str], int] = defaultdict(int)
    for first, rest in rests.items():
        firsts[frozenset(rest)] |= 1 << first
    options: list[Node] = [Sequence([Symbol(first), trie(rest, n_places - 1)]) for rest, first in firsts.items()]
    return Choice([*options, EMPTY] if "" in texts and not is_first else options)
