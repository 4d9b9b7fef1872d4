"""Keeps a page's work from making streams late. A busy thread holds the interpreter lock, so it has to rest."""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_WORK_SECONDS, _REST_SECONDS = 0.001, 0.003


class _Shift(threading.local):
    ends = 0.0  # in this thread's CPU time


_shift = _Shift()


def with_rests(items: Iterable[T]) -> Iterator[T]:
    """The same items. The thread sleeps between two of them whenever it has worked for a millisecond."""
    for item in items:
        if time.thread_time() > _shift.ends:
            time.sleep(_REST_SECONDS)
            _shift.ends = time.thread_time() + _WORK_SECONDS
        yield item
