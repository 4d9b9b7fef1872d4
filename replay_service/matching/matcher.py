"""Finds the recorded turn that answers a request, by the first of four rules that applies."""

from functools import partial
from itertools import accumulate

from replay_service.agents import ANY_AGENT
from replay_service.identity import ASSISTANT, USER, History, chained
from replay_service.library.cues import Cue, Kind
from replay_service.library.index import Library, Scope
from replay_service.library.replies import is_sent_back_as, is_start_of
from replay_service.matching.dealing import Dealer
from replay_service.matching.differences import DIVERGING, Differences, Verdicts
from replay_service.matching.explaining import Explainer, first_difference
from replay_service.matching.outcome import DriftKind, MissReason, Outcome
from replay_service.matching.query import Query
from replay_service.matching.ranking import SIMILAR, Ranking, narrowed, similarity
from replay_service.matching.side_calls import has_side_call_words, is_worded_as_side_call
from replay_service.matching.tasks import Task, mentions_summary, shows_compaction, task_of
from replay_service.trajectory import OTHER_API, Message

_DRIFT_KINDS: tuple[DriftKind, ...] = ("system", "tools", "model", "task", "output")
_MOST_READ = 64  # recorded replies that are read to see if one is the request's, and recordings tried by count
_MOST_CUTS = 10
_LONGEST_KEY = 500  # of one that comes from a request, and goes into headers and logs
_UNRECORDED_SIDE_CALL = "it asks for a title, a summary or a sub-agent's turn that was not recorded"


