"""A cache for the request path, where an LRU's lock and bookkeeping would cost more than most of what it saves."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """It keeps two generations of `size` values each, and drops the older whole. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.recent: dict[Hashable, Value] = {}
        self._older: dict[Hashable, Value] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        value = self.recent.get(key)
        if value is None:
            value = self._older.get(key)
            if value is None:
                value = compute()
            if len(self.recent) >= self._size:
                self._older, self.recent = self.recent, {}
            self.recent[key] = value
        return value
