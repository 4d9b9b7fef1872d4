"""Sorts the calls of many concurrent agents into trajectories, as they finish.

Each call is stored with its whole request, so a mistake here changes how calls are grouped, and never what is served.
"""

import uuid
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from operator import eq

from msgspec.structs import replace

from replay_service.agents import ANY_AGENT
from replay_service.catalog.indexing import delegated_prompts
from replay_service.catalog.keys import Keys, fingerprint
from replay_service.dialects.fields import kept_tools
from replay_service.files.history import with_request
from replay_service.files.recording import Line
from replay_service.files.sealing import Sealer
from replay_service.identity import ASSISTANT, SYSTEM, USER, History, digest, identity
from replay_service.matching.finding import narrowed
from replay_service.matching.query import Query
from replay_service.matching.side_calls import is_worded_as_one
from replay_service.trajectory import OTHER_API, Message, Trajectory, Turn

_MOST_OPEN_RUNS = 20_000  # the run that has been silent longest is forgotten, and would go on as a new trajectory
_MOST_SEARCHED = 2_000  # of the latest runs, for the owner of a side call
_MOST_ADDED_MESSAGES = 3  # by an agent that throws a reply away and asks again
_SHORTEST_SUMMARY = 20

_Key = tuple[Hashable, ...]


@dataclass(eq=False)
class _OpenRun:
    id: str
    owner: tuple[str | None, int | None]  # the pinned instance and attempt
    scope: str | None
    task: str = ""  # until the first main turn, the prompts of the side calls
    roles: bytes = b""  # this and the next two are the history after the last main turn
    identities: "array[int]" = field(default_factory=lambda: array("q"))
    fields: "array[int]" = field(default_factory=lambda: array("q"))
    system: int = 0
    reply: Message | None = None
    tools: int | None = None
    summaries: list[str] = field(default_factory=list)  # the replies to side calls since the last main turn
    side_requests: set[int] = field(default_factory=set)
    keys: list[_Key] = field(default_factory=list)  # under which the sorter finds it
    sealer: Sealer = field(default_factory=Sealer)
    is_restored: bool = False

    @property
    def history(self) -> History:
        return History(self.roles, self.identities.tolist(), self.fields.tolist(), _not_at_hand)