class Matcher:
    def __init__(self, library: Library, dealer: Dealer | None = None, may_be_live: bool = False) -> None:
        """`may_be_live`: a real model may have written replies, so one that starts like a recorded one is not it."""
        self._library, self._cues, self._dealer, self._may_be_live = library, library.cues, dealer, may_be_live
        self._verdicts = Verdicts()
        self._explainer = Explainer(library)

    def match(self, query: Query) -> Outcome:
        if query.request.continues and not self._same_request(query):
            query = self._continued(query) or query
        if cues := self._same_request(query):
            return self._serve(query, Ranking(query, self._library, self._verdicts), cues)
        task = task_of(query, self._library)
        ranking = Ranking(query, self._library, self._verdicts, task.text_keys)
        # A request that is the same but for dates and the like is among the key's cues, and ranks first.
        if cues := self._by_key(query, task, ranking):
            return self._serve_unless_side_call(query, task, ranking, cues)
        if outcome := self._after_cut_reply(query):
            return outcome
        if cues := self._by_count(query, task):
            return self._serve_unless_side_call(query, task, ranking, cues)
        return self._unknown(query, task)

    def match_other_route(self, query: Query) -> Outcome:
        """Such a call has no history, so only the first rule can apply."""
        ranking = Ranking(query, self._library, self._verdicts)
        cues = self._same_request(query)
        if not cues:
            alike = self._after_replies(task_of(query, self._library).scope, 0)
            cues = [cue for cue in alike if cue.kind & Kind.UNREAD and not ranking.differences(cue).in_history()]
        if cues:
            return self._serve(query, ranking, cues)
        route = query.opening[0].text.partition("\n")[0].partition("?")[0]
        outcome = self._miss(query, query.pin.instance or route, "unknown_route", "no such call was recorded")
        outcome.nearest = partial(self._explainer.nearest_task, query, None)
        return outcome

    # Rule 1: the same request

    def _same_request(self, query: Query) -> list[Cue]:
        cues = self._cues.with_request(query.digests)
        if not cues:
            return cues
        library, pin = self._library, query.pin
        allowed = library.scope((pin.instance,), (), pin.attempt).recordings if pin.instance else library.served
        if pin.instance or pin.attempt is not None or len(allowed) < len(library.all):
            cues = [cue for cue in cues if self._is_admitted(cue, allowed, pin.attempt)]
            cues = narrowed(cues, lambda cue: cue.recording in allowed)
        ranking = Ranking(query, library, self._verdicts)
        samples = {(cue.context, cue.system): cue for cue in cues}
        same = {key for key, cue in samples.items() if self._has_same_context(ranking.differences(cue))}
        cues = [cue for cue in cues if (cue.context, cue.system) in same and not self._lacks_prompt(cue, ranking)]
        return sorted(ranking.with_same_options(cues))

    def _is_admitted(self, cue: Cue, allowed: frozenset[int], attempt: int | None) -> bool:
        entry = self._library.all[cue.recording]
        return entry.is_unowned or (entry.number in allowed and (attempt in (None, entry.attempt) or entry.attempt < 0))

    @staticmethod
    def _has_same_context(differences: Differences) -> bool:
        found = differences.in_context()
        return not found or (found == ["model"] and not differences.entry.by_proxy)  # all that a log can say of it

    def _lacks_prompt(self, cue: Cue, ranking: Ranking) -> bool:
        """A log may hold a side call's reply, and as its request only the history."""
        if cue.kind != Kind.SIDE or self._library.all[cue.recording].by_proxy:
            return False
        return not ranking.prompts(cue)[1]

    def _continued(self, query: Query) -> Query | None:
        """`previous_response_id` names a recorded reply, by the provider's id or by ours. Its history is put in."""
        reply_id, added = query.request.continues or "", History.of(query.request.messages)
        recording_id, _, index = reply_id.partition("_")
        if entry := self._library.with_id(recording_id):
            cues = self._cues.of_turn(entry, int(index)) if index.isdecimal() and len(index) < 10 else []
        else:
            cues = self._cues.with_response_id(reply_id)
        if query.pin.instance:
            pinned = self._library.scope((query.pin.instance,), (), query.pin.attempt).recordings
            cues = narrowed(cues, lambda cue: cue.recording in pinned)
        histories = (self._cues.request(cue, with_reply=True).continued_by(added) for cue in cues[-_MOST_READ:])
        # Some servers give every reply one id.
        queries = narrowed(list(map(query.with_history, histories)), lambda whole: bool(self._same_request(whole)))
        return queries[-1] if queries else None

    # Rule 2: the key

    def _by_key(self, query: Query, task: Task, ranking: Ranking) -> list[Cue]:
        """The cues of the task that follow the request's last reply."""
        cues = self._following(query, task, ranking, task.scope)
        reply, is_compacted = query.history.last_reply(), not cues and shows_compaction(query)
        if (
            cues
            or reply is None
            or task.is_named
            or task.own.recordings
            or not (is_compacted or mentions_summary(query))
        ):
            return cues
        # The task may be missing only where the history shows a compaction.
        holding = self._library.scope_of(self._library.holding(reply).recordings, query.pin.attempt)
        cues = self._following(query, task, ranking, holding)
        return [cue for cue in cues if is_compacted or cue.reply_count > query.digests.reply_count]

    def _following(self, query: Query, task: Task, ranking: Ranking, scope: Scope) -> list[Cue]:
        cues = [c for c in self._after_replies(scope, query.digests.replies) if self._can_answer(c, task, ranking)]
        if cues or (reply := query.history.last_reply()) is None:
            return cues
        return [cue for cue in self._after_reply(query, scope, reply) if self._can_answer(cue, task, ranking)]

    def _after_replies(self, scope: Scope, replies: int) -> list[Cue]:
        found = (self._cues.after_replies(name, replies) for name in scope.names)
        return [cue for cues in found for cue in cues if cue.recording in scope.recordings]

    def _after_reply(self, query: Query, scope: Scope, reply: Message) -> list[Cue]:
        """Where the earlier replies are not the recorded ones, as after a compaction."""
        found = (self._cues.after_reply(name, reply) for name in scope.names)
        cues = [cue for cues in found for cue in cues if cue.recording in scope.recordings]
        sent = query.history.identities[query.history.roles.rindex(ASSISTANT)]
        if cues:
            return narrowed(cues, lambda cue: cue.last_reply == sent)
        numbers = [number for name in scope.names for number in self._cues.after_fingerprint(name, reply)]
        cues = list(map(self._cues.cue, numbers)) if len(numbers) <= _MOST_READ else []
        replies = ((cue, self._cues.request(cue).last_reply()) for cue in cues if cue.recording in scope.recordings)
        return [cue for cue, recorded in replies if recorded and is_sent_back_as(reply, recorded)]

    def _can_answer(self, cue: Cue, task: Task, ranking: Ranking) -> bool:
        """A main turn follows from its last reply, or from the task. Any other call must also ask the same."""
        entry = self._library.all[cue.recording]
        if not cue.kind & Kind.SIDE:
            if cue.turn and cue.reply_count:
                return True
            is_its_task = not entry.is_sub_agent or entry.task_key in task.text_keys or not entry.has_prompts
            if not cue.turn and cue.recording in task.own.recordings and is_its_task:
                return True
        ask = self._cues.contexts[cue.context].ask
        if (ask and ask.api == OTHER_API) or (
            not cue.turn and not cue.kind and cue.recording not in task.own.recordings
        ):
            return False
        ours, theirs = ranking.prompts(cue)
        if self._lacks_prompt(cue, ranking):
            return self._is_worded_as_side_call(ranking.differences(cue).query)
        return similarity("\n".join(ours), "\n".join(theirs)) >= SIMILAR

    def _after_cut_reply(self, query: Query) -> Outcome | None:
        """Agents keep the start of a reply whose stream broke, and ask again: once for each break."""
        starts: list[Message] = []
        while len(starts) < _MOST_CUTS and not self._may_be_live and (start := query.history.last_reply()):
            if ANY_AGENT.prompts_in(query.tail) or any(message.role == "tool" for message in query.tail):
                break
            starts.append(start)
            query = query.with_history(query.history.up_to(query.history.roles.rindex(ASSISTANT)))
            task = task_of(query, self._library)
            ranking = Ranking(query, self._library, self._verdicts, task.text_keys)
            cues = [cue for cue in self._by_key(query, task, ranking) if not cue.kind & (Kind.SIDE | Kind.END)]
            if cues := [c for c in cues[-_MOST_READ:] if all(is_start_of(s, self._cues.turn(c.reply)) for s in starts)]:
                outcome = self._serve(query, ranking, ranking.best(cues))
                outcome.shifted = True
                return outcome
        return None

    # Rule 3: the count

    def _by_count(self, query: Query, task: Task) -> list[Cue]:
        """In the task's recordings that begin with most of the request's replies."""
        history, numbers = query.history, set[int]()
        replies = [value for role, value in zip(history.roles, history.identities, strict=True) if role == ASSISTANT]
        for digest in reversed(list(accumulate(replies, chained, initial=0))[1:]):
            if numbers := {cue.recording for cue in self._after_replies(task.own, digest)}:
                break
        entries = [self._library.all[number] for number in sorted(numbers or task.own.recordings)]
        entries = narrowed(
            [e for e in entries if e.turns], lambda e: (e.task_key in task.text_keys, not e.is_sub_agent)
        )
        return (
            [cue for e in entries[-_MOST_READ:] for cue in self._cues.at_position(e, len(replies))] if replies else []
        )

    # Rule 4: a miss

    def _unknown(self, query: Query, task: Task) -> Outcome:
        attempt = query.pin.attempt
        if attempt is not None and self._library.knows(task.key):
            return self._miss(query, task.key, "unknown_task", f"it has no recorded attempt {attempt}")
        if query.request.continues and query.history.messages(query.history.opening(), USER)[0].attachments:
            return self._miss(
                query, query.request.continues, "unknown_task", "`previous_response_id` names no recorded reply"
            )
        if not task.is_named and self._is_worded_as_side_call(query):
            outcome = self._miss(query, task.key, "side_call", _UNRECORDED_SIDE_CALL)
        else:
            outcome = self._miss(query, task.key, "unknown_task", "no recording has this id or this task text")
        outcome.nearest = partial(self._explainer.nearest_task, query, task.key if task.is_named else None)
        return outcome

    @staticmethod
    def _miss(query: Query, key: str, reason: MissReason, cause: str) -> Outcome:
        return Outcome(key=key[:_LONGEST_KEY], turn=query.digests.reply_count, miss=reason, cause=cause)

    # From the cues that are left to an outcome

    def _serve_unless_side_call(self, query: Query, task: Task, ranking: Ranking, cues: list[Cue]) -> Outcome:
        """A side call gets its recorded reply or a miss, and never a main turn."""
        best = ranking.best(cues)
        if best[-1].kind & Kind.SIDE or not self._is_side_call(query, ranking, best[-1]):
            return self._serve(query, ranking, best, task_is_missing=not task.own.recordings)
        sides = [cue for cue in self._after_replies(task.scope, query.digests.replies) if cue.kind == Kind.SIDE]
        if sides := [cue for cue in sides if cue in cues or self._lacks_prompt(cue, ranking)]:
            return self._serve(query, ranking, ranking.best(sides))
        outcome = self._outcome(ranking.differences(best[-1])).missed("side_call", _UNRECORDED_SIDE_CALL)
        outcome.turn, outcome.cue, outcome.results = query.digests.reply_count, None, tuple
        return outcome

    def _is_side_call(self, query: Query, ranking: Ranking, cue: Cue) -> bool:
        """Whether the request is something other than the main call of `cue`."""
        differences = ranking.differences(cue)
        entry, profile = differences.entry, query.profile_for(differences.entry)
        if query.declares_side_call:
            return not (entry.by_proxy and not differences.in_history())
        prompts = query.history.messages(query.history.tail(), USER)
        if not prompts or (query.digests.reply_count and profile.is_output_by_its_start(prompts[-1])):
            return False
        ours, theirs = ranking.prompts(cue)
        is_other_opening = not query.digests.reply_count and ours != theirs
        if is_other_opening and not self._library.delegated.isdisjoint(map(hash, ANY_AGENT.prompts_in(prompts))):
            return True
        if not entry.has_prompts and not query.digests.reply_count:  # all but the last message may not be the task's
            theirs = ours[-1:]
            if self._is_worded_as_side_call(query):
                return True
        tools_are_gone = not query.tools and entry.calls_tools and not query.digests.reply_count
        systems = query.history.system_text(), differences.recorded.system_text()
        if query.digests.reply_count or query.tools:
            systems = "", ""
        return has_side_call_words(profile, (systems[0], ours), (systems[1], theirs), tools_are_gone)

    def _is_worded_as_side_call(self, query: Query) -> bool:
        prompts, is_opening = query.caller.prompts_in(query.tail), not query.digests.reply_count
        system = query.history.system_text() if is_opening else ""
        return query.declares_side_call or is_worded_as_side_call(
            query.caller, system, prompts, is_opening, bool(query.tools)
        )

    def _serve(self, query: Query, ranking: Ranking, cues: list[Cue], task_is_missing: bool = False) -> Outcome:
        """`cues` fit equally well."""
        if len({cue.answer for cue in cues}) == 1 and not self._dealer:
            return self._outcome(ranking.differences(cues[-1]))
        entries = [self._library.all[cue.recording] for cue in cues]
        have_one_reply = len({cue.answer for cue in cues}) == 1
        names = {entry.name for entry in entries if entry.has_id or (task_is_missing and query.digests.reply_count)}
        if len(names) > 1 and not have_one_reply:
            some = ", ".join(repr(name[:60]) for name in sorted(names)[:3])
            cause = f"it fits {len(names)} tasks equally well, such as {some}: send X-Replay-Instance"
            return self._miss(query, min(names), "ambiguous", cause)
        cue = self._dealer.deal(query, cues, [entry.family for entry in entries]) if self._dealer else cues[-1]
        outcome = self._outcome(ranking.differences(cue))
        outcome.was_dealt = self._dealer is not None and len(cues) > 1
        # Dealing is for one request that was recorded several times, and not for several that only look like it.
        are_repeats = (
            entries[-1].profile is not ANY_AGENT or len({(other.messages, other.system) for other in cues}) == 1
        )
        is_picked = self._dealer and (are_repeats or cue.reply_count > entries[-1].examples)
        if not have_one_reply and not is_picked and not outcome.miss:
            outcome.drift = [*outcome.drift, "choice"]
        return outcome

    def _outcome(self, differences: Differences) -> Outcome:
        cue, entry = differences.cue, differences.entry
        outcome = Outcome(
            key=entry.name,
            turn=cue.turn,
            recording=entry,
            cue=cue,
            shifted=differences.shifted or (not entry.by_proxy and self._cues.follows_compaction(cue)),
            results=lambda: differences.results,
            nearest=partial(first_difference, differences),
        )
        found = differences.in_history()
        outcome.left_recording = "reply" in found
        if cue.kind & Kind.END:
            outcome.turn = differences.query.digests.reply_count if outcome.left_recording else cue.turn
            return outcome.missed("exhausted", f"the recording ends after {cue.turn} turns")
        outcome.reply = self._cues.turn(cue.reply)
        if cue.kind & Kind.SIDE and not entry.by_proxy:  # a log has at best the words of such a request
            return outcome
        found += differences.in_context()
        outcome.drift = [kind for kind in _DRIFT_KINDS if kind in found]
        has_other_results = differences.query.digests.tail != cue.tail and not outcome.left_recording
        if changed := next((r for r in differences.results if r.diverged), None) if has_other_results else None:
            tool = f"tool {changed.call.name!r}" if changed.call else "the command"
            outcome.divergence = "tool_status"
            outcome.cause = f"{tool} gave {changed.observed_status}, but {changed.recorded_status} in the recording"
        elif cause := next((cause for aspect, cause in DIVERGING.items() if aspect in found), None):
            outcome.divergence, outcome.cause = "history", cause
        return outcome
