"""Finds the recorded turn that answers a request, by the first of four rules that applies."""

from functools import partial

from replay_service.agents import ANY_AGENT
from replay_service.identity import ASSISTANT
from replay_service.library.cues import Cue, Kind
from replay_service.library.index import Library
from replay_service.library.replies import is_start_of
from replay_service.matching import rules, side_calls
from replay_service.matching.choosing import choose, miss, outcome_of
from replay_service.matching.dealing import Dealer
from replay_service.matching.differences import Verdicts
from replay_service.matching.explaining import Explainer
from replay_service.matching.outcome import Outcome
from replay_service.matching.query import Query
from replay_service.matching.ranking import best_of
from replay_service.matching.search import Search
from replay_service.matching.tasks import Tasks
from replay_service.trajectory import Message

_MOST_CUTS = 10
_UNRECORDED_SIDE_CALL = "it asks for a title, a summary or a sub-agent's turn that was not recorded"


class Matcher:
    def __init__(self, library: Library, dealer: Dealer | None = None, may_be_live: bool = False) -> None:
        """`may_be_live`: a real model may have written replies, so one that starts like a recorded one is not it."""
        self._library, self._dealer, self._may_be_live = library, dealer, may_be_live
        self._tasks, self._verdicts = Tasks(library), Verdicts()
        self._explainer = Explainer(library)

    def match(self, query: Query) -> Outcome:
        search = Search(query, self._library, self._tasks, self._verdicts)
        if query.request.continues:
            search = rules.with_earlier_history(search)
        if cues := rules.same_request(search):
            return choose(search, cues, self._dealer)
        # A request that is the same but for dates and the like is among the key's cues, and ranks first there.
        if cues := rules.by_key(search):
            return self._best_unless_side_call(search, cues)
        if outcome := self._after_cut_reply(search):
            return outcome
        if cues := rules.by_count(search):
            return self._best_unless_side_call(search, cues)
        return self._unknown(search)

    def match_other_route(self, query: Query) -> Outcome:
        """Such a call has no history, so only the first rule can apply."""
        search = Search(query, self._library, self._tasks, self._verdicts)
        if cues := rules.same_request(search) or rules.loosely_same_other_route(search):
            return choose(search, cues, self._dealer)
        route = query.opening[0].text.partition("\n")[0].partition("?")[0]
        outcome = miss(query, query.pin.instance or route, "unknown_route", "no such call was recorded")
        outcome.nearest = partial(self._explainer.nearest_task, query, None)
        return outcome

    def _best_unless_side_call(self, search: Search, cues: list[Cue]) -> Outcome:
        """A side call gets its recorded reply or a miss, and never a main turn."""
        best = best_of(search, cues)
        if best[-1].kind & Kind.SIDE or not side_calls.stands_in_for(search, best[-1]):
            return choose(search, best, self._dealer)
        sides = [cue for cue in search.after_replies(search.task.scope) if cue.kind == Kind.SIDE]
        if sides := [cue for cue in sides if cue in cues or search.lacks_prompt(cue)]:
            return choose(search, best_of(search, sides), self._dealer)
        outcome = outcome_of(search, best[-1]).missed("side_call", _UNRECORDED_SIDE_CALL)
        outcome.turn, outcome.cue, outcome.results = search.query.digests.reply_count, None, tuple
        return outcome

    def _after_cut_reply(self, search: Search) -> Outcome | None:
        """Agents keep the start of a reply whose stream broke, and ask again: once for each break."""
        starts: list[Message] = []
        while len(starts) < _MOST_CUTS and not self._may_be_live and (start := search.query.history.last_reply()):
            history, tail = search.query.history, search.query.tail
            if ANY_AGENT.prompts_in(tail) or any(message.role == "tool" for message in tail):
                break
            starts.append(start)
            search = search.with_history(history.up_to(history.roles.rindex(ASSISTANT)))
            main = [cue for cue in rules.by_key(search) if not cue.kind & (Kind.SIDE | Kind.END)][-rules.MOST_READ :]
            if cues := [cue for cue in main if all(is_start_of(s, search.index.message(cue.reply)) for s in starts)]:
                outcome = choose(search, best_of(search, cues), self._dealer)
                outcome.shifted = True
                return outcome
        return None

    def _unknown(self, search: Search) -> Outcome:
        query, task = search.query, search.task
        if query.pin.attempt is not None and self._library.knows(task.key):
            return miss(query, task.key, "unknown_task", f"it has no recorded attempt {query.pin.attempt}")
        if query.names_unknown_reply:
            cause = "`previous_response_id` names no recorded reply"
            return miss(query, query.request.continues or "", "unknown_task", cause)
        if not task.is_named and side_calls.is_worded_as_one(query):
            outcome = miss(query, task.key, "side_call", _UNRECORDED_SIDE_CALL)
        else:
            outcome = miss(query, task.key, "unknown_task", "no recording has this id or this task text")
        outcome.nearest = partial(self._explainer.nearest_task, query, task.key if task.is_named else None)
        return outcome
