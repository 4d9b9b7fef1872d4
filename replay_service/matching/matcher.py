"""Finds the recorded turn that answers a request: find, align, compare, and here choose."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from replay_service.actions import PLAYER
from replay_service.agents import ANY_AGENT
from replay_service.catalog.records import Context
from replay_service.catalog.store import Catalog, Found
from replay_service.identity import TOOL, digest
from replay_service.matching import side_calls
from replay_service.matching.comparing import Comparison, Verdict
from replay_service.matching.excuses import Excuses
from replay_service.matching.finding import Finder, narrowed, similarity, with_earlier_history
from replay_service.matching.fresh import renewed
from replay_service.matching.ledger import Ledger, is_counted
from replay_service.matching.nearest import NearestTasks
from replay_service.matching.outcome import (
    DIVERGENCES,
    DRIFTS,
    PROMPT,
    REPLY,
    Difference,
    Kind,
    MissReason,
    Nearest,
    Outcome,
)
from replay_service.matching.playing import Director
from replay_service.matching.query import Query
from replay_service.memo import Memo
from replay_service.settings import Settings
from replay_service.trajectory import OTHER_API

_GRAVEST_FIRST: tuple[Kind, ...] = (*DIVERGENCES, *DRIFTS)
_DRIFT_BY_WEIGHT: tuple[Kind, ...] = ("task", "system", "tools", "model", "options", "fields", "output")
_NEARLY_AS_SIMILAR = 0.1
_REMEMBERED_VERDICTS = 25_000
_HISTORY_CAUSES = {
    REPLY: "an assistant turn in the request is not the recorded one",
    PROMPT: "a user message differs from the recording, or was not recorded",
}
_UNRECORDED_SIDE_CALL = "it asks for a title, a summary or a sub-agent's turn that was not recorded"


class Choice(NamedTuple):
    """The recorded calls that answer a request equally well. A dealer picks one."""

    query: Query
    equals: list[Found]
    outcome_of: Callable[[Found], Outcome]


class Matcher:
    def __init__(self, catalog: Catalog, settings: Settings, ledger: Ledger | None = None) -> None:
        self._may_be_live, self._is_strict, self._ledger = settings.forwards, settings.strict, ledger
        self._excuses = cache(partial(Excuses, settings))
        self._excuses(ANY_AGENT, ANY_AGENT)  # a bad pattern fails now
        self._verdicts: Memo[Verdict] = Memo(_REMEMBERED_VERDICTS)
        self._read_from(catalog)

    def on(self, catalog: Catalog) -> "Matcher":
        """One for the catalog after a reload. What this one remembers goes by content, and so still holds."""
        matcher = copy.copy(self)
        matcher._read_from(catalog)
        return matcher

    def _read_from(self, catalog: Catalog) -> None:
        self.catalog, self._context, self._nearest = catalog, lru_cache(1024)(catalog.context), NearestTasks(catalog)
        self._director = Director(catalog)

    def match(self, query: Query, deals: bool = False) -> Outcome | Choice:
        """Unless it `deals`, the last of equal calls is chosen."""
        if query.request.model == PLAYER:
            return self._play(query)
        if query.request.continues:
            query = with_earlier_history(query, self.catalog)
        finder, contest = Finder(query, self.catalog), _Contest(query, self.catalog, self._compare)
        # Each look-up is wider than the one before, and is needed only if that left room for a better candidate.
        contest.enter(finder.same_request())
        if contest.best_has(_GRAVEST_FIRST) or (self._ledger and self._ledger.has_played(contest.leaders)):
            contest.enter(finder.same_outline())
        if contest.best_has(DIVERGENCES) or contest.best_is_end:
            contest.enter(finder.after_last_reply())
        if contest.best_has(["history"]) and not self._may_be_live:  # a live reply may start like a recorded one
            contest.enter([f for f in finder.before_cut_replies() if self._compare(query, f).alignment.cut_replies])
        if not contest.leaders or contest.lacks_last_reply:
            contest.enter(finder.at_count())
        return self._choose(contest, finder, deals) if contest.leaders else self._unknown(query, finder)

    def _play(self, query: Query) -> Outcome:
        """The player names its turn, so there is nothing to find or to choose."""
        if not (supplied := self._director.supplied(query)):
            return _miss(query, query.pin.instance or "", "unknown_task", "the player's URL names no recorded attempt")
        outcome = self._outcome(self._compare(*supplied))
        self._director.direct(query, outcome)
        return outcome

    def _compare(self, query: Query, found: Found, context: Context | None = None) -> Comparison:
        excuses = self._excuses(found.recording.profile, query.caller)
        context = context or self._context(found.call.context)
        return Comparison(query, found, context, self.catalog, excuses, self._verdicts, not self._may_be_live)

    def _choose(self, contest: "_Contest", finder: Finder, deals: bool) -> Outcome | Choice:
        query, equals = contest.query, contest.equals()
        first = contest.comparison(equals[-1])
        if first.call.kind in ("main", "end") and side_calls.stands_in_for(first, self.catalog):
            # A side call gets its recorded reply or a miss, and never a main turn.
            contest = _Contest(query, self.catalog, self._compare)
            contest.enter([found for found in finder.after_last_reply() if found.call.kind == "side"])
            if not (equals := contest.equals()):
                outcome = self._outcome(first).missed("side_call", _UNRECORDED_SIDE_CALL)
                outcome.turn, outcome.call, outcome.results = len(query.replies), None, tuple
                return outcome
        ledger = self._ledger if deals else None
        equals = equals if ledger or len(equals) == 1 else _without_cured_errors(equals, keeps_later=deals)
        has_choice = len(equals) > 1 and len({found.call.answer for found in equals}) > 1
        will_fail = ledger and self._is_strict and first.differences  # and a difference says more than `ambiguous`
        if has_choice and not will_fail and len(names := _tasks_among(equals, first)) > 1:
            some = ", ".join(repr(name[:60]) for name in names[:3])
            cause = f"it fits {len(names)} tasks equally well, such as {some}: send X-Replay-Instance"
            return _miss(query, names[0], "ambiguous", cause)
        if ledger and ledger.is_exact:
            return self._once_each(contest, equals, ledger)
        if deals and (len(equals) > 1 or query.session):
            return Choice(query, equals, lambda chosen: self._outcome(contest.comparison(chosen)))
        outcome = self._outcome(contest.comparison(equals[-1]))
        if has_choice:
            outcome.differences = [*outcome.differences, Difference("choice", outcome.turn, "which reply is meant")]
        return outcome

    def _once_each(self, contest: "_Contest", equals: list[Found], ledger: Ledger) -> Outcome:
        due = ledger.due_among(equals)
        outcome, api = self._outcome(contest.comparison(due)), contest.query.request.api
        if self._is_strict and (recorded := self._context(due.call.context).api) not in (None, api):
            return outcome.missed("unsupported", f"it was recorded over the API {recorded}, and is sent over {api}")
        is_refused = self._is_strict and outcome.differences
        if ledger.has_played([due]) and not is_refused and is_counted(due.call, self.catalog):
            times = "once" if len(equals) == 1 else f"{len(equals)} times"
            cause = f"the call is made more often than recorded, which was {times}"
            return outcome.missed("exhausted", "the nearest call was made already" if outcome.differences else cause)
        return outcome

    def _outcome(self, comparison: Comparison) -> Outcome:
        call, recording, replies = comparison.call, comparison.recording, len(comparison.query.replies)
        follows_compaction = "rewrites" in comparison.lacks and call.position not in (-1, replies)
        outcome = Outcome(
            key=recording.name,
            turn=call.turn,
            recording=recording,
            call=call,
            shifted=follows_compaction or replies != comparison.recorded.roles.count(b"a"),
            results=lambda: comparison.results,
            explain=lambda some: Nearest(recording, call, list(map(comparison.texts_of, some))),
        )
        if call.kind != "end":
            outcome.reply = comparison.reply
            if comparison.renewals:
                outcome.reply, outcome.fresh_values = renewed(comparison.reply, comparison.renewals, comparison.agent)
            comparison.check_reply(outcome.reply)
        differences = [] if "request" in comparison.lacks and not call.is_error else comparison.differences
        outcome.differences = sorted(differences, key=lambda difference: _GRAVEST_FIRST.index(difference.kind))
        if call.kind == "end":
            outcome.turn = replies if outcome.left_recording else call.turn
            return outcome.missed("exhausted", f"the recording ends after {call.turn} turns")
        outcome.cause = _cause_of(outcome, comparison) if outcome.divergence else ""
        return outcome

    def _unknown(self, query: Query, finder: Finder) -> Outcome:
        key, attempt = finder.name or finder.hashed_name, query.pin.attempt
        if query.request.api == OTHER_API:
            route = query.opening[0].text.partition("\n")[0].partition("?")[0]
            outcome = _miss(query, query.pin.instance or route, "unknown_route", "no such call was recorded")
        elif attempt is not None and self.catalog.tasks_named([digest(key)]):
            return _miss(query, key, "unknown_task", f"it has no recorded attempt {attempt}")
        elif query.names_unknown_reply:
            return _miss(
                query, query.request.continues or "", "unknown_task", "`previous_response_id` names no recorded reply"
            )
        elif not finder.name and side_calls.is_worded_as_one(query):
            outcome = _miss(query, key, "side_call", _UNRECORDED_SIDE_CALL)
        else:
            outcome = _miss(query, key, "unknown_task", "no recording has this id or this task text")
        outcome.explain = lambda _: self._nearest.to(query, finder.name, self._compare)
        return outcome


class _Contest:
    """The candidates so far with the fewest and lightest differences."""

    def __init__(self, query: Query, catalog: Catalog, compare: Callable[[Query, Found], Comparison]) -> None:
        self.query, self._catalog, self._compare = query, catalog, partial(compare, query)
        self.leaders: list[Found] = []
        self._weight: tuple[int, ...] = ()
        self._kinds: set[Kind] = set()  # of the leaders' differences
        self._entered: set[int] = set()
        self._comparisons: dict[Hashable, Comparison] = {}

    def enter(self, candidates: Sequence[Found]) -> None:
        if new := [found for found in candidates if found.call.number not in self._entered]:
            self._entered.update([found.call.number for found in new])
            if self.leaders or len(new) > 1:
                self._weigh(new)
            else:
                self.leaders = new
            self._kinds = {difference.kind for difference in self._alike(self.leaders[0]).differences}

    def _weigh(self, new: list[Found]) -> None:
        self._weight = self._weight or (_weight_of(self._alike(self.leaders[0])) if self.leaders else ())
        for group in self._by_shared_results(new):
            for found in group:
                weight = _weight_of(self._alike(found))
                if not self.leaders or weight < self._weight:
                    self.leaders, self._weight = [], weight
                if weight == self._weight:
                    self.leaders.append(found)
            if not any(self._weight[:-1]):  # only output differs, and in the others more of it does
                break

    def _by_shared_results(self, candidates: list[Found]) -> list[list[Found]]:
        """Attempts may differ in nothing but their tools' output. Digests tell which are nearest, with no text read."""
        history, groups = self.query.history, defaultdict[int, list[Found]](list)
        results = {history.identities[position] for position in history.with_role(TOOL)}
        for found in candidates:
            recorded = self._catalog.history(found.call).history.identities if results else ()
            groups[len(results.intersection(recorded))].append(found)
        return [groups[shared] for shared in sorted(groups, reverse=True)]

    def best_has(self, kinds: Sequence[Kind]) -> bool:
        """Also if there is no candidate yet."""
        return not self.leaders or not self._kinds.isdisjoint(kinds)

    @property
    def best_is_end(self) -> bool:
        return self.leaders[0].call.kind == "end"

    @property
    def lacks_last_reply(self) -> bool:
        if "history" not in self._kinds:
            return False
        best = self._alike(self.leaders[0])
        last = len(best.alignment.pairs) - 1
        return any(found.where == REPLY and found.step == last for found in best.differences)

    def equals(self) -> list[Found]:
        """The leaders that nothing tells apart, in the order of loading."""
        if len(self.leaders) == 1:
            return self.leaders
        leaders = sorted(self.leaders, key=lambda found: found.call.number)
        if len({found.call.answer for found in leaders}) > 1:
            likeness = [_likeness_of(self._alike(found)) for found in leaders]
            least = max(likeness) - _NEARLY_AS_SIMILAR
            leaders = [found for found, value in zip(leaders, likeness, strict=True) if value >= least]
        request = self.query.request
        return narrowed(
            leaders,
            lambda found: (
                found.call.kind != "side" or bool(found.call.is_error) or "request" not in self._alike(found).lacks
            ),
            lambda found: found.recording.turns == 0 or not found.recording.parent_session,
            lambda found: self._alike(found).context.api in (None, request.api),
            lambda found: self._alike(found).context.stream == request.stream or not self._alike(found).context.api,
        )

    def comparison(self, found: Found) -> Comparison:
        alike = self._alike(found)
        return alike if alike.call.number == found.call.number else self._compare(found)

    def _alike(self, found: Found) -> Comparison:
        """That of any call with the same request. The attempts at a task often have one."""
        call = found.call
        statuses = found.recording.has_statuses and call.number
        key = call.request, call.fields, call.context, call.kind, call.is_unsent, found.recording.agent, statuses
        if key not in self._comparisons:
            self._comparisons[key] = self._compare(found)
        return self._comparisons[key]


