"""Stop strings."""

import codecs


def settled(data: bytes, stops: list[str]) -> str:
    """The text, less any half character and any half stop string at its end."""
    starts = (stop[:size] for stop in map(str.encode, stops) for size in range(len(stop)))
    begun = max((len(start) for start in starts if data.endswith(start)), default=0)
    return codecs.getincrementaldecoder("utf-8")(errors="replace").decode(data[: len(data) - begun])
