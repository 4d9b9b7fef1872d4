"""Step 1: find the recorded calls that may answer a request. Leniency here excuses nothing: all is compared later."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from replay_service.agents import ANY_AGENT
from replay_service.catalog.keys import first_message_key
from replay_service.catalog.records import Recording
from replay_service.catalog.store import Catalog, Found
from replay_service.identity import USER, History, digest, digest_of_all
from replay_service.matching import side_calls
from replay_service.matching.aligning import is_bare, may_be_compacted
from replay_service.matching.excuses import with_marks_of
from replay_service.matching.query import Query
from replay_service.memo import cached_property
from replay_service.trajectory import OTHER_API

Item = TypeVar("Item")

SIMILAR = 0.7  # from here, two prompts count as one with a changed detail
_COMPARED_CHARACTERS = 20_000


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


def with_earlier_history(query: Query, catalog: Catalog) -> Query:
    """`previous_response_id` names a recorded reply, by the provider's id or by ours. Its history is put in."""
    finder = Finder(query, catalog)
    if finder.same_request():  # the recorder did not know that reply either
        return query
    reply_id = query.request.continues or ""
    recording_id, _, index = reply_id.partition("_")
    if recording := catalog.with_id(recording_id):
        calls = catalog.calls_of(recording, int(index)) if index.isdecimal() and len(index) < 10 else []
        found = [Found(call, recording) for call in calls if call.kind != "end"]
    else:
        found = narrowed(
            catalog.calls_with("response_id", digest(reply_id)), lambda each: finder.is_pinned(each.recording)
        )
    earlier = (catalog.history(call, with_reply=True).history for call, _ in found)
    whole = [query.with_history(history.continued_by(query.request.history)) for history in earlier]
    whole = narrowed(
        whole, lambda each: bool(Finder(each, catalog).same_request())
    )  # some servers give all replies one id
    return whole[-1] if whole else query


