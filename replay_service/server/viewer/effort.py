"""Keeps a page's work from making streams late. A busy thread holds the interpreter lock, so it has to rest."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import TypeVar

T = TypeVar("T")

_WORK_SECONDS, _REST_SECONDS = 0.001, 0.003
_CALLS_BETWEEN_CHECKS = 200


class _Shift(threading.local):
    ends = 0.0  # in this thread's CPU time
    is_rest_needed: Callable[[], object] | None = None


_shift = _Shift()


def rest_while(condition: Callable[[], object]) -> None:
    """From now on, the calling thread sleeps after each millisecond of work at which `condition` holds."""
    _shift.is_rest_needed = condition


def with_rests(items: Iterable[T]) -> Iterator[T]:
    """The same items, with a chance to rest before each."""
    for item in items:
        _rest_if_due()
        yield item


@contextmanager
def resting_inside() -> Iterator[None]:
    """For a library's code, which has no loop of ours: function calls become chances to rest. That slows them."""
    calls, profiler = cycle(range(_CALLS_BETWEEN_CHECKS)), sys.getprofile()
    if profiler is None:
        sys.setprofile(lambda *_: None if next(calls) else _rest_if_due())
    try:
        yield
    finally:
        if profiler is None:
            sys.setprofile(None)


def _rest_if_due() -> None:
    if time.thread_time() > _shift.ends:
        if _shift.is_rest_needed and _shift.is_rest_needed():
            time.sleep(_REST_SECONDS)
        _shift.ends = time.thread_time() + _WORK_SECONDS
