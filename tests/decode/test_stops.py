"""Stop strings, held to a search of the whole text."""

import random

import pytest
from scripted import spell, with_eos

from nanobatch.decode.row import Row, Stops
from nanobatch.request.options import Request


@pytest.mark.parametrize("seed", range(200))
def test_a_row_stops_and_streams_as_a_plain_search_says(tiny, seed):
    rng, tokenizer = random.Random(seed), with_eos(tiny[1])
    stops = ["".join(rng.choices("noé1", k=rng.randint(2, 6))) for _ in range(rng.randint(1, 6))]
    least = rng.choice([0, 0, 4])
    row, data = Row(Request(stop=stops, min_new_tokens=least), tokenizer, [5], 1, 41), b""
    while not row.done:
        piece = rng.choice([b"n", b"o", b"no", b"1", b"12", "é".encode(), b"\xc3", b"\xa9"])
        row.append(*spell(tokenizer, piece))
        before, data = len(data), data + piece
        places = [(at, stop.encode()) for at in range(len(data)) for stop in stops]
        found = [at for at, stop in places if data.startswith(stop, at) and at + len(stop) > before]
        assert row.stop_at == (min(found) if found and row.n_new > least else None)
        if row.stop_at is None:
            begun = [at for at, stop in places if stop.startswith(data[at:]) and stop != data[at:]]
            settled = data[: min(begun, default=None)]
            assert row.settled_text() == settled.removesuffix(b"\xc3").decode(errors="replace")


def test_work_grows_with_the_text_and_not_with_the_stops():
    class Counting(bytes):
        looks = 0

        def __getitem__(self, at):
            Counting.looks += 1
            return super().__getitem__(at)

    stops, start = Stops(f"{'a' * 500}{i:04}" for i in range(2000)), 0
    for length in range(1, 2001):
        data = Counting(b"a" * length)
        assert stops.find(data, start, 1) is None
        start = stops.partial(data, start)
    assert start == 1500 and Counting.looks < 3 * 2000