class Finder:
    def __init__(self, query: Query, catalog: Catalog) -> None:
        self._query, self._catalog, self._keys = query, catalog, catalog.keys
        self._marker = None if query.pin.instance else self._keys.marker(query.history, query.history.opening())
        self.name = query.pin.instance or (self._marker and self._marker.name)  # the task's id, if the request gives it

    def same_request(self) -> list[Found]:
        found = self._catalog.calls_with("request", digest_of_all(self._query.history.identities), self._pinned_tasks)
        # A known agent's attempts open alike but for what it varies, such as a host's name. To equal one is chance.
        return [each for each in self._in_pin(found) if each.call.turn or each.recording.profile is ANY_AGENT]

    def same_outline(self) -> list[Found]:
        """The same request, but for dates, ids and tools' output."""
        outline = digest_of_all(self._keys.outline(self._query.history))
        return self._admitted(self._catalog.calls_with("outline", outline, self._pinned_tasks))

    def after_last_reply(self) -> list[Found]:
        """The task's calls that follow the request's last reply, or its first calls."""
        query = self._query
        found = self._after(query.replies[-1] if query.replies else 0)
        is_lost = not (found or self.name or self._tasks) and query.replies and may_be_compacted(query.history)
        if is_lost:  # the task went with a compaction, so the reply alone must do
            found = self._admitted(self._catalog.calls_with("last_reply", query.replies[-1]))
            if query.keys.prompts(query.opening) and not any(map(ANY_AGENT.tells_of_compaction, query.opening)):
                found = [each for each in found if each.call.position > len(query.replies)]  # a task may say "summary"
        same_replies = digest_of_all(query.replies)
        return narrowed(found, lambda each: each.call.replies == same_replies)

    def before_cut_replies(self) -> list[Found]:
        """The calls that the request may ask for again, having kept the start of a reply whose stream broke."""
        history, steps, found = self._query.history, self._query.steps, list[Found]()
        for kept in range(len(steps) - 1, 0, -1):
            if not is_bare(history, steps[kept]):
                break
            found += self._after(self._query.replies[kept - 2] if kept > 1 else 0)
        return [each for each in found if each.call.kind == "main"]

    def at_count(self) -> list[Found]:
        """For a foreign last reply: the turn at the count of replies, in the recordings with most of the others."""
        replies = set(self._query.replies)
        found = self._in_pin(self._catalog.calls_at(self._tasks, len(self._query.replies))) if replies else []
        return narrowed(
            [each for each in found if self._is_of_task(each.recording) and self._can_answer(each)],
            lambda each: each.recording.opening in self._openings or not each.recording.is_sub_agent,
            lambda each: len(replies.intersection(self._catalog.history(each.call).history.identities)),
        )

    def is_pinned(self, recording: Recording) -> bool:
        pin = self._query.pin
        is_of_attempt = pin.attempt is None or recording.attempt in (pin.attempt, -1)
        return is_of_attempt and (pin.instance is None or pin.instance in recording.names)

    def _after(self, reply: int) -> list[Found]:
        named = self._catalog.calls_with("last_reply", reply, self._named_tasks) if self._named_tasks else []
        found = [each for each in named if self._is_of_task(each.recording)]
        if not (self._query.pin.instance and found):
            found += self._catalog.calls_opening_with(self._openings, reply)
        return self._admitted(list({each.call.number: each for each in found}.values()))

    def _admitted(self, found: list[Found]) -> list[Found]:
        return [each for each in self._in_pin(found) if self._can_answer(each)]

    def _in_pin(self, found: list[Found]) -> list[Found]:
        """What was recorded under no task is open to all that have nothing of their own."""
        if not found:
            return found
        is_route = self._query.request.api == OTHER_API
        found = [each for each in found if (each.call.kind == "route") == is_route]
        own = [each for each in found if self.is_pinned(each.recording)]
        return own or [each for each in found if each.recording.is_unowned]

    def _can_answer(self, found: Found) -> bool:
        """A main turn follows from its last reply, or from the task. Any other call must also ask much the same."""
        call, recording = found
        if call.kind == "route":
            return call.opening in self._openings
        if call.kind != "side":
            follows_reply = call.turn and call.last_reply
            if follows_reply or (not call.turn and not recording.is_sub_agent) or call.opening in self._openings:
                return True
        recorded = self._catalog.history(call).history
        theirs = self._keys.prompts(recorded.messages(recorded.tail(), USER))
        if not theirs and "request" in self._catalog.context(call.context).lacks:
            return side_calls.is_worded_as_one(self._query)
        ours = "\n".join(self._keys.prompts(self._query.tail))
        return similarity(with_marks_of("\n".join(theirs), ours), "\n".join(theirs)) >= SIMILAR

    # The task

    def _is_of_task(self, recording: Recording) -> bool:
        if heading := self._marker and self._marker.heading:
            return self.name in recording.names and recording.heading in (None, heading)
        if self.name:
            return self.name in recording.names
        return recording.opening in self._openings or self.hashed_name in recording.names

    @cached_property
    def hashed_name(self) -> str:
        return first_message_key(self._query.opening)

    @cached_property
    def _named_tasks(self) -> list[int]:
        """A log without prompts is known by a hash of the first user message."""
        has_prompt = USER in self._query.history.roles[: len(self._query.steps[0])]
        return self._catalog.tasks_named([digest(self.name or self.hashed_name)]) if self.name or has_prompt else []

    @property
    def _pinned_tasks(self) -> list[int] | None:
        return [*self._named_tasks, 0] if self._query.pin.instance else None

    @property
    def _tasks(self) -> list[int]:
        return self._named_tasks if self.name else [*self._named_tasks, *self._catalog.tasks_named(self._openings)]

    @cached_property
    def _openings(self) -> list[int]:
        """The keys of the request's task: after each number of example replies that a recording has."""
        history = self._query.history
        counts = [count for count in self._catalog.example_counts() if count <= len(self._query.replies)]
        keys = [self._keys.opening(history, count) for count in counts]
        if self._catalog.tasks_named(keys):
            return keys
        return [
            *keys,
            *(key for count in counts for key in self._redacted_keys(history, count)),
            *self._keys_of_parts(),
        ]

    def _redacted_keys(self, history: History, examples: int) -> Iterator[int]:
        if self._catalog.has_redacted_openings():
            text = "\n".join(self._keys.prompts(history.messages(self._keys.task_prompts(history, examples))))
            found = self._catalog.redacted_openings(text)
            yield from (key for key, recorded in found if with_marks_of(recorded, text) == recorded)

    def _keys_of_parts(self) -> list[int]:
        """An agent may put a message of its own before or after the task."""
        history = self._query.history
        prompts = self._keys.task_prompts(history)
        keys = [self._keys.opening(history, prompts=[prompt]) for prompt in reversed(prompts)] if prompts[1:] else []
        return [key for key in keys if self._catalog.tasks_named([key])][:1]
