"""Finds the recording that is nearest to a request whose task is unknown, to show how they differ."""

import difflib
import heapq
import threading
from array import array
from collections.abc import Callable
from itertools import pairwise

from replay_service.catalog.store import Catalog, Found
from replay_service.identity import USER, History
from replay_service.matching.comparing import Comparison
from replay_service.matching.outcome import Nearest
from replay_service.matching.query import Query

_WORDS_KEPT = 200  # of each task's text
_COMPARED_CHARACTERS = 50_000


class NearestTasks:
    """It reads every task's text once, so call it off the event loop."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._words: list[tuple[Found, array[int]]] | None = None

    def to(self, query: Query, unknown_id: str | None, compare: Callable[[Query, Found], Comparison]) -> Nearest | None:
        ours = frozenset(_words_in(query.history))
        scored = (
            (len(ours.intersection(words)) / (len(ours) + len(words) or 1), found) for found, words in self._all_words()
        )
        score, found = max(scored, key=lambda pair: pair[0], default=(0, None))
        if found is None or (unknown_id and not score):
            by_name = {recording.name: recording for recording in self._catalog.recordings()}
            closest = difflib.get_close_matches((unknown_id or "")[:200], by_name, 1, 0)
            return Nearest(by_name[closest[0]]) if closest else None
        step = query.steps[: found.recording.examples + 1][-1]
        comparison = compare(query.with_history(query.history.part(0, step.stop)), found)
        differences = sorted(comparison.differences, key=lambda difference: difference.kind != "task")
        return Nearest(found.recording, found.call, list(map(comparison.texts_of, differences)))

    def _all_words(self) -> list[tuple[Found, "array[int]"]]:
        with self._lock:
            if self._words is None:
                catalog = self._catalog
                firsts = (Found(catalog.first_call(each), each) for each in catalog.recordings() if each.has_prompts)
                distinct = {found.call.request: found for found in firsts}.values()
                self._words = [
                    (found, array("q", _words_in(catalog.history(found.call).history))) for found in distinct
                ]
            return self._words


def _words_in(history: History) -> list[int]:
    """A fixed sample of the words and pairs of words in its first user messages, as hashes."""
    prompts = history.messages(range(len(history.roles))[:12], USER)
    words = " ".join(prompt.text[:_COMPARED_CHARACTERS] for prompt in prompts).replace('"', " ").split()
    return heapq.nsmallest(_WORDS_KEPT, {*map(hash, words), *map(hash, pairwise(words))})
