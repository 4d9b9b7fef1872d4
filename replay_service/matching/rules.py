"""The rules that lead from a request to the cues that may answer it. Each returns nothing if it does not apply."""

from itertools import accumulate

from replay_service.identity import ASSISTANT, chained
from replay_service.library.cues import Cue, Kind
from replay_service.library.index import Scope
from replay_service.library.replies import is_sent_back_as
from replay_service.matching import side_calls
from replay_service.matching.ranking import SIMILAR, narrowed, similarity, with_same_options
from replay_service.matching.search import Search
from replay_service.matching.tasks import mentions_summary, shows_compaction
from replay_service.trajectory import OTHER_API, Message

MOST_READ = 64  # recordings that are read from disk for one step of one call


def with_earlier_history(search: Search) -> Search:
    """`previous_response_id` names a recorded reply, by the provider's id or by ours. Its history is put in."""
    query, library = search.query, search.library
    if same_request(search):  # the recorder did not know that reply either
        return search
    reply_id = query.request.continues or ""
    recording_id, _, turn = reply_id.partition("_")
    if entry := library.with_id(recording_id):
        cues = search.index.of_turn(entry, int(turn)) if turn.isdecimal() and len(turn) < 10 else []
    else:
        cues = search.index.with_response_id(reply_id)
    if query.pin.instance:
        pinned = library.scope((query.pin.instance,), (), query.pin.attempt).recordings
        cues = narrowed(cues, lambda cue: cue.recording in pinned)
    added = query.request.history
    histories = (search.index.request(cue, with_reply=True).continued_by(added) for cue in cues[-MOST_READ:])
    # Some servers give every reply one id.
    searches = narrowed(list(map(search.with_history, histories)), lambda whole: bool(same_request(whole)))
    return searches[-1] if searches else search


# Rule 1: the same request


def same_request(search: Search) -> list[Cue]:
    cues = search.index.with_request(search.query.digests)
    if not cues:
        return cues
    cues = _pinned(search, cues)
    if cues and not cues[0].turn:
        cues = list(filter(search.is_same, cues))
    samples = {cue.context: cue for cue in cues}
    same = {context for context, cue in samples.items() if not search.differences(cue).in_context()}
    cues = [cue for cue in cues if cue.context in same and not (cue.kind and search.lacks_prompt(cue))]
    return with_same_options(search, cues)


def loosely_same_other_route(search: Search) -> list[Cue]:
    alike = search.after_replies(search.task.scope)
    return [cue for cue in alike if cue.kind & Kind.UNREAD and not search.differences(cue).in_history()]


def _pinned(search: Search, cues: list[Cue]) -> list[Cue]:
    """An error or another route's call that was recorded under no task is open to all that have none of their own."""
    library, pin = search.library, search.query.pin
    allowed = library.scope((pin.instance,), (), pin.attempt).recordings if pin.instance else library.served
    own = [cue for cue in cues if cue.recording in allowed]
    if pin.attempt is not None:
        own = [cue for cue in own if search.entry(cue).attempt in (pin.attempt, -1)]
    return own or [cue for cue in cues if search.entry(cue).is_unowned]


# Rule 2: the key


def by_key(search: Search) -> list[Cue]:
    """The cues of the request's task that follow its last reply."""
    query, task = search.query, search.task
    cues, reply = _following(search, task.scope), query.history.last_reply()
    if cues or reply is None or task.is_named or task.own.recordings:
        return cues
    # The task may be missing only where the history shows a compaction.
    is_compacted = shows_compaction(query)
    if is_compacted or mentions_summary(query):
        cues = _following(search, search.library.scope_of(search.library.holding(reply).recordings, query.pin.attempt))
    return [cue for cue in cues if is_compacted or cue.reply_count > query.digests.reply_count]


def _following(search: Search, scope: Scope) -> list[Cue]:
    cues = [cue for cue in search.after_replies(scope) if _can_answer(search, cue)]
    if cues or (reply := search.query.history.last_reply()) is None:
        return cues
    return [cue for cue in _after_last_reply(search, scope, reply) if _can_answer(search, cue)]


def _after_last_reply(search: Search, scope: Scope, reply: Message) -> list[Cue]:
    """Where the earlier replies are not the recorded ones, as after a compaction."""
    index, history = search.index, search.query.history
    found = (index.after_reply(name, reply) for name in scope.names)
    if cues := [cue for cues in found for cue in cues if cue.recording in scope.recordings]:
        sent = history.identities[history.roles.rindex(ASSISTANT)]
        return narrowed(cues, lambda cue: cue.last_reply == sent)  # call ids count where they tell cues apart
    numbers = [number for name in scope.names for number in index.after_fingerprint(name, reply)]
    cues = list(map(index.cue, numbers)) if len(numbers) <= MOST_READ else []  # else the ids say nothing
    replies = ((cue, index.request(cue).last_reply()) for cue in cues if cue.recording in scope.recordings)
    return [cue for cue, recorded in replies if recorded and is_sent_back_as(reply, recorded)]


def _can_answer(search: Search, cue: Cue) -> bool:
    """A main turn follows from its last reply, or from the task. Any other call must also ask much the same."""
    entry, task = search.entry(cue), search.task
    if not cue.kind & Kind.SIDE and cue.turn and cue.reply_count:
        return True
    if not cue.kind & Kind.SIDE and not cue.turn:
        if cue.recording not in task.own.recordings:
            return False
        if not entry.is_sub_agent or entry.task_key in task.text_keys:
            return True
    if (ask := search.index.contexts[cue.context].ask) and ask.api == OTHER_API:
        return False
    if search.lacks_prompt(cue):
        return side_calls.is_worded_as_one(search.query)
    return similarity(*map("\n".join, search.prompts(cue))) >= SIMILAR


# Rule 3: the count


def by_count(search: Search) -> list[Cue]:
    """The last reply is foreign: the turn at its count, in the recordings that begin with most of the others."""
    history, task = search.query.history, search.task
    replies = [value for role, value in zip(history.roles, history.identities, strict=True) if role == ASSISTANT]
    beginnings = reversed(list(accumulate(replies, chained, initial=0))[1:])
    nearest = next(filter(None, (search.after_replies(task.own, digest) for digest in beginnings)), [])
    entries = [
        search.library.all[number] for number in sorted({cue.recording for cue in nearest} or task.own.recordings)
    ]
    entries = narrowed([entry for entry in entries if entry.turns and replies], lambda entry: not entry.is_sub_agent)
    return [cue for entry in entries[-MOST_READ:] for cue in search.index.at_position(entry, len(replies))]
