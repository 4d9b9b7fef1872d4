"""Caches for the request path, where the usual ones' locks would cost more than most of what they save."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

Source = TypeVar("Source")
Value = TypeVar("Value")

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """As in Python 3.12. That of 3.11 has one lock for all instances, so a call in a thread holds up all others."""

        def __init__(self, compute):
            self._compute, self._name = compute, compute.__name__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self._name] = self._compute(instance)
            return value


class Memo(Generic[Value]):
    """It keeps two generations of about `size` values each, and drops the older whole. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._recent: dict[Hashable, Value] = {}
        self._older: dict[Hashable, Value] = {}

    def find(self, key: Hashable) -> Value | None:
        return self._recent.get(key) or self._older.get(key)

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        value = self._recent.get(key)
        if value is None:
            older = self._older.get(key)
            value = self._recent[key] = compute() if older is None else older
            self._age_if_full()
        return value

    def get_all(
        self, keys: Sequence[Hashable], sources: Sequence[Source], compute: Callable[[Source], Value]
    ) -> list[Value]:
        """For each key that is not known, `compute` is given the source at the same place."""
        recent = self._recent
        values = list(map(recent.get, keys))
        if None in values:
            try:
                for place, key in enumerate(keys):
                    if values[place] is None:
                        older = self._older.get(key)
                        values[place] = recent[key] = compute(sources[place]) if older is None else older
            finally:
                self._age_if_full()
        return values  # type: ignore[return-value]

    def _age_if_full(self) -> None:
        if len(self._recent) >= self._size:
            self._older, self._recent = self._recent, {}
