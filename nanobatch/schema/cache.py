"""A cache of bounded size."""

from __future__ import annotations

from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Cache(dict[Key, Value], Generic[Key, Value]):
    """A dict that forgets everything when it is full. What is still in use is soon worked out again."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0

    def keep(self, key: Key, value: Value, size: int = 1) -> Value:
        self.used += size
        if self.used > self.capacity:
            self.clear()
            self.used = size
        self[key] = value
        return value
