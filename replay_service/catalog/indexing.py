"""Turns one trajectory into the catalog's rows."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, cast

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents import ANY_AGENT, profile_named, profile_of_recording
from replay_service.catalog.keys import Keys, fingerprint, first_message_key, hash_key, text_key
from replay_service.catalog.records import CallKind, Context, RecordedCall, Recording
from replay_service.identity import ASSISTANT, ROLE_LETTERS, History, digest, fields_digest, identity
from replay_service.secrets import REDACTED
from replay_service.trajectory import OTHER_API, Kept, Message, Trajectory, Turn, opening_of, tail_of

# What no log holds. `Profile.log_lacks` explains each.
_LOGS_LACK = frozenset(
    {"options", "fields", "tool settings", "model name", "echo", "attachments", "results", "rewrites"}
)
_DELEGATING_TOOL = re.compile(r"agent|task|delegate", re.IGNORECASE)


def delegated_prompts(turns: Iterable[Turn]) -> Iterator[str]:
    """The texts that these turns may have handed to sub-agents."""
    for call in (call for turn in turns for call in turn.calls if _DELEGATING_TOOL.search(call.name)):
        try:
            values = [call.arguments] if call.freeform else jsontext.loads(call.arguments).values()
        except (ValueError, AttributeError):
            continue
        yield from ANY_AGENT.prompts_in(Message("user", value) for value in values if isinstance(value, str))


@dataclass
class Thread:
    """A history that only grows. The requests of a linear run are all starts of one thread."""

    roles: bytearray = field(default_factory=bytearray)
    identities: "array[int]" = field(default_factory=lambda: array("q"))
    fields: "array[int]" = field(default_factory=lambda: array("q"))
    places: "array[int]" = field(default_factory=lambda: array("q"))  # of the messages among the items
    turns: "array[int]" = field(default_factory=lambda: array("q"))  # to which they belong
    # What the keys of its latest request were made of.
    replies: "array[int]" = field(default_factory=lambda: array("q"))
    outline: "array[int]" = field(default_factory=lambda: array("q"))
    outlined: int = 0
    opening: int | None = None
    number: int | None = None

    def columns(self) -> tuple[Any, ...]:
        return self.roles, self.identities, self.fields, self.places, self.turns

    def add(self, message: Message, place: int, turn: int) -> None:
        self.roles.append(ROLE_LETTERS[message.role])
        self.identities.append(identity(message))
        self.fields.append(fields_digest(message.fields))
        self.places.append(place)
        self.turns.append(turn)
        if message.role == "assistant":
            self.replies.append(self.identities[-1])

    def copy_from(self, other: "Thread", span: slice = slice(None)) -> "Thread":
        for column, theirs in zip(self.columns(), other.columns(), strict=True):
            column += theirs[span]
        pairs = zip(other.roles[span], other.identities[span], strict=True)
        self.replies.extend(value for role, value in pairs if role == ASSISTANT)
        return self


class Rows:
    """Items, threads and calls are numbered on from those that the catalog has."""

    def __init__(self, trajectory: Trajectory, keys: Keys, number: int, item: int, thread: int, call: int) -> None:
        self._trajectory, self._keys = trajectory, keys
        self._first_item, self._first_thread, self._first_call = item, thread, call
        self.items: list[Message | Kept | Turn] = []  # each turn after its inputs, and then what trails
        self.threads: list[Thread] = []
        self.calls: list[RecordedCall] = []
        self.values: dict[int, bytes] = {}  # contexts, tools and messages' fields, by digest
        self.redacted: dict[int, str] = {}  # the openings that hold a mark, by key
        self.recording = self._recording(number)
        self.task = 0 if self.recording.is_unowned else digest(self.recording.own_names[0])
        self._contexts: dict[tuple[CallKind, bool, int | None], int] = {}
        self._has_system = any(message.role == "system" for message in trajectory.first_request())
        self._add_calls()

    def _recording(self, number: int) -> Recording:
        run, first = self._trajectory, self._trajectory.first_request()
        history, main = History.of(first), [turn for turn in run.turns if not turn.side]
        heading = self._keys.marker(history, history.opening())
        marker = heading or self._keys.marker(history, history.tail())
        # Not the opening's text, which may be an example that all tasks share.
        by_text = text_key(tail_of(first)) or (None if run.key else first_message_key(opening_of(first)))
        names = tuple(filter(None, dict.fromkeys([run.instance_id, marker and marker.name, run.key, by_text])))
        profile = profile_of_recording(run) if first else profile_named(run.agent)
        examples = history.roles.count(ASSISTANT)
        opening = self._keys.opening(history, examples)
        first_request, inputs = None, chain(*(turn.inputs for turn in run.turns), run.trailing)
        if all(turn.ask for turn in run.turns) and (run.instance_id or names[0].startswith("sha1:")):
            # A known agent's system prompt may change from one attempt to the next.
            first_request = digest(self._keys.outline(history) if profile is ANY_AGENT else opening)
        return Recording(
            number=number,
            id=hash_key(f"{names[0]}\n{fingerprint((main or run.turns)[0].as_message())}\n{len(main)}"),
            own_names=names,
            own_attempt=run.attempt,
            turns=len(main),
            length=len(run.turns),
            session=run.session,
            parent_session=run.parent_session,
            scope=run.scope,
            agent=profile.name,
            model=run.model,
            reward=run.reward,
            source=run.source,
            has_prompts=run.key is None,
            calls_tools=run.key is not None or any(turn.calls or turn.tools for turn in main),
            has_statuses=any(
                m.exit_code is not None or m.is_error is not None for m in inputs if isinstance(m, Message)
            ),
            cut_short=run.cut_short,
            is_marked=marker is not None,
            heading=heading and heading.heading,
            examples=examples,
            opening=opening,
            first_request=first_request,
            task_set=run.task_set,
            has_sure_id=bool(marker or run.key or run.turns[0].ask)
            or not (run.task_set or profile_named(run.agent) is ANY_AGENT or names[0].isdecimal()),
        )

    def _add_calls(self) -> None:
        history, tools = Thread(), None  # as the last main turn left them
        number, position, last_main = 0, self.recording.examples, Turn(())
        results: list[int] = []  # the places of the tool results that side calls have held since then
        for index, turn in enumerate(self._trajectory.turns):
            start, replies = self._first_item + len(self.items), len(history.replies)
            request = self._request(turn, history, number)
            self.items.append(replace(turn, inputs=()))
            own_tools = tools if turn.tools is None else self._stored(turn.tools)
            if request is not history:
                results += self._places_of(start, "tool")
            if turn.side:
                kind: CallKind = "route" if turn.ask and turn.ask.api == OTHER_API else "side"
                self._add_call(request, turn, index, number, kind, own_tools, -1)
                continue
            was_thrown_away = request is not history and request.replies == history.replies[: replies - 1]
            if number and request is not history and request.replies != history.replies and not was_thrown_away:
                unsent = self._unsent(history, results, start, number)
                self._add_call(unsent, turn, index, number, "main", own_tools, -1, is_unsent=True)
            elif number and len(request.replies) > replies:  # the agent added a reply of its own, or kept a cut one
                unsent = Thread().copy_from(request, slice(_start_of_reply(request.roles, replies)))
                self._add_call(unsent, turn, index, number, "main", own_tools, -1, is_unsent=True)
            position += number > 0 and not was_thrown_away
            self._add_call(request, turn, index, number, "main", own_tools, position)
            request.add(turn.as_message(), self._first_item + len(self.items) - 1, number)
            history, tools, results, number, last_main = request, own_tools, [], number + 1, turn
        end = Turn((), inputs=self._trajectory.trailing, ask=last_main.ask)
        request = self._request(end, history, number)
        self.items.append(Turn(()))
        if number:
            self._add_call(request, end, len(self._trajectory.turns), number, "end", tools, position + 1)

    def _request(self, turn: Turn, history: Thread, number: int) -> Thread:
        """`history` itself, where the turn only extends it."""
        request = Thread() if turn.rewrites else history
        if request is history and (turn.side or Kept in map(type, turn.inputs) or self._changes_sent(turn, history)):
            request = Thread().copy_from(history)
        for entry in turn.inputs:
            if isinstance(entry, Kept):
                request.copy_from(history, slice(entry.start, entry.stop))
            else:
                is_of_turn_before = number > 0 and entry.role in ("tool", "assistant")
                request.add(entry, self._first_item + len(self.items), number - is_of_turn_before)
                if entry.fields:
                    self._stored(entry.fields)
            self.items.append(entry)
        for position, fields in turn.fields.items():
            request.fields[position] = self._stored(fields) if fields else 0
        return request

    @staticmethod
    def _changes_sent(turn: Turn, history: Thread) -> bool:
        """Whether it gives other fields to a message that an earlier request held. The last reply is in none."""
        return any(position < len(history.roles) - 1 for position in turn.fields)

    def _unsent(self, history: Thread, results: Sequence[int], start: int, number: int) -> Thread:
        """The history with the last turn's results, and with what the user said next."""
        unsent = Thread().copy_from(history)
        prompts = [] if self._places_of(start, "assistant") else self._places_of(start, "user")
        for place in (*results, *prompts):
            if not ANY_AGENT.tells_of_compaction(message := self._message(place)):
                unsent.add(message, place, number - (message.role == "tool"))
        return unsent

    def _add_call(
        self,
        request: Thread,
        turn: Turn,
        index: int,
        number: int,
        kind: CallKind,
        tools: int | None,
        position: int,
        is_unsent: bool = False,
    ) -> None:
        # The arrays stand in for lists, since copying them for each turn would take quadratic time.
        digests = cast("tuple[list[int], list[int]]", (request.identities, request.fields))
        history = History(bytes(request.roles), *digests, lambda position: self._message(request.places[position]))
        if request.number is None:
            request.number = self._first_thread + len(self.threads)
            self.threads.append(request)
        if request.opening is None:
            request.opening = self._opening(history)
        request.outline.extend(self._keys.outline(history, request.outlined))
        request.outlined = len(request.roles)
        reply = turn.wire if turn.unread else turn.parts
        self.calls.append(
            RecordedCall(
                number=self._first_call + len(self.calls),
                recording=self.recording.number,
                index=index,
                turn=number,
                kind=kind,
                is_error=turn.is_error,
                is_unsent=is_unsent,
                position=position,
                count=len(request.replies),
                thread=request.number,
                size=len(request.roles),
                reply=self._first_item + len(self.items) - 1,
                new_messages=len(turn.inputs),
                answer=digest(jsontext.dumps_struct(reply)),
                context=self._context(turn, kind, tools, is_unsent),
                request=digest(request.identities.tobytes()),
                fields=digest(request.fields.tobytes()),
                replies=digest(request.replies.tobytes()),
                outline=digest(request.outline.tobytes()),
                last_reply=request.replies[-1] if request.replies else 0,
                opening=request.opening,
                task=self.task,
                response_id=digest(turn.response_id) if turn.response_id and not is_unsent else None,
            )
        )

    def _opening(self, history: History) -> int:
        """A side call or a compacted history has an opening of its own, with no examples."""
        examples = self.recording.examples
        if history.roles.count(ASSISTANT) < examples or self._keys.opening(history, examples) != self.recording.opening:
            examples = 0
        key = self._keys.opening(history, examples)
        prompts = history.messages(self._keys.task_prompts(history, examples))
        if any(REDACTED in prompt.text for prompt in prompts):
            self.redacted[key] = "\n".join(self._keys.prompts(prompts))
        return key

    def _context(self, turn: Turn, kind: CallKind, tools: int | None, is_unsent: bool) -> int:
        run, ask, profile = self._trajectory, turn.ask, self.recording.profile
        if ask is None and (known := self._contexts.get((kind, is_unsent, tools))):
            return known
        lacks = {"results"} if kind == "end" or is_unsent else set()
        if ask:
            lacks |= set(ask.lacks)
            return self._stored(
                Context(frozenset(lacks), ask.api, ask.model, tools, ask.options, ask.stream, ask.shape)
            )
        lacks |= _LOGS_LACK | profile.log_lacks | set(run.lacks)
        lacks |= {"prompts"} if run.key else set()
        lacks |= {"tools"} if tools is None else set()
        lacks |= set() if self._has_system else {"system"}
        lacks |= {"boundaries"} if profile is not ANY_AGENT else set()
        lacks |= {"request"} if kind == "side" else set()
        context = self._contexts[kind, is_unsent, tools] = self._stored(
            Context(frozenset(lacks), None, run.model, tools)
        )
        return context

    def _stored(self, value: Any) -> int:
        data = jsontext.canonical(jsontext.plain(value))
        self.values[key := digest(data)] = data
        return key

    def _message(self, place: int) -> Message:
        item = self.items[place - self._first_item]
        assert not isinstance(item, Kept)
        return item.as_message() if isinstance(item, Turn) else item

    def _places_of(self, start: int, role: str) -> list[int]:
        items = enumerate(self.items[start - self._first_item :], start)
        return [place for place, item in items if isinstance(item, Message) and item.role == role]


def _start_of_reply(roles: bytearray, number: int) -> int:
    return [position for position, role in enumerate(roles) if role == ASSISTANT][number]