def _weight_of(comparison: Comparison) -> tuple[int, ...]:
    """The end of a recording has little to compare, so it weighs more than any drift."""
    counts = Counter(difference.kind for difference in comparison.differences)
    is_end, is_shifted = comparison.call.kind == "end", len(comparison.query.steps) != len(comparison.recorded.steps())
    drift = (counts[kind] for kind in _DRIFT_BY_WEIGHT[:-1])
    return counts["history"], counts["tool_status"], is_end, *drift, is_shifted, counts["output"]


def _likeness_of(comparison: Comparison) -> float:
    """An edited prompt is nearer to its old self than to another."""
    prompts = [found for found in comparison.differences if found.kind in ("history", "task", "system")]
    texts = map(comparison.texts_of, prompts[-3:])
    return sum(similarity(*map(comparison.query.keys.masked, (each.recorded, each.sent))) for each in texts)


def _without_cured_errors(equals: list[Found], keeps_later: bool) -> list[Found]:
    """An error is passed over where the same request later succeeded."""
    answered = [found.call.number for found in equals if not found.call.is_error]
    if not answered:
        return equals
    return [found for found in equals if not found.call.is_error or (keeps_later and found.call.number > answered[-1])]


def _tasks_among(equals: list[Found], comparison: Comparison) -> list[str]:
    """Tasks without an id differ only in their text. That counts where the request has none of those texts."""
    has_other_text = comparison.alignment.is_compacted or any(found.kind == "task" for found in comparison.differences)
    return sorted({found.recording.name for found in equals if found.recording.has_id or has_other_text})


def _cause_of(outcome: Outcome, comparison: Comparison) -> str:
    first = outcome.differences[0]
    if first.kind == "stale":
        return "the reply quotes an id or a temporary folder of the recorded run, which this run does not have"
    if first.kind == "history":
        return _HISTORY_CAUSES.get(first.where, "the history has other turns than the recorded request")
    changed = next(result for result in comparison.results if result.diverged)
    tool = f"tool {changed.call.name!r}" if changed.call else "the command"
    return f"{tool} gave {changed.observed_status}, but {changed.recorded_status} in the recording"


def _miss(query: Query, key: str, reason: MissReason, cause: str) -> Outcome:
    return Outcome(key=key, turn=len(query.replies), miss=reason, cause=cause)