class Sorter:
    def __init__(self, keys: Keys, write: Callable[[Line], None]) -> None:
        self._keys = keys
        self._write = write
        self._runs: dict[str, _OpenRun] = {}  # the latest active last
        self._by_key: defaultdict[_Key, list[_OpenRun]] = defaultdict(list)
        self.trajectories = 0

    def restore(self, run_id: str, trajectory: Trajectory) -> None:
        """Take up a trajectory that an earlier process began."""
        run = _OpenRun(run_id, (trajectory.instance_id, trajectory.attempt), trajectory.scope, is_restored=True)
        self.trajectories += 1
        requests = list(trajectory.requests())
        main = [number for number, (turn, _) in enumerate(requests) if not turn.side]
        for number, (turn, request) in enumerate(requests):
            run.sealer.passed(turn)
            run.tools = run.tools if turn.tools is None or turn.side else digest(turn.tools)
            if not main or number == main[0] or number >= main[-1]:
                self._advance(run, turn, History.of(request))

    def add(self, query: Query, turn: Turn, scope: str | None) -> Turn:
        """Returns the turn with what it holds of its request. If writing fails, nothing has changed."""
        run, history = self._continued(query, scope)
        is_side = turn.unread or (run is None and is_worded_as_one(query))
        if run is None and query.request.api != OTHER_API:
            run = self._run_of(query, scope, is_side, turn.is_error)
        tools = kept_tools(query.request.tools)
        is_as_before = not is_side and run is not None and run.tools == digest(tools)
        turn = replace(turn, side=is_side, tools=None if is_as_before else tools, ask=query.request.ask())
        turn = with_request(turn, history, run.history if run else History.of([]))
        if run is None:
            run = _OpenRun(uuid.uuid4().hex[:16], (query.pin.instance, query.pin.attempt), scope)
            self._write(Line(id=run.id, trajectory=self._opened(run, query, run.sealer.sealed(turn))))
            self.trajectories += 1
        else:
            self._write(Line(id=run.id, turn=run.sealer.sealed(turn)))
        run.sealer.passed(turn)
        run.tools = run.tools if is_side else digest(tools)
        self._advance(run, turn, history)
        return turn

    def _opened(self, run: _OpenRun, query: Query, turn: Turn) -> Trajectory:
        parent = None if query.request.api == OTHER_API else self._parent_of(query, run)
        return Trajectory(
            turns=(turn,),
            instance_id=query.pin.instance,
            attempt=query.pin.attempt,
            model=query.request.model,
            agent=None if query.caller is ANY_AGENT else query.caller.name,
            session=run.id,
            parent_session=parent.id if parent else None,
            scope=run.scope,
        )

    # Which run a call belongs to

    def _run_of(self, query: Query, scope: str | None, is_side: bool, is_error: bool) -> _OpenRun | None:
        """The surest kind of continuation first. Runs that are equal so far are interchangeable."""
        for runs in self._candidates(query, is_side, is_error):
            runs = [run for run in runs if self._may_own(run, query, scope)]
            if runs := narrowed(
                runs, lambda run: run.system == _system_of(query.history), lambda run: -len(run.summaries) * is_side
            ):
                return runs[0]
        return None

    @staticmethod
    def _may_own(run: _OpenRun, query: Query, scope: str | None) -> bool:
        if run.is_restored and run.scope is None:  # an older file holds neither scope nor attempt
            return run.owner[0] == query.pin.instance and run.owner[1] in (None, query.pin.attempt)
        return run.owner == (query.pin.instance, query.pin.attempt) and run.scope == scope

    def _candidates(self, query: Query, is_side: bool, is_error: bool) -> Iterator[list[_OpenRun]]:
        history, last = query.history, query.history.last_reply()
        chain, replies = _chain(history), history.with_role(ASSISTANT)
        before_reply, after_reply = [chain[n] for n in replies], [chain[n + 1] for n in replies]
        task = self._task_text(query.opening)
        if last is not None:
            yield self._found("answered", after_reply[-1])  # it extends a run's history
            asked = self._found("asked", before_reply[-1])  # the same, with the reply changed on its way back
            yield [run for run in asked if run.reply and _is_made_from(last, run.reply)]
        if not is_side:
            yield [run for item in (last.attachments if last else ()) for run in self._found("sealed", item)]
            yield self._compacted(query, task)
        yield from self._asked_again(query)
        if last is not None:
            yield self._rewritten(query, task)
            for start in reversed(after_reply[:-1]):  # it extends a run's history, with replies of the agent's own
                yield self._found("answered", start)
        results = [message.call_id for message in query.tail if message.role == "tool"]
        if results and last is None:  # the provider keeps the history
            kept = {history.identities[n] for n in history.opening() if history.message(n).attachments}
            yield [run for run in self._found("called", results[0]) if not kept.isdisjoint(run.identities)]
        elif last is None and is_side:
            yield self._compacted(query, task)  # it quotes a run's summary, to ask about it
            asked_before = None if is_error else chain[-1]  # a run asks for its title once, but retries in order
            yield [
                run for run in self._recent() if asked_before not in run.side_requests and _belong(run, run.task, task)
            ]
        elif last is None:  # a side call, or a call that failed, came before its first turn
            yield [run for run in self._found("waiting") if _belong(run, task, run.task)]

    def _continued(self, query: Query, scope: str | None) -> tuple[_OpenRun | None, History]:
        """`previous_response_id` names a run's last reply. The run's history then stands for the id."""
        runs = [run for run in self._found("response", query.request.continues) if self._may_own(run, query, scope)]
        if not runs:
            return None, query.history
        return runs[-1], runs[-1].history.continued_by(query.request.history)

    def _asked_again(self, query: Query) -> Iterator[list[_OpenRun]]:
        """The same request with a complaint added, or, past turn 0, just the same request."""
        history, size = query.history, len(query.history.roles)
        for added in range(0 if query.replies else 1, _MOST_ADDED_MESSAGES + 1):
            if added >= size or (added and history.roles[-added] != USER):
                return
            runs = self._found("asked", _chain(history)[size - added])
            runs = [run for run in runs if run.system == _system_of(query.history)]
            yield narrowed(runs, lambda run: not (run.reply and run.reply.calls))

    def _rewritten(self, query: Query, task: str) -> list[_OpenRun]:
        """The agent trimmed or changed its history: the last reply is a run's last, and no other is foreign to it."""
        history = query.history
        replies = [value for role, value in zip(history.roles, history.identities, strict=True) if role == ASSISTANT]
        runs = [run for run in self._found("reply", replies[-1]) if set(replies) <= set(run.identities)]
        sent = {value for role, value in zip(history.roles, history.identities, strict=True) if role != SYSTEM}
        first = next(value for role, value in zip(history.roles, history.identities, strict=True) if role != SYSTEM)
        runs = [
            run
            for run in runs
            if run.task == task or first in run.identities or _is_summary(query.opening) or run.scope
        ]
        backwards = history.identities[: history.roles.rindex(ASSISTANT) + 1][::-1]
        return narrowed(
            runs,
            lambda run: sum(1 for _ in takewhile(bool, map(eq, backwards, reversed(run.identities)))),
            lambda run: run.task == task,
            lambda run: len(sent.intersection(run.identities)),
        )

    def _compacted(self, query: Query, task: str) -> list[_OpenRun]:
        """The summary that a side call wrote now stands in the history, as a reply or inside a prompt."""
        runs = self._found("summarised")
        if not runs:
            return runs
        history = query.history
        replies = [" ".join(reply.text.split()) for reply in history.messages(range(len(history.roles))[:8], ASSISTANT)]
        text = " ".join(" ".join(message.text for message in query.opening).split())
        runs = [
            run
            for run in runs
            if any(
                s in replies or (len(s) >= _SHORTEST_SUMMARY and s in text and s not in run.task) for s in run.summaries
            )
        ]
        sent = set(history.identities)
        return narrowed(runs, lambda run: len(sent.intersection(run.identities)))

    def _parent_of(self, query: Query, child: _OpenRun) -> _OpenRun | None:
        """The run that handed this prompt to a tool, or else the first one of the same session."""
        task = self._task_text(query.opening)
        parents = [run for prompt in ANY_AGENT.prompts_in(query.opening) for run in self._found("delegated", prompt)]
        parents = [run for run in parents if run.task != task and run.owner == child.owner]
        if not parents and child.scope and child.scope.startswith("session:"):
            first = self._found("session", child.scope)[:1]
            parents = [run for run in first if run.reply and (run.task != task or query.replies)]
        return max(reversed(parents), key=lambda run: run.scope == child.scope, default=None)

    # What is remembered of each run

    def _advance(self, run: _OpenRun, turn: Turn, request: History) -> None:
        self._runs.pop(run.id, None)
        self._runs[run.id] = run
        if len(self._runs) > _MOST_OPEN_RUNS:
            self._file_under(self._runs.pop(next(iter(self._runs))), [])
        if turn.ask and turn.ask.api == OTHER_API:
            del self._runs[run.id]
            return
        if run.reply is None:
            run.task = self._task_text(request.messages(request.opening()))
        asked = _chain(request)[-1]
        if turn.side:
            run.side_requests.add(asked)
            run.summaries += [" ".join(turn.text.split())] if turn.text.strip() else []
            more = ("summarised",) if run.reply else ("waiting",)
            # A provider that compacts a history answers with an opaque item, which then stands in for it.
            sealed: list[_Key] = [("sealed", item) for item in turn.as_message().attachments]
            self._file_under(run, list(dict.fromkeys([*run.keys, more, *sealed])))
            return
        reply = turn.as_message()
        lasting = [key for key in run.keys if key[0] in ("delegated", "session")]
        if ("asked", asked) in run.keys:  # the agent may go on from any reply to the same request
            lasting = list(run.keys)
        run.roles, run.identities = request.roles + b"a", array("q", [*request.identities, identity(reply)])
        run.fields = array("q", [*request.fields, 0])
        run.reply, run.system, run.summaries = reply, _system_of(request), []
        keys: list[_Key] = [
            ("asked", asked),
            ("answered", hash((asked, run.identities[-1]))),
            ("reply", run.identities[-1]),
            *(("answered", joined) for joined in _digests_if_joined(request, reply)),
            *([("response", turn.response_id)] if turn.response_id else []),
            *([("session", run.scope)] if run.scope else []),
            *(("called", call.id) for call in reply.calls),
            *(("delegated", prompt) for prompt in delegated_prompts([turn])),
        ]
        self._file_under(run, list(dict.fromkeys([*(key for key in lasting if key[0] != "response"), *keys])))

    def _file_under(self, run: _OpenRun, keys: list[_Key]) -> None:
        for key in set(run.keys).difference(keys):
            self._by_key[key].remove(run)
            if not self._by_key[key]:
                del self._by_key[key]
        for key in set(keys).difference(run.keys):
            self._by_key[key].append(run)
        run.keys = keys

    def _found(self, *key: Hashable) -> list[_OpenRun]:
        return self._by_key.get(key, [])

    def _recent(self) -> Iterator[_OpenRun]:
        return islice(reversed(self._runs.values()), _MOST_SEARCHED)

    def _task_text(self, opening: list[Message]) -> str:
        return "\n".join(self._keys.prompts(opening))


