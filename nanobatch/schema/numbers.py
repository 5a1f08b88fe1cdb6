"""JSON numbers within bounds, as a grammar of digits.

Two numbers with equally many digits compare as their texts do. So a range splits by its first digit:

    357..812   =   3, then 57..99   |   4 to 7, then 00..99   |   8, then 00..12

A decimal is the same with a point in it. Its text is read back as the nearest float, so its bounds are first moved to
the outermost floats that pass: rounding keeps order, and cannot then carry a text across.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache

from nanobatch.schema.nodes import EMPTY, NOTHING, Choice, Junction, Node, Repeat, Sequence, Symbol, literal, span

WHOLE_DIGITS = 24  # before the point, unless the bounds need more. With a cap, a model cannot write 9s for ever
MAX_WHOLE_DIGITS = 50  # whatever the bounds need
FRACTION_DIGITS = 20  # after it: enough for any float that Python prints without an exponent
EXACT_DIGITS = 15  # decimals that are no longer than this are different floats if they are different numbers
EXPONENTS = [*range(-307, -4), *range(16, 308)]  # those that Python prints, short of overflow and underflow


def digit(first: int, last: int) -> Node:
    return Symbol(span(ord("0") + first, ord("0") + last))


DIGIT, POINT, MINUS = digit(0, 9), literal("."), literal("-")
FRACTION = Sequence([POINT, Repeat(DIGIT, 1, FRACTION_DIGITS)])


@dataclass(frozen=True)
class Bound:
    value: float  # or an int, which stays exact
    is_exclusive: bool = False

    def least_integer(self) -> int:
        return math.floor(self.value) + 1 if self.is_exclusive else math.ceil(self.value)

    def least_float(self) -> float:
        nearest = float(min(max(self.value, -sys.float_info.max), sys.float_info.max))
        passes = nearest > self.value if self.is_exclusive else nearest >= self.value
        return nearest if passes else math.nextafter(nearest, math.inf)


@lru_cache(maxsize=4096)
def between(low: str, high: str) -> Node:
    """The digits from low to high, which have the same length. Zeros at the end of a fraction may be left out."""
    if not low:
        return EMPTY
    if low[0] == ".":
        return Sequence([POINT, fraction_between(low[1:], high[1:])])
    if not low.strip("0.") and not high.strip("9."):
        whole, point, _ = low.partition(".")
        return Sequence([Repeat(DIGIT, len(whole), len(whole)), FRACTION if point else EMPTY])
    return Choice([Sequence([first, between(*rest)]) for first, rest in split(low, high)])


@lru_cache(maxsize=4096)
def fraction_between(low: str, high: str) -> Node:
    if not low.strip("0") and not high.strip("9"):
        return Repeat(DIGIT, 1, len(low))
    options: list[Node] = []
    for first, (rest_low, rest_high) in split(low, high):
        may_stop = not rest_low.strip("0")
        options.append(Sequence([first, Repeat(fraction_between(rest_low, rest_high), 0 if may_stop else 1, 1)]))
    return Choice(options)


def split(low: str, high: str) -> list[tuple[Node, tuple[str, str]]]:
    """The first digits, each with the range of the rest."""
    first, last = int(low[0]), int(high[0])
    if first == last:
        return [(digit(first, last), (low[1:], high[1:]))]
    zeros, nines = ("".join(ch if ch == "." else fill for ch in low[1:]) for fill in "09")
    middle = [(digit(first + 1, last - 1), (zeros, nines))] if last - first > 1 else []
    return [(digit(first, first), (low[1:], nines)), *middle, (digit(last, last), (zeros, high[1:]))]


def unsigned(low: int, high: int, decimals: int) -> Node:
    """The texts of low..high, in units of the last decimal place."""

    def text(number: int) -> str:
        digits = str(number).zfill(decimals + 1)
        return f"{digits[:-decimals]}.{digits[-decimals:]}" if decimals else digits

    def n_whole(number: int) -> int:
        return max(len(str(number)) - decimals, 1)

    if low > high or n_whole(low) > MAX_WHOLE_DIGITS:
        return NOTHING
    fewest = n_whole(low)
    high = min(high, 10 ** (max(WHOLE_DIGITS, min(fewest + 1, MAX_WHOLE_DIGITS)) + decimals) - 1)
    most = n_whole(high)
    if fewest == most:
        return between(text(low), text(high))
    shortest = between(text(low), text(10 ** (fewest + decimals) - 1))
    middle = Sequence([digit(1, 9), Repeat(DIGIT, fewest, most - 2), FRACTION if decimals else EMPTY])
    return Choice([shortest, middle, between(text(10 ** (most - 1 + decimals)), text(high))])


def signed(low: int, high: int, decimals: int) -> Node:
    least_negative = 0 if decimals and low < 0 else 1  # there is a -0.0, but no -0
    negative = unsigned(max(-high, least_negative), -low, decimals)
    return Choice([unsigned(max(low, 0), high, decimals), Sequence([MINUS, negative])])


def scientific(low: float, high: float) -> Node:
    """Positive numbers such as 2.5e+30, for each exponent with which all of them lie in the range."""
    exponents = [e for e in EXPONENTS if low <= float(f"1e{e}") and float(f"1e{e + 1}") <= high]
    options: list[Node] = []
    for sign, sizes in (("-", [-e for e in exponents if e < 0]), ("+", [e for e in exponents if e > 0])):
        if sizes:
            one_digit = Sequence([digit(0, 0), unsigned(min(sizes), min(max(sizes), 9), 0)])
            size = Choice([one_digit, unsigned(max(min(sizes), 10), max(sizes), 0)])
            options.append(Sequence([literal(f"e{sign}"), size]))
    return Sequence([digit(1, 9), Repeat(FRACTION, 0, 1), Choice(options)])


@lru_cache(maxsize=256)
def integers(lower: tuple[Bound, ...], upper: tuple[Bound, ...]) -> Node:
    """The integers above all the lower bounds, whose negatives are above all the (negated) upper bounds."""
    largest = int(sys.float_info.max)
    low, negated_high = (max([-largest, *(bound.least_integer() for bound in bounds)]) for bounds in (lower, upper))
    return signed(low, -negated_high, 0) if low <= -negated_high else NOTHING


@lru_cache(maxsize=256)
def floats(lower: tuple[Bound, ...], upper: tuple[Bound, ...]) -> Node:
    """The same for numbers with a point or an exponent."""
    largest = sys.float_info.max
    low, negated_high = (max([-largest, *(bound.least_float() for bound in bounds)]) for bounds in (lower, upper))
    high = -negated_high
    if low > high:
        return NOTHING
    unit = 10**FRACTION_DIGITS
    decimals = signed(math.ceil(Fraction(repr(low)) * unit), math.floor(Fraction(repr(high)) * unit), FRACTION_DIGITS)
    ends = [literal(repr(end + 0.0)) for end in (low, high) if "e" in repr(end)]  # a range may hold little else
    return Choice([decimals, scientific(low, high), Sequence([MINUS, scientific(-high, -low)]), *ends])


def multiples(divisor: int) -> Node:
    """Integers that the divisor divides. A state is the remainder of the digits so far."""
    remainders = [Junction(is_final=remainder == 0) for remainder in range(divisor)]
    digits = [digit(d, d) for d in range(10)]
    for remainder, junction in enumerate(remainders):
        junction.edges = [(digits[d], remainders[(10 * remainder + d) % divisor]) for d in range(10)]
    return Sequence([Repeat(MINUS, 0, 1), remainders[0]])


def decimal_multiples(n: int) -> Node:
    """Numbers with a point that are multiples of 1/n, where n divides a power of ten."""
    n_places = next(places for places in range(n) if 10**places % n == 0)
    step = 10**n_places // n  # 1/n, in units of the last place

    @cache
    def digits(places: int, missing: int) -> Node:
        """The last places, which must add `missing` to reach a multiple. Zeros at the end may be left out."""
        unit = 10 ** (places - 1)
        rests = {d: rest for d in range(10) if places and (rest := (missing - d * unit) % step) < unit}
        options = Choice([Sequence([digit(d, d), digits(places - 1, rest)]) for d, rest in rests.items()])
        return Repeat(options, int(missing > 0 or places == n_places), 1)

    return Sequence([Repeat(MINUS, 0, 1), Repeat(DIGIT, 1), POINT, digits(n_places, 0)])


def spellings(value: float) -> Node:
    """The ways to write this very number, as a constant or with few enough digits to be exact."""
    as_float = [float(value)] if abs(value) <= sys.float_info.max and float(value) == value else []
    whole, _, fraction = f"{Decimal(int(value) if value == int(value) else repr(value)):f}".partition(".")
    zeros = Repeat(digit(0, 0))
    after_point = Sequence([POINT, literal(fraction), zeros])
    sign = Repeat(MINUS, 0, 1) if value == 0 else EMPTY
    plain = Sequence([sign, literal(whole), after_point if fraction else Repeat(after_point, 0, 1)])
    return Choice([plain, *(literal(repr(number)) for number in as_float)])
