"""A cache for the request path, where an LRU's lock and bookkeeping would cost more than most of what it saves."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar, cast

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """It keeps two generations of `size` values each, and drops the older whole. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._recent: dict[Hashable, Value] = {}
        self._older: dict[Hashable, Value] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        value = self._recent.get(key)
        if value is None:
            older = self._older.get(key)
            value = self._keep(key, compute() if older is None else older)
        return value

    def get_all(self, keys: Sequence[Hashable], compute: Callable[[int], Value]) -> list[Value]:
        """`compute` is given the place of a key that is not known."""
        values = list(map(self._recent.get, keys))
        if None in values:
            for place, key in enumerate(keys):
                if values[place] is None:
                    older = self._older.get(key)
                    values[place] = self._keep(key, compute(place) if older is None else older)
        return cast("list[Value]", values)

    def _keep(self, key: Hashable, value: Value) -> Value:
        if len(self._recent) >= self._size:
            self._older, self._recent = self._recent, {}
        self._recent[key] = value
        return value
