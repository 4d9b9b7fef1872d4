"""Chooses among the cues that a request's last reply leaves."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

from replay_service.agents import ANY_AGENT
from replay_service.identity import USER
from replay_service.library.cues import Cue, Kind
from replay_service.library.index import Library
from replay_service.matching.differences import DIVERGING, Differences, Verdicts
from replay_service.matching.query import Query

Item = TypeVar("Item")

SIMILAR = 0.7  # from here, two prompts count as one with a changed detail
_NEARLY_AS_SIMILAR = 0.1
_COMPARED_CHARACTERS = 20_000
# How many different recorded requests are read for one call. Where all have one reply, the choice changes little.
_MOST_READ, _MOST_READ_FOR_ONE_REPLY = 64, 4


def narrowed(items: list[Item], *scores: Callable[[Item], Any]) -> list[Item]:
    """The items that are best by the first score, among those by the second, and so on."""
    for score in scores:
        if len(items) < 2:
            break
        scored = list(map(score, items))
        best = max(scored)
        items = [item for item, value in zip(items, scored, strict=True) if value == best]
    return items


def similarity(first: str, second: str) -> float:
    """The share of their words that two texts have in common. Only equal texts reach 1."""
    if first == second:
        return 1.0
    ours, theirs = set(first[:_COMPARED_CHARACTERS].split()), set(second[:_COMPARED_CHARACTERS].split())
    return len(ours & theirs) / (len(ours | theirs) + 0.01)


class Ranking:
    def __init__(
        self, query: Query, library: Library, verdicts: Verdicts, task_keys: Collection[Hashable] = ()
    ) -> None:
        self._query, self._library, self._verdicts, self._task_keys = query, library, verdicts, task_keys
        self._differences: dict[int, Differences] = {}

    def differences(self, cue: Cue) -> Differences:
        if cue.number not in self._differences:
            self._differences[cue.number] = Differences(self._query, cue, self._library, self._verdicts)
        return self._differences[cue.number]

    def best(self, cues: list[Cue]) -> list[Cue]:
        """The longest shared history wins, then the same system prompt and tools. Ties stay, in the order loaded."""
        cues = narrowed(cues, self._has_same_task)
        if len(cues) < 2:
            return cues
        alike: defaultdict[Hashable, list[Cue]] = defaultdict(list)
        for cue in cues:
            alike[self._request_key(cue)].append(cue)
        samples = self._few([group[-1] for group in alike.values()], len({cue.answer for cue in cues}) == 1)
        samples = narrowed(samples, self._ending_likeness, self._shared_history, self._shared_context)
        samples = self._with_nearest_system(samples)
        cues = sorted(cue for sample in samples for cue in alike[self._request_key(sample)])
        cues = narrowed(cues, lambda cue: cue.messages == self._query.digests.messages, self._is_ordinary_turn)
        return self.with_same_options(cues)

    def with_same_options(self, cues: list[Cue]) -> list[Cue]:
        """The same API, `n`, temperature and so on, as far as the recordings differ in them."""
        contexts = narrowed(list({cue.context for cue in cues}), self._shared_options)
        return [cue for cue in cues if cue.context in contexts]

    def prompts(self, cue: Cue) -> tuple[list[str], list[str]]:
        """The user messages after the last reply: the request's, and the recorded ones."""
        differences, texts = self.differences(cue), self._library.texts
        recorded, entry = differences.recorded, differences.entry
        ours = texts.prompts(self._query.tail, self._query.profile_for(entry))
        return ours, texts.prompts(recorded.messages(recorded.tail(), USER), entry.profile)

    def _request_key(self, cue: Cue) -> Hashable:
        """Equal for cues that would rank alike. Attempts' first requests differ in just what their profile masks."""
        entry = self._library.all[cue.recording]
        is_first = not cue.turn and not cue.kind and entry.profile is not ANY_AGENT
        return entry.task_key if is_first else cue.messages, cue.system, cue.context, cue.kind

    def _few(self, samples: list[Cue], have_one_reply: bool) -> list[Cue]:
        most, digests = _MOST_READ_FOR_ONE_REPLY if have_one_reply else _MOST_READ, self._query.digests
        if len(samples) <= most or not digests.reply_count:  # every attempt may be dealt its first turn
            return samples
        return sorted(samples, key=lambda cue: (cue.reply_count == digests.reply_count, cue.tail == digests.tail))[
            -most:
        ]

    def _has_same_task(self, cue: Cue) -> bool:
        """A sub-agent has a task of its own, and a side call or a compacted history may have none."""
        entry = self._library.all[cue.recording]
        return entry.task_key in self._task_keys or entry.is_sub_agent or bool(cue.kind & Kind.SIDE)

    def _ending_likeness(self, cue: Cue) -> tuple[float, int]:
        ours, theirs = self.prompts(cue)
        likeness = similarity("\n".join(ours), "\n".join(theirs))
        return likeness if likeness >= SIMILAR else 0, -abs(len(ours) - len(theirs))

    def _shared_history(self, cue: Cue) -> tuple[bool, bool, bool, int]:
        differences = self.differences(cue)
        found = differences.in_history(thorough=True)
        same_statuses = not any(result.diverged for result in differences.results)
        return not DIVERGING.keys() & found, not differences.shifted, same_statuses, -len(found)

    def _shared_context(self, cue: Cue) -> tuple[bool, bool, bool]:
        found = self.differences(cue).in_context()
        return "system" not in found, "tools" not in found, "model" not in found

    def _with_nearest_system(self, samples: list[Cue]) -> list[Cue]:
        """Where every system prompt differs: an edited prompt is nearer to its old self than to another agent's."""
        if len(samples) < 2 or "system" not in self.differences(samples[0]).in_context():
            return samples
        ours = self._query.history.system_text()
        scores = [similarity(ours, self.differences(cue).recorded.system_text()) for cue in samples]
        return [cue for cue, score in zip(samples, scores, strict=True) if score >= max(scores) - _NEARLY_AS_SIMILAR]

    def _is_ordinary_turn(self, cue: Cue) -> tuple[bool, bool]:
        """A turn comes before the end of another recording, and before a side call that is no nearer."""
        is_side_call = cue.kind & (Kind.SIDE | Kind.UNREAD) == Kind.SIDE
        return not cue.kind & Kind.END, is_side_call == self._query.declares_side_call

    def _shared_options(self, context: int) -> tuple[bool, int]:
        recorded = self._library.cues.contexts[context].ask
        if recorded is None:
            return True, 0
        ask = self._query.ask
        return recorded.api == ask.api, -len(recorded.options.items() ^ ask.options.items())
