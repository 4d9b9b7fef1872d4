"""Finds the recording that is nearest to a request, and where they first differ."""

import difflib
import heapq
import threading
from array import array
from itertools import pairwise

from replay_service.identity import USER, History
from replay_service.library.cues import Cue
from replay_service.library.index import Library
from replay_service.matching.differences import DIVERGING, Differences, Verdicts
from replay_service.matching.outcome import Nearest
from replay_service.matching.query import Query

_WORDS_KEPT = 200  # of each task's text
_COMPARED_CHARACTERS = 50_000


def first_difference(differences: Differences) -> Nearest:
    """A changed status comes first, then what makes a divergence, then drift."""
    place = differences.entry, differences.cue
    for result in differences.results:
        if result.diverged:
            return Nearest(*place, "the tool's result", result.recorded.text, result.observed.text)
    diverges = not DIVERGING.keys().isdisjoint(differences.in_history())
    found = next((found for found in differences.all() if found.aspect in DIVERGING or not diverges), None)
    return Nearest(*place, found.where, found.recorded, found.sent) if found else Nearest(*place)


class Explainer:
    """For requests whose task is unknown. It reads every task's text once, so call it off the event loop."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._words: list[tuple[Cue, array[int]]] | None = None

    def nearest_task(self, query: Query, unknown_id: str | None) -> Nearest:
        ours = frozenset(_words_in(query.history))
        scored = (
            (len(ours.intersection(words)) / (len(ours) + len(words) or 1), cue) for cue, words in self._all_words()
        )
        score, cue = max(scored, default=(0, None))
        if cue is None or (unknown_id and not score):
            by_name = {entry.name: entry for entry in self._library.entries}
            return Nearest(by_name[difflib.get_close_matches((unknown_id or "")[:200], by_name, 1, 0)[0]])
        step = query.history.steps()[: cue.reply_count + 1][-1]
        differences = Differences(query.with_history(query.history.up_to(step.stop)), cue, self._library, Verdicts())
        found = min(differences.all(), key=lambda difference: difference.aspect != "task", default=None)
        place = differences.entry, cue
        return Nearest(*place, found.where, found.recorded, found.sent) if found else Nearest(*place)

    def _all_words(self) -> list[tuple[Cue, "array[int]"]]:
        with self._lock:
            if self._words is None:
                cues = self._library.cues
                firsts = (cues.first_of(entry) for entry in self._library.entries if entry.has_prompts)
                distinct = {cue.messages: cue for cue in firsts}.values()
                self._words = [(cue, array("q", _words_in(cues.request(cue)))) for cue in distinct]
            return self._words


def _words_in(history: History) -> list[int]:
    """A fixed sample of the words and pairs of words in its first user messages, as hashes."""
    text = " ".join(
        message.text[:_COMPARED_CHARACTERS] for message in history.messages(range(len(history.roles))[:12], USER)
    )
    words = text.replace('"', " ").split()
    return heapq.nsmallest(_WORDS_KEPT, {*map(hash, words), *map(hash, pairwise(words))})