def _digests_if_joined(request: History, reply: Message) -> list[int]:
    """Where a request ends in a reply, as after a pause, the next may hold that and its own reply as one message."""
    if not request.roles.endswith(b"a"):
        return []
    try:
        start = request.message(len(request.roles) - 1)
    except LookupError:  # the provider keeps the history
        return []
    attachments = start.attachments + reply.attachments
    joined = Message("assistant", start.text + reply.text, start.calls + reply.calls, attachments=attachments)
    return [hash((_chain(request)[-2], identity(joined)))]


def _is_made_from(sent: Message, reply: Message) -> bool:
    """Agents also wrap a reply in words of their own, or make up its calls' ids."""
    quotes_it = bool(reply.text.strip()) and reply.text.strip() in sent.text and not sent.calls
    refers_to_it = any(attachment.kind == "item_reference" for attachment in sent.attachments)
    has_its_calls = fingerprint(sent) == fingerprint(reply) and not sent.text.strip().replace(reply.text.strip(), "")
    return (
        quotes_it or refers_to_it or has_its_calls or identity(sent, with_ids=False) == identity(reply, with_ids=False)
    )


def _chain(history: History) -> list[int]:
    """A hash of each start of a history, from the empty one on. Its system prompt does not count."""
    chain = [0]
    for role, value in zip(history.roles, history.identities, strict=True):
        chain.append(chain[-1] if role == SYSTEM else hash((chain[-1], value)))
    return chain


def _system_of(history: History) -> int:
    return hash(tuple(history.identities[position] for position in history.with_role(SYSTEM)))


def _is_summary(opening: list[Message]) -> bool:
    return not ANY_AGENT.prompts_in(opening) or any(
        m.role == "user" and ANY_AGENT.tells_of_compaction(m) for m in opening
    )


def _belong(run: _OpenRun, task: str, side_prompt: str) -> bool:
    """Whether a side call and a task are of one run. The caller has checked that their pins and scopes agree."""
    return bool(run.scope or run.owner[0] or (task and task in side_prompt))


def _not_at_hand(position: int) -> Message:
    raise LookupError("a message that the file already holds is never written again")
