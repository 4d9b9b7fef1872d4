"""Chooses among the cues that a request's last reply leaves."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from replay_service.agents import ANY_AGENT
from replay_service.library.cues import Cue, Kind
from replay_service.matching.differences import DIVERGING
from replay_service.matching.search import Search

Item = TypeVar("Item")

SIMILAR = 0.7  # from here, two prompts count as one with a changed detail
_NEARLY_AS_SIMILAR = 0.1
_COMPARED_CHARACTERS = 20_000
# How many different recorded requests are read for one call. Where all have one reply, the choice changes little.
_MOST_READ, _MOST_READ_FOR_ONE_REPLY = 64, 4
_MOST_OUTPUTS_COUNTED = 3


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


def best_of(search: Search, cues: list[Cue]) -> list[Cue]:
    """The longest shared history wins, then the same system prompt and tools. Ties stay, in the order loaded."""
    cues = narrowed(_few(search, cues), partial(_has_same_task, search))
    if len(cues) < 2:
        return cues
    alike: defaultdict[Hashable, list[Cue]] = defaultdict(list)
    for cue in cues:
        alike[_request_key(search, cue)].append(cue)
    samples = narrowed(
        [group[-1] for group in alike.values()],
        partial(_ending_likeness, search),
        partial(_shared_history, search),
        partial(_shared_context, search),
    )
    samples = _with_nearest_system(search, samples)
    cues = narrowed(
        sorted(cue for sample in samples for cue in alike[_request_key(search, sample)]),
        search.is_same,
        lambda cue: not cue.kind & Kind.END,
        lambda cue: cue.kind != Kind.SIDE,
    )
    return with_same_options(search, cues)


def with_same_options(search: Search, cues: list[Cue]) -> list[Cue]:
    """The same API, `n`, temperature and so on, as far as the recordings differ in them."""

    def shared_options(context: int) -> tuple[bool, int]:
        recorded, ask = search.index.contexts[context].ask, search.query.ask
        return (
            (True, 0)
            if recorded is None
            else (recorded.api == ask.api, -len(recorded.options.items() ^ ask.options.items()))
        )

    if len(cues) < 2:
        return cues
    contexts = narrowed(list({cue.context for cue in cues}), shared_options)
    return [cue for cue in cues if cue.context in contexts]


def _has_same_task(search: Search, cue: Cue) -> bool:
    """A sub-agent has a task of its own, and a side call may have none."""
    entry = search.entry(cue)
    return entry.task_key in search.task.text_keys or entry.is_sub_agent or bool(cue.kind & Kind.SIDE)


def _request_key(search: Search, cue: Cue) -> Hashable:
    """Equal for cues that would rank alike. Attempts' first requests differ in just what their profile masks."""
    entry = search.entry(cue)
    is_first = not cue.turn and not cue.kind and entry.profile is not ANY_AGENT
    return entry.task_key if is_first else cue.messages, cue.system, cue.context, cue.kind


def _few(search: Search, cues: list[Cue]) -> list[Cue]:
    """Where too many different requests are left to read them all, those whose digests look most promising."""
    digests = search.query.digests
    if len(cues) <= _MOST_READ_FOR_ONE_REPLY or not digests.reply_count:  # every attempt may be dealt its first turn
        return cues
    has_one_reply = len({cue.answer for cue in cues}) == 1
    most = _MOST_READ_FOR_ONE_REPLY if has_one_reply else _MOST_READ
    if len({cue.messages for cue in cues}) <= most:
        return cues
    nearest = _recordings_with_longest_start(search)
    if has_one_reply:
        cues = [cue for cue in cues if cue.recording in nearest or cue.tail == digests.tail] or cues
    if len(cues) > most:
        cues = sorted(
            cues, key=lambda c: (c.reply_count == digests.reply_count, c.tail == digests.tail, c.recording in nearest)
        )
    kept = set(list({cue.messages: None for cue in cues})[-most:])
    return [cue for cue in cues if cue.messages in kept]


def _recordings_with_longest_start(search: Search) -> set[int]:
    """Those in which the longest start of the request, beyond its opening, was itself a request."""
    before_replies, _ = search.query.history.digests_around_replies()
    starts = (replace(search.query.digests, messages=digest) for digest in reversed(before_replies[1:]))
    return {cue.recording for cue in next(filter(None, map(search.index.with_request, starts)), ())}


def _ending_likeness(search: Search, cue: Cue) -> tuple[float, int]:
    ours, theirs = search.prompts(cue)
    likeness = similarity("\n".join(ours), "\n".join(theirs))
    return likeness if likeness >= SIMILAR else 0, -abs(len(ours) - len(theirs))


def _shared_history(search: Search, cue: Cue) -> tuple[bool, bool, bool, int]:
    differences = search.differences(cue)
    found = differences.in_history(_MOST_OUTPUTS_COUNTED)
    same_statuses = not any(result.diverged for result in differences.results)
    return not DIVERGING.keys() & found, not differences.shifted, same_statuses, -len(found)


def _shared_context(search: Search, cue: Cue) -> tuple[bool, bool, bool]:
    found = search.differences(cue).in_context()
    return "system" not in found, "tools" not in found, "model" not in found


def _with_nearest_system(search: Search, samples: list[Cue]) -> list[Cue]:
    """Where every system prompt differs: an edited prompt is nearer to its old self than to another agent's."""
    if len(samples) < 2 or "system" not in search.differences(samples[0]).in_context():
        return samples
    ours = search.query.history.system_text()
    scores = [similarity(ours, search.differences(cue).recorded.system_text()) for cue in samples]
    return [cue for cue, score in zip(samples, scores, strict=True) if score >= max(scores) - _NEARLY_AS_SIMILAR]
