"""Which recordings a request can be about: by its pin, its id or its text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from replay_service.agents import ANY_AGENT
from replay_service.identity import USER
from replay_service.library.index import Library, Scope
from replay_service.library.task import first_message_key, text_key
from replay_service.matching.query import Query
from replay_service.memo import Memo

_SAYS_COMPACTED = re.compile("|".join([*ANY_AGENT.compaction_marks, r"\bcompacted\b", "<summary>"]))
_NO_TEXT = first_message_key([])
_REMEMBERED_TASKS = 5000
_MOST_NAMES = 8  # under which cues are looked up one by one


class Task(NamedTuple):
    key: str  # the id, or the hash that stands for it
    is_named: bool  # the request gives an id
    own: Scope  # the task's recordings, with those of their sub-agents
    scope: Scope  # those, and the ones with a side call or a compacted history that opens as the request does
    text_keys: frozenset[int]


class Tasks:
    """Finds a request's task. Each call of a run opens alike, so that is worked out once."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._known: Memo[Task] = Memo(_REMEMBERED_TASKS)

    def of(self, query: Query) -> Task:
        library, history = self._library, query.history
        ends = _ends_of_examples(query, library)
        start = hash(tuple(history.identities[: max(ends)])) if ends else query.opening_key
        key = start, query.caller, query.pin.instance, query.pin.attempt
        task = self._known.get(key, lambda: _task_of(query, library, ends))
        if task.is_named or len(task.scope.names) <= _MOST_NAMES or (reply := history.last_reply()) is None:
            return task
        numbers = task.scope.recordings & library.holding(reply).recordings  # many compacted histories can open alike
        return task._replace(scope=library.scope_of(numbers)) if numbers else task


def _task_of(query: Query, library: Library, ends_of_examples: list[int]) -> Task:
    pin, attempt = query.pin.instance, query.pin.attempt
    name = pin or library.markers.find(query.opening)
    text_keys = tuple(dict.fromkeys(_text_keys(query, library, ends_of_examples)))
    openings = tuple(filter(library.knows_opening, text_keys))
    if name is None:
        hashed = first_message_key(query.opening)
        candidates: list[str | int] = [*text_keys] if hashed == _NO_TEXT else [hashed, *text_keys]
        keys = tuple(key for key in candidates if library.knows(key)) or (
            () if openings else _keys_of_parts(query, library)
        )
        own, scope = library.scope(keys, (), attempt), library.scope(keys, openings, attempt)
        return Task(hashed, False, own, scope, frozenset(text_keys))
    own = scope = library.scope((name,), (), attempt)
    if not pin and (heading := library.markers.heading(query.opening)):
        own = scope = library.scope_of(n for n in own.recordings if library.all[n].heading in (None, heading))
    if openings:
        others = library.scope((), openings, attempt).recordings
        scope = library.scope_of({*own.recordings, *(n for n in others if not pin or library.all[n].is_unowned)})
    return Task(name, True, own, scope, frozenset(text_keys))


def mentions_summary(query: Query) -> bool:
    """A task can do so too, so this shows a compaction only if the history is also shorter than the recorded one."""
    return any(message.role == "user" and "summar" in message.text.lower() for message in query.opening)


def shows_compaction(query: Query) -> bool:
    """Whether the task may be missing: the history opens with a summary, or with no user message at all."""
    prompts = [message for message in query.opening if message.role == "user"]
    return not ANY_AGENT.prompts_in(prompts) or any(_SAYS_COMPACTED.search(message.text) for message in prompts)


def _ends_of_examples(query: Query, library: Library) -> list[int]:
    """Where the task would end, for each recorded set of example replies that the request may begin with."""
    history = query.history
    steps = history.steps() if library.examples else []
    return [
        steps[count].stop
        for count, last_examples in library.examples.items()
        if count < len(steps) and library.texts.loose_reply(history, steps[count].start) in last_examples
    ]


def _text_keys(query: Query, library: Library, ends_of_examples: list[int]) -> Iterator[int]:
    """As each agent in the library would have its text read, and after each set of examples that one brought."""
    if not library.profiles:
        return
    profiles = [*library.profiles, ANY_AGENT] if query.caller is ANY_AGENT else [query.caller, ANY_AGENT]
    for messages in [query.opening, *(query.history.messages(range(end)) for end in ends_of_examples)]:
        has_attachments = any(message.attachments for message in messages)
        for profile in dict.fromkeys(profiles):
            yield library.texts.key(messages, profile)
            if has_attachments:  # a log may lack them
                yield library.texts.key(messages, profile, with_attachments=False)


def _keys_of_parts(query: Query, library: Library) -> tuple[str, ...]:
    """An agent may put a message of its own before or after the task."""
    prompts = query.history.messages(query.history.opening(), USER)
    keys = [text_key(prompts), *(text_key([prompt]) for prompt in reversed(prompts))] if len(prompts) > 1 else []
    return tuple(key for key in keys if key and library.knows(key))[:1]
