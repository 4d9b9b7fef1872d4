"""Finds again in a request the text that `--redact` took out of a recording, which holds neither it nor the pattern."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cachetools import LRUCache

from replay_service import jsontext
from replay_service.trajectory import Removal

Span = tuple[int, int]

_CONTEXT = 12  # characters on each side
_CHECK_DIGITS = 4  # enough to notice another text, and too few to work a long one out
_ANY_DIGIT = str.maketrans("123456789", "0" * 9)  # a time or a count beside the text may change
_REMEMBERED_TEXTS = 20_000


def removals_of(text: str, spans: Sequence[Span]) -> Iterator[Removal]:
    """The context ends with its line, and before another span."""
    for number, (start, stop) in enumerate(spans):
        before = text[spans[number - 1][1] : start] if number else "\n" + text[:start][-_CONTEXT:]
        after = text[stop : spans[number + 1][0]] if number + 1 < len(spans) else text[stop : stop + _CONTEXT] + "\n"
        yield Removal(
            before="".join(before[-_CONTEXT:].rpartition("\n")[1:]).translate(_ANY_DIGIT),
            after="".join(after[:_CONTEXT].partition("\n")[:2]).translate(_ANY_DIGIT),
            length=stop - start,
            check=_check_of(text[start:stop]),
        )


class RemovalFinder:
    def __init__(self, removals: Iterable[Removal]) -> None:
        self._checks: defaultdict[tuple[str, int, str], set[str]] = defaultdict(set)
        for removal in removals:
            self._checks[removal.before, removal.length, removal.after].add(removal.check)
        self._known: LRUCache[int, list[Span]] = LRUCache(_REMEMBERED_TEXTS)  # each call repeats its history
        self._lock = threading.Lock()

    def spans(self, text: str) -> list[Span]:
        with self._lock:
            spans = self._known.get(hash(text))
        if spans is None:
            spans = list(self._search(text))
            with self._lock:
                self._known[hash(text)] = spans
        return spans

    def _search(self, text: str) -> Iterator[Span]:
        padded = f"\n{text}\n".translate(_ANY_DIGIT)
        for (before, length, after), checks in self._checks.items():
            sought, offset = (before, len(before)) if len(before) >= len(after) else (after, -length)
            position = -1
            while (position := padded.find(sought, position + 1)) >= 0:
                start = position + offset
                is_inside = 0 < start <= len(text) - length + 1
                fits = is_inside and padded.endswith(before, 0, start) and padded.startswith(after, start + length)
                if fits and _check_of(text[start - 1 : start - 1 + length]) in checks:
                    yield start - 1, start - 1 + length


def _check_of(text: str) -> str:
    return jsontext.short_hash(text)[:_CHECK_DIGITS]
