"""From the cues that fit a request equally well to an outcome."""

from functools import partial
from typing import get_args

from replay_service.agents import ANY_AGENT
from replay_service.library.cues import Cue, Kind
from replay_service.matching.dealing import Dealer
from replay_service.matching.differences import DIVERGING
from replay_service.matching.explaining import first_difference
from replay_service.matching.outcome import DriftKind, MissReason, Outcome
from replay_service.matching.query import Query
from replay_service.matching.search import Search

_DRIFT_KINDS: tuple[DriftKind, ...] = get_args(DriftKind)
_LONGEST_KEY = 500  # of one that comes from a request, and goes into headers and logs


def miss(query: Query, key: str, reason: MissReason, cause: str) -> Outcome:
    return Outcome(key=key[:_LONGEST_KEY], turn=query.digests.reply_count, miss=reason, cause=cause)


def choose(search: Search, cues: list[Cue], dealer: Dealer | None) -> Outcome:
    has_choice = len(cues) > 1 and len({cue.answer for cue in cues}) > 1
    if has_choice and len(names := _tasks_among(search, cues)) > 1:
        some = ", ".join(repr(name[:60]) for name in names[:3])
        cause = f"it fits {len(names)} tasks equally well, such as {some}: send X-Replay-Instance"
        return miss(search.query, names[0], "ambiguous", cause)
    cue = dealer.deal(search.query, cues, [search.entry(cue).family for cue in cues]) if dealer else cues[-1]
    outcome = outcome_of(search, cue)
    outcome.was_dealt = dealer is not None and len(cues) > 1
    if has_choice and not outcome.miss and not (dealer and _are_repeats(search, cues)):
        outcome.drift = [*outcome.drift, "choice"]
    return outcome


def _tasks_among(search: Search, cues: list[Cue]) -> list[str]:
    """Tasks without an id differ in their text, which counts only where the request has lost its own."""
    query, entries = search.query, map(search.entry, cues)
    is_unrecorded = cues[0].messages != query.digests.messages
    has_lost_task = is_unrecorded and query.digests.reply_count > 0 and not search.task.own.recordings
    return sorted({entry.name for entry in entries if entry.has_id or has_lost_task})


def _are_repeats(search: Search, cues: list[Cue]) -> bool:
    """Dealing is for one request that was recorded several times, and not for two tasks that differ in a date.

    A known agent's attempts do differ in such things, so there they count as repeats.
    """
    entry = search.entry(cues[0])
    is_first_turn = cues[0].reply_count <= entry.examples
    return entry.profile is not ANY_AGENT or not is_first_turn or len({cue.messages for cue in cues}) == 1


def outcome_of(search: Search, cue: Cue) -> Outcome:
    differences, entry, digests = search.differences(cue), search.entry(cue), search.query.digests
    found = differences.in_history()
    outcome = Outcome(
        key=entry.name,
        turn=cue.turn,
        recording=entry,
        cue=cue,
        shifted=differences.shifted or (not entry.by_proxy and search.index.follows_compaction(cue)),
        left_recording="reply" in found,
        results=lambda: differences.results,
        nearest=partial(first_difference, differences),
    )
    if cue.kind & Kind.END:
        outcome.turn = digests.reply_count if outcome.left_recording else cue.turn
        return outcome.missed("exhausted", f"the recording ends after {cue.turn} turns")
    outcome.reply = search.index.turn(cue.reply)
    if cue.kind & Kind.SIDE and not entry.by_proxy:  # a log has at best the words of such a request
        return outcome
    found += differences.in_context()
    outcome.drift = [kind for kind in _DRIFT_KINDS if kind in found] if found else ()
    results = differences.results if digests.tail != cue.tail and not outcome.left_recording else ()
    if changed := next((result for result in results if result.diverged), None):
        tool = f"tool {changed.call.name!r}" if changed.call else "the command"
        outcome.divergence = "tool_status"
        outcome.cause = f"{tool} gave {changed.observed_status}, but {changed.recorded_status} in the recording"
    elif cause := next((cause for aspect, cause in DIVERGING.items() if aspect in found), None):
        outcome.divergence, outcome.cause = "history", cause
    return outcome
