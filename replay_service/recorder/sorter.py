"""Sorts the calls of many concurrent agents into trajectories, as they finish."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from replay_service.files.history import identity, with_request
from replay_service.files.recording import Line
from replay_service.library.replies import delegated_prompts, same_reply
from replay_service.library.task import Markers, prompts_in
from replay_service.matching.side_calls import asks_for_side_call
from replay_service.trajectory import Conversation, Message, Tool, Trajectory, Turn

_RECENT_RUNS = 10_000  # searched for a call that extends no history exactly
_MOST_ADDED_MESSAGES = 3  # by an agent that throws a reply away and asks again
_SHORTEST_SUMMARY = 20


@dataclass(frozen=True)
class FinishedCall:
    conversation: Conversation
    turn: Turn
    tools: tuple[Tool, ...] | None = None
    instance: str | None = None  # from the URL or a header
    scope: str = ""  # equal for the calls of one run, where the client tells
    model: str | None = None
    agent: str | None = None


@dataclass(eq=False)
class _OpenRun:
    id: str
    instance: str | None
    scope: str
    marker: str | None = None
    task: str = ""  # until the first main turn, the prompts of the side calls
    history: list[int] = field(default_factory=list)
    request: int | None = None  # the digest of the last main request
    reply: Message | None = None  # to that request
    response_id: str | None = None
    tools: int | None = None
    side_replies: list[Message] = field(default_factory=list)  # since the last main turn
    side_requests: set[int] = field(default_factory=set)
    delegated: set[str] = field(default_factory=set)


def _digest(messages: Sequence[Message]) -> int:
    return hash(tuple([message for message in messages if message.role != "system"]))


class Sorter:
    def __init__(self, markers: Markers, write: Callable[[Line], None]) -> None:
        self._markers = markers
        self._write = write
        self._runs: dict[str, _OpenRun] = {}  # the latest active last
        self._by_request: dict[int | None, list[_OpenRun]] = {}

    def __len__(self) -> int:
        return len(self._runs)

    def restore(self, run_id: str, trajectory: Trajectory) -> None:
        """Take up a trajectory that an earlier process began."""
        run = _OpenRun(run_id, trajectory.instance_id, "")
        for turn, request in trajectory.requests():
            self._advance(run, turn, request, [])

    def add(self, call: FinishedCall) -> None:
        """If writing fails, nothing has changed."""
        conversation = call.conversation
        request, side = conversation.messages(), asks_for_side_call(conversation, prompts_in(conversation.tail))
        run = self._run_of(call, request, side)
        turn = replace(call.turn, side=side and not conversation.continues)
        if turn.side or run is None or run.tools != hash(repr(call.tools)):
            turn = replace(turn, tools=call.tools)
        earlier = run.history if run and conversation.continues else []
        turn = (
            replace(turn, inputs=tuple(request)) if earlier else with_request(turn, request, run.history if run else ())
        )
        if run is None:
            run = _OpenRun(uuid.uuid4().hex[:16], call.instance, call.scope)
            parent = self._parent_of(call)
            opened = Trajectory(
                (turn,), call.instance, None, call.model, call.agent, None, run.id, parent.id if parent else None
            )
            self._write(Line(id=run.id, trajectory=opened))
        else:
            self._write(Line(id=run.id, turn=turn))
        run.scope = run.scope or call.scope
        self._advance(run, turn, request, earlier)

    def _advance(self, run: _OpenRun, turn: Turn, request: Sequence[Message], earlier: list[int]) -> None:
        self._runs.pop(run.id, None)
        self._runs[run.id] = run
        if run.reply is None:
            opening = Conversation.of(request).opening
            run.marker, run.task = self._markers.find(opening), "\n".join(prompts_in(opening))
        if turn.side:
            run.side_replies.append(turn.as_message())
            run.side_requests.add(_digest(request))
            return
        if run.request is not None:
            self._by_request[run.request].remove(run)
            if not self._by_request[run.request]:
                del self._by_request[run.request]
        run.request, run.reply, run.response_id = _digest(request), turn.as_message(), turn.response_id
        run.history = earlier + [hash(identity(message)) for message in [*request, run.reply]]
        run.tools = run.tools if turn.tools is None else hash(repr(turn.tools))
        run.side_replies = []
        run.delegated.update(delegated_prompts(turn))
        self._by_request.setdefault(run.request, []).append(run)

    def _run_of(self, call: FinishedCall, request: Sequence[Message], side: bool) -> _OpenRun | None:
        """The likeliest kind of continuation first. Runs that are equal so far are interchangeable."""
        for runs in self._continued_runs(call, request, side):
            if runs := [run for run in runs if run.instance == call.instance]:
                return max(runs, key=lambda run: (run.scope == call.scope, -len(run.side_replies) if side else 0))
        return None

    def _continued_runs(self, call: FinishedCall, request: Sequence[Message], side: bool) -> Iterator[list[_OpenRun]]:
        conversation, last = call.conversation, call.conversation.last_reply
        if conversation.continues:
            yield [run for run in self._recent() if run.response_id == conversation.continues]
            return
        if last is not None:
            asked = self._by_request.get(_digest(request[: -len(conversation.tail) - 1]), [])
            yield [run for run in asked if run.reply and same_reply(last, run.reply)]
        opening, marker = "\n".join(prompts_in(conversation.opening)), self._markers.find(conversation.opening)
        related = [run for run in self._recent() if marker is None or run.marker in (None, marker)]
        if not side:
            yield from self._compacted_runs(call, opening, related)
        yield from self._runs_asked_again(conversation, request)
        if last is not None:  # the agent shortened or changed earlier messages
            fitting = [run for run in related if run.reply and same_reply(last, run.reply)]
            yield [run for run in fitting if run.task == opening]
            yield [run for run in fitting if call.scope and run.scope == call.scope]
            if not any(run.task == opening for run in related):
                yield fitting
        elif side:
            digest = _digest(request)
            yield [
                run
                for run in related
                if digest not in run.side_requests and _belong(call, marker, run, run.task, opening)
            ]
        else:  # its title came first
            yield [run for run in related if run.reply is None and _belong(call, marker, run, opening, run.task)]

    def _compacted_runs(self, call: FinishedCall, opening: str, related: list[_OpenRun]) -> Iterator[list[_OpenRun]]:
        """The summary that a side call wrote now stands in the history, as a reply or inside a prompt."""
        last = call.conversation.last_reply
        summarised = [
            run
            for run in related
            for summary in run.side_replies
            if (last is not None and same_reply(last, summary))
            or (run.reply and opening != run.task and _quotes(opening, summary) and not _quotes(run.task, summary))
        ]
        yield [run for run in summarised if last and run.reply and same_reply(last, run.reply)]
        yield [run for run in summarised if not last or any(same_reply(last, reply) for reply in run.side_replies)]

    def _runs_asked_again(self, conversation: Conversation, request: Sequence[Message]) -> Iterator[list[_OpenRun]]:
        """The same request with a complaint added, or, past turn 0, just the same request."""
        for added in range(0 if conversation.assistant_turns else 1, _MOST_ADDED_MESSAGES + 1):
            if added >= len(request) or (added and request[-added].role != "user"):
                return
            asked = self._by_request.get(_digest(request[: len(request) - added]), [])
            yield [run for run in asked if run.reply and not run.reply.calls]
            yield asked

    def _parent_of(self, call: FinishedCall) -> _OpenRun | None:
        prompts = prompts_in(call.conversation.opening)
        parents = [run for run in self._recent() if run.delegated.intersection(prompts) and run.task not in prompts]
        return max(parents, key=lambda run: run.scope == call.scope, default=None)

    def _recent(self) -> Iterator[_OpenRun]:
        return islice(reversed(self._runs.values()), _RECENT_RUNS)


def _quotes(prompt: str, summary: Message) -> bool:
    words = " ".join(summary.text.split())
    return len(words) >= _SHORTEST_SUMMARY and words in prompt


def _belong(call: FinishedCall, marker: str | None, run: _OpenRun, task: str, side_prompt: str) -> bool:
    """Whether a side call and a task are of one run."""
    if call.scope and run.scope:
        return call.scope == run.scope
    return bool(call.instance or (marker and marker == run.marker) or (task and task in side_prompt))
